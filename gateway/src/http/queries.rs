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
use hopgate_sql::{Parsed, Statement, is_tuning_setting};
use hopgate_types::{SqlError, SqlState, quote, type_name};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::background::{BackgroundTasks, TaskResult, check_runs_alone, is_temporary};
use super::guard::Caller;
use super::problem;

type TasksExtension = Extension<Arc<BackgroundTasks>>;
type QueryIdPath = Result<Path<u64>, PathRejection>;

pub(super) fn router() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(list_queries, start_query))
        .routes(routes!(show_query, cancel_query))
        .routes(routes!(rows))
        .routes(routes!(show_keyed_query))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewQuery {
    /// One statement, or with `statement` several.
    sql: String,
    /// As SET takes them. They win over the role's.
    #[serde(default)]
    settings: BTreeMap<String, String>,
    /// Which statement of a script to run, from 0. The script's SET, RESET and USE before it hold for it.
    statement: Option<usize>,
    /// A name of the client's choice. While the query is kept, another request with this key starts nothing new.
    key: Option<String>,
    /// A query stops after this many rows.
    max_rows: Option<u64>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Cancelling {
    /// Whether the rows and the outcome of a query that has ended are kept.
    #[serde(default)]
    keep: bool,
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
    /// Postgres's command tag, such as `INSERT 0 3`, once a background statement with no rows has finished.
    tag: Option<String>,
    /// Whether `max_rows` has left rows out.
    is_cut: bool,
    /// The number of statements in the script, and the settings that this one has. Only its start tells them.
    statements: Option<usize>,

    settings: Option<BTreeMap<String, String>>,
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
    let (tag, is_cut) = match end.map(|end| &end.outcome) {
        Some(Ok(TaskResult::Done(tag))) => (Some(tag.clone()), false),
        Some(Ok(TaskResult::Rows(_, spool))) => (None, spool.is_cut),
        _ => (None, false),
    };
    QueryResource {
        status,
        notices: notices.collect(),
        problem: error.cloned().map(problem),
        tag,
        is_cut,
        statements: None,
        settings: None,
    }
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

/// The settings that some statements leave, in the order in which they are to be applied.
fn settings_after(statements: &[Parsed], given: &BTreeMap<String, String>) -> Vec<(String, String)> {
    let mut own = Vec::<(String, String)>::new();
    for parsed in statements {
        match &parsed.statement {
            Statement::Set { key, value, .. } if !is_tuning_setting(key, value.as_deref()) => {
                own.retain(|(known, _)| !known.eq_ignore_ascii_case(key));
                own.extend(value.clone().map(|value| (key.clone(), value)));
            }
            Statement::Use(schema) => own.push(("search_path".into(), quote(schema))),
            Statement::ResetAll => own.clear(),
            _ => {}
        }
    }
    given.clone().into_iter().chain(own).collect()
}

/// Start a statement in the background
#[utoipa::path(post, path = "/queries", request_body = NewQuery, responses((status = 202, body = QueryResource)))]
async fn start_query(
    caller: Extension<Caller>,
    tasks: TasksExtension,
    body: Result<Json<NewQuery>, JsonRejection>,
) -> Result<impl IntoResponse, Problem> {
    let NewQuery { sql, settings, statement, key, max_rows } = body?.0;
    if key.as_ref().is_some_and(|it| it.len() > 100) {
        return Err(Problem::new(400, "A key has up to 100 bytes."));
    }
    let refuse = |error: &SqlError| _ = caller.session().inspect(|session| session.refuse(&sql, error));
    let mut script = crate::wire::read(&sql).inspect_err(refuse).map_err(problem)?;
    let (count, place) = (script.len(), statement.unwrap_or(0));
    if place >= count || statement.is_none() && count > 1 {
        let wanted = if statement.is_some() { "the script has no such statement" } else { "expected one statement" };
        return Err(problem(SqlState::SyntaxError.error(wanted)));
    }
    // None of a script is run if some of it cannot be.
    let sets = |it: &Statement| {
        statement.is_some()
            && matches!(it, Statement::Set { is_local: false, .. } | Statement::ResetAll | Statement::Use(_))
    };
    script
        .iter()
        .filter(|it| !sets(&it.statement))
        .try_for_each(|it| check_runs_alone(&it.statement))
        .map_err(problem)?;
    if statement.is_some() && script.iter().any(|it| is_temporary(&it.statement)) {
        return Err(problem(SqlError::unsupported(
            "a temporary object in a script, whose statements share no connection,",
        )));
    }
    let settings = settings_after(&script[..place], &settings);
    let task = tasks
        .submit(caller.session_with(settings.clone())?, script.swap_remove(place), (key, max_rows), &caller.shared)
        .map_err(problem)?;
    let (query, status) = find(&caller.session()?, &tasks, task.query.id())?;
    let status = QueryResource {
        statements: statement.map(|_| count),
        settings: statement.map(|_| settings.into_iter().collect()),
        ..status
    };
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

/// Show how the statement that was started with a key is doing
#[utoipa::path(get, path = "/keyed-queries/{key}", params(("key" = String, Path)), responses((status = 200, body = QueryResource)))]
async fn show_keyed_query(
    caller: Extension<Caller>,
    tasks: TasksExtension,
    key: Result<Path<String>, PathRejection>,
) -> Result<Json<QueryResource>, Problem> {
    let session = caller.session()?;
    let id = tasks.id_of(&session.settings().role, &key?).ok_or_else(|| Problem::new(404, "No query has this key."))?;
    Ok(Json(find(&session, &tasks, id)?.1))
}

/// Cancel a statement, also one of a connection, or drop the rows of one that has ended
#[utoipa::path(delete, path = "/queries/{id}", params(("id" = u64, Path), Cancelling), responses((status = 204)))]
async fn cancel_query(
    caller: Extension<Caller>,
    tasks: TasksExtension,
    id: QueryIdPath,
    options: Result<extract::Query<Cancelling>, QueryRejection>,
) -> Result<StatusCode, Problem> {
    let session = caller.session()?;
    let (query, _) = find(&session, &tasks, *id?)?;
    if !options?.keep {
        tasks.forget(query.id());
    }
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
        let (columns, spool) = match task.end.get().map(|end| &end.outcome) {
            Some(Ok(TaskResult::Rows(columns, spool))) => (&columns[..], Some(spool)),
            Some(Ok(TaskResult::Done(_))) => (&[][..], None),
            _ => return Ok(None),
        };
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
