//! Assigns the leases on tables, projections and jobs to executors. Leases are not stored: after the manager restarts,
//! the executors report what they hold.
//!
//! A lease only says who should do the work.
//! Two holders are kept apart by its epoch, a fencing token that tables check.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem::discriminant;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use crate::{Catalog, ObjectBody};

/// How long a member may be silent before it loses its leases and locks.
pub const LEASE_TIME: Duration = Duration::from_secs(8);
/// After the manager has started or been paused, members have this long to send a heartbeat again.
const ROLL_CALL: Duration = Duration::from_secs(3);
/// A member that has been silent for longer is ignored when new leases are balanced.
const LIVELY: Duration = Duration::from_secs(1);

/// What each process of a deployment tells the manager, several times a second.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Heartbeat {
    pub member: Uuid,
    pub name: String,
    /// The tables, projections and jobs whose leases the member can hold.
    pub able: BTreeSet<Uuid>,
    /// The leases that the member holds, each with its epoch and its status report.
    pub held: BTreeMap<Uuid, (i64, Value)>,
    /// The highest epoch that the member has found in a table's log.
    pub highest_epoch: i64,
    /// Each projection's usage counts, from the member's own queries.
    pub usage_counts: BTreeMap<Uuid, Value>,
    /// Requests to lease holders, by request id. Each is repeated until it is answered.
    pub questions: BTreeMap<Uuid, HolderRequest>,
    pub answers: BTreeMap<Uuid, Value>,
}

/// A request to the holder of an object's lease. The holder first applies the latest catalog.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct HolderRequest {
    pub object: Uuid,
    pub refreshes: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lease {
    pub member: Uuid,
    pub name: String,
    pub epoch: i64,
    /// The holder's status report. `None` until the holder has acknowledged the lease.
    pub report: Option<Value>,
}

/// The answer to a [`Heartbeat`].
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct HeartbeatReply {
    pub stamp: Uuid,
    pub leases: BTreeMap<Uuid, Lease>,
    /// If true, an object with no lease may still have a holder that has not sent a heartbeat yet.
    pub is_incomplete: bool,
    /// Each projection's usage counts, from all other members.
    pub usage_counts: BTreeMap<Uuid, Vec<Value>>,
    pub questions: BTreeMap<Uuid, HolderRequest>,
    pub answers: BTreeMap<Uuid, Value>,
}

#[derive(Debug)]
pub(crate) struct Leases {
    members: HashMap<Uuid, (Instant, Heartbeat)>,
    leases: BTreeMap<Uuid, Lease>,
    epoch: i64,
    /// Objects that may have holders from before the manager started. They are not granted until `ROLL_CALL` has passed
    /// since the first heartbeat.
    inherited: BTreeSet<Uuid>,
    first_heartbeat: Option<Instant>,
    last_heartbeat: Instant,
}

impl Leases {
    pub(crate) fn new(catalog: &Catalog) -> Self {
        let (now, objects) = (Instant::now(), catalog.objects().map(|it| it.id).collect());
        Self {
            members: HashMap::new(),
            leases: BTreeMap::new(),
            epoch: 0,
            inherited: objects,
            first_heartbeat: None,
            last_heartbeat: now,
        }
    }

    /// Handles a heartbeat: expires silent members, renews and grants the sender's leases, and builds the reply.
    pub(crate) fn hear(&mut self, mut heartbeat: Heartbeat, catalog: &Catalog) -> HeartbeatReply {
        let (now, me) = (Instant::now(), heartbeat.member);
        if now - std::mem::replace(&mut self.last_heartbeat, now) > ROLL_CALL {
            self.members.values_mut().for_each(|(heard, _)| *heard = now);
        }
        self.members.retain(|_, (heard, _)| now - *heard < LEASE_TIME);
        if now - *self.first_heartbeat.get_or_insert(now) > ROLL_CALL {
            self.inherited.clear();
        }
        self.epoch = self.epoch.max(heartbeat.highest_epoch);
        let (objects, held): (BTreeSet<_>, _) =
            (catalog.objects().map(|it| it.id).collect(), std::mem::take(&mut heartbeat.held));
        self.leases.retain(|id, lease| {
            objects.contains(id)
                && match lease.member == me {
                    // Keep only unacknowledged grants. Acknowledged leases are put back below if still reported.
                    true => {
                        lease.report.is_none() && lease.epoch > heartbeat.highest_epoch && heartbeat.able.contains(id)
                    }
                    false => self.members.contains_key(&lease.member),
                }
        });
        for (id, (epoch, report)) in
            held.into_iter().filter(|(id, _)| objects.contains(id) && heartbeat.able.contains(id))
        {
            if self.leases.get(&id).is_none_or(|lease| lease.epoch <= epoch) {
                self.epoch = self.epoch.max(epoch);
                self.leases.insert(id, Lease { member: me, name: heartbeat.name.clone(), epoch, report: Some(report) });
            }
        }
        self.members.insert(me, (now, heartbeat));
        self.grant(me, catalog, now);
        self.reply(me, catalog)
    }

    /// Grants the member each unheld lease, unless another member holds fewer of that kind. It also takes over
    /// projections from a member that holds at least two more.
    fn grant(&mut self, me: Uuid, catalog: &Catalog, now: Instant) {
        let mut loads = HashMap::new();
        for (object, lease) in catalog.objects().filter_map(|it| Some((it, self.leases.get(&it.id)?))) {
            *loads.entry((lease.member, discriminant(&object.body))).or_insert(0) += 1;
        }
        let Some((_, own)) = self.members.get(&me) else { return };
        for object in catalog.objects().filter(|it| own.able.contains(&it.id)) {
            let kind = discriminant(&object.body);
            let load = |member: Uuid| loads.get(&(member, kind)).copied().unwrap_or(0_usize);
            let is_due = match self.leases.get(&object.id) {
                Some(lease) => matches!(object.body, ObjectBody::Projection(_)) && load(lease.member) > load(me) + 1,
                None => {
                    let mut rivals = self
                        .members
                        .values()
                        .filter(|(heard, it)| now - *heard < LIVELY && it.able.contains(&object.id));
                    !self.inherited.contains(&object.id) && rivals.all(|(_, it)| load(it.member) >= load(me))
                }
            };
            if is_due {
                // Epochs follow the clock, so that they exceed those from before a restart or a restore.
                self.epoch = chrono::Utc::now().timestamp_millis().max(self.epoch + 1);
                let lease = Lease { member: me, name: own.name.clone(), epoch: self.epoch, report: None };
                if let Some(old) = self.leases.insert(object.id, lease) {
                    loads.entry((old.member, kind)).and_modify(|load| *load -= 1);
                }
                *loads.entry((me, kind)).or_insert(0) += 1;
            }
        }
    }

    fn reply(&self, me: Uuid, catalog: &Catalog) -> HeartbeatReply {
        let mut reply = HeartbeatReply {
            stamp: catalog.stamp,
            leases: self.leases.clone(),
            is_incomplete: !self.inherited.is_empty(),
            ..HeartbeatReply::default()
        };
        let is_for_me = |it: &HolderRequest| self.leases.get(&it.object).is_some_and(|lease| lease.member == me);
        let is_mine = |request_id| self.members.get(&me).is_some_and(|(_, own)| own.questions.contains_key(request_id));
        for (_, heartbeat) in self.members.values() {
            reply.questions.extend(heartbeat.questions.iter().filter(|(_, it)| is_for_me(it)));
            reply.answers.extend(
                heartbeat
                    .answers
                    .iter()
                    .filter(|(request_id, _)| is_mine(*request_id))
                    .map(|(request_id, it)| (*request_id, it.clone())),
            );
            for (id, tally) in heartbeat.usage_counts.iter().filter(|_| heartbeat.member != me) {
                reply.usage_counts.entry(*id).or_default().push(tally.clone());
            }
        }
        reply
    }
}
