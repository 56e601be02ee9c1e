//! The rows of the system tables, as the REST API gives them too.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A row of `sys.tables`. The counts are those of a managed table.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TableStatus {
    pub schema_name: String,
    pub name: String,
    pub connector: String,
    pub location: Option<String>,
    pub bytes: Option<i64>,
    pub rows: Option<i64>,
    pub files: Option<i64>,
    pub version: Option<i64>,
    pub owner: String,
    /// The last day of a zipper table that no job is still adding to, as `2022-08-01`.
    pub complete_through: Option<String>,
    /// Of a zipper table: the rows of all its days, which plain partitions would store.
    pub daily_rows: Option<i64>,
}

/// A row of `sys.projection_advice`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Advice {
    /// The statement to run.
    pub sql: String,
    /// The logged queries that it would help, and how long they took.
    pub queries: i64,
    pub seconds_spent: f64,
    /// `create`, `enable` or `drop`.
    pub kind: String,
    pub detail: String,
    /// The settings of those queries, under which to create the projection.
    pub time_zone: Option<String>,
    pub search_path: Option<String>,
    /// For a projection to create: its expected size, and how much of `seconds_spent` it would have saved.
    pub bytes: Option<i64>,
    pub seconds_saved: Option<f64>,
}

/// A row of `sys.projection_decisions`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct AutomaticDecision {
    #[schema(value_type = String, format = DateTime)]
    pub at: DateTime<Utc>,
    pub table_name: String,
    pub projection: String,
    /// `create`, `retire`, or `skip` for a projection that the budget has no room for, or that could not be created.
    pub action: String,
    pub reason: String,
    /// The projection's query.
    pub sql: String,
}

/// A line of a job's EXPLAIN.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct OperatorStatus {
    /// Its inputs follow it, one deeper.
    pub depth: usize,
    pub text: String,
    /// What it has given since the job was last started. Of operators that are chained, only the last counts.
    pub rows: Option<i64>,
}

/// A row of `sys.jobs`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct JobStatus {
    pub id: String,
    /// Its `pipeline.name`, or else its id.
    pub name: String,
    /// `starting`, `running`, `restarting`, `stopped`, `finished` or `failed`.
    pub state: String,
    pub rows_in: i64,
    pub rows_out: i64,
    pub late_rows: i64,
    pub watermark: Option<String>,
    pub error: Option<String>,
    /// How many malformed records `ignore-parse-errors` has passed over.
    pub skipped: i64,
    pub checkpoints: i64,
    pub owner: String,
    /// The directory of its state.
    pub location: String,
    pub sql: String,
    pub operators: Vec<OperatorStatus>,
    /// The one that holds its lease, if the roles are separate.
    pub executor: Option<String>,
}

/// A row of `sys.connections`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ConnectionStatus {
    /// What `pg_backend_pid()` gives on it.
    pub id: i32,
    pub role: String,
    pub client: String,
    #[schema(value_type = String, format = DateTime)]
    pub started_at: DateTime<Utc>,
    pub application_name: String,
    /// `active`, `idle`, `idle in transaction` or `idle in transaction (aborted)`.
    pub state: String,
    pub encrypted: bool,
}

/// A row of `sys.queries`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct QueryStatus {
    pub id: i64,
    pub role: String,
    /// Without its secrets.
    pub sql: String,
    /// `queued`, `running`, `finished`, `failed` or `cancelled`.
    pub state: String,
    #[schema(value_type = String, format = DateTime)]
    pub started_at: DateTime<Utc>,
    pub duration_ms: f64,
    pub rows: i64,
    /// How many malformed records `ignore-parse-errors` has passed over, among those that it read.
    pub skipped: i64,
    pub projection: Option<String>,
    pub reason: Option<String>,
    pub plan: Option<String>,
    pub error: Option<String>,
    pub sqlstate: Option<String>,
    /// None for a query that came over REST.
    pub connection_id: Option<i32>,
}

/// The role of a request, and what it may do with projections.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct RoleIdentity {
    pub role: String,
    pub is_superuser: bool,
    pub time_zone: String,
    /// The schemas in which it may create objects.
    pub creates_in: Vec<String>,
    /// The schema and the name of each projection that it may alter and drop.
    pub manages: Vec<(String, String)>,
}
