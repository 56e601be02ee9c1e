//! Prints values as text, as each dialect's CAST does. The gateway prints with Postgres's rules too.

mod floats;

use std::fmt::Write;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, StringArray, StringBuilder};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{
    DataType, Float32Type, Float64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, Time64MicrosecondType, TimeUnit,
};

pub use floats::{Float, write_postgres_float};

use crate::numeric::decimals;
use crate::time::{
    DAY, HOUR, MILLISECOND, MINUTE, Nanos, SECOND, Zone, raw_values, tick, write_interval, write_timestamp,
};
use crate::{Dialect, Result, quote_item};
use floats::write_java_float;

/// Appends the value of a row that is not NULL. Writing to a `String` cannot fail, so printers drop those results.
type ValuePrinter<'a> = Box<dyn Fn(usize, &mut String) -> Result<()> + 'a>;

pub fn to_text(array: &ArrayRef, dialect: Dialect, zone: &Zone) -> Result<StringArray> {
    let (print, nulls) = (printer(array, dialect, zone)?, array.logical_nulls());
    let (mut texts, mut text) = (StringBuilder::with_capacity(array.len(), array.len() * 16), String::new());
    for row in 0..array.len() {
        if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            texts.append_null();
        } else {
            text.clear();
            print(row, &mut text)?;
            texts.append_value(&text);
        }
    }
    Ok(texts.finish())
}

fn plain<'a>(print: impl Fn(usize, &mut String) + 'a) -> ValuePrinter<'a> {
    Box::new(move |row, out| {
        print(row, out);
        Ok(())
    })
}

fn printer<'a>(array: &'a ArrayRef, dialect: Dialect, zone: &'a Zone) -> Result<ValuePrinter<'a>> {
    use Dialect::{Flink, Postgres};
    Ok(match (array.data_type(), dialect) {
        (DataType::Boolean, _) => {
            let words = if dialect == Postgres { ["false", "true"] } else { ["FALSE", "TRUE"] };
            plain(move |row, out| out.push_str(words[usize::from(array.as_boolean().value(row))]))
        }
        (DataType::Float32, _) => float_printer(|row| array.as_primitive::<Float32Type>().value(row), dialect),
        (DataType::Float64, _) => float_printer(|row| array.as_primitive::<Float64Type>().value(row), dialect),
        (DataType::Decimal256(..), _) => {
            let value = decimals(array)?;
            plain(move |row, out| _ = write!(out, "{}", value(row)))
        }
        (&crate::UUID, _) => {
            plain(|row, out| out.push_str(&crate::uuid::uuid_text(array.as_fixed_size_binary().value(row))))
        }
        (DataType::Binary, Postgres) => plain(|row, out| {
            out.push_str("\\x");
            array.as_binary::<i32>().value(row).iter().for_each(|byte| _ = write!(out, "{byte:02x}"));
        }),
        (DataType::Binary, Flink) => {
            plain(|row, out| out.push_str(&String::from_utf8_lossy(array.as_binary::<i32>().value(row))))
        }
        (DataType::Time64(TimeUnit::Microsecond), _) => {
            plain(|row, out| write_time(out, array.as_primitive::<Time64MicrosecondType>().value(row)))
        }
        (DataType::Timestamp(_, label), _) => {
            let (values, unit) = raw_values(array)?;
            Box::new(move |row, out| {
                let time = Nanos::from(values.value(row)) * tick(unit);
                match (dialect, label) {
                    (Postgres, _) => write_postgres_timestamp(out, time, label.as_ref().map(|_| zone)),
                    (Flink, Some(_)) => write_timestamp(out, zone.to_local(time)?, unit),
                    (Flink, None) => write_timestamp(out, time, unit),
                }
            })
        }
        (DataType::Interval(_), _) if let Some(values) = array.as_primitive_opt::<IntervalMonthDayNanoType>() => {
            let write = if dialect == Postgres { write_interval } else { write_flink_interval };
            plain(move |row, out| write(out, values.value(row)))
        }
        (DataType::List(_), _) => {
            let lists = array.as_list::<i32>();
            let (items, is_flat) =
                (parts(lists.values(), dialect, zone)?, !matches!(lists.value_type(), DataType::List(_)));
            plain(move |row, out| {
                let items = places(lists.value_offsets(), row).map(|place| match item(&items, place) {
                    Some(text) if dialect == Postgres && is_flat => quote_item(text).to_string(),
                    text => text.unwrap_or("NULL").to_owned(),
                });
                enclose(out, if dialect == Postgres { ["{", ",", "}"] } else { ["[", ", ", "]"] }, items)
            })
        }
        (DataType::Struct(_), _) => {
            let fields = array.as_struct().columns().iter().map(|field| parts(field, dialect, zone));
            let fields = fields.collect::<Result<Vec<_>>>()?;
            plain(move |row, out| {
                let values = fields.iter().map(|field| item(field, row));
                match dialect {
                    Postgres => enclose(out, ["(", ",", ")"], values.map(|it| it.map(quote_field).unwrap_or_default())),
                    Flink => enclose(out, ["(", ", ", ")"], values.map(|it| it.unwrap_or("NULL").to_owned())),
                }
            })
        }
        // Postgres has no MAP.
        (DataType::Map(..), _) => {
            let maps = array.as_map();
            let (keys, values) = (to_text(maps.keys(), Flink, zone)?, to_text(maps.values(), Flink, zone)?);
            plain(move |row, out| {
                let entries = places(maps.value_offsets(), row)
                    .map(|place| format!("{}={}", keys.value(place), item(&values, place).unwrap_or("NULL")));
                enclose(out, ["{", ", ", "}"], entries)
            })
        }
        _ => {
            let texts = cast(array, &DataType::Utf8)?;
            plain(move |row, out| out.push_str(texts.as_string::<i32>().value(row)))
        }
    })
}

fn float_printer<'a, F: floats::Float>(value: impl Fn(usize) -> F + 'a, dialect: Dialect) -> ValuePrinter<'a> {
    let write = if dialect == Dialect::Postgres { write_postgres_float::<F> } else { write_java_float::<F> };
    plain(move |row, out| write(out, value(row)))
}

/// Prints the items or fields of nested values, in which Postgres prints a boolean as one letter.
fn parts(array: &ArrayRef, dialect: Dialect, zone: &Zone) -> Result<StringArray> {
    match (array.as_boolean_opt(), dialect) {
        (Some(truths), Dialect::Postgres) => Ok(truths.iter().map(|it| Some(if it? { "t" } else { "f" })).collect()),
        _ => to_text(array, dialect, zone),
    }
}

fn item(texts: &StringArray, place: usize) -> Option<&str> {
    texts.is_valid(place).then(|| texts.value(place))
}

fn places(offsets: &[i32], row: usize) -> std::ops::Range<usize> {
    offsets[row] as usize..offsets[row + 1] as usize
}

fn enclose(out: &mut String, [open, separator, close]: [&str; 3], parts: impl Iterator<Item = String>) {
    out.extend([open, &parts.collect::<Vec<_>>().join(separator), close]);
}

fn quote_field(text: &str) -> String {
    if text.is_empty() || text.contains(|it: char| it.is_ascii_whitespace() || "\"\\(),".contains(it)) {
        format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\"\""))
    } else {
        text.into()
    }
}

/// A time of day, without the zeros at the end of its fraction.
pub fn write_time(out: &mut String, micros: i64) {
    let seconds = micros / 1_000_000;
    _ = write!(out, "{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    if micros % 1_000_000 != 0 {
        _ = write!(out, ".{:06}", micros % 1_000_000);
        out.truncate(out.trim_end_matches('0').len());
    }
}

/// Appends a timestamp without trailing zeros. Given a zone, `time` is an instant, and is shown with its offset there.
pub fn write_postgres_timestamp(out: &mut String, time: Nanos, zone: Option<&Zone>) -> Result<()> {
    let offset = zone.map(|zone| zone.offset_at(time)).transpose()?;
    let has_fraction = time % SECOND != 0;
    let unit = if has_fraction { TimeUnit::Nanosecond } else { TimeUnit::Second };
    write_timestamp(out, time + offset.unwrap_or(0), unit)?;
    if has_fraction {
        out.truncate(out.trim_end_matches('0').len());
    }
    if let Some(offset) = offset {
        let seconds = offset.abs() / SECOND;
        let parts = format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
        out.extend([if offset < 0 { "-" } else { "+" }, parts.trim_end_matches(":00")]);
    }
    Ok(())
}

/// Flink has intervals of months and intervals of milliseconds.
fn write_flink_interval(out: &mut String, value: IntervalMonthDayNano) {
    let length = Nanos::from(value.days) * DAY + Nanos::from(value.nanoseconds);
    let (months, size) = (value.months.unsigned_abs(), length.abs());
    _ = match (value.months, length) {
        (0, _) => {
            let (sign, hours, minutes) = (if length < 0 { '-' } else { '+' }, size % DAY / HOUR, size % HOUR / MINUTE);
            let (seconds, millis) = (size % MINUTE / SECOND, size % SECOND / MILLISECOND);
            write!(out, "{sign}{} {hours:02}:{minutes:02}:{seconds:02}.{millis:03}", size / DAY)
        }
        (_, 0) => write!(out, "{}{}-{:02}", if value.months < 0 { '-' } else { '+' }, months / 12, months % 12),
        _ => return write_interval(out, value),
    };
}
