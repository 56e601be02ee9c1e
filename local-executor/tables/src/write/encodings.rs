//! Chooses how each column of a data file is encoded.

use std::collections::HashSet;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Int64Type, Schema};
use datafusion::parquet::arrow::ArrowSchemaConverter;
use datafusion::parquet::basic::{Compression, Encoding, Type};
use datafusion::parquet::errors::ParquetError;
use datafusion::parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use datafusion::parquet::schema::types::ColumnPath;

/// The number of rows from which an encoding is chosen.
const SAMPLE_ROWS: std::ops::RangeInclusive<usize> = 1024..=8192;

/// The properties of a file with the columns of `stored`, which begins with the rows of `sample`.
pub(super) fn encodings(stored: &Schema, sample: &RecordBatch) -> Result<WriterPropertiesBuilder, ParquetError> {
    let mut properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
    for field in stored.fields() {
        if matches!(field.data_type(), DataType::Timestamp(..))
            || sample.column_by_name(field.name()).is_some_and(packs_well)
        {
            let column = ColumnPath::new(vec![field.name().clone()]);
            properties = properties
                .set_column_dictionary_enabled(column.clone(), false)
                .set_column_compression(column.clone(), Compression::UNCOMPRESSED)
                .set_column_encoding(column, Encoding::DELTA_BINARY_PACKED);
        }
    }
    // Statistics leave out NaN, which is above every number, so a reader that trusted them would skip rows.
    let leaves = ArrowSchemaConverter::new().convert(stored)?;
    for leaf in leaves.columns().iter().filter(|leaf| matches!(leaf.physical_type(), Type::FLOAT | Type::DOUBLE)) {
        properties = properties.set_column_statistics_enabled(leaf.path().clone(), EnabledStatistics::None);
    }
    Ok(properties)
}

/// Whether these are integers that bit-packing stores better than a dictionary would: many distinct ones in a narrow
/// range, or hardly any that repeat. Their dictionary would be as large as the column, and has to be decompressed.
fn packs_well(column: &ArrayRef) -> bool {
    if !matches!(column.data_type(), DataType::Int32 | DataType::Int64) || column.len() < *SAMPLE_ROWS.start() {
        return false;
    }
    let Ok(sample) = cast(&column.slice(0, column.len().min(*SAMPLE_ROWS.end())), &DataType::Int64) else {
        return false;
    };
    let distinct: HashSet<_> = sample.as_primitive::<Int64Type>().iter().flatten().collect();
    let range = distinct.iter().min().zip(distinct.iter().max()).map_or(0, |(least, most)| most.abs_diff(*least));
    distinct.len() > sample.len() / 32 * 31 || distinct.len() > sample.len() / 5 && range < 1 << 24
}
