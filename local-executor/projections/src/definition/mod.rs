//! A projection's definition: its validated query, and the layout of the slices that follows from it.
//!
//! Start with [`ProjectionDefinition::new`]. `flatten` reduces an aggregate to a join `graph`, `star` finds the fact
//! table and each `dimension` in that, and the `rooted` graph then gives a `shape` over one joined row. `slices`
//! derives what to store for it, with its `time_slicing`. `options` and `retention` parse the projection's options.

mod dimension;
mod flatten;
mod graph;
mod nulls;
mod number_buckets;
mod options;
mod retention;
mod rooted;
mod shape;
mod slices;
mod star;
mod time_slicing;

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use datafusion::common::DFSchemaRef;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, ident};
use hopgate_sql::{Revisions, Settings, analyze, depends_on_zone, is_repeatable, revisions_in};
use hopgate_tables::TableLayout;
use hopgate_types::time::{TimeRanges, Zone};
use hopgate_types::{Result, SqlError, SqlState, TimeColumn, in_zone, type_name};
use uuid::Uuid;

pub(crate) use dimension::{Dimension, DimensionSet, columns_read, dimension_of, is_marker, narrowed};
pub(crate) use flatten::ShapeDepth;
pub(crate) use graph::{JoinGraph, replace_columns};
pub(crate) use nulls::{assume_matched, is_null_on_nulls, only_if};
pub(crate) use number_buckets::NumberBucket;
pub use options::ProjectionOptions;
pub use retention::Retention;
pub(crate) use rooted::{RootedGraph, as_dimension};
pub(crate) use shape::{JoinedRelation, Padding, QueryShape, is_of_input, reads_only_the_row};
pub(crate) use slices::{SLICES, START, SliceColumns, SliceLayout, column, filtered};
pub(crate) use star::Star;
pub(crate) use time_slicing::{SliceCells, TimeSlicing, replaced};

use crate::UnboundTable;
use crate::dictionary::Dictionary;
use crate::maintenance::Position;
use crate::rewrite::{Refusal, shown};

/// A query that can be maintained incrementally, and the slices to store for it.
#[derive(Debug)]
pub struct ProjectionDefinition {
    /// The analyzed query.
    plan: LogicalPlan,
    graph: JoinGraph,
    /// The only table, or the fact table of a join.
    pub(crate) source: UnboundTable,
    pub(crate) dimensions: Vec<Dimension>,
    /// The columns that the slices are computed from: the table's, and then the dimensions'.
    pub(crate) input: DFSchemaRef,
    pub(crate) slices: SliceLayout,
    pub(crate) zone: Zone,
    /// Whether the joins, filter, time expression, keys or partial aggregates would differ in another time zone.
    pub(crate) follows_zone: bool,
    /// The columns of the stored slices.
    pub(crate) schema: SchemaRef,
    /// The revisions of the functions that the query calls.
    pub(crate) revisions: Revisions,
}

const WHAT_IS_KEPT: &str = "A projection is one aggregate over one table, or over a fact table with inner and left \
    equi-joins to managed tables. It may have COUNT, SUM, MIN, MAX, AVG, BOOL_AND, BOOL_OR, MAX_BY, MIN_BY, an ordered \
    FIRST_VALUE or LAST_VALUE, variance, covariance, distinct counts and percentiles.";

fn unmaintainable(why: impl Into<String>) -> SqlError {
    SqlState::InvalidObjectDefinition.error(format!("this query cannot be kept as a projection: {}", why.into()))
}

impl ProjectionDefinition {
    /// Takes a query as the planner gives it, or says why it cannot be kept current.
    pub fn new(plan: LogicalPlan, settings: &Settings) -> Result<Self> {
        check_repeatable(&plan)?;
        let revisions = revisions_in(&plan)?;
        let plan = analyze(plan, settings, 0)?;
        let refused = |refusal| match refusal {
            Refusal::Broken(error) => error,
            Refusal::Declined(decision) => {
                unmaintainable(decision.detail.trim_end_matches('.')).with_hint(WHAT_IS_KEPT)
            }
        };
        let mut star = Star::of(&only_aggregate(&plan)?).map_err(refused)?;
        let mut slices = SliceLayout::for_shape(&star.shape, ShapeDepth::Table(star.fact.table)).map_err(refused)?;
        if slices.cut.is_none() && slices.keys.is_empty() && slices.partials.is_empty() {
            return Err(unmaintainable("it has neither a key nor an aggregate"));
        }
        star.store_joins(&mut slices)?;

        let Star { graph, fact: source, dimensions, shape } = star;
        let rows = slices.of_rows(shape.input.clone(), &[], &TimeRanges::all(), &slices.all_columns())?;
        let fields =
            rows.schema().fields().iter().map(|field| Field::new(field.name(), field.data_type().clone(), true));
        let schema = in_zone(&Arc::new(Schema::new(fields.collect::<Vec<_>>())), &Zone::default());
        let (input, zone) = (shape.input.schema().clone(), settings.zone.clone());
        let mut definition =
            Self { plan, graph, source, dimensions, input, slices, zone, follows_zone: false, schema, revisions };
        let evaluated = definition.evaluated().chain(definition.dimensions.iter().flat_map(|it| &it.inner_keys));
        let follows = evaluated.map(|expr| depends_on_zone(expr, &definition.input)).collect::<Result<Vec<_>>>()?;
        definition.follows_zone = follows.contains(&true);
        definition.fit(&definition.graph, &definition.zone).map_err(refused)?;
        definition.layout()?;
        Ok(definition)
    }

    /// The id of the only table, or of the fact table.
    pub fn table(&self) -> Uuid {
        self.source.table
    }

    /// The ids of the dimensions' tables, in the order in which they are joined.
    pub fn dimension_tables(&self) -> impl Iterator<Item = Uuid> {
        self.dimensions.iter().map(|it| it.source.table)
    }

    /// The expressions that are evaluated on the joined row.
    pub(crate) fn evaluated(&self) -> impl Iterator<Item = &Expr> {
        self.slices.exprs().chain(self.dimensions.iter().flat_map(Dimension::reads))
    }

    pub fn zone(&self) -> &Zone {
        &self.zone
    }

    /// The width of a slice, unless all rows are in one.
    pub fn slice_width(&self) -> Option<String> {
        self.slices.cut.as_ref().map(|cut| cut.grid.to_string())
    }

    /// The layout of the table that holds the slices.
    pub fn layout(&self) -> Result<Arc<TableLayout>> {
        let start =
            TimeColumn { name: START.into(), expr: ident(START), unit: TimeUnit::Millisecond, watermark_delay: None };
        let time = self.slices.cut.iter().map(|_| start.clone()).collect();
        let extra = if self.set_names().is_empty() { Vec::new() } else { Dictionary::fields() };
        let schema = Arc::new(Schema::new([&self.schema.fields()[..], &extra].concat()));
        TableLayout::of_slices(schema, time, extra.first().map(|it| it.name()), !self.dimensions.is_empty())
    }

    /// The names of the stored columns that hold sets of distinct values.
    pub(crate) fn set_names(&self) -> Vec<String> {
        self.slices.set_names(&self.slices.all_columns())
    }

    /// Whether both have the same joined row, so that the expressions of one mean the same for the other.
    pub(crate) fn joins_like(&self, other: &Self) -> bool {
        let is_same = |(a, b): (&Dimension, &Dimension)| {
            (a.source.table, a.is_left, &a.outer_keys, &a.inner_keys, &a.conditions)
                == (b.source.table, b.is_left, &b.outer_keys, &b.inner_keys, &b.conditions)
        };
        self.table() == other.table()
            && self.dimensions.len() == other.dimensions.len()
            && self.dimensions.iter().zip(&other.dimensions).all(is_same)
    }

    /// Whether the slices at `position` were computed with this definition's function revisions and column types. A
    /// release may have corrected a function in the query, or its result type.
    pub(crate) fn has_made(&self, position: &Position) -> bool {
        position.revisions == self.revisions
            && position.columns == self.columns()
            && position.dimensions.iter().map(|it| it.table).eq(self.dimension_tables())
    }

    /// Whether slices that were computed for `other` have the columns, and the revisions of functions, that this needs.
    pub fn stores_like(&self, other: &Self) -> bool {
        self.revisions == other.revisions
            && self.columns() == other.columns()
            && self.dimension_tables().eq(other.dimension_tables())
    }

    /// Each stored column as "name type", the form that a position records.
    pub(crate) fn columns(&self) -> Vec<String> {
        self.schema
            .fields()
            .iter()
            .map(|field| format!("{} {}", field.name(), column_type(field.data_type())))
            .collect()
    }

    /// Whether this projection's slices can answer `other`'s query, with no help from the table.
    pub fn covers(&self, other: &Self) -> bool {
        (self.zone == other.zone || !self.follows_zone)
            && self.fit(&other.graph, &other.zone).is_ok_and(|(_, matched)| matched.tests.is_empty())
    }

    /// The query, to be answered from the projection `id` whatever the settings say.
    pub fn plan_via(&self, id: Uuid) -> Result<LogicalPlan> {
        UnboundTable::replace_all(self.plan.clone(), |source| {
            Ok(Arc::new(UnboundTable { via: Some(id), ..source.clone() }))
        })
    }
}

/// The name of a type, in a form that does not depend on how Arrow prints nested types.
fn column_type(data_type: &DataType) -> String {
    match data_type {
        DataType::List(item) => format!("{}[]", column_type(item.data_type())),
        DataType::Struct(parts) => {
            format!("ROW({})", parts.iter().map(|it| column_type(it.data_type())).collect::<Vec<_>>().join(", "))
        }
        plain => type_name(plain),
    }
}

fn check_repeatable(plan: &LogicalPlan) -> Result<()> {
    plan.apply_with_subqueries(|node| {
        node.apply_expressions(|expr| {
            if is_repeatable(expr)? {
                Ok(TreeNodeRecursion::Continue)
            } else {
                Err(unmaintainable(format!("{} is non_deterministic", shown(expr)))
        .with_hint(
            "Leave now() and random() out of the projection. Queries that filter on now() are still rewritten.",
        )
        .into())
            }
        })
    })?;
    if plan.get_parameter_names()?.is_empty() { Ok(()) } else { Err(unmaintainable("it has a parameter")) }
}

/// The lowest aggregate that has all of the query's tables below it.
fn only_aggregate(plan: &LogicalPlan) -> Result<Aggregate> {
    let (tables, mut lowest, mut has_aggregate) = (UnboundTable::all_in(plan)?, None, false);
    let scans = |plan: &LogicalPlan, with_subqueries: bool| {
        let mut scans = 0;
        let mut count = |node: &LogicalPlan| {
            scans += usize::from(matches!(node, LogicalPlan::TableScan(_)));
            Ok(TreeNodeRecursion::Continue)
        };
        if with_subqueries { plan.apply_with_subqueries(&mut count) } else { plan.apply(&mut count) }.map(|_| scans)
    };
    let all = scans(plan, true)?;
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::Aggregate(aggregate) = node {
            has_aggregate = true;
            lowest = (scans(node, false)? == all).then(|| aggregate.clone()).or(lowest.take());
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    match lowest {
        _ if tables.iter().any(|it| it.via.is_some()) => Err(unmaintainable("it reads another projection")),
        Some(aggregate) => Ok(aggregate),
        None if has_aggregate => {
            Err(unmaintainable("it reads a table in a subquery, or outside its aggregate").with_hint(WHAT_IS_KEPT))
        }
        None => Err(unmaintainable("it has no aggregate").with_hint("Add GROUP BY or an aggregate, or create a view.")),
    }
}
