//! Delta tables that others write. The log of one is spelt out here, after the Delta protocol.

use std::path::Path;

use hopgate_sql_tests::{Client, eventually};
use serde_json::{Value, json};

use crate::files::{declare, put};
use crate::housekeeping::files;
use crate::jobs::{STREAMING, until};
use crate::{EVENTS, complaint, exact, serve};

/// Z85, of a portable bitmap with one array of these rows.
fn deletion_vector(rows: &[u16]) -> Value {
    const DIGITS: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#";
    let header =
        [1_681_511_377, 1, 0, 0, 12346, 1, (rows.len() as u32 - 1) << 16, 16].into_iter().flat_map(u32::to_le_bytes);
    let mut bytes: Vec<_> = header.chain(rows.iter().flat_map(|row| row.to_le_bytes())).collect();
    let size = bytes.len();
    bytes.resize(size.next_multiple_of(4), 0);
    let words = bytes.chunks(4).map(|word| u32::from_be_bytes(word.try_into().unwrap()));
    let digits = words
        .flat_map(|word| (0..5).rev().map(move |place| char::from(DIGITS[(word / 85_u32.pow(place) % 85) as usize])));
    json!({"storageType": "i", "pathOrInlineDv": digits.collect::<String>(), "sizeInBytes": size, "cardinality": rows.len()})
}

/// Writes a data file with the physical names of the columns, and gives the action that adds it.
async fn data_file(client: &Client, table: &Path, site: &str, values: &str) -> Value {
    declare(client, "(`col-1` BIGINT, `col-2` BIGINT)", &table.join(site), "'parquet'").await;
    client.run(&format!("INSERT INTO t VALUES {values}")).await;
    let file = files(&table.join(site), ".parquet").remove(0);
    json!({"path": file.strip_prefix(table).unwrap(), "partitionValues": {"col-3": site}, "size": file.metadata().unwrap().len(),
        "modificationTime": 0, "dataChange": true})
}

fn metadata(names: &[&str]) -> Value {
    let fields = (1..).zip(names).map(|(id, name)| {
        let mapping = json!({"delta.columnMapping.id": id, "delta.columnMapping.physicalName": format!("col-{id}")});
        json!({"name": name, "type": if id == 3 { "string" } else { "long" }, "nullable": true, "metadata": mapping})
    });
    json!({"metaData": {"id": "one", "format": {"provider": "parquet", "options": {}}, "partitionColumns": ["site"],
        "schemaString": json!({"type": "struct", "fields": fields.collect::<Vec<_>>()}).to_string(),
        "configuration": {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "4"}}})
}

#[tokio::test]
async fn deletion_vectors_and_column_mapping_are_followed() {
    let server = serve();
    let (client, table, mut versions) = (server.connect().await, server.directory().join("lake"), 0..);
    let mut commit = |actions: &[Value]| {
        let entry = table.join(format!("_delta_log/{:020}.json", versions.next().unwrap()));
        put(entry, actions.iter().map(|action| format!("{action}\n")).collect::<String>());
    };
    let eu = data_file(&client, &table, "eu", "(1, 10), (2, 20), (4, 40), (8, 80)").await;
    let us = data_file(&client, &table, "us", "(16, 160)").await;
    let features = ["deletionVectors", "columnMapping"];
    let protocol =
        json!({"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features, "writerFeatures": features});
    commit(&[json!({"protocol": protocol}), metadata(&["n", "other", "site"]), json!({"add": eu})]);
    let query = "SELECT site, SUM(n) FROM lake GROUP BY site ORDER BY site";
    client
        .run(&format!(
            "CREATE TABLE lake (site STRING, n BIGINT) WITH ('connector' = 'delta', 'path' = '{}')",
            table.display()
        ))
        .await;
    client
        .run(&format!("CREATE PROJECTION p AS {query}; ALTER PROJECTION p REFRESH; ALTER PROJECTION p SUSPEND"))
        .await;

    let mut thinned = eu.clone();
    thinned["deletionVector"] = deletion_vector(&[0, 2]);
    for (actions, expected) in [
        (vec![json!({"add": us})], "eu 15\nus 16"),
        (vec![json!({"remove": eu}), json!({"add": thinned})], "eu 10\nus 16"),
        (vec![metadata(&["other", "n", "site"])], "eu 100\nus 160"),
        (vec![json!({"remove": us})], "eu 100"),
    ] {
        commit(&actions);
        assert_eq!(exact(&client, query).await, expected);
        client.run("ALTER PROJECTION p REFRESH").await;
        assert_eq!(exact(&client, query).await, expected);
    }
    assert_eq!(client.run("SELECT COUNT(*), MIN(site) FROM lake").await, "2 eu");
    commit(&[metadata(&["other", "renamed", "site"])]);
    assert!(complaint(&client, query).await.contains("it has no column \"n\""));
}

#[tokio::test]
async fn another_hopgates_table_is_followed() {
    let (writer, reader) = (serve(), serve());
    let (writing, client) = (writer.connect().await, reader.connect().await);
    let location = writing.run(&format!("{EVENTS}; SELECT location FROM sys.tables")).await;
    let query = "SELECT FLOOR(ts TO HOUR), SUM(n) FROM events GROUP BY 1 ORDER BY 1";
    client
        .run(&format!("{EVENTS} WITH ('connector' = 'delta', 'path' = '{location}'); CREATE PROJECTION p AS {query}"))
        .await;
    for change in [
        "INSERT INTO events VALUES ('a', 1, '2022-08-01 01:00:00'), ('b', 2, '2022-08-01 02:00:00')",
        "UPDATE events SET n = 5 WHERE site = 'a'",
        "INSERT INTO events VALUES ('c', 3, NULL)",
        "DELETE FROM events WHERE n = 2",
    ] {
        client.run("ALTER PROJECTION p REFRESH").await;
        assert_eq!(writing.run(&format!("{change}; {query}")).await, exact(&client, query).await);
    }
}

#[tokio::test]
async fn a_table_with_a_key_is_plain_delta_through_checkpoints_and_vacuum() {
    let mut server = hopgate_sql_tests::Server::start(crate::BINARY, &["serve", "--vacuum-grace", "200 ms"]);
    let client = server.connect().await;
    client
        .run(
            "CREATE TABLE numbers (n BIGINT) WITH ('connector' = 'datagen', 'fields.n.kind' = 'sequence', 'fields.n.start' = '0', 'fields.n.end' = '69999');
             CREATE TABLE t (k BIGINT PRIMARY KEY NOT ENFORCED, v BIGINT); INSERT INTO t SELECT n, 0 FROM numbers",
        )
        .await;
    for round in 1..=110 {
        client.run(&format!("INSERT INTO t VALUES ({}, 1), (1, {round})", round * 631)).await;
    }
    let location = client.run("SELECT location FROM sys.tables WHERE name = 't'").await;
    let log = std::path::Path::new(&location).join("_delta_log");
    hopgate_sql_tests::eventually("the log is trimmed", async || !log.join(format!("{:020}.json", 1)).exists()).await;
    server.restart();
    let client = server.connect().await;
    client
        .run(&format!("CREATE TABLE outside (k BIGINT, v BIGINT) WITH ('connector' = 'delta', 'path' = '{location}')"))
        .await;
    for table in ["t", "outside"] {
        assert_eq!(
            client.run(&format!("SELECT COUNT(*), COUNT(DISTINCT k), SUM(v) FROM {table}")).await,
            "70000 70000 220"
        );
        assert_eq!(client.run(&format!("SELECT v FROM {table} WHERE k IN (1, 69410) ORDER BY k")).await, "110\n1");
    }
}

#[tokio::test]
async fn a_job_outlasts_optimize_and_a_new_column() {
    let server = serve();
    let (client, table, mut versions) = (server.connect().await, server.directory().join("lake"), 0..);
    let mut commit = |actions: &[Value]| {
        let entry = table.join(format!("_delta_log/{:020}.json", versions.next().unwrap()));
        put(entry, actions.iter().map(|action| format!("{action}\n")).collect::<String>());
    };
    let mut all = Vec::new();
    for (site, rows) in [("a", "(1, 0)"), ("b", "(2, 0)"), ("ab", "(1, 0), (2, 0)"), ("c", "(4, 0)")] {
        all.push(data_file(&client, &table, site, rows).await);
    }
    let moved = |verb: &str, file: &Value| {
        let mut action = json!({verb: file});
        action[verb]["dataChange"] = false.into();
        action
    };
    let protocol = json!({"protocol": {"minReaderVersion": 2, "minWriterVersion": 5}});
    commit(&[protocol, metadata(&["n", "other", "site"]), json!({"add": all[0]})]);
    client
        .run(&format!(
        "CREATE TABLE lake (n BIGINT) WITH ('connector' = 'delta', 'path' = '{}', 'source.monitor-interval' = '50 ms');
         CREATE TABLE copy (n BIGINT); {STREAMING}; SET 'pipeline.name' = 'j'; INSERT INTO copy SELECT n FROM lake",
        table.display()
    ))
        .await;
    until(&client, "SELECT SUM(n) FROM copy", "1").await;
    // A file that the job has read is merged with one that it has not.
    client.run("STOP JOB 'j'").await;
    commit(&[json!({"add": all[1]})]);
    commit(&[moved("remove", &all[0]), moved("remove", &all[1]), moved("add", &all[2])]);
    commit(&[metadata(&["n", "other", "site", "later"])]);
    commit(&[json!({"add": all[3]})]);
    client.run("RESUME JOB 'j'").await;
    until(&client, "SELECT n FROM copy ORDER BY n", "1\n2\n4").await;
    commit(&[metadata(&["other", "n", "site", "later"])]);
    eventually("the job fails", async || client.run("SELECT error FROM sys.jobs").await.contains("has changed")).await;
}
