//! The REST API, through its own client and through plain HTTP.

use std::collections::BTreeSet;

use hopgate_manager::{Action, Client, ClientError, NewProjection};
use hopgate_sql_tests::{Server, eventually};
use reqwest::Method;
use serde_json::Value;

use crate::{BY_SITE, EVENTS, serve};

fn http() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}

/// Calls the routes under `/api/v1` as one role.
pub(crate) struct Http {
    pub(crate) client: reqwest::Client,
    base: String,
    login: (String, String),
}

impl Http {
    pub(crate) fn new(server: &Server, role: &str, password: &str) -> Self {
        let trusted = std::fs::read(server.authority()).map(|pem| reqwest::Certificate::from_pem(&pem).unwrap());
        let client = reqwest::Client::builder().no_proxy().tls_certs_only(trusted).build().unwrap();
        Self { client, base: format!("{}/api/v1", server.http), login: (role.into(), password.into()) }
    }

    pub(crate) async fn send(&self, method: Method, path: &str, body: Option<Value>) -> (u16, Value) {
        let request =
            self.client.request(method, format!("{}{path}", self.base)).basic_auth(&self.login.0, Some(&self.login.1));
        let response = body.iter().fold(request, reqwest::RequestBuilder::json).send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap_or_default())
    }

    pub(crate) async fn get(&self, path: &str) -> (u16, Value) {
        self.send(Method::GET, path, None).await
    }

    pub(crate) async fn post(&self, path: &str, body: Value) -> (u16, Value) {
        self.send(Method::POST, path, Some(body)).await
    }

    /// The status of a background query, once it has ended.
    pub(crate) async fn ended(&self, query: &Value) -> Value {
        let status = async || self.get(&format!("/queries/{}", query["id"])).await.1;
        eventually("the query ends", async || !matches!(status().await["state"].as_str(), Some("queued" | "running")))
            .await;
        status().await
    }

    pub(crate) async fn run(&self, sql: &str) -> Value {
        self.ended(&self.post("/queries", serde_json::json!({"sql": sql})).await.1).await
    }
}

fn status<T: std::fmt::Debug>(outcome: Result<T, ClientError>) -> u16 {
    match outcome {
        Err(ClientError::Refused(problem)) => problem.status,
        other => panic!("{other:?}"),
    }
}

fn new(name: &str, sql: &str) -> NewProjection {
    NewProjection { name: name.into(), sql: sql.into(), options: [("max-lag".into(), "1 min".into())].into() }
}

#[tokio::test]
async fn a_projection_lives_its_whole_life_over_rest() {
    let mut server = serve();
    server
        .connect()
        .await
        .run(&format!("{EVENTS}; CREATE SCHEMA web; INSERT INTO events VALUES ('eu', 1, '2022-08-01 12:00:00')"))
        .await;
    let (api, name) = (Client::new(&server.http).unwrap(), "web.\"By/Site?\"");
    let created = api.create(&new(name, BY_SITE)).await.unwrap();
    assert_eq!(
        (created.schema_name.as_str(), created.name.as_str(), created.source.as_deref()),
        ("web", "By/Site?", Some("events"))
    );
    let fresh = api.act(name, Action::Refresh).await.unwrap();
    assert_eq!(
        (fresh.state.as_str(), fresh.watermark.as_deref(), fresh.lag_seconds),
        ("running", Some("2022-08-01 11:59:55.000"), Some(0.0))
    );

    let hinted = "SELECT /*+ OPTIONS('table.optimizer.materialization-enabled'='true') */ SUM(n) FROM events";
    let explained = api.explain(hinted).await.unwrap();
    assert_eq!((explained[0].projection.as_deref(), explained[0].reason.as_str()), (Some("web.By/Site?"), "used"));
    assert_eq!(server.connect().await.run(hinted).await, "1");
    assert_eq!(api.history(name).await.unwrap().last().unwrap().hits, 1);

    api.act(name, Action::Suspend).await.unwrap();
    api.change(name, [("max-lag".into(), None), ("retention".into(), Some("9999 d".into()))].into()).await.unwrap();
    server.restart();
    let api = Client::new(&server.http).unwrap();
    let listed = api.list().await.unwrap();
    assert_eq!(
        (listed[0].state.as_str(), &listed[0].options),
        ("suspended", &[("retention".into(), "9999 d".into())].into())
    );
    api.act(name, Action::Resume).await.unwrap();
    api.act(name, Action::Rebuild).await.unwrap();
    assert_eq!(api.act(name, Action::Refresh).await.unwrap().state, "running");
    api.remove(name).await.unwrap();
    assert_eq!(status(api.get(name).await), 404);
}

#[tokio::test]
async fn bad_requests_get_problem_details_and_change_nothing() {
    let server = serve();
    server.connect().await.run(EVENTS).await;
    let api = Client::new(&server.http).unwrap();
    api.create(&new("by_site", BY_SITE)).await.unwrap();
    assert_eq!(status(api.create(&new("BY_SITE", BY_SITE)).await), 409);
    for (name, sql) in [
        ("p", "SELEC"),
        ("p", "SELECT COUNT(*) FROM nowhere"),
        ("p", "SELECT * FROM events"),
        ("p", "SELECT COUNT(*) FROM events; DROP TABLE events CASCADE"),
        ("p; DROP TABLE events CASCADE", BY_SITE),
        ("", BY_SITE),
    ] {
        assert_eq!(status(api.create(&new(name, sql)).await), 400, "{name}: {sql}");
    }
    assert_eq!(status(api.change("by_site", [("max-lga".into(), Some("1 s".into()))].into()).await), 400);
    assert_eq!(status(api.remove("events").await), 404);

    let url = |path: &str| format!("{}{path}", server.http);
    for (request, status) in [
        (http().post(url("/api/v1/projections")).header("content-type", "application/json").body("{\"name\": 1}"), 400),
        (http().post(url("/api/v1/explain")).body("{}"), 415),
        (http().put(url("/api/v1/projections")), 405),
        (http().get(url("/api/v2")), 404),
        (http().post(url("/api/v1/projections/by_site/suspend")).header("origin", "http://example.com"), 403),
        (http().get(url("/api/v1/projections")).header("host", "example.com"), 403),
        (http().post(url("/api/v1/queries")).header("origin", "null"), 403),
        (http().get(url("/api/v1/queries")).header("sec-fetch-site", "cross-site"), 403),
    ] {
        let response = request.send().await.unwrap();
        assert_eq!(response.headers()["content-type"], "application/problem+json");
        assert_eq!(response.json::<Value>().await.unwrap()["status"], status);
    }
    assert_eq!(
        api.list().await.unwrap().iter().map(|it| (it.name.as_str(), it.state != "suspended")).collect::<Vec<_>>(),
        [("by_site", true)]
    );
}

#[tokio::test]
async fn every_documented_route_answers_as_documented() {
    let server = serve();
    let sql = server.connect().await;
    sql.run(&format!(
        "{EVENTS}; CREATE TABLE one (n INT); {}; INSERT INTO one SELECT 1; RESET ALL",
        crate::jobs::STREAMING
    ))
    .await;
    let document: Value =
        http().get(format!("{}/openapi.json", server.http)).send().await.unwrap().json().await.unwrap();
    sql.run(&format!(
        "CREATE TABLE tuned AS SELECT n FROM generate_series(1, 100000) AS s (n);
         ALTER TABLE tuned SET ('projections.auto' = 'true', 'projections.auto.budget' = '0%'); {}",
        "SELECT SUM(n) FROM tuned;".repeat(3)
    ))
    .await;
    crate::jobs::until(&sql, "SELECT action FROM sys.projection_decisions", "skip").await;
    let keyed = serde_json::json!({"sql": "SELECT 1", "key": "k"});
    http().post(format!("{}/api/v1/queries", server.http)).json(&keyed).send().await.unwrap();
    let mut operations = 0;
    for (path, item) in document["paths"].as_object().unwrap() {
        for (method, operation) in item.as_object().unwrap().iter().filter(|(key, _)| *key != "parameters") {
            sql.run(&format!("DROP PROJECTION IF EXISTS q; CREATE PROJECTION IF NOT EXISTS p AS {BY_SITE}; {BY_SITE}"))
                .await;
            let example = serde_json::json!({"name": "q", "sql": BY_SITE, "options": {}});
            let required =
                resolved(&document, &operation["requestBody"]["content"]["application/json"]["schema"])["required"]
                    .as_array();
            let body: Value = required
                .into_iter()
                .flatten()
                .map(|key| (key.as_str().unwrap(), example[key.as_str().unwrap()].clone()))
                .collect();
            let id = Http::new(&server, "admin", "").run("SELECT 1").await["id"].to_string();
            let url =
                format!("{}{}", server.http, path.replace("{name}", "p").replace("{id}", &id).replace("{key}", "k"));
            let response = http()
                .request(Method::from_bytes(method.to_uppercase().as_bytes()).unwrap(), url)
                .json(&body)
                .send()
                .await
                .unwrap();
            let promised = &operation["responses"][response.status().as_str()];
            assert!(promised.is_object(), "{method} {path} gave {}", response.status());

            let schema = &promised["content"]["application/json"]["schema"];
            if !schema.is_null() {
                let answer: Value = response.json().await.unwrap();
                let given: BTreeSet<_> =
                    answer.get(0).unwrap_or(&answer).as_object().unwrap().keys().cloned().collect();
                assert_eq!(given, fields(&document, schema.get("items").unwrap_or(schema)), "{method} {path}");
            }
            operations += 1;
        }
    }
    assert_eq!(operations, 26);
}

fn resolved<'a>(document: &'a Value, schema: &'a Value) -> &'a Value {
    schema["$ref"].as_str().map_or(schema, |reference| document.pointer(&reference[1..]).unwrap())
}

/// The names of the fields of an object of this schema.
fn fields(document: &Value, schema: &Value) -> BTreeSet<String> {
    let schema = resolved(document, schema);
    let own = schema["properties"].as_object().into_iter().flat_map(|it| it.keys().cloned());
    own.chain(schema["allOf"].as_array().into_iter().flatten().flat_map(|part| fields(document, part))).collect()
}
