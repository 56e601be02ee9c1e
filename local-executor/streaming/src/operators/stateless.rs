//! The stateless operators. A column that passes through unchanged shares its buffers with the input.

use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, UInt32Array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::Schema;
use hopgate_exec::{CompiledExpr, Window, WindowCopies, WindowSpec, evaluate, holds};
use hopgate_types::time::TimeRanges;
use hopgate_types::{Result, SqlError};

use super::TaskBatches;
use crate::changes::{Changes, batch_of};

pub(crate) enum Transform {
    Filter(CompiledExpr),
    Project(Vec<CompiledExpr>),
    /// Emits a row for each item of the ARRAY in this column, with the item in the array's place.
    Unnest(usize),
    /// Copies each row into its windows, and adds their bounds.
    Window(CompiledExpr, WindowSpec),
    /// Copies the batch when 'pipeline.object-reuse' is off, to incur the cost of passing rows without shared buffers.
    Copy,
}

impl Transform {
    /// Applies the transforms in order. None of them may emit more than `room` bytes.
    pub(crate) fn apply_all(all: &[Self], changes: Changes, room: usize) -> Result<Vec<Changes>> {
        all.iter().try_fold(vec![changes], |batches, transform| {
            let mut out = TaskBatches { batches: Vec::new(), room };
            batches.iter().try_for_each(|changes| transform.apply(changes, &mut out)).map(|()| out.batches)
        })
    }

    fn apply(&self, changes: &Changes, out: &mut TaskBatches) -> Result<()> {
        let batch = &changes.batch;
        match self {
            Self::Filter(condition) => out.push(changes.filter(&holds(condition, batch)?)?),
            Self::Project(columns) => {
                out.push(changes.with(columns.iter().map(|it| evaluate(it, batch)).collect::<Result<_>>()?)?)
            }
            Self::Copy => out.push(changes.take(&(0..changes.len() as u32).collect())?),
            Self::Unnest(place) => {
                let lists = batch
                    .column(*place)
                    .as_list_opt::<i32>()
                    .ok_or_else(|| SqlError::internal("UNNEST has no ARRAY"))?;
                let items = |row: usize| lists.value_offsets()[row] as u32..lists.value_offsets()[row + 1] as u32;
                let pairs = (0..lists.len())
                    .filter(|row| lists.is_valid(*row))
                    .flat_map(|row| items(row).map(move |item| (row as u32, item)));
                let (rows, items): (Vec<_>, Vec<_>) = pairs.unzip();
                let mut others = batch.columns().to_vec();
                others.remove(*place);
                let copies = changes.with(others)?.take(&rows.into())?;
                let mut columns = copies.batch.columns().to_vec();
                columns.insert(*place, take(lists.values(), &UInt32Array::from(items), None)?);
                out.push(copies.with(columns)?)
            }
            Self::Window(time, spec) => {
                let numbers = Arc::new((0..changes.len() as u32).collect::<UInt32Array>());
                let numbered = batch_of(vec![evaluate(time, batch)?, numbers], changes.len())?;
                let bound = Arc::new(datafusion::arrow::datatypes::Field::new("", Window::BOUND_TYPE, true));
                let fields: Vec<_> =
                    numbered.schema_ref().fields().iter().cloned().chain([bound.clone(), bound]).collect();
                let time = datafusion::physical_expr::expressions::Column::new("", 0);
                for windows in WindowCopies::new(
                    numbered,
                    &time,
                    *spec,
                    Arc::new(TimeRanges::not_null()),
                    Arc::new(Schema::new(fields)),
                )? {
                    let windows = windows?;
                    let copies = changes.take(windows.column(1).as_primitive())?;
                    out.push(copies.with([copies.batch.columns(), &windows.columns()[2..]].concat())?)?;
                }
                Ok(())
            }
        }
    }
}
