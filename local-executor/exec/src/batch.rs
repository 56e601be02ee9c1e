//! The size of batches.

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::datatypes::DataType;

use crate::memory::batch_bytes;

/// The usual rows in a batch. With a few columns, they stay in a core's cache from one operator to the next.
pub const BATCH_ROWS: usize = 8192;

pub fn rows_per_batch(row_bytes: usize) -> usize {
    (batch_bytes() / row_bytes.max(1)).clamp(1, BATCH_ROWS)
}

/// About the size of a batch's own rows, though its buffers may be shared with many more.
pub fn bytes_of(batch: &RecordBatch) -> usize {
    batch.columns().iter().map(|column| bytes_in(column)).sum()
}

pub fn bytes_in(column: &dyn Array) -> usize {
    match column.data_type() {
        fixed if let Some(width) = fixed.primitive_width() => column.len() * width,
        DataType::List(_) => {
            let (lists, offsets) = (column.as_list::<i32>(), column.as_list::<i32>().offsets());
            let items = lists.values().slice(offsets[0] as usize, (offsets[column.len()] - offsets[0]) as usize);
            size_of_val(&offsets[..]) + bytes_in(&items)
        }
        DataType::Struct(_) => column.as_struct().columns().iter().map(|part| bytes_in(part)).sum(),
        _ => column.to_data().get_slice_memory_size().unwrap_or_else(|_| column.get_array_memory_size()),
    }
}
