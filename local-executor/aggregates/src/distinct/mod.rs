//! Exact distinct counts, whose partial result is a set of values.
//!
//! A set has *numbers*, which merge as bitmaps, and *spelled* values, which merge through a hash table. A small integer
//! is its own number. Any other value is spelled, until a projection's dictionary gives it a number.

mod encoding;
mod group_bitmaps;
mod value_table;

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BooleanArray, Int64Array};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::error::Result;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDFImpl, EmitTo, GroupsAccumulator};
use hopgate_types::any_arguments;

pub use encoding::{EncodedSet, FIRST_ASSIGNED_NUMBER, SetBuilder};
pub(crate) use encoding::{SetMember, each_member};
pub use value_table::ValueTable;

use crate::one_group::{Grouped, OneGroup, each_counted, one_state, state_by_row};
use group_bitmaps::GroupBitmaps;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum DistinctSet {
    /// Collects values into a set.
    Collect,
    /// Merges sets into one.
    Merge,
    /// Merges sets, and gives only how many values there are.
    CountMerged,
}

impl AggregateUDFImpl for DistinctSet {
    any_arguments!();

    fn name(&self) -> &str {
        match self {
            Self::Collect => "distinct_values",
            Self::Merge => "merge_distinct_values",
            Self::CountMerged => "count_distinct_values",
        }
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(if *self == Self::CountMerged { DataType::Int64 } else { DataType::Binary })
    }

    fn state_fields(&self, args: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        Ok(one_state(&args, DataType::Binary))
    }

    fn accumulator(&self, _: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(OneGroup(SetGroups::new(*self))))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs<'_>) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(SetGroups::new(*self)))
    }
}

/// The set of each list of values.
pub fn sets_of_lists(lists: &ArrayRef) -> hopgate_types::Result<ArrayRef> {
    let (lists, mut sets) = (lists.as_list::<i32>(), SetGroups::new(DistinctSet::Collect));
    sets.ensure_groups(lists.offsets().len() - 1);
    for (row, values) in lists.iter().enumerate().filter_map(|(row, values)| Some((row, values?))) {
        sets.update_batch(std::slice::from_ref(&values), &vec![row; values.len()], None, lists.offsets().len() - 1)?;
    }
    Ok(sets.take_sets(EmitTo::All)?)
}

struct SetGroups {
    mode: DistinctSet,
    numbers: GroupBitmaps,
    /// The spelled values, by their places in `values`.
    spelled: GroupBitmaps,
    values: ValueTable,
    groups: usize,
}

impl SetGroups {
    fn new(mode: DistinctSet) -> Self {
        let (numbers, spelled, values) = Default::default();
        Self { mode, numbers, spelled, values, groups: 0 }
    }

    fn add_sets(&mut self, sets: &ArrayRef, groups: &[usize], filter: Option<&BooleanArray>) -> Result<()> {
        let (bytes, mut rows) = (sets.as_binary::<i32>(), Vec::new());
        each_counted(sets, filter, |row| rows.push(row));
        for row in rows {
            let set = EncodedSet::read(bytes.value(row))?;
            match set.listed_numbers() {
                Some(numbers) => numbers.for_each(|number| self.numbers.insert(groups[row], number)),
                None => self.numbers.unite(groups[row], set.numbers()?),
            }
            let places = self.values.insert_each(&set.spelled().collect::<Vec<_>>());
            places.into_iter().for_each(|place| self.spelled.insert(groups[row], place));
        }
        Ok(self.values.check_size()?)
    }

    /// Removes the first groups, and calls `visit` with each one's numbers and spelled values.
    fn take(
        &mut self,
        emit: EmitTo,
        mut visit: impl FnMut(&roaring::RoaringBitmap, &roaring::RoaringBitmap, &ValueTable) -> hopgate_types::Result<()>,
    ) -> Result<()> {
        let taken = if let EmitTo::First(groups) = emit { groups } else { self.groups };
        for (numbers, spelled) in self.numbers.take(taken).zip(self.spelled.take(taken)) {
            visit(&numbers, &spelled, &self.values)?;
        }
        self.groups -= taken;
        if self.groups == 0 {
            *self = Self::new(self.mode);
        }
        Ok(())
    }

    fn take_sets(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let mut sets = SetBuilder::default();
        self.take(emit, |numbers, spelled, values| sets.push(numbers, spelled.iter().map(|place| values.get(place))))?;
        Ok(sets.finish())
    }
}

impl Grouped for SetGroups {
    fn ensure_groups(&mut self, groups: usize) {
        self.groups = groups;
    }
}

impl GroupsAccumulator for SetGroups {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.groups = total;
        if self.mode != DistinctSet::Collect {
            return self.add_sets(&values[0], groups, filter);
        }
        if let Some(texts) = values[0].as_string_opt::<i32>() {
            let mut rows = Vec::new();
            each_counted(&values[0], filter, |row| rows.push(row));
            let places =
                self.values.insert_each(&rows.iter().map(|row| texts.value(*row).as_bytes()).collect::<Vec<_>>());
            rows.into_iter().zip(places).for_each(|(row, place)| self.spelled.insert(groups[row], place));
            return Ok(self.values.check_size()?);
        }
        each_member(&values[0], filter, |row, member| match member {
            SetMember::Integer(small) if (0..FIRST_ASSIGNED_NUMBER.into()).contains(&small) => {
                self.numbers.insert(groups[row], small as u32)
            }
            SetMember::Integer(large) => self.spelled.insert(groups[row], self.values.insert(&large.to_le_bytes())),
            SetMember::Bytes(bytes) => self.spelled.insert(groups[row], self.values.insert(bytes)),
        })?;
        Ok(self.values.check_size()?)
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.groups = total;
        self.add_sets(&states[0], groups, None)
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        if self.mode != DistinctSet::CountMerged {
            return self.take_sets(emit);
        }
        let mut counts = Vec::new();
        self.take(emit, |numbers, spelled, _| {
            counts.push((numbers.len() + spelled.len()) as i64);
            Ok(())
        })?;
        Ok(Arc::new(Int64Array::from(counts)))
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.take_sets(emit)?])
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        state_by_row(Self::new(self.mode), values, filter)
    }

    /// A set that is given out spells each of its values anew, so that size counts too.
    fn size(&self) -> usize {
        let spelled_out = if self.mode == DistinctSet::CountMerged { 0 } else { self.spelled.members() };
        self.numbers.size() + self.spelled.size() + self.values.size() + spelled_out * (4 + self.values.mean_length())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use datafusion::arrow::datatypes::Int64Type;
    use fastrand::Rng;

    use super::*;

    #[test]
    fn merged_sets_count_what_a_hash_set_counts() {
        for seed in 0..20 {
            let mut rng = Rng::with_seed(seed);
            let (groups, spread) = (rng.choice([1, 7, 900]).unwrap(), rng.choice([50, 90_000, 1 << 28]).unwrap());
            let (mut expected, mut merged) = (vec![HashSet::new(); groups], SetGroups::new(DistinctSet::CountMerged));
            for _ in 0..3 {
                let rows = rng.choice([10, 3000, 70_000]).unwrap();
                let values: Int64Array = (0..rows).map(|_| (rng.u8(..) > 9).then(|| rng.i64(-9..spread))).collect();
                let own: Vec<_> = (0..rows).map(|_| rng.usize(..groups)).collect();
                own.iter().zip(&values).for_each(|(group, value)| expected[*group].extend(value));
                let mut part = SetGroups::new(DistinctSet::Collect);
                part.update_batch(&[Arc::new(values)], &own, None, groups).unwrap();
                let sets = [part.evaluate(EmitTo::All).unwrap()];
                merged.update_batch(&sets, &Vec::from_iter(0..groups), None, groups).unwrap();
            }
            let parts = [EmitTo::First(groups / 2), EmitTo::All].map(|emit| merged.evaluate(emit).unwrap());
            let counts = parts.iter().flat_map(|part| part.as_primitive::<Int64Type>().values());
            assert!(counts.copied().eq(expected.iter().map(|set| set.len() as i64)), "seed {seed}");
        }
    }
}
