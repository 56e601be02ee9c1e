//! Matches a query's joins with a projection's. A dimension is known by its table and its keys, wherever it stands.
//!
//! | the projection has | the query may have |
//! |---|---|
//! | an inner join | that join |
//! | a left join | that join, or the inner one |
//! | a left join to a PRIMARY KEY | also a left join with more conditions, or no join at all |
//!
//! The query's other relations are joined above the slices.

use std::borrow::Cow;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;
use hopgate_types::time::Zone;
use hopgate_types::{Result, in_zone};

use super::decision::{Reason, Refusal, decline, shown};
use super::implication::implied;
use super::matching::Match;
use crate::ProjectionDefinition;
use crate::definition::{
    Dimension, DimensionSet, JoinGraph, QueryShape, RootedGraph, SliceLayout, as_dimension, assume_matched,
    columns_read, dimension_of, reads_only_the_row,
};

/// A query as an aggregate over a projection's joined row.
#[derive(Debug, Clone)]
pub(crate) struct AlignedQuery<'a> {
    pub(crate) shape: QueryShape,
    /// The projection's layout, as it is for the rows that the query's inner joins keep.
    pub(crate) slices: Cow<'a, SliceLayout>,
    /// The dimensions whose rows the answer depends on.
    pub(crate) dimensions: DimensionSet,
}

impl ProjectionDefinition {
    /// Matches a query of a connection in `zone`, or names what the slices lack.
    pub(crate) fn fit(&self, graph: &JoinGraph, zone: &Zone) -> Result<(AlignedQuery<'_>, Match), Refusal> {
        self.fit_with(graph, zone, &[])
    }

    /// Like [`Self::fit`], for a query with parameters. `sample` has one statement's values.
    pub(crate) fn fit_with(
        &self,
        graph: &JoinGraph,
        zone: &Zone,
        sample: &[ScalarValue],
    ) -> Result<(AlignedQuery<'_>, Match), Refusal> {
        let fits = graph.roots_for_matching(self.table())?.into_iter().map(|rooted| {
            let aligned = self.align(rooted, zone)?;
            Match::new(&aligned.shape, &aligned.slices, sample).map(|matched| (aligned, matched))
        });
        fits.reduce(|first, next| if first.is_err() && next.is_ok() { next } else { first })
            .unwrap_or_else(|| decline(Reason::ShapeMismatch, ""))
    }

    fn align(&self, mut rooted: RootedGraph, zone: &Zone) -> Result<AlignedQuery<'_>, Refusal> {
        let mut found = DimensionSet::default();
        // One join may be written in terms of another's key, so each success can lead to more.
        while rooted.padded.is_none()
            && let Some((dimension, absorbed)) = self.absorb_next(&rooted, found)?
        {
            (rooted, found) = (absorbed, found.with(dimension));
        }
        for dimension in self.dimensions.iter().filter(|it| !found.has(it.index)) {
            if !dimension.is_optional() {
                return decline(Reason::ShapeMismatch, unmatched_join(dimension));
            }
            rooted.add_columns(dimension, &in_zone(&dimension.source.schema, zone));
        }
        let slices = if rooted.matched.is_empty() {
            Cow::Borrowed(&self.slices)
        } else {
            Cow::Owned(self.slices.where_matched(&rooted.matched)?)
        };
        let shape = rooted.into_shape()?;
        if !self.dimensions.is_empty() {
            let kept = columns_read(self.evaluated());
            let mut filtered =
                shape.row_filter.iter().flat_map(|it| columns_read([it]).into_iter().map(move |name| (it, name)));
            if let Some((condition, _)) =
                filtered.find(|(_, name)| dimension_of(name).is_some() && !kept.contains(name))
            {
                return decline(
                    Reason::FilterNotCovered,
                    format!("The query filters on {}, which the slices do not keep.", shown(condition)),
                );
            }
        }
        let time = columns_read(self.slices.cut.as_ref().map(|cut| &cut.time));
        Ok(AlignedQuery { shape, slices, dimensions: found.with_columns(time, &self.dimensions) })
    }

    fn absorb_next(&self, rooted: &RootedGraph, found: DimensionSet) -> Result<Option<(usize, RootedGraph)>, Refusal> {
        // A second join to the same PRIMARY KEY gives the same row.
        let (new, again): (Vec<_>, Vec<_>) = self.dimensions.iter().partition(|it| !found.has(it.index));
        for dimension in new.into_iter().chain(again.into_iter().filter(|it| it.is_unique)) {
            for index in 0..rooted.graph.relations.len() {
                if let Some(absorbed) = absorb(rooted, index, dimension, &self.slices.filter)? {
                    return Ok(Some((dimension.index, absorbed)));
                }
            }
        }
        Ok(None)
    }
}

/// The graph with one of its relations as `dimension`, if it is joined as that is. `filter` is the projection's.
fn absorb(
    rooted: &RootedGraph,
    index: usize,
    dimension: &Dimension,
    filter: &[Expr],
) -> Result<Option<RootedGraph>, Refusal> {
    let relation = &rooted.graph.relations[index];
    if !relation.table.as_ref().is_ok_and(|it| it.table == dimension.source.table)
        || relation.on.is_some() && !dimension.is_left
    {
        return Ok(None);
    }
    let mut keys = Vec::new();
    for (outer, inner) in dimension.outer_keys.iter().zip(&dimension.inner_keys) {
        let outer = assume_matched(outer.clone(), &rooted.matched)?;
        let is_key = |condition: &Expr| {
            let pair = relation.key_pair(condition).filter(|pair| *pair.0 == outer);
            pair.is_some_and(|(_, own)| as_dimension(own, relation, dimension).is_ok_and(|own| own == *inner))
        };
        match rooted.conditions_of(index).iter().position(is_key) {
            Some(place) => keys.push(place),
            None => return Ok(None),
        }
    }
    let mut rooted = rooted.clone();
    let (absorbed, on) = rooted.begin_absorbing(index, dimension, &keys)?;
    let stored = dimension
        .conditions
        .iter()
        .map(|it| assume_matched(it.clone(), &rooted.matched))
        .collect::<Result<Vec<_>>>()?;
    let Some(mut on) = on else {
        rooted.finish_absorbing(&absorbed, None)?;
        let fits = stored.iter().all(|it| implied(&rooted.graph.conditions, it));
        rooted.graph.conditions.retain(|it| *it == dimension.marker() || !implied(&stored, it));
        // What ON implies is gone, but the query still has to show that it needs no row outside the filter.
        rooted.graph.conditions.extend(filter.iter().filter(|it| implied(&stored, it)).cloned());
        return Ok(fits.then_some(rooted));
    };
    // ON has lost the conditions on the fact that WHERE implies.
    let is_asked = |it: &Expr| {
        implied(&on, it)
            || columns_read([it]).iter().all(|it| dimension_of(it) != Some(dimension.index))
                && implied(&rooted.graph.conditions, it)
    };
    if !stored.iter().all(is_asked) {
        return Ok(None);
    }
    on.retain(|it| !implied(&stored, it));
    if !on.is_empty() && !dimension.is_unique || !on.iter().all(reads_only_the_row) {
        return Ok(None);
    }
    rooted.finish_absorbing(&absorbed, Some(on)).map(|()| Some(rooted))
}

fn unmatched_join(dimension: &Dimension) -> String {
    let keys =
        dimension.outer_keys.iter().zip(&dimension.inner_keys).map(|(outer, inner)| outer.clone().eq(inner.clone()));
    let on: Vec<_> = keys.chain(dimension.conditions.iter().cloned()).map(|it| shown(&it)).collect();
    let (kind, effect) = if dimension.is_left { ("a left", "repeat") } else { ("an inner", "drop or repeat") };
    format!(
        "It has {kind} join to \"{}\" on {}, which can {effect} rows, and the query does not have that join.",
        dimension.name(),
        on.join(" AND ")
    )
}
