//! Advice from the workload: projections to create, roles to enable them for, and projections to drop.
//!
//! `workload` records the queries, and `families` finds their aggregates. `candidate` makes projections that would
//! answer those, `sample` estimates their sizes, and `selection` chooses among them. `automatic` acts on the choice.

mod automatic;
mod candidate;
mod decisions;
mod families;
mod options;
mod sample;
mod selection;
mod workload;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use datafusion::logical_expr::Expr;
use hopgate_manager::Advice;
use hopgate_projections::{AggregateDemand, Projection};
use hopgate_types::time::{describe_duration, now};
use hopgate_types::{Name, Result, SqlState, quote};
use moka::sync::Cache;
use parking_lot::Mutex;
use uuid::Uuid;

pub(crate) use automatic::is_automatic;
pub(crate) use options::AutomaticOptions;
pub(crate) use workload::{ReplayableQuery, Workload};

use crate::Engine;
use crate::auth::RoleAccess;
use crate::catalog::OpenCatalog;
use crate::session::SessionInfo;
use candidate::CandidateProjection;
use families::QueryFamily;
use sample::TableSample;
use selection::Proposal;
use workload::{RECENT, RunTotals, hash_of, now_ms};

/// A projection with no hit is unused after [`RECENT`] queries of its table that it did not fit, or after this long.
const UNUSED_AFTER: Duration = Duration::from_secs(86_400);
/// Advice may take this many bytes beside any table, however small that is.
const LEAST_BUDGET: f64 = 1e6;

/// What is kept from one computation of advice to the next.
pub(crate) struct Adviser {
    /// The last advice, with the hash of all that it depends on. It is locked while advice is computed, so that all
    /// callers together do one query's work at a time.
    last: Mutex<(u64, Vec<Advice>)>,
    questions: Cache<u64, (Arc<str>, Arc<[AggregateDemand]>)>,
    candidates: Cache<u64, Arc<[CandidateProjection]>>,
    samples: Cache<Uuid, Arc<TableSample>>,
}

impl Default for Adviser {
    fn default() -> Self {
        let (plans, rows) = (Duration::from_secs(300), Duration::from_secs(3600));
        let samples = Cache::builder()
            .weigher(|_, it: &Arc<TableSample>| it.memory() as u32)
            .max_capacity(2 * sample::MOST_BYTES as u64);
        Self {
            last: Mutex::default(),
            questions: Cache::builder().max_capacity(1000).time_to_live(plans).build(),
            candidates: Cache::builder().max_capacity(2000).time_to_live(plans).build(),
            samples: samples.time_to_live(rows).build(),
        }
    }
}

/// One computation of advice, with one role's privileges.
struct Advising<'a> {
    engine: &'a Engine,
    objects: &'a OpenCatalog,
    role: &'a Arc<str>,
    session_info: Option<&'a SessionInfo>,
    /// Whether it is for automatic projections. The role is then the table's owner, and all queries count.
    is_automatic: bool,
    /// The fragments of SQL that have been planned.
    meanings: RefCell<HashMap<u64, Option<Expr>>>,
}

impl<'a> Advising<'a> {
    fn new(
        engine: &'a Engine,
        objects: &'a OpenCatalog,
        role: &'a Arc<str>,
        session_info: Option<&'a SessionInfo>,
    ) -> Self {
        Self { engine, objects, role, session_info, is_automatic: false, meanings: RefCell::default() }
    }

    fn automatic(self) -> Self {
        Self { is_automatic: true, ..self }
    }

    fn check_wanted(&self) -> Result<()> {
        if self.engine.stopping.is_cancelled() {
            return Err(SqlState::AdminShutdown.error("the server is shutting down"));
        }
        self.session_info.map_or(Ok(()), SessionInfo::check_wanted)
    }

    /// What a cache has for a key, or else what `make` gives. That is not kept if it may have been cut short.
    fn cached<T: Clone + Send + Sync + 'static>(
        &self,
        cache: &Cache<u64, T>,
        key: impl Hash,
        make: impl FnOnce() -> T,
    ) -> Result<T> {
        let key = self.cache_key(key);
        cache.get(&key).map_or_else(
            || {
                let made = make();
                self.check_wanted().map(|()| cache.insert(key, made.clone())).map(|()| made)
            },
            Ok,
        )
    }

    /// A key for something that also depends on the role and on the catalog.
    fn cache_key(&self, own: impl Hash) -> u64 {
        hash_of((own, self.role, self.is_automatic, format!("{:?}", self.objects.catalog.stamp)))
    }
}

/// A schema-qualified name, which means the same under any search path.
fn qualified(name: &Name) -> String {
    format!("{}.{}", quote(&name.schema), quote(&name.name))
}

fn free_name(objects: &OpenCatalog, table: &Name, kind: &str, taken: &[Name]) -> Name {
    let stem: String = table.name.chars().take(60).collect();
    let mut names = (1..).map(|number| Name::new(&table.schema, format!("{stem}_{kind}_{number}")));
    names.find(|name| objects.find(name).is_none() && !taken.contains(name)).unwrap_or_else(|| table.clone())
}

fn describe_bytes(bytes: f64) -> String {
    let (size, unit) = [(1e9, "GB"), (1e6, "MB")].into_iter().find(|(size, _)| bytes >= *size).unwrap_or((1e3, "kB"));
    format!("{:.1} {unit}", bytes / size)
}

fn advice(kind: &str, sql: String, detail: String, runs: RunTotals) -> Advice {
    let (queries, seconds_spent) = (runs.runs.ceil() as i64, runs.seconds);
    Advice {
        sql,
        queries,
        seconds_spent,
        kind: kind.into(),
        detail,
        time_zone: None,
        search_path: None,
        bytes: None,
        seconds_saved: None,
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
        let (advising, access) = (Advising::new(self, objects, role, session_info), RoleAccess::new(objects, role));
        let mut last = loop {
            advising.check_wanted()?;
            if let Some(last) = self.adviser.last.try_lock_for(Duration::from_millis(50)) {
                break last;
            }
        };
        let workload = self.workload.snapshot();
        let key = advising.cache_key((workload.version, now_ms() / 60_000));
        if last.0 == key {
            return Ok(last.1.clone());
        }
        let families = advising.families(&workload)?;
        let (mut all, mut names, mut served) = (Vec::new(), Vec::new(), BTreeSet::new());
        for table in families.iter().flat_map(|it| it.questions.iter().map(|it| it.table)).collect::<BTreeSet<_>>() {
            let Some(options) = objects.table(table).map(|it| it.automatic) else { continue };
            let needs = advising.needs(families.iter(), table)?;
            let automatic = objects
                .projections_on(table)
                .filter(|it| objects.catalog.object(it.id).is_some_and(|it| is_automatic(it)));
            let used: u64 = automatic.filter(|it| !it.outlasts_rows()).map(|it| it.health(now()).bytes).sum();
            let proposals =
                advising.select(&needs, |bytes| options.budget(bytes).max(LEAST_BUDGET) - used as f64)?.chosen;
            served.extend(proposals.iter().flat_map(|it| &it.needs).map(|it| it.family.kind));
            all.extend(creations(objects, &proposals, &mut names));
        }
        all.sort_by(|a, b| b.seconds_spent.total_cmp(&a.seconds_spent));
        all.extend(switches(
            objects,
            families
                .iter()
                .filter(|family| served.contains(&family.kind) || objects.projections().any(|it| family.fits(it))),
        ));
        let may_drop = |it: &&Arc<Projection>| {
            objects
                .catalog
                .object(it.id)
                .is_some_and(|it| access.sees(it) && access.check_owns(it).is_ok() && !is_automatic(it))
        };
        all.extend(objects.projections().filter(may_drop).filter_map(|it| unused(it, &families)));
        *last = (key, all.clone());
        Ok(all)
    }
}

/// The advice for one table's proposals. Their names are added to `taken`.
fn creations(objects: &OpenCatalog, proposals: &[Proposal<'_>], taken: &mut Vec<Name>) -> Vec<Advice> {
    let total = describe_bytes(proposals.iter().map(|it| it.size.bytes).sum());
    let all = proposals.iter().map(|it @ Proposal { planner, candidate, size, .. }| {
        let name = free_name(objects, &planner.table, "advised", taken);
        let sql = format!("CREATE PROJECTION {} AS\n{}", qualified(&name), planner.sql(candidate));
        taken.push(name);
        let mut detail = format!(
            "Expected rows: {:.0}, for the {} of {}. Expected size: {}, of {total} for all that table's advice.",
            size.rows,
            it.table_rows(),
            planner.table,
            describe_bytes(size.bytes)
        );
        if let Some(fallible) = candidate.fallible.first() {
            detail += &format!(" It is kept apart, since one bad row can make {fallible} fail.");
        }
        Advice {
            time_zone: Some(planner.settings.zone.name().to_string()),
            search_path: Some(planner.settings.path().iter().map(|it| quote(it)).collect::<Vec<_>>().join(", ")),
            bytes: Some(size.bytes as i64),
            seconds_saved: Some(it.saving()),
            ..advice("create", sql, detail, it.plain())
        }
    });
    all.collect()
}

/// Advises enabling materialization for roles whose queries a projection could answer.
fn switches<'a>(objects: &OpenCatalog, families: impl Iterator<Item = &'a QueryFamily>) -> Vec<Advice> {
    const ENABLED: &str = "table.optimizer.materialization-enabled";
    let mut roles = BTreeMap::<_, Vec<_>>::new();
    families
        .flat_map(|it| &it.histories)
        .filter(|it| it.disabled.runs > 0.0)
        .for_each(|it| roles.entry(&it.role).or_default().push(it.disabled));
    let on = format!("SET '{ENABLED}' = 'true'");
    let all = roles.into_iter().filter_map(|(name, runs)| {
        let (sql, how) = match objects.catalog.role(name) {
            Some(role) if role.settings.get(ENABLED).is_some_and(|it| it == "true") => return None,
            Some(_) => (format!("ALTER ROLE {} {on}", quote(name)), "Its new connections then do."),
            None => (on.clone(), "It is no role of the catalog, so each of its connections has to say this."),
        };
        Some(advice("enable", sql, format!("\"{name}\" does not let projections answer. {how}"), RunTotals::of(runs)))
    });
    all.collect()
}

fn unused(projection: &Projection, families: &[QueryFamily]) -> Option<Advice> {
    let (usage, table) = (&projection.usage, projection.definition.table());
    let others = families.iter().filter(|it| it.questions.iter().any(|question| question.table == table));
    let since = now_ms() - usage.since.elapsed().as_millis() as i64;
    let queries = others.flat_map(|it| &it.histories).flat_map(|it| &it.recent).filter(|at| **at >= since).count();
    let is_unused =
        usage.all().hits == 0 && !projection.outlasts_rows() && !families.iter().any(|it| it.fits(projection));
    (is_unused && (queries >= RECENT || usage.since.elapsed() >= UNUSED_AFTER)).then(|| {
        let age = describe_duration(Duration::from_secs(usage.since.elapsed().as_secs()));
        let detail = format!("It has answered no query in {age}, and fits none of the last {queries} of its table.");
        advice("drop", format!("DROP PROJECTION {}", qualified(&projection.name())), detail, RunTotals::default())
    })
}
