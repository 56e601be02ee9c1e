//! `mysql-cdc`, against MariaDB, and where both must do the same against MySQL too.

use std::time::Duration;

use hopgate_sql_tests::{Client, eventually};

use crate::database::Database;
use crate::jobs::until;
use crate::{complaint, exact, seed, serve};

const OFTEN: &str = "SET 'execution.checkpointing.interval' = '20 ms'";

pub(crate) fn source(database: &Database, table: &str, columns: &str, options: &str) -> String {
    format!(
        "CREATE TABLE {table}_log ({columns}) WITH ('connector' = 'mysql-cdc', 'hostname' = '127.0.0.1', 'port' = '{}',
         'username' = 'tester', 'database-name' = 'shop', 'table-name' = '{table}' {options})",
        database.port
    )
}

/// The job has the table's name.
pub(crate) fn copying(database: &Database, table: &str, columns: &str, options: &str) -> String {
    let columns = format!("{columns}, PRIMARY KEY (id) NOT ENFORCED");
    format!(
        "{}; CREATE TABLE {table} ({columns}); {OFTEN}; SET 'pipeline.name' = '{table}'; INSERT INTO {table} SELECT * FROM {table}_log",
        source(database, table, &columns, options)
    )
}

fn from_here(database: &Database) -> String {
    let status = database.run("SHOW MASTER STATUS");
    let (file, offset) = status.split_once(' ').unwrap();
    format!(
        ", 'scan.startup.mode' = 'specific-offset', 'scan.startup.specific-offset.file' = '{file}', 'scan.startup.specific-offset.pos' = '{offset}'"
    )
}

/// Each leaves the sum of the balances as it was.
fn transactions(random: &mut fastrand::Rng) -> String {
    let transactions = (0..150).map(|_| {
        let (id, other, amount) = (random.u32(..20_000), random.u32(..20_000), random.u32(1..100));
        match random.u32(..100) {
            0 => "FLUSH BINARY LOGS;".into(),
            1 => "BEGIN; UPDATE accounts SET balance = balance + 1 WHERE id < 9000; UPDATE accounts SET balance = balance - 1 WHERE id < 9000; COMMIT;".into(),
            2..10 => format!("BEGIN; UPDATE accounts SET balance = 7 WHERE id = {id}; ROLLBACK;"),
            10..25 => format!("DELETE FROM accounts WHERE id = {id} AND balance = 0;"),
            25..40 => format!("UPDATE IGNORE accounts SET id = {other}, tier = {amount} % 5 WHERE id = {id};"),
            _ => {
                let book = |id, amount| format!("INSERT INTO accounts VALUES ({id}, {amount}, NULL) ON DUPLICATE KEY UPDATE balance = balance + {amount};");
                format!("BEGIN; {} INSERT INTO others VALUES (1); {} COMMIT;", book(id, i64::from(amount)), book(other, -i64::from(amount)))
            }
        }
    });
    format!("USE shop; {}", transactions.collect::<Vec<_>>().join(" DO SLEEP(0.003);\n"))
}

#[tokio::test]
async fn a_copy_of_mariadb_equals_it_through_crashes_of_either_side() {
    copy_through_crashes(Database::mariadb()).await;
}

#[tokio::test]
async fn a_copy_of_mysql_equals_it_through_crashes_of_either_side() {
    copy_through_crashes(Database::mysql()).await;
}

async fn copy_through_crashes(database: Option<Database>) {
    let (Some(mut database), mut server, mut random) = (database, serve(), fastrand::Rng::with_seed(seed())) else {
        return;
    };
    database.run(
        "CREATE TABLE accounts (id INT PRIMARY KEY, balance BIGINT, tier INT); CREATE TABLE others (n INT);
         INSERT INTO accounts WITH RECURSIVE up (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM up WHERE n < 179)
         SELECT seq, 1 - 2 * CAST(seq % 4 = 0 AS SIGNED) - CAST(seq % 2 AS SIGNED), seq % 3
         FROM (SELECT 1 + 100 * a.n + b.n AS seq FROM up a, up b WHERE b.n < 100) numbers",
    );
    let (mut client, by_tier) =
        (server.connect().await, "SELECT tier, COUNT(*), SUM(balance) FROM accounts GROUP BY tier");
    for round in 0..9 {
        let mut writer = database.client(&transactions(&mut random));
        if round == 0 {
            client.run(&copying(&database, "accounts", "id INT, balance BIGINT, tier INT", "")).await;
            client.run(&format!("CREATE PROJECTION p AS {by_tier}")).await;
        }
        for _ in 0..random.u32(..=round * 6) {
            let sum = client.run("SELECT COALESCE(SUM(balance), 0) FROM accounts").await;
            assert_eq!(sum, "0", "a transaction appears whole");
            tokio::time::sleep(Duration::from_millis(30)).await;
        }
        if round % 3 == 2 {
            database.crash();
        } else {
            server.kill();
            server.resume();
            client = server.connect().await;
        }
        writer.wait().unwrap();
    }
    let all = "SELECT * FROM accounts ORDER BY id";
    until(&client, all, &database.run(all)).await;
    client.run("ALTER PROJECTION p REFRESH").await;
    assert_eq!(
        exact(&client, &format!("{by_tier} ORDER BY tier NULLS FIRST")).await,
        database.run(&format!("{by_tier} ORDER BY tier"))
    );
}

#[tokio::test]
async fn every_type_of_mariadb_is_the_same_from_the_snapshot_and_from_the_binlog() {
    check_types(Database::mariadb(), &[("JSON", r#"'{"a": [1]}'"#, "STRING", r#"{"a": [1]}"#)]).await;
}

#[tokio::test]
async fn every_type_of_mysql_is_the_same_from_the_snapshot_and_from_the_binlog() {
    let json = |value, shown| ("JSON", value, "STRING", shown);
    let own = [
        json(r#"'{"bb": [1, 1.0, 1e20, 0.1], "c": "é", "a": null}'"#, r#"{"a":null,"bb":[1,1.0,1e+20,0.1],"c":"é"}"#),
        json(
            "JSON_ARRAY(19.90, -0.5, CAST(7 AS DECIMAL), 12345678901234567890.123456789)",
            "[19.9,-0.5,7,12345678901234567890.123456789]",
        ),
        json(
            "JSON_ARRAY(DATE '2022-08-01', TIME '-01:02:03', TIMESTAMP '2022-08-01 10:00:00', x'00ff')",
            r#"["2022-08-01","-01:02:03.000000","2022-08-01 10:00:00.000000","base64:type15:AP8="]"#,
        ),
    ];
    check_types(Database::mysql(), &own).await;
}

/// Each case has its type and its value there, and its type and its text here.
async fn check_types(database: Option<Database>, own: &[(&str, &str, &str, &str)]) {
    let (Some(database), server) = (database, serve()) else { return };
    let cases = [
        ("TINYINT(1)", "2", "BOOLEAN", "t"),
        ("TINYINT", "-128", "TINYINT", "-128"),
        ("TINYINT UNSIGNED", "255", "SMALLINT", "255"),
        ("SMALLINT UNSIGNED", "65535", "INT", "65535"),
        ("MEDIUMINT", "-5", "INT", "-5"),
        ("MEDIUMINT UNSIGNED", "16777215", "INT", "16777215"),
        ("INT UNSIGNED ZEROFILL", "4294967295", "BIGINT", "4294967295"),
        ("BIGINT UNSIGNED", "18446744073709551615", "DECIMAL(20, 0)", "18446744073709551615"),
        ("BIT(1)", "1", "BOOLEAN", "t"),
        ("BIT(12)", "2050", "INT", "2050"),
        ("FLOAT", "1.2345678", "FLOAT", "1.2345678"),
        ("DOUBLE", "-1e300", "DOUBLE", "-1e+300"),
        ("DECIMAL(30, 12)", "-12345678901234.000000000001", "DECIMAL(30, 12)", "-12345678901234.000000000001"),
        ("DECIMAL(6, 2) ZEROFILL", "0.5", "STRING", "0.50"),
        ("DATE", "'1000-01-01'", "DATE", "1000-01-01"),
        ("DATE", "'0000-00-00'", "DATE", "NULL"),
        ("DATETIME(6)", "'2022-08-01 10:00:00.000001'", "TIMESTAMP(6)", "2022-08-01 10:00:00.000001"),
        ("DATETIME", "'2022-08-01 10:00:00'", "TIMESTAMP_LTZ(3)", "2022-08-01 02:00:00+00"),
        ("TIMESTAMP(3) NULL", "'2022-08-01 10:00:00.25'", "TIMESTAMP_LTZ(3)", "2022-08-01 10:00:00.25+00"),
        ("TIMESTAMP NULL", "'2022-08-01 10:00:00'", "TIMESTAMP(0)", "2022-08-01 18:00:00"),
        ("TIMESTAMP NULL", "0", "TIMESTAMP(0)", "NULL"),
        ("TIME(3)", "'23:59:59.5'", "TIME", "23:59:59.5"),
        ("TIME", "'-838:00:01'", "STRING", "-838:00:01"),
        ("YEAR", "2155", "INT", "2155"),
        ("YEAR", "0", "INT", "0"),
        ("CHAR(100)", "'é😀 '", "STRING", "é😀"),
        ("VARCHAR(9) CHARSET latin1", "'€é '", "STRING", "€é "),
        ("TEXT CHARSET gbk", "'哔哩'", "STRING", "哔哩"),
        ("ENUM('a', 'it''s, b')", "'it''s, b'", "STRING", "it's, b"),
        ("SET('a', 'b', 'c', 'd', 'e', 'f', 'g', 'h', 'i')", "'i,a'", "STRING", "a,i"),
        ("BINARY(3)", "x'ff'", "BYTES", r"\xff0000"),
        ("BLOB", "x'00ff00'", "BYTES", r"\x00ff00"),
    ];
    let cases = [&cases, own].concat();
    let list = |part: &dyn Fn(usize) -> String| (0..cases.len()).map(part).collect::<Vec<_>>().join(", ");
    let insert = |id: u32| {
        format!(
            "INSERT INTO t VALUES ({id}, NULL, {}); INSERT INTO t (id) VALUES (-{id})",
            list(&|n| cases[n].1.into())
        )
    };
    database.run(&format!(
        "CREATE TABLE t (ID INT PRIMARY KEY, place POINT, {}); {}",
        list(&|n| format!("c{n} {}", cases[n].0)),
        insert(1)
    ));
    let (client, columns) = (server.connect().await, format!("id INT, {}", list(&|n| format!("c{n} {}", cases[n].2))));
    client.run(&copying(&database, "t", &columns, ", 'server-time-zone' = 'Asia/Shanghai'")).await;
    database.run(&insert(2));
    until(&client, "SELECT COUNT(*) FROM t", "4").await;
    for (n, (theirs, _, _, shown)) in cases.iter().enumerate() {
        for table in ["t", "t_log"] {
            let rows = client.run(&format!("SELECT c{n} FROM {table} ORDER BY id")).await;
            assert_eq!(rows, format!("NULL\nNULL\n{shown}\n{shown}"), "{theirs} in {table}");
        }
    }
}

pub(crate) async fn failure(client: &Client, job: &str) -> String {
    let query = format!("SELECT error FROM sys.jobs WHERE name = '{job}' AND state = 'failed'");
    eventually(&format!("{job} fails"), async || !client.run(&query).await.is_empty()).await;
    client.run(&query).await
}

#[tokio::test]
async fn harmless_changes_pass_and_others_stop_the_job_with_cause_and_cure() {
    let (Some(database), server) = (Database::mariadb(), serve()) else { return };
    let client = server.connect().await;
    let create = |table: &str| {
        database.run(&format!(
            "CREATE TABLE {table} (id INT PRIMARY KEY, spare INT, n INT); INSERT INTO {table} VALUES (1, 0, 1)"
        ))
    };
    create("t");
    client.run(&format!("{}; STOP JOB 't'", copying(&database, "t", "id INT, n BIGINT", ""))).await;
    database.run(
        "INSERT INTO t VALUES (2, 0, -2); ALTER TABLE t ADD `first` CHAR(1) DEFAULT ',' FIRST, ADD KEY (n); INSERT INTO t VALUES ('', 3, 0, 3);
         ALTER TABLE shop.t DROP spare, ADD (a INT, b DECIMAL(5, 2)), ALGORITHM = COPY; INSERT INTO t VALUES ('', 4, 4, 0, 0);
         ALTER TABLE t MODIFY n BIGINT AFTER b, RENAME COLUMN a TO c; INSERT INTO t VALUES ('', 5, 0, 0, 5000000000);
         CREATE TABLE T LIKE t; ALTER TABLE T DROP n; ALTER TABLE t ADD long_text TEXT, ADD UNIQUE (long_text);
         CREATE TABLE u LIKE t; TRUNCATE u; OPTIMIZE TABLE t; CREATE DATABASE other; CREATE TABLE other.t (n INT); DROP TABLE other.t;
         BEGIN; UPDATE t SET n = 10 WHERE id = 1; SAVEPOINT s; DELETE FROM t; ROLLBACK TO s; COMMIT",
    );
    client.run("RESUME JOB 't'").await;
    until(&client, "SELECT * FROM t ORDER BY id", &database.run("SELECT id, n FROM t ORDER BY id")).await;
    // The statements that follow in its database would stop it.
    client.run("STOP JOB 't'").await;

    let cases = [
        ("ALTER TABLE @ DROP n", "has lost its column \"n\". Drop the job"),
        ("ALTER TABLE @ CHANGE n m INT", "has renamed its column \"n\""),
        ("ALTER TABLE @ MODIFY n INT UNSIGNED", "has changed the type of its column \"n\""),
        ("SET sql_mode = ''; ALTER TABLE @ MODIFY n INT NOT NULL", "has changed the type of its column \"n\""),
        (
            "ALTER TABLE @ MODIFY n TINYINT, MODIFY spare INT; ALTER TABLE @ MODIFY n INT",
            "has changed the type of its column \"n\"",
        ),
        (
            "CREATE VIEW v AS SELECT * FROM @; SET binlog_format = STATEMENT; UPDATE v SET n = 2",
            "Set binlog_format = 'ROW'",
        ),
        ("TRUNCATE @", "was truncated"),
        ("/*M!100000 TRUNCATE @ */", "was truncated"),
        ("ALTER TABLE @ /*M! DROP n, */ ADD m INT", "has lost its column \"n\""),
        ("/*!50100 TRUNCATE @ */", "was truncated"),
        ("RENAME TABLE @ TO gone", "was dropped or renamed"),
        ("SET binlog_format = STATEMENT; UPDATE @ SET n = 2", "Set binlog_format = 'ROW'"),
        ("SET binlog_row_image = MINIMAL; UPDATE @ SET n = 2", "Set binlog_row_image = 'FULL'"),
        ("XA START 'x'; UPDATE @ SET n = 2; XA END 'x'; XA PREPARE 'x'; XA ROLLBACK 'x'", "XA transaction"),
    ];
    for (number, (sql, told)) in cases.into_iter().enumerate() {
        let table = format!("t{number}");
        create(&table);
        client.run(&copying(&database, &table, "id INT, n INT", "")).await;
        database.run(&sql.replace('@', &table));
        let error = failure(&client, &table).await;
        assert!(error.contains(told), "{error}");
    }

    database.run("CREATE TABLE child (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES t (id) ON DELETE CASCADE)");
    for (table, columns, told) in [
        ("child", "id INT", "cascades"),
        ("nowhere", "id INT", "no table"),
        ("u", "id INT, nn INT", "no column \"nn\""),
    ] {
        assert!(complaint(&client, &copying(&database, table, columns, "")).await.contains(told));
    }
    create("moved");
    let start = from_here(&database);
    database.run("INSERT INTO moved VALUES (2, 99, 2); ALTER TABLE moved DROP spare, ADD note INT");
    assert!(
        complaint(&client, &copying(&database, "moved", "id INT, n INT", &start))
            .await
            .contains("have been altered since")
    );
    database.run("SET GLOBAL binlog_format = MIXED");
    client.run("RESUME JOB 't'").await;
    assert!(failure(&client, "t").await.contains("binlog_format = MIXED"));
    database.run("SET GLOBAL binlog_format = ROW; FLUSH BINARY LOGS");
    eventually("the log is purged", async || {
        database.run("PURGE BINARY LOGS TO 'binlog.000002'; SHOW BINARY LOGS").starts_with("binlog.000002")
    })
    .await;
    client.run("RESUME JOB 't'").await;
    assert!(failure(&client, "t").await.contains("position_lost"));
}

#[tokio::test]
async fn a_zipper_table_gets_each_change_on_its_day() {
    let (Some(database), mut server) = (Database::mariadb(), serve()) else { return };
    database.run("CREATE TABLE users (id INT PRIMARY KEY, name TEXT, visits INT); INSERT INTO users VALUES (1, 'ann', 0), (2, 'bob', 0)");
    let (mut client, start) = (server.connect().await, from_here(&database));
    let zipper = |name| {
        format!(
            "CREATE TABLE {name} (id INT, name STRING, dt DATE) PARTITIONED BY (dt) WITH ('layout' = 'zipper', 'zipper.key' = 'id')"
        )
    };
    let columns = "id INT PRIMARY KEY NOT ENFORCED, name STRING";
    client
        .run(&format!(
            "{}; {}; INSERT OVERWRITE users PARTITION (dt = '2022-08-01') SELECT * FROM users_log",
            source(&database, "users", columns, &start),
            zipper("users")
        ))
        .await;
    let changes = [
        ("01 15:59:59", "UPDATE users SET name = 'anna' WHERE id = 1"),
        ("01 16:00:00", "DELETE FROM users WHERE id = 2"),
        (
            "04 01:00:00",
            "UPDATE users SET name = 'x' WHERE id = 1; UPDATE users SET name = 'anna', visits = 1; INSERT INTO users VALUES (2, 'bob', 0)",
        ),
        ("06 01:00:00", "UPDATE users SET id = 3 WHERE id = 2"),
    ];
    changes
        .iter()
        .for_each(|(time, sql)| _ = database.run(&format!("SET timestamp = UNIX_TIMESTAMP('2022-08-{time}'); {sql}")));
    client
        .run(&format!("{OFTEN}; SET TIME ZONE 'Asia/Shanghai'; APPLY CHANGES INTO users SELECT * FROM users_log"))
        .await;
    server.kill();
    server.resume();
    client = server.connect().await;
    let is_current = "SET TIME ZONE 'Asia/Shanghai'; SELECT CAST(complete_through + INTERVAL '1' DAY AS DATE) = CURRENT_DATE FROM sys.tables WHERE name = 'users'";
    until(&client, is_current, "t").await;
    let history = "1 anna 2022-08-01 9999-12-31\n2 bob 2022-08-01 2022-08-01\n2 bob 2022-08-04 2022-08-05\n3 bob 2022-08-06 9999-12-31";
    assert_eq!(client.run("SELECT * FROM users$history ORDER BY 1, 3; CHECK TABLE users").await, history);
    assert_eq!(
        client.run("SELECT id FROM users WHERE dt IN ('2022-08-03', '2023-01-01') ORDER BY dt, id").await,
        "1\n1\n3"
    );

    client
        .run(&format!(
            "{}; INSERT INTO fresh VALUES (1, 'anna', '2022-08-01'), (9, 'gone', '2022-08-01')",
            zipper("fresh")
        ))
        .await;
    let initial = "ALTER TABLE users_log RESET ('scan.startup.mode', 'scan.startup.specific-offset.file', 'scan.startup.specific-offset.pos')";
    client.run(&format!("{initial}; {OFTEN}; APPLY CHANGES INTO fresh SELECT * FROM users_log")).await;
    database.run("INSERT INTO users VALUES (4, 'dee', 0)");
    until(&client, "SELECT id FROM fresh WHERE dt = CURRENT_DATE ORDER BY id", "1\n3\n4").await;
    assert_eq!(
        client
            .run("SELECT COUNT(*) FROM fresh$history WHERE id = 1; SELECT * FROM fresh WHERE dt = '2022-08-02'")
            .await,
        "1"
    );
    for job in client.run("SELECT id FROM sys.jobs").await.lines() {
        client.run(&format!("DROP JOB '{job}'")).await;
    }
    let later = "INSERT OVERWRITE fresh PARTITION (dt = '2999-01-01') VALUES (1, 'anna'); SELECT complete_through FROM sys.tables WHERE name = 'fresh'";
    client.run(later).await;
    assert_eq!(client.run(later).await, "2999-01-01");
}
