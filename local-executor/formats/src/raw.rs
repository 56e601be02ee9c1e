//! The format `raw`: a record is the bytes of one value.

use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayData, ArrayRef, AsArray, BinaryArray, BooleanArray, RecordBatch, StringArray, make_array,
};
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::datatypes::{DataType, FieldRef, Fields};
use encoding_rs::Encoding;
use hopgate_types::{Result, SqlError, SqlState, type_name};

use crate::{Decoded, Decoder, Format, FormatRequest, LineDecoder, batch, invalid};

#[derive(Clone)]
struct RawFormat {
    column: FieldRef,
    /// `None` in a file, whose text has been converted before it is cut into lines.
    charset: Option<&'static Encoding>,
    is_big_endian: bool,
    is_wanted: bool,
}

pub(crate) fn open(FormatRequest { prefix, options, columns, .. }: FormatRequest<'_>) -> Result<Arc<dyn Format>> {
    let [column] = &columns[..] else {
        return Err(invalid(format!("the format \"raw\" takes one column, and is given {}", columns.len())));
    };
    let data_type = column.data_type();
    if !matches!(data_type, DataType::Utf8 | DataType::Binary | DataType::Boolean)
        && !data_type.is_integer()
        && !data_type.is_floating()
    {
        return Err(SqlError::unsupported(format!("a {} in the format \"raw\"", type_name(data_type))));
    }
    let order = options.choice(&format!("{prefix}endianness"), &[("big-endian", true), ("little-endian", false)])?;
    let charset = options.charset(&format!("{prefix}charset"))?;
    Ok(Arc::new(RawFormat { column: column.clone(), charset, is_big_endian: order.unwrap_or(true), is_wanted: true }))
}

impl RawFormat {
    /// Turns the bytes of a number from the machine's order into the record's, or back.
    fn reorder(&self, bytes: &mut [u8]) {
        if self.is_big_endian != cfg!(target_endian = "big") {
            bytes.reverse();
        }
    }

    fn values(&self, records: &[&[u8]], place: &dyn Fn(usize) -> String) -> Result<ArrayRef> {
        let data_type = self.column.data_type();
        let width = data_type.primitive_width().or((*data_type == DataType::Boolean).then_some(1));
        if let Some(index) = records.iter().position(|record| width.is_some_and(|width| record.len() != width)) {
            let message = format!("{} bytes are no {}", records[index].len(), type_name(data_type));
            return Err(SqlState::InvalidBinaryRepresentation.error(message).within(place(index)));
        }
        Ok(match (data_type, width) {
            (DataType::Boolean, _) => Arc::new(records.iter().map(|it| Some(it[0] != 0)).collect::<BooleanArray>()),
            (_, Some(width)) => {
                let mut bytes = records.concat();
                bytes.chunks_mut(width).for_each(|value| self.reorder(value));
                let values =
                    ArrayData::builder(data_type.clone()).len(records.len()).add_buffer(Buffer::from(&bytes[..]));
                make_array(values.build()?)
            }
            (DataType::Binary, _) => Arc::new(BinaryArray::from_iter_values(records)),
            _ => {
                let charset = self.charset.unwrap_or(encoding_rs::UTF_8);
                let texts = records.iter().enumerate().map(|(index, record)| {
                    let text = charset.decode_without_bom_handling_and_without_replacement(record);
                    text.filter(|it| !it.contains('\0')).map(Some).ok_or_else(|| {
                        SqlState::CharacterNotInRepertoire
                            .error(format!("the text is not {}, or holds a zero byte", charset.name()))
                            .with_hint("Set 'raw.charset', or declare the column as BYTES.")
                            .within(place(index))
                    })
                });
                Arc::new(texts.collect::<Result<StringArray>>()?)
            }
        })
    }
}

impl Format for RawFormat {
    fn fingerprint(&self) -> String {
        format!("raw {} {}", self.charset.map_or("", Encoding::name), self.is_big_endian)
    }

    fn decoder(&self, wanted: &Fields) -> Arc<dyn Decoder> {
        Arc::new(Self { is_wanted: !wanted.is_empty(), ..self.clone() })
    }

    /// The bytes of a number may hold a line break.
    fn line_decoder(&self, wanted: &Fields) -> Option<Arc<dyn LineDecoder>> {
        let decoder = Self { charset: None, is_wanted: !wanted.is_empty(), ..self.clone() };
        matches!(self.column.data_type(), DataType::Utf8 | DataType::Binary).then(|| Arc::new(decoder) as _)
    }

    fn encode(&self, rows: &RecordBatch, emit: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let (values, data) = (rows.column(0), rows.column(0).to_data());
        (0..values.len()).try_for_each(|row| match (values.data_type(), values.data_type().primitive_width()) {
            _ if values.is_null(row) => emit(&[]),
            (DataType::Boolean, _) => emit(&[values.as_boolean().value(row).into()]),
            (DataType::Binary, _) => emit(values.as_binary::<i32>().value(row)),
            (_, Some(width)) => {
                let mut bytes = data.buffers()[0][(data.offset() + row) * width..][..width].to_vec();
                self.reorder(&mut bytes);
                emit(&bytes)
            }
            _ => {
                let charset = self.charset.unwrap_or(encoding_rs::UTF_8);
                match charset.encode(values.as_string::<i32>().value(row)) {
                    (bytes, used, false) if used == charset => emit(&bytes),
                    _ => Err(SqlState::CharacterNotInRepertoire
                        .error(format!("a text cannot be written in {}", charset.name()))),
                }
            }
        })
    }

    fn is_bare_value(&self) -> bool {
        true
    }
}

impl Decoder for RawFormat {
    fn decode(&self, records: &[&[u8]], place: &dyn Fn(usize) -> String) -> Result<Decoded> {
        let values = self.is_wanted.then(|| self.values(records, place)).transpose()?;
        let batch = batch(values.map(|it| (self.column.name().clone(), it)), records.len())?;
        Ok(Decoded { batch, records: (0..records.len()).collect(), changes: None, skipped: 0 })
    }
}

impl LineDecoder for RawFormat {
    fn is_blank(&self, _: &[u8]) -> bool {
        false
    }
}
