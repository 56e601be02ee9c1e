//! Upkeep of a projection that several processes have open. The lease holder keeps it current; the others follow.

use std::sync::Arc;
use std::time::Duration;

use hopgate_connectors::{ExternalTable, Storage};
use hopgate_exec::{Runtime, spawn_blocking};
use hopgate_tables::Fence;
use hopgate_types::{Result, SqlError};
use serde::{Deserialize, Serialize};

use super::change_source::{IDLE, UpkeepError};
use crate::Projection;

/// What the lease holder tells the other processes: its failure, upkeep time and backfill progress.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct UpkeepReport {
    holder_failure: Option<UpkeepFailure>,
    pub(crate) upkeep_seconds: f64,
    pub(crate) backfilled: f64,
}

/// The failure, and why the position is lost if it is.
pub(crate) type UpkeepFailure = (SqlError, Option<String>);

impl Projection {
    /// Runs upkeep while [`Self::hold`] grants the lease, and otherwise only observes. Ends at [`Self::stop`].
    pub async fn take_part(self: Arc<Self>, runtime: Arc<Runtime>) {
        let mut leases = self.lease.subscribe();
        let turns = async {
            loop {
                let lease = leases.borrow_and_update().clone();
                let work = async {
                    if let Some(fence) = &lease
                        && self.take_over(fence).await
                    {
                        self.upkeep(&runtime).await;
                    }
                    self.observe().await
                };
                tokio::select! {
                    biased;
                    _ = leases.changed() => {}
                    () = work => {}
                }
            }
        };
        self.stopped.run_until_cancelled(turns).await;
    }

    /// Grants this process the lease, or revokes it with `None`.
    pub fn hold(&self, fence: Option<Arc<Fence>>) {
        self.lease.send_if_modified(|own| {
            std::mem::replace(own, fence).map(|it| it.epoch) != own.as_ref().map(|it| it.epoch)
        });
    }

    /// Writes the fence's epoch to the store's log, retrying on errors. Returns false if the lease is lost first.
    async fn take_over(&self, fence: &Arc<Fence>) -> bool {
        while let Err(error) = self.store.raise(fence).await {
            if fence.lost_to().is_some() {
                return false;
            }
            self.report(Err(error.into()), self.requests.borrow().1);
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        // Clears the previous holder's failure, which does not apply to this process.
        self.report(Ok(()), self.progress().refreshed);
        true
    }

    /// Makes visible to this process the slices that the holder committed before the call.
    pub async fn follow(self: &Arc<Self>) -> Result<()> {
        if !self.store.is_shared() {
            return Ok(());
        }
        let projection = self.clone();
        spawn_blocking(move || projection.follow_blocking()).await
    }

    fn follow_blocking(&self) -> Result<()> {
        self.store.refresh_blocking()?;
        if self.load_position()? && self.lease.borrow().is_none() {
            self.wake();
        }
        Ok(())
    }

    pub fn own_report(&self) -> UpkeepReport {
        let progress = self.progress();
        let holder_failure = progress.failure.map(|error| (error, progress.lost));
        UpkeepReport {
            holder_failure,
            upkeep_seconds: self.usage.upkeep_seconds(),
            backfilled: self.usage.backfilled(),
        }
    }

    /// Takes the holder's report, or `None` if there is no other holder.
    pub fn mirror(&self, report: Option<UpkeepReport>) {
        let holder_failure = report.as_ref().and_then(|it| it.holder_failure.clone());
        *self.usage.reported.lock() = report;
        if self.holder_failure.send_if_modified(|own| std::mem::replace(own, holder_failure) != *own)
            && self.lease.borrow().is_none()
        {
            self.show_holder_failure(Ok(()));
        }
    }

    fn show_holder_failure(&self, own: Result<(), UpkeepError>) {
        match (own, self.holder_failure.borrow().clone()) {
            (Ok(()), Some((error, lost))) => {
                self.progress.send_modify(|it| (it.failure, it.lost) = (Some(error), lost))
            }
            (own, _) => self.report(own, self.progress().refreshed),
        }
    }

    async fn observe(&self) {
        let Storage::External(table) = &self.source else {
            self.show_holder_failure(Ok(()));
            return std::future::pending().await;
        };
        let (mut requests, mut is_doubtful) = (self.requests.subscribe(), true);
        loop {
            let outcome = self.look_at(table, is_doubtful).await;
            is_doubtful = outcome.is_err();
            self.show_holder_failure(outcome);
            let pause = if is_doubtful { table.interval().min(IDLE) } else { table.interval() };
            let _ = tokio::time::timeout(pause, requests.changed()).await;
        }
    }

    /// Polls an external source. The position is read before the source snapshot, so that it is never ahead of it.
    async fn look_at(&self, table: &ExternalTable, is_doubtful: bool) -> Result<(), UpkeepError> {
        let Some(covered) = self.progress().covered else { return Ok(()) };
        let (source_snapshot, is_unseen) = (table.source_snapshot().await?, self.progress().observation.is_none());
        self.check_continues(&covered.position.source_progress, &source_snapshot, is_doubtful || is_unseen).await?;
        self.observe_snapshot(&source_snapshot);
        Ok(())
    }
}
