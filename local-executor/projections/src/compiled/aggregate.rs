//! A chain that is compiled for each projection that fits its aggregate.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Aggregate, LogicalPlan};
use hopgate_exec::pipeline::{bind_plan, has_parameter};
use hopgate_sql::Settings;
use hopgate_types::{Result, in_zone};
use uuid::Uuid;

use super::access_path::{AccessPath, BoundAccessPath};
use super::{CompiledRun, SlicedBatches};
use crate::definition::columns_read;
use crate::rewrite::{AccessMode, Chooser, Offer, ProjectionFit, Refusal, SlicePart, SliceSource};
use crate::{Projection, Reason};

/// The access paths through projections.
#[derive(Debug, Default)]
pub(super) struct ProjectedAggregate {
    /// For each projection that fits: its table, the fit and the access path.
    pub(super) paths: Vec<(Uuid, ProjectionFit, AccessPath)>,
}

impl ProjectedAggregate {
    /// It has no path if no candidate fits, or if it depends on the values which of them do.
    pub(super) fn new(
        (chain, aggregate): (&LogicalPlan, &Aggregate),
        candidates: &[&Arc<Projection>],
        settings: &Settings,
        sample: &[ScalarValue],
    ) -> Result<Self> {
        let (mut fits, sampled) = (Vec::new(), bind_plan(LogicalPlan::Aggregate(aggregate.clone()), sample)?);
        let mut conditions = Vec::new();
        aggregate.input.apply(|node| {
            if let LogicalPlan::Filter(filter) = node {
                conditions.extend(split_conjunction(&filter.predicate).into_iter().filter(|it| has_parameter(it)));
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        let varying = columns_read(conditions);
        for projection in candidates {
            match (ProjectionFit::new(aggregate, projection, &settings.zone, sample), &sampled) {
                (Ok(fit), _) => fits.push((&***projection, fit)),
                (Err(Refusal::Broken(error)), _) => return Err(error),
                (Err(Refusal::Declined(it)), _)
                    if it.reason == Reason::FilterNotCovered
                        && !columns_read(&projection.definition.slices.filter).is_disjoint(&varying) =>
                {
                    return Ok(Self::default());
                }
                (_, LogicalPlan::Aggregate(sampled))
                    if sampled != aggregate && ProjectionFit::new(sampled, projection, &settings.zone, &[]).is_ok() =>
                {
                    return Ok(Self::default());
                }
                _ => {}
            }
        }
        ProjectionFit::link(&mut fits, sample);
        let store = |id: Uuid| {
            candidates.iter().find(|it| it.id == id).map(|it| in_zone(&it.definition.schema, &settings.zone))
        };
        let paths = fits.into_iter().map(|(projection, fit)| {
            let views = [(fit.projection, &fit.matched.stored)]
                .into_iter()
                .chain(fit.finer.iter().map(|(id, it)| (*id, &it.stored)));
            let stores: Vec<_> = views.filter_map(|(id, view)| Some((store(id)?, view))).collect();
            let path = AccessPath::new(chain, (&fit.shape, &fit.matched), &stores, sample.len())?;
            Ok((projection.definition.table(), fit, path))
        });
        Ok(Self { paths: paths.collect::<Result<_>>()? })
    }

    /// Answers from the cheapest projection that can serve now, if any can. Also gives the projections that were read.
    pub(super) async fn run(&self, run: &CompiledRun<'_>) -> Result<Option<(SlicedBatches, Vec<Arc<Projection>>)>> {
        let (access, mut offers, mut bound_paths) =
            (AccessMode::Rewrite(&run.settings.materialization), Vec::new(), Vec::new());
        for (table, fit, path) in &self.paths {
            let pinned = run.table(*table)?;
            let Some(own) = pinned.projections.iter().find(|it| it.projection.id == fit.projection) else { continue };
            let Some(bound_path) = path.bound_path((&fit.shape, &fit.matched), run.values)? else { return Ok(None) };
            offers.push(Offer { candidate: own.candidate(&pinned.base), access, fit, asked: bound_path.asked.clone() });
            bound_paths.push(bound_path);
        }
        let chooser = Chooser { offers: &offers, values: run.values, now: run.now };
        let (Some(choice), _) = chooser.choose(run.runtime).await? else { return Ok(None) };
        let BoundAccessPath { asked, pipelines, values, copies } = &bound_paths[choice.offer];
        let (offer, used, mut bound_scans) = (&offers[choice.offer], choice.used.clone(), Vec::new());
        let dictionary = offer.dictionary().map(|it| (it, offer.fit.set_names()));
        for SlicePart { source, rows, times } in choice.into_parts() {
            bound_scans.push(match source {
                SliceSource::Stored => pipelines.stored[0].open(rows, &times, values)?,
                SliceSource::Finer(place, _) => pipelines.stored[place + 1].open(rows, &times, values)?,
                _ if rows.is_irregular(&offer.fit.matched.slices, &times, asked.valid_from) => return Ok(None),
                SliceSource::Tail | SliceSource::Base => {
                    let mut bound_scan = pipelines.rows.open(rows, &times, values)?;
                    bound_scan.dictionary.clone_from(&dictionary);
                    bound_scan
                }
            });
        }
        Ok(pipelines.run(run, bound_scans, *copies, values).await?.map(|answer| (answer, used)))
    }
}
