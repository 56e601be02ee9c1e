//! LIKE and ILIKE. They become DataFusion's LIKE, which prunes, once the pattern's escape is the backslash.

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::Arg::Text;
use hopgate_exec::function::{CallBatch, ScalarDefinition};
use hopgate_types::{Dialect, Result, SqlError, SqlState, type_name};

use super::arguments::{is_bytes, text_literal};
use super::case::{PG_LOWER, lower_case};
use super::kernel::{TextOutput, to_text, written};
use crate::plan::{Typed, Typer};

pub(super) static PG_LIKE_PATTERN: ScalarDefinition =
    to_text("pg_like_pattern", &[Text; 2], |call| patterns(call, Dialect::Postgres));
pub(super) static FLINK_LIKE_PATTERN: ScalarDefinition =
    to_text("flink_like_pattern", &[Text; 2], |call| patterns(call, Dialect::Flink));

/// `value LIKE pattern`. With no ESCAPE clause, Postgres has the backslash and Flink no escape.
pub(crate) fn like(
    typer: &Typer,
    value: Typed,
    pattern: Typed,
    escape: Option<&str>,
    ignores_case: bool,
) -> Result<Typed> {
    // Only Postgres has ILIKE.
    let dialect = if ignores_case { Dialect::Postgres } else { typer.dialect };
    let (definition, escape) = match dialect {
        Dialect::Postgres => (&PG_LIKE_PATTERN, escape.unwrap_or("\\")),
        Dialect::Flink => (&FLINK_LIKE_PATTERN, escape.unwrap_or("")),
    };
    if escape.chars().count() > 1 {
        return Err(SqlState::DataException.error(format!("the escape '{escape}' is more than one character")));
    }
    let (value, pattern) = (as_text(typer, value)?, as_text(typer, pattern)?);
    // DataFusion's ILIKE folds more letters than Postgres's, which compares both sides in lower case.
    let folded = |text| if ignores_case { typer.call(&PG_LOWER, &[text]) } else { Ok(text) };
    let pattern = if let Some(literal) = text_literal(&pattern) {
        let mut output = TextOutput::default();
        normalize(literal, escape.chars().next(), dialect, &mut output)?;
        let characters = output.written().chars();
        let text: String = if ignores_case { characters.map(lower_case).collect() } else { characters.collect() };
        Typed::literal(text.as_str())
    } else {
        folded(typer.call(definition, &[pattern, Typed::literal(escape)])?)?
    };
    Ok(Typed::new(folded(value)?.expr.like(pattern.expr), DataType::Boolean))
}

fn as_text(typer: &Typer, operand: Typed) -> Result<Typed> {
    if operand.is_untyped() || operand.data_type.is_string() || is_bytes(&operand) {
        return typer.cast(operand, &DataType::Utf8);
    }
    let message = format!("LIKE takes text, not {}", type_name(&operand.data_type));
    Err(SqlState::UndefinedFunction.error(message).with_hint("Cast the value to text."))
}

fn patterns(call: &CallBatch<'_>, dialect: Dialect) -> Result<ArrayRef> {
    written(call, |row, output| {
        normalize(call.text_or(0, row, ""), call.text_or(1, row, "").chars().next(), dialect, output)
    })
}

/// Writes the pattern with a backslash before each literal `%`, `_` and backslash, and nowhere else.
fn normalize(pattern: &str, escape: Option<char>, dialect: Dialect, output: &mut TextOutput) -> Result<()> {
    let mut characters = pattern.chars();
    while let Some(mut next) = characters.next() {
        let is_escaped = Some(next) == escape;
        if is_escaped {
            let is_allowed = |escaped: &char| dialect == Dialect::Postgres || ['%', '_', next].contains(escaped);
            next = characters.next().filter(is_allowed).ok_or_else(|| misplaced_escape(pattern))?;
        }
        if next == '\\' || (is_escaped && matches!(next, '%' | '_')) {
            output.push_char('\\')?;
        }
        output.push_char(next)?;
    }
    Ok(())
}

pub(super) fn misplaced_escape(pattern: &str) -> SqlError {
    SqlState::DataException
        .error(format!("the escape character in '{pattern}' stands before nothing that it can escape"))
}
