//! Decides whether a query's conditions imply one of a projection's. When in doubt, they do not.
//!
//!     site = 'eu'   implies   site IN ('eu', 'us')
//!     n > 10        implies   n >= 5,  n <> 3,  n IS NOT NULL
//!
//! The conditions have been analyzed, so a BETWEEN is two comparisons, and a literal stands on the right.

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

/// Whether `wanted` is true whenever `value` equals `known`.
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
    use datafusion::common::DFSchema;
    use datafusion::logical_expr::{binary_expr, col};
    use fastrand::Rng;
    use hopgate_exec::{compile, holds};

    use super::*;

    fn random_condition(rng: &mut Rng, depth: u8) -> Expr {
        use Operator::{And, Eq, Gt, GtEq, Lt, LtEq, NotEq, Or};
        let column = col(if rng.u8(0..4) == 0 { "b" } else { "a" });
        let literal = |rng: &mut Rng| lit(ScalarValue::Int64((rng.u8(0..10) > 0).then(|| rng.i64(0..4))));
        match rng.u8(0..if depth == 0 { 7 } else { 11 }) {
            0 => column.is_not_null(),
            1 => column.is_null(),
            2 => column.in_list(vec![literal(rng), literal(rng)], rng.bool()),
            3..7 => binary_expr(column, rng.choice([Eq, NotEq, Lt, LtEq, Gt, GtEq]).unwrap(), literal(rng)),
            _ => binary_expr(
                random_condition(rng, depth - 1),
                rng.choice([And, Or]).unwrap(),
                random_condition(rng, depth - 1),
            ),
        }
    }

    #[test]
    fn no_row_passes_the_given_conditions_and_fails_an_implied_one() {
        let values: Vec<_> = (-1..5).map(Some).chain([None]).collect();
        let (a, b): (Vec<_>, Vec<_>) = values.iter().flat_map(|a| values.iter().map(move |b| (*a, *b))).unzip();
        let columns = [("a", a), ("b", b)].map(|(name, values)| (name, Arc::new(Int64Array::from(values)) as ArrayRef));
        let rows = RecordBatch::try_from_iter(columns).unwrap();
        let schema = DFSchema::try_from(rows.schema()).unwrap();
        let passing = |condition: &Expr| holds(&compile(condition, &schema).unwrap(), &rows).unwrap().values().clone();
        let mut proved = 0;
        for seed in 0..5000 {
            let mut rng = Rng::with_seed(seed);
            let (given, wanted) =
                ([random_condition(&mut rng, 1), random_condition(&mut rng, 1)], random_condition(&mut rng, 2));
            if implied(&given, &wanted) {
                let candidates = &passing(&given[0]) & &passing(&given[1]);
                assert_eq!(
                    (&candidates & &!&passing(&wanted)).count_set_bits(),
                    0,
                    "seed {seed}: {given:?} and {wanted}"
                );
                proved += usize::from(candidates.count_set_bits() > 0);
            }
        }
        assert!(proved > 300, "only {proved} implications were found");
    }
}
