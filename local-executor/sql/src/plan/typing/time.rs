//! Arithmetic on dates, times, timestamps and intervals.

use datafusion::arrow::datatypes::{DataType, IntervalMonthDayNano, IntervalUnit, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, Operator, binary_expr, cast, lit};
use hopgate_exec::constant;
use hopgate_types::Result;
use hopgate_types::time::{DAY, MILLISECOND, Nanos, parse_timestamp, tick};

use super::common::Purpose;
use super::{Typed, Typer, no_such_operator};
use crate::functions::intervals;

const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);

/// The largest of a day, a second and its parts that divides every value of an interval, as far as is known.
fn step_of(interval: &Expr) -> Nanos {
    match interval {
        Expr::Literal(ScalarValue::IntervalMonthDayNano(Some(it)), _) => {
            let steps = [DAY, 1000 * MILLISECOND, MILLISECOND, 1000, 1];
            steps.into_iter().find(|step| Nanos::from(it.nanoseconds) % step == 0).unwrap_or(1)
        }
        Expr::Negative(inner) => step_of(inner),
        Expr::BinaryExpr(it) => step_of(&it.left).min(step_of(&it.right)),
        Expr::ScalarFunction(call) if call.name() == intervals::TIMES_INTEGER.name => step_of(&call.args[0]),
        _ => 1000,
    }
}

fn unit_holding(step: Nanos, own: TimeUnit) -> TimeUnit {
    let units = [TimeUnit::Second, TimeUnit::Millisecond, TimeUnit::Microsecond];
    units.into_iter().find(|unit| tick(*unit) <= step.min(tick(own))).unwrap_or(TimeUnit::Nanosecond)
}

fn fixed_interval(months: i32, length: Nanos) -> Option<Expr> {
    Some(lit(ScalarValue::IntervalMonthDayNano(Some(IntervalMonthDayNano::new(months, 0, length.try_into().ok()?)))))
}

impl Typer {
    pub(super) fn time_arithmetic(&self, left: Typed, op: Operator, right: Typed) -> Result<Typed> {
        use DataType::{Date32, Interval, Time64, Timestamp};
        use Operator::{Divide, Minus, Multiply, Plus};
        let (left, right) = (self.time_operand(&left, op, &right)?, self.time_operand(&right, op, &left)?);
        match (&left.data_type.clone(), op, &right.data_type.clone()) {
            (Timestamp(..), Plus | Minus, Interval(_)) => self.move_timestamp(left, op, right),
            (Date32, Plus | Minus, Interval(_)) => {
                // In Flink a date plus days is a date.
                if !self.is_postgres() && step_of(&right.expr) == DAY {
                    return Ok(Typed::new(binary_expr(left.expr, op, right.expr), Date32));
                }
                self.move_timestamp(self.cast(left, &Timestamp(TimeUnit::Millisecond, None))?, op, right)
            }
            (Date32, Plus, Time64(_)) => self.time_arithmetic(left, op, self.cast(right, &INTERVAL)?),
            (Date32, Plus, days) if days.is_integer() => self.call(&intervals::ADD_DAYS, &[left, right]),
            (Date32, Minus, days) if days.is_integer() => self.call(&intervals::ADD_DAYS, &[left, self.negate(right)?]),
            (Date32, Minus, Date32) => self.call(&intervals::DAYS_BETWEEN, &[left, right]),
            (a @ (Timestamp(..) | Date32), Minus, b @ (Timestamp(..) | Date32))
                if let Some(common) = self.wider(a, b, Purpose::Comparing) =>
            {
                let (left, right) = (self.cast(left, &common)?, self.cast(right, &common)?);
                match common {
                    Timestamp(unit, _) if self.has_released_types => {
                        Ok(Typed::new(left.expr - right.expr, DataType::Duration(unit)))
                    }
                    _ => self.call(&intervals::DIFFERENCE, &[left, right]),
                }
            }
            (Time64(_), Minus, Time64(_)) => {
                self.time_arithmetic(self.cast(left, &INTERVAL)?, op, self.cast(right, &INTERVAL)?)
            }
            (time @ Time64(_), Plus | Minus, Interval(_)) => {
                self.cast(self.time_arithmetic(self.cast(left, &INTERVAL)?, op, right)?, time)
            }
            (Interval(_), Plus | Minus, Interval(_)) => {
                Ok(Typed::new(binary_expr(left.expr, op, right.expr), INTERVAL))
            }
            (Interval(_), Multiply, by) if by.is_integer() => self.call(&intervals::TIMES_INTEGER, &[left, right]),
            (Interval(_), Multiply, by) if by.is_numeric() => self.call(&intervals::TIMES, &[left, right]),
            (Interval(_), Divide, by) if by.is_numeric() => self.call(&intervals::OVER, &[left, right]),
            (Interval(_), Plus, Timestamp(..) | Date32 | Time64(_)) | (Time64(_), Plus, Date32) => {
                self.time_arithmetic(right, op, left)
            }
            (number, Plus, Date32) if number.is_integer() => self.time_arithmetic(right, op, left),
            (number, Multiply, Interval(_)) if number.is_numeric() => self.time_arithmetic(right, op, left),
            _ => Err(no_such_operator(&left, op, &right)),
        }
    }

    /// Converts a duration to an interval. A job of format 1 stores a difference of timestamps as a count of their
    /// unit.
    pub(super) fn as_interval(&self, value: Typed) -> Result<Typed> {
        match value.data_type {
            DataType::Duration(_) => {
                self.function("justify_hours", &[Typed::new(cast(value.expr, INTERVAL), INTERVAL)])
            }
            _ => Ok(value),
        }
    }

    /// Gives an untyped operand the type that Postgres would guess. Text that is subtracted from a time, and is not
    /// itself a time, is an interval.
    fn time_operand(&self, value: &Typed, op: Operator, other: &Typed) -> Result<Typed> {
        let is_time = value.text().is_none_or(|text| parse_timestamp(text).is_some());
        let to = match (op, &other.data_type) {
            _ if !value.is_untyped() => return Ok(value.clone()),
            (Operator::Multiply | Operator::Divide, _) => DataType::Float64,
            (Operator::Minus, DataType::Timestamp(_, zone)) if is_time => {
                DataType::Timestamp(TimeUnit::Microsecond, zone.clone())
            }
            (Operator::Minus, DataType::Date32) if is_time => DataType::Date32,
            (Operator::Minus, time @ DataType::Time64(_)) => time.clone(),
            _ => INTERVAL,
        };
        self.cast(value.clone(), &to)
    }

    /// Adds an interval to a timestamp, or subtracts it. The result is as precise as the interval. Where a day has 24
    /// hours the expression says so, which lets projections and pruning see a plain shift.
    fn move_timestamp(&self, time: Typed, op: Operator, by: Typed) -> Result<Typed> {
        let DataType::Timestamp(own, label) = time.data_type.clone() else { return Ok(time) };
        let known = constant(&by.expr).ok().flatten();
        let step = step_of(&known.clone().map_or(by.expr.clone(), lit));
        // Flink's intervals count milliseconds.
        let step = if self.is_postgres() || known.is_some() { step } else { step.max(MILLISECOND) };
        let unit = unit_holding(step, own);
        let (result, wall) = (DataType::Timestamp(unit, label.clone()), DataType::Timestamp(unit, None));
        let is_fixed = label.is_none() || self.zone.fixed_offset().is_some();
        let has_even_days = is_fixed || !self.is_postgres();
        let time = self.cast(time, &result)?;
        let time = if unit != own || !is_fixed { self.call(&crate::functions::CORRECTED, &[time])? } else { time };
        let moved = |time: Expr, by: Expr, to: &DataType| Typed::new(binary_expr(time, op, by), to.clone());
        if let Some(ScalarValue::IntervalMonthDayNano(Some(known))) = known {
            let (days, rest) = (Nanos::from(known.days) * DAY, Nanos::from(known.nanoseconds));
            if (label.is_none() || known.months == 0 && (has_even_days || days == 0))
                && let Some(by) = fixed_interval(known.months, days + rest)
            {
                return Ok(moved(time.expr, by, &result));
            }
            // Months and days move an instant on the wall clock, one after the other.
            if let Some((calendar, length)) = fixed_interval(known.months, days).zip(fixed_interval(0, rest))
                && (known.months == 0 || days == 0 || is_fixed)
            {
                let instant = self.cast(moved(self.cast(time, &wall)?.expr, calendar, &wall), &result)?;
                return Ok(if rest == 0 { instant } else { moved(instant.expr, length, &result) });
            }
        }
        if label.is_none() {
            return Ok(moved(time.expr, by.expr, &result));
        }
        let by = if op == Operator::Minus { self.negate(by)? } else { by };
        self.call(
            if self.is_postgres() { &intervals::PG_MOVE_INSTANT } else { &intervals::FLINK_MOVE_INSTANT },
            &[time, by],
        )
    }
}
