//! One plan encoding for Ballista's operators, Hopgate's operators, and scan tasks. The first byte says which follows.

use std::collections::BTreeMap;
use std::sync::Arc;

use ballista_core::execution_plans::SortShuffleWriterExec;
use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{AggregateUDF, ScalarUDF};
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, Partitioning};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use datafusion_proto::protobuf;
use hopgate_sql::PlanCodec as Dialect;
use hopgate_types::SqlError;
use prost::Message;

use crate::scan_tasks::{TaskScanExec, WorkerReaders};

const TASKS: u8 = 0;
const DIALECT: u8 = 1;
const BALLISTA: u8 = 2;

#[derive(Debug)]
pub(crate) struct ClusterCodec {
    ballista: BallistaPhysicalExtensionCodec,
    readers: Option<WorkerReaders>,
}

/// A Ballista operator with the functions in its shuffle keys. Ballista encodes those functions by name alone, so their
/// definitions are sent along.
#[derive(Message)]
struct EncodedShuffle {
    #[prost(bytes = "vec", tag = "1")]
    operator: Vec<u8>,
    #[prost(btree_map = "string, bytes", tag = "2")]
    functions: BTreeMap<String, Vec<u8>>,
}

impl ClusterCodec {
    pub(crate) fn new(readers: Option<WorkerReaders>) -> Self {
        Self { ballista: BallistaPhysicalExtensionCodec::default(), readers }
    }
}

fn functions_in_keys(node: &Arc<dyn ExecutionPlan>) -> Result<BTreeMap<String, Vec<u8>>> {
    let written = node.downcast_ref::<SortShuffleWriterExec>().map(|it| it.shuffle_output_partitioning());
    let hashed = written.into_iter().chain([node.output_partitioning()]).flat_map(|it| match it {
        Partitioning::Hash(keys, _) => keys.as_slice(),
        _ => &[],
    });
    let mut functions = BTreeMap::new();
    for key in hashed.chain(node.output_ordering().into_iter().flat_map(|it| it.iter().map(|it| &it.expr))) {
        key.apply(|part| {
            let mut bytes = Vec::new();
            if let Some(call) = part.downcast_ref::<ScalarFunctionExpr>() {
                Dialect.try_encode_udf(call.fun(), &mut bytes)?;
                if *functions.entry(call.name().into()).or_insert_with(|| bytes.clone()) != bytes {
                    return Err(SqlError::unsupported(format!(
                        "two kinds of {} in the keys of a shuffle",
                        call.name()
                    ))
                    .into());
                }
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    Ok(functions)
}

fn with_functions(context: &TaskContext, functions: &BTreeMap<String, Vec<u8>>) -> Result<TaskContext> {
    let mut scalar = context.scalar_functions().clone();
    for (name, bytes) in functions.iter().filter(|(_, bytes)| !bytes.is_empty()) {
        scalar.insert(name.clone(), Dialect.try_decode_udf(name, bytes)?);
    }
    Ok(TaskContext::new(
        context.task_id(),
        context.session_id(),
        context.session_config().clone(),
        scalar,
        context.higher_order_functions().clone(),
        context.aggregate_functions().clone(),
        context.window_functions().clone(),
        context.runtime_env(),
    ))
}

impl PhysicalExtensionCodec for ClusterCodec {
    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let mut operator = Vec::new();
        let (kind, rest) = if node.is::<TaskScanExec>() {
            (TASKS, protobuf::Schema::try_from(node.schema().as_ref())?.encode_to_vec())
        } else if Dialect::knows(node.as_ref()) {
            Dialect.try_encode(node, &mut operator, converter).map(|()| (DIALECT, operator))?
        } else {
            let functions = functions_in_keys(&node)?;
            self.ballista.try_encode(node, &mut operator, converter)?;
            (BALLISTA, EncodedShuffle { operator, functions }.encode_to_vec())
        };
        bytes.push(kind);
        bytes.extend(rest);
        Ok(())
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        match (bytes, inputs) {
            ([TASKS, rest @ ..], [tasks]) => {
                let schema = Schema::try_from(&protobuf::Schema::decode(rest).map_err(SqlError::internal)?)?;
                Ok(TaskScanExec::over(tasks.clone(), Arc::new(schema), self.readers.clone()))
            }
            ([DIALECT, rest @ ..], _) => Dialect.try_decode(rest, inputs, context, converter),
            ([BALLISTA, rest @ ..], _) => {
                let EncodedShuffle { operator, functions } =
                    EncodedShuffle::decode(rest).map_err(SqlError::internal)?;
                self.ballista.try_decode(&operator, inputs, &with_functions(context, &functions)?, converter)
            }
            _ => Err(SqlError::internal("an operator is of another version").into()),
        }
    }

    fn try_encode_udf(&self, function: &ScalarUDF, bytes: &mut Vec<u8>) -> Result<()> {
        Dialect.try_encode_udf(function, bytes)
    }

    fn try_decode_udf(&self, name: &str, bytes: &[u8]) -> Result<Arc<ScalarUDF>> {
        Dialect.try_decode_udf(name, bytes)
    }

    fn try_encode_udaf(&self, function: &AggregateUDF, bytes: &mut Vec<u8>) -> Result<()> {
        Dialect.try_encode_udaf(function, bytes)
    }

    fn try_decode_udaf(&self, name: &str, bytes: &[u8]) -> Result<Arc<AggregateUDF>> {
        Dialect.try_decode_udaf(name, bytes)
    }
}
