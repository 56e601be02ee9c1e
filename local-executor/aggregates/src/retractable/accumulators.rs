//! The accumulators of streaming jobs, which can retract rows, merge, and be stored.
//!
//! They hold the same partial aggregates as a projection's slices, and the same expressions finish them. An aggregate
//! with no such state keeps a log of its arguments, and the batch accumulator computes it from that log.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, Decimal128Array, Float64Array, Int64Array, RecordBatch, StructArray, new_empty_array,
};
use datafusion::arrow::buffer::{NullBuffer, ScalarBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::{AggregateFunction, NullTreatment};
use datafusion::logical_expr::{Expr, ExprSchemable};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use hopgate_exec::{
    CompiledExpr, EncodedRows, KeyEncoder, RowCodec, RowKey, compile, compile_aggregate, evaluate, holds,
};
use hopgate_types::{Result, SqlError};

use super::exact_sum::ExactSum;
use super::state::{AccumulatorState, Extremum, GroupState, StateKind};
use crate::sum::overflow;
use crate::{Algebra, PartialAggregate, algebra_of};

/// The result of one accumulator for one group.
#[derive(Debug, Clone, PartialEq)]
pub enum AccumulatorValue {
    Null,
    Count(i64),
    Integer(i128),
    /// The bits of an `f64`, so that an unchanged NaN compares as equal.
    Float(u64),
    Moments(i64, u64, u64),
    Bytes(RowKey),
    Other(Box<ScalarValue>),
}

/// Which rows a log of arguments keeps. It can drop rows only where none is ever retracted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum KeptRows {
    All,
    First,
    Last,
}

struct RetractableCall {
    empty: AccumulatorState,
    /// The index of the call's argument list in `RetractableCalls::arguments`.
    arguments: usize,
    filter: Option<CompiledExpr>,
    is_max: bool,
    retracts: bool,
    skips_nulls: bool,
    function: Option<(Arc<AggregateFunctionExpr>, KeptRows)>,
    pub returns: DataType,
}

/// The partial aggregates and other aggregate calls of one streaming operator.
#[derive(Default)]
pub struct RetractableCalls {
    calls: Vec<RetractableCall>,
    arguments: Vec<(Vec<Expr>, CompiledExpr, KeyEncoder)>,
}

/// Where a job keeps how often each group has each distinct value.
pub trait DistinctCounts {
    /// Applies `change` to the count under `key`, and returns its result. A missing count starts at 0.
    fn update_count(&mut self, key: &[u8], change: impl FnOnce(&mut i64) -> i64) -> Result<i64>;
}

enum ArgumentColumn {
    Unread,
    Integer(ScalarBuffer<i64>),
    Wide(ScalarBuffer<i128>),
    Float(ScalarBuffer<f64>),
    Bytes(Arc<EncodedRows>),
}

/// For each call, its values in a batch, and the rows that count.
pub struct ArgumentColumns(Vec<(ArgumentColumn, Option<NullBuffer>)>);

impl RetractableCalls {
    fn place_of(&mut self, exprs: &[Expr], schema: &DFSchema) -> Result<usize> {
        if !self.arguments.iter().any(|(known, ..)| known == exprs) {
            let first = exprs
                .first()
                .ok_or_else(|| SqlError::unsupported("an aggregate with no argument in a streaming query"))?;
            self.arguments.push((exprs.into(), compile(first, schema)?, KeyEncoder::new(exprs, schema)?));
        }
        Ok(self.arguments.iter().position(|(known, ..)| known == exprs).unwrap_or_default())
    }

    /// Adds a partial aggregate, and returns the type of its column. `retracts` says whether rows may be retracted.
    pub fn add_partial(&mut self, partial: &PartialAggregate, schema: &DFSchema, retracts: bool) -> Result<DataType> {
        let kind = partial.state_kind(schema, retracts)?;
        let kind = kind.ok_or_else(|| SqlError::internal("a partial aggregate has no state"))?;
        let (empty, end) = match kind {
            StateKind::Count => (AccumulatorState::Count(0), None),
            StateKind::IntegerSum => (AccumulatorState::Integer(0, 0), None),
            StateKind::FloatSum => (AccumulatorState::Float(0.0, 0), None),
            StateKind::ExactFloatSum => (AccumulatorState::Exact(ExactSum::default(), 0), None),
            StateKind::Moments => (AccumulatorState::Moments(0, 0.0, 0.0), None),
            StateKind::Extreme(end) => (AccumulatorState::Extreme(None), Some(end)),
            StateKind::SortedValues(end) => (AccumulatorState::Ordered(BTreeMap::new()), Some(end)),
            StateKind::DistinctValues => (AccumulatorState::Set(Box::default()), None),
        };
        let returns =
            if kind == StateKind::DistinctValues { DataType::Int64 } else { partial.of_rows().get_type(schema)? };
        let arguments = self.place_of(std::slice::from_ref(&partial.argument), schema)?;
        self.calls.push(RetractableCall {
            empty,
            arguments,
            filter: partial.filter.as_ref().map(|filter| compile(filter, schema)).transpose()?,
            is_max: end == Some(Extremum::Greatest),
            retracts,
            skips_nulls: true,
            function: None,
            returns: returns.clone(),
        });
        Ok(returns)
    }

    /// Adds an aggregate that keeps its rows, and gives the type of its column.
    pub fn add_function(&mut self, call: &AggregateFunction, schema: &DFSchema, retracts: bool) -> Result<DataType> {
        if !call.params.order_by.is_empty() {
            return Err(SqlError::unsupported(format!("ORDER BY within {} in a streaming query", call.func.name())));
        }
        let (mut call, returns) = (call.clone(), Expr::AggregateFunction(call.clone()).get_type(schema)?);
        let (arguments, filter) = (self.place_of(&call.params.args, schema)?, call.params.filter.take());
        let keeps = match algebra_of(&call) {
            _ if retracts => KeptRows::All,
            Algebra::FirstRow => KeptRows::First,
            Algebra::LastRow => KeptRows::Last,
            Algebra::Additive { .. } | Algebra::Idempotent(_) | Algebra::Holistic(_) | Algebra::Indivisible => {
                KeptRows::All
            }
        };
        let skips_nulls = call.params.null_treatment == Some(NullTreatment::IgnoreNulls);
        let (filter, function) =
            (filter.map(|it| compile(&it, schema)).transpose()?, Some((compile_aggregate(call, schema)?, keeps)));
        self.calls.push(RetractableCall {
            empty: AccumulatorState::Log(Vec::new()),
            arguments,
            filter,
            is_max: false,
            retracts,
            skips_nulls,
            function,
            returns: returns.clone(),
        });
        Ok(returns)
    }

    /// Whether the state is smaller than the rows it stands for, because no call keeps all of its rows.
    pub fn shrink_rows(&self) -> bool {
        self.calls.iter().all(|call| call.function.as_ref().is_none_or(|(_, keeps)| *keeps != KeptRows::All))
    }

    pub fn count(&self) -> usize {
        self.calls.len()
    }

    pub fn empty(&self) -> GroupState {
        GroupState { rows: 0, accumulators: self.calls.iter().map(|call| call.empty.clone()).collect() }
    }

    fn codec(&self, call: &RetractableCall) -> &RowCodec {
        &self.arguments[call.arguments].2.codec
    }

    pub fn arguments(&self, batch: &RecordBatch) -> Result<ArgumentColumns> {
        let values = self.arguments.iter().map(|(_, first, _)| evaluate(first, batch)).collect::<Result<Vec<_>>>()?;
        let mut encoded: Vec<Option<Arc<EncodedRows>>> = vec![None; values.len()];
        let columns = self.calls.iter().map(|call| {
            let own = &values[call.arguments];
            let column = match (&call.empty, &mut encoded[call.arguments]) {
                (AccumulatorState::Count(_), _) => ArgumentColumn::Unread,
                (AccumulatorState::Integer(..), _) => match own.as_primitive_opt::<Decimal128Type>() {
                    Some(wide) => ArgumentColumn::Wide(wide.values().clone()),
                    None => ArgumentColumn::Integer(
                        cast(own, &DataType::Int64)?.as_primitive::<Int64Type>().values().clone(),
                    ),
                },
                (AccumulatorState::Float(..) | AccumulatorState::Exact(..) | AccumulatorState::Moments(..), _) => {
                    ArgumentColumn::Float(cast(own, &DataType::Float64)?.as_primitive::<Float64Type>().values().clone())
                }
                (_, Some(bytes)) => ArgumentColumn::Bytes(bytes.clone()),
                (_, none) => ArgumentColumn::Bytes(
                    none.insert(Arc::new(self.arguments[call.arguments].2.encode(batch)?)).clone(),
                ),
            };
            let passed = call.filter.as_ref().map(|filter| holds(filter, batch)).transpose()?;
            let (passed, present) = (passed.map(|it| NullBuffer::new(it.values().clone())), own.logical_nulls());
            Ok((column, NullBuffer::union(passed.as_ref(), present.as_ref().filter(|_| call.skips_nulls))))
        });
        columns.collect::<Result<_>>().map(ArgumentColumns)
    }

    /// Adds a row, or retracts it if `sign` is -1.
    pub fn add(&self, totals: &mut GroupState, arguments: &ArgumentColumns, row: usize, sign: i64) -> Result<()> {
        totals.rows += sign;
        for ((call, accumulator), (column, counted)) in
            self.calls.iter().zip(&mut totals.accumulators).zip(&arguments.0)
        {
            match (accumulator, column) {
                _ if counted.as_ref().is_some_and(|counted| counted.is_null(row)) => {}
                (AccumulatorState::Count(count), _) => *count += sign,
                (AccumulatorState::Integer(sum, count), ArgumentColumn::Integer(values)) => {
                    (*sum, *count) = (*sum + i128::from(values[row]) * i128::from(sign), *count + sign)
                }
                (own, ArgumentColumn::Wide(values)) => {
                    call.merge(own, &AccumulatorState::Integer(values[row] * i128::from(sign), sign))?
                }
                (AccumulatorState::Exact(sum, count), ArgumentColumn::Float(values)) => {
                    sum.add(values[row], sign);
                    *count += sign;
                }
                (own @ AccumulatorState::Float(..), ArgumentColumn::Float(values)) => {
                    call.merge(own, &AccumulatorState::Float(values[row] * sign as f64, sign))?
                }
                (own, ArgumentColumn::Float(values)) => {
                    call.merge(own, &AccumulatorState::Moments(sign, values[row], 0.0))?
                }
                (own, ArgumentColumn::Bytes(values)) => call.count(own, values.get(row), sign),
                _ => return Err(SqlError::internal("an accumulator does not fit its call")),
            }
        }
        Ok(())
    }

    pub fn merge(&self, totals: &mut GroupState, other: &GroupState) -> Result<()> {
        if totals.accumulators.is_empty() {
            *totals = self.empty();
        }
        totals.rows += other.rows;
        self.calls
            .iter()
            .zip(&mut totals.accumulators)
            .zip(&other.accumulators)
            .try_for_each(|((call, own), other)| call.merge(own, other))
    }

    /// Moves the distinct values in `change` to `counts`, one entry each, so that a group may have any number of them.
    /// `change` keeps only the difference in the group's number of distinct values.
    pub fn count_distinct_separately(
        &self,
        change: &mut GroupState,
        key: &[u8],
        counts: &mut impl DistinctCounts,
    ) -> Result<()> {
        for (index, accumulator) in change.accumulators.iter_mut().enumerate() {
            if let AccumulatorState::Set(values) = accumulator {
                // Without retractions, calls that differ only in their FILTER share an entry, with a bit each.
                let (call, mut more) = (&self.calls[index], 0);
                let bit = (!call.retracts && self.calls.len() < 64).then(|| 1 << index);
                let owner = if bit.is_some() { call.arguments } else { index } as u16;
                for (value, times) in values.iter() {
                    more +=
                        counts.update_count(&RowKey::of(&[key, &owner.to_be_bytes(), value]), |count| match bit {
                            Some(bit) => i64::from(std::mem::replace(count, *count | bit) & bit == 0),
                            None => -std::mem::replace(count, (*count + times).max(0)).signum() + count.signum(),
                        })?;
                }
                *accumulator = AccumulatorState::Count(more);
            }
        }
        Ok(())
    }

    /// Appends each call's result to `values`.
    pub fn finish(&self, totals: &GroupState, values: &mut Vec<AccumulatorValue>) -> Result<()> {
        for (call, accumulator) in self.calls.iter().zip(&totals.accumulators) {
            values.push(match accumulator {
                AccumulatorState::Integer(_, ..=0)
                | AccumulatorState::Float(_, ..=0)
                | AccumulatorState::Exact(_, ..=0) => AccumulatorValue::Null,
                AccumulatorState::Count(count) => AccumulatorValue::Count(*count),
                AccumulatorState::Integer(sum, _) => AccumulatorValue::Integer(*sum),
                AccumulatorState::Float(sum, _) => AccumulatorValue::Float(sum.to_bits()),
                AccumulatorState::Exact(sum, _) => AccumulatorValue::Float(sum.value().to_bits()),
                AccumulatorState::Moments(count, mean, m2) => {
                    AccumulatorValue::Moments(*count, mean.to_bits(), if *m2 < 0.0 { 0 } else { m2.to_bits() })
                }
                AccumulatorState::Extreme(value) => {
                    value.clone().map_or(AccumulatorValue::Null, AccumulatorValue::Bytes)
                }
                AccumulatorState::Ordered(all) => {
                    let mut present = all.iter().filter(|(_, count)| **count > 0);
                    if call.is_max { present.next_back() } else { present.next() }
                        .map_or(AccumulatorValue::Null, |(value, _)| AccumulatorValue::Bytes(value.clone()))
                }
                AccumulatorState::Set(all) => AccumulatorValue::Count(all.len() as i64),
                AccumulatorState::Log(all) => {
                    let (function, _) =
                        call.function.as_ref().ok_or_else(|| SqlError::internal("a log has no function"))?;
                    let mut accumulator = function.create_accumulator()?;
                    accumulator.update_batch(
                        &self.codec(call).decode(all.iter().filter(|(_, sign)| *sign > 0).map(|(row, _)| &**row))?,
                    )?;
                    AccumulatorValue::Other(Box::new(accumulator.evaluate()?))
                }
            });
        }
        Ok(())
    }

    /// A column for each call, from the values of some groups.
    pub fn columns(&self, values: &[AccumulatorValue]) -> Result<Vec<ArrayRef>> {
        let columns = self.calls.iter().enumerate().map(|(index, call)| -> Result<ArrayRef> {
            let own = values.iter().skip(index).step_by(self.calls.len());
            let floats = |pick: fn(&AccumulatorValue) -> Option<u64>| {
                Arc::new(own.clone().map(|it| pick(it).map(f64::from_bits)).collect::<Float64Array>())
            };
            let counts = own.clone().map(|it| {
                if let AccumulatorValue::Count(count) | AccumulatorValue::Moments(count, ..) = it { *count } else { 0 }
            });
            Ok(match (&call.empty, &call.returns) {
                _ if values.is_empty() => new_empty_array(&call.returns),
                (AccumulatorState::Count(_) | AccumulatorState::Set(_), _) => {
                    Arc::new(Int64Array::from_iter_values(counts))
                }
                (AccumulatorState::Integer(..), returns) => {
                    let sums: Decimal128Array =
                        own.map(|it| if let AccumulatorValue::Integer(sum) = it { Some(*sum) } else { None }).collect();
                    Arc::new(sums.with_data_type(returns.clone()))
                }
                (AccumulatorState::Float(..) | AccumulatorState::Exact(..), _) => {
                    floats(|it| if let AccumulatorValue::Float(sum) = it { Some(*sum) } else { None })
                }
                (AccumulatorState::Moments(..), DataType::Struct(fields)) => {
                    let means =
                        floats(|it| if let AccumulatorValue::Moments(_, mean, _) = it { Some(*mean) } else { None });
                    let squares =
                        floats(|it| if let AccumulatorValue::Moments(.., m2) = it { Some(*m2) } else { None });
                    Arc::new(StructArray::try_new(
                        fields.clone(),
                        vec![Arc::new(Int64Array::from_iter_values(counts)), means, squares],
                        None,
                    )?)
                }
                (AccumulatorState::Log(_), _) => ScalarValue::iter_to_array(own.filter_map(|it| {
                    if let AccumulatorValue::Other(value) = it { Some((**value).clone()) } else { None }
                }))?,
                (_, returns) => {
                    let null = self.codec(call).nulls()?;
                    cast(
                        &self.codec(call).decode(
                            own.map(|it| if let AccumulatorValue::Bytes(value) = it { &**value } else { &*null }),
                        )?[0],
                        returns,
                    )?
                }
            })
        });
        columns.collect()
    }
}

impl RetractableCall {
    /// Adds `times` occurrences of a value. A negative number retracts them.
    fn count(&self, accumulator: &mut AccumulatorState, value: &[u8], times: i64) {
        macro_rules! count_in {
            ($all:expr) => {
                match $all.get_mut(value) {
                    Some(count) if *count == -times => drop($all.remove(value)),
                    Some(count) => *count += times,
                    None => drop($all.insert(value.into(), times)),
                }
            };
        }
        match accumulator {
            AccumulatorState::Extreme(best)
                if best.as_ref().is_none_or(|best| if self.is_max { value > &**best } else { value < &**best }) =>
            {
                *best = Some(value.into())
            }
            AccumulatorState::Ordered(all) => count_in!(all),
            AccumulatorState::Set(all) => count_in!(all),
            AccumulatorState::Log(all) => match self.function.as_ref().map(|(_, keeps)| *keeps) {
                Some(KeptRows::First) if !all.is_empty() => {}
                Some(KeptRows::Last) => *all = vec![(value.into(), times)],
                _ if times < 0
                    && let Some(place) = all.iter().position(|(row, sign)| *sign > 0 && **row == *value) =>
                {
                    drop(all.remove(place))
                }
                _ => all.push((value.into(), times)),
            },
            _ => {}
        }
    }

    fn merge(&self, own: &mut AccumulatorState, other: &AccumulatorState) -> Result<()> {
        use AccumulatorState as A;
        match (own, other) {
            (A::Count(count), A::Count(more)) => *count += more,
            (own @ A::Set(_), A::Count(_)) => *own = other.clone(),
            (A::Integer(sum, count), A::Integer(added, more)) => {
                (*sum, *count) = (sum.checked_add(*added).ok_or_else(overflow)?, *count + more)
            }
            (A::Exact(sum, count), A::Exact(added, more)) => {
                sum.merge(added);
                *count += more;
            }
            (A::Float(sum, count), A::Float(added, more)) => (*sum, *count) = (*sum + added, *count + more),
            (A::Moments(count, mean, m2), A::Moments(more, their_mean, their_m2)) => {
                let (all, distance) = (*count + more, their_mean - *mean);
                let share = *more as f64 / all as f64;
                (*count, *mean, *m2) = match all {
                    0 => (0, 0.0, 0.0),
                    _ => {
                        (all, *mean + distance * share, *m2 + their_m2 + distance * (distance * *count as f64 * share))
                    }
                };
            }
            (own, A::Extreme(value)) => value.iter().for_each(|value| self.count(own, value, 1)),
            (own, A::Ordered(all)) => all.iter().for_each(|(value, times)| self.count(own, value, *times)),
            (own, A::Set(all)) => all.iter().for_each(|(value, times)| self.count(own, value, *times)),
            (own, A::Log(all)) => all.iter().for_each(|(value, sign)| self.count(own, value, *sign)),
            _ => return Err(SqlError::internal("accumulators of two kinds were merged")),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use datafusion::functions_aggregate::variance::var_pop;
    use datafusion::logical_expr::col;

    use super::*;
    use crate::decompose_aggregate;

    #[test]
    fn equal_values_whose_squares_overflow_have_no_deviation() {
        let rows =
            RecordBatch::try_from_iter([("x", Arc::new(Float64Array::from(vec![1e200; 2])) as ArrayRef)]).unwrap();
        let schema = DFSchema::try_from(rows.schema()).unwrap();
        let Expr::AggregateFunction(call) = var_pop(col("x")) else { panic!("it is an aggregate") };
        let mut calls = RetractableCalls::default();
        calls.add_partial(&decompose_aggregate(&call, &schema).unwrap().unwrap().partials[0], &schema, false).unwrap();
        let (arguments, mut state, mut values) = (calls.arguments(&rows).unwrap(), calls.empty(), Vec::new());
        (0..2).for_each(|row| calls.add(&mut state, &arguments, row, 1).unwrap());
        calls.finish(&state, &mut values).unwrap();
        assert_eq!(values, [AccumulatorValue::Moments(2, 1e200_f64.to_bits(), 0_f64.to_bits())]);
    }
}
