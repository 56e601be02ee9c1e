//! Who may use the HTTP port: no page of another site, and nobody without the password if there is one.

use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use hopgate_exec::spawn_blocking;
use hopgate_executor::{Login, Session};
use hopgate_manager::{Problem, Projections, Role};

use super::problem;
use crate::listener::{GREETING, ServerContext};

const LONGEST_BODY: usize = 2 << 20;

/// The role that a request is from.
#[derive(Clone)]
pub(super) struct Caller {
    pub(super) shared: ServerContext,
    pub(super) role: String,
}

impl Caller {
    pub(super) fn session(&self) -> Result<Session, Problem> {
        self.session_with(Vec::new())
    }

    pub(super) fn session_with(&self, settings: Vec<(String, String)>) -> Result<Session, Problem> {
        Session::new(self.shared.engine.clone(), Login { role: self.role.clone(), database: None, settings })
            .map_err(problem)
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Refuses cross-site requests, because a browser attaches a saved password to any page's request. With no password set
/// it also refuses hosts other than loopback, which defeats DNS rebinding.
pub(super) async fn check_origin(
    shared: State<ServerContext>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let is_loopback = |authority: &str| {
        authority.parse::<Authority>().is_ok_and(|it| {
            it.host() == "localhost"
                || it.host().trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
        })
    };
    let (host, origin) = (text(request.headers(), "host"), text(request.headers(), "origin"));
    if !shared.engine.requires_password() && !host.is_none_or(is_loopback) {
        return Err(Problem::new(403, "With no password set, only requests to a loopback address are served."));
    }
    let is_foreign = origin.is_some_and(|origin| host.is_none() || origin.split_once("://").map(|(_, it)| it) != host);
    if is_foreign
        || request.uri().path().starts_with("/api")
            && matches!(text(request.headers(), "sec-fetch-site"), Some("cross-site" | "same-site"))
    {
        return Err(Problem::new(403, "Requests from the pages of other sites are not served."));
    }
    Ok(next.run(request).await)
}

pub(super) async fn authenticate(State(shared): State<ServerContext>, request: Request, next: Next) -> Response {
    let response = match admit(shared, request).await {
        Ok(request) => next.run(request).await,
        Err(problem) => problem.into_response(),
    };
    let challenge = (response.status() == 401)
        .then_some([(header::WWW_AUTHENTICATE, "Basic realm=\"Hopgate\", charset=\"UTF-8\"")]);
    (challenge, [(header::CACHE_CONTROL, HeaderValue::from_static("no-store"))], response).into_response()
}

async fn admit(shared: ServerContext, request: Request) -> Result<Request, Problem> {
    let (mut parts, body) = request.into_parts();
    shared.check_open().await.map_err(|error| Problem {
        status: 503,
        title: "Service Unavailable".into(),
        ..problem(error)
    })?;
    let role = match (credentials(&parts.headers), shared.engine.requires_password()) {
        (None, true) => return Err(Problem::new(401, "Give a role and its password, by HTTP Basic.")),
        (None, false) => Role::ADMIN.into(),
        (Some((role, _)), false) => role,
        (Some((role, password)), true) => {
            let engine = shared.engine.clone();
            let check = move || match engine.check_password(&role, &password) {
                Ok(()) => Ok(role),
                Err(error) => Err(error).inspect_err(|_| tracing::warn!(?role, "a login failed")),
            };
            spawn_blocking(check).await.map_err(problem)?
        }
    };
    let body = tokio::time::timeout(GREETING, to_bytes(body, LONGEST_BODY)).await;
    let body = body.map_err(|_| Problem::new(408, "The request's body did not come in time."))?;
    let body = body.map_err(|_| Problem::new(413, "The request's body is cut short, or longer than 2 MB."))?;
    if !parts.uri.path().trim_start_matches("/api/v1").starts_with("/queries") {
        shared.engine.refresh_statuses().await;
    }
    let caller = Caller { shared, role };
    parts.extensions.insert(Arc::new(caller.clone()) as Arc<dyn Projections>);
    parts.extensions.insert(caller);
    Ok(Request::from_parts(parts, Body::from(body)))
}

fn credentials(headers: &HeaderMap) -> Option<(String, String)> {
    let (_, encoded) =
        text(headers, "authorization")?.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    decoded.split_once(':').map(|(role, password)| (role.into(), password.into()))
}
