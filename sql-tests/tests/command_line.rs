//! Starting the server: flags, the configuration file, and what stands in its way.

use std::process::Command;

use hopgate_sql_tests::Server;

use crate::{BINARY, EVENTS, serve};

/// What a server that must not start prints.
pub(crate) fn refusal(arguments: &[&str], variables: &[(&str, &str)]) -> String {
    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new(BINARY);
    command.envs([("HOPGATE_LISTEN", "127.0.0.1:0"), ("HOPGATE_HTTP", "127.0.0.1:0")]).envs(variables.iter().copied());
    let output = command.arg("serve").args(arguments).current_dir(directory.path()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(!directory.path().join("hopgate-data/catalog").exists(), "it left a catalog behind");
    String::from_utf8(output.stderr).unwrap()
}

#[tokio::test]
async fn a_busy_port_or_directory_is_named_and_the_running_server_is_unharmed() {
    let server = serve();
    let client = server.connect().await;
    client.run(&format!("{EVENTS}; INSERT INTO events (n) VALUES (7)")).await;

    let address = format!("127.0.0.1:{}", server.port);
    for flag in ["--listen", "--http"] {
        let text = refusal(&[flag, &address], &[]);
        assert!(text.contains(&format!("could not listen on {address}")) && text.contains(flag), "{text}");
    }
    let text = refusal(&["--data-dir", server.data_dir().to_str().unwrap()], &[]);
    assert!(text.contains("data directory") && text.contains("is in use"), "{text}");
    let text = refusal(&["--warehouse", server.data_dir().join("warehouse").to_str().unwrap()], &[]);
    assert!(text.contains("warehouse") && text.contains("is in use"), "{text}");
    assert_eq!(client.run("SELECT n FROM events").await, "7");
}

#[test]
fn what_cannot_be_honoured_is_refused() {
    for (arguments, words) in [
        (["--listen", "0.0.0.0:0"], "not a loopback address"),
        (["--http", "8433"], "not an address"),
        (["--memory-limit", "lots"], "not a size"),
        (["--warehouse", "gs://bucket/path"], "invalid path"),
        (["--http", "0.0.0.0:0"], "no password is set"),
        (["--tls-cert", "cert.pem"], "must be given together"),
        (["--max-connections", "0"], "not from 1 to"),
        (["--config", "missing.toml"], "could not read missing.toml"),
    ] {
        let text = refusal(&arguments, &[]);
        assert!(text.contains(words), "{text}");
    }
    assert!(refusal(&[], &[("HOPGATE_ADMIN_PASSWORD", "")]).contains("HOPGATE_ADMIN_PASSWORD is empty"));
    assert!(
        refusal(&["--tls-cert", "no.pem", "--tls-key", "no.pem"], &[])
            .contains("could not set up TLS: --tls-cert no.pem")
    );
    let used = tempfile::tempdir().unwrap();
    assert!(
        refusal(&["--listen", "0.0.0.0:0", "--data-dir", used.path().to_str().unwrap()], &[])
            .contains("no password is set")
    );
}

#[tokio::test]
async fn the_configuration_file_is_read_and_checked() {
    let directory = tempfile::tempdir().unwrap();
    let (file, warehouse) = (directory.path().join("hopgate.toml"), directory.path().join("lake 100% #1 é"));
    std::fs::write(&file, "memory_limit = '1GB'").unwrap();
    assert!(refusal(&["--config", file.to_str().unwrap()], &[]).contains("unknown field `memory_limit`"));

    std::fs::write(&file, format!("warehouse = '{}'", warehouse.display())).unwrap();
    let mut server = Server::start(BINARY, &["serve", "--config", file.to_str().unwrap()]);
    server.connect().await.run("CREATE TABLE \"../up\" (n INT); INSERT INTO \"../up\" VALUES (1)").await;
    server.restart();
    let client = server.connect().await;
    assert_eq!(client.run("SELECT n FROM \"../up\"").await, "1");
    let location = client.run("SELECT location FROM sys.tables").await;
    assert_eq!(std::path::Path::new(&location).parent().unwrap(), warehouse.canonicalize().unwrap());
}

#[tokio::test]
async fn sigterm_ends_running_statements_and_keeps_only_what_was_committed() {
    let mut server = serve();
    let (writer, reader, watcher) = (server.connect().await, server.connect().await, server.connect().await);
    writer.run(&format!("{EVENTS}; INSERT INTO events (n) VALUES (1); BEGIN; INSERT INTO events (n) VALUES (2)")).await;
    let endless = tokio::spawn(async move { reader.error(crate::wire::ENDLESS).await });
    crate::wire::until_endless_runs(&watcher).await;
    server = tokio::task::spawn_blocking(|| {
        server.restart();
        server
    })
    .await
    .unwrap();
    assert_eq!(endless.await.unwrap().code().code(), "57P01");
    assert_eq!(server.connect().await.run("SELECT n FROM events").await, "1");
}
