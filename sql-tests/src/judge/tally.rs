//! What a run did and found, and its report.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// Hopgate is wrong.
    Difference,
    /// Hopgate says that it does not support a statement that Postgres runs.
    Refusal,
    /// Both fail on a statement that reads no table, but with different SQLSTATEs.
    OtherError,
    /// A value makes Postgres fail and Hopgate does not meet it, which the order of evaluation may explain.
    Lenient,
    /// Postgres rejects the statement's form, so the generator is at fault.
    Invalid,
}

#[derive(Debug)]
pub struct Finding {
    pub verdict: Verdict,
    /// A few words that findings are grouped by.
    pub topic: String,
    pub seed: u64,
    /// What to run after the world's setup.
    pub sql: String,
    /// Both answers.
    pub detail: String,
}

#[derive(Debug, Default)]
pub struct Tally {
    pub statements: usize,
    pub writes: usize,
    /// Statements for which Postgres returned or wrote a row.
    pub with_rows: usize,
    pub failed_in_postgres: usize,
    /// Queries that a projection answered.
    pub rewritten: usize,
    /// Those of them whose plan came from the cache.
    pub cached: usize,
    /// At most one for a statement.
    pub findings: Vec<Finding>,
    /// The SQL that makes each world, by its seed.
    pub setups: BTreeMap<u64, String>,
    /// The functions in statements that succeeded on both sides.
    pub called: BTreeSet<String>,
    /// The functions that Hopgate shares with Postgres and that are not among those.
    pub uncalled: Vec<String>,
    /// The functions that have a template but that Hopgate does not list.
    pub unlisted: BTreeSet<&'static str>,
}

impl Tally {
    pub(super) fn add(&mut self, other: Self) {
        self.statements += other.statements;
        self.writes += other.writes;
        self.with_rows += other.with_rows;
        self.failed_in_postgres += other.failed_in_postgres;
        self.rewritten += other.rewritten;
        self.cached += other.cached;
        self.findings.extend(other.findings);
        self.setups.extend(other.setups);
        self.called.extend(other.called);
    }

    /// The shortest statement first.
    pub fn with_verdict(&self, verdict: Verdict) -> Vec<&Finding> {
        let mut findings: Vec<_> = self.findings.iter().filter(|finding| finding.verdict == verdict).collect();
        findings.sort_by_key(|finding| (finding.sql.len(), finding.seed));
        findings
    }

    pub fn count(&self, verdict: Verdict) -> usize {
        self.with_verdict(verdict).len()
    }

    /// The findings with this verdict by topic, up to `most` of each.
    pub fn report(&self, verdict: Verdict, most: usize) -> String {
        let mut topics = BTreeMap::<_, Vec<_>>::new();
        self.with_verdict(verdict).into_iter().for_each(|it| topics.entry(&it.topic).or_default().push(it));
        let mut report = String::new();
        for (topic, findings) in topics {
            writeln!(report, "==== {verdict:?}: {topic} ({})\n", findings.len()).unwrap();
            for Finding { seed, sql, detail, .. } in findings.into_iter().take(most) {
                writeln!(report, "-- seed {seed}\n{sql};\n{detail}\n").unwrap();
            }
        }
        report
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { statements, writes, with_rows, failed_in_postgres, rewritten, cached, .. } = self;
        writeln!(f, "{statements} statements in {} worlds, of which {writes} write", self.setups.len())?;
        writeln!(f, "in Postgres, {with_rows} had rows and {failed_in_postgres} failed")?;
        writeln!(f, "projections answered {rewritten}, {cached} of them by a cached plan")?;
        for verdict in [Verdict::Difference, Verdict::Refusal, Verdict::OtherError, Verdict::Lenient, Verdict::Invalid]
        {
            writeln!(f, "{verdict:?}: {}", self.count(verdict))?;
        }
        writeln!(f, "functions never compared: {:?}", self.uncalled)?;
        write!(f, "functions skipped, since SHOW FUNCTIONS lacks them: {:?}", self.unlisted)
    }
}
