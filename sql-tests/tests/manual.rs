//! The SQL in the README and the manual runs, page by page, against the demo.

use hopgate_sql_tests::Server;

use crate::housekeeping::files;
use crate::kafka::Broker;
use crate::{BINARY, repository, serve};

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
    assert_eq!(notices, ["projection \"by_minute\" was not used: missing_aggregate"]);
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
