//! Writes and reads the archive of a backup. All I/O here blocks.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::path::{Component, PathBuf};

use aws_lc_rs::digest::{Context, SHA256};
use hopgate_tables::io::Location;
use hopgate_types::{Result, SqlError, SqlState};

const DIGEST_FILE: &str = "sha256";

/// Adds what is read to a digest.
struct Digesting<'a, R>(R, &'a mut Context);

impl<R: Read> Read for Digesting<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(buffer).inspect(|length| self.1.update(&buffer[..*length]))
    }
}

fn text_of(digest: Context) -> String {
    digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(super) struct ArchiveWriter<W: Write> {
    tar: tar::Builder<W>,
    digest: Context,
    /// Where a file of an object store is put on its way.
    scratch: PathBuf,
}

impl<W: Write> ArchiveWriter<W> {
    pub(super) fn new(out: W, scratch: PathBuf) -> Self {
        Self { tar: tar::Builder::new(out), digest: Context::new(&SHA256), scratch: scratch.join("backup") }
    }

    fn add(&mut self, name: &str, size: u64, contents: impl Read) -> Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o600);
        self.digest.update(name.as_bytes());
        let added = self.tar.append_data(&mut header, name, Digesting(contents, &mut self.digest));
        added.map_err(|error| SqlError::io(format_args!("add {name} to the backup"), &error))
    }

    pub(super) fn add_bytes(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.add(name, bytes.len() as u64, bytes)
    }

    pub(super) fn add_file(&mut self, name: &str, file: File) -> Result<()> {
        let size = file.metadata().map_err(|error| SqlError::io(format_args!("read {name}"), &error))?.len();
        self.add(name, size, file.take(size))
    }

    /// Adds a file of the warehouse. One that is not needed may be gone.
    pub(super) fn copy(&mut self, name: &str, from: &Location, is_needed: bool) -> Result<()> {
        let path = match from {
            Location::Local(path) => path.clone(),
            Location::S3(_) => match from.download(&self.scratch) {
                Err(_) if !is_needed && !from.exists()? => return Ok(()),
                outcome => outcome.map(|()| self.scratch.clone())?,
            },
        };
        match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound && !is_needed => Ok(()),
            file => self.add_file(name, file.map_err(|error| SqlError::io(format_args!("read {from}"), &error))?),
        }
    }

    pub(super) fn finish(mut self) -> Result<()> {
        self.add_bytes(DIGEST_FILE, text_of(self.digest.clone()).as_bytes())?;
        self.tar
            .into_inner()
            .and_then(|mut it| it.flush())
            .map_err(|error| SqlError::io("finish the backup", &error))?;
        Location::Local(self.scratch).remove()
    }
}

pub(super) fn damaged(cause: impl std::fmt::Display) -> SqlError {
    SqlState::DataCorrupted.error(format!("the backup is damaged or cut short: {cause}"))
}

/// Gives each member to `take`, with the parts of its name, and then checks the digest.
pub(super) fn read(archive: impl Read, mut take: impl FnMut(&[&str], &mut dyn Read) -> Result<()>) -> Result<()> {
    let (mut archive, mut digest) = (tar::Archive::new(archive), Context::new(&SHA256));
    for member in archive.entries().map_err(damaged)? {
        let mut member = member.map_err(damaged)?;
        let path = member.path().map_err(damaged)?.into_owned();
        let parts = path.components().map(|it| if let Component::Normal(part) = it { part.to_str() } else { None });
        let parts: Vec<_> = parts.collect::<Option<_>>().ok_or_else(|| damaged("a name leads out of it"))?;
        if parts == [DIGEST_FILE] {
            let claimed = std::io::read_to_string(member.take(100)).map_err(damaged)?;
            return if claimed == text_of(digest) { Ok(()) } else { Err(damaged("its digest does not match")) };
        }
        digest.update(parts.join("/").as_bytes());
        let mut contents = Digesting(&mut member, &mut digest);
        take(&parts, &mut contents)?;
        std::io::copy(&mut contents, &mut std::io::sink()).map_err(damaged)?;
    }
    Err(damaged("it has no digest at its end"))
}

/// Fails unless an archive is a whole backup.
pub fn check_backup(archive: impl Read) -> Result<()> {
    read(archive, |_, _| Ok(()))
}
