//! Turns an optimized logical plan into a tree of streaming operators. Start with [`StreamPlan::new`].
//!
//! The plan as a whole is put together here, and `nodes` plans each node. A construct that has no streaming operator is
//! refused with an error that names it.

mod aggregates;
mod joins;
mod lookups;
mod nodes;
mod over;
mod ranks;
mod roles;

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::logical_expr::expr::Sort;
use datafusion::logical_expr::{LogicalPlan, TableScan};
use hopgate_connectors::{ExternalTable, FieldPaths, SinkMode, Storage};
use hopgate_exec::{KeyEncoder, RowCodec, compile};
use hopgate_sql::{Settings, analyze_stream};
use hopgate_types::{Result, SqlError, SqlState, type_name, without_marks};
use uuid::Uuid;

use crate::graph::{Keyed, Node};
use crate::options::StreamOptions;
use crate::source::StreamSource;
use crate::state::Router;
use crate::{Resources, SinkTable, StreamTable};
use nodes::{inline, see_through};
use roles::TimeAttribute;

/// A logical query over [`StreamTable`]s. With no `destination`, its rows go to a client.
pub struct StreamQuery {
    pub rows: LogicalPlan,
    pub settings: Settings,
    pub destination: Option<SinkTable>,
}

/// One or more streaming queries that are ready to run. They read each table once, together.
pub struct StreamPlan {
    pub(crate) outputs: Vec<StreamOutput>,
    pub(crate) sources: Vec<Arc<StreamSource>>,
    pub(crate) stages: Vec<StatefulStage>,
    pub(crate) options: StreamOptions,
    pub(crate) is_allowed: crate::Permission,
    /// Each column that is read, with its table.
    scanned: Vec<(Uuid, String)>,
}

/// The operators of one query.
pub(crate) struct StreamOutput {
    pub(crate) root: Node,
    pub(crate) schema: SchemaRef,
    pub(crate) rows: RowCodec,
    pub(crate) is_updating: bool,
    /// The columns in which no two rows agree, if that is known.
    key: Option<Vec<usize>>,
    /// Whether the client gets the final rows, sorted by `order`, instead of a changelog.
    pub(crate) gives_table: bool,
    pub(crate) order: Option<KeyEncoder>,
    /// The LIMIT of an insert-only query. A run of only this query finishes once it has emitted this many rows.
    pub(crate) most_rows: Option<u64>,
    /// Whether the updates are already keyed as the sink needs, so that they go to it with no materializing stage.
    pub(crate) has_key_of_sink: bool,
    pub(crate) destination: Option<SinkTable>,
}

/// A node that keeps state between steps.
pub(crate) struct StatefulStage {
    pub(crate) operator: Option<Arc<dyn Keyed>>,
    /// Describes the encoding of the state. Checkpoints store this text, and a job resumes only if it still matches.
    pub(crate) layout: String,
    pub(crate) ttl: Option<i64>,
}

/// A node, and what is known of its rows.
struct PlannedStream {
    node: Node,
    schema: DFSchemaRef,
    roles: Vec<TimeAttribute>,
    is_updating: bool,
    /// Whether a retraction may carry other values than the row was emitted with, as after a volatile function.
    is_unsteady: bool,
    /// A unique key: no two rows agree in these columns, and the changes to one key keep their order.
    key: Option<Vec<usize>>,
}

struct StreamPlanner<'a> {
    settings: &'a Settings,
    options: StreamOptions,
    room: usize,
    /// Each table that is read as a stream, with the names of the columns that are read.
    inputs: Vec<(StreamTable, BTreeSet<String>)>,
    stages: Vec<StatefulStage>,
    /// The bound on the rank that is planned next.
    rank: Option<ranks::RankBound>,
    /// Whether the first rows by event time wait for the watermark, so that they are never retracted.
    awaits_first_rows: bool,
    marks_every_row: bool,
    /// The indexes of the LOOKUP hints that a join has used.
    hinted: BTreeSet<usize>,
}

fn refused(what: impl std::fmt::Display) -> SqlError {
    SqlError::unsupported(format!("{what} in a streaming query"))
}

fn listed<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn types(types: &[DataType]) -> String {
    listed(types.iter().map(type_name))
}

fn ordering(order: &[Sort], schema: &DFSchema) -> Result<KeyEncoder> {
    KeyEncoder::ordered(
        order.iter().map(|key| (&key.expr, SortOptions { descending: !key.asc, nulls_first: key.nulls_first })),
        schema,
    )
}

fn is_sorted(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Projection(_) | LogicalPlan::Limit(_) => plan.inputs().into_iter().any(is_sorted),
        other => matches!(other, LogicalPlan::Sort(_)),
    }
}

fn input_of(scan: &TableScan) -> Result<&StreamTable> {
    scan.source.downcast_ref().ok_or_else(|| refused(format!("reading \"{}\"", scan.table_name)))
}

fn is_topic_of_changes(input: &StreamTable) -> bool {
    matches!(&input.storage, Storage::External(table) if table.is_changelog() && table.is_log())
}

fn is_upsert(input: &StreamTable) -> bool {
    matches!(&input.storage, Storage::External(table) if table.is_upsert())
}

/// The columns that identify a row: the PRIMARY KEY, or without one, all columns of the source's records.
fn identity(input: &StreamTable) -> Vec<String> {
    match &input.storage {
        Storage::External(table) if input.key.is_empty() => table.record_columns(),
        _ => input.key.clone(),
    }
}

/// The changelog topic whose rows the plan only filters and projects, if that is all it does.
fn copied_changes(plan: &LogicalPlan) -> Option<&StreamTable> {
    match plan {
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Filter(_) => {
            copied_changes(plan.inputs()[0])
        }
        LogicalPlan::TableScan(scan) => input_of(scan).ok().filter(|it| is_topic_of_changes(it) && !is_upsert(it)),
        _ => None,
    }
}

impl<'a> StreamPlanner<'a> {
    /// Plans a query that `analyze_stream` has optimized.
    fn output(&mut self, plan: &LogicalPlan, query: &'a StreamQuery) -> Result<StreamOutput> {
        let (inputs, stages, options) = (self.inputs.clone(), self.stages.len(), self.options.clone());
        let attempt = |planner: &mut Self, awaits_first_rows| {
            (planner.settings, planner.inputs, planner.awaits_first_rows) =
                (&query.settings, inputs.clone(), awaits_first_rows);
            planner.stages.truncate(stages);
            planner.hinted.clear();
            let output = planner.try_output(plan, query.destination.as_ref());
            (planner.options, planner.rank) = (options.clone(), None);
            output
        };
        // Rows that wait come later, so they wait only where updates would be refused.
        attempt(self, false).or_else(|error| attempt(self, true).map_err(|_| error))
    }

    fn try_output(&mut self, plan: &LogicalPlan, destination: Option<&SinkTable>) -> Result<StreamOutput> {
        let (gives_table, first_stage) = (destination.is_none() && self.settings.shows_table(), self.stages.len());
        let top = if let LogicalPlan::Limit(limit) = plan { limit.input.as_ref() } else { plan };
        let (body, order) = match top {
            LogicalPlan::Sort(sort) if gives_table => {
                (if sort.fetch.is_some() { plan } else { &sort.input }, Some(ordering(&sort.expr, top.schema())?))
            }
            _ => (plan, None),
        };
        if matches!(top, LogicalPlan::Sort(sort) if sort.fetch.is_none()) && !std::ptr::eq(top, plan) {
            return Err(refused("OFFSET"));
        }
        if gives_table && order.is_none() && is_sorted(plan) {
            return Err(refused("ORDER BY what the select list lacks"));
        }
        let mut stream = self.plan(body, None)?;
        if let Some(unused) = self.settings.lookups.iter().enumerate().find(|(place, _)| !self.hinted.contains(place)) {
            let table = unused.1.get("table").map_or("", String::as_str);
            return Err(SqlState::UndefinedTable
                .error(format!("the LOOKUP hint is for \"{table}\", which no lookup join reads")));
        }
        let mut has_key_of_sink = false;
        match destination.map(|it| it.takes().map(|takes| (it, takes))).transpose()? {
            Some((table, SinkMode::Inserts)) if stream.is_updating => {
                return Err(SqlError::unsupported(format!("writing updating results to \"{}\", which takes only inserts,", table.name))
                .with_hint("Give the table a PRIMARY KEY, or group by window_start and window_end right above the window function."));
            }
            Some((table, SinkMode::Upserts)) if stream.is_updating => {
                let stages = self.stages.len();
                stream = self.materialize(stream, &table.key)?;
                has_key_of_sink = self.stages.len() == stages;
                // Materializing counts rows, so a duplicate would outlast its deletion. Format 1 has no state to drop
                // it.
                if !has_key_of_sink
                    && self.options.has_repeats.is_none()
                    && let Some(copied) = copied_changes(body)
                    && !self.settings.has_released_types
                {
                    if copied.key.is_empty() && identity(copied).len() <= table.key.len() {
                        return Err(SqlError::unsupported(
                            "a copy of changes whose rows may be equal or may be repeated",
                        )
                        .with_hint(
                            "Declare the source's PRIMARY KEY, or SET 'table.exec.source.cdc-events-duplicate'.",
                        ));
                    }
                    self.options.has_repeats = Some(true);
                    self.stages.truncate(first_stage);
                    stream = self.plan(body, None)?;
                    stream = self.materialize(stream, &table.key)?;
                }
            }
            Some((_, SinkMode::Changes)) => stream.check_steady("a changelog in a topic")?,
            None if gives_table => stream.check_steady("a table of results")?,
            _ => {}
        }
        let most_rows = match plan {
            LogicalPlan::Limit(limit) if !stream.is_updating => ranks::fetch(limit)?.map(|rows| rows as u64),
            _ => None,
        };
        Ok(StreamOutput {
            schema: plan.schema().inner().clone(),
            rows: RowCodec::of(plan.schema())?,
            destination: destination.cloned(),
            is_updating: stream.is_updating,
            key: stream.key,
            root: stream.node,
            gives_table,
            order,
            most_rows,
            has_key_of_sink,
        })
    }

    fn source(
        &self,
        input: &StreamTable,
        read: &BTreeSet<String>,
        paths: &FieldPaths,
        gives_table: bool,
    ) -> Result<StreamSource> {
        let (fields, time) = (input.schema.fields(), input.event_time.as_ref());
        let is_needed = |name: &String| {
            read.contains(name) || time.is_some_and(|(time, _)| time.column_refs().iter().any(|it| it.name == *name))
        };
        let stored = fields[..fields.len() - usize::from(time.is_some())].iter().filter(|it| is_needed(it.name()));
        // The deletion of a key has no other values.
        let stored = stored.map(|it| it.as_ref().clone().with_nullable(it.is_nullable() || is_upsert(input)));
        let schema = Arc::new(Schema::new(stored.collect::<Vec<_>>()));
        let (is_endless, idle_timeout) = match &input.storage {
            Storage::External(table) if gives_table && !table.has_end() => {
                return Err(refused(format!("a table of results from \"{}\", which never ends,", input.name)));
            }
            Storage::External(table) => table.check_readable().map(|()| (table.is_endless(), table.idle_timeout()))?,
            Storage::Managed(_) => (true, None),
        };
        Ok(StreamSource {
            columns: schema.fields().iter().chain(time.and(fields.last())).map(|field| field.name().clone()).collect(),
            time: time
                .map(|(time, delay)| compile(time, &DFSchema::try_from(schema.clone())?).map(|time| (time, *delay)))
                .transpose()?,
            paths: paths.clone().with(time.map(|(time, _)| time)),
            is_endless: is_endless && !gives_table,
            step_rows: self.options.step_rows,
            idle_timeout: Some(idle_timeout.unwrap_or(self.options.idle_timeout)).filter(|it| !it.is_zero()),
            marks_every_row: self.marks_every_row,
            schema,
            input: input.clone(),
        })
    }
}

impl StreamPlan {
    /// The settings of the first query govern the run.
    pub fn new(queries: &[StreamQuery], resources: &Resources, is_allowed: crate::Permission) -> Result<Self> {
        let settings = &queries.first().ok_or_else(|| SqlError::internal("a stream has no query"))?.settings;
        let plans =
            queries.iter().map(|it| analyze_stream(it.rows.clone(), &it.settings)).collect::<Result<Vec<_>>>()?;
        let (options, room, (inputs, stages, rank, hinted, awaits_first_rows, marks_every_row)) =
            (StreamOptions::new(settings)?, resources.room(), Default::default());
        let mut planner =
            StreamPlanner { settings, options, room, inputs, stages, rank, hinted, awaits_first_rows, marks_every_row };
        let outputs =
            plans.iter().zip(queries).map(|(plan, query)| planner.output(plan, query)).collect::<Result<Vec<_>>>()?;
        let paths = plans.iter().map(FieldPaths::of_plan).reduce(FieldPaths::union).unwrap_or_default();
        let sources = planner
            .inputs
            .iter()
            .map(|(input, read)| planner.source(input, read, &paths, outputs[0].gives_table).map(Arc::new));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        let is_dated = |it: &StreamQuery| it.destination.as_ref().is_some_and(|it| it.calendar.is_some());
        if queries.iter().any(is_dated) && !matches!(&sources[..], [only] if only.is_change_stream()) {
            return Err(SqlError::unsupported(
                "APPLY CHANGES as a job from other than one mysql-cdc or postgres-cdc table",
            )
            .with_detail("A change is dated by its commit. Other tables may be joined by lookups."));
        }
        let mut scanned: Vec<_> =
            sources.iter().flat_map(|it| it.columns.iter().map(|name| (it.input.declared, name.clone()))).collect();
        for plan in &plans {
            plan.apply(|node| {
                if let LogicalPlan::TableScan(scan) = node
                    && let Ok(input) = input_of(scan)
                {
                    scanned.extend(scan.projected_schema.fields().iter().map(|it| (input.declared, it.name().clone())));
                }
                Ok(TreeNodeRecursion::Continue)
            })?;
        }
        Ok(Self { scanned, sources, outputs, stages: planner.stages, options: planner.options, is_allowed })
    }

    /// The tables that it follows.
    pub fn source_tables(&self) -> impl Iterator<Item = &StreamTable> {
        self.sources.iter().map(|it| &it.input)
    }

    /// Whether the first query retracts rows.
    pub fn is_updating(&self) -> bool {
        self.outputs[0].is_updating
    }

    /// The columns in which no two rows of the first query agree, if any are known.
    pub fn unique_key(&self) -> Option<&[usize]> {
        self.outputs[0].key.as_deref()
    }

    /// The name of a table that it reads only up to an end.
    pub fn bounded_source(&self) -> Option<&str> {
        self.sources.iter().find(|it| !it.is_endless).map(|it| it.input.name.as_str())
    }

    /// The tables with a connector that it reads as streams.
    pub fn external_sources(&self) -> Vec<Arc<ExternalTable>> {
        let external = |it: &Arc<StreamSource>| {
            if let Storage::External(table) = &it.input.storage { Some(table.clone()) } else { None }
        };
        self.sources.iter().filter_map(external).collect()
    }

    /// The stored columns that it reads of a table, as a stream or by lookups.
    pub fn columns_read(&self, table: Uuid) -> BTreeSet<String> {
        self.scanned.iter().filter(|it| it.0 == table).map(|it| it.1.clone()).collect()
    }

    pub(crate) fn router(&self) -> Router {
        Router { tasks: self.options.tasks, key_groups: self.options.key_groups }
    }

    pub fn is_stateless(&self) -> bool {
        self.stages.iter().all(|stage| stage.layout.is_empty())
    }

    /// The time to live of the plan's regular joins, if it has any. Such a join stores each row with its expiry time.
    pub fn ttl_of_joins(&self) -> Option<i64> {
        self.stages.iter().find(|stage| stage.layout.starts_with("Join "))?.ttl
    }

    /// Whether both plans have the same operators, however their SQL was written.
    pub fn is_equivalent_to(&self, other: &Self) -> bool {
        self.explain()[1..] == other.explain()[1..]
    }

    /// The lines of EXPLAIN.
    pub fn explain(&self) -> Vec<String> {
        let StreamOptions { tasks, key_groups, shares_buffers, .. } = self.options;
        let (fewest, most, reuse) =
            (key_groups / tasks, key_groups.div_ceil(tasks), if shares_buffers { "on" } else { "off" });
        let first = format!(
            "Streaming: parallelism={tasks}, key groups={key_groups} ({fewest} to {most} a task), object reuse={reuse}"
        );
        [first].into_iter().chain(self.lines().into_iter().map(|(depth, text, _)| "  ".repeat(depth) + &text)).collect()
    }

    pub(crate) fn lines(&self) -> Vec<ExplainLine> {
        let mut lines = Vec::new();
        for StreamOutput { root, destination, .. } in &self.outputs {
            lines.extend(destination.iter().map(|it| (0, format!("Sink: {}", it.name), None)));
            let mut nodes = vec![(root, usize::from(destination.is_some()))];
            while let Some((node, depth)) = nodes.pop() {
                let own = node.lines.iter().enumerate();
                lines.extend(
                    own.map(|(more, line)| (depth + more, without_marks(line), (more == 0).then(|| node.rows.clone()))),
                );
                nodes.extend(node.inputs.iter().rev().map(|input| (input, depth + node.lines.len())));
            }
        }
        lines
    }
}

/// An operator's depth in the tree, its text, and the number of rows that it has emitted.
pub(crate) type ExplainLine = (usize, String, Option<Arc<std::sync::atomic::AtomicU64>>);
