//! A zipper table as an external source, which is how queries and projections see it. A split is a day, and its stamp
//! is that day's checksum.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::logical_expr::Expr;
use hopgate_tables::zipper::{Day, Zipper};
use hopgate_tables::{Table, TableView};
use hopgate_types::time::now;
use hopgate_types::{ResolvedTable, Result, SqlError};

use crate::connector::{Capabilities, Connector};
use crate::splits::SplitReader;
use crate::{Chunk, Chunks, ExternalTable, Morsels, SourceSnapshot, Split};

struct ZipperConnector(Arc<Table>);

struct DayReader(TableView, Arc<Zipper>);

impl ExternalTable {
    pub fn of_zipper(table: Arc<Table>, definition: &ResolvedTable) -> Self {
        let capabilities = Capabilities {
            zipper: Some(table.clone()),
            interval: Duration::from_millis(200),
            removes_rows: true,
            is_unordered: true,
            ..Capabilities::default()
        };
        Self::with(Arc::new(ZipperConnector(table)), capabilities, definition)
    }

    /// The managed table that stores the versions, if this is a zipper table.
    pub fn zipper(&self) -> Option<Arc<Table>> {
        self.connector().1.zipper.clone()
    }

    /// The source snapshot of a zipper table, as a transaction's `view` sees it.
    pub fn snapshot_of(&self, view: TableView) -> Result<Arc<SourceSnapshot>> {
        let (splits, reader) = days(view)?;
        Ok(Arc::new(SourceSnapshot {
            splits,
            at: now(),
            reader,
            capabilities: self.connector().1,
            skipped: Arc::default(),
        }))
    }
}

fn days(view: TableView) -> Result<(Vec<Split>, Arc<dyn SplitReader>)> {
    let zipper = view.table.layout().zipper().cloned().ok_or_else(|| SqlError::internal("a table has no days"))?;
    let splits = view.snapshot.days.all().filter(|(_, tally)| tally.rows > 0).map(|(day, tally)| {
        Split::whole(zipper.spelt(day).into(), format!("{} {:x}", tally.rows, tally.sum).into(), tally.rows)
    });
    Ok((splits.collect(), Arc::new(DayReader(view, zipper))))
}

impl Connector for ZipperConnector {
    fn probe(self: Arc<Self>) -> Result<(Vec<Split>, Arc<dyn SplitReader>)> {
        self.0.refresh_blocking()?;
        days(self.0.view())
    }
}

impl DayReader {
    fn day_of(&self, split: &Split) -> Result<Day> {
        self.1.day_of(&[Some(split.key.to_string())])
    }
}

impl SplitReader for DayReader {
    fn prune(&self, splits: &mut Vec<Split>, conditions: &[Expr]) -> Result<()> {
        let days = splits.iter().map(|split| self.day_of(split)).collect::<Result<Vec<_>>>()?;
        let mut passes = self.1.passing(&days, conditions).into_iter();
        splits.retain(|_| passes.next() == Some(true));
        Ok(())
    }

    fn read(self: Arc<Self>, splits: Vec<Split>, schema: SchemaRef, conditions: &[Expr]) -> Result<Morsels> {
        let conditions = conditions.to_vec();
        Ok(Box::new(splits.into_iter().flat_map(move |split| {
            let morsels = self.day_of(&split).and_then(|day| self.0.read_day(day, &schema, &conditions));
            let morsels = morsels.unwrap_or_else(|error| vec![crate::splits::failing(error)]);
            morsels.into_iter().map(move |batches| -> Chunks {
                let key = split.key.clone();
                Box::new(batches.map(move |batch| Ok(Chunk::of(batch?, key.clone(), 0..1))))
            })
        })))
    }
}
