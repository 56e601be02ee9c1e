//! Writes rows as CSV or JSON records, in the spellings that Flink and the decoder read back.

use std::fmt::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::datatypes::{DataType, Fields};
use hopgate_types::time::Zone;
use hopgate_types::{Result, SqlError, SqlState, convert_array};

use super::Format;
use super::csv::{Csv, has_elements, is_enclosed};

/// The values of a column, as texts.
struct Column {
    nulls: Option<NullBuffer>,
    is_string: bool,
    values: Values,
}

enum Values {
    /// With whether JSON takes them without quotes.
    Scalars(StringArray, bool),
    Row(Fields, Vec<Column>),
    List(OffsetBuffer<i32>, Box<Column>),
    Map(OffsetBuffer<i32>, StringArray, Box<Column>),
}

pub(super) fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().fold("\\x".to_owned(), |mut text, byte| {
        _ = write!(text, "{byte:02x}");
        text
    })
}

/// With `is_iso`, a T stands between a date and its time.
pub(crate) fn texts(array: &ArrayRef, is_iso: bool) -> Result<StringArray> {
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

fn string(text: &str, out: &mut Vec<u8>) -> Result<()> {
    serde_json::to_writer(out, text).map_err(SqlError::internal)
}

fn enclosed(
    [open, close]: &[u8; 2],
    places: std::ops::Range<usize>,
    out: &mut Vec<u8>,
    write: impl Fn(usize, &mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    out.push(*open);
    for place in places.clone() {
        out.extend((place > places.start).then_some(b','));
        write(place, out)?;
    }
    out.push(*close);
    Ok(())
}

impl Column {
    fn new(array: &ArrayRef, is_iso: bool) -> Result<Self> {
        let values = match array.data_type() {
            DataType::Struct(fields) => Self::row(fields, array.as_struct().columns(), is_iso)?,
            DataType::List(_) => Values::List(
                array.as_list().offsets().clone(),
                Box::new(Self::new(array.as_list::<i32>().values(), is_iso)?),
            ),
            DataType::Map(..) => {
                let map = array.as_map();
                Values::Map(
                    map.offsets().clone(),
                    texts(map.keys(), is_iso)?,
                    Box::new(Self::new(map.values(), is_iso)?),
                )
            }
            scalar => Values::Scalars(texts(array, is_iso)?, scalar.is_numeric() || *scalar == DataType::Boolean),
        };
        Ok(Self { nulls: array.logical_nulls(), is_string: *array.data_type() == DataType::Utf8, values })
    }

    fn row(fields: &Fields, columns: &[ArrayRef], is_iso: bool) -> Result<Values> {
        Ok(Values::Row(fields.clone(), columns.iter().map(|it| Self::new(it, is_iso)).collect::<Result<_>>()?))
    }

    fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    /// An ARRAY or a ROW as Flink's CSV has it, if that reads back as the same.
    fn elements(&self, row: usize, csv: &Csv, prefix: &str) -> Result<String> {
        let cells: Vec<_> = match &self.values {
            Values::List(offsets, items) => {
                (offsets[row]..offsets[row + 1]).map(|at| (&**items, at as usize)).collect()
            }
            Values::Row(_, parts) => parts.iter().map(|part| (part, row)).collect(),
            _ => Vec::new(),
        };
        let lossy = |what: &str, option: &str| {
            SqlState::DataException
                .error(format!("CSV cannot hold an ARRAY or a ROW with {what}"))
                .with_hint(format!("Set '{prefix}{option}' to something that no value has, or write JSON."))
        };
        let texts = cells.iter().map(|(column, at)| match &column.values {
            Values::Scalars(texts, _) if !column.is_null(*at) => match texts.value(*at) {
                text if text.contains(&csv.element_delimiter) => {
                    Err(lossy("the delimiter in a value", "array-element-delimiter"))
                }
                text if csv.null.as_deref() == Some(text) => Err(lossy("the text for NULL as a value", "null-literal")),
                text => Ok(text),
            },
            _ => csv
                .null
                .as_deref()
                .or((!column.is_string).then_some(""))
                .ok_or_else(|| lossy("a STRING that is NULL", "null-literal")),
        });
        match texts.collect::<Result<Vec<_>>>()?.join(&csv.element_delimiter) {
            text if is_enclosed(&text) || text.is_empty() && !cells.is_empty() => Err(SqlState::DataException
                .error(format!("in CSV, \"{text}\" would read back as another value"))
                .with_hint("Write JSON or Parquet.")),
            text => Ok(text),
        }
    }

    fn json(&self, row: usize, out: &mut Vec<u8>) -> Result<()> {
        let places = |offsets: &OffsetBuffer<i32>| offsets[row] as usize..offsets[row + 1] as usize;
        let member = |name: &str, column: &Self, place: usize, out: &mut Vec<u8>| {
            string(name, out)?;
            out.push(b':');
            column.json(place, out)
        };
        match &self.values {
            _ if self.is_null(row) => out.extend(b"null"),
            // JSON has no number for NaN or an infinity.
            Values::Scalars(texts, true) if !texts.value(row).contains(['N', 'n']) => {
                out.extend(texts.value(row).as_bytes())
            }
            Values::Scalars(texts, _) => string(texts.value(row), out)?,
            Values::Row(fields, parts) => {
                enclosed(b"{}", 0..parts.len(), out, |at, out| member(fields[at].name(), &parts[at], row, out))?
            }
            Values::List(offsets, items) => enclosed(b"[]", places(offsets), out, |at, out| items.json(at, out))?,
            Values::Map(offsets, keys, values) => {
                enclosed(b"{}", places(offsets), out, |at, out| member(keys.value(at), values, at, out))?
            }
        }
        Ok(())
    }
}

impl Format {
    /// Gives `emit` a record for each row, without a line break.
    pub(crate) fn encode(&self, batch: &RecordBatch, mut emit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let rows = Column {
            nulls: None,
            values: Column::row(batch.schema_ref().fields(), batch.columns(), self.is_iso)?,
            is_string: false,
        };
        let (mut record, mut nested) = (Vec::new(), Vec::new());
        for row in 0..batch.num_rows() {
            record.clear();
            match (&self.csv, &rows.values) {
                (Some(csv), Values::Row(fields, columns)) => {
                    for (index, column) in columns.iter().enumerate() {
                        let text = match &column.values {
                            _ if column.is_null(row) => None,
                            Values::Scalars(texts, _) => Some(texts.value(row).as_bytes()),
                            _ if has_elements(fields[index].data_type()) => {
                                let named =
                                    |error: SqlError| error.within(format_args!("column \"{}\"", fields[index].name()));
                                nested = column.elements(row, csv, &self.prefix).map_err(named)?.into();
                                Some(&nested[..])
                            }
                            _ => {
                                nested.clear();
                                column.json(row, &mut nested).map(|()| Some(&nested[..]))?
                            }
                        };
                        csv.write(index, text, column.is_string, &mut record)?;
                    }
                    csv.end(&mut record);
                }
                _ => rows.json(row, &mut record)?,
            }
            emit(&record)?;
        }
        Ok(())
    }

    /// The names of the columns, as a CSV record.
    pub(crate) fn header(&self, columns: &Fields) -> Result<Vec<u8>> {
        let mut record = Vec::new();
        for (csv, (index, field)) in self.csv.iter().cycle().zip(columns.iter().enumerate()) {
            csv.write(index, Some(field.name().as_bytes()), true, &mut record)?;
        }
        Ok(record)
    }
}
