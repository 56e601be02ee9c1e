//! Row hashes. The checksum is a stored format, and adding a column does not change it, since NULLs are skipped.

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use hopgate_types::{Result, SqlError};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::conform;
use crate::write::SEED;

/// Rows count as equal if their hashes are. One half has a secret seed, so that nobody can make two rows collide.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct RowHash {
    secret: u64,
    pub(super) checksum: u64,
}

impl std::hash::Hash for RowHash {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        state.write_u64(self.secret);
    }
}

pub(super) type ByKey<T> = std::collections::HashMap<RowHash, T, foldhash::fast::RandomState>;

/// Appends the bytes of one row's value.
type ValueBytes = Box<dyn Fn(usize, &mut Vec<u8>)>;

/// Hashes each row's values in `columns`, which are found by name.
pub(super) fn prints(batch: &RecordBatch, columns: &SchemaRef) -> Result<Vec<RowHash>> {
    let (spell, seed, mut bytes) = (fields(conform(batch, columns)?.columns())?, *SEED, Vec::new());
    let print = |row| {
        bytes.clear();
        spell(row, &mut bytes);
        RowHash { secret: xxh3_64_with_seed(&bytes, seed), checksum: xxh3_64(&bytes) }
    };
    Ok((0..batch.num_rows()).map(print).collect())
}

/// Encodes a row as the column number and value of each field that is not NULL, and then a zero.
fn fields(columns: &[ArrayRef]) -> Result<ValueBytes> {
    let all = columns.iter().map(|it| Ok((it.nulls().cloned(), value(it)?))).collect::<Result<Vec<_>>>()?;
    Ok(Box::new(move |row, out| {
        for (number, (nulls, spell)) in (1_u32..).zip(&all) {
            if nulls.as_ref().is_none_or(|it| it.is_valid(row)) {
                out.extend_from_slice(&number.to_le_bytes());
                spell(row, out);
            }
        }
        out.extend_from_slice(&[0; 4]);
    }))
}

/// Appends the encoding of a range of bytes or of list items.
type RangeBytes = Box<dyn Fn(std::ops::Range<usize>, &mut Vec<u8>)>;

fn value(column: &ArrayRef) -> Result<ValueBytes> {
    let sized = |offsets: OffsetBuffer<i32>, content: RangeBytes| -> ValueBytes {
        Box::new(move |row, out| {
            out.extend_from_slice(&(offsets[row + 1] - offsets[row]).to_le_bytes());
            content(offsets[row] as usize..offsets[row + 1] as usize, out);
        })
    };
    let items = |offsets: &OffsetBuffer<i32>, columns: &[ArrayRef]| {
        fields(columns)
            .map(|item| sized(offsets.clone(), Box::new(move |rows, out| rows.for_each(|row| item(row, out)))))
    };
    let text = |(offsets, bytes, _): (_, datafusion::arrow::buffer::Buffer, _)| {
        sized(offsets, Box::new(move |range, out| out.extend_from_slice(&bytes[range])))
    };
    Ok(match column.data_type() {
        fixed if let Some(width) = fixed.primitive_width() => {
            let data = column.to_data();
            let bytes = data.buffers()[0].slice(data.offset() * width);
            Box::new(move |row, out| out.extend_from_slice(&bytes[row * width..][..width]))
        }
        DataType::Boolean => {
            let values = column.as_boolean().values().clone();
            Box::new(move |row, out| out.push(values.value(row).into()))
        }
        DataType::Utf8 => text(column.as_string::<i32>().clone().into_parts()),
        DataType::Binary => text(column.as_binary::<i32>().clone().into_parts()),
        DataType::Struct(_) => fields(column.as_struct().columns())?,
        DataType::List(_) => items(column.as_list::<i32>().offsets(), &[column.as_list::<i32>().values().clone()])?,
        DataType::Map(..) => items(column.as_map().offsets(), column.as_map().entries().columns())?,
        other => return Err(SqlError::internal(format!("a table has a column of type {other}"))),
    })
}
