//! What each role may do and see. With no password set, a role's name is enough to act as it.

use hopgate_sql_tests::{Client, Server};
use serde_json::json;

use crate::rest::Http;
use crate::{BY_SITE, EVENTS, REQUIRED, serve};

const DENIED: &str = "42501";
const TOTAL: &str = "SELECT SUM(n) FROM events";

/// A server with `events` and a projection on it, its admin, and `ann`, who has been granted nothing.
async fn team() -> (Server, Client, Client) {
    let server = serve();
    let admin = server.connect().await;
    admin
        .run(&format!(
            "{EVENTS}; INSERT INTO events VALUES ('eu', 1, '2022-08-01 11:01:00'), ('us', 2, '2022-08-01 11:02:00')"
        ))
        .await;
    admin
        .run(&format!("CREATE PROJECTION by_site AS {BY_SITE}; ALTER PROJECTION by_site REFRESH; CREATE USER ann"))
        .await;
    let ann = server.log_in("ann", "").await.unwrap();
    (server, admin, ann)
}

#[tokio::test]
async fn each_statement_needs_its_privilege() {
    let (mut server, admin, ann) = team().await;
    let statements = [
        ("SELECT", "SELECT 1 WHERE EXISTS (SELECT * FROM events)"),
        ("SELECT", "SELECT * FROM by_site"),
        ("SELECT", "EXPLAIN REWRITE SELECT COUNT(*) FROM events"),
        ("SELECT", "DESCRIBE by_site"),
        ("SELECT", "SHOW CREATE TABLE events"),
        ("INSERT", "INSERT INTO events (n) VALUES (3)"),
        ("INSERT, SELECT", "INSERT INTO events SELECT * FROM events"),
        ("UPDATE, SELECT", "UPDATE events SET n = 1"),
        ("DELETE, SELECT", "DELETE FROM events WHERE n = 0"),
        ("INSERT, DELETE", "INSERT OVERWRITE events (n) VALUES (3)"),
        ("TRUNCATE", "TRUNCATE events"),
    ];
    for (needed, sql) in statements {
        assert_eq!(ann.state(sql).await, DENIED, "{sql}");
        for missing in needed.split(", ").filter(|_| !sql.starts_with("SHOW")) {
            admin.run(&format!("GRANT ALL ON events TO ann; REVOKE {missing} ON TABLE events FROM ann")).await;
            assert_eq!(ann.state(sql).await, DENIED, "{sql} without {missing}");
        }
        admin.run(&format!("REVOKE ALL ON events FROM ann; GRANT {needed} ON events TO ann")).await;
        ann.run(sql).await;
        admin.run("REVOKE ALL PRIVILEGES ON events FROM ann").await;
    }
    assert_eq!(ann.state("COPY events TO STDOUT").await, DENIED);
    assert_eq!(ann.copy("COPY events (n) FROM STDIN", ["1\n"]).await.unwrap_err().code().unwrap().code(), DENIED);

    admin.run("GRANT ALL ON events TO ann").await;
    server.restart();
    let ann = server.log_in("ann", "").await.unwrap();
    assert_eq!(ann.run("SELECT COUNT(*) FROM events").await, "0");
    for sql in [
        "DROP TABLE events CASCADE",
        "ALTER TABLE events ADD c INT",
        "ALTER TABLE events OWNER TO ann",
        "ALTER PROJECTION by_site SUSPEND",
        "ALTER PROJECTION by_site REFRESH",
        "DROP PROJECTION by_site",
        "GRANT SELECT ON events TO PUBLIC",
        "GRANT CREATE ON SCHEMA public TO ann",
        "GRANT admin TO ann",
        "CREATE TABLE mine (n INT)",
        "CREATE SCHEMA mine",
        "CREATE ROLE friend",
        "ALTER ROLE ann SUPERUSER",
        "ALTER ROLE ann QUERY LIMIT 1000",
        "ALTER ROLE admin PASSWORD 'mine'",
        "DROP ROLE admin",
    ] {
        assert_eq!(ann.state(sql).await, DENIED, "{sql}");
    }
}

#[tokio::test]
async fn a_cached_plan_or_a_prepared_statement_gives_nothing_away() {
    let (_server, admin, ann) = team().await;
    for client in [&admin, &ann] {
        client.run(REQUIRED).await;
    }
    assert_eq!(admin.run(&format!("{TOTAL}; {TOTAL}")).await, "3\n3");
    assert_eq!(admin.last_plan().await, "cached");
    assert_eq!(ann.state(TOTAL).await, DENIED);

    admin.run("CREATE ROLE readers; CREATE ROLE staff IN ROLE readers; GRANT staff TO ann; GRANT SELECT ON events TO readers").await;
    assert_eq!(admin.state("GRANT ann TO readers").await, "0LP01");
    let statement = ann.driver.prepare(TOTAL).await.unwrap();
    assert_eq!(ann.run(&format!("{TOTAL}; {TOTAL}")).await, "3\n3");
    assert_eq!(ann.last_plan().await, "cached");
    admin.run("REVOKE SELECT ON events FROM ann").await;
    assert_eq!(admin.notices()[0].message(), "role \"ann\" still has SELECT on \"events\"");
    admin.run("REVOKE readers FROM staff").await;
    assert_eq!(ann.state(TOTAL).await, DENIED);
    assert_eq!(ann.try_prepared(&statement, &[]).await.unwrap_err().code().unwrap().code(), DENIED);
}

#[tokio::test]
async fn a_role_sees_only_its_own_part_of_the_server() {
    let (server, admin, ann) = team().await;
    admin.run("CREATE SCHEMA vault; CREATE TABLE vault.salaries (n INT); SELECT 'admins own words'").await;
    let everything = "SELECT * FROM sys.tables; SELECT * FROM sys.projections; SELECT * FROM sys.connections; SHOW TABLES;
        SHOW PROJECTIONS; SHOW DATABASES; SELECT * FROM pg_class; SELECT * FROM pg_namespace; SELECT * FROM pg_matviews;
        SELECT * FROM information_schema.columns, sys.connections; SELECT * FROM pg_stat_activity; SELECT * FROM sys.queries";
    let seen_by = async |client: &Client, role| {
        let mut seen = client.run(everything).await + &format!("{:?}", client.error("SELECT * FROM event").await);
        for route in ["/tables", "/projections", "/connections", "/queries"] {
            seen += &Http::new(&server, role, "").get(route).await.1.to_string();
        }
        ["events", "by_site", "vault", "salaries", "own words", " test "].map(|word| seen.contains(word))
    };
    assert_eq!(seen_by(&ann, "ann").await, [false; 6]);
    assert_eq!(seen_by(&admin, "admin").await, [true; 6]);

    let (api, pid) = (Http::new(&server, "ann", ""), admin.run("SELECT pg_backend_pid()").await);
    assert_eq!(ann.state(&format!("SELECT pg_terminate_backend({pid})")).await, DENIED);
    assert_eq!(ann.state("SELECT * FROM vault.guess").await, DENIED);
    assert_eq!(api.get("/projections/by_site/history").await.0, 403);
    assert_eq!(api.post("/explain", json!({"sql": TOTAL})).await.0, 403);
    admin.run("GRANT SELECT ON events TO PUBLIC").await;
    assert_eq!(api.get("/projections/by_site").await.0, 200);
    assert_eq!(api.post("/projections/by_site/suspend", json!({})).await.0, 403);
}

#[tokio::test]
async fn a_view_reads_with_its_owners_privileges_and_hides_what_is_behind_it() {
    let (_server, admin, ann) = team().await;
    admin.run("CREATE VIEW europe AS SELECT n, ts FROM events WHERE site = 'eu'; GRANT SELECT ON europe TO ann").await;
    admin.run("GRANT CREATE ON SCHEMA public TO ann; ALTER ROLE ann SET 'table.optimizer.materialization-enabled' = 'true'").await;
    ann.run("SET 'table.optimizer.materialization-enabled' = 'true'").await;
    assert_eq!(ann.run("SELECT SUM(n) FROM europe; SELECT MAX(n) FROM europe").await, "1\n1");
    let notices = format!("{:?}", ann.notices());
    assert!(notices.contains("missing_aggregate") && !notices.contains("by_site"), "{notices}");
    assert_eq!(ann.run("SELECT projection FROM sys.queries WHERE reason = 'used'").await, "NULL");
    for sql in [
        "EXPLAIN SELECT * FROM europe",
        "CREATE PROJECTION mine AS SELECT SUM(n) FROM europe",
        "CREATE VIEW mine AS SELECT * FROM events",
        "CREATE OR REPLACE VIEW europe AS SELECT 1 AS n",
        "CREATE TABLE mine (line STRING) WITH ('connector' = 'filesystem', 'path' = 'x', 'format' = 'csv')",
    ] {
        assert_eq!(ann.state(sql).await, DENIED, "{sql}");
    }

    admin.run("GRANT SELECT ON events TO ann").await;
    assert_eq!(ann.run("CREATE VIEW mine AS SELECT * FROM events; SELECT COUNT(*) FROM mine").await, "2");
    admin.run("REVOKE SELECT ON events FROM ann").await;
    assert_eq!(ann.state("SELECT COUNT(*) FROM mine").await, DENIED);
    assert_eq!(admin.state("DROP ROLE ann").await, "2BP01");
    assert_eq!(admin.run("ALTER VIEW mine OWNER TO admin; DROP ROLE ann; SELECT COUNT(*) FROM mine").await, "2");
}

#[tokio::test]
async fn a_dashboards_role_gets_projections_by_its_settings() {
    let (server, admin, _) = team().await;
    assert_eq!(admin.state("ALTER ROLE ann SET materialization = on").await, "42704");
    admin
        .run("ALTER ROLE ann SET 'table.optimizer.materialization-enabled' = 'true'; GRANT SELECT ON events TO ann")
        .await;
    let ann = server.log_in("ann", "").await.unwrap();
    assert_eq!(
        ann.run(&format!("RESET ALL; {TOTAL}; SELECT projection FROM sys.queries WHERE reason = 'used'")).await,
        "3\nby_site"
    );

    let marked = "SELECT /*+ OPTIONS('table.optimizer.materialization.sub-query'='true') */ MAX(n) FROM events";
    assert_eq!(ann.run(&format!("{marked}; SELECT COUNT(*) FROM sys.projections")).await, "2\n1");
    assert!(ann.notices().iter().any(|it| it.message().contains("not registered: permission denied")));
    admin.run("GRANT CREATE ON SCHEMA public TO ann").await;
    assert_eq!(ann.run(&format!("{marked}; SELECT COUNT(*) FROM sys.projections")).await, "2\n2");
}

#[tokio::test]
async fn grants_on_a_schema_reach_its_tables_and_go_with_it() {
    let (_server, admin, ann) = team().await;
    admin.run("CREATE SCHEMA s; CREATE TABLE s.old (n INT); GRANT SELECT ON ALL TABLES IN SCHEMA s TO ann").await;
    assert_eq!(admin.notices()[0].hint(), Some("Run GRANT USAGE ON SCHEMA s TO ann."));
    assert_eq!(ann.state("SELECT * FROM s.old").await, DENIED);
    admin.run("GRANT USAGE ON SCHEMA s TO ann; CREATE TABLE s.new (n INT)").await;
    assert_eq!(ann.run("SELECT COUNT(*) FROM s.old").await, "0");
    assert_eq!(ann.state("SELECT * FROM s.new").await, DENIED);
    admin.run("GRANT SELECT ON SCHEMA s TO ann; CREATE TABLE s.newer (n INT)").await;
    assert_eq!(ann.run("SELECT COUNT(*) FROM s.new, s.newer").await, "0");
    admin.run("DROP SCHEMA s CASCADE; CREATE SCHEMA s; CREATE TABLE s.old (n INT)").await;
    assert_eq!(ann.state("SELECT * FROM s.old").await, DENIED);
}

#[tokio::test]
async fn a_stored_query_keeps_the_tables_that_its_search_path_found() {
    let (mut server, admin, _) = team().await;
    admin
        .run(&format!(
            "CREATE SCHEMA s; SET search_path = s, public; CREATE VIEW v AS {TOTAL}; CREATE PROJECTION p AS {TOTAL}"
        ))
        .await;
    assert_eq!(admin.run(&format!("CREATE TABLE events (n INT); {TOTAL}; SELECT * FROM v")).await, "NULL\n3");
    server.restart();
    assert_eq!(server.connect().await.run("ALTER PROJECTION s.p REFRESH; SELECT * FROM s.v, s.p").await, "3 3");
}
