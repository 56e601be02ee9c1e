//! The local executor: Hopgate's engine behind one small interface.
//!
//! Here is the way of the headline query, a `SUM` over `HOP(5 min, 60 min)` for one key and window.
//!
//! 1. The gateway parses the text and hands the statement to its connection's [`Session`].
//! 2. `relations` plans it over the `objects` that the role has `access` to. The HOP stays as a logical node.
//! 3. `query` pins the table's projections and then its snapshot, and asks `hopgate_projections`
//!    to rewrite the aggregate. On the first run there is no projection, so the hint registers one
//!    (`ddl`) and the base table answers, sliced on the spot.
//! 4. Later the projection's slices answer, merged with the rows that it has not covered yet.
//!    `shortcuts` keeps that way in the `plan_cache`, so the next key or window skips steps 2 and 3.
//! 5. The batches stream back as [`Rows`], and `query_log` records the decision.
//!
//! Writes go through `write` into the `transaction`'s draft. `housekeeping` compacts and vacuums.
//! `streams` plans streaming queries for `hopgate_streaming`, and `jobs` runs those that write to a table.
//! `connections` and `admission` keep roles within their limits, and `catalogs` answers their tools.
//! `deployment` lets several processes share all this.
//! `advice` and `metrics` tell an operator what to make of it all.

mod access;
mod admission;
mod adoption;
mod advice;
mod catalogs;
mod connections;
mod ddl;
mod deployment;
mod directories;
mod distribution;
mod engine;
mod explain;
mod housekeeping;
mod inspect;
mod jobs;
mod metrics;
mod objects;
mod open_table;
mod parameters;
mod partitions;
mod password;
mod past;
mod plan_cache;
mod query;
mod query_log;
mod relations;
mod rows;
mod session;
mod shortcuts;
mod show;
mod status;
mod streams;
mod system_tables;
mod target;
mod tenure;
mod transaction;
mod write;
mod zipper;

pub use connections::{Waiting, Watch};
pub use deployment::manager_error;
pub use directories::Locks;
pub use engine::{Config, Engine, Part, restore};
pub use password::Verifier;
pub use query_log::QueryHandle;
pub use rows::{Column, Rows};
pub use session::{Description, Login, Outcome, Session};
pub use transaction::TransactionState;
