//! Plans a join: as a window join if it equates both window bounds, as an interval join if it bounds one time attribute
//! by the other from both sides, and otherwise as a regular join.

use datafusion::common::{DFSchema, NullEquality};
use datafusion::logical_expr as logical;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, JoinType, Operator};
use hopgate_exec::{KeyEncoder, RowCodec, compile};
use hopgate_types::time::{MILLISECOND, scalar_interval};
use hopgate_types::{Convert, Result, Shift};

use super::roles::TimeAttribute;
use super::{PlannedStream, StreamPlanner, listed, refused, types};
use crate::operators::{Join, JoinTiming, UnmatchedRows};

/// Matches a column plus or minus constant intervals. Returns its index in `both`, and the offset in milliseconds.
fn shifted(expr: &Expr, both: &DFSchema) -> Option<(usize, i64)> {
    match expr {
        Expr::Column(column) => Some((both.maybe_index_of_column(column)?, 0)),
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::Plus | Operator::Minus), right }) => {
            let ((column, by), (months, length)) = (shifted(left, both)?, scalar_interval(right.as_literal()?)?);
            let length =
                i64::try_from(length / MILLISECOND).ok().filter(|_| months == 0 && length % MILLISECOND == 0)?;
            Some((column, by + if *op == Operator::Plus { length } else { -length }))
        }
        _ if let Some((time, Shift::None)) = Convert::keeping_milliseconds(expr) => shifted(time, both),
        _ => None,
    }
}

fn interval(join: &logical::Join, left: &PlannedStream, right: &PlannedStream, both: &DFSchema) -> Option<JoinTiming> {
    let comparisons = join.filter.iter().flat_map(split_conjunction).filter_map(|condition| match condition {
        Expr::BinaryExpr(it) => Some((it.left.as_ref(), it.op, it.right.as_ref())),
        _ => None,
    });
    let width = left.roles.len();
    // Each bound has the form `right time - left time <op> milliseconds`.
    let bounds = comparisons.chain(join.on.iter().map(|(a, b)| (a, Operator::Eq, b))).filter_map(|(a, op, b)| {
        let (a, b) = (shifted(a, both)?, shifted(b, both)?);
        let ((own, own_by), op, (other, other_by)) = if a.0 < b.0 { (a, op.swap()?, b) } else { (b, op, a) };
        let (role, other) = (left.roles.get(own)?, other.checked_sub(width)?);
        let TimeAttribute::Time(clock) = role else { return None };
        (right.roles[other] == *role).then(|| (own, other, clock.clone(), op, own_by - other_by))
    });
    let bounds: Vec<_> = bounds.collect();
    let (own, other, clock, ..) = bounds.first()?.clone();
    let by = |ops: [Operator; 3]| {
        bounds.iter().filter(move |it| (it.0, it.1) == (own, other) && ops.contains(&it.3)).map(|it| it.4)
    };
    let (least, most) = (
        by([Operator::Gt, Operator::GtEq, Operator::Eq]).max()?,
        by([Operator::Lt, Operator::LtEq, Operator::Eq]).min()?,
    );
    Some(JoinTiming { times: [(own, most), (other, -least)], clock, is_windowed: false })
}

fn windows(join: &logical::Join, left: &PlannedStream, right: &PlannedStream) -> Option<JoinTiming> {
    join.on
        .iter()
        .find(|(own, other)| left.role(own) == TimeAttribute::Start && right.role(other) == TimeAttribute::Start)?;
    join.on.iter().find_map(|(own, other)| match left.role(own) {
        TimeAttribute::End(clock) if right.role(other) == left.role(own) => Some(JoinTiming {
            times: [(left.place_of(own)?, 0), (right.place_of(other)?, 0)],
            clock,
            is_windowed: true,
        }),
        _ => None,
    })
}

impl StreamPlanner<'_> {
    pub(super) fn join(&mut self, join: &logical::Join) -> Result<PlannedStream> {
        let (alone, gives_pairs) = match join.join_type {
            JoinType::Inner => ([UnmatchedRows::Never, UnmatchedRows::Never], true),
            JoinType::Left => ([UnmatchedRows::WithoutPartner, UnmatchedRows::Never], true),
            JoinType::Right => ([UnmatchedRows::Never, UnmatchedRows::WithoutPartner], true),
            JoinType::Full => ([UnmatchedRows::WithoutPartner, UnmatchedRows::WithoutPartner], true),
            JoinType::LeftSemi => ([UnmatchedRows::WithPartner, UnmatchedRows::Never], false),
            JoinType::LeftAnti if !join.null_aware => ([UnmatchedRows::WithoutPartner, UnmatchedRows::Never], false),
            _ => {
                return Err(
                    refused("NOT IN with a subquery, or a subquery under OR,").with_hint("Use NOT EXISTS, or a join.")
                );
            }
        };
        let (left, right) = (self.plan(&join.left, None)?, self.plan(&join.right, None)?);
        left.check_repeatable("a join's key", join.on.iter().map(|it| &it.0))?;
        right.check_repeatable("a join's key", join.on.iter().map(|it| &it.1))?;
        let (both, retracts) = (left.schema.join(&right.schema)?, left.is_updating || right.is_updating);
        let timing = (!retracts)
            .then(|| windows(join, &left, &right).or_else(|| interval(join, &left, &right, &both)))
            .flatten();
        let is_updating = timing.is_none() && (retracts || alone.contains(&UnmatchedRows::WithoutPartner));
        if is_updating && join.filter.as_ref().is_some_and(Expr::is_volatile) {
            return Err(refused("now(), RAND() or a VOLATILE function in the condition of an updating join"));
        }
        let stays = |role: &&TimeAttribute| match (&timing, role) {
            (Some(timing), TimeAttribute::Start | TimeAttribute::End(_)) => timing.is_windowed,
            (Some(timing), TimeAttribute::Time(_)) => !timing.is_windowed,
            _ => false,
        };
        let roles = left.roles.iter().chain(&right.roles).take(join.schema.fields().len());
        let roles = roles.map(|role| Some(role).filter(stays).cloned().unwrap_or(TimeAttribute::None)).collect();
        let keys = [
            KeyEncoder::new(join.on.iter().map(|it| &it.0), &left.schema)?,
            KeyEncoder::new(join.on.iter().map(|it| &it.1), &right.schema)?,
        ];
        let rows = [RowCodec::of(&left.schema)?, RowCodec::of(&right.schema)?];
        let name = timing.as_ref().map_or("Join", |it| if it.is_windowed { "WindowJoin" } else { "IntervalJoin" });
        let conditions = join.on.iter().map(|(own, other)| own.clone().eq(other.clone())).chain(join.filter.clone());
        let line = format!("{name}: {} on [{}]", join.join_type, listed(conditions));
        let layout = format!(
            "{name} {} by {}: {}; {}",
            join.join_type,
            types(&keys[0].codec.types),
            types(&rows[0].types),
            types(&rows[1].types)
        );
        let (filter, ages) = (join.filter.as_ref().map(|it| compile(it, &both)).transpose()?, timing.is_none());
        let (nulls_match, ttl) =
            (join.null_equality == NullEquality::NullEqualsNull, self.options.ttl.filter(|_| ages));
        let operator = Join { keys, rows, filter, nulls_match, alone, gives_pairs, timing, ttl };
        Ok(PlannedStream { roles, is_updating, ..self.keyed(operator, vec![left, right], line, layout, ages)? })
    }
}
