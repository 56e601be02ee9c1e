//! The input rows of a load, by day. They are buffered in memory and spill to uncommitted files. All I/O here blocks.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::arrow::row::{RowConverter, SortField};
use hopgate_exec::bytes_of;
use hopgate_types::{Result, SqlError, SqlState};

use super::Zipper;
use super::fingerprint::{ByKey, RowHash, prints};
use crate::write::{PartitionWriters, StagedFile, partitions};
use crate::zipper::Day;
use crate::{Batches, DataFile, Table, TableLayout, conform};

/// An input column that is true if the row deletes its key.
pub const DELETED: &str = "_deleted";
/// An input column that orders a key's rows: the one with the greatest value wins.
pub const SEQUENCE: &str = "\u{1}sequence";

pub(super) enum BufferedRows {
    Memory(RecordBatch),
    File(Arc<Table>, Arc<DataFile>, SchemaRef),
}

pub struct DayRows {
    table: Arc<Table>,
    zipper: Arc<Zipper>,
    pub(super) days: BTreeMap<Day, Vec<BufferedRows>>,
    spilled: Vec<StagedFile>,
    held: usize,
    /// The bytes that a load may take.
    pub(super) room: usize,
}

/// What a load asks for one key on one day.
pub(super) struct KeyChange {
    /// The hash of the new values, or `None` if the key is deleted.
    pub(super) values: Option<RowHash>,
    /// The index of the input row among the day's rows.
    pub(super) row: u32,
}

impl DayRows {
    pub fn new(table: &Arc<Table>, room: usize) -> Result<Self> {
        let (table, zipper) = (table.clone(), super::of(&table.layout())?);
        Ok(Self { table, zipper, days: BTreeMap::new(), spilled: Vec::new(), held: 0, room })
    }

    /// Includes a day in the load, even if it gets no rows.
    pub fn add_day(&mut self, day: Day) {
        self.days.entry(day).or_default();
    }

    /// Adds rows to their days. Columns are found by name, and missing ones are NULL.
    pub fn push(&mut self, batch: &RecordBatch) -> Result<()> {
        let day = self.zipper.day.field(0).clone().with_nullable(true);
        for (partition, rows) in partitions::split(batch, conform(batch, &Arc::new(Schema::new(vec![day])))?.columns())?
        {
            self.held += bytes_of(&rows) + 1024;
            self.days.entry(self.zipper.day_of(&partition)?).or_default().push(BufferedRows::Memory(rows));
        }
        if self.held > self.room / 4 { self.spill() } else { Ok(()) }
    }

    fn spill(&mut self) -> Result<()> {
        for lots in self.days.values_mut() {
            let held = lots.extract_if(.., |lot| matches!(lot, BufferedRows::Memory(_)));
            let held: Vec<_> =
                held.filter_map(|lot| if let BufferedRows::Memory(rows) = lot { Some(rows) } else { None }).collect();
            for alike in held.chunk_by(|a, b| a.schema_ref() == b.schema_ref()) {
                let (layout, mut writers) =
                    (TableLayout::new(alike[0].schema(), Vec::new())?, PartitionWriters::default());
                for staged in [writers.write(&self.table, &layout, alike)?, writers.finish(&self.table)?].concat() {
                    lots.push(BufferedRows::File(self.table.clone(), staged.file.clone(), alike[0].schema()));
                    self.spilled.push(staged);
                }
            }
        }
        self.held = 0;
        Ok(())
    }

    /// A day's input batches, each with the index of its first row.
    pub(super) fn read(&self, day: Day) -> impl Iterator<Item = Result<(u32, RecordBatch)>> {
        let batches = self.days.get(&day).into_iter().flatten().flat_map(|lot| -> Batches {
            match lot {
                BufferedRows::Memory(rows) => Box::new(std::iter::once(Ok(rows.clone()))),
                BufferedRows::File(table, file, schema) => match table.read(file, schema.clone()) {
                    Ok(batches) => Box::new(batches),
                    Err(error) => Box::new(std::iter::once(Err(error))),
                },
            }
        });
        batches.scan(0, |next, batch| Some(batch.map(|it| (std::mem::replace(next, *next + it.num_rows() as u32), it))))
    }

    /// Fails unless there is room for so many keys.
    pub(super) fn check_room(&self, keys: usize) -> Result<()> {
        const BYTES_PER_KEY: usize = 160;
        if keys.saturating_mul(BYTES_PER_KEY) > self.room || keys > u32::MAX as usize / 2 {
            return Err(SqlState::OutOfMemory
                .error(format!("a load of a zipper table has room for {} keys", self.room / BYTES_PER_KEY))
                .with_hint("Raise --memory-limit."));
        }
        Ok(())
    }

    /// An error that names the key of an input row and its day. `is` says what is wrong with the key.
    pub(super) fn refusal(&self, state: SqlState, (day, row): (Day, u32), is: &str) -> SqlError {
        let found = self.read(day).flatten().find(|(first, batch)| row < first + batch.num_rows() as u32);
        let key = found.and_then(|(first, batch)| self.zipper.describe(&batch, (row - first) as usize).ok());
        state.error(format!("the key {} {is} on {}", key.unwrap_or_default(), self.zipper.spelt(day)))
    }

    /// The change that a day's input makes to each key. A repeated key is an error, unless a [`SEQUENCE`] column orders
    /// its rows or `last_wins` is set.
    pub(super) fn wishes(&self, zipper: &Zipper, day: Day, last_wins: bool) -> Result<ByKey<KeyChange>> {
        let (mut wishes, mut ranks) = (ByKey::<KeyChange>::default(), ByKey::<(Box<[u8]>, bool)>::default());
        for batch in self.read(day) {
            let (first, batch) = batch?;
            let (keys, sequence) = (conform(&batch, &zipper.key)?, batch.column_by_name(SEQUENCE));
            let null = |column: &dyn Array| column.logical_nulls()?.iter().position(|is_valid| !is_valid);
            if let Some(row) = keys.columns().iter().find_map(|it| null(it)) {
                return Err(self.refusal(SqlState::NotNullViolation, (day, first + row as u32), "is not allowed"));
            } else if let Some(row) = sequence.and_then(|it| null(it)) {
                return Err(self.refusal(SqlState::NotNullViolation, (day, first + row as u32), "has a NULL sequence"));
            }
            let sequence = sequence.map(|it| {
                RowConverter::new(vec![SortField::new(it.data_type().clone())])?
                    .convert_columns(std::slice::from_ref(it))
            });
            let (sequence, deleted) =
                (sequence.transpose()?, batch.column_by_name(DELETED).and_then(|it| it.as_boolean_opt()));
            for (place, (key, values)) in
                prints(&keys, &zipper.key)?.into_iter().zip(prints(&batch, &zipper.values)?).enumerate()
            {
                let ends = deleted.is_some_and(|it| it.is_valid(place) && it.value(place));
                let wish = KeyChange { values: (!ends).then_some(values), row: first + place as u32 };
                if let Some(rank) = sequence.as_ref().map(|it| it.row(place).data()) {
                    match ranks.get_mut(&key) {
                        Some((best, _)) if **best > *rank => {}
                        Some((best, is_tied)) if **best == *rank => *is_tied |= wishes[&key].values != wish.values,
                        _ => drop((ranks.insert(key, (rank.into(), false)), wishes.insert(key, wish))),
                    }
                } else if let Some(earlier) = wishes.insert(key, wish).filter(|_| !last_wins) {
                    return Err(self
                        .refusal(SqlState::UniqueViolation, (day, earlier.row), "comes twice")
                        .with_hint("A day has one row for each key. APPLY CHANGES … SEQUENCE BY keeps the last."));
                }
            }
            self.check_room(wishes.len())?;
        }
        match ranks.iter().find(|(_, (_, is_tied))| *is_tied) {
            Some((key, _)) => {
                Err(self.refusal(SqlState::UniqueViolation, (day, wishes[key].row), "has two last changes"))
            }
            None => Ok(wishes),
        }
    }
}
