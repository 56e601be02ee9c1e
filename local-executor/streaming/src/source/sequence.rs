//! Reads a source made of files, one after another: the files of a directory or a Delta table, or a managed table's
//! snapshot and then its commits. Morsels of the files are decoded on all threads, and emitted in order.
//!
//! The watermark stands still while a listed file is unread, since that file may hold rows of any time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use datafusion::arrow::array::RecordBatch;
use hopgate_connectors::{ExternalTable, SourceSnapshot, Split, SplitSet, Storage, WantedVersion};
use hopgate_exec::{BATCH_ROWS, block_in_place, bytes_of};
use hopgate_formats::RowKind;
use hopgate_tables::{Batches, DataFile, Effect, FileScan, Pin, RowGroupRead, Table, Version};
use hopgate_types::{Result, SqlError, SqlState};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{MORSEL_BYTES, SourcePosition, SourceReader, StreamSource};
use crate::changes::Changes;
use crate::state::damaged;
use crate::{END, START};

/// The most commits of a managed table whose files are listed at once.
const MOST_LISTED: usize = 1000;

/// The position of a source made of files. This is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileProgress {
    newest: Option<i64>,
    /// How many rows of the current file have been emitted.
    rows: u64,
    /// For an external table, the fingerprint of each finished file. `present` has the current file's name and its own.
    read: Arc<BTreeMap<Arc<str>, Arc<str>>>,
    present: Option<(Arc<str>, Arc<str>)>,
    /// For a Delta table, the version whose files were listed last.
    #[serde(default)]
    version: Option<u64>,
    /// For a managed table, the versions that the listed files lead from and to. Equal versions mean a snapshot.
    pub(crate) versions: Option<(Version, Version)>,
    /// The listed files, each with whether its rows are added or deleted. The first `finished` have been read.
    listed: Arc<Vec<(bool, String)>>,
    finished: usize,
}

impl FileProgress {
    /// Whether a row may have been deleted whose replacement is still to come.
    pub(crate) fn is_replacing(&self) -> bool {
        self.finished < self.listed.len() && self.listed[..=self.finished].iter().any(|(adds, _)| !adds)
    }
}

enum SourceFile {
    /// A split of an external table, with its fingerprint once it is open.
    External(Arc<SourceSnapshot>, Split, OnceLock<Arc<str>>),
    Managed(Arc<Table>, Arc<DataFile>, RowKind),
}

/// A morsel of a file or, with no batches at all, the marker for the end of a file.
struct ReadSlot {
    file: Arc<SourceFile>,
    is_end: bool,
    unread: Option<Batches>,
    ready: VecDeque<RecordBatch>,
}

impl ReadSlot {
    fn decode(&mut self, source: &StreamSource) -> Result<()> {
        let mut bytes = 0;
        while let Some(batches) = self.unread.as_mut().filter(|_| bytes < MORSEL_BYTES && self.ready.len() < 16) {
            match batches.next().transpose()? {
                Some(batch) => {
                    bytes += bytes_of(&batch);
                    self.ready.push_back(source.timed(batch)?);
                }
                None => self.unread = None,
            }
        }
        Ok(())
    }
}

type FileMorsels = Box<dyn Iterator<Item = Batches> + Send>;

pub(super) struct FileSequenceReader {
    source: Arc<StreamSource>,
    skipped: Arc<AtomicU64>,
    waiting: VecDeque<Arc<SourceFile>>,
    open: Option<(Arc<SourceFile>, FileMorsels)>,
    slots: VecDeque<ReadSlot>,
    /// The number of listed files that have not been emitted to their end.
    unfinished: usize,
    /// The latest event time in the current file. Earlier files, such as a commit's other partitions, may be ahead.
    newest: i64,
    /// How many rows of the first file to skip, because they were emitted before a restart.
    repeated: u64,
    looked: Option<Instant>,
    _pin: Option<Pin>,
}

fn cannot_follow(what: String) -> SqlError {
    SqlState::ObjectNotInPrerequisiteState
        .error(what)
        .with_hint("A stream cannot take back rows that it has given. Drop the job, and start it anew.")
}

impl FileSequenceReader {
    pub(super) fn new(source: Arc<StreamSource>, skipped: Arc<AtomicU64>) -> Self {
        Self {
            source,
            skipped,
            waiting: VecDeque::new(),
            open: None,
            slots: VecDeque::new(),
            unfinished: 0,
            newest: START,
            repeated: 0,
            looked: None,
            _pin: None,
        }
    }

    fn list_external(&mut self, table: &ExternalTable, progress: &mut FileProgress) -> Result<()> {
        if let Some((key, _)) = progress.present.as_ref().filter(|_| table.is_unordered()) {
            return Err(cannot_follow(format!("the job was stopped within {key}, whose rows have no fixed order")));
        }
        // The version listed before a restart is read to its end before the next version is listed.
        let mut wanted =
            progress.version.map(if self.looked.is_none() { WantedVersion::At } else { WantedVersion::After });
        loop {
            let source_snapshot = block_in_place(table.snapshot_for_job(wanted))?;
            self.list_snapshot(table, &source_snapshot, progress)?;
            let has_moved =
                matches!(wanted, Some(WantedVersion::At(_))) || source_snapshot.version() != progress.version;
            (progress.version, wanted) =
                (source_snapshot.version(), source_snapshot.version().map(WantedVersion::After));
            if !self.waiting.is_empty() || !has_moved || !self.source.is_endless {
                return Ok(());
            }
        }
    }

    fn list_snapshot(
        &mut self,
        table: &ExternalTable,
        source_snapshot: &Arc<SourceSnapshot>,
        progress: &mut FileProgress,
    ) -> Result<()> {
        let splits: BTreeMap<_, _> = source_snapshot.splits.iter().map(|split| (&split.key, split)).collect();
        for key in source_snapshot.rearranged() {
            match splits.get(key) {
                Some(split) => Arc::make_mut(&mut progress.read)
                    .insert(key.clone(), source_snapshot.fingerprint(split, &self.source.schema)?),
                None => Arc::make_mut(&mut progress.read).remove(key),
            };
        }
        let read = progress.read.clone();
        let mut changes = Vec::new();
        for (key, then) in read.iter().chain(progress.present.as_ref().map(|(key, stamp)| (key, stamp))) {
            let now =
                splits.get(key).map(|split| source_snapshot.recognize(split, then, &self.source.schema)).transpose()?;
            match (now, read.contains_key(key)) {
                (Some(Some(now)), is_read) => {
                    changes.extend((is_read && now != *then).then(|| (key.clone(), Some(now))))
                }
                (None, true) if !table.removes_rows() => changes.push((key.clone(), None)),
                _ => return Err(cannot_follow(format!("{key} has changed or gone since it was read"))),
            }
        }
        drop(read);
        for (key, now) in changes {
            match now {
                Some(now) => Arc::make_mut(&mut progress.read).insert(key, now),
                None => Arc::make_mut(&mut progress.read).remove(&key),
            };
        }
        let mut splits: Vec<_> =
            source_snapshot.splits.iter().filter(|split| !progress.read.contains_key(&split.key)).collect();
        splits.sort_by_key(|split| progress.present.as_ref().is_none_or(|(key, _)| *key != split.key));
        self.waiting = splits
            .into_iter()
            .map(|split| Arc::new(SourceFile::External(source_snapshot.clone(), split.clone(), OnceLock::new())))
            .collect();
        Ok(())
    }

    fn list_managed(&mut self, table: &Arc<Table>, progress: &mut FileProgress) -> Result<()> {
        let (view, name) = (table.view(), &self.source.input.name);
        let spelt = |(adds, file): (bool, Arc<DataFile>)| (adds, file.to_text());
        match progress.versions {
            None => {
                progress.versions = Some((view.snapshot.version, view.snapshot.version));
                progress.listed =
                    Arc::new(view.snapshot.files.iter().map(|file| spelt((true, file.clone()))).collect());
            }
            Some((_, from))
                if progress.finished == progress.listed.len()
                    && from < view.snapshot.version
                    && self.source.is_endless =>
            {
                let (mut listed, mut to) = (Vec::new(), from);
                for commit in view.commits_after(from).take(MOST_LISTED) {
                    let lost = || cannot_follow(format!("position_lost: the log of \"{name}\" lacks a commit"));
                    match commit?.ok_or_else(lost)?.effect {
                        Effect::Change { .. } if self.source.input.key.is_empty() && listed.is_empty() => {
                            return Err(cannot_follow(format!(
                                "rows of \"{name}\", which has no PRIMARY KEY, were deleted or updated"
                            )));
                        }
                        Effect::Change { .. } if self.source.input.key.is_empty() => break,
                        Effect::Change { .. } | Effect::Append => {
                            listed.extend(table.changes_at(to.next())?.ok_or_else(lost)?.into_iter().map(spelt))
                        }
                        Effect::Expire { .. } | Effect::Rearrange => {}
                    }
                    to = to.next();
                }
                (progress.versions, progress.listed, progress.finished) = (Some((from, to)), Arc::new(listed), 0);
            }
            Some(_) => {}
        }
        self._pin = progress.versions.map(|(from, _)| table.pin(from));
        let files = progress.listed[progress.finished..].iter().map(|(adds, text)| {
            let file = DataFile::from_text(text).ok_or_else(|| damaged("a file of its position cannot be read"))?;
            Ok(Arc::new(SourceFile::Managed(
                table.clone(),
                file,
                if *adds { RowKind::Insert } else { RowKind::Delete },
            )))
        });
        self.waiting = files.collect::<Result<_>>()?;
        Ok(())
    }

    fn morsels(&self, file: &SourceFile) -> Result<FileMorsels> {
        let (schema, skipped) = (self.source.schema.clone(), self.skipped.clone());
        Ok(match file {
            SourceFile::Managed(table, file, _) => {
                let reading = FileScan { table: table.clone(), files: vec![file.clone()], schema }.reading(Vec::new());
                Box::new(Arc::new(reading).morsels()?.into_iter().map(RowGroupRead::read))
            }
            SourceFile::External(source_snapshot, split, fingerprint) => {
                let _ = fingerprint.set(source_snapshot.fingerprint(split, &schema)?);
                Box::new(SplitSet::new(source_snapshot, [split.clone()]).read(schema, &self.source.paths, &[])?.map(
                    move |chunks| -> Batches {
                        let skipped = skipped.clone();
                        Box::new(chunks.map(move |chunk| {
                            chunk.inspect(|it| _ = skipped.fetch_add(it.skipped, Ordering::Relaxed)).map(|it| it.batch)
                        }))
                    },
                ))
            }
        })
    }

    /// Returns the next morsel. One thread at a time splits files into morsels, while the others decode.
    fn cut(&mut self) -> Result<Option<ReadSlot>> {
        if self.open.is_none()
            && let Some(file) = self.waiting.pop_front()
        {
            self.open = Some((file.clone(), self.morsels(&file)?));
        }
        let Some((file, morsels)) = &mut self.open else { return Ok(None) };
        let (file, unread) = (file.clone(), morsels.next());
        self.open.take_if(|_| unread.is_none());
        Ok(Some(ReadSlot { file, is_end: unread.is_none(), unread, ready: VecDeque::new() }))
    }

    fn fill(&mut self) -> Result<()> {
        let source = self.source.clone();
        self.slots.par_iter_mut().filter(|slot| slot.ready.is_empty()).try_for_each(|slot| slot.decode(&source))?;
        let free = self.slots.len()..8 * rayon::current_num_threads();
        let cut = free.zip(std::iter::from_fn(|| self.cut().transpose())).par_bridge();
        let decoded = cut.map(|(place, slot)| slot.and_then(|mut slot| slot.decode(&source).map(|()| (place, slot))));
        let decoded = decoded.collect::<Result<BTreeMap<_, _>>>()?;
        self.slots.extend(decoded.into_values());
        Ok(())
    }
}

impl SourceReader for FileSequenceReader {
    fn is_busy(&self) -> bool {
        self.unfinished > 0
    }

    fn pull(&mut self, SourcePosition { files: progress, watermark, .. }: &mut SourcePosition) -> Result<Vec<Changes>> {
        let source = self.source.clone();
        if self.unfinished == 0 && (self.looked.is_none() || source.is_endless) {
            match &source.input.storage {
                Storage::External(table) if self.looked.is_some_and(|at| at.elapsed() < table.interval()) => {
                    return Ok(Vec::new());
                }
                Storage::External(table) => self.list_external(table, progress)?,
                Storage::Managed(table) => self.list_managed(table, progress)?,
            }
            (self.looked, self.unfinished, self.repeated) = (Some(Instant::now()), self.waiting.len(), progress.rows);
        }
        if self.slots.front().is_none_or(|slot| slot.ready.is_empty()) || source.step_rows >= BATCH_ROWS {
            self.fill()?;
        }
        // Compaction may have put a snapshot's rows in any order, so they do not advance the watermark one by one.
        let is_snapshot = progress.versions.is_some_and(|(from, to)| from == to);
        let (mut given, mut room, mut newest) = (Vec::new(), source.step_rows, progress.newest.unwrap_or(START));
        while let Some(slot) = self.slots.front_mut().filter(|_| room > 0) {
            let (split, change) = match &*slot.file {
                SourceFile::External(_, split, fingerprint) => {
                    (fingerprint.get().map(|it| (split.key.clone(), it.clone())), RowKind::Insert)
                }
                SourceFile::Managed(.., change) => (None, *change),
            };
            if let Some(batch) = slot.ready.pop_front() {
                let repeated = self.repeated.min(batch.num_rows() as u64) as usize;
                let rows = room.min(BATCH_ROWS).min(batch.num_rows() - repeated);
                if repeated + rows < batch.num_rows() {
                    slot.ready.push_front(batch.slice(repeated + rows, batch.num_rows() - repeated - rows));
                }
                let kinds = (change != RowKind::Insert).then(|| vec![change; rows].into());
                let others = if self.unfinished > 1 || is_snapshot { START } else { END };
                given.extend(
                    (rows > 0)
                        .then(|| source.marked(batch.slice(repeated, rows), kinds, &mut self.newest, others, watermark))
                        .transpose()?,
                );
                newest = newest.max(self.newest);
                (self.repeated, room) = (self.repeated - repeated as u64, room - rows);
                (progress.rows, progress.present) = (progress.rows + rows as u64, split);
            } else if slot.unread.is_some() {
                break;
            } else if self.slots.pop_front().is_some_and(|slot| slot.is_end) {
                match split {
                    Some((key, stamp)) => drop(Arc::make_mut(&mut progress.read).insert(key, stamp)),
                    None => progress.finished += 1,
                }
                (self.unfinished, self.repeated, progress.rows, progress.present) = (self.unfinished - 1, 0, 0, None);
                self.newest = START;
            }
        }
        progress.newest = Some(newest);
        match &source.time {
            _ if self.unfinished > 0 => {}
            _ if !source.is_endless => *watermark = END,
            Some((_, delay)) => *watermark = newest.saturating_sub(*delay).max(*watermark),
            None => {}
        }
        Ok(given)
    }
}
