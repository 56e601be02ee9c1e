//! The routes that run a statement in the background, watch it, cancel it, and page through its rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::rejection::{JsonRejection, PathRejection, QueryRejection};
use axum::extract::{self, Path};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use hopgate_exec::spawn_blocking;
use hopgate_executor::{QueryHandle, Session};
use hopgate_manager::{Problem, QueryStatus};
use hopgate_types::{SqlState, type_name};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::background::BackgroundTasks;
use super::guard::Caller;
use super::problem;

type TasksExtension = Extension<Arc<BackgroundTasks>>;
type QueryIdPath = Result<Path<u64>, PathRejection>;

pub(super) fn router() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(list_queries, start_query))
        .routes(routes!(show_query, cancel_query))
        .routes(routes!(rows))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewQuery {
    /// One statement.
    sql: String,
    /// As SET takes them. They win over the role's.
    #[serde(default)]
    settings: BTreeMap<String, String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Query)]
struct QueryResource {
    #[serde(flatten)]
    status: QueryStatus,
    /// What psql would have printed beside the result, once a background query has ended.
    notices: Vec<String>,
    /// Why a background query has failed, with a hint.
    problem: Option<Problem>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Paging {
    /// The first row, from 0.
    offset: Option<u64>,
    /// 1,000 unless given. A page of large rows has fewer.
    #[param(minimum = 1, maximum = 100_000)]
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Page)]
struct RowsPage {
    columns: Vec<ColumnResource>,
    #[schema(value_type = Vec<Vec<Value>>)]
    rows: Vec<Box<RawValue>>,
    /// Where the next page begins, if there is one.
    next_offset: Option<u64>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Column)]
struct ColumnResource {
    pub name: String,
    r#type: String,
}

/// Corrects a logged status from its background task. The log marks a statement as finished a moment before its commit,
/// or its result, is on disk.
fn settled(mut status: QueryStatus, tasks: &BackgroundTasks) -> QueryResource {
    let task = tasks.get(status.id as u64);
    let end = task.as_ref().and_then(|task| task.end.get());
    let error = end.and_then(|end| end.outcome.as_ref().err());
    if task.is_some() && end.is_none() && status.state != "queued" {
        status.state = "running".into();
    } else if let Some(error) = error {
        let is_cancelled = matches!(error.state, SqlState::QueryCanceled | SqlState::AdminShutdown);
        status.state = if is_cancelled { "cancelled" } else { "failed" }.into();
        (status.error, status.sqlstate) = (Some(error.message.clone()), Some(error.state.code().into()));
    }
    let notices = end.iter().flat_map(|end| &end.notices);
    let notices = notices.map(|it| [&it.message].into_iter().chain(&it.detail).cloned().collect::<Vec<_>>().join(". "));
    QueryResource { status, notices: notices.collect(), problem: error.cloned().map(problem) }
}

/// Looks up a query. One that the role may not see gives a 404, as if it did not exist.
fn find(session: &Session, tasks: &BackgroundTasks, id: u64) -> Result<(QueryHandle, QueryResource), Problem> {
    let query = tasks.get(id).map(|task| task.query.clone()).or_else(|| session.find_query(id));
    let found = query.and_then(|query| Some((session.query_status(&query)?, query)));
    let (status, query) = found.ok_or_else(|| Problem::new(404, format!("query {id} does not exist")))?;
    Ok((query, settled(status, tasks)))
}

/// The rows of sys.queries
#[utoipa::path(get, path = "/queries", responses((status = 200, body = [QueryStatus])))]
async fn list_queries(caller: Extension<Caller>, tasks: TasksExtension) -> Result<Json<Vec<QueryStatus>>, Problem> {
    Ok(Json(caller.session()?.queries().into_iter().map(|status| settled(status, &tasks).status).collect()))
}

/// Start a statement in the background
#[utoipa::path(post, path = "/queries", request_body = NewQuery, responses((status = 202, body = QueryResource)))]
async fn start_query(
    caller: Extension<Caller>,
    tasks: TasksExtension,
    body: Result<Json<NewQuery>, JsonRejection>,
) -> Result<impl IntoResponse, Problem> {
    let NewQuery { sql, settings } = body?.0;
    let session = caller.session_with(settings.into_iter().collect())?;
    let statements = crate::wire::read(&sql).inspect_err(|error| session.refuse(&sql, error));
    let Ok([parsed]) = <[_; 1]>::try_from(statements.map_err(problem)?) else {
        return Err(problem(SqlState::SyntaxError.error("expected one statement")));
    };
    let task = tasks.submit(session, parsed, &caller.shared).map_err(problem)?;
    let (query, status) = find(&caller.session()?, &tasks, task.query.id())?;
    Ok((StatusCode::ACCEPTED, [(header::LOCATION, format!("/api/v1/queries/{}", query.id()))], Json(status)))
}

/// Show how a statement is doing
#[utoipa::path(get, path = "/queries/{id}", params(("id" = u64, Path)), responses((status = 200, body = QueryResource)))]
async fn show_query(
    caller: Extension<Caller>,
    tasks: TasksExtension,
    id: QueryIdPath,
) -> Result<Json<QueryResource>, Problem> {
    Ok(Json(find(&caller.session()?, &tasks, *id?)?.1))
}

/// Cancel a statement, also one of a connection, or drop the rows of one that has ended
#[utoipa::path(delete, path = "/queries/{id}", params(("id" = u64, Path)), responses((status = 204)))]
async fn cancel_query(
    caller: Extension<Caller>,
    tasks: TasksExtension,
    id: QueryIdPath,
) -> Result<StatusCode, Problem> {
    let session = caller.session()?;
    let (query, _) = find(&session, &tasks, *id?)?;
    tasks.forget(query.id());
    session.cancel_query(&query);
    Ok(StatusCode::NO_CONTENT)
}

/// A page of the rows of a background query that has finished
#[utoipa::path(get, path = "/queries/{id}/rows", params(("id" = u64, Path), Paging), responses((status = 200, body = RowsPage)))]
async fn rows(
    caller: Extension<Caller>,
    tasks: TasksExtension,
    id: QueryIdPath,
    paging: Result<extract::Query<Paging>, QueryRejection>,
) -> Result<Json<RowsPage>, Problem> {
    let (Paging { offset, limit }, id) = (paging?.0, *id?);
    let (offset, limit) = (offset.unwrap_or(0), limit.unwrap_or(1000));
    if !(1..=100_000).contains(&limit) {
        return Err(Problem::new(400, "The limit is from 1 to 100000."));
    }
    let (_, query) = find(&caller.session()?, &tasks, id)?;
    let task = tasks
        .get(id)
        .ok_or_else(|| Problem::new(410, "The query's rows are no longer kept, or went to a connection."))?;
    let page = spawn_blocking(move || {
        let Some(Ok((columns, spool))) = task.end.get().map(|end| &end.outcome) else { return Ok(None) };
        let rows = spool.as_ref().map_or(Ok(Vec::new()), |spool| spool.page(offset, limit))?;
        let next_offset =
            spool.as_ref().and_then(|spool| Some(offset + rows.len() as u64).filter(|next| *next < spool.rows));
        let columns =
            columns.iter().map(|it| ColumnResource { name: it.name.clone(), r#type: type_name(&it.data_type) });
        Ok(Some(RowsPage { columns: columns.collect(), rows, next_offset }))
    });
    page.await.map_err(problem)?.map(Json).ok_or_else(|| match query.problem {
        Some(why) => Problem {
            sqlstate: why.sqlstate,
            hint: why.hint,
            ..Problem::new(409, format!("The query has no rows: {}", why.detail))
        },
        None => Problem::new(409, "The query has not finished."),
    })
}
