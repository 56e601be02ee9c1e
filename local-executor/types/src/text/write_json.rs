//! Writes values of any type as JSON. Each caller formats its own scalars, through [`JsonColumn`].

use std::borrow::Cow;
use std::io::Write;
use std::ops::Range;

use datafusion::arrow::datatypes::Fields;

use crate::{Result, SqlError};

/// A column whose values can be written as JSON.
pub trait JsonColumn: Sized {
    fn shape(&self, row: usize) -> Result<JsonShape<'_, Self>>;

    /// A value as the key of a MAP.
    fn key(&self, row: usize) -> Result<Cow<'_, str>>;

    /// The name of a ROW's field as it is shown.
    fn shown_name(name: &str) -> Cow<'_, str> {
        name.into()
    }
}

/// One value of a column.
pub enum JsonShape<'a, C> {
    Null,
    /// A number, a boolean or other JSON text, which is written as it is.
    Bare(Cow<'a, str>),
    String(Cow<'a, str>),
    /// An ARRAY: a column of items, and the range of its rows.
    Array(&'a C, Range<usize>),
    /// A ROW: its fields, and a column for each, read at the same row index.
    Row(&'a Fields, &'a [C]),
    /// A MAP: a column of keys, a column of values, and the range of their rows.
    Map(&'a C, &'a C, Range<usize>),
}

pub fn write_json<C: JsonColumn, W: Write>(column: &C, row: usize, out: &mut W) -> Result<()> {
    let member = |name: &str, values: &C, row: usize, out: &mut W| {
        string(name, out)?;
        put(b":", out)?;
        write_json(values, row, out)
    };
    match column.shape(row)? {
        JsonShape::Null => put(b"null", out),
        JsonShape::Bare(text) => put(text.as_bytes(), out),
        JsonShape::String(text) => string(&text, out),
        JsonShape::Array(items, rows) => enclosed(b"[]", rows, out, |item, out| write_json(items, item, out)),
        JsonShape::Row(fields, columns) => enclosed(b"{}", 0..columns.len(), out, |index, out| {
            member(&C::shown_name(fields[index].name()), &columns[index], row, out)
        }),
        JsonShape::Map(keys, values, rows) => {
            enclosed(b"{}", rows, out, |entry, out| member(&keys.key(entry)?, values, entry, out))
        }
    }
}

/// One row of several columns, as an array.
pub fn write_json_array<C: JsonColumn, W: Write>(columns: &[C], row: usize, out: &mut W) -> Result<()> {
    enclosed(b"[]", 0..columns.len(), out, |index, out| write_json(&columns[index], row, out))
}

fn put(bytes: &[u8], out: &mut impl Write) -> Result<()> {
    out.write_all(bytes).map_err(SqlError::internal)
}

fn string(text: &str, out: &mut impl Write) -> Result<()> {
    serde_json::to_writer(out, text).map_err(SqlError::internal)
}

fn enclosed<W: Write>(
    [open, close]: &[u8; 2],
    indexes: Range<usize>,
    out: &mut W,
    write: impl Fn(usize, &mut W) -> Result<()>,
) -> Result<()> {
    put(&[*open], out)?;
    for index in indexes.clone() {
        if index > indexes.start {
            put(b",", out)?;
        }
        write(index, out)?;
    }
    put(&[*close], out)
}
