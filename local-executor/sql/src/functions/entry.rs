//! An entry of the function catalog: the names that users write, which engine defines them, and their implementations.

use hopgate_exec::function::Arg;
use hopgate_exec::function::ScalarDefinition;
use hopgate_types::{Dialect, Result};

use crate::plan::{Typed, Typer};

#[derive(Debug)]
pub(crate) struct FunctionEntry {
    /// The function's name and aliases, in lower case.
    pub(crate) names: &'static [&'static str],
    pub(crate) meaning: Meaning,
    /// One line for the manual: the arguments, then the result.
    pub(crate) summary: &'static str,
}

/// Which engine, Postgres or Flink, defines a function. The first overload that accepts the arguments is used.
#[derive(Debug)]
pub(crate) enum Meaning {
    /// Both engines have the function, and agree on it.
    Shared(&'static [Overload]),
    /// Only Postgres has the function, so it has that meaning in either dialect. `Flink` is the reverse.
    Postgres(&'static [Overload]),
    Flink(&'static [Overload]),
    /// Both engines have the function, and the dialect decides. A form that one engine lacks has the other's meaning.
    ByDialect {
        postgres: &'static [Overload],
        flink: &'static [Overload],
    },
    /// Neither engine has the function built in.
    Extension(&'static [Overload]),
}

#[derive(Debug)]
pub(crate) enum Overload {
    Own(&'static ScalarDefinition),
    /// DataFusion's function of this name, which takes any arguments that its own signature does.
    Library(&'static str),
    /// Built from other expressions. The builder returns `None` for arguments that it does not accept.
    Composed(fn(&Typer, &[Typed]) -> Result<Option<Typed>>),
    /// An expression of Postgres's SQL, in which the arguments are `a`, `b`, `c` and so on.
    Sql(&'static [Arg], &'static str),
    /// An aggregate or OVER function, which the binder builds itself.
    Aggregate,
}

impl FunctionEntry {
    pub(crate) const fn new(names: &'static [&'static str], meaning: Meaning, summary: &'static str) -> Self {
        Self { names, meaning, summary }
    }

    /// The overloads in the order in which they are tried, each with the dialect that its casts and texts follow.
    pub(crate) fn overloads(&self, dialect: Dialect) -> Vec<(&'static Overload, Dialect)> {
        let with = |overloads: &'static [Overload], dialect| overloads.iter().map(move |overload| (overload, dialect));
        match (&self.meaning, dialect) {
            (Meaning::Shared(all) | Meaning::Extension(all), _) => with(all, dialect).collect(),
            (Meaning::Postgres(all), _) => with(all, Dialect::Postgres).collect(),
            (Meaning::Flink(all), _) => with(all, Dialect::Flink).collect(),
            (Meaning::ByDialect { postgres, flink }, Dialect::Postgres) => {
                with(postgres, Dialect::Postgres).chain(with(flink, Dialect::Flink)).collect()
            }
            (Meaning::ByDialect { postgres, flink }, Dialect::Flink) => {
                with(flink, Dialect::Flink).chain(with(postgres, Dialect::Postgres)).collect()
            }
        }
    }
}
