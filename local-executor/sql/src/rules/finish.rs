//! The last pass over an optimized plan. It guards expressions that can fail, and has sliding frames recomputed where
//! rows cannot be retracted from an aggregate exactly.

use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Operator, WindowFunctionDefinition};
use hopgate_aggregates::Sliding;
use hopgate_exec::{can_fail, guarded, measured};

pub(crate) fn finish(plan: LogicalPlan) -> Result<LogicalPlan> {
    let plan = plan.transform_up_with_subqueries(|node| match node {
        LogicalPlan::Join(mut join) => {
            let schema = merge_schema(&[&join.left, &join.right]);
            let on = join.filter.take().map(|on| guarded(on, &schema, true)).transpose()?;
            let is_changed = on.as_ref().is_some_and(|on| on.transformed);
            join.filter = on.map(|on| on.data);
            Ok(Transformed::new_transformed(LogicalPlan::Join(join), is_changed))
        }
        LogicalPlan::Filter(_) | LogicalPlan::Projection(_) | LogicalPlan::Aggregate(_) | LogicalPlan::Window(_) => {
            let (schema, names) = (node.inputs()[0].schema().clone(), NamePreserver::new(&node));
            let (is_test, has_frames) =
                (matches!(node, LogicalPlan::Filter(_)), matches!(node, LogicalPlan::Window(_)));
            node.map_expressions(|expr| {
                if matches!(expr, Expr::GroupingSet(_))
                    || !has_frames && !can_fail(&expr, &schema) && !expr.exists(|it| Ok(concatenates(it)))?
                {
                    return Ok(Transformed::no(expr));
                }
                let name = names.save(&expr);
                let expr = guarded(expr, &schema, is_test)?
                    .transform_data(measured)?
                    .transform_data(|expr| expr.transform_up(|part| sliding(part, &schema)))?;
                Ok(expr.update_data(|expr| name.restore(expr)))
            })
        }
        other => Ok(Transformed::no(other)),
    })?;
    Ok(plan.data)
}

fn concatenates(expr: &Expr) -> bool {
    matches!(expr, Expr::BinaryExpr(it) if it.op == Operator::StringConcat)
}

fn sliding(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let Expr::WindowFunction(mut call) = expr else { return Ok(Transformed::no(expr)) };
    let is_exact =
        call.params.args.iter().all(|arg| arg.get_type(schema).is_ok_and(|it| !it.is_floating() && !it.is_nested()));
    let is_changed = match &mut call.fun {
        WindowFunctionDefinition::AggregateUDF(function) if !call.params.window_frame.is_ever_expanding() => {
            let retracts =
                matches!(function.name(), "count" | "sum" | "avg" | "min" | "max") && is_exact && !call.params.distinct;
            if !retracts && !function.inner().is::<Sliding>() {
                *function = Arc::new(Sliding(function.clone()).into());
            }
            !retracts
        }
        _ => false,
    };
    Ok(Transformed::new_transformed(Expr::WindowFunction(call), is_changed))
}
