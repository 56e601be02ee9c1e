//! The console in a browser, the metrics, and the log.

use std::process::Command;

use hopgate_sql_tests::Server;
use serde_json::Value;

use crate::drivers::has;
use crate::jobs::{STREAMING, until};
use crate::{BINARY, EVENTS, exact, repository, serve};

#[test]
fn the_console_works_and_tells_the_truth() {
    let mut paths = std::env::split_paths(&std::env::var_os("PATH").unwrap())
        .map(|it| it.join("chromium"))
        .collect::<Vec<_>>()
        .into_iter();
    let chromium = paths.find(|it| it.exists()).unwrap_or("chromium".into());
    if has("Chromium", Command::new(&chromium).arg("--version"))
        && has("Playwright", Command::new("node").args(["-e", "require('playwright-core')"]))
    {
        let server = Server::start(BINARY, &["demo"]);
        let output = server
            .program("node")
            .arg(repository("sql-tests/clients/console.js"))
            .arg(&server.http)
            .arg(chromium)
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[tokio::test]
async fn metrics_count_what_happened_and_show_a_role_its_own() {
    let server = serve();
    let (client, count) = (server.connect().await, "SELECT COUNT(*) FROM events");
    client
        .run(&format!(
            r#"{EVENTS}; INSERT INTO events (n) VALUES (1); CREATE PROJECTION "a""b\" AS {count}; ALTER PROJECTION "a""b\" REFRESH;
               CREATE TABLE totals (n BIGINT PRIMARY KEY NOT ENFORCED); CREATE ROLE watcher LOGIN;
               {STREAMING}; SET 'pipeline.name' = 'j'; INSERT INTO totals {count}"#
        ))
        .await;
    exact(&client, count).await;
    client.error("SELECT nothing").await;
    let scrape = async |role: &str| {
        let response =
            reqwest::Client::new().get(format!("{}/metrics", server.http)).basic_auth(role, Some("")).send().await;
        response.unwrap().text().await.unwrap()
    };
    let lines = [
        r#"hopgate_query_duration_seconds_count{source="projection"} 2"#,
        r#"hopgate_query_duration_seconds_count{source="table"} 1"#,
        r#"hopgate_decisions_total{reason="disabled"} 1"#,
        r#"hopgate_statements_total{state="failed"} 1"#,
        r#"hopgate_projection_hits_total{schema="public",projection="a\"b\\"} 2.0"#,
        r#"hopgate_projection_lag_seconds{schema="public",projection="a\"b\\"} 0.0"#,
        r#"hopgate_table_commits_total{schema="public",table="events"} 1.0"#,
        "# EOF",
    ];
    let page = scrape("admin").await;
    lines.iter().for_each(|line| assert!(page.lines().any(|it| it == *line), "{line}\n{page}"));
    until(&client, "SELECT * FROM totals", "1").await;
    let page = scrape("admin").await;
    for name in [
        "projection_upkeep_seconds_total{",
        r#"state_operations_total{job_name="j",operation="put"}"#,
        r#"memory_bytes{kind="resident"}"#,
    ] {
        let value = page
            .lines()
            .find(|it| it.starts_with(&format!("hopgate_{name}")))
            .and_then(|it| it.rsplit(' ').next()?.parse::<f64>().ok());
        assert!(value > Some(0.0), "{name}\n{page}");
    }
    let page = scrape("watcher").await;
    assert!(
        page.contains("hopgate_decisions_total") && !page.contains("schema=") && !page.contains("job_name="),
        "{page}"
    );
}

#[tokio::test]
async fn a_log_in_json_has_the_id_of_the_query() {
    // It has no worker, which is logged for each query that it is sent.
    let scheduler = Server::start(BINARY, &["scheduler"]);
    let url = format!("http://127.0.0.1:{}", scheduler.port);
    let arguments = ["serve", "--log-format", "json", "--scheduler", &url, "--cluster-from", "1"];
    let mut server = Server::stopped(BINARY, &arguments);
    server.variables.push(("HOPGATE_LOG", "hopgate=debug".into()));
    server.resume();
    let client = server.connect().await;
    let id = client.run("SELECT id FROM sys.queries WHERE sql LIKE '%\"\n%'").await;
    client.run("CREATE TABLE t (n INT); INSERT INTO t VALUES (1), (2); SELECT SUM(n) FROM t").await;
    let warned = client.run("SELECT id FROM sys.queries WHERE sql LIKE 'SELECT SUM%'").await;
    server.stop();
    let log = std::fs::read_to_string(server.directory().join("log")).unwrap();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let line = lines.iter().find(|it| it["message"] == "statement").unwrap();
    assert_eq!((line["id"].to_string(), &line["state"]), (id, &"finished".into()));
    let warning = lines.iter().find(|it| it["message"] == "a query runs locally").unwrap();
    assert_eq!(warning["span"]["id"].to_string(), warned);
}
