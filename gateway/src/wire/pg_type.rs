//! The Postgres type as which each of ours travels.

use datafusion::arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use hopgate_executor::sql::time::{DAY, Nanos, SECOND, Zone, tick};
use hopgate_executor::sql::{Result, SqlError};

/// Binary dates and timestamps count from 2000.
pub(super) const DAYS_TO_2000: i32 = 10_957;
pub(super) const MICROS_TO_2000: i64 = (DAYS_TO_2000 as Nanos * DAY / 1000) as i64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum PgType {
    Bool = 16,
    Bytea = 17,
    Int8 = 20,
    Int2 = 21,
    Int4 = 23,
    Text = 25,
    Float4 = 700,
    Float8 = 701,
    Date = 1082,
    Time = 1083,
    Timestamp = 1114,
    Timestamptz = 1184,
    Interval = 1186,
    Numeric = 1700,
}

impl PgType {
    /// What Postgres has no scalar type for travels as text.
    pub(super) fn of(data_type: &DataType) -> Self {
        match data_type {
            DataType::Boolean => Self::Bool,
            DataType::Int8 | DataType::Int16 | DataType::UInt8 => Self::Int2,
            DataType::Int32 | DataType::UInt16 => Self::Int4,
            DataType::Int64 | DataType::UInt32 | DataType::UInt64 => Self::Int8,
            DataType::Float16 | DataType::Float32 => Self::Float4,
            DataType::Float64 => Self::Float8,
            DataType::Date32 | DataType::Date64 => Self::Date,
            DataType::Time32(_) | DataType::Time64(_) => Self::Time,
            DataType::Timestamp(_, None) => Self::Timestamp,
            DataType::Timestamp(_, Some(_)) => Self::Timestamptz,
            DataType::Interval(_) | DataType::Duration(_) => Self::Interval,
            DataType::Dictionary(_, values) => Self::of(values),
            decimal if decimal.is_decimal() => Self::Numeric,
            binary if binary.is_binary() => Self::Bytea,
            _ => Self::Text,
        }
    }

    /// The type that a client declares for a parameter, if it declares one.
    pub(super) fn of_parameter(oid: u32) -> Result<Option<Self>> {
        use PgType::*;
        let all = [
            Bool,
            Bytea,
            Int8,
            Int2,
            Int4,
            Text,
            Float4,
            Float8,
            Date,
            Time,
            Timestamp,
            Timestamptz,
            Interval,
            Numeric,
        ];
        match oid {
            // None, and `unknown`.
            0 | 705 => Ok(None),
            // `name`, `bpchar` and `varchar`.
            19 | 1042 | 1043 => Ok(Some(Text)),
            _ => match all.into_iter().find(|kind| kind.oid() == oid) {
                Some(kind) => Ok(Some(kind)),
                None => Err(SqlError::unsupported(format!("a parameter of the Postgres type {oid}"))),
            },
        }
    }

    pub(super) fn oid(self) -> u32 {
        self as u32
    }

    pub(super) fn size(self) -> i16 {
        match self {
            Self::Bool => 1,
            Self::Int2 => 2,
            Self::Int4 | Self::Float4 | Self::Date => 4,
            Self::Int8 | Self::Float8 | Self::Time | Self::Timestamp | Self::Timestamptz => 8,
            Self::Interval => 16,
            Self::Bytea | Self::Text | Self::Numeric => -1,
        }
    }

    /// A type's precision and scale, as Postgres packs them.
    pub(super) fn modifier(data_type: &DataType) -> i32 {
        match data_type {
            DataType::Decimal128(precision, scale @ 0..) => (i32::from(*precision) << 16 | i32::from(*scale)) + 4,
            DataType::Timestamp(unit, _) => (SECOND / tick(*unit)).ilog10().min(6) as i32,
            _ => -1,
        }
    }

    /// The type that holds its values. A decimal takes its real scale from its value.
    pub(super) fn data_type(self, zone: &Zone) -> DataType {
        match self {
            Self::Bool => DataType::Boolean,
            Self::Bytea => DataType::Binary,
            Self::Int2 => DataType::Int16,
            Self::Int4 => DataType::Int32,
            Self::Int8 => DataType::Int64,
            Self::Text => DataType::Utf8,
            Self::Float4 => DataType::Float32,
            Self::Float8 => DataType::Float64,
            Self::Date => DataType::Date32,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Timestamptz => DataType::Timestamp(TimeUnit::Microsecond, Some(zone.name().clone())),
            Self::Interval => DataType::Interval(IntervalUnit::MonthDayNano),
            Self::Numeric => DataType::Decimal128(38, 10),
        }
    }
}
