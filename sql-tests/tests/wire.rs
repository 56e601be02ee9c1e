//! The Postgres protocol: values both ways, portals, settings, transactions and cancellation.

use chrono::{DateTime, NaiveDate, NaiveDateTime, Utc};
use hopgate_sql_tests::{Client, eventually};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type};

use crate::{EVENTS, REQUIRED, serve};

/// 10^12 rows, in little memory.
pub(crate) const ENDLESS: &str = "WITH n AS (SELECT unnest(range(10000)) AS i)
    SELECT MAX(a.i + d.i) AS endless FROM n a, (SELECT b.i + c.i AS i FROM n b, n c) d";

pub(crate) async fn until_endless_runs(client: &Client) {
    let sql = "SELECT COUNT(*) FROM sys.queries WHERE state = 'running' AND plan IS NOT NULL AND sql LIKE 'WITH n AS%'";
    eventually("the query runs", async || client.run(sql).await == "1").await;
}

/// A value of any type, as its bytes.
#[derive(Debug, PartialEq)]
struct Raw(Vec<u8>);

impl FromSql<'_> for Raw {
    fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        Ok(Self(raw.into()))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

impl ToSql for Raw {
    fn to_sql(&self, _: &Type, out: &mut bytes::BytesMut) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        out.extend_from_slice(&self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    tokio_postgres::types::to_sql_checked!();
}

#[tokio::test]
async fn binary_parameters_and_results_round_trip() {
    let server = serve();
    let client = server.connect().await;
    let columns = "a SMALLINT, b INT, c BIGINT, d REAL, e DOUBLE, f BOOLEAN, g STRING, h BYTES, i DATE, j TIMESTAMP(3), k TIMESTAMP_LTZ";
    client.run(&format!("CREATE TABLE t ({columns}); SET TIME ZONE 'Asia/Kolkata'")).await;
    let date = NaiveDate::from_ymd_opt(1969, 12, 31).unwrap();
    let time = date.and_hms_milli_opt(23, 59, 59, 250).unwrap();
    let values: [&(dyn ToSql + Sync); 11] = [
        &-1_i16,
        &2_i32,
        &i64::MIN,
        &1.5_f32,
        &1e-7_f64,
        &true,
        &"naïve '); --",
        &vec![0_u8, 255],
        &date,
        &time,
        &time.and_utc(),
    ];
    assert_eq!(
        client
            .driver
            .execute("INSERT INTO t VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)", &values)
            .await
            .unwrap(),
        1
    );

    let text = "-1 2 -9223372036854775808 1.5 1e-07 t naïve '); -- \\x00ff 1969-12-31 1969-12-31 23:59:59.25 1970-01-01 05:29:59.25+05:30";
    assert_eq!(client.run("SELECT * FROM t").await, text);
    let row = client
        .driver
        .query_one("SELECT * FROM t WHERE b = $1 AND j >= $2 LIMIT $3", &[&2_i32, &time, &5_i64])
        .await
        .unwrap();
    assert_eq!((row.get::<_, i16>(0), row.get::<_, i32>(1), row.get::<_, i64>(2)), (-1, 2, i64::MIN));
    assert_eq!((row.get::<_, f32>(3), row.get::<_, f64>(4), row.get::<_, bool>(5)), (1.5, 1e-7, true));
    assert_eq!(
        (row.get::<_, &str>(6), row.get::<_, &[u8]>(7), row.get::<_, NaiveDate>(8)),
        ("naïve '); --", &[0_u8, 255][..], date)
    );
    assert_eq!((row.get::<_, NaiveDateTime>(9), row.get::<_, DateTime<Utc>>(10)), (time, time.and_utc()));

    assert_eq!(
        client
            .driver
            .execute("UPDATE t SET b = $1, g = $2 WHERE f = $3", &[&3_i32, &None::<&str>, &true])
            .await
            .unwrap(),
        1
    );
    let row = client.driver.query_one("SELECT 1, b + 1, g FROM t", &[]).await.unwrap();
    assert_eq!((row.get::<_, i32>(0), row.get::<_, i32>(1), row.get::<_, Option<&str>>(2)), (1, 4, None));
}

#[tokio::test]
async fn binary_decimals_are_digits_of_base_ten_thousand() {
    let server = serve();
    let client = server.connect().await;
    // The count of digits, the weight of the first, the sign, the scale, and the digits.
    for (text, words) in [
        ("-12345.60", &[3_i16, 1, 0x4000, 2, 1, 2345, 6000][..]),
        ("0.00001", &[1, -2, 0, 5, 1000]),
        ("20000.0", &[1, 1, 0, 1, 2]),
    ] {
        let bytes = Raw(words.iter().flat_map(|word| word.to_be_bytes()).collect());
        assert_eq!(client.driver.query_one(&format!("SELECT {text}"), &[]).await.unwrap().get::<_, Raw>(0), bytes);
        let echo = client.driver.prepare_typed("SELECT CAST($1 AS VARCHAR)", &[Type::NUMERIC]).await.unwrap();
        assert_eq!(client.driver.query_one(&echo, &[&bytes]).await.unwrap().get::<_, &str>(0), text);
        let error = client.driver.query_one(&echo, &[&Raw(bytes.0[1..].into())]).await.unwrap_err();
        assert_eq!(error.code().unwrap().code(), "22P03");
    }
}

#[tokio::test]
async fn a_parameter_in_a_marked_subquery_becomes_a_key() {
    let server = serve();
    let client = server.connect().await;
    client
        .run(&format!(
            "{EVENTS}; INSERT INTO events VALUES ('eu', 1, '2022-08-01 11:01:00'), ('us', 2, '2022-08-01 11:02:00')"
        ))
        .await;
    let sql = "SELECT /*+ OPTIONS('table.optimizer.materialization.sub-query'='true') */ SUM(n)
        FROM TABLE(TUMBLE(TABLE events, DESCRIPTOR(ts), INTERVAL '5' MINUTES)) WHERE site = $1 AND ts >= $2 GROUP BY window_end";
    let statement = client.driver.prepare(sql).await.unwrap();
    assert_eq!(client.run("SELECT COUNT(*) FROM sys.projections").await, "0", "preparing registers nothing");
    let since = NaiveDate::from_ymd_opt(2022, 8, 1).unwrap().and_hms_opt(0, 0, 0).unwrap();
    assert_eq!(client.driver.query_one(&statement, &[&"eu", &since]).await.unwrap().get::<_, i64>(0), 1);

    client.run(&format!("ALTER PROJECTION events_auto_1 REFRESH; {REQUIRED}")).await;
    assert_eq!(client.driver.query_one(&statement, &[&"us", &since]).await.unwrap().get::<_, i64>(0), 2);
    assert_eq!(client.run("SELECT name, slice, hits FROM sys.projections").await, "events_auto_1 5 min 1");
}

#[tokio::test]
async fn a_result_streams_before_it_is_complete() {
    let server = serve();
    let mut client = server.connect().await;
    let transaction = client.driver.transaction().await.unwrap();
    let portal = transaction.bind(&ENDLESS.replace("MAX", ""), &[]).await.unwrap();
    for _ in 0..2 {
        assert_eq!(transaction.query_portal(&portal, 10).await.unwrap().len(), 10);
    }
}

#[tokio::test]
async fn a_statement_ends_on_cancel_on_timeout_and_when_its_client_goes() {
    let server = serve();
    let (client, watcher) = (server.connect().await, server.connect().await);
    let cancel = async {
        until_endless_runs(&watcher).await;
        client.driver.cancel_token().cancel_query(tokio_postgres::NoTls).await.unwrap();
    };
    let (error, ()) = tokio::join!(client.error(ENDLESS), cancel);
    assert_eq!((error.code().code(), error.message()), ("57014", "canceling statement due to user request"));
    let error = client.error(&format!("SET statement_timeout = 50; {ENDLESS}")).await;
    assert_eq!(error.message(), "canceling statement due to statement timeout");

    let mut socket = raw_connection(server.port).await;
    socket.write_all(&frame(b'Q', format!("{ENDLESS}\0").as_bytes())).await.unwrap();
    until_endless_runs(&watcher).await;
    drop(socket);
    let cancelled = "SELECT COUNT(*) FROM sys.queries WHERE state = 'cancelled'";
    eventually("all three have ended", async || watcher.run(cancelled).await == "3").await;
}

#[tokio::test]
async fn settings_belong_to_their_connection() {
    let server = serve();
    let options = "-c table.local-time-zone=Asia/Tokyo -c table.optimizer.materialization.max-lag=1\\ min";
    let (tokyo, other) = (Client::connect(server.port, options).await.unwrap(), server.connect().await);
    assert_eq!(tokyo.run("SHOW TimeZone; SHOW table.optimizer.materialization.max-lag").await, "Asia/Tokyo\n1 min");
    assert_eq!(other.run("SHOW TIME ZONE").await, "UTC");
    assert_eq!(
        tokyo.run("SET timezone = 'utc'; SHOW 'table.local-time-zone'; RESET TimeZone; SHOW TimeZone").await,
        "UTC\nAsia/Tokyo"
    );
    assert_eq!(
        other.run("BEGIN; SET TIME ZONE '+08:00'; SHOW TimeZone; ROLLBACK; SHOW TimeZone").await,
        "UTC+08:00\nUTC"
    );
    let error = Client::connect(server.port, "-c TimeZone=Mars/Base").await.err().unwrap();
    assert_eq!(error.as_db_error().unwrap().message(), "unknown time zone \"Mars/Base\"");
}

pub(crate) fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

/// Reads up to the next ReadyForQuery, or to the end.
pub(crate) async fn answer(socket: &mut tokio::net::TcpStream) -> String {
    let mut bytes = Vec::new();
    while !bytes.ends_with(&frame(b'Z', b"I")) && socket.read_buf(&mut bytes).await.is_ok_and(|length| length > 0) {}
    String::from_utf8_lossy(&bytes).into()
}

pub(crate) async fn raw_connection(port: u16) -> tokio::net::TcpStream {
    let mut socket = tokio::net::TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    socket.write_all(&frame(0, b"\0\x03\0\0user\0raw\0\0")[1..]).await.unwrap();
    answer(&mut socket).await;
    socket
}

#[tokio::test]
async fn malformed_messages_and_huge_statements_get_errors() {
    let server = serve();
    for (message, state) in [
        (frame(b'Q', b"SELECT 'caf\xe9'\0"), "22021"),
        (frame(b'B', b"\0"), "08P01"),
        (frame(b'?', b""), "08P01"),
        (vec![b'Q', 0x7f, 0, 0, 0], "54000"),
    ] {
        let mut socket = raw_connection(server.port).await;
        socket.write_all(&message).await.unwrap();
        let text = answer(&mut socket).await;
        assert!(text.contains(state), "{text:?}");
    }
    let client = server.connect().await;
    for sql in
        [format!("SELECT 1{}", " + 1".repeat(100_000)), format!("SELECT {}1{}", "(".repeat(5000), ")".repeat(5000))]
    {
        assert_eq!(client.error(&sql).await.code().code(), "54000");
    }
    assert_eq!(client.run(&format!("SELECT 0{}", " + 1".repeat(100))).await, "100");
    let error = client.error("SELECT 'é',\n  1 1").await;
    assert_eq!(error.position(), Some(&tokio_postgres::error::ErrorPosition::Original(17)));
}
