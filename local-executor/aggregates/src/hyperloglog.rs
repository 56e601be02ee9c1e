//! Approximate distinct counts, by HyperLogLog with 2^14 plain registers over XXH3.
//!
//! A register is a maximum, so a sketch does not depend on the order of its rows or of its merges. It is a stored
//! format: a byte for each register, or, if that is shorter, 4 bytes for each register that is set.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BinaryArray, BooleanArray, Int64Array};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::error::Result;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDFImpl, EmitTo, GroupsAccumulator};
use hopgate_types::any_arguments;
use xxhash_rust::xxh3::xxh3_64;

use crate::distinct::{SetMember, each_member};
use crate::one_group::{Grouped, OneGroup, each_counted, one_state, state_by_row, too_large};
use crate::{
    AggregateDescriptor, Algebra, BatchFunction, Decomposition, Engines, ManualEntry, PartialKind, PartialRole, Removal,
};

pub(crate) static AGGREGATES: &[AggregateDescriptor] = &[AggregateDescriptor {
    names: &["approx_distinct"],
    manual: &[
        ManualEntry::new(
            &["approx_count_distinct"],
            Engines::Flink,
            "`(value)` about how many different values there are, with a standard error of 0.8%",
        ),
        ManualEntry::new(&["approx_distinct"], Engines::Neither, "`(value)` as `approx_count_distinct`"),
    ],
    batch: BatchFunction::Own(|| HyperLogLog::Estimate.into()),
    algebra: Algebra::Idempotent(|call| Ok(Some(Decomposition::single(call.partial(&SKETCH))))),
}];

static SKETCH: PartialKind = PartialKind {
    label: "sketch",
    role: PartialRole::Other,
    of_rows: || Arc::new(HyperLogLog::Sketch.into()),
    merge: || Arc::new(HyperLogLog::Merge.into()),
    merge_last: Some(|| Arc::new(HyperLogLog::EstimateMerged.into())),
    keeps_values: false,
    removal: |_| Removal::Recompute,
    streaming: |_, _| None,
};

const INDEX_BITS: u32 = 14;
const REGISTERS: usize = 1 << INDEX_BITS;
/// The greatest value of a register.
const TOP_RANK: usize = 65 - INDEX_BITS as usize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum HyperLogLog {
    Estimate,
    Sketch,
    Merge,
    EstimateMerged,
}

impl HyperLogLog {
    fn estimates(self) -> bool {
        matches!(self, Self::Estimate | Self::EstimateMerged)
    }

    fn groups(self) -> SketchGroups {
        SketchGroups { mode: self, sketches: Vec::new(), bytes: 0 }
    }
}

impl AggregateUDFImpl for HyperLogLog {
    any_arguments!();

    fn name(&self) -> &str {
        match self {
            Self::Estimate => "approx_distinct",
            Self::Sketch => "distinct_sketch",
            Self::Merge => "merge_distinct_sketches",
            Self::EstimateMerged => "estimate_distinct",
        }
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(if self.estimates() { DataType::Int64 } else { DataType::Binary })
    }

    fn default_value(&self, data_type: &DataType) -> Result<datafusion::common::ScalarValue> {
        if self.estimates() { Ok(0_i64.into()) } else { data_type.try_into() }
    }

    fn state_fields(&self, args: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        Ok(one_state(&args, DataType::Binary))
    }

    fn accumulator(&self, _: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(OneGroup(self.groups())))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs<'_>) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(self.groups()))
    }
}

/// The registers of one group: all of them, or a list of `index << 8 | rank` while that is smaller.
#[derive(Default)]
struct Registers {
    all: Vec<u8>,
    listed: Vec<u32>,
}

impl Registers {
    #[inline]
    fn raise(&mut self, entry: u32) {
        if let Some(register) = self.all.get_mut((entry >> 8) as usize) {
            *register = (*register).max(entry as u8);
            return;
        }
        if self.listed.len() == self.listed.capacity() && self.listed.len() >= 16 {
            self.settle();
            // Without this room, nearly every entry could cause a sort.
            self.listed.reserve(self.listed.len());
        }
        self.listed.push(entry);
        if self.listed.len() >= REGISTERS / 8 {
            self.spread_out();
        }
    }

    /// Leaves one entry for each register.
    fn settle(&mut self) {
        self.listed.sort_unstable_by(|a, b| b.cmp(a));
        self.listed.dedup_by_key(|entry| *entry >> 8);
    }

    fn spread_out(&mut self) {
        self.all.resize(REGISTERS, 0);
        std::mem::take(&mut self.listed).into_iter().for_each(|entry| self.raise(entry));
    }

    fn merge(&mut self, sketch: &[u8]) {
        if sketch.len() == REGISTERS {
            self.spread_out();
            self.all.iter_mut().zip(sketch).for_each(|(own, other)| *own = (*own).max(*other));
        } else {
            sketch.as_chunks().0.iter().for_each(|entry| self.raise(u32::from_le_bytes(*entry)));
        }
    }

    fn into_bytes(mut self) -> Vec<u8> {
        self.settle();
        if self.all.is_empty() { self.listed.into_iter().flat_map(u32::to_le_bytes).collect() } else { self.all }
    }

    /// The estimator of Ertl, "New cardinality estimation algorithms for HyperLogLog sketches". A 64-bit hash needs no
    /// correction for full registers.
    fn estimate(mut self) -> i64 {
        self.settle();
        let mut with_rank = [0_u32; 256];
        let ranks = self.all.iter().copied().chain(self.listed.iter().map(|entry| *entry as u8));
        ranks.for_each(|rank| with_rank[usize::from(rank)] += 1);
        let (all, set) = (REGISTERS as f64, f64::from(with_rank[1..].iter().sum::<u32>()));
        if set == 0.0 {
            return 0;
        }
        let harmonic = with_rank[1..=TOP_RANK].iter().rev().fold(0.0, |sum, count| (sum + f64::from(*count)) / 2.0);
        let mut share = 1.0 - set / all;
        let (mut sigma, mut weight) = (share, 1.0);
        while share > 0.0 {
            share *= share;
            (sigma, weight) = (sigma + share * weight, 2.0 * weight);
        }
        (all * all / (2.0 * std::f64::consts::LN_2) / (harmonic + all * sigma)).round() as i64
    }

    fn size(&self) -> usize {
        self.all.capacity() + 4 * self.listed.capacity()
    }
}

struct SketchGroups {
    mode: HyperLogLog,
    sketches: Vec<Registers>,
    bytes: usize,
}

impl SketchGroups {
    #[inline]
    fn change(&mut self, group: usize, change: impl FnOnce(&mut Registers)) {
        let sketch = &mut self.sketches[group];
        self.bytes -= sketch.size();
        change(sketch);
        self.bytes += sketch.size();
    }

    fn add_sketches(&mut self, sketches: &ArrayRef, groups: &[usize], filter: Option<&BooleanArray>) {
        let bytes = sketches.as_binary::<i32>();
        each_counted(sketches, filter, |row| self.change(groups[row], |own| own.merge(bytes.value(row))));
    }

    fn take(&mut self, emit: EmitTo) -> Vec<Registers> {
        let taken = emit.take_needed(&mut self.sketches);
        self.bytes -= taken.iter().map(Registers::size).sum::<usize>();
        taken
    }
}

impl Grouped for SketchGroups {
    fn ensure_groups(&mut self, groups: usize) {
        self.sketches.resize_with(groups, Registers::default);
    }
}

impl GroupsAccumulator for SketchGroups {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.ensure_groups(total);
        if matches!(self.mode, HyperLogLog::Merge | HyperLogLog::EstimateMerged) {
            self.add_sketches(&values[0], groups, filter);
            return Ok(());
        }
        Ok(each_member(&values[0], filter, |row, member| {
            let hash = match member {
                SetMember::Integer(integer) => xxh3_64(&integer.to_le_bytes()),
                SetMember::Bytes(bytes) => xxh3_64(bytes),
            };
            let rank = (hash << INDEX_BITS | 1 << (INDEX_BITS - 1)).leading_zeros() + 1;
            self.change(groups[row], |own| own.raise(((hash >> (64 - INDEX_BITS)) as u32) << 8 | rank));
        })?)
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.ensure_groups(total);
        self.add_sketches(&states[0], groups, None);
        Ok(())
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        if self.mode.estimates() {
            Ok(Arc::new(Int64Array::from_iter_values(self.take(emit).into_iter().map(Registers::estimate))))
        } else {
            Ok(self.state(emit)?.swap_remove(0))
        }
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        i32::try_from(self.bytes).map_err(|_| too_large())?;
        Ok(vec![Arc::new(BinaryArray::from_iter_values(self.take(emit).into_iter().map(Registers::into_bytes)))])
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        state_by_row(self.mode.groups(), values, filter)
    }

    fn size(&self) -> usize {
        self.bytes + self.sketches.capacity() * size_of::<Registers>()
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::datatypes::Int64Type;

    use super::*;

    fn of_values(mode: HyperLogLog, values: ArrayRef, groups: usize) -> ArrayRef {
        let (mut sketches, own) = (mode.groups(), Vec::from_iter((0..values.len()).map(|row| row % groups)));
        sketches.update_batch(&[values], &own, None, groups).unwrap();
        sketches.evaluate(EmitTo::All).unwrap()
    }

    #[test]
    fn the_estimate_is_close_and_the_same_however_the_rows_are_divided() {
        for count in [0, 1, 7, 60, 1500, 2500, 40_000, 300_000] {
            let values: ArrayRef = Arc::new(Int64Array::from_iter_values((0..2 * count).map(|row| row / 2 * 977)));
            let whole = of_values(HyperLogLog::Estimate, values.clone(), 1);
            let estimate = whole.as_primitive::<Int64Type>().value(0);
            assert!((estimate - count).abs() <= count / 40, "{estimate} for {count}");
            for parts in [3, 500] {
                let sketches = of_values(HyperLogLog::Sketch, values.clone(), parts);
                assert_eq!(&of_values(HyperLogLog::EstimateMerged, sketches, 1), &whole, "{count} in {parts} parts");
            }
        }
    }
}
