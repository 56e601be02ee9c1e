//! A zipper table as queries and projections see it. A part is a day, and its stamp is that day's checksum.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::logical_expr::Expr;
use hopgate_tables::zipper::{Day, Zipper};
use hopgate_tables::{Table, View};
use hopgate_types::time::now;
use hopgate_types::{ResolvedTable, Result, SqlError};

use crate::extent::Reader;
use crate::external::{Connector, Traits};
use crate::{Chunk, Chunks, External, Head, Part, Pieces};

struct Zipped(Arc<Table>);

struct Days(View, Arc<Zipper>);

impl External {
    pub fn of_zipper(table: Arc<Table>, definition: &ResolvedTable) -> Self {
        let traits = Traits {
            zipper: Some(table.clone()),
            interval: Duration::from_millis(200),
            removes_rows: true,
            is_unordered: true,
            ..Traits::default()
        };
        Self::with(Arc::new(Zipped(table)), traits, definition)
    }

    /// Where its versions are, if it is a zipper table.
    pub fn zipper(&self) -> Option<Arc<Table>> {
        self.parts().1.zipper.clone()
    }

    /// That of a zipper table, as a transaction sees it.
    pub fn head_of(&self, view: View) -> Result<Arc<Head>> {
        let (parts, reader) = days(view)?;
        Ok(Arc::new(Head { parts, at: now(), reader, traits: self.parts().1, skipped: Arc::default() }))
    }
}

fn days(view: View) -> Result<(Vec<Part>, Arc<dyn Reader>)> {
    let zipper = view.table.layout().zipper().cloned().ok_or_else(|| SqlError::internal("a table has no days"))?;
    let parts = view.snapshot.days.all().filter(|(_, tally)| tally.rows > 0).map(|(day, tally)| {
        Part::whole(zipper.spelt(day).into(), format!("{} {:x}", tally.rows, tally.sum).into(), tally.rows)
    });
    Ok((parts.collect(), Arc::new(Days(view, zipper))))
}

impl Connector for Zipped {
    fn probe(self: Arc<Self>) -> Result<(Vec<Part>, Arc<dyn Reader>)> {
        self.0.refresh_blocking()?;
        days(self.0.view())
    }
}

impl Days {
    fn day_of(&self, part: &Part) -> Result<Day> {
        self.1.day_of(&[Some(part.key.to_string())])
    }
}

impl Reader for Days {
    fn prune(&self, parts: &mut Vec<Part>, conditions: &[Expr]) -> Result<()> {
        let days = parts.iter().map(|part| self.day_of(part)).collect::<Result<Vec<_>>>()?;
        let mut passes = self.1.passing(&days, conditions).into_iter();
        parts.retain(|_| passes.next() == Some(true));
        Ok(())
    }

    fn read(self: Arc<Self>, parts: Vec<Part>, schema: SchemaRef, conditions: &[Expr]) -> Result<Pieces> {
        let conditions = conditions.to_vec();
        Ok(Box::new(parts.into_iter().flat_map(move |part| {
            let pieces = self.day_of(&part).and_then(|day| self.0.read_day(day, &schema, &conditions));
            let pieces = pieces.unwrap_or_else(|error| vec![crate::extent::failing(error)]);
            pieces.into_iter().map(move |batches| -> Chunks {
                let key = part.key.clone();
                Box::new(batches.map(move |batch| Ok(Chunk::of(batch?, key.clone(), 0..1))))
            })
        })))
    }
}
