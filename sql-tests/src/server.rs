//! A server process on free ports, with a data directory of its own.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;
use tokio_postgres::{Config, Error, NoTls};

use crate::{Client, tls};

pub struct Server {
    binary: PathBuf,
    pub arguments: Vec<String>,
    directory: TempDir,
    process: Option<Child>,
    /// Its variables, besides the test's own.
    pub variables: Vec<(&'static str, String)>,
    pub port: u16,
    /// Such as `http://127.0.0.1:8433`.
    pub http: String,
}

impl Server {
    pub const PASSWORD: &str = "correct: horse 'battery' é";

    /// `arguments` begin with the command, such as `serve`.
    pub fn start(binary: &str, arguments: &[&str]) -> Self {
        let mut server = Self::stopped(binary, arguments);
        server.resume();
        server
    }

    /// A server that has not run yet, so that its directory can be filled first.
    pub fn stopped(binary: &str, arguments: &[&str]) -> Self {
        let arguments = arguments.iter().map(|it| it.to_string()).collect();
        Self {
            binary: binary.into(),
            arguments,
            directory: TempDir::new().unwrap(),
            process: None,
            variables: vec![("HOPGATE_LOG", "error".into())],
            port: 0,
            http: String::new(),
        }
    }

    /// The same, with TLS and with [`Self::PASSWORD`] for `admin`.
    pub fn secured(mut self) -> Self {
        tls::issue(self.directory());
        let path = |name| self.directory.path().join(name).display().to_string();
        self.variables.extend([("HOPGATE_TLS_CERT", path("certificate.pem")), ("HOPGATE_TLS_KEY", path("key.pem"))]);
        self.variables.push(("HOPGATE_ADMIN_PASSWORD", Self::PASSWORD.into()));
        self
    }

    /// The certificate that clients of a secured server trust.
    pub fn authority(&self) -> PathBuf {
        self.directory().join("authority.pem")
    }

    pub fn process_id(&self) -> u32 {
        self.process.as_ref().expect("the server is running").id()
    }

    /// A place for a test's own files, beside the data directory.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.directory().join("data")
    }

    /// Starts the process, and waits until it serves.
    pub fn resume(&mut self) {
        let mut command = Command::new(&self.binary);
        let role = self.arguments[0].as_str();
        command.args(&self.arguments);
        // Others know where a manager or a scheduler was.
        let listen = format!("127.0.0.1:{}", if role == "scheduler" { self.port } else { 0 });
        let http = self.http.split_once("//").filter(|_| role == "manager").map_or("127.0.0.1:0", |it| it.1);
        command.env("HOPGATE_LISTEN", listen).env("HOPGATE_HTTP", http).env("HOPGATE_DATA_DIR", self.data_dir());
        if self.variables.iter().any(|(key, value)| *key == "HOPGATE_LOG" && value != "error") {
            command.stderr(std::fs::File::create(self.directory().join("log")).unwrap());
        }
        let process = self.process.insert(command.envs(self.variables.clone()).stdout(Stdio::piped()).spawn().unwrap());
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines().skip(1).map(Result::unwrap);
        for line in (0..if role == "scheduler" { 1 } else { 2 }).map(|_| lines.next().expect("the server starts")) {
            match line.trim().split_once(':').unwrap() {
                ("SQL" | "Scheduler", rest) => self.port = rest.rsplit([' ', ':']).next().unwrap().parse().unwrap(),
                ("REST" | "Metrics", rest) => {
                    self.http = rest.trim().split("/api").next().unwrap().trim_end_matches("/metrics").into()
                }
                _ => {}
            }
        }
    }

    /// Such as `STOP` or `CONT`.
    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("sh")
                .args(["-c", "kill -s \"$0\" \"$1\"", name, &self.process_id().to_string()])
                .status()
                .unwrap()
                .success()
        );
    }

    /// Sends SIGTERM, and checks that the server ends cleanly.
    pub fn stop(&mut self) {
        self.signal("TERM");
        assert!(self.process.take().unwrap().wait().unwrap().success(), "the server did not stop cleanly");
    }

    /// Sends SIGKILL.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    pub fn restart(&mut self) {
        self.stop();
        self.resume();
    }

    pub async fn connect(&self) -> Client {
        Client::connect(self.port, "").await.unwrap()
    }

    /// Over TLS, if the server is secured.
    pub async fn log_in(&self, role: &str, password: &str) -> Result<Client, Error> {
        let socket = tokio::net::TcpStream::connect(("127.0.0.1", self.port)).await.unwrap();
        let mut config = Config::new();
        config.user(role).password(password).ssl_mode(tokio_postgres::config::SslMode::Disable);
        if self.authority().exists() {
            let (driver, connection) = config.connect_raw(tls::encrypt(socket, &self.authority()).await, NoTls).await?;
            return Ok(Client::over(driver, connection));
        }
        config.connect_raw(socket, NoTls).await.map(|(driver, connection)| Client::over(driver, connection))
    }

    /// A client program, with the variables by which libpq finds this server.
    pub fn program(&self, name: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(name);
        command.envs([
            ("PGHOST", "127.0.0.1"),
            ("PGPORT", &self.port.to_string()),
            ("PGUSER", "test"),
            ("PGDATABASE", "hopgate"),
        ]);
        if self.authority().exists() {
            command.envs([
                ("PGHOST", "localhost"),
                ("PGUSER", "admin"),
                ("PGPASSWORD", Self::PASSWORD),
                ("PGSSLMODE", "verify-full"),
            ]);
            command.env("PGSSLROOTCERT", self.authority());
        }
        command.current_dir(self.directory());
        command
    }

    /// Runs psql with these arguments, and gives what it printed to standard output and error.
    pub fn psql(&self, arguments: &[&str]) -> (String, String) {
        let output = self.program("psql").arg("-X").args(arguments).output().expect("psql is installed");
        (String::from_utf8_lossy(&output.stdout).into(), String::from_utf8_lossy(&output.stderr).into())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
