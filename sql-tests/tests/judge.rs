//! A statement means what Postgres says it means. `JUDGE_STATEMENTS` and `JUDGE_SEED` make the run longer or different.

use hopgate_sql_tests::judge::{Options, Verdict, run};

use crate::BINARY;
use crate::database::Database;
use crate::differential::setting;

#[test]
fn answers_equal_those_of_postgres() {
    let Some(postgres) = Database::postgres() else { return };
    let statements = setting("JUDGE_STATEMENTS", 1500);
    let tally = run(Options {
        binary: BINARY,
        postgres_port: postgres.port,
        seed: setting("JUDGE_SEED", 1),
        statements,
        servers: std::thread::available_parallelism().map_or(1, |cores| cores.get().min(4)),
    });
    println!("{tally}");
    if let Some(shortest) = tally.with_verdict(Verdict::Difference).first() {
        let (seed, report) = (shortest.seed, tally.report(Verdict::Difference, 5));
        let setup = tally.setups.get(&seed).map_or("", String::as_str);
        panic!("{report}The setup of seed {seed}, which has the shortest. JUDGE_SEED runs any other first.\n{setup}");
    }
    for (verdict, percent) in [(Verdict::Refusal, 2), (Verdict::Invalid, 1)] {
        assert!(tally.count(verdict) * 100 < tally.statements * percent, "too many:\n{}", tally.report(verdict, 10));
    }
    assert!(tally.uncalled.is_empty(), "these functions need a line in src/judge/templates: {:?}", tally.uncalled);
    assert!(tally.with_rows * 10 >= tally.statements * 7, "too many answers were empty");
    assert!(tally.rewritten * 10 >= statements, "too few queries were rewritten");
    assert!(tally.cached * 10 >= tally.rewritten, "too few plans were cached");
}
