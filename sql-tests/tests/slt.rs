//! The sqllogictest files, each run straight through and again with a restart before every statement.

use hopgate_sql_tests::slt::{Restarts, run};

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
    conformance / rewrite,
    conformance / streaming,
    conformance / windows,
    slt / added_columns,
    slt / bad_input,
    slt / changes,
    slt / dashboards,
    slt / expressions,
    slt / floats,
    slt / functions,
    slt / headline,
    slt / keys,
    slt / matching,
    slt / nested,
    slt / partitions,
    slt / streams,
    slt / zipper,
}
