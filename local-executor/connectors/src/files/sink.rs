//! The `filesystem` sink. New files have hidden names until all of them are complete. All I/O here blocks.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::sync::Arc;

use datafusion::arrow::array::{Array, RecordBatch, UInt32Array};
use datafusion::arrow::compute::take_record_batch;
use datafusion::arrow::datatypes::{Fields, Schema, SchemaRef};
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::basic::Compression as Codec;
use datafusion::parquet::file::properties::WriterProperties;
use flate2::write::GzEncoder;
use hopgate_formats::avro::AvroWriter;
use hopgate_formats::{RowKind, conform_batch, texts};
use hopgate_tables::io::{FileOutput, Location};
use hopgate_types::{Result, SqlError, SqlState};

use super::{FileConnector, FileFormat, TextFiles, partitions};
use crate::Sink;
use crate::columns::ColumnOrigin;

const FULL_BYTES: u64 = 128 << 20;
/// The most files open at once. With rows for more partitions than this, a partition gets several files.
const MOST_OPEN: usize = 32;
const MOST_WRITTEN: usize = 10_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Compression {
    None,
    Gzip,
    Zstd,
    Snappy,
}

/// Writes the files of one commit. Dropping it before the commit removes them.
pub(super) struct FileSink {
    label: String,
    files: Arc<FileConnector>,
    record: SchemaRef,
    partitions: Fields,
    /// The open files, by partition directory.
    open: BTreeMap<String, FileEncoder>,
    /// The directory and the name of each file, open or not.
    hidden: Vec<(Location, String)>,
}

enum FileEncoder {
    Plain(BufWriter<FileOutput>),
    Gzip(BufWriter<GzEncoder<FileOutput>>),
    Zstd(zstd::Encoder<'static, FileOutput>),
    Avro(AvroWriter<FileOutput>),
    Parquet(Box<ArrowWriter<FileOutput>>),
}

fn hidden(directory: &Location, name: &str) -> Location {
    directory.join(&format!(".{name}.inprogress"))
}

/// Whether a file is named as this sink names its files. In such a file, a line of only delimiters is a row, and not a
/// spreadsheet's padding.
pub(super) fn has_written(path: &str) -> bool {
    let label = path.rsplit('/').next().and_then(|name| name.strip_prefix("part-")).unwrap_or_default();
    label.bytes().filter(|it| *it != b'-').take_while(u8::is_ascii_hexdigit).count() > 32
}

fn failed(error: impl Into<std::io::Error>) -> SqlError {
    SqlError::io("write a file", &error.into())
}

impl FileSink {
    pub(super) fn new(files: Arc<FileConnector>, label: &str) -> Result<Self> {
        let record = Arc::new(Schema::new(files.columns.as_declared(&files.columns.with(&ColumnOrigin::Record))));
        if record.fields().is_empty() || matches!(&files.format, FileFormat::Text(text) if !text.framing.is_writable())
        {
            return Err(SqlError::unsupported("writing files with a charset, with lines to skip, or with no columns"));
        }
        let is_file = match &files.place {
            Location::Local(path) => path.is_file(),
            Location::S3(object) => !object.path.as_ref().is_empty() && files.place.exists()?,
        };
        if is_file {
            return Err(SqlError::unsupported("writing to a table that is one file").with_hint("Give it a directory."));
        }
        Ok(Self {
            label: label.into(),
            record,
            partitions: files.columns.as_declared(&files.columns.partitions()),
            files,
            open: BTreeMap::new(),
            hidden: Vec::new(),
        })
    }

    fn append(&mut self, directory: String, rows: &RecordBatch) -> Result<()> {
        let mut writer = self.open.remove(&directory).map_or_else(|| self.begin(&directory), Ok)?;
        match (&mut writer, &self.files.format) {
            (FileEncoder::Parquet(parquet), _) => parquet.write(rows).map_err(failed)?,
            (FileEncoder::Avro(avro), _) => avro.write(rows)?,
            (lines, FileFormat::Text(text)) => text.format.encode(rows, &mut |record| {
                if text.format.is_bare_value() && memchr::memchr2(b'\n', b'\r', record).is_some() {
                    return Err(
                        SqlState::DataException.error("a raw value with a line break cannot be a line of a file")
                    );
                }
                lines.line(record)
            })?,
            _ => return Err(SqlError::internal("a text file has no format")),
        }
        if writer.bytes() < FULL_BYTES {
            drop(self.open.insert(directory, writer))
        } else {
            writer.finish()?
        }
        Ok(())
    }

    fn begin(&mut self, directory: &str) -> Result<FileEncoder> {
        if self.hidden.len() >= MOST_WRITTEN {
            return Err(SqlState::ProgramLimitExceeded
                .error(format!("one statement may write {MOST_WRITTEN} files"))
                .with_hint("Order the rows by the columns that the table is partitioned by."));
        }
        if let Some((_, first)) = (self.open.len() >= MOST_OPEN).then(|| self.open.pop_first()).flatten() {
            first.finish()?;
        }
        let FileConnector { place, format, compression, .. } = &*self.files;
        let extension = match (format, compression) {
            (FileFormat::Parquet, _) => "parquet".into(),
            (FileFormat::Avro(_), _) => "avro".into(),
            (FileFormat::Text(text), Compression::Gzip) => format!("{}.gz", text.name),
            (FileFormat::Text(text), Compression::Zstd) => format!("{}.zst", text.name),
            (FileFormat::Text(text), _) => text.name.clone(),
        };
        let directory = if directory.is_empty() { place.clone() } else { place.join(directory) };
        let name = format!("part-{}-{}.{extension}", self.label, self.hidden.len());
        directory.create_directory()?;
        hidden(&directory, &name).remove()?;
        let output = hidden(&directory, &name).create()?;
        self.hidden.push((directory, name));
        if let FileFormat::Avro(avro) = format {
            return avro.create(output, self.record.fields()).map(FileEncoder::Avro);
        }
        let FileFormat::Text(TextFiles { format, framing, .. }) = format else {
            let properties =
                WriterProperties::builder().set_max_row_group_bytes(Some(8 << 20)).set_compression(match compression {
                    Compression::None => Codec::UNCOMPRESSED,
                    Compression::Gzip => Codec::GZIP(Default::default()),
                    Compression::Zstd => Codec::ZSTD(Default::default()),
                    Compression::Snappy => Codec::SNAPPY,
                });
            let parquet = ArrowWriter::try_new(output, self.record.clone(), Some(properties.build()));
            return parquet.map(|it| FileEncoder::Parquet(Box::new(it))).map_err(failed);
        };
        let mut writer = match compression {
            Compression::Gzip => FileEncoder::Gzip(BufWriter::new(GzEncoder::new(output, Default::default()))),
            Compression::Zstd => FileEncoder::Zstd(zstd::Encoder::new(output, 0).map_err(failed)?),
            _ => FileEncoder::Plain(BufWriter::with_capacity(64 << 10, output)),
        };
        if framing.has_header
            && let Some(header) = format.header(self.record.fields())?
        {
            writer.line(&header)?;
        }
        Ok(writer)
    }
}

impl Sink for FileSink {
    fn write(&mut self, batch: &RecordBatch, _: Option<&[RowKind]>) -> Result<()> {
        let keys = conform_batch(batch, &Arc::new(Schema::new(self.partitions.clone())))?;
        let keys = keys.columns().iter().map(|it| texts(it, true)).collect::<Result<Vec<_>>>()?;
        let mut groups: BTreeMap<Vec<_>, Vec<u32>> = BTreeMap::new();
        let values = |row| keys.iter().map(move |key| key.is_valid(row).then(|| key.value(row)));
        for run in (0..batch.num_rows()).collect::<Vec<_>>().chunk_by(|a, b| values(*a).eq(values(*b))) {
            groups.entry(values(run[0]).collect()).or_default().extend(run.iter().map(|row| *row as u32));
        }
        let batch = conform_batch(batch, &self.record)?;
        for (values, rows) in groups {
            let named = self.partitions.iter().zip(values);
            let path =
                named.map(|(column, text)| partitions::directory(column.name(), text, &self.files.null_partition));
            self.append(
                path.collect::<Result<Vec<_>>>()?.join("/"),
                &take_record_batch(&batch, &UInt32Array::from(rows))?,
            )?;
        }
        Ok(())
    }

    /// Renames the files to their final names, one after another. A local file from an earlier try stays as it is.
    fn commit(mut self: Box<Self>) -> Result<()> {
        std::mem::take(&mut self.open).into_values().try_for_each(FileEncoder::finish)?;
        self.hidden.iter().try_for_each(|(directory, name)| match directory.join(name) {
            Location::Local(path) if path.exists() => hidden(directory, name).remove(),
            shown => hidden(directory, name).rename(&shown),
        })?;
        std::mem::take(&mut self.hidden).iter().try_for_each(|(directory, _)| directory.sync())
    }
}

impl Drop for FileSink {
    fn drop(&mut self) {
        self.hidden.iter().for_each(|(directory, name)| hidden(directory, name).discard(Location::remove));
    }
}

impl FileEncoder {
    fn line(&mut self, record: &[u8]) -> Result<()> {
        let out: &mut dyn Write = match self {
            Self::Plain(out) => out,
            Self::Gzip(out) => out,
            Self::Zstd(out) => out,
            Self::Avro(_) | Self::Parquet(_) => {
                return Err(SqlError::internal("a line was written to a file that has none"));
            }
        };
        out.write_all(record).and_then(|()| out.write_all(b"\n")).map_err(failed)
    }

    fn bytes(&self) -> u64 {
        match self {
            Self::Plain(out) => out.get_ref().bytes(),
            Self::Gzip(out) => out.get_ref().get_ref().bytes(),
            Self::Zstd(out) => out.get_ref().bytes(),
            Self::Avro(out) => out.output.bytes(),
            Self::Parquet(out) => out.inner().bytes(),
        }
    }

    fn finish(self) -> Result<()> {
        let output = match self {
            Self::Plain(out) => out.into_inner().map_err(failed),
            Self::Gzip(out) => out.into_inner().map_err(failed)?.finish().map_err(failed),
            Self::Zstd(out) => out.finish().map_err(failed),
            Self::Avro(out) => Ok(out.output),
            Self::Parquet(out) => out.into_inner().map_err(failed),
        };
        output?.finish().map(drop)
    }
}
