//! Advice from the query log: projections to create, roles to enable them for, and projections to drop.
//!
//! Each aggregate that ran with no projection gets the smallest candidate projection that would answer it. Taking the
//! queries that took longest first, a candidate is merged into an earlier one as long as the result stays small. Sizes
//! are estimated from a sample of the table's rows.

mod candidate;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use hopgate_manager::{Advice, Catalog};
use hopgate_projections::{AggregateDemand, Projection, Reason};
use hopgate_sql::{Planner, Settings, analyze, parse_query};
use hopgate_types::time::describe_duration;
use hopgate_types::{Name, Result, quote};
use moka::sync::Cache;
use parking_lot::Mutex;
use uuid::Uuid;

use super::query_log::FinishedQuery;
use crate::Engine;
use crate::auth::RoleAccess;
use crate::catalog::OpenCatalog;
use crate::query::{RelationScope, parameters};
use crate::session::SessionInfo;
use candidate::{CandidatePlanner, CandidateProjection, SizeEstimate};

/// The number of query fingerprints that are considered. Those with the most total run time are chosen.
const MOST_FINGERPRINTS: usize = 100;
/// Sizes as fractions of the table. A projection above `LARGEST` is never advised, and merging may grow one to `SMALL`.
const LARGEST: f64 = 0.5;
const SMALL: f64 = 0.2;
/// A table with fewer rows is read as quickly as any projection.
const FEWEST_ROWS: u64 = 100;
/// A projection with no hit is unused after this many queries of its table that it did not fit, or after this long.
const UNUSED_AFTER: (usize, Duration) = (20, Duration::from_secs(86_400));

/// A size estimate from at least this many rows is cached for this long.
const SIZE_KEPT: (u64, Duration) = (10_000, Duration::from_secs(300));

pub(crate) struct Adviser {
    /// The last advice.
    /// It is locked while advice is computed, so that all callers together do one query's work at a time.
    last: Mutex<Option<CachedAdvice>>,
    /// Size estimates, by table, time zone and SQL.
    sizes: Cache<(Uuid, Arc<str>, String), SizeEstimate>,
}

impl Default for Adviser {
    fn default() -> Self {
        Self { last: Mutex::default(), sizes: Cache::builder().max_capacity(1000).time_to_live(SIZE_KEPT.1).build() }
    }
}

/// Advice with its cache key: the role, the catalog, and the count and last id of the logged queries.
type CachedAdvice = (Arc<str>, Weak<Catalog>, (usize, u64), Vec<Advice>);

fn check_wanted(session_info: Option<&SessionInfo>) -> Result<()> {
    session_info.map_or(Ok(()), SessionInfo::check_wanted)
}

/// A schema-qualified name, which means the same under any search path.
fn qualified(name: &Name) -> String {
    format!("{}.{}", quote(&name.schema), quote(&name.name))
}

/// The logged runs of one query fingerprint, and the aggregates that the query asks for.
struct QueryFamily<'a> {
    runs: Vec<&'a FinishedQuery>,
    settings: Settings,
    questions: Vec<AggregateDemand>,
}

impl<'a> QueryFamily<'a> {
    fn plain(&self) -> impl Iterator<Item = &'a FinishedQuery> + Clone {
        self.runs.iter().copied().filter(|it| it.reason != Reason::Used)
    }

    fn fits(&self, projection: &Projection) -> bool {
        self.questions.iter().any(|it| projection.definition.answers(it, &self.settings.zone).is_some())
    }
}

struct ProposedProjection<'a> {
    candidate_planner: CandidatePlanner<'a>,
    candidate: CandidateProjection,
    size: SizeEstimate,
    questions: Vec<&'a AggregateDemand>,
    runs: BTreeMap<u64, &'a FinishedQuery>,
}

fn advice<'a>(kind: &str, sql: String, detail: String, runs: impl Iterator<Item = &'a FinishedQuery>) -> Advice {
    let (queries, spent) = runs.fold((0, Duration::ZERO), |(count, spent), it| (count + 1, spent + it.took));
    Advice {
        sql,
        queries,
        seconds_spent: spent.as_secs_f64(),
        kind: kind.into(),
        detail,
        time_zone: None,
        search_path: None,
    }
}

impl Engine {
    /// Computes advice from the queries that a role may see, with that role's privileges. Blocks.
    pub(crate) fn advice(
        &self,
        objects: &OpenCatalog,
        role: &Arc<str>,
        session_info: Option<&SessionInfo>,
    ) -> Result<Vec<Advice>> {
        let mut given = loop {
            check_wanted(session_info)?;
            if let Some(given) = self.adviser.last.try_lock_for(Duration::from_millis(50)) {
                break given;
            }
        };
        let access = RoleAccess::new(objects, role);
        let log = self.queries.finished(&access);
        let (catalog, known) = (Arc::downgrade(&objects.catalog), (log.len(), log.last().map_or(0, |it| it.id)));
        let last = given.clone().filter(|it| it.0 == *role && it.1.ptr_eq(&catalog) && it.2 == known);
        if let Some((.., advice)) = last.filter(|_| !log.is_empty()) {
            return Ok(advice);
        }
        let families = self.families(objects, role, &log);
        let proposals = self.proposals(objects, role, &families, session_info)?;
        let is_served = |family: &&QueryFamily<'_>| {
            objects.projections().any(|it| family.fits(it))
                || proposals.iter().any(|it| family.runs.iter().any(|run| it.runs.contains_key(&run.id)))
        };
        let mut all = creations(objects, &proposals);
        all.extend(switches(objects, families.iter().filter(is_served).flat_map(QueryFamily::plain)));
        all.extend(
            objects
                .projections()
                .filter(|it| {
                    objects.catalog.object(it.id).is_some_and(|it| access.sees(it) && access.check_owns(it).is_ok())
                })
                .filter_map(|it| unused(it, &families)),
        );
        *given = Some((role.clone(), catalog, known, all.clone()));
        Ok(all)
    }

    /// Groups the log by fingerprint, most total run time first. A query that no longer plans is left out.
    fn families<'a>(&self, objects: &OpenCatalog, role: &Arc<str>, log: &'a [FinishedQuery]) -> Vec<QueryFamily<'a>> {
        let mut fingerprints = BTreeMap::<_, Vec<_>>::new();
        log.iter().for_each(|it| fingerprints.entry(it.asked.kind()).or_default().push(it));
        let mut fingerprints: Vec<_> = fingerprints.into_values().collect();
        fingerprints.sort_by_key(|runs| std::cmp::Reverse(runs.iter().map(|it| it.took).sum::<Duration>()));
        let access = RoleAccess::new(objects, role);
        let families = fingerprints.into_iter().take(MOST_FINGERPRINTS).filter_map(|runs| {
            let FinishedQuery { sql, asked, .. } = runs.last()?;
            let mut settings = Settings::default().of_definition(asked.path.first()?, &asked.path[1..], asked.dialect);
            (settings.zone, settings.role) = (asked.zone.clone(), role.clone());
            let plan = || -> Result<_> {
                let planner = Planner { relations: &RelationScope::advising(self, objects, role), settings: &settings };
                let plan = parameters::bind(
                    planner.plan(&parse_query(sql)?, &parameters::types_of(&asked.values))?,
                    &asked.values,
                )?;
                AggregateDemand::all_in(&analyze(plan, &settings, hopgate_types::time::now())?)
            };
            let questions = plan().ok()?.into_iter().filter(|it| access.reads(it.table)).collect();
            Some(QueryFamily { runs, settings, questions })
        });
        families.collect()
    }

    fn proposals<'a>(
        &'a self,
        objects: &'a OpenCatalog,
        role: &'a str,
        families: &'a [QueryFamily<'a>],
        session_info: Option<&SessionInfo>,
    ) -> Result<Vec<ProposedProjection<'a>>> {
        let mut proposals: Vec<ProposedProjection<'a>> = Vec::new();
        let questions = families
            .iter()
            .filter(|it| it.plain().next().is_some())
            .flat_map(|it| it.questions.iter().map(move |question| (it, question)));
        for (family, question) in questions {
            check_wanted(session_info)?;
            let zone = &family.settings.zone;
            let is_answered = objects.projections().any(|it| it.definition.answers(question, zone).is_some());
            // The joins go below the slices or stay above them, whichever makes the projection smaller.
            let ways =
                question.joined.as_deref().into_iter().chain([question]).filter(|_| !is_answered).filter_map(|way| {
                    let planner = CandidatePlanner::new(self, objects, role, way, &family.settings)?;
                    let candidate = planner.candidate(&family.runs[family.runs.len() - 1].sql)?;
                    let size =
                        planner.size(&candidate).filter(|size| size.share <= LARGEST && size.sampled >= FEWEST_ROWS)?;
                    Some((planner, candidate, size))
                });
            let Some((candidate_planner, candidate, size)) = ways.min_by(|a, b| a.2.share.total_cmp(&b.2.share)) else {
                continue;
            };
            let merges = proposals.iter_mut().filter(|it| it.candidate_planner.is_like(&candidate_planner)).filter_map(
                |proposal| {
                    let merged =
                        proposal.candidate.merged(&candidate).filter(|_| check_wanted(session_info).is_ok())?;
                    let definition = candidate_planner.definition(&merged)?;
                    proposal
                        .questions
                        .iter()
                        .chain([&question])
                        .all(|it| definition.answers(it, zone).is_some())
                        .then_some(())?;
                    let grown =
                        if merged == proposal.candidate { proposal.size } else { candidate_planner.size(&merged)? };
                    (grown.share <= SMALL.max(1.25 * proposal.size.share.max(size.share)).min(LARGEST))
                        .then_some((proposal, merged, grown))
                },
            );
            let runs = family.plain().map(|it| (it.id, it));
            match merges.min_by(|a, b| (a.2.share - a.0.size.share).total_cmp(&(b.2.share - b.0.size.share))) {
                Some((proposal, merged, grown)) => {
                    (proposal.candidate, proposal.size) = (merged, grown);
                    proposal.questions.push(question);
                    proposal.runs.extend(runs);
                }
                None => proposals.push(ProposedProjection {
                    candidate_planner,
                    candidate,
                    size,
                    questions: vec![question],
                    runs: runs.collect(),
                }),
            }
        }
        check_wanted(session_info).map(|()| proposals)
    }
}

fn creations(objects: &OpenCatalog, proposals: &[ProposedProjection<'_>]) -> Vec<Advice> {
    let mut taken = Vec::new();
    let all = proposals.iter().filter_map(|ProposedProjection { candidate_planner, candidate, size, runs, .. }| {
        let stem: String = candidate_planner.table.name.chars().take(60).collect();
        let mut names =
            (1..).map(|number| Name::new(&candidate_planner.table.schema, format!("{stem}_advised_{number}")));
        taken.push(names.find(|name| objects.find(name).is_none() && !taken.contains(name))?);
        let sql = format!("CREATE PROJECTION {} AS\n{}", qualified(taken.last()?), candidate_planner.sql(candidate));
        let detail = format!(
            "It would be about {:.1}% of the size of {}, by a sample of {} rows.",
            size.share * 100.0,
            candidate_planner.table,
            size.sampled
        );
        Some(Advice {
            time_zone: Some(candidate_planner.zone().name().to_string()),
            search_path: Some(candidate_planner.path().iter().map(|it| quote(it)).collect::<Vec<_>>().join(", ")),
            ..advice("create", sql, detail, runs.values().copied())
        })
    });
    let mut all: Vec<_> = all.collect();
    all.sort_by(|a, b| b.seconds_spent.total_cmp(&a.seconds_spent));
    all
}

/// Advises enabling materialization for roles whose queries a projection could answer.
fn switches<'a>(objects: &OpenCatalog, runs: impl Iterator<Item = &'a FinishedQuery>) -> Vec<Advice> {
    let mut roles = BTreeMap::<_, Vec<_>>::new();
    runs.filter(|it| it.reason == Reason::Disabled).for_each(|it| roles.entry(&it.role).or_default().push(it));
    const ON: &str = "SET 'table.optimizer.materialization-enabled' = 'true'";
    let all = roles.into_iter().filter_map(|(name, runs)| {
        let (sql, how) = match objects.catalog.role(name) {
            Some(role)
                if role.settings.get("table.optimizer.materialization-enabled").is_some_and(|it| it == "true") =>
            {
                return None;
            }
            Some(_) => (format!("ALTER ROLE {} {ON}", quote(name)), "Its new connections then do."),
            None => (ON.into(), "It is no role of the catalog, so each of its connections has to say this."),
        };
        Some(advice("enable", sql, format!("\"{name}\" does not let projections answer. {how}"), runs.into_iter()))
    });
    all.collect()
}

fn unused(projection: &Projection, families: &[QueryFamily<'_>]) -> Option<Advice> {
    let (usage, table) = (&projection.usage, projection.definition.table());
    let others = families.iter().filter(|it| it.questions.iter().any(|question| question.table == table));
    let queries = others.flat_map(|it| &it.runs).filter(|it| it.started > usage.since).count();
    let is_unused =
        usage.all().hits == 0 && !projection.outlasts_rows() && !families.iter().any(|it| it.fits(projection));
    (is_unused && (queries >= UNUSED_AFTER.0 || usage.since.elapsed() >= UNUSED_AFTER.1)).then(|| {
        let age = describe_duration(Duration::from_secs(usage.since.elapsed().as_secs()));
        let detail = format!("It has answered no query in {age}, and fits none of the last {queries} of its table.");
        advice("drop", format!("DROP PROJECTION {}", qualified(&projection.name())), detail, std::iter::empty())
    })
}
