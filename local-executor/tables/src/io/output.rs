//! Output to a new file. On S3 a large file is a multipart upload, and the file appears once it is finished.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use hopgate_exec::block_in_place;
use hopgate_types::Result;
use object_store::{MultipartUpload, ObjectStoreExt};
use xxhash_rust::xxh3::Xxh3;

use super::{Location, on};
use crate::io::S3Object;

const PART_BYTES: usize = 8 << 20;

pub struct FileOutput {
    target: OutputTarget,
    bytes: u64,
    hash: Box<Xxh3>,
}

enum OutputTarget {
    Local(File, PathBuf),
    S3(Upload),
}

struct Upload {
    object: S3Object,
    unsent: Vec<u8>,
    parts: Option<Box<dyn MultipartUpload>>,
}

impl Location {
    pub fn create(&self) -> Result<FileOutput> {
        let target = match self.clone() {
            Self::Local(path) => OutputTarget::Local(on("create", &path, File::create_new(&path))?, path),
            Self::S3(object) => OutputTarget::S3(Upload { object, unsent: Vec::new(), parts: None }),
        };
        Ok(FileOutput { target, bytes: 0, hash: Box::default() })
    }
}

impl FileOutput {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn hash(&self) -> u64 {
        self.hash.digest()
    }

    /// Makes the contents durable, and returns the file's length.
    pub fn finish(self) -> Result<u64> {
        match self.target {
            OutputTarget::Local(file, path) => on("sync", &path, file.sync_all())?,
            OutputTarget::S3(mut upload) => {
                block_in_place(upload.send(true)).or_else(|error| upload.object.on("write", Err(error)))?
            }
        }
        Ok(self.bytes)
    }
}

impl Upload {
    async fn send(&mut self, is_last: bool) -> object_store::Result<()> {
        let (S3Object { store, path, .. }, bytes) = (&self.object, std::mem::take(&mut self.unsent).into());
        let parts = match &mut self.parts {
            None if is_last => return store.put(path, bytes).await.map(drop),
            None => self.parts.insert(store.put_multipart(path).await?),
            Some(parts) => parts,
        };
        parts.put_part(bytes).await?;
        if is_last {
            parts.complete().await?;
            self.parts = None;
        }
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        // Abandoned parts cost money. If the abort fails too, only the bucket's lifecycle rules can remove them.
        if let Some((mut parts, threads)) = self.parts.take().zip(tokio::runtime::Handle::try_current().ok()) {
            threads.spawn(async move { parts.abort().await });
        }
    }
}

impl Write for FileOutput {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let written = match &mut self.target {
            OutputTarget::Local(file, _) => file.write(bytes)?,
            OutputTarget::S3(upload) => {
                if upload.unsent.len() == PART_BYTES {
                    block_in_place(upload.send(false)).map_err(std::io::Error::other)?;
                }
                upload.unsent.write(&bytes[..bytes.len().min(PART_BYTES - upload.unsent.len())])?
            }
        };
        self.bytes += written as u64;
        self.hash.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
