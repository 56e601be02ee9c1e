//! COPY … FROM STDIN: takes the data as it comes, and writes its rows.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::Schema;

use hopgate_exec::block_in_place;
use hopgate_formats::CopyDecoder;
use hopgate_sql::WriteKind;
use hopgate_tables::zipper::{DayRows, Load};
use hopgate_types::{CopyFormat, PartialName, Result, SqlError};

use super::target::WriteTarget;
use crate::observe::QueryRecord;
use crate::query::columns_of;
use crate::{ResultColumn, Session};

impl Session {
    /// Begins a COPY FROM, and returns the columns that each row must have.
    pub(crate) fn begin_copy(
        &mut self,
        table: &PartialName,
        columns: &[String],
        format: &CopyFormat,
        record: QueryRecord,
    ) -> Result<Vec<ResultColumn>> {
        let target = self
            .check_writable()
            .and_then(|()| WriteTarget::new(&self.engine.objects(), &self.settings, table, columns, WriteKind::Insert));
        let prepared = target.and_then(|target| {
            let decoder = target
                .table()
                .and_then(|_| CopyDecoder::new(format.clone(), target.given.clone(), self.settings.zone.clone()));
            Ok((target.zipper.as_ref().map(|_| self.day_rows(&target)).transpose()?, decoder?, target))
        });
        let (days, decoder, target) = prepared.inspect_err(|error| record.end(Some(error)))?;
        let columns = columns_of(&target.given);
        self.copying = Some(CopyInProgress { target, decoder, rows: 0, days, record });
        Ok(columns)
    }

    /// Takes the next bytes of the COPY that [`crate::Outcome::CopyIn`] began.
    pub async fn copy_data(&mut self, bytes: &[u8]) -> Result<()> {
        self.copy(|copying| copying.decoder.push(bytes)).await
    }

    /// Takes the next rows of a COPY that the caller decodes itself, or the caller's decoding error.
    pub async fn copy_columns(&mut self, columns: Result<Vec<ArrayRef>>) -> Result<()> {
        self.copy(|copying| {
            let fields = copying.target.given.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
            Ok(vec![RecordBatch::try_new(Arc::new(Schema::new(fields.collect::<Vec<_>>())), columns?)?])
        })
        .await
    }

    pub(crate) async fn copy(
        &mut self,
        decode: impl FnOnce(&mut CopyInProgress) -> Result<Vec<RecordBatch>>,
    ) -> Result<()> {
        let mut copying = self.copying.take().ok_or_else(|| SqlError::internal("no COPY is in progress"))?;
        let batches = decode(&mut copying);
        copying.rows += self
            .copy_batches(&copying.target, &mut copying.days, batches)
            .await
            .inspect_err(|error| copying.record.end(Some(error)))?;
        self.copying = Some(copying);
        Ok(())
    }

    /// Ends the COPY in progress, and returns its row count.
    pub async fn copy_done(&mut self) -> Result<u64> {
        let CopyInProgress { target, decoder, rows, mut days, record } =
            self.copying.take().ok_or_else(|| SqlError::internal("no COPY is in progress"))?;
        let finish = async {
            let last = self.copy_batches(&target, &mut days, decoder.finish()).await?;
            if let Some(days) = days {
                self.write_txn(target.table()?).await?.load(days, Load::Insert).await?;
            }
            Ok(rows + last)
        };
        let rows = finish.await;
        record.count(*rows.as_ref().unwrap_or(&0));
        match &rows {
            Ok(_) => self.end_write(record),
            Err(error) => record.end(Some(error)),
        }
        rows
    }

    pub(crate) async fn copy_batches(
        &mut self,
        target: &WriteTarget,
        days: &mut Option<DayRows>,
        batches: Result<Vec<RecordBatch>>,
    ) -> Result<u64> {
        let batches = batches.map_err(|error| {
            SqlError { message: format!("COPY {}, {error}", target.name), ..error }
                .with_detail("None of this COPY was kept.")
        })?;
        let mut rows = 0;
        for batch in batches {
            rows += batch.num_rows() as u64;
            match days {
                Some(days) => block_in_place(async { days.push(&target.checked(batch)?) })?,
                None => self.write_txn(target.table()?).await?.append(target.checked(batch)?).await?,
            }
        }
        Ok(rows)
    }
}

/// A COPY that is waiting for its data.
pub(crate) struct CopyInProgress {
    target: WriteTarget,
    decoder: CopyDecoder,
    rows: u64,
    /// The buffered rows for a zipper table, which loads them all at once.
    days: Option<DayRows>,
    record: QueryRecord,
}
