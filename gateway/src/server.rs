//! Starts both ports over one engine, and stops them on SIGTERM or Ctrl-C.

use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hopgate_executor::Engine;
use hopgate_executor::sql::{Result, SqlError};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::cli::Options;
use crate::{demo, rest, wire};

/// How long a stop waits for clients that do not read their last message.
const PATIENCE: Duration = Duration::from_secs(10);

async fn listen(flag: &str, address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let bound =
        TcpListener::bind(address).await.and_then(|listener| listener.local_addr().map(|address| (listener, address)));
    bound.map_err(|error| {
        SqlError::io(format_args!("listen on {address}"), &error)
            .with_hint(format!("Choose another address with {flag}."))
    })
}

pub(crate) async fn run(options: Options, is_demo: bool) -> Result<()> {
    let listen_for = |kind| signal(kind).map_err(|error| SqlError::io("listen for signals", &error));
    let (mut terminate, mut interrupt) = (listen_for(SignalKind::terminate())?, listen_for(SignalKind::interrupt())?);
    // The ports come first, so that a busy one leaves the data directory untouched.
    let (postgres, postgres_address) = listen("--listen", options.listen).await?;
    let (http, http_address) = listen("--http", options.http).await?;
    let engine = Engine::open(options.engine).await?;
    let (stopping, tasks) = (CancellationToken::new(), TaskTracker::new());
    if is_demo {
        demo::prepare(&engine).await?;
        tasks.spawn(stopping.clone().run_until_cancelled_owned(demo::feed(engine.clone())));
    }
    tasks.spawn(wire::serve(postgres, engine.clone(), stopping.clone(), tasks.clone()));
    let routes = hopgate_manager::router(Arc::new(rest::Api(engine.clone())));
    tasks.spawn(axum::serve(http, routes).with_graceful_shutdown(stopping.clone().cancelled_owned()).into_future());

    let psql = format!("psql -h {} -p {}", postgres_address.ip(), postgres_address.port());
    let tour = if is_demo { demo::TOUR } else { "" };
    // A closed standard output is no reason to stop serving.
    let _ = write!(
        std::io::stdout(),
        "Hopgate is ready.\n  SQL:  {psql}\n  REST: http://{http_address}/api/v1/projections\n{tour}"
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
