//! View matching: rewrites a query's shape in terms of a slice layout, or names what the slices lack.
//!
//! A key stands for the expression that it was computed from. The slice's start stands for the time, in any expression
//! that is constant within a slice. A range on the time needs neither: `coverage` takes the slices that lie wholly in
//! it, and reads its ragged ends from the base table.
//!
//! Any other comparison of the time is a *test*, which becomes one more key. A stored slice gets that key from its
//! start, and a slice within which the test changes is read from the base table.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{Expr, ExprSchemable, Operator, cast, lit};
use hopgate_aggregates::{Algebra, Finisher, algebra_of, decompose_aggregate};
use hopgate_exec::pipeline::{bind, has_parameter};
use hopgate_exec::{EpochSource, Window, WindowSpec};
use hopgate_sql::{Steadiness, steadiness};
use hopgate_types::time::{Grid, MILLISECOND, Nanos, TimeRanges, tick};
use hopgate_types::without_marks;

use super::decision::{Decision, Reason, Refusal, decline, shown};
use super::implication::implied;
use super::requested_times::{OpenTimes, RequestedTimes};
use super::stored_view::StoredView;
use crate::definition::{
    JoinedRelation, NumberBucket, Padding, QueryShape, SLICES, START, SliceColumns, SliceLayout, TimeSlicing, column,
    is_marker, is_null_on_nulls, is_of_input, replace_columns, replaced,
};

/// A query rewritten so that its expressions read the slices' columns.
#[derive(Debug, Clone)]
pub(crate) struct Match {
    /// The layout that was matched, with the tests as its last keys.
    pub(crate) slices: SliceLayout,
    pub(crate) tests: Vec<Expr>,
    pub(crate) asked: RequestedTimes,
    /// What narrows `asked` once the parameters have values.
    pub(crate) open: OpenTimes,
    /// The conditions that the rows of the tail and of the base table must pass, besides being of the asked times.
    pub(crate) row_filter: Vec<Expr>,
    /// The conditions on the stored slices, and the value of each of `columns` in those.
    pub(crate) stored: StoredView,
    /// The columns that everything after the slice filter reads.
    pub(crate) columns: SliceColumns,
    pub(crate) window: Option<(WindowSpec, Expr)>,
    /// Nothing but the window reads the slices' start.
    pub(crate) start_is_for_window: bool,
    pub(crate) padding: Option<Padding>,
    pub(crate) joins: Vec<JoinedRelation>,
    pub(crate) late_filter: Vec<Expr>,
    pub(crate) groups: Vec<Expr>,
    /// For each aggregate of the query: the merges of its partial aggregates, and the final step after them.
    pub(crate) aggregates: Vec<(Vec<Expr>, Option<Finisher>)>,
}

impl Match {
    /// If the shape has parameters, `sample` holds one statement's values.
    pub(crate) fn new(shape: &QueryShape, slices: &SliceLayout, sample: &[ScalarValue]) -> Result<Self, Refusal> {
        let mut matcher = ViewMatcher::new(shape, slices, sample)?;
        let FilterParts { mut times, ranges, row_filter, on_slices } = matcher.row_filter()?;
        matcher.used.columns = SliceColumns::default();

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
        let (mut window, start_is_for_window) = (shape.window.clone(), !matcher.used.columns.start);
        if let Some((spec, time_column)) = &mut window {
            if let Some(cut) = &matcher.slices.cut {
                let needed = Window::times_passing(*spec, &shape.late_filter);
                times = times.intersect(&cut.under(needed, time_column, shape.input.schema())?);
            }
            *time_column = matcher.restate(time_column, Reason::MissingKey, Some(spec.grid()))?;
        }

        let mut layout = matcher.slices.clone();
        layout.keys.extend(matcher.used.tests.iter().cloned());
        let values = layout.names(&matcher.used.columns).into_iter().map(column);
        let stored = matcher.stored_view(on_slices, values.collect())?;
        let (asked, open) = matcher.requested(times, ranges, &row_filter);
        let UsedSlices { columns, tests, .. } = matcher.used;
        Ok(Self {
            slices: layout,
            tests,
            asked,
            open,
            row_filter,
            stored,
            columns,
            window,
            start_is_for_window,
            padding: shape.padding.clone(),
            joins,
            late_filter,
            groups,
            aggregates,
        })
    }
}

/// A shape's row filter, divided by what takes care of each condition.
pub(super) struct FilterParts {
    pub(super) times: TimeRanges,
    /// The conditions that select a range of time which depends on a parameter.
    pub(super) ranges: Vec<Expr>,
    /// All others, and what is left of those for the slices to pass.
    pub(super) row_filter: Vec<Expr>,
    pub(super) on_slices: Vec<Expr>,
}

/// What the expressions so far need of the slices.
#[derive(Clone)]
pub(super) struct UsedSlices {
    pub(super) columns: SliceColumns,
    pub(super) tests: Vec<Expr>,
    pub(super) valid_from: Nanos,
}

pub(super) struct ViewMatcher<'a> {
    pub(super) shape: &'a QueryShape,
    /// The columns of the shape's input and of its joined relations.
    pub(super) schema: DFSchema,
    pub(super) slices: SliceLayout,
    sample: &'a [ScalarValue],
    pub(super) used: UsedSlices,
}

impl<'a> ViewMatcher<'a> {
    pub(super) fn new(shape: &'a QueryShape, slices: &SliceLayout, sample: &'a [ScalarValue]) -> Result<Self, Refusal> {
        let mut slices = slices.clone();
        slices.cut = slices.cut.or_else(|| TimeSlicing::by_key(&slices.keys, shape.input.schema()));
        let used = UsedSlices { columns: SliceColumns::default(), tests: Vec::new(), valid_from: -TimeRanges::END };
        Ok(Self { shape, schema: shape.schema()?, slices, sample, used })
    }

    /// `expr` with the sample's values.
    fn sampled(&self, expr: &Expr) -> Expr {
        let bound = has_parameter(expr).then(|| bind(expr, &self.schema, self.sample).ok()).flatten();
        bound.unwrap_or_else(|| expr.clone())
    }

    pub(super) fn row_filter(&mut self) -> Result<FilterParts, Refusal> {
        let (conditions, cut) = (&self.shape.row_filter, self.slices.cut.clone());
        let (mut times, mut ranges, mut row_filter, mut on_slices) =
            (TimeRanges::all(), Vec::new(), Vec::new(), Vec::new());
        let sampled: Vec<_> = conditions.iter().map(|it| self.sampled(it)).collect();
        let are_ranges = cut.as_ref().map_or_else(|| vec![false; sampled.len()], |cut| cut.ranges_among(&sampled));
        let is_open = conditions.iter().zip(&are_ranges).any(|(it, is_range)| *is_range && has_parameter(it));
        let mut fixed = Vec::new();
        for (condition, is_range) in conditions.iter().zip(are_ranges) {
            match &cut {
                Some(cut) if is_range && is_open && !cut.select([condition]).exact => {
                    ranges.push(condition.clone());
                    continue;
                }
                Some(_) if is_range => fixed.push(condition),
                _ => {
                    cut.iter()
                        .for_each(|cut| times = times.intersect(&cut.select([condition]).times.grown_to(cut.grid)));
                    on_slices.push(condition);
                }
            }
            row_filter.push(condition.clone());
        }
        cut.iter().for_each(|cut| times = times.intersect(&cut.select(fixed.iter().copied()).times));
        for own in &self.slices.filter {
            let selection = cut.as_ref().map(|cut| cut.select([own]));
            let holds_times = selection.is_some_and(|own| own.exact && times.without(&own.times).is_empty());
            if !holds_times && !implied(conditions, own) {
                return decline(
                    Reason::FilterNotCovered,
                    format!("It holds only rows with {}, and the query may need others.", shown(own)),
                );
            }
        }
        on_slices.retain(|condition| !implied(&self.slices.filter, condition));
        let restated = on_slices.into_iter().map(|it| self.restate_on(it, Reason::FilterNotCovered, None, false));
        Ok(FilterParts { times, ranges, row_filter, on_slices: restated.collect::<Result<_, _>>()? })
    }

    /// The asked times as far as they are known, and the conditions that wait for values.
    pub(super) fn requested(
        &self,
        times: TimeRanges,
        ranges: Vec<Expr>,
        row_filter: &[Expr],
    ) -> (RequestedTimes, OpenTimes) {
        let (tests, fixed): (Vec<_>, Vec<_>) = self.used.tests.iter().cloned().partition(has_parameter);
        let cut = self.slices.cut.as_ref();
        let edges = fixed.iter().filter_map(|test| cut?.edges_of(test)).flatten().collect();
        let narrowing = row_filter.iter().filter(|it| has_parameter(it)).cloned().collect();
        let asked =
            RequestedTimes { times, valid_from: self.used.valid_from, cells: cut.map(TimeSlicing::cells), edges };
        (asked, OpenTimes { ranges, narrowing, tests })
    }

    /// Puts each test's value at the start of a slice in the place of its key.
    pub(super) fn stored_view(&self, filter: Vec<Expr>, values: Vec<Expr>) -> Result<StoredView, Refusal> {
        let mut tests = Vec::new();
        for (index, (test, cut)) in self.used.tests.iter().zip(self.slices.cut.iter().cycle()).enumerate() {
            tests.push((SliceLayout::key_name(self.slices.keys.len() + index), self.at_start(cut, test.clone())?));
        }
        let value_of = |column: &Column| tests.iter().find(|(name, _)| *name == column.name).map(|it| it.1.clone());
        let stored =
            |exprs: Vec<Expr>| exprs.into_iter().map(|it| replace_columns(it, value_of)).collect::<Result<_, _>>();
        Ok(StoredView { filter: stored(filter)?, values: stored(values)?, cut: self.slices.cut.clone() })
    }

    /// Also replaces the epoch that the time is computed from.
    fn at_start(&self, cut: &TimeSlicing, expr: Expr) -> hopgate_types::Result<Expr> {
        let expr = cut.at_start(expr, &self.schema)?;
        let Some(EpochSource { number, tick, .. }) = EpochSource::of(&cut.time) else { return Ok(expr) };
        let count = cast(column(START), DataType::Int64) / lit((tick / MILLISECOND) as i64);
        replaced(expr, number, &cast(count, number.get_type(&self.schema)?))
    }

    fn use_start(&mut self, cut: &TimeSlicing) {
        match cut.key {
            Some((key, _)) => _ = self.used.columns.keys.insert(key),
            None => self.used.columns.start = true,
        }
    }

    /// Whether `expr` is a bucket of the time's number that is made of whole slices. If so, from which time on.
    fn holds_slices(cut: &TimeSlicing, expr: &Expr) -> Option<Nanos> {
        let bucket = NumberBucket::of(expr)?;
        match EpochSource::of(&cut.time) {
            _ if cut.key.is_some() && *bucket.number == cut.time => {
                cut.grid.refines(Grid::new(bucket.width.into(), 0)).then_some(-TimeRanges::END)
            }
            Some(source) if source.number == bucket.number && !source.has_gaps => {
                let length = Nanos::from(bucket.width) * source.tick;
                (cut.grid.refines(Grid::new(length, 0)) && length % source.grain == 0).then_some(source.grain)
            }
            _ => None,
        }
    }

    /// Rewrites `expr` over the slices' columns, or declines with `lacking`. With `edges`, the result need only fall in
    /// the same cell of that grid as `expr`.
    pub(super) fn restate(&mut self, expr: &Expr, lacking: Reason, edges: Option<Grid>) -> Result<Expr, Refusal> {
        self.restate_on(expr, lacking, edges, self.shape.padding.is_some())
    }

    /// With `is_padded` the result must also hold where a left join has made all columns NULL.
    fn restate_on(
        &mut self,
        expr: &Expr,
        lacking: Reason,
        edges: Option<Grid>,
        is_padded: bool,
    ) -> Result<Expr, Refusal> {
        let stays_null = |this: &Self, expr: &Expr| !is_padded || is_null_on_nulls(&this.sampled(expr), &this.schema);
        let cut = self.slices.cut.clone().filter(|cut| stays_null(self, &cut.time));
        let done = |part: Expr| Ok(Transformed::new(part, true, TreeNodeRecursion::Jump));
        let keyed = expr.clone().transform_down(|part| {
            if let Some(index) = self.slices.keys.iter().position(|key| *key == part && stays_null(self, key)) {
                self.used.columns.keys.insert(index);
                return done(column(SliceLayout::key_name(index)));
            } else if self.tells_zeros_apart(&part) {
                return done(part);
            }
            let Some(cut) = &cut else { return Ok(Transformed::no(part)) };
            if let Some(from) = Self::holds_slices(cut, &part) {
                self.used.valid_from = self.used.valid_from.max(from);
                self.use_start(cut);
                return done(self.at_start(cut, part)?);
            }
            let is_comparison = matches!(part, Expr::BinaryExpr(_) | Expr::IsNull(_) | Expr::IsNotNull(_));
            let Some(changes) = is_comparison.then(|| cut.edges_of(&self.sampled(&part))).flatten() else {
                return Ok(Transformed::no(part));
            };
            if !has_parameter(&part) && cut.cells().whole(&TimeRanges::all(), &changes).is_all() {
                self.use_start(cut);
                return done(self.at_start(cut, part)?);
            } else if matches!(steadiness(&part, &cut.time), Steadiness::Within { grid, .. } if cut.grid.refines(grid))
                || !stays_null(self, &part)
            {
                return Ok(Transformed::no(part));
            }
            let index = self.used.tests.iter().position(|test| *test == part).unwrap_or_else(|| {
                self.used.tests.push(part);
                self.used.tests.len() - 1
            });
            self.used.columns.keys.insert(self.slices.keys.len() + index);
            done(column(SliceLayout::key_name(self.slices.keys.len() + index)))
        })?;
        let mut restated = keyed.data;
        if let Some(cut) = cut.as_ref().filter(|cut| cut.key.is_none()) {
            match edges.map_or_else(
                || steadiness(&restated, &cut.time),
                |edges| Steadiness::through(&restated, edges, &cut.time),
            ) {
                Steadiness::Within { grid, from }
                    if cut.grid.refines(grid) || Grid::new(tick(cut.unit), 0) == cut.grid =>
                {
                    restated = cut.at_start(restated, &self.schema)?;
                    self.used.columns.start = true;
                    self.used.valid_from = self.used.valid_from.max(from);
                }
                Steadiness::Within { grid, .. } => {
                    let detail =
                        format!("The query has edges every {grid}, which cut through its slices of {}.", cut.grid);
                    return decline(Reason::WindowMisaligned, detail);
                }
                Steadiness::Independent | Steadiness::Unsteady => {}
            }
        }
        let is_restated = |it: &&Column| it.relation.as_ref().is_some_and(|relation| relation.table() == SLICES);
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
        let is_float = |part: &Expr| part.get_type(&self.schema).is_ok_and(|it| it.is_floating());
        operand.exists(|part| Ok(self.slices.keys.contains(part) && is_float(part))).unwrap_or(true)
    }

    /// Tries something, and forgets what it has used of the slices if it gives `None`.
    pub(super) fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let before = self.used.clone();
        let outcome = work(self);
        if outcome.is_none() {
            self.used = before;
        }
        outcome
    }

    fn aggregate(&mut self, aggregate: &AggregateFunction) -> Result<(Vec<Expr>, Option<Finisher>), Refusal> {
        let call = Expr::AggregateFunction(aggregate.clone());
        let is_typed = aggregate.params.args.iter().flat_map(Expr::column_refs).all(|it| self.schema.has_column(it));
        if is_typed
            && let Some(parts) = decompose_aggregate(aggregate, &self.schema)?
            && let Some(merges) = self.attempt(|this| parts.partials.iter().map(|it| this.merge(it)).collect())
        {
            return Ok((merges, Some(parts.finish)));
        }
        // An aggregate that ignores duplicates can be computed from the keys themselves.
        let ignores_repeats = matches!(algebra_of(aggregate), Algebra::Idempotent(_)) || aggregate.params.distinct;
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
}
