//! What the REST API sends and receives, and what it needs from the engine.

use std::collections::BTreeMap;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Options to set. An option that is `null` goes back to its default.
pub type Options = BTreeMap<String, Option<String>>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewProjection {
    /// As SQL spells it, with or without a schema.
    pub name: String,
    pub sql: String,
    #[serde(default)]
    pub options: BTreeMap<String, String>,
}

/// A row of `sys.projections`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ProjectionStatus {
    pub name: String,
    pub schema_name: String,
    pub source: Option<String>,
    pub state: String,
    pub watermark: Option<String>,
    pub lag_seconds: Option<f64>,
    pub complete_from: Option<String>,
    pub time_zone: String,
    pub hits: i64,
    pub bytes: i64,
    pub error: Option<String>,
    /// How many malformed records `ignore-parse-errors` has kept out of it.
    pub skipped: i64,
    pub slice: Option<String>,
    pub options: BTreeMap<String, String>,
    pub location: String,
    pub sql: String,
    /// The queries that no projection answered, and of which it came nearest.
    pub misses: i64,
    /// Over the hits of queries that have also run with no projection, by the time of their last such run.
    pub seconds_saved: Option<f64>,
    pub upkeep_seconds: f64,
    pub max_lag_seconds: Option<f64>,
    /// While it backfills, about how much of that is done, from 0 to 1.
    pub backfilled: Option<f64>,
    /// The one that holds its lease, if the roles are separate.
    pub executor: Option<String>,
    /// Whether `projections.auto` has made it, and may retire it.
    #[serde(default)]
    pub automatic: bool,
}

/// A projection's lag, and its hits so far, at one moment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Sample {
    /// In RFC 3339.
    pub at: String,
    pub lag_seconds: Option<f64>,
    pub hits: i64,
}

/// A row of `EXPLAIN REWRITE`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    pub projection: Option<String>,
    pub reason: String,
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Suspend,
    Resume,
    Refresh,
    Rebuild,
}

impl Action {
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Suspend => "suspend",
            Self::Resume => "resume",
            Self::Refresh => "refresh",
            Self::Rebuild => "rebuild",
        }
    }
}

/// An error, as RFC 9457 problem details.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{detail}")]
pub struct Problem {
    pub status: u16,
    pub title: String,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sqlstate: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
}

impl Problem {
    pub fn new(status: u16, detail: impl Into<String>) -> Self {
        let title = axum::http::StatusCode::from_u16(status).ok().and_then(|status| status.canonical_reason());
        Self { status, title: title.unwrap_or("Error").into(), detail: detail.into(), sqlstate: None, hint: None }
    }
}

/// The engine's side of the API, as one role may use it.
#[async_trait]
pub trait Projections: Send + Sync {
    async fn list(&self) -> Result<Vec<ProjectionStatus>, Problem>;
    async fn get(&self, name: &str) -> Result<ProjectionStatus, Problem>;
    async fn create(&self, projection: NewProjection) -> Result<ProjectionStatus, Problem>;
    async fn change(&self, name: &str, options: Options) -> Result<ProjectionStatus, Problem>;
    async fn act(&self, name: &str, action: Action) -> Result<ProjectionStatus, Problem>;
    async fn remove(&self, name: &str) -> Result<(), Problem>;
    async fn history(&self, name: &str) -> Result<Vec<Sample>, Problem>;
    async fn explain(&self, sql: &str, settings: BTreeMap<String, String>) -> Result<Vec<Explanation>, Problem>;
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Change)]
pub(crate) struct ProjectionPatch {
    /// One that is `null` goes back to its default.
    #[schema(value_type = BTreeMap<String, Option<String>>)]
    pub(crate) options: Options,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Explain)]
pub(crate) struct ExplainRequest {
    pub(crate) sql: String,
    /// As SET takes them. They win over the role's.
    #[serde(default)]
    pub(crate) settings: BTreeMap<String, String>,
}
