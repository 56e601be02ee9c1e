//! Which columns the watermark speaks of.

use datafusion::common::DFSchema;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use hopgate_sql::is_processing_time;
use hopgate_types::time::{MILLISECOND, Zone, scalar_interval};
use hopgate_types::{Convert, Shift, SqlError};

use crate::operators::Clock;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Role {
    None,
    /// What Flink calls a time attribute.
    Time(Clock),
    /// The bounds of a window.
    Start,
    End(Clock),
}

pub(super) fn of(expr: &Expr, schema: &DFSchema, roles: &[Role]) -> Role {
    let of = |expr| of(expr, schema, roles);
    match expr {
        Expr::Alias(alias) => of(&alias.expr),
        Expr::Column(column) => schema.maybe_index_of_column(column).map_or(Role::None, |place| roles[place].clone()),
        _ if is_processing_time(expr) => Role::Time(Clock::Processing(Zone::default())),
        // This is window_time.
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Minus, right })
            if right.as_literal().and_then(scalar_interval) == Some((0, MILLISECOND)) =>
        {
            if let Role::End(clock) = of(left) { Role::Time(clock) } else { Role::None }
        }
        _ if let Some((time, shift)) = Convert::keeping_milliseconds(expr) => match (of(time), shift) {
            (role, Shift::None) => role,
            (role, Shift::ToLocal(zone) | Shift::ToInstant(zone)) if zone.fixed_offset() == Some(0) => role,
            (Role::Time(Clock::Event), Shift::ToLocal(zone)) => Role::Time(Clock::Wall(zone.clone())),
            (Role::Time(Clock::Processing(_)), Shift::ToLocal(zone)) => Role::Time(Clock::Processing(zone.clone())),
            (Role::Time(Clock::Wall(_)), Shift::ToInstant(_)) => Role::Time(Clock::Event),
            _ => Role::None,
        },
        _ => Role::None,
    }
}

pub(super) fn lacking(what: &str) -> SqlError {
    super::refused(format!("{what} by a column that is no time attribute"))
        .with_hint("Use the column that the table's WATERMARK is for, a PROCTIME() column, or window_time.")
}
