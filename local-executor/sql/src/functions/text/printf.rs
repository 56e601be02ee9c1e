//! Flink's PRINTF, whose patterns are those of Java's `Formatter`. What Java refuses gives NULL.

use datafusion::arrow::array::{Array, ArrayRef, AsArray, StringArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type, Int64Type};
use hopgate_exec::check_size;
use hopgate_exec::function::Arg::{Any, Text};
use hopgate_exec::function::{CallBatch, ScalarDefinition};
use hopgate_types::{Dialect, Result, SqlError, print, type_name};

use super::kernel::{TextOutput, texts, to_text};
use crate::functions::Overload::Own;
use crate::functions::{FunctionEntry, Meaning};

pub(super) static CATALOG: &[FunctionEntry] = &[FunctionEntry::new(
    &["printf"],
    Meaning::Flink(&[Own(&PRINTF)]),
    "`(pattern, value…)` texts, numbers and booleans in a pattern of Java's, with `%s`, `%d`, `%x`, `%o`, `%f`, `%e`, `%g` or `%b`",
)];

static PRINTF: ScalarDefinition = to_text("printf", &[Text, Any], |call| {
    let values = call.args[1..].iter().map(|it| PrintfColumn::new(it, call)).collect::<Result<Vec<_>>>()?;
    texts(&CallBatch { args: &call.args[..1], ..*call }, |row, output| {
        printf(call.text_or(0, row, ""), &values, row, output)
    })
})
.optional(1)
.variadic();

struct PrintfColumn<'a> {
    given: &'a DataType,
    texts: StringArray,
    /// Integers as BIGINT, and floating-point numbers as DOUBLE.
    numbers: ArrayRef,
}

impl<'a> PrintfColumn<'a> {
    fn new(column: &'a ArrayRef, call: &CallBatch<'_>) -> Result<Self> {
        let given = column.data_type();
        let numbers = match given {
            _ if given.is_integer() => cast(column, &DataType::Int64)?,
            _ if given.is_floating() => cast(column, &DataType::Float64)?,
            _ if given.is_decimal() || given.is_string() || *given == DataType::Boolean => column.clone(),
            _ => {
                return Err(
                    SqlError::unsupported(format!("PRINTF of a {}", type_name(given))).with_hint("Cast it to STRING.")
                );
            }
        };
        Ok(Self { given, texts: print::to_text(column, Dialect::Flink, call.zone)?, numbers })
    }
}

/// `%[index$][flags][width][.precision]conversion`, without its index.
struct Specifier<'a> {
    flags: &'a str,
    width: Option<usize>,
    precision: Option<usize>,
    conversion: char,
}

fn prefix<'a>(rest: &mut &'a str, of: &str) -> &'a str {
    let taken;
    (taken, *rest) = rest.split_at(rest.find(|it| !of.contains(it)).unwrap_or(rest.len()));
    taken
}

fn printf(mut rest: &str, values: &[PrintfColumn<'_>], row: usize, output: &mut TextOutput) -> Result<bool> {
    let number = |rest: &mut &str| prefix(rest, "0123456789").parse::<usize>().ok();
    let (mut next, mut last) = (0.., None);
    while let Some((plain, after)) = rest.split_once('%') {
        output.push(plain)?;
        let mut numbered = after;
        let index = number(&mut numbered).zip(numbered.strip_prefix('$'));
        rest = index.map_or(after, |(_, rest)| rest);
        let (flags, width) = (prefix(&mut rest, "-#+ 0,(<"), number(&mut rest));
        let (point, precision) = (prefix(&mut rest, "."), number(&mut rest));
        let Some(conversion) = rest.chars().next().filter(|_| point.len() == usize::from(precision.is_some())) else {
            return Ok(false);
        };
        rest = &rest[conversion.len_utf8()..];
        check_size(width.max(precision).unwrap_or(0))?;
        let specifier = Specifier { flags, width, precision, conversion };
        let text = match conversion {
            '%' => Some("%".into()),
            'n' => Some("\n".into()),
            'a' | 'A' | 'c' | 'C' | 'h' | 'H' | 't' | 'T' => {
                return Err(SqlError::unsupported(format!("%{conversion} in PRINTF")));
            }
            _ => {
                if !flags.contains('<') {
                    last = index.map_or_else(|| next.next(), |(index, _)| index.checked_sub(1));
                }
                last.and_then(|place| specifier.text(values.get(place)?, row))
            }
        };
        let Some(text) = text else { return Ok(false) };
        let padding = " ".repeat(width.unwrap_or(0).saturating_sub(text.encode_utf16().count()));
        output.push(&if flags.contains('-') { text + &padding } else { padding + &text })?;
    }
    output.push(rest).map(|()| true)
}

impl Specifier<'_> {
    fn has(&self, flags: &str) -> bool {
        self.flags.contains(|it| flags.contains(it))
    }

    fn is_valid(&self) -> bool {
        let refused = match self.conversion {
            's' | 'S' | 'b' | 'B' => "#+ 0,(",
            'd' | 'g' | 'G' => "#",
            'x' | 'X' | 'o' => "+ ,(",
            'e' | 'E' => ",",
            'f' => "",
            _ => return false,
        };
        let clashes =
            self.has("-") && self.has("0") || self.has("+") && self.has(" ") || self.has("-0") && self.width.is_none();
        let repeats = self.flags.char_indices().any(|(place, flag)| self.flags[..place].contains(flag));
        !(self.has(refused) || clashes || repeats || "dxXo".contains(self.conversion) && self.precision.is_some())
    }

    fn text(&self, column: &PrintfColumn<'_>, row: usize) -> Option<String> {
        let cut = |text: &str| text.chars().take(self.precision.unwrap_or(usize::MAX)).collect::<String>();
        let (plain, is_null) = (column.texts.value(row), column.texts.is_null(row));
        let text = match self.conversion.to_ascii_lowercase() {
            _ if !self.is_valid() => return None,
            'b' if *column.given == DataType::Boolean && !is_null => cut(&plain.to_lowercase()),
            'b' => cut(&(!is_null).to_string()),
            _ if is_null => cut("null"),
            's' if *column.given == DataType::Boolean => cut(&plain.to_lowercase()),
            's' => cut(plain),
            'd' => {
                let integer = column.numbers.as_primitive_opt::<Int64Type>()?.value(row);
                self.signed(integer < 0, &integer.unsigned_abs().to_string(), true)
            }
            radix @ ('x' | 'o') => {
                let bits = column.numbers.as_primitive_opt::<Int64Type>()?.value(row).cast_unsigned();
                let bits = bits & u64::MAX >> (64 - 8 * column.given.primitive_width()?);
                let (mark, digits) =
                    if radix == 'x' { ("0x", format!("{bits:x}")) } else { ("0", format!("{bits:o}")) };
                self.with_zeros(if self.has("#") { mark } else { "" }, &digits, "")
            }
            _ => self.floating(column.numbers.as_primitive_opt::<Float64Type>()?.value(row)),
        };
        Some(if self.conversion.is_ascii_uppercase() { text.to_uppercase() } else { text })
    }

    fn with_zeros(&self, before: &str, digits: &str, after: &str) -> String {
        let zeros =
            self.width.filter(|_| self.has("0")).unwrap_or(0).saturating_sub(before.len() + digits.len() + after.len());
        format!("{before}{}{digits}{after}", "0".repeat(zeros))
    }

    fn signed(&self, is_negative: bool, digits: &str, is_finite: bool) -> String {
        let (before, after) = match is_negative {
            true if self.has("(") => ("(", ")"),
            true => ("-", ""),
            false => (["+", " "].into_iter().find(|it| self.has(it)).unwrap_or(""), ""),
        };
        let (mut digits, whole) = (digits.to_owned(), digits.bytes().take_while(u8::is_ascii_digit).count());
        (1..whole)
            .rev()
            .filter(|place| self.has(",") && (whole - place) % 3 == 0)
            .for_each(|place| digits.insert(place, ','));
        if is_finite { self.with_zeros(before, &digits, after) } else { format!("{before}{digits}{after}") }
    }

    fn floating(&self, value: f64) -> String {
        if value.is_nan() {
            return "NaN".into();
        } else if value.is_infinite() {
            return self.signed(value < 0.0, "Infinity", false);
        }
        let precision = self.precision.unwrap_or(6) as i64;
        let point = |whole: &str, fraction: &str| {
            format!("{whole}{}{fraction}", if fraction.is_empty() && !self.has("#") { "" } else { "." })
        };
        let scientific = |precision: i64| {
            let (digits, exponent) = half_up(value, |_| precision + 1);
            format!("{}e{exponent:+03}", point(&digits[..1], &digits[1..=precision as usize]))
        };
        let fixed = |precision: i64| {
            let (digits, _) = half_up(value, |exponent| exponent + 1 + precision);
            let digits = "0".repeat((precision as usize + 1).saturating_sub(digits.len())) + &digits;
            let (whole, fraction) = digits.split_at(digits.len() - precision as usize);
            point(whole, fraction)
        };
        let digits = match (self.conversion, precision.max(1)) {
            ('f', _) => fixed(precision),
            ('e' | 'E', _) => scientific(precision),
            (_, all) => match half_up(value, |_| all).1 {
                exponent if (-4..all).contains(&exponent) => fixed(all - 1 - exponent),
                _ => scientific(all - 1),
            },
        };
        self.signed(value.is_sign_negative(), &digits, true)
    }
}

/// Rounds the shortest decimal digits of a number, as Java does. `kept` tells how many stay, from the exponent. Returns
/// them, with one more after a carry, and the exponent of the first.
fn half_up(value: f64, kept: impl Fn(i64) -> i64) -> (String, i64) {
    let shortest = format!("{:e}", value.abs());
    let (mantissa, exponent) = shortest.split_once('e').unwrap_or_default();
    let (mut digits, exponent) = (mantissa.replace('.', "").into_bytes(), exponent.parse().unwrap_or(0));
    let Ok(kept) = usize::try_from(kept(exponent)) else { return (String::new(), exponent) };
    let mut carries = digits.get(kept).is_some_and(|it| *it >= b'5');
    digits.resize(kept, b'0');
    for digit in digits.iter_mut().rev() {
        (*digit, carries) = if carries && *digit == b'9' { (b'0', true) } else { (*digit + u8::from(carries), false) };
    }
    (
        carries.then_some('1').into_iter().chain(digits.into_iter().map(char::from)).collect(),
        exponent + i64::from(carries),
    )
}
