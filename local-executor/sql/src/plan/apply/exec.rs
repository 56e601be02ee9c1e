//! Runs an [`Apply`]: reads the input to find the domain, runs the subquery once, and gives each row its answer.
//!
//! The input is buffered in memory, and spills to disk if memory is short. The domain and the answers must fit in
//! memory.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, UInt32Array};
use datafusion::arrow::compute::{cast, take, take_arrays};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::catalog::Session;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Expr, LogicalPlan, UserDefinedLogicalNode};
use datafusion::physical_expr::Distribution;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, SpillMetrics};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SpillManager, execute_stream,
};
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use hopgate_exec::{BATCH_ROWS, CompiledExpr, bytes_of, compile, unordered};

use super::answers::Answers;
use super::domain::{Domain, DomainExec, DomainRows};
use super::node::{Apply, SubqueryKind};

pub(crate) struct ApplyPlanner;

#[async_trait]
impl ExtensionPlanner for ApplyPlanner {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Arc<dyn ExecutionPlan>],
        _: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let schema = node.schema().inner().clone();
        if node.as_any().is::<Domain>() {
            return Ok(Some(Arc::new(DomainExec::new(schema))));
        }
        let Some(apply) = node.as_any().downcast_ref::<Apply>() else { return Ok(None) };
        let compiled =
            |exprs: &[Expr]| exprs.iter().map(|it| compile(it, apply.input.schema())).collect::<Result<Vec<_>>>();
        // The physical input may know more about nullability than its logical plan.
        let added = schema.fields().iter().skip(inputs[0].schema().fields().len());
        let schema =
            Arc::new(Schema::new(inputs[0].schema().fields().iter().chain(added).cloned().collect::<Vec<_>>()));
        Ok(Some(Arc::new(ApplyExec {
            properties: unordered(schema, &inputs[0]),
            input: inputs[0].clone(),
            rows: inputs[1].clone(),
            question: apply.question,
            guard: compile(&apply.guard, apply.input.schema())?,
            arguments: compiled(&apply.arguments)?,
            probes: compiled(&apply.probes)?,
            is_for_each_row: !apply.arguments.is_empty() && crate::plan::materialize::is_volatile(&apply.rows)?,
        })))
    }
}

#[derive(Debug, Clone)]
struct ApplyExec {
    input: Arc<dyn ExecutionPlan>,
    rows: Arc<dyn ExecutionPlan>,
    question: SubqueryKind,
    guard: CompiledExpr,
    arguments: Vec<CompiledExpr>,
    probes: Vec<CompiledExpr>,
    /// Whether the subquery is volatile, so that rows with the same arguments must not share an answer.
    is_for_each_row: bool,
    properties: Arc<PlanProperties>,
}

impl DisplayAs for ApplyExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let arguments: Vec<_> = self.arguments.iter().map(ToString::to_string).collect();
        write!(f, "ApplyExec: {:?}, domain=[{}]", self.question, arguments.join(", "))
    }
}

impl ExecutionPlan for ApplyExec {
    fn name(&self) -> &str {
        "ApplyExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input, &self.rows]
    }

    fn required_input_distribution(&self) -> Vec<Distribution> {
        vec![Distribution::SinglePartition, Distribution::UnspecifiedDistribution]
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&CompiledExpr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        let mut all = [&self.guard].into_iter().chain(&self.arguments).chain(&self.probes);
        all.try_fold(TreeNodeRecursion::Continue, |so_far, expr| so_far.visit_sibling(|| visit(expr)))
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        let (rows, input) = (children.remove(1), children.remove(0));
        Ok(Arc::new(Self { properties: unordered(self.schema(), &input), input, rows, ..Self::clone(&self) }))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batches = futures::stream::once(self.clone().run(self.input.execute(partition, context.clone())?, context));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.try_flatten())))
    }
}

/// Gives each distinct row of arguments a number.
#[derive(Default)]
struct DomainNumbering {
    converter: Option<RowConverter>,
    known: HashMap<Box<[u8]>, u32>,
    domain: Vec<Vec<ArrayRef>>,
}

impl ApplyExec {
    async fn run(
        self,
        mut input: SendableRecordBatchStream,
        context: Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let memory = MemoryConsumer::new("a subquery").register(context.memory_pool());
        let fields = self
            .input
            .schema()
            .fields()
            .iter()
            .cloned()
            .chain([Arc::new(Field::new("", DataType::UInt32, true))])
            .collect::<Vec<_>>();
        let (schema, mut numbering) = (Arc::new(Schema::new(fields)), DomainNumbering::default());
        let spills = SpillManager::new(
            context.runtime_env(),
            SpillMetrics::new(&ExecutionPlanMetricsSet::new(), 0),
            schema.clone(),
        );
        let (mut waiting, mut file, room) = (Vec::new(), None, InputMemory::new(&memory, &context));
        // With no arguments the domain is known once a single row has asked.
        while (!self.arguments.is_empty() || numbering.known.is_empty())
            && let Some(batch) = input.try_next().await?
        {
            let batch = self.numbered(batch, &schema, &mut numbering, &memory)?;
            match &mut file {
                None if room.takes(bytes_of(&batch)) => waiting.push(Ok(batch)),
                None => _ = file.insert(spills.create_in_progress_file("a subquery")?).append_batch(&batch)?,
                Some(file) => _ = file.append_batch(&batch)?,
            }
        }
        let count = numbering.known.len();
        memory.try_grow(count * Answers::bytes_per_number(self.question))?;
        let mut answers = Answers::new(self.question, &self.rows.schema(), count)?;
        if count > 0 {
            let config = context
                .session_config()
                .clone()
                .with_extension(Arc::new(DomainRows(std::mem::take(&mut numbering.domain))));
            let inner = TaskContext::default().with_session_config(config).with_runtime(context.runtime_env());
            let mut rows = execute_stream(self.rows.clone(), Arc::new(inner))?;
            while let Some(batch) = rows.try_next().await? {
                memory.try_grow(answers.add(&batch)?)?;
            }
        }
        let spilled = file.map(|mut file| file.finish()).transpose()?.flatten();
        let spilled = spilled.map(|file| spills.read_spill_as_stream(file, None)).transpose()?;
        let (exec, answers, is_whole) = (self.clone(), Arc::new(answers), !self.arguments.is_empty() || count == 0);
        let memory = Arc::new(memory);
        let held = (memory.clone(), room);
        let later =
            (!is_whole).then(move || input.map(move |batch| exec.numbered(batch?, &schema, &mut numbering, &memory)));
        let all = futures::stream::iter(waiting).chain(futures::stream::iter(spilled).flatten());
        let all = all.chain(futures::stream::iter(later).flatten());
        let answered = all.map_ok(move |batch| {
            let _until_the_end = &held;
            futures::stream::iter(self.answered(batch, answers.clone()))
        });
        Ok(answered.try_flatten().boxed())
    }

    /// The batch with one more column: each row's number, or NULL if its guard is not true.
    fn numbered(
        &self,
        batch: RecordBatch,
        schema: &SchemaRef,
        numbering: &mut DomainNumbering,
        memory: &MemoryReservation,
    ) -> Result<RecordBatch> {
        let guard = self.guard.evaluate(&batch)?.into_array(batch.num_rows())?;
        let guard = cast(&guard, &DataType::Boolean)?;
        let arguments = self
            .arguments
            .iter()
            .map(|it| it.evaluate(&batch)?.into_array(batch.num_rows()))
            .collect::<Result<Vec<_>>>()?;
        if numbering.converter.is_none() && !arguments.is_empty() {
            numbering.converter =
                Some(RowConverter::new(arguments.iter().map(|it| SortField::new(it.data_type().clone())).collect())?);
        }
        let keys = numbering.converter.as_ref().map(|it| it.convert_columns(&arguments)).transpose()?;
        let (first, mut fresh, mut bytes) = (numbering.known.len() as u32, Vec::new(), 0);
        let numbers = guard.as_boolean().iter().enumerate().map(|(row, is_asked)| {
            let key = keys.as_ref().map_or(&[][..], |keys| keys.row(row).data());
            let own = self.is_for_each_row.then(|| [key, &numbering.known.len().to_le_bytes()].concat());
            let key = own.as_deref().unwrap_or(key);
            is_asked.unwrap_or(false).then(|| {
                numbering.known.get(key).copied().unwrap_or_else(|| {
                    numbering.known.insert(key.into(), first + fresh.len() as u32);
                    fresh.push(row as u32);
                    bytes += 48 + 2 * key.len();
                    numbering.known.len() as u32 - 1
                })
            })
        });
        let numbers: ArrayRef = Arc::new(numbers.collect::<UInt32Array>());
        memory.try_grow(bytes)?;
        if !fresh.is_empty() {
            let (fresh, columns) = (UInt32Array::from(fresh), [&numbers].into_iter().chain(&arguments));
            numbering.domain.push(columns.map(|column| take(column, &fresh, None)).collect::<Result<_, _>>()?);
        }
        Ok(RecordBatch::try_new(schema.clone(), batch.columns().iter().cloned().chain([numbers]).collect())?)
    }

    fn answered(
        &self,
        mut batch: RecordBatch,
        answers: Arc<Answers>,
    ) -> Box<dyn Iterator<Item = Result<RecordBatch>> + Send> {
        let (numbers, schema) = (batch.remove_column(batch.num_columns() - 1).as_primitive().clone(), self.schema());
        let beside = move |outer: &[ArrayRef], added: Vec<ArrayRef>, rows: usize| {
            let typed = added
                .iter()
                .zip(schema.fields().iter().skip(outer.len()))
                .map(|(it, field)| cast(it, field.data_type()));
            let columns = outer.iter().cloned().map(Ok).chain(typed).collect::<Result<_, _>>()?;
            let rows = RecordBatchOptions::new().with_row_count(Some(rows));
            Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &rows)?)
        };
        let SubqueryKind::Rows { is_outer } = self.question else {
            let answer = self.probed(&batch, &numbers).and_then(|probes| Ok(answers.answer(&numbers, &probes)?));
            return Box::new(
                [answer.and_then(|answer| beside(batch.columns(), vec![answer], batch.num_rows()))].into_iter(),
            );
        };
        // The outer row that is being repeated, and how many of its rows have been given.
        let (mut row, mut given) = (0, 0);
        Box::new(std::iter::from_fn(move || {
            let (mut outer, mut places) = (Vec::new(), Vec::new());
            while row < numbers.len() && places.len() < BATCH_ROWS {
                let own = answers.rows_of(numbers.is_valid(row).then(|| numbers.value(row)));
                let own = if own.is_empty() && is_outer { &[Answers::NULL] } else { own };
                places.extend(own[given..].iter().take(BATCH_ROWS));
                given += places.len() - outer.len();
                outer.resize(places.len(), row as u32);
                (row, given) = if given == own.len() { (row + 1, 0) } else { (row, given) };
            }
            (!places.is_empty()).then(|| {
                beside(
                    &take_arrays(batch.columns(), &UInt32Array::from(outer), None)?,
                    answers.columns_at(&places)?,
                    places.len(),
                )
            })
        }))
    }

    /// The values that ANY compares, computed only for the rows that passed the guard.
    fn probed(&self, batch: &RecordBatch, numbers: &UInt32Array) -> Result<Vec<ArrayRef>> {
        let asks = datafusion::arrow::compute::is_not_null(numbers)?;
        self.probes.iter().map(|probe| probe.evaluate_selection(batch, &asks)?.into_array(batch.num_rows())).collect()
    }
}

/// The memory that buffers the input. It leaves most of the query's share to the subquery, which cannot spill all.
struct InputMemory {
    reservation: MemoryReservation,
    limit: usize,
}

impl InputMemory {
    fn new(beside: &MemoryReservation, context: &TaskContext) -> Self {
        let limit = match context.memory_pool().memory_limit() {
            datafusion::execution::memory_pool::MemoryLimit::Finite(bytes) => bytes / 8,
            _ => usize::MAX,
        };
        Self { reservation: beside.new_empty(), limit }
    }

    fn takes(&self, bytes: usize) -> bool {
        self.reservation.size() + bytes <= self.limit && self.reservation.try_grow(bytes).is_ok()
    }
}
