//! Compiled queries: a query that is planned once for any values of its parameters.
//!
//!     Sort                             OpenPlan      Sort
//!       Join                                           Join
//!         Filter ► Aggregate ► …   =>                    the rows of a compiled chain
//!         Aggregate ► …                                  the rows of a compiled chain
//!
//! Each `aggregate` that projections answer is compiled together with the `chain` of operators right above it, and has
//! an `access_path` for each projection that fits. What is left of the query is an `open_plan`. A query whose tables
//! are all below aggregates is also compiled in a `plain` form, which needs no projection. A [`CompiledQuery`] holds no
//! rows and no snapshot. In any unusual case it gives no answer, and the general plan then produces the answer, the
//! notice or the error.
//!
//! `scan` reads rows and slices, and `pipelines` merges the slices.

mod access_path;
mod aggregate;
mod chain;
mod open_plan;
mod pipelines;
mod plain;
mod scan;

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Aggregate, LogicalPlan};
use hopgate_exec::pipeline::ExecutionBudget;
use hopgate_exec::{Runtime, Window};
use hopgate_sql::Settings;
use hopgate_types::time::Nanos;
use hopgate_types::{Result, SqlError};
use uuid::Uuid;

pub(crate) use scan::{BoundScan, MorselQueue, ScanPlan, SlicedBatches, input};

use crate::rewrite::{ProjectionFit, aggregated_tables};
use crate::{PinnedTable, Projection, UnboundTable};
use access_path::AccessPath;
use aggregate::ProjectedAggregate;
use chain::{lowest_aggregate, with_lowest_aggregate};
use open_plan::{OpenInput, OpenPlan};
use plain::PlainAggregate;

/// One parameterized query.
#[derive(Debug)]
pub struct CompiledQuery {
    tables: BTreeSet<Uuid>,
    /// It is set if projections fit all aggregates that have a candidate.
    projected: Option<CompiledChains<ProjectedAggregate>>,
    plain: Option<CompiledChains<PlainAggregate>>,
    size: usize,
}

#[derive(Debug)]
struct CompiledChains<T> {
    /// Each may read the results of those before it.
    aggregates: Vec<T>,
    /// What stands above the aggregates, unless the last one's chain is the whole query.
    rest: Option<OpenPlan>,
}

/// One execution of a compiled query.
pub struct CompiledRun<'a> {
    runtime: &'a Runtime,
    tables: &'a HashMap<Uuid, PinnedTable>,
    settings: &'a Settings,
    values: &'a Arc<[ScalarValue]>,
    now: Nanos,
    /// The rows of the aggregates so far.
    results: Vec<SlicedBatches>,
}

/// All of a query's rows.
pub struct CompiledResult {
    pub batches: Vec<RecordBatch>,
    /// Holds the memory reservation for `batches`.
    pub budget: ExecutionBudget,
    pub used: Vec<Arc<Projection>>,
}

impl<'a> CompiledRun<'a> {
    pub fn new(
        runtime: &'a Runtime,
        tables: &'a HashMap<Uuid, PinnedTable>,
        settings: &'a Settings,
        values: &'a Arc<[ScalarValue]>,
        now: Nanos,
    ) -> Self {
        Self { runtime, tables, settings, values, now, results: Vec::new() }
    }

    fn table(&self, table: Uuid) -> Result<&'a PinnedTable> {
        self.tables.get(&table).ok_or_else(|| SqlError::internal("a table is not pinned"))
    }
}

fn unfit(why: &str) -> SqlError {
    SqlError::unsupported(format!("compiling a query that {why}"))
}

fn has_node(plan: &LogicalPlan, test: impl Fn(&LogicalPlan) -> bool) -> Result<bool> {
    let search = plan
        .apply_with_subqueries(|it| Ok(if test(it) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue }));
    Ok(search? == TreeNodeRecursion::Stop)
}

/// Whether a node can be planned before its values and its tables' snapshots are known.
fn can_be_cached(node: &LogicalPlan) -> bool {
    match node {
        LogicalPlan::TableScan(_) => UnboundTable::of(node).is_some_and(|it| it.via.is_none()),
        LogicalPlan::Extension(_) => Window::of(node).is_some(),
        _ => !node.contains_outer_reference(),
    }
}

/// Takes the chains that `compile` accepts out of a plan.
struct ChainCompiler<'a, T> {
    compile: &'a dyn Fn(&LogicalPlan, &Aggregate) -> Result<Option<T>>,
    compiled: Vec<(LogicalPlan, T)>,
}

impl<T> ChainCompiler<'_, T> {
    fn take_chains(&mut self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let rest = plan.transform_down_with_subqueries(|node| {
            if lowest_aggregate(&node).is_none() {
                let is_aggregate = matches!(node, LogicalPlan::Aggregate(_));
                return if is_aggregate {
                    Err(unfit("has a subquery in an aggregate").into())
                } else {
                    Ok(Transformed::no(node))
                };
            }
            let chain = with_lowest_aggregate(&node, &mut |lowest| {
                let mut lowest: Aggregate = lowest.clone();
                lowest.input = Arc::new(self.take_chains(LogicalPlan::clone(&lowest.input))?);
                Ok(LogicalPlan::Aggregate(lowest))
            })?;
            let rest = match self.compile(&node, &chain)? {
                Some(index) => OpenInput::Aggregate(index).stand_in(chain.schema())?,
                None => chain,
            };
            Ok(Transformed::new(rest, true, TreeNodeRecursion::Jump))
        })?;
        Ok(rest.data)
    }

    /// The chain's index, unless it is left to the open plan. `original` is the chain as the query has it.
    fn compile(&mut self, original: &LogicalPlan, chain: &LogicalPlan) -> Result<Option<usize>> {
        let Some(aggregate) = lowest_aggregate(chain) else { return Ok(None) };
        let is_repeatable = !has_node(original, |node| node.expressions().iter().any(|it| it.is_volatile()))?;
        if let Some(same) = self.compiled.iter().position(|(other, _)| is_repeatable && other == original) {
            return Ok(Some(same));
        }
        let Some(compiled) = (self.compile)(chain, aggregate)? else { return Ok(None) };
        self.compiled.push((original.clone(), compiled));
        Ok(Some(self.compiled.len() - 1))
    }
}

impl<T> CompiledChains<T> {
    fn new(plan: &LogicalPlan, compile: &dyn Fn(&LogicalPlan, &Aggregate) -> Result<Option<T>>) -> Result<Self> {
        let mut compiler = ChainCompiler { compile, compiled: Vec::new() };
        let rest = compiler.take_chains(plan.clone())?;
        let rest = match compiler.compiled.last() {
            None => return Err(unfit("has no aggregate that can be sliced")),
            Some((chain, _)) if chain == plan => None,
            Some(_) if has_node(&rest, |it| Window::of(it).is_some())? => return Err(unfit("has a window of its own")),
            Some(_) => Some(OpenPlan::new(rest)?),
        };
        Ok(Self { aggregates: compiler.compiled.into_iter().map(|(_, it)| it).collect(), rest })
    }

    /// The query's rows, once `run` has those of all aggregates.
    async fn finish(&self, mut run: CompiledRun<'_>, used: Vec<Arc<Projection>>) -> Result<Option<CompiledResult>> {
        let answer = match &self.rest {
            Some(rest) => rest.run(&run, &[], run.values).await?,
            None => run.results.pop(),
        };
        Ok(answer.map(|(batches, budget)| CompiledResult { batches, budget, used }))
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
        if has_node(plan, |it| !can_be_cached(it))? {
            return Err(unfit("has a part that is planned for each statement"));
        }
        // An open plan holds its whole result, which only the aggregates keep small.
        let plain = CompiledChains::new(plan, &|chain, aggregate| Ok(PlainAggregate::new((chain, aggregate), sample)));
        let plain = plain.ok().filter(|it| it.rest.iter().all(|rest| !rest.reads_table));
        let projections: Vec<_> = projections.filter(|_| settings.materialization.enabled).collect();
        let projected = CompiledChains::new(plan, &|chain, aggregate| {
            let tables = aggregated_tables(aggregate)?;
            let candidates = projections.iter().copied().filter(|it| tables.contains(&(it.definition.table(), None)));
            let candidates: Vec<_> = candidates.collect();
            if candidates.is_empty() {
                return Ok(None);
            }
            let compiled = ProjectedAggregate::new((chain, aggregate), &candidates, settings, sample)?;
            if compiled.paths.is_empty() {
                return Err(unfit("has an aggregate that no projection fits for all values"));
            }
            Ok(Some(compiled))
        });
        let projected = if plain.is_some() { projected.ok() } else { Some(projected?) };
        let tables = UnboundTable::all_in(plan)?.iter().map(|it| it.table).collect();
        let mut compiled = Self { tables, projected, plain, size: 0 };
        let paths = compiled.paths().map(|(_, fit, _)| 1 + fit.finer.len()).sum::<usize>();
        compiled.size = (16_384 + 768 * count_expressions(plan)?) * (paths + 1);
        Ok(compiled)
    }

    fn paths(&self) -> impl Iterator<Item = &(Uuid, ProjectionFit, AccessPath)> {
        self.projected.iter().flat_map(|it| &it.aggregates).flat_map(|it| &it.paths)
    }

    pub fn tables(&self) -> Vec<Uuid> {
        self.tables.iter().copied().collect()
    }

    /// The ids of the projections that have an access path.
    pub fn projections(&self) -> impl Iterator<Item = Uuid> {
        self.paths().map(|(_, fit, _)| fit.projection)
    }

    /// Estimated size in memory, in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether the query has an access path that needs no projection.
    pub fn reads_table(&self) -> bool {
        self.plain.is_some()
    }

    /// Whether the query is one chain that runs as pipelines.
    pub fn is_pipeline(&self) -> bool {
        match (&self.projected, &self.plain) {
            (Some(projected), _) => projected.rest.is_none() && self.paths().all(|(.., it)| it.by_slice.is_pipeline()),
            (None, plain) => plain
                .iter()
                .all(|plain| plain.rest.is_none() && plain.aggregates.iter().all(|it| it.path.by_slice.is_pipeline())),
        }
    }

    /// Answers from projections, if for each aggregate one can serve now.
    pub async fn via_projections(&self, mut run: CompiledRun<'_>) -> Result<Option<CompiledResult>> {
        let (Some(chains), mut used) = (&self.projected, Vec::new()) else { return Ok(None) };
        for aggregate in &chains.aggregates {
            let Some((rows, own)) = aggregate.run(&run).await? else { return Ok(None) };
            run.results.push(rows);
            used.extend(own);
        }
        chains.finish(run, used).await
    }

    /// Answers from the tables' own rows.
    pub async fn via_table(&self, mut run: CompiledRun<'_>) -> Result<Option<CompiledResult>> {
        let Some(chains) = &self.plain else { return Ok(None) };
        for aggregate in &chains.aggregates {
            let Some(rows) = aggregate.run(&run).await? else { return Ok(None) };
            run.results.push(rows);
        }
        chains.finish(run, Vec::new()).await
    }
}

/// Says how the query runs. A pipeline's steps after slicing are the same on every access path.
impl fmt::Display for CompiledQuery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plain = self.plain.iter().flat_map(|it| &it.aggregates).map(|it| &it.path);
        match self.paths().map(|(.., path)| path).chain(plain).next().filter(|_| self.is_pipeline()) {
            Some(path) => write!(f, "a pipeline ({})", path.by_slice.merge),
            None => f.write_str("a cached plan"),
        }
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
