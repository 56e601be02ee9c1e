//! Stores on S3 that are slow, careless or foreign, and two servers over one.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};

use hopgate_sql_tests::{Server, eventually};

use crate::s3::Minio;
use crate::{BINARY, complaint};

const LISTING: &str = "<ListBucketResult><Contents><Key>t/a</Key><Size>2</Size><ETag>a</ETag>
    <LastModified>2022-08-01T00:00:00Z</LastModified></Contents></ListBucketResult>";

/// A store that takes every write, and has a file with one row. It says SlowDown to its first requests.
struct Store {
    port: u16,
    /// Without their bodies, in lower case.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Store {
    fn start(slow_downs: usize) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let store = Self { port: listener.local_addr().unwrap().port(), requests: Arc::default() };
        let (requests, mut objects) = (store.requests.clone(), HashMap::new());
        let answer = move |socket: TcpStream| {
            let mut reader = BufReader::new(&socket);
            let lines: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
            let (request, mut body) = (lines.join("\n").to_lowercase(), String::new());
            let length = request.lines().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
            reader.take(length.unwrap_or(0)).read_to_string(&mut body).unwrap();
            let (words, mut requests) = (request.split(' ').collect::<Vec<_>>(), requests.lock().unwrap());
            let (status, body) = match words[..] {
                _ if requests.len() < slow_downs => (503, "<Error><Code>SlowDown</Code></Error>".into()),
                ["put", path, ..] => {
                    objects.insert(path.to_owned(), body);
                    (200, String::new())
                }
                [_, path, ..] if path.contains("list-type") => (200, LISTING.into()),
                [_, path, ..] if let Some(object) = objects.get(path) => (200, object.clone()),
                _ => (206, "7\n".into()),
            };
            requests.push(request);
            let headers = "ETag: a\r\nLast-Modified: Mon, 01 Aug 2022 00:00:00 GMT\r\nContent-Range: bytes 0-1/2\r\nConnection: close";
            let _ =
                write!(&socket, "HTTP/1.1 {status} So\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        };
        std::thread::spawn(move || listener.incoming().flatten().for_each(answer));
        store
    }

    fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// All that it has heard since it was last asked.
    fn heard(&self) -> String {
        std::mem::take(&mut *self.requests.lock().unwrap()).join("\n")
    }

    fn variables(&self) -> Vec<(&'static str, String)> {
        let keys = [
            ("AWS_ACCESS_KEY_ID", "servers-key"),
            ("AWS_SECRET_ACCESS_KEY", "s"),
            ("AWS_SESSION_TOKEN", "servers-token"),
        ];
        keys.into_iter()
            .map(|(key, value)| (key, value.into()))
            .chain([("AWS_ENDPOINT_URL_S3", self.endpoint())])
            .collect()
    }
}

fn serve_beside(store: &Store) -> Server {
    let mut server = Server::stopped(BINARY, &["serve"]);
    server.variables.extend(store.variables());
    server.resume();
    server
}

fn read(options: &str) -> String {
    format!(
        "DROP TABLE IF EXISTS t; CREATE TABLE t (n INT) WITH ('connector' = 'filesystem', 'path' = 's3://lake/t', 'format' = 'csv' {options});
         SELECT * FROM t"
    )
}

/// What a server says that does not start.
fn refusal(role: &str, variables: Vec<(&'static str, String)>) -> String {
    let (directory, mut command) = (tempfile::tempdir().unwrap(), Command::new(BINARY));
    command.arg(role).envs(variables).env("HOPGATE_DATA_DIR", directory.path());
    let output = command.envs([("HOPGATE_LISTEN", "127.0.0.1:0"), ("HOPGATE_HTTP", "127.0.0.1:0")]).output().unwrap();
    assert!(!output.status.success());
    String::from_utf8_lossy(&output.stderr).into()
}

#[tokio::test]
async fn a_tables_endpoint_counts_and_never_sees_the_servers_session() {
    let (own, foreign) = (Store::start(0), Store::start(0));
    let server = serve_beside(&own);
    let (client, endpoint) = (server.connect().await, format!(", 's3.endpoint' = '{}'", foreign.endpoint()));
    for keys in ["", ", 's3.access-key' = 'tables-key', 's3.secret-key' = 's'"] {
        assert_eq!(client.run(&read(&format!("{endpoint} {keys}"))).await, "7");
        let heard = foreign.heard();
        assert!(!heard.contains("servers-") && heard.contains("tables-key") != keys.is_empty(), "{heard}");
    }
    assert_eq!(own.heard(), "");
    client.run(&read("")).await;
    assert!(own.heard().contains("servers-token"));

    // The bucket is named in the path, or else in the host.
    client.run(&read(&format!("{endpoint}, 's3.path.style.access' = 'false'"))).await;
    assert!(foreign.heard().starts_with("get /lake?"));
    let by_name = read(&format!("{}, 's3.path.style.access' = 'false'", endpoint.replace("127.0.0.1", "localhost")));
    match client.try_rows(&by_name).await {
        Ok(_) => assert!(foreign.heard().contains("host: lake.localhost")),
        Err(_) => assert!(complaint(&client, &by_name).await.contains("//lake.localhost")),
    }
}

#[tokio::test]
async fn a_store_that_says_slow_down_is_waited_for() {
    let store = Store::start(5);
    let server = serve_beside(&store);
    assert_eq!(server.connect().await.run(&read("")).await, "7");
}

#[test]
fn a_store_that_ignores_conditional_writes_is_no_warehouse() {
    let variables = [Store::start(0).variables(), vec![("HOPGATE_WAREHOUSE", "s3://lake/house".into())]].concat();
    assert!(refusal("serve", variables).contains("ignores conditional writes"));
}

#[tokio::test]
async fn a_warehouse_on_s3_has_one_catalog_at_a_time() {
    let [mut first, mut second] = [(); 2].map(|()| Server::stopped(BINARY, &["serve"]));
    let Some(minio) = Minio::start(first.directory()).await else { return };
    [&mut first, &mut second].into_iter().for_each(|server| server.variables.extend(minio.variables()));
    first.resume();
    for role in ["serve", "manager"] {
        assert!(refusal(role, minio.variables()).contains("in use by another Hopgate"));
    }
    first.signal("STOP");
    second.resume();
    first.signal("CONT");
    eventually("the first ends", async || TcpStream::connect(("127.0.0.1", first.port)).is_err()).await;
    second.connect().await.run("CREATE TABLE t (n INT)").await;
}
