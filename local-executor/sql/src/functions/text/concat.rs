//! Functions that make one text of several values.

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::Operator;
use hopgate_types::{Dialect, Result};

use crate::functions::entry::Overload::{Composed, Library};
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["concat"],
        Meaning::ByDialect {
            postgres: &[Composed(|typer, args| on_texts("concat", typer, args))],
            flink: &[Composed(flink_concat)],
        },
        "`(value, …)` the values as one text; Postgres passes over a NULL, and Flink gives NULL",
    ),
    FunctionEntry::new(
        &["concat_ws"],
        Meaning::Shared(&[Composed(|typer, args| on_texts("concat_ws", typer, args))]),
        "`(separator, value, …)` the values that are not NULL, with the separator between them",
    ),
    FunctionEntry::new(&["repeat"], Meaning::Shared(&[Library("repeat")]), "`(text, count)` the text so many times"),
    FunctionEntry::new(&["elt"], Meaning::Flink(&[Composed(elt)]), "`(n, text, …)` the nth of the texts, from 1"),
];

/// Postgres prints a boolean as `t` or `f` here, although its cast gives `true` or `false`.
fn printed(typer: &Typer, value: &Typed) -> Result<Typed> {
    if typer.dialect == Dialect::Postgres && value.data_type == DataType::Boolean {
        let is_false = Typed::new(!value.expr.clone(), DataType::Boolean);
        return typer.case(vec![(value.clone(), Typed::literal("t")), (is_false, Typed::literal("f"))], None);
    }
    typer.cast(value.clone(), &DataType::Utf8)
}

fn on_texts(name: &str, typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let texts: Vec<_> = args.iter().map(|arg| printed(typer, arg)).collect::<Result<_>>()?;
    typer.try_library(name, &texts)
}

fn flink_concat(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let append = |text, arg| typer.binary(text, Operator::StringConcat, printed(typer, arg)?);
    args.iter().try_fold(Typed::literal(""), append).map(Some)
}

fn elt(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let [number, choices @ ..] = args else { return Ok(None) };
    if choices.is_empty() || !(number.is_untyped() || number.data_type.is_integer()) {
        return Ok(None);
    }
    let branches = choices.iter().zip(1_i32..).map(|(choice, place)| {
        Ok((typer.binary(number.clone(), Operator::Eq, Typed::literal(place))?, choice.clone()))
    });
    typer.case(branches.collect::<Result<_>>()?, None).map(Some)
}
