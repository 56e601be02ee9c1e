//! Keeps two catalogs off one warehouse on S3, where there are no locks.
//!
//! Each process that stores the catalog claims the next numbered file in a directory, and rewrites that file while it
//! runs. Another process may claim a number only after the file has been unchanged for `LEASE_TIME`. A process that
//! finds a higher number than its own was paused for too long, and exits.

use std::time::{Duration, Instant};

use hopgate_manager::LEASE_TIME;
use hopgate_tables::io::Location;
use hopgate_types::{Result, SqlError, SqlState};
use uuid::Uuid;

const DIRECTORY: &str = "_hopgate.manager";
const BEAT: Duration = Duration::from_secs(2);

fn latest(directory: &Location) -> Result<Option<u64>> {
    Ok(directory.entries()?.iter().filter_map(|(name, _)| name.parse().ok()).max())
}

fn beat(holder: &str) -> Vec<u8> {
    format!("{holder}\n{}", Uuid::new_v4()).into()
}

/// Claims the warehouse, and blocks meanwhile. `holder` identifies the data directory. A claim by the same holder is
/// taken over at once, because the directory's lock proves that the earlier process has ended.
pub(crate) fn hold(warehouse: &Location, holder: String) -> Result<()> {
    let directory = warehouse.join(DIRECTORY);
    let in_use = || {
        SqlState::ObjectNotInPrerequisiteState
            .error(format!("the warehouse {warehouse} is in use by another Hopgate"))
            .with_hint("Stop that one, or give another warehouse.")
    };
    let last = latest(&directory)?;
    if let Some(file) = last.map(|number| directory.join(&number.to_string())) {
        let (seen, since) = (file.read()?, Instant::now());
        let is_own = seen.as_ref().is_some_and(|it| it.starts_with(format!("{holder}\n").as_bytes()));
        while !is_own && since.elapsed() < LEASE_TIME {
            std::thread::sleep(BEAT / 4);
            if file.read()? != seen {
                return Err(in_use());
            }
        }
    }
    let (number, first) = (last.map_or(1, |it| it + 1), beat(&holder));
    if directory.claim(&number.to_string(), &first)? != first || latest(&directory)? != Some(number) {
        return Err(in_use());
    }
    last.into_iter().for_each(|last| directory.join(&last.to_string()).discard(Location::remove));
    let threads = tokio::runtime::Handle::current();
    let keep = move || {
        let _within = threads.enter();
        loop {
            std::thread::sleep(BEAT);
            // While the object store is unreachable, no other process can take over either.
            let _ = directory.write_durably(&number.to_string(), &beat(&holder));
            if latest(&directory).is_ok_and(|it| it > Some(number)) {
                tracing::error!("another Hopgate has taken over the warehouse, so this one ends");
                std::process::exit(1);
            }
        }
    };
    std::thread::Builder::new().spawn(keep).map(drop).map_err(|error| SqlError::io("start a thread", &error))
}
