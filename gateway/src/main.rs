//! The `hopgate` binary: the command line, the Postgres wire protocol and the REST API over one engine.
//!
//! Start at `server::run`, which opens the engine and both ports. `wire` serves SQL clients, `http` serves REST and the
//! console, and `values` encodes values for both. `cli` and `options` hold the flags.

mod backup;
mod ballista;
mod cli;
mod demo;
mod http;
mod listener;
mod options;
mod server;
mod values;
mod wire;

use std::io::IsTerminal;
use std::process::ExitCode;

use hopgate_exec::{SPARE_THREAD_WAIT, STACK_BYTES};
use hopgate_heap::Allocator;
use hopgate_types::{Result, SqlError};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing_subscriber::EnvFilter;

use cli::Command;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// Each connection and background query may block a thread while it waits for other threads. These are kept for the
/// work that is waited for.
const SPARE_THREADS: usize = 1024;

fn main() -> ExitCode {
    match cli::parse().and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("hopgate: {error}");
            error.detail.iter().chain(&error.hint).for_each(|line| eprintln!("{line}"));
            ExitCode::FAILURE
        }
    }
}

fn run(mut command: Command) -> Result<()> {
    let flags = command.take_flags()?;
    let filter = EnvFilter::try_from_env("HOPGATE_LOG").unwrap_or_else(|_| EnvFilter::new("warn,hopgate=info"));
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    match flags.log_format.unwrap_or_default() {
        cli::LogFormat::Text => log.with_ansi(std::io::stderr().is_terminal()).init(),
        cli::LogFormat::Json => log.json().flatten_event(true).with_span_list(false).init(),
    }
    // The usual limit of 1,024 open files is too low for the connections alone. If raising it fails, some are refused.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let mut threads = tokio::runtime::Builder::new_multi_thread();
    threads
        .enable_all()
        .thread_stack_size(STACK_BYTES)
        .thread_keep_alive(SPARE_THREAD_WAIT)
        .max_blocking_threads(flags.max_connections.unwrap_or(500).min(10_000) + http::MOST_UNDER_WAY + SPARE_THREADS);
    let runtime = threads.build().map_err(|error| SqlError::io("start the server's threads", &error))?;
    let work = async move {
        match command {
            Command::Scheduler(_) => ballista::schedule(flags).await,
            Command::Worker(_) => ballista::work(flags).await,
            Command::Backup { file, .. } => backup::back_up(flags, &file).await,
            Command::Restore { file, .. } => backup::restore(&flags, &file),
            _ => server::run(flags.options(&command)?).await,
        }
    };
    let outcome = runtime.block_on(async { tokio::spawn(work).await.map_err(SqlError::internal)? });
    runtime.shutdown_timeout(std::time::Duration::from_secs(5));
    outcome
}
