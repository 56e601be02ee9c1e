//! The stateless operators. A column that passes through unchanged shares its buffers with the input.

use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, Int64Array, ListArray, UInt32Array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::Schema;
use hopgate_exec::{CompiledExpr, Window, WindowCopies, WindowSpec, evaluate, holds};
use hopgate_types::time::TimeRanges;
use hopgate_types::{Result, SqlError};

use super::TaskBatches;
use crate::changes::{Changes, batch_of};
use crate::{START, Watermark};

pub(crate) enum Transform {
    Filter(CompiledExpr),
    Project(Vec<CompiledExpr>),
    /// Emits a row for each item of the ARRAYs in these columns, with the items in the arrays' places. The shorter
    /// arrays are padded with NULL.
    Unnest(Vec<usize>),
    /// Copies each row into its windows, and adds their bounds.
    Window(CompiledExpr, WindowSpec),
    /// Adds a column with the watermark before each row, in milliseconds. It is NULL until there is one.
    Watermark,
    /// Copies the batch when 'pipeline.object-reuse' is off, to incur the cost of passing rows without shared buffers.
    Copy,
}

impl Transform {
    /// Applies the transforms in order, to rows that follow `watermark`. None of them may emit more than `room` bytes.
    pub(crate) fn apply_all(all: &[Self], changes: Changes, watermark: Watermark, room: usize) -> Result<Vec<Changes>> {
        all.iter().try_fold(vec![changes], |batches, transform| {
            let mut out = TaskBatches { batches: Vec::new(), room };
            batches.iter().try_for_each(|changes| transform.apply(changes, watermark, &mut out)).map(|()| out.batches)
        })
    }

    fn apply(&self, changes: &Changes, watermark: Watermark, out: &mut TaskBatches) -> Result<()> {
        let batch = &changes.batch;
        match self {
            Self::Filter(condition) => out.push(changes.filter(&holds(condition, batch)?)?),
            Self::Project(columns) => {
                out.push(changes.with(columns.iter().map(|it| evaluate(it, batch)).collect::<Result<_>>()?)?)
            }
            Self::Watermark => {
                let marks =
                    (0..changes.len()).map(|row| Some(changes.mark(row).max(watermark)).filter(|it| *it > START / 2));
                out.push(changes.with([batch.columns(), &[Arc::new(marks.collect::<Int64Array>()) as _]].concat())?)
            }
            Self::Copy => out.push(changes.take(&(0..changes.len() as u32).collect())?),
            Self::Unnest(places) => {
                let lists =
                    places.iter().map(|place| batch.column(*place).as_list_opt::<i32>()).collect::<Option<Vec<_>>>();
                let lists = lists.ok_or_else(|| SqlError::internal("UNNEST has no ARRAY"))?;
                let length = |list: &ListArray, row| if list.is_valid(row) { list.value_length(row) } else { 0 };
                let longest = |row| lists.iter().map(|list| length(list, row)).max().unwrap_or(0);
                let pairs: Vec<_> =
                    (0..changes.len()).flat_map(|row| (0..longest(row)).map(move |item| (row, item))).collect();
                let others = batch.columns().iter().enumerate().filter(|(place, _)| !places.contains(place));
                let copies = changes
                    .with(others.map(|(_, column)| column.clone()).collect())?
                    .take(&pairs.iter().map(|(row, _)| *row as u32).collect())?;
                let mut columns = copies.batch.columns().to_vec();
                let mut unnested: Vec<_> = places.iter().zip(lists).collect();
                unnested.sort_by_key(|(place, _)| **place);
                for (place, list) in unnested {
                    let items = pairs.iter().map(|&(row, item)| {
                        (item < length(list, row)).then(|| (list.value_offsets()[row] + item) as u32)
                    });
                    columns.insert(*place, take(list.values(), &items.collect::<UInt32Array>(), None)?);
                }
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
