//! Regular, interval and window joins. Each input's rows are stored by key, to match later rows of the other input.
//!
//! A regular join keeps rows indefinitely, or for their time to live. It emits an unmatched row at once, and retracts
//! it when a match arrives. Interval and window joins keep a row until no match can arrive, and only then emit it if it
//! is unmatched.

use datafusion::arrow::array::{Array, ArrayRef, BooleanArray, Int64Array, UInt32Array, new_null_array};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::take_arrays;
use hopgate_exec::{CompiledExpr, EncodedRows, KeyEncoder, RowCodec, RowKey, holds};
use hopgate_formats::RowKind;
use hopgate_types::Result;

use super::{Arena, Operator, Routed, Step, TaskBatches, TimeDomain, sided};
use crate::changes::{Changes, batch_of, millis};
use crate::state::{KeyedState, ListItem, ListState};
use crate::{END, Watermark};

/// When a row of one input is emitted on its own: unmatched in an outer or anti join, matched in a semi join.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum UnmatchedRows {
    Never,
    WithoutPartner,
    WithPartner,
}

/// The time bounds of an interval or window join.
pub(crate) struct JoinTiming {
    /// For each input, its time column, and how much later than that a partner's time may be.
    pub(crate) times: [(usize, i64); 2],
    pub(crate) clock: TimeDomain,
    /// Whether this is a window join, whose time columns are the ends of windows.
    pub(crate) is_windowed: bool,
}

pub(crate) struct Join {
    pub(crate) keys: [KeyEncoder; 2],
    pub(crate) rows: [RowCodec; 2],
    /// The rest of the join condition, over the columns of both inputs.
    pub(crate) filter: Option<CompiledExpr>,
    pub(crate) nulls_match: bool,
    pub(crate) alone: [UnmatchedRows; 2],
    /// False for semi and anti joins, which emit only rows of the first input, with only its columns.
    pub(crate) gives_pairs: bool,
    pub(crate) timing: Option<JoinTiming>,
    pub(crate) ttl: Option<i64>,
}

pub(crate) struct JoinInput {
    side: usize,
    changes: Changes,
    routed: Routed,
    rows: EncodedRows,
    /// Marks as null the rows that can never match, because their key or time is NULL.
    hopeless: Option<NullBuffer>,
    times: Option<Int64Array>,
}

/// Some rows of one batch, each with the rows of the other input that have its key.
#[derive(Default)]
struct JoinCandidates {
    /// Each row's index, its id if it is or was in the state, and the end of its range in `candidates`.
    rows: Vec<(u32, Option<u32>, usize)>,
    candidates: Arena,
    ids: Vec<u32>,
}

/// The state key under which a row's match count is stored.
fn tally(key: &[u8], side: usize, id: u32) -> RowKey {
    RowKey::of(&[key, &[side as u8], &id.to_be_bytes()])
}

impl Join {
    fn shows(&self, side: usize, partners: i64) -> bool {
        match self.alone[side] {
            UnmatchedRows::Never => false,
            UnmatchedRows::WithoutPartner => partners == 0 && self.timing.is_none(),
            UnmatchedRows::WithPartner => partners > 0,
        }
    }

    fn side_by_side(&self, side: usize, own: Vec<ArrayRef>, other: Vec<ArrayRef>) -> Vec<ArrayRef> {
        if side == 0 { [own, other] } else { [other, own] }.concat()
    }

    fn result(&self, mut columns: Vec<ArrayRef>, kinds: &[RowKind]) -> Result<Changes> {
        columns.truncate(if self.gives_pairs { usize::MAX } else { self.rows[0].types.len() });
        Changes::new(columns, kinds)
    }

    fn meet(
        &self,
        state: &mut KeyedState<ListState>,
        batch: &JoinInput,
        row: usize,
        step: &Step<'_>,
        meetings: &mut JoinCandidates,
    ) -> Result<()> {
        let (side, key, bytes) = (batch.side, batch.routed.keys.get(row), batch.rows.get(row));
        if batch.hopeless.as_ref().is_some_and(|hopeless| hopeless.is_null(row)) {
            meetings.rows.push((row as u32, None, meetings.ids.len()));
            return Ok(());
        }
        // A row is stored with the latest time that a match may have, or else with the end of its time to live.
        let timed = self.timing.as_ref().zip(batch.times.as_ref()).map(|(timing, times)| (timing, times.value(row)));
        let last = timed.map_or(self.ttl.map_or(END, |ttl| step.now + ttl), |(timing, time)| {
            time.saturating_add(timing.times[side].1).min(END - 1)
        });
        let id = if step.ended[1 - side] && self.alone == [UnmatchedRows::Never; 2] {
            // The other input has ended, so no row will look for this one, and it need not be stored.
            0
        } else if !batch.changes.kind(row).adds() {
            let mut found = None;
            let mut stays =
                |item: ListItem<'_>| found.is_some() || item.row != bytes || found.replace(item.id).is_some();
            state.values.update(&sided(key, side), |list| list.retain(&mut stays))?;
            let Some(id) = found else { return Ok(()) };
            id
        } else {
            state.values.append(&sided(key, side), |list| {
                match timed {
                    Some(_) if last < list.earliest() => state.timers.set(last + 1, key),
                    // Expired rows are removed in bulk, once the oldest has been expired for another time to live.
                    None if let Some(ttl) = self.ttl.filter(|ttl| list.earliest() < step.now - ttl) => {
                        list.retain(|item| item.time > step.now - ttl / 2)
                    }
                    _ => {}
                }
                list.push(last, bytes)
            })?
        };
        let may_fit = |item: &ListItem<'_>| match timed {
            Some((timing, time)) => time <= item.time && item.time.saturating_sub(timing.times[1 - side].1) <= last,
            None => item.time > step.now,
        };
        for item in state.values.get(&sided(key, 1 - side))?.into_iter().flat_map(ListState::iter).filter(may_fit) {
            meetings.candidates.push(item.row);
            meetings.ids.push(item.id);
        }
        meetings.rows.push((row as u32, Some(id), meetings.ids.len()));
        Ok(())
    }

    fn give(
        &self,
        state: &mut KeyedState<ListState>,
        batch: &JoinInput,
        meetings: &mut JoinCandidates,
        out: &mut TaskBatches,
    ) -> Result<()> {
        let (JoinCandidates { rows, candidates, ids }, side, changes) =
            (std::mem::take(meetings), batch.side, &batch.changes);
        let spans = || {
            rows.iter()
                .zip([0].into_iter().chain(rows.iter().map(|it| it.2)))
                .map(|((row, id, end), start)| (*row, *id, start..*end))
        };
        let own: UInt32Array = spans().flat_map(|(row, _, candidates)| candidates.map(move |_| row)).collect();
        let others = self.rows[1 - side].decode(candidates.iter())?;
        let pairs = batch_of(
            self.side_by_side(side, take_arrays(changes.batch.columns(), &own, None)?, others.clone()),
            own.len(),
        )?;
        let passed = self.filter.as_ref().map(|filter| holds(filter, &pairs)).transpose()?;
        if self.alone == [UnmatchedRows::Never; 2] {
            let kinds =
                changes.kinds.as_ref().map(|kinds| own.values().iter().map(|row| kinds[*row as usize]).collect());
            let pairs = Changes { kinds, ..Changes::inserts(pairs) };
            return out.push(passed.map_or(Ok(pairs.clone()), |passed| pairs.filter(&passed))?);
        }

        let passed = passed.unwrap_or_else(|| BooleanArray::from(vec![true; own.len()]));
        let mut given = Vec::new();
        for (row, id, candidates) in spans() {
            let (key, sign, mut partners) = (batch.routed.keys.get(row as usize), changes.sign(row as usize), 0);
            let kind = if sign > 0 { RowKind::Insert } else { RowKind::Delete };
            for candidate in candidates.filter(|candidate| passed.value(*candidate)) {
                let (mut showed, mut shows) = (false, false);
                if self.alone[1 - side] != UnmatchedRows::Never {
                    state.counts.update(&tally(key, 1 - side, ids[candidate]), |count| {
                        showed = self.shows(1 - side, *count);
                        *count = (*count + sign).max(0);
                        shows = self.shows(1 - side, *count);
                    })?;
                }
                given.extend((showed && !shows).then_some((None, Some(candidate as u32), RowKind::Delete)));
                given.extend(self.gives_pairs.then_some((Some(row), Some(candidate as u32), kind)));
                given.extend((shows && !showed).then_some((None, Some(candidate as u32), RowKind::Insert)));
                partners += 1;
            }
            if let Some(id) = id.filter(|_| self.alone[side] != UnmatchedRows::Never) {
                state.counts.update(&tally(key, side, id), |count| *count = if sign > 0 { partners } else { 0 })?;
            }
            let is_hopeless = id.is_none() && self.alone[side] == UnmatchedRows::WithoutPartner;
            given.extend((is_hopeless || self.shows(side, partners)).then_some((Some(row), None, kind)));
        }
        let own = take_arrays(changes.batch.columns(), &given.iter().map(|it| it.0).collect::<UInt32Array>(), None)?;
        let others = take_arrays(&others, &given.iter().map(|it| it.1).collect::<UInt32Array>(), None)?;
        out.push(self.result(self.side_by_side(side, own, others), &given.iter().map(|it| it.2).collect::<Vec<_>>())?)
    }

    /// Drops the rows that can no longer match, and emits the unmatched ones if the join type asks for them.
    fn expire(&self, state: &mut KeyedState<ListState>, until: i64, out: &mut TaskBatches) -> Result<()> {
        let keys = state.timers.fire(until)?;
        for side in 0..2 {
            let (mut lonely, mut gone) = (Arena::default(), Vec::new());
            for key in &keys {
                let own = sided(key, side);
                if state.values.get(&own)?.is_none_or(|list| list.earliest() >= until) {
                    continue;
                }
                state.values.update(&own, |list| {
                    let is_tallied = self.alone[side] != UnmatchedRows::Never;
                    gone.extend(
                        list.iter()
                            .filter(|item| is_tallied && item.time < until)
                            .map(|item| (item.id, RowKey::from(item.row))),
                    );
                    list.retain(|item| item.time >= until);
                    (list.earliest() < END).then(|| state.timers.set(list.earliest() + 1, key))
                })?;
                for (id, row) in gone.drain(..) {
                    if state.counts.update(&tally(key, side, id), std::mem::take)? == 0
                        && self.alone[side] == UnmatchedRows::WithoutPartner
                    {
                        lonely.push(&row);
                    }
                }
            }
            let nulls = self.rows[1 - side].types.iter().map(|it| new_null_array(it, lonely.len())).collect();
            let columns = self.side_by_side(side, self.rows[side].decode(lonely.iter())?, nulls);
            out.push(self.result(columns, &vec![RowKind::Insert; lonely.len()])?)?;
        }
        Ok(())
    }
}

impl Operator for Join {
    type Prepared = JoinInput;
    type Value = ListState;

    fn prepare(&self, side: usize, changes: Changes, step: &Step<'_>) -> Result<JoinInput> {
        let (keys, all) = (self.keys[side].columns(&changes.batch)?, 0..changes.len());
        let times =
            self.timing.as_ref().map(|timing| millis(changes.batch.column(timing.times[side].0))).transpose()?;
        let nulls = keys
            .iter()
            .filter(|_| !self.nulls_match)
            .map(|key| key.logical_nulls())
            .chain(times.as_ref().map(Array::logical_nulls));
        let hopeless = nulls.fold(None, |all, more| NullBuffer::union(all.as_ref(), more.as_ref()));
        let keys = self.keys[side].codec.encode(&keys)?;
        let routed = match self.timing.as_ref().filter(|timing| timing.is_windowed).zip(times.as_ref()) {
            Some((timing, ends)) => {
                let mark = timing.clock.row_watermarks(&changes, step);
                Routed::new(
                    keys,
                    all.filter(|row| ends.is_null(*row) || ends.value(*row) - 1 > mark(*row)),
                    step.router,
                )
            }
            None => Routed::new(keys, all, step.router),
        };
        step.count_late(changes.len() - routed.rows.iter().map(Vec::len).sum::<usize>());
        Ok(JoinInput { side, routed, rows: self.rows[side].encode(changes.batch.columns())?, hopeless, times, changes })
    }

    fn process(
        &self,
        state: &mut KeyedState<ListState>,
        input: &[JoinInput],
        step: &Step<'_>,
        out: &mut TaskBatches,
    ) -> Result<Watermark> {
        for batch in input {
            let mut meetings = JoinCandidates::default();
            for (row, _) in batch.routed.of(state.task) {
                self.meet(state, batch, row, step, &mut meetings)?;
                if meetings.candidates.is_full() {
                    self.give(state, batch, &mut meetings, out)?;
                }
            }
            self.give(state, batch, &mut meetings, out)?;
        }
        let Some(JoinTiming { times, clock, is_windowed }) = &self.timing else { return Ok(step.watermark) };
        // A window closes a millisecond before its end, which is the time stored with its rows.
        let until = clock.reading(step.watermark, step).saturating_add(if *is_windowed { 2 } else { 0 });
        self.expire(state, until, out)?;
        let held = if *is_windowed || step.watermark == END { 0 } else { times[0].1.max(times[1].1).max(0) + 1 };
        Ok(step.reached(&state.timers, until, step.watermark.saturating_sub(held)))
    }
}
