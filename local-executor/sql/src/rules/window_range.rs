//! Turns a condition on window bounds into a range on the time column.
//!
//!     Filter window_end = 12:00          Filter window_end = 12:00
//!       Window HOP(5 min, 1 h)     =>      Window HOP(5 min, 1 h), only the one that ends at 12:00
//!         Scan                               Filter ts >= 11:00 AND ts < 12:00
//!                                              Scan
//!
//! The upper filter stays: the range only has to keep every row that could pass it.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder};
use hopgate_exec::Window;
use hopgate_types::time::TimeRanges;
use hopgate_types::{Convert, Notice, Result, call_of};

fn filtered_window(plan: &LogicalPlan) -> Option<(Vec<Expr>, &Window)> {
    match plan {
        LogicalPlan::Filter(filter) => {
            Window::of(&filter.input).map(|window| (split_conjunction_owned(filter.predicate.clone()), window))
        }
        _ => None,
    }
}

/// Applies the rule to an analyzed plan.
pub fn narrow_windows(plan: LogicalPlan) -> Result<LogicalPlan> {
    let plan = plan.transform_down_with_subqueries(|node| {
        let Some((conditions, window)) = filtered_window(&node).filter(|(_, window)| window.ends().is_none()) else {
            return Ok(Transformed::no(node));
        };
        let times = Window::times_passing(window.spec(), &conditions).coarsened(16);
        if times == TimeRanges::not_null() {
            return Ok(Transformed::no(node));
        }
        let range = times.condition(window.time(), &window.time().get_type(window.input().schema())?);
        let input = LogicalPlanBuilder::new(window.input().clone()).filter(range)?.build()?;
        let window = Window::new(input, window.time().clone(), window.spec())?.narrowed(&conditions);
        Ok(Transformed::yes(node.with_new_exprs(node.expressions(), vec![window.into_plan()])?))
    })?;
    Ok(plan.data)
}

/// A notice for each comparison of a window's text with text that no window prints as.
pub fn impossible_windows(plan: &LogicalPlan) -> Result<Vec<Notice>> {
    let mut notices = Vec::new();
    plan.apply_with_subqueries(|node| {
        let Some((conditions, window)) = filtered_window(node) else {
            return Ok(TreeNodeRecursion::Continue);
        };
        for condition in conditions {
            let mut text = None;
            let mut prints = false;
            condition.apply(|part| {
                text = text.or(part.as_literal().and_then(|it| it.try_as_str()?));
                prints |= call_of::<Convert>(part).is_some_and(|(convert, _)| *convert.to() == DataType::Utf8);
                Ok(TreeNodeRecursion::Continue)
            })?;
            if let Some(text) = text
                .filter(|_| prints && Window::times_passing(window.spec(), std::slice::from_ref(&condition)).is_empty())
            {
                notices.push(Notice {
                    is_warning: false,
                    message: format!("no window prints as '{text}', so no row matches"),
                    detail: Some(format!(
                        "The windows are {}, and their bounds print as 'yyyy-MM-dd HH:mm:ss.SSS'.",
                        window.spec()
                    )),
                    hint: Some("Write all three digits of the fraction, or compare the bound with a TIMESTAMP.".into()),
                });
            }
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(notices)
}
