//! `sys.projection_advice`.

use hopgate_sql_tests::{Client, Server};

use crate::jobs::until;
use crate::{BY_SITE, EVENTS, serve};

const DASHBOARD: [&str; 20] = [
    "SELECT date_trunc('minute', ts), COUNT(*) FROM views WHERE ts >= now() - INTERVAL '1' HOUR GROUP BY 1",
    "SELECT date_trunc('hour', ts), site, COUNT(*) FROM views GROUP BY 1, 2",
    "SELECT window_end, SUM(bytes) FROM TABLE(HOP(TABLE views, DESCRIPTOR(ts), INTERVAL '5' MINUTES, INTERVAL '1' HOUR)) WHERE site = 's1' GROUP BY window_end",
    "SELECT window_end, MAX(millis) FROM TABLE(CUMULATE(TABLE views, DESCRIPTOR(ts), INTERVAL '30' MINUTES, INTERVAL '1' DAY)) GROUP BY window_start, window_end",
    "SELECT FLOOR(ts TO DAY), COUNT(DISTINCT visitor) FROM views GROUP BY 1",
    "SELECT v.site, AVG(v.millis) AS mean FROM views v GROUP BY v.site HAVING COUNT(*) > 10 ORDER BY mean DESC, 1 LIMIT 3",
    "SELECT SUM(CASE WHEN status >= 500 THEN 1 ELSE 0 END) * 100.0 / COUNT(*) FROM views WHERE ts >= now() - INTERVAL '6' HOURS",
    "SELECT status, COUNT(*) FILTER (WHERE millis > 300) FROM views WHERE site IN ('s0', 's2') GROUP BY status",
    "SELECT CASE WHEN millis < 100 THEN 'fast' ELSE 'slow' END AS speed, COUNT(*) FROM views GROUP BY speed",
    "SELECT HOUR(ts), MIN(millis), MAX(millis) FROM views GROUP BY HOUR(ts)",
    "SELECT s.region, SUM(bytes) FROM views JOIN sites s ON views.site = s.name GROUP BY s.region",
    "SELECT device.os, COUNT(*) FROM views WHERE status <> 404 GROUP BY device.os",
    "WITH slow AS (SELECT site AS place, millis AS took FROM views) SELECT place, SUM(took) FROM slow GROUP BY place",
    "SELECT site, status, SUM(bytes) FROM views GROUP BY ROLLUP (site, status)",
    "SELECT DATE_FORMAT(ts, 'yyyy-MM-dd HH'), ROUND(STDDEV(millis), 3) FROM views GROUP BY 1",
    "SELECT site, total, RANK() OVER (ORDER BY total) FROM (SELECT site, SUM(bytes * 8) AS total FROM views GROUP BY site)",
    "SELECT COUNT(*) FROM errors WHERE site = 's3'",
    "SELECT TUMBLE_START(ts, INTERVAL '15' MINUTES), BOOL_OR(status = 500) FROM views GROUP BY TUMBLE(ts, INTERVAL '15' MINUTES)",
    "SELECT UPPER(site), MEDIAN(millis) FROM views GROUP BY UPPER(site)",
    "SELECT dt, SUM(price) FROM shop.orders WHERE dt >= '2022-08-03' GROUP BY dt",
];

/// Ten hours of views up to now, and some days of orders.
pub(crate) async fn site() -> (Server, Client) {
    let server = serve();
    let client = server.connect().await;
    client
        .run(
            "CREATE TABLE numbers (i BIGINT) WITH ('connector' = 'datagen', 'fields.i.kind' = 'sequence', 'fields.i.start' = '0', 'fields.i.end' = '59999');
             CREATE TABLE views (id BIGINT, site STRING, status INT, visitor BIGINT, bytes BIGINT, millis BIGINT, device ROW<os STRING, serial BIGINT>, ts TIMESTAMP(3));
             INSERT INTO views SELECT i, 's' || (i * 7 % 4), CASE i % 11 WHEN 0 THEN 404 WHEN 1 THEN 500 ELSE 200 END, i * 13 % 2000, i * 31 % 9973, i * 17 % 401,
                 ROW('os' || (i % 3), i), TO_TIMESTAMP_LTZ(UNIX_TIMESTAMP() * 1000 - (60000 - i) * 600, 3) FROM numbers ORDER BY i;
             CREATE VIEW errors AS SELECT * FROM views WHERE status >= 400;
             CREATE TABLE sites (name STRING, region STRING); INSERT INTO sites VALUES ('s0', 'eu'), ('s1', 'eu'), ('s2', 'us');
             CREATE SCHEMA shop; CREATE TABLE shop.orders (price DECIMAL(6, 2), dt DATE) PARTITIONED BY (dt);
             INSERT INTO shop.orders SELECT i % 100, '2022-08-0' || (1 + i % 5) FROM numbers;
             CREATE ROLE grafana LOGIN; GRANT SELECT ON views, errors, sites TO grafana; GRANT SELECT ON SCHEMA shop TO grafana",
        )
        .await;
    (server, client)
}

#[tokio::test]
async fn following_it_makes_a_dashboard_hit() {
    let (server, admin) = site().await;
    let refresh = async || {
        let (dashboard, mut answers) = (server.log_in("grafana", "").await.unwrap(), Vec::new());
        for sql in DASHBOARD {
            let mut rows = dashboard.try_rows(sql).await.unwrap_or_else(|error| panic!("{sql}\n{error:?}"));
            rows.sort();
            answers.extend((!sql.contains("now()")).then_some(rows));
        }
        answers
    };
    let before = refresh().await;
    let advice = admin.try_rows("SELECT sql, kind FROM sys.projection_advice").await.unwrap();
    let told = admin.run("SELECT * FROM sys.projection_advice").await;
    // Candidates are merged in the order of their queries' times, so the count varies a little.
    assert!(advice.iter().filter(|it| it[1].as_deref() == Some("create")).count() < DASHBOARD.len() / 2, "{told}");
    for row in advice {
        admin.run(row[0].as_deref().unwrap()).await;
    }
    for name in admin.run("SELECT schema_name || '.' || name FROM sys.projections").await.lines() {
        admin.run(&format!("ALTER PROJECTION {name} REFRESH")).await;
    }
    assert_eq!(refresh().await, before);
    let last = "SELECT * FROM sys.queries WHERE role = 'grafana' ORDER BY id DESC LIMIT 20";
    assert_eq!(admin.run(&format!("SELECT reason, sql FROM ({last}) WHERE projection IS NULL")).await, "", "{told}");
    assert_eq!(admin.run("SELECT * FROM sys.projection_advice").await, "");
}

#[tokio::test]
async fn it_leaves_out_the_large_and_the_hidden_and_names_the_unused() {
    let (server, admin) = site().await;
    admin
        .run("CREATE PROJECTION idle AS SELECT visitor, MIN(id) FROM views GROUP BY visitor; CREATE ROLE other LOGIN")
        .await;
    admin.run("SELECT id, site, status, SUM(bytes) FROM views GROUP BY 1, 2, 3 ORDER BY 1 LIMIT 1; SELECT COUNT(*) FROM sites, sys.projection_advice").await;
    assert_eq!(admin.run("SELECT * FROM sys.projection_advice").await, "");
    let statement = admin.driver.prepare("SELECT SUM(bytes) FROM views WHERE site = $1").await.unwrap();
    for site in 0..20 {
        admin.try_prepared(&statement, &[format!("s{site}")]).await.unwrap();
    }
    let advice = [
        "create 20 CREATE PROJECTION public.views_advised_1 AS\nSELECT site, COUNT(*), SUM(bytes)\nFROM public.views\nGROUP BY site",
        "enable 20 SET 'table.optimizer.materialization-enabled' = 'true'",
        "drop 0 DROP PROJECTION public.idle",
    ];
    assert_eq!(admin.run("SELECT kind, queries, sql FROM sys.projection_advice").await, advice.join("\n"));
    let other = server.log_in("other", "").await.unwrap();
    admin.run("GRANT SELECT ON errors TO other").await;
    other.run("SELECT site, COUNT(*) FROM errors GROUP BY site").await;
    assert_eq!(other.run("SELECT * FROM sys.projection_advice").await, "", "it may not see behind the view");
    admin.run("GRANT SELECT ON views TO other").await;
    other.run(&"SELECT MAX(millis) FROM views;".repeat(20)).await;
    assert_eq!(other.run("SELECT DISTINCT kind FROM sys.projection_advice ORDER BY 1").await, "create\nenable");
}

#[tokio::test]
async fn it_names_its_objects_under_any_search_path_and_heeds_a_timeout() {
    let (server, admin) = site().await;
    admin.run("CREATE FUNCTION shop.kilo(n BIGINT) RETURNS BIGINT RETURN n / 1000; SET search_path = shop").await;
    admin.run("CREATE TABLE views (bytes BIGINT); SELECT SUM(kilo(bytes)) FROM public.views; RESET ALL").await;
    let hasty = server.connect().await;
    assert_eq!(hasty.state("SET statement_timeout = 1; SELECT * FROM sys.projection_advice").await, "57014");
    let advice = admin
        .run(
            "SELECT 'SET search_path = ' || search_path || ';' || sql FROM sys.projection_advice WHERE kind = 'create'",
        )
        .await;
    admin.run(&advice).await;
    assert_eq!(admin.run("SELECT schema_name, source FROM sys.projections").await, "public views");
}

#[tokio::test]
async fn it_spares_a_projection_that_has_outlasted_its_rows() {
    let server = serve();
    let client = server.connect().await;
    client
        .run(&format!(
            "{EVENTS}; INSERT INTO events VALUES ('old', 1, '2022-08-01 12:01:00'), ('new', 10, LOCALTIMESTAMP)"
        ))
        .await;
    client.run(&format!("CREATE PROJECTION early AS {BY_SITE}; ALTER PROJECTION early REFRESH; ALTER TABLE events SET ('retention' = '7 d')")).await;
    until(&client, "SELECT n FROM events", "10").await;
    client
        .run(&format!(
            "CREATE PROJECTION late AS {BY_SITE}; ALTER PROJECTION late REFRESH; ALTER PROJECTION early REFRESH"
        ))
        .await;
    client.run(&"SELECT STDDEV(n) FROM events;".repeat(20)).await;
    assert_eq!(client.run("SELECT sql FROM sys.projection_advice").await, "DROP PROJECTION public.late");
}

const CREATIONS: &str = "SELECT sql FROM sys.projection_advice WHERE kind = 'create' ORDER BY sql";

async fn follow(client: &Client) -> String {
    let advised = client.run(CREATIONS).await;
    client.run(&advised.replace("\nCREATE", ";CREATE")).await;
    for name in client.run("SELECT name FROM sys.projections").await.lines() {
        client.run(&format!("ALTER PROJECTION {name} REFRESH")).await;
    }
    advised
}

#[tokio::test]
async fn it_outlasts_a_restart_and_knows_all_gateways() {
    let (mut server, client) = site().await;
    let statement = client.driver.prepare("SELECT SUM(bytes) FROM views WHERE site = $1").await.unwrap();
    client.try_prepared(&statement, &["s1".into()]).await.unwrap();
    let (before, all) = (
        client.run("SELECT queries, sql FROM sys.projection_advice").await,
        "SELECT queries, sql FROM sys.projection_advice",
    );
    server.restart();
    assert!(before.contains("GROUP BY site"), "{before}");
    assert_eq!(server.connect().await.run(all).await, before);

    let deployment = hopgate_sql_tests::Deployment::start(crate::BINARY, &[]);
    let [one, other] = [deployment.gateways[0].connect().await, deployment.gateways[1].connect().await];
    one.run("CREATE TABLE t AS SELECT n % 3 AS k, n FROM generate_series(1, 20000) AS s (n)").await;
    for client in [&one, &other] {
        client.run("SELECT k, SUM(n) FROM t GROUP BY k").await;
    }
    until(&one, "SELECT queries FROM sys.projection_advice WHERE kind = 'create'", "2").await;
}

#[tokio::test]
async fn it_bakes_in_no_date_and_no_constant_that_varies() {
    let (_server, client) = site().await;
    let since = |hours: u32| {
        format!(
            "SELECT site, SUM(CASE WHEN ts >= TIMESTAMP '2024-03-09 {hours:02}:00:00' THEN bytes ELSE 0 END) FROM views GROUP BY 1 ORDER BY 1"
        )
    };
    let of = |status: u32| format!("SELECT MAX(millis) FILTER (WHERE status = {status}) FROM views");
    client.run(&format!("{}; {}; {}", since(7), of(404), of(500))).await;
    let advised = follow(&client).await;
    assert!(!advised.contains("2024") && !advised.contains("500"), "{advised}");
    for query in [since(8), of(200)] {
        crate::exact(&client, &query).await;
    }
}

#[tokio::test]
async fn it_sizes_by_the_whole_table_and_keeps_to_the_budget() {
    let server = serve();
    let client = server.connect().await;
    // The first rows would suggest that `late` has one value.
    client
        .run(
            "CREATE TABLE t AS SELECT CASE WHEN n > 210000 THEN n ELSE 0 END AS late, n % 30011 AS a, n % 40009 AS b, n
         FROM generate_series(1, 420000) AS s (n) ORDER BY n",
        )
        .await;
    client.run("SELECT late, SUM(n) FROM t GROUP BY 1 ORDER BY 1 LIMIT 1").await;
    assert_eq!(client.run(CREATIONS).await, "");
    client.run("ALTER TABLE t SET ('projections.auto.budget' = '5 MB')").await;
    client
        .run(&["a", "b"].map(|key| format!("SELECT {key}, SUM(n) FROM t GROUP BY 1 ORDER BY 1 LIMIT 1;")).concat())
        .await;
    let expected: f64 = client.run("SELECT SUM(bytes) FROM sys.projection_advice").await.parse().unwrap();
    assert_eq!(follow(&client).await.matches("CREATE").count(), 2);
    let actual: f64 = client.run("SELECT SUM(bytes) FROM sys.projections").await.parse().unwrap();
    assert!((0.5..3.0).contains(&(expected / actual)), "{expected} for {actual}");
}

#[tokio::test]
async fn a_measure_that_can_fail_is_kept_apart_and_names_its_row() {
    let server = serve();
    let client = server.connect().await;
    client.run("CREATE TABLE t AS SELECT n AS id, n % 3 AS k, jsonb_build_object('price', n) AS body FROM generate_series(1, 5000) AS s (n)").await;
    let safe = "SELECT k, SUM(id) FROM t GROUP BY k ORDER BY k";
    client.run(&format!("{safe}; SELECT k, SUM((body ->> 'price')::int) FROM t GROUP BY k")).await;
    assert_eq!(follow(&client).await.matches("CREATE").count(), 2);
    client
        .run(r#"INSERT INTO t VALUES (6000, 0, '{"price": 1}'), (6001, 1, '{"price": "free"}'), (6002, 2, '{}')"#)
        .await;
    until(
        &client,
        "SELECT COUNT(*) FROM sys.projections WHERE error LIKE '%free%in the row with id = 6001, k = 1%'",
        "1",
    )
    .await;
    crate::exact(&client, safe).await;
}
