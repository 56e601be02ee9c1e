//! Runs Ballista's scheduler and executor with Hopgate's plan encoding. Hopgate calls that executor a worker.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use ballista_core::config::TaskSchedulingPolicy;
use ballista_core::serde::protobuf::scheduler_grpc_server::SchedulerGrpcServer;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::{SchedulerConfig, TaskDistributionPolicy};
use ballista_scheduler::scheduler_process::create_scheduler;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use hopgate_tables::FileCache;
use hopgate_types::{Result, SqlError, SqlState};
use tokio::runtime::Handle;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use crate::codec::ClusterCodec;
use crate::losses::LossWatch;
use crate::scan_tasks::WorkerReaders;
use crate::tasks::WorkerTasks;
use crate::{MESSAGE_BYTES, SchedulerAddress};

/// A worker that has been silent for this many seconds is considered lost.
const SILENCE: u64 = 8;

fn failed(cause: impl std::fmt::Display) -> SqlError {
    SqlState::IoError.error(format!("Ballista has failed: {cause}"))
}

/// Serves as the scheduler until the future is dropped.
pub async fn schedule(listener: tokio::net::TcpListener) -> Result<()> {
    let (address, bytes) = (listener.local_addr().map_err(failed)?, MESSAGE_BYTES as u32);
    let config = Arc::new(SchedulerConfig {
        external_host: address.ip().to_string(),
        bind_port: address.port(),
        // Push tasks, because a worker that pulls its tasks is not told when one is cancelled.
        scheduling_policy: TaskSchedulingPolicy::PushStaged,
        task_distribution: TaskDistributionPolicy::RoundRobin,
        executor_timeout_seconds: SILENCE,
        no_executors_grace_period_seconds: SILENCE,
        // A stage that cannot fetch its input fails the job, since rolling it back may count rows twice.
        stage_max_failures: 1,
        expire_dead_executor_interval_seconds: 1,
        finished_job_state_clean_up_interval_seconds: 60,
        finished_job_data_clean_up_interval_seconds: 3600,
        grpc_server_max_decoding_message_size: bytes,
        grpc_server_max_encoding_message_size: bytes,
        grpc_client_max_message_size: bytes,
        override_physical_codec: Some(Arc::new(ClusterCodec::new(None))),
        ..SchedulerConfig::default()
    });
    let cluster = BallistaCluster::new_from_config(&config).await.map_err(failed)?;
    let losses = LossWatch::new(cluster.cluster_state());
    let scheduler = create_scheduler::<LogicalPlanNode, PhysicalPlanNode>(cluster, config).await.map_err(failed)?;
    // Cancel jobs while there is no worker. Otherwise they would wait for one.
    let turn_away = async {
        loop {
            tokio::time::sleep(Duration::from_millis(200)).await;
            losses.last_loss();
            for job in scheduler.state.task_manager.get_running_job_cache().keys().filter(|_| !scheduler.is_ready()) {
                scheduler.cancel_job(job.clone()).await.map_err(failed)?;
            }
        }
    };
    let service = SchedulerGrpcServer::new(scheduler.clone())
        .max_encoding_message_size(MESSAGE_BYTES)
        .max_decoding_message_size(MESSAGE_BYTES);
    let routes = Server::builder().add_service(InterceptedService::new(service, losses.clone()));
    tokio::select! {
        outcome = routes.serve_with_incoming(TcpIncoming::from(listener)) => outcome.map_err(failed),
        outcome = turn_away => outcome,
    }
}

pub struct WorkerConfig {
    pub scheduler: SchedulerAddress,
    /// The address from which others fetch the worker's rows. The scheduler calls the next port up. With port 0, both
    /// are any free port.
    pub listen: SocketAddr,
    /// The directory for shuffle and spill files.
    pub directory: PathBuf,
    pub memory: usize,
    /// Counts the tasks that the worker has begun.
    pub tasks: Arc<AtomicU64>,
}

impl WorkerConfig {
    /// Waits for the scheduler, calls `ready` once registered, and serves until SIGTERM or Ctrl-C, or until the worker
    /// and the scheduler lose each other. It can run only once in a process.
    pub async fn run(self, ready: impl FnOnce(SocketAddr)) -> Result<()> {
        let (ip, first) = (self.listen.ip(), self.listen.port());
        let bind = |port| {
            TcpListener::bind((ip, port))
                .map_err(|error| SqlError::io(format_args!("listen on port {port} of {ip}"), &error))
        };
        let sockets = [bind(first)?, bind(if first == 0 { 0 } else { first.wrapping_add(1) })?];
        let [port, grpc_port] = sockets.map(|it| it.local_addr().map_or(0, |it| it.port()));
        let host = if ip.is_ipv6() { format!("[{ip}]") } else { ip.to_string() };
        let readers = WorkerReaders { cache: FileCache::new(self.memory / 16), threads: Handle::current() };
        let config = Arc::new(ExecutorProcessConfig {
            external_host: (!ip.is_unspecified()).then(|| host.clone()),
            bind_host: host,
            port,
            grpc_port,
            scheduler_host: self.scheduler.host,
            scheduler_port: self.scheduler.port,
            scheduler_connect_timeout_seconds: u16::MAX,
            task_scheduling_policy: TaskSchedulingPolicy::PushStaged,
            executor_heartbeat_interval_seconds: 1,
            work_dir: Some(self.directory.to_string_lossy().into()),
            job_data_ttl_seconds: 86_400,
            job_data_clean_up_interval_seconds: 3600,
            grpc_max_decoding_message_size: MESSAGE_BYTES as u32,
            grpc_max_encoding_message_size: MESSAGE_BYTES as u32,
            memory_pool_size: Some(self.memory as u64 / 8 * 7),
            override_physical_codec: Some(Arc::new(ClusterCodec::new(Some(readers)))),
            override_execution_engine: Some(Arc::new(WorkerTasks(self.tasks))),
            ..ExecutorProcessConfig::default()
        });
        let announce = async {
            while !config.health.is_ready() {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            ready(SocketAddr::new(ip, port));
            std::future::pending().await
        };
        tokio::select! {
            outcome = start_executor_process(config.clone()) => outcome.map_err(failed),
            never = announce => never,
        }
    }
}
