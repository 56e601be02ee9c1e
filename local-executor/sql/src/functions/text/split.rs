//! Splitting a text at a separator.

use datafusion::arrow::array::ArrayRef;
use hopgate_exec::function::Arg::{Integer, Text};
use hopgate_exec::function::{CallBatch, ScalarDefinition};
use hopgate_types::{Result, SqlState};

use super::arguments::is_literal_from;
use super::kernel::{is_null, slices, text_arrays, to_text, to_text_array};
use crate::functions::entry::Overload::{Composed, Library, Own};
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["split_part"],
        Meaning::Postgres(&[Composed(plain_split_part), Own(&SPLIT_PART)]),
        "`(text, separator, n)` the nth part, from 1, or from the end if n is negative",
    ),
    FunctionEntry::new(
        &["split_index"],
        Meaning::Flink(&[Own(&SPLIT_INDEX)]),
        "`(text, separator, n)` the nth part, from 0, or NULL",
    ),
    FunctionEntry::new(
        &["substr_index", "substring_index"],
        Meaning::Extension(&[Library("substr_index")]),
        "`(text, separator, n)` the text before the nth separator, or after the nth from the end if n is negative",
    ),
    FunctionEntry::new(&["split"], Meaning::Flink(&[Own(&SPLIT)]), "`(text, separator)` an array of the parts"),
    FunctionEntry::new(
        &["string_to_array"],
        Meaning::Postgres(&[Own(&STRING_TO_ARRAY)]),
        "`(text, separator[, null_text])` an array of the parts",
    ),
    FunctionEntry::new(
        &["string_to_list"],
        Meaning::Extension(&[Library("string_to_array")]),
        "`(text, separator[, null_text])` an array of the parts",
    ),
];

static SPLIT_PART: ScalarDefinition = to_text("pg_split_part", &[Text, Text, Integer], split_part);
static SPLIT_INDEX: ScalarDefinition =
    to_text("split_index", &[Text, Text, Integer], split_index).infallible().revision(1);
static SPLIT: ScalarDefinition = to_text_array("split", &[Text; 2], split);
static STRING_TO_ARRAY: ScalarDefinition = to_text_array("pg_string_to_array", &[Text; 3], string_to_array).optional(1);

/// For a negative number DataFusion searches from the end, and so splits `aaa` at another `aa` than Postgres.
fn plain_split_part(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    match args {
        [_, _, number] if is_literal_from(1, number) => typer.try_library("split_part", args),
        _ => Ok(None),
    }
}

fn split_part(call: &CallBatch<'_>) -> Result<ArrayRef> {
    slices(call, |row| {
        let (text, separator, number) =
            (call.text_or(0, row, ""), call.text_or(1, row, ""), call.integer_or(2, row, 1));
        let distance = usize::try_from(number.unsigned_abs()).unwrap_or(usize::MAX);
        let part = match number {
            0 => return Err(SqlState::InvalidParameterValue.error("the parts of a text are numbered from 1, not 0")),
            _ if separator.is_empty() => (distance == 1).then_some(text),
            1.. => text.split(separator).nth(distance - 1),
            _ => text.split(separator).count().checked_sub(distance).and_then(|index| text.split(separator).nth(index)),
        };
        Ok(Some(part.unwrap_or("")))
    })
}

fn split_index(call: &CallBatch<'_>) -> Result<ArrayRef> {
    slices(call, |row| {
        let (text, separator) = (call.text_or(0, row, ""), call.text_or(1, row, ""));
        let index = usize::try_from(call.integer_or(2, row, 0)).ok().filter(|_| !text.is_empty());
        Ok(index.and_then(|index| match separator.as_bytes() {
            [] => text.split(char::is_whitespace).nth(index),
            [only] => text.split(char::from(*only)).nth(index),
            _ => text.split(separator).nth(index),
        }))
    })
}

fn characters(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(|_| true)
}

fn split(call: &CallBatch<'_>) -> Result<ArrayRef> {
    text_arrays(call, 2, |row, items| {
        let (text, separator) = (call.text_or(0, row, ""), call.text_or(1, row, ""));
        let push = |part| items.push(Some(part));
        if text.is_empty() || separator.is_empty() {
            characters(text).try_for_each(push)?;
        } else {
            text.split(separator).try_for_each(push)?;
        }
        Ok(true)
    })
}

/// A NULL separator splits between all characters, and an empty one does not split at all.
fn string_to_array(call: &CallBatch<'_>) -> Result<ArrayRef> {
    text_arrays(call, 1, |row, items| {
        let given = |index| (!is_null(call, index, row)).then(|| call.text_or(index, row, ""));
        let (text, null_text) = (call.text_or(0, row, ""), given(2));
        let mut push = |part| items.push(Some(part).filter(|part| Some(*part) != null_text));
        match given(1) {
            _ if text.is_empty() => {}
            None => characters(text).try_for_each(push)?,
            Some("") => push(text)?,
            Some(separator) => text.split(separator).try_for_each(push)?,
        }
        Ok(true)
    })
}
