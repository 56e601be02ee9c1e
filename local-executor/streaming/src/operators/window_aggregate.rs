//! An aggregate over TUMBLE, HOP or CUMULATE. Each window is emitted once, when the watermark passes its end.
//!
//! A row is added to one *pane*: the rows of a key that count in the same windows. An on-time row counts in all windows
//! that contain it, so its pane is its slice. A late row counts only in the windows that are still open.

use hopgate_aggregates::{GroupState, RetractableCalls};
use hopgate_exec::{CompiledExpr, WindowSpec, evaluate};
use hopgate_formats::RowKind;
use hopgate_types::Result;
use hopgate_types::time::{MILLISECOND, Nanos};
use serde::{Deserialize, Serialize};

use super::grouping::{AggregateResults, GroupingInput, KeyedAggregation, Pane, PreAggregated};
use super::{Operator, Step, TaskBatches, TimeDomain};
use crate::changes::{Changes, millis};
use crate::state::{KeyedState, Stored, by_serde};
use crate::{END, Watermark};

pub(crate) struct WindowAggregate {
    pub(crate) grouping: KeyedAggregation,
    pub(crate) time: CompiledExpr,
    pub(crate) spec: WindowSpec,
    pub(crate) clock: TimeDomain,
}

/// A key's panes, sorted by their window ends. This is a stored format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Panes(Vec<(Pane, GroupState)>);

impl Stored for Panes {
    by_serde!();

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn size(&self) -> usize {
        self.0.capacity() * size_of::<(Pane, GroupState)>()
            + self.0.len() * self.0.first().map_or(0, |(_, totals)| totals.size())
    }
}

impl Panes {
    fn next_end(&self) -> Option<i64> {
        self.0.first().map(|((first, _), _)| *first)
    }

    fn add(&mut self, pane: Pane, totals: GroupState, calls: &RetractableCalls) -> Result<()> {
        match self.0.binary_search_by_key(&pane, |(own, _)| *own) {
            Ok(place) => calls.merge(&mut self.0[place].1, &totals)?,
            Err(place) => {
                self.0.reserve_exact(usize::from(self.0.is_empty()));
                self.0.insert(place, (pane, totals));
            }
        }
        Ok(())
    }
}

fn nanos(millis: i64) -> Nanos {
    Nanos::from(millis) * MILLISECOND
}

impl WindowAggregate {
    fn step(&self) -> i64 {
        (self.spec.stride() / MILLISECOND) as i64
    }

    fn panes(&self, changes: &Changes, step: &Step<'_>) -> Result<Vec<Option<Pane>>> {
        let (times, mark, stride) =
            (millis(&evaluate(&self.time, &changes.batch)?)?, self.clock.row_watermarks(changes, step), self.step());
        let (grid, mut slice, mut whole, mut late) = (self.spec.grid(), 0..0, None, 0);
        let panes = times.iter().enumerate().map(|(row, time)| {
            // A row that has waited, as in a Delay-Join, belongs to the time at which it comes here.
            let time = if matches!(self.clock, TimeDomain::Processing(_)) {
                time?.max(mark(row).saturating_add(1))
            } else {
                time?
            };
            if !slice.contains(&nanos(time)) {
                let ends = self.spec.ends_holding(nanos(time));
                let (first, last) = (
                    i64::try_from(ends.start / MILLISECOND).ok()?,
                    i64::try_from((ends.end - 1).div_euclid(MILLISECOND)).ok()?,
                );
                slice = grid.floor(nanos(time))..grid.ceil(nanos(time) + 1);
                whole = (first <= last).then(|| (first, last - (last - first) % stride));
            }
            match (whole?, mark(row)) {
                ((first, last), mark) if mark < first - 1 => Some((first, last)),
                ((first, last), mark) if mark < last - 1 => {
                    Some((first + ((mark + 1 - first) / stride + 1) * stride, last))
                }
                _ => {
                    late += 1;
                    None
                }
            }
        });
        let panes = panes.collect();
        step.count_late(late);
        Ok(panes)
    }

    /// Emits the key's first window, and moves that window's panes on to the next window.
    fn fire(&self, key: &[u8], panes: &mut Panes, end: i64, results: &mut AggregateResults) -> Result<()> {
        let (calls, count) = (&self.grouping.calls, panes.0.partition_point(|((first, _), _)| *first == end));
        if let [(_, only)] = &panes.0[..count] {
            calls.finish(only, &mut results.values)?;
        } else {
            let mut merged = calls.empty();
            panes.0[..count].iter().try_for_each(|(_, totals)| calls.merge(&mut merged, totals))?;
            calls.finish(&merged, &mut results.values)?;
        }
        results.push(RowKind::Insert, key, Some(((self.spec.start_of(nanos(end)) / MILLISECOND) as i64, end)));
        let next = end + self.step();
        panes.0[..count].iter_mut().for_each(|((first, _), _)| *first = next);
        panes.0.drain(..panes.0[..count].partition_point(|((_, last), _)| *last < next));
        // Panes that now count in the same windows are merged.
        let moved = panes.0.partition_point(|((first, _), _)| *first == next);
        panes.0[..moved].sort_by_key(|(pane, _)| *pane);
        for place in (1..moved).rev() {
            if panes.0[place - 1].0 == panes.0[place].0 {
                let (_, later) = panes.0.remove(place);
                calls.merge(&mut panes.0[place - 1].1, &later)?;
            }
        }
        Ok(())
    }
}

impl Operator for WindowAggregate {
    type Prepared = GroupingInput;
    type Value = Panes;

    fn prepare(&self, _: usize, changes: Changes, step: &Step<'_>) -> Result<GroupingInput> {
        let panes = self.panes(&changes, step)?;
        self.grouping.prepare(changes, panes, step)
    }

    fn process(
        &self,
        state: &mut KeyedState<Panes>,
        input: &[GroupingInput],
        step: &Step<'_>,
        out: &mut TaskBatches,
    ) -> Result<Watermark> {
        /// The most windows that a task emits in one step. The rest follow in the next step.
        const MOST_WINDOWS: usize = 1 << 18;
        for prepared in input {
            for PreAggregated { key, pane, totals } in self.grouping.partials(prepared, state.task, true)? {
                state.values.update(&key, |panes| {
                    if panes.next_end().is_none_or(|next| pane.0 < next) {
                        state.timers.set(pane.0 - 1, &key);
                    }
                    panes.add(pane, totals, &self.grouping.calls)
                })??;
            }
        }
        let (until, mut results, mut windows) =
            (self.clock.reading(step.watermark, step), AggregateResults::default(), 0);
        for key in state.timers.fire(until)? {
            if state.values.get(&key)?.and_then(Panes::next_end).unwrap_or(END) - 1 > until {
                continue;
            }
            state.values.update(&key, |panes| -> Result<()> {
                while let Some(end) = panes.next_end().filter(|end| end - 1 <= until && windows < MOST_WINDOWS) {
                    self.fire(&key, panes, end, &mut results)?;
                    results.give(&self.grouping, false, out)?;
                    windows += 1;
                }
                panes.next_end().into_iter().for_each(|end| state.timers.set(end - 1, &key));
                Ok(())
            })??;
        }
        results.give(&self.grouping, true, out)?;
        Ok(step.reached(
            &state.timers,
            until,
            if matches!(self.clock, TimeDomain::Processing(_)) { until } else { step.watermark },
        ))
    }
}
