//! Cuts a text file into blocks of whole records. One thread at a time cuts, and all threads decode the blocks.

use std::io::Read;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Fields;
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use hopgate_exec::BATCH_ROWS;
use hopgate_formats::{Format, LineDecoder, OptionReader};
use hopgate_types::{Result, SqlError, SqlState};
use memchr::{memchr_iter, memrchr2};

use super::listing::ListedFile;

const BLOCK_BYTES: usize = 1 << 20;
const FETCH_BYTES: u64 = 4 << 20;
const LONGEST_RECORD: usize = 64 << 20;

/// The options that apply before a file's records are decoded: its charset, leading lines to skip, and its header.
#[derive(Debug, Clone)]
pub(super) struct Framing {
    charset: Option<&'static Encoding>,
    skipped_lines: usize,
    pub(super) has_header: bool,
}

impl Framing {
    pub(super) fn new(options: &OptionReader<'_>, prefix: &str, format: &dyn Format) -> Result<Self> {
        let key = |option: &str| format!("{prefix}{option}");
        Ok(Self {
            charset: options.charset(&key("charset"))?,
            skipped_lines: options.number(&key("skip-lines"))?.unwrap_or(0),
            has_header: format.header(&Fields::empty())?.is_some() && options.flag(&key("header"))?,
        })
    }

    /// Whether this framing can read back the files that the sink writes.
    pub(super) fn is_writable(&self) -> bool {
        self.charset.is_none() && self.skipped_lines == 0
    }

    pub(super) fn decoding_fingerprint(&self) -> String {
        let header = if self.has_header { "true, revision 2" } else { "false" };
        format!("{} {} {header}", self.charset.map_or("", Encoding::name), self.skipped_lines)
    }
}

pub(super) struct BlobStream {
    listed: Arc<ListedFile>,
    offset: u64,
    fetched: Bytes,
}

impl BlobStream {
    pub(super) fn new(listed: Arc<ListedFile>) -> Self {
        Self { listed, offset: 0, fetched: Bytes::new() }
    }
}

impl Read for BlobStream {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        if self.fetched.is_empty() {
            let end = self.listed.size.min(self.offset + FETCH_BYTES);
            self.fetched =
                self.listed.read(std::mem::replace(&mut self.offset, end)..end).map_err(std::io::Error::other)?;
        }
        let length = out.len().min(self.fetched.len());
        self.fetched.copy_to_slice(&mut out[..length]);
        Ok(length)
    }
}

fn unreadable(error: std::io::Error) -> SqlError {
    let own = error.get_ref().and_then(|cause| cause.downcast_ref::<SqlError>()).cloned();
    own.unwrap_or_else(|| SqlState::DataException.error(format!("it could not be decompressed: {error}")))
}

/// A file as UTF-8.
enum TextStream {
    /// A local file that is uncompressed UTF-8 already, and the offset read so far.
    Bare(Arc<ListedFile>, u64),
    Decoded(Box<dyn Read + Send>),
}

impl TextStream {
    /// Detects compression by the file's first bytes. A byte order mark overrides the charset option.
    fn open(listed: Arc<ListedFile>, framing: &Framing) -> Result<Self> {
        let fetched = listed.read(0..listed.size.min(if listed.is_local() { 4 } else { FETCH_BYTES }))?;
        let stream = BlobStream { offset: fetched.len() as u64, listed: listed.clone(), fetched: fetched.clone() };
        let bytes: Box<dyn Read + Send> = match fetched[..] {
            [0x1f, 0x8b, ..] => Box::new(flate2::read::MultiGzDecoder::new(stream)),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Box::new(zstd::Decoder::new(stream).map_err(unreadable)?)
            }
            _ if listed.is_local() && framing.charset.or(Encoding::for_bom(&fetched).map(|it| it.0)).is_none() => {
                return Ok(Self::Bare(listed, 0));
            }
            _ => Box::new(stream),
        };
        let mut decoding = DecodeReaderBytesBuilder::new();
        decoding.encoding(framing.charset).bom_override(true).strip_bom(true).utf8_passthru(true);
        Ok(Self::Decoded(Box::new(decoding.build(bytes))))
    }

    /// Appends up to `most` bytes and returns how many. It appends fewer only at the end of the file.
    fn append(&mut self, most: usize, bytes: &mut Vec<u8>) -> Result<usize> {
        match self {
            Self::Bare(listed, offset) => {
                let start = std::mem::replace(offset, listed.size.min(*offset + most as u64));
                listed.append(start..*offset, bytes).map(|()| (*offset - start) as usize)
            }
            Self::Decoded(text) => {
                bytes.reserve(most);
                text.take(most as u64).read_to_end(bytes).map_err(unreadable)
            }
        }
    }
}

fn line_breaks(bytes: &[u8]) -> usize {
    let lone_returns = memchr_iter(b'\r', bytes).filter(|at| bytes.get(at + 1) != Some(&b'\n'));
    memchr_iter(b'\n', bytes).count() + lone_returns.count()
}

/// The first record, and the bytes after its line break. `None` if no line break ends it, as may be at the end of a
/// file.
fn split<'a>(bytes: &'a [u8], decoder: &dyn LineDecoder) -> Option<(&'a [u8], &'a [u8])> {
    let length = decoder.record_length(bytes)?;
    Some((&bytes[..length], &bytes[length + if bytes[length..].starts_with(b"\r\n") { 2 } else { 1 }..]))
}

pub(super) struct TextBlocks {
    text: TextStream,
    unread: Vec<u8>,
    has_ended: bool,
    /// The number of the line that `unread` begins with.
    line: usize,
    decoder: Arc<dyn LineDecoder>,
    /// 1 if an undeclared header was skipped as a malformed record, until the first block reports it.
    skipped: u64,
}

impl TextBlocks {
    /// Opens a file and consumes the skipped lines and the header, up to the first record.
    pub(super) fn open(listed: Arc<ListedFile>, framing: &Framing, decoder: &Arc<dyn LineDecoder>) -> Result<Self> {
        let is_from_sink = super::sink::has_written(&listed.name);
        let mut blocks = Self {
            text: TextStream::open(listed, framing)?,
            unread: Vec::new(),
            has_ended: false,
            line: 1,
            decoder: decoder.clone(),
            skipped: 0,
        };
        loop {
            let (record, rest) = match split(&blocks.unread, decoder.as_ref()) {
                Some((record, rest)) if !rest.is_empty() || blocks.has_ended => (record, rest),
                _ if blocks.has_ended => (&blocks.unread[..], &[][..]),
                _ => {
                    blocks.fill()?;
                    continue;
                }
            };
            let (length, place) = (blocks.unread.len() - rest.len(), format!("line {}", blocks.line));
            let is_filler = |byte: &u8| byte.is_ascii_whitespace() || b",;".contains(byte);
            let is_blank = if framing.has_header { record.iter().all(is_filler) } else { decoder.is_blank(record) };
            let is_first = blocks.line > framing.skipped_lines && !is_blank;
            if length == 0 {
                return Ok(blocks);
            } else if is_first && framing.has_header {
                blocks.decoder = decoder.under_header(record, !is_from_sink).map_err(|error| error.within(place))?;
            } else if is_first {
                if !decoder.skips_first(record).map_err(|error| error.within(place))? {
                    return Ok(blocks);
                }
                blocks.skipped = 1;
            }
            blocks.line += line_breaks(&blocks.unread[..length]);
            blocks.unread.drain(..length);
            if is_first {
                return Ok(blocks);
            }
        }
    }

    fn fill(&mut self) -> Result<()> {
        if self.unread.len() > LONGEST_RECORD {
            let error = SqlState::BadCopyFileFormat.error("the record is longer than 64 MB; a quote may not be closed");
            return Err(error.within(format_args!("line {}", self.line)));
        }
        let more = BLOCK_BYTES.max(self.unread.len());
        self.has_ended = self.text.append(more, &mut self.unread)? < more;
        Ok(())
    }

    /// How many of the unread bytes are whole records. A final carriage return may be the first half of a CRLF.
    fn whole(&self) -> usize {
        let bytes = self.unread.strip_suffix(b"\r").unwrap_or(&self.unread);
        if self.has_ended {
            self.unread.len()
        } else if self.decoder.may_span_lines(bytes) {
            let rests = std::iter::successors(Some(bytes), |rest| Some(split(rest, self.decoder.as_ref())?.1));
            bytes.len() - rests.last().map_or(0, <[u8]>::len)
        } else {
            memrchr2(b'\n', b'\r', bytes).map_or(0, |at| at + 1)
        }
    }

    pub(super) fn next(&mut self) -> Result<Option<TextBlock>> {
        loop {
            if !self.has_ended {
                self.fill()?;
            }
            match self.whole() {
                0 if self.has_ended && self.skipped == 0 => return Ok(None),
                0 if !self.has_ended => {}
                length => {
                    let rest = self.unread.split_off(length);
                    let bytes = std::mem::replace(&mut self.unread, rest);
                    let line = self.line;
                    self.line += line_breaks(&bytes);
                    return Ok(Some(TextBlock {
                        bytes,
                        at: 0,
                        plain: None,
                        line,
                        decoder: self.decoder.clone(),
                        skipped: std::mem::take(&mut self.skipped),
                    }));
                }
            }
        }
    }
}

/// A block of whole records. It yields batches, each with the number of malformed records skipped.
pub(super) struct TextBlock {
    bytes: Vec<u8>,
    at: usize,
    /// Holds the block in place of `bytes` while the quick path is decoding it.
    plain: Option<String>,
    line: usize,
    decoder: Arc<dyn LineDecoder>,
    skipped: u64,
}

impl Iterator for TextBlock {
    type Item = Result<(RecordBatch, u64)>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.at == 0 && self.decoder.suits_quick_path(&self.bytes) {
            match String::from_utf8(std::mem::take(&mut self.bytes)) {
                Ok(text) => self.plain = Some(text),
                Err(error) => self.bytes = error.into_bytes(),
            }
        }
        if let Some(text) = self.plain.take() {
            if let Some((batch, length)) =
                self.decoder.decode_quickly(&text[self.at..]).filter(|(_, length)| *length > 0)
            {
                (self.at, self.plain) = (self.at + length, Some(text));
                return Some(Ok((batch, std::mem::take(&mut self.skipped))));
            }
            self.bytes = text.into_bytes();
        }
        let (mut records, mut starts) = (Vec::with_capacity(BATCH_ROWS), Vec::with_capacity(BATCH_ROWS));
        while self.at < self.bytes.len() && records.len() < BATCH_ROWS {
            let unread = &self.bytes[self.at..];
            let (record, rest) = split(unread, self.decoder.as_ref()).unwrap_or((unread, &[]));
            if !self.decoder.is_blank(record) {
                records.push(record);
                starts.push(self.at);
            }
            self.at = self.bytes.len() - rest.len();
        }
        let skipped = std::mem::take(&mut self.skipped);
        let place = |index: usize| format!("line {}", self.line + line_breaks(&self.bytes[..starts[index]]));
        (!records.is_empty() || skipped > 0)
            .then(|| self.decoder.decode(&records, &place).map(|rows| (rows.batch, skipped + rows.skipped as u64)))
    }
}
