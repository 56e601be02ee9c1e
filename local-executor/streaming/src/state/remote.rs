//! Remote state: SlateDB on the warehouse's object store. Opening it fences out any process that had it open.

use std::sync::Arc;
use std::time::Duration;

use fjall::Slice;
use hopgate_exec::RowKey;
use hopgate_tables::Fence;
use hopgate_tables::io::Location;
use hopgate_types::{Result, SqlError, SqlState};
use slatedb::config::{CompressionCodec, ScanOptions, Settings};
use slatedb::db_cache::moka::{MokaCache, MokaCacheOptions};
use slatedb::object_store::aws::AmazonS3Builder;
use slatedb::object_store::local::LocalFileSystem;
use slatedb::object_store::path::Path;
use slatedb::object_store::{ObjectStore, RetryConfig};
use slatedb::{CloseReason, Db, DbIterator, ErrorKind, WriteBatch};
use tokio::runtime::Handle;

use super::store::{Entries, Store, Writes};

pub(crate) struct Slate {
    db: Db,
    caller: AsyncCaller,
}

#[derive(Clone)]
struct AsyncCaller {
    threads: Handle,
    fence: Option<Arc<Fence>>,
}

fn unusable(cause: impl std::fmt::Display) -> SqlError {
    SqlState::IoError.error(format!("could not use the job's state: {cause}"))
}

impl AsyncCaller {
    fn wait<T>(&self, work: impl Future<Output = Result<T, slatedb::Error>>) -> Result<T> {
        tokio::task::block_in_place(|| self.threads.block_on(work)).map_err(|error| match (error.kind(), &self.fence) {
            // Give up the lease, since reopening the state would fence out the new holder.
            (ErrorKind::Closed(CloseReason::Fenced), Some(fence)) => {
                fence.give_up();
                SqlState::ObjectNotInPrerequisiteState.error("another executor has opened the job's state")
            }
            _ => unusable(error),
        })
    }
}

impl Slate {
    /// Opens the state under `directory`, with a memory budget of `bytes`.
    pub(crate) fn open(directory: &Location, bytes: usize, threads: Handle, fence: Option<Arc<Fence>>) -> Result<Self> {
        // SlateDB uses a later version of `object_store` than the tables do, so it needs a client of its own.
        let (store, path): (Arc<dyn ObjectStore>, _) = match directory {
            Location::Local(path) => (
                Arc::new(LocalFileSystem::new_with_prefix(path).map_err(unusable)?.with_fsync(true)),
                Path::from("state"),
            ),
            Location::S3(object) => {
                let retries =
                    RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(5), ..RetryConfig::default() };
                let store = AmazonS3Builder::from_env()
                    .with_bucket_name(&*object.bucket)
                    .with_allow_http(true)
                    .with_retry(retries);
                (
                    Arc::new(store.build().map_err(unusable)?),
                    Path::parse(format!("{}/state", object.path)).map_err(unusable)?,
                )
            }
        };
        let quarter = (bytes / 4).clamp(1 << 20, 64 << 20);
        let settings = Settings {
            // No timed flush is needed, since each checkpoint flushes.
            flush_interval: None,
            l0_sst_size_bytes: quarter,
            max_unflushed_bytes: 2 * quarter,
            compression_codec: Some(CompressionCodec::Lz4),
            object_store_max_retries: Some(3),
            ..Settings::default()
        };
        let cache = MokaCache::new_with_opts(MokaCacheOptions {
            max_capacity: (bytes / 2).max(8 << 20) as u64,
            time_to_live: None,
            time_to_idle: None,
        });
        let caller = AsyncCaller { threads, fence };
        let db =
            caller.wait(Db::builder(path, store).with_settings(settings).with_db_cache(Arc::new(cache), 0).build())?;
        Ok(Self { db, caller })
    }
}

impl Store for Slate {
    fn get(&self, key: &[u8]) -> Result<Option<Slice>> {
        Ok(self.caller.wait(self.db.get(key))?.map(|value| Slice::from(&*value)))
    }

    fn range(&self, keys: std::ops::Range<RowKey>) -> Entries {
        if keys.start >= keys.end {
            return Box::new(std::iter::empty());
        }
        let (caller, options) = (
            self.caller.clone(),
            ScanOptions { cache_blocks: true, read_ahead_bytes: 64 << 10, ..ScanOptions::default() },
        );
        let mut entries: DbIterator =
            match caller.wait(self.db.scan_with_options(keys.start.to_vec()..keys.end.to_vec(), &options)) {
                Ok(entries) => entries,
                Err(error) => return Box::new(std::iter::once(Err(error))),
            };
        let next = move || caller.wait(entries.next()).transpose();
        Box::new(std::iter::from_fn(next).map(|entry| entry.map(|it| (Slice::from(&*it.key), Slice::from(&*it.value)))))
    }

    fn write(&self, writes: Writes) -> Result<()> {
        let mut batch = WriteBatch::new();
        for (key, value) in writes.entries {
            match value {
                Some(value) => batch.put(&*key, &*value),
                None => batch.delete(&*key),
            }
        }
        self.caller.wait(async {
            let written = self.db.write(batch).await?;
            self.db.flush().await?;
            written.await_durable().await
        })
    }
}

impl Drop for Slate {
    fn drop(&mut self) {
        // Every checkpoint has been flushed. Closing only ends SlateDB's background tasks.
        let _ = self
            .caller
            .wait(async { tokio::time::timeout(Duration::from_secs(5), self.db.close()).await.unwrap_or(Ok(())) });
    }
}
