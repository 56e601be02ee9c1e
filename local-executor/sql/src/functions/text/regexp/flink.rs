//! Flink's functions of regular expressions. They give NULL or FALSE for a pattern that Java refuses.

use datafusion::arrow::array::ArrayRef;
use hopgate_exec::function::Arg::{Integer, Text};
use hopgate_exec::function::{CallBatch, LastCompiled, ScalarDefinition};
use hopgate_types::{Result, SqlState};

use super::java_syntax::translate;
use super::matcher::{Matcher, SearchStart};
use crate::functions::text::kernel::{
    booleans, integers, position, slices, text_arrays, texts, to_boolean, to_integer, to_text, to_text_array,
};
use crate::plan::{Typed, Typer};

pub(super) static MATCHES: ScalarDefinition = to_boolean("flink_regexp", &[Text; 2], matches);
pub(super) static COUNT: ScalarDefinition = to_integer("flink_regexp_count", &[Text; 2], count);
pub(super) static INSTR: ScalarDefinition = to_integer("flink_regexp_instr", &[Text; 2], instr);
pub(super) static SUBSTR: ScalarDefinition = to_text("flink_regexp_substr", &[Text; 2], extract);
pub(super) static EXTRACT: ScalarDefinition = to_text("regexp_extract", &[Text, Text, Integer], extract).optional(1);
pub(super) static EXTRACT_ALL: ScalarDefinition =
    to_text_array("regexp_extract_all", &[Text, Text, Integer], extract_all).optional(1);
pub(super) static REPLACE: ScalarDefinition = to_text("regexp_replace_all", &[Text; 3], replace);

#[derive(Default)]
struct JavaPatterns<'a>(LastCompiled<'a, Option<Matcher>>);

impl<'a> JavaPatterns<'a> {
    /// A row's text and its compiled pattern, or `None` if the pattern is invalid.
    fn get(&mut self, call: &'a CallBatch<'_>, row: usize) -> Result<Option<(&'a str, &mut Matcher)>> {
        let matcher = self.0.get(call.text_or(1, row, ""), |pattern| match translate(pattern) {
            Err(error) if error.state == SqlState::InvalidRegularExpression => Ok(None),
            source => Matcher::new(&source?).map(Some),
        })?;
        Ok(matcher.as_mut().map(|matcher| (call.text_or(0, row, ""), matcher)))
    }
}

fn matches(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut patterns = JavaPatterns::default();
    booleans(call, |row| {
        // In this function alone the empty pattern matches nothing.
        let is_empty = call.text_or(1, row, "").is_empty();
        Ok(Some(!is_empty && patterns.get(call, row)?.is_some_and(|(text, matcher)| matcher.is_match(text))))
    })
}

fn count(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut patterns = JavaPatterns::default();
    integers(call, |row| Ok(patterns.get(call, row)?.map(|(text, matcher)| matcher.count(text, SearchStart(0)))))
}

fn instr(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut patterns = JavaPatterns::default();
    integers(call, |row| {
        let Some((text, matcher)) = patterns.get(call, row)? else { return Ok(None) };
        Ok(Some(matcher.find(text, SearchStart(0), 0, 0).map_or(0, |found| position(text, found.start))))
    })
}

fn extract(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut patterns = JavaPatterns::default();
    slices(call, |row| {
        let Some((text, matcher)) = patterns.get(call, row)? else { return Ok(None) };
        let group = usize::try_from(call.integer_or(2, row, 0)).ok();
        Ok(group.and_then(|group| matcher.find(text, SearchStart(0), 0, group)).map(|found| &text[found]))
    })
}

fn extract_all(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut patterns = JavaPatterns::default();
    text_arrays(call, call.args.len(), |row, items| {
        let Some((text, matcher)) = patterns.get(call, row)? else { return Ok(false) };
        let group = usize::try_from(call.integer_or(2, row, 1)).ok();
        let Some(group) = group.filter(|group| *group <= matcher.group_count()) else { return Ok(false) };
        let mut cursor = SearchStart(0);
        while matcher.next(text, &mut cursor, true).is_some() {
            items.push(matcher.group(group).map(|found| &text[found]))?;
        }
        Ok(true)
    })
}

/// Flink replaces every match, and takes the replacement literally.
fn replace(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut patterns = JavaPatterns::default();
    texts(call, |row, output| {
        let Some((text, matcher)) = patterns.get(call, row)? else { return Ok(false) };
        let (mut cursor, mut copied) = (SearchStart(0), 0);
        while let Some(found) = matcher.next(text, &mut cursor, false) {
            output.push(&text[copied..found.start])?;
            output.push(call.text_or(2, row, ""))?;
            copied = found.end;
        }
        output.push(&text[copied..])?;
        Ok(true)
    })
}

/// The keys of STR_TO_MAP, or its values if the fourth argument is 1.
pub(crate) static MAP_PARTS: ScalarDefinition = to_text_array("map_parts", &[Text, Text, Text, Integer], |call| {
    let compile = |pattern: &str| Matcher::new(&translate(pattern)?);
    let (mut between_pairs, mut within_pair) = (LastCompiled::default(), LastCompiled::default());
    text_arrays(call, 3, |row, items| {
        let mut pairs =
            split(call.text_or(0, row, ""), between_pairs.get(call.text_or(1, row, ""), compile)?, usize::MAX);
        while pairs.pop_if(|it| it.is_empty()).is_some() {}
        let (within_pair, place) =
            (within_pair.get(call.text_or(2, row, ""), compile)?, call.integer_or(3, row, 0) as usize);
        pairs
            .into_iter()
            .try_for_each(|pair| items.push(split(pair, within_pair, 2).get(place).copied()))
            .map(|()| true)
    })
});

/// Splits a text into at most `most` parts, as Java does: an empty match at its start makes no part.
fn split<'a>(text: &'a str, matcher: &mut Matcher, most: usize) -> Vec<&'a str> {
    let (mut parts, mut cursor, mut start) = (Vec::new(), SearchStart(0), 0);
    while parts.len() + 1 < most
        && let Some(found) = matcher.next(text, &mut cursor, false)
    {
        if found.end > 0 {
            parts.push(&text[std::mem::replace(&mut start, found.end)..found.start]);
        }
    }
    parts.push(&text[start..]);
    parts
}

pub(super) fn str_to_map(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let args = match args {
        [text] => &[text.clone(), Typed::literal(","), Typed::literal("=")],
        [_, _, _] => args,
        _ => return Ok(None),
    };
    let part = |place: i64| typer.try_call(&MAP_PARTS, &[args, &[Typed::literal(place)]].concat());
    part(0)?.zip(part(1)?).map(|(keys, values)| typer.function("map_from_arrays", &[keys, values])).transpose()
}
