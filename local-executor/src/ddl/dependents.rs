//! Keeps the views, projections and jobs that read an object meaning what they did when that object changes.
//!
//! Their SQL is rewritten, and then planned before and after the change. If the plans differ in what they read or
//! give, the change is refused.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use hopgate_exec::block_in_place;
use hopgate_manager::{CatalogObject, Edit, ObjectBody, Role, Widths};
use hopgate_projections::{ProjectionDefinition, UnboundTable};
use hopgate_sql::{ReferenceChange, Settings, analyze, optimize, parse_query, rewrite_references, settle_types};
use hopgate_types::{Dialect, PartialName, Result, SqlError, SqlState, without_marks};
use uuid::Uuid;

use super::CatalogChange;
use crate::Engine;
use crate::auth::RoleAccess;
use crate::catalog::{OpenCatalog, OpenObject, kind_of, name_of};
use crate::query::RelationScope;

/// What a stored query gives and reads, as far as its plan shows.
#[derive(Default)]
pub(super) struct QueryOutline {
    pub(super) outputs: Vec<(String, DataType)>,
    pub(super) reads: BTreeSet<Uuid>,
    /// The stored columns that it reads of the table in question. `None` if that is not known.
    pub(super) columns: Option<BTreeSet<String>>,
    pub(super) definition: Option<ProjectionDefinition>,
}

impl QueryOutline {
    pub(super) fn of(engine: &Engine, objects: &OpenCatalog, id: Uuid, table: Uuid) -> Result<Self> {
        let object =
            objects.catalog.object(id).ok_or_else(|| SqlError::internal("a dependent is not in the catalog"))?;
        let scope = RelationScope::unchecked(engine, objects);
        let (plan, settings, mut reads) = match &object.body {
            ObjectBody::Projection(record) => objects.projection_query(engine, object, record)?,
            ObjectBody::Job(record) => {
                let planned = engine.plan_job(objects, record, &object.owner, Some(object))?;
                let columns = planned.plan.columns_read(table);
                return Ok(Self { columns: Some(columns), reads: planned.uses, ..Self::default() });
            }
            ObjectBody::Function(record) => {
                scope.compile(object, record, &Settings::default())?;
                return Ok(Self { reads: scope.into_read(), ..Self::default() });
            }
            ObjectBody::View(_) | ObjectBody::Table(_) => {
                (scope.relation(&name_of(object).into(), &Settings::default())?, Settings::default(), scope.into_read())
            }
        };
        reads.remove(&id);
        let is_projection = matches!(object.body, ObjectBody::Projection(_));
        let columns = analyze(plan.clone(), &settings, 0)
            .and_then(optimize)
            .and_then(|it| UnboundTable::columns_read(&it, table));
        Ok(Self {
            definition: is_projection.then(|| ProjectionDefinition::new(plan.clone(), &settings)).transpose()?,
            outputs: settle_types(plan)?
                .schema()
                .fields()
                .iter()
                .map(|it| (without_marks(it.name()), it.data_type().clone()))
                .collect(),
            columns: columns.ok(),
            reads,
        })
    }

    fn is_like(&self, other: &Self) -> bool {
        (&self.outputs, &self.reads) == (&other.outputs, &other.reads)
            && self.definition.iter().zip(&other.definition).all(|(own, other)| own.stores_like(other))
    }
}

/// The parts of a record that refer to other objects: its SQL, its widths, and the settings that its names are found
/// under.
pub(super) fn references_of(body: &mut ObjectBody) -> Result<Option<(Vec<&mut String>, &mut Widths, Settings)>> {
    let on_path = |first: &str, others: &[String]| Settings::default().of_definition(first, others, Dialect::Postgres);
    Ok(match body {
        ObjectBody::View(it) => {
            Some((vec![&mut it.sql], &mut it.widths, on_path(&it.default_schema, &it.other_schemas)))
        }
        ObjectBody::Projection(it) => {
            Some((vec![&mut it.sql], &mut it.widths, on_path(&it.default_schema, &it.other_schemas)))
        }
        ObjectBody::Job(it) => {
            let mut settings = Settings::default();
            it.settings.get("search_path").into_iter().try_for_each(|path| settings.set("search_path", path))?;
            let inserts = [&mut it.first_insert].into_iter().chain(&mut it.other_inserts);
            Some((inserts.map(|it| &mut it.sql).collect(), &mut it.widths, settings))
        }
        ObjectBody::Table(_) | ObjectBody::Function(_) => None,
    })
}

pub(super) fn needed_by(change: &str, dependent: &CatalogObject) -> SqlError {
    SqlState::DependentObjectsStillExist.error(format!(
        "cannot {change}: {} \"{}\" depends on it",
        kind_of(dependent),
        name_of(dependent)
    ))
}

impl CatalogChange {
    /// Stages the changed record of a view, a projection or a job, which goes on running as it is.
    pub(super) fn restate(&mut self, object: CatalogObject) -> Result<()> {
        match &object.body {
            ObjectBody::View(view) => {
                parse_query(&view.sql).and_then(|query| self.put(object, OpenObject::View(query)))
            }
            _ => self.stage(vec![Edit::Put(Arc::new(object))]),
        }
    }

    /// Rewrites the references to `subject`, as the catalog `before` its change resolved them.
    pub(super) fn rewrite_dependents(
        &mut self,
        before: &OpenCatalog,
        subject: &CatalogObject,
        change: &ReferenceChange<'_>,
    ) -> Result<()> {
        let access = RoleAccess::new(before, Role::ADMIN);
        for old in self.objects.catalog.dependents([subject.id]) {
            let mut new = CatalogObject::clone(&old);
            let Some((statements, widths, settings)) = references_of(&mut new.body)? else { continue };
            let is_meant = |name: &PartialName| {
                access.locate(name, &settings, |it| old.reads.contains(&it.id)) == name_of(subject)
            };
            let width = widths.get_mut(&subject.id);
            match (change, width) {
                (ReferenceChange::RenamedColumn(names), Some(width)) if *width < names.len() => {}
                (ReferenceChange::DroppedColumn(place), Some(width)) if *width <= *place => {}
                (_, width) => {
                    width
                        .filter(|_| matches!(change, ReferenceChange::DroppedColumn(_)))
                        .into_iter()
                        .for_each(|it| *it -= 1);
                    for sql in statements {
                        *sql = rewrite_references(sql, is_meant, change)
                            .map_err(|error| error.within(format_args!("{} \"{}\"", kind_of(&old), name_of(&old))))?;
                    }
                }
            }
            if new != *old {
                self.restate(new)?;
            }
        }
        Ok(())
    }

    /// The dependents of `subject` that no longer mean what they did `before`, or for which `is_hit` holds of an
    /// outline.
    pub(super) fn affected(
        &self,
        before: &OpenCatalog,
        subject: Uuid,
        is_hit: impl Fn(&CatalogObject, &QueryOutline) -> bool,
    ) -> Vec<Arc<CatalogObject>> {
        let outline =
            |objects: &OpenCatalog, id| block_in_place(async { QueryOutline::of(&self.engine, objects, id, subject) });
        // A list of aliases finds columns by their places, which a dropped one shifts.
        let was_there = |name: &String| before.table(subject).is_some_and(|it| it.schema.index_of(name).is_ok());
        let has_shifted = |old: &QueryOutline, new: &QueryOutline| {
            old.columns.iter().zip(&new.columns).any(|(old, new)| new.difference(old).any(was_there))
        };
        let is_affected = |it: &Arc<CatalogObject>| match (outline(before, it.id), outline(&self.objects, it.id)) {
            (Ok(old), Ok(new)) => !old.is_like(&new) || has_shifted(&old, &new) || is_hit(it, &old) || is_hit(it, &new),
            (old, _) => old.is_ok(),
        };
        self.objects.catalog.dependents([subject]).into_iter().filter(is_affected).collect()
    }

    pub(super) fn check_unaffected(&self, before: &OpenCatalog, subject: Uuid, change: &str) -> Result<()> {
        self.affected(before, subject, |_, _| false).first().map_or(Ok(()), |it| Err(needed_by(change, it)))
    }
}
