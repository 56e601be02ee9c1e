//! Reads a Parquet file a row group at a time. Only the bytes of the wanted columns and fields are fetched.

use std::cell::RefCell;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::parquet::arrow::ProjectionMask;
use datafusion::parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use datafusion::parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use datafusion::parquet::basic::Type;
use datafusion::parquet::errors::ParquetError;
use datafusion::parquet::file::metadata::RowGroupMetaData;
use hopgate_exec::{BATCH_ROWS, ColumnRanges};
use hopgate_tables::io::FileInput;
use hopgate_types::{Result, SqlError, SqlState, map_leaves};

use crate::{batch, conform_batch, find, holds};

pub fn unreadable(error: impl Into<Box<dyn std::error::Error>>) -> SqlError {
    let error = error.into();
    match error.downcast_ref() {
        Some(ParquetError::External(cause)) if let Some(own) = cause.downcast_ref::<SqlError>() => own.clone(),
        _ => SqlState::DataException.error(format!("it is no readable Parquet file: {error}")),
    }
}

/// A file's metadata with its INT96 columns read in `unit`, and whether it has any. Nanoseconds overflow after 2262.
pub fn with_int96(metadata: ArrowReaderMetadata, unit: TimeUnit) -> Result<(ArrowReaderMetadata, bool), ParquetError> {
    let leaves = metadata.parquet_schema().columns();
    if leaves.iter().all(|leaf| leaf.physical_type() != Type::INT96) {
        return Ok((metadata, false));
    }
    let plain = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let (inferred, leaves) =
        (ArrowReaderMetadata::try_new(metadata.metadata().clone(), plain.clone())?, RefCell::new(leaves.iter()));
    let retyped = |leaf: &DataType| match leaves.borrow_mut().next().map(|it| it.physical_type()) {
        Some(Type::INT96) => DataType::Timestamp(unit, None),
        _ => leaf.clone(),
    };
    let fields = inferred
        .schema()
        .fields()
        .iter()
        .map(|it| it.as_ref().clone().with_data_type(map_leaves(it.data_type(), &retyped)));
    let options = plain.with_schema(Arc::new(Schema::new(fields.collect::<Fields>())));
    ArrowReaderMetadata::try_new(metadata.metadata().clone(), options).map(|it| (it, true))
}

/// Opens the same file anew for each reader.
pub type OpenInput = Box<dyn Fn() -> FileInput + Send + Sync>;

pub struct ParquetFile {
    input: OpenInput,
    metadata: ArrowReaderMetadata,
    leaves: Vec<usize>,
    /// For wanted nanosecond columns that may be INT96: their names, and the metadata that reads them in nanoseconds.
    finer: Option<(Vec<String>, ArrowReaderMetadata)>,
}

/// Whether a leaf at this path is needed for these fields.
fn is_needed(path: &[String], fields: &Fields) -> bool {
    let Some((name, rest)) = path.split_first() else { return true };
    find(fields.iter().map(|field| field.name()), name).is_some_and(|index| match fields[index].data_type() {
        DataType::Struct(inner) => is_needed(rest, inner),
        _ => true,
    })
}

/// Replaces the named columns of `coarse` by those of `fine`, the same rows in nanoseconds. Fails if a time overflows.
fn refined(coarse: RecordBatch, fine: RecordBatch, names: &[String]) -> Result<RecordBatch> {
    let columns = coarse.schema_ref().fields().iter().enumerate().map(|(place, field)| {
        let (name, [coarse, fine]) = (field.name().clone(), [&coarse, &fine].map(|it| it.column(place).clone()));
        if find(names.iter(), &name).is_none() {
            return Ok((name, coarse));
        }
        let checked =
            cast_with_options(&coarse, fine.data_type(), &CastOptions { safe: false, ..CastOptions::default() });
        let beyond = format!("column \"{name}\": a time is beyond the range of TIMESTAMP(9)");
        checked
            .map(|_| (name, fine))
            .map_err(|_| SqlState::DataException.error(beyond).with_hint("Declare it as TIMESTAMP(6)."))
    });
    batch(columns.collect::<Result<Vec<_>>>()?, coarse.num_rows())
}

impl ParquetFile {
    /// Reads the file's footer. Any `wanted` columns that the file lacks are left out.
    pub fn open(input: OpenInput, wanted: &Fields) -> Result<Self> {
        let stored = ArrowReaderMetadata::load(&input(), ArrowReaderOptions::new()).map_err(unreadable)?;
        let (metadata, has_int96) = with_int96(stored.clone(), TimeUnit::Microsecond).map_err(unreadable)?;
        let (names, paths) =
            (metadata.schema().fields().iter().map(|it| it.name()), metadata.parquet_schema().columns());
        let mut leaves: Vec<_> =
            (0..paths.len()).filter(|leaf| is_needed(paths[*leaf].path().parts(), wanted)).collect();
        for root in wanted.iter().filter_map(|field| find(names.clone(), field.name())) {
            let mut own = (0..paths.len()).filter(|leaf| metadata.parquet_schema().get_column_root_idx(*leaf) == root);
            // A ROW that has none of the wanted fields still tells where it is NULL.
            if !own.clone().any(|leaf| leaves.contains(&leaf)) {
                leaves.extend(own.next());
            }
        }
        let is_fine = |it: &DataType| matches!(it, DataType::Timestamp(TimeUnit::Nanosecond, _));
        let fine: Vec<_> = wanted
            .iter()
            .filter(|it| has_int96 && holds(it.data_type(), is_fine))
            .map(|it| it.name().clone())
            .collect();
        let finer = (!fine.is_empty()).then(|| with_int96(stored, TimeUnit::Nanosecond).map(|it| (fine, it.0)));
        Ok(Self { input, leaves, metadata, finer: finer.transpose().map_err(unreadable)? })
    }

    pub fn names(&self) -> impl Iterator<Item = &String> + Clone {
        self.metadata.schema().fields().iter().map(|it| it.name())
    }

    /// The row groups whose statistics do not rule out all of the `wanted` values.
    pub fn groups(&self, wanted: &[ColumnRanges]) -> Vec<usize> {
        let bounds: Vec<_> = wanted.iter().filter_map(|ranges| Some((ranges, self.bounds(ranges)?))).collect();
        let may_meet = |group: &usize| {
            bounds.iter().all(|(ranges, bounds)| {
                match bounds.each_ref().map(|it| ScalarValue::try_from_array(it, *group)) {
                    [Ok(least), Ok(greatest)] => ranges.may_meet(&least, &greatest),
                    _ => true,
                }
            })
        };
        (0..self.metadata.metadata().num_row_groups()).filter(may_meet).collect()
    }

    /// Each row group's least and greatest value, converted as its rows are, if that keeps their order.
    fn bounds(&self, ranges: &ColumnRanges) -> Option<[ArrayRef; 2]> {
        let (schema, groups) = (self.metadata.schema(), self.metadata.metadata().row_groups());
        let (field, declared) = (schema.field(find(self.names(), &ranges.column)?), ranges.ends().next()?.data_type());
        let keeps_order = match (field.data_type(), &declared) {
            (DataType::Timestamp(..), DataType::Timestamp(..))
            | (DataType::Decimal128(..), DataType::Decimal128(..)) => true,
            (stored, DataType::Utf8) => stored.is_string(),
            (stored, declared) => stored == declared || stored.is_signed_integer() && declared.is_signed_integer(),
        };
        let statistics = StatisticsConverter::try_new(field.name(), schema, self.metadata.parquet_schema()).ok()?;
        let leaf = statistics.parquet_column_index().filter(|_| keeps_order)?;
        // INT96 has no order, and the deprecated statistics of bytes are in a wrong one.
        let is_sound = |group: &RowGroupMetaData| match group.column(leaf).column_type() {
            Type::INT32 | Type::INT64 => true,
            Type::INT96 => false,
            _ => group.column(leaf).statistics().is_none_or(|it| !it.is_min_max_deprecated()),
        };
        let declared = Arc::new(Schema::new(vec![Field::new(field.name(), declared, true)]));
        let converted = |bounds: ArrayRef| {
            let bounds = batch([(field.name().clone(), bounds)], groups.len()).ok()?;
            Some(conform_batch(&bounds, &declared).ok()?.column(0).clone())
        };
        let (least, greatest) = (statistics.row_group_mins(groups).ok()?, statistics.row_group_maxes(groups).ok()?);
        groups.iter().all(is_sound).then_some([converted(least)?, converted(greatest)?])
    }

    pub fn read(&self, group: usize) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let read = |metadata| read_group((self.input)(), metadata, &self.leaves, group);
        let mut finer =
            self.finer.as_ref().map(|(names, metadata)| read(metadata).map(|it| (names.clone(), it))).transpose()?;
        Ok(read(&self.metadata)?.map(move |batch| {
            match finer.as_mut().and_then(|(names, it)| Some((names, it.next()?))) {
                Some((names, fine)) => refined(batch?, fine?, names),
                None => batch,
            }
        }))
    }
}

pub fn read_group(
    input: FileInput,
    metadata: &ArrowReaderMetadata,
    leaves: &[usize],
    group: usize,
) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
    let fetched = input.with_columns(leaves.iter().map(|leaf| metadata.metadata().row_group(group).column(*leaf)))?;
    let reader = ParquetRecordBatchReaderBuilder::new_with_metadata(fetched, metadata.clone())
        .with_projection(ProjectionMask::leaves(metadata.parquet_schema(), leaves.iter().copied()))
        .with_row_groups(vec![group])
        .with_batch_size(BATCH_ROWS);
    Ok(reader.build().map_err(unreadable)?.map(|batch| batch.map_err(unreadable)))
}
