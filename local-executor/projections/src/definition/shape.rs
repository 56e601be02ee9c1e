//! The shape of an aggregate: its expressions over one input, which view matching compares with a slice layout.
//!
//! The input is a table, or a fact table with its dimensions joined to it. Its columns are unqualified. A window's
//! bounds, and the columns of the relations that are joined above the input, are qualified.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Aggregate, Expr, JoinType, LogicalPlan, LogicalPlanBuilder, lit};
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
    pub(crate) padding: Option<Padding>,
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

/// The input is on the right of a LEFT JOIN, which is the first of the shape's joins. That adds rows in which all of
/// its columns are NULL.
#[derive(Debug, Clone)]
pub(crate) struct Padding {
    /// The column that is TRUE in the input's own rows.
    pub(crate) marker: Column,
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
            padding: None,
            joins,
            late_filter,
            groups,
            aggregates: aggregates.collect::<Result<_, _>>()?,
        })
    }

    /// Like [`Self::new`], for an input that is left-joined on `on` to the first `kept` relations.
    pub(crate) fn padded(
        input: LogicalPlan,
        mut graph: JoinGraph,
        (kept, on): (usize, Vec<Expr>),
        marker: Column,
    ) -> Result<Self, Refusal> {
        let (mut rows, mut names) = (None::<LogicalPlanBuilder>, Vec::new());
        for relation in graph.relations.drain(..kept) {
            let kind = if relation.on.is_some() { JoinType::Left } else { JoinType::Inner };
            let on = conjunction(relation.on.clone().unwrap_or_default()).unwrap_or(lit(true));
            rows = Some(match rows {
                Some(rows) => rows.join_on(relation.renamed_plan()?, kind, [on])?,
                None => relation.renamed_plan()?.into(),
            });
            names.push(without_marks(relation.name.table()));
        }
        let Some(rows) = rows.filter(|_| graph.window.is_none()) else {
            return decline(Reason::ShapeMismatch, "The window is over the right side of a LEFT JOIN.");
        };
        let (row_filter, on): (Vec<_>, Vec<_>) = on.into_iter().partition(reads_only_the_row);
        let late_filter = std::mem::take(&mut graph.conditions);
        let mut shape = Self { row_filter, late_filter, padding: Some(Padding { marker }), ..Self::new(input, graph)? };
        let kept =
            JoinedRelation { name: names.join(", "), plan: rows.build()?, kind: JoinType::Right, on: conjunction(on) };
        shape.joins.insert(0, kept);
        Ok(shape)
    }

    /// The shape that takes the rows of `input` which pass `row_filter`, and asks nothing else of them.
    pub(crate) fn of_rows(input: LogicalPlan, row_filter: Vec<Expr>) -> Self {
        let (window, padding, joins, late_filter, groups, aggregates) = Default::default();
        Self { input, row_filter, window, padding, joins, late_filter, groups, aggregates }
    }

    /// All columns that its aggregates may read.
    pub(crate) fn schema(&self) -> hopgate_types::Result<DFSchema> {
        let is_padded = self.padding.is_some();
        // Beside joins its own columns are named with no qualifier, and a joined column of that name must not match.
        let own = self.input.schema().iter().map(|(qualifier, field)| {
            (
                qualifier.filter(|_| self.joins.is_empty()).cloned(),
                Arc::new(field.as_ref().clone().with_nullable(field.is_nullable() || is_padded)),
            )
        });
        let joined = self.joins.iter().flat_map(|join| join.plan.schema().iter());
        let joined =
            joined.map(|(qualifier, it)| (qualifier.cloned(), Arc::new(it.as_ref().clone().with_nullable(true))));
        let marker = self
            .padding
            .iter()
            .map(|it| (it.marker.relation.clone(), Arc::new(Field::new(&it.marker.name, DataType::Boolean, true))));
        // Only a merge lets a joined column have the name of an unqualified one.
        let mut schema = DFSchema::new_with_metadata(own.collect(), Default::default())?;
        schema.merge(&DFSchema::new_with_metadata(joined.chain(marker).collect(), Default::default())?);
        Ok(schema)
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
