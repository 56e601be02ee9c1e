//! The exchange with the manager that never ends: reports and questions go there, and leases and answers come back.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use hopgate_manager::{Heartbeat, HeartbeatReply, HolderRequest, LEASE_TIME, ObjectBody};
use hopgate_projections::UsageCounts;
use hopgate_streaming::{JobHealth, JobReport, JobState};
use hopgate_tables::Version;
use hopgate_types::{Result, SqlError, SqlState};
use serde_json::json;
use uuid::Uuid;

use super::DeploymentMember;
use crate::Engine;
use crate::catalog::{OpenCatalog, OpenObject};

const HEARTBEAT: Duration = Duration::from_millis(200);
/// While it waits for an answer, or for a silent manager.
const QUICK_HEARTBEAT: Duration = Duration::from_millis(20);
/// How often it reads the logs that nothing here follows, and tries what it could not open.
const SURVEY: Duration = Duration::from_secs(2);

/// What is wanted of the executor that holds an object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RequestKind {
    /// That it goes by the latest catalog, if there is one at all.
    Heed,
    /// The same, and that there is one.
    Start,
    Refresh,
}

struct PendingRequest<'a>(&'a DeploymentMember, Uuid);

impl Drop for PendingRequest<'_> {
    fn drop(&mut self) {
        self.0.questions.lock().remove(&self.1);
    }
}

fn unheld() -> SqlError {
    SqlState::ObjectNotInPrerequisiteState
        .error("no executor holds its lease")
        .with_hint("Start one. A job with local state needs the executor that has its directory.")
}

impl DeploymentMember {
    pub(crate) fn join(self: Arc<Self>, engine: &Arc<Engine>) {
        let (member, own) = (self.clone(), engine.clone());
        let pulses = async move {
            loop {
                member.beat(&own).await;
                let pause = if member.questions.lock().is_empty() && !member.is_silent.load(Ordering::Relaxed) {
                    HEARTBEAT
                } else {
                    QUICK_HEARTBEAT
                };
                let _ = tokio::time::timeout(pause, member.hurry.notified()).await;
            }
        };
        // Apart from the pulse, which must go on however slow the warehouse is.
        let (member, own) = (self.clone(), engine.clone());
        let catalogs = async move {
            let (mut rosters, mut tried) = (member.reply.subscribe(), Instant::now());
            while rosters.changed().await.is_ok() {
                if rosters.borrow().stamp != own.objects().catalog.stamp {
                    // The next statement or pulse tries again.
                    let _ = member.fetch(&own).await;
                } else if tried.elapsed() > 5 * SURVEY && own.objects().opened.values().any(Result::is_err) {
                    let _no_changes = member.fetched.lock().await;
                    own.adopt(own.objects().catalog.clone()).await;
                    tried = Instant::now();
                }
            }
        };
        let own = engine.clone();
        let logs = async move {
            let mut surveyed = Instant::now();
            loop {
                tokio::time::sleep(HEARTBEAT).await;
                let (objects, is_due) = (own.objects(), surveyed.elapsed() > SURVEY);
                let held = objects.catalog.objects().filter(|it| self.holds(it.id));
                let read: HashSet<_> = held.flat_map(|it| &it.reads).collect();
                objects.follow(|id| is_due || read.contains(&id)).await;
                surveyed = if is_due { Instant::now() } else { surveyed };
            }
        };
        engine.tasks.spawn(engine.stopping.clone().run_until_cancelled_owned(pulses));
        engine.tasks.spawn(engine.stopping.clone().run_until_cancelled_owned(catalogs));
        engine.tasks.spawn(engine.stopping.clone().run_until_cancelled_owned(logs));
    }

    async fn beat(self: &Arc<Self>, engine: &Arc<Engine>) {
        let (mut highest_epoch, objects, began) = (self.beating.lock().await, engine.objects(), Instant::now());
        *highest_epoch = self.drop_lost_leases(&objects).max(*highest_epoch);
        // Before the reports, so that those are no older.
        let answers =
            self.answers.lock().iter().filter_map(|(ticket, it)| Some((*ticket, json!(it.0.as_ref()?)))).collect();
        let questions = self.questions.lock().clone();
        let tallies =
            objects.projections().map(|it| (it.id, it.usage.own())).filter(|it| it.1 != UsageCounts::default());
        let heartbeat = Heartbeat {
            member: self.id,
            name: self.name.clone(),
            able: engine.able_to_hold(&objects),
            held: self.reports(&objects),
            highest_epoch: *highest_epoch,
            tallies: tallies.map(|(id, tally)| (id, json!(tally))).collect(),
            questions,
            answers,
        };
        // With no manager, nobody is given its leases either.
        let Ok(reply) = self.heard(self.link.heartbeat(heartbeat).await) else { return self.pulses.send_replace(()) };
        if reply.stamp == objects.catalog.stamp {
            let mut confirmed = self.confirmed.lock();
            *confirmed = began.max(*confirmed);
        }
        self.take_leases(engine, &objects, &reply);
        self.mirror(&objects, &reply);
        self.reply.send_replace(Arc::new(reply));
        self.pulses.send_replace(());
    }

    /// Hands its leases back.
    pub(crate) async fn leave(&self) {
        // Otherwise they lapse.
        let _ = self.link.heartbeat(Heartbeat { member: self.id, ..Heartbeat::default() }).await;
    }

    fn mirror(&self, objects: &OpenCatalog, reply: &HeartbeatReply) {
        for object in objects.catalog.objects() {
            let lease = reply.leases.get(&object.id);
            let (is_own, report) = (
                lease.is_some_and(|it| it.member == self.id),
                lease.and_then(|it| it.report.clone()).unwrap_or_default(),
            );
            match (objects.opened.get(&object.id), &object.body) {
                (Some(Ok(OpenObject::Projection(projection))), _) => {
                    let tallies = reply.tallies.get(&object.id).into_iter().flatten();
                    let tallies = tallies.filter_map(|it| serde_json::from_value::<UsageCounts>(it.clone()).ok());
                    *projection.usage.elsewhere.lock() = tallies.fold(UsageCounts::default(), |all, more| all + more);
                    projection.mirror(serde_json::from_value(report).ok().filter(|_| !is_own));
                }
                (Some(Ok(OpenObject::Job(job))), ObjectBody::Job(record)) if !is_own => {
                    job.mirror(serde_json::from_value(report).unwrap_or_else(|_| {
                        let last = job.report();
                        let (state, error) = match last.health.state {
                            JobState::Finished => (JobState::Finished, None),
                            _ if record.stopped => (JobState::Stopped, None),
                            _ if lease.is_some() || reply.is_incomplete => (JobState::Starting, None),
                            _ => (JobState::Restarting, Some(unheld())),
                        };
                        JobReport { health: JobHealth { state, error, ..last.health }, ..last }
                    }))
                }
                _ => {}
            }
        }
    }

    /// Waits until the holder of an object has done as it is wished.
    pub(crate) async fn ask(&self, object: Uuid, request_kind: RequestKind) -> Result<()> {
        let asking = PendingRequest(self, Uuid::new_v4());
        // After the pulse that is under way, whose roster may be from before the call.
        let mut rosters = {
            let _between = self.beating.lock().await;
            self.questions
                .lock()
                .insert(asking.1, HolderRequest { object, refreshes: request_kind == RequestKind::Refresh });
            self.reply.subscribe()
        };
        self.hurry.notify_one();
        let mut held_at = Instant::now();
        loop {
            let heard = tokio::time::timeout(LEASE_TIME, rosters.changed()).await;
            heard
                .map_err(|_| {
                    SqlState::IoError.error("the manager could not be reached, so neither could the executor")
                })?
                .map_err(SqlError::internal)?;
            let reply = rosters.borrow_and_update().clone();
            if let Some(answer) = reply.answers.get(&asking.1) {
                return serde_json::from_value(answer.clone()).map_err(SqlError::internal)?;
            } else if reply.leases.contains_key(&object) || reply.is_incomplete {
                held_at = Instant::now();
            } else if request_kind == RequestKind::Heed {
                return Ok(());
            } else if held_at.elapsed() > LEASE_TIME {
                return Err(unheld());
            }
        }
    }

    /// Where a job needs the history of tables from, if that is known.
    pub(crate) fn pins_of(&self, job: Uuid) -> Option<Vec<(String, Version)>> {
        let report = self.reply.borrow().leases.get(&job)?.report.clone()?;
        serde_json::from_value::<JobReport>(report).ok().map(|it| it.pins)
    }
}
