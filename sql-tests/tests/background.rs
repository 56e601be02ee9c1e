//! Statements that run in the background, over REST.

use hopgate_sql_tests::eventually;
use reqwest::Method;
use serde_json::json;

use crate::rest::Http;
use crate::serve;
use crate::wire::{ENDLESS, until_endless_runs};

#[tokio::test]
async fn a_result_is_paged_until_it_is_dropped() {
    let server = serve();
    let api = Http::new(&server, "admin", "");
    api.run("CREATE TABLE t (n BIGINT)").await;
    assert_eq!(api.run("INSERT INTO t SELECT unnest(range(2500))").await["rows"], 2500);
    let query = api.run("SELECT n FROM t ORDER BY n").await;
    assert_eq!((&query["state"], &query["rows"]), (&json!("finished"), &json!(2500)));

    let (path, mut rows, mut next) = (format!("/queries/{}", query["id"]), Vec::new(), json!(0));
    while !next.is_null() {
        let (_, page) = api.get(&format!("{path}/rows?offset={next}&limit=700")).await;
        assert_eq!(page["columns"], json!([{"name": "n", "type": "BIGINT"}]));
        rows.extend(page["rows"].as_array().unwrap().clone());
        next = page["next_offset"].clone();
    }
    assert_eq!(rows, (0..2500).map(|n| json!([n])).collect::<Vec<_>>());
    assert_eq!(api.get(&format!("{path}/rows?offset={}", u64::MAX)).await.1["rows"], json!([]));
    assert_eq!(api.get(&format!("{path}/rows?limit=0")).await.0, 400);

    server.connect().await.run("CREATE USER ann").await;
    let ann = Http::new(&server, "ann", "");
    let (shown, rows) = (ann.get(&path).await.0, ann.get(&format!("{path}/rows")).await.0);
    assert_eq!([shown, rows, ann.send(Method::DELETE, &path, None).await.0], [404; 3]);
    assert_eq!(ann.run("SELECT n FROM t").await["problem"]["sqlstate"], "42501");
    assert_eq!(api.send(Method::DELETE, &path, None).await.0, 204);
    assert_eq!(api.get(&format!("{path}/rows")).await.0, 410);
}

#[tokio::test]
async fn values_are_json_under_the_querys_settings() {
    let server = serve();
    let api = Http::new(&server, "admin", "");
    let sql = "SELECT 1.50, CAST('NaN' AS DOUBLE), true, 'a\"', NULL, TIMESTAMP_LTZ '2022-08-01 04:00:00.5Z', ARRAY[1, NULL], MAP['k', ROW(1)]";
    let (status, query) = api.post("/queries", json!({"sql": sql, "settings": {"TimeZone": "Asia/Shanghai"}})).await;
    assert_eq!(status, 202);
    api.ended(&query).await;
    assert_eq!(
        api.get(&format!("/queries/{}/rows", query["id"])).await.1["rows"],
        json!([[1.5, "NaN", true, "a\"", null, "2022-08-01T12:00:00.5+08:00", [1, null], {"k": {"c0": 1}}]])
    );

    for body in [
        json!({"sql": "SELEC"}),
        json!({"sql": "SELECT 1; SELECT 2"}),
        json!({"sql": "BEGIN"}),
        json!({"sql": "SELECT 1", "settings": {"a": "b"}}),
    ] {
        assert_eq!(api.post("/queries", body.clone()).await.0, 400, "{body}");
    }
    assert_eq!(api.post("/queries", json!({"sql": "x".repeat(2 << 20)})).await.0, 413);
    let failed = api.run("SELECT 1 / 0").await;
    assert_eq!((&failed["state"], &failed["sqlstate"]), (&json!("failed"), &json!("22012")));
    assert_eq!(api.get(&format!("/queries/{}/rows", failed["id"])).await.0, 409);
}

#[tokio::test]
async fn a_query_waits_its_turn_and_can_be_cancelled() {
    let server = serve();
    let (client, api) = (server.connect().await, Http::new(&server, "ann", ""));
    client.run("CREATE USER ann QUERY LIMIT 1 QUEUE LIMIT 1").await;
    let start = async || api.post("/queries", json!({"sql": ENDLESS})).await;
    let path = |query: &serde_json::Value| format!("/queries/{}", query["id"]);
    let (_, running) = start().await;
    eventually("it has its turn", async || api.get(&path(&running)).await.1["plan"] == "general").await;
    let (_, waiting) = start().await;
    eventually("the second waits", async || api.get(&path(&waiting)).await.1["state"] == "queued").await;
    assert_eq!([start().await.0, api.get(&format!("{}/rows", path(&running))).await.0], [429, 409]);
    for query in [waiting, running] {
        api.send(Method::DELETE, &path(&query), None).await;
        assert_eq!(api.ended(&query).await["state"], "cancelled");
    }

    let (admin, watcher) = (Http::new(&server, "admin", ""), server.connect().await);
    let cancel = async {
        until_endless_runs(&watcher).await;
        let id = watcher.run("SELECT id FROM sys.queries WHERE state = 'running' AND sql LIKE 'WITH%'").await;
        admin.send(Method::DELETE, &format!("/queries/{id}"), None).await.0
    };
    assert_eq!(tokio::join!(client.state(ENDLESS), cancel), ("57014".into(), 204));
}
