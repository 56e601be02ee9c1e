//! Counts how often each group has each value, for values that fit in 64 bits. The result is in the values' order.
//!
//! A group's entries are appended, and merged whenever their number has doubled: through an array of counts if the
//! values lie close together, and otherwise by a sort that takes advantage of sorted runs.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Decimal128Type, Float64Type};
use datafusion::error::Result;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use hopgate_types::key_of;

use crate::one_group::{Grouped, each_counted, state_by_row};
use crate::value_set::{lists_of_counts, read_lists};

/// Turns the bits of a double into an integer of the same order, or back.
fn reordered(bits: i64) -> i64 {
    bits ^ (bits >> 63 & i64::MAX)
}

/// Integers that are ordered as the values are.
fn ranks_of(values: &ArrayRef) -> Result<Int64Array> {
    Ok(match values.data_type() {
        DataType::Decimal128(..) => values.as_primitive::<Decimal128Type>().unary(|it| it as i64),
        DataType::Float32 | DataType::Float64 => key_of(&cast(values, &DataType::Float64)?)
            .as_primitive::<Float64Type>()
            .unary(|it| reordered(it.to_bits() as i64)),
        _ => cast(values, &DataType::Int64)?.as_primitive().clone(),
    })
}

fn values_of(ranks: &Int64Array, data_type: &DataType) -> Result<ArrayRef> {
    Ok(match data_type {
        DataType::Decimal128(..) => {
            Arc::new(ranks.unary::<_, Decimal128Type>(i128::from).with_data_type(data_type.clone()))
        }
        DataType::Float32 | DataType::Float64 => {
            cast(&ranks.unary::<_, Float64Type>(|it| f64::from_bits(reordered(it) as u64)), data_type)?
        }
        _ => cast(ranks, data_type)?,
    })
}

#[derive(Default)]
struct Histogram {
    /// Ranks, each with a count.
    entries: Vec<(i64, i64)>,
    /// The first so many entries are merged.
    settled: usize,
}

impl Histogram {
    fn settle(&mut self) {
        let entries = &mut self.entries;
        let (least, greatest) = entries.iter().fold((i64::MAX, i64::MIN), |(a, b), it| (a.min(it.0), b.max(it.0)));
        if entries.is_sorted_by(|a, b| a.0 < b.0) {
            self.settled = entries.len();
            return;
        }
        if greatest.abs_diff(least) < 2 * entries.len() as u64 {
            let mut counts = vec![0; greatest.abs_diff(least) as usize + 1];
            entries.drain(..).for_each(|(rank, count)| counts[rank.abs_diff(least) as usize] += count);
            entries.extend((least..=greatest).zip(counts).filter(|(_, count)| *count != 0));
        } else {
            entries.sort_by_key(|entry| entry.0);
            entries.dedup_by(|next, kept| {
                kept.1 += if next.0 == kept.0 { next.1 } else { 0 };
                next.0 == kept.0
            });
        }
        self.settled = entries.len();
    }
}

pub(crate) struct HistogramGroups {
    value_type: DataType,
    /// Whether it is given lists of values with their counts, and not single values.
    merges: bool,
    histograms: Vec<Histogram>,
    capacity: usize,
}

impl HistogramGroups {
    /// Returns `None` for a type whose values do not fit in 64 bits.
    pub(crate) fn new(value_type: &DataType, merges: bool) -> Option<Self> {
        let fits = value_type.is_signed_integer()
            || matches!(value_type, DataType::Float32 | DataType::Float64 | DataType::Decimal128(..=18, _));
        fits.then(|| Self { value_type: value_type.clone(), merges, histograms: Vec::new(), capacity: 0 })
    }

    #[inline]
    fn add(&mut self, group: usize, entries: impl Iterator<Item = (i64, i64)>) {
        let histogram = &mut self.histograms[group];
        self.capacity -= histogram.entries.capacity();
        if histogram.entries.len() >= 2 * histogram.settled + 64 {
            histogram.settle();
        }
        histogram.entries.extend(entries);
        self.capacity += histogram.entries.capacity();
    }

    fn add_lists(&mut self, lists: &ArrayRef, groups: &[usize], filter: Option<&BooleanArray>) -> Result<()> {
        let (values, counts, items_of) = read_lists(lists);
        let ranks = ranks_of(&values)?;
        each_counted(lists, filter, |row| {
            let (ranks, counts) = (&ranks.values()[items_of(row)], &counts.values()[items_of(row)]);
            self.add(groups[row], ranks.iter().copied().zip(counts.iter().copied()));
        });
        Ok(())
    }
}

impl Grouped for HistogramGroups {
    fn ensure_groups(&mut self, groups: usize) {
        self.histograms.resize_with(groups, Histogram::default);
    }
}

impl GroupsAccumulator for HistogramGroups {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.ensure_groups(total);
        if self.merges {
            return self.add_lists(&values[0], groups, filter);
        }
        let ranks = ranks_of(&values[0])?;
        each_counted(&values[0], filter, |row| self.add(groups[row], std::iter::once((ranks.value(row), 1))));
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.ensure_groups(total);
        self.add_lists(&states[0], groups, None)
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let (mut lengths, mut ranks, mut counts) = (Vec::new(), Vec::new(), Vec::new());
        for mut histogram in emit.take_needed(&mut self.histograms) {
            self.capacity -= histogram.entries.capacity();
            histogram.settle();
            lengths.push(histogram.entries.len());
            ranks.extend(histogram.entries.iter().map(|entry| entry.0));
            counts.extend(histogram.entries.iter().map(|entry| entry.1));
        }
        lists_of_counts(lengths, values_of(&ranks.into(), &self.value_type)?, counts.into())
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.evaluate(emit)?])
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let fresh = Self { value_type: self.value_type.clone(), histograms: Vec::new(), capacity: 0, ..*self };
        state_by_row(fresh, values, filter)
    }

    /// The result takes as much again.
    fn size(&self) -> usize {
        self.capacity * 3 / 2 * size_of::<(i64, i64)>() + self.histograms.capacity() * size_of::<Histogram>()
    }
}
