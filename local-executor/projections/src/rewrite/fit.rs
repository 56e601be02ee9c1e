//! How an aggregate fits the projections of its tables, whatever state those are in.

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Aggregate, LogicalPlan};
use hopgate_types::Result;
use hopgate_types::time::Zone;
use uuid::Uuid;

use super::decision::{Reason, Refusal, decline};
use super::matching::Match;
use super::stored_view::RollUp;
use crate::definition::{DimensionSet, JoinGraph, QueryShape, ShapeDepth, SliceLayout};
use crate::{Projection, UnboundTable};

#[derive(Debug)]
pub(crate) struct ProjectionFit {
    pub(crate) projection: Uuid,
    pub(crate) shape: QueryShape,
    /// The projection's layout, as it is for the rows that the query's inner joins keep.
    layout: SliceLayout,
    pub(crate) matched: Match,
    /// The dimensions whose rows the answer depends on.
    pub(crate) dimensions: DimensionSet,
    /// The projections whose slices can give parts of this one's, from coarse to fine.
    pub(crate) finer: Vec<(Uuid, RollUp)>,
}

/// The tables below `aggregate` that have no other aggregate in between, each with the projection that it is read by.
pub(crate) fn aggregated_tables(aggregate: &Aggregate) -> Result<Vec<(Uuid, Option<Uuid>)>> {
    let mut tables = Vec::new();
    aggregate.input.apply(|node| {
        tables.extend(UnboundTable::of(node).map(|it| (it.table, it.via)).filter(|it| !tables.contains(it)));
        let is_aggregate = matches!(node, LogicalPlan::Aggregate(_));
        Ok(if is_aggregate { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue })
    })?;
    Ok(tables)
}

impl ProjectionFit {
    /// Matches an aggregate of a connection in `zone`. If it has parameters, `sample` holds one statement's values.
    pub(crate) fn new(
        aggregate: &Aggregate,
        projection: &Projection,
        zone: &Zone,
        sample: &[ScalarValue],
    ) -> Result<Self, Refusal> {
        let definition = &projection.definition;
        let graph = JoinGraph::of(aggregate, ShapeDepth::Table(definition.table()))?;
        if definition.follows_zone && definition.zone != *zone {
            let (own, theirs) = (definition.zone.name(), zone.name());
            return decline(
                Reason::ShapeMismatch,
                format!("It was computed in the time zone {own}, and the connection is in {theirs}."),
            );
        }
        let (query, matched) = definition.fit_with(&graph, zone, sample)?;
        let (layout, finer) = (query.slices.into_owned(), Vec::new());
        Ok(Self { projection: projection.id, shape: query.shape, layout, matched, dimensions: query.dimensions, finer })
    }

    /// The names of the sets of distinct values that the query needs.
    pub(crate) fn set_names(&self) -> Vec<String> {
        self.matched.slices.set_names(&self.matched.columns)
    }

    /// Tells each fit of the others that are finer.
    pub(crate) fn link(fits: &mut [(&Projection, Self)], sample: &[ScalarValue]) {
        for index in 0..fits.len() {
            let (own, coarse) = &fits[index];
            let Some(cut) = &coarse.matched.slices.cut else { continue };
            let finer = fits.iter().filter_map(|(other, fine)| {
                let theirs = fine.matched.slices.cut.as_ref()?;
                let is_finer = theirs.time == cut.time && theirs.grid != cut.grid && theirs.grid.refines(cut.grid);
                if !is_finer || !own.definition.joins_like(&other.definition) {
                    return None;
                }
                let wanted = (&coarse.matched.slices, &coarse.matched.columns);
                Some((theirs.grid.width(), (other.id, RollUp::new(&coarse.shape, wanted, &fine.layout, sample)?)))
            });
            let mut finer: Vec<_> = finer.collect();
            finer.sort_by_key(|(width, _)| std::cmp::Reverse(*width));
            fits[index].1.finer = finer.into_iter().map(|(_, it)| it).collect();
        }
    }
}
