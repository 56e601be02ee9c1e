//! `projections.auto`.

use hopgate_sql_tests::{Client, Deployment, eventually};

use crate::advice::site;
use crate::jobs::until;
use crate::{BINARY, complaint};

const ON: &str = "ALTER TABLE views SET ('projections.auto' = 'true')";
const BY_SITE: &str = "SELECT site, SUM(bytes) FROM views GROUP BY site ORDER BY site";
const DECIDED: &str = "SELECT action FROM sys.projection_decisions";

/// Asks a query until a projection answers it, always with the same rows. Returns that projection.
async fn until_it_hits(client: &Client, query: &str) -> String {
    let (rows, last) = (
        client.run(query).await,
        "SELECT projection FROM sys.queries WHERE reason IS NOT NULL ORDER BY id DESC LIMIT 1",
    );
    eventually("a projection answers", async || {
        assert_eq!(client.run(query).await, rows);
        assert!(client.notices().is_empty());
        client.run(last).await != "NULL"
    })
    .await;
    client.run(last).await
}

#[tokio::test]
async fn a_dashboard_gets_projections_with_no_setting_of_its_own() {
    let (mut server, admin) = site().await;
    let dashboard = server.log_in("grafana", "").await.unwrap();
    assert_eq!(dashboard.state(ON).await, "42501");
    assert!(
        complaint(&admin, "ALTER TABLE views SET ('projections.auto.budget' = '25')").await.contains("such as '25%'")
    );
    admin.run(&format!("CREATE PROJECTION mine AS SELECT MIN(id) FROM views; {ON}")).await;
    assert_eq!(until_it_hits(&dashboard, BY_SITE).await, "views_automatic_1");
    let refused = format!("SET 'table.optimizer.materialization-enabled' = 'false'; EXPLAIN REWRITE {BY_SITE}");
    assert!(admin.run(&refused).await.contains("disabled"));

    // Neither a projection nor a decision shows what a role has asked.
    until_it_hits(&dashboard, "SELECT MAX(millis) FILTER (WHERE site = 'hush') FROM views").await;
    until_it_hits(&dashboard, "SELECT starts_with(device.os, 'hush'), MIN(bytes) FROM views GROUP BY 1").await;
    assert!(
        !admin.run("SELECT sql FROM sys.projections; SELECT * FROM sys.projection_decisions").await.contains("hush")
    );
    assert_eq!(dashboard.run(DECIDED).await, "");

    server.restart();
    let admin = server.connect().await;
    assert_eq!(admin.run(DECIDED).await, "create\ncreate\ncreate");
    let decisions = reqwest::get(format!("{}/api/v1/decisions", server.http)).await.unwrap().text().await.unwrap();
    assert!(decisions.contains("views_automatic_2"), "{decisions}");
    // One that a person has changed stays, like one that a person has made.
    admin
        .run("ALTER PROJECTION views_automatic_1 SET ('max-lag' = '1 h'); ALTER TABLE views RESET ('projections.auto')")
        .await;
    until(&admin, "SELECT name, automatic FROM sys.projections ORDER BY name", "mine f\nviews_automatic_1 f").await;
}

#[tokio::test]
async fn one_that_stops_paying_is_retired_and_one_that_is_dropped_stays_away() {
    let (_server, client) = site().await;
    client.run(&format!("{ON}; ALTER TABLE views SET ('projections.auto.trial' = '2 s')")).await;
    until_it_hits(&client, BY_SITE).await;
    until(
        &client,
        "SELECT reason FROM sys.projection_decisions WHERE action = 'retire'",
        "It has answered no query in 2 s.",
    )
    .await;
    client.run("ALTER TABLE views RESET ('projections.auto.trial')").await;
    let name = until_it_hits(&client, BY_SITE).await;
    client.run(&format!("DROP PROJECTION {name}; {}", format!("{BY_SITE};").repeat(5))).await;
    // A later query is decided on, so the earlier one has been passed over.
    until_it_hits(&client, "SELECT status, MAX(id) FROM views GROUP BY status ORDER BY status").await;
    assert_eq!(client.run("SELECT COUNT(*) FROM sys.projections WHERE sql LIKE '%site%'").await, "0");
}

#[tokio::test]
async fn they_keep_to_the_budget_and_give_way_to_changes() {
    let (_server, client) = site().await;
    client.run(ON).await;
    until_it_hits(&client, BY_SITE).await;
    client.run("ALTER TABLE views SET ('projections.auto.budget' = '0.1 KB')").await;
    until(&client, "SELECT COUNT(*) FROM sys.projection_decisions WHERE reason LIKE '%the budget is 0.1 kB%'", "1")
        .await;
    client.run("ALTER TABLE views RESET ('projections.auto.budget'); DROP VIEW errors").await;
    for (key, change) in [
        ("status", "ALTER TABLE views ALTER status TYPE BIGINT"),
        ("visitor", "ALTER TABLE views DROP visitor"),
        ("millis", "DROP TABLE views"),
    ] {
        until_it_hits(&client, &format!("SELECT {key}, COUNT(*) FROM views GROUP BY 1 ORDER BY 1")).await;
        assert_eq!(client.run(&format!("{change}; SELECT COUNT(*) FROM sys.projections")).await, "0");
    }
}

#[tokio::test]
async fn they_give_way_to_a_conversion() {
    let (_server, client) = site().await;
    client
        .run(
            "CREATE TABLE daily (id BIGINT, site STRING, dt STRING) PARTITIONED BY (dt)
             WITH ('projections.auto' = 'true', 'projections.auto.budget' = '1 MB');
             INSERT INTO daily SELECT id / 2, site, '2022-08-0' || (1 + id % 2) FROM views",
        )
        .await;
    let query = "SELECT site, COUNT(*) FROM daily GROUP BY 1 ORDER BY 1";
    until_it_hits(&client, query).await;
    client.run("ALTER TABLE daily SET ('layout' = 'zipper', 'zipper.key' = 'id')").await;
    assert_eq!(client.run("SELECT COUNT(*) FROM sys.projections").await, "0");
    assert_eq!(client.run(query).await, "s0 15000\ns1 15000\ns2 15000\ns3 15000");
}

#[tokio::test]
async fn one_with_expired_slices_is_never_retired() {
    let (_server, client) = site().await;
    client.run(ON).await;
    let kept = until_it_hits(&client, "SELECT date_trunc('hour', ts), COUNT(*) FROM views GROUP BY 1 ORDER BY 1").await;
    client.run("ALTER TABLE views SET ('retention' = '2 h')").await;
    until(&client, "SELECT COUNT(*) < 60000 FROM views", "t").await;
    client.run(&format!("ALTER PROJECTION {kept} REFRESH")).await;
    until_it_hits(&client, "SELECT status, MAX(id) FROM views GROUP BY status ORDER BY status").await;
    client.run("ALTER TABLE views RESET ('projections.auto')").await;
    until(&client, "SELECT name FROM sys.projections", &kept).await;
}

#[tokio::test]
async fn the_manager_decides_for_all_gateways() {
    let deployment = Deployment::start(BINARY, &[]);
    let client = deployment.gateways[0].connect().await;
    client.run(&format!("CREATE TABLE views AS SELECT 's' || n % 3 AS site, n AS bytes FROM generate_series(1, 100000) AS s (n); {ON}")).await;
    client
        .run(&format!(
            "ALTER TABLE views SET ('projections.auto.budget' = '1 KB'); {}",
            format!("{BY_SITE};").repeat(3)
        ))
        .await;
    until(&client, DECIDED, "skip").await;
    client.run("ALTER TABLE views SET ('projections.auto.budget' = '1 MB')").await;
    until_it_hits(&client, BY_SITE).await;
    assert_eq!(deployment.gateways[1].connect().await.run(DECIDED).await, "skip\ncreate");
}
