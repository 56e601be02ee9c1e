//! Compiled queries: a query with one aggregate over one table, or over a projection's join, planned once for any
//! values of its parameters.
//!
//! A [`CompiledQuery`] holds an `AccessPath` for each projection that matches, and one for the base table. It holds no
//! rows and no snapshot. In any unusual case it gives no answer, and the general plan then produces the answer, the
//! notice or the error.
//!
//! `access_path` binds the parameters, `scan` reads rows and slices, and `pipelines` merges the slices.

mod access_path;
mod pipelines;
mod scan;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Aggregate, LogicalPlan};
use hopgate_exec::pipeline::{ExecutionBudget, has_parameter};
use hopgate_exec::{Runtime, Window};
use hopgate_sql::{Materialization, Settings};
use hopgate_types::time::Nanos;
use hopgate_types::{Result, SqlError, in_zone};
use uuid::Uuid;

pub(crate) use scan::{BoundScan, MorselQueue, ScanPlan, SlicedBatches, input};

use crate::definition::{DimensionSet, JoinGraph, ShapeDepth, SliceLayout, columns_read};
use crate::rewrite::{AccessMode, Refusal};
use crate::{BaseSnapshot, PinnedTable, Projection, Reason, UnboundTable};
use access_path::{AccessPath, BoundAccessPath};

/// The access paths of one parameterized query.
#[derive(Debug)]
pub struct CompiledQuery {
    table: Uuid,
    /// All tables that the query reads.
    tables: BTreeSet<Uuid>,
    /// For each projection that fits: its id, the dimensions that the answer depends on, and the access path.
    projected: Vec<(Uuid, DimensionSet, AccessPath)>,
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

/// The lowest aggregate of the chain that the plan begins with, if there is no window above that.
fn lowest_aggregate(plan: &LogicalPlan) -> Result<Option<&Aggregate>> {
    let below = match plan.inputs().as_slice() {
        [input] => lowest_aggregate(input)?,
        _ => None,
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
        let tables = UnboundTable::all_in(plan)?;
        if tables.iter().any(|it| it.via.is_some()) || tables.len() != UnboundTable::all_in(&aggregate.input)?.len() {
            return Err(unfit("reads a projection, or a table above its aggregate"));
        }
        let projections: Vec<_> = projections.collect();
        let compiled =
            tables.iter().map(|it| Self::of_table(plan, aggregate, it.table, sample, &projections, settings));
        let mut refusal = unfit("reads no table");
        for outcome in compiled {
            match outcome {
                Ok(compiled) => return Ok(compiled),
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }

    /// The access paths that have `table` as the only table or the fact table.
    fn of_table(
        plan: &LogicalPlan,
        aggregate: &Aggregate,
        table: Uuid,
        sample: &[ScalarValue],
        projections: &[&Arc<Projection>],
        settings: &Settings,
    ) -> Result<Self> {
        let refused = |refusal| match refusal {
            Refusal::Declined(decision) => unfit(&format!("is refused: {}", decision.detail)),
            Refusal::Broken(error) => error,
        };
        let graph = JoinGraph::of(aggregate, ShapeDepth::Table(table)).map_err(refused)?;
        let rooted = graph.rooted_at(table).map_err(refused)?.swap_remove(0);

        let mut projected = Vec::new();
        for projection in
            projections.iter().filter(|it| it.definition.table() == table && settings.materialization.enabled)
        {
            let definition = &projection.definition;
            if definition.follows_zone && definition.zone != settings.zone {
                continue;
            }
            let query = match definition.align(rooted.clone(), &settings.zone) {
                Ok(query) if query.shape.joins.is_empty() => query,

                Err(Refusal::Broken(error)) => return Err(error),
                Ok(_) | Err(Refusal::Declined(_)) => continue,
            };
            let varying = columns_read(query.shape.row_filter.iter().filter(|it| has_parameter(it)));
            let is_open = !columns_read(&definition.slices.filter).is_disjoint(&varying);
            let store = in_zone(&definition.schema, &settings.zone);
            match AccessPath::new(plan, query.shape, query.slices.into_owned(), Some(&store), sample) {
                Ok(access_path) => projected.push((projection.id, query.dimensions, access_path)),
                // Whether this one fits depends on the values, so the choice has to be made for each statement.
                Err(Refusal::Declined(it)) if it.reason == Reason::FilterNotCovered && is_open => {
                    projected.clear();
                    break;
                }
                Err(Refusal::Declined(_)) => {}
                Err(Refusal::Broken(error)) => return Err(error),
            }
        }
        // DataFusion aggregates whole batches at once when there is nothing to group by.
        let shape = rooted.into_shape().map_err(refused)?;
        let slices = SliceLayout::for_shape(&shape, ShapeDepth::Table(table))
            .ok()
            .filter(|it| shape.joins.is_empty() && (it.cut.is_some() || !it.keys.is_empty()));
        let plain = slices.and_then(|slices| AccessPath::new(plan, shape, slices, None, sample).ok());
        if projected.is_empty() && plain.is_none() {
            return Err(unfit("has no access path"));
        }
        let size = (16_384 + 768 * count_expressions(plan)?) * (projected.len() + 1);
        let tables = UnboundTable::all_in(plan)?.iter().map(|it| it.table).collect();
        Ok(Self { table, tables, projected, plain, size })
    }

    pub fn table(&self) -> Uuid {
        self.table
    }

    pub fn tables(&self) -> Vec<Uuid> {
        self.tables.iter().copied().collect()
    }

    /// The ids of the projections that have an access path.
    pub fn projections(&self) -> impl Iterator<Item = Uuid> {
        self.projected.iter().map(|(id, ..)| *id)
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
        let (access, mut offers) = (AccessMode::Rewrite(materialization), Vec::new());
        for own in &pinned.projections {
            let Some((_, dimensions, access_path)) = self.projected.iter().find(|(id, ..)| *id == own.projection.id)
            else {
                continue;
            };
            let Some(bound_path) = access_path.bound_path(values)? else { return Ok(None) };
            let candidate = own.candidate(&pinned.base);
            let offer = candidate.cover(&bound_path.asked, *dimensions, access, now).and_then(|mut coverage| {
                candidate.check_cost(&mut coverage, &bound_path.asked, materialization, &access_path.schema, || {
                    bound_path.pipelines.rows.conditions(values)
                })?;
                Ok(coverage)
            });
            match offer {
                Ok(coverage) => offers.push((candidate, access_path, bound_path, coverage)),
                Err(Refusal::Declined(_)) => {}
                Err(Refusal::Broken(error)) => return Err(error),
            }
        }
        let best = offers
            .into_iter()
            .min_by_key(|(_, access_path, _, coverage)| (coverage.cost(), access_path.slices.keys.len()));
        let Some((candidate, access_path, BoundAccessPath { asked, pipelines, values, copies }, coverage)) = best
        else {
            return Ok(None);
        };
        let (projection, coverage) = match candidate.correct(runtime, coverage, &asked, access, now).await {
            Ok(coverage) => (candidate.projection, coverage),
            Err(Refusal::Declined(_)) => return Ok(None),
            Err(Refusal::Broken(error)) => return Err(error),
        };
        let mut bound_scans = Vec::new();
        if let Some(scan_plan) = &pipelines.stored {
            for slices in coverage.slices(projection) {
                bound_scans.push(scan_plan.open(slices, &coverage.from_slices, &values)?);
            }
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
        let mut routes = self.projected.iter().map(|(.., access_path)| access_path).chain(&self.plain);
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
