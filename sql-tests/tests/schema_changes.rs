//! Projections, jobs and other connections while tables change.

use hopgate_sql_tests::{Client, eventually};

use crate::jobs::until;
use crate::{REQUIRED, complaint, exact, serve};

const STAR: &str = "
    CREATE TABLE sales (shop INT, spare INT, amount INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts);
    CREATE TABLE shops (id INT PRIMARY KEY NOT ENFORCED, spare INT, city STRING);
    INSERT INTO shops VALUES (1, 0, 'a'), (2, 0, 'b');
    INSERT INTO sales VALUES (1, 0, 5, '2024-01-01'), (2, 0, 7, '2024-01-02');
    CREATE PROJECTION by_city WITH ('max-lag' = '100000 d') AS
    SELECT city, date_trunc('day', ts), SUM(amount) FROM sales JOIN shops ON shop = shops.id GROUP BY 1, 2;
    ALTER PROJECTION by_city REFRESH;
    CREATE TABLE totals (shop INT PRIMARY KEY NOT ENFORCED, total BIGINT);
    SET 'execution.runtime-mode' = 'streaming'; SET 'execution.checkpointing.interval' = '50 ms';
    SET 'pipeline.name' = 'sum'; INSERT INTO totals SELECT sales.shop, SUM(amount) FROM sales GROUP BY shop; RESET ALL";

#[tokio::test]
async fn projections_and_jobs_follow_renames_and_outlast_other_columns() {
    let mut server = serve();
    let client = server.connect().await;
    client.run(STAR).await;
    until(&client, "SELECT * FROM totals ORDER BY 1", "1 5\n2 7").await;
    client
        .run("ALTER PROJECTION by_city SUSPEND; ALTER TABLE sales RENAME TO orders; ALTER TABLE shops RENAME TO stores;
              ALTER TABLE totals RENAME TO sums; ALTER TABLE sums RENAME total TO sum; ALTER PROJECTION by_city RENAME TO cities;
              ALTER TABLE orders RENAME amount TO price; ALTER TABLE stores RENAME city TO town; ALTER TABLE orders RENAME ts TO at;
              ALTER TABLE orders ALTER spare TYPE BIGINT; ALTER TABLE orders DROP spare; ALTER TABLE stores DROP spare;
              ALTER TABLE orders ADD amount INT DEFAULT 100; INSERT INTO orders VALUES (1, 1, '2024-01-03', 100)")
        .await;
    let query = "SELECT town, SUM(price) FROM orders JOIN stores ON shop = id GROUP BY 1 ORDER BY 1";
    assert_eq!(exact(&client, query).await, "a 6\nb 7");
    until(&client, "SELECT * FROM sums ORDER BY 1", "1 6\n2 7").await;
    for sql in ["DROP price", "ALTER price TYPE BIGINT", "DROP at"] {
        let said = complaint(&client, &format!("ALTER TABLE orders {sql}")).await;
        assert!(said.contains("depends on it") || said.contains("is needed by"), "{said}");
    }
    assert!(complaint(&client, "ALTER TABLE sums DROP sum").await.contains("job \"sum\""));

    // A suspended projection answers only from the slices that it had, so these have not been computed again.
    server.restart();
    let client = server.connect().await;
    client.run("INSERT INTO orders VALUES (2, 1, '2024-01-03', 100)").await;
    assert_eq!(exact(&client, query).await, "a 6\nb 8");
    assert_eq!(
        client.run("SELECT projection FROM sys.queries WHERE reason = 'used' ORDER BY id DESC LIMIT 1").await,
        "cities"
    );
    until(&client, "SELECT * FROM sums ORDER BY 1", "1 6\n2 8").await;
    client.run("ALTER PROJECTION cities RESUME; UPDATE stores SET town = 'a'; ALTER PROJECTION cities REFRESH").await;
    assert_eq!(exact(&client, query).await, "a 14");
    assert_eq!(client.run("SELECT SUM(amount) FROM orders").await, "400");
}

#[tokio::test]
async fn a_delta_reader_sees_renamed_dropped_and_widened_columns() {
    let server = serve();
    let client = server.connect().await;
    client
        .run("CREATE TABLE t (a INT, b STRING, c INT); INSERT INTO t VALUES (1, 'old', 2); ALTER TABLE t RENAME a TO first;
              ALTER TABLE t DROP b; ALTER TABLE t ADD b INT; ALTER TABLE t ALTER c TYPE BIGINT; INSERT INTO t VALUES (3, 5000000000, 4)")
        .await;
    let Some(mut python) = crate::drivers::python_with("deltalake") else { return };
    let read = "import deltalake, pyarrow, sys
rows = deltalake.QueryBuilder().register('t', deltalake.DeltaTable(sys.argv[1])).execute('SELECT * FROM t ORDER BY 1')
print(pyarrow.table(rows.read_all()).to_pylist(), flush=True)";
    let output = python.args(["-c", read, &client.run("SELECT location FROM sys.tables").await]).output().unwrap();
    let wanted = "[{'first': 1, 'c': 2, 'b': None}, {'first': 3, 'c': 5000000000, 'b': 4}]\n";
    assert_eq!(String::from_utf8_lossy(&output.stdout), wanted, "{}", String::from_utf8_lossy(&output.stderr));
}

async fn directories(client: &Client, server: &hopgate_sql_tests::Server) -> (usize, usize) {
    let entries = std::fs::read_dir(server.data_dir().join("warehouse")).unwrap();
    let named =
        client.run("SELECT name FROM sys.tables UNION ALL SELECT name FROM sys.projections").await.lines().count();
    (
        entries.map(Result::unwrap).filter(|it| it.path().is_dir() && it.file_name() != "_hopgate.workload").count(),
        named,
    )
}

#[tokio::test]
async fn others_see_ddl_at_commit_and_a_lost_connection_leaves_nothing() {
    let mut server = serve();
    let (builder, reader) = (server.connect().await, server.connect().await);
    let swap = "BEGIN; CREATE TABLE next AS SELECT n + 1 AS n FROM live; CREATE ROLE guest; DROP TABLE live; ALTER TABLE next RENAME TO live";
    builder.run(&format!("CREATE TABLE live AS SELECT 1 AS n; {swap}")).await;
    assert_eq!(
        (builder.run("SELECT * FROM live").await, reader.run("SELECT * FROM live").await),
        ("2".into(), "1".into())
    );
    reader.run("CREATE TABLE beside (a INT); DROP TABLE beside").await;
    drop(builder);
    eventually("the new table's files are gone", async || directories(&reader, &server).await == (1, 1)).await;
    assert_eq!(reader.state("DROP ROLE guest").await, "42704");

    reader.run(swap).await;
    server.kill();
    server.resume();
    let (builder, reader) = (server.connect().await, server.connect().await);
    assert_eq!((directories(&reader, &server).await, reader.run("SELECT * FROM live").await), ((1, 1), "1".into()));
    builder.run(&format!("{swap}; COMMIT")).await;
    assert_eq!(reader.run("SELECT * FROM live; DROP ROLE guest").await, "2");
}

#[tokio::test]
async fn a_transaction_fails_if_another_has_taken_what_it_used() {
    let server = serve();
    let (first, second) = (server.connect().await, server.connect().await);
    for (own, other, state) in [
        ("CREATE TABLE u AS SELECT 1 AS a", "CREATE TABLE u (b INT)", "42P07"),
        ("CREATE TABLE IF NOT EXISTS v (a INT); INSERT INTO v VALUES (1)", "CREATE TABLE v (a INT)", "40001"),
        ("DROP TABLE u", "DROP TABLE u; CREATE TABLE u (c INT)", "40001"),
        (
            "ALTER TABLE u RENAME TO w; CREATE TABLE u AS SELECT * FROM w; DROP TABLE w",
            "INSERT INTO u VALUES (7)",
            "40001",
        ),
        ("CREATE OR REPLACE TABLE u AS SELECT * FROM u", "INSERT INTO u VALUES (8)", "40001"),
        ("INSERT INTO v VALUES (NULL)", "ALTER TABLE v ALTER a SET NOT NULL", "40001"),
        ("INSERT INTO v VALUES (1)", "ALTER TABLE v ADD b INT DEFAULT 1", "40001"),
    ] {
        first.run(&format!("BEGIN; {own}")).await;
        second.run(other).await;
        assert_eq!(first.state("COMMIT").await, state, "{own}");
    }
    assert_eq!(first.run("SELECT SUM(c) FROM u; SELECT COUNT(*) FROM v").await, "15\n0");
}

#[tokio::test]
async fn an_insert_waits_for_a_new_default() {
    let server = serve();
    let (altering, inserting, watching) = (server.connect().await, server.connect().await, server.connect().await);
    altering.run("CREATE TABLE t (a INT); BEGIN; ALTER TABLE t ADD b INT DEFAULT 5").await;
    let commit = async {
        until(&watching, "SELECT COUNT(*) FROM sys.queries WHERE state = 'running' AND sql LIKE 'INSERT%'", "1").await;
        altering.run("COMMIT").await
    };
    tokio::join!(inserting.run("INSERT INTO t (a) VALUES (1)"), commit);
    assert_eq!(watching.run("SELECT * FROM t").await, "1 5");
}

#[tokio::test]
async fn temporary_objects_are_one_connections_own() {
    let server = serve();
    let admin = server.connect().await;
    admin.run("CREATE ROLE guest LOGIN; CREATE TABLE t AS SELECT 1 AS a; CREATE TABLE sink (a INT)").await;
    let guest = server.log_in("guest", "").await.unwrap();
    assert_eq!(guest.state("CREATE TEMP TABLE copy AS SELECT * FROM t").await, "42501");
    assert_eq!(guest.state("CREATE TEMP TABLE copy (LIKE t)").await, "42501");
    guest.run("CREATE TEMP TABLE t (a INT)").await;
    for number in 0..30 {
        guest.run(&format!("INSERT INTO t VALUES ({number})")).await;
    }
    assert_eq!(guest.run("SELECT SUM(a), MAX(files) < 10 FROM t, sys.tables").await, "435 t");
    assert_eq!(admin.run("SELECT * FROM t; SELECT COUNT(*) FROM pg_tables WHERE tablename = 't'").await, "1\n1");
    let location = guest.run("SELECT location FROM sys.tables").await;
    drop(guest);
    eventually("its files are gone", async || !std::path::Path::new(&location).exists()).await;

    admin.run("CREATE TEMP TABLE t (a INT)").await;
    for sql in [
        "CREATE VIEW v AS SELECT * FROM t",
        "CREATE PROJECTION p AS SELECT COUNT(*) FROM t",
        "SET 'execution.runtime-mode' = 'streaming'; INSERT INTO sink SELECT * FROM t",
    ] {
        assert!(complaint(&admin, sql).await.contains("the temporary table \"t\""), "{sql}");
    }
}

#[tokio::test]
async fn a_replaced_projection_answers_until_its_successor_is_ready() {
    let server = serve();
    let client = server.connect().await;
    let projection =
        |measures: &str| format!("CREATE OR REPLACE PROJECTION p AS SELECT k, {measures} FROM t GROUP BY k");
    client
        .run(&format!(
            "CREATE TABLE t (k INT, n INT); INSERT INTO t VALUES (1, 2); {}; ALTER PROJECTION p REFRESH",
            projection("SUM(n)")
        ))
        .await;
    client.run(&format!("BEGIN; {}; ALTER PROJECTION p SUSPEND; COMMIT", projection("SUM(n), MAX(n)"))).await;
    assert_eq!(exact(&client, "SELECT SUM(n) FROM t").await, "2");
    assert_eq!(client.run("SELECT name, hits FROM sys.projections ORDER BY 1").await, "p 0\np_replaced_1 2");
    client.run("ALTER PROJECTION p RESUME").await;
    until(&client, "SELECT name FROM sys.projections", "p").await;
    assert_eq!(exact(&client, "SELECT MAX(n) FROM t").await, "2");
    assert!(complaint(&client, "CREATE MATERIALIZED VIEW m AS SELECT * FROM t").await.contains("projection"));
}

#[tokio::test]
async fn slices_of_expired_rows_are_not_replaced() {
    let server = serve();
    let client = server.connect().await;
    let query = "SELECT date_trunc('day', ts), COUNT(*) FROM v GROUP BY 1";
    client
        .run(&format!(
            "CREATE TABLE t (ts TIMESTAMP(3)); CREATE VIEW v AS SELECT * FROM t; INSERT INTO t VALUES ('2001-01-01');
            CREATE PROJECTION p AS {query}; ALTER PROJECTION p REFRESH; ALTER TABLE t SET ('retention' = '1 d')"
        ))
        .await;
    until(&client, "SELECT COUNT(*) FROM t", "0").await;
    client.run("ALTER PROJECTION p REFRESH").await;
    for sql in [
        format!("CREATE OR REPLACE PROJECTION p AS {query}"),
        "CREATE OR REPLACE VIEW v AS SELECT ts FROM t WHERE true".into(),
    ] {
        assert!(complaint(&client, &sql).await.contains("has slices whose rows have expired"), "{sql}");
    }
}

#[tokio::test]
async fn a_projection_follows_a_replaced_view() {
    let server = serve();
    let client = server.connect().await;
    client
        .run(
            "CREATE TABLE t (n INT); INSERT INTO t VALUES (1), (2); CREATE VIEW v AS SELECT n FROM t;
              CREATE PROJECTION p AS SELECT SUM(n) FROM v; ALTER PROJECTION p REFRESH;
              CREATE OR REPLACE VIEW v AS SELECT n * 10 AS n FROM t; ALTER PROJECTION p REFRESH",
        )
        .await;
    assert_eq!(
        (exact(&client, "SELECT SUM(n) FROM v").await, client.run("SELECT * FROM p").await),
        ("30".into(), "30".into())
    );
}

#[tokio::test]
async fn gaps_are_filled_above_a_projection_whose_key_is_from_json() {
    let server = serve();
    let client = server.connect().await;
    client
        .run(r#"CREATE TABLE t (ts TIMESTAMP, doc jsonb, n INT);
            INSERT INTO t VALUES ('2024-01-01 01:10', '{"os": "a"}', 2), ('2024-01-01 03:10', '{"os": "a"}', 6), ('2024-01-01 02:00', '{}', 1);
            CREATE PROJECTION p AS SELECT date_trunc('hour', ts), doc ->> 'os', SUM(n) FROM t GROUP BY 1, 2; ALTER PROJECTION p REFRESH"#)
        .await;
    let range = "ts >= '2024-01-01' AND ts < '2024-01-01 05:00' AND doc ->> 'os' = 'a'";
    let filled = format!(
        "SELECT time_bucket_gapfill('1 hour', ts) AS h, SUM(n), locf(SUM(n)), interpolate(SUM(n)) FROM t WHERE {range} GROUP BY 1 ORDER BY 1"
    );
    let hours = ["NULL NULL NULL", "2 2 2", "NULL 2 4", "6 6 6", "NULL 6 NULL"].iter().enumerate();
    assert_eq!(
        exact(&client, &filled).await,
        hours.map(|(hour, rest)| format!("2024-01-01 0{hour}:00:00 {rest}")).collect::<Vec<_>>().join("\n")
    );
    let joined = format!(
        "SELECT total FROM generate_series(TIMESTAMP '2024-01-01', '2024-01-01 03:00', '1 hour') h
         LEFT JOIN (SELECT date_trunc('hour', ts) AS h, SUM(n) AS total FROM t WHERE {range} GROUP BY 1) s USING (h) ORDER BY h"
    );
    assert_eq!(exact(&client, &joined).await, "NULL\n2\nNULL\n6");
    // Superset puts a space into a hint.
    let hint = "/* + OPTIONS('table.optimizer.materialization-enabled'='true') */";
    client.run(&format!("SELECT {hint} SUM(n) FROM t")).await;
    assert_eq!(client.run("SELECT reason FROM sys.queries WHERE sql LIKE 'SELECT /* +%'").await, "used");
    assert_eq!(client.state(&format!("{REQUIRED}; SELECT MAX(n) FROM t")).await, "55000");
}

#[tokio::test]
async fn statements_that_do_not_parse_are_logged_without_their_secrets() {
    let server = serve();
    let client = server.connect().await;
    for sql in ["SELEC 1", "CREATE ROLE r PASSWORD hunter2", "CREATE TABLE t (a INT) WITH ('url' 'x://u:hunter2@h')"] {
        client.error(sql).await;
    }
    client.driver.prepare("SELECT nothing").await.unwrap_err();
    let logged = client
        .run("SELECT sql, sqlstate, error LIKE '%hunter2%' FROM sys.queries WHERE state = 'failed' ORDER BY id")
        .await;
    assert_eq!(
        logged,
        "SELEC 1 42601 f\nCREATE ROLE r … 42601 f\nCREATE TABLE t (a INT) WITH ('url' '… 42601 f\nSELECT nothing 42703 f"
    );
}

#[tokio::test]
async fn new_writes_need_their_privileges_and_take_parameters() {
    let server = serve();
    let admin = server.connect().await;
    admin.run("CREATE ROLE guest LOGIN; CREATE TABLE t (id serial PRIMARY KEY, n INT, at DATE DEFAULT '2024-01-01'); GRANT INSERT ON t TO guest").await;
    let guest = server.log_in("guest", "").await.unwrap();
    assert_eq!(guest.copy("COPY t (n) FROM STDIN", ["5\n6\n"]).await.unwrap(), 2);
    assert_eq!(guest.copy("COPY t (id) FROM STDIN", ["9\n2\n"]).await.unwrap_err().code().unwrap().code(), "23505");
    let merge = "MERGE INTO t USING (SELECT 1 AS id) s ON s.id = t.id WHEN MATCHED THEN";
    for sql in [
        "INSERT INTO t (n) VALUES (1) RETURNING id",
        "INSERT INTO t VALUES (1) ON CONFLICT DO NOTHING",
        &format!("{merge} DO NOTHING"),
    ] {
        assert_eq!(guest.state(sql).await, "42501", "{sql}");
    }
    admin.run("GRANT SELECT ON t TO guest").await;
    let upsert = "INSERT INTO t VALUES (1) ON CONFLICT (id) DO UPDATE SET n = 0";
    for sql in [
        upsert,
        &format!("{merge} DELETE"),
        &format!("{merge} UPDATE SET n = 0"),
        "ALTER TABLE t RENAME TO u",
        "COMMENT ON TABLE t IS 'x'",
    ] {
        assert_eq!(guest.state(sql).await, "42501", "{sql}");
    }
    let upsert =
        "INSERT INTO t (id, n) VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET n = t.n + $3 RETURNING n + $4, at::text";
    let row = admin.driver.query_one(upsert, &[&2_i32, &0_i32, &10_i32, &100_i32]).await.unwrap();
    assert_eq!((row.get::<_, i32>(0), row.get::<_, &str>(1)), (116, "2024-01-01"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_is_copied_and_swapped_loses_no_acknowledged_row() {
    let server = serve();
    let (swapping, inserting) = (server.connect().await, server.connect().await);
    swapping.run("CREATE TABLE q (n INT)").await;
    let swap =
        "ROLLBACK; BEGIN; ALTER TABLE q RENAME TO old; CREATE TABLE q AS SELECT * FROM old; DROP TABLE old; COMMIT";
    let succeeded = async |client: &Client, sql: &str, pause: u64| {
        let mut count = 0;
        for round in 0..40 {
            count += usize::from(client.try_rows(sql).await.is_ok());
            tokio::time::sleep(std::time::Duration::from_millis(pause * (round % 7))).await;
        }
        count
    };
    let (_, inserts) =
        tokio::join!(succeeded(&swapping, swap, 0), succeeded(&inserting, "INSERT INTO q VALUES (1)", 20));
    assert_eq!(swapping.run(&format!("{swap}; SELECT COUNT(*) FROM q")).await, inserts.to_string());
}

#[tokio::test]
async fn no_view_comes_to_read_another_column() {
    let server = serve();
    let (own, other) = (server.connect().await, server.connect().await);
    own.run(
        "CREATE TABLE t AS SELECT 1 AS a, 2 AS b, 3 AS c; CREATE VIEW v AS SELECT q FROM (SELECT * FROM t) s (p, q)",
    )
    .await;
    assert_eq!(own.state("ALTER TABLE t DROP a").await, "2BP01");
    own.run("CREATE TEMP VIEW x AS SELECT a FROM t; ALTER TABLE t RENAME a TO z").await;
    other.run("ALTER TABLE t ADD d INT").await;
    assert_eq!(own.run("SELECT * FROM x").await, "1");
    other.run("ALTER TABLE t RENAME TO u; CREATE TABLE t AS SELECT 9 AS a").await;
    assert!(complaint(&own, "SELECT * FROM x").await.contains("another connection has changed \"t\""));
}
