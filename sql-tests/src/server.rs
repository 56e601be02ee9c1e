//! A server process on free ports, with a data directory of its own.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::Client;

pub struct Server {
    binary: PathBuf,
    arguments: Vec<String>,
    directory: TempDir,
    process: Option<Child>,
    pub port: u16,
    /// Such as `http://127.0.0.1:8433`.
    pub http: String,
}

impl Server {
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
            port: 0,
            http: String::new(),
        }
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
        command
            .args(&self.arguments)
            .args(["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--data-dir"])
            .arg(self.data_dir());
        let process = self.process.insert(command.env("HOPGATE_LOG", "error").stdout(Stdio::piped()).spawn().unwrap());
        let lines: Vec<_> =
            BufReader::new(process.stdout.take().unwrap()).lines().take(3).map(Result::unwrap).collect();
        let [_, sql, rest] = lines.as_slice() else { panic!("the server did not start: {lines:?}") };
        self.port = sql.rsplit(' ').next().unwrap().parse().unwrap();
        self.http = rest.rsplit(' ').next().unwrap().split("/api").next().unwrap().into();
    }

    /// Sends SIGTERM, and checks that the server ends cleanly.
    pub fn stop(&mut self) {
        let mut process = self.process.take().expect("the server is running");
        assert!(
            Command::new("sh").args(["-c", "kill -TERM \"$0\"", &process.id().to_string()]).status().unwrap().success()
        );
        assert!(process.wait().unwrap().success(), "the server did not stop cleanly");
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

    /// Runs psql with these arguments, and gives what it printed to standard output and error.
    pub fn psql(&self, arguments: &[&str]) -> (String, String) {
        let mut command = Command::new("psql");
        command.args(["-X", "-h", "127.0.0.1", "-U", "test", "-p", &self.port.to_string()]).args(arguments);
        let output = command.current_dir(self.directory()).output().expect("psql is installed");
        (String::from_utf8_lossy(&output.stdout).into(), String::from_utf8_lossy(&output.stderr).into())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
