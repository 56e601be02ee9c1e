//! The sqllogictest files, each run straight through and again with a restart before every statement.

use hopgate_sql_tests::slt::{Restarts, failures, run};

use crate::{repository, serve};

macro_rules! files {
    ($($folder:ident / $name:ident),* $(,)?) => {$(
        mod $name {
            use super::*;

            async fn check(restarts: Restarts) {
                let file = repository(concat!("sql-tests/", stringify!($folder), "/", stringify!($name), ".slt"));
                run(serve(), &file, &repository("sql-tests/conformance/data"), restarts).await;
            }

            #[tokio::test]
            async fn passes() {
                check(Restarts::Never).await;
            }

            #[tokio::test]
            async fn passes_across_restarts() {
                check(Restarts::Always).await;
            }
        }
    )*};
}

files! {
    conformance / dialect,
    conformance / flink_meanings,
    conformance / flink_scripts,
    conformance / postgres_meanings,
    conformance / rewrite,
    conformance / streaming,
    conformance / windows,
    slt / added_columns,
    slt / bad_input,
    slt / changes,
    slt / collection_functions,
    slt / dashboards,
    slt / date_patterns,
    slt / expressions,
    slt / floats,
    slt / functions,
    slt / headline,
    slt / joins,
    slt / keys,
    slt / matching,
    slt / math_functions,
    slt / measures,
    slt / nested,
    slt / partitions,
    slt / rewrites,
    slt / streams,
    slt / subqueries,
    slt / optimizer,
    slt / text_functions,
    slt / zipper,
}

/// The files that Flink has filled. Exactly the queries in `differences.txt` give something else.
#[tokio::test]
async fn functions_give_what_flink_gives() {
    let golden = repository("sql-tests/golden");
    let listed = std::fs::read_to_string(golden.join("differences.txt")).unwrap();
    let mut unmet: Vec<_> = listed.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    let (files, mut unlisted) = (crate::housekeeping::files(&golden, ".slt"), Vec::new());
    for file in files {
        for (sql, report) in failures(serve(), &file, &golden, Restarts::Never).await {
            match unmet.iter().position(|listed| *listed == sql) {
                Some(place) => drop(unmet.remove(place)),
                None => unlisted.push(report),
            }
        }
    }
    assert!(unlisted.is_empty(), "{}", unlisted.join("\n"));
    assert!(unmet.is_empty(), "these are listed, but do not differ: {unmet:#?}");
}
