//! FOR SYSTEM_TIME AS OF a time.

use std::time::Duration;

use hopgate_sql_tests::{Client, Server, eventually};

use crate::{BINARY, REQUIRED, complaint};

/// A time after all that has been committed, and before all that will be.
pub(crate) async fn moment(client: &Client) -> String {
    let now = client.run("SELECT CAST(NOW() AS TIMESTAMP(3))").await;
    tokio::time::sleep(Duration::from_millis(5)).await;
    format!("FOR SYSTEM_TIME AS OF TIMESTAMP '{now}'")
}

#[tokio::test]
async fn a_table_is_as_it_was_for_as_long_as_its_history_lasts() {
    let mut server = Server::start(BINARY, &["serve", "--vacuum-grace", "1s"]);
    let (client, mut seen) = (server.connect().await, Vec::new());
    client
        .run(
            "SET TIME ZONE 'Asia/Tokyo'; CREATE TABLE t (id INT PRIMARY KEY NOT ENFORCED, n INT) WITH ('history' = '1 d');
             CREATE PROJECTION p AS SELECT SUM(n) FROM t",
        )
        .await;
    let inserts = (0..20).map(|n| format!("INSERT INTO t VALUES ({}, {n})", n % 12));
    for change in inserts.chain(
        ["DELETE FROM t WHERE id < 5", "UPDATE t SET n = n + 1", "TRUNCATE t", "INSERT INTO t VALUES (7, 7)"]
            .map(String::from),
    ) {
        client.run(&change).await;
        seen.push((moment(&client).await, client.run("SELECT * FROM t ORDER BY id").await));
    }
    server.restart();
    let client = server.connect().await;
    client.run("SET TIME ZONE 'Asia/Tokyo'").await;
    for (then, rows) in &seen {
        assert_eq!(client.run(&format!("SELECT t.id, n FROM public.t {then} ORDER BY id")).await, *rows);
    }
    let then = &seen[11].0;
    assert_eq!(client.run(&format!("SELECT t.n, old.n FROM t JOIN t {then} AS old ON t.id = old.id")).await, "7 7");
    assert_eq!(client.run("SELECT * FROM t FOR SYSTEM_TIME AS OF NOW() + INTERVAL '1' HOUR").await, "7 7");
    let sum = format!("SELECT SUM(n) FROM t {then}");
    assert_eq!(client.run(&format!("SET 'table.optimizer.materialization-enabled' = 'true'; {sum}")).await, "66");
    assert_eq!(client.run(&format!("ALTER PROJECTION p REFRESH; {REQUIRED}; SELECT SUM(n) FROM t")).await, "7");
    client.run("RESET ALL; SET TIME ZONE 'Asia/Tokyo'; ALTER TABLE t RESET ('history')").await;
    eventually("the old files are gone", async || client.try_rows(&sum).await.is_err()).await;
    assert!(complaint(&client, &sum).await.contains("no longer reaches back"));
    assert!(complaint(&client, "SELECT * FROM t FOR SYSTEM_TIME AS OF 5").await.contains("a constant timestamp"));
}
