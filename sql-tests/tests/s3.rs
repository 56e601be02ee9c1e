//! Files, Delta tables and the warehouse on S3, against MinIO.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use hopgate_sql_tests::{Server, eventually};

use crate::{BINARY, BY_SITE, EVENTS, complaint, exact, serve};

pub(crate) struct Minio {
    process: Option<Child>,
    data: std::path::PathBuf,
    port: u16,
}

impl Minio {
    /// With the bucket `lake`, in this directory.
    pub(crate) async fn start(directory: &std::path::Path) -> Option<Self> {
        crate::drivers::has("MinIO", Command::new("minio").arg("--version")).then_some(())?;
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut minio = Self { process: None, data: directory.join("minio"), port };
        std::fs::create_dir_all(minio.data.join("lake")).unwrap();
        minio.resume().await;
        Some(minio)
    }

    async fn resume(&mut self) {
        let mut command = Command::new("minio");
        command
            .args(["server", "--address", &format!("127.0.0.1:{}", self.port), "--certs-dir"])
            .arg(self.data.with_file_name("certs"));
        command.envs([
            ("MINIO_ROOT_USER", "tester"),
            ("MINIO_ROOT_PASSWORD", "hush-hush"),
            ("MINIO_BROWSER", "off"),
            ("MINIO_UPDATE", "off"),
        ]);
        self.process = Some(command.arg(&self.data).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        let (http, health) = (
            reqwest::Client::builder().no_proxy().build().unwrap(),
            format!("{}/minio/health/cluster", self.endpoint()),
        );
        eventually("MinIO serves", async || http.get(&health).send().await.is_ok_and(|it| it.status().is_success()))
            .await;
    }

    fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// For a server whose warehouse is there.
    pub(crate) fn variables(&self) -> Vec<(&'static str, String)> {
        let given = [
            ("HOPGATE_WAREHOUSE", "s3://lake/ware house"),
            ("AWS_ENDPOINT", &self.endpoint()),
            ("AWS_ACCESS_KEY_ID", "tester"),
            ("AWS_SECRET_ACCESS_KEY", "hush-hush"),
        ];
        given.map(|(key, value)| (key, value.into())).into()
    }

    fn options(&self) -> String {
        format!("'s3.endpoint' = '{}', 's3.access-key' = 'tester', 's3.secret-key' = 'hush-hush'", self.endpoint())
    }
}

impl Drop for Minio {
    fn drop(&mut self) {
        self.kill();
    }
}

fn insert(from: u32, to: u32) -> String {
    format!(
        "INSERT INTO events SELECT 's' || (n % 3), n, TIMESTAMPADD(SECOND, n % 7200, TIMESTAMP '2022-08-01 00:00:00')
        FROM UNNEST(generate_series({from}, {to})) AS numbers(n)"
    )
}

#[tokio::test]
async fn files_are_written_read_and_followed_through_an_outage() {
    let server = serve();
    let Some(mut minio) = Minio::start(server.directory()).await else { return };
    let client = server.connect().await;
    for format in ["parquet", "json"] {
        let with = format!(
            "'connector' = 'filesystem', 'path' = 's3://lake/é 1/{format}', 'format' = '{format}', {}",
            minio.options()
        );
        client
            .run(&format!(
                "DROP TABLE IF EXISTS events CASCADE; {EVENTS} PARTITIONED BY (site) WITH ({with}); {}",
                insert(1, 600_000)
            ))
            .await;
        client.run(&format!("CREATE PROJECTION p AS {BY_SITE}; ALTER PROJECTION p REFRESH")).await;
        client.run("INSERT INTO events VALUES ('a/b', 5, NULL)").await;
        assert_eq!(exact(&client, "SELECT COUNT(*), SUM(n), MIN(site) FROM events").await, "600001 180000300005 a/b");
    }
    let with = |path: &str| {
        format!("WITH ('connector' = 'filesystem', 'path' = '{path}', 'format' = 'csv', {})", minio.options())
    };
    client
        .run(&format!(
            "CREATE TABLE all_files (n INT, path STRING METADATA FROM 'file.path') {}",
            with("s3://lake/csv")
        ))
        .await;
    let file = client.run("INSERT INTO all_files (n) VALUES (1); SELECT path FROM all_files").await;
    assert_eq!(client.run(&format!("CREATE TABLE one (n INT) {}; SELECT * FROM one", with(&file))).await, "1");
    assert!(complaint(&client, "INSERT INTO one VALUES (2)").await.contains("one file"));

    minio.kill();
    assert_eq!(client.state("SELECT * FROM events").await, "58030");
    assert!(complaint(&client, "ALTER PROJECTION p REFRESH").await.contains("could not list s3://lake/"));
    minio.resume().await;
    eventually("it recovers by itself", async || client.run("SELECT state FROM sys.projections").await == "running")
        .await;

    client.run("ALTER TABLE events SET ('s3.secret-key' = 'hush-wrong')").await;
    let said = complaint(&client, "SELECT * FROM events").await;
    assert!(said.contains("403"), "{said}");
    assert!(!(said + &client.run("SHOW CREATE TABLE events; SELECT * FROM sys.queries").await).contains("hush"));
}

#[tokio::test]
async fn the_warehouse_outlasts_a_crash_and_an_outage() {
    let mut server = Server::stopped(BINARY, &["serve", "--warehouse", "s3://lake/house", "--vacuum-grace", "1 s"]);
    let Some(mut minio) = Minio::start(server.directory()).await else { return };
    server.variables.extend([("AWS_ACCESS_KEY_ID", "tester".into()), ("AWS_SECRET_ACCESS_KEY", "hush-hush".into())]);
    server.variables.push(("AWS_ENDPOINT", minio.endpoint()));
    server.resume();
    let client = server.connect().await;
    client
        .run(&format!("{EVENTS}; {}; CREATE PROJECTION p AS {BY_SITE}; ALTER PROJECTION p REFRESH", insert(1, 300_000)))
        .await;
    for n in 300_001..=300_110 {
        client.run(&insert(n, n)).await;
    }
    client.run("ALTER PROJECTION p SUSPEND; DELETE FROM events WHERE n = 7").await;
    let location = client.run("SELECT location FROM sys.tables").await;
    let table = minio.data.join(location.strip_prefix("s3://").unwrap());
    eventually("the log is trimmed", async || !table.join(format!("_delta_log/{:020}.json", 0)).exists()).await;

    server.kill();
    server.resume();
    let (client, totals) = (server.connect().await, "SELECT COUNT(*), SUM(n) FROM events");
    assert_eq!(exact(&client, totals).await, "300109 45033156098");
    assert_eq!(client.run("SELECT COUNT(*) FROM events a JOIN events b ON a.n = b.n + 1").await, "300107");

    minio.kill();
    for write in ["INSERT INTO events VALUES ('x', 1, NULL)", "TRUNCATE events", "ALTER PROJECTION p REFRESH"] {
        assert_eq!(client.state(write).await, "58030");
    }
    minio.resume().await;
    client.run("INSERT INTO events VALUES ('x', 2, NULL); ALTER PROJECTION p REFRESH").await;
    assert_eq!(exact(&client, totals).await, "300110 45033156100");

    let outside = format!(
        "CREATE TABLE outside (n BIGINT) WITH ('connector' = 'delta', 'path' = '{location}', {})",
        minio.options()
    );
    assert_eq!(client.run(&format!("{outside}; SELECT SUM(n) FROM outside")).await, "45033156100");
    client.run("DROP TABLE events CASCADE").await;
    eventually("its files are gone", async || !table.exists()).await;
}
