//! Runs a change under the DDL lock, and keeps all waiting outside that lock.
//!
//! Locks are taken in one order: a table's lock, the conversion lock, an admission slot, the DDL lock. A
//! [`CatalogChange`] holds the last, so it must not wait for the others. Instead it asks for what it lacks, returns,
//! and is run again once that is held. Slow work is left until the DDL lock has been released.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use hopgate_exec::ResourceScope;
use hopgate_sql::Settings;
use hopgate_tables::{Table, TableLock};
use hopgate_types::{Notice, Result, SqlError, SqlState};

use super::conversion::ConvertedTable;
use super::steps::ChangeMode;
use super::{CatalogChange, ChangeOutcome};
use crate::catalog::Temporaries;
use crate::{Engine, StatementWatch};

/// The time limit of a change, which keeps all other changes waiting.
const LONGEST_PLANNING: Duration = Duration::from_secs(10);

/// What was acquired for a change before it took the DDL lock.
#[derive(Default)]
pub(super) struct Prerequisites {
    table: Option<(Arc<Table>, Arc<TableLock>)>,
    pub(super) converted: Option<ConvertedTable>,
}

/// Acquires the prerequisites that a change lacks. It runs without the DDL lock.
pub(super) type Acquisition = BoxFuture<'static, Result<Prerequisites>>;

/// Waits, unless the statement is cancelled or times out. The server's own work has no watch.
async fn watched<T>(watch: Option<&StatementWatch>, wait: impl Future<Output = Result<T>>) -> Result<T> {
    match watch {
        Some(watch) => watch.over(wait, std::future::pending()).await,
        None => wait.await,
    }
}

impl Engine {
    /// Runs `make` under the DDL lock, and again after each prerequisite that it asks for.
    pub(super) async fn change(
        self: &Arc<Self>,
        (settings, temporaries): (&Settings, &Temporaries),
        watch: Option<&StatementWatch>,
        make: impl for<'a> Fn(&'a mut CatalogChange) -> BoxFuture<'a, Result<()>> + Send + Sync + 'static,
    ) -> Result<ChangeOutcome> {
        let (make, mut held) = (Arc::new(make), Prerequisites::default());
        loop {
            let lock_guard = watched(watch, async {
                let here = self.ddl.clone().lock_owned().await;
                if self.stopping.is_cancelled() {
                    return Err(SqlState::AdminShutdown.error("the server is stopping"));
                }
                let elsewhere = self.member().map(|member| member.lock_guard("catalog", self));
                Ok((here, futures::future::OptionFuture::from(elsewhere).await.transpose()?))
            });
            let (lock_guard, make) = (lock_guard.await?, make.clone());
            let mut change = CatalogChange {
                held,
                ..CatalogChange::new(self, temporaries.over(self.objects()), settings, ChangeMode::Immediate)
            };
            let work = ResourceScope::current().within(LONGEST_PLANNING).over(async move {
                let _turn = lock_guard;
                make(&mut change).await?;
                change.store().await?;
                let temporaries = Temporaries::of(&change.objects);
                Ok::<_, SqlError>((
                    ChangeOutcome { notices: change.notices, temporaries },
                    change.acquisition.into_inner(),
                    change.afterwards,
                ))
            });
            // In a task of its own, so that a client that goes away cannot leave a change half made.
            let (mut outcome, acquisition, afterwards) = tokio::spawn(work).await.map_err(SqlError::internal)??;
            let done = watched(watch, async { Ok(futures::future::join_all(afterwards).await) }).await;
            held = match (acquisition, done) {
                (Some(acquisition), done) => done.map(|_| watched(watch, acquisition))?.await?,
                (None, Ok(more)) => {
                    outcome.notices.extend(more.into_iter().flatten().flatten());
                    return Ok(outcome);
                }
                (None, Err(error)) => {
                    outcome.notices.push(Notice::warning(format!(
                        "the change is made, but may not have taken effect yet: {error}"
                    )));
                    return Ok(outcome);
                }
            };
        }
    }
}

impl CatalogChange {
    /// The table's lock, if it is held. On `None` the change must return, and is run again with the lock.
    pub(super) fn lock_of(&mut self, table: &Arc<Table>) -> Option<Arc<TableLock>> {
        let held = self.held.table.as_ref().filter(|(own, _)| Arc::ptr_eq(own, table)).map(|(_, lock)| lock.clone());
        if held.is_none() {
            let table = table.clone();
            self.held = Prerequisites::default();
            self.again_after(|held| async move {
                Ok(Prerequisites { table: Some((table.clone(), table.lock().await?)), ..held })
            });
        }
        held
    }

    /// Runs the change again after `acquisition`, which may wait because the DDL lock is released first.
    pub(super) fn again_after<F>(&mut self, acquisition: impl FnOnce(Prerequisites) -> F)
    where
        F: Future<Output = Result<Prerequisites>> + Send + 'static,
    {
        *self.acquisition.get_mut() = Some(Box::pin(acquisition(std::mem::take(&mut self.held))));
    }
}

impl Prerequisites {
    pub(super) fn with(self, converted: ConvertedTable) -> Self {
        Self { converted: Some(converted), ..self }
    }
}
