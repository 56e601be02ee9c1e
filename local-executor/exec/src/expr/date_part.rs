//! One field of a timestamp, as a number.

use std::sync::Arc;

use chrono::Datelike;
use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{DataType, Decimal128Type, Int64Type, TimeUnit};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDFImpl};
use hopgate_types::time::{DAY, Grid, HOUR, MINUTE, MONDAY, Nanos, SECOND, calendar, raw_values, tick};
use hopgate_types::{Dialect, Result, any_arguments};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum DatePart {
    /// With its fraction, as Postgres has it.
    Epoch,
    /// Cut off toward 1970, as Flink has it.
    WholeEpoch,
    Year,
    IsoYear,
    Quarter,
    Month,
    Week,
    DayOfYear,
    Day,
    /// Sunday is 0, as `date_part('dow', …)` has it in Postgres.
    Dow,
    /// Sunday is 1, as `EXTRACT(DOW …)` and `DAYOFWEEK` have it in Flink.
    DayOfWeek,
    IsoDow,
    Hour,
    Minute,
    Second,
}

const NAMES: [(&str, DatePart); 15] = [
    ("epoch", DatePart::Epoch),
    ("whole_epoch", DatePart::WholeEpoch),
    ("year", DatePart::Year),
    ("isoyear", DatePart::IsoYear),
    ("quarter", DatePart::Quarter),
    ("month", DatePart::Month),
    ("week", DatePart::Week),
    ("doy", DatePart::DayOfYear),
    ("day", DatePart::Day),
    ("dow", DatePart::Dow),
    ("dayofweek", DatePart::DayOfWeek),
    ("isodow", DatePart::IsoDow),
    ("hour", DatePart::Hour),
    ("minute", DatePart::Minute),
    ("second", DatePart::Second),
];

impl DatePart {
    /// The part that the name `field` means in `dialect`, if any.
    pub fn named(field: &str, dialect: Dialect) -> Option<Self> {
        match (field, dialect) {
            ("epoch", Dialect::Flink) => Some(Self::WholeEpoch),
            ("dow", Dialect::Flink) => Some(Self::DayOfWeek),
            ("second", Dialect::Postgres) => None,
            _ => NAMES.iter().find(|(name, _)| *name == field).map(|(_, part)| *part),
        }
    }

    pub fn result_type(self, time: &DataType) -> DataType {
        match (self, time) {
            (Self::Epoch, DataType::Timestamp(unit, _)) => Self::epoch_type(*unit),
            _ => DataType::Int64,
        }
    }

    pub fn is_epoch(self) -> bool {
        matches!(self, Self::Epoch | Self::WholeEpoch)
    }

    /// The decimal type that holds seconds with their fraction exactly.
    fn epoch_type(unit: TimeUnit) -> DataType {
        let digits = (SECOND / tick(unit)).ilog10() as u8;
        DataType::Decimal128(19, digits as i8)
    }

    /// The edges at which the field counts up, and after how long it is 0 again, if that is fixed.
    pub fn cycle(self) -> (Grid, Option<Nanos>) {
        let (step, period) = match self {
            Self::Week | Self::IsoYear => return (Grid::new(7 * DAY, MONDAY), None),
            Self::Epoch | Self::WholeEpoch => (SECOND, None),
            Self::Hour => (HOUR, Some(DAY)),
            Self::Minute => (MINUTE, Some(HOUR)),
            Self::Second => (SECOND, Some(MINUTE)),

            _ => (DAY, None),
        };
        (Grid::new(step, 0), period)
    }

    pub fn of(self, time: Nanos) -> Result<i64> {
        if let (grid, Some(period)) = self.cycle() {
            return Ok((time.rem_euclid(period) / grid.width()) as i64);
        }
        let date = calendar(time)?;
        Ok(match self {
            Self::WholeEpoch => (time / SECOND) as i64,
            Self::Year => date.year().into(),
            Self::IsoYear => date.iso_week().year().into(),
            Self::Quarter => date.quarter().into(),
            Self::Month => date.month().into(),
            Self::Week => date.iso_week().week().into(),
            Self::DayOfYear => date.ordinal().into(),
            Self::Dow => date.weekday().num_days_from_sunday().into(),
            Self::DayOfWeek => date.weekday().number_from_sunday().into(),
            Self::IsoDow => date.weekday().number_from_monday().into(),
            _ => date.day().into(),
        })
    }

    fn run(self, input: &ArrayRef) -> Result<ArrayRef> {
        let (values, unit) = raw_values(input)?;
        Ok(match self {
            Self::Epoch => {
                Arc::new(values.unary::<_, Decimal128Type>(i128::from).with_data_type(Self::epoch_type(unit)))
            }
            _ => Arc::new(values.try_unary::<_, Int64Type, _>(|value| self.of(Nanos::from(value) * tick(unit)))?),
        })
    }
}

impl ScalarUDFImpl for DatePart {
    any_arguments!();

    fn name(&self) -> &str {
        NAMES.iter().find(|(_, part)| part == self).map_or("", |(name, _)| name)
    }

    fn return_type(&self, types: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(self.result_type(&types[0]))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        super::result_size::on_arrays(&call.args, |args| self.run(&args[0]))
    }
}
