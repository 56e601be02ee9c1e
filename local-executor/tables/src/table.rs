//! An open table: its latest snapshot, its recent history, and the pins on that history.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use hopgate_exec::spawn_blocking;
use hopgate_types::time::{Nanos, now};
use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use crate::io::Location;
use crate::log::{self, Committer, Pins, STRAY_AGE, Sharing, recovery};
use crate::{Commit, DataFile, Effect, FileCache, Snapshot, TableLayout, TableView, Version, WriteTransaction};

/// How many commits are remembered. Older ones are read from the log.
const RECENT_COMMITS: usize = 4096;
/// Files, each with true if its rows were added and false if they were removed.
type ChangedFiles = Vec<(bool, Arc<DataFile>)>;

/// Which of a table's files are kept in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CachePolicy {
    /// Small files that were just written, which are the tail.
    Fresh,
    /// Every file that is read, as far as the cache allows.
    Hot,
}

/// A Delta table that this process alone writes, unless it is [shared](Self::share).
#[derive(Debug)]
pub struct Table {
    pub(crate) directory: Location,
    pub(crate) id: String,
    pub(crate) cache: FileCache,
    pub(crate) cache_policy: CachePolicy,
    pub(crate) committer: Committer,
    pub(crate) gate: log::CommitGate,
    /// The in-process part of [`crate::TableLock`].
    pub(crate) removal: Arc<tokio::sync::Mutex<()>>,
    pub(crate) history: Mutex<History>,
    /// The bytes that have been logged since the last checkpoint.
    pub(crate) unsummarized: AtomicUsize,
    pub(crate) sharing: OnceLock<Sharing>,
    /// The file that was last found damaged.
    pub(crate) damage: Mutex<Option<(Arc<str>, SqlError)>>,
    layout: RwLock<Arc<TableLayout>>,
    latest: watch::Sender<Arc<Snapshot>>,
    pub(crate) dropped: AtomicBool,
    pub(crate) sequences: crate::write::Sequences,
}

/// A table's recent commits, the files that await vacuum, and the pins that hold vacuum back.
#[derive(Debug, Default)]
pub(crate) struct History {
    recent: VecDeque<(Version, Arc<Commit>)>,
    /// The files that await vacuum, or `None` while vacuuming is left to another process.
    pub(crate) retired: Option<Vec<RetiredFile>>,
    pub(crate) pins: Pins,
    pins_made: u64,
}

/// A file that is on disk but no longer in the table, or is there with more rows deleted.
#[derive(Debug)]
pub(crate) struct RetiredFile {
    pub(crate) name: String,
    pub(crate) readers: Weak<DataFile>,
    pub(crate) version: Version,
    pub(crate) at: Nanos,
}

impl Table {
    /// Makes an empty table in a new directory.
    pub async fn create(
        directory: Location,
        id: String,
        layout: Arc<TableLayout>,
        cache: FileCache,
        cache_policy: CachePolicy,
    ) -> Result<Arc<Self>> {
        spawn_blocking(move || {
            log::directory(&directory).create_directory()?;
            let commit = Commit { at: now(), effect: Effect::Rearrange, added: Vec::new() };
            let entry = log::LogEntry {
                commit: &commit,
                removed: &[],
                app_version: None,
                once: None,
                sequences: &[],
                columns: Some((&id, &layout, &Default::default())),
            };
            log::claim(&directory, Version(0), &entry.text())?;
            log::directory(&directory).sync()?;
            let snapshot = Snapshot { columns: layout.schema().fields().len(), ..Snapshot::default() };
            Ok(Self::new(directory, id, layout, cache, cache_policy, snapshot))
        })
        .await
    }

    pub async fn open(
        directory: Location,
        id: String,
        layout: Arc<TableLayout>,
        cache: FileCache,
        cache_policy: CachePolicy,
    ) -> Result<Arc<Self>> {
        let snapshot = match recovery::recover(&directory).await {
            Err(error)
                if error.state == SqlState::DataCorrupted && recovery::describe_again(&directory, &id, &layout)? =>
            {
                recovery::recover(&directory).await?
            }
            outcome => outcome?,
        };
        let table = Self::new(directory, id, layout, cache, cache_policy, snapshot);
        table.adopt().map(|()| table)
    }

    /// Takes over vacuuming, and lists the files that the snapshot lacks so that [`Self::tidy`] removes them in time.
    /// It blocks.
    pub fn adopt(&self) -> Result<()> {
        self.history.lock().retired.get_or_insert_default();
        let (entries, snapshot) = (self.directory.entries()?, self.snapshot());
        let mut history = self.history.lock();
        let retired = history.retired.get_or_insert_default();
        let known: std::collections::HashSet<_> =
            snapshot.files.iter().map(|file| &*file.name).chain(retired.iter().map(|it| it.name.as_str())).collect();
        let strays =
            entries.into_iter().filter(|(name, _)| name.ends_with(".parquet") && !known.contains(name.as_str()));
        let strays = strays.map(|(name, written)| {
            let unwanted = written.filter(|_| self.is_shared()).map(|at| at + STRAY_AGE.as_nanos() as Nanos);
            RetiredFile {
                name,
                readers: Weak::new(),
                version: snapshot.version,
                at: unwanted.unwrap_or_default().max(now()),
            }
        });
        let strays: Vec<_> = strays.collect();
        retired.extend(strays);
        Ok(())
    }

    pub fn is_adopted(&self) -> bool {
        self.history.lock().retired.is_some()
    }

    /// Leaves vacuuming to another process.
    pub fn disown(&self) {
        self.history.lock().retired = None;
    }

    pub(crate) fn new(
        directory: Location,
        id: String,
        layout: Arc<TableLayout>,
        cache: FileCache,
        cache_policy: CachePolicy,
        snapshot: Snapshot,
    ) -> Arc<Self> {
        Arc::new(Self {
            directory,
            id,
            cache,
            cache_policy,
            committer: Committer::default(),
            gate: Default::default(),
            removal: Arc::default(),
            history: Mutex::new(History { retired: Some(Vec::new()), ..History::default() }),
            unsummarized: AtomicUsize::new(0),
            sharing: OnceLock::new(),
            damage: Mutex::default(),
            layout: RwLock::new(layout),
            latest: watch::Sender::new(Arc::new(snapshot)),
            dropped: AtomicBool::new(false),
            sequences: Default::default(),
        })
    }

    pub fn directory(&self) -> &Location {
        &self.directory
    }

    pub fn layout(&self) -> Arc<TableLayout> {
        self.layout.read().clone()
    }

    /// Changes the columns of a table that nobody else writes meanwhile. Columns that files already have keep their
    /// types.
    pub async fn set_layout(self: &Arc<Self>, layout: Arc<TableLayout>, _: &crate::TableLock) -> Result<()> {
        self.propose(log::CommitProposal { sets_columns: true, ..log::CommitProposal::new(layout, Effect::Rearrange) })
            .await
            .map(drop)
    }

    /// Switches to a layout that is already committed, as by another process.
    pub fn show_layout(&self, layout: Arc<TableLayout>) {
        *self.layout.write() = layout;
    }

    pub fn view(self: &Arc<Self>) -> TableView {
        TableView { table: self.clone(), snapshot: self.snapshot(), uncommitted: None }
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.latest.borrow().clone()
    }

    /// Subscribes to new snapshots.
    pub fn watch(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.latest.subscribe()
    }

    pub fn write_txn(self: &Arc<Self>) -> WriteTransaction {
        WriteTransaction::new(self.clone())
    }

    /// Keeps the commits after `version`, and their files, for as long as the pin lives.
    pub fn pin(self: &Arc<Self>, version: Version) -> Pin {
        let mut history = self.history.lock();
        history.pins_made += 1;
        let number = history.pins_made;
        history.pins.insert(number, version);
        Pin { table: self.clone(), number }
    }

    /// `None` if the commit was trimmed from the log.
    pub fn commit_at(&self, version: Version) -> Result<Option<Arc<Commit>>> {
        let remembered = {
            let recent = &self.history.lock().recent;
            let index = recent.front().and_then(|(first, _)| version.0.checked_sub(first.0));
            index.and_then(|index| recent.get(index as usize)).map(|(_, commit)| commit.clone())
        };
        match remembered {
            Some(commit) => Ok(Some(commit)),
            None => Ok(log::read(&self.directory, version)?.map(|(commit, _)| Arc::new(commit))),
        }
    }

    /// The rows that a commit removed and then those that it added, as files flagged true if added. `None` if the
    /// commit was trimmed from the log.
    pub fn changes_at(&self, version: Version) -> Result<Option<ChangedFiles>> {
        let (added, removed) = match self.commit_at(version)? {
            Some(commit) if commit.effect == Effect::Append => (commit.added.clone(), Vec::new()),
            _ if let Some((commit, removed)) = log::read(&self.directory, version)? => (commit.added, removed),
            _ => return Ok(None),
        };
        let went = removed.iter().map(|old| match added.iter().find(|new| new.name == old.name) {
            Some(new) => (false, Arc::new(old.without(old.deleted() | new.live()))),
            None => (false, old.clone()),
        });
        let came = added.iter().filter(|new| removed.iter().all(|old| old.name != new.name));
        Ok(Some(went.chain(came.map(|file| (true, file.clone()))).collect()))
    }

    /// The number that this writer last gave to [`WriteTransaction::commit_once`].
    pub async fn transaction(self: &Arc<Self>, writer: &str) -> Result<Option<i64>> {
        self.settle().await?;
        self.number_of(writer).await
    }

    /// Makes a durable commit visible to readers.
    pub(crate) fn publish(&self, snapshot: Snapshot, commit: &Commit, removed: &[Arc<DataFile>]) {
        let version = snapshot.version;
        let mut history = self.history.lock();
        // The files are copied, so that vacuum does not count this history as one of their readers.
        let added =
            commit.added.iter().filter(|_| commit.effect == Effect::Append).map(|file| Arc::new(DataFile::clone(file)));
        history.recent.push_back((version, Arc::new(Commit { added: added.collect(), ..commit.clone() })));
        if history.recent.len() > RECENT_COMMITS {
            history.recent.pop_front();
        }
        let retired = removed.iter().map(|file| RetiredFile {
            name: file.name.to_string(),
            readers: Arc::downgrade(file),
            version,
            at: commit.at,
        });
        if let Some(all) = &mut history.retired {
            all.extend(retired);
        }
        drop(history);
        let gone = removed.iter().filter(|old| commit.added.iter().all(|new| new.name != old.name));
        gone.for_each(|file| self.cache.forget(&file.name));
        self.latest.send_replace(Arc::new(snapshot));
    }

    /// Publishes a snapshot without the commits that led to it.
    pub(crate) fn leap_to(&self, snapshot: Snapshot) {
        self.history.lock().recent.clear();
        self.latest.send_replace(Arc::new(snapshot));
    }
}

/// Keeps a table's commits after some version, and their files, from being trimmed or vacuumed.
#[derive(Debug)]
pub struct Pin {
    table: Arc<Table>,
    number: u64,
}

impl Pin {
    /// The table's ID, and the pinned version.
    pub fn place(&self) -> (String, Version) {
        (self.table.id.clone(), self.table.history.lock().pins.get(&self.number).copied().unwrap_or_default())
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.table.history.lock().pins.remove(&self.number);
    }
}
