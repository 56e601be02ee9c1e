//! A join graph on its way to a shape: one relation is the fact table, and others are absorbed into it as dimensions.
//!
//!     relations   orders o, customers c             input       orders ⋈ customers
//!     conditions  o.customer = c.id           =>    row filter  customers.matched
//!     groups      c.id, c.segment                   groups      customer, customers.segment
//!
//! A projection's definition and the queries that are matched with it go through the same steps, so equal joins give
//! equal expressions. A dimension's key is spelt as the foreign key that it equals.

use std::sync::Arc;

use datafusion::arrow::datatypes::{FieldRef, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, ident};
use hopgate_exec::pipeline::Pipeline;
use hopgate_types::Result;
use uuid::Uuid;

use super::dimension::{Dimension, dimension_of};
use super::flatten::check_size;
use super::graph::{GraphRelation, JoinGraph, replace_columns};
use super::nulls::{assume_matched, only_if};
use super::shape::QueryShape;
use crate::rewrite::{Refusal, implied};
use crate::{Decision, Reason, UnboundTable};

#[derive(Debug, Clone)]
pub(crate) struct RootedGraph {
    /// Its relations are those that have not been absorbed.
    pub(crate) graph: JoinGraph,
    pub(crate) fact: UnboundTable,
    scan: LogicalPlan,
    /// The columns of the dimensions in the joined row.
    dimension_fields: Vec<FieldRef>,
    /// The markers of the dimensions that are inner-joined.
    pub(crate) matched: Vec<Expr>,
    /// Set if the fact table is left-joined: to how many of the first relations, on what, and its marker.
    pub(crate) padded: Option<((usize, Vec<Expr>), Column)>,
}

impl JoinGraph {
    /// The graph rooted at each place where it has `table` as an inner relation. Declines if there is none.
    pub(crate) fn rooted_at(&self, table: Uuid) -> Result<Vec<RootedGraph>, Refusal> {
        let mut rooted = Vec::new();
        let padded = "The table is on the right of a LEFT JOIN, which can add rows in which its columns are NULL.";
        let mut obstacle = Decision::new(Reason::ShapeMismatch, padded);
        for (index, relation) in self.relations.iter().enumerate() {
            match &relation.table {
                Ok(fact) if fact.table == table && relation.on.is_none() => rooted.push(self.rooted(index, fact)?),
                Err(_) if UnboundTable::all_in(&relation.plan)?.iter().all(|it| it.table != table) => {}
                Err(decision) => obstacle = decision.clone(),
                Ok(_) => {}
            }
        }
        if rooted.is_empty() { Err(obstacle.into()) } else { Ok(rooted) }
    }

    fn rooted(&self, index: usize, fact: &UnboundTable) -> Result<RootedGraph> {
        let mut graph = self.clone();
        let root = graph.relations.remove(index);
        let unqualified = |column: &Column| root.owns(column).then(|| ident(&column.name));
        graph.map_exprs(|expr| replace_columns(expr, unqualified))?;
        Ok(RootedGraph {
            graph,
            fact: fact.clone(),
            scan: root.plan,
            dimension_fields: Vec::new(),
            matched: Vec::new(),
            padded: None,
        })
    }

    /// Like [`Self::rooted_at`], but a query may also have the table on the right of a LEFT JOIN.
    pub(crate) fn roots_for_matching(&self, table: Uuid) -> Result<Vec<RootedGraph>, Refusal> {
        let is_own = |it: &GraphRelation| it.table.as_ref().is_ok_and(|it| it.table == table);
        let (index, refusal) = match (self.rooted_at(table), self.relations.iter().position(is_own)) {
            (Err(refusal @ Refusal::Declined(_)), Some(index)) => (index, refusal),
            (rooted, _) => return rooted,
        };
        let root = &self.relations[index];
        let (Ok(fact), Some(on), Expr::Column(marker)) = (&root.table, &root.on, root.marker()) else {
            return Err(refusal);
        };
        let unqualified = |column: &Column| (root.owns(column) && *column != marker).then(|| ident(&column.name));
        let mut graph = self.clone();
        graph.relations.remove(index);
        graph.map_exprs(|expr| replace_columns(expr, unqualified))?;
        let kept = index + graph.relations[index..].iter().filter(|it| it.on.is_none()).count();
        graph.relations.sort_by_key(|it| it.on.is_some());
        let on = on.iter().map(|it| replace_columns(it.clone(), unqualified)).collect::<Result<_>>()?;
        Ok(vec![RootedGraph { graph, padded: Some(((kept, on), marker)), ..self.rooted(index, fact)? }])
    }
}

impl RootedGraph {
    /// The conditions on which a relation may be joined.
    pub(crate) fn conditions_of(&self, index: usize) -> &[Expr] {
        self.graph.relations[index].on.as_ref().unwrap_or(&self.graph.conditions)
    }

    /// The columns of the joined row so far.
    pub(crate) fn schema(&self) -> Result<DFSchema> {
        let fields = self.fact.schema.fields().iter().chain(&self.dimension_fields);
        Ok(DFSchema::try_from(Arc::new(Schema::new(fields.cloned().collect::<Vec<_>>())))?)
    }

    /// Adds a dimension's columns to the joined row, with the types that `table` has for them.
    pub(crate) fn add_columns(&mut self, dimension: &Dimension, table: &Schema) {
        let known = std::mem::take(&mut self.dimension_fields);
        let new = dimension.fields(table).into_iter().filter(|it| known.iter().all(|known| known.name() != it.name()));
        self.dimension_fields = known.iter().cloned().chain(new).collect();
    }

    /// Takes a relation out of the graph to become `dimension`, without the conditions at the places `keys`, which are
    /// the join's. For a left join it returns the rest of ON. [`Self::finish_absorbing`] must follow.
    pub(crate) fn begin_absorbing(
        &mut self,
        index: usize,
        dimension: &Dimension,
        keys: &[usize],
    ) -> Result<(AbsorbedRelation, Option<Vec<Expr>>), Refusal> {
        let mut relation = self.graph.relations.remove(index);
        self.add_columns(dimension, relation.plan.schema().as_arrow());
        let (mut on, schema, mut equals) = (relation.on.take(), self.schema()?, Vec::new());
        let conditions = on.as_mut().unwrap_or(&mut self.graph.conditions);
        for (outer, inner) in keys.iter().filter_map(|place| relation.key_pair(&conditions[*place])) {
            let data_type = inner.get_type(&relation.schema)?;
            // Two floats can be equal and still differ, as 0 and -0 do.
            if let Some(column) = inner.try_as_col().filter(|_| !data_type.is_floating())
                && outer.get_type(&schema)? == data_type
            {
                equals.push((column.clone(), outer.clone()));
            }
        }
        let mut places = 0..;
        conditions.retain(|_| places.next().is_some_and(|place| !keys.contains(&place)));
        let absorbed = AbsorbedRelation { relation, dimension: dimension.clone(), equals };
        let Some(on) = on else { return Ok((absorbed, None)) };
        check_size(&on, |column| absorbed.key_of(column))?;
        let on = on
            .into_iter()
            .map(|it| replace_columns(it, |column| absorbed.value_of(column)))
            .collect::<Result<Vec<_>>>()?;
        // The optimizer copies conditions on the foreign key into ON, where they change nothing.
        let own = on
            .into_iter()
            .filter(|it| it.column_refs().iter().any(|it| absorbed.has(it)) || !implied(&self.graph.conditions, it));
        let own = own.collect();
        Ok((absorbed, Some(own)))
    }

    /// Restates the graph over the dimension's columns. An inner join has no `guards`. A left join's are further
    /// conditions, without which the dimension's row does not count as a match.
    pub(crate) fn finish_absorbing(
        &mut self,
        absorbed: &AbsorbedRelation,
        guards: Option<Vec<Expr>>,
    ) -> Result<(), Refusal> {
        check_size(self.graph.exprs(), |column| {
            guards
                .iter()
                .flatten()
                .filter(|_| absorbed.relation.owns(column))
                .chain(absorbed.key_of(column))
                .collect::<Vec<_>>()
        })?;
        let marker = absorbed.dimension.marker();
        let restated = |column: &Column| {
            let (value, guards) = (absorbed.value_of(column)?, guards.clone().unwrap_or_default());
            let is_guarded = !guards.is_empty() || absorbed.key_of(column).is_some();
            Some(if is_guarded { only_if([vec![marker.clone()], guards].concat(), value) } else { value })
        };
        let is_key = |it: &Expr| it.try_as_col().is_some_and(|it| absorbed.key_of(it).is_some());
        self.graph.map_exprs(|expr| {
            // A key is NULL just where the join has found no row.
            let tests = expr.transform_down(|part| {
                let marker = || Box::new(absorbed.relation.marker());
                Ok(match &part {
                    Expr::IsNull(it) if is_key(it) => {
                        Transformed::new(Expr::IsNull(marker()), true, TreeNodeRecursion::Jump)
                    }
                    Expr::IsNotNull(it) if is_key(it) => {
                        Transformed::new(Expr::IsNotNull(marker()), true, TreeNodeRecursion::Jump)
                    }
                    _ => Transformed::no(part),
                })
            })?;
            replace_columns(tests.data, restated)
        })?;
        if guards.is_none() {
            self.matched.push(marker.clone());
            self.graph.conditions.extend((!self.graph.conditions.contains(&marker)).then_some(marker));
        }
        Ok(self.graph.map_exprs(|expr| assume_matched(expr, &self.matched))?)
    }

    pub(crate) fn into_shape(self) -> Result<QueryShape, Refusal> {
        let input = if self.dimension_fields.is_empty() { self.scan.clone() } else { Pipeline::input(self.schema()?) };
        match self.padded {
            Some((join, marker)) => QueryShape::padded(input, self.graph, join, marker),
            None => QueryShape::new(input, self.graph),
        }
    }
}

/// A relation of the graph that has become a dimension.
pub(crate) struct AbsorbedRelation {
    relation: GraphRelation,
    dimension: Dimension,
    /// Its key columns, each with the outer expression that it equals.
    equals: Vec<(Column, Expr)>,
}

impl AbsorbedRelation {
    fn key_of(&self, column: &Column) -> Option<&Expr> {
        self.equals.iter().find(|(key, _)| key == column).map(|(_, outer)| outer)
    }

    fn has(&self, column: &Column) -> bool {
        dimension_of(&column.name) == Some(self.dimension.index)
    }

    /// What one of its columns is in the joined row, where the join has found a row.
    fn value_of(&self, column: &Column) -> Option<Expr> {
        let own = || ident(self.dimension.column_name(&column.name));
        self.relation.owns(column).then(|| self.key_of(column).cloned().unwrap_or_else(own))
    }
}

/// An expression over `relation`, as one over the dimension's columns of the joined row.
pub(crate) fn as_dimension(expr: &Expr, relation: &GraphRelation, dimension: &Dimension) -> Result<Expr> {
    replace_columns(expr.clone(), |column| relation.owns(column).then(|| ident(dimension.column_name(&column.name))))
}
