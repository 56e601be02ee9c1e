//! Tracks time attributes, the columns that the watermark applies to, through expressions.

use datafusion::common::DFSchema;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use hopgate_sql::is_processing_time;
use hopgate_types::time::{MILLISECOND, Zone, scalar_interval};
use hopgate_types::{Convert, Shift, SqlError};

use crate::operators::TimeDomain;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum TimeAttribute {
    None,
    /// What Flink calls a time attribute.
    Time(TimeDomain),
    /// The start of a window. `End` is its end.
    Start,
    End(TimeDomain),
}

pub(super) fn of(expr: &Expr, schema: &DFSchema, roles: &[TimeAttribute]) -> TimeAttribute {
    let of = |expr| of(expr, schema, roles);
    match expr {
        Expr::Alias(alias) => of(&alias.expr),
        Expr::Column(column) => {
            schema.maybe_index_of_column(column).map_or(TimeAttribute::None, |place| roles[place].clone())
        }
        _ if is_processing_time(expr) => TimeAttribute::Time(TimeDomain::Processing(Zone::default())),
        // A window's end minus one millisecond is `window_time`.
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Minus, right })
            if right.as_literal().and_then(scalar_interval) == Some((0, MILLISECOND)) =>
        {
            if let TimeAttribute::End(clock) = of(left) { TimeAttribute::Time(clock) } else { TimeAttribute::None }
        }
        _ if let Some((time, shift)) = Convert::keeping_milliseconds(expr) => match (of(time), shift) {
            (role, Shift::None) => role,
            (role, Shift::ToLocal(zone) | Shift::ToInstant(zone)) if zone.fixed_offset() == Some(0) => role,
            (TimeAttribute::Time(TimeDomain::Event), Shift::ToLocal(zone)) => {
                TimeAttribute::Time(TimeDomain::Wall(zone.clone()))
            }
            (TimeAttribute::Time(TimeDomain::Processing(_)), Shift::ToLocal(zone)) => {
                TimeAttribute::Time(TimeDomain::Processing(zone.clone()))
            }
            (TimeAttribute::Time(TimeDomain::Wall(_)), Shift::ToInstant(_)) => TimeAttribute::Time(TimeDomain::Event),
            _ => TimeAttribute::None,
        },
        _ => TimeAttribute::None,
    }
}

pub(super) fn lacking(what: &str) -> SqlError {
    super::refused(format!("{what} by a column that is no time attribute"))
        .with_hint("Use the column that the table's WATERMARK is for, a PROCTIME() column, or window_time.")
}
