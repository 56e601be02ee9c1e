//! Enough rows for threads, blocks and indexes, and too many for the cache and for a pipeline's memory.

use hopgate_sql_tests::{Client, Server};

use crate::{BINARY, REQUIRED};

const ROWS: u64 = 400_000;
const HOP: &str = "TABLE(HOP(TABLE hits, DESCRIPTOR(ts), INTERVAL '1' MINUTES, INTERVAL '5' MINUTES))";

/// About five hours, in which most rows have a slice and keys of their own. Some are late or have no key.
fn lines(rows: std::ops::Range<u64>) -> String {
    let line = |row: u64| {
        let mixed = row.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20;
        let millis = if row.is_multiple_of(997) { mixed % 18_000_000 } else { row * 45 };
        let shop = if row % 50_000 == 7 { String::new() } else { (mixed % 500).to_string() };
        let time = chrono::DateTime::from_timestamp_millis(1_659_312_000_000 + millis as i64).unwrap().naive_utc();
        format!("{shop},/page/{},{},{time}\n", mixed / 500 % 7, mixed / 3500 % 3000)
    };
    rows.map(line).collect()
}

fn queries(shop: i64, minute: u32) -> [String; 7] {
    let (end, page) = (format!("2022-08-01 0{}:{:02}:00", minute / 60, minute % 60), shop.rem_euclid(7));
    [
        format!(
            "SELECT SUM(n), COUNT(DISTINCT n) FROM {HOP} WHERE shop = {shop} AND window_end = '{end}' GROUP BY window_end"
        ),
        format!(
            "SELECT window_end, SUM(n) FROM {HOP} WHERE shop IN ({shop}, 3, 3, 900) AND page = '/page/{page}' GROUP BY 1 ORDER BY 1"
        ),
        format!(
            "SELECT shop, SUM(n) FROM {HOP} WHERE window_end = '{end}' GROUP BY window_end, shop ORDER BY 2 DESC, 1 LIMIT 5 OFFSET 2"
        ),
        format!("SELECT FLOOR(ts TO HOUR), COUNT(*), MAX(n) FROM hits WHERE ts >= '{end}.123' GROUP BY 1 ORDER BY 1"),
        format!(
            "SELECT page, COUNT(DISTINCT n) FROM hits WHERE ts < '{end}' AND shop <> {shop} GROUP BY page ORDER BY page"
        ),
        format!(
            "SELECT window_start, SUM(n) FROM {HOP} WHERE window_start >= '{end}' AND page = '/page/{page}' GROUP BY 1 ORDER BY 1"
        ),
        format!("SELECT shop, COUNT(*) FROM hits WHERE shop = {shop} OR shop IS NULL GROUP BY shop ORDER BY shop"),
    ]
}

async fn check(naive: &Client, others: [&Client; 2], shop: i64, minute: u32, plan: &str) {
    for sql in queries(shop, minute) {
        let expected = naive.run(&sql).await;
        assert!(!expected.is_empty(), "{sql}");
        for client in others {
            assert_eq!(client.run(&sql).await, expected, "{sql}");
            assert_eq!(client.last_plan().await, plan, "{sql}");
        }
    }
}

#[tokio::test]
async fn a_long_window_is_merged_in_two_rounds() {
    let server = crate::serve();
    let client = server.connect().await;
    client.run("CREATE TABLE hits (shop INT, page STRING, n BIGINT, ts TIMESTAMP(3))").await;
    client.copy("COPY hits FROM STDIN WITH (FORMAT csv)", [lines(0..5000)]).await.unwrap();
    let sql = "SELECT window_end, page, COUNT(*), AVG(n), MAX(n)
        FROM TABLE(HOP(TABLE hits, DESCRIPTOR(ts), INTERVAL '1' MINUTES, INTERVAL '1' HOUR))
        WHERE window_end > '2022-08-01 00:02:30' GROUP BY 1, 2 ORDER BY 1, 2";
    let naive = client.run(&format!("SET 'table.optimizer.window-slicing-enabled' = 'false'; {sql}; RESET ALL")).await;
    assert_eq!(client.run(sql).await, naive);
    client.run(&format!("CREATE PROJECTION p AS {sql}; ALTER PROJECTION p REFRESH; {REQUIRED}")).await;
    assert_eq!(client.run(sql).await, naive);
    let plan = client.run(&format!("EXPLAIN {sql}")).await;
    assert_eq!(
        plan.matches("HOP(1 min, 1 h) from parts of 6 min").count(),
        2,
        "in the pipeline and the general plan: {plan}"
    );
}

#[tokio::test]
async fn a_projection_larger_than_the_cache_gives_the_naive_rows() {
    let server = Server::start(BINARY, &["serve", "--memory-limit", "64MB"]);
    let (naive, plain, rewritten) = (server.connect().await, server.connect().await, server.connect().await);
    naive.run("SET 'table.optimizer.window-slicing-enabled' = 'false'").await;
    rewritten.run(REQUIRED).await;
    naive.run("CREATE TABLE hits (shop INT, page STRING, n BIGINT, ts TIMESTAMP(3))").await;
    naive.copy("COPY hits FROM STDIN WITH (FORMAT csv)", [lines(0..ROWS)]).await.unwrap();
    let aggregates = "COUNT(*), SUM(n), MAX(n), COUNT(DISTINCT n)";
    naive.run(&format!("CREATE PROJECTION p AS SELECT {aggregates} FROM {HOP} GROUP BY window_end, shop, page")).await;
    naive.run("ALTER PROJECTION p REFRESH; ALTER PROJECTION p SUSPEND").await;
    naive.copy("COPY hits FROM STDIN WITH (FORMAT csv)", [lines(1000..6000)]).await.unwrap();

    check(&naive, [&plain, &rewritten], 11, 200, "compiled").await;
    check(&naive, [&plain, &rewritten], 12, 250, "compiled").await;
    check(&naive, [&plain, &rewritten], 499, 3, "cached").await;
    for client in [&plain, &rewritten] {
        client.run("SET 'table.optimizer.plan-cache-enabled' = 'false'").await;
    }
    check(&naive, [&plain, &rewritten], 0, 270, "general").await;

    let many_groups = "SELECT COUNT(*), SUM(rows) FROM (SELECT COUNT(*) AS rows FROM hits GROUP BY ts, shop, n)";
    assert_eq!(plain.run(&format!("RESET ALL; {many_groups}")).await, format!("{ROWS} {}", ROWS + 5000));
    assert_eq!(plain.last_plan().await, "general");
}
