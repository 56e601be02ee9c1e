//! What the SQL and HTTP ports have in common: accepting sockets, and TLS.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hopgate_executor::Engine;
use hopgate_types::{Result, SqlError, SqlState};
use pgwire::api::auth::sasl::scram::ScramServerAuth;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// How long a client may take to log in, or to send a request.
pub(crate) const GREETING: Duration = Duration::from_secs(20);

/// A client's socket, with or without TLS.
pub(crate) trait Socket: AsyncRead + AsyncWrite + Unpin + Send + Sync {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Socket for T {}

#[derive(Clone)]
pub(crate) struct ServerTls {
    pub(crate) acceptor: TlsAcceptor,
    /// SCRAM with channel binding, which ties a login to the certificate.
    pub(crate) scram: ScramServerAuth,
}

/// What all connections share.
#[derive(Clone)]
pub(crate) struct ServerContext {
    pub(crate) engine: Arc<Engine>,
    /// If TLS is configured, nothing is served without it.
    pub(crate) tls: Option<ServerTls>,
    /// Whether the server listens on an address other than loopback.
    pub(crate) is_exposed: bool,
    pub(crate) stopping: CancellationToken,
    pub(crate) tasks: TaskTracker,
}

pub(crate) fn tls(certificate: &Path, key: &Path) -> Result<ServerTls> {
    let invalid = |what: String| SqlState::InvalidParameterValue.error(format!("could not set up TLS: {what}"));
    let unusable = |error: &dyn std::fmt::Display| invalid(format!("--tls-cert {}: {error}", certificate.display()));
    let pem = std::fs::read(certificate).map_err(|error| unusable(&error))?;
    let chain = CertificateDer::pem_slice_iter(&pem).collect::<Result<_, _>>().map_err(|error| unusable(&error))?;
    let mut scram = ScramServerAuth::new();
    // The parser that finds its hash is stricter than TLS's, and a login is sound without the binding.
    if let Err(error) = scram.configure_certificate(&pem) {
        tracing::warn!(%error, "logins have no channel binding, since the certificate could not be parsed");
    }
    // The parser's error is dropped, because it could quote the key.
    let secret = PrivateKeyDer::from_pem_file(key).map_err(|_| {
        invalid(format!("--tls-key {} is not a readable PEM file with an unencrypted key", key.display()))
    })?;
    let config = ServerConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .and_then(|config| config.with_no_client_auth().with_single_cert(chain, secret));
    let config =
        config.map_err(|error| invalid(format!("{} and {}: {error}", certificate.display(), key.display())))?;
    Ok(ServerTls { acceptor: Arc::new(config).into(), scram })
}

pub(crate) fn listen(flag: &str, address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // Accepted sockets inherit keepalive, so a client whose machine has gone is noticed.
        socket.set_keepalive(true)?;
        socket.bind(address)?;
        let listener = socket.listen(1024)?;
        listener.local_addr().map(|address| (listener, address))
    };
    bind().map_err(|error| {
        SqlError::io(format_args!("listen on {address}"), &error)
            .with_hint(format!("Choose another address with {flag}."))
    })
}

impl ServerContext {
    /// Runs before each login, and refuses it if the server is exposed with no password. That can happen when the
    /// manager is restored from a backup that predates the password.
    pub(crate) async fn check_open(&self) -> Result<()> {
        self.engine.catch_up().await?;
        if self.is_exposed && !self.engine.requires_password() {
            Err(SqlState::InvalidAuthorizationSpecification
                .error("the server listens beyond loopback, and its catalog no longer has a password"))
        } else {
            Ok(())
        }
    }

    /// Serves each socket in a task of its own, at most `most` at once, until the server stops.
    pub(crate) async fn accept<F>(
        self,
        listener: TcpListener,
        most: usize,
        serve: impl Fn(TcpStream, SocketAddr, Self) -> F,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        let sockets = Arc::new(Semaphore::new(most));
        let next = || async { (sockets.clone().acquire_owned().await, listener.accept().await) };
        while let Some((permit, accepted)) = self.stopping.run_until_cancelled(next()).await {
            match accepted {
                Ok((socket, client)) => {
                    // If this fails, answers are only slower.
                    let _ = socket.set_nodelay(true);
                    let serving = serve(socket, client, self.clone());
                    self.tasks.spawn(async move {
                        serving.await;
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
}
