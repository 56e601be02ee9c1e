//! The state that all sessions of a process share, and how it is opened and stopped.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hopgate_cluster::{Cluster, SchedulerAddress};
use hopgate_exec::{Runtime, limit_memory, spawn_blocking};
use hopgate_manager::{Catalog, Edit, Link, Manager, Service, StoreError, Warehouse};
use hopgate_projections::Projection;
use hopgate_sql::{SqlRules, upgrade_format_1};
use hopgate_streaming::Resources;
use hopgate_tables::io::{Location, make_private};
use hopgate_tables::{FileCache, Table};
use hopgate_types::time::Nanos;
use hopgate_types::{Dialect, Result, SqlError, SqlState};
use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::advice::{Adviser, Workload};
use crate::catalog::OpenCatalog;
use crate::deployment::{DeploymentMember, hold_bucket, identity_of, location_of};
use crate::observe::QueryLog;
use crate::query::PlanCache;
use crate::session::{AdmissionQueues, Connections, LockWaits};
use crate::{DirectoryLocks, manager_error};

pub(crate) const CATALOG: &str = "catalog";

/// The role of this process in a deployment.
#[derive(Clone)]
pub enum ProcessRole {
    /// Manager, gateway and executor in one process.
    Whole,
    Manager {
        secret: Option<String>,
    },
    Gateway(Link),
    Executor(Link),
}

#[derive(Clone)]
pub struct EngineConfig {
    pub part: ProcessRole,
    pub data_dir: PathBuf,
    /// A directory, or `s3://…`. `None` means the manager's warehouse, or `warehouse` in the data directory.
    pub warehouse: Option<PathBuf>,
    /// Directories for the state of jobs. If empty, that state is kept in the data directory.
    pub state_dirs: Vec<PathBuf>,
    /// In bytes. A quarter is for cached files and plans, and the rest for running queries.
    pub memory_limit: usize,
    /// How long an obsolete file is kept for readers outside this process.
    pub vacuum_grace: Duration,
    /// How long statements are answered while the manager cannot be reached.
    pub manager_grace: Duration,
    pub max_connections: usize,
    /// The dialect of connections that choose none. `None` is `auto`.
    pub dialect: Option<Dialect>,
    /// Becomes the password of the role `admin`.
    pub admin_password: Option<String>,
    /// The Ballista scheduler, and the fewest rows that a plan must read to be sent there.
    pub scheduler: Option<(SchedulerAddress, u64)>,
}

/// How the catalog is reached: directly in a single process, or through the manager's service.
pub(crate) enum CatalogHandle {
    Own(Arc<Manager>),
    Member(Arc<DeploymentMember>),
}

/// The state that all sessions of a process share: the catalog, the caches, and the background tasks.
pub struct Engine {
    pub(crate) config: EngineConfig,
    pub(crate) warehouse: Location,
    pub(crate) catalog_handle: CatalogHandle,
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) cluster: Option<Arc<Cluster>>,
    pub(crate) streaming: Arc<Resources>,
    pub(crate) cache: FileCache,
    pub(crate) plans: PlanCache,
    pub(crate) queries: QueryLog,
    pub(crate) workload: Arc<Workload>,
    pub(crate) adviser: Adviser,
    pub(crate) connections: Connections,
    pub(crate) admission_queues: AdmissionQueues,
    pub(crate) lock_waits: LockWaits,
    /// Held through a backup.
    pub(crate) backing_up: parking_lot::Mutex<()>,
    /// The DDL lock, held through each change to the catalog.
    pub(crate) ddl: Arc<tokio::sync::Mutex<()>>,
    pub(crate) conversions: Arc<tokio::sync::Mutex<()>>,
    pub(crate) tasks: TaskTracker,
    pub(crate) stopping: CancellationToken,
    pub(crate) objects: Arc<RwLock<Arc<OpenCatalog>>>,
    service: Option<Arc<Service>>,
    scratch: PathBuf,
    _locks: DirectoryLocks,
}

pub(crate) fn catalog_error(error: StoreError) -> SqlError {
    let state = match error {
        StoreError::Sled(_) => SqlState::IoError,
        StoreError::Record(_) => SqlState::DataCorrupted,
        StoreError::Overtaken => SqlState::SerializationFailure,
        StoreError::Format(_) | StoreError::NotEmpty => SqlState::ObjectNotInPrerequisiteState,
    };
    let hint = (state == SqlState::IoError)
        .then(|| "Check the disk and restart the server. A change may have been made even so.".into());
    SqlError { hint, ..state.error(error.to_string()) }
}

/// The catalog and the warehouse, as found before the rest of the engine is built.
struct Bootstrap {
    warehouse: Location,
    catalog: Arc<Catalog>,
    catalog_handle: CatalogHandle,
    service: Option<Arc<Service>>,
}

impl Bootstrap {
    fn own(config: &EngineConfig, locks: &mut DirectoryLocks) -> Result<Self> {
        let data_dir = locks.data_directory(&config.data_dir)?;
        let given = config.warehouse.clone().unwrap_or_else(|| data_dir.join("warehouse"));
        let warehouse = locks.warehouse(&given, matches!(config.part, ProcessRole::Manager { .. }))?;
        let manager = Arc::new(Manager::open(&data_dir.join(CATALOG), upgrade_format_1).map_err(catalog_error)?);
        let mut catalog = manager.catalog();
        if let ProcessRole::Manager { secret: None } = config.part
            && (config.admin_password.is_some() || crate::auth::requires_password(&catalog))
        {
            return Err(SqlState::InvalidParameterValue
                .error("a password is set, but anyone could read the catalog as a gateway does")
                .with_hint("Set HOPGATE_CLUSTER_SECRET for all roles."));
        }
        if matches!(config.part, ProcessRole::Manager { .. })
            && catalog.roles().next().is_none()
            && !identity_of(&warehouse)?.is_empty()
        {
            return Err(SqlState::ObjectNotInPrerequisiteState
                .error(format!("{warehouse} has had a manager, and this data directory has no catalog"))
                .with_hint("Give that manager's --data-dir, run hopgate restore, or give a new --warehouse."));
        }
        hold_bucket(&warehouse, &data_dir)?;
        let missing = crate::ddl::built_in_objects(&catalog, config.admin_password.as_deref())?;
        if !missing.is_empty() {
            catalog = manager.apply(catalog.stamp, missing).map_err(catalog_error)?;
        }
        let ProcessRole::Manager { secret } = &config.part else {
            crate::catalog::sweep(&warehouse, &catalog, Nanos::MAX)?;
            return Ok(Self { warehouse, catalog, catalog_handle: CatalogHandle::Own(manager), service: None });
        };
        let shown = Warehouse { location: warehouse.to_string(), identity: locks.manage(&warehouse)? };
        let service = Service::new(manager, shown, secret.clone());
        Ok(Self {
            warehouse,
            catalog,
            catalog_handle: CatalogHandle::Member(DeploymentMember::new(Link::within(service.clone()))),
            service: Some(service),
        })
    }

    async fn joined(link: &Link, config: &EngineConfig, locks: &mut DirectoryLocks) -> Result<Self> {
        let Warehouse { location, identity } = crate::deployment::reach(link).await?;
        let given = config.warehouse.clone().unwrap_or_else(|| location.clone().into());
        if identity_of(&location_of(&given)?)? != identity {
            return Err(SqlState::InvalidParameterValue
                .error(format!("{} is not the manager's warehouse", given.display()))
                .with_hint(format!("The manager has it at {location}. Give --warehouse as this machine finds it.")));
        }
        let catalog = link.catalog(None).await.map_err(manager_error)?.unwrap_or_default();
        if config.admin_password.is_some() && !crate::auth::requires_password(&catalog) {
            return Err(SqlState::InvalidParameterValue
                .error("HOPGATE_ADMIN_PASSWORD is set here, but it is the manager that needs it"));
        }
        Ok(Self {
            warehouse: locks.warehouse(&given, true)?,
            catalog,
            catalog_handle: CatalogHandle::Member(DeploymentMember::new(link.clone())),
            service: None,
        })
    }
}

impl Engine {
    /// Opens the catalog, its tables and its projections, and starts the background work of this process's role.
    pub async fn open(config: EngineConfig) -> Result<Arc<Self>> {
        let mut locks = DirectoryLocks::default();
        let Bootstrap { warehouse, catalog, catalog_handle, service } = match &config.part {
            ProcessRole::Whole | ProcessRole::Manager { .. } => Bootstrap::own(&config, &mut locks)?,
            ProcessRole::Gateway(link) | ProcessRole::Executor(link) => {
                Bootstrap::joined(link, &config, &mut locks).await?
            }
        };
        let scratch = locks.scratch(&config.data_dir)?;
        let data_dir =
            config.data_dir.canonicalize().map_err(|error| SqlError::io("find the data directory", &error))?;
        limit_memory(config.memory_limit);
        let plans = (config.memory_limit / 32).min(128 << 20);
        let runtime = Arc::new(Runtime::new(config.memory_limit / 4 * 3, &scratch, &SqlRules)?);
        let cluster = |(scheduler, from_rows)| Arc::new(Cluster { scheduler, from_rows, scratch: scratch.clone() });
        let workload = Arc::new(Workload::open(&warehouse, &data_dir)?);
        let engine = Arc::new(Self {
            catalog_handle,
            streaming: Resources::new(config.memory_limit, runtime.background().clone()),
            runtime,
            cluster: config.scheduler.clone().map(cluster),
            cache: FileCache::new(config.memory_limit / 4 - plans),
            plans: PlanCache::new(plans),
            queries: QueryLog::new(workload.clone()),
            workload,
            adviser: Adviser::default(),
            connections: Connections::default(),
            admission_queues: AdmissionQueues::default(),
            lock_waits: LockWaits::default(),
            backing_up: Default::default(),
            ddl: Arc::default(),
            conversions: Arc::default(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
            objects: Arc::default(),
            config: EngineConfig { data_dir, admin_password: None, ..config },
            warehouse,
            service,
            scratch,
            _locks: locks,
        });
        crate::catalog::resume_clock(&engine.config.data_dir);
        engine.adopt(catalog).await;
        for (.., job) in engine.objects().jobs().filter(|(.., job)| job.home().directory.is_dir()) {
            make_private(&job.home().directory)?;
        }
        match engine.member() {
            Some(member) => member.clone().join(&engine),
            None => engine.take_up_jobs().await,
        }
        engine.tasks.spawn_on(crate::catalog::run(engine.clone()), engine.runtime.background());
        engine.start_advising();
        Ok(engine)
    }

    /// Ends all sessions, jobs, projection maintenance and housekeeping. Acknowledged writes are on disk already.
    pub async fn stop(&self) {
        self.stopping.cancel();
        drop(self.ddl.lock().await);
        self.objects().projections().for_each(|projection| projection.stop());
        futures::future::join_all(self.objects().jobs().map(|(_, _, job)| job.stop())).await;
        self.tasks.close();
        self.tasks.wait().await;
        if let Some(member) = self.member() {
            member.leave().await;
        }
    }

    /// The service that the other processes call, if this process is the manager.
    pub fn service(&self) -> Option<Arc<Service>> {
        self.service.clone()
    }

    /// A directory for files that need not outlast the process.
    pub fn scratch_directory(&self) -> PathBuf {
        self.scratch.clone()
    }

    /// The bytes that the load or the check of a zipper table may take.
    pub(crate) fn room_for_loads(&self) -> usize {
        self.config.memory_limit / 2
    }

    /// This process's membership in a deployment of several. `None` if it runs alone.
    pub(crate) fn member(&self) -> Option<&Arc<DeploymentMember>> {
        if let CatalogHandle::Member(member) = &self.catalog_handle { Some(member) } else { None }
    }

    pub(crate) fn objects(&self) -> Arc<OpenCatalog> {
        self.objects.read().clone()
    }

    /// Makes `objects` the catalog that new statements see.
    pub(crate) fn publish(&self, objects: OpenCatalog) {
        *self.objects.write() = Arc::new(objects);
        self.member().into_iter().for_each(|member| member.announce());
    }

    /// Stores edits. Fails if the catalog has changed since the one that `catalog` was made from.
    pub(crate) async fn store(&self, catalog: &Catalog, edits: Vec<Edit>) -> Result<Arc<Catalog>> {
        match (&self.catalog_handle, catalog.stamp) {
            (CatalogHandle::Member(member), stamp) => member.apply(stamp, edits).await,
            (CatalogHandle::Own(manager), stamp) => {
                let manager = manager.clone();
                spawn_blocking(move || manager.apply(stamp, edits).map_err(catalog_error)).await
            }
        }
    }

    /// Prepares a newly created or opened table for use by several processes. With `takes_locks`, its lock is also
    /// taken at the manager. A projection's store needs no such lock, because only the lease holder writes to it.
    pub(crate) async fn shared(&self, table: Arc<Table>, takes_locks: bool) -> Result<Arc<Table>> {
        if let Some(member) = self.member() {
            table.share(takes_locks.then(|| member.clone() as _)).await?;
        }
        Ok(table)
    }

    /// Spawns the background task that maintains a projection.
    pub(crate) fn start(&self, projection: &Arc<Projection>) {
        let (projection, runtime, threads) = (projection.clone(), self.runtime.clone(), self.runtime.background());
        match self.catalog_handle {
            CatalogHandle::Own(_) => self.tasks.spawn_on(projection.keep_current(runtime), threads),
            CatalogHandle::Member(_) => self.tasks.spawn_on(projection.take_part(runtime), threads),
        };
    }
}
