//! The join graph: an aggregate over a list of relations, in a form that does not depend on how its joins were spelt.
//!
//! Its rows are the product of the inner relations, with the others left-joined to that in order, and then filtered by
//! the conditions. So an inner join's ON and WHERE are one list. Each relation's columns have its name as qualifier.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, DFSchemaRef, TableReference};
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator, lit};
use hopgate_exec::{Window, WindowSpec};
use hopgate_types::{Result, numbered};

use super::nulls::{assume_matched, rejects_nulls};
use super::shape::has_subquery;
use crate::{Decision, UnboundTable};

#[derive(Debug, Clone, Default)]
pub(crate) struct JoinGraph {
    pub(crate) relations: Vec<GraphRelation>,
    pub(crate) conditions: Vec<Expr>,
    /// The windows, and the wall time that they are over.
    pub(crate) window: Option<(WindowSpec, Expr)>,
    pub(crate) groups: Vec<Expr>,
    pub(crate) aggregates: Vec<Expr>,
    /// Whether a joined relation lies behind a security barrier.
    pub(crate) has_barrier: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct GraphRelation {
    pub(crate) name: TableReference,
    pub(crate) plan: LogicalPlan,
    /// The table that it scans, or why it is no plain table.
    pub(crate) table: Result<UnboundTable, Decision>,
    /// The plan's columns, and then the marker.
    pub(crate) schema: DFSchemaRef,
    /// The conditions of its LEFT JOIN. An inner relation has `None`.
    pub(crate) on: Option<Vec<Expr>>,
}

/// The name of a relation's marker: a column that is TRUE, and so NULL where a left join has found no row.
pub(crate) fn marker_name() -> String {
    numbered("matched", 0)
}

/// Whether this is the qualifier of a graph's relation.
pub(crate) fn is_joined(qualifier: &TableReference) -> bool {
    qualifier.table().starts_with(&numbered("", 0))
}

impl GraphRelation {
    pub(super) fn new(number: u64, plan: &LogicalPlan, table: Result<UnboundTable, Decision>) -> Result<Self> {
        let shown = table.as_ref().map_or("subquery", |it| &it.traits.name);
        let name = TableReference::bare(numbered("", 0) + &numbered(shown, number));
        let fields = plan.schema().fields().iter().enumerate().map(|(index, field)| match table {
            Ok(_) => field.as_ref().clone(),
            Err(_) => field.as_ref().clone().with_name(numbered(field.name(), index as u64 + 1)),
        });
        let fields = fields.chain([Field::new(marker_name(), DataType::Boolean, true)]);
        let fields = fields.map(|field| (Some(name.clone()), Arc::new(field.with_nullable(true))));
        let schema = Arc::new(DFSchema::new_with_metadata(fields.collect(), Default::default())?);
        Ok(Self { name, plan: plan.clone(), table, schema, on: None })
    }

    /// The plan's columns.
    pub(super) fn columns(&self) -> Vec<Expr> {
        self.schema.columns().into_iter().take(self.plan.schema().fields().len()).map(Expr::Column).collect()
    }

    pub(crate) fn marker(&self) -> Expr {
        Expr::Column(Column::new(Some(self.name.clone()), marker_name()))
    }

    pub(crate) fn owns(&self, column: &Column) -> bool {
        column.relation.as_ref() == Some(&self.name)
    }

    pub(crate) fn is_read_by(&self, expr: &Expr) -> bool {
        expr.exists(|part| Ok(part.try_as_col().is_some_and(|it| self.owns(it)))).unwrap_or(true)
    }

    /// The plan, with the columns of `schema`.
    pub(crate) fn renamed_plan(&self) -> Result<LogicalPlan> {
        let values = self.plan.schema().columns().into_iter().map(Expr::Column).chain([lit(true)]);
        let named = values.zip(self.schema.fields()).map(|(value, field)| value.alias(field.name()));
        Ok(LogicalPlanBuilder::from(self.plan.clone()).project(named)?.alias(self.name.clone())?.build()?)
    }

    /// If `condition` equates other relations' columns with this one's, the two sides: theirs, then its own.
    pub(crate) fn key_pair<'a>(&self, condition: &'a Expr) -> Option<(&'a Expr, &'a Expr)> {
        let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else { return None };
        let fits = |(outer, inner): &(&Expr, &Expr)| {
            let is_outer = outer.any_column_refs()
                && !self.is_read_by(outer)
                && !outer.column_refs().into_iter().any(Window::owns);
            is_outer && inner.any_column_refs() && inner.column_refs().iter().all(|it| self.owns(it))
        };
        [(&**left, &**right), (right, left)].into_iter().find(fits).filter(|_| !has_subquery(condition))
    }

    /// The column of the PRIMARY KEY that `inner` is, perhaps as a wider integer.
    pub(crate) fn key_column<'a>(&self, inner: &'a Expr) -> Option<&'a str> {
        let is_whole = |it: &Expr| it.get_type(&self.schema).is_ok_and(|it| it.is_integer());
        let column = match inner {
            Expr::Cast(cast) if is_whole(inner) && is_whole(&cast.expr) => cast.expr.try_as_col()?,
            other => other.try_as_col()?,
        };
        self.table.as_ref().ok()?.traits.primary_key.contains(&column.name).then_some(&column.name)
    }

    /// Whether at most one of its rows can meet the conditions, for any row of the other relations.
    pub(crate) fn is_unique_under<'a>(&self, conditions: impl IntoIterator<Item = &'a Expr>) -> bool {
        let fixed: Vec<_> = conditions.into_iter().filter_map(|it| self.key_column(self.key_pair(it)?.1)).collect();
        let key = self.table.as_ref().map_or(&[][..], |it| &it.traits.primary_key);
        !key.is_empty() && key.iter().all(|column| fixed.contains(&column.as_str()))
    }
}

impl JoinGraph {
    pub(crate) fn exprs(&self) -> impl Iterator<Item = &Expr> {
        let on = self.relations.iter().flat_map(|it| it.on.iter().flatten());
        let time = self.window.iter().map(|(_, time)| time);
        on.chain(&self.conditions).chain(time).chain(&self.groups).chain(&self.aggregates)
    }

    /// Applies `change` to each of its expressions.
    pub(crate) fn map_exprs(&mut self, change: impl Fn(Expr) -> Result<Expr>) -> Result<()> {
        let on = self.relations.iter_mut().flat_map(|it| it.on.iter_mut().flatten());
        let time = self.window.iter_mut().map(|(_, time)| time);
        for expr in on.chain(&mut self.conditions).chain(time).chain(&mut self.groups).chain(&mut self.aggregates) {
            *expr = change(std::mem::take(expr))?;
        }
        Ok(())
    }

    /// Makes inner each left join whose NULLs a condition rejects, and drops each that changes nothing.
    pub(super) fn simplify(&mut self) -> Result<()> {
        // A join's ON reads only the relations before it, so one pass from the last is enough.
        for index in (0..self.relations.len()).rev() {
            let relation = &self.relations[index];
            let Some(on) = &relation.on else { continue };
            let readers = |exprs: &mut dyn Iterator<Item = &Expr>| exprs.filter(|it| relation.is_read_by(it)).count();
            if self.conditions.iter().any(|it| rejects_nulls(it, relation)) {
                let marker = [relation.marker()];
                self.conditions.splice(..0, self.relations[index].on.take().into_iter().flatten());
                self.map_exprs(|expr| assume_matched(expr, &marker))?;
            } else if relation.is_unique_under(on) && readers(&mut self.exprs()) == readers(&mut on.iter()) {
                self.relations.remove(index);
            }
        }
        Ok(())
    }
}

/// Replaces the columns for which `with` gives an expression.
pub(crate) fn replace_columns(expr: Expr, with: impl Fn(&Column) -> Option<Expr>) -> Result<Expr> {
    let replaced = expr
        .transform_up(|part| Ok(part.try_as_col().and_then(&with).map_or(Transformed::no(part), Transformed::yes)))?;
    Ok(replaced.data)
}
