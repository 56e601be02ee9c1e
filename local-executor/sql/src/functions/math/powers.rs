//! Powers, roots and logarithms. Outside their domains Postgres raises an error, and Flink gives NaN or Infinity.

use std::f64::consts::{E, LN_2};

use hopgate_exec::function::ScalarDefinition;
use hopgate_types::{Result, SqlState};

use super::division_by_zero;
use super::doubles::{binary, library, map, representable, try_map, try_map_pairs, unary};
use crate::functions::entry::Overload::{Composed, Own};
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::Typed;

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["sqrt"],
        Meaning::ByDialect { postgres: &[Own(&PG_SQRT)], flink: &[Own(&FLINK_SQRT)] },
        "`(x)` the square root",
    ),
    FunctionEntry::new(
        &["cbrt"],
        Meaning::Postgres(&[Composed(|typer, args| library(typer, "cbrt", args))]),
        "`(x)` the cube root",
    ),
    FunctionEntry::new(
        &["power"],
        Meaning::ByDialect { postgres: &[Own(&PG_POWER)], flink: &[Own(&FLINK_POWER)] },
        "`(x, y)` x to the power of y",
    ),
    FunctionEntry::new(&["pow"], Meaning::Postgres(&[Own(&PG_POWER)]), "`(x, y)` x to the power of y"),
    FunctionEntry::new(
        &["e"],
        Meaning::Flink(&[Composed(|_, args| Ok(args.is_empty().then(|| Typed::literal(E))))]),
        "`()` the base of natural logarithms",
    ),
    FunctionEntry::new(
        &["exp"],
        Meaning::ByDialect { postgres: &[Own(&PG_EXP)], flink: &[Own(&FLINK_EXP)] },
        "`(x)` e to the power of x",
    ),
    FunctionEntry::new(
        &["ln"],
        Meaning::ByDialect { postgres: &[Own(&PG_LN)], flink: &[Own(&FLINK_LN)] },
        "`(x)` the natural logarithm",
    ),
    FunctionEntry::new(
        &["log"],
        Meaning::ByDialect { postgres: &[Own(&PG_LOG10), Own(&PG_LOG)], flink: &[Own(&FLINK_LN), Own(&FLINK_LOG)] },
        "`([base, ]x)` the logarithm; with no base, to that of 10 in Postgres and of e in Flink",
    ),
    FunctionEntry::new(
        &["log10"],
        Meaning::ByDialect { postgres: &[Own(&PG_LOG10)], flink: &[Own(&FLINK_LOG10)] },
        "`(x)` the logarithm to base 10",
    ),
    FunctionEntry::new(&["log2"], Meaning::Flink(&[Own(&FLINK_LOG2)]), "`(x)` the logarithm to base 2"),
];

static PG_SQRT: ScalarDefinition = unary("pg_sqrt", |call| try_map(call, pg_sqrt));
static PG_POWER: ScalarDefinition = binary("pg_power", |call| try_map_pairs(call, pg_power));
static PG_EXP: ScalarDefinition = unary("pg_exp", |call| try_map(call, pg_exp));
static PG_LN: ScalarDefinition = unary("pg_ln", |call| try_map(call, |x| Ok(positive(x)?.ln())));
static PG_LOG10: ScalarDefinition = unary("pg_log10", |call| try_map(call, |x| Ok(positive(x)?.log10())));
static PG_LOG: ScalarDefinition = binary("pg_log", |call| try_map_pairs(call, pg_log));

static FLINK_SQRT: ScalarDefinition = unary("flink_sqrt", |call| map(call, f64::sqrt)).infallible();
static FLINK_POWER: ScalarDefinition = binary("flink_power", |call| try_map_pairs(call, flink_power)).infallible();
static FLINK_EXP: ScalarDefinition = unary("flink_exp", |call| map(call, f64::exp)).infallible();
static FLINK_LN: ScalarDefinition = unary("flink_ln", |call| map(call, f64::ln)).infallible();
static FLINK_LOG10: ScalarDefinition = unary("flink_log10", |call| map(call, f64::log10)).infallible();
static FLINK_LOG2: ScalarDefinition = unary("flink_log2", |call| map(call, |x| x.ln() / LN_2)).infallible();
static FLINK_LOG: ScalarDefinition =
    binary("flink_log", |call| try_map_pairs(call, |base, x| Ok(x.ln() / base.ln()))).infallible();

fn pg_sqrt(x: f64) -> Result<f64> {
    if x < 0.0 {
        Err(SqlState::InvalidArgumentForPowerFunction.error("a negative number has no square root"))
    } else {
        Ok(x.sqrt())
    }
}

fn pg_power(x: f64, y: f64) -> Result<f64> {
    if x == 0.0 && y < 0.0 {
        return Err(SqlState::InvalidArgumentForPowerFunction.error("zero cannot be raised to a negative power"));
    }
    if x < 0.0 && y.floor() < y {
        return Err(SqlState::InvalidArgumentForPowerFunction
            .error("a negative number cannot be raised to a power with a fraction"));
    }
    if x.is_finite() && y.is_finite() && x != 0.0 { representable(x.powf(y)) } else { Ok(x.powf(y)) }
}

/// Java's power. For 1 or -1 to an infinite or NaN power it gives NaN, where C's `pow` may give 1.
fn flink_power(x: f64, y: f64) -> Result<f64> {
    Ok(if x.abs() == 1.0 && !y.is_finite() { f64::NAN } else { x.powf(y) })
}

fn pg_exp(x: f64) -> Result<f64> {
    if x.is_finite() { representable(x.exp()) } else { Ok(x.exp()) }
}

fn positive(x: f64) -> Result<f64> {
    if x <= 0.0 {
        Err(SqlState::InvalidArgumentForLogarithm.error("only a number above zero has a logarithm"))
    } else {
        Ok(x)
    }
}

/// Postgres computes this in decimals, so an integer power of the base has an integer logarithm.
fn pg_log(base: f64, x: f64) -> Result<f64> {
    let (base, x) = (positive(base)?, positive(x)?);
    if base == 1.0 {
        return Err(division_by_zero());
    }
    let logarithm = x.ln() / base.ln();
    let whole = logarithm.round() + 0.0;
    Ok(if base.powf(whole) == x { whole } else { logarithm })
}
