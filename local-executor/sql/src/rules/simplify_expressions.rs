//! DataFusion's rule of this name, kept from combining IN lists.
//!
//!     k IN ($1) AND k IN (1, 2)               =/=>    false
//!     k NOT IN (1, 2) OR k NOT IN (3, 4)      =/=>    true
//!
//! It takes items that are spelt differently to differ, and forgets that `k` or an item may be NULL.
//! An OR or a NOT can become such a list on the way, so each of the three is hidden from what is around
//! it. A list of floats is also made to take -0 for 0, as `=` does.
//!
//! Its rules for the bitwise operators take `-k` for the complement of `k`, and `k # k` for 0 even if `k` is NULL. So
//! those are hidden too, and their operands from each other.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, lit};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule, simplify_expressions};
use hopgate_exec::Opaque;
use hopgate_types::call_of;

#[derive(Debug)]
pub(super) struct SimplifyExpressions;

impl OptimizerRule for SimplifyExpressions {
    fn name(&self) -> &str {
        "simplify_expressions"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let hidden = under_same_names(plan, |expr| expr.transform_up(|part| Ok(hide(part))))?;
        let simplified = simplify_expressions::SimplifyExpressions::new().rewrite(hidden.data, config)?;
        if hidden.transformed {
            simplified.map_data(|plan| Ok(under_same_names(plan, reveal)?.data))
        } else {
            Ok(simplified)
        }
    }
}

fn under_same_names(
    plan: LogicalPlan,
    change: fn(Expr) -> Result<Transformed<Expr>>,
) -> Result<Transformed<LogicalPlan>> {
    let names = NamePreserver::new(&plan);
    let named = |expr: Expr| {
        if !expr.exists(|part| Ok(is_to_be_hidden(part) || is_hidden(part)))? {
            return Ok(Transformed::no(expr));
        }
        let name = names.save(&expr);
        Ok(change(expr)?.update_data(|expr| name.restore(expr)))
    };
    plan.map_expressions(
        |expr| if matches!(expr, Expr::GroupingSet(_)) { expr.map_children(named) } else { named(expr) },
    )
}

fn is_to_be_hidden(expr: &Expr) -> bool {
    matches!(expr, Expr::Not(_) | Expr::InList(_) | Expr::BinaryExpr(BinaryExpr { op: Operator::Or, .. }))
        || is_bitwise(expr)
}

fn is_bitwise(expr: &Expr) -> bool {
    use Operator::{BitwiseAnd, BitwiseOr, BitwiseXor};
    matches!(expr, Expr::BinaryExpr(BinaryExpr { op: BitwiseAnd | BitwiseOr | BitwiseXor, .. }))
}

fn is_hidden(expr: &Expr) -> bool {
    matches!(call_of(expr), Some((Opaque::ToSimplifier, _)))
}

fn hide(mut expr: Expr) -> Transformed<Expr> {
    // The terms of one OR chain stay visible to each other, so that equalities still become one list.
    if let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) = &mut expr {
        for side in [left, right] {
            let is_link = matches!(call_of(side), Some((Opaque::ToSimplifier, Expr::BinaryExpr(_))));
            if let (true, Expr::ScalarFunction(call)) = (is_link, &mut **side) {
                **side = call.args.swap_remove(0);
            }
        }
    }
    if is_bitwise(&expr)
        && let Expr::BinaryExpr(BinaryExpr { left, right, .. }) = &mut expr
    {
        **left = Opaque::ToSimplifier.around(Opaque::ToSimplifier.around(std::mem::take(left)));
        **right = Opaque::ToSimplifier.around(std::mem::take(right));
    }
    if is_to_be_hidden(&expr) { Transformed::yes(Opaque::ToSimplifier.around(expr)) } else { Transformed::no(expr) }
}

fn reveal(expr: Expr) -> Result<Transformed<Expr>> {
    expr.transform_up(|part| {
        let was_hidden = is_hidden(&part);
        Ok(match part {
            Expr::ScalarFunction(mut call) if was_hidden => Transformed::yes(call.args.swap_remove(0)),
            Expr::InList(list) => Transformed::yes(with_both_zeros(list)?),
            other => Transformed::no(other),
        })
    })
}

/// Makes a list of floats treat -0 as 0. DataFusion looks floats up in a list by their bits.
fn with_both_zeros(mut list: InList) -> Result<Expr> {
    let is_float = |item: &&Expr| item.get_type(&DFSchema::empty()).is_ok_and(|it| it.is_floating());
    let Some(float) = list.list.iter().find(is_float) else { return Ok(Expr::InList(list)) };
    let zero = ScalarValue::new_zero(&float.get_type(&DFSchema::empty())?)?;
    let zeros = [lit(zero.arithmetic_negate()?), lit(zero)];
    if list.list.iter().any(|item| item.as_literal().is_none()) {
        let each = list.list.into_iter().map(|item| (*list.expr).clone().eq(item));
        let any = each.reduce(Expr::or).unwrap_or(lit(false));
        return Ok(if list.negated { Expr::Not(Box::new(any)) } else { any });
    }
    if zeros.iter().any(|zero| list.list.contains(zero)) {
        list.list.retain(|item| !zeros.contains(item));
        list.list.extend(zeros);
    }
    Ok(Expr::InList(list))
}
