//! Groups the workload into families of queries that differ only in their values, and finds their aggregates.

use std::collections::BTreeMap;
use std::sync::Arc;

use hopgate_projections::{AggregateDemand, Projection};
use hopgate_sql::{Planner, Settings, analyze, parse_query};
use hopgate_types::Result;
use hopgate_types::time::{MILLISECOND, Nanos, now};
use uuid::Uuid;

use super::Advising;
use super::workload::{KindHistory, ReplayableQuery, RunTotals, WorkloadSnapshot};
use crate::auth::RoleAccess;
use crate::catalog::OpenCatalog;
use crate::query::{RelationScope, parameters};

/// How many families with aggregates are considered. Those that have taken the most time without a projection are
/// chosen.
const MOST_FAMILIES: usize = 200;
/// A query gets an automatic projection only once it has run this often with none.
const FEWEST_RUNS: f64 = 3.0;

pub(super) struct QueryFamily {
    pub(super) kind: u64,
    pub(super) sql: Arc<str>,
    pub(super) earlier_sql: Option<Arc<str>>,
    pub(super) settings: Settings,
    pub(super) questions: Arc<[AggregateDemand]>,
    pub(super) plain: RunTotals,
    /// One for each role and process that has run it, the latest last.
    pub(super) histories: Vec<KindHistory>,
}

impl QueryFamily {
    pub(super) fn fits(&self, projection: &Projection) -> bool {
        self.questions.iter().any(|it| projection.definition.answers(it, &self.settings.zone).is_some())
    }

    pub(super) fn last_plain_at(&self) -> i64 {
        self.histories.iter().map(|it| it.last_plain_at).max().unwrap_or(0)
    }

    pub(super) fn is_of_owners(&self, objects: &OpenCatalog, table: Uuid) -> bool {
        objects.catalog.object(table).is_some_and(|table| {
            self.histories.iter().all(|it| RoleAccess::new(objects, &it.role).as_owner() == table.owner)
        })
    }
}

impl Advising<'_> {
    /// The families, most plain time first. A person gets those of the queries that they may see, planned with their
    /// own privileges. One that no longer plans is left out.
    pub(super) fn families(&self, workload: &WorkloadSnapshot) -> Result<Vec<QueryFamily>> {
        let (access, mut kinds) =
            (RoleAccess::new(self.objects, self.role), BTreeMap::<_, Vec<&(ReplayableQuery, KindHistory)>>::new());
        let is_seen = |it: &KindHistory| {
            self.is_automatic || access.oversees(&it.role, Nanos::from(it.last_at() + 1) * MILLISECOND)
        };
        workload.kinds.iter().filter(|it| is_seen(&it.1)).for_each(|it| kinds.entry(it.0.kind).or_default().push(it));
        let mut kinds: Vec<_> =
            kinds.into_values().map(|runs| (RunTotals::of(runs.iter().map(|it| it.1.plain)), runs)).collect();
        kinds.sort_by(|a, b| b.0.seconds.total_cmp(&a.0.seconds));
        let mut families = Vec::new();
        for (plain, mut runs) in kinds {
            self.check_wanted()?;
            if families.len() == MOST_FAMILIES {
                break;
            } else if self.is_automatic && plain.runs < FEWEST_RUNS {
                continue;
            }
            runs.sort_by_key(|it| it.1.last_at());
            let Some((asked, latest)) = runs.last() else { continue };
            let role = if self.is_automatic { &latest.role } else { self.role };
            let settings = asked.settings(role);
            let plan = || -> Result<_> {
                let planner = Planner {
                    relations: &RelationScope::advising(self.engine, self.objects, role),
                    settings: &settings,
                };
                let plan = planner.plan(&parse_query(&latest.sql)?, &parameters::types_of(&asked.values))?;
                AggregateDemand::all_in(&analyze(parameters::bind(plan, &asked.values)?, &settings, now())?)
            };
            // The text is kept with its aggregates, since a later one may have other constants.
            let (sql, questions) = self.cached(&self.engine.adviser.questions, (asked.kind, role), || {
                (
                    latest.sql.clone(),
                    plan().unwrap_or_default().into_iter().filter(|it| access.reads(it.table)).collect(),
                )
            })?;
            if questions.is_empty() {
                continue;
            }
            let mut texts = runs.iter().flat_map(|it| [&it.1.sql].into_iter().chain(&it.1.earlier_sql));
            let earlier_sql = texts.find(|it| **it != sql).cloned();
            let histories = runs.iter().map(|it| it.1.clone()).collect();
            families.push(QueryFamily { kind: asked.kind, sql, earlier_sql, settings, questions, plain, histories });
        }
        Ok(families)
    }
}
