//! Compaction, checkpoints, vacuum, retention and pruning.

use std::path::{Path, PathBuf};

use hopgate_sql_tests::{Server, eventually};

use crate::{BINARY, BY_SITE, EVENTS, REQUIRED, exact, serve};

/// The files in a directory whose names end so, in order.
pub(crate) fn files(directory: &Path, ending: &str) -> Vec<PathBuf> {
    let all = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = all.filter(|path| path.to_string_lossy().ends_with(ending)).collect();
    files.sort();
    files
}

#[tokio::test]
async fn history_is_kept_for_a_suspended_projection_and_removed_after_it() {
    let mut server = Server::start(BINARY, &["serve", "--vacuum-grace", "0 s"]);
    let client = server.connect().await;
    client.run(&format!("{EVENTS}; CREATE PROJECTION by_site WITH ('max-lag' = '1 d') AS {BY_SITE}")).await;
    client.run("ALTER PROJECTION by_site REFRESH; ALTER PROJECTION by_site SUSPEND").await;
    for n in 0..120 {
        client.run(&format!("INSERT INTO events VALUES ('eu', {n}, '2022-08-01 12:{:02}:00')", n % 60)).await;
    }
    let table = PathBuf::from(client.run("SELECT location FROM sys.tables").await);
    let log = table.join("_delta_log");
    eventually("the files are merged", async || client.run("SELECT files < 8 FROM sys.tables").await == "t").await;
    eventually("there is a checkpoint", async || log.join("_last_checkpoint").exists()).await;

    server.restart();
    let client = server.connect().await;
    assert_eq!(
        client.run(&format!("{REQUIRED}; SELECT COUNT(*), SUM(n) FROM events")).await,
        "120 7140",
        "all from the tail"
    );
    client.run("ALTER PROJECTION by_site RESUME; ALTER PROJECTION by_site REFRESH").await;
    eventually("the old files are gone", async || {
        files(&table, ".parquet").len() < 8 && files(&log, ".json").len() < 100
    })
    .await;

    server.restart();
    let client = server.connect().await;
    assert_eq!(
        client
            .run(&format!("SELECT COUNT(*), SUM(n) FROM events; {REQUIRED}; SELECT COUNT(*), SUM(n) FROM events"))
            .await,
        "120 7140\n120 7140"
    );
    let plan = client.run("RESET ALL; EXPLAIN SELECT n FROM events WHERE ts < '2022-08-01'").await;
    assert!(!plan.contains(".parquet"), "the checkpoint lost the files' times: {plan}");

    client.run("DROP TABLE events CASCADE").await;
    eventually("the directories are gone", async || {
        files(table.parent().unwrap(), "")
            .iter()
            .all(|it| it.file_name().unwrap().to_str().unwrap().starts_with("_hopgate."))
    })
    .await;
}

#[tokio::test]
async fn late_rows_are_folded_into_their_slice() {
    let server = serve();
    let client = server.connect().await;
    client.run(&format!("{EVENTS}; CREATE PROJECTION by_site AS {BY_SITE}; ALTER PROJECTION by_site REFRESH; ALTER PROJECTION by_site SUSPEND; {REQUIRED}")).await;
    for _ in 0..8 {
        client
            .run("INSERT INTO events VALUES ('eu', 1, '2022-08-01 12:00:00'); ALTER PROJECTION by_site REFRESH")
            .await;
    }
    assert!(
        client
            .run("EXPLAIN REWRITE SELECT SUM(n) FROM events")
            .await
            .contains("about 1 slice rows, 0 rows of the tail")
    );
    assert_eq!(client.run("SELECT SUM(n) FROM events").await, "8");
}

#[tokio::test]
async fn a_condition_on_a_window_prunes_files_even_by_a_computed_time() {
    let mut server = serve();
    let client = server.connect().await;
    client
        .run(&format!("{EVENTS}; CREATE TABLE logs (site STRING, n BIGINT, raw STRING, ts AS TO_TIMESTAMP(raw))"))
        .await;
    for (table, hour) in ["events", "logs"].into_iter().flat_map(|table| (8..13).map(move |hour| (table, hour))) {
        client.run(&format!("INSERT INTO {table} VALUES ('eu', {hour}, '2022-08-01 {hour:02}:58:00')")).await;
    }
    server.restart();
    let client = server.connect().await;
    for table in ["events", "logs"] {
        let sql = format!(
            "SELECT total FROM ({}) WHERE CAST(window_end AS VARCHAR) = '2022-08-01 12:00:00.000'",
            BY_SITE.replace("TABLE events", &format!("TABLE {table}"))
        );
        assert_eq!(client.run(&sql).await, "11");
        let plan = client.run(&format!("EXPLAIN {sql}")).await;
        assert_eq!(plan.matches(".parquet").count(), 1, "{plan}");
        assert!(
            plan.find("WindowExec").unwrap() < plan.find("floor<5 min>").unwrap(),
            "rows are sliced before they meet windows: {plan}"
        );
    }
}

#[tokio::test]
async fn archive_counts_the_slices_whose_rows_have_expired() {
    let mut server = serve();
    let client = server.connect().await;
    client.run(&format!("{EVENTS}; INSERT INTO events VALUES ('old', 1, '2022-08-01 12:01:00'), ('new', 10, LOCALTIMESTAMP), ('none', 100, NULL)")).await;
    client.run(&format!("CREATE PROJECTION by_site AS {BY_SITE}; ALTER PROJECTION by_site REFRESH; ALTER TABLE events SET ('retention' = '7 d')")).await;
    eventually("the old row has expired", async || client.run("SELECT SUM(n) FROM events").await == "110").await;
    let both = format!(
        "{REQUIRED}; SELECT SUM(n) FROM events; SET 'table.optimizer.materialization.consistency' = 'archive'; SELECT SUM(n) FROM events; RESET ALL"
    );
    assert_eq!(client.run(&both).await, "110\n111");
    client.run("ALTER PROJECTION by_site REBUILD; ALTER PROJECTION by_site REFRESH").await;
    // Both are cheaper, and neither has the expired row.
    client.run("CREATE PROJECTION whole AS SELECT SUM(n) FROM events; ALTER PROJECTION whole REFRESH").await;
    client.run("CREATE PROJECTION later AS SELECT FLOOR(ts TO DAY), SUM(n) FROM events GROUP BY 1; ALTER PROJECTION later REFRESH").await;
    assert_eq!(client.run("SELECT name FROM sys.projections WHERE complete_from IS NULL").await, "by_site");
    server.restart();

    let client = server.connect().await;
    assert_eq!(client.run(&both).await, "110\n111", "a rebuild keeps what it cannot compute again");
    client.run("SET 'table.optimizer.materialization-enabled' = 'true'; SET 'table.optimizer.materialization.consistency' = 'archive'").await;
    assert!(client.error("SELECT MAX(n) FROM events").await.message().ends_with("missing_aggregate"));
    assert!(
        client
            .error("SELECT SUM(n) FROM events WHERE ts >= '2022-08-01 12:00:30'")
            .await
            .message()
            .ends_with("window_misaligned")
    );
}

#[tokio::test]
async fn files_that_were_never_committed_leave_the_cache() {
    let server = serve();
    let client = server.connect().await;
    let cached = async || {
        let metrics = reqwest::get(format!("{}/metrics", server.http)).await.unwrap().text().await.unwrap();
        let bytes = metrics.lines().find_map(|line| line.strip_prefix(r#"hopgate_memory_bytes{kind="cache"} "#));
        bytes.unwrap().parse::<f64>().unwrap()
    };
    let insert = "INSERT INTO events VALUES ('eu', 1, '2022-08-01')";
    client.run(&format!("{EVENTS}; CREATE PROJECTION by_site AS {BY_SITE}")).await;
    client.run(&format!("BEGIN; {insert}; SELECT * FROM events; ROLLBACK")).await;
    // Upkeep folds some of its new files into others before it commits.
    for _ in 0..20 {
        client.run(insert).await;
        client.run("ALTER PROJECTION by_site REFRESH").await;
    }
    assert!(cached().await > 0.0);
    client.run("DROP TABLE events CASCADE").await;
    eventually("the cache is empty", async || cached().await == 0.0).await;
}

#[tokio::test]
async fn an_answer_warns_if_a_change_came_too_late_for_an_expired_slice() {
    let mut server = serve();
    let client = server.connect().await;
    client
        .run(&format!("{EVENTS}; INSERT INTO events VALUES ('old', 1, '2022-08-01'), ('new', 10, '2999-01-01')"))
        .await;
    client.run("CREATE PROJECTION daily AS SELECT FLOOR(ts TO DAY) AS d, SUM(n) AS s FROM events GROUP BY 1").await;
    client.run("ALTER PROJECTION daily REFRESH; ALTER TABLE events SET ('retention' = '1 s')").await;
    eventually("the old row has expired", async || client.run("SELECT SUM(n) FROM events").await == "10").await;
    client.run("ALTER TABLE events RESET ('retention'); INSERT INTO events VALUES ('late', 100, '2022-08-01')").await;
    assert_eq!((client.run("SELECT SUM(s) FROM daily").await, client.notices().len()), ("111".into(), 0));
    client
        .run("ALTER PROJECTION daily REFRESH; ALTER PROJECTION daily SUSPEND; DELETE FROM events WHERE n = 100")
        .await;
    for _ in ["in the backlog", "in the position"] {
        let client = server.connect().await;
        assert_eq!(exact(&client, "SELECT SUM(n) FROM events").await, "10");
        assert_eq!(client.run("SELECT SUM(s) FROM daily").await, "111");
        let warnings: Vec<_> = client.notices().iter().map(|it| it.message().to_owned()).collect();
        assert_eq!(warnings, ["the answer may lack changes that were made to the rows of expired slices"]);
        client.run("ALTER PROJECTION daily REFRESH").await;
        server.restart();
    }
}

#[tokio::test]
async fn a_projection_that_reads_far_more_than_the_plain_query_is_costlier() {
    let server = serve();
    let client = server.connect().await;
    client.run("CREATE TABLE orders (id BIGINT, ordered TIMESTAMP(3), shipped TIMESTAMP(3))").await;
    for day in 1..=4 {
        client.run(&format!("INSERT INTO orders SELECT unnest(range(30000)), '2022-08-01', '2022-08-0{day}'")).await;
    }
    client.run("CREATE PROJECTION fine AS SELECT id, shipped, FLOOR(ordered TO HOUR), COUNT(*) FROM orders GROUP BY 1, 2, 3").await;
    client.run("ALTER PROJECTION fine REFRESH; SET 'table.optimizer.materialization-enabled' = 'true'").await;
    let sql = "SELECT COUNT(*) FROM orders WHERE shipped = '2022-08-02'";
    assert_eq!(client.run(sql).await, "30000");
    assert_eq!(client.notices()[0].message(), "projection \"fine\" was not used: costlier");
    assert_eq!(client.run(&format!("{REQUIRED}; {sql}")).await, "30000");
}

#[tokio::test]
async fn a_failed_projection_says_why_and_the_base_table_answers() {
    let server = serve();
    let client = server.connect().await;
    client.run(&format!("{EVENTS}; INSERT INTO events (site, n) VALUES ('eu', 50), ('us', 0)")).await;
    client.error("CREATE PROJECTION ratios AS SELECT site, SUM(100 / n) FROM events GROUP BY site; ALTER PROJECTION ratios REFRESH").await;
    assert_eq!(
        client.run("SELECT state, error FROM sys.projections").await,
        "failed division by zero, in the row with site = us, n = 0, ts = NULL"
    );
    let sql = "SELECT /*+ OPTIONS('table.optimizer.materialization-enabled'='true') */ SUM(100 / n) FROM events WHERE site = 'eu'";
    assert_eq!(client.run(sql).await, "2");
    assert_eq!(client.notices()[0].message(), "projection \"ratios\" was not used: failed");
}

#[tokio::test]
async fn a_projection_is_not_used_before_its_backfill_ends() {
    let server = serve();
    let client = server.connect().await;
    // Its backfill has 40 GB to hash.
    let query = "SELECT MAX(MD5(MD5(REPEAT(site, 10000)) || MD5(REPEAT(site, 10001)))) FROM events";
    client
        .run(&format!("{EVENTS}; INSERT INTO events (site) SELECT 'eu' FROM UNNEST(generate_series(1, 1000000))"))
        .await;
    client.run(&format!("CREATE PROJECTION slow AS {query}; {REQUIRED}")).await;
    assert_eq!(client.run("SELECT state FROM sys.projections").await, "backfilling");
    assert_eq!(client.error(query).await.message(), "projection \"slow\" was not used: backfilling");
}

#[tokio::test]
async fn extremes_are_found_over_files_both_on_disk_and_in_memory() {
    let mut server = serve();
    server.connect().await.run("CREATE TABLE t (n BIGINT, x DOUBLE); INSERT INTO t VALUES (1, 2), (3, 4)").await;
    server.restart();
    let client = server.connect().await;
    assert_eq!(client.run("INSERT INTO t VALUES (0, 0); SELECT MIN(n), MAX(x), MAX(n + 1) FROM t").await, "0 4 4");
}

#[tokio::test]
async fn a_file_is_not_skipped_for_its_largest_number_if_it_has_a_nan() {
    let mut server = serve();
    server
        .connect()
        .await
        .run("CREATE TABLE t (n INT, x DOUBLE); INSERT INTO t VALUES (1, 6), (2, CAST('NaN' AS DOUBLE))")
        .await;
    server.restart();
    let client = server.connect().await;
    assert_eq!(client.run("SELECT n FROM t WHERE x > 10").await, "2");
    assert_eq!(client.run("SELECT n, COUNT(*) FROM t WHERE x > 10 GROUP BY n").await, "2 1");
}
