//! A set of times: disjoint half-open ranges, and perhaps NULL.

use std::ops::Range;

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, lit};

use super::{Nanos, tick, timestamp_scalar};
use crate::time::Grid;

/// Which values of a time column a filter keeps, a file holds, or a change touched.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct TimeRanges {
    /// Sorted, non-empty, and with gaps between them.
    ranges: Vec<Range<Nanos>>,
    null: bool,
}

impl TimeRanges {
    /// Stands for an open end. It is beyond every timestamp, and safe to add to.
    pub const END: Nanos = 1 << 100;

    pub fn none() -> Self {
        Self::default()
    }

    /// Every time, and NULL.
    pub fn all() -> Self {
        Self::not_null().with_null(true)
    }

    pub fn not_null() -> Self {
        Self::of(-Self::END..Self::END)
    }

    pub fn of(range: Range<Nanos>) -> Self {
        std::iter::once(range).collect()
    }

    pub fn with_null(mut self, null: bool) -> Self {
        self.null = null;
        self
    }

    pub fn has_null(&self) -> bool {
        self.null
    }

    pub fn ranges(&self) -> &[Range<Nanos>] {
        &self.ranges
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty() && !self.null
    }

    pub fn is_all(&self) -> bool {
        self.null && matches!(self.ranges.as_slice(), [only] if *only == (-Self::END..Self::END))
    }

    pub fn union(&self, other: &Self) -> Self {
        let ranges: Self = self.ranges.iter().chain(&other.ranges).cloned().collect();
        ranges.with_null(self.null || other.null)
    }

    pub fn complement(&self) -> Self {
        let starts = [-Self::END].into_iter().chain(self.ranges.iter().map(|range| range.end));
        let ends = self.ranges.iter().map(|range| range.start).chain([Self::END]);
        let gaps: Self = starts.zip(ends).map(|(start, end)| start..end).collect();
        gaps.with_null(!self.null)
    }

    pub fn intersect(&self, other: &Self) -> Self {
        let (mut own, mut theirs, mut ranges) = (self.ranges.as_slice(), other.ranges.as_slice(), Vec::new());
        while let ([a, after_a @ ..], [b, after_b @ ..]) = (own, theirs) {
            ranges.extend(Some(a.start.max(b.start)..a.end.min(b.end)).filter(|shared| !shared.is_empty()));
            if a.end < b.end { own = after_a } else { theirs = after_b }
        }
        Self { ranges, null: self.null && other.null }
    }

    pub fn without(&self, other: &Self) -> Self {
        self.intersect(&other.complement())
    }

    /// How much of `range` lies in the set.
    pub fn overlap(&self, range: &Range<Nanos>) -> Nanos {
        let shared = |own: &Range<Nanos>| (own.end.min(range.end) - own.start.max(range.start)).max(0);
        self.ranges.iter().map(shared).sum()
    }

    /// Moves the start and the end of each range. Open ends stay open.
    pub fn map(&self, start: impl Fn(Nanos) -> Nanos, end: impl Fn(Nanos) -> Nanos) -> Self {
        let moved =
            |bound: Nanos, by: &dyn Fn(Nanos) -> Nanos| if bound.abs() == Self::END { bound } else { by(bound) };
        let ranges: Self = self.ranges.iter().map(|it| moved(it.start, &start)..moved(it.end, &end)).collect();
        ranges.with_null(self.null)
    }

    /// The cells of `grid` that the set touches.
    pub fn grown_to(&self, grid: Grid) -> Self {
        self.map(|start| grid.floor(start), |end| grid.ceil(end))
    }

    /// The cells of `grid` that the set holds whole.
    pub fn shrunk_to(&self, grid: Grid) -> Self {
        self.map(|start| grid.ceil(start), |end| grid.floor(end))
    }

    /// The cells of `grid` whose first edge is in the set.
    pub fn starts_on(&self, grid: Grid) -> Self {
        self.map(|start| grid.ceil(start), |end| grid.ceil(end))
    }

    /// The same set with its smallest gaps closed, so that at most `most` ranges remain.
    pub fn coarsened(mut self, most: usize) -> Self {
        let mut gaps: Vec<Nanos> = self.ranges.windows(2).map(|pair| pair[1].start - pair[0].end).collect();
        gaps.sort_unstable_by(|a, b| b.cmp(a));
        if let Some(&closed) = gaps.get(most.saturating_sub(1)) {
            self.ranges.dedup_by(|next, kept| {
                let close = next.start - kept.end <= closed;
                kept.end = if close { next.end } else { kept.end };
                close
            });
        }
        self
    }

    /// A condition that holds when `time`, a timestamp of this type, is in the set.
    pub fn condition(&self, time: &Expr, data_type: &DataType) -> Expr {
        let DataType::Timestamp(unit, zone) = data_type else {
            return lit(!self.is_empty());
        };
        if self.is_all() {
            return lit(true);
        }
        let grid = Grid::new(tick(*unit), 0);
        let value = |bound: Nanos| i64::try_from(grid.ceil(bound) / grid.width()).ok();
        let literal = |value: i64| lit(timestamp_scalar(value, *unit, zone.clone()));
        let ranges = self.ranges.iter().filter_map(|range| {
            let from = |start| time.clone().gt_eq(literal(start));
            let until = |end| time.clone().lt(literal(end));
            match (value(range.start), value(range.end)) {
                (Some(start), Some(end)) => Some(from(start).and(until(end))),
                (Some(start), None) => Some(from(start)),
                (None, Some(end)) => Some(until(end)),
                (None, None) => (range.start < 0 && range.end > 0).then(|| time.clone().is_not_null()),
            }
        });
        let null = self.null.then(|| time.clone().is_null());
        ranges.chain(null).reduce(Expr::or).unwrap_or(lit(false))
    }
}

impl FromIterator<Range<Nanos>> for TimeRanges {
    fn from_iter<I: IntoIterator<Item = Range<Nanos>>>(ranges: I) -> Self {
        let clamped = ranges.into_iter().map(|it| it.start.max(-Self::END)..it.end.min(Self::END));
        let mut ranges: Vec<_> = clamped.filter(|range| !range.is_empty()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            kept.end = if touches { kept.end.max(next.end) } else { kept.end };
            touches
        });
        Self { ranges, null: false }
    }
}
