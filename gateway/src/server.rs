//! Starts both ports over one engine, and stops them on SIGTERM or Ctrl-C.

use std::io::Write;
use std::time::Duration;

use hopgate_executor::Engine;
use hopgate_executor::sql::{Result, SqlError, SqlState};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::cli::Options;
use crate::listener::{Shared, listen};
use crate::{demo, http, wire};

/// How long a stop waits for clients that do not read their last message.
const PATIENCE: Duration = Duration::from_secs(10);
/// Beyond the connections: for those that are logging in, to take cancellations, and to tell a client that it is one too many.
const SPARE_SOCKETS: usize = 1000;

pub(crate) async fn run(options: Options, is_demo: bool) -> Result<()> {
    let listen_for = |kind| signal(kind).map_err(|error| SqlError::io("listen for signals", &error));
    let (mut terminate, mut interrupt) = (listen_for(SignalKind::terminate())?, listen_for(SignalKind::interrupt())?);
    let Options { engine: config, listen: postgres_address, http: http_address, tls } = options;
    let exposed =
        [("--listen", postgres_address), ("--http", http_address)].into_iter().find(|(_, it)| !it.ip().is_loopback());
    let check_exposure = |has_password: bool| match exposed.filter(|_| !has_password) {
        Some((flag, address)) => Err(SqlState::InvalidParameterValue
            .error(format!("{flag} {address} is not a loopback address, and no password is set"))
            .with_hint("Set HOPGATE_ADMIN_PASSWORD.")),
        None => Ok(()),
    };
    // What can be refused without the data directory comes first, and leaves that untouched.
    check_exposure(config.admin_password.is_some() || config.data_dir.exists())?;
    let (postgres, postgres_address) = listen("--listen", postgres_address)?;
    let (http, http_address) = listen("--http", http_address)?;
    let sockets = config.max_connections + SPARE_SOCKETS;
    let engine = Engine::open(config).await?;
    check_exposure(engine.requires_password())?;
    if exposed.is_some() && tls.is_none() {
        tracing::warn!(
            "serving beyond loopback without TLS: statements, rows and HTTP's passwords can be read on the way"
        );
    }
    let (stopping, tasks, scheme) =
        (CancellationToken::new(), TaskTracker::new(), if tls.is_some() { "https" } else { "http" });
    if is_demo {
        demo::prepare(&engine).await?;
        tasks.spawn(stopping.clone().run_until_cancelled_owned(demo::feed(engine.clone())));
    }
    let shared = Shared { engine: engine.clone(), tls, stopping: stopping.clone(), tasks: tasks.clone() };
    tasks.spawn(shared.clone().accept(postgres, sockets, wire::run));
    tasks.spawn(http::serve(http, shared));

    let user = if engine.requires_password() { " -U admin" } else { "" };
    let psql = format!("psql{user} -h {} -p {}", postgres_address.ip(), postgres_address.port());
    let tour = if is_demo { demo::TOUR } else { "" };
    // A closed standard output is no reason to stop serving.
    let _ = write!(
        std::io::stdout(),
        "Hopgate is ready.\n  SQL:  {psql}\n  REST: {scheme}://{http_address}/api/v1/projections\n{tour}"
    );
    tracing::info!(%postgres_address, %http_address, "serving");

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping");
    stopping.cancel();
    tasks.close();
    if tokio::time::timeout(PATIENCE, futures::future::join(engine.stop(), tasks.wait())).await.is_err() {
        tracing::warn!("stopping without waiting for the last clients");
    }
    tracing::info!("stopped");
    Ok(())
}
