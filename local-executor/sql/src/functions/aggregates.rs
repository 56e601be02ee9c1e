//! The catalog's entries for aggregates and OVER functions. The binder builds their calls.

use std::sync::{Arc, LazyLock};

use datafusion::logical_expr::AggregateUDF;
use hopgate_aggregates::{BatchFunction, Engines, ManualEntry, all_aggregates, find_aggregate};
use hopgate_types::Result;

use super::entry::{FunctionEntry, Meaning, Overload};

const BOUND: &[Overload] = &[Overload::Aggregate];
const BOTH: Meaning = Meaning::Shared(BOUND);
const POSTGRES: Meaning = Meaning::Postgres(BOUND);
const FLINK: Meaning = Meaning::Flink(BOUND);
const BY_DIALECT: Meaning = Meaning::ByDialect { postgres: BOUND, flink: BOUND };

/// The catalog entries that the aggregate descriptors list.
pub(crate) static CATALOG: LazyLock<Vec<FunctionEntry>> = LazyLock::new(|| {
    let entry = |manual: &ManualEntry| {
        let meaning = match manual.engines {
            Engines::Both => BOTH,
            Engines::Postgres => POSTGRES,
            Engines::Flink => FLINK,
            Engines::ByDialect => BY_DIALECT,
            Engines::Neither => Meaning::Extension(BOUND),
        };
        FunctionEntry::new(manual.names, meaning, manual.summary)
    };
    all_aggregates().flat_map(|descriptor| descriptor.manual).map(entry).collect()
});

/// The implementation of the named aggregate in a batch query.
pub(crate) fn batch_function(name: &str) -> Result<Arc<AggregateUDF>> {
    match find_aggregate(name).map(|descriptor| descriptor.batch) {
        Some(BatchFunction::Own(function)) => Ok(Arc::new(function())),
        Some(BatchFunction::DataFusion) | None => super::library::aggregate(name),
    }
}

pub(crate) static OVER_CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(&["row_number"], BOTH, "`()` the row's number in its partition"),
    FunctionEntry::new(&["rank", "dense_rank"], BOTH, "`()` its rank, with gaps or without"),
    FunctionEntry::new(&["percent_rank", "cume_dist"], BOTH, "`()` its rank as a fraction"),
    FunctionEntry::new(&["ntile"], BOTH, "`(count)` the number of its bucket"),
    FunctionEntry::new(
        &["lag", "lead"],
        BOTH,
        "`(value[, offset[, default]])` the value of an earlier, or a later, row",
    ),
    FunctionEntry::new(
        &["first_value", "last_value"],
        BY_DIALECT,
        "`(value)` the first or the last of the frame or the group; Flink passes over NULL",
    ),
    FunctionEntry::new(&["nth_value"], POSTGRES, "`(value, n)` the nth of the frame"),
];

/// The aggregates that the binder builds from others.
pub(crate) static COMPOSED: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["mode"],
        POSTGRES,
        "`() WITHIN GROUP (ORDER BY value)` the commonest value; of several, the first",
    ),
    FunctionEntry::new(&["json_agg", "jsonb_agg"], POSTGRES, "`(value)` a JSON array of the values"),
    FunctionEntry::new(&["json_object_agg", "jsonb_object_agg"], POSTGRES, "`(key, value)` a JSON object of the pairs"),
    FunctionEntry::new(&["collect"], FLINK, "`(value)` a MULTISET of the values that are not NULL"),
    FunctionEntry::new(&["json_arrayagg"], FLINK, "`(value [NULL ON NULL])` the text of a JSON array of the values"),
    FunctionEntry::new(
        &["json_objectagg"],
        FLINK,
        "`([KEY] key VALUE value [ABSENT ON NULL])` the text of a JSON object. A repeated key is an error",
    ),
    FunctionEntry::new(
        &["bitmap_build_agg", "bitmap_build_cardinality_agg"],
        FLINK,
        "`(integer)` a bitmap of the values, or its size",
    ),
    FunctionEntry::new(
        &["bitmap_and_agg", "bitmap_or_agg", "bitmap_xor_agg"],
        FLINK,
        "`(bitmap)` the integers that are in all, in any, or in an odd number of the bitmaps",
    ),
    FunctionEntry::new(
        &["bitmap_and_cardinality_agg", "bitmap_or_cardinality_agg", "bitmap_xor_cardinality_agg"],
        FLINK,
        "`(bitmap)` how many those are",
    ),
];
