//! `hopgate scheduler` and `hopgate worker`.

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::pin::pin;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use axum::routing::get;
use hopgate_cluster::{SchedulerAddress, WorkerConfig};
use hopgate_executor::DirectoryLocks;
use hopgate_types::{Result, SqlError};

use crate::cli::{CliFlags, invalid};
use crate::listener::listen;
use crate::options::address;
use crate::server::{announce, stop_signal};

const LEAVE: Duration = Duration::from_secs(10);

fn warn_if_exposed(address: SocketAddr) -> SocketAddr {
    if !address.ip().is_loopback() {
        tracing::warn!(%address, "Ballista has no authentication: whoever reaches this port can read what the workers can");
    }
    address
}

pub(crate) async fn schedule(flags: CliFlags) -> Result<()> {
    let stop = stop_signal()?;
    let (listener, address) =
        listen("--listen", address("--listen", flags.listen.as_deref().unwrap_or("127.0.0.1:50050"))?)?;
    announce(format_args!("  Scheduler: http://{}\n", warn_if_exposed(address)));
    tokio::select! {
        outcome = hopgate_cluster::schedule(listener) => outcome,
        () = stop => Ok(()),
    }
}

pub(crate) async fn work(flags: CliFlags) -> Result<()> {
    let scheduler =
        SchedulerAddress::parse(flags.scheduler.as_deref().ok_or_else(|| invalid("--scheduler is missing"))?)?;
    let own = warn_if_exposed(address("--listen", flags.listen.as_deref().unwrap_or("127.0.0.1:0"))?);
    let (memory, mut locks, tasks) = (flags.memory()?, DirectoryLocks::default(), Arc::new(AtomicU64::new(0)));
    let mut shown = String::new();
    if let Some(http) = &flags.http {
        let ((listener, address), tasks) = (listen("--http", address("--http", http)?)?, tasks.clone());
        let metrics = move || {
            format!(
                "# TYPE hopgate_worker_tasks counter\nhopgate_worker_tasks_total {}\n# EOF\n",
                tasks.load(Ordering::Relaxed)
            )
        };
        let routes = axum::Router::new()
            .route("/health", get(crate::http::health))
            .route("/metrics", get(move || std::future::ready(([("content-type", crate::http::METRICS)], metrics()))));
        tokio::spawn(axum::serve(listener, routes).into_future());
        shown = format!("  Metrics: http://{address}/metrics\n");
    }
    let worker = WorkerConfig { scheduler, listen: own, directory: locks.scratch(&flags.data_dir())?, memory, tasks };
    let (stop, is_ready) = (stop_signal()?, AtomicBool::new(false));
    let mut running = pin!(worker.run(|address| {
        is_ready.store(true, Ordering::Relaxed);
        announce(format_args!("  Worker: {address}\n{shown}"))
    }));
    tokio::select! {
    biased;
    // Ballista has received the signal too. Give the worker time to deregister from the scheduler.
    () = stop => return if is_ready.load(Ordering::Relaxed) { tokio::time::timeout(LEAVE, running).await.unwrap_or(Ok(())) } else { Ok(()) },
    outcome = &mut running => outcome?,
    }
    tracing::warn!("the scheduler is lost, so the worker starts anew");
    let error = std::env::current_exe()
        .map_or_else(|error| error, |own| Command::new(own).args(std::env::args_os().skip(1)).exec());
    Err(SqlError::io("start anew", &error))
}
