//! The plans that give the slices of a choice, each with the columns that the match needs.

use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use hopgate_types::time::{Grid, SECOND, TimeRanges, Zone};
use hopgate_types::{Result, in_zone};

use super::choice::{Offer, SlicePart, SliceSource};
use super::stored_view::StoredView;
use super::unbound_table::scan;
use crate::Projection;
use crate::base::RowSet;
use crate::definition::{SLICES, column, filtered};

impl Offer<'_> {
    /// There is at least one plan.
    pub(super) fn plans(&self, mut parts: Vec<SlicePart>, zone: &Zone) -> Result<Vec<LogicalPlan>> {
        let (projection, fit) = (self.candidate.projection, self.fit);
        if parts.is_empty() {
            let rows = RowSet::Files(projection.store.clone(), Vec::new());
            parts.push(SlicePart { source: SliceSource::Stored, rows, times: TimeRanges::all() });
        }
        let (dictionary, sets) = (self.dictionary(), fit.set_names());
        let plans = parts.into_iter().map(|SlicePart { source, rows, times }| {
            let slices = match source {
                SliceSource::Stored => return self.of_stored(projection, &fit.matched.stored, (rows, &times), zone),
                SliceSource::Finer(place, it) => {
                    return self.of_stored(&it, &fit.finer[place].1.stored, (rows, &times), zone);
                }
                SliceSource::Tail => self.of_rows("tail", rows, &times)?,
                SliceSource::Base => self.of_rows("base", rows, &times)?,
            };
            let Some(dictionary) = &dictionary else { return Ok(slices) };
            let numbered = fit.matched.slices.names(&fit.matched.columns).into_iter().map(|name| {
                let own = column(&name);
                if sets.contains(&name) { dictionary.numbering(own).alias_qualified(Some(SLICES), name) } else { own }
            });
            Ok(LogicalPlanBuilder::new(slices).project(numbered)?.build()?)
        });
        plans.collect()
    }

    fn of_rows(&self, name: &str, rows: RowSet, times: &TimeRanges) -> Result<LogicalPlan> {
        let (matched, mut slices) = (&self.fit.matched, self.fit.matched.slices.clone());
        let are_irregular = rows.is_irregular(&slices, times, matched.asked.valid_from);
        if let Some(cut) = slices.cut.as_mut().filter(|_| are_irregular) {
            // Before a zone became regular, all that is sure is that its offset was whole seconds.
            cut.grid = cut.grid.meet(Grid::new(SECOND, 0));
        }
        let rows = scan(name, rows, self.fit.shape.input.schema().inner().clone())?;
        slices.of_rows(rows, &matched.row_filter, times, &matched.columns)
    }

    fn of_stored(
        &self,
        projection: &Projection,
        view: &StoredView,
        (rows, times): (RowSet, &TimeRanges),
        zone: &Zone,
    ) -> Result<LogicalPlan> {
        let (matched, stored) = (&self.fit.matched, scan(SLICES, rows, in_zone(&projection.definition.schema, zone))?);
        let range = view.within(times, stored.schema())?;
        let stored = filtered(stored, view.filter.iter().cloned().chain(range))?;
        let stored = view.project(stored, matched.slices.names(&matched.columns))?;
        // Slices that differ only in keys which the query drops are merged before windows copy them.
        let is_copied = matched.window.as_ref().is_some_and(|(spec, _)| spec.overlaps());
        if is_copied && matched.columns.keys.len() < matched.slices.keys.len() {
            return matched.slices.folded(stored, &matched.columns);
        }
        Ok(stored)
    }
}
