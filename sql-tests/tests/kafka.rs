//! The kafka connector, against librdkafka's mock cluster.

use std::time::Duration;

use hopgate_sql_tests::{Client, eventually};
use rdkafka::ClientConfig;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};

use crate::{BY_SITE, REQUIRED, complaint, exact, serve};

const COLUMNS: &str = "site STRING, n BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND";
const HOURLY: &str = "SELECT FLOOR(ts TO HOUR), COUNT(*) FROM events GROUP BY 1";
const ARCHIVE: &str = "SET 'table.optimizer.materialization.consistency' = 'archive'";

pub(crate) struct Broker {
    pub(crate) producer: ThreadedProducer<DefaultProducerContext>,
    pub(crate) cluster: MockCluster<'static, DefaultProducerContext>,
}

impl Broker {
    /// With the topic `events`.
    pub(crate) fn start(partitions: i32) -> Self {
        let cluster = MockCluster::new(1).unwrap();
        cluster.create_topic("events", partitions, 1).unwrap();
        Self { producer: Self::producer(&cluster), cluster }
    }

    fn producer(cluster: &MockCluster<'static, DefaultProducerContext>) -> ThreadedProducer<DefaultProducerContext> {
        ClientConfig::new().set("bootstrap.servers", cluster.bootstrap_servers()).create().unwrap()
    }

    pub(crate) fn come_back(&mut self) {
        self.cluster.broker_up(1).unwrap();
        self.producer = Self::producer(&self.cluster);
    }

    pub(crate) fn send(&self, topic: &str, records: impl IntoIterator<Item = (i32, String)>) {
        for (partition, value) in records {
            self.producer.send(BaseRecord::<(), _>::to(topic).partition(partition).payload(&value)).unwrap();
        }
        self.producer.flush(Duration::from_secs(60)).unwrap();
    }

    pub(crate) fn options(&self) -> String {
        format!("'connector' = 'kafka', 'properties.bootstrap.servers' = '{}'", self.cluster.bootstrap_servers())
    }

    async fn declare(&self, client: &Client, columns: &str, options: &str) {
        client
            .run(&format!("CREATE TABLE events ({columns}) WITH ({}, 'format' = 'json', {options})", self.options()))
            .await;
    }

    /// Sends a megabyte for that hour. The mock cluster keeps five of a partition.
    fn fill(&self, hour: u32) {
        let record = format!(r#"{{"ts": "2022-08-01 {hour:02}:00:00", "pad": "{}"}}"#, "x".repeat(100_000));
        self.send("events", vec![(0, record); 10]);
    }
}

pub(crate) fn event(n: u32) -> String {
    format!(r#"{{"site": "s{}", "n": {n}, "ts": "2022-08-01 {:02}:{:02}:00"}}"#, n % 3, n * 7 % 5, n * 13 % 60)
}

#[tokio::test]
async fn records_that_were_read_with_other_options_never_count_again() {
    let (broker, server) = (Broker::start(1), serve());
    let (client, count) = (server.connect().await, "SELECT COUNT(s) FROM events");
    broker.send("events", [(0, "NA".into()), (0, "NA".into())]);
    client.run(&format!(
        "CREATE TABLE events (s STRING) WITH ({}, 'topic' = 'events', 'format' = 'csv');
         CREATE PROJECTION p AS {count}; ALTER PROJECTION p REFRESH;
         ALTER TABLE events SET ('csv.null-literal' = 'NA', 'scan.startup.mode' = 'specific-offsets', 'scan.startup.specific-offsets' = 'partition:0,offset:1');
         ALTER PROJECTION p REFRESH",
        broker.options()
    )).await;
    assert_eq!(client.run("SELECT * FROM p").await, "2");
    assert!(client.notices().iter().any(|it| it.message().contains("may lack changes")));
    client.run("ALTER TABLE events RESET ('scan.startup.mode', 'scan.startup.specific-offsets')").await;
    assert!(complaint(&client, "ALTER PROJECTION p REFRESH").await.contains("read with other options"));
    assert!(complaint(&client, &format!("{REQUIRED}; {count}")).await.contains("position_lost"));
    client.run("ALTER PROJECTION p REBUILD; ALTER PROJECTION p REFRESH").await;
    assert_eq!(exact(&client, count).await, "0");
    let client = server.connect().await;
    assert_eq!((client.run("SELECT * FROM p").await, client.notices().len()), ("0".into(), 0));
}

#[tokio::test]
async fn a_projection_stays_exact_through_crashes_and_an_outage() {
    let (mut broker, mut server, mut sent) = (Broker::start(3), serve(), 0_u32);
    let mut client = server.connect().await;
    broker.declare(&client, COLUMNS, "'topic' = 'events'").await;
    client.run(&format!("CREATE PROJECTION p AS {BY_SITE}; ALTER PROJECTION p REFRESH")).await;
    for round in 0..12 {
        broker.send("events", (sent..sent + 2000).map(|n| (n as i32 % 3, event(n))));
        sent += 2000;
        if round == 6 {
            broker.cluster.broker_down(1).unwrap();
            let error = client.error("SELECT COUNT(*) FROM events").await;
            assert!(error.code().code() == "58030" && error.message().contains("Kafka at 127.0.0.1"), "{error}");
            let state = async || client.run("SELECT state, error LIKE 'Kafka at%' FROM sys.projections").await;
            eventually("the outage shows", async || state().await == "failed t").await;
            broker.come_back();
            eventually("it recovers by itself", async || state().await == "running NULL").await;
        } else {
            // The crashes fall before, in and after a round of upkeep.
            tokio::time::sleep(Duration::from_millis(round * 35)).await;
            server.kill();
            server.resume();
            client = server.connect().await;
        }
        let totals = exact(&client, "SELECT COUNT(*), SUM(n) FROM events").await;
        assert_eq!(totals, format!("{sent} {}", u64::from(sent) * u64::from(sent - 1) / 2));
        exact(&client, &format!("{BY_SITE} ORDER BY 1, 2")).await;
        exact(&client, "SELECT SUM(n) FROM events WHERE ts > '2022-08-01 02:11:00'").await;
    }
    let covered = client.run(&format!("ALTER PROJECTION p REFRESH; {REQUIRED}; EXPLAIN REWRITE {BY_SITE}")).await;
    assert!(covered.contains("0 rows of the tail and 0 of the base"), "{covered}");
}

#[tokio::test]
async fn expired_records_keep_their_slices_and_unread_ones_are_missed_aloud() {
    let (broker, mut server) = (Broker::start(1), serve());
    let client = server.connect().await;
    broker.declare(&client, COLUMNS, "'topic' = 'events'").await;
    client.run(&format!("CREATE PROJECTION p AS {HOURLY}")).await;
    for hour in 0..8 {
        broker.fill(hour);
        client.run("ALTER PROJECTION p REFRESH").await;
    }
    let count = "SELECT COUNT(*) FROM events";
    assert!(exact(&client, count).await.parse::<u32>().unwrap() < 60);
    assert_eq!(client.run(&format!("{REQUIRED}; {ARCHIVE}; {count}")).await, "80");
    assert!(complaint(&client, "ALTER PROJECTION p REBUILD").await.contains("would lose slices"));

    // Another way of reading recomputes what the topic has, and keeps the rest.
    client.run("ALTER PROJECTION p SUSPEND").await;
    broker.send("events", [(0, r#"{"ts": "2022-08-01 00:30:00"}"#.into())]);
    client.run("ALTER TABLE events SET ('json.ignore-parse-errors' = 'true'); ALTER PROJECTION p REFRESH").await;
    assert_eq!(client.run(count).await, "81");
    exact(&client, &format!("{HOURLY} ORDER BY 1")).await;

    (8..16).for_each(|hour| broker.fill(hour));
    server.restart();
    let client = server.connect().await;
    let said = complaint(&client, "ALTER PROJECTION p REFRESH").await;
    assert!(said.contains("position_lost: topic events, partition 0 has dropped the offsets 81 to"), "{said}");
    assert!(complaint(&client, &format!("{REQUIRED}; {count}")).await.contains("position_lost"));
    client.run("ALTER PROJECTION p REBUILD; ALTER PROJECTION p REFRESH").await;
    let kept: u32 = exact(&client, count).await.parse().unwrap();
    assert_eq!(client.run(&format!("{REQUIRED}; {ARCHIVE}; {count}")).await, (81 + kept).to_string());
}

#[tokio::test]
async fn another_topic_of_the_same_name_is_not_taken_for_the_old() {
    let (old, new, server) = (Broker::start(1), Broker::start(1), serve());
    let client = server.connect().await;
    old.send("events", (0..10).map(|n| (0, event(n))));
    new.send("events", (100..120).map(|n| (0, event(n))));
    old.declare(&client, COLUMNS, "'topic' = 'events'").await;
    client.run(&format!("CREATE PROJECTION p AS {BY_SITE}; ALTER PROJECTION p REFRESH")).await;
    client
        .run(&format!(
            "ALTER TABLE events SET ('properties.bootstrap.servers' = '{}')",
            new.cluster.bootstrap_servers()
        ))
        .await;
    assert!(complaint(&client, "ALTER PROJECTION p REFRESH").await.contains("made anew"));
    client.run("ALTER PROJECTION p REBUILD; ALTER PROJECTION p REFRESH").await;
    assert_eq!(exact(&client, "SELECT SUM(n) FROM events").await, "2190");
}

#[tokio::test]
async fn the_watermark_is_the_slowest_partitions_until_that_is_idle() {
    let (broker, server) = (Broker::start(2), serve());
    let client = server.connect().await;
    broker.declare(&client, COLUMNS, "'topic-pattern' = 'event.*'").await;
    client.run(&format!("CREATE PROJECTION p AS {HOURLY}")).await;
    let at = |hour: u32| format!(r#"{{"ts": "2022-08-01 {hour:02}:00:05"}}"#);
    let watermark = async || client.run("ALTER PROJECTION p REFRESH; SELECT watermark FROM sys.projections").await;
    broker.send("events", [(0, at(9))]);
    assert_eq!(watermark().await, "NULL");
    broker.send("events", [(1, at(3))]);
    assert_eq!(watermark().await, "2022-08-01 03:00:00");

    broker.cluster.create_topic("events-2", 1, 1).unwrap();
    broker.send("events-2", [(0, at(1))]);
    assert_eq!(watermark().await, "2022-08-01 01:00:00");
    assert_eq!(exact(&client, "SELECT COUNT(*) FROM events").await, "3");
    client.run("ALTER TABLE events SET ('scan.watermark.idle-timeout' = '100 ms')").await;
    eventually("all are idle", async || watermark().await == "2022-08-01 09:00:00").await;
}

#[tokio::test]
async fn metadata_start_up_modes_and_bad_records() {
    let (broker, server) = (Broker::start(2), serve());
    let client = server.connect().await;
    broker.send("events", (0..6).map(|n| (n as i32 % 2, event(n))));
    let headers = OwnedHeaders::new().insert(Header { key: "trace", value: Some("ab") });
    let last = BaseRecord::<(), _>::to("events")
        .partition(1)
        .payload(r#"{"n": 6}"#)
        .timestamp(1_659_359_100_000)
        .headers(headers);
    broker.producer.send(last).unwrap();
    broker.producer.send(BaseRecord::<_, ()>::to("events").partition(1).key("a tombstone")).unwrap();
    broker.send("events", []);
    let columns = "n INT, topic STRING METADATA, part INT METADATA FROM 'partition' VIRTUAL, `offset` BIGINT METADATA,
        at TIMESTAMP_LTZ(3) METADATA FROM 'timestamp', headers MAP<STRING, BYTES> METADATA";
    broker.declare(&client, columns, "'topic' = 'events'").await;
    assert_eq!(
        client.run("SELECT topic, part, `offset`, at, headers['trace'] FROM events WHERE n = 6").await,
        r"events 1 3 2022-08-01 13:05:00+00 \x6162"
    );

    let mut config = ClientConfig::new();
    let group: BaseConsumer =
        config.set("bootstrap.servers", broker.cluster.bootstrap_servers()).set("group.id", "g").create().unwrap();
    let mut committed = rdkafka::TopicPartitionList::new();
    committed.add_partition_offset("events", 1, rdkafka::Offset::Offset(3)).unwrap();
    group.commit(&committed, CommitMode::Sync).unwrap();
    client.run("CREATE PROJECTION p AS SELECT SUM(n) FROM events; ALTER PROJECTION p REFRESH").await;
    for (mode, sum) in [
        ("'group-offsets', 'properties.group.id' = 'g'", "12"),
        ("'specific-offsets', 'scan.startup.specific-offsets' = 'partition:0,offset:2;partition:1,offset:1'", "18"),
    ] {
        client.run(&format!("ALTER TABLE events SET ('scan.startup.mode' = {mode})")).await;
        assert_eq!(exact(&client, "SELECT SUM(n) FROM events").await, sum);
    }
    client.run("DROP TABLE events CASCADE").await;
    broker.declare(&client, "n INT", "'topic' = 'events', 'scan.startup.mode' = 'latest-offset'").await;
    assert_eq!(client.run("SELECT COUNT(*) FROM events").await, "0");
    assert_eq!(client.state("CREATE PROJECTION p AS SELECT SUM(n) FROM events").await, "0A000");

    broker.send("events", [(0, "{\"n\": ".into()), (0, event(7))]);
    client
        .run("ALTER TABLE events RESET ('scan.startup.mode'); CREATE PROJECTION p AS SELECT SUM(n) FROM events")
        .await;
    for failing in ["SELECT * FROM events", "ALTER PROJECTION p REFRESH"] {
        let said = complaint(&client, failing).await;
        assert!(said.contains("topic events, partition 0, offset 3: column \"n\": malformed JSON"), "{said}");
    }
    client.run("ALTER TABLE events SET ('json.ignore-parse-errors' = 'true'); ALTER PROJECTION p REFRESH").await;
    assert_eq!(exact(&client, "SELECT SUM(n) FROM events").await, "28");
    assert_eq!(client.run("SELECT skipped FROM sys.projections").await, "1");
}

#[tokio::test]
async fn a_javas_properties_are_taken_and_their_secrets_kept() {
    let (broker, server) = (Broker::start(1), serve());
    let client = server.connect().await;
    let login = r#"'topic' = 'events', 'properties.security.protocol' = 'SASL_SSL', 'properties.sasl.mechanism' = 'SCRAM-SHA-512',
        'properties.sasl.jaas.config' = 'org.apache.kafka.common.security.scram.ScramLoginModule required username="a" password="hush";'"#;
    broker.declare(&client, "n INT", login).await;
    // The mock cluster speaks no TLS, which shows that the client does.
    let error = client.error("SELECT * FROM events").await;
    assert!(error.message().contains("sasl_ssl://"), "{error:?}");
    assert!(
        !format!("{error:?}{}", client.run("SHOW CREATE TABLE events; SELECT * FROM sys.queries").await)
            .contains("hush")
    );
    for (option, words) in [
        ("'properties.isolation.level' = 'read_uncommitted'", "not supported"),
        ("'properties.fetch.mn.bytes' = '1'", "fetch.mn"),
    ] {
        assert!(complaint(&client, &format!("ALTER TABLE events SET ({option})")).await.contains(words));
    }
}

#[tokio::test]
async fn the_tails_of_many_partitions_count_once() {
    let (broker, server) = (Broker::start(200), serve());
    let client = server.connect().await;
    broker
        .declare(
            &client,
            "site STRING, n BIGINT, ts TIMESTAMP(3)",
            "'topic' = 'events', 'scan.startup.mode' = 'earliest-offset'",
        )
        .await;
    let query = "SELECT COUNT(*), SUM(n) FROM events";
    broker.send("events", (0..300).map(|n| (n as i32 % 200, event(n))));
    client.run(&format!("CREATE PROJECTION p WITH ('max-lag' = '1 d') AS {query}")).await;
    client.run("ALTER PROJECTION p REFRESH; ALTER PROJECTION p SUSPEND").await;
    broker.send("events", (300..2000).map(|n| (if n < 490 { n as i32 % 200 } else { 7 }, event(n))));
    assert_eq!(exact(&client, query).await, "2000 1999000");
}

#[test]
fn avro_and_keys_agree_with_outside_libraries() {
    if crate::drivers::python_with("confluent_kafka.schema_registry.avro, fastavro, psycopg").is_none() {
        return;
    }
    let (broker, server, certificates) = (Broker::start(1), serve(), tempfile::tempdir().unwrap());
    for topic in ["copied", "keyed", "by_1", "by_4"] {
        broker.cluster.create_topic(topic, 4, 1).unwrap();
    }
    std::fs::create_dir(certificates.path().join("other")).unwrap();
    ["", "other"].into_iter().for_each(|place| hopgate_sql_tests::tls::issue(&certificates.path().join(place)));
    let mut program = server.program("python3");
    program.arg("-B").arg(crate::repository("sql-tests/clients/test_topics.py"));
    let output = program.arg(broker.cluster.bootstrap_servers()).arg(certificates.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
