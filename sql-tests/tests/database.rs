//! Postgres, MariaDB or MySQL on loopback, with a user `tester`.

use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use hopgate_sql_tests::{Client, eventually};
use tokio_postgres::Config;

use crate::drivers::has;

/// It is installed where only its owner may reach it, and has an option of its own for root.
const MYSQL: &str = "mysqld-8.4";

pub(crate) struct Database {
    command: Command,
    process: Child,
    pub(crate) port: u16,
    directory: tempfile::TempDir,
}

impl Database {
    /// None runs as root. Each finds a certificate in its directory.
    fn start(install: (&str, &str), serve: (&str, &str)) -> Option<Self> {
        has(serve.0, Command::new(serve.0).arg("--version")).then_some(())?;
        let (directory, port) =
            (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port());
        std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o777)).unwrap();
        hopgate_sql_tests::tls::issue(directory.path());
        let key = directory.path().join("key.pem");
        std::fs::set_permissions(&key, PermissionsExt::from_mode(0o600)).unwrap();
        if key.metadata().unwrap().uid() == 0 {
            std::os::unix::fs::chown(key, Some(65_534), None).unwrap();
        }
        let command = |(program, arguments): (&str, &str)| {
            let (mut command, place) = (Command::new(program), directory.path().to_str().unwrap());
            command.args(
                arguments
                    .split_whitespace()
                    .map(|it| it.replace("DIRECTORY", place).replace("PORT", &port.to_string())),
            );
            if serve.1.contains("--default-time-zone=SYSTEM") {
                command.env("TZ", "America/Chicago");
            }
            if directory.path().metadata().unwrap().uid() == 0 && program != MYSQL {
                command.uid(65_534).gid(65_534);
            }
            command.current_dir(place).env("TMPDIR", place).stdout(Stdio::null()).stderr(Stdio::null());
            command
        };
        assert!(command(install).status().unwrap().success(), "{} failed", install.0);
        let mut command = command(serve);
        Some(Self { process: command.spawn().unwrap(), command, port, directory })
    }

    /// It may not serve yet.
    pub(crate) fn postgres() -> Option<Self> {
        Self::postgres_with("")
    }

    pub(crate) fn postgres_with(options: &str) -> Option<Self> {
        let versions =
            std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().map(|it| it.unwrap().path().join("bin"));
        let programs = versions.filter(|it| it.join("postgres").exists()).max().unwrap_or_default();
        let [install, serve] = ["initdb", "postgres"].map(|name| programs.join(name).display().to_string());
        Self::start(
            (&install, "--no-sync -E UTF8 --locale=C.UTF-8 -U tester DIRECTORY/data"),
            (&serve, &format!("-D DIRECTORY/data -k DIRECTORY -h 127.0.0.1 -p PORT -c fsync=off -c jit=off {options}")),
        )
    }

    /// Waits until Postgres serves, and connects to a new database.
    pub(crate) async fn connect(&self, database: &str) -> Client {
        self.reconnect("postgres").await.run(&format!("CREATE DATABASE {database}")).await;
        self.reconnect(database).await
    }

    pub(crate) async fn reconnect(&self, database: &str) -> Client {
        let connect = async || {
            Client::connect_by(Config::new().host("127.0.0.1").port(self.port).user("tester").dbname(database)).await
        };
        eventually("Postgres serves", async || connect().await.is_ok()).await;
        connect().await.unwrap()
    }

    /// Sends all of Postgres's processes SIGKILL, and starts it again.
    pub(crate) async fn crash_postgres(&mut self) {
        let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.process.id())).unwrap();
        Command::new("sh").args(["-c", &format!("kill -9 {} {children}", self.process.id())]).status().unwrap();
        self.process.wait().unwrap();
        // It does not start while one of the old processes holds its shared memory.
        eventually("Postgres starts", async || {
            if self.process.try_wait().unwrap().is_some() {
                self.process = self.command.spawn().unwrap();
            }
            Client::connect_by(Config::new().host("127.0.0.1").port(self.port).user("tester").dbname("postgres"))
                .await
                .is_ok()
        })
        .await;
    }

    pub(crate) fn mariadb() -> Option<Self> {
        Self::mariadb_with("")
    }

    pub(crate) fn mariadb_with(options: &str) -> Option<Self> {
        let install = "--no-defaults --datadir=DIRECTORY/data --auth-root-authentication-method=normal --skip-test-db";
        Self::with_shop(
            ("mariadb-install-db", install),
            "/usr/sbin/mariadbd",
            &format!("--binlog-format=ROW {options}"),
        )
    }

    pub(crate) fn mysql() -> Option<Self> {
        Self::mysql_with("")
    }

    pub(crate) fn mysql_with(options: &str) -> Option<Self> {
        let install =
            "--no-defaults --user=root --datadir=DIRECTORY/data --initialize-insecure --innodb-redo-log-capacity=8M";
        let own = "--user=root --mysqlx=OFF --sql-mode= --innodb-redo-log-capacity=8M --performance-schema=OFF";
        Self::with_shop((MYSQL, install), MYSQL, &format!("{own} {options}"))
    }

    /// With a row binlog and a database `shop`. The user has the privileges that the manual asks for. The zone is UTC,
    /// or Chicago's if the options say `--default-time-zone=SYSTEM`.
    fn with_shop(install: (&str, &str), program: &str, options: &str) -> Option<Self> {
        let options = format!(
            "--no-defaults --datadir=DIRECTORY/data --socket=DIRECTORY/socket --bind-address=127.0.0.1 --port=PORT
             --character-set-server=utf8mb4 --default-time-zone=+00:00 --log-bin=binlog --server-id=1 {options}"
        );
        let database = Self::start(install, (program, &options))?;
        database.wait_for("CREATE DATABASE shop");
        database.run("CREATE USER tester; GRANT SELECT ON shop.* TO tester; GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO tester");
        Some(database)
    }

    /// The file that vouches for its certificate.
    pub(crate) fn authority(&self) -> String {
        self.directory.path().join("authority.pem").display().to_string()
    }

    fn wait_for(&self, sql: &str) {
        let give_up = Instant::now() + Duration::from_secs(120);
        while let Err(error) = self.send(sql) {
            assert!(Instant::now() < give_up, "{error}");
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// Sends MariaDB SIGKILL, and starts it again.
    pub(crate) fn crash(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        self.process = self.command.spawn().unwrap();
        self.wait_for("SELECT 1");
    }

    /// MariaDB's client, at work on these statements.
    pub(crate) fn client(&self, sql: &str) -> Child {
        let mut script = tempfile::tempfile().unwrap();
        script.write_all(sql.as_bytes()).and_then(|()| std::io::Seek::rewind(&mut script)).unwrap();
        let options = [
            "--no-defaults",
            "--comments",
            "-uroot",
            "--default-character-set=utf8mb4",
            "-N",
            "-h",
            "127.0.0.1",
            "-P",
            &self.port.to_string(),
        ];
        Command::new("mariadb")
            .args(options)
            .stdin(script)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }

    fn send(&self, sql: &str) -> Result<String, String> {
        let output = self.client(sql).wait_with_output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim_end().replace('\t', " ");
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    pub(crate) fn try_run(&self, sql: &str) -> Result<String, String> {
        self.send(&format!("USE shop; {sql}"))
    }

    /// Gives a line for each row, with a space between its values.
    pub(crate) fn run(&self, sql: &str) -> String {
        self.try_run(sql).unwrap_or_else(|error| panic!("{sql}\n{error}"))
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
