//! Drives a real Hopgate over the wire, for the tests in `tests/`.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a harness fails a test by panicking")]

mod client;
pub mod differential;
mod server;
pub mod slt;
mod tls;

pub use client::{Client, Row, eventually};
pub use server::Server;
