//! The last step of an aggregate: from merged partial results to the value that the user sees.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array};
use datafusion::arrow::compute::binary;
use datafusion::arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDFImpl};
use hopgate_exec::on_arrays;
use hopgate_types::numeric::{Decimal, NUMERIC, decimals, digits_of, from_unscaled};
use hopgate_types::{Result, any_arguments};

use crate::Covariance;
use crate::sum::overflow;
use crate::variance::Moment;

/// Converts wide sums to the sum's result type, and fails on overflow.
pub(crate) fn narrow(totals: &ArrayRef, result: &DataType) -> Result<ArrayRef> {
    match (totals.as_primitive_opt::<Decimal128Type>(), result) {
        (Some(wide), DataType::Int64) => {
            Ok(Arc::new(wide.try_unary::<_, Int64Type, _>(|total| i64::try_from(total).map_err(|_| overflow()))?))
        }
        (Some(wide), _) if wide.validate_decimal_precision(38).is_err() => Err(overflow()),
        _ => Ok(totals.clone()),
    }
}

pub(crate) fn average(totals: &ArrayRef, counts: &Int64Array, result: &DataType) -> Result<ArrayRef> {
    if result.is_decimal() {
        let (total, scale) = (decimals(totals)?, digits_of(result).1);
        let means = counts.iter().enumerate().map(|(row, count)| {
            let count = count.filter(|_| totals.is_valid(row)).map(|count| Decimal::new(count, 0));
            let mean = |count| {
                if *result == NUMERIC { total(row).over_as_postgres(count) } else { total(row).over(count, scale) }
            };
            count.map(mean).transpose()
        });
        return from_unscaled(means.collect::<Result<_>>()?, result);
    }
    Ok(match (totals.as_primitive_opt::<Decimal128Type>(), result) {
        (Some(totals), _) => {
            Arc::new(binary::<_, _, _, Float64Type>(totals, counts, |total, count| total as f64 / count as f64)?)
        }
        (None, _) => {
            let totals = totals.as_primitive::<Float64Type>();
            Arc::new(binary::<_, _, _, Float64Type>(totals, counts, |total, count| total / count as f64)?)
        }
    })
}

/// Computes an aggregate of the given type from its merged partial aggregates.
#[derive(Debug, Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum FinalStep {
    Count,
    Sum(#[serde(with = "hopgate_types::serde_arrow::data_type")] DataType),
    Average(#[serde(with = "hopgate_types::serde_arrow::data_type")] DataType),
    Variance { sample: bool, root: bool },
    Covariance(Covariance),
}

impl ScalarUDFImpl for FinalStep {
    any_arguments!();

    fn name(&self) -> &str {
        match self {
            Self::Count => "finish_count",
            Self::Sum(_) => "finish_sum",
            Self::Average(_) => "finish_avg",
            Self::Variance { sample: true, root: false } => "finish_var_samp",
            Self::Variance { sample: false, root: false } => "finish_var_pop",
            Self::Variance { sample: true, root: true } => "finish_stddev_samp",
            Self::Variance { sample: false, root: true } => "finish_stddev_pop",
            Self::Covariance(Covariance::Correlation) => "finish_corr",
            Self::Covariance(Covariance::Sample) => "finish_covar_samp",
            Self::Covariance(_) => "finish_covar_pop",
        }
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(match self {
            Self::Count => DataType::Int64,
            Self::Sum(result) | Self::Average(result) => result.clone(),
            Self::Variance { .. } | Self::Covariance(_) => DataType::Float64,
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        on_arrays(&call.args, |args| match self {
            Self::Count => {
                let counts = args[0].as_primitive::<Int64Type>().iter();
                Ok(Arc::new(Int64Array::from_iter_values(counts.map(Option::unwrap_or_default))))
            }
            Self::Sum(result) => narrow(&args[0], result),
            Self::Average(result) => average(&args[0], args[1].as_primitive(), result),
            Self::Covariance(result) => Ok(result.finish(&args[0])),
            Self::Variance { sample, root } => {
                let moment = Moment::reader(&args[0]);
                let values = (0..args[0].len()).map(|row| {
                    let freedom = moment(row).count - i64::from(*sample);
                    let variance = (freedom > 0).then(|| moment(row).m2 / freedom as f64);
                    variance.map(|variance| if *root { variance.sqrt() } else { variance })
                });
                Ok(Arc::new(values.collect::<Float64Array>()))
            }
        })
    }
}
