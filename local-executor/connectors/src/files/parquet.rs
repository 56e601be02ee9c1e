//! A Parquet file, a row group at a time. Only the bytes of the wanted columns and fields are fetched.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Fields};
use datafusion::parquet::arrow::ProjectionMask;
use datafusion::parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use datafusion::parquet::errors::ParquetError;
use hopgate_sql::{BATCH_ROWS, Result, SqlError, SqlState};
use hopgate_tables::storage::Input;

use super::Blob;
use crate::columns::{find, missing};

fn unreadable(error: impl Into<Box<dyn std::error::Error>>) -> SqlError {
    let error = error.into();
    match error.downcast_ref() {
        Some(ParquetError::External(cause)) if let Some(own) = cause.downcast_ref::<SqlError>() => own.clone(),
        _ => SqlState::DataException.error(format!("it is no readable Parquet file: {error}")),
    }
}

fn input(blob: &Arc<Blob>) -> Input {
    let blob = blob.clone();
    Input::ranged(blob.size, move |range| blob.read(range))
}

pub(crate) struct Parquet {
    blob: Arc<Blob>,
    metadata: ArrowReaderMetadata,
    leaves: Vec<usize>,
}

/// Whether a leaf at this path is needed for these fields.
fn is_needed(path: &[String], fields: &Fields) -> bool {
    let Some((name, rest)) = path.split_first() else { return true };
    find(fields.iter().map(|field| field.name()), name).is_some_and(|index| match fields[index].data_type() {
        DataType::Struct(inner) => is_needed(rest, inner),
        _ => true,
    })
}

impl Parquet {
    pub(crate) fn open(blob: Arc<Blob>, wanted: &Fields) -> Result<Self> {
        let metadata = ArrowReaderMetadata::load(&input(&blob), ArrowReaderOptions::new());
        let metadata = metadata.map_err(unreadable)?;
        let (names, paths) =
            (metadata.schema().fields().iter().map(|it| it.name()), metadata.parquet_schema().columns());
        let mut leaves: Vec<_> =
            (0..paths.len()).filter(|leaf| is_needed(paths[*leaf].path().parts(), wanted)).collect();
        for field in wanted {
            let root = find(names.clone(), field.name()).ok_or_else(|| missing(field.name(), names.clone()))?;
            let mut own = (0..paths.len()).filter(|leaf| metadata.parquet_schema().get_column_root_idx(*leaf) == root);
            // A ROW that has none of the wanted fields still tells where it is NULL.
            if !own.clone().any(|leaf| leaves.contains(&leaf)) {
                leaves.extend(own.next());
            }
        }
        Ok(Self { blob, leaves, metadata })
    }

    pub(crate) fn groups(&self) -> usize {
        self.metadata.metadata().num_row_groups()
    }

    pub(crate) fn read(&self, group: usize) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let columns = self.leaves.iter().map(|leaf| self.metadata.metadata().row_group(group).column(*leaf));
        let fetched = input(&self.blob).with_columns(columns)?;
        let reader = ParquetRecordBatchReaderBuilder::new_with_metadata(fetched, self.metadata.clone())
            .with_projection(ProjectionMask::leaves(self.metadata.parquet_schema(), self.leaves.iter().copied()))
            .with_row_groups(vec![group])
            .with_batch_size(BATCH_ROWS);
        Ok(reader.build().map_err(unreadable)?.map(|batch| batch.map_err(unreadable)))
    }
}
