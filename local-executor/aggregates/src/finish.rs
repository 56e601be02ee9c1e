//! The last step of an aggregate: from merged partial results to the value that the user sees.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array, UInt32Array};
use datafusion::arrow::compute::{binary, cast, sort_to_indices, take};
use datafusion::arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDFImpl};
use hopgate_exec::on_arrays;
use hopgate_types::numeric::{Decimal, NUMERIC, decimals, digits_of, from_unscaled};
use hopgate_types::{Result, SqlState, any_arguments, type_name};

use crate::moments::Moment;
use crate::sum::overflow;

/// A wide sum as a value of the sum's type.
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

/// Computes an aggregate of the given type from its merged measures.
#[derive(Debug, Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Last {
    Count,
    Sum(#[serde(with = "hopgate_types::serde_arrow::data_type")] DataType),
    Average(#[serde(with = "hopgate_types::serde_arrow::data_type")] DataType),
    Variance { sample: bool, root: bool },
}

impl ScalarUDFImpl for Last {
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
        }
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(match self {
            Self::Count => DataType::Int64,
            Self::Sum(result) | Self::Average(result) => result.clone(),
            Self::Variance { .. } => DataType::Float64,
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

/// An exact percentile of `value_counts`, as Postgres defines the two kinds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Percentile {
    Continuous,
    Discrete,
    DiscreteDescending,
}

impl Percentile {
    fn run(self, lists: &ArrayRef, fractions: &ArrayRef) -> Result<ArrayRef> {
        let fractions = cast(fractions, &DataType::Float64)?;
        let (lists, fractions) = (lists.as_list::<i32>(), fractions.as_primitive::<Float64Type>());
        let (values, counts) = (lists.values().as_struct().column(0), lists.values().as_struct().column(1));
        let counts = counts.as_primitive::<Int64Type>().values();
        let (mut lower, mut upper, mut weights) = (Vec::new(), Vec::new(), Vec::new());
        for (bounds, fraction) in lists.value_offsets().windows(2).zip(fractions) {
            if let Some(fraction) = fraction.filter(|fraction| !(0.0..=1.0).contains(fraction)) {
                return Err(SqlState::NumericValueOutOfRange
                    .error(format!("percentile value {fraction} is not between 0 and 1")));
            }
            let (first, end) = (bounds[0] as usize, bounds[1] as usize);
            let order = sort_to_indices(&values.slice(first, end - first), None, None)?;
            let at_rank = |rank: f64| {
                let mut passed = 0;
                let mut items = order.values().iter().map(|item| first as u32 + item);
                items.find(|item| {
                    passed += counts[*item as usize];
                    passed as f64 > rank
                })
            };
            let total = counts[first..end].iter().sum::<i64>() as f64;
            let rank = fraction.map(|fraction| match self {
                Self::Continuous => fraction * (total - 1.0),
                Self::Discrete => ((fraction * total).ceil() - 1.0).max(0.0),
                Self::DiscreteDescending => (total - (fraction * total).ceil().max(1.0)).max(0.0),
            });
            lower.push(rank.and_then(|rank| at_rank(rank.floor())));
            upper.push(rank.and_then(|rank| at_rank(rank.ceil())));
            weights.push(rank.unwrap_or_default().fract());
        }
        let pick = |items: Vec<Option<u32>>| take(values, &UInt32Array::from(items), None);
        if self != Self::Continuous {
            return Ok(pick(lower)?);
        }
        let (lower, upper) = (cast(&pick(lower)?, &DataType::Float64)?, cast(&pick(upper)?, &DataType::Float64)?);
        let pairs = lower.as_primitive::<Float64Type>().iter().zip(upper.as_primitive::<Float64Type>());
        let between = |((lower, upper), weight): ((Option<f64>, Option<f64>), f64)| {
            Some(if weight == 0.0 { lower? } else { lower? + (upper? - lower?) * weight })
        };
        Ok(Arc::new(pairs.zip(weights).map(between).collect::<Float64Array>()))
    }
}

impl ScalarUDFImpl for Percentile {
    any_arguments!();

    fn name(&self) -> &str {
        match self {
            Self::Continuous => "interpolated_percentile",
            Self::Discrete => "discrete_percentile",
            Self::DiscreteDescending => "descending_percentile",
        }
    }

    fn return_type(&self, types: &[DataType]) -> datafusion::error::Result<DataType> {
        let value = match types {
            [DataType::List(item), fraction] if fraction.is_numeric() || fraction.is_null() => match item.data_type() {
                DataType::Struct(pair) if pair.len() == 2 && *pair[1].data_type() == DataType::Int64 => {
                    Some(pair[0].data_type())
                }
                _ => None,
            },
            _ => None,
        };
        match (self, value) {
            (Self::Discrete | Self::DiscreteDescending, Some(value)) => Ok(value.clone()),
            (Self::Continuous, Some(value)) if value.is_numeric() => Ok(DataType::Float64),
            (_, Some(value)) => Err(SqlState::DatatypeMismatch
                .error(format!("cannot interpolate values of type {}", type_name(value)))
                .into()),
            (_, None) => {
                Err(SqlState::DatatypeMismatch.error("a percentile takes one fraction between 0 and 1").into())
            }
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        on_arrays(&call.args, |args| self.run(&args[0], &args[1]))
    }
}
