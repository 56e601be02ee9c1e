//! Random transactions, DDL, job control and cancels from 30 connections: nothing hangs, and no write is lost.
//!
//! Each connection owns a row in each table, and so knows what that must hold. A statement that fails has changed
//! nothing. Only the commit of a connection that was terminated may have gone either way.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use hopgate_sql_tests::{Client, Server};

use crate::differential::setting;
use crate::jobs::until;
use crate::{seed, serve};

const CONNECTIONS: u64 = 30;
const HANG: Duration = Duration::from_secs(120);
const TABLES: [&str; 3] = ["plain", "keyed", "log"];

#[derive(Debug, PartialEq)]
enum Failure {
    Cancelled,
    Terminated,
}

#[derive(Default)]
struct Tally {
    commits: AtomicU64,
    cancels: AtomicU64,
    terminations: AtomicU64,
}

struct Worker<'a> {
    server: &'a Server,
    tally: &'a Tally,
    client: Client,
    id: u64,
    random: fastrand::Rng,
    /// Its value in each table.
    values: [u64; 3],
    /// The columns that it has added, each of which holds its number in its row.
    columns: Vec<String>,
}

impl Worker<'_> {
    async fn run(&mut self, sql: &str) -> Result<String, Failure> {
        let rows = tokio::time::timeout(HANG, self.client.try_rows(sql)).await;
        match rows.unwrap_or_else(|_| panic!("seed {}: this hangs: {sql}", seed())) {
            Ok(rows) => {
                Ok(rows.concat().iter().map(|it| it.as_deref().unwrap_or("NULL")).collect::<Vec<_>>().join(" "))
            }
            Err(error) => match error.code().map(|it| it.code()) {
                Some("57014") => {
                    self.tally.cancels.fetch_add(1, Relaxed);
                    Err(Failure::Cancelled)
                }
                Some("57P01") | None => {
                    self.tally.terminations.fetch_add(1, Relaxed);
                    self.client = self.server.log_in("app", "").await.unwrap();
                    Err(Failure::Terminated)
                }
                Some(_) => panic!("seed {}: {sql}\n{error:?}", seed()),
            },
        }
    }

    async fn insist(&mut self, sql: &str) -> String {
        loop {
            if let Ok(rows) = self.run(sql).await {
                return rows;
            }
        }
    }

    /// Something that changes no connection's values.
    fn bystander(&mut self, table: &str) -> String {
        let id = self.id;
        match self.random.u8(..9) {
            0 => format!("CREATE OR REPLACE VIEW v{id} AS SELECT * FROM keyed"),
            1 => format!("GRANT SELECT ON {table} TO guest"),
            2 => format!("REVOKE SELECT ON {table} FROM guest"),
            3 => "STOP JOB 'totals'".into(),
            4 => "RESUME JOB 'totals'".into(),
            5 => format!("CREATE PROJECTION IF NOT EXISTS p{id} AS SELECT id, SUM(n) FROM {table} GROUP BY id"),
            6 => format!("DROP PROJECTION IF EXISTS p{id}"),
            _ => format!("SELECT COUNT(*) FROM {table}"),
        }
    }

    async fn write(&mut self) {
        let (place, id, step) = (self.random.usize(..3), self.id, self.random.u64(1..100));
        let (table, before) = (TABLES[place], self.values[place]);
        let write = match (table, self.random.bool()) {
            ("log", _) => format!("INSERT INTO log VALUES ({id}, {step})"),
            ("keyed", true) => format!("INSERT INTO keyed VALUES ({id}, {})", before + step),
            // It rewrites the others' rows too.
            (_, true) => format!("UPDATE {table} SET n = n + CASE WHEN id = {id} THEN {step} ELSE 0 END"),
            (_, false) => format!("UPDATE {table} SET n = n + {step} WHERE id = {id}"),
        };
        let (mut statements, is_kept) = (vec![write], self.random.u8(..6) > 0);
        if !is_kept || self.random.bool() {
            statements.insert(0, "BEGIN".into());
            statements.extend([self.bystander(table), if is_kept { "COMMIT" } else { "ROLLBACK" }.into()]);
        }
        let mut outcome = Ok(String::new());
        for sql in &statements {
            outcome = if outcome.is_ok() { self.run(sql).await } else { outcome };
        }
        self.insist("ROLLBACK").await;
        let found = self.insist(&format!("SELECT SUM(n) FROM {table} WHERE id = {id}")).await.parse().unwrap();
        let allowed = match outcome {
            Ok(_) if is_kept => vec![before + step],
            Err(Failure::Terminated) if is_kept => vec![before, before + step],
            _ => vec![before],
        };
        assert!(allowed.contains(&found), "seed {}: {found} is not among {allowed:?} after {statements:?}", seed());
        self.tally.commits.fetch_add(u64::from(found != before), Relaxed);
        self.values[place] = found;
    }

    async fn step(&mut self) {
        let id = self.id;
        match self.random.u8(..20) {
            0 if self.columns.len() < 3 => {
                let column = format!("c{id}_{}", self.random.u32(..));
                if self.run(&format!("ALTER TABLE plain ADD COLUMN {column} BIGINT")).await.is_ok() {
                    self.insist(&format!("UPDATE plain SET {column} = {id} WHERE id = {id}")).await;
                    self.columns.push(column);
                }
            }
            // The job waits for this lock, and the transaction for the job.
            1 => {
                for sql in ["BEGIN", "DELETE FROM totals WHERE id < 0", "STOP JOB 'totals'", "RESUME JOB 'totals'"] {
                    if self.run(sql).await.is_err() {
                        break;
                    }
                }
                self.insist("ROLLBACK").await;
            }
            2 => {
                let timeout = self.random.u32(1..200);
                if self.run(&format!("SET statement_timeout = {timeout}")).await.is_ok() {
                    _ = self.run("UPDATE keyed SET n = n").await;
                }
                self.insist("RESET statement_timeout").await;
            }
            3 => {
                let sql = self.bystander("keyed");
                _ = self.run(&sql).await;
            }
            _ => self.write().await,
        }
    }
}

async fn interrupt(admin: &Client, is_over: &AtomicBool) {
    let mut random = fastrand::Rng::with_seed(seed());
    while !is_over.load(Relaxed) {
        let (how, skipped) = (if random.u8(..4) == 0 { "terminate" } else { "cancel" }, random.u64(..CONNECTIONS));
        let victim =
            format!("SELECT pid FROM pg_stat_activity WHERE usename = 'app' ORDER BY pid LIMIT 1 OFFSET {skipped}");
        admin.run(&format!("SELECT pg_{how}_backend(pid) FROM ({victim}) v")).await;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// `HOPGATE_CONCURRENCY_SECONDS` makes it run for longer.
#[tokio::test]
async fn random_work_from_many_connections_neither_hangs_nor_loses_a_write() {
    let (server, tally, is_over) = (serve(), Tally::default(), AtomicBool::new(false));
    let admin = server.connect().await;
    admin.run("CREATE USER app QUERY LIMIT 4; CREATE USER guest; GRANT ALL ON SCHEMA public TO app").await;
    let owner = server.log_in("app", "").await.unwrap();
    for (table, key) in [("plain", ""), ("keyed", "PRIMARY KEY NOT ENFORCED"), ("log", "")] {
        let rows = format!("SELECT id, 0 FROM generate_series(0, {}) id", CONNECTIONS - 1);
        owner.run(&format!("CREATE TABLE {table} (id BIGINT {key}, n BIGINT); INSERT INTO {table} {rows}")).await;
    }
    owner.run("CREATE TABLE totals (id BIGINT PRIMARY KEY NOT ENFORCED, n BIGINT)").await;
    owner.run("SET 'execution.runtime-mode' = 'streaming'; SET 'pipeline.name' = 'totals'").await;
    owner.run("INSERT INTO totals SELECT id, SUM(n) FROM log GROUP BY id").await;
    drop(owner);

    let end = Instant::now() + Duration::from_secs(setting("HOPGATE_CONCURRENCY_SECONDS", 0));
    let work = async |id| {
        let (client, random) = (server.log_in("app", "").await.unwrap(), fastrand::Rng::with_seed(seed() * 100 + id));
        let mut worker =
            Worker { server: &server, tally: &tally, client, id, random, values: [0; 3], columns: Vec::new() };
        for _ in (0..).take_while(|step| *step < 12 || Instant::now() < end) {
            worker.step().await;
        }
        (worker.values, worker.columns)
    };
    let all = async {
        let ends = futures::future::join_all((0..CONNECTIONS).map(work)).await;
        is_over.store(true, Relaxed);
        ends
    };
    let (ends, ()) = tokio::join!(all, interrupt(&admin, &is_over));

    admin.run("RESUME JOB 'totals'").await;
    let rows = |place: usize| ends.iter().map(|(values, _)| values[place].to_string()).collect::<Vec<_>>().join("\n");
    for (place, table) in TABLES.iter().enumerate() {
        assert_eq!(
            admin.run(&format!("SELECT SUM(n) FROM {table} GROUP BY id ORDER BY id")).await,
            rows(place),
            "{table}"
        );
    }
    until(&admin, "SELECT n FROM totals ORDER BY id", &rows(2)).await;
    for (id, column) in ends.iter().enumerate().flat_map(|(id, (_, columns))| columns.iter().map(move |it| (id, it))) {
        assert_eq!(admin.run(&format!("SELECT {column} FROM plain WHERE id = {id}")).await, id.to_string());
    }
    let counts = [tally.commits, tally.cancels, tally.terminations].map(AtomicU64::into_inner);
    println!("commits, cancels and terminations: {counts:?}");
    assert!(counts[0] > 100 && counts[1] > 0 && counts[2] > 0, "{counts:?}");
}
