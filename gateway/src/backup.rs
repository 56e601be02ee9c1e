//! `hopgate backup` and `hopgate restore`.

use std::io::Write;
use std::path::Path;

use hopgate_executor::manager_error;
use hopgate_types::{Result, SqlError};

use crate::cli::{CliFlags, read};

/// Writes the backup atomically. Only its owner can read the file, since it holds the connectors' secrets.
pub(crate) async fn back_up(flags: CliFlags, path: &Path) -> Result<()> {
    let text = flags.link()?.backup().await.map_err(manager_error)?;
    let write = || {
        let whole = std::path::absolute(path)?;
        let directory = whole.parent().unwrap_or(&whole);
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist_noclobber(path).map_err(|it| it.error)?;
        std::fs::File::open(directory)?.sync_all()
    };
    write().map_err(|error| SqlError::io(format_args!("write {}", path.display()), &error))
}

pub(crate) fn restore(flags: &CliFlags, path: &Path) -> Result<()> {
    hopgate_executor::restore(&flags.data_dir(), &read(path)?)
        .map_err(|error| error.within(format_args!("restoring {}", path.display())))
}
