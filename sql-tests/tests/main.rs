//! Every test of Hopgate. Each starts the real binary and talks to it as a user would.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a test fails by panicking")]

mod differential;
mod slt;

use std::path::PathBuf;

use hopgate_sql_tests::Server;

const BINARY: &str = env!("CARGO_BIN_EXE_hopgate");

#[allow(dead_code)]
fn serve() -> Server {
    Server::start(BINARY, &["serve"])
}

/// A path within the repository.
fn repository(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}
