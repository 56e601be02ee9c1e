//! The traits that a format implements: [`Format`], and its [`Decoder`] and [`LineDecoder`].

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{FieldRef, Fields};
use hopgate_types::{Result, SqlError};

use crate::{OptionReader, RowKind};

/// What a format is opened with.
pub struct FormatRequest<'a> {
    /// The start of its options' keys, such as `value.json.`.
    pub prefix: String,
    pub options: &'a OptionReader<'a>,
    /// The columns that a record holds.
    pub columns: Fields,
    pub primary_key: &'a [String],
}

impl FormatRequest<'_> {
    /// The columns, of which those of the primary key are NOT NULL.
    pub(crate) fn keyed_columns(&self) -> Fields {
        let required = |field: &FieldRef| {
            field.as_ref().clone().with_nullable(field.is_nullable() && !self.primary_key.contains(field.name()))
        };
        self.columns.iter().map(required).collect()
    }
}

/// A format with one table's options and columns. A record is a message of a topic, or a line of a file.
pub trait Format: Send + Sync {
    /// A fingerprint of the settings that decide which rows the same records give. Projections store it, and read their
    /// source again when it has changed.
    fn fingerprint(&self) -> String;

    /// A decoder of messages, which reads at least the `wanted` columns.
    fn decoder(&self, wanted: &Fields) -> Arc<dyn Decoder>;

    /// A decoder of text files. `None` if the format's records are not lines of text.
    fn line_decoder(&self, _wanted: &Fields) -> Option<Arc<dyn LineDecoder>> {
        None
    }

    /// Gives `emit` a record for each row, without a line break.
    fn encode(&self, rows: &RecordBatch, emit: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>;

    /// Whether records describe changes to rows.
    fn is_changelog(&self) -> bool {
        false
    }

    /// The rows that [`Self::encode`] takes for some changes. Only a changelog format needs other rows than those
    /// given.
    fn envelop(&self, rows: RecordBatch, _changes: Option<&[RowKind]>) -> Result<RecordBatch> {
        Ok(rows)
    }

    /// Whether a record is one bare value. An empty record is then a value too, and an absent one is NULL.
    fn is_bare_value(&self) -> bool {
        false
    }

    /// The first line of a file with these columns. `None` if the format has no header.
    fn header(&self, _columns: &Fields) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }
}

pub trait Decoder: Send + Sync {
    /// Decodes records into rows. `place` describes where the record with an index came from, for error messages.
    fn decode(&self, records: &[&[u8]], place: &dyn Fn(usize) -> String) -> Result<Decoded>;
}

/// The rows of some records.
pub struct Decoded {
    pub batch: RecordBatch,
    /// For each row, the index of its record.
    pub records: Vec<usize>,
    /// `None` means that all rows are inserts.
    pub changes: Option<Vec<RowKind>>,
    /// How many malformed records were passed over.
    pub skipped: usize,
}

/// A decoder that also finds records in a text file's UTF-8 bytes. The defaults suit a format with a record on each
/// line.
pub trait LineDecoder: Decoder {
    /// How long the first record is, without its line break. `None` if the bytes end first.
    fn record_length(&self, bytes: &[u8]) -> Option<usize> {
        memchr::memchr2(b'\n', b'\r', bytes)
    }

    /// Whether some line break in these bytes may be within a record.
    fn may_span_lines(&self, _bytes: &[u8]) -> bool {
        false
    }

    /// Whether a line holds no record.
    fn is_blank(&self, line: &[u8]) -> bool {
        line.trim_ascii().is_empty()
    }

    /// Whether the first record of a file that is declared to have no header is a header all the same, and is to be
    /// skipped as malformed.
    fn skips_first(&self, _record: &[u8]) -> Result<bool> {
        Ok(false)
    }

    /// The decoder for the records under a header. With `skips_empty_rows`, a line of nothing but delimiters is blank.
    fn under_header(&self, _header: &[u8], _skips_empty_rows: bool) -> Result<Arc<dyn LineDecoder>> {
        Err(SqlError::unsupported("a header in this format"))
    }

    /// Whether some whole lines are worth a try with [`Self::decode_quickly`].
    fn suits_quick_path(&self, _lines: &[u8]) -> bool {
        false
    }

    /// Decodes the first lines by the quick path, and returns their rows and their length in bytes. After `None`, the
    /// caller falls back to [`Decoder::decode`].
    fn decode_quickly(&self, _lines: &str) -> Option<(RecordBatch, usize)> {
        None
    }
}
