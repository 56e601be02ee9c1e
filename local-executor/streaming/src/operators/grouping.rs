//! What the aggregates share: adding up a batch's rows by key before any state is touched, and giving rows.
//!
//! In two phases that is done as the batch is prepared, on whichever thread, so a key with most of the rows
//! costs its task one merge for each batch. In one phase the key's task adds up its rows itself.

use datafusion::arrow::array::{ArrayRef, TimestampMillisecondArray};
use hopgate_aggregates::{Arguments, Calls, DistinctCounts, Totals, Value};
use hopgate_connectors::Change;
use hopgate_exec::{Encoded, Key, Keys};
use hopgate_types::Result;
use parking_lot::Mutex;

use super::{Arena, Output, Routed, Step};
use crate::Map;
use crate::changes::Changes;
use crate::state::{Stored, Values, by_serde};

/// The first and the last end of the windows that some rows count in.
pub(crate) type Pane = (i64, i64);

pub(crate) struct Grouping {
    pub(crate) keys: Keys,
    pub(crate) calls: Calls,
    pub(crate) two_phase: bool,
}

pub(crate) struct Partial {
    pub(crate) key: Key,
    pub(crate) pane: Pane,
    pub(crate) totals: Totals,
}

pub(crate) struct Rows {
    changes: Changes,
    arguments: Arguments,
    /// For each row, if there are windows.
    panes: Vec<Option<Pane>>,
}

pub(crate) enum Prepared {
    /// For each task.
    Partials(Vec<Mutex<Vec<Partial>>>),
    Rows(Rows, Routed),
}

impl Rows {
    fn pane(&self, row: usize) -> Option<Pane> {
        self.panes.get(row).copied().unwrap_or(Some((0, 0)))
    }
}

impl Grouping {
    pub(crate) fn prepare(&self, changes: Changes, panes: Vec<Option<Pane>>, step: &Step<'_>) -> Result<Prepared> {
        let (keys, all) = (self.keys.encode(&changes.batch)?, 0..changes.len());
        let rows = Rows { arguments: self.calls.arguments(&changes.batch)?, changes, panes };
        if !self.two_phase {
            return Ok(Prepared::Rows(rows, Routed::new(keys, all, step.router)));
        }
        let mut by_task: Vec<_> = (0..step.router.tasks).map(|_| Mutex::new(Vec::new())).collect();
        for partial in self.add_up(&rows, &keys, all, true)? {
            by_task[step.router.task(&partial.key)].get_mut().push(partial);
        }
        Ok(Prepared::Partials(by_task))
    }

    /// A task's share of a batch. Unless `are_gathered`, each row stands alone.
    pub(crate) fn partials(&self, prepared: &Prepared, task: usize, are_gathered: bool) -> Result<Vec<Partial>> {
        match prepared {
            Prepared::Partials(by_task) => Ok(std::mem::take(&mut by_task[task].lock())),
            Prepared::Rows(rows, routed) => {
                self.add_up(rows, &routed.keys, routed.of(task).map(|(row, _)| row), are_gathered)
            }
        }
    }

    fn add_up(
        &self,
        rows: &Rows,
        keys: &Encoded,
        chosen: impl Iterator<Item = usize>,
        are_gathered: bool,
    ) -> Result<Vec<Partial>> {
        let (mut partials, mut numbers, mut last) = (Vec::<Partial>::new(), Map::default(), None);
        for (row, pane) in chosen.filter_map(|row| Some((row, rows.pane(row)?))) {
            let group = (keys.get(row), pane);
            let number = match last {
                _ if !are_gathered => partials.len(),
                Some((same, number)) if same == group => number,
                _ => *numbers.entry(group).or_insert(partials.len()),
            };
            partials.extend((number == partials.len()).then(|| Partial {
                key: group.0.into(),
                pane,
                totals: self.calls.empty(),
            }));
            self.calls.add(&mut partials[number].totals, &rows.arguments, row, rows.changes.sign(row))?;
            last = Some((group, number));
        }
        Ok(partials)
    }
}

/// Rows of keys, then the bounds of their windows if they have any, and then measures.
#[derive(Default)]
pub(crate) struct Results {
    keys: Arena,
    bounds: Vec<(i64, i64)>,
    pub(crate) values: Vec<Value>,
    kinds: Vec<Change>,
}

impl Results {
    /// Ends a row, whose values have been added.
    pub(crate) fn push(&mut self, kind: Change, key: &[u8], bounds: Option<(i64, i64)>) {
        self.keys.push(key);
        self.bounds.extend(bounds);
        self.kinds.push(kind);
    }

    /// Gives the rows so far, if they are many or the last.
    pub(crate) fn give(&mut self, grouping: &Grouping, are_last: bool, out: &mut Output) -> Result<()> {
        if self.kinds.is_empty() || !are_last && !self.keys.is_full() {
            return Ok(());
        }
        let Self { keys, bounds, values, kinds } = std::mem::take(self);
        let (mut columns, (starts, ends)): (_, (Vec<_>, Vec<_>)) =
            (grouping.keys.codec.decode(keys.iter())?, bounds.into_iter().unzip());
        let bounds = [starts, ends].into_iter().filter(|times| !times.is_empty());
        columns.extend(bounds.map(|times| std::sync::Arc::new(TimestampMillisecondArray::from(times)) as ArrayRef));
        columns.extend(grouping.calls.columns(&values)?);
        out.push(Changes::new(columns, &kinds)?)
    }
}

impl Stored for Totals {
    by_serde!();

    fn is_empty(&self) -> bool {
        self.rows <= 0
    }

    fn size(&self) -> usize {
        self.heap_bytes()
    }
}

impl DistinctCounts for Values<i64> {
    fn update_count(&mut self, key: &[u8], change: impl FnOnce(&mut i64) -> i64) -> Result<i64> {
        self.update(key, change)
    }
}
