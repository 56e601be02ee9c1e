//! From a planned query to running batches: pin, rewrite, report the decision, bind, optimize.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::provider_as_source;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use hopgate_connectors::{ExternalScan, Storage};
use hopgate_exec::{Executable, apart};
use hopgate_projections::{
    Base, Decision, Pinned, Projection, Reason, Rewritten, Source, estimate_rows, rewrite, slice_windows,
};
use hopgate_sql::{
    Consistency, Planner, Query, RuntimeMode, Settings, Spelling, analyze, impossible_windows, narrow_windows,
    optimize, reuse_functions,
};
use hopgate_tables::NumberedScan;
use hopgate_types::time::now;
use hopgate_types::{Dialect, Notice, ROW_NUMBER, Result, SqlError, SqlState};
use uuid::Uuid;

use crate::access::Access;
use crate::objects::Objects;
use crate::query_log::{Planning, Record};
use crate::relations::Scope;
use crate::rows::columns_of;
use crate::{Engine, Rows, Session, parameters};

pub(crate) type Pins = HashMap<Uuid, Pinned>;

/// What one statement is planned and run with.
pub(crate) struct Context {
    pub(crate) objects: Arc<Objects>,
    /// The connection's, with the statement's hints on top, and with its dialect chosen.
    pub(crate) settings: Settings,
}

impl Context {
    pub(crate) async fn prepare(&self, engine: &Engine, plan: LogicalPlan, pins: &Pins) -> Result<Executable> {
        engine.runtime.prepare_optimized(self.bind(plan, pins)?, estimate_rows).await
    }

    /// Puts the pinned rows behind each table that is still read, and optimizes.
    pub(crate) fn bind(&self, plan: LogicalPlan, pins: &Pins) -> Result<LogicalPlan> {
        let plan = if self.settings.window_slicing { narrow_windows(slice_windows(plan)?)? } else { plan };
        let plan = Source::replace_all(plan, |source| {
            let schema = source.schema.clone();
            let pinned =
                pins.get(&source.table).ok_or_else(|| SqlError::internal("a table in a plan is not pinned"))?;
            Ok(provider_as_source(match &pinned.base {
                Base::Managed(view) if schema.index_of(ROW_NUMBER).is_ok() => {
                    Arc::new(NumberedScan { view: view.clone(), schema })
                }
                base => base.provider(schema),
            }))
        })?;
        reuse_functions(ExternalScan::narrow_all(optimize(plan)?)?, &self.settings)
    }
}

impl Session {
    /// For a query whose rows go to the client. In the streaming mode it is a stream if it reads a table.
    pub(crate) fn context(&self, query: &Query) -> Result<Context> {
        self.context_as(query, self.settings.mode == RuntimeMode::Streaming && query.spelling.reads_table)
    }

    pub(crate) fn context_as(&self, query: &Query, is_stream: bool) -> Result<Context> {
        let mut settings = query.hints.over(&self.settings)?;
        settings.dialect = Some(settings.dialect_for(is_stream || query.spelling.is_flinks));
        Ok(Context { objects: self.engine.objects(), settings })
    }

    /// Says so the first time that `auto` gives a function or a cast this dialect's meaning.
    pub(crate) fn note_dialect(&mut self, spelling: Spelling, dialect: Dialect) {
        if spelling.is_ambiguous && self.settings.dialect.is_none() && self.noted_dialects.insert(dialect) {
            let (why, other) = match dialect {
                Dialect::Postgres => ("It has no syntax of Flink's, and is no stream.", Dialect::Flink),
                Dialect::Flink => ("It has syntax of Flink's, or runs as a stream.", Dialect::Postgres),
            };
            let notice = Notice::new(format!("the functions and casts of this statement have {dialect}'s meaning"));
            let hint = format!("For {other}'s, SET '{}' = '{}'.", Dialect::SETTING, other.name());
            self.notices.push(Notice { detail: Some(why.into()), ..notice.with_hint(hint) });
        }
    }

    pub(crate) fn plan(
        &self,
        context: &Context,
        query: &Query,
        parameters: &[Option<DataType>],
    ) -> Result<LogicalPlan> {
        Planner {
            relations: &Scope::new(&self.engine, &context.objects, &self.settings.role).watched(&self.presence),
            settings: &context.settings,
        }
        .plan(query, parameters)
    }

    pub(crate) fn plan_with(&self, context: &Context, query: &Query, values: &[ScalarValue]) -> Result<LogicalPlan> {
        parameters::bind(self.plan(context, query, &parameters::types_of(values))?, values)
    }

    pub(crate) async fn query(&mut self, query: &Query, values: &[ScalarValue], record: &Record) -> Result<Rows> {
        match self.query_once(query, values, record).await {
            // It may have been the first to find a projection damaged, which is then passed over.
            Err(error)
                if self.engine.objects().projections().any(|it| it.store().damage().as_ref() == Some(&error)) =>
            {
                Box::pin(self.query_once(query, values, record)).await
            }
            outcome => outcome,
        }
    }

    async fn query_once(&mut self, query: &Query, values: &[ScalarValue], record: &Record) -> Result<Rows> {
        let context = self.context(query)?;
        self.note_dialect(query.spelling, context.settings.dialect_of(query));
        if let Some(plan) = self.plan_stream(&context, query, values)? {
            let place = self.admit_stream(&context.objects.catalog, record).await?;
            self.notices.extend(query.hints.notices.iter().cloned());
            self.engine.survey().await;
            return self.engine.changelog(plan, place);
        }
        record.asks(query, &context.settings, values);
        let attempt = self.attempt(&context, query, values);
        if let Some(attempt) = &attempt {
            self.admit(&context.objects.catalog, record).await?;
            if let Some(rows) = self.take_shortcut(&context, query, attempt, record).await? {
                return Ok(rows);
            }
        }
        let plan = apart(async { self.plan_with(&context, query, values) })?;
        if !is_slight(&plan)? || !context.objects.pasts_in(&plan)?.is_empty() {
            self.admit(&context.objects.catalog, record).await?;
        }
        let (rewritten, pins) = apart(self.decide(&context, query, plan, false))?;
        pins.values().for_each(|pinned| record.reads(&pinned.base));
        self.report(&context, query, &rewritten, record).await?;
        let columns = columns_of(rewritten.plan.schema().as_arrow()).into();
        if let Some(batches) = self.distribute(&context, &rewritten, &pins, record).await? {
            return Ok(Rows::new(columns, batches.boxed(), ()));
        }
        let has_waited =
            context.settings.materialization.enabled || pins.values().any(|it| self.engine.may_distribute(&it.base));
        if let Some(attempt) = attempt.filter(|_| has_waited && rewritten.used.is_empty())
            && let Some(rows) = self.fall_back(&attempt, &pins, record).await
        {
            return Ok(rows);
        }
        record.plan(Planning::General);
        let batches = self.start(&context, rewritten, &pins, record).await?;
        Ok(Rows::new(columns, batches.boxed(), pins))
    }

    /// Starts a plan here. If it uses projections and fails before its first row, the tables answer.
    pub(crate) async fn start(
        &mut self,
        context: &Context,
        Rewritten { plan, plain, .. }: Rewritten,
        pins: &Pins,
        record: &Record,
    ) -> Result<SendableRecordBatchStream> {
        let prepared = |plan| apart(context.prepare(&self.engine, plan, pins));
        let Some(plain) = plain else { return prepared(plan)?.run() };
        let begun = async {
            let mut batches = prepared(plan)?.start()?;
            let (schema, first) = (batches.schema(), batches.try_next().await?);
            Ok::<_, SqlError>(RecordBatchStreamAdapter::new(
                schema,
                futures::stream::iter(first.map(Ok)).chain(batches),
            ))
        };
        match begun.await {
            Ok(batches) => Ok(Box::pin(batches)),
            Err(error) if error.state == SqlState::QueryCanceled => Err(error),
            Err(error) => {
                // Its message may quote a row that the query leaves out.
                let detail = format!("To read it failed with SQLSTATE {}.", error.state.code());
                tracing::debug!(%error, "a rewritten plan has failed");
                record.decide(&[], Reason::Failed);
                let batches = prepared(plain)?.run();
                self.notices.push(Decision { projection: None, reason: Reason::Failed, detail, hint: None }.notice());
                batches
            }
        }
    }

    /// The projections' progress and then the table, so that no position is ahead of it.
    pub(crate) async fn pin(
        &mut self,
        storage: &Storage,
        projections: impl Iterator<Item = &Arc<Projection>> + Send,
    ) -> Result<Pinned> {
        let projections: Vec<_> = projections.collect();
        if self.engine.member().is_some() {
            // One that cannot be read has an older position, which is as exact.
            futures::future::join_all(projections.iter().map(|it| it.follow())).await;
        }
        let (projections, objects) = (projections.into_iter(), self.engine.objects());
        let mut pinned = match storage {
            Storage::Managed(table) => {
                let projections = projections.map(|it| (it.clone(), it.progress())).collect();
                Pinned { projections, base: Base::Managed(self.view(table).await?) }
            }
            Storage::External(table) => {
                let checked = projections.cloned().map(|it| async move { (it.clone(), it.checked_progress().await) });
                let projections = futures::future::join_all(checked).await;
                let head = match table.zipper() {
                    Some(files) => table.head_of(self.view(&files).await?)?,
                    None => table.head_of_batch().await?,
                };
                Pinned { projections, base: Base::External(head) }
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
        context: &Context,
        query: &Query,
        plan: LogicalPlan,
        always: bool,
    ) -> Result<(Rewritten, Pins)> {
        let now = now();
        let plan = analyze(plan, &context.settings, now)?;
        self.notices.extend(query.hints.notices.iter().cloned().chain(impossible_windows(&plan)?));
        let mut pins = Pins::new();
        for source in Source::all_in(&plan)? {
            if let Entry::Vacant(place) = pins.entry(source.table) {
                let projections = context.objects.projections_on(source.table);
                place.insert(self.pin(context.objects.storage(source.table)?, projections).await?);
            }
        }
        let mut rewritten =
            rewrite(plan, &pins, &context.settings, always || context.settings.materialization.enabled, now)?;
        self.notices.extend(rewritten.warning.take());
        let access = Access::new(&context.objects, &self.settings.role);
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
        context: &Context,
        query: &Query,
        rewritten: &Rewritten,
        record: &Record,
    ) -> Result<()> {
        let wishes = &context.settings.materialization;
        let disabled = (!wishes.enabled && rewritten.used.is_empty() && !Source::all_in(&rewritten.plan)?.is_empty())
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
        let is_fatal = wishes.required || wishes.consistency == Consistency::Archive && wishes.enabled;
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

/// Whether a plan reads only system tables, and cannot multiply their rows. It then waits for no other query.
fn is_slight(plan: &LogicalPlan) -> Result<bool> {
    let search = plan.apply_with_subqueries(|node| match node {
        LogicalPlan::Join(_) | LogicalPlan::Unnest(_) | LogicalPlan::Extension(_) => Ok(TreeNodeRecursion::Stop),
        _ => Ok(TreeNodeRecursion::Continue),
    })?;
    Ok(search == TreeNodeRecursion::Continue && Source::all_in(plan)?.is_empty())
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
