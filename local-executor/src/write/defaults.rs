//! The values of the columns that a write gives none for.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder};
use datafusion::physical_expr::PhysicalExpr;
use hopgate_exec::compile;
use hopgate_sql::{ColumnDefault, Settings, Write, analyze};
use hopgate_types::time::now;
use hopgate_types::{Result, SqlState};

use super::target::WriteTarget;

/// A default that is computed outside a plan.
pub(crate) struct DefaultValues(Arc<dyn PhysicalExpr>);

impl DefaultValues {
    pub(crate) fn new(value: Expr, settings: &Settings) -> Result<Self> {
        let plan = analyze(LogicalPlanBuilder::empty(true).project([value])?.build()?, settings, now())?;
        Ok(Self(compile(&plan.expressions().swap_remove(0).unalias_nested().data, &DFSchema::empty())?))
    }

    pub(crate) fn take(&self, rows: usize) -> Result<ArrayRef> {
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(self
            .0
            .evaluate(&RecordBatch::try_new_with_options(Arc::new(Schema::empty()), Vec::new(), &options)?)?
            .into_array(rows)?)
    }
}

impl WriteTarget {
    pub(crate) fn default_of(&self, column: &Field, settings: &Settings) -> Result<Option<Expr>> {
        let Some((name, default)) =
            self.open.definition.column(column.name()).and_then(|it| Some((&it.name, it.traits.default.as_ref()?)))
        else {
            return Ok(None);
        };
        default.plan(column, || self.open.managed().map(|it| it.sequence(name)).unwrap_or_default(), settings).map(Some)
    }

    /// The stored names of its serial and identity columns.
    pub(crate) fn identities(&self) -> Vec<&String> {
        let columns = self.open.definition.columns.iter();
        columns
            .filter(|it| matches!(it.traits.default, Some(ColumnDefault::Identity { .. })))
            .map(|it| &it.name)
            .collect()
    }

    pub(super) async fn load_sequences(&self) -> Result<()> {
        for column in self.identities() {
            self.table()?.load_sequence(column).await?;
        }
        Ok(())
    }

    /// Fails if the statement gives a value for a column that is GENERATED ALWAYS.
    pub(super) fn check_identities(&self, write: &Write) -> Result<()> {
        let is_always = |name: &str| {
            self.open
                .definition
                .column(name)
                .is_some_and(|it| matches!(it.traits.default, Some(ColumnDefault::Identity { is_always: true, .. })))
        };
        let mut names = self.all.fields().iter().map(|it| it.name()).enumerate();
        match names
            .find(|(place, name)| is_always(name) && !write.overrides_identity && write.gives_value(name, *place))
        {
            Some((_, name)) => Err(SqlState::GeneratedAlways
                .error(format!("column \"{name}\" is GENERATED ALWAYS, so it takes only DEFAULT"))
                .with_hint("An INSERT may say OVERRIDING SYSTEM VALUE.")),
            None => Ok(()),
        }
    }
}
