//! The type in which values are compared, or merged into one column.
//!
//!     DOUBLE and DECIMAL     =>  DOUBLE
//!     TIMESTAMP and DATE     =>  that TIMESTAMP
//!     TIMESTAMP(0) and text  =>  a TIMESTAMP that holds the text
//!     a number and '5'       =>  a number

use hopgate_types::{JSONB, UUID, is_json};
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, TimeUnit};
use datafusion::common::ScalarValue;
use hopgate_types::numeric::{NUMERIC, digits_of, is_exact};
use hopgate_types::time::{parse_timestamp, tick};
use hopgate_types::{Result, SqlState, type_name};

use super::{Typed, Typer};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The values share a column, as the results of CASE or the sides of UNION do.
    Merging,
    Comparing,
}

impl Typer {
    /// Casts all values to the type that they would have in one column.
    pub(crate) fn unify(&self, values: Vec<Typed>) -> Result<Vec<Typed>> {
        let values: Vec<_> = values.into_iter().map(|value| self.as_merged(value)).collect();
        let common = self.merged_type(&values)?;
        values.into_iter().map(|value| self.cast(value, &common)).collect()
    }

    /// Adjusts a value before it is merged with others in CASE, COALESCE and their kin.
    pub(crate) fn as_merged(&self, value: Typed) -> Typed {
        match value.expr.as_literal() {
            Some(ScalarValue::Int32(Some(integer))) if self.has_released_types => Typed::literal(i64::from(*integer)),
            _ => value,
        }
    }

    pub(crate) fn merged_type(&self, values: &[Typed]) -> Result<DataType> {
        self.common_type(values, Purpose::Merging).map_err(|[one, other]| {
            SqlState::DatatypeMismatch
                .error(format!("the types {} and {} cannot be matched", type_name(&one), type_name(&other)))
                .with_hint("Add a CAST.")
        })
    }

    /// The common type of the values. The error holds two types that have none.
    pub(super) fn common_type(&self, values: &[Typed], purpose: Purpose) -> Result<DataType, [DataType; 2]> {
        let mut common = DataType::Null;
        for value in values.iter().filter(|value| !value.is_untyped()) {
            common = self.wider(&common, &value.data_type, purpose).ok_or([common, value.data_type.clone()])?;
        }
        for value in values.iter().filter(|value| value.is_untyped() && !value.data_type.is_null()) {
            common = self.holding_text(common, value, purpose);
        }
        Ok(match common {
            DataType::Null if values.iter().any(|it| it.expr.as_literal().is_none()) => DataType::Utf8,
            unsigned if unsigned.is_unsigned_integer() => DataType::Int64,
            common => common,
        })
    }

    /// `common`, or a type like it that loses nothing of an untyped text.
    fn holding_text(&self, common: DataType, value: &Typed, purpose: Purpose) -> DataType {
        match common {
            DataType::Null => DataType::Utf8,
            // In Flink a text literal stays text, and the numbers are converted to text.
            _ if purpose == Purpose::Merging
                && !self.is_postgres()
                && common.is_numeric()
                && value.text().is_some() =>
            {
                DataType::Utf8
            }
            DataType::Timestamp(unit, zone) => {
                let time = value.text().and_then(parse_timestamp).map_or(1000, |(time, _)| time);
                let units = [TimeUnit::Second, TimeUnit::Millisecond, TimeUnit::Microsecond, TimeUnit::Nanosecond];
                let holds = units.into_iter().find(|it| tick(*it) <= tick(unit) && time % tick(*it) == 0);
                DataType::Timestamp(holds.unwrap_or(unit), zone)
            }
            DataType::Decimal128(..) => {
                let own = self.to_numeric(value.clone()).map_or(NUMERIC, |it| it.data_type);
                self.wider(&common, &own, purpose).unwrap_or(NUMERIC)
            }
            _ if common.is_integer() && purpose == Purpose::Comparing => DataType::Int64,
            _ => common,
        }
    }

    pub(super) fn wider(&self, a: &DataType, b: &DataType, purpose: Purpose) -> Option<DataType> {
        use DataType::{Date32, Float32, Float64, List, Map, Null, Struct, Timestamp, Utf8};
        Some(match (a, b) {
            _ if a == b => a.clone(),
            (Null, other) | (other, Null) => other.clone(),
            (DataType::Duration(_), interval @ DataType::Interval(_))
            | (interval @ DataType::Interval(_), DataType::Duration(_)) => interval.clone(),
            _ if is_json(a) && is_json(b) => JSONB,
            _ if a.is_string() && b.is_string() => Utf8,
            (&UUID, other) | (other, &UUID) => other.is_string().then_some(Utf8)?,
            _ if a.is_binary() && b.is_binary() => DataType::Binary,
            (text, other) | (other, text) if text.is_string() && !other.is_nested() => match (purpose, other) {
                (Purpose::Merging, _) if !other.is_temporal() => Utf8,
                (_, Timestamp(_, zone)) => Timestamp(TimeUnit::Microsecond, zone.clone()),
                _ if is_exact(other) => NUMERIC,
                _ => other.clone(),
            },
            _ if a.is_integer() && b.is_integer() => {
                let widest = if a.primitive_width() < b.primitive_width() { b } else { a };
                if a.is_unsigned_integer() || b.is_unsigned_integer() { DataType::Int64 } else { widest.clone() }
            }
            _ if is_exact(a) && is_exact(b) => {
                let ((p1, s1), (p2, s2)) = (digits_of(a), digits_of(b));
                let (whole, scale) = ((p1 - s1).max(p2 - s2), s1.max(s2));
                let keeps_all = self.is_postgres() || purpose == Purpose::Comparing || p1.max(p2) > 38;
                if whole + scale > 38 && keeps_all {
                    NUMERIC
                } else {
                    DataType::Decimal128((whole + scale).min(38) as u8, scale.min(38 - whole) as i8)
                }
            }
            (Float32, other) | (other, Float32) if is_exact(other) => {
                let stays = if self.is_postgres() { purpose == Purpose::Merging } else { other.is_integer() };
                if stays { Float32 } else { Float64 }
            }
            _ if a.is_numeric() && b.is_numeric() => Float64,
            (Timestamp(own, zone), Timestamp(other, other_zone)) => {
                Timestamp(if tick(*own) < tick(*other) { *own } else { *other }, zone.clone().or(other_zone.clone()))
            }
            (Date32, time @ Timestamp(..)) | (time @ Timestamp(..), Date32) => time.clone(),
            (List(own), List(other)) => {
                DataType::new_list(self.wider(own.data_type(), other.data_type(), purpose)?, true)
            }
            (Struct(own), Struct(other)) if own.len() == other.len() => {
                let fields = own.iter().zip(other).map(|(own, other)| {
                    Some(Field::clone(own).with_data_type(self.wider(own.data_type(), other.data_type(), purpose)?))
                });
                Struct(fields.collect::<Option<Vec<_>>>()?.into_iter().map(|it| it.with_nullable(true)).collect())
            }
            (Map(own, sorted), Map(other, _)) => {
                let Struct(parts) = self.wider(own.data_type(), other.data_type(), purpose)? else { return None };
                let parts = vec![Field::clone(&parts[0]).with_nullable(false), Field::clone(&parts[1])];
                Map(Arc::new(Field::clone(own).with_data_type(Struct(parts.into()))), *sorted)
            }
            _ => return None,
        })
    }
}
