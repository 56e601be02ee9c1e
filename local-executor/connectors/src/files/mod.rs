//! The `filesystem` connector: lines of text, Avro or Parquet, in a file or under a directory. A split is a file.

mod lines;
mod listing;
mod partitions;
mod sink;

use std::collections::HashMap;
use std::io::BufReader;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;
use hopgate_exec::ColumnRanges;
use hopgate_formats::avro::AvroFiles;
use hopgate_formats::parquet::ParquetFile;
use hopgate_formats::{Format, LineDecoder, OptionReader, extended, find, missing, open_format, unsupported_format};
use hopgate_tables::io::Location;
use hopgate_types::time::ticks;
use hopgate_types::{Result, SqlError};
use parking_lot::Mutex;

use crate::columns::{ColumnOrigin, ExternalColumns};
use crate::connector::{Capabilities, Connector};
use crate::splits::{SplitReader, failing, lazily};
use crate::{Chunk, Chunks, Morsels, Sink, SinkMode, Split};
use lines::{BlobStream, Framing, TextBlocks};
use listing::ListedFile;
use sink::{Compression, FileSink};

struct FileConnector {
    place: Location,
    columns: ExternalColumns,
    format: FileFormat,
    null_partition: String,
    /// The compression of the files that the sink writes.
    compression: Compression,
}

enum FileFormat {
    Text(TextFiles),
    Avro(AvroFiles),
    Parquet,
}

/// The format of files that have a record on each line.
#[derive(Clone)]
struct TextFiles {
    /// The format's name, which is also the files' extension.
    name: String,
    format: Arc<dyn Format>,
    framing: Framing,
}

impl TextFiles {
    fn new(name: &str, options: &OptionReader<'_>, columns: Fields) -> Result<Self> {
        let format = open_format(name, "", options, columns, &[])?;
        let framing = Framing::new(options, &format!("{name}."), format.as_ref())?;
        let files = Self { name: name.into(), format, framing };
        files.decoder(&Fields::empty())?;
        Ok(files)
    }

    fn decoder(&self, wanted: &Fields) -> Result<Arc<dyn LineDecoder>> {
        self.format.line_decoder(wanted).ok_or_else(|| unsupported_format(&self.name))
    }
}

/// How often a projection lists the files.
pub(crate) fn interval(options: &OptionReader<'_>) -> Result<Duration> {
    Ok(options.duration("source.monitor-interval")?.unwrap_or(Duration::from_secs(10)).max(Duration::from_millis(50)))
}

pub(crate) fn connect(
    options: &OptionReader<'_>,
    columns: ExternalColumns,
    key: &[String],
) -> Result<(Arc<dyn Connector>, Capabilities)> {
    let instant = DataType::Timestamp(TimeUnit::Millisecond, Some("UTC".into()));
    columns.check(
        true,
        &[
            ("file.path", DataType::Utf8),
            ("file.name", DataType::Utf8),
            ("file.size", DataType::Int64),
            ("file.modification-time", instant),
        ],
    )?;
    let format = match options.required("format")? {
        "parquet" => FileFormat::Parquet,
        "avro" => FileFormat::Avro(AvroFiles::new(options, columns.with(&ColumnOrigin::Record), key)?),
        name => FileFormat::Text(TextFiles::new(name, options, columns.with(&ColumnOrigin::Record))?),
    };
    let codecs = [
        ("uncompressed", Compression::None),
        ("gzip", Compression::Gzip),
        ("zstd", Compression::Zstd),
        ("snappy", Compression::Snappy),
    ];
    let compression = match &format {
        FileFormat::Text(TextFiles { name, .. }) => {
            options.choice(&format!("{name}.compression"), &codecs[..3])?.unwrap_or(Compression::None)
        }
        FileFormat::Avro(_) => Compression::None,
        FileFormat::Parquet => options.choice("parquet.compression", &codecs)?.unwrap_or(Compression::Snappy),
    };
    let null_partition = options.get("partition.default-name").unwrap_or("__DEFAULT_PARTITION__").to_owned();
    let decoding_fingerprint = match &format {
        FileFormat::Text(text) => format!("{}; {}; ", text.format.fingerprint(), text.framing.decoding_fingerprint()),
        FileFormat::Avro(avro) => format!("{}; ", avro.fingerprint()),
        // Releases with stored format 1 read INT96 timestamps differently, so the fingerprint has a revision.
        FileFormat::Parquet => if columns.has_times() { "revision 2; " } else { "" }.into(),
    };
    let capabilities = Capabilities {
        interval: interval(options)?,
        can_be_portable: true,
        decoding_fingerprint: decoding_fingerprint + &null_partition,
        is_endless: options.get("source.monitor-interval").is_some(),
        takes: Some(SinkMode::Inserts),
        ..Capabilities::default()
    };
    Ok((
        Arc::new(FileConnector { place: options.location()?, columns, format, null_partition, compression }),
        capabilities,
    ))
}

impl Connector for FileConnector {
    fn sink(self: Arc<Self>, label: &str) -> Result<Box<dyn Sink>> {
        Ok(Box::new(FileSink::new(self, label)?))
    }

    fn probe(self: Arc<Self>) -> Result<(Vec<Split>, Arc<dyn SplitReader>)> {
        let listed_files: Vec<_> = listing::list(&self.place, &self.columns.partitions())?
            .into_iter()
            .filter(|listed| listed.size > 0)
            .map(Arc::new)
            .collect();
        let splits = listed_files.iter().map(|listed| {
            let is_packed = !matches!(self.format, FileFormat::Text(_))
                || listed.name.ends_with(".gz")
                || listed.name.ends_with(".zst");
            let density = listed.size.div_ceil(if is_packed { 10 } else { 40 });
            Split { arrived: Some(listed.modified), ..Split::whole(listed.name.clone(), listed.stamp.clone(), density) }
        });
        Ok((
            splits.collect(),
            Arc::new(Listing {
                listed_files: listed_files.iter().map(|listed| (listed.name.clone(), listed.clone())).collect(),
                files: self,
                found: Mutex::default(),
            }),
        ))
    }
}

struct Listing {
    files: Arc<FileConnector>,
    listed_files: HashMap<Arc<str>, Arc<ListedFile>>,
    /// The columns that some Parquet file is known to have.
    found: Mutex<Vec<String>>,
}

impl Listing {
    fn listed(&self, split: &Split) -> Result<&Arc<ListedFile>> {
        self.listed_files.get(&split.key).ok_or_else(|| SqlError::internal("a file was not listed"))
    }

    /// Whether any file has this column. If only some lack it, it may have been added later; if all do, it is a
    /// mistake.
    fn has_column(&self, name: &str) -> bool {
        let mut found = self.found.lock();
        if find(found.iter(), name).is_none() {
            let mut listed_files: Vec<_> = self.listed_files.values().collect();
            listed_files.sort_by_key(|listed| -listed.modified);
            let mut files =
                listed_files.into_iter().filter_map(|listed| ParquetFile::open(listed.input(), &Fields::empty()).ok());
            let Some(file) = files.find(|file| find(file.names(), name).is_some()) else { return false };
            found.extend(file.names().cloned());
        }
        true
    }
}

/// A file that is being read, with the values that all its rows share.
struct OpenFile {
    listed: Arc<ListedFile>,
    constants: Vec<(String, ScalarValue)>,
}

impl SplitReader for Listing {
    fn digest(&self, split: &Split, _: &Schema) -> Result<Option<u64>> {
        self.listed(split)?.digest().map_err(|error| error.within(&split.key))
    }

    fn stable_stamp<'a>(&self, stamp: &'a str, has_digest: bool) -> Vec<&'a str> {
        listing::stable_stamp(stamp, has_digest)
    }

    fn read(self: Arc<Self>, splits: Vec<Split>, schema: SchemaRef, conditions: &[Expr]) -> Result<Morsels> {
        let (wanted, shared) = self.files.columns.divide(&schema);
        let (pruner, mut files) = (partitions::PartitionPruner::new(&shared, conditions)?, Vec::new());
        for split in splits {
            let listed = self.listed(&split)?.clone();
            let constants = shared
                .iter()
                .map(|(field, origin)| Ok((field.name().clone(), self.files.constant(&listed, field, origin)?)));
            let constants = constants.collect::<Result<Vec<_>>>().map_err(|error| error.within(&listed.name))?;
            files.extend(pruner.passes(&constants).then(|| Arc::new(OpenFile { listed, constants })));
        }
        let decoder = if let FileFormat::Text(text) = &self.files.format { Some(text.decoder(&wanted)?) } else { None };
        let ranges = ColumnRanges::of(conditions, &Schema::new(wanted.clone()));
        Ok(Box::new(files.into_iter().flat_map(move |file| {
            let morsels = match (&self.files.format, &decoder) {
                (FileFormat::Text(text), Some(decoder)) => file.clone().text(decoder, &text.framing),
                (FileFormat::Avro(avro), _) => file.clone().avro(avro, &wanted),
                _ => file.parquet(&wanted, &ranges, &self),
            };
            morsels.unwrap_or_else(|error| Box::new(std::iter::once(failing(error.within(&file.listed.name)))))
        })))
    }
}

impl FileConnector {
    fn constant(&self, listed: &ListedFile, field: &FieldRef, origin: &ColumnOrigin) -> Result<ScalarValue> {
        let ColumnOrigin::Metadata(key) = origin else {
            return partitions::value(&listed.name, field, &self.null_partition);
        };
        Ok(match key.as_str() {
            "file.path" => (*listed.name).into(),
            "file.name" => listed.name.rsplit('/').next().into(),
            "file.size" => (listed.size as i64).into(),
            _ => ScalarValue::TimestampMillisecond(
                Some(ticks(listed.modified, TimeUnit::Millisecond)?),
                Some("UTC".into()),
            ),
        })
    }
}

impl OpenFile {
    fn chunk(&self, rows: Result<(RecordBatch, u64)>) -> Result<Chunk> {
        let (batch, skipped) = rows.map_err(|error| error.within(&self.listed.name))?;
        let constants =
            self.constants.iter().map(|(name, value)| Ok((name.clone(), value.to_array_of_size(batch.num_rows())?)));
        Ok(Chunk {
            changes: None,
            batch: extended(&batch, constants.collect::<Result<_>>()?)?,
            key: self.listed.name.clone(),
            offsets: 0..1,
            skipped,
            record_fingerprint: None,
        })
    }

    /// A morsel for each part that `next` cuts from the file. The first error ends them.
    fn in_parts<P: Iterator<Item = Result<(RecordBatch, u64)>> + Send + 'static>(
        self: Arc<Self>,
        next: impl FnMut() -> Result<Option<P>> + Send + 'static,
    ) -> Morsels {
        let mut next = Some(next);
        Box::new(std::iter::from_fn(move || -> Option<Chunks> {
            let file = self.clone();
            Some(match next.as_mut()?().transpose()? {
                Ok(part) => Box::new(part.map(move |rows| file.chunk(rows))),
                Err(error) => {
                    next = None;
                    failing(error.within(&file.listed.name))
                }
            })
        }))
    }

    fn text(self: Arc<Self>, decoder: &Arc<dyn LineDecoder>, framing: &Framing) -> Result<Morsels> {
        let mut blocks = TextBlocks::open(self.listed.clone(), framing, decoder)?;
        Ok(self.in_parts(move || blocks.next()))
    }

    fn avro(self: Arc<Self>, avro: &AvroFiles, wanted: &Fields) -> Result<Morsels> {
        let mut blocks = avro.open(BufReader::new(BlobStream::new(self.listed.clone())), wanted)?;
        Ok(self.in_parts(move || Ok(blocks.next_morsel()?.map(|decode| std::iter::once_with(|| Ok((decode()?, 0)))))))
    }

    fn parquet(&self, wanted: &Fields, ranges: &[ColumnRanges], others: &Listing) -> Result<Morsels> {
        let (parquet, mut constants) =
            (Arc::new(ParquetFile::open(self.listed.input(), wanted)?), self.constants.clone());
        for name in wanted.iter().map(|it| it.name()).filter(|name| find(parquet.names(), name).is_none()) {
            if !others.has_column(name) {
                return Err(missing(name, parquet.names()));
            }
            constants.push((name.clone(), ScalarValue::Null));
        }
        let file = Arc::new(Self { listed: self.listed.clone(), constants });
        Ok(Box::new(parquet.groups(ranges).into_iter().map(move |group| {
            let (file, parquet) = (file.clone(), parquet.clone());
            lazily(move || {
                let batches = parquet.read(group).map_err(|error| error.within(&file.listed.name))?;
                Ok(batches.map(move |batch| file.chunk(batch.map(|batch| (batch, 0)))))
            })
        })))
    }
}
