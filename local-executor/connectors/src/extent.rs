//! What an external table holds at one moment, and reading some of that.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::logical_expr::Expr;
use hopgate_exec::unblocked;
use hopgate_types::time::Nanos;
use hopgate_types::{Clock, Result, SqlError, SqlState};

use crate::Paths;
use crate::columns::conform_batch;
use crate::external::Traits;

/// Stands between a stamp and a digest.
const DIGEST: char = '\n';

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
    /// That of a record before these offsets, which has been read. They are read only if the log still has it.
    pub after: Option<Seal>,
}

impl Part {
    /// One that comes and goes whole, with about so many rows.
    pub(crate) fn whole(key: Arc<str>, stamp: Arc<str>, density: u64) -> Self {
        Self { key, stamp, offsets: 0..1, density, is_trimmed: false, first: 0, arrived: None, after: None }
    }

    pub fn replaced(&self) -> SqlError {
        SqlState::ObjectNotInPrerequisiteState.error(format!(
            "position_lost: {} no longer has the records that were read: it was cut back, or made anew",
            self.key
        ))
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

pub(crate) fn failing<T: Send + 'static>(error: SqlError) -> Box<dyn Iterator<Item = Result<T>> + Send> {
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

    /// That of a record just before an offset of a log, if one is still there.
    fn seal_before(&self, _: &Part, _: i64) -> Result<Option<Seal>> {
        Ok(None)
    }

    /// Whether a part of a log has the record that it had.
    fn has(&self, _: Part, _: Seal) -> Result<bool> {
        Ok(true)
    }

    /// What tells whether a file still gives these columns the same rows, though its stamp may have changed.
    fn digest(&self, _: &Part, _: &Schema) -> Result<Option<u64>> {
        Ok(None)
    }

    /// What of a stamp must stay the same for that: with a digest to compare, or with none.
    fn essence<'a>(&self, stamp: &'a str, _has_digest: bool) -> Vec<&'a str> {
        vec![stamp]
    }

    fn version(&self) -> Option<u64> {
        None
    }

    fn rearranged(&self) -> &[Arc<str>] {
        &[]
    }
}

/// Which version of a table a job is to look at.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    At(u64),
    /// The latest up to which commits have only changed rows, or else the next.
    After(u64),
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
        if !(part.first..part.offsets.end).contains(&seal.offset) {
            return Ok(true);
        }
        unblocked(move || reader.has(part, seal)).await
    }

    /// That of a record just before an offset, if one is still there. It blocks.
    pub fn seal_before(&self, part: &Part, offset: i64) -> Result<Option<Seal>> {
        self.reader.seal_before(part, offset)
    }

    /// What a job keeps of a file whose columns of `schema` it reads. It blocks. This is a stored format.
    pub fn fingerprint(&self, part: &Part, schema: &Schema) -> Result<Arc<str>> {
        let digest = self.reader.digest(part, schema)?;
        Ok(digest.map_or(part.stamp.clone(), |digest| format!("{}{DIGEST}{digest:x}", part.stamp).into()))
    }

    /// A file's fingerprint from now on, if it has the rows that it had `then`. It blocks.
    pub fn recognize(&self, part: &Part, then: &Arc<str>, schema: &Schema) -> Result<Option<Arc<str>>> {
        let (stamp, digest) = then.split_once(DIGEST).map_or((&**then, None), |(stamp, digest)| (stamp, Some(digest)));
        // A table's version has its digests at hand.
        if stamp == &*part.stamp && (digest.is_some() || self.version().is_none()) {
            return Ok(Some(then.clone()));
        } else if self.reader.essence(stamp, digest.is_some()) != self.reader.essence(&part.stamp, digest.is_some()) {
            return Ok(None);
        }
        let now = self.fingerprint(part, schema)?;
        Ok((digest.is_none() || now.split_once(DIGEST).map(|it| it.1) == digest).then_some(now))
    }

    /// That of a table which counts its commits.
    pub fn version(&self) -> Option<u64> {
        self.reader.version()
    }

    /// The files that this version has removed or added with no change to the rows, if it was wanted as the next.
    pub fn rearranged(&self) -> &[Arc<str>] {
        self.reader.rearranged()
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
