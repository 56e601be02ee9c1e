//! Aggregates and LAG with OVER, ordered by time. A row is emitted once the watermark has passed it.

use std::collections::VecDeque;

use datafusion::arrow::array::{Array, Int64Array, UInt32Array};
use datafusion::arrow::compute::take;
use hopgate_aggregates::{GroupState, RetractableCalls};
use hopgate_exec::{CompiledExpr, EncodedRows, KeyEncoder, RowCodec, RowKey, evaluate};
use hopgate_types::Result;
use serde::{Deserialize, Serialize};

use super::{Arena, Operator, Routed, Step, TaskBatches, by_key};
use crate::changes::{Changes, batch_of, millis};
use crate::state::{KeyedState, Stored, by_serde};
use crate::{END, Watermark};

/// How far back the frame reaches from the current row. `None` means UNBOUNDED PRECEDING.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum OverFrame {
    Rows(Option<usize>),
    /// A range in milliseconds. The frame includes the current row's peers, which have the same time.
    Range(Option<i64>),
}

pub(crate) struct OverAggregate {
    pub(crate) keys: KeyEncoder,
    pub(crate) rows: RowCodec,
    /// The event-time column. With `None`, rows are ordered by arrival.
    pub(crate) time: Option<usize>,
    pub(crate) frame: OverFrame,
    pub(crate) calls: RetractableCalls,
    /// Each LAG's expression and its offset in rows. If there are any, `calls` is empty.
    pub(crate) lags: Vec<(CompiledExpr, usize)>,
}

/// The state of one PARTITION BY key. This is a stored format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct OverPartition {
    /// The rows not yet emitted, each with its time. `framed` has the emitted rows that are still in the frame.
    waiting: Vec<(i64, RowKey)>,
    framed: VecDeque<(i64, RowKey)>,
    totals: GroupState,
}

impl Stored for OverPartition {
    by_serde!();

    fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.framed.is_empty() && self.totals.is_empty()
    }

    fn is_owed(&self) -> bool {
        !self.waiting.is_empty()
    }

    fn size(&self) -> usize {
        let sample = self.waiting.first().or(self.framed.front()).map_or(0, |(_, row)| row.size() + 8);
        self.totals.size() + sample * (self.waiting.len() + self.framed.len())
    }
}

pub(crate) struct OverInput {
    routed: Routed,
    rows: EncodedRows,
    times: Option<Int64Array>,
}

/// The rows to decode for a set of keys: for each key, the rows that leave its frame, and then the rows that are due.
#[derive(Default)]
struct OverWork {
    rows: Arena,
    times: Vec<i64>,
    /// Each key, with the indexes in `rows` of its first row, its first due row, and the end of its rows.
    keys: Vec<(RowKey, [usize; 3])>,
}

impl OverAggregate {
    fn take_due(&self, key: &[u8], partition: &mut OverPartition, until: i64, work: &mut OverWork) {
        let OverPartition { waiting, framed, .. } = partition;
        waiting.sort_by_key(|(time, _)| *time);
        let (due, kept, first) = (waiting.partition_point(|(time, _)| *time < until), framed.len(), work.times.len());
        framed.extend(waiting.drain(..due));
        let leaving = match self.frame {
            _ if due == 0 => return,
            OverFrame::Rows(Some(before)) => framed.len().saturating_sub(before.saturating_add(1)),
            OverFrame::Range(Some(range)) => {
                framed.partition_point(|(time, _)| *time < framed[framed.len() - 1].0.saturating_sub(range))
            }
            OverFrame::Rows(None) | OverFrame::Range(None) => framed.len(),
        };
        let needed = if self.lags.is_empty() { leaving.min(kept) } else { kept };
        for (time, row) in framed.range(..needed).chain(framed.range(kept..)) {
            work.rows.push(row);
            work.times.push(*time);
        }
        framed.drain(..leaving);
        work.keys.push((key.into(), [first, first + needed, work.times.len()]));
    }

    fn give(&self, state: &mut KeyedState<OverPartition>, work: &mut OverWork, out: &mut TaskBatches) -> Result<()> {
        let OverWork { rows, times, keys } = std::mem::take(work);
        let (calls, mut values) = (&self.calls, Vec::new());
        let batch = batch_of(self.rows.decode(rows.iter())?, rows.len())?;
        let arguments = calls.arguments(&batch)?;
        // Rows of one step share a processing time, but they are still ordered by arrival and are not peers.
        let has_peers = self.time.is_some() && matches!(self.frame, OverFrame::Range(_));
        for (key, [first, due, end]) in keys.iter().filter(|_| self.lags.is_empty()) {
            state.values.update(key, |OverPartition { totals, .. }| -> Result<()> {
                if totals.is_empty() {
                    *totals = calls.empty();
                }
                let (mut oldest, mut next) = (*first, *due);
                for peers in times[*due..*end].chunk_by(|a, b| a == b && has_peers) {
                    (next..next + peers.len()).try_for_each(|row| calls.add(totals, &arguments, row, 1))?;
                    while match self.frame {
                        OverFrame::Rows(before) => before.is_some_and(|before| totals.rows as usize - 1 > before),
                        OverFrame::Range(range) => {
                            range.is_some_and(|range| times[oldest] < peers[0].saturating_sub(range))
                        }
                    } {
                        calls.add(totals, &arguments, oldest, -1)?;
                        oldest += 1;
                    }
                    peers.iter().try_for_each(|_| calls.finish(totals, &mut values))?;
                    next += peers.len();
                }
                Ok(())
            })??;
        }
        let given = || keys.iter().flat_map(|(_, [first, due, end])| (*due..*end).map(|row| (row, *first)));
        let changes = Changes::inserts(batch.clone()).take(&given().map(|(row, _)| row as u32).collect())?;
        let mut columns = [changes.batch.columns(), &calls.columns(&values)?].concat();
        for (value, back) in &self.lags {
            let earlier: UInt32Array = given()
                .map(|(row, first)| row.checked_sub(*back).filter(|it| *it >= first).map(|it| it as u32))
                .collect();
            columns.push(take(&evaluate(value, &batch)?, &earlier, None)?);
        }
        out.push(changes.with(columns)?)
    }
}

impl Operator for OverAggregate {
    type Prepared = OverInput;
    type Value = OverPartition;

    fn prepare(&self, _: usize, changes: Changes, step: &Step<'_>) -> Result<OverInput> {
        let times = self.time.map(|column| millis(changes.batch.column(column))).transpose()?;
        let is_on_time = |row: &usize| {
            times.as_ref().is_none_or(|it| it.is_valid(*row) && it.value(*row) >= changes.mark(*row).max(step.before))
        };
        let routed = Routed::new(self.keys.encode(&changes.batch)?, (0..changes.len()).filter(is_on_time), step.router);
        step.count_late(changes.len() - routed.rows.iter().map(Vec::len).sum::<usize>());
        Ok(OverInput { routed, rows: self.rows.encode(changes.batch.columns())?, times })
    }

    fn process(
        &self,
        state: &mut KeyedState<OverPartition>,
        input: &[OverInput],
        step: &Step<'_>,
        out: &mut TaskBatches,
    ) -> Result<Watermark> {
        let (until, mut work) = (if self.time.is_some() { step.watermark } else { step.now + 1 }, OverWork::default());
        // A RANGE frame is dropped once no future row's frame can include its rows.
        let stale_at = |partition: &OverPartition| match self.frame {
            OverFrame::Range(Some(range)) => {
                partition.framed.back().map(|(time, _)| time.saturating_add(range).saturating_add(1))
            }
            _ => None,
        };
        let next = |partition: &OverPartition| {
            partition.waiting.first().map(|(time, _)| time.saturating_add(1)).or(stale_at(partition))
        };
        for (key, rows) in by_key(input.iter().map(|it| &it.routed), state.task, true) {
            state.values.update(key, |partition| {
                let before = next(partition).unwrap_or(END);
                partition.waiting.extend(
                    rows.into_iter().map(|(batch, row)| (&input[batch as usize], row as usize)).map(|(batch, row)| {
                        (batch.times.as_ref().map_or(step.now, |times| times.value(row)), batch.rows.get(row).into())
                    }),
                );
                self.take_due(key, partition, until, &mut work);
                next(partition).filter(|time| *time < before).into_iter().for_each(|time| state.timers.set(time, key));
            })?;
            if work.rows.is_full() {
                self.give(state, &mut work, out)?;
            }
        }
        self.give(state, &mut work, out)?;
        // `work` was just emitted, because a key must not be visited again before its rows are added to its totals.
        let firing = if self.time.is_some() { until } else { step.now };
        let mut fired = state.timers.fire(firing)?;
        fired.sort_unstable();
        fired.dedup();
        for key in fired {
            state.values.update(&key, |partition| {
                if partition.waiting.is_empty() && stale_at(partition).is_some_and(|time| time <= firing) {
                    *partition = OverPartition::default();
                }
                self.take_due(&key, partition, until, &mut work);
                next(partition).into_iter().for_each(|time| state.timers.set(time, &key));
            })?;
            if work.rows.is_full() {
                self.give(state, &mut work, out)?;
            }
        }
        self.give(state, &mut work, out)?;
        // The rows at the watermark itself are still to come.
        Ok(step.reached(
            &state.timers,
            firing,
            if step.watermark == END { END } else { step.watermark.saturating_sub(1) },
        ))
    }
}
