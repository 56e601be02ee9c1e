//! The aggregate that keeps each value with its count, from which percentiles are read.
//!
//! Numbers that fit in 64 bits go into a `histogram`. This file has the accumulator for all other types.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int64Array, ListArray, StructArray, UInt32Array, new_empty_array,
};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};
use datafusion::error::Result;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDFImpl, EmitTo, GroupsAccumulator};
use hopgate_exec::Interner;
use hopgate_types::any_arguments;

use crate::histogram::HistogramGroups;
use crate::one_group::{Grouped, OneGroup, each_counted, one_state, state_by_row, too_large};
use crate::value_counts::{GroupValueCounts, ValueCount};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum ValueSet {
    /// Collects the values into a list of (value, count).
    Counts,
    /// Merges lists of (value, count) into one.
    MergeCounts,
}

impl ValueSet {
    fn value_type(self, input: &DataType) -> DataType {
        match (self, input) {
            (Self::MergeCounts, DataType::List(item)) if let DataType::Struct(parts) = item.data_type() => {
                parts[0].data_type().clone()
            }
            (_, value) => value.clone(),
        }
    }
}

fn pair(value: DataType) -> Fields {
    vec![Field::new("value", value, true), Field::new("count", DataType::Int64, true)].into()
}

pub(crate) fn counts_type(value: DataType) -> DataType {
    DataType::new_list(DataType::Struct(pair(value)), true)
}

/// Lists of (value, count) that have these lengths.
pub(crate) fn lists_of_counts(lengths: Vec<usize>, values: ArrayRef, counts: Int64Array) -> Result<ArrayRef> {
    i32::try_from(values.len()).map_err(|_| too_large())?;
    let items = StructArray::try_new(pair(values.data_type().clone()), vec![values, Arc::new(counts)], None)?;
    let item = Arc::new(Field::new_list_field(items.data_type().clone(), true));
    Ok(Arc::new(ListArray::try_new(item, OffsetBuffer::from_lengths(lengths), Arc::new(items), None)?))
}

/// The values and the counts in lists of (value, count), and the function that gives a list's range among them.
pub(crate) fn read_lists(lists: &ArrayRef) -> (ArrayRef, Int64Array, impl Fn(usize) -> Range<usize>) {
    let offsets = lists.as_list::<i32>().value_offsets();
    let first = offsets[0] as usize;
    let items = lists.as_list::<i32>().values().slice(first, offsets[offsets.len() - 1] as usize - first);
    let (values, counts) = (items.as_struct().column(0).clone(), items.as_struct().column(1).as_primitive().clone());
    (values, counts, move |row| offsets[row] as usize - first..offsets[row + 1] as usize - first)
}

impl AggregateUDFImpl for ValueSet {
    any_arguments!();

    fn name(&self) -> &str {
        match self {
            Self::Counts => "value_counts",
            Self::MergeCounts => "merge_value_counts",
        }
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(counts_type(self.value_type(&types[0])))
    }

    fn state_fields(&self, args: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        Ok(one_state(&args, counts_type(self.value_type(args.input_fields[0].data_type()))))
    }

    fn accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        let value_type = self.value_type(args.expr_fields[0].data_type());
        Ok(match HistogramGroups::new(&value_type, *self == Self::MergeCounts) {
            Some(histograms) => Box::new(OneGroup(histograms)),
            None => Box::new(OneGroup(ValueSetGroups::new(*self, value_type)?)),
        })
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs<'_>) -> bool {
        true
    }

    fn create_groups_accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        let value_type = self.value_type(args.expr_fields[0].data_type());
        Ok(match HistogramGroups::new(&value_type, *self == Self::MergeCounts) {
            Some(histograms) => Box::new(histograms),
            None => Box::new(ValueSetGroups::new(*self, value_type)?),
        })
    }
}

/// The interner gives each value a number, and `group_counts` counts those numbers for each group.
struct ValueSetGroups {
    set_kind: ValueSet,
    value_type: DataType,
    // The lock is never taken. It makes the interner, which is only `Send`, `Sync` as well.
    values: std::sync::Mutex<Interner>,
    values_size: usize,
    group_counts: GroupValueCounts,
    groups: usize,
}

impl ValueSetGroups {
    fn new(set_kind: ValueSet, value_type: DataType) -> Result<Self> {
        let schema = Schema::new(vec![Field::new("value", value_type.clone(), true)]);
        Ok(Self {
            set_kind,
            value_type,
            values: Interner::new(Arc::new(schema))?.into(),
            values_size: 0,
            group_counts: GroupValueCounts::new(),
            groups: 0,
        })
    }

    fn interner(&mut self) -> &mut Interner {
        self.values.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    fn number(&mut self, values: &ArrayRef) -> Result<Vec<usize>> {
        let mut numbers = Vec::new();
        self.interner().intern(std::slice::from_ref(values), &mut numbers)?;
        self.values_size = self.interner().size();
        let distinct = self.interner().len();
        self.group_counts.make_room(self.groups, distinct);
        if distinct.max(self.groups) > i32::MAX as usize {
            return Err(too_large().into());
        }
        Ok(numbers)
    }

    fn add_lists(&mut self, lists: &ArrayRef, groups: &[usize], filter: Option<&BooleanArray>) -> Result<()> {
        let (values, counts, items_of) = read_lists(lists);
        let numbers = self.number(&values)?;
        each_counted(lists, filter, |row| {
            items_of(row).for_each(|item| self.group_counts.add(groups[row], numbers[item], counts.value(item)));
        });
        Ok(())
    }

    fn take_lists(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let groups = if let EmitTo::First(groups) = emit { groups } else { self.groups };
        let entries = self.group_counts.take(self.groups, groups);
        self.groups -= groups;
        let all = match self.interner().len() {
            0 => new_empty_array(&self.value_type),
            _ => self.interner().take()?.remove(0),
        };
        let values_of = |entries: &[ValueCount]| {
            take(&all, &UInt32Array::from_iter_values(entries.iter().map(|it| it.value)), None)
        };
        let (values, kept) = (values_of(&entries)?, self.group_counts.take(self.groups, self.groups));
        // The remaining groups' values are interned anew, to free the values that only the emitted groups had.
        *self = Self { groups: self.groups, ..Self::new(self.set_kind, self.value_type.clone())? };
        for (number, entry) in self.number(&values_of(&kept)?)?.into_iter().zip(kept) {
            self.group_counts.add(entry.group as usize, number, entry.count);
        }

        let mut lengths = vec![0; groups];
        entries.iter().for_each(|it| lengths[it.group as usize] += 1);
        lists_of_counts(lengths, values, Int64Array::from_iter_values(entries.iter().map(|it| it.count)))
    }
}

impl Grouped for ValueSetGroups {
    fn ensure_groups(&mut self, groups: usize) {
        self.groups = groups;
    }
}

impl GroupsAccumulator for ValueSetGroups {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.groups = total;
        if self.set_kind == ValueSet::MergeCounts {
            return self.add_lists(&values[0], groups, filter);
        }
        let numbers = self.number(&values[0])?;
        each_counted(&values[0], filter, |row| self.group_counts.add(groups[row], numbers[row], 1));
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.groups = total;
        self.add_lists(&states[0], groups, None)
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        self.take_lists(emit)
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.take_lists(emit)?])
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        state_by_row(Self::new(self.set_kind, self.value_type.clone())?, values, filter)
    }

    fn size(&self) -> usize {
        self.values_size + self.group_counts.size()
    }
}
