//! The `filesystem` connector: CSV, JSON Lines or Parquet, in a file or under a directory.

mod lines;
mod listing;
mod parquet;
mod partitions;
mod sink;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;
use hopgate_tables::Location;
use hopgate_types::time::ticks;
use hopgate_types::{Result, SqlError};
use parking_lot::Mutex;

pub(crate) use parquet::{read_group, unreadable, with_int96};

use crate::columns::{Columns, Origin, extended, find, missing};
use crate::extent::{Reader, failing, lazily};
use crate::external::{Connector, Traits};
use crate::formats::{Decoder, Format};
use crate::options::Given;
use crate::{Chunk, Chunks, Part, Pieces, Sink, Takes};
use lines::{Blocks, Framing};
use listing::Blob;
use parquet::Parquet;
use sink::{Compression, FileSink};

struct Files {
    place: Location,
    columns: Columns,
    /// Otherwise they are Parquet.
    text: Option<(Format, Framing)>,
    null_partition: String,
    /// For the files that it writes.
    compression: Compression,
}

/// How often a projection lists the files.
pub(crate) fn interval(given: &Given<'_>) -> Result<Duration> {
    Ok(given.duration("source.monitor-interval")?.unwrap_or(Duration::from_secs(10)).max(Duration::from_millis(50)))
}

pub(crate) fn connect(given: &Given<'_>, columns: Columns) -> Result<(Arc<dyn Connector>, Traits)> {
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
    let text = match given.required("format")? {
        "parquet" => None,
        name => {
            let format = Format::new(name, "", given, columns.with(&Origin::Record))?;
            Some(Framing::new(given, &format).map(|framing| (format, framing))?)
        }
    };
    let codecs = [
        ("uncompressed", Compression::None),
        ("gzip", Compression::Gzip),
        ("zstd", Compression::Zstd),
        ("snappy", Compression::Snappy),
    ];
    let compression = match &text {
        Some((format, _)) => {
            given.choice(&format!("{}compression", format.prefix), &codecs[..3])?.unwrap_or(Compression::None)
        }
        None => given.choice("parquet.compression", &codecs)?.unwrap_or(Compression::Snappy),
    };
    let null_partition = given.get("partition.default-name").unwrap_or("__DEFAULT_PARTITION__").to_owned();
    let reading = text
        .as_ref()
        .map(|(format, framing)| format!("{}; {}; ", format.reading(), framing.reading()))
        // Format 1 read INT96 otherwise.
        .unwrap_or_else(|| if columns.has_times() { "revision 2; " } else { "" }.into());
    let traits = Traits {
        interval: interval(given)?,
        reading: reading + &null_partition,
        is_endless: given.get("source.monitor-interval").is_some(),
        takes: Some(Takes::Inserts),
        ..Traits::default()
    };
    Ok((Arc::new(Files { place: given.location()?, columns, text, null_partition, compression }), traits))
}

impl Connector for Files {
    fn sink(self: Arc<Self>, label: &str) -> Result<Box<dyn Sink>> {
        Ok(Box::new(FileSink::new(self, label)?))
    }

    fn probe(self: Arc<Self>) -> Result<(Vec<Part>, Arc<dyn Reader>)> {
        let blobs: Vec<_> = listing::list(&self.place, &self.columns.partitions())?
            .into_iter()
            .filter(|blob| blob.size > 0)
            .map(Arc::new)
            .collect();
        let parts = blobs.iter().map(|blob| {
            let is_packed = self.text.is_none() || blob.name.ends_with(".gz") || blob.name.ends_with(".zst");
            let density = blob.size.div_ceil(if is_packed { 10 } else { 40 });
            Part { arrived: Some(blob.modified), ..Part::whole(blob.name.clone(), blob.stamp.clone(), density) }
        });
        Ok((
            parts.collect(),
            Arc::new(Listing {
                blobs: blobs.iter().map(|blob| (blob.name.clone(), blob.clone())).collect(),
                files: self,
                found: Mutex::default(),
            }),
        ))
    }
}

struct Listing {
    files: Arc<Files>,
    blobs: HashMap<Arc<str>, Arc<Blob>>,
    /// The columns that some Parquet file is known to have.
    found: Mutex<Vec<String>>,
}

impl Listing {
    fn blob(&self, part: &Part) -> Result<&Arc<Blob>> {
        self.blobs.get(&part.key).ok_or_else(|| SqlError::internal("a file was not listed"))
    }

    /// A column that one file lacks may have been added later. One that all lack is a mistake.
    fn has_column(&self, name: &str) -> bool {
        let mut found = self.found.lock();
        if find(found.iter(), name).is_none() {
            let mut blobs: Vec<_> = self.blobs.values().collect();
            blobs.sort_by_key(|blob| -blob.modified);
            let mut files = blobs.into_iter().filter_map(|blob| Parquet::open(blob.clone(), &Fields::empty()).ok());
            let Some(file) = files.find(|file| find(file.names(), name).is_some()) else { return false };
            found.extend(file.names().cloned());
        }
        true
    }
}

/// A file that is being read, with the values that all its rows share.
struct File {
    blob: Arc<Blob>,
    constants: Vec<(String, ScalarValue)>,
}

impl Reader for Listing {
    fn digest(&self, part: &Part, _: &Schema) -> Result<Option<u64>> {
        self.blob(part)?.digest().map_err(|error| error.within(&part.key))
    }

    fn essence<'a>(&self, stamp: &'a str, has_digest: bool) -> Vec<&'a str> {
        listing::essence(stamp, has_digest)
    }

    fn read(self: Arc<Self>, parts: Vec<Part>, schema: SchemaRef, conditions: &[Expr]) -> Result<Pieces> {
        let (wanted, shared) = self.files.columns.divide(&schema);
        let (sieve, mut files) = (partitions::Sieve::new(&shared, conditions)?, Vec::new());
        for part in parts {
            let blob = self.blob(&part)?.clone();
            let constants = shared
                .iter()
                .map(|(field, origin)| Ok((field.name().clone(), self.files.constant(&blob, field, origin)?)));
            let constants = constants.collect::<Result<Vec<_>>>().map_err(|error| error.within(&blob.name))?;
            files.extend(sieve.passes(&constants).then(|| Arc::new(File { blob, constants })));
        }
        let text = self.files.text.clone().map(|(format, framing)| (Arc::new(format.decoder(&wanted)), framing));
        Ok(Box::new(files.into_iter().flat_map(move |file| {
            let pieces = match &text {
                Some((decoder, framing)) => file.clone().text(decoder, framing),
                None => file.parquet(&wanted, &self),
            };
            pieces.unwrap_or_else(|error| Box::new(std::iter::once(failing(error.within(&file.blob.name)))))
        })))
    }
}

impl Files {
    fn constant(&self, blob: &Blob, field: &FieldRef, origin: &Origin) -> Result<ScalarValue> {
        let Origin::Metadata(key) = origin else { return partitions::value(&blob.name, field, &self.null_partition) };
        Ok(match key.as_str() {
            "file.path" => (*blob.name).into(),
            "file.name" => blob.name.rsplit('/').next().into(),
            "file.size" => (blob.size as i64).into(),
            _ => ScalarValue::TimestampMillisecond(
                Some(ticks(blob.modified, TimeUnit::Millisecond)?),
                Some("UTC".into()),
            ),
        })
    }
}

impl File {
    fn chunk(&self, rows: Result<(RecordBatch, u64)>) -> Result<Chunk> {
        let (batch, skipped) = rows.map_err(|error| error.within(&self.blob.name))?;
        let constants =
            self.constants.iter().map(|(name, value)| Ok((name.clone(), value.to_array_of_size(batch.num_rows())?)));
        Ok(Chunk {
            changes: None,
            batch: extended(&batch, constants.collect::<Result<_>>()?)?,
            key: self.blob.name.clone(),
            offsets: 0..1,
            skipped,
            seal: None,
        })
    }

    fn text(self: Arc<Self>, decoder: &Arc<Decoder>, framing: &Framing) -> Result<Pieces> {
        let mut blocks = Some(Blocks::open(self.blob.clone(), framing, decoder)?);
        Ok(Box::new(std::iter::from_fn(move || -> Option<Chunks> {
            let file = self.clone();
            Some(match blocks.as_mut()?.next().transpose()? {
                Ok(block) => Box::new(block.map(move |rows| file.chunk(rows))),
                Err(error) => {
                    blocks = None;
                    failing(error.within(&file.blob.name))
                }
            })
        })))
    }

    fn parquet(&self, wanted: &Fields, others: &Listing) -> Result<Pieces> {
        let (parquet, mut constants) = (Arc::new(Parquet::open(self.blob.clone(), wanted)?), self.constants.clone());
        for name in wanted.iter().map(|it| it.name()).filter(|name| find(parquet.names(), name).is_none()) {
            if !others.has_column(name) {
                return Err(missing(name, parquet.names()));
            }
            constants.push((name.clone(), ScalarValue::Null));
        }
        let file = Arc::new(Self { blob: self.blob.clone(), constants });
        Ok(Box::new((0..parquet.groups()).map(move |group| {
            let (file, parquet) = (file.clone(), parquet.clone());
            lazily(move || {
                let batches = parquet.read(group).map_err(|error| error.within(&file.blob.name))?;
                Ok(batches.map(move |batch| file.chunk(batch.map(|batch| (batch, 0)))))
            })
        })))
    }
}
