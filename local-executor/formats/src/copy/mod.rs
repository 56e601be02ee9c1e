//! Decodes COPY's CSV and text formats, by Postgres's rules, a chunk of bytes at a time.
//!
//! The CSV crates do not tell whether a field was quoted, and COPY needs that: `""` is an empty
//! string, while nothing at all is NULL.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, StringArray, StringBuilder};
use datafusion::arrow::datatypes::{DataType, Field, SchemaRef, TimeUnit};
use encoding_rs::{Decoder, Encoding};
use hopgate_exec::check_memory;
use hopgate_types::time::{Zone, parse_any_timestamp, parse_timestamp, write_timestamp};
use hopgate_types::{CopyFormat, Result, SqlError, SqlState, from_postgres_text, type_name};

use crate::csv::{OTHER_DELIMITERS, likelier_separator};

const BATCH_ROWS: usize = 8192;
const BATCH_BYTES: usize = 16 << 20;
const LONGEST_ROW: usize = 64 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum CopyScanState {
    Bare,
    Quoted,
    /// After an escape character within quotes. If the escape is the quote character, the quotes may have ended.
    QuotedEscape,
    /// After a backslash of the text format.
    Backslash,
    /// After a carriage return that ended a row.
    Return,
    /// After the line `\.`.
    Ended,
}

/// Turns bytes into batches. Every error names its line, and its column if it has one.
pub struct CopyDecoder {
    format: CopyFormat,
    schema: SchemaRef,
    zone: Zone,
    /// The transcoder, for data that is not UTF-8.
    charset: Option<Decoder>,
    awaits_header: bool,
    /// The number of lines of only delimiters since the last row.
    empty_rows: u64,
    /// The column of each field, if the header lists them in another order.
    order: Option<Vec<usize>>,
    state: CopyScanState,
    /// The current row's bytes. `fields` has the end of each field, and whether it was quoted.
    row: Vec<u8>,
    fields: Vec<(usize, bool)>,
    quoted: bool,
    line: u64,
    row_line: u64,
    texts: Vec<StringBuilder>,
    lines: Vec<u64>,
    bytes: usize,
    ready: Vec<RecordBatch>,
}

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

impl CopyDecoder {
    pub fn new(format: CopyFormat, schema: SchemaRef, zone: Zone) -> Result<Self> {
        // Postgres says WIN1252 for windows-1252.
        let charset = format.encoding.as_ref().map(|name| {
            let label = name.to_lowercase().replace("windows", "win").replace("win-", "win").replace("win", "windows-");
            Encoding::for_label_no_replacement(label.as_bytes())
                .ok_or_else(|| SqlError::unsupported(format!("the encoding \"{name}\"")))
        });
        Ok(Self {
            charset: charset.transpose()?.map(Encoding::new_decoder),
            order: None,
            empty_rows: 0,
            awaits_header: format.header,
            texts: schema.fields().iter().map(|_| StringBuilder::new()).collect(),
            format,
            schema,
            zone,
            state: CopyScanState::Bare,
            row: Vec::new(),
            fields: Vec::new(),
            quoted: false,
            line: 1,
            row_line: 1,
            lines: Vec::new(),
            bytes: 0,
            ready: Vec::new(),
        })
    }

    /// Takes the next bytes, and gives the batches that they complete.
    pub fn push(&mut self, bytes: &[u8]) -> Result<Vec<RecordBatch>> {
        let Some(charset) = &mut self.charset else { return self.push_utf8(bytes) };
        let mut text = String::with_capacity(charset.max_utf8_buffer_length(bytes.len()).unwrap_or_default());
        match charset.decode_to_string_without_replacement(bytes, &mut text, false).0 {
            encoding_rs::DecoderResult::InputEmpty => self.push_utf8(text.as_bytes()),
            _ => self
                .push_utf8(text.as_bytes())
                .and(Err(self.malformed("the text is not in the encoding that was given"))),
        }
    }

    fn push_utf8(&mut self, mut bytes: &[u8]) -> Result<Vec<RecordBatch>> {
        let CopyFormat { csv, quote, escape, .. } = self.format;
        let opener = if csv { quote } else { b'\\' };
        while let Some((&byte, rest)) = bytes.split_first() {
            let (mut next, delimiter) = (rest, self.format.delimiter);
            match self.state {
                CopyScanState::Bare if byte == delimiter => self.end_field(),
                CopyScanState::Bare if byte == b'\n' || byte == b'\r' => {
                    self.state = if byte == b'\r' { CopyScanState::Return } else { CopyScanState::Bare };
                    self.line += 1;
                    self.end_row()?;
                }
                CopyScanState::Bare if byte == opener && csv => {
                    (self.state, self.quoted) = (CopyScanState::Quoted, true);
                }
                CopyScanState::Bare if byte == opener && !csv => {
                    self.row.push(byte);
                    self.state = CopyScanState::Backslash;
                }
                CopyScanState::Bare => {
                    let plain =
                        1 + rest.iter().take_while(|it| ![delimiter, opener, b'\n', b'\r'].contains(it)).count();
                    self.row.extend_from_slice(&bytes[..plain]);
                    next = &bytes[plain..];
                    if self.line == 1 && self.fields.is_empty() && self.row.starts_with(BYTE_ORDER_MARK) {
                        self.row.drain(..BYTE_ORDER_MARK.len());
                    }
                }
                CopyScanState::Quoted if byte == escape => self.state = CopyScanState::QuotedEscape,
                CopyScanState::Quoted if byte == quote => self.state = CopyScanState::Bare,
                CopyScanState::Quoted | CopyScanState::Backslash => {
                    self.line += u64::from(byte == b'\n');
                    self.row.push(byte);
                    self.state = if csv { CopyScanState::Quoted } else { CopyScanState::Bare };
                }
                CopyScanState::QuotedEscape if byte == quote || byte == escape => {
                    self.row.push(byte);
                    self.state = CopyScanState::Quoted;
                }
                CopyScanState::QuotedEscape if escape == quote => (self.state, next) = (CopyScanState::Bare, bytes),
                CopyScanState::QuotedEscape => {
                    self.row.push(escape);
                    (self.state, next) = (CopyScanState::Quoted, bytes);
                }
                CopyScanState::Return => {
                    (self.state, next) = (CopyScanState::Bare, if byte == b'\n' { rest } else { bytes })
                }
                CopyScanState::Ended if byte.is_ascii_whitespace() => {}
                CopyScanState::Ended => return Err(self.malformed("there is data after the end marker \\.")),
            }
            bytes = next;
        }
        if self.row.len() + self.fields.len() > LONGEST_ROW {
            return Err(self.malformed("the row is longer than 64 MB; a quote may not be closed"));
        }
        Ok(std::mem::take(&mut self.ready))
    }

    /// Ends the input, and gives the last batches.
    pub fn finish(mut self) -> Result<Vec<RecordBatch>> {
        if self.state == CopyScanState::Quoted
            || self.state == CopyScanState::QuotedEscape && self.format.escape != self.format.quote
        {
            return Err(self.malformed("a quoted field is not closed"));
        }
        if !self.row.is_empty() || !self.fields.is_empty() || self.quoted {
            self.end_row()?;
        }
        self.end_batch()?;
        Ok(self.ready)
    }

    fn end_field(&mut self) {
        self.fields.push((self.row.len(), std::mem::take(&mut self.quoted)));
    }

    fn malformed(&self, problem: impl std::fmt::Display) -> SqlError {
        SqlState::BadCopyFileFormat.error(format!("line {}: {problem}", self.row_line))
    }

    fn end_row(&mut self) -> Result<()> {
        self.end_field();
        let alone = matches!(self.fields.as_slice(), [(_, false)]);
        if alone && self.row == b"\\." {
            self.state = CopyScanState::Ended;
        } else if self.row_line <= self.format.skipped_lines {
            // A title line, skipped by SKIP_LINES.
        } else if alone && self.row.trim_ascii().is_empty() && (self.texts.len() > 1 || self.awaits_header) {
            // A blank line holds no row.
        } else if self.format.csv && self.format.header && !alone && self.fields.iter().all(|it| *it == (0, false)) {
            // Lines of only delimiters are a spreadsheet's padding at the end, and elsewhere rows of NULLs, as in
            // Postgres.
            self.empty_rows += u64::from(!self.awaits_header);
        } else if std::mem::take(&mut self.awaits_header) {
            self.read_header()?;
        } else {
            self.read_empty_rows()?;
            self.read_row()?;
        }
        self.row.clear();
        self.fields.clear();
        self.row_line = self.line;
        if self.lines.len() >= BATCH_ROWS || self.bytes >= BATCH_BYTES { self.end_batch() } else { Ok(()) }
    }

    /// Reads the pending lines of only delimiters as rows, since another row has followed them.
    fn read_empty_rows(&mut self) -> Result<()> {
        if self.empty_rows == 0 {
            return Ok(());
        }
        let (fields, line) = (std::mem::replace(&mut self.fields, vec![(0, false); self.texts.len()]), self.row_line);
        for back in (1..=std::mem::take(&mut self.empty_rows)).rev() {
            self.row_line = line - back;
            self.read_row()?;
            if self.lines.len() >= BATCH_ROWS {
                check_memory(0).and_then(|()| self.end_batch())?;
            }
        }
        (self.fields, self.row_line) = (fields, line);
        Ok(())
    }

    fn read_header(&mut self) -> Result<()> {
        let starts = [0].into_iter().chain(self.fields.iter().map(|(end, _)| *end));
        let name = |(start, (end, _)): (usize, &(usize, bool))| {
            String::from_utf8_lossy(&self.row[start..*end]).trim().to_lowercase()
        };
        let mut names: Vec<_> = starts.zip(&self.fields).map(name).collect();
        let columns: Vec<_> = self.schema.fields().iter().map(|field| field.name().to_lowercase()).collect();
        let is_all =
            |names: &[String]| names.len() == columns.len() && columns.iter().all(|column| names.contains(column));
        if let ([line], true) = (&names[..], self.format.csv && !self.format.is_delimiter_given && !is_all(&names)) {
            let split = |by: u8| (by, line.split(char::from(by)).map(|it| it.trim().to_owned()).collect::<Vec<_>>());
            if let Some(found) = OTHER_DELIMITERS.into_iter().map(split).find(|(_, names)| is_all(names)) {
                (self.format.delimiter, names) = found;
            }
        }
        if is_all(&names) && names != columns {
            self.order = names.iter().map(|name| columns.iter().position(|column| column == name)).collect();
        } else if names.len() != columns.len() {
            return self.check_width();
        }
        Ok(())
    }

    fn check_width(&self) -> Result<()> {
        let (found, expected) = (self.fields.len(), self.texts.len());
        if found != expected {
            let missing = self.schema.fields().get(found).map(|field| field.name());
            let missing = missing.map(|name| format!("; column \"{name}\" is missing")).unwrap_or_default();
            let error = self.malformed(format!("there are {found} fields, not {expected}{missing}"));
            return Err(match likelier_separator(&self.row, self.format.delimiter, expected) {
                Some(separator) => error.with_hint(format!("It seems to need DELIMITER E'{separator}'.")),
                None if self.row_line == 1 => error.with_hint(
                    "List the file's columns after the table's name, or set SKIP_LINES to the lines of a title.",
                ),
                None => error,
            });
        }
        Ok(())
    }

    fn read_row(&mut self) -> Result<()> {
        self.check_width()?;
        let mut start = 0;
        for (index, &(end, quoted)) in self.fields.iter().enumerate() {
            let raw = &self.row[std::mem::replace(&mut start, end)..end];
            let column = self.order.as_ref().map_or(index, |order| order[index]);
            let field = self.schema.field(column);
            if !quoted && raw == self.format.null.as_bytes() {
                self.texts[column].append_null();
                continue;
            }
            let unescaped = (!self.format.csv && raw.contains(&b'\\')).then(|| unescape(raw));
            match std::str::from_utf8(unescaped.as_deref().unwrap_or(raw)) {
                Ok(text) if !text.contains('\0') => self.texts[column].append_value(text),
                _ => {
                    return Err(at(
                        SqlState::CharacterNotInRepertoire,
                        self.row_line,
                        field,
                        "the text is not UTF-8, or holds a zero byte",
                    )
                    .with_hint("Set ENCODING, for instance to 'windows-1252' or 'utf-16le'."));
                }
            }
        }
        self.bytes += start;
        self.lines.push(self.row_line);
        Ok(())
    }

    fn end_batch(&mut self) -> Result<()> {
        if self.lines.is_empty() {
            return Ok(());
        }
        let texts: Vec<_> = self.texts.iter_mut().map(StringBuilder::finish).collect();
        let columns = texts.into_iter().zip(self.schema.fields()).map(|(texts, field)| self.convert(texts, field));
        let rows = RecordBatchOptions::new().with_row_count(Some(self.lines.len()));
        self.ready.push(RecordBatch::try_new_with_options(
            Arc::clone(&self.schema),
            columns.collect::<Result<_>>()?,
            &rows,
        )?);
        self.lines.clear();
        self.bytes = 0;
        Ok(())
    }

    /// Rewrites times that are in another common format to ISO 8601, and leaves other texts alone.
    fn normalized(&self, texts: &StringArray, field: &Field) -> Result<StringArray> {
        let normalize = |text: &str, line: u64| {
            let time = parse_any_timestamp(text, self.format.day_order).map_err(|error| {
                at(error.state, line, field, &error.message).with_hint("Set DAY_ORDER to 'dmy' or 'mdy'.")
            })?;
            let (Some((wall, offset)), None, mut iso) = (time, parse_timestamp(text), String::new()) else {
                return Ok(text.into());
            };
            let offset = offset.filter(|_| matches!(field.data_type(), DataType::Timestamp(_, Some(_))));
            write_timestamp(&mut iso, wall - offset.unwrap_or(0), TimeUnit::Nanosecond)?;
            Ok(iso + if offset.is_some() { "Z" } else { "" })
        };
        texts.iter().zip(&self.lines).map(|(text, line)| text.map(|text| normalize(text, *line)).transpose()).collect()
    }

    fn convert(&self, texts: StringArray, field: &Field) -> Result<ArrayRef> {
        if let Some(row) = (0..texts.len()).find(|row| !field.is_nullable() && texts.is_null(*row)) {
            return Err(at(
                SqlState::NotNullViolation,
                self.lines[row],
                field,
                "the column is NOT NULL, but the value is NULL",
            ));
        }
        let error = match from_postgres_text(texts.clone(), field.data_type(), &self.zone) {
            Ok(values) => return Ok(values),
            Err(error) => error,
        };
        let texts = if matches!(field.data_type(), DataType::Timestamp(..) | DataType::Date32) {
            self.normalized(&texts, field)?
        } else {
            texts
        };
        from_postgres_text(texts.clone(), field.data_type(), &self.zone).map_err(|_| {
            let is_bad = |row: &usize| from_postgres_text(texts.slice(*row, 1), field.data_type(), &self.zone).is_err();
            match (0..texts.len()).find(is_bad).filter(|_| error.state != SqlState::FeatureNotSupported) {
                Some(row) => {
                    let text: String = texts.value(row).chars().take(100).collect();
                    at(
                        error.state,
                        self.lines[row],
                        field,
                        &format!("\"{text}\" is not a valid {}", type_name(field.data_type())),
                    )
                }
                None => error,
            }
        })
    }
}

fn at(state: SqlState, line: u64, field: &Field, problem: &str) -> SqlError {
    state.error(format!("line {line}, column \"{}\": {problem}", field.name()))
}

/// Undoes the backslash escapes of the text format.
fn unescape(mut raw: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(raw.len());
    let number = |digits: &[u8], radix: u32, most: usize| {
        let values = digits.iter().take(most).map_while(|digit| char::from(*digit).to_digit(radix));
        values.fold((0_u32, 0), |(value, length), digit| (value * radix + digit, length + 1))
    };
    while let [first, rest @ ..] = raw {
        let (byte, length) = match (first, rest) {
            (b'\\', [b'0'..=b'7', ..]) => number(rest, 8, 3),
            (b'\\', [b'x', digit, ..]) if digit.is_ascii_hexdigit() => {
                let (value, length) = number(&rest[1..], 16, 2);
                (value, length + 1)
            }
            (b'\\', [letter, ..]) => {
                (b"btnvfr".iter().position(|it| it == letter).map_or(u32::from(*letter), |index| 8 + index as u32), 1)
            }
            _ => (u32::from(*first), 0),
        };
        out.push(byte as u8);
        raw = &rest[length..];
    }
    out
}
