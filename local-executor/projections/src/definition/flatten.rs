//! Reduces an aggregate and everything below it to a [`JoinGraph`].
//!
//!     Aggregate [e.s], [SUM(e.twice)]
//!       Alias e                                   relations   t
//!         Projection site AS s, 2 * n AS twice    conditions  t.n > 0
//!           Filter n > 0                     =>   groups      t.site
//!             Scan t                              aggregates  SUM(2 * t.n)
//!
//! Aliases, views, column order, the place of a filter and the nesting of joins are normalized away. A side of a join
//! that is anything else, such as a union or another aggregate, stays whole as one relation.

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeIterator, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, NullEquality};
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Aggregate, Expr, Join, JoinType, LogicalPlan, Operator, ident};
use hopgate_exec::{Window, can_fail, checkpoint};
use hopgate_sql::is_barrier;
use hopgate_types::marked;
use uuid::Uuid;

use super::graph::{GraphRelation, JoinGraph};
use super::nulls::{is_null_without, only_if, rejects_nulls};
use super::shape::{has_subquery, is_of_input};
use super::slices::filtered;
use crate::rewrite::{Refusal, decline};
use crate::{Decision, Reason, UnboundTable};

/// Where flattening a plan stops.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ShapeDepth {
    /// Stops at the scans of tables. A window counts only if it is over this one.
    Table(Uuid),
    /// Stops at the input of a window, whatever plan that is.
    Window,
}

/// Limits the size of an inlined expression, which doubles with each subquery that uses a column twice.
const MOST_NODES: usize = 5000;

/// The graph of a plan, and each of the plan's output columns as an expression over that graph.
type FlatPlan = (JoinGraph, Vec<Expr>);

struct Flattener {
    reach: ShapeDepth,
    relations: u64,
    has_window: bool,
}

impl JoinGraph {
    pub(crate) fn of(aggregate: &Aggregate, reach: ShapeDepth) -> Result<Self, Refusal> {
        let (mut graph, columns) = Flattener { reach, relations: 0, has_window: false }.flatten(&aggregate.input)?;
        let inlined = |expr: &Expr| inline(expr, aggregate.input.schema(), &columns);
        graph.groups = aggregate.group_expr.iter().map(inlined).collect::<Result<_, _>>()?;
        graph.aggregates = aggregate.aggr_expr.iter().map(inlined).collect::<Result<_, _>>()?;
        graph.simplify()?;
        Ok(graph)
    }
}

impl Flattener {
    fn flatten(&mut self, plan: &LogicalPlan) -> Result<FlatPlan, Refusal> {
        match plan {
            LogicalPlan::SubqueryAlias(alias) => {
                let (mut graph, columns) = self.flatten(&alias.input)?;
                graph.has_barrier |= is_barrier(plan)
                    && self.reach != ShapeDepth::Window
                    && !matches!(&graph.relations[..], [only] if self.is_wanted(only));
                Ok((graph, columns))
            }
            LogicalPlan::Sort(sort) if sort.fetch.is_none() => self.flatten(&sort.input),
            LogicalPlan::Projection(projection) => {
                let (graph, below) = self.flatten(&projection.input)?;
                let columns = projection.expr.iter().map(|expr| inline(expr, projection.input.schema(), &below));
                Ok((graph, columns.collect::<Result<_, _>>()?))
            }
            LogicalPlan::Filter(filter) => {
                let (mut graph, columns) = self.flatten(&filter.input)?;
                check_barrier(&graph, [&filter.predicate], filter.input.schema())?;
                graph.conditions.extend(split_conjunction_owned(inline(
                    &filter.predicate,
                    filter.input.schema(),
                    &columns,
                )?));
                Ok((graph, columns))
            }
            LogicalPlan::Join(join) if self.reach != ShapeDepth::Window => self.join(join),
            _ if let Some(window) = Window::of(plan) => self.window(window),
            _ if let Some(table) = UnboundTable::of(plan).filter(|_| self.reach != ShapeDepth::Window) => {
                self.relation(plan, Ok(table.clone()))
            }
            _ => {
                let node = plan.display().to_string();
                let node = node.split(':').next().unwrap_or_default();
                decline(Reason::ShapeMismatch, format!("A {node} stands between the aggregate and the table."))
            }
        }
    }

    fn is_wanted(&self, relation: &GraphRelation) -> bool {
        relation.table.as_ref().is_ok_and(|it| self.reach == ShapeDepth::Table(it.table))
    }

    fn relation(&mut self, plan: &LogicalPlan, table: Result<UnboundTable, Decision>) -> Result<FlatPlan, Refusal> {
        self.relations += 1;
        let relation = GraphRelation::new(self.relations, plan, table)?;
        let columns = relation.columns();
        Ok((JoinGraph { relations: vec![relation], ..JoinGraph::default() }, columns))
    }

    fn window(&mut self, window: &Window) -> Result<FlatPlan, Refusal> {
        let input = window.input();
        let misplaced = || decline(Reason::ShapeMismatch, "The window is over another window or a joined table.");
        let (mut graph, mut columns) = match self.reach {
            ShapeDepth::Table(_) => self.flatten(input)?,
            ShapeDepth::Window if !input.schema().columns().iter().all(is_of_input) => return misplaced(),
            ShapeDepth::Window => {
                let (graph, _) = self.relation(input, Err(Decision::new(Reason::ShapeMismatch, "")))?;
                (graph, input.schema().columns().into_iter().map(Expr::Column).collect())
            }
        };
        if self.has_window || self.reach != ShapeDepth::Window && !graph.relations.iter().any(|it| self.is_wanted(it)) {
            return misplaced();
        }
        self.has_window = true;
        graph.window = Some((window.spec(), inline(window.time(), input.schema(), &columns)?));
        columns.extend(Window::bounds());
        Ok((graph, columns))
    }

    /// Flattens one side of a join and applies `finish` to it. If either declines, the side stays whole.
    fn side(
        &mut self,
        plan: &LogicalPlan,
        finish: impl Fn(FlatPlan) -> Result<FlatPlan, Refusal>,
    ) -> Result<FlatPlan, Refusal> {
        let had_window = self.has_window;
        match self.flatten(plan).and_then(&finish) {
            Err(Refusal::Declined(_)) if !plan.all_out_ref_exprs().is_empty() => {
                decline(Reason::ShapeMismatch, "The joined relation refers to the outer query.")
            }
            Err(Refusal::Declined(obstacle)) => {
                self.has_window = had_window;
                finish(self.relation(plan, Err(obstacle))?)
            }
            outcome => outcome,
        }
    }

    fn join(&mut self, join: &Join) -> Result<FlatPlan, Refusal> {
        let on = |columns: &[Expr]| -> Result<Vec<Expr>, Refusal> {
            let equalities = join.on.iter().map(|(left, right)| left.clone().eq(right.clone()));
            let on = conjunction(equalities.chain(join.filter.clone())).map(|on| inline(&on, &join.schema, columns));
            Ok(on.transpose()?.map(split_conjunction_owned).unwrap_or_default())
        };
        if matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti)
            && let Some(joined) = with_distinct_keys(join)?
        {
            return self.semi_join(join, joined);
        }
        let is_swapped = join.join_type == JoinType::Right;
        let in_order = |kept: &[Expr], other: &[Expr]| if is_swapped { [other, kept] } else { [kept, other] }.concat();
        let (kept, other) = if is_swapped { (&join.right, &join.left) } else { (&join.left, &join.right) };
        if !matches!(join.join_type, JoinType::Inner | JoinType::Left | JoinType::Right)
            || join.null_equality != NullEquality::NullEqualsNothing
        {
            let kind = join.join_type.to_string().to_uppercase();
            return decline(
                Reason::ShapeMismatch,
                format!("A {kind} join stands between the aggregate and the table."),
            );
        }
        let (mut graph, own) = self.side(kept, Ok)?;
        let (joined, theirs) = self.side(other, |(mut side, columns)| {
            let on = on(&in_order(&own, &columns))?;
            if join.join_type != JoinType::Inner {
                return left_joined(side, columns, on);
            }
            side.conditions.extend(on);
            Ok((side, columns))
        })?;
        graph.relations.extend(joined.relations);
        graph.conditions.extend(joined.conditions);
        (graph.window, graph.has_barrier) = (graph.window.or(joined.window), graph.has_barrier || joined.has_barrier);
        check_barrier(
            &graph,
            join.on.iter().flat_map(|(left, right)| [left, right]).chain(&join.filter),
            &join.schema,
        )?;
        Ok((graph, in_order(&own, &theirs)))
    }

    /// Flattens EXISTS or NOT EXISTS as a join with the subquery's distinct keys.
    fn semi_join(&mut self, join: &Join, (keys, on): (LogicalPlan, Vec<Expr>)) -> Result<FlatPlan, Refusal> {
        if !join.right.all_out_ref_exprs().is_empty() {
            return decline(Reason::ShapeMismatch, "The joined relation refers to the outer query.");
        }
        let (mut graph, own) = self.side(&join.left, Ok)?;
        let obstacle = Decision::new(Reason::ShapeMismatch, "It is in a subquery of EXISTS or IN.");
        let (mut side, theirs) = self.relation(&keys, Err(obstacle))?;
        let (schema, columns) = (join.left.schema().join(keys.schema())?, [&own[..], &theirs].concat());
        check_barrier(&graph, &on, &schema)?;
        let on = on.iter().map(|it| inline(it, &schema, &columns)).collect::<Result<Vec<_>, _>>()?;
        if join.join_type == JoinType::LeftSemi {
            graph.conditions.extend(on);
        } else {
            side.relations[0].on = Some(on);
            graph.conditions.push(side.relations[0].marker().is_null());
        }
        graph.relations.extend(side.relations);
        Ok((graph, own))
    }
}

/// The distinct values of the right side's keys, and the join's conditions over those. Returns `None` if a condition
/// on both sides is no equality, so that a row might match several of them.
fn with_distinct_keys(join: &Join) -> Result<Option<(LogicalPlan, Vec<Expr>)>, Refusal> {
    let reads_only = |side: &LogicalPlan, expr: &Expr| expr.column_refs().iter().all(|it| side.schema().has_column(it));
    let equalities = join.on.iter().map(|(left, right)| left.clone().eq(right.clone()));
    let (mut keys, mut own, mut on) = (Vec::new(), Vec::new(), Vec::new());
    for condition in equalities.chain(join.filter.clone().into_iter().flat_map(split_conjunction_owned)) {
        let sides = match &condition {
            Expr::BinaryExpr(it) if it.op == Operator::Eq => vec![(&it.left, &it.right), (&it.right, &it.left)],
            _ => Vec::new(),
        };
        if reads_only(&join.left, &condition) {
            on.push(condition);
        } else if reads_only(&join.right, &condition) {
            own.push(condition);
        } else if let Some((outer, inner)) =
            sides.into_iter().find(|(outer, inner)| reads_only(&join.left, outer) && reads_only(&join.right, inner))
        {
            let name = marked("key");
            keys.push(inner.clone().alias(&name));
            on.push(Expr::clone(outer).eq(ident(name)));
        } else {
            return Ok(None);
        }
    }
    if keys.is_empty() || join.null_equality != NullEquality::NullEqualsNothing {
        return Ok(None);
    }
    let rows = filtered(join.right.as_ref().clone(), own)?;
    Ok(Some((LogicalPlan::Aggregate(Aggregate::try_new(rows.into(), keys, Vec::new())?), on)))
}

/// Declines a condition above a view of joined tables if it can fail. Its error could show a row that the view hides.
fn check_barrier<'a>(
    below: &JoinGraph,
    conditions: impl IntoIterator<Item = &'a Expr>,
    schema: &DFSchema,
) -> Result<(), Refusal> {
    if below.has_barrier && conditions.into_iter().any(|it| can_fail(it, schema)) {
        return decline(Reason::ShapeMismatch, "A condition that can fail cannot pass the join of a view.");
    }
    Ok(())
}

/// Turns the right side of a LEFT JOIN into a chain of left joins, one for each of its relations.
///
/// An inner join within the side becomes a left join too, and the side's columns are NULL unless it has matched. That
/// keeps the number of rows only if each of those joins is on a PRIMARY KEY.
fn left_joined(mut side: JoinGraph, columns: Vec<Expr>, on: Vec<Expr>) -> Result<FlatPlan, Refusal> {
    let is_whole = matches!(&side.relations[..], [only] if only.table.is_err()) && side.conditions.is_empty();
    if side.window.is_some() || !is_whole && side.conditions.iter().chain(&columns).any(has_subquery) {
        return decline(Reason::ShapeMismatch, "The right side of a LEFT JOIN has a window or a subquery.");
    }
    let mut pending: Vec<_> = on.into_iter().chain(std::mem::take(&mut side.conditions)).collect();
    let (mut unplaced, mut guards) = (std::mem::take(&mut side.relations), Vec::new());
    let needs_keys = unplaced.iter().filter(|it| it.on.is_none()).count() > 1;
    while !unplaced.is_empty() {
        let is_ready = |condition: &Expr, next: &GraphRelation| {
            unplaced.iter().all(|it| it.name == next.name || !it.is_read_by(condition))
        };
        let next = unplaced.iter().position(|next| match &next.on {
            // It must not match where the relations before it have not.
            Some(on) => {
                on.iter().all(|it| is_ready(it, next))
                    && side.relations.iter().any(|placed| on.iter().any(|it| rejects_nulls(it, placed)))
            }
            None => !needs_keys || next.is_unique_under(pending.iter().filter(|it| is_ready(it, next))),
        });
        let Some(next) = next else {
            return decline(
                Reason::ShapeMismatch,
                "The right side of a LEFT JOIN has a join that is not on a PRIMARY KEY.",
            );
        };
        let mut relation = unplaced.remove(next);
        if relation.on.is_none() {
            let own = pending.extract_if(.., |condition| !unplaced.iter().any(|it| it.is_read_by(condition)));
            relation.on = Some(own.collect());
            guards.push(relation.marker());
        }
        side.relations.push(relation);
    }
    if !pending.is_empty() || needs_keys && side.relations.iter().any(|it| !it.is_unique_under(it.on.iter().flatten()))
    {
        return decline(
            Reason::ShapeMismatch,
            "The right side of a LEFT JOIN has a join that is not on a PRIMARY KEY.",
        );
    }
    let guarded = columns.into_iter().map(|column| {
        if !needs_keys && side.relations.iter().any(|it| is_null_without(&column, it)) {
            column
        } else {
            only_if(guards.clone(), column)
        }
    });
    let columns = guarded.collect();
    Ok((side, columns))
}

/// Replaces each column of `schema` in `expr` by its expression in `columns`.
fn inline(expr: &Expr, schema: &DFSchema, columns: &[Expr]) -> Result<Expr, Refusal> {
    if expr.is_volatile() {
        return decline(
            Reason::NonDeterministic,
            format!("{} gives another value each time.", crate::rewrite::shown(expr)),
        );
    }
    let correlated = expr.exists(|part| {
        Ok(match part {
            Expr::OuterReferenceColumn(..) => true,
            Expr::ScalarSubquery(it) => !it.outer_ref_columns.is_empty(),
            Expr::InSubquery(it) => !it.subquery.outer_ref_columns.is_empty(),
            Expr::Exists(it) => !it.subquery.outer_ref_columns.is_empty(),
            Expr::SetComparison(it) => !it.subquery.outer_ref_columns.is_empty(),
            _ => false,
        })
    })?;
    if correlated {
        return decline(Reason::ShapeMismatch, "A subquery refers to the query around it.");
    }
    check_size([expr], |column| schema.index_of_column(column).ok().map(|index| &columns[index]))?;
    let inlined = expr.clone().transform_up(|part| match part {
        Expr::Column(column) => Ok(Transformed::yes(columns[schema.index_of_column(&column)?].clone())),
        Expr::Alias(alias) => Ok(Transformed::yes(*alias.expr)),
        other => Ok(Transformed::no(other)),
    })?;
    Ok(inlined.data)
}

/// Declines if one of `exprs` would be too large with `value_of` its columns in their places.
pub(super) fn check_size<'a, V: IntoIterator<Item = &'a Expr>>(
    exprs: impl IntoIterator<Item = &'a Expr>,
    value_of: impl Fn(&Column) -> V,
) -> Result<(), Refusal> {
    checkpoint()?;
    for expr in exprs {
        let mut nodes = 0;
        let mut count = |_: &Expr| {
            nodes += 1;
            Ok(if nodes > MOST_NODES { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
        };
        expr.apply(|part| {
            part.try_as_col().into_iter().flat_map(&value_of).apply_until_stop(|it| it.apply(&mut count))
        })?;
        if nodes > MOST_NODES {
            return decline(Reason::ShapeMismatch, "An expression is too large once its columns are written out.");
        }
    }
    Ok(())
}
