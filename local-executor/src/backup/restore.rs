//! Makes a data directory, and a warehouse, of a backup.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::Path;

use hopgate_manager::{Manager, StoreError};
use hopgate_sql::upgrade_format_1;
use hopgate_streaming::RestoredState;
use hopgate_tables::io::{Location, make_private};
use hopgate_types::{Result, SqlError, SqlState};

use super::CATALOG_FILE;
use super::archive::{check_backup, damaged, read};
use crate::DirectoryLocks;
use crate::engine::{CATALOG, catalog_error};

/// Restores a server's archive, or the JSON of a manager's catalog. The catalog comes last, so a data directory that
/// has one is whole. It blocks.
pub fn restore(backup: &Path, data_dir: &Path, warehouse: Option<&Path>) -> Result<()> {
    let unreadable = |error| SqlError::io(format_args!("read {}", backup.display()), &error);
    let (mut file, mut locks, mut catalog) =
        (BufReader::new(File::open(backup).map_err(unreadable)?), DirectoryLocks::default(), Vec::new());
    let is_catalog = file.fill_buf().map_err(unreadable)?.trim_ascii_start().starts_with(b"{");
    if !is_catalog {
        check_backup(&mut file).and_then(|()| file.rewind().map_err(unreadable))?;
    }
    let data_dir = locks.data_directory(data_dir)?;
    if is_catalog {
        file.read_to_end(&mut catalog).map_err(unreadable)?;
    } else if data_dir.join(CATALOG).exists() {
        return Err(catalog_error(StoreError::NotEmpty));
    } else {
        catalog = unpack(file, &data_dir, &locks.warehouse(warehouse.unwrap_or(&data_dir.join("warehouse")), false)?)?;
    }
    Manager::restore(&data_dir.join(CATALOG), &catalog, upgrade_format_1).map_err(catalog_error)
}

/// Writes the tables and the jobs' state, and returns the text of the catalog.
fn unpack(archive: impl Read, data_dir: &Path, warehouse: &Location) -> Result<Vec<u8>> {
    if warehouse.entries()?.iter().any(|(name, _)| !name.starts_with("_hopgate")) {
        return Err(SqlState::ObjectNotInPrerequisiteState
            .error(format!("the warehouse {warehouse} is not empty; restore into a new one")));
    }
    let (mut catalog, mut directories, mut state) = (Vec::new(), BTreeMap::new(), None::<(String, RestoredState)>);
    read(archive, |name, contents| {
        let (directory, file) = match name {
            [CATALOG_FILE] => return contents.read_to_end(&mut catalog).map(drop).map_err(damaged),
            ["warehouse", path @ .., file] => (path.iter().fold(warehouse.clone(), |it, part| it.join(part)), file),
            ["jobs", job, file] => {
                let home = data_dir.join("jobs").join(job);
                if state.as_ref().is_none_or(|(own, _)| own != job) {
                    Location::Local(home.clone()).create_directory().and_then(|()| make_private(&home))?;
                    state = Some((job.to_string(), RestoredState::new(&home)?));
                }
                match &state {
                    Some((_, state)) if file.starts_with("state-") => return state.add(contents),
                    _ => (Location::Local(home), file),
                }
            }
            _ => return Err(damaged(format!("it has the unknown file {}", name.join("/")))),
        };
        directory.create_directory()?;
        let mut out = directory.join(file).create()?;
        std::io::copy(contents, &mut out)
            .map_err(|error| SqlError::io(format_args!("write {}", directory.join(file)), &error))?;
        directories.insert(directory.to_string(), directory);
        out.finish().map(drop)
    })?;
    directories.values().try_for_each(Location::sync).map(|()| catalog)
}
