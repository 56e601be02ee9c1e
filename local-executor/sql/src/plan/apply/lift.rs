//! Takes subqueries out of expressions and into the plan: as a semi-join where that is plainly right, else as an
//! [`Apply`].

use std::sync::Arc;

use datafusion::common::Spans;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::functions_aggregate::expr_fn::first_value;
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::utils::{conjunction, split_conjunction, split_conjunction_owned};
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Expr, JoinType, LogicalPlan, LogicalPlanBuilder, Operator, Subquery, ident, lit,
};
use hopgate_exec::can_fail;
use hopgate_types::{Result, SqlError, marked};

use super::call::{SubqueryCall, arguments, has_subquery, parameters_of, with_arguments};
use super::decorrelate::Decorrelator;
use super::node::{Apply, SubqueryKind};
use super::{columns, join, keep, project, streams};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lifting {
    /// While binding. A subquery that reads no outer column stays in its expression, where projections can match it.
    Early,
    /// Before optimizing, for the subqueries that `Early` left in place.
    Late,
    /// For the streaming engine, which has joins but no [`Apply`].
    ForStream,
}

pub(super) fn subquery(rows: LogicalPlan, outer_ref_columns: Vec<Expr>) -> Subquery {
    Subquery { subquery: Arc::new(rows), outer_ref_columns, spans: Spans::new() }
}

/// Adds a column to `input` for each subquery in `values`, and rewrites `values` to read those columns.
pub(crate) fn lift(input: LogicalPlan, values: &mut [&mut Expr], lifting: Lifting) -> Result<LogicalPlan> {
    let mut lifter = SubqueryLifter { plan: input, lifting, is_condition: false, known: Vec::new() };
    for value in values {
        if lifting == Lifting::ForStream {
            lifter.plan = streams::join_single_rows(lifter.plan, value)?;
        }
        **value = lifter.lift(std::mem::take(value), &[])?;
    }
    Ok(lifter.plan)
}

/// The rows of `input` for which a condition is true. Its parts that have no subquery are tested first.
pub(crate) fn filter(input: LogicalPlan, condition: Expr, lifting: Lifting) -> Result<LogicalPlan> {
    if !has_subquery(&condition)? {
        return keep(input, Some(condition));
    } else if lifting == Lifting::ForStream {
        let (own, mut condition) = (columns(&input), condition);
        let joined = streams::join_single_rows(input, &mut condition)?;
        let (is_wider, rows) =
            (joined.schema().fields().len() > own.len(), keep(joined, Some(streams::for_datafusion(condition)?))?);
        return if is_wider { project(rows, own) } else { Ok(rows) };
    }
    let (own, mut plain, mut rest) = (columns(&input), Vec::new(), Vec::new());
    for part in split_conjunction_owned(condition) {
        let waits = has_subquery(&part)? || !rest.is_empty() && can_fail(&part, input.schema());
        if waits { &mut rest } else { &mut plain }.push(part);
    }
    let mut plan = keep(input, conjunction(plain))?;
    for part in rest {
        plan = match semi_join(&plan, &part, lifting)? {
            Some(joined) => joined,
            None => {
                let mut lifter = SubqueryLifter { plan, lifting, is_condition: true, known: Vec::new() };
                let part = lifter.lift(part, &[])?;
                keep(lifter.plan, Some(part))?
            }
        };
    }
    if plan.schema().fields().len() > own.len() { project(plan, own) } else { Ok(plan) }
}

/// Turns a deferred IN or EXISTS back into a [`SubqueryCall`].
fn undeferred(part: Expr) -> Result<Transformed<Expr>> {
    let (rows, question, probes, is_negated) = match part {
        Expr::Exists(it) => (it.subquery, SubqueryKind::Exists, Vec::new(), it.negated),
        Expr::InSubquery(it) => (it.subquery, SubqueryKind::Any(Operator::Eq), vec![*it.expr], it.negated),
        other => return Ok(Transformed::no(other)),
    };
    let (call, _) = SubqueryCall::expr(Arc::unwrap_or_clone(rows.subquery), question, probes, |_| true)?;
    Ok(Transformed::yes(if is_negated { Expr::Not(Box::new(call)) } else { call }))
}

/// Lifts the IN and EXISTS that binding has left in conditions.
pub(crate) fn lift_deferred(plan: LogicalPlan) -> Result<LogicalPlan> {
    let plan = plan.transform_up_with_subqueries(|node| {
        let LogicalPlan::Filter(it) = &node else { return Ok(Transformed::no(node)) };
        let condition = it.predicate.clone().transform_up(|part| Ok(undeferred(part)?))?;
        if !condition.transformed {
            return Ok(Transformed::no(node));
        }
        Ok(Transformed::yes(filter(it.input.as_ref().clone(), condition.data, Lifting::Late)?))
    })?;
    Ok(plan.data)
}

/// Plans EXISTS, NOT EXISTS or IN as a semi or anti join, if only the subquery's own WHERE is correlated.
fn semi_join(input: &LogicalPlan, condition: &Expr, lifting: Lifting) -> Result<Option<LogicalPlan>> {
    let (asked, is_negated) = if let Expr::Not(inner) = condition { (&**inner, true) } else { (condition, false) };
    let Some((call, values, probes)) = SubqueryCall::of(asked) else { return Ok(None) };
    let is_plain = call.question == SubqueryKind::Exists && !values.is_empty()
        || call.question == SubqueryKind::Any(Operator::Eq)
            && !is_negated
            && (lifting == Lifting::Late || !values.is_empty() || probes.len() > 1);
    if !is_plain || probes.iter().try_fold(false, |any, probe| has_subquery(probe).map(|own| any || own))? {
        return Ok(None);
    }
    let (mut rows, mut compared, mut conditions) = (&call.rows, columns(&call.rows), Vec::new());
    while !parameters_of(rows)?.is_empty() {
        match rows {
            LogicalPlan::Projection(it) if conditions.is_empty() && !it.expr.iter().any(Expr::is_volatile) => {
                let inline =
                    |part: Expr| match part.try_as_col().and_then(|column| it.schema.maybe_index_of_column(column)) {
                        Some(place) => Ok(Transformed::yes(it.expr[place].clone().unalias())),
                        None => Ok(Transformed::no(part)),
                    };
                compared = compared.into_iter().map(|it| Ok(it.transform_up(inline)?.data)).collect::<Result<_>>()?;
            }
            LogicalPlan::Filter(it) => {
                drop(conditions.splice(..0, split_conjunction(&it.predicate).into_iter().cloned()))
            }
            _ => return Ok(None),
        }
        rows = rows.inputs()[0];
    }
    let bound = |exprs: Vec<Expr>| {
        exprs.into_iter().map(|it| with_arguments(it, &call.parameters, values)).collect::<Result<Vec<_>>>()
    };
    let mut conditions = bound(conditions)?;
    conditions.extend(probes.iter().zip(bound(compared)?).map(|(probe, value)| probe.clone().eq(value)));
    if conditions.iter().any(has_deferred) {
        return Ok(None);
    }
    join(
        input.clone(),
        rows.clone(),
        if is_negated { JoinType::LeftAnti } else { JoinType::LeftSemi },
        conjunction(conditions),
    )
    .map(Some)
}

/// Plans a lateral join: each row of `left` with the rows that `right` gives for it and that pass `on`.
pub(crate) fn lateral(
    left: LogicalPlan,
    right: LogicalPlan,
    on: Option<Expr>,
    is_outer: bool,
    lifting: Lifting,
) -> Result<LogicalPlan> {
    if lifting == Lifting::ForStream {
        return streams::lateral(left, right, on, is_outer);
    }
    let as_outer = |part: Expr| match &part {
        Expr::Column(column) if let Ok((_, field)) = left.schema().qualified_field_from_column(column) => {
            Ok(Transformed::yes(Expr::OuterReferenceColumn(field.clone(), column.clone())))
        }
        _ => Ok(Transformed::no(part)),
    };
    let right = match on {
        Some(on) => filter(right, on.transform_up(as_outer)?.data, lifting)?,
        None => right,
    };
    let parameters = parameters_of(&right)?;
    let values = arguments(&parameters, |column| left.schema().has_column(column));
    let rows = Decorrelator(&parameters).numbered(&right)?.plan;
    Ok(Apply::plan([left, rows], SubqueryKind::Rows { is_outer }, lit(true), [values, Vec::new()], marked("lateral"))?)
}

/// Plans an outer join whose condition has subqueries.
pub(crate) fn join_on_subqueries(
    left: LogicalPlan,
    right: LogicalPlan,
    kind: JoinType,
    on: Expr,
    lifting: Lifting,
) -> Result<LogicalPlan> {
    let all = [columns(&left), columns(&right)].concat();
    let joined = match kind {
        JoinType::Left => lateral(left, right, Some(on), true, lifting)?,
        JoinType::Right => lateral(right, left, Some(on), true, lifting)?,
        // The rows of a LEFT JOIN, and those of the right side that have no partner.
        JoinType::Full if lifting != Lifting::ForStream => {
            let (partner, name) = (
                project(left.clone(), columns(&left).into_iter().chain([lit(true).alias(marked("partner"))]))?,
                marked("side"),
            );
            let has_none = columns(&partner).pop().unwrap_or_default().is_null();
            let unmatched = keep(lateral(right.clone(), partner, Some(on.clone()), true, lifting)?, Some(has_none))?;
            let numbered = |rows| {
                project(rows, all.iter().enumerate().map(|(place, it)| it.clone().alias(format!("{name} {place}"))))
            };
            let both = LogicalPlanBuilder::new(numbered(lateral(left, right, Some(on), true, lifting)?)?)
                .union(numbered(unmatched)?)?
                .build()?;
            let named = columns(&both).into_iter().zip(&all).map(|(value, own)| {
                let (table, name) = own.qualified_name();
                value.alias_qualified(table, name)
            });
            return project(both, named.collect::<Vec<_>>());
        }
        _ => return Err(SqlError::unsupported("a subquery in the condition of this kind of join")),
    };
    project(joined, all)
}

struct SubqueryLifter {
    plan: LogicalPlan,
    lifting: Lifting,
    /// Whether the expression is a part of WHERE or HAVING.
    is_condition: bool,
    /// The calls that have been lifted, each with its guards and its column.
    known: Vec<(Expr, Vec<Expr>, Expr)>,
}

impl SubqueryLifter {
    /// Lifts the subqueries out of `expr`. `guards` hold for the rows for which `expr` is evaluated at all.
    fn lift(&mut self, expr: Expr, guards: &[Expr]) -> Result<Expr> {
        if !has_subquery(&expr)? {
            return Ok(expr);
        } else if self.lifting == Lifting::ForStream {
            return streams::for_datafusion(expr);
        }
        // A guard is evaluated a second time, so a volatile condition cannot be one.
        let also = |guards: &[Expr], more: Expr| {
            guards.iter().cloned().chain((!more.is_volatile()).then_some(more)).collect::<Vec<_>>()
        };
        Ok(match expr {
            Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) => {
                let left = self.lift(*left, guards)?;
                let is_open =
                    if op == Operator::And { left.clone().is_not_false() } else { left.clone().is_not_true() };
                datafusion::logical_expr::binary_expr(left, op, self.lift(*right, &also(guards, is_open))?)
            }
            Expr::Case(mut case) => {
                let mut guards = guards.to_vec();
                case.expr = case.expr.map(|operand| self.lift(*operand, &guards).map(Box::new)).transpose()?;
                for (test, result) in &mut case.when_then_expr {
                    **test = self.lift(std::mem::take(test), &guards)?;
                    let holds =
                        case.expr.as_deref().map_or(test.as_ref().clone(), |it| it.clone().eq(test.as_ref().clone()));
                    **result = self.lift(std::mem::take(result), &also(&guards, holds.clone()))?;
                    guards = also(&guards, holds.is_not_true());
                }
                case.else_expr = case.else_expr.map(|it| self.lift(*it, &guards).map(Box::new)).transpose()?;
                Expr::Case(case)
            }
            Expr::ScalarFunction(mut call) if call.name() == "coalesce" => {
                let mut guards = guards.to_vec();
                for arg in &mut call.args {
                    *arg = self.lift(std::mem::take(arg), &guards)?;
                    guards = also(&guards, arg.clone().is_null());
                }
                Expr::ScalarFunction(call)
            }
            other => {
                let other = other.map_children(|part| Ok(Transformed::yes(self.lift(part, guards)?)))?.data;
                self.answer(other, guards)?
            }
        })
    }

    /// The expression that replaces `expr`, if `expr` is a subquery.
    fn answer(&mut self, expr: Expr, guards: &[Expr]) -> Result<Expr> {
        let Some((call, values, probes)) = SubqueryCall::of(&expr) else { return Ok(expr) };
        if let Some((.., column)) = self.known.iter().find(|(own, under, _)| *own == expr && guards.starts_with(under))
        {
            return Ok(column.clone());
        }
        if self.lifting == Lifting::Early && values.is_empty() {
            let rows = subquery(call.rows.clone(), Vec::new());
            match (call.question, probes) {
                // DataFusion evaluates a scalar subquery first, so it must not be one that fails for having several
                // rows. Nor does DataFusion know that an empty result is NULL.
                (SubqueryKind::Value, _) if is_total(&call.rows) => return Ok(Expr::ScalarSubquery(rows)),
                (SubqueryKind::Value, _) if has_one_row(&call.rows) => {
                    let only =
                        columns(&call.rows).into_iter().map(|it| first_value(it, Vec::new()).alias(marked("value")));
                    let total = Aggregate::try_new(rows.subquery, Vec::new(), only.collect())?;
                    let value = Expr::ScalarSubquery(subquery(LogicalPlan::Aggregate(total), Vec::new()));
                    // Its column has a new name each time, and ORDER BY must find the same expression in the
                    // select list.
                    self.known.push((expr, Vec::new(), value.clone()));
                    return Ok(value);
                }
                (SubqueryKind::Exists, _) if self.is_condition => return Ok(Expr::Exists(Exists::new(rows, false))),
                (SubqueryKind::Any(Operator::Eq), [probe]) if self.is_condition => {
                    return Ok(Expr::InSubquery(InSubquery::new(Box::new(probe.clone()), rows, false)));
                }
                _ => {}
            }
        }
        let rows = match call.question {
            SubqueryKind::Exists => project(call.rows.clone(), [])?,
            _ => call.rows.clone(),
        };
        let rows = match values {
            [] if call.question == SubqueryKind::Exists => project(
                LogicalPlanBuilder::new(rows).limit(0, Some(1))?.build()?,
                [lit(0_u32).alias(marked("number"))],
            )?,
            [] => project(rows.clone(), columns(&rows).into_iter().chain([lit(0_u32).alias(marked("number"))]))?,
            _ => Decorrelator(&call.parameters).numbered(&rows)?.plan,
        };
        let guard = conjunction(guards.iter().cloned()).unwrap_or(lit(true));
        let mut exprs = [vec![guard], values.to_vec(), probes.to_vec()].concat();
        let mut input = std::mem::take(&mut self.plan);
        // The node's own expressions can hold no subquery.
        for expr in exprs.iter_mut().filter(|it| has_deferred(it)) {
            (input, *expr) = as_column(input, std::mem::take(expr))?;
        }
        let (name, probes, values) = (marked("subquery"), exprs.split_off(1 + values.len()), exprs.split_off(1));
        self.plan = Apply::plan([input, rows], call.question, exprs.remove(0), [values, probes], name.clone())?;
        self.known.push((expr, guards.to_vec(), ident(&name)));
        Ok(ident(name))
    }
}

/// Computes a value that has deferred subqueries as a column of its own.
fn as_column(input: LogicalPlan, value: Expr) -> Result<(LogicalPlan, Expr)> {
    let mut value = value.transform_up(|part| Ok(undeferred(part)?))?.data;
    let (input, name) = (lift(input, &mut [&mut value], Lifting::Late)?, marked("value"));
    Ok((project(input.clone(), columns(&input).into_iter().chain([value.alias(&name)]))?, ident(name)))
}

fn has_deferred(expr: &Expr) -> bool {
    expr.exists(|part| Ok(matches!(part, Expr::ScalarSubquery(_) | Expr::InSubquery(_) | Expr::Exists(_))))
        .unwrap_or(true)
}

fn is_total(rows: &LogicalPlan) -> bool {
    match rows {
        LogicalPlan::Projection(it) => is_total(&it.input),
        other => matches!(other, LogicalPlan::Aggregate(it) if it.group_expr.is_empty()),
    }
}

fn has_one_row(rows: &LogicalPlan) -> bool {
    rows.max_rows().is_some_and(|most| most <= 1)
}
