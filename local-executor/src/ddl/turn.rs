//! Takes the DDL lock for a change, and does all that may wait before or after it.
//!
//! Locks are taken in one order: a table's, a conversion's, a slot, the DDL lock. A [`Change`] has the last, so it has no
//! way to wait for the others. It asks for what it lacks and is run again, and leaves what takes long for afterwards.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use hopgate_exec::Budget;
use hopgate_sql::Settings;
use hopgate_tables::{Table, TableLock};
use hopgate_types::{Notice, Result, SqlError, SqlState};

use super::Change;
use super::conversion::Converted;
use crate::{Engine, Watch};

/// All other changes wait meanwhile.
const LONGEST_PLANNING: Duration = Duration::from_secs(10);

/// What has been got for a change before its turn.
#[derive(Default)]
pub(super) struct Held {
    table: Option<(Arc<Table>, Arc<TableLock>)>,
    pub(super) converted: Option<Converted>,
}

/// Gets what a change lacks.
pub(super) type Errand = BoxFuture<'static, Result<Held>>;

/// Lets a statement end a wait. The server's own work has no watch.
async fn watched<T>(watch: Option<&Watch>, wait: impl Future<Output = Result<T>>) -> Result<T> {
    match watch {
        Some(watch) => watch.over(wait, std::future::pending()).await,
        None => wait.await,
    }
}

impl Engine {
    pub(super) async fn change(
        self: &Arc<Self>,
        settings: &Settings,
        watch: Option<&Watch>,
        make: impl for<'a> Fn(&'a mut Change) -> BoxFuture<'a, Result<()>> + Send + Sync + 'static,
    ) -> Result<Vec<Notice>> {
        let (make, mut held) = (Arc::new(make), Held::default());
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
            let mut change = Change::new(self, settings, held);
            let work = Budget::current().within(LONGEST_PLANNING).over(async move {
                let _turn = turn;
                make(&mut change).await.map(|()| (change.notices, change.errand.into_inner(), change.afterwards))
            });
            // In a task of its own, so that a client that goes away cannot leave a change half made.
            let (mut notices, errand, afterwards) = tokio::spawn(work).await.map_err(SqlError::internal)??;
            let done = watched(watch, async { Ok(futures::future::join_all(afterwards).await) }).await;
            held = match (errand, done) {
                (Some(errand), done) => done.map(|_| watched(watch, errand))?.await?,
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

impl Change {
    /// The table's lock. With none the change must end, and is run again once it has that.
    pub(super) fn lock_of(&mut self, table: &Arc<Table>) -> Option<Arc<TableLock>> {
        let held = self.held.table.as_ref().filter(|(own, _)| Arc::ptr_eq(own, table)).map(|(_, lock)| lock.clone());
        if held.is_none() {
            let table = table.clone();
            self.held = Held::default();
            self.again_after(
                |held| async move { Ok(Held { table: Some((table.clone(), table.lock().await?)), ..held }) },
            );
        }
        held
    }

    /// Has the change run again after this, which may wait.
    pub(super) fn again_after<F>(&mut self, errand: impl FnOnce(Held) -> F)
    where
        F: Future<Output = Result<Held>> + Send + 'static,
    {
        *self.errand.get_mut() = Some(Box::pin(errand(std::mem::take(&mut self.held))));
    }

    /// The statement waits for this once others may change the catalog. It goes on if the statement is cancelled.
    pub(super) fn afterwards(&mut self, work: impl Future<Output = Option<Notice>> + Send + 'static) {
        self.afterwards.push(self.engine.tasks.spawn(work));
    }
}

impl Held {
    pub(super) fn with(self, converted: Converted) -> Self {
        Self { converted: Some(converted), ..self }
    }
}
