//! The first messages of a connection: encryption, the start-up parameters, or a cancellation.

use std::collections::BTreeMap;

use bytes::BufMut;
use hopgate_executor::sql::{Result, Settings, SqlState};
use pgwire::messages::startup::{NegotiateProtocolVersion, SecretKey};
use pgwire::messages::{PgWireFrontendMessage as Request, SslNegotiationMetaMessage as Encryption};

use super::Shared;
use super::channel::{Channel, Failure, violation};

/// The user's name and the connection's settings.
pub(super) async fn negotiate(channel: &mut Channel, shared: &Shared) -> Result<(String, Settings), Failure> {
    loop {
        match channel.receive().await?.map_err(|(_, error)| error)? {
            Request::SslNegotiation(Encryption::None) => channel.context.awaiting_frontend_ssl = false,
            Request::SslNegotiation(_) => {
                channel.output.put_u8(b'N');
                channel.flush().await?;
            }
            Request::CancelRequest(request) => {
                if let SecretKey::I32(secret) = request.secret_key {
                    shared.cancels.cancel((request.pid, secret));
                }
                return Err(Failure::Closed);
            }
            Request::Startup(mut startup) => {
                channel.context.awaiting_frontend_startup = false;
                let extensions: Vec<_> =
                    startup.parameters.extract_if(.., |key, _| key.starts_with("_pq_.")).map(|(key, _)| key).collect();
                if startup.protocol_number_minor > 0 || !extensions.is_empty() {
                    channel.send(NegotiateProtocolVersion::new(3 << 16, extensions))?;
                }
                let user = startup.parameters.remove("user").unwrap_or_default();
                return Ok((user, settings(startup.parameters)?));
            }
            _ => return Err(violation("expected a start-up message").into()),
        }
    }
}

fn settings(mut parameters: BTreeMap<String, String>) -> Result<Settings> {
    parameters.remove("database");
    let options = parameters.remove("options").unwrap_or_default();
    let mut settings = Settings::default();
    parameters.iter().try_for_each(|(key, value)| settings.set(key, value))?;
    for word in words(&options).iter().filter(|word| *word != "-c") {
        let setting = word.strip_prefix("--").or(word.strip_prefix("-c")).unwrap_or(word);
        let (key, value) = setting.split_once('=').ok_or_else(|| {
            SqlState::SyntaxError
                .error(format!("invalid word in the connection's options: {word}"))
                .with_hint("Write -c key=value.")
        })?;
        settings.set(key, value)?;
    }
    Ok(settings)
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
