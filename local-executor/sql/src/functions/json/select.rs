//! Follows a JSON path through a document, with Flink's rules for what is missing.

use hopgate_types::{Result, SqlState};
use serde_json::Value;

use super::node::{JsonMember, JsonNode, deeper, write_list, write_object};
use super::path::{FlinkPath, PathStep};
use crate::functions::text::TextOutput;

/// The most values that a path may find. Steps such as `..*..*` multiply their number.
const MOST_VALUES: usize = 4 << 20;

pub(super) enum PathResult<'a> {
    One(JsonNode<'a>),
    /// An object of the members that a last step such as `['a', 'b']` names.
    Members(Vec<JsonMember<'a>>),
    /// All values that an indefinite path finds.
    Many(Vec<PathResult<'a>>),
    Length(usize),
}

impl PathResult<'_> {
    pub(super) fn write(self, output: &mut TextOutput) -> Result<()> {
        match self {
            Self::One(node) => node.write(0, output),
            Self::Members(members) => write_object(members, 0, output),
            Self::Many(all) => write_list(['[', ']'], all, output, Self::write),
            Self::Length(length) => output.push(&length.to_string()),
        }
    }
}

pub(super) fn select<'a>(path: &FlinkPath, document: JsonNode<'a>) -> Result<Option<PathResult<'a>>> {
    let (steps, merged) = match path.steps.as_slice() {
        [before @ .., PathStep::Members(names)] if names.len() > 1 => (before, Some(names)),
        all => (all, None),
    };
    // Up to its first wildcard a path leads to one value, and needs no list.
    let (definite, rest) = steps.split_at(steps.iter().take_while(|step| step.is_definite()).count());
    let mut start = Some(document);
    for step in definite {
        let Some(node) = start else { break };
        start = match step {
            PathStep::Members(names) => names.first().and_then(|name| node.member(name)),
            PathStep::Items(indexes) if node.is_array() => {
                indexes.first().and_then(|index| item(&node.children(), *index))
            }
            _ => None,
        };
        // An index beyond the end of an array is no error, even in a strict path.
        if start.is_none() && !path.is_lax && !(node.is_array() && matches!(step, PathStep::Items(_))) {
            return Ok(None);
        }
    }
    let finish = |node: JsonNode<'a>| match merged {
        _ if path.is_length => node.is_container().then(|| PathResult::Length(node.children().len())),
        Some(names) => node.is_object().then(|| {
            let members = names.iter().filter_map(|name| Some((name.clone().into(), node.member(name)?)));
            PathResult::Members(members.collect())
        }),
        None => Some(PathResult::One(node)),
    };
    let Some(first) = rest.first() else { return Ok(start.and_then(finish)) };
    if !path.is_lax && start.is_some_and(|node| !fits(first, node)) {
        return Ok(None);
    }
    let mut nodes = Vec::from_iter(start);
    for (index, step) in rest.iter().enumerate() {
        // `..` has found the items of each array already, so a filter must not test them again.
        if matches!(rest[..=index], [.., PathStep::Descendants, PathStep::Filter(_)]) {
            nodes.retain(|node| node.is_object());
        }
        let mut found = Vec::new();
        nodes.into_iter().try_for_each(|node| follow(step, node, 0, &mut found))?;
        nodes = found;
    }
    Ok(Some(PathResult::Many(nodes.into_iter().filter_map(finish).collect())))
}

/// Whether a strict path may take this step from this kind of value.
fn fits(step: &PathStep, node: JsonNode<'_>) -> bool {
    match step {
        PathStep::Members(_) => node.is_object(),
        PathStep::Items(_) | PathStep::Slice(..) => node.is_array(),
        PathStep::Filter(_) => node.is_container(),
        PathStep::Wildcard | PathStep::Descendants => true,
    }
}

/// A negative index counts from the end.
fn item<'a>(items: &[JsonNode<'a>], index: i64) -> Option<JsonNode<'a>> {
    let distance = usize::try_from(index.unsigned_abs()).ok()?;
    items.get(if index < 0 { items.len().checked_sub(distance)? } else { distance }).copied()
}

fn follow<'a>(step: &PathStep, node: JsonNode<'a>, level: usize, found: &mut Vec<JsonNode<'a>>) -> Result<()> {
    match step {
        _ if !node.is_container() || !fits(step, node) => {}
        PathStep::Members(names) => found.extend(names.iter().filter_map(|name| node.member(name))),
        PathStep::Items(indexes) => {
            let items = node.children();
            found.extend(indexes.iter().filter_map(|index| item(&items, *index)));
        }
        PathStep::Slice(from, to) => {
            let items = node.children();
            let length = i64::try_from(items.len()).unwrap_or(i64::MAX);
            let from_start = |end: i64| if end < 0 { (length + end).max(0) } else { end.min(length) };
            // With both ends given, Flink counts from one to the other, through zero if their signs differ.
            let indexes = match (*from, *to) {
                (Some(from), Some(to)) => from.max(-length)..to.min(length),
                (from, to) => from.map_or(0, from_start)..to.map_or(length, from_start),
            };
            found.extend(indexes.filter_map(|index| item(&items, index)));
        }
        PathStep::Wildcard => found.extend(node.children()),
        PathStep::Descendants => {
            found.push(node);
            let level = deeper(level)?;
            node.children().into_iter().try_for_each(|child| follow(step, child, level, found))?;
        }
        PathStep::Filter(filter) => {
            let passes = |candidate: &JsonNode<'_>| {
                serde_json::from_str(candidate.text())
                    .is_ok_and(|value| !filter.query(&Value::Array(vec![value])).is_empty())
            };
            found.extend(if node.is_array() { node.children() } else { vec![node] }.into_iter().filter(passes));
        }
    }
    if found.len() > MOST_VALUES {
        return Err(SqlState::ProgramLimitExceeded.error("a JSON path finds too many values in one document"));
    }
    Ok(())
}
