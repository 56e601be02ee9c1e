//! The first backfill of a projection from the slices of a finer one, which are far fewer than the table's rows.

use std::sync::Weak;

use datafusion::common::DFSchema;
use datafusion::logical_expr::LogicalPlan;
use hopgate_connectors::Storage;
use hopgate_exec::Runtime;
use hopgate_tables::Snapshot;
use hopgate_types::Result;

use super::position::Position;
use super::slice_writer::SliceWriter;
use crate::Projection;
use crate::base::{RowSet, narrow_files};
use crate::compiled::input;
use crate::definition::{QueryShape, SLICES, START, filtered};
use crate::projection::CoveredSlices;
use crate::rewrite::{RollUp, scan};

impl Projection {
    /// Commits slices at the position of one of `others`, if that is much less work than to read the table. Ordinary
    /// upkeep goes on from there.
    pub(super) async fn backfill_from(&self, runtime: &Runtime, others: &[Weak<Self>]) -> Result<()> {
        let Storage::Managed(table) = &self.source else { return Ok(()) };
        if self.store.snapshot().position_id().is_some() || self.desired().suspended {
            return Ok(());
        }
        let (mut sources, view) = (Vec::new(), table.view());
        for other in others.iter().filter_map(Weak::upgrade) {
            let progress = other.progress();
            let Some(covered) = progress.covered.filter(|_| progress.failure.is_none()) else { continue };
            if self.may_roll_up(&other, &covered, &view.snapshot) {
                sources.extend(self.rolled_up(&other, &covered)?.map(|plan| (other, covered, plan)));
            }
        }
        let Some((other, covered, plan)) = sources.into_iter().min_by_key(|(_, it, _)| it.slices.bytes()) else {
            return Ok(());
        };
        let mut writer = SliceWriter::open(self).await?;
        self.write(runtime, &mut writer, plan).await?;
        let position = Position {
            source: self.definition.table(),
            version: covered.position.version,
            columns: self.definition.columns(),
            revisions: self.definition.revisions.clone(),
            generation: self.desired().generation,
            newest: covered.position.newest,
            ..Position::default()
        };
        self.commit(runtime, writer, position, true).await?;
        tracing::info!(projection = %self.name(), from = %other.name(), "the backfill has read a finer projection");
        Ok(())
    }

    /// Whether the other's slices are few, and stand for all rows of the table at their position.
    fn may_roll_up(&self, other: &Self, covered: &CoveredSlices, table: &Snapshot) -> bool {
        let (own, theirs) = (&self.definition, &other.definition);
        own.dimensions.is_empty()
            && own.joins_like(theirs)
            && own.zone == theirs.zone
            && !other.needs_rebuild(&covered.position, &other.desired())
            && other.store.damage().is_none()
            && table.retention_cutoff_ms().is_none()
            && covered.position.dropped_before.is_none()
            && (own.set_names().is_empty() || !covered.has_dictionary())
            && 2 * covered.files.iter().map(|it| it.rows).sum::<u64>() <= table.files.iter().map(|it| it.rows).sum()
    }

    /// The plan that gives this projection's slices from the other's.
    fn rolled_up(&self, other: &Self, covered: &CoveredSlices) -> Result<Option<LogicalPlan>> {
        let (own, theirs, all) = (&self.definition, &other.definition, self.definition.slices.all_columns());
        let rows = QueryShape::of_rows(input(None, own.input.as_arrow(), own.evaluated())?, own.slices.filter.clone());
        let Some(RollUp { stored, asked, .. }) = RollUp::new(&rows, (&own.slices, &all), &theirs.slices, &[]) else {
            return Ok(None);
        };
        let (whole, mut files) = (asked.whole_slices(), covered.files.clone());
        let rest = asked.times.without(&whole);
        let rest = asked.cells.map_or(rest.clone(), |cells| rest.grown_to(cells.grid));
        if !rest.is_empty() && narrow_files(&mut files, START, &rest) > 0 {
            return Ok(None);
        }
        let range = stored.within(&whole, &DFSchema::try_from_qualified_schema(SLICES, &theirs.schema)?)?;
        let slices = scan(SLICES, RowSet::Files(other.store.clone(), covered.files.clone()), theirs.schema.clone())?;
        let slices =
            stored.project(filtered(slices, stored.filter.iter().cloned().chain(range))?, own.slices.names(&all))?;
        own.slices.folded(slices, &all).map(Some)
    }
}
