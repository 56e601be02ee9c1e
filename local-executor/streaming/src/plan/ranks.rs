//! Plans the operators that order rows: ROW_NUMBER under a filter, ORDER BY with LIMIT, LIMIT, and OVER.

use std::collections::HashSet;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr as logical;
use datafusion::logical_expr::expr::{AggregateFunction, Sort, WindowFunction};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    Expr, FetchType, Filter, Limit, LogicalPlan, Operator, SkipType, WindowFrameBound, WindowFrameUnits,
    WindowFunctionDefinition,
};
use hopgate_exec::{KeyEncoder, RowCodec, compile, constant};
use hopgate_types::Result;
use hopgate_types::time::{MILLISECOND, scalar_interval};

use super::aggregates::DecomposedAggregates;
use super::roles::{TimeAttribute, lacking};
use super::{PlannedStream, StreamPlanner, inline, listed, ordering, refused, see_through, types};
use crate::operators::{OverAggregate, OverFrame, TimeDomain, TopN};

fn uncast(expr: &Expr) -> &Expr {
    match expr {
        Expr::Cast(cast) => uncast(&cast.expr),
        other => other,
    }
}

fn whole(value: &ScalarValue) -> Option<usize> {
    match value.cast_to(&DataType::Float64).ok()? {
        ScalarValue::Float64(Some(number)) => Some(number.ceil().max(0.0) as usize),
        _ => None,
    }
}

fn function(expr: &Expr) -> Option<&WindowFunction> {
    match expr {
        Expr::Alias(alias) => function(&alias.expr),
        Expr::WindowFunction(call) => Some(call),
        _ => None,
    }
}

/// If a filter keeps the first rows by a ROW_NUMBER below it: how many, and whether their numbers matter.
pub(super) fn bound(filter: &Filter, read: Option<&HashSet<&Column>>) -> Option<(usize, bool)> {
    let mut conditions: Vec<_> = split_conjunction(&filter.predicate).into_iter().cloned().collect();
    let shown =
        filter.input.schema().columns().into_iter().filter(|column| read.is_none_or(|read| read.contains(column)));
    let (mut input, mut shown) = (filter.input.as_ref(), shown.map(Expr::Column).collect::<Vec<_>>());
    while let Some((below, values)) = see_through(input) {
        for expr in conditions.iter_mut().chain(&mut shown) {
            *expr = inline(std::mem::take(expr), input.schema(), &values).ok()?;
        }
        input = below;
    }
    let LogicalPlan::Window(window) = input else { return None };
    let [only] = &window.window_expr[..] else { return None };
    function(only).filter(|call| call.fun.name() == "row_number")?;
    let number = input.schema().columns().pop()?;
    // The highest row number that a condition admits, and whether it admits all lower numbers too.
    let limit = |condition: &Expr| {
        let Expr::BinaryExpr(it) = condition else { return None };
        let (op, value) = match (uncast(&it.left).try_as_col(), uncast(&it.right).try_as_col()) {
            (Some(column), _) if *column == number => (it.op, it.right.as_literal()?),
            (_, Some(column)) if *column == number => (it.op.swap()?, it.left.as_literal()?),
            _ => return None,
        };
        let (most, is_whole) = (whole(value)?, value.data_type().is_integer());
        match op {
            Operator::LtEq => Some((most, is_whole)),
            Operator::Lt => Some((most.saturating_sub(1), is_whole)),
            Operator::Eq => Some((most, most == 1)),
            _ => None,
        }
    };
    let most = conditions.iter().filter_map(limit).map(|(most, _)| most).min()?;
    let others = conditions.iter().filter(|it| !limit(it).is_some_and(|(_, lets_all)| lets_all));
    Some((most.max(1), others.chain(&shown).any(|it| it.column_refs().contains(&number))))
}

pub(super) fn fetch(limit: &Limit) -> Result<Option<usize>> {
    match (limit.get_skip_type()?, limit.get_fetch_type()?) {
        (SkipType::Literal(0), FetchType::Literal(rows)) => Ok(rows),
        _ => Err(refused("OFFSET, or a LIMIT that varies,")),
    }
}

/// What becomes of rows that are equal in the order.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ties {
    AsInFlink,
    LaterWins,
    /// The later row replaces the earlier one, which is forgotten.
    LaterReplaces,
}

impl StreamPlanner<'_> {
    /// Plans a Top-N, which appends a column with the rank.
    fn top_n(
        &mut self,
        input: PlannedStream,
        keys: &[Expr],
        order: &[Sort],
        (limit, is_ranked): (usize, bool),
        ties: Ties,
    ) -> Result<PlannedStream> {
        input.check_repeatable("Top-N", keys.iter().chain(order.iter().map(|it| &it.expr)))?;
        let role = |wanted: fn(&TimeAttribute) -> bool| keys.iter().find(|key| wanted(&input.role(key)));
        let window =
            role(|it| matches!(it, TimeAttribute::End(_))).filter(|_| role(|it| *it == TimeAttribute::Start).is_some());
        let window = window.and_then(|end| {
            if let TimeAttribute::End(clock) = input.role(end) { Some((input.place_of(end)?, clock)) } else { None }
        });
        let time = if let [only] = order
            && let TimeAttribute::Time(clock) = input.role(&only.expr)
        {
            Some((clock, only.asc))
        } else {
            None
        };
        // Rows arrive in the order of processing time, so that order needs no sort key.
        let compared = if matches!(time, Some((TimeDomain::Processing(_), _))) { &[] } else { order };
        let later_wins = ties != Ties::AsInFlink
            || matches!(time, Some((TimeDomain::Processing(_), false)))
            || limit == 1 && matches!(time, Some((_, false)));
        let (retracts, mini_batch, is_windowed) = (input.is_updating, self.options.mini_batch, window.is_some());
        let (keys_of, order_of, rows) =
            (KeyEncoder::new(keys, &input.schema)?, ordering(compared, &input.schema)?, RowCodec::of(&input.schema)?);
        let layout = format!(
            "top {limit} {retracts} by {} in {}: {}",
            types(&keys_of.codec.types),
            types(&order_of.codec.types),
            types(&rows.types)
        );
        let name = format!(
            "{}{}",
            if is_windowed { "Window" } else { "" },
            if limit == 1 && time.is_some() { "Deduplicate" } else { "TopN" }
        );
        let batching = if is_windowed {
            ""
        } else if mini_batch {
            ", mini-batch=on"
        } else {
            ", mini-batch=off"
        };
        let line = format!("{name}: {limit} by [{}] in the order [{}]{batching}", listed(keys), listed(order));
        let is_updating = !is_windowed && (retracts || later_wins || !compared.is_empty());
        let key = keys
            .iter()
            .map(|key| input.place_of(key))
            .chain((limit > 1).then_some(is_ranked.then_some(input.roles.len())))
            .collect();
        // A row held for a window is late by its own time. A row that may be replaced keeps its time as a version time.
        let stays = |role: &TimeAttribute| {
            if is_windowed {
                matches!(role, TimeAttribute::Start | TimeAttribute::End(_))
            } else {
                matches!(role, TimeAttribute::Time(_)) && (limit == 1 || !is_updating)
            }
        };
        let roles = input
            .roles
            .iter()
            .map(|role| if stays(role) { role.clone() } else { TimeAttribute::None })
            .chain([TimeAttribute::None])
            .collect();
        let operator = TopN {
            keys: keys_of,
            order: order_of,
            rows,
            limit,
            later_wins,
            retracts,
            replaces: ties == Ties::LaterReplaces,
            is_ranked,
            mini_batch: mini_batch || is_windowed,
            window,
        };
        Ok(PlannedStream { is_updating, key, roles, ..self.keyed(operator, vec![input], line, layout, !is_windowed)? })
    }

    /// Like [`Self::top_n`], but without the rank column.
    fn first_rows(
        &mut self,
        input: PlannedStream,
        keys: &[Expr],
        order: &[Sort],
        limit: usize,
        ties: Ties,
    ) -> Result<PlannedStream> {
        let schema = input.schema.clone();
        let columns: Vec<_> = schema.columns().into_iter().map(Expr::Column).collect();
        let stream = self.top_n(input, keys, order, (limit, false), ties)?;
        self.project(PlannedStream { schema, ..stream }, &columns)
    }

    /// Drops the changes that leave a key as it is, so that a duplicate change has no effect.
    pub(super) fn without_repeats(&mut self, input: PlannedStream, key: &[Expr]) -> Result<PlannedStream> {
        self.first_rows(input, key, &[], 1, Ties::LaterReplaces)
    }

    /// Turns the stream into upserts: the last change to each value of the sink's `key` is what the sink must hold.
    pub(super) fn materialize(&mut self, input: PlannedStream, key: &[String]) -> Result<PlannedStream> {
        let keys: Vec<_> = key.iter().map(logical::ident).collect();
        match &input.key {
            Some(own)
                if own.iter().all(|place| keys.iter().any(|key| input.place_of(key) == Some(*place)))
                    && (!input.is_unsteady || own.len() == keys.len()) =>
            {
                Ok(input)
            }
            _ => self.first_rows(input, &keys, &[], 1, Ties::LaterWins),
        }
    }

    pub(super) fn sort(&mut self, sort: &logical::Sort) -> Result<PlannedStream> {
        let limit = sort.fetch.ok_or_else(|| refused("ORDER BY with no LIMIT"))?;
        let input = self.plan(&sort.input, None)?;
        self.first_rows(input, &[], &sort.expr, limit.max(1), Ties::AsInFlink)
    }

    pub(super) fn limit(&mut self, limit: &Limit) -> Result<PlannedStream> {
        let (rows, input) = (fetch(limit)?, self.plan(&limit.input, None)?);
        match rows {
            Some(rows) if !matches!(limit.input.as_ref(), LogicalPlan::Sort(sort) if sort.fetch == Some(rows)) => {
                self.first_rows(input, &[], &[], rows.max(1), Ties::AsInFlink)
            }
            _ => Ok(input),
        }
    }

    pub(super) fn analytic(&mut self, window: &logical::Window) -> Result<PlannedStream> {
        let (rank, input) = (self.rank.take(), self.plan(&window.input, None)?);
        let calls: Vec<_> = window.window_expr.iter().filter_map(function).collect();
        let first = &calls.first().ok_or_else(|| refused("this OVER"))?.params;
        if let Some(rank) = rank {
            return self.top_n(input, &first.partition_by, &first.order_by, rank, Ties::AsInFlink);
        }
        let (mut aggregates, mut lags) = (Vec::new(), Vec::new());
        for WindowFunction { fun, params } in calls.iter().copied() {
            match (fun, &params.args[..]) {
                _ if (&params.partition_by, &params.order_by, &params.window_frame)
                    != (&first.partition_by, &first.order_by, &first.window_frame) =>
                {
                    return Err(refused("OVER with several frames"));
                }
                (WindowFunctionDefinition::AggregateUDF(it), args) => aggregates.push(AggregateFunction::new_udf(
                    it.clone(),
                    args.into(),
                    params.distinct,
                    params.filter.clone(),
                    Vec::new(),
                    params.null_treatment,
                )),
                (_, [value, back @ ..]) if fun.name() == "lag" && back.len() < 2 && params.null_treatment.is_none() => {
                    let back = back
                        .first()
                        .map_or(Ok(Some(1.into())), constant)?
                        .filter(|it| !it.to_string().starts_with('-'));
                    lags.push((
                        compile(value, &input.schema)?,
                        back.as_ref().and_then(whole).ok_or_else(|| refused("this form of LAG"))?,
                    ));
                }
                _ if fun.name() == "row_number" => {
                    return Err(refused("ROW_NUMBER with no condition that it is at most some number"));
                }
                _ => return Err(refused(format!("this use of {} with OVER", fun.name().to_uppercase()))),
            }
        }
        if !aggregates.is_empty() && !lags.is_empty() {
            return Err(refused("LAG beside an aggregate with the same OVER"));
        }
        input.check_inserts("OVER")?;
        let time = match &first.order_by[..] {
            [Sort { expr, asc: true, .. }] if let TimeAttribute::Time(TimeDomain::Processing(_)) = input.role(expr) => {
                None
            }
            [Sort { expr, asc: true, .. }]
                if let (TimeAttribute::Time(TimeDomain::Event), Some(place)) =
                    (input.role(expr), input.place_of(expr)) =>
            {
                input.check_millis(place, "OVER").map(|()| Some(place))?
            }
            _ => return Err(lacking("OVER in descending order, or in an order")),
        };
        let frame = match (first.window_frame.units, &first.window_frame.start_bound, &first.window_frame.end_bound) {
            _ if let Some(most) = lags.iter().map(|(_, back)| *back).max() => OverFrame::Rows(Some(most)),
            (WindowFrameUnits::Rows, WindowFrameBound::Preceding(rows), WindowFrameBound::CurrentRow) => {
                OverFrame::Rows(whole(rows))
            }
            (WindowFrameUnits::Range, WindowFrameBound::Preceding(range), WindowFrameBound::CurrentRow)
                if range.is_null() =>
            {
                OverFrame::Range(None)
            }
            (WindowFrameUnits::Range, WindowFrameBound::Preceding(range), WindowFrameBound::CurrentRow)
                if let Some((0, length)) = scalar_interval(range) =>
            {
                OverFrame::Range(Some((length / MILLISECOND) as i64))
            }
            _ => return Err(refused(format!("OVER with {}", first.window_frame))),
        };
        let mut measured = DecomposedAggregates::new(
            &aggregates,
            &input.schema,
            !matches!(frame, OverFrame::Rows(None) | OverFrame::Range(None)),
        )?;
        let (keys, rows) = (KeyEncoder::new(&first.partition_by, &input.schema)?, RowCodec::of(&input.schema)?);
        let layout =
            format!("over {frame:?} by {}: {}; {}", types(&keys.codec.types), types(&rows.types), measured.layout());
        let schema = measured.after(input.schema.iter().map(|(own, field)| (own.cloned(), field.clone())))?;
        let columns: Vec<_> = input
            .schema
            .columns()
            .into_iter()
            .map(Expr::Column)
            .chain(std::mem::take(&mut measured.finished))
            .collect();
        let kept = input
            .roles
            .iter()
            .map(|role| if matches!(role, TimeAttribute::Time(_)) { role.clone() } else { TimeAttribute::None });
        let roles = kept.chain(vec![TimeAttribute::None; measured.columns.len() + lags.len()]).collect();
        let (is_lag, operator) =
            (!lags.is_empty(), OverAggregate { keys, rows, time, frame, calls: measured.calls, lags });
        let stream = PlannedStream {
            schema,
            roles,
            ..self.keyed(operator, vec![input], format!("Over: {}", listed(&window.window_expr)), layout, true)?
        };
        if is_lag { Ok(stream) } else { self.project(stream, &columns) }
    }
}
