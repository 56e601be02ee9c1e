//! Conditions reach external tables, and leave out no row that passes them.

use std::path::{Path, PathBuf};

use hopgate_sql_tests::Client;

use crate::{numbers, serve};

const COLUMNS: &str = "(n BIGINT, name STRING, born DATE, ts TIMESTAMP(3))";
/// Each holds for one row of the first file, and for none of the second.
const CONDITIONS: [&str; 5] = [
    "n = 9",
    "n IN (0, 500)",
    "name >= 'a9' AND name < 'b'",
    "born <= DATE '2022-08-01'",
    "ts > TIMESTAMP '2022-08-01 00:00:08.001' AND ts < TIMESTAMP '2022-08-01 00:01:00'",
];

fn parquet_files(directory: &Path) -> Vec<PathBuf> {
    crate::housekeeping::files(directory, ".parquet")
}

/// Writes two files, and gives their directory and the second of them.
async fn two_files(client: &Client) -> (PathBuf, PathBuf) {
    let rows = |first: u32, letter: char| {
        format!(
            "INSERT INTO own SELECT n + {first}, '{letter}' || n, DATE '2022-08-01' + CAST(n + {first} AS INT),
             TIMESTAMP '2022-08-01 00:00:00.001' + INTERVAL '1' SECOND * (n + {first}) FROM numbers"
        )
    };
    client.run(&format!("{}; CREATE TABLE own {COLUMNS}; {}", numbers(10), rows(0, 'a'))).await;
    let location = PathBuf::from(client.run("SELECT location FROM sys.tables WHERE name = 'own'").await);
    let first = parquet_files(&location);
    client.run(&rows(100, 'c')).await;
    let second = parquet_files(&location).into_iter().find(|file| !first.contains(file)).unwrap();
    (location, second)
}

/// Only a scan that skips the damaged file can answer.
async fn check_skips(client: &Client, options: &str) {
    client.run(&format!("CREATE TABLE outside {COLUMNS} WITH ({options})")).await;
    for condition in CONDITIONS {
        assert_eq!(client.run(&format!("SELECT COUNT(*) FROM outside WHERE {condition}")).await, "1", "{condition}");
    }
    client.error("SELECT SUM(n) FROM outside WHERE n >= 9").await;
}

#[tokio::test]
async fn the_delta_kernel_skips_our_files_by_their_bounds() {
    let server = serve();
    let client = server.connect().await;
    let (location, second) = two_files(&client).await;
    std::fs::write(second, "damaged").unwrap();
    check_skips(&client, &format!("'connector' = 'delta', 'path' = '{}'", location.display())).await;
}

#[tokio::test]
async fn row_groups_of_parquet_are_skipped_by_their_statistics() {
    let server = serve();
    let client = server.connect().await;
    let (location, second) = two_files(&client).await;
    let mut bytes = std::fs::read(&second).unwrap();
    let footer = u32::from_le_bytes(bytes[bytes.len() - 8..][..4].try_into().unwrap()) as usize + 8;
    let pages = 4..bytes.len() - footer;
    bytes[pages].fill(0xff);
    std::fs::write(second, bytes).unwrap();
    check_skips(
        &client,
        &format!("'connector' = 'filesystem', 'format' = 'parquet', 'path' = '{}'", location.display()),
    )
    .await;
}
