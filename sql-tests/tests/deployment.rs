//! A manager, gateways and executors as separate processes: what one does, the others see.

use std::process::Command;

use hopgate_sql_tests::slt::{Restarts, run};
use hopgate_sql_tests::{Ballista, Deployment, Server, eventually};

use crate::jobs::until;
use crate::s3::Minio;
use crate::{BINARY, BY_SITE, EVENTS, complaint, exact, repository};

/// Every plain query and backfill of a table goes to the workers, which both have to run tasks.
async fn passes(files: &[&str], mut variables: Vec<(&'static str, String)>) {
    let ballista = Ballista::start(BINARY, &variables);
    variables.extend([("HOPGATE_SCHEDULER", ballista.url.clone()), ("HOPGATE_CLUSTER_FROM", "0".into())]);
    for file in files {
        let mut variables = variables.clone();
        variables.iter_mut().filter(|it| it.0 == "HOPGATE_WAREHOUSE").for_each(|it| it.1 += &format!("/{file}"));
        let Deployment { gateways: [gateway, _], executors: _executors, manager: _manager } =
            Deployment::start(BINARY, &variables);
        run(
            gateway,
            &repository(&format!("sql-tests/{file}.slt")),
            &repository("sql-tests/conformance/data"),
            Restarts::Never,
        )
        .await;
    }
    let tasks = ballista.tasks().await;
    assert!(tasks.iter().all(|count| *count > 20), "{tasks:?}");
}

#[tokio::test]
async fn the_conformance_files_pass_on_s3_with_two_workers() {
    let directory = tempfile::tempdir().unwrap();
    let Some(minio) = Minio::start(directory.path()).await else { return };
    passes(
        &["conformance/dialect", "conformance/windows", "conformance/rewrite", "conformance/streaming"],
        minio.variables(),
    )
    .await;
}

#[tokio::test]
async fn keys_partitions_and_zipper_tables_pass_on_a_shared_directory() {
    passes(&["slt/keys", "slt/partitions", "slt/zipper", "slt/floats", "slt/nested"], Vec::new()).await;
}

#[tokio::test]
async fn the_next_statement_sees_what_another_gateway_has_done() {
    let deployment = Deployment::start(BINARY, &[]);
    let (a, b) = (deployment.gateways[0].connect().await, deployment.gateways[1].connect().await);
    for round in 0..5 {
        a.run(&format!("DROP TABLE IF EXISTS events CASCADE; {EVENTS}")).await;
        b.run(&format!(
            "INSERT INTO events VALUES ('a', {round}, '2022-08-01 10:00:00'); CREATE PROJECTION p AS {BY_SITE}"
        ))
        .await;
        a.run("ALTER PROJECTION p REFRESH; ALTER PROJECTION p SUSPEND; ALTER TABLE events ADD COLUMN note STRING")
            .await;
        b.run("INSERT INTO events VALUES ('a', 10, '2022-08-01 10:01:00', 'x')").await;
        assert_eq!(exact(&a, "SELECT COUNT(*), SUM(n) FROM events").await, format!("2 {}", round + 10));
        assert_eq!(
            b.run("SELECT state, lag_seconds > 0, executor IS NOT NULL FROM sys.projections").await,
            "suspended t t"
        );
        assert_eq!(a.run("DELETE FROM events WHERE note IS NULL; SELECT note FROM events").await, "x");
    }
    a.run("SET 'table.optimizer.materialization-enabled' = 'true'; SELECT STDDEV(n) FROM events; RESET ALL").await;
    until(&b, "SELECT hits, misses FROM sys.projections", "2 1").await;

    b.run("CREATE ROLE reader LOGIN; GRANT SELECT ON events TO reader").await;
    let reader = deployment.gateways[0].log_in("reader", "").await.unwrap();
    assert_eq!(reader.run("SELECT COUNT(*) FROM events").await, "1");
    b.run("REVOKE SELECT ON events FROM reader").await;
    assert_eq!(reader.state("SELECT COUNT(*) FROM events").await, "42501");

    a.run("CREATE TABLE days (id INT, dt DATE) PARTITIONED BY (dt); INSERT INTO days VALUES (1, '2022-08-01')").await;
    b.run("BEGIN; INSERT INTO days VALUES (2, '2022-08-01')").await;
    a.run("ALTER TABLE days SET ('layout' = 'zipper', 'zipper.key' = 'id')").await;
    assert_eq!(b.state("COMMIT").await, "40001");
    assert_eq!(b.run("SELECT id FROM days$history").await, "1");
}

#[tokio::test]
async fn gateways_write_one_table_at_once_beside_its_compaction() {
    let deployment = Deployment::start(BINARY, &[("HOPGATE_VACUUM_GRACE", "3 s".into())]);
    let client = deployment.gateways[0].connect().await;
    client.run("CREATE TABLE log (n INT); CREATE TABLE counts (id INT PRIMARY KEY NOT ENFORCED, n INT); INSERT INTO counts VALUES (0, 0)").await;
    let stalled = &deployment.gateways[1];
    let writing = (0..4).map(async |writer| {
        let client = deployment.gateways[writer % 2].connect().await;
        for step in 0..40 {
            client
                .run(&format!(
                    "INSERT INTO log VALUES ({}); UPDATE counts SET n = n + 1 WHERE id = 0",
                    writer * 40 + step
                ))
                .await;
            client.run(&format!("INSERT INTO counts VALUES ({}, 1)", step % 3 + 1)).await;
        }
    });
    futures::future::join_all(writing).await;
    let totals = "SELECT COUNT(*), COUNT(DISTINCT n) FROM log; SELECT COUNT(*), SUM(n) FROM counts";
    assert_eq!(client.run(totals).await, "160 160\n4 163");

    // The entry after its snapshot is trimmed while it stands still.
    let woken = stalled.connect().await;
    woken.run(totals).await;
    stalled.signal("STOP");
    let found = client.run("SELECT version + 1, location FROM sys.tables WHERE name = 'log'").await;
    let (next, location) = found.split_once(' ').unwrap();
    for n in 160..270 {
        client.run(&format!("INSERT INTO log VALUES ({n})")).await;
    }
    eventually("the log is trimmed", async || {
        !std::path::Path::new(&format!("{location}/_delta_log/{next:0>20}.json")).exists()
    })
    .await;
    stalled.signal("CONT");
    woken.run("INSERT INTO log VALUES (270)").await;
    assert_eq!(client.run(totals).await, "271 271\n4 163");
}

#[tokio::test]
async fn gateways_outlast_the_manager_for_a_while_and_a_backup_replaces_it() {
    let directory = tempfile::tempdir().unwrap();
    let warehouse = ("HOPGATE_WAREHOUSE", directory.path().join("warehouse").display().to_string());
    let mut deployment = Deployment::start(BINARY, &[warehouse]);
    deployment.gateways[1].variables.push(("HOPGATE_MANAGER_GRACE", "1 s".into()));
    deployment.gateways[1].restart();
    let (client, impatient) = (deployment.gateways[0].connect().await, deployment.gateways[1].connect().await);
    client.run(&format!("{EVENTS}; CREATE PROJECTION p AS {BY_SITE}; ALTER PROJECTION p REFRESH")).await;
    let (backup, data) = (directory.path().join("backup.json"), deployment.manager.data_dir());
    let (url, file) = (deployment.manager.http.clone(), backup.to_str().unwrap());
    assert_eq!(outcome(&["backup", "--manager", &url, file], Some(Deployment::SECRET)), "");
    assert!(outcome(&["backup", "--manager", &url, file], Some(Deployment::SECRET)).contains("File exists"));
    client.run("CREATE VIEW later AS SELECT 1").await;

    deployment.manager.kill();
    client.run("INSERT INTO events VALUES ('a', 1, '2022-08-01 10:00:00'); UPDATE events SET n = 2").await;
    assert_eq!(exact(&client, "SELECT SUM(n) FROM events").await, "2");
    until(&client, "SELECT lag_seconds FROM sys.projections", "0").await;
    assert!(complaint(&client, "CREATE VIEW v AS SELECT 1").await.contains("the manager could not be reached"));
    eventually("the catalog is too old", async || impatient.try_rows("SELECT 1").await.is_err()).await;
    assert!(impatient.error("SELECT 1").await.detail().unwrap().contains("--manager-grace is 1 s"));

    let restore = ["restore", "--data-dir", data.to_str().unwrap(), file];
    assert!(outcome(&restore, None).contains("has a catalog already"));
    std::fs::remove_dir_all(&data).unwrap();
    let forgetful =
        ["manager", "--data-dir", restore[2], "--warehouse", &directory.path().join("warehouse").display().to_string()]
            .map(String::from);
    assert!(outcome(&forgetful.each_ref().map(String::as_str), None).contains("has had a manager"));
    assert_eq!(outcome(&restore, None), "");
    deployment.manager.resume();
    assert_eq!(client.state("SELECT * FROM later").await, "42P01");
    impatient.run("ALTER PROJECTION p REBUILD; ALTER PROJECTION p REFRESH").await;
    assert_eq!(exact(&impatient, "SELECT SUM(n) FROM events").await, "2");
}

/// What a command that ends by itself has complained of.
fn outcome(arguments: &[&str], secret: Option<&str>) -> String {
    let (directory, mut command) = (tempfile::tempdir().unwrap(), Command::new(BINARY));
    command
        .envs([("HOPGATE_LISTEN", "127.0.0.1:0"), ("HOPGATE_HTTP", "127.0.0.1:0")])
        .envs(secret.map(|it| ("HOPGATE_CLUSTER_SECRET", it)));
    let output = command.args(arguments).current_dir(directory.path()).output().unwrap();
    assert_eq!(output.status.success(), output.stderr.is_empty());
    String::from_utf8(output.stderr).unwrap()
}

#[tokio::test]
async fn the_manager_takes_calls_only_with_the_secret_and_over_tls() {
    let mut manager = Server::stopped(BINARY, &["manager"]).secured();
    manager.variables.push(("HOPGATE_CLUSTER_SECRET", Deployment::SECRET.into()));
    manager.resume();
    let authority = manager.authority();
    let joining = ["gateway", "--manager", &manager.http, "--manager-ca", authority.to_str().unwrap()];
    for secret in [None, Some("another-secret-altogether")] {
        assert!(outcome(&joining, secret).contains("HOPGATE_CLUSTER_SECRET is not the same as the manager's"));
    }
    assert!(
        outcome(&[&joining[..], &["--warehouse", "elsewhere"]].concat(), Some(Deployment::SECRET))
            .contains("is not the manager's warehouse")
    );
    let mut gateway = Server::stopped(BINARY, &joining);
    gateway.variables.push(("HOPGATE_CLUSTER_SECRET", Deployment::SECRET.into()));
    gateway.resume();
    assert!(gateway.log_in("admin", "guess").await.is_err());
    let client = gateway.log_in("admin", Server::PASSWORD).await.unwrap();
    client.run(&format!("{EVENTS}; CREATE PROJECTION p AS {BY_SITE}")).await;
    assert!(complaint(&client, "ALTER PROJECTION p REFRESH").await.contains("no executor holds its lease"));

    assert!(outcome(&["manager", "--http", "0.0.0.0:0"], None).contains("no cluster secret is set"));
    assert!(outcome(&["manager"], Some("short")).contains("needs 16 or more"));
    assert!(outcome(&["executor", "--listen", "127.0.0.1:0"], None).contains("hopgate executor has no --listen"));
    let open = Server::start(BINARY, &["manager"]);
    let gateway = Server::start(BINARY, &["gateway", "--manager", &open.http]);
    assert!(
        complaint(&gateway.connect().await, "ALTER ROLE admin PASSWORD 'x'")
            .await
            .contains("a password would protect nothing")
    );
}
