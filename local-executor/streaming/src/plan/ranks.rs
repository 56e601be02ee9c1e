//! Plans the operators that order rows: a rank under a filter, ORDER BY with LIMIT, and LIMIT.

use std::collections::HashSet;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr as logical;
use datafusion::logical_expr::expr::{Sort, WindowFunction};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, FetchType, Filter, Limit, LogicalPlan, Operator, SkipType};
use hopgate_exec::{KeyEncoder, RowCodec};
use hopgate_types::Result;

use super::roles::TimeAttribute;
use super::{PlannedStream, StreamPlanner, inline, listed, ordering, refused, see_through, types};
use crate::operators::{RankFunction, TimeDomain, TopN};

fn uncast(expr: &Expr) -> &Expr {
    match expr {
        Expr::Cast(cast) => uncast(&cast.expr),
        other => other,
    }
}

pub(super) fn whole(value: &ScalarValue) -> Option<usize> {
    match value.cast_to(&DataType::Float64).ok()? {
        ScalarValue::Float64(Some(number)) => Some(number.ceil().max(0.0) as usize),
        _ => None,
    }
}

pub(super) fn function(expr: &Expr) -> Option<&WindowFunction> {
    match expr {
        Expr::Alias(alias) => function(&alias.expr),
        Expr::WindowFunction(call) => Some(call),
        _ => None,
    }
}

/// Which of each key's rows a Top-N keeps.
#[derive(Clone, Copy)]
pub(super) struct RankBound {
    pub(super) function: RankFunction,
    pub(super) limit: usize,
    /// Whether the ranks are read.
    is_ranked: bool,
}

/// The bound, if a filter keeps the first rows by a rank below it.
pub(super) fn bound(filter: &Filter, read: Option<&HashSet<&Column>>) -> Option<RankBound> {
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
    let function = match function(only)?.fun.name() {
        "row_number" => RankFunction::RowNumber,
        "rank" => RankFunction::Rank,
        "dense_rank" => RankFunction::DenseRank,
        _ => return None,
    };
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
    Some(RankBound {
        function,
        limit: most.max(1),
        is_ranked: others.chain(&shown).any(|it| it.column_refs().contains(&number)),
    })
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
        RankBound { function, limit, is_ranked }: RankBound,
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
        let function = if compared.is_empty() { RankFunction::RowNumber } else { function };
        let is_single = limit == 1 && function == RankFunction::RowNumber;
        let later_wins = ties != Ties::AsInFlink
            || matches!(time, Some((TimeDomain::Processing(_), false)))
            || is_single && matches!(time, Some((_, false)));
        let (retracts, mini_batch, is_windowed) = (input.is_updating, self.options.mini_batch, window.is_some());
        let (keys_of, order_of, rows) =
            (KeyEncoder::new(keys, &input.schema)?, ordering(compared, &input.schema)?, RowCodec::of(&input.schema)?);
        let with_ties = match function {
            RankFunction::RowNumber => "",
            RankFunction::Rank => " ranks",
            RankFunction::DenseRank => " dense ranks",
        };
        let layout = format!(
            "top {limit}{with_ties} {retracts} by {} in {}: {}",
            types(&keys_of.codec.types),
            types(&order_of.codec.types),
            types(&rows.types)
        );
        let name = format!(
            "{}{}",
            if is_windowed { "Window" } else { "" },
            if is_single && time.is_some() { "Deduplicate" } else { "TopN" }
        );
        let batching = if is_windowed {
            ""
        } else if mini_batch {
            ", mini-batch=on"
        } else {
            ", mini-batch=off"
        };
        let line =
            format!("{name}: {limit}{with_ties} by [{}] in the order [{}]{batching}", listed(keys), listed(order));
        let is_updating = !is_windowed && (retracts || later_wins || !compared.is_empty());
        let number = (is_ranked && function == RankFunction::RowNumber).then_some(input.roles.len());
        let key = keys.iter().map(|key| input.place_of(key)).chain((!is_single).then_some(number)).collect();
        // A row held for a window is late by its own time. A row that may be replaced keeps its time as a version time.
        let stays = |role: &TimeAttribute| {
            if is_windowed {
                matches!(role, TimeAttribute::Start | TimeAttribute::End(_))
            } else {
                matches!(role, TimeAttribute::Time(_)) && (is_single || !is_updating)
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
            function,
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
        let stream = self.top_n(
            input,
            keys,
            order,
            RankBound { function: RankFunction::RowNumber, limit, is_ranked: false },
            ties,
        )?;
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
        let is_by_event_time = matches!(&first.order_by[..], [Sort { expr, asc: true, .. }] if input.role(expr) == TimeAttribute::Time(TimeDomain::Event));
        match rank {
            // The first rows by event time can be emitted at once and replaced, or once and for all when the watermark
            // passes.
            Some(RankBound { function: RankFunction::RowNumber, .. })
                if self.awaits_first_rows && is_by_event_time && !input.is_updating =>
            {
                self.over(input, window)
            }
            Some(rank) => self.top_n(input, &first.partition_by, &first.order_by, rank, Ties::AsInFlink),
            None => self.over(input, window),
        }
    }
}
