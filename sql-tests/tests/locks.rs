//! Whoever waits for a lock holds up nobody else, can be ended, and goes on with the table as it then is.

use hopgate_sql_tests::{Client, Server, eventually};

use crate::jobs::until;
use crate::serve;

const KEYED: &str = "CREATE TABLE t (id INT PRIMARY KEY NOT ENFORCED, v INT); INSERT INTO t VALUES (1, 1)";

async fn until_running(watcher: &Client, start: &str) {
    until(watcher, &format!("SELECT COUNT(*) FROM sys.queries WHERE state = 'running' AND sql LIKE '{start}%'"), "1")
        .await;
}

async fn three(server: &Server) -> [Client; 3] {
    [server.connect().await, server.connect().await, server.connect().await]
}

#[tokio::test]
async fn an_alter_table_that_waits_holds_up_no_other_change_and_can_be_ended() {
    let server = serve();
    let [holder, waiter, admin] = three(&server).await;
    holder.run(&format!("{KEYED}; CREATE USER bob; BEGIN; DELETE FROM t")).await;
    let meanwhile = async {
        until_running(&admin, "ALTER").await;
        holder.run("CREATE TABLE u (id INT)").await;
        admin.run("REVOKE SELECT ON t FROM bob").await;
        admin.run("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE query LIKE 'ALTER%'").await;
    };
    assert_eq!(tokio::join!(waiter.state("ALTER TABLE t ADD COLUMN c INT"), meanwhile).0, "57014");
    assert_eq!(waiter.state("SET statement_timeout = 20; ALTER TABLE t ADD COLUMN c INT").await, "57014");
    assert_eq!(holder.run("ROLLBACK; SELECT * FROM t").await, "1 1");
}

#[tokio::test]
async fn an_update_that_waited_behind_add_column_keeps_its_values() {
    let server = serve();
    let ([holder, alters, updates], admin) = (three(&server).await, server.connect().await);
    holder.run("CREATE TABLE t (id INT, v INT); INSERT INTO t VALUES (1, 0); BEGIN; DELETE FROM t WHERE id = 0").await;
    let ids = (1..3000).map(|id| id.to_string()).collect::<Vec<_>>().join(", ");
    let update = async {
        until_running(&admin, "ALTER").await;
        let commit = async {
            until_running(&admin, "UPDATE").await;
            holder.run("COMMIT").await
        };
        tokio::join!(async { updates.run(&format!("UPDATE t SET v = 1 WHERE id IN ({ids})")).await }, commit)
    };
    tokio::join!(alters.run("ALTER TABLE t ADD COLUMN note STRING; INSERT INTO t VALUES (2, 0, 'kept')"), update);
    assert_eq!(admin.run("SELECT id, note FROM t ORDER BY id").await, "1 NULL\n2 kept");
}

#[tokio::test]
async fn a_stream_that_waits_for_rows_leaves_its_slot_to_their_writer() {
    let server = serve();
    let admin = server.connect().await;
    admin.run("CREATE TABLE t (id INT); CREATE USER eve QUERY LIMIT 1; GRANT ALL ON t TO eve").await;
    let (reader, writer) = (server.log_in("eve", "").await.unwrap(), server.log_in("eve", "").await.unwrap());
    reader.run("SET 'execution.runtime-mode' = 'streaming'; DECLARE c CURSOR WITH HOLD FOR SELECT * FROM t").await;
    let write = async {
        until_running(&admin, "DECLARE").await;
        writer.run("SET statement_timeout = '20s'; INSERT INTO t VALUES (1); DELETE FROM t WHERE id = 0").await
    };
    assert_eq!(tokio::join!(biased; reader.run("FETCH 1 FROM c"), write).0, "+I 1");
}

#[tokio::test]
async fn an_upsert_that_waits_is_running_and_never_commits_once_it_is_ended() {
    let server = serve();
    let [holder, waiter, admin] = three(&server).await;
    holder.run(&format!("{KEYED}; BEGIN; UPDATE t SET v = 2")).await;
    for sql in ["INSERT INTO t VALUES (7, 7)", "BEGIN; INSERT INTO t VALUES (8, 8); COMMIT"] {
        assert_eq!(waiter.state(&format!("SET statement_timeout = 300; {sql}")).await, "57014");
    }
    let terminate = async {
        until_running(&admin, "INSERT INTO t VALUES (9").await;
        admin.run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query LIKE 'INSERT%'").await
    };
    assert!(tokio::join!(waiter.try_rows("RESET ALL; INSERT INTO t VALUES (9, 9)"), terminate).0.is_err());
    assert_eq!(holder.run("COMMIT; INSERT INTO t VALUES (2, 2); SELECT * FROM t ORDER BY id").await, "1 2\n2 2");
}

#[tokio::test]
async fn one_who_waits_for_a_table_has_no_slot() {
    let server = serve();
    let admin = server.connect().await;
    admin.run(&format!("{KEYED}; CREATE USER app QUERY LIMIT 1; GRANT ALL ON t TO app")).await;
    let (holder, waiter) = (server.log_in("app", "").await.unwrap(), server.log_in("app", "").await.unwrap());
    holder.run("BEGIN; INSERT INTO t VALUES (2, 2); SELECT * FROM t").await;
    let go_on = async {
        until_running(&admin, "SELECT SUM").await;
        holder.run("SELECT COUNT(*) FROM t; COMMIT").await
    };
    let ends = tokio::join!(waiter.run("BEGIN; INSERT INTO t VALUES (3, 3); SELECT SUM(v) FROM t; COMMIT"), go_on);
    assert_eq!(ends, ("6".into(), "2".into()));
}

#[tokio::test]
async fn a_job_that_waits_for_a_transaction_can_be_stopped_from_outside_it_and_within() {
    let server = serve();
    let [holder, writer, stopper] = three(&server).await;
    writer.run(&format!("{KEYED}; CREATE TABLE source (id INT, v INT)")).await;
    writer.run("SET 'execution.runtime-mode' = 'streaming'; SET 'pipeline.name' = 'j'; INSERT INTO t SELECT * FROM source; RESET ALL").await;
    holder.run("BEGIN; UPDATE t SET v = 2").await;
    writer.run("INSERT INTO source VALUES (5, 5)").await;
    until(&writer, "SELECT rows_in FROM sys.jobs", "1").await;
    stopper.run("STOP JOB 'j'").await;
    assert!(stopper.notices()[0].message().contains("rows undelivered"));
    stopper.run("RESUME JOB 'j'").await;
    holder.run("STOP JOB 'j'; COMMIT").await;
    until(&writer, "SELECT state FROM sys.jobs", "stopped").await;
    holder.run("RESUME JOB 'j'").await;
    until(&writer, "SELECT * FROM t ORDER BY id", "1 2\n5 5").await;
}

#[tokio::test]
async fn steady_upserts_starve_neither_compaction_nor_retention() {
    let server = serve();
    let admin = server.connect().await;
    admin.run("CREATE TABLE t (id INT PRIMARY KEY NOT ENFORCED, ts TIMESTAMP(3)) WITH ('retention' = '20 s')").await;
    let upsert = async |first: u32| {
        let client = server.connect().await;
        for id in (first..).step_by(4) {
            client.run(&format!("INSERT INTO t VALUES ({id}, '2999-01-01')")).await;
        }
    };
    let kept_up = async {
        until(&admin, "SELECT \"rows\" > 20 FROM sys.tables", "t").await;
        admin.run("INSERT INTO t VALUES (0, '2000-01-01')").await;
        let is_tidy = "SELECT files < \"rows\" / 2 AND NOT EXISTS (SELECT 1 FROM t WHERE id = 0) FROM sys.tables";
        eventually("files are merged, and the old row is gone", async || admin.run(is_tidy).await == "t").await
    };
    tokio::select! {
        _ = futures::future::join_all((1..=4).map(upsert)) => unreachable!(),
        () = kept_up => {}
    }
}

#[tokio::test]
async fn planning_ends_with_its_statement() {
    let server = serve();
    let client = server.connect().await;
    client.run("CREATE TABLE t (i INT); SET statement_timeout = 100").await;
    let joins: String = (0..600).map(|n| format!(" JOIN t a{} ON a{0}.i = a{n}.i", n + 1)).collect();
    for query in [format!("SELECT COUNT(*) FROM t a0{joins}"), format!("SELECT {} FROM t", ["i"; 3900].join("+"))] {
        assert_eq!(client.state(&query).await, "57014");
        assert_eq!(client.driver.prepare(&query).await.unwrap_err().code().unwrap().code(), "57014");
        assert_eq!(client.state(&format!("CREATE VIEW v AS {query}")).await, "57014");
    }
}
