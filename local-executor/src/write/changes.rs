//! Applies a plan's rows to a managed table, in the session's write transaction.

use std::collections::{BTreeSet, HashSet};

use datafusion::arrow::array::{AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::UInt64Type;
use datafusion::execution::SendableRecordBatchStream;
use futures::TryStreamExt;
use hopgate_projections::{BaseSnapshot, PinnedTable};
use hopgate_sql::{WRITES_ROW, Write, WriteKind};
use hopgate_types::{ROW_NUMBER, Result, SqlError, SqlState};

use super::target::WriteTarget;
use crate::Session;
use crate::query::PinnedTables;

fn changed_twice(write: &Write) -> SqlError {
    let command = if write.merge.is_some() { "MERGE" } else { "ON CONFLICT DO UPDATE" };
    SqlState::CardinalityViolation
        .error(format!("{command} cannot change a row a second time"))
        .with_hint("Give it one row for each key.")
}

/// The rows of the table that a statement has changed so far.
#[derive(Default)]
struct ChangedRows {
    numbers: Vec<u64>,
    /// The same, where a join may give a row twice.
    seen: HashSet<u64>,
}

impl ChangedRows {
    /// Notes the rows that a batch replaces. As in Postgres, UPDATE and DELETE take one of a row's matches.
    fn take(&mut self, batch: RecordBatch, write: &Write) -> Result<RecordBatch> {
        let Some(numbers) = batch.column_by_name(ROW_NUMBER).map(|it| it.as_primitive::<UInt64Type>()) else {
            return Ok(batch);
        };
        if !write.is_joined && matches!(write.kind, WriteKind::Update | WriteKind::Delete) {
            self.numbers.extend_from_slice(numbers.values());
            return Ok(batch);
        }
        let mut is_first = |number: u64| self.seen.insert(number).then(|| self.numbers.push(number)).is_some();
        let firsts: BooleanArray = numbers.iter().map(|it| Some(it.is_none_or(&mut is_first))).collect();
        if firsts.false_count() > 0 && !write.is_joined {
            return Err(changed_twice(write));
        }
        Ok(filter_record_batch(&batch, &firsts)?)
    }
}

impl Session {
    /// Returns the number of rows that were inserted, deleted or updated.
    pub(super) async fn apply(
        &mut self,
        write: &Write,
        target: &WriteTarget,
        mut batches: SendableRecordBatchStream,
        pins: &PinnedTables,
    ) -> Result<u64> {
        let is_overwrite = write.kind == WriteKind::Overwrite;
        // Remove rows only from the snapshot that the query read, so that concurrent inserts survive.
        let before = match pins.get(&target.id) {
            Some(PinnedTable { base: BaseSnapshot::Managed(view), .. }) => Some(view.clone()),
            _ if is_overwrite => Some(self.view(target.table()?).await?),
            _ => None,
        };
        let (write_txn, layout) = (self.write_txn(target.id, &target.open).await?, target.table()?.layout());
        let (mut rows, mut changed, mut partitions) =
            (0, ChangedRows::default(), BTreeSet::from_iter(target.partition()?));
        while let Some(batch) = batches.try_next().await? {
            let mut batch = changed.take(batch, write)?;
            rows += batch.num_rows() as u64;
            if let Some(is_written) = batch.column_by_name(WRITES_ROW) {
                batch = filter_record_batch(&batch, is_written.as_boolean())?;
            }
            if write.kind != WriteKind::Delete {
                batch = target.checked(batch)?;
                if is_overwrite {
                    partitions.extend(layout.partitions_in(&batch)?);
                }
                write_txn.append(batch.clone()).await?;
            }
            if write.returning.is_some() {
                target.keep_for_returning(&batch).await?;
            }
        }
        // Another process has added a column, whose values the new rows would lack.
        if !changed.numbers.is_empty()
            && write.kind != WriteKind::Delete
            && write_txn.table().is_shared()
            && !write_txn.sets_columns()
            && write_txn.table().layout().schema().fields().len() > target.all.fields().len()
        {
            return Err(SqlState::SerializationFailure.error("a column was added meanwhile").with_hint("Try again."));
        }
        if let Some(view) = before.as_ref().filter(|_| !changed.numbers.is_empty()) {
            write_txn.remove_rows(view, changed.numbers).await?;
        }
        let files = before.iter().flat_map(|view| &view.snapshot.files);
        write_txn.remove_files(
            &files.filter(|file| is_overwrite && partitions.contains(&file.partition)).cloned().collect::<Vec<_>>(),
        )?;
        match self.check_keys(target, write.on_conflict.is_some()).await {
            Err(error)
                if error.state == SqlState::UniqueViolation
                    && write.on_conflict.as_ref().is_some_and(|it| !target.key().iter().any(|key| it.sets(key))) =>
            {
                Err(changed_twice(write))
            }
            outcome => outcome.map(|()| rows),
        }
    }

    /// Fails if a statement has written a key that another row has, unless the table lets the later row replace that.
    pub(super) async fn check_keys(&mut self, target: &WriteTarget, is_strict: bool) -> Result<()> {
        if !target.open.definition.is_key_enforced && !is_strict {
            return Ok(());
        }
        self.lock_table(target.table()?).await?;
        self.write_txn(target.id, &target.open).await?.check_keys().await.map_err(|error| match error.state {
            SqlState::UniqueViolation => error
                .state
                .error(format!("duplicate key value violates unique constraint \"{}_pkey\"", target.name.name))
                .with_detail(format!("Key ({})=({}) already exists.", target.key().join(", "), error.message)),
            _ => error,
        })
    }
}
