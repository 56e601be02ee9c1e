//! CREATE PROJECTION, ALTER PROJECTION, and the projections that the `sub-query` hint registers.

use std::collections::BTreeSet;

use hopgate_connectors::Storage;
use hopgate_manager::{CatalogObject, ObjectBody, ProjectionRecord};
use hopgate_projections::{DesiredState, Projection, ProjectionDefinition, ProjectionOptions, Retention};
use hopgate_sql::{Privilege, ProjectionChange, parse_query};
use hopgate_tables::{CachePolicy, Table};
use hopgate_types::time::Zone;
use hopgate_types::{Name, Notice, OptionMap, Result, SqlError, SqlState};
use uuid::Uuid;

use super::{CatalogChange, change_options};
use crate::auth::denied;
use crate::catalog::{OpenObject, desired_state_of, name_of};

/// Hints stop registering once a table has this many projections, so that literals cannot pile them up.
const MOST_BY_HINT: usize = 64;

fn checked_desired_state(record: &ProjectionRecord, definition: &ProjectionDefinition) -> Result<DesiredState> {
    let desired = desired_state_of(record)?;
    if desired.options.retention.is_some() && definition.slice_width().is_none() {
        return Err(SqlState::InvalidObjectDefinition
            .error("\"retention\" needs a window or a time bucket among the projection's keys"));
    }
    Ok(desired)
}

/// Refuses a `max-lag` with no unit, which would be milliseconds.
fn check_unit(max_lag: Option<&String>) -> Result<()> {
    match max_lag.and_then(|it| it.trim().parse::<u64>().ok()) {
        Some(number @ 1..) => Err(SqlState::InvalidParameterValue
            .error(format!("\"max-lag\" needs a unit, as in '{number} s' or '{number} min'"))),
        _ => Ok(()),
    }
}

impl CatalogChange {
    pub(super) fn definition(&self, sql: &str) -> Result<(ProjectionDefinition, BTreeSet<Uuid>)> {
        let scope = self.scope();
        let definition = ProjectionDefinition::new(scope.plan(&parse_query(sql)?, &self.settings)?, &self.settings)?;
        if !definition.dimension_tables().chain([definition.table()]).all(|table| self.access().reads(table)) {
            return Err(denied("to make a projection")
                .with_detail("It takes SELECT on each table itself, not on a view of it."));
        }
        Ok((definition, scope.into_read()))
    }

    pub(super) async fn create_projection(
        &mut self,
        name: Name,
        sql: String,
        options: OptionMap,
        if_not_exists: bool,
    ) -> Result<()> {
        if !self.is_free(&name, if_not_exists)? {
            return Ok(());
        }
        check_unit(options.get("max-lag"))?;
        let (definition, reads) = self.definition(&sql)?;
        if name.schema == Name::TEMPORARY_SCHEMA {
            return Err(SqlError::unsupported("a temporary projection"));
        }
        let record = ProjectionRecord {
            dialect: self.settings.dialect_of(&parse_query(&sql)?).name().into(),
            sql,
            default_schema: self.settings.schema().into(),
            other_schemas: self.settings.path()[1..].into(),
            widths: self.objects.widths(&reads),
            time_zone: self.settings.zone.name().to_string(),
            options,
            suspended: false,
            generation: 0,
            location: String::new(),
            successor: None,
            declaration: None,
            is_automatic: false,
        };
        let object = self.new_object(self.memo.id_for(&name), name, reads, ObjectBody::Projection(record.clone()));
        self.start_projection(object, record, definition).await
    }

    /// Gives a projection an empty store, and starts its upkeep once the catalog has it.
    pub(super) async fn start_projection(
        &mut self,
        object: CatalogObject,
        record: ProjectionRecord,
        definition: ProjectionDefinition,
    ) -> Result<()> {
        let (desired, name) = (checked_desired_state(&record, &definition)?, name_of(&object));
        if let Storage::External(table) = self.objects.storage(definition.table())? {
            table.check_projectable()?;
        }
        let (store, location) = self.new_files(&name, object.id, definition.layout()?, CachePolicy::Hot, false).await?;
        let storage_of = |table| self.objects.storage(table).cloned();
        let projection =
            Projection::open(object.id, name, definition, desired, storage_of, store, self.engine.remote_runner())?;
        let body = ObjectBody::Projection(ProjectionRecord { location, ..record });
        self.put(CatalogObject { body, ..object }, OpenObject::Projection(projection.clone()))?;
        self.once_stored(move |change| {
            projection.offer_sources(change.objects.projections_on(projection.definition.table()));
            change.engine.start(&projection);
        });
        Ok(())
    }

    pub(super) async fn register(&mut self, sql: String) -> Result<()> {
        let objects = self.objects.clone();
        let (wanted, _) = self.definition(&sql)?;
        let siblings: Vec<_> = objects.projections_on(wanted.table()).collect();
        if siblings.iter().any(|it| it.definition.covers(&wanted)) {
            return Ok(());
        }
        if siblings.len() >= MOST_BY_HINT {
            return Err(SqlState::ProgramLimitExceeded
                .error(format!("its table has {MOST_BY_HINT} projections already"))
                .with_hint("Compare with parameters, or move the conditions that vary outside the marked subquery."));
        }
        let table = objects.catalog.object(wanted.table());
        let table = table.ok_or_else(|| SqlError::internal("a projection's table is not in the catalog"))?;
        let stem: String = table.name.chars().take(60).collect();
        let mut names = (1..).map(|number| Name::new(&table.schema, format!("{stem}_auto_{number}")));
        let name =
            names.find(|name| objects.find(name).is_none()).ok_or_else(|| SqlError::internal("no name is free"))?;
        self.create_projection(name.clone(), sql, OptionMap::new(), false).await?;
        let detail = Some("It is backfilling, and answers this query once it has finished.".into());
        self.notices
            .push(Notice { detail, ..Notice::new(format!("the marked subquery is now the projection \"{name}\"")) });
        Ok(())
    }

    pub(super) async fn alter_projection(&mut self, name: &Name, change: ProjectionChange) -> Result<()> {
        let objects = self.objects.clone();
        let object = objects.require(name, None)?;
        if matches!(change, ProjectionChange::Rebuild | ProjectionChange::Resume) {
            self.access().check(Privilege::Select, object)?;
        }
        if let (Err(error), ObjectBody::Projection(old), ProjectionChange::Rebuild) =
            (objects.opened(object), &object.body, &change)
            && error.state == SqlState::DataCorrupted
        {
            let definition = objects.definition(&self.engine, object, old)?;
            let has_expired = match objects.storage(definition.table())? {
                Storage::Managed(table) => table.snapshot().retention_cutoff_ms().is_some(),
                Storage::External(table) => table.is_endless(),
            };
            self.start_projection(CatalogObject::clone(object), old.clone(), definition).await?;
            let directory = self.engine.warehouse.join(&old.location);
            if has_expired {
                let kept =
                    format!("slices whose rows have expired are not in the new projection, and stay in {directory}");
                self.notices.push(Notice::warning(kept));
            } else {
                self.once_stored(move |_| Table::abandon(&directory));
            }
            return Ok(());
        }
        let (object, projection) = objects.named_projection(name)?;
        let ObjectBody::Projection(mut record) = object.body.clone() else {
            return Err(SqlError::internal("a projection is recorded as something else"));
        };
        // A projection that a person has changed is theirs.
        record.is_automatic &= matches!(change, ProjectionChange::Rebuild);
        match change {
            ProjectionChange::Suspend => record.suspended = true,
            ProjectionChange::Resume => record.suspended = false,
            ProjectionChange::Rebuild => {
                projection.follow().await.and_then(|()| projection.check_rebuild()).map(|()| record.generation += 1)?
            }
            ProjectionChange::Options(changes) => {
                check_unit(changes.get("max-lag").and_then(Option::as_ref))?;
                let is_given = |key: &str| changes.get(key).is_some_and(Option::is_some);

                change_options(&mut record.options, changes.clone(), |it| ProjectionOptions::parse(it).map(drop))?;
                Retention::note_zone(
                    &mut record.options,
                    is_given,
                    &self.settings.zone,
                    &Zone::parse(&record.time_zone)?,
                )?;
            }
            ProjectionChange::Refresh => return Err(SqlError::internal("REFRESH was taken for a change")),
        }
        let desired = checked_desired_state(&record, &projection.definition)?;
        self.put(
            CatalogObject { body: ObjectBody::Projection(record), ..CatalogObject::clone(object) },
            OpenObject::Projection(projection.clone()),
        )?;
        let projection = projection.clone();
        self.once_stored(move |_| projection.set_desired_state(desired));
        self.tell_holder(object.id);
        Ok(())
    }
}
