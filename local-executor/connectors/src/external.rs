//! A table with a connector.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::SchemaRef;
use hopgate_exec::unblocked;
use hopgate_tables::{Batches, Table};
use hopgate_types::time::now;
use hopgate_types::{Clock, ResolvedTable, Result, SqlError, shown_option};
use parking_lot::RwLock;

use crate::columns::{Columns, Origin};
use crate::extent::Reader;
use crate::options::{Given, invalid};
use crate::{
    CONNECTOR, Head, LogFeed, LogPosition, Memo, Part, Sink, Takes, Wanted, datagen, delta, files, jdbc, kafka,
    mysql_cdc, print,
};

/// Where a table's rows are.
#[derive(Debug, Clone)]
pub enum Storage {
    Managed(Arc<Table>),
    External(Arc<External>),
}

fn unreadable() -> SqlError {
    SqlError::unsupported("reading a table whose connector is only a sink")
}

fn unwritable() -> SqlError {
    SqlError::unsupported("writing to a table whose connector is only a source")
}

pub(crate) fn unprojectable_changes() -> SqlError {
    SqlError::unsupported("a projection on a changelog")
        .with_hint("Let a job copy it into a table with a PRIMARY KEY, and project that.")
}

pub(crate) trait Connector: Send + Sync {
    /// What it holds now, and how to read that. It blocks, for some seconds at most if nothing answers.
    fn probe(self: Arc<Self>) -> Result<(Vec<Part>, Arc<dyn Reader>)> {
        Err(unreadable())
    }

    /// The same for a job, which goes through a table's versions if that has them.
    fn probe_version(self: Arc<Self>, _: Wanted) -> Result<(Vec<Part>, Arc<dyn Reader>)> {
        self.probe()
    }

    fn keep_in(&self, _: Memo) {}

    /// At least the rows that have these values in these columns, if it can search for them.
    fn find(self: Arc<Self>, _: &SchemaRef, _: &[(usize, ArrayRef)]) -> Option<Result<Batches>> {
        None
    }

    fn follow(self: Arc<Self>, _: SchemaRef, _from: Option<LogPosition>, _is_endless: bool) -> Result<LogFeed> {
        Err(SqlError::internal("a table has no binlog"))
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
pub(crate) struct Traits {
    /// Its parts grow at one end and expire at the other. Otherwise each comes and goes whole.
    pub(crate) is_log: bool,
    /// How often a projection looks for new rows.
    pub(crate) interval: Duration,
    /// A part of a log that has been quiet for so long no longer holds the watermark back.
    pub(crate) idle_timeout: Option<Duration>,
    /// Whatever decides which rows the same bytes give.
    pub(crate) reading: String,
    pub(crate) watermark: Option<Clock>,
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
    pub(crate) is_binlog: bool,
    /// The same part may give its rows in another order.
    pub(crate) is_unordered: bool,
    pub(crate) is_searched: bool,
    pub(crate) is_only_written: bool,
    pub(crate) takes: Option<Takes>,
    pub(crate) record_columns: Vec<String>,
    pub(crate) slot_group: Option<String>,
    pub(crate) zipper: Option<Arc<Table>>,
    /// If another process can read the same rows by it, and it holds no secret.
    pub(crate) portable: Option<Arc<ResolvedTable>>,
}

impl Traits {
    pub(crate) fn only_written(takes: Takes) -> Self {
        Self { takes: Some(takes), is_only_written: true, unprojectable: Some(unreadable()), ..Self::default() }
    }
}

/// ALTER TABLE changes it in place, so that its projections follow.
pub struct External(RwLock<(Arc<dyn Connector>, Arc<Traits>)>);

impl std::fmt::Debug for External {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("External")
    }
}

impl External {
    /// Checks a table's options. Nothing is read yet.
    pub fn new(definition: &ResolvedTable) -> Result<Self> {
        let name = definition.options.get(CONNECTOR).map_or("", String::as_str);
        let (given, columns) = (Given::new(name, &definition.options), Columns::new(definition));
        let record_columns = columns.with(&Origin::Record).iter().map(|it| it.name().clone()).collect();
        let (connector, traits) = match name {
            "filesystem" => files::connect(&given, columns),
            "kafka" | "bsql-kafka" => kafka::connect(&given, columns, &definition.primary_key),
            "upsert-kafka" => kafka::connect_upserts(&given, &columns, &definition.primary_key),
            "delta" => delta::connect(&given, columns),
            "jdbc" => jdbc::connect(&given, &columns),
            "mysql-cdc" => mysql_cdc::connect(&given, &columns),
            "datagen" => datagen::connect(&given, &columns),
            "print" | "bsql-log" | "blackhole" => print::connect(&given, name != "blackhole"),
            #[cfg(feature = "hudi")]
            "hudi" => crate::hudi::connect(&given, &columns, definition),
            #[cfg(not(feature = "hudi"))]
            "hudi" => Err(SqlError::unsupported("in this build, the connector \"hudi\"").with_hint(
                "Install protobuf-compiler and libprotobuf-dev, and run cargo build --release --features hudi.",
            )),
            unknown => Err(invalid(format!("unknown connector \"{unknown}\"")).suggesting(
                unknown,
                [
                    "filesystem",
                    "kafka",
                    "upsert-kafka",
                    "delta",
                    "hudi",
                    "jdbc",
                    "mysql-cdc",
                    "datagen",
                    "print",
                    "blackhole",
                ],
            )),
        }?;
        let slot_group = given.get("slot-group").map(|name| name.replace(char::is_control, " "));
        let stays = |(key, value): (&String, &String)| {
            key.ends_with("ignore-parse-errors") || shown_option(key, value) != *value
        };
        let is_portable = matches!(name, "filesystem" | "delta") && !definition.options.iter().any(stays);
        let portable = is_portable.then(|| Arc::new(definition.clone()));
        given
            .finish()
            .map(|()| Self::with(connector, Traits { slot_group, portable, record_columns, ..traits }, definition))
    }

    pub(crate) fn with(connector: Arc<dyn Connector>, traits: Traits, definition: &ResolvedTable) -> Self {
        let watermark = definition.watermark.clone();
        Self(RwLock::new((connector, Arc::new(Traits { watermark, ..traits }))))
    }

    pub fn keep_in(&self, memo: Memo) {
        self.parts().0.keep_in(memo);
    }

    /// The columns that come from its records.
    pub fn record_columns(&self) -> Vec<String> {
        self.0.read().1.record_columns.clone()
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

    /// Asks the source whether rows may go in a way that no head shows.
    pub async fn check_followable(&self) -> Result<()> {
        let connector = self.0.read().0.clone();
        self.check_projectable()?;
        unblocked(move || connector.check_followable()).await
    }

    pub(crate) fn parts(&self) -> (Arc<dyn Connector>, Arc<Traits>) {
        self.0.read().clone()
    }

    /// Whether its parts grow at one end and expire at the other.
    pub fn is_log(&self) -> bool {
        self.0.read().1.is_log
    }

    /// Whether, as a stream, its rows may take back earlier ones.
    pub fn is_changelog(&self) -> bool {
        self.0.read().1.is_changelog
    }

    /// Whether a job reads it by [`Self::follow`], and not by its head.
    pub fn is_binlog(&self) -> bool {
        self.0.read().1.is_binlog
    }

    /// With no position it begins as its options say. Unless it `is_endless`, it gives a snapshot and ends.
    pub fn follow(&self, schema: SchemaRef, from: Option<LogPosition>, is_endless: bool) -> Result<LogFeed> {
        self.parts().0.follow(schema, from, is_endless)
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

    /// Whether a part that goes means that its rows were deleted.
    pub fn removes_rows(&self) -> bool {
        self.0.read().1.removes_rows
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

    pub fn takes(&self) -> Result<Takes> {
        self.0.read().1.takes.ok_or_else(unwritable)
    }

    /// To write the same rows again under the same label doubles no file.
    pub fn sink(&self, label: &str) -> Result<Box<dyn Sink>> {
        self.parts().0.sink(label)
    }

    /// Fails if its parts are changes, and not rows.
    pub async fn head_of_batch(&self) -> Result<Arc<Head>> {
        if self.is_changelog() && self.is_log() {
            return Err(SqlError::unsupported("a batch query of a changelog").with_hint(
                "SET 'execution.runtime-mode' = 'streaming', or let a job copy it into a table with a PRIMARY KEY.",
            ));
        }
        self.head().await
    }

    pub async fn head(&self) -> Result<Arc<Head>> {
        self.head_for_job(None).await
    }

    pub async fn head_for_job(&self, wanted: Option<Wanted>) -> Result<Arc<Head>> {
        let ((connector, traits), at) = (self.parts(), now());
        let probe = move || match wanted {
            Some(wanted) => connector.probe_version(wanted),
            None => connector.probe(),
        };
        let (parts, reader) = unblocked(probe).await?;
        Ok(Arc::new(Head { parts, at, reader, traits, skipped: Arc::default() }))
    }
}
