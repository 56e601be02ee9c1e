//! Turns an optimized logical plan into a tree of streaming operators. Start with [`StreamPlan::new`].
//!
//! Scans and stateless nodes are planned here, and the stateful operators in the submodules. A construct that has no
//! streaming operator is refused with an error that names it.

mod aggregates;
mod joins;
mod lookups;
mod ranks;
mod roles;

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{DataType, SchemaRef, TimeUnit};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, DFSchemaRef, ScalarValue};
use datafusion::logical_expr::expr::Sort;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan, ident};
use hopgate_connectors::{FieldPaths, SinkMode, Storage};
use hopgate_exec::{KeyEncoder, RowCodec, Window, compile, compile_condition, constant};
use hopgate_sql::{AsOfJoin, SessionWindow, Settings, analyze_stream};
use hopgate_types::{Result, SqlError, SqlState, type_name, without_marks};
use uuid::Uuid;

use crate::changes::batch_of;
use crate::graph::{Keyed, Node, NodeKind};
use crate::operators::{Operator, TimeDomain, Transform};
use crate::options::StreamOptions;
use crate::source::StreamSource;
use crate::state::Router;
use crate::{Resources, SinkTable, StreamTable};
use roles::TimeAttribute;

/// A streaming query that is ready to run.
pub struct StreamPlan {
    pub(crate) root: Node,
    pub(crate) sources: Vec<Arc<StreamSource>>,
    pub(crate) stages: Vec<StatefulStage>,
    pub(crate) options: StreamOptions,
    schema: SchemaRef,
    pub(crate) rows: RowCodec,
    pub(crate) is_updating: bool,
    /// Whether the client gets the final rows, sorted by `order`, instead of a changelog.
    pub(crate) gives_table: bool,
    pub(crate) order: Option<KeyEncoder>,
    /// The LIMIT of an insert-only query. The run finishes once it has emitted this many rows.
    pub(crate) most_rows: Option<u64>,
    /// Whether the updates are already keyed as the sink needs, so that they go to it with no materializing stage.
    pub(crate) has_key_of_sink: bool,
    pub(crate) is_allowed: crate::Permission,
    sink: Option<String>,
    /// Each column that is read, with its table.
    scanned: Vec<(Uuid, String)>,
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
    /// For the ROW_NUMBER that is planned next: how many rows pass, and whether their numbers are read.
    rank: Option<(usize, bool)>,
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

/// The columns that identify a row: the PRIMARY KEY, or without one, all columns of the source's records.
fn identity(input: &StreamTable) -> Vec<String> {
    match &input.storage {
        Storage::External(table) if input.key.is_empty() => table.record_columns(),
        _ => input.key.clone(),
    }
}

/// Whether the plan only filters and projects the rows of a changelog topic.
fn copies_changes(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Filter(_) => {
            copies_changes(plan.inputs()[0])
        }
        other => matches!(other, LogicalPlan::TableScan(scan) if input_of(scan).is_ok_and(is_topic_of_changes)),
    }
}

impl StreamPlan {
    /// Plans a logical query over [`StreamTable`]s. With no `destination`, the rows go to a client.
    pub fn new(
        query: LogicalPlan,
        settings: &Settings,
        destination: Option<&SinkTable>,
        resources: &Resources,
        is_allowed: crate::Permission,
    ) -> Result<Self> {
        let (plan, options) = (analyze_stream(query, settings)?, StreamOptions::new(settings)?);
        let gives_table = destination.is_none() && settings.shows_table();
        let (inputs, stages, hinted) = Default::default();
        let mut planner =
            StreamPlanner { settings, options, room: resources.room(), inputs, stages, rank: None, hinted };
        let top = if let LogicalPlan::Limit(limit) = &plan { limit.input.as_ref() } else { &plan };
        let (body, order) = match top {
            LogicalPlan::Sort(sort) if gives_table => {
                (if sort.fetch.is_some() { &plan } else { &sort.input }, Some(ordering(&sort.expr, top.schema())?))
            }
            _ => (&plan, None),
        };
        if matches!(top, LogicalPlan::Sort(sort) if sort.fetch.is_none()) && !std::ptr::eq(top, &plan) {
            return Err(refused("OFFSET"));
        }
        if gives_table && order.is_none() && is_sorted(&plan) {
            return Err(refused("ORDER BY what the select list lacks"));
        }
        let mut stream = planner.plan(body, None)?;
        if let Some(unused) = settings.lookups.iter().enumerate().find(|(place, _)| !planner.hinted.contains(place)) {
            let table = unused.1.get("table").map_or("", String::as_str);
            return Err(SqlState::UndefinedTable
                .error(format!("the LOOKUP hint is for \"{table}\", which no lookup join reads")));
        }
        let mut has_key_of_sink = false;
        match destination.map(|it| it.takes().map(|takes| (it, takes))).transpose()? {
            Some((table, SinkMode::Inserts)) if stream.is_updating => {
                return Err(SqlError::unsupported(format!(
                    "writing updating results to \"{}\", which takes only inserts,",
                    table.name
                ))
                .with_hint("Give the table a PRIMARY KEY, or group by window_start and window_end right above the window function."));
            }
            Some((table, SinkMode::Upserts)) if stream.is_updating => {
                let stages = planner.stages.len();
                stream = planner.materialize(stream, &table.key)?;
                has_key_of_sink = planner.stages.len() == stages;
                // Materializing counts rows, so a duplicate would outlast its deletion. Format 1 has no state to drop
                // it.
                if !has_key_of_sink
                    && planner.options.has_repeats.is_none()
                    && copies_changes(body)
                    && !settings.has_released_types
                {
                    if planner.inputs.iter().any(|(it, _)| it.key.is_empty() && identity(it).len() <= table.key.len()) {
                        return Err(SqlError::unsupported(
                            "a copy of changes whose rows may be equal or may be repeated",
                        )
                        .with_hint(
                            "Declare the source's PRIMARY KEY, or SET 'table.exec.source.cdc-events-duplicate'.",
                        ));
                    }
                    (planner.options.has_repeats, planner.stages) = (Some(true), Vec::new());
                    stream = planner.plan(body, None)?;
                    stream = planner.materialize(stream, &table.key)?;
                }
            }
            None if gives_table => stream.check_steady("a table of results")?,
            _ => {}
        }
        let most_rows = match &plan {
            LogicalPlan::Limit(limit) if !stream.is_updating => ranks::fetch(limit)?.map(|rows| rows as u64),
            _ => None,
        };
        let StreamPlanner { inputs, stages, options, .. } = planner;
        let sources =
            inputs.into_iter().map(|(input, read)| source(input, &read, &plan, gives_table, &options).map(Arc::new));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        if destination.is_some_and(|it| it.calendar.is_some())
            && !matches!(&sources[..], [only] if only.is_change_stream())
        {
            return Err(SqlError::unsupported("APPLY CHANGES as a job from other than one mysql-cdc table")
                .with_detail("A change is dated by its commit. Other tables may be joined by lookups."));
        }
        let mut scanned: Vec<_> =
            sources.iter().flat_map(|it| it.columns.iter().map(|name| (it.input.id, name.clone()))).collect();
        plan.apply(|node| {
            if let LogicalPlan::TableScan(scan) = node
                && let Ok(input) = input_of(scan)
            {
                scanned.extend(scan.projected_schema.fields().iter().map(|it| (input.id, it.name().clone())));
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(Self {
            scanned,
            sources,
            schema: plan.schema().inner().clone(),
            rows: RowCodec::of(plan.schema())?,
            sink: destination.map(|it| it.name.clone()),
            is_updating: stream.is_updating,
            root: stream.node,
            stages,
            options,
            gives_table,
            order,
            most_rows,
            has_key_of_sink,
            is_allowed,
        })
    }

    /// The stored columns that it reads of a table, as a stream or by lookups.
    pub fn columns_read(&self, table: Uuid) -> BTreeSet<String> {
        self.scanned.iter().filter(|it| it.0 == table).map(|it| it.1.clone()).collect()
    }

    pub(crate) fn schema(&self) -> SchemaRef {
        self.schema.clone()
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
        let mut lines: Vec<_> = self.sink.iter().map(|name| (0, format!("Sink: {name}"), None)).collect();
        let mut nodes = vec![(&self.root, lines.len())];
        while let Some((node, depth)) = nodes.pop() {
            let own = node.lines.iter().enumerate();
            lines.extend(
                own.map(|(more, line)| (depth + more, without_marks(line), (more == 0).then(|| node.rows.clone()))),
            );
            nodes.extend(node.inputs.iter().rev().map(|input| (input, depth + node.lines.len())));
        }
        lines
    }
}

/// An operator's depth in the tree, its text, and the number of rows that it has emitted.
pub(crate) type ExplainLine = (usize, String, Option<Arc<std::sync::atomic::AtomicU64>>);

fn source(
    input: StreamTable,
    read: &BTreeSet<String>,
    plan: &LogicalPlan,
    gives_table: bool,
    options: &StreamOptions,
) -> Result<StreamSource> {
    let (fields, time) = (input.schema.fields(), input.event_time.as_ref());
    let is_needed = |name: &String| {
        read.contains(name) || time.is_some_and(|(time, _)| time.column_refs().iter().any(|it| it.name == *name))
    };
    let stored: Vec<_> =
        (0..fields.len() - usize::from(time.is_some())).filter(|place| is_needed(fields[*place].name())).collect();
    let schema = Arc::new(input.schema.project(&stored)?);
    let is_endless = match &input.storage {
        Storage::External(table) if gives_table && !table.has_end() => {
            return Err(refused(format!("a table of results from \"{}\", which never ends,", input.name)));
        }
        Storage::External(table) => table.check_readable().map(|()| table.is_endless())?,
        Storage::Managed(_) => true,
    };
    Ok(StreamSource {
        columns: schema.fields().iter().chain(time.and(fields.last())).map(|field| field.name().clone()).collect(),
        time: time
            .map(|(time, delay)| compile(time, &DFSchema::try_from(schema.clone())?).map(|time| (time, *delay)))
            .transpose()?,
        paths: FieldPaths::of_plan(plan).with(time.map(|(time, _)| time)),
        is_endless: is_endless && !gives_table,
        step_rows: options.step_rows,
        schema,
        input,
    })
}

impl PlannedStream {
    fn check_steady(&self, what: &str) -> Result<()> {
        if self.is_unsteady {
            Err(refused(format!(
                "{what} over updating rows that have passed PROCTIME(), now(), RAND(), a VOLATILE function or a lookup"
            ))
            .with_detail("A row would be taken back with other values than it was given with."))
        } else {
            Ok(())
        }
    }

    /// Refuses volatile expressions over updating rows, since they are evaluated again when a row is retracted.
    fn check_repeatable<'a>(&self, what: &str, exprs: impl IntoIterator<Item = &'a Expr>) -> Result<()> {
        if self.is_updating && exprs.into_iter().any(Expr::is_volatile) {
            Err(refused(format!("{what} with now(), RAND() or a VOLATILE function over updating rows")))
        } else {
            Ok(())
        }
    }

    fn check_millis(&self, time: usize, what: &str) -> Result<()> {
        match self.schema.field(time).data_type() {
            DataType::Timestamp(TimeUnit::Microsecond | TimeUnit::Nanosecond, _) => {
                Err(refused(format!("{what} by a time that is finer than milliseconds"))
                    .with_hint("Declare the WATERMARK's column as TIMESTAMP(3)."))
            }
            _ => Ok(()),
        }
    }

    fn check_inserts(&self, what: &str) -> Result<()> {
        if self.is_updating { Err(refused(format!("{what} over updating rows"))) } else { Ok(()) }
    }

    fn place_of(&self, expr: &Expr) -> Option<usize> {
        match expr {
            Expr::Alias(alias) => self.place_of(&alias.expr),
            other => self.schema.maybe_index_of_column(other.try_as_col()?),
        }
    }

    fn role(&self, expr: &Expr) -> TimeAttribute {
        roles::of(expr, &self.schema, &self.roles)
    }
}

impl StreamPlanner<'_> {
    /// `read` has the columns that the parent uses, if it is known to leave some out.
    fn plan(&mut self, plan: &LogicalPlan, read: Option<HashSet<&Column>>) -> Result<PlannedStream> {
        plan.apply_subqueries(|_| Err(refused("this subquery").into()))?;
        let stream = match plan {
            LogicalPlan::TableScan(scan)
                if self.options.has_repeats == Some(true) && is_topic_of_changes(input_of(scan)?) =>
            {
                self.scan_without_repeats(scan)?
            }
            LogicalPlan::TableScan(scan) => self.scan(input_of(scan)?, &scan.projected_schema)?,
            LogicalPlan::SubqueryAlias(it) => self.plan(&it.input, None)?,
            LogicalPlan::Projection(it) => {
                let input = self.plan(&it.input, Some(it.expr.iter().flat_map(Expr::column_refs).collect()))?;
                self.project(input, &it.expr)?
            }
            LogicalPlan::Filter(it) => {
                self.rank = ranks::bound(it, read.as_ref());
                let input = self.plan(&it.input, None)?;
                self.filter(input, &it.predicate)?
            }
            LogicalPlan::Union(it) => self.union(&it.inputs)?,
            LogicalPlan::Unnest(it) => {
                let ([(place, list)], []) = (&it.list_type_columns[..], &it.struct_type_columns[..]) else {
                    return Err(refused("UNNEST of other than one ARRAY"));
                };
                let mut input = self.plan(&it.input, None)?;
                if list.depth != 1 || it.options.preserve_nulls() {
                    return Err(refused("this form of UNNEST"));
                }
                (input.roles[*place], input.key) = (TimeAttribute::None, None);
                self.chain(input, Transform::Unnest(*place), format!("Unnest: {}", list.output_column))
            }
            LogicalPlan::Aggregate(it) => self.aggregate(it)?,
            LogicalPlan::Join(it) => self.join(it)?,
            LogicalPlan::Window(it) => self.analytic(it)?,
            LogicalPlan::Sort(it) => self.sort(it)?,
            LogicalPlan::Limit(it) => self.limit(it)?,
            LogicalPlan::Values(it) => self.constant(&it.values, plan.schema())?,
            LogicalPlan::EmptyRelation(it) => {
                self.constant(&vec![Vec::new(); usize::from(it.produce_one_row)], plan.schema())?
            }
            _ if let Some(join) = AsOfJoin::of(plan) => self.join_as_of(join)?,
            _ if let Some(window) = Window::of(plan) => {
                let mut input = self.plan(window.input(), None)?;
                input.roles.extend(match input.role(window.time()) {
                    TimeAttribute::Time(clock @ (TimeDomain::Event | TimeDomain::Wall(_))) => {
                        [TimeAttribute::Start, TimeAttribute::End(clock)]
                    }
                    _ => [TimeAttribute::None, TimeAttribute::None],
                });
                let transform = Transform::Window(compile(window.time(), &input.schema)?, window.spec());
                self.chain(
                    PlannedStream { key: None, ..input },
                    transform,
                    format!("Window: {} over {}", window.spec(), window.time()),
                )
            }
            _ if SessionWindow::of(plan).is_some() => {
                return Err(refused("SESSION with no aggregate by its keys, window_start and window_end"));
            }
            other => return Err(refused(other.display().to_string().split(':').next().unwrap_or_default())),
        };
        Ok(PlannedStream { schema: plan.schema().clone(), ..stream })
    }

    fn scan_without_repeats(&mut self, scan: &TableScan) -> Result<PlannedStream> {
        let (input, wanted) = (input_of(scan)?, &scan.projected_schema);
        let key = identity(input);
        let fields = input.schema.fields().iter();
        let fields = fields.filter(|it| key.contains(it.name()) || wanted.has_column_with_unqualified_name(it.name()));
        let schema = Arc::new(DFSchema::from_unqualified_fields(fields.cloned().collect(), Default::default())?);
        let rows = self.scan(input, &schema)?;
        let rows = self.without_repeats(rows, &key.iter().map(ident).collect::<Vec<_>>())?;
        self.project(
            PlannedStream { schema, ..rows },
            &wanted.fields().iter().map(|it| ident(it.name())).collect::<Vec<_>>(),
        )
    }

    fn scan(&mut self, input: &StreamTable, schema: &DFSchemaRef) -> Result<PlannedStream> {
        let columns: Vec<_> = schema.fields().iter().map(|field| field.name().clone()).collect();
        let number = self.inputs.iter().position(|(known, _)| known.id == input.id).unwrap_or(self.inputs.len());
        self.inputs.extend((number == self.inputs.len()).then(|| (input.clone(), BTreeSet::new())));
        self.inputs[number].1.extend(columns.iter().cloned());
        let is_time = |name: &String| {
            input.event_time.is_some() && input.schema.fields().last().is_some_and(|it| it.name() == name)
        };
        let (is_updating, group) = match &input.storage {
            Storage::Managed(_) => (!input.key.is_empty(), None),

            Storage::External(table) => (table.is_changelog(), table.slot_group()),
        };
        let group = group.map(|name| format!(", slot group={name}")).unwrap_or_default();
        let key = input.key.iter().map(|name| columns.iter().position(|it| it == name)).collect::<Option<Vec<_>>>();
        Ok(PlannedStream {
            roles: columns
                .iter()
                .map(|name| if is_time(name) { TimeAttribute::Time(TimeDomain::Event) } else { TimeAttribute::None })
                .collect(),
            node: Node::new(
                NodeKind::Scan(number, columns.clone()),
                Vec::new(),
                vec![format!("Source: {}, projection=[{}]{group}", input.name, listed(&columns))],
            ),
            schema: schema.clone(),
            is_updating,
            is_unsteady: false,
            key: key.filter(|key| !key.is_empty()),
        })
    }

    fn constant(&mut self, rows: &[Vec<Expr>], schema: &DFSchemaRef) -> Result<PlannedStream> {
        let columns = schema.fields().iter().enumerate().map(|(place, field)| {
            let values = rows.iter().map(|row| {
                Ok(constant(&row[place])?.ok_or_else(|| refused("VALUES that vary"))?.cast_to(field.data_type())?)
            });
            match values.collect::<Result<Vec<_>>>()? {
                none if none.is_empty() => Ok(datafusion::arrow::array::new_empty_array(field.data_type())),
                values => Ok(ScalarValue::iter_to_array(values)?),
            }
        });
        let kind = NodeKind::Constant(self.stages.len(), batch_of(columns.collect::<Result<_>>()?, rows.len())?);
        self.stages.push(StatefulStage { operator: None, layout: "values".into(), ttl: None });
        let node = Node::new(kind, Vec::new(), vec![format!("Values: rows={}", rows.len())]);
        Ok(PlannedStream {
            node,
            schema: schema.clone(),
            roles: vec![TimeAttribute::None; schema.fields().len()],
            is_updating: false,
            is_unsteady: false,
            key: None,
        })
    }

    fn chain(&self, mut stream: PlannedStream, transform: Transform, line: String) -> PlannedStream {
        if !matches!(stream.node.kind, NodeKind::Chain(_)) {
            stream.node = Node::new(NodeKind::Chain(Vec::new()), vec![stream.node], Vec::new());
        }
        if let NodeKind::Chain(transforms) = &mut stream.node.kind {
            transforms.extend((!self.options.shares_buffers).then_some(Transform::Copy).into_iter().chain([transform]));
        }
        stream.node.lines.insert(0, line);
        stream
    }

    /// Appends a projection. The caller must set the schema of the result.
    fn project(&self, input: PlannedStream, exprs: &[Expr]) -> Result<PlannedStream> {
        let columns = exprs.iter().map(|expr| compile(expr, &input.schema)).collect::<Result<_, _>>()?;
        let roles = exprs.iter().map(|expr| input.role(expr)).collect();
        let key = input.key.as_ref().and_then(|key| {
            key.iter().map(|own| exprs.iter().position(|expr| input.place_of(expr) == Some(*own))).collect()
        });
        let is_unsteady = input.is_unsteady || input.is_updating && exprs.iter().any(Expr::is_volatile);
        Ok(self.chain(
            PlannedStream { roles, key, is_unsteady, ..input },
            Transform::Project(columns),
            format!("Project: {}", listed(exprs)),
        ))
    }

    fn filter(&self, input: PlannedStream, condition: &Expr) -> Result<PlannedStream> {
        input.check_repeatable("a condition", [condition])?;
        input.check_steady("a condition")?;
        let transform = Transform::Filter(compile_condition(condition, &input.schema)?);
        Ok(self.chain(input, transform, format!("Filter: {condition}")))
    }

    fn union(&mut self, inputs: &[Arc<LogicalPlan>]) -> Result<PlannedStream> {
        let all = inputs.iter().map(|input| self.plan(input, None)).collect::<Result<Vec<_>>>()?;
        let shared = |(place, role): (usize, &TimeAttribute)| {
            if all.iter().all(|it| it.roles[place] == *role) { role.clone() } else { TimeAttribute::None }
        };
        Ok(PlannedStream {
            schema: all[0].schema.clone(),
            roles: all[0].roles.iter().enumerate().map(shared).collect(),
            is_updating: all.iter().any(|it| it.is_updating),
            is_unsteady: all.iter().any(|it| it.is_unsteady),
            key: None,
            node: Node::new(NodeKind::Union, all.into_iter().map(|it| it.node).collect(), vec!["Union".into()]),
        })
    }

    /// Adds a stateful operator. The result is insert-only with no time attributes, and the caller must set its schema.
    /// If `ages`, the operator's state has a time to live.
    fn keyed(
        &mut self,
        operator: impl Operator,
        inputs: Vec<PlannedStream>,
        line: String,
        layout: String,
        ages: bool,
    ) -> Result<PlannedStream> {
        let name = line.split(':').next().unwrap_or_default();
        inputs.iter().try_for_each(|input| input.check_steady(name))?;
        let ttl = self.options.ttl.filter(|_| ages);
        let line = line.clone() + &ttl.map(|ttl| format!(", ttl={ttl} ms")).unwrap_or_default();
        let node =
            Node::new(NodeKind::Keyed(self.stages.len()), inputs.into_iter().map(|it| it.node).collect(), vec![line]);
        self.stages.push(StatefulStage { operator: Some(Arc::new(operator)), layout, ttl });
        Ok(PlannedStream {
            node,
            schema: Arc::new(DFSchema::empty()),
            roles: Vec::new(),
            is_updating: false,
            is_unsteady: false,
            key: None,
        })
    }
}

/// Replaces each column of `schema` in `expr` by the expression at the same index in `values`.
fn inline(expr: Expr, schema: &DFSchema, values: &[Expr]) -> Result<Expr> {
    let inlined = expr.transform_down(|part| {
        Ok(match part.try_as_col().and_then(|column| schema.maybe_index_of_column(column)) {
            Some(place) => datafusion::common::tree_node::Transformed::new(
                values[place].clone().unalias_nested().data,
                true,
                TreeNodeRecursion::Jump,
            ),
            None => datafusion::common::tree_node::Transformed::no(part),
        })
    })?;
    Ok(inlined.data)
}

/// For a node that only computes or renames columns, returns its input and its columns as expressions over that input.
fn see_through(plan: &LogicalPlan) -> Option<(&LogicalPlan, Vec<Expr>)> {
    match plan {
        LogicalPlan::Projection(it) => Some((&it.input, it.expr.clone())),
        LogicalPlan::SubqueryAlias(it) => {
            Some((&it.input, it.input.schema().columns().into_iter().map(Expr::Column).collect()))
        }
        _ => None,
    }
}
