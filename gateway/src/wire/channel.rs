//! Messages in and out of one socket, through bounded buffers.

use bytes::{Buf, BytesMut};
use hopgate_types::{Notice, SqlError, SqlState};
use pgwire::messages::response::{ErrorResponse, NoticeResponse};
use pgwire::messages::{DecodeContext, Message, PgWireFrontendMessage, ProtocolVersion};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsAcceptor;

use crate::listener::Socket;

const LONGEST_MESSAGE: usize = 64 << 20;
const LONGEST_BEFORE_LOGIN: usize = 10_000;
const FLUSH_AT: usize = 64 << 10;
/// Each field of an error or notice is cut to this length, as pgwire refuses to send one of over 30,000 bytes in all.
const LONGEST_FIELD: usize = 8000;

pub(super) const STALE_STATEMENT: &str = "cached plan must not change result type";

/// Why the handling of a message stopped.
#[derive(Debug)]
pub(super) enum Failure {
    /// The statement failed, and the connection goes on.
    Statement(SqlError),
    /// The connection ends after this error is sent.
    Fatal(SqlError),
    /// The client has gone.
    Closed,
}

impl From<SqlError> for Failure {
    fn from(error: SqlError) -> Self {
        match error.state {
            SqlState::AdminShutdown | SqlState::IdleSessionTimeout | SqlState::IdleInTransactionSessionTimeout => {
                Self::Fatal(error)
            }
            _ => Self::Statement(error),
        }
    }
}

pub(super) fn violation(what: impl std::fmt::Display) -> SqlError {
    SqlState::ProtocolViolation.error(format!("protocol violation: {what}"))
}

pub(super) struct Channel {
    socket: Box<dyn Socket>,
    pub(super) is_encrypted: bool,
    pub(super) has_logged_in: bool,
    input: BytesMut,
    pub(super) output: BytesMut,
    pub(super) context: DecodeContext,
}

impl Channel {
    pub(super) fn new(socket: impl Socket + 'static) -> Self {
        Self {
            socket: Box::new(socket),
            is_encrypted: false,
            has_logged_in: false,
            input: BytesMut::new(),
            output: BytesMut::new(),
            context: DecodeContext::new(ProtocolVersion::PROTOCOL3_0),
        }
    }

    /// Agrees to the client's request for TLS.
    pub(super) async fn encrypt(&mut self, tls: &TlsAcceptor) -> Result<(), Failure> {
        // Bytes that came before the handshake could have been injected by a man in the middle.
        if !self.input.is_empty() || self.is_encrypted {
            return Err(Failure::Fatal(violation("data came between the request for TLS and its handshake")));
        }
        self.output.extend_from_slice(b"S");
        self.flush().await?;
        let plain = std::mem::replace(&mut self.socket, Box::new(tokio::io::empty()));
        self.socket = Box::new(tls.accept(plain).await.map_err(|_| Failure::Closed)?);
        self.is_encrypted = true;
        Ok(())
    }

    /// Reads the next message. SQL that is not UTF-8 gives an inner `Err` with the message's type byte, because pgwire
    /// would silently alter the text.
    pub(super) async fn receive(&mut self) -> Result<Result<PgWireFrontendMessage, (u8, SqlError)>, Failure> {
        loop {
            if !self.has_logged_in && self.input.len() > LONGEST_BEFORE_LOGIN {
                return Err(Failure::Fatal(violation("a message before the login is longer than 10,000 bytes")));
            }
            if let Some(header) = self.input.first_chunk::<5>().filter(|_| !self.context.awaiting_frontend_startup) {
                let (kind, length) = (header[0], (&header[1..]).get_u32() as usize);
                if length > LONGEST_MESSAGE {
                    return Err(Failure::Fatal(SqlState::ProgramLimitExceeded.error("a message is longer than 64 MB")));
                }
                let texts = self.input.get(5..=length).filter(|_| matches!(kind, b'Q' | b'P')).unwrap_or_default();
                if texts.split(|byte| *byte == 0).take(2).any(|text| std::str::from_utf8(text).is_err()) {
                    self.input.advance(length + 1);
                    return Ok(Err((
                        kind,
                        SqlState::CharacterNotInRepertoire.error("the statement is not valid UTF-8"),
                    )));
                }
            }
            if let Some(message) = PgWireFrontendMessage::decode(&mut self.input, &self.context)
                .map_err(|it| Failure::Fatal(violation(it)))?
            {
                return Ok(Ok(message));
            }
            self.read().await?;
        }
    }

    async fn read(&mut self) -> Result<(), Failure> {
        self.input.reserve(FLUSH_AT / 4);
        self.socket.read_buf(&mut self.input).await.ok().filter(|length| *length > 0).map(drop).ok_or(Failure::Closed)
    }

    /// Completes when the client hangs up. It reads ahead to notice that, but only up to a limit.
    pub(super) async fn hung_up(&mut self) {
        while self.input.len() < 16 * FLUSH_AT {
            if self.read().await.is_err() {
                return;
            }
        }
        std::future::pending().await
    }

    pub(super) fn send(&mut self, message: impl Message) -> Result<(), Failure> {
        message.encode(&mut self.output).map_err(|error| {
            // Remove the type byte, which was written before the encoding failed.
            self.output.truncate(self.output.len() - 1);
            SqlState::ProgramLimitExceeded.error(format!("the answer cannot be sent: {error}")).into()
        })
    }

    pub(super) fn send_error(&mut self, severity: &str, error: &SqlError) -> Result<(), Failure> {
        let mut fields = fields(severity, error.state.code(), &error.message, &error.detail, &error.hint);
        fields.extend(error.position.map(|position| (b'P', position.to_string())));
        // JDBC and asyncpg prepare the statement again if the error comes from this routine of Postgres's.
        fields.extend((error.message == STALE_STATEMENT).then(|| (b'R', "RevalidateCachedQuery".into())));
        self.send(ErrorResponse::new(fields))
    }

    pub(super) fn send_notice(&mut self, notice: &Notice) -> Result<(), Failure> {
        let (severity, code) = if notice.is_warning { ("WARNING", "01000") } else { ("NOTICE", "00000") };
        self.send(NoticeResponse::new(fields(severity, code, &notice.message, &notice.detail, &notice.hint)))
    }

    pub(super) fn is_full(&self) -> bool {
        self.output.len() >= FLUSH_AT
    }

    /// Sends what is left, and ends TLS properly.
    pub(super) async fn close(mut self) -> Result<(), Failure> {
        self.flush().await?;
        self.socket.shutdown().await.map_err(|_| Failure::Closed)
    }

    /// Waits until the client has taken the output. This is the backpressure on a query.
    pub(super) async fn flush(&mut self) -> Result<(), Failure> {
        self.socket.write_all_buf(&mut self.output).await.map_err(|_| Failure::Closed)?;
        self.socket.flush().await.map_err(|_| Failure::Closed)
    }
}

fn fields(
    severity: &str,
    code: &str,
    message: &str,
    detail: &Option<String>,
    hint: &Option<String>,
) -> Vec<(u8, String)> {
    let all = [
        (b'S', Some(severity)),
        (b'V', Some(severity)),
        (b'C', Some(code)),
        (b'M', Some(message)),
        (b'D', detail.as_deref()),
        (b'H', hint.as_deref()),
    ];
    let safe = |text: &str| text[..text.floor_char_boundary(LONGEST_FIELD)].replace('\0', " ");
    all.into_iter().filter_map(|(kind, text)| Some((kind, safe(text?)))).collect()
}
