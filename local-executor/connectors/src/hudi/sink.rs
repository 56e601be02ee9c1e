//! Writes to a Hudi table by upserts, so that writing the same rows again changes nothing.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use hopgate_exec::{block_in_place, bytes_of};
use hopgate_formats::{RowKind, conform_batch, extended, find};
use hopgate_tables::io::Location;
use hopgate_types::{Result, SqlError, SqlState, map_leaves};
use parking_lot::Mutex;

use super::{Hudi, failed, schema_of};
use crate::Sink;

/// Hudi's column by which an upsert deletes, in the same commit as it adds.
const DELETED: &str = "_hoodie_is_deleted";
pub(super) const ESCAPES: &str = "hoodie.datasource.write.partitionpath.urlencode";
const BYTES_PER_COMMIT: usize = 128 << 20;

pub(super) struct HudiSink {
    table: Arc<Hudi>,
    rows: Vec<RecordBatch>,
    bytes: usize,
    deletes: bool,
}

fn unfit(what: String) -> SqlError {
    SqlState::InvalidObjectDefinition.error(what)
}

impl HudiSink {
    pub(super) fn new(table: Arc<Hudi>) -> Self {
        Self { table, rows: Vec::new(), bytes: 0, deletes: false }
    }

    /// The schema to write. An upsert must give all of the table's columns.
    fn schema(&self, stored: Option<Schema>) -> Result<SchemaRef> {
        let declared = self.table.columns.fields();
        let Some(stored) = stored else {
            let leaf = |it: &DataType| match it {
                DataType::Timestamp(TimeUnit::Nanosecond, _) => it.clone(),
                DataType::Timestamp(_, zone) => DataType::Timestamp(TimeUnit::Microsecond, zone.clone()),
                other => other.clone(),
            };
            let own = declared.iter().map(|it| Field::new(it.name(), map_leaves(it.data_type(), &leaf), true));
            return Ok(Arc::new(Schema::new(
                own.chain([Field::new(DELETED, DataType::Boolean, true)]).collect::<Vec<_>>(),
            )));
        };
        let [ours, theirs] =
            [declared, stored.fields()].map(|all| all.iter().map(|it| it.name()).filter(|it| *it != DELETED));
        let mut unmatched = ours
            .clone()
            .filter(|it| find(theirs.clone(), it).is_none())
            .chain(theirs.clone().filter(|it| find(ours.clone(), it).is_none()));
        if let Some(name) = unmatched.next() {
            return Err(unfit(format!(
                "to write to a Hudi table, declare just its columns: \"{name}\" is on one side only"
            )));
        } else if self.deletes && stored.index_of(DELETED).is_err() {
            return Err(unfit(format!("to delete from a Hudi table, it needs a BOOLEAN column {DELETED}")));
        }
        drop(unmatched);
        Ok(Arc::new(stored))
    }

    fn flush(&mut self) -> Result<()> {
        // The library allows a table one writer, and two tables of ours may have the same path.
        static WRITER: Mutex<()> = Mutex::new(());
        let _turn = WRITER.lock();
        let _other_processes = match &self.table.place {
            Location::Local(path) => {
                let lock = || {
                    std::fs::create_dir_all(path).and(std::fs::File::open(path)).and_then(|it| it.lock().map(|()| it))
                };
                Some(lock().map_err(|error| SqlError::io(format_args!("lock {}", path.display()), &error))?)
            }
            Location::S3(_) => None,
        };
        let mut table = self.table.open(true)?;
        let (schema, properties) = (self.schema(block_in_place(schema_of(&table))?)?, table.hudi_options());
        let listed = |key: &str| {
            properties
                .get(key)
                .into_iter()
                .flat_map(|it| it.split(','))
                .filter_map(|it| it.split(':').next())
                .filter(|it| !it.is_empty())
        };
        let key: Vec<_> = listed("hoodie.table.recordkey.fields").collect();
        if key.len() != self.table.key.len() || key.iter().any(|name| find(self.table.key.iter(), name).is_none()) {
            return Err(unfit(format!(
                "the Hudi table's record key is ({}), and its PRIMARY KEY has to be that",
                key.join(", ")
            )));
        }
        let rows = self.rows.drain(..).map(|batch| conform_batch(&batch, &schema)).collect::<Result<Vec<_>>>()?;
        let unescaped =
            listed("hoodie.table.partition.fields").filter(|_| properties.get(ESCAPES).is_none_or(|it| it != "true"));
        let columns = unescaped
            .flat_map(|name| rows.iter().filter_map(move |batch| batch.column_by_name(name)?.as_string_opt::<i32>()));
        if let Some(value) = columns
            .flatten()
            .flatten()
            .find(|it| it.split('/').any(|part| [".", ".."].contains(&part)) || it.starts_with('/'))
        {
            return Err(
                SqlState::DataException.error(format!("\"{value}\" cannot name a partition of this Hudi table"))
            );
        }
        if !rows.is_empty() {
            block_in_place(Box::pin(table.upsert(rows))).map_err(failed)?;
        }
        (self.bytes, self.deletes) = (0, false);
        // The library syncs nothing, and does not say which files it has written.
        let Location::Local(path) = &self.table.place else { return Ok(()) };
        std::fs::File::open(path)
            .and_then(|directory| sync(&directory))
            .map_err(|error| SqlError::io("sync the Hudi table", &error))
    }
}

#[cfg(target_os = "linux")]
fn sync(directory: &std::fs::File) -> std::io::Result<()> {
    Ok(rustix::fs::syncfs(directory)?)
}

#[cfg(not(target_os = "linux"))]
fn sync(directory: &std::fs::File) -> std::io::Result<()> {
    rustix::fs::sync();
    directory.sync_all()
}

impl Sink for HudiSink {
    fn write(&mut self, batch: &RecordBatch, changes: Option<&[RowKind]>) -> Result<()> {
        let gone: BooleanArray =
            (0..batch.num_rows()).map(|row| Some(changes.is_some_and(|it| !it[row].adds()))).collect();
        (self.bytes, self.deletes) = (self.bytes + bytes_of(batch), self.deletes || gone.true_count() > 0);
        self.rows.extend(
            (batch.num_rows() > 0).then(|| extended(batch, vec![(DELETED.into(), Arc::new(gone))])).transpose()?,
        );
        if self.bytes >= BYTES_PER_COMMIT { self.flush() } else { Ok(()) }
    }

    fn commit(mut self: Box<Self>) -> Result<()> {
        self.flush()
    }
}
