//! Code that the aggregate operators share: pre-aggregating a batch by key before any state is touched, and building
//! result rows.
//!
//! Two-phase aggregation does so while the batch is prepared, on any thread, so a hot key costs its task only one merge
//! per batch. In one-phase aggregation, the key's task aggregates the rows itself.

use datafusion::arrow::array::{ArrayRef, TimestampMillisecondArray};
use hopgate_aggregates::{AccumulatorValue, ArgumentColumns, DistinctCounts, GroupState, RetractableCalls};
use hopgate_exec::{EncodedRows, KeyEncoder, RowKey};
use hopgate_formats::RowKind;
use hopgate_types::Result;
use parking_lot::Mutex;

use super::{Arena, Routed, Step, TaskBatches};
use crate::Map;
use crate::changes::Changes;
use crate::state::{Stored, ValueState, by_serde};

/// Identifies the rows that count in the same windows, by the ends of the first and the last of those windows.
pub(crate) type Pane = (i64, i64);

pub(crate) struct KeyedAggregation {
    pub(crate) keys: KeyEncoder,
    pub(crate) calls: RetractableCalls,
    pub(crate) two_phase: bool,
}

pub(crate) struct PreAggregated {
    pub(crate) key: RowKey,
    pub(crate) pane: Pane,
    pub(crate) totals: GroupState,
}

pub(crate) struct UnaggregatedRows {
    changes: Changes,
    arguments: ArgumentColumns,
    /// The pane of each row, or `None` for a row that counts in no window. Empty if the aggregate has no windows.
    panes: Vec<Option<Pane>>,
}

pub(crate) enum GroupingInput {
    /// The pre-aggregated groups of each task.
    Partials(Vec<Mutex<Vec<PreAggregated>>>),
    Rows(UnaggregatedRows, Routed),
}

impl UnaggregatedRows {
    fn pane(&self, row: usize) -> Option<Pane> {
        self.panes.get(row).copied().unwrap_or(Some((0, 0)))
    }
}

impl KeyedAggregation {
    pub(crate) fn prepare(&self, changes: Changes, panes: Vec<Option<Pane>>, step: &Step<'_>) -> Result<GroupingInput> {
        let (keys, all) = (self.keys.encode(&changes.batch)?, 0..changes.len());
        let rows = UnaggregatedRows { arguments: self.calls.arguments(&changes.batch)?, changes, panes };
        if !self.two_phase {
            return Ok(GroupingInput::Rows(rows, Routed::new(keys, all, step.router)));
        }
        let mut by_task: Vec<_> = (0..step.router.tasks).map(|_| Mutex::new(Vec::new())).collect();
        for partial in self.add_up(&rows, &keys, all, true)? {
            by_task[step.router.task(&partial.key)].get_mut().push(partial);
        }
        Ok(GroupingInput::Partials(by_task))
    }

    /// Returns a task's share of a batch. In one-phase aggregation, rows are combined by key only if `are_gathered`.
    pub(crate) fn partials(
        &self,
        prepared: &GroupingInput,
        task: usize,
        are_gathered: bool,
    ) -> Result<Vec<PreAggregated>> {
        match prepared {
            GroupingInput::Partials(by_task) => Ok(std::mem::take(&mut by_task[task].lock())),
            GroupingInput::Rows(rows, routed) => {
                self.add_up(rows, &routed.keys, routed.of(task).map(|(row, _)| row), are_gathered)
            }
        }
    }

    fn add_up(
        &self,
        rows: &UnaggregatedRows,
        keys: &EncodedRows,
        chosen: impl Iterator<Item = usize>,
        are_gathered: bool,
    ) -> Result<Vec<PreAggregated>> {
        let (mut partials, mut numbers, mut last) = (Vec::<PreAggregated>::new(), Map::default(), None);
        for (row, pane) in chosen.filter_map(|row| Some((row, rows.pane(row)?))) {
            let group = (keys.get(row), pane);
            let number = match last {
                _ if !are_gathered => partials.len(),
                Some((same, number)) if same == group => number,
                _ => *numbers.entry(group).or_insert(partials.len()),
            };
            partials.extend((number == partials.len()).then(|| PreAggregated {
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

/// A buffer of result rows: the keys, then the window bounds if there are any, and then the aggregate values.
#[derive(Default)]
pub(crate) struct AggregateResults {
    keys: Arena,
    bounds: Vec<(i64, i64)>,
    pub(crate) values: Vec<AccumulatorValue>,
    kinds: Vec<RowKind>,
}

impl AggregateResults {
    /// Completes a row whose aggregate values are already in `values`.
    pub(crate) fn push(&mut self, kind: RowKind, key: &[u8], bounds: Option<(i64, i64)>) {
        self.keys.push(key);
        self.bounds.extend(bounds);
        self.kinds.push(kind);
    }

    /// Emits the buffered rows if they fill a batch or if `are_last`.
    pub(crate) fn give(&mut self, grouping: &KeyedAggregation, are_last: bool, out: &mut TaskBatches) -> Result<()> {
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

impl Stored for GroupState {
    by_serde!();

    fn is_empty(&self) -> bool {
        self.rows <= 0
    }

    fn size(&self) -> usize {
        self.heap_bytes()
    }
}

impl DistinctCounts for ValueState<i64> {
    fn update_count(&mut self, key: &[u8], change: impl FnOnce(&mut i64) -> i64) -> Result<i64> {
        self.update(key, change)
    }
}
