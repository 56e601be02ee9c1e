//! Neither a projection nor vacuum loses what has expired but is still needed, and none shows it for too long.

use std::path::PathBuf;

use hopgate_sql_tests::{Server, eventually};

use crate::housekeeping::files;
use crate::jobs::until;
use crate::{BINARY, REQUIRED, serve};

const ENABLED: &str = "SET 'table.optimizer.materialization-enabled' = 'true'";

/// A stopped server whose projection `p` has one expired slice and one other, and the files of its positions.
async fn with_an_expired_slice() -> (Server, Vec<PathBuf>) {
    let mut server = serve();
    let client = server.connect().await;
    client
        .run("CREATE TABLE t (n INT, ts TIMESTAMP(3)); INSERT INTO t VALUES (1, '2000-01-01'), (2, '2999-01-01')")
        .await;
    client.run("CREATE PROJECTION p AS SELECT date_trunc('day', ts) AS day, SUM(n) AS n FROM t GROUP BY 1").await;
    client.run("ALTER PROJECTION p REFRESH; ALTER TABLE t SET ('retention' = '1 s')").await;
    until(&client, "SELECT COUNT(*) FROM t", "1").await;
    client.run("ALTER PROJECTION p REFRESH").await;
    server.stop();
    let directories = files(&server.data_dir().join("warehouse"), "");
    let positions = directories.iter().map(|it| it.join("_hopgate")).find(|it| it.exists()).unwrap();
    (server, files(&positions, ".json"))
}

#[tokio::test]
async fn expired_slices_outlast_stored_columns_that_differ_from_the_querys() {
    let (mut server, positions) = with_an_expired_slice().await;
    // A position that has no line for its checksum is taken as it is.
    let texts: Vec<_> = positions
        .iter()
        .map(|file| std::fs::read_to_string(file).unwrap().lines().next().unwrap().to_owned())
        .collect();
    let store_as = |column: &str| {
        for (file, text) in positions.iter().zip(&texts) {
            assert!(text.contains("\"sum_1 "), "{text}");
            std::fs::write(file, text.replace("\"sum_1 ", &format!("\"{column} "))).unwrap();
        }
    };
    store_as("total_1");
    server.resume();
    let refusal = crate::complaint(&server.connect().await, "ALTER PROJECTION p REFRESH").await;
    assert!(refusal.contains("cannot be computed again"), "{refusal}");
    server.stop();
    store_as("sum_1 another type");
    server.resume();
    assert_eq!(server.connect().await.run("ALTER PROJECTION p REFRESH; SELECT n FROM p ORDER BY day").await, "1\n2");
}

#[tokio::test]
async fn expired_slices_outlast_a_position_that_cannot_be_read() {
    let (mut server, positions) = with_an_expired_slice().await;
    positions.iter().for_each(|file| std::fs::write(file, "damaged").unwrap());
    server.resume();
    let client = server.connect().await;
    assert_eq!(client.run("ALTER PROJECTION p REFRESH; SELECT n FROM p ORDER BY day").await, "1\n2");
    assert_eq!(
        client
            .run(&format!("ALTER PROJECTION p REBUILD; ALTER PROJECTION p REFRESH; {REQUIRED}; SELECT SUM(n) FROM t"))
            .await,
        "2"
    );
    assert_eq!(client.run("RESET ALL; SELECT n FROM p ORDER BY day").await, "1\n2");
}

#[tokio::test]
async fn rows_that_retention_drops_count_as_lag() {
    let server = serve();
    let client = server.connect().await;
    client.run("CREATE TABLE t (ts TIMESTAMP(3)); INSERT INTO t VALUES ('2000-01-01')").await;
    client.run("CREATE PROJECTION p WITH ('max-lag' = '1 s') AS SELECT COUNT(*) FROM t").await;
    client.run("ALTER PROJECTION p REFRESH; ALTER PROJECTION p SUSPEND; ALTER TABLE t SET ('retention' = '1 s')").await;
    client.run(&format!("{ENABLED}; SET 'table.optimizer.materialization.consistency' = 'bounded'")).await;
    until(&client, "SELECT COUNT(*) FROM t", "0").await;
}

#[tokio::test]
async fn a_projection_that_is_many_commits_behind_costs_more_than_its_table() {
    let server = serve();
    let client = server.connect().await;
    client.run("CREATE TABLE t (n INT); CREATE PROJECTION p WITH ('max-lag' = '1 d') AS SELECT SUM(n) FROM t").await;
    client.run(&format!("ALTER PROJECTION p REFRESH; ALTER PROJECTION p SUSPEND; {ENABLED}")).await;
    let reason = async || client.run("EXPLAIN REWRITE SELECT SUM(n) FROM t").await;
    assert!(reason().await.contains(" used "));
    for _ in 0..150 {
        client.run("INSERT INTO t VALUES (1)").await;
    }
    eventually("it is passed over", async || reason().await.contains("costlier")).await;
}

#[tokio::test]
async fn vacuum_spares_the_files_of_a_running_query_of_the_past() {
    let server = Server::start(BINARY, &["serve", "--vacuum-grace", "1 s", "--memory-limit", "64MB"]);
    let (client, reader) = (server.connect().await, server.connect().await);
    client.run("CREATE TABLE t (id BIGINT) WITH ('history' = '1 d'); CREATE TABLE gauge (id INT); INSERT INTO gauge VALUES (1)").await;
    for _ in 0..3 {
        client.run("INSERT INTO t SELECT * FROM generate_series(1, 600000)").await;
    }
    let then = crate::past::moment(&client).await;
    client.run("TRUNCATE t").await;
    reader.run(&format!("BEGIN; DECLARE c CURSOR FOR SELECT id FROM t {then}; FETCH 1 FROM c")).await;
    let place =
        async |name| PathBuf::from(client.run(&format!("SELECT location FROM sys.tables WHERE name = '{name}'")).await);
    let (table, gauge) = (place("t").await, place("gauge").await);
    client.run("ALTER TABLE t RESET ('history')").await;
    for _ in 0..2 {
        client.run("INSERT INTO gauge VALUES (1); TRUNCATE gauge").await;
        eventually("vacuum has come by", async || files(&gauge, ".parquet").is_empty()).await;
    }
    assert_eq!(files(&table, ".parquet").len(), 3);
    reader.run("MOVE ALL FROM c; COMMIT").await;
    eventually("the files are gone", async || files(&table, ".parquet").is_empty()).await;
}

#[tokio::test]
async fn an_old_row_on_which_a_new_computed_column_fails_blocks_nothing() {
    let server = serve();
    let client = server.connect().await;
    client.run("CREATE TABLE t (id INT, s STRING)").await;
    client.run("INSERT INTO t VALUES (1, '2999-01-01'), (2, 'n/a'), (3, '2000-01-01'), (4, 'n/a'), (5, 'n/a')").await;
    client.run("ALTER TABLE t ADD COLUMN ts AS CAST(s AS TIMESTAMP(3)); ALTER TABLE t SET ('retention' = '1 s')").await;
    until(&client, "SELECT COUNT(*) FROM t", "4").await;
    client.run("DELETE FROM t WHERE id = 1; DELETE FROM t WHERE id = 2; UPDATE t SET s = NULL WHERE id = 4").await;
    assert_eq!(client.state("INSERT INTO t VALUES (6, 'n/a')").await, "22007");
    assert_eq!(client.run("SELECT id, s FROM t ORDER BY id").await, "4 NULL\n5 n/a");
}
