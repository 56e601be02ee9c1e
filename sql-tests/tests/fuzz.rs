//! Mangled statements, COPY data, parameters and frames. Each gets an answer, and none an internal error or a panic.
//! `HOPGATE_FUZZ` multiplies their number, and `HOPGATE_SEED` chooses others.

use std::time::Duration;

use fastrand::Rng;
use hopgate_sql_tests::{Client, Server};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::differential::setting;
use crate::housekeeping::files;
use crate::wire::{frame, raw_connection};
use crate::{BINARY, repository, seed};

const ODD: [&str; 28] = [
    "",
    "'",
    "\"",
    "`",
    "(",
    ")",
    ",",
    "/*+",
    "*/",
    "--",
    "$1",
    "\\",
    "é😀",
    "NULL",
    "*",
    "-1",
    "0",
    "1e999",
    "9223372036854775807",
    "340282366920938463463374607431768211456",
    "'9223372036854775807 d'",
    "'-1 s'",
    "'0.0000000001 ms'",
    "''",
    "'9999-12-31 23:59:59.999999'",
    "ARRAY[]",
    "INTERVAL '999999999' YEAR",
    "::",
];
const COLUMNS: &str = "a INT, b DECIMAL(9, 2), c STRING, d TIMESTAMP_LTZ(3), e DATE, f TIME, g BYTES, h ARRAY<INT>, i ROW<x INT>, j MAP<STRING, DOUBLE>, k BOOLEAN";
const ROW: &str = "1, 2.5, 'a,\"b', '2022-08-01 10:00:00+08', '2022-08-01', '10:00:00', x'ff00', ARRAY[1, NULL], ROW(1), MAP['k', 1e3], true";

fn start() -> (Server, Rng) {
    let mut server = Server::stopped(BINARY, &["serve", "--memory-limit", "256MB"]);
    server.variables.push(("HOPGATE_LOG", "warn".into()));
    server.resume();
    (server, Rng::with_seed(seed()))
}

fn times(usual: usize) -> usize {
    usual * setting("HOPGATE_FUZZ", 1)
}

async fn assert_unharmed(server: &Server, faults: &[String]) {
    assert_eq!(server.connect().await.run("SELECT 1").await, "1");
    let log = std::fs::read_to_string(server.directory().join("log")).unwrap();
    let panics: Vec<_> = log.split("panicked at").skip(1).map(|it| it.lines().take(2).collect::<String>()).collect();
    assert!(faults.is_empty() && panics.is_empty(), "{}\n{}", faults.join("\n"), panics.join("\n"));
}

async fn fault_of<T>(input: &str, answer: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Option<String> {
    let error = tokio::time::timeout(Duration::from_secs(120), answer)
        .await
        .unwrap_or_else(|_| panic!("no answer to {input}"))
        .err()?;
    let told = error.as_db_error().unwrap_or_else(|| panic!("{input}\n{error:?}"));
    (told.code().code() == "XX000").then(|| format!("{input}\n  {}", told.message()))
}

fn mangle_words(sql: &str, corpus: &[String], random: &mut Rng) -> String {
    let split = |sql: &str| {
        sql.split_inclusive([' ', '(', ')', ','])
            .flat_map(|it| <[_; 2]>::from(it.split_at(it.trim_end_matches([' ', '(', ')', ',']).len())))
            .filter(|it| !it.is_empty())
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let mut words = split(sql);
    for _ in 0..random.usize(1..3) {
        let place = random.usize(..words.len());
        match random.u8(..7) {
            0 => words.truncate(place + 1),
            1 if words[place].len() < 1000 => words[place] = words[place].repeat(random.choice([2, 3, 3000]).unwrap()),
            2 | 3 => {
                words[place] = {
                    let other = split(&corpus[random.usize(..corpus.len())]);
                    random.choice(other).unwrap()
                }
            }
            _ => words[place] = random.choice(ODD).unwrap().into(),
        }
    }
    words.concat()
}

fn mangle_bytes(sound: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut bytes = sound.to_vec();
    for _ in 0..random.usize(1..4) {
        let place = random.usize(..=bytes.len());
        let end = bytes.len().min(place + random.usize(..5));
        let put = match random.u8(..5) {
            0 => random.choice(ODD).unwrap().into(),
            1 => vec![random.choice([0, 0x7f, 0x80, 0xff]).unwrap(); end - place],
            2 => bytes[place..end].repeat(random.choice([0, 2, 5000]).unwrap()),
            _ => (place..end).map(|_| random.u8(..)).collect(),
        };
        bytes.splice(place..end, put);
    }
    bytes
}

/// The statements of each sqllogictest file are run as they are, and then mangled.
#[tokio::test]
async fn statements_and_hints() {
    let (server, mut random) = start();
    let scripts = ["sql-tests/slt", "sql-tests/conformance"].into_iter().flat_map(|it| files(&repository(it), ".slt"));
    let mut scripts: Vec<_> = scripts.map(|it| std::fs::read_to_string(it).unwrap()).collect();
    scripts.sort();
    let statements = |script: &String| -> Vec<String> {
        let records = script
            .split("\n\n")
            .filter_map(|it| it.split_once("statement ").or(it.split_once("query "))?.1.split_once('\n'));
        // A mangled path or address could lead anywhere.
        records
            .map(|it| it.1.split("\n----").next().unwrap().to_owned())
            .filter(|it| !it.contains("connector") && !it.contains("'path'") && !it.is_empty())
            .collect()
    };
    let (corpus, mut faults): (Vec<_>, _) = (scripts.iter().flat_map(statements).collect(), Vec::new());
    for (number, script) in scripts.iter().enumerate() {
        let client = server.connect().await;
        client.run(&format!("CREATE SCHEMA s{number}; USE s{number}")).await;
        for sql in statements(script).into_iter().filter(|it| !it.contains("runtime-mode") && !it.contains("dml-sync"))
        {
            let mangled =
                (0..times(1)).map(|_| mangle_words(&sql, &corpus, &mut random)).filter(|it| !it.contains("timeout"));
            for sql in mangled.chain(Some(sql.clone()).filter(|it| !it.starts_with("SELECT"))) {
                let _ = client.try_rows("ROLLBACK; SET statement_timeout = '5 s'").await;
                faults.extend(fault_of(&sql[..sql.floor_char_boundary(600)], client.try_rows(&sql)).await);
            }
        }
    }
    assert!(corpus.len() > 500, "{}", corpus.len());
    assert_unharmed(&server, &faults).await;
}

async fn copied_out(client: &Client, options: &str) -> Vec<u8> {
    let rows = client.driver.copy_out(&format!("COPY t TO STDOUT {options}")).await.unwrap();
    futures::TryStreamExt::try_collect::<Vec<_>>(rows).await.unwrap().concat()
}

#[tokio::test]
async fn copy_data() {
    let (server, mut random) = start();
    let (client, mut faults) = (server.connect().await, Vec::new());
    client
        .run(&format!("CREATE TABLE t ({COLUMNS}); CREATE TABLE u ({COLUMNS}); INSERT INTO t VALUES ({ROW}), ({ROW})"))
        .await;
    for options in ["", "(FORMAT csv, HEADER)", "(FORMAT binary)"] {
        let (sound, sql) = (copied_out(&client, options).await, format!("COPY u FROM STDIN {options}"));
        assert_eq!(client.copy(&sql, [&sound]).await.unwrap(), 2);
        for _ in 0..times(300) {
            let data = mangle_bytes(&sound, &mut random);
            faults.extend(
                fault_of(
                    &format!("{sql} {}", data.escape_ascii()),
                    client.copy(&sql, data.chunks(random.usize(20..200))),
                )
                .await,
            );
        }
    }
    faults.extend(fault_of("what was taken", client.try_rows("SELECT * FROM u")).await);
    assert_unharmed(&server, &faults).await;
}

/// Parse, Bind, Describe, Execute and Sync for one parameter of a type, whose result comes in the same format.
fn exchange(oid: u32, format: u8, value: &[u8]) -> Vec<u8> {
    let length = (value.len() as u32).to_be_bytes();
    let bind = [&[0, 0, 0, 1, 0, format, 0, 1], &length[..], value, &[0, 1, 0, format]].concat();
    [
        frame(b'P', &[&b"\0SELECT $1\0\0\x01"[..], &oid.to_be_bytes()].concat()),
        frame(b'B', &bind),
        frame(b'D', b"P\0"),
        frame(b'E', &[0; 5]),
        frame(b'S', &[]),
    ]
    .concat()
}

/// All that the server says to these bytes before it hangs up.
async fn reply(server: &Server, bytes: &[u8], has_logged_in: bool) -> String {
    let mut socket = if has_logged_in {
        raw_connection(server.port).await
    } else {
        tokio::net::TcpStream::connect(("127.0.0.1", server.port)).await.unwrap()
    };
    let mut said = Vec::new();
    // The server may have hung up already.
    let _ = socket.write_all(&[bytes, &frame(b'X', &[])].concat()).await;
    if tokio::time::timeout(Duration::from_millis(100), socket.read_to_end(&mut said)).await.is_err() {
        let _ = socket.shutdown().await;
        let _ = tokio::time::timeout(Duration::from_secs(120), socket.read_to_end(&mut said))
            .await
            .expect("the server hangs up");
    }
    String::from_utf8_lossy(&said).into()
}

#[tokio::test]
async fn parameters_and_frames() {
    let (server, mut random) = start();
    let array = [1, 0, 23, 2, 1, 4, 7, -1].map(i32::to_be_bytes).concat();
    let values: [(u32, &str, &[u8]); 13] = [
        (16, "true", &[1]),
        (17, "\\xff00", &[255, 0]),
        (20, "-7", &[7; 8]),
        (25, "é", b"text"),
        (701, "1e3", &[64; 8]),
        (1700, "-12.50", &[0, 2, 0, 0, 64, 0, 0, 2, 0, 12, 19, 136]),
        (1082, "2022-08-01", &[0, 0, 30, 0]),
        (1083, "10:00:00.5", &[0, 0, 0, 1, 0, 0, 0, 0]),
        (1114, "2022-08-01 10:00:00", &[0, 2, 0, 0, 0, 0, 0, 0]),
        (1184, "2022-08-01T10:00:00+08:00", &[0, 2, 0, 0, 0, 0, 0, 0]),
        (1186, "1 day 02:00:00", &[0; 16]),
        (1007, "{7,NULL}", &array),
        (3802, "{\"a\": [1]}", b"\x01[1]"),
    ];
    let mut faults = Vec::new();
    for _ in 0..times(900) {
        let ((oid, text, binary), format) = (random.choice(values).unwrap(), random.u8(..2));
        let sound = if format == 0 { text.as_bytes() } else { binary };
        let (bytes, has_logged_in) = match random.u8(..10) {
            0 => (mangle_bytes(b"\0\0\0\x23\0\x03\0\0user\0test\0options\0-c a=b\0\0", &mut random), false),
            1..4 => (mangle_bytes(&exchange(oid, format, sound), &mut random), true),
            _ => (exchange(oid, format, &mangle_bytes(sound, &mut random)), true),
        };
        let said = reply(&server, &bytes, has_logged_in).await;
        faults.extend(
            said.split_once("XX000").map(|it| format!("{}\n  {}", bytes[..bytes.len().min(200)].escape_ascii(), it.1)),
        );
    }
    assert!(reply(&server, &exchange(20, 0, b"-7"), true).await.contains("SELECT 1"));
    assert_unharmed(&server, &faults).await;
}
