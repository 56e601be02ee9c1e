//! The `hudi` connector, or what a build without it says.

use crate::{complaint, serve};

#[cfg(not(feature = "hudi"))]
#[tokio::test]
async fn a_build_without_it_says_how_to_get_it() {
    let server = serve();
    let told =
        complaint(&server.connect().await, "CREATE TABLE t (n INT) WITH ('connector' = 'hudi', 'path' = 't')").await;
    assert!(told.contains("--features hudi"), "{told}");
}

#[cfg(feature = "hudi")]
mod built {
    use super::{complaint, serve};
    use crate::database::Database;
    use crate::exact;
    use crate::jobs::until;

    const TYPES: [&str; 2] = ["COPY_ON_WRITE", "MERGE_ON_READ"];

    #[tokio::test]
    async fn both_kinds_take_upserts_and_projections() {
        let server = serve();
        let client = server.connect().await;
        for kind in TYPES {
            let (path, by_city) = (
                server.directory().join(format!("a {kind}")),
                "SELECT city, COUNT(*), SUM(price) FROM t GROUP BY city",
            );
            let table = |name: &str, columns: &str| {
                format!(
                    "CREATE TABLE {name} {columns} WITH ('connector' = 'hudi', 'path' = '{}', 'table.type' = '{kind}')",
                    path.display()
                )
            };
            let columns = "(id INT PRIMARY KEY NOT ENFORCED, price DECIMAL(5, 2), at TIMESTAMP(3), seen TIMESTAMP_LTZ(3), tags ARRAY<STRING>, city STRING)";
            client.run(&table("t", &format!("{columns} PARTITIONED BY (city)"))).await;
            assert!(complaint(&client, "SELECT * FROM t").await.contains("there is no Hudi table"));
            assert_eq!(
                client.run("INSERT INTO t SELECT 1, 1, NULL, NULL, NULL, 'x' WHERE false; SELECT * FROM t").await,
                ""
            );
            let first = "INSERT INTO t VALUES (1, 1, NULL, NULL, NULL, 'a'), (2, 2, NULL, NULL, NULL, 'a'), (3, 3, NULL, NULL, NULL, '../b'), (2, 2.5, NULL, NULL, NULL, 'a')";
            client
                .run(&format!("{first}; {first}; CREATE PROJECTION p AS {by_city}; ALTER PROJECTION p REFRESH"))
                .await;
            assert_eq!(exact(&client, &format!("{by_city} ORDER BY city")).await, "../b 1 3.00\na 2 3.50");
            client.run("INSERT INTO t VALUES (1, 9, '2022-08-01 10:00:00.5', '2022-08-01 10:00:00+02', ARRAY['x'], 'a'), (3, 4, NULL, NULL, NULL, NULL)").await;
            assert_eq!(
                client.run("SELECT * FROM t WHERE id = 1; SELECT COUNT(*) FROM t").await,
                "1 9.00 2022-08-01 10:00:00.5 2022-08-01 08:00:00+00 {x} a\n3"
            );
            client.run("ALTER PROJECTION p REFRESH").await;
            assert_eq!(exact(&client, &format!("{by_city} ORDER BY city")).await, "a 2 11.50\nNULL 1 4.00");
            let has_logs = std::fs::read_dir(path.join("city=a"))
                .unwrap()
                .any(|it| it.unwrap().file_name().to_string_lossy().contains(".log."));
            assert_eq!(has_logs, kind == "MERGE_ON_READ");

            client
                .run(&format!(
                    "{}; {}",
                    table("few", "(id BIGINT PRIMARY KEY NOT ENFORCED)"),
                    table(
                        "other",
                        &columns
                            .replace("PRIMARY KEY NOT ENFORCED", "")
                            .replace("city STRING", "city STRING PRIMARY KEY NOT ENFORCED")
                    )
                ))
                .await;
            assert_eq!(client.run("SELECT SUM(id) FROM few").await, "6");
            assert!(complaint(&client, "INSERT INTO few VALUES (1)").await.contains("\"price\" is on one side only"));
            assert!(complaint(&client, "INSERT INTO other SELECT * FROM t").await.contains("record key is (id)"));
            client.run("DROP TABLE t, few, other CASCADE").await;
        }
    }

    #[tokio::test]
    async fn a_cdc_job_keeps_both_kinds_through_crashes() {
        let (Some(database), mut server) = (Database::mariadb(), serve()) else { return };
        database.run("CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT INTO t SELECT seq, 0 FROM seq_1_to_100");
        let (mut client, columns) = (server.connect().await, "id INT PRIMARY KEY NOT ENFORCED, n INT");
        client
            .run(&format!(
                "{}; SET 'execution.checkpointing.interval' = '20 ms'",
                crate::cdc::source(&database, "t", columns, "")
            ))
            .await;
        for kind in TYPES {
            let options = format!(
                "'path' = '{}', 'table.type' = '{kind}', 'compaction.delta_commits' = '3'",
                server.directory().join(kind).display()
            );
            client.run(&format!("CREATE TABLE {kind} ({columns}) WITH ('connector' = 'hudi', {options}); INSERT INTO {kind} SELECT * FROM t_log")).await;
        }
        for round in 1..=8 {
            database.run(&format!(
                "UPDATE t SET n = n + 1 WHERE id % {round} = 0; DELETE FROM t WHERE id % 20 = {round};
                 UPDATE t SET id = -id WHERE id = 10 + {round}; INSERT INTO t VALUES ({round}, 7)"
            ));
            tokio::time::sleep(std::time::Duration::from_millis(round * 130)).await;
            server.kill();
            server.resume();
            client = server.connect().await;
        }
        for kind in TYPES {
            until(&client, &format!("SELECT * FROM {kind} ORDER BY id"), &database.run("SELECT * FROM t ORDER BY id"))
                .await;
        }
    }
}
