//! The HTTP port: its routes, and the OpenAPI document that is made from them.
//!
//! Start at `router`. `guard` checks each request's origin and password. `queries`, `background` and `spool` run
//! statements in the background, `projections` serves the manager's routes, and `console` serves the web console.

mod background;
mod backup;
mod console;
mod guard;
mod projections;
mod queries;
mod spool;

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::http::header;
use axum::{Extension, Json, Router, middleware};
use hopgate_exec::spawn_blocking;
use hopgate_manager::{Advice, AutomaticDecision, ConnectionStatus, JobStatus, Problem, RoleIdentity, TableStatus};
use hopgate_types::{SqlError, SqlState};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa::{OpenApi, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub(crate) use background::MOST_UNDER_WAY;

use crate::listener::{GREETING, ServerContext, Socket};
use background::BackgroundTasks;
use guard::Caller;

pub(crate) const METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const MOST_SOCKETS: usize = 1000;

pub(crate) async fn serve(listener: TcpListener, shared: ServerContext) {
    let background = Arc::new(BackgroundTasks::default());
    shared.tasks.spawn(shared.stopping.clone().run_until_cancelled_owned(background.clone().expire()));
    let routes = router(&shared).layer(Extension(background));
    shared.accept(listener, MOST_SOCKETS, move |socket, _, shared| connection(socket, shared, routes.clone())).await;
}

async fn connection(socket: TcpStream, shared: ServerContext, routes: Router) {
    let serving = async {
        let socket: Box<dyn Socket> = match &shared.tls {
            Some(tls) => Box::new(tokio::time::timeout(GREETING, tls.acceptor.accept(socket)).await.ok()?.ok()?),
            None => Box::new(socket),
        };
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(GREETING);
        http.serve_connection(TokioIo::new(socket), TowerToHyperService::new(routes)).await.ok()
    };
    shared.stopping.run_until_cancelled(serving).await;
}

/// Projections, queries and the system tables. Errors are RFC 9457 problem details.
#[derive(OpenApi)]
#[openapi(info(title = "Hopgate"), components(schemas(Problem)))]
struct Api;

fn router(shared: &ServerContext) -> Router {
    let api = hopgate_manager::router()
        .merge(queries::router())
        .merge(backup::router())
        .routes(routes!(list_tables))
        .routes(routes!(list_jobs))
        .routes(routes!(list_connections))
        .routes(routes!(list_advice))
        .routes(routes!(list_decisions))
        .routes(routes!(show_identity));
    let guarded = OpenApiRouter::new().nest("/api/v1", api).routes(routes!(metrics));
    let guarded = guarded.route_layer(middleware::from_fn_with_state(shared.clone(), guard::authenticate));
    let (routes, mut document) =
        OpenApiRouter::with_openapi(Api::openapi()).merge(guarded).routes(routes!(health)).split_for_parts();

    let basic = SecurityScheme::Http(Http::new(HttpAuthScheme::Basic));
    document.components.get_or_insert_default().add_security_scheme("basic", basic);
    let problem = Content::new(Some(Ref::from_schema_name(Problem::name())));
    let failure =
        ResponseBuilder::new().description("What went wrong").content("application/problem+json", problem).build();
    for (_, path) in document.paths.paths.iter_mut().filter(|(path, _)| *path != "/health") {
        for operation in [&mut path.get, &mut path.post, &mut path.patch, &mut path.delete].into_iter().flatten() {
            operation.responses.responses.insert("default".into(), failure.clone().into());
            operation.security = Some(vec![SecurityRequirement::new("basic", [""; 0]), SecurityRequirement::default()]);
        }
    }
    let document = bytes::Bytes::from(document.to_json().unwrap_or_default());
    routes
        .merge(console::router())
        .merge(shared.engine.service().map(|it| it.router()).unwrap_or_default())
        .route(
            "/openapi.json",
            axum::routing::get(async move || ([(header::CONTENT_TYPE, "application/json")], document)),
        )
        .fallback(async || Problem::new(404, "There is no such route. /openapi.json lists them."))
        .method_not_allowed_fallback(async || {
            Problem::new(405, "The route has no such method. /openapi.json lists them.")
        })
        .layer(DefaultBodyLimit::disable())
        .layer(middleware::from_fn_with_state(shared.clone(), guard::check_origin))
}

fn problem(error: SqlError) -> Problem {
    let status = match error.state {
        SqlState::InvalidPassword | SqlState::InvalidAuthorizationSpecification => 401,
        SqlState::InsufficientPrivilege => 403,
        SqlState::DuplicateTable | SqlState::DependentObjectsStillExist | SqlState::ObjectNotInPrerequisiteState => 409,
        SqlState::ConfigurationLimitExceeded => 429,
        SqlState::InternalError | SqlState::IoError | SqlState::DataCorrupted | SqlState::DiskFull => 500,
        SqlState::AdminShutdown | SqlState::OutOfMemory => 503,
        _ => 400,
    };
    let detail = error.detail.map_or_else(|| error.message.clone(), |detail| format!("{}. {detail}", error.message));
    Problem { sqlstate: Some(error.state.code().into()), hint: error.hint, ..Problem::new(status, detail) }
}

/// Whether both ports serve. It needs no password.
#[utoipa::path(get, path = "/health", responses((status = 200)))]
pub(crate) async fn health() -> Json<serde_json::Value> {
    Json(serde_json::json!({"status": "ok"}))
}

/// The rows of sys.tables
#[utoipa::path(get, path = "/tables", responses((status = 200, body = [TableStatus])))]
async fn list_tables(caller: Extension<Caller>) -> Result<Json<Vec<TableStatus>>, Problem> {
    Ok(Json(caller.session()?.tables()))
}

/// The rows of sys.jobs
#[utoipa::path(get, path = "/jobs", responses((status = 200, body = [JobStatus])))]
async fn list_jobs(caller: Extension<Caller>) -> Result<Json<Vec<JobStatus>>, Problem> {
    Ok(Json(caller.session()?.jobs()))
}

/// The rows of sys.projection_advice
#[utoipa::path(get, path = "/advice", responses((status = 200, body = [Advice])))]
async fn list_advice(caller: Extension<Caller>) -> Result<Json<Vec<Advice>>, Problem> {
    let session = caller.session()?;
    spawn_blocking(move || session.advice().map(Json)).await.map_err(problem)
}

/// The rows of sys.projection_decisions
#[utoipa::path(get, path = "/decisions", responses((status = 200, body = [AutomaticDecision])))]
async fn list_decisions(caller: Extension<Caller>) -> Result<Json<Vec<AutomaticDecision>>, Problem> {
    let session = caller.session()?;
    spawn_blocking(move || session.decisions().map(Json)).await.map_err(problem)
}

/// Who is logged in
#[utoipa::path(get, path = "/me", responses((status = 200, body = RoleIdentity)))]
async fn show_identity(caller: Extension<Caller>) -> Result<Json<RoleIdentity>, Problem> {
    Ok(Json(caller.session()?.identity()))
}

/// Figures for Prometheus
#[utoipa::path(get, path = "/metrics", responses((status = 200, body = String)))]
async fn metrics(caller: Extension<Caller>) -> Result<impl axum::response::IntoResponse, Problem> {
    let text = caller.session()?.metrics().map_err(problem)?;
    Ok(([(header::CONTENT_TYPE, METRICS)], text))
}

/// The rows of sys.connections
#[utoipa::path(get, path = "/connections", responses((status = 200, body = [ConnectionStatus])))]
async fn list_connections(caller: Extension<Caller>) -> Result<Json<Vec<ConnectionStatus>>, Problem> {
    Ok(Json(caller.session()?.connections()))
}
