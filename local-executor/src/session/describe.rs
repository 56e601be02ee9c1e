//! Finds the types of a statement's parameters and columns without running it.

use datafusion::arrow::datatypes::DataType;
use hopgate_exec::block_in_place;
use hopgate_pg_catalog::PgType;
use hopgate_sql::{ExplainMode, Query, Statement, settle_types};
use hopgate_streaming::Changelog;
use hopgate_types::Result;

use super::Session;
use crate::ResultColumn;
use crate::jobs::{self, streams};
use crate::query::{columns_of, explain, parameters};

impl Session {
    /// Finds the types of a statement's parameters and columns without running it.
    pub fn describe(&self, statement: &Statement, declared: &[Option<PgType>]) -> Result<Description> {
        self.check_accepts(statement)?;
        let types: Vec<_> = declared.iter().map(|it| it.map(|it| it.parameter_type(&self.settings.zone))).collect();
        let of_batch = |batch: datafusion::arrow::array::RecordBatch| Some(columns_of(&batch.schema()));
        let given = || unnamed(types.iter().map(|it| it.clone().unwrap_or(DataType::Utf8)).collect());
        if let Some(set) = &self.statement_set {
            return Ok(Description { parameters: given(), columns: set.result_of(statement)?.and_then(of_batch) });
        }
        Ok(match statement {
            Statement::Query(query) => self.describe_query(query, &types)?,
            Statement::Catalog(query) => match self.describe_catalog(query, declared)? {
                Ok(description) => description,
                Err(general) => self.describe_query(general, &types)?,
            },
            Statement::CopyOut { query, .. } | Statement::Declare { query, .. } => {
                Description { columns: None, ..self.describe(query, declared)? }
            }
            Statement::Explain(mode, query) => {
                let empty =
                    if *mode == ExplainMode::Rewrite { explain::explanations(&[])? } else { explain::plan_lines(&[])? };
                Description { columns: of_batch(empty), ..self.describe_query(query, &types)? }
            }
            Statement::Write(write) => {
                let (parameters, returned) = self.describe_write(write, &types)?;
                let columns = if self.is_job(write, &types)? { of_batch(jobs::job_ids(&[])?) } else { returned };
                Description { parameters: unnamed(parameters), columns }
            }
            Statement::CreateTableAs(table) => {
                Description { columns: None, ..self.describe_query(&table.rows, &types)? }
            }
            Statement::ExplainInsert(_) => {
                Description { parameters: given(), columns: of_batch(explain::plan_lines(&[])?) }
            }
            Statement::Inspect(_, what) => {
                Description { parameters: given(), columns: of_batch(crate::catalog::no_rows(what)?) }
            }
            Statement::Show(what) => Description { parameters: given(), columns: of_batch(self.show(what)?) },
            _ => Description { parameters: given(), columns: None },
        })
    }

    pub(crate) fn describe_query(&self, query: &Query, declared: &[Option<DataType>]) -> Result<Description> {
        let context = self.context(query)?;
        let describe = || {
            let mut plan = self.plan(&context, query, declared)?;
            let parameters = parameters::infer(&plan, declared, &[])?;
            let known: Vec<_> = parameters.iter().cloned().map(Some).collect();
            if known != declared {
                plan = self.plan(&context, query, &known)?;
            }
            let has_op = streams::is_stream(&plan, &context.settings)? && !context.settings.shows_table();
            let schema = settle_types(plan)?.schema().inner().clone();
            let schema = if has_op { Changelog::schema_of(&schema) } else { schema };
            Ok(Description { parameters: unnamed(parameters), columns: Some(columns_of(&schema)) })
        };
        match context.settings.plan_cache.then(|| query.template()).flatten() {
            Some(template) => {
                self.engine.plans.description(&context, template, declared, || block_in_place(async { describe() }))
            }
            None => block_in_place(async { describe() }),
        }
    }
}

/// The types of a statement's parameters and result columns.
#[derive(Debug, Clone, Default)]
pub struct Description {
    pub parameters: Vec<ResultColumn>,
    /// `None` if the statement returns no rows.
    pub columns: Option<Vec<ResultColumn>>,
}

fn unnamed(types: Vec<DataType>) -> Vec<ResultColumn> {
    types.into_iter().map(|data_type| ResultColumn::new(String::new(), data_type)).collect()
}
