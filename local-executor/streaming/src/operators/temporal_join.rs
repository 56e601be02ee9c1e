//! Joins each row with the version that its key had at the row's time. The row waits until the watermark has passed it.

use datafusion::arrow::array::{Array, BooleanArray, Int64Array, UInt32Array};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::take_arrays;
use hopgate_exec::{CompiledExpr, EncodedRows, KeyEncoder, RowCodec, holds};
use hopgate_formats::RowKind;
use hopgate_types::Result;

use super::{Arena, Operator, Routed, Step, TaskBatches, sided};
use crate::changes::{Changes, batch_of, millis};
use crate::state::{KeyedState, ListState, Stored};
use crate::{END, START, Watermark};

pub(crate) struct TemporalJoin {
    pub(crate) keys: [KeyEncoder; 2],
    /// The codecs of both inputs. A version has at least one column, so an empty encoding can mark a deleted key.
    pub(crate) rows: [RowCodec; 2],
    pub(crate) times: [usize; 2],
    pub(crate) filter: Option<CompiledExpr>,
    pub(crate) is_outer: bool,
}

pub(crate) struct TemporalInput {
    side: usize,
    changes: Changes,
    routed: Routed,
    rows: EncodedRows,
    times: Int64Array,
}

/// Rows, and the versions of those that have one.
#[derive(Default)]
struct Pairs {
    rows: Arena,
    versions: Arena,
    found: Vec<Option<u32>>,
}

impl TemporalJoin {
    fn give(&self, pairs: &mut Pairs, out: &mut TaskBatches) -> Result<()> {
        let Pairs { rows, versions, found } = std::mem::take(pairs);
        let (own, versions) = (self.rows[0].decode(rows.iter())?, self.rows[1].decode(versions.iter())?);
        let joined =
            |found: &UInt32Array| batch_of([own.clone(), take_arrays(&versions, found, None)?].concat(), found.len());
        let mut found = UInt32Array::from(found);
        if let Some(filter) = &self.filter {
            found = found
                .iter()
                .zip(&holds(filter, &joined(&found)?)?)
                .map(|(version, passed)| version.filter(|_| passed == Some(true)))
                .collect();
        }
        let stays: BooleanArray = found.iter().map(|version| Some(self.is_outer || version.is_some())).collect();
        out.push(Changes::inserts(joined(&found)?).filter(&stays)?)
    }

    fn fire(&self, state: &mut KeyedState<ListState>, key: &[u8], until: i64, pairs: &mut Pairs) -> Result<()> {
        let mut due = ListState::default();
        let next = state.values.update(&sided(key, 0), |waiting| {
            waiting.iter().filter(|item| item.time < until).for_each(|item| _ = due.push(item.time, item.row));
            waiting.retain(|item| item.time >= until);
            waiting.earliest()
        })?;
        let superseded_at = state.values.update(&sided(key, 1), |versions| {
            let mut sorted: Vec<_> = versions.iter().collect();
            sorted.sort_by_key(|version| version.time);
            let as_of = |time: i64| sorted[..sorted.partition_point(|version| version.time <= time)].last();
            for item in due.iter() {
                let version = as_of(item.time).filter(|version| !version.row.is_empty());
                pairs.rows.push(item.row);
                pairs.found.push(version.map(|_| pairs.versions.len() as u32));
                version.into_iter().for_each(|version| pairs.versions.push(version.row));
            }
            let current =
                as_of(until.saturating_sub(1)).filter(|version| !version.row.is_empty()).map(|version| version.id);
            let next = sorted.iter().map(|version| version.time).find(|time| *time >= until);
            versions.retain(|version| version.time >= until || Some(version.id) == current);
            next.unwrap_or(END)
        })?;
        Some(next.min(superseded_at))
            .filter(|time| *time < END)
            .into_iter()
            .for_each(|time| state.timers.set(time + 1, key));
        Ok(())
    }
}

impl Operator for TemporalJoin {
    type Prepared = TemporalInput;
    type Value = ListState;

    fn prepare(&self, side: usize, changes: Changes, step: &Step<'_>) -> Result<TemporalInput> {
        let (keys, times) = (self.keys[side].columns(&changes.batch)?, millis(changes.batch.column(self.times[side]))?);
        let nulls = keys
            .iter()
            .map(|key| key.logical_nulls())
            .fold(times.logical_nulls(), |all, more| NullBuffer::union(all.as_ref(), more.as_ref()));
        let is_version =
            |row: usize| changes.kind(row) != RowKind::Before && nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
        let routed = Routed::new(
            self.keys[side].codec.encode(&keys)?,
            (0..changes.len()).filter(|row| side == 0 || is_version(*row)),
            step.router,
        );
        Ok(TemporalInput { side, routed, rows: self.rows[side].encode(changes.batch.columns())?, times, changes })
    }

    fn process(
        &self,
        state: &mut KeyedState<ListState>,
        input: &[TemporalInput],
        step: &Step<'_>,
        out: &mut TaskBatches,
    ) -> Result<Watermark> {
        for batch in input {
            for (row, key) in batch.routed.of(state.task) {
                let time = if batch.times.is_valid(row) { batch.times.value(row).min(END - 2) } else { START };
                let bytes = if batch.changes.kind(row).adds() { batch.rows.get(row) } else { &[] };
                // A managed table reports a replaced row as a deletion followed by an insertion.
                let last = if batch.side == 1 && !bytes.is_empty() {
                    state.values.get(&sided(key, 1))?.and_then(|it| it.iter().last())
                } else {
                    None
                };
                if let Some(gone) = last.filter(|it| it.row.is_empty()).map(|it| it.id) {
                    state.values.update(&sided(key, 1), |versions| versions.retain(|it| it.id != gone))?;
                }
                state.values.append(&sided(key, batch.side), |list| {
                    // A version needs a timer only to remove the versions before it.
                    if if batch.side == 0 { time < list.earliest() } else { !list.is_empty() } {
                        state.timers.set(time + 1, key);
                    }
                    list.push(time, bytes)
                })?;
            }
        }
        if step.is_replacing {
            return Ok(START);
        }
        let (mut pairs, mut keys) = (Pairs::default(), state.timers.fire(step.watermark)?);
        keys.sort_unstable();
        keys.dedup();
        for key in keys {
            self.fire(state, &key, step.watermark, &mut pairs)?;
            if pairs.rows.is_full() {
                self.give(&mut pairs, out)?;
            }
        }
        self.give(&mut pairs, out)?;
        Ok(step.reached(
            &state.timers,
            step.watermark,
            if step.watermark == END { END } else { step.watermark.saturating_sub(1) },
        ))
    }
}
