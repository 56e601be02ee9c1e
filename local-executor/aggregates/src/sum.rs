//! SUM and AVG. Integers and decimals add up in 128 bits, and are checked once, at the end.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, PrimitiveArray};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{
    ArrowNativeTypeOp, ArrowPrimitiveType, DataType, Decimal128Type, Decimal256Type, Field, FieldRef, Float64Type,
    Int32Type, Int64Type,
};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDFImpl, EmitTo, GroupsAccumulator, ReversedUDAF, Signature, Volatility,
};
use hopgate_exec::come_in_runs;
use hopgate_types::numeric::NUMERIC;
use hopgate_types::{SqlError, SqlState, type_name};

use crate::count::partial_count;
use crate::one_group::{each_counted, state_by_row};
use crate::{
    AggregateCall, AggregateDescriptor, Algebra, BatchFunction, Decomposition, Engines, FinalStep, ManualEntry,
    PartialKind, PartialRole, Removal, StateKind,
};

pub(crate) static AGGREGATES: &[AggregateDescriptor] = &[
    AggregateDescriptor {
        names: &["sum"],
        manual: &[ManualEntry::new(
            &["sum"],
            Engines::Both,
            "`(number or interval)` the sum; under Postgres that of BIGINTs is a NUMERIC",
        )],
        batch: BatchFunction::Own(|| Sum::Total.into()),
        algebra: Algebra::Additive { all: decompose_sum, distinct: None },
    },
    AggregateDescriptor {
        names: &["avg"],
        manual: &[
            ManualEntry::new(
                &["avg"],
                Engines::ByDialect,
                "`(number or interval)` the mean; of integers a NUMERIC, or under Flink a DOUBLE",
            ),
            ManualEntry::new(&["mean"], Engines::Neither, "`(number)` as `avg`"),
        ],
        batch: BatchFunction::Own(|| Sum::Average.into()),
        algebra: Algebra::Additive { all: decompose_average, distinct: None },
    },
];

static WIDE_SUM: PartialKind = PartialKind {
    label: "sum",
    role: PartialRole::Sum,
    of_rows: || Arc::new(Sum::Wide.into()),
    merge: || Arc::new(Sum::Wide.into()),
    merge_last: None,
    keeps_values: false,
    removal: |result| if result.is_floating() { Removal::Recompute } else { Removal::Subtract },
    streaming: |result, retracts| match result {
        // A job's sum has 128 bits.
        DataType::Decimal256(..) => None,
        DataType::Float64 if retracts => Some(StateKind::ExactFloatSum),
        DataType::Float64 => Some(StateKind::FloatSum),
        _ => Some(StateKind::IntegerSum),
    },
};

fn decompose_sum(call: &AggregateCall<'_>) -> Result<Option<Decomposition>, SqlError> {
    Ok(Some(Decomposition::finished_by(vec![call.partial(&WIDE_SUM)], FinalStep::Sum(call.result_type()?))))
}

fn decompose_average(call: &AggregateCall<'_>) -> Result<Option<Decomposition>, SqlError> {
    let partials = vec![call.partial(&WIDE_SUM), partial_count(call)?];
    Ok(Some(Decomposition::finished_by(partials, FinalStep::Average(call.result_type()?))))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Sum {
    Total,
    Average,
    /// The partial sum, not yet checked against the range of the result type.
    Wide,
    /// This and `ExactAverage` follow Postgres, where the sum and mean of BIGINTs and decimals are decimals.
    ExactTotal,
    ExactAverage,
}

pub(super) fn wide_type(input: &DataType) -> DataType {
    match input {
        DataType::Decimal128(_, scale) => DataType::Decimal128(38, *scale),
        DataType::Decimal256(..) => input.clone(),
        integer if integer.is_integer() => DataType::Decimal128(38, 0),
        _ => DataType::Float64,
    }
}

pub(crate) fn overflow() -> SqlError {
    SqlState::NumericValueOutOfRange.error("a sum is out of the range of its type")
}

impl Sum {
    fn finish(self, totals: ArrayRef, counts: &Int64Array, result: &DataType) -> Result<ArrayRef> {
        Ok(match self {
            Self::Total | Self::Wide | Self::ExactTotal => crate::finish::narrow(&totals, result)?,
            Self::Average | Self::ExactAverage => crate::finish::average(&totals, counts, result)?,
        })
    }

    fn totals<T: ArrowPrimitiveType>(self, args: &AccumulatorArgs<'_>) -> SumGroups<T> {
        SumGroups {
            sum: self,
            wide: wide_type(args.expr_fields[0].data_type()),
            result: args.return_field.data_type().clone(),
            totals: Vec::new(),
            counts: Vec::new(),
        }
    }
}

impl AggregateUDFImpl for Sum {
    fn name(&self) -> &str {
        match self {
            Self::Total | Self::ExactTotal => "sum",
            Self::Average | Self::ExactAverage => "avg",
            Self::Wide => "wide_sum",
        }
    }

    fn signature(&self) -> &Signature {
        static SIGNATURE: std::sync::LazyLock<Signature> =
            std::sync::LazyLock::new(|| Signature::user_defined(Volatility::Immutable));
        &SIGNATURE
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        let coerce = |given: &DataType| match given {
            DataType::Int32 => DataType::Int32,
            given if given.is_integer() || given.is_null() => DataType::Int64,
            given if given.is_floating() => DataType::Float64,
            other => other.clone(),
        };
        Ok(types.iter().map(coerce).collect())
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        let input = match types {
            [input] if input.is_numeric() => input,
            _ => {
                let given: Vec<_> = types.iter().map(type_name).collect();
                let message = format!("function {}({}) does not exist", self.name(), given.join(", "));
                return Err(SqlState::UndefinedFunction.error(message).with_hint("It takes one number.").into());
            }
        };
        Ok(match (self, input) {
            (Self::Total, integer) if integer.is_integer() => DataType::Int64,
            (Self::Total | Self::Wide | Self::ExactTotal, _) => wide_type(input),
            (Self::ExactAverage, _) | (_, DataType::Decimal256(..)) => NUMERIC,
            (Self::Average, DataType::Decimal128(_, scale)) => DataType::Decimal128(38, (*scale).max(6)),
            (Self::Average, _) => DataType::Float64,
        })
    }

    fn state_fields(&self, args: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        let input = args.input_fields[0].data_type();
        let field = |part: &str, data_type| Arc::new(Field::new(format!("{}[{part}]", args.name), data_type, true));
        Ok(if args.is_distinct {
            vec![field("values", DataType::new_list(input.clone(), true))]
        } else {
            vec![field("total", wide_type(input)), field("count", DataType::Int64)]
        })
    }

    fn accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        let input = args.expr_fields[0].data_type().clone();
        let inner: Box<dyn Accumulator> = match input {
            DataType::Float64 => Box::new(self.totals::<Float64Type>(&args)),
            DataType::Decimal256(..) => Box::new(self.totals::<Decimal256Type>(&args)),
            _ => Box::new(self.totals::<Decimal128Type>(&args)),
        };
        let seen = HashMap::new();
        Ok(if args.is_distinct { Box::new(DistinctSum { inner, input, seen }) } else { inner })
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs<'_>) -> bool {
        !args.is_distinct
    }

    fn create_groups_accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(match args.expr_fields[0].data_type() {
            DataType::Float64 => Box::new(self.totals::<Float64Type>(&args)),
            DataType::Decimal256(..) => Box::new(self.totals::<Decimal256Type>(&args)),
            _ => Box::new(self.totals::<Decimal128Type>(&args)),
        })
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }
}

/// A type in which totals are kept.
trait SumType: ArrowPrimitiveType + Sized + std::fmt::Debug + Send + Sync {
    /// Adds the counted rows of `values` to their groups.
    fn add(
        sums: &mut SumGroups<Self>,
        values: &ArrayRef,
        groups: &[usize],
        filter: Option<&BooleanArray>,
    ) -> Result<()>;
}

impl SumType for Float64Type {
    fn add(
        sums: &mut SumGroups<Self>,
        values: &ArrayRef,
        groups: &[usize],
        filter: Option<&BooleanArray>,
    ) -> Result<()> {
        sums.add_each::<Self>(values, groups, filter, |total, value| total + value);
        Ok(())
    }
}

impl SumType for Decimal256Type {
    fn add(
        sums: &mut SumGroups<Self>,
        values: &ArrayRef,
        groups: &[usize],
        filter: Option<&BooleanArray>,
    ) -> Result<()> {
        let mut overflowed = false;
        sums.add_each::<Self>(values, groups, filter, |total, value| {
            let (total, wrapped) = total.overflowing_add(value);
            overflowed |= wrapped;
            total
        });
        if overflowed { Err(overflow().into()) } else { Ok(()) }
    }
}

impl SumType for Decimal128Type {
    fn add(
        sums: &mut SumGroups<Self>,
        values: &ArrayRef,
        groups: &[usize],
        filter: Option<&BooleanArray>,
    ) -> Result<()> {
        let mut overflowed = false;
        // It would take 2^64 rows for integers to overflow 128 bits.
        match values.data_type() {
            DataType::Int32 => {
                sums.add_each::<Int32Type>(values, groups, filter, |total, value| total.wrapping_add(value.into()))
            }
            DataType::Int64 => {
                sums.add_each::<Int64Type>(values, groups, filter, |total, value| total.wrapping_add(value.into()))
            }
            _ => sums.add_each::<Self>(values, groups, filter, |total, value| {
                let (total, wrapped) = total.overflowing_add(value);
                overflowed |= wrapped;
                total
            }),
        }
        if overflowed { Err(overflow().into()) } else { Ok(()) }
    }
}

#[derive(Debug)]
struct SumGroups<T: ArrowPrimitiveType> {
    sum: Sum,
    wide: DataType,
    result: DataType,
    totals: Vec<T::Native>,
    counts: Vec<i64>,
}

impl<T: SumType> SumGroups<T> {
    fn grow(&mut self, groups: usize) {
        self.totals.resize(groups, T::Native::ZERO);
        self.counts.resize(groups, 0);
    }

    fn add_each<I: ArrowPrimitiveType>(
        &mut self,
        values: &ArrayRef,
        groups: &[usize],
        filter: Option<&BooleanArray>,
        mut add: impl FnMut(T::Native, I::Native) -> T::Native,
    ) {
        let numbers = values.as_primitive::<I>().values();
        let (totals, counts) = (self.totals.as_mut_slice(), self.counts.as_mut_slice());
        let mut add_to = |group: usize, numbers: &[I::Native]| {
            totals[group] = numbers.iter().fold(totals[group], |total, number| add(total, *number));
            counts[group] += numbers.len() as i64;
        };
        if filter.is_some() || values.null_count() > 0 {
            each_counted(values, filter, |row| add_to(groups[row], &numbers[row..=row]));
        } else if come_in_runs(groups) {
            // Summing a run at once keeps the total in a register, so no addition waits for the previous store.
            let mut rest = &numbers[..];
            for run in groups.chunk_by(|a, b| a == b) {
                add_to(run[0], rest.split_off(..run.len()).unwrap_or_default());
            }
        } else {
            groups.iter().zip(numbers).for_each(|(group, number)| add_to(*group, &[*number]));
        }
    }

    fn emptied(&self) -> Self {
        Self {
            sum: self.sum,
            wide: self.wide.clone(),
            result: self.result.clone(),
            totals: Vec::new(),
            counts: Vec::new(),
        }
    }

    fn arrays(&self, totals: Vec<T::Native>, counts: Vec<i64>) -> (ArrayRef, Int64Array) {
        let nulls = counts.contains(&0).then(|| NullBuffer::from_iter(counts.iter().map(|count| *count != 0)));
        (Arc::new(PrimitiveArray::<T>::new(totals.into(), nulls).with_data_type(self.wide.clone())), counts.into())
    }

    fn take(&mut self, emit: EmitTo) -> (ArrayRef, Int64Array) {
        let (totals, counts) = (emit.take_needed(&mut self.totals), emit.take_needed(&mut self.counts));
        self.arrays(totals, counts)
    }

    fn only(&mut self) -> (ArrayRef, Int64Array) {
        self.grow(1);
        self.arrays(self.totals.clone(), self.counts.clone())
    }
}

impl<T: SumType> GroupsAccumulator for SumGroups<T> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.grow(total);
        T::add(self, &values[0], groups, filter)
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.grow(total);
        T::add(self, &states[0], groups, None)?;
        let counts = states[1].as_primitive::<Int64Type>().values();
        // Adding a total has counted it as one row.
        each_counted(&states[0], None, |row| self.counts[groups[row]] += counts[row] - 1);
        Ok(())
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let (totals, counts) = self.take(emit);
        self.sum.finish(totals, &counts, &self.result)
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        let (totals, counts) = self.take(emit);
        Ok(vec![totals, Arc::new(counts)])
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        state_by_row(self.emptied(), values, filter)
    }

    fn size(&self) -> usize {
        self.totals.capacity() * size_of::<T::Native>() + self.counts.capacity() * size_of::<i64>()
    }
}

impl<T: SumType> Accumulator for SumGroups<T> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        GroupsAccumulator::update_batch(self, values, &vec![0; values[0].len()], None, 1)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        GroupsAccumulator::merge_batch(self, states, &vec![0; states[0].len()], 1)
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let mut gone = self.emptied();
        Accumulator::update_batch(&mut gone, values)?;
        self.grow(1);
        self.counts[0] -= gone.counts[0];
        self.totals[0] =
            if self.counts[0] == 0 { T::Native::ZERO } else { self.totals[0].sub_checked(gone.totals[0])? };
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let (totals, counts) = self.only();
        ScalarValue::try_from_array(&self.sum.finish(totals, &counts, &self.result)?, 0)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let (totals, counts) = self.only();
        Ok(vec![ScalarValue::try_from_array(&totals, 0)?, counts.value(0).into()])
    }

    fn size(&self) -> usize {
        size_of_val(self)
    }
}

/// SUM or AVG with DISTINCT: `inner` holds a value once, for as long as it occurs at least once.
#[derive(Debug)]
struct DistinctSum {
    inner: Box<dyn Accumulator>,
    input: DataType,
    seen: HashMap<ScalarValue, usize>,
}

impl Accumulator for DistinctSum {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for row in (0..values[0].len()).filter(|row| values[0].is_valid(*row)) {
            let count = self.seen.entry(ScalarValue::try_from_array(&values[0], row)?).or_default();
            *count += 1;
            if *count == 1 {
                self.inner.update_batch(&[values[0].slice(row, 1)])?;
            }
        }
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for row in 0..values[0].len() {
            let value = ScalarValue::try_from_array(&values[0], row)?;
            match self.seen.remove(&value) {
                Some(1) => self.inner.retract_batch(&[values[0].slice(row, 1)])?,
                Some(count) => drop(self.seen.insert(value, count - 1)),
                None => {}
            }
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let mut lists = states[0].as_list::<i32>().iter().flatten();
        lists.try_for_each(|values| self.update_batch(&[cast(&values, &self.input)?]))
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.inner.evaluate()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let values: Vec<_> = self.seen.keys().cloned().collect();
        Ok(vec![ScalarValue::List(ScalarValue::new_list_nullable(&values, &self.input))])
    }

    fn size(&self) -> usize {
        size_of_val(self) + self.seen.capacity() * size_of::<(ScalarValue, usize)>()
    }
}
