//! BOOL_AND and BOOL_OR, which are the least and the greatest of some truth values.

use datafusion::functions_aggregate::bool_and_or::{bool_and_udaf, bool_or_udaf};

use crate::{
    AggregateDescriptor, Algebra, BatchFunction, Decomposition, Engines, Extremum, ManualEntry, PartialKind,
    PartialRole, Removal, StateKind,
};

pub(crate) static AGGREGATES: &[AggregateDescriptor] = &[
    AggregateDescriptor {
        names: &["bool_and"],
        manual: &[ManualEntry::new(&["bool_and", "every"], Engines::Postgres, "`(condition)` whether all are true")],
        batch: BatchFunction::DataFusion,
        algebra: Algebra::Idempotent(|call| Ok(Some(Decomposition::single(call.partial(&ALL))))),
    },
    AggregateDescriptor {
        names: &["bool_or"],
        manual: &[ManualEntry::new(&["bool_or"], Engines::Postgres, "`(condition)` whether any is true")],
        batch: BatchFunction::DataFusion,
        algebra: Algebra::Idempotent(|call| Ok(Some(Decomposition::single(call.partial(&ANY))))),
    },
];

static ALL: PartialKind = PartialKind {
    label: "all",
    role: PartialRole::Extreme,
    of_rows: bool_and_udaf,
    merge: bool_and_udaf,
    merge_last: None,
    keeps_values: false,
    removal: |_| Removal::Extreme,
    streaming: |_, retracts| Some(StateKind::extreme(Extremum::Least, retracts)),
};

static ANY: PartialKind = PartialKind {
    label: "any",
    role: PartialRole::Extreme,
    of_rows: bool_or_udaf,
    merge: bool_or_udaf,
    merge_last: None,
    keeps_values: false,
    removal: |_| Removal::Extreme,
    streaming: |_, retracts| Some(StateKind::extreme(Extremum::Greatest, retracts)),
};
