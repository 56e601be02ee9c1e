//! The `hopgate` binary: the command line, the Postgres wire and the REST API over one engine.

mod cli;
mod demo;
mod http;
mod listener;
mod server;
mod values;
mod wire;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Parser;
use hopgate_executor::sql::{Result, STACK_BYTES, SqlError};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing_subscriber::EnvFilter;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Every connection and background query may hold a thread while it waits for work on others. These are for that work.
const SPARE_THREADS: usize = 1024;

fn main() -> ExitCode {
    let command = cli::Cli::parse().command;
    let filter = EnvFilter::try_from_env("HOPGATE_LOG").unwrap_or_else(|_| EnvFilter::new("warn,hopgate=info"));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .init();
    match run(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("hopgate: {error}");
            error.detail.iter().chain(&error.hint).for_each(|line| eprintln!("{line}"));
            ExitCode::FAILURE
        }
    }
}

fn run(command: cli::Command) -> Result<()> {
    let (flags, is_demo) = match command {
        cli::Command::Serve(flags) => (flags, false),
        cli::Command::Demo(flags) => (flags, true),
    };
    let options = flags.resolve()?;
    // The usual limit of 1,024 open files is below what the connections alone may need. If it stays, some are refused.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let mut threads = tokio::runtime::Builder::new_multi_thread();
    threads
        .enable_all()
        .thread_stack_size(STACK_BYTES)
        .max_blocking_threads(options.engine.max_connections + http::MOST_UNDER_WAY + SPARE_THREADS);
    let runtime = threads.build().map_err(|error| SqlError::io("start the server's threads", &error))?;
    let outcome =
        runtime.block_on(async { tokio::spawn(server::run(options, is_demo)).await.map_err(SqlError::internal)? });
    runtime.shutdown_timeout(std::time::Duration::from_secs(5));
    outcome
}
