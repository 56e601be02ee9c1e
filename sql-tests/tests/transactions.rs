//! Transactions, savepoints and cursors.

use hopgate_sql_tests::eventually;

use crate::{BY_SITE, EVENTS, REQUIRED, serve};

#[tokio::test]
async fn a_transactions_writes_are_its_own_until_it_commits() {
    let server = serve();
    let (writer, reader) = (server.connect().await, server.connect().await);
    writer
        .run(&format!(
            "{EVENTS}; CREATE TABLE other (n INT); INSERT INTO events VALUES ('eu', 1, '2022-08-01 11:01:00')"
        ))
        .await;
    writer.run(&format!("CREATE PROJECTION by_site AS {BY_SITE}; ALTER PROJECTION by_site REFRESH; {REQUIRED}")).await;
    let (insert, total) = ("INSERT INTO events VALUES ('eu', 10, '2022-08-01 11:02:00')", "SELECT SUM(n) FROM events");

    assert_eq!(writer.run(&format!("BEGIN; {insert}; {total}")).await, "11");
    assert_eq!(writer.run(&format!("DELETE FROM events WHERE n = 1; {total}")).await, "10");
    assert_eq!(reader.run(total).await, "1");
    assert_eq!(writer.run(&format!("ROLLBACK; {total}")).await, "1");

    assert_eq!(
        writer.error(&format!("BEGIN; {insert}; INSERT INTO other VALUES (1 / 0)")).await.code().code(),
        "22012"
    );
    assert_eq!(writer.error(total).await.code().code(), "25P02");
    assert_eq!(writer.run(&format!("COMMIT; BEGIN; {insert}; COMMIT; {total}")).await, "11");
    assert_eq!(reader.run(total).await, "11");
}

#[tokio::test]
async fn a_lost_connection_leaves_no_rows_and_no_lock() {
    let server = serve();
    let (writer, other) = (server.connect().await, server.connect().await);
    writer
        .run("CREATE TABLE t (n INT); INSERT INTO t VALUES (1); BEGIN; DELETE FROM t; INSERT INTO t VALUES (2)")
        .await;
    drop(writer);
    assert_eq!(other.run("UPDATE t SET n = n + 10; SELECT n FROM t").await, "11");
    eventually("it has gone", async || other.run("SELECT COUNT(*) FROM sys.connections").await == "1").await;
}

#[tokio::test]
async fn an_overwrite_of_a_table_with_its_own_rows_doubles_none_that_come_meanwhile() {
    let server = serve();
    let (inserter, overwriter) = (server.connect().await, server.connect().await);
    inserter.run("CREATE TABLE t (n INT)").await;
    let inserts = async {
        for n in 0..300 {
            inserter.run(&format!("INSERT INTO t VALUES ({n})")).await;
        }
    };
    let overwrites = async {
        loop {
            overwriter.run("INSERT OVERWRITE t SELECT * FROM t").await;
        }
    };
    tokio::select! { () = inserts => {}, () = overwrites => {} }
    assert_eq!(inserter.run("SELECT COUNT(*), COUNT(DISTINCT n) FROM t").await, "300 300");
}

#[tokio::test]
async fn a_write_reads_every_row_also_when_queries_may_be_old() {
    let server = serve();
    let client = server.connect().await;
    client
        .run("CREATE TABLE t (n BIGINT); INSERT INTO t VALUES (1); CREATE PROJECTION p AS SELECT SUM(n) FROM t")
        .await;
    client.run("ALTER PROJECTION p REFRESH; ALTER PROJECTION p SUSPEND; INSERT INTO t VALUES (10)").await;
    client.run(&format!("{REQUIRED}; SET 'table.optimizer.materialization.consistency' = 'bounded'")).await;
    assert_eq!(client.run("SELECT SUM(n) FROM t").await, "1");
    assert_eq!(client.run("INSERT OVERWRITE t SELECT SUM(n) FROM t; RESET ALL; SELECT n FROM t").await, "11");
}

#[tokio::test]
async fn a_savepoint_keeps_the_writes_before_it() {
    let mut server = serve();
    let client = server.connect().await;
    // Enough rows to have been written to a file before the savepoint, and some that have not.
    client.run("CREATE TABLE t (n BIGINT); BEGIN; INSERT INTO t SELECT unnest(range(700000)); SAVEPOINT a").await;
    client.run("INSERT INTO t VALUES (-1); SAVEPOINT b; DELETE FROM t WHERE n >= 0; SET TIME ZONE 'Asia/Tokyo'").await;
    assert_eq!(client.state("SELECT 1 / 0").await, "22012");
    assert_eq!(client.state("RELEASE b").await, "25P02");
    assert_eq!(client.run("ROLLBACK TO b; SELECT COUNT(*), MIN(n) FROM t; SHOW TimeZone").await, "700001 -1\nUTC");
    assert_eq!(client.run("TRUNCATE t; ROLLBACK TO SAVEPOINT a; SELECT COUNT(*), MIN(n) FROM t").await, "700000 0");
    assert_eq!(client.state("ROLLBACK TO b").await, "3B001");
    client.run("ROLLBACK TO a; RELEASE a; INSERT INTO t VALUES (-2); COMMIT").await;
    assert_eq!(client.state("SAVEPOINT c").await, "25P01");
    server.restart();
    assert_eq!(server.connect().await.run("SELECT COUNT(*), MIN(n) FROM t").await, "700001 -2");
}

#[tokio::test]
async fn local_settings_and_read_only_end_with_the_transaction() {
    let server = serve();
    let client = server.connect().await;
    let both = "SHOW TimeZone; SHOW statement_timeout";
    let sql =
        format!("BEGIN; SET LOCAL TimeZone = 'Asia/Tokyo'; SET statement_timeout = '1 h'; {both}; COMMIT; {both}");
    assert_eq!(client.run(&sql).await, "Asia/Tokyo\n1 h\nUTC\n1 h");

    client.run("CREATE TABLE t (n INT)").await;
    for begin in ["BEGIN READ ONLY", "BEGIN; SET TRANSACTION READ ONLY", "SET default_transaction_read_only = on"] {
        for write in ["INSERT INTO t VALUES (1)", "DROP TABLE t", "TRUNCATE t"] {
            assert_eq!(client.state(&format!("{begin}; {write}")).await, "25006");
            client.run("ROLLBACK").await;
        }
    }
    assert_eq!(client.run("BEGIN READ WRITE; INSERT INTO t VALUES (2); COMMIT; SELECT n FROM t").await, "2");
}

#[tokio::test]
async fn a_cursor_ends_with_its_transaction_unless_it_is_held() {
    let server = serve();
    let client = server.connect().await;
    let declare = |name: &str, hold: &str| format!("DECLARE {name} CURSOR {hold} FOR SELECT unnest(range(6))");
    assert_eq!(client.state(&declare("a", "")).await, "25P01");
    let sql = format!(
        "BEGIN; {}; {}; FETCH 2 FROM a; MOVE 1 IN a; FETCH a; COMMIT",
        declare("a", ""),
        declare("b", "WITH HOLD")
    );
    assert_eq!(client.run(&sql).await, "0\n1\n3");
    assert_eq!(client.state("FETCH a").await, "34000");
    client.run(&format!("BEGIN; {}; ROLLBACK", declare("c", "WITH HOLD"))).await;
    assert_eq!(client.state("FETCH c").await, "34000");
    assert_eq!(client.run("MOVE 4 b; FETCH ALL b; FETCH ALL b; CLOSE b").await, "4\n5");
}
