//! DDL in a transaction.
//!
//! Each statement is a *step*. It is rehearsed on the connection's own copy of the catalog, and again whenever the
//! shared catalog has changed. COMMIT runs all steps once more under the DDL lock, and stores their edits together. So
//! an open transaction holds nobody up, and ROLLBACK only forgets the steps.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::arrow::datatypes::SchemaRef;
use hopgate_exec::{block_in_place, spawn_blocking};
use hopgate_manager::{CatalogObject, Edit, ObjectBody, TableRecord};
use hopgate_sql::{DdlStatement, Settings};
use hopgate_tables::io::Location;
use hopgate_tables::{CachePolicy, PreparedCommit, Table, TableLayout, TableView};
use hopgate_types::{Name, Notice, Result, SqlError, SqlState};
use parking_lot::Mutex;
use uuid::Uuid;

use super::{CatalogChange, ChangeOutcome, location};
use crate::catalog::{OpenCatalog, Temporaries, name_of, table_record};
use crate::{Engine, StatementWatch};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ChangeMode {
    /// One statement, which is stored at once.
    Immediate,
    /// The steps of a transaction that is still open.
    Rehearsal,
    Commit,
}

#[derive(Clone)]
pub(crate) struct DdlStep {
    statement: DdlStatement,
    settings: Settings,
    memo: Arc<StepMemo>,
}

/// What the first run of a step found and made, so that later runs do the same or fail.
#[derive(Default)]
pub(super) struct StepMemo {
    has_run: AtomicBool,
    /// The objects that its names stood for.
    subjects: Mutex<BTreeSet<Uuid>>,
    ids: Mutex<BTreeMap<Name, Uuid>>,
    files: Mutex<BTreeMap<Name, Arc<NewFiles>>>,
    /// The tables that it has renamed or dropped, as they were then.
    displaced: Mutex<Vec<TableView>>,
}

/// The files of a table or projection that the catalog does not name yet. Dropping them removes them, unless they are
/// kept.
pub(super) struct NewFiles {
    table: Arc<Table>,
    schema: SchemaRef,
    is_provisional: bool,
    is_kept: AtomicBool,
}

pub(super) fn overtaken(name: &Name) -> SqlError {
    SqlState::SerializationFailure
        .error(format!("another transaction has changed \"{name}\" since this one used it"))
        .with_hint("Try again.")
}

impl DdlStep {
    pub(crate) fn new(statement: DdlStatement, settings: Settings) -> Self {
        Self { statement, settings, memo: Arc::default() }
    }

    /// Takes the tables that it has renamed or dropped to be as the transaction sees them, which may be older.
    pub(crate) fn see_displaced(&self, mut view: impl FnMut(&Arc<Table>) -> TableView) {
        self.memo.displaced.lock().iter_mut().for_each(|it| *it = view(&it.table));
    }

    pub(crate) fn has_created(&self, id: Uuid) -> bool {
        self.memo.ids.lock().values().any(|it| *it == id)
    }
}

impl StepMemo {
    pub(super) fn note_subject(&self, object: &CatalogObject) -> Result<()> {
        let mut subjects = self.subjects.lock();
        if self.has_run.load(Ordering::Relaxed) && !subjects.contains(&object.id) {
            return Err(overtaken(&name_of(object)));
        }
        subjects.insert(object.id);
        Ok(())
    }

    pub(super) fn note_displaced(&self, table: &Arc<Table>) {
        self.displaced.lock().extend((!self.has_run.load(Ordering::Relaxed)).then(|| table.view()));
    }

    /// The id of the new object, or of the new files, with this name.
    pub(super) fn id_for(&self, name: &Name) -> Uuid {
        *self.ids.lock().entry(name.clone()).or_insert_with(Uuid::new_v4)
    }
}

impl NewFiles {
    pub(super) fn keep(&self) {
        self.is_kept.store(true, Ordering::Relaxed);
    }

    /// Clears the mark, now that the catalog names the files. A sweep spares those whether or not they have it.
    pub(super) fn confirm(&self) {
        if self.is_provisional
            && let Err(error) = block_in_place(async { self.table.set_provisional(false) })
        {
            tracing::warn!(%error, "could not clear the mark of a new table");
        }
    }
}

impl Drop for NewFiles {
    fn drop(&mut self) {
        if !*self.is_kept.get_mut() {
            self.table.close();
            if self.table.is_shared() {
                self.table.directory().clone().discard(|directory| {
                    Table::abandon(directory);
                    Ok(())
                });
            }
        }
    }
}

impl CatalogChange {
    /// Creates the files of the object `id`, unless an earlier run of the step has. Gives them with their location.
    pub(super) async fn new_files(
        &mut self,
        name: &Name,
        id: Uuid,
        layout: Arc<TableLayout>,
        policy: CachePolicy,
        is_table: bool,
    ) -> Result<(Arc<Table>, String)> {
        let (location, known) = (location(name, self.memo.id_for(name)), self.memo.files.lock().get(name).cloned());
        let files = match known {
            Some(files) if files.schema == *layout.schema() => files,
            Some(_) => return Err(overtaken(name)),
            None => {
                let is_temporary = name.schema == Name::TEMPORARY_SCHEMA;
                let home = if is_temporary {
                    Location::Local(self.engine.scratch_directory())
                } else {
                    self.engine.warehouse.clone()
                };
                let (schema, is_provisional) =
                    (layout.schema().clone(), self.mode != ChangeMode::Immediate && !is_temporary);
                let table =
                    Table::create(home.join(&location), id.to_string(), layout, self.engine.cache.clone(), policy)
                        .await?;
                let files = Arc::new(NewFiles { table: table.clone(), schema, is_provisional, is_kept: false.into() });
                if is_provisional {
                    let table = table.clone();
                    spawn_blocking(move || table.set_provisional(true)).await?;
                }
                if !is_temporary {
                    self.engine.shared(table, is_table).await?;
                }
                self.memo.files.lock().insert(name.clone(), files.clone());
                files
            }
        };
        self.staged.get_mut().new_files.push(files.clone());
        Ok((files.table.clone(), location))
    }

    async fn run_steps(&mut self, steps: &[DdlStep]) -> Result<()> {
        for DdlStep { statement, settings, memo } in steps {
            (self.settings, self.memo) = (settings.clone(), memo.clone());
            self.define(statement.clone()).await?;
            // IF NOT EXISTS may now skip a table that the transaction has filled.
            let is_there = |name: &Name, files: &NewFiles| {
                self.objects
                    .find(name)
                    .is_some_and(|it| table_record(it).is_none() || self.objects.id_of(&files.table).is_some())
            };
            if let Some((name, _)) = memo.files.lock().iter().find(|(name, files)| !is_there(name, files)) {
                return Err(overtaken(name));
            }
            memo.has_run.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Runs the steps for the last time, and adds the prepared writes to their tables' records.
    async fn commit_steps(&mut self, steps: Arc<[DdlStep]>, prepared: Vec<PreparedCommit>) -> Result<()> {
        let before = self.objects.clone();
        self.mode = ChangeMode::Commit;
        self.run_steps(&steps).await?;
        self.notices.clear();
        // A transaction that puts a new table in the place of an old one must not lose the rows that were written
        // meanwhile.
        for view in steps.iter().flat_map(|it| it.memo.displaced.lock().clone()) {
            let dropped = before.id_of(&view.table).filter(|id| self.objects.table(*id).is_none());
            let name = dropped.and_then(|id| before.catalog.object(id)).map(|it| name_of(it));
            let replaced = name.filter(|name| self.objects.find(name).is_some());
            self.staged.get_mut().replaced.extend(replaced.map(|name| (name, view)));
        }
        for commit in &prepared {
            let object = self.objects.id_of(commit.table()).and_then(|id| self.objects.catalog.object(id));
            let (object, record) = object
                .and_then(|it| Some((it, table_record(it)?)))
                .ok_or_else(|| SqlState::UndefinedTable.error("a table was dropped before its rows were committed"))?;
            let body = ObjectBody::Table(TableRecord { prepared_commit: Some(commit.text.clone()), ..record.clone() });
            self.stage(vec![Edit::Put(Arc::new(CatalogObject { body, ..CatalogObject::clone(object) }))])?;
        }
        self.staged.get_mut().prepared = prepared;
        Ok(())
    }
}

impl Engine {
    /// What the steps make of `objects`. Nothing is stored, and nobody else sees it.
    pub(crate) async fn rehearse(
        self: &Arc<Self>,
        objects: Arc<OpenCatalog>,
        steps: &[DdlStep],
    ) -> Result<(Arc<OpenCatalog>, Vec<Notice>)> {
        let mut change = CatalogChange::new(self, objects, &Settings::default(), ChangeMode::Rehearsal);
        Box::pin(change.run_steps(steps)).await.map(|()| (change.objects, change.notices))
    }

    /// Commits a transaction's steps and writes, all or none.
    pub(crate) async fn commit_steps(
        self: &Arc<Self>,
        (steps, prepared): (Arc<[DdlStep]>, Vec<PreparedCommit>),
        session: (&Settings, &Temporaries),
        watch: &StatementWatch,
    ) -> Result<ChangeOutcome> {
        // No step of a transaction asks to be run again.
        let prepared = Mutex::new(prepared);
        self.change(session, Some(watch), move |change| {
            Box::pin(change.commit_steps(steps.clone(), std::mem::take(&mut prepared.lock())))
        })
        .await
    }
}
