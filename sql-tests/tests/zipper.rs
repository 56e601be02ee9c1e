//! Zipper tables, held to plain partitions and to a model.

use std::collections::BTreeMap;
use std::path::PathBuf;

use fastrand::Rng;
use hopgate_sql_tests::{Client, Server};

use crate::{BINARY, complaint, exact, seed, serve};

const ZIPPER: &str = "('layout' = 'zipper', 'zipper.key' = 'id')";

type Rows = BTreeMap<u32, &'static str>;
/// The days of August that have been loaded.
type Model = BTreeMap<u32, Rows>;

fn date(day: u32) -> String {
    format!("2022-08-{day:02}")
}

fn value(random: &mut Rng) -> &'static str {
    ["1", "1", "2", "NULL"][random.usize(..4)]
}

fn select(rows: impl Iterator<Item = String>, columns: &str) -> String {
    let none = vec!["NULL"; columns.split(',').count()].join(", ");
    let all: String = rows.map(|row| format!(", ({row})")).collect();
    format!("SELECT * FROM (VALUES ({none}){all}) v ({columns}) WHERE id IS NOT NULL")
}

/// Changes the model, and gives the statement for a table `@`, and another if plain partitions need that.
fn step(model: &mut Model, random: &mut Rng) -> (String, Option<String>) {
    let (day, id, new) = (random.u32(1..10), random.u32(..6), value(random));
    let earlier = model.range(..day).next_back().map(|(day, rows)| (*day, rows.clone()));
    let mut some = |like: Rows| -> Rows {
        (0..6)
            .filter_map(|id| match random.u32(..6) {
                0 => None,
                1 => Some((id, value(random))),
                _ => like.get(&id).map(|it| (id, *it)),
            })
            .collect()
    };
    let (rows, other) = (some(earlier.clone().unwrap_or_default().1), some(Rows::new()));
    let partition = format!("PARTITION (dt = '{}')", date(day));
    let sql = match random.u32(..13) {
        0..4 => {
            let given = select(rows.iter().map(|(id, n)| format!("{id}, {n}")), "id, n");
            model.insert(day, rows);
            format!("INSERT OVERWRITE @ {partition} (id, n) {given}")
        }
        4 => {
            let days = [(day, rows), (day % 9 + 1 + day % 2, other)].into_iter().filter(|(_, rows)| !rows.is_empty());
            let days: Model = days.collect();
            let all =
                days.iter().flat_map(|(day, rows)| rows.iter().map(|(id, n)| format!("{id}, {n}, '{}'", date(*day))));
            let sql = format!("INSERT OVERWRITE @ (id, n, dt) {}", select(all, "id, n, dt"));
            model.extend(days);
            sql
        }
        5..8 => {
            let (from, mut rows) = earlier.unwrap_or((31, Rows::new()));
            let changes =
                select(other.iter().map(|(key, n)| format!("{key}, {n}, {}", key % 2 == id % 2)), "id, n, _deleted");
            other
                .into_iter()
                .for_each(|(key, n)| _ = if key % 2 == id % 2 { rows.remove(&key) } else { rows.insert(key, n) });
            model.insert(day, rows);
            let merge = format!(
                "INSERT OVERWRITE @ {partition} (id, n) SELECT id, n FROM (SELECT *, row_number() OVER (PARTITION BY id ORDER BY age) AS rn FROM
                 (SELECT id, n, false AS _deleted, 1 AS age FROM @ WHERE dt = '{}' UNION ALL SELECT *, 0 FROM ({changes})))
                 WHERE rn = 1 AND NOT CAST(_deleted AS BOOLEAN)",
                date(from)
            );
            return (format!("APPLY CHANGES INTO @ {partition} (id, n) {changes}"), Some(merge));
        }
        8 => {
            model.remove(&day);
            format!("ALTER TABLE @ DROP IF EXISTS {partition}")
        }
        9 => {
            model.range_mut(day..day + 4).for_each(|(_, rows)| _ = rows.remove(&id));
            format!("DELETE FROM @ WHERE id = {id} AND dt BETWEEN '{}' AND '{}'", date(day), date(day + 3))
        }
        10 => {
            model.range_mut(..day).filter_map(|(_, rows)| rows.get_mut(&id)).for_each(|n| *n = new);
            format!("UPDATE @ SET n = {new} WHERE id = {id} AND dt < '{}'", date(day))
        }
        11 if model.entry(day).or_default().insert(id + 6, new).is_none() => {
            format!("INSERT INTO @ (id, n, dt) VALUES ({}, {new}, '{}')", id + 6, date(day))
        }
        11 => format!("UPDATE @ SET n = {new} WHERE id = {} AND dt = '{}'", id + 6, date(day)),
        _ => format!("BEGIN; DELETE FROM @ WHERE id <> {id}; ROLLBACK"),
    };
    (sql, None)
}

/// The fewest versions that give each day its rows.
fn history(model: &Model) -> String {
    let mut lines = Vec::new();
    for id in 0..12 {
        let days: Vec<_> = model.iter().map(|(day, rows)| (*day, rows.get(&id))).collect();
        for run in days.chunk_by(|a, b| a.1 == b.1) {
            let end =
                model.range(run[run.len() - 1].0 + 1..).next().map_or("9999-12-31".into(), |(next, _)| date(next - 1));
            lines.extend(run[0].1.map(|n| format!("{id} {n} {} {end}", date(run[0].0))));
        }
    }
    lines.join("\n")
}

#[tokio::test]
async fn a_zipper_table_equals_plain_partitions_over_a_random_history() {
    let (mut server, mut random, mut model) = (serve(), Rng::with_seed(seed()), Model::new());
    let (mut client, by_day) = (server.connect().await, "SELECT dt, COUNT(*), SUM(n) FROM zipped GROUP BY dt");
    let columns = "(id INT, n INT, dt DATE) PARTITIONED BY (dt)";
    client
        .run(&format!(
            "CREATE TABLE plain {columns}; CREATE TABLE zipped {columns} WITH {ZIPPER}; CREATE PROJECTION p AS {by_day}"
        ))
        .await;
    let look = |table: &str| format!("SELECT id, n, dt FROM {table} ORDER BY dt, id; SHOW PARTITIONS {table}");
    for round in 0..250 {
        let (sql, for_plain) = step(&mut model, &mut random);
        let for_plain = for_plain.unwrap_or(sql.clone()).replace('@', "plain");
        let expected = client.run(&format!("{for_plain}; {}", look("plain"))).await;
        assert_eq!(client.run(&format!("{}; {}", sql.replace('@', "zipped"), look("zipped"))).await, expected, "{sql}");
        let versions =
            "SELECT id, n, start_date, end_date FROM zipped$history ORDER BY id, start_date; CHECK TABLE zipped";
        assert_eq!(client.run(versions).await, history(&model), "{sql}");
        if round % 60 == 30 {
            client.run(&format!("ALTER TABLE zipped ADD c{round} STRING")).await;
            server.kill();
            server.resume();
            client = server.connect().await;
        } else if round % 10 == 9 {
            client.run("ALTER PROJECTION p REFRESH").await;
            exact(&client, &format!("{by_day} ORDER BY dt")).await;
        } else {
            let hinted =
                format!("SET 'table.optimizer.materialization-enabled' = 'true'; {by_day} ORDER BY dt; RESET ALL");
            assert_eq!(
                client.run(&hinted).await,
                client.run(&format!("{} ORDER BY dt", by_day.replace("zipped", "plain"))).await
            );
        }
    }
    let before = client.run(&look("plain")).await;
    assert_eq!(
        client.run(&format!("ALTER TABLE plain SET {ZIPPER}; {}; CHECK TABLE plain", look("plain"))).await,
        before
    );
}

/// `days` of so many keys, of which one in `every` changes daily.
async fn fill(client: &Client, table: &str, days: u32, keys: u32, every: u32) {
    let rows =
        (1..=days).flat_map(|day| (0..keys).map(move |id| format!("{id}\t{}\t{}\n", (id + day) / every, date(day))));
    client.run(&format!("CREATE TABLE IF NOT EXISTS {table} (id INT, n INT, dt DATE) PARTITIONED BY (dt)")).await;
    client.copy(&format!("COPY {table} FROM STDIN"), [rows.collect::<String>()]).await.unwrap();
}

async fn location(client: &Client, table: &str) -> PathBuf {
    client.run(&format!("SELECT location FROM sys.tables WHERE name = '{table}'")).await.into()
}

#[tokio::test]
async fn a_conversion_is_estimated_and_a_crash_leaves_the_old_table() {
    let mut server = Server::start(BINARY, &["serve", "--memory-limit", "64MB"]);
    let mut client = server.connect().await;
    fill(&client, "restless", 3, 100, 1).await;
    assert!(client.run(&format!("EXPLAIN ALTER TABLE restless SET {ZIPPER}")).await.contains("do not convert"));
    fill(&client, "t", 20, 20_000, 100).await;
    let advice = client.run(&format!("EXPLAIN ALTER TABLE t SET {ZIPPER}")).await;
    assert!(
        advice.contains("about 1.00% of")
            && advice.contains("about 23800 rows")
            && advice.ends_with("Advice: convert."),
        "{advice}"
    );
    let (sums, day) =
        ("SELECT dt, COUNT(*), SUM(id * n) FROM t GROUP BY dt ORDER BY dt", "SELECT n FROM t WHERE dt = '2022-08-07'");
    let (before, old) = (client.run(sums).await, location(&client, "t").await);

    let tables = || {
        std::fs::read_dir(old.parent().unwrap())
            .unwrap()
            .flatten()
            .filter(|it| it.path().join("_delta_log").exists())
            .count()
    };
    let is_half_made = async || {
        std::fs::read_dir(old.parent().unwrap()).unwrap().flatten().any(|it| it.path().join("_dropped").exists())
    };
    let convert = format!("ALTER TABLE t SET {ZIPPER}");
    tokio::select! {
        _ = client.try_rows(&convert) => panic!("the conversion was never seen half made"),
        () = hopgate_sql_tests::eventually("the conversion has begun", is_half_made) => server.kill(),
    }
    server.resume();
    client = server.connect().await;
    assert_eq!((client.run(sums).await, location(&client, "t").await, tables()), (before.clone(), old.clone(), 2));

    client.run(&convert).await;
    assert_eq!(client.run(&format!("{sums}; SELECT COUNT(*) FROM t$history")).await, format!("{before}\n23800"));
    assert!(client.run(&format!("EXPLAIN {day}")).await.contains("days=1,"));
    hopgate_sql_tests::eventually("the partitions are gone", async || !old.exists()).await;

    // These are more than a load keeps in memory.
    client.run("INSERT OVERWRITE t SELECT id, n, dt FROM t UNION ALL SELECT id + 20000, n, dt FROM t").await;
    assert_eq!(client.run("SELECT COUNT(*) FROM t$history; CHECK TABLE t").await, "47600");
}

#[tokio::test]
async fn updates_that_wait_for_a_conversion_are_not_lost() {
    let server = serve();
    let [holder, converter, first, second] =
        [server.connect().await, server.connect().await, server.connect().await, server.connect().await];
    holder
        .run("CREATE TABLE t (id INT, n INT, dt DATE) PARTITIONED BY (dt); INSERT INTO t VALUES (1, 0, '2022-08-01')")
        .await;
    holder.run("BEGIN; DELETE FROM t WHERE id = 2").await;
    let watcher = server.connect().await;
    let waiting = async |count: &str| {
        let sql = "SELECT COUNT(*) FROM sys.queries WHERE state = 'running' AND sql NOT LIKE 'SELECT%'";
        hopgate_sql_tests::eventually("they wait", async || watcher.run(sql).await == count).await
    };
    let update = "UPDATE t SET n = n + 1";
    let others = async {
        waiting("1").await;
        let commit = async {
            waiting("3").await;
            holder.run("COMMIT").await
        };
        tokio::join!(first.try_rows(update), second.try_rows(update), commit)
    };
    let convert = format!("ALTER TABLE t SET {ZIPPER}");
    let (_, (a, b, _)) = tokio::join!(converter.run(&convert), others);
    let refused: Vec<_> = [a, b].into_iter().filter_map(Result::err).collect();
    assert!(refused.iter().all(|it| it.code().unwrap().code() == "40001"), "{refused:?}");
    assert_eq!(holder.run("SELECT n FROM t").await, (2 - refused.len()).to_string());
}

#[tokio::test]
async fn a_load_leaves_closed_versions_alone_and_check_table_finds_damage() {
    let mut server = serve();
    let client = server.connect().await;
    client.run(&format!("CREATE TABLE t (id INT, n INT, dt DATE) PARTITIONED BY (dt) WITH {ZIPPER}")).await;
    fill(&client, "t", 2, 4, 2).await;
    client.run("APPLY CHANGES INTO t PARTITION (dt = '2022-08-03') VALUES (0, 9)").await;
    assert!(complaint(&client, "INSERT INTO t VALUES (0, 0, '2022-08-03')").await.contains("id = 0"));
    let entry = location(&client, "t").await.join("_delta_log/00000000000000000002.json");
    // As another writer's would be, with no checksum.
    let text = std::fs::read_to_string(&entry).unwrap().replacen("hopgateChecksum", "note", 1);
    let removed: Vec<_> = text.lines().filter(|line| line.starts_with(r#"{"remove""#)).collect();
    assert!(matches!(removed[..], [open] if open.contains(r#"\"hopgatePartition\":[\"true\"]"#)), "{removed:?}");

    let mut check = async |damaged: String| {
        server.stop();
        std::fs::write(&entry, damaged).unwrap();
        server.resume();
        server.connect().await.run("CHECK TABLE t").await
    };
    let unended = text.lines().filter(|line| !line.starts_with(r#"{"remove""#) && !line.contains("pathOrInlineDv"));
    let found = check(unended.collect::<Vec<_>>().join("\n")).await;
    let problems = ["count 2022-08-02 It has 5 rows, and was loaded with 4.", "The key id = 0 has two versions."];
    assert!(problems.iter().all(|it| found.contains(it)) && found.contains("overlap"), "{found}");
    let last = text.rfind(r#"\"sum\":"#).unwrap() + 8;
    assert_eq!(
        check(format!("{}{}", &text[..last], &text[last + 1..].trim_start_matches('0'))).await,
        "checksum 2022-08-03 Its rows are not those that were loaded."
    );
}
