//! The REST routes for projections, each with its part of the OpenAPI document.

use std::sync::Arc;

use axum::extract::Path;
use axum::extract::rejection::{JsonRejection, PathRejection, QueryRejection};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::api::{ExplainRequest, ProjectionPatch};
use crate::{Action, Explanation, NewProjection, Problem, ProjectionStatus, Projections, Sample};

type EngineExtension = Extension<Arc<dyn Projections>>;
type NamePath = Result<Path<String>, PathRejection>;
type JsonBody<T> = Result<Json<T>, JsonRejection>;
type JsonReply<T> = Result<Json<T>, Problem>;

/// Each request must carry its caller's `Arc<dyn Projections>` as an extension.
pub fn router() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(list_projections, create_projection))
        .routes(routes!(show_projection, change_projection, drop_projection))
        .routes(routes!(suspend))
        .routes(routes!(resume))
        .routes(routes!(refresh))
        .routes(routes!(rebuild))
        .routes(routes!(history))
        .routes(routes!(explain))
}

/// List the projections
#[utoipa::path(get, path = "/projections", responses((status = 200, body = [ProjectionStatus])))]
async fn list_projections(engine: EngineExtension) -> JsonReply<Vec<ProjectionStatus>> {
    engine.list().await.map(Json)
}

/// Create a projection, which then backfills
#[utoipa::path(post, path = "/projections", request_body = NewProjection, responses((status = 201, body = ProjectionStatus)))]
async fn create_projection(
    engine: EngineExtension,
    body: JsonBody<NewProjection>,
) -> Result<(StatusCode, Json<ProjectionStatus>), Problem> {
    Ok((StatusCode::CREATED, Json(engine.create(body?.0).await?)))
}

/// Show a projection
#[utoipa::path(get, path = "/projections/{name}", params(("name" = String, Path)), responses((status = 200, body = ProjectionStatus)))]
async fn show_projection(engine: EngineExtension, name: NamePath) -> JsonReply<ProjectionStatus> {
    engine.get(&name?).await.map(Json)
}

/// Change a projection's options
#[utoipa::path(patch, path = "/projections/{name}", params(("name" = String, Path)), request_body = ProjectionPatch,
    responses((status = 200, body = ProjectionStatus)))]
async fn change_projection(
    engine: EngineExtension,
    name: NamePath,
    body: JsonBody<ProjectionPatch>,
) -> JsonReply<ProjectionStatus> {
    engine.change(&name?, body?.0.options).await.map(Json)
}

/// Drop a projection
#[utoipa::path(delete, path = "/projections/{name}", params(("name" = String, Path)), responses((status = 204)))]
async fn drop_projection(engine: EngineExtension, name: NamePath) -> Result<StatusCode, Problem> {
    engine.remove(&name?).await.map(|()| StatusCode::NO_CONTENT)
}

macro_rules! action {
    ($(#[doc = $doc:literal] $handler:ident $path:literal $action:ident)*) => {$(
        #[doc = $doc]
        #[utoipa::path(post, path = $path, params(("name" = String, Path)), responses((status = 200, body = ProjectionStatus)))]
        async fn $handler(engine: EngineExtension, name: NamePath) -> JsonReply<ProjectionStatus> {
            engine.act(&name?, Action::$action).await.map(Json)
        }
    )*};
}

action! {
    /// Stop a projection's upkeep
    suspend "/projections/{name}/suspend" Suspend
    /// Start its upkeep again
    resume "/projections/{name}/resume" Resume
    /// Wait until it covers what its table holds now
    refresh "/projections/{name}/refresh" Refresh
    /// Backfill it anew
    rebuild "/projections/{name}/rebuild" Rebuild
}

/// Its lag and hits, every 10 seconds of the last hour
#[utoipa::path(get, path = "/projections/{name}/history", params(("name" = String, Path)), responses((status = 200, body = [Sample])))]
async fn history(engine: EngineExtension, name: NamePath) -> JsonReply<Vec<Sample>> {
    engine.history(&name?).await.map(Json)
}

/// The rows of EXPLAIN REWRITE
#[utoipa::path(post, path = "/explain", request_body = ExplainRequest, responses((status = 200, body = [Explanation])))]
async fn explain(engine: EngineExtension, body: JsonBody<ExplainRequest>) -> JsonReply<Vec<Explanation>> {
    let ExplainRequest { sql, settings } = body?.0;
    engine.explain(&sql, settings).await.map(Json)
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

impl From<QueryRejection> for Problem {
    fn from(rejection: QueryRejection) -> Self {
        Self::new(400, rejection.body_text())
    }
}
