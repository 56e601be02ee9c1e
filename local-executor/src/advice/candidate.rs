//! Candidate projections, built from fragments of a query's SQL. The fragments are guesses, and the matcher that real
//! queries use then decides whether a candidate answers the query.

use std::collections::BTreeSet;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};
use hopgate_aggregates::{Algebra, algebra_of};
use hopgate_projections::{AggregateDemand, JoinClauses, ProjectionDefinition};
use hopgate_sql::{Settings, analyze, expression_texts, parse_query};
use hopgate_types::time::{Nanos, SECOND, now, parse_timestamp};
use hopgate_types::{Name, Result, quote};

use super::workload::hash_of;
use super::{Advising, qualified};
use crate::catalog::name_of;
use crate::query::RelationScope;

/// The widths of slices, in seconds. Each is a multiple of the next.
const WIDTHS: [(Nanos, &str); 8] = [
    (86_400, "'1' DAY"),
    (3600, "'1' HOUR"),
    (1800, "'30' MINUTES"),
    (900, "'15' MINUTES"),
    (300, "'5' MINUTES"),
    (60, "'1' MINUTE"),
    (10, "'10' SECONDS"),
    (1, "'1' SECOND"),
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct CandidateMeasure {
    sql: String,
    /// The columns whose values the slices would hold, and whether they would be a set or have counts.
    pub(super) kept: BTreeSet<String>,
    pub(super) is_set: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct CandidateProjection {
    /// The time column, by its own name and as it is named beside joins, and the index of a width in [`WIDTHS`].
    time: Option<(String, String, usize)>,
    pub(super) keys: BTreeSet<String>,
    pub(super) partials: Vec<CandidateMeasure>,
    /// The keys and measures that one bad row can make fail, and the whole projection with them.
    pub(super) fallible: BTreeSet<String>,
}

impl CandidateProjection {
    pub(super) fn merged(&self, other: &Self) -> Option<Self> {
        let time = match (&self.time, &other.time) {
            _ if self.fallible != other.fallible => return None,
            (Some(own), Some(theirs)) if own.0 != theirs.0 => return None,
            (own, theirs) => own.max(theirs).clone(),
        };
        let more = other.partials.iter().filter(|it| !self.partials.contains(it));
        let partials = self.partials.iter().chain(more).cloned().collect();
        Some(Self { time, keys: &self.keys | &other.keys, partials, fallible: self.fallible.clone() })
    }

    /// The time column, and the seconds of a slice.
    pub(super) fn slices(&self) -> Option<(&str, Nanos)> {
        self.time.as_ref().map(|(_, column, width)| (column.as_str(), WIDTHS[*width].0))
    }

    /// The expressions that its size depends on.
    pub(super) fn pieces(&self) -> impl Iterator<Item = &str> {
        let kept = self.partials.iter().flat_map(|it| &it.kept);
        self.slices().map(|it| it.0).into_iter().chain(self.keys.iter().chain(kept).map(String::as_str))
    }
}

/// The texts from which a query's candidates are built.
#[derive(Clone, Copy)]
pub(super) struct QueryTexts<'a> {
    pub(super) latest: &'a str,
    /// Another run's text, which shows the constants that vary.
    pub(super) earlier: Option<&'a str>,
    /// Whether the constants in its conditions must stay out of a projection, whose SQL others can read.
    pub(super) is_private: bool,
}

/// Plans candidate projections over one table or one join, as one role would in one time zone.
pub(super) struct CandidatePlanner<'a> {
    advising: &'a Advising<'a>,
    pub(super) settings: Settings,
    /// The aggregate that it was made for.
    pub(super) question: AggregateDemand,
    pub(super) table: Name,
    clauses: JoinClauses,
    /// What follows the table in FROM.
    joins: String,
}

impl<'a> CandidatePlanner<'a> {
    /// Returns `None` if the tables cannot have a projection.
    pub(super) fn new(advising: &'a Advising<'a>, question: &AggregateDemand, settings: &Settings) -> Option<Self> {
        let (name, clauses) =
            (|id| advising.objects.catalog.object(id).map(|it| name_of(it)), question.join_clauses()?);
        let joins =
            clauses.joins.iter().map(|(kind, id, rest)| Some(format!("\n{kind} {} {rest}", qualified(&name(*id)?))));
        let (table, joins) = (name(question.table)?, clauses.alias.clone() + &joins.collect::<Option<String>>()?);
        let is_projectable =
            advising.objects.table(question.table)?.external().is_none_or(|it| it.check_projectable().is_ok());
        let mut settings = settings.clone();
        settings.role = advising.role.clone();
        is_projectable.then(|| Self { advising, settings, question: question.clone(), table, clauses, joins })
    }

    /// It is equal for planners whose candidates can be merged.
    pub(super) fn identity(&self) -> u64 {
        hash_of((
            self.question.table,
            &self.joins,
            self.settings.zone.name(),
            self.settings.path(),
            self.settings.dialect,
        ))
    }

    fn plan(&self, sql: &str) -> Result<LogicalPlan> {
        RelationScope::advising(self.advising.engine, self.advising.objects, self.advising.role)
            .plan(&parse_query(sql)?, &self.settings)
    }

    /// Plans a select list over the table and its joins.
    pub(super) fn plan_rows(&self, items: &str) -> Result<LogicalPlan> {
        self.plan(&format!("SELECT {items} FROM {}{}", qualified(&self.table), self.joins))
    }

    /// Plans a fragment of SQL over the tables, as a grouping key or else as an aggregate.
    fn meaning(&self, piece: &str) -> Option<Expr> {
        let asked = |end: &str| {
            let plan =
                self.plan(&format!("SELECT {piece} FROM {}{} {end}", qualified(&self.table), self.joins)).ok()?;
            self.question.alike_in(&analyze(plan, &self.settings, now()).ok()?)
        };
        let find =
            || asked("GROUP BY 1").map_or_else(|| asked("")?.aggregates().next(), |key| key.groups().pop().cloned());
        self.advising.meanings.borrow_mut().entry(hash_of((self.identity(), piece))).or_insert_with(find).clone()
    }

    /// The smallest candidates that answer its question. The conditions of FILTER and CASE become keys in the first, so
    /// that it serves any constants. The second keeps the conditions, if their constants can be expected to stay.
    pub(super) fn candidates(&self, texts: QueryTexts<'_>) -> Vec<CandidateProjection> {
        let plain_calls = self.question.aggregates().filter_map(|call| {
            let Expr::AggregateFunction(it) = &call else { return None };
            let column = self.question.columns_in(&call, None).pop_first().unwrap_or("*".into());
            Some(format!(
                "{}({}{column})",
                it.func.name().to_uppercase(),
                if it.params.distinct { "DISTINCT " } else { "" }
            ))
        });
        let (own, earlier) = (expression_texts(texts.latest), texts.earlier.map(expression_texts));
        let varies = |piece: &String| own.contains(piece) && earlier.as_ref().is_some_and(|it| !it.contains(piece));
        let mut pieces: Vec<_> = own.iter().cloned().chain(plain_calls).chain(["COUNT(*)".into()]).collect();
        // Try short fragments first: the shortest one that contains an aggregate is the aggregate alone.
        pieces.sort_by_key(String::len);
        let spelt = |expr: &Expr| {
            pieces
                .iter()
                .find(|piece| self.meaning(piece).is_some_and(|it| AggregateDemand::are_alike(&it, expr)))
                .cloned()
        };
        let lasts = |expr: &Expr, piece: &String| {
            !(varies(piece)
                || has_date(expr)
                || texts.is_private && (has_condition(expr) || has_telling_constant(expr)))
        };
        let has_conditions = self.question.aggregates().any(|it| has_condition(&it));
        let ways = [true].into_iter().filter(|_| has_conditions).chain([false]);
        ways.filter_map(|opens| self.candidate(opens, &spelt, &lasts)).collect()
    }

    fn candidate(
        &self,
        opens: bool,
        spelt: &dyn Fn(&Expr) -> Option<String>,
        lasts: &dyn Fn(&Expr, &String) -> bool,
    ) -> Option<CandidateProjection> {
        let question = &self.question;
        let (mut conditions, mut calls): (Vec<_>, _) =
            (question.conditions().cloned().collect(), vec!["COUNT(*)".to_owned()]);
        for call in question.aggregates() {
            let text = spelt(&call);
            match opened(&call).filter(|_| opens) {
                Some((name, tests, values)) => {
                    conditions.extend(tests.into_iter().cloned());
                    let column =
                        |value: &Expr| value.try_as_col().and_then(|_| question.columns_in(value, None).pop_first());
                    for value in values {
                        calls.push(format!(
                            "{name}{})",
                            column(value).or_else(|| spelt(value).filter(|it| lasts(value, it)))?
                        ));
                    }
                }
                None => calls.push(text.filter(|it| lasts(&call, it))?),
            }
        }
        let fields = self.plan(&format!("SELECT * FROM {}", qualified(&self.table))).ok()?.schema().clone();
        let times =
            fields.fields().iter().filter(|it| matches!(it.data_type(), DataType::Timestamp(..))).map(|it| it.name());
        let times: Vec<_> = times.filter_map(|name| Some((self.meaning(&question.own_column(name))?, name))).collect();
        let mut needs = question.window().into_iter().chain(question.groups()).chain(&conditions);
        let time =
            needs.find_map(|need| times.iter().find(|(time, _)| need.exists(|part| Ok(part == time)).unwrap_or(false)));
        // Where rows expire, only slices of their time can be told from those that still have rows.
        let table = self.advising.objects.table(question.table)?;
        let expires = table.retention.is_some() || table.external().is_some_and(|it| it.is_endless());
        let is_event_time =
            |name: &String| table.definition.watermark.as_ref().map_or(times.len() == 1, |it| it.column == *name);
        let time = time.or_else(|| times.iter().find(|(_, name)| expires && is_event_time(name)));
        let columns = |expr: &Expr| question.columns_in(expr, time.map(|(time, _)| time));
        let (mut keys, mut fallible): (BTreeSet<_>, BTreeSet<_>) =
            (conditions.iter().flat_map(columns).collect(), BTreeSet::new());
        for group in question.groups().into_iter().filter(|group| !columns(group).is_subset(&keys)).collect::<Vec<_>>()
        {
            let is_computed = group.try_as_col().is_none() && columns(group) == question.columns_in(group, None);
            let whole = is_computed.then(|| spelt(group)).flatten().filter(|it| lasts(group, it));
            fallible.extend(whole.clone().filter(|_| question.fails_on_some_rows(group)));
            keys.extend(whole.map_or_else(|| columns(group), |text| [text].into()));
        }
        let (mut partials, mut known) = (Vec::new(), Vec::new());
        for sql in calls {
            let call = self.meaning(&sql)?;
            let Expr::AggregateFunction(function) = &call else { return None };
            let kept = if keeps_values(function) {
                function.params.args.iter().flat_map(|it| question.columns_in(it, None)).collect()
            } else {
                BTreeSet::new()
            };
            fallible.extend(question.fails_on_some_rows(&call).then(|| sql.clone()));
            partials.extend((!known.contains(&call)).then_some(CandidateMeasure {
                sql,
                kept,
                is_set: function.params.distinct,
            }));
            known.push(call);
        }
        let candidate = CandidateProjection { time: None, keys, partials, fallible };
        let Some((_, name)) = time else { return self.answered_times(&candidate).map(|_| candidate) };
        let sliced = |width| CandidateProjection {
            time: Some((quote(name), question.own_column(name), width)),
            ..candidate.clone()
        };
        let (widest, times) =
            (0..WIDTHS.len()).find_map(|width| Some((width, self.answered_times(&sliced(width))?)))?;
        Some(sliced(fitting_width(widest, &times)))
    }

    fn answered_times(&self, candidate: &CandidateProjection) -> Option<Vec<std::ops::Range<Nanos>>> {
        let times = self.definition(candidate)?.answers(&self.question, &self.settings.zone)?;
        Some(if times.is_all() { Vec::new() } else { times.ranges().to_vec() })
    }

    /// The settings under which a candidate is created.
    pub(super) fn settings_to_create(&self) -> Settings {
        let mut settings = self.settings.clone();
        // A person will run the advice under the server's default dialect, which need not be the query's.
        if !self.advising.is_automatic {
            settings.dialect = self.advising.engine.config.dialect;
        }
        settings
    }

    pub(super) fn definition(&self, candidate: &CandidateProjection) -> Option<ProjectionDefinition> {
        let (Advising { engine, objects, role, is_automatic, .. }, settings) =
            (self.advising, self.settings_to_create());
        let scope = RelationScope::advising(engine, objects, role);
        let plan = scope.plan(&parse_query(&self.sql(candidate)).ok()?, &settings).ok()?;
        // The owner of the table has not asked to run anybody's function.
        let is_allowed = !is_automatic || scope.into_read().into_iter().all(|id| objects.table(id).is_some());
        ProjectionDefinition::new(plan, &settings).ok().filter(|_| is_allowed)
    }

    pub(super) fn sql(&self, candidate: &CandidateProjection) -> String {
        let (table, bounds) = (qualified(&self.table), candidate.time.iter().map(|_| "window_start, window_end"));
        let keys: Vec<_> = bounds.chain(candidate.keys.iter().map(String::as_str)).collect();
        let from = match &candidate.time {
            Some((column, _, width)) => {
                format!("TABLE(TUMBLE(TABLE {table}, DESCRIPTOR({column}), INTERVAL {}))", WIDTHS[*width].1)
            }
            None => table,
        };
        let grouping = if keys.is_empty() { String::new() } else { format!("\nGROUP BY {}", keys.join(", ")) };
        let items: Vec<_> = keys.iter().copied().chain(candidate.partials.iter().map(|it| it.sql.as_str())).collect();
        format!("SELECT {}\nFROM {from}{}{grouping}", items.join(", "), self.joins)
    }

    pub(super) fn has_joins(&self) -> bool {
        !self.clauses.joins.is_empty()
    }
}

/// The widest slices, from `widest` on, that suit some ranges of time. Their unaligned ends are read from the table, so
/// the slices either fit the ends or are many.
fn fitting_width(widest: usize, times: &[std::ops::Range<Nanos>]) -> usize {
    let (now, widths) = (now(), || (widest..WIDTHS.len()).map(|place| (place, WIDTHS[place].0 * SECOND)));
    let edges = || times.iter().flat_map(|it| [it.start, it.end]).filter(|it| (0..now).contains(it));
    let length = times.iter().map(|it| if it.contains(&now) { now } else { it.end }.saturating_sub(it.start)).min();
    let whole =
        widths().find(|(_, width)| edges().all(|edge| edge % width == 0) && length.is_none_or(|it| it / width <= 2000));
    let many = widths().find(|(_, width)| *width <= 60 * SECOND || length.is_none_or(|it| it / width >= 12));
    whole.filter(|(_, width)| *width >= 60 * SECOND).or(many).map_or(widest, |(place, _)| place)
}

fn has_condition(expr: &Expr) -> bool {
    let is_conditional = |part: &Expr| match part {
        Expr::AggregateFunction(call) => call.params.filter.as_ref().is_some_and(|it| has_literal(it, |_| true)),
        Expr::Case(_) | Expr::Like(_) | Expr::InList(_) => true,
        Expr::BinaryExpr(it) => it.op.negate().is_some(),
        _ => false,
    };
    expr.exists(|part| Ok(is_conditional(part))).unwrap_or(true)
}

/// Whether an expression has a constant that could tell of its author: any but a small number or the name of a field.
fn has_telling_constant(expr: &Expr) -> bool {
    match expr {
        Expr::Literal(value, _) => {
            !value.is_null()
                && value.data_type() != DataType::Boolean
                && !(value.data_type().is_numeric()
                    && matches!(value.cast_to(&DataType::Float64), Ok(ScalarValue::Float64(Some(it))) if it.abs() <= 1000.0))
        }
        Expr::ScalarFunction(call)
            if matches!(call.name(), "get_field" | "json_member" | "json_at_path" | "json_value") =>
        {
            call.args.first().is_some_and(has_telling_constant)
        }
        _ => expr
            .apply_children(|part| {
                Ok(if has_telling_constant(part) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
            })
            .map_or(true, |it| it == TreeNodeRecursion::Stop),
    }
}

fn has_literal(expr: &Expr, test: fn(&ScalarValue) -> bool) -> bool {
    expr.exists(|part| Ok(part.as_literal().is_some_and(test))).unwrap_or(true)
}

/// Whether a condition within compares with a date, in any of the ways in which dates are stored. Tomorrow it is
/// another.
fn has_date(expr: &Expr) -> bool {
    has_condition(expr)
        && has_literal(expr, |value| match value.data_type() {
            DataType::Date32 | DataType::Timestamp(..) => !value.is_null(),
            DataType::Utf8 => value
                .try_as_str()
                .flatten()
                .is_some_and(|it| parse_timestamp(it).is_some() || it.len() == 8 && it.starts_with("20")),
            other => {
                other.is_integer()
                    && *value.cast_to(&DataType::Int64).as_ref().unwrap_or(value) > ScalarValue::Int64(Some(19_700_101))
            }
        })
}

fn without_casts(mut value: &Expr) -> &Expr {
    while let Expr::Cast(cast) = value {
        value = &cast.expr;
    }
    value
}

/// Takes a conditional aggregate apart: the start of its call, its conditions, and the values that are no constants.
fn opened(call: &Expr) -> Option<(&'static str, Vec<&Expr>, Vec<&Expr>)> {
    let Expr::AggregateFunction(function) = call else { return None };
    let starts = [("sum", "SUM("), ("count", "COUNT("), ("min", "MIN("), ("max", "MAX("), ("avg", "AVG(")];
    let start = match starts.into_iter().find(|(name, _)| function.func.name().ends_with(name))?.1 {
        "COUNT(" if function.params.distinct => "COUNT(DISTINCT ",
        start => start,
    };
    let (mut tests, mut values): (Vec<_>, _) = (function.params.filter.as_deref().into_iter().collect(), Vec::new());
    let mut pending: Vec<_> = function.params.args.iter().collect();
    while let Some(value) = pending.pop() {
        match without_casts(value) {
            Expr::Case(case) => {
                tests.extend(case.expr.as_deref().into_iter().chain(case.when_then_expr.iter().map(|it| &*it.0)));
                pending.extend(case.when_then_expr.iter().map(|it| &*it.1).chain(case.else_expr.as_deref()));
            }
            value => values.extend(value.any_column_refs().then_some(value)),
        }
    }
    (!tests.is_empty()).then_some((start, tests, values))
}

/// Whether the slices would hold the values of this aggregate's argument.
fn keeps_values(call: &datafusion::logical_expr::expr::AggregateFunction) -> bool {
    match algebra_of(call) {
        Algebra::Holistic(_) => true,
        Algebra::Additive { .. } => call.params.distinct,
        Algebra::Idempotent(_) | Algebra::FirstRow | Algebra::LastRow | Algebra::Indivisible => false,
    }
}
