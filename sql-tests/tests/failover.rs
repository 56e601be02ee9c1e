//! Under continuous inserts each role is killed in turn, and an executor is paused past its lease.

use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use hopgate_sql_tests::{Ballista, Client, Deployment, eventually};

use crate::jobs::until;
use crate::s3::Minio;
use crate::{BINARY, BY_SITE, EVENTS, REQUIRED};

const ROWS: u64 = 10;

/// Inserts the numbers from 1, a few at a time. If it cannot tell whether they are in, it looks.
struct Writer {
    port: AtomicU16,
    acknowledged: AtomicU64,
    is_done: AtomicBool,
}

impl Writer {
    async fn write(&self) {
        while !self.is_done.load(SeqCst) {
            tokio::time::sleep(Duration::from_millis(100)).await;
            let Ok(client) = Client::connect(self.port.load(SeqCst), "").await else { continue };
            let Ok(rows) = client.try_rows("SELECT COUNT(*) FROM events").await else { continue };
            let mut last: u64 = rows[0][0].as_ref().unwrap().parse().unwrap();
            assert!(last >= self.acknowledged.swap(last, SeqCst), "acknowledged rows are lost");
            while !self.is_done.load(SeqCst) {
                let rows = (last + 1..=last + ROWS)
                    .map(|n| format!("('s{}', {n}, '2022-08-01 10:{:02}:00')", n % 3, n * 7 % 60));
                if client
                    .try_rows(&format!("INSERT INTO events VALUES {}", rows.collect::<Vec<_>>().join(", ")))
                    .await
                    .is_err()
                {
                    break;
                }
                last += ROWS;
                self.acknowledged.store(last, SeqCst);
                tokio::time::sleep(Duration::from_millis(700)).await;
            }
        }
    }

    /// Waits until rows from after now have reached the projection and both jobs' tables. Every answer until then is
    /// right.
    async fn check(&self, client: &Client, after: &str) {
        println!("after {after}");
        let wanted = self.acknowledged.load(SeqCst) + ROWS;
        eventually("all have caught up", async || {
            let known = self.acknowledged.load(SeqCst);
            let bounded = format!("{REQUIRED}; SET 'table.optimizer.materialization.consistency' = 'bounded'");
            let mut counts = Vec::new();
            for (settings, query) in [
                ("", "SELECT COUNT(*), SUM(n) FROM events"),
                (REQUIRED, "SELECT COUNT(*), SUM(n) FROM events"),
                (&bounded, "SELECT COUNT(*), SUM(n) FROM events"),
                ("", "SELECT COUNT(*), SUM(n) FROM copied"),
                ("", "SELECT COALESCE(SUM(events), 0), SUM(total) FROM totals"),
            ] {
                let found = client.run(&format!("RESET ALL; {settings}; {query}")).await;
                let (count, sum) = found.split_once(' ').unwrap();
                let count: u64 = count.parse().unwrap();
                assert_eq!(sum.parse().unwrap_or(0), count * (count + 1) / 2, "{settings}; {query}");
                counts.push(count);
            }
            println!("{counts:?} of {wanted}: {:?}", client.run("RESET ALL; SELECT state, executor, error FROM sys.jobs; SELECT state, executor, error FROM sys.projections").await);
assert!(counts[0] >= known && counts[1] >= known, "{counts:?} of {known}");
            counts.iter().all(|count| *count >= wanted)
        })
        .await;
        client.run("RESET ALL").await;
    }
}

#[tokio::test]
async fn no_answer_is_wrong_and_nothing_is_lost_or_doubled() {
    let directory = tempfile::tempdir().unwrap();
    let Some(minio) = Minio::start(directory.path()).await else { return };
    let mut ballista = Ballista::start(BINARY, &minio.variables());
    let cluster = [("HOPGATE_SCHEDULER", ballista.url.clone()), ("HOPGATE_CLUSTER_FROM", "30".into())];
    let mut deployment = Deployment::start(BINARY, &[minio.variables(), cluster.into()].concat());
    let client = deployment.gateways[1].connect().await;
    client.run(&format!(
        "{EVENTS}; CREATE PROJECTION p AS {BY_SITE}; ALTER PROJECTION p REFRESH;
         CREATE TABLE copied (n BIGINT); CREATE TABLE totals (site STRING PRIMARY KEY NOT ENFORCED, events BIGINT, total BIGINT);
         SET 'execution.runtime-mode' = 'streaming'; SET 'pipeline.name' = 'copy'; INSERT INTO copied SELECT n FROM events;
         SET 'state.backend' = 'remote'; SET 'pipeline.name' = 'count'; INSERT INTO totals SELECT site, COUNT(*), SUM(n) FROM events GROUP BY site;
         RESET ALL"
    )).await;
    let writer = Writer { port: deployment.gateways[0].port.into(), acknowledged: 0.into(), is_done: false.into() };
    let holders = "SELECT executor FROM sys.projections UNION ALL SELECT executor FROM sys.jobs";
    let has_moved = async |from: &str| client.run(holders).await.lines().all(|it| it != from && it != "NULL");
    let faults = async {
        writer.check(&client, "the start").await;
        deployment.gateways[0].kill();
        deployment.gateways[0].resume();
        writer.port.store(deployment.gateways[0].port, SeqCst);
        writer.check(&client, "a gateway is killed").await;

        deployment.manager.kill();
        writer.check(&client, "the manager is killed").await;
        deployment.manager.resume();
        eventually("all are held again", async || has_moved("").await).await;

        let holder = client.run("SELECT executor FROM sys.jobs WHERE name = 'count'").await;
        let killed = deployment.executor(&holder);
        killed.kill();
        eventually("the other executor takes over", async || has_moved(&holder).await).await;
        writer.check(&client, "an executor is killed").await;
        std::fs::remove_dir_all(killed.data_dir()).unwrap();
        killed.resume();

        // It wakes with no manager to tell it that its leases are gone.
        let holder = client.run("SELECT executor FROM sys.jobs WHERE name = 'count'").await;
        deployment.executor(&holder).signal("STOP");
        eventually("the first takes over", async || has_moved(&holder).await).await;
        writer.check(&client, "an executor is paused").await;
        deployment.manager.kill();
        deployment.executor(&holder).signal("CONT");
        writer.check(&client, "it wakes").await;
        writer.check(&client, "it has run on").await;
        deployment.manager.resume();

        ballista.workers[0].kill();
        writer.check(&client, "a worker is killed").await;
        ballista.scheduler.kill();
        writer.check(&client, "the scheduler is killed").await;
        writer.is_done.store(true, SeqCst);
    };
    tokio::join!(faults, writer.write());
    let count = writer.acknowledged.load(SeqCst);
    until(
        &client,
        "SELECT COUNT(*), COUNT(DISTINCT n), MAX(n), (SELECT SUM(events) FROM totals) FROM copied",
        &format!("{count} {count} {count} {count}"),
    )
    .await;
    assert_eq!(client.run("SELECT state FROM sys.jobs UNION SELECT state FROM sys.projections").await, "running");
}

#[tokio::test]
async fn a_job_with_local_state_waits_for_its_own_executor() {
    let mut deployment = Deployment::start(BINARY, &[("HOPGATE_VACUUM_GRACE", "1 s".into())]);
    let client = deployment.gateways[0].connect().await;
    client.run(
        "CREATE TABLE numbers (n INT); CREATE TABLE total (id INT PRIMARY KEY NOT ENFORCED, n BIGINT); INSERT INTO numbers VALUES (1);
         SET 'execution.runtime-mode' = 'streaming'; SET 'pipeline.name' = 'sum'; INSERT INTO total SELECT 0, SUM(n) FROM numbers; RESET ALL",
    ).await;
    until(&client, "SELECT n FROM total", "1").await;
    let holder = client.run("SELECT executor FROM sys.jobs").await;
    let executor = deployment.executor(&holder);
    executor.stop();
    until(&client, "SELECT state, error LIKE 'no executor holds%' FROM sys.jobs", "restarting t").await;
    for _ in 0..120 {
        client.run("INSERT INTO numbers VALUES (1)").await;
    }
    until(&client, "SELECT files < 20 FROM sys.tables WHERE name = 'numbers'", "t").await;
    executor.resume();
    until(&client, "SELECT n FROM total", "121").await;
    assert_eq!(client.run("STOP JOB 'sum'; SELECT state, rows_in FROM sys.jobs").await, "stopped 121");
    client.run("INSERT INTO numbers VALUES (9); RESUME JOB 'sum'").await;
    until(&client, "SELECT n FROM total", "130").await;
    client.run("DROP JOB 'sum'").await;
    eventually("its state is removed", async || {
        std::fs::read_dir(executor.data_dir().join("jobs")).unwrap().next().is_none()
    })
    .await;
}
