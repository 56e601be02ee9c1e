//! The hash aggregation step of a pipeline.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{DFSchemaRef, ScalarValue};
use datafusion::logical_expr::{Aggregate, EmitTo, Expr, ExprSchemable, GroupsAccumulator, lit};
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use hopgate_types::Result;

use super::parameterized::{ParameterizedExpr, has_parameter};
use super::unfit;
use crate::{CompiledExpr, Interner, compile_aggregate, evaluate, guarded};

#[derive(Debug)]
pub(super) struct PipelineAggregate {
    keys: Vec<ParameterizedExpr>,
    key_schema: SchemaRef,
    calls: Vec<PipelineCall>,
    schema: SchemaRef,
}

#[derive(Debug)]
struct PipelineCall {
    function: Arc<AggregateFunctionExpr>,
    arguments: Vec<ParameterizedExpr>,
    filter: Option<ParameterizedExpr>,
}

impl PipelineCall {
    fn new(call: &Expr, input: &DFSchemaRef) -> Result<Self> {
        let mut call = match guarded(call.clone().unalias_nested().data, input, false)?.data {
            Expr::AggregateFunction(call) if call.params.order_by.is_empty() => call,
            other => return Err(unfit(other)),
        };
        let filter = call.params.filter.take().map(|filter| ParameterizedExpr::new(&filter, input)).transpose()?;
        let arguments = call.params.args.iter().map(|it| ParameterizedExpr::new(it, input)).collect::<Result<_>>()?;
        // The accumulator needs only the type of its first argument. It may take a later one as a constant.
        if let Some(open) = call.params.args.first_mut().filter(|it| has_parameter(it)) {
            *open = lit(ScalarValue::try_new_null(&open.get_type(input)?)?);
        }
        Ok(Self { function: compile_aggregate(call, input)?, arguments, filter })
    }
}

/// The groups of one run.
pub(super) struct PipelineGroups {
    schema: SchemaRef,
    keys: Vec<CompiledExpr>,
    /// With no keys there is one group, even of no rows.
    interner: Option<Interner>,
    numbers: Vec<usize>,
    calls: Vec<RunningAggregate>,
}

struct RunningAggregate {
    function: Arc<AggregateFunctionExpr>,
    arguments: Vec<CompiledExpr>,
    filter: Option<CompiledExpr>,
    accumulator: Box<dyn GroupsAccumulator>,
}

impl PipelineAggregate {
    pub(super) fn new(aggregate: &Aggregate, schema: SchemaRef) -> Result<Self> {
        let input = aggregate.input.schema();
        let keys = aggregate.group_expr.iter().map(|key| match key {
            Expr::GroupingSet(_) => Err(unfit("a grouping set")),
            key => ParameterizedExpr::new(key, input),
        });
        let calls = aggregate.aggr_expr.iter().map(|call| PipelineCall::new(call, input));
        let (keys, calls) = (keys.collect::<Result<Vec<_>>>()?, calls.collect::<Result<_>>()?);
        Ok(Self { key_schema: Arc::new(Schema::new(schema.fields()[..keys.len()].to_vec())), keys, calls, schema })
    }

    pub(super) fn start(&self, values: &[ScalarValue]) -> Result<PipelineGroups> {
        let calls = self.calls.iter().map(|PipelineCall { function, arguments, filter }| {
            let accumulator = if function.groups_accumulator_supported() {
                function.create_groups_accumulator()?
            } else {
                let function = function.clone();
                Box::new(GroupsAccumulatorAdapter::new(move || function.create_accumulator()))
            };
            let filter = filter.as_ref().map(|filter| filter.compiled(values)).transpose()?;
            let arguments = arguments.iter().map(|it| it.compiled(values)).collect::<Result<_>>()?;
            Ok(RunningAggregate { function: function.clone(), arguments, filter, accumulator })
        });
        Ok(PipelineGroups {
            schema: self.schema.clone(),
            keys: self.keys.iter().map(|key| key.compiled(values)).collect::<Result<_>>()?,
            interner: (!self.keys.is_empty()).then(|| Interner::new(self.key_schema.clone())).transpose()?,
            numbers: Vec::new(),
            calls: calls.collect::<Result<_>>()?,
        })
    }
}

impl PipelineGroups {
    pub(super) fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let all = |exprs: &[CompiledExpr]| exprs.iter().map(|expr| evaluate(expr, batch)).collect::<Result<Vec<_>>>();
        match &mut self.interner {
            Some(interner) => interner.intern(&all(&self.keys)?, &mut self.numbers)?,
            None => self.numbers.resize(batch.num_rows(), 0),
        }
        let groups = self.interner.as_ref().map_or(1, Interner::len);
        for call in &mut self.calls {
            let filter = call.filter.as_ref().map(|filter| evaluate(filter, batch)).transpose()?;
            let passed =
                filter.as_ref().map(|it| it.as_boolean_opt().ok_or_else(|| unfit("this FILTER"))).transpose()?;
            call.accumulator.update_batch(&all(&call.arguments)?, &self.numbers, passed, groups)?;
        }
        Ok(())
    }

    pub(super) fn size(&self) -> usize {
        let calls = self.calls.iter().map(|call| call.accumulator.size());
        self.interner.as_ref().map_or(0, Interner::size) + calls.sum::<usize>()
    }

    pub(super) fn finish(mut self) -> Result<RecordBatch> {
        let mut columns: Vec<ArrayRef> = match &mut self.interner {
            Some(interner) if interner.is_empty() => return Ok(RecordBatch::new_empty(self.schema)),
            Some(interner) => interner.take()?,
            None => Vec::new(),
        };
        for mut call in self.calls {
            // A `GroupsAccumulator` assumes that each group has had a row, so empty input needs a plain accumulator.
            columns.push(if self.interner.is_none() && self.numbers.is_empty() {
                call.function.create_accumulator()?.evaluate()?.to_array()?
            } else {
                call.accumulator.evaluate(EmitTo::All)?
            });
        }
        Ok(RecordBatch::try_new(self.schema, columns)?)
    }
}
