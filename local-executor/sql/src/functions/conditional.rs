//! Functions that choose one of their arguments.

use datafusion::arrow::array::{Array, ArrayRef, make_comparator, new_null_array};
use datafusion::arrow::compute::{SortOptions, interleave};
use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::Operator;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::{Dialect, Result, key_of};

use super::entry::{FunctionEntry, Meaning, Overload};
use crate::plan::{Typed, Typer};

const fn choosing(name: &'static str, kernel: fn(&CallBatch<'_>) -> Result<ArrayRef>) -> ScalarDefinition {
    ScalarDefinition::new(name, &[Arg::Item], |it| it.types[0].clone(), FunctionBody::Kernel(kernel))
        .variadic()
        .infallible()
        .revision(1)
}

static PG_GREATEST: ScalarDefinition = choosing("pg_greatest", |call| extreme(call, true, Dialect::Postgres));
static PG_LEAST: ScalarDefinition = choosing("pg_least", |call| extreme(call, false, Dialect::Postgres));
static FLINK_GREATEST: ScalarDefinition = choosing("flink_greatest", |call| extreme(call, true, Dialect::Flink));
static FLINK_LEAST: ScalarDefinition = choosing("flink_least", |call| extreme(call, false, Dialect::Flink));

static FIRST_PRESENT: ScalarDefinition = choosing("first_present", |call| {
    let first = |row| (call.args.iter().position(|it| it.is_valid(row)).unwrap_or(0), row);
    Ok(interleave(
        &call.args.iter().map(AsRef::as_ref).collect::<Vec<_>>(),
        &call.rows().map(first).collect::<Vec<_>>(),
    )?)
});

pub(super) static INTERNAL: &[&ScalarDefinition] = &[&FIRST_PRESENT];

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["coalesce"],
        Meaning::Shared(&[Overload::Composed(coalesce)]),
        "`(value, …)` the first that is not NULL",
    ),
    FunctionEntry::new(
        &["ifnull"],
        Meaning::Flink(&[Overload::Composed(ifnull)]),
        "`(value, other)` the value, or the other if it is NULL",
    ),
    FunctionEntry::new(&["nvl"], Meaning::Extension(&[Overload::Composed(ifnull)]), "`(value, other)` as `ifnull`"),
    FunctionEntry::new(
        &["nvl2"],
        Meaning::Extension(&[Overload::Composed(nvl2)]),
        "`(value, given, missing)` the second if the first is not NULL, else the third",
    ),
    FunctionEntry::new(
        &["nullif"],
        Meaning::Shared(&[Overload::Composed(nullif)]),
        "`(value, other)` the value, or NULL if they are equal",
    ),
    FunctionEntry::new(&["if"], Meaning::Flink(&[Overload::Composed(either)]), "`(condition, yes, no)` one of the two"),
    FunctionEntry::new(
        &["greatest"],
        Meaning::ByDialect { postgres: &[Overload::Own(&PG_GREATEST)], flink: &[Overload::Own(&FLINK_GREATEST)] },
        "`(value, …)` the largest; Postgres passes over NULL, and Flink gives it",
    ),
    FunctionEntry::new(
        &["least"],
        Meaning::ByDialect { postgres: &[Overload::Own(&PG_LEAST)], flink: &[Overload::Own(&FLINK_LEAST)] },
        "`(value, …)` the smallest, likewise",
    ),
    FunctionEntry::new(
        &["cast_to_type"],
        Meaning::Extension(&[Overload::Composed(|typer, args| like_second(typer, args, Typer::cast))]),
        "`(value, other)` the value, cast to the other's type",
    ),
    FunctionEntry::new(
        &["try_cast_to_type"],
        Meaning::Extension(&[Overload::Composed(|typer, args| like_second(typer, args, Typer::try_cast))]),
        "`(value, other)` the same, or NULL if that fails",
    ),
    FunctionEntry::new(
        &["with_metadata"],
        Meaning::Extension(&[Overload::Composed(|_, args| Ok(args.first().filter(|_| args.len() % 2 == 1).cloned()))]),
        "`(value, key, text, …)` the value",
    ),
];

fn coalesce(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let values = typer.unify(args.to_vec())?;
    let Some(data_type) = values.first().map(|it| it.data_type.clone()) else { return Ok(None) };
    // DataFusion's COALESCE evaluates a value twice, to test it and to return it, which is wrong if it is volatile.
    if values.iter().rev().skip(1).any(|it| it.expr.is_volatile()) {
        return typer.call(&FIRST_PRESENT, &values).map(Some);
    }
    let call = datafusion::functions::core::expr_fn::coalesce(values.into_iter().map(|it| it.expr).collect());
    Ok(Some(Typed::new(call, data_type)))
}

fn ifnull(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    if args.len() == 2 { coalesce(typer, args) } else { Ok(None) }
}

fn nvl2(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let [value, given, missing] = args else { return Ok(None) };
    either(typer, &[Typed::truth(value.expr.clone().is_not_null()), given.clone(), missing.clone()])
}

fn either(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let [condition, yes, no] = args else { return Ok(None) };
    typer.case(vec![(condition.clone(), yes.clone())], Some(no.clone())).map(Some)
}

fn nullif(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let [value, other] = args else { return Ok(None) };
    let both = typer.comparable(args.to_vec(), Operator::Eq)?;
    if typer.as_merged(other.clone()) != *other && value.data_type.is_integer() {
        return typer.try_library("nullif", &typer.unify(args.to_vec())?);
    }
    // Integers keep their own type. Postgres gives other numbers the type in which it compares them.
    let keeps_type = both[0].data_type.is_integer() && value.data_type.is_integer()
        || value.data_type.is_floating()
        || value.data_type.is_temporal()
        || !typer.is_postgres() && !value.is_untyped();
    let result = if keeps_type { value.clone() } else { both[0].clone() };
    let is_plain = result.data_type.is_integer() || result.data_type.is_decimal() || result.data_type == DataType::Utf8;
    if is_plain && result.data_type == both[0].data_type {
        return typer.try_library("nullif", &both);
    } else if value.expr.is_volatile() && !matches!(value.data_type, DataType::Interval(_) | DataType::List(_)) {
        let keys = [typer.sort_key(both[0].clone())?, typer.sort_key(both[1].clone())?];
        return typer.try_library("nullif", &keys)?.map(|it| typer.cast(it, &result.data_type)).transpose();
    }
    let are_equal = typer.binary(value.clone(), Operator::Eq, other.clone())?;
    typer.case(vec![(are_equal, Typed::null(&result.data_type)?)], Some(result)).map(Some)
}

fn like_second(
    typer: &Typer,
    args: &[Typed],
    cast: fn(&Typer, Typed, &DataType) -> Result<Typed>,
) -> Result<Option<Typed>> {
    let [value, other] = args else { return Ok(None) };
    cast(typer, value.clone(), &other.data_type).map(Some)
}

fn extreme(call: &CallBatch<'_>, is_greatest: bool, dialect: Dialect) -> Result<ArrayRef> {
    let (order, null) =
        (SortOptions { descending: false, nulls_first: dialect == Dialect::Flink }, new_null_array(call.returns, 1));
    let mut best = call.args[0].clone();
    for next in &call.args[1..] {
        let compare = make_comparator(&key_of(next), &key_of(&best), order)?;
        let picks = call.rows().map(|row| match (best.is_null(row), next.is_null(row)) {
            (false, false) => {
                (usize::from(if is_greatest { compare(row, row).is_gt() } else { compare(row, row).is_lt() }), row)
            }
            _ if dialect == Dialect::Flink => (2, 0),
            (lacks_best, _) => (usize::from(lacks_best), row),
        });
        best = interleave(&[&best, next, &null], &picks.collect::<Vec<_>>())?;
    }
    Ok(best)
}
