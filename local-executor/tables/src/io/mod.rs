//! Files on local disk or on S3, written so that they survive a loss of power. All I/O here blocks.
//!
//! Start at [`Location`]. Every commit rests on [`Location::claim`], an atomic put-if-absent.

mod checksums;
mod input;
mod output;
mod s3;
mod slow_down;

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use hopgate_exec::block_in_place;
use hopgate_types::time::{MILLISECOND, Nanos};
use hopgate_types::{Result, SqlError, SqlState, shown_option};
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use url::Url;

pub use checksums::checksum;
pub(crate) use checksums::{Checksum, MISMATCH};
pub use input::FileInput;
pub use output::FileOutput;
pub use s3::S3Object;

/// The suffix of a temporary file, which [`Location::claim`] links to its final name.
pub(crate) const UNNAMED: &str = ".tmp";

/// A file or a directory, which need not exist.
#[derive(Debug, Clone)]
pub enum Location {
    Local(PathBuf),
    S3(S3Object),
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(f),
            Self::S3(object) => object.fmt(f),
        }
    }
}

/// Names the file in the error of an operation on it.
fn on<T>(doing: &str, path: &Path, result: std::io::Result<T>) -> Result<T> {
    result.map_err(|cause| SqlError::io(format_args!("{doing} {}", path.display()), &cause))
}

/// Lets only the server's own user into a directory.
pub fn make_private(directory: &Path) -> Result<()> {
    on("restrict", directory, std::fs::set_permissions(directory, PermissionsExt::from_mode(0o700)))
}

impl Location {
    /// Parses a local path, a `file:` URL or an S3 URL. `setting` looks up the options for S3, such as `s3.endpoint`.
    pub fn parse<'a>(text: &str, setting: &dyn Fn(&str) -> Option<&'a str>) -> Result<Self> {
        let (scheme, rest) = text.split_once(':').filter(|(_, rest)| rest.starts_with('/')).unwrap_or_default();
        let parsed = match scheme {
            "s3" | "s3a" => S3Object::parse(rest, setting)?.map(Self::S3),
            "file" => Url::parse(text).ok().and_then(|url| url.to_file_path().ok()).map(Self::Local),
            _ if text.contains("://") => None,
            _ => std::path::absolute(text).ok().map(Self::Local),
        };
        parsed.ok_or_else(|| {
            SqlState::InvalidParameterValue
                .error(format!("invalid path \"{}\"", shown_option("path", text)))
                .with_hint("Give a local path, or s3://bucket/prefix.")
        })
    }

    pub fn join(&self, name: &str) -> Self {
        match self {
            Self::Local(path) => Self::Local(path.join(name)),
            Self::S3(object) => Self::S3(object.join(name)),
        }
    }

    /// The store, and the URL of this directory in it.
    pub fn as_store(&self) -> Result<(Arc<dyn ObjectStore>, Url)> {
        Ok(match self {
            Self::S3(object) => (object.store.clone(), object.url()?),
            Self::Local(path) => {
                let url = Url::from_directory_path(on("read", path, path.canonicalize())?);
                let url = url.map_err(|()| SqlError::internal("a path is not absolute"))?;
                (Arc::new(object_store::local::LocalFileSystem::new()), url)
            }
        })
    }

    /// Syncs a file, or the names in a directory.
    pub fn sync(&self) -> Result<()> {
        let Self::Local(path) = self else { return Ok(()) };
        on("sync", path, File::open(path).and_then(|file| file.sync_all()))
    }

    pub fn create_directory(&self) -> Result<()> {
        if let Self::Local(path) = self
            && let Some(parent) = path.parent().filter(|_| !path.is_dir()).map(|it| Self::Local(it.into()))
        {
            parent.create_directory()?;
            on("create", path, std::fs::create_dir_all(path))?;
            parent.sync()?;
        }
        Ok(())
    }

    /// Writes a file and syncs its contents. The name is durable only once the directory has been synced.
    pub(crate) fn write(&self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Local(path) => on(
                "write",
                path,
                File::create(path).and_then(|mut it| it.write_all(bytes).and_then(|()| it.sync_all())),
            ),
            Self::S3(it) => it.on("write", block_in_place(it.store.put(&it.path, bytes.to_vec().into()))).map(drop),
        }
    }

    /// Writes a file in this directory, which is made if need be. Its contents and its name are on disk afterwards.
    pub fn write_durably(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.create_directory()?;
        self.join(name).write(bytes)?;
        self.sync()
    }

    /// Atomically creates a file in this directory, unless the name is taken (put-if-absent). The name appears only
    /// after the contents are on disk. Returns the contents of whichever file has the name. The caller syncs the
    /// directory.
    pub fn claim(&self, name: &str, bytes: &[u8]) -> Result<Vec<u8>> {
        let named = self.join(name);
        let outcome = match (&named, self.join(&format!(".{}{UNNAMED}", uuid::Uuid::new_v4().simple()))) {
            (Self::Local(path), ref unnamed @ Self::Local(ref source)) => {
                let linked = unnamed.write(bytes).map(|()| std::fs::hard_link(source, path));
                unnamed.clone().discard(Self::remove);
                on("write", path, linked?)
            }
            (Self::S3(it), _) => it
                .on("write", block_in_place(it.store.put_opts(&it.path, bytes.to_vec().into(), PutMode::Create.into())))
                .map(drop),
            _ => Err(SqlError::internal("a directory lies in two stores")),
        };
        // After an error, read the file back: the name may be taken, or the write may have succeeded even so.
        outcome.map(|()| bytes.into()).or_else(|error| named.read().ok().flatten().ok_or(error))
    }

    /// Fails unless the store rejects the second of two claims to one name. Every commit depends on that.
    pub fn check_claims(&self) -> Result<()> {
        let name = format!("_hopgate.probe-{}", uuid::Uuid::new_v4().simple());
        let kept = self.claim(&name, b"first").and_then(|_| self.claim(&name, b"second"));
        self.join(&name).discard(Self::remove);
        if kept? == b"first" {
            Ok(())
        } else {
            Err(SqlState::ObjectNotInPrerequisiteState
                .error(format!("the store of {self} ignores conditional writes, so one commit could overwrite another"))
                .with_hint("Use a store, and any proxy before it, that honours If-None-Match."))
        }
    }

    /// Reads a whole file, or returns `None` if there is no such file.
    pub fn read(&self) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Local(path) => match std::fs::read(path) {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
                bytes => on("read", path, bytes).map(Some),
            },
            Self::S3(it) => match block_in_place(async { it.store.get(&it.path).await?.bytes().await }) {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                bytes => it.on("read", bytes).map(|bytes| Some(bytes.into())),
            },
        }
    }

    /// Copies a file to local disk, where it is not synced.
    pub fn download(&self, to: &Path) -> Result<()> {
        match self {
            Self::Local(path) => on("copy", path, std::fs::copy(path, to)).map(drop),
            Self::S3(it) => {
                let (mut file, size) =
                    (on("create", to, File::create(to))?, it.on("read", block_in_place(it.store.head(&it.path)))?.size);
                (0..size).step_by(8 << 20).try_for_each(|start| {
                    let bytes = it
                        .on("read", block_in_place(it.store.get_range(&it.path, start..size.min(start + (8 << 20)))))?;
                    on("write", to, file.write_all(&bytes))
                })
            }
        }
    }

    pub fn exists(&self) -> Result<bool> {
        match self {
            Self::Local(path) => on("read", path, path.try_exists()),
            Self::S3(it) => match block_in_place(it.store.head(&it.path)) {
                Err(object_store::Error::NotFound { .. }) => Ok(false),
                found => it.on("read", found).map(|_| true),
            },
        }
    }

    /// The names in a directory, each with the time at which it was written, if that is known.
    pub fn entries(&self) -> Result<Vec<(String, Option<Nanos>)>> {
        Ok(match self {
            Self::Local(path) => {
                let entries =
                    on("list", path, std::fs::read_dir(path).and_then(Iterator::collect::<Result<Vec<_>, _>>))?;
                let written = |it: &std::fs::DirEntry| {
                    it.metadata().ok()?.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok()
                };
                let entry = |it: &std::fs::DirEntry| {
                    Some((it.file_name().into_string().ok()?, written(it).map(|age| age.as_nanos() as Nanos)))
                };
                entries.iter().filter_map(entry).collect()
            }
            Self::S3(it) => {
                let listing = it.on("list", block_in_place(it.store.list_with_delimiter(Some(&it.path))))?;
                let files = listing
                    .objects
                    .into_iter()
                    .map(|it| (it.location, Some(Nanos::from(it.last_modified.timestamp_millis()) * MILLISECOND)));
                let all = files.chain(listing.common_prefixes.into_iter().map(|path| (path, None)));
                all.filter_map(|(path, at)| Some((path.filename()?.to_owned(), at))).collect()
            }
        })
    }

    pub fn rename(&self, to: &Self) -> Result<()> {
        match (self, to) {
            (Self::Local(from), Self::Local(to)) => on("rename", from, std::fs::rename(from, to)),
            (Self::S3(from), Self::S3(to)) => {
                from.on("rename", block_in_place(from.store.rename(&from.path, &to.path)))
            }
            _ => Err(SqlError::internal("a file was to be moved between stores")),
        }
    }

    pub fn remove(&self) -> Result<()> {
        match self {
            Self::Local(path) => match std::fs::remove_file(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                result => on("remove", path, result),
            },
            Self::S3(it) => match block_in_place(it.store.delete(&it.path)) {
                Err(object_store::Error::NotFound { .. }) => Ok(()),
                result => it.on("remove", result),
            },
        }
    }

    /// Removes a directory recursively. On S3 the file `last` is removed after all others.
    pub(crate) fn remove_all(&self, last: &str) -> Result<()> {
        match self {
            Self::Local(path) => on("remove", path, std::fs::remove_dir_all(path)),
            Self::S3(it) => {
                let kept = it.join(last).path;
                let all = it
                    .store
                    .list(Some(&it.path))
                    .map_ok(|it| it.location)
                    .try_filter(move |it| std::future::ready(*it != kept));
                it.on(
                    "remove",
                    block_in_place(it.store.delete_stream(all.boxed()).try_for_each(|_| async { Ok(()) })),
                )?;
                self.join(last).remove()
            }
        }
    }

    /// Runs `remove` on behalf of a destructor, which can neither fail nor wait for a network.
    pub fn discard(self, remove: fn(&Self) -> Result<()>) {
        let is_local = matches!(self, Self::Local(_));
        let work = move || remove(&self).unwrap_or_else(|error| tracing::warn!(%error, "could not clean up"));
        match tokio::runtime::Handle::try_current() {
            _ if is_local => work(),
            threads => drop(threads.map(|threads| threads.spawn_blocking(work))),
        }
    }
}
