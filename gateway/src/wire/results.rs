//! Sends a result's rows as they are computed, no faster than the client takes them.

use bytes::BufMut;
use hopgate_executor::sql::{Result, SqlState};
use hopgate_executor::{Column, Rows};
use pgwire::messages::data::{FieldDescription, RowDescription};

use super::cancel::Watch;
use super::channel::{Failure, violation};
use super::connection::Connection;
use super::encode::Encoder;
use super::pg_type::PgType;

/// Text or binary, for each of some values: no code means text, and one code holds for all.
#[derive(Debug, Clone, Default)]
pub(super) struct Formats(Vec<i16>);

impl Formats {
    pub(super) fn new(codes: Vec<i16>, values: usize) -> Result<Self> {
        match (codes.len() <= 1 || codes.len() == values) && codes.iter().all(|code| matches!(code, 0 | 1)) {
            true => Ok(Self(codes)),
            false => Err(violation(format!("the format codes {codes:?} do not fit {values} values"))),
        }
    }

    pub(super) fn is_binary(&self, index: usize) -> bool {
        self.0.get(index).or(self.0.first()) == Some(&1)
    }
}

pub(super) fn row_description(columns: &[Column], formats: &Formats) -> Result<RowDescription> {
    if columns.len() > i16::MAX as usize {
        return Err(SqlState::ProgramLimitExceeded.error(format!("a result may have {} columns", i16::MAX)));
    }
    let fields = columns.iter().enumerate().map(|(index, Column { name, data_type })| {
        let kind = PgType::of(data_type);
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
    rows: Rows,
    pub(super) columns: Vec<Encoder>,
    unsent: std::ops::Range<usize>,
}

pub(super) struct Sent {
    pub(super) rows: u64,
    pub(super) is_all: bool,
}

impl Cursor {
    pub(super) fn new(rows: Rows) -> Self {
        Self { rows, columns: Vec::new(), unsent: 0..0 }
    }
}

impl Connection<'_> {
    /// The index, in the cursor's present columns, of the next row.
    pub(super) async fn next_row(&mut self, cursor: &mut Cursor, watch: &Watch) -> Result<Option<usize>, Failure> {
        if self.channel.is_full() {
            watch.over(async { Ok(self.channel.flush().await) }, std::future::pending()).await??;
        }
        while cursor.unsent.is_empty() {
            let Some(batch) = watch.over(cursor.rows.next(), self.channel.hung_up()).await? else {
                return Ok(None);
            };
            let zone = &self.session.settings().zone;
            cursor.columns = batch.columns().iter().map(|column| Encoder::new(column, zone)).collect::<Result<_>>()?;
            cursor.unsent = 0..batch.num_rows();
        }
        Ok(cursor.unsent.next())
    }

    pub(super) async fn send_rows(
        &mut self,
        cursor: &mut Cursor,
        formats: &Formats,
        limit: Option<u64>,
        watch: &Watch,
    ) -> Result<Sent, Failure> {
        let mut rows = 0;
        while limit != Some(rows) {
            let Some(row) = self.next_row(cursor, watch).await? else {
                return Ok(Sent { rows, is_all: true });
            };
            let (start, output) = (self.channel.output.len(), &mut self.channel.output);
            data_row(output, &cursor.columns, formats, row).inspect_err(|_| output.truncate(start))?;
            rows += 1;
        }
        Ok(Sent { rows, is_all: false })
    }
}

/// Writes a DataRow straight into the output, and each length once it is known.
fn data_row(out: &mut bytes::BytesMut, columns: &[Encoder], formats: &Formats, row: usize) -> Result<()> {
    let set_length = |out: &mut bytes::BytesMut, at: usize, length: usize| {
        let length =
            i32::try_from(length).map_err(|_| SqlState::ProgramLimitExceeded.error("a row is longer than 2 GB"))?;
        out[at..at + 4].copy_from_slice(&length.to_be_bytes());
        Ok(())
    };
    out.put_u8(b'D');
    let start = out.len();
    out.put_i32(0);
    out.put_i16(columns.len() as i16);
    for (index, column) in columns.iter().enumerate() {
        let at = out.len();
        out.put_i32(-1);
        if !column.is_null(row) {
            if formats.is_binary(index) { column.binary(row, out) } else { column.text(row, out) }?;
            set_length(out, at, out.len() - at - 4)?;
        }
    }
    set_length(out, start, out.len() - start)
}
