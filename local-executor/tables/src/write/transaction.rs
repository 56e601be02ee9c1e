//! The writes of one transaction to one table. Nobody else sees them before the commit.

use std::sync::Arc;

use datafusion::arrow::array::{BooleanArray, RecordBatch};
use datafusion::arrow::compute::{filter_record_batch, not};
use hopgate_exec::{bytes_of, spawn_blocking};
use hopgate_types::time::{Nanos, now};
use hopgate_types::{Result, SqlError, SqlState};
use roaring::RoaringTreemap;

use super::keys::KeyEvent;
use super::writer::{PartitionWriters, StagedFile};
use crate::log::{CommitProposal, STRAY_AGE, changed_meanwhile};
use crate::zipper::Days;
use crate::{
    Commit, DataFile, Effect, Fence, Snapshot, Table, TableLayout, TableLock, TableView, TimeSpans, Version, conform,
};

/// Rows are held in memory until there are this many bytes of them.
const BUFFER_BYTES: usize = 4 << 20;

/// Uncommitted writes to one table. Dropping the transaction rolls them back.
pub struct WriteTransaction {
    table: Arc<Table>,
    /// `None` while a blocking thread works on the writes. If that step fails or is cancelled, they are lost.
    work: Option<StagedWrites>,
    removal: Option<Arc<TableLock>>,
    fence: Option<Arc<Fence>>,
    began: Nanos,
}

/// What a write transaction has buffered, written and removed. Methods that touch files block.
pub(crate) struct StagedWrites {
    pub(crate) table: Arc<Table>,
    pub(crate) layout: Arc<TableLayout>,
    buffer: Vec<RecordBatch>,
    buffer_bytes: usize,
    open: PartitionWriters,
    pub(super) added: Vec<StagedFile>,
    /// Files that this transaction wrote and then replaced. A view may still be reading them.
    superseded: Vec<StagedFile>,
    pub(crate) removed: Vec<Arc<DataFile>>,
    pub(crate) events: Vec<KeyEvent>,
    /// A zipper table's days, if they have changed.
    pub(crate) days: Option<Arc<Days>>,
    /// The time spans of the added rows and, in `went`, of the removed rows.
    came: Option<TimeSpans>,
    went: Option<TimeSpans>,
    /// Whether `layout` is the transaction's own, which the table gets with the commit.
    pub(super) sets_columns: bool,
    /// The snapshot that the writes are seen on top of, if that is not the latest.
    pub(super) base: Option<Arc<Snapshot>>,
    /// Whether it has rewritten files for a change of columns.
    pub(super) has_rewritten: bool,
    /// The version since which nobody may have appended, because the new columns would not hold for those rows.
    pub(super) checked_at: Option<Version>,
    /// Whether a row fails if another has its key, instead of replacing that.
    pub(super) refuses_duplicates: bool,
}

impl WriteTransaction {
    pub(crate) fn new(table: Arc<Table>) -> Self {
        Self { work: Some(StagedWrites::new(table.clone())), table, removal: None, fence: None, began: now() }
    }

    pub fn fence(&self) -> Option<&Arc<Fence>> {
        self.fence.as_ref()
    }

    /// Attaches a fence, so that the transaction commits only while the fence's epoch lasts.
    pub fn behind(self, fence: Option<Arc<Fence>>) -> Self {
        Self { fence, ..self }
    }

    pub fn table(&self) -> &Arc<Table> {
        &self.table
    }

    fn take(&mut self) -> Result<StagedWrites> {
        self.work.take().ok_or_else(|| SqlError::internal("a write transaction was used after it had failed"))
    }

    pub(crate) async fn blocking(
        &mut self,
        step: impl FnOnce(&mut StagedWrites) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let mut work = self.take()?;
        self.work = Some(spawn_blocking(move || step(&mut work).map(|()| work)).await?);
        Ok(())
    }

    /// Picks up columns that were added since the transaction began.
    async fn follow_layout(&mut self) -> Result<()> {
        let layout = self.table.layout();
        if self.work.as_ref().is_some_and(|work| !work.sets_columns && !Arc::ptr_eq(&work.layout, &layout)) {
            self.blocking(|work| work.close_file().map(|()| work.layout = layout)).await?;
        }
        Ok(())
    }

    pub fn sets_columns(&self) -> bool {
        self.work.as_ref().is_some_and(|work| work.sets_columns)
    }

    /// Makes the transaction see its writes on top of this snapshot, whatever is committed later.
    pub fn see(&mut self, snapshot: Arc<Snapshot>) {
        self.work.iter_mut().for_each(|work| work.base = Some(snapshot.clone()));
    }

    pub fn has_lock(&self) -> bool {
        self.removal.is_some()
    }

    pub(super) fn held_lock(&self) -> Option<&Arc<TableLock>> {
        self.removal.as_ref()
    }

    /// Fails if a row that was added since the keys were last settled has the key of another. The error's message is
    /// the values of that key.
    pub async fn check_keys(&mut self) -> Result<()> {
        if !self.has_unsettled_keys() {
            return Ok(());
        }
        self.lock().await?;
        self.blocking(|work| {
            work.refuses_duplicates = true;
            work.settle().map(|()| work.refuses_duplicates = false)
        })
        .await
    }

    /// Settles the keys, and rewrites the files in which a column has a narrower type than it is to have.
    pub(super) async fn finish_files(&mut self) -> Result<()> {
        self.settle_keys().await?;
        if self.sets_columns() { self.blocking(StagedWrites::widen).await } else { Ok(()) }
    }

    pub(super) fn into_parts(mut self) -> Result<(StagedWrites, Option<Arc<TableLock>>)> {
        Ok((self.take()?, self.removal))
    }

    /// Adds rows. Columns are found by name.
    pub async fn append(&mut self, batch: RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        self.follow_layout().await?;
        let mut work = self.take()?;
        let batch = conform(&batch, work.layout.schema())?;
        TimeSpans::include(&mut work.came, &work.layout.spans(&batch)?);
        work.buffer_bytes += bytes_of(&batch) + 1024;
        work.buffer.push(batch);
        // A partitioned table buffers more, since rows of many partitions would otherwise make many small files.
        let is_full =
            work.buffer_bytes >= BUFFER_BYTES * if work.layout.partitions.fields().is_empty() { 1 } else { 16 };
        self.work = Some(work);
        if is_full { self.blocking(StagedWrites::drain).await } else { Ok(()) }
    }

    /// Ends the current row group, so that it holds no rows that are appended later.
    pub async fn end_row_group(&mut self) -> Result<()> {
        self.blocking(|work| {
            work.drain()?;
            work.open.end_row_group()
        })
        .await
    }

    /// Ends the current file, so that the next rows begin another.
    pub async fn end_file(&mut self) -> Result<()> {
        match &self.work {
            Some(work) if work.open.is_empty() && work.buffer.is_empty() => Ok(()),
            _ => self.blocking(StagedWrites::close_file).await,
        }
    }

    /// Waits for the table lock, which the transaction then keeps.
    pub async fn lock(&mut self) -> Result<()> {
        if self.removal.is_none() {
            self.removal = Some(self.table.lock().await?);
        }
        self.follow_layout().await
    }

    /// Whether the transaction must wait for the table lock before it can be read or committed.
    pub fn needs_lock(&self) -> bool {
        self.removal.is_none() && self.has_unsettled_keys()
    }

    fn has_unsettled_keys(&self) -> bool {
        let is_due = |it: &StagedWrites| {
            it.layout.has_key() && !(it.events.is_empty() && it.buffer.is_empty() && it.open.is_empty())
        };
        self.work.as_ref().is_some_and(is_due)
    }

    /// Removes the rows that have the PRIMARY KEY of one of these.
    pub async fn remove_keys(&mut self, rows: RecordBatch) -> Result<()> {
        self.blocking(move |work| {
            work.close_file()?;
            conform(&rows, &work.layout.key).map(|keys| work.events.push(KeyEvent::Went(keys)))
        })
        .await
    }

    /// Leaves one row for each PRIMARY KEY.
    pub(super) async fn settle_keys(&mut self) -> Result<()> {
        if self.has_unsettled_keys() {
            self.lock().await?;
            self.blocking(StagedWrites::settle).await?;
        }
        Ok(())
    }

    /// The latest snapshot with this transaction's writes on top.
    pub async fn view(&mut self) -> Result<TableView> {
        self.settle_keys().await?;
        self.end_file().await?;
        let work = self.take()?;
        let (added, snapshot) = (work.own_files(), Arc::new(work.snapshot()));
        let uncommitted = Some(Arc::new(Commit { at: now(), effect: work.effect(), added }));
        self.work = Some(work);
        Ok(TableView { table: self.table.clone(), snapshot, uncommitted })
    }

    /// A copy of the transaction so far, as a savepoint to roll back to. Only one of the two may be committed.
    pub async fn fork(&mut self) -> Result<Self> {
        if self.work.as_ref().is_some_and(|work| !work.open.is_empty()) {
            self.end_file().await?;
        }
        let work = self.take()?;
        let copy = StagedWrites {
            table: work.table.clone(),
            layout: work.layout.clone(),
            buffer: work.buffer.clone(),
            buffer_bytes: work.buffer_bytes,
            open: PartitionWriters::default(),
            days: work.days.clone(),
            added: work.added.clone(),
            superseded: work.superseded.clone(),
            removed: work.removed.clone(),
            events: work.events.clone(),
            came: work.came.clone(),
            went: work.went.clone(),
            sets_columns: work.sets_columns,
            base: work.base.clone(),
            has_rewritten: work.has_rewritten,
            checked_at: work.checked_at,
            refuses_duplicates: false,
        };
        self.work = Some(work);
        Ok(Self {
            table: self.table.clone(),
            work: Some(copy),
            removal: self.removal.clone(),
            fence: self.fence.clone(),
            began: self.began,
        })
    }

    /// Removes whole files of a view that was taken after [`Self::lock`].
    pub fn remove_files(&mut self, files: &[Arc<DataFile>]) -> Result<()> {
        let mut work = self.take()?;
        for file in files {
            TimeSpans::include(&mut work.went, &file.times);
            work.remove_file(file);
        }
        self.work = Some(work);
        Ok(())
    }

    /// Deletes the rows that `thinned` lacks, which are files of the latest snapshot with more rows deleted. The
    /// transaction holds the lock.
    pub async fn delete_rows(&mut self, thinned: Vec<Arc<DataFile>>) -> Result<()> {
        self.blocking(move |work| {
            let files = work.snapshot().files;
            thinned.iter().try_for_each(|thinned| {
                let file = files.iter().find(|file| file.name == thinned.name).ok_or_else(changed_meanwhile)?;
                work.delete(file, thinned.deleted() - file.deleted())
            })
        })
        .await
    }

    /// Removes rows by their IDs in a [`crate::NumberedScan`] of `view`, which was taken after [`Self::lock`].
    pub async fn remove_rows(&mut self, view: &TableView, mut numbers: Vec<u64>) -> Result<()> {
        let snapshot = view.snapshot.clone();
        self.blocking(move |work| {
            numbers.sort_unstable();
            for numbers in numbers.chunk_by(|a, b| a >> 32 == b >> 32) {
                let file = &snapshot.files[(numbers[0] >> 32) as usize];
                if work.layout.has_key() {
                    let mut wanted = numbers.iter().map(|number| *number as u32).peekable();
                    let doomed = file.live().into_iter().zip(0..).filter(|(_, row)| wanted.next_if_eq(row).is_some());
                    work.delete(file, doomed.map(|(place, _)| place).collect())?;
                    continue;
                }
                let mut doomed = numbers.iter().map(|number| *number as u32).peekable();
                let mut rows = 0..;
                work.rewrite(file, |batch| {
                    let goes = rows.by_ref().take(batch.num_rows()).map(|row| doomed.next_if_eq(&row).is_some());
                    Ok(goes.collect::<Vec<_>>().into())
                })?;
            }
            Ok(())
        })
        .await
    }

    /// Commits, and gives the table's snapshot as of then or later.
    pub async fn commit(self) -> Result<Arc<Snapshot>> {
        self.commit_as(None, None, None).await
    }

    /// Commits slices together with the number that [`Snapshot::position_id`] then gives.
    pub async fn commit_with_position(self, position_id: i64) -> Result<Arc<Snapshot>> {
        self.commit_as(None, Some(position_id), None).await
    }

    /// Commits together with a number by which the writer can tell, after a crash, that the commit happened.
    pub async fn commit_once(self, writer: String, number: i64) -> Result<()> {
        self.commit_as(None, None, Some((writer, number))).await.map(drop)
    }

    pub(crate) async fn commit_as(
        mut self,
        effect: Option<Effect>,
        app_version: Option<i64>,
        once: Option<(String, i64)>,
    ) -> Result<Arc<Snapshot>> {
        if effect.is_none() {
            self.finish_files().await?;
        }
        if self.work.as_ref().is_some_and(|work| !work.open.is_empty()) {
            self.end_file().await?;
        }
        let work = self.take()?;
        if work.added.is_empty()
            && work.buffer.is_empty()
            && work.removed.is_empty()
            && once.is_none()
            && !work.sets_columns
            && work.days.is_none()
            && (app_version.is_none() || effect.is_some())
        {
            return Ok(self.table.snapshot());
        }
        if self.table.is_shared() && now() - self.began > STRAY_AGE.as_nanos() as Nanos / 2 {
            return Err(SqlState::ProgramLimitExceeded
                .error("a write may take a day at most, after which its files count as orphans"));
        }
        let base = CommitProposal::new(work.layout.clone(), effect.unwrap_or_else(|| work.effect()));
        self.table
            .propose(CommitProposal {
                added: work.added,
                rows: work.buffer,
                removed: work.removed,
                app_version,
                once,
                days: work.days,
                sets_columns: work.sets_columns,
                removal: self.removal.take(),
                fence: self.fence.take(),
                ..base
            })
            .await
    }

    /// Starts a housekeeping transaction under `lock`, and runs `step` in it on a thread that may block.
    pub(crate) async fn maintain(
        table: &Arc<Table>,
        lock: &Arc<TableLock>,
        step: impl FnOnce(&mut StagedWrites) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let mut write_txn = Self { removal: Some(lock.clone()), ..Self::new(table.clone()) };
        write_txn.blocking(step).await.map(|()| write_txn)
    }
}

impl StagedWrites {
    fn new(table: Arc<Table>) -> Self {
        Self {
            layout: table.layout(),
            table,
            buffer: Vec::new(),
            buffer_bytes: 0,
            open: PartitionWriters::default(),
            days: None,
            added: Vec::new(),
            superseded: Vec::new(),
            removed: Vec::new(),
            events: Vec::new(),
            came: None,
            went: None,
            sets_columns: false,
            base: None,
            has_rewritten: false,
            checked_at: None,
            refuses_duplicates: false,
        }
    }

    pub(super) fn effect(&self) -> Effect {
        if self.sets_columns && self.came.is_none() && self.went.is_none() && self.days.is_none() {
            return Effect::Rearrange;
        } else if self.has_rewritten {
            // Beside other changes, the rewritten rows count as changed, whatever their times.
            return Effect::Change { touched: TimeSpans::default() };
        }
        let mut touched = self.went.clone();
        if let Some(came) = self.came.as_ref().filter(|_| touched.is_some()) {
            TimeSpans::include(&mut touched, came);
        }
        touched.map_or(Effect::Append, |touched| Effect::Change { touched })
    }

    /// The table's latest snapshot, with this transaction's removals and finished files applied.
    pub(crate) fn snapshot(&self) -> Snapshot {
        let latest = self.base.clone().unwrap_or_else(|| self.table.snapshot()).with(&self.removed, &self.own_files());
        Snapshot { days: self.days.clone().unwrap_or(latest.days), ..latest }
    }

    pub(crate) fn write(&mut self, batches: &[RecordBatch]) -> Result<()> {
        self.open.write(&self.table, &self.layout, batches).map(|files| self.add(files))
    }

    fn drain(&mut self) -> Result<()> {
        self.buffer_bytes = 0;
        let batches = std::mem::take(&mut self.buffer);
        self.write(&batches)
    }

    fn add(&mut self, files: Vec<StagedFile>) {
        self.events
            .extend(files.iter().filter(|_| self.layout.has_key()).map(|it| KeyEvent::Came(it.file.name.clone())));
        self.added.extend(files);
    }

    pub(crate) fn close_file(&mut self) -> Result<()> {
        self.drain()?;
        self.open.finish(&self.table).map(|files| self.add(files))
    }

    pub(crate) fn own_files(&self) -> Vec<Arc<DataFile>> {
        self.added.iter().map(|staged| staged.file.clone()).collect()
    }

    /// Marks the rows of a file with these row numbers as deleted.
    pub(crate) fn delete(&mut self, file: &Arc<DataFile>, doomed: RoaringTreemap) -> Result<()> {
        if doomed.is_empty() {
            return Ok(());
        }
        let own = self.added.iter().position(|staged| staged.file.name == file.name);
        if own.is_none_or(|own| !self.added[own].is_new()) {
            let footer = self.table.footer(file)?;
            let row_groups = footer
                .times
                .iter()
                .enumerate()
                .filter(|(row_group, _)| doomed.range_cardinality(footer.rows_in(*row_group)) > 0);
            row_groups.for_each(|(_, times)| TimeSpans::include(&mut self.went, times));
        }
        let thinner = Arc::new(file.without(file.deleted() | doomed));
        match own {
            _ if thinner.rows == 0 => self.remove_file(file),
            Some(own) => self.added[own].file = thinner,
            None => {
                self.removed.push(file.clone());
                self.added.push(StagedFile::again(thinner));
            }
        }
        Ok(())
    }

    pub(crate) fn remove_file(&mut self, file: &Arc<DataFile>) {
        match self.added.iter().position(|staged| staged.file.name == file.name) {
            Some(own) => self.superseded.push(self.added.remove(own)),
            None => self.removed.push(file.clone()),
        }
    }

    /// Rewrites a file without the rows that `goes` selects. `goes` is called on each batch in order.
    pub(crate) fn rewrite(
        &mut self,
        file: &Arc<DataFile>,
        mut goes: impl FnMut(&RecordBatch) -> Result<BooleanArray>,
    ) -> Result<()> {
        for batch in self.table.read(file, self.layout.schema().clone())? {
            let batch = batch?;
            let goes = goes(&batch)?;
            if goes.true_count() > 0 {
                TimeSpans::include(&mut self.went, &self.layout.stored_spans(&filter_record_batch(&batch, &goes)?)?);
            }
            if goes.true_count() < batch.num_rows() {
                self.write(&[filter_record_batch(&batch, &not(&goes)?)?])?;
            }
        }
        self.remove_file(file);
        Ok(())
    }
}
