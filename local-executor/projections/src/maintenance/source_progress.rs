//! What a projection has read of an external table: which files or offsets, and the times of their rows.
//!
//! Comparing it with a source snapshot gives the tail, the dirty slices and the expired slices.
//!
//!     a partition       ├── expired ──┼────────── read ──────────┼── tail ──┤
//!     its progress      ├─────────┼───┼──┼────────┼─────┼───┼──┼─┤               offset ranges, each with its times
//!
//! A file has a single offset range. If the file changes or is removed, that range's slices are dirty.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use hopgate_connectors::{Chunk, RecordFingerprint, SourceSnapshot, Split, SplitSet};
use hopgate_types::time::{Nanos, TimeRanges};
use serde::{Deserialize, Serialize};

const MOST_OFFSET_RANGES: usize = 128;
/// The most time ranges kept for an offset range. With several, a few outliers do not claim all times between them.
pub(crate) const MOST_RANGES: usize = 4;

/// The progress of each split, by its key. This is a stored format: a new field needs a default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SourceProgress {
    /// Identifies the table options that the bytes were decoded with. Under others, a split may give other rows.
    #[serde(rename = "reading")]
    pub(crate) decoding_fingerprint: String,
    /// The first backfill has not come to its end.
    pub(crate) is_partial: bool,
    /// When the table was last known to hold nothing beyond what has been read.
    pub(crate) complete_at: Nanos,
    #[serde(rename = "accounts")]
    by_split: BTreeMap<Arc<str>, SplitProgress>,
}

/// What has been read of one file or partition.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct SplitProgress {
    stamp: Arc<str>,
    /// The offsets before this had expired when the split was last seen.
    low: i64,
    /// The offsets read, in order and with no gaps. There is at least one range, which may be empty.
    #[serde(rename = "stretches")]
    offset_ranges: Vec<OffsetRange>,
    #[serde(rename = "seal")]
    record_fingerprint: Option<RecordFingerprint>,
    newest: Option<Nanos>,
    /// When rows were last read from the split.
    at: Nanos,
    /// The offsets before this were read with other options, and had expired when those changed.
    #[serde(default)]
    misread_before: i64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
struct OffsetRange {
    offsets: Range<i64>,
    /// The slices that its rows may be in.
    #[serde(with = "stored_times")]
    times: TimeRanges,
    skipped: u64,
}

/// The stored form of `TimeRanges`: the ranges, and whether NULL is included.
pub(crate) mod stored_times {
    use hopgate_types::time::{Nanos, TimeRanges};
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub(crate) fn serialize<S: Serializer>(times: &TimeRanges, out: S) -> Result<S::Ok, S::Error> {
        (times.ranges().iter().map(|it| (it.start, it.end)).collect::<Vec<_>>(), times.has_null()).serialize(out)
    }

    pub(crate) fn deserialize<'a, D: Deserializer<'a>>(text: D) -> Result<TimeRanges, D::Error> {
        let (ranges, null) = <(Vec<(Nanos, Nanos)>, bool)>::deserialize(text)?;
        Ok(ranges.into_iter().map(|(start, end)| start..end).collect::<TimeRanges>().with_null(null))
    }
}

/// How a source snapshot differs from the source progress.
pub(crate) struct SnapshotDifference {
    pub(crate) tail: SplitSet,
    pub(crate) dirty: TimeRanges,
    pub(crate) expired: TimeRanges,
}

fn times_of<'a>(offset_ranges: impl Iterator<Item = &'a OffsetRange>) -> TimeRanges {
    let mut null = false;
    let ranges =
        offset_ranges.inspect(|it| null |= it.times.has_null()).flat_map(|it| it.times.ranges().iter().cloned());
    ranges.collect::<TimeRanges>().coarsened(32).with_null(null)
}

impl OffsetRange {
    fn absorb(&mut self, other: Self) {
        self.offsets.end = self.offsets.end.max(other.offsets.end);
        self.times = self.times.union(&other.times).coarsened(MOST_RANGES);
        self.skipped += other.skipped;
    }
}

impl SplitProgress {
    fn offsets(&self) -> Range<i64> {
        let ends = self.offset_ranges.first().zip(self.offset_ranges.last());
        ends.map_or(self.low..self.low, |(first, last)| first.offsets.start..last.offsets.end)
    }

    fn before(&self, low: i64) -> impl Iterator<Item = &OffsetRange> {
        self.offset_ranges.iter().take_while(move |it| it.offsets.start < low)
    }

    /// Why a log's `split` does not continue this progress, or `None` if it does.
    fn break_in(&self, split: &Split) -> Option<String> {
        let (Split { key, offsets, .. }, end) = (split, self.offsets().end);
        if split.stamp != self.stamp || offsets.end < end {
            return Some(replaced(key));
        } else if offsets.start < self.misread_before {
            return Some(format!("{key} now begins with records that were read with other options"));
        }
        let has_begun = split.is_trimmed || !self.offsets().is_empty();
        (has_begun && offsets.start > end)
            .then(|| format!("{key} has dropped the offsets {end} to {} before they were read", offsets.start - 1))
    }

    /// Merges two adjacent offset ranges if there are too many. Ranges stay short near both ends of the log: the new
    /// end, which queries ask for, and the old end, which expires.
    fn thin(&mut self) {
        let end = self.offsets().end;
        let harm = |index: &usize| match self.offset_ranges[*index - 1].offsets.start
            ..self.offset_ranges[*index].offsets.end
        {
            both if both.end <= self.low => 0.0,
            both => (both.end - both.start) as f64 / ((both.start - self.low).min(end - both.end).max(0) + 1) as f64,
        };
        if self.offset_ranges.len() > MOST_OFFSET_RANGES
            && let Some(index) = (1..self.offset_ranges.len()).min_by(|a, b| harm(a).total_cmp(&harm(b)))
        {
            let later = self.offset_ranges.remove(index);
            self.offset_ranges[index - 1].absorb(later);
        }
    }

    /// Forgets the offsets from `low` on.
    fn cut(&mut self, low: i64) {
        self.offset_ranges.retain(|it| it.offsets.start < low);
        self.offset_ranges.iter_mut().for_each(|it| it.offsets.end = it.offsets.end.min(low));
    }
}

pub(crate) fn replaced(key: &str) -> String {
    format!("{key} no longer has the records that were read: it was cut back, or made anew")
}

impl SourceProgress {
    /// Fails with the cause if the snapshot does not continue this progress.
    pub(crate) fn check(&self, source_snapshot: &SourceSnapshot) -> Result<(), String> {
        let mut splits = source_snapshot.splits.iter().filter(|_| source_snapshot.is_log());
        splits.find_map(|split| self.by_split.get(&split.key)?.break_in(split)).map_or(Ok(()), Err)
    }

    fn progress_of(&self, split: &Split) -> Option<&SplitProgress> {
        self.by_split.get(&split.key).filter(|it| it.stamp == split.stamp && it.offsets().end <= split.offsets.end)
    }

    /// The files or offsets of the snapshot that have not been read.
    pub(crate) fn unread(&self, source_snapshot: &SourceSnapshot) -> Vec<Split> {
        let unread = source_snapshot.splits.iter().flat_map(|split| {
            let read =
                self.progress_of(split).map(SplitProgress::offsets).filter(|read| !read.is_empty()).unwrap_or_default();
            let Range { start, end } = split.offsets;
            [start..read.start, read.end.max(start)..end]
                .into_iter()
                .filter(|it| !it.is_empty())
                .map(|offsets| Split { offsets, ..split.clone() })
        });
        unread.collect()
    }

    /// Finds the tail, the dirty slices and the expired slices. Fails as [`Self::check`] does.
    pub(crate) fn compare(&self, source_snapshot: &Arc<SourceSnapshot>) -> Result<SnapshotDifference, String> {
        self.check(source_snapshot)?;
        let kept = source_snapshot.splits.iter().filter(|split| self.progress_of(split).is_some());
        let kept: BTreeMap<_, _> = kept.map(|split| (&split.key, split.offsets.start)).collect();
        let gone =
            times_of(self.by_split.iter().flat_map(|(key, it)| it.before(kept.get(key).map_or(i64::MAX, |low| *low))));
        let (dirty, expired) =
            if source_snapshot.is_log() { (TimeRanges::none(), gone) } else { (gone, TimeRanges::none()) };
        let dirty =
            if self.decoding_fingerprint == source_snapshot.decoding_fingerprint() { dirty } else { TimeRanges::all() };
        let tail = self
            .unread(source_snapshot)
            .into_iter()
            .map(|split| Split { after: self.record_fingerprint(&split), ..split });
        Ok(SnapshotDifference { tail: SplitSet::new(source_snapshot, tail), dirty, expired })
    }

    /// The files or offsets that have been read, are still in the snapshot, and may have rows in `times`.
    pub(crate) fn within(&self, source_snapshot: &SourceSnapshot, times: &TimeRanges) -> Vec<Split> {
        let (mut splits, is_outdated) =
            (Vec::<Split>::new(), self.decoding_fingerprint != source_snapshot.decoding_fingerprint());
        for split in &source_snapshot.splits {
            let offset_ranges = self.progress_of(split).into_iter().flat_map(|it| &it.offset_ranges);
            for offset_range in offset_ranges.filter(|it| is_outdated || !it.times.intersect(times).is_empty()) {
                let offsets = offset_range.offsets.start.max(split.offsets.start)..offset_range.offsets.end;
                match splits.last_mut() {
                    _ if offsets.is_empty() => {}
                    Some(last) if last.key == split.key && last.offsets.end == offsets.start => {
                        last.offsets.end = offsets.end
                    }
                    _ => splits.push(Split { offsets, ..split.clone() }),
                }
            }
        }
        splits
    }

    /// The files or offsets that have been read and are still in the snapshot.
    pub(crate) fn read(&self, source_snapshot: &SourceSnapshot) -> Vec<Split> {
        let read = source_snapshot.splits.iter().filter_map(|split| {
            let Range { start, end } = self.progress_of(split)?.offsets();
            Some(Split { offsets: start.max(split.offsets.start)..end, ..split.clone() })
        });
        read.collect()
    }

    /// The slices whose rows had expired when this progress was written.
    pub(crate) fn expired(&self) -> TimeRanges {
        times_of(self.by_split.values().flat_map(|it| it.before(it.low)))
    }

    pub(crate) fn skipped(&self) -> u64 {
        self.by_split.values().flat_map(|it| &it.offset_ranges).map(|it| it.skipped).sum()
    }

    pub(crate) fn record_fingerprint(&self, split: &Split) -> Option<RecordFingerprint> {
        self.by_split.get(&split.key)?.record_fingerprint
    }

    /// The time of the first rows after a log's leading offsets that were never read. Earlier slices may lack rows.
    pub(crate) fn missed_before(&self) -> Option<Nanos> {
        let after_gap = |split_progress: &SplitProgress| {
            let mut offset_ranges = split_progress.offset_ranges.iter().filter(|_| split_progress.offsets().start > 0);
            offset_ranges
                .find_map(|it| Some(it.times.ranges().first()?.start))
                .filter(|start| *start > -TimeRanges::END)
        };
        self.by_split.values().filter_map(after_gap).max()
    }

    /// The latest event time. For a log it is the latest time of the slowest partition that is not idle.
    pub(crate) fn newest(&self, source_snapshot: &SourceSnapshot, now: Nanos) -> Option<Nanos> {
        let is_idle = |it: &SplitProgress| {
            !source_snapshot.is_log()
                || source_snapshot.idle_timeout().is_some_and(|idle| now - it.at > idle.as_nanos() as Nanos)
        };
        let by_split = source_snapshot.splits.iter().filter_map(|split| self.by_split.get(&split.key));
        let slowest = by_split.clone().filter(|it| !is_idle(it)).map(|it| it.newest).min();
        slowest.unwrap_or_else(|| by_split.filter_map(|it| it.newest).max())
    }

    /// Forgets the files that are not in the snapshot, and records how far a log has expired.
    pub(crate) fn follow(&mut self, source_snapshot: &SourceSnapshot) {
        let splits: BTreeMap<_, _> = source_snapshot.splits.iter().map(|split| (&split.key, split)).collect();
        self.by_split.retain(|key, split_progress| {
            let split = splits.get(key).filter(|split| split.stamp == split_progress.stamp);
            if split_progress.offsets().is_empty() {
                return split.is_some_and(|split| split.offsets.start == split_progress.low);
            }
            split_progress.low = split.map_or(split_progress.offsets().end, |split| split.offsets.start);
            split.is_some()
                || source_snapshot.is_log() && split_progress.offset_ranges.iter().any(|it| !it.times.is_empty())
        });
    }

    /// Forgets all that the snapshot still has, so that it can be read again. If the snapshot does not continue a
    /// split's progress, the expired offset ranges stay under another key.
    pub(crate) fn rewind(&mut self, source_snapshot: &SourceSnapshot) {
        for split in &source_snapshot.splits {
            let is_same = self.progress_of(split).is_some();
            let Some(mut split_progress) = self.by_split.remove(&split.key).filter(|_| source_snapshot.is_log()) else {
                continue;
            };
            let is_continued = split_progress.break_in(split).is_none();
            split_progress.cut(if is_same { split.offsets.start } else { split_progress.low });
            split_progress.record_fingerprint = None;
            let key = if is_continued {
                split.key.clone()
            } else {
                format!("{} until {}", split.key, source_snapshot.at).into()
            };
            self.by_split.extend((!split_progress.offset_ranges.is_empty()).then_some((key, split_progress)));
        }
        if self.decoding_fingerprint != source_snapshot.decoding_fingerprint() && source_snapshot.is_log() {
            self.by_split.values_mut().for_each(|it| it.misread_before = it.offsets().end);
        }
        source_snapshot.decoding_fingerprint().clone_into(&mut self.decoding_fingerprint);
    }

    /// Starts the progress of a split that is about to be read, or of a partition that is still empty.
    pub(crate) fn open(&mut self, split: &Split, now: Nanos) {
        let (low, stamp) = (split.offsets.start, split.stamp.clone());
        let offset_ranges = vec![OffsetRange { offsets: low..low, ..OffsetRange::default() }];
        self.by_split.entry(split.key.clone()).or_insert(SplitProgress {
            stamp,
            low,
            offset_ranges,
            record_fingerprint: None,
            newest: None,
            at: now,
            misread_before: 0,
        });
    }

    /// Notes that a file has been read to its end, even if it had no rows.
    pub(crate) fn close(&mut self, split: &Split) {
        if let Some([only]) = self.by_split.get_mut(&split.key).map(|it| it.offset_ranges.as_mut_slice()) {
            only.offsets.end = only.offsets.end.max(split.offsets.end);
        }
    }

    /// Notes that a chunk, whose rows are in the slices of `times`, has been read.
    pub(crate) fn note(&mut self, chunk: &Chunk, times: TimeRanges, newest: Option<Nanos>, now: Nanos) {
        let Some(split_progress) = self.by_split.get_mut(&chunk.key) else { return };
        let offset_range = OffsetRange { offsets: chunk.offsets.clone(), times, skipped: chunk.skipped };
        let start = offset_range.offsets.start;
        let place = split_progress.offset_ranges.partition_point(|it| it.offsets.start <= start);
        match split_progress.offset_ranges[..place]
            .last_mut()
            .filter(|it| it.offsets.start == start || it.offsets.end > start)
        {
            Some(same) => same.absorb(offset_range),
            None => split_progress.offset_ranges.insert(place, offset_range),
        }
        split_progress.record_fingerprint = split_progress
            .record_fingerprint
            .into_iter()
            .chain(chunk.record_fingerprint)
            .max_by_key(|record_fingerprint| record_fingerprint.offset);
        (split_progress.newest, split_progress.at) = (split_progress.newest.max(newest), now);
        split_progress.thin();
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::RecordBatch;
    use datafusion::arrow::datatypes::Schema;
    use fastrand::Rng;

    use super::*;

    fn split(key: &str, stamp: &str, offsets: Range<i64>) -> Split {
        let (first, is_trimmed) = (offsets.start, offsets.start > 0);
        Split {
            key: key.into(),
            stamp: stamp.into(),
            offsets,
            density: 1,
            is_trimmed,
            first,
            arrived: None,
            after: None,
        }
    }

    fn note_read(progress: &mut SourceProgress, key: &str, offsets: Range<i64>, times: TimeRanges) {
        let batch = RecordBatch::new_empty(Arc::new(Schema::empty()));
        let chunk = Chunk { batch, key: key.into(), offsets, skipped: 0, record_fingerprint: None, changes: None };
        progress.note(&chunk, times, None, 0);
    }

    fn set_of(times: &[Nanos]) -> TimeRanges {
        times.iter().map(|time| *time..time + 1).collect()
    }

    #[test]
    fn each_offset_of_a_log_is_read_once_and_can_be_found_by_its_time() {
        for seed in 0..10 {
            let (mut rng, mut progress) = (Rng::with_seed(seed), SourceProgress::default());
            // The time of the record at each offset.
            let (mut times, mut low, mut read) = (Vec::<Nanos>::new(), 0, 0);
            for round in 0..300 {
                times.extend((0..rng.usize(1..8)).map(|_| round * 10 - rng.i128(0..50)));
                low = read.min(low + rng.i64(0..3));
                let end = times.len() as i64;
                let snapshot = Arc::new(SourceSnapshot::of_splits(vec![split("p", "topic", low..end)], true));
                let SnapshotDifference { tail, dirty, expired } = progress.compare(&snapshot).unwrap();
                assert_eq!(
                    tail.splits.iter().map(|it| (it.offsets.start, it.offsets.end)).collect::<Vec<_>>(),
                    [(read, end)]
                );
                assert!(dirty.is_empty() && set_of(&times[..low as usize]).without(&expired).is_empty(), "seed {seed}");
                if let Some(offset) = rng.choice(low as usize..read as usize) {
                    let found = progress.within(&snapshot, &set_of(&[times[offset]]));
                    assert!(
                        found.iter().any(|it| it.offsets.contains(&(offset as i64))),
                        "seed {seed}: offset {offset}"
                    );
                    assert!(found.iter().all(|it| low <= it.offsets.start && it.offsets.end <= read), "seed {seed}");
                }

                progress.follow(&snapshot);
                progress.open(&snapshot.splits[0], 0);
                let next = rng.i64(read + 1..=end);
                note_read(&mut progress, "p", read..next, set_of(&times[read as usize..next as usize]));
                read = next;
            }
            assert_eq!(progress.by_split["p"].offset_ranges.len(), MOST_OFFSET_RANGES);
            assert_eq!(
                serde_json::from_str::<SourceProgress>(&serde_json::to_string(&progress).unwrap()).unwrap(),
                progress
            );
            for broken in [
                split("p", "another", low..read),
                split("p", "topic", low..read - 1),
                split("p", "topic", read + 1..read + 9),
            ] {
                assert!(progress.check(&SourceSnapshot::of_splits(vec![broken], true)).is_err());
            }
        }
    }

    #[test]
    fn a_file_that_changes_or_goes_dirties_just_its_own_times() {
        for seed in 0..50 {
            let (mut rng, mut progress) = (Rng::with_seed(seed), SourceProgress::default());
            // Each file has one time, which is also its stamp.
            let mut files = BTreeMap::<String, Nanos>::new();
            for round in 0..40 {
                let before = files.clone();
                for change in 0..rng.i128(0..4) {
                    let name = format!("file {}", rng.u8(0..8));
                    if rng.bool() {
                        files.insert(name, round * 10 + change)
                    } else {
                        files.remove(&name)
                    };
                }
                let splits = files.iter().map(|(name, time)| split(name, &time.to_string(), 0..1)).collect();
                let snapshot = Arc::new(SourceSnapshot::of_splits(splits, false));
                let SnapshotDifference { tail, dirty, expired } = progress.compare(&snapshot).unwrap();
                let gone: Vec<_> = before
                    .iter()
                    .filter(|(name, time)| files.get(*name) != Some(time))
                    .map(|(_, time)| *time)
                    .collect();
                let new =
                    files.iter().filter(|(name, time)| before.get(*name) != Some(time)).map(|(name, _)| name.as_str());
                assert_eq!((dirty, expired), (set_of(&gone), TimeRanges::none()), "seed {seed}");
                assert!(tail.splits.iter().map(|it| &*it.key).eq(new), "seed {seed}");

                progress.follow(&snapshot);
                for file in &tail.splits {
                    progress.open(file, 0);
                    note_read(&mut progress, &file.key, 0..1, set_of(&[files[&*file.key]]));
                    progress.close(file);
                }
            }
        }
    }
}
