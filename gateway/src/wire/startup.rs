//! The first messages of a connection: encryption, the start-up parameters and the password, or a cancellation.

use std::collections::BTreeMap;

use bytes::BufMut;
use hopgate_executor::Login;
use hopgate_types::{Result, SqlState};
use pgwire::messages::startup::{NegotiateProtocolVersion, SecretKey};
use pgwire::messages::{PgWireFrontendMessage as Request, SslNegotiationMetaMessage as Encryption};

use super::channel::{Channel, Failure, violation};
use super::scram::authenticate;
use crate::listener::ServerContext;

/// Runs the start-up exchange, and returns the authenticated role with the settings that the client asked for.
pub(super) async fn negotiate(channel: &mut Channel, shared: &ServerContext) -> Result<Login, Failure> {
    loop {
        match channel.receive().await?.map_err(|(_, error)| error)? {
            Request::SslNegotiation(Encryption::None) => channel.context.awaiting_frontend_ssl = false,
            Request::SslNegotiation(Encryption::PostgresSsl(_)) if let Some(tls) = &shared.tls => {
                channel.encrypt(&tls.acceptor).await?
            }
            Request::SslNegotiation(_) => {
                channel.output.put_u8(b'N');
                channel.flush().await?;
            }
            // Most clients send a cancel request without TLS, even if their connection uses it.
            Request::CancelRequest(request) => {
                if let SecretKey::I32(secret) = request.secret_key {
                    shared.engine.cancel(request.pid, secret);
                }
                return Err(Failure::Closed);
            }
            Request::Startup(_) if shared.tls.is_some() && !channel.is_encrypted => {
                let error = SqlState::InvalidAuthorizationSpecification.error("this server requires TLS");
                return Err(error.with_hint("Connect with sslmode=verify-full, or sslmode=require.").into());
            }
            Request::Startup(mut startup) => {
                channel.context.awaiting_frontend_startup = false;
                let extensions: Vec<_> =
                    startup.parameters.extract_if(.., |key, _| key.starts_with("_pq_.")).map(|(key, _)| key).collect();
                if startup.protocol_number_minor > 0 || !extensions.is_empty() {
                    channel.send(NegotiateProtocolVersion::new(3 << 16, extensions))?;
                }
                let login = login(startup.parameters)?;
                shared.check_open().await?;
                if shared.engine.requires_password() {
                    authenticate(channel, shared, &login.role).await?;
                }
                channel.has_logged_in = true;
                return Ok(login);
            }
            _ => return Err(violation("expected a start-up message").into()),
        }
    }
}

fn login(mut parameters: BTreeMap<String, String>) -> Result<Login> {
    let [role, database, options] = ["user", "database", "options"].map(|key| parameters.remove(key));
    let mut settings: Vec<_> = parameters.into_iter().collect();
    for word in words(&options.unwrap_or_default()).iter().filter(|word| *word != "-c") {
        let setting = word.strip_prefix("--").or(word.strip_prefix("-c")).unwrap_or(word);
        let (key, value) = setting.split_once('=').ok_or_else(|| {
            SqlState::SyntaxError
                .error(format!("invalid word in the connection's options: {word}"))
                .with_hint("Write -c key=value.")
        })?;
        settings.push((key.into(), value.into()));
    }
    Ok(Login { role: role.unwrap_or_default(), database: database.filter(|name| !name.is_empty()), settings })
}

/// Splits at spaces. A backslash takes the next character as it is.
fn words(options: &str) -> Vec<String> {
    let (mut words, mut word) = (Vec::new(), String::new());
    let mut characters = options.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => word.extend(characters.next()),
            space if space.is_whitespace() => words.push(std::mem::take(&mut word)),
            other => word.push(other),
        }
    }
    words.into_iter().chain([word]).filter(|word| !word.is_empty()).collect()
}
