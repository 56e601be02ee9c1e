//! Creates and retires the projections of tables that have `projections.auto`, as their owner.
//!
//! One process decides: the manager, or the only one. It works on the threads of low priority, and backfills one
//! projection at a time. The queries of a projection that is retired, or that a person drops, get no other for a while.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hopgate_exec::{block_in_place, spawn_blocking};
use hopgate_manager::{AutomaticDecision, CatalogObject, ObjectBody};
use hopgate_projections::{Projection, ProjectionState};
use hopgate_sql::Settings;
use hopgate_types::time::{describe_duration, now};
use hopgate_types::{Result, SqlError};
use uuid::Uuid;

use super::decisions::DecisionRecord;
use super::selection::MOST_PROJECTIONS;
use super::workload::{DAY_MS, Savings, WorkloadSnapshot, hash_of, now_ms};
use super::{Advising, AutomaticOptions, describe_bytes, free_name};
use crate::catalog::{OpenCatalog, name_of};
use crate::{Engine, ProcessRole};

const TICK: Duration = Duration::from_millis(500);
/// How often the workload is written, and how often a table is looked at unless its trial is shorter.
const SAVE_EVERY: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_secs(5);
/// How long a projection may fail before it is retired, unless its trial is shorter.
const LONGEST_FAILURE: Duration = Duration::from_secs(300);
/// How long a backfill may keep the next one waiting.
const LONGEST_BACKFILL: Duration = Duration::from_secs(600);
/// A query that takes less than this on average gets no projection.
const SHORTEST_SECONDS: f64 = 0.002;
/// What a second of upkeep, which nobody waits for, counts beside one of a query.
const UPKEEP_WORTH: f64 = 0.1;

pub(crate) fn is_automatic(object: &CatalogObject) -> bool {
    matches!(&object.body, ObjectBody::Projection(record) if record.is_automatic)
}

/// A projection's figures at the start of its present trial.
struct Trial {
    began: Instant,
    savings: Savings,
    upkeep_seconds: f64,
}

#[derive(Default)]
struct Tuner {
    trials: HashMap<Uuid, Trial>,
    /// Since when each failed projection has been seen to fail.
    failing: HashMap<Uuid, Instant>,
    /// For each table, a hash of the needs that were last sized in vain, and until when they are not sized again.
    unmet: HashMap<Uuid, (u64, Instant)>,
    /// When each table was last looked at, and the workload's version then.
    looked: HashMap<Uuid, (Instant, u64)>,
    /// The size of each table with a connector, as its last sample gave it.
    table_bytes: HashMap<Uuid, u64>,
}

impl Engine {
    /// Starts keeping the workload, and tuning if that falls to this process.
    pub(crate) fn start_advising(self: &Arc<Self>) {
        let engine = self.clone();
        self.tasks.spawn_on(
            async move {
                loop {
                    let has_stopped =
                        engine.stopping.run_until_cancelled(tokio::time::sleep(SAVE_EVERY)).await.is_none();
                    let own = engine.clone();
                    let saved =
                        spawn_blocking(move || own.workload.save(|id| own.objects.read().catalog.object(id).is_some()))
                            .await;
                    saved.unwrap_or_else(|error| tracing::debug!(%error, "the workload was not saved"));
                    if has_stopped {
                        break;
                    }
                }
            },
            self.runtime.background(),
        );
        if matches!(self.config.part, ProcessRole::Whole | ProcessRole::Manager { .. }) {
            let (engine, mut tuner) = (self.clone(), Tuner::default());
            self.tasks.spawn_on(
                async move {
                    while engine.stopping.run_until_cancelled(tokio::time::sleep(TICK)).await.is_some() {
                        tokio::task::block_in_place(|| tuner.round(&engine));
                    }
                },
                self.runtime.background(),
            );
        }
    }
}

/// One look at one table.
struct TableRound<'a> {
    engine: &'a Arc<Engine>,
    objects: &'a OpenCatalog,
    table: &'a CatalogObject,
    options: AutomaticOptions,
    workload: WorkloadSnapshot,
    decisions: Vec<DecisionRecord>,
}

impl Tuner {
    fn round(&mut self, engine: &Arc<Engine>) {
        let objects = engine.objects();
        self.trials.retain(|id, _| objects.projection(*id).is_some());
        self.failing.retain(|id, _| objects.projection(*id).is_some());
        self.unmet.retain(|id, _| objects.table(*id).is_some());
        self.looked.retain(|id, _| objects.table(*id).is_some());
        self.table_bytes.retain(|id, _| objects.table(*id).is_some());
        let with_projections: BTreeSet<_> = objects
            .catalog
            .objects()
            .filter(|it| is_automatic(it))
            .filter_map(|it| Some(objects.projection(it.id)?.definition.table()))
            .collect();
        for table in objects.catalog.objects() {
            let Some(options) = objects
                .table(table.id)
                .map(|it| it.automatic)
                .filter(|it| it.is_on || with_projections.contains(&table.id))
            else {
                continue;
            };
            if self.looked.get(&table.id).is_none_or(|(at, _)| at.elapsed() >= LOOK_EVERY.min(options.trial / 4))
                && let Err(error) = self.look(engine, &objects, table, options)
                && !engine.stopping.is_cancelled()
            {
                tracing::warn!(table = %name_of(table), %error, "automatic projections could not be decided on");
            }
        }
    }

    fn look(
        &mut self,
        engine: &Arc<Engine>,
        objects: &OpenCatalog,
        table: &CatalogObject,
        options: AutomaticOptions,
    ) -> Result<()> {
        let workload = engine.workload.snapshot();
        let is_new = self
            .looked
            .insert(table.id, (Instant::now(), workload.version))
            .is_none_or(|(_, version)| version != workload.version);
        let round = TableRound { engine, objects, table, options, workload, decisions: engine.workload.decisions()? };
        let own: Vec<_> = objects
            .projections_on(table.id)
            .filter(|it| objects.catalog.object(it.id).is_some_and(|it| is_automatic(it)))
            .collect();
        if let Some(member) = engine.member() {
            block_in_place(member.refresh_statuses(engine));
            block_in_place(futures::future::join_all(own.iter().map(|it| it.follow())));
        }
        let used: u64 = own.iter().filter(|it| !it.outlasts_rows()).map(|it| it.health(now()).bytes).sum();
        // One with expired slices holds what nothing else does, and one that something reads has been put to use.
        let free: Vec<_> = own
            .iter()
            .copied()
            .filter(|it| !it.outlasts_rows() && objects.catalog.dependents([it.id]).is_empty())
            .collect();
        let mut retirements: Vec<_> = free.iter().filter_map(|it| Some((*it, self.verdict(&round, it)?))).collect();
        let stored = objects.table(table.id).and_then(|it| it.managed()).map(|it| it.snapshot().bytes());
        let budget = stored.or(self.table_bytes.get(&table.id).copied()).map(|bytes| options.budget(bytes));
        if let Some(budget) = budget.filter(|it| retirements.is_empty() && used as f64 > *it) {
            let reason = format!(
                "The table's automatic projections take {}, and the budget is {}. This one saves least for its size.",
                describe_bytes(used as f64),
                describe_bytes(budget)
            );
            let worth = |it: &&Arc<Projection>| {
                (round.workload.savings_of(it.id).seconds + 0.001) / it.health(now()).bytes.max(1) as f64
            };
            retirements
                .extend(free.into_iter().min_by(|a, b| worth(a).total_cmp(&worth(b))).map(|it| (it, (reason, true))));
        }
        if !retirements.is_empty() {
            self.looked.remove(&table.id);
            return retirements
                .into_iter()
                .try_for_each(|(projection, (reason, rests))| round.retire(projection, reason, rests));
        }
        if options.is_on && is_new { self.create(&round, used, own.len()) } else { Ok(()) }
    }

    /// Why a projection is to be retired, if it is, and whether its queries are to get no other for a while.
    fn verdict(&mut self, round: &TableRound<'_>, projection: &Projection) -> Option<(String, bool)> {
        let (health, savings) = (projection.health(now()), round.workload.savings_of(projection.id));
        let present = Trial { began: Instant::now(), savings, upkeep_seconds: projection.usage.upkeep_seconds() };
        // A connector's source may only be out of reach.
        let is_managed = round.objects.table(round.table.id).is_some_and(|it| it.managed().is_some());
        match health.error {
            _ if !round.options.is_on => return Some(("'projections.auto' is off.".into(), false)),
            Some(error) if is_managed => {
                let is_lasting = self.failing.entry(projection.id).or_insert_with(Instant::now).elapsed()
                    >= LONGEST_FAILURE.min(round.options.trial);
                return is_lasting.then(|| (format!("It has failed: {error}"), true));
            }
            _ if health.state == ProjectionState::Backfilling => return None,
            _ => self.failing.remove(&projection.id),
        };
        let Some(trial) = self.trials.get(&projection.id) else {
            self.trials.insert(projection.id, present);
            return None;
        };
        if trial.began.elapsed() < round.options.trial {
            return None;
        }
        let (saved, upkeep) =
            (savings.seconds - trial.savings.seconds, (present.upkeep_seconds - trial.upkeep_seconds).max(0.0));
        let (length, is_used) = (describe_duration(round.options.trial), savings.hits != trial.savings.hits);
        let pays = saved > UPKEEP_WORTH * upkeep || savings.unmeasured != trial.savings.unmeasured;
        self.trials.insert(projection.id, present);
        match (is_used, pays) {
            // One that has never answered would not the next time either.
            (false, _) => Some((format!("It has answered no query in {length}."), savings.hits == 0)),
            (_, false) => {
                Some((format!("In {length} it has saved {saved:.3} s, and its upkeep has taken {upkeep:.3} s."), true))
            }
            _ => None,
        }
    }

    fn create(&mut self, round: &TableRound<'_>, used: u64, count: usize) -> Result<()> {
        let TableRound { engine, objects, table, options, .. } = *round;
        let owner = table.owner.as_str().into();
        let advising = Advising::new(engine, objects, &owner, None).automatic();
        let families = advising.families(&round.workload)?;
        let frequent = families
            .iter()
            .filter(|it| it.plain.mean() >= Some(SHORTEST_SECONDS) && now_ms() - it.last_plain_at() < DAY_MS);
        let mut needs = advising.needs(frequent, table.id)?;
        needs.retain(|need| {
            round.last_decision(need.identity()).is_none_or(|it| need.family.last_plain_at() > it.rests_until)
        });
        let (began, asked) = (
            Instant::now(),
            hash_of((needs.iter().map(|it| it.identity()).collect::<BTreeSet<_>>(), format!("{options:?}"), count)),
        );
        if self.unmet.get(&table.id).is_some_and(|(known, until)| *known == asked && began < *until) {
            return Ok(());
        }
        // The estimates are rough, and a projection that overruns the budget has been built for nothing.
        let selection = advising.select(&needs, |bytes| 0.9 * options.budget(bytes) - used as f64)?;
        // Sizing the same needs again may take a hundredth of the time.
        self.unmet.insert(table.id, (asked, began + 100 * began.elapsed()));
        self.table_bytes.extend(engine.adviser.samples.get(&table.id).map(|it| (table.id, it.bytes)));
        for proposal in selection.left_out {
            let needs: Vec<_> = proposal.needs.iter().map(|it| it.identity()).collect();
            if needs.iter().any(|it| round.last_decision(*it).is_none_or(|it| it.shown.action != "skip")) {
                let reason = format!(
                    "It would take about {}, for which the budget has no room.",
                    describe_bytes(proposal.size.bytes)
                );
                round.note(
                    (String::new(), proposal.planner.sql(&proposal.candidate)),
                    "skip",
                    reason,
                    needs,
                    Duration::ZERO,
                )?;
            }
        }
        for proposal in selection.chosen.into_iter().take(MOST_PROJECTIONS.saturating_sub(count)) {
            let (name, sql) = (
                free_name(&engine.objects(), &proposal.planner.table, "automatic", &[]),
                proposal.planner.sql(&proposal.candidate),
            );
            let plain = proposal.plain();
            let made = block_in_place(engine.create_automatic(
                name.clone(),
                sql.clone(),
                &proposal.planner.settings_to_create(),
            ));
            advising.check_wanted()?;
            let (action, reason) = match &made {
                Ok(()) => (
                    "create",
                    format!(
                        "{:.0} queries took {:.3} s without it. It should take {} for the table's {} rows.",
                        plain.runs,
                        plain.seconds,
                        describe_bytes(proposal.size.bytes),
                        proposal.table_rows()
                    ),
                ),
                Err(error) => ("skip", format!("It could not be created: {error}")),
            };
            round.note(
                (name.to_string(), sql),
                action,
                reason,
                proposal.needs.iter().map(|it| it.identity()).collect(),
                options.trial,
            )?;
            let began = Instant::now();
            let is_backfilling = || {
                engine.objects().named_projection(&name).is_ok_and(|(_, it)| {
                    engine.member().into_iter().for_each(|_| drop(block_in_place(it.follow())));
                    it.health(now()).state == ProjectionState::Backfilling
                })
            };
            while is_backfilling() && began.elapsed() < LONGEST_BACKFILL {
                advising.check_wanted()?;
                std::thread::sleep(Duration::from_millis(50));
            }
        }
        Ok(())
    }
}

impl TableRound<'_> {
    fn last_decision(&self, need: u64) -> Option<&DecisionRecord> {
        self.decisions.iter().rfind(|it| it.table == self.table.id && it.needs.contains(&need))
    }

    fn note(
        &self,
        (projection, sql): (String, String),
        action: &str,
        reason: String,
        needs: Vec<u64>,
        rest: Duration,
    ) -> Result<()> {
        let shown = AutomaticDecision {
            at: chrono::Utc::now(),
            table_name: name_of(self.table).to_string(),
            projection,
            action: action.into(),
            reason,
            sql,
        };
        let rests_until = now_ms().saturating_add(i64::try_from(rest.as_millis()).unwrap_or(i64::MAX));
        self.engine.workload.note(DecisionRecord {
            shown,
            table: self.table.id,
            owner: self.table.owner.clone(),
            needs,
            rests_until,
        })
    }

    fn retire(&self, projection: &Projection, reason: String, rests: bool) -> Result<()> {
        let Some(ObjectBody::Projection(record)) = self.objects.catalog.object(projection.id).map(|it| &it.body) else {
            return Err(SqlError::internal("a projection is not in the catalog"));
        };
        let name = projection.name().to_string();
        let mut settings = Settings::default();
        settings.role = self.table.owner.as_str().into();
        if !block_in_place(self.engine.retire_automatic(projection.id, &settings))? {
            return Ok(());
        }
        let own = || self.decisions.iter().filter(|it| it.table == self.table.id);
        let needs = own()
            .rfind(|it| it.shown.projection == name && it.shown.action == "create")
            .map(|it| it.needs.clone())
            .unwrap_or_default();
        // The rest doubles each time that these queries have been tried in vain.
        let tries = own()
            .filter(|it| {
                it.shown.action == "retire"
                    && it.rests_until > it.shown.at.timestamp_millis() + 500
                    && it.needs.iter().any(|it| needs.contains(it))
            })
            .count();
        let rest = if rests { self.options.trial.saturating_mul(2 << tries.min(4)) } else { Duration::ZERO };
        self.note((name, record.sql.clone()), "retire", reason, needs, rest)
    }
}
