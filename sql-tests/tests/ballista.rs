//! Queries and backfills on a scheduler and two workers.

use hopgate_sql_tests::{Ballista, Client, Server, eventually};

use crate::differential::setting;
use crate::{BINARY, BY_SITE, EVENTS, REQUIRED, exact, seed, serve};

const ROWS: &str =
    "INSERT INTO events SELECT 's' || (n % 7), n, TIMESTAMPADD(SECOND, n % 7200, TIMESTAMP '2022-08-01 00:00:00')
    FROM UNNEST(generate_series(1, 200000)) AS numbers(n)";

fn serve_with(ballista: &Ballista) -> Server {
    Server::start(BINARY, &["serve", "--scheduler", &ballista.url, "--cluster-from", "1000"])
}

async fn placement(client: &Client, query: &str) -> String {
    client.run(&format!("EXPLAIN {query}")).await.lines().find(|it| it.starts_with("Runs ")).unwrap().into()
}

#[tokio::test]
async fn large_plain_queries_and_backfills_run_on_both_workers() {
    let ballista = Ballista::start(BINARY, &[]);
    let (server, alone) = (serve_with(&ballista), serve());
    let (client, local) = (server.connect().await, alone.connect().await);
    for (client, directory) in [(&client, server.directory()), (&local, alone.directory())] {
        client.run(&format!(
            "{EVENTS}; {ROWS}; CREATE FUNCTION half(x BIGINT) RETURNS BIGINT RETURN x / 2 + CHAR_LENGTH(SPLIT_INDEX('a,bc', ',', 1));
             CREATE TABLE sites (site STRING PRIMARY KEY NOT ENFORCED, n INT); INSERT INTO sites VALUES ('s1', 1), ('s2', 2), ('s9', NULL);
             CREATE TABLE files (site STRING, n BIGINT, ts TIMESTAMP(3)) PARTITIONED BY (site) WITH ('connector' = 'filesystem', 'format' = 'csv', 'path' = '{}/files');
             INSERT INTO files SELECT * FROM events", directory.display())).await;
        client
            .run("DELETE FROM sites WHERE n = 2; SET TIME ZONE 'Asia/Kolkata'; SET 'table.sql-dialect' = 'flink'")
            .await;
    }
    for query in [
        &format!("{BY_SITE} ORDER BY 1, 2"),
        "SELECT DATE_FORMAT(CAST(ts AS TIMESTAMP_LTZ), 'HH:mm') AS m, AVG(half(n)), COUNT(DISTINCT n % 9), MEDIAN(n) FROM events GROUP BY 1 ORDER BY 1 LIMIT 5 OFFSET 2",
        "SELECT * FROM (SELECT n, ROW_NUMBER() OVER (PARTITION BY DATE_FORMAT(ts, 'HH') ORDER BY n DESC) AS r, SUM(n) OVER (PARTITION BY site ORDER BY n) FROM events) WHERE r < 3 ORDER BY n",
        "SELECT s.site, COUNT(e.n) FROM sites s LEFT JOIN events e ON half(e.n) % 5 = s.n GROUP BY 1 ORDER BY 1",
        "SELECT COUNT(DISTINCT n), COUNT(*) FROM events WHERE n = -1",
        "SELECT COUNT(*) FROM events e WHERE NOT EXISTS (SELECT 1 FROM sites s WHERE s.site = e.site)",
        "SELECT COUNT(*), COUNT(a.n), COUNT(b.n) FROM events a FULL JOIN events b ON half(a.n) = half(b.n + 200000) - 50000",
        "SELECT site, MAX(n) FROM (SELECT site, n FROM files WHERE site > 's3' UNION ALL SELECT site, -n FROM events) GROUP BY site ORDER BY 1",
    ] {
        assert_eq!(placement(&client, query).await, "Runs on the cluster", "{query}");
        assert_eq!(client.run(query).await, local.run(query).await, "{query}");
        assert_eq!(
            (client.notices().iter().map(|it| it.detail()).collect(), client.last_plan().await),
            (Vec::new(), "cluster".into()),
            "{query}"
        );
    }
    assert_eq!(client.state("SELECT SUM(10 / (n - 7)) FROM events").await, "22012");
    let unequal = "SELECT COUNT(*), COUNT(e.n) FROM sites s FULL JOIN events e ON e.n < s.n + 2";
    assert!(placement(&client, unequal).await.ends_with("join with no equality"));
    assert_eq!(client.run(unequal).await, "200001 200000");
    assert_eq!(client.run("SELECT COUNT(*) FROM events WHERE site NOT IN (SELECT site FROM sites)").await, "171428");

    let before = ballista.tasks().await;
    assert!(before.iter().all(|count| *count > 5), "{before:?}");
    client.run(&format!("CREATE PROJECTION p AS {BY_SITE}; ALTER PROJECTION p REFRESH")).await;
    let backfilled = ballista.tasks().await;
    assert_ne!(backfilled, before);
    let small = "SELECT COUNT(*) FROM events WHERE ts < '2022-08-01 00:00:10'";
    assert!(placement(&client, small).await.starts_with("Runs locally, because it reads about"));
    assert_eq!(client.run(&format!("{small}; {REQUIRED}; SELECT COUNT(*) FROM events")).await, "279\n200000");
    assert_eq!(placement(&client, BY_SITE).await, "Runs locally, because a projection answers it");
    assert_eq!(ballista.tasks().await, backfilled);
    exact(&client, &format!("{BY_SITE} ORDER BY 1, 2")).await;
}

#[tokio::test]
async fn a_lost_worker_costs_a_retry_and_no_cluster_a_notice() {
    let mut ballista = Ballista::start(BINARY, &[]);
    let server = serve_with(&ballista);
    let client = server.connect().await;
    client.run(&format!("{EVENTS}; {ROWS}")).await;
    let query = "SELECT COUNT(*), SUM(n) FROM (SELECT n, MAX(MD5(REPEAT(site, 20) || n)) AS m FROM events GROUP BY n) WHERE m > ''";
    let fault = async {
        eventually("both have begun", async || !ballista.tasks().await.contains(&0)).await;
        ballista.workers[0].kill();
    };
    assert_eq!(tokio::join!(client.run(query), fault).0, "200000 20000100000");
    assert!(client.notices().is_empty(), "{:?}", client.notices());
    assert_eq!(client.last_plan().await, "cluster");

    ballista.workers[1].stop();
    for cause in ["the scheduler has no worker", "could not be reached"] {
        assert_eq!(client.run("SELECT SUM(n) FROM events").await, "20000100000");
        let notice = client.notices().remove(0);
        assert!(notice.message().contains("runs locally") && notice.detail().unwrap().contains(cause), "{notice:?}");
        ballista.scheduler.kill();
    }
    client.run(&format!("CREATE PROJECTION p AS {BY_SITE}; ALTER PROJECTION p REFRESH")).await;
    ballista.scheduler.resume();
    ballista.workers[0].resume();
    assert_eq!(client.run("SELECT SUM(n) FROM events").await, "20000100000");
    assert!(client.notices().is_empty());
}

/// Its plain queries and all upkeep run on the workers, and its rewritten queries do not.
#[tokio::test]
async fn made_up_queries_give_the_same_rows_there() {
    let ballista = Ballista::start(BINARY, &[]);
    let flags = ["--scheduler", &ballista.url, "--cluster-from", "0"];
    let tally =
        hopgate_sql_tests::differential::run(BINARY, &flags, seed(), setting("DIFFERENTIAL_QUERIES", 100)).await;
    assert!(tally.rewritten * 2 >= tally.queries, "{tally:?}");
    assert!(ballista.tasks().await.iter().sum::<u64>() >= tally.queries as u64);
}

#[tokio::test]
async fn workers_outlast_their_scheduler() {
    let mut ballista = Ballista::start(BINARY, &[]);
    let server = serve_with(&ballista);
    let client = server.connect().await;
    client
        .run("CREATE TABLE numbers (n INT); INSERT INTO numbers SELECT * FROM UNNEST(generate_series(1, 2000))")
        .await;
    client.run("SELECT SUM(n) FROM numbers").await;
    ballista.scheduler.kill();
    let (http, metrics) =
        (reqwest::Client::builder().no_proxy().build().unwrap(), ballista.workers.each_ref().map(|it| it.http.clone()));
    eventually("they give it up", async || {
        futures::future::join_all(metrics.iter().map(|url| http.get(url).send())).await.iter().all(Result::is_err)
    })
    .await;
    ballista.scheduler.resume();
    eventually("they are back", async || {
        client.run("SELECT SUM(n) FROM numbers").await == "2001000" && client.notices().is_empty()
    })
    .await;
}

/// Each batch takes long, and there are too many to wait for.
#[tokio::test]
async fn a_cancelled_query_leaves_the_workers_and_the_server_idle() {
    let mut ballista = Ballista::start(BINARY, &[]);
    let server = serve_with(&ballista);
    let client = server.connect().await;
    client.run("CREATE TABLE t (s STRING); INSERT INTO t SELECT 'eu' FROM UNNEST(generate_series(1, 2000000))").await;
    client.run("SET 'table.optimizer.plan-cache-enabled' = 'false'; SET statement_timeout = '3 s'").await;
    let ticks = |process: u32| -> u64 {
        let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
        stat.split(' ').skip(13).take(2).map(|it| it.parse::<u64>().unwrap()).sum()
    };
    let cancel = async |processes: &[u32]| {
        assert_eq!(client.state("SELECT MAX(MD5(REPEAT(s, 3000))) FROM t").await, "57014");
        eventually("the work has stopped", async || {
            let before: u64 = processes.iter().copied().map(ticks).sum();
            tokio::time::sleep(std::time::Duration::from_secs(2)).await;
            processes.iter().copied().map(ticks).sum::<u64>() < before + 10
        })
        .await;
    };
    cancel(&ballista.workers.each_ref().map(Server::process_id)).await;
    assert_ne!(ballista.tasks().await, [0, 0]);
    ballista.scheduler.kill();
    cancel(&[server.process_id()]).await;
}
