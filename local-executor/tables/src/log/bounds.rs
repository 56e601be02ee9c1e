//! The least and greatest values of a file's columns, as the Delta log has them for other engines to skip files by.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::compute::{SortOptions, sort};
use datafusion::arrow::datatypes::Schema;
use datafusion::arrow::temporal_conversions::{date32_to_datetime, timestamp_ms_to_datetime};
use datafusion::common::ScalarValue;
use datafusion::parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use datafusion::parquet::file::metadata::RowGroupMetaData;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Delta's own writers go no further by default.
const MOST_COLUMNS: usize = 32;

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct ColumnBounds {
    #[serde(skip_serializing_if = "Map::is_empty")]
    min_values: Map<String, Value>,
    #[serde(skip_serializing_if = "Map::is_empty")]
    max_values: Map<String, Value>,
    #[serde(skip_serializing_if = "Map::is_empty")]
    null_count: Map<String, Value>,
}

impl ColumnBounds {
    /// The form in which a file keeps them, which takes far less memory.
    pub(super) fn packed(&self) -> Option<Arc<str>> {
        serde_json::to_string(self).ok().filter(|_| !self.null_count.is_empty()).map(Arc::from)
    }

    pub(super) fn unpacked(text: Option<&str>) -> Self {
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }
}

/// A time in whole milliseconds, rounded outward. Years that do not have four digits are left out.
fn json_of(bound: ScalarValue, is_greatest: bool) -> Option<Value> {
    let has_four_digits = |text: &String| text.find('-') == Some(4) && !text.starts_with("0000");
    Some(match bound {
        ScalarValue::Int8(it) => it?.into(),
        ScalarValue::Int16(it) => it?.into(),
        ScalarValue::Int32(it) => it?.into(),
        ScalarValue::Int64(it) => it?.into(),
        ScalarValue::Utf8(it) => it?.into(),
        ScalarValue::Date32(it) => Some(date32_to_datetime(it?)?.date().to_string()).filter(has_four_digits)?.into(),
        ScalarValue::TimestampMicrosecond(micros, zone) => {
            let millis = micros?.checked_add(if is_greatest { 999 } else { 0 })?.div_euclid(1000);
            let (time, zone) = (timestamp_ms_to_datetime(millis)?, if zone.is_some() { "Z" } else { "" });
            Some(format!("{}{zone}", time.format("%Y-%m-%dT%H:%M:%S%.3f"))).filter(has_four_digits)?.into()
        }
        _ => return None,
    })
}

/// The packed bounds of a file that has these row groups.
pub(crate) fn bounds_of(schema: &Schema, row_groups: &[RowGroupMetaData]) -> Option<Arc<str>> {
    let (parquet, mut bounds) = (row_groups.first()?.schema_descr(), ColumnBounds::default());
    for field in schema.fields().iter().take(MOST_COLUMNS).filter(|it| !it.data_type().is_nested()) {
        let statistics =
            StatisticsConverter::try_new(field.name(), schema, parquet).ok()?.with_missing_null_counts_as_zero(false);
        let nulls = statistics.row_group_null_counts(row_groups).ok()?;
        if nulls.null_count() > 0 {
            continue;
        }
        bounds.null_count.insert(field.name().clone(), nulls.values().iter().sum::<u64>().into());
        // A row group of only NULLs has no bounds, and needs none.
        let empty = row_groups.iter().zip(nulls.values()).filter(|(it, nulls)| it.num_rows() as u64 == **nulls).count();
        let outermost = |each: ArrayRef, descending| {
            let sorted = sort(&each, Some(SortOptions { descending, nulls_first: false })).ok()?;
            json_of(ScalarValue::try_from_array(&sorted, 0).ok().filter(|_| each.null_count() == empty)?, descending)
        };
        let (least, greatest) =
            (statistics.row_group_mins(row_groups).ok()?, statistics.row_group_maxes(row_groups).ok()?);
        if let Some((least, greatest)) = outermost(least, false).zip(outermost(greatest, true)) {
            bounds.min_values.insert(field.name().clone(), least);
            bounds.max_values.insert(field.name().clone(), greatest);
        }
    }
    bounds.packed()
}
