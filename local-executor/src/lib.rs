//! The local executor: Hopgate's engine behind one small interface. A process opens one [`Engine`], and each connection
//! runs its statements through a [`Session`]. Start reading at [`Session::execute`].
//!
//! The path of a typical query, a `SUM` over `HOP(5 min, 60 min)` for one key and window:
//!
//! 1. The gateway parses the text and hands the statement to its connection's [`Session`].
//! 2. `query::relations` resolves names against the catalog and checks privileges. The HOP stays a logical node.
//! 3. `query::decide` pins the table's projections and then its snapshot, and asks `hopgate_projections` to rewrite the
//!    aggregate. If no projection covers a subquery that a hint has marked, `ddl` creates one, and the base table
//!    answers meanwhile.
//! 4. Later runs read the projection's slices, merged with the tail: the rows that it does not cover yet. The query is
//!    compiled and kept in `query::plan_cache`, so the next key or window skips planning and rewriting.
//! 5. The batches stream back as a [`ResultStream`], and `observe::query_log` records the decision.
//!
//! The modules:
//!
//! - `engine`: the state that all sessions share, and its start and stop.
//! - `session`: statement dispatch, transactions, cancellation and admission control.
//! - `query`: planning and running queries.
//! - `write`: INSERT, UPDATE, DELETE and COPY FROM.
//! - `ddl`: changes to the catalog.
//! - `catalog`: the opened tables, views and projections, and background compaction and vacuum.
//! - `backup`: a consistent copy of a running server, and restoring one.
//! - `auth`: passwords and privileges.
//! - `jobs`: streaming queries and jobs, which `hopgate_streaming` runs.
//! - `observe`: the query log, metrics, system tables and projection advice.
//! - `deployment`: heartbeats, leases and locks, when several processes share a catalog and a warehouse.

mod advice;
mod auth;
mod backup;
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
pub use backup::{check_backup, restore};
pub use deployment::{DirectoryLocks, manager_error};
pub use engine::{Engine, EngineConfig, ProcessRole};
pub use observe::QueryHandle;
pub use query::{ResultColumn, ResultStream};
pub use session::{ClientWait, Description, Login, Outcome, Session, StatementWatch, TransactionState};
