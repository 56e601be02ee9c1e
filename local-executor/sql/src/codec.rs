//! Serializes Hopgate's own operators and functions within DataFusion's plan encoding, for another process of the same
//! version.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::logical_expr::registry::FunctionRegistry;
use datafusion::logical_expr::{AggregateUDF, ScalarUDF, Volatility};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_proto::physical_plan::from_proto::parse_physical_expr;
use datafusion_proto::physical_plan::to_proto::serialize_physical_expr;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use hopgate_aggregates::{
    ApproxPercentile, Covariance, DistinctSet, FinalStep, FloatExtreme, HyperLogLog, Moments, OrderedRow, Percentile,
    Sum, ValueSet,
};
use hopgate_exec::function::ScalarFunctionImpl;
use hopgate_exec::{Bucket, DatePart, OPTIONS, Opaque, WindowSpec};
use hopgate_types::serde_arrow::data_type;
use hopgate_types::time::{TimeRanges, Zone};
use hopgate_types::{Convert, SqlError};
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::functions::{Capped, CheckedArithmetic, batch_function};
use crate::window::WindowExec;
use crate::{ForgetOrderExec, UserFunction};

#[derive(Debug)]
pub struct PlanCodec;

#[derive(Serialize, Deserialize)]
enum EncodedOperator {
    Window { time: Vec<u8>, spec: WindowSpec, ends: TimeRanges },
    ForgetOrder,
}

#[derive(Serialize, Deserialize)]
enum EncodedScalar {
    Bucket(Bucket),
    Capped,
    Checked(CheckedArithmetic),
    Convert(Convert),
    Function(Zone),
    Last(FinalStep),
    Opaque(Opaque),
    OrderedRow(OrderedRow),
    Part(DatePart),
    Percentile(Percentile),
    /// A user-defined function. `types` has its parameters, followed by its result type.
    User {
        types: Vec<(String, EncodedType)>,
        body: Vec<u8>,
        is_volatile: bool,
    },
}

#[derive(Serialize, Deserialize)]
enum EncodedAggregate {
    ApproxPercentile(ApproxPercentile),
    Covariance(Covariance),
    DistinctSet(DistinctSet),
    HyperLogLog(HyperLogLog),
    ValueSet(ValueSet),
    FloatExtreme(FloatExtreme),
    Moments,
    /// The aggregate that the descriptor of the same name provides.
    Registered,
    Sum(Sum),
}

#[derive(Serialize, Deserialize)]
struct EncodedType(#[serde(with = "data_type")] DataType);

impl PlanCodec {
    /// A context that has DataFusion's own functions, which are encoded by name only.
    pub fn context() -> &'static Arc<TaskContext> {
        static CONTEXT: LazyLock<Arc<TaskContext>> =
            LazyLock::new(|| SessionContext::new_with_config(SessionConfig::from(OPTIONS.as_ref().clone())).task_ctx());
        &CONTEXT
    }

    pub fn knows(operator: &dyn ExecutionPlan) -> bool {
        operator.is::<WindowExec>() || operator.is::<ForgetOrderExec>()
    }

    fn write_expression(&self, expr: &Arc<dyn PhysicalExpr>) -> Result<Vec<u8>> {
        Ok(serialize_physical_expr(expr, self)?.encode_to_vec())
    }

    fn read_expression(&self, bytes: &[u8], input: &Schema) -> Result<Arc<dyn PhysicalExpr>> {
        parse_physical_expr(&Message::decode(bytes).map_err(SqlError::internal)?, Self::context(), input, self)
    }
}

fn write(value: Option<impl Serialize>, bytes: &mut Vec<u8>) -> Result<()> {
    Ok(value.map_or(Ok(()), |value| serde_json::to_writer(bytes, &value)).map_err(SqlError::internal)?)
}

fn read<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    Ok(serde_json::from_slice(bytes).map_err(SqlError::internal)?)
}

impl PhysicalExtensionCodec for PlanCodec {
    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let operator = match node.downcast_ref::<WindowExec>() {
            Some(it) => EncodedOperator::Window {
                time: self.write_expression(&it.time)?,
                spec: it.spec,
                ends: TimeRanges::clone(&it.ends),
            },
            None if node.is::<ForgetOrderExec>() => EncodedOperator::ForgetOrder,
            None => return Err(SqlError::unsupported(format!("sending a {}", node.name())).into()),
        };
        write(Some(operator), bytes)
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let [input] = inputs else { return Err(SqlError::internal("an operator lacks its input").into()) };
        Ok(match read(bytes)? {
            EncodedOperator::Window { time, spec, ends } => Arc::new(WindowExec::new(
                input.clone(),
                self.read_expression(&time, &input.schema())?,
                spec,
                Arc::new(ends),
            )),
            EncodedOperator::ForgetOrder => ForgetOrderExec::over(input.clone()),
        })
    }

    fn try_encode_udf(&self, function: &ScalarUDF, bytes: &mut Vec<u8>) -> Result<()> {
        let inner = function.inner();
        let scalar = match inner.downcast_ref::<UserFunction>() {
            Some(user) => {
                let types =
                    user.parameters.fields().iter().map(|it| (it.name().clone(), EncodedType(it.data_type().clone())));
                let types = types.chain([(String::new(), EncodedType(user.returns.clone()))]).collect();
                Some(EncodedScalar::User {
                    types,
                    body: self.write_expression(&user.body)?,
                    is_volatile: user.is_volatile(),
                })
            }
            None => inner
                .downcast_ref()
                .cloned()
                .map(EncodedScalar::Bucket)
                .or_else(|| inner.downcast_ref::<Capped>().map(|_| EncodedScalar::Capped))
                .or_else(|| inner.downcast_ref().copied().map(EncodedScalar::Checked))
                .or_else(|| inner.downcast_ref().cloned().map(EncodedScalar::Convert))
                .or_else(|| {
                    inner.downcast_ref::<ScalarFunctionImpl>().map(|it| EncodedScalar::Function(it.zone.clone()))
                })
                .or_else(|| inner.downcast_ref().cloned().map(EncodedScalar::Last))
                .or_else(|| inner.downcast_ref().copied().map(EncodedScalar::Opaque))
                .or_else(|| inner.downcast_ref().cloned().map(EncodedScalar::OrderedRow))
                .or_else(|| inner.downcast_ref().copied().map(EncodedScalar::Part))
                .or_else(|| inner.downcast_ref().copied().map(EncodedScalar::Percentile)),
        };
        // The function is sent by name, so the name must not mean another function at the other end.
        if let Some(own) = inner.downcast_ref::<ScalarFunctionImpl>()
            && !crate::functions::definition(function.name()).is_some_and(|it| std::ptr::eq(it, own.definition))
        {
            return Err(SqlError::unsupported(format!("sending the function {}", function.name())).into());
        }
        if scalar.is_none() && !Self::context().udf(function.name()).is_ok_and(|it| *it == *function) {
            return Err(SqlError::unsupported(format!("sending the function {}", function.name())).into());
        }
        write(scalar, bytes)
    }

    fn try_decode_udf(&self, name: &str, bytes: &[u8]) -> Result<Arc<ScalarUDF>> {
        if bytes.is_empty() {
            return Self::context().udf(name);
        }
        let unknown = || SqlError::internal(format!("there is no function {name}"));
        Ok(Arc::new(match read(bytes)? {
            EncodedScalar::Bucket(it) => it.into(),
            EncodedScalar::Capped => return Self::context().udf(name).map(Capped::around),
            EncodedScalar::Checked(it) => it.into(),
            EncodedScalar::Convert(it) => it.into(),

            EncodedScalar::Function(zone) => {
                ScalarFunctionImpl::new(crate::functions::definition(name).ok_or_else(unknown)?, &zone).into()
            }
            EncodedScalar::Last(it) => it.into(),
            EncodedScalar::Opaque(it) => it.into(),
            EncodedScalar::OrderedRow(it) => it.into(),
            EncodedScalar::Part(it) => it.into(),
            EncodedScalar::Percentile(it) => it.into(),
            EncodedScalar::User { mut types, body, is_volatile } => {
                let (_, EncodedType(returns)) = types.pop().ok_or_else(unknown)?;
                let parameters =
                    Schema::new(types.into_iter().map(|(name, it)| Field::new(name, it.0, true)).collect::<Vec<_>>());
                let (body, volatility) = (
                    self.read_expression(&body, &parameters)?,
                    if is_volatile { Volatility::Volatile } else { Volatility::Immutable },
                );
                UserFunction::compiled(name, Arc::new(parameters), returns, body, volatility).into()
            }
        }))
    }

    fn try_encode_udaf(&self, function: &AggregateUDF, bytes: &mut Vec<u8>) -> Result<()> {
        let inner = function.inner();
        let aggregate = inner
            .downcast_ref()
            .copied()
            .map(EncodedAggregate::ValueSet)
            .or_else(|| inner.downcast_ref().copied().map(EncodedAggregate::ApproxPercentile))
            .or_else(|| inner.downcast_ref().copied().map(EncodedAggregate::Covariance))
            .or_else(|| inner.downcast_ref().copied().map(EncodedAggregate::DistinctSet))
            .or_else(|| inner.downcast_ref().copied().map(EncodedAggregate::HyperLogLog))
            .or_else(|| inner.downcast_ref().copied().map(EncodedAggregate::FloatExtreme))
            .or_else(|| inner.downcast_ref::<Moments>().map(|_| EncodedAggregate::Moments))
            .or_else(|| inner.downcast_ref().copied().map(EncodedAggregate::Sum))
            .or_else(|| {
                batch_function(function.name()).is_ok_and(|it| *it == *function).then_some(EncodedAggregate::Registered)
            });
        if aggregate.is_none() && !Self::context().udaf(function.name()).is_ok_and(|it| *it == *function) {
            return Err(SqlError::unsupported(format!("sending this use of {}", function.name())).into());
        }
        write(aggregate, bytes)
    }

    fn try_decode_udaf(&self, name: &str, bytes: &[u8]) -> Result<Arc<AggregateUDF>> {
        if bytes.is_empty() {
            return Self::context().udaf(name);
        }
        Ok(Arc::new(match read(bytes)? {
            EncodedAggregate::ApproxPercentile(it) => it.into(),
            EncodedAggregate::Covariance(it) => it.into(),
            EncodedAggregate::DistinctSet(it) => it.into(),
            EncodedAggregate::HyperLogLog(it) => it.into(),
            EncodedAggregate::ValueSet(it) => it.into(),
            EncodedAggregate::FloatExtreme(it) => it.into(),
            EncodedAggregate::Moments => Moments.into(),
            EncodedAggregate::Registered => return Ok(batch_function(name)?),
            EncodedAggregate::Sum(it) => it.into(),
        }))
    }
}
