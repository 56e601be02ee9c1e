//! Answers a query from its cached compiled form, which skips planning. Any failure here falls back to the general
//! plan, so that only the general path has to word errors and notices.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use futures::StreamExt;
use hopgate_exec::{Runtime, block_in_place};
use hopgate_projections::{CompiledQuery, CompiledResult, CompiledRun, Projection, Reason};
use hopgate_sql::{Consistency, Query, QueryTemplate, analyze_open, can_stay_open};
use hopgate_types::time::{Nanos, now};
use hopgate_types::{Result, SqlError, SqlState};

use super::plan_cache::CachedPlan;
use super::rows::{ResultColumn, ResultStream, columns_of};
use super::{PinnedTables, StatementContext, parameters};
use crate::Session;
use crate::observe::{PlanningPath, QueryRecord};

/// A compiled query with the values of one execution.
pub(crate) struct BoundCompiledQuery {
    plan: Arc<CachedPlan>,
    planning: PlanningPath,
    /// The parameters, then the literals lifted out of the text, then the current time.
    values: Arc<[ScalarValue]>,
    now: Nanos,
}

fn log(error: &SqlError) {
    match error.state {
        SqlState::InternalError => tracing::error!(%error, "a compiled query failed, so the general plan runs"),
        _ => tracing::debug!(%error, "the general plan runs"),
    }
}

impl BoundCompiledQuery {
    pub(crate) fn compiled_query(&self) -> Option<&CompiledQuery> {
        self.plan.compiled_query.as_ref().map(|(compiled_query, _)| compiled_query)
    }

    fn run<'a>(
        &'a self,
        runtime: &'a Runtime,
        context: &'a StatementContext,
        pins: &'a PinnedTables,
    ) -> CompiledRun<'a> {
        CompiledRun::new(runtime, pins, &context.settings, &self.values, self.now)
    }

    fn rows(&self, answer: Result<Option<CompiledResult>>, record: &QueryRecord) -> Option<ResultStream> {
        let answer = answer.inspect_err(log).ok()??;
        if !answer.used.is_empty() {
            answer.used.iter().for_each(|it| it.usage.hit());
            record.decide(&answer.used, Reason::Used);
        }
        record.plan(self.planning);
        let batches = futures::stream::iter(answer.batches.into_iter().map(Ok)).boxed();
        Some(ResultStream::new(self.plan.compiled_query.as_ref()?.1.clone(), batches, answer.budget))
    }
}

impl Session {
    pub(crate) fn compiled(
        &self,
        context: &StatementContext,
        query: &Query,
        given: &[ScalarValue],
    ) -> Option<BoundCompiledQuery> {
        let settings = &context.settings;
        let is_archive = settings.materialization.consistency == Consistency::Archive;
        if !settings.plan_cache || !settings.window_slicing || is_archive || query.marked.len() > 1 {
            return None;
        }
        let (template, now) = (query.template()?, now());
        let values = given.get(..template.parameters)?.iter().chain(&template.literals).cloned();
        let values: Arc<[_]> = values.chain([settings.zone.instant(now).ok()?]).collect();
        if !values.iter().all(can_stay_open) {
            return None;
        }
        let make = |fixed: &[_]| {
            block_in_place(async { self.compiled_query(context, template, fixed, &values) }).inspect_err(log).ok()
        };
        let (plan, is_cached) = self.engine.plans.plan(context, template, &values[..values.len() - 1], make);
        let planning = if is_cached { PlanningPath::Cached } else { PlanningPath::Compiled };
        plan.compiled_query.is_some().then_some(BoundCompiledQuery { plan, planning, values, now })
    }

    fn compiled_query(
        &self,
        context: &StatementContext,
        template: &QueryTemplate,
        fixed: &[Option<ScalarValue>],
        values: &[ScalarValue],
    ) -> Result<(CompiledQuery, Arc<[ResultColumn]>)> {
        let plan = self.plan(context, &template.fingerprint.query(), &parameters::types_of(&values[..fixed.len()]))?;
        let plan = analyze_open(plan, &context.settings, fixed)?;
        let compiled_query = CompiledQuery::new(&plan, values, context.objects.projections(), &context.settings)?;
        Ok((compiled_query, columns_of(plan.schema().as_arrow()).into()))
    }

    /// Runs a compiled query. Returns `None` if the general path must take over, such as to say why no projection fits.
    pub(crate) async fn run_compiled(
        &mut self,
        context: &StatementContext,
        query: &Query,
        compiled: &BoundCompiledQuery,
        record: &QueryRecord,
    ) -> Result<Option<ResultStream>> {
        let (objects, materialization) = (&context.objects, &context.settings.materialization);
        // Only the general path makes a projection for a marked subquery that stands beside other aggregates.
        let compiled_query = compiled.compiled_query().filter(|it| it.is_pipeline() || query.marked.is_empty());
        let Some(compiled_query) = compiled_query else { return Ok(None) };
        let tables = compiled_query.tables();
        // Under bounded staleness, the last known snapshot will do, which spares a call to an external source.
        let sees_latest = self.transaction.snapshot.is_none() && !self.has_steps();
        let mut may_be_old = compiled_query.projections().filter_map(|id| objects.projection(id)).filter(|it| {
            materialization.consistency == Consistency::Bounded
                && sees_latest
                && compiled_query.is_pipeline()
                && tables.len() == 1
                && !objects.is_foreign(it, &self.settings.role)
        });
        let pins = match may_be_old.find_map(|it| it.as_last_seen(materialization.max_lag, compiled.now)) {
            Some(pinned) => PinnedTables::from([(tables[0], pinned)]),
            None => {
                self.pin(objects, &tables, |it: &Projection| compiled_query.projections().any(|id| id == it.id)).await?
            }
        };
        let run = compiled.run(&self.engine.runtime, context, &pins);
        let may_distribute = || pins.values().any(|it| self.engine.may_distribute(&it.base));
        let answer = if materialization.enabled {
            compiled_query.via_projections(run).await
        } else if materialization.required || !query.marked.is_empty() || may_distribute() {
            Ok(None)
        } else {
            record.decide(&[], Reason::Disabled);
            compiled_query.via_table(run).await
        };
        let rows = compiled.rows(answer, record).inspect(|_| pins.values().for_each(|it| record.reads(&it.base)));
        self.notices.extend(rows.iter().flat_map(|_| &query.hints.notices).cloned());
        Ok(rows)
    }

    /// Runs a compiled query over the base table, once the user has been told why no projection answers.
    pub(crate) async fn fall_back(
        &mut self,
        context: &StatementContext,
        compiled: &BoundCompiledQuery,
        pins: &PinnedTables,
        record: &QueryRecord,
    ) -> Option<ResultStream> {
        let answer = compiled.compiled_query()?.via_table(compiled.run(&self.engine.runtime, context, pins));
        compiled.rows(answer.await, record)
    }
}
