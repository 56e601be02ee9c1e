//! Converts MySQL values to Arrow. A snapshot and the binlog encode many values differently, and both must give the
//! same result.

use std::fmt::Write;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BinaryBuilder, StringBuilder};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use encoding_rs::Encoding;
use hopgate_types::time::{Nanos, SECOND, Zone, parse_timestamp, write_timestamp};
use hopgate_types::{Result, SqlState, type_name};
use mysql_async::Value;
use serde::{Deserialize, Serialize};

use super::server::quote;

/// A column as `information_schema` describes it. This is a stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct MysqlColumn {
    /// In lower case.
    pub name: String,
    /// Such as `int(11) unsigned`.
    pub(super) declared: String,
    pub(super) charset: Option<String>,
    #[serde(default)]
    pub(super) is_required: bool,
}

#[derive(Debug, Clone, PartialEq)]
enum MysqlType {
    Integer {
        bits: u32,
        is_unsigned: bool,
    },
    Bits,
    Year,
    Fraction,
    Date,
    DateTime,
    Instant,
    Time,
    Text(&'static Encoding),
    Json,
    /// Binary data, padded with zeros to this length.
    Bytes(usize),
    Enum(Vec<String>),
    Set(Vec<String>),
}

/// The labels of a type such as `enum('a','it''s')`.
fn labels(list: &str) -> Vec<String> {
    let (mut labels, mut chars, mut label) = (Vec::new(), list.chars().peekable(), None::<String>);
    while let Some(c) = chars.next() {
        match (&mut label, c) {
            (None, '\'') => label = Some(String::new()),
            (None, _) => {}
            (Some(_), '\'') if chars.next_if_eq(&'\'').is_none() => labels.extend(label.take()),
            (Some(label), '\\') => label.extend(chars.next().map(|c| match c {
                'n' => '\n',
                'r' => '\r',
                '0' => '\0',
                c => c,
            })),
            (Some(label), c) => label.push(c),
        }
    }
    labels
}

impl MysqlColumn {
    /// The name of the column's type, and the first number after it.
    fn parts(&self) -> (&str, usize) {
        let mut words = self.declared.split(['(', ')', ',', ' ']);
        (words.next().unwrap_or_default(), words.next().and_then(|it| it.parse().ok()).unwrap_or(0))
    }

    fn kind(&self) -> Option<MysqlType> {
        let whole = |bits| MysqlType::Integer { bits, is_unsigned: self.declared.contains("unsigned") };
        let charset = self.charset.as_deref().unwrap_or_default();
        Some(match self.parts() {
            _ if self.declared.ends_with("*/") => return None,
            ("tinyint", _) => whole(8),
            ("smallint", _) => whole(16),
            ("mediumint", _) => whole(24),
            ("int", _) => whole(32),
            ("bigint", _) => whole(64),
            ("bit", _) => MysqlType::Bits,
            ("year", _) => MysqlType::Year,
            ("float" | "double" | "decimal", _) => MysqlType::Fraction,
            ("date", _) => MysqlType::Date,
            ("datetime", _) => MysqlType::DateTime,
            ("timestamp", _) => MysqlType::Instant,
            // The client library misreads negative times of one or two digits.
            ("time", 0 | 3..) => MysqlType::Time,
            ("json", _) => MysqlType::Json,
            ("binary", length) => MysqlType::Bytes(length),
            ("varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob", _) => MysqlType::Bytes(0),
            // The server shows a four-byte character in a label as `?`, so the true label is unknown.
            ("enum" | "set", _) if charset == "utf8mb4" && self.declared.contains('?') => return None,
            ("enum", _) => MysqlType::Enum(labels(&self.declared)),
            ("set", _) => MysqlType::Set(labels(&self.declared)),
            ("char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext", _) => {
                MysqlType::Text(match charset {
                    "utf8mb3" | "utf8mb4" => encoding_rs::UTF_8,
                    "utf8" | "ascii" | "latin1" | "latin2" | "cp1250" | "cp1251" | "gbk" | "gb2312" | "gb18030"
                    | "big5" | "sjis" => Encoding::for_label(charset.as_bytes())?,
                    _ => return None,
                })
            }
            _ => return None,
        })
    }

    /// Like [`Self::survives_as`], for a type as a statement writes it. A type that the server would normalize passes.
    pub(super) fn survives_being(&self, declared: &str) -> bool {
        let new = Self { declared: declared.into(), ..self.clone() };
        let is_vague =
            matches!(new.parts(), ("enum" | "set" | "json" | "year", _) | ("char" | "binary" | "bit" | "decimal", 0))
                || declared.starts_with("decimal") && !declared.contains(',');
        is_vague || new.kind().is_none() || self.survives_as(&new)
    }

    /// Whether a change of the column to `new` has left each value as it was.
    pub(super) fn survives_as(&self, new: &Self) -> bool {
        let room = |column: &Self| match column.parts() {
            ("varchar" | "varbinary", length) => Some(length),
            ("text" | "blob", _) => Some(1 << 16),
            ("mediumtext" | "mediumblob", _) => Some(1 << 24),
            ("longtext" | "longblob", _) => Some(usize::MAX),
            _ => None,
        };
        let scale = |column: &Self| column.declared.strip_prefix("decimal")?.split_once(',').map(|it| it.1.to_owned());
        // Outside strict mode, NOT NULL turns each NULL into a zero.
        if new.is_required && !self.is_required {
            return false;
        }
        (&self.declared, &self.charset) == (&new.declared, &new.charset)
            || match (self.kind(), new.kind()) {
                (
                    Some(MysqlType::Integer { bits: was, is_unsigned: a }),
                    Some(MysqlType::Integer { bits, is_unsigned: b }),
                ) => was <= bits && a == b,
                (Some(MysqlType::Enum(was)), Some(MysqlType::Enum(is)))
                | (Some(MysqlType::Set(was)), Some(MysqlType::Set(is))) => is.starts_with(&was),
                (Some(MysqlType::Fraction), _) => {
                    scale(self).is_some() && scale(self) == scale(new) && self.parts().1 <= new.parts().1
                }
                (was, is) => was == is && room(self).is_some() && room(self) <= room(new),
            }
    }
}

/// Makes one column of a batch.
pub(super) struct MysqlColumnBuilder {
    pub(super) field: FieldRef,
    name: String,
    kind: MysqlType,
    zone: Zone,
    texts: StringBuilder,
    bytes: BinaryBuilder,
    text: String,
}

impl MysqlColumnBuilder {
    /// A builder for a primary key column, whether or not the job reads it.
    pub(super) fn of_key(column: &MysqlColumn) -> Result<Self> {
        let to = if matches!(column.kind(), Some(MysqlType::Bytes(_))) { DataType::Binary } else { DataType::Utf8 };
        Self::new(&Field::new(&column.name, to, true).into(), column, &Ok(Zone::default()))
    }

    /// Whether its values depend on the zone.
    pub(super) fn is_zoned(&self) -> bool {
        matches!(self.kind, MysqlType::Instant | MysqlType::DateTime)
            && (self.kind == MysqlType::Instant) != self.wants_instant()
    }

    fn wants_instant(&self) -> bool {
        matches!(self.field.data_type(), DataType::Timestamp(_, Some(_)))
    }

    /// Bytes that are equal for equal values, whether they came from the snapshot or from the binlog.
    pub(super) fn identity(&self, value: &Value, logged_bits: Option<u32>) -> Option<Vec<u8>> {
        if let (Value::Bytes(bytes), MysqlType::Bytes(length)) = (value, &self.kind) {
            return Some([&bytes[..], &vec![0; length.saturating_sub(bytes.len())]].concat());
        }
        let mut text = String::new();
        self.spell(value, logged_bits, &mut text).map(|_| text.into())
    }

    pub(super) fn new(field: &FieldRef, column: &MysqlColumn, zone: &Result<Zone>) -> Result<Self> {
        let (to, declared) = (field.data_type(), &column.declared);
        let kind = column.kind().filter(|kind| match kind {
            MysqlType::Bytes(_) => *to == DataType::Binary,
            MysqlType::Bits => true,
            MysqlType::Fraction => *to != DataType::Binary && !to.is_integer(),
            _ => *to != DataType::Binary,
        });
        let kind = kind.ok_or_else(|| {
            let charset = column.charset.as_ref().map(|it| format!(" in {it}")).unwrap_or_default();
            SqlState::DatatypeMismatch.error(format!(
                "column \"{}\" is {declared}{charset}, which cannot be read as {}",
                field.name(),
                type_name(to)
            ))
        })?;
        let (texts, bytes, text) = Default::default();
        let builder =
            Self { field: field.clone(), name: quote(&column.name), kind, zone: Zone::default(), texts, bytes, text };
        Ok(if builder.is_zoned() { Self { zone: zone.clone()?, ..builder } } else { builder })
    }

    /// The expression that a snapshot selects for this column, to get values as close to the binlog's as it can.
    pub(super) fn selection(&self) -> String {
        match self.kind {
            MysqlType::Enum(_) | MysqlType::Set(_) => format!("CAST({} AS UNSIGNED)", self.name),
            MysqlType::Text(_) => format!("CAST({} AS BINARY)", self.name),
            _ => self.name.clone(),
        }
    }

    /// Appends a value and returns its size. `logged_bits` is an integer's width in the binlog, which does not say
    /// whether it is signed.
    pub(super) fn push(&mut self, value: &Value, logged_bits: Option<u32>) -> Result<usize> {
        if *self.field.data_type() == DataType::Binary {
            let mut bytes = if let Value::Bytes(bytes) = value { Some(bytes.clone()) } else { None };
            if let (Some(bytes), MysqlType::Bytes(length)) = (&mut bytes, &self.kind) {
                bytes.resize(bytes.len().max(*length), 0);
            }
            self.bytes.append_option(bytes.as_ref());
            return Ok(bytes.map_or(0, |it| it.len()));
        }
        let mut text = std::mem::take(&mut self.text);
        text.clear();
        let is_there = self.spell(value, logged_bits, &mut text).ok_or_else(|| {
            let shown: String = value.as_sql(true).chars().take(100).collect();
            SqlState::DataException.error(format!("column \"{}\": cannot read {shown}", self.field.name()))
        })?;
        self.texts.append_option(is_there.then_some(&text));
        self.text = text;
        Ok(self.text.len())
    }

    /// Writes a value as text. Gives false for NULL or a date with a zero month or day, and `None` if it is unreadable.
    fn spell(&self, value: &Value, logged_bits: Option<u32>, out: &mut String) -> Option<bool> {
        let number = || match (value, &self.kind) {
            (Value::Int(number), _) => Some(i128::from(*number)),
            (Value::UInt(number), _) => Some(i128::from(*number)),
            (Value::Bytes(bytes), MysqlType::Bits) => {
                Some(bytes.iter().fold(0, |sum, byte| sum << 8 | i128::from(*byte)))
            }
            (Value::Bytes(bytes), MysqlType::Set(_)) => {
                Some(bytes.iter().rfold(0, |sum, byte| sum << 8 | i128::from(*byte)))
            }
            (Value::Bytes(digits), MysqlType::Year) => str::from_utf8(digits).ok()?.parse().ok(),
            _ => None,
        };
        let whole = |out: &mut String, number: i128| match self.field.data_type() {
            DataType::Boolean => write!(out, "{}", number != 0),
            _ => write!(out, "{number}"),
        };
        match (&self.kind, value) {
            (_, Value::NULL | Value::Date(_, 0, ..) | Value::Date(_, _, 0, ..)) => return Some(false),
            (MysqlType::Integer { is_unsigned, .. }, _) => {
                let spare = 128 - logged_bits.unwrap_or(128);
                let high = number()? << spare;
                whole(out, if *is_unsigned { (high as u128 >> spare) as i128 } else { high >> spare })
            }
            (MysqlType::Bits, _) => whole(out, number()?),
            (MysqlType::Year, _) => whole(out, number().map(|year| if year == 1900 { 0 } else { year })?),
            (MysqlType::Fraction, Value::Float(number)) => write!(out, "{number}"),
            (MysqlType::Fraction, Value::Double(number)) => write!(out, "{number}"),
            // ZEROFILL pads the number in a snapshot but not in the binlog.
            (MysqlType::Fraction, Value::Bytes(digits)) => {
                let zeros = digits.windows(2).take_while(|pair| pair[0] == b'0' && pair[1].is_ascii_digit()).count();
                out.write_str(str::from_utf8(&digits[zeros..]).ok()?)
            }
            (MysqlType::Date, Value::Date(year, month, day, ..)) => write!(out, "{year:04}-{month:02}-{day:02}"),
            (MysqlType::DateTime | MysqlType::Instant, Value::Date(year, month, day, hour, minute, second, micros)) => {
                write!(out, "{year:04}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}.{micros:06}").ok()?;
                return self.time(parse_timestamp(out)?.0, out);
            }
            (MysqlType::Instant, Value::Bytes(digits)) => {
                let digits = str::from_utf8(digits).ok()?;
                let (seconds, micros) = digits.split_once('.').unwrap_or((digits, "0"));
                let time = Nanos::from(seconds.parse::<i32>().ok()?.cast_unsigned()) * SECOND
                    + micros.parse::<Nanos>().ok()? * 1000;
                return if time == 0 { Some(false) } else { self.time(time, out) };
            }
            (MysqlType::Time, Value::Time(is_negative, days, hours, minutes, seconds, micros)) => {
                let (sign, hours) = (if *is_negative { "-" } else { "" }, days * 24 + u32::from(*hours));
                write!(out, "{sign}{hours:02}:{minutes:02}:{seconds:02}")
                    .and_then(|()| if *micros > 0 { write!(out, ".{micros:06}") } else { Ok(()) })
            }
            (MysqlType::Text(encoding), Value::Bytes(bytes)) => {
                out.write_str(&encoding.decode_without_bom_handling_and_without_replacement(bytes)?)
            }
            (MysqlType::Json, Value::Bytes(bytes)) => {
                out.write_str(&super::json::canonical(str::from_utf8(bytes).ok()?)?)
            }
            (MysqlType::Enum(labels), _) => match usize::try_from(number()?).ok()?.checked_sub(1) {
                Some(index) => out.write_str(labels.get(index)?),
                None => Ok(()),
            },
            (MysqlType::Set(labels), _) => {
                let mask = number().filter(|mask| mask >> labels.len() == 0)?;
                let chosen = labels.iter().enumerate().filter(|(bit, _)| mask >> bit & 1 == 1);
                out.write_str(&chosen.map(|(_, label)| label.as_str()).collect::<Vec<_>>().join(","))
            }
            _ => return None,
        }
        .ok()
        .map(|()| true)
    }

    /// A TIMESTAMP of MySQL is an instant, and a DATETIME is a wall time.
    fn time(&self, time: Nanos, out: &mut String) -> Option<bool> {
        let wants_instant = self.wants_instant();
        let time = match (self.kind == MysqlType::Instant, wants_instant) {
            (true, false) => self.zone.to_local(time).ok()?,
            (false, true) => self.zone.to_instant(time).ok()?,
            _ => time,
        };
        out.clear();
        write_timestamp(out, time, TimeUnit::Microsecond).ok()?;
        out.extend(wants_instant.then_some('Z'));
        Some(true)
    }

    /// The values as bytes or text, which the caller still has to convert to the column's type.
    pub(super) fn finish(&mut self) -> ArrayRef {
        if *self.field.data_type() == DataType::Binary {
            Arc::new(self.bytes.finish())
        } else {
            Arc::new(self.texts.finish())
        }
    }
}
