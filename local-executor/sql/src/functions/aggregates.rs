//! The catalog's entries for aggregates and OVER functions. The binder builds their calls.

use std::sync::{Arc, LazyLock};

use datafusion::logical_expr::AggregateUDF;
use hopgate_aggregates::{BatchFunction, Engines, ManualEntry, all_aggregates, find_aggregate};
use hopgate_types::Result;

use super::entry::{Entry, Meaning, Overload};

const BOUND: &[Overload] = &[Overload::Aggregate];
const BOTH: Meaning = Meaning::Shared(BOUND);
const POSTGRES: Meaning = Meaning::Postgres(BOUND);
const BY_DIALECT: Meaning = Meaning::ByDialect { postgres: BOUND, flink: BOUND };

/// One entry for each that the descriptors list.
pub(crate) static CATALOG: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    let entry = |manual: &ManualEntry| {
        let meaning = match manual.engines {
            Engines::Both => BOTH,
            Engines::Postgres => POSTGRES,
            Engines::Flink => Meaning::Flink(BOUND),
            Engines::ByDialect => BY_DIALECT,
            Engines::Neither => Meaning::Extension(BOUND),
        };
        Entry::new(manual.names, meaning, manual.summary)
    };
    all_aggregates().flat_map(|descriptor| descriptor.manual).map(entry).collect()
});

/// What computes the aggregate of this name in a batch query.
pub(crate) fn batch_function(name: &str) -> Result<Arc<AggregateUDF>> {
    match find_aggregate(name).map(|descriptor| descriptor.batch) {
        Some(BatchFunction::Own(function)) => Ok(Arc::new(function())),
        Some(BatchFunction::DataFusion) | None => super::library::aggregate(name),
    }
}

pub(crate) static OVER_CATALOG: &[Entry] = &[
    Entry::new(&["row_number"], BOTH, "`()` the row's number in its partition"),
    Entry::new(&["rank", "dense_rank"], BOTH, "`()` its rank, with gaps or without"),
    Entry::new(&["percent_rank", "cume_dist"], BOTH, "`()` its rank as a fraction"),
    Entry::new(&["ntile"], BOTH, "`(count)` the number of its bucket"),
    Entry::new(&["lag", "lead"], BOTH, "`(value[, offset[, default]])` the value of an earlier, or a later, row"),
    Entry::new(
        &["first_value", "last_value"],
        BY_DIALECT,
        "`(value)` the first or the last of the frame or the group; Flink passes over NULL",
    ),
    Entry::new(&["nth_value"], POSTGRES, "`(value, n)` the nth of the frame"),
];
