//! Source snapshots, which say what an external table holds at one moment, and reading their splits.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::logical_expr::Expr;
use hopgate_exec::spawn_blocking;
use hopgate_formats::{RowKind, conform_batch};
use hopgate_types::time::Nanos;
use hopgate_types::{Result, SqlError, SqlState, TimeColumn};

use crate::FieldPaths;
use crate::connector::Capabilities;

/// Separates the stamp from the digest in a file's stored fingerprint.
const DIGEST: char = '\n';

/// A unit of an external table that is read and tracked on its own: a file, or a range of a partition's offsets.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Split {
    pub key: Arc<str>,
    /// The split's version. Under the same key and stamp, the same offsets hold the same rows.
    pub stamp: Arc<str>,
    /// The offsets to read. A file has 0..1.
    pub offsets: Range<i64>,
    /// About how many rows an offset has.
    pub density: u64,
    /// Whether a log begins here because earlier records are gone, and not because the table is to start here.
    pub is_trimmed: bool,
    /// The first offset that the log still has, which may be before the table starts.
    pub first: i64,
    /// A time before which the split's rows were not there, such as a file's modification time.
    pub arrived: Option<Nanos>,
    /// The fingerprint of an already read record before these offsets. They are read only if the log still has that
    /// record.
    pub after: Option<RecordFingerprint>,
}

impl Split {
    /// A split that appears and vanishes whole, such as a file, with about `density` rows.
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

/// Some rows from one split.
pub struct Chunk {
    pub batch: RecordBatch,
    pub key: Arc<str>,
    /// The offsets that the rows were read from.
    pub offsets: Range<i64>,
    /// How many malformed records were passed over.
    pub skipped: u64,
    /// In a log, the fingerprint of the chunk's last record.
    pub record_fingerprint: Option<RecordFingerprint>,
    /// The kind of each row. `None` means that all are inserts.
    pub changes: Option<Vec<RowKind>>,
}

impl Chunk {
    pub(crate) fn of(batch: RecordBatch, key: Arc<str>, offsets: Range<i64>) -> Self {
        Self { batch, key, offsets, skipped: 0, record_fingerprint: None, changes: None }
    }
}

/// A record's offset and checksum. A log with a different record at that offset has been truncated or recreated. This
/// is a stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct RecordFingerprint {
    pub offset: i64,
    pub(crate) checksum: u32,
}

/// A morsel: one thread's unit of work. It is read as its chunks are asked for, which blocks.
pub type Chunks = Box<dyn Iterator<Item = Result<Chunk>> + Send>;
/// The morsels of a scan, for threads to share.
pub type Morsels = Box<dyn Iterator<Item = Chunks> + Send>;

/// An iterator that calls `make` only once its first item is asked for. An error of `make` becomes the only item.
pub(crate) fn lazily<T: Send + 'static, I: Iterator<Item = Result<T>> + Send + 'static>(
    make: impl FnOnce() -> Result<I> + Send + 'static,
) -> Box<dyn Iterator<Item = Result<T>> + Send> {
    Box::new(std::iter::once_with(make).flat_map(|made| made.map_or_else(failing, |items| Box::new(items))))
}

pub(crate) fn failing<T: Send + 'static>(error: SqlError) -> Box<dyn Iterator<Item = Result<T>> + Send> {
    Box::new(std::iter::once(Err(error)))
}

/// Reads the splits that one probe has listed.
pub(crate) trait SplitReader: Send + Sync {
    /// Gives at least the columns of `schema`, whose ROWs may lack some of the declared fields. It may leave
    /// out rows that fail one of `conditions`.
    fn read(self: Arc<Self>, splits: Vec<Split>, schema: SchemaRef, conditions: &[Expr]) -> Result<Morsels>;

    /// Leaves out splits that are known to have no row for which all conditions hold.
    fn prune(&self, _: &mut Vec<Split>, _: &[Expr]) -> Result<()> {
        Ok(())
    }

    /// The fingerprint of a record just before an offset of a log, if one is still there.
    fn fingerprint_before(&self, _: &Split, _: i64) -> Result<Option<RecordFingerprint>> {
        Ok(None)
    }

    /// Whether a split of a log still has the record with this fingerprint.
    fn has(&self, _: Split, _: RecordFingerprint) -> Result<bool> {
        Ok(true)
    }

    /// A hash that tells whether a file still gives the same rows for these columns, though its stamp may have changed.
    fn digest(&self, _: &Split, _: &Schema) -> Result<Option<u64>> {
        Ok(None)
    }

    /// The parts of a stamp that must match for a file to count as the same, with or without a digest to compare.
    fn stable_stamp<'a>(&self, stamp: &'a str, _has_digest: bool) -> Vec<&'a str> {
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
pub enum WantedVersion {
    At(u64),
    /// The latest version up to which no commit after this one only rearranged files, or else the very next version.
    After(u64),
}

/// All that an external table holds at one moment, as splits, with the reader for them.
pub struct SourceSnapshot {
    pub splits: Vec<Split>,
    /// When the probe began.
    pub at: Nanos,
    /// How many malformed records its readers have passed over.
    pub skipped: Arc<AtomicU64>,
    pub(crate) reader: Arc<dyn SplitReader>,
    pub(crate) capabilities: Arc<Capabilities>,
}

impl std::fmt::Debug for SourceSnapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "SourceSnapshot({} splits)", self.splits.len())
    }
}

impl SourceSnapshot {
    /// Splits that cannot be read, for tests of code that only compares them.
    pub fn of_splits(splits: Vec<Split>, is_log: bool) -> Self {
        struct NoReader;

        impl SplitReader for NoReader {
            fn read(self: Arc<Self>, _: Vec<Split>, _: SchemaRef, _: &[Expr]) -> Result<Morsels> {
                Err(SqlError::internal("these splits have no reader"))
            }
        }
        let capabilities = Arc::new(Capabilities { is_log, ..Capabilities::default() });
        Self { splits, at: 0, skipped: Arc::default(), reader: Arc::new(NoReader), capabilities }
    }

    /// Whether its splits grow at one end and expire at the other. Otherwise each appears and vanishes whole.
    pub fn is_log(&self) -> bool {
        self.capabilities.is_log
    }

    /// A fingerprint of the decoding settings. If it differs between two snapshots, the same split may give other rows.
    pub fn decoding_fingerprint(&self) -> &str {
        &self.capabilities.decoding_fingerprint
    }

    /// The time column that the table's WATERMARK is on.
    pub fn watermark(&self) -> Option<&TimeColumn> {
        self.capabilities.watermark.as_ref()
    }

    /// Whether a split still has the record with this fingerprint. A record that has expired cannot be checked, and
    /// passes.
    pub async fn has(self: &Arc<Self>, split: &Split, record_fingerprint: RecordFingerprint) -> Result<bool> {
        let (reader, split) = (self.reader.clone(), split.clone());
        if !(split.first..split.offsets.end).contains(&record_fingerprint.offset) {
            return Ok(true);
        }
        spawn_blocking(move || reader.has(split, record_fingerprint)).await
    }

    /// The fingerprint of a record just before an offset, if one is still there. It blocks.
    pub fn fingerprint_before(&self, split: &Split, offset: i64) -> Result<Option<RecordFingerprint>> {
        self.reader.fingerprint_before(split, offset)
    }

    /// What a job stores to recognize a file whose columns of `schema` it reads: its stamp and any digest. It blocks.
    /// This is a stored format.
    pub fn fingerprint(&self, split: &Split, schema: &Schema) -> Result<Arc<str>> {
        let digest = self.reader.digest(split, schema)?;
        Ok(digest.map_or(split.stamp.clone(), |digest| format!("{}{DIGEST}{digest:x}", split.stamp).into()))
    }

    /// The fingerprint to store for a file, if it has the same rows as under the fingerprint `then`. It blocks.
    pub fn recognize(&self, split: &Split, then: &Arc<str>, schema: &Schema) -> Result<Option<Arc<str>>> {
        let (stamp, digest) = then.split_once(DIGEST).map_or((&**then, None), |(stamp, digest)| (stamp, Some(digest)));
        // A versioned table's digests are cheap, so a fingerprint that lacks one is computed again.
        if stamp == &*split.stamp && (digest.is_some() || self.version().is_none()) {
            return Ok(Some(then.clone()));
        } else if self.reader.stable_stamp(stamp, digest.is_some())
            != self.reader.stable_stamp(&split.stamp, digest.is_some())
        {
            return Ok(None);
        }
        let now = self.fingerprint(split, schema)?;
        Ok((digest.is_none() || now.split_once(DIGEST).map(|it| it.1) == digest).then_some(now))
    }

    /// The table's version, for a source that numbers its commits.
    pub fn version(&self) -> Option<u64> {
        self.reader.version()
    }

    /// The files that this version removed or added without changing rows. Set only for [`WantedVersion::After`].
    pub fn rearranged(&self) -> &[Arc<str>] {
        self.reader.rearranged()
    }

    pub fn idle_timeout(&self) -> Option<Duration> {
        self.capabilities.idle_timeout.filter(|it| !it.is_zero())
    }
}

/// Some splits of a source snapshot, or some offsets of those splits.
#[derive(Debug, Clone)]
pub struct SplitSet {
    pub source_snapshot: Arc<SourceSnapshot>,
    pub splits: Vec<Split>,
}

impl SplitSet {
    pub fn new(source_snapshot: &Arc<SourceSnapshot>, splits: impl IntoIterator<Item = Split>) -> Self {
        Self {
            source_snapshot: source_snapshot.clone(),
            splits: splits.into_iter().filter(|split| !split.offsets.is_empty()).collect(),
        }
    }

    pub fn whole(source_snapshot: &Arc<SourceSnapshot>) -> Self {
        Self::new(source_snapshot, source_snapshot.splits.iter().cloned())
    }

    pub fn rows(&self) -> u64 {
        self.splits.iter().map(Split::rows).fold(0, u64::saturating_add)
    }

    /// Reads the columns of `schema`. The fields of a ROW that are on none of `paths` are left NULL, and rows that
    /// fail one of `conditions` may be left out.
    pub fn read(&self, schema: SchemaRef, paths: &FieldPaths, conditions: &[Expr]) -> Result<Morsels> {
        let morsels =
            self.source_snapshot.reader.clone().read(self.splits.clone(), paths.prune(&schema), conditions)?;
        let skipped = self.source_snapshot.skipped.clone();
        Ok(Box::new(morsels.map(move |chunks| -> Chunks {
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
