//! The route that streams a backup.

use std::io::{BufWriter, ErrorKind, Write};
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::http::header;
use axum::response::IntoResponse;
use bytes::Bytes;
use futures::StreamExt;
use hopgate_manager::Problem;
use hopgate_types::Result;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::guard::Caller;
use super::problem;

/// A backup keeps files from being vacuumed, so a client that stops reading loses it.
const LONGEST_STALL: Duration = Duration::from_secs(600);

pub(super) fn router() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(back_up))
}

/// Hands what a blocking thread writes to the response.
struct ResponseWriter(mpsc::Sender<Result<Bytes>>);

impl Write for ResponseWriter {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let sent = Handle::current().block_on(self.0.send_timeout(Ok(Bytes::copy_from_slice(bytes)), LONGEST_STALL));
        sent.map(|()| bytes.len()).map_err(|_| ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// A consistent copy of the whole server, as a tar archive. Only for superusers
#[utoipa::path(post, path = "/backup", responses((status = 200, content_type = "application/x-tar")))]
async fn back_up(caller: Extension<Caller>) -> Result<impl IntoResponse, Problem> {
    let (session, (sender, mut receiver)) = (caller.session()?, mpsc::channel(4));
    tokio::task::spawn_blocking(move || {
        if let Err(error) = session.back_up(BufWriter::with_capacity(1 << 20, ResponseWriter(sender.clone()))) {
            tracing::warn!(%error, "a backup failed");
            // The client may have gone.
            let _ = Handle::current().block_on(sender.send_timeout(Err(error), LONGEST_STALL));
        }
    });
    let first = receiver.recv().await.transpose().map_err(problem)?;
    let rest = futures::stream::poll_fn(move |task| receiver.poll_recv(task));
    Ok((
        [(header::CONTENT_TYPE, "application/x-tar")],
        Body::from_stream(futures::stream::iter(first.map(Ok)).chain(rest)),
    ))
}
