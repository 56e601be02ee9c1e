//! Avro's container files: a header with the schema, and then blocks of records, each ended by the header's marker.
//!
//! The library's own reader takes a file that is cut short for a whole one, so the blocks are cut out here.

use std::io::{BufRead, Read, Write};
use std::sync::Arc;

use arrow_avro::compression::CompressionCodec;
use arrow_avro::reader::read_header_info;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Fields;
use hopgate_exec::BATCH_ROWS;
use hopgate_types::{Result, SqlError};

use super::decoding::DatumReader;
use super::encoding::DatumWriter;
use super::schema::{compact, parse};
use super::{AvroOptions, malformed};
use crate::{FormatRequest, OptionReader};

const LARGEST_BLOCK: u64 = 256 << 20;
/// Blocks are decoded together until they have this many bytes.
const MORSEL_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum AvroCodec {
    None,
    Deflate,
    Snappy,
    Zstandard,
}

const CODECS: [(&str, AvroCodec); 4] = [
    ("null", AvroCodec::None),
    ("deflate", AvroCodec::Deflate),
    ("snappy", AvroCodec::Snappy),
    ("zstandard", AvroCodec::Zstandard),
];

fn checksum(bytes: &[u8]) -> [u8; 4] {
    let mut sum = flate2::Crc::new();
    sum.update(bytes);
    sum.sum().to_be_bytes()
}

impl AvroCodec {
    fn compress(self, bytes: &[u8]) -> std::io::Result<Vec<u8>> {
        let mut packed = Vec::new();
        match self {
            Self::None => packed.extend_from_slice(bytes),
            Self::Deflate => {
                _ = flate2::read::DeflateEncoder::new(bytes, Default::default()).read_to_end(&mut packed)?
            }
            Self::Snappy => packed = [snap::raw::Encoder::new().compress_vec(bytes)?, checksum(bytes).into()].concat(),
            Self::Zstandard => packed = zstd::encode_all(bytes, 0)?,
        }
        Ok(packed)
    }

    /// Appends the bytes of a block to `out`.
    fn decompress(self, packed: &[u8], out: &mut Vec<u8>) -> std::io::Result<()> {
        let too_large = || std::io::Error::other("a block is larger than 256 MB");
        let length = match self {
            Self::None => out.write(packed)?,
            Self::Deflate => flate2::read::DeflateDecoder::new(packed).take(LARGEST_BLOCK + 1).read_to_end(out)?,
            Self::Zstandard => zstd::Decoder::new(packed)?.take(LARGEST_BLOCK + 1).read_to_end(out)?,
            Self::Snappy => {
                let (packed, sum) = packed.split_at(packed.len().saturating_sub(4));
                if snap::raw::decompress_len(packed)? as u64 > LARGEST_BLOCK {
                    return Err(too_large());
                }
                let bytes = snap::raw::Decoder::new().decompress_vec(packed)?;
                if checksum(&bytes) != sum {
                    return Err(std::io::Error::other("a block's checksum is wrong"));
                }
                out.write(&bytes)?
            }
        };
        if length as u64 > LARGEST_BLOCK { Err(too_large()) } else { Ok(()) }
    }
}

/// Appends a number that is not negative, in Avro's encoding of a `long`.
fn write_long(number: usize, out: &mut Vec<u8>) {
    let mut rest = number << 1;
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

fn write_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    write_long(bytes.len(), out);
    out.extend_from_slice(bytes);
}

/// Reads the count or the length of a block.
fn read_long(input: &mut impl Read) -> std::io::Result<u64> {
    let (mut number, mut byte) = (0, [0]);
    for shift in (0..35).step_by(7) {
        input.read_exact(&mut byte)?;
        number |= u64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 {
            return (number & 1 == 0 && number >> 1 <= LARGEST_BLOCK)
                .then_some(number >> 1)
                .ok_or(std::io::ErrorKind::InvalidData.into());
        }
    }
    Err(std::io::ErrorKind::InvalidData.into())
}

fn unreadable(error: std::io::Error) -> SqlError {
    match (error.get_ref().and_then(|cause| cause.downcast_ref::<SqlError>()), error.kind()) {
        (Some(own), _) => own.clone(),
        (_, std::io::ErrorKind::UnexpectedEof) => malformed("the file is cut short"),
        _ => malformed(format_args!("the file is damaged: {error}")),
    }
}

/// The format `avro` of a table of files.
#[derive(Clone)]
pub struct AvroFiles {
    options: AvroOptions,
    codec: AvroCodec,
}

impl AvroFiles {
    pub fn new(options: &OptionReader<'_>, columns: Fields, primary_key: &[String]) -> Result<Self> {
        Ok(Self {
            codec: options.choice("avro.codec", &CODECS)?.unwrap_or(AvroCodec::Snappy),
            options: AvroOptions::new(&FormatRequest { prefix: "avro.".into(), options, columns, primary_key })?,
        })
    }

    pub fn fingerprint(&self) -> String {
        self.options.fingerprint()
    }

    /// Reads a file's header.
    pub fn open<R: BufRead>(&self, mut input: R, wanted: &Fields) -> Result<AvroBlocks<R>> {
        // An input that cannot be read at all says so in its own words.
        input.fill_buf().map_err(unreadable)?;
        let unfit = |error| malformed(format_args!("it is no container file: {error}"));
        let header = read_header_info((&mut input).take(LARGEST_BLOCK)).map_err(unfit)?;
        let codec = match header.compression().map_err(unfit)? {
            None => AvroCodec::None,
            Some(CompressionCodec::Deflate) => AvroCodec::Deflate,
            Some(CompressionCodec::Snappy) => AvroCodec::Snappy,
            Some(CompressionCodec::ZStandard) => AvroCodec::Zstandard,
            Some(other) => {
                return Err(SqlError::unsupported(format!("an Avro file that is compressed with {other:?}")));
            }
        };
        let writer = parse(&header.writer_schema().map_err(unfit)?.json_string, &[])?;
        let reader = Arc::new(DatumReader::new(&writer, &self.options, wanted)?);
        Ok(AvroBlocks { input, codec, marker: header.sync(), reader })
    }

    /// Writes the header of a file with these columns.
    pub fn create<W: Write>(&self, mut output: W, columns: &Fields) -> Result<AvroWriter<W>> {
        let (schema, marker) = (self.options.schema_for(columns)?, uuid::Uuid::new_v4().into_bytes());
        let (rows, mut header) = (DatumWriter::new(&schema)?, b"Obj\x01".to_vec());
        let codec = CODECS.iter().find(|it| it.1 == self.codec).map_or("null", |it| it.0);
        write_long(2, &mut header);
        ["avro.schema", &compact(&schema).to_string(), "avro.codec", codec, ""]
            .iter()
            .for_each(|it| write_bytes(it.as_bytes(), &mut header));
        header.extend(marker);
        output.write_all(&header).map_err(unwritten)?;
        Ok(AvroWriter { output, rows, codec: self.codec, marker })
    }
}

/// The blocks of a file. One thread at a time cuts them out, and any thread decodes them.
pub struct AvroBlocks<R> {
    input: R,
    codec: AvroCodec,
    marker: [u8; 16],
    reader: Arc<DatumReader>,
}

impl<R: BufRead> AvroBlocks<R> {
    /// The work of decoding the next few blocks. `None` at the end of the file.
    pub fn next_morsel(&mut self) -> Result<Option<impl FnOnce() -> Result<RecordBatch> + Send + use<R>>> {
        let (mut blocks, mut bytes, mut rows) = (Vec::new(), 0, 0);
        while bytes < MORSEL_BYTES && rows < BATCH_ROWS && !self.input.fill_buf().map_err(unreadable)?.is_empty() {
            let (count, packed) = self.next_block().map_err(unreadable)?;
            if count > 0 {
                (bytes, rows) = (bytes + packed.len(), rows + count);
                blocks.push((count, packed));
            }
        }
        let (codec, reader, is_empty) = (self.codec, self.reader.clone(), blocks.is_empty());
        let decode = move || {
            // With its count before it and a zero after it, a block is an array.
            let mut bytes = 0;
            let arrays = blocks.iter().map(|(count, packed)| {
                let mut array = Vec::new();
                write_long(*count, &mut array);
                codec.decompress(packed, &mut array).map_err(unreadable)?;
                array.push(0);
                bytes += array.len();
                hopgate_exec::check_size(bytes).map(|()| array)
            });
            reader.read_blocks(&arrays.collect::<Result<Vec<_>>>()?)
        };
        Ok((!is_empty).then_some(decode))
    }

    fn next_block(&mut self) -> std::io::Result<(usize, Vec<u8>)> {
        let (count, length) = (read_long(&mut self.input)?, read_long(&mut self.input)?);
        let (mut packed, mut marker) = (Vec::new(), [0; 16]);
        (&mut self.input).take(length).read_to_end(&mut packed)?;
        self.input.read_exact(&mut marker)?;
        if marker == self.marker {
            Ok((count as usize, packed))
        } else {
            Err(std::io::Error::other("a block does not end in the file's marker"))
        }
    }
}

fn unwritten(error: std::io::Error) -> SqlError {
    SqlError::io("write a file", &error)
}

pub struct AvroWriter<W> {
    pub output: W,
    rows: DatumWriter,
    codec: AvroCodec,
    marker: [u8; 16],
}

impl<W: Write> AvroWriter<W> {
    /// Writes the rows as one block, or as several if they are large.
    pub fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        let (encoded, half, mut block) = (self.rows.encode(rows)?, rows.num_rows() / 2, Vec::new());
        if encoded.bytes().len() > 16 * MORSEL_BYTES && half > 0 {
            drop(encoded);
            return self
                .write(&rows.slice(0, half))
                .and_then(|()| self.write(&rows.slice(half, rows.num_rows() - half)));
        } else if encoded.bytes().len() as u64 > LARGEST_BLOCK / 2 {
            return Err(hopgate_types::SqlState::ProgramLimitExceeded.error("a row of an Avro file may have 128 MB"));
        }
        write_long(rows.num_rows(), &mut block);
        write_bytes(&self.codec.compress(encoded.bytes()).map_err(unwritten)?, &mut block);
        block.extend(self.marker);
        self.output.write_all(&block).map_err(unwritten)
    }
}
