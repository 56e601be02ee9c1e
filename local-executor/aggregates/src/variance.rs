//! Variance and standard deviation, from the count, the mean and the sum of squared deviations (M2).

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, StructArray};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Fields, Float64Type, Int64Type};
use datafusion::error::Result;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDFImpl, EmitTo, ExprSchemable, GroupsAccumulator};
use hopgate_types::any_arguments;

use crate::one_group::{Grouped, OneGroup, each_counted, one_state, state_by_row};
use crate::{
    AggregateCall, AggregateDescriptor, Algebra, BatchFunction, Decomposition, Engines, FinalStep, ManualEntry,
    PartialKind, PartialRole, Removal, StateKind,
};

pub(crate) static AGGREGATES: &[AggregateDescriptor] = &[
    AggregateDescriptor {
        names: &["var"],
        manual: &[
            ManualEntry::new(&["var_samp", "variance"], Engines::Both, "`(number)` the variance of a sample"),
            ManualEntry::new(&["var", "var_sample"], Engines::Neither, "`(number)` as `var_samp`"),
        ],
        batch: BatchFunction::DataFusion,
        algebra: Algebra::Additive {
            all: |call| decompose(call, FinalStep::Variance { sample: true, root: false }),
            distinct: None,
        },
    },
    AggregateDescriptor {
        names: &["var_pop"],
        manual: &[
            ManualEntry::new(&["var_pop"], Engines::Both, "`(number)` the variance of a population"),
            ManualEntry::new(&["var_population"], Engines::Neither, "`(number)` as `var_pop`"),
        ],
        batch: BatchFunction::DataFusion,
        algebra: Algebra::Additive {
            all: |call| decompose(call, FinalStep::Variance { sample: false, root: false }),
            distinct: None,
        },
    },
    AggregateDescriptor {
        names: &["stddev"],
        manual: &[ManualEntry::new(
            &["stddev_samp", "stddev"],
            Engines::Both,
            "`(number)` the standard deviation of a sample",
        )],
        batch: BatchFunction::DataFusion,
        algebra: Algebra::Additive {
            all: |call| decompose(call, FinalStep::Variance { sample: true, root: true }),
            distinct: None,
        },
    },
    AggregateDescriptor {
        names: &["stddev_pop"],
        manual: &[ManualEntry::new(
            &["stddev_pop"],
            Engines::Both,
            "`(number)` the standard deviation of a population",
        )],
        batch: BatchFunction::DataFusion,
        algebra: Algebra::Additive {
            all: |call| decompose(call, FinalStep::Variance { sample: false, root: true }),
            distinct: None,
        },
    },
];

/// A job with retractions keeps the rows instead, since moments cannot express that one value has replaced another.
static MOMENTS: PartialKind = PartialKind {
    label: "moments",
    role: PartialRole::Other,
    of_rows: || Arc::new(Moments.into()),
    merge: || Arc::new(Moments.into()),
    merge_last: None,
    keeps_values: false,
    removal: |_| Removal::Recompute,
    streaming: |_, retracts| (!retracts).then_some(StateKind::Moments),
};

fn decompose(call: &AggregateCall<'_>, finish: FinalStep) -> hopgate_types::Result<Option<Decomposition>> {
    let doubles = call.argument.clone().cast_to(&DataType::Float64, call.schema)?;
    Ok(Some(Decomposition::finished_by(vec![call.partial_of(&MOMENTS, doubles)], finish)))
}

/// Aggregates doubles, or merges its own results.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Moments;

fn fields() -> Fields {
    let parts = [("count", DataType::Int64), ("mean", DataType::Float64), ("m2", DataType::Float64)];
    parts.map(|(name, data_type)| Field::new(name, data_type, true)).into_iter().collect()
}

impl AggregateUDFImpl for Moments {
    any_arguments!();

    fn name(&self) -> &str {
        "moments"
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Struct(fields()))
    }

    fn state_fields(&self, args: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        Ok(one_state(&args, DataType::Struct(fields())))
    }

    fn accumulator(&self, _: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(OneGroup(MomentGroups::default())))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs<'_>) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(MomentGroups::default()))
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Moment {
    pub(super) count: i64,
    mean: f64,
    pub(super) m2: f64,
}

impl Moment {
    /// Reads the rows of an array that [`Moments`] made.
    pub(super) fn reader(array: &ArrayRef) -> impl Fn(usize) -> Self {
        let parts = array.as_struct();
        let counts = parts.column(0).as_primitive::<Int64Type>();
        let [means, m2s] = [1, 2].map(|index| parts.column(index).as_primitive::<Float64Type>());
        move |row| Self { count: counts.value(row), mean: means.value(row), m2: m2s.value(row) }
    }

    /// The pairwise update of Chan, Golub and LeVeque.
    fn merge(&mut self, other: Self) {
        if other.count > 0 {
            let share = other.count as f64 / (self.count + other.count) as f64;
            let delta = other.mean - self.mean;
            self.m2 += other.m2 + delta * (delta * self.count as f64 * share);
            self.mean += delta * share;
            self.count += other.count;
        }
    }
}

#[derive(Default)]
struct MomentGroups(Vec<Moment>);

impl Grouped for MomentGroups {
    fn ensure_groups(&mut self, groups: usize) {
        self.0.resize(groups, Moment::default());
    }
}

impl GroupsAccumulator for MomentGroups {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.ensure_groups(total);
        match values[0].as_primitive_opt::<Float64Type>() {
            Some(numbers) => each_counted(&values[0], filter, |row| {
                self.0[groups[row]].merge(Moment { count: 1, mean: numbers.value(row), m2: 0.0 });
            }),
            None => {
                let moment = Moment::reader(&values[0]);
                each_counted(&values[0], filter, |row| self.0[groups[row]].merge(moment(row)));
            }
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.update_batch(states, groups, None, total)
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let moments = emit.take_needed(&mut self.0);
        let columns: Vec<ArrayRef> = vec![
            Arc::new(Int64Array::from_iter_values(moments.iter().map(|it| it.count))),
            Arc::new(Float64Array::from_iter_values(moments.iter().map(|it| it.mean))),
            Arc::new(Float64Array::from_iter_values(moments.iter().map(|it| it.m2))),
        ];
        Ok(Arc::new(StructArray::try_new(fields(), columns, None)?))
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.evaluate(emit)?])
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        state_by_row(Self::default(), values, filter)
    }

    fn size(&self) -> usize {
        self.0.capacity() * size_of::<Moment>()
    }
}
