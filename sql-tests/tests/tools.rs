//! pandas, polars, dbt and Superset, each with its defaults, against Hopgate and against Postgres.

use std::process::Command;

use crate::database::Database;
use crate::drivers::{has, python_with};
use crate::{repository, serve};

/// The program finds Hopgate through the PG* variables, and Postgres at the port that it is given.
async fn passes(program: &str) {
    let (Some(postgres), server) = (Database::postgres(), serve()) else { return };
    postgres.connect("hopgate").await;
    let mut python = server.program("python3");
    let output = python
        .arg("-B")
        .arg(repository("sql-tests/clients").join(program))
        .arg(postgres.port.to_string())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

#[tokio::test]
async fn pandas_and_polars() {
    if python_with("pandas, polars, sqlalchemy, adbc_driver_postgresql").is_some() {
        passes("test_dataframes.py").await;
    }
}

#[tokio::test]
async fn dbt() {
    if has("dbt", Command::new("dbt").arg("--help")) {
        passes("test_dbt.py").await;
    }
}

#[tokio::test]
async fn superset() {
    if has("Superset", Command::new("sh").args(["-c", "command -v superset"])) {
        passes("test_superset.py").await;
    }
}
