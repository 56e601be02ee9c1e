//! Dropping a table. Its directory is marked first, so that a crash leaves nothing that is never removed.

use crate::log::STRAY_AGE;
use std::sync::atomic::Ordering;

use hopgate_types::time::{Nanos, now};
use hopgate_types::{Result, SqlState};

use crate::Table;
use crate::io::Location;

/// The marker file of a dropped table's directory. It holds the time of the drop.
const DROPPED: &str = "_dropped";

impl Table {
    /// Refuses further commits.
    pub fn close(&self) {
        self.dropped.store(true, Ordering::SeqCst);
    }

    /// Closes the table and marks it as dropped. Its directory is removed once the last reader has finished, except
    /// that a shared table's is left to [`Self::sweep`].
    pub fn destroy(&self) {
        self.close();
        Self::abandon(&self.directory);
    }

    /// Marks a directory of the warehouse for [`Self::sweep`]. It blocks.
    pub fn abandon(directory: &Location) {
        if let Err(error) = directory.join(DROPPED).write(now().to_string().as_bytes()) {
            tracing::warn!(%error, "could not mark a directory as dropped");
        }
    }

    /// Sets or clears the drop marker, so that a sweep removes a table that a crash left half made. A running server
    /// does so only once no transaction can still be making it. It blocks.
    pub fn set_provisional(&self, is_provisional: bool) -> Result<()> {
        let mark = self.directory.join(DROPPED);
        if is_provisional {
            mark.write((now() + STRAY_AGE.as_nanos() as Nanos).to_string().as_bytes())
        } else {
            mark.remove()
        }
        .and_then(|()| self.directory.sync())
    }

    pub(crate) fn check_alive(&self) -> Result<()> {
        if self.dropped.load(Ordering::SeqCst) {
            Err(SqlState::UndefinedTable.error("the table was dropped before the rows were committed"))
        } else {
            Ok(())
        }
    }

    /// Removes the directories in `warehouse` that are not `in_use` and were marked as dropped before `before`. It
    /// blocks.
    pub fn sweep(warehouse: &Location, in_use: impl Fn(&str) -> bool, before: Nanos) -> Result<()> {
        warehouse.create_directory()?;
        for directory in
            warehouse.entries()?.into_iter().filter(|(name, _)| !in_use(name)).map(|(name, _)| warehouse.join(&name))
        {
            let mark = directory.join(DROPPED).read().ok().flatten();
            if mark.is_some_and(|text| String::from_utf8_lossy(&text).parse::<Nanos>().unwrap_or(0) < before) {
                directory.remove_all(DROPPED)?;
            }
        }
        Ok(())
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        if *self.dropped.get_mut() {
            self.snapshot().files.iter().for_each(|file| self.cache.forget(&file.name));
            self.history.get_mut().retired.iter().flatten().for_each(|file| self.cache.forget(&file.name));
            if !self.is_shared() {
                self.directory.clone().discard(|directory| directory.remove_all(DROPPED));
            }
        }
    }
}
