//! Streaming queries: a table as a stream, and a SELECT as a changelog.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::{DFSchema, ScalarValue, TableReference};
use datafusion::logical_expr::{ExprSchemable, LogicalPlan, LogicalPlanBuilder, ident};
use futures::StreamExt;
use hopgate_exec::block_in_place;
use hopgate_manager::CatalogObject;
use hopgate_projections::UnboundTable;
use hopgate_sql::{Planner, Query, RuntimeMode, Settings};
use hopgate_streaming::{Changelog, StreamPlan, StreamQuery, StreamTable};
use hopgate_types::time::MILLISECOND;
use hopgate_types::{Result, SqlError, in_zone};
use tokio::sync::OwnedSemaphorePermit;
use uuid::Uuid;

use crate::catalog::{OpenTable, name_of};
use crate::query::{RelationScope, StatementContext, columns_of, parameters};
use crate::{Engine, ResultStream, Session};

/// Plans a table as a stream. The source computes the event time, which replaces the column that WATERMARK names.
pub(crate) fn scan(
    object: &CatalogObject,
    (id, table): (Uuid, &OpenTable),
    width: Option<usize>,
    settings: &Settings,
) -> Result<LogicalPlan> {
    let (definition, stored) = (&table.definition, in_zone(&table.schema, &settings.zone));
    let is_time = |name: &str| definition.watermark.as_ref().is_some_and(|it| it.column == name);
    let named = |name: &str| if is_time(name) { format!("{name}\u{1f}0") } else { name.into() };
    let (event_time, mut fields) = (definition.event_time(stored.clone(), settings)?, stored.fields().to_vec());
    if let Some(((time, _), watermark)) = event_time.as_ref().zip(definition.watermark.as_ref()) {
        fields.push(Arc::new(Field::new(named(&watermark.column), time.get_type(&DFSchema::try_from(stored)?)?, true)));
    }
    let input = StreamTable {
        id,
        declared: object.id,
        name: name_of(object).to_string(),
        storage: table.storage.clone().ok_or_else(|| SqlError::internal("a table is not open"))?,
        schema: Arc::new(Schema::new(fields)),
        event_time: event_time.map(|(time, delay)| (time, ((delay + MILLISECOND - 1) / MILLISECOND) as i64)),
        key: definition.primary_key.iter().map(|name| named(name)).collect(),
    };
    let scan = LogicalPlanBuilder::scan(TableReference::bare(object.name.as_str()), Arc::new(input), None)?.build()?;
    let columns = definition
        .columns
        .iter()
        .take(width.unwrap_or(usize::MAX))
        .map(|column| ident(named(&column.name)).alias(column.shown_name()));
    Ok(LogicalPlanBuilder::new(definition.plan(scan, settings)?).project(columns)?.build()?)
}

/// Whether a plan runs as a stream. A query that reads no table of the catalog, such as a driver's own, never does.
pub(crate) fn is_stream(plan: &LogicalPlan, settings: &Settings) -> Result<bool> {
    Ok(settings.mode == RuntimeMode::Streaming && !UnboundTable::all_in(plan)?.is_empty())
}

impl Session {
    pub(crate) async fn start_stream(&mut self, query: &Query, plan: StreamPlan) -> Result<ResultStream> {
        let permit = self.stream_permit()?;
        // A stream mostly waits for rows, and their writer may need the slot.
        self.slot = None;
        self.notices.extend(query.hints.notices.iter().cloned());
        self.engine.refresh_statuses().await;
        self.engine.changelog(plan, permit)
    }

    /// Plans a streaming query. Returns `None` for a batch query.
    pub(crate) fn plan_stream(
        &self,
        context: &StatementContext,
        query: &Query,
        values: &[ScalarValue],
    ) -> Result<Option<StreamPlan>> {
        let (settings, types) = (&context.settings, parameters::types_of(values));
        let plan = async {
            if !is_stream(&self.plan(context, query, &types)?, settings)? {
                return Ok(None);
            }
            let mut scope = RelationScope::new(&self.engine, &context.objects, &settings.role);
            scope.is_stream = true;
            let rows = parameters::bind(Planner { relations: &scope, settings }.plan(query, &types)?, values)?;
            StreamPlan::new(
                &[StreamQuery { rows, settings: settings.clone(), destination: None }],
                &self.engine.streaming,
                self.engine.permission(scope.claims()),
            )
            .map(Some)
        };
        if settings.mode == RuntimeMode::Streaming { block_in_place(plan) } else { Ok(None) }
    }
}

impl Engine {
    pub(crate) fn changelog(&self, plan: StreamPlan, place: OwnedSemaphorePermit) -> Result<ResultStream> {
        let Changelog { schema, mut batches } = Changelog::start(plan, &self.streaming, self.scratch_directory())?;
        let batches = futures::stream::poll_fn(move |task| batches.poll_recv(task)).map(|batch| Ok(batch?));
        Ok(ResultStream::new(columns_of(&schema).into(), batches.boxed(), place).live())
    }
}
