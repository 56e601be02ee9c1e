//! Sends a result's rows as they are computed, no faster than the client takes them.

use std::time::Duration;

use bytes::{BufMut, BytesMut};
use hopgate_executor::{ClientWait, ResultColumn, ResultStream, StatementWatch};
use hopgate_pg_catalog::PgType;
use hopgate_types::{Result, SqlState};
use pgwire::messages::data::{FieldDescription, RowDescription};

use super::channel::{Failure, violation};
use super::connection::Connection;
use crate::values::WireEncoder;

/// A query that waits longer than this for its client releases its admission slot meanwhile.
const BRIEF_WAIT: Duration = Duration::from_millis(20);

/// Text or binary, for each of a list of values. No code means text, and a single code applies to all.
#[derive(Debug, Clone, Default)]
pub(super) struct FormatCodes(Vec<i16>);

impl FormatCodes {
    pub(super) fn new(codes: Vec<i16>, values: usize) -> Result<Self> {
        if (codes.len() <= 1 || codes.len() == values) && codes.iter().all(|code| matches!(code, 0 | 1)) {
            Ok(Self(codes))
        } else {
            Err(violation(format!("the format codes {codes:?} do not fit {values} values")))
        }
    }

    pub(super) fn binary() -> Self {
        Self(vec![1])
    }

    pub(super) fn is_binary(&self, index: usize) -> bool {
        self.0.get(index).or(self.0.first()) == Some(&1)
    }
}

pub(super) fn row_description(columns: &[ResultColumn], formats: &FormatCodes) -> Result<RowDescription> {
    if columns.len() > i16::MAX as usize {
        return Err(SqlState::ProgramLimitExceeded.error(format!("a result may have {} columns", i16::MAX)));
    }
    let fields = columns.iter().enumerate().map(|(index, ResultColumn { name, data_type, pg_type: kind })| {
        FieldDescription::new(
            name.replace('\0', " "),
            0,
            0,
            kind.oid(),
            kind.size(),
            PgType::modifier(data_type),
            formats.is_binary(index).into(),
        )
    });
    Ok(RowDescription::new(fields.collect()))
}

/// A result, and how far it has been sent.
pub(super) struct Cursor {
    pub(super) rows: ResultStream,
    pub(super) columns: Vec<WireEncoder>,
    unsent: std::ops::Range<usize>,
}

/// How far a statement has come, once it needs nothing more from the client.
pub(super) enum PortalProgress {
    Sending(Box<Cursor>),
    /// A FETCH from a declared cursor, with the number of rows left to send. `None` means all.
    Fetching {
        name: String,
        left: Option<u64>,
    },
    Done(String),
}

impl Cursor {
    pub(super) fn new(rows: ResultStream) -> Self {
        Self { rows, columns: Vec::new(), unsent: 0..0 }
    }
}

impl Connection<'_> {
    pub(super) fn columns<'c>(&'c self, progress: &'c PortalProgress) -> Result<Option<&'c [ResultColumn]>> {
        Ok(match progress {
            PortalProgress::Sending(cursor) => Some(cursor.rows.columns()),
            PortalProgress::Fetching { name, .. } => Some(self.cursors.get(name)?.rows.columns()),
            PortalProgress::Done(_) => None,
        })
    }

    /// Sends up to `limit` more rows. Returns the command tag if the statement has finished.
    pub(super) async fn advance(
        &mut self,
        progress: &mut PortalProgress,
        formats: &FormatCodes,
        limit: Option<u64>,
        watch: &StatementWatch,
    ) -> Result<Option<String>, Failure> {
        let tag =
            if let PortalProgress::Sending(cursor) = progress { cursor.rows.tag().map(String::from) } else { None };
        let (command, sent, is_all) = match progress {
            PortalProgress::Done(tag) => return Ok(Some(tag.clone())),
            PortalProgress::Sending(cursor) => ("SELECT", self.send_rows(cursor, formats, limit, watch).await?, false),
            PortalProgress::Fetching { name, left } => {
                let sent = self.fetch(name, formats, left.iter().copied().chain(limit).min(), watch).await?;
                *left = left.map(|left| left - sent);
                ("FETCH", sent, *left == Some(0))
            }
        };
        if limit == Some(sent) && !is_all {
            return Ok(None);
        }
        *progress = PortalProgress::Done(format!("{command} 0"));
        Ok(Some(tag.unwrap_or_else(|| format!("{command} {sent}"))))
    }

    /// The index of the next row in the cursor's current batch. It flushes output and fetches a batch as needed.
    pub(super) async fn next_row(
        &mut self,
        cursor: &mut Cursor,
        watch: &StatementWatch,
    ) -> Result<Option<usize>, Failure> {
        if self.channel.is_full() || cursor.unsent.is_empty() && cursor.rows.is_live() {
            let flush = async {
                if let Ok(flushed) = tokio::time::timeout(BRIEF_WAIT, self.channel.flush()).await {
                    return flushed;
                }
                cursor.rows.pause();
                self.channel.flush().await
            };
            let flushed = watch.over(self.session.wait(ClientWait::Midway, flush), std::future::pending()).await;
            flushed.inspect_err(|error| cursor.rows.abandon(error))??;
        }
        while cursor.unsent.is_empty() {
            cursor.columns.clear();
            let next = watch.over(cursor.rows.next(), self.channel.hung_up()).await;
            let Some(batch) = next.inspect_err(|error| cursor.rows.abandon(error))? else {
                return Ok(None);
            };
            cursor.columns = WireEncoder::all(&batch, cursor.rows.columns(), &self.session.settings().zone)?;
            cursor.unsent = 0..batch.num_rows();
        }
        Ok(cursor.unsent.next())
    }

    pub(super) async fn skip_rows(
        &mut self,
        cursor: &mut Cursor,
        limit: Option<u64>,
        watch: &StatementWatch,
    ) -> Result<u64, Failure> {
        let mut rows = 0;
        while limit != Some(rows) && self.next_row(cursor, watch).await?.is_some() {
            rows += 1;
        }
        cursor.rows.pause();
        Ok(rows)
    }

    /// Sends up to `limit` rows, and returns how many. Fewer than `limit` means that the result has ended.
    pub(super) async fn send_rows(
        &mut self,
        cursor: &mut Cursor,
        formats: &FormatCodes,
        limit: Option<u64>,
        watch: &StatementWatch,
    ) -> Result<u64, Failure> {
        let mut rows = 0;
        while limit != Some(rows)
            && let Some(row) = self.next_row(cursor, watch).await?
        {
            write_row(&mut self.channel.output, b'D', &[], &cursor.columns, formats, row)?;
            rows += 1;
        }
        cursor.rows.pause();
        Ok(rows)
    }
}

/// Writes a message of this kind straight into the output: the preface, and then a row's values.
pub(super) fn write_row(
    out: &mut BytesMut,
    kind: u8,
    preface: &[u8],
    columns: &[WireEncoder],
    formats: &FormatCodes,
    row: usize,
) -> Result<()> {
    let start = out.len();
    out.put_u8(kind);
    out.put_i32(0);
    out.put_slice(preface);
    out.put_i16(columns.len() as i16);
    let fields =
        columns.iter().enumerate().try_for_each(|(index, column)| column.field(row, formats.is_binary(index), out));
    let too_long = |_| SqlState::ProgramLimitExceeded.error("a row is longer than 2 GB");
    let length = fields.and_then(|()| i32::try_from(out.len() - start - 1).map_err(too_long));
    let length = length.inspect_err(|_| out.truncate(start))?;
    out[start + 1..start + 5].copy_from_slice(&length.to_be_bytes());
    Ok(())
}
