//! MIN and MAX. They are DataFusion's, except for floating-point numbers.
//!
//! For those, DataFusion's grouped versions start from the largest finite number and let a NaN displace
//! anything, so they miss infinities. Here, as in Postgres and Flink, NaN is above every number.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BooleanArray, Float64Array};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::error::Result;
use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator};
use hopgate_types::any_arguments;

use crate::one_group::{Grouped, OneGroup, each_counted, state_by_row};
use crate::{
    AggregateCall, AggregateDescriptor, Algebra, BatchFunction, Decomposition, Engines, Extremum, ManualEntry,
    PartialKind, PartialRole, Removal, StateKind,
};

pub(crate) static AGGREGATES: &[AggregateDescriptor] = &[
    AggregateDescriptor {
        names: &["min"],
        manual: &[ManualEntry::new(&["min"], Engines::Both, "`(value)` the smallest")],
        batch: BatchFunction::DataFusion,
        algebra: Algebra::Idempotent(|call| decompose(call, &MIN, &FLOAT_MIN)),
    },
    AggregateDescriptor {
        names: &["max"],
        manual: &[ManualEntry::new(&["max"], Engines::Both, "`(value)` the largest")],
        batch: BatchFunction::DataFusion,
        algebra: Algebra::Idempotent(|call| decompose(call, &MAX, &FLOAT_MAX)),
    },
];

static MIN: PartialKind = PartialKind {
    label: "min",
    role: PartialRole::Extreme,
    of_rows: min_udaf,
    merge: min_udaf,
    merge_last: None,
    keeps_values: false,
    removal,
    streaming: |_, retracts| Some(StateKind::extreme(Extremum::Least, retracts)),
};

static MAX: PartialKind = PartialKind {
    label: "max",
    role: PartialRole::Extreme,
    of_rows: max_udaf,
    merge: max_udaf,
    merge_last: None,
    keeps_values: false,
    removal,
    streaming: |_, retracts| Some(StateKind::extreme(Extremum::Greatest, retracts)),
};

static FLOAT_MIN: PartialKind =
    PartialKind { of_rows: || FloatExtreme::Min.function(), merge: || FloatExtreme::Min.function(), ..MIN };

static FLOAT_MAX: PartialKind =
    PartialKind { of_rows: || FloatExtreme::Max.function(), merge: || FloatExtreme::Max.function(), ..MAX };

fn removal(result: &DataType) -> Removal {
    if result.is_nested() { Removal::Recompute } else { Removal::Extreme }
}

fn decompose(
    call: &AggregateCall<'_>,
    any: &'static PartialKind,
    float: &'static PartialKind,
) -> hopgate_types::Result<Option<Decomposition>> {
    Ok(Some(Decomposition::single(call.partial(if call.argument_type()?.is_floating() { float } else { any }))))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum FloatExtreme {
    Min,
    Max,
}

impl FloatExtreme {
    /// The replacement for DataFusion's aggregate `name`, if that is MIN or MAX of a floating-point argument.
    pub fn replacing(name: &str, argument: &DataType) -> Option<Self> {
        [Self::Min, Self::Max].into_iter().find(|it| it.name() == name && argument.is_floating())
    }

    pub fn function(self) -> Arc<AggregateUDF> {
        Arc::new(self.into())
    }

    fn groups(self, args: &AccumulatorArgs<'_>) -> FloatExtremeGroups {
        FloatExtremeGroups { extreme: self, data_type: args.return_field.data_type().clone(), best: Vec::new() }
    }
}

impl AggregateUDFImpl for FloatExtreme {
    any_arguments!();

    fn name(&self) -> &str {
        if *self == Self::Min { "min" } else { "max" }
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(OneGroup(self.groups(&args))))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs<'_>) -> bool {
        true
    }

    fn create_groups_accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(self.groups(&args)))
    }
}

struct FloatExtremeGroups {
    extreme: FloatExtreme,
    data_type: DataType,
    best: Vec<Option<f64>>,
}

impl Grouped for FloatExtremeGroups {
    fn ensure_groups(&mut self, groups: usize) {
        self.best.resize(groups, None);
    }
}

impl GroupsAccumulator for FloatExtremeGroups {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.ensure_groups(total);
        let doubles = cast(&values[0], &DataType::Float64)?;
        let numbers = doubles.as_primitive::<Float64Type>().values();
        each_counted(&doubles, filter, |row| {
            // Adding zero turns -0 into 0, which is equal to it.
            let value = if numbers[row].is_nan() { f64::NAN.abs() } else { numbers[row] + 0.0 };
            let best = &mut self.best[groups[row]];
            if best.is_none_or(|best| value.total_cmp(&best).is_gt() == (self.extreme == FloatExtreme::Max)) {
                *best = Some(value);
            }
        });
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.update_batch(states, groups, None, total)
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        Ok(cast(&Float64Array::from(emit.take_needed(&mut self.best)), &self.data_type)?)
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.evaluate(emit)?])
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        state_by_row(Self { best: Vec::new(), data_type: self.data_type.clone(), ..*self }, values, filter)
    }

    fn size(&self) -> usize {
        self.best.capacity() * size_of::<Option<f64>>()
    }
}
