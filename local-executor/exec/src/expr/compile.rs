//! Makes analyzed expressions ready to evaluate.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::prep_null_mask_filter;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Expr, Volatility};
use datafusion::physical_expr::aggregate::{AggregateFunctionExpr, LoweredAggregateBuilder};
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use hopgate_types::{Convert, Result, SqlError, call_of};

use super::guards::guarded;
use super::opaque::measured;
use super::select::branchless;
use crate::function::ScalarFunctionImpl;

/// The DataFusion options that all plans and expressions start from.
pub static OPTIONS: LazyLock<Arc<ConfigOptions>> = LazyLock::new(|| {
    let mut options = ConfigOptions::new();
    // A TIMESTAMP_LTZ's label and a column's nullability may be more precise in one plan than the other.
    options.execution.skip_physical_aggregate_schema_check = true;
    // Top-k aggregation allocates a table of the size of the LIMIT, however large that is.
    options.optimizer.enable_topk_aggregation = false;
    // This pushdown evaluates MIN or MAX after each batch, which empties our accumulators. It may also skip files that
    // another aggregate needs.
    options.optimizer.enable_aggregate_dynamic_filter_pushdown = false;
    // This pushdown moves a ROW's fields toward scans that gain nothing from it, and can give two columns one name.
    options.optimizer.enable_leaf_expression_pushdown = false;
    // The soft limit fails once a later rule has sorted the aggregate's input.
    options.optimizer.enable_distinct_aggregation_soft_limit = false;
    Arc::new(options)
});

pub(crate) static PROPERTIES: LazyLock<ExecutionProps> = LazyLock::new(|| {
    let mut properties = ExecutionProps::new();
    properties.config_options = Some(OPTIONS.clone());
    properties
});

/// Makes an analyzed expression ready to evaluate on batches of `schema`.
pub fn compile(expr: &Expr, schema: &DFSchema) -> datafusion::error::Result<Arc<dyn PhysicalExpr>> {
    create_physical_expr(
        &branchless(measured(guarded(expr.clone(), schema, false)?.data)?.data, schema)?,
        schema,
        &PROPERTIES,
        &PhysicalPlanningContext::default(),
    )
}

/// Like [`compile`], for a condition whose FALSE and NULL need not be told apart.
pub fn compile_condition(condition: &Expr, schema: &DFSchema) -> datafusion::error::Result<Arc<dyn PhysicalExpr>> {
    let condition = measured(guarded(condition.clone(), schema, true)?.data)?.data;
    create_physical_expr(&condition, schema, &PROPERTIES, &PhysicalPlanningContext::default())
}

pub fn compile_aggregate(call: AggregateFunction, schema: &DFSchema) -> Result<Arc<AggregateFunctionExpr>> {
    let (call, context) =
        (guarded(Expr::AggregateFunction(call), schema, false)?.data, PhysicalPlanningContext::default());
    Ok(LoweredAggregateBuilder::new(&call, schema, schema.as_arrow(), &PROPERTIES, &context).build()?.aggregate)
}

/// The value of an expression that reads no column, parameter or subquery.
pub fn constant(expr: &Expr) -> Result<Option<ScalarValue>> {
    use datafusion::common::tree_node::TreeNode;
    if let Expr::Literal(value, _) = expr {
        return Ok(Some(value.clone()));
    }
    // A fast path, since each run of a cached plan converts its time literals from text.
    if let Some((convert, Expr::Literal(value, _))) = call_of::<Convert>(expr) {
        return Ok(Some(ScalarValue::try_from_array(&convert.run(&value.to_array()?)?, 0)?));
    }
    let varies = expr.exists(|part| {
        Ok(match part {
            Expr::ScalarFunction(call) => {
                let own = call.func.inner().downcast_ref::<ScalarFunctionImpl>();
                call.func.signature().volatility != Volatility::Immutable
                    || own.is_some_and(|it| it.lowering().is_some())
                    // DataFusion can evaluate COALESCE only after rewriting it to a CASE.
                    || call.name() == "coalesce"
            }
            Expr::Literal(..) | Expr::Cast(_) | Expr::BinaryExpr(_) | Expr::Negative(_) | Expr::Alias(_) => false,
            Expr::InList(_) | Expr::Like(_) | Expr::Not(_) | Expr::IsNull(_) | Expr::IsNotNull(_) => false,
            _ => true,
        })
    })?;
    if varies {
        return Ok(None);
    }
    let one_row = RecordBatchOptions::new().with_row_count(Some(1));
    let batch = RecordBatch::try_new_with_options(Arc::new(Schema::empty()), vec![], &one_row)?;
    let value = compile(expr, &DFSchema::empty())?.evaluate(&batch)?;
    Ok(Some(ScalarValue::try_from_array(&value.into_array(1)?, 0)?))
}

pub type CompiledExpr = Arc<dyn PhysicalExpr>;

pub fn evaluate(expr: &CompiledExpr, batch: &RecordBatch) -> Result<ArrayRef> {
    Ok(expr.evaluate(batch)?.into_array(batch.num_rows())?)
}

/// A mask of the rows for which a condition is true. NULL becomes false.
pub fn holds(condition: &CompiledExpr, batch: &RecordBatch) -> Result<BooleanArray> {
    let truth = datafusion::arrow::compute::cast(
        &evaluate(condition, batch)?,
        &datafusion::arrow::datatypes::DataType::Boolean,
    )?;
    let truth = truth.as_boolean_opt().ok_or_else(|| SqlError::internal("a condition is no boolean"))?;
    Ok(if datafusion::arrow::array::Array::nulls(truth).is_some() {
        prep_null_mask_filter(truth)
    } else {
        truth.clone()
    })
}
