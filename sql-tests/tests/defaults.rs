//! What must be safe with no option given.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use hopgate_sql_tests::Server;

use crate::jobs::{STREAMING, until};
use crate::{BINARY, complaint, serve};

#[tokio::test]
async fn retention_goes_by_the_zone_that_it_was_set_in() {
    let mut server = serve();
    let ago = |seconds| format!("CAST(now() - INTERVAL '{seconds} seconds' AS TIMESTAMP(3))");
    for (name, zone) in [("west", "America/Los_Angeles"), ("east", "Asia/Tokyo"), ("utc", "UTC")] {
        let rows = format!("VALUES (1, {}), (2, {})", ago(60), ago(7200));
        server.connect().await.run(&format!(
            "SET TIME ZONE '{zone}'; CREATE TABLE {name} (n INT, ts TIMESTAMP(3)); CREATE TABLE {name}_kept (n INT, ts TIMESTAMP(3));
             INSERT INTO {name} {rows}; INSERT INTO {name}_kept {rows}; ALTER TABLE {name} SET ('retention' = '9 d', 'retention.time-zone' = 'Pacific/Auckland');
             ALTER TABLE {name} SET ('retention' = '1 h');
             CREATE PROJECTION {name}_minutes WITH ('retention' = '1 h') AS SELECT FLOOR(ts TO MINUTE), SUM(n) AS n FROM {name}_kept GROUP BY 1"
        )).await;
    }
    server.restart();
    let client = server.connect().await;
    for table in ["west", "east", "utc", "west_minutes", "east_minutes"] {
        until(&client, &format!("SELECT n FROM {table}"), "1").await;
    }
}

#[tokio::test]
async fn a_clock_that_has_jumped_ahead_drops_no_row_at_once() {
    let mut server = serve();
    let ago = |days| format!("({days}, now() - INTERVAL '{days} days')");
    let table = format!("CREATE TABLE t (n INT, ts TIMESTAMP_LTZ(3)); INSERT INTO t VALUES {}, {}", ago(10), ago(20));
    server.connect().await.run(&table).await;
    server.stop();
    // It last ran ten days before what the clock says now.
    let noted = server.data_dir().join("hopgate.clock");
    let time: i128 = std::fs::read_to_string(&noted).unwrap().trim().parse().unwrap();
    std::fs::write(noted, (time - 10 * 86_400 * 1_000_000_000).to_string()).unwrap();
    server.resume();
    let client = server.connect().await;
    client.run("ALTER TABLE t SET ('retention' = '1 d')").await;
    until(&client, "SELECT n FROM t", "10").await;
}

fn modes(path: &Path, change: &mut dyn FnMut(&Path, u32)) {
    change(path, path.metadata().unwrap().permissions().mode() & 0o777);
    std::fs::read_dir(path).into_iter().flatten().for_each(|entry| modes(&entry.unwrap().path(), change));
}

#[tokio::test]
async fn secrets_and_rows_outside_the_warehouse_are_private() {
    let mut server = Server::start(BINARY, &["serve"]);
    let job = "CREATE TABLE a (n INT); CREATE TABLE b (n INT); INSERT INTO b SELECT n FROM a";
    let state = server.connect().await.run(&format!("{STREAMING}; {job}")).await.replace('-', "");
    let [catalog, spill, state] =
        ["catalog", "hopgate-spill", &format!("jobs/{state}")].map(|it| server.data_dir().join(it));
    for _ in 0..2 {
        server.stop();
        modes(&catalog, &mut |path, mode| assert_eq!(mode & 0o77, 0, "{path:?}"));
        for directory in [&catalog, &spill, &state] {
            assert_eq!(directory.metadata().unwrap().permissions().mode() & 0o777, 0o700, "{directory:?}");
            // As format 1 left them.
            modes(directory, &mut |path, mode| {
                std::fs::set_permissions(path, PermissionsExt::from_mode(mode | 0o55)).unwrap()
            });
        }
        server.resume();
    }
}

#[tokio::test]
async fn the_same_job_runs_twice_only_under_a_name() {
    let server = serve();
    let (client, job) = (server.connect().await, "INSERT INTO b SELECT n FROM a WHERE s = 'x'");
    let first =
        client.run(&format!("CREATE TABLE a (n INT, s STRING); CREATE TABLE b (n INT); {STREAMING}; {job}")).await;
    for again in [job, "insert into public.b (n) select N from A where (s = 'x')"] {
        assert!(complaint(&client, again).await.contains(&format!("running already as \"{first}\"")));
    }
    client.run(&format!("{}; STOP JOB '{first}'; {job}", job.replace("'x'", "'X'"))).await;
    assert_eq!(client.state(&format!("RESUME JOB '{first}'")).await, "42710");
    client.run(&format!("SET 'pipeline.name' = 'again'; {job}")).await;
}
