//! Parts of a text that are chosen by position: taking them, overwriting them, trimming and padding.

use datafusion::arrow::array::ArrayRef;
use datafusion::logical_expr::Operator;
use hopgate_exec::function::Arg::{Integer, Text};
use hopgate_exec::function::{CallBatch, ScalarDefinition};
use hopgate_types::{Result, SqlState};

use super::arguments::{is_literal_from, is_nonempty_literal, is_written_as_text};
use super::kernel::{offset_of, slices, to_text, written};
use super::regexp::SUBSTRING as PG_REGEXP_SUBSTRING;
use crate::functions::entry::Overload::{Composed, Library, Own};
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["substr"],
        Meaning::ByDialect {
            postgres: &[Composed(plain_substr), Own(&PG_SUBSTR)],
            flink: &[Composed(plain_substr), Own(&FLINK_SUBSTR)],
        },
        "`(text, start[, count])` a part of the text; in Flink a negative start counts from the end",
    ),
    FunctionEntry::new(
        &["substring"],
        Meaning::ByDialect {
            postgres: &[Composed(substring_by_pattern), Composed(plain_substr), Own(&PG_SUBSTR)],
            flink: &[Composed(substring_by_pattern), Composed(plain_substr), Own(&FLINK_SUBSTR)],
        },
        "`(text FROM start [FOR count])` as SUBSTR, or `(text FROM pattern)` what a regular expression matches",
    ),
    FunctionEntry::new(
        &["left"],
        Meaning::ByDialect {
            postgres: &[Library("left")],
            flink: &[Composed(|typer, args| plain_end("left", typer, args)), Own(&FLINK_LEFT)],
        },
        "`(text, count)` the first characters; in Postgres a negative count leaves out the last",
    ),
    FunctionEntry::new(
        &["right"],
        Meaning::ByDialect {
            postgres: &[Library("right")],
            flink: &[Composed(|typer, args| plain_end("right", typer, args)), Own(&FLINK_RIGHT)],
        },
        "`(text, count)` the last characters; in Postgres a negative count leaves out the first",
    ),
    FunctionEntry::new(
        &["overlay"],
        Meaning::ByDialect { postgres: &[Own(&PG_OVERLAY)], flink: &[Own(&FLINK_OVERLAY)] },
        "`(text PLACING other FROM start [FOR count])` the text with a part overwritten",
    ),
    FunctionEntry::new(
        &["btrim", "trim"],
        Meaning::Shared(&[Library("btrim")]),
        "`(text[, characters])` the text without spaces, or these characters, at either end",
    ),
    FunctionEntry::new(
        &["ltrim"],
        Meaning::Shared(&[Library("ltrim")]),
        "`(text[, characters])` the text without spaces, or these characters, at its start",
    ),
    FunctionEntry::new(
        &["rtrim"],
        Meaning::Shared(&[Library("rtrim")]),
        "`(text[, characters])` the text without spaces, or these characters, at its end",
    ),
    FunctionEntry::new(
        &["lpad"],
        Meaning::ByDialect { postgres: &[Own(&LPAD)], flink: &[Composed(|typer, args| flink_pad(&LPAD, typer, args))] },
        "`(text, length[, filler])` the text, filled on the left or cut to this length",
    ),
    FunctionEntry::new(
        &["rpad"],
        Meaning::ByDialect { postgres: &[Own(&RPAD)], flink: &[Composed(|typer, args| flink_pad(&RPAD, typer, args))] },
        "`(text, length[, filler])` the text, filled on the right or cut to this length",
    ),
];

static PG_SUBSTR: ScalarDefinition = to_text("pg_substr", &[Text, Integer, Integer], pg_substr).optional(1);
static FLINK_SUBSTR: ScalarDefinition =
    to_text("flink_substr", &[Text, Integer, Integer], flink_substr).optional(1).infallible();
static FLINK_LEFT: ScalarDefinition = to_text("flink_left", &[Text, Integer], |call| end(call, first)).infallible();
static FLINK_RIGHT: ScalarDefinition = to_text("flink_right", &[Text, Integer], |call| end(call, last)).infallible();
static LPAD: ScalarDefinition =
    to_text("pad_left", &[Text, Integer, Text], |call| pad(call, true)).optional(1).revision(1);
static RPAD: ScalarDefinition =
    to_text("pad_right", &[Text, Integer, Text], |call| pad(call, false)).optional(1).revision(1);
static PG_OVERLAY: ScalarDefinition = to_text("pg_overlay", &[Text, Text, Integer, Integer], pg_overlay).optional(1);
static FLINK_OVERLAY: ScalarDefinition =
    to_text("flink_overlay", &[Text, Text, Integer, Integer], flink_overlay).optional(1);

fn plain_substr(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    match args {
        [_, start, count @ ..] if is_literal_from(1, start) && count.iter().all(|count| is_literal_from(0, count)) => {
            typer.try_library("substr", args)
        }
        _ => Ok(None),
    }
}

fn substring_by_pattern(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    match args {
        [_, pattern] if is_written_as_text(pattern) => typer.try_call(&PG_REGEXP_SUBSTRING, args),
        _ => Ok(None),
    }
}

fn plain_end(name: &str, typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    match args {
        [_, count] if is_literal_from(0, count) => typer.try_library(name, args),
        _ => Ok(None),
    }
}

/// Flink gives NULL for a negative length or an empty filler.
fn flink_pad(pad: &'static ScalarDefinition, typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let [_, length, filler] = args else { return Ok(None) };
    let Some(padded) = typer.try_call(pad, args)? else { return Ok(None) };
    if is_literal_from(0, length) && is_nonempty_literal(filler) {
        return Ok(Some(padded));
    }
    let has_length = typer.binary(length.clone(), Operator::GtEq, Typed::literal(0_i32))?;
    let has_filler = typer.binary(filler.clone(), Operator::NotEq, Typed::literal(""))?;
    typer.case(vec![(typer.binary(has_length, Operator::And, has_filler)?, padded)], None).map(Some)
}

/// Splits the text after `count` characters, or at the end that is nearest.
fn split_after(text: &str, count: i64) -> (&str, &str) {
    let count = usize::try_from(count.max(0)).unwrap_or(usize::MAX);
    text.split_at(offset_of(text, count).unwrap_or(text.len()))
}

fn length(text: &str) -> i64 {
    i64::try_from(text.chars().count()).unwrap_or(i64::MAX)
}

fn first(text: &str, count: i64) -> &str {
    split_after(text, count).0
}

fn last(text: &str, count: i64) -> &str {
    split_after(text, length(text).saturating_sub(count)).1
}

/// The text from a position on. The first is 1.
fn from(text: &str, position: i64) -> &str {
    split_after(text, position.saturating_sub(1)).1
}

fn end(call: &CallBatch<'_>, take: fn(&str, i64) -> &str) -> Result<ArrayRef> {
    slices(call, |row| Ok(Some(take(call.text_or(0, row, ""), call.integer_or(1, row, 0)))))
}

/// Positions before the first hold nothing, but use up the count.
fn pg_substr(call: &CallBatch<'_>) -> Result<ArrayRef> {
    slices(call, |row| {
        let (text, start) = (call.text_or(0, row, ""), call.integer_or(1, row, 1));
        if call.args.len() == 2 {
            return Ok(Some(from(text, start)));
        }
        let count = call.integer_or(2, row, 0);
        if count < 0 {
            return Err(SqlState::SubstringError.error("the length of a substring cannot be negative"));
        }
        Ok(Some(first(from(text, start), count.saturating_add(start.min(1)).saturating_sub(1))))
    })
}

fn flink_substr(call: &CallBatch<'_>) -> Result<ArrayRef> {
    slices(call, |row| {
        let (text, start) = (call.text_or(0, row, ""), call.integer_or(1, row, 1));
        let rest = match start {
            0.. => from(text, start),
            _ if length(text) + start < 0 => "",
            _ => last(text, -start),
        };
        let count = call.integer_or(2, row, i64::MAX);
        Ok((count >= 0).then(|| first(rest, count)))
    })
}

fn pad(call: &CallBatch<'_>, is_left: bool) -> Result<ArrayRef> {
    written(call, |row, output| {
        let wanted = call.integer_or(1, row, 0).max(0);
        let text = first(call.text_or(0, row, ""), wanted);
        let (filler, missing) = (call.text_or(2, row, " "), (wanted - length(text)) as usize);
        output.check_room(if filler.is_empty() { 0 } else { missing })?;
        output.push(if is_left { "" } else { text })?;
        output.extend(filler.chars().cycle().take(missing))?;
        output.push(if is_left { text } else { "" })
    })
}

fn pg_overlay(call: &CallBatch<'_>) -> Result<ArrayRef> {
    written(call, |row, output| {
        let (text, other, start) = (call.text_or(0, row, ""), call.text_or(1, row, ""), call.integer_or(2, row, 1));
        if start < 1 {
            return Err(SqlState::SubstringError.error("the start of OVERLAY must be at least 1"));
        }
        output.push(first(text, start - 1))?;
        output.push(other)?;
        output.push(from(text, start.saturating_add(call.integer_or(3, row, length(other)))))
    })
}

/// A start outside the text changes nothing, and a count below 1 overwrites all the rest.
fn flink_overlay(call: &CallBatch<'_>) -> Result<ArrayRef> {
    written(call, |row, output| {
        let (text, other, start) = (call.text_or(0, row, ""), call.text_or(1, row, ""), call.integer_or(2, row, 1));
        if start < 1 || start > length(text) {
            return output.push(text);
        }
        let count = call.integer_or(3, row, length(other));
        output.push(first(text, start - 1))?;
        output.push(other)?;
        output.push(if count > 0 { from(text, start.saturating_add(count)) } else { "" })
    })
}
