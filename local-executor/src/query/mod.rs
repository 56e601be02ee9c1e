//! The steps of a query: plan, admit, pin and rewrite, report the decision, execute.
//!
//! Start at `Session::query_once`. `relations` resolves names, `decide` pins tables and rewrites the plan to use
//! projections, and `compiled` and `plan_cache` let a repeated query skip planning.

mod compiled;
mod decide;
mod distribution;
pub(crate) mod explain;
pub(crate) mod parameters;
mod pg_catalog;
mod plan_cache;
mod relations;
mod rows;
mod time_travel;

use std::collections::HashMap;

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::provider_as_source;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt};
use hopgate_connectors::ExternalScan;
use hopgate_exec::{Executable, block_in_place};
use hopgate_projections::{
    BaseSnapshot, Decision, PinnedTable, Reason, RewrittenPlan, UnboundTable, estimate_rows, slice_windows,
};
use hopgate_sql::{Planner, Query, RuntimeMode, Settings, Spelling, narrow_windows, optimize, reuse_functions};
use hopgate_streaming::StreamPlan;
use hopgate_tables::NumberedScan;
use hopgate_types::{Dialect, Notice, ROW_NUMBER, Result, SqlError, SqlState};
use uuid::Uuid;

pub(crate) use explain::{explained, plan_lines};
pub(crate) use plan_cache::PlanCache;
pub(crate) use relations::RelationScope;
pub use rows::{ResultColumn, ResultStream};
pub(crate) use rows::{columns_of, tabulate, text};

use crate::catalog::OpenCatalog;
use crate::observe::{PlanningPath, QueryRecord};
use crate::{Engine, Session};
use compiled::BoundCompiledQuery;

/// The snapshot and projection positions that a statement reads, by table id.
pub(crate) type PinnedTables = HashMap<Uuid, PinnedTable>;

/// The catalog version and the settings that one statement is planned and run with.
pub(crate) struct StatementContext {
    pub(crate) objects: Arc<OpenCatalog>,
    /// The connection's settings, with the statement's hints applied and its dialect resolved.
    pub(crate) settings: Settings,
}

impl StatementContext {
    pub(crate) async fn prepare(&self, engine: &Engine, plan: LogicalPlan, pins: &PinnedTables) -> Result<Executable> {
        engine.runtime.prepare_optimized(self.bind(plan, pins)?, estimate_rows).await
    }

    /// Enables projections if one of these tables has automatic ones, and no setting says otherwise. Returns whether it
    /// has.
    fn follow_tables(&mut self, mut tables: impl Iterator<Item = Uuid>) -> bool {
        !self.settings.materialization.enabled
            && tables.any(|id| self.objects.table(id).is_some_and(|it| it.automatic.is_on))
            && self.settings.imply_materialization()
    }

    fn follow_tables_in(&mut self, plan: &LogicalPlan) -> Result<()> {
        self.follow_tables(UnboundTable::all_in(plan)?.iter().map(|it| it.table));
        Ok(())
    }

    /// Binds each remaining table scan to its pinned snapshot, and optimizes the plan.
    pub(crate) fn bind(&self, plan: LogicalPlan, pins: &PinnedTables) -> Result<LogicalPlan> {
        let plan = if self.settings.window_slicing { narrow_windows(slice_windows(plan)?)? } else { plan };
        let plan = UnboundTable::replace_all(plan, |source| {
            let schema = source.schema.clone();
            let pinned =
                pins.get(&source.table).ok_or_else(|| SqlError::internal("a table in a plan is not pinned"))?;
            Ok(provider_as_source(match &pinned.base {
                BaseSnapshot::Managed(view) if schema.index_of(ROW_NUMBER).is_ok() => {
                    Arc::new(NumberedScan { view: view.clone(), schema })
                }
                base => base.provider(schema),
            }))
        })?;
        reuse_functions(ExternalScan::narrow_all(optimize(plan)?)?, &self.settings)
    }
}

/// A query once it is planned.
enum PlannedQuery {
    Stream(Box<StreamPlan>),
    /// A compiled query from the plan cache.
    Compiled(BoundCompiledQuery),
    General(Box<LogicalPlan>),
}

impl PlannedQuery {
    /// A query that reads only system tables, and cannot multiply their rows, skips the admission queue.
    fn needs_admission(&self, objects: &OpenCatalog) -> Result<bool> {
        match self {
            Self::Stream(_) | Self::Compiled(_) => Ok(true),
            Self::General(plan) => Ok(!reads_only_system_tables(plan)? || !objects.pasts_in(plan)?.is_empty()),
        }
    }
}

impl Session {
    /// The context of a query whose rows go to the client. In streaming mode, a query that reads a table is a stream.
    pub(crate) fn context(&self, query: &Query) -> Result<StatementContext> {
        self.context_as(query, self.settings.mode == RuntimeMode::Streaming && query.spelling.reads_table)
    }

    pub(crate) fn context_as(&self, query: &Query, is_stream: bool) -> Result<StatementContext> {
        let mut settings = query.hints.over(&self.settings)?;
        settings.dialect = Some(settings.dialect_for(is_stream || query.spelling.is_flinks));
        Ok(StatementContext {
            objects: self.objects().with_hinted(&query.hints.tables, &settings, &self.engine.warehouse)?,
            settings,
        })
    }

    /// Sends a notice the first time that `auto` gives an ambiguous function or cast this dialect's meaning.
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
        context: &StatementContext,
        query: &Query,
        parameters: &[Option<DataType>],
    ) -> Result<LogicalPlan> {
        Planner {
            relations: &RelationScope::new(&self.engine, &context.objects, &self.settings.role)
                .watched(&self.session_info),
            settings: &context.settings,
        }
        .plan(query, parameters)
    }

    pub(crate) fn plan_with(
        &self,
        context: &StatementContext,
        query: &Query,
        values: &[ScalarValue],
    ) -> Result<LogicalPlan> {
        parameters::bind(self.plan(context, query, &parameters::types_of(values))?, values)
    }

    pub(crate) async fn query(
        &mut self,
        query: &Query,
        values: &[ScalarValue],
        record: &QueryRecord,
    ) -> Result<ResultStream> {
        match self.query_once(query, values, record).await {
            // This query may be the first to find a projection damaged. A second run skips that projection.
            Err(error)
                if self.engine.objects().projections().any(|it| it.store().damage().as_ref() == Some(&error)) =>
            {
                Box::pin(self.query_once(query, values, record)).await
            }
            outcome => outcome,
        }
    }

    /// The steps of a query, as `docs/architecture.md` lists them.
    async fn query_once(
        &mut self,
        query: &Query,
        values: &[ScalarValue],
        record: &QueryRecord,
    ) -> Result<ResultStream> {
        let mut context = self.context(query)?;
        self.note_dialect(query.spelling, context.settings.dialect_of(query));
        let mut planned = self.plan_query(&context, query, values, record)?;
        match &planned {
            PlannedQuery::General(plan) => context.follow_tables_in(plan)?,
            // A compiled query has the projections that its settings allowed.
            PlannedQuery::Compiled(compiled)
                if context.follow_tables(compiled.compiled_query().iter().flat_map(|it| it.tables().to_vec())) =>
            {
                planned = self.plan_query(&context, query, values, record)?
            }
            _ => {}
        }
        if planned.needs_admission(&context.objects)? {
            self.admit(&context.objects.catalog, record).await?;
        }
        let (plan, compiled) = match planned {
            PlannedQuery::Stream(plan) => return self.start_stream(query, *plan).await,
            PlannedQuery::Compiled(compiled) => match self.run_compiled(&context, query, &compiled, record).await? {
                Some(rows) => return Ok(rows),
                None => (block_in_place(async { self.plan_with(&context, query, values) })?, Some(compiled)),
            },
            PlannedQuery::General(plan) => (*plan, None),
        };
        let (rewritten, pins) = block_in_place(self.decide(&context, query, plan, false))?;
        pins.values().for_each(|pinned| record.reads(&pinned.base));
        self.report(&context, query, &rewritten, record).await?;
        self.execute_plan(&context, rewritten, pins, compiled, record).await
    }

    fn plan_query(
        &self,
        context: &StatementContext,
        query: &Query,
        values: &[ScalarValue],
        record: &QueryRecord,
    ) -> Result<PlannedQuery> {
        if let Some(plan) = self.plan_stream(context, query, values)? {
            return Ok(PlannedQuery::Stream(Box::new(plan)));
        }
        record.asks(query, &context.settings, values);
        Ok(match self.compiled(context, query, values) {
            Some(compiled) => PlannedQuery::Compiled(compiled),
            None => PlannedQuery::General(Box::new(block_in_place(async { self.plan_with(context, query, values) })?)),
        })
    }

    /// Runs a plan on the cluster, or else as the compiled query's pipeline over the table, or else in DataFusion.
    async fn execute_plan(
        &mut self,
        context: &StatementContext,
        rewritten: RewrittenPlan,
        pins: PinnedTables,
        compiled: Option<BoundCompiledQuery>,
        record: &QueryRecord,
    ) -> Result<ResultStream> {
        let columns = columns_of(rewritten.plan.schema().as_arrow()).into();
        if let Some(batches) = self.distribute(context, &rewritten, &pins, record).await? {
            return Ok(ResultStream::new(columns, batches.boxed(), ()));
        }
        // The pipeline over the table has not been tried if a projection or the cluster might have answered.
        let is_untried =
            context.settings.materialization.enabled || pins.values().any(|it| self.engine.may_distribute(&it.base));
        if let Some(compiled) = compiled.filter(|_| is_untried && rewritten.used.is_empty())
            && let Some(rows) = self.fall_back(context, &compiled, &pins, record).await
        {
            return Ok(rows);
        }
        record.plan(PlanningPath::General);
        let batches = self.start(context, rewritten, &pins, record).await?;
        Ok(ResultStream::new(columns, batches.boxed(), pins))
    }

    /// Starts a plan locally. If it uses projections and fails before its first row, the base tables answer instead.
    pub(crate) async fn start(
        &mut self,
        context: &StatementContext,
        RewrittenPlan { plan, plain, .. }: RewrittenPlan,
        pins: &PinnedTables,
        record: &QueryRecord,
    ) -> Result<SendableRecordBatchStream> {
        let prepared = |plan| block_in_place(context.prepare(&self.engine, plan, pins));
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
                // Give only the SQLSTATE: the message may quote a row that the query filters out.
                let detail = format!("To read it failed with SQLSTATE {}.", error.state.code());
                tracing::debug!(%error, "a rewritten plan has failed");
                record.decide(&[], Reason::Failed);
                let batches = prepared(plain)?.run();
                self.notices.push(Decision { projection: None, reason: Reason::Failed, detail, hint: None }.notice());
                batches
            }
        }
    }
}

/// Whether a plan reads only system tables, and cannot multiply their rows.
fn reads_only_system_tables(plan: &LogicalPlan) -> Result<bool> {
    let search = plan.apply_with_subqueries(|node| match node {
        LogicalPlan::Join(_) | LogicalPlan::Unnest(_) | LogicalPlan::Extension(_) => Ok(TreeNodeRecursion::Stop),
        _ => Ok(TreeNodeRecursion::Continue),
    })?;
    Ok(search == TreeNodeRecursion::Continue && UnboundTable::all_in(plan)?.is_empty())
}
