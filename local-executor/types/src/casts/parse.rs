//! Casts from text to the types that are neither timestamps nor nested.

use crate::json::{canonical_json, check_json};
use crate::{JSON, JSONB, UUID, parse_uuid};
use datafusion::arrow::array::{FixedSizeBinaryArray, LargeStringArray, StringViewArray};
use std::str::FromStr;
use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, BinaryArray, BooleanArray, Date32Array, Float32Array, Float64Array, IntervalMonthDayNanoArray,
    StringArray, Time64MicrosecondArray,
};
use datafusion::arrow::datatypes::DataType;

use super::{Caster, cannot_cast};
use crate::numeric::{Decimal, from_unscaled, is_exact, out_of_range_for};
use crate::time::{DAY, in_microseconds, parse_interval, read_timestamp};
use crate::{Dialect, Result, SqlError, SqlState, from_postgres_text, type_name};

fn invalid(text: &str, to: &DataType) -> SqlError {
    let state = if to.is_temporal() { SqlState::InvalidDatetimeFormat } else { SqlState::InvalidTextRepresentation };
    state.error(format!("invalid input for the type {}: \"{text}\"", type_name(to)))
}

impl Caster<'_> {
    pub(super) fn parse(self, texts: &StringArray, to: &DataType) -> Result<ArrayRef> {
        let or_invalid = |text: &str| invalid(text, to);
        Ok(match to {
            &JSON => {
                let checked =
                    texts.iter().map(|text| text.map_or(Ok(None), |it| self.settle(check_json(it).map(|()| it))));
                Arc::new(checked.collect::<Result<LargeStringArray>>()?)
            }
            &JSONB => Arc::new(self.read::<_, StringViewArray>(texts, canonical_json)?),
            &UUID => {
                let values: Vec<_> = self.read(texts, parse_uuid)?;
                Arc::new(FixedSizeBinaryArray::try_from_sparse_iter_with_size(values.into_iter(), 16)?)
            }
            DataType::Binary if self.dialect == Dialect::Postgres => from_postgres_text(texts.clone(), to, self.zone)?,
            DataType::Binary => Arc::new(BinaryArray::from(texts.clone())),
            DataType::Boolean => {
                Arc::new(self.read::<_, BooleanArray>(texts, |it| self.truth(it).ok_or_else(|| or_invalid(it)))?)
            }
            DataType::Float32 => Arc::new(self.read::<f32, Float32Array>(texts, |it| self.float(it, to))?),
            DataType::Float64 => Arc::new(self.read::<f64, Float64Array>(texts, |it| self.float(it, to))?),
            DataType::Date32 => {
                Arc::new(self.read::<_, Date32Array>(texts, |it| day(it).ok_or_else(|| or_invalid(it)))?)
            }
            DataType::Time64(_) => {
                Arc::new(self.read::<_, Time64MicrosecondArray>(texts, |it| {
                    time(it, self.dialect).ok_or_else(|| or_invalid(it))
                })?)
            }
            DataType::Interval(_) => {
                Arc::new(self.read::<_, IntervalMonthDayNanoArray>(texts, |it| parse_interval(it, None, None))?)
            }
            _ if is_exact(to) => {
                let one = |text: &str| self.fitted(self.exact(text, to).ok_or_else(|| or_invalid(text))?, to);
                from_unscaled(self.read(texts, one)?, to)?
            }
            _ => return Err(cannot_cast(&DataType::Utf8, to)),
        })
    }

    fn read<T, A: FromIterator<Option<T>>>(self, texts: &StringArray, one: impl Fn(&str) -> Result<T>) -> Result<A> {
        texts.iter().map(|text| text.map_or(Ok(None), |text| self.settle(one(text.trim_ascii())))).collect()
    }

    /// Parses an exact number. An integer may have no exponent, and in Postgres no decimal point.
    fn exact(self, text: &str, to: &DataType) -> Option<Decimal> {
        if let Ok(integer) = text.parse::<i64>() {
            return Some(Decimal::new(integer, 0));
        }
        let barred: &[char] = if self.dialect == Dialect::Postgres { &['e', 'E', '.'] } else { &['e', 'E'] };
        Decimal::parse(text).filter(|_| !to.is_integer() || !text.contains(barred))
    }

    fn float<F: FromStr + Into<f64> + Copy>(self, text: &str, to: &DataType) -> Result<F> {
        let digits = match text.strip_suffix(['d', 'D', 'f', 'F']) {
            Some(digits) if self.dialect == Dialect::Flink && digits.ends_with(|it: char| !it.is_alphabetic()) => {
                digits
            }
            // Arrow would sort a NaN with a sign before all numbers.
            _ if text.eq_ignore_ascii_case("-nan") => "nan",
            _ => text,
        };
        let value: F = digits.parse().map_err(|_| invalid(text, to))?;
        let has_digits = || digits.split(['e', 'E']).next().is_some_and(|it| it.contains(|it| matches!(it, '1'..='9')));
        let is_lost = (value.into().is_infinite() || value.into() == 0.0) && has_digits();
        if is_lost && self.dialect == Dialect::Postgres { Err(out_of_range_for(to)) } else { Ok(value) }
    }

    fn truth(self, text: &str) -> Option<bool> {
        let text = text.to_ascii_lowercase();
        let is = |word: &str| match self.dialect {
            Dialect::Postgres => !text.is_empty() && word.starts_with(&text),
            Dialect::Flink => text == word || text == word[..1],
        };
        match text.as_str() {
            "on" if self.dialect == Dialect::Postgres => Some(true),
            "of" | "off" if self.dialect == Dialect::Postgres => Some(false),
            _ if ["true", "yes", "1"].into_iter().any(is) => Some(true),
            _ => ["false", "no", "0"].into_iter().any(is).then_some(false),
        }
    }
}

/// Parses a date into days since 1970. A time that follows the date is ignored.
fn day(text: &str) -> Option<i32> {
    read_timestamp(text).map(|it| (it.day / DAY) as i32)
}

/// Parses a time of day into microseconds. A date before the time, and an offset after it, are ignored.
fn time(text: &str, dialect: Dialect) -> Option<i64> {
    let time = read_timestamp(&format!("1970-01-01 {text}")).or_else(|| read_timestamp(text))?.time;
    let time = if dialect == Dialect::Postgres { in_microseconds(time) } else { time };
    (text.contains(':') && time < DAY).then_some((time / 1000) as i64)
}
