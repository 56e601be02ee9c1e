//! File checksums, so that damage on disk is an error and never a wrong row. Parquet's own pages have none.
//!
//! A local data file is verified in full when this process first uses it, and again if its modification time or length
//! has changed. Files on S3 are not verified, since the store keeps checksums itself.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::Mutex;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::Location;
use crate::log::corrupt;
use crate::{DataFile, Table};

#[derive(Debug, Clone, Default)]
pub(crate) struct Checksum {
    pub(crate) value: Option<String>,
    /// The file's modification time when it last matched the checksum.
    matched: Arc<Mutex<Option<SystemTime>>>,
}

impl PartialEq for Checksum {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

pub(crate) fn spelt(hash: u64) -> String {
    format!("{hash:016x}")
}

/// The XXH3 hash of `bytes`, as 16 hexadecimal digits. This is a stored format.
pub fn checksum(bytes: &[u8]) -> String {
    spelt(xxh3_64(bytes))
}

pub(crate) const MISMATCH: &str = "it is damaged, since its checksum does not match";

impl Checksum {
    pub(crate) fn new(value: Option<String>) -> Self {
        Self { value, matched: Arc::default() }
    }

    /// The checksum of a file that this process has just written, which therefore counts as verified.
    pub(crate) fn of_own(hash: u64, file: &Location) -> Self {
        let written =
            if let Location::Local(path) = file { path.metadata().and_then(|it| it.modified()).ok() } else { None };
        Self { value: Some(spelt(hash)), matched: Arc::new(Mutex::new(written)) }
    }
}

fn is_sound(path: &Path, file: &DataFile) -> std::io::Result<bool> {
    let (found, mut matched) = (path.metadata()?, file.checksum.matched.lock());
    if found.len() != file.bytes {
        return Ok(false);
    } else if file.checksum.value.is_none() || *matched == Some(found.modified()?) {
        return Ok(true);
    }
    let (mut reader, mut hash) = (BufReader::with_capacity(256 << 10, std::fs::File::open(path)?), Xxh3::new());
    while let bytes @ [_, ..] = reader.fill_buf()? {
        hash.update(bytes);
        let length = bytes.len();
        reader.consume(length);
    }
    *matched = Some(found.modified()?).filter(|_| file.checksum.value == Some(spelt(hash.digest())));
    Ok(matched.is_some())
}

impl Table {
    /// The location of a data file. A local file is verified first. It blocks.
    pub(crate) fn path_of(&self, file: &DataFile) -> Result<Location> {
        let location = self.directory.join(&file.name);
        let Location::Local(path) = &location else { return Ok(location) };
        let error = match is_sound(path, file) {
            Ok(true) => return Ok(location),
            Ok(false) => corrupt(&location, MISMATCH),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                SqlState::IoError.error(format!("could not read {location}: it is gone"))
            }
            Err(error) => return Err(SqlError::io(format_args!("read {location}"), &error)),
        };
        *self.damage.lock() = Some((file.name.clone(), error.clone()));
        Err(error)
    }

    /// The last error found in verifying a data file, if that file is still in the table.
    pub fn damage(&self) -> Option<SqlError> {
        let (name, error) = self.damage.lock().clone()?;
        self.snapshot().files.iter().any(|file| file.name == name).then_some(error)
    }
}
