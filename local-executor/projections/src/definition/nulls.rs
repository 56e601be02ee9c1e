//! What expressions give on the rows that a left join pads with NULLs. When in doubt, nothing is known.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, new_null_array};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Case, Expr, Operator, lit};
use hopgate_exec::{compile, evaluate};
use hopgate_types::Result;

use super::graph::GraphRelation;

/// `value` where all of `conditions` hold, and NULL elsewhere.
pub(crate) fn only_if(conditions: Vec<Expr>, value: Expr) -> Expr {
    match conjunction(conditions) {
        Some(condition) => Expr::Case(Case::new(None, vec![(Box::new(condition), Box::new(value))], None)),
        None => value,
    }
}

/// The parts of an expression that [`only_if`] could have made.
fn guard_of(expr: &Expr) -> Option<(&Expr, &Expr)> {
    match expr {
        Expr::Case(Case { expr: None, when_then_expr, else_expr: None })
            if let [(condition, value)] = &when_then_expr[..] =>
        {
            Some((condition, value))
        }
        _ => None,
    }
}

/// Simplifies `expr` for rows in which each of `markers` is TRUE.
pub(crate) fn assume_matched(expr: Expr, markers: &[Expr]) -> Result<Expr> {
    let simplified = expr.transform_up(|part| {
        Ok(match (&part, guard_of(&part)) {
            (Expr::IsNull(it), _) if markers.contains(it) => Transformed::yes(lit(false)),
            (Expr::IsNotNull(it), _) if markers.contains(it) => Transformed::yes(lit(true)),
            (_, Some((condition, value))) if split_conjunction(condition).iter().any(|it| markers.contains(it)) => {
                let open = split_conjunction(condition).into_iter().filter(|it| !markers.contains(it));
                Transformed::yes(only_if(open.cloned().collect(), value.clone()))
            }
            _ => Transformed::no(part),
        })
    })?;
    Ok(simplified.data)
}

/// The value of an expression that reads only `relation`, on a row of NULLs.
fn padded_value(expr: &Expr, relation: &GraphRelation) -> Option<ScalarValue> {
    if !expr.any_column_refs() || !expr.column_refs().iter().all(|it| relation.owns(it)) {
        return None;
    }
    value_on_nulls(expr, &relation.schema)
}

/// `columns` must all be nullable.
fn value_on_nulls(expr: &Expr, columns: &DFSchema) -> Option<ScalarValue> {
    let schema = Arc::clone(columns.inner());
    let nulls = schema.fields().iter().map(|field| new_null_array(field.data_type(), 1)).collect();
    let value = evaluate(&compile(expr, columns).ok()?, &RecordBatch::try_new(schema, nulls).ok()?).ok()?;
    ScalarValue::try_from_array(&value, 0).ok()
}

/// Whether `expr` is NULL on a row in which all of `columns`, which are nullable, are.
pub(crate) fn is_null_on_nulls(expr: &Expr, columns: &DFSchema) -> bool {
    value_on_nulls(expr, columns).is_some_and(|it| it.is_null())
}

/// Whether `expr` is NULL wherever all columns of `relation` are.
pub(crate) fn is_null_without(expr: &Expr, relation: &GraphRelation) -> bool {
    use Operator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
    let is_null = |part: &Expr| is_null_without(part, relation);
    match expr {
        Expr::Column(column) => relation.owns(column),
        Expr::Cast(it) => is_null(&it.expr),
        Expr::Like(it) => is_null(&it.expr),
        Expr::InList(it) => !it.list.is_empty() && is_null(&it.expr),
        Expr::BinaryExpr(BinaryExpr { left, op: Eq | NotEq | Lt | LtEq | Gt | GtEq, right }) => {
            is_null(left) || is_null(right)
        }
        _ if let Some((condition, value)) = guard_of(expr) => rejects_nulls(condition, relation) || is_null(value),
        _ => padded_value(expr, relation).is_some_and(|it| it.is_null()),
    }
}

/// Whether `condition` is never true where all columns of `relation` are NULL.
pub(crate) fn rejects_nulls(condition: &Expr, relation: &GraphRelation) -> bool {
    match condition {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
            rejects_nulls(left, relation) || rejects_nulls(right, relation)
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            rejects_nulls(left, relation) && rejects_nulls(right, relation)
        }
        Expr::IsNotNull(value) | Expr::IsTrue(value) | Expr::IsFalse(value) => is_null_without(value, relation),
        _ => is_null_without(condition, relation),
    }
}
