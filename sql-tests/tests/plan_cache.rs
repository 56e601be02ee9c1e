//! A cached plan holds for other values, and for nothing else.

use hopgate_sql_tests::Client;

use crate::{BY_SITE, EVENTS, REQUIRED, serve};

async fn prepare(client: &Client) {
    client.run(EVENTS).await;
    client
        .run("INSERT INTO events VALUES ('eu', 1, '2022-08-01 11:52'), ('eu', 2, '2022-08-01 11:57'), ('us', 4, '2022-08-01 11:58')")
        .await;
    client.run(&format!("CREATE PROJECTION by_site AS {BY_SITE}; ALTER PROJECTION by_site REFRESH; {REQUIRED}")).await;
}

fn point(site: &str, end: &str) -> String {
    format!("SELECT total FROM ({BY_SITE}) WHERE site = '{site}' AND CAST(window_end AS VARCHAR) = '2022-08-01 {end}'")
}

/// The rows, and how they were planned.
async fn ask(client: &Client, sql: &str) -> String {
    format!("{} {}", client.run(sql).await, client.last_plan().await)
}

#[tokio::test]
async fn a_plan_survives_other_literals_new_rows_and_other_connections() {
    let server = serve();
    let client = server.connect().await;
    prepare(&client).await;
    assert_eq!(ask(&client, &point("eu", "12:00:00.000")).await, "3 compiled");
    assert_eq!(ask(&client, &point("eu", "12:00:00.000")).await, "3 cached");
    assert_eq!(ask(&client, &point("us", "12:05:00.000")).await, "4 compiled");
    assert_eq!(ask(&client, &point("eu", "11:55:00.000")).await, "1 cached");

    client.run("ALTER PROJECTION by_site SUSPEND; SET 'table.optimizer.materialization.max-lag' = '1 d'").await;
    assert_eq!(ask(&client, &point("us", "12:00:00.000")).await, "4 compiled");
    assert_eq!(ask(&client, &point("eu", "12:05:00.000")).await, "2 compiled");
    client.run("INSERT INTO events VALUES ('eu', 8, '2022-08-01 11:51')").await;
    assert_eq!(ask(&client, &point("eu", "12:00:00.000")).await, "11 cached");
    client.run("BEGIN; DELETE FROM events WHERE n = 2").await;
    assert_eq!(ask(&client, &point("eu", "12:00:00.000")).await, "9 cached");

    let other = server.connect().await;
    other.run(&format!("{REQUIRED}; SET 'table.optimizer.materialization.max-lag' = '1 d'")).await;
    assert_eq!(ask(&other, &point("eu", "12:00:00.000")).await, "11 cached");
    assert_eq!(
        other.run("SELECT DISTINCT projection, reason FROM sys.queries WHERE plan = 'cached'").await,
        "by_site used"
    );
    assert_eq!(other.run("SELECT hits FROM sys.projections").await, "9");
}

#[tokio::test]
async fn notices_and_errors_are_those_of_the_general_plan() {
    let server = serve();
    let client = server.connect().await;
    prepare(&client).await;
    client.run("RESET 'table.optimizer.materialization.required'; ALTER PROJECTION by_site SUSPEND").await;
    for end in ["12:00:00.000", "12:05:00.000", "12:00:00"] {
        client.run(&point("eu", end)).await;
    }
    assert!(client.notices()[0].message().starts_with("no window prints as"));

    client.run("INSERT INTO events VALUES ('eu', 9223372036854775807, '2022-08-01 13:00')").await;
    assert_eq!(client.run(&point("eu", "12:00:00.000")).await, "3");
    assert_eq!(client.notices()[0].message(), "projection \"by_site\" was not used: lag_exceeded");
    assert_eq!(client.last_plan().await, "cached");

    let sum = |site| format!("SELECT site, SUM(n) FROM events WHERE site = '{site}' GROUP BY site");
    assert_eq!(client.run(&sum("us")).await, "us 4");
    assert_eq!(client.run(&sum("eu")).await, "eu 9223372036854775810");
    client.run("SET 'table.sql-dialect' = 'flink'").await;
    assert_eq!(client.run(&sum("us")).await, "us 4");
    assert_eq!(client.error(&sum("eu")).await.code().code(), "22003");
    assert_eq!(client.run(&format!("SELECT site FROM ({}) AS unused (site, total)", sum("eu"))).await, "eu");
    let since = |time| format!("SELECT site, COUNT(*) FROM events WHERE ts > '{time}' GROUP BY site");
    assert_eq!(client.run(&since("2022-08-01 12:00")).await, "eu 1");
    assert_eq!(client.run(&since("2022-08-01 12:59:59.999999999")).await, "eu 1");
    assert_eq!(client.run(&since("2022-08-01 13:00:00.000000001")).await, "");
    assert_eq!(client.error(&since("noon")).await.code().code(), "22007");
}

#[tokio::test]
async fn a_prepared_statement_follows_the_catalog_and_the_settings() {
    let server = serve();
    let client = server.connect().await;
    client.run("CREATE TABLE t (k STRING, at TIMESTAMP_LTZ(3)); INSERT INTO t VALUES ('a', '2022-08-01 23:00Z')").await;
    client.run("CREATE VIEW v AS SELECT * FROM t").await;
    let sql = "SELECT CAST(CAST(at AS DATE) AS VARCHAR), CAST(COUNT(*) AS VARCHAR) FROM v WHERE k = $1 GROUP BY CAST(at AS DATE)";
    let statement = client.driver.prepare(sql).await.unwrap();
    let run = async || {
        let rows = client.try_prepared(&statement, &["a".into()]).await.unwrap();
        format!("{} {}", rows.concat().into_iter().flatten().collect::<Vec<_>>().join(" "), client.last_plan().await)
    };
    assert_eq!(run().await, "2022-08-01 1 compiled");
    assert_eq!(run().await, "2022-08-01 1 cached");
    client.run("SET TimeZone = 'Asia/Tokyo'").await;
    assert_eq!(run().await, "2022-08-02 1 compiled");
    client.run("CREATE OR REPLACE VIEW v AS SELECT k, at - INTERVAL '1' DAY AS at FROM t").await;
    assert_eq!(run().await, "2022-08-01 1 compiled");
    client.run("DROP TABLE t CASCADE; CREATE TABLE v (k STRING, at TIMESTAMP_LTZ(3))").await;
    client.run("INSERT INTO v VALUES ('a', '2023-01-01 00:00Z'), ('a', '2023-01-01 01:00Z')").await;
    assert_eq!(run().await, "2023-01-01 2 compiled");
    client.run("SET 'table.optimizer.plan-cache-enabled' = 'false'").await;
    assert_eq!(run().await, "2023-01-01 2 general");
}

#[tokio::test]
async fn the_clock_is_read_for_each_statement() {
    let server = serve();
    let client = server.connect().await;
    prepare(&client).await;
    let sql = "SELECT site, SUM(n) FROM events WHERE ts BETWEEN now() - INTERVAL '1' HOUR AND now() GROUP BY site";
    assert_eq!(ask(&client, sql).await, " compiled");
    client.run("SET 'table.optimizer.materialization.max-lag' = '99999 d'").await;
    assert_eq!(ask(&client, sql).await, " compiled");
    client.run("INSERT INTO events SELECT 'eu', 16, LOCALTIMESTAMP").await;
    assert_eq!(ask(&client, sql).await, "eu 16 cached");
}

#[tokio::test]
async fn a_value_that_decides_which_projection_fits_is_matched_for_each_statement() {
    let server = serve();
    let client = server.connect().await;
    prepare(&client).await;
    let sum = |site| format!("SELECT SUM(n) FROM events WHERE site = '{site}'");
    client.run(&format!("CREATE PROJECTION eu AS {}; ALTER PROJECTION eu REFRESH", sum("eu"))).await;
    let used = async || {
        client.run("SELECT projection FROM sys.queries WHERE projection IS NOT NULL ORDER BY id DESC LIMIT 1").await
    };
    for (site, expected) in [("eu", "3 compiled eu"), ("us", "4 general by_site"), ("eu", "3 general eu")] {
        assert_eq!(format!("{} {}", ask(&client, &sum(site)).await, used().await), expected);
    }
}

#[tokio::test]
async fn an_aggregate_of_no_rows_is_null() {
    let server = serve();
    let client = server.connect().await;
    client.run("CREATE TABLE t (k INT, flag BOOLEAN); INSERT INTO t VALUES (1, true)").await;
    let aggregates = "BOOL_OR(flag), BOOL_AND(flag), MIN(k), COUNT(*), COUNT(DISTINCT flag), VAR_POP(k)";
    client
        .run(&format!(
            "CREATE PROJECTION p AS SELECT {aggregates} FROM t GROUP BY k; ALTER PROJECTION p REFRESH; {REQUIRED}"
        ))
        .await;
    assert_eq!(
        ask(&client, &format!("SELECT {aggregates} FROM t WHERE k = 2")).await,
        "NULL NULL NULL 0 0 NULL compiled"
    );
}

#[tokio::test]
async fn one_window_holds_its_rows_though_it_starts_between_their_ticks() {
    let server = serve();
    let client = server.connect().await;
    client
        .run("CREATE TABLE t (ts TIMESTAMP(0)); INSERT INTO t VALUES ('2022-08-01 00:00:01'), ('2022-08-01 00:00:02')")
        .await;
    let sql = "SELECT COUNT(*) FROM TABLE(HOP(TABLE t, DESCRIPTOR(ts), INTERVAL '0.5' SECONDS, INTERVAL '2' SECONDS))
        WHERE window_start = '2022-08-01 00:00:00.500' GROUP BY window_start";
    assert_eq!(ask(&client, sql).await, "2 compiled");
}

#[tokio::test]
async fn an_open_value_may_equal_any_other() {
    let server = serve();
    let client = server.connect().await;
    client
        .run(
            "CREATE TABLE t (s STRING, f DOUBLE); INSERT INTO t VALUES ('a', CAST('-0' AS DOUBLE)), ('b', 0), ('c', 1)",
        )
        .await;
    let cases = [
        ("s IN ('{}') AND s IN ('a', 'b')", ["a", "b", "c"], ["a", "b", ""]),
        ("s IN ('{}', 'c') AND s NOT IN ('a', 'c')", ["b", "c", "a"], ["b", "", ""]),
        ("s NOT IN ('{}', 'x') OR s NOT IN ('a', 'y')", ["b", "c", "a"], ["a\nb\nc", "a\nb\nc", "b\nc"]),
        ("s = '{}' AND s <> 'a'", ["b", "c", "a"], ["b", "c", ""]),
        ("f IN ({}, 7, 8, 9, 10)", ["1", "2", "0"], ["c", "", "a\nb"]),
    ];
    for (condition, values, expected) in cases {
        for (value, expected) in values.into_iter().zip(expected) {
            let sql = format!("SELECT s FROM t WHERE {} GROUP BY s ORDER BY s", condition.replace("{}", value));
            assert_eq!(client.run(&sql).await, expected, "{sql}");
        }
        assert_eq!(client.last_plan().await, "cached");
    }
}

#[tokio::test]
async fn what_stands_above_the_aggregates_is_cached_too() {
    let server = serve();
    let client = server.connect().await;
    prepare(&client).await;
    client.run("CREATE TABLE sites (code STRING, rate INT); INSERT INTO sites VALUES ('eu', 10), ('us', 20)").await;
    let sums = "SELECT site, SUM(n) AS total FROM events WHERE ts >= '2022-08-01 11:?' GROUP BY site";
    for (query, answers) in [
        (format!("SELECT SUM(total * rate) FROM ({sums}) JOIN sites ON code = site"), ["110", "100", "80"]),
        (
            format!("SELECT total - LAG(total) OVER (ORDER BY site) FROM ({sums}) ORDER BY site DESC LIMIT 1"),
            ["1", "2", "NULL"],
        ),
        (
            format!("WITH s AS ({sums}) SELECT SUM(total) FROM s WHERE total < (SELECT MAX(total) FROM s)"),
            ["3", "2", "NULL"],
        ),
        (format!("SELECT SUM(total) FROM ({sums} UNION ALL SELECT 'all', COUNT(*) FROM events)"), ["10", "9", "7"]),
        (format!("SELECT SUM(total) FROM ({})", sums.replace("BY site", "BY ROLLUP (site)")), ["14", "12", "8"]),
        ("SELECT SUM(CASE WHEN ts >= '2022-08-01 11:?' THEN n END) FROM events".into(), ["7", "6", "4"]),
    ] {
        let expected = ["50", "55", "58"].into_iter().zip(answers).zip(["compiled", "compiled", "cached"]);
        for ((minute, answer), plan) in expected {
            assert_eq!(ask(&client, &query.replace('?', minute)).await, format!("{answer} {plan}"), "{query}");
        }
    }
}
