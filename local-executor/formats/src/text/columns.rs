//! Converts columns to text, in the forms that Flink and Hopgate's own decoders read back.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::datatypes::{DataType, Fields};
use hopgate_types::time::Zone;
use hopgate_types::{JsonColumn, JsonShape, Result, SqlError, convert_array};

/// The values of a column, as texts.
pub(crate) struct TextColumn {
    nulls: Option<NullBuffer>,
    pub(crate) is_string: bool,
    pub(crate) values: TextValues,
}

pub(crate) enum TextValues {
    /// The texts, and whether JSON writes them without quotes.
    Scalars(StringArray, bool),
    Row(Fields, Vec<TextColumn>),
    List(OffsetBuffer<i32>, Box<TextColumn>),
    /// The keys, and the values.
    Map(OffsetBuffer<i32>, Box<[TextColumn; 2]>),
}

/// A scalar column as text, with bytes as base64. With `is_iso`, a T separates the date from the time.
pub fn texts(array: &ArrayRef, is_iso: bool) -> Result<StringArray> {
    if let Some(values) = array.as_binary_opt::<i32>() {
        return Ok(values.iter().map(|bytes| bytes.map(|it| STANDARD.encode(it))).collect());
    }
    let texts = convert_array(array, &DataType::Utf8, &Zone::default())?.as_string::<i32>().clone();
    let (between, end) = match array.data_type() {
        DataType::Timestamp(_, zone) if is_iso || zone.is_some() => {
            (if is_iso { "T" } else { " " }, if zone.is_some() { "Z" } else { "" })
        }
        _ => return Ok(texts),
    };
    Ok(texts.iter().map(|text| text.map(|text| text.replacen(' ', between, 1) + end)).collect())
}

impl TextColumn {
    pub(crate) fn new(array: &ArrayRef, is_iso: bool) -> Result<Self> {
        let values = match array.data_type() {
            DataType::Struct(fields) => Self::row(fields, array.as_struct().columns(), is_iso)?,
            DataType::List(_) => TextValues::List(
                array.as_list().offsets().clone(),
                Box::new(Self::new(array.as_list::<i32>().values(), is_iso)?),
            ),
            DataType::Map(..) => {
                let map = array.as_map();
                TextValues::Map(
                    map.offsets().clone(),
                    Box::new([Self::of_keys(map.keys(), is_iso)?, Self::new(map.values(), is_iso)?]),
                )
            }
            scalar => TextValues::Scalars(texts(array, is_iso)?, scalar.is_numeric() || *scalar == DataType::Boolean),
        };
        Ok(Self { nulls: array.logical_nulls(), is_string: *array.data_type() == DataType::Utf8, values })
    }

    /// All columns of a batch, as one ROW.
    pub(crate) fn of_rows(rows: &RecordBatch, is_iso: bool) -> Result<Self> {
        Ok(Self {
            nulls: None,
            is_string: false,
            values: Self::row(rows.schema_ref().fields(), rows.columns(), is_iso)?,
        })
    }

    fn of_keys(keys: &ArrayRef, is_iso: bool) -> Result<Self> {
        Ok(Self { nulls: None, is_string: true, values: TextValues::Scalars(texts(keys, is_iso)?, false) })
    }

    fn row(fields: &Fields, columns: &[ArrayRef], is_iso: bool) -> Result<TextValues> {
        Ok(TextValues::Row(fields.clone(), columns.iter().map(|it| Self::new(it, is_iso)).collect::<Result<_>>()?))
    }

    pub(crate) fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }
}

impl JsonColumn for TextColumn {
    #[inline]
    fn shape(&self, row: usize) -> Result<JsonShape<'_, Self>> {
        let rows = |offsets: &OffsetBuffer<i32>| offsets[row] as usize..offsets[row + 1] as usize;
        Ok(match &self.values {
            _ if self.is_null(row) => JsonShape::Null,
            // JSON has no number for NaN or an infinity.
            TextValues::Scalars(texts, true) if !texts.value(row).contains(['N', 'n']) => {
                JsonShape::Bare(texts.value(row).into())
            }
            TextValues::Scalars(texts, _) => JsonShape::String(texts.value(row).into()),
            TextValues::Row(fields, parts) => JsonShape::Row(fields, parts),
            TextValues::List(offsets, items) => JsonShape::Array(items, rows(offsets)),
            TextValues::Map(offsets, parts) => JsonShape::Map(&parts[0], &parts[1], rows(offsets)),
        })
    }

    fn key(&self, row: usize) -> Result<Cow<'_, str>> {
        match &self.values {
            TextValues::Scalars(texts, _) => Ok(texts.value(row).into()),
            _ => Err(SqlError::internal("the keys of a MAP are not text")),
        }
    }
}
