//! Compares rewritten queries with the naive plan, over made-up tables, projections and histories.
//!
//! The naive plan copies each row into each of its windows, and reads the table through a LIMIT,
//! which no condition crosses. So it shares neither slicing, pruning nor pipelines with what it checks.

mod queries;
pub mod star;
mod world;

use std::collections::{BTreeMap, HashMap};

use tokio_postgres::Statement;
use tokio_postgres::types::Type;

use crate::{Client, Row, Server, eventually};
use world::World;

/// What a run did.
#[derive(Debug, Default)]
pub struct Tally {
    pub queries: usize,
    pub rewritten: usize,
    /// Rewritten queries whose answer had a row.
    pub with_rows: usize,
    /// Rewritten queries that read more than one projection.
    pub combined: usize,
    /// Whether the table has `projections.auto` in the place of the projections that are made up.
    is_automatic: bool,
    /// How the rewritten ones were planned.
    pub plans: BTreeMap<String, usize>,
    pub declined: BTreeMap<String, usize>,
    pub events: BTreeMap<&'static str, usize>,
}

impl Tally {
    fn plus(mut self, other: Self) -> Self {
        other.plans.into_iter().for_each(|(plan, count)| *self.plans.entry(plan).or_default() += count);
        other.declined.into_iter().for_each(|(reason, count)| *self.declined.entry(reason).or_default() += count);
        other.events.into_iter().for_each(|(kind, count)| *self.events.entry(kind).or_default() += count);
        Self {
            queries: self.queries + other.queries,
            rewritten: self.rewritten + other.rewritten,
            with_rows: self.with_rows + other.with_rows,
            combined: self.combined + other.combined,
            ..self
        }
    }
}

const QUERIES_PER_WORLD: usize = 100;

/// Like [`run`], with only automatic projections, which come and go while the queries are asked again and again.
pub async fn run_automatic(binary: &str, seed: u64, worlds: usize) -> Tally {
    let mut tally = Tally { is_automatic: true, ..Tally::default() };
    for seed in (seed..).take(worlds) {
        explore(binary, &[], seed, &mut tally).await;
    }
    tally
}

/// Checks `queries` queries, in worlds whose seeds count up from `seed`. Panics at the first difference.
pub async fn run(binary: &str, flags: &[&str], seed: u64, queries: usize) -> Tally {
    let mut tally = Tally::default();
    for seed in (seed..).take(queries.div_ceil(QUERIES_PER_WORLD)) {
        explore(binary, flags, seed, &mut tally).await;
    }
    tally
}

async fn explore(binary: &str, flags: &[&str], seed: u64, tally: &mut Tally) {
    let mut server = Server::start(binary, &[&["serve", "--vacuum-grace", "0 s"], flags].concat());
    let mut world = World::new(seed);
    let mut history = Vec::new();
    let mut asker = Asker::new(&server).await;
    let mut events = world.setup();
    let (automatic, mut dashboard) = (
        "'projections.auto' = 'true', 'projections.auto.budget' = '1 GB', 'projections.auto.trial' = '2 s'",
        Vec::new(),
    );
    events.extend(tally.is_automatic.then(|| ("automatic", format!("ALTER TABLE t SET ({automatic})"))));
    for _ in 0..QUERIES_PER_WORLD {
        events.retain(|(_, sql)| !(tally.is_automatic && sql.contains(" PROJECTION ")));
        for (kind, sql) in events {
            *tally.events.entry(kind).or_default() += 1;
            if let "restart" | "crash" = kind {
                if kind == "crash" {
                    server.kill()
                } else {
                    server.stop()
                }
                server.resume();
                asker = Asker::new(&server).await;
            }
            if kind == "compaction" {
                let merged = "SELECT files < 8 FROM sys.tables WHERE name = 't'";
                eventually("the files are merged", async || asker.client.run(merged).await == "t").await;
            }
            // A projection is worth making only if many rows have the same keys.
            let sql = if tally.is_automatic && kind == "insert" { [sql.as_str(); 8].join("; ") } else { sql };
            history.push(format!("{sql}; -- {kind}"));
            if let Err(error) = asker.client.try_rows(&sql).await {
                panic!("seed {seed}\n{}\n{error:?}", history.join("\n"));
            }
        }
        let compared = if tally.is_automatic {
            dashboard.drain(..usize::from(dashboard.len() == 10));
            dashboard.push((world.query_zone(), world.query().1));
            refresh(&mut asker, &dashboard, tally).await
        } else {
            compare(&mut asker, &mut world, tally).await
        };
        if let Err(problem) = compared {
            panic!("seed {seed}\n{}\n{problem}", history.join("\n"));
        }
        events = world.next_events();
    }
}

/// A connection with its prepared statements, which outlive changes of the catalog and of the settings.
struct Asker {
    client: Client,
    prepared: HashMap<String, Statement>,
}

impl Asker {
    async fn new(server: &Server) -> Self {
        Self { client: server.connect().await, prepared: HashMap::new() }
    }

    /// Runs `query` after `settings`, with its marked texts as parameters or as literals.
    async fn ask(&mut self, settings: &str, query: &str, is_prepared: bool) -> Result<Vec<Row>, tokio_postgres::Error> {
        self.client.run(settings).await;
        if !is_prepared {
            return self.client.try_rows(&query.replace(['«', '»'], "'")).await.map(sorted);
        }
        let (mut sql, mut values) = (String::new(), Vec::<String>::new());
        for (index, part) in query.split(['«', '»']).enumerate() {
            if index % 2 == 0 {
                sql += part;
            } else {
                values.push(part.into());
                sql += &format!("${}", values.len());
            }
        }
        if !self.prepared.contains_key(&sql) {
            let statement = self.client.driver.prepare_typed(&sql, &vec![Type::TEXT; values.len()]).await?;
            self.prepared.insert(sql.clone(), statement);
        }
        self.client.try_prepared(&self.prepared[&sql], &values).await.map(sorted)
    }
}

/// Asks each of some queries in its zone, with no setting for projections.
async fn refresh(asker: &mut Asker, dashboard: &[(&str, String)], tally: &mut Tally) -> Result<(), String> {
    for (zone, query) in dashboard {
        let (settings, mut answers) = (format!("RESET ALL; SET TimeZone = '{zone}'"), Vec::new());
        for table in ["(SELECT * FROM t LIMIT 1000000)", "(SELECT * FROM t)"] {
            let rows = asker.ask(&settings, &query.replace("{table}", table), false).await;
            answers.push(rows.map_err(|error| format!("{settings}; {query}\n{error:?}"))?);
        }
        if answers[0].len() != answers[1].len() || !answers[0].iter().zip(&answers[1]).all(|(a, b)| alike(a, b)) {
            return Err(format!("{settings}; {query}\ngave {:?}, not {:?}", answers[1], answers[0]));
        }
        let reason =
            asker.client.run("SELECT reason FROM sys.queries WHERE reason IS NOT NULL ORDER BY id DESC LIMIT 1").await;
        tally.queries += 1;
        tally.rewritten += usize::from(reason == "used");
    }
    asker.client.run("RESET ALL").await;
    Ok(())
}

async fn compare(asker: &mut Asker, world: &mut World, tally: &mut Tally) -> Result<(), String> {
    let (zone, (seed, query)) = (world.query_zone(), world.query());
    let is_prepared = seed.is_multiple_of(3);
    let settings = |options: &[&str]| {
        let options: Vec<_> = options.iter().map(|option| format!("SET 'table.optimizer.{option}';")).collect();
        format!("RESET ALL; SET TimeZone = '{zone}'; {}", options.join(" "))
    };
    let naive = query.replace("{table}", "(SELECT * FROM t LIMIT 1000000)");
    let expected = asker.ask(&settings(&["window-slicing-enabled' = 'false"]), &naive, is_prepared).await;
    let expected = expected.map_err(|error| format!("{naive}\n{error:?}"))?;
    let cache = if world.one_in(6) { "plan-cache-enabled' = 'false" } else { "plan-cache-enabled' = 'true" };
    let required = [
        "materialization-enabled' = 'true",
        "materialization.required' = 'true",
        "materialization.max-lag' = '9999999 d",
        cache,
    ];
    tally.queries += 1;

    let (mut ways, query) = (vec![settings(&required)], query.replace("{table}", "(SELECT * FROM t)"));
    // The plain path has slices and pruning of its own.
    ways.extend(world.one_in(3).then(|| settings(&[cache])));
    for (way, settings) in ways.iter().enumerate() {
        let sql = format!("{settings} {query} -- prepared: {is_prepared}");
        match asker.ask(settings, &query, is_prepared).await {
            Ok(rows) if rows.len() != expected.len() || !rows.iter().zip(&expected).all(|(a, b)| alike(a, b)) => {
                let first = rows.iter().zip(&expected).find(|(a, b)| !alike(a, b));
                return Err(format!(
                    "{sql}\ngave {} rows, not {}; the first that differ are {first:?}",
                    rows.len(),
                    expected.len()
                ));
            }
            Ok(rows) if way == 0 => {
                tally.rewritten += 1;
                tally.with_rows += usize::from(!rows.is_empty());
                let plan = asker.client.last_plan().await;
                world.asked.extend(Some(seed).filter(|seed| plan != "general" && !world.asked.contains(seed)));
                *tally.plans.entry(plan).or_default() += 1;
                let latest = "SELECT projection FROM sys.queries WHERE reason = 'used' ORDER BY id DESC LIMIT 1";
                tally.combined += usize::from(asker.client.run(&format!("RESET ALL; {latest}")).await.contains(','));
            }
            Ok(_) => {}
            Err(error) => match error.as_db_error().and_then(|it| it.message().split_once(" used: ")) {
                Some((_, reason)) if reason != "failed" && reason != "position_lost" => {
                    *tally.declined.entry(reason.into()).or_default() += 1
                }
                _ => return Err(format!("{sql}\n{error:?}")),
            },
        }
    }
    asker.client.run("RESET ALL").await;
    Ok(())
}

/// Only a variance can be rounded differently: the doubles in the table are multiples of a quarter.
fn as_rounded(value: &Option<String>) -> Option<f64> {
    value.as_deref()?.strip_prefix('~')?.parse().ok()
}

fn sorted(mut rows: Vec<Row>) -> Vec<Row> {
    rows.sort_by_cached_key(|row| {
        let exact: Vec<_> = row.iter().filter(|value| as_rounded(value).is_none()).cloned().collect();
        (exact, row.iter().filter_map(as_rounded).map(|value| (value * 100.0) as i64).collect::<Vec<_>>())
    });
    rows
}

fn alike(a: &Row, b: &Row) -> bool {
    a.iter().zip(b).all(|(a, b)| match (as_rounded(a), as_rounded(b)) {
        (Some(a), Some(b)) => (a - b).abs() <= 1e-9 * a.abs().max(1.0),
        _ => a == b,
    })
}
