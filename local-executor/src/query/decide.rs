//! Pins what a query reads, rewrites it to use projections, and tells the user what was decided.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use datafusion::logical_expr::LogicalPlan;
use futures::TryFutureExt;
use hopgate_connectors::Storage;
use hopgate_projections::{
    BaseSnapshot, Decision, PinnedProjection, PinnedTable, Projection, ProjectionProgress, Reason, RewrittenPlan,
    UnboundTable, rewrite,
};
use hopgate_sql::{Consistency, Query, analyze, impossible_windows};
use hopgate_tables::{Table, TableView};
use hopgate_types::time::now;
use hopgate_types::{Notice, Result, SqlError};
use uuid::Uuid;

use super::{PinnedTables, StatementContext};
use crate::Session;
use crate::auth::RoleAccess;
use crate::catalog::OpenCatalog;
use crate::observe::QueryRecord;

impl Session {
    /// Pins some tables, each with those of its projections that the statement may use. All progress is read before any
    /// snapshot, so that no position is ahead of one. Each table is seen at one version, as a dimension or otherwise.
    pub(crate) async fn pin(
        &mut self,
        objects: &OpenCatalog,
        tables: &[Uuid],
        is_wanted: impl Fn(&Projection) -> bool + Send,
    ) -> Result<PinnedTables> {
        let projections: Vec<_> =
            tables.iter().flat_map(|table| objects.projections_on(*table)).filter(|it| is_wanted(it)).collect();
        if self.engine.member().is_some() {
            // If a projection's log cannot be read, its older position still gives an exact answer.
            futures::future::join_all(projections.iter().map(|it| it.follow())).await;
        }
        let (mut progress, latest) = (Vec::new(), self.engine.objects());
        for projection in &projections {
            // The transaction may have given a connector other options than those that the projection has read by.
            let is_altered = self.has_steps()
                && objects.table(projection.definition.table()).is_some_and(|it| it.external().is_some());
            progress.push(match &self.transaction.snapshot {
                _ if is_altered => ProjectionProgress::default(),
                Some(snapshot) => snapshot.progress(projection),
                None => projection.checked_progress().await,
            });
        }
        let managed: Vec<_> = tables.iter().filter_map(|id| objects.table(*id)?.managed().cloned()).collect();
        self.lock_to_read(&managed).await?;
        let steady = Table::pass_gates(&managed).await;
        let mut views = HashMap::new();
        for (id, files) in
            tables.iter().filter_map(|id| Some((*id, objects.table(*id)?.managed()?))).collect::<Vec<_>>()
        {
            self.transaction.snapshot.iter().try_for_each(|it| it.check_fits(id, latest.table(id)))?;
            views.insert(id, self.view(files).await?);
        }
        drop(steady);
        let mut pins = PinnedTables::new();
        for table in tables {
            let base = match (objects.storage(*table)?, views.remove(table), &mut self.transaction.snapshot) {
                (Storage::Managed(_), view, _) => {
                    BaseSnapshot::Managed(view.ok_or_else(|| SqlError::internal("a table has no files"))?)
                }
                (Storage::External(zipper), Some(view), _) => BaseSnapshot::External(zipper.snapshot_of(view)?),
                (Storage::External(external), None, Some(snapshot)) => snapshot.external(*table, external).await?,
                (Storage::External(external), None, None) => {
                    BaseSnapshot::External(external.snapshot_for_batch().await?)
                }
            };
            pins.insert(*table, PinnedTable { projections: Vec::new(), base });
        }
        let mut left_out = HashMap::<Uuid, TableView>::new();
        for (projection, mut progress) in projections.into_iter().zip(progress) {
            let mut dimensions = Vec::new();
            for (id, table) in projection.definition.dimension_tables().zip(projection.dimensions()) {
                dimensions.push(match (pins.get(&id), left_out.entry(id)) {
                    (Some(PinnedTable { base: BaseSnapshot::Managed(view), .. }), _) => view.clone(),
                    (_, Entry::Occupied(known)) => known.get().clone(),
                    (_, Entry::Vacant(place)) => {
                        // The answer does not depend on a dimension that it leaves out, so any version will do.
                        let _ = table.refresh().await;
                        place.insert(table.view()).clone()
                    }
                });
            }
            progress.is_foreign = latest.is_foreign(projection, &self.settings.role);
            let pinned = PinnedProjection::new(projection.clone(), progress, dimensions);
            pins.entry(projection.definition.table()).and_modify(|table| table.projections.push(pinned));
        }
        Ok(pins)
    }

    /// Analyzes a plan, pins what it reads, and rewrites it if the settings or `always` say so.
    pub(crate) async fn decide(
        &mut self,
        context: &StatementContext,
        query: &Query,
        plan: LogicalPlan,
        always: bool,
    ) -> Result<(RewrittenPlan, PinnedTables)> {
        let now = now();
        let plan = analyze(plan, &context.settings, now)?;
        self.notices.extend(query.hints.notices.iter().cloned().chain(impossible_windows(&plan)?));
        let (sources, consider) = (UnboundTable::all_in(&plan)?, always || context.settings.materialization.enabled);
        let mut tables: Vec<_> = Vec::new();
        sources.iter().for_each(|it| tables.extend((!tables.contains(&it.table)).then_some(it.table)));
        let pins = self
            .pin(&context.objects, &tables, |it| consider || sources.iter().any(|source| source.via == Some(it.id)))
            .await?;
        let mut rewritten = rewrite(&self.engine.runtime, plan, &pins, &context.settings, consider, now)?;
        self.notices.extend(rewritten.warning.take());
        let access = RoleAccess::new(&context.objects, &self.settings.role);
        if !access.is_admin {
            let is_hidden = |it: &Decision| {
                it.projection.as_ref().and_then(|name| context.objects.find(name)).is_some_and(|it| !access.sees(it))
            };
            for decision in rewritten.decisions.iter_mut().chain(&mut rewritten.fallbacks).filter(|it| is_hidden(it)) {
                let detail = "The details are for those who may see the projection.".into();
                *decision = Decision { projection: None, reason: decision.reason, detail, hint: None };
            }
        }
        if !pins.keys().all(|table| access.reads(*table)) {
            for fallback in &mut rewritten.fallbacks {
                let detail = "The details are for those who may select from the tables behind the view.".into();
                *fallback = Decision { projection: None, reason: fallback.reason, detail, hint: None };
            }
        }
        Ok((rewritten, pins))
    }

    /// Tells the user and the log what was decided, and registers the marked subqueries.
    pub(crate) async fn report(
        &mut self,
        context: &StatementContext,
        query: &Query,
        rewritten: &RewrittenPlan,
        record: &QueryRecord,
    ) -> Result<()> {
        let materialization = &context.settings.materialization;
        let disabled = (!materialization.enabled
            && rewritten.used.is_empty()
            && !UnboundTable::all_in(&rewritten.plan)?.is_empty())
        .then(|| disabled(None));
        let fallback = rewritten.fallbacks.first().or(disabled.as_ref());
        if let Some(reason) = fallback.map(|it| it.reason).or((!rewritten.used.is_empty()).then_some(Reason::Used)) {
            record.decide(&rewritten.used, reason);
        }
        let nearest =
            rewritten.fallbacks.iter().filter_map(|it| context.objects.named_projection(it.projection.as_ref()?).ok());
        nearest.for_each(|(_, projection)| projection.usage.miss());
        let is_covered = query.marked.len() == 1
            && rewritten.fallbacks.iter().all(|it| it.reason.fits())
            && !rewritten.decisions.is_empty();
        let is_fatal =
            materialization.required || materialization.consistency == Consistency::Archive && materialization.enabled;
        if !is_fatal && !materialization.is_implied {
            self.notices.extend(rewritten.fallbacks.iter().map(Decision::notice));
        }
        for sql in query.marked.iter().filter(|_| !is_covered) {
            let registered = async { self.engine.register(sql.clone(), (&context.settings, &self.temporaries)).await };
            match futures::future::ready(self.check_writable()).and_then(|()| registered).await {
                Ok(notices) => self.notices.extend(notices),
                Err(SqlError { message, detail, hint, .. }) => {
                    let notice = Notice::new(format!("the marked subquery was not registered: {message}"));
                    self.notices.push(Notice { detail, hint, ..notice });
                }
            }
        }
        if let Some(fallback) = fallback.filter(|_| is_fatal) {
            return Err(fallback.error());
        }
        rewritten.used.iter().for_each(|projection| projection.usage.hit());
        Ok(())
    }
}

pub(crate) fn disabled(otherwise: Option<Decision>) -> Decision {
    let would =
        otherwise.as_ref().map(|it| format!(" If it were true, the reason would be {}: {}", it.reason, it.detail));
    Decision {
        projection: otherwise.and_then(|it| it.projection),
        reason: Reason::Disabled,
        detail: format!("table.optimizer.materialization-enabled is false.{}", would.unwrap_or_default()),
        hint: Some("SET 'table.optimizer.materialization-enabled' = 'true', or give that as a hint.".into()),
    }
}
