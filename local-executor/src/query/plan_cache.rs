//! Caches plans for later statements that differ only in their values.
//!
//! A statement's values are its parameters and the literals that its template has lifted out. The first plan is
//! specialized to all of them. When a later statement differs in a value, the plan is made again with that value left
//! open, as a parameter. So a value that never changes still takes part in matching, as `site = 'eu'` does with a
//! projection of that site, and replanning soon stops.

use std::sync::{Arc, Weak};

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use hopgate_projections::CompiledQuery;
use hopgate_sql::{QueryFingerprint, QueryTemplate, Settings};
use hopgate_types::Result;
use moka::sync::Cache;

use super::StatementContext;
use super::rows::ResultColumn;
use crate::Description;
use crate::catalog::OpenCatalog;

#[derive(PartialEq, Eq, Hash)]
struct PlanKey {
    fingerprint: QueryFingerprint,
    types: Vec<Option<DataType>>,
    settings: Settings,
}

/// An entry is valid only for the catalog version that it was planned against, which it does not keep alive.
struct PlanCacheEntry<T> {
    objects: Weak<OpenCatalog>,
    size: usize,
    value: T,
}

pub(crate) struct CachedPlan {
    /// The values that the plan is specialized to. `None` marks a value that is left open.
    fixed: Vec<Option<ScalarValue>>,
    /// `None` if the query needs the general plan.
    pub(crate) compiled_query: Option<(CompiledQuery, Arc<[ResultColumn]>)>,
}

pub(crate) struct PlanCache {
    plans: Cache<PlanKey, Arc<PlanCacheEntry<Arc<CachedPlan>>>>,
    descriptions: Cache<PlanKey, Arc<PlanCacheEntry<Description>>>,
}

fn cache<T: Send + Sync + 'static>(bytes: usize) -> Cache<PlanKey, Arc<PlanCacheEntry<T>>> {
    let weigh = |_: &PlanKey, entry: &Arc<PlanCacheEntry<T>>| u32::try_from(entry.size).unwrap_or(u32::MAX);
    Cache::builder()
        .max_capacity(bytes as u64)
        .weigher(weigh)
        .eviction_policy(moka::policy::EvictionPolicy::lru())
        .build()
}

impl PlanKey {
    fn new(context: &StatementContext, template: &QueryTemplate, types: Vec<Option<DataType>>) -> Self {
        Self { fingerprint: template.fingerprint.clone(), types, settings: context.settings.clone() }
    }
}

impl<T> PlanCacheEntry<T> {
    fn new(context: &StatementContext, size: usize, value: T) -> Arc<Self> {
        Arc::new(Self { objects: Arc::downgrade(&context.objects), size, value })
    }

    fn is_current(&self, context: &StatementContext) -> bool {
        std::ptr::eq(self.objects.as_ptr(), Arc::as_ptr(&context.objects))
    }
}

impl PlanCache {
    pub(crate) fn new(bytes: usize) -> Self {
        Self { plans: cache(bytes / 4 * 3), descriptions: cache(bytes / 4) }
    }

    /// The plan for these values, and whether it was a cache hit. On a miss, `make` gets the values to specialize to.
    pub(crate) fn plan(
        &self,
        context: &StatementContext,
        template: &QueryTemplate,
        values: &[ScalarValue],
        make: impl FnOnce(&[Option<ScalarValue>]) -> Option<(CompiledQuery, Arc<[ResultColumn]>)>,
    ) -> (Arc<CachedPlan>, bool) {
        let key = PlanKey::new(context, template, super::parameters::types_of(values));
        let fixed: Vec<_> = match self.plans.get(&key) {
            None => values.iter().cloned().map(Some).collect(),
            Some(entry) => {
                let mut pairs = entry.value.fixed.iter().zip(values);
                if entry.is_current(context)
                    && pairs.clone().all(|(fixed, value)| fixed.as_ref().is_none_or(|it| it == value))
                {
                    return (entry.value.clone(), true);
                }
                pairs.by_ref().map(|(fixed, value)| fixed.clone().filter(|it| it == value)).collect()
            }
        };
        let compiled_query = make(&fixed);
        let held = fixed.iter().flatten().map(ScalarValue::size).sum::<usize>();
        let size = template.size + held + compiled_query.as_ref().map_or(0, |(it, _)| it.size());
        let plan = Arc::new(CachedPlan { fixed, compiled_query });
        self.plans.insert(key, PlanCacheEntry::new(context, size, plan.clone()));
        self.plans.run_pending_tasks();
        (plan, false)
    }

    /// The cached description of a query with these declared parameter types.
    pub(crate) fn description(
        &self,
        context: &StatementContext,
        template: &QueryTemplate,
        declared: &[Option<DataType>],
        make: impl FnOnce() -> Result<Description>,
    ) -> Result<Description> {
        let lifted = super::parameters::types_of(&template.literals);
        // The `Null` type separates the declared parameters from the literals in the key.
        let key = PlanKey::new(context, template, [declared, &[Some(DataType::Null)], &lifted].concat());
        if let Some(entry) = self.descriptions.get(&key).filter(|entry| entry.is_current(context)) {
            return Ok(entry.value.clone());
        }
        let description = make()?;
        let size =
            template.size + 256 * (description.parameters.len() + description.columns.as_ref().map_or(0, Vec::len));
        self.descriptions.insert(key, PlanCacheEntry::new(context, size, description.clone()));
        self.descriptions.run_pending_tasks();
        Ok(description)
    }
}
