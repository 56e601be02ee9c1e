//! TLS to the databases that `jdbc` and `mysql-cdc` read.

use std::process::Command;

use hopgate_sql_tests::{Client, eventually};

use crate::cdc::{copying, source};
use crate::database::Database;
use crate::jobs::until;
use crate::mysql::jdbc;
use crate::{complaint, serve};

/// For a table that gives `rows` only over TLS.
async fn check_modes(client: &Client, table: &str, database: &Database, rows: &str) {
    let read = |options: &str| format!("ALTER TABLE {table} SET ({options}); SELECT * FROM {table}");
    assert_eq!(client.run(&format!("SELECT * FROM {table}")).await, rows);
    assert_eq!(client.run(&read("'ssl-mode' = 'required'")).await, rows);
    assert!(complaint(client, &read("'ssl-mode' = 'verify-identity'")).await.contains("certificate"));
    assert_eq!(client.run(&read(&format!("'ssl-ca' = '{}'", database.authority()))).await, rows);
    client.run(&format!("ALTER TABLE {table} RESET ('ssl-ca')")).await;
    assert_ne!(client.try_rows(&read("'ssl-mode' = 'disabled'")).await.ok(), Some(vec![vec![Some(rows.into())]]));
}

#[tokio::test]
async fn mysql_and_mariadb_are_read_over_tls() {
    let options = "--ssl-cert=DIRECTORY/certificate.pem --ssl-key=DIRECTORY/key.pem";
    for database in [Database::mysql_with(options), Database::mariadb_with(options)] {
        let (Some(database), server) = (database, serve()) else { return };
        let client = server.connect().await;
        database.run("ALTER USER tester REQUIRE SSL; CREATE TABLE t (id INT PRIMARY KEY)");
        client.run(&format!("{}; {}", copying(&database, "t", "id INT", ""), jdbc(&database, "j", "id INT", ""))).await;
        database.run("INSERT INTO t VALUES (7)");
        until(&client, "SELECT * FROM t", "7").await;
        for table in ["t_log", "j"] {
            check_modes(&client, table, &database, "7").await;
        }
    }
}

#[tokio::test]
async fn a_server_with_no_tls_is_refused_if_that_is_required() {
    let (Some(database), server) = (Database::mariadb(), serve()) else { return };
    let client = server.connect().await;
    database.run("CREATE TABLE t (id INT)");
    client.run(&source(&database, "t", "id INT", ", 'jdbc.properties.requireSSL' = 'true'")).await;
    client.run(&jdbc(&database, "j", "id INT", "?sslMode=REQUIRED")).await;
    for table in ["t_log", "j"] {
        assert!(complaint(&client, &format!("SELECT * FROM {table}")).await.contains("'ssl-mode'"));
    }
}

#[tokio::test]
async fn postgres_is_read_over_tls() {
    let options = "-c ssl=on -c ssl_cert_file=DIRECTORY/certificate.pem -c ssl_key_file=DIRECTORY/key.pem";
    let (Some(database), server) = (Database::postgres_with(options), serve()) else { return };
    let (client, place) = (server.connect().await, format!("127.0.0.1:{}/postgres", database.port));
    let mut psql = Command::new("psql");
    psql.args([
        "-X",
        &format!("postgresql://tester@{place}"),
        "-c",
        "CREATE VIEW t AS SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()",
    ]);
    eventually("the database serves", async || psql.output().unwrap().status.success()).await;
    client.run(&format!(
        "CREATE TABLE j (ssl BOOLEAN) WITH ('connector' = 'jdbc', 'url' = 'jdbc:postgresql://{place}', 'table-name' = 't', 'username' = 'tester')"
    )).await;
    check_modes(&client, "j", &database, "t").await;
}
