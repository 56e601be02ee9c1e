//! A login by SCRAM-SHA-256, with channel binding where there is TLS. pgwire makes and checks the messages.

use bytes::BytesMut;
use hopgate_executor::Verifier;
use pgwire::api::auth::sasl::scram::ScramSecret;
use pgwire::error::PgWireError;
use pgwire::messages::PgWireFrontendMessage as Request;
use pgwire::messages::startup::{Authentication, PasswordMessageFamily};

use super::channel::{Channel, Failure, violation};
use crate::listener::ServerContext;

const WITH_BINDING: &str = "SCRAM-SHA-256-PLUS";
const WITHOUT_BINDING: &str = "SCRAM-SHA-256";

pub(super) async fn authenticate(channel: &mut Channel, shared: &ServerContext, role: &str) -> Result<(), Failure> {
    let scram = shared.tls.as_ref().map(|tls| tls.scram.clone()).unwrap_or_default();
    let offered: &[_] =
        if scram.supports_channel_binding() { &[WITH_BINDING, WITHOUT_BINDING] } else { &[WITHOUT_BINDING] };
    let first = ask(channel, Authentication::SASL(offered.iter().map(|name| name.to_string()).collect())).await?;
    // The mechanism's name is followed by a zero byte and the length of the rest.
    let first = offered.iter().find_map(|name| first.strip_prefix(name.as_bytes())?.strip_prefix(&[0])?.get(4..));
    let first = first.ok_or_else(|| violation("expected SCRAM-SHA-256"))?;

    let verifier = shared.engine.verifier(role);
    let Verifier { iterations, salt, stored_key, server_key } = verifier.clone();
    let secret = ScramSecret::Verifier { salt, iterations: iterations.get() as usize, stored_key, server_key };
    let (challenge, waiting) = scram.on_client_first_message_with_secret(first, secret).map_err(malformed)?;
    let last = ask(channel, Authentication::SASLContinue(challenge.into())).await?;
    let signature = match waiting.on_client_final_message(&last) {
        Err(PgWireError::InvalidPassword(_)) => None,
        outcome => Some(outcome.map_err(malformed)?),
    };
    let decision = shared.engine.check_proof(role, &verifier, signature.is_some());
    decision.inspect_err(|_| tracing::warn!(?role, "a login failed"))?;
    channel.send(Authentication::SASLFinal(signature.unwrap_or_default().into()))
}

fn malformed(error: PgWireError) -> Failure {
    violation(error).into()
}

async fn ask(channel: &mut Channel, question: Authentication) -> Result<BytesMut, Failure> {
    channel.send(question)?;
    channel.flush().await?;
    match channel.receive().await? {
        Ok(Request::PasswordMessageFamily(PasswordMessageFamily::Raw(answer))) => Ok(answer),
        _ => Err(violation("expected the password's proof").into()),
    }
}
