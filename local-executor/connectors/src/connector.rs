//! The [`Connector`] trait, and the [`Capabilities`] by which a connector describes itself.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::SchemaRef;
use hopgate_tables::{Batches, Table};
use hopgate_types::{ResolvedTable, Result, SqlError, TimeColumn};

use crate::splits::SplitReader;
use crate::{ChangeStream, ConnectorMemo, FollowRequest, Sink, SinkMode, Split, WantedVersion};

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

/// An external table's source, sink, or both. A connector overrides only the methods that it supports.
pub(crate) trait Connector: Send + Sync {
    /// Lists the source's current splits, with a reader for them. It blocks, for seconds at most if nothing answers.
    fn probe(self: Arc<Self>) -> Result<(Vec<Split>, Arc<dyn SplitReader>)> {
        Err(unreadable())
    }

    /// Like [`Self::probe`], for a job that steps through the versions of a source that has them.
    fn probe_version(self: Arc<Self>, _: WantedVersion) -> Result<(Vec<Split>, Arc<dyn SplitReader>)> {
        self.probe()
    }

    /// Gives the connector a place for decisions that must outlast the process.
    fn keep_in(&self, _: ConnectorMemo) {}

    /// At least the rows that have these values in these columns, or `None` if the connector cannot search.
    fn find(self: Arc<Self>, _: &SchemaRef, _: &[(usize, ArrayRef)]) -> Option<Result<Batches>> {
        None
    }

    /// Streams a snapshot and then the changes. It is only for a connector with `is_change_stream`.
    fn follow(self: Arc<Self>, _: FollowRequest) -> Result<ChangeStream> {
        Err(SqlError::internal("a table has no change stream"))
    }

    /// Frees whatever the source keeps for a job that has been dropped. It blocks.
    fn release(&self, _job: &ConnectorMemo) -> Result<()> {
        Ok(())
    }

    /// Fails if rows may vanish without a probe showing it, as in a compacted topic. It blocks.
    fn check_no_hidden_deletes(&self) -> Result<()> {
        Ok(())
    }

    fn sink(self: Arc<Self>, _label: &str) -> Result<Box<dyn Sink>> {
        Err(unwritable())
    }
}

/// What a connector can do and how it behaves, given a table's options.
#[derive(Debug, Clone, Default)]
pub(crate) struct Capabilities {
    /// Whether splits grow at one end and expire at the other, as in Kafka. Otherwise each appears and vanishes whole.
    pub(crate) is_log: bool,
    /// How often a projection looks for new rows.
    pub(crate) interval: Duration,
    /// The table's own value for `table.exec.source.idle-timeout`.
    pub(crate) idle_timeout: Option<Duration>,
    /// A fingerprint of the settings that decide which rows the same bytes decode to.
    pub(crate) decoding_fingerprint: String,
    pub(crate) watermark: Option<TimeColumn>,
    /// Why no projection can be kept on the table, if none can.
    pub(crate) unprojectable: Option<SqlError>,
    /// Whether a job follows the source for ever.
    pub(crate) is_endless: bool,
    /// Whether even a batch query would never reach the source's end.
    pub(crate) lacks_end: bool,
    /// The most rows that a job reads in a second.
    pub(crate) rate: Option<u64>,
    /// Whether a split that vanishes means that its rows were deleted, and not just cleaned up.
    pub(crate) removes_rows: bool,
    /// Whether rows may retract earlier ones.
    pub(crate) is_changelog: bool,
    /// Whether a change replaces or deletes the row of its PRIMARY KEY, without saying what that row was.
    pub(crate) is_upsert: bool,
    pub(crate) is_change_stream: bool,
    /// Whether the same split may yield its rows in another order.
    pub(crate) is_unordered: bool,
    /// Whether a lookup join uses [`Connector::find`] instead of loading the whole table.
    pub(crate) is_searched: bool,
    pub(crate) is_only_written: bool,
    /// The changes that the sink accepts, or `None` if the table cannot be written.
    pub(crate) takes: Option<SinkMode>,
    pub(crate) record_columns: Vec<String>,
    pub(crate) tuning_options: Vec<String>,
    pub(crate) slot_group: Option<String>,
    pub(crate) zipper: Option<Arc<Table>>,
    /// Whether another process can read the same rows, given the same options.
    pub(crate) can_be_portable: bool,
    /// The definition to send to another process, if that can read the same rows by it and it holds no secret.
    pub(crate) portable: Option<Arc<ResolvedTable>>,
}

impl Capabilities {
    pub(crate) fn only_written(takes: SinkMode) -> Self {
        Self { takes: Some(takes), is_only_written: true, unprojectable: Some(unreadable()), ..Self::default() }
    }
}
