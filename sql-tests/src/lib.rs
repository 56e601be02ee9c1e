//! Drives a real Hopgate over the wire, for the tests in `tests/`.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a harness fails a test by panicking")]

mod client;
mod deployment;
pub mod differential;
mod disk;
pub mod judge;
mod server;
pub mod slt;
pub mod tls;

pub use client::{Client, Row, eventually};
pub use deployment::{Ballista, Deployment};
pub use disk::{Disk, Trouble};
pub use server::Server;
