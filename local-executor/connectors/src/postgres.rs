//! Opens a socket to a Postgres server, with TLS as the options ask.

use hopgate_types::{Result, SqlError};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::tls::{self, DatabaseTls, TlsMode};

/// Asks Postgres for TLS.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];

pub(crate) trait PostgresSocket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> PostgresSocket for T {}

/// `failure` builds an error from its text, and from a class of SQLSTATEs if the failure will last.
pub(crate) async fn open_socket(
    (host, port): (&str, u16),
    tls: &DatabaseTls,
    failure: impl Fn(Option<&str>, String) -> SqlError,
) -> Result<Box<dyn PostgresSocket>> {
    let (failed, refused) =
        (|error: std::io::Error| failure(None, error.to_string()), |why| failure(Some("28"), why).with_hint(tls::HINT));
    let mut socket = TcpStream::connect((host, port)).await.map_err(failed)?;
    socket.set_nodelay(true).map_err(failed)?;
    if tls.mode > TlsMode::Disabled {
        socket.write_all(&SSL_REQUEST).await.map_err(failed)?;
        if socket.read_u8().await.map_err(failed)? == b'S' {
            let name = host.to_owned().try_into().map_err(|_| refused("its name fits no certificate".into()))?;
            let encrypted = tls.connector()?.connect(name, socket).await.map_err(|error| match error.kind() {
                std::io::ErrorKind::InvalidData => refused(error.to_string()),
                _ => failed(error),
            });
            return Ok(Box::new(encrypted?));
        } else if tls.mode > TlsMode::Preferred {
            return Err(refused("it offers no TLS".into()));
        }
    }
    Ok(Box::new(socket))
}
