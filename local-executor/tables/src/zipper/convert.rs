//! Converts a table with a full partition for each day to a zipper table, and estimates what that would save.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use hopgate_exec::spawn_blocking;
use hopgate_types::{Result, SqlState};

use super::Zipper;
use super::fingerprint::prints;
use super::rows::BufferedRows;
use crate::zipper::{Day, DayRows, Load};
use crate::{DataFile, Table, TableView};

const DAYS_PER_LOAD: usize = 16;
/// An estimate compares at most this many days with the day before, on a sample of about `SAMPLED_ROWS` rows each.
const SAMPLED_DAYS: usize = 8;
const SAMPLED_ROWS: u64 = 200_000;

#[derive(Debug, Clone, Copy)]
pub struct ConversionEstimate {
    pub days: usize,
    pub rows: u64,
    /// The share of a day's rows that the day before lacks. None if there is no day before.
    pub daily_change: Option<f64>,
    pub versions: u64,
}

type DataFiles = Vec<Arc<DataFile>>;

fn rows_in(files: &DataFiles) -> u64 {
    files.iter().map(|file| file.rows).sum()
}

impl TableView {
    fn by_day(&self, zipper: &Zipper) -> Result<Vec<(Day, DataFiles)>> {
        let mut days = BTreeMap::<_, DataFiles>::new();
        for file in &self.snapshot.files {
            days.entry(zipper.day_of(&file.partition)?).or_default().push(file.clone());
        }
        Ok(days.into_iter().collect())
    }

    /// Estimates, from samples, how many versions the table would have as a zipper table. It blocks.
    pub fn estimate(&self, zipper: &Zipper) -> Result<ConversionEstimate> {
        let (days, mut seen, mut changed) = (self.by_day(zipper)?, 0, 0);
        for pair in days.windows(2).rev().step_by(days.len().div_ceil(SAMPLED_DAYS).max(1)) {
            let every = pair.iter().map(|(_, files)| rows_in(files)).max().unwrap_or(0) / SAMPLED_ROWS + 1;
            let mut samples = [HashSet::new(), HashSet::new()];
            for (index, file) in
                pair.iter().enumerate().flat_map(|(index, day)| day.1.iter().map(move |it| (index, it)))
            {
                for batch in self.table.read(file, zipper.values.clone())? {
                    samples[index]
                        .extend(prints(&batch?, &zipper.values)?.into_iter().filter(|it| it.checksum % every == 0));
                }
            }
            (seen, changed) = (seen + samples[1].len(), changed + samples[1].difference(&samples[0]).count());
        }
        let (rows, first) = (rows_in(&self.snapshot.files), days.first().map_or(0, |(_, files)| rows_in(files)));
        let daily_change = (seen > 0).then(|| changed as f64 / seen as f64);
        let versions = first + ((rows - first) as f64 * daily_change.unwrap_or(1.0)).round() as u64;
        Ok(ConversionEstimate { days: days.len(), rows, daily_change, versions })
    }

    /// Loads each partition into an empty zipper table, and then reads that back and compares every day.
    pub async fn copy_into(&self, zipped: &Arc<Table>, room: usize) -> Result<()> {
        let zipper = super::of(&zipped.layout())?;
        let days = self.by_day(&zipper)?;
        for some in days.chunks(DAYS_PER_LOAD) {
            let (mut rows, mut write_txn) = (DayRows::new(zipped, room)?, zipped.write_txn());
            let lot =
                |file: &Arc<DataFile>| BufferedRows::File(self.table.clone(), file.clone(), zipper.values.clone());
            rows.days.extend(some.iter().map(|(day, files)| (*day, files.iter().map(lot).collect())));
            write_txn.load(rows, Load::Overwrite).await?;
            write_txn.commit().await?;
        }
        let view = zipped.view();
        let is_complete = view
            .snapshot
            .days
            .all()
            .map(|(day, it)| (day, it.rows))
            .eq(days.iter().map(|(day, it)| (*day, rows_in(it))));
        match spawn_blocking(move || view.check(room)).await?.first() {
            None if is_complete => Ok(()),
            problem => Err(SqlState::DataCorrupted
                .error("the zipper table does not match the partitions, so these were kept")
                .with_detail(problem.map_or(String::new(), |it| format!("{}: {}", zipper.spelt(it.day), it.detail)))),
        }
    }
}
