//! REPEATABLE READ, and transactions that write several tables.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::jobs::until;
use crate::{REQUIRED, serve};

const REPEATABLE: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ";

#[tokio::test]
async fn repeatable_read_sees_one_snapshot_with_and_without_projections() {
    let server = serve();
    let (reader, writer) = (server.connect().await, server.connect().await);
    writer
        .run(
            "CREATE TABLE a (n INT); CREATE TABLE b (n INT); INSERT INTO a VALUES (1); INSERT INTO b VALUES (1);
              CREATE PROJECTION p AS SELECT SUM(n) FROM a; ALTER PROJECTION p REFRESH; INSERT INTO a VALUES (2)",
        )
        .await;
    assert_eq!(reader.run(&format!("{REPEATABLE}; SELECT SUM(n) FROM a")).await, "3");
    writer.run("DELETE FROM a WHERE n = 1; INSERT INTO a VALUES (50); INSERT INTO b VALUES (9); ALTER PROJECTION p REFRESH").await;
    assert_eq!(reader.run("SELECT SUM(n) FROM a; SELECT SUM(n) FROM b").await, "3\n1");
    assert_eq!(
        reader.run(&format!("{REQUIRED}; SELECT SUM(n) FROM a; INSERT INTO a VALUES (4); SELECT SUM(n) FROM a")).await,
        "3\n7"
    );
    assert_eq!(reader.run("COMMIT; SELECT SUM(n) FROM a").await, "56");
}

#[tokio::test]
async fn repeatable_read_loses_no_update() {
    let server = serve();
    let (first, second) = (server.connect().await, server.connect().await);
    for key in ["", "PRIMARY KEY", "PRIMARY KEY NOT ENFORCED"] {
        first
            .run(&format!(
                "DROP TABLE IF EXISTS t; CREATE TABLE t (id INT {key}, n INT); INSERT INTO t VALUES (1, 0), (2, 0)"
            ))
            .await;
        first.run(&format!("{REPEATABLE}; SELECT 1")).await;
        second.run("UPDATE t SET n = n + 1").await;
        assert_eq!(first.state("UPDATE t SET n = n + 10 WHERE id = 1; COMMIT").await, "40001", "{key}");
        first.run(&format!("ROLLBACK; {REPEATABLE}; UPDATE t SET n = n + 10 WHERE id = 1; COMMIT")).await;
        assert_eq!(second.run("SELECT SUM(n) FROM t").await, "12");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_shows_in_all_its_tables_at_once() {
    let server = serve();
    let (writer, reader, is_over) = (server.connect().await, server.connect().await, AtomicBool::new(false));
    writer.run("CREATE TABLE a (n INT); CREATE TABLE b (n INT PRIMARY KEY); INSERT INTO a VALUES (0); INSERT INTO b VALUES (0)").await;
    let writes = async {
        for _ in 0..60 {
            writer.run("BEGIN; INSERT INTO a VALUES (1); UPDATE b SET n = n - 1; COMMIT").await;
        }
        is_over.store(true, SeqCst);
    };
    let reads = async {
        while !is_over.load(SeqCst) {
            assert_eq!(reader.run("SELECT SUM(n) FROM (SELECT * FROM a UNION ALL SELECT * FROM b) both_").await, "0");
        }
    };
    tokio::join!(writes, reads);
    assert_eq!(reader.run("SELECT * FROM b").await, "-60");
}

#[tokio::test]
async fn one_of_two_that_wait_for_each_other_fails() {
    let server = serve();
    let (first, second, watching) = (server.connect().await, server.connect().await, server.connect().await);
    first.run("CREATE TABLE a AS SELECT 0 AS n; CREATE TABLE b AS SELECT 0 AS n; BEGIN; UPDATE a SET n = 1").await;
    second.run("BEGIN; UPDATE b SET n = 2").await;
    let closes_cycle = async {
        until(&watching, "SELECT COUNT(*) FROM sys.queries WHERE state = 'running' AND sql LIKE 'UPDATE%'", "1").await;
        (second.try_rows("UPDATE a SET n = 2").await, second.run("COMMIT").await).0
    };
    let waits = async { (first.try_rows("UPDATE b SET n = 1").await, first.run("COMMIT").await).0 };
    let outcomes: [_; 2] = tokio::join!(waits, closes_cycle).into();
    let states: Vec<_> = outcomes.iter().filter_map(|it| Some(it.as_ref().err()?.code()?.code())).collect();
    assert_eq!((states, watching.run("SELECT a.n = b.n AND a.n > 0 FROM a, b").await), (vec!["40P01"], "t".into()));
}

#[tokio::test]
async fn what_acts_on_all_rows_fails_if_the_snapshot_lacks_some() {
    let server = serve();
    let (first, second) = (server.connect().await, server.connect().await);
    first.run("CREATE TABLE t (n INT)").await;
    for sql in [
        "TRUNCATE t",
        "ALTER TABLE t ADD m INT",
        "ALTER TABLE t RENAME TO u; CREATE TABLE t AS SELECT * FROM u; DROP TABLE u",
    ] {
        first.run(&format!("ROLLBACK; {REPEATABLE}; SELECT * FROM t")).await;
        second.run("INSERT INTO t VALUES (1)").await;
        assert_eq!(first.state(&format!("{sql}; COMMIT")).await, "40001", "{sql}");
    }
    assert_eq!(second.run("SELECT COUNT(*) FROM t").await, "3");
}
