//! What Flink's scripts have besides queries: statement sets, temporary objects, hints, materialized tables and tuning.

use hopgate_sql_tests::{Client, Server};

use crate::jobs::until;
use crate::{complaint, exact, serve, serve_secured};

const STREAMING: &str = "SET 'execution.runtime-mode' = 'streaming'; SET 'execution.checkpointing.interval' = '20 ms'";

fn notices(client: &Client) -> String {
    client.notices().iter().map(|it| it.message()).collect()
}

#[tokio::test]
async fn a_statement_set_is_one_job_that_reads_its_source_once() {
    let mut server = serve();
    let mut client = server.connect().await;
    // Each reading of the source would give other numbers.
    client.run(&format!(
        "CREATE TABLE rows (n INT); CREATE TABLE total (one INT PRIMARY KEY NOT ENFORCED, n BIGINT, rows BIGINT); {STREAMING};
         CREATE TEMPORARY TABLE noise (n INT) WITH ('connector' = 'datagen', 'rows-per-second' = '500', 'number-of-rows' = '2000');
         CREATE TEMPORARY VIEW halves AS SELECT n / 2 AS n FROM noise")).await;
    let inserts = "INSERT INTO rows SELECT n FROM halves; INSERT INTO total SELECT 1, SUM(CAST(n AS BIGINT)), COUNT(*) FROM halves;";
    let plan = client.run(&format!("EXPLAIN STATEMENT SET BEGIN {inserts} END")).await;
    assert_eq!(plan.matches("Sink").count(), 2, "{plan}");
    client.run(&format!("EXECUTE STATEMENT SET BEGIN {inserts} END")).await;
    until(&client, "SELECT COUNT(*) > 0 FROM rows", "t").await;
    // The job keeps the temporary objects, whose connection has gone.
    server.kill();
    server.resume();
    client = server.connect().await;
    until(&client, "SELECT state FROM sys.jobs", "finished").await;
    assert_eq!(client.run("SELECT n, rows FROM total").await, client.run("SELECT SUM(n), 2000 FROM rows").await);
    assert_eq!(client.run("SELECT COUNT(*) FROM rows").await, "2000");
}

#[tokio::test]
async fn a_statement_set_of_bounded_queries_writes_all_or_nothing() {
    let server = serve();
    let client = server.connect().await;
    client.run("CREATE TABLE a (n INT); CREATE TABLE b (n INT NOT NULL)").await;
    // psql and JDBC send each statement by itself.
    for (value, counts) in [("NULL", "0 0"), ("2", "1 1")] {
        for statement in ["BEGIN STATEMENT SET", "INSERT INTO a VALUES (1)", &format!("INSERT INTO b VALUES ({value})")]
        {
            client.run(statement).await;
        }
        assert_eq!(client.try_rows("END").await.is_ok(), value == "2");
        assert_eq!(client.run("SELECT (SELECT COUNT(*) FROM a), (SELECT COUNT(*) FROM b)").await, counts);
    }
    assert!(
        complaint(&client, "EXECUTE STATEMENT SET BEGIN INSERT INTO a VALUES (1); DELETE FROM b; END")
            .await
            .contains("INSERT")
    );
    assert_eq!(client.run("ROLLBACK; SELECT COUNT(*) FROM a").await, "1");
}

#[tokio::test]
async fn a_hint_changes_a_tables_options_for_those_who_may_alter_it() {
    let server = serve_secured();
    let (admin, path) = (server.log_in("admin", Server::PASSWORD).await.unwrap(), server.directory().join("t.csv"));
    std::fs::write(&path, "1;2\n").unwrap();
    let file = format!("'connector' = 'filesystem', 'path' = '{}'", path.display());
    admin.run(&format!(
        "CREATE TABLE t (s STRING) WITH ({file}, 'format' = 'raw'); CREATE TABLE c (a INT, b INT) WITH ({file}, 'format' = 'csv');
         CREATE ROLE reader LOGIN PASSWORD 'pass'; GRANT SELECT ON t TO reader")).await;
    let hinted = "SELECT a + b FROM c /*+ OPTIONS('csv.field-delimiter' = ';') */";
    assert_eq!(admin.run(hinted).await, "3");
    admin.error("SELECT a + b FROM c").await;
    assert!(complaint(&admin, "SELECT * FROM c /*+ OPTIONS('csv.delimiter' = ';') */").await.contains("csv.delimiter"));
    let reader = server.log_in("reader", "pass").await.unwrap();
    assert_eq!(reader.run("SELECT * FROM t").await, "1;2");
    assert_eq!(
        reader.state(&format!("SELECT * FROM t /*+ OPTIONS('path' = '{}') */", server.authority().display())).await,
        "42501"
    );
}

#[tokio::test]
async fn a_materialized_table_is_a_projection_or_a_job() {
    let mut server = serve();
    let mut client = server.connect().await;
    let sums = "SELECT k, SUM(n) AS total FROM t GROUP BY k";
    client.run("CREATE TABLE t (k STRING, n INT); INSERT INTO t VALUES ('a', 1), ('a', 2), (NULL, 3)").await;
    client.run(&format!("CREATE MATERIALIZED TABLE sums FRESHNESS = INTERVAL '10' SECOND AS {sums}")).await;
    client
        .run(
            "CREATE MATERIALIZED TABLE best FRESHNESS = INTERVAL '1' SECOND
         AS SELECT k, MAX(n) AS n FROM (SELECT * FROM t ORDER BY n DESC LIMIT 9) GROUP BY k",
        )
        .await;
    assert_eq!(
        client.run("SELECT (SELECT COUNT(*) FROM sys.projections), (SELECT COUNT(*) FROM sys.jobs)").await,
        "1 1"
    );
    let (both, alter) =
        ("SELECT * FROM sums UNION ALL SELECT * FROM best ORDER BY 1, 2", async |client: &Client, change: &str| {
            for table in ["sums", "best"] {
                client.run(&format!("ALTER MATERIALIZED TABLE {table} {change}")).await;
            }
        });
    alter(&client, "REFRESH").await;
    assert_eq!(client.run(both).await, "a 2\na 3\nNULL 3\nNULL 3");
    assert_eq!(exact(&client, &format!("{sums} ORDER BY k")).await, "a 3\nNULL 3");
    alter(&client, "SUSPEND").await;
    client.run("INSERT INTO t VALUES (NULL, 4)").await;
    server.restart();
    client = server.connect().await;
    assert_eq!(client.run("SELECT MAX(n) FROM best").await, "3");
    alter(&client, "REFRESH").await;
    assert_eq!(client.run(both).await, "a 2\na 3\nNULL 4\nNULL 7");
    assert_eq!(
        client.run("SELECT state FROM sys.jobs UNION ALL SELECT state FROM sys.projections ORDER BY 1").await,
        "stopped\nsuspended"
    );
    alter(&client, "RESUME").await;
    client.run("INSERT INTO t VALUES ('a', 5)").await;
    until(&client, both, "a 5\na 8\nNULL 4\nNULL 7").await;
    assert!(complaint(&client, "DELETE FROM best").await.contains("materialized table"));
    assert_eq!(client.run("SHOW MATERIALIZED TABLES").await, "best\nsums");
    assert!(client.run("SHOW CREATE MATERIALIZED TABLE best").await.contains("FRESHNESS = INTERVAL '1' SECOND"));
    client.run("DROP MATERIALIZED TABLE best; DROP MATERIALIZED TABLE sums").await;
    assert_eq!(client.run("DROP TABLE t; SELECT COUNT(*) FROM sys.jobs").await, "0");
}

#[tokio::test]
async fn an_idle_source_holds_no_window_back() {
    let server = serve();
    let client = server.connect().await;
    for table in ["busy", "quiet"] {
        client.run(&format!("CREATE TABLE {table} (ts TIMESTAMP(3), WATERMARK FOR ts AS ts)")).await;
    }
    client.run("INSERT INTO busy VALUES ('2024-03-09 10:00:10'), ('2024-03-09 10:05:00'); CREATE TABLE counts (job INT, n BIGINT)").await;
    for (job, timeout) in [(1, "0"), (2, "100 ms")] {
        client
            .run(&format!(
            "{STREAMING}; SET 'table.exec.source.idle-timeout' = '{timeout}'; INSERT INTO counts SELECT {job}, COUNT(*)
             FROM (SELECT * FROM busy UNION ALL SELECT * FROM quiet) GROUP BY TUMBLE(ts, INTERVAL '1' MINUTE)"))
            .await;
    }
    until(&client, "SELECT * FROM counts", "2 1").await;
}

#[tokio::test]
async fn what_only_tunes_flink_is_accepted_with_a_notice() {
    let server = serve();
    let client = server.connect().await;
    client.run("CREATE TABLE t (n INT) WITH ('connector' = 'blackhole', 'sink.parallelism' = '4')").await;
    assert!(notices(&client).contains("sink.parallelism"));
    client.run("SET 'taskmanager.numberOfTaskSlots' = '4'").await;
    assert!(notices(&client).to_lowercase().contains("taskmanager.numberoftaskslots"));
    let kafka = "CREATE TABLE k (n INT) WITH ('connector' = 'kafka', 'topic' = 't', 'format' = 'json', 'properties.bootstrap.servers' = '127.0.0.1:1'";
    assert!(
        complaint(&client, &format!("{kafka}, 'sink.delivery-guarantee' = 'exactly-once')"))
            .await
            .contains("exactly-once")
    );
}

#[tokio::test]
async fn a_column_keeps_the_digits_of_its_precision() {
    let server = serve();
    let client = server.connect().await;
    // Flink cuts the other digits off, and Postgres rounds them.
    for (dialect, kept) in [("flink", "980000"), ("postgres", "990000")] {
        client.run(&format!("SET 'table.sql-dialect' = '{dialect}'; CREATE TABLE {dialect} (ts TIMESTAMP(2)); INSERT INTO {dialect} VALUES ('2024-03-09 13:14:15.987654')")).await;
        client.copy(&format!("COPY {dialect} FROM STDIN"), ["2024-03-09 13:14:15.987\n"]).await.unwrap();
        assert_eq!(client.run(&format!("SELECT DISTINCT to_char(ts, 'US') FROM {dialect}")).await, kept);
        assert!(client.run(&format!("SHOW CREATE TABLE {dialect}")).await.contains("TIMESTAMP(2)"));
    }
}

#[tokio::test]
async fn bitmaps_and_multisets_are_aggregated_by_projections_too() {
    let server = serve();
    let client = server.connect().await;
    client.run("CREATE TABLE t (k INT, n INT); INSERT INTO t VALUES (1, 1), (1, 2), (1, 2), (2, 2), (2, 3), (2, NULL);
         CREATE TABLE sets (b BITMAP, m MULTISET<INT>); INSERT INTO sets SELECT BITMAP_BUILD_AGG(n), COLLECT(n) FROM t GROUP BY k").await;
    let combined = "SELECT BITMAP_TO_STRING(BITMAP_AND_AGG(b)), BITMAP_TO_STRING(BITMAP_XOR_AGG(b)), BITMAP_OR_CARDINALITY_AGG(b) FROM sets";
    assert_eq!(client.run(combined).await, "{2} {1,3} 3");
    assert_eq!(client.run("SELECT SUM(n) FROM sets, UNNEST(m) AS u (n)").await, "10");
    let query = "SELECT BITMAP_BUILD_CARDINALITY_AGG(n), CAST(COLLECT(n) AS STRING) FROM t";
    client
        .run(&format!("CREATE PROJECTION p AS {query}; ALTER PROJECTION p REFRESH; INSERT INTO t VALUES (3, 1)"))
        .await;
    assert_eq!(exact(&client, query).await, "3 {1=2, 2=3, 3=1}");
}

#[tokio::test]
async fn a_job_keeps_reading_a_hinted_table_as_it_did() {
    let server = serve();
    let (client, path) = (server.connect().await, server.directory().join("t.json"));
    std::fs::write(&path, "{\"n\": 1}\n").unwrap();
    let insert = "INSERT INTO copy SELECT n FROM given";
    client.run(&format!("CREATE TABLE given (n INT) WITH ('connector' = 'filesystem', 'format' = 'json', 'path' = '{}');
         CREATE TABLE copy (n INT); SET 'pipeline.name' = 'j'; {insert} /*+ OPTIONS('source.monitor-interval' = '1 s') */", path.display())).await;
    assert!(complaint(&client, &format!("ALTER JOB 'j' AS {insert}")).await.contains("changing how a job reads"));
    assert!(complaint(&client, "ALTER TABLE given RENAME n TO m").await.contains("job \""));
}
