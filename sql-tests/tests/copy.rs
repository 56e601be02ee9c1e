//! COPY both ways, and the filesystem connector.

use crate::serve;

const TABLE: &str = "CREATE TABLE t (id INT NOT NULL, note STRING, price DECIMAL(5, 2), ts TIMESTAMP(3))";

#[tokio::test]
async fn csv_is_read_the_same_however_it_is_cut_into_chunks() {
    let server = serve();
    let client = server.connect().await;
    client.run(TABLE).await;
    let csv = "\u{feff}id,note,price,ts\r\n1,\"a,\"\"b\"\"\r\nc\",1.5,2013-01-01T10:00:00Z\r\n2,\"NA\",NA,NA\n\n 3 ,,-0.01,2013-01-01";
    let expected = "1 a,\"b\"\r\nc 1.50 2013-01-01 10:00:00\n2 NA NULL NULL\n3  -0.01 2013-01-01 00:00:00";
    for size in [1, 2, 1000] {
        assert_eq!(
            client
                .copy("COPY t FROM STDIN WITH (FORMAT csv, HEADER, NULL 'NA')", csv.as_bytes().chunks(size))
                .await
                .unwrap(),
            3
        );
        assert_eq!(client.run("SELECT * FROM t ORDER BY id").await, expected);
        assert_eq!(client.run("SELECT COUNT(note) FROM t; TRUNCATE t").await, "3");
    }
}

#[tokio::test]
async fn a_bad_row_is_named_and_nothing_of_its_copy_is_kept() {
    let server = serve();
    let client = server.connect().await;
    client.run(&format!("{TABLE}; INSERT INTO t (id) VALUES (0)")).await;
    // Enough good rows that some are in a file before the bad one comes.
    let good = format!("1,{},1.00,2022-08-01 00:00:00\n", "x".repeat(200)).repeat(30_000);
    for (row, state, problem) in [
        (&b"x,a,1,\n"[..], "22P02", ", column \"id\": \"x\" is not a valid INT"),
        (b"1,a,1000,\n", "22003", ", column \"price\": \"1000\" is not a valid DECIMAL(5, 2)"),
        (b"1,a,-,\n", "22P02", ", column \"price\": \"-\" is not a valid DECIMAL(5, 2)"),
        (b"1,a,1,2022-02-30\n", "22007", ", column \"ts\": \"2022-02-30\" is not a valid TIMESTAMP(3)"),
        (b",a,1,\n", "23502", ", column \"id\": the column is NOT NULL, but the value is NULL"),
        (b"1,caf\xe9,1,\n", "22021", ", column \"note\": the text is not UTF-8, or holds a zero byte"),
        (b"1,a\n", "22P04", ": there are 2 fields, not 4; column \"price\" is missing"),
        (b"1,a,1,,\n", "22P04", ": there are 5 fields, not 4"),
        (b"1,\"a,1,\n", "22P04", ": a quoted field is not closed"),
    ] {
        let error = client.copy("COPY t FROM STDIN (FORMAT csv)", [good.as_bytes(), row]).await.unwrap_err();
        let error = error.as_db_error().unwrap();
        assert_eq!((error.code().code(), error.message()), (state, format!("COPY t, line 30001{problem}").as_str()));
    }
    assert_eq!(client.run("SELECT COUNT(*) FROM t").await, "1");
    let location = client.run("SELECT location FROM sys.tables").await;
    assert_eq!(crate::housekeeping::files(location.as_ref(), ".parquet").len(), 1, "the failed copies left files");
}

#[tokio::test]
async fn exponents_are_read_and_a_shuffled_header_is_refused() {
    let server = serve();
    let client = server.connect().await;
    client.run("CREATE TABLE t (a DECIMAL(8, 3), b DECIMAL(8, 3))").await;
    client.copy("COPY t FROM STDIN CSV HEADER", ["a,b\n1.2345E+3,-25e-3\n1e2,7\n"]).await.unwrap();
    assert_eq!(client.run("SELECT * FROM t").await, "1234.500 -0.025\n100.000 7.000");
    let error = client.copy("COPY t FROM STDIN CSV HEADER", ["B,A\n1,2\n"]).await.unwrap_err();
    assert_eq!(error.as_db_error().unwrap().message(), "COPY t, line 1: the header has the columns in another order");
}

#[tokio::test]
async fn psql_copies_out_what_it_copies_back_in() {
    if !crate::drivers::has_psql() {
        return;
    }
    let server = serve();
    let client = server.connect().await;
    let rows = r#"(1, E'tab\t"quote",\\N\nline', 1.5, '2022-08-01 12:00:00.5'), (2, '', NULL, NULL), (3, NULL, 0, '0001-01-01'), (4, '\.', 0, NULL)"#;
    client.run(&format!("{TABLE}; {}; INSERT INTO t VALUES {rows}", TABLE.replace(" t ", " back "))).await;
    for options in ["", "(FORMAT binary)", "CSV HEADER", "(FORMAT csv, DELIMITER ';', QUOTE '''', ESCAPE '\\')"] {
        let (out, back) = (format!("\\copy t TO 'rows' {options}"), format!("\\copy back FROM 'rows' {options}"));
        assert_eq!(
            server.psql(&["-c", "TRUNCATE back", "-c", &out, "-c", &back]),
            ("TRUNCATE TABLE\nCOPY 4\nCOPY 4\n".into(), String::new())
        );
        assert_eq!(
            client.try_rows("SELECT * FROM back ORDER BY id").await.unwrap(),
            client.try_rows("SELECT * FROM t ORDER BY id").await.unwrap()
        );
    }
}

#[tokio::test]
async fn the_filesystem_connector_reads_csv_and_parquet_by_name() {
    let server = serve();
    let client = server.connect().await;
    let folder = server.directory().join("drop");
    std::fs::create_dir_all(folder.join("later")).unwrap();
    std::fs::write(folder.join("a.csv"), "Note;extra;ID\n5\" nail;x;1\n").unwrap();
    std::fs::write(folder.join("later/b.csv"), "id;note\n;\n").unwrap();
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
    assert_eq!(client.run("SELECT id, note FROM text ORDER BY id").await, "NULL \n1 5\" nail");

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
        client.run("SELECT id, note FROM columns ORDER BY id; SELECT COUNT(*) FROM columns").await,
        "NULL \n1 5\" nail\n2"
    );

    std::fs::write(folder.join("later/b.csv"), "id;note\n2;fine\ntwo;bad\n").unwrap();
    let error = client.error("SELECT * FROM text").await;
    assert!(error.message().ends_with("b.csv: line 3, column \"id\": \"two\" is not a valid BIGINT"), "{error}");
    client.run(&external("wrong", folder.to_str().unwrap(), "'format' = 'parquet'")).await;
    assert!(client.error("SELECT * FROM wrong").await.message().contains(".csv: it is no readable Parquet file"));
}
