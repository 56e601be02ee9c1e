//! Spells values in JSON as Postgres's `to_json` does: the rows of the REST API, and ROW and MAP values on the
//! Postgres wire.

use std::borrow::Cow;

use bytes::{BufMut, BytesMut};
use hopgate_pg_catalog::Scalar;
use hopgate_types::{JsonColumn, JsonShape, Result, without_marks, write_json, write_json_array};

use super::encode::{NestedEncoders, WireEncoder, places};

impl WireEncoder {
    /// Writes one row of a result as a JSON array.
    pub(crate) fn json_row(columns: &[Self], row: usize, out: &mut BytesMut) -> Result<()> {
        write_json_array(columns, row, &mut out.writer())
    }

    pub(super) fn json(&self, row: usize, out: &mut BytesMut) -> Result<()> {
        write_json(self, row, &mut out.writer())
    }

    fn scalar(&self, text: String) -> JsonShape<'_, Self> {
        match self.kind.scalar {
            Scalar::Bool => JsonShape::Bare(if text == "t" { "true" } else { "false" }.into()),
            Scalar::Int2
            | Scalar::Int4
            | Scalar::Int8
            | Scalar::Oid
            | Scalar::Numeric
            | Scalar::Json
            | Scalar::Jsonb => JsonShape::Bare(text.into()),
            // JSON has no number for NaN or an infinity.
            Scalar::Float4 | Scalar::Float8 if text.ends_with(|it: char| it.is_ascii_digit()) => {
                JsonShape::Bare(text.into())
            }
            Scalar::Timestamp => JsonShape::String(text.replacen(' ', "T", 1).into()),
            Scalar::Timestamptz => {
                let minutes =
                    if text.rsplit(['+', '-']).next().is_some_and(|offset| offset.len() == 2) { ":00" } else { "" };
                JsonShape::String((text.replacen(' ', "T", 1) + minutes).into())
            }
            _ => JsonShape::String(text.into()),
        }
    }
}

impl JsonColumn for WireEncoder {
    fn shape(&self, row: usize) -> Result<JsonShape<'_, Self>> {
        Ok(match self.parts.as_deref() {
            _ if self.is_null(row) => JsonShape::Null,
            Some(NestedEncoders::Items(offsets, items)) => JsonShape::Array(items, places(offsets, row)),
            Some(NestedEncoders::Fields(fields, columns)) => JsonShape::Row(fields, columns),
            Some(NestedEncoders::Entries(offsets, keys, values)) => JsonShape::Map(keys, values, places(offsets, row)),
            None => self.scalar(self.string(row)?),
        })
    }

    fn key(&self, row: usize) -> Result<Cow<'_, str>> {
        self.string(row).map(Cow::from)
    }

    fn shown_name(name: &str) -> Cow<'_, str> {
        without_marks(name).into()
    }
}
