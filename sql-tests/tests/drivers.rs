//! The real clients, each with a program of its own in `clients/`, over TLS and with a password.

use std::process::Command;

use hopgate_sql_tests::Server;

use crate::{repository, serve_secured};

pub(crate) const FIXTURE: &str = include_str!("../clients/fixture.sql");

/// Whether a client is installed. If not, that is said, or is a failure where `HOPGATE_TEST_CLIENTS` is set.
pub(crate) fn has(client: &str, probe: &mut Command) -> bool {
    let is_there = probe.output().is_ok_and(|output| output.status.success());
    if !is_there {
        assert!(std::env::var_os("HOPGATE_TEST_CLIENTS").is_none(), "{client} is not installed");
        // Past the test runner, which shows nothing of a test that passes.
        let note =
            format!("SKIPPED {}: {client} is not installed\n", std::thread::current().name().unwrap_or("a test"));
        std::io::Write::write_all(&mut std::io::stderr(), note.as_bytes()).unwrap();
    }
    is_there
}

pub(crate) fn has_psql() -> bool {
    has("psql", Command::new("psql").arg("--version"))
}

/// The path of the JDBC driver, if that and a JDK are there.
pub(crate) fn jdbc() -> Option<String> {
    let driver = std::env::var("POSTGRES_JDBC_JAR").unwrap_or("/usr/share/java/postgresql.jar".into());
    has("JDBC", Command::new("javap").args(["-cp", &driver, "org.postgresql.Driver"])).then_some(driver)
}

async fn with_fixture() -> Server {
    let server = serve_secured();
    server.log_in("admin", Server::PASSWORD).await.unwrap().run(FIXTURE).await;
    server
}

async fn passes(program: &str, options: &[&str], file: &str) {
    let server = with_fixture().await;
    let output =
        server.program(program).args(options).arg(repository("sql-tests/clients").join(file)).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

/// The interpreter, if it has these modules.
pub(crate) fn python_with(modules: &str) -> Option<Command> {
    has(modules, Command::new("python3").args(["-c", &format!("import {modules}")])).then(|| Command::new("python3"))
}

async fn python(modules: &str, file: &str) {
    if python_with(modules).is_some() {
        passes("python3", &["-B"], file).await;
    }
}

#[tokio::test]
async fn psycopg2() {
    python("psycopg2", "test_psycopg2.py").await;
}

#[tokio::test]
async fn psycopg3() {
    python("psycopg, psycopg_pool", "test_psycopg3.py").await;
}

#[tokio::test]
async fn asyncpg() {
    python("asyncpg", "test_asyncpg.py").await;
}

#[tokio::test]
async fn sqlalchemy() {
    python("sqlalchemy, psycopg, psycopg2", "test_sqlalchemy.py").await;
}

#[tokio::test]
async fn adbc() {
    python("adbc_driver_postgresql, pyarrow", "test_adbc.py").await;
}

#[tokio::test]
async fn node_postgres() {
    if has("node-postgres", Command::new("node").args(["-e", "require('pg')"])) {
        passes("node", &[], "node_postgres.js").await;
    }
}

#[tokio::test]
async fn java() {
    if let Some(driver) = jdbc() {
        passes("java", &["-cp", &driver], "Jdbc.java").await;
    }
}
