//! The REST routes. `openapi.json` describes them.

use std::sync::Arc;

use axum::extract::rejection::{JsonRejection, PathRejection};
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode, header, uri::Authority};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};

use crate::api::{Change, Explain};
use crate::{Action, Explanation, NewProjection, Problem, ProjectionStatus, Projections, Sample};

type Engine = State<Arc<dyn Projections>>;
type Name = Result<Path<String>, PathRejection>;
type Body<T> = Result<Json<T>, JsonRejection>;
type Answer<T> = Result<Json<T>, Problem>;

/// Every route of the HTTP port.
pub fn router(projections: Arc<dyn Projections>) -> Router {
    let mut routes = Router::new()
        .route("/health", get(async || Json(serde_json::json!({"status": "ok"}))))
        .route(
            "/openapi.json",
            get(async || ([(header::CONTENT_TYPE, "application/json")], include_str!("openapi.json"))),
        )
        .route("/api/v1/projections", get(list).post(create))
        .route("/api/v1/projections/{name}", get(show).patch(change).delete(remove))
        .route("/api/v1/projections/{name}/history", get(history))
        .route("/api/v1/explain", post(explain));
    for action in Action::ALL {
        let act = async move |engine: Engine, name: Name| engine.act(&name?, action).await.map(Json);
        routes = routes.route(&format!("/api/v1/projections/{{name}}/{}", action.word()), post(act));
    }
    routes
        .fallback(async || Problem::new(404, "There is no such route. /openapi.json lists them."))
        .method_not_allowed_fallback(async || {
            Problem::new(405, "The route has no such method. /openapi.json lists them.")
        })
        .layer(middleware::from_fn(local_only))
        .with_state(projections)
}

async fn list(engine: Engine) -> Answer<Vec<ProjectionStatus>> {
    engine.list().await.map(Json)
}

async fn create(engine: Engine, body: Body<NewProjection>) -> Result<(StatusCode, Json<ProjectionStatus>), Problem> {
    Ok((StatusCode::CREATED, Json(engine.create(body?.0).await?)))
}

async fn show(engine: Engine, name: Name) -> Answer<ProjectionStatus> {
    engine.get(&name?).await.map(Json)
}

async fn change(engine: Engine, name: Name, body: Body<Change>) -> Answer<ProjectionStatus> {
    engine.change(&name?, body?.0.options).await.map(Json)
}

async fn remove(engine: Engine, name: Name) -> Result<StatusCode, Problem> {
    engine.remove(&name?).await.map(|()| StatusCode::NO_CONTENT)
}

async fn history(engine: Engine, name: Name) -> Answer<Vec<Sample>> {
    engine.history(&name?).await.map(Json)
}

async fn explain(engine: Engine, body: Body<Explain>) -> Answer<Vec<Explanation>> {
    engine.explain(&body?.sql).await.map(Json)
}

/// The port asks for no password, so a page in a browser on this machine must not be able to use it.
async fn local_only(request: Request, next: Next) -> Result<Response, Problem> {
    match is_local(request.headers()) {
        true => Ok(next.run(request).await),
        false => Err(Problem::new(403, "Only requests to a loopback address, and from no other site, are served.")),
    }
}

fn is_local(headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).map(|value: &header::HeaderValue| value.to_str().unwrap_or_default());
    let is_loopback = |authority: &str| {
        authority.parse::<Authority>().is_ok_and(|it| {
            it.host() == "localhost"
                || it.host().trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
        })
    };
    let host = text(header::HOST);
    host.is_none_or(is_loopback)
        && text(header::ORIGIN).is_none_or(|origin| host.is_some() && origin.strip_prefix("http://") == host)
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        (status, [(header::CONTENT_TYPE, "application/problem+json")], Json(self)).into_response()
    }
}

impl From<JsonRejection> for Problem {
    fn from(rejection: JsonRejection) -> Self {
        let status = if rejection.status() == StatusCode::UNPROCESSABLE_ENTITY {
            StatusCode::BAD_REQUEST
        } else {
            rejection.status()
        };
        Self::new(status.as_u16(), rejection.body_text())
    }
}

impl From<PathRejection> for Problem {
    fn from(rejection: PathRejection) -> Self {
        Self::new(400, rejection.body_text())
    }
}
