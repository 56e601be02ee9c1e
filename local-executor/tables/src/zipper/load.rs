//! Changes some days of a zipper table. It hashes the versions near those days, changes each key's [`Timeline`],
//! and then writes only the versions that are new or have other dates.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Date32Array, RecordBatch, UInt32Array};
use datafusion::arrow::compute::take_record_batch;
use hopgate_types::{Result, SqlState};

use super::fingerprint::{ByKey, prints};
use super::rows::KeyChange;
use super::timeline::{RowVersion, Timeline, VersionOrigin};
use super::{Zipper, dates};
use crate::write::StagedWrites;
use crate::zipper::{Day, DayChecksum, DayRows, Days};
use crate::{DataFile, FileReader, FileScan, WriteTransaction, conform};

/// What the rows of a load do to each of their days.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Load {
    /// The rows replace all rows of the day.
    Overwrite,
    /// The rows are added to the day. A key that the day already has is an error.
    Insert,
    /// The day becomes the latest earlier day, with the rows applied as changes.
    Changes,
    /// The rows are applied as changes to the day itself. Of several rows for a key, the last wins.
    Amend,
    /// Like `Amend`, but the day starts empty.
    Snapshot,
    /// The day is removed.
    Drop,
}

/// What a day has before the rows are applied.
#[derive(Clone, Copy, PartialEq, Eq)]
enum DayBase {
    Nothing,
    Earlier,
    /// The versions that cover the day itself.
    Same,
}

impl Load {
    fn base(self, is_loaded: bool) -> DayBase {
        match (self, is_loaded) {
            (Self::Overwrite | Self::Snapshot, _) | (Self::Insert, false) => DayBase::Nothing,
            (Self::Changes | Self::Drop, true) => DayBase::Earlier,
            (Self::Insert | Self::Changes | Self::Amend | Self::Drop, _) => DayBase::Same,
        }
    }
}

impl WriteTransaction {
    pub async fn load(&mut self, rows: DayRows, load: Load) -> Result<()> {
        self.lock().await?;
        self.blocking(move |work| work.load(&rows, load)).await
    }

    /// Records that a job has reached these days and is still writing the last. A day without changes equals the day
    /// before.
    pub async fn reach(&mut self, passed: std::ops::RangeInclusive<Day>) -> Result<()> {
        self.change_days(move |days| {
            days.unfinished = Some(*passed.end());
            passed.for_each(|day| _ = days.loaded.insert(day, days.checksum_on(day)));
        })
        .await
    }

    /// Forgets all loaded days. The caller has removed all files.
    pub async fn forget_days(&mut self) -> Result<()> {
        self.change_days(|days| *days = Days::default()).await
    }

    async fn change_days(&mut self, change: impl FnOnce(&mut Days) + Send + 'static) -> Result<()> {
        self.lock().await?;
        self.blocking(|work| {
            let before = work.snapshot().days;
            let mut days = Days::clone(&before);
            change(&mut days);
            if days != *before {
                work.days = Some(Arc::new(days));
            }
            Ok(())
        })
        .await
    }
}

impl StagedWrites {
    fn load(&mut self, rows: &DayRows, load: Load) -> Result<()> {
        self.close_file()?;
        let (zipper, snapshot) = (super::of(&self.layout)?, self.snapshot());
        let Some((&first, &last)) = rows.days.keys().next().zip(rows.days.keys().next_back()) else { return Ok(()) };
        let mut days = Days::clone(&snapshot.days);
        let base = |day: &Day| load.base(snapshot.days.loaded.contains_key(day));
        let wishes = |day: Day| rows.wishes(&zipper, day, matches!(load, Load::Amend | Load::Snapshot));

        // If the keys that are not in the load stay as they are, only the versions of the keys in the load are
        // gathered.
        let is_partial = rows.days.keys().all(|day| base(day) == DayBase::Same);
        let (mut known, mut timelines) = (BTreeMap::new(), ByKey::<Timeline>::default());
        for &day in rows.days.keys().filter(|_| is_partial) {
            timelines.extend(known.entry(day).or_insert(wishes(day)?).keys().map(|key| (*key, Timeline::default())));
            rows.check_room(known.values().map(ByKey::len).sum())?;
        }
        let near = (first - 1, days.end_of(last) + 1);
        for (index, file) in (0..).zip(&snapshot.files).filter(|(_, file)| super::read::may_cover(file, near)) {
            if !is_partial || !timelines.is_empty() {
                self.gather(&zipper, (index, file), near, is_partial, &mut timelines)?;
                rows.check_room(timelines.len())?;
            }
        }

        let mut spoilt = Vec::new();
        for &day in rows.days.keys() {
            let (wishes, span) = (known.remove(&day).map_or_else(|| wishes(day), Ok)?, (day, days.end_of(day)));
            let base = base(&day);
            let mut tally = match base {
                DayBase::Nothing => DayChecksum::default(),
                DayBase::Earlier => days.checksum_on(day - 1),
                DayBase::Same => days.checksum_on(day),
            };
            let before = |timeline: &Timeline| match base {
                DayBase::Nothing => None,
                DayBase::Earlier => timeline.on(day - 1),
                DayBase::Same => timeline.on(day),
            };
            if base != DayBase::Same {
                let others = timelines.iter_mut().filter(|(key, _)| !wishes.contains_key(key));
                others.for_each(|(_, timeline)| timeline.set(span, before(timeline), &mut spoilt));
            }
            for (key, KeyChange { values, row }) in wishes {
                let timeline = timelines.entry(key).or_default();
                if let Some((old, _)) = before(timeline) {
                    if load == Load::Insert {
                        return Err(rows.refusal(SqlState::UniqueViolation, (day, row), "is there already"));
                    }
                    tally.count(old, -1);
                }
                values.into_iter().for_each(|new| tally.count(new, 1));
                timeline.set(span, values.map(|values| (values, VersionOrigin::Given(day, row))), &mut spoilt);
            }
            if load == Load::Drop {
                days.loaded.remove(&day);
            } else {
                days.loaded.insert(day, tally);
            }
            rows.check_room(timelines.len() + spoilt.len())?;
        }
        days.unfinished.take_if(|day| rows.days.keys().any(|it| it >= day) && load != Load::Amend);
        self.days = Some(Arc::new(days));

        let mut fresh: Vec<_> = timelines.into_values().flat_map(|it| it.0).filter(|it| !it.is_intact).collect();
        fresh.sort_unstable_by_key(|version| version.origin);
        self.store(&zipper, &fresh, &snapshot.files, rows)?;
        spoilt.sort_unstable();
        for (index, file) in (0..).zip(&snapshot.files) {
            let from = |index| spoilt.partition_point(|it| *it < VersionOrigin::Stored(index, 0));
            self.delete(file, spoilt[from(index)..from(index + 1)].iter().map(|it| u64::from(it.place())).collect())?;
        }
        Ok(())
    }

    fn reading(&self, schema: datafusion::arrow::datatypes::SchemaRef) -> FileReader {
        FileScan { table: self.table.clone(), files: Vec::new(), schema }.reading(Vec::new())
    }

    /// Adds to `timelines` a file's versions that overlap the days `near`. If `is_partial`, it adds no new keys.
    fn gather(
        &self,
        zipper: &Zipper,
        (index, file): (u32, &DataFile),
        near: (Day, Day),
        is_partial: bool,
        timelines: &mut ByKey<Timeline>,
    ) -> Result<()> {
        let (footer, narrow, wide) = (
            self.table.footer(file)?,
            self.reading(super::with_dates(&zipper.key)),
            self.reading(zipper.values.clone()),
        );
        for row_group in 0..footer.times.len() {
            let (batch, places) = (narrow.stored_row_group(file, &footer, row_group)?, footer.rows_in(row_group));
            let ((starts, ends), keys, mask) =
                (dates(&batch)?, prints(&batch, &zipper.key)?, file.mask(places.clone()));
            let is_wanted = |row: &usize| {
                (!is_partial || timelines.contains_key(&keys[*row]))
                    && starts.value(*row) <= near.1
                    && ends.value(*row) >= near.0
                    && mask.as_ref().is_none_or(|it| it.value(*row))
            };
            let wanted: UInt32Array = (0..keys.len()).filter(is_wanted).map(|row| row as u32).collect();
            if wanted.is_empty() {
                continue;
            }
            let values = prints(
                &take_record_batch(&wide.stored_row_group(file, &footer, row_group)?, &wanted)?,
                &zipper.values,
            )?;
            for (row, values) in wanted.values().iter().map(|row| *row as usize).zip(values) {
                let origin = VersionOrigin::Stored(index, places.start as u32 + row as u32);
                let version =
                    RowVersion { start: starts.value(row), end: ends.value(row), values, origin, is_intact: true };
                timelines.entry(keys[row]).or_default().0.push(version);
            }
        }
        Ok(())
    }

    /// Writes `versions`, which must be sorted by origin, with their values copied from those origins.
    fn store(
        &mut self,
        zipper: &Zipper,
        versions: &[RowVersion],
        files: &[Arc<DataFile>],
        rows: &DayRows,
    ) -> Result<()> {
        let wide = self.reading(zipper.values.clone());
        for versions in versions.chunk_by(|a, b| a.origin.is_beside(b.origin)) {
            let from = |place: u32| versions.partition_point(|it| it.origin.place() < place);
            match versions[0].origin {
                VersionOrigin::Stored(index, _) => {
                    let (file, footer) = (&files[index as usize], self.table.footer(&files[index as usize])?);
                    for (row_group, places) in
                        (0..footer.times.len()).map(|row_group| (row_group, footer.rows_in(row_group)))
                    {
                        if let here @ [_, ..] = &versions[from(places.start as u32)..from(places.end as u32)] {
                            self.write(&[dated(
                                zipper,
                                here,
                                places.start as u32,
                                &wide.stored_row_group(file, &footer, row_group)?,
                            )?])?;
                        }
                    }
                }
                VersionOrigin::Given(day, _) => {
                    for batch in rows.read(day) {
                        let (first, batch) = batch?;
                        let here = &versions[from(first)..from(first + batch.num_rows() as u32)];
                        self.write(&[dated(zipper, here, first, &batch)?])?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// The versions as stored rows. Their values come from `batch`, whose first row has the row number `first`.
fn dated(zipper: &Zipper, versions: &[RowVersion], first: u32, batch: &RecordBatch) -> Result<RecordBatch> {
    let rows: UInt32Array = versions.iter().map(|it| it.origin.place() - first).collect();
    let (_, mut columns, _) = take_record_batch(&conform(batch, &zipper.values)?, &rows)?.into_parts();
    let days =
        |day: fn(&RowVersion) -> Day| Arc::new(Date32Array::from_iter_values(versions.iter().map(day))) as ArrayRef;
    columns.extend([days(|it| it.start), days(|it| it.end)]);
    Ok(RecordBatch::try_new(zipper.history(), columns)?)
}
