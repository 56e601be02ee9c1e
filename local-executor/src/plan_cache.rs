//! What has been planned, kept for the next statement that differs only in its values.
//!
//! A statement's values are its parameters and the literals that its template has lifted. The first
//! plan is made for just those values. When another statement differs in one, the plan is made again
//! with that one left open. So a value that never changes still takes part in matching, as in
//! `site = 'eu'` with a projection of that site, and planning soon ends.

use std::sync::{Arc, Weak};

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use hopgate_projections::Shortcut;
use hopgate_sql::{Outline, Settings, Template};
use hopgate_types::Result;
use moka::sync::Cache;

use crate::objects::Objects;
use crate::query::Context;
use crate::{Column, Description};

#[derive(PartialEq, Eq, Hash)]
struct Key {
    outline: Outline,
    types: Vec<Option<DataType>>,
    settings: Settings,
}

/// A plan holds for the catalog that it was made over, which it does not keep alive.
struct Entry<T> {
    objects: Weak<Objects>,
    size: usize,
    value: T,
}

pub(crate) struct Plan {
    /// The values that it is made for. The others are open.
    fixed: Vec<Option<ScalarValue>>,
    /// `None` if the query needs the general plan.
    pub(crate) shortcut: Option<(Shortcut, Arc<[Column]>)>,
}

pub(crate) struct PlanCache {
    plans: Cache<Key, Arc<Entry<Arc<Plan>>>>,
    descriptions: Cache<Key, Arc<Entry<Description>>>,
}

fn cache<T: Send + Sync + 'static>(bytes: usize) -> Cache<Key, Arc<Entry<T>>> {
    let weigh = |_: &Key, entry: &Arc<Entry<T>>| u32::try_from(entry.size).unwrap_or(u32::MAX);
    Cache::builder()
        .max_capacity(bytes as u64)
        .weigher(weigh)
        .eviction_policy(moka::policy::EvictionPolicy::lru())
        .build()
}

impl Key {
    fn new(context: &Context, template: &Template, types: Vec<Option<DataType>>) -> Self {
        Self { outline: template.outline.clone(), types, settings: context.settings.clone() }
    }
}

impl<T> Entry<T> {
    fn new(context: &Context, size: usize, value: T) -> Arc<Self> {
        Arc::new(Self { objects: Arc::downgrade(&context.objects), size, value })
    }

    fn is_current(&self, context: &Context) -> bool {
        std::ptr::eq(self.objects.as_ptr(), Arc::as_ptr(&context.objects))
    }
}

impl PlanCache {
    pub(crate) fn new(bytes: usize) -> Self {
        Self { plans: cache(bytes / 4 * 3), descriptions: cache(bytes / 4) }
    }

    /// The plan for these values, and whether it was there already. `make` is told which are to be fixed.
    pub(crate) fn plan(
        &self,
        context: &Context,
        template: &Template,
        values: &[ScalarValue],
        make: impl FnOnce(&[Option<ScalarValue>]) -> Option<(Shortcut, Arc<[Column]>)>,
    ) -> (Arc<Plan>, bool) {
        let key = Key::new(context, template, crate::parameters::types_of(values));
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
        let shortcut = make(&fixed);
        let held = fixed.iter().flatten().map(ScalarValue::size).sum::<usize>();
        let size = template.size + held + shortcut.as_ref().map_or(0, |(it, _)| it.size());
        let plan = Arc::new(Plan { fixed, shortcut });
        self.plans.insert(key, Entry::new(context, size, plan.clone()));
        self.plans.run_pending_tasks();
        (plan, false)
    }

    /// The description of a query whose parameters are declared so.
    pub(crate) fn description(
        &self,
        context: &Context,
        template: &Template,
        declared: &[Option<DataType>],
        make: impl FnOnce() -> Result<Description>,
    ) -> Result<Description> {
        let lifted = crate::parameters::types_of(&template.literals);
        // The type in between keeps the declared parameters apart from the literals.
        let key = Key::new(context, template, [declared, &[Some(DataType::Null)], &lifted].concat());
        if let Some(entry) = self.descriptions.get(&key).filter(|entry| entry.is_current(context)) {
            return Ok(entry.value.clone());
        }
        let description = make()?;
        let size =
            template.size + 256 * (description.parameters.len() + description.columns.as_ref().map_or(0, Vec::len));
        self.descriptions.insert(key, Entry::new(context, size, description.clone()));
        self.descriptions.run_pending_tasks();
        Ok(description)
    }
}
