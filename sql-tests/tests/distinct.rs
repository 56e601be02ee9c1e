//! Exact distinct counts stay exact while a projection's dictionary grows, is merged, fills up and starts anew.

use hopgate_sql_tests::{Client, Server};

use crate::{BINARY, exact, numbers, serve};

const TOTAL: &str = "SELECT COUNT(DISTINCT name), COUNT(DISTINCT id) FROM visits";

async fn prepare(client: &Client, rows: u32) {
    let projection = "SELECT CAST(ts AS DATE), COUNT(DISTINCT name), COUNT(DISTINCT id) AS ids FROM visits GROUP BY 1";
    let table = "CREATE TABLE visits (name STRING, id BIGINT, ts TIMESTAMP(3))";
    client
        .run(&format!("{}; {table}; CREATE PROJECTION daily WITH ('max-lag' = '1 d') AS {projection}", numbers(rows)))
        .await;
}

/// The users `from` up to `to` visit on a day of August, the even ones at noon.
async fn visit(client: &Client, day: u32, from: u32, to: u32) {
    let time = format!("TIMESTAMP '2022-08-{day:02} 12:00:00' - INTERVAL '6' HOUR * (n % 2)");
    let rows = format!("SELECT 'user ' || n, n * 1000000007 - 5, {time} FROM numbers WHERE n >= {from} AND n < {to}");
    client.run(&format!("INSERT INTO visits {rows}")).await;
}

/// How many rows of the projection's own table are in each part of its dictionary.
async fn dictionary(client: &Client) -> String {
    let location = client.run("SELECT location FROM sys.projections").await;
    let declared =
        format!("CREATE TABLE stored (dictionary STRING) WITH ('connector' = 'delta', 'path' = '{location}')");
    let parts = "SELECT dictionary, COUNT(*) FROM stored WHERE dictionary IS NOT NULL GROUP BY 1 ORDER BY 1";
    client.run(&format!("{declared}; {parts}; DROP TABLE stored")).await
}

#[tokio::test]
async fn a_value_counts_once_in_slices_the_tail_and_the_base_table() {
    let mut server = serve();
    let client = server.connect().await;
    prepare(&client, 2000).await;
    for day in 1..=12 {
        visit(&client, day, 100 * day, 100 * day + 150).await;
        client.run("ALTER PROJECTION daily REFRESH").await;
    }
    assert_eq!(exact(&client, TOTAL).await, "1250 1250");
    assert_eq!(dictionary(&client).await, "values 2500");

    client.run("ALTER PROJECTION daily SUSPEND").await;
    visit(&client, 3, 50, 500).await;
    assert_eq!(exact(&client, TOTAL).await, "1300 1300");
    assert_eq!(exact(&client, &format!("{TOTAL} WHERE ts >= '2022-08-11 09:00'")).await, "200 200");
    client.run("DELETE FROM visits WHERE name = 'user 1349' OR name = 'user 1200' AND ts > '2022-08-12'").await;
    assert_eq!(exact(&client, TOTAL).await, "1299 1299");

    server.restart();
    let client = server.connect().await;
    client.run("ALTER PROJECTION daily REFRESH").await;
    assert_eq!(exact(&client, TOTAL).await, "1299 1299");
    client.run("DELETE FROM visits WHERE ts < '2022-08-12'; ALTER PROJECTION daily REBUILD; ALTER PROJECTION daily REFRESH").await;
    assert_eq!(exact(&client, TOTAL).await, "148 148");
    assert_eq!(dictionary(&client).await, "values 296");
}

#[tokio::test]
async fn a_dictionary_that_outgrows_its_memory_is_sealed() {
    let mut server = Server::start(BINARY, &["serve", "--memory-limit", "128 MB"]);
    let client = server.connect().await;
    prepare(&client, 220_000).await;
    for day in 0..10 {
        visit(&client, day + 1, 20_000 * day, 20_000 * day + 21_000).await;
        client.run("ALTER PROJECTION daily REFRESH").await;
    }
    let sealed = dictionary(&client).await;
    assert!(sealed.starts_with("sealed 1\nvalues "), "{sealed}");

    server.arguments.truncate(1);
    server.restart();
    let client = server.connect().await;
    visit(&client, 11, 190_000, 220_000).await;
    client.run("ALTER PROJECTION daily REFRESH; ALTER PROJECTION daily SUSPEND").await;
    visit(&client, 12, 0, 10_000).await;
    assert_eq!(dictionary(&client).await, sealed);
    assert_eq!(exact(&client, TOTAL).await, "220000 220000");
}
