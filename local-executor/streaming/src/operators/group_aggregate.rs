//! GROUP BY with no window. Whenever a group's result changes, the old row is retracted and the new one emitted.
//!
//! With mini-batch, a group is updated once per step, however many of the step's rows belong to it.

use std::collections::hash_map::Entry;

use hopgate_aggregates::GroupState;
use hopgate_formats::RowKind;
use hopgate_types::Result;

use super::grouping::{AggregateResults, GroupingInput, KeyedAggregation, PreAggregated};
use super::{Operator, Step, TaskBatches};
use crate::changes::Changes;
use crate::state::{KeyedState, Stored};
use crate::{Map, Watermark};

pub(crate) struct GroupAggregate {
    pub(crate) grouping: KeyedAggregation,
    pub(crate) mini_batch: bool,
}

impl Operator for GroupAggregate {
    type Prepared = GroupingInput;
    type Value = GroupState;

    fn prepare(&self, _: usize, changes: Changes, step: &Step<'_>) -> Result<GroupingInput> {
        self.grouping.prepare(changes, Vec::new(), step)
    }

    fn process(
        &self,
        state: &mut KeyedState<GroupState>,
        input: &[GroupingInput],
        step: &Step<'_>,
        out: &mut TaskBatches,
    ) -> Result<Watermark> {
        let (calls, mut changes, mut numbers) =
            (&self.grouping.calls, Vec::<PreAggregated>::new(), Map::<_, usize>::default());
        for prepared in input {
            for partial in self.grouping.partials(prepared, state.task, self.mini_batch)? {
                match self.mini_batch.then(|| numbers.entry(partial.key.clone())) {
                    Some(Entry::Occupied(known)) => calls.merge(&mut changes[*known.get()].totals, &partial.totals)?,
                    place => {
                        place.into_iter().for_each(|place| _ = place.or_insert(changes.len()));
                        changes.push(partial);
                    }
                }
            }
        }
        let mut results = AggregateResults::default();
        for PreAggregated { key, totals: mut change, .. } in changes {
            calls.count_distinct_separately(&mut change, &key, &mut state.counts)?;
            let first = results.values.len();
            let presence = state.values.update(&key, |totals| -> Result<_> {
                let was_there = !totals.is_empty();
                if was_there {
                    calls.finish(totals, &mut results.values).and(calls.merge(totals, &change))?
                } else {
                    *totals = change
                }
                if !totals.is_empty() {
                    calls.finish(totals, &mut results.values)?;
                }
                Ok((was_there, !totals.is_empty()))
            })??;
            let kinds: &[_] = match presence {
                (true, true)
                    if results.values[first..first + calls.count()] == results.values[first + calls.count()..] =>
                {
                    &[]
                }
                (true, true) => &[RowKind::Before, RowKind::After],
                (true, false) => &[RowKind::Delete],
                (false, true) => &[RowKind::Insert],
                (false, false) => &[],
            };
            results.values.truncate(first + kinds.len() * calls.count());
            kinds.iter().for_each(|kind| results.push(*kind, &key, None));
            results.give(&self.grouping, false, out)?;
        }
        results.give(&self.grouping, true, out).map(|()| step.watermark)
    }
}
