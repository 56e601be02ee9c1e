//! Compares rewritten queries with the naive plan, over made-up tables, projections and histories.
//!
//! The naive plan copies each row into each of its windows, and reads the table through a LIMIT,
//! which no condition crosses. So it shares neither slicing nor pruning with what it checks.

mod queries;
mod world;

use std::collections::BTreeMap;

use crate::{Client, Row, Server, eventually};
use world::World;

/// What a run did.
#[derive(Debug, Default)]
pub struct Tally {
    pub queries: usize,
    pub rewritten: usize,
    /// Rewritten queries whose answer had a row.
    pub with_rows: usize,
    pub declined: BTreeMap<String, usize>,
    pub events: BTreeMap<&'static str, usize>,
}

const QUERIES_PER_WORLD: usize = 100;

/// Checks `queries` queries, in worlds whose seeds count up from `seed`. Panics at the first difference.
pub async fn run(binary: &str, seed: u64, queries: usize) -> Tally {
    let mut tally = Tally::default();
    for seed in (seed..).take(queries.div_ceil(QUERIES_PER_WORLD)) {
        explore(binary, seed, &mut tally).await;
    }
    tally
}

async fn explore(binary: &str, seed: u64, tally: &mut Tally) {
    let mut server = Server::start(binary, &["serve", "--vacuum-grace", "0 s"]);
    let mut world = World::new(seed);
    let mut history = Vec::new();
    let mut client = server.connect().await;
    let mut events = world.setup();
    for _ in 0..QUERIES_PER_WORLD {
        for (kind, sql) in events {
            *tally.events.entry(kind).or_default() += 1;
            if let "restart" | "crash" = kind {
                if kind == "crash" {
                    server.kill()
                } else {
                    server.stop()
                }
                server.resume();
                client = server.connect().await;
            }
            if kind == "compaction" {
                let merged = "SELECT files < 8 FROM sys.tables WHERE name = 't'";
                eventually("the files are merged", async || client.run(merged).await == "t").await;
            }
            history.push(format!("{sql}; -- {kind}"));
            if let Err(error) = client.try_rows(&sql).await {
                panic!("seed {seed}\n{}\n{error:?}", history.join("\n"));
            }
        }
        if let Err(problem) = compare(&client, &mut world, tally).await {
            panic!("seed {seed}\n{}\n{problem}", history.join("\n"));
        }
        events = world.next_events();
    }
}

async fn compare(client: &Client, world: &mut World, tally: &mut Tally) -> Result<(), String> {
    let (zone, query) = (world.query_zone(), world.query());
    let sql = |table: &str, options: &[&str]| {
        let options: Vec<_> = options.iter().map(|option| format!("SET 'table.optimizer.{option}';")).collect();
        format!("RESET ALL; SET TimeZone = '{zone}'; {} {}", options.join(" "), query.replace("{table}", table))
    };
    let naive = sql("(SELECT * FROM t LIMIT 1000000)", &["window-slicing-enabled' = 'false"]);
    let expected = sorted(client.try_rows(&naive).await.map_err(|error| format!("{naive}\n{error:?}"))?);
    let required = [
        "materialization-enabled' = 'true",
        "materialization.required' = 'true",
        "materialization.max-lag' = '9999999 d",
    ];
    tally.queries += 1;

    let mut ways = vec![sql("(SELECT * FROM t)", &required)];
    // The plain path has slices and pruning of its own.
    ways.extend(tally.queries.is_multiple_of(4).then(|| sql("(SELECT * FROM t)", &[])));
    for (way, sql) in ways.iter().enumerate() {
        match client.try_rows(sql).await.map(sorted) {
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
    client.run("RESET ALL").await;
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
