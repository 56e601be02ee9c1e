//! Reads a JSON path as Flink does: `lax` or `strict`, and then the syntax of the Java library Jayway JsonPath.

use hopgate_types::{Result, SqlError};
use serde_json_path::JsonPath;

pub(super) struct FlinkPath {
    pub(super) is_lax: bool,
    pub(super) steps: Vec<PathStep>,
    /// Whether the path ends in `.length()`.
    pub(super) is_length: bool,
}

pub(super) enum PathStep {
    /// `.a`, `['a']` or `['a', 'b']`.
    Members(Vec<String>),
    /// `[0]` or `[0, -1]`.
    Items(Vec<i64>),
    /// `[1:3]`, of which either end may be missing.
    Slice(Option<i64>, Option<i64>),
    /// `.*` or `[*]`.
    Wildcard,
    /// `..`: the value, and every object and array within it.
    Descendants,
    /// `[?(…)]`, as a path that selects the items which pass from an array.
    Filter(JsonPath),
}

impl FlinkPath {
    /// Gives `None` for a path that Flink cannot read, and fails for one that only Flink can.
    pub(super) fn parse(text: &str) -> Result<Option<Self>> {
        let text = text.trim();
        let (is_lax, text) = match text.split_once(' ') {
            Some((mode, rest)) if mode.eq_ignore_ascii_case("lax") => (true, rest.trim_start()),
            Some((mode, rest)) if mode.eq_ignore_ascii_case("strict") => (false, rest.trim_start()),
            _ => (false, text),
        };
        let text = text.strip_prefix(['$', '@']).map_or_else(|| format!(".{text}"), String::from);
        let counted = text.strip_suffix(".length()").or_else(|| text.strip_suffix(".size()"));
        let (mut rest, mut steps) = (counted.unwrap_or(&text), Vec::new());
        while !rest.is_empty() {
            if let Some(after) = rest.strip_prefix("..") {
                steps.push(PathStep::Descendants);
                rest = after;
            } else if let Some(after) = rest.strip_prefix('.') {
                rest = after;
            } else if steps.is_empty() && !rest.starts_with('[') {
                return Ok(None);
            }
            let Some((step, after)) = step(rest)? else { return Ok(None) };
            steps.push(step);
            rest = after;
        }
        let path = Self { is_lax, steps, is_length: counted.is_some() };
        if path.is_length && !path.is_definite() {
            return Err(SqlError::unsupported("length() after a JSON path that can find several values"));
        }
        Ok(Some(path))
    }

    /// Whether the path names at most one value. Any other path gives an array, however many values it finds.
    pub(super) fn is_definite(&self) -> bool {
        match self.steps.as_slice() {
            [before @ .., PathStep::Members(_)] => before.iter().all(PathStep::is_definite),
            all => all.iter().all(PathStep::is_definite),
        }
    }
}

impl PathStep {
    pub(super) fn is_definite(&self) -> bool {
        match self {
            Self::Members(names) => names.len() == 1,
            Self::Items(indexes) => indexes.len() == 1,
            _ => false,
        }
    }
}

/// The first step, and the text after it.
fn step(text: &str) -> Result<Option<(PathStep, &str)>> {
    if let Some(rest) = text.strip_prefix('*') {
        return Ok(Some((PathStep::Wildcard, rest)));
    }
    if text.starts_with('[') {
        let Some(end) = closing_bracket(text) else { return Ok(None) };
        return Ok(bracketed(text[1..end].trim())?.map(|step| (step, &text[end + 1..])));
    }
    let (name, rest) = text.split_at(text.find(['.', '[']).unwrap_or(text.len()));
    if name.contains('(') {
        return Err(SqlError::unsupported("a function other than length() in a JSON path"));
    }
    Ok((!name.is_empty() && !name.contains(' ')).then(|| (PathStep::Members(vec![name.into()]), rest)))
}

/// The characters that are outside quotes, with their offsets.
fn unquoted(text: &str) -> impl Iterator<Item = (usize, char)> {
    let (mut quote, mut is_escaped) = (None, false);
    text.char_indices().filter(move |&(_, character)| {
        match quote {
            None if matches!(character, '\'' | '"') => quote = Some(character),
            None => return true,
            Some(_) if is_escaped => is_escaped = false,
            Some(closing) if character == closing => quote = None,
            Some(_) => is_escaped = character == '\\',
        }
        false
    })
}

fn closing_bracket(text: &str) -> Option<usize> {
    let mut depth = 0_i64;
    unquoted(text).find_map(|(offset, character)| {
        depth += i64::from(character == '[') - i64::from(character == ']');
        (depth == 0).then_some(offset)
    })
}

fn bracketed(inside: &str) -> Result<Option<PathStep>> {
    let index = |text: &str| text.trim().parse::<i64>().ok();
    Ok(match inside.chars().next() {
        Some('*') if inside == "*" => Some(PathStep::Wildcard),
        Some('?') => Some(PathStep::Filter(filter(inside)?)),
        Some('\'' | '"') => {
            let commas = unquoted(inside).filter(|(_, character)| *character == ',').map(|(offset, _)| offset);
            let mut start = 0;
            let names =
                commas.chain([inside.len()]).map(|end| name(&inside[std::mem::replace(&mut start, end + 1)..end]));
            names.collect::<Option<_>>().map(PathStep::Members)
        }
        _ if inside.contains(':') => {
            // Flink ignores a third number, which is a stride elsewhere.
            let mut ends = inside.split(':').map(|end| if end.is_empty() { Some(None) } else { index(end).map(Some) });
            let ends = ends.next().flatten().zip(ends.next().flatten());
            ends.filter(|ends| *ends != (None, None)).map(|(from, to)| PathStep::Slice(from, to))
        }
        _ => inside.split(',').map(index).collect::<Option<_>>().map(PathStep::Items),
    })
}

/// A name in either kind of quotes, with JSON's escapes.
fn name(quoted: &str) -> Option<String> {
    let quoted = quoted.trim();
    let inside = ['\'', '"'].into_iter().find_map(|quote| quoted.strip_prefix(quote)?.strip_suffix(quote))?;
    let (mut characters, mut name) = (inside.chars(), String::new());
    while let Some(character) = characters.next() {
        name.push(match (character == '\\').then(|| characters.next()).flatten() {
            None => character,
            Some('b') => '\x08',
            Some('f') => '\x0c',
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            Some('u') => {
                char::from_u32(u32::from_str_radix(&characters.by_ref().take(4).collect::<String>(), 16).ok()?)?
            }
            Some(escaped) => escaped,
        });
    }
    Some(name)
}

/// The comparisons that Jayway shares with RFC 9535. A filter sees only its own item, so `$` cannot stand in it.
fn filter(text: &str) -> Result<JsonPath> {
    // The library's parser recurses, and backtracks, at each bracket.
    const MOST_BRACKETS: usize = 12;
    let count = |wanted: &[char]| unquoted(text).filter(|(_, character)| wanted.contains(character)).count();
    let is_simple = count(&['$']) == 0 && count(&['(', '[']) <= MOST_BRACKETS;
    is_simple.then(|| JsonPath::parse(&format!("$[{text}]")).ok()).flatten().ok_or_else(|| {
        SqlError::unsupported(format!("the filter [{text}] in a JSON path"))
            .with_hint("Compare members of @ with constants, as in [?(@.price > 5 && @.kind == 'book')].")
    })
}
