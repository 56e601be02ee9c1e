//! Lists the files that make up a table as of one snapshot, for a backup.

use hopgate_types::Result;

use crate::io::UNNAMED;
use crate::log;
use crate::{Snapshot, Table};

impl Table {
    /// The files to copy, relative to the table's directory, each with whether the copy is broken without it. The
    /// others are history, which vacuum may be removing. The table must have been pinned before the snapshot was taken.
    /// This blocks.
    pub fn files_to_copy(&self, snapshot: &Snapshot) -> Result<Vec<(String, bool)>> {
        let logged = log::directory(&self.directory).entries()?.into_iter().map(|(name, _)| name);
        let mut logged: Vec<_> = logged
            .filter(|it| !it.ends_with(UNNAMED) && log::version_of(it).is_some_and(|it| it <= snapshot.version))
            .collect();
        // A checkpoint that is still being written has no checksum yet. On S3 none has one, and none is ever half
        // written.
        let is_local = matches!(self.directory, crate::io::Location::Local(_));
        let all = logged.clone();
        let is_whole = |name: &String| !is_local || all.contains(&log::recovery::checksum_of(name));
        let has_start = all.iter().any(|it| log::version_of(it) == Some(Default::default()));
        let has_whole = all.iter().any(|it| it.ends_with(".checkpoint.parquet") && is_whole(it));
        logged.retain(|it| !it.ends_with(".checkpoint.parquet") || is_whole(it) || !has_start && !has_whole);
        // The log is trimmed from its start, so a copy from its end has no gap.
        logged.sort_by(|a, b| b.cmp(a));
        let checkpoint =
            logged.iter().find(|it| it.ends_with(".checkpoint.parquet")).and_then(|it| log::version_of(it));
        let logged = logged.iter().map(|name| (format!("_delta_log/{name}"), log::version_of(name) >= checkpoint));

        let mut data: std::collections::BTreeMap<_, _> = {
            let history = self.history.lock();
            history.retired.iter().flatten().map(|it| (it.name.clone(), false)).collect()
        };
        data.extend(snapshot.files.iter().map(|file| (file.name.to_string(), true)));
        Ok(logged.chain(data).collect())
    }
}
