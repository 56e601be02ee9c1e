//! `debezium-json` and `canal-json` in a topic.

use crate::jobs::until;
use crate::kafka::Broker;
use crate::{complaint, serve};

/// Both lists of records leave the same rows.
async fn follow(format: &str, options: &str, records: &[&str], truncation: &str) {
    let (broker, server) = (Broker::start(1), serve());
    let client = server.connect().await;
    broker.send("events", records.iter().map(|record| (0, record.to_string())));
    client
        .run(&format!(
            "CREATE TABLE log (id INT, name STRING, born DATE, place BIGINT METADATA FROM 'offset', PRIMARY KEY (id) NOT ENFORCED)
             WITH ({}, 'topic' = 'events', 'format' = '{format}', '{format}.ignore-parse-errors' = 'true' {options});
             CREATE TABLE users (id INT PRIMARY KEY NOT ENFORCED, name STRING, born DATE, place BIGINT);
             CREATE TABLE names (name STRING PRIMARY KEY NOT ENFORCED, users BIGINT);
             INSERT INTO users SELECT * FROM log; INSERT INTO names SELECT COALESCE(name, 'none'), COUNT(*) FROM log GROUP BY 1",
            broker.options()
        ))
        .await;
    until(&client, "SELECT id, name, born, place > 0 FROM users ORDER BY id", "1 anna 2022-08-01 t\n4 cy NULL t").await;
    until(&client, "SELECT * FROM names ORDER BY name; SELECT DISTINCT skipped FROM sys.jobs", "anna 1\ncy 1\n2").await;
    assert!(complaint(&client, "SELECT * FROM log").await.contains("a batch query of a changelog"));
    assert!(
        complaint(&client, "CREATE PROJECTION p AS SELECT COUNT(*) FROM log")
            .await
            .contains("a projection on a changelog")
    );
    assert!(complaint(&client, "INSERT INTO log VALUES (1, 'a', NULL)").await.contains("a format of changes"));
    broker.send("events", [(0, truncation.into())]);
    let failed = "SELECT COUNT(*) FROM sys.jobs WHERE state = 'failed' AND error LIKE '%truncated%'";
    hopgate_sql_tests::eventually("both jobs fail", async || client.run(failed).await == "2").await;
}

#[tokio::test]
async fn debezium_keeps_a_copy() {
    let records = [
        r#"{"before": null, "after": {"id": 1, "name": null, "born": 19205}, "op": "r"}"#,
        r#"{"schema": {}, "payload": {"after": {"id": 2, "name": "bob"}, "op": "c", "source": {}}}"#,
        r#"{"after": {"id": 3, "name": "cy"}, "op": "c"}"#,
        r#"{"before": {"id": 1, "name": null, "born": 19205}, "after": {"id": 1, "name": "anna", "born": 19205}, "op": "u"}"#,
        r#"{"before": {"id": 3, "name": "cy"}, "after": {"id": 4, "name": "cy"}, "op": "u"}"#,
        r#"{"before": {"id": 2, "name": "bob"}, "after": null, "op": "d"}"#,
        "",
        r#"{"before": {"id": 4, "name": "cy"}, "after": {"id": "four"}, "op": "u"}"#,
        "not JSON",
        r#"{"schema": null, "payload": null}"#,
    ];
    follow("debezium-json", "", &records, r#"{"op": "t"}"#).await;
}

#[tokio::test]
async fn canal_keeps_a_copy() {
    let records = [
        r#"{"table": "users", "type": "INSERT", "data": [{"id": "1", "name": null, "born": "2022-08-01"}, {"id": "2", "name": "bob"}, {"id": "3", "name": "cy"}]}"#,
        r#"{"table": "users", "type": "UPDATE", "data": [{"id": "1", "name": "anna", "born": "2022-08-01"}, {"id": "4", "name": "cy"}], "old": [{"name": null}, {"id": "3"}]}"#,
        r#"{"table": "users", "type": "ALTER", "isDdl": true, "data": null, "sql": "ALTER TABLE users ADD x INT"}"#,
        r#"{"table": "users_old", "type": "INSERT", "data": [{"id": "9"}]}"#,
        r#"{"table": "users", "type": "DELETE", "data": [{"id": "2", "name": "bob"}]}"#,
        r#"{"table": "users", "type": "INSERT", "data": [{"id": "7"}, {"id": "eight"}]}"#,
        r#"{"table": "users", "type": "UPDATE", "data": [{"id": "7"}]}"#,
    ];
    for truncation in [
        r#"{"table": "users", "type": "TRUNCATE", "isDdl": true}"#,
        r#"{"table": "users", "type": "ALTER", "isDdl": true, "sql": "alter table users drop partition p1"}"#,
    ] {
        follow("canal-json", ", 'canal-json.table.include' = 'users'", &records, truncation).await;
    }
}
