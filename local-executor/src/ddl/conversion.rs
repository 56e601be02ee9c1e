//! Converts a table of daily partitions into a zipper table. The new table is built beside the old one, and the catalog
//! switches to it last.

use std::sync::Arc;

use hopgate_exec::spawn_blocking;
use hopgate_manager::{CatalogObject, LockGuard, ObjectBody, TableRecord};
use hopgate_tables::{CachePolicy, Table, TableLayout, Version};
use hopgate_types::{Result, SqlError, SqlState};
use tokio::sync::OwnedMutexGuard;
use uuid::Uuid;

use super::steps::ChangeMode;
use super::{CatalogChange, location};
use crate::Engine;
use crate::catalog::{OpenObject, OpenTable, is_temporary, kind_of, name_of, record_of};

/// The right to build a zipper table. An unfinished one looks dropped, so the sweep of dropped tables takes this too.
pub(crate) type ConversionLock = (OwnedMutexGuard<()>, Option<LockGuard>);

/// A zipper table that the catalog does not name yet. Dropping this value deletes its files.
pub(super) struct ConvertedTable {
    /// The source table's catalog entry, and the version that was copied.
    source: (CatalogObject, Version),
    files: Option<Arc<Table>>,
    location: String,
    _lock: ConversionLock,
}

impl Drop for ConvertedTable {
    fn drop(&mut self) {
        self.files.take().into_iter().for_each(|files| files.destroy());
    }
}

impl Engine {
    pub(crate) async fn lock_conversions(&self) -> Result<ConversionLock> {
        let here = self.conversions.clone().lock_owned().await;
        match self.member() {
            Some(member) => Ok((here, member.lock_guard("conversion", self).await?)),
            None => Ok((here, None)),
        }
    }

    async fn convert(
        &self,
        object: CatalogObject,
        plain: Arc<Table>,
        layout: Arc<TableLayout>,
    ) -> Result<ConvertedTable> {
        let _lock = self.lock_conversions().await?;
        let (view, location) = (plain.view(), location(&name_of(&object), Uuid::new_v4()));
        let (directory, cache) = (self.warehouse.join(&location), self.cache.clone());
        let zipped = Table::create(directory, object.id.to_string(), layout, cache, CachePolicy::Hot).await?;
        let converted =
            ConvertedTable { source: (object, view.snapshot.version), files: Some(zipped.clone()), location, _lock };
        let new = zipped.clone();
        spawn_blocking(move || new.set_provisional(true)).await?;
        view.copy_into(&zipped, self.room_for_loads()).await.map(|()| converted)
    }
}

impl CatalogChange {
    pub(super) async fn convert(
        &mut self,
        object: &CatalogObject,
        old: &OpenTable,
        mut table: OpenTable,
        layout: Arc<TableLayout>,
    ) -> Result<()> {
        let Some(plain) = old.managed().filter(|_| !old.is_zipper()) else {
            return Err(SqlError::unsupported("changing the layout, the key or the date format of a zipper table")
                .with_hint("Create another table, and INSERT the rows into that."));
        };
        if self.mode != ChangeMode::Immediate {
            return Err(SqlState::ActiveSqlTransaction
                .error("a conversion cannot be rolled back, so it cannot be part of a transaction")
                .with_hint("Run it alone, with autocommit."));
        } else if is_temporary(object) {
            return Err(SqlError::unsupported("converting a temporary table"));
        }
        let dependents = self.objects.catalog.dependents([object.id]);
        if let Some(other) = dependents
            .iter()
            .find(|it| matches!(it.body, ObjectBody::Projection(_) | ObjectBody::Job(_)) && !self.gives_way(it))
        {
            return Err(SqlState::DependentObjectsStillExist
                .error(format!(
                    "{} \"{}\" follows the table's files, which are to be replaced",
                    kind_of(other),
                    name_of(other)
                ))
                .with_hint("Drop it, and create it again afterwards."));
        }
        let Some(_no_removals) = self.lock_of(plain) else { return Ok(()) };
        let built = self.held.converted.take().filter(|it| it.source.0 == *object);
        let Some((zipped, mut converted)) = built.and_then(|it| Some((it.files.clone()?, it))) else {
            let (engine, object, plain) = (self.engine.clone(), object.clone(), plain.clone());
            self.again_after(|held| async move { Ok(held.with(engine.convert(object, plain, layout).await?)) });
            return Ok(());
        };
        self.without_automatic(dependents)?;
        table.attach(zipped.clone())?;
        let (new, old, version) = (zipped.clone(), plain.clone(), converted.source.1);
        spawn_blocking(move || new.set_provisional(false).and_then(|()| old.seal(version))).await?;
        // If a later step fails, the stored catalog may name either table. So both are kept, and the old one is sealed.
        converted.files = None;
        self.engine.shared(zipped, true).await?;
        let rest = TableRecord { location: Some(converted.location.clone()), ..TableRecord::default() };
        let (body, plain) = (ObjectBody::Table(record_of(&table.definition, rest)), plain.clone());
        // The conversion lock is held until the catalog names the new files.
        self.once_stored(move |_| {
            plain.destroy();
            drop(converted);
        });
        self.put(CatalogObject { body, ..object.clone() }, OpenObject::Table(Arc::new(table)))
    }
}
