//! What an executor does with its leases: it maintains projections, runs jobs, and does the housekeeping of tables.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use hopgate_manager::{HeartbeatReply, HolderRequest, JobRecord, ObjectBody};
use hopgate_streaming::Job;
use hopgate_tables::Fence;
use hopgate_types::{Result, SqlError};
use serde_json::{Value, json};
use uuid::Uuid;

use super::DeploymentMember;
use crate::catalog::{OpenCatalog, OpenObject};
use crate::{Engine, ProcessRole};

#[derive(Default)]
pub(super) struct HeldLease {
    /// `None` once the lease is lost. A job's entry then stays, because the task that tends the job does.
    fence: Option<Arc<Fence>>,
    /// The catalog record that a job was last started or stopped with, in this epoch.
    heeded: Option<JobRecord>,
}

impl Engine {
    pub(super) fn able_to_hold(&self, objects: &OpenCatalog) -> BTreeSet<Uuid> {
        let all = objects.catalog.objects().filter(|_| matches!(self.config.part, ProcessRole::Executor(_)));
        let able = all.filter(|object| match (objects.opened.get(&object.id), &object.body) {
            (Some(Ok(OpenObject::Table(table))), _) => table.managed().is_some(),
            (Some(Ok(OpenObject::Job(job))), ObjectBody::Job(record)) => {
                record.is_remote || record.is_homeless || job.home().directory.exists()
            }
            (opened, _) => matches!(opened, Some(Ok(OpenObject::Projection(_)))),
        });
        able.map(|object| object.id).collect()
    }
}

impl DeploymentMember {
    pub(crate) fn holds(&self, object: Uuid) -> bool {
        self.fence(object).is_some()
    }

    fn fence(&self, object: Uuid) -> Option<Arc<Fence>> {
        self.held_leases.lock().get(&object)?.fence.clone()
    }

    /// The epoch and the status report of each held lease.
    pub(super) fn reports(&self, objects: &OpenCatalog) -> BTreeMap<Uuid, (i64, Value)> {
        let held_leases = self.held_leases.lock();
        let all = held_leases.iter().filter_map(|(id, held_lease)| {
            let report = match objects.opened.get(id) {
                Some(Ok(OpenObject::Projection(projection))) => json!(projection.own_report()),

                Some(Ok(OpenObject::Job(job))) if held_lease.heeded.is_some() => {
                    serde_json::to_value(job.report()).unwrap_or_default()
                }
                _ => Value::Null,
            };
            Some((*id, (held_lease.fence.as_ref()?.epoch, report)))
        });
        all.collect()
    }

    /// Drops the leases for which a table's log has shown a higher epoch. Returns the highest such epoch, or 0.
    pub(super) fn drop_lost_leases(&self, objects: &OpenCatalog) -> i64 {
        let lost: Vec<_> =
            self.held_leases.lock().iter().filter_map(|(id, it)| Some((*id, it.fence.as_ref()?.lost_to()?))).collect();
        lost.into_iter().inspect(|(id, _)| self.assign(objects, *id, None)).map(|(_, epoch)| epoch).max().unwrap_or(0)
    }

    fn assign(&self, objects: &OpenCatalog, id: Uuid, fence: Option<Arc<Fence>>) {
        tracing::info!(object = %id, epoch = fence.as_ref().map(|it| it.epoch), "a lease has {}", if fence.is_some() { "begun" } else { "ended" });
        let old = self.held_leases.lock().insert(id, HeldLease { fence: fence.clone(), heeded: None });
        old.and_then(|it| it.fence).into_iter().for_each(|old| old.give_up());
        objects
            .table(id)
            .and_then(|it| it.managed())
            .filter(|_| fence.is_none())
            .into_iter()
            .for_each(|files| files.disown());
        if let Some(projection) = objects.projection(id) {
            projection.store().disown();
            projection.hold(fence);
        }
        self.announce();
    }

    pub(super) fn take_leases(self: &Arc<Self>, engine: &Arc<Engine>, objects: &OpenCatalog, reply: &HeartbeatReply) {
        let granted = |id: &Uuid| reply.leases.get(id).filter(|it| it.member == self.id).map(|it| it.epoch);
        let ids: BTreeSet<_> = self.held_leases.lock().keys().chain(reply.leases.keys()).copied().collect();
        for id in ids.into_iter().filter(|id| granted(id) != self.fence(*id).map(|it| it.epoch)) {
            let is_new = !self.held_leases.lock().contains_key(&id);
            self.assign(objects, id, granted(&id).map(|epoch| Fence::new(id, epoch)));
            if is_new && matches!(objects.opened.get(&id), Some(Ok(OpenObject::Job(_)))) {
                engine.tasks.spawn(self.clone().supervise(engine.clone(), id));
            }
        }
        // A projection that was reopened does not have its fence yet.
        objects.projections().for_each(|projection| projection.hold(self.fence(projection.id)));
        self.held_leases.lock().retain(|id, held_lease| held_lease.fence.is_some() || objects.opened.contains_key(id));
        // If a lease is lost, its requests get no answer here, and go to the next holder.
        let mut answers = self.answers.lock();
        answers.retain(|request_id, _| reply.questions.contains_key(request_id));
        for (&request_id, &question) in &reply.questions {
            answers.entry(request_id).or_insert_with(|| {
                let (member, own) = (self.clone(), engine.clone());
                let answering = async move {
                    let answer = member.answer(&own, question).await;
                    if member.fence(question.object).is_none_or(|it| it.lost_to().is_some()) {
                        return drop(member.answers.lock().remove(&request_id));
                    }
                    member.answers.lock().entry(request_id).and_modify(|it| it.0 = Some(answer));
                    member.hurry.notify_one();
                };
                let dropped = engine.stopping.child_token();
                engine.tasks.spawn(dropped.clone().run_until_cancelled_owned(answering));
                (None, dropped.drop_guard())
            });
        }
    }

    async fn answer(&self, engine: &Engine, HolderRequest { object, refreshes }: HolderRequest) -> Result<()> {
        self.fetch(engine).await?;
        let mut news = self.news.subscribe();
        loop {
            let objects = engine.objects();
            let is_heeded = |record: &JobRecord| {
                self.held_leases.lock().get(&object).is_some_and(|it| it.heeded.as_ref() == Some(record))
            };
            let is_pending = objects.jobs().any(|(it, record, _)| it.id == object && !is_heeded(record));
            let projection = objects.projection(object).filter(|_| refreshes).cloned();
            drop(objects);

            match projection {
                Some(projection) => return projection.refresh().await,
                None if is_pending => news.changed().await.map_err(SqlError::internal)?,
                None => return Ok(()),
            }
        }
    }

    /// Starts and stops one job as its lease and its catalog record require, until the job is dropped.
    async fn supervise(self: Arc<Self>, engine: Arc<Engine>, id: Uuid) {
        let (mut news, mut running) = (self.news.subscribe(), None::<(i64, JobRecord, Arc<Job>)>);
        let mut local = None;
        while !engine.stopping.is_cancelled() {
            news.mark_unchanged();
            let (objects, fence) = (engine.objects(), self.fence(id));
            let found = objects.jobs().find(|it| it.0.id == id);
            let wanted = fence.as_ref().map(|it| it.epoch).zip(found.map(|it| it.1));
            if wanted != running.as_ref().map(|(epoch, record, _)| (*epoch, record)) {
                if let Some((.., job)) = running.take() {
                    job.stop().await;
                }
                if let Some((fence, (object, record, job))) = fence.zip(found) {
                    local = Some(job.home().directory.clone());
                    objects.follow(|id| object.reads.contains(&id)).await;
                    if record.is_homeless {
                        match engine.create_job_directory(id).await {
                            Ok(()) => continue,
                            Err(error) => tracing::warn!(job = %id, %error, "could not make a job's directory"),
                        }
                        tokio::time::sleep(Duration::from_secs(1)).await;
                        continue;
                    }
                    engine.take_up_job(&objects, object, Some(fence.clone())).await;
                    running = Some((fence.epoch, record.clone(), job.clone()));
                    self.held_leases
                        .lock()
                        .entry(id)
                        .and_modify(|held_lease| held_lease.heeded = fence.lost_to().is_none().then(|| record.clone()));
                    self.announce();
                }
            }
            if found.is_none() {
                // If the directory cannot be removed, it only wastes space.
                return drop(local.map(std::fs::remove_dir_all));
            }
            drop(objects);
            engine.stopping.run_until_cancelled(news.changed()).await;
        }
        if let Some((.., job)) = running {
            job.stop().await;
        }
    }
}
