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
    // What a job writes in the format reads back as the same changes.
    broker.cluster.create_topic("written", 1, 1).unwrap();
    let columns = "id INT PRIMARY KEY NOT ENFORCED, born DATE";
    client.run(&format!("CREATE TABLE written ({columns}) WITH ({}, 'topic' = 'written', 'format' = '{format}');
             CREATE TABLE given ({columns}); CREATE TABLE back ({columns}); INSERT INTO given VALUES (1, NULL), (2, NULL);
             SET 'execution.runtime-mode' = 'streaming'; INSERT INTO written SELECT * FROM given; INSERT INTO back SELECT * FROM written", broker.options())).await;
    until(&client, "SELECT COUNT(*) FROM back", "2").await;
    client.run("DELETE FROM given WHERE id = 1; UPDATE given SET born = '2022-08-02'").await;
    until(&client, "SELECT * FROM back", "2 2022-08-02").await;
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
        r#"{"before": {"id": 4, "name": "cy"}, "after": "four", "op": "u"}"#,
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

#[tokio::test]
async fn debeziums_numbers_are_read_by_their_schema() {
    let (broker, server) = (Broker::start(1), serve());
    let client = server.connect().await;
    let fields = [
        r#"{"field": "made", "name": "io.debezium.time.Timestamp"}"#,
        r#"{"field": "seen", "name": "io.debezium.time.MicroTimestamp"}"#,
        r#"{"field": "at", "name": "io.debezium.time.MicroTime"}"#,
        r#"{"field": "price", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}"#,
    ];
    let change =
        r#"{"op": "c", "after": {"made": 1659348000000, "seen": 1659348000000001, "at": 3600000000, "price": "+DE="}}"#;
    let schema = format!(r#"{{"fields": [{{"field": "after", "fields": [{}]}}]}}"#, fields.join(", "));
    broker.send("events", [(0, format!(r#"{{"schema": {schema}, "payload": {change}}}"#))]);
    client
        .run(&format!(
            "CREATE TABLE log (made TIMESTAMP(3), seen TIMESTAMP(6), at TIME, price DECIMAL(9, 2))
         WITH ({}, 'topic' = 'events', 'format' = 'debezium-json', 'debezium-json.epoch-unit' = 'microseconds');
         SET 'execution.runtime-mode' = 'streaming'; SET 'sql-client.execution.result-mode' = 'table'",
            broker.options()
        ))
        .await;
    assert_eq!(client.run("SELECT * FROM log").await, "2022-08-01 10:00:00 2022-08-01 10:00:00.000001 01:00:00 -19.99");
    broker.send("events", [(0, change.into())]);
    assert!(complaint(&client, "SELECT made FROM log").await.contains("may be milliseconds"));
}

#[tokio::test]
async fn a_change_that_comes_twice_counts_once() {
    let (broker, server) = (Broker::start(1), serve());
    let client = server.connect().await;
    let row = |id: u32, name: &str| format!(r#"{{"id": {id}, "name": "{name}", "city": "Oslo"}}"#);
    let create = |id| format!(r#"{{"op": "c", "after": {}}}"#, row(id, "a"));
    let update = format!(r#"{{"op": "u", "before": {}, "after": {}}}"#, row(1, "a"), row(1, "b"));
    let delete = |id, name| format!(r#"{{"op": "d", "before": {}}}"#, row(id, name));
    let changes =
        [create(1), create(2), update.clone(), create(2), update, create(3), delete(1, "b"), delete(2, "a"), create(4)];
    broker.send("events", changes.map(|it| (0, it)));
    let with = format!("WITH ({}, 'topic' = 'events', 'format' = 'debezium-json')", broker.options());
    client.run(&format!(
        "CREATE TABLE log (id INT, name STRING, city STRING) {with};
         CREATE TABLE keyed (id INT PRIMARY KEY NOT ENFORCED, name STRING, city STRING) {with};
         CREATE TABLE users (id INT PRIMARY KEY NOT ENFORCED, name STRING);
         CREATE TABLE cities (city STRING PRIMARY KEY NOT ENFORCED); CREATE TABLE counts (city STRING PRIMARY KEY NOT ENFORCED, n BIGINT);
         SET 'table.exec.mini-batch.enabled' = 'false';
         INSERT INTO users SELECT id, UPPER(name) FROM log; INSERT INTO cities SELECT city FROM log;
         SET 'table.exec.source.cdc-events-duplicate' = 'true'; INSERT INTO counts SELECT city, COUNT(*) FROM keyed GROUP BY city"
    )).await;
    until(
        &client,
        "SELECT * FROM users ORDER BY id; SELECT * FROM cities; SELECT * FROM counts",
        "3 A\n4 A\nOslo\nOslo 2",
    )
    .await;
    let vague = format!("RESET ALL; CREATE TABLE vague (city STRING) {with}; INSERT INTO cities SELECT * FROM vague");
    assert!(complaint(&client, &vague).await.contains("PRIMARY KEY"));
}
