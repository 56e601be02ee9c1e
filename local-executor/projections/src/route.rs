//! One way to answer a query for any values of its parameters: from one projection, or from the table.
//!
//!     stored slices ───────────────┐
//!     tail, base ──► slice ────────┴──► window ► merge ► the rest of the query
//!
//! What depends on the values or on the data is worked out anew for each statement, by the code that
//! the general rewrite uses: the times that are asked for, and which of them come from where.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::arrow::datatypes::Schema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchemaRef, ScalarValue};
use datafusion::logical_expr::{Expr, LogicalPlan};
use hopgate_sql::pipeline::{Meter, Pipeline, bind, has_parameter};
use hopgate_sql::time::{TimeRanges, Zone, select_times};
use hopgate_sql::{Result, Runtime, SqlError, SqlState, Window, WindowSpec, bytes_of, in_zone};

use crate::Definition;
use crate::assemble::assemble;
use crate::decision::Refusal;
use crate::feed::{Feed, Sliced, Supply, Workload, input};
use crate::matching::{Asked, Match};
use crate::shape::Shape;
use crate::slices::{SLICES, Slices, column};

/// So many bytes, about a millisecond's work, may pass through the thread that serves the connection.
const BRIEF_BYTES: usize = 16 << 20;

#[derive(Debug)]
pub(crate) struct Route {
    pub(crate) slices: Slices,
    pub(crate) stored: Option<Feed>,
    pub(crate) rows: Feed,
    pub(crate) merge: Arc<Pipeline>,
    pub(crate) schema: DFSchemaRef,
    /// As far as the parameters have no say.
    asked: Asked,
    /// The conditions with a parameter that only give a range of time, and the others with one.
    ranges: Vec<Expr>,
    open: Vec<Expr>,
    /// The windows, their clock and the conditions on their bounds.
    window: Option<(WindowSpec, Expr, Vec<Expr>)>,
    /// The least effort at which a run has needed too much memory.
    outgrown_at: AtomicU64,
}

impl Route {
    /// `sample` are the values of one statement. With no projection, `slices` are made on the spot.
    pub(crate) fn new(
        plan: &LogicalPlan,
        mut shape: Shape,
        mut slices: Slices,
        projection: Option<(&Definition, &Zone)>,
        sample: &[ScalarValue],
    ) -> Result<Self, Refusal> {
        let schema = shape.input.schema().clone();
        let is_range = |condition: &mut Expr| {
            let bound = has_parameter(condition).then(|| bind(condition, &schema, sample).ok()).flatten();
            bound.zip(slices.cut.as_ref()).is_some_and(|(bound, cut)| select_times([&bound], &cut.time, cut.unit).exact)
        };
        let ranges: Vec<_> = shape.row_filter.extract_if(.., is_range).collect();
        if projection.is_none() {
            slices.filter = shape.row_filter.clone();
        }
        let matched = Match::new(&shape, &slices)?;
        let rows = Feed::of_rows(&slices, schema.as_arrow(), &shape.row_filter, &matched.columns)?;
        let stored = projection.map(|(definition, zone)| {
            Feed::of_stored(&slices, &in_zone(&definition.schema, zone), &matched.slice_filter, &matched.columns)
        });
        let stored = stored.transpose()?;
        let types = |schema: &Schema| schema.fields().iter().map(|it| it.data_type().clone()).collect::<Vec<_>>();
        if stored.as_ref().is_some_and(|stored| types(stored.schema()) != types(rows.schema())) {
            return Err(SqlError::unsupported("merging slices of different types in a pipeline").into());
        }

        let given: Vec<_> = slices.names(&matched.columns).into_iter().map(column).collect();
        let mut leaf = Some(input(Some(SLICES), rows.schema(), &given)?);
        let merged = plan.clone().transform_up(|node| match &node {
            LogicalPlan::Aggregate(lowest) if let Some(leaf) = leaf.take() => {
                Ok(Transformed::yes(assemble(lowest, &matched, vec![leaf])?))
            }
            _ => Ok(Transformed::no(node)),
        })?;
        Ok(Self {
            merge: Arc::new(Pipeline::compile(&merged.data)?),
            open: shape.row_filter.into_iter().filter(has_parameter).collect(),
            window: shape.window.map(|(spec, clock)| (spec, clock, shape.late_filter)),
            asked: matched.asked,
            outgrown_at: AtomicU64::new(u64::MAX),
            slices,
            stored,
            rows,
            schema,
            ranges,
        })
    }

    /// The times that these values ask for. `None` if they need the general plan, or its notices.
    pub(crate) fn asked(&self, values: &[ScalarValue]) -> Result<Option<Asked>> {
        let bound = |conditions: &[Expr]| {
            conditions.iter().map(|it| bind(it, &self.schema, values)).collect::<Result<Vec<_>>>()
        };
        let mut times = self.asked.times.clone();
        if let Some(cut) = &self.slices.cut {
            let range = select_times(&bound(&self.ranges)?, &cut.time, cut.unit);
            if !range.exact {
                return Ok(None);
            }
            let at_most = select_times(&bound(&self.open)?, &cut.time, cut.unit).times.grown_to(cut.grid);
            times = times.intersect(&range.times).intersect(&at_most);
        }
        if let Some((spec, clock, conditions)) = &self.window {
            times = match (Window::times_passing(*spec, &bound(conditions)?), &self.slices.cut) {
                (needed, _) if needed.is_empty() => return Ok(None),
                (needed, Some(cut)) => times.intersect(&cut.under(needed, clock, &self.schema)?),
                (_, None) => times,
            };
        }
        Ok(Some(Asked { times, ..self.asked }))
    }

    /// Merges the slices of `supplies`, which hold `times`, and runs the rest of the query. `None` if
    /// that has needed too much memory before.
    pub(crate) async fn run(
        &self,
        runtime: &Runtime,
        supplies: Vec<Supply>,
        times: &TimeRanges,
        values: &Arc<[ScalarValue]>,
    ) -> Result<Option<Sliced>> {
        let span = times.ranges().last().zip(times.ranges().first()).map_or(0, |(last, first)| last.end - first.start);
        let copies = self.window.as_ref().map_or(1, |(spec, ..)| spec.copies(span));
        let brief = BRIEF_BYTES / copies as usize;
        let mut room = brief;
        let in_memory = supplies.iter().map(|it| it.reading.in_memory(&mut room).transpose());
        let in_memory = in_memory.collect::<Option<Result<Vec<_>>>>().transpose()?;
        let (pipeline, values) = (self.merge.clone(), values.clone());
        let merge = move |parts: Vec<Sliced>, meter: Meter| {
            let mut run = pipeline.start(None, &values, meter)?;
            parts.iter().flat_map(|(batches, _)| batches).try_for_each(|batch| run.push(batch))?;
            run.finish()
        };
        if let Some(in_memory) = in_memory {
            let parts = supplies.iter().zip(in_memory).map(|(supply, rows)| supply.slice(&rows, runtime.meter()));
            return merge(parts.collect::<Result<_>>()?, runtime.meter()).map(Some);
        }

        let workload = Workload::new(supplies);
        let effort = workload.effort();
        if effort >= self.outgrown_at.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let answer = async {
            let parts = runtime.spread(effort, move |meter| workload.work(&meter)).await?;
            let parts: Vec<_> = parts.into_iter().flatten().collect();
            match parts.iter().flat_map(|(batches, _)| batches).map(bytes_of).sum::<usize>() {
                bytes if bytes <= brief / 16 => merge(parts, runtime.meter()),
                bytes => {
                    runtime.aside(copies.saturating_mul(bytes as u64 / 16), move |meter| merge(parts, meter)).await
                }
            }
        };
        answer.await.map(Some).inspect_err(|error: &SqlError| {
            if error.state == SqlState::OutOfMemory {
                self.outgrown_at.fetch_min(effort / 4 * 3, Ordering::Relaxed);
            }
        })
    }
}
