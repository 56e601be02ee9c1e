//! Computes the keys of an aggregate's ORDER BY below it. DataFusion sorts by an expression over intervals, but then
//! fails to see that it has.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Expr, LogicalPlan, Projection, ident, when};
use hopgate_types::marked;

pub(super) fn apply(plan: LogicalPlan) -> Result<LogicalPlan> {
    let plan = plan.transform_up_with_subqueries(|node| {
        let LogicalPlan::Aggregate(mut aggregate) = node else { return Ok(Transformed::no(node)) };
        let mut keys = Vec::new();
        for call in &mut aggregate.aggr_expr {
            if call.exists(|part| Ok(is_ordered_by_expression(part)))? {
                let name = NamePreserver::new_for_projection().save(call);
                *call = name.restore(std::mem::take(call).transform_up(|part| by_columns(part, &mut keys))?.data);
            }
        }
        let has_changed = !keys.is_empty();
        if has_changed {
            let columns = aggregate.input.schema().columns().into_iter().map(Expr::Column).chain(keys).collect();
            aggregate.input = Arc::new(LogicalPlan::Projection(Projection::try_new(columns, aggregate.input)?));
        }
        Ok(Transformed::new_transformed(LogicalPlan::Aggregate(aggregate), has_changed))
    })?;
    Ok(plan.data)
}

/// Whether an aggregate is ordered by a computed key. DISTINCT is left out, since its key must equal its argument.
fn is_ordered_by_expression(expr: &Expr) -> bool {
    matches!(expr, Expr::AggregateFunction(it) if !it.params.distinct && it.params.order_by.iter().any(|key| key.expr.try_as_col().is_none()))
}

fn by_columns(mut expr: Expr, keys: &mut Vec<Expr>) -> Result<Transformed<Expr>> {
    let (true, Expr::AggregateFunction(call)) = (is_ordered_by_expression(&expr), &mut expr) else {
        return Ok(Transformed::no(expr));
    };
    let filter = call.params.filter.clone().filter(|it| !it.is_volatile());
    for key in call.params.order_by.iter_mut().filter(|key| key.expr.try_as_col().is_none()) {
        let name = marked("key");
        let value = std::mem::replace(&mut key.expr, ident(&name));
        keys.push(filter.clone().map_or(Ok(value.clone()), |filter| when(*filter, value).end())?.alias(name));
    }
    Ok(Transformed::yes(expr))
}
