//! Compiled queries: a query with one aggregate over one table, planned once for any values of its parameters.
//!
//! A [`CompiledQuery`] holds an `AccessPath` for each projection that matches, and one for the base table. It holds no
//! rows and no snapshot. In any unusual case it gives no answer, and the general plan then produces the answer, the
//! notice or the error.
//!
//! `access_path` binds the parameters, `scan` reads rows and slices, and `pipelines` merges the slices.

mod access_path;
mod pipelines;
mod scan;

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan};
use hopgate_exec::pipeline::{ExecutionBudget, has_parameter};
use hopgate_exec::{Runtime, Window};
use hopgate_sql::{Materialization, Settings};
use hopgate_types::time::Nanos;
use hopgate_types::{Result, SqlError, in_zone};
use uuid::Uuid;

pub(crate) use scan::{MorselQueue, ScanPlan, SlicedBatches, input};

use crate::base::RowSet;
use crate::definition::{QueryShape, ShapeDepth, SliceLayout};
use crate::rewrite::{AccessMode, Candidate, Refusal};
use crate::{BaseSnapshot, PinnedTable, Projection, Reason, UnboundTable};
use access_path::{AccessPath, BoundAccessPath};

/// The access paths of one parameterized query.
#[derive(Debug)]
pub struct CompiledQuery {
    table: Uuid,
    projected: Vec<(Uuid, AccessPath)>,
    plain: Option<AccessPath>,
    size: usize,
}

/// All of a query's rows.
pub struct CompiledResult {
    pub batches: Vec<RecordBatch>,
    /// Holds the memory reservation for `batches`.
    pub budget: ExecutionBudget,
    pub projection: Option<Arc<Projection>>,
}

fn unfit(why: &str) -> SqlError {
    SqlError::unsupported(format!("compiling a query that {why}"))
}

/// The lowest aggregate, if the plan is a chain with no window above that.
fn lowest_aggregate(plan: &LogicalPlan) -> Result<Option<&Aggregate>> {
    let below = match plan.inputs().as_slice() {
        [] => None,
        [input] => lowest_aggregate(input)?,
        _ => return Err(unfit("has a join or a union")),
    };
    match (plan, below) {
        (LogicalPlan::Aggregate(aggregate), None) => Ok(Some(aggregate)),
        (_, Some(_)) if Window::of(plan).is_some() => Err(unfit("has a window above its aggregate")),
        _ => Ok(below),
    }
}

impl CompiledQuery {
    /// Takes an analyzed plan with parameters and one set of values for them, or says why it does not fit.
    pub fn new<'a>(
        plan: &LogicalPlan,
        sample: &[ScalarValue],
        projections: impl Iterator<Item = &'a Arc<Projection>>,
        settings: &Settings,
    ) -> Result<Self> {
        let aggregate = lowest_aggregate(plan)?.ok_or_else(|| unfit("has no aggregate"))?;
        let [UnboundTable { table, via: None, .. }] = *UnboundTable::all_in(plan)? else {
            return Err(unfit("reads other than one table"));
        };
        let refused = |refusal| match refusal {
            Refusal::Declined(decision) => unfit(&format!("is refused: {}", decision.detail)),
            Refusal::Broken(error) => error,
        };
        let shape = QueryShape::of(aggregate, ShapeDepth::Table(table)).map_err(refused)?;
        let varying: Vec<_> =
            shape.row_filter.iter().filter(|it| has_parameter(it)).flat_map(Expr::column_refs).collect();

        let mut projected = Vec::new();
        for projection in projections.filter(|it| it.definition.table() == table && settings.materialization.enabled) {
            let definition = &projection.definition;
            if definition.follows_zone && definition.zone != settings.zone {
                continue;
            }
            let mut filtered = definition.slices.filter.iter().flat_map(Expr::column_refs);
            let store = in_zone(&definition.schema, &settings.zone);
            match AccessPath::new(plan, shape.clone(), definition.slices.clone(), Some(&store), sample) {
                Ok(access_path) => projected.push((projection.id, access_path)),
                // Whether this one fits depends on the values, so the choice has to be made for each statement.
                Err(Refusal::Declined(it))
                    if it.reason == Reason::FilterNotCovered && filtered.any(|it| varying.contains(&it)) =>
                {
                    projected.clear();
                    break;
                }
                Err(Refusal::Declined(_)) => {}
                Err(Refusal::Broken(error)) => return Err(error),
            }
        }
        // DataFusion aggregates whole batches at once when there is nothing to group by.
        let slices = SliceLayout::for_shape(&shape, ShapeDepth::Table(table))
            .ok()
            .filter(|it| it.cut.is_some() || !it.keys.is_empty());
        let plain = slices.and_then(|slices| AccessPath::new(plan, shape, slices, None, sample).ok());
        if projected.is_empty() && plain.is_none() {
            return Err(unfit("has no access path"));
        }
        let size = (16_384 + 768 * count_expressions(plan)?) * (projected.len() + 1);
        Ok(Self { table, projected, plain, size })
    }

    pub fn table(&self) -> Uuid {
        self.table
    }

    /// The ids of the projections that have an access path.
    pub fn projections(&self) -> impl Iterator<Item = Uuid> {
        self.projected.iter().map(|(id, _)| *id)
    }

    /// Estimated size in memory, in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether the query has an access path that needs no projection.
    pub fn reads_table(&self) -> bool {
        self.plain.is_some()
    }

    /// Answers from the cheapest projection that can serve now, if any can.
    pub async fn via_projection(
        &self,
        runtime: &Runtime,
        pinned: &PinnedTable,
        materialization: &Materialization,
        values: &Arc<[ScalarValue]>,
        now: Nanos,
    ) -> Result<Option<CompiledResult>> {
        let (base, mut offers) = (&pinned.base, Vec::new());
        for (projection, progress) in &pinned.projections {
            let Some((_, access_path)) = self.projected.iter().find(|(id, _)| *id == projection.id) else { continue };
            let Some(bound_path) = access_path.bound_path(values)? else { return Ok(None) };
            let candidate = Candidate { projection, progress, base };
            let offer =
                candidate.cover(&bound_path.asked, AccessMode::Rewrite(materialization), now).and_then(|coverage| {
                    candidate.check_cost(&coverage, &bound_path.asked, materialization, &access_path.schema, || {
                        bound_path.pipelines.rows.conditions(values)
                    })?;
                    Ok(coverage)
                });
            match offer {
                Ok(coverage) => offers.push((projection, access_path, bound_path, coverage)),
                Err(Refusal::Declined(_)) => {}
                Err(Refusal::Broken(error)) => return Err(error),
            }
        }
        let best = offers
            .into_iter()
            .min_by_key(|(_, access_path, _, coverage)| (coverage.cost(), access_path.slices.keys.len()));
        let Some((projection, access_path, BoundAccessPath { asked, pipelines, values, copies }, coverage)) = best
        else {
            return Ok(None);
        };
        let mut bound_scans = Vec::new();
        if let Some(scan_plan) = pipelines.stored.as_ref().filter(|_| !coverage.stored.is_empty()) {
            bound_scans.push(scan_plan.open(
                RowSet::Files(projection.store().clone(), coverage.stored),
                &coverage.from_slices,
                &values,
            )?);
        }
        for (rows, times) in [(coverage.tail, &coverage.from_slices), (coverage.base, &coverage.from_base)] {
            if let Some(rows) = rows.filter(|rows| !rows.is_empty()) {
                if rows.is_irregular(&access_path.slices, times, asked.valid_from) {
                    return Ok(None);
                }
                bound_scans.push(pipelines.rows.open(rows, times, &values)?);
            }
        }
        let answer = pipelines.run(runtime, bound_scans, copies, &values).await?;
        Ok(answer.map(|(batches, budget)| CompiledResult { batches, budget, projection: Some(projection.clone()) }))
    }

    /// Answers from the table's own rows.
    pub async fn via_table(
        &self,
        runtime: &Runtime,
        base: &BaseSnapshot,
        values: &Arc<[ScalarValue]>,
    ) -> Result<Option<CompiledResult>> {
        let (Some(access_path), rows) = (&self.plain, base.whole()) else { return Ok(None) };
        let Some(BoundAccessPath { asked, pipelines, values, copies }) = access_path.bound_path(values)? else {
            return Ok(None);
        };
        if rows.is_irregular(&access_path.slices, &asked.times, asked.valid_from) {
            return Ok(None);
        }
        let bound_scan = pipelines.rows.open(rows, &asked.times, &values)?;
        let answer = pipelines.run(runtime, vec![bound_scan], copies, &values).await?;
        Ok(answer.map(|(batches, budget)| CompiledResult { batches, budget, projection: None }))
    }
}

/// Prints the steps after slicing, which are the same on every access path.
impl fmt::Display for CompiledQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut routes = self.projected.iter().map(|(_, access_path)| access_path).chain(&self.plain);
        routes.next().map_or(Ok(()), |access_path| access_path.by_slice.merge.fmt(f))
    }
}

fn count_expressions(plan: &LogicalPlan) -> Result<usize> {
    let mut count = 0;
    plan.apply(|node| {
        count += node.schema().fields().len() / 8;
        node.apply_expressions(|expr| {
            expr.apply(|part| {
                count += 1 + part.as_literal().map_or(0, ScalarValue::size) / 512;
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    Ok(count)
}
