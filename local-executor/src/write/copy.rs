//! COPY … FROM STDIN: takes the data as it comes, and writes its rows.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::Schema;

use hopgate_exec::block_in_place;
use hopgate_formats::CopyDecoder;
use hopgate_sql::WriteKind;
use hopgate_tables::zipper::{DayRows, Load};
use hopgate_types::{CopyFormat, PartialName, Result, SqlError};

use super::defaults::DefaultValues;
use super::target::WriteTarget;
use crate::observe::QueryRecord;
use crate::query::columns_of;
use crate::{ResultColumn, Session, StatementWatch};

impl Session {
    /// Begins a COPY FROM, and returns the columns that each row must have.
    pub(crate) async fn begin_copy(
        &mut self,
        table: &PartialName,
        columns: &[String],
        format: &CopyFormat,
        record: QueryRecord,
        watch: &StatementWatch,
    ) -> Result<Vec<ResultColumn>> {
        let prepared = async {
            self.check_writable()?;
            let target = |session: &Self| {
                WriteTarget::new(&session.objects(), &session.settings, table, columns, WriteKind::Insert)
            };
            self.begin_write(&target(self)?, false).await?;
            let target = target(self)?;
            target.table()?;
            target.load_sequences().await?;
            let decoder = CopyDecoder::new(format.clone(), target.given.clone(), self.settings.zone.clone())?;
            let mut defaults = Vec::new();
            for column in target.all.fields().iter().filter(|it| target.given.index_of(it.name()).is_err()) {
                let value = target.default_of(column, &self.settings)?.map(|it| DefaultValues::new(it, &self.settings));
                defaults.extend(value.transpose()?.map(|it| (column.name().clone(), it)));
            }
            Ok((
                target.zipper.as_ref().map(|_| self.day_rows(&target)).transpose()?,
                decoder,
                CopyTarget { target, defaults },
            ))
        };
        let (days, decoder, target) =
            watch.over(prepared, std::future::pending()).await.inspect_err(|error| record.end(Some(error)))?;
        let columns = columns_of(&target.target.given);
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
            let fields =
                copying.target.target.given.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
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
            let (last, target) = (self.copy_batches(&target, &mut days, decoder.finish()).await?, &target.target);
            if let Some(days) = days {
                self.write_txn(target.id, &target.open).await?.load(days, Load::Insert).await?;
            } else if rows + last > 0 {
                self.check_keys(target, false).await?;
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

    async fn copy_batches(
        &mut self,
        CopyTarget { target, defaults }: &CopyTarget,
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
            let given = target.given.fields().iter().map(|it| it.name()).zip(batch.columns().iter().cloned().map(Ok));
            let columns = given.chain(defaults.iter().map(|(name, values)| (name, values.take(batch.num_rows()))));
            let batch = RecordBatch::try_from_iter(
                columns.map(|(name, values)| Ok((target.stored_name(name), values?))).collect::<Result<Vec<_>>>()?,
            )?;
            match days {
                Some(days) => block_in_place(async { days.push(&target.checked(batch)?) })?,
                None => self.write_txn(target.id, &target.open).await?.append(target.checked(batch)?).await?,
            }
        }
        Ok(rows)
    }
}

/// A COPY that is waiting for its data.
pub(crate) struct CopyInProgress {
    target: CopyTarget,
    decoder: CopyDecoder,
    rows: u64,
    /// The buffered rows for a zipper table, which loads them all at once.
    days: Option<DayRows>,
    record: QueryRecord,
}

struct CopyTarget {
    target: WriteTarget,
    /// The columns that the COPY leaves out and that have a default.
    defaults: Vec<(String, DefaultValues)>,
}
