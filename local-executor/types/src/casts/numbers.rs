//! Casts among numbers and booleans. In a cast to an integer, Postgres rounds and Flink truncates.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float32Array, Float64Array};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type, i256};

use super::Caster;
use crate::numeric::{Decimal, Rounding, decimals, digits_of, fits, from_unscaled, out_of_range_for, rescale};
use crate::{Dialect, Result};

impl Caster<'_> {
    pub(super) fn cast_number(self, array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
        match array.data_type() {
            DataType::Boolean => self.cast_number(&cast(array, &DataType::Int32)?, to),
            from if from.is_floating() => self.cast_floats(array, to),
            _ => self.cast_exact(array, to),
        }
    }

    fn each<T, A: FromIterator<Option<T>>>(self, array: &dyn Array, one: impl Fn(usize) -> Result<T>) -> Result<A> {
        (0..array.len()).map(|row| if array.is_null(row) { Ok(None) } else { self.settle(one(row)) }).collect()
    }

    fn cast_exact(self, array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
        let value = decimals(array)?;
        Ok(match to {
            DataType::Boolean => {
                Arc::new(self.each::<_, BooleanArray>(array, |row| Ok(value(row).digits != i256::ZERO))?)
            }
            DataType::Float64 => Arc::new(self.each::<_, Float64Array>(array, |row| Ok(value(row).to_f64()))?),
            // Going through a double would round twice.
            DataType::Float32 => {
                Arc::new(self.each::<_, Float32Array>(array, |row| {
                    Ok(value(row).to_string().parse::<f32>().unwrap_or(f32::NAN))
                })?)
            }
            _ => from_unscaled(self.each(array, |row| self.fitted(value(row), to))?, to)?,
        })
    }

    /// The unscaled value of a number in the exact type `to`, or an error if it is out of range.
    pub(super) fn fitted(self, value: Decimal, to: &DataType) -> Result<i256> {
        let cuts_off = to.is_integer() && self.dialect == Dialect::Flink;
        let rounding = if cuts_off { Rounding::TowardZero } else { Rounding::HalfAwayFromZero };
        let digits = rescale(value.digits, value.scale, digits_of(to).1, rounding).ok();
        digits.filter(|it| fits(*it, to)).ok_or_else(|| out_of_range_for(to))
    }

    fn cast_floats(self, array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
        let (is_real, doubles) = (*array.data_type() == DataType::Float32, cast(array, &DataType::Float64)?);
        let value = |row| doubles.as_primitive::<Float64Type>().value(row);
        let digits = |value: f64| match (self.dialect, to.is_integer(), is_real) {
            (Dialect::Postgres, true, _) => format!("{:.0}", value.round_ties_even()),
            (Dialect::Flink, true, _) => format!("{:.0}", value.trunc()),
            // Postgres trusts 6 digits of a REAL and 15 of a DOUBLE.
            (Dialect::Postgres, _, true) => format!("{value:.5e}"),
            (Dialect::Postgres, _, false) => format!("{value:.14e}"),
            (Dialect::Flink, ..) => format!("{value:e}"),
        };
        let exact = |value: f64| match value.round_ties_even() {
            whole if to.is_integer() && self.dialect == Dialect::Postgres && whole.abs() < 1e18 => {
                Some(Decimal::new(whole as i64, 0))
            }
            _ => Decimal::parse(&digits(value)),
        };
        Ok(match to {
            DataType::Boolean => Arc::new(self.each::<_, BooleanArray>(array, |row| Ok(value(row) != 0.0))?),
            DataType::Float64 => doubles.clone(),
            DataType::Float32 => Arc::new(self.each::<_, Float32Array>(array, |row| self.narrowed(value(row)))?),
            _ => {
                let one = |row| self.fitted(exact(value(row)).ok_or_else(|| out_of_range_for(to))?, to);
                from_unscaled(self.each(array, one)?, to)?
            }
        })
    }

    fn narrowed(self, value: f64) -> Result<f32> {
        let real = value as f32;
        let is_lost = real.is_infinite() && value.is_finite() || real == 0.0 && value != 0.0;
        if is_lost && self.dialect == Dialect::Postgres { Err(out_of_range_for(&DataType::Float32)) } else { Ok(real) }
    }
}
