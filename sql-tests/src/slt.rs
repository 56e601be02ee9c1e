//! Runs a sqllogictest file against an empty server.
//!
//! An error's text is `SQLSTATE: message`, then its detail and hint. The query `NOTICES` gives
//! the messages of the notices that the statement before it raised.

use std::path::Path;
use std::sync::Mutex;

use async_trait::async_trait;
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Record, Runner};

use crate::{Client, Server};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Restarts {
    Never,
    /// Before every statement. The settings are then given again.
    Always,
}

struct Database {
    server: Server,
    client: Client,
    restarts: Restarts,
    settings: Vec<String>,
}

#[async_trait]
impl AsyncDB for Database {
    type Error = std::io::Error;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, Self::Error> {
        let rows = if sql == "NOTICES" {
            self.client.notices().iter().map(|notice| vec![Some(notice.message().into())]).collect()
        } else {
            if self.restarts == Restarts::Always {
                self.server.restart();
                self.client = self.server.connect().await;
                self.client.run(&self.settings.join(";")).await;
            }
            self.client.try_rows(sql).await.map_err(|error| {
                std::io::Error::other(match error.as_db_error() {
                    Some(it) => [
                        &format!("{}:", it.code().code()),
                        it.message(),
                        it.detail().unwrap_or(""),
                        it.hint().unwrap_or(""),
                    ]
                    .join(" "),
                    None => format!("{error:?}"),
                })
            })?
        };
        if ["SET ", "RESET ", "USE "].iter().any(|word| sql.starts_with(word)) {
            self.settings.push(sql.into());
        }
        let cell = |value: Option<String>| {
            value.map_or("NULL".into(), |text| if text.is_empty() { "(empty)".into() } else { text })
        };
        let rows: Vec<Vec<String>> = rows.into_iter().map(|row| row.into_iter().map(cell).collect()).collect();
        Ok(DBOutput::Rows { types: vec![DefaultColumnType::Text; rows.first().map_or(0, Vec::len)], rows })
    }

    async fn shutdown(&mut self) {}
}

/// `${DATA}` in the file is the directory `data`.
pub async fn run(server: Server, file: &Path, data: &Path, restarts: Restarts) {
    let reports: Vec<_> = failures(server, file, data, restarts).await.into_iter().map(|(_, report)| report).collect();
    assert!(reports.is_empty(), "{}", reports.join("\n"));
}

/// The SQL of each record that fails, with its report.
pub async fn failures(server: Server, file: &Path, data: &Path, restarts: Restarts) -> Vec<(String, String)> {
    let database =
        Mutex::new(Some(Database { client: server.connect().await, server, restarts, settings: Vec::new() }));
    let mut runner =
        Runner::new(|| std::future::ready(Ok(database.lock().unwrap().take().expect("a file uses one connection"))));
    runner.set_var("DATA".into(), data.display().to_string());
    let mut failures = Vec::new();
    for record in sqllogictest::parse_file(file).unwrap() {
        let sql = match &record {
            Record::Query { sql, .. } | Record::Statement { sql, .. } => sql.clone(),
            _ => String::new(),
        };
        failures.extend(runner.run_async(record).await.err().map(|error| (sql, error.display(false).to_string())));
    }
    failures
}
