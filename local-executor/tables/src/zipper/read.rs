//! Reads a day of a zipper table as if it were stored whole.

use std::sync::Arc;

use datafusion::arrow::array::{BooleanArray, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, ident, lit};
use hopgate_types::Result;
use hopgate_types::time::{DAY, Nanos};

use super::{END, START, Zipper, dates, with_dates};
use crate::write::partitions;
use crate::zipper::Day;
use crate::{Batches, DataFile, FileScan, TableView};

/// Whether one of the file's versions may cover a day from `first` to `last`.
pub(super) fn may_cover(file: &DataFile, (first, last): (Day, Day)) -> bool {
    file.times.range(START).is_none_or(|starts| starts.start <= Nanos::from(last) * DAY)
        && file.times.range(END).is_none_or(|ends| ends.end > Nanos::from(first) * DAY)
}

impl Zipper {
    /// Whether each day may have a row for which all conditions hold.
    pub fn passing(&self, days: &[Day], conditions: &[Expr]) -> Vec<bool> {
        let all: Vec<_> = days.iter().map(|day| self.partition(*day)).collect();
        partitions::passing(&self.day, &all.iter().collect::<Vec<_>>(), conditions)
    }
}

impl TableView {
    /// A loaded day's rows, one iterator for each row group, with the stored columns that `columns` names, the dates
    /// and the day. It may leave out rows that fail one of `conditions`. It blocks.
    pub fn read_day(&self, day: Day, columns: &Schema, conditions: &[Expr]) -> Result<Vec<Batches>> {
        let zipper = super::of(&self.table.layout())?;
        let stored = zipper.values.fields().iter().filter(|it| columns.index_of(it.name()).is_ok());
        let stored = with_dates(&Schema::new(stored.cloned().collect::<Vec<_>>()));
        let is_read_as_is = |name: &str| {
            let both = stored.field_with_name(name).ok().zip(columns.field_with_name(name).ok());
            both.is_some_and(|(stored, read)| stored.data_type() == read.data_type())
        };
        let own = conditions.iter().filter(|it| it.column_refs().iter().all(|it| is_read_as_is(&it.name)));
        let date = || lit(ScalarValue::Date32(Some(day)));
        let conditions = own.cloned().chain([ident(START).lt_eq(date()), ident(END).gt_eq(date())]).collect();
        let files = self.snapshot.files.iter().filter(|file| may_cover(file, (day, day))).cloned().collect();
        let given = Arc::new(Schema::new([&stored.fields()[..], &zipper.day.fields()[..]].concat()));
        let reading = Arc::new(FileScan { table: self.table.clone(), files, schema: stored }.reading(conditions));
        let morsels = reading.morsels()?.into_iter().map(|morsel| -> Batches {
            let (zipper, given) = (zipper.clone(), given.clone());
            Box::new(morsel.read().map(move |versions| {
                let versions = versions?;
                let (starts, ends) = dates(&versions)?;
                let covers = BooleanArray::from_binary(starts, ends, |start, end| start <= day && day <= end);
                let (_, mut columns, rows) = filter_record_batch(&versions, &covers)?.into_parts();
                columns.push(zipper.column(day, rows)?);
                Ok(RecordBatch::try_new(given.clone(), columns)?)
            }))
        });
        Ok(morsels.collect())
    }
}
