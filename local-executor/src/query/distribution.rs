//! Which queries go to Ballista, and what happens when they cannot.

use std::sync::Arc;

use datafusion::execution::SendableRecordBatchStream;
use hopgate_cluster::{Cluster, DistributedPlan};
use hopgate_connectors::SplitSet;
use hopgate_exec::{RemoteRunner, block_in_place};
use hopgate_projections::{BaseSnapshot, RewrittenPlan};
use hopgate_sql::ExplainMode;
use hopgate_types::{Notice, Result};

use super::{PinnedTables, StatementContext};
use crate::observe::{PlanningPath, QueryRecord};
use crate::{Engine, Session};

/// Plans a query for the cluster. The inner `Err` says why the query runs locally instead.
async fn ship(
    engine: &Engine,
    cluster: &Cluster,
    context: &StatementContext,
    rewritten: &RewrittenPlan,
    pins: &PinnedTables,
) -> Result<Result<DistributedPlan, String>> {
    if rewritten.used.is_empty() {
        block_in_place(async { Ok(cluster.plan(&engine.runtime, &context.bind(rewritten.plan.clone(), pins)?).await) })
    } else {
        Ok(Err("a projection answers it".into()))
    }
}

impl Engine {
    /// The cluster, behind the trait that a projection's backfill uses.
    pub(crate) fn remote_runner(&self) -> Option<Arc<dyn RemoteRunner>> {
        self.cluster.clone().map(|cluster| cluster as _)
    }

    /// Whether a query of this table alone could be large enough for the cluster.
    pub(crate) fn may_distribute(&self, base: &BaseSnapshot) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| match base {
            BaseSnapshot::Managed(view) => {
                view.snapshot.files.iter().map(|file| file.rows).sum::<u64>() >= cluster.from_rows
            }
            BaseSnapshot::External(source_snapshot) => SplitSet::whole(source_snapshot).rows() >= cluster.from_rows,
        })
    }

    /// If there is a cluster, the line of EXPLAIN that says where the query runs.
    pub(crate) async fn placement(
        &self,
        context: &StatementContext,
        rewritten: &RewrittenPlan,
        pins: &PinnedTables,
        mode: ExplainMode,
    ) -> Result<Option<(String, Option<DistributedPlan>)>> {
        let Some(cluster) = &self.cluster else { return Ok(None) };
        Ok(Some(match ship(self, cluster, context, rewritten, pins).await? {
            Ok(_) if mode == ExplainMode::Analyze => ("Runs on the cluster, but is analyzed locally".into(), None),
            Ok(distributed_plan) => ("Runs on the cluster".into(), Some(distributed_plan)),
            Err(reason) => (format!("Runs locally, because {reason}"), None),
        }))
    }
}

impl Session {
    /// Runs a query on the cluster.
    /// On `None` the caller runs it locally, where an error in the query itself will recur.
    pub(crate) async fn distribute(
        &mut self,
        context: &StatementContext,
        rewritten: &RewrittenPlan,
        pins: &PinnedTables,
        record: &QueryRecord,
    ) -> Result<Option<SendableRecordBatchStream>> {
        let Some(cluster) = &self.engine.cluster else { return Ok(None) };
        let Ok(distributed_plan) = ship(&self.engine, cluster, context, rewritten, pins).await? else {
            return Ok(None);
        };
        record.plan(PlanningPath::Cluster);
        let cause = match cluster.run(&distributed_plan).await {
            Ok(batches) => return Ok(Some(batches)),
            Err(error) => error.message,
        };
        tracing::warn!(cause, "a query runs locally");
        // The cause may name the files behind a view, so only superusers see it.
        let detail = self.is_superuser().then_some(cause);
        self.notices.push(Notice { detail, ..Notice::new("the cluster could not run the query, so it runs locally") });
        Ok(None)
    }
}
