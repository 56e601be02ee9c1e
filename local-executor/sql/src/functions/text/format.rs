//! Postgres's `format`, which puts values into a text as they are, as names or as literals.

use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::Arg::Text;
use hopgate_exec::function::{CallBatch, ScalarDefinition};
use hopgate_types::{Result, SqlError, SqlState, quote};

use super::kernel::{TextOutput, is_null, to_text};
use crate::functions::Overload::Composed;
use crate::functions::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[FunctionEntry::new(
    &["format"],
    Meaning::Postgres(&[Composed(bind)]),
    "`(pattern, value…)` with each `%s`, `%I` or `%L` replaced by a value, as it is, as a name or as a literal",
)];

pub(super) static FORMAT: ScalarDefinition = to_text("pg_format", &[Text], |call| {
    // Only a NULL pattern makes the result NULL.
    let pattern = CallBatch { args: &call.args[..1], ..*call };
    super::kernel::written(&pattern, |row, output| format(call, row, output))
})
.variadic();

fn bind(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let printed = |arg: &Typed| match arg.data_type {
        DataType::Boolean => typer.sql("left(a::text, 1)", std::slice::from_ref(arg)),
        _ => typer.cast(arg.clone(), &DataType::Utf8),
    };
    typer.try_call(&FORMAT, &args.iter().map(printed).collect::<Result<Vec<_>>>()?)
}

fn invalid(why: &str) -> SqlError {
    SqlState::InvalidParameterValue.error(format!("the pattern of format {why}"))
}

/// Takes the digits at the start of `rest` off it.
fn number(rest: &mut &str) -> Option<usize> {
    let digits;
    (digits, *rest) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    digits.parse().ok()
}

fn format(call: &CallBatch<'_>, row: usize, output: &mut TextOutput) -> Result<()> {
    let (mut rest, mut next) = (call.text_or(0, row, ""), 1);
    while let Some((plain, after)) = rest.split_once('%') {
        output.push(plain)?;
        if let Some(after) = after.strip_prefix('%') {
            rest = after;
            output.push("%")?;
            continue;
        }
        let mut numbered = after;
        let place;
        (place, rest) = number(&mut numbered).zip(numbered.strip_prefix('$')).unwrap_or((next, after));
        let is_left = rest.starts_with('-');
        rest = rest.trim_start_matches('-');
        let width = number(&mut rest).unwrap_or(0);
        if !(1..call.args.len()).contains(&place) {
            return Err(invalid("asks for a value that is not given"));
        }
        let value = (!is_null(call, place, row)).then(|| call.text_or(place, row, ""));
        let text = match (rest.chars().next(), value) {
            (Some('s'), value) => value.unwrap_or_default().into(),
            (Some('I'), Some(name)) => quote(name),
            (Some('I'), None) => return Err(SqlState::NullValueNotAllowed.error("NULL cannot be formatted as a name")),
            (Some('L'), Some(text)) if text.contains('\\') => {
                format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
            }
            (Some('L'), Some(text)) => format!("'{}'", text.replace('\'', "''")),
            (Some('L'), None) => "NULL".into(),
            _ => return Err(invalid("has a % that is none of %s, %I, %L and %%")),
        };
        let padding = width.saturating_sub(text.chars().count());
        output.check_room(padding)?;
        output.extend(std::iter::repeat_n(' ', if is_left { 0 } else { padding }))?;
        output.push(&text)?;
        output.extend(std::iter::repeat_n(' ', if is_left { padding } else { 0 }))?;
        (rest, next) = (&rest[1..], place + 1);
    }
    output.push(rest)
}
