//! Aggregates that keep the values themselves: the distinct ones, or each with its count.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int64Array, ListArray, StructArray, UInt32Array, new_empty_array,
};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Fields, Int64Type, Schema};
use datafusion::error::Result;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDFImpl, EmitTo, GroupsAccumulator};
use hopgate_exec::Interner;
use hopgate_types::{SqlError, SqlState, any_arguments};

use crate::one_group::{Grouped, OneGroup, each_counted, state_by_row};
use crate::value_counts::{GroupValueCounts, ValueCount};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum ValueSet {
    /// Collects the distinct values into a list.
    Distinct,
    /// Merges lists of distinct values into one.
    MergeDistinct,
    /// Merges lists of distinct values, and returns only how many there are.
    CountMerged,
    /// Collects the values into a list of (value, count).
    Counts,
    /// Merges lists of (value, count) into one.
    MergeCounts,
}

impl ValueSet {
    fn merges(self) -> bool {
        !matches!(self, Self::Distinct | Self::Counts)
    }

    fn counts(self) -> bool {
        matches!(self, Self::Counts | Self::MergeCounts)
    }

    fn value_type(self, input: &DataType) -> DataType {
        match input {
            DataType::List(item) if self.merges() => match item.data_type() {
                DataType::Struct(parts) if self.counts() => parts[0].data_type().clone(),
                value => value.clone(),
            },
            value => value.clone(),
        }
    }

    fn item(self, value: DataType) -> FieldRef {
        Arc::new(Field::new_list_field(if self.counts() { DataType::Struct(pair(value)) } else { value }, true))
    }

    fn list_type(self, input: &DataType) -> DataType {
        DataType::List(self.item(self.value_type(input)))
    }

    fn groups(self, args: &AccumulatorArgs<'_>) -> Result<ValueSetGroups> {
        ValueSetGroups::new(self, self.value_type(args.expr_fields[0].data_type()))
    }
}

fn pair(value: DataType) -> Fields {
    vec![Field::new("value", value, true), Field::new("count", DataType::Int64, true)].into()
}

impl AggregateUDFImpl for ValueSet {
    any_arguments!();

    fn name(&self) -> &str {
        match self {
            Self::Distinct => "distinct_values",
            Self::MergeDistinct => "merge_distinct_values",
            Self::CountMerged => "count_distinct_values",
            Self::Counts => "value_counts",
            Self::MergeCounts => "merge_value_counts",
        }
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(if *self == Self::CountMerged { DataType::Int64 } else { self.list_type(&types[0]) })
    }

    fn state_fields(&self, args: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        let lists = self.list_type(args.input_fields[0].data_type());
        Ok(vec![Arc::new(Field::new(format!("{}[state]", args.name), lists, true))])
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
            group_counts: GroupValueCounts::new(set_kind.counts()),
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
            return Err(too_many().into());
        }
        Ok(numbers)
    }

    fn add_lists(&mut self, lists: &ArrayRef, groups: &[usize], filter: Option<&BooleanArray>) -> Result<()> {
        let offsets = lists.as_list::<i32>().value_offsets();
        let first = offsets[0] as usize;
        let items = lists.as_list::<i32>().values().slice(first, offsets[offsets.len() - 1] as usize - first);
        let pairs = items.as_struct_opt().filter(|_| self.set_kind.counts());
        let counts = pairs.map(|pairs| pairs.column(1).as_primitive::<Int64Type>());
        let numbers = self.number(pairs.map_or(&items, |pairs| pairs.column(0)))?;
        each_counted(lists, filter, |row| {
            let items = offsets[row] as usize - first..offsets[row + 1] as usize - first;
            for (item, number) in items.clone().zip(&numbers[items]) {
                self.group_counts.add(groups[row], *number, counts.map_or(1, |counts| counts.value(item)));
            }
        });
        Ok(())
    }

    /// Removes the first groups, and gives how many there were and their entries.
    fn take_entries(&mut self, emit: EmitTo) -> (usize, Vec<ValueCount>) {
        let taken = match emit {
            EmitTo::All => self.groups,
            EmitTo::First(groups) => groups,
        };
        let entries = self.group_counts.take(self.groups, taken);
        self.groups -= taken;
        (taken, entries)
    }

    fn take_lists(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let (groups, entries) = self.take_entries(emit);
        i32::try_from(entries.len()).map_err(|_| too_many())?;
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

        let items = if self.set_kind.counts() {
            let counts = Arc::new(Int64Array::from_iter_values(entries.iter().map(|it| it.count)));
            Arc::new(StructArray::try_new(pair(self.value_type.clone()), vec![values, counts], None)?)
        } else {
            values
        };
        let offsets = OffsetBuffer::from_lengths(lengths(groups, &entries));
        Ok(Arc::new(ListArray::try_new(self.set_kind.item(self.value_type.clone()), offsets, items, None)?))
    }
}

fn lengths(groups: usize, entries: &[ValueCount]) -> Vec<usize> {
    let mut lengths = vec![0; groups];
    entries.iter().for_each(|it| lengths[it.group as usize] += 1);
    lengths
}

fn too_many() -> SqlError {
    SqlState::ProgramLimitExceeded.error("an aggregate holds more than two billion distinct values")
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
        if self.set_kind.merges() {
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
        if self.set_kind != ValueSet::CountMerged {
            return self.take_lists(emit);
        }
        let (groups, entries) = self.take_entries(emit);
        Ok(Arc::new(Int64Array::from_iter_values(lengths(groups, &entries).into_iter().map(|length| length as i64))))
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
