//! Changes to a projection's stored slices: removing some, merging small files, and committing them with a position.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Schema, TimeUnit};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use futures::TryStreamExt;
use hopgate_exec::{Runtime, Window, spawn_blocking};
use hopgate_tables::DataFile;
use hopgate_types::time::{TimeRanges, ticks};
use hopgate_types::{Result, SqlState};

use super::correction::Correction;
use super::position::Position;
use super::slice_writer::SliceWriter;
use crate::base::RowSet;
use crate::definition::{SLICES, START, column, filtered};
use crate::dictionary::{Dictionary, slice_files};
use crate::rewrite::scan;
use crate::{DesiredState, Projection, estimate_rows};

fn within(files: &[Arc<DataFile>], time_column: &str, times: &TimeRanges) -> Vec<Arc<DataFile>> {
    slice_files(files).into_iter().filter(|file| file.rows_within(time_column, times) > 0).collect()
}

impl Projection {
    /// Resolves an in-doubt commit. One that seemed to fail may have landed, and the next round must start from it.
    pub(crate) async fn settle(&self) -> Result<()> {
        self.store.settle().await?;
        self.store.refresh().await?;
        self.load_position()?;
        // Forgets a position older than the store's: adding slices from there would count some rows twice.
        let position_id = self.store.snapshot().position_id();
        self.progress
            .send_if_modified(|it| it.covered.take_if(|covered| covered.slices.position_id() < position_id).is_some());
        Ok(())
    }

    /// Opens a write transaction that applies `correction`, and then deletes the slices of `times`.
    pub(crate) async fn transaction_without(
        &self,
        runtime: &Runtime,
        correction: &Correction,
        times: &TimeRanges,
    ) -> Result<SliceWriter> {
        let (covered, columns) = (self.progress().covered, self.definition.columns());
        let stored = covered.as_ref().map(|it| &it.position.columns);
        let changes_columns = stored != Some(&columns) && self.store.snapshot().position_id().is_some();
        if changes_columns {
            self.check_convertible(stored.map_or(&[], Vec::as_slice), &times.complement())?;
            self.store.set_layout(self.definition.layout()?, &*self.store.lock().await?).await?;
        }
        let (mut writer, mut files) = (SliceWriter::open(self).await?, self.store.snapshot().files.clone());
        if !correction.thinned.is_empty() || !correction.replacement.is_empty() {
            writer.txn.delete_rows(correction.thinned.clone()).await?;
            let replacement =
                scan(SLICES, RowSet::Batches(correction.replacement.clone()), self.definition.schema.clone())?;
            self.write(runtime, &mut writer, replacement).await?;
            files = writer.txn.view().await?.snapshot.files.clone();
        }
        let files = if changes_columns { slice_files(&files) } else { within(&files, START, times) };
        self.remove_slices(runtime, &mut writer, &files, times).await?;
        writer.drop_unused_dictionary().await.map(|()| writer)
    }

    /// Fails if the `kept` slices cannot take the new columns. Types are converted, but renamed columns would be lost.
    fn check_convertible(&self, stored: &[String], kept: &TimeRanges) -> Result<()> {
        let names = |columns: &[String]| {
            columns.iter().filter_map(|it| it.split(' ').next().map(String::from)).collect::<Vec<_>>()
        };
        if stored.is_empty()
            || names(stored) == names(&self.definition.columns())
            || within(&self.store.snapshot().files, START, kept).is_empty()
        {
            return Ok(());
        }
        Err(SqlState::ObjectNotInPrerequisiteState
            .error("its query now gives other columns than its slices have, and some of those cannot be computed again")
            .with_hint(
                "The slices are kept in its directory. To start again without them, drop the projection and create it.",
            ))
    }

    /// Writes the position file, commits the slices with its id, and publishes both to queries.
    pub(crate) async fn commit(
        &self,
        runtime: &Runtime,
        mut writer: SliceWriter,
        position: Position,
        is_backfill: bool,
    ) -> Result<()> {
        self.fold(runtime, &mut writer).await?;
        let write_txn = writer.finish().await?;
        let (store, before) = (self.store.clone(), self.store.snapshot());
        let position_id = match write_txn.fence() {
            // No holder in another epoch has this version, so none writes a position of this number.
            Some(fence) => store.check_fence(fence).map(|()| u64::from(before.version.next()) as i64)?,
            None if store.is_shared() => {
                return Err(SqlState::ObjectNotInPrerequisiteState.error("this executor has no lease"));
            }
            None => before.position_id().unwrap_or(0) + 1,
        };
        let position = spawn_blocking(move || position.write(&store, position_id).map(|()| position)).await?;
        let slices = write_txn.commit_with_position(position_id).await?;
        if slices.position_id() != Some(position_id) {
            return self.load_position().map(drop);
        }
        if is_backfill {
            tracing::info!(projection = %self.name(), slice_rows = slices.files.iter().map(|file| file.rows).sum::<u64>(), "backfilled");
        }
        self.publish(position, slices);
        Ok(())
    }

    /// The slice boundary at which retention ends, or `None` if the `present` one is to stay. It moves in steps of a
    /// twentieth of the retention, so that files are seldom rewritten.
    pub(crate) fn retention_edge(&self, desired: &DesiredState, present: Option<i64>) -> Result<Option<i64>> {
        let Some((retention, cut)) = desired.options.retention.as_ref().zip(self.definition.slices.cut.as_ref()) else {
            return Ok(None);
        };
        let cutoff = retention.cutoff((!cut.is_instant).then_some(&self.definition.zone))?;
        let edge = ticks(cut.grid.floor(cutoff), TimeUnit::Millisecond)?;
        Ok(Some(edge).filter(|edge| {
            present.is_none_or(|present| i128::from(edge - present) >= retention.length.as_millis() as i128 / 20)
        }))
    }

    fn stored(&self, files: Vec<Arc<DataFile>>) -> Result<LogicalPlan> {
        scan(SLICES, RowSet::Files(self.store.clone(), files), self.definition.schema.clone())
    }

    async fn remove_slices(
        &self,
        runtime: &Runtime,
        writer: &mut SliceWriter,
        files: &[Arc<DataFile>],
        times: &TimeRanges,
    ) -> Result<()> {
        let kept = times.complement();
        for file in files {
            if file.rows_within(START, &kept) > 0 {
                let rest =
                    filtered(self.stored(vec![file.clone()])?, [kept.condition(&column(START), &Window::BOUND_TYPE)])?;
                self.write(runtime, writer, rest).await?;
            }
            writer.txn.remove_files(std::slice::from_ref(file))?;
        }
        Ok(())
    }

    /// Merges small files, folding the partial rows that late data has left for one slice.
    async fn fold(&self, runtime: &Runtime, writer: &mut SliceWriter) -> Result<()> {
        let crowded = writer.txn.view().await?.snapshot.crowded_files();
        if !slice_files(&crowded).is_empty() {
            let slices = &self.definition.slices;
            self.write(runtime, writer, slices.folded(self.stored(crowded.clone())?, &slices.all_columns())?).await?;
        } else if !crowded.is_empty() {
            let schema = Arc::new(Schema::new(Dictionary::fields()));
            let values = scan("dictionary", RowSet::Files(self.store.clone(), crowded.clone()), schema)?;
            let mut batches = runtime.prepare(values, estimate_rows).await?.run()?;
            while let Some(batch) = batches.try_next().await? {
                writer.txn.append(batch).await?;
            }
            writer.txn.end_file().await?;
        }
        writer.txn.remove_files(&crowded)
    }

    /// Writes slices to files of their own, in the order of their starts, so that a window is found by bisection.
    pub(super) async fn write(
        &self,
        runtime: &Runtime,
        writer: &mut SliceWriter,
        mut slices: LogicalPlan,
    ) -> Result<()> {
        if self.definition.slices.cut.is_some() {
            slices = LogicalPlanBuilder::new(slices).sort([column(START).sort(true, true)])?.build()?;
        }
        let mut batches = runtime.prepare(slices, estimate_rows).await?.run()?;
        while let Some(batch) = batches.try_next().await? {
            writer.append(batch).await?;
        }
        writer.txn.end_file().await
    }
}
