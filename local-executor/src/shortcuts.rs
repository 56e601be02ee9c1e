//! Answers a query by its cached shortcut, which skips planning. Whatever goes wrong on that way sends
//! the query along the general one, so that only one of the two has to word errors and notices.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use futures::StreamExt;
use hopgate_exec::apart;
use hopgate_projections::{Answer, Reason, Shortcut};
use hopgate_sql::{Consistency, Query, Template, analyze_open, can_stay_open};
use hopgate_types::time::{Nanos, now};
use hopgate_types::{Result, SqlError, SqlState};

use crate::plan_cache::Plan;
use crate::query::{Context, Pins};
use crate::query_log::{Planning, Record};
use crate::rows::columns_of;
use crate::{Column, Rows, Session, parameters};

/// A statement that has a shortcut.
pub(crate) struct Attempt {
    plan: Arc<Plan>,
    planning: Planning,
    /// The parameters, the lifted literals, and the time.
    values: Arc<[ScalarValue]>,
    now: Nanos,
}

fn log(error: &SqlError) {
    match error.state {
        SqlState::InternalError => tracing::error!(%error, "a shortcut failed, so the general plan runs"),
        _ => tracing::debug!(%error, "the general plan runs"),
    }
}

impl Attempt {
    pub(crate) fn shortcut(&self) -> Option<&Shortcut> {
        self.plan.shortcut.as_ref().map(|(shortcut, _)| shortcut)
    }

    fn rows(&self, answer: Result<Option<Answer>>, record: &Record) -> Option<Rows> {
        let answer = answer.inspect_err(log).ok()??;
        if let Some(projection) = answer.projection {
            projection.usage.hit();
            record.decide(&[projection], Reason::Used);
        }
        record.plan(self.planning);
        let batches = futures::stream::iter(answer.batches.into_iter().map(Ok)).boxed();
        Some(Rows::new(self.plan.shortcut.as_ref()?.1.clone(), batches, answer.meter))
    }
}

impl Session {
    pub(crate) fn attempt(&self, context: &Context, query: &Query, given: &[ScalarValue]) -> Option<Attempt> {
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
        let make =
            |fixed: &[_]| apart(async { self.shortcut(context, template, fixed, &values) }).inspect_err(log).ok();
        let (plan, is_cached) = self.engine.plans.plan(context, template, &values[..values.len() - 1], make);
        let planning = if is_cached { Planning::Cached } else { Planning::Compiled };
        plan.shortcut.is_some().then_some(Attempt { plan, planning, values, now })
    }

    fn shortcut(
        &self,
        context: &Context,
        template: &Template,
        fixed: &[Option<ScalarValue>],
        values: &[ScalarValue],
    ) -> Result<(Shortcut, Arc<[Column]>)> {
        let plan = self.plan(context, &template.outline.query(), &parameters::types_of(&values[..fixed.len()]))?;
        let plan = analyze_open(plan, &context.settings, fixed)?;
        let shortcut = Shortcut::new(&plan, values, context.objects.projections(), &context.settings)?;
        Ok((shortcut, columns_of(plan.schema().as_arrow()).into()))
    }

    /// The rows, if there is nothing to tell the user about projections.
    pub(crate) async fn take_shortcut(
        &mut self,
        context: &Context,
        query: &Query,
        attempt: &Attempt,
        record: &Record,
    ) -> Result<Option<Rows>> {
        let (objects, wishes) = (&context.objects, &context.settings.materialization);
        let Some((shortcut, storage)) =
            attempt.shortcut().and_then(|it| Some((it, objects.table(it.table())?.storage.as_ref()?)))
        else {
            return Ok(None);
        };
        let projections = || shortcut.projections().filter_map(|id| objects.projection(id));
        // An answer that may be old need not ask an external table what it holds now.
        let mut may_be_old = projections()
            .filter(|it| wishes.consistency == Consistency::Bounded && !objects.is_foreign(it, &self.settings.role));
        let pinned = match may_be_old.find_map(|it| it.as_last_seen(wishes.max_lag, attempt.now)) {
            Some(pinned) => pinned,
            None => self.pin(storage, projections()).await?,
        };
        let runtime = &self.engine.runtime;
        let answer = if wishes.enabled {
            shortcut.via_projection(runtime, &pinned, wishes, &attempt.values, attempt.now).await
        } else if wishes.required || !query.marked.is_empty() || self.engine.may_distribute(&pinned.base) {
            Ok(None)
        } else {
            record.decide(&[], Reason::Disabled);
            shortcut.via_table(runtime, &pinned.base, &attempt.values).await
        };
        let rows = attempt.rows(answer, record).inspect(|_| record.reads(&pinned.base));
        self.notices.extend(rows.iter().flat_map(|_| &query.hints.notices).cloned());
        Ok(rows)
    }

    /// The rows from the table itself, once the user has been told why no projection answers.
    pub(crate) async fn fall_back(&mut self, attempt: &Attempt, pins: &Pins, record: &Record) -> Option<Rows> {
        let shortcut = attempt.shortcut()?;
        let answer = shortcut.via_table(&self.engine.runtime, &pins.get(&shortcut.table())?.base, &attempt.values);
        attempt.rows(answer.await, record)
    }
}
