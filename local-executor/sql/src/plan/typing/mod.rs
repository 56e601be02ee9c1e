//! Builds expressions of known types, with every cast and operator spelt out as the dialect means it.
//!
//! Nothing after the binder knows of dialects: where the two differ, the expressions differ.

mod arithmetic;
mod calls;
mod casts;
mod common;
mod comparisons;
mod time;

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, Operator, binary_expr, lit};
use hopgate_types::time::Zone;
use hopgate_types::{Dialect, Result, SqlError, SqlState, type_name};

pub(crate) use calls::no_such_function;
pub(crate) use casts::exact_literal;

use crate::Settings;

/// An expression with its type.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Typed {
    pub(crate) expr: Expr,
    pub(crate) data_type: DataType,
}

impl Typed {
    pub(crate) fn new(expr: Expr, data_type: DataType) -> Self {
        Self { expr, data_type }
    }

    pub(crate) fn literal(value: impl Into<ScalarValue>) -> Self {
        let value = value.into();
        Self { data_type: value.data_type(), expr: lit(value) }
    }

    pub(crate) fn null(data_type: &DataType) -> Result<Self> {
        Ok(Self::new(lit(ScalarValue::try_new_null(data_type)?), data_type.clone()))
    }

    pub(crate) fn truth(expr: Expr) -> Self {
        Self::new(expr, DataType::Boolean)
    }

    /// Whether the value takes its type from its context: NULL, a text literal, or a parameter that is untyped or text.
    pub(crate) fn is_untyped(&self) -> bool {
        self.data_type.is_null()
            || self.data_type == DataType::Utf8 && matches!(self.expr, Expr::Literal(..) | Expr::Placeholder(_))
    }

    pub(crate) fn text(&self) -> Option<&str> {
        self.expr.as_literal()?.try_as_str()?
    }

    /// Gives an untyped parameter the type `to`. `None` for any other value.
    fn declared(&self, to: &DataType) -> Option<Self> {
        let Expr::Placeholder(parameter) = &self.expr else { return None };
        let mut parameter = parameter.field.is_none().then(|| parameter.clone())?;
        parameter.field = Some(Arc::new(Field::new("", to.clone(), true)));
        Some(Self::new(Expr::Placeholder(parameter), to.clone()))
    }
}

/// Builds typed operators, casts and calls by the rules of one dialect, in one time zone.
#[derive(Debug, Clone)]
pub(crate) struct Typer {
    pub(crate) dialect: Dialect,
    pub(crate) zone: Zone,
    /// See [`Settings::zone_of_literals`].
    zone_of_literals: Option<Zone>,
    /// See [`Settings::has_released_types`].
    pub(crate) has_released_types: bool,
}

impl Typer {
    pub(crate) fn new(dialect: Dialect, settings: &Settings) -> Self {
        let Settings { zone, zone_of_literals, has_released_types, .. } = settings;
        Self {
            dialect,
            zone: zone.clone(),
            zone_of_literals: zone_of_literals.clone(),
            has_released_types: *has_released_types,
        }
    }

    pub(crate) fn under(&self, dialect: Dialect) -> Self {
        Self { dialect, ..self.clone() }
    }

    pub(crate) fn is_postgres(&self) -> bool {
        self.dialect == Dialect::Postgres
    }

    pub(crate) fn binary(&self, left: Typed, op: Operator, right: Typed) -> Result<Typed> {
        let (left, right) = (self.as_interval(left)?, self.as_interval(right)?);
        match op {
            Operator::And | Operator::Or => {
                let place = op.to_string();
                Ok(Typed::truth(binary_expr(self.condition(left, &place)?, op, self.condition(right, &place)?)))
            }
            Operator::StringConcat => self.concatenate(left, right),
            _ if op.is_numerical_operators() => self.arithmetic(left, op, right),
            _ if op.negate().is_some() => self.compare(left, op, right),
            _ => self.bitwise(left, op, right),
        }
    }

    /// Casts the argument of `place` to a boolean, or fails if it has another type.
    pub(crate) fn condition(&self, value: Typed, place: &str) -> Result<Expr> {
        if value.data_type != DataType::Boolean && !value.is_untyped() {
            let message = format!("the argument of {place} must be BOOLEAN, not {}", type_name(&value.data_type));
            return Err(SqlState::DatatypeMismatch.error(message));
        }
        Ok(self.cast(value, &DataType::Boolean)?.expr)
    }

    pub(crate) fn case(&self, branches: Vec<(Typed, Typed)>, otherwise: Option<Typed>) -> Result<Typed> {
        let (conditions, results): (Vec<_>, Vec<_>) = branches.into_iter().unzip();
        let conditions = conditions.into_iter().map(|it| self.condition(it, "WHEN")).collect::<Result<_>>()?;
        self.case_of(None, conditions, results, otherwise)
    }

    /// Builds a CASE. With an operand, `tests` are values of its type. With none they are conditions.
    pub(crate) fn case_of(
        &self,
        operand: Option<Expr>,
        tests: Vec<Expr>,
        results: Vec<Typed>,
        otherwise: Option<Typed>,
    ) -> Result<Typed> {
        let results = self.unify(results.into_iter().chain(otherwise).collect())?;
        let data_type = results.first().map_or(DataType::Null, |it| it.data_type.clone());
        let mut results = results.into_iter().map(|it| Box::new(it.expr));
        let branches = tests.into_iter().map(Box::new).zip(results.by_ref()).collect();
        let case = datafusion::logical_expr::Case::new(operand.map(Box::new), branches, results.next());
        Ok(Typed::new(Expr::Case(case), data_type))
    }

    fn concatenate(&self, left: Typed, right: Typed) -> Result<Typed> {
        if [&left, &right].iter().any(|it| it.data_type == hopgate_types::JSONB)
            && let Some(merged) = crate::functions::json::concatenated(self, &left, &right)?
        {
            return Ok(merged);
        }
        let is_list = |it: &Typed| matches!(it.data_type, DataType::List(_));
        let function = match (is_list(&left) || left.is_untyped(), is_list(&right) || right.is_untyped()) {
            _ if !is_list(&left) && !is_list(&right) => None,
            (true, true) => Some("array_cat"),
            (true, false) => Some("array_append"),
            (false, _) => Some("array_prepend"),
        };
        if let Some(name) = function {
            return self.under(Dialect::Postgres).function(name, &[left, right]);
        }
        let are_bytes = [&left, &right].iter().any(|it| it.data_type == DataType::Binary)
            && [&left, &right].iter().all(|it| it.data_type == DataType::Binary || it.is_untyped());
        let to = if are_bytes { DataType::Binary } else { DataType::Utf8 };
        Ok(Typed::new(binary_expr(self.cast(left, &to)?.expr, Operator::StringConcat, self.cast(right, &to)?.expr), to))
    }
}

pub(crate) fn no_such_operator(left: &Typed, op: impl std::fmt::Display, right: &Typed) -> SqlError {
    let (left, right) = (type_name(&left.data_type), type_name(&right.data_type));
    SqlState::UndefinedFunction.error(format!("operator does not exist: {left} {op} {right}")).with_hint("Add a CAST.")
}
