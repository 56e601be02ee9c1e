//! A projection that several processes have open. The one with the lease keeps it current, and the others watch.

use std::sync::Arc;
use std::time::Duration;

use hopgate_connectors::{ExternalTable, Storage};
use hopgate_exec::{Runtime, spawn_blocking};
use hopgate_tables::Fence;
use hopgate_types::{Result, SqlError};
use serde::{Deserialize, Serialize};

use super::change_source::{IDLE, UpkeepError};
use crate::Projection;

/// What only the holder of the lease knows.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct UpkeepReport {
    #[serde(rename = "trouble")]
    holder_failure: Option<UpkeepFailure>,
    pub(crate) upkeep_seconds: f64,
    pub(crate) backfilled: f64,
}

/// The failure, and why the position is lost if it is.
pub(crate) type UpkeepFailure = (SqlError, Option<String>);

impl Projection {
    /// Runs until [`Self::stop`], as [`Self::hold`] says.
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

    /// Gives it the lease, or takes that away.
    pub fn hold(&self, fence: Option<Arc<Fence>>) {
        self.lease.send_if_modified(|own| {
            std::mem::replace(own, fence).map(|it| it.epoch) != own.as_ref().map(|it| it.epoch)
        });
    }

    /// Tells whether its epoch is in the log, which it keeps trying for.
    async fn take_over(&self, fence: &Arc<Fence>) -> bool {
        while let Err(error) = self.store.raise(fence).await {
            if fence.lost_to().is_some() {
                return false;
            }
            self.report(Err(error.into()), self.requests.borrow().1);
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        // The last holder's failure is not its own.
        self.report(Ok(()), self.progress().refreshed);
        true
    }

    /// Shows the slices that the holder has committed before the call.
    pub async fn follow(self: &Arc<Self>) -> Result<()> {
        if !self.store.is_shared() {
            return Ok(());
        }
        let projection = self.clone();
        spawn_blocking(move || projection.follow_blocking()).await
    }

    fn follow_blocking(&self) -> Result<()> {
        self.store.refresh_blocking()?;
        if self.take_up()? && self.lease.borrow().is_none() {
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

    /// The position is taken before the head, so that it is not ahead of that.
    async fn look_at(&self, table: &ExternalTable, is_doubtful: bool) -> Result<(), UpkeepError> {
        let Some(covered) = self.progress().covered else { return Ok(()) };
        let (source_snapshot, is_unseen) = (table.source_snapshot().await?, self.progress().observation.is_none());
        self.check_continues(&covered.position.source_progress, &source_snapshot, is_doubtful || is_unseen).await?;
        self.observe_snapshot(&source_snapshot);
        Ok(())
    }
}
