//! Exact percentiles. The aggregate counts how often each value occurs, and a scalar function reads the rank from that.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Float64Array, UInt32Array, downcast_primitive_array};
use datafusion::arrow::compute::{cast, sort_to_indices, take};
use datafusion::arrow::datatypes::{ArrowNativeTypeOp, DataType, Float64Type, Int64Type};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDFImpl};
use hopgate_exec::on_arrays;
use hopgate_types::{Result, SqlState, any_arguments, type_name};

use crate::{
    AggregateDescriptor, Algebra, BatchFunction, Decomposition, Engines, ManualEntry, PartialKind, PartialRole,
    Removal, ValueSet,
};

pub(crate) static AGGREGATES: &[AggregateDescriptor] = &[AggregateDescriptor {
    names: &["value_counts"],
    manual: &[
        ManualEntry::new(
            &["percentile"],
            Engines::Flink,
            "`(number, fraction[, weight])` an exact percentile, interpolated",
        ),
        ManualEntry::new(
            &["percentile_cont"],
            Engines::Postgres,
            "`(fraction) WITHIN GROUP (ORDER BY number)` the same",
        ),
        ManualEntry::new(
            &["percentile_disc"],
            Engines::Postgres,
            "`(fraction) WITHIN GROUP (ORDER BY value)` the first value at that rank",
        ),
        ManualEntry::new(&["quantile_cont"], Engines::Neither, "`(number, fraction)` as `percentile`"),
        ManualEntry::new(&["median"], Engines::Neither, "`(number)` the percentile at 0.5"),
    ],
    batch: BatchFunction::Own(|| ValueSet::Counts.into()),
    algebra: Algebra::Holistic(|call| Ok(Some(Decomposition::single(call.partial(&VALUE_COUNTS))))),
}];

static VALUE_COUNTS: PartialKind = PartialKind {
    label: "counts",
    role: PartialRole::Other,
    of_rows: || Arc::new(ValueSet::Counts.into()),
    merge: || Arc::new(ValueSet::MergeCounts.into()),
    merge_last: None,
    keeps_values: true,
    removal: |_| Removal::Recompute,
    streaming: |_, _| None,
};

/// An exact percentile of `value_counts`, as Postgres defines the two kinds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Percentile {
    Continuous,
    Discrete,
    DiscreteDescending,
}

impl Percentile {
    pub(crate) fn run(self, lists: &ArrayRef, fractions: &ArrayRef) -> Result<ArrayRef> {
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
            let own = values.slice(first, end - first);
            let order = if is_ascending(&own) { None } else { Some(sort_to_indices(&own, None, None)?) };
            let at_rank = |rank: f64| {
                let mut passed = 0;
                let place = |item: usize| order.as_ref().map_or(item as u32, |order| order.value(item));
                let mut items = (0..own.len()).map(|item| first as u32 + place(item));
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

/// Whether the values are known to be in order, as those of a histogram are.
fn is_ascending(values: &dyn Array) -> bool {
    downcast_primitive_array!(values => values.values().is_sorted_by(|a, b| ArrowNativeTypeOp::is_lt(*a, *b)), _ => false)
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
