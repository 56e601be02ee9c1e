//! A consistent copy of a running server, as a tar archive. `restore` makes a server of one.
//!
//! The *cut* fixes one moment: jobs are between checkpoints, no transaction is half committed, and no position of a
//! projection or a job is ahead of its tables. It takes only snapshots and pins. Writes go on while the files are
//! copied.
//!
//! The archive is a stored format. It has `warehouse/…`, `jobs/<id>/state-<n>` and `jobs/<id>/outbox-<n>.arrow`, then
//! `catalog.json`, and last `sha256`, the digest of the names and contents of all others.

mod archive;
mod restore;

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use hopgate_connectors::ConnectorMemo;
use hopgate_manager::{Catalog, CatalogObject, Edit, JobRecord, Manager, ObjectBody};
use hopgate_projections::ProjectionProgress;
use hopgate_streaming::StateCopy;
use hopgate_tables::io::Location;
use hopgate_tables::{Pin, Snapshot, Table, TableView, Version};
use hopgate_types::{Result, SqlError, SqlState};
use uuid::Uuid;

pub use archive::check_backup;
pub use restore::restore;

use crate::auth::RoleAccess;
use crate::catalog::{OpenCatalog, OpenObject, name_of};
use crate::engine::catalog_error;
use crate::{Engine, Session};
use archive::ArchiveWriter;

const CATALOG_FILE: &str = "catalog.json";
const PATIENCE: Duration = Duration::from_secs(30);

/// The server at one moment.
struct BackupCut {
    objects: Arc<OpenCatalog>,
    /// Each table and each projection's store, with its location.
    tables: Vec<(String, Arc<Table>, Arc<Snapshot>)>,
    /// The paths and texts of the projections' positions.
    positions: Vec<(String, String)>,
    states: Vec<(Uuid, StateCopy)>,
    _pins: (Vec<Pin>, Vec<ProjectionProgress>),
}

fn job_directory(id: Uuid) -> String {
    format!("jobs/{}", id.simple())
}

impl Session {
    /// Writes a backup of the whole server. It blocks.
    pub fn back_up(&self, out: impl Write) -> Result<()> {
        let engine = &self.engine;
        RoleAccess::new(&engine.objects(), &self.settings.role).check_admin("take a backup")?;
        if engine.member().is_some() {
            return Err(SqlError::unsupported("a whole backup of a deployment of several processes")
                .with_hint("hopgate backup --manager copies the catalog."));
        }
        let _alone = engine
            .backing_up
            .try_lock()
            .ok_or_else(|| SqlState::ObjectNotInPrerequisiteState.error("another backup is under way"))?;
        let cut = (0..100).find_map(|_| engine.cut().transpose());
        cut.unwrap_or_else(|| Err(SqlState::SerializationFailure.error("jobs keep being created or dropped")))?
            .write(engine, out)
    }
}

impl Engine {
    /// `None` if a job has come or gone meanwhile.
    fn cut(&self) -> Result<Option<BackupCut>> {
        let first = self.objects();
        let paused = first.jobs().map(|(object, _, job)| {
            Ok((object.id, job.pause(PATIENCE).map_err(|error| error.within(format_args!("job \"{}\"", object.name)))?))
        });
        let paused = paused.collect::<Result<Vec<_>>>()?;
        let (_no_changes, objects) = (self.ddl.blocking_lock(), self.objects());
        if !objects.jobs().map(|it| it.0.id).eq(paused.iter().map(|it| it.0)) {
            return Ok(None);
        }
        let (mut tables, mut positions, mut pins, mut progress, mut sources) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for object in objects.catalog.objects() {
            match (objects.opened(object)?, &object.body) {
                (OpenObject::Table(table), ObjectBody::Table(record)) => {
                    sources.extend(record.location.clone().zip(table.managed().cloned()))
                }
                (OpenObject::Projection(projection), ObjectBody::Projection(record)) => {
                    pins.push(projection.store().pin(Version::default()));
                    let own = projection.progress();
                    let stored = own.stored().map_err(|error| error.within(name_of(object)))?;
                    let slices = stored.as_ref().map_or_else(|| projection.store().snapshot(), |it| it.0.clone());
                    positions.extend(stored.map(|(_, path, text)| (format!("{}/{path}", record.location), text)));
                    tables.push((record.location.clone(), projection.store().clone(), slices));
                    progress.push(own);
                }
                _ => {}
            }
        }
        let (locations, files): (Vec<_>, Vec<_>) = sources.into_iter().unzip();
        pins.extend(files.iter().map(|it| it.pin(Version::default())));
        tables.extend(
            locations
                .into_iter()
                .zip(TableView::of_all(&files))
                .map(|(location, view)| (location, view.table, view.snapshot)),
        );
        let states =
            paused.iter().map(|(id, job)| Ok((*id, job.copy(&self.scratch_directory())?))).collect::<Result<_>>()?;
        Ok(Some(BackupCut { objects, tables, positions, states, _pins: (pins, progress) }))
    }
}

impl BackupCut {
    fn write(self, engine: &Engine, out: impl Write) -> Result<()> {
        let mut archive = ArchiveWriter::new(out, engine.scratch_directory());
        for (id, mut state) in self.states {
            let directory = job_directory(id);
            // A job that has taken no checkpoint yet needs its directory too.
            archive.add_bytes(&format!("{directory}/state-0"), &[])?;
            for number in 1.. {
                let Some(part) = state.next_part()? else { break };
                archive.add_bytes(&format!("{directory}/state-{number}"), &part)?;
            }
            state
                .outboxes
                .into_iter()
                .try_for_each(|(name, file)| archive.add_file(&format!("{directory}/{name}"), file))?;
        }
        for (location, table, snapshot) in &self.tables {
            for (name, is_needed) in table.files_to_copy(snapshot)? {
                archive.copy(&format!("warehouse/{location}/{name}"), &table.directory().join(&name), is_needed)?;
            }
        }
        self.positions
            .iter()
            .try_for_each(|(path, text)| archive.add_bytes(&format!("warehouse/{path}"), text.as_bytes()))?;
        let memos = engine.warehouse.join(ConnectorMemo::DIRECTORY);
        // On disk, the directory is there only once it is needed.
        let names =
            if matches!(memos, Location::Local(_)) && !memos.exists()? { Vec::new() } else { memos.entries()? };
        names.iter().try_for_each(|(name, _)| {
            archive.copy(&format!("warehouse/{}/{name}", ConnectorMemo::DIRECTORY), &memos.join(name), false)
        })?;
        // Every job's state is restored into the data directory.
        let mut catalog = Catalog::clone(&self.objects.catalog);
        for (object, record, _) in self.objects.jobs() {
            let body =
                ObjectBody::Job(JobRecord { directory: job_directory(object.id), is_remote: false, ..record.clone() });
            catalog.apply(Edit::Put(Arc::new(CatalogObject { body, ..CatalogObject::clone(object) })));
        }
        archive.add_bytes(CATALOG_FILE, Manager::backup_of(Arc::new(catalog)).map_err(catalog_error)?.as_bytes())?;
        archive.finish()
    }
}
