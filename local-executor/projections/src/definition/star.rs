//! Reads a join graph as a star: chooses the fact table, and makes each other relation a dimension.

use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable};
use hopgate_aggregates::Sum;
use hopgate_exec::can_fail;
use hopgate_sql::{is_total_arithmetic, time_under};
use hopgate_types::Result;

use super::dimension::{Dimension, MOST_DIMENSIONS, columns_read, dimension_of};
use super::flatten::ShapeDepth;
use super::graph::JoinGraph;
use super::rooted::{RootedGraph, as_dimension};
use super::shape::{QueryShape, reads_only_the_row};
use super::slices::SliceLayout;
use crate::rewrite::{Refusal, decline};
use crate::{Reason, UnboundTable};

/// An aggregate over a fact table and its dimensions, of which there may be none.
#[derive(Debug, Clone)]
pub(crate) struct Star {
    pub(crate) graph: JoinGraph,
    pub(crate) fact: UnboundTable,
    pub(crate) dimensions: Vec<Dimension>,
    pub(crate) shape: QueryShape,
}

impl Star {
    /// Of the ways to read an aggregate as a star, the likeliest. If there is none, the first table that could be
    /// the facts says why.
    pub(crate) fn of(aggregate: &Aggregate) -> Result<Self, Refusal> {
        let mut tables = UnboundTable::all_in(&aggregate.input)?;
        // No table with a connector can be a dimension.
        tables.sort_by_key(|it| it.traits.is_managed);
        let (mut stars, mut refusals) = (Vec::new(), Vec::new());
        for (index, table) in tables.iter().enumerate() {
            if tables[..index].iter().any(|it| it.table == table.table) {
                continue;
            }
            let read = JoinGraph::of(aggregate, ShapeDepth::Table(table.table)).and_then(|graph| {
                Ok(graph.rooted_at(table.table)?.into_iter().map(|rooted| Self::around(&graph, rooted)).collect())
            });
            let is_no_root = read.is_err();
            for star in read.unwrap_or_else(|refusal| vec![Err(refusal)]) {
                match star {
                    Ok(star) => stars.push(star),
                    Err(Refusal::Broken(error)) => return Err(error.into()),
                    Err(declined) => refusals.push((is_no_root, declined)),
                }
            }
        }
        match (stars.into_iter().rev().max_by_key(Self::likelihood), refusals.into_iter().min_by_key(|it| it.0)) {
            (Some(star), _) => Ok(star),
            (None, Some((_, refusal))) => Err(refusal),
            (None, None) => decline(Reason::ShapeMismatch, "it reads none of the tables that CREATE TABLE makes"),
        }
    }

    /// The signs that its fact table is what the author takes for one, the strongest first. They do not depend on the
    /// tables' rows, so that a stored projection always opens with the same fact table.
    fn likelihood(&self) -> (bool, usize, usize) {
        let is_facts = |expr: &Expr| columns_read([expr]).iter().any(|it| dimension_of(it).is_none());
        let QueryShape { window, aggregates, .. } = &self.shape;
        let mut times = window.iter().map(|(_, time)| time).chain(self.shape.keys().into_iter().filter_map(time_under));
        let mut summed = aggregates.iter().filter(|it| it.func.inner().is::<Sum>()).flat_map(|it| &it.params.args);
        let keyed = self.dimensions.iter().filter(|it| it.is_unique).count();
        (self.fact.traits.has_watermark, keyed, usize::from(times.any(is_facts)) + usize::from(summed.any(is_facts)))
    }

    pub(crate) fn around(graph: &JoinGraph, mut rooted: RootedGraph) -> Result<Self, Refusal> {
        for relation in &rooted.graph.relations {
            match &relation.table {
                Err(obstacle) => {
                    return decline(
                        Reason::ShapeMismatch,
                        format!("a joined relation is no plain table. {}", obstacle.detail),
                    );
                }
                Ok(table) if !table.traits.is_managed => {
                    let name = &table.traits.name;
                    return decline(
                        Reason::ShapeMismatch,
                        format!(
                            "the dimension \"{name}\" has a connector or is a zipper table, which only the fact table may"
                        ),
                    );
                }
                Ok(_) => {}
            }
        }
        if rooted.graph.relations.len() > MOST_DIMENSIONS {
            return decline(Reason::ShapeMismatch, format!("it joins more than {MOST_DIMENSIONS} dimensions"));
        }
        let mut dimensions = Vec::new();
        while !rooted.graph.relations.is_empty() {
            dimensions.push(next_dimension(&mut rooted, dimensions.len())?);
        }
        Ok(Self { graph: graph.clone(), fact: rooted.fact.clone(), dimensions, shape: rooted.into_shape()? })
    }

    /// Decides how each join is stored, and adds to `slices` what that needs.
    ///
    /// A join to a PRIMARY KEY is stored as a left join with its marker as a key. The slices then answer the inner
    /// join, the left join, and a query that leaves the dimension out. But a join stays inner if it may be what shields
    /// an expression from the rows on which that fails.
    pub(crate) fn store_joins(&mut self, slices: &mut SliceLayout) -> Result<()> {
        let schema = self.shape.input.schema();
        for index in 0..self.dimensions.len() {
            let marker = self.dimensions[index].marker();
            let later = self.dimensions[index + 1..].iter().flat_map(Dimension::reads);
            let is_shield = slices.exprs().chain(later).any(|it| rejects_unmatched(it, index, schema));
            let dimension = &mut self.dimensions[index];
            dimension.is_left |= dimension.is_unique && !is_shield;
            if dimension.is_left {
                slices.filter.retain(|it| *it != marker);
                slices.keys.extend((!slices.keys.contains(&marker)).then_some(marker));
            }
        }
        if !self.dimensions.is_empty() {
            slices.add_counts(schema)?;
        }
        Ok(())
    }
}

/// Absorbs a relation that is joined by equalities to those absorbed so far, preferring one that is joined on its key.
fn next_dimension(rooted: &mut RootedGraph, number: usize) -> Result<Dimension, Refusal> {
    let (schema, mut joinable) = (rooted.schema()?, Vec::new());
    for (index, relation) in rooted.graph.relations.iter().enumerate() {
        let is_key = |condition: &Expr| {
            relation.key_pair(condition).filter(|(outer, _)| reads_only_the_row(outer)).is_some_and(|(outer, inner)| {
                let types = outer.get_type(&schema).ok().zip(inner.get_type(&relation.schema).ok());
                types.is_some_and(|(outer, inner)| !outer.is_nested() && outer == inner)
            })
        };
        let conditions = rooted.conditions_of(index);
        let mut keys: Vec<_> = (0..conditions.len()).filter(|place| is_key(&conditions[*place])).collect();
        let is_unique = relation.is_unique_under(keys.iter().map(|place| &conditions[*place]));
        let mut seen = Vec::new();
        keys.retain(|place| {
            let column = relation.key_pair(&conditions[*place]).and_then(|(_, inner)| relation.key_column(inner));
            !is_unique || column.filter(|it| !seen.contains(it)).map(|it| seen.push(it)).is_some()
        });
        let waits = relation.on.iter().flatten().any(|condition| {
            rooted.graph.relations.iter().any(|other| other.name != relation.name && other.is_read_by(condition))
        });
        joinable.extend((!keys.is_empty() && !waits).then_some((index, keys, is_unique)));
    }
    let Some((index, keys, is_unique)) = joinable.into_iter().rev().max_by_key(|it| it.2) else {
        let name = rooted.graph.relations.iter().find_map(|it| it.table.as_ref().ok()).map_or("", |it| &it.traits.name);
        return decline(
            Reason::ShapeMismatch,
            format!("the join to \"{name}\" has no equality between its columns and those of the other tables"),
        );
    };
    let relation = &rooted.graph.relations[index];
    let (source, is_left) = (relation.table.clone()?, relation.on.is_some());
    let mut dimension = Dimension {
        index: number,
        source,
        outer_keys: Vec::new(),
        inner_keys: Vec::new(),
        conditions: Vec::new(),
        is_left,
        is_unique,
    };
    for (outer, inner) in keys.iter().filter_map(|place| relation.key_pair(&rooted.conditions_of(index)[*place])) {
        dimension.outer_keys.push(outer.clone());
        dimension.inner_keys.push(as_dimension(inner, relation, &dimension)?);
    }
    let mut own =
        keys.iter().filter_map(|place| relation.key_pair(&rooted.conditions_of(index)[*place])).map(|it| it.1);
    let is_filter = |it: &Expr| it.any_column_refs() && it.column_refs().iter().all(|column| relation.owns(column));
    if own.any(|key| has_rejecting_part(key, &relation.schema, |_| false))
        && rooted.conditions_of(index).iter().any(is_filter)
    {
        let name = dimension.name();
        return decline(
            Reason::ShapeMismatch,
            format!("the key of \"{name}\" can fail on the rows that its condition leaves out"),
        );
    }
    let (absorbed, on) = rooted.begin_absorbing(index, &dimension, &keys)?;
    rooted.finish_absorbing(&absorbed, is_left.then(Vec::new))?;
    dimension.conditions = on.unwrap_or_default();
    if !dimension.conditions.iter().all(reads_only_the_row) {
        let name = dimension.name();
        return decline(
            Reason::ShapeMismatch,
            format!("the LEFT JOIN to \"{name}\" has a subquery or a window's bound in its ON"),
        );
    }
    Ok(dimension)
}

/// Whether some part of `expr` can fail on a row that a dimension has not matched. A function of one of the dimension's
/// columns is taken to be NULL there.
fn rejects_unmatched(expr: &Expr, dimension: usize, schema: &DFSchema) -> bool {
    fn is_null(expr: &Expr, dimension: usize) -> bool {
        match expr {
            Expr::Column(column) => dimension_of(&column.name) == Some(dimension),
            _ => (matches!(expr, Expr::Cast(_)) || is_total_arithmetic(expr)) && has_null_input(expr, dimension),
        }
    }
    fn has_null_input(expr: &Expr, dimension: usize) -> bool {
        let step =
            |it: &Expr| if is_null(it, dimension) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue };
        expr.apply_children(|child| Ok(step(child))).is_ok_and(|it| it == TreeNodeRecursion::Stop)
    }
    has_rejecting_part(expr, schema, |part| has_null_input(part, dimension))
}

/// Whether some part of `expr` that is not `exempt` can fail, other than by overflow.
fn has_rejecting_part(expr: &Expr, schema: &DFSchema, exempt: impl Fn(&Expr) -> bool) -> bool {
    let rejects = |part: &Expr| {
        if is_total_arithmetic(part) || exempt(part) {
            return Ok(false);
        }
        let alone = part.clone().map_children(|child| {
            let value = Placeholder::new_with_field("$1".into(), Some(child.to_field(schema)?.1));
            Ok(if child.as_literal().is_some() {
                Transformed::no(child)
            } else {
                Transformed::yes(Expr::Placeholder(value))
            })
        })?;
        Ok(can_fail(&alone.data, schema))
    };
    expr.exists(rejects).unwrap_or(true)
}
