//! What an external table holds at one moment, and reading some of that.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::logical_expr::Expr;
use hopgate_sql::time::Nanos;
use hopgate_sql::{Clock, Result, unblocked};

use crate::Paths;
use crate::columns::conform_batch;
use crate::external::Traits;

/// A file, or some offsets of a partition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Part {
    pub key: Arc<str>,
    /// Under the same key and stamp, the same offsets hold the same rows.
    pub stamp: Arc<str>,
    /// A file is 0..1.
    pub offsets: Range<i64>,
    /// About how many rows an offset has.
    pub density: u64,
    /// A log begins here because what came before is gone, and not because the table is to start here.
    pub is_trimmed: bool,
    /// The first offset that it still has, which may be before the table starts.
    pub first: i64,
    /// Its rows were not there before this.
    pub arrived: Option<Nanos>,
}

impl Part {
    /// One that comes and goes whole, with about so many rows.
    pub(crate) fn whole(key: Arc<str>, stamp: Arc<str>, density: u64) -> Self {
        Self { key, stamp, offsets: 0..1, density, is_trimmed: false, first: 0, arrived: None }
    }

    /// About how many rows it has.
    pub fn rows(&self) -> u64 {
        self.density.saturating_mul((self.offsets.end - self.offsets.start).unsigned_abs())
    }
}

/// Some rows from one part.
pub struct Chunk {
    pub batch: RecordBatch,
    pub key: Arc<str>,
    /// The rows are among these.
    pub offsets: Range<i64>,
    /// How many malformed records were passed over.
    pub skipped: u64,
    /// That of its last record, in a log.
    pub seal: Option<Seal>,
    /// None means that all are inserts.
    pub changes: Option<Vec<crate::Change>>,
}

impl Chunk {
    pub(crate) fn of(batch: RecordBatch, key: Arc<str>, offsets: Range<i64>) -> Self {
        Self { batch, key, offsets, skipped: 0, seal: None, changes: None }
    }
}

/// A record's offset and checksum. A log that has another record there is another log. This is a stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Seal {
    pub offset: i64,
    pub(crate) checksum: u32,
}

/// One thread's work for a while. It is done as the chunks are asked for, which blocks.
pub type Chunks = Box<dyn Iterator<Item = Result<Chunk>> + Send>;
pub type Pieces = Box<dyn Iterator<Item = Chunks> + Send>;

/// What is made only once its first item is asked for, and may fail to be made.
pub(crate) fn lazily<T: Send + 'static, I: Iterator<Item = Result<T>> + Send + 'static>(
    make: impl FnOnce() -> Result<I> + Send + 'static,
) -> Box<dyn Iterator<Item = Result<T>> + Send> {
    Box::new(std::iter::once_with(make).flat_map(|made| made.map_or_else(failing, |items| Box::new(items))))
}

pub(crate) fn failing<T: Send + 'static>(error: hopgate_sql::SqlError) -> Box<dyn Iterator<Item = Result<T>> + Send> {
    Box::new(std::iter::once(Err(error)))
}

pub(crate) trait Reader: Send + Sync {
    /// Gives at least the columns of `schema`, whose ROWs may lack some of the declared fields. It may leave
    /// out rows that fail one of `conditions`.
    fn read(self: Arc<Self>, parts: Vec<Part>, schema: SchemaRef, conditions: &[Expr]) -> Result<Pieces>;

    /// Leaves out parts that are known to have no row for which all conditions hold.
    fn prune(&self, _: &mut Vec<Part>, _: &[Expr]) -> Result<()> {
        Ok(())
    }

    /// That of the last record of a part of a log.
    fn seal(&self, _: Part) -> Result<Option<Seal>> {
        Ok(None)
    }
}

/// All that a table holds.
pub struct Head {
    pub parts: Vec<Part>,
    /// When the probe began.
    pub at: Nanos,
    /// How many malformed records its readers have passed over.
    pub skipped: Arc<AtomicU64>,
    pub(crate) reader: Arc<dyn Reader>,
    pub(crate) traits: Arc<Traits>,
}

impl std::fmt::Debug for Head {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Head({} parts)", self.parts.len())
    }
}

impl Head {
    /// Whether its parts grow at one end and expire at the other. Otherwise each comes and goes whole.
    pub fn is_log(&self) -> bool {
        self.traits.is_log
    }

    /// If this differs between two heads, the same part may give other rows.
    pub fn reading(&self) -> &str {
        &self.traits.reading
    }

    /// The clock that the table's WATERMARK is on.
    pub fn watermark(&self) -> Option<&Clock> {
        self.traits.watermark.as_ref()
    }

    /// Whether a part has the record that it had. If that has expired there is no telling, and it counts as so.
    pub async fn has(self: &Arc<Self>, part: &Part, seal: Seal) -> Result<bool> {
        let (reader, part) = (self.reader.clone(), part.clone());
        if !part.offsets.contains(&seal.offset) {
            return Ok(true);
        }
        unblocked(move || Ok(reader.seal(Part { offsets: seal.offset..seal.offset + 1, ..part })? == Some(seal))).await
    }

    pub fn idle_timeout(&self) -> Option<Duration> {
        self.traits.idle_timeout
    }
}

/// Some parts of a head, or some offsets of those.
#[derive(Debug, Clone)]
pub struct Extent {
    pub head: Arc<Head>,
    pub parts: Vec<Part>,
}

impl Extent {
    pub fn new(head: &Arc<Head>, parts: impl IntoIterator<Item = Part>) -> Self {
        Self { head: head.clone(), parts: parts.into_iter().filter(|part| !part.offsets.is_empty()).collect() }
    }

    pub fn whole(head: &Arc<Head>) -> Self {
        Self::new(head, head.parts.iter().cloned())
    }

    pub fn rows(&self) -> u64 {
        self.parts.iter().map(Part::rows).fold(0, u64::saturating_add)
    }

    /// Reads the columns of `schema`. The fields of a ROW that are on none of `paths` are left NULL, and rows that
    /// fail one of `conditions` may be left out.
    pub fn read(&self, schema: SchemaRef, paths: &Paths, conditions: &[Expr]) -> Result<Pieces> {
        let pieces = self.head.reader.clone().read(self.parts.clone(), paths.prune(&schema), conditions)?;
        let skipped = self.head.skipped.clone();
        Ok(Box::new(pieces.map(move |chunks| -> Chunks {
            let (schema, skipped) = (schema.clone(), skipped.clone());
            Box::new(chunks.map(move |chunk| {
                let chunk = chunk?;
                skipped.fetch_add(chunk.skipped, Ordering::Relaxed);
                let batch = conform_batch(&chunk.batch, &schema).map_err(|error| error.within(&chunk.key))?;
                Ok(Chunk { batch, ..chunk })
            }))
        })))
    }
}
