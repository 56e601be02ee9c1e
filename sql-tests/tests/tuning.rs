//! The optimizations of streaming queries, which EXPLAIN shows and settings turn off.

use crate::serve;

#[tokio::test]
async fn a_function_in_both_where_and_select_is_called_once_for_a_row() {
    let server = serve();
    let client = server.connect().await;
    client
        .run(
            "CREATE TABLE t (n INT); INSERT INTO t VALUES (1), (2), (3), (4); SET 'sql-client.execution.result-mode' = 'table';
             CREATE FUNCTION steady(x INT) RETURNS INT RETURN x + 1; CREATE FUNCTION moody(x INT) RETURNS INT VOLATILE RETURN x + 1",
        )
        .await;
    let calls = async || client.run("SELECT SUM(calls) FROM sys.functions").await.parse::<u32>().unwrap();
    for mode in ["batch", "streaming"] {
        for (function, more, is_on, expected) in [
            ("steady", "", true, 4),
            ("steady", "AND steady(n) < n * 9", true, 4),
            ("steady", "", false, 7),
            ("moody", "", true, 7),
        ] {
            client.run(&format!("SET 'execution.runtime-mode' = '{mode}'; SET 'table.optimizer.reuse-user-defined-function.enabled' = '{is_on}'")).await;
            let (before, query) =
                (calls().await, format!("SELECT {function}(n) FROM t WHERE {function}(n) > 2 {more}"));
            assert_eq!(client.run(&query).await, "3\n4\n5");
            assert_eq!(calls().await - before, expected, "{mode}: {query}");
        }
        let plan = client.run("EXPLAIN SELECT SQRT(n) FROM t WHERE SQRT(n) > 1").await;
        assert!(plan.matches("sqrt(").count() == 1 && plan.contains("reused"), "{plan}");
    }
}

#[tokio::test]
async fn explain_shows_what_was_chosen() {
    let server = serve();
    let client = server.connect().await;
    client
        .run(
            "CREATE TABLE t (k INT, n INT) WITH ('connector' = 'datagen', 'slot-group' = 'decoding');
             CREATE TABLE nowhere (k INT, n BIGINT) WITH ('connector' = 'blackhole')",
        )
        .await;
    let explain = async |setting: &str| {
        client
            .run(&format!("RESET ALL; {setting}; EXPLAIN INSERT INTO nowhere SELECT k, SUM(n) FROM t GROUP BY k"))
            .await
    };
    for (setting, shown) in [
        ("", "two-phase, mini-batch=on"),
        ("", "object reuse=on"),
        ("", "slot group=decoding"),
        ("SET 'table.optimizer.agg-phase-strategy' = 'ONE_PHASE'", "one-phase, mini-batch=on"),
        ("SET 'table.exec.mini-batch.enabled' = 'false'", "mini-batch=off"),
        ("SET 'pipeline.object-reuse' = 'false'", "object reuse=off"),
        ("SET 'parallelism.default' = '127'", "key groups=4096 (32 to 33 a task)"),
    ] {
        let plan = explain(setting).await;
        assert!(plan.contains(shown), "{plan}");
    }
}
