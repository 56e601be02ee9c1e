//! COUNT, whose partial results add up, and COUNT(DISTINCT), whose partial results are sets of values.

use std::sync::Arc;

use datafusion::functions_aggregate::count::count_udaf;
use datafusion::logical_expr::{ExprSchemable, lit};
use hopgate_types::Result;

use crate::{
    AggregateCall, AggregateDescriptor, Algebra, BatchFunction, Decomposition, DistinctSet, Engines, FinalStep,
    ManualEntry, PartialAggregate, PartialKind, PartialRole, Removal, StateKind, Sum,
};

pub(crate) static AGGREGATES: &[AggregateDescriptor] = &[AggregateDescriptor {
    names: &["count"],
    manual: &[ManualEntry::new(
        &["count"],
        Engines::Both,
        "`(* or value)` the number of rows, or of values that are not NULL",
    )],
    batch: BatchFunction::DataFusion,
    algebra: Algebra::Additive {
        all: |call| Ok(Some(Decomposition::finished_by(vec![partial_count(call)?], FinalStep::Count))),
        distinct: Some(decompose_distinct),
    },
}];

pub(crate) static COUNT: PartialKind = PartialKind {
    label: "count",
    role: PartialRole::Count,
    of_rows: count_udaf,
    merge: || Arc::new(Sum::Total.into()),
    merge_last: None,
    keeps_values: false,
    removal: |_| Removal::Subtract,
    streaming: |_, _| Some(StateKind::Count),
};

static DISTINCT_VALUES: PartialKind = PartialKind {
    label: "distinct",
    role: PartialRole::Set,
    of_rows: || Arc::new(DistinctSet::Collect.into()),
    merge: || Arc::new(DistinctSet::Merge.into()),
    merge_last: Some(|| Arc::new(DistinctSet::CountMerged.into())),
    keeps_values: true,
    removal: |_| Removal::Recompute,
    streaming: |_, _| Some(StateKind::DistinctValues),
};

/// COUNT of an argument that is never NULL is the row count, so all such calls can share one partial aggregate.
pub(crate) fn partial_count(call: &AggregateCall<'_>) -> Result<PartialAggregate> {
    Ok(if call.argument.nullable(call.schema)? { call.partial(&COUNT) } else { call.partial_of(&COUNT, lit(1_i64)) })
}

fn decompose_distinct(call: &AggregateCall<'_>) -> Result<Option<Decomposition>> {
    Ok((!call.argument_type()?.is_nested()).then(|| Decomposition::single(call.partial(&DISTINCT_VALUES))))
}
