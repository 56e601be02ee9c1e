//! Every cast to or from a timestamp.
//!
//! Arrow's own casts differ from SQL's: they print a `T`, round toward 1970 rather than down,
//! read a TIMESTAMP_LTZ's wall time as UTC, and turn numbers into times.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array, StringBuilder, new_null_array};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{DataType, Date32Type, Field, FieldRef, Int64Type, Time64MicrosecondType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl};

use crate::time::{
    DAY, Grid, Nanos, Zone, in_microseconds, out_of_range, parse_timestamp, raw_values, tick, ticks, typed_values,
    write_timestamp,
};
use crate::{Result, SqlState, type_name};

/// Whether a cast converts instants to a zone's wall time, wall times to instants, or neither.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shift<'a> {
    None,
    ToLocal(&'a Zone),
    ToInstant(&'a Zone),
}

impl Shift<'_> {
    fn apply(self, time: Nanos) -> Result<Nanos> {
        match self {
            Self::None => Ok(time),
            Self::ToLocal(zone) => zone.to_local(time),
            Self::ToInstant(zone) => zone.to_instant(time),
        }
    }
}

/// A cast in which at least one side is a timestamp.
#[derive(Debug, Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Convert {
    #[serde(with = "crate::serde_arrow::data_type")]
    from: DataType,
    #[serde(with = "crate::serde_arrow::data_type")]
    to: DataType,
    /// Set when exactly one side is a TIMESTAMP_LTZ.
    zone: Option<Zone>,
    /// Gives NULL instead of an error, as TRY_CAST does.
    lenient: bool,
    /// Whether excess fraction digits in a text are rounded, as in Postgres, instead of truncated.
    rounds: bool,
    name: String,
}

fn is_instant(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Timestamp(_, Some(_)))
}

impl Convert {
    /// The cast of `value`, moving between instants and wall times in `zone`.
    pub fn expr(value: Expr, from: &DataType, to: &DataType, zone: &Zone) -> Result<Expr> {
        Ok(if from == to { value } else { Self::new(from, to, zone, false)?.call(value) })
    }

    pub fn new(from: &DataType, to: &DataType, zone: &Zone, lenient: bool) -> Result<Self> {
        let timely = |it: &DataType| it.is_string() || matches!(it, DataType::Timestamp(..) | DataType::Date32);
        if !(timely(from) || from.is_null()) || !(timely(to) || matches!(to, DataType::Time64(TimeUnit::Microsecond))) {
            return Err(super::cannot_cast(from, to));
        }
        // The dialects differ only in how they read a wall time.
        let zone = if is_instant(from) { zone.in_dialect(crate::Dialect::Flink) } else { zone.clone() };
        let zone = (is_instant(from) != is_instant(to)).then_some(zone);
        let place = zone.as_ref().map(|zone| format!(" in {}", zone.name())).unwrap_or_default();
        Ok(Self {
            name: format!("{}cast<{}{place}>", if lenient { "try_" } else { "" }, type_name(to)),
            from: from.clone(),
            to: to.clone(),
            zone,
            lenient,
            rounds: false,
        })
    }

    /// The same cast, reading text as the dialect does.
    pub fn in_dialect(self, dialect: crate::Dialect) -> Self {
        let rounds = dialect == crate::Dialect::Postgres && self.from.is_string();
        Self { name: if rounds { format!("pg_{}", self.name) } else { self.name }, rounds, ..self }
    }

    pub fn call(self, value: Expr) -> Expr {
        ScalarUDF::from(self).call(vec![value])
    }

    pub fn from(&self) -> &DataType {
        &self.from
    }

    pub fn to(&self) -> &DataType {
        &self.to
    }

    pub fn shift(&self) -> Shift<'_> {
        match &self.zone {
            None => Shift::None,
            Some(zone) if is_instant(&self.from) => Shift::ToLocal(zone),
            Some(zone) => Shift::ToInstant(zone),
        }
    }

    /// The operand and the zone shift of `expr`, if it is a cast between timestamps that loses no milliseconds.
    pub fn keeping_milliseconds(expr: &Expr) -> Option<(&Expr, Shift<'_>)> {
        let (convert, value) = crate::call_of::<Self>(expr)?;
        let is_fine = |it: &DataType| matches!(it, DataType::Timestamp(unit, _) if *unit != TimeUnit::Second);
        (convert.is_lossless() || is_fine(&convert.from) && is_fine(&convert.to)).then(|| (value, convert.shift()))
    }

    /// Whether the cast goes from a timestamp to one that is at least as precise.
    pub fn is_lossless(&self) -> bool {
        matches!((&self.from, &self.to), (DataType::Timestamp(from, _), DataType::Timestamp(to, _)) if tick(*to) <= tick(*from))
    }

    /// The grid that a timestamp is rounded down to, when the result is a timestamp or a date.
    pub fn rounding(&self) -> Option<Grid> {
        match (&self.from, &self.to) {
            _ if self.lenient => None,
            (DataType::Timestamp(..), DataType::Timestamp(unit, _)) => Some(Grid::new(tick(*unit), 0)),
            (DataType::Timestamp(..), DataType::Date32) => Some(Grid::new(DAY, 0)),
            _ => None,
        }
    }

    pub fn run(&self, input: &ArrayRef) -> Result<ArrayRef> {
        match (input.data_type(), &self.to) {
            (DataType::Null, to) => Ok(new_null_array(to, input.len())),
            (DataType::Timestamp(..), to) => self.convert_timestamps(input, to),
            (DataType::Date32, DataType::Timestamp(unit, _)) => {
                let days = input.as_primitive::<Date32Type>();
                let values = days.try_unary(|day| ticks(self.shift().apply(Nanos::from(day) * DAY)?, *unit))?;
                typed_values(values, &self.to)
            }
            (_, DataType::Timestamp(unit, _)) => {
                let text = strict_cast(input, &DataType::Utf8)?;
                let values = text.as_string::<i32>().iter().map(|text| match text.map(|it| self.parse(it, *unit)) {
                    Some(Err(_)) if self.lenient => Ok(None),
                    value => value.transpose(),
                });
                typed_values(values.collect::<Result<Int64Array>>()?, &self.to)
            }
            (_, to) => strict_cast(input, to),
        }
    }

    /// As in Postgres, a TIMESTAMP takes the wall time as written and ignores an offset after it.
    fn parse(&self, text: &str, unit: TimeUnit) -> Result<i64> {
        let (wall, offset) = parse_timestamp(text).ok_or_else(|| {
            SqlState::InvalidDatetimeFormat
                .error(format!("invalid input for a timestamp: \"{text}\""))
                .with_hint("Write it as 2022-08-01 12:00:00.000.")
        })?;
        let wall = match unit {
            TimeUnit::Nanosecond => wall,
            _ if self.rounds => super::nearest(in_microseconds(wall), tick(unit)),
            _ => wall,
        };
        match offset {
            Some(offset) if is_instant(&self.to) => ticks(wall - offset, unit),
            _ => ticks(self.shift().apply(wall)?, unit),
        }
    }

    fn convert_timestamps(&self, input: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
        let (values, from) = raw_values(input)?;
        let shift = self.shift();
        let time = |value: i64| shift.apply(Nanos::from(value) * tick(from));
        let unmoved = self.zone.as_ref().is_none_or(|zone| zone.fixed_offset() == Some(0));
        match to {
            DataType::Timestamp(unit, _) if unmoved && *unit == from => typed_values(values, to),
            DataType::Timestamp(unit, _) if unmoved && tick(*unit) > tick(from) => {
                let ratio = (tick(*unit) / tick(from)) as i64;
                // Dividing by a constant is several times faster, and 1000 is the ratio of the units on disk and in
                // memory.
                let rounded = if ratio == 1000 {
                    values.unary(|it| it.div_euclid(1000))
                } else {
                    values.unary(|it| it.div_euclid(ratio))
                };
                typed_values(rounded, to)
            }
            DataType::Timestamp(unit, _) if unmoved && !self.lenient => {
                let ratio = (tick(from) / tick(*unit)) as i64;
                typed_values(values.try_unary(|value| value.checked_mul(ratio).ok_or_else(out_of_range))?, to)
            }
            DataType::Timestamp(unit, _) if self.lenient => {
                typed_values(values.unary_opt(|value| ticks(time(value).ok()?, *unit).ok()), to)
            }
            DataType::Timestamp(unit, _) => {
                typed_values(values.try_unary::<_, Int64Type, _>(|value| ticks(time(value)?, *unit))?, to)
            }
            DataType::Date32 if unmoved => {
                let per_day = (DAY / tick(from)) as i64;
                let day = |value: i64| i32::try_from(value.div_euclid(per_day)).map_err(|_| out_of_range());
                Ok(Arc::new(values.try_unary::<_, Date32Type, _>(day)?))
            }
            DataType::Date32 => {
                let day = |value| i32::try_from(time(value)?.div_euclid(DAY)).map_err(|_| out_of_range());
                Ok(Arc::new(values.try_unary::<_, Date32Type, _>(day)?))
            }
            DataType::Time64(_) => {
                let micros = |value| time(value).map(|time| (time.rem_euclid(DAY) / 1000) as i64);
                Ok(Arc::new(values.try_unary::<_, Time64MicrosecondType, _>(micros)?))
            }
            _ => {
                let mut out = StringBuilder::with_capacity(values.len(), values.len() * 26);
                let (mut text, mut printed) = (String::new(), None);
                for value in &values {
                    if let Some(value) = value.filter(|value| printed != Some(*value)) {
                        text.clear();
                        write_timestamp(&mut text, time(value)?, from)?;
                        printed = Some(value);
                    }
                    out.append_option(value.map(|_| &text));
                }
                strict_cast(&(Arc::new(out.finish()) as ArrayRef), to)
            }
        }
    }
}

fn strict_cast(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    Ok(cast_with_options(array, to, &strict)?)
}

/// Casts an array of any type as SQL's CAST does.
pub fn convert_array(array: &ArrayRef, to: &DataType, zone: &Zone) -> Result<ArrayRef> {
    match (array.data_type(), to) {
        (from, to) if from == to => Ok(array.clone()),
        (from @ DataType::Timestamp(..), _) | (from, DataType::Timestamp(..)) => {
            Convert::new(from, to, zone, false)?.run(array)
        }
        (DataType::Utf8, &crate::UUID) => crate::from_text(array.as_string().clone(), to, zone),
        (DataType::Decimal256(..) | &crate::UUID, DataType::Utf8) => {
            Ok(Arc::new(crate::print::to_text(array, crate::Dialect::Postgres, zone)?))
        }
        _ => strict_cast(array, to),
    }
}

impl ScalarUDFImpl for Convert {
    crate::any_arguments!();

    fn name(&self) -> &str {
        &self.name
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(self.to.clone())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs<'_>) -> datafusion::error::Result<FieldRef> {
        let nullable = self.lenient || args.arg_fields.iter().any(|field| field.is_nullable());
        Ok(Arc::new(Field::new(&self.name, self.to.clone(), nullable)))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        Ok(match &call.args[0] {
            ColumnarValue::Array(values) => ColumnarValue::Array(self.run(values)?),
            ColumnarValue::Scalar(value) => ScalarValue::try_from_array(&self.run(&value.to_array()?)?, 0)?.into(),
        })
    }
}
