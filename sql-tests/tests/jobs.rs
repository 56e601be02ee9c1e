//! Jobs: their life, their sources and their sinks.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use hopgate_sql_tests::{Client, Server, eventually};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use crate::kafka::{Broker, event};
use crate::{BINARY, BY_SITE, EVENTS, complaint, exact, serve};

pub(crate) const STREAMING: &str =
    "SET 'execution.runtime-mode' = 'streaming'; SET 'execution.checkpointing.interval' = '50 ms'";

pub(crate) async fn until(client: &Client, query: &str, expected: &str) {
    let (in_batch, mut last) = (format!("SET 'execution.runtime-mode' = 'automatic'; {query}"), None);
    eventually(&format!("{query} gives {expected}"), async || {
        assert_eq!(client.run("SELECT error FROM sys.jobs WHERE state = 'failed'").await, "");
        let found = client.run(&in_batch).await;
        if last.replace(found.clone()).as_ref() != Some(&found) {
            println!("so far: {}", &found[..found.floor_char_boundary(200)]);
        }
        found == expected
    })
    .await;
}

fn topic(broker: &Broker, name: &str, topic: &str) -> String {
    format!(
        "CREATE TABLE {name} (site STRING, n BIGINT, ts TIMESTAMP(3)) WITH ({}, 'topic' = '{topic}', 'format' = 'json')",
        broker.options()
    )
}

#[tokio::test]
async fn from_kafka_into_tables_with_projections_is_exact_through_crashes() {
    let (broker, mut server, mut sent) = (Broker::start(3), serve(), 0_u32);
    let (mut client, files) = (server.connect().await, server.directory().join("out"));
    let by_parity = "SELECT n % 2, COUNT(*), SUM(total) FROM totals GROUP BY 1";
    client
        .run(&format!(
            "{}; {EVENTS}; CREATE PROJECTION p AS {BY_SITE};
             CREATE TABLE totals (n BIGINT PRIMARY KEY NOT ENFORCED, total BIGINT); CREATE PROJECTION q AS {by_parity};
             CREATE TABLE files (n BIGINT) WITH ('connector' = 'filesystem', 'format' = 'csv', 'path' = '{}');
             SET 'execution.checkpointing.interval' = '30 ms';
             INSERT INTO events SELECT * FROM incoming; INSERT INTO files SELECT n FROM incoming;
             INSERT INTO totals SELECT n % 500, SUM(n) FROM incoming GROUP BY 1",
            topic(&broker, "incoming", "events"),
            files.display()
        ))
        .await;
    for round in 0..12 {
        broker.send("events", (sent..sent + 1500).map(|n| (n as i32 % 3, event(n))));
        sent += 1500;
        tokio::time::sleep(Duration::from_millis(round * 60)).await;
        server.kill();
        server.resume();
        client = server.connect().await;
    }
    let sum = u64::from(sent) * u64::from(sent - 1) / 2;
    until(&client, "SELECT MIN(rows_in) FROM sys.jobs", &sent.to_string()).await;
    for table in ["events", "files"] {
        until(
            &client,
            &format!("SELECT COUNT(*), COUNT(DISTINCT n), SUM(n) FROM {table}"),
            &format!("{sent} {sent} {sum}"),
        )
        .await;
    }
    until(&client, "SELECT COUNT(*), SUM(total) FROM totals", &format!("500 {sum}")).await;
    exact(&client, &format!("{BY_SITE} ORDER BY 1, 2")).await;
    client.run("ALTER PROJECTION q REFRESH").await;
    exact(&client, &format!("{by_parity} ORDER BY 1")).await;
}

#[tokio::test]
async fn topics_and_the_log_are_written() {
    let (broker, server) = (Broker::start(1), serve());
    let client = server.connect().await;
    ["copy", "latest"].iter().for_each(|name| broker.cluster.create_topic(name, 1, 1).unwrap());
    broker.send("events", (0..10).map(|n| (0, event(n))));
    client
        .run(&format!(
            "{}; {}; CREATE TABLE STD_LOG (site STRING, n BIGINT) WITH ('connector'='bsql-log', 'infinite'='true', 'standard-error'='true');
             CREATE TABLE latest (site STRING PRIMARY KEY NOT ENFORCED, n BIGINT)
             WITH ({}, 'topic' = 'latest', 'key.format' = 'csv', 'value.format' = 'json', 'value.fields-include' = 'EXCEPT_KEY');
             INSERT INTO copy SELECT * FROM incoming WHERE n < 8; INSERT INTO STD_LOG SELECT site, n FROM incoming WHERE n = 0;
             INSERT INTO latest SELECT site, COUNT(*) FROM incoming GROUP BY site HAVING COUNT(*) < 5",
            topic(&broker, "incoming", "events").replace("'kafka'", "'bsql-kafka'"),
            topic(&broker, "copy", "copy"),
            broker.options().replace("'kafka'", "'upsert-kafka'")
        ))
        .await;
    until(&client, "SELECT COUNT(*), SUM(n) FROM copy", "8 28").await;
    until(&client, "SELECT state, rows_out FROM sys.jobs WHERE sql LIKE '%STD_LOG%'", "running 1").await;

    let mut config = ClientConfig::new();
    let consumer: BaseConsumer =
        config.set("bootstrap.servers", broker.cluster.bootstrap_servers()).set("group.id", "test").create().unwrap();
    let (mut partitions, mut latest) = (TopicPartitionList::new(), BTreeMap::new());
    partitions.add_partition_offset("latest", 0, Offset::Beginning).unwrap();
    consumer.assign(&partitions).unwrap();
    let mut becomes = async |expected: [&str; 3]| {
        eventually("the topic has the last value of each key", async || {
            while let Some(Ok(record)) = consumer.poll(Duration::ZERO) {
                latest.insert(record.key().unwrap().to_vec(), record.payload().unwrap_or(b"gone").to_vec());
            }
            latest.values().eq(expected.map(str::as_bytes))
        })
        .await
    };
    becomes([r#"{"n":4}"#, r#"{"n":3}"#, r#"{"n":3}"#]).await;
    broker.send("events", [(0, event(12)), (0, event(13))]);
    becomes(["gone", r#"{"n":4}"#, r#"{"n":3}"#]).await;
    assert!(
        complaint(&client, "INSERT INTO copy SELECT site, COUNT(*), MAX(ts) FROM incoming GROUP BY site")
            .await
            .contains("takes only inserts")
    );
}

#[tokio::test]
async fn a_job_is_named_stopped_changed_and_dropped() {
    let mut server = Server::stopped(BINARY, &["serve"]);
    let directories = ["one", "two"].map(|name| server.directory().join(name).display().to_string());
    server.variables.push(("HOPGATE_STATE_DIRS", directories.join(",")));
    server.resume();
    let client = server.connect().await;
    let start = format!("{STREAMING}; SET 'pipeline.name' = 'copy'; INSERT INTO copies SELECT n FROM numbers");
    client.run("CREATE TABLE numbers (n INT); CREATE TABLE copies (n INT); INSERT INTO numbers VALUES (1)").await;
    let id = client.run(&start).await;
    assert_eq!(client.state(&start).await, "42710");
    until(&client, "SELECT id, name, state, rows_in FROM sys.jobs", &format!("{id} copy running 1")).await;
    client.run("STOP JOB 'copy'; INSERT INTO numbers VALUES (2)").await;
    server.restart();
    let client = server.connect().await;
    assert_eq!(client.run("SELECT state FROM sys.jobs; SELECT * FROM copies").await, "stopped\n1");
    client.run(&format!("ALTER JOB 'copy' AS INSERT INTO copies SELECT n * 10 FROM numbers; RESUME JOB '{id}'")).await;
    until(&client, "SELECT * FROM copies ORDER BY n", "1\n20").await;
    assert!(
        complaint(&client, "ALTER JOB 'copy' AS INSERT INTO copies SELECT n FROM numbers LIMIT 3")
            .await
            .contains("with state")
    );
    assert!(complaint(&client, "DROP TABLE numbers").await.contains("job \"copy\""));

    client.run(&format!("CREATE TABLE sums (k INT PRIMARY KEY NOT ENFORCED, n BIGINT); {STREAMING}; INSERT INTO sums SELECT n % 2, SUM(n) FROM numbers GROUP BY 1")).await;
    until(&client, "SELECT * FROM sums ORDER BY k", "0 2\n1 1").await;
    for directory in &directories {
        assert_eq!(std::fs::read_dir(directory).unwrap().count(), 1);
    }
    assert_eq!(client.run("SELECT COUNT(*), MIN(count) > 0 FROM sys.job_state WHERE operation = 'put'").await, "2 t");
    client.run("CREATE ROLE guest LOGIN").await;
    let guest = server.log_in("guest", "").await.unwrap();
    assert_eq!((guest.run("SHOW JOBS").await, guest.state("STOP JOB 'copy'").await), (String::new(), "42704".into()));

    client.run("DELETE FROM numbers WHERE n = 1").await;
    let failures = "SELECT COUNT(*) FROM sys.jobs WHERE state = 'failed' AND error LIKE '%deleted or updated%'";
    eventually("a deletion is not passed over", async || client.run(failures).await == "2").await;
    client.run("DROP JOB 'copy'; DROP TABLE numbers CASCADE; DROP JOB IF EXISTS 'copy'").await;
    assert!(directories.iter().all(|it| std::fs::read_dir(it).unwrap().count() == 0));
}

#[tokio::test]
async fn a_changelog_follows_a_table_with_a_key_and_forgets_old_state() {
    let server = serve();
    let (reader, writer) = (server.connect().await, server.connect().await);
    writer.run("CREATE TABLE prices (id INT PRIMARY KEY NOT ENFORCED, price INT); INSERT INTO prices VALUES (1, 10), (2, 20)").await;
    reader.run(STREAMING).await;
    let described = reader.driver.prepare("SELECT price FROM prices").await.unwrap();
    assert_eq!(described.columns().iter().map(|it| it.name()).collect::<Vec<_>>(), ["op", "price"]);
    let mut lines =
        std::pin::pin!(reader.driver.copy_out("COPY (SELECT SUM(price) FROM prices) TO STDOUT").await.unwrap());
    for (write, changes) in [
        ("", &["+I\t30\n"][..]),
        ("INSERT INTO prices VALUES (1, 15)", &["-U\t30\n", "+U\t35\n"]),
        ("DELETE FROM prices WHERE id = 2", &["-U\t35\n", "+U\t15\n"]),
    ] {
        writer.run(write).await;
        for change in changes {
            assert_eq!(lines.next().await.unwrap().unwrap(), change.as_bytes());
        }
    }
    writer
        .run(&format!(
            "CREATE TABLE clicks (k INT); CREATE TABLE counts (k INT PRIMARY KEY NOT ENFORCED, n BIGINT); INSERT INTO clicks VALUES (1), (1);
             {STREAMING}; SET 'table.exec.state.ttl' = '100 ms'; INSERT INTO counts SELECT k, COUNT(*) FROM clicks GROUP BY k"
        ))
        .await;
    until(&writer, "SELECT n FROM counts", "2").await;
    tokio::time::sleep(Duration::from_millis(300)).await;
    writer.run("INSERT INTO clicks VALUES (1)").await;
    until(&writer, "SELECT n FROM counts", "1").await;
}

#[tokio::test]
async fn state_outgrows_the_memory() {
    let server = Server::start(BINARY, &["serve", "--memory-limit", "64MB"]);
    let client = server.connect().await;
    let answer = client
        .run(&format!(
            "CREATE TABLE numbers (n BIGINT) WITH ('connector' = 'datagen', 'rows-per-second' = '9999999', 'slot-group' = 'own',
                 'fields.n.kind' = 'sequence', 'fields.n.start' = '0', 'fields.n.end' = '199999');
             {STREAMING}; SET 'sql-client.execution.result-mode' = 'table';
             SELECT seen, COUNT(*) FROM (SELECT COUNT(*) AS seen FROM numbers GROUP BY LPAD(CAST(n % 100000 AS STRING), 700, '.')) GROUP BY seen"
        ))
        .await;
    assert_eq!(answer, "2 100000");
}

#[tokio::test]
async fn a_replaced_row_is_a_version_and_leaves_no_trace_in_a_sum() {
    let server = serve();
    let client = server.connect().await;
    client.run(&format!(
            "CREATE TABLE orders (id INT, c STRING, ts TIMESTAMP(3), WATERMARK FOR ts AS ts); CREATE TABLE priced (id INT, r DOUBLE);
             CREATE TABLE rates (c STRING PRIMARY KEY NOT ENFORCED, r DOUBLE, ts TIMESTAMP(3), WATERMARK FOR ts AS ts);
             CREATE TABLE total (one INT PRIMARY KEY NOT ENFORCED, r DOUBLE);
             INSERT INTO rates VALUES ('E', 1e20, '2022-08-01 10:00:00'), ('U', 0.5, '2022-08-01 10:00:00'); {STREAMING};
             INSERT INTO priced SELECT id, r FROM orders o LEFT JOIN rates FOR SYSTEM_TIME AS OF o.ts v ON o.c = v.c;
             INSERT INTO total SELECT 1, SUM(r) FROM rates"
        )).await;
    for (hour, rate, total) in [(11, "'Infinity'", "Infinity"), (12, "2", "2.5")] {
        client.run(&format!("INSERT INTO orders VALUES ({hour}, 'E', '2022-08-01 {}:30:00')", hour - 1)).await;
        client.run(&format!("INSERT INTO rates VALUES ('E', CAST({rate} AS DOUBLE), '2022-08-01 {hour}:00:00')")).await;
        until(&client, "SELECT r FROM total", total).await;
    }
    client.run("INSERT INTO orders VALUES (13, 'E', '2022-08-01 12:30:00')").await;
    until(&client, "SELECT id, r FROM priced ORDER BY id", "11 1e+20\n12 Infinity").await;
}

#[tokio::test]
async fn a_job_outlasts_a_new_column_a_new_query_and_its_time_to_live() {
    let server = serve();
    let client = server.connect().await;
    client.run(&format!(
            "CREATE TABLE a (n INT, ts TIMESTAMP(3), seen AS PROCTIME(), WATERMARK FOR ts AS ts); CREATE TABLE sums (n INT, total INT);
             CREATE TABLE b (n INT); CREATE TABLE c (n INT, one INT); CREATE TABLE copy (n INT); INSERT INTO b VALUES (1); {STREAMING};
             SET 'pipeline.name' = 'star'; INSERT INTO c SELECT *, 1 FROM b;
             SET 'pipeline.name' = 'copy'; INSERT INTO copy SELECT n FROM a;
             SET 'pipeline.name' = 'sums'; SET 'table.exec.state.ttl' = '1 ms'; INSERT INTO sums SELECT n, SUM(n) OVER (ORDER BY ts) FROM a;
             INSERT INTO a VALUES (1, '2022-08-01 10:00:00')"
        )).await;
    until(&client, "SELECT (SELECT n FROM copy), rows_in, checkpoints > 1 FROM sys.jobs WHERE name = 'sums'", "1 1 t")
        .await;
    client.run(
            "STOP JOB 'star'; ALTER TABLE b ADD more INT; INSERT INTO b VALUES (2, 7); RESUME JOB 'star'; STOP JOB 'sums'; RESUME JOB 'sums';
             ALTER JOB 'copy' AS INSERT INTO copy SELECT more FROM a JOIN b FOR SYSTEM_TIME AS OF a.seen ON a.n = b.n;
             INSERT INTO a VALUES (2, '2022-08-01 11:00:00')",
        ).await;
    until(
        &client,
        "SELECT * FROM c ORDER BY n; SELECT * FROM copy ORDER BY n; SELECT * FROM sums",
        "1 1\n2 1\n1\n7\n1 1",
    )
    .await;
}
