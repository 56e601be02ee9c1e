//! What a job makes of commits that come in several files, or that replace rows.

use std::time::Duration;

use crate::jobs::{STREAMING, until};
use crate::{complaint, serve};

#[tokio::test]
async fn no_row_of_a_commit_is_late_by_the_times_of_another_partition() {
    let server = serve();
    let client = server.connect().await;
    client.run(&format!(
        "CREATE TABLE e (site STRING, ts TIMESTAMP(3), WATERMARK FOR ts AS ts) PARTITIONED BY (site); CREATE TABLE o (n BIGINT);
         INSERT INTO e VALUES ('a', '2022-08-01 09:00:00'); {STREAMING};
         INSERT INTO o SELECT COUNT(*) FROM TUMBLE(TABLE e, DESCRIPTOR(ts), INTERVAL '1' HOUR) GROUP BY window_start, window_end"
    )).await;
    until(&client, "SELECT rows_in FROM sys.jobs", "1").await;
    for (early, late, hour, total) in [("a", "b", 10, "4"), ("b", "a", 12, "8")] {
        let rows = (1..=3).map(|minute| format!("('{early}', '2022-08-01 {hour}:0{minute}:00'), ")).collect::<String>();
        client.run(&format!("INSERT INTO e VALUES {rows} ('{late}', '2022-08-01 {}:00:00')", hour + 1)).await;
        until(&client, "SELECT SUM(n) FROM o", total).await;
    }
}

#[tokio::test]
async fn a_version_outlasts_the_steps_between_the_halves_of_its_replacement() {
    let server = serve();
    let client = server.connect().await;
    client.run(&format!(
        "CREATE TABLE orders (c STRING, ts TIMESTAMP(3), WATERMARK FOR ts AS ts); CREATE TABLE priced (r INT);
         CREATE TABLE rates (c STRING PRIMARY KEY NOT ENFORCED, r INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts);
         INSERT INTO rates VALUES ('E', 1, '2022-08-01 10:00:00'), ('U', 5, '2022-08-01 10:10:00');
         INSERT INTO orders VALUES ('U', '2022-08-01 10:05:00'), ('E', '2022-08-01 10:30:00');
         {STREAMING}; SET 'table.exec.mini-batch.size' = '1';
         INSERT INTO priced SELECT COALESCE(r, 0) FROM orders o LEFT JOIN rates FOR SYSTEM_TIME AS OF o.ts v ON o.c = v.c"
    )).await;
    until(&client, "SELECT r FROM priced", "0").await;
    client.run("INSERT INTO rates VALUES ('E', 2, '2022-08-01 11:00:00'); INSERT INTO orders VALUES ('E', '2022-08-01 12:00:00')").await;
    until(&client, "SELECT r FROM priced ORDER BY r", "0\n1").await;
}

#[tokio::test]
async fn an_update_brings_back_an_expired_group_and_a_join_keeps_its_time_to_live() {
    let server = serve();
    let client = server.connect().await;
    client.run(&format!(
        "CREATE TABLE s (id INT PRIMARY KEY NOT ENFORCED, g INT, v INT); CREATE TABLE o (g INT PRIMARY KEY NOT ENFORCED, total BIGINT);
         CREATE TABLE pairs (id INT) WITH ('connector' = 'blackhole');
         INSERT INTO s VALUES (1, 7, 10); {STREAMING}; SET 'table.exec.state.ttl' = '100 ms';
         SET 'pipeline.name' = 'sums'; INSERT INTO o SELECT g, SUM(v) FROM s GROUP BY g;
         SET 'pipeline.name' = 'pairs'; INSERT INTO pairs SELECT a.id FROM s a JOIN s b ON a.g = b.g"
    )).await;
    until(&client, "SELECT * FROM o", "7 10").await;
    tokio::time::sleep(Duration::from_millis(300)).await;
    client.run("INSERT INTO s VALUES (1, 7, 20)").await;
    until(&client, "SELECT * FROM o", "7 20").await;

    client
        .run("ALTER JOB 'sums' RESET ('table.exec.state.ttl'); ALTER JOB 'pairs' SET ('parallelism.default' = '1')")
        .await;
    assert!(complaint(&client, "ALTER JOB 'pairs' RESET ('table.exec.state.ttl')").await.contains("regular join"));
}
