//! The kafka connector, against a broker that changes its leader, compacts, and asks for a login.

use std::sync::Arc;

use hopgate_sql_tests::{Server, eventually, tls};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig, crypto};

use crate::broker::ScriptedBroker;
use crate::jobs::until;
use crate::{BINARY, complaint, exact, serve};

const COUNT: &str = "SELECT COUNT(*) FROM events";
const COPY: &str = "CREATE TABLE copy (n INT); SET 'execution.checkpointing.interval' = '50 ms'; INSERT INTO copy SELECT n FROM events";

fn numbers(range: std::ops::Range<u32>) -> Vec<Option<String>> {
    range.map(|n| Some(n.to_string())).collect()
}

#[tokio::test]
async fn a_new_leaders_early_end_is_not_believed() {
    let (broker, server) = (ScriptedBroker::start(None), serve());
    let client = server.connect().await;
    let arrive = |records, known| {
        broker.events(|it| it.next_leader_knows = (it.records.extend::<Vec<_>>(records), Some(known)).1)
    };
    client
        .run(&format!("{}; CREATE PROJECTION p AS {COUNT}; ALTER PROJECTION p REFRESH", broker.table("events", "")))
        .await;
    arrive(numbers(0..11), 6);
    client.run("ALTER PROJECTION p REFRESH; ALTER PROJECTION p SUSPEND").await;
    assert_eq!(exact(&client, COUNT).await, "11");
    arrive(Vec::new(), 6);
    assert_eq!(client.run(COUNT).await, "11");
    client.run(&format!("DROP PROJECTION p; {COPY}")).await;
    until(&client, "SELECT COUNT(*) FROM copy", "11").await;
    // The last offsets have no records, so no record shows that the end has come.
    arrive([numbers(11..20), vec![None; 2]].concat(), 14);
    until(&client, "SELECT COUNT(*) FROM copy", "20").await;
    assert_eq!(client.run(COUNT).await, "20");
}

#[tokio::test]
async fn a_projection_needs_a_topic_that_is_known_not_to_be_compacted() {
    let (broker, mut server) = (ScriptedBroker::start(None), serve());
    let client = server.connect().await;
    broker.events(|it| it.records = numbers(0..10));
    broker.cluster().refuses_to_describe = true;
    client.run(&format!("{}; CREATE PROJECTION p AS {COUNT}", broker.table("events", ""))).await;
    assert!(complaint(&client, "ALTER PROJECTION p REFRESH").await.contains("does not say whether"));
    client.run("ALTER TABLE events SET ('topic.cleanup-policy' = 'delete'); ALTER PROJECTION p REFRESH").await;
    assert_eq!(exact(&client, COUNT).await, "10");

    broker.cluster().refuses_to_describe = false;
    broker.events(|it| (it.is_compacted, it.records[3]) = (true, None));
    eventually("it fails", async || client.run("SELECT error FROM sys.projections").await.contains("is compacted"))
        .await;
    server.stop();
    broker.events(|it| it.is_compacted = false);
    server.resume();
    let client = server.connect().await;
    client.run("ALTER PROJECTION p REFRESH").await;
    assert_eq!(exact(&client, COUNT).await, "9");
}

#[tokio::test]
async fn a_topic_that_was_made_anew_stops_jobs_and_projections() {
    for (is_stopped, more) in [(false, 3), (true, 3), (true, 0)] {
        let (broker, mut server) = (ScriptedBroker::start(None), serve());
        let client = server.connect().await;
        broker.events(|it| it.records = numbers(0..5));
        client
            .run(&format!(
                "{}; {COPY}; CREATE PROJECTION p AS {COUNT}; ALTER PROJECTION p REFRESH",
                broker.table("events", "")
            ))
            .await;
        until(&client, "SELECT COUNT(*) FROM copy", "5").await;
        is_stopped.then(|| server.stop());
        broker.events(|it| it.records = numbers(100..105 + more));
        is_stopped.then(|| server.resume());
        let client = server.connect().await;
        for table in ["sys.jobs", "sys.projections"] {
            eventually(table, async || client.run(&format!("SELECT error FROM {table}")).await.contains("made anew"))
                .await;
        }
        assert_eq!(client.run("SELECT MAX(n) FROM copy").await, "4");
    }
}

#[tokio::test]
async fn a_start_within_a_topic_does_not_hold_for_one_that_was_made_anew() {
    for start in ["'scan.startup.mode' = 'latest-offset'", "'properties.group.id' = 'shared'"] {
        let (broker, server) = (ScriptedBroker::start(None), serve());
        let client = server.connect().await;
        broker.events(|it| (it.records, it.committed) = (numbers(0..5), Some(5)));
        client.run(&format!("{}; {COPY}", broker.table("events", &format!(", {start}")))).await;
        broker.events(|it| it.records = numbers(100..110));
        eventually(start, async || client.run("SELECT error FROM sys.jobs").await.contains("made anew")).await;
        assert_eq!(client.try_rows(COUNT).await.is_err(), start.contains("group"));
    }
}

#[tokio::test]
async fn a_groups_offsets_are_read_once() {
    let (broker, mut server) = (ScriptedBroker::start(None), serve());
    broker.events(|it| (it.records, it.committed) = (numbers(0..10), Some(3)));
    let table = broker.table("events", ", 'properties.group.id' = 'shared'");
    assert_eq!(server.connect().await.run(&format!("{table}; {COUNT}")).await, "7");
    broker.events(|it| it.committed = Some(8));
    server.restart();
    let client = server.connect().await;
    assert_eq!(
        client.run(&format!("{COUNT}; ALTER TABLE events SET ('csv.null-literal' = 'NA'); {COUNT}")).await,
        "7\n7"
    );
    assert_eq!(client.run(&format!("DROP TABLE events; {table}; {COUNT}")).await, "2");
}

#[tokio::test]
async fn an_insert_names_a_wrong_password_and_a_missing_topic() {
    let (broker, server) = (ScriptedBroker::start(None), serve());
    let client = server.connect().await;
    for (topic, password, cause) in
        [("events", "wrong", "Invalid username or password"), ("nowhere", "right", "Unknown topic")]
    {
        let login = format!(
            ", 'properties.security.protocol' = 'SASL_PLAINTEXT', 'properties.sasl.mechanism' = 'PLAIN',
             'properties.sasl.jaas.config' = 'PlainLoginModule required username=\"a\" password=\"{password}\";'"
        );
        let said =
            complaint(&client, &format!("{}; INSERT INTO {topic} VALUES (1)", broker.table(topic, &login))).await;
        assert!(said.contains(cause), "{said}");
    }
}

#[tokio::test]
async fn a_pem_key_store_is_shown_to_a_broker_that_the_system_trusts() {
    let mut server = Server::stopped(BINARY, &["serve"]);
    tls::issue(server.directory());
    let [authority, certificate, key, store] =
        ["authority", "certificate", "key", "store"].map(|it| server.directory().join(format!("{it}.pem")));
    std::fs::write(&store, [&key, &certificate].map(|it| std::fs::read(it).unwrap()).concat()).unwrap();
    let (mut roots, provider) = (RootCertStore::empty(), Arc::new(crypto::aws_lc_rs::default_provider()));
    roots.add(CertificateDer::from_pem_file(&authority).unwrap()).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap();
    let config = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let (chain, key) =
        (vec![CertificateDer::from_pem_file(certificate).unwrap()], PrivateKeyDer::from_pem_file(key).unwrap());
    let broker =
        ScriptedBroker::start(Some(config.with_client_cert_verifier(clients).with_single_cert(chain, key).unwrap()));
    broker.events(|it| it.records = numbers(0..3));
    let options = format!(
        ", 'properties.security.protocol' = 'SSL', 'properties.ssl.keystore.type' = 'PEM', 'properties.ssl.keystore.location' = '{}'",
        store.display()
    );
    server.resume();
    let said = complaint(&server.connect().await, &format!("{}; {COUNT}", broker.table("events", &options))).await;
    assert!(said.contains("certificate"), "{said}");
    server.variables.push(("SSL_CERT_FILE", authority.display().to_string()));
    server.restart();
    assert_eq!(server.connect().await.run(COUNT).await, "3");
}
