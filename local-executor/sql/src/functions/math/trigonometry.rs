//! Trigonometric and hyperbolic functions. Outside their domains Postgres raises an error, and Flink gives NaN.

use std::f64::consts::{LN_2, PI};

use datafusion::arrow::array::ArrayRef;
use hopgate_exec::function::{CallBatch, ScalarDefinition};
use hopgate_types::Result;

use super::doubles::{library, map, representable, try_map, unary};
use super::out_of_range;
use crate::functions::entry::Overload::{Composed, Library, Own};
use crate::functions::entry::{FunctionEntry, Meaning};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["pi"],
        Meaning::Shared(&[Library("pi")]),
        "`()` the ratio of a circle's circumference to its diameter",
    ),
    FunctionEntry::new(
        &["sin"],
        Meaning::ByDialect { postgres: &[Own(&PG_SIN)], flink: &[Own(&FLINK_SIN)] },
        "`(x)` the sine of x radians",
    ),
    FunctionEntry::new(
        &["cos"],
        Meaning::ByDialect { postgres: &[Own(&PG_COS)], flink: &[Own(&FLINK_COS)] },
        "`(x)` the cosine of x radians",
    ),
    FunctionEntry::new(
        &["tan"],
        Meaning::ByDialect { postgres: &[Own(&PG_TAN)], flink: &[Own(&FLINK_TAN)] },
        "`(x)` the tangent of x radians",
    ),
    FunctionEntry::new(
        &["cot"],
        Meaning::ByDialect { postgres: &[Own(&PG_COT)], flink: &[Own(&FLINK_COT)] },
        "`(x)` the cotangent of x radians",
    ),
    FunctionEntry::new(
        &["asin"],
        Meaning::ByDialect { postgres: &[Own(&PG_ASIN)], flink: &[Own(&FLINK_ASIN)] },
        "`(x)` the inverse sine, in radians",
    ),
    FunctionEntry::new(
        &["acos"],
        Meaning::ByDialect { postgres: &[Own(&PG_ACOS)], flink: &[Own(&FLINK_ACOS)] },
        "`(x)` the inverse cosine, in radians",
    ),
    FunctionEntry::new(
        &["degrees"],
        Meaning::ByDialect { postgres: &[Own(&PG_DEGREES)], flink: &[Own(&FLINK_DEGREES)] },
        "`(x)` x radians in degrees",
    ),
    FunctionEntry::new(
        &["radians"],
        Meaning::ByDialect { postgres: &[Own(&PG_RADIANS)], flink: &[Own(&FLINK_RADIANS)] },
        "`(x)` x degrees in radians",
    ),
    FunctionEntry::new(
        &["atan"],
        Meaning::Shared(&[Composed(|typer, args| library(typer, "atan", args))]),
        "`(x)` the inverse tangent, in radians",
    ),
    FunctionEntry::new(
        &["atan2"],
        Meaning::Shared(&[Composed(|typer, args| library(typer, "atan2", args))]),
        "`(y, x)` the angle of the point (x, y), in radians",
    ),
    FunctionEntry::new(
        &["sinh"],
        Meaning::Shared(&[Composed(|typer, args| library(typer, "sinh", args))]),
        "`(x)` the hyperbolic sine",
    ),
    FunctionEntry::new(
        &["cosh"],
        Meaning::Shared(&[Composed(|typer, args| library(typer, "cosh", args))]),
        "`(x)` the hyperbolic cosine",
    ),
    FunctionEntry::new(
        &["tanh"],
        Meaning::Shared(&[Composed(|typer, args| library(typer, "tanh", args))]),
        "`(x)` the hyperbolic tangent",
    ),
    FunctionEntry::new(&["asinh"], Meaning::Postgres(&[Own(&PG_ASINH)]), "`(x)` the inverse hyperbolic sine"),
    FunctionEntry::new(&["acosh"], Meaning::Postgres(&[Own(&PG_ACOSH)]), "`(x)` the inverse hyperbolic cosine"),
    FunctionEntry::new(&["atanh"], Meaning::Postgres(&[Own(&PG_ATANH)]), "`(x)` the inverse hyperbolic tangent"),
];

static PG_SIN: ScalarDefinition = unary("pg_sin", |call| within_domain(call, f64::sin));
static PG_COS: ScalarDefinition = unary("pg_cos", |call| within_domain(call, f64::cos));
static PG_TAN: ScalarDefinition = unary("pg_tan", |call| within_domain(call, f64::tan));
static PG_COT: ScalarDefinition = unary("pg_cot", |call| within_domain(call, cot));
static PG_ASIN: ScalarDefinition = unary("pg_asin", |call| within_domain(call, f64::asin));
static PG_ACOS: ScalarDefinition = unary("pg_acos", |call| within_domain(call, f64::acos));
static PG_ASINH: ScalarDefinition = unary("pg_asinh", |call| map(call, asinh)).infallible();
static PG_ACOSH: ScalarDefinition = unary("pg_acosh", |call| within_domain(call, acosh));
static PG_ATANH: ScalarDefinition = unary("pg_atanh", |call| within_domain(call, atanh));
static PG_DEGREES: ScalarDefinition = unary("pg_degrees", |call| scaled(call, |x| x / (PI / 180.0)));
static PG_RADIANS: ScalarDefinition = unary("pg_radians", |call| scaled(call, f64::to_radians));

static FLINK_SIN: ScalarDefinition = unary("flink_sin", |call| map(call, f64::sin)).infallible();
static FLINK_COS: ScalarDefinition = unary("flink_cos", |call| map(call, f64::cos)).infallible();
static FLINK_TAN: ScalarDefinition = unary("flink_tan", |call| map(call, f64::tan)).infallible();
static FLINK_COT: ScalarDefinition = unary("flink_cot", |call| map(call, cot)).infallible();
static FLINK_ASIN: ScalarDefinition = unary("flink_asin", |call| map(call, f64::asin)).infallible();
static FLINK_ACOS: ScalarDefinition = unary("flink_acos", |call| map(call, f64::acos)).infallible();
static FLINK_DEGREES: ScalarDefinition = unary("flink_degrees", |call| map(call, f64::to_degrees)).infallible();
static FLINK_RADIANS: ScalarDefinition = unary("flink_radians", |call| map(call, f64::to_radians)).infallible();

/// Applies `function`, and fails if it gives NaN for an argument that is not NaN.
fn within_domain(call: &CallBatch<'_>, function: impl Fn(f64) -> f64) -> Result<ArrayRef> {
    try_map(call, |x| {
        let result = function(x);
        if result.is_nan() && !x.is_nan() {
            Err(out_of_range("the argument is outside the function's domain"))
        } else {
            Ok(result)
        }
    })
}

/// Refuses a change of units that overflows or underflows.
fn scaled(call: &CallBatch<'_>, convert: impl Fn(f64) -> f64) -> Result<ArrayRef> {
    try_map(call, |x| if x.is_finite() && x != 0.0 { representable(convert(x)) } else { Ok(x) })
}

fn cot(x: f64) -> f64 {
    1.0 / x.tan()
}

// Rust has formulas of its own for the inverse hyperbolic functions, which overflow early and lose digits near 1.
// These choose a form for each range, as C's libraries do.

/// Above this, 1 vanishes beside the square of a DOUBLE.
const LARGE: f64 = (1 << 28) as f64;

fn asinh(x: f64) -> f64 {
    let (size, square) = (x.abs(), x * x);
    let result = if size > LARGE {
        size.ln() + LN_2
    } else if size > 2.0 {
        (2.0 * size + 1.0 / ((square + 1.0).sqrt() + size)).ln()
    } else {
        (size + square / (1.0 + (1.0 + square).sqrt())).ln_1p()
    };
    result.copysign(x)
}

fn acosh(x: f64) -> f64 {
    if x < 1.0 {
        f64::NAN
    } else if x > LARGE {
        x.ln() + LN_2
    } else if x > 2.0 {
        (2.0 * x - 1.0 / (x + (x * x - 1.0).sqrt())).ln()
    } else {
        let excess = x - 1.0;
        (excess + (2.0 * excess + excess * excess).sqrt()).ln_1p()
    }
}

fn atanh(x: f64) -> f64 {
    let (size, twice) = (x.abs(), 2.0 * x.abs());
    let ratio = if size < 0.5 { twice + twice * size / (1.0 - size) } else { twice / (1.0 - size) };
    (0.5 * ratio.ln_1p()).copysign(x)
}
