//! What servers of MySQL and MariaDB are set up to do, which must not make `mysql-cdc` or `jdbc` miss or shift a row.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use crate::cdc::{copying, failure};
use crate::database::Database;
use crate::jobs::until;
use crate::{complaint, serve};

const COLUMNS: &str = "id INT, n INT";

pub(crate) fn jdbc(database: &Database, name: &str, columns: &str, parameters: &str) -> String {
    format!(
        "CREATE TABLE {name} ({columns}) WITH ('connector' = 'jdbc', 'table-name' = 't', 'username' = 'tester',
         'url' = 'jdbc:mysql://127.0.0.1:{}/shop{parameters}')",
        database.port
    )
}

#[tokio::test]
async fn a_snapshot_of_mysql_begins_among_transactions_that_overlap() {
    let (Some(database), server) = (Database::mysql(), serve()) else { return };
    database.run(
        "CREATE TABLE t (id INT, tag VARBINARY(4) DEFAULT x'ff', n INT, PRIMARY KEY (tag, id)); CREATE TABLE control (runs BOOLEAN);
         INSERT INTO control VALUES (true); INSERT INTO t (id, n) VALUES (0, 0), (1, 0), (2, 0), (3, 0);
         DELIMITER //
         CREATE PROCEDURE work(own INT) BEGIN DECLARE step INT DEFAULT 0; WHILE (SELECT runs FROM control) DO
           START TRANSACTION; SET step = step + 1; UPDATE t SET n = n + 1 WHERE tag = x'ff' AND id = own;
           INSERT INTO t (id, n) VALUES (10 * step + own, step); DO SLEEP(0.01);
           DELETE FROM t WHERE tag = x'ff' AND id = 10 * (step - 2) + own AND id > 9 AND step % 3 > 0; COMMIT;
         END WHILE; END //",
    );
    let writers = [0, 1, 2].map(|own| database.client(&format!("USE shop; SET autocommit = 1; CALL work({own})")));
    let mut holder = database.client("USE shop; BEGIN; UPDATE t SET n = 9 WHERE tag = x'ff' AND id = 3; DO SLEEP(600)");
    let client = server.connect().await;
    client.run(&copying(&database, "t", COLUMNS, "")).await;
    // A row that came twice, or never, shows in a sum.
    let totals = "SELECT 1, COUNT(*), SUM(n)";
    client
        .run(&format!(
        "CREATE TABLE totals (one INT PRIMARY KEY NOT ENFORCED, c BIGINT, n BIGINT); SET 'pipeline.name' = 'totals';
         INSERT INTO totals {totals} FROM t_log"
    ))
        .await;
    database.run("UPDATE control SET runs = false");
    writers.into_iter().for_each(|mut it| assert!(it.wait().unwrap().success()));
    until(&client, "SELECT * FROM t ORDER BY id", &database.run("SELECT id, n FROM t ORDER BY id")).await;
    until(&client, "SELECT * FROM totals", &database.run(&format!("{totals} FROM t"))).await;
    holder.kill().and_then(|()| holder.wait()).unwrap();
}

#[tokio::test]
async fn a_replica_that_logs_nothing_of_its_source_is_refused() {
    let both = [
        (
            Database::mariadb(),
            "CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_USER = 'tester', MASTER_PORT = @; START SLAVE",
        ),
        (
            Database::mysql_with("--log-replica-updates=OFF"),
            "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = @",
        ),
    ];
    let Some(source) = Database::mariadb_with("--server-id=2") else { return };
    source.run("RESET MASTER");
    for (replica, follow) in both {
        let (Some(replica), server) = (replica, serve()) else { return };
        let client = server.connect().await;
        replica.run("CREATE TABLE t (id INT PRIMARY KEY, n INT); CREATE TABLE u LIKE t");
        client.run(&copying(&replica, "t", COLUMNS, "")).await;
        replica.run(&follow.replace('@', &source.port.to_string()));
        assert!(failure(&client, "t").await.contains("log_slave_updates"));
        assert!(complaint(&client, &copying(&replica, "u", COLUMNS, "")).await.contains("log_slave_updates"));
    }
}

#[tokio::test]
async fn times_go_by_the_servers_zone_and_jdbc_reads_every_digit() {
    let zones = [
        (Database::mariadb_with("--default-time-zone=SYSTEM"), "15:00:00+00", "16:00:00+00"),
        (Database::mysql_with("--default-time-zone=+08:00"), "02:00:00+00", "02:00:00+00"),
    ];
    for (database, summer, winter) in zones {
        let (Some(database), server) = (database, serve()) else { return };
        let insert = |id, day| {
            format!(
                "INSERT INTO t VALUES ({id}, '{day} 10:00:00', '{day} 10:00:00', '{day} 10:00:00', 1234567.5, 2050, 1)"
            )
        };
        database.run("CREATE TABLE t (id INT PRIMARY KEY, a TIMESTAMP NULL, b TIMESTAMP NULL, c DATETIME, f FLOAT, bits BIT(12), flag BIT)");
        database.run(&insert(1, "2022-08-01"));
        let columns = "id INT, a TIMESTAMP(0), b TIMESTAMP_LTZ(0), c TIMESTAMP_LTZ(0), f FLOAT, bits INT, flag BOOLEAN";
        let client = server.connect().await;
        client.run(&format!("{}; {}", copying(&database, "t", columns, ""), jdbc(&database, "j", columns, ""))).await;
        database.run(&insert(2, "2022-12-01"));
        let row =
            |id, day, instant| format!("{id} {day} 10:00:00 {day} {instant} {day} {instant} 1.2345675e+06 2050 t");
        for table in ["t", "t_log", "j"] {
            let expected = [row(1, "2022-08-01", summer), row(2, "2022-12-01", winter)].join("\n");
            until(&client, &format!("SELECT * FROM {table} ORDER BY id"), &expected).await;
        }
        client.run("CREATE TABLE probes (a TIMESTAMP(0), c TIMESTAMP_LTZ(0), p AS PROCTIME()); INSERT INTO probes SELECT a, c FROM t").await;
        let lookup = "SELECT COUNT(*) FROM probes o JOIN j FOR SYSTEM_TIME AS OF o.p ON j.a = o.a AND j.c = o.c";
        let as_table = "SET 'execution.runtime-mode' = 'streaming'; SET 'sql-client.execution.result-mode' = 'table'";
        assert_eq!(client.run(&format!("{as_table}; {lookup}")).await, "2");
    }
}

#[tokio::test]
async fn what_is_compressed_elsewhere_does_no_harm() {
    let both = [
        (
            Database::mariadb(),
            "GLOBAL log_bin_compress = ON, GLOBAL log_bin_compress_min_len = 10",
            "GLOBAL log_bin_compress = OFF",
        ),
        (Database::mysql(), "binlog_transaction_compression = ON", "binlog_transaction_compression = ON"),
    ];
    for (database, before, after) in both {
        let (Some(database), mut server) = (database, serve()) else { return };
        database.run("CREATE TABLE t (id INT PRIMARY KEY, n INT); CREATE DATABASE other");
        server.connect().await.run(&copying(&database, "t", COLUMNS, "")).await;
        for id in 1..3 {
            // A job that connects while the setting is on refuses to start, so it must be following the log by then.
            database.run(&format!("INSERT INTO t (id, n) VALUES (-{id}, 0)"));
            until(&server.connect().await, "SELECT MIN(id) FROM t", &format!("-{id}")).await;
            database.run(&format!(
                "SET {before}; CREATE TABLE other.t{id} (a_long_name_for_a_column TEXT); INSERT INTO other.t{id} VALUES (REPEAT('x', 9000));
                 ALTER TABLE t ADD spare{id} TEXT FIRST; SET {after}; INSERT INTO t (id, n, spare1) VALUES ({id}, 1, REPEAT('x', 9000))"
            ));
            until(&server.connect().await, "SELECT SUM(n) FROM t", &id.to_string()).await;
            server.restart();
        }
    }
}

/// Passes on what a server says, as one of version 26.7 would, with a change of a group's view after each BEGIN.
fn impersonate(mut server: TcpStream, mut client: TcpStream) -> std::io::Result<()> {
    let (mut to_server, mut from_client) = (server.try_clone()?, client.try_clone()?);
    std::thread::spawn(move || std::io::copy(&mut from_client, &mut to_server));
    let mut added = 0_u8;
    loop {
        let mut header = [0; 4];
        server.read_exact(&mut header)?;
        let mut body = vec![0; u32::from_le_bytes([header[0], header[1], header[2], 0]) as usize];
        server.read_exact(&mut body)?;
        if body.starts_with(b"\n8.4.") {
            body.splice(1..4, *b"26.7");
        }
        let begins = body.get(5) == Some(&2) && body[..body.len().saturating_sub(4)].ends_with(b"BEGIN");
        for copy in 0..=u8::from(begins) {
            added = added.wrapping_add(copy);
            if copy > 0 {
                body[5] = 37;
            }
            client.write_all(
                &[&(body.len() as u32).to_le_bytes()[..3], &[header[3].wrapping_add(added)], &body].concat(),
            )?;
        }
    }
}

#[tokio::test]
async fn a_member_of_a_group_with_a_high_version_is_followed() {
    let (Some(mut database), server) = (Database::mysql(), serve()) else { return };
    database.run("CREATE TABLE t (id INT PRIMARY KEY, n INT)");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = std::mem::replace(&mut database.port, listener.local_addr().unwrap().port());
    let job = copying(&database, "t", COLUMNS, ", 'ssl-mode' = 'disabled'");
    database.port = port;
    let pass_on =
        move |client| drop(std::thread::spawn(move || impersonate(TcpStream::connect(("127.0.0.1", port))?, client)));
    std::thread::spawn(move || listener.incoming().flatten().for_each(pass_on));
    let client = server.connect().await;
    client.run(&job).await;
    database.run("INSERT INTO t VALUES (1, 1); INSERT INTO t VALUES (2, 2)");
    until(&client, "SELECT SUM(n) FROM t", "3").await;
}
