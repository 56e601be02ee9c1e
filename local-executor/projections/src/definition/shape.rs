//! The shape of an aggregate: its expressions over one input, which view matching compares with a slice layout.
//!
//! The input is a table, or a fact table with its dimensions joined to it. Its columns are unqualified. A window's
//! bounds, and the columns of the relations that are joined above the input, are qualified.

use datafusion::common::Column;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Aggregate, Expr, JoinType, LogicalPlan};
use hopgate_exec::{Window, WindowSpec};
use hopgate_types::without_marks;

use super::flatten::ShapeDepth;
use super::graph::{JoinGraph, is_joined};
use crate::Reason;
use crate::rewrite::{Refusal, decline};

#[derive(Debug, Clone)]
pub(crate) struct QueryShape {
    pub(crate) input: LogicalPlan,
    /// The conditions that read the input's row and nothing else.
    pub(crate) row_filter: Vec<Expr>,
    /// The windows, and the wall time that they are over.
    pub(crate) window: Option<(WindowSpec, Expr)>,
    pub(crate) joins: Vec<JoinedRelation>,
    /// The conditions that read a window's bounds, a joined relation or a subquery.
    pub(crate) late_filter: Vec<Expr>,
    pub(crate) groups: Vec<Expr>,
    pub(crate) aggregates: Vec<AggregateFunction>,
}

/// A relation that the input's rows are joined with.
#[derive(Debug, Clone)]
pub(crate) struct JoinedRelation {
    /// Its name in messages.
    pub(crate) name: String,
    pub(crate) plan: LogicalPlan,
    pub(crate) kind: JoinType,
    pub(crate) on: Option<Expr>,
}

/// Whether a column belongs to the shape's input, and not to a window or a joined relation.
pub(crate) fn is_of_input(column: &Column) -> bool {
    !Window::owns(column) && !column.relation.as_ref().is_some_and(is_joined)
}

pub(crate) fn has_subquery(expr: &Expr) -> bool {
    let is_subquery = |part: &Expr| {
        matches!(part, Expr::ScalarSubquery(_) | Expr::InSubquery(_) | Expr::Exists(_) | Expr::SetComparison(_))
    };
    expr.exists(|part| Ok(is_subquery(part))).unwrap_or(true)
}

pub(crate) fn reads_only_the_row(expr: &Expr) -> bool {
    !has_subquery(expr) && expr.column_refs().into_iter().all(is_of_input)
}

impl QueryShape {
    /// The shape of an aggregate over windows, whose input is the windows' input.
    pub(crate) fn over_window(aggregate: &Aggregate) -> Result<Self, Refusal> {
        let mut graph = JoinGraph::of(aggregate, ShapeDepth::Window)?;
        let input = graph.relations.remove(0).plan;
        Self::new(input, graph)
    }

    /// The expressions of `graph` read the columns of `input`, and its relations are those that are joined above that.
    pub(crate) fn new(input: LogicalPlan, graph: JoinGraph) -> Result<Self, Refusal> {
        let JoinGraph { relations, conditions, window, groups, aggregates, .. } = graph;
        if window.as_ref().is_some_and(|(_, time)| !reads_only_the_row(time)) {
            return decline(Reason::ShapeMismatch, "The window is over another window or a joined table.");
        }
        let (row_filter, mut late_filter): (Vec<_>, Vec<_>) = conditions.into_iter().partition(reads_only_the_row);
        let mut joins = Vec::new();
        for (index, relation) in relations.iter().enumerate() {
            let is_own = |condition: &mut Expr| {
                relation.is_read_by(condition)
                    && !has_subquery(condition)
                    && !relations[index + 1..].iter().any(|it| it.is_read_by(condition))
            };
            let (kind, on) = match &relation.on {
                Some(on) => (JoinType::Left, conjunction(on.iter().cloned())),
                None => (JoinType::Inner, conjunction(late_filter.extract_if(.., is_own))),
            };
            joins.push(JoinedRelation {
                name: without_marks(relation.name.table()),
                plan: relation.renamed_plan()?,
                kind,
                on,
            });
        }
        let aggregates = aggregates.into_iter().map(|expr| match expr {
            Expr::AggregateFunction(call) => Ok(call),
            other => decline(Reason::ShapeMismatch, format!("{other} is no plain aggregate.")),
        });
        Ok(Self {
            input,
            row_filter,
            window,
            joins,
            late_filter,
            groups,
            aggregates: aggregates.collect::<Result<_, _>>()?,
        })
    }

    /// The expressions that are grouped by, in any grouping set.
    pub(crate) fn keys(&self) -> Vec<&Expr> {
        let each = self.groups.iter().flat_map(|group| match group {
            Expr::GroupingSet(sets) => sets.distinct_expr(),
            key => vec![key],
        });
        each.collect()
    }
}
