//! Plans `TUMBLE(…)`, `HOP(…)`, `CUMULATE(…)` and `SESSION(…)` in FROM, with or without `TABLE(…)` around them.

use datafusion::arrow::datatypes::{DataType, IntervalMonthDayNano, TimeUnit};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, cast, lit};
use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr, FunctionArguments, TableFactor};

use super::{Session, Window, WindowSpec};
use crate::functions::constant;
use crate::time::{Nanos, scalar_interval};
use crate::{Result, SqlError, SqlState, type_name};

#[derive(Debug)]
pub(crate) struct WindowFunctions;

impl RelationPlanner for WindowFunctions {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> datafusion::error::Result<RelationPlanning> {
        let (name, args, alias) = match relation {
            TableFactor::Table { name, args: Some(args), alias, .. } => (name, args.args, alias),
            TableFactor::TableFunction {
                expr: ast::Expr::Function(ast::Function { name, args: FunctionArguments::List(list), .. }),
                alias,
            } => (name, list.args, alias),
            other => return Ok(RelationPlanning::Original(Box::new(other))),
        };
        let plan = match name.0.first().and_then(|part| part.as_ident()) {
            Some(name) if name.value == crate::unnest::LATERAL => crate::unnest::plan(args, context)?,
            _ => plan_call(&name.to_string().to_uppercase(), args, context)?,
        };
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, alias))))
    }
}

fn plan_call(name: &str, args: Vec<FunctionArg>, context: &mut dyn RelationPlannerContext) -> Result<LogicalPlan> {
    let parameters: &[&str] = match name {
        "TUMBLE" => &["data", "timecol", "size", "offset"],
        "HOP" => &["data", "timecol", "slide", "size", "offset"],
        "CUMULATE" => &["data", "timecol", "step", "size", "offset"],
        "SESSION" => &["data", "timecol", "gap"],
        _ => {
            let error = SqlState::UndefinedFunction.error(format!("table function {name} does not exist"));
            return Err(error.suggesting(name, ["TUMBLE", "HOP", "CUMULATE", "SESSION"]));
        }
    };
    let mut arguments = Arguments::bind(name, parameters, args)?;
    let ast::Expr::Subquery(mut subquery) = arguments.required("data")? else {
        return Err(arguments.misuse("the first argument is TABLE name, or a subquery"));
    };
    // The tokens' rewriting has spelt PARTITION BY so.
    let keys = match subquery.body.as_mut() {
        ast::SetExpr::Select(select) => std::mem::take(&mut select.distribute_by),
        _ => Vec::new(),
    };
    if name != "SESSION" && !keys.is_empty() {
        return Err(arguments.misuse("only SESSION takes PARTITION BY"));
    }
    let input = context.plan(TableFactor::Derived { lateral: false, subquery, alias: None, sample: None })?;
    if let Some(taken) = input.schema().fields().iter().find(|field| is_window_column(field.name())) {
        return Err(SqlState::DuplicateColumn
            .error(format!("the input of {name} already has a column \"{}\"", taken.name()))
            .with_hint("Give it another name in a subquery."));
    }
    let column = descriptor(arguments.required("timecol")?)
        .ok_or_else(|| arguments.misuse("the second argument is DESCRIPTOR(column)"))?;
    let time = context.sql_to_expr(column.clone(), input.schema())?;
    let time_type = time.get_type(input.schema())?;
    let DataType::Timestamp(unit, label) = &time_type else {
        let message =
            format!("the time column of {name} must be a timestamp, but \"{column}\" is {}", type_name(&time_type));
        return Err(SqlState::DatatypeMismatch.error(message));
    };

    let wall_time = if label.is_some() { cast(time, DataType::Timestamp(*unit, None)) } else { time };
    let step = length(parameters[2], arguments.required(parameters[2])?, context)?;
    let window = if name == "SESSION" {
        WindowSpec::new(("gap", step), step, 0, false)?;
        let keys = keys.into_iter().flat_map(|key| if let ast::Expr::Tuple(keys) = key { keys } else { vec![key] });
        let keys = keys.map(|key| context.sql_to_expr(key, input.schema())).collect::<Result<_, _>>()?;
        Session::new(input, wall_time, keys, step)?.into_plan()
    } else {
        let size = if name == "TUMBLE" { step } else { length("size", arguments.required("size")?, context)? };
        let offset = arguments.optional("offset").map(|it| length("offset", it, context)).transpose()?;
        let spec = WindowSpec::new((parameters[2], step), size, offset.unwrap_or(0), name == "CUMULATE")?;
        Window::new(input, wall_time, spec)?.into_plan()
    };
    let [_, end] = Window::bounds();
    let last = end - lit(ScalarValue::IntervalMonthDayNano(Some(IntervalMonthDayNano::new(0, 0, 1_000_000))));
    let last =
        if label.is_some() { cast(last, DataType::Timestamp(TimeUnit::Millisecond, label.clone())) } else { last };
    let columns = window.schema().columns().into_iter().map(Expr::Column);
    let columns = columns.chain([last.alias_qualified(Some(Window::QUALIFIER), "window_time")]);
    Ok(LogicalPlanBuilder::new(window).project(columns)?.build()?)
}

fn is_window_column(name: &str) -> bool {
    name == "window_time" || Window::BOUNDS.contains(&name)
}

fn descriptor(argument: ast::Expr) -> Option<ast::Expr> {
    match argument {
        ast::Expr::Function(call) if call.name.to_string().eq_ignore_ascii_case("descriptor") => {
            <[ast::Expr; 1]>::try_from(crate::parse::plain_arguments(&call)?).ok().map(|[column]| column)
        }
        _ => None,
    }
}

fn length(parameter: &str, argument: ast::Expr, context: &mut dyn RelationPlannerContext) -> Result<Nanos> {
    let interval = constant(&context.sql_to_expr(argument, &DFSchema::empty())?)?;
    match interval.as_ref().and_then(scalar_interval) {
        Some((0, length)) => Ok(length),
        _ => Err(SqlState::InvalidParameterValue
            .error(format!("a window's {parameter} must be a constant interval of days or smaller units"))
            .with_hint("Write it as INTERVAL '5' MINUTES. For months, group by FLOOR(ts TO MONTH).")),
    }
}

/// A call's arguments by name.
struct Arguments<'a> {
    function: &'a str,
    parameters: &'a [&'a str],
    values: Vec<Option<ast::Expr>>,
}

impl<'a> Arguments<'a> {
    fn bind(function: &'a str, parameters: &'a [&'a str], args: Vec<FunctionArg>) -> Result<Self> {
        let values = vec![None; parameters.len()];
        let mut bound = Self { function, parameters, values };
        for (position, arg) in args.into_iter().enumerate() {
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

    fn optional(&mut self, name: &str) -> Option<ast::Expr> {
        self.values[self.parameters.iter().position(|it| *it == name)?].take()
    }

    fn required(&mut self, name: &str) -> Result<ast::Expr> {
        self.optional(name).ok_or_else(|| self.misuse(&format!("its {} is missing", name.to_uppercase())))
    }

    fn misuse(&self, problem: &str) -> SqlError {
        SqlState::SyntaxError.error(format!("wrong call of {}: {problem}", self.function)).with_hint(format!(
            "It takes ({}).",
            self.parameters.join(", ").to_uppercase().replace(", OFFSET", "[, OFFSET]")
        ))
    }
}
