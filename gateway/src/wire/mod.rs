//! The Postgres wire protocol, built on pgwire's message types. Start at `connection::run`. `startup` and `scram` log a
//! client in, `extended` serves prepared statements, and `results` sends rows.
//!
//! The loop around those messages is our own, because pgwire's handlers buffer a whole result in
//! the extended protocol and cannot cancel a query once its rows have begun to flow.

mod channel;
mod connection;
mod copy_in;
mod copy_out;
mod cursors;
mod extended;
mod results;
mod scram;
mod startup;

pub(crate) use connection::{read, run};
