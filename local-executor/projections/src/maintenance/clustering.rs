//! Sorts a backfill's slices by their keys, so that a query for a few keys finds them in a few row groups.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::compute::{interleave_record_batch, rank};
use datafusion::arrow::datatypes::{Field, Schema};
use hopgate_exec::Interner;
use hopgate_types::Result;

use crate::join::KeyNumbering;

/// The rows in each row group of clustered slices.
const ROW_GROUP_ROWS: usize = 8 << 10;

/// The order in which to write some slices.
pub(super) struct ClusteredSlices<'a> {
    batches: Vec<&'a RecordBatch>,
    /// The number of the first row of each batch.
    firsts: Vec<usize>,
    order: &'a [u32],
}

impl<'a> ClusteredSlices<'a> {
    pub(super) fn new(batches: &'a [RecordBatch], order: &'a [u32]) -> Self {
        let firsts = batches.iter().scan(0, |next, batch| Some(std::mem::replace(next, *next + batch.num_rows())));
        Self { batches: batches.iter().collect(), firsts: firsts.collect(), order }
    }

    pub(super) fn row_groups(&self) -> impl Iterator<Item = Result<RecordBatch>> + Send {
        self.order.chunks(ROW_GROUP_ROWS).map(|rows| {
            let place = |row: &u32| {
                let batch = self.firsts.partition_point(|first| *first <= *row as usize) - 1;
                (batch, *row as usize - self.firsts[batch])
            };
            Ok(interleave_record_batch(&self.batches, &rows.iter().map(place).collect::<Vec<_>>())?)
        })
    }
}

/// The numbers of the rows, in the order of their start and then of as many of the first `keys` keys as give 2^32
/// combinations. It is `None` where the slices of one start are too few for their order to matter. This blocks.
pub(super) fn clustered_order(
    numbering: &KeyNumbering,
    keys: usize,
    batches: &[RecordBatch],
) -> Result<Option<Vec<u32>>> {
    let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
    if rows < 4 * ROW_GROUP_ROWS || u32::try_from(rows).is_err() {
        return Ok(None);
    }
    let (mut sort_keys, mut combinations) = (vec![0_u64; rows], 1);
    let start = numbering.columns.start.then_some(None);
    for key in start.into_iter().chain((0..keys).map(Some)) {
        let column =
            |batch: &RecordBatch| key.map_or_else(|| (batch.column(0).clone(), None), |it| numbering.key(batch, it));
        let (mut values, places) = column(&batches[0]);
        let mut numbers = Vec::with_capacity(rows);
        if places.is_some() {
            for places in batches.iter().filter_map(|batch| column(batch).1) {
                numbers.extend(places.values().iter().map(|place| *place as u32));
            }
        } else {
            let schema = Schema::new(vec![Field::new("key", values.data_type().clone(), true)]);
            let (mut interner, mut own) = (Interner::new(Arc::new(schema))?, Vec::new());
            for batch in batches {
                interner.intern(&[column(batch).0], &mut own)?;
                numbers.extend(own.iter().map(|number| *number as u32));
            }
            values = interner.take()?.remove(0);
        }
        let ranked = dense_ranks(&values).filter(|(_, count)| combinations * count <= 1 << 32);
        match ranked {
            Some((_, starts)) if key.is_none() && starts as usize * 2 * ROW_GROUP_ROWS > rows => return Ok(None),
            Some((ranks, count)) => {
                for (sort_key, number) in sort_keys.iter_mut().zip(numbers) {
                    *sort_key = *sort_key * count + u64::from(ranks[number as usize]);
                }
                combinations *= count;
            }
            None => break,
        }
    }
    sort_keys.iter_mut().zip(0..).for_each(|(sort_key, row)| *sort_key = *sort_key << 32 | row);
    sort_keys.sort_unstable();
    Ok(Some(sort_keys.into_iter().map(|it| it as u32).collect()))
}

/// For each value, how many distinct ones are before it, and how many there are in all. Some types have no order.
fn dense_ranks(values: &ArrayRef) -> Option<(Vec<u32>, u64)> {
    let ranks = rank(values, None).ok()?;
    let mut distinct = ranks.clone();
    distinct.sort_unstable();
    distinct.dedup();
    let dense = ranks.iter().map(|rank| distinct.partition_point(|it| it < rank) as u32);
    Some((dense.collect(), distinct.len() as u64))
}
