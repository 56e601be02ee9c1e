//! Writes a value as JSON, as Postgres's `to_json` does.

use bytes::{BufMut, BytesMut};
use hopgate_pg_catalog::Scalar;
use hopgate_types::{Result, SqlError, without_marks};

use super::encode::{Encoder, Parts, places};

fn string(text: &str, out: &mut BytesMut) -> Result<()> {
    serde_json::to_writer(out.writer(), text).map_err(SqlError::internal)
}

fn enclosed<T>(
    [open, close]: &[u8; 2],
    parts: impl Iterator<Item = T>,
    out: &mut BytesMut,
    write: impl Fn(T, &mut BytesMut) -> Result<()>,
) -> Result<()> {
    out.put_u8(*open);
    for (index, part) in parts.enumerate() {
        out.extend((index > 0).then_some(b','));
        write(part, out)?;
    }
    out.put_u8(*close);
    Ok(())
}

impl Encoder {
    /// A row of a result, as an array.
    pub(crate) fn json_row(columns: &[Self], row: usize, out: &mut BytesMut) -> Result<()> {
        enclosed(b"[]", columns.iter(), out, |column, out| column.json(row, out))
    }

    pub(super) fn json(&self, row: usize, out: &mut BytesMut) -> Result<()> {
        let member = |name: &str, values: &Self, place: usize, out: &mut BytesMut| {
            string(name, out)?;
            out.put_u8(b':');
            values.json(place, out)
        };
        match self.parts.as_deref() {
            _ if self.is_null(row) => {
                out.put_slice(b"null");
                Ok(())
            }
            Some(Parts::Items(offsets, items)) => {
                enclosed(b"[]", places(offsets, row), out, |place, out| items.json(place, out))
            }
            Some(Parts::Fields(names, fields)) => {
                enclosed(b"{}", names.iter().zip(fields), out, |(field, values), out| {
                    member(&without_marks(field.name()), values, row, out)
                })
            }
            Some(Parts::Entries(offsets, keys, values)) => enclosed(b"{}", places(offsets, row), out, |place, out| {
                member(&keys.string(place)?, values, place, out)
            }),
            None => self.scalar(&self.string(row)?, out),
        }
    }

    fn scalar(&self, text: &str, out: &mut BytesMut) -> Result<()> {
        let bare = match self.kind.scalar {
            Scalar::Bool => {
                if text == "t" {
                    "true"
                } else {
                    "false"
                }
            }
            Scalar::Int2 | Scalar::Int4 | Scalar::Int8 | Scalar::Oid | Scalar::Numeric | Scalar::Json => text,
            // JSON has no number for NaN or an infinity.
            Scalar::Float4 | Scalar::Float8 if text.ends_with(|it: char| it.is_ascii_digit()) => text,
            Scalar::Timestamp => return string(&text.replacen(' ', "T", 1), out),
            Scalar::Timestamptz => {
                let minutes =
                    if text.rsplit(['+', '-']).next().is_some_and(|offset| offset.len() == 2) { ":00" } else { "" };
                return string(&(text.replacen(' ', "T", 1) + minutes), out);
            }
            _ => return string(text, out),
        };
        out.put_slice(bare.as_bytes());
        Ok(())
    }
}
