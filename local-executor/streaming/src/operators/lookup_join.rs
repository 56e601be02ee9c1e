//! Joins each row with a table's current rows for its key. A Delay-Join retries later if it finds none.
//!
//! Batches are looked up while they are prepared, on any thread. Rows that must wait go to the first task, which keeps
//! each in its state with a timer, and holds the watermark where it stood when the oldest waiting row arrived.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, BooleanArray, RecordBatch, UInt32Array};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::{cast, concat_batches, filter_record_batch, take_arrays};
use hopgate_connectors::LookupTable;
use hopgate_exec::{BATCH_ROWS, CompiledExpr, KeyEncoder, RowCodec, RowKey, bytes_of, evaluate, holds};
use hopgate_tables::Batches;
use hopgate_types::{Result, SqlState};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::stateless::Transform;
use super::{Operator, Step, TaskBatches};
use crate::changes::{Changes, batch_of};
use crate::state::{KeyedState, Stored, by_serde};
use crate::{Map, Watermark};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Retry {
    /// The first delay, in milliseconds. Each later delay is twice the one before, up to `longest_delay`.
    pub(crate) first_delay: i64,
    pub(crate) longest_delay: i64,
    /// The number of retries after the first lookup.
    pub(crate) attempts: u32,
    pub(crate) suppresses_unmatched: bool,
}

pub(crate) struct LookupJoin {
    pub(crate) dimension: LookupTable,
    /// The transforms that turn the table's rows into the join's second input.
    pub(crate) transforms: Vec<Transform>,
    /// The table's lookup columns, each with the expression that computes its value from a row of the first input.
    pub(crate) probes: Vec<(usize, CompiledExpr)>,
    pub(crate) keys: [KeyEncoder; 2],
    pub(crate) rows: [RowCodec; 2],
    pub(crate) filter: Option<CompiledExpr>,
    pub(crate) is_outer: bool,
    pub(crate) retry: Option<Retry>,
    /// A cached index of the whole table, if the table is small, with the version that it was built from.
    pub(crate) whole: Mutex<Option<(u64, Option<Arc<LookupIndex>>)>>,
    pub(crate) room: usize,
}

pub(crate) struct LookupIndex {
    rows: RecordBatch,
    by_key: Map<RowKey, SmallVec<[u32; 2]>>,
}

/// The state of a Delay-Join: a row that waits for a retry, or a summary of all such rows. This is a stored format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) enum PendingLookup {
    #[default]
    Nothing,
    Row {
        row: RowKey,
        mark: Watermark,
        holds: Watermark,
        attempts: u32,
    },
    /// Stored under the empty key: how many rows hold back each watermark, and the sequence number of the newest row.
    Summary(BTreeMap<Watermark, u64>, u64),
}

impl Stored for PendingLookup {
    by_serde!();

    fn is_empty(&self) -> bool {
        matches!(self, Self::Nothing)
    }

    fn size(&self) -> usize {
        match self {
            Self::Nothing => 0,
            Self::Row { row, .. } => row.len(),
            Self::Summary(holds, _) => 32 * holds.len(),
        }
    }
}

pub(crate) struct LookupInput {
    joined: Vec<Changes>,
    missed: Changes,
}

impl LookupJoin {
    /// Indexes the rows of `batches` that have a `wanted` key, or all rows. `None` if they need too much memory.
    fn index(&self, batches: Batches, wanted: Option<&Map<&[u8], ()>>) -> Result<Option<LookupIndex>> {
        let (mut kept, mut bytes) = (Vec::new(), 0);
        for batch in batches {
            for Changes { batch, .. } in
                Transform::apply_all(&self.transforms, Changes::inserts(batch?), crate::START, self.room)?
            {
                let keys = self.keys[1].encode(&batch)?;
                let is_wanted: BooleanArray = (0..batch.num_rows())
                    .map(|row| Some(wanted.is_none_or(|it| it.contains_key(keys.get(row)))))
                    .collect();
                let batch = filter_record_batch(&batch_of(batch.columns().to_vec(), batch.num_rows())?, &is_wanted)?;
                bytes += bytes_of(&batch) + 64 * batch.num_rows();
                kept.push(batch);
            }
            if bytes > self.room / if wanted.is_some() { 1 } else { 8 } {
                return Ok(None);
            }
        }
        let empty = batch_of(self.rows[1].decode([])?, 0)?;
        let rows = concat_batches(kept.first().unwrap_or(&empty).schema_ref(), &kept)?;
        let (keys, mut by_key) = (self.keys[1].encode(&rows)?, Map::<_, SmallVec<_>>::default());
        (0..rows.num_rows()).for_each(|row| by_key.entry(keys.get(row).into()).or_default().push(row as u32));
        Ok(Some(LookupIndex { rows, by_key }))
    }

    fn whole(&self) -> Result<Option<Arc<LookupIndex>>> {
        let mut whole = self.whole.lock();
        let Some((version, rows)) = self.dimension.whole()? else { return Ok(None) };
        if whole.as_ref().is_none_or(|(known, _)| *known != version) {
            *whole = Some((version, self.index(rows, None)?.map(Arc::new)));
        }
        Ok(whole.as_ref().and_then(|(_, index)| index.clone()))
    }

    /// Emits the matched rows, and returns a mask of the unmatched ones. With `pads`, unmatched rows are emitted too,
    /// in input order and padded with NULLs.
    fn look_up(&self, changes: &Changes, pads: bool, out: &mut TaskBatches) -> Result<BooleanArray> {
        let (batch, columns) = (&changes.batch, self.keys[0].columns(&changes.batch)?);
        let nulls = columns.iter().fold(None, |all, key| NullBuffer::union(all.as_ref(), key.logical_nulls().as_ref()));
        let (keys, rows) = (self.keys[0].codec.encode(&columns)?, || {
            (0..batch.num_rows()).filter(|row| nulls.as_ref().is_none_or(|it| it.is_valid(*row)))
        });
        let index = match self.whole()? {
            Some(index) => index,
            None => {
                let mut wanted = Map::default();
                let firsts: UInt32Array =
                    rows().filter(|row| wanted.insert(keys.get(*row), ()).is_none()).map(|row| row as u32).collect();
                let (firsts, schema) = (changes.take(&firsts)?.batch, self.dimension.schema());
                // A value that the column's type cannot hold becomes NULL, and matches nothing.
                let probes = self.probes.iter().map(|(column, value)| {
                    Ok((*column, cast(&evaluate(value, &firsts)?, schema.field(*column).data_type())?))
                });
                let found = self.index(self.dimension.find(&probes.collect::<Result<Vec<_>>>()?)?, Some(&wanted))?;
                Arc::new(
                    found.ok_or_else(|| SqlState::OutOfMemory.error("a lookup finds more rows than fit in memory"))?,
                )
            }
        };
        let candidates = rows().flat_map(|row| {
            index.by_key.get(keys.get(row)).into_iter().flatten().map(move |found| (row as u32, Some(*found)))
        });
        let joined = |pairs: &[(u32, Option<u32>)]| {
            let own = changes.take(&pairs.iter().map(|pair| pair.0).collect())?;
            let found =
                take_arrays(index.rows.columns(), &pairs.iter().map(|pair| pair.1).collect::<UInt32Array>(), None)?;
            own.with([own.batch.columns(), &found].concat())
        };
        let (mut candidates, mut is_missed, mut padded) = (candidates.peekable(), vec![true; batch.num_rows()], 0);
        loop {
            let mut pairs: Vec<_> = candidates.by_ref().take(BATCH_ROWS).collect();
            if let Some(filter) = &self.filter {
                let passed = holds(filter, &joined(&pairs)?.batch)?;
                pairs = passed.values().set_indices().map(|place| pairs[place]).collect();
            }
            pairs.iter().for_each(|(row, _)| is_missed[*row as usize] = false);
            let settled = candidates.peek().map_or(batch.num_rows(), |(row, _)| *row as usize);
            if pads {
                pairs.extend(
                    (std::mem::replace(&mut padded, settled)..settled)
                        .filter(|row| is_missed[*row])
                        .map(|row| (row as u32, None)),
                );
                pairs.sort_by_key(|(row, _)| *row);
            }
            out.push(joined(&pairs)?)?;
            if candidates.peek().is_none() {
                return Ok(is_missed.into());
            }
        }
    }

    fn delay(retry: Retry, attempts: u32) -> i64 {
        retry.first_delay.saturating_mul(1 << attempts.min(40)).min(retry.longest_delay)
    }

    /// Retries the rows that are due, and returns the watermark that each finished row was holding back.
    fn try_again(
        &self,
        state: &mut KeyedState<PendingLookup>,
        retry: Retry,
        now: i64,
        out: &mut TaskBatches,
    ) -> Result<Vec<Watermark>> {
        let (mut due, mut released) = (Vec::new(), Vec::new());
        for key in state.timers.fire(now)? {
            if let PendingLookup::Row { row, mark, holds, attempts } = state.values.update(&key, std::mem::take)? {
                due.push((key, row, mark, holds, attempts + 1));
            }
        }
        if due.is_empty() {
            return Ok(released);
        }
        let batch = batch_of(self.rows[0].decode(due.iter().map(|it| &*it.1))?, due.len())?;
        let changes = Changes { row_watermarks: Some(due.iter().map(|it| it.2).collect()), ..Changes::inserts(batch) };
        let (missed, mut given_up) = (self.look_up(&changes, false, out)?, Vec::new());
        for (place, (key, row, mark, holds, attempts)) in due.into_iter().enumerate() {
            if missed.value(place) && attempts < retry.attempts {
                state.timers.set(now + Self::delay(retry, attempts), &key);
                state.values.update(&key, |waiting| *waiting = PendingLookup::Row { row, mark, holds, attempts })?;
            } else {
                given_up.extend(
                    (missed.value(place) && self.is_outer && !retry.suppresses_unmatched).then_some(place as u32),
                );
                released.push(holds);
            }
        }
        let lonely = changes.take(&given_up.into())?;
        let nulls = self.rows[1].types.iter().map(|it| datafusion::arrow::array::new_null_array(it, lonely.len()));
        out.push(lonely.with(lonely.batch.columns().iter().cloned().chain(nulls).collect())?).map(|()| released)
    }
}

impl Operator for LookupJoin {
    type Prepared = LookupInput;
    type Value = PendingLookup;
    const IS_SPREAD: bool = false;

    fn prepare(&self, _: usize, changes: Changes, _: &Step<'_>) -> Result<LookupInput> {
        let mut out = TaskBatches { batches: Vec::new(), room: self.room };
        let missed = self.look_up(&changes, self.is_outer && self.retry.is_none(), &mut out)?;
        let missed = if self.retry.is_some() {
            changes.filter(&missed)?
        } else {
            changes.take(&UInt32Array::from(vec![0; 0]))?
        };
        Ok(LookupInput { joined: out.batches, missed })
    }

    fn process(
        &self,
        state: &mut KeyedState<PendingLookup>,
        input: &[LookupInput],
        step: &Step<'_>,
        out: &mut TaskBatches,
    ) -> Result<Watermark> {
        out.batches.extend(input.iter().flat_map(|batch| batch.joined.iter().cloned()));
        let Some(retry) = self.retry else { return Ok(step.watermark) };
        let released = self.try_again(state, retry, step.now, out)?;
        let came: u64 = input.iter().map(|batch| batch.missed.len() as u64).sum();
        let mut number = 0;
        if came > 0 || !released.is_empty() {
            state.values.update(&[], |summary| {
                let (mut holds, last) = if let PendingLookup::Summary(holds, last) = std::mem::take(summary) {
                    (holds, last)
                } else {
                    Default::default()
                };
                *holds.entry(step.before).or_default() += came;
                released.iter().for_each(|watermark| _ = holds.entry(*watermark).and_modify(|rows| *rows -= 1));
                holds.retain(|_, rows| *rows > 0);
                (number, *summary) = (last, PendingLookup::Summary(holds, last + came));
            })?;
        }
        for missed in input.iter().map(|batch| &batch.missed) {
            let rows = self.rows[0].encode(missed.batch.columns())?;
            for row in 0..missed.len() {
                number += 1;
                let waiting = PendingLookup::Row {
                    row: rows.get(row).into(),
                    mark: missed.mark(row),
                    holds: step.before,
                    attempts: 0,
                };
                state.values.update(&number.to_be_bytes(), |place| *place = waiting)?;
                state.timers.set(step.now + Self::delay(retry, 0), &number.to_be_bytes());
            }
        }
        let held = if let Some(PendingLookup::Summary(holds, _)) = state.values.get(&[])? {
            holds.keys().next().copied()
        } else {
            None
        };
        Ok(held.unwrap_or(step.watermark))
    }
}
