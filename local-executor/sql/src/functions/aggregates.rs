//! The catalog's entries for aggregates and OVER functions. `bind/aggregates.rs` and `bind/over.rs` build their calls.

use super::entry::{Entry, Meaning, Overload};

const BOUND: &[Overload] = &[Overload::Aggregate];
const BOTH: Meaning = Meaning::Shared(BOUND);
const POSTGRES: Meaning = Meaning::Postgres(BOUND);
const FLINK: Meaning = Meaning::Flink(BOUND);
const BY_DIALECT: Meaning = Meaning::ByDialect { postgres: BOUND, flink: BOUND };
const EXTENSION: Meaning = Meaning::Extension(BOUND);

pub(crate) static CATALOG: &[Entry] = &[
    Entry::new(&["count"], BOTH, "`(* or value)` the number of rows, or of values that are not NULL"),
    Entry::new(&["sum"], BOTH, "`(number or interval)` the sum; under Postgres that of BIGINTs is a NUMERIC"),
    Entry::new(&["avg"], BY_DIALECT, "`(number or interval)` the mean; of integers a NUMERIC, or under Flink a DOUBLE"),
    Entry::new(&["mean"], EXTENSION, "`(number)` as `avg`"),
    Entry::new(&["min"], BOTH, "`(value)` the smallest"),
    Entry::new(&["max"], BOTH, "`(value)` the largest"),
    Entry::new(&["bool_and", "every"], POSTGRES, "`(condition)` whether all are true"),
    Entry::new(&["bool_or"], POSTGRES, "`(condition)` whether any is true"),
    Entry::new(&["bit_and", "bit_or", "bit_xor"], POSTGRES, "`(integer)` the bits of all, combined"),
    Entry::new(&["var_samp", "variance"], BOTH, "`(number)` the variance of a sample"),
    Entry::new(&["var", "var_sample"], EXTENSION, "`(number)` as `var_samp`"),
    Entry::new(&["var_pop"], BOTH, "`(number)` the variance of a population"),
    Entry::new(&["var_population"], EXTENSION, "`(number)` as `var_pop`"),
    Entry::new(&["stddev_samp", "stddev"], BOTH, "`(number)` the standard deviation of a sample"),
    Entry::new(&["stddev_pop"], BOTH, "`(number)` the standard deviation of a population"),
    Entry::new(&["corr"], POSTGRES, "`(y, x)` the correlation"),
    Entry::new(&["covar_samp", "covar_pop"], POSTGRES, "`(y, x)` the covariance of a sample, or of a population"),
    Entry::new(&["covar"], EXTENSION, "`(y, x)` as `covar_samp`"),
    Entry::new(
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
        POSTGRES,
        "`(y, x)` a figure of the linear regression",
    ),
    Entry::new(&["array_agg"], BOTH, "`(value [ORDER BY …])` the values as an array"),
    Entry::new(&["string_agg"], POSTGRES, "`(text, separator [ORDER BY …])` the texts, joined"),
    Entry::new(&["listagg"], FLINK, "`(text[, separator])` the same, with commas by default"),
    Entry::new(&["percentile"], FLINK, "`(number, fraction)` an exact percentile, interpolated"),
    Entry::new(&["percentile_cont"], POSTGRES, "`(fraction) WITHIN GROUP (ORDER BY number)` the same"),
    Entry::new(
        &["percentile_disc"],
        POSTGRES,
        "`(fraction) WITHIN GROUP (ORDER BY value)` the first value at that rank",
    ),
    Entry::new(&["quantile_cont"], EXTENSION, "`(number, fraction)` as `percentile`"),
    Entry::new(&["median"], EXTENSION, "`(number)` the percentile at 0.5"),
    Entry::new(&["approx_count_distinct"], FLINK, "`(value)` about how many different values there are"),
    Entry::new(&["approx_distinct"], EXTENSION, "`(value)` as `approx_count_distinct`"),
    Entry::new(&["approx_median"], EXTENSION, "`(number)` about the median"),
    Entry::new(&["approx_percentile_cont"], EXTENSION, "`(number, fraction)` about that percentile"),
    Entry::new(&["approx_percentile_cont_with_weight"], EXTENSION, "`(number, weight, fraction)` the same, weighted"),
    Entry::new(&["any_value"], EXTENSION, "`(value)` one of the values that are not NULL"),
    Entry::new(&["grouping"], BOTH, "`(key, …)` a bit for each key that the row's grouping set lacks"),
    Entry::new(&["grouping_id"], FLINK, "`(key, …)` as `grouping`"),
];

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
