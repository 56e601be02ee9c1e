//! `hopgate backup` of a running server, and `hopgate restore`. `faults` takes backups under writes.

use std::path::Path;
use std::process::Command;

use hopgate_sql_tests::Server;

use crate::jobs::until;
use crate::{BINARY, exact, serve, serve_secured};

/// What the command complains of, which is nothing if it succeeds.
fn complaint(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.success(), output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

pub(crate) fn back_up(address: &str, file: &Path) -> String {
    complaint(Command::new(BINARY).args(["backup", "--http", address]).arg(file))
}

fn restore(file: &Path, server: &Server) -> String {
    complaint(Command::new(BINARY).args(["restore", "--data-dir"]).arg(server.data_dir()).arg(file))
}

pub(crate) fn restored(file: &Path) -> Server {
    let mut server = Server::stopped(BINARY, &["serve"]);
    assert_eq!(restore(file, &server), "");
    server.resume();
    server
}

#[tokio::test]
async fn a_restored_server_has_everything_and_goes_on() {
    let server = serve();
    let (client, file) = (server.connect().await, server.directory().join("backup.tar"));
    client
        .run("CREATE TABLE t (id serial, k INT, ts TIMESTAMP(3)); INSERT INTO t (k, ts) VALUES (1, '2001-01-01'), (1, NULL), (2, NULL);
              CREATE PROJECTION p AS SELECT date_trunc('day', ts), k, COUNT(*) FROM t GROUP BY 1, 2; ALTER PROJECTION p REFRESH;
              ALTER TABLE t SET ('retention' = '1 d'); CREATE ROLE guest LOGIN; CREATE VIEW v AS SELECT MAX(id) FROM t; GRANT SELECT ON v TO guest")
        .await;
    until(&client, "SELECT COUNT(*) FROM t", "2").await;
    for (name, backend) in [("near", "local"), ("far", "remote"), ("stopped", "remote")] {
        client
            .run(&format!("CREATE TABLE {name} (k INT PRIMARY KEY NOT ENFORCED, n BIGINT); SET 'execution.runtime-mode' = 'streaming';
                SET 'execution.checkpointing.interval' = '50 ms'; SET 'state.backend' = '{backend}'; SET 'pipeline.name' = '{name}';
                INSERT INTO {name} SELECT k, COUNT(*) FROM t GROUP BY k; RESET ALL"))
            .await;
        until(&client, &format!("SELECT SUM(n) FROM {name}"), "2").await;
    }
    client
        .run("STOP JOB 'stopped'; ALTER PROJECTION p REFRESH; ALTER PROJECTION p SUSPEND; INSERT INTO t (k) VALUES (2)")
        .await;
    client.run("BEGIN; INSERT INTO t (k) VALUES (9); CREATE TABLE never (a INT)").await;
    assert_eq!(back_up(&server.http, &file), "");
    assert!(back_up(&server.http, &file).contains("File exists"));

    let copy = restored(&file);
    let client = copy.connect().await;
    client.run("RESUME JOB 'stopped'; INSERT INTO t (k) VALUES (2)").await;
    for name in ["near", "far", "stopped"] {
        until(&client, &format!("SELECT * FROM {name} ORDER BY 1"), "1 1\n2 3").await;
    }
    client.run("ALTER PROJECTION p REFRESH").await;
    assert_eq!(exact(&client, "SELECT k, COUNT(*) FROM t GROUP BY k ORDER BY k").await, "1 1\n2 3");
    let archive = "SET 'table.optimizer.materialization-enabled' = 'true'; SET 'table.optimizer.materialization.consistency' = 'archive'";
    assert_eq!(client.run(&format!("{archive}; SELECT COUNT(*) FROM t")).await, "5");
    assert_eq!(copy.log_in("guest", "").await.unwrap().run("SELECT * FROM v").await, "5");
    assert_eq!(client.state("SELECT * FROM never").await, "42P01");
}

#[tokio::test]
async fn a_damaged_backup_or_a_used_directory_is_refused() {
    let mut server = serve();
    server.connect().await.run("CREATE TABLE t AS SELECT 1 AS a").await;
    let (file, empty) = (server.directory().join("backup.tar"), Server::stopped(BINARY, &["serve"]));
    assert_eq!(back_up(&server.http, &file), "");
    server.stop();
    assert!(restore(&file, &server).contains("has a catalog already"));
    let mut bytes = std::fs::read(&file).unwrap();
    bytes[1030] ^= 1;
    for damaged in [&bytes[..], &bytes[..1024], &[]] {
        std::fs::write(&file, damaged).unwrap();
        assert!(restore(&file, &empty).contains("damaged or cut short"));
        assert!(!empty.data_dir().exists());
    }
}

#[tokio::test]
async fn a_backup_needs_a_superuser() {
    let server = serve_secured();
    server.log_in("admin", Server::PASSWORD).await.unwrap().run("CREATE ROLE guest LOGIN PASSWORD 'guest'").await;
    let mut command = Command::new(BINARY);
    command
        .args(["backup", "--manager", &server.http, "--manager-ca"])
        .arg(server.authority())
        .arg(server.directory().join("backup.tar"));
    assert!(complaint(&mut command).contains("Set HOPGATE_ADMIN_PASSWORD"));
    assert_eq!(complaint(command.env("HOPGATE_ADMIN_PASSWORD", Server::PASSWORD)), "");
    let authority = reqwest::Certificate::from_pem(&std::fs::read(server.authority()).unwrap()).unwrap();
    let http = reqwest::Client::builder().no_proxy().tls_certs_only([authority]).build().unwrap();
    let response = http.post(format!("{}/api/v1/backup", server.http)).basic_auth("guest", Some("guest")).send().await;
    assert_eq!(response.unwrap().status(), 403);
}
