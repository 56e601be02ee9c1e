//! The SQL in the README and the manual runs, page by page, against the demo.

use hopgate_sql_tests::Server;

use crate::housekeeping::files;
use crate::{BINARY, repository};

#[tokio::test]
async fn every_example_runs() {
    let server = Server::start(BINARY, &["demo"]);
    let mut examples = 0;
    for page in files(&repository("docs"), ".md").into_iter().chain([repository("README.md")]) {
        let (text, client) = (std::fs::read_to_string(page).unwrap(), server.connect().await);
        for block in text.split("```sql\n").skip(1) {
            client.run(block.split("```").next().unwrap()).await;
            examples += 1;
        }
    }
    assert!(examples >= 8, "only {examples} examples were found");
}
