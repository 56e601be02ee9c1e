//! Binds an expression: operators, CASE, and the syntax that stands for a function.

use super::casts::on_first_day;
use super::syntax_error;
use crate::functions::json;
use crate::plan::typing::no_such_operator;
use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, Operator};
use datafusion::sql::sqlparser::ast::{
    self, AccessExpr, BinaryOperator, CeilFloorKind, DateTimeField, Subscript, TrimWhereField, UnaryOperator, Value,
};
use hopgate_exec::checkpoint;
use hopgate_exec::function::ScalarDefinition;
use hopgate_types::{Dialect, Result, SqlError, SqlState, type_name};
use hopgate_types::{JSONB, ROW_NUMBER, is_json};

use super::Binder;
use super::predicates::{comparison, row_fields};
use crate::folded;
use crate::functions::{CEIL_TIME, CORRECTED, FLOOR_TIME};
use crate::plan::typing::Typed;

/// A unit of time, written as a word or as text.
pub(super) fn unit(unit: &impl ToString) -> Typed {
    Typed::literal(unit.to_string().trim_matches(['\'', '"']).to_lowercase())
}

pub(super) fn not(condition: Typed) -> Typed {
    Typed::truth(Expr::Not(Box::new(condition.expr)))
}

impl Binder<'_> {
    pub(super) fn expressions<'e>(&mut self, all: impl IntoIterator<Item = &'e ast::Expr>) -> Result<Vec<Typed>> {
        all.into_iter().map(|expr| self.expression(expr)).collect()
    }

    pub(super) fn expression(&mut self, expr: &ast::Expr) -> Result<Typed> {
        use ast::Expr as Sql;
        checkpoint()?;
        match expr {
            Sql::Identifier(name) => self
                .name(std::slice::from_ref(name))
                .or_else(|error| self.keyword(name).or_else(|| self.whole_row(name)).unwrap_or(Err(error))),
            Sql::CompoundIdentifier(parts) => self.name(parts),
            Sql::CompoundFieldAccess { root, access_chain } => self.access(root, access_chain),
            Sql::Nested(inner) => self.expression(inner),
            Sql::Value(value) => self.value(&value.value),
            Sql::TypedString(typed) => self.typed_string(typed),
            Sql::Interval(interval) => self.interval(interval),
            Sql::Cast { kind, expr, data_type, array: false, format: None } => self.cast(kind, expr, data_type),
            Sql::BinaryOp { .. } => self.chain(expr),
            Sql::UnaryOp { op, expr } => self.unary(op, expr),
            Sql::Case { operand, conditions, else_result, .. } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())
            }
            Sql::Function(call) => self.call(call),
            Sql::Array(array) => self.call_with("make_array", &array.elem),
            Sql::Tuple(fields) => self.call_with("struct", fields),
            Sql::Struct { values, fields } if fields.is_empty() => self.call_with("struct", values),
            Sql::Collate { expr, collation } if ["\"C\"", "\"POSIX\""].contains(&collation.to_string().as_str()) => {
                self.expression(expr)
            }
            Sql::Subquery(_) | Sql::Exists { .. } => self.subquery(expr),
            _ => self.function_syntax(expr)?.map_or_else(|| self.predicate(expr), Ok),
        }
    }

    fn call_with<'e>(&mut self, name: &str, args: impl IntoIterator<Item = &'e ast::Expr>) -> Result<Typed> {
        let args = self.expressions(args)?;
        self.typer.function(name, &args)
    }

    /// The functions that are written without brackets, and that the parser takes for names.
    fn keyword(&self, name: &ast::Ident) -> Option<Result<Typed>> {
        let words = ["current_schema", "current_user", "session_user", "user", "current_catalog", "pi"];
        let name = folded(name.quote_style.is_none().then_some(name)?);
        words.contains(&name.as_str()).then(|| self.typer.function(&name, &[]))
    }

    /// A table's name as a value: a ROW of its columns.
    fn whole_row(&self, name: &ast::Ident) -> Option<Result<Typed>> {
        let table = [folded(name)];
        let columns = self.scopes.last()?.columns.iter().filter(|it| it.is_of(&table) && it.name != ROW_NUMBER);
        if let [only] = columns.clone().collect::<Vec<_>>()[..]
            && only.name == "value"
            && only.value.data_type.is_string()
        {
            // The name of a function in FROM stands for its one value.
            return Some(Ok(only.value.clone()));
        }
        let args: Vec<_> = columns.flat_map(|it| [Typed::literal(it.name.as_str()), it.value.clone()]).collect();
        (!args.is_empty()).then(|| self.typer.function("named_struct", &args))
    }

    /// `(start, end) OVERLAPS (start, end)`, where an end may be a length.
    fn overlaps(&mut self, periods: [&ast::Expr; 2]) -> Result<Typed> {
        let mut ends = Vec::new();
        for period in periods {
            let fields = if let ast::Expr::Tuple(fields) = period { &fields[..] } else { &[] };
            let Ok([start, end]) = <[_; 2]>::try_from(self.expressions(fields)?) else {
                return Err(syntax_error("OVERLAPS takes two pairs of times"));
            };
            let is_length = matches!(end.data_type, DataType::Interval(_));
            let end = if is_length { self.typer.binary(start.clone(), Operator::Plus, end)? } else { end };
            let pair = [start, end];
            ends.push(self.typer.sql("CASE WHEN a IS NULL OR b < a THEN b ELSE a END", &pair)?);
            ends.push(self.typer.sql("CASE WHEN a IS NULL OR b < a THEN a ELSE b END", &pair)?);
        }
        let sql =
            "a > c AND NOT (a >= d AND b >= d) OR c > a AND NOT (c >= b AND d >= b) OR a = c AND (b <> d OR b = d)";
        self.typer.sql(sql, &ends)
    }

    /// A chain of operators is as deep as it is long, so its left side is walked in a loop.
    fn chain(&mut self, mut first: &ast::Expr) -> Result<Typed> {
        let mut steps = Vec::new();
        let mut value = loop {
            let ast::Expr::BinaryOp { left, op, right } = first else { break self.expression(first)? };
            if let Some(op) = comparison(op)
                && (row_fields(left).is_some() || row_fields(right).is_some())
            {
                break self.compared(left, op, right)?;
            }
            if *op == BinaryOperator::Overlaps {
                break self.overlaps([left, right])?;
            }
            steps.push((op, right));
            first = left;
        };
        for (op, right) in steps.into_iter().rev() {
            let right = self.expression(right)?;
            value = self.operator(value, op, right)?;
        }
        Ok(value)
    }

    fn operator(&self, left: Typed, op: &BinaryOperator, right: Typed) -> Result<Typed> {
        use BinaryOperator as Sql;
        let postgres = self.typer.under(Dialect::Postgres);
        let has_json = is_json(&left.data_type) || is_json(&right.data_type);
        let missing = || no_such_operator(&left, op, &right);
        match op {
            Sql::AtArrow | Sql::ArrowAt if !has_json => {}
            Sql::Minus | Sql::HashMinus if left.data_type == JSONB => {
                return json::without(&postgres, left.clone(), right.clone(), *op == Sql::HashMinus)?
                    .ok_or_else(missing);
            }
            Sql::Arrow
            | Sql::LongArrow
            | Sql::HashArrow
            | Sql::HashLongArrow
            | Sql::AtArrow
            | Sql::ArrowAt
            | Sql::Question
            | Sql::QuestionPipe
            | Sql::QuestionAnd => {
                return json::operator(&postgres, left.clone(), &op.to_string(), right.clone())?.ok_or_else(missing);
            }
            _ => {}
        }
        let plain = match op {
            Sql::PGStartsWith => return postgres.function("starts_with", &[left, right]),
            Sql::Plus => Operator::Plus,
            Sql::Minus => Operator::Minus,
            Sql::Multiply => Operator::Multiply,
            Sql::Divide => Operator::Divide,
            Sql::Modulo => Operator::Modulo,
            Sql::StringConcat => Operator::StringConcat,
            Sql::And => Operator::And,
            Sql::Or => Operator::Or,
            Sql::BitwiseAnd => Operator::BitwiseAnd,
            Sql::BitwiseOr => Operator::BitwiseOr,
            Sql::PGBitwiseXor => Operator::BitwiseXor,
            Sql::PGBitwiseShiftLeft => Operator::BitwiseShiftLeft,
            Sql::PGBitwiseShiftRight => Operator::BitwiseShiftRight,
            Sql::BitwiseXor | Sql::PGExp => {
                return postgres.call(&CORRECTED, &[postgres.function("power", &[left, right])?]);
            }
            Sql::PGRegexMatch | Sql::PGRegexNotMatch | Sql::PGRegexIMatch | Sql::PGRegexNotIMatch => {
                let flags = matches!(op, Sql::PGRegexIMatch | Sql::PGRegexNotIMatch).then(|| Typed::literal("i"));
                let matches =
                    postgres.function("regexp_like", &[left, right].into_iter().chain(flags).collect::<Vec<_>>())?;
                return Ok(if matches!(op, Sql::PGRegexMatch | Sql::PGRegexIMatch) { matches } else { not(matches) });
            }
            Sql::PGLikeMatch | Sql::PGNotLikeMatch | Sql::PGILikeMatch | Sql::PGNotILikeMatch => {
                let ignores_case = matches!(op, Sql::PGILikeMatch | Sql::PGNotILikeMatch);
                let matches = crate::functions::like(&postgres, left, right, None, ignores_case)?;
                return Ok(if matches!(op, Sql::PGLikeMatch | Sql::PGILikeMatch) { matches } else { not(matches) });
            }
            Sql::AtArrow => return postgres.contains_all(left, right),
            Sql::ArrowAt => return postgres.contains_all(right, left),
            Sql::PGOverlap => return postgres.overlaps(left, right),
            other => comparison(other).ok_or_else(|| SqlError::unsupported(format!("the operator {other}")))?,
        };
        self.typer.binary(left, plain, right)
    }

    fn unary(&mut self, op: &UnaryOperator, operand: &ast::Expr) -> Result<Typed> {
        if let (
            UnaryOperator::Minus,
            ast::Expr::Value(ast::ValueWithSpan { value: Value::Number(digits, false), .. }),
        ) = (op, operand)
        {
            return self.number(&format!("-{digits}"));
        }
        let value = self.expression(operand)?;
        match op {
            UnaryOperator::Not => Ok(not(Typed::truth(self.typer.condition(value, "NOT")?))),
            UnaryOperator::Minus => self.typer.negate(value),
            UnaryOperator::Plus => self.typer.negate(value.clone()).map(|_| value),
            UnaryOperator::PGSquareRoot => self.typer.sql("sqrt(a::float8)", &[value]),
            UnaryOperator::PGCubeRoot => self.typer.sql("cbrt(a)", &[value]),
            UnaryOperator::PGAbs => self.typer.sql("abs(a)", &[value]),
            UnaryOperator::BitwiseNot => {
                let ones = self.typer.cast(Typed::literal(-1), &value.data_type)?;
                self.typer.binary(value, Operator::BitwiseXor, ones)
            }
            other => Err(SqlError::unsupported(format!("the operator {other}"))),
        }
    }

    fn case(
        &mut self,
        operand: Option<&ast::Expr>,
        branches: &[ast::CaseWhen],
        otherwise: Option<&ast::Expr>,
    ) -> Result<Typed> {
        let operand = operand.map(|it| self.expression(it)).transpose()?;
        let (mut tests, mut results) = (Vec::new(), Vec::new());
        for branch in branches {
            match (&branch.condition, &operand) {
                (ast::Expr::Tuple(list), Some(operand)) if !matches!(operand.data_type, DataType::Struct(_)) => {
                    tests.extend(self.expressions(list)?)
                }
                (test, _) => tests.push(self.expression(test)?),
            }
            let result = self.expression(&branch.result)?;
            results.resize(tests.len(), result);
        }
        let otherwise = otherwise.map(|it| self.expression(it)).transpose()?;
        let Some(operand) = operand else {
            return self.typer.case(tests.into_iter().zip(results).collect(), otherwise);
        };
        let all = self.typer.comparable([operand].into_iter().chain(tests).collect(), Operator::Eq)?;
        let mut all =
            all.into_iter().map(|it| Ok(self.typer.sort_key(it)?.expr)).collect::<Result<Vec<_>>>()?.into_iter();
        self.typer.case_of(all.next(), all.collect(), results, otherwise)
    }

    fn access(&mut self, root: &ast::Expr, steps: &[AccessExpr]) -> Result<Typed> {
        let name_of = |step: &AccessExpr| match step {
            AccessExpr::Dot(ast::Expr::Identifier(name)) => Some(name.clone()),
            _ => None,
        };
        let mut parts = match root {
            ast::Expr::Identifier(name) => vec![name.clone()],
            ast::Expr::CompoundIdentifier(parts) => parts.clone(),
            _ => Vec::new(),
        };
        let names: Vec<_> = steps.iter().map_while(name_of).filter(|_| !parts.is_empty()).collect();
        let steps = &steps[names.len()..];
        parts.extend(names);
        let mut value = if parts.is_empty() { self.expression(root)? } else { self.name(&parts)? };
        for step in steps {
            value = match step {
                _ if let Some(name) = name_of(step) => self.typer.field(value, &folded(&name))?,
                AccessExpr::Dot(index) | AccessExpr::Subscript(Subscript::Index { index }) => {
                    let index = self.expression(index)?;
                    if value.data_type == JSONB {
                        self.operator(value, &BinaryOperator::Arrow, index)?
                    } else {
                        self.typer.subscript(value, index)?
                    }
                }
                AccessExpr::Subscript(Subscript::Slice { lower_bound, upper_bound, stride: None }) => {
                    let [from, to] =
                        [lower_bound, upper_bound].map(|it| it.as_ref().map(|it| self.expression(it)).transpose());
                    self.typer.slice(value, from?, to?)?
                }
                AccessExpr::Subscript(_) => return Err(SqlError::unsupported("a slice with a stride")),
            };
        }
        Ok(value)
    }

    /// Binds special syntax that stands for a function, such as EXTRACT. `None` if `expr` is not such syntax.
    fn function_syntax(&mut self, expr: &ast::Expr) -> Result<Option<Typed>> {
        use ast::Expr as Sql;
        let call = match expr {
            Sql::Extract { field, expr, .. } => {
                let time = self.expression(expr)?;
                self.typer.function("extract", &[unit(field), time])
            }
            Sql::Floor { expr, field } => self.rounded("floor", &FLOOR_TIME, expr, field),
            Sql::Ceil { expr, field } => self.rounded("ceil", &CEIL_TIME, expr, field),
            Sql::AtTimeZone { timestamp, time_zone } => self.call_with("timezone", [&**time_zone, timestamp]),
            Sql::Position { expr, r#in } => self.call_with("strpos", [&**r#in, expr]),
            Sql::Substring { expr, substring_from, substring_for, shorthand, .. } => {
                let first = Sql::value(Value::Number("1".into(), false));
                let args =
                    [expr, substring_from.as_deref().unwrap_or(&first)].into_iter().chain(substring_for.as_deref());
                self.call_with(if *shorthand { "substr" } else { "substring" }, args)
            }
            Sql::Trim { trim_where, trim_what, expr, trim_characters } => {
                let name = match trim_where {
                    Some(TrimWhereField::Leading) => "ltrim",
                    Some(TrimWhereField::Trailing) => "rtrim",
                    _ => "btrim",
                };
                self.call_with(
                    name,
                    [&**expr].into_iter().chain(trim_what.as_deref()).chain(trim_characters.iter().flatten()),
                )
            }
            Sql::Overlay { expr, overlay_what, overlay_from, overlay_for } => self
                .call_with("overlay", [&**expr, overlay_what, overlay_from].into_iter().chain(overlay_for.as_deref())),
            _ => return Ok(None),
        };
        call.map(Some)
    }

    fn rounded(
        &mut self,
        name: &str,
        of_time: &'static ScalarDefinition,
        value: &ast::Expr,
        to: &CeilFloorKind,
    ) -> Result<Typed> {
        let value = self.expression(value)?;
        match to {
            CeilFloorKind::DateTimeField(DateTimeField::NoDateTime) => self.typer.function(name, &[value]),
            CeilFloorKind::DateTimeField(field) if matches!(value.data_type, DataType::Time64(_)) => {
                let rounded = self.typer.call(of_time, &[unit(field), on_first_day(&self.typer, value.clone())?])?;
                self.typer.cast(rounded, &value.data_type)
            }
            CeilFloorKind::DateTimeField(_)
                if !matches!(value.data_type, DataType::Timestamp(..) | DataType::Date32) =>
            {
                Err(SqlState::DatatypeMismatch.error(format!(
                    "only a timestamp, a date or a time can be rounded to a unit of time, not {}",
                    type_name(&value.data_type)
                )))
            }
            CeilFloorKind::DateTimeField(field) => self.typer.call(of_time, &[unit(field), value]),
            CeilFloorKind::Scale(_) => Err(SqlError::unsupported(format!("{} with a scale", name.to_uppercase()))),
        }
    }
}
