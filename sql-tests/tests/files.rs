//! The filesystem connector: its formats, what it decodes, and what it writes.

use std::io::Write;
use std::path::Path;

use hopgate_sql_tests::Client;

use crate::{complaint, exact, serve};

pub(crate) fn put(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
    let (path, hidden) = (path.as_ref(), path.as_ref().with_file_name(".writing"));
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(&hidden, bytes).unwrap();
    std::fs::rename(hidden, path).unwrap();
}

/// Makes the table `t` anew. `options` begin with the format.
pub(crate) async fn declare(client: &Client, columns: &str, path: &Path, options: &str) {
    let with = format!("'connector' = 'filesystem', 'path' = '{}', 'format' = {options}", path.display());
    client.run(&format!("DROP TABLE IF EXISTS t CASCADE; CREATE TABLE t {columns} WITH ({with})")).await;
}

const VISITS: &str = "(id INT, city STRING, ts TIMESTAMP(3))";
const HEADED: &str = "'csv', 'csv.header' = 'true'";

#[tokio::test]
async fn ordinary_files_read_as_clean_ones() {
    let server = serve();
    let (client, file) = (server.connect().await, server.directory().join("visits"));
    let clean = "id,city,ts\n1,\"Köln,\nam \"\"Rhein\"\"\",2022-08-01 13:05:00\n2,,\n";
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(clean.as_bytes()).unwrap();
    let utf16: Vec<_> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let mut forms = vec![clean.into(), gzip.finish().unwrap(), zstd::encode_all(clean.as_bytes(), 0).unwrap(), utf16];
    forms.push("\u{feff}\r\nTS, Spare,City,ID\r\n\r\n2022-08-01T13:05,x,\"Köln,\nam \"\"Rhein\"\"\", 1\r\n,,,2".into());
    forms.push(format!(",,\r\n{clean},,\r\n , ,\r\n").into());
    forms.extend([";", "\t"].map(|it| clean.replace(',', it).replace(&format!("Köln{it}"), "Köln,").into()));
    forms.push(clean.replace(',', ", ").replace("Köln, ", "Köln,").into());
    for time in ["2022-08-01T13:05:00Z", "2022/08/01 13:05", "1 Aug 2022 1:05 PM", "1659359100000"] {
        forms.push(clean.replace("2022-08-01 13:05:00", time).into());
    }
    declare(&client, VISITS, &file, HEADED).await;
    for form in forms {
        put(&file, &form);
        let rows = client.run("SELECT * FROM t").await;
        assert_eq!(rows, "1 Köln,\nam \"Rhein\" 2022-08-01 13:05:00\n2  NULL", "{}", String::from_utf8_lossy(&form));
    }
}

#[tokio::test]
async fn empty_fields_are_rows_and_hidden_names_are_none() {
    let server = serve();
    let (client, directory) = (server.connect().await, server.directory().join("t"));
    put(directory.join("_day=1/a.csv"), "\n\t\n1\t2\n\t\n");
    for hidden in ["_day=1/.b=1.csv", "_day=1/_b=1.csv", "._day=1/a.csv", "_tmp_day=1/a.csv"] {
        put(directory.join(hidden), "1\t2\n");
    }
    let columns = "(a INT, b INT, _day INT) PARTITIONED BY (_day)";
    declare(&client, columns, &directory, "'csv', 'csv.field-delimiter' = '\\t'").await;
    assert_eq!(client.run("SELECT COUNT(*), COUNT(a), SUM(_day) FROM t").await, "3 1 3");
    declare(&client, "(a INT)", &directory.join("_day=1/a.csv"), "'csv'").await;
    assert!(complaint(&client, "INSERT INTO t VALUES (1)").await.contains("one file"));
}

#[tokio::test]
async fn what_is_ambiguous_names_its_option() {
    let server = serve();
    let (client, file) = (server.connect().await, server.directory().join("visits"));
    for (data, option, value) in [
        (&b"Visits\nid,city,ts\n1,K\xc3\xb6ln,2022-08-01 13:05\n"[..], "csv.skip-lines", "1"),
        (b"id,city,ts\n1,K\xf6ln,2022-08-01 13:05\n", "csv.charset", "windows-1252"),
        (b"id,city,ts\n1,K\xc3\xb6ln,01/08/2022 13:05\n", "csv.day-order", "dmy"),
        (b"id,city,ts\n1,K\xc3\xb6ln,1659359100\n", "csv.epoch-unit", "seconds"),
    ] {
        put(&file, data);
        declare(&client, VISITS, &file, HEADED).await;
        let said = complaint(&client, "SELECT * FROM t").await;
        assert!(said.contains(option) && said.contains("visits: line "), "{said}");
        let mended = client.run(&format!("ALTER TABLE t SET ('{option}' = '{value}'); SELECT * FROM t")).await;
        assert_eq!(mended, "1 Köln 2022-08-01 13:05:00");
    }
    put(&file, "id;city;ts\n");
    declare(&client, VISITS, &file, &format!("{HEADED}, 'csv.field-delimiter' = ','")).await;
    assert!(complaint(&client, "SELECT city FROM t").await.contains("'csv.field-delimiter' = ';'"));
    put(&file, "id,city,ts\n");
    declare(&client, VISITS, &file, "'csv'").await;
    assert!(complaint(&client, "SELECT city FROM t").await.contains("'csv.header' = 'true'"));
}

#[tokio::test]
async fn a_bad_record_is_named_by_its_line_in_a_large_file() {
    let server = serve();
    let (client, file) = (server.connect().await, server.directory().join("visits"));
    let row =
        |id: u32| if id == 250_000 { "x,,,\n".into() } else { format!("{id},\"two\nlines\",2022-08-01 00:00:00\r\n") };
    put(&file, (1..=300_000).map(row).collect::<String>());
    declare(&client, VISITS, &file, "'csv'").await;
    let said = complaint(&client, "SELECT SUM(id) FROM t").await;
    assert!(said.contains("visits: line 499999: there are 4 fields, not 3"), "{said}");
    client.run("ALTER TABLE t SET ('csv.ignore-parse-errors' = 'true')").await;
    assert_eq!(client.run("SELECT COUNT(*), SUM(id) FROM t").await, "299999 44999900000");
    assert_eq!(client.run("SELECT COUNT(*) FROM t").await, "299999");
    assert_eq!(client.run("SELECT skipped FROM sys.queries WHERE sql = 'SELECT COUNT(*) FROM t'").await, "1");
}

#[tokio::test]
async fn nested_json_reads_as_events_come() {
    let server = serve();
    let (client, file) = (server.connect().await, server.directory().join("events.json"));
    put(
        &file,
        r#"{"eventTime": 1659359100000, "userInfo": {"userId": 7, "geo": {"countryCode": "de"}}, "tags": ["a", null], "attrs": {"k": 1}}
           {"extra": [{}], "EVENTTIME": "2022-08-01T15:06:00+02:00", "userInfo": {"userId": "8"}, "tags": []}

           {"eventTime": 1659362700000, "userInfo": null}"#,
    );
    let columns = "(eventTime TIMESTAMP_LTZ(3), userInfo ROW<userId BIGINT, geo ROW<countryCode STRING>>,
        tags ARRAY<STRING>, attrs MAP<STRING, INT>)";
    declare(&client, columns, &file, "'json'").await;
    assert_eq!(
        client.run("SELECT eventTime, userInfo.userId, userInfo.geo.countryCode, tags, attrs['k'] FROM t").await,
        "2022-08-01 13:05:00+00 7 de {a,NULL} 1\n2022-08-01 13:06:00+00 8 NULL {} NULL\n2022-08-01 14:05:00+00 NULL NULL NULL NULL"
    );
    let query = "SELECT FLOOR(eventTime TO HOUR), userInfo.geo.countryCode, SUM(userInfo.userId) FROM t GROUP BY 1, 2";
    client.run(&format!("CREATE PROJECTION p AS {query}; ALTER PROJECTION p REFRESH")).await;
    assert_eq!(
        exact(&client, &format!("{query} ORDER BY 1, 2")).await,
        "2022-08-01 13:00:00+00 NULL 8\n2022-08-01 13:00:00+00 de 7\n2022-08-01 14:00:00+00 NULL NULL"
    );
}

#[tokio::test]
async fn what_a_query_does_not_use_is_not_decoded() {
    let server = serve();
    let (client, file) = (server.connect().await, server.directory().join("rows"));
    let columns =
        "(a INT, b INT, c INT, d INT, e ROW<x INT, y INT>, f STRING, ts AS TO_TIMESTAMP(f), WATERMARK FOR ts AS ts)";
    let json = r#"{"a": 1, "b": 2, "c": "bad", "d": [], "e": {"x": 3, "y": "bad"}, "f": "2022-08-01 12:00:00"}"#;
    for (format, text) in
        [("'json'", json), ("'csv'", r#"1,2,bad,bad,"{""x"": 3, ""y"": ""bad""}",2022-08-01 12:00:00"#)]
    {
        put(&file, text);
        declare(&client, columns, &file, format).await;
        assert!(client.run("EXPLAIN SELECT a, b, f, ts FROM t").await.contains("projection=[a, b, f]"));
        assert!(client.run("EXPLAIN SELECT e.x FROM t WHERE a = 1").await.contains("projection=[a, e.x]"));
        assert_eq!(client.run("SELECT a, b, ts, e.x FROM t").await, "1 2 2022-08-01 12:00:00 3");
        assert_eq!(client.run("SELECT a, SUM(e.x) FROM t GROUP BY a").await, "1 3");
        for whole in
            ["SELECT e FROM t", "SELECT r.y FROM (SELECT e AS r FROM t)", "SELECT e.x FROM (SELECT DISTINCT e FROM t)"]
        {
            assert!(complaint(&client, whole).await.contains("\"bad\" is not a valid INT"), "{whole}");
        }
    }
}

#[tokio::test]
async fn partitions_come_from_directories_and_rule_out_files() {
    let server = serve();
    let (client, root) = (server.connect().await, server.directory().join("lake"));
    put(root.join("dt=2022-08-01/site=a%2Fb/one.csv"), "1\n2\n");
    put(root.join("dt=2022-08-02/site=__HIVE_DEFAULT_PARTITION__/two.csv"), "3\n");
    put(root.join("dt=2022-08-03/site=c/bad.csv"), "x\n");
    put(root.join("_temporary/dt=2022-08-01/site=c/three.csv"), "4\n");
    let columns = "(n INT, dt DATE, site STRING, name STRING METADATA FROM 'file.name') PARTITIONED BY (dt, site)";
    declare(&client, columns, &root, "'csv'").await;
    assert_eq!(
        client.run("SELECT dt, site, name, SUM(n) FROM t WHERE dt < '2022-08-03' GROUP BY 1, 2, 3 ORDER BY 1").await,
        "2022-08-01 a/b one.csv 3\n2022-08-02 NULL two.csv 3"
    );
    assert!(complaint(&client, "SELECT * FROM t").await.contains("bad.csv: line 1"));
    let creation = client.run("SHOW CREATE TABLE t").await;
    assert_eq!(
        client.run(&format!("DROP TABLE t; {creation}; SELECT name FROM t WHERE site = 'a/b' AND n = 1")).await,
        "one.csv"
    );
}

#[tokio::test]
async fn what_is_written_reads_back() {
    let server = serve();
    let client = server.connect().await;
    let columns = "(id INT, s STRING, d DOUBLE, m DECIMAL(9, 2), b BOOLEAN, raw BYTES, day DATE, ts TIMESTAMP(3),
        at TIMESTAMP_LTZ(6), list ARRAY<STRING>, r ROW<x INT, y TIMESTAMP(0)>, map MAP<STRING, INT>, site STRING)";
    client
        .run(&format!(
            r#"SET TimeZone = 'Asia/Tokyo'; CREATE TABLE source {columns};
            INSERT INTO source VALUES (1, E'a,"b"\nNA\\', 1e-300, -1.5, true, X'00ff', '2022-08-01', '2022-08-01 12:00:00.5',
                '2022-08-01 01:00:00.000001', ARRAY['x,"', NULL], ROW(1, TIMESTAMP '2022-08-01 12:00:00'), MAP['k', 1], '../a b/é=%');
            INSERT INTO source (id, s, d, site) VALUES (2, 'NA', CAST('NaN' AS DOUBLE), '-'), (3, '', CAST('-Infinity' AS DOUBLE), NULL);
            INSERT INTO source (id) VALUES (4)"#
        ))
        .await;
    let expected = client.try_rows("SELECT * FROM source ORDER BY id").await.unwrap();
    let formats = [
        "'csv', 'csv.null-literal' = 'NA', 'csv.header' = 'true', 'csv.compression' = 'gzip'",
        r"'csv', 'csv.null-literal' = '', 'csv.escape-character' = '\'",
        "'json', 'json.compression' = 'zstd'",
        "'parquet'",
    ];
    for (index, format) in formats.into_iter().enumerate() {
        let root = server.directory().join(format!("out-{index}"));
        declare(&client, &format!("{columns} PARTITIONED BY (site)"), &root, format).await;
        client.run("INSERT INTO t SELECT * FROM source").await;
        client.error("INSERT INTO t (id) SELECT 1 / (id - 4) FROM source").await;
        assert_eq!(client.try_rows("SELECT * FROM t ORDER BY id").await.unwrap(), expected, "{format}");
        assert_eq!(std::fs::read_dir(root).unwrap().count(), 3);
    }
    assert_eq!(client.state("BEGIN; INSERT INTO t (id) VALUES (5)").await, "25001");
    assert_eq!(client.state("ROLLBACK; DELETE FROM t").await, "0A000");
}

#[tokio::test]
async fn the_filesystem_connector_reads_csv_and_parquet_by_name() {
    let server = serve();
    let client = server.connect().await;
    let folder = server.directory().join("drop");
    std::fs::create_dir_all(folder.join("later")).unwrap();
    std::fs::write(folder.join("a.csv"), "Note;extra;ID\n5\" nail;x;1\n").unwrap();
    std::fs::write(folder.join("later/b.csv"), "id;note\n;\"\"\n;\n").unwrap();
    std::fs::write(folder.join("_SUCCESS"), "not a row").unwrap();
    let external = |name: &str, path: &str, options: &str| {
        format!(
            "CREATE TABLE {name} (id BIGINT, note STRING) WITH ('connector' = 'filesystem', 'path' = '{path}', {options})"
        )
    };
    client
        .run(&external(
            "text",
            folder.to_str().unwrap(),
            "'format' = 'csv', 'csv.header' = 'true', 'csv.field-delimiter' = ';'",
        ))
        .await;
    assert_eq!(client.run("SELECT id, note FROM text ORDER BY id NULLS FIRST").await, "NULL \n1 5\" nail");

    // A managed table's directory is a directory of Parquet files.
    client.run("CREATE TABLE managed (\"NOTE\" STRING, spare DATE, id INT); INSERT INTO managed (id, \"NOTE\") SELECT * FROM text").await;
    client
        .run(&external(
            "columns",
            &client.run("SELECT location FROM sys.tables WHERE name = 'managed'").await,
            "'format' = 'parquet'",
        ))
        .await;
    assert_eq!(
        client.run("SELECT id, note FROM columns ORDER BY id NULLS FIRST; SELECT COUNT(*) FROM columns").await,
        "NULL \n1 5\" nail\n2"
    );

    std::fs::write(folder.join("later/b.csv"), "id;note\n2;fine\ntwo;bad\n").unwrap();
    let error = client.error("SELECT * FROM text").await;
    assert!(error.message().ends_with("b.csv: line 3: column \"id\": \"two\" is not a valid BIGINT"), "{error}");
    client.run(&external("wrong", folder.to_str().unwrap(), "'format' = 'parquet'")).await;
    assert!(client.error("SELECT * FROM wrong").await.message().contains(".csv: it is no readable Parquet file"));
}

/// One record that the quick way gives up at sends all of its batch the general way.
#[tokio::test]
async fn the_quick_way_through_plain_lines_agrees_with_the_general_one() {
    let server = serve();
    let client = server.connect().await;
    let numbers = [
        "0",
        "-0",
        "7",
        "-12",
        "007",
        "+3",
        "7.0",
        "7.5",
        "1e3",
        "-",
        "9223372036854775807",
        "9223372036854775808",
        "null",
        "true",
        "\"5\"",
    ];
    let times = [
        "2022-08-01 10:00:00",
        "1969-12-31T23:59:59.9",
        "2022-08-01 10:00:00.123456789",
        "2022-08-01 10:00:00.",
        "2022-08-01 10:00:00+02:00",
        "2022-02-30 10:00:00",
        "2022-08-01 24:00:00",
        "2022-08-01 10:0a:00",
        "2022-8-1 10:00:00",
    ];
    let rows = numbers.map(|n| (n, times[0])).into_iter().chain(times.map(|ts| ("1", ts)));
    let mut read = 0;
    for (n, ts) in rows {
        let forms = [
            ("csv", format!("{n},{ts},{ts},x"), "1,,,\"q\""),
            ("json", format!(r#"{{"N": {n}, "other":{n},"ts":"{ts}","at":"{ts}","s":{n}}}"#), r#"{"other": []}"#),
        ];
        for (format, line, unusual) in forms {
            let mut answers = Vec::new();
            for more in ["", unusual] {
                let path = server.directory().join("lines");
                std::fs::write(&path, format!("{line}\r\n{more}")).unwrap();
                let table = format!(
                    "DROP TABLE IF EXISTS t; CREATE TABLE t (n BIGINT, ts TIMESTAMP(3), `at` TIMESTAMP_LTZ(6), s STRING)
                     WITH ('connector' = 'filesystem', 'format' = '{format}', 'path' = '{}'); SELECT * FROM t LIMIT 1",
                    path.display()
                );
                answers.push(
                    client.try_rows(&table).await.map_err(|error| error.as_db_error().unwrap().message().to_owned()),
                );
            }
            assert_eq!(answers[0], answers[1], "{line}");
            read += usize::from(answers[0].is_ok());
        }
    }
    assert!(read >= 24, "only {read} lines were read");
}
