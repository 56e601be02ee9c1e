//! COPY … TO STDOUT, in a form that COPY … FROM reads back.

use bytes::{BufMut, BytesMut};
use hopgate_executor::{ResultStream, StatementWatch};
use hopgate_types::CopyFormat;
use pgwire::messages::copy::{CopyData, CopyDone, CopyOutResponse};

use super::channel::Failure;
use super::connection::Connection;
use super::copy_in::SIGNATURE;
use super::results::{Cursor, FormatCodes, write_row};

impl Connection<'_> {
    pub(super) async fn copy_out(
        &mut self,
        rows: ResultStream,
        format: &CopyFormat,
        watch: &StatementWatch,
    ) -> Result<u64, Failure> {
        let width = rows.columns().len();
        self.channel.send(CopyOutResponse::new(
            format.binary.into(),
            width as i16,
            vec![format.binary.into(); width],
        ))?;
        if format.binary {
            return self.copy_out_binary(rows, watch).await;
        }
        let (mut line, mut value) = (BytesMut::new(), BytesMut::new());
        let end = |index: usize| if index + 1 == width { b'\n' } else { format.delimiter };
        if format.header {
            for (index, column) in rows.columns().iter().enumerate() {
                field(&mut line, column.name.as_bytes(), format);
                line.put_u8(end(index));
            }
            self.channel.send(CopyData::new(line.split().freeze()))?;
        }
        let (mut cursor, mut count) = (Cursor::new(rows), 0);
        while let Some(row) = self.next_row(&mut cursor, watch).await? {
            for (index, column) in cursor.columns.iter().enumerate() {
                if column.is_null(row) {
                    line.put_slice(format.null.as_bytes());
                } else {
                    value.clear();
                    column.text(row, &mut value)?;
                    field(&mut line, &value, format);
                }
                line.put_u8(end(index));
            }
            self.channel.send(CopyData::new(line.split().freeze()))?;
            count += 1;
        }
        self.channel.send(CopyDone::new()).map(|()| count)
    }

    /// As in Postgres, the header shares a message with what follows it, which some drivers count on.
    async fn copy_out_binary(&mut self, rows: ResultStream, watch: &StatementWatch) -> Result<u64, Failure> {
        let (mut cursor, mut count, formats) = (Cursor::new(rows), 0, FormatCodes::binary());
        let mut header = [SIGNATURE, &[0; 8]].concat();
        while let Some(row) = self.next_row(&mut cursor, watch).await? {
            write_row(&mut self.channel.output, b'd', &std::mem::take(&mut header), &cursor.columns, &formats, row)?;
            count += 1;
        }
        header.put_i16(-1);
        self.channel.send(CopyData::new(header.into()))?;
        self.channel.send(CopyDone::new()).map(|()| count)
    }
}

fn field(line: &mut BytesMut, value: &[u8], format: &CopyFormat) {
    let is_special = |byte: &u8| [format.delimiter, format.quote, b'\n', b'\r'].contains(byte);
    let quoted = format.csv && (value == format.null.as_bytes() || value == b"\\." || value.iter().any(is_special));
    line.extend(quoted.then_some(format.quote));
    for byte in value {
        match *byte {
            byte if quoted && (byte == format.quote || byte == format.escape) => line.put_slice(&[format.escape, byte]),
            byte if format.csv => line.put_u8(byte),
            b'\n' => line.put_slice(b"\\n"),
            b'\r' => line.put_slice(b"\\r"),
            b'\t' => line.put_slice(b"\\t"),
            byte if byte == b'\\' || byte == format.delimiter => line.put_slice(&[b'\\', byte]),
            byte => line.put_u8(byte),
        }
    }
    line.extend(quoted.then_some(format.quote));
}
