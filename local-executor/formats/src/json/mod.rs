//! The format `json`: an object for each row, or an array of those. Members that no column wants are passed over.

mod mending;
mod quick;

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Fields;
use hopgate_types::{ColumnBuilder, Result, read_json_record, write_json};

pub(crate) use mending::{members, object};

use crate::text::{TextColumn, TextDecoder, TextOptions, decode_lines};
use crate::{Decoded, Decoder, Format, FormatRequest, LineDecoder};

pub(crate) fn open(request: FormatRequest<'_>) -> Result<Arc<dyn Format>> {
    Ok(Arc::new(JsonFormat::new(&request)?))
}

pub(crate) struct JsonFormat {
    pub(crate) options: TextOptions,
}

impl JsonFormat {
    pub(crate) fn new(request: &FormatRequest<'_>) -> Result<Self> {
        let needs_every_field = request.options.flag(&format!("{}fail-on-missing-field", request.prefix))?;
        Ok(Self { options: TextOptions { needs_every_field, ..TextOptions::new(request)? } })
    }

    pub(crate) fn decoder_of(&self, wanted: &Fields) -> JsonDecoder {
        JsonDecoder { fields: self.options.decoded(wanted), options: self.options.clone() }
    }
}

impl Format for JsonFormat {
    fn fingerprint(&self) -> String {
        self.options.fingerprint(None)
    }

    fn decoder(&self, wanted: &Fields) -> Arc<dyn Decoder> {
        Arc::new(self.decoder_of(wanted))
    }

    fn line_decoder(&self, wanted: &Fields) -> Option<Arc<dyn LineDecoder>> {
        Some(Arc::new(self.decoder_of(wanted)))
    }

    fn encode(&self, rows: &RecordBatch, emit: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let (objects, mut record) = (TextColumn::of_rows(rows, self.options.is_iso)?, Vec::new());
        for row in 0..rows.num_rows() {
            record.clear();
            write_json(&objects, row, &mut record)?;
            emit(&record)?;
        }
        Ok(())
    }
}

pub(crate) struct JsonDecoder {
    options: TextOptions,
    fields: Fields,
}

impl TextDecoder for JsonDecoder {
    fn options(&self) -> &TextOptions {
        &self.options
    }

    fn fields(&self) -> &Fields {
        &self.fields
    }

    fn read(&self, record: &str, row: usize, columns: &mut [ColumnBuilder], is_mended: bool) -> Result<()> {
        let mended = is_mended.then(|| mending::record(record, &self.fields, &self.options));
        read_json_record(mended.as_deref().unwrap_or(record), row, columns, &self.options)
    }
}

/// The items of a record that is an array, or else the record itself.
fn objects_in(record: &[u8]) -> Vec<&[u8]> {
    let items = serde_json::from_slice::<Vec<&serde_json::value::RawValue>>(record);
    items.map_or(vec![record], |items| items.into_iter().map(|it| it.get().as_bytes()).collect())
}

impl Decoder for JsonDecoder {
    fn decode(&self, records: &[&[u8]], place: &dyn Fn(usize) -> String) -> Result<Decoded> {
        if !records.iter().any(|record| record.trim_ascii_start().starts_with(b"[")) {
            return self.decode_text(records, place);
        }
        let objects = records
            .iter()
            .enumerate()
            .flat_map(|(index, record)| objects_in(record).into_iter().map(move |it| (index, it)));
        let (indexes, objects): (Vec<_>, Vec<_>) = objects.unzip();
        let decoded = self.decode_text(&objects, &|object| place(indexes[object]))?;
        Ok(Decoded { records: decoded.records.iter().map(|object| indexes[*object]).collect(), ..decoded })
    }
}

impl LineDecoder for JsonDecoder {
    fn suits_quick_path(&self, lines: &[u8]) -> bool {
        self.fields.iter().all(|field| field.name().is_ascii()) && memchr::memchr(0, lines).is_none()
    }

    fn decode_quickly(&self, lines: &str) -> Option<(RecordBatch, usize)> {
        decode_lines(self, lines, |at, row, columns| quick::read_members(lines, at, row, columns, &self.options))
    }
}
