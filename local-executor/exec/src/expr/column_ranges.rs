//! Reads conditions as the values that single columns may have, for indexes, statistics and other engines to go by.
//!
//!     site IN ('eu', 'us')         =>   site in ['eu', 'eu'] or ['us', 'us']
//!     n > 5 AND n < 9 OR n = 0     =>   n in [5, 9] or [0, 0]
//!
//! The ranges hold every row that passes, and perhaps more, so the conditions still have to be tested.

use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

/// The least and the greatest value, both included. `None` leaves that end open.
pub type ValueRange = (Option<ScalarValue>, Option<ScalarValue>);

/// A column is not NULL, and lies in one of some ranges, whose ends have the column's type.
#[derive(Debug, Clone, PartialEq)]
pub struct ColumnRanges {
    pub column: String,
    pub ranges: Vec<ValueRange>,
}

impl ColumnRanges {
    /// What follows from `conditions`, all of which hold. Floats are left out, since statistics omit NaN.
    pub fn of(conditions: &[Expr], schema: &Schema) -> Vec<Self> {
        let is_ordered = |it: &DataType| {
            it.is_signed_integer()
                || matches!(it, DataType::Utf8 | DataType::Date32 | DataType::Timestamp(..) | DataType::Decimal128(..))
        };
        let is_typed = |it: &Self| {
            schema.fields().find(&it.column).is_some_and(|(_, field)| {
                is_ordered(field.data_type()) && it.ends().all(|end| end.data_type() == *field.data_type())
            })
        };
        let mut all = Vec::<Self>::new();
        for found in conditions.iter().flat_map(split_conjunction).filter_map(Self::read).filter(is_typed) {
            match all.iter_mut().find_map(|known| Some((known.closed_by(&found)?, known))) {
                Some((closed, known)) => *known = closed,
                None => all.push(found),
            }
        }
        all
    }

    fn read(condition: &Expr) -> Option<Self> {
        let value = |it: &Expr| it.as_literal().filter(|it| !it.is_null()).cloned();
        let (column, ranges) = match condition {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
                let (mut left, right) = (Self::read(left)?, Self::read(right)?);
                left.ranges.extend(right.ranges);
                return (left.column == right.column).then_some(left);
            }
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
                let sides = [left, right].into_iter().filter_map(|side| Self::read(side));
                return sides.reduce(|left, right| left.closed_by(&right).unwrap_or(left));
            }
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => match (op, Some(value(right)?)) {
                (Operator::Eq, end) => (left, vec![(end.clone(), end)]),
                (Operator::Gt | Operator::GtEq, end) => (left, vec![(end, None)]),
                (Operator::Lt | Operator::LtEq, end) => (left, vec![(None, end)]),
                _ => return None,
            },
            Expr::InList(it) if !it.negated && !it.list.is_empty() => {
                let points = it.list.iter().map(|item| value(item).map(|end| (Some(end.clone()), Some(end))));
                (&it.expr, points.collect::<Option<_>>()?)
            }
            _ => return None,
        };
        Some(Self { column: column.try_as_col()?.name.clone(), ranges })
    }

    /// The one range of which each of the two has one end.
    fn closed_by(&self, other: &Self) -> Option<Self> {
        match (&self.ranges[..], &other.ranges[..]) {
            ([(least, None)], [(None, greatest)]) | ([(None, greatest)], [(least, None)])
                if self.column == other.column =>
            {
                Some(Self { column: self.column.clone(), ranges: vec![(least.clone(), greatest.clone())] })
            }
            _ => None,
        }
    }

    pub fn ends(&self) -> impl Iterator<Item = &ScalarValue> {
        self.ranges.iter().flat_map(|(least, greatest)| least.iter().chain(greatest))
    }

    /// Whether some value from `least` to `greatest` is in a range. A NULL, or a value of another type, is no bound.
    pub fn may_meet(&self, least: &ScalarValue, greatest: &ScalarValue) -> bool {
        self.ranges.iter().any(|(first, last)| {
            let is_above = first.as_ref().is_some_and(|first| !greatest.is_null() && first > greatest);
            let is_below = last.as_ref().is_some_and(|last| !least.is_null() && last < least);
            !is_above && !is_below
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
    use datafusion::common::DFSchema;
    use datafusion::logical_expr::{binary_expr, col, lit};
    use fastrand::Rng;

    use super::*;
    use crate::{compile, holds};

    fn random_condition(rng: &mut Rng, depth: u8) -> Expr {
        use Operator::{And, Eq, Gt, GtEq, Lt, LtEq, NotEq, Or};
        let column = col(if rng.u8(0..4) == 0 { "b" } else { "a" });
        match rng.u8(0..if depth == 0 { 6 } else { 12 }) {
            0 => column.is_null(),
            1 => column.in_list(vec![lit(rng.i64(0..6)), lit(rng.i64(0..6))], rng.bool()),
            2..6 => binary_expr(column, rng.choice([Eq, NotEq, Lt, LtEq, Gt, GtEq]).unwrap(), lit(rng.i64(0..6))),
            _ => {
                let op = rng.choice([And, Or]).unwrap();
                binary_expr(random_condition(rng, depth - 1), op, random_condition(rng, depth - 1))
            }
        }
    }

    #[test]
    fn the_ranges_hold_every_row_that_passes() {
        let values: Vec<_> = (-1..7).map(Some).chain([None]).collect();
        let (a, b): (Vec<_>, Vec<_>) = values.iter().flat_map(|a| values.iter().map(move |b| (*a, *b))).unzip();
        let columns = [("a", a), ("b", b)].map(|(name, values)| (name, Arc::new(Int64Array::from(values)) as ArrayRef));
        let rows = RecordBatch::try_from_iter(columns).unwrap();
        let (schema, mut ruled_out) = (DFSchema::try_from(rows.schema()).unwrap(), 0);
        for seed in 0..1000 {
            let condition = random_condition(&mut Rng::with_seed(seed), 3);
            let passed = holds(&compile(&condition, &schema).unwrap(), &rows).unwrap();
            for ranges in ColumnRanges::of(std::slice::from_ref(&condition), &rows.schema()) {
                for row in 0..rows.num_rows() {
                    let value = ScalarValue::try_from_array(&rows[&ranges.column], row).unwrap();
                    let is_held = !value.is_null() && ranges.may_meet(&value, &value);
                    assert!(is_held || !passed.value(row), "seed {seed}: {condition} gave {ranges:?}");
                    ruled_out += usize::from(!is_held);
                }
            }
        }
        assert!(ruled_out > 10_000, "only {ruled_out} rows were ruled out");
    }
}
