//! COPY both ways.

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
async fn exponents_and_a_shuffled_header_are_read() {
    let server = serve();
    let client = server.connect().await;
    client.run("CREATE TABLE t (a DECIMAL(8, 3), b DECIMAL(8, 3))").await;
    client.copy("COPY t FROM STDIN CSV HEADER", ["a,b\n1.2345E+3,-25e-3\n1e2,7\n"]).await.unwrap();
    assert_eq!(client.run("SELECT * FROM t").await, "1234.500 -0.025\n100.000 7.000");
    client.copy("COPY t FROM STDIN CSV HEADER", ["B,A\n1,2\n"]).await.unwrap();
    assert_eq!(client.run("SELECT * FROM t WHERE b = 1").await, "2.000 1.000");
}

#[tokio::test]
async fn what_is_ambiguous_names_its_option() {
    let server = serve();
    let client = server.connect().await;
    client.run("CREATE TABLE t (city STRING, ts TIMESTAMP(0))").await;
    for (data, option) in [
        (&b"town;time\nK\xc3\xb6ln;2022-08-01 13:05\n"[..], "DELIMITER E';'"),
        (b"Report\ncity,ts\n  \nK\xc3\xb6ln,2022/08/01 13:05\n", "SKIP_LINES 1"),
        (b"city,ts\nK\xf6ln,1 Aug 2022 1:05 PM\n", "ENCODING 'WIN1252'"),
        (b"city,ts\nK\xc3\xb6ln,01/08/2022 13:05\n", "DAY_ORDER 'dmy'"),
    ] {
        let error = client.copy("COPY t FROM STDIN CSV HEADER", [data]).await.unwrap_err();
        assert!(error.as_db_error().unwrap().hint().unwrap().contains(option.split(' ').next().unwrap()), "{error:?}");
        client.copy(&format!("COPY t FROM STDIN (FORMAT csv, HEADER, {option})"), data.chunks(3)).await.unwrap();
        assert_eq!(client.run("SELECT * FROM t; TRUNCATE t").await, "Köln 2022-08-01 13:05:00");
    }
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

/// Postgres 15 stores the same.
#[tokio::test]
async fn values_are_read_as_postgres_reads_them() {
    let server = serve();
    let client = server.connect().await;
    client.run("SET TIME ZONE 'America/New_York'").await;
    client.run("CREATE TABLE t (d DATE, ts TIMESTAMP(3), tz TIMESTAMPTZ, b BYTEA, r REAL)").await;
    let copy = async |row: &str| client.copy("COPY t FROM STDIN (FORMAT csv)", [row]).await;
    copy("2024-01-01T23:00:00-08:00,2024-01-01 10:00:00.9996,2024-11-03 01:30,a\\101,1").await.unwrap();
    assert_eq!(client.run("SELECT * FROM t").await, "2024-01-01 2024-01-01 10:00:01 2024-11-03 01:30:00-05 \\x6141 1");
    assert_eq!(copy(",,,,1e50").await.unwrap_err().code().unwrap().code(), "22003");
}
