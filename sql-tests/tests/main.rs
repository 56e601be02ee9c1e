//! Every test of Hopgate. Each starts the real binary and talks to it as a user would.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a test fails by panicking")]

mod advice;
mod automatic;
mod background;
mod backup;
mod ballista;
mod broker;
mod catalogs;
mod cdc;
mod changelogs;
mod clients;
mod command_line;
mod concurrency;
mod console;
mod copy;
mod database;
mod defaults;
mod delta;
mod deployment;
mod dialects;
mod differential;
mod distinct;
mod drivers;
mod durability;
mod encryption;
mod exchange;
mod failover;
mod faults;
mod files;
mod flink_scripts;
mod following;
mod formats;
mod fuzz;
mod housekeeping;
mod hudi;
mod isolation;
mod jobs;
mod judge;
mod kafka;
mod kafka_faults;
mod large;
mod limits;
mod locks;
mod logins;
mod lookups;
mod manual;
mod memory;
mod mysql;
mod operators;
mod past;
mod plan_cache;
mod postgres_cdc;
mod privileges;
mod pushdown;
mod rest;
mod retention;
mod revocation;
mod roll_ups;
mod s3;
mod schema_changes;
mod scripts;
mod slt;
mod stars;
mod stores;
mod tools;
mod transactions;
mod tuning;
mod updates;
mod wire;
mod zipper;

use std::path::PathBuf;

use hopgate_sql_tests::{Client, Server};

const BINARY: &str = env!("CARGO_BIN_EXE_hopgate");

fn serve() -> Server {
    Server::start(BINARY, &["serve"])
}

/// With TLS and a password.
fn serve_secured() -> Server {
    let mut server = Server::stopped(BINARY, &["serve"]).secured();
    server.resume();
    server
}

/// For a test that makes up its steps.
fn seed() -> u64 {
    std::env::var("HOPGATE_SEED").map_or(1, |seed| seed.parse().unwrap())
}

/// A path within the repository.
fn repository(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

const EVENTS: &str =
    "CREATE TABLE events (site STRING, n BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND)";
const BY_SITE: &str = "SELECT window_end, site, COUNT(*) AS events, SUM(n) AS total
    FROM TABLE(HOP(TABLE events, DESCRIPTOR(ts), INTERVAL '5' MINUTES, INTERVAL '10' MINUTES)) GROUP BY window_end, site";
/// After this, a query that no projection answers is an error.
const REQUIRED: &str =
    "SET 'table.optimizer.materialization-enabled' = 'true'; SET 'table.optimizer.materialization.required' = 'true'";

/// The rows of a query, which a projection must give and the plain query must agree with.
async fn exact(client: &Client, query: &str) -> String {
    let plain = client.run(&format!("RESET ALL; {query}")).await;
    for cache in [true, false] {
        let rewritten =
            client.run(&format!("{REQUIRED}; SET 'table.optimizer.plan-cache-enabled' = '{cache}'; {query}")).await;
        assert_eq!(rewritten, plain, "{query}");
    }
    client.run("RESET ALL").await;
    plain
}

/// Declares the table `numbers`, whose column `n` counts from 0 to `rows` - 1.
fn numbers(rows: u32) -> String {
    format!(
        "CREATE TABLE numbers (n BIGINT)
         WITH ('connector' = 'datagen', 'fields.n.kind' = 'sequence', 'fields.n.start' = '0', 'fields.n.end' = '{}')",
        rows - 1
    )
}

/// The message of a statement that must fail, with its hint.
async fn complaint(client: &Client, sql: &str) -> String {
    let error = client.error(sql).await;
    format!("{} {}", error.message(), error.hint().unwrap_or_default())
}
