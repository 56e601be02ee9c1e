//! The Postgres wire protocol, on pgwire's messages.
//!
//! The loop around those messages is our own, because pgwire's handlers buffer a whole result in
//! the extended protocol and cannot cancel a query once its rows have begun to flow.

mod cancel;
mod channel;
mod connection;
mod copy_out;
mod decode;
mod encode;
mod extended;
mod pg_type;
mod results;
mod startup;

use std::sync::Arc;
use std::time::Duration;

use hopgate_executor::Engine;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

const MOST_CONNECTIONS: usize = 500;

/// What all connections share.
struct Shared {
    engine: Arc<Engine>,
    cancels: cancel::Registry,
    stopping: CancellationToken,
    sessions: Semaphore,
}

/// Accepts connections until `stopping`.
pub(crate) async fn serve(listener: TcpListener, engine: Arc<Engine>, stopping: CancellationToken, tasks: TaskTracker) {
    let shared = Arc::new(Shared {
        engine,
        cancels: cancel::Registry::default(),
        stopping,
        sessions: Semaphore::new(MOST_CONNECTIONS),
    });
    // Some more sockets than sessions, to tell a client that it is one too many, and to take cancellations.
    let sockets = Arc::new(Semaphore::new(MOST_CONNECTIONS + 100));
    let next = || async { (sockets.clone().acquire_owned().await, listener.accept().await) };
    while let Some((permit, accepted)) = shared.stopping.run_until_cancelled(next()).await {
        match accepted {
            Ok((socket, _)) => {
                let shared = shared.clone();
                tasks.spawn(async move {
                    connection::run(socket, &shared).await;
                    drop(permit);
                });
            }
            Err(error) => {
                tracing::warn!(%error, "could not accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
