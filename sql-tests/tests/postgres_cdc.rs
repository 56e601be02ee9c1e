//! `postgres-cdc`, against Postgres with logical replication.

use std::time::Duration;

use hopgate_sql_tests::{Client, eventually};

use crate::database::Database;
use crate::jobs::until;
use crate::{complaint, exact, seed, serve};

const OFTEN: &str = "SET 'execution.checkpointing.interval' = '20 ms'";
const LOGICAL: &str = "-c wal_level=logical";

fn source(database: &Database, table: &str, columns: &str, options: &str) -> String {
    format!(
        "CREATE TABLE {table}_log ({columns}, PRIMARY KEY (id) NOT ENFORCED) WITH ('connector' = 'postgres-cdc',
         'hostname' = '127.0.0.1', 'port' = '{}', 'username' = 'tester', 'database-name' = 'shop', 'schema-name' = 'public',
         'table-name' = '{table}', 'slot.name' = '{table}', 'decoding.plugin.name' = 'pgoutput' {options})", database.port)
}

/// The job has the table's name.
fn copying(database: &Database, table: &str, columns: &str, options: &str) -> String {
    format!(
        "{}; CREATE TABLE {table} ({columns}, PRIMARY KEY (id) NOT ENFORCED); {OFTEN}; SET 'pipeline.name' = '{table}';
         INSERT INTO {table} SELECT * FROM {table}_log",
        source(database, table, columns, options)
    )
}

async fn create(postgres: &Client, table: &str, columns: &str) {
    postgres
        .run(&format!("CREATE TABLE {table} ({columns}, PRIMARY KEY (id)); ALTER TABLE {table} REPLICA IDENTITY FULL"))
        .await;
}

/// Each leaves the sum of the balances as it was.
fn transaction(random: &mut fastrand::Rng) -> String {
    let (id, other, amount) = (random.u32(..20_000), random.u32(..20_000), random.i32(1..100));
    let book = |id, amount| {
        format!(
            "INSERT INTO accounts VALUES ({id}, {amount}) ON CONFLICT (id) DO UPDATE SET balance = accounts.balance + {amount}"
        )
    };
    match random.u32(..100) {
        0 => "UPDATE accounts SET balance = balance + 1 WHERE id < 9000; UPDATE accounts SET balance = balance - 1 WHERE id < 9000".into(),
        1..10 => format!("BEGIN; UPDATE accounts SET balance = 7 WHERE id = {id}; ROLLBACK"),
        10..25 => format!("DELETE FROM accounts WHERE id = {id} AND balance = 0"),
        25..40 => format!("UPDATE accounts SET id = {other}, tier = {amount} % 5 WHERE id = {id} AND {other} NOT IN (SELECT id FROM accounts)"),
        _ => format!("{}; INSERT INTO others VALUES (1); {}", book(id, amount), book(other, -amount)),
    }
}

#[tokio::test]
async fn a_copy_equals_postgres_through_crashes_of_either_side() {
    let Some(mut database) = Database::postgres_with(LOGICAL) else { return };
    let (mut server, mut random, mut postgres) =
        (serve(), fastrand::Rng::with_seed(seed()), database.connect("shop").await);
    let (columns, by_tier) =
        ("id INT, balance BIGINT, tier INT", "SELECT tier, COUNT(*), SUM(balance) FROM accounts GROUP BY tier");
    create(&postgres, "accounts", columns).await;
    postgres.run("CREATE TABLE others (n INT); INSERT INTO accounts SELECT n, n % 3 - 1, n % 4 FROM generate_series(1, 18000) n").await;
    let mut client = server.connect().await;
    for round in 0..9 {
        let transactions: Vec<_> = (0..200).map(|_| transaction(&mut random)).collect();
        let writer = tokio::spawn(async move {
            for sql in transactions {
                // It fails once Postgres has been killed.
                drop(postgres.try_rows(&sql).await);
                tokio::time::sleep(Duration::from_millis(3)).await;
            }
        });
        if round == 0 {
            client.run(&copying(&database, "accounts", columns, "")).await;
            client.run(&format!("CREATE PROJECTION p AS {by_tier}")).await;
        }
        for _ in 0..random.u32(..=round * 6) {
            assert_eq!(
                client.run("SELECT COALESCE(SUM(balance), 0) FROM accounts").await,
                "0",
                "a transaction appears whole"
            );
            tokio::time::sleep(Duration::from_millis(30)).await;
        }
        if round % 3 == 2 {
            database.crash_postgres().await;
        } else {
            server.kill();
            server.resume();
            client = server.connect().await;
        }
        writer.await.unwrap();
        postgres = database.reconnect("shop").await;
    }
    let all = "SELECT * FROM accounts ORDER BY id";
    until(&client, all, &postgres.run(all).await).await;
    let by_tier = format!("{by_tier} ORDER BY tier");
    assert_eq!(exact(&client, &by_tier).await, postgres.run(&by_tier).await);

    // The slot moves on although only another table changes, and goes with its job.
    postgres.run("INSERT INTO others VALUES (2)").await;
    let passed = format!(
        "SELECT confirmed_flush_lsn >= '{}' FROM pg_replication_slots",
        postgres.run("SELECT pg_current_wal_lsn()").await
    );
    eventually("the slot advances", async || postgres.run(&passed).await == "t").await;
    client.run("DROP JOB 'accounts'").await;
    assert_eq!(
        postgres.run("SELECT slot_name FROM pg_replication_slots UNION ALL SELECT pubname FROM pg_publication").await,
        ""
    );
}

#[tokio::test]
async fn values_arrive_whole_over_tls() {
    let tls = "-c ssl=on -c ssl_cert_file=DIRECTORY/certificate.pem -c ssl_key_file=DIRECTORY/key.pem";
    let Some(database) =
        Database::postgres_with(&format!("{LOGICAL} {tls} -c TimeZone=Asia/Tokyo -c DateStyle=German"))
    else {
        return;
    };
    let (server, postgres) = (serve(), database.connect("shop").await);
    let (client, columns) = (
        server.connect().await,
        "id INT, b BOOLEAN, d NUMERIC(12, 3), f FLOAT8, s TEXT, y BYTEA, day DATE, t TIME, ts TIMESTAMP, at TIMESTAMPTZ, a INT[], j JSONB, u UUID",
    );
    create(&postgres, "kinds", columns).await;
    // The text is too long to stay in its row, and does not compress.
    let row = |id| {
        format!(
            r#"INSERT INTO kinds SELECT {id}, true, -1.5, 0.1::float8 + 0.2, E'é\t\\\n' || string_agg(md5(n::text), ''), '\x00ff', '1969-12-31', '23:59:58.5',
           '2024-03-09 13:14:15.678901', '2024-03-09 13:14:15+01', ARRAY[1, NULL], '{{"k": [1]}}', md5('')::uuid FROM generate_series(1, 900) n"#
        )
    };
    postgres
        .run(&format!("SET TimeZone = 'UTC'; SET DateStyle = 'ISO'; {}; INSERT INTO kinds VALUES (2)", row(1)))
        .await;
    let verified = format!(
        ", 'debezium.database.sslmode' = 'verify-full', 'debezium.database.sslrootcert' = '{}'",
        database.authority()
    );
    let declared = columns.replace("JSONB", "STRING").replace("UUID", "STRING");
    client.run(&copying(&database, "kinds", &declared, &verified)).await;
    let all = "SELECT * FROM kinds ORDER BY id";
    until(&client, all, &postgres.run(all).await).await;
    postgres
        .run(&format!(
            "{}; INSERT INTO kinds VALUES (4); UPDATE kinds SET b = false; UPDATE kinds SET id = 5 WHERE id = 1",
            row(3)
        ))
        .await;
    until(&client, all, &postgres.run(all).await).await;
    assert_eq!(postgres.run("SELECT ssl FROM pg_stat_ssl JOIN pg_stat_replication USING (pid)").await, "t");
    assert_eq!(client.run("SELECT COUNT(*), SUM(length(s)) FROM kinds_log").await, "4 57608");
}

async fn failure(client: &Client, job: &str) -> String {
    let error = format!("SELECT error FROM sys.jobs WHERE name = '{job}' AND state = 'failed'");
    eventually("the job fails", async || !client.run(&error).await.is_empty()).await;
    client.run(&error).await
}

#[tokio::test]
async fn what_the_log_cannot_give_is_refused_with_the_cure() {
    let (Some(plain), Some(logical), server) = (Database::postgres(), Database::postgres_with(LOGICAL), serve()) else {
        return;
    };
    let (client, postgres) = (server.connect().await, logical.connect("shop").await);
    create(&plain.connect("shop").await, "unlogged", "id INT").await;
    postgres.run("CREATE TABLE keyed (id INT PRIMARY KEY, n INT)").await;
    for (database, table, cure) in [(&plain, "unlogged", "wal_level"), (&logical, "keyed", "REPLICA IDENTITY FULL")] {
        client.run(&source(database, table, "id INT", "")).await;
        let said =
            complaint(&client, &format!("SET 'execution.runtime-mode' = 'streaming'; SELECT * FROM {table}_log")).await;
        assert!(said.contains(cure), "{said}");
        client.run("RESET ALL").await;
    }
    let changes = [
        ("emptied", "TRUNCATE emptied", "truncated"),
        ("retyped", "ALTER TABLE retyped ALTER n TYPE TEXT; INSERT INTO retyped VALUES (2)", "column \"n\""),
        ("forgetful", "ALTER TABLE forgetful REPLICA IDENTITY DEFAULT; UPDATE forgetful SET n = 2", "old rows"),
    ];
    for (table, change, words) in changes {
        create(&postgres, table, "id INT, n INT").await;
        postgres.run(&format!("INSERT INTO {table} VALUES (1, 1)")).await;
        client.run(&copying(&logical, table, "id INT, n INT", "")).await;
        until(&client, &format!("SELECT * FROM {table}"), "1 1").await;
        postgres.run(change).await;
        let said = failure(&client, table).await;
        assert!(said.contains(words), "{said}");
        assert_eq!(client.run(&format!("DROP JOB '{table}'; SELECT * FROM {table}")).await, "1 1");
    }
    // Another program's slot is neither read nor dropped.
    create(&postgres, "taken", "id INT").await;
    postgres.run("SELECT pg_create_logical_replication_slot('taken', 'pgoutput')").await;
    assert!(complaint(&client, &copying(&logical, "taken", "id INT", "")).await.contains("belongs to another"));
    client.run("DROP JOB IF EXISTS 'taken'").await;
    assert_eq!(postgres.run("SELECT slot_name FROM pg_replication_slots").await, "taken");
}

#[tokio::test]
async fn it_feeds_a_join_projection_and_a_zipper_table() {
    let (Some(database), server) = (Database::postgres_with(LOGICAL), serve()) else { return };
    let (client, postgres) = (server.connect().await, database.connect("shop").await);
    for table in ["users", "plans"] {
        create(&postgres, table, "id INT, name TEXT").await;
        postgres.run(&format!("INSERT INTO {table} VALUES (1, 'a'), (2, 'b')")).await;
    }
    let by_name = "SELECT name, SUM(n) FROM sales JOIN plans ON plan = id GROUP BY name";
    client.run(&copying(&database, "plans", "id INT, name STRING", "")).await;
    client.run(&format!(
        "RESET ALL; CREATE TABLE sales (plan INT, n INT); INSERT INTO sales VALUES (1, 10), (2, 20), (3, 30);
         CREATE PROJECTION p AS {by_name}; {};
         CREATE TABLE users (id INT, name STRING, dt DATE) PARTITIONED BY (dt) WITH ('layout' = 'zipper', 'zipper.key' = 'id')",
        source(&database, "users", "id INT, name STRING", ""))).await;
    client.run(&format!("{OFTEN}; APPLY CHANGES INTO users SELECT * FROM users_log")).await;
    for table in ["users", "plans"] {
        postgres
            .run(&format!(
                "DELETE FROM {table} WHERE id = 1; INSERT INTO {table} VALUES (3, 'c'); UPDATE {table} SET name = 'c'"
            ))
            .await;
    }
    until(&client, "SELECT id, name FROM users WHERE dt = CURRENT_DATE ORDER BY id", "2 c\n3 c").await;
    until(&client, by_name, "c 50").await;
    client.run("ALTER PROJECTION p REFRESH").await;
    assert_eq!(exact(&client, by_name).await, "c 50");
}

#[tokio::test]
async fn the_slot_of_a_temporary_table_goes_with_a_job_that_no_longer_plans() {
    let Some(database) = Database::postgres_with(LOGICAL) else { return };
    let (mut server, postgres) = (serve(), database.connect("shop").await);
    create(&postgres, "users", "id INT").await;
    postgres.run("INSERT INTO users VALUES (1)").await;
    let client = server.connect().await;
    client.run(&copying(&database, "users", "id INT", "").replacen("TABLE", "TEMPORARY TABLE", 1)).await;
    until(&client, "SELECT * FROM users", "1").await;
    let sink = client.run("SELECT location FROM sys.tables WHERE name = 'users'").await;
    server.stop();
    std::fs::remove_dir_all(sink).unwrap();
    server.resume();

    let (client, slots) = (server.connect().await, "SELECT slot_name FROM pg_replication_slots");
    assert!(failure(&client, "users").await.contains("could not be opened"));
    assert_eq!(postgres.run(slots).await, "users");
    client.run("DROP JOB 'users'").await;
    assert_eq!(postgres.run(slots).await, "");
}
