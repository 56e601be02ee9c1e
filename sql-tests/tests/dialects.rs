//! What chooses a statement's dialect, and how a user learns of it.

use hopgate_sql_tests::{Client, Server};

use crate::{BINARY, serve};

/// It gives `a` in Postgres, and NULL in Flink.
const TELLING: &str = "SELECT CONCAT('a', NULL)";

#[tokio::test]
async fn auto_goes_by_syntax_and_says_so_once_for_each_dialect() {
    let server = serve();
    let client = server.connect().await;
    let with_backticks = format!("{TELLING} AS `text`");
    for (sql, value, notices) in [(TELLING, "a", 1), (&with_backticks, "NULL", 1), (TELLING, "a", 0)] {
        assert_eq!((client.run(sql).await.as_str(), client.notices().len()), (value, notices), "{sql}");
    }
    assert!(client.run(&format!("EXPLAIN {with_backticks}")).await.ends_with("Dialect: flink"));
    let hinted = "SELECT /*+ OPTIONS('table.optimizer.materialization-enabled'='true') */ CONCAT('a', NULL)";
    assert_eq!(client.run(hinted).await, "a");
}

#[tokio::test]
async fn a_role_overrides_the_flag_and_a_view_keeps_its_own() {
    let server = Server::start(BINARY, &["serve", "--sql-dialect", "flink"]);
    let client = server.connect().await;
    assert_eq!((client.run(TELLING).await.as_str(), client.notices().len()), ("NULL", 0));
    client.run(&format!("CREATE VIEW v AS {TELLING}; CREATE ROLE test LOGIN SUPERUSER")).await;
    client.run("ALTER ROLE test SET 'table.sql-dialect' = 'postgres'").await;
    assert_eq!(server.connect().await.run(&format!("{TELLING}; SELECT * FROM v")).await, "a\nNULL");
}

#[tokio::test]
async fn the_time_zone_that_jdbc_sends_has_the_sign_of_posix() {
    let server = serve();
    let client = Client::connect(server.port, "-c TimeZone=GMT-08:00").await.unwrap();
    assert_eq!(client.run("SELECT TIMESTAMPTZ '2024-01-01 00:00:00Z'").await, "2024-01-01 08:00:00+08");
}
