//! The files of `scripts/` run on Postgres and on Hopgate, a statement to a line. Each must give the same rows and
//! count, or the same SQLSTATE. At `\restart`, Hopgate is killed and started again.

use hopgate_sql_tests::Client;
use tokio_postgres::SimpleQueryMessage;

use crate::database::Database;
use crate::{repository, serve};

async fn outcome(client: &Client, sql: &str) -> (Vec<String>, String) {
    let messages = match client.driver.simple_query(sql).await {
        Ok(messages) => messages,
        Err(error) => return (vec![error.code().unwrap().code().into()], error.as_db_error().unwrap().to_string()),
    };
    let is_counted = !sql.contains("MATERIALIZED") && !sql.starts_with("SHOW");
    let lines = messages.iter().filter_map(|message| match message {
        SimpleQueryMessage::Row(row) => Some(format!("{:?}", (0..row.len()).map(|it| row.get(it)).collect::<Vec<_>>())),
        SimpleQueryMessage::RowDescription(columns) => {
            Some(format!("{:?}", columns.iter().map(|it| it.name()).collect::<Vec<_>>()))
        }
        SimpleQueryMessage::CommandComplete(count) => is_counted.then(|| format!("{count} rows")),
        _ => None,
    });
    let mut lines: Vec<_> = lines.collect();
    if !sql.contains("ORDER BY") {
        lines.sort();
    }
    (lines, String::new())
}

async fn gives_what_postgres_gives(name: &str) {
    let Some(postgres) = Database::postgres() else { return };
    let (mut server, mut differences) = (serve(), Vec::new());
    let (mut ours, theirs) = (server.connect().await, postgres.connect("tester").await);
    let script = std::fs::read_to_string(repository(&format!("sql-tests/scripts/{name}.sql"))).unwrap();
    for sql in script.lines().filter(|line| !line.is_empty() && !line.starts_with("--")) {
        if sql == r"\restart" {
            server.kill();
            server.resume();
            ours = server.connect().await;
            continue;
        }
        let (own, wanted) = (outcome(&ours, sql).await, outcome(&theirs, sql).await);
        differences.extend((own.0 != wanted.0).then(|| format!("{sql}\n  Hopgate:  {own:?}\n  Postgres: {wanted:?}")));
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[tokio::test]
async fn tables() {
    gives_what_postgres_gives("tables").await;
}

#[tokio::test]
async fn writes() {
    gives_what_postgres_gives("writes").await;
}

#[tokio::test]
async fn transactions() {
    gives_what_postgres_gives("transactions").await;
}

#[tokio::test]
async fn queries() {
    gives_what_postgres_gives("queries").await;
}
