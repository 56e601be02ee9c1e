//! Remainders, integer quotients, divisors and factorials of integers and decimals.

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{DataType, i256};
use datafusion::logical_expr::Operator;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ResultTyping, ScalarDefinition};
use hopgate_types::Result;
use hopgate_types::numeric::{NUMERIC, from_unscaled, unscaled};

use super::{division_by_zero, is_number, out_of_range};
use crate::functions::entry::Overload::{Composed, Own};
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["mod"],
        Meaning::Shared(&[Composed(modulo)]),
        "`(x, y)` the remainder of x / y, with the sign of x",
    ),
    FunctionEntry::new(&["div"], Meaning::Postgres(&[Composed(bind_div)]), "`(x, y)` x / y without its fraction"),
    FunctionEntry::new(
        &["gcd"],
        Meaning::Postgres(&[Composed(|typer, args| in_one_type(typer, &GCD, args))]),
        "`(x, y)` the greatest common divisor",
    ),
    FunctionEntry::new(
        &["lcm"],
        Meaning::Postgres(&[Composed(|typer, args| in_one_type(typer, &LCM, args))]),
        "`(x, y)` the least common multiple",
    ),
    FunctionEntry::new(
        &["factorial"],
        Meaning::Postgres(&[Own(&FACTORIAL)]),
        "`(n)` the product of 1 to n, for n up to 33",
    ),
];

const WHOLE: DataType = DataType::Decimal128(38, 0);
const TWO_NUMBERS: &[Arg] = &[Arg::Number, Arg::Number];

// The two arguments of each of these have one scale.
pub(super) static DIV: ScalarDefinition =
    ScalarDefinition::new("div", TWO_NUMBERS, |_| WHOLE, FunctionBody::Kernel(|call| pairs(call, div)));
pub(super) static GCD: ScalarDefinition =
    ScalarDefinition::new("gcd", TWO_NUMBERS, widened, FunctionBody::Kernel(|call| pairs(call, |x, y| Ok(gcd(x, y)))));
pub(super) static LCM: ScalarDefinition =
    ScalarDefinition::new("lcm", TWO_NUMBERS, widened, FunctionBody::Kernel(|call| pairs(call, lcm)));

static FACTORIAL: ScalarDefinition =
    ScalarDefinition::new("factorial", &[Arg::Integer], |_| WHOLE, FunctionBody::Kernel(factorial));

fn modulo(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    match args {
        [x, y] if args.iter().all(is_number) => typer.binary(x.clone(), Operator::Modulo, y.clone()).map(Some),
        _ => Ok(None),
    }
}

fn are_two_exact_numbers(args: &[Typed]) -> bool {
    args.len() == 2 && args.iter().all(|arg| is_number(arg) && !arg.data_type.is_floating())
}

fn bind_div(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    if !are_two_exact_numbers(args) {
        return Ok(None);
    }
    let args = args.iter().map(|arg| typer.cast(arg.clone(), &NUMERIC));
    typer.try_call(&DIV, &args.collect::<Result<Vec<_>>>()?)
}

fn in_one_type(typer: &Typer, definition: &'static ScalarDefinition, args: &[Typed]) -> Result<Option<Typed>> {
    if !are_two_exact_numbers(args) {
        return Ok(None);
    }
    let args = if args.iter().all(Typed::is_untyped) {
        args.iter().map(|arg| typer.cast(arg.clone(), &DataType::Int64)).collect()
    } else {
        typer.unify(args.to_vec())
    };
    typer.try_call(definition, &args?)
}

fn widened(call: &ResultTyping<'_>) -> DataType {
    match call.types[0] {
        DataType::Int8 | DataType::Int16 => DataType::Int32,
        DataType::Decimal128(_, scale) => DataType::Decimal128(38, scale),
        ref other => other.clone(),
    }
}

fn pairs(call: &CallBatch<'_>, function: impl Fn(i256, i256) -> Result<i256>) -> Result<ArrayRef> {
    let ((left, _), (right, _)) = (unscaled(&call.args[0])?, unscaled(&call.args[1])?);
    from_unscaled(call.each(|row| function(left[row], right[row]).map(Some))?, call.returns)
}

fn div(x: i256, y: i256) -> Result<i256> {
    x.checked_div(y).ok_or_else(division_by_zero)
}

fn gcd(mut x: i256, mut y: i256) -> i256 {
    while let Some(remainder) = x.checked_rem(y) {
        (x, y) = (y, remainder);
    }
    x.wrapping_abs()
}

fn lcm(x: i256, y: i256) -> Result<i256> {
    let Some(factor) = x.checked_div(gcd(x, y)) else { return Ok(i256::ZERO) };
    factor.checked_mul(y).and_then(i256::checked_abs).ok_or_else(|| out_of_range("the result of LCM is too large"))
}

fn factorial(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let products = call.each(|row| match call.integer_or(0, row, 0) {
        ..0 => Err(out_of_range("a negative number has no factorial")),
        n @ 0..=33 => Ok(Some(i256::from_i128((1..=i128::from(n)).product()))),
        _ => Err(out_of_range("a factorial above that of 33 has more than 38 digits")),
    })?;
    from_unscaled(products, call.returns)
}
