//! Starts the ports over one engine, and stops them on SIGTERM or Ctrl-C.

use std::io::Write;
use std::time::Duration;

use hopgate_executor::{Engine, ProcessRole};
use hopgate_types::{Result, SqlError, SqlState};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::listener::{ServerContext, listen};
use crate::options::ServerOptions;
use crate::{demo, http};

/// How long a stop waits for clients that do not read their last message.
const PATIENCE: Duration = Duration::from_secs(10);
/// Sockets allowed beyond the connection limit: for logins in progress, for cancel requests, and for telling a client
/// that the server is full.
const SPARE_SOCKETS: usize = 1000;

/// A future that ends at SIGTERM or Ctrl-C. Signals are caught from this call on, even before it is polled.
pub(crate) fn stop_signal() -> Result<impl Future<Output = ()>> {
    let listen_for = |kind| signal(kind).map_err(|error| SqlError::io("listen for signals", &error));
    let (mut terminate, mut interrupt) = (listen_for(SignalKind::terminate())?, listen_for(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        }
    })
}

pub(crate) fn announce(addresses: std::fmt::Arguments<'_>) {
    // A closed standard output is no reason to stop serving.
    let _ = std::io::stdout().write_all(format!("Hopgate is ready.\n{addresses}").as_bytes());
}

pub(crate) async fn run(options: ServerOptions) -> Result<()> {
    let (mut stop, ServerOptions { engine: config, listen: postgres, http, tls, is_demo }) =
        (Box::pin(stop_signal()?), options);
    let exposed = [("--listen", postgres), ("--http", http)]
        .into_iter()
        .find_map(|(flag, it)| Some((flag, it.filter(|it| !it.ip().is_loopback())?)));
    let check_exposure = |has_password: bool| match exposed.filter(|_| !has_password) {
        Some((flag, address)) => Err(SqlState::InvalidParameterValue
            .error(format!("{flag} {address} is not a loopback address, and no password is set"))
            .with_hint("Set HOPGATE_ADMIN_PASSWORD.")),
        None => Ok(()),
    };
    let is_member = matches!(config.part, ProcessRole::Gateway(_) | ProcessRole::Executor(_));
    // Checks that need no data directory come first, so that a refusal leaves the directory untouched.
    check_exposure(config.admin_password.is_some() || config.data_dir.exists() || is_member)?;
    let postgres = postgres.map(|address| listen("--listen", address)).transpose()?;
    let http = http.map(|address| listen("--http", address)).transpose()?;
    let sockets = config.max_connections + SPARE_SOCKETS;
    let engine = tokio::select! {
    engine = Engine::open(config) => engine?,
    // A gateway or executor may still be waiting for its manager.
    () = &mut stop, if is_member => return Ok(()),
    };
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
    let shared = ServerContext {
        engine: engine.clone(),
        tls,
        is_exposed: exposed.is_some(),
        stopping: stopping.clone(),
        tasks: tasks.clone(),
    };
    let mut shown = String::new();
    if let Some((listener, address)) = postgres {
        tasks.spawn(shared.clone().accept(listener, sockets, crate::wire::run));
        let user = if engine.requires_password() { " -U admin" } else { "" };
        shown += &format!("  SQL:  psql{user} -h {} -p {}\n", address.ip(), address.port());
        tracing::info!(%address, "serving SQL");
    }
    if let Some((listener, address)) = http {
        tasks.spawn(http::serve(listener, shared));
        shown += &format!("  REST: {scheme}://{address}/api/v1/projections\n  Console: {scheme}://{address}/\n");
        tracing::info!(%address, "serving HTTP");
    }
    announce(format_args!("{shown}{}", if is_demo { demo::TOUR } else { "" }));

    stop.await;
    tracing::info!("stopping");
    stopping.cancel();
    tasks.close();
    if tokio::time::timeout(PATIENCE, futures::future::join(engine.stop(), tasks.wait())).await.is_err() {
        tracing::warn!("stopping without waiting for the last clients");
    }
    tracing::info!("stopped");
    Ok(())
}
