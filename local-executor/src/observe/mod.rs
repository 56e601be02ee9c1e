//! What operators see: metrics, the query log, statuses, system tables and advice.

mod advice;
mod metrics;
mod monitoring;
mod query_log;
mod status;
pub(crate) mod system_tables;

pub(crate) use advice::Adviser;
pub use query_log::QueryHandle;
pub(crate) use query_log::{PlanningPath, QueryLog, QueryRecord};
