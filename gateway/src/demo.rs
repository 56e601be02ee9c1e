//! `hopgate demo`: a day of made-up events with its projection, a live table with its job, and a zipper table.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::datatypes::TimeUnit;
use hopgate_executor::{Engine, Outcome, Session};
use hopgate_types::Result;
use hopgate_types::time::{DAY, MILLISECOND, Nanos, now, write_timestamp};

pub(crate) const TOUR: &str = include_str!("demo_tour.txt");

/// Few enough rows for a debug build to load and backfill within seconds.
const ROWS: Nanos = 100_000;
const AUGUST_1: Nanos = 19_205 * DAY;

const TABLES: &str = "
    CREATE DATABASE IF NOT EXISTS bili;
    CREATE TABLE IF NOT EXISTS bili.dwd_data_example (
      f1 INT, f2 BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND);
    CREATE TABLE IF NOT EXISTS bili.live_clicks (
      site STRING, user_id BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND
    ) WITH ('retention' = '1 d');
    CREATE TABLE IF NOT EXISTS bili.clicks_per_minute (minute_end TIMESTAMP(3), site STRING, clicks BIGINT) WITH ('retention' = '1 d');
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
    ALTER PROJECTION bili.example_by_f1 REFRESH;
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

/// Creates and fills the demo's objects that do not exist yet.
pub(crate) async fn prepare(engine: &Arc<Engine>) -> Result<()> {
    run(engine, TABLES, "").await?;
    if run(engine, "SELECT f1 FROM bili.dwd_data_example LIMIT 1", "").await? == 0 {
        let (mut random, mut csv) = (fastrand::Rng::with_seed(1), String::new());
        for row in 0..ROWS {
            line(
                &mut csv,
                1 + (100.0 * random.f64().powi(2)) as u32,
                random.u32(1..=1000),
                AUGUST_1 + row * DAY / ROWS,
            )?;
        }
        run(engine, "COPY bili.dwd_data_example FROM STDIN (FORMAT csv)", &csv).await?;
    }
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
    let mut random = fastrand::Rng::new();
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

use hopgate_sql::parse;
