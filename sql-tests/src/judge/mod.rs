//! Holds Hopgate to a real Postgres, over made-up tables and statements.
//!
//! The differential test compares a rewritten query with the plain one, so it cannot see both being wrong. Here a seed
//! gives a *world* of small tables, and statements over them that have only one right answer. Each runs on Postgres,
//! and on Hopgate with projections off and on. Only the differences that the manual lists are tolerated.

mod compare;
mod generator;
mod kind;
mod tally;
mod templates;
mod trial;
mod wire;
mod world;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::Server;
pub use tally::{Finding, Tally, Verdict};
use templates::Templates;
use trial::Trial;
use wire::Connection;

/// The rewritten queries are counted in `sys.queries` at a world's end, and it keeps only 1,000 statements.
const STATEMENTS_PER_WORLD: usize = 150;

#[derive(Debug, Clone, Copy)]
pub struct Options<'a> {
    pub binary: &'a str,
    /// On loopback, with a user `tester` who needs no password.
    pub postgres_port: u16,
    /// The first world's. The others count up from it.
    pub seed: u64,
    /// How many random statements follow the pass that tries every template.
    pub statements: usize,
    /// How many worlds are judged at a time, each on a server of its own.
    pub servers: usize,
}

pub fn run(options: Options<'_>) -> Tally {
    let mut servers: Vec<_> = (0..options.servers).map(|_| Server::start(options.binary, &["serve"])).collect();
    let mut tally = Tally::default();
    let catalog = Connection::open(servers[0].port, "test").ask("SHOW FUNCTIONS");
    let (listed, owed) = match &catalog {
        Ok(answer) => {
            let names = |is_wanted: fn(&str) -> bool| -> BTreeSet<_> {
                let rows = answer.rows.iter().filter(|row| row[1].as_deref().is_some_and(is_wanted));
                rows.filter_map(|row| row[0].clone()).collect()
            };
            (Some(names(|_| true)), names(|meaning| ["both", "postgres", "by dialect"].contains(&meaning)))
        }
        Err(failure) => {
            let (sql, detail) = ("SHOW FUNCTIONS".into(), failure.to_string());
            let (verdict, topic) = (Verdict::Difference, "no catalog of functions".into());
            tally.findings.push(Finding { verdict, topic, seed: options.seed, sql, detail });
            Default::default()
        }
    };
    let (templates, next_turn) = (Templates::new(listed.as_ref()), AtomicUsize::new(0));
    std::thread::scope(|threads| {
        let workers: Vec<_> =
            servers.iter_mut().map(|server| threads.spawn(|| work(server, options, &templates, &next_turn))).collect();
        workers.into_iter().for_each(|worker| tally.add(worker.join().unwrap()));
    });
    tally.uncalled = owed.difference(&tally.called).cloned().collect();
    tally.unlisted = templates.unlisted;
    tally
}

/// Takes turns until none is left. The first is the pass over the templates, and each other is a world.
fn work(server: &mut Server, options: Options<'_>, templates: &Templates, next_turn: &AtomicUsize) -> Tally {
    let mut tally = Tally::default();
    loop {
        let world = next_turn.fetch_add(1, Ordering::Relaxed).checked_sub(1);
        let done = world.unwrap_or(0) * STATEMENTS_PER_WORLD;
        if world.is_some() && done >= options.statements {
            return tally;
        }
        let seed = options.seed + world.unwrap_or(0) as u64;
        let mut trial = Trial::new(seed, server.port, options.postgres_port, templates, &mut tally);
        let outcome = trial.set_up().and_then(|()| match world {
            None => trial.try_every_template(),
            Some(_) => trial.try_random_statements(STATEMENTS_PER_WORLD.min(options.statements - done)),
        });
        trial.clean_up(outcome.is_ok());
        if outcome.is_err() {
            // It may have crashed or hung, and may do so again over the same data.
            *server = Server::start(options.binary, &["serve"]);
        }
    }
}
