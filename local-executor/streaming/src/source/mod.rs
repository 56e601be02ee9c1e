//! Reads a table as a stream: its rows, the watermark before each row, and the position after them.
//!
//! [`StreamSource::open`] picks the reader: `log` for topics, `change_stream` for a database's changes, and `sequence`
//! for files and managed tables.

mod change_stream;
mod log;
mod sequence;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::logical_expr::{Expr, TableSource};
use hopgate_connectors::{ChangePosition, ConnectorMemo, FieldPaths, FollowRequest, Storage};
use hopgate_exec::{CompiledExpr, evaluate};
use hopgate_formats::RowKind;
use hopgate_types::{Result, SqlError};
use rayon::ThreadPool;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use uuid::Uuid;

use crate::changes::{Changes, batch_of, millis};
use crate::{END, START, Watermark};

/// How long a run rests when its sources have nothing.
pub(crate) const PAUSE: Duration = Duration::from_millis(20);
/// A thread stops decoding a split or morsel for this step once it has this many bytes.
const MORSEL_BYTES: usize = 8 << 20;

/// A table in the logical plan of a streaming query.
#[derive(Debug, Clone)]
pub struct StreamTable {
    pub id: Uuid,
    /// The id of the table in the catalog. If a hint has changed its options, `id` is another.
    pub declared: Uuid,
    pub name: String,
    pub storage: Storage,
    /// Its stored columns, and then its event time if it has one.
    pub schema: SchemaRef,
    /// The event time as an expression over the stored columns, and the watermark's delay in milliseconds.
    pub event_time: Option<(Expr, i64)>,
    /// The columns of its PRIMARY KEY, as the schema names them.
    pub key: Vec<String>,
}

impl TableSource for StreamTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}

/// The source that all scans of one table in a plan share.
#[derive(Clone)]
pub(crate) struct StreamSource {
    pub(crate) input: StreamTable,
    /// The stored columns that are read.
    pub(crate) schema: SchemaRef,
    /// The names of the columns in `schema`, followed by the event time's name.
    pub(crate) columns: Vec<String>,
    pub(crate) time: Option<(CompiledExpr, i64)>,
    pub(crate) paths: FieldPaths,
    /// Whether the source follows new data. If not, it ends with what the table holds at the start.
    pub(crate) is_endless: bool,
    pub(crate) step_rows: usize,
    /// A partition, or the whole source, that has been quiet for this long no longer holds the watermark back.
    pub(crate) idle_timeout: Option<Duration>,
    /// Whether the plan reads the watermark before each row, and not only before late ones.
    pub(crate) marks_every_row: bool,
}

/// What a source is opened with besides its position.
pub(crate) struct SourceContext {
    pub(crate) skipped: Arc<AtomicU64>,
    /// Threads of its own, on which it reads one step ahead.
    pub(crate) slot_group: Option<Arc<ThreadPool>>,
    /// See [`hopgate_connectors::FollowRequest`].
    pub(crate) job: Option<ConnectorMemo>,
    pub(crate) checkpointed: watch::Receiver<Option<ChangePosition>>,
}

/// How far a source has been read. This is a stored format: a new field needs a default.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SourcePosition {
    pub(crate) watermark: Watermark,
    offsets: log::Offsets,
    pub(crate) files: sequence::FileProgress,
    #[serde(rename = "binlog", default, skip_serializing_if = "Option::is_none")]
    pub(crate) change_position: Option<ChangePosition>,
}

impl Default for SourcePosition {
    fn default() -> Self {
        Self { watermark: START, offsets: Default::default(), files: Default::default(), change_position: None }
    }
}

/// The output of a source in one step.
pub(crate) struct SourceBatches {
    pub(crate) batches: Vec<Changes>,
    pub(crate) position: SourcePosition,
    /// Whether the source has more rows ready.
    pub(crate) is_busy: bool,
}

trait SourceReader: Send {
    /// Reads one step's rows and advances `position`, whose watermark is [`END`] after the last row.
    fn pull(&mut self, position: &mut SourcePosition) -> Result<Vec<Changes>>;

    /// Whether the reader has more rows ready, even if the last pull returned none.
    fn is_busy(&self) -> bool {
        false
    }
}

impl StreamSource {
    pub(crate) fn is_change_stream(&self) -> bool {
        matches!(&self.input.storage, Storage::External(table) if table.is_change_stream())
    }

    /// Puts the event time after the stored columns.
    fn timed(&self, batch: RecordBatch) -> Result<RecordBatch> {
        let time = self.time.as_ref().map(|(time, _)| evaluate(time, &batch)).transpose()?;
        batch_of(batch.columns().iter().cloned().chain(time).collect(), batch.num_rows())
    }

    /// Advances the watermark row by row, and records its value before each row if any row is late. The watermark
    /// follows `newest`, the latest time in the rows' own partition, but never passes `others`, that of the rest.
    fn marked(
        &self,
        batch: RecordBatch,
        kinds: Option<Arc<[RowKind]>>,
        newest: &mut i64,
        others: i64,
        watermark: &mut Watermark,
    ) -> Result<Changes> {
        let changes = Changes { kinds, ..Changes::inserts(batch) };
        let (Some((_, delay)), Some(times)) = (&self.time, changes.batch.columns().last()) else { return Ok(changes) };
        let (mut row_watermarks, mut has_late) = (Vec::with_capacity(changes.len()), false);
        for time in &millis(times)? {
            row_watermarks.push(*watermark);
            has_late |= time.is_some_and(|time| time <= *watermark);
            *newest = time.unwrap_or(START).min(END - 3).max(*newest);
            *watermark = others.min(*newest).saturating_sub(*delay).max(*watermark);
        }
        Ok(Changes { row_watermarks: (has_late || self.marks_every_row).then(|| row_watermarks.into()), ..changes })
    }

    pub(crate) fn open(self: &Arc<Self>, position: SourcePosition, context: SourceContext) -> Result<SourceHandle> {
        let SourceContext { skipped, slot_group, job, checkpointed } = context;
        let reader: Box<dyn SourceReader> = match &self.input.storage {
            Storage::External(table) if table.is_change_stream() => {
                let (schema, from) = (self.schema.clone(), position.change_position.clone());
                let stream =
                    table.follow(FollowRequest { schema, from, is_endless: self.is_endless, job, checkpointed })?;
                Box::new(change_stream::ChangeStreamReader::new(self.clone(), stream))
            }
            Storage::External(table) if table.is_log() => {
                Box::new(log::LogReader::new(self.clone(), table.clone(), skipped))
            }
            _ => Box::new(sequence::FileSequenceReader::new(self.clone(), skipped)),
        };
        let mut reader = SourceHandle(ReadMode::Inline(reader, Box::new(position)));
        let Some(pool) = slot_group else { return Ok(reader) };
        let (sender, receiver) = sync_channel(1);
        let work = move || {
            loop {
                let pull = pool.install(|| reader.pull(false));
                let is_idle = !matches!(&pull, Ok(Some(pull)) if pull.is_busy);
                if pull.transpose().is_some_and(|pull| sender.send(pull).is_err()) {
                    return;
                } else if is_idle {
                    std::thread::sleep(PAUSE);
                }
            }
        };
        std::thread::Builder::new().spawn(work).map_err(|error| SqlError::io("start a source's thread", &error))?;
        Ok(SourceHandle(ReadMode::Ahead(receiver)))
    }
}

/// An open source, which is read either within each step or ahead on its own threads.
pub(crate) struct SourceHandle(ReadMode);

enum ReadMode {
    Inline(Box<dyn SourceReader>, Box<SourcePosition>),
    Ahead(Receiver<Result<SourceBatches>>),
}

impl SourceHandle {
    /// Returns the source's next batches, or `None` if a source that reads ahead has nothing ready.
    pub(crate) fn pull(&mut self, waits: bool) -> Result<Option<SourceBatches>> {
        match &mut self.0 {
            ReadMode::Inline(reader, position) => {
                let batches = if position.watermark == END { Vec::new() } else { reader.pull(position)? };
                Ok(Some(SourceBatches {
                    is_busy: !batches.is_empty() || reader.is_busy(),
                    batches,
                    position: SourcePosition::clone(position),
                }))
            }
            ReadMode::Ahead(pulls) => match pulls.recv_timeout(if waits { 10 * PAUSE } else { Duration::ZERO }) {
                Ok(pull) => pull.map(Some),
                Err(RecvTimeoutError::Timeout) => Ok(None),
                Err(RecvTimeoutError::Disconnected) => Err(SqlError::internal("a source's thread has ended")),
            },
        }
    }
}
