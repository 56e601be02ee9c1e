//! The descriptor of an aggregate: what the binder, the streaming engine, matching and advice go by.

use datafusion::logical_expr::AggregateUDF;
use hopgate_types::Result;

use crate::{AggregateCall, Decomposition};

#[derive(Debug)]
pub struct AggregateDescriptor {
    /// The names that its calls have in plans.
    pub names: &'static [&'static str],
    /// How users call it. The catalog of functions, SHOW FUNCTIONS and the manual are made from these.
    pub manual: &'static [ManualEntry],
    pub batch: BatchFunction,
    pub algebra: Algebra,
}

/// What computes an aggregate in a batch query.
#[derive(Debug, Clone, Copy)]
pub enum BatchFunction {
    /// DataFusion's function of the same name.
    DataFusion,
    Own(fn() -> AggregateUDF),
}

/// Decomposes a call into partial aggregates. `None` means that it cannot be decomposed for its argument's type.
pub type Decompose = fn(&AggregateCall<'_>) -> Result<Option<Decomposition>>;

/// How an aggregate's result over some rows follows from results over parts of those rows.
///
/// `Additive`, `Idempotent` and `Holistic` aggregates can be decomposed, so a projection can store them and a streaming
/// job can keep only partial results. For the others a job keeps the rows, and runs the batch function over them.
#[derive(Debug, Clone, Copy)]
pub enum Algebra {
    /// Partial results of a fixed size merge, and each row counts once: COUNT, SUM. With DISTINCT that no longer
    /// holds, so such a call needs a decomposition of its own.
    Additive {
        all: Decompose,
        distinct: Option<Decompose>,
    },
    /// Partial results of a fixed size merge, and duplicate rows change nothing: MIN, BOOL_OR. Such an aggregate can
    /// also be computed from a projection's keys.
    Idempotent(Decompose),
    /// Partial results merge, but they hold the values themselves and grow with the rows: percentiles.
    Holistic(Decompose),
    /// The result is the first row's value, so the later rows need not be kept.
    FirstRow,
    LastRow,
    /// The aggregate needs all rows at once.
    Indivisible,
}

#[derive(Debug)]
pub struct ManualEntry {
    /// The function's name and its synonyms, in lower case.
    pub names: &'static [&'static str],
    pub engines: Engines,
    /// The manual's text: the arguments, then the result.
    pub summary: &'static str,
}

/// Which of Postgres and Flink have the function.
#[derive(Debug, Clone, Copy)]
pub enum Engines {
    Both,
    Postgres,
    Flink,
    /// Both have it, with different meanings.
    ByDialect,
    Neither,
}

impl ManualEntry {
    pub const fn new(names: &'static [&'static str], engines: Engines, summary: &'static str) -> Self {
        Self { names, engines, summary }
    }
}
