//! Whether a projection answers a query and, if not, why. Every report of the outcome prints a [`Decision`].

use std::fmt;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, lit};
use hopgate_types::{Name, Notice, SqlError, SqlState, without_marks};

/// Why a projection was or was not used. Of two candidates, the one with the later variant came closer to being used.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Disabled,
    NoProjection,
    ShapeMismatch,
    NonDeterministic,
    FilterNotCovered,
    MissingKey,
    MissingAggregate,
    WindowMisaligned,
    Failed,
    PositionLost,
    OutOfRetention,
    Backfilling,
    LagExceeded,
    Costlier,
    Used,
}

impl Reason {
    /// Whether the projection's slices fit the query, whatever state they are in.
    pub fn fits(self) -> bool {
        self >= Self::Failed
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Disabled => "disabled",
            Self::NoProjection => "no_projection",
            Self::ShapeMismatch => "shape_mismatch",
            Self::NonDeterministic => "non_deterministic",
            Self::FilterNotCovered => "filter_not_covered",
            Self::MissingKey => "missing_key",
            Self::MissingAggregate => "missing_aggregate",
            Self::WindowMisaligned => "window_misaligned",
            Self::Failed => "failed",
            Self::PositionLost => "position_lost",
            Self::OutOfRetention => "out_of_retention",
            Self::Backfilling => "backfilling",
            Self::LagExceeded => "lag_exceeded",
            Self::Costlier => "costlier",
            Self::Used => "used",
        }
    }
}

/// The outcome of considering one projection for one aggregate.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Decision {
    pub projection: Option<Name>,
    pub reason: Reason,
    /// The reason as a sentence, with the figures.
    pub detail: String,
    pub hint: Option<String>,
}

impl Decision {
    pub(crate) fn new(reason: Reason, detail: impl Into<String>) -> Self {
        Self { projection: None, reason, detail: detail.into(), hint: None }
    }

    pub(crate) fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// The notice for a query that falls back to the base table.
    pub fn notice(&self) -> Notice {
        let message = match &self.projection {
            Some(name) => format!("projection \"{name}\" was not used: {}", self.reason),
            None => format!("no projection was used: {}", self.reason),
        };
        Notice { detail: Some(self.detail.clone()), hint: self.hint.clone(), ..Notice::new(message) }
    }

    /// The same report as an error, for when falling back is not allowed.
    pub fn error(&self) -> SqlError {
        let Notice { message, detail, hint, .. } = self.notice();
        SqlError { detail, hint, ..SqlState::ObjectNotInPrerequisiteState.error(message) }
    }
}

/// Why a step of the rewrite gave no result.
#[derive(Debug)]
pub(crate) enum Refusal {
    Declined(Decision),
    Broken(SqlError),
}

impl From<Decision> for Refusal {
    fn from(decision: Decision) -> Self {
        Self::Declined(decision)
    }
}

impl From<SqlError> for Refusal {
    fn from(error: SqlError) -> Self {
        Self::Broken(error)
    }
}

impl From<datafusion::error::DataFusionError> for Refusal {
    fn from(error: datafusion::error::DataFusionError) -> Self {
        Self::Broken(error.into())
    }
}

pub(crate) fn decline<T>(reason: Reason, detail: impl Into<String>) -> Result<T, Refusal> {
    Err(Decision::new(reason, detail).into())
}

/// Formats an expression for a message to the user.
pub(crate) fn shown(expr: &Expr) -> String {
    let readable = expr.clone().transform(|part| {
        let time = part.as_literal().filter(|value| value.data_type().is_temporal());
        let text = time.and_then(|time| time.cast_to(&DataType::Utf8).ok());
        Ok(text.map_or(Transformed::no(part), |text| Transformed::yes(lit(text))))
    });
    without_marks(&readable.as_ref().map_or(expr, |it| &it.data).human_display().to_string())
}
