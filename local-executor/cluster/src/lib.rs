//! Runs large batch plans on Apache DataFusion Ballista. Start at [`Cluster::plan`] and [`Cluster::run`].
//!
//! A [`Cluster`] makes the physical plan in this process, where the snapshots are pinned. Each scan becomes scan tasks
//! (`scan_tasks`), which say what to read. Ballista's scheduler cuts the plan into stages, and its workers run them.
//! The whole result is fetched before its first row is returned, so after any failure the plan can be run again, or
//! locally.

mod codec;
mod losses;
mod roles;
mod safety;
mod scan_tasks;
mod submit;
mod tasks;

use std::path::PathBuf;
use std::sync::Arc;

use ballista_core::extension::SessionConfigExt;
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::{ExecutionPlan, displayable};
use datafusion::prelude::SessionConfig;
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use hopgate_exec::{RemoteRunner, Runtime};
use hopgate_sql::{PlanCodec, optimize};
use hopgate_types::{Result, SqlError, SqlState};
use url::Url;

pub use roles::{WorkerConfig, schedule};

/// The size limit of an encoded plan, including its lists of files.
const MESSAGE_BYTES: usize = 64 << 20;
const ROWS_PER_SHARE: u64 = 4_000_000;

/// The address of a scheduler.
#[derive(Debug, Clone)]
pub struct SchedulerAddress {
    host: String,
    port: u16,
}

impl SchedulerAddress {
    pub fn parse(text: &str) -> Result<Self> {
        let url =
            Url::parse(text).ok().filter(|it| it.scheme() == "http" && it.username().is_empty() && it.path() == "/");
        url.and_then(|it| Some(Self { host: it.host_str()?.into(), port: it.port_or_known_default()? })).ok_or_else(
            || {
                SqlState::InvalidParameterValue
                    .error("--scheduler is not the address of a scheduler")
                    .with_hint("Write it as http://127.0.0.1:50050.")
            },
        )
    }
}

impl std::fmt::Display for SchedulerAddress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "http://{}:{}", self.host, self.port)
    }
}

/// A client of one Ballista scheduler.
#[derive(Debug)]
pub struct Cluster {
    pub scheduler: SchedulerAddress,
    /// A plan that reads fewer rows stays local.
    pub from_rows: u64,
    /// The directory in which fetched results are spooled.
    pub scratch: PathBuf,
}

/// A plan that the cluster can run.
pub struct DistributedPlan {
    pub plan: Arc<dyn ExecutionPlan>,
    bytes: Vec<u8>,
    config: SessionConfig,
}

impl Cluster {
    /// Turns an optimized plan into a distributed one. `Err` says why it must run locally, worded to follow "because".
    pub async fn plan(&self, runtime: &Runtime, plan: &LogicalPlan) -> Result<DistributedPlan, String> {
        let rows = scan_tasks::rows(plan)?;
        if rows < self.from_rows {
            return Err(format!("it reads about {rows} rows, and --cluster-from is {}", self.from_rows));
        }
        let shares = (rows / ROWS_PER_SHARE).clamp(4, 256) as usize;
        let distributed_plan = async {
            let adjust = |config: SessionConfig| {
                config
                    .upgrade_for_ballista()
                    .with_target_partitions(shares)
                    .set_bool("datafusion.optimizer.prefer_hash_join", true)
            };
            let (plan, config) = runtime.plan_for_others(&scan_tasks::issue(plan.clone())?, adjust).await?;
            let plan = safety::hide_statistics(plan)?;
            safety::check(plan.as_ref(), safety::of_plan)?;
            let codec = codec::ClusterCodec::new(None);
            let bytes = physical_plan_to_bytes_with_extension_codec(plan.clone(), &codec)?.to_vec();
            let arrived = physical_plan_from_bytes_with_extension_codec(&bytes, PlanCodec::context(), &codec)?;
            if outline(&plan)? == outline(&arrived)? && bytes.len() < MESSAGE_BYTES {
                Ok::<_, SqlError>(DistributedPlan { plan, bytes, config })
            } else {
                Err(SqlError::unsupported("sending its operators unchanged"))
            }
        };
        distributed_plan.await.map_err(|error| error.message)
    }
}

#[async_trait::async_trait]
impl RemoteRunner for Cluster {
    fn min_rows(&self) -> u64 {
        self.from_rows
    }

    async fn run_plan(&self, runtime: &Runtime, analyzed: LogicalPlan) -> Result<SendableRecordBatchStream, String> {
        let plan = self.plan(runtime, &optimize(analyzed).map_err(|error| error.message)?).await?;
        self.run(&plan).await.map_err(|error| error.message)
    }
}

/// What the encoding must not lose: the operators, their limits, and the columns.
fn outline(plan: &Arc<dyn ExecutionPlan>) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    plan.apply(|node| {
        let types: Vec<_> = node.schema().fields().iter().map(|field| field.data_type().to_string()).collect();
        lines.push(format!("{} {:?} {types:?}", node.name(), node.fetch()));
        Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
    })?;
    Ok(lines)
}

impl std::fmt::Display for DistributedPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        displayable(self.plan.as_ref()).indent(false).fmt(f)
    }
}
