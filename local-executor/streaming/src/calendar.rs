//! Delivers a job's changes to a zipper table, each on the day of its commit in the source.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Date32Array, RecordBatch};
use datafusion::arrow::compute::not;
use datafusion::arrow::datatypes::Date32Type;
use hopgate_exec::block_in_place;
use hopgate_tables::zipper::{DELETED, Day, DayRows, Load};
use hopgate_tables::{Table, WriteTransaction};
use hopgate_types::time::{DAY, Zone};
use hopgate_types::{Result, SqlError};

use crate::run::Checkpoint;

#[derive(Debug, Clone)]
pub struct ZipperCalendar {
    pub zone: Zone,
    /// The memory, in bytes, that one delivery may use.
    pub room: usize,
}

impl ZipperCalendar {
    fn today(&self, progress: &Checkpoint) -> Result<Option<Day>> {
        let time = progress.change_position().and_then(|position| position.time());
        time.map(|time| Ok(self.zone.to_local(time)?.div_euclid(DAY) as Day)).transpose()
    }

    /// Builds the outbox's day column for the rows that the last step emitted.
    pub(crate) fn days(&self, progress: &Checkpoint, rows: usize) -> Result<ArrayRef> {
        let today = self.today(progress)?.ok_or_else(|| SqlError::unsupported("a change with no time of commit"))?;
        Ok(Arc::new(Date32Array::from_value(today, rows)))
    }

    /// Whether the checkpoint holds the source's initial snapshot, which is a whole day even if it has no rows.
    pub(crate) fn is_snapshot(checkpoint: &Checkpoint) -> bool {
        checkpoint.number == 1 && checkpoint.change_position().is_some_and(|it| it.had_snapshot())
    }

    /// Stages a checkpoint's rows in a write transaction, which the caller commits. The last two columns of each batch
    /// are its day, and whether each row is added or deleted.
    pub(crate) fn write_txn(
        &self,
        table: &Arc<Table>,
        lock: impl FnOnce(&mut WriteTransaction) -> Result<()>,
        batches: impl Iterator<Item = Result<RecordBatch>>,
        checkpoint: &Checkpoint,
    ) -> Result<WriteTransaction> {
        let (mut write_txn, mut rows) = (table.write_txn(), DayRows::new(table, self.room)?);
        let Some((today, zipper)) = self.today(checkpoint)?.zip(table.layout().zipper().cloned()) else {
            return Ok(write_txn);
        };
        lock(&mut write_txn)?;
        // A change is never dated before the table's last day, or it would be missing from that day and all later ones.
        let last = table.snapshot().days.all().next_back().map(|(day, _)| day);
        let (today, mut first) = (last.unwrap_or(today).max(today), last.filter(|_| !Self::is_snapshot(checkpoint)));
        for batch in batches {
            let (schema, mut columns, count) = batch?.into_parts();
            let (adds, day) = (columns.remove(columns.len() - 1), columns.remove(columns.len() - 1));
            let Some(day) = day.as_primitive::<Date32Type>().values().first().map(|day| last.unwrap_or(*day).max(*day))
            else {
                continue;
            };
            let own = schema.fields().iter().map(|field| field.name().as_str()).zip(columns);
            let more = [
                (zipper.day_column().as_str(), zipper.column(day, count)?),
                (DELETED, Arc::new(not(adds.as_boolean())?)),
            ];
            rows.push(&RecordBatch::try_from_iter_with_nullable(own.chain(more).map(|(name, it)| (name, it, true)))?)?;
            first.get_or_insert(day);
        }
        if Self::is_snapshot(checkpoint) {
            rows.add_day(today);
        }
        block_in_place(write_txn.load(rows, if Self::is_snapshot(checkpoint) { Load::Snapshot } else { Load::Amend }))?;
        block_in_place(write_txn.reach(first.unwrap_or(today)..=today)).map(|()| write_txn)
    }
}
