//! Hints, jobs, streams, projections and views give a role nothing that it may not have, also after a REVOKE.

use hopgate_sql_tests::{Client, Server, eventually};

use crate::jobs::until;
use crate::{complaint, serve};

const ENABLED: &str = "SET 'table.optimizer.materialization-enabled' = 'true'";
const STREAMING: &str = "SET 'execution.runtime-mode' = 'streaming'";

/// `eve` has a schema of her own, and may read `t`.
async fn team() -> (Server, Client, Client) {
    let server = serve();
    let admin = server.connect().await;
    admin.run("CREATE TABLE t (id INT PRIMARY KEY NOT ENFORCED, s STRING); INSERT INTO t VALUES (1, '1')").await;
    admin.run("CREATE USER eve; CREATE SCHEMA own; GRANT ALL ON SCHEMA own TO eve; GRANT SELECT ON t TO eve").await;
    let eve = server.log_in("eve", "").await.unwrap();
    eve.run("CREATE TABLE own.copy (id INT PRIMARY KEY NOT ENFORCED, s STRING)").await;
    (server, admin, eve)
}

async fn until_denied(owner: &Client) {
    let jobs = "SELECT state, error LIKE 'permission denied%' FROM sys.jobs";
    eventually("the job is denied", async || owner.run(jobs).await == "failed t").await;
}

#[tokio::test]
async fn nothing_that_is_written_after_a_revoke_is_read() {
    let (server, admin, eve) = team().await;
    eve.run("CREATE PROJECTION own.p AS SELECT SUM(CAST(s AS INT)) FROM public.t").await;
    eve.run(&format!("{STREAMING}; INSERT INTO own.copy SELECT * FROM t")).await;
    assert_eq!(eve.run("DECLARE c CURSOR WITH HOLD FOR SELECT CAST(s AS INT) FROM t; FETCH 1 FROM c").await, "+I 1");
    until(&admin, "SELECT * FROM own.copy", "1 1").await;
    admin.run("REVOKE SELECT ON t FROM eve; INSERT INTO t VALUES (2, 'secret')").await;
    for sql in ["FETCH 1 FROM c", "ALTER PROJECTION own.p REFRESH", "ALTER PROJECTION own.p REBUILD"] {
        assert_eq!(eve.state(sql).await, "42501", "{sql}");
    }
    let eve = server.log_in("eve", "").await.unwrap();
    until_denied(&eve).await;
    assert_eq!(eve.run("SELECT * FROM own.copy; SELECT * FROM sys.projections; DROP PROJECTION own.p").await, "1 1");
}

#[tokio::test]
async fn a_job_deletes_only_with_that_privilege() {
    let (_server, admin, eve) = team().await;
    admin.run("GRANT INSERT ON t TO eve").await;
    eve.run(&format!("INSERT INTO own.copy VALUES (1, 'a'); {STREAMING}; SET 'pipeline.name' = 'j'")).await;
    eve.run("INSERT INTO t SELECT * FROM own.copy; RESET ALL").await;
    until(&admin, "SELECT * FROM t", "1 a").await;
    eve.run("DELETE FROM own.copy").await;
    until_denied(&eve).await;
    assert_eq!(admin.run("SELECT * FROM t; GRANT DELETE ON t TO eve; RESUME JOB 'j'").await, "1 a");
    until(&admin, "SELECT COUNT(*) FROM t", "0").await;
}

#[tokio::test]
async fn a_hint_defines_nothing_on_a_read_only_connection() {
    let (_server, admin, _) = team().await;
    let hint = "/*+ OPTIONS('table.optimizer.materialization-enabled' = 'true') */";
    let marked = format!(
        "SELECT {hint} * FROM (SELECT /*+ OPTIONS('table.optimizer.materialization.sub-query' = 'true') */ s, COUNT(*) FROM t GROUP BY s) u"
    );
    let count = "SELECT COUNT(*) FROM sys.projections";
    assert_eq!(admin.run(&format!("SET default_transaction_read_only = on; {marked}; {count}")).await, "1 1\n0");
    assert_eq!(admin.run(&format!("RESET ALL; {marked}; {count}")).await, "1 1\n1");
}

#[tokio::test]
async fn a_projection_that_a_role_may_not_see_is_never_named() {
    let (_server, admin, eve) = team().await;
    admin.run("CREATE SCHEMA private; CREATE PROJECTION private.watch AS SELECT SUM(id) FROM public.t WHERE s = 'suspect'").await;
    admin.run("ALTER PROJECTION private.watch REFRESH").await;
    for query in ["SELECT SUM(id) FROM t", "SELECT SUM(id) FROM t WHERE s = 'sus' || 'pect'"] {
        for sql in [query.into(), format!("EXPLAIN REWRITE {query}"), "SELECT projection FROM sys.queries".into()] {
            let told = format!("{} {:?}", eve.run(&format!("{ENABLED}; {sql}")).await, eve.notices());
            assert!(!told.contains("watch") && !told.contains("suspect"), "{told}");
        }
    }
    assert_eq!(eve.run("SELECT COUNT(*) FROM sys.queries WHERE reason = 'used'").await, "1");
}

#[tokio::test]
async fn a_readers_conditions_see_only_the_rows_of_a_view() {
    let (_server, admin, eve) = team().await;
    admin.run("INSERT INTO t VALUES (2, 'secret'); CREATE TABLE shown (id INT); INSERT INTO shown VALUES (1)").await;
    admin.run("REVOKE SELECT ON t FROM eve; CREATE PROJECTION p AS SELECT id, s, COUNT(*) FROM t GROUP BY 1, 2").await;
    admin.run("ALTER PROJECTION p REFRESH").await;
    for rows in ["WHERE 10 / id > 5", "WHERE id IN (SELECT id FROM shown)", "JOIN shown USING (id)"] {
        admin.run(&format!("CREATE OR REPLACE VIEW v AS SELECT * FROM t {rows}; GRANT SELECT ON v TO eve")).await;
        for setting in ["RESET ALL", ENABLED] {
            for (query, answer) in [
                ("SELECT s FROM v WHERE CAST(s AS INT) > 0", "1"),
                ("SELECT COUNT(*) FROM v WHERE CAST(s AS INT) > 0 AND id > 0", "1"),
                ("SELECT SUM(CAST(s AS INT)) FROM v", "1"),
                ("SELECT CAST(s AS INT), COUNT(*) FROM v GROUP BY 1 HAVING CAST(s AS INT) > 0", "1 1"),
                ("SELECT n FROM v JOIN (VALUES (1)) u (n) ON n = CAST(s AS INT)", "1"),
            ] {
                assert_eq!(eve.run(&format!("{setting}; {query}")).await, answer, "{rows}");
            }
        }
        let stream = "DECLARE c CURSOR WITH HOLD FOR SELECT s FROM v WHERE CAST(s AS INT) > 0; FETCH 1 FROM c; CLOSE c";
        assert_eq!(eve.run(&format!("{STREAMING}; {stream}; RESET ALL")).await, "+I 1", "{rows}");
    }
}

#[tokio::test]
async fn no_role_takes_all_places_for_streams_or_jobs() {
    let (_server, admin, eve) = team().await;
    admin.run("ALTER ROLE eve QUERY LIMIT 1").await;
    eve.run(&format!("{STREAMING}; DECLARE a CURSOR WITH HOLD FOR SELECT * FROM t")).await;
    assert_eq!(eve.state("DECLARE b CURSOR WITH HOLD FOR SELECT * FROM t").await, "53400");
    let job = "INSERT INTO own.copy SELECT * FROM t WHERE id < 0";
    for n in 0..50 {
        eve.run(&format!("{job} - {n}")).await;
    }
    assert!(complaint(&eve, job).await.contains("50 running jobs"));
    admin.run(&format!("{STREAMING}; {job} - 50")).await;
}

#[tokio::test]
async fn another_roles_projection_makes_no_bounded_answer_older() {
    let (_server, admin, eve) = team().await;
    eve.run("CREATE PROJECTION own.p WITH ('max-lag' = '1000 d') AS SELECT SUM(id) FROM public.t").await;
    eve.run("ALTER PROJECTION own.p REFRESH; ALTER PROJECTION own.p SUSPEND").await;
    admin.run("INSERT INTO t VALUES (100, '')").await;
    let bounded = format!(
        "{}; SET 'table.optimizer.materialization.consistency' = 'bounded'; SELECT SUM(id) FROM t",
        crate::REQUIRED
    );
    assert_eq!([admin.run(&bounded).await, eve.run(&bounded).await], ["101", "1"]);
}
