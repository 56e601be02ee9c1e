//! Lifts from a query the literals that a dashboard changes from one request to the next.
//!
//!     WHERE f1 = 7 AND ts >= TIMESTAMP '2022-08-01 12:00'   =>   WHERE f1 = $1 AND ts >= CAST($2 AS TIMESTAMP)
//!
//! Numbers and texts are lifted where a condition compares something with them: in WHERE, HAVING, QUALIFY and ON, and
//! in an aggregate's FILTER and CASE. They decide no column's name or type, which a literal in any other place may.

use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::ControlFlow;
use std::sync::{Arc, LazyLock};

use datafusion::common::ScalarValue;
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator as Op, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, JoinConstraint, JoinOperator,
    UnaryOperator, Value, VisitMut, VisitorMut,
};
use foldhash::quality::RandomState;
use hopgate_aggregates::all_aggregates;
use hopgate_types::parameter_index;

use super::build::cast;
use super::statement::Query;

/// The largest template, in bytes. A query with a thousand expressions is seldom sent twice.
const LARGEST: usize = 1 << 20;

#[derive(Debug)]
pub struct QueryTemplate {
    pub fingerprint: QueryFingerprint,
    /// How many parameters the query has of its own. The literals are numbered after those.
    pub parameters: usize,
    pub literals: Vec<ScalarValue>,
    /// The approximate size of the fingerprint, in bytes.
    pub size: usize,
}

/// The identity shared by queries that differ only in lifted literals, spacing and hints.
#[derive(Debug, Clone)]
pub struct QueryFingerprint {
    ast: Arc<ast::Query>,
    hash: u64,
}

impl QueryFingerprint {
    /// A hash that tells fingerprints apart, barring collisions. It is valid only until the server stops.
    pub fn number(&self) -> u64 {
        self.hash
    }

    pub fn query(&self) -> Query {
        Query {
            ast: self.ast.clone(),
            hints: Default::default(),
            marked: Vec::new(),
            spelling: Default::default(),
            template: Arc::default(),
        }
    }
}

impl PartialEq for QueryFingerprint {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.ast, &other.ast) || self.hash == other.hash && self.ast == other.ast
    }
}

impl Eq for QueryFingerprint {}

impl Hash for QueryFingerprint {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.hash.hash(state);
    }
}

impl Query {
    /// The query's template, or `None` if the query has no FROM or is very large.
    pub fn template(&self) -> Option<&QueryTemplate> {
        // The syntax tree does not show a table's options.
        self.template.get_or_init(|| QueryTemplate::of(&self.ast).filter(|_| self.hints.tables.is_empty())).as_ref()
    }
}

impl QueryTemplate {
    fn of(query: &ast::Query) -> Option<Self> {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
        let (mut lifter, mut size) = (LiteralLifter::default(), 16_384);
        let _ = ast::visit_expressions(query, |expr| {
            if let Expr::Value(ast::ValueWithSpan { value: Value::Placeholder(name), .. }) = expr {
                lifter.parameters = lifter.parameters.max(parameter_index(name).map_or(0, |index| index + 1));
            }
            size += 2 * size_of::<Expr>()
                + match expr {
                    Expr::Value(ast::ValueWithSpan { value: Value::SingleQuotedString(text), .. }) => text.len(),
                    _ => 0,
                };
            ControlFlow::<()>::Continue(())
        });
        if size > LARGEST {
            return None;
        }
        let mut ast = query.clone();
        let _ = ast.visit(&mut lifter);
        let LiteralLifter { parameters, literals, reads_table } = lifter;
        reads_table.then(|| Self {
            fingerprint: QueryFingerprint { hash: HASHER.hash_one(&ast), ast: Arc::new(ast) },
            parameters,
            literals,
            size,
        })
    }
}

#[derive(Default)]
struct LiteralLifter {
    parameters: usize,
    literals: Vec<ScalarValue>,
    reads_table: bool,
}

impl VisitorMut for LiteralLifter {
    type Break = ();

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<()> {
        self.reads_table |= !select.from.is_empty();
        let joins = select.from.iter_mut().flat_map(|it| &mut it.joins);
        let on = joins.filter_map(|join| match &mut join.join_operator {
            JoinOperator::Join(JoinConstraint::On(on))
            | JoinOperator::Inner(JoinConstraint::On(on))
            | JoinOperator::Left(JoinConstraint::On(on))
            | JoinOperator::LeftOuter(JoinConstraint::On(on))
            | JoinOperator::Right(JoinConstraint::On(on))
            | JoinOperator::RightOuter(JoinConstraint::On(on))
            | JoinOperator::FullOuter(JoinConstraint::On(on)) => Some(on),
            _ => None,
        });
        let clauses = select.selection.iter_mut().chain(&mut select.having).chain(&mut select.qualify);
        on.chain(clauses).for_each(|condition| self.condition(condition));
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        let Expr::Function(call) = expr else { return ControlFlow::Continue(()) };
        let name = function_name(call).unwrap_or_default();
        if all_aggregates().flat_map(|it| it.manual).any(|it| it.names.contains(&name.as_str())) {
            call.filter.iter_mut().for_each(|filter| self.condition(filter));
            arguments(call).for_each(|argument| self.cases(argument));
        }
        ControlFlow::Continue(())
    }
}

impl LiteralLifter {
    fn condition(&mut self, condition: &mut Expr) {
        match condition {
            Expr::Nested(inner) | Expr::UnaryOp { op: UnaryOperator::Not, expr: inner } => self.condition(inner),
            Expr::BinaryOp { left, op: Op::And | Op::Or, right } => {
                [left, right].into_iter().for_each(|it| self.condition(it))
            }
            Expr::BinaryOp { left, op: Op::Eq | Op::NotEq | Op::Lt | Op::LtEq | Op::Gt | Op::GtEq, right }
            | Expr::Between { low: left, high: right, .. } => [left, right].into_iter().for_each(|it| self.operand(it)),
            Expr::InList { list, .. } => list.iter_mut().for_each(|item| self.operand(item)),
            Expr::Like { pattern, escape_char: None, .. } | Expr::ILike { pattern, escape_char: None, .. } => {
                self.operand(pattern)
            }
            _ => {}
        }
    }

    /// Lifts from the conditions of an aggregate's argument.
    fn cases(&mut self, argument: &mut Expr) {
        match argument {
            Expr::Nested(inner) | Expr::Cast { expr: inner, .. } => self.cases(inner),
            Expr::Case { operand: None, conditions, .. } => {
                conditions.iter_mut().for_each(|branch| self.condition(&mut branch.condition))
            }
            _ => {}
        }
    }

    /// Lifts a time that an operand is computed from.
    fn time_within(&mut self, part: &mut Expr) {
        match part {
            Expr::Nested(inner) => self.time_within(inner),
            Expr::TypedString(ast::TypedString { data_type, .. }) | Expr::Cast { data_type, .. }
                if !matches!(data_type, ast::DataType::Date | ast::DataType::Timestamp(..)) => {}
            Expr::Value(_) | Expr::UnaryOp { .. } => {}
            _ => self.operand(part),
        }
    }

    fn operand(&mut self, operand: &mut Expr) {
        let number = |value: &Value, sign: i64| match value {
            Value::Number(digits, false) => match digits.split_once('.') {
                None => digits.parse::<i64>().ok().map(|number| ScalarValue::from(sign * number)),
                // A scale of its own makes another plan, but the number of digits does not.
                Some((whole, part)) if (1..=9).contains(&part.len()) => {
                    let unscaled = format!("{whole}{part}").parse::<i64>().ok()?;
                    Some(ScalarValue::Decimal128(Some((sign * unscaled).into()), 19, part.len() as i8))
                }
                Some(_) => None,
            },
            _ => None,
        };
        let text = |value: &Value| match value {
            Value::SingleQuotedString(text) => Some(ScalarValue::from(text.as_str())),
            _ => None,
        };
        let literal = match operand {
            Expr::Nested(inner) | Expr::Cast { expr: inner, .. } => return self.operand(inner),
            Expr::BinaryOp { left: time, op: Op::Plus | Op::Minus, .. } | Expr::AtTimeZone { timestamp: time, .. } => {
                return self.time_within(time);
            }
            Expr::Function(call) if function_name(call).as_deref() == Some("date_trunc") => {
                return arguments(call).skip(1).take(1).for_each(|time| self.time_within(time));
            }
            // The digits of this literal determine its type.
            Expr::TypedString(typed)
                if matches!(typed.data_type, ast::DataType::Decimal(_) | ast::DataType::Numeric(_)) =>
            {
                None
            }
            Expr::Function(call) => return time_argument(call).into_iter().for_each(|it| self.operand(it)),
            Expr::Value(it) => number(&it.value, 1).or_else(|| text(&it.value)),
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } if let Expr::Value(it) = &**expr => number(&it.value, -1),
            Expr::TypedString(typed) => text(&typed.value.value),
            _ => None,
        };
        if let Some(literal) = literal {
            self.literals.push(literal);
            let parameter = Expr::value(Value::Placeholder(format!("${}", self.parameters + self.literals.len())));
            *operand = match operand {
                Expr::TypedString(typed) => cast(parameter, typed.data_type.clone()),
                _ => parameter,
            };
        }
    }
}

fn function_name(call: &ast::Function) -> Option<String> {
    Some(super::folded(call.name.0.first()?.as_ident()?))
}

fn arguments(call: &mut ast::Function) -> impl Iterator<Item = &mut Expr> {
    let given = if let FunctionArguments::List(list) = &mut call.args { &mut list.args[..] } else { &mut [] };
    given
        .iter_mut()
        .filter_map(|it| if let FunctionArg::Unnamed(FunctionArgExpr::Expr(it)) = it { Some(it) } else { None })
}

/// The text or number that a call turns into a time.
fn time_argument(call: &mut ast::Function) -> Option<&mut Expr> {
    match (function_name(call)?.as_str(), &mut call.args) {
        ("to_timestamp" | "to_timestamp_ltz" | "to_date", FunctionArguments::List(list)) => {
            let is_alone = list.args.len() == 1;
            match list.args.first_mut()? {
                // Postgres reads a number in quotes as a number.
                FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Value(ast::ValueWithSpan {
                    value: Value::SingleQuotedString(text),
                    ..
                }))) if text.trim().parse::<f64>().is_ok() && is_alone => None,
                FunctionArg::Unnamed(FunctionArgExpr::Expr(argument)) => Some(argument),
                _ => None,
            }
        }
        _ => None,
    }
}
