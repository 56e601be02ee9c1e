//! Takes the DDL lock for a change, and does all that may wait before or after it.
//!
//! Locks are taken in one order: a table's, a conversion's, a slot, the DDL lock. A [`CatalogChange`] has the last, so it has no
//! way to wait for the others. It asks for what it lacks and is run again, and leaves what takes long for afterwards.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use hopgate_exec::ResourceScope;
use hopgate_sql::Settings;
use hopgate_tables::{Table, TableLock};
use hopgate_types::{Notice, Result, SqlError, SqlState};

use super::CatalogChange;
use super::conversion::ConvertedTable;
use crate::{Engine, StatementWatch};

/// All other changes wait meanwhile.
const LONGEST_PLANNING: Duration = Duration::from_secs(10);

/// What has been got for a change before its turn.
#[derive(Default)]
pub(super) struct Prerequisites {
    table: Option<(Arc<Table>, Arc<TableLock>)>,
    pub(super) converted: Option<ConvertedTable>,
}

/// Gets what a change lacks.
pub(super) type Acquisition = BoxFuture<'static, Result<Prerequisites>>;

/// Lets a statement end a wait. The server's own work has no watch.
async fn watched<T>(watch: Option<&StatementWatch>, wait: impl Future<Output = Result<T>>) -> Result<T> {
    match watch {
        Some(watch) => watch.over(wait, std::future::pending()).await,
        None => wait.await,
    }
}

impl Engine {
    pub(super) async fn change(
        self: &Arc<Self>,
        settings: &Settings,
        watch: Option<&StatementWatch>,
        make: impl for<'a> Fn(&'a mut CatalogChange) -> BoxFuture<'a, Result<()>> + Send + Sync + 'static,
    ) -> Result<Vec<Notice>> {
        let (make, mut held) = (Arc::new(make), Prerequisites::default());
        loop {
            let turn = watched(watch, async {
                let here = self.ddl.clone().lock_owned().await;
                if self.stopping.is_cancelled() {
                    return Err(SqlState::AdminShutdown.error("the server is stopping"));
                }
                let elsewhere = self.member().map(|member| member.turn("catalog", self));
                Ok((here, futures::future::OptionFuture::from(elsewhere).await.transpose()?))
            });
            let (turn, make) = (turn.await?, make.clone());
            let mut change = CatalogChange::new(self, settings, held);
            let work = ResourceScope::current().within(LONGEST_PLANNING).over(async move {
                let _turn = turn;
                make(&mut change).await.map(|()| (change.notices, change.acquisition.into_inner(), change.afterwards))
            });
            // In a task of its own, so that a client that goes away cannot leave a change half made.
            let (mut notices, acquisition, afterwards) = tokio::spawn(work).await.map_err(SqlError::internal)??;
            let done = watched(watch, async { Ok(futures::future::join_all(afterwards).await) }).await;
            held = match (acquisition, done) {
                (Some(acquisition), done) => done.map(|_| watched(watch, acquisition))?.await?,
                (None, Ok(more)) => {
                    return Ok(notices.into_iter().chain(more.into_iter().flatten().flatten()).collect());
                }
                (None, Err(error)) => {
                    notices.push(Notice::warning(format!(
                        "the change is made, but may not have taken effect yet: {error}"
                    )));
                    return Ok(notices);
                }
            };
        }
    }
}

impl CatalogChange {
    /// The table's lock. With none the change must end, and is run again once it has that.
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

    /// Has the change run again after this, which may wait.
    pub(super) fn again_after<F>(&mut self, acquisition: impl FnOnce(Prerequisites) -> F)
    where
        F: Future<Output = Result<Prerequisites>> + Send + 'static,
    {
        *self.acquisition.get_mut() = Some(Box::pin(acquisition(std::mem::take(&mut self.held))));
    }

    /// The statement waits for this once others may change the catalog. It goes on if the statement is cancelled.
    pub(super) fn afterwards(&mut self, work: impl Future<Output = Option<Notice>> + Send + 'static) {
        self.afterwards.push(self.engine.tasks.spawn(work));
    }
}

impl Prerequisites {
    pub(super) fn with(self, converted: ConvertedTable) -> Self {
        Self { converted: Some(converted), ..self }
    }
}
