//! Approximate percentiles: the exact percentile of the values once each is rounded to 9 significant bits.
//!
//! That makes logarithmic buckets with counts, which give the same result in any order of merging. A value is off by
//! at most 0.2%, and an integer up to 512 stays as it is.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BooleanArray, Float64Array};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, FieldRef, Float64Type};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDFImpl, EmitTo, GroupsAccumulator, lit};
use datafusion::physical_expr::expressions::Literal;
use hopgate_types::{SqlError, any_arguments};

use crate::histogram::HistogramGroups;
use crate::one_group::{Grouped, OneGroup, one_state};
use crate::value_set::counts_type;
use crate::{
    AggregateCall, AggregateDescriptor, Algebra, BatchFunction, Decomposition, Engines, ManualEntry, PartialKind,
    PartialRole, Percentile, Removal, ValueSet,
};

pub(crate) static AGGREGATES: &[AggregateDescriptor] = &[
    AggregateDescriptor {
        names: &["approx_percentile_cont"],
        manual: &[ManualEntry::new(
            &["approx_percentile_cont"],
            Engines::Neither,
            "`(number, fraction)` that percentile, of values that are rounded by at most 0.2%",
        )],
        batch: BatchFunction::Own(|| ApproxPercentile::AtFraction.into()),
        algebra: Algebra::Additive { all: decompose, distinct: None },
    },
    AggregateDescriptor {
        names: &["approx_median"],
        manual: &[ManualEntry::new(&["approx_median"], Engines::Neither, "`(number)` the same at 0.5")],
        batch: BatchFunction::Own(|| ApproxPercentile::Median.into()),
        algebra: Algebra::Additive { all: decompose, distinct: None },
    },
];

static BUCKET_COUNTS: PartialKind = PartialKind {
    label: "buckets",
    role: PartialRole::Other,
    of_rows: || Arc::new(ApproxPercentile::Buckets.into()),
    merge: || Arc::new(ValueSet::MergeCounts.into()),
    merge_last: None,
    keeps_values: false,
    removal: |_| Removal::Recompute,
    streaming: |_, _| None,
};

fn decompose(call: &AggregateCall<'_>) -> hopgate_types::Result<Option<Decomposition>> {
    let mut parts = Decomposition::finished_by(vec![call.partial(&BUCKET_COUNTS)], Percentile::Continuous);
    parts.finish.constant = Some(call.rest.first().cloned().unwrap_or(lit(0.5)));
    parts.finish.cast = Some(call.result_type()?).filter(|it| *it != DataType::Float64);
    Ok(Some(parts))
}

/// The nearest double whose lowest 44 bits are zero. This is a stored format.
fn bucket(value: f64) -> f64 {
    let rounded = f64::from_bits(value.to_bits().wrapping_add(1 << 43) >> 44 << 44);
    if value.is_finite() && rounded.is_finite() { rounded } else { value }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum ApproxPercentile {
    AtFraction,
    Median,
    /// Gives the buckets with their counts.
    Buckets,
}

impl ApproxPercentile {
    fn groups(self, args: &AccumulatorArgs<'_>) -> Result<BucketGroups> {
        let fraction = match (self, args.exprs.get(1).and_then(|it| it.downcast_ref()).map(Literal::value)) {
            (Self::Buckets, _) => None,
            (Self::Median, _) => Some(Some(0.5)),
            (Self::AtFraction, Some(ScalarValue::Float64(fraction))) => Some(*fraction),
            (Self::AtFraction, _) => {
                return Err(SqlError::unsupported("a fraction that varies in approx_percentile_cont").into());
            }
        };
        let counts = HistogramGroups::new(&DataType::Float64, false);
        let counts = counts.ok_or_else(|| SqlError::internal("doubles have no histogram"))?;
        Ok(BucketGroups { counts, fraction, returns: args.return_field.data_type().clone() })
    }
}

impl AggregateUDFImpl for ApproxPercentile {
    any_arguments!();

    fn name(&self) -> &str {
        match self {
            Self::AtFraction => "approx_percentile_cont",
            Self::Median => "approx_median",
            Self::Buckets => "bucket_counts",
        }
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(if *self == Self::Buckets { counts_type(DataType::Float64) } else { types[0].clone() })
    }

    fn state_fields(&self, args: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        Ok(one_state(&args, counts_type(DataType::Float64)))
    }

    fn accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(OneGroup(self.groups(&args)?)))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs<'_>) -> bool {
        true
    }

    fn create_groups_accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(self.groups(&args)?))
    }
}

struct BucketGroups {
    counts: HistogramGroups,
    /// The fraction, which may be NULL. Without one, the counts are the result.
    fraction: Option<Option<f64>>,
    returns: DataType,
}

fn buckets_of(values: &ArrayRef) -> Result<[ArrayRef; 1]> {
    Ok([Arc::new(cast(values, &DataType::Float64)?.as_primitive::<Float64Type>().unary::<_, Float64Type>(bucket))])
}

impl Grouped for BucketGroups {
    fn ensure_groups(&mut self, groups: usize) {
        self.counts.ensure_groups(groups);
    }
}

impl GroupsAccumulator for BucketGroups {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.counts.update_batch(&buckets_of(&values[0])?, groups, filter, total)
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.counts.merge_batch(states, groups, total)
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let counts = self.counts.evaluate(emit)?;
        let Some(fraction) = self.fraction else { return Ok(counts) };
        let fractions: ArrayRef = Arc::new(Float64Array::from(vec![fraction; counts.len()]));
        Ok(cast(&Percentile::Continuous.run(&counts, &fractions)?, &self.returns)?)
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        self.counts.state(emit)
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        self.counts.convert_to_state(&buckets_of(&values[0])?, filter)
    }

    fn size(&self) -> usize {
        self.counts.size()
    }
}
