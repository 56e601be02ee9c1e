//! Lookup joins and Delay-Join, in a managed table and in Debian's Postgres and MariaDB.

use std::process::Command;

use hopgate_sql_tests::{Client, eventually};

use crate::database::Database;
use crate::jobs::{STREAMING, until};
use crate::{complaint, serve};

const ORDERS: &str =
    "CREATE TABLE orders (id INT, buyer STRING, ts TIMESTAMP(3), seen AS PROCTIME(), WATERMARK FOR ts AS ts);
    CREATE TABLE joined (id INT, level INT)";

fn delayed(options: &str) -> String {
    format!(
        "SELECT /*+ LOOKUP('table'='b', 'retry-predicate'='lookup_miss', {options}) */ o.id, b.level, o.ts
         FROM orders o LEFT JOIN buyers FOR SYSTEM_TIME AS OF o.seen AS b ON o.buyer = b.name"
    )
}

const PATIENT: &str =
    "'retry-strategy'='exponential_delay', 'fixed-delay'='20 ms', 'max-delay'='100 ms', 'max-attempts'='100000'";

#[tokio::test]
async fn a_waiting_row_outlasts_a_crash_and_holds_only_the_watermark() {
    let mut server = serve();
    let client = server.connect().await;
    client
        .run(&format!(
            "{ORDERS}; CREATE TABLE buyers (name STRING PRIMARY KEY NOT ENFORCED, level INT); INSERT INTO buyers VALUES ('early', 1);
             CREATE TABLE hourly (n BIGINT); {STREAMING}; INSERT INTO joined SELECT id, level FROM ({0});
             INSERT INTO hourly SELECT SUM(level) FROM TABLE(TUMBLE(({0}), DESCRIPTOR(ts), INTERVAL '1' HOUR)) GROUP BY window_start, window_end;
             INSERT INTO orders VALUES (1, 'late', '2022-08-01 10:00:00'), (2, 'early', '2022-08-01 10:30:00'), (3, 'early', '2022-08-01 12:00:00')",
            delayed(PATIENT)
        ))
        .await;
    until(&client, "SELECT * FROM joined ORDER BY id", "2 1\n3 1").await;
    server.kill();
    server.resume();
    let client = server.connect().await;
    client.run("INSERT INTO buyers VALUES ('late', 20)").await;
    until(&client, "SELECT * FROM joined ORDER BY id", "1 20\n2 1\n3 1").await;
    until(&client, "SELECT * FROM hourly", "21").await;

    let brief = "'retry-strategy'='fixed_delay', 'fixed-delay'='10 ms', 'max-attempts'='2'";
    client
        .run(&format!(
            "DELETE FROM buyers WHERE name = 'late'; {STREAMING}; SET 'sql-client.execution.result-mode' = 'table'"
        ))
        .await;
    let ordered = |options: &str| format!("SELECT id, level FROM ({}) ORDER BY id", delayed(options));
    assert_eq!(client.run(&ordered(brief)).await, "1 NULL\n2 1\n3 1");
    assert_eq!(client.run(&ordered(&format!("{brief}, 'suppress-unmatched'='true'"))).await, "2 1\n3 1");
    assert!(client.run(&format!("EXPLAIN {}", delayed(brief))).await.contains("DelayJoin: Left in buyers"));
    assert!(complaint(&client, &delayed("'max-atempts'='2'")).await.contains("max-attempts"));
}

#[tokio::test]
async fn a_lookup_in_files_follows_their_options() {
    let server = serve();
    let (client, file) = (server.connect().await, server.directory().join("levels"));
    crate::files::put(&file, "ann,0");
    crate::files::declare(&client, "(name STRING, level INT)", &file, "'csv', 'source.monitor-interval' = '50 ms'")
        .await;
    let job =
        "INSERT INTO joined SELECT id, level FROM orders o JOIN t FOR SYSTEM_TIME AS OF o.seen ON o.buyer = t.name";
    let order = "INSERT INTO orders VALUES (1, 'ann', NULL)";
    client.run(&format!("{ORDERS}; {STREAMING}; {job}; RESET ALL; {order}")).await;
    until(&client, "SELECT level FROM joined", "0").await;
    client.run("ALTER TABLE t SET ('csv.null-literal' = '0')").await;
    let is_null = format!("{order}; SELECT COUNT(*) > COUNT(level) FROM joined");
    eventually("a level is NULL", async || client.run(&is_null).await == "t").await;
}

impl Database {
    /// `execute` runs a statement there, and tells whether it could.
    async fn check(&self, url: &str, time_type: &str, execute: impl Fn(&str) -> bool) {
        eventually("the database serves", async || {
            execute("CREATE TABLE buyers (name VARCHAR(20), level INT, since TIMESTAMP NULL, vip BOOLEAN)")
        })
        .await;
        assert!(execute(
            "INSERT INTO buyers VALUES ('o''é', 1, '2022-08-01 10:00:00', true), ('other', NULL, NULL, false)"
        ));
        let server = serve();
        let client: Client = server.connect().await;
        let table = |name: &str, table: &str| {
            format!(
                "CREATE TABLE {name} (name STRING, level INT, since TIMESTAMP(3), vip BOOLEAN)
                 WITH ('connector' = 'jdbc', 'url' = '{}', 'table-name' = '{table}', 'username' = 'tester')",
                url.replace("PORT", &self.port.to_string())
            )
        };
        let rows = client
            .run(&format!(
                "{ORDERS}; {}; {}; SELECT * FROM buyers ORDER BY level NULLS FIRST",
                table("buyers", "buyers"),
                table("wrong", "nowhere")
            ))
            .await;
        assert_eq!(rows, "other NULL NULL f\no'é 1 2022-08-01 10:00:00 t");
        assert!(complaint(&client, "SELECT * FROM wrong").await.contains("nowhere"));
        // The last row cannot be read here, so only a condition that is tested there lets a scan succeed.
        assert!(execute(&format!(
            "CREATE TABLE mixed (name VARCHAR(20), level INT, since {time_type}, vip VARCHAR(9))"
        )));
        assert!(execute(
            "INSERT INTO mixed VALUES ('it''s', 1, '2022-08-01 10:00:00', 'true'), ('IT''S', 9, '2022-08-01 10:00:01', 'true'),
             ('bad', 5, '2023-01-01', 'perhaps')"
        ));
        client.run(&table("mixed", "mixed")).await;
        for condition in ["name = 'it''s'", "level < 3", "level IN (1, 7)", "since <= '2022-08-01 10:00:00'"] {
            assert_eq!(
                client.run(&format!("SELECT level, vip FROM mixed WHERE {condition}")).await,
                "1 t",
                "{condition}"
            );
        }
        assert!(complaint(&client, "SELECT vip FROM mixed WHERE name > 'c'").await.contains("perhaps"));
        client
            .run(&format!(
                "{STREAMING}; INSERT INTO joined SELECT id, level FROM ({});
                 INSERT INTO orders (id, buyer) VALUES (1, 'late'), (2, 'o''é'), (3, '\\'') OR 1 = 1 -- ')",
                delayed(PATIENT)
            ))
            .await;
        until(&client, "SELECT * FROM joined", "2 1").await;
        assert!(execute("INSERT INTO buyers VALUES ('late', 7, NULL, NULL)"));
        until(&client, "SELECT * FROM joined ORDER BY id", "1 7\n2 1").await;
    }
}

#[tokio::test]
async fn a_late_row_in_postgres_joins() {
    let Some(database) = Database::postgres() else { return };
    let url = format!("postgresql://tester@127.0.0.1:{}/postgres", database.port);
    let execute = |sql: &str| Command::new("psql").args(["-X", &url, "-c", sql]).output().unwrap().status.success();
    database.check("jdbc:postgresql://127.0.0.1:PORT/postgres", "TIMESTAMP", execute).await;
}

#[tokio::test]
async fn a_late_row_in_mariadb_joins() {
    let Some(database) = Database::mariadb() else { return };
    database.check("jdbc:mysql://127.0.0.1:PORT/shop", "DATETIME", |sql| database.try_run(sql).is_ok()).await;
}
