//! From a parsed query to a logical plan over the catalog's tables.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::{DataType, Field, SchemaRef};
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DFSchema, TableReference};
use datafusion::execution::SessionStateDefaults;
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner, RelationPlanner, TypePlanner};
use datafusion::logical_expr::{AggregateUDF, Expr, HigherOrderUDF, LogicalPlan, ScalarUDF, TableSource, WindowUDF};
use datafusion::sql::planner::{PlannerContext, SqlToRel};
use datafusion::sql::sqlparser::ast;

use crate::functions::{Arithmetic, Capped};
use crate::types::Types;
use crate::window::WindowFunctions;
use crate::{PartialName, Query, Result, Settings, SqlError, SqlState, aggregates, functions, type_name};

/// Where a query's tables, views and projections come from.
pub trait Relations {
    /// The plan that gives the rows of `name`, for a connection with these settings.
    fn plan(&self, name: &PartialName, settings: &Settings) -> Result<LogicalPlan>;

    /// The same, as it was at `time`.
    fn plan_at(&self, name: &PartialName, _time: crate::time::Nanos, settings: &Settings) -> Result<LogicalPlan> {
        self.plan(name, settings).and(Err(SqlError::unsupported("FOR SYSTEM_TIME AS OF in this place")))
    }

    /// The function of this name from CREATE FUNCTION.
    fn function(&self, _: &PartialName, _: &Settings) -> Option<Arc<ScalarUDF>> {
        None
    }
}

/// Plans queries for one connection at one moment.
pub struct Planner<'a> {
    pub relations: &'a dyn Relations,
    pub settings: &'a Settings,
}

impl Planner<'_> {
    /// Plans a query whose parameters have these types, as far as they are known.
    pub fn plan(&self, query: &Query, parameters: &[Option<DataType>]) -> Result<LogicalPlan> {
        self.plan_for(query, parameters, None)
    }

    /// The same, for rows bound for `columns`: each value in VALUES is read as its column's type.
    pub fn plan_for(
        &self,
        query: &Query,
        parameters: &[Option<DataType>],
        columns: Option<&SchemaRef>,
    ) -> Result<LogicalPlan> {
        let fields = parameters.iter().map(|it| it.clone().map(|data_type| Arc::new(Field::new("", data_type, true))));
        let mut context = PlannerContext::new().with_prepare_param_data_types(fields.collect());
        let mut query = Box::new(query.ast.as_ref().clone());
        if let (Some(columns), ast::SetExpr::Values(values)) = (columns, query.body.as_mut()) {
            if let Some(row) = values.rows.iter().find(|row| row.len() != columns.fields().len()) {
                let message =
                    format!("INSERT has {} values in a row for {} columns", row.len(), columns.fields().len());
                return Err(SqlState::SyntaxError.error(message));
            }
            let mut cells = values.rows.iter().flat_map(|row| row.iter().zip(columns.fields()));
            if let Some((value, column)) =
                cells.find(|(value, column)| column.data_type().is_integer() && has_fraction(value))
            {
                let message =
                    format!("column \"{}\" holds whole numbers, so {value} would lose its fraction", column.name());
                return Err(SqlState::DatatypeMismatch.error(message));
            }
            for (value, column) in values.rows.iter_mut().flat_map(|row| row.iter_mut().zip(columns.fields())) {
                if column.data_type().is_nested() {
                    crate::parse::assign_nested(value, type_name(column.data_type()));
                }
            }
            context.set_table_schema(Some(Arc::new(DFSchema::try_from(columns.clone())?)));
        }
        crate::time_travel::respell(&mut query, self)?;
        let statement = ast::Statement::Query(query);
        Ok(SqlToRel::new(self).sql_statement_to_plan_with_context(statement, &mut context)?)
    }

    pub(crate) fn expression(&self, sql: &str, schema: &DFSchema) -> Result<Expr> {
        Ok(SqlToRel::new(self).sql_to_expr(crate::parse::parse_expression(sql)?, schema, &mut PlannerContext::new())?)
    }
}

fn has_fraction(value: &ast::Expr) -> bool {
    match value {
        ast::Expr::UnaryOp { expr, .. } => has_fraction(expr),
        ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::Number(digits, _), .. }) => {
            digits.split_once('.').is_some_and(|(_, fraction)| fraction.bytes().any(|digit| digit != b'0'))
        }
        _ => false,
    }
}

/// DataFusion's own functions and planners.
struct Builtins {
    scalar: HashMap<String, Arc<ScalarUDF>>,
    aggregate: HashMap<String, Arc<AggregateUDF>>,
    window: HashMap<String, Arc<WindowUDF>>,
    expression_planners: Vec<Arc<dyn ExprPlanner>>,
    relation_planners: Vec<Arc<dyn RelationPlanner>>,
}

fn by_name<F>(functions: Vec<Arc<F>>, names: fn(&F) -> (&str, &[String])) -> HashMap<String, Arc<F>> {
    let entries = functions.iter().flat_map(|function| {
        let (name, aliases) = names(function);
        aliases.iter().cloned().chain([name.to_owned()]).map(|name| (name, function.clone()))
    });
    entries.collect()
}

static BUILTINS: LazyLock<Builtins> = LazyLock::new(|| {
    let scalar = SessionStateDefaults::default_scalar_functions().into_iter().map(Capped::around);
    let mut scalar = by_name(scalar.collect(), |it| (it.name(), it.aliases()));
    // These know nothing of the connection's zone, or expose Arrow's types.
    scalar.retain(|name, _| {
        !["to_timestamp_", "to_local_time", "to_unixtime", "arrow_"].iter().any(|it| name.starts_with(it))
    });
    let ours: Arc<dyn ExprPlanner> = Arc::new(Arithmetic);
    Builtins {
        scalar,
        aggregate: by_name(SessionStateDefaults::default_aggregate_functions(), |it| (it.name(), it.aliases())),
        window: by_name(SessionStateDefaults::default_window_functions(), |it| (it.name(), it.aliases())),
        expression_planners: [ours].into_iter().chain(SessionStateDefaults::default_expr_planners()).collect(),
        relation_planners: vec![Arc::new(WindowFunctions)],
    }
});

pub(crate) fn is_built_in(name: &str) -> bool {
    let Builtins { scalar, aggregate, window, .. } = &*BUILTINS;
    let is_ours = functions::names().any(|it| it == name) || aggregates::find_percentile(name).is_some();
    is_ours
        || aggregates::find(name).is_some()
        || scalar.contains_key(name)
        || aggregate.contains_key(name)
        || window.contains_key(name)
}

/// A relation that DataFusion replaces by its plan.
struct Inlined(LogicalPlan);

impl TableSource for Inlined {
    fn schema(&self) -> SchemaRef {
        self.0.schema().inner().clone()
    }

    fn get_logical_plan(&self) -> Option<Cow<'_, LogicalPlan>> {
        Some(Cow::Borrowed(&self.0))
    }
}

impl ContextProvider for Planner<'_> {
    fn get_table_source(&self, table: TableReference) -> datafusion::error::Result<Arc<dyn TableSource>> {
        if table.catalog().is_some() {
            return Err(SqlError::unsupported(format!("a name of three parts, such as {table},")).into());
        }
        let named = |name: &str| PartialName { schema: table.schema().map(String::from), name: name.into() };
        Ok(Arc::new(Inlined(match crate::time_travel::split(table.table()) {
            Some((name, time)) => self.relations.plan_at(&named(name), time, self.settings)?,
            None => self.relations.plan(&named(table.table()), self.settings)?,
        })))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        let ours = functions::find(name, &self.settings.zone).or_else(|| aggregates::find_percentile(name));
        ours.or_else(|| BUILTINS.scalar.get(name).cloned()).or_else(|| {
            // DataFusion folds a name of one part, and gives one of two as it is written.
            let plain = PartialName { schema: None, name: name.into() };
            let name = if name.contains('.') { crate::parse_name(name).unwrap_or(plain) } else { plain };
            self.relations.function(&name, self.settings)
        })
    }

    fn get_higher_order_meta(&self, _: &str) -> Option<Arc<HigherOrderUDF>> {
        None
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        aggregates::find(name).or_else(|| BUILTINS.aggregate.get(name).cloned())
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        BUILTINS.window.get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &BUILTINS.expression_planners
    }

    fn get_relation_planners(&self) -> &[Arc<dyn RelationPlanner>] {
        &BUILTINS.relation_planners
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(Types(self.settings.zone.clone())))
    }

    fn options(&self) -> &ConfigOptions {
        &crate::runtime::OPTIONS
    }

    fn udf_names(&self) -> Vec<String> {
        BUILTINS.scalar.keys().cloned().chain(functions::names().map(String::from)).collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udaf_names(&self) -> Vec<String> {
        BUILTINS.aggregate.keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        BUILTINS.window.keys().cloned().collect()
    }
}
