//! EXPLAIN, EXPLAIN ANALYZE and EXPLAIN REWRITE of a query.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType::Utf8;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use futures::TryStreamExt;
use hopgate_manager::Explanation;
use hopgate_projections::{Decision, Reason, RewrittenPlan, UnboundTable};
use hopgate_sql::{ExplainMode, Query};
use hopgate_types::{Dialect, Result, SqlError, without_marks};

use super::StatementContext;
use super::decide::disabled;
use super::rows::{tabulate, text};
use crate::Session;
use crate::auth::{RoleAccess, denied};
use crate::observe::QueryRecord;

impl Session {
    /// EXPLAIN reveals the tables behind a view, so it needs SELECT on those tables.
    pub(crate) fn plan_to_explain(
        &self,
        context: &StatementContext,
        query: &Query,
        values: &[ScalarValue],
    ) -> Result<LogicalPlan> {
        let (plan, access) =
            (self.plan_with(context, query, values)?, RoleAccess::new(&context.objects, &self.settings.role));
        let tables = UnboundTable::all_in(&plan)?.into_iter().map(|source| source.table);
        if tables.chain(context.objects.pasts_in(&plan)?).all(|table| access.reads(table)) {
            Ok(plan)
        } else {
            Err(denied("to explain this query").with_detail("It takes SELECT on the tables behind its views."))
        }
    }

    pub(crate) async fn explain(
        &mut self,
        mode: ExplainMode,
        query: &Query,
        values: &[ScalarValue],
        record: &QueryRecord,
    ) -> Result<RecordBatch> {
        if mode == ExplainMode::Rewrite {
            return explanations(&self.explain_rewrite(query, values).await?);
        }
        let mut context = self.context(query)?;
        let (plan, dialect) = (self.plan_to_explain(&context, query, values)?, context.settings.dialect_of(query));
        context.follow_tables_in(&plan)?;
        match self.plan_stream(&context, query, values)? {
            Some(plan) if mode == ExplainMode::Plan => return explained(plan.explain(), dialect),
            Some(_) => return Err(SqlError::unsupported("EXPLAIN ANALYZE of a streaming query")),
            None => {}
        }
        if mode == ExplainMode::Analyze {
            self.admit(&context.objects.catalog, record).await?;
        }
        let (rewritten, pins) = self.decide(&context, query, plan, false).await?;
        let access = RoleAccess::new(&context.objects, &self.settings.role);
        let lines = rewritten.used.iter().map(|it| {
            if access.reads(it.id) {
                format!("Answered from projection \"{}\"", it.name())
            } else {
                "Answered from a projection".into()
            }
        });
        let mut lines: Vec<_> = lines.collect();
        if let Some((line, distributed_plan)) = self.engine.placement(&context, &rewritten, &pins, mode).await? {
            lines.push(line);
            if let Some(distributed_plan) = distributed_plan {
                self.notices.extend(rewritten.fallbacks.iter().map(Decision::notice));
                lines.extend(distributed_plan.to_string().lines().map(without_marks));
                return explained(lines, dialect);
            }
        }
        let compiled = self.compiled(&context, query, values);
        let compiled_query =
            compiled.as_ref().and_then(|it| it.compiled_query()).filter(|it| match rewritten.used.first() {
                Some(used) => it.projections().any(|id| id == used.id),
                None => it.reads_table(),
            });
        lines.extend(compiled_query.map(|it| format!("Runs as {it}, or else by this plan:")));
        self.notices.extend(rewritten.fallbacks.iter().map(Decision::notice));
        let executable = context.prepare(&self.engine, rewritten.plan, &pins).await?;
        let shown = if mode == ExplainMode::Analyze {
            executable.run()?.try_for_each(|_| async { Ok(()) }).await?;
            DisplayableExecutionPlan::with_metrics(executable.plan.as_ref()).indent(false).to_string()
        } else {
            DisplayableExecutionPlan::new(executable.plan.as_ref()).indent(false).to_string()
        };
        lines.extend(shown.lines().map(without_marks));
        explained(lines, dialect)
    }

    /// The rows of EXPLAIN REWRITE.
    pub async fn explain_rewrite(&mut self, query: &Query, values: &[ScalarValue]) -> Result<Vec<Explanation>> {
        let mut context = self.context(query)?;
        let plan = self.plan_to_explain(&context, query, values)?;
        context.follow_tables_in(&plan)?;
        let (RewrittenPlan { mut decisions, .. }, _) = self.decide(&context, query, plan, true).await?;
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

pub(crate) fn explained(mut lines: Vec<String>, dialect: Dialect) -> Result<RecordBatch> {
    lines.push(format!("Dialect: {}", dialect.name()));
    plan_lines(&lines)
}

pub(crate) fn plan_lines(lines: &[String]) -> Result<RecordBatch> {
    tabulate(lines, &[("QUERY PLAN", Utf8, &|line| text(Some(line)))])
}
