//! The logical node of `JOIN … FOR SYSTEM_TIME AS OF`. No rule moves a condition past it.

use std::fmt;
use std::sync::Arc;

use datafusion::common::DFSchemaRef;
use datafusion::logical_expr::{
    BinaryExpr, Expr, Extension, JoinType, LogicalPlan, LogicalPlanBuilder, Operator, UserDefinedLogicalNodeCore,
    build_join_schema,
};
use hopgate_exec::function::{Arg, FunctionBody, ScalarDefinition};
use hopgate_types::{Result, SqlError};

use crate::functions::NOW;

/// The call by which the binder marks such a join's condition.
pub(crate) static MARKER: ScalarDefinition = ScalarDefinition::new(
    "as_of",
    &[Arg::Time],
    |_| datafusion::arrow::datatypes::DataType::Boolean,
    FunctionBody::Lowered(|_| Err(SqlError::unsupported("FOR SYSTEM_TIME AS OF in this place"))),
);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct AsOfJoin {
    pub left: LogicalPlan,
    pub right: LogicalPlan,
    pub on: Expr,
    pub time: Expr,
    pub is_outer: bool,
    schema: DFSchemaRef,
}

fn join_type(is_outer: bool) -> JoinType {
    if is_outer { JoinType::Left } else { JoinType::Inner }
}

/// Whether an expression over a plan that is not yet analyzed comes down to PROCTIME().
fn is_clock(expr: &Expr, plan: &LogicalPlan) -> bool {
    match (expr, plan) {
        (Expr::Alias(alias), _) => is_clock(&alias.expr, plan),
        (Expr::ScalarFunction(call), _) => call.name() == NOW.name,
        (Expr::Column(column), _) if let Some(place) = plan.schema().maybe_index_of_column(column) => match plan {
            LogicalPlan::Projection(it) => is_clock(&it.expr[place], &it.input),
            LogicalPlan::SubqueryAlias(it) => is_clock(&it.input.schema().qualified_field(place).into(), &it.input),
            other => other.inputs().into_iter().any(|input| is_clock(expr, input)),
        },
        _ => false,
    }
}

impl AsOfJoin {
    fn new([left, right]: [LogicalPlan; 2], on: Expr, time: Expr, is_outer: bool) -> datafusion::error::Result<Self> {
        let schema = Arc::new(build_join_schema(left.schema(), right.schema(), &join_type(is_outer))?);
        Ok(Self { left, right, on, time, is_outer, schema })
    }

    /// The node, if `plan` is one.
    pub fn of(plan: &LogicalPlan) -> Option<&Self> {
        let LogicalPlan::Extension(extension) = plan else { return None };
        extension.node.as_any().downcast_ref()
    }

    /// The plan that replaces a marked join. In a batch query it is a plain join with the table's current rows.
    pub(crate) fn replacing(plan: &LogicalPlan, is_stream: bool) -> Result<Option<LogicalPlan>> {
        let LogicalPlan::Join(join) = plan else { return Ok(None) };
        let Some(Expr::BinaryExpr(BinaryExpr { left: on, op: Operator::And, right })) = &join.filter else {
            return Ok(None);
        };
        let time = match right.as_ref() {
            Expr::ScalarFunction(call) if call.name() == MARKER.name => call.args[0].clone(),
            _ => return Ok(None),
        };
        let ([left, right], on) = ([&join.left, &join.right].map(|it| it.as_ref().clone()), on.as_ref().clone());
        if is_stream {
            let node = Arc::new(Self::new([left, right], on, time, join.join_type == JoinType::Left)?);
            Ok(Some(LogicalPlan::Extension(Extension { node })))
        } else if is_clock(&time, &left) {
            Ok(Some(LogicalPlanBuilder::new(left).join_on(right, join.join_type, [on])?.build()?))
        } else {
            Err(SqlError::unsupported("FOR SYSTEM_TIME AS OF an event time in a batch query")
                .with_hint("SET 'execution.runtime-mode' = 'streaming'."))
        }
    }
}

impl PartialOrd for AsOfJoin {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        let order = (&self.left, &self.right, &self.on).partial_cmp(&(&other.left, &other.right, &other.on));
        order.filter(|order| order.is_ne() || self == other)
    }
}

impl UserDefinedLogicalNodeCore for AsOfJoin {
    fn name(&self) -> &str {
        "AsOfJoin"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.left, &self.right]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        vec![self.on.clone(), self.time.clone()]
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AsOfJoin: {} on {}", self.time, self.on)
    }

    fn with_exprs_and_inputs(
        &self,
        mut exprs: Vec<Expr>,
        mut inputs: Vec<LogicalPlan>,
    ) -> datafusion::error::Result<Self> {
        let mut next = || exprs.remove(0).unalias();
        Self::new([inputs.remove(0), inputs.remove(0)], next(), next(), self.is_outer)
    }

    /// The second table keeps all its columns, among which are its key and its event time.
    fn necessary_children_exprs(&self, outputs: &[usize]) -> Option<Vec<Vec<usize>>> {
        let own = outputs.iter().copied().filter(|index| *index < self.left.schema().fields().len());
        Some(vec![own.collect(), (0..self.right.schema().fields().len()).collect()])
    }
}
