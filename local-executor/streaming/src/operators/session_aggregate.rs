//! An aggregate over SESSION. A row opens a session that lasts for the gap, and sessions that touch become one.

use datafusion::arrow::array::{Array, Int64Array};
use hopgate_aggregates::{ArgumentColumns, GroupState};
use hopgate_exec::{CompiledExpr, evaluate};
use hopgate_formats::RowKind;
use hopgate_types::Result;
use serde::{Deserialize, Serialize};

use super::grouping::{AggregateResults, KeyedAggregation};
use super::{Operator, Routed, Step, TaskBatches, TimeDomain, by_key};
use crate::changes::{Changes, millis};
use crate::state::{KeyedState, Stored, by_serde};
use crate::{END, Watermark};

pub(crate) struct SessionAggregate {
    pub(crate) grouping: KeyedAggregation,
    pub(crate) time: CompiledExpr,
    pub(crate) gap: i64,
    pub(crate) clock: TimeDomain,
}

/// A key's open sessions in time order, each with its start and end. This is a stored format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Sessions(Vec<(i64, i64, GroupState)>);

impl Stored for Sessions {
    by_serde!();

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn size(&self) -> usize {
        self.0.capacity() * size_of::<(i64, i64, GroupState)>()
            + self.0.len() * self.0.first().map_or(0, |(.., totals)| totals.size())
    }
}

impl Sessions {
    fn next_end(&self) -> i64 {
        self.0.first().map_or(END, |(_, end, _)| *end)
    }
}

pub(crate) struct SessionInput {
    routed: Routed,
    times: Int64Array,
    row_watermarks: Vec<Watermark>,
    arguments: ArgumentColumns,
}

impl SessionAggregate {
    /// Emits and removes the sessions that no row after `watermark` can extend.
    fn close(
        &self,
        key: &[u8],
        sessions: &mut Sessions,
        watermark: Watermark,
        results: &mut AggregateResults,
    ) -> Result<()> {
        for (start, end, totals) in sessions.0.drain(..sessions.0.partition_point(|(_, end, _)| *end < watermark)) {
            self.grouping.calls.finish(&totals, &mut results.values)?;
            results.push(RowKind::Insert, key, Some((start, end)));
        }
        Ok(())
    }

    /// Adds a row to its session, and merges the sessions that the row connects. Returns whether the row was on time.
    fn add(&self, sessions: &mut Sessions, batch: &SessionInput, row: usize) -> Result<bool> {
        let (calls, start, all) = (&self.grouping.calls, batch.times.value(row), &mut sessions.0);
        let end = start.saturating_add(self.gap).min(END - 2);
        let touched = all.partition_point(|it| it.1 < start)..all.partition_point(|it| it.0 <= end);
        if touched.is_empty() && end - 1 <= batch.row_watermarks[row] {
            return Ok(false);
        } else if touched.is_empty() {
            all.insert(touched.start, (start, end, calls.empty()));
        }
        while all.get(touched.start + 1).is_some_and(|next| next.0 <= end) {
            let (_, later_end, totals) = all.remove(touched.start + 1);
            all[touched.start].1 = later_end;
            calls.merge(&mut all[touched.start].2, &totals)?;
        }
        let session = &mut all[touched.start];
        (session.0, session.1) = (session.0.min(start), session.1.max(end));
        calls.add(&mut session.2, &batch.arguments, row, 1).map(|()| true)
    }
}

impl Operator for SessionAggregate {
    type Prepared = SessionInput;
    type Value = Sessions;

    fn prepare(&self, _: usize, changes: Changes, step: &Step<'_>) -> Result<SessionInput> {
        let times = millis(&evaluate(&self.time, &changes.batch)?)?;
        Ok(SessionInput {
            routed: Routed::new(
                self.grouping.keys.encode(&changes.batch)?,
                (0..times.len()).filter(|row| times.is_valid(*row)),
                step.router,
            ),
            row_watermarks: (0..times.len()).map(self.clock.row_watermarks(&changes, step)).collect(),
            arguments: self.grouping.calls.arguments(&changes.batch)?,
            times,
        })
    }

    fn process(
        &self,
        state: &mut KeyedState<Sessions>,
        input: &[SessionInput],
        step: &Step<'_>,
        out: &mut TaskBatches,
    ) -> Result<Watermark> {
        let (until, mut results) = (self.clock.reading(step.watermark, step), AggregateResults::default());
        for (key, rows) in by_key(input.iter().map(|it| &it.routed), state.task, true) {
            state.values.update(key, |sessions| -> Result<()> {
                let before = sessions.next_end();
                for (batch, row) in rows.into_iter().map(|(batch, row)| (&input[batch as usize], row as usize)) {
                    self.close(key, sessions, batch.row_watermarks[row], &mut results)?;
                    if !self.add(sessions, batch, row)? {
                        step.count_late(1);
                    }
                }
                if sessions.next_end() < before {
                    state.timers.set(sessions.next_end() + 1, key);
                }
                Ok(())
            })??;
            results.give(&self.grouping, false, out)?;
        }
        for key in state.timers.fire(until)? {
            state.values.update(&key, |sessions| -> Result<()> {
                self.close(&key, sessions, until, &mut results)?;
                if !sessions.is_empty() {
                    state.timers.set(sessions.next_end() + 1, &key);
                }
                Ok(())
            })??;
            results.give(&self.grouping, false, out)?;
        }
        results.give(&self.grouping, true, out)?;
        let watermark = if matches!(self.clock, TimeDomain::Processing(_)) { until } else { step.watermark };
        // A session that ends right at the watermark is still open.
        Ok(step.reached(&state.timers, until, if watermark == END { END } else { watermark.saturating_sub(2) }))
    }
}
