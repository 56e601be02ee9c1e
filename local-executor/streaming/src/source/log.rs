//! A source whose partitions grow: a topic, or `datagen`. Its watermark is that of the slowest that is not idle.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use hopgate_connectors::{Extent, External, Head, Part, Seal};
use hopgate_exec::{apart, bytes_of};
use hopgate_types::{Result, SqlState};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{PIECE_BYTES, Position, Reader, Source};
use crate::changes::Changes;
use crate::{END, Map, START};

/// So many partitions are read in one step, those that are furthest behind in time.
const WIDTH: usize = 16;

/// None before the first look at the table.
pub(super) type Offsets = Option<BTreeMap<Arc<str>, Lane>>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Lane {
    stamp: Arc<str>,
    next: i64,
    /// Where it ends, if the source does.
    last: Option<i64>,
    newest: i64,
    /// That of a record just before the next.
    #[serde(default)]
    seal: Option<Seal>,
    /// The partition's first offset when the job came to it.
    #[serde(default)]
    first: i64,
}

pub(super) struct Log {
    source: Arc<Source>,
    table: Arc<External>,
    skipped: Arc<AtomicU64>,
    head: Option<(Arc<Head>, Instant)>,
    /// When each partition last had a record.
    heard: Map<Arc<str>, Instant>,
    /// Since when so many rows have been read, for a source with a rate.
    pace: (Instant, u64),
}

impl Log {
    pub(super) fn new(source: Arc<Source>, table: Arc<External>, skipped: Arc<AtomicU64>) -> Self {
        Self { source, table, skipped, head: None, heard: Map::default(), pace: (Instant::now(), 0) }
    }

    fn look(&mut self, offsets: &mut Offsets) -> Result<Arc<Head>> {
        let (head, is_first) = (apart(self.table.head())?, offsets.is_none());
        let lanes = offsets.get_or_insert_default();
        for part @ Part { key, stamp, offsets, first, .. } in &head.parts {
            if !lanes.contains_key(key) && (is_first || self.source.is_endless) {
                // A partition that comes later is read whole, also by a table that starts at the latest offset.
                let next = if offsets.is_empty() && !is_first { *first } else { offsets.start };
                let last = (!self.source.is_endless).then_some(offsets.end);
                lanes.insert(
                    key.clone(),
                    Lane { stamp: stamp.clone(), next, last, newest: START, seal: part.after, first: *first },
                );
            }
            let lost = match lanes.get(key) {
                Some(lane) if lane.stamp != *stamp || lane.next > offsets.end => return Err(part.replaced()),
                Some(lane) if lane.seal.is_none() && *first < lane.first => return Err(part.replaced()),
                Some(lane) if lane.next < *first => {
                    format!("has dropped the offsets {} to {} before they were read", lane.next, first - 1)
                }
                _ => continue,
            };
            return Err(SqlState::ObjectNotInPrerequisiteState.error(format!("position_lost: {key} {lost}")));
        }
        // A topic that was made anew may have just as many records, so that none is read.
        for part in head.parts.iter().filter(|_| self.head.is_none()) {
            let Some(lane) = lanes.get_mut(&part.key) else { continue };
            match lane.seal {
                Some(seal) if !apart(head.has(part, seal))? => return Err(part.replaced()),
                Some(_) => {}
                None => lane.seal = head.seal_before(part, lane.next)?,
            }
        }
        Ok(self.head.insert((head, Instant::now())).0.clone())
    }

    /// The batches of a part, as far as they fit in a piece, the offset after those, and their last seal.
    fn read(&self, head: &Arc<Head>, part: &Part) -> Result<(Vec<Changes>, i64, Option<Seal>)> {
        let chunks = Extent::new(head, [part.clone()]).read(self.source.schema.clone(), &self.source.paths, &[])?;
        let (mut batches, mut bytes, mut seal) = (Vec::new(), 0, part.after);
        for chunk in chunks.flatten() {
            let chunk = chunk?;
            self.skipped.fetch_add(chunk.skipped, Ordering::Relaxed);
            (bytes, seal) = (bytes + bytes_of(&chunk.batch), chunk.seal.or(seal));
            batches.push(Changes {
                kinds: chunk.changes.map(Into::into),
                ..Changes::inserts(self.source.timed(chunk.batch)?)
            });
            if bytes > PIECE_BYTES {
                return Ok((batches, chunk.offsets.end, seal));
            }
        }
        Ok((batches, part.offsets.end, seal))
    }

    fn allowance(&mut self) -> i64 {
        let Some(rate) = self.table.rate() else { return self.source.step_rows as i64 };
        let due = (self.pace.0.elapsed().as_secs_f64() * rate as f64) as u64;
        // Time that was lost is not made up for, beyond a second.
        self.pace.1 = self.pace.1.max(due.saturating_sub(rate));
        due.saturating_sub(self.pace.1).min(self.source.step_rows as u64) as i64
    }
}

/// What the lanes have yet to read, beginning with the one that is furthest behind in time.
fn unread(head: &Head, offsets: &Offsets) -> Vec<Part> {
    let lanes = head.parts.iter().filter_map(|part| Some((part, offsets.as_ref()?.get(&part.key)?)));
    let mut parts: Vec<_> = lanes
        .map(|(part, lane)| {
            (
                lane.newest,
                Part { offsets: lane.next..lane.last.unwrap_or(part.offsets.end), after: lane.seal, ..part.clone() },
            )
        })
        .collect();
    parts.sort_by_key(|(newest, _)| *newest);
    parts.into_iter().map(|(_, part)| part).filter(|part| !part.offsets.is_empty()).collect()
}

impl Reader for Log {
    fn pull(&mut self, Position { offsets, watermark, .. }: &mut Position) -> Result<Vec<Changes>> {
        let patience = |head: &Head| {
            if unread(head, offsets).is_empty() { self.table.interval() / 4 } else { Duration::from_secs(1) }
        };
        let head = match self.head.clone().filter(|(head, at)| at.elapsed() < patience(head)) {
            Some((head, _)) => head,
            None => self.look(offsets)?,
        };
        let (mut parts, allowance, now) = (unread(&head, offsets), self.allowance(), Instant::now());
        self.heard.extend(parts.iter().map(|part| (part.key.clone(), now)));
        head.parts.iter().for_each(|part| _ = self.heard.entry(part.key.clone()).or_insert(now));
        parts.truncate(WIDTH.min(allowance as usize));
        let share = allowance / parts.len().max(1) as i64;
        parts
            .iter_mut()
            .for_each(|part| part.offsets.end = part.offsets.end.min(part.offsets.start.saturating_add(share)));
        let read = parts.par_iter().map(|part| self.read(&head, part)).collect::<Result<Vec<_>>>()?;

        let (lanes, mut given) = (offsets.get_or_insert_default(), Vec::new());
        let is_idle =
            |key: &str| head.idle_timeout().zip(self.heard.get(key)).is_some_and(|(idle, heard)| now - *heard > idle);
        let slowest = |lanes: &BTreeMap<Arc<str>, Lane>, besides: &str| {
            let others = head
                .parts
                .iter()
                .filter(|part| &*part.key != besides && !is_idle(&part.key))
                .filter_map(|part| lanes.get(&part.key));
            others.filter(|lane| lane.last != Some(lane.next)).map(|lane| lane.newest).min()
        };
        for (part, (batches, next, seal)) in parts.iter().zip(read) {
            let others = slowest(lanes, &part.key).unwrap_or(END);
            let Some(lane) = lanes.get_mut(&part.key) else { continue };
            lane.seal = seal;
            self.pace.1 += (next - std::mem::replace(&mut lane.next, next)).unsigned_abs();
            for Changes { batch, kinds, .. } in batches {
                given.push(self.source.marked(batch, kinds, &mut lane.newest, others, watermark)?);
            }
        }
        let newest = slowest(lanes, "").or(lanes.values().map(|lane| lane.newest).max()).unwrap_or(START);
        *watermark =
            self.source.time.as_ref().map_or(START, |(_, delay)| newest.saturating_sub(*delay)).max(*watermark);
        if !self.source.is_endless && unread(&head, offsets).is_empty() {
            *watermark = END;
        }
        Ok(given)
    }
}
