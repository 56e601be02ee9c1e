//! The streaming operators, one to a file, and the types that they share. Start with [`Operator`].
//!
//! A stateful operator prepares each batch on any thread. Each of its tasks then processes the rows of its own keys.

mod group_aggregate;
mod grouping;
mod join;
mod lookup_join;
mod over;
mod session_aggregate;
mod stateless;
mod temporal_join;
mod top_n;
mod window_aggregate;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use hopgate_exec::{BATCH_ROWS, EncodedRows, RowKey, bytes_of};
use hopgate_types::time::{MILLISECOND, Nanos, Zone};
use hopgate_types::{Result, SqlState};
use smallvec::SmallVec;

pub(crate) use group_aggregate::GroupAggregate;
pub(crate) use grouping::KeyedAggregation;
pub(crate) use join::{Join, JoinTiming, UnmatchedRows};
pub(crate) use lookup_join::{LookupJoin, Retry};
pub(crate) use over::{OverAggregate, OverFrame};
pub(crate) use session_aggregate::SessionAggregate;
pub(crate) use stateless::Transform;
pub(crate) use temporal_join::TemporalJoin;
pub(crate) use top_n::{RankFunction, TopN};
pub(crate) use window_aggregate::WindowAggregate;

use crate::changes::Changes;
use crate::state::{KeyedState, Router, Stored, Timers};
use crate::{END, Map, START, Watermark};

/// A stateful operator. Its keys are divided among tasks, each of which has its own [`KeyedState`].
pub(crate) trait Operator: Send + Sync + 'static {
    type Prepared: Send + Sync;
    type Value: Stored;
    /// Whether keys are partitioned over all tasks. If not, a single task holds all of the operator's state.
    const IS_SPREAD: bool = true;

    /// Does the work on a batch that needs no state, such as encoding keys. `side` is the index of the input.
    fn prepare(&self, side: usize, changes: Changes, step: &Step<'_>) -> Result<Self::Prepared>;

    /// Applies one task's share of the step's batches to its state, and returns the task's output watermark.
    fn process(
        &self,
        state: &mut KeyedState<Self::Value>,
        input: &[Self::Prepared],
        step: &Step<'_>,
        out: &mut TaskBatches,
    ) -> Result<Watermark>;
}

/// One step, as one operator sees it.
pub(crate) struct Step<'a> {
    /// The input watermark before this step's batches. `watermark` is the one after them.
    pub(crate) before: Watermark,
    pub(crate) watermark: Watermark,
    /// For each input, whether it had ended before this step.
    pub(crate) ended: [bool; 2],
    /// Whether some source has retracted a row whose replacement may arrive in a later step.
    pub(crate) is_replacing: bool,
    pub(crate) now: i64,
    pub(crate) router: Router,
    pub(crate) late_rows: &'a AtomicU64,
    /// Set when timers are still due, so that the next step only fires timers and reads no source.
    pub(crate) has_more: &'a AtomicBool,
}

impl Step<'_> {
    pub(crate) fn count_late(&self, rows: usize) {
        self.late_rows.fetch_add(rows as u64, Ordering::Relaxed);
    }

    /// Returns `watermark`, or [`START`] if the task still has timers to fire at or before `until`.
    pub(crate) fn reached(&self, timers: &Timers, until: i64, watermark: Watermark) -> Watermark {
        let has_more = timers.has_due(until);
        self.has_more.fetch_or(has_more, Ordering::Relaxed);
        if has_more { START } else { watermark }
    }
}

/// The output of one task in one step.
pub(crate) struct TaskBatches {
    pub(crate) batches: Vec<Changes>,
    /// The bytes that the task may still emit in this step.
    pub(crate) room: usize,
}

impl TaskBatches {
    pub(crate) fn push(&mut self, changes: Changes) -> Result<()> {
        if changes.len() > 0 {
            self.room = self.room.checked_sub(bytes_of(&changes.batch)).ok_or_else(|| {
                SqlState::OutOfMemory
                    .error("an operator makes more rows in one step than fit in memory")
                    .with_hint("Lower 'table.exec.mini-batch.size', or raise --memory-limit.")
            })?;
            self.batches.push(changes);
        }
        Ok(())
    }
}

/// What a time column is measured against.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum TimeDomain {
    Event,
    /// The column is on the wall clock of this zone, and the watermark is an instant.
    Wall(Zone),
    /// Processing time: the time of the step, on the wall clock of this zone.
    Processing(Zone),
}

/// The earliest wall time of `instant` or any later instant. Shortly before clocks go back, this is less than the wall
/// time of `instant` itself.
fn wall(zone: &Zone, instant: i64) -> i64 {
    const AHEAD: i64 = 2 * 3_600_000;
    let local =
        |time: i64| zone.to_local(Nanos::from(time) * MILLISECOND).map_or(time, |local| (local / MILLISECOND) as i64);
    if matches!(instant, START | END) {
        instant
    } else {
        local(instant).min(local(instant.saturating_add(AHEAD)) - AHEAD)
    }
}

impl TimeDomain {
    /// Converts a watermark to this time domain.
    pub(crate) fn reading(&self, watermark: Watermark, step: &Step<'_>) -> Watermark {
        match self {
            Self::Event => watermark,
            Self::Processing(zone) if watermark != END => wall(zone, step.now - 1),
            Self::Wall(zone) | Self::Processing(zone) => wall(zone, watermark),
        }
    }

    /// Returns a function from a row's index to the watermark just before the row, in this time domain.
    pub(crate) fn row_watermarks<'a>(
        &'a self,
        changes: &'a Changes,
        step: &'a Step<'_>,
    ) -> impl Fn(usize) -> Watermark + 'a {
        let before = self.reading(step.before, step);
        move |row| match changes.mark(row) {
            mark if mark > step.before => self.reading(mark, step).max(before),
            _ => before,
        }
    }
}

/// The keys of a batch's rows, and the rows of each task.
pub(crate) struct Routed {
    pub(crate) keys: EncodedRows,
    pub(crate) rows: Vec<Vec<u32>>,
}

impl Routed {
    pub(crate) fn new(keys: EncodedRows, rows: impl Iterator<Item = usize>, router: Router) -> Self {
        let (mut by_task, mut last) = (vec![Vec::new(); router.tasks], (&[][..], 0));
        for row in rows {
            if keys.get(row) != last.0 {
                last = (keys.get(row), router.task(keys.get(row)));
            }
            by_task[last.1].push(row as u32);
        }
        Self { keys, rows: by_task }
    }

    pub(crate) fn of(&self, task: usize) -> impl Iterator<Item = (usize, &[u8])> {
        self.rows[task].iter().map(|row| (*row as usize, self.keys.get(*row as usize)))
    }
}

/// The index of a batch, and of a row in that batch.
pub(crate) type RowPlace = (u32, u32);

/// Groups a task's rows by key, so that each key's state is read and written once. Unless `are_gathered`, each row is a
/// group of its own.
pub(crate) fn by_key<'a>(
    batches: impl Iterator<Item = &'a Routed>,
    task: usize,
    are_gathered: bool,
) -> Vec<(&'a [u8], SmallVec<[RowPlace; 2]>)> {
    let (mut groups, mut numbers): (Vec<(_, SmallVec<_>)>, _) = (Vec::new(), Map::default());
    for (batch, routed) in batches.enumerate() {
        for (row, key) in routed.of(task) {
            let number = if are_gathered { *numbers.entry(key).or_insert(groups.len()) } else { groups.len() };
            groups.extend((number == groups.len()).then(|| (key, SmallVec::new())));
            groups[number].1.push((batch as u32, row as u32));
        }
    }
    groups
}

/// Encoded rows, stored back to back in one buffer.
#[derive(Default)]
pub(crate) struct Arena {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Arena {
    pub(crate) fn push(&mut self, row: &[u8]) {
        self.bytes.extend_from_slice(row);
        self.ends.push(self.bytes.len());
    }

    pub(crate) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.len() >= BATCH_ROWS || self.bytes.len() >= 16 << 20
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        [0].iter().chain(&self.ends).zip(&self.ends).map(|(start, end)| &self.bytes[*start..*end])
    }
}

/// The state key for the rows of one of a join's two inputs.
pub(crate) fn sided(key: &[u8], side: usize) -> RowKey {
    RowKey::of(&[key, &[side as u8]])
}
