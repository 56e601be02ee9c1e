//! DataFusion's aggregates that are not decomposed. No projection stores them, and a job keeps their rows.

use crate::{AggregateDescriptor, Algebra, BatchFunction, Engines, ManualEntry};

pub(crate) static AGGREGATES: &[AggregateDescriptor] = &[
    // The manual lists these two with the OVER functions.
    AggregateDescriptor {
        names: &["first_value"],
        manual: &[],
        batch: BatchFunction::DataFusion,
        algebra: Algebra::FirstRow,
    },
    AggregateDescriptor {
        names: &["last_value"],
        manual: &[],
        batch: BatchFunction::DataFusion,
        algebra: Algebra::LastRow,
    },
    // Nothing needs to know these by their names in plans.
    AggregateDescriptor { names: &[], manual: OTHERS, batch: BatchFunction::DataFusion, algebra: Algebra::Indivisible },
];

const OTHERS: &[ManualEntry] = &[
    ManualEntry::new(&["bit_and", "bit_or", "bit_xor"], Engines::Postgres, "`(integer)` the bits of all, combined"),
    ManualEntry::new(
        &[
            "regr_avgx",
            "regr_avgy",
            "regr_count",
            "regr_intercept",
            "regr_r2",
            "regr_slope",
            "regr_sxx",
            "regr_sxy",
            "regr_syy",
        ],
        Engines::Postgres,
        "`(y, x)` a figure of the linear regression",
    ),
    ManualEntry::new(&["array_agg"], Engines::Both, "`(value [ORDER BY …])` the values as an array"),
    ManualEntry::new(&["string_agg"], Engines::Postgres, "`(text, separator [ORDER BY …])` the texts, joined"),
    ManualEntry::new(&["listagg"], Engines::Flink, "`(text[, separator])` the same, with commas by default"),
    ManualEntry::new(
        &["approx_percentile_cont_with_weight"],
        Engines::Neither,
        "`(number, weight, fraction)` about that percentile, weighted",
    ),
    ManualEntry::new(&["any_value"], Engines::Neither, "`(value)` one of the values that are not NULL"),
    ManualEntry::new(&["grouping"], Engines::Both, "`(key, …)` a bit for each key that the row's grouping set lacks"),
    ManualEntry::new(&["grouping_id"], Engines::Flink, "`(key, …)` as `grouping`"),
];
