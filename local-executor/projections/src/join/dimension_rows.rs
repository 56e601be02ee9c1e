//! A dimension's rows at one version, in memory and indexed by the join's key, and what differs between two versions.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array, new_null_array};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::arrow::compute::kernels::interleave::interleave;
use datafusion::arrow::compute::{concat_batches, nullif, take, take_arrays};
use datafusion::arrow::datatypes::{Field, FieldRef, Schema};
use hopgate_exec::{BATCH_ROWS, RowCodec, bytes_of, check_memory, make_room};
use hopgate_tables::{DataFile, FileScan, RowGroupRead, Table, conform};
use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::Mutex;

use super::keys::{KeyCodes, KeyTable, NO_ROW, hash};
use super::lookup::beside;
use super::{PortableExprs, StarJoin};
use crate::definition::columns_read;

/// The attributes and keys of all rows of one file, the deleted ones too, so that it serves every version.
#[derive(Debug)]
struct IndexedFile {
    attributes: RecordBatch,
    keys: KeyTable,
    /// About the size of its widest row's attributes.
    row_bytes: usize,
}

#[derive(Debug, Clone)]
struct DimensionFile {
    name: Arc<str>,
    index: Arc<IndexedFile>,
    /// The index's attributes, and any that were derived from them.
    attributes: RecordBatch,
    live: Option<BooleanBuffer>,
    /// The number that its first row has among the rows of all files.
    first: u32,
}

impl DimensionFile {
    fn is_live(&self, row: u32) -> bool {
        self.live.as_ref().is_none_or(|live| live.value(row as usize))
    }

    fn live(&self) -> BooleanBuffer {
        self.live.clone().unwrap_or_else(|| BooleanBuffer::new_set(self.attributes.num_rows()))
    }
}

/// The files are ordered by size, so most lookups end in the first.
#[derive(Debug, Clone)]
pub(crate) struct DimensionRows(Vec<DimensionFile>);

/// A version of a dimension, which is read into memory when it is first needed.
#[derive(Debug)]
pub(crate) struct DimensionVersion {
    table: Arc<Table>,
    files: Vec<Arc<DataFile>>,
    rows: Mutex<Option<Arc<DimensionRows>>>,
}

impl DimensionVersion {
    pub(crate) fn new(table: Arc<Table>, mut files: Vec<Arc<DataFile>>) -> Arc<Self> {
        files.sort_by_key(|file| std::cmp::Reverse(file.rows));
        Arc::new(Self { table, files, rows: Mutex::default() })
    }

    /// The same version, as `rows`.
    pub(crate) fn holding(&self, rows: DimensionRows) -> Arc<Self> {
        Arc::new(Self { table: self.table.clone(), files: self.files.clone(), rows: Mutex::new(Some(Arc::new(rows))) })
    }

    pub(crate) fn row_count(&self) -> u64 {
        self.files.iter().map(|file| file.rows).sum()
    }

    /// Whether [`Self::rows`] has no file to read.
    pub(crate) fn is_cached(&self, join: &StarJoin, dimension: usize) -> bool {
        self.files.iter().all(|file| self.table.derived::<IndexedFile>(file, join.steps[dimension].purpose).is_some())
    }

    /// This blocks.
    pub(crate) fn rows(&self, join: &StarJoin, dimension: usize) -> Result<Arc<DimensionRows>> {
        let mut loaded = self.rows.lock();
        if let Some(rows) = &*loaded {
            return Ok(rows.clone());
        }
        let (mut files, mut first) = (Vec::new(), 0_u32);
        let within =
            |error: SqlError| error.within(format_args!("dimension \"{}\"", join.dimensions[dimension].name()));
        for file in &self.files {
            let index = self.index(file, join, dimension).map_err(within)?;
            let (attributes, rows) = (index.attributes.clone(), index.attributes.num_rows() as u32);
            files.push(DimensionFile { name: file.name.clone(), index, attributes, live: file.live_rows(), first });
            first = first
                .checked_add(rows)
                .filter(|it| *it < NO_ROW)
                .ok_or_else(|| within(SqlState::ProgramLimitExceeded.error("it has too many rows")))?;
        }
        Ok(loaded.insert(Arc::new(DimensionRows(files))).clone())
    }

    fn index(&self, file: &DataFile, join: &StarJoin, dimension: usize) -> Result<Arc<IndexedFile>> {
        let (step, dimension) = (&join.steps[dimension], &join.dimensions[dimension]);
        if let Some(index) = self.table.derived(file, step.purpose) {
            return Ok(index);
        }
        let marker = columns_read([&dimension.marker()]).into_iter().cloned().collect::<Vec<_>>();
        let mut fields: Vec<FieldRef> =
            step.attributes.fields().iter().filter(|it| !marker.contains(it.name())).cloned().collect();
        fields.extend(
            step.inner_keys.columns.fields().iter().filter(|it| step.attributes.index_of(it.name()).is_err()).cloned(),
        );
        let own: Vec<_> =
            fields.iter().map(|it| it.as_ref().clone().with_name(dimension.own_name(it.name()))).collect();
        let scan = FileScan {
            table: self.table.clone(),
            files: vec![Arc::new(file.with_deleted_rows())],
            schema: Arc::new(Schema::new(own)),
        };
        let (schema, mut batches) = (scan.schema.clone(), Vec::new());
        for batch in Arc::new(scan.reading(Vec::new())).morsels()?.into_iter().flat_map(RowGroupRead::read) {
            batches.push(batch?);
            check_memory(0)?;
        }
        let count: usize = batches.iter().map(RecordBatch::num_rows).sum();
        make_room(batches.iter().map(bytes_of).sum::<usize>() + 32 * count)?;
        let mut columns = concat_batches(&schema, &std::mem::take(&mut batches))?.columns().to_vec();
        let deleted = file.live_rows().filter(|_| step.has_fallible_key).map(|live| BooleanArray::from(!&live));
        if let Some(deleted) = &deleted {
            columns = columns.iter().map(|column| nullif(column, deleted)).collect::<Result<_, _>>()?;
        }
        fields.push(step.attributes.field_with_name(&marker[0])?.clone().into());
        columns.push(Arc::new(BooleanArray::from(BooleanBuffer::new_set(count))));
        let rows = RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?;
        let keys = KeyTable::new(KeyCodes::of_join(&step.inner_keys.evaluate(&rows)?, join.seed)?, 2);
        let attributes = conform(&rows, &step.attributes)?;
        let index = Arc::new(IndexedFile { row_bytes: widest_row(&attributes), attributes, keys });
        if deleted.is_none() {
            self.table.keep_derived(
                file,
                step.purpose,
                index.clone(),
                index.attributes.get_array_memory_size() + index.keys.size(),
            );
        }
        Ok(index)
    }
}

fn widest_row(rows: &RecordBatch) -> usize {
    let texts = rows.columns().iter().filter_map(|it| {
        it.as_string_opt::<i32>().map(|it| it.offsets()).or(it.as_binary_opt::<i32>().map(|it| it.offsets()))
    });
    bytes_of(rows) / rows.num_rows().max(1) + texts.filter_map(|offsets| offsets.lengths().max()).sum::<usize>()
}

impl DimensionRows {
    pub(super) fn row_bytes(&self) -> usize {
        self.0.iter().map(|file| file.index.row_bytes).max().unwrap_or_default()
    }

    /// The numbers of the live rows that have a code.
    pub(crate) fn rows_with(&self, code: i128) -> impl Iterator<Item = u32> {
        self.0.iter().flat_map(move |file| {
            file.index.keys.rows_with(code).filter(|row| file.is_live(*row)).map(|row| file.first + row)
        })
    }

    /// The codes of the live rows whose attributes meet `condition`.
    pub(super) fn codes_where(&self, condition: &PortableExprs) -> Result<Vec<i128>> {
        let mut codes = Vec::new();
        for file in &self.0 {
            let passed = &condition.holds(&file.attributes)? & &file.live();
            codes.extend(passed.set_indices().filter_map(|row| file.index.keys.codes.get(row)));
        }
        Ok(codes)
    }

    /// For each of `codes`, the number of one live row that has it, or [`NO_ROW`].
    pub(super) fn first_of_each(&self, codes: &KeyCodes) -> Vec<u32> {
        let Some(largest) = self.0.first() else { return vec![NO_ROW; codes.len()] };
        let mut found = largest.index.keys.first_of_each(codes);
        if largest.live.is_some() || self.0.len() > 1 {
            for (place, row) in
                found.iter_mut().enumerate().filter(|(_, row)| **row == NO_ROW || !largest.is_live(**row))
            {
                *row = codes.get(place).and_then(|code| self.rows_with(code).next()).unwrap_or(NO_ROW);
            }
        }
        found
    }

    /// The attributes `fields` of the rows with these numbers. [`NO_ROW`] gives NULLs.
    pub(super) fn gather(&self, fields: &[FieldRef], rows: &[u32]) -> Result<Vec<ArrayRef>> {
        let column = |file: &DimensionFile, field: &Field| {
            file.attributes
                .column_by_name(field.name())
                .cloned()
                .ok_or_else(|| SqlError::internal("a dimension lacks a column"))
        };
        let second = self.0.get(1).map_or(NO_ROW, |file| file.first);
        match self.0.first() {
            _ if fields.is_empty() => Ok(Vec::new()),
            Some(largest)
                if largest.attributes.num_rows() > 0 && rows.iter().all(|row| *row < second || *row == NO_ROW) =>
            {
                let numbers = if rows.contains(&NO_ROW) {
                    let nulls =
                        NullBuffer::from(BooleanBuffer::collect_bool(rows.len(), |place| rows[place] != NO_ROW));
                    UInt32Array::new(
                        rows.iter().map(|row| if *row == NO_ROW { 0 } else { *row }).collect(),
                        Some(nulls),
                    )
                } else {
                    rows.to_vec().into()
                };
                fields.iter().map(|field| Ok(take(&column(largest, field)?, &numbers, None)?)).collect()
            }
            _ => {
                let place =
                    |row: &u32| match self.0.iter().rposition(|file| file.first <= *row).filter(|_| *row != NO_ROW) {
                        Some(file) => (file, (row - self.0[file].first) as usize),
                        None => (self.0.len(), 0),
                    };
                let places: Vec<_> = rows.iter().map(place).collect();
                let gathered = fields.iter().map(|field| {
                    let mut columns = self.0.iter().map(|file| column(file, field)).collect::<Result<Vec<_>>>()?;
                    columns.push(new_null_array(columns.first().map_or(field.data_type(), |it| it.data_type()), 1));
                    Ok(interleave(&columns.iter().map(AsRef::as_ref).collect::<Vec<_>>(), &places)?)
                });
                gathered.collect()
            }
        }
    }

    /// The same rows with one more attribute, which `derive` computes from each file's.
    pub(crate) fn with_attribute(
        &self,
        field: &FieldRef,
        mut derive: impl FnMut(&RecordBatch) -> Result<ArrayRef>,
    ) -> Result<Self> {
        let files = self.0.iter().map(|file| {
            let attributes = beside(&file.attributes, std::slice::from_ref(field), vec![derive(&file.attributes)?])?;
            Ok(DimensionFile { attributes, ..file.clone() })
        });
        files.collect::<Result<_>>().map(Self)
    }

    /// The codes of the keys whose rows differ from those in `newer`. The work is that of the rows that were replaced.
    pub(crate) fn changed_keys(&self, newer: &Self, seed: u64) -> Result<Vec<i128>> {
        // For each key, the sum of the hashes of the rows that came, less that of the rows that went.
        let mut balances = HashMap::<i128, i128, foldhash::fast::RandomState>::default();
        for (sign, own, others) in [(-1, self, newer), (1, newer, self)] {
            for file in &own.0 {
                let only_here = match others.0.iter().find(|other| other.name == file.name) {
                    Some(other) if other.live.is_none() => continue,
                    Some(other) => &file.live() & &!&other.live(),
                    None => file.live(),
                };
                let (attributes, rows) =
                    (file.index.attributes.columns(), only_here.set_indices_u32().collect::<Vec<_>>());
                // Rows with a type that has no encoding count as changed.
                let codec = RowCodec::new(attributes.iter().map(|it| it.data_type().clone())).ok();
                for rows in rows.chunks(BATCH_ROWS) {
                    let values = take_arrays(attributes, &UInt32Array::from(rows.to_vec()), None)?;
                    let encoded = codec.as_ref().map(|codec| codec.encode(&values)).transpose()?;
                    for (place, row) in rows.iter().enumerate() {
                        let Some(code) = file.index.keys.codes.get(*row as usize) else { continue };
                        let change = encoded.as_ref().map_or(1, |it| sign * hash(it.get(place), seed));
                        let balance = balances.entry(code).or_default();
                        *balance = balance.wrapping_add(change);
                    }
                    check_memory(0)?;
                }
            }
        }
        Ok(balances.into_iter().filter(|(_, balance)| *balance != 0).map(|(code, _)| code).collect())
    }
}
