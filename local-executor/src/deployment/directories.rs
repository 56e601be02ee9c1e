//! The data directory and the warehouse, and the locks that keep other processes out of them.

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hopgate_tables::io::{Location, make_private};
use hopgate_types::{Result, SqlError, SqlState};

const SPILL: &str = "hopgate-spill";
const DATA_LOCK: &str = "hopgate.lock";
const WAREHOUSE_LOCK: &str = "_hopgate.lock";
const IDENTITY: &str = "_hopgate.id";

/// File locks on directories. The operating system releases them when the process ends.
#[derive(Default)]
pub struct DirectoryLocks(Vec<File>);

impl DirectoryLocks {
    /// Creates the directory if need be, and locks it. Returns `None` if another process has the lock.
    fn try_take(&mut self, what: &str, directory: &Path, file: &str, is_shared: bool) -> Result<Option<PathBuf>> {
        let failed =
            |error: &std::io::Error| SqlError::io(format_args!("use {} as the {what}", directory.display()), error);
        let whole = std::path::absolute(directory).map_err(|error| failed(&error))?;
        let path = whole.join(file);
        if !path.exists() {
            Location::Local(whole).write_durably(file, b"")?;
        }
        let lock = File::options().read(true).write(true).open(&path).map_err(|error| failed(&error))?;
        match if is_shared { lock.try_lock_shared() } else { lock.try_lock() } {
            Ok(()) => self.0.push(lock),
            Err(TryLockError::Error(error)) => return Err(failed(&error)),
            Err(TryLockError::WouldBlock) => return Ok(None),
        }
        directory.canonicalize().map(Some).map_err(|error| failed(&error))
    }

    fn take(&mut self, what: &str, directory: &Path, file: &str, is_shared: bool) -> Result<PathBuf> {
        self.try_take(what, directory, file, is_shared)?.ok_or_else(|| {
            SqlState::ObjectNotInPrerequisiteState
                .error(format!("the {what} {} is in use by another Hopgate", directory.display()))
                .with_hint(format!("Stop that one, or give another {what}."))
        })
    }

    /// Locks the data directory exclusively, for the process that stores the catalog there.
    pub(crate) fn data_directory(&mut self, directory: &Path) -> Result<PathBuf> {
        self.take("data directory", directory, DATA_LOCK, false)
    }

    /// Claims an empty directory for temporary files. Other processes may have theirs in the same data directory.
    pub fn scratch(&mut self, data_dir: &Path) -> Result<PathBuf> {
        let mut number = 0;
        let scratch = loop {
            number += 1;
            if let Some(all) =
                self.try_take("data directory", &data_dir.join(SPILL), &format!("{number}.lock"), false)?
            {
                make_private(&all)?;
                break all.join(number.to_string());
            }
        };
        // Spill files of a crashed process are useless. If they cannot be removed, they only waste space.
        let _ = std::fs::remove_dir_all(&scratch);
        std::fs::create_dir_all(&scratch)
            .map_err(|error| SqlError::io(format_args!("create {}", scratch.display()), &error))?;
        make_private(&scratch).map(|()| scratch)
    }

    /// Locks a local warehouse. A warehouse on S3 has no lock: see [`hold_bucket`].
    pub(crate) fn warehouse(&mut self, given: &Path, is_shared: bool) -> Result<Location> {
        match location_of(given)? {
            Location::Local(path) => self.take("warehouse", &path, WAREHOUSE_LOCK, is_shared).map(Location::Local),
            bucket @ Location::S3(_) => bucket.check_claims().map(|()| bucket),
        }
    }

    /// Takes the manager's lock on the warehouse, and returns the warehouse's unique id, which is created if missing.
    pub(crate) fn manage(&mut self, warehouse: &Location) -> Result<Vec<u8>> {
        if let Location::Local(path) = warehouse {
            self.take("warehouse", path, "_hopgate.manager.lock", false)?;
        }
        if identity_of(warehouse)?.is_empty() {
            warehouse.write_durably(IDENTITY, uuid::Uuid::new_v4().to_string().as_bytes())?;
        }
        identity_of(warehouse)
    }
}

/// Claims a warehouse on S3. The caller must hold the lock of `data_dir`, and store the catalog there.
pub(crate) fn hold_bucket(warehouse: &Location, data_dir: &Path) -> Result<()> {
    let Location::S3(_) = warehouse else { return Ok(()) };
    let lock = data_dir.join(DATA_LOCK).metadata().map_err(|error| SqlError::io("read the data directory", &error))?;
    super::ownership::hold(warehouse, format!("{data_dir:?} {} {}.{}", lock.ino(), lock.mtime(), lock.mtime_nsec()))
}

pub(crate) fn location_of(warehouse: &Path) -> Result<Location> {
    warehouse.to_str().map_or_else(|| Ok(Location::Local(warehouse.into())), |text| Location::parse(text, &|_| None))
}

pub(crate) fn identity_of(warehouse: &Location) -> Result<Vec<u8>> {
    warehouse.join(IDENTITY).read().map(Option::unwrap_or_default)
}
