//! `--memory-limit` holds for the process. A statement spills, or fails alone.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hopgate_sql_tests::{Client, Server};

use crate::BINARY;

const LIMIT_MB: u64 = 64;

async fn serve_with(rows: u64) -> (Server, Client) {
    let mut server = Server::stopped(BINARY, &["serve", "--memory-limit", &format!("{LIMIT_MB}MB")]);
    server.variables = vec![("HOPGATE_LOG", "hopgate_exec=debug".into())];
    server.resume();
    let client = server.connect().await;
    let sequence = format!(
        "'connector' = 'datagen', 'fields.i.kind' = 'sequence', 'fields.i.start' = '1', 'fields.i.end' = '{rows}'"
    );
    client
        .run(&format!("CREATE TABLE numbers (i BIGINT) WITH ({sequence}); CREATE TABLE t (i BIGINT, s STRING)"))
        .await;
    client.run("INSERT INTO t SELECT i, lpad(CAST(i AS STRING), 100, '0') FROM numbers").await;
    (server, client)
}

/// Watches the server's resident size. The code of a debug build is twice that of a release, so it is left out, and so
/// are 60 of the promised 200 MB.
struct Peak(Arc<AtomicU64>);

impl Peak {
    fn of(server: &Server) -> Self {
        let (path, peak) = (format!("/proc/{}/status", server.process_id()), Arc::new(AtomicU64::new(0)));
        let megabytes = move || {
            let status = std::fs::read_to_string(&path).ok()?;
            Some(status.split_once("RssAnon:")?.1.split_whitespace().next()?.parse::<u64>().ok()? >> 10)
        };
        let seen = peak.clone();
        std::thread::spawn(move || {
            while let Some(now) = megabytes() {
                seen.fetch_max(now, Ordering::Relaxed);
                std::thread::sleep(Duration::from_millis(5));
            }
        });
        Self(peak)
    }

    fn check(&self) {
        let peak = self.0.load(Ordering::Relaxed);
        assert!((1..=LIMIT_MB / 4 * 5 + 140).contains(&peak) || !cfg!(target_os = "linux"), "{peak} MB");
    }
}

fn second_tries(server: &Server) -> usize {
    std::fs::read_to_string(server.directory().join("log")).unwrap().matches("a plan starts again").count()
}

#[tokio::test]
async fn what_outgrows_the_memory_spills() {
    let (server, client) = serve_with(800_000).await;
    let peak = Peak::of(&server);
    let sorted = "SELECT MAX(i - place) FROM (SELECT i, ROW_NUMBER() OVER (ORDER BY s) AS place FROM t) u";
    assert_eq!(client.run(sorted).await, "0");
    for (query, rows) in [
        (
            "SELECT COUNT(DISTINCT s), SUM(i), COUNT(DISTINCT i % 7) FILTER (WHERE i < 3) FROM t",
            "800000 320000400000 2",
        ),
        ("SELECT ltrim(percentile_disc(0.25) WITHIN GROUP (ORDER BY s), '0'), MEDIAN(i) FROM t", "200000 400000.5"),
        ("SELECT COUNT(*), MAX(length(a.s || b.s)) FROM t a LEFT JOIN t b ON a.i = b.i + 1", "800000 200"),
        (
            "SELECT MAX(s) > '', SUM(total) FROM (SELECT s, COUNT(*) OVER (PARTITION BY i % 2) AS total FROM t) u",
            "t 320000000000",
        ),
        ("SELECT MAX(i), MIN(total) FROM (SELECT i, SUM(i) OVER () AS total FROM t) u", "800000 320000400000"),
    ] {
        let before = second_tries(&server);
        assert_eq!(client.run(query).await, rows, "{query}");
        assert_eq!(second_tries(&server), before + 1, "{query}");
    }
    peak.check();
}

#[tokio::test]
async fn what_cannot_spill_fails_alone() {
    let (server, client) = serve_with(8000).await;
    let peak = Peak::of(&server);
    let chain = |link: &str, links: usize| {
        let steps = (0..links).map(|n| format!(", c{} AS ({})", n + 1, link.replace("before", &format!("c{n}"))));
        format!("WITH c0 AS (SELECT i, s FROM t){} SELECT MAX(s), SUM(i) FROM c{links}", steps.collect::<String>())
    };
    for query in [
        format!("SELECT {} FROM t LIMIT 1", (0..16).map(|n| format!("repeat('{n}', 200000000)")).collect::<Vec<_>>().join(", ")),
        "SELECT length(replace(repeat('a', 20000), 'a', repeat('b', 20000)))".into(),
        "SELECT MAX(regexp_replace(s, '0', repeat('b', 3000), 'g')) FROM t".into(),
        "SELECT cardinality(array_agg(a.s)) FROM t a, t b".into(),
        "SELECT MAX(n) FROM (SELECT NTILE(3) OVER (PARTITION BY a.i + b.i > 0) + SUM(a.i) OVER () AS n FROM t a, t b) u".into(),
        format!("SELECT COUNT(*) FROM (VALUES {}) v", ["(1,2,3,4)"; 500_000].join(",")),
        chain("SELECT i, s || s AS s FROM before", 24),
        chain("SELECT * FROM before UNION ALL SELECT * FROM before", 24),
    ] {
        let state = client.state(&query).await;
        assert!(["53200", "54000"].contains(&state.as_str()), "{state}: {}", &query[..query.len().min(200)]);
    }
    let doubled = chain("SELECT CASE WHEN i > 0 THEN i ELSE 0 END AS i, 'a' AS s FROM before", 26);
    assert_eq!(client.run(&doubled).await, "a 32004000");
    peak.check();
}

#[tokio::test]
async fn wide_rows_come_in_small_batches() {
    let (server, client) = serve_with(4000).await;
    let peak = Peak::of(&server);
    client.run("CREATE TABLE wide (i BIGINT, doc STRING); INSERT INTO wide SELECT i, repeat('x', 100000) FROM t").await;
    client.run("UPDATE wide SET i = -i WHERE i % 2 = 0").await;
    let joined = "SELECT SUM(octet_length(doc)), SUM(w.i) FROM wide w JOIN t ON abs(w.i) = t.i";
    assert_eq!(client.run(joined).await, "400000000 -2000");
    peak.check();
}

#[tokio::test]
async fn wide_rows_are_compacted_and_read_within_the_limit() {
    let (server, client) = serve_with(400).await;
    let peak = Peak::of(&server);
    client.run("CREATE TABLE wide (i BIGINT, doc STRING)").await;
    for _ in 0..8 {
        client.run("INSERT INTO wide SELECT i, repeat('x', 100000) FROM t").await;
    }
    crate::jobs::until(&client, "SELECT files FROM sys.tables WHERE name = 'wide'", "1").await;
    assert_eq!(client.run("SELECT SUM(octet_length(doc)) FROM wide").await, "320000000");
    peak.check();
}

#[tokio::test]
async fn idle_cursors_have_a_share_of_the_memory() {
    let (server, client) = serve_with(200_000).await;
    let peak = Peak::of(&server);
    let mut refusals = Vec::new();
    for n in 0..100 {
        let opened =
            client.try_rows(&format!("DECLARE c{n} CURSOR WITH HOLD FOR SELECT * FROM t; FETCH 1 FROM c{n}")).await;
        refusals.extend(opened.err().map(|error| error.code().unwrap().code().to_owned()));
    }
    assert!((1..99).contains(&refusals.len()) && refusals.iter().all(|it| it == "53200"), "{refusals:?}");
    assert_eq!(server.connect().await.run("SELECT COUNT(s) FROM t").await, "200000");
    assert_eq!(client.run("CLOSE ALL; SELECT COUNT(s) FROM t").await, "200000");
    peak.check();
}

#[tokio::test]
async fn the_table_answers_if_a_projection_needs_too_much() {
    let (_server, client) = serve_with(500_000).await;
    let query = "SELECT COUNT(DISTINCT s) FROM t";
    client
        .run("CREATE PROJECTION p AS SELECT i % 100, COUNT(DISTINCT s) FROM t GROUP BY 1; ALTER PROJECTION p REFRESH")
        .await;
    assert_eq!(client.run(&format!("SET 'table.optimizer.materialization-enabled' = 'true'; {query}")).await, "500000");
    assert!(client.notices().iter().any(|it| it.detail() == Some("To read it failed with SQLSTATE 53200.")));
}

#[tokio::test]
async fn sorted_streaming_queries_together_stay_within_the_limit() {
    let (server, client) = serve_with(80_000).await;
    let (peak, mut refusals) = (Peak::of(&server), Vec::new());
    client.run("SET 'execution.runtime-mode' = 'streaming'; SET 'sql-client.execution.result-mode' = 'table'").await;
    for n in 0..12 {
        let query = "SELECT lpad(CAST(i AS STRING), 100, '0') AS s FROM numbers ORDER BY s";
        let opened = client.try_rows(&format!("DECLARE c{n} CURSOR WITH HOLD FOR {query}; FETCH 1 FROM c{n}")).await;
        refusals.extend(opened.err().map(|error| error.code().unwrap().code().to_owned()));
    }
    assert!((1..12).contains(&refusals.len()) && refusals.iter().all(|it| it == "53200"), "{refusals:?}");
    peak.check();
}

#[tokio::test]
async fn prepared_statements_and_portals_stay_within_the_limit() {
    let (server, _) = serve_with(1).await;
    let peak = Peak::of(&server);
    let address = format!("host=127.0.0.1 port={} user=admin", server.port);
    let (mut client, connection) = tokio_postgres::connect(&address, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    let length = client.prepare("SELECT length($1::text)").await.unwrap();
    let (transaction, text, mut portals) = (client.transaction().await.unwrap(), "x".repeat(8 << 20), Vec::new());
    let refusal = loop {
        match transaction.bind(&length, &[&text]).await {
            Ok(portal) => portals.push(portal),
            Err(error) => break error,
        }
    };
    assert!(refusal.as_db_error().unwrap().message().contains("portals hold about"), "{refusal:?}");
    drop(portals);
    transaction.rollback().await.unwrap();

    let (long, mut statements) = (format!("SELECT 0 IN ({})", ["1"; 1000].join(",")), Vec::new());
    let refusal = loop {
        match client.prepare(&long).await {
            Ok(statement) => statements.push(statement),
            Err(error) => break error,
        }
    };
    assert!(refusal.as_db_error().unwrap().message().contains("prepared statements hold about"), "{refusal:?}");
    peak.check();
}
