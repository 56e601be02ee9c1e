//! The engine of one data directory: opening it, and stopping it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hopgate_manager::{Manager, StoreError};
use hopgate_projections::Projection;
use hopgate_sql::{Result, Runtime, SqlError, SqlState};
use hopgate_streaming::Resources;
use hopgate_tables::storage::Location;
use hopgate_tables::{FileCache, Table};
use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::admission::Gates;
use crate::connections::Connections;
use crate::objects::Objects;
use crate::plan_cache::PlanCache;
use crate::query_log::QueryLog;

const SPILL: &str = "hopgate-spill";

#[derive(Clone)]
pub struct Config {
    pub data_dir: PathBuf,
    /// A directory, or `s3://…`.
    pub warehouse: PathBuf,
    /// For the state of jobs. With none, that is in the data directory.
    pub state_dirs: Vec<PathBuf>,
    /// In bytes. A quarter is for cached files and plans, and the rest for running queries.
    pub memory_limit: usize,
    /// How long an obsolete file is kept for readers outside this process.
    pub vacuum_grace: Duration,
    pub max_connections: usize,
    /// Becomes the password of the role `admin`.
    pub admin_password: Option<String>,
}

pub struct Engine {
    pub(crate) config: Config,
    pub(crate) warehouse: Location,
    pub(crate) manager: Arc<Manager>,
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) streaming: Arc<Resources>,
    pub(crate) cache: FileCache,
    pub(crate) plans: PlanCache,
    pub(crate) queries: QueryLog,
    pub(crate) connections: Connections,
    pub(crate) gates: Gates,
    /// Held through each change to the catalog.
    pub(crate) ddl: tokio::sync::Mutex<()>,
    pub(crate) tasks: TaskTracker,
    pub(crate) stopping: CancellationToken,
    objects: RwLock<Arc<Objects>>,
    _locks: (std::fs::File, Option<std::fs::File>),
}

pub(crate) fn catalog_error(error: StoreError) -> SqlError {
    let state = match error {
        StoreError::Sled(_) => SqlState::IoError,
        StoreError::Record(_) => SqlState::DataCorrupted,
        StoreError::Format(_) => SqlState::ObjectNotInPrerequisiteState,
    };
    state.error(error.to_string())
}

/// Creates the directory if need be, and takes the lock that the system frees when the process ends.
fn claim(what: &str, directory: &Path, file: &str) -> Result<(PathBuf, std::fs::File)> {
    let failed =
        |error: &std::io::Error| SqlError::io(format_args!("use {} as the {what}", directory.display()), error);
    let whole = std::path::absolute(directory).map_err(|error| failed(&error))?;
    let path = whole.join(file);
    if !path.exists() {
        Location::Local(whole).write_durably(file, b"")?;
    }
    let lock = std::fs::File::options().write(true).open(&path).map_err(|error| failed(&error))?;
    match lock.try_lock() {
        Ok(()) => Ok((directory.canonicalize().map_err(|error| failed(&error))?, lock)),
        Err(std::fs::TryLockError::Error(error)) => Err(failed(&error)),
        Err(std::fs::TryLockError::WouldBlock) => Err(SqlState::ObjectNotInPrerequisiteState
            .error(format!("the {what} {} is in use by another Hopgate", directory.display()))
            .with_hint(format!("Stop that one, or give another {what}."))),
    }
}

impl Engine {
    /// Opens the catalog, its tables and its projections, and starts their upkeep and the jobs.
    pub async fn open(config: Config) -> Result<Arc<Self>> {
        let (data_dir, data_lock) = claim("data directory", &config.data_dir, "hopgate.lock")?;
        let (warehouse, warehouse_lock) =
            match config.warehouse.to_str().map(|text| Location::parse(text, &|_| None)).transpose()? {
                // It has no lock. Of two writers to one table, the store turns one away.
                Some(bucket @ Location::S3(_)) => (bucket, None),
                local => {
                    let directory = if let Some(Location::Local(path)) = &local { path } else { &config.warehouse };
                    claim("warehouse", directory, "_hopgate.lock")
                        .map(|(path, lock)| (Location::Local(path), Some(lock)))?
                }
            };
        let manager = Manager::open(&data_dir.join("catalog")).map_err(catalog_error)?;
        let missing = crate::ddl::foundations(&manager.catalog(), config.admin_password.as_deref())?;
        if !missing.is_empty() {
            manager.apply(missing).map_err(catalog_error)?;
        }
        Table::sweep(&warehouse)?;
        let spill = data_dir.join(SPILL);
        // What a crashed process spilled is of no use. If it cannot go, it only takes room.
        let _ = std::fs::remove_dir_all(&spill);
        let plans = (config.memory_limit / 32).min(128 << 20);
        let runtime = Arc::new(Runtime::new(config.memory_limit / 4 * 3, &spill)?);
        let engine = Arc::new(Self {
            manager: Arc::new(manager),
            streaming: Resources::new(config.memory_limit, runtime.background().clone()),
            runtime,
            cache: FileCache::new(config.memory_limit / 4 - plans),
            plans: PlanCache::new(plans),
            queries: QueryLog::default(),
            connections: Connections::default(),
            gates: Gates::default(),
            ddl: tokio::sync::Mutex::default(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
            objects: RwLock::default(),
            config: Config { data_dir, admin_password: None, ..config },
            warehouse,
            _locks: (data_lock, warehouse_lock),
        });
        let objects = Objects::open(&engine).await;
        objects.projections().for_each(|projection| engine.start(projection));
        engine.publish(objects);
        engine.take_up_jobs().await;
        engine.tasks.spawn_on(crate::housekeeping::run(engine.clone()), engine.runtime.background());
        Ok(engine)
    }

    /// Ends all sessions, upkeep and housekeeping. Whatever has been acknowledged is on disk already.
    pub async fn stop(&self) {
        self.stopping.cancel();
        let _no_ddl = self.ddl.lock().await;
        self.objects().projections().for_each(|projection| projection.stop());
        futures::future::join_all(self.objects().jobs().map(|(_, _, job)| job.stop())).await;
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// A directory for files that need not outlast the process.
    pub fn scratch_directory(&self) -> PathBuf {
        self.config.data_dir.join(SPILL)
    }

    /// The bytes that the load or the check of a zipper table may take.
    pub(crate) fn room_for_loads(&self) -> usize {
        self.config.memory_limit / 2
    }

    pub(crate) fn objects(&self) -> Arc<Objects> {
        self.objects.read().clone()
    }

    pub(crate) fn publish(&self, objects: Objects) {
        *self.objects.write() = Arc::new(objects);
    }

    pub(crate) fn start(&self, projection: &Arc<Projection>) {
        self.tasks.spawn_on(projection.clone().keep_current(self.runtime.clone()), self.runtime.background());
    }
}
