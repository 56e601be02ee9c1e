//! What is acknowledged stays, once: under concurrent writers, `kill -9`, and damage on disk.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use hopgate_sql_tests::{Client, Server, eventually};

use crate::housekeeping::files;
use crate::{BINARY, BY_SITE, EVENTS, REQUIRED, serve};

/// Insert number `n` has three rows, of which one is hours late.
fn insert(n: u64) -> String {
    let row = |hour: u64| format!("('s{}', {n}, '2022-08-01 {hour:02}:{:02}:00')", n % 5, n % 60);
    format!("INSERT INTO events VALUES {}, {}, {}", row(12), row(12), row(n % 12))
}

async fn assert_projection_is_exact(server: &Server) {
    let (plain, rewritten) = (server.connect().await, server.connect().await);
    rewritten.run(&format!("{REQUIRED}; SET 'table.optimizer.materialization.max-lag' = '1 d'")).await;
    let sql = format!("{BY_SITE} ORDER BY 1, 2");
    assert_eq!(rewritten.run(&sql).await, plain.run(&sql).await);
}

#[tokio::test]
async fn kill_9_during_upkeep_loses_and_doubles_nothing() {
    let mut server = Server::start(BINARY, &["serve", "--vacuum-grace", "0 s"]);
    server
        .connect()
        .await
        .run(&format!("{EVENTS}; CREATE PROJECTION by_site AS {BY_SITE}; ALTER PROJECTION by_site REFRESH"))
        .await;
    let acknowledged = Arc::new(Mutex::new(BTreeSet::new()));
    let mut random = fastrand::Rng::with_seed(9);
    for round in 0..10 {
        let mut tasks = tokio::task::JoinSet::new();
        for writer in 0..3 {
            let (client, acknowledged) = (server.connect().await, acknowledged.clone());
            tasks.spawn(async move {
                for n in (round * 3 + writer) * 100_000.. {
                    let Ok(_) = client.try_rows(&insert(n)).await else { break };
                    acknowledged.lock().unwrap().insert(n);
                }
            });
        }
        // One refresh follows another, so upkeep is in the middle of a round whenever the kill comes.
        let client = server.connect().await;
        tasks.spawn(async move { while client.try_rows("ALTER PROJECTION by_site REFRESH").await.is_ok() {} });
        let enough = acknowledged.lock().unwrap().len() + random.usize(5..60);
        eventually("rows are acknowledged", async || acknowledged.lock().unwrap().len() >= enough).await;
        server.kill();
        tasks.join_all().await;
        server.resume();

        let client = server.connect().await;
        assert_eq!(
            client.run("SELECT n FROM events GROUP BY n HAVING COUNT(*) <> 3").await,
            "",
            "an insert is torn or doubled"
        );
        let stored: BTreeSet<u64> =
            client.run("SELECT DISTINCT n FROM events").await.lines().map(|n| n.parse().unwrap()).collect();
        assert!(acknowledged.lock().unwrap().is_subset(&stored), "an acknowledged insert is lost");
        assert_projection_is_exact(&server).await;
        client.run("ALTER PROJECTION by_site REFRESH").await;
        assert_projection_is_exact(&server).await;
    }
}

#[tokio::test]
async fn a_position_that_no_commit_names_is_not_believed() {
    let mut server = serve();
    let client = server.connect().await;
    client
        .run(&format!(
            "{EVENTS}; {}; CREATE PROJECTION by_site AS {BY_SITE}; ALTER PROJECTION by_site REFRESH",
            insert(1)
        ))
        .await;
    client.run(&format!("ALTER PROJECTION by_site SUSPEND; {}; ALTER PROJECTION by_site REFRESH", insert(2))).await;
    let log = PathBuf::from(client.run("SELECT location FROM sys.projections").await).join("_delta_log");
    server.stop();
    // As if the crash had come after the slices and their position were written, but before the commit.
    std::fs::remove_file(files(&log, ".json").last().unwrap()).unwrap();
    server.resume();

    let client = server.connect().await;
    assert_eq!(client.run("SELECT lag_seconds > 0 FROM sys.projections").await, "t");
    assert_projection_is_exact(&server).await;
    assert_eq!(client.run("ALTER PROJECTION by_site REFRESH; SELECT SUM(events) FROM by_site").await, "12");
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_inserts_share_commits_and_each_is_seen_at_once() {
    let server = serve();
    let client = server.connect().await;
    client.run(&format!("{EVENTS}; CREATE PROJECTION by_site WITH ('max-lag' = '1 d') AS {BY_SITE}; ALTER PROJECTION by_site REFRESH")).await;
    let write = async |writer: u64| {
        let client = Client::connect(server.port, "").await.unwrap();
        client.run(REQUIRED).await;
        for count in 1..=8 {
            client.run(&format!("INSERT INTO events VALUES ('w{writer}', 1, '2022-08-01 12:00:00')")).await;
            if count % 4 == 0 {
                assert_eq!(
                    client.run(&format!("SELECT SUM(n) FROM events WHERE site = 'w{writer}'")).await,
                    count.to_string()
                );
            }
        }
    };
    futures::future::join_all((0..32).map(write)).await;
    assert_eq!(client.run("SELECT rows, version < rows FROM sys.tables").await, "256 t");
}

#[tokio::test]
async fn a_lost_position_is_reported_and_a_rebuild_mends_it() {
    let mut server = serve();
    let client = server.connect().await;
    client.run(&format!("{EVENTS}; CREATE PROJECTION by_site WITH ('max-lag' = '1 d') AS {BY_SITE}")).await;
    client.run("ALTER PROJECTION by_site REFRESH; ALTER PROJECTION by_site SUSPEND").await;
    for n in 0..101 {
        client.run(&insert(n)).await;
    }
    let log = PathBuf::from(client.run("SELECT location FROM sys.tables").await).join("_delta_log");
    server.restart();
    eventually("there is a checkpoint", async || log.join("_last_checkpoint").exists()).await;
    server.stop();
    std::fs::remove_file(&files(&log, ".json")[1]).unwrap();
    server.resume();

    let client = server.connect().await;
    assert_eq!(
        client.run("SET 'table.optimizer.materialization-enabled' = 'true'; SELECT COUNT(*) FROM events").await,
        "303"
    );
    assert_eq!(client.notices()[0].message(), "projection \"by_site\" was not used: position_lost");
    assert!(client.error("ALTER PROJECTION by_site REFRESH").await.message().contains("position_lost"));
    client.run("ALTER PROJECTION by_site REBUILD; ALTER PROJECTION by_site REFRESH").await;
    assert_projection_is_exact(&server).await;
}

#[tokio::test]
async fn a_damaged_table_fails_alone() {
    let mut server = serve();
    let client = server.connect().await;
    client.run(&format!("{EVENTS}; {}; CREATE PROJECTION by_site AS {BY_SITE}; CREATE TABLE sound (n INT); INSERT INTO sound VALUES (1)", insert(1))).await;
    let log =
        PathBuf::from(client.run("SELECT location FROM sys.tables WHERE name = 'events'").await).join("_delta_log");
    server.stop();
    std::fs::write(files(&log, ".json").last().unwrap(), "{\"add\": ").unwrap();
    server.resume();

    let client = server.connect().await;
    assert!(client.error("SELECT * FROM events").await.message().starts_with("table \"events\" could not be opened"));
    assert_eq!(
        client.run("SELECT state FROM sys.projections; DROP TABLE events CASCADE; SELECT n FROM sound").await,
        "failed\n1"
    );
}

#[tokio::test]
async fn a_checkpoint_with_no_checksum_is_named_if_damaged_and_otherwise_made_anew() {
    let mut server = serve();
    let client = server.connect().await;
    client.run(EVENTS).await;
    for n in 0..101 {
        client.run(&insert(n)).await;
    }
    let log = PathBuf::from(client.run("SELECT location FROM sys.tables").await).join("_delta_log");
    server.restart();
    eventually("there is a checksum", async || !files(&log, ".hopgate").is_empty()).await;
    server.stop();
    files(&log, ".hopgate").iter().for_each(|file| std::fs::remove_file(file).unwrap());
    let checkpoint = files(&log, ".parquet").pop().unwrap();
    let sound = std::fs::read(&checkpoint).unwrap();
    std::fs::write(&checkpoint, &sound[sound.len() - 100..]).unwrap();
    server.resume();
    let error = server.connect().await.error("SELECT * FROM events").await;
    assert!(error.message().contains(checkpoint.to_str().unwrap()), "{error:?}");

    server.stop();
    std::fs::write(&checkpoint, sound).unwrap();
    server.resume();
    eventually("there is a checksum again", async || !files(&log, ".hopgate").is_empty()).await;
    assert_eq!(server.connect().await.run("SELECT COUNT(*) FROM events").await, "303");
}
