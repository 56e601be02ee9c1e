//! Decides whether a query's conditions imply one of a projection's. When in doubt, they do not.
//!
//!     site = 'eu'   implies   site IN ('eu', 'us')
//!     n > 10        implies   n >= 5,  n <> 3,  n IS NOT NULL

use std::cmp::Ordering;

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, lit};
use hopgate_exec::constant;

/// Whether every row for which all of `given` are true has `wanted` true.
pub(crate) fn implied(given: &[Expr], wanted: &Expr) -> bool {
    given.iter().any(|given| implies(given, wanted))
        || match parts(wanted) {
            Some((left, Operator::And, right)) => implied(given, left) && implied(given, right),
            Some((left, Operator::Or, right)) => implied(given, left) || implied(given, right),
            _ => false,
        }
}

fn parts(expr: &Expr) -> Option<(&Expr, Operator, &Expr)> {
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => Some((left, *op, right)),
        _ => None,
    }
}

fn implies(given: &Expr, wanted: &Expr) -> bool {
    if given == wanted {
        return true;
    }
    let alone = |given: &Expr| implied(std::slice::from_ref(given), wanted);
    match (given, parts(given)) {
        (_, Some((left, Operator::Or, right))) => alone(left) && alone(right),
        (_, Some((left, Operator::And, right))) => implied(&[left.clone(), right.clone()], wanted),
        (_, Some((value, Operator::Eq, Expr::Literal(known, _)))) => holds_at(wanted, value, known),
        (_, Some((value, op, Expr::Literal(bound, _)))) => follows_from_bound(value, op, bound, wanted),
        (Expr::InList(it), _) if !it.negated => {
            it.list.iter().all(|item| item.as_literal().is_some_and(|known| holds_at(wanted, &it.expr, known)))
        }
        _ => false,
    }
}

/// Whether `wanted` is true once `value` is known.
fn holds_at(wanted: &Expr, value: &Expr, known: &ScalarValue) -> bool {
    // Two floats can be equal and still differ, as 0 and -0 do.
    if known.data_type().is_floating() {
        return follows_from_bound(value, Operator::GtEq, known, wanted)
            || follows_from_bound(value, Operator::LtEq, known, wanted);
    }
    let filled = wanted.clone().transform_down(|part| {
        Ok(if part == *value { Transformed::yes(lit(known.clone())) } else { Transformed::no(part) })
    });
    filled.is_ok_and(|filled| matches!(constant(&filled.data), Ok(Some(ScalarValue::Boolean(Some(true))))))
}

fn follows_from_bound(value: &Expr, op: Operator, bound: &ScalarValue, wanted: &Expr) -> bool {
    use Operator::{Gt, GtEq, Lt, LtEq, NotEq};
    let (wanted_op, order) = match (wanted, parts(wanted)) {
        (Expr::IsNotNull(inner), _) => return **inner == *value && matches!(op, Gt | GtEq | Lt | LtEq | NotEq),
        (_, Some((inner, op, Expr::Literal(other, _)))) if inner == value && !other.is_null() => {
            (op, bound.partial_cmp(other))
        }
        _ => return false,
    };
    let slack = match op {
        Gt | GtEq if matches!(wanted_op, Gt | GtEq | NotEq) => order.map(Ordering::reverse),
        Lt | LtEq if matches!(wanted_op, Lt | LtEq | NotEq) => order,
        _ => None,
    };
    slack == Some(Ordering::Less) || slack == Some(Ordering::Equal) && (matches!(op, Gt | Lt) || op == wanted_op)
}
