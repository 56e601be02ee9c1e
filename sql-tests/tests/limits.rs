//! No role, query or client can take the server from the others.

use hopgate_sql_tests::{Client, Server, eventually};
use tokio::io::AsyncWriteExt;

use crate::wire::{ENDLESS, answer, frame, raw_connection, until_endless_runs};
use crate::{BINARY, BY_SITE, EVENTS, serve};

async fn until(watcher: &Client, sql: &str, answer: &str) {
    eventually(&format!("{sql} gives {answer}"), async || watcher.run(sql).await == answer).await;
}

#[tokio::test]
async fn connections_are_limited_for_a_role_and_in_all() {
    let server = Server::start(BINARY, &["serve", "--max-connections", "3"]);
    let admin = server.connect().await;
    admin.run("CREATE USER ann CONNECTION LIMIT 1; CREATE USER bob").await;
    let refusal = async |role| server.log_in(role, "").await.err().unwrap().as_db_error().unwrap().message().to_owned();
    let ann = server.log_in("ann", "").await.unwrap();
    assert_eq!(refusal("ann").await, "too many connections for role \"ann\"");
    let _bob = server.log_in("bob", "").await.unwrap();
    assert_eq!(refusal("bob").await, "sorry, too many clients already");
    let second_admin = server.connect().await;
    assert_eq!(
        second_admin.run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename <> 'test'").await,
        "t\nt"
    );
    assert!(ann.try_rows("SELECT 1").await.is_err());
    eventually("there is room again", async || server.log_in("ann", "").await.is_ok()).await;
}

#[tokio::test]
async fn a_roles_queries_wait_in_a_bounded_queue_of_their_own() {
    let server = serve();
    let admin = server.connect().await;
    admin.run("CREATE TABLE t (n INT); CREATE USER ann QUERY LIMIT 1 QUEUE LIMIT 1; GRANT ALL ON t TO ann").await;
    let ann = async || server.log_in("ann", "").await.unwrap();
    let (first, second, third, count) = (ann().await, ann().await, ann().await, "SELECT COUNT(*) FROM t");
    let others = async {
        until_endless_runs(&admin).await;
        let error = third.error(&format!("SET statement_timeout = 50; {count}")).await;
        assert_eq!(error.message(), "canceling statement due to statement timeout");
        let rest = async {
            until(&third, "RESET ALL; SELECT sql FROM sys.queries WHERE state = 'queued'", count).await;
            assert_eq!([third.state(count).await, third.state("INSERT INTO t VALUES (1)").await], ["53400"; 2]);
            assert_eq!(admin.run(count).await, "0");
            third.run("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE query LIKE 'WITH n%'").await;
        };
        tokio::join!(second.run(count), rest).0
    };
    assert_eq!(tokio::join!(first.state(ENDLESS), others), ("57014".into(), "0".into()));
}

#[tokio::test]
async fn a_client_that_does_not_read_holds_back_only_its_own_query() {
    let server = serve();
    let admin = server.connect().await;
    admin.run("CREATE TABLE t (n INT); CREATE USER raw QUERY LIMIT 1; GRANT SELECT ON t TO raw").await;
    let (colleague, endless_rows) = (server.log_in("raw", "").await.unwrap(), ENDLESS.replace("MAX", ""));
    let mut socket = raw_connection(server.port).await;
    socket.write_all(&frame(b'Q', format!("{endless_rows}\0").as_bytes())).await.unwrap();
    until(&admin, "SELECT COUNT(*) FROM sys.queries WHERE sql LIKE 'WITH n%' AND rows > 0", "1").await;
    assert_eq!(colleague.run("SELECT COUNT(*) FROM t").await, "0");

    let errors = "SELECT error FROM sys.queries WHERE sql LIKE 'WITH n%' ORDER BY id DESC LIMIT 1";
    admin.run("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE query LIKE 'WITH n%'").await;
    until(&admin, errors, "canceling statement due to user request").await;
    for (setting, error) in [
        ("statement_timeout", "canceling statement due to statement timeout"),
        (
            "idle_in_transaction_session_timeout",
            "terminating connection because the client has stalled in the middle of a statement",
        ),
    ] {
        let mut socket = raw_connection(server.port).await;
        socket.write_all(&frame(b'Q', format!("SET {setting} = 500; {endless_rows}\0").as_bytes())).await.unwrap();
        until(&admin, errors, error).await;
    }
}

#[tokio::test]
async fn a_client_that_leaves_in_the_extended_protocol_ends_its_query() {
    let server = serve();
    let (watcher, mut socket) = (server.connect().await, raw_connection(server.port).await);
    let parse = frame(b'P', format!("\0{ENDLESS}\0\0\0").as_bytes());
    socket.write_all(&[parse, frame(b'B', &[0; 8]), frame(b'E', &[0; 5]), frame(b'S', b"")].concat()).await.unwrap();
    until_endless_runs(&watcher).await;
    drop(socket);
    until(&watcher, "SELECT error FROM sys.queries WHERE state = 'cancelled'", "the client has gone").await;
}

#[tokio::test]
async fn idle_connections_time_out_and_let_go_of_their_writes() {
    let server = serve();
    let other = server.connect().await;
    other.run("CREATE TABLE t (n INT); INSERT INTO t VALUES (1)").await;
    for (sql, state) in [
        ("SET idle_session_timeout = 50", "57P05"),
        ("SET idle_in_transaction_session_timeout = 50; BEGIN; DELETE FROM t", "25P03"),
        ("SET idle_in_transaction_session_timeout = 50; COPY t FROM STDIN", "25P03"),
    ] {
        let mut socket = raw_connection(server.port).await;
        socket.write_all(&frame(b'Q', format!("{sql}\0").as_bytes())).await.unwrap();
        let text = answer(&mut socket).await + &answer(&mut socket).await;
        assert!(text.contains("FATAL") && text.contains(state), "{text:?}");
    }
    assert_eq!(other.run("UPDATE t SET n = n + 1; SELECT n FROM t").await, "2");
}

#[tokio::test]
async fn a_query_that_outgrows_the_memory_leaves_room_for_others() {
    let server = Server::start(BINARY, &["serve", "--memory-limit", "128MB"]);
    let (large, small) = (server.connect().await, server.connect().await);
    small.run("CREATE TABLE t (n BIGINT); INSERT INTO t SELECT unnest(range(2000))").await;
    let wide = "SELECT a.n * 2000 + b.n AS k, REPEAT('x', 200) || a.n AS pad FROM t a, t b WHERE b.n < 400";
    let work = async {
        let sorted = large.run(&format!("EXPLAIN ANALYZE SELECT * FROM ({wide}) ORDER BY k DESC")).await;
        assert!(sorted.lines().any(|line| line.contains("SortExec") && !line.contains("spill_count=0")), "{sorted}");
        large.run(&format!("SELECT COUNT(*) FROM ({wide}) x JOIN ({wide}) y ON x.k = y.k AND x.pad <= y.pad")).await
    };
    let others = async {
        loop {
            assert_eq!(
                small.run("SELECT COUNT(*) FROM t a JOIN (SELECT DISTINCT n FROM t) b ON a.n = b.n").await,
                "2000"
            );
        }
    };
    tokio::select! {
        count = work => assert_eq!(count, "800000"),
        () = others => {}
    }
}

#[tokio::test]
async fn what_is_past_a_stated_limit_is_refused_in_little_memory() {
    let server = Server::start(BINARY, &["serve", "--memory-limit", "64MB"]);
    let client = server.connect().await;
    let times = |count, each: fn(usize) -> String| (0..count).map(each).collect::<String>();
    client.run(&format!("{EVENTS}; CREATE VIEW v0 AS SELECT n FROM events")).await;
    client
        .run(&times(7, |n| format!("CREATE VIEW v{} AS SELECT * FROM v{n} UNION ALL SELECT * FROM v{n};", n + 1)))
        .await;
    for sql in [
        "SELECT * FROM v7 UNION ALL SELECT * FROM v7".into(),
        format!("BEGIN; {}", times(1001, |n| format!("SAVEPOINT s{n};"))),
        format!("BEGIN; {}", times(101, |n| format!("DECLARE c{n} CURSOR FOR SELECT 1;"))),
        format!("SELECT '{}'", "x".repeat(17 << 20)),
        format!("CREATE TABLE deep (a {}INT{})", "ARRAY<".repeat(5000), ">".repeat(5000)),
        format!("CREATE TABLE deep (a INT{})", "[]".repeat(1000)),
        BY_SITE.replace("'5' MINUTES", "'0.001' SECONDS"),
        "SELECT range(1000000000000)".into(),
        "SELECT generate_series(TIMESTAMP '2000-01-01', TIMESTAMP '2020-01-01', INTERVAL '1' SECOND)".into(),
        "SELECT REPEAT('x', 2000000000)".into(),
        "SELECT LPAD('x', 2000000000)".into(),
        "SELECT array_repeat(1, 2000000000)".into(),
        "SELECT * FROM pg_catalog.generate_series(1, 1000000000000)".into(),
        "WITH RECURSIVE r (t) AS (SELECT 'x' UNION ALL SELECT t || t FROM r) SELECT * FROM r, pg_am".into(),
    ] {
        assert_eq!(client.state(&sql).await, "54000", "{}", &sql[..sql.len().min(80)]);
        client.run("ROLLBACK").await;
    }
    let parse = |name: &str| frame(b'P', format!("{name}\0SELECT 1\0\0\0").as_bytes());
    let portals = (0..=100).map(|n| frame(b'B', format!("p{n}\0\0\0\0\0\0\0\0").as_bytes()));
    for (messages, what) in [
        ((0..=10_000).map(|n| parse(&format!("s{n}"))).collect::<Vec<_>>(), "prepared statements"),
        ([parse("")].into_iter().chain(portals).collect(), "open portals"),
    ] {
        let mut socket = raw_connection(server.port).await;
        socket.write_all(&[messages.concat(), frame(b'S', b"")].concat()).await.unwrap();
        let text = answer(&mut socket).await;
        assert!(text.contains("54000") && text.contains(what), "{text:?}");
    }

    let marked =
        "SELECT /*+ OPTIONS('table.optimizer.materialization.sub-query'='true') */ SUM(n) FROM events WHERE n =";
    for literal in 0..=64 {
        client.run(&format!("{marked} {literal}")).await;
    }
    assert!(client.notices().iter().any(|it| it.message().contains("has 64 projections already")));

    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process_id())).unwrap();
    let peak = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
    assert!(peak.parse::<u32>().unwrap() < 700 << 10, "the server has held {peak} kB");
}

#[tokio::test]
async fn two_hundred_connections_share_the_server() {
    let server = serve();
    let admin = server.connect().await;
    admin.run(&format!("{EVENTS}; CREATE PROJECTION by_site AS {BY_SITE}; ALTER PROJECTION by_site REFRESH")).await;
    let clients = futures::future::join_all((0..200).map(|_| server.connect())).await;
    let work = clients.iter().zip(0..).map(async |(client, n): (&Client, i32)| {
        client
            .run(&format!(
                "{}; BEGIN; INSERT INTO events VALUES ('s{n}', {n}, '2022-08-01 11:00:00'); COMMIT",
                crate::REQUIRED
            ))
            .await;
        assert_eq!(client.run(&format!("SELECT SUM(n) FROM events WHERE site = 's{n}'")).await, n.to_string());
        assert_eq!(client.run("SELECT COUNT(*) FROM pg_stat_activity").await, "201");
    });
    futures::future::join_all(work).await;
    assert_eq!(admin.run("SELECT COUNT(*), SUM(n) FROM events").await, "200 19900");
}
