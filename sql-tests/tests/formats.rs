//! What a release has stored opens in every later one, and a copy of it is a backup.

use std::path::Path;

use hopgate_sql_tests::{Server, eventually};

use crate::database::Database;
use crate::jobs::until;
use crate::kafka::Broker;
use crate::{BINARY, REQUIRED, complaint, exact, repository, serve};

fn copy_tree(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy_tree(&entry.path(), &to.join(entry.file_name())),
            false => drop(std::fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

/// `formats/1.sql` made the directory. It is never made again: every later version must open it.
#[tokio::test]
async fn a_data_directory_of_format_1_opens_whole() {
    let mut server = Server::stopped(BINARY, &["serve"]);
    copy_tree(&repository("sql-tests/formats/1"), &server.data_dir());
    server.resume();
    let client = server.connect().await;
    assert_eq!(
        client.run("SELECT COUNT(*) FROM shop.european; SELECT state FROM sys.projections").await,
        "2\nsuspended"
    );
    client.run(&format!("{REQUIRED}; SET 'table.optimizer.materialization.max-lag' = '99999 d'")).await;
    let sql = "SELECT site, COUNT(*), SUM(price), MIN(ts), COUNT(DISTINCT buyer), VAR_POP(buyer), MEDIAN(price), BOOL_OR(paid)
        FROM shop.orders GROUP BY site ORDER BY site";
    let rows = "eu 2 4.00 2022-08-01 11:01:00 2 1 2 t\nus 2 12.50 2022-08-01 11:07:00.25 1 0 6.25 f";
    assert_eq!(client.run(sql).await, rows, "from the stored slices and the tail");
    assert_eq!(client.run(&format!("ALTER PROJECTION shop.by_site REFRESH; {sql}")).await, rows);
}

/// `formats/1-meanings.sql` made this one, with definitions whose meaning a dialect decides or a release corrects.
#[tokio::test]
async fn definitions_of_format_1_keep_their_meaning_and_corrected_slices_are_made_again() {
    let mut server = Server::stopped(BINARY, &["serve"]);
    copy_tree(&repository("sql-tests/formats/1-meanings"), &server.data_dir());
    for _ in 0..2 {
        server.resume();
        let client = server.connect().await;
        let rows =
            "2022-08-01 11:07 2022-08-01 11:07 NULL 2022/08/01\n2022-08-02 12:30 2022-08-02 12:30 usa! 2022/08/02";
        assert_eq!(client.run("SELECT * FROM shown ORDER BY 1").await, rows);
        let by_start = "SELECT SUBSTR(`site`, 0, 2), COUNT(*) FROM orders GROUP BY 1 ORDER BY 1";
        let offered = "SET 'table.optimizer.materialization-enabled' = 'true'; SET 'table.optimizer.materialization.max-lag' = '99999 d'";
        assert_eq!(client.run(&format!("{offered}; {by_start}")).await, "NULL 1\nus 1");
        client.run("ALTER PROJECTION by_start REFRESH").await;
        assert_eq!(exact(&client, by_start).await, "NULL 1\nus 1");
        server.kill();
    }
}

/// `formats/1-types.sql` made this one, whose job has state in types that its expressions would not have today.
#[tokio::test]
async fn a_job_of_format_1_keeps_the_types_of_its_state() {
    let mut server = Server::stopped(BINARY, &["serve"]);
    copy_tree(&repository("sql-tests/formats/1-types"), &server.data_dir());
    server.resume();
    let client = server.connect().await;
    client.run("RESUME JOB 'totals'; INSERT INTO t VALUES (7, 2, '2022-08-01 11:00:00')").await;
    until(&client, "SELECT * FROM totals", "1 1659351600 2.25 3.25").await;
}

/// `formats/1-differences.sql` made this one, whose jobs keep hashes and differences of timestamps.
#[tokio::test]
async fn jobs_of_format_1_with_hashes_and_differences_of_timestamps_go_on() {
    let mut server = Server::stopped(BINARY, &["serve"]);
    copy_tree(&repository("sql-tests/formats/1-differences"), &server.data_dir());
    server.resume();
    let client = server.connect().await;
    client.run("RESUME JOB 'hashed'; RESUME JOB 'longest'; RESUME JOB 'ranked'").await;
    client.run("INSERT INTO t VALUES ('a', '2022-08-01 11:00:00', '2022-08-01 11:00:01')").await;
    until(&client, "SELECT * FROM hashed", "0cc175b9c0f1b6a831c399e269772661 2").await;
    until(&client, "SELECT * FROM ranked ORDER BY place", "a 1 1\na 2 90000").await;
    assert_eq!(client.run("SELECT * FROM longest").await, "a 90000");
    client.run("INSERT INTO t VALUES ('a', '2022-08-01 11:00:00', '2022-08-03 11:00:00')").await;
    until(&client, "SELECT * FROM longest", "a 172800").await;
}

/// `formats/1-unreadable.sql` made this one, with two tables that its own version could not read.
#[tokio::test]
async fn wide_rows_and_fields_that_differ_only_in_case_are_read() {
    let mut server = Server::stopped(BINARY, &["serve"]);
    copy_tree(&repository("sql-tests/formats/1-unreadable"), &server.data_dir());
    for _ in 0..2 {
        server.resume();
        let client = server.connect().await;
        assert_eq!(
            client.run("SELECT SUM(octet_length(doc)) FROM wide; SELECT * FROM cased").await,
            "2400000000\n{\"É\":1,\"é\":2}"
        );
        assert_eq!(client.state("CREATE TABLE again (r ARRAY<ROW<\"É\" INT, \"é\" INT>>)").await, "42701");
        server.stop();
    }
}

/// `formats/2.sql` made this one.
#[tokio::test]
async fn a_data_directory_of_format_2_opens_whole() {
    let mut server = Server::stopped(BINARY, &["serve"]);
    copy_tree(&repository("sql-tests/formats/2"), &server.data_dir());
    server.resume();
    let client = server.connect().await;
    assert_eq!(client.run("SELECT * FROM by_postgres; SELECT * FROM by_flink").await, "! 19.99\nNULL 19.99");
    client.run(&format!("{REQUIRED}; SET 'table.optimizer.materialization.max-lag' = '99999 d'")).await;
    assert_eq!(client.run("SELECT site, SUM(price) FROM orders GROUP BY site").await, "NULL 19.99");
}

/// `formats/2-lists.sql` made this one, which has distinct values as lists, like format 1. Most of its rows have
/// expired.
#[tokio::test]
async fn lists_of_distinct_values_become_sets_though_their_rows_have_expired() {
    let mut server = Server::stopped(BINARY, &["serve"]);
    copy_tree(&repository("sql-tests/formats/2-lists"), &server.data_dir());
    let archive = format!(
        "{REQUIRED}; SET 'table.optimizer.materialization.consistency' = 'archive';
         SET 'table.optimizer.materialization.max-lag' = '99999 d';
         SELECT COUNT(DISTINCT name), COUNT(DISTINCT id), COUNT(DISTINCT price), COUNT(DISTINCT ts) FROM visits"
    );
    for (step, counts) in [
        ("", "3 3 2 4"),
        ("INSERT INTO visits VALUES ('b', -9000000000, 1.5, '2999-01-01'), ('d', 1, 1.5, '2999-01-01')", "4 3 2 4"),
        ("ALTER PROJECTION daily REFRESH", "4 3 2 4"),
    ] {
        server.resume();
        let client = server.connect().await;
        assert_eq!(client.run(&format!("{step}; {archive}")).await, counts);
        assert_eq!(
            client.run("SELECT names, times FROM daily WHERE day < '2001-01-01' ORDER BY day").await,
            "2 2\n0 1"
        );
        assert!(client.notices().iter().all(|it| it.severity() != "WARNING"));
        server.kill();
    }
}

/// `formats/1-jobs.sql` made this one, in which a job has stopped with state in each kind of operator.
#[tokio::test]
async fn a_job_of_format_1_goes_on() {
    let mut server = Server::stopped(BINARY, &["serve"]);
    copy_tree(&repository("sql-tests/formats/1-jobs"), &server.data_dir());
    server.resume();
    let client = server.connect().await;
    assert_eq!(client.run("SELECT name FROM names ORDER BY k").await, "second\nthird");
    client
        .run(
            "INSERT INTO names VALUES ('a', 'first'); RESUME JOB 'all';
             INSERT INTO clicks VALUES ('a', 4, '2022-08-01 10:02:00'), ('b', 9, '2022-08-01 12:00:00')",
        )
        .await;
    let lines = [
        "hour 7",
        "join 1 2",
        "join 2 4",
        "name 1 first",
        "name 2 first",
        "name 4 first",
        "name 9 second",
        "over 1",
        "over 3",
        "over 7",
        "session 7",
        "top 2",
        "top 4",
        "top 9",
        "total a 14 3 1",
        "total b 18 1 9",
    ];
    until(&client, "SELECT * FROM lines ORDER BY line", &lines.join("\n")).await;
}

/// `formats/1-history.sql` made this one.
#[tokio::test]
async fn partitions_and_a_zipper_table_of_format_1_open_whole() {
    let mut server = Server::stopped(BINARY, &["serve"]);
    copy_tree(&repository("sql-tests/formats/1-history"), &server.data_dir());
    server.resume();
    let client = server.connect().await;
    assert_eq!(
        client.run("SELECT name FROM daily WHERE dt = '2022-08-02'; SHOW PARTITIONS daily").await,
        "bob\ndt=2022-08-01\ndt=2022-08-02"
    );
    let days = "INSERT OVERWRITE zipped SELECT * FROM daily; CHECK TABLE zipped; SELECT name, DAYOFMONTH(dt) FROM zipped ORDER BY dt, id";
    assert_eq!(client.run(&format!("CHECK TABLE zipped; {days}")).await, "ann 1\nbob 2\nbob 4\ncy 4\nrob 5\ncy 5");
}

/// Goes on from `formats/1-all.sql`.
async fn check_every_kind(server: &Server) {
    let client = server.connect().await;
    client
        .run("INSERT INTO shop.orders VALUES ('eu', 4, '2022-08-01 12:00:00'); RESUME JOB 'local'; RESUME JOB 'remote'")
        .await;
    until(&client, "SELECT * FROM shop.totals ORDER BY job", "local 14\nremote 14").await;
    client.run("ALTER PROJECTION shop.by_site REFRESH").await;
    assert_eq!(exact(&client, "SELECT site, SUM(n) FROM shop.orders GROUP BY site ORDER BY site").await, "eu 5\nus 2");
    assert_eq!(
        client.run("CHECK TABLE shop.users; SELECT * FROM shop.users$history; SELECT * FROM shop.numbers").await,
        "1 2022-08-01 9999-12-31\n1\n2"
    );
    let reader = server.log_in("reader", "").await.unwrap();
    assert_eq!(reader.run("SELECT COUNT(*) FROM shop.european; SHOW TimeZone").await, "2\nAsia/Tokyo");
    assert_eq!(reader.state("SELECT * FROM shop.orders").await, "42501");
}

#[tokio::test]
async fn every_kind_of_object_of_format_1_opens_whole() {
    let mut server = Server::stopped(BINARY, &["serve"]);
    copy_tree(&repository("sql-tests/formats/1-all"), &server.data_dir());
    server.resume();
    check_every_kind(&server).await;
}

/// Starts a server on a directory of `formats/`, with the backup of its catalog.
fn restore(server: &mut Server, name: &str, places: &[(&str, &str)]) {
    let (stored, backup) = (repository("sql-tests/formats").join(name), server.directory().join("backup.json"));
    ["jobs", "warehouse"].iter().for_each(|it| copy_tree(&stored.join(it), &server.data_dir().join(it)));
    let catalog = std::fs::read_to_string(stored.with_extension("json")).unwrap();
    std::fs::write(&backup, places.iter().fold(catalog, |text, (open, place)| text.replace(open, place))).unwrap();
    let restore =
        std::process::Command::new(BINARY).args(["restore", "--data-dir"]).args([server.data_dir(), backup]).status();
    assert!(restore.unwrap().success());
    server.resume();
}

#[tokio::test]
async fn a_backup_of_format_1_is_restored() {
    let mut server = Server::stopped(BINARY, &["serve"]);
    restore(&mut server, "1-all", &[]);
    check_every_kind(&server).await;
}

/// `formats/1-sources.sql` made this one. Its sources are others now, which only their positions can tell.
#[tokio::test]
async fn positions_in_sources_and_a_password_of_format_1_are_read() {
    let Some(database) = Database::mariadb() else { return };
    database.run("CREATE TABLE events (site VARCHAR(9) PRIMARY KEY, n BIGINT, ts DATETIME)");
    let (broker, mut server) = (Broker::start(1), Server::stopped(BINARY, &["serve"]).secured());
    let files = server.directory().join("events.csv");
    std::fs::write(&files, "eu,10,2022-08-01 11:00:00").unwrap();
    let (address, port) = (broker.cluster.bootstrap_servers(), database.port.to_string());
    restore(
        &mut server,
        "1-sources",
        &[("${FILES}", files.to_str().unwrap()), ("${BROKER}", &address), ("${PORT}", &port)],
    );
    assert!(server.log_in("ann", "of format 1").await.is_ok() && server.log_in("ann", "another").await.is_err());

    let client = server.log_in("admin", Server::PASSWORD).await.unwrap();
    let stored = format!(
        "{REQUIRED}; SET 'table.optimizer.materialization.consistency' = 'bounded';
         SET 'table.optimizer.materialization.max-lag' = '99999 d'; SELECT SUM(n) FROM files"
    );
    assert_eq!(client.run(&stored).await, "1");
    client.run("ALTER PROJECTION of_files REFRESH").await;
    assert_eq!(exact(&client, "SELECT SUM(n) FROM files").await, "10");
    assert!(complaint(&client, "ALTER PROJECTION of_topic REFRESH").await.contains("position_lost"));

    client.run("RESUME JOB 'files'").await;
    until(&client, "SELECT total FROM totals WHERE job = 'files'", "11").await;
    client.run("RESUME JOB 'topic'; RESUME JOB 'binlog'").await;
    let lost = "SELECT name FROM sys.jobs WHERE error LIKE '%position_lost%' ORDER BY name";
    eventually("both have lost their places", async || client.run(lost).await == "binlog\ntopic").await;

    client.run("ALTER PROJECTION of_topic REBUILD; ALTER PROJECTION of_topic REFRESH").await;
    broker.send("events", [(0, "eu,10,2022-08-01 11:00:00".into())]);
    client.run("ALTER PROJECTION of_topic REFRESH").await;
    assert_eq!(client.run("SELECT * FROM of_topic").await, "2022-08-01 11:00:00 10");
}

#[tokio::test]
async fn a_copy_of_a_stopped_server_goes_on_elsewhere() {
    let (mut server, mut restored) = (serve(), Server::stopped(BINARY, &["serve"]));
    server.connect().await.run(&std::fs::read_to_string(repository("sql-tests/formats/1-all.sql")).unwrap()).await;
    server.stop();
    copy_tree(&server.data_dir(), &restored.data_dir());
    drop(server);
    restored.resume();
    check_every_kind(&restored).await;
}

#[test]
fn a_newer_format_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let catalog = sled::open(directory.path().join("catalog")).unwrap();
    catalog.insert("format", "3").and_then(|_| catalog.flush()).unwrap();
    // A copy, since sled lets go of its lock only some time after it is dropped.
    copy_tree(&directory.path().join("catalog"), &directory.path().join("data/catalog"));
    let said = crate::command_line::refusal(&["--data-dir", directory.path().join("data").to_str().unwrap()], &[]);
    assert!(said.contains("has format 3, and this version of Hopgate reads format 2"), "{said}");
}
