//! [`ExternalTable`]: the handle through which queries, projections and jobs use a table that has a connector.

use std::sync::Arc;
use std::time::Duration;

use hopgate_exec::spawn_blocking;
use hopgate_formats::{CONNECTOR, OptionReader};
use hopgate_tables::Table;
use hopgate_types::time::now;
use hopgate_types::{ResolvedTable, Result, SqlError, shown_option};
use parking_lot::RwLock;

use crate::columns::{ColumnOrigin, ExternalColumns};
use crate::connector::{Capabilities, Connector, unreadable, unwritable};
use crate::registry::{ConnectorRequest, connect};
use crate::{
    ChangePosition, ChangeStream, ConnectorMemo, FollowRequest, Sink, SinkMode, SourceSnapshot, WantedVersion,
};

/// Where a table's rows are.
#[derive(Debug, Clone)]
pub enum Storage {
    Managed(Arc<Table>),
    External(Arc<ExternalTable>),
}

/// A table with a connector. ALTER TABLE changes it in place, so that its projections follow.
pub struct ExternalTable(RwLock<(Arc<dyn Connector>, Arc<Capabilities>)>);

impl std::fmt::Debug for ExternalTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("External")
    }
}

impl ExternalTable {
    /// Checks a table's options. Nothing is read yet.
    pub fn new(definition: &ResolvedTable) -> Result<Self> {
        let name = definition.options.get(CONNECTOR).map_or("", String::as_str);
        let (options, tuning_options) = crate::tuning::set_aside(name, &definition.options);
        let (given, columns) = (OptionReader::new(name, &options), ExternalColumns::new(definition));
        let record_columns = columns.with(&ColumnOrigin::Record).iter().map(|it| it.name().clone()).collect();
        let (connector, capabilities) =
            connect(name, ConnectorRequest { options: &given, columns, table: definition })?;
        let slot_group = given.get("slot-group").map(|name| name.replace(char::is_control, " "));
        let idle_timeout = given.duration("scan.watermark.idle-timeout")?;
        let stays = |(key, value): (&String, &String)| {
            key.ends_with("ignore-parse-errors") || shown_option(key, value) != *value
        };
        let is_portable = capabilities.can_be_portable && !definition.options.iter().any(stays);
        let portable = is_portable.then(|| Arc::new(definition.clone()));
        given.finish().map(|()| {
            Self::with(
                connector,
                Capabilities { idle_timeout, slot_group, portable, record_columns, tuning_options, ..capabilities },
                definition,
            )
        })
    }

    pub(crate) fn with(connector: Arc<dyn Connector>, capabilities: Capabilities, definition: &ResolvedTable) -> Self {
        let watermark = definition.watermark.clone();
        Self(RwLock::new((connector, Arc::new(Capabilities { watermark, ..capabilities }))))
    }

    pub fn keep_in(&self, memo: ConnectorMemo) {
        self.connector().0.keep_in(memo);
    }

    /// The columns that come from its records.
    pub fn record_columns(&self) -> Vec<String> {
        self.0.read().1.record_columns.clone()
    }

    /// The options that it was given and that only tune Flink's own runtime.
    pub fn tuning_options(&self) -> Vec<String> {
        self.0.read().1.tuning_options.clone()
    }

    pub fn become_like(&self, other: &Self) {
        let changed = other.0.read().clone();
        *self.0.write() = changed;
    }

    pub fn interval(&self) -> Duration {
        self.0.read().1.interval
    }

    pub fn check_projectable(&self) -> Result<()> {
        self.0.read().1.unprojectable.clone().map_or(Ok(()), Err)
    }

    /// Fails if no projection can be kept on the table, or if rows may vanish without a source snapshot showing it.
    pub async fn check_no_hidden_deletes(&self) -> Result<()> {
        let connector = self.0.read().0.clone();
        self.check_projectable()?;
        spawn_blocking(move || connector.check_no_hidden_deletes()).await
    }

    pub(crate) fn connector(&self) -> (Arc<dyn Connector>, Arc<Capabilities>) {
        self.0.read().clone()
    }

    /// Whether its splits grow at one end and expire at the other.
    pub fn is_log(&self) -> bool {
        self.0.read().1.is_log
    }

    /// Whether, as a stream, its rows may retract earlier ones.
    pub fn is_changelog(&self) -> bool {
        self.0.read().1.is_changelog
    }

    /// Whether a change replaces or deletes the row of its PRIMARY KEY, without saying what that row was.
    pub fn is_upsert(&self) -> bool {
        self.0.read().1.is_upsert
    }

    /// Whether a job reads it by [`Self::follow`], and not by source snapshots.
    pub fn is_change_stream(&self) -> bool {
        self.0.read().1.is_change_stream
    }

    pub fn follow(&self, request: FollowRequest) -> Result<ChangeStream> {
        request.from.iter().try_for_each(ChangePosition::check_resumable)?;
        self.connector().0.follow(request)
    }

    /// Frees whatever the source keeps for a job that has been dropped.
    pub async fn release(&self, job: ConnectorMemo) -> Result<()> {
        let connector = self.connector().0;
        spawn_blocking(move || connector.release(&job)).await
    }

    /// Whether a job follows it for ever.
    pub fn is_endless(&self) -> bool {
        self.0.read().1.is_endless
    }

    /// Whether a batch query comes to its end.
    pub fn has_end(&self) -> bool {
        !self.0.read().1.lacks_end
    }

    /// The most rows that a job is to read in a second.
    pub fn rate(&self) -> Option<u64> {
        self.0.read().1.rate
    }

    /// Whether a split that vanishes means that its rows were deleted.
    pub fn removes_rows(&self) -> bool {
        self.0.read().1.removes_rows
    }

    pub fn idle_timeout(&self) -> Option<Duration> {
        self.0.read().1.idle_timeout
    }

    pub fn is_unordered(&self) -> bool {
        self.0.read().1.is_unordered
    }

    pub fn slot_group(&self) -> Option<String> {
        self.0.read().1.slot_group.clone()
    }

    pub fn check_readable(&self) -> Result<()> {
        if self.0.read().1.is_only_written { Err(unreadable()) } else { Ok(()) }
    }

    pub fn takes(&self) -> Result<SinkMode> {
        self.0.read().1.takes.ok_or_else(unwritable)
    }

    /// Opens a sink. Writing the same rows again under the same label duplicates no file.
    pub fn sink(&self, label: &str) -> Result<Box<dyn Sink>> {
        self.connector().0.sink(label)
    }

    /// The source snapshot for a batch query. Fails if the splits hold changes instead of rows.
    pub async fn snapshot_for_batch(&self) -> Result<Arc<SourceSnapshot>> {
        if self.is_changelog() && self.is_log() {
            return Err(SqlError::unsupported("a batch query of a changelog").with_hint(
                "SET 'execution.runtime-mode' = 'streaming', or let a job copy it into a table with a PRIMARY KEY.",
            ));
        }
        self.source_snapshot().await
    }

    pub async fn source_snapshot(&self) -> Result<Arc<SourceSnapshot>> {
        self.snapshot_for_job(None).await
    }

    pub async fn snapshot_for_job(&self, wanted: Option<WantedVersion>) -> Result<Arc<SourceSnapshot>> {
        let ((connector, capabilities), at) = (self.connector(), now());
        let probe = move || match wanted {
            Some(wanted) => connector.probe_version(wanted),
            None => connector.probe(),
        };
        let (splits, reader) = spawn_blocking(probe).await?;
        Ok(Arc::new(SourceSnapshot { splits, at, reader, capabilities, skipped: Arc::default() }))
    }
}
