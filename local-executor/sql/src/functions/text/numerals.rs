//! Flink's functions that test a text for a number, or convert between numbers and their notations.

use std::net::Ipv4Addr;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array};
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::Arg::{Any, Integer, Text};
use hopgate_exec::function::{CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::Result;

use super::kernel::{texts, to_boolean, to_text, written};
use crate::functions::Overload::Own;
use crate::functions::{FunctionEntry, Meaning};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(&["bin"], Meaning::Flink(&[Own(&BIN)]), "`(integer)` its binary digits. A negative one has 64"),
    FunctionEntry::new(&["is_alpha"], Meaning::Flink(&[Own(&IS_ALPHA)]), "`(text)` whether it is all letters"),
    FunctionEntry::new(&["is_digit"], Meaning::Flink(&[Own(&IS_DIGIT)]), "`(text)` whether it is all digits"),
    FunctionEntry::new(&["is_decimal"], Meaning::Flink(&[Own(&IS_DECIMAL)]), "`(text)` whether it is a number"),
    FunctionEntry::new(
        &["inet_aton"],
        Meaning::Flink(&[Own(&INET_ATON)]),
        "`(text)` an IPv4 address as a number, or NULL",
    ),
    FunctionEntry::new(&["inet_ntoa"], Meaning::Flink(&[Own(&INET_NTOA)]), "`(integer)` the reverse"),
];

static BIN: ScalarDefinition = to_text("bin", &[Integer], |call| {
    written(call, |row, output| output.push(&format!("{:b}", call.integer_or(0, row, 0))))
});
static IS_ALPHA: ScalarDefinition =
    to_boolean("is_alpha", &[Any], |call| tested(call, false, |text| all_of(text, &LETTERS)));
static IS_DIGIT: ScalarDefinition = to_boolean("is_digit", &[Any], |call| {
    tested(call, call.args[0].data_type().is_integer(), |text| all_of(text, &DIGITS))
});
static IS_DECIMAL: ScalarDefinition = to_boolean("is_decimal", &[Any], |call| {
    tested(call, call.args[0].data_type().is_integer() || call.args[0].data_type().is_floating(), is_java_number)
});
static INET_ATON: ScalarDefinition = ScalarDefinition::new(
    "inet_aton",
    &[Text],
    |_| DataType::Int64,
    FunctionBody::Kernel(|call| Ok(Arc::new(call.each::<_, Int64Array>(|row| Ok(address(call.text_or(0, row, ""))))?))),
);
static INET_NTOA: ScalarDefinition = to_text("inet_ntoa", &[Integer], |call| {
    texts(call, |row, output| match u32::try_from(call.integer_or(0, row, 0)) {
        Ok(bits) => output.push(&Ipv4Addr::from(bits).to_string()).map(|()| true),
        Err(_) => Ok(false),
    })
});

type LazyPattern = std::sync::LazyLock<Option<regex::Regex>>;

// Java tests each UTF-16 unit, so a character that takes two is neither a letter nor a digit.
static LETTERS: LazyPattern = LazyPattern::new(|| regex::Regex::new(r"^[\p{L}&&[\x00-\x{FFFF}]]+$").ok());
static DIGITS: LazyPattern = LazyPattern::new(|| regex::Regex::new(r"^[\p{Nd}&&[\x00-\x{FFFF}]]+$").ok());
static DOUBLE: LazyPattern = LazyPattern::new(|| {
    let (decimal, hex) = (
        r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?",
        r"0[xX]([[:xdigit:]]+\.?[[:xdigit:]]*|\.[[:xdigit:]]+)[pP][+-]?[0-9]+",
    );
    regex::Regex::new(&format!("^[+-]?(NaN|Infinity|({decimal}|{hex})[fFdD]?)$")).ok()
});

fn all_of(text: &str, pattern: &LazyPattern) -> bool {
    pattern.as_ref().is_some_and(|it| it.is_match(text))
}

fn is_java_number(text: &str) -> bool {
    // Only an integer may have the digits of other scripts.
    all_of(text.strip_prefix(['+', '-']).unwrap_or(text), &DIGITS) || all_of(text.trim_matches(|it| it <= ' '), &DOUBLE)
}

/// Tests texts. A value of another type gives `otherwise`, and NULL gives FALSE.
fn tested(call: &CallBatch<'_>, otherwise: bool, test: fn(&str) -> bool) -> Result<ArrayRef> {
    let (values, texts) = (&call.args[0], call.args[0].as_string_opt::<i32>());
    let results =
        call.rows().map(|row| Some(values.is_valid(row) && texts.map_or(otherwise, |it| test(it.value(row)))));
    Ok(Arc::new(results.collect::<BooleanArray>()))
}

/// Reads up to four numbers. Of fewer, the last is still the lowest byte, as in MySQL.
fn address(text: &str) -> Option<i64> {
    let byte = |part: &str| part.parse::<u8>().ok().filter(|_| !part.starts_with('+')).map(i64::from);
    let bytes = text.splitn(4, '.').map(byte).collect::<Option<Vec<_>>>()?;
    let (last, before) = bytes.split_last()?;
    Some(before.iter().zip([24, 16, 8]).map(|(byte, shift)| byte << shift).sum::<i64>() + last)
}
