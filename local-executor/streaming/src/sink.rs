//! Where a job's rows go.
//!
//! They are first written to an *outbox*, a file that is synced before its checkpoint is written and is delivered after.
//! So a table never shows a row that a restart would not give again, and a delivery that a crash has cut short is repeated.

use std::fs::File;
use std::io::{BufReader, BufWriter};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion::arrow::array::{AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::compute::{filter_record_batch, interleave_record_batch, not};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use hopgate_connectors::{Change, Sink, Storage, Takes};
use hopgate_sql::{BATCH_ROWS, Result, SqlError, apart, bytes_of};
use hopgate_tables::storage::Location;
use hopgate_tables::{Table, conform};
use uuid::Uuid;

use crate::changes::Changes;
use crate::encoding::Codec;
use crate::run::Checkpoint;
use crate::{Calendar, Map};

/// The changes to keys are netted in parts of this size.
const NETTED_BYTES: usize = 32 << 20;

/// The table that a job writes.
#[derive(Clone)]
pub struct Destination {
    pub name: String,
    pub storage: Storage,
    /// All the columns that it is written with, and the names of those that are its PRIMARY KEY.
    pub schema: SchemaRef,
    pub key: Vec<String>,
    /// If it is a zipper table.
    pub calendar: Option<Calendar>,
    /// Fails for rows that the table cannot hold.
    pub check: Arc<dyn Fn(RecordBatch) -> Result<RecordBatch> + Send + Sync>,
}

impl Destination {
    pub(crate) fn takes(&self) -> Result<Takes> {
        match &self.storage {
            Storage::Managed(_) => Ok(if self.key.is_empty() { Takes::Inserts } else { Takes::Upserts }),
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

pub(crate) struct Outlet {
    job: Uuid,
    directory: PathBuf,
    destination: Destination,
    /// The columns that the plan gives.
    given: SchemaRef,
    outbox: Option<StreamWriter<BufWriter<File>>>,
    /// For a table that promises nothing, and so needs no outbox.
    direct: Option<Box<dyn Sink>>,
}

pub(crate) fn outbox(directory: &Path, checkpoint: u64) -> PathBuf {
    directory.join(format!("outbox-{checkpoint}.arrow"))
}

impl Outlet {
    pub(crate) fn new(job: Uuid, directory: PathBuf, destination: Destination, given: SchemaRef) -> Result<Self> {
        let direct = match (&destination.storage, destination.takes()?) {
            (Storage::External(table), Takes::Changes) => Some(table.sink("")?),
            _ => None,
        };
        Ok(Self { job, directory, destination, given, outbox: None, direct })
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
        let writer = match &mut self.outbox {
            Some(writer) => writer,
            none => {
                let file =
                    File::create(outbox(&self.directory, progress.number + 1)).map_err(|error| failed(error.into()))?;
                none.insert(StreamWriter::try_new_buffered(file, batch.schema_ref()).map_err(failed)?)
            }
        };
        writer.write(&batch).map_err(failed)
    }

    /// Puts the outbox on disk, if there is one.
    pub(crate) fn seal(&mut self) -> Result<()> {
        let Some(writer) = self.outbox.take() else { return Ok(()) };
        let file =
            writer.into_inner().map_err(failed)?.into_inner().map_err(|error| failed(error.into_error().into()))?;
        file.sync_all().map_err(|error| failed(error.into()))?;
        Location::Local(self.directory.clone()).sync()
    }

    /// Delivers what the last checkpoint may have left, and drops what came after it.
    pub(crate) fn recover(&self, saved: &Checkpoint) -> Result<()> {
        let checkpoint = saved.number;
        Location::Local(outbox(&self.directory, checkpoint + 1)).remove()?;
        Location::Local(self.directory.clone()).sync()?;
        match &self.destination.storage {
            Storage::Managed(table)
                if (outbox(&self.directory, checkpoint).exists() || self.destination.calendar.is_some())
                    && apart(table.transaction(&self.writer()))? >= Some(checkpoint as i64) =>
            {
                Location::Local(outbox(&self.directory, checkpoint)).remove()
            }
            _ => self.deliver(saved),
        }
    }

    fn writer(&self) -> String {
        format!("hopgate-job-{}", self.job)
    }

    pub(crate) fn deliver(&self, saved: &Checkpoint) -> Result<()> {
        let (checkpoint, path) = (saved.number, outbox(&self.directory, saved.number));
        let file = match File::open(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => None,
            file => Some(file.map_err(|error| failed(error.into()))?),
        };
        let batches = file.map(|file| StreamReader::try_new(BufReader::new(file), None)).transpose().map_err(failed)?;
        let (has_rows, mut batches) =
            (batches.is_some(), batches.into_iter().flatten().map(|batch| batch.map_err(failed)).peekable());
        if let (Some(calendar), Storage::Managed(table)) = (&self.destination.calendar, &self.destination.storage) {
            let draft = calendar.draft(table, batches, saved)?;
            match has_rows || Calendar::is_snapshot(saved) {
                true => apart(draft.commit_once(self.writer(), checkpoint as i64))?,
                false => drop(apart(draft.commit())?),
            }
            return Location::Local(path).remove();
        } else if !has_rows {
            return Ok(());
        }
        let parts = std::iter::from_fn(|| batches.peek().is_some().then(|| self.next_part(&mut batches)));
        match &self.destination.storage {
            Storage::Managed(table) => self.write_table(table, parts, checkpoint)?,
            Storage::External(table) => {
                let mut sink = table.sink(&format!("{}-{checkpoint}", self.job))?;
                for part in parts {
                    let (rows, adds) = part?;
                    let kinds: Vec<_> =
                        adds.values().iter().map(|adds| if adds { Change::Insert } else { Change::Delete }).collect();
                    for start in (0..kinds.len()).step_by(BATCH_ROWS) {
                        let kinds = &kinds[start..kinds.len().min(start + BATCH_ROWS)];
                        sink.write(&rows.slice(start, kinds.len()), Some(kinds))?;
                    }
                }
                sink.commit()?;
            }
        }
        Location::Local(path).remove()
    }

    /// Some rows, and whether each comes or goes. For a table with a key, only the last of each key is among them.
    fn next_part(
        &self,
        batches: &mut impl Iterator<Item = Result<RecordBatch>>,
    ) -> Result<(RecordBatch, BooleanArray)> {
        let (is_keyed, mut bytes, mut part) = (self.destination.takes()? == Takes::Upserts, 0, Vec::new());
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
            let codec = Codec::new(places.iter().map(|place| rows.column(*place).data_type().clone()))?;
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
        Ok((rows, adds))
    }

    fn write_table(
        &self,
        table: &Arc<Table>,
        parts: impl Iterator<Item = Result<(RecordBatch, BooleanArray)>>,
        checkpoint: u64,
    ) -> Result<()> {
        let mut draft = table.draft();
        for part in parts {
            let (rows, adds) = part?;
            if adds.false_count() > 0 {
                apart(draft.remove_keys(filter_record_batch(&rows, &not(&adds)?)?))?;
            }
            apart(draft.append(filter_record_batch(&rows, &adds)?))?;
        }
        apart(draft.commit_once(self.writer(), checkpoint as i64))
    }
}
