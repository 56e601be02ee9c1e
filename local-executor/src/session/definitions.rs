//! The catalog as a connection sees it, and the statements that change it.

use std::sync::Arc;

use hopgate_exec::block_in_place;
use hopgate_sql::{
    ColumnDefault, DdlStatement, MaterializedChange, ObjectKind, ProjectionChange, Settings, Spelling, TableChange,
};
use hopgate_types::{PartialName, Result, SqlError, SqlState};
use uuid::Uuid;

use super::{Session, TransactionState};
use crate::auth::RoleAccess;
use crate::catalog::{OpenCatalog, OpenTable, name_of};
use crate::ddl::{DdlStep, check_materialized};
use crate::write::DefaultValues;

const MOST_STEPS: usize = 10_000;

/// The shared catalog with a connection's temporary objects and its transaction's steps on top.
pub(super) struct DraftCatalog {
    shared: Arc<OpenCatalog>,
    objects: Arc<OpenCatalog>,
    /// Whether `objects` has all the steps.
    is_whole: bool,
}

impl Session {
    /// The catalog as of the last [`Self::catch_up`], or later.
    pub(crate) fn objects(&self) -> Arc<OpenCatalog> {
        self.draft.as_ref().map_or_else(|| self.engine.objects(), |it| it.objects.clone())
    }

    /// Whether the transaction has changed the catalog.
    pub(crate) fn has_steps(&self) -> bool {
        !self.transaction.steps.is_empty()
    }

    /// Whether the transaction has created this object.
    pub(crate) fn has_created(&self, id: Uuid) -> bool {
        self.transaction.steps.iter().any(|it| it.has_created(id))
    }

    /// Goes back to the shared catalog and the temporary objects. [`Self::catch_up`] runs the steps that are left.
    pub(super) fn forget_draft(&mut self) {
        self.draft = (self.has_steps() || !self.temporaries.is_empty()).then(|| {
            let shared = self.engine.objects();
            DraftCatalog { objects: self.temporaries.over(shared.clone()), shared, is_whole: !self.has_steps() }
        });
    }

    /// Takes in what others have committed to the catalog. Fails if that conflicts with the transaction's own changes.
    pub async fn catch_up(&mut self) -> Result<()> {
        self.engine.catch_up().await?;
        let is_stale = |it: &DraftCatalog| !it.is_whole || !Arc::ptr_eq(&it.shared, &self.engine.objects());
        if self.transaction.state != TransactionState::Failed && self.draft.as_ref().is_some_and(is_stale) {
            let shared = self.engine.objects();
            let (objects, _) =
                self.engine.rehearse(self.temporaries.over(shared.clone()), &self.transaction.steps).await?;
            self.draft = Some(DraftCatalog { shared, objects, is_whole: true });
        }
        Ok(())
    }

    /// The written tables that the shared catalog and the temporary objects have, or lack, unlike the draft.
    fn written_tables(&self, were_there: bool, are_there: bool) -> Vec<Uuid> {
        let Some(DraftCatalog { shared, objects, .. }) = &self.draft else { return Vec::new() };
        let was_there = |id: &Uuid| shared.table(*id).is_some() || self.temporaries.ids().contains(id);
        let written = self.transaction.writes.iter().map(|it| it.id);
        written.filter(|id| was_there(id) == were_there && objects.table(*id).is_some() == are_there).collect()
    }

    pub(super) fn created_by_steps(&self) -> Vec<Uuid> {
        self.written_tables(false, true)
    }

    pub(super) fn dropped_by_steps(&self) -> Vec<Uuid> {
        let own = |id: &Uuid| self.has_created(*id);
        self.written_tables(true, false)
            .into_iter()
            .chain(self.written_tables(false, false).into_iter().filter(own))
            .collect()
    }

    /// Carries out CREATE, ALTER, DROP, GRANT or REVOKE.
    pub async fn define(&mut self, definition: &DdlStatement) -> Result<()> {
        self.watch().resource_scope.over(self.define_spelt(definition, Spelling::default())).await
    }

    /// The settings under which a statement with this spelling defines something.
    pub(crate) fn settings_for(&self, spelling: Spelling) -> Settings {
        if spelling.is_flinks {
            self.settings.in_dialect(self.settings.dialect_for(true))
        } else {
            self.settings.clone()
        }
    }

    pub(crate) async fn define_spelt(&mut self, definition: &DdlStatement, spelling: Spelling) -> Result<()> {
        self.check_writable()?;
        self.settle(std::future::pending()).await?;
        let settings = self.settings_for(spelling);
        match definition {
            DdlStatement::AlterProjection { name, change: ProjectionChange::Refresh } => self.refresh(name).await?,
            DdlStatement::MaterializedTable { name, change: MaterializedChange::Refresh } => {
                Box::pin(self.refresh_materialized(name)).await?
            }
            DdlStatement::AlterTable { name, changes, if_exists }
                if changes.iter().any(|it| !matches!(it, TableChange::Options(_))) =>
            {
                for change in changes {
                    Box::pin(self.alter_column(name, change.clone(), *if_exists, &settings)).await?;
                }
                self.settle(std::future::pending()).await?;
            }
            _ if self.transaction.state == TransactionState::Implicit => {
                let known = self.temporaries.ids();
                let outcome = self
                    .engine
                    .define(definition.clone(), (&settings, &self.temporaries), Some(&self.current_watch()))
                    .await?;
                self.temporaries = outcome.temporaries;
                self.notices.extend(outcome.notices);
                if matches!(definition, DdlStatement::CreateTable(table) if table.drops_on_commit) {
                    self.temporaries.remove(
                        &self.temporaries.ids().into_iter().filter(|it| !known.contains(it)).collect::<Vec<_>>(),
                    );
                }
                self.forget_draft();
            }
            _ => self.add_step(definition.clone(), &settings).await?,
        }
        self.note_dialect(
            spelling,
            self.settings.dialect_for(spelling.is_flinks || matches!(definition, DdlStatement::Job { .. })),
        );
        Ok(())
    }

    /// A projection that is not committed has no upkeep yet. Its rows are right all the same.
    async fn refresh(&mut self, name: &PartialName) -> Result<()> {
        let (objects, shared) = (self.objects(), self.engine.objects());
        let id =
            RoleAccess::new(&objects, &self.settings.role).find(name, &self.settings, Some(ObjectKind::Projection))?.id;
        match shared.catalog.object(id) {
            Some(object) => self.engine.refresh(&name_of(object).into(), &self.settings).await,
            None => Ok(()),
        }
    }

    /// A job is started again, so that it looks at its sources anew, and runs until it has caught up.
    async fn refresh_materialized(&mut self, name: &PartialName) -> Result<()> {
        let (objects, watch) = (self.objects(), self.current_watch());
        let object = RoleAccess::new(&objects, &self.settings.role).find(name, &self.settings, None)?;
        check_materialized(object)?;
        let Some((_, record, job)) = objects.job_filling(object) else {
            return watch.over(self.refresh(name), std::future::pending()).await;
        };
        if self.transaction.state != TransactionState::Implicit {
            return Err(SqlState::ActiveSqlTransaction
                .error("a job cannot be run in a transaction")
                .with_hint("Run it with autocommit."));
        }
        self.change_now(name, MaterializedChange::Suspend).await?;
        let before = job.health().caught_up;
        self.change_now(name, MaterializedChange::Resume).await?;
        let caught_up = watch.over(job.catch_up(before), std::future::pending()).await;
        if record.stopped { self.change_now(name, MaterializedChange::Suspend).await.and(caught_up) } else { caught_up }
    }

    /// It cannot be cancelled, so that a refresh that is cancelled leaves the job as it found it.
    async fn change_now(&mut self, name: &PartialName, change: MaterializedChange) -> Result<()> {
        let statement = DdlStatement::MaterializedTable { name: name.clone(), change };
        self.engine.define(statement, (&self.settings, &self.temporaries), None).await.map(drop)
    }

    /// Makes a change to the catalog part of the transaction.
    pub(crate) async fn add_step(&mut self, definition: DdlStatement, settings: &Settings) -> Result<()> {
        if self.transaction.steps.len() >= MOST_STEPS {
            return Err(SqlState::ProgramLimitExceeded
                .error(format!("a transaction may change the catalog {MOST_STEPS} times")));
        }
        let is_doomed = matches!(&definition, DdlStatement::CreateTable(table) if table.drops_on_commit);
        let step = DdlStep::new(definition, settings.clone());
        let shared = self.draft.as_ref().map_or_else(|| self.engine.objects(), |it| it.shared.clone());
        let before = self.draft.as_ref().map_or_else(|| shared.clone(), |it| it.objects.clone());
        let (objects, notices) = self.engine.rehearse(before.clone(), std::slice::from_ref(&step)).await?;
        self.transaction.doomed.extend(objects.opened.keys().filter(|id| is_doomed && !before.opened.contains_key(id)));
        self.transaction.snapshot.iter_mut().for_each(|snapshot| step.see_displaced(|it| snapshot.view(it)));
        self.transaction.steps.push(step);
        self.draft = Some(DraftCatalog { shared, objects, is_whole: true });
        self.notices.extend(notices);
        Ok(())
    }

    fn own_table(&self, name: &PartialName) -> Option<(Uuid, Arc<OpenTable>)> {
        let objects = self.objects();
        let access = RoleAccess::new(&objects, &self.settings.role);
        let id = access.find(name, &self.settings, None).ok().filter(|it| access.owns(it))?.id;
        Some((id, objects.table(id).filter(|it| it.managed().is_some())?.clone()))
    }

    /// One action of ALTER TABLE: a step, and the writes that fit the rows to it, under the table's lock.
    async fn alter_column(
        &mut self,
        name: &PartialName,
        change: TableChange,
        if_exists: bool,
        settings: &Settings,
    ) -> Result<()> {
        let (watch, mut locked) = (self.current_watch(), None);
        // The name may stand for another table once the wait is over.
        while let Some((id, table)) = self.own_table(name)
            && let Some(files) = table.managed().filter(|it| locked.as_ref().is_none_or(|own| !Arc::ptr_eq(own, it)))
        {
            self.enlist(id, &table)?;
            watch.over(self.lock_table(locked.insert(files.clone())), std::future::pending()).await?;
            self.catch_up().await?;
        }
        let old = self.own_table(name);
        self.add_step(DdlStatement::AlterTable { name: name.clone(), changes: vec![change], if_exists }, settings)
            .await?;
        let Some(((id, old), (_, new))) = old.zip(self.own_table(name)) else { return Ok(()) };
        watch.over(self.fit_rows(id, name, &old, new), std::future::pending()).await
    }

    async fn fit_rows(
        &mut self,
        id: Uuid,
        name: &PartialName,
        old: &Arc<OpenTable>,
        new: Arc<OpenTable>,
    ) -> Result<()> {
        let (settings, has_snapshot) = (self.settings.clone(), self.transaction.snapshot.is_some());
        let write = self.enlist(id, old)?;
        write.check_fits(old)?;
        (write.planned, write.has_altered) = (new.clone(), true);
        // From here on the transaction sees the latest rows, so a snapshot must be the latest, and stay so.
        if new.demands_more_than(old) || has_snapshot {
            write.write_txn.stop_appends().await?;
        }
        old.managed().into_iter().try_for_each(|files| self.check_snapshot_is_current(files))?;
        let write_txn = &mut self.enlist(id, old)?.write_txn;
        let stored = |it: &OpenTable| {
            it.definition.columns.iter().map(|it| (it.shown_name().clone(), it.kind.clone())).collect::<Vec<_>>()
        };
        if let Some(layout) = OpenTable::check(new.definition.clone())?.1.filter(|_| stored(old) != stored(&new)) {
            write_txn.set_layout(layout).await?;
        }
        for (column, field) in new.stored_columns().collect::<Vec<_>>() {
            if let Some(default) = column.traits.default.as_ref().filter(|_| old.schema.index_of(&column.name).is_err())
            {
                if matches!(default, ColumnDefault::Identity { .. }) {
                    write_txn.table().load_sequence(&column.name).await?;
                }
                let value = default.plan(field, || write_txn.table().sequence(&column.name), &settings)?;
                let values = block_in_place(async { DefaultValues::new(value, &settings) })?;
                write_txn.fill(column.name.clone(), move |rows| values.take(rows)).await?;
            }
            if new.requires(&column.name) && !old.requires(&column.name) {
                write_txn.check_filled(column.name.clone()).await.map_err(|error| match error.state {
                    SqlState::NotNullViolation => SqlError {
                        message: format!(
                            "column \"{}\" of table \"{}\" has NULL in some rows",
                            column.shown_name(),
                            name.name
                        ),
                        ..error
                    },
                    _ => error,
                })?;
            }
        }
        Ok(())
    }

    /// DISCARD TEMP.
    pub(super) fn discard_temporaries(&mut self) -> Result<()> {
        if self.has_steps() || !self.temporaries.is_empty() && self.transaction.state != TransactionState::Implicit {
            return Err(SqlState::ActiveSqlTransaction.error("temporary objects cannot be discarded in a transaction"));
        }
        let ids = self.temporaries.ids();
        self.transaction.writes.retain(|it| !ids.contains(&it.id));
        self.temporaries.remove(&ids);
        self.forget_draft();
        Ok(())
    }
}
