//! The format `csv`.

mod quick;
mod syntax;
mod write;

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Fields;
use hopgate_types::{ColumnBuilder, Result};

pub(crate) use syntax::{OTHER_DELIMITERS, likelier_separator};

use crate::text::{ElementSyntax, TextDecoder, TextOptions, decode_lines};
use crate::{Decoded, Decoder, Format, FormatRequest, LineDecoder};
use syntax::{CsvSyntax, malformed};

pub(crate) fn open(request: FormatRequest<'_>) -> Result<Arc<dyn Format>> {
    let csv = CsvSyntax::new(request.options, &request.prefix)?;
    let elements = Some(ElementSyntax { delimiter: csv.element_delimiter.clone(), null: csv.null.clone() });
    Ok(Arc::new(CsvFormat { csv, options: TextOptions { elements, ..TextOptions::new(&request)? } }))
}

struct CsvFormat {
    csv: CsvSyntax,
    options: TextOptions,
}

impl CsvFormat {
    fn decoder_of(&self, wanted: &Fields) -> CsvDecoder {
        let fields = self.options.decoded(wanted);
        let targets =
            self.options.declared.iter().map(|field| fields.find(field.name()).map(|(index, _)| index)).collect();
        CsvDecoder { csv: self.csv.clone(), options: self.options.clone(), fields, targets, skips_empty_rows: false }
    }
}

impl Format for CsvFormat {
    fn fingerprint(&self) -> String {
        self.options.fingerprint(Some(self.csv.fingerprint()))
    }

    fn decoder(&self, wanted: &Fields) -> Arc<dyn Decoder> {
        Arc::new(self.decoder_of(wanted))
    }

    fn line_decoder(&self, wanted: &Fields) -> Option<Arc<dyn LineDecoder>> {
        Some(Arc::new(self.decoder_of(wanted)))
    }

    fn encode(&self, rows: &RecordBatch, emit: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        write::encode(&self.csv, &self.options, rows, emit)
    }

    fn header(&self, columns: &Fields) -> Result<Option<Vec<u8>>> {
        let mut record = Vec::new();
        for (index, field) in columns.iter().enumerate() {
            self.csv.write(index, Some(field.name().as_bytes()), true, &mut record)?;
        }
        Ok(Some(record))
    }
}

#[derive(Clone)]
struct CsvDecoder {
    csv: CsvSyntax,
    options: TextOptions,
    fields: Fields,
    /// For each field of a record, the column that it fills.
    targets: Vec<Option<usize>>,
    /// Whether a line of only delimiters counts as blank.
    skips_empty_rows: bool,
}

impl TextDecoder for CsvDecoder {
    fn options(&self) -> &TextOptions {
        &self.options
    }

    fn fields(&self) -> &Fields {
        &self.fields
    }

    fn read(&self, record: &str, _: usize, columns: &mut [ColumnBuilder], is_mended: bool) -> Result<()> {
        let read = if is_mended { CsvSyntax::read_mended } else { CsvSyntax::read };
        read(&self.csv, record, &self.targets, columns, &self.options)
    }
}

impl Decoder for CsvDecoder {
    fn decode(&self, records: &[&[u8]], place: &dyn Fn(usize) -> String) -> Result<Decoded> {
        self.decode_text(records, place)
    }
}

impl LineDecoder for CsvDecoder {
    fn record_length(&self, bytes: &[u8]) -> Option<usize> {
        self.csv.record_length(bytes)
    }

    fn may_span_lines(&self, bytes: &[u8]) -> bool {
        memchr::memchr(self.csv.quote, bytes).is_some()
    }

    /// In a file of one column, an empty line holds an empty field.
    fn is_blank(&self, line: &[u8]) -> bool {
        let is_filler =
            |byte: &u8| if *byte == self.csv.delimiter { self.skips_empty_rows } else { byte.is_ascii_whitespace() };
        self.targets.len() > 1 && line.iter().all(is_filler)
    }

    fn skips_first(&self, record: &[u8]) -> Result<bool> {
        let names = str::from_utf8(record).ok().and_then(|text| self.csv.names(text).ok()).unwrap_or_default();
        let is_header =
            !names.is_empty() && self.options.declared.iter().all(|field| names.contains(&field.name().to_lowercase()));
        if is_header && !self.options.ignores_errors {
            let hint = format!("Set '{}header' = 'true'.", self.options.prefix);
            return Err(malformed("it has the names of the columns, and no row").with_hint(hint));
        }
        Ok(is_header)
    }

    /// If no delimiter was given and a comma does not yield the declared columns, the other usual ones are tried.
    fn under_header(&self, header: &[u8], skips_empty_rows: bool) -> Result<Arc<dyn LineDecoder>> {
        let with = |delimiter| {
            let mut decoder = Self { skips_empty_rows, ..self.clone() };
            let mut later = header.split(|byte| *byte == delimiter).skip(1);
            decoder.csv.is_spaced = header.contains(&delimiter) && later.all(|name| name.starts_with(b" "));
            decoder.csv.delimiter = delimiter;
            decoder.by_names(header)
        };
        let mut others =
            OTHER_DELIMITERS.into_iter().filter(|other| !self.csv.is_delimiter_given && *other != self.csv.quote);
        Ok(Arc::new(with(self.csv.delimiter).or_else(|error| others.find_map(|other| with(other).ok()).ok_or(error))?))
    }

    fn suits_quick_path(&self, lines: &[u8]) -> bool {
        b",;|\t".contains(&self.csv.delimiter)
            && !self.csv.is_spaced
            && self.targets.len() > 1
            && memchr::memchr2(self.csv.quote, 0, lines).is_none()
    }

    fn decode_quickly(&self, lines: &str) -> Option<(RecordBatch, usize)> {
        decode_lines(self, lines, |at, _, columns| {
            if self.skips_empty_rows && self.starts_blank(&lines[at..]) {
                return None;
            }
            quick::read_fields(lines, at, &self.csv, &self.targets, columns, &self.options)
        })
    }
}

impl CsvDecoder {
    fn starts_blank(&self, text: &str) -> bool {
        !text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && self.is_blank(text.lines().next().unwrap_or_default().as_bytes())
    }

    fn by_names(&self, header: &[u8]) -> Result<Self> {
        let (csv, options, header) = (&self.csv, &self.options, String::from_utf8_lossy(header));
        let explained = |error| csv.explained(error, &header, options.declared.len(), options);
        let names = csv.names(&header).map_err(explained)?;
        let count = |field: &datafusion::arrow::datatypes::FieldRef| {
            names.iter().filter(|it| **it == field.name().to_lowercase()).count()
        };
        if let Some(field) = options.declared.iter().find(|field| count(field) != 1) {
            let error = malformed(format!(
                "the header has {} column \"{}\"",
                if count(field) == 0 { "no" } else { "more than one" },
                field.name()
            ));
            return Err(explained(if header.contains(['\0', char::REPLACEMENT_CHARACTER]) {
                error.with_hint(format!(
                    "It is not UTF-8: set '{}charset', for instance to 'windows-1252'.",
                    options.prefix
                ))
            } else if options.declared.iter().all(|field| count(field) == 0) {
                error.with_hint(format!(
                    "If a title stands above the header, set '{}skip-lines' to the number of lines above it.",
                    options.prefix
                ))
            } else {
                error.suggesting(field.name(), names.iter().map(String::as_str))
            }));
        }
        let targets =
            names.iter().map(|name| self.fields.iter().position(|field| field.name().to_lowercase() == *name));
        Ok(Self { targets: targets.collect(), ..self.clone() })
    }
}
