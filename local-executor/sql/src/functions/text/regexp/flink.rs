//! Flink's functions of regular expressions. They give NULL or FALSE for a pattern that Java refuses.

use datafusion::arrow::array::ArrayRef;
use hopgate_exec::function::Arg::{Integer, Text};
use hopgate_exec::function::{Call, Definition, LastCompiled};
use hopgate_types::{Result, SqlState};

use super::java_syntax::translate;
use super::matcher::{Cursor, Matcher};
use crate::functions::text::kernel::{
    booleans, integers, position, slices, text_arrays, texts, to_boolean, to_integer, to_text, to_text_array,
};

pub(super) static MATCHES: Definition = to_boolean("flink_regexp", &[Text; 2], matches);
pub(super) static COUNT: Definition = to_integer("flink_regexp_count", &[Text; 2], count);
pub(super) static INSTR: Definition = to_integer("flink_regexp_instr", &[Text; 2], instr);
pub(super) static SUBSTR: Definition = to_text("flink_regexp_substr", &[Text; 2], extract);
pub(super) static EXTRACT: Definition = to_text("regexp_extract", &[Text, Text, Integer], extract).optional(1);
pub(super) static EXTRACT_ALL: Definition =
    to_text_array("regexp_extract_all", &[Text, Text, Integer], extract_all).optional(1);
pub(super) static REPLACE: Definition = to_text("regexp_replace_all", &[Text; 3], replace);

#[derive(Default)]
struct Patterns<'a>(LastCompiled<'a, Option<Matcher>>);

impl<'a> Patterns<'a> {
    /// A row's text, and its pattern if that is valid.
    fn get(&mut self, call: &'a Call<'_>, row: usize) -> Result<Option<(&'a str, &mut Matcher)>> {
        let matcher = self.0.get(call.text_or(1, row, ""), |pattern| match translate(pattern) {
            Err(error) if error.state == SqlState::InvalidRegularExpression => Ok(None),
            source => Matcher::new(&source?).map(Some),
        })?;
        Ok(matcher.as_mut().map(|matcher| (call.text_or(0, row, ""), matcher)))
    }
}

fn matches(call: &Call<'_>) -> Result<ArrayRef> {
    let mut patterns = Patterns::default();
    booleans(call, |row| {
        // In this function alone the empty pattern matches nothing.
        let is_empty = call.text_or(1, row, "").is_empty();
        Ok(Some(!is_empty && patterns.get(call, row)?.is_some_and(|(text, matcher)| matcher.is_match(text))))
    })
}

fn count(call: &Call<'_>) -> Result<ArrayRef> {
    let mut patterns = Patterns::default();
    integers(call, |row| Ok(patterns.get(call, row)?.map(|(text, matcher)| matcher.count(text, Cursor(0)))))
}

fn instr(call: &Call<'_>) -> Result<ArrayRef> {
    let mut patterns = Patterns::default();
    integers(call, |row| {
        let Some((text, matcher)) = patterns.get(call, row)? else { return Ok(None) };
        Ok(Some(matcher.find(text, Cursor(0), 0, 0).map_or(0, |found| position(text, found.start))))
    })
}

fn extract(call: &Call<'_>) -> Result<ArrayRef> {
    let mut patterns = Patterns::default();
    slices(call, |row| {
        let Some((text, matcher)) = patterns.get(call, row)? else { return Ok(None) };
        let group = usize::try_from(call.integer_or(2, row, 0)).ok();
        Ok(group.and_then(|group| matcher.find(text, Cursor(0), 0, group)).map(|found| &text[found]))
    })
}

fn extract_all(call: &Call<'_>) -> Result<ArrayRef> {
    let mut patterns = Patterns::default();
    text_arrays(call, call.args.len(), |row, items| {
        let Some((text, matcher)) = patterns.get(call, row)? else { return Ok(false) };
        let group = usize::try_from(call.integer_or(2, row, 1)).ok();
        let Some(group) = group.filter(|group| *group <= matcher.group_count()) else { return Ok(false) };
        let mut cursor = Cursor(0);
        while matcher.next(text, &mut cursor, true).is_some() {
            items.push(matcher.group(group).map(|found| &text[found]))?;
        }
        Ok(true)
    })
}

/// Flink replaces every match, and takes the replacement literally.
fn replace(call: &Call<'_>) -> Result<ArrayRef> {
    let mut patterns = Patterns::default();
    texts(call, |row, output| {
        let Some((text, matcher)) = patterns.get(call, row)? else { return Ok(false) };
        let (mut cursor, mut copied) = (Cursor(0), 0);
        while let Some(found) = matcher.next(text, &mut cursor, false) {
            output.push(&text[copied..found.start])?;
            output.push(call.text_or(2, row, ""))?;
            copied = found.end;
        }
        output.push(&text[copied..])?;
        Ok(true)
    })
}
