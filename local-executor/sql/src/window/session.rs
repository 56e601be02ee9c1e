//! The logical node of SESSION, and how a batch query computes it.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::IntervalMonthDayNano;
use datafusion::common::{DFSchemaRef, ScalarValue};
use datafusion::error::Result;
use datafusion::functions_aggregate::min_max::max_udaf;
use datafusion::functions_window::expr_fn::lag;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{
    Expr, ExprFunctionExt, Extension, LogicalPlan, LogicalPlanBuilder, UserDefinedLogicalNodeCore, WindowFrame, cast,
    ident, lit, when,
};
use hopgate_exec::Window;
use hopgate_types::time::Nanos;

/// The SESSION node. Its output is the input's columns, then the bounds of each row's session. Sessions that touch are
/// merged.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct SessionWindow {
    input: LogicalPlan,
    /// The time column, as a TIMESTAMP on the wall clock.
    time: Expr,
    keys: Vec<Expr>,
    gap: Nanos,
    schema: DFSchemaRef,
}

impl SessionWindow {
    pub(crate) fn new(input: LogicalPlan, time: Expr, keys: Vec<Expr>, gap: Nanos) -> Result<Self> {
        Ok(Self { schema: Window::with_bounds(&input)?, input, time, keys, gap })
    }

    pub(crate) fn into_plan(self) -> LogicalPlan {
        LogicalPlan::Extension(Extension { node: Arc::new(self) })
    }

    /// The node, if `plan` is one.
    pub fn of(plan: &LogicalPlan) -> Option<&Self> {
        let LogicalPlan::Extension(extension) = plan else { return None };
        extension.node.as_any().downcast_ref()
    }

    pub fn keys(&self) -> &[Expr] {
        &self.keys
    }

    pub fn gap(&self) -> Nanos {
        self.gap
    }

    /// Expands the node into OVER calls: a session starts at a row that is more than the gap after the one before.
    pub(crate) fn expanded(&self) -> Result<LogicalPlan> {
        let [before, start, last] = ["before\u{1f}", "start\u{1f}", "last\u{1f}"];
        let time = cast(self.time.clone(), Window::BOUND_TYPE);
        let gap = lit(ScalarValue::IntervalMonthDayNano(Some(IntervalMonthDayNano::new(0, 0, self.gap as i64))));
        let in_order = |call: Expr| {
            let call = call.partition_by(self.keys.clone()).order_by(vec![time.clone().sort(true, true)]);
            call.window_frame(WindowFrame::new(Some(false))).build()
        };
        let latest = |value: Expr| Expr::from(WindowFunction::new(max_udaf(), vec![value]));
        let begins = ident(before).is_null().or(time.clone().gt(ident(before) + gap.clone()));
        let in_session = self.keys.iter().cloned().chain([ident(start)]).collect();
        let bounds = [ident(start), cast(ident(last) + gap, Window::BOUND_TYPE)].into_iter().zip(Window::BOUNDS);
        let bounds = bounds.map(|(bound, name)| bound.alias_qualified(Some(Window::QUALIFIER), name));
        LogicalPlanBuilder::new(self.input.clone())
            .filter(time.clone().is_not_null())?
            .window([in_order(lag(time.clone(), Some(1), None))?.alias(before)])?
            .window([in_order(latest(when(begins, time.clone()).end()?))?.alias(start)])?
            .window([latest(time.clone()).partition_by(in_session).build()?.alias(last)])?
            .project(self.input.schema().columns().into_iter().map(Expr::Column).chain(bounds))?
            .build()
    }
}

impl PartialOrd for SessionWindow {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        (&self.input, &self.time, &self.keys, self.gap).partial_cmp(&(
            &other.input,
            &other.time,
            &other.keys,
            other.gap,
        ))
    }
}

impl UserDefinedLogicalNodeCore for SessionWindow {
    fn name(&self) -> &str {
        "Session"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        [&self.time].into_iter().chain(&self.keys).cloned().collect()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session: over {}", self.time)
    }

    fn with_exprs_and_inputs(&self, exprs: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        let mut keys: Vec<_> = exprs.into_iter().map(Expr::unalias).collect();
        Self::new(inputs.swap_remove(0), keys.remove(0), keys, self.gap)
    }

    /// Dropping a row could split a session, so only conditions on the keys may be pushed down.
    fn prevent_predicate_push_down_columns(&self) -> HashSet<String> {
        let others =
            self.schema.columns().into_iter().filter(|it| self.keys.iter().all(|key| key.try_as_col() != Some(it)));
        others.map(|column| column.name).collect()
    }

    fn necessary_children_exprs(&self, outputs: &[usize]) -> Option<Vec<Vec<usize>>> {
        let inputs = self.input.schema().fields().len();
        Some(vec![outputs.iter().copied().filter(|index| *index < inputs).collect()])
    }
}
