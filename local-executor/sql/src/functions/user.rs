//! A function from CREATE FUNCTION. It stays a call in the plan, so that it is run no more often than it is written.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{
    ColumnarValue, EmptyRelation, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, Volatility, cast,
};
use datafusion::physical_expr::PhysicalExpr;

use crate::parse::parse_type;
use crate::types::arrow_type;
use crate::{FunctionDefinition, Planner, Result, SqlState, compile, is_repeatable, loses_fraction, type_name};

#[derive(Debug, Clone)]
pub struct UserFunction {
    name: String,
    signature: Signature,
    pub(crate) parameters: SchemaRef,
    pub(crate) returns: DataType,
    pub(crate) body: Arc<dyn PhysicalExpr>,
    calls: Arc<AtomicU64>,
}

fn fits(from: &DataType, to: &DataType) -> bool {
    let is_alike = from.is_numeric() && to.is_numeric() || from.is_temporal() && to.is_temporal();
    from == to || from.is_null() || from.is_string() && !to.is_nested() || is_alike && !loses_fraction(from, to)
}

impl UserFunction {
    /// It computes in the planner's time zone.
    pub fn new(name: &str, definition: &FunctionDefinition, planner: &Planner<'_>) -> Result<Self> {
        let invalid =
            |problem: &str| Err(SqlState::InvalidObjectDefinition.error(format!("function \"{name}\" {problem}")));
        if crate::planner::is_built_in(name) {
            return invalid("is built in");
        }
        let typed = |sql: &str| arrow_type(&parse_type(sql)?, &planner.settings.zone);
        let fields = definition.parameters.iter().map(|(name, sql)| Ok(Field::new(name, typed(sql)?, true)));
        let (parameters, returns) =
            (Arc::new(Schema::new(fields.collect::<Result<Vec<_>>>()?)), typed(&definition.returns)?);
        let schema = Arc::new(DFSchema::try_from(parameters.clone())?);
        let body = planner.expression(&definition.body, &schema)?;
        if body.exists(|it| {
            Ok(matches!(
                it,
                Expr::AggregateFunction(_)
                    | Expr::WindowFunction(_)
                    | Expr::Placeholder(_)
                    | Expr::ScalarSubquery(_)
                    | Expr::InSubquery(_)
                    | Expr::Exists(_)
            ))
        })? {
            return invalid("can use only its parameters, by their names");
        }
        let own = body.get_type(&schema)?;
        if !fits(&own, &returns) {
            return invalid(&format!("gives {}, and not {}", type_name(&own), type_name(&returns)));
        }
        let volatility = match (definition.is_volatile, is_repeatable(&body)?) {
            (Some(false), false) => return invalid("is not IMMUTABLE: its value depends on more than its arguments"),
            (Some(true), _) | (_, false) => Volatility::Volatile,
            _ => Volatility::Immutable,
        };
        let input = LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: true, schema: schema.clone() });
        let plan =
            LogicalPlanBuilder::new(input).project([cast(body, returns.clone()).alias("value\u{1f}")])?.build()?;
        let plan = crate::rules::analyze_at(plan, planner.settings, &super::processing_time(&planner.settings.zone))?;
        let body = compile(&plan.expressions().swap_remove(0), &schema)?;
        Ok(Self::compiled(name, parameters, returns, body, volatility))
    }

    pub(crate) fn compiled(
        name: &str,
        parameters: SchemaRef,
        returns: DataType,
        body: Arc<dyn PhysicalExpr>,
        volatility: Volatility,
    ) -> Self {
        let signature =
            if parameters.fields().is_empty() { Signature::nullary } else { Signature::user_defined }(volatility);
        Self { name: name.into(), signature, parameters, returns, body, calls: Arc::default() }
    }

    pub fn callable(&self) -> Arc<ScalarUDF> {
        Arc::new(self.clone().into())
    }

    pub fn is_volatile(&self) -> bool {
        self.signature.volatility == Volatility::Volatile
    }

    /// For how many rows it has been computed.
    pub fn calls(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }
}

impl PartialEq for UserFunction {
    fn eq(&self, other: &Self) -> bool {
        // In another process, each call has a copy of its own.
        Arc::ptr_eq(&self.calls, &other.calls)
            || self.name == other.name
                && self.signature == other.signature
                && self.parameters == other.parameters
                && self.body.eq(&other.body)
    }
}

impl Eq for UserFunction {}

impl Hash for UserFunction {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for UserFunction {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> datafusion::error::Result<Vec<DataType>> {
        let taken: Vec<_> = self.parameters.fields().iter().map(|field| field.data_type().clone()).collect();
        let is_fit = given.len() == taken.len() && given.iter().zip(&taken).all(|(from, to)| fits(from, to));
        // DataFusion would flatten an error here into text. `return_type` raises it.
        Ok(if is_fit { taken } else { given.into() })
    }

    fn return_type(&self, given: &[DataType]) -> datafusion::error::Result<DataType> {
        let taken = || self.parameters.fields().iter().map(|field| field.data_type());
        if self.coerce_types(given)?.iter().eq(taken()) {
            return Ok(self.returns.clone());
        }
        let [given, taken] =
            [given.iter().map(type_name).collect::<Vec<_>>(), taken().map(type_name).collect()].map(|it| it.join(", "));
        let error = SqlState::UndefinedFunction.error(format!("function {}({given}) does not exist", self.name));
        Err(error.with_hint(format!("It takes ({taken}).")).into())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        self.calls.fetch_add(call.number_rows as u64, Ordering::Relaxed);
        let columns = call.args.into_iter().map(|arg| arg.into_array(call.number_rows)).collect::<Result<_, _>>()?;
        let rows = RecordBatchOptions::new().with_row_count(Some(call.number_rows));
        let value = self.body.evaluate(&RecordBatch::try_new_with_options(self.parameters.clone(), columns, &rows)?)?;
        value.into_array(call.number_rows).map(ColumnarValue::Array)
    }
}
