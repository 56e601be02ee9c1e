//! Candidate projections, built from fragments of a query's SQL. The fragments are guesses, and the matcher that real
//! queries use then decides whether a candidate answers the query.

use std::collections::BTreeSet;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{Expr, LogicalPlan};
use futures::TryStreamExt;
use hopgate_aggregates::{Algebra, algebra_of};
use hopgate_connectors::Storage;
use hopgate_exec::block_in_place;
use hopgate_projections::{AggregateDemand, BaseSnapshot, JoinClauses, PinnedTable, ProjectionDefinition};
use hopgate_sql::{Settings, analyze, expression_texts, parse_query};
use hopgate_types::time::{Nanos, SECOND, Zone, now};
use hopgate_types::{Name, Result, SqlError, quote};

use super::{SIZE_KEPT, qualified};
use crate::Engine;
use crate::catalog::{OpenCatalog, name_of};
use crate::query::{PinnedTables, RelationScope, StatementContext};

const SAMPLE: usize = 200_000;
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
pub(super) struct CandidateProjection {
    /// The time column, and the slice width as an index into [`WIDTHS`].
    time: Option<(String, usize)>,
    keys: BTreeSet<String>,
    /// The partial aggregates, each as a planned expression and as SQL.
    partials: Vec<(Expr, String)>,
}

impl CandidateProjection {
    pub(super) fn merged(&self, other: &Self) -> Option<Self> {
        let time = match (&self.time, &other.time) {
            (Some(own), Some(theirs)) if own.0 != theirs.0 => return None,
            (own, theirs) => own.max(theirs).clone(),
        };
        let more = other.partials.iter().filter(|(call, _)| self.partials.iter().all(|(own, _)| own != call));
        Some(Self {
            time,
            keys: &self.keys | &other.keys,
            partials: self.partials.iter().chain(more).cloned().collect(),
        })
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct SizeEstimate {
    /// The number of values that the projection would hold, as a fraction of the table's.
    pub(super) share: f64,
    pub(super) sampled: u64,
}

/// Plans candidate projections over one table or one join, as one role would in one time zone.
pub(super) struct CandidatePlanner<'a> {
    engine: &'a Engine,
    objects: &'a OpenCatalog,
    role: &'a str,
    settings: &'a Settings,
    /// The aggregate that it was made for.
    question: &'a AggregateDemand,
    pub(super) table: Name,
    clauses: JoinClauses,
    /// What follows the table in FROM.
    joins: String,
}

impl<'a> CandidatePlanner<'a> {
    /// Returns `None` if the tables cannot have a projection.
    pub(super) fn new(
        engine: &'a Engine,
        objects: &'a OpenCatalog,
        role: &'a str,
        question: &'a AggregateDemand,
        settings: &'a Settings,
    ) -> Option<Self> {
        let (name, clauses) = (|id| objects.catalog.object(id).map(|it| name_of(it)), question.join_clauses()?);
        let joins =
            clauses.joins.iter().map(|(kind, id, rest)| Some(format!("\n{kind} {} {rest}", qualified(&name(*id)?))));
        let (table, joins) = (name(question.table)?, clauses.alias.clone() + &joins.collect::<Option<String>>()?);
        let is_projectable = objects.table(question.table)?.external().is_none_or(|it| it.check_projectable().is_ok());
        is_projectable.then_some(Self { engine, objects, role, settings, question, table, clauses, joins })
    }

    pub(super) fn zone(&self) -> &Zone {
        &self.settings.zone
    }

    pub(super) fn path(&self) -> &[String] {
        self.settings.path()
    }

    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.table == other.table
            && self.clauses == other.clauses
            && self.zone() == other.zone()
            && self.path() == other.path()
    }

    fn plan(&self, sql: &str) -> Result<LogicalPlan> {
        RelationScope::advising(self.engine, self.objects, self.role).plan(&parse_query(sql)?, self.settings)
    }

    /// Plans a fragment of SQL over the tables, as a grouping key or else as an aggregate.
    fn meaning(&self, piece: &str) -> Option<Expr> {
        let asked = |end: &str| {
            let plan =
                self.plan(&format!("SELECT {piece} FROM {}{} {end}", qualified(&self.table), self.joins)).ok()?;
            self.question.alike_in(&analyze(plan, self.settings, now()).ok()?)
        };
        asked("GROUP BY 1").map_or_else(|| asked("")?.aggregates().next(), |key| key.groups().pop().cloned())
    }

    /// The smallest candidate that answers its question, which is an aggregate of the query `sql`.
    pub(super) fn candidate(&self, sql: &str) -> Option<CandidateProjection> {
        let question = self.question;
        let columns = self.plan(&format!("SELECT * FROM {}", qualified(&self.table))).ok()?.schema().clone();
        let times =
            columns.fields().iter().filter(|it| matches!(it.data_type(), DataType::Timestamp(..))).map(|it| it.name());
        let times: Vec<_> =
            times.filter_map(|name| Some((self.meaning(&question.own_column(name))?, quote(name)))).collect();
        let mut needs = question.window().into_iter().chain(question.groups()).chain(question.conditions());
        let time =
            needs.find_map(|need| times.iter().find(|(time, _)| need.exists(|part| Ok(part == time)).unwrap_or(false)));

        let plain_calls = question.aggregates().filter_map(|call| {
            let Expr::AggregateFunction(it) = &call else { return None };
            let column = question.columns_in(&call, None).pop_first().unwrap_or("*".into());
            Some(format!(
                "{}({}{column})",
                it.func.name().to_uppercase(),
                if it.params.distinct { "DISTINCT " } else { "" }
            ))
        });
        let mut pieces: Vec<_> =
            expression_texts(sql).into_iter().chain(plain_calls).chain(["COUNT(*)".into()]).collect();
        // Try short fragments first: the shortest one that contains an aggregate is the aggregate alone.
        pieces.sort_by_key(String::len);
        let known: Vec<_> = pieces.into_iter().filter_map(|piece| Some((self.meaning(&piece)?, piece))).collect();
        let spelt = |expr: &Expr| known.iter().find(|(meaning, _)| AggregateDemand::are_alike(meaning, expr)).cloned();

        let columns = |expr: &Expr| question.columns_in(expr, time.map(|(time, _)| time));
        let mut keys: BTreeSet<_> = question.conditions().flat_map(columns).collect();
        for group in question.groups().into_iter().filter(|group| !columns(group).is_subset(&keys)).collect::<Vec<_>>()
        {
            let whole = spelt(group)
                .filter(|_| group.try_as_col().is_none() && columns(group) == question.columns_in(group, None));
            keys.extend(whole.map_or_else(|| columns(group), |(_, text)| [text].into()));
        }
        let mut partials = Vec::new();
        for call in self.meaning("COUNT(*)").into_iter().chain(question.aggregates()) {
            let partial = spelt(&call)?;
            partials.extend((!partials.contains(&partial)).then_some(partial));
        }
        let Some((_, column)) = time else {
            return self.fitting(CandidateProjection { time: None, keys, partials }, question);
        };
        (0..WIDTHS.len()).find_map(|width| {
            self.fitting(
                CandidateProjection {
                    time: Some((column.clone(), width)),
                    keys: keys.clone(),
                    partials: partials.clone(),
                },
                question,
            )
        })
    }

    /// Keeps a candidate if it answers `question` with slices that are narrow enough. The unaligned ends of a time
    /// range are read from the table, so a range of few slices would gain little.
    fn fitting(&self, candidate: CandidateProjection, question: &AggregateDemand) -> Option<CandidateProjection> {
        let times = self.definition(&candidate)?.answers(question, self.zone())?;
        let length = times
            .ranges()
            .iter()
            .map(|it| if it.end > now() && it.start < now() { now() } else { it.end } - it.start)
            .min();
        let width = candidate.time.as_ref().map_or(0, |(_, width)| WIDTHS[*width].0);
        let is_whole = |edge: Nanos| edge % (width.max(1) * SECOND) == 0;
        let has_ragged_ends = !times.is_all() && times.ranges().iter().any(|it| !is_whole(it.start));
        (!has_ragged_ends || width <= 60 || length >= Some(12 * width * SECOND)).then_some(candidate)
    }

    pub(super) fn definition(&self, candidate: &CandidateProjection) -> Option<ProjectionDefinition> {
        // The user will run the advice under the server's default dialect, which need not be the query's.
        let mut settings = self.settings.clone();
        settings.dialect = self.engine.config.dialect;
        let plan = RelationScope::advising(self.engine, self.objects, self.role)
            .plan(&parse_query(&self.sql(candidate)).ok()?, &settings);
        ProjectionDefinition::new(plan.ok()?, &settings).ok()
    }

    pub(super) fn sql(&self, candidate: &CandidateProjection) -> String {
        select(
            candidate,
            &qualified(&self.table),
            &format!("TABLE {}", qualified(&self.table)),
            &self.joins,
            candidate.partials.iter().map(|(_, text)| text.clone()),
        )
    }

    /// Estimates the candidate's size from a sample. `None` if the table cannot be read, or has no rows.
    pub(super) fn size(&self, candidate: &CandidateProjection) -> Option<SizeEstimate> {
        let (sizes, key) =
            (&self.engine.adviser.sizes, (self.question.table, self.zone().name().clone(), self.sql(candidate)));
        sizes.get(&key).or_else(|| {
            let size = self.sample(candidate)?;
            (size.sampled >= SIZE_KEPT.0).then(|| sizes.insert(key, size));
            Some(size)
        })
    }

    fn sample(&self, candidate: &CandidateProjection) -> Option<SizeEstimate> {
        let kept: BTreeSet<_> = candidate
            .partials
            .iter()
            .map(|(call, _)| call)
            .filter(|call| keeps_values(call))
            .flat_map(|it| self.question.columns_in(it, None))
            .collect();
        let values: String = kept.iter().map(|column| format!(" + COUNT(DISTINCT {column})")).collect();
        let cells = usize::from(candidate.time.is_some()) + candidate.keys.len() + candidate.partials.len();
        let sample = format!("(SELECT * FROM {} LIMIT {SAMPLE})", qualified(&self.table));
        let slices = select(
            candidate,
            &sample,
            &sample,
            &self.joins,
            ["COUNT(*) AS \"of rows\"".into(), format!("{cells}{values} AS \"of values\"")].into_iter(),
        );
        let sums =
            block_in_place(self.run(&format!("SELECT SUM(\"of rows\"), SUM(\"of values\") FROM ({slices})"))).ok()?;
        let [ScalarValue::Int64(Some(rows)), ScalarValue::Int64(Some(values))] = sums[..] else { return None };
        let columns = self.objects.table(self.question.table)?.schema.fields().len();
        Some(SizeEstimate { share: values as f64 / rows as f64 / columns as f64, sampled: rows as u64 })
    }

    /// Runs a query over the base tables, and returns its first row.
    async fn run(&self, sql: &str) -> Result<Vec<ScalarValue>> {
        let mut pins = PinnedTables::new();
        for id in self.clauses.joins.iter().map(|it| it.1).chain([self.question.table]) {
            let base = match self.objects.storage(id)? {
                Storage::Managed(table) => BaseSnapshot::Managed(table.view()),
                Storage::External(table) => BaseSnapshot::External(table.source_snapshot().await?),
            };
            pins.insert(id, PinnedTable { projections: Vec::new(), base });
        }
        let context = StatementContext { objects: self.objects.clone().into(), settings: self.settings.clone() };
        let plan = analyze(self.plan(sql)?, self.settings, now())?;
        let batch = context.prepare(self.engine, plan, &pins).await?.run()?.try_next().await?;
        let batch = batch.filter(|it| it.num_rows() > 0).ok_or_else(|| SqlError::internal("a sum has no row"))?;
        batch
            .columns()
            .iter()
            .map(|column| Ok(ScalarValue::try_from_array(column, 0)?.cast_to(&DataType::Int64)?))
            .collect()
    }
}

/// A candidate's SELECT. `rows` and `argument` are the same relation, as written in FROM and inside TUMBLE, and
/// `joins` follows it.
fn select(
    candidate: &CandidateProjection,
    rows: &str,
    argument: &str,
    joins: &str,
    partials: impl Iterator<Item = String>,
) -> String {
    let bounds = candidate.time.iter().map(|_| "window_start, window_end".to_owned());
    let keys: Vec<_> = bounds.chain(candidate.keys.iter().cloned()).collect();
    let from = match &candidate.time {
        Some((column, width)) => {
            format!("TABLE(TUMBLE({argument}, DESCRIPTOR({column}), INTERVAL {}))", WIDTHS[*width].1)
        }
        None => rows.into(),
    };
    let grouping = if keys.is_empty() { String::new() } else { format!("\nGROUP BY {}", keys.join(", ")) };
    format!(
        "SELECT {}\nFROM {from}{joins}{grouping}",
        keys.iter().cloned().chain(partials).collect::<Vec<_>>().join(", ")
    )
}

/// Whether the slices would hold the values of this aggregate's argument.
fn keeps_values(call: &Expr) -> bool {
    let Expr::AggregateFunction(call) = call else { return false };
    match algebra_of(call) {
        Algebra::Holistic(_) => true,
        Algebra::Additive { .. } => call.params.distinct,
        Algebra::Idempotent(_) | Algebra::FirstRow | Algebra::LastRow | Algebra::Indivisible => false,
    }
}
