//! A table's housekeeping: compaction, retention, checkpoints, log trimming and vacuum.

mod copying;
mod dropping;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use datafusion::arrow::array::BooleanArray;
use datafusion::arrow::datatypes::TimeUnit;
use hopgate_exec::spawn_blocking;
use hopgate_types::Result;
use hopgate_types::time::{DAY, MILLISECOND, Nanos, TimeRanges, raw_values, tick, ticks};

use crate::io::Location;
use crate::log::{self, recovery};
use crate::{DataFile, Effect, Snapshot, Table, TableLock, Version, WriteTransaction};

/// Compaction merges files once there are this many of about the same size.
const FAN_IN: usize = 8;
const COMMITS_PER_CHECKPOINT: u64 = 100;
/// A checkpoint is also due after this many bytes of log. Entries with deletion vectors are large, and no entry is
/// trimmed before a checkpoint covers it.
const BYTES_PER_CHECKPOINT: usize = 256 << 10;

impl Snapshot {
    /// The files to compact next: one with many deleted rows, or a full size tier. A row is rewritten about once for
    /// each factor of eight in file size. Upkeep merges the files of a projection's slices by the same rule.
    pub fn crowded_files(&self) -> Vec<Arc<DataFile>> {
        // A zipper table exists to save space, so it tolerates far fewer deleted rows.
        let tolerated = |rows: u64| 4096 + if self.days.is_empty() { rows } else { rows / 50 };
        if let Some(thinned) = self.files.iter().find(|file| file.stored_rows() > file.rows + tolerated(file.rows)) {
            return vec![thinned.clone()];
        }
        let mut tiers: BTreeMap<_, Vec<&Arc<DataFile>>> = BTreeMap::new();
        for file in
            self.files.iter().filter(|file| file.rows < Table::FULL_ROWS / 4 && file.bytes < Table::FULL_BYTES / 4)
        {
            tiers.entry((&file.partition, file.rows.max(512).ilog(FAN_IN as u64))).or_default().push(file);
        }
        let (mut rows, mut bytes) = (0, 0);
        let crowded = tiers.into_values().find(|tier| tier.len() >= FAN_IN).unwrap_or_default();
        let fitting = crowded.into_iter().take(1024).take_while(|file| {
            (rows, bytes) = (rows + file.rows, bytes + file.bytes);
            rows <= Table::FULL_ROWS && bytes <= Table::FULL_BYTES
        });
        fitting.cloned().collect()
    }
}

impl Table {
    /// Rewrites the files that [`Snapshot::crowded_files`] picks, and returns whether there were any.
    pub async fn compact(self: &Arc<Self>, lock: &Arc<TableLock>) -> Result<bool> {
        if self.snapshot().crowded_files().is_empty() {
            return Ok(false);
        }
        let write_txn = WriteTransaction::maintain(self, lock, |work| {
            let files = work.table.snapshot().crowded_files();
            files.iter().try_for_each(|file| work.rewrite(file, |batch| Ok(vec![false; batch.num_rows()].into())))
        });
        write_txn.await?.commit_as(Some(Effect::Rearrange), None, None).await.map(|_| true)
    }

    /// Whether the event time of some row may be before `cutoff`.
    pub fn has_rows_before(&self, cutoff: Nanos) -> bool {
        let (layout, old) = (self.layout(), TimeRanges::of(-TimeRanges::END..cutoff));
        let time_column = layout.time_columns().first();
        time_column.is_some_and(|time_column| {
            self.snapshot().files.iter().any(|file| file.times.meet(&time_column.name, &old))
        })
    }

    /// Drops the rows whose event time is before `cutoff`. Rows with no event time stay. If any row is dropped, the
    /// cutoff is committed too. `is_wanted` is awaited once the rows are chosen, and can still call off the commit.
    pub async fn expire(
        self: &Arc<Self>,
        lock: &Arc<TableLock>,
        cutoff: Nanos,
        is_wanted: impl Future<Output = Result<bool>>,
    ) -> Result<()> {
        let Some(time_column) = self.layout().time_columns().first().map(|time_column| time_column.name.clone()) else {
            return Ok(());
        };
        let before = ticks(cutoff, TimeUnit::Millisecond)?;
        let cutoff = Nanos::from(before) * MILLISECOND;
        let (name, old) = (time_column.clone(), TimeRanges::of(-TimeRanges::END..cutoff));
        let write_txn = WriteTransaction::maintain(self, lock, move |work| {
            let layout = work.layout.clone();
            for file in &work.table.snapshot().files {
                let times = file.times.on(&name);
                if times.without(&old).is_empty() {
                    work.remove_file(file);
                } else if !times.intersect(&old).is_empty() {
                    work.rewrite(file, |batch| {
                        let (times, unit) = raw_values(&layout.read_stored_time_column(0, batch)?)?;
                        let is_old =
                            |time: Option<i64>| time.is_some_and(|time| Nanos::from(time) * tick(unit) < cutoff);
                        Ok(BooleanArray::from(times.iter().map(is_old).collect::<Vec<_>>()))
                    })?;
                }
            }
            Ok(())
        });
        let write_txn = write_txn.await?;
        if is_wanted.await? {
            let app_version = self.snapshot().app_version.max(Some(before));
            write_txn.commit_as(Some(Effect::Expire { time_column, before }), app_version, None).await?;
        }
        Ok(())
    }

    /// Writes a checkpoint when one is due, and removes the log entries and files that no pin or
    /// view needs and that have been obsolete for `grace`, which protects outside readers.
    pub async fn tidy(self: &Arc<Self>, now: Nanos, grace: Duration) -> Result<()> {
        self.refresh().await?;
        let table = self.clone();
        let logged = spawn_blocking(move || log::directory(&table.directory).entries()).await?;
        let checkpoints = logged.iter().map(|(name, _)| name).filter(|name| name.ends_with(".checkpoint.parquet"));
        // On local disk, a checkpoint that has no checksum file may not have been synced.
        let is_whole = |name: &&String| {
            let checksum = recovery::checksum_of(name);
            matches!(self.directory, Location::S3(_)) || logged.iter().any(|(other, _)| *other == checksum)
        };
        let mut checkpoint = checkpoints.filter(is_whole).filter_map(|name| log::version_of(name)).max();
        let latest = self.snapshot().version;
        let commits =
            if self.unsummarized.load(Ordering::Relaxed) > BYTES_PER_CHECKPOINT { 1 } else { COMMITS_PER_CHECKPOINT };
        if latest.0 >= checkpoint.unwrap_or_default().0 + commits {
            self.unsummarized.store(0, Ordering::Relaxed);
            crate::log::write_checkpoint(&self.directory, latest).await?;
            checkpoint = Some(latest);
            let directory = log::directory(&self.directory);
            spawn_blocking(move || {
                let name = format!("{:020}.checkpoint.parquet", latest.0);
                let Location::Local(_) = directory else { return Ok(()) };
                directory.join(&name).sync()?;
                let bytes = directory.join(&name).read()?.unwrap_or_default();
                directory.write_durably(&recovery::checksum_of(&name), crate::io::checksum(&bytes).as_bytes())
            })
            .await?;
        }
        let (table, obsolete_by) = (self.clone(), now - grace.as_nanos() as Nanos);
        spawn_blocking(move || {
            let pinned = table.history.lock().pins.values().copied().min().unwrap_or(latest).min(latest);
            if let Some(checkpoint) = checkpoint {
                table.trim(&logged, checkpoint, pinned, obsolete_by)?;
            }
            let is_orphan = |(name, written): &&(String, Option<Nanos>)| {
                name.ends_with(crate::io::UNNAMED) && *written < Some(now - DAY)
            };
            logged
                .iter()
                .filter(is_orphan)
                .try_for_each(|(name, _)| log::directory(&table.directory).join(name).remove())?;
            table.vacuum(pinned, obsolete_by)
        })
        .await
    }

    fn trim(
        &self,
        logged: &[(String, Option<Nanos>)],
        checkpoint: Version,
        pinned: Version,
        obsolete_by: Nanos,
    ) -> Result<()> {
        let directory = log::directory(&self.directory);
        let is_old = |(name, _): &&(String, _)| log::version_of(name).is_some_and(|it| it < checkpoint.min(pinned));
        let mut old: Vec<_> = logged.iter().filter(is_old).collect();
        old.sort();
        let mut due: Vec<_> =
            old.into_iter().take_while(|(_, written)| written.is_none_or(|at| at <= obsolete_by)).collect();
        // Time travel needs the last due entry to date the state before the next one. Keep it unless the next is old
        // too.
        let next = due.last().and_then(|(name, _)| log::version_of(name)).map(Version::next);
        if !logged
            .iter()
            .any(|(name, at)| name.ends_with(".json") && log::version_of(name) == next && *at <= Some(obsolete_by))
        {
            due.pop_if(|(name, _)| name.ends_with(".json"));
        }
        if !due.is_empty() {
            // From here on the checkpoint is the only record of those entries.
            directory.join(&format!("{:020}.checkpoint.parquet", checkpoint.0)).sync()?;
            if directory.join("_last_checkpoint").read()?.is_some() {
                directory.join("_last_checkpoint").sync()?;
            }
            directory.sync()?;
        }
        due.into_iter().try_for_each(|(name, _)| directory.join(name).remove())
    }

    fn vacuum(&self, pinned: Version, obsolete_by: Nanos) -> Result<()> {
        let is_due = |it: &mut crate::table::RetiredFile| {
            it.version <= pinned && it.at <= obsolete_by && it.readers.strong_count() == 0
        };
        let (snapshot, mut history) = (self.snapshot(), self.history.lock());
        let Some(retired) = &mut history.retired else { return Ok(()) };
        let mut due: BTreeSet<_> = retired.extract_if(.., is_due).map(|file| file.name).collect();
        let others = retired.iter().map(|file| file.name.as_str());
        others.chain(snapshot.files.iter().map(|file| &*file.name)).for_each(|name| _ = due.remove(name));
        drop(history);
        // A reader of an older version may have brought the files back into the cache.
        due.iter().for_each(|name| self.cache.forget(name));
        due.into_iter().try_for_each(|name| self.directory.join(&name).remove())
    }
}
