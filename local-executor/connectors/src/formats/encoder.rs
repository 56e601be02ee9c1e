//! Writes rows as CSV or JSON records, in the spellings that the decoder reads back.

use std::fmt::Write;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::datatypes::{DataType, Fields};
use hopgate_sql::time::Zone;
use hopgate_sql::{Result, SqlError, convert_array};

use super::Format;

/// The values of a column, as texts.
struct Column {
    nulls: Option<NullBuffer>,
    values: Values,
}

enum Values {
    /// With whether JSON takes them without quotes.
    Scalars(StringArray, bool),
    Row(Fields, Vec<Column>),
    List(OffsetBuffer<i32>, Box<Column>),
    Map(OffsetBuffer<i32>, StringArray, Box<Column>),
}

pub(crate) fn texts(array: &ArrayRef) -> Result<StringArray> {
    if let Some(values) = array.as_binary_opt::<i32>() {
        let hex = |bytes: &[u8]| {
            bytes.iter().try_fold("\\x".to_owned(), |mut text, byte| write!(text, "{byte:02x}").map(|()| text))
        };
        return values.iter().map(|bytes| bytes.map(hex).transpose().map_err(SqlError::internal)).collect();
    }
    let texts = convert_array(array, &DataType::Utf8, &Zone::default())?.as_string::<i32>().clone();
    let is_instant = matches!(array.data_type(), DataType::Timestamp(_, Some(_)));
    Ok(if is_instant { texts.iter().map(|text| text.map(|text| format!("{text}Z"))).collect() } else { texts })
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
    fn new(array: &ArrayRef) -> Result<Self> {
        let values = match array.data_type() {
            DataType::Struct(fields) => Self::row(fields, array.as_struct().columns())?,
            DataType::List(_) => {
                Values::List(array.as_list().offsets().clone(), Box::new(Self::new(array.as_list::<i32>().values())?))
            }
            DataType::Map(..) => {
                let map = array.as_map();
                Values::Map(map.offsets().clone(), texts(map.keys())?, Box::new(Self::new(map.values())?))
            }
            scalar => Values::Scalars(texts(array)?, scalar.is_numeric() || *scalar == DataType::Boolean),
        };
        Ok(Self { nulls: array.logical_nulls(), values })
    }

    fn row(fields: &Fields, columns: &[ArrayRef]) -> Result<Values> {
        Ok(Values::Row(fields.clone(), columns.iter().map(Self::new).collect::<Result<_>>()?))
    }

    fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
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
        let rows = Column { nulls: None, values: Column::row(batch.schema_ref().fields(), batch.columns())? };
        let (mut record, mut nested) = (Vec::new(), Vec::new());
        for row in 0..batch.num_rows() {
            record.clear();
            match (&self.csv, &rows.values) {
                (Some(csv), Values::Row(_, columns)) => {
                    for (index, column) in columns.iter().enumerate() {
                        let text = match &column.values {
                            _ if column.is_null(row) => None,
                            Values::Scalars(texts, _) => Some(texts.value(row).as_bytes()),
                            _ => {
                                nested.clear();
                                column.json(row, &mut nested).map(|()| Some(&nested[..]))?
                            }
                        };
                        csv.write(index, text, &mut record)?;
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
    pub(crate) fn header(&self) -> Result<Vec<u8>> {
        let mut record = Vec::new();
        for (csv, (index, field)) in self.csv.iter().cycle().zip(self.declared.iter().enumerate()) {
            csv.write(index, Some(field.name().as_bytes()), &mut record)?;
        }
        Ok(record)
    }
}
