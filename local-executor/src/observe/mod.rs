//! What operators see: metrics, the query log, statuses and system tables.
//!
//! `query_log` records statements, and `status` gathers the state of objects. `system_tables` presents both to SQL, and
//! `monitoring` to the REST API.

mod metrics;
mod monitoring;
mod query_log;
mod status;
pub(crate) mod system_tables;

pub use query_log::QueryHandle;
pub(crate) use query_log::{PlanningPath, QueryLog, QueryRecord};
