//! Lists the files in a local directory or on S3, and reads them as they were then. All of it blocks.

use std::fs::Metadata;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::datatypes::Fields;
use futures::{StreamExt, TryStreamExt};
use hopgate_exec::block_in_place;
use hopgate_formats::invalid;
use hopgate_formats::parquet::OpenInput;
use hopgate_tables::io::{FileInput, Location, S3Object};
use hopgate_types::time::{MILLISECOND, Nanos, SECOND};
use hopgate_types::{Result, SqlError, SqlState};
use object_store::{GetOptions, ObjectMeta, ObjectStoreExt};

const MOST_FILES: usize = 100_000;
const LARGEST_DIGESTED: u64 = 256 << 20;

/// A file as it was listed. Reading it fails once it has changed.
pub(crate) struct ListedFile {
    /// Its whole path or URL.
    pub(crate) name: Arc<str>,
    /// The file's size and its times or ETag, which change whenever the file does.
    pub(crate) stamp: Arc<str>,
    pub(crate) size: u64,
    pub(crate) modified: Nanos,
    at: Location,
    tag: Option<String>,
}

/// Whether a listing skips this name, as it does `_SUCCESS` and the files that a writer has not finished.
fn is_hidden(name: &str, partitions: &Fields) -> bool {
    let is_partition = |(key, _)| partitions.iter().any(|field| super::partitions::is_key_of(key, field));
    name.starts_with(['.', '_']) && !name.split_once('=').is_some_and(is_partition)
}

fn too_many() -> SqlError {
    SqlState::ProgramLimitExceeded.error(format!("a table may have {MOST_FILES} files"))
}

fn changed() -> SqlError {
    SqlState::SerializationFailure
        .error("it changed while it was being read")
        .with_hint("Try again. Write a file under a name that begins with a dot, and rename it when it is whole.")
}

/// Lists the file at `location`, or the files under it that are not hidden, sorted by name.
pub(super) fn list(location: &Location, partitions: &Fields) -> Result<Vec<ListedFile>> {
    let mut listed_files = Vec::new();
    match location {
        Location::Local(path) => walk(path, partitions, 0, &mut listed_files)?,
        Location::S3(root @ S3Object { store, path, .. }) => {
            let is_shown = |it: &ObjectMeta| {
                it.location
                    .prefix_match(path)
                    .is_some_and(|mut rest| !rest.any(|it| is_hidden(it.as_ref(), partitions)))
            };
            let listing = store.list(Some(path)).try_filter(|it| std::future::ready(is_shown(it))).take(MOST_FILES + 1);
            let mut objects: Vec<_> = root.on("list", block_in_place(listing.try_collect()))?;
            if objects.is_empty() && !path.as_ref().is_empty() {
                match block_in_place(store.head(path)) {
                    // On S3 an empty directory is no different from none.
                    Err(object_store::Error::NotFound { .. }) => {}
                    alone => objects.push(root.on("read", alone)?),
                }
            }
            listed_files.extend(objects.into_iter().map(
                |ObjectMeta { location, size, e_tag, last_modified, .. }| {
                    let at = Location::S3(S3Object { path: location, ..root.clone() });
                    let stamp = format!("{size} {}", e_tag.clone().unwrap_or(last_modified.to_rfc3339())).into();
                    let modified = Nanos::from(last_modified.timestamp_millis()) * MILLISECOND;
                    ListedFile { name: at.to_string().into(), stamp, size, modified, at, tag: e_tag }
                },
            ));
        }
    }
    listed_files.sort_by(|a, b| a.name.cmp(&b.name));
    if listed_files.len() > MOST_FILES { Err(too_many()) } else { Ok(listed_files) }
}

fn stamp(file: &Metadata) -> String {
    format!(
        "{} {} {}.{} {}.{}",
        file.len(),
        file.ino(),
        file.mtime(),
        file.mtime_nsec(),
        file.ctime(),
        file.ctime_nsec()
    )
}

/// The parts of a stamp that must match for a file to count as the same. With a digest to compare, that is the size.
/// Without, it is all but the ctime, which also changes with the file's mode, owner or links.
pub(super) fn stable_stamp(stamp: &str, has_digest: bool) -> Vec<&str> {
    stamp.split(' ').take(if has_digest { 1 } else { 3 }).collect()
}

fn walk(path: &Path, partitions: &Fields, depth: usize, listed_files: &mut Vec<ListedFile>) -> Result<()> {
    let failed = |error| SqlError::io(format_args!("read {}", path.display()), &error);
    let file = match std::fs::metadata(path) {
        // The file has been removed since its directory was read.
        Err(error) if error.kind() == std::io::ErrorKind::NotFound && depth > 0 && !path.is_symlink() => return Ok(()),
        file => file.map_err(failed)?,
    };
    if file.is_file() {
        let modified = Nanos::from(file.mtime()) * SECOND + Nanos::from(file.mtime_nsec());
        let name = path.to_str().ok_or_else(|| invalid(format!("the name of {} is not UTF-8", path.display())))?.into();
        listed_files.push(ListedFile {
            name,
            stamp: stamp(&file).into(),
            size: file.len(),
            modified,
            at: Location::Local(path.into()),
            tag: None,
        });
        return if listed_files.len() > MOST_FILES { Err(too_many()) } else { Ok(()) };
    }
    if !file.is_dir() || depth > 32 {
        return Err(SqlState::IoError.error(format!("{} is not a regular file, or lies too deep", path.display())));
    }
    std::fs::read_dir(path).map_err(failed)?.try_for_each(|entry| match entry.map_err(failed)? {
        hidden if is_hidden(&hidden.file_name().to_string_lossy(), partitions) => Ok(()),
        entry => walk(&entry.path(), partitions, depth + 1, listed_files),
    })
}

impl ListedFile {
    pub(super) fn input(self: &Arc<Self>) -> OpenInput {
        let listed = self.clone();
        Box::new(move || {
            let listed = listed.clone();
            FileInput::ranged(listed.size, move |range| listed.read(range))
        })
    }

    pub(crate) fn is_local(&self) -> bool {
        matches!(self.at, Location::Local(_))
    }

    /// A hash of the contents, for a local file that is not large. S3 needs none: an ETag changes only with the
    /// contents.
    pub(super) fn digest(&self) -> Result<Option<u64>> {
        if !self.is_local() || self.size > LARGEST_DIGESTED {
            return Ok(None);
        }
        let mut digest = xxhash_rust::xxh3::Xxh3::new();
        for start in (0..self.size).step_by(1 << 20) {
            digest.update(&self.read(start..self.size.min(start + (1 << 20)))?);
        }
        Ok(Some(digest.digest()))
    }

    /// Appends a range of the file to `bytes`, with no intermediate copy if the file is local.
    pub(crate) fn append(&self, range: Range<u64>, bytes: &mut Vec<u8>) -> Result<()> {
        let Location::Local(path) = &self.at else {
            return self.read(range).map(|read| bytes.extend_from_slice(&read));
        };
        let (failed, length) = (|error| SqlError::io("read it", &error), range.end - range.start);
        let mut file = std::fs::File::open(path).map_err(failed)?;
        bytes.reserve(length as usize);
        let outcome = file.seek(SeekFrom::Start(range.start)).and_then(|_| (&file).take(length).read_to_end(bytes));
        let is_same =
            stable_stamp(&stamp(&file.metadata().map_err(failed)?), false) == stable_stamp(&self.stamp, false);
        if is_same && outcome.map_err(failed)? as u64 == length { Ok(()) } else { Err(changed()) }
    }

    pub(crate) fn read(&self, range: Range<u64>) -> Result<Bytes> {
        if range.end > self.size {
            return Err(SqlState::DataException.error("it is cut short"));
        }
        match &self.at {
            _ if range.is_empty() => Ok(Bytes::new()),
            Location::Local(_) => {
                let mut bytes = Vec::new();
                self.append(range, &mut bytes).map(|()| bytes.into())
            }
            Location::S3(it) => {
                let options =
                    GetOptions { range: Some(range.into()), if_match: self.tag.clone(), ..GetOptions::default() };
                match block_in_place(async { it.store.get_opts(&it.path, options).await?.bytes().await }) {
                    Err(object_store::Error::Precondition { .. } | object_store::Error::NotFound { .. }) => {
                        Err(changed())
                    }
                    bytes => it.on("read", bytes),
                }
            }
        }
    }
}
