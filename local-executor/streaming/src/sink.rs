//! Delivers a job's rows to its sink table.
//!
//! Rows are first written to an *outbox*, a file that is synced before its checkpoint is written and is delivered
//! after. So a table never shows a row that a restart would roll back, and a delivery that a crash has cut short is
//! repeated.

use std::cmp::Ordering;
use std::fs::File;
use std::io::{BufReader, BufWriter};
use std::path::PathBuf;
use std::sync::Arc;

use datafusion::arrow::array::{AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::compute::{filter_record_batch, interleave_record_batch, not};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use hopgate_connectors::{Sink, SinkMode, Storage};
use hopgate_exec::{BATCH_ROWS, RowCodec, block_in_place, bytes_of};
use hopgate_formats::RowKind;
use hopgate_tables::io::Location;
use hopgate_tables::{Fence, Table, WriteTransaction, conform};
use hopgate_types::{Result, SqlError, SqlState};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::changes::Changes;
use crate::plan::StreamOutput;
use crate::run::Checkpoint;
use crate::{Map, StateLocation, ZipperCalendar};

/// Upserts are reduced to the last change per key in chunks of this many bytes.
const NETTED_BYTES: usize = 32 << 20;
const LAST_WAIT: std::time::Duration = std::time::Duration::from_secs(2);

/// The table that a job writes.
#[derive(Clone)]
pub struct SinkTable {
    pub name: String,
    pub storage: Storage,
    /// All columns that are written. `key` names the columns of the PRIMARY KEY.
    pub schema: SchemaRef,
    pub key: Vec<String>,
    /// Set if the sink is a zipper table.
    pub calendar: Option<ZipperCalendar>,
    /// Fails for rows that the table cannot hold.
    pub check: Arc<dyn Fn(RecordBatch) -> Result<RecordBatch> + Send + Sync>,
    pub may_delete: Permission,
}

/// A privilege check that is repeated while a run lasts. It fails once the role has lost the privilege.
pub type Permission = Arc<dyn Fn() -> Result<()> + Send + Sync>;

impl SinkTable {
    pub(crate) fn files(&self) -> Option<&Arc<Table>> {
        if let Storage::Managed(table) = &self.storage { Some(table) } else { None }
    }

    pub(crate) fn takes(&self) -> Result<SinkMode> {
        match &self.storage {
            Storage::Managed(_) => Ok(if self.key.is_empty() { SinkMode::Inserts } else { SinkMode::Upserts }),
            Storage::External(table) => table.takes(),
        }
    }
}

fn failed(error: ArrowError) -> SqlError {
    match error {
        ArrowError::IoError(_, cause) => SqlError::io("use the job's outbox", &cause),
        other => crate::state::damaged(other),
    }
}

/// Collects a job's rows in an outbox, and commits each checkpoint's outbox to the sink.
pub(crate) struct SinkCommitter {
    job: Uuid,
    /// See [`suffix`].
    suffix: String,
    directory: PathBuf,
    /// With remote state, where a finished outbox is copied, so that another machine can deliver it.
    remote: Option<Location>,
    fence: Option<Arc<Fence>>,
    destination: SinkTable,
    /// The plan's output columns.
    given: SchemaRef,
    stop: CancellationToken,
    outbox: Option<StreamWriter<BufWriter<File>>>,
    /// The open sink of a table that has no delivery guarantee, and so needs no outbox.
    direct: Option<Box<dyn Sink>>,
}

/// What follows the names of a sink's outboxes and commits. That of a job's first sink is empty.
pub(crate) fn suffix(sink: usize) -> String {
    if sink == 0 { String::new() } else { format!(".{sink}") }
}

/// The name of a checkpoint's local outbox, without its suffix.
pub(crate) fn outbox_name(checkpoint: u64) -> String {
    format!("outbox-{checkpoint}.arrow")
}

impl SinkCommitter {
    /// `sink` is the index of `output` among those of the job.
    pub(crate) fn new(
        job: Uuid,
        home: &StateLocation,
        fence: Option<Arc<Fence>>,
        (sink, output): (usize, &StreamOutput),
        stop: CancellationToken,
    ) -> Result<Self> {
        let destination = output.destination.clone().ok_or_else(|| SqlError::internal("a job has no sink"))?;
        if let (Some(fence), Some(table)) = (&fence, destination.files()) {
            block_in_place(table.raise(fence))?;
        }
        let direct = match (&destination.storage, destination.takes()?) {
            (Storage::External(table), SinkMode::Unchecked) => Some(table.sink("")?),
            _ => None,
        };
        Ok(Self {
            job,
            suffix: suffix(sink),
            directory: home.directory.clone(),
            remote: home.remote.clone(),
            fence,
            destination,
            given: output.schema.clone(),
            stop,
            outbox: None,
            direct,
        })
    }

    fn local_outbox(&self, checkpoint: u64) -> PathBuf {
        self.directory.join(outbox_name(checkpoint) + &self.suffix)
    }

    /// Takes the rows of the step that has led to `progress`. They belong to the next checkpoint.
    pub(crate) fn push(&mut self, changes: &Changes, progress: &Checkpoint) -> Result<()> {
        let batch = conform(&(self.destination.check)(changes.named(&self.given)?)?, &self.destination.schema)?;
        if let Some(sink) = &mut self.direct {
            return sink.write(&batch, changes.kinds.as_deref());
        }
        let adds: BooleanArray = (0..changes.len()).map(|row| Some(changes.kind(row).adds())).collect();
        let days = self.destination.calendar.as_ref().map(|it| it.days(progress, changes.len())).transpose()?;
        let more: Vec<_> = days.into_iter().chain([Arc::new(adds) as _]).collect();
        let fields = more.iter().map(|it| Arc::new(Field::new("", it.data_type().clone(), false)));
        let (fields, columns) =
            (batch.schema_ref().fields().iter().cloned().chain(fields), [batch.columns(), &more].concat());
        let batch = RecordBatch::try_new(Arc::new(Schema::new(fields.collect::<Vec<_>>())), columns)?;
        let path = self.local_outbox(progress.number + 1);
        let writer = match &mut self.outbox {
            Some(writer) => writer,
            none => {
                let file = File::create(path).map_err(|error| failed(error.into()))?;
                none.insert(StreamWriter::try_new_buffered(file, batch.schema_ref()).map_err(failed)?)
            }
        };
        writer.write(&batch).map_err(failed)
    }

    /// Closes the outbox, if there is one, and makes it durable. A remote outbox's name is recorded in `progress`.
    pub(crate) fn finish_outbox(&mut self, progress: &mut Checkpoint) -> Result<()> {
        let Some(writer) = self.outbox.take() else { return Ok(()) };
        let file =
            writer.into_inner().map_err(failed)?.into_inner().map_err(|error| failed(error.into_error().into()))?;
        if let Some(remote) = &self.remote {
            // The name is unique, because an executor that has lost its lease may still write the same number.
            let name = progress
                .outbox
                .get_or_insert_with(|| format!("outbox-{}-{}.arrow", progress.number + 1, Uuid::new_v4().simple()));
            let name = &format!("{name}{}", self.suffix);
            let (mut copy, own) = (remote.join(name).create()?, File::open(self.local_outbox(progress.number + 1)));
            own.and_then(|mut own| std::io::copy(&mut own, &mut copy)).map_err(|error| failed(error.into()))?;
            return copy.finish().and_then(|_| remote.sync());
        }
        file.sync_all().map_err(|error| failed(error.into()))?;
        Location::Local(self.directory.clone()).sync()
    }

    /// Delivers the last checkpoint's outbox if that is still pending, and drops the rows written after the checkpoint.
    pub(crate) fn recover(&self, saved: &Checkpoint) -> Result<()> {
        let checkpoint = saved.number;
        Location::Local(self.local_outbox(checkpoint + 1)).remove()?;
        Location::Local(self.directory.clone()).sync()?;
        self.fetch(saved)?;
        let delivered = self
            .destination
            .files()
            .map(|table| block_in_place(table.transaction(&self.writer())))
            .transpose()?
            .flatten();
        match delivered.map(|number| number.cmp(&(checkpoint as i64))) {
            Some(Ordering::Equal) => self.clear(saved),
            Some(Ordering::Greater) => {
                self.fence
                    .iter()
                    .zip(self.destination.files())
                    .try_for_each(|(fence, table)| table.refresh_blocking().and_then(|()| table.check_fence(fence)))?;
                Err(SqlState::DataCorrupted
                    .error(format!("table \"{}\" has rows from after the job's last checkpoint", self.destination.name))
                    .with_hint("Restore the job's state and the warehouse from the same moment, or drop the job."))
            }
            _ => self.deliver(saved),
        }
    }

    /// Downloads the last checkpoint's outbox, and removes the other remote outboxes up to that checkpoint's number.
    fn fetch(&self, saved: &Checkpoint) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        for (name, _) in remote.entries()? {
            let number = name.strip_prefix("outbox-").and_then(|it| it.split_once('-')?.0.parse::<u64>().ok());
            match saved.outbox.as_ref().and_then(|own| name.strip_prefix(own)) {
                Some(suffix) if suffix == self.suffix => {
                    remote.join(&name).download(&self.local_outbox(saved.number))?
                }
                None if number.is_some_and(|number| number <= saved.number) => remote.join(&name).remove()?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Removes an outbox that has been delivered.
    fn clear(&self, saved: &Checkpoint) -> Result<()> {
        self.remote
            .iter()
            .zip(&saved.outbox)
            .try_for_each(|(remote, name)| remote.join(&format!("{name}{}", self.suffix)).remove())?;
        Location::Local(self.local_outbox(saved.number)).remove()
    }

    fn writer(&self) -> String {
        format!("hopgate-job-{}{}", self.job, self.suffix)
    }

    pub(crate) fn deliver(&self, saved: &Checkpoint) -> Result<()> {
        let (checkpoint, path) = (saved.number, self.local_outbox(saved.number));
        let file = match File::open(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => None,
            file => Some(file.map_err(|error| failed(error.into()))?),
        };
        let batches = file.map(|file| StreamReader::try_new(BufReader::new(file), None)).transpose().map_err(failed)?;
        let (has_rows, mut batches) =
            (batches.is_some(), batches.into_iter().flatten().map(|batch| batch.map_err(failed)).peekable());
        if let (Some(calendar), Storage::Managed(table)) = (&self.destination.calendar, &self.destination.storage) {
            let write_txn =
                calendar.write_txn(table, |write_txn| self.lock(write_txn), batches, saved)?.behind(self.fence.clone());
            if has_rows || ZipperCalendar::is_snapshot(saved) {
                block_in_place(write_txn.commit_once(self.writer(), checkpoint as i64))?
            } else {
                drop(block_in_place(write_txn.commit())?)
            }
            return self.clear(saved);
        } else if !has_rows {
            return Ok(());
        }
        let parts = std::iter::from_fn(|| batches.peek().is_some().then(|| self.next_part(&mut batches)));
        match &self.destination.storage {
            Storage::Managed(table) => self.write_table(table, parts, checkpoint)?,
            Storage::External(table) => {
                let mut sink = table.sink(&format!("{}-{checkpoint}{}", self.job, self.suffix))?;
                for part in parts {
                    let (rows, adds) = part?;
                    let kinds: Vec<_> =
                        adds.values().iter().map(|adds| if adds { RowKind::Insert } else { RowKind::Delete }).collect();
                    for start in (0..kinds.len()).step_by(BATCH_ROWS) {
                        let kinds = &kinds[start..kinds.len().min(start + BATCH_ROWS)];
                        sink.write(&rows.slice(start, kinds.len()), Some(kinds))?;
                    }
                }
                sink.commit()?;
            }
        }
        self.clear(saved)
    }

    /// Reads the next chunk of the outbox, with whether each row is added or deleted. For a keyed table, the chunk has
    /// only the last change to each key.
    fn next_part(
        &self,
        batches: &mut impl Iterator<Item = Result<RecordBatch>>,
    ) -> Result<(RecordBatch, BooleanArray)> {
        let (is_keyed, mut bytes, mut part) = (self.destination.takes()? == SinkMode::Upserts, 0, Vec::new());
        while (part.is_empty() || is_keyed && bytes < NETTED_BYTES)
            && let Some(batch) = batches.next().transpose()?
        {
            bytes += bytes_of(&batch) + 32 * batch.num_rows();
            part.push(batch);
        }
        let mut rows = part.first().cloned().ok_or_else(|| SqlError::internal("an outbox has ended early"))?;
        if is_keyed {
            let places = self
                .destination
                .key
                .iter()
                .map(|name| rows.schema_ref().index_of(name))
                .collect::<Result<Vec<_>, _>>()?;
            let codec = RowCodec::new(places.iter().map(|place| rows.column(*place).data_type().clone()))?;
            let keys =
                part.iter().map(|batch| codec.encode(batch.project(&places)?.columns())).collect::<Result<Vec<_>>>()?;
            let all =
                part.iter().enumerate().flat_map(|(index, batch)| (0..batch.num_rows()).map(move |row| (index, row)));
            let mut last: Vec<_> = all
                .map(|(index, row)| (keys[index].get(row), (index, row)))
                .collect::<Map<_, _>>()
                .into_values()
                .collect();
            last.sort_unstable();
            rows = interleave_record_batch(&part.iter().collect::<Vec<_>>(), &last)?;
        }
        let adds = rows.remove_column(rows.num_columns() - 1).as_boolean().clone();
        if is_keyed && adds.false_count() > 0 {
            (self.destination.may_delete)()?;
        }
        Ok((rows, adds))
    }

    fn write_table(
        &self,
        table: &Arc<Table>,
        parts: impl Iterator<Item = Result<(RecordBatch, BooleanArray)>>,
        checkpoint: u64,
    ) -> Result<()> {
        let mut write_txn = table.write_txn().behind(self.fence.clone());
        for part in parts {
            let (rows, adds) = part?;
            if adds.false_count() > 0 {
                block_in_place(write_txn.remove_keys(filter_record_batch(&rows, &not(&adds)?)?))?;
            }
            block_in_place(write_txn.append(filter_record_batch(&rows, &adds)?))?;
        }
        if write_txn.needs_lock() {
            self.lock(&mut write_txn)?;
        }
        block_in_place(write_txn.commit_once(self.writer(), checkpoint as i64))
    }

    /// Locks the sink table. A stopping job waits only briefly, since the lock's holder may be waiting for it to stop.
    fn lock(&self, write_txn: &mut WriteTransaction) -> Result<()> {
        let overdue = async {
            self.stop.cancelled().await;
            tokio::time::sleep(LAST_WAIT).await;
        };
        let locked = block_in_place(async {
            tokio::select! {
                locked = write_txn.lock() => Some(locked),
                () = overdue => None,
            }
        });
        locked.unwrap_or_else(|| {
            Err(SqlState::LockNotAvailable
                .error(format!(
                    "the job has stopped with rows undelivered, since table \"{}\" is locked",
                    self.destination.name
                ))
                .with_hint("They are delivered when it is resumed."))
        })
    }
}
