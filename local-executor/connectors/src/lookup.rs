//! The table side of a lookup join, which is either read whole or searched by key. All I/O here blocks.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Instant;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, ident, lit};
use hopgate_exec::block_in_place;
use hopgate_tables::{Batches, FileScan, RowGroupRead, TableView};
use hopgate_types::{Result, SqlError};
use parking_lot::Mutex;

use crate::splits::lazily;
use crate::{ExternalTable, FieldPaths, SourceSnapshot, SplitSet, Storage};

/// A managed table with more rows is searched, and not read whole after each commit.
const MOST_WHOLE: u64 = 200_000;

pub struct LookupTable {
    storage: Storage,
    schema: SchemaRef,
    source_snapshot: Mutex<Option<(Arc<SourceSnapshot>, Instant)>>,
}

impl LookupTable {
    /// `schema` has the table's stored columns.
    pub fn new(storage: Storage, schema: SchemaRef) -> Result<Self> {
        match &storage {
            Storage::External(table) if table.is_log() => {
                return Err(SqlError::unsupported("a lookup in a topic or in datagen"));
            }
            Storage::External(table) if table.is_change_stream() => {
                return Err(SqlError::unsupported("a lookup in a mysql-cdc table").with_hint("Use the jdbc connector."));
            }
            Storage::External(table) => table.check_readable()?,
            Storage::Managed(_) => {}
        }
        Ok(Self { storage, schema, source_snapshot: Mutex::default() })
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn managed(&self, view: TableView, conditions: Vec<Expr>) -> Batches {
        let schema = self.schema.clone();
        lazily(move || {
            let reading =
                FileScan { table: view.table, files: view.snapshot.files.clone(), schema }.reading(conditions);
            Ok(Arc::new(reading).morsels()?.into_iter().flat_map(RowGroupRead::read))
        })
    }

    fn external(&self, table: &ExternalTable) -> Result<(u64, Batches)> {
        let mut known = self.source_snapshot.lock();
        let source_snapshot = match known.as_ref().filter(|(_, at)| at.elapsed() < table.interval()) {
            Some((source_snapshot, _)) => source_snapshot.clone(),
            None => known.insert((block_in_place(table.source_snapshot())?, Instant::now())).0.clone(),
        };
        let (mut version, schema) = (DefaultHasher::new(), self.schema.clone());
        source_snapshot.decoding_fingerprint().hash(&mut version);
        source_snapshot.splits.iter().for_each(|split| (&split.key, &split.stamp).hash(&mut version));
        let read = move || -> Result<Batches> {
            Ok(Box::new(
                SplitSet::whole(&source_snapshot)
                    .read(schema, &FieldPaths::default(), &[])?
                    .flatten()
                    .map(|it| Ok(it?.batch)),
            ))
        };
        Ok((version.finish(), lazily(read)))
    }

    /// A number that changes whenever the rows do, and all the rows. `None` if the table should be searched instead.
    pub fn whole(&self) -> Result<Option<(u64, Batches)>> {
        match &self.storage {
            Storage::Managed(table) => {
                let view = table.view();
                let is_small = view.snapshot.files.iter().map(|file| file.rows).sum::<u64>() <= MOST_WHOLE;
                Ok(is_small.then(|| (view.snapshot.version.into(), self.managed(view, Vec::new()))))
            }
            Storage::External(table) => (!table.connector().1.is_searched).then(|| self.external(table)).transpose(),
        }
    }

    /// At least the rows whose keys are in `values`, which holds a column index and an array for each key column.
    pub fn find(&self, values: &[(usize, ArrayRef)]) -> Result<Batches> {
        match &self.storage {
            _ if values.iter().any(|(_, values)| values.null_count() == values.len()) => {
                Ok(Box::new(std::iter::empty()))
            }
            Storage::Managed(table) => {
                let conditions = values.iter().map(|(column, values)| {
                    let rows = (0..values.len()).filter(|row| values.is_valid(*row));
                    let list =
                        rows.map(|row| ScalarValue::try_from_array(values, row).map(lit)).collect::<Result<_, _>>()?;
                    Ok(ident(self.schema.field(*column).name()).in_list(list, false))
                });
                Ok(self.managed(table.view(), conditions.collect::<Result<_>>()?))
            }
            Storage::External(table) => {
                table.connector().0.find(&self.schema, values).unwrap_or_else(|| Ok(self.external(table)?.1))
            }
        }
    }
}
