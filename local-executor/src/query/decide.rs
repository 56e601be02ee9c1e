//! Pins what a query reads, rewrites it to use projections, and tells the user what was decided.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use datafusion::logical_expr::LogicalPlan;
use futures::TryFutureExt;
use hopgate_connectors::Storage;
use hopgate_projections::{
    BaseSnapshot, Decision, PinnedTable, Projection, Reason, RewrittenPlan, UnboundTable, rewrite,
};
use hopgate_sql::{Consistency, Query, analyze, impossible_windows};
use hopgate_types::time::now;
use hopgate_types::{Notice, Result, SqlError};

use super::{PinnedTables, StatementContext};
use crate::Session;
use crate::auth::RoleAccess;
use crate::observe::QueryRecord;

impl Session {
    /// Pins the projections' progress before the table's snapshot, so that no position is ahead of the snapshot.
    pub(crate) async fn pin(
        &mut self,
        storage: &Storage,
        projections: impl Iterator<Item = &Arc<Projection>> + Send,
    ) -> Result<PinnedTable> {
        let projections: Vec<_> = projections.collect();
        if self.engine.member().is_some() {
            // If a projection's log cannot be read, its older position still gives an exact answer.
            futures::future::join_all(projections.iter().map(|it| it.follow())).await;
        }
        let (projections, objects) = (projections.into_iter(), self.engine.objects());
        let mut pinned = match storage {
            Storage::Managed(table) => {
                let projections = projections.map(|it| (it.clone(), it.progress())).collect();
                PinnedTable { projections, base: BaseSnapshot::Managed(self.view(table).await?) }
            }
            Storage::External(table) => {
                let checked = projections.cloned().map(|it| async move { (it.clone(), it.checked_progress().await) });
                let projections = futures::future::join_all(checked).await;
                let source_snapshot = match table.zipper() {
                    Some(files) => table.snapshot_of(self.view(&files).await?)?,
                    None => table.snapshot_for_batch().await?,
                };
                PinnedTable { projections, base: BaseSnapshot::External(source_snapshot) }
            }
        };
        for (projection, progress) in &mut pinned.projections {
            progress.is_foreign = objects.is_foreign(projection, &self.settings.role);
        }
        Ok(pinned)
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
        let mut pins = PinnedTables::new();
        for source in UnboundTable::all_in(&plan)? {
            if let Entry::Vacant(place) = pins.entry(source.table) {
                let projections = context.objects.projections_on(source.table);
                place.insert(self.pin(context.objects.storage(source.table)?, projections).await?);
            }
        }
        let mut rewritten =
            rewrite(plan, &pins, &context.settings, always || context.settings.materialization.enabled, now)?;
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
        if !is_fatal {
            self.notices.extend(rewritten.fallbacks.iter().map(Decision::notice));
        }
        for sql in query.marked.iter().filter(|_| !is_covered) {
            let registered = async { self.engine.register(sql.clone(), &context.settings).await };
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
