//! `hopgate demo`: made-up events and a star with their projections, a live table with its job, and a zipper table.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::datatypes::TimeUnit;
use fastrand::Rng;
use hopgate_executor::{Engine, Outcome, Session};
use hopgate_sql::parse;
use hopgate_types::Result;
use hopgate_types::time::{DAY, MILLISECOND, Nanos, now, write_timestamp};

pub(crate) const TOUR: &str = include_str!("demo_tour.txt");

/// Few enough rows for a debug build to load and backfill within seconds.
const ROWS: Nanos = 100_000;
/// A release build reads [`ROWS`] so quickly that no automatic projection would pay.
const ORDERS: Nanos = if cfg!(debug_assertions) { ROWS } else { 2_000_000 };
const CUSTOMERS: u32 = 5000;
const PRODUCTS: u32 = 200;
const AUGUST_1: Nanos = 19_205 * DAY;

const TABLES: &str = "
    CREATE DATABASE IF NOT EXISTS bili;
    CREATE TABLE IF NOT EXISTS bili.dwd_data_example (
      f1 INT, f2 BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND);
    CREATE TABLE IF NOT EXISTS bili.live_clicks (
      site STRING, user_id BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND
    ) WITH ('retention' = '1 d');
    CREATE TABLE IF NOT EXISTS bili.clicks_per_minute (minute_end TIMESTAMP(3), site STRING, clicks BIGINT)
    WITH ('retention' = '1 d');
    CREATE TABLE IF NOT EXISTS bili.orders (customer_id INT, product_id INT, quantity INT, ts TIMESTAMP(3));
    CREATE TABLE IF NOT EXISTS bili.customers (id INT, segment STRING, country STRING, PRIMARY KEY (id) NOT ENFORCED);
    CREATE TABLE IF NOT EXISTS bili.products (
      id INT, category STRING, price DECIMAL(6, 2), PRIMARY KEY (id) NOT ENFORCED);
    CREATE TABLE IF NOT EXISTS bili.users (id BIGINT, level BIGINT, dt DATE) PARTITIONED BY (dt)
    WITH ('layout' = 'zipper', 'zipper.key' = 'id')";

const JOB: &str = "
    SET 'execution.runtime-mode' = 'streaming'; SET 'pipeline.name' = 'clicks_per_minute';
INSERT INTO bili.clicks_per_minute SELECT window_end, site, COUNT(*)
FROM TABLE(TUMBLE(TABLE bili.live_clicks, DESCRIPTOR(ts), INTERVAL '1' MINUTE))
GROUP BY window_start, window_end, site";

const PROJECTIONS: &str = "
    CREATE PROJECTION IF NOT EXISTS bili.example_by_f1 AS
    SELECT window_start, window_end, f1, SUM(f2) AS sum_f2
    FROM TABLE(HOP(TABLE bili.dwd_data_example, DESCRIPTOR(ts), INTERVAL '5' MINUTES, INTERVAL '60' MINUTES))
    GROUP BY window_start, window_end, f1;
    CREATE PROJECTION IF NOT EXISTS bili.clicks_by_site WITH ('retention' = '1 d') AS
    SELECT window_start, window_end, site, COUNT(*) AS clicks, COUNT(DISTINCT user_id) AS users
    FROM TABLE(TUMBLE(TABLE bili.live_clicks, DESCRIPTOR(ts), INTERVAL '10' SECONDS))
    GROUP BY window_start, window_end, site;
    CREATE PROJECTION IF NOT EXISTS bili.revenue AS
    SELECT date_trunc('day', o.ts) AS day, c.segment, c.country, p.category, SUM(o.quantity * p.price) AS revenue
    FROM bili.orders o JOIN bili.customers c ON o.customer_id = c.id JOIN bili.products p ON o.product_id = p.id
    GROUP BY 1, 2, 3, 4;
    ALTER PROJECTION bili.example_by_f1 REFRESH;
    ALTER PROJECTION bili.revenue REFRESH;
    ALTER PROJECTION bili.clicks_by_site REFRESH";

/// Runs statements, feeding `csv` to a COPY among them, and counts the rows that they return.
async fn run(engine: &Arc<Engine>, sql: &str, csv: &str) -> Result<usize> {
    let mut session = Session::as_admin(engine.clone())?;
    let mut count = 0;
    for statement in parse(sql)? {
        match session.execute(&statement, &[], &session.watch(), std::future::pending()).await? {
            Outcome::Done(_) => {}
            Outcome::Rows(mut rows) | Outcome::CopyOut(mut rows, _) => {
                while let Some(batch) = rows.next().await? {
                    count += batch.num_rows();
                }
            }
            Outcome::CopyIn(..) => {
                session.copy_data(csv.as_bytes()).await?;
                session.copy_done().await?;
            }
        }
        session.settle(std::future::pending()).await?;
    }
    Ok(count)
}

fn line(csv: &mut String, key: impl std::fmt::Display, value: u32, time: Nanos) -> Result<()> {
    // Writing to a String cannot fail.
    let _ = write!(csv, "{key},{value},");
    write_timestamp(csv, time, TimeUnit::Millisecond)?;
    csv.push('\n');
    Ok(())
}

/// Loads the CSV that `rows` makes, if the table is empty.
async fn fill(engine: &Arc<Engine>, table: &str, rows: impl FnOnce() -> Result<String>) -> Result<()> {
    if run(engine, &format!("SELECT 1 FROM bili.{table} LIMIT 1"), "").await? == 0 {
        run(engine, &format!("COPY bili.{table} FROM STDIN (FORMAT csv)"), &rows()?).await?;
    }
    Ok(())
}

/// Lines whose times are spread over some days from August 1.
fn timed_lines<K: std::fmt::Display>(
    rows: Nanos,
    days: Nanos,
    values: impl Fn(&mut Rng) -> (K, u32),
) -> Result<String> {
    let (mut random, mut csv) = (Rng::with_seed(1), String::new());
    for row in 0..rows {
        let (key, value) = values(&mut random);
        line(&mut csv, key, value, AUGUST_1 + row * days * DAY / rows)?;
    }
    Ok(csv)
}

/// Creates and fills the demo's objects that do not exist yet.
pub(crate) async fn prepare(engine: &Arc<Engine>) -> Result<()> {
    run(engine, TABLES, "").await?;
    let event = |random: &mut Rng| (1 + (100.0 * random.f64().powi(2)) as u32, random.u32(1..=1000));
    fill(engine, "dwd_data_example", || timed_lines(ROWS, 1, event)).await?;
    let order =
        |random: &mut Rng| (format!("{},{}", random.u32(1..=CUSTOMERS), random.u32(1..=PRODUCTS)), random.u32(1..=5));
    fill(engine, "orders", || timed_lines(ORDERS, 31, order)).await?;
    let pick = |names: &[&'static str], id: u32| names[id as usize % names.len()];
    let customer = |id| {
        format!(
            "{id},{},{}\n",
            pick(&["business", "consumer", "consumer", "public"], id),
            pick(&["CN", "DE", "US"], id)
        )
    };
    fill(engine, "customers", || Ok((1..=CUSTOMERS).map(customer).collect())).await?;
    let product = |id| format!("{id},{},{}.90\n", pick(&["books", "games", "music"], id), 4 + id % 40);
    fill(engine, "products", || Ok((1..=PRODUCTS).map(product).collect())).await?;
    if run(engine, "SHOW PARTITIONS bili.users", "").await? == 0 {
        let days =
            (1..=30).flat_map(|day| (0..500).map(move |id| format!("{id},{},2022-08-{day:02}\n", (id + day) / 100)));
        run(engine, "COPY bili.users FROM STDIN (FORMAT csv)", &days.collect::<String>()).await?;
    }
    if run(engine, "SELECT id FROM sys.jobs WHERE name = 'clicks_per_minute'", "").await? == 0 {
        run(engine, JOB, "").await?;
    }
    run(engine, PROJECTIONS, "").await.map(drop)
}

/// Adds a few clicks each second, some of them late, until the table is dropped or changed.
pub(crate) async fn feed(engine: Arc<Engine>) {
    let mut random = Rng::new();
    loop {
        let mut csv = String::new();
        let clicks = (0..random.u32(20..60)).try_for_each(|_| {
            let site = ["eu", "eu", "us", "us", "us", "asia"][random.usize(..6)];
            line(&mut csv, site, random.u32(1..500), now() - random.i128(0..3000) * MILLISECOND)
        });
        if let Err(error) =
            clicks.and(run(&engine, "COPY bili.live_clicks (site, user_id, ts) FROM STDIN (FORMAT csv)", &csv).await)
        {
            return tracing::warn!(%error, "the demo's live feed has stopped");
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
