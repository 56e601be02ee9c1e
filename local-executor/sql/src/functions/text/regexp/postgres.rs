//! Postgres's functions of regular expressions.

use datafusion::arrow::array::{ListBuilder, StringBuilder};
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::FunctionBody;
use std::ops::Range;

use datafusion::arrow::array::ArrayRef;
use hopgate_exec::function::Arg::{Integer, Text};
use hopgate_exec::function::{CallBatch, LastCompiled, ScalarDefinition};
use hopgate_types::{Result, SqlState};

use super::matcher::{Matcher, SearchStart};
use super::postgres_syntax::{PostgresFlags, translate};
use crate::functions::text::arguments::{is_written_as_text, text_literal};
use crate::functions::text::kernel::{
    TextOutput, booleans, integers, offset_of, position, slices, text_arrays, texts, to_boolean, to_integer, to_text,
    to_text_array,
};
use crate::plan::{Typed, Typer};

pub(super) static LIKE: ScalarDefinition = to_boolean("pg_regexp_like", &[Text; 3], like).optional(1);
pub(super) static COUNT: ScalarDefinition =
    to_integer("pg_regexp_count", &[Text, Text, Integer, Text], count).optional(2);
pub(crate) static INSTR: ScalarDefinition =
    to_integer("pg_regexp_instr", &[Text, Text, Integer, Integer, Integer, Text, Integer], instr).optional(5);
pub(super) static SUBSTR: ScalarDefinition =
    to_text("pg_regexp_substr", &[Text, Text, Integer, Integer, Text, Integer], substr).optional(4);
pub(crate) static SUBSTRING: ScalarDefinition = to_text("pg_regexp_substring", &[Text; 2], substring);
pub(super) static MATCH: ScalarDefinition = to_text_array("pg_regexp_match", &[Text; 3], first_groups).optional(1);
pub(super) static SPLIT: ScalarDefinition = to_text_array("regexp_split_to_array", &[Text; 3], split).optional(1);
pub(super) static REPLACE: ScalarDefinition =
    to_text("pg_regexp_replace", &[Text; 4], |call| replace(call, 3)).optional(1);
pub(super) static REPLACE_FROM: ScalarDefinition =
    to_text("pg_regexp_replace_from", &[Text, Text, Text, Integer, Integer, Text], |call| replace(call, 5)).optional(2);

/// The compiled pattern of each row of a call.
struct PostgresPatterns<'a> {
    call: &'a CallBatch<'a>,
    flags_index: usize,
    by_flags: LastCompiled<'a, (PostgresFlags, LastCompiled<'a, Matcher>)>,
}

impl<'a> PostgresPatterns<'a> {
    fn new(call: &'a CallBatch<'a>, flags_index: usize) -> Self {
        Self { call, flags_index, by_flags: LastCompiled::default() }
    }

    fn with_flags(&mut self, row: usize) -> Result<(PostgresFlags, &mut Matcher)> {
        let letters = self.call.text_or(self.flags_index, row, "");
        let (flags, last) =
            self.by_flags.get(letters, |letters| Ok((PostgresFlags::parse(letters)?, LastCompiled::default())))?;
        Ok((*flags, last.get(self.call.text_or(1, row, ""), |pattern| Matcher::new(&translate(pattern, *flags)?))?))
    }

    /// A row's text and pattern, for the functions that do not take the flag `g`.
    fn get(&mut self, row: usize) -> Result<(&'a str, &mut Matcher)> {
        let text = self.call.text_or(0, row, "");
        let (flags, matcher) = self.with_flags(row)?;
        if flags.is_global {
            return Err(SqlState::InvalidParameterValue.error("only regexp_replace takes the flag \"g\""));
        }
        Ok((text, matcher))
    }
}

/// An integer argument that is at least `least`, which is also its default.
fn at_least(call: &CallBatch<'_>, index: usize, row: usize, least: u8, name: &str) -> Result<usize> {
    let value = call.integer_or(index, row, least.into());
    usize::try_from(value).ok().filter(|value| *value >= least.into()).ok_or_else(|| {
        SqlState::InvalidParameterValue.error(format!("the {name} must be at least {least}, but is {value}"))
    })
}

fn start(call: &CallBatch<'_>, index: usize, row: usize) -> Result<SearchStart> {
    let skipped = at_least(call, index, row, 1, "start of a search")? - 1;
    Ok(SearchStart(offset_of(call.text_or(0, row, ""), skipped).unwrap_or(usize::MAX)))
}

/// The match and group that regexp_instr and regexp_substr ask for. The group's number follows the flags.
fn chosen(patterns: &mut PostgresPatterns<'_>, row: usize) -> Result<Option<Range<usize>>> {
    let call = patterns.call;
    let (cursor, number) = (start(call, 2, row)?, at_least(call, 3, row, 1, "number of a match")?);
    let group = at_least(call, patterns.flags_index + 1, row, 0, "number of a group")?;
    let (text, matcher) = patterns.get(row)?;
    // A pattern with no parentheses is its own first group.
    let group = if group == 1 && matcher.group_count() == 0 { 0 } else { group };
    Ok(matcher.find(text, cursor, number - 1, group))
}

fn like(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut patterns = PostgresPatterns::new(call, 2);
    booleans(call, |row| patterns.get(row).map(|(text, matcher)| Some(matcher.is_match(text))))
}

fn count(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut patterns = PostgresPatterns::new(call, 3);
    integers(call, |row| {
        let cursor = start(call, 2, row)?;
        patterns.get(row).map(|(text, matcher)| Some(matcher.count(text, cursor)))
    })
}

/// Also takes DataFusion's form, which has the flags where Postgres chooses an end of the match.
pub(super) fn instr_call(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let is_number = |arg: &Typed| text_literal(arg).is_some_and(|text| text.trim().parse::<i64>().is_ok());
    let mut args = args.to_vec();
    if args.get(4).is_some_and(|arg| is_written_as_text(arg) && !is_number(arg)) {
        args.insert(4, Typed::literal(0_i64));
    }
    typer.try_call(&INSTR, &args)
}

fn instr(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut patterns = PostgresPatterns::new(call, 5);
    integers(call, |row| {
        let end = call.integer_or(4, row, 0);
        if !matches!(end, 0 | 1) {
            return Err(SqlState::InvalidParameterValue.error(format!("the end of a match is 0 or 1, not {end}")));
        }
        let offset = chosen(&mut patterns, row)?.map(|found| if end == 0 { found.start } else { found.end });
        Ok(Some(offset.map_or(0, |offset| position(call.text_or(0, row, ""), offset))))
    })
}

fn substr(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut patterns = PostgresPatterns::new(call, 4);
    slices(call, |row| Ok(chosen(&mut patterns, row)?.map(|found| &call.text_or(0, row, "")[found])))
}

/// `SUBSTRING(text FROM pattern)` is the first group, or the whole match if the pattern has no group.
fn substring(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut patterns = PostgresPatterns::new(call, 2);
    slices(call, |row| {
        let (text, matcher) = patterns.get(row)?;
        let group = matcher.group_count().min(1);
        Ok(matcher.find(text, SearchStart(0), 0, group).map(|found| &text[found]))
    })
}

fn first_groups(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut patterns = PostgresPatterns::new(call, 2);
    text_arrays(call, call.args.len(), |row, items| {
        let (text, matcher) = patterns.get(row)?;
        if matcher.next(text, &mut SearchStart(0), true).is_none() {
            return Ok(false);
        }
        for group in matcher.group_count().min(1)..=matcher.group_count() {
            items.push(matcher.group(group).map(|found| &text[found]))?;
        }
        Ok(true)
    })
}

fn split(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut patterns = PostgresPatterns::new(call, 2);
    text_arrays(call, call.args.len(), |row, items| {
        let (text, matcher) = patterns.get(row)?;
        let (mut cursor, mut part_start) = (SearchStart(0), 0);
        while let Some(found) = matcher.next(text, &mut cursor, false) {
            // An empty match does not split at either end of the text, or right after another match.
            if found.start < text.len() && found.end > part_start {
                items.push(Some(&text[part_start..found.start]))?;
                part_start = found.end;
            }
        }
        items.push(Some(&text[part_start..]))?;
        Ok(true)
    })
}

/// Arguments 3 and 4 are the start and the number of the match, if they are integers. Match 0 is every match.
fn replace(call: &CallBatch<'_>, flags_index: usize) -> Result<ArrayRef> {
    let mut patterns = PostgresPatterns::new(call, flags_index);
    texts(call, |row, output| {
        let (text, replacement) = (call.text_or(0, row, ""), call.text_or(2, row, ""));
        let (mut cursor, number) = (start(call, 3, row)?, at_least(call, 4, row, 0, "number of a match")?);
        let (flags, matcher) = patterns.with_flags(row)?;
        let wanted = if call.args.len() > 4 { number } else { usize::from(!flags.is_global) };
        let (has_escapes, mut seen, mut copied) = (replacement.contains('\\'), 0, 0);
        while let Some(found) = matcher.next(text, &mut cursor, has_escapes) {
            seen += 1;
            if seen >= wanted {
                output.push(&text[copied..found.start])?;
                expand(replacement, text, matcher, output)?;
                copied = found.end;
            }
            if seen == wanted {
                break;
            }
        }
        output.push(&text[copied..])?;
        Ok(true)
    })
}

/// Writes a replacement, in which `\1` to `\9` are groups, `\&` is the match and `\\` is a backslash.
fn expand(mut replacement: &str, text: &str, matcher: &Matcher, output: &mut TextOutput) -> Result<()> {
    while let Some((before, after)) = replacement.split_once('\\') {
        let group = |number: u8| matcher.group(number.into()).map_or("", |found| &text[found]);
        let (meaning, length) = match after.bytes().next() {
            Some(digit @ b'1'..=b'9') => (group(digit - b'0'), 1),
            Some(b'&') => (group(0), 1),
            Some(b'\\') => ("\\", 1),
            _ => ("\\", 0),
        };
        output.push(before)?;
        output.push(meaning)?;
        replacement = &after[length..];
    }
    output.push(replacement)
}

/// For each match, or only the first without the flag `g`, an array of its groups.
pub(crate) static MATCHES: ScalarDefinition = ScalarDefinition::new(
    "pg_regexp_matches",
    &[Text; 3],
    |_| DataType::new_list(DataType::new_list(DataType::Utf8, true), true),
    FunctionBody::Kernel(all_groups),
)
.optional(1);

fn all_groups(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let (mut patterns, mut rows) =
        (PostgresPatterns::new(call, 2), ListBuilder::new(ListBuilder::new(StringBuilder::new())));
    for row in call.rows() {
        if call.args.iter().all(|arg| arg.is_valid(row)) {
            let (text, mut cursor, (_, matcher)) =
                (call.text_or(0, row, ""), SearchStart(0), patterns.with_flags(row)?);
            while matcher.next(text, &mut cursor, true).is_some() {
                let groups = matcher.group_count().min(1)..=matcher.group_count();
                rows.values().append_value(groups.map(|group| matcher.group(group).map(|range| &text[range])));
                let texts = rows.values().values();
                hopgate_exec::check_size(texts.values_slice().len() + size_of_val(texts.offsets_slice()))?;
                if !call.text_or(2, row, "").contains('g') {
                    break;
                }
            }
        }
        rows.append(true);
    }
    Ok(std::sync::Arc::new(rows.finish()))
}
