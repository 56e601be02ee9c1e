//! Keys that are equal, and ordered, exactly when SQL says that their values are.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, ListArray};
use datafusion::arrow::datatypes::{
    DataType, Decimal128Type, Field, Float32Type, Float64Type, IntervalMonthDayNanoType,
};

use crate::time::{DAY, Nanos};

pub const LENGTH: DataType = DataType::Decimal128(30, 0);

/// Whether values of this type can be equal though their bits are not.
pub fn has_other_key(data_type: &DataType) -> bool {
    data_type.is_floating() || matches!(data_type, DataType::Interval(_))
}

/// Normalizes values into keys: floats get one zero and one NaN, and intervals become lengths with 30-day months.
pub fn key_of(values: &ArrayRef) -> ArrayRef {
    if let Some(reals) = values.as_primitive_opt::<Float32Type>() {
        Arc::new(reals.unary::<_, Float32Type>(|it| if it.is_nan() { f32::NAN } else { it + 0.0 }))
    } else if let Some(doubles) = values.as_primitive_opt::<Float64Type>() {
        Arc::new(doubles.unary::<_, Float64Type>(|it| if it.is_nan() { f64::NAN } else { it + 0.0 }))
    } else if let Some(intervals) = values.as_primitive_opt::<IntervalMonthDayNanoType>() {
        let lengths = intervals.unary::<_, Decimal128Type>(|it| {
            (Nanos::from(it.months) * 30 + Nanos::from(it.days)) * DAY + Nanos::from(it.nanoseconds)
        });
        Arc::new(lengths.with_data_type(LENGTH))
    } else if let Some(lists) = values.as_list_opt::<i32>().filter(|it| has_other_key(it.values().data_type())) {
        let items = key_of(lists.values());
        let field = Field::new_list_field(items.data_type().clone(), true);
        Arc::new(ListArray::new(field.into(), lists.offsets().clone(), items, lists.nulls().cloned()))
    } else {
        values.clone()
    }
}
