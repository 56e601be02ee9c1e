//! A coarse projection and a finer one work together.

use hopgate_sql_tests::{Client, Server};

use crate::{BINARY, EVENTS, REQUIRED, exact, numbers, serve};

/// Has a row for each minute of ten days, and an hourly projection.
async fn prepare(client: &Client) {
    let rows = "SELECT 's' || n % 20, n, TIMESTAMP '2022-08-01 00:00:00' + INTERVAL '1' MINUTE * n FROM numbers";
    client.run(&format!("{}; {EVENTS}; INSERT INTO events {rows}", numbers(14_400))).await;
    client.run(&projection("hourly", "hour")).await;
}

fn projection(name: &str, unit: &str) -> String {
    format!(
        "CREATE PROJECTION {name} WITH ('max-lag' = '1 d') AS
         SELECT date_trunc('{unit}', ts), site, COUNT(*), SUM(n), COUNT(DISTINCT n) AS numbers FROM events GROUP BY 1, 2;
         ALTER PROJECTION {name} REFRESH"
    )
}

#[tokio::test]
async fn the_ragged_ends_come_from_the_finer_projection() {
    let server = serve();
    let client = server.connect().await;
    prepare(&client).await;
    client.run(&projection("daily", "day")).await;
    let between = |from: &str, to: &str| {
        format!("SELECT COUNT(*), COUNT(DISTINCT n) FROM events WHERE ts >= '2022-08-{from}' AND ts < '2022-08-{to}'")
    };
    let used = "SELECT DISTINCT projection FROM sys.queries WHERE reason = 'used'";
    assert_eq!(exact(&client, &between("01 22:00", "10 02:00")).await, "11760 11760");
    assert_eq!(exact(&client, &between("01 21:30", "10 02:15")).await, "11805 11805");
    assert_eq!(client.run(used).await, "daily, hourly");
    let explained = client.run(&format!("{REQUIRED}; EXPLAIN REWRITE {}", between("01 22:00", "10 02:00"))).await;
    assert!(explained.contains("0 of the base table"), "{explained}");

    // Each of the two has a tail of its own.
    client.run("ALTER PROJECTION hourly SUSPEND; INSERT INTO events VALUES ('a', 1, '2022-08-01 23:00'), ('a', 2, '2022-08-05')").await;
    client.run("ALTER PROJECTION daily REFRESH; ALTER PROJECTION daily SUSPEND; INSERT INTO events VALUES ('a', 2, '2022-08-10 01:00')").await;
    assert_eq!(exact(&client, &between("01 22:00", "10 02:00")).await, "11763 11762");
}

#[tokio::test]
async fn a_coarser_projection_backfills_from_a_finer_one() {
    let mut server = Server::stopped(BINARY, &["serve"]);
    server.variables.push(("HOPGATE_LOG", "info".into()));
    server.resume();
    let client = server.connect().await;
    prepare(&client).await;
    client
        .run(
            "ALTER PROJECTION hourly SUSPEND; DELETE FROM events WHERE n = 0; INSERT INTO events VALUES ('a', 7, NULL)",
        )
        .await;
    client.run(&format!("{}; DROP PROJECTION hourly", projection("daily", "day"))).await;
    let log = std::fs::read_to_string(server.directory().join("log")).unwrap();
    assert!(log.contains("the backfill has read a finer projection"), "{log}");
    assert_eq!(exact(&client, "SELECT COUNT(*), SUM(n), COUNT(DISTINCT n) FROM events").await, "14400 103672807 14399");
}
