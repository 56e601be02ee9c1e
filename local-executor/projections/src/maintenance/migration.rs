//! Moves slices of format version 1, whose distinct values are lists, to sets. No source row is read, so the slices of
//! rows that have expired come along.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::logical_expr::ExprSchemable;
use hopgate_aggregates::{PartialRole, sets_of_lists};
use hopgate_exec::{Runtime, spawn_blocking};
use hopgate_tables::DataFile;
use hopgate_types::time::Zone;
use hopgate_types::{Result, in_zone};

use super::position::Position;
use super::slice_writer::SliceWriter;
use crate::{Projection, ProjectionProgress};

/// How long a statement waits for the migration before it goes on without the projection.
const PATIENCE: Duration = Duration::from_secs(30);

/// Whether a position's column is a list, and the definition's is a set of the same name.
fn is_list_of(stored: &str, own: &str) -> bool {
    stored.ends_with("[]") && !own.ends_with("[]") && stored.split(' ').next() == own.split(' ').next()
}

impl Projection {
    fn has_lists(&self, progress: &ProjectionProgress) -> bool {
        progress.covered.as_ref().is_some_and(|covered| {
            let stored = &covered.position.columns;
            stored.iter().any(|it| it.ends_with("[]"))
                && stored.iter().zip(self.definition.columns()).any(|(stored, own)| is_list_of(stored, &own))
        })
    }

    /// A table with sets has a partition column, which the older files lack.
    fn files_with_lists(&self) -> Vec<Arc<DataFile>> {
        if self.definition.set_names().is_empty() {
            return Vec::new();
        }
        self.store.snapshot().files.iter().filter(|file| file.partition.is_empty()).cloned().collect()
    }

    fn schema_with_lists(&self) -> Result<SchemaRef> {
        let (slices, mut fields) = (&self.definition.slices, self.definition.schema.fields().to_vec());
        for (field, partial) in fields.iter_mut().rev().zip(slices.partials.iter().rev()) {
            if let Some(values) = partial.inputs().next().filter(|_| partial.role() == PartialRole::Set) {
                let list = DataType::new_list(values.get_type(&self.definition.input)?, true);
                *field = Arc::new(Field::new(field.name(), list, true));
            }
        }
        Ok(in_zone(&Arc::new(Schema::new(fields)), &Zone::default()))
    }

    pub(super) async fn migrate(&self, runtime: &Runtime) -> Result<()> {
        let is_due = || self.has_lists(&self.progress()) || !self.files_with_lists().is_empty();
        if !is_due() || !self.settle().await.map(|()| is_due())? {
            return Ok(());
        }
        self.store.set_layout(self.definition.layout()?, &*self.store.lock().await?).await?;
        let (mut writer, files) = (SliceWriter::open(self).await?, self.files_with_lists());
        for file in &files {
            let (store, file, schema) = (self.store.clone(), file.clone(), self.schema_with_lists()?);
            let mut batches = spawn_blocking(move || store.read(&file, schema)).await?;
            loop {
                let (sets, schema) = (self.definition.set_names(), self.definition.schema.clone());
                let converted = move |lists: RecordBatch| -> Result<RecordBatch> {
                    let columns = schema.fields().iter().zip(lists.columns());
                    let columns =
                        columns.map(
                            |(field, it)| if sets.contains(field.name()) { sets_of_lists(it) } else { Ok(it.clone()) },
                        );
                    Ok(RecordBatch::try_new(schema.clone(), columns.collect::<Result<_>>()?)?)
                };
                let next = move || Ok((batches.next().map(|it| converted(it?)).transpose()?, batches));
                let (Some(slices), rest) = spawn_blocking(next).await? else { break };
                writer.append(slices).await?;
                batches = rest;
            }
            writer.txn.end_file().await?;
        }
        writer.txn.remove_files(&files)?;
        let Some(covered) = self.progress().covered else { return writer.finish().await?.commit().await.map(drop) };
        let mut columns = covered.position.columns.clone();
        for (stored, own) in columns.iter_mut().zip(self.definition.columns()) {
            if is_list_of(stored, &own) {
                *stored = own;
            }
        }
        self.commit(runtime, writer, Position { columns, ..covered.position.clone() }, false).await
    }

    /// Waits for a migration that this process is to make.
    pub(super) async fn migrated(&self) {
        let is_over = |it: &ProjectionProgress| it.failure.is_some() || !self.has_lists(it);
        if !is_over(&self.progress()) && !self.store.is_shared() {
            let waiting = async { self.progress.subscribe().wait_for(is_over).await.is_ok() };
            self.stopped.run_until_cancelled(tokio::time::timeout(PATIENCE, waiting)).await;
        }
    }
}
