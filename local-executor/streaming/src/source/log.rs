//! Reads a source whose partitions grow: a topic, or `datagen`. The slowest partition that is not idle sets the
//! watermark.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use hopgate_connectors::{ExternalTable, RecordFingerprint, SourceSnapshot, Split, SplitSet};
use hopgate_exec::{block_in_place, bytes_of};
use hopgate_types::{Result, SqlState};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{MORSEL_BYTES, SourcePosition, SourceReader, StreamSource};
use crate::changes::Changes;
use crate::{END, Map, START};

/// The most partitions that are read in one step. The partitions furthest behind in event time go first.
const WIDTH: usize = 16;

/// The position in each partition. `None` before the first source snapshot is taken.
pub(super) type Offsets = Option<BTreeMap<Arc<str>, PartitionOffset>>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PartitionOffset {
    stamp: Arc<str>,
    next: i64,
    /// The offset at which reading ends, if the source is bounded.
    last: Option<i64>,
    newest: i64,
    /// The fingerprint of a record just before `next`, which detects a partition that was recreated.
    #[serde(default)]
    #[serde(rename = "seal")]
    record_fingerprint: Option<RecordFingerprint>,
    /// The partition's first offset when the job first saw the partition.
    #[serde(default)]
    first: i64,
}

pub(super) struct LogReader {
    source: Arc<StreamSource>,
    table: Arc<ExternalTable>,
    skipped: Arc<AtomicU64>,
    source_snapshot: Option<(Arc<SourceSnapshot>, Instant)>,
    /// When each partition last had a record.
    heard: Map<Arc<str>, Instant>,
    /// For a rate-limited source: when reading began, and how many rows count as read since then.
    pace: (Instant, u64),
}

impl LogReader {
    pub(super) fn new(source: Arc<StreamSource>, table: Arc<ExternalTable>, skipped: Arc<AtomicU64>) -> Self {
        Self { source, table, skipped, source_snapshot: None, heard: Map::default(), pace: (Instant::now(), 0) }
    }

    fn look(&mut self, offsets: &mut Offsets) -> Result<Arc<SourceSnapshot>> {
        let (source_snapshot, is_first) = (block_in_place(self.table.source_snapshot())?, offsets.is_none());
        let partition_offsets = offsets.get_or_insert_default();
        for split @ Split { key, stamp, offsets, first, .. } in &source_snapshot.splits {
            if !partition_offsets.contains_key(key) && (is_first || self.source.is_endless) {
                // A partition that appears later is read whole, even by a table that starts at the latest offset.
                let next = if offsets.is_empty() && !is_first { *first } else { offsets.start };
                let last = (!self.source.is_endless).then_some(offsets.end);
                partition_offsets.insert(
                    key.clone(),
                    PartitionOffset {
                        stamp: stamp.clone(),
                        next,
                        last,
                        newest: START,
                        record_fingerprint: split.after,
                        first: *first,
                    },
                );
            }
            let lost = match partition_offsets.get(key) {
                Some(partition_offset) if partition_offset.stamp != *stamp || partition_offset.next > offsets.end => {
                    return Err(split.replaced());
                }
                Some(partition_offset)
                    if partition_offset.record_fingerprint.is_none() && *first < partition_offset.first =>
                {
                    return Err(split.replaced());
                }
                Some(partition_offset) if partition_offset.next < *first => {
                    format!("has dropped the offsets {} to {} before they were read", partition_offset.next, first - 1)
                }
                _ => continue,
            };
            return Err(SqlState::ObjectNotInPrerequisiteState.error(format!("position_lost: {key} {lost}")));
        }
        // A recreated topic may have just as many records, so that no read would notice. Check the fingerprints once.
        for split in source_snapshot.splits.iter().filter(|_| self.source_snapshot.is_none()) {
            let Some(partition_offset) = partition_offsets.get_mut(&split.key) else { continue };
            match partition_offset.record_fingerprint {
                Some(record_fingerprint) if !block_in_place(source_snapshot.has(split, record_fingerprint))? => {
                    return Err(split.replaced());
                }
                Some(_) => {}
                None => {
                    partition_offset.record_fingerprint =
                        source_snapshot.fingerprint_before(split, partition_offset.next)?
                }
            }
        }
        Ok(self.source_snapshot.insert((source_snapshot, Instant::now())).0.clone())
    }

    /// Reads about [`MORSEL_BYTES`] of a split at most. Returns the batches, the next offset and the last fingerprint.
    fn read(
        &self,
        source_snapshot: &Arc<SourceSnapshot>,
        split: &Split,
    ) -> Result<(Vec<Changes>, i64, Option<RecordFingerprint>)> {
        let chunks = SplitSet::new(source_snapshot, [split.clone()]).read(
            self.source.schema.clone(),
            &self.source.paths,
            &[],
        )?;
        let (mut batches, mut bytes, mut record_fingerprint) = (Vec::new(), 0, split.after);
        for chunk in chunks.flatten() {
            let chunk = chunk?;
            self.skipped.fetch_add(chunk.skipped, Ordering::Relaxed);
            (bytes, record_fingerprint) =
                (bytes + bytes_of(&chunk.batch), chunk.record_fingerprint.or(record_fingerprint));
            batches.push(Changes {
                kinds: chunk.changes.map(Into::into),
                ..Changes::inserts(self.source.timed(chunk.batch)?)
            });
            if bytes > MORSEL_BYTES {
                return Ok((batches, chunk.offsets.end, record_fingerprint));
            }
        }
        Ok((batches, split.offsets.end, record_fingerprint))
    }

    fn allowance(&mut self) -> i64 {
        let Some(rate) = self.table.rate() else { return self.source.step_rows as i64 };
        let due = (self.pace.0.elapsed().as_secs_f64() * rate as f64) as u64;
        // The reader catches up on at most one second of lost time.
        self.pace.1 = self.pace.1.max(due.saturating_sub(rate));
        due.saturating_sub(self.pace.1).min(self.source.step_rows as u64) as i64
    }
}

/// The unread offsets of each partition, beginning with the partition that is furthest behind in event time.
fn unread(source_snapshot: &SourceSnapshot, offsets: &Offsets) -> Vec<Split> {
    let partition_offsets =
        source_snapshot.splits.iter().filter_map(|split| Some((split, offsets.as_ref()?.get(&split.key)?)));
    let mut splits: Vec<_> = partition_offsets
        .map(|(split, partition_offset)| {
            (
                partition_offset.newest,
                Split {
                    offsets: partition_offset.next..partition_offset.last.unwrap_or(split.offsets.end),
                    after: partition_offset.record_fingerprint,
                    ..split.clone()
                },
            )
        })
        .collect();
    splits.sort_by_key(|(newest, _)| *newest);
    splits.into_iter().map(|(_, split)| split).filter(|split| !split.offsets.is_empty()).collect()
}

impl SourceReader for LogReader {
    fn pull(&mut self, SourcePosition { offsets, watermark, .. }: &mut SourcePosition) -> Result<Vec<Changes>> {
        let patience = |source_snapshot: &SourceSnapshot| {
            if unread(source_snapshot, offsets).is_empty() { self.table.interval() / 4 } else { Duration::from_secs(1) }
        };
        let source_snapshot =
            match self.source_snapshot.clone().filter(|(source_snapshot, at)| at.elapsed() < patience(source_snapshot))
            {
                Some((source_snapshot, _)) => source_snapshot,
                None => self.look(offsets)?,
            };
        let (mut splits, allowance, now) = (unread(&source_snapshot, offsets), self.allowance(), Instant::now());
        self.heard.extend(splits.iter().map(|split| (split.key.clone(), now)));
        source_snapshot.splits.iter().for_each(|split| _ = self.heard.entry(split.key.clone()).or_insert(now));
        splits.truncate(WIDTH.min(allowance as usize));
        let share = allowance / splits.len().max(1) as i64;
        splits
            .iter_mut()
            .for_each(|split| split.offsets.end = split.offsets.end.min(split.offsets.start.saturating_add(share)));
        let read = splits.par_iter().map(|split| self.read(&source_snapshot, split)).collect::<Result<Vec<_>>>()?;

        let (partition_offsets, mut given) = (offsets.get_or_insert_default(), Vec::new());
        let is_idle = |key: &str| {
            self.source.idle_timeout.zip(self.heard.get(key)).is_some_and(|(idle, heard)| now - *heard > idle)
        };
        let slowest = |partition_offsets: &BTreeMap<Arc<str>, PartitionOffset>, besides: &str| {
            let others = source_snapshot
                .splits
                .iter()
                .filter(|split| &*split.key != besides && !is_idle(&split.key))
                .filter_map(|split| partition_offsets.get(&split.key));
            others
                .filter(|partition_offset| partition_offset.last != Some(partition_offset.next))
                .map(|partition_offset| partition_offset.newest)
                .min()
        };
        for (split, (batches, next, record_fingerprint)) in splits.iter().zip(read) {
            let others = slowest(partition_offsets, &split.key).unwrap_or(END);
            let Some(partition_offset) = partition_offsets.get_mut(&split.key) else { continue };
            partition_offset.record_fingerprint = record_fingerprint;
            self.pace.1 += (next - std::mem::replace(&mut partition_offset.next, next)).unsigned_abs();
            for Changes { batch, kinds, .. } in batches {
                given.push(self.source.marked(batch, kinds, &mut partition_offset.newest, others, watermark)?);
            }
        }
        let newest = slowest(partition_offsets, "")
            .or(partition_offsets.values().map(|partition_offset| partition_offset.newest).max())
            .unwrap_or(START);
        *watermark =
            self.source.time.as_ref().map_or(START, |(_, delay)| newest.saturating_sub(*delay)).max(*watermark);
        if !self.source.is_endless && unread(&source_snapshot, offsets).is_empty() {
            *watermark = END;
        }
        Ok(given)
    }
}
