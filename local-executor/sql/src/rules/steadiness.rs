//! Finds the grid within whose cells an expression over a time does not change.
//!
//!     FLOOR(ts TO HOUR)                           1 h
//!     CAST(ts AS DATE)                            1 d
//!     floor(extract(epoch from ts) / 300) * 300   5 min
//!     ts + INTERVAL '1' DAY                       none: it changes with every tick
//!
//! Slices whose grid refines that one can evaluate the expression on their start alone.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use hopgate_exec::{Bucket, DatePart, added_length};
use hopgate_types::time::{DAY, Grid, Nanos, SECOND, TimeRanges, Zone};
use hopgate_types::{Convert, Shift, call_of};

use crate::functions::{FLINK_DIVIDE, PG_DIVIDE, formatted_grid};

/// How an expression depends on a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Steadiness {
    /// The expression does not depend on the time.
    Independent,
    /// The expression is constant within each cell of `grid`, for times from `from` on.
    Within { grid: Grid, from: Nanos },
    /// The expression may change at any time.
    Unsteady,
}

impl Steadiness {
    /// The steadiness of an expression that is computed from both.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Independent, it) | (it, Self::Independent) => it,
            (Self::Unsteady, _) | (_, Self::Unsteady) => Self::Unsteady,
            (Self::Within { grid, from }, Self::Within { grid: other, from: later }) => {
                Self::Within { grid: grid.meet(other), from: from.max(later) }
            }
        }
    }

    /// The steadiness in `time` of an expression that is constant while the timestamp `clock` stays in a cell of
    /// `grid`.
    pub fn through(clock: &Expr, grid: Grid, time: &Expr) -> Self {
        if clock == time {
            return Self::Within { grid, from: -TimeRanges::END };
        }
        match step_down(clock) {
            Some((inner, ClockStep::Zone(shift))) => Self::shifted(inner, grid, shift, time),
            Some((inner, ClockStep::Add(length))) => match Self::through(inner, grid.shifted(-length), time) {
                Self::Within { grid, from } if from > -TimeRanges::END => {
                    Self::Within { grid, from: from + length.abs() }
                }
                other => other,
            },
            None => steadiness(clock, time),
        }
    }

    fn shifted(inner: &Expr, grid: Grid, shift: Shift<'_>, time: &Expr) -> Self {
        let (grid, zone) = match shift {
            Shift::None => return Self::through(inner, grid, time),
            Shift::ToLocal(zone) => (zone.instants_under(grid), zone),
            Shift::ToInstant(zone) => (zone.wall_times_under(grid), zone),
        };
        match Self::through(inner, grid, time) {
            Self::Within { grid, from } if zone.fixed_offset().is_none() => {
                Self::Within { grid, from: from.max(Zone::REGULAR_FROM) + DAY }
            }
            other => other,
        }
    }
}

/// How `expr` depends on `time`.
pub fn steadiness(expr: &Expr, time: &Expr) -> Steadiness {
    if expr == time {
        return Steadiness::Unsteady;
    }
    if let Some((clock, grid, shift)) = rounding(expr) {
        return match Steadiness::shifted(clock, grid, shift, time) {
            // Before 1970 a count that is cut off toward zero has other edges.
            Steadiness::Within { grid, from } if count_of(expr).is_some_and(|count| count.is_truncated) => {
                if clock == time { Steadiness::Within { grid, from: from.max(0) } } else { steadiness(clock, time) }
            }
            steadiness => steadiness,
        };
    }
    let mut all = Steadiness::Independent;
    // The closure never fails.
    let _ = expr.apply_children(|child| {
        all = all.and(steadiness(child, time));
        Ok(TreeNodeRecursion::Continue)
    });
    all
}

/// The time that `expr` puts into buckets, if it does: `ts` in `CAST(ts AS DATE) + 1`.
pub fn time_under(expr: &Expr) -> Option<&Expr> {
    let mut found = None;
    let _ = expr.apply(|part| {
        found = rounding(part).map(|(clock, ..)| clock);
        Ok(if found.is_some() { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    });
    found.map(clock_under)
}

/// The underlying time of `clock`, a timestamp that may be a shifted or rounded form of it.
pub fn clock_under(clock: &Expr) -> &Expr {
    let inner = step_down(clock).map(|(inner, _)| inner).or(rounding(clock).map(|(inner, ..)| inner));
    inner.map_or(clock, clock_under)
}

enum ClockStep<'a> {
    Zone(Shift<'a>),
    Add(Nanos),
}

/// Takes off an operation that only moves a timestamp along the time line.
fn step_down(clock: &Expr) -> Option<(&Expr, ClockStep<'_>)> {
    if let Some((convert, inner)) = call_of::<Convert>(clock) {
        return convert.is_lossless().then(|| (inner, ClockStep::Zone(convert.shift())));
    }
    let (inner, length) = added_length(clock)?;
    (length % SECOND == 0).then_some((inner, ClockStep::Add(length)))
}

/// If `expr` sees a timestamp only through a grid: the timestamp, the grid, and the zone shift that the grid is in.
fn rounding(expr: &Expr) -> Option<(&Expr, Grid, Shift<'_>)> {
    if let Some((bucket, inner)) = call_of::<Bucket>(expr) {
        return Some((inner, bucket.grid()?, bucket.shift()));
    }
    if let Some((convert, inner)) = call_of::<Convert>(expr) {
        let rounds = !convert.is_lossless() && matches!(convert.from(), DataType::Timestamp(..));
        return Some((inner, convert.rounding().filter(|_| rounds)?, convert.shift()));
    }
    if let Some(found) = formatted_grid(expr) {
        return Some(found);
    }
    let count = count_of(expr).filter(|count| count.whole)?;
    let grid = Grid::new(count.step, count.origin);
    Some((count.clock, count.period.map_or(grid, |period| grid.meet(Grid::new(period, 0))), Shift::None))
}

/// A number that counts steps of time: `(clock mod period) / step`.
struct StepCount<'a> {
    clock: &'a Expr,
    step: Nanos,
    origin: Nanos,
    period: Option<Nanos>,
    /// Whether the count is rounded down to an integer.
    whole: bool,
    /// Whether the count can be divided further: it starts from 0, and is never negative unless it is `!whole`.
    divisible: bool,
    /// Whether the count is rounded toward zero, and may be negative.
    is_truncated: bool,
}

fn count_of(expr: &Expr) -> Option<StepCount<'_>> {
    if let Some((part, clock)) = call_of::<DatePart>(expr) {
        let (grid, period) = part.cycle();
        return Some(StepCount {
            clock,
            step: grid.width(),
            origin: grid.offset(),
            period,
            whole: *part != DatePart::Epoch,
            is_truncated: *part == DatePart::WholeEpoch,
            divisible: part.is_epoch() || period.is_some(),
        });
    }
    fn divided<'a>(value: &'a Expr, by: &Expr) -> Option<StepCount<'a>> {
        let by = whole_number(by.as_literal()?).filter(|by| (1..=1 << 32).contains(by))?;
        let count = count_of(value).filter(|count| count.divisible)?;
        Some(StepCount { step: count.step.checked_mul(by).filter(|step| *step < 1 << 62)?, whole: false, ..count })
    }
    match expr {
        Expr::ScalarFunction(call) if call.name() == "floor" => {
            let count = count_of(call.args.first()?)?;
            let divisible = count.divisible && (count.period.is_some() || count.is_truncated);
            Some(StepCount { whole: true, divisible, ..count })
        }
        Expr::ScalarFunction(call) if [FLINK_DIVIDE.name, PG_DIVIDE.name].contains(&call.name()) => {
            divided(call.args.first()?, call.args.get(1)?)
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Divide, right }) => {
            // Integers and doubles get here only for counts that they divide exactly enough.
            let count = divided(left, right)?;
            let whole = right.as_literal()?.data_type().is_integer();
            Some(StepCount { whole, ..count })
        }
        Expr::Cast(cast) => {
            let (count, to) = (count_of(&cast.expr)?, cast.field.data_type());
            // The binder casts an epoch to a double in this way only where it has at most milliseconds.
            let is_epoch = call_of::<DatePart>(&cast.expr).is_some_and(|(part, _)| part.is_epoch());
            (count.whole && count.period.is_some() && to.is_numeric() || is_epoch && *to == DataType::Float64)
                .then_some(count)
        }
        _ => None,
    }
}

fn whole_number(value: &ScalarValue) -> Option<i128> {
    match value {
        ScalarValue::Int16(value) => value.map(i128::from),
        ScalarValue::Int32(value) => value.map(i128::from),
        ScalarValue::Int64(value) => value.map(i128::from),
        ScalarValue::Float64(value) => value.filter(|it| it.fract() == 0.0).map(|it| it as i128),
        ScalarValue::Decimal128(Some(value), _, scale) => {
            let one = 10_i128.checked_pow(u32::try_from(*scale).ok()?)?;
            (value % one == 0).then(|| value / one)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::{ArrayRef, RecordBatch, TimestampMillisecondArray};
    use datafusion::arrow::datatypes::TimeUnit;
    use datafusion::common::DFSchema;
    use datafusion::logical_expr::{ScalarUDF, col, lit};
    use fastrand::Rng;
    use hopgate_exec::{BucketStep, compile, evaluate};
    use hopgate_types::time::{HOUR, MILLISECOND, MINUTE};

    use super::*;

    fn random_timestamp(rng: &mut Rng, depth: u8) -> Expr {
        if depth == 0 {
            return col("ts");
        }
        let (inner, length) =
            (random_timestamp(rng, depth - 1), rng.choice([MINUTE, 7 * MINUTE, HOUR, 5 * HOUR, DAY]).unwrap());
        let zone = rng
            .choice(["UTC", "Asia/Kathmandu", "Europe/Berlin", "Australia/Lord_Howe"])
            .map(|name| Zone::parse(name).unwrap());
        let step = match rng.u8(0..5) {
            0 => return inner + lit(ScalarValue::new_interval_mdn(0, 0, length as i64)),
            1 => BucketStep::Months(rng.i32(1..4)),
            _ => BucketStep::Fixed(Grid::new(length, rng.i128(0..3) * 20 * MINUTE)),
        };
        Bucket::expr(inner, TimeUnit::Millisecond, step, rng.u8(0..8) == 0, zone.as_ref())
    }

    fn random_expression(rng: &mut Rng) -> Expr {
        let depth = rng.u8(0..3);
        let time = random_timestamp(rng, depth);
        let part = rng
            .choice([DatePart::Minute, DatePart::Hour, DatePart::Dow, DatePart::Week, DatePart::WholeEpoch])
            .unwrap();
        match rng.u8(0..4) {
            0 => time,
            1 => time.lt(random_timestamp(rng, 1)),
            2 => ScalarUDF::from(part).call(vec![time]),
            _ => ScalarUDF::from(part).call(vec![time]) / lit(rng.i64(1..400)),
        }
    }

    fn values_at(expr: &Expr, times: impl Iterator<Item = Nanos>) -> ArrayRef {
        let times = TimestampMillisecondArray::from_iter_values(times.map(|time| (time / MILLISECOND) as i64));
        let batch = RecordBatch::try_from_iter([("ts", Arc::new(times.with_timezone("UTC")) as ArrayRef)]).unwrap();
        evaluate(&compile(expr, &DFSchema::try_from(batch.schema()).unwrap()).unwrap(), &batch).unwrap()
    }

    #[test]
    fn a_steady_expression_has_one_value_throughout_each_cell() {
        let mut steady = 0;
        for seed in 0..400 {
            let mut rng = Rng::with_seed(seed);
            let expr = random_expression(&mut rng);
            let Steadiness::Within { grid, from } = steadiness(&expr, &col("ts")) else { continue };
            steady += 1;
            // Around 1970, and around changes of the clocks in Berlin and on Lord Howe Island.
            let near = [0, 1_711_846_800, 1_729_990_800, 1_712_415_600, 1_728_142_200].map(|seconds| seconds * SECOND);
            let times = near.iter().cycle().take(500).map(|near| near + rng.i128(-2 * DAY..2 * DAY));
            let starts: Vec<_> = times.map(|time| grid.floor(time)).filter(|start| *start >= from).collect();
            let ends = starts.iter().map(|start| start + grid.width() - MILLISECOND);
            assert_eq!(
                &values_at(&expr, starts.iter().copied()),
                &values_at(&expr, ends),
                "seed {seed}: {expr} on {grid}"
            );
        }
        assert!(steady > 200, "only {steady} expressions were steady");
    }
}
