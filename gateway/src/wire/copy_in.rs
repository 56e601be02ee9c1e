//! COPY … FROM STDIN. The engine decodes text and CSV; Postgres's binary format is decoded here.

use std::borrow::Cow;

use bytes::{Buf, BytesMut};
use datafusion::arrow::array::ArrayRef;
use hopgate_exec::BATCH_ROWS;
use hopgate_executor::{ClientWait, ResultColumn, StatementWatch};
use hopgate_types::time::Zone;
use hopgate_types::{Result, SqlError, SqlState};
use pgwire::messages::PgWireFrontendMessage as Request;
use pgwire::messages::copy::CopyInResponse;

use super::channel::{Failure, violation};
use super::connection::Connection;
use crate::values::{decode_binary, take_field};

pub(super) const SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0";
const LONGEST_ROW: usize = 64 << 20;

impl Connection<'_> {
    pub(super) async fn copy_in(
        &mut self,
        columns: Vec<ResultColumn>,
        is_binary: bool,
        watch: &StatementWatch,
    ) -> Result<u64, Failure> {
        let width = columns.len();
        self.channel.send(CopyInResponse::new(is_binary.into(), width as i16, vec![is_binary.into(); width]))?;
        self.flush().await?;
        let zone = self.session.settings().zone.clone();
        let mut binary = is_binary.then(|| BinaryCopyDecoder {
            columns,
            zone,
            unread: BytesMut::new(),
            part: BinaryCopyStage::Header,
            rows: 0,
        });
        loop {
            let message =
                watch.over(async { Ok(self.receive(ClientWait::Midway).await) }, std::future::pending()).await??;
            let (data, is_last) = match message.map_err(|(_, error)| error)? {
                Request::CopyData(chunk) => (chunk.data, false),
                Request::CopyDone(_) => (Default::default(), true),
                Request::CopyFail(fail) => {
                    return Err(SqlState::QueryCanceled
                        .error(format!("COPY from stdin failed: {}", fail.message))
                        .into());
                }
                Request::Flush(_) | Request::Sync(_) => continue,
                _ => return Err(Failure::Fatal(violation("a message other than data came during COPY"))),
            };
            let work = async {
                let Some(binary) = &mut binary else { return self.session.copy_data(&data).await };
                binary.unread.extend_from_slice(&data);
                // Drivers send as little as a row at a time, and small batches are slow.
                while (is_last || binary.unread.len() >= 1 << 20)
                    && let Some(columns) = binary.batch(is_last).transpose()
                {
                    self.session.copy_columns(columns).await?;
                }
                Ok(())
            };
            watch.over(work, std::future::pending()).await?;
            if is_last {
                return Ok(watch.over(self.session.copy_done(), self.channel.hung_up()).await?);
            }
        }
    }
}

#[derive(PartialEq, Eq)]
enum BinaryCopyStage {
    Header,
    Rows,
    End,
}

struct BinaryCopyDecoder {
    columns: Vec<ResultColumn>,
    zone: Zone,
    unread: BytesMut,
    part: BinaryCopyStage,
    /// The number of rows decoded so far.
    rows: usize,
}

impl BinaryCopyDecoder {
    fn fault(&self, later_rows: usize, what: impl std::fmt::Display) -> SqlError {
        SqlState::BadCopyFileFormat.error(format!("row {}: {what}", self.rows + later_rows + 1))
    }

    /// Decodes the next complete rows, if there are any.
    fn batch(&mut self, is_last: bool) -> Result<Option<Vec<ArrayRef>>> {
        let mut rest = &self.unread[..];
        if self.part == BinaryCopyStage::Header {
            // The signature is followed by flags, of which none is supported, and an extension that may be skipped.
            let mut header =
                rest.strip_prefix(SIGNATURE).and_then(|it| it.strip_prefix(&[0, 0])?.get(2..)).unwrap_or_default();
            take_field(&mut header)
                .ok_or_else(|| self.fault(0, "the data does not begin as Postgres's binary format does"))?;
            (rest, self.part) = (header, BinaryCopyStage::Rows);
        }
        let (mut values, mut rows) = (vec![Vec::new(); self.columns.len()], 0);
        while self.part == BinaryCopyStage::Rows
            && rows < BATCH_ROWS
            && let Some((width, mut row)) = rest.split_first_chunk()
        {
            match i16::from_be_bytes(*width) {
                -1 => self.part = BinaryCopyStage::End,
                width if width as usize != values.len() => {
                    return Err(self.fault(rows, format!("it has {width} fields for {} columns", values.len())));
                }
                _ => {
                    let Some(fields) = values.iter().map(|_| take_field(&mut row)).collect::<Option<Vec<_>>>() else {
                        break;
                    };
                    values.iter_mut().zip(fields).for_each(|(column, field)| column.push(field.map(Cow::from)));
                    rows += 1;
                }
            }
            rest = row;
        }
        if rows == 0 && !rest.is_empty() && (is_last || self.part == BinaryCopyStage::End || rest.len() > LONGEST_ROW) {
            return Err(self.fault(0, "it is cut short, longer than 64 MB, or after the end of the data"));
        }
        let arrays = self.columns.iter().zip(&values).map(|(column, values)| {
            decode_binary(values, column, &self.zone).map_err(|error| {
                let is_bad = |row: &usize| decode_binary(&values[*row..=*row], column, &self.zone).is_err();
                let place =
                    self.fault((0..rows).find(is_bad).unwrap_or(0), format!("column \"{}\": {error}", column.name));
                SqlError { message: place.message, ..error }
            })
        });
        let (arrays, length) = (arrays.collect::<Result<_>>()?, self.unread.len() - rest.len());
        self.unread.advance(length);
        self.rows += rows;
        Ok((rows > 0).then_some(arrays))
    }
}
