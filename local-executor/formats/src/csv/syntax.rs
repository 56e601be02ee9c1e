//! CSV as files and messages have it. A quote opens a field only at its start, so `5" nail` is plain text.

use std::borrow::Cow;

use datafusion::arrow::datatypes::DataType;
use hopgate_types::{ColumnBuilder, Result, SqlError, SqlState, ValueSyntax};
use memchr::{memchr, memchr2, memchr3};

use crate::text::TextOptions;
use crate::{OptionReader, invalid};

#[derive(Debug, Clone)]
pub(crate) struct CsvSyntax {
    pub(super) delimiter: u8,
    pub(crate) is_delimiter_given: bool,
    /// Whether a space follows each delimiter, as detected in the header. That space is no part of the field.
    pub(super) is_spaced: bool,
    pub(super) element_delimiter: String,
    /// The quote character. If quoting is disabled it is a line feed, which then occurs in no record.
    pub(crate) quote: u8,
    escape: u8,
    pub(super) null: Option<String>,
}

pub(super) fn malformed(problem: impl Into<String>) -> SqlError {
    SqlState::BadCopyFileFormat.error(problem)
}

/// The delimiters that spreadsheets use instead of a comma.
pub(crate) const OTHER_DELIMITERS: [u8; 3] = *b";\t|";

/// A delimiter other than `own` that would split a line into at least `fields` fields, for an error's hint.
pub(crate) fn likelier_separator(line: &[u8], own: u8, fields: usize) -> Option<&'static str> {
    let fits = |separator: u8| {
        line.starts_with(&[b's', b'e', b'p', b'=', separator])
            || line.split(|it| *it == separator).count() >= fields.max(2)
    };
    let all = [(b';', ";"), (b'\t', "\\t"), (b'|', "|"), (b',', ",")];
    all.into_iter().find(|(separator, _)| *separator != own && fits(*separator)).map(|(_, spelt)| spelt)
}

impl CsvSyntax {
    pub(super) fn new(given: &OptionReader<'_>, prefix: &str) -> Result<Self> {
        let character = |option: &str, default: u8| match given.get(&format!("{prefix}{option}")).map(str::as_bytes) {
            None => Ok(default),
            Some(b"\\t") => Ok(b'\t'),
            Some([byte]) if !matches!(byte, b'\n' | b'\r') => Ok(*byte),
            Some(_) => Err(invalid(format!("the option \"{prefix}{option}\" must be a single one-byte character"))),
        };
        let (delimiter, quote) = (character("field-delimiter", b',')?, character("quote-character", b'"')?);
        let quote = if given.flag(&format!("{prefix}disable-quote-character"))? { b'\n' } else { quote };
        if delimiter == quote {
            return Err(invalid("the field delimiter cannot be the quote character"));
        }
        let null = given.get(&format!("{prefix}null-literal")).map(String::from);
        let element_delimiter = given.get(&format!("{prefix}array-element-delimiter")).unwrap_or(";").to_owned();
        if element_delimiter.is_empty() {
            return Err(invalid(format!("the option \"{prefix}array-element-delimiter\" cannot be empty")));
        }
        let is_delimiter_given = given.get(&format!("{prefix}field-delimiter")).is_some();
        Ok(Self {
            delimiter,
            is_delimiter_given,
            is_spaced: false,
            element_delimiter,
            quote,
            escape: character("escape-character", quote)?,
            null,
        })
    }

    pub(super) fn fingerprint(&self) -> String {
        let elements = Some(self.element_delimiter.as_str()).filter(|it| *it != ";").unwrap_or_default();
        format!("{} {} {} {}{elements}", self.delimiter, self.quote, self.escape, self.null.as_deref().unwrap_or("\n"))
    }

    /// The length of a quoted field, including both quotes. `None` if the bytes end first.
    fn quoted_length(&self, bytes: &[u8]) -> Option<usize> {
        let mut at = 1;
        loop {
            at += memchr2(self.quote, self.escape, bytes.get(at..)?)?;
            match bytes[at] == self.escape
                && bytes.get(at + 1).is_some_and(|next| *next == self.quote || *next == self.escape)
            {
                true => at += 2,
                false if bytes[at] == self.quote => return Some(at + 1),
                false => at += 1,
            }
        }
    }

    /// How long the first record is, without its line break. `None` if the bytes end first.
    pub(crate) fn record_length(&self, bytes: &[u8]) -> Option<usize> {
        let mut at = 0;
        loop {
            at += memchr3(b'\n', b'\r', self.quote, &bytes[at..])?;
            match bytes[at] {
                b'\n' | b'\r' => return Some(at),
                _ if at == 0
                    || bytes[at - 1] == self.delimiter
                    || self.is_spaced && bytes[..at].ends_with(&[self.delimiter, b' ']) =>
                {
                    at += self.quoted_length(&bytes[at..])?
                }
                _ => at += 1,
            }
        }
    }

    /// Takes the next field off a record. `rest` is `None` after the last.
    fn field<'a>(&self, rest: &mut Option<&'a str>) -> Result<Option<&'a str>> {
        let Some(text) = *rest else { return Ok(None) };
        let bytes = text.as_bytes();
        let length = match bytes.first() == Some(&self.quote) {
            true => self.quoted_length(bytes).ok_or_else(|| malformed("a quoted field is not closed"))?,
            // Most fields are too short for a vectorized search to pay.
            false if bytes.len() < 64 => bytes.iter().position(|byte| *byte == self.delimiter).unwrap_or(bytes.len()),
            false => memchr(self.delimiter, bytes).unwrap_or(bytes.len()),
        };
        if bytes.get(length).is_some_and(|next| *next != self.delimiter) {
            return Err(malformed("a quoted field has text after its closing quote"));
        }
        *rest = text.get(length + 1..).map(|it| if self.is_spaced { it.strip_prefix(' ').unwrap_or(it) } else { it });
        Ok(Some(&text[..length]))
    }

    /// A quoted field without its quotes and escapes. `None` if the field has no quotes.
    fn unquoted<'a>(&self, field: &'a str) -> Option<Cow<'a, str>> {
        let (quote, escape) = (char::from(self.quote), char::from(self.escape));
        let inner = field.strip_prefix(quote)?.strip_suffix(quote)?;
        if !inner.contains(escape) {
            return Some(inner.into());
        }
        let (mut text, mut characters) = (String::new(), inner.chars().peekable());
        while let Some(character) = characters.next() {
            text.push(
                characters.next_if(|next| character == escape && [quote, escape].contains(next)).unwrap_or(character),
            );
        }
        Some(text.into())
    }

    /// Appends the field with index `place` to a record. An empty value is quoted unless it `is_string`, since it would
    /// otherwise read back as NULL.
    pub(super) fn write(
        &self,
        place: usize,
        field: Option<&[u8]>,
        is_string: bool,
        record: &mut Vec<u8>,
    ) -> Result<()> {
        record.extend((place > 0).then_some(self.delimiter));
        let null = self.null.as_deref().map(str::as_bytes);
        let is_plain = |text: &[u8]| {
            memchr::memchr2(self.delimiter, self.quote, text).is_none() && memchr::memchr2(b'\n', b'\r', text).is_none()
        };
        match field {
            None => record.extend(null.unwrap_or_default()),
            Some(plain) if field != null && is_plain(plain) && (is_string || !plain.is_empty()) => {
                record.extend_from_slice(plain)
            }
            Some(_) if self.quote == b'\n' => return Err(malformed("a value needs quotes, and the table has none")),
            Some(text) => {
                record.push(self.quote);
                for byte in text {
                    record.extend(
                        [self.quote, self.escape].contains(byte).then_some(self.escape).into_iter().chain([*byte]),
                    );
                }
                record.push(self.quote);
            }
        }
        Ok(())
    }

    /// A record of one empty field must not look like a blank line.
    pub(super) fn end(&self, record: &mut Vec<u8>) {
        if record.is_empty() && self.quote != b'\n' {
            record.extend([self.quote; 2]);
        }
    }

    pub(crate) fn names(&self, record: &str) -> Result<Vec<String>> {
        let (mut rest, mut names) = (Some(record), Vec::new());
        while let Some(field) = self.field(&mut rest)? {
            names.push(self.unquoted(field.trim()).unwrap_or(field.into()).trim().to_lowercase());
        }
        Ok(names)
    }

    /// Adds a hint about the delimiter to the error for a record with the wrong number of fields.
    pub(crate) fn explained(&self, error: SqlError, record: &str, fields: usize, options: &TextOptions) -> SqlError {
        match likelier_separator(record.as_bytes(), self.delimiter, fields) {
            Some(separator) => {
                error.with_hint(format!("It seems to need '{}field-delimiter' = '{separator}'.", options.prefix))
            }
            None => error,
        }
    }

    /// Appends a field to its column. A quoted empty field is an empty STRING, ARRAY or BYTES, and NULL for other
    /// types.
    fn push(&self, field: &str, column: &mut ColumnBuilder, options: &TextOptions) -> Result<()> {
        let (text, data_type) = (self.unquoted(field), column.field.data_type());
        let is_null = match text.as_deref() {
            None => self.null.as_deref() == Some(field) || field.is_empty() && !column.is_string(),
            Some(text) => {
                text.is_empty() && !matches!(data_type, DataType::Utf8 | DataType::Binary | DataType::List(_))
            }
        };
        if is_null {
            column.push_null();
            return Ok(());
        }
        options.push(column, text.as_deref().unwrap_or(field))
    }

    /// Reads a record leniently: a field that is missing, or does not fit its column, is NULL.
    pub(super) fn read_mended(
        &self,
        record: &str,
        targets: &[Option<usize>],
        columns: &mut [ColumnBuilder],
        options: &TextOptions,
    ) -> Result<()> {
        let mut rest = Some(record);
        for target in targets {
            let field = self.field(&mut rest)?;
            let Some(column) = target.map(|index| &mut columns[index]) else { continue };
            match field.filter(|field| options.fits(&column.field, |probe| self.push(field, probe, options))) {
                Some(field) => self.push(field, column, options)?,
                None => column.push_null(),
            }
        }
        rest.map_or(Ok(()), |_| Err(malformed("there are too many fields")))
    }

    pub(super) fn read(
        &self,
        record: &str,
        targets: &[Option<usize>],
        columns: &mut [ColumnBuilder],
        options: &TextOptions,
    ) -> Result<()> {
        let mut rest = Some(record);
        let mut fill = || {
            for target in targets {
                let Some(field) = self.field(&mut rest)? else { return Ok(false) };
                let Some(column) = target.map(|index| &mut columns[index]) else { continue };
                self.push(field, column, options).map_err(|error| options.within(&column.field, error))?;
            }
            Ok(rest.is_none())
        };
        match fill() {
            Ok(true) => Ok(()),
            outcome => {
                let error = match self.names(record).map(|fields| fields.len()) {
                    Ok(found) if found == targets.len() => return outcome.map(drop),
                    Ok(found) => malformed(format!("there are {found} fields, not {}", targets.len())),
                    Err(error) => error,
                };
                Err(self.explained(error, record, targets.len(), options))
            }
        }
    }
}
