//! What a connector implements, and what it says of itself.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::SchemaRef;
use hopgate_tables::{Batches, Table};
use hopgate_types::{ResolvedTable, Result, SqlError, TimeColumn};

use crate::splits::SplitReader;
use crate::{ChangePosition, ChangeStream, ConnectorMemo, Sink, SinkMode, Split, WantedVersion};

pub(crate) fn unreadable() -> SqlError {
    SqlError::unsupported("reading a table whose connector is only a sink")
}

pub(crate) fn unwritable() -> SqlError {
    SqlError::unsupported("writing to a table whose connector is only a source")
}

pub(crate) fn unprojectable_changes() -> SqlError {
    SqlError::unsupported("a projection on a changelog")
        .with_hint("Let a job copy it into a table with a PRIMARY KEY, and project that.")
}

pub(crate) trait Connector: Send + Sync {
    /// What it holds now, and how to read that. It blocks, for some seconds at most if nothing answers.
    fn probe(self: Arc<Self>) -> Result<(Vec<Split>, Arc<dyn SplitReader>)> {
        Err(unreadable())
    }

    /// The same for a job, which goes through a table's versions if that has them.
    fn probe_version(self: Arc<Self>, _: WantedVersion) -> Result<(Vec<Split>, Arc<dyn SplitReader>)> {
        self.probe()
    }

    fn keep_in(&self, _: ConnectorMemo) {}

    /// At least the rows that have these values in these columns, if it can search for them.
    fn find(self: Arc<Self>, _: &SchemaRef, _: &[(usize, ArrayRef)]) -> Option<Result<Batches>> {
        None
    }

    /// Its snapshot and its changes, for a connector that says it `is_change_stream`.
    fn follow(self: Arc<Self>, _: SchemaRef, _from: Option<ChangePosition>, _is_endless: bool) -> Result<ChangeStream> {
        Err(SqlError::internal("a table has no change stream"))
    }

    /// Fails if rows may go in a way that no probe shows. It blocks.
    fn check_followable(&self) -> Result<()> {
        Ok(())
    }

    fn sink(self: Arc<Self>, _label: &str) -> Result<Box<dyn Sink>> {
        Err(unwritable())
    }
}

/// What a connector is like, as its options say.
#[derive(Debug, Clone, Default)]
pub(crate) struct Capabilities {
    /// Its parts grow at one end and expire at the other. Otherwise each comes and goes whole.
    pub(crate) is_log: bool,
    /// How often a projection looks for new rows.
    pub(crate) interval: Duration,
    /// A part of a log that has been quiet for so long no longer holds the watermark back.
    pub(crate) idle_timeout: Option<Duration>,
    /// Whatever decides which rows the same bytes give.
    pub(crate) reading: String,
    pub(crate) watermark: Option<TimeColumn>,
    /// Why no projection can be kept on it.
    pub(crate) unprojectable: Option<SqlError>,
    /// A job follows it for ever.
    pub(crate) is_endless: bool,
    /// Not even a batch query comes to its end.
    pub(crate) lacks_end: bool,
    /// The most rows that a job reads in a second.
    pub(crate) rate: Option<u64>,
    /// A part that goes means that its rows were deleted, and not that they were cleared away.
    pub(crate) removes_rows: bool,
    /// Its rows may take back earlier ones.
    pub(crate) is_changelog: bool,
    pub(crate) is_change_stream: bool,
    /// The same part may give its rows in another order.
    pub(crate) is_unordered: bool,
    pub(crate) is_searched: bool,
    pub(crate) is_only_written: bool,
    pub(crate) takes: Option<SinkMode>,
    pub(crate) record_columns: Vec<String>,
    pub(crate) slot_group: Option<String>,
    pub(crate) zipper: Option<Arc<Table>>,
    /// Another process can read the same rows, given the same options.
    pub(crate) can_be_portable: bool,
    /// If another process can read the same rows by it, and it holds no secret.
    pub(crate) portable: Option<Arc<ResolvedTable>>,
}

impl Capabilities {
    pub(crate) fn only_written(takes: SinkMode) -> Self {
        Self { takes: Some(takes), is_only_written: true, unprojectable: Some(unreadable()), ..Self::default() }
    }
}
