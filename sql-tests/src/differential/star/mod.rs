//! Compares the answers from projections over joins with the plain query's and with Postgres's, over made-up stars.
//!
//! Both servers get every write. A query that was made to fit a projection has to be answered from one.

mod queries;
mod world;

use std::sync::atomic::{AtomicU64, Ordering};

use tokio_postgres::{Config, NoTls};

use super::{QUERIES_PER_WORLD, Tally, alike, sorted};
use crate::{Client, Row, Server, eventually};
use queries::StarQuery;
use world::{StarEvent, StarWorld};

const SETTINGS: &str =
    "SET 'table.sql-dialect' = 'postgres'; SET 'table.optimizer.materialization.max-lag' = '9999999 d';
    SET 'table.optimizer.materialization-enabled' = 'true'; SET 'table.optimizer.materialization.required' = 'true'";
const PLAIN: &str = "/*+ OPTIONS('table.optimizer.materialization-enabled' = 'false',
    'table.optimizer.materialization.required' = 'false', 'table.optimizer.window-slicing-enabled' = 'false') */";
const UNCACHED: &str = "/*+ OPTIONS('table.optimizer.plan-cache-enabled' = 'false') */";

/// Checks `queries` queries, in worlds whose seeds count up from `seed`, two worlds at a time. Postgres is on loopback,
/// with a user `tester` who needs no password. Panics at the first difference.
pub async fn run(binary: &str, postgres_port: u16, seed: u64, queries: usize) -> Tally {
    let (next, end) = (AtomicU64::new(seed), seed + queries.div_ceil(QUERIES_PER_WORLD) as u64);
    let work = async || {
        let mut tally = Tally::default();
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|it| *it < end) {
            StarTrial::new(binary, postgres_port, seed).await.explore(&mut tally).await;
        }
        tally
    };
    let (first, second) = tokio::join!(work(), work());
    first.plus(second)
}

struct StarTrial {
    seed: u64,
    world: StarWorld,
    server: Server,
    ours: Client,
    postgres: Client,
    history: Vec<String>,
}

impl StarTrial {
    async fn new(binary: &str, postgres_port: u16, seed: u64) -> Self {
        let mut config = Config::new();
        config.host("127.0.0.1").port(postgres_port).user("tester").dbname("postgres");
        eventually("Postgres serves", async || config.connect(NoTls).await.is_ok()).await;
        let (driver, connection) = config.connect(NoTls).await.unwrap();
        // Temporary tables are the connection's own, and end with it.
        let postgres = Client::over(driver, connection);
        postgres.run("SET search_path = pg_temp").await;
        let server = Server::start(binary, &["serve", "--vacuum-grace", "0 s"]);
        let (ours, world) = (server.connect().await, StarWorld::new(seed, server.directory().join("facts")));
        ours.run(SETTINGS).await;
        Self { seed, world, server, ours, postgres, history: Vec::new() }
    }

    fn fail(&self, problem: impl std::fmt::Display) -> ! {
        panic!("seed {}\n{}\n{problem}", self.seed, self.history.join("\n"))
    }

    async fn explore(mut self, tally: &mut Tally) {
        let mut events = self.world.setup();
        for _ in 0..QUERIES_PER_WORLD {
            for event in events {
                *tally.events.entry(event.kind).or_default() += 1;
                self.apply(event).await;
            }
            let query = self.world.query();
            self.compare(query, tally).await;
            events = self.world.next_events();
        }
    }

    async fn apply(&mut self, StarEvent { kind, ours, postgres, file }: StarEvent) {
        self.history.push(format!("{ours}; -- {kind} {}", file.as_ref().map_or(String::new(), |it| format!("{it:?}"))));
        match (kind, file) {
            ("restart" | "crash", _) => {
                if kind == "crash" {
                    self.server.kill()
                } else {
                    self.server.stop()
                }
                self.server.resume();
                self.ours = self.server.connect().await;
                self.ours.run(SETTINGS).await;
            }
            ("compaction", _) => {
                let merged = format!("SELECT {PLAIN} MAX(files) < 8 FROM sys.tables");
                eventually("the files are merged", async || self.ours.run(&merged).await == "t").await;
            }
            (_, Some((path, Some(text)))) => {
                let staged = self.server.directory().join("staged");
                std::fs::write(&staged, text).and_then(|()| std::fs::rename(staged, path)).unwrap()
            }
            (_, Some((path, None))) => std::fs::remove_file(path).unwrap(),
            _ => {}
        }
        // The query of a write has no projection to answer it.
        let optional = |is_required| format!("SET 'table.optimizer.materialization.required' = '{is_required}'");
        let ours = if ours == "ROLLBACK" { ours } else { format!("{}; {ours}; {}", optional(false), optional(true)) };
        let (outcome, _) = tokio::join!(self.ours.try_rows(&ours), self.postgres.run(&postgres));
        if let Err(error) = outcome {
            self.fail(format!("{error:?}"));
        }
    }

    fn check(&self, sql: &str, rows: Vec<Row>, expected: &[Row]) {
        let rows = sorted(rows);
        if rows.len() != expected.len() || !rows.iter().zip(expected).all(|(a, b)| alike(a, b)) {
            let first = rows.iter().zip(expected).find(|(a, b)| !alike(a, b));
            self.fail(format!(
                "{sql}\ngave {} rows, and Postgres {}; the first that differ are {first:?}",
                rows.len(),
                expected.len()
            ));
        }
    }

    async fn compare(&mut self, query: StarQuery, tally: &mut Tally) {
        let hinted = |hint: &str| query.ours.replacen("SELECT", &format!("SELECT {hint}"), 1);
        let (plain, rewritten) = (hinted(PLAIN), hinted(if self.world.random.u8(..4) == 0 { UNCACHED } else { "" }));
        let (expected, outcomes) = tokio::join!(self.postgres.try_rows(&query.postgres), async {
            (self.ours.try_rows(&plain).await, self.ours.try_rows(&rewritten).await)
        });
        let expected = sorted(expected.unwrap_or_else(|error| self.fail(format!("{}\n{error:?}", query.postgres))));
        self.check(&plain, outcomes.0.unwrap_or_else(|error| self.fail(format!("{plain}\n{error:?}"))), &expected);
        tally.queries += 1;
        let error = match outcomes.1 {
            Ok(rows) => {
                tally.rewritten += 1;
                tally.with_rows += usize::from(!rows.is_empty());
                self.check(&rewritten, rows, &expected);
                let plan =
                    format!("SELECT {PLAIN} plan FROM sys.queries WHERE reason = 'used' ORDER BY id DESC LIMIT 1");
                if self.world.random.u8(..5) == 0 {
                    *tally.plans.entry(self.ours.run(&plan).await).or_default() += 1;
                }
                return;
            }
            Err(error) => error,
        };
        match error.as_db_error().and_then(|it| it.message().split_once(" used: ")).map(|it| it.1) {
            Some(reason)
                if reason == "window_misaligned" || !query.fits && !["failed", "position_lost"].contains(&reason) =>
            {
                *tally.declined.entry(reason.into()).or_default() += 1
            }
            _ => self.fail(format!("{rewritten}\n{error:?}")),
        }
        // The error has ended the transaction, if there is one.
        for event in self.world.end_transaction("ROLLBACK") {
            self.apply(event).await;
        }
    }
}
