//! From a planned query to running batches: pin, rewrite, report the decision, bind, optimize.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType::{self, Utf8};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use futures::{StreamExt, TryStreamExt};
use hopgate_connectors::ExternalScan;
use hopgate_manager::Explanation;
use hopgate_projections::{
    Base, Decision, Pinned, Projection, Reason, Rewritten, Source, Storage, estimate_rows, rewrite, slice_windows,
};
use hopgate_sql::time::now;
use hopgate_sql::{
    Consistency, Executable, ExplainMode, Notice, Planner, Query, ROW_NUMBER, Result, Settings, SqlError, analyze,
    apart, impossible_windows, narrow_windows, reuse_functions, without_marks,
};
use hopgate_tables::NumberedScan;
use uuid::Uuid;

use crate::access::{Access, denied};
use crate::objects::Objects;
use crate::query_log::{Planning, Record};
use crate::relations::Scope;
use crate::rows::{columns_of, tabulate, text};
use crate::{Engine, Rows, Session, parameters};

pub(crate) type Pins = HashMap<Uuid, Pinned>;

/// What one statement is planned and run with.
pub(crate) struct Context {
    pub(crate) objects: Arc<Objects>,
    /// The connection's, with the statement's hints on top.
    pub(crate) settings: Settings,
}

impl Context {
    /// Puts the pinned rows behind each table that is still read, and optimizes.
    pub(crate) async fn prepare(&self, engine: &Engine, plan: LogicalPlan, pins: &Pins) -> Result<Executable> {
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
        let finish = |plan| reuse_functions(ExternalScan::narrow_all(plan)?, &self.settings);
        engine.runtime.prepare_with(plan, finish, estimate_rows).await
    }
}

impl Session {
    pub(crate) fn context(&self, query: &Query) -> Result<Context> {
        Ok(Context { objects: self.engine.objects(), settings: query.hints.over(&self.settings)? })
    }

    pub(crate) fn plan(
        &self,
        context: &Context,
        query: &Query,
        parameters: &[Option<DataType>],
    ) -> Result<LogicalPlan> {
        Planner {
            relations: &Scope::new(&self.engine, &context.objects, &self.settings.role),
            settings: &context.settings,
        }
        .plan(query, parameters)
    }

    fn plan_with(&self, context: &Context, query: &Query, values: &[ScalarValue]) -> Result<LogicalPlan> {
        parameters::bind(self.plan(context, query, &parameters::types_of(values))?, values)
    }

    /// An explanation tells of the tables behind a view, so it is only for those who may read them.
    pub(crate) fn plan_to_explain(
        &self,
        context: &Context,
        query: &Query,
        values: &[ScalarValue],
    ) -> Result<LogicalPlan> {
        let (plan, access) =
            (self.plan_with(context, query, values)?, Access::new(&context.objects, &self.settings.role));
        let tables = Source::all_in(&plan)?.into_iter().map(|source| source.table);
        match tables.chain(context.objects.pasts_in(&plan)?).all(|table| access.reads(table)) {
            true => Ok(plan),
            false => {
                Err(denied("to explain this query").with_detail("It takes SELECT on the tables behind its views."))
            }
        }
    }

    pub(crate) async fn query(&mut self, query: &Query, values: &[ScalarValue], record: &Record) -> Result<Rows> {
        let context = self.context(query)?;
        if let Some(plan) = self.plan_stream(&context, query, values)? {
            self.admit(&context.objects.catalog, record).await?;
            self.notices.extend(query.hints.notices.iter().cloned());
            return self.engine.changelog(plan);
        }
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
        if let Some(attempt) = attempt.filter(|_| context.settings.materialization.enabled && rewritten.used.is_empty())
            && let Some(rows) = self.fall_back(&attempt, &pins, record).await
        {
            return Ok(rows);
        }
        record.plan(Planning::General);
        let columns = columns_of(rewritten.plan.schema().as_arrow()).into();
        let batches = apart(context.prepare(&self.engine, rewritten.plan, &pins))?.run()?;
        Ok(Rows::new(columns, batches.boxed(), pins))
    }

    /// The projections' progress and then the table, so that no position is ahead of it.
    pub(crate) async fn pin(
        &mut self,
        storage: &Storage,
        projections: impl Iterator<Item = &Arc<Projection>> + Send,
    ) -> Result<Pinned> {
        Ok(match storage {
            Storage::Managed(table) => {
                let projections = projections.map(|it| (it.clone(), it.progress())).collect();
                Pinned { projections, base: Base::Managed(self.transaction.view(table).await?) }
            }
            Storage::External(table) => {
                let checked = projections.cloned().map(|it| async move { (it.clone(), it.checked_progress().await) });
                let projections = futures::future::join_all(checked).await;
                let head = match table.zipper() {
                    Some(files) => table.head_of(self.transaction.view(&files).await?)?,
                    None => table.head_of_batch().await?,
                };
                Pinned { projections, base: Base::External(head) }
            }
        })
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
        let access = Access::new(&context.objects, &self.settings.role);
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
        let is_covered = query.marked.len() == 1
            && rewritten.fallbacks.iter().all(|it| it.reason.fits())
            && !rewritten.decisions.is_empty();
        let is_fatal = wishes.required || wishes.consistency == Consistency::Archive && wishes.enabled;
        if !is_fatal {
            self.notices.extend(rewritten.fallbacks.iter().map(Decision::notice));
        }
        for sql in query.marked.iter().filter(|_| !is_covered) {
            match self.engine.register(sql.clone(), &context.settings).await {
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
        rewritten.used.iter().for_each(|projection| projection.count_hit());
        Ok(())
    }

    pub(crate) async fn explain(
        &mut self,
        mode: ExplainMode,
        query: &Query,
        values: &[ScalarValue],
        record: &Record,
    ) -> Result<RecordBatch> {
        if mode == ExplainMode::Rewrite {
            return explanations(&self.explain_rewrite(query, values).await?);
        }
        let context = self.context(query)?;
        let plan = self.plan_to_explain(&context, query, values)?;
        match self.plan_stream(&context, query, values)? {
            Some(plan) if mode == ExplainMode::Plan => return plan_lines(&plan.explain()),
            Some(_) => return Err(SqlError::unsupported("EXPLAIN ANALYZE of a streaming query")),
            None => {}
        }
        if mode == ExplainMode::Analyze {
            self.admit(&context.objects.catalog, record).await?;
        }
        let (rewritten, pins) = self.decide(&context, query, plan, false).await?;
        let mut lines: Vec<_> =
            rewritten.used.iter().map(|it| format!("Answered from projection \"{}\"", it.name)).collect();
        let attempt = self.attempt(&context, query, values);
        let shortcut = attempt.as_ref().and_then(|it| it.shortcut()).filter(|it| match rewritten.used.first() {
            Some(used) => it.projections().any(|id| id == used.id),
            None => it.reads_table(),
        });
        lines.extend(shortcut.map(|it| format!("Runs as a pipeline ({it}), or else by this plan:")));
        self.notices.extend(rewritten.fallbacks.iter().map(Decision::notice));
        let executable = context.prepare(&self.engine, rewritten.plan, &pins).await?;
        let shown = if mode == ExplainMode::Analyze {
            executable.run()?.try_for_each(|_| async { Ok(()) }).await?;
            DisplayableExecutionPlan::with_metrics(executable.plan.as_ref()).indent(false).to_string()
        } else {
            DisplayableExecutionPlan::new(executable.plan.as_ref()).indent(false).to_string()
        };
        lines.extend(shown.lines().map(without_marks));
        plan_lines(&lines)
    }

    /// The rows of EXPLAIN REWRITE.
    pub async fn explain_rewrite(&mut self, query: &Query, values: &[ScalarValue]) -> Result<Vec<Explanation>> {
        let context = self.context(query)?;
        let (Rewritten { mut decisions, .. }, _) =
            self.decide(&context, query, self.plan_to_explain(&context, query, values)?, true).await?;
        if decisions.is_empty() {
            decisions.push(Decision {
                projection: None,
                reason: Reason::NoProjection,
                detail: "The query reads no table.".into(),
                hint: None,
            });
        }
        let explained = decisions.into_iter().map(|decision| {
            let decision = if context.settings.materialization.enabled { decision } else { disabled(Some(decision)) };
            Explanation {
                projection: decision.projection.map(|name| name.to_string()),
                reason: decision.reason.to_string(),
                detail: decision.detail,
            }
        });
        Ok(explained.collect())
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

fn disabled(otherwise: Option<Decision>) -> Decision {
    let would =
        otherwise.as_ref().map(|it| format!(" If it were true, the reason would be {}: {}", it.reason, it.detail));
    Decision {
        projection: otherwise.and_then(|it| it.projection),
        reason: Reason::Disabled,
        detail: format!("table.optimizer.materialization-enabled is false.{}", would.unwrap_or_default()),
        hint: Some("SET 'table.optimizer.materialization-enabled' = 'true', or give that as a hint.".into()),
    }
}

pub(crate) fn explanations(rows: &[Explanation]) -> Result<RecordBatch> {
    tabulate(
        rows,
        &[
            ("projection", Utf8, &|it| text(it.projection.as_ref())),
            ("reason", Utf8, &|it| text(Some(&it.reason))),
            ("detail", Utf8, &|it| text(Some(&it.detail))),
        ],
    )
}

pub(crate) fn plan_lines(lines: &[String]) -> Result<RecordBatch> {
    tabulate(lines, &[("QUERY PLAN", Utf8, &|line| text(Some(line)))])
}
