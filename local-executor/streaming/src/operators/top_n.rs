//! The first rows of each key in some order: Top-N and deduplication, each with or without windows.
//!
//! Over insert-only input the operator keeps only the top rows. With retractions it keeps all rows. Without a window it
//! emits each change to the top rows. With a window it emits them once, when the window ends.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use datafusion::arrow::array::{Array, Int64Array, UInt64Array};
use hopgate_exec::{EncodedRows, KeyEncoder, RowCodec};
use hopgate_formats::RowKind;
use hopgate_types::Result;
use serde::{Deserialize, Serialize};

use super::{Arena, Operator, Routed, Step, TaskBatches, TimeDomain, by_key};
use crate::Watermark;
use crate::changes::{Changes, millis};
use crate::state::{KeyedState, Stored, by_serde};

/// How rows that tie in the order are numbered.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RankFunction {
    RowNumber,
    Rank,
    DenseRank,
}

pub(crate) struct TopN {
    pub(crate) keys: KeyEncoder,
    pub(crate) order: KeyEncoder,
    pub(crate) rows: RowCodec,
    pub(crate) limit: usize,
    pub(crate) function: RankFunction,
    /// Whether the later of two rows that tie in the order ranks first.
    pub(crate) later_wins: bool,
    pub(crate) retracts: bool,
    /// Whether each change replaces all that its key had before.
    pub(crate) replaces: bool,
    /// Whether the added rank column is read. If not, the rank is 1, and a row that only moves is not emitted again.
    pub(crate) is_ranked: bool,
    pub(crate) mini_batch: bool,
    /// The column with the window's end.
    pub(crate) window: Option<(usize, TimeDomain)>,
}

/// A row's sort key, followed by the encoded row.
#[derive(Clone, Serialize, Deserialize)]
struct RankedRow {
    bytes: Arc<[u8]>,
    split: u32,
}

impl RankedRow {
    fn parts(&self) -> (&[u8], &[u8]) {
        self.bytes.split_at(self.split as usize)
    }
}

/// A key's rows in rank order. This is a stored format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Ranking(VecDeque<RankedRow>);

impl Stored for Ranking {
    by_serde!();

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn size(&self) -> usize {
        self.0.capacity() * size_of::<RankedRow>() + self.0.len() * self.0.front().map_or(0, |it| it.bytes.len() + 24)
    }
}

pub(crate) struct TopNInput {
    routed: Routed,
    changes: Changes,
    order: EncodedRows,
    rows: EncodedRows,
    ends: Option<Int64Array>,
}

#[derive(Default)]
struct TopNResults {
    rows: Arena,
    kinds: Vec<RowKind>,
    ranks: Vec<u64>,
}

impl TopNResults {
    fn push(&mut self, kind: RowKind, (entry, rank): (&RankedRow, usize)) {
        self.rows.push(entry.parts().1);
        self.kinds.push(kind);
        self.ranks.push(rank as u64);
    }
}

impl TopN {
    fn apply(&self, Ranking(all): &mut Ranking, batch: &TopNInput, row: usize) {
        let (order, bytes) = (batch.order.get(row), batch.rows.get(row));
        if self.replaces {
            all.clear();
        }
        let first_equal = || match self.retracts && !self.later_wins {
            // Ties are ordered by the rows' bytes, so that a binary search finds a retracted row.
            true => all.partition_point(|it| it.parts() < (order, bytes)),
            false => all.partition_point(|it| it.parts().0 < order),
        };
        if !batch.changes.kind(row).adds() {
            let mut equals = (first_equal()..all.len()).take_while(|place| all[*place].parts().0 == order);
            equals.find(|place| all[*place].parts().1 == bytes).and_then(|place| all.remove(place));
            return;
        }
        let place = if self.retracts || self.later_wins {
            first_equal()
        } else {
            all.partition_point(|it| it.parts().0 <= order)
        };
        let is_cut = !self.retracts && self.function == RankFunction::RowNumber;
        if is_cut && place >= self.limit {
            return;
        } else if is_cut {
            all.truncate(self.limit - 1);
        }
        all.reserve_exact(usize::from(all.is_empty()));
        all.insert(place, RankedRow { bytes: [order, bytes].concat().into(), split: order.len() as u32 });
        if !self.retracts && !is_cut {
            all.truncate(self.top(all).count());
        }
    }

    /// The rows whose rank is within the limit, each with its rank.
    fn top<'a>(&self, all: &'a VecDeque<RankedRow>) -> impl Iterator<Item = (&'a RankedRow, usize)> + Clone + use<'a> {
        let (function, limit) = (self.function, self.limit);
        let ranked = all.iter().enumerate().scan(0, move |rank, (place, row)| {
            *rank = match function {
                RankFunction::RowNumber => place + 1,
                _ if place > 0 && all[place - 1].parts().0 == row.parts().0 => *rank,
                RankFunction::Rank => place + 1,
                RankFunction::DenseRank => *rank + 1,
            };
            Some((row, *rank))
        });
        ranked.take_while(move |(_, rank)| *rank <= limit)
    }

    fn compare(&self, old: &[(RankedRow, usize)], Ranking(all): &Ranking, results: &mut TopNResults) {
        let (old, new) = (old.iter().map(|(row, rank)| (row, *rank)), self.top(all));
        if self.function == RankFunction::RowNumber && (self.is_ranked || self.limit == 1) {
            let (mut old, mut new) = (old, new);
            loop {
                match (old.next(), new.next()) {
                    (Some(old), Some(new)) if old.0.parts().1 == new.0.parts().1 => {}
                    (Some(old), Some(new)) => [(RowKind::Before, old), (RowKind::After, new)]
                        .into_iter()
                        .for_each(|(kind, it)| results.push(kind, it)),
                    (Some(old), None) => results.push(RowKind::Delete, old),
                    (None, Some(new)) => results.push(RowKind::Insert, new),
                    (None, None) => return,
                }
            }
        }
        let shown = |rank: usize| if self.is_ranked { rank } else { 1 };
        let (old, new) = (old.map(|(row, rank)| (row, shown(rank))), new.map(|(row, rank)| (row, shown(rank))));
        let identity = |(row, rank): &(&RankedRow, usize)| (row.bytes.as_ptr(), *rank);
        let (before, after): (HashSet<_>, HashSet<_>) =
            (old.clone().map(|it| identity(&it)).collect(), new.clone().map(|it| identity(&it)).collect());
        old.filter(|it| !after.contains(&identity(it))).for_each(|it| results.push(RowKind::Delete, it));
        new.filter(|it| !before.contains(&identity(it))).for_each(|it| results.push(RowKind::Insert, it));
    }

    fn give(&self, results: &mut TopNResults, out: &mut TaskBatches) -> Result<()> {
        let TopNResults { rows, kinds, ranks } = std::mem::take(results);
        let mut columns = self.rows.decode(rows.iter())?;
        columns.push(Arc::new(UInt64Array::from(ranks)));
        out.push(Changes::new(columns, &kinds)?)
    }
}

impl Operator for TopN {
    type Prepared = TopNInput;
    type Value = Ranking;

    fn prepare(&self, _: usize, changes: Changes, step: &Step<'_>) -> Result<TopNInput> {
        let (batch, all) = (&changes.batch, 0..changes.len());
        let ends = self.window.as_ref().map(|(column, _)| millis(batch.column(*column))).transpose()?;
        let routed = match self.window.as_ref().zip(ends.as_ref()) {
            Some(((_, clock), ends)) => {
                let mark = clock.row_watermarks(&changes, step);
                Routed::new(
                    self.keys.encode(batch)?,
                    all.filter(|row| ends.is_valid(*row) && ends.value(*row) - 1 > mark(*row)),
                    step.router,
                )
            }
            None => Routed::new(self.keys.encode(batch)?, all, step.router),
        };
        step.count_late(changes.len() - routed.rows.iter().map(Vec::len).sum::<usize>());
        Ok(TopNInput {
            routed,
            order: self.order.encode(batch)?,
            rows: self.rows.encode(batch.columns())?,
            ends,
            changes,
        })
    }

    fn process(
        &self,
        state: &mut KeyedState<Ranking>,
        input: &[TopNInput],
        step: &Step<'_>,
        out: &mut TaskBatches,
    ) -> Result<Watermark> {
        let (mut results, mut old) = (TopNResults::default(), Vec::new());
        for (key, rows) in by_key(input.iter().map(|it| &it.routed), state.task, self.mini_batch) {
            state.values.update(key, |ranking| {
                old.clear();
                match &input[rows[0].0 as usize].ends {
                    Some(ends) if ranking.is_empty() => state.timers.set(ends.value(rows[0].1 as usize) - 1, key),
                    Some(_) => {}
                    None => old.extend(self.top(&ranking.0).map(|(row, rank)| (row.clone(), rank))),
                }
                rows.iter().for_each(|(batch, row)| self.apply(ranking, &input[*batch as usize], *row as usize));
                if self.window.is_none() {
                    self.compare(&old, ranking, &mut results);
                }
            })?;
            if results.rows.is_full() {
                self.give(&mut results, out)?;
            }
        }
        let until = self.window.as_ref().map_or(step.watermark, |(_, clock)| clock.reading(step.watermark, step));
        for key in state.timers.fire(until)? {
            self.compare(&[], &state.values.update(&key, std::mem::take)?, &mut results);
            if results.rows.is_full() {
                self.give(&mut results, out)?;
            }
        }
        self.give(&mut results, out)?;
        Ok(step.reached(&state.timers, until, step.watermark))
    }
}
