//! A chain that is compiled to slice the rows of a table, or of a fact table with its dimensions, on the spot.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Aggregate, LogicalPlan};
use hopgate_exec::spawn_blocking;
use hopgate_types::Result;
use uuid::Uuid;

use super::access_path::{AccessPath, BoundAccessPath};
use super::{BoundScan, CompiledRun, ScanPlan, SlicedBatches};
use crate::base::RowSet;
use crate::definition::{JoinGraph, QueryShape, ShapeDepth, SliceLayout, Star, columns_read, dimension_of, is_marker};
use crate::join::{JoinSide, KeyNumbering, StarJoin};
use crate::rewrite::Match;
use crate::{BaseSnapshot, UnboundTable};

/// With fewer facts than this, any way to join and to group them is quick.
const FEW_FACTS: u64 = 100_000;

#[derive(Debug)]
pub(super) struct PlainAggregate {
    table: Uuid,
    join: Arc<StarJoin>,
    shape: QueryShape,
    matched: Match,
    pub(super) path: AccessPath,
}

impl PlainAggregate {
    pub(super) fn new((chain, aggregate): (&LogicalPlan, &Aggregate), sample: &[ScalarValue]) -> Option<Self> {
        let (table, dimensions, shape) = match &UnboundTable::all_in(&aggregate.input).ok()?[..] {
            [only] => {
                let graph = JoinGraph::of(aggregate, ShapeDepth::Table(only.table)).ok()?;
                (only.table, Vec::new(), graph.rooted_at(only.table).ok()?.swap_remove(0).into_shape().ok()?)
            }
            _ => Star::of(aggregate).ok().map(|star| (star.fact.table, star.dimensions, star.shape))?,
        };
        let slices = SliceLayout::for_shape(&shape, ShapeDepth::Table(table)).ok()?;
        // With nothing to group by, DataFusion aggregates whole batches at once, which only sets do not gain from.
        let gains = slices.cut.is_some()
            || !slices.keys.is_empty()
            || !dimensions.is_empty()
            || !slices.set_names(&slices.all_columns()).is_empty();
        let matched = Match::new(&shape, &slices, sample).ok().filter(|_| gains)?;
        let join = StarJoin::of_query(&dimensions, shape.input.schema(), &slices).ok()?;
        let path = AccessPath::new(chain, (&shape, &matched), &[], sample.len()).ok()?;
        Some(Self { table, join, shape, matched, path })
    }

    pub(super) async fn run(&self, run: &CompiledRun<'_>) -> Result<Option<SlicedBatches>> {
        let Some(bound_path) = self.path.bound_path((&self.shape, &self.matched), run.values)? else { return Ok(None) };
        let (BoundAccessPath { asked, pipelines, values, copies }, facts) =
            (&bound_path, run.table(self.table)?.base.whole());
        if facts.is_irregular(&self.matched.slices, &asked.times, asked.valid_from) {
            return Ok(None);
        }
        let Some(side) = self.dimensions(run, facts.rows())? else { return Ok(None) };
        let scan = match self.numbered(&facts, &side, &bound_path).await? {
            Some(scan) => scan,
            None => pipelines.rows.open(facts.joined(&self.join, &side), &asked.times, values)?,
        };
        pipelines.run(run, vec![scan], *copies, values).await
    }

    /// The pinned dimensions, unless they are too large to be held in memory, or larger than the facts.
    fn dimensions(&self, run: &CompiledRun<'_>, facts: u64) -> Result<Option<JoinSide>> {
        let mut views = Vec::new();
        for dimension in &self.join.dimensions {
            let BaseSnapshot::Managed(view) = &run.table(dimension.source.table)?.base else { return Ok(None) };
            views.push(view.clone());
        }
        let side = JoinSide::of(&views);
        let fits = views.iter().all(|it| self.join.estimated_bytes(&side) <= it.table.cache_capacity() as u64 / 4);
        let are_smaller = side.dimensions.iter().all(|it| it.row_count() <= facts.max(FEW_FACTS));
        Ok((fits && are_smaller).then_some(side))
    }

    /// A scan that groups by numbers in the place of the dimensions' keys, where enough facts reach the groups for that
    /// to pay. Conditions on a dimension usually leave too few.
    async fn numbered(
        &self,
        facts: &RowSet,
        side: &JoinSide,
        BoundAccessPath { asked, values, .. }: &BoundAccessPath<'_>,
    ) -> Result<Option<BoundScan>> {
        let Match { slices, columns, row_filter, .. } = &self.matched;
        let mut filtered = columns_read(row_filter.iter().filter(|it| !is_marker(it))).into_iter();
        if side.dimensions.is_empty() || self.shape.window.is_some() || filtered.any(|it| dimension_of(it).is_some()) {
            return Ok(None);
        }
        let rows = facts.clone().narrow(slices, &asked.times);
        if rows < FEW_FACTS {
            return Ok(None);
        }
        let (join, layout, side) = (self.join.clone(), (slices.clone(), columns.clone()), side.clone());
        let numbering =
            spawn_blocking(move || KeyNumbering::new(&join, (&layout.0, &layout.1), &side, rows / 4)).await?;
        let plan = ScanPlan::of_rows(&numbering.slices, &numbering.input, row_filter, &numbering.columns)?;
        let mut scan = plan.open(facts.clone().joined(&self.join, &numbering.side), &asked.times, values)?;
        scan.numbering = Some(Arc::new(numbering));
        Ok(Some(scan))
    }
}
