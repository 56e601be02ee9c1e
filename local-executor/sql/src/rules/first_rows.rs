//! Plans the first row of each key as an aggregate, which needs no sort and which a projection can answer.
//!
//!     Filter n = 1                                                  Projection  k, decode ts and v, 1 AS n
//!       Window ROW_NUMBER() BY k ORDER BY ts DESC AS n      =>        Aggregate  by k, first_row(ts DESC, v)
//!         input                                                         input
//!
//! DISTINCT ON is bound in the same form. The row holds only the columns that the query above it reads. Those break
//! ties, in the order of their names.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::expr::WindowFunctionParams;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{
    Aggregate, AggregateUDF, BinaryExpr, Expr, ExprSchemable, Filter, LogicalPlan, LogicalPlanBuilder, Operator,
    Projection, ident, lit,
};
use hopgate_aggregates::{FirstRow, RowOrder};
use hopgate_types::marked;

/// The places of some columns.
type ColumnPlaces = BTreeSet<usize>;

pub(super) fn apply(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|node| match node {
        LogicalPlan::Subquery(_) => node.map_children(whole),
        other => Ok(Transformed::no(other)),
    })?;
    Ok(whole(rewritten.data)?.data)
}

fn whole(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    if !plan.exists(|node| Ok(matches!(node, LogicalPlan::Window(_))))? {
        return Ok(Transformed::no(plan));
    }
    let all = (0..plan.schema().fields().len()).collect();
    visit(plan, &all)
}

fn places<'a>(exprs: impl IntoIterator<Item = &'a Expr>, schema: &DFSchema) -> ColumnPlaces {
    exprs.into_iter().flat_map(Expr::column_refs).filter_map(|column| schema.maybe_index_of_column(column)).collect()
}

/// Rewrites a plan of which only the columns `needed` are read.
fn visit(plan: LogicalPlan, needed: &ColumnPlaces) -> Result<Transformed<LogicalPlan>> {
    if let LogicalPlan::Filter(filter) = &plan
        && let Some(first_rows) = as_aggregate(filter, needed)?
    {
        return Ok(Transformed::yes(visit(first_rows, needed)?.data));
    }
    let (outputs, exprs) = (plan.schema().columns(), plan.expressions());
    let read_of = |input: &LogicalPlan| -> ColumnPlaces {
        let schema = input.schema();
        let passed = || needed.iter().filter_map(|place| schema.maybe_index_of_column(&outputs[*place]));
        match &plan {
            LogicalPlan::Projection(it) => places(needed.iter().map(|place| &it.expr[*place]), schema),
            LogicalPlan::SubqueryAlias(_) => needed.clone(),
            LogicalPlan::Aggregate(_) => places(&exprs, schema),
            LogicalPlan::Filter(_) | LogicalPlan::Sort(_) | LogicalPlan::Limit(_) | LogicalPlan::Join(_) => {
                places(&exprs, schema).into_iter().chain(passed()).collect()
            }
            _ => (0..schema.fields().len()).collect(),
        }
    };
    let mut reads = plan.inputs().into_iter().map(read_of).collect::<Vec<_>>().into_iter();
    let visited = plan.map_children(|input| visit(input, &reads.next().unwrap_or_default()))?;
    // A column that could not be NULL now can, as far as its type says.
    if visited.transformed { visited.map_data(LogicalPlan::recompute_schema) } else { Ok(visited) }
}

/// Whether a condition on the row number holds just for 1.
fn picks_first(condition: &Expr, number: &Column) -> bool {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else { return false };
    let value = if let Expr::Cast(cast) = &**left { &cast.expr } else { left };
    let bound = right.as_literal().filter(|it| it.data_type().is_integer()).map(ToString::to_string);
    value.try_as_col() == Some(number)
        && matches!((op, bound.as_deref()), (Operator::Eq | Operator::LtEq, Some("1")) | (Operator::Lt, Some("2")))
}

/// The columns that an input column is computed from, by which the row's values are put in order.
fn origin(input: &LogicalPlan, place: usize) -> (BTreeSet<String>, String) {
    let name = input.schema().field(place).name().clone();
    match input {
        LogicalPlan::Projection(it) => (it.expr[place].column_refs().iter().map(|it| it.name.clone()).collect(), name),
        _ => ([name.clone()].into(), name),
    }
}

fn as_aggregate(filter: &Filter, needed: &ColumnPlaces) -> Result<Option<LogicalPlan>> {
    let LogicalPlan::Window(window) = &*filter.input else { return Ok(None) };
    let [Expr::WindowFunction(call)] =
        &window.window_expr.iter().map(|it| it.clone().unalias()).collect::<Vec<_>>()[..]
    else {
        return Ok(None);
    };
    let (input, mut columns) = (window.input.schema(), window.schema.columns());
    let Some(number) = columns.pop() else { return Ok(None) };
    let (first, rest): (Vec<_>, Vec<_>) =
        split_conjunction(&filter.predicate).into_iter().partition(|it| picks_first(it, &number));
    let WindowFunctionParams { partition_by, order_by, .. } = &call.params;
    let keys: Vec<_> =
        order_by.iter().filter(|key| key.expr.any_column_refs() && !partition_by.contains(&key.expr)).collect();
    if call.fun.name() != "row_number" || first.is_empty() || keys.is_empty() {
        return Ok(None);
    }

    let mut wanted: Vec<_> = needed.union(&places(rest.iter().copied(), input)).copied().collect();
    wanted.retain(|place| columns.get(*place).is_some_and(|it| !partition_by.contains(&Expr::Column(it.clone()))));
    wanted.sort_by_cached_key(|place| origin(&window.input, *place));
    let keys = keys.into_iter().map(|key| Ok((key.clone(), key.expr.get_type(input)?))).collect::<Result<_>>()?;
    let values =
        wanted.iter().map(|place| (Expr::Column(columns[*place].clone()), input.field(*place).data_type().clone()));
    let Some(order) = RowOrder::new(keys, values) else { return Ok(None) };

    let (row, names) = (marked("row"), Vec::from_iter(partition_by.iter().map(|_| marked("key"))));
    let groups = partition_by.iter().zip(&names).map(|(key, name)| key.clone().alias(name));
    let first_row = AggregateUDF::from(FirstRow).call(vec![order.encoded()]).alias(&row);
    let mut plan = LogicalPlan::Aggregate(Aggregate::try_new(window.input.clone(), groups.collect(), vec![first_row])?);
    if partition_by.is_empty() {
        plan = LogicalPlanBuilder::new(plan).filter(ident(&row).is_not_null())?.build()?;
    }
    let mut outputs = Vec::new();
    for (place, column) in columns.into_iter().enumerate() {
        let own = Expr::Column(column.clone());
        let value = match partition_by.iter().position(|key| *key == own) {
            Some(key) => ident(&names[key]),
            None if wanted.contains(&place) => order.decoded(ident(&row), &own, false)?,
            None => lit(ScalarValue::try_new_null(input.field(place).data_type())?),
        };
        outputs.push(value.alias_qualified(column.relation, column.name));
    }
    outputs.push(lit(1_u64).alias_qualified(number.relation, number.name));
    let plan = LogicalPlan::Projection(Projection::try_new(outputs, Arc::new(plan))?);
    Ok(Some(match conjunction(rest.into_iter().cloned()) {
        Some(rest) => LogicalPlan::Filter(Filter::try_new(rest, Arc::new(plan))?),
        None => plan,
    }))
}
