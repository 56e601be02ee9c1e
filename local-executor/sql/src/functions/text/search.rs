//! Finding one text in another, and replacing it.

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::Arg::{Integer, Text};
use hopgate_exec::function::{CallBatch, ScalarDefinition};
use hopgate_types::Result;

use super::arguments::{is_nonempty_literal, text_literal};
use super::kernel::{integers, offset_of, position, to_integer, to_text, written};
use crate::functions::entry::Overload::{Composed, Library, Own};
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["position"],
        Meaning::Shared(&[Library("strpos"), Own(&POSITION_FROM)]),
        "`(part IN text)` where the part first stands, from 1, or 0",
    ),
    FunctionEntry::new(
        &["strpos"],
        Meaning::Postgres(&[Library("strpos"), Own(&POSITION_FROM)]),
        "`(text, part)` where the part first stands, from 1, or 0",
    ),
    FunctionEntry::new(&["instr"], Meaning::Flink(&[Library("strpos")]), "`(text, part)` as STRPOS"),
    FunctionEntry::new(
        &["locate"],
        Meaning::Flink(&[Composed(locate)]),
        "`(part, text[, start])` where the part first stands at or after the start, or 0",
    ),
    FunctionEntry::new(
        &["starts_with"],
        Meaning::Postgres(&[Library("starts_with")]),
        "`(text, prefix)` whether the text starts so",
    ),
    FunctionEntry::new(&["startswith"], Meaning::Flink(&[Library("starts_with")]), "`(text, prefix)` as STARTS_WITH"),
    FunctionEntry::new(
        &["ends_with"],
        Meaning::Extension(&[Library("ends_with")]),
        "`(text, suffix)` whether the text ends so",
    ),
    FunctionEntry::new(&["endswith"], Meaning::Flink(&[Library("ends_with")]), "`(text, suffix)` as ENDS_WITH"),
    FunctionEntry::new(
        &["contains"],
        Meaning::Extension(&[Library("contains")]),
        "`(text, part)` whether the text has the part",
    ),
    FunctionEntry::new(
        &["find_in_set"],
        Meaning::Extension(&[Library("find_in_set")]),
        "`(item, list)` the item's place in a text of items between commas, or 0",
    ),
    FunctionEntry::new(
        &["levenshtein"],
        Meaning::Extension(&[Library("levenshtein")]),
        "`(text, other)` how many characters must be added, removed or changed to make one the other",
    ),
    FunctionEntry::new(
        &["replace"],
        Meaning::ByDialect {
            postgres: &[Composed(plain_replace), Own(&REPLACE)],
            flink: &[Composed(plain_replace), Own(&FLINK_REPLACE)],
        },
        "`(text, part, replacement)` the text with the part replaced wherever it stands",
    ),
    FunctionEntry::new(
        &["translate3"],
        Meaning::Flink(&[Composed(flink_translate)]),
        "`(text, from, to)` as `translate`",
    ),
    FunctionEntry::new(
        &["translate"],
        Meaning::ByDialect { postgres: &[Library("translate")], flink: &[Composed(flink_translate)] },
        "`(text, from, to)` each character of `from` replaced by the one at its place in `to`, or removed",
    ),
];

static POSITION_FROM: ScalarDefinition =
    to_integer("position_from", &[Text, Text, Integer], position_from).infallible();
static REPLACE: ScalarDefinition = to_text("replace_text", &[Text; 3], |call| replace(call, false));
static FLINK_REPLACE: ScalarDefinition = to_text("flink_replace", &[Text; 3], |call| replace(call, true));

fn locate(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    match args {
        [part, text] => typer.try_library("strpos", &[text.clone(), part.clone()]),
        [part, text, start] => typer.try_call(&POSITION_FROM, &[text.clone(), part.clone(), start.clone()]),
        _ => Ok(None),
    }
}

/// Flink finds the empty text at 1, whatever the start.
fn position_from(call: &CallBatch<'_>) -> Result<ArrayRef> {
    integers(call, |row| {
        let (text, part) = (call.text_or(0, row, ""), call.text_or(1, row, ""));
        let skipped = usize::try_from(call.integer_or(2, row, 1).saturating_sub(1)).unwrap_or(0);
        let start = if part.is_empty() { Some(0) } else { offset_of(text, skipped) };
        let found = start.and_then(|start| Some(start + text[start..].find(part)?));
        Ok(Some(found.map_or(0, |offset| position(text, offset))))
    })
}

/// The engines differ only on an empty part. DataFusion's function has no limit, so it must not lengthen the text.
fn plain_replace(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    match args {
        [_, part, replacement] if is_nonempty_literal(part) => {
            let texts = text_literal(part).zip(text_literal(replacement));
            if texts.is_some_and(|(part, replacement)| replacement.len() <= part.len()) {
                typer.try_library("replace", args)
            } else {
                typer.try_call(&REPLACE, args)
            }
        }
        _ => Ok(None),
    }
}

/// Flink finds the empty text around every character, and Postgres nowhere.
fn replace(call: &CallBatch<'_>, finds_empty: bool) -> Result<ArrayRef> {
    written(call, |row, output| {
        let (text, part, mut copied) = (call.text_or(0, row, ""), call.text_or(1, row, ""), 0);
        if finds_empty || !part.is_empty() {
            let growth = call.text_or(2, row, "").len().saturating_sub(part.len());
            if growth.saturating_mul(text.len()) > 1 << 20 {
                output.check_room(growth.saturating_mul(text.matches(part).count()))?;
            }
            for (start, _) in text.match_indices(part) {
                output.push(&text[copied..start])?;
                output.push(call.text_or(2, row, ""))?;
                copied = start + part.len();
            }
        }
        output.push(&text[copied..])
    })
}

/// Flink takes a NULL list of characters as an empty one.
fn flink_translate(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let [text, from, to] = args else { return Ok(None) };
    let or_empty = |characters: &Typed| {
        let characters = typer.cast(characters.clone(), &DataType::Utf8)?;
        if text_literal(&characters).is_some() {
            return Ok(characters);
        }
        let is_null = Typed::new(characters.expr.clone().is_null(), DataType::Boolean);
        typer.case(vec![(is_null, Typed::literal(""))], Some(characters))
    };
    typer.try_library("translate", &[text.clone(), or_empty(from)?, or_empty(to)?])
}
