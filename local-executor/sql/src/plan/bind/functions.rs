//! Binds a call: finds its function in the catalog or among the user's, and reads its arguments and clauses.

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::expr::NullTreatment;
use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr, FunctionArgumentClause, FunctionArguments};
use hopgate_exec::function::ScalarFunctionImpl;
use hopgate_types::{Dialect, PartialName, Result, SqlError, SqlState, call_of};

use super::expressions::unit;
use super::{Binder, refuse_any, syntax_error};
use crate::folded;
use crate::functions::{EACH_OF, Overload, catalog, json};
use crate::plan::typing::{Typed, no_such_function};

/// A call, taken apart.
pub(super) struct CallSyntax<'a> {
    pub(super) name: &'a str,
    pub(super) args: Vec<&'a ast::Expr>,
    pub(super) has_star: bool,
    pub(super) is_distinct: bool,
    pub(super) order: &'a [ast::OrderByExpr],
    pub(super) within_group: &'a [ast::OrderByExpr],
    pub(super) filter: Option<&'a ast::Expr>,
    pub(super) nulls: Option<NullTreatment>,
    pub(super) over: Option<&'a ast::WindowType>,
}

impl<'a> CallSyntax<'a> {
    fn read(name: &'a str, call: &'a ast::Function) -> Result<Self> {
        let treatment = |given: &ast::NullTreatment| match given {
            ast::NullTreatment::IgnoreNulls => NullTreatment::IgnoreNulls,
            ast::NullTreatment::RespectNulls => NullTreatment::RespectNulls,
        };
        let mut syntax = Self {
            name,
            args: Vec::new(),
            has_star: false,
            is_distinct: false,
            order: &[],
            within_group: &call.within_group,
            filter: call.filter.as_deref(),
            nulls: call.null_treatment.as_ref().map(treatment),
            over: call.over.as_ref(),
        };
        let FunctionArguments::List(list) = &call.args else { return Ok(syntax) };
        syntax.is_distinct = list.duplicate_treatment == Some(ast::DuplicateTreatment::Distinct);
        for arg in &list.args {
            match arg {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => syntax.args.push(value),
                FunctionArg::Unnamed(FunctionArgExpr::Wildcard) if name == "count" && list.args.len() == 1 => {
                    syntax.has_star = true
                }
                FunctionArg::Unnamed(other) => {
                    return Err(SqlError::unsupported(format!("{other} as an argument of {name}")));
                }
                FunctionArg::Named { name: given, arg: FunctionArgExpr::Expr(value), .. }
                    if matches!(
                        (name, folded(given).as_str(), syntax.args.len()),
                        ("locf", "treat_null_as_missing", 1)
                            | ("time_bucket_gapfill", "timezone" | "start", 2)
                            | ("time_bucket_gapfill", "start" | "finish", 3)
                            | ("time_bucket_gapfill", "finish", 4)
                    ) =>
                {
                    syntax.args.push(value)
                }
                _ => return Err(SqlError::unsupported(format!("a named argument of {name}"))),
            }
        }
        for clause in &list.clauses {
            match clause {
                FunctionArgumentClause::OrderBy(keys) => syntax.order = keys,
                FunctionArgumentClause::IgnoreOrRespectNulls(given) => syntax.nulls = Some(treatment(given)),
                FunctionArgumentClause::JsonNullClause(ast::JsonNullClause::AbsentOnNull) => {
                    syntax.nulls = Some(NullTreatment::IgnoreNulls)
                }
                FunctionArgumentClause::JsonNullClause(_) => syntax.nulls = Some(NullTreatment::RespectNulls),
                other => return Err(SqlError::unsupported(format!("{other} in a call of {name}"))),
            }
        }
        Ok(syntax)
    }

    fn check_scalar(&self) -> Result<()> {
        let clauses = [
            (self.is_distinct, "DISTINCT"),
            (!self.order.is_empty() || !self.within_group.is_empty(), "ORDER BY"),
            (self.filter.is_some(), "FILTER"),
            (self.nulls.is_some(), "IGNORE NULLS or RESPECT NULLS"),
            (self.over.is_some(), "OVER"),
        ];
        clauses.into_iter().find(|(is_there, _)| *is_there).map_or(Ok(()), |(_, clause)| {
            Err(SqlState::WrongObjectType.error(format!("{} is no aggregate, and takes no {clause}", self.name)))
        })
    }
}

impl Binder<'_> {
    pub(super) fn call(&mut self, call: &ast::Function) -> Result<Typed> {
        let parts: Vec<_> = call.name.0.iter().filter_map(|part| part.as_ident()).map(folded).collect();
        let name = match &parts[..] {
            [name] => PartialName { schema: None, name: name.clone() },
            [schema, name] | [_, schema, name] => {
                PartialName { schema: Some(schema.clone()).filter(|it| it != "pg_catalog"), name: name.clone() }
            }
            _ => return Err(SqlError::unsupported(format!("a name of more than three parts, such as {},", call.name))),
        };
        refuse_any([(call.parameters != FunctionArguments::None, "a function with two lists of arguments")])?;
        match &call.args {
            FunctionArguments::Subquery(query) => return self.array_of_rows(query),
            FunctionArguments::List(list) if name.name == "make_interval" => return self.make_interval(&list.args),
            _ => {}
        }
        let mut syntax = CallSyntax::read(&name.name, call)?;
        // A stored function keeps its name if a later release has a built-in one of that name.
        if let Some(function) = self.planner.relations.function(&name, self.planner.settings)? {
            let args = syntax.check_scalar().and_then(|()| self.expressions(syntax.args))?;
            return function.call(&self.typer, args);
        }
        let entry = catalog::find(&name.name).filter(|_| name.schema.is_none());
        if entry.is_some_and(|it| matches!(it.overloads(Dialect::Postgres).first(), Some((Overload::Aggregate, _)))) {
            return self.aggregate_or_over(&syntax);
        }
        let takes_unit = entry.is_some() && matches!(syntax.name, "timestampadd" | "timestampdiff");
        let (units, values) = syntax.args.split_at(usize::from(takes_unit).min(syntax.args.len()));
        let args = [units.iter().map(unit).collect(), self.expressions(values.iter().copied())?].concat();
        match (entry, &args[..]) {
            (None, _) => Err(no_such_function(&parts.join("."), &args)),
            // A series already returns a set, so UNNEST adds nothing.
            (_, [series]) if syntax.name == "unnest" && is_each_of(series) => Ok(series.clone()),
            _ if matches!(syntax.name, "json_object" | "json_array") => {
                let skips = Typed::literal(json::skips_nulls(syntax.name, syntax.nulls.take()));
                syntax.check_scalar().and_then(|()| self.typer.function(syntax.name, &[&[skips], &args[..]].concat()))
            }
            (_, [value, ..])
                if syntax.name == "typeof"
                    && let Some(written) = written_type(syntax.args[0], value) =>
            {
                self.typer.function("typeof", &args).map(|_| Typed::literal(written))
            }
            _ => syntax.check_scalar().and_then(|()| self.typer.function(syntax.name, &args)),
        }
    }

    /// Binds `make_interval`, the one function whose arguments are mostly given by name.
    fn make_interval(&mut self, given: &[FunctionArg]) -> Result<Typed> {
        let names = ["years", "months", "weeks", "days", "hours", "mins", "secs"];
        let mut args = vec![None; names.len()];
        for (place, arg) in given.iter().enumerate() {
            let (place, value) = match arg {
                FunctionArg::Unnamed(value) => (Some(place), value),
                FunctionArg::Named { name, arg, .. } => (names.iter().position(|it| *it == folded(name)), arg),
                FunctionArg::ExprNamed { arg, .. } => (None, arg),
            };
            match (place.and_then(|place| args.get_mut(place)), value) {
                (Some(slot @ None), FunctionArgExpr::Expr(value)) => *slot = Some(self.expression(value)?),
                _ => return Err(syntax_error(format!("make_interval takes {}, each once", names.join(", ")))),
            }
        }
        let args: Vec<_> = args.into_iter().map(|arg| arg.unwrap_or(Typed::literal(0))).collect();
        self.typer.function("make_interval", &args)
    }

    /// `ARRAY(SELECT …)`, in the order of its rows.
    fn array_of_rows(&mut self, query: &ast::Query) -> Result<Typed> {
        let rows = self.query(query, super::queries::QueryDestination::default())?;
        let collected = self.collect_rows(rows)?;
        let array = self.only_value(collected)?;
        let DataType::List(item) = &array.data_type else { return Ok(array) };
        let empty = datafusion::common::ScalarValue::List(datafusion::common::ScalarValue::new_list(
            &[],
            item.data_type(),
            true,
        ));
        self.typer.function("coalesce", &[array.clone(), Typed::literal(empty)])
    }
}

/// The type that Flink gives a literal text, which depends on its length.
fn written_type(written: &ast::Expr, value: &Typed) -> Option<String> {
    let text = value.text().filter(|_| matches!(written, ast::Expr::Value(_)))?;
    Some(format!("CHAR({}) NOT NULL", text.encode_utf16().count()))
}

/// Whether a value stands for each item of a list in turn.
pub(super) fn is_each_of(value: &Typed) -> bool {
    list_under(&value.expr).is_some()
}

pub(super) fn list_under(expr: &datafusion::logical_expr::Expr) -> Option<&datafusion::logical_expr::Expr> {
    call_of::<ScalarFunctionImpl>(expr).filter(|(it, _)| it.definition.name == EACH_OF.name).map(|it| it.1)
}
