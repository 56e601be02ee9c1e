//! A projection's definition: its validated query, and the layout of the slices that follows from it.
//!
//! Start with [`ProjectionDefinition::new`]. `shape` normalizes an aggregate, `slices` derives what to store for it,
//! and `options` and `retention` parse the projection's options.

mod options;
mod retention;
mod shape;
mod slices;

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::{Aggregate, LogicalPlan, ident};
use hopgate_sql::{Revisions, Settings, analyze, depends_on_zone, is_repeatable, revisions_in};
use hopgate_tables::TableLayout;
use hopgate_types::time::{TimeRanges, Zone};
use hopgate_types::{Result, SqlError, SqlState, TimeColumn, in_zone, type_name};
use uuid::Uuid;

pub use options::ProjectionOptions;
pub use retention::Retention;
pub(crate) use shape::{JoinedRelation, QueryShape, ShapeDepth, is_of_input, reads_only_the_row};
pub(crate) use slices::{SLICES, START, SliceColumns, SliceLayout, column, filtered};

use crate::UnboundTable;
use crate::maintenance::Position;
use crate::rewrite::{Match, Refusal, shown};

/// A query that can be maintained incrementally, and the slices to store for it.
#[derive(Debug)]
pub struct ProjectionDefinition {
    /// The analyzed query.
    plan: LogicalPlan,
    pub(crate) source: UnboundTable,
    shape: QueryShape,
    pub(crate) slices: SliceLayout,
    pub(crate) zone: Zone,
    /// Whether the filter, time expression, keys or partial aggregates would differ in another time zone.
    pub(crate) follows_zone: bool,
    /// The columns of the stored slices.
    pub(crate) schema: SchemaRef,
    /// The revisions of the functions that the query calls.
    pub(crate) revisions: Revisions,
}

fn unmaintainable(why: impl Into<String>) -> SqlError {
    SqlState::InvalidObjectDefinition.error(format!("this query cannot be kept as a projection: {}", why.into()))
}

impl ProjectionDefinition {
    /// Takes a query as the planner gives it, or says why it cannot be kept current.
    pub fn new(plan: LogicalPlan, settings: &Settings) -> Result<Self> {
        check_repeatable(&plan)?;
        let revisions = revisions_in(&plan)?;
        let plan = analyze(plan, settings, 0)?;
        let (aggregate, source) = only_aggregate(&plan)?;
        let reach = ShapeDepth::Table(source.table);
        let refused = |refusal| {
            match refusal {
            Refusal::Broken(error) => error,
            Refusal::Declined(decision) => unmaintainable(decision.detail.trim_end_matches('.'))
                .with_hint("A projection is one aggregate over one table, with COUNT, SUM, MIN, MAX, AVG, COUNT(DISTINCT), variance, BOOL_AND, BOOL_OR or percentiles."),
        }
        };
        let shape = QueryShape::of(&aggregate, reach).map_err(refused)?;
        if !shape.joins.is_empty() {
            return Err(unmaintainable("it has a join"));
        }
        let slices = SliceLayout::for_shape(&shape, reach).map_err(refused)?;
        if slices.cut.is_none() && slices.keys.is_empty() && slices.partials.is_empty() {
            return Err(unmaintainable("it has neither a key nor an aggregate"));
        }
        Match::new(&shape, &slices).map_err(refused)?;

        let rows = slices.of_rows(shape.input.clone(), &[], &TimeRanges::all(), &slices.all_columns())?;
        let fields =
            rows.schema().fields().iter().map(|field| Field::new(field.name(), field.data_type().clone(), true));
        let schema = in_zone(&Arc::new(Schema::new(fields.collect::<Vec<_>>())), &Zone::default());
        let inputs = slices.partials.iter().flat_map(|partial| partial.inputs());
        let mut follows_zone = false;
        for expr in
            slices.filter.iter().chain(&slices.keys).chain(slices.cut.as_ref().map(|cut| &cut.time)).chain(inputs)
        {
            follows_zone |= depends_on_zone(expr, shape.input.schema())?;
        }
        let definition =
            Self { plan, source, shape, slices, zone: settings.zone.clone(), follows_zone, schema, revisions };
        definition.layout()?;
        Ok(definition)
    }

    /// The id of the base table.
    pub fn table(&self) -> Uuid {
        self.source.table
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
        TableLayout::new(self.schema.clone(), self.slices.cut.iter().map(|_| start.clone()).collect())
    }

    /// Whether the slices at `position` were computed with this definition's function revisions and column types. A
    /// release may have corrected a function in the query, or its result type.
    pub(crate) fn has_made(&self, position: &Position) -> bool {
        position.revisions == self.revisions && position.columns == self.columns()
    }

    /// Each stored column as "name type", the form that a position records.
    pub(crate) fn columns(&self) -> Vec<String> {
        self.schema
            .fields()
            .iter()
            .map(|field| format!("{} {}", field.name(), column_type(field.data_type())))
            .collect()
    }

    /// Whether this projection's slices can answer `other`'s query.
    pub fn covers(&self, other: &Self) -> bool {
        self.table() == other.table()
            && (self.zone == other.zone || !self.follows_zone)
            && Match::new(&other.shape, &self.slices).is_ok()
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

/// The lowest aggregate and the one table below it.
fn only_aggregate(plan: &LogicalPlan) -> Result<(Aggregate, UnboundTable)> {
    let (mut lowest, mut scans) = (None, 0);
    plan.apply_with_subqueries(|node| {
        match node {
            LogicalPlan::Aggregate(aggregate) => lowest = Some(aggregate.clone()),
            LogicalPlan::TableScan(_) => scans += 1,
            _ => {}
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    let hint =
        "Project each table by itself, keyed by the columns that you join on. Queries that join them are rewritten.";
    match (lowest, UnboundTable::all_in(plan)?.as_slice()) {
        _ if scans > 1 => Err(unmaintainable("it reads more than one table, or one twice").with_hint(hint)),
        (None, _) => {
            Err(unmaintainable("it has no aggregate").with_hint("Add GROUP BY or an aggregate, or create a view."))
        }
        (Some(_), [UnboundTable { via: Some(_), .. }]) => Err(unmaintainable("it reads another projection")),
        (Some(aggregate), [source]) => Ok((aggregate, source.clone())),
        (Some(_), _) => Err(unmaintainable("it reads none of the tables that CREATE TABLE makes")),
    }
}
