//! Projections on a directory whose files come, change and go.

use hopgate_sql_tests::eventually;

use crate::files::{declare, put};
use crate::{BY_SITE, REQUIRED, complaint, exact, serve};

const COLUMNS: &str = "(site STRING, n BIGINT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND)";
const HOURLY: &str = "SELECT FLOOR(ts TO HOUR), SUM(n) FROM t GROUP BY 1";

#[tokio::test]
async fn random_changes_to_files_leave_every_answer_exact() {
    let mut server = serve();
    let (mut client, root, mut dice) =
        (server.connect().await, server.directory().join("in"), fastrand::Rng::with_seed(6));
    std::fs::create_dir(&root).unwrap();
    declare(&client, COLUMNS, &root, "'csv', 'source.monitor-interval' = '50 ms'").await;
    let (windows, total) = (BY_SITE.replace("TABLE events", "TABLE t"), "SELECT site, MAX(n) FROM t GROUP BY 1");
    client.run(&format!("CREATE PROJECTION p AS {windows}; CREATE PROJECTION q AS {total}")).await;
    client.run("ALTER PROJECTION p REFRESH; ALTER PROJECTION q REFRESH").await;
    for _ in 0..120 {
        let (file, hour, which) =
            (root.join(format!("{}.csv", dice.u8(..8))), dice.u8(..6), dice.choice(["p", "q"]).unwrap());
        match dice.u8(..12) {
            0..6 => {
                let row = |_| match dice.u8(..30) {
                    0 => "a,1,\n".into(),
                    1 => "b,2,2099-01-01 00:00:00\n".into(),
                    _ => {
                        format!("{},{},2022-08-01 0{hour}:{:02}:07\n", dice.char('a'..='c'), dice.u8(..), dice.u8(..60))
                    }
                };
                put(file, (0..hour * 4).map(row).collect::<String>());
            }
            6 | 7 => drop(std::fs::remove_file(file)),
            8 => {
                server.kill();
                server.resume();
                client = server.connect().await;
            }
            _ => {
                let order = dice.choice(["SUSPEND", "SUSPEND", "RESUME", "REFRESH", "REBUILD"]).unwrap();
                client.run(&format!("ALTER PROJECTION {which} {order}")).await;
            }
        }
        let ragged =
            format!("SELECT site, SUM(n) FROM t WHERE ts >= '2022-08-01 0{hour}:{:02}:00' GROUP BY 1", dice.u8(..60));
        for query in [&windows, HOURLY, &ragged, total] {
            exact(&client, &format!("{query} ORDER BY 1, 2")).await;
        }
    }
}

#[tokio::test]
async fn a_watched_directory_is_followed_and_only_its_tail_is_read() {
    let server = serve();
    let (client, root) = (server.connect().await, server.directory().join("in"));
    put(root.join("a.csv"), "eu,1,2022-08-01 01:00:00\n");
    declare(&client, COLUMNS, &root, "'csv', 'source.monitor-interval' = '50 ms'").await;
    client.run(&format!("CREATE PROJECTION p AS {HOURLY}")).await;
    put(root.join("b.csv"), "eu,2,2022-08-01 02:00:05\n");
    let health = async || client.run("SELECT state, watermark, lag_seconds FROM sys.projections").await;
    eventually("it has read both", async || health().await == "running 2022-08-01 02:00:00 0").await;

    client.run("ALTER PROJECTION p SUSPEND").await;
    put(root.join("c.csv"), "eu,4,2022-08-01 02:30:00\n");
    assert_eq!(exact(&client, &format!("{HOURLY} ORDER BY 1")).await, "2022-08-01 01:00:00 1\n2022-08-01 02:00:00 6");
    assert!(client.run(&format!("{REQUIRED}; EXPLAIN {HOURLY}")).await.contains("ExternalScanExec: files=1,"));
    let bounded = format!("SET 'table.optimizer.materialization.consistency' = 'bounded'; {HOURLY} ORDER BY 1");
    assert_eq!(client.run(&bounded).await, "2022-08-01 01:00:00 1\n2022-08-01 02:00:00 2");
    client.run("SET 'table.optimizer.materialization.max-lag' = '0 s'").await;
    assert!(complaint(&client, HOURLY).await.contains("lag_exceeded"));
}

#[tokio::test]
async fn a_bad_record_fails_the_projection_until_it_is_mended_or_skipped() {
    let server = serve();
    let (client, root) = (server.connect().await, server.directory().join("in"));
    // The projection has no use for the first column, so at first this record counts.
    put(root.join("a.csv"), "x,1,2022-08-01 01:00:00\n7,2,2022-08-01 01:00:00\n");
    declare(&client, "(site INT NOT NULL, n BIGINT, ts TIMESTAMP(3))", &root, "'csv'").await;
    client.run(&format!("CREATE PROJECTION p AS {HOURLY}; ALTER PROJECTION p REFRESH")).await;
    put(root.join("b.csv"), "7,4,2022-08-01 01:00:00\n7,eight,2022-08-01 01:00:00\n");
    for failing in ["ALTER PROJECTION p REFRESH", HOURLY] {
        assert!(complaint(&client, failing).await.contains("b.csv: line 2: column \"n\""));
    }
    assert_eq!(client.run("SELECT state, error LIKE '%b.csv: line 2%' FROM sys.projections").await, "failed t");

    put(root.join("b.csv"), "7,4,2022-08-01 01:00:00\n7,8,2022-08-01 01:00:00\n");
    client.run("ALTER PROJECTION p REFRESH; ALTER PROJECTION p SUSPEND").await;
    assert_eq!(exact(&client, HOURLY).await, "2022-08-01 01:00:00 15");
    client.run("ALTER TABLE t SET ('csv.ignore-parse-errors' = 'true')").await;
    assert_eq!(exact(&client, HOURLY).await, "2022-08-01 01:00:00 14");
    assert_eq!(client.run("ALTER PROJECTION p REFRESH; SELECT skipped FROM sys.projections").await, "1");
    assert_eq!(exact(&client, HOURLY).await, "2022-08-01 01:00:00 14");
}
