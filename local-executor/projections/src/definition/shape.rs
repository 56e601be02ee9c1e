//! Reduces an aggregate and everything below it to expressions over one input.
//!
//!     Aggregate [e.s], [SUM(e.twice)]
//!       Alias e                                   input       t
//!         Projection site AS s, 2 * n AS twice    filter      n > 0
//!           Filter n > 0                     =>   groups      site
//!             Scan t                              aggregates  SUM(2 * n)
//!
//! Aliases, views, column order and the place of a filter are normalized away, so two spellings of one query have one
//! shape. A table's columns are unqualified. A window's bounds and the columns of a dimension (a joined relation) are
//! qualified.

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, NullEquality, TableReference};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Aggregate, Expr, Join, JoinType, LogicalPlan, LogicalPlanBuilder};
use hopgate_exec::{Window, WindowSpec, checkpoint};
use uuid::Uuid;

use crate::rewrite::{Refusal, decline};
use crate::{Reason, UnboundTable};

/// Where flattening a plan stops: at the scan of this table, or at a window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ShapeDepth {
    Table(Uuid),
    /// Stops at the input of a window, whatever plan that is.
    Window,
}

/// An aggregate in the normal form that view matching compares.
#[derive(Debug, Clone)]
pub(crate) struct QueryShape {
    pub(crate) input: LogicalPlan,
    /// The conditions that read the input's row and nothing else.
    pub(crate) row_filter: Vec<Expr>,
    /// The windows, and the wall time that they are over.
    pub(crate) window: Option<(WindowSpec, Expr)>,
    pub(crate) joins: Vec<JoinedRelation>,
    /// The conditions that read a window's bounds, a dimension or a subquery.
    pub(crate) late_filter: Vec<Expr>,
    pub(crate) groups: Vec<Expr>,
    pub(crate) aggregates: Vec<AggregateFunction>,
}

/// A relation that the input's rows are joined with.
#[derive(Debug, Clone)]
pub(crate) struct JoinedRelation {
    pub(crate) plan: LogicalPlan,
    pub(crate) kind: JoinType,
    pub(crate) on: Option<Expr>,
}

/// Limits the size of an inlined expression, which doubles with each subquery that uses a column twice.
const MOST_NODES: usize = 5000;

const DIMENSION: &str = "dimension ";

/// Whether a column belongs to the shape's input, and not to a window or a dimension.
pub(crate) fn is_of_input(column: &Column) -> bool {
    !Window::owns(column) && column.relation.as_ref().is_none_or(|relation| !relation.table().starts_with(DIMENSION))
}

pub(crate) fn reads_only_the_row(expr: &Expr) -> bool {
    let reads_more = |part: &Expr| match part {
        Expr::Column(column) => !is_of_input(column),
        Expr::ScalarSubquery(_) | Expr::InSubquery(_) | Expr::Exists(_) | Expr::SetComparison(_) => true,
        _ => false,
    };
    expr.exists(|part| Ok(reads_more(part))).is_ok_and(|more| !more)
}

impl QueryShape {
    pub(crate) fn of(aggregate: &Aggregate, reach: ShapeDepth) -> Result<Self, Refusal> {
        let (mut shape, columns) = flatten(&aggregate.input, reach)?;
        let inlined = |expr: &Expr| inline(expr, aggregate.input.schema(), &columns);
        shape.groups = aggregate.group_expr.iter().map(inlined).collect::<Result<_, _>>()?;
        for expr in &aggregate.aggr_expr {
            match inlined(expr)? {
                Expr::AggregateFunction(call) => shape.aggregates.push(call),
                other => return decline(Reason::ShapeMismatch, format!("{other} is no plain aggregate.")),
            }
        }
        Ok(shape)
    }

    /// The expressions that are grouped by, in any grouping set.
    pub(crate) fn keys(&self) -> Vec<&Expr> {
        let each = self.groups.iter().flat_map(|group| match group {
            Expr::GroupingSet(sets) => sets.distinct_expr(),
            key => vec![key],
        });
        each.collect()
    }

    fn over(input: &LogicalPlan) -> Self {
        Self {
            input: input.clone(),
            row_filter: Vec::new(),
            window: None,
            joins: Vec::new(),
            late_filter: Vec::new(),
            groups: Vec::new(),
            aggregates: Vec::new(),
        }
    }
}

/// The shape of `plan`, and each output column of `plan` as an expression over that shape.
fn flatten(plan: &LogicalPlan, reach: ShapeDepth) -> Result<(QueryShape, Vec<Expr>), Refusal> {
    match plan {
        LogicalPlan::SubqueryAlias(alias) => flatten(&alias.input, reach),
        LogicalPlan::Sort(sort) if sort.fetch.is_none() => flatten(&sort.input, reach),
        LogicalPlan::Projection(projection) => {
            let (shape, below) = flatten(&projection.input, reach)?;
            let columns = projection.expr.iter().map(|expr| inline(expr, projection.input.schema(), &below));
            Ok((shape, columns.collect::<Result<_, _>>()?))
        }
        LogicalPlan::Filter(filter) => {
            let (mut shape, columns) = flatten(&filter.input, reach)?;
            for condition in split_conjunction_owned(inline(&filter.predicate, filter.input.schema(), &columns)?) {
                if reads_only_the_row(&condition) { &mut shape.row_filter } else { &mut shape.late_filter }
                    .push(condition);
            }
            Ok((shape, columns))
        }
        LogicalPlan::Join(join) if reach != ShapeDepth::Window => flatten_join(join, reach),
        _ if let Some(window) = Window::of(plan) => flatten_window(window, reach),
        _ if UnboundTable::of(plan).is_some_and(|source| reach == ShapeDepth::Table(source.table)) => {
            let columns =
                plan.schema().fields().iter().map(|field| Expr::Column(Column::new_unqualified(field.name())));
            Ok((QueryShape::over(plan), columns.collect()))
        }
        _ => {
            let node = plan.display().to_string();
            let node = node.split(':').next().unwrap_or_default();
            decline(Reason::ShapeMismatch, format!("A {node} stands between the aggregate and the table."))
        }
    }
}

fn flatten_window(window: &Window, reach: ShapeDepth) -> Result<(QueryShape, Vec<Expr>), Refusal> {
    let input = window.input();
    let (mut shape, mut columns) = match reach {
        ShapeDepth::Table(_) => flatten(input, reach)?,
        ShapeDepth::Window => {
            (QueryShape::over(input), input.schema().columns().into_iter().map(Expr::Column).collect())
        }
    };
    let time = inline(window.time(), input.schema(), &columns)?;
    let is_nested = shape.window.is_some() || !shape.input.schema().columns().iter().all(is_of_input);
    if is_nested || !reads_only_the_row(&time) {
        return decline(Reason::ShapeMismatch, "The window is over another window or a joined table.");
    }
    shape.window = Some((window.spec(), time));
    columns.extend(Window::bounds());
    Ok((shape, columns))
}

fn flatten_join(join: &Join, reach: ShapeDepth) -> Result<(QueryShape, Vec<Expr>), Refusal> {
    let mismatch = || {
        decline(
            Reason::ShapeMismatch,
            "The join can add rows in which the table's columns are NULL, or is no plain join.",
        )
    };
    let (table_is_left, (mut shape, own)) = match (join.join_type, join.null_equality) {
        (JoinType::Left, NullEquality::NullEqualsNothing) => {
            (true, flatten(&join.left, reach).or_else(|_| mismatch())?)
        }
        (JoinType::Right, NullEquality::NullEqualsNothing) => {
            (false, flatten(&join.right, reach).or_else(|_| mismatch())?)
        }
        (JoinType::Inner, NullEquality::NullEqualsNothing) => match flatten(&join.left, reach) {
            Ok(left) => (true, left),
            Err(_) => (false, flatten(&join.right, reach)?),
        },
        _ => return mismatch(),
    };
    let other = if table_is_left { &join.right } else { &join.left };
    if !other.all_out_ref_exprs().is_empty() {
        return decline(Reason::ShapeMismatch, "The joined relation refers to the outer query.");
    }
    let renamed = other.schema().columns().into_iter().enumerate().map(|(index, column)| {
        let name = format!("{} {index}", column.name);
        Expr::Column(column).alias(name)
    });
    let name = TableReference::bare(format!("{DIMENSION}{}", shape.joins.len() + 1));
    let plan = LogicalPlanBuilder::from(other.clone()).project(renamed)?.alias(name)?.build()?;
    let theirs: Vec<_> = plan.schema().columns().into_iter().map(Expr::Column).collect();
    let columns = if table_is_left { [own, theirs] } else { [theirs, own] }.concat();
    let equalities = join.on.iter().map(|(left, right)| left.clone().eq(right.clone()));
    let on =
        conjunction(equalities.chain(join.filter.clone())).map(|on| inline(&on, &join.schema, &columns)).transpose()?;
    let kind = if join.join_type == JoinType::Inner { JoinType::Inner } else { JoinType::Left };
    shape.joins.push(JoinedRelation { plan, kind, on });
    Ok((shape, columns))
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
    checkpoint()?;
    let mut nodes = 0;
    expr.apply(|part| match part {
        Expr::Column(column) => columns[schema.index_of_column(column)?].apply(|_| {
            nodes += 1;
            Ok(if nodes > MOST_NODES { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
        }),
        _ => Ok(TreeNodeRecursion::Continue),
    })?;
    if nodes > MOST_NODES {
        return decline(Reason::ShapeMismatch, "An expression is too large once its columns are written out.");
    }
    let inlined = expr.clone().transform_up(|part| match part {
        Expr::Column(column) => Ok(Transformed::yes(columns[schema.index_of_column(&column)?].clone())),
        Expr::Alias(alias) => Ok(Transformed::yes(*alias.expr)),
        other => Ok(Transformed::no(other)),
    })?;
    Ok(inlined.data)
}
