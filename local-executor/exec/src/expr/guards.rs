//! Keeps an expression that can fail from being evaluated on rows that a condition rules out.
//!
//!     WHERE v <> 0 AND 100 / v > 5        =>   WHERE CASE WHEN v <> 0 IS NOT TRUE THEN false ELSE 100 / v > 5 END
//!     SUM(100 / v) FILTER (WHERE v <> 0)  =>   SUM(CASE WHEN v <> 0 THEN 100 / v END) FILTER (WHERE v <> 0)
//!
//! DataFusion computes both sides of AND and OR for a whole batch, and only CASE for just the rows that need it.
//! This is the last change to an expression, so that matching and pruning see the plain conditions.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::utils::{split_binary, split_binary_owned};
use datafusion::logical_expr::{BinaryExpr, Case, Cast, Expr, ExprSchemable, Operator, binary_expr, lit};
use hopgate_types::Convert;
use hopgate_types::numeric::{digits_of, is_exact};

use super::bucket::Bucket;
use super::date_part::DatePart;
use super::opaque::Opaque;
use crate::function::ScalarFunctionImpl;

/// A condition whose exact value matters is written twice. One with more nodes than this is left unguarded, since
/// nesting could double its size again and again.
const MOST_REPEATED: usize = 500;

/// Whether the values of some row could make `expr` fail.
pub fn can_fail(expr: &Expr, schema: &DFSchema) -> bool {
    let fails = |part: &Expr| match part {
        Expr::BinaryExpr(BinaryExpr { op: Operator::Divide | Operator::Modulo, right, .. }) => {
            right.as_literal().is_none_or(|it| it.cast_to(&DataType::Float64).is_ok_and(|it| it == 0.0.into()))
        }
        Expr::Cast(Cast { expr, field }) => {
            expr.get_type(schema).map_or(true, |from| !holds_all(field.data_type(), &from))
        }
        Expr::ScalarFunction(call) => {
            let function = call.func.inner();
            match (function.downcast_ref::<ScalarFunctionImpl>(), function.downcast_ref::<Convert>()) {
                (Some(own), _) => own.definition.can_fail,
                (_, Some(convert)) => convert.from().is_string(),
                _ => {
                    let is_ours = function.is::<Bucket>() || function.is::<DatePart>() || function.is::<Opaque>();
                    !is_ours
                        && !matches!(
                            call.name(),
                            "get_field" | "coalesce" | "nullif" | "starts_with" | "proctime" | "random"
                        )
                }
            }
        }
        _ => false,
    };
    expr.exists(|part| Ok(fails(part))).unwrap_or(true)
}

fn holds_all(to: &DataType, from: &DataType) -> bool {
    let whole = |it: &DataType| digits_of(it).0 - digits_of(it).1;
    to.is_string() || to.is_floating() || from.is_null() || is_exact(from) && is_exact(to) && whole(to) >= whole(from)
}

/// Rewrites AND, OR and FILTER in `expr` to short-circuit. With `is_test`, FALSE and NULL need not be told apart.
pub fn guarded(expr: Expr, schema: &DFSchema, is_test: bool) -> Result<Transformed<Expr>> {
    let guard = |expr: Expr, is_test| guarded(expr, schema, is_test).map(|it| it.data);
    let under = |filter: &Option<Box<Expr>>, args: Vec<&mut Expr>| {
        for (filter, arg) in
            filter.iter().cycle().zip(args).filter(|(filter, arg)| !filter.is_volatile() && can_fail(arg, schema))
        {
            *arg = Expr::Case(Case::new(None, vec![(filter.clone(), Box::new(std::mem::take(arg)))], None));
        }
    };
    let has_guards = expr.exists(|part| {
        Ok(match part {
            Expr::BinaryExpr(it) => matches!(it.op, Operator::And | Operator::Or),
            Expr::AggregateFunction(it) => it.params.filter.is_some(),
            Expr::WindowFunction(it) => it.params.filter.is_some(),
            _ => false,
        })
    })?;
    if !has_guards || !can_fail(&expr, schema) {
        return Ok(Transformed::no(expr));
    }
    Ok(Transformed::yes(match expr {
        Expr::BinaryExpr(BinaryExpr { op: op @ (Operator::And | Operator::Or), .. }) => {
            let is_repeatable =
                !expr.is_volatile() && split_binary(&expr, op).into_iter().map(size).sum::<usize>() <= MOST_REPEATED;
            let parts = split_binary_owned(expr, op)
                .into_iter()
                .map(|part| guard(part, is_test))
                .collect::<Result<Vec<_>>>()?;
            if is_test || is_repeatable {
                in_turn(parts, op, schema, is_test)
            } else {
                joined(parts, op).unwrap_or_default()
            }
        }
        Expr::Case(mut case) => {
            let has_conditions = case.expr.is_none();
            for (test, result) in &mut case.when_then_expr {
                (**test, **result) =
                    (guard(std::mem::take(test), has_conditions)?, guard(std::mem::take(result), is_test)?);
            }
            for (part, is_test) in
                case.expr.iter_mut().map(|it| (it, false)).chain(case.else_expr.iter_mut().map(|it| (it, is_test)))
            {
                **part = guard(std::mem::take(part), is_test)?;
            }
            Expr::Case(case)
        }
        other => match other.map_children(|part| guarded(part, schema, false))?.data {
            Expr::AggregateFunction(mut call) => {
                let keys = call.params.order_by.iter_mut().map(|key| &mut key.expr);
                under(&call.params.filter, call.params.args.iter_mut().chain(keys).collect());
                Expr::AggregateFunction(call)
            }
            Expr::WindowFunction(mut call) => {
                under(&call.params.filter, call.params.args.iter_mut().collect());
                Expr::WindowFunction(call)
            }
            other => other,
        },
    }))
}

fn size(expr: &Expr) -> usize {
    let mut nodes = 0;
    let _ = expr.apply(|_| {
        nodes += 1;
        Ok(TreeNodeRecursion::Continue)
    });
    nodes
}

fn joined(parts: Vec<Expr>, op: Operator) -> Option<Expr> {
    parts.into_iter().reduce(|left, right| binary_expr(left, op, right))
}

/// Builds a CASE that first evaluates the parts that cannot fail, together. Each other part is evaluated only for the
/// rows whose result is still undecided.
fn in_turn(parts: Vec<Expr>, op: Operator, schema: &DFSchema, is_test: bool) -> Expr {
    let (risky, safe): (Vec<_>, Vec<_>) = parts.into_iter().partition(|part| can_fail(part, schema));
    let mut steps: Vec<_> = joined(safe, op).into_iter().chain(risky).collect();
    let last = if is_test { steps.last().cloned() } else { joined(steps.clone(), op) };
    steps.pop();
    let decides = |step: Expr| match (op, is_test) {
        (Operator::And, true) => step.is_not_true(),
        (Operator::And, false) => step.is_false(),
        _ => step,
    };
    let branches = steps.into_iter().map(|step| (Box::new(decides(step)), Box::new(lit(op == Operator::Or))));
    Expr::Case(Case::new(None, branches.collect(), last.map(Box::new)))
}
