//! RETURNING. It is planned and pinned before the write, so that its subqueries see the tables as they were.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::ScalarValue;
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use futures::{StreamExt, TryStreamExt};
use hopgate_projections::RewrittenPlan;
use hopgate_sql::{Query, Settings};
use hopgate_tables::conform;
use hopgate_types::Result;

use super::target::WriteTarget;
use crate::observe::QueryRecord;
use crate::query::{PinnedTables, StatementContext, columns_of, parameters};
use crate::{ResultStream, Session};

impl WriteTarget {
    fn returned_schema(&self) -> SchemaRef {
        self.stored(&self.all)
    }

    /// The plan of the rows that [`Self::keep_for_returning`] will have been given when it runs.
    pub(crate) fn returned_rows(&self, settings: &Settings) -> Result<LogicalPlan> {
        let mut rows = MemTable::try_new(self.returned_schema(), vec![Vec::new()])?;
        rows.batches = vec![self.returned.clone()];
        let scan = LogicalPlanBuilder::scan("returned", provider_as_source(Arc::new(rows)), None)?.build()?;
        self.open.definition.shown_rows(self.open.definition.plan(scan, settings)?)
    }

    pub(super) async fn keep_for_returning(&self, rows: &RecordBatch) -> Result<()> {
        self.returned.write().await.push(conform(rows, &self.returned_schema())?);
        Ok(())
    }
}

impl Session {
    pub(super) async fn prepare_returning(
        &mut self,
        context: &StatementContext,
        returning: &Query,
        target: &WriteTarget,
        values: &[ScalarValue],
    ) -> Result<(RewrittenPlan, PinnedTables)> {
        let plan =
            parameters::bind(self.plan_returning(context, returning, target, &parameters::types_of(values))?, values)?;
        self.decide(context, returning, plan, false).await
    }

    /// Computes all rows at once, so that an error in one fails the write before the client has seen any.
    pub(super) async fn run_returning(
        &mut self,
        context: &StatementContext,
        (plan, pins): (RewrittenPlan, PinnedTables),
        record: &QueryRecord,
    ) -> Result<ResultStream> {
        let columns = columns_of(plan.plan.schema().as_arrow());
        let batches: Vec<_> = self.start(context, plan, &pins, record).await?.try_collect().await?;
        Ok(ResultStream::new(columns.into(), futures::stream::iter(batches.into_iter().map(Ok)).boxed(), ()))
    }
}
