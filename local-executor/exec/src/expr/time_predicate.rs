//! Reads a condition as the set of times that can pass it.
//!
//!     FLOOR(ts TO HOUR) = 11:00              =>   ts in [11:00, 12:00), exactly
//!     CAST(ts AS VARCHAR) >= '2022-08-01'    =>   ts in [2022-08-01, …), and odd years
//!     extract(epoch from ts) >= 3600         =>   ts in [1970-01-01 01:00, …), exactly
//!     ts < 12:00 AND site = 'eu'             =>   ts in (…, 12:00), but not all of those

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use hopgate_types::time::{
    FOUR_DIGIT_YEARS, Grid, Nanos, SECOND, TimeRanges, parse_timestamp, scalar_nanos, tick, write_timestamp,
};
use hopgate_types::{Convert, Shift, call_of};

use super::bucket::Bucket;
use super::epoch::{EpochSource, first_time_at};

/// The times for which a condition can be true.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TimeSelection {
    pub times: TimeRanges,
    /// The condition is true for all of them, whatever else the row holds.
    pub exact: bool,
}

impl TimeSelection {
    fn unknown() -> Self {
        Self::at_most(TimeRanges::all())
    }

    fn at_most(times: TimeRanges) -> Self {
        Self { times, exact: false }
    }

    fn exactly(times: TimeRanges) -> Self {
        Self { times, exact: true }
    }

    fn and(self, other: Self) -> Self {
        Self { times: self.times.intersect(&other.times), exact: self.exact && other.exact }
    }

    fn or(self, other: Self) -> Self {
        Self { times: self.times.union(&other.times), exact: self.exact && other.exact }
    }
}

/// The values of `time`, a timestamp of this unit, for which all of `conditions` can be true.
pub fn select_times<'a>(conditions: impl IntoIterator<Item = &'a Expr>, time: &Expr, unit: TimeUnit) -> TimeSelection {
    let (mut selection, mut may_be_null) = (TimeSelection::exactly(TimeRanges::all()), false);
    let source = EpochSource::of(time).filter(|source| source.has_gaps);
    for condition in conditions {
        selection = selection.and(select(condition, time));
        may_be_null |= source.is_some_and(|source| reads_beside(condition, source.number, time));
    }
    // A number that is out of range passes its condition, though its time is NULL.
    if may_be_null && !selection.times.without(&TimeRanges::of(FOUR_DIGIT_YEARS)).is_empty() {
        selection = TimeSelection::at_most(selection.times.with_null(true));
    }
    TimeSelection { times: selection.times.starts_on(Grid::new(tick(unit), 0)), exact: selection.exact }
}

/// Whether `condition` reads `number` other than through `time`.
fn reads_beside(condition: &Expr, number: &Expr, time: &Expr) -> bool {
    let search = condition.apply(|part| {
        Ok(match part {
            _ if part == time => TreeNodeRecursion::Jump,
            _ if part == number => TreeNodeRecursion::Stop,
            _ => TreeNodeRecursion::Continue,
        })
    });
    !search.is_ok_and(|end| end != TreeNodeRecursion::Stop)
}

fn select(condition: &Expr, time: &Expr) -> TimeSelection {
    match condition {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
            Operator::And => select(left, time).and(select(right, time)),
            Operator::Or => select(left, time).or(select(right, time)),
            _ if matches!(**left, Expr::Literal(..)) => {
                op.swap().map_or_else(TimeSelection::unknown, |op| compare(right, op, left, time))
            }
            _ => compare(left, *op, right, time),
        },
        Expr::Between(it) if !it.negated => {
            compare(&it.expr, Operator::GtEq, &it.low, time).and(compare(&it.expr, Operator::LtEq, &it.high, time))
        }
        Expr::InList(it) if !it.negated => {
            let each = it.list.iter().map(|item| compare(&it.expr, Operator::Eq, item, time));
            each.fold(TimeSelection::exactly(TimeRanges::none()), TimeSelection::or)
        }
        Expr::IsNull(value) => pull_back(value, TimeSelection::exactly(TimeRanges::none().with_null(true)), time),
        Expr::IsNotNull(value) => pull_back(value, TimeSelection::exactly(TimeRanges::not_null()), time),
        Expr::Literal(ScalarValue::Boolean(Some(true)), _) => TimeSelection::exactly(TimeRanges::all()),
        Expr::Literal(ScalarValue::Boolean(_), _) => TimeSelection::exactly(TimeRanges::none()),
        Expr::Alias(alias) => select(&alias.expr, time),
        _ => TimeSelection::unknown(),
    }
}

fn compare(value: &Expr, op: Operator, bound: &Expr, time: &Expr) -> TimeSelection {
    let Expr::Literal(bound, _) = bound else {
        return TimeSelection::unknown();
    };
    if let (Some(Some(text)), Some((convert, inner))) = (bound.try_as_str(), call_of::<Convert>(value)) {
        return match (convert.from(), convert.to()) {
            (DataType::Timestamp(unit, _), DataType::Utf8) => {
                pull_back(inner, shift_back(compare_text(op, text, *unit), convert.shift()), time)
            }
            _ => TimeSelection::unknown(),
        };
    }
    match scalar_nanos(bound).and_then(|bound| satisfying(op, bound)) {
        Some(times) => pull_back(value, TimeSelection::exactly(times), time),
        None => compare_number(value, op, bound, time).unwrap_or_else(TimeSelection::unknown),
    }
}

fn compare_number(value: &Expr, op: Operator, bound: &ScalarValue, time: &Expr) -> Option<TimeSelection> {
    let (first, end) = (|is_strict| first_time_at(value, bound, is_strict, time), TimeRanges::END);
    let (clock, times) = match op {
        Operator::GtEq | Operator::Gt => first(op == Operator::Gt).map(|(clock, first)| (clock, first..end))?,
        Operator::Lt | Operator::LtEq => first(op == Operator::LtEq).map(|(clock, first)| (clock, -end..first))?,
        Operator::Eq => first(false).zip(first(true)).map(|((clock, first), (_, after))| (clock, first..after))?,
        _ => return None,
    };
    Some(pull_back(clock, TimeSelection::exactly(TimeRanges::of(times)), time))
}

fn satisfying(op: Operator, bound: Nanos) -> Option<TimeRanges> {
    let end = TimeRanges::END;
    Some(match op {
        Operator::Eq => TimeRanges::of(bound..bound + 1),
        Operator::NotEq => [-end..bound, bound + 1..end].into_iter().collect(),
        Operator::Lt => TimeRanges::of(-end..bound),
        Operator::LtEq => TimeRanges::of(-end..bound + 1),
        Operator::Gt => TimeRanges::of(bound + 1..end),
        Operator::GtEq => TimeRanges::of(bound..end),
        _ => return None,
    })
}

/// The wall times whose text form satisfies `op` against `text`. Text sorts as time in four-digit years only.
fn compare_text(op: Operator, text: &str, unit: TimeUnit) -> TimeSelection {
    const EARLIEST: &str = "0000-01-01 00:00:00.000000000";
    let odd_years = TimeRanges::not_null().without(&TimeRanges::of(FOUR_DIGIT_YEARS));
    let printed = |time: Nanos| {
        let mut out = String::new();
        write_timestamp(&mut out, time, unit).ok().map(|()| out)
    };
    let padded = format!("{text}{}", EARLIEST.get(text.len()..).unwrap_or_default());
    let time = parse_timestamp(&padded).map(|(time, _)| time);
    let first = time.and_then(|time| Some((time, printed(time)?))).filter(|(_, first)| first.starts_with(text));
    let loose = match (op, first) {
        (Operator::Eq, Some((time, first))) if first == text => {
            return TimeSelection::exactly(TimeRanges::of(time..time + 1));
        }
        (Operator::Eq, _) if text.find('-') == Some(4) => return TimeSelection::exactly(TimeRanges::none()),
        (Operator::Eq, _) => Some(TimeRanges::none()),
        (Operator::Gt | Operator::GtEq, Some((time, _))) => satisfying(Operator::GtEq, time),
        (Operator::Lt | Operator::LtEq, Some((time, _))) => satisfying(Operator::LtEq, time),
        _ => None,
    };
    TimeSelection::at_most(loose.map_or_else(TimeRanges::not_null, |times| times.union(&odd_years)))
}

/// Given the values that the expression `value` may take, finds the values that `time` may take.
fn pull_back(value: &Expr, values: TimeSelection, time: &Expr) -> TimeSelection {
    if value == time {
        return values;
    }
    if let Some((convert, inner)) = call_of::<Convert>(value)
        && let Some(grid) = convert.rounding()
    {
        let before = TimeSelection { times: values.times.starts_on(grid), exact: values.exact };
        return pull_back(inner, shift_back(before, convert.shift()), time);
    }
    if let Some((inner, length)) = added_length(value) {
        // A fraction of a second is lost on a TIMESTAMP(0).
        let slack = if length % SECOND == 0 { 0 } else { SECOND };
        let times = values.times.map(|start| start - length - slack, |end| end - length + slack);
        return pull_back(inner, TimeSelection { times, exact: values.exact && slack == 0 }, time);
    }
    match call_of::<Bucket>(value) {
        Some((bucket, inner)) => {
            let (times, exact) = bucket.times_giving(&values.times);
            let exact = exact && values.exact;
            pull_back(inner, TimeSelection { times, exact }, time)
        }
        None => TimeSelection::unknown(),
    }
}

fn shift_back(values: TimeSelection, shift: Shift<'_>) -> TimeSelection {
    if shift == Shift::None {
        return values;
    }
    let from = |bound: Nanos| match shift {
        Shift::ToLocal(zone) if bound.abs() < TimeRanges::END => zone.instants_from(bound),
        Shift::ToInstant(zone) if bound.abs() < TimeRanges::END => zone.wall_times_from(bound),
        _ => Some(TimeRanges::of(bound..TimeRanges::END)),
    };
    let nulls = TimeRanges::none().with_null(values.times.has_null());
    let mut ranges = values.times.ranges().iter();
    match ranges.try_fold(nulls, |times, range| Some(times.union(&from(range.start)?.without(&from(range.end)?)))) {
        Some(times) => TimeSelection { times, exact: values.exact },
        None => TimeSelection::unknown(),
    }
}

/// The time and the length, if `expr` adds a fixed length to a time.
pub fn added_length(expr: &Expr) -> Option<(&Expr, Nanos)> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = expr else {
        return None;
    };
    // On a TIMESTAMP_LTZ the length of a day varies. On a TIMESTAMP, days have become nanoseconds.
    let ScalarValue::IntervalMonthDayNano(Some(interval)) = right.as_literal()? else {
        return None;
    };
    match (op, interval.months, interval.days) {
        (Operator::Plus, 0, 0) => Some((left, interval.nanoseconds.into())),
        (Operator::Minus, 0, 0) => Some((left, -Nanos::from(interval.nanoseconds))),
        _ => None,
    }
}
