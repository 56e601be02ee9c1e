//! Delta's deletion vectors, which delete rows without rewriting their file. Hopgate stores them inline in the log.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{BooleanArray, BooleanBufferBuilder};
use datafusion::arrow::buffer::BooleanBuffer;
use roaring::RoaringTreemap;
use serde_json::{Value, json};

use crate::DataFile;

const MAGIC: [u8; 4] = 1_681_511_377_u32.to_le_bytes();

pub(crate) fn descriptor(deleted: &RoaringTreemap) -> Value {
    let mut bytes = MAGIC.to_vec();
    // Writing to memory cannot fail.
    let _ = deleted.serialize_into(&mut bytes);
    let size = bytes.len();
    bytes.resize(size.next_multiple_of(4), 0);
    json!({"storageType": "i", "pathOrInlineDv": z85::encode(bytes), "sizeInBytes": size, "cardinality": deleted.len()})
}

/// Decodes an inline deletion vector. Returns `None` if it is not in the form that Hopgate writes.
pub(crate) fn parse(inline: &str) -> Option<RoaringTreemap> {
    RoaringTreemap::deserialize_from(z85::decode(inline).ok()?.strip_prefix(&MAGIC)?).ok()
}

impl DataFile {
    /// The number of rows in the Parquet file, including deleted ones.
    pub(crate) fn stored_rows(&self) -> u64 {
        self.rows + self.deleted.as_ref().map_or(0, |deleted| deleted.len())
    }

    /// The same file, with `deleted` as its whole deletion vector.
    pub(crate) fn without(&self, deleted: RoaringTreemap) -> Self {
        let rows = self.stored_rows().saturating_sub(deleted.len());
        Self { rows, deleted: (!deleted.is_empty()).then(|| Arc::new(deleted)), ..self.clone() }
    }

    /// The same file, with these row numbers deleted as well.
    pub fn without_rows(&self, numbers: impl IntoIterator<Item = u64>) -> Self {
        self.without(self.deleted() | numbers.into_iter().collect::<RoaringTreemap>())
    }

    /// The same file with no row deleted, so that a row's place in it is its row number.
    pub fn with_deleted_rows(&self) -> Self {
        self.without(RoaringTreemap::new())
    }

    /// For each row number, whether the row is live. `None` if all are.
    pub fn live_rows(&self) -> Option<BooleanBuffer> {
        self.mask(0..self.stored_rows()).map(|mask| mask.into_parts().0)
    }

    pub(crate) fn deleted(&self) -> RoaringTreemap {
        self.deleted.as_deref().cloned().unwrap_or_default()
    }

    /// The row numbers of the rows that are not deleted.
    pub(crate) fn live(&self) -> RoaringTreemap {
        let mut all = RoaringTreemap::new();
        all.insert_range(0..self.stored_rows());
        all - self.deleted()
    }

    /// A mask of the live rows in this range of row numbers, or `None` if all are live.
    pub(crate) fn mask(&self, places: Range<u64>) -> Option<BooleanArray> {
        let mut deleted = self.deleted.as_ref()?.iter();
        deleted.advance_to(places.start);
        let mut deleted = deleted.take_while(|place| places.contains(place)).peekable();
        deleted.peek()?;
        let mut mask = BooleanBufferBuilder::new(0);
        mask.append_n((places.end - places.start) as usize, true);
        deleted.for_each(|place| mask.set_bit((place - places.start) as usize, false));
        Some(mask.finish().into())
    }
}
