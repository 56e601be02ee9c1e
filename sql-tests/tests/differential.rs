//! A projection never changes an answer. `DIFFERENTIAL_QUERIES` and `DIFFERENTIAL_SEED` make the run longer or
//! different.

use crate::BINARY;
use crate::database::Database;

pub(crate) fn setting<T: std::str::FromStr<Err: std::fmt::Debug>>(name: &str, default: T) -> T {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[tokio::test]
async fn rewritten_rows_equal_naive_rows() {
    let tally = hopgate_sql_tests::differential::run(
        BINARY,
        &[],
        setting("DIFFERENTIAL_SEED", 1),
        setting("DIFFERENTIAL_QUERIES", 1400),
    )
    .await;
    println!("{tally:#?}");
    assert!(tally.rewritten * 10 >= tally.queries * 6, "too few queries were rewritten: {tally:?}");
    for plan in ["general", "compiled", "cached"] {
        assert!(tally.plans[plan] * 10 >= tally.rewritten, "too few plans were {plan}: {tally:?}");
    }
    assert!(tally.combined > 0, "no query read two projections: {tally:?}");
    assert!(tally.with_rows * 10 >= tally.rewritten * 7, "too many answers were empty: {tally:?}");
}

#[tokio::test]
async fn rows_from_projections_over_joins_equal_those_of_postgres() {
    let Some(postgres) = Database::postgres() else { return };
    let (seed, queries) = (setting("DIFFERENTIAL_SEED", 1), setting("DIFFERENTIAL_QUERIES", 1000));
    let tally = hopgate_sql_tests::differential::star::run(BINARY, postgres.port, seed, queries).await;
    println!("{tally:#?}");
    assert!(tally.rewritten * 10 >= tally.queries * 8, "too few queries were rewritten: {tally:?}");
    assert!(tally.with_rows * 10 >= tally.rewritten * 6, "too many answers were empty: {tally:?}");
    for plan in ["general", "compiled", "cached"] {
        assert!(tally.plans.contains_key(plan), "no plan was {plan}: {tally:?}");
    }
}

#[tokio::test]
async fn automatic_projections_change_no_answer() {
    let tally = hopgate_sql_tests::differential::run_automatic(BINARY, setting("DIFFERENTIAL_SEED", 1), 2).await;
    println!("{tally:#?}");
    assert!(tally.rewritten >= 20, "too few queries were rewritten: {tally:?}");
}
