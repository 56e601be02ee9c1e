//! What one aggregate of a query needs from one table. Advice on which projections to create is based on this.

use std::collections::BTreeSet;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};
use hopgate_types::time::{TimeRanges, Zone};
use hopgate_types::{Result, quote};
use uuid::Uuid;

use crate::definition::{QueryShape, ShapeDepth, is_of_input};
use crate::rewrite::Match;
use crate::{ProjectionDefinition, UnboundTable};

/// An aggregate of a query, normalized to expressions over one table.
#[derive(Debug, Clone)]
pub struct AggregateDemand {
    pub table: Uuid,
    shape: QueryShape,
}

impl AggregateDemand {
    /// The aggregates of an analyzed plan that a projection might answer.
    pub fn all_in(plan: &LogicalPlan) -> Result<Vec<Self>> {
        let mut found = Vec::new();
        plan.apply_with_subqueries(|node| {
            if let LogicalPlan::Aggregate(aggregate) = node {
                let mut tables = UnboundTable::all_in(&aggregate.input)?
                    .into_iter()
                    .filter(|it| it.via.is_none())
                    .map(|it| it.table);
                found.extend(tables.find_map(|table| {
                    Some(Self { table, shape: QueryShape::of(aggregate, ShapeDepth::Table(table)).ok()? })
                }));
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(found)
    }

    pub fn groups(&self) -> Vec<&Expr> {
        self.shape.keys()
    }

    pub fn aggregates(&self) -> impl Iterator<Item = Expr> {
        self.shape.aggregates.iter().cloned().map(Expr::AggregateFunction)
    }

    /// The time expression that the aggregate's windows are over, if it has windows.
    pub fn window(&self) -> Option<&Expr> {
        self.shape.window.as_ref().map(|(_, time)| time)
    }

    /// The conditions of the WHERE clause and of the joins.
    pub fn conditions(&self) -> impl Iterator<Item = &Expr> {
        let QueryShape { row_filter, late_filter, joins, .. } = &self.shape;
        row_filter.iter().chain(late_filter).chain(joins.iter().filter_map(|join| join.on.as_ref()))
    }

    /// The table's columns and nested fields that `expr` reads, as SQL text. The subexpression `besides` is skipped.
    pub fn columns_in(expr: &Expr, besides: Option<&Expr>) -> BTreeSet<String> {
        fn path(expr: &Expr) -> Option<String> {
            match expr {
                Expr::Column(column) => is_of_input(column).then(|| quote(&column.name)),
                Expr::ScalarFunction(call) if call.name() == "get_field" => {
                    let fields = call.args[1..].iter().map(|it| it.as_literal()?.try_as_str()?.map(quote));
                    Some([path(&call.args[0])].into_iter().chain(fields).collect::<Option<Vec<_>>>()?.join("."))
                }
                _ => None,
            }
        }
        let mut found = BTreeSet::new();
        // The closure never fails.
        let _ = expr.apply(|part| {
            let own = path(part).filter(|_| Some(part) != besides);
            let goes_on = own.is_none() && Some(part) != besides;
            found.extend(own);
            Ok(if goes_on { TreeNodeRecursion::Continue } else { TreeNodeRecursion::Jump })
        });
        found
    }
}

impl ProjectionDefinition {
    /// The time ranges that `question` asks for, if the slices can answer it for a connection in `zone`.
    pub fn answers(&self, question: &AggregateDemand, zone: &Zone) -> Option<TimeRanges> {
        let is_alike = self.table() == question.table && (self.zone == *zone || !self.follows_zone);
        is_alike.then(|| Match::new(&question.shape, &self.slices).ok()).flatten().map(|it| it.asked.times)
    }
}
