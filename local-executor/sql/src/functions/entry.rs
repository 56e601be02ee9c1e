//! One entry of the catalog of functions: the names that users write, whose meaning they have, and what computes them.

use hopgate_exec::function::ScalarDefinition;
use hopgate_types::{Dialect, Result};

use crate::plan::{Typed, Typer};

#[derive(Debug)]
pub(crate) struct FunctionEntry {
    /// In lower case. All of them mean the same.
    pub(crate) names: &'static [&'static str],
    pub(crate) meaning: Meaning,
    /// One line for the manual: the arguments, then what it gives.
    pub(crate) summary: &'static str,
}

/// Whose function it is. Of several overloads, the first that takes the arguments is used.
#[derive(Debug)]
pub(crate) enum Meaning {
    /// Both engines have it, and agree.
    Shared(&'static [Overload]),
    /// Only this engine has it, so it has that meaning in either dialect.
    Postgres(&'static [Overload]),
    Flink(&'static [Overload]),
    /// Both have it, and the dialect decides. A form that the dialect's own engine lacks has the other's meaning.
    ByDialect {
        postgres: &'static [Overload],
        flink: &'static [Overload],
    },
    /// Neither has it.
    Extension(&'static [Overload]),
}

#[derive(Debug)]
pub(crate) enum Overload {
    Own(&'static ScalarDefinition),
    /// DataFusion's function of this name, which takes any arguments that its own signature does.
    Library(&'static str),
    /// Built from other expressions. It gives `None` for arguments that it does not take.
    Composed(fn(&Typer, &[Typed]) -> Result<Option<Typed>>),
    /// An aggregate or OVER function, which the binder builds itself.
    Aggregate,
}

impl FunctionEntry {
    pub(crate) const fn new(names: &'static [&'static str], meaning: Meaning, summary: &'static str) -> Self {
        Self { names, meaning, summary }
    }

    /// In the order in which they are tried, each with the dialect that its casts and texts have.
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
