//! Projections over joins, with the rest of the product: sources, roles, retention, lag and tables of some size.

use hopgate_sql_tests::{Client, Deployment, Server, eventually};
use serde_json::json;

use crate::cdc::copying;
use crate::database::Database;
use crate::housekeeping::files;
use crate::jobs::until;
use crate::kafka::{Broker, event};
use crate::rest::Http;
use crate::{BINARY, REQUIRED, complaint, exact, serve};

const STAR: &str = "CREATE TABLE orders (customer INT, amount INT, ts TIMESTAMP(3));
    CREATE TABLE customers (id INT, segment STRING, PRIMARY KEY (id) NOT ENFORCED);
    INSERT INTO orders VALUES (1, 1, '2000-01-01'), (1, 10, '2999-01-01'), (2, 100, '2999-01-01');
    INSERT INTO customers VALUES (1, 'home'), (2, 'shop')";
const DAILY: &str = "SELECT date_trunc('day', ts), segment, SUM(amount)
    FROM orders JOIN customers c ON customer = c.id GROUP BY 1, 2";
const BY_SEGMENT: &str =
    "SELECT segment, SUM(amount) FROM orders JOIN customers c ON customer = c.id GROUP BY segment ORDER BY segment";
const MOVE: &str = "INSERT INTO customers VALUES (1, 'shop')";

async fn star() -> (Server, Client) {
    let server = serve();
    let client = server.connect().await;
    client.run(&format!("{STAR}; CREATE PROJECTION p AS {DAILY}; ALTER PROJECTION p REFRESH")).await;
    (server, client)
}

#[tokio::test]
async fn a_change_in_mariadb_moves_facts_between_groups_in_the_next_answer() {
    let (Some(database), server) = (Database::mariadb(), serve()) else { return };
    database.run(
        "CREATE TABLE customers (id INT PRIMARY KEY, segment VARCHAR(9));
         CREATE TABLE orders (customer INT, amount INT);
         INSERT INTO customers VALUES (1, 'home'), (2, 'shop')",
    );
    let (client, orders) = (server.connect().await, "INSERT INTO orders VALUES (1, 1), (1, 10), (2, 100), (3, 1000)");
    database.run(orders);
    client.run(&format!("CREATE TABLE orders (customer INT, amount INT); {orders}")).await;
    client.run(&copying(&database, "customers", "id INT, segment STRING", "")).await;
    let sums = BY_SEGMENT.replace(" ORDER BY segment", "");
    client.run(&format!("RESET ALL; CREATE PROJECTION p AS {sums}; ALTER PROJECTION p REFRESH")).await;
    for (change, expected) in [
        ("UPDATE customers SET segment = 'club' WHERE id = 2", "club 100\nhome 11"),
        ("INSERT INTO customers VALUES (3, 'home')", "club 100\nhome 1011"),
        ("UPDATE customers SET segment = IF(id = 1, 'club', 'shop')", "club 11\nshop 1100"),
        ("DELETE FROM customers WHERE id = 2", "club 11\nshop 1000"),
    ] {
        assert_eq!(database.run(&format!("{change}; {BY_SEGMENT}")), expected);
        let all = "SELECT * FROM customers ORDER BY id";
        until(&client, all, &database.run(all)).await;
        assert_eq!(client.run(&format!("{REQUIRED}; {BY_SEGMENT}")).await, expected);
        // From the second change on, upkeep cannot be what makes the answer right.
        client.run("RESET ALL; ALTER PROJECTION p SUSPEND").await;
    }
}

#[tokio::test]
async fn facts_in_kafka_follow_their_dimension_through_a_crash() {
    let (broker, mut server) = (Broker::start(2), serve());
    let mut client = server.connect().await;
    let sums = "SELECT region, COUNT(*), SUM(n), MAX(n) FROM sites JOIN events USING (site) GROUP BY region";
    client
        .run(&format!(
            "CREATE TABLE events (site STRING, n BIGINT) WITH ({}, 'topic' = 'events', 'format' = 'json');
             CREATE TABLE sites (site STRING, region STRING, PRIMARY KEY (site) NOT ENFORCED);
             INSERT INTO sites VALUES ('s0', 'r0'); CREATE PROJECTION p AS {sums}; ALTER PROJECTION p REFRESH",
            broker.options()
        ))
        .await;
    for round in 0..6 {
        broker.send("events", (round * 30..round * 30 + 30).map(|n| (n as i32 % 2, event(n))));
        client.run(&format!("INSERT INTO sites VALUES ('s{}', 'r{}')", round % 3, round % 2)).await;
        if round == 3 {
            server.kill();
            server.resume();
            client = server.connect().await;
        }
        exact(&client, &format!("{sums} ORDER BY region")).await;
        client.run(&format!("ALTER PROJECTION p {}", ["REFRESH", "SUSPEND", "RESUME"][round as usize % 3])).await;
    }
    assert_eq!(exact(&client, &format!("{sums} ORDER BY region")).await, "r0 60 5370 178\nr1 120 10740 179");
}

#[tokio::test]
async fn an_expired_slice_keeps_the_dimension_as_it_was_and_says_so() {
    let (mut server, client) = star().await;
    client.run("ALTER TABLE orders SET ('retention' = '1 s')").await;
    until(&client, "SELECT COUNT(*) FROM orders", "2").await;
    let archive = async |client: &Client| {
        let level = "SET 'table.optimizer.materialization.consistency' = 'archive'";
        let rows = client.run(&format!("{REQUIRED}; {level}; {BY_SEGMENT}")).await;
        (rows, client.notices().iter().any(|it| it.message().contains("their dimensions")))
    };
    client.run("ALTER PROJECTION p REFRESH; ALTER PROJECTION p SUSPEND; INSERT INTO customers VALUES (3, 'new')").await;
    assert_eq!(archive(&client).await, ("home 11\nshop 100".into(), false), "no fact has the new key");
    client.run(MOVE).await;
    for step in ["", "ALTER PROJECTION p REFRESH", "ALTER PROJECTION p REBUILD; ALTER PROJECTION p REFRESH"] {
        server.restart();
        let client = server.connect().await;
        client.run(step).await;
        assert_eq!(archive(&client).await, ("home 1\nshop 110".into(), true), "after {step}");
        assert_eq!(exact(&client, BY_SEGMENT).await, "shop 110");
    }
}

#[tokio::test]
async fn a_change_to_a_dimension_counts_as_lag_and_a_bounded_answer_may_lack_it() {
    let (_server, client) = star().await;
    client.run(&format!("ALTER PROJECTION p SUSPEND; {MOVE}")).await;
    assert_eq!(client.run("SELECT lag_seconds > 0 FROM sys.projections").await, "t");
    let with =
        |setting: &str| format!("RESET ALL; {REQUIRED}; SET 'table.optimizer.materialization.{setting}; {BY_SEGMENT}");
    assert_eq!(client.run(&with("consistency' = 'bounded'")).await, "home 11\nshop 100");
    assert!(complaint(&client, &with("max-lag' = '0 s'")).await.contains("lag_exceeded"));
    client.run("ALTER PROJECTION p REFRESH").await;
    assert_eq!(client.run(&with("max-lag' = '0 s'")).await, "shop 111");
}

#[tokio::test]
async fn every_table_of_a_join_needs_its_privilege() {
    let (server, admin) = star().await;
    admin.run("CREATE USER ann; GRANT CREATE ON SCHEMA public TO ann").await;
    let ann = server.log_in("ann", "").await.unwrap();
    let statements = ["SELECT * FROM p", "DESCRIBE p", BY_SEGMENT, &format!("CREATE PROJECTION own AS {DAILY}")];
    for table in ["customers", "orders"] {
        admin.run(&format!("REVOKE SELECT ON orders, customers FROM ann; GRANT SELECT ON {table} TO ann")).await;
        for sql in statements {
            assert_eq!(ann.state(sql).await, "42501", "{sql} with only {table}");
        }
        assert_eq!(ann.run("SELECT name FROM sys.projections").await, "");
    }
    let told = ann.run("EXPLAIN REWRITE SELECT customer, SUM(amount) FROM orders GROUP BY 1").await;
    assert!(!told.contains("segment"), "{told}");
    admin.run("GRANT SELECT ON customers TO ann").await;
    assert_eq!(exact(&ann, BY_SEGMENT).await, "home 11\nshop 100");
    ann.run(&format!("{REQUIRED}; {BY_SEGMENT}")).await;
    admin.run("REVOKE SELECT ON customers FROM ann").await;
    assert_eq!(ann.state(BY_SEGMENT).await, "42501", "a cached plan is no way round");
}

#[tokio::test]
async fn a_projection_made_by_rest_follows_what_another_gateway_writes() {
    let deployment = Deployment::start(BINARY, &[]);
    let (writer, reader) = (deployment.gateways[0].connect().await, deployment.gateways[1].connect().await);
    writer.run(STAR).await;
    let http = Http::new(&deployment.gateways[0], "admin", "");
    assert_eq!(http.post("/projections", json!({"name": "p", "sql": DAILY})).await.0, 201);
    writer.run("ALTER PROJECTION p REFRESH").await;
    for (change, expected) in [
        (MOVE, "shop 111"),
        ("ALTER PROJECTION p SUSPEND; UPDATE customers SET segment = 'club' WHERE id = 2", "club 100\nshop 11"),
        ("DELETE FROM customers WHERE id = 1; INSERT INTO orders VALUES (2, 5, NULL)", "club 105"),
        ("ALTER PROJECTION p RESUME; ALTER PROJECTION p REFRESH", "club 105"),
    ] {
        writer.run(change).await;
        assert_eq!(reader.run(&format!("{REQUIRED}; {BY_SEGMENT}")).await, expected, "{change}");
    }
    writer.run(MOVE).await;
    until(&reader, "RESET ALL; SELECT lag_seconds FROM sys.projections", "0").await;
    assert_eq!(exact(&reader, BY_SEGMENT).await, "club 105\nshop 11");
}

/// 300,000 orders of 3,000 customers, and a projection by day and segment.
async fn large_star() -> (Server, Client) {
    let server = Server::start(BINARY, &["serve", "--vacuum-grace", "0 s"]);
    let client = server.connect().await;
    client
        .run(&format!(
            "{STAR}; CREATE TABLE numbers (i INT) WITH (
                 'connector' = 'datagen', 'fields.i.kind' = 'sequence', 'fields.i.start' = '0', 'fields.i.end' = '299999');
             INSERT INTO orders SELECT i * 7 % 3001, i % 10, TO_TIMESTAMP_LTZ(i * 3, 0) FROM numbers;
             INSERT INTO customers SELECT i, 's' || (i % 7) FROM numbers WHERE i < 3000;
             CREATE PROJECTION p AS {DAILY}; ALTER PROJECTION p REFRESH"
        ))
        .await;
    (server, client)
}

#[tokio::test]
async fn one_changed_row_costs_no_backfill_and_a_change_to_all_leaves_the_plain_query() {
    let (_server, client) = large_star().await;
    let (explain, enabled) = (format!("EXPLAIN REWRITE {BY_SEGMENT}"), REQUIRED.split(';').next().unwrap());
    client.run(&format!("ALTER PROJECTION p SUSPEND; {MOVE}")).await;
    let told = client.run(&format!("{enabled}; {explain}")).await;
    assert!(told.starts_with("p used") && told.contains("0 rows of the tail and 0 of the base table"), "{told}");
    let moved = exact(&client, BY_SEGMENT).await;

    // Upkeep keeps the file of the slices that have not changed, and adds the others.
    let location = client.run("SELECT location FROM sys.projections").await;
    let before = files(location.as_ref(), ".parquet");
    client.run("ALTER PROJECTION p REFRESH").await;
    let last = files(&std::path::Path::new(&location).join("_delta_log"), ".json").into_iter().max();
    let commit = std::fs::read_to_string(last.unwrap()).unwrap();
    let is_added = |line: &str| {
        before.iter().any(|it| line.starts_with("{\"add\"") && line.contains(it.file_name().unwrap().to_str().unwrap()))
    };
    assert!(commit.lines().any(is_added), "{commit}");
    assert_eq!(exact(&client, BY_SEGMENT).await, moved);

    client.run("UPDATE customers SET segment = 't' || (id % 3)").await;
    let told = client.run(&format!("{enabled}; {explain}")).await;
    assert!(told.starts_with("p costlier"), "{told}");
    let regrouped = exact(&client, BY_SEGMENT).await;
    client.run("ALTER PROJECTION p REFRESH").await;
    assert_eq!((exact(&client, BY_SEGMENT).await, regrouped.lines().count()), (regrouped.clone(), 3));
}

#[tokio::test]
async fn a_suspended_projection_keeps_the_old_dimension_from_compaction_and_vacuum() {
    let (mut server, client) = large_star().await;
    client.run("ALTER PROJECTION p SUSPEND").await;
    for id in 0..12 {
        client.run(&format!("INSERT INTO customers VALUES ({id}, 'moved')")).await;
    }
    client.run("INSERT OVERWRITE customers SELECT * FROM customers WHERE id <> 20").await;
    server.kill();
    server.resume();
    let client = server.connect().await;
    let location = client.run("SELECT location FROM sys.tables WHERE name = 'customers'").await;
    let count = || files(location.as_ref(), ".parquet").len();
    let told = client.run(&format!("{REQUIRED}; EXPLAIN REWRITE {BY_SEGMENT}")).await;
    assert!(told.contains("0 of the base table"), "{told}");
    let (expected, kept) = (exact(&client, BY_SEGMENT).await, count());
    client.run("ALTER PROJECTION p RESUME; ALTER PROJECTION p REFRESH").await;
    eventually("the old files are vacuumed", async || count() < kept).await;
    assert_eq!(exact(&client, BY_SEGMENT).await, expected);
}

#[tokio::test]
async fn advice_proposes_a_join_whose_key_has_too_many_values_to_be_kept() {
    let (_server, client) = large_star().await;
    let panel = "SELECT c.segment, SUM(o.amount * LENGTH(c.segment))
        FROM customers c, orders o WHERE o.customer = c.id AND c.segment <> 's1' GROUP BY 1 ORDER BY 1";
    client.run(&format!("DROP PROJECTION p; {panel}")).await;
    let advised = client.run("SELECT sql FROM sys.projection_advice WHERE kind = 'create'").await;
    assert!(advised.contains("JOIN public.customers"), "{advised}");
    client.run(&format!("{advised}; ALTER PROJECTION orders_advised_1 REFRESH")).await;
    assert_eq!(exact(&client, panel).await.lines().count(), 6);
}

#[tokio::test]
async fn a_dimensions_owner_has_no_say_and_a_query_that_leaves_it_out_takes_no_lock() {
    let (server, admin) = star().await;
    admin.run("CREATE USER ann; ALTER TABLE customers OWNER TO ann").await;
    assert_eq!(server.log_in("ann", "").await.unwrap().state("ALTER PROJECTION p SUSPEND").await, "42501");
    assert_eq!(admin.run(&format!("{REQUIRED}; BEGIN; {MOVE}; SELECT SUM(amount) FROM orders")).await, "111");
    server.connect().await.run("DELETE FROM customers WHERE id = 2").await;
    assert_eq!(admin.run(BY_SEGMENT).await, "shop 11", "a query that joins it sees the transaction's write");
}

#[tokio::test]
async fn no_error_shows_a_row_that_a_view_hides() {
    let server = serve();
    let admin = server.connect().await;
    admin
        .run(
            "CREATE TABLE facts (tenant STRING, code STRING); CREATE TABLE tenants (id INT, code STRING, PRIMARY KEY (id) NOT ENFORCED);
             INSERT INTO tenants VALUES (1, '5'), (20, 'secret'); CREATE VIEW small AS SELECT * FROM tenants WHERE id * 2 < 10;
             CREATE VIEW own AS SELECT f.* FROM facts f JOIN tenants t ON CAST(tenant AS INT) = t.id;
             CREATE PROJECTION p AS SELECT code, COUNT(*) FROM own GROUP BY code;
             CREATE TABLE uses (id INT); INSERT INTO uses VALUES (1), (20);
             CREATE PROJECTION q AS SELECT id, code, COUNT(*) FROM uses JOIN tenants USING (id) GROUP BY id, code;
             ALTER PROJECTION p REFRESH; ALTER PROJECTION q REFRESH; ALTER PROJECTION p SUSPEND;
             INSERT INTO facts VALUES ('1', '7'), ('2', 'secret'); CREATE USER ann; GRANT SELECT ON own, small, uses TO ann",
        )
        .await;
    let ann = server.log_in("ann", "").await.unwrap();
    assert_eq!(exact(&ann, "SELECT COUNT(*) FROM own WHERE code <> '1'").await, "1");
    for sql in [
        "SELECT COUNT(*) FROM own WHERE CAST(code AS INT) > 0",
        "SELECT COUNT(s.code) FROM uses u LEFT JOIN small s ON u.id = s.id AND CAST(s.code AS INT) > u.id",
    ] {
        assert_eq!(ann.run(&format!("RESET ALL; {sql}")).await, "1");
        let outcome = ann.try_rows(&format!("{REQUIRED}; {sql}")).await;
        assert!(outcome.as_ref().err().is_none_or(|it| it.code().unwrap().code() == "55000"), "{outcome:?}");
        assert!(!format!("{outcome:?}").contains("secret"), "{outcome:?}");
    }
}

#[tokio::test]
async fn a_fact_with_more_partners_than_fit_in_a_batch_counts_each_once() {
    let server = serve();
    let client = server.connect().await;
    let sums = "SELECT k, COUNT(*), SUM(i) FROM facts LEFT JOIN many ON k = i / 20000 AND i % 20000 < n GROUP BY k";
    client
        .run(&format!(
            "CREATE TABLE numbers (i INT) WITH (
                 'connector' = 'datagen', 'fields.i.kind' = 'sequence', 'fields.i.start' = '0', 'fields.i.end' = '59999');
             CREATE TABLE many (i INT); INSERT INTO many SELECT * FROM numbers;
             CREATE TABLE facts (k INT, n INT); INSERT INTO facts VALUES (0, 3), (1, 0), (2, 20000), (2, 1), (3, 1);
             CREATE PROJECTION p AS {sums}; ALTER PROJECTION p REFRESH"
        ))
        .await;
    assert_eq!(exact(&client, &format!("{sums} ORDER BY k")).await, "0 3 3\n1 1 NULL\n2 20001 1000030000\n3 1 NULL");
}
