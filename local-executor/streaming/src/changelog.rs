//! A streaming SELECT: a run that sends its rows to a client, and ends when the client disconnects.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, StringArray};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use hopgate_exec::{BATCH_ROWS, ResourceScope, RowKey, check_memory};
use hopgate_types::{Result, SqlError, SqlState};
use tokio::sync::mpsc::{Receiver, Sender, channel};

use crate::changes::{Changes, batch_of};
use crate::plan::StreamOutput;
use crate::run::{Checkpoint, RunKind, StreamRun};
use crate::source::PAUSE;
use crate::state::{Fjall, MeasuredStore};
use crate::{Map, Resources, StreamPlan};

pub struct Changelog {
    pub schema: SchemaRef,
    /// Dropping this receiver ends the run.
    pub batches: Receiver<Result<RecordBatch>>,
}

impl Changelog {
    /// The columns of a query's changelog.
    pub fn schema_of(columns: &Schema) -> SchemaRef {
        let op = Arc::new(Field::new("op", DataType::Utf8, false));
        Arc::new(Schema::new([op].into_iter().chain(columns.fields().iter().cloned()).collect::<Vec<_>>()))
    }

    /// State that outgrows its memory goes to a directory of its own under `scratch`.
    pub fn start(plan: StreamPlan, resources: &Arc<Resources>, scratch: PathBuf) -> Result<Self> {
        let (share, (sender, batches)) = (resources.claim(RunKind::Query)?, channel(2));
        let StreamOutput { gives_table, schema, .. } = &plan.outputs[0];
        let schema = if *gives_table { schema.clone() } else { Self::schema_of(schema) };
        let (plan, shown) = (Arc::new(plan), schema.clone());
        resources.threads.spawn_blocking(move || {
            let work = || ResourceScope::default().during(|| run(&plan, &share.0, scratch, &shown, &sender));
            let outcome = catch_unwind(AssertUnwindSafe(work));
            if let Err(error) = outcome.unwrap_or_else(|_| Err(SqlError::internal("the query has crashed"))) {
                // A client that has gone needs no error.
                let _ = sender.blocking_send(Err(error));
            }
        });
        Ok(Self { schema, batches })
    }
}

fn run(
    plan: &Arc<StreamPlan>,
    resources: &Arc<Resources>,
    scratch: PathBuf,
    schema: &Schema,
    client: &Sender<Result<RecordBatch>>,
) -> Result<()> {
    let store =
        Box::new(Fjall::new(scratch.join(format!("state-{}", uuid::Uuid::new_v4())), resources.allowance() / 2, true)?);
    let mut run = StreamRun::start(
        plan.clone(),
        resources,
        Arc::new(MeasuredStore { store, operations: Arc::default() }),
        Checkpoint::default(),
        None,
    )?;
    let plan = &plan.outputs[0];
    let gone = || SqlState::QueryCanceled.error("the client has gone");
    let send = |changes: &Changes| client.blocking_send(changes.named(schema)).map_err(|_| gone());
    let mut table = MaterializedRows::default();
    while !run.progress.is_finished {
        let outputs = run.step()?;
        run.acknowledge();
        for changes in outputs.into_iter().flatten() {
            if !plan.gives_table {
                let ops = StringArray::from_iter_values((0..changes.len()).map(|row| changes.kind(row).symbol()));
                send(&changes.with([&[Arc::new(ops) as _], changes.batch.columns()].concat())?)?;
            } else if plan.is_updating || plan.order.is_some() {
                table.apply(plan, &changes, resources.room())?;
            } else {
                send(&changes)?;
            }
        }
        if client.is_closed() {
            return Err(gone());
        } else if run.is_full() {
            run.save()?;
        } else if run.is_idle() && !run.progress.is_finished {
            std::thread::sleep(PAUSE);
        }
    }
    let mut rows: Vec<_> =
        table.rows.iter().flat_map(|(row, count)| std::iter::repeat_n(row, *count as usize)).collect();
    rows.sort_unstable();
    rows.chunks(BATCH_ROWS).try_for_each(|rows| {
        send(&Changes::inserts(batch_of(plan.rows.decode(rows.iter().map(|(_, row)| &**row))?, rows.len())?))
    })
}

/// The result of applying the changes so far: each row, keyed by its sort key and its encoding, with its count.
#[derive(Default)]
struct MaterializedRows {
    rows: Map<(RowKey, RowKey), u64>,
    bytes: usize,
}

impl MaterializedRows {
    fn apply(&mut self, plan: &StreamOutput, changes: &Changes, room: usize) -> Result<()> {
        let (rows, order) = (
            plan.rows.encode(changes.batch.columns())?,
            plan.order.as_ref().map(|it| it.encode(&changes.batch)).transpose()?,
        );
        for index in 0..changes.len() {
            let row = (RowKey::from(order.as_ref().map_or(&[][..], |it| it.get(index))), RowKey::from(rows.get(index)));
            let size = 2 * (row.0.size() + row.1.size());
            if changes.kind(index).adds() {
                *self.rows.entry(row).or_default() += 1;
                self.bytes += size;
            } else if let Some(count) = self.rows.remove(&row) {
                self.rows.extend((count > 1).then_some((row, count - 1)));
                self.bytes -= size;
            }
        }
        // Each query has that much room, so the process as a whole is checked too.
        if self.bytes <= room && check_memory(0).is_ok() {
            Ok(())
        } else {
            Err(SqlState::OutOfMemory
                .error("the result does not fit in memory")
                .with_hint("Ask for its changelog, or insert it into a table."))
        }
    }
}
