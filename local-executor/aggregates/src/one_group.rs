//! Runs a grouped accumulator for a query that has no GROUP BY, and other things that our accumulators share.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::function::StateFieldsArgs;
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};
use hopgate_types::{SqlError, SqlState};

pub(crate) trait Grouped: GroupsAccumulator + Sync {
    fn ensure_groups(&mut self, groups: usize);
}

pub(crate) struct OneGroup<A>(pub(super) A);

impl<A> std::fmt::Debug for OneGroup<A> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("OneGroup")
    }
}

impl<A: Grouped> Accumulator for OneGroup<A> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.update_batch(values, &vec![0; values[0].len()], None, 1)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.0.merge_batch(states, &vec![0; states[0].len()], 1)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        // Emitting empties the accumulator, but OVER evaluates it again after more rows, so the state is put back.
        self.0.ensure_groups(1);
        let state = self.0.state(EmitTo::All)?;
        self.merge_batch(&state)?;
        let value = ScalarValue::try_from_array(&self.0.evaluate(EmitTo::All)?, 0)?;
        self.merge_batch(&state).map(|()| value)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.0.ensure_groups(1);
        self.0.state(EmitTo::All)?.iter().map(|array| ScalarValue::try_from_array(array, 0)).collect()
    }

    fn size(&self) -> usize {
        self.0.size()
    }
}

/// The state of each row as a group of its own, for when grouping early does not pay.
pub(crate) fn state_by_row(
    mut fresh: impl GroupsAccumulator,
    values: &[ArrayRef],
    filter: Option<&BooleanArray>,
) -> Result<Vec<ArrayRef>> {
    let rows: Vec<usize> = (0..values[0].len()).collect();
    fresh.update_batch(values, &rows, filter, rows.len())?;
    fresh.state(EmitTo::All)
}

/// Calls `visit` with each row that is not NULL and passes the filter.
pub(crate) fn each_counted(values: &ArrayRef, filter: Option<&BooleanArray>, visit: impl FnMut(usize)) {
    use datafusion::arrow::array::Array;
    use datafusion::arrow::buffer::NullBuffer;
    let passed = filter.map(|filter| NullBuffer::new(filter.values().clone()));
    let passed = NullBuffer::union(passed.as_ref(), filter.and_then(Array::nulls));
    match NullBuffer::union(passed.as_ref(), values.logical_nulls().as_ref()) {
        Some(counted) => counted.valid_indices().for_each(visit),
        None => (0..values.len()).for_each(visit),
    }
}

/// The fields of a state that is one column.
pub(crate) fn one_state(args: &StateFieldsArgs<'_>, data_type: DataType) -> Vec<FieldRef> {
    vec![Arc::new(Field::new(format!("{}[state]", args.name), data_type, true))]
}

/// The error for partial results that outgrow one array. It makes a plan start again in the form that spills.
pub(crate) fn too_large() -> SqlError {
    SqlState::OutOfMemory.error("an aggregate holds more than 2 GB of values")
}
