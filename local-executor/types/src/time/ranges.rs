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

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Every bound lies well within these, so their ends stand for all earlier and later times.
    const TIMES: Range<Nanos> = -60..60;

    fn random(rng: &mut Rng) -> TimeRanges {
        let count = rng.usize(0..6);
        let mut range = || match (rng.u8(0..12), rng.i128(-30..30)) {
            (0, bound) => -TimeRanges::END..bound,
            (1, bound) => bound..TimeRanges::END,
            (_, bound) => bound..bound + rng.i128(-1..8),
        };
        (0..count).map(|_| range()).collect::<TimeRanges>().with_null(rng.bool())
    }

    fn has(set: &TimeRanges, time: Option<Nanos>) -> bool {
        time.map_or(set.has_null(), |time| set.ranges().iter().any(|range| range.contains(&time)))
    }

    /// Checks membership, and also that the set is in its canonical form, which equality relies on.
    #[track_caller]
    fn assert_holds(set: &TimeRanges, seed: u64, expected: impl Fn(Option<Nanos>) -> bool) {
        assert!(set.ranges().iter().all(|range| !range.is_empty()), "seed {seed}: {set:?}");
        assert!(set.ranges().windows(2).all(|pair| pair[0].end < pair[1].start), "seed {seed}: {set:?}");
        for time in TIMES.map(Some).chain([None]) {
            assert_eq!(has(set, time), expected(time), "seed {seed}: {time:?} in {set:?}");
        }
    }

    #[test]
    fn set_operations_agree_with_membership() {
        for seed in 0..1000 {
            let mut rng = Rng::with_seed(seed);
            let (a, b) = (random(&mut rng), random(&mut rng));
            assert_holds(&a.union(&b), seed, |time| has(&a, time) || has(&b, time));
            assert_holds(&a.intersect(&b), seed, |time| has(&a, time) && has(&b, time));
            assert_holds(&a.without(&b), seed, |time| has(&a, time) && !has(&b, time));
            assert_holds(&a.complement(), seed, |time| !has(&a, time));
            assert_eq!(a.overlap(&TIMES), TIMES.filter(|time| has(&a, Some(*time))).count() as Nanos, "seed {seed}");
        }
    }

    #[test]
    fn a_set_is_rounded_to_whole_cells() {
        for seed in 0..1000 {
            let mut rng = Rng::with_seed(seed);
            let (set, grid) = (random(&mut rng), Grid::new(rng.i128(1..8), rng.i128(-9..9)));
            let cell = |time: Option<Nanos>| match time {
                Some(time) => (grid.floor(time)..grid.ceil(time + 1)).map(|time| has(&set, Some(time))).collect(),
                None => vec![set.has_null()],
            };
            assert_holds(&set.grown_to(grid), seed, |time| cell(time).contains(&true));
            assert_holds(&set.shrunk_to(grid), seed, |time| !cell(time).contains(&false));
            assert_holds(&set.starts_on(grid), seed, |time| cell(time)[0]);
        }
    }

    #[test]
    fn a_coarsened_set_loses_no_time() {
        for seed in 0..1000 {
            let mut rng = Rng::with_seed(seed);
            let (set, most) = (random(&mut rng), rng.usize(1..4));
            let coarse = set.clone().coarsened(most);
            assert!(coarse.ranges().len() <= most && set.without(&coarse).is_empty(), "seed {seed}");
            assert!(set.ranges().len() > most || coarse == set, "seed {seed}");
        }
    }
}
