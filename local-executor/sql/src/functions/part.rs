//! One field of a timestamp, as a number.

use std::sync::Arc;

use chrono::Datelike;
use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{DataType, Decimal128Type, Int64Type, TimeUnit};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDFImpl};

use super::bucketing::MONDAY;
use crate::time::{DAY, Grid, HOUR, MILLISECOND, MINUTE, Nanos, SECOND, calendar, raw_values, tick};
use crate::{Result, SqlState};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) enum Part {
    Epoch,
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
    Millisecond,
    Microsecond,
}

const NAMES: [(&str, Part); 16] = [
    ("epoch", Part::Epoch),
    ("year", Part::Year),
    ("isoyear", Part::IsoYear),
    ("quarter", Part::Quarter),
    ("month", Part::Month),
    ("week", Part::Week),
    ("doy", Part::DayOfYear),
    ("day", Part::Day),
    ("dow", Part::Dow),
    ("dayofweek", Part::DayOfWeek),
    ("isodow", Part::IsoDow),
    ("hour", Part::Hour),
    ("minute", Part::Minute),
    ("second", Part::Second),
    ("millisecond", Part::Millisecond),
    ("microsecond", Part::Microsecond),
];

impl Part {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let lower = text.to_lowercase();
        let found = NAMES.iter().find(|(name, _)| *name == lower.trim_end_matches('s'));
        found.map(|(_, part)| *part).ok_or_else(|| {
            SqlState::InvalidParameterValue
                .error(format!("\"{text}\" is not a field of a time"))
                .suggesting(text, NAMES.map(|(name, _)| name))
        })
    }

    pub(crate) fn is_epoch(self) -> bool {
        self == Self::Epoch
    }

    /// Seconds with their fraction, exactly.
    pub(super) fn epoch_type(unit: TimeUnit) -> DataType {
        let digits = (SECOND / tick(unit)).ilog10() as u8;
        DataType::Decimal128(19, digits as i8)
    }

    /// The edges at which the field counts up, and after how long it is 0 again, if that is fixed.
    pub(crate) fn cycle(self) -> (Grid, Option<Nanos>) {
        let (step, period) = match self {
            Self::Week | Self::IsoYear => return (Grid::new(7 * DAY, MONDAY), None),
            Self::Epoch => (SECOND, None),
            Self::Hour => (HOUR, Some(DAY)),
            Self::Minute => (MINUTE, Some(HOUR)),
            Self::Second => (SECOND, Some(MINUTE)),
            Self::Millisecond => (MILLISECOND, Some(MINUTE)),
            Self::Microsecond => (1000, Some(MINUTE)),
            _ => (DAY, None),
        };
        (Grid::new(step, 0), period)
    }

    fn of(self, time: Nanos) -> Result<i64> {
        if let (grid, Some(period)) = self.cycle() {
            return Ok((time.rem_euclid(period) / grid.width()) as i64);
        }
        let date = calendar(time)?;
        Ok(match self {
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

impl ScalarUDFImpl for Part {
    super::any_arguments!();

    fn name(&self) -> &str {
        NAMES.iter().find(|(_, part)| part == self).map_or("", |(name, _)| name)
    }

    fn return_type(&self, types: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(match (self, &types[0]) {
            (Self::Epoch, DataType::Timestamp(unit, _)) => Self::epoch_type(*unit),
            _ => DataType::Int64,
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        super::on_arrays(&call.args, |args| self.run(&args[0]))
    }
}
