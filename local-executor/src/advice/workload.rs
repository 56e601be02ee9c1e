//! The workload: each kind of query that reads a table, with how often it runs and how long it takes.
//!
//! Each process keeps what it has seen in a file of its own in the warehouse, and reads those of the others. The files
//! are only hints: one that is lost or unreadable costs some advice, and nothing else.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use hopgate_projections::Reason;
use hopgate_sql::{Query, Settings, parse_query};
use hopgate_tables::io::{Location, make_private};
use hopgate_types::time::{MILLISECOND, Zone, now};
use hopgate_types::{Dialect, Result, SqlError};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The most kinds of query that a process keeps, and the most files of other processes that it reads.
const MOST_KINDS: usize = 500;
const MOST_FILES: usize = 64;
/// How many of a kind's latest runs have their times kept.
pub(super) const RECENT: usize = 20;
pub(super) const DAY_MS: i64 = 86_400_000;
/// A kind that has not run for this long is forgotten, as is a process that has written nothing.
const KEPT_MS: i64 = 7 * DAY_MS;
const LONGEST_VALUES: usize = 8192;

pub(super) fn now_ms() -> i64 {
    (now() / MILLISECOND) as i64
}

pub(super) fn hash_of(value: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// What is needed, besides its SQL, to plan a query again.
#[derive(Clone)]
pub(crate) struct ReplayableQuery {
    /// Equal for queries that differ only in their values and hints. It means nothing to another process.
    pub(crate) kind: u64,
    path: Vec<String>,
    zone: Zone,
    dialect: Dialect,
    pub(super) values: Vec<ScalarValue>,
}

impl ReplayableQuery {
    pub(crate) fn new(query: &Query, settings: &Settings, values: &[ScalarValue]) -> Option<Self> {
        let template =
            query.template().filter(|_| values.iter().map(ScalarValue::size).sum::<usize>() <= LONGEST_VALUES)?;
        let (path, zone, dialect) = (settings.path().to_vec(), settings.zone.clone(), settings.dialect_of(query));
        let kind = hash_of((template.fingerprint.number(), &path, zone.name(), dialect));
        Some(Self { kind, path, zone, dialect, values: values.into() })
    }

    pub(super) fn settings(&self, role: &Arc<str>) -> Settings {
        settings_of(&self.path, &self.zone, self.dialect, role)
    }
}

pub(super) fn settings_of(path: &[String], zone: &Zone, dialect: Dialect, role: &Arc<str>) -> Settings {
    let (first, others) = path.split_first().map_or(("", path), |(first, others)| (first, others));
    let mut settings = Settings::default().of_definition(first, others, dialect);
    (settings.zone, settings.role) = (zone.clone(), role.clone());
    settings
}

/// A number of runs, and the time that they took.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct RunTotals {
    pub(super) runs: f64,
    pub(super) seconds: f64,
}

impl std::ops::Add for RunTotals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { runs: self.runs + other.runs, seconds: self.seconds + other.seconds }
    }
}

impl RunTotals {
    pub(super) fn of(all: impl IntoIterator<Item = Self>) -> Self {
        all.into_iter().fold(Self::default(), std::ops::Add::add)
    }

    pub(super) fn mean(self) -> Option<f64> {
        (self.runs > 0.0).then(|| self.seconds / self.runs)
    }
}

/// What one role has done with one kind of query. Times are in milliseconds since 1970.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct KindHistory {
    pub(super) role: Arc<str>,
    /// The latest text, and the last one before it that was different.
    pub(super) sql: Arc<str>,
    pub(super) earlier_sql: Option<Arc<str>>,
    /// The runs that no projection answered. They count half after each day.
    pub(super) plain: RunTotals,
    halved_at: i64,
    pub(super) last_plain_at: i64,
    /// The latest runs, as long as they did not ask for projections.
    pub(super) disabled: RunTotals,
    pub(super) recent: VecDeque<i64>,
}

impl KindHistory {
    pub(super) fn last_at(&self) -> i64 {
        self.recent.back().copied().unwrap_or(0)
    }

    fn age(&mut self, now: i64) {
        let days = (now - self.halved_at).max(0) / DAY_MS;
        let share = 0.5_f64.powf(days as f64);
        self.plain = RunTotals { runs: self.plain.runs * share, seconds: self.plain.seconds * share };
        self.halved_at += days * DAY_MS;
    }
}

/// What a projection has saved the queries that it answered.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Savings {
    pub(super) seconds: f64,
    pub(super) hits: u64,
    /// The hits of queries that have never run without a projection, whose saving is unknown.
    pub(super) unmeasured: u64,
}

#[derive(Clone, Default)]
pub(super) struct WorkloadSnapshot {
    pub(super) kinds: Vec<(ReplayableQuery, KindHistory)>,
    savings: Vec<(Uuid, Savings)>,
    /// It changes whenever the rest does.
    pub(super) version: u64,
}

impl WorkloadSnapshot {
    pub(super) fn savings_of(&self, projection: Uuid) -> Savings {
        self.savings.iter().filter(|it| it.0 == projection).fold(Savings::default(), |sum, (_, it)| Savings {
            seconds: sum.seconds + it.seconds,
            hits: sum.hits + it.hits,
            unmeasured: sum.unmeasured + it.unmeasured,
        })
    }
}

#[derive(Serialize, Deserialize)]
struct StoredValue(#[serde(with = "hopgate_types::serde_arrow::data_type")] DataType, Option<String>);

#[derive(Serialize, Deserialize)]
struct StoredKind {
    history: KindHistory,
    path: Vec<String>,
    zone: String,
    is_postgres: bool,
    values: Vec<StoredValue>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct WorkloadFile {
    written_at: i64,
    kinds: Vec<StoredKind>,
    savings: Vec<(Uuid, Savings)>,
}

impl WorkloadFile {
    fn of(snapshot: WorkloadSnapshot) -> Self {
        let value = |it: &ScalarValue| {
            let text = it.cast_to(&DataType::Utf8).ok().and_then(|text| text.try_as_str()?.map(String::from));
            StoredValue(it.data_type(), text)
        };
        let kinds = snapshot.kinds.into_iter().map(|(asked, history)| StoredKind {
            history,
            zone: asked.zone.name().to_string(),
            is_postgres: asked.dialect == Dialect::Postgres,
            values: asked.values.iter().map(value).collect(),
            path: asked.path,
        });
        Self { written_at: now_ms(), kinds: kinds.collect(), savings: snapshot.savings }
    }

    fn into_snapshot(self) -> WorkloadSnapshot {
        let value = |StoredValue(data_type, text): StoredValue| ScalarValue::Utf8(text).cast_to(&data_type).ok();
        let kinds = self.kinds.into_iter().take(MOST_KINDS).filter_map(|it| {
            let dialect = if it.is_postgres { Dialect::Postgres } else { Dialect::Flink };
            let settings = settings_of(&it.path, &Zone::parse(&it.zone).ok()?, dialect, &it.history.role);
            let values = it.values.into_iter().map(value).collect::<Option<Vec<_>>>()?;
            Some((ReplayableQuery::new(&parse_query(&it.history.sql).ok()?, &settings, &values)?, it.history))
        });
        WorkloadSnapshot { kinds: kinds.collect(), savings: self.savings, version: self.written_at as u64 }
    }
}

#[derive(Default)]
struct OwnWorkload {
    kinds: HashMap<(u64, Arc<str>), (ReplayableQuery, KindHistory)>,
    savings: BTreeMap<Uuid, Savings>,
    runs: u64,
    saved_runs: u64,
}

pub(crate) struct Workload {
    pub(super) directory: Location,
    file: String,
    own: Mutex<OwnWorkload>,
    /// Each other file's name, the hash of its contents, and what it says.
    others: Mutex<BTreeMap<String, (u64, WorkloadSnapshot)>>,
}

impl Workload {
    /// Takes up what the process of this data directory had seen before. It blocks.
    pub(crate) fn open(warehouse: &Location, data_dir: &Path) -> Result<Self> {
        let id = Location::Local(data_dir.into()).claim("workload.id", Uuid::new_v4().to_string().as_bytes())?;
        let (directory, file) =
            (warehouse.join("_hopgate.workload"), format!("{:016x}.json", xxhash_rust::xxh3::xxh3_64(&id)));
        let stored =
            directory.join(&file).read().ok().flatten().and_then(|it| serde_json::from_slice::<WorkloadFile>(&it).ok());
        let WorkloadSnapshot { kinds, savings, .. } = stored.unwrap_or_default().into_snapshot();
        let kinds = kinds.into_iter().map(|it| ((it.0.kind, it.1.role.clone()), it)).collect();
        let own = OwnWorkload { kinds, savings: savings.into_iter().collect(), ..OwnWorkload::default() };
        Ok(Self { directory, file, own: own.into(), others: Mutex::default() })
    }

    /// Notes a query that has finished, with the projections that answered it.
    pub(crate) fn record(
        &self,
        (role, sql): (&Arc<str>, &Arc<str>),
        asked: ReplayableQuery,
        reason: Reason,
        used: impl Iterator<Item = Uuid>,
        took: Duration,
    ) {
        let (now, run, key) =
            (now_ms(), RunTotals { runs: 1.0, seconds: took.as_secs_f64() }, (asked.kind, role.clone()));
        let OwnWorkload { kinds, savings, runs, .. } = &mut *self.own.lock();
        *runs += 1;
        if kinds.len() >= 2 * MOST_KINDS && !kinds.contains_key(&key) {
            trim(kinds, now);
        }
        let new = || KindHistory { role: role.clone(), sql: sql.clone(), halved_at: now, ..KindHistory::default() };
        let (latest, history) = kinds.entry(key).or_insert_with(|| (asked.clone(), new()));
        *latest = asked;
        if history.sql != *sql {
            history.earlier_sql = Some(std::mem::replace(&mut history.sql, sql.clone()));
        }
        history.recent.drain(..usize::from(history.recent.len() >= RECENT));
        history.recent.push_back(now);
        history.disabled = if reason == Reason::Disabled { history.disabled + run } else { RunTotals::default() };
        if reason != Reason::Used {
            history.age(now);
            (history.plain, history.last_plain_at) = (history.plain + run, now);
            return;
        }
        for projection in used {
            let saved = savings.entry(projection).or_default();
            saved.hits += 1;
            match history.plain.mean() {
                Some(plain) => saved.seconds += plain - run.seconds,
                None => saved.unmeasured += 1,
            }
        }
    }

    fn own(&self) -> WorkloadSnapshot {
        let own = &mut *self.own.lock();
        trim(&mut own.kinds, now_ms());
        let savings = own.savings.iter().map(|(id, it)| (*id, *it)).collect();
        WorkloadSnapshot { kinds: own.kinds.values().cloned().collect(), savings, version: own.runs }
    }

    /// Writes this process's file, if there is anything new. It blocks.
    pub(crate) fn save(&self, exists: impl Fn(Uuid) -> bool) -> Result<()> {
        {
            let own = &mut *self.own.lock();
            own.savings.retain(|id, _| exists(*id));
            if std::mem::replace(&mut own.saved_runs, own.runs) == own.runs {
                return Ok(());
            }
        }
        self.replace(&self.file, &WorkloadFile::of(self.own()))
    }

    /// Gives a file of the directory new contents, so that no reader sees a part of them.
    pub(super) fn replace(&self, name: &str, contents: &impl Serialize) -> Result<()> {
        self.directory.create_directory()?;
        if let Location::Local(path) = &self.directory {
            make_private(path)?;
        }
        let draft = format!("{name}.new");
        self.directory.write_durably(&draft, &serde_json::to_vec(contents).map_err(SqlError::internal)?)?;
        self.directory.join(&draft).rename(&self.directory.join(name))
    }

    /// What all processes have seen. It blocks.
    pub(super) fn snapshot(&self) -> WorkloadSnapshot {
        let (mut all, mut others) = (self.own(), self.others.lock());
        let mut files = self.directory.entries().unwrap_or_default();
        files.retain(|(name, _)| name.ends_with(".json") && *name != self.file);
        files.sort_by_key(|(_, written)| std::cmp::Reverse(*written));
        let mut before = std::mem::take(&mut *others);
        for (name, _) in files.into_iter().take(MOST_FILES) {
            let Ok(Some(bytes)) = self.directory.join(&name).read() else { continue };
            let known = before.remove(&name).filter(|(hash, _)| *hash == hash_of(&bytes));
            let read = || Some((hash_of(&bytes), serde_json::from_slice::<WorkloadFile>(&bytes).ok()?.into_snapshot()));
            let Some((hash, theirs)) = known.or_else(read) else { continue };
            if now_ms() - theirs.version as i64 > KEPT_MS {
                drop(self.directory.join(&name).remove());
                continue;
            }
            all.kinds.extend(theirs.kinds.iter().cloned());
            all.savings.extend(&theirs.savings);
            all.version = hash_of((all.version, hash));
            others.insert(name, (hash, theirs));
        }
        all
    }
}

/// Forgets the kinds that are old. Of too many, half of those that stay are the latest, and half have taken most time.
fn trim(kinds: &mut HashMap<(u64, Arc<str>), (ReplayableQuery, KindHistory)>, now: i64) {
    kinds.retain(|_, (_, it)| now - it.last_at() < KEPT_MS);
    kinds.values_mut().for_each(|(_, it)| it.age(now));
    if kinds.len() > MOST_KINDS {
        let mut all: Vec<_> = kinds.drain().collect();
        all.sort_by_key(|(_, (_, it))| std::cmp::Reverse(it.last_at()));
        all[MOST_KINDS / 2..].sort_by(|(_, (_, a)), (_, (_, b))| b.plain.seconds.total_cmp(&a.plain.seconds));
        kinds.extend(all.into_iter().take(MOST_KINDS));
    }
}
