//! View matching: rewrites a query's shape in terms of a slice layout, or names what the slices lack.
//!
//! A key stands for the expression that it was computed from. The slice's start stands for the time, in any expression
//! that is constant within a slice. A range on the time needs neither: `coverage` takes the slices that lie wholly in
//! it, and reads its ragged ends from the base table.

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{Expr, ExprSchemable, Operator};
use hopgate_aggregates::{Algebra, Finisher, PartialAggregate, algebra_of, decompose_aggregate};
use hopgate_exec::{Window, WindowSpec, select_times};
use hopgate_sql::{Steadiness, steadiness};
use hopgate_types::time::{Grid, Nanos, TimeRanges};
use hopgate_types::without_marks;

use super::decision::{Decision, Reason, Refusal, decline, shown};
use super::implication::implied;
use crate::definition::{
    JoinedRelation, QueryShape, SLICES, SliceColumns, SliceLayout, column, is_marker, is_of_input, reads_only_the_row,
};

/// The time that a query asks for.
#[derive(Debug, Clone)]
pub(crate) struct RequestedTimes {
    /// The times of the rows that can count.
    pub(crate) times: TimeRanges,
    /// The slices line up with the query's time buckets only from this time on, as a zone's older offsets may not.
    pub(crate) valid_from: Nanos,
}

/// A query rewritten so that its expressions read the slices' columns.
#[derive(Debug, Clone)]
pub(crate) struct Match {
    pub(crate) asked: RequestedTimes,
    pub(crate) slice_filter: Vec<Expr>,
    /// The columns that everything after the slice filter reads.
    pub(crate) columns: SliceColumns,
    pub(crate) window: Option<(WindowSpec, Expr)>,
    /// Nothing but the window reads the slices' start.
    pub(crate) start_is_for_window: bool,
    pub(crate) joins: Vec<JoinedRelation>,
    pub(crate) late_filter: Vec<Expr>,
    pub(crate) groups: Vec<Expr>,
    /// For each aggregate of the query: the merges of its partial aggregates, and the final step after them.
    pub(crate) aggregates: Vec<(Vec<Expr>, Option<Finisher>)>,
}

impl Match {
    pub(crate) fn new(shape: &QueryShape, slices: &SliceLayout) -> Result<Self, Refusal> {
        let mut matcher = ViewMatcher { shape, slices, columns: SliceColumns::default(), valid_from: -TimeRanges::END };
        let (mut times, slice_filter) = matcher.row_filter()?;
        matcher.columns = SliceColumns::default();

        let late_filter = shape.late_filter.iter().map(|it| matcher.restate(it, Reason::FilterNotCovered, None));
        let late_filter = late_filter.collect::<Result<_, _>>()?;
        let groups =
            shape.groups.iter().map(|it| matcher.restate(it, Reason::MissingKey, None)).collect::<Result<_, _>>()?;
        let mut joins = shape.joins.clone();
        for JoinedRelation { name, on, .. } in &mut joins {
            let Some(on) = on else { continue };
            *on = matcher.restate(on, Reason::MissingKey, None).map_err(|refusal| match refusal {
                Refusal::Declined(it) => {
                    let detail = format!("It does not have the query's join to \"{name}\". {}", it.detail);
                    Decision { detail, ..it }.into()
                }
                broken => broken,
            })?;
        }
        let aggregates = shape.aggregates.iter().map(|it| matcher.aggregate(it)).collect::<Result<_, _>>()?;
        let (mut window, start_is_for_window) = (shape.window.clone(), !matcher.columns.start);
        if let Some((spec, time_column)) = &mut window {
            if let Some(cut) = &slices.cut {
                let needed = Window::times_passing(*spec, &shape.late_filter);
                times = times.intersect(&cut.under(needed, time_column, shape.input.schema())?);
            }
            *time_column = matcher.restate(time_column, Reason::MissingKey, Some(spec.grid()))?;
        }
        let ViewMatcher { columns, valid_from, .. } = matcher;
        Ok(Self {
            asked: RequestedTimes { times, valid_from },
            slice_filter,
            columns,
            window,
            start_is_for_window,
            joins,
            late_filter,
            groups,
            aggregates,
        })
    }
}

struct ViewMatcher<'a> {
    shape: &'a QueryShape,
    slices: &'a SliceLayout,
    columns: SliceColumns,
    valid_from: Nanos,
}

impl ViewMatcher<'_> {
    /// The times that the query asks for, and the conditions that slices must pass.
    fn row_filter(&mut self) -> Result<(TimeRanges, Vec<Expr>), Refusal> {
        let selection =
            |condition| self.slices.cut.as_ref().map(|cut| (select_times([condition], &cut.time, cut.unit), cut.grid));
        let (mut times, mut on_slices) = (TimeRanges::all(), Vec::new());
        for condition in &self.shape.row_filter {
            match selection(condition) {
                Some((selection, _)) if selection.exact => times = times.intersect(&selection.times),
                inexact => {
                    if let Some((selection, grid)) = inexact {
                        times = times.intersect(&selection.times.grown_to(grid));
                    }
                    on_slices.push(condition);
                }
            }
        }
        for own in &self.slices.filter {
            let holds_times = selection(own).is_some_and(|(own, _)| own.exact && times.without(&own.times).is_empty());
            if !holds_times && !implied(&self.shape.row_filter, own) {
                return decline(
                    Reason::FilterNotCovered,
                    format!("It holds only rows with {}, and the query may need others.", shown(own)),
                );
            }
        }
        on_slices.retain(|condition| !implied(&self.slices.filter, condition));
        let restated = on_slices.into_iter().map(|condition| self.restate(condition, Reason::FilterNotCovered, None));
        Ok((times, restated.collect::<Result<_, _>>()?))
    }

    /// Rewrites `expr` over the slices' columns, or declines with `lacking`. With `edges`, the result need only fall in
    /// the same cell of that grid as `expr`.
    fn restate(&mut self, expr: &Expr, lacking: Reason, edges: Option<Grid>) -> Result<Expr, Refusal> {
        let schema = self.shape.input.schema();
        let keyed = expr.clone().transform_down(|part| {
            if let Some(index) = self.slices.keys.iter().position(|key| *key == part) {
                self.columns.keys.insert(index);
                return Ok(Transformed::new(column(SliceLayout::key_name(index)), true, TreeNodeRecursion::Jump));
            }
            match &self.slices.cut {
                _ if self.tells_zeros_apart(&part) => Ok(Transformed::new(part, false, TreeNodeRecursion::Jump)),
                Some(cut) if cut.splits_between_slices(&part) => {
                    self.columns.start = true;
                    Ok(Transformed::new(cut.at_start(part, schema)?, true, TreeNodeRecursion::Jump))
                }
                _ => Ok(Transformed::no(part)),
            }
        })?;
        let mut restated = keyed.data;
        if let Some(cut) = &self.slices.cut {
            match edges.map_or_else(
                || steadiness(&restated, &cut.time),
                |edges| Steadiness::through(&restated, edges, &cut.time),
            ) {
                Steadiness::Within { grid, from }
                    if cut.grid.refines(grid) || Grid::new(hopgate_types::time::tick(cut.unit), 0) == cut.grid =>
                {
                    restated = cut.at_start(restated, schema)?;
                    self.columns.start = true;
                    self.valid_from = self.valid_from.max(from);
                }
                Steadiness::Within { grid, .. } => {
                    let detail =
                        format!("The query has edges every {grid}, which cut through its slices of {}.", cut.grid);
                    return decline(Reason::WindowMisaligned, detail);
                }
                Steadiness::Independent | Steadiness::Unsteady => {}
            }
        }
        let is_restated =
            |it: &&datafusion::common::Column| it.relation.as_ref().is_some_and(|relation| relation.table() == SLICES);
        match restated.column_refs().into_iter().filter(|it| is_of_input(it) && !is_restated(it)).min() {
            None => Ok(restated.clone()),
            Some(missing) => {
                let verb = if lacking == Reason::FilterNotCovered { "filters on" } else { "needs" };
                let keys: Vec<_> = self.slices.keys.iter().filter(|it| !is_marker(it)).map(shown).collect();
                let keys = if keys.is_empty() {
                    "It has no keys.".into()
                } else {
                    format!("Its keys are {}.", keys.join(", "))
                };
                decline(
                    lacking,
                    format!("The query {verb} {}, which the slices do not keep. {keys}", without_marks(&missing.name)),
                )
            }
        }
    }

    /// 0 and -0 are one key, so a key cannot stand under an operation that treats them differently.
    fn tells_zeros_apart(&self, expr: &Expr) -> bool {
        let operand = match expr {
            Expr::Cast(it) if it.field.data_type().is_string() => &*it.expr,
            Expr::TryCast(it) if it.field.data_type().is_string() => &it.expr,
            Expr::BinaryExpr(it) if it.op == Operator::Divide => &it.right,
            // Few functions tell the zeros apart, but a list of them would go stale, so the safe ones are listed.
            Expr::ScalarFunction(it) if !matches!(it.name(), "coalesce" | "canonical" | "abs") => expr,
            _ => return false,
        };
        let is_float = |part: &Expr| part.get_type(self.shape.input.schema()).is_ok_and(|it| it.is_floating());
        operand.exists(|part| Ok(self.slices.keys.contains(part) && is_float(part))).unwrap_or(true)
    }

    fn aggregate(&mut self, aggregate: &AggregateFunction) -> Result<(Vec<Expr>, Option<Finisher>), Refusal> {
        let call = Expr::AggregateFunction(aggregate.clone());
        let mut unfiltered = aggregate.clone();
        unfiltered.params.filter = None;
        if reads_only_the_row(&Expr::AggregateFunction(unfiltered.clone()))
            && let Some(parts) = decompose_aggregate(&unfiltered, self.shape.input.schema())?
        {
            let filter = aggregate.params.filter.as_deref();
            let merges = parts.partials.iter().map(|partial| self.merge(partial, filter));
            if let Some(merges) = merges.collect::<Option<_>>() {
                return Ok((merges, Some(parts.finish)));
            }
        }
        // An aggregate that ignores duplicates can be computed from the keys themselves.
        let ignores_repeats = match algebra_of(aggregate) {
            Algebra::Idempotent(_) => true,
            Algebra::Additive { .. }
            | Algebra::Holistic(_)
            | Algebra::FirstRow
            | Algebra::LastRow
            | Algebra::Indivisible => aggregate.params.distinct,
        };
        match ignores_repeats.then(|| self.restate(&call, Reason::MissingAggregate, None)) {
            Some(Ok(restated)) => Ok((vec![restated], None)),
            _ => {
                let joined = self
                    .shape
                    .joins
                    .iter()
                    .find(|it| call.column_refs().iter().any(|column| it.plan.schema().has_column(column)));
                let cause = joined.map(|it| format!(", since it does not have the query's join to \"{}\"", it.name));
                decline(
                    Reason::MissingAggregate,
                    format!("It does not store {}{}.", shown(&call), cause.unwrap_or_default()),
                )
            }
        }
    }

    /// The expression that merges a stored partial aggregate. It must be stored with the same FILTER, or with none if
    /// the filter can be evaluated on the slices' columns.
    fn merge(&mut self, partial: &PartialAggregate, filter: Option<&Expr>) -> Option<Expr> {
        let stored = |wanted: &PartialAggregate| self.slices.partials.iter().position(|it| it == wanted);
        let (index, filter) = match stored(&partial.filtered(filter)) {
            Some(index) => (index, None),
            None => (stored(partial)?, Some(self.restate(filter?, Reason::MissingAggregate, None).ok()?)),
        };
        self.columns.partials.insert(index);
        Some(partial.merge_last(column(self.slices.partial_name(index)), filter))
    }
}
