//! The SQL in the README and the manual runs, page by page, against the demo. A `text` block needs its source.

use hopgate_sql_tests::Server;

use crate::database::Database;
use crate::housekeeping::files;
use crate::jobs::until;
use crate::kafka::Broker;
use crate::{BINARY, exact, repository, serve};

/// What a page's fences hold, each without its language.
fn blocks(page: &str) -> Vec<String> {
    let text = std::fs::read_to_string(repository(page)).unwrap();
    text.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap().1.to_owned()).collect()
}

#[tokio::test]
async fn every_example_runs() {
    let server = Server::start(BINARY, &["demo"]);
    let mut examples = 0;
    for page in files(&repository("docs"), ".md")
        .into_iter()
        .filter(|it| !it.ends_with("tutorial.md"))
        .chain([repository("README.md")])
    {
        let (text, client) = (std::fs::read_to_string(page).unwrap(), server.connect().await);
        for block in text.split("```sql\n").skip(1) {
            client.run(block.split("```").next().unwrap()).await;
            examples += 1;
        }
    }
    assert!(examples >= 8, "only {examples} examples were found");
}

#[tokio::test]
async fn the_example_of_a_connector_keeps_a_projection() {
    let (broker, server) = (Broker::start(1), serve());
    broker.cluster.create_topic("clicks", 1, 1).unwrap();
    broker.send("clicks", [(0, r#"{"userInfo": {"country": "fr"}, "eventTime": 1659355261000}"#.into())]);
    let client = server.connect().await;
    let example = blocks("docs/connectors.md")[..2].concat();
    client.run(&example.replace("localhost:9092", &broker.cluster.bootstrap_servers())).await;
    client.run("ALTER PROJECTION by_country REFRESH").await;
    assert_eq!(exact(&client, "SELECT userInfo.country, COUNT(*) FROM clicks GROUP BY 1").await, "fr 1");
}

#[tokio::test]
async fn the_examples_of_capture_copy_a_table() {
    let (Some(database), server) = (Database::mariadb(), serve()) else { return };
    database.run("CREATE TABLE users (id BIGINT PRIMARY KEY, nickname TEXT); INSERT INTO users VALUES (1, 'ann')");
    database.run(
        "CREATE USER cdc IDENTIFIED BY 'secret'; GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO cdc",
    );
    let (client, place) = (server.connect().await, format!("'127.0.0.1', 'port' = '{}'", database.port));
    client.run(&blocks("docs/cdc.md").concat().replace("'localhost'", &place)).await;
    database.run("UPDATE users SET nickname = 'anna'");
    until(&client, "SELECT * FROM users_now", "1 anna").await;
    until(&client, "SELECT id, nickname FROM users$history WHERE end_date = '9999-12-31'", "1 anna").await;
}

/// Its comments are the rows that it promises.
#[tokio::test]
async fn the_tutorial_gives_its_rows() {
    let (broker, server) = (Broker::start(1), serve());
    broker.cluster.create_topic("views", 1, 1).unwrap();
    let (text, client) = (std::fs::read_to_string(repository("docs/tutorial.md")).unwrap(), server.connect().await);
    let mut notices = Vec::new();
    for block in text.replace("localhost:9092", &broker.cluster.bootstrap_servers()).split("```").skip(1).step_by(2) {
        match block.strip_prefix("sql\n") {
            Some(sql) => assert_eq!(
                client.run(sql).await,
                sql.lines().filter_map(|it| it.strip_prefix("-- ")).collect::<Vec<_>>().join("\n")
            ),
            None => broker.send("views", block.lines().filter(|it| it.starts_with('{')).map(|it| (0, it.into()))),
        }
        notices.extend(client.notices().iter().map(|it| it.message().to_owned()));
    }
    assert_eq!(
        notices,
        [
            "the functions and casts of this statement have Flink's meaning",
            "projection \"by_minute\" was not used: missing_aggregate"
        ]
    );
}

/// With `HOPGATE_REWRITE` set, it writes the page.
#[tokio::test]
async fn the_list_of_functions_is_the_catalog() {
    let server = serve();
    let (path, rows) =
        (repository("docs/functions.md"), server.connect().await.try_rows("SHOW FUNCTIONS").await.unwrap());
    let mut rows: Vec<Vec<String>> = rows.into_iter().map(|row| row.into_iter().flatten().collect()).collect();
    rows.sort_by(|left, right| left[3].cmp(&right[3]));
    let page = std::fs::read_to_string(&path).unwrap();
    let mut listed = page[..page.find("\n## ").unwrap_or(page.len())].to_owned();
    for family in rows.chunk_by(|left, right| left[3] == right[3]) {
        listed += &format!("\n## {}\n\n| name | meaning | arguments and result |\n|---|---|---|\n", family[0][3]);
        for row in family {
            listed += &format!("| `{}` | {} | {} |\n", row[0], row[1], row[2].replace('|', "\\|"));
        }
    }
    if std::env::var_os("HOPGATE_REWRITE").is_some() {
        std::fs::write(&path, &listed).unwrap();
    }
    assert!(page == listed, "docs/functions.md is out of date; run this test with HOPGATE_REWRITE=1");
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| {
        heading
            .trim_start_matches(['#', ' '])
            .to_lowercase()
            .replace(' ', "-")
            .replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', "")
    };
    for page in files(&repository("docs"), ".md").into_iter().chain([repository("README.md")]) {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in
            text.split("](").skip(1).map(|it| it.split(')').next().unwrap()).filter(|it| !it.starts_with("http"))
        {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = std::fs::read(if file.is_empty() { page.clone() } else { page.with_file_name(file) });
            let has_anchor = |text: Vec<u8>| {
                wanted.is_empty()
                    || String::from_utf8_lossy(&text).lines().any(|it| it.starts_with('#') && anchor(it) == wanted)
            };
            assert!(target.is_ok_and(has_anchor), "{link} in {page:?}");
        }
    }
}
