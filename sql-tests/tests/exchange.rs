//! Files that other programs write, and files for them to read. `golden/exchange.py` has Flink do its side.

use std::process::Command;

use hopgate_sql_tests::eventually;

use crate::drivers::has;
use crate::files::{declare, put};
use crate::housekeeping::files;
use crate::jobs::until;
use crate::{complaint, repository, serve};

fn fixture(name: &str) -> String {
    std::fs::read_to_string(repository("sql-tests/golden/exchange").join(name)).unwrap()
}

#[tokio::test]
async fn flinks_files_are_read_and_ours_are_as_flink_reads_them() {
    let server = serve();
    let (client, columns, rows) = (server.connect().await, fixture("columns.sql"), fixture("rows.sql"));
    client
        .run(&format!("SET 'table.sql-dialect' = 'flink'; CREATE TABLE source {columns}; INSERT INTO source {rows}"))
        .await;
    let expected = client.try_rows("SELECT * FROM source ORDER BY 1").await.unwrap();
    for (name, format) in fixture("formats.txt").lines().filter_map(|line| line.split_once(' ')) {
        let (columns, ours) = (format!("{columns} PARTITIONED BY (homeTown)"), server.directory().join(name));
        let [theirs, checked] = ["flink", "hopgate"].map(|it| fixture(&format!("{name}.{it}")));
        let (directory, theirs) = theirs.split_once('\n').unwrap();
        put(ours.with_extension("flink").join(directory).join("part"), theirs);
        declare(&client, &columns, &ours.with_extension("flink"), format).await;
        assert_eq!(client.try_rows("SELECT * FROM t ORDER BY 1").await.unwrap(), expected, "{name}");

        declare(&client, &columns, &ours, format).await;
        // What it shows must make the same table.
        client.run(&format!("DROP TABLE t; {}; INSERT INTO t {rows}", client.run("SHOW CREATE TABLE t").await)).await;
        let written = std::fs::read_to_string(&files(&ours.join(directory), "")[0]).unwrap();
        assert_eq!(format!("{directory}\n{written}"), checked);
    }
}

#[tokio::test]
async fn what_flink_would_misread_is_not_written() {
    let server = serve();
    let client = server.connect().await;
    declare(&client, "(tags ARRAY<STRING>, p STRING) PARTITIONED BY (p)", &server.directory().join("t"), "'csv'").await;
    for (row, said) in [
        ("ARRAY['a;b'], 'p'", "csv.array-element-delimiter"),
        ("ARRAY['a', NULL], 'p'", "csv.null-literal"),
        ("ARRAY[''], 'p'", "another value"),
        ("ARRAY['a'], ''", "NULLIF"),
    ] {
        assert!(complaint(&client, &format!("INSERT INTO t VALUES ({row})")).await.contains(said), "{row}");
    }
    // Format 1 wrote these.
    put(server.directory().join("old"), "\\x00ff,\"[\"\"a;b\"\"]\"\n");
    declare(&client, "(raw BYTES, tags ARRAY<STRING>)", &server.directory().join("old"), "'csv'").await;
    assert_eq!(client.run("SELECT raw, tags[1] FROM t").await, "\\x00ff a;b");
}

/// The rows are Flink's.
#[tokio::test]
async fn a_field_that_cannot_be_read_is_null() {
    let server = serve();
    let (client, file) = (server.connect().await, server.directory().join("t"));
    let records = [
        r#"{"i": "x", "s": "b"}"#,
        r#"{"i": 99999999999, "ts": "nope", "s": "d"}"#,
        r#"{"i": 5, "a": [1, "x", 3], "r": {"p": "x", "q": 2}, "m": {"k": "x"}}"#,
        r#"{"i": 6, "a": 7, "r": 8}"#,
        r#"{"i": 7, "s": "g""#,
        "not JSON",
        r#"{"i": 8, "i": 9}"#,
    ];
    put(&file, records.join("\r"));
    let columns = "(i INT, s STRING, ts TIMESTAMP(3), a ARRAY<INT>, r ROW<p INT, q INT>, m MAP<STRING, INT>)";
    declare(&client, columns, &file, "'json', 'json.ignore-parse-errors' = 'true'").await;
    assert_eq!(
        client.run("SELECT i, s, a, r.q, CARDINALITY(m) FROM t WHERE ts IS NULL").await,
        "NULL b NULL NULL NULL\nNULL d NULL NULL NULL\n5 NULL {1,NULL,3} 2 1\n6 NULL NULL NULL NULL\n9 NULL NULL NULL NULL"
    );
    put(&file, "x,b,2022-08-01\n3,c,nope\n4\n5,e,2022-08-01,extra\n6,\"f\"g,2022-08-01\n");
    declare(&client, "(i INT, s STRING, d DATE)", &file, "'csv', 'csv.ignore-parse-errors' = 'true'").await;
    assert_eq!(client.run("SELECT * FROM t").await, "NULL b 2022-08-01\n3 c NULL\n4 NULL NULL");
}

#[tokio::test]
async fn int96_reaches_the_year_9999() {
    let server = serve();
    if !has("pyarrow", Command::new("python3").args(["-c", "import pyarrow"])) {
        return;
    }
    let (client, table) = (server.connect().await, server.directory());
    let program = "import datetime as d, pyarrow as pa, pyarrow.parquet as pq
end, fine = d.datetime(9999, 12, 31), pa.array([1659348000123456789], pa.timestamp('ns'))
pq.write_table(pa.table({'fine': fine, 'r': [{'all': [end]}], 'ts': [end]}), 'a.parquet', use_deprecated_int96_timestamps=True, store_schema=False)";
    assert!(Command::new("python3").args(["-c", program]).current_dir(table).status().unwrap().success());
    let file = table.join("a.parquet");
    declare(&client, "(fine TIMESTAMP(9), r ROW<\"all\" ARRAY<TIMESTAMP(3)>>, ts TIMESTAMP(6))", &file, "'parquet'")
        .await;
    assert_eq!(
        client.run("SELECT CAST(fine AS STRING), r.\"all\"[1], ts FROM t").await,
        "2022-08-01 10:00:00.123456789 9999-12-31 00:00:00 9999-12-31 00:00:00"
    );
    declare(&client, "(ts TIMESTAMP(9))", &file, "'parquet'").await;
    assert!(complaint(&client, "SELECT * FROM t").await.contains("beyond the range"));

    let schema =
        r#"{"type": "struct", "fields": [{"name": "ts", "type": "timestamp", "nullable": true, "metadata": {}}]}"#;
    let actions = [
        serde_json::json!({"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}}),
        serde_json::json!({"metaData": {"id": "one", "format": {"provider": "parquet", "options": {}}, "partitionColumns": [],
            "schemaString": schema, "configuration": {}}}),
        serde_json::json!({"add": {"path": "a.parquet", "partitionValues": {}, "size": file.metadata().unwrap().len(),
            "modificationTime": 0, "dataChange": true}}),
    ];
    put(table.join(format!("_delta_log/{:020}.json", 0)), actions.map(|it| format!("{it}\n")).concat());
    let lake =
        format!("CREATE TABLE lake (ts TIMESTAMP_LTZ(6)) WITH ('connector' = 'delta', 'path' = '{}')", table.display());
    assert_eq!(client.run(&format!("{lake}; SELECT * FROM lake")).await, "9999-12-31 00:00:00+00");
}

#[tokio::test]
async fn an_older_parquet_file_has_null_in_a_later_column() {
    let server = serve();
    let client = server.connect().await;
    declare(&client, "(a INT)", &server.directory().join("t"), "'parquet'").await;
    client.run("INSERT INTO t VALUES (1); ALTER TABLE t ADD b STRING").await;
    assert!(complaint(&client, "SELECT b FROM t").await.contains("no column \"b\""));
    assert_eq!(
        client.run("INSERT INTO t VALUES (2, 'x'); SELECT b FROM t ORDER BY a; SELECT COUNT(b) FROM t").await,
        "NULL\nx\n1"
    );
}

#[tokio::test]
async fn a_job_minds_only_what_a_file_holds() {
    let server = serve();
    let (client, directory) = (server.connect().await, server.directory().join("t"));
    put(directory.join("a"), "1\n");
    declare(&client, "(n INT)", &directory, "'csv', 'source.monitor-interval' = '50 ms'").await;
    client.run("CREATE TABLE copy (n INT); SET 'execution.checkpointing.interval' = '50 ms'; INSERT INTO copy SELECT * FROM t").await;
    until(&client, "SELECT SUM(n) FROM copy", "1").await;
    std::fs::set_permissions(directory.join("a"), std::os::unix::fs::PermissionsExt::from_mode(0o400)).unwrap();
    put(directory.join("b"), "2\n");
    until(&client, "SELECT SUM(n) FROM copy", "3").await;
    put(directory.join("a"), "1\n");
    put(directory.join("c"), "4\n");
    until(&client, "SELECT SUM(n) FROM copy", "7").await;
    put(directory.join("a"), "9\n");
    eventually("the job fails", async || client.run("SELECT error FROM sys.jobs").await.contains("has changed")).await;
}

#[tokio::test]
async fn copy_reads_a_spreadsheets_file() {
    let server = serve();
    let client = server.connect().await;
    client.run("CREATE TABLE t (id INT, city STRING)").await;
    let copy = "COPY t FROM STDIN WITH (FORMAT csv, HEADER)";
    assert_eq!(client.copy(copy, ["\"City\";\"ID\"\r\nKöln, Deutz;1\r\n;\r\n;\r\n"]).await.unwrap(), 1);
    assert_eq!(client.copy(copy, ["id,city\n,\n2,Oslo\n,\n"]).await.unwrap(), 2);
    assert_eq!(client.run("SELECT * FROM t ORDER BY id").await, "1 Köln, Deutz\n2 Oslo\nNULL NULL");
    assert!(client.copy(&copy.replace("HEADER", "HEADER, DELIMITER ','"), ["id;city\n"]).await.is_err());
}
