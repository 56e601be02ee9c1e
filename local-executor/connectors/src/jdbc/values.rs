//! Converts values of MySQL's binary protocol to text. The text protocol is not used, since it gives only six digits of
//! a FLOAT, and a BIT as bytes.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use hopgate_types::time::{Zone, parse_timestamp, write_timestamp};
use hopgate_types::{Result, SqlState};
use mysql_async::consts::ColumnType;
use mysql_async::{Column, Value};

/// A value as text. The session is in UTC, and `zone` is that of the server's wall-clock times. A date with a zero
/// month or day is NULL.
pub(super) fn text(value: Value, column: &Column, wanted: &DataType, zone: &Result<Zone>) -> Result<Option<String>> {
    let unreadable =
        || SqlState::DataException.error(format!("column \"{}\" has a value that cannot be read", column.name_str()));
    let whole =
        |number: i128| if *wanted == DataType::Boolean { (number != 0).to_string() } else { number.to_string() };
    let fraction = |micros: u32| match usize::from(column.decimals().min(6)) {
        0 => String::new(),
        places => format!(".{micros:06}")[..=places].into(),
    };
    Ok(Some(match (value, column.column_type()) {
        (Value::NULL | Value::Date(_, 0, ..) | Value::Date(_, _, 0, ..), _) => return Ok(None),
        (Value::Int(number), _) => whole(number.into()),
        (Value::UInt(number), _) => whole(number.into()),
        (Value::Float(number), _) => number.to_string(),
        (Value::Double(number), _) => number.to_string(),
        (Value::Bytes(bits), ColumnType::MYSQL_TYPE_BIT) => {
            whole(bits.iter().fold(0, |sum, byte| sum << 8 | i128::from(*byte)))
        }
        (Value::Bytes(bytes), _) => String::from_utf8(bytes).map_err(|_| unreadable())?,
        (Value::Date(year, month, day, ..), ColumnType::MYSQL_TYPE_DATE) => format!("{year:04}-{month:02}-{day:02}"),
        (Value::Date(year, month, day, hour, minute, second, micros), kind) => {
            let mut text = format!("{year:04}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}");
            let is_instant = kind == ColumnType::MYSQL_TYPE_TIMESTAMP;
            if is_instant != matches!(wanted, DataType::Timestamp(_, Some(_))) {
                let (zone, time) =
                    (zone.as_ref().map_err(Clone::clone)?, parse_timestamp(&text).ok_or_else(unreadable)?.0);
                text.clear();
                write_timestamp(
                    &mut text,
                    if is_instant { zone.to_local(time) } else { zone.to_instant(time) }?,
                    TimeUnit::Second,
                )?;
            }
            text + &fraction(micros)
        }
        (Value::Time(is_negative, days, hours, minutes, seconds, micros), _) => {
            let (sign, hours) = (if is_negative { "-" } else { "" }, days * 24 + u32::from(hours));
            format!("{sign}{hours:02}:{minutes:02}:{seconds:02}{}", fraction(micros))
        }
    }))
}
