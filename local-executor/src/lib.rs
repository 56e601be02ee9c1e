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

mod auth;
mod catalog;
mod ddl;
mod deployment;
mod engine;
mod jobs;
mod observe;
mod query;
mod session;
mod write;

pub use auth::Verifier;
pub use deployment::{DirectoryLocks, manager_error};
pub use engine::{Engine, EngineConfig, ProcessRole, restore};
pub use observe::QueryHandle;
pub use query::{ResultColumn, ResultStream};
pub use session::{ClientWait, Description, Login, Outcome, Session, StatementWatch, TransactionState};
