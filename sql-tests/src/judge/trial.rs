//! Sets one world up on both servers, and runs its statements there.
//!
//! A table is put back as it was soon after each write, so that the setup and one write reproduce any finding.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::compare::{describe, verdict};
use super::generator::{Generator, Statement};
use super::tally::{Finding, Tally, Verdict};
use super::templates::{Templates, called_functions};
use super::wire::{Connection, Failure, Outcome};
use super::world::Relation;

const WITH_PROJECTIONS: &str = "SET 'table.optimizer.materialization-enabled' = 'true'";
/// Rows lie centuries apart, and lag is measured between them.
const ANY_LAG: &str = "SET 'table.optimizer.materialization.max-lag' = '9999999 d'";
/// How often a template is filled in anew while its values make Postgres fail.
const TRIES: usize = 12;

/// The world cannot go on. A finding says why.
pub(super) struct Abandoned;

struct Comparison {
    postgres: Outcome,
    do_all_agree: bool,
}

impl Comparison {
    /// Whether Postgres returned or wrote any.
    fn has_rows(&self) -> bool {
        self.postgres.as_ref().is_ok_and(|answer| !answer.tag.ends_with(" 0"))
    }
}

pub(super) struct Trial<'a> {
    seed: u64,
    /// Postgres may serve other runs too.
    schema: String,
    generator: Generator<'a>,
    templates: &'a Templates,
    postgres: Connection,
    /// With projections off and on.
    ours: [Connection; 2],
    /// The write that has not been undone yet, ready to stand before another statement.
    history: String,
    tally: &'a mut Tally,
}

impl<'a> Trial<'a> {
    pub(super) fn new(seed: u64, port: u16, postgres: u16, templates: &'a Templates, tally: &'a mut Tally) -> Self {
        static TRIALS: AtomicUsize = AtomicUsize::new(0);
        Self {
            seed,
            schema: format!("judge_{}_{}", std::process::id(), TRIALS.fetch_add(1, Ordering::Relaxed)),
            generator: Generator::new(seed, templates),
            templates,
            postgres: Connection::open(postgres, "tester"),
            ours: [(); 2].map(|()| Connection::open(port, "test")),
            history: String::new(),
            tally,
        }
    }

    pub(super) fn set_up(&mut self) -> Result<(), Abandoned> {
        let zone = format!("SET TIME ZONE '{}'", self.generator.world.zone);
        let enter = |schema: &str| format!("SET search_path = {schema}; {zone}");
        let create = |schema: &str| format!("DROP SCHEMA IF EXISTS {schema} CASCADE; CREATE SCHEMA {schema}");
        let replayed = format!("world_{}", self.seed);
        self.tally.setups.insert(self.seed, format!("{};\n{};\n", create(&replayed), enter(&replayed)));
        self.on_both(&format!("{}; {}", create(&self.schema), enter(&self.schema)))?;
        self.on_ours(&format!("{}; {WITH_PROJECTIONS}; {ANY_LAG}", enter(&self.schema)))?;

        for table in self.generator.world.tables.clone() {
            for sql in [table.definition.clone()].into_iter().chain(table.rows.clone()) {
                self.note_setup(&sql);
                self.on_both(&sql)?;
            }
            self.judge(&Statement::all_rows_of(&table.name))?;
        }
        for name in ["v1", "v2"] {
            let view = self.generator.view(name);
            self.note_setup(&view.definition);
            let creation = self.judge(&Statement::new(view.definition.clone()))?;
            if creation.do_all_agree && creation.postgres.is_ok() {
                self.generator.world.views.push(view);
            }
        }
        self.note_setup(&format!("-- The rest is for Hopgate alone. To use them: {WITH_PROJECTIONS}; {ANY_LAG}"));
        for sql in self.generator.projections() {
            self.note_setup(&sql);
            self.on_ours(&sql)?;
        }
        Ok(())
    }

    fn note_setup(&mut self, sql: &str) {
        *self.tally.setups.entry(self.seed).or_default() += &format!("{sql};\n");
    }

    pub(super) fn clean_up(mut self, is_hopgate_well: bool) {
        let drop = format!("DROP SCHEMA IF EXISTS {} CASCADE", self.schema);
        self.postgres.ask(&drop).unwrap();
        if is_hopgate_well {
            self.on_ours(&drop).ok();
        }
    }

    /// Fills each template in with columns, and then with constants.
    pub(super) fn try_every_template(&mut self) -> Result<(), Abandoned> {
        for template in &self.templates.all {
            for _ in 0..TRIES {
                let statement = self.generator.over_columns(template);
                if self.judge(&statement)?.postgres.is_ok() {
                    break;
                }
            }
            if let Some(statement) = self.generator.over_constants(template) {
                self.judge(&statement)?;
            }
        }
        Ok(())
    }

    pub(super) fn try_random_statements(&mut self, count: usize) -> Result<(), Abandoned> {
        let goal = self.tally.statements + count;
        while self.tally.statements < goal {
            let statement = self.generator.statement();
            match &statement.target {
                Some(table) => self.judge_write(&statement, table)?,
                None => _ = self.judge(&statement)?,
            }
        }
        (0..3).try_for_each(|_| self.judge_definitions())?;
        let counts = format!(
            "SELECT COUNT(*), COUNT(*) FILTER (WHERE plan = 'cached') FROM sys.queries \
             WHERE reason = 'used' AND projection LIKE '{}.%'",
            self.schema
        );
        let outcome = self.ours[0].ask(&counts);
        let count = |index: usize| outcome.as_ref().ok()?.rows[0][index].as_ref()?.parse::<usize>().ok();
        self.tally.rewritten += count(0).unwrap_or(0);
        self.tally.cached += count(1).unwrap_or(0);
        self.must_succeed(&counts, outcome)
    }

    fn judge_write(&mut self, statement: &Statement, table: &Relation) -> Result<(), Abandoned> {
        self.tally.writes += 1;
        let (write, rows) = (self.judge(statement)?, Statement::all_rows_of(&table.name));
        self.history = format!("{};\n", statement.sql);
        let is_in_step = write.do_all_agree && self.compare(&rows, 0..1)?.do_all_agree;
        if is_in_step && write.has_rows() && table.has_projections() {
            let aggregate = self.generator.projected_aggregate();
            self.judge(&aggregate)?;
        }
        self.history.clear();
        if is_in_step && !write.has_rows() {
            return Ok(());
        }
        self.on_both(&format!("TRUNCATE {}; {}", table.name, table.rows.as_deref().unwrap_or_default()))?;
        match self.generator.refresh_at_times(table) {
            Some(sql) => self.on_ours(&sql),
            None => Ok(()),
        }
    }

    fn judge_definitions(&mut self) -> Result<(), Abandoned> {
        self.on_both("BEGIN")?;
        for statement in self.generator.definitions() {
            let Comparison { postgres, do_all_agree } = self.compare(&statement, 0..1)?;
            if !do_all_agree || postgres.is_err() {
                break;
            }
            self.history += &format!("{};\n", statement.sql);
        }
        self.history.clear();
        self.on_both("ROLLBACK")
    }

    /// Counts and compares a statement. A query runs both with and without projections, and anything else once.
    fn judge(&mut self, statement: &Statement) -> Result<Comparison, Abandoned> {
        let is_query = statement.target.is_none() && !statement.sql.starts_with("CREATE");
        let way = statement.sql.len() % 2;
        self.tally.statements += 1;
        let comparison = self.compare(statement, if is_query { 0..2 } else { way..way + 1 })?;
        self.tally.with_rows += usize::from(comparison.has_rows());
        self.tally.failed_in_postgres += usize::from(comparison.postgres.is_err());
        Ok(comparison)
    }

    /// Runs it on Postgres and on these of `ours`, and notes the gravest finding.
    fn compare(&mut self, statement: &Statement, ways: Range<usize>) -> Result<Comparison, Abandoned> {
        self.ours[ways.clone()].iter_mut().for_each(|connection| connection.send(&statement.sql));
        let postgres = self.postgres.ask(&statement.sql);
        assert!(!is_lost(&postgres), "Postgres does not answer, in the world of seed {}: {}", self.seed, statement.sql);
        let outcomes: Vec<_> = ways.map(|way| self.ours[way].receive()).collect();
        if postgres.is_ok() && outcomes.iter().all(Result::is_ok) {
            self.tally.called.extend(called_functions(&statement.sql));
        }
        let verdicts =
            outcomes.iter().enumerate().filter_map(|(way, it)| Some((verdict(statement, &postgres, it)?, way)));
        let Some(((verdict, topic), way)) = verdicts.min_by_key(|((verdict, _), _)| *verdict) else {
            return Ok(Comparison { postgres, do_all_agree: true });
        };
        let when = if self.history.is_empty() { "" } else { " after a write" };
        let how = if way == 0 { "" } else { ", only with projections on" };
        let (sql, detail) = (self.history.clone() + &statement.sql, describe(statement, &postgres, &outcomes[way]));
        self.tally.findings.push(Finding { verdict, topic: topic + when + how, seed: self.seed, sql, detail });
        if outcomes.iter().any(is_lost) { Err(Abandoned) } else { Ok(Comparison { postgres, do_all_agree: false }) }
    }

    fn on_both(&mut self, sql: &str) -> Result<(), Abandoned> {
        self.ours[0].send(sql);
        self.postgres.ask(sql).unwrap_or_else(|failure| panic!("seed {}\n{sql}\nPostgres: {failure}", self.seed));
        let outcome = self.ours[0].receive();
        self.must_succeed(sql, outcome)
    }

    fn on_ours(&mut self, sql: &str) -> Result<(), Abandoned> {
        let outcome = self.ours[1].ask(sql);
        self.must_succeed(sql, outcome)
    }

    fn must_succeed(&mut self, sql: &str, outcome: Outcome) -> Result<(), Abandoned> {
        let Err(failure) = outcome else { return Ok(()) };
        let (topic, detail) = ("upkeep of the world".into(), format!("Hopgate:  {failure}"));
        self.tally.findings.push(Finding {
            verdict: Verdict::Difference,
            topic,
            seed: self.seed,
            sql: sql.into(),
            detail,
        });
        Err(Abandoned)
    }
}

fn is_lost(outcome: &Outcome) -> bool {
    outcome.as_ref().is_err_and(Failure::is_lost_connection)
}
