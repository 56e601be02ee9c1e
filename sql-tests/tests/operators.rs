//! Holds each streaming operator to the batch engine, over random rows, batch sizes, parallelism and restores.
//!
//! A case runs as a changelog that is added up here, and as a job that is stopped, rescaled and killed on its way.

use std::collections::BTreeMap;

use fastrand::Rng;
use hopgate_sql_tests::{Client, Server, eventually};

use crate::serve;

const STREAMING: &str = "SET 'execution.runtime-mode' = 'streaming'";

/// Each with the number of its columns, and the batch query that it must equal, if that is another.
fn cases() -> Vec<(usize, String, Option<String>)> {
    let window = |kind: &str, table: &str, lengths: &[u32]| {
        let lengths: Vec<_> = lengths.iter().map(|it| format!("INTERVAL '{it}' SECOND")).collect();
        format!("TABLE({kind}(TABLE {table}, DESCRIPTOR(ts), {}))", lengths.join(", "))
    };
    let all = "COUNT(*), SUM(v), MIN(v), MAX(s), COUNT(DISTINCT v), COUNT(v) FILTER (WHERE v > 4)";
    let windowed = |from: String| {
        (9, format!("SELECT k, window_start, window_end, {all} FROM {from} GROUP BY window_start, window_end, k"))
    };
    let sums = |table: &str| format!("(SELECT k, v, COUNT(*) AS n, SUM(id) AS total FROM {table} GROUP BY k, v)");
    let by_window = |table| {
        format!(
            "(SELECT k, window_start, window_end, SUM(id) AS total FROM {} GROUP BY window_start, window_end, k)",
            window("TUMBLE", table, &[20])
        )
    };
    let first = |columns: &str, from: &str, by: &str, order: &str, most: u32| {
        format!(
            "SELECT {columns} FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY {by} ORDER BY {order}) AS rn FROM {from}) WHERE rn <= {most}"
        )
    };
    let over = |frame: &str| {
        (
            4,
            format!(
                "SELECT id, SUM(v) OVER w, MAX(v) OVER w, COUNT(*) OVER w FROM a WINDOW w AS (PARTITION BY k ORDER BY ts {frame})"
            ),
        )
    };
    let mut cases = vec![
        (2, "SELECT id + 1, UPPER(s) FROM a WHERE v > 2 AND UPPER(s) <> 'S1'".to_owned()),
        (2, "SELECT k, v FROM a UNION ALL SELECT k, v FROM b WHERE v < 5".into()),
        (2, "SELECT id, item FROM (SELECT id, ARRAY[k, v] AS items FROM a) t CROSS JOIN UNNEST(t.items) AS u (item)".into()),
        windowed(window("TUMBLE", "a", &[15])),
        windowed(window("HOP", "a", &[10, 40])),
        windowed(window("CUMULATE", "a", &[10, 40])),
        windowed(window("SESSION", "a PARTITION BY k", &[6])),
        (3, "SELECT k, SESSION_END(ts, INTERVAL '9' SECOND), COUNT(*) FROM a WHERE v > 3 GROUP BY k, SESSION(ts, INTERVAL '9' SECOND)".into()),
        (7, format!("SELECT k, {all} FROM a GROUP BY k")),
        (2, "SELECT DISTINCT k, s FROM a".into()),
        (5, format!("SELECT n, COUNT(*), MIN(total), MAX(total), COUNT(DISTINCT k) FROM {} GROUP BY n", sums("a"))),
        (2, first("k, id", "a", "k", "ts", 1)),
        (2, first("k, id", "a", "k", "ts DESC", 1)),
        (3, first("k, id, rn", "a", "k", "v DESC, id", 3)),
        (3, first("k, v, total", &sums("a"), "k", "total DESC, v", 2)),
        (4, first("k, window_end, total, rn", &by_window("a"), "window_start, window_end", "total DESC, k", 2)),
        (2, "SELECT id, v FROM a ORDER BY v DESC, id LIMIT 7".into()),
        over("ROWS BETWEEN 3 PRECEDING AND CURRENT ROW"),
        over("RANGE BETWEEN INTERVAL '25' SECOND PRECEDING AND CURRENT ROW"),
        over(""),
        (2, "SELECT id, LAG(v, 2) OVER (PARTITION BY k ORDER BY ts) FROM a".into()),
        (3, "SELECT id, item, place FROM a LEFT JOIN UNNEST(CASE WHEN v > 3 THEN ARRAY[k, v] END) WITH ORDINALITY AS u (item, place) ON TRUE".into()),
 (3, "SELECT k, item, COUNT(*) FROM (SELECT k, COLLECT(v) AS items FROM a GROUP BY k), UNNEST(items) AS u (item) GROUP BY k, item".into()),
 (4, "SELECT k, PERCENTILE(id, 0.5, v), JSON_OBJECTAGG('n' || id VALUE v), BITMAP_BUILD_CARDINALITY_AGG(v) FROM a GROUP BY k".into()),
 (4, "SELECT k, s, GROUPING(k), SUM(v) FROM a GROUP BY ROLLUP (k, s)".into()),
 (4, format!("SELECT k, n, COUNT(*), MAX(total) FROM {} GROUP BY GROUPING SETS ((k), (n), ())", sums("a"))),
 (4, format!("SELECT k, s, window_end, SUM(v) FROM {} GROUP BY window_start, window_end, CUBE (k, s)", window("HOP", "a", &[10, 40]))),
 (5, "SELECT id, LAST_VALUE(v) OVER w, FIRST_VALUE(v) OVER w, ROW_NUMBER() OVER w, LAG(v, 3, -1) OVER w FROM a WINDOW w AS (PARTITION BY k ORDER BY ts)".into()),
 (3, "SELECT id, LAST_VALUE(v) OVER (ORDER BY ts ROWS 1 PRECEDING), SUM(v) OVER (PARTITION BY k ORDER BY ts) FROM a".into()),
 (3, first("k, id, rn", "a", "k", "v DESC", 3).replace("ROW_NUMBER", "RANK")),
 (3, first("k, v, rn", &sums("a"), "k", "n DESC", 2).replace("ROW_NUMBER", "RANK")),
 (3, first("k, v, rn", &sums("a"), "k", "n", 2).replace("ROW_NUMBER", "DENSE_RANK")),
 (2, format!("SELECT TUMBLE_END(ts, INTERVAL '20' SECOND), SUM(id) FROM ({}) GROUP BY TUMBLE(ts, INTERVAL '20' SECOND)", first("id, ts", "a", "k, v", "ts", 1))),
 (2, "SELECT o.k, best.id FROM (SELECT DISTINCT k FROM b) o, LATERAL (SELECT id FROM a WHERE a.k = o.k ORDER BY v DESC, id LIMIT 2) best".into()),
 (1, "SELECT id FROM a WHERE v > (SELECT AVG(CAST(v AS DOUBLE)) FROM b)".into()),
 (1, "SELECT id FROM a WHERE EXISTS (SELECT 1 FROM b WHERE b.k = a.k AND b.v = a.v AND b.s = a.s)".into()),
        (1, "SELECT id FROM a WHERE NOT EXISTS (SELECT 1 FROM b WHERE b.k = a.k AND b.v = a.v AND b.s = a.s)".into()),
    ];
    for join in ["JOIN", "LEFT JOIN", "FULL JOIN"] {
        let near = "b.ts BETWEEN a.ts - INTERVAL '4' SECOND AND a.ts + INTERVAL '7' SECOND";
        let same_window = "x.window_start = y.window_start AND x.window_end = y.window_end";
        cases.extend([
            (2, format!("SELECT a.id, b.id FROM a {join} b ON a.k = b.k AND a.v = b.v AND a.s < b.s")),
            (
                4,
                format!(
                    "SELECT x.k, x.total, y.k, y.total FROM {} x {join} {} y ON x.n = y.n AND x.v = y.v",
                    sums("a"),
                    sums("b")
                ),
            ),
            (2, format!("SELECT a.id, b.id FROM a {join} b ON a.k = b.k AND {near}")),
            (
                2,
                format!(
                    "SELECT x.total, y.total FROM {} x {join} {} y ON x.k = y.k AND {same_window}",
                    by_window("a"),
                    by_window("b")
                ),
            ),
        ]);
    }
    let mut cases: Vec<_> = cases.into_iter().map(|(width, query)| (width, query, None)).collect();
    let versions = "(SELECT a.id, r.id AS version, r.ts FROM a LEFT JOIN rates r ON a.k = r.k AND r.ts <= a.ts)";
    let temporal = "SELECT a.id, r.id FROM a LEFT JOIN rates FOR SYSTEM_TIME AS OF a.ts r ON a.k = r.k";
    let timely = "SELECT id FROM a WHERE CURRENT_WATERMARK(ts) IS NULL OR ts > CURRENT_WATERMARK(ts)";
    cases.push((1, timely.into(), Some("SELECT id FROM a".into())));
    cases.push((2, temporal.into(), Some(first("id, version", versions, "id", "ts DESC", 1))));
    cases.push((2, "SELECT a.id, b.id FROM (SELECT *, PROCTIME() AS seen FROM a) a LEFT JOIN b FOR SYSTEM_TIME AS OF a.seen ON a.k = b.k AND a.v = b.v".into(), None));
    cases
}

/// Rows are out of order, but none is late, and no two of a table have the same time.
async fn declare(server: &Server, client: &Client, random: &mut Rng) {
    for (table, file, key) in [("a", "a", ""), ("b", "b", ""), ("rates", "b", ", PRIMARY KEY (k) NOT ENFORCED")] {
        let path = server.directory().join(file);
        if !path.exists() {
            let rows = (0..240).map(|id| {
                let (millis, mut some) = (id * 1000 + random.u32(0..4) * 1000 + id, |most| {
                    Some(random.u32(0..=most)).filter(|it| *it > 0).map_or(String::new(), |it| it.to_string())
                });
                format!("{id},{},{},s{},{}\n", some(5), some(8), some(3), 1_659_312_000_000 + u64::from(millis))
            });
            std::fs::write(&path, rows.collect::<String>()).unwrap();
        }
        client
            .run(&format!(
                "CREATE TABLE {table} (id BIGINT, k INT, v INT, s STRING, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND{key})
                 WITH ('connector' = 'filesystem', 'format' = 'csv', 'path' = '{}')",
                path.display()
            ))
            .await;
    }
}

fn tuning(random: &mut Rng, step_rows: u32) -> String {
    let settings = [
        ("parallelism.default", random.u32(1..6).to_string()),
        ("table.exec.mini-batch.size", random.u32(1..=step_rows).to_string()),
        ("table.exec.mini-batch.enabled", random.bool().to_string()),
        ("table.optimizer.agg-phase-strategy", ["AUTO", "ONE_PHASE", "TWO_PHASE"][random.usize(..3)].into()),
        ("pipeline.object-reuse", random.bool().to_string()),
    ];
    settings.map(|(key, value)| format!("SET '{key}' = '{value}'")).join("; ")
}

/// Each row as one text.
fn spelt(width: usize, query: &str) -> String {
    let names: Vec<_> = (0..width).map(|index| format!("c{index}")).collect();
    let texts: Vec<_> = names.iter().map(|name| format!("COALESCE(CAST({name} AS STRING), '-')")).collect();
    format!("SELECT {} AS line FROM ({query}) AS answer ({})", texts.join(" || '|' || "), names.join(", "))
}

async fn counted(client: &Client, query: &str) -> String {
    client.run(&format!("RESET ALL; SET 'table.sql-dialect' = 'flink'; SELECT line, COUNT(*) FROM ({query}) GROUP BY line ORDER BY line")).await
}

fn seeded() -> Rng {
    let seed = crate::seed();
    Rng::with_seed(seed)
}

#[tokio::test]
async fn a_changelog_adds_up_to_the_batch_answer() {
    let (server, mut random) = (serve(), seeded());
    let client = server.connect().await;
    declare(&server, &client, &mut random).await;
    let mut faults = Vec::new();
    for (width, query, batch) in cases() {
        let expected = counted(&client, &spelt(width, batch.as_ref().unwrap_or(&query))).await;
        assert!(!expected.is_empty(), "{query}");
        for step_rows in [3, 40, 500] {
            let (tuning, mut rows) = (tuning(&mut random, step_rows), BTreeMap::<String, i64>::new());
            let changes = match client.try_rows(&format!("{STREAMING}; {tuning}; {}", spelt(width, &query))).await {
                Ok(changes) => changes,
                Err(error) => {
                    faults.push(format!("{query}\n{error:?}"));
                    break;
                }
            };
            let mut is_sound = true;
            for change in changes.into_iter().map(|row| row.into_iter().flatten().collect::<String>()) {
                let count = rows.entry(change[2..].into()).or_default();
                *count += if change.starts_with('+') { 1 } else { -1 };
                is_sound &= *count >= 0;
            }
            let left: Vec<_> =
                rows.iter().filter(|it| *it.1 > 0).map(|(line, count)| format!("{line} {count}")).collect();
            if !is_sound || left.join("\n") != expected {
                faults.push(format!("{query}\n{tuning}\ngives {:?}\n  not {expected:?}", left.join("\n")));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
}

#[tokio::test]
async fn a_job_ends_with_the_batch_answer_through_restores() {
    let (mut server, mut random) = (serve(), seeded());
    let mut client = server.connect().await;
    declare(&server, &client, &mut random).await;
    let mut restored = 0;
    for (number, (width, query, batch)) in cases().into_iter().enumerate() {
        let (tuning, backend) = (tuning(&mut random, 30), ["local", "remote"][(number + crate::seed() as usize) % 2]);
        client
            .run(&format!(
                "RESET ALL; CREATE TABLE answer{number} (line STRING PRIMARY KEY NOT ENFORCED, n BIGINT);
                 {STREAMING}; {tuning}; SET 'execution.checkpointing.interval' = '0'; SET 'pipeline.name' = 'job{number}';
                 SET 'state.backend' = '{backend}';
                 INSERT INTO answer{number} SELECT line, COUNT(*) FROM ({}) GROUP BY line",
                spelt(width, &query)
            ))
            .await;
        let status = format!("SELECT state, error FROM sys.jobs WHERE name = 'job{number}'");
        for round in 0..3 {
            tokio::time::sleep(std::time::Duration::from_millis(random.u64(..60))).await;
            restored += usize::from(client.run(&status).await != "finished NULL");
            if round == 1 && number % 3 == 0 {
                server.kill();
                server.resume();
                client = server.connect().await;
            } else {
                let (tasks, rows) = (random.u32(1..6), random.u32(10..60));
                let tuning = format!("'parallelism.default' = '{tasks}', 'table.exec.mini-batch.size' = '{rows}'");
                client
                    .run(&format!(
                        "STOP JOB 'job{number}'; ALTER JOB 'job{number}' SET ({tuning}); RESUME JOB 'job{number}'"
                    ))
                    .await;
            }
        }
        eventually("the job ends", async || client.run(&status).await.starts_with('f')).await;
        assert_eq!(client.run(&status).await, "finished NULL", "{query}");
        let expected = counted(&client, &spelt(width, batch.as_ref().unwrap_or(&query))).await;
        assert_eq!(
            client.run(&format!("SELECT * FROM answer{number} ORDER BY line")).await,
            expected,
            "\n{tuning}\n{query}"
        );
        client.run(&format!("DROP TABLE answer{number}")).await;
    }
    assert!(restored >= 10, "only {restored} restores were of a job that had not ended");
}
