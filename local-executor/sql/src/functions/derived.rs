//! Postgres's functions that are no more than an expression of others.

use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::Arg::{Any, Array, Bytes, Double, Integer, Number, Text};
use hopgate_types::Result;

use super::Overload::{Composed, Sql};
use super::{FunctionEntry, Meaning, Overload};
use crate::plan::{Typed, Typer};

const fn entry(names: &'static [&'static str], overloads: &'static [Overload], summary: &'static str) -> FunctionEntry {
    FunctionEntry::new(names, Meaning::Postgres(overloads), summary)
}

pub(super) static CONDITIONAL: &[FunctionEntry] = &[
    entry(
        &["num_nulls"],
        &[Composed(|typer, args| count(typer, args, "(a IS NULL)::int"))],
        "`(value…)` how many are NULL",
    ),
    entry(
        &["num_nonnulls"],
        &[Composed(|typer, args| count(typer, args, "(a IS NOT NULL)::int"))],
        "`(value…)` how many are not NULL",
    ),
];

/// As in Postgres, the angles whose sines and tangents are round numbers give those exactly.
pub(super) static NUMBERS: &[FunctionEntry] = &[
    entry(
        &["sind"],
        &[Sql(
            &[Double],
            "CASE WHEN a - 90 * floor(a / 90) = 0 OR a - 180 * floor(a / 180) IN (30, 150)
            THEN round(2 * sin(radians(a))) / 2 + 0 ELSE sin(radians(a)) END",
        )],
        "`(degrees)` the sine",
    ),
    entry(
        &["cosd"],
        &[Sql(
            &[Double],
            "CASE WHEN a - 90 * floor(a / 90) = 0 OR a - 180 * floor(a / 180) IN (60, 120)
            THEN round(2 * cos(radians(a))) / 2 + 0 ELSE cos(radians(a)) END",
        )],
        "`(degrees)` the cosine",
    ),
    entry(
        &["tand"],
        &[Sql(
            &[Double],
            "CASE WHEN cosd(a) = 0 THEN sind(a) * 'Infinity'::float8
            WHEN a - 45 * floor(a / 45) = 0 THEN round(tan(radians(a))) + 0 ELSE tan(radians(a)) END",
        )],
        "`(degrees)` the tangent",
    ),
    entry(
        &["cotd"],
        &[Sql(
            &[Double],
            "CASE WHEN sind(a) = 0 THEN cosd(a) * 'Infinity'::float8
            WHEN a - 45 * floor(a / 45) = 0 THEN round(cot(radians(a))) + 0 ELSE cot(radians(a)) END",
        )],
        "`(degrees)` the cotangent",
    ),
    entry(
        &["asind"],
        &[Sql(&[Double], "CASE WHEN abs(a) = 0.5 THEN 60 * a ELSE degrees(asin(a)) END")],
        "`(x)` the arcsine in degrees",
    ),
    entry(
        &["acosd"],
        &[Sql(&[Double], "CASE WHEN abs(a) = 0.5 THEN 90 - 60 * a ELSE degrees(acos(a)) END")],
        "`(x)` the arccosine in degrees",
    ),
    entry(&["atand"], &[Sql(&[Double], "degrees(atan(a))")], "`(x)` the arctangent in degrees"),
    entry(&["atan2d"], &[Sql(&[Double, Double], "degrees(atan2(a, b))")], "`(y, x)` the angle of a point in degrees"),
    entry(
        &["scale"],
        &[Sql(&[Number], "length(split_part(a::text, '.', 2))")],
        "`(decimal)` its digits after the point",
    ),
    entry(
        &["min_scale"],
        &[Sql(&[Number], "length(rtrim(split_part(a::text, '.', 2), '0'))")],
        "`(decimal)` the same without trailing zeros",
    ),
    entry(
        &["trim_scale"],
        &[Composed(|typer, args| match args {
            [number] if number.data_type.is_numeric() => {
                typer.cast(number.clone(), &hopgate_types::numeric::NUMERIC).map(Some)
            }
            _ => Ok(None),
        })],
        "`(decimal)` as a NUMERIC, which prints no trailing zeros",
    ),
];

pub(super) static TEXT: &[FunctionEntry] = &[
    entry(
        &["quote_ident"],
        &[Sql(&[Text], "CASE WHEN a IS NOT NULL THEN format('%I', a) END")],
        "`(text)` as a name in SQL",
    ),
    entry(
        &["quote_literal"],
        &[Sql(&[Any], "CASE WHEN a IS NOT NULL THEN format('%L', a::text) END")],
        "`(value)` as a literal in SQL",
    ),
    entry(&["quote_nullable"], &[Sql(&[Any], "format('%L', a::text)")], "`(value)` the same, and `NULL` for NULL"),
    entry(
        &["regexp_split_to_table"],
        &[
            Sql(&[Text, Text], "unnest(regexp_split_to_array(a, b))"),
            Sql(&[Text; 3], "unnest(regexp_split_to_array(a, b, c))"),
        ],
        "`(text, pattern[, flags])` a row for each part between the matches",
    ),
    entry(
        &["string_to_table"],
        &[Sql(&[Text, Text], "unnest(string_to_array(a, b))"), Sql(&[Text; 3], "unnest(string_to_array(a, b, c))")],
        "`(text, separator[, null])` a row for each part",
    ),
    entry(&["convert_to"], &[Sql(&[Text, Text], "encode(a, b)")], "`(text, charset)` its bytes"),
    entry(&["convert_from"], &[Sql(&[Bytes, Text], "decode(a, b)")], "`(bytes, charset)` their text"),
    entry(&["gen_random_uuid"], &[Sql(&[], "uuid()::uuid")], "`()` a random UUID"),
];

pub(super) static TIME: &[FunctionEntry] = &[
    entry(
        &["statement_timestamp", "transaction_timestamp", "clock_timestamp"],
        &[Sql(&[], "now()")],
        "`()` the time at which the statement began",
    ),
    entry(
        &["isfinite"],
        &[Sql(&[Any], "CASE WHEN a IS NOT NULL THEN TRUE END")],
        "`(time)` TRUE, since no time here is infinite",
    ),
    entry(
        &["make_timestamptz"],
        &[
            Sql(
                &[Integer, Integer, Integer, Integer, Integer, Double],
                "make_timestamp(a, b, c, d, e, f)::timestamptz",
            ),
            Sql(
                &[Integer, Integer, Integer, Integer, Integer, Double, Text],
                "make_timestamp(a, b, c, d, e, f) AT TIME ZONE g",
            ),
        ],
        "`(year, month, day, hour, minute, second[, zone])` an instant",
    ),
];

pub(super) static COLLECTIONS: &[FunctionEntry] = &[
    entry(
        &["generate_subscripts"],
        &[Sql(&[Array, Integer], "generate_series(1, array_length(a, b)::int)")],
        "`(array, 1)` a row for each index",
    ),
    entry(
        &["array_fill"],
        &[Composed(|typer, args| match args {
            [_, Typed { data_type: DataType::List(_), expr }] if has_one_item(expr)? => {
                typer.sql("array_repeat(a, b[1])", args).map(Some)
            }
            _ => Ok(None),
        })],
        "`(value, ARRAY[count])` an array that repeats the value",
    ),
];

fn has_one_item(array: &datafusion::logical_expr::Expr) -> Result<bool> {
    Ok(match (array, hopgate_exec::constant(array)?) {
        (_, Some(datafusion::common::ScalarValue::List(list))) => list.value_length(0) == 1,
        (datafusion::logical_expr::Expr::ScalarFunction(call), _) => {
            call.name() == "make_array" && call.args.len() == 1
        }
        _ => false,
    })
}

fn count(typer: &Typer, args: &[Typed], one: &str) -> Result<Option<Typed>> {
    let mut each = args.iter().map(|arg| typer.sql(one, std::slice::from_ref(arg)));
    let Some(first) = each.next() else { return Ok(None) };
    each.try_fold(first?, |sum, next| typer.sql("a + b", &[sum, next?])).map(Some)
}
