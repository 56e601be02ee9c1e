//! The heartbeat loop. It sends status reports and requests to the manager, and gets leases and answers back.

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
/// The interval while a request awaits its answer, or while the manager is timing out.
const QUICK_HEARTBEAT: Duration = Duration::from_millis(20);
/// How often to read the logs that no held lease depends on. Objects that failed to open are retried every fifth time.
const SURVEY: Duration = Duration::from_secs(2);

/// A request to the executor that holds an object's lease.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RequestKind {
    /// Apply the latest catalog. Succeeds at once if the object has no holder.
    Heed,
    /// Apply the latest catalog. Fails if no executor takes the lease in time.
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
        let heartbeats = async move {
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
        // Catalogs are opened in a separate task, because heartbeats must go on however slow the warehouse is.
        let (member, own) = (self.clone(), engine.clone());
        let catalogs = async move {
            let (mut replies, mut tried) = (member.reply.subscribe(), Instant::now());
            while replies.changed().await.is_ok() {
                if replies.borrow().stamp != own.objects().catalog.stamp {
                    // On failure, the next statement or heartbeat tries again.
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
        engine.tasks.spawn(engine.stopping.clone().run_until_cancelled_owned(heartbeats));
        engine.tasks.spawn(engine.stopping.clone().run_until_cancelled_owned(catalogs));
        engine.tasks.spawn(engine.stopping.clone().run_until_cancelled_owned(logs));
    }

    async fn beat(self: &Arc<Self>, engine: &Arc<Engine>) {
        let (mut highest_epoch, objects, began) = (self.beating.lock().await, engine.objects(), Instant::now());
        *highest_epoch = self.drop_lost_leases(&objects).max(*highest_epoch);
        // Collect the answers first, so that the reports sent with them are at least as new.
        let answers = self
            .answers
            .lock()
            .iter()
            .filter_map(|(request_id, it)| Some((*request_id, json!(it.0.as_ref()?))))
            .collect();
        let questions = self.questions.lock().clone();
        let usage_counts =
            objects.projections().map(|it| (it.id, it.usage.own())).filter(|it| it.1 != UsageCounts::default());
        let heartbeat = Heartbeat {
            member: self.id,
            name: self.name.clone(),
            able: engine.able_to_hold(&objects),
            held: self.reports(&objects),
            highest_epoch: *highest_epoch,
            usage_counts: usage_counts.map(|(id, tally)| (id, json!(tally))).collect(),
            questions,
            answers,
        };
        // Keep the leases if the manager is unreachable: with no manager, nobody else is granted them either.
        let Ok(reply) = self.heard(self.link.heartbeat(heartbeat).await) else {
            return self.heartbeats.send_replace(());
        };
        if reply.stamp == objects.catalog.stamp {
            let mut confirmed = self.confirmed.lock();
            *confirmed = began.max(*confirmed);
        }
        self.take_leases(engine, &objects, &reply);
        self.mirror(&objects, &reply);
        self.reply.send_replace(Arc::new(reply));
        self.heartbeats.send_replace(());
    }

    /// Hands this process's leases back to the manager.
    pub(crate) async fn leave(&self) {
        // If this call fails, the leases expire by themselves.
        let _ = self.link.heartbeat(Heartbeat { member: self.id, ..Heartbeat::default() }).await;
    }

    /// Copies other processes' status reports and usage counts into the local projections and jobs.
    fn mirror(&self, objects: &OpenCatalog, reply: &HeartbeatReply) {
        for object in objects.catalog.objects() {
            let lease = reply.leases.get(&object.id);
            let (is_own, report) = (
                lease.is_some_and(|it| it.member == self.id),
                lease.and_then(|it| it.report.clone()).unwrap_or_default(),
            );
            match (objects.opened.get(&object.id), &object.body) {
                (Some(Ok(OpenObject::Projection(projection))), _) => {
                    let usage_counts = reply.usage_counts.get(&object.id).into_iter().flatten();
                    let usage_counts =
                        usage_counts.filter_map(|it| serde_json::from_value::<UsageCounts>(it.clone()).ok());
                    *projection.usage.elsewhere.lock() =
                        usage_counts.fold(UsageCounts::default(), |all, more| all + more);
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

    /// Sends a request to the holder of an object's lease, and waits until it has been carried out.
    pub(crate) async fn ask(&self, object: Uuid, request_kind: RequestKind) -> Result<()> {
        let pending = PendingRequest(self, Uuid::new_v4());
        // Wait out a heartbeat in progress, whose reply may predate this call.
        let mut replies = {
            let _between = self.beating.lock().await;
            self.questions
                .lock()
                .insert(pending.1, HolderRequest { object, refreshes: request_kind == RequestKind::Refresh });
            self.reply.subscribe()
        };
        self.hurry.notify_one();
        let mut held_at = Instant::now();
        loop {
            let heard = tokio::time::timeout(LEASE_TIME, replies.changed()).await;
            heard
                .map_err(|_| {
                    SqlState::IoError.error("the manager could not be reached, so neither could the executor")
                })?
                .map_err(SqlError::internal)?;
            let reply = replies.borrow_and_update().clone();
            if let Some(answer) = reply.answers.get(&pending.1) {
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

    /// The oldest version of each table that a job still needs, if its holder has reported that.
    pub(crate) fn pins_of(&self, job: Uuid) -> Option<Vec<(String, Version)>> {
        let report = self.reply.borrow().leases.get(&job)?.report.clone()?;
        serde_json::from_value::<JobReport>(report).ok().map(|it| it.pins)
    }
}
