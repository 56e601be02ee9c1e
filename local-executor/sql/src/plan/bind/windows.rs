//! Binds `TUMBLE(…)`, `HOP(…)`, `CUMULATE(…)` and `SESSION(…)` in FROM, with or without `TABLE(…)` around them.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::lit;
use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr};
use hopgate_exec::{Window, WindowSpec, constant};
use hopgate_types::time::{Nanos, scalar_interval};
use hopgate_types::{Dialect, Result, SqlError, SqlState, type_name};

use super::queries::QueryDestination;
use super::scope::{Scope, ScopeColumn};
use super::table_functions::TableCall;
use super::{Binder, Relation, columns_of};
use crate::SessionWindow;
use crate::parse::GROUP_WINDOW;
use crate::plan::apply::project;
use crate::plan::typing::Typed;

const COLUMNS: [&str; 3] = ["window_start", "window_end", "window_time"];

impl Binder<'_> {
    pub(super) fn window_function(&mut self, call: &TableCall<'_>) -> Result<Relation> {
        let grouped = call.name.strip_prefix(GROUP_WINDOW);
        let name = grouped.unwrap_or(&call.name).to_uppercase();
        let parameters: &[&str] = match name.as_str() {
            "TUMBLE" => &["data", "timecol", "size", "offset"],
            "HOP" => &["data", "timecol", "slide", "size", "offset"],
            "CUMULATE" => &["data", "timecol", "step", "size", "offset"],
            "SESSION" => &["data", "timecol", "gap"],
            _ => {
                let error = SqlState::UndefinedFunction.error(format!("table function {name} does not exist"));
                return Err(
                    error.suggesting(&name, ["TUMBLE", "HOP", "CUMULATE", "SESSION", "UNNEST", "generate_series"])
                );
            }
        };
        let mut arguments = WindowArguments::bind(&name, parameters, &call.args)?;
        let ast::Expr::Subquery(mut subquery) = arguments.required("data")?.clone() else {
            return Err(arguments.misuse("the first argument is TABLE name, or a subquery"));
        };
        // `parse::tokens` has rewritten PARTITION BY as DISTRIBUTE BY.
        let keys = match subquery.body.as_mut() {
            ast::SetExpr::Select(select) => std::mem::take(&mut select.distribute_by),
            _ => Vec::new(),
        };
        if name != "SESSION" && !keys.is_empty() {
            return Err(arguments.misuse("only SESSION takes PARTITION BY"));
        }
        let Relation { plan: input, mut scope } = self.window_input(&subquery)?;
        let own: Vec<_> = scope.columns.iter().map(|it| it.name.clone()).collect();
        if let Some(taken) =
            scope.columns.iter().find(|column| grouped.is_none() && COLUMNS.contains(&column.name.as_str()))
        {
            return Err(SqlState::DuplicateColumn
                .error(format!("the input of {name} already has a column \"{}\"", taken.name))
                .with_hint("Give it another name in a subquery."));
        }
        let column = descriptor(arguments.required("timecol")?)
            .ok_or_else(|| arguments.misuse("the second argument is DESCRIPTOR(column)"))?;
        let time = self.within(&mut scope, |binder| binder.expression(&column))?;
        let DataType::Timestamp(unit, label) = time.data_type.clone() else {
            let message = format!(
                "the time column of {name} must be a timestamp, but \"{column}\" is {}",
                type_name(&time.data_type)
            );
            return Err(SqlState::DatatypeMismatch.error(message));
        };
        let flink = self.typer.under(Dialect::Flink);
        let wall_time = flink.cast(time, &DataType::Timestamp(unit, None))?.expr;
        let step = self.length(parameters[2], arguments.required(parameters[2])?)?;
        let window = if name == "SESSION" {
            WindowSpec::new(("gap", step), step, 0, false)?;
            let keys: Vec<_> = keys
                .into_iter()
                .flat_map(|key| if let ast::Expr::Tuple(keys) = key { keys } else { vec![key] })
                .collect();
            let keys = self.within(&mut scope, |binder| binder.expressions(&keys))?;
            SessionWindow::new(input, wall_time, keys.into_iter().map(|key| key.expr).collect(), step)?.into_plan()
        } else {
            let size = if name == "TUMBLE" { step } else { self.length("size", arguments.required("size")?)? };
            let offset = arguments.optional("offset").map(|it| self.length("offset", it)).transpose()?;
            let spec = WindowSpec::new((parameters[2], step), size, offset.unwrap_or(0), name == "CUMULATE")?;
            Window::new(input, wall_time, spec)?.into_plan()
        };

        let [start, end] = Window::bounds().map(|bound| Typed::new(bound, Window::BOUND_TYPE));
        let last =
            Typed::new(end.expr.clone() - lit(ScalarValue::new_interval_mdn(0, 0, 1_000_000)), Window::BOUND_TYPE);
        let last = flink.cast(last, &DataType::Timestamp(TimeUnit::Millisecond, label))?;
        let table = Some(Arc::new((None, "window".into())));
        let added = COLUMNS.into_iter().zip([start, end, last]);
        scope.columns.extend(added.map(|(name, value)| ScopeColumn {
            table: table.clone(),
            name: name.into(),
            value,
            is_merged: own.iter().any(|it| it == name),
        }));
        let mut taken = std::collections::HashSet::new();
        scope.columns.retain(|column| !column.is_merged || call.alias.is_none());
        let rows = project(
            window,
            scope.columns.iter().map(|it| super::select::named_as(it.value.expr.clone(), &it.name, &mut taken)),
        )?;
        if call.alias.is_some() {
            return self.aliased(rows, call.alias, None);
        }
        let plan = self.qualified(rows, "windows")?;
        scope.columns.iter_mut().zip(columns_of(&plan)).for_each(|(column, value)| column.value = value);
        scope.subqueries.clear();
        Ok(Relation { plan, scope })
    }

    /// Binds a window function's input. The tables of a plain `SELECT * FROM …` keep their names.
    fn window_input(&mut self, query: &ast::Query) -> Result<Relation> {
        if let ast::SetExpr::Select(select) = query.body.as_ref()
            && *crate::parse::select(Vec::new(), select.from.clone(), select.selection.clone())? == *query
        {
            return self.filtered(select);
        }
        let rows = self.query(query, QueryDestination::default())?;
        self.aliased(rows, None, None)
    }

    fn length(&mut self, parameter: &str, argument: &ast::Expr) -> Result<Nanos> {
        let interval = self.within(&mut Scope::default(), |binder| binder.expression(argument))?;
        match constant(&interval.expr)?.as_ref().and_then(scalar_interval) {
            Some((0, length)) => Ok(length),
            _ => Err(SqlState::InvalidParameterValue
                .error(format!("a window's {parameter} must be a constant interval of days or smaller units"))
                .with_hint("Write it as INTERVAL '5' MINUTES. For months, group by FLOOR(ts TO MONTH).")),
        }
    }
}

fn descriptor(argument: &ast::Expr) -> Option<ast::Expr> {
    match argument {
        ast::Expr::Function(call) if call.name.to_string().eq_ignore_ascii_case("descriptor") => {
            <[ast::Expr; 1]>::try_from(crate::parse::plain_arguments(call)?).ok().map(|[column]| column)
        }
        _ => None,
    }
}

/// A call's arguments by name.
struct WindowArguments<'a> {
    function: &'a str,
    parameters: &'a [&'a str],
    values: Vec<Option<&'a ast::Expr>>,
}

impl<'a> WindowArguments<'a> {
    fn bind(function: &'a str, parameters: &'a [&'a str], args: &'a [FunctionArg]) -> Result<Self> {
        let mut bound = Self { function, parameters, values: vec![None; parameters.len()] };
        for (position, arg) in args.iter().enumerate() {
            let (index, value) = match arg {
                FunctionArg::Unnamed(value) => (Some(position), value),
                FunctionArg::Named { name, arg, .. } => {
                    (parameters.iter().position(|it| name.value.eq_ignore_ascii_case(it)), arg)
                }
                FunctionArg::ExprNamed { arg, .. } => (None, arg),
            };
            match (index.and_then(|index| bound.values.get_mut(index)), value) {
                (Some(slot @ None), FunctionArgExpr::Expr(value)) => *slot = Some(value),
                _ => return Err(bound.misuse(&format!("argument {} is unknown, or given twice", position + 1))),
            }
        }
        Ok(bound)
    }

    fn optional(&mut self, name: &str) -> Option<&'a ast::Expr> {
        self.values[self.parameters.iter().position(|it| *it == name)?].take()
    }

    fn required(&mut self, name: &str) -> Result<&'a ast::Expr> {
        self.optional(name).ok_or_else(|| self.misuse(&format!("its {} is missing", name.to_uppercase())))
    }

    fn misuse(&self, problem: &str) -> SqlError {
        SqlState::SyntaxError.error(format!("wrong call of {}: {problem}", self.function)).with_hint(format!(
            "It takes ({}).",
            self.parameters.join(", ").to_uppercase().replace(", OFFSET", "[, OFFSET]")
        ))
    }
}
