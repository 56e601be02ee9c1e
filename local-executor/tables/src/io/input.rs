//! Input for the Parquet reader. Where each read is a remote request, a column chunk is fetched in one request.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use datafusion::parquet::errors::ParquetError;
use datafusion::parquet::file::metadata::ColumnChunkMetaData;
use datafusion::parquet::file::reader::{ChunkReader, Length};
use hopgate_exec::block_in_place;
use hopgate_types::Result;
use object_store::ObjectStoreExt;

use super::{Location, on};

/// A column chunk of this many bytes or more is fetched page by page.
const LARGEST_FETCH: i64 = 32 << 20;

type Fetch = dyn Fn(Range<u64>) -> Result<Bytes> + Send + Sync;

pub struct FileInput(InputKind);

enum InputKind {
    File(File),
    /// The file's size, the function that fetches a range, and the prefetched ranges with their start offsets.
    Ranged(u64, Arc<Fetch>, Vec<(u64, Bytes)>),
}

impl Location {
    pub(crate) fn open(&self, size: u64) -> Result<FileInput> {
        Ok(match self.clone() {
            Self::Local(path) => FileInput(InputKind::File(on("open", &path, File::open(&path))?)),
            Self::S3(it) => {
                FileInput::ranged(size, move |range| it.on("read", block_in_place(it.store.get_range(&it.path, range))))
            }
        })
    }
}

impl FileInput {
    pub fn ranged(size: u64, fetch: impl Fn(Range<u64>) -> Result<Bytes> + Send + Sync + 'static) -> Self {
        Self(InputKind::Ranged(size, Arc::new(fetch), Vec::new()))
    }

    /// Prefetches the column chunks that are about to be read. It does nothing for a local file.
    pub fn with_columns<'a>(mut self, columns: impl Iterator<Item = &'a ColumnChunkMetaData>) -> Result<Self> {
        if let InputKind::Ranged(_, fetch, fetched) = &mut self.0 {
            for column in columns.filter(|column| (1..LARGEST_FETCH).contains(&column.compressed_size())) {
                let start = column.dictionary_page_offset().unwrap_or(column.data_page_offset()).unsigned_abs();
                fetched.push((start, fetch(start..start.saturating_add(column.compressed_size().unsigned_abs()))?));
            }
        }
        Ok(self)
    }
}

fn starting_at(fetched: &[(u64, Bytes)], start: u64) -> Option<Bytes> {
    let (first, bytes) = fetched.iter().find(|(first, bytes)| (*first..first + bytes.len() as u64).contains(&start))?;
    Some(bytes.slice((start - first) as usize..))
}

impl Length for FileInput {
    fn len(&self) -> u64 {
        match &self.0 {
            InputKind::File(file) => file.len(),
            InputKind::Ranged(size, ..) => *size,
        }
    }
}

impl ChunkReader for FileInput {
    type T = Box<dyn Read>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(match &self.0 {
            InputKind::File(file) => Box::new(file.get_read(start)?),
            InputKind::Ranged(size, _, fetched) => {
                let rest = || self.get_bytes(start, size.saturating_sub(start).min(1 << 20) as usize);
                Box::new(starting_at(fetched, start).map_or_else(rest, Ok)?.reader())
            }
        })
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        match &self.0 {
            InputKind::File(file) => file.get_bytes(start, length),
            InputKind::Ranged(_, fetch, fetched) => {
                match starting_at(fetched, start).filter(|bytes| bytes.len() >= length) {
                    Some(bytes) => Ok(bytes.slice(..length)),
                    None => fetch(start..start.saturating_add(length as u64))
                        .map_err(|error| ParquetError::External(error.into())),
                }
            }
        }
    }
}
