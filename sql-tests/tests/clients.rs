//! The demo, through the real psql and the real JDBC driver.

use std::process::Command;

use hopgate_sql_tests::{Server, eventually};

use crate::drivers::{has_psql, jdbc};
use crate::{BINARY, repository};

const TOUR: &str = include_str!("../../gateway/src/demo_tour.txt");

fn headline() -> &'static str {
    let from = &TOUR[TOUR.find("SELECT /*+").unwrap()..];
    &from[..from.find(';').unwrap()]
}

const FLINKS_MEANING: &str = "NOTICE:  the functions and casts of this statement have Flink's meaning
DETAIL:  It has syntax of Flink's, or runs as a stream.
HINT:  For Postgres's, SET 'table.sql-dialect' = 'postgres'.
";

/// The headline query's row, computed with neither a window nor a projection.
async fn expected(server: &Server) -> String {
    let sql = "SELECT SUM(f2) FROM bili.dwd_data_example WHERE f1 = 1 AND HOUR(ts) = 11";
    format!("2022-08-01 12:00:00.000 1 {}", server.connect().await.run(sql).await)
}

#[tokio::test]
async fn psql_gets_the_headline_query_from_a_projection() {
    if !has_psql() {
        return;
    }
    let mut server = Server::start(BINARY, &["demo"]);
    let answered = "SELECT projection, reason FROM sys.queries WHERE role = 'test' AND projection IS NOT NULL";
    let want = (format!("{}\nbili.example_by_f1 used\n", expected(&server).await), FLINKS_MEANING.into());
    assert_eq!(server.psql(&["-At", "-F", " ", "-c", headline(), "-c", answered]), want);

    server.restart();
    assert_eq!(server.psql(&["-At", "-F", " ", "-c", headline(), "-c", answered]), want, "a second start adds no rows");
    assert!(std::fs::read_to_string(repository("README.md")).unwrap().contains(headline()));
}

#[tokio::test]
async fn the_demos_tour_runs_and_its_live_table_grows() {
    if !has_psql() {
        return;
    }
    let server = Server::start(BINARY, &["demo"]);
    let client = server.connect().await;
    let first = client.run("SELECT COUNT(*) FROM bili.live_clicks").await;
    eventually("more clicks arrive", async || client.run("SELECT COUNT(*) FROM bili.live_clicks").await != first).await;

    std::fs::write(server.directory().join("tour.sql"), &TOUR[TOUR.find("--").unwrap()..]).unwrap();
    let (_, complaints) = server.psql(&["-f", "tour.sql"]);
    assert_eq!(complaints, format!("psql:tour.sql:9: {FLINKS_MEANING}"));
    assert_eq!(
        client.run("SELECT name, hits FROM sys.projections").await,
        "clicks_by_site 1\nexample_by_f1 1\nrevenue 2"
    );
}

#[tokio::test]
async fn jdbc_gets_the_headline_query_from_a_projection() {
    let Some(driver) = jdbc() else { return };
    let server = Server::start(BINARY, &["demo"]);
    let mut java = Command::new("java");
    java.args(["-Duser.timezone=Asia/Shanghai", "-cp", &driver]).arg(repository("sql-tests/clients/Headline.java"));
    let output = java.args([&server.port.to_string(), headline()]).output().expect("a JDK is installed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let row = expected(&server).await;
    let rest = "answered bili.example_by_f1 used 8\nversion 1\nfetched 20\n\
        last 20 it's; -- -1234.50 true 2022-08-02 2022-08-01 12:00:00.25\nerror 42P01\nvalid true\n";
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        format!("headline {row}\n{}{rest}", format!("prepared {row}\n").repeat(7))
    );
}
