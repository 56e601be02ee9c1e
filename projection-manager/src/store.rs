//! Keeps the catalog in sled: one JSON record for each schema, object and role.

use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Catalog, CatalogObject, Edit};

/// The version of everything in a data directory.
const FORMAT: &str = "2";
/// Records of this format still load: missing fields have defaults, and their SQL goes through an [`Upgrade`].
const EARLIER_FORMAT: &str = "1";
const FORMAT_KEY: &str = "format";
const STAMP_KEY: &str = "stamp";
const SCHEMA: &str = "schema/";
const OBJECT: &str = "object/";
const ROLE: &str = "role/";

/// Rewrites SQL that the earlier format stored into SQL that has the same meaning in the current format.
pub type Upgrade = fn(&str) -> String;

fn upgrade_object(object: &mut CatalogObject, upgrade: Upgrade) {
    object.body.sql_mut().into_iter().for_each(|sql| *sql = upgrade(sql));
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the catalog could not be read or written: {0}")]
    Sled(#[from] sled::Error),
    #[error("a record of the catalog is damaged: {0}")]
    Record(#[from] serde_json::Error),
    #[error("the data directory has format {0}, and this version of Hopgate reads format {FORMAT}; use a newer one")]
    Format(String),
    #[error("the catalog was changed by another statement meanwhile")]
    Overtaken,
    #[error("the data directory has a catalog already; restore into a new one")]
    NotEmpty,
}

/// A copy of the catalog, with its secrets. This is a stored format.
#[derive(Serialize, Deserialize)]
pub(crate) struct Backup<T> {
    format: String,
    catalog: T,
}

impl Backup<Arc<Catalog>> {
    pub(crate) fn of(catalog: Arc<Catalog>) -> Self {
        Self { format: FORMAT.into(), catalog }
    }
}

/// The catalog, on disk and in memory.
#[derive(Debug)]
pub struct Manager {
    db: Mutex<sled::Db>,
    directory: PathBuf,
    catalog: RwLock<Arc<Catalog>>,
}

/// Makes the database durable. On Linux sled's own flush is `sync_file_range`, which neither empties the disk's cache
/// nor records a file's new length. sled also syncs no directory, nor the files that hold large records. The files hold
/// secrets, so this function makes them private too.
fn flush(db: &sled::Db, directory: &Path) -> sled::Result<()> {
    fn sync_all(path: &Path) -> std::io::Result<()> {
        let synced = || {
            if path.is_dir() {
                std::fs::read_dir(path)?.try_for_each(|entry| sync_all(&entry?.path()))?;
            }
            let file = std::fs::File::open(path)?;
            let mode = file.metadata()?.permissions().mode();
            if mode & 0o077 != 0 {
                file.set_permissions(PermissionsExt::from_mode(mode & 0o700))?;
            }
            file.sync_all()
        };
        // sled removes the files that it no longer needs at any time.
        synced().or_else(|error| if error.kind() == std::io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }
    db.flush()?;
    Ok(sync_all(directory)?)
}

impl Manager {
    /// Opens the catalog in `directory`, or starts an empty one there.
    pub fn open(directory: &Path, upgrade: Upgrade) -> Result<Self, StoreError> {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(directory).map_err(sled::Error::Io)?;
        let db = sled::Config::new().path(directory).cache_capacity(4 << 20).flush_every_ms(None).open()?;
        match db.get(FORMAT_KEY)? {
            Some(format) if format == FORMAT => {}
            Some(format) if format != EARLIER_FORMAT => {
                return Err(StoreError::Format(String::from_utf8_lossy(&format).into_owned()));
            }
            _ => {
                let mut batch = sled::Batch::default();
                for entry in db.scan_prefix(OBJECT) {
                    let (key, record) = entry?;
                    let mut object = serde_json::from_slice(&record)?;
                    upgrade_object(&mut object, upgrade);
                    batch.insert(key, serde_json::to_vec(&object)?);
                }
                batch.insert(FORMAT_KEY, FORMAT);
                db.apply_batch(batch)?;
                flush(&db, directory)?;
                directory.parent().map_or(Ok(()), |it| std::fs::File::open(it)?.sync_all()).map_err(sled::Error::Io)?;
            }
        }
        // A crashed process may have left changes unsynced. They are about to become visible, so make them durable.
        flush(&db, directory)?;
        let mut catalog = Catalog::default();
        catalog.stamp = db.get(STAMP_KEY)?.and_then(|it| Uuid::from_slice(&it).ok()).unwrap_or_default();
        for record in db.scan_prefix(SCHEMA).values() {
            catalog.apply(Edit::AddSchema(serde_json::from_slice(&record?)?));
        }
        for record in db.scan_prefix(OBJECT).values() {
            catalog.apply(Edit::Put(serde_json::from_slice(&record?)?));
        }
        for record in db.scan_prefix(ROLE).values() {
            catalog.apply(Edit::PutRole(serde_json::from_slice(&record?)?));
        }
        Ok(Self { db: Mutex::new(db), directory: directory.into(), catalog: RwLock::new(Arc::new(catalog)) })
    }

    /// Fills a new catalog from the text of a backup.
    pub fn restore(directory: &Path, backup: &[u8], upgrade: Upgrade) -> Result<(), StoreError> {
        let Backup { format, catalog } = serde_json::from_slice::<Backup<serde_json::Value>>(backup)?;
        if format != FORMAT && format != EARLIER_FORMAT {
            return Err(StoreError::Format(format));
        }
        let (mut edits, manager) = (Catalog::deserialize(catalog)?.edits(), Self::open(directory, upgrade)?);
        for edit in &mut edits {
            if let Edit::Put(object) = edit
                && format == EARLIER_FORMAT
            {
                upgrade_object(Arc::make_mut(object), upgrade);
            }
        }
        match manager.catalog() {
            empty if empty.roles().next().is_none() => manager.apply(empty.stamp, edits).map(drop),
            _ => Err(StoreError::NotEmpty),
        }
    }

    /// The text of a backup of `catalog`, as [`Self::restore`] takes it.
    pub fn backup_of(catalog: Arc<Catalog>) -> Result<String, StoreError> {
        Ok(serde_json::to_string(&Backup::of(catalog))?)
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.read().clone()
    }

    /// Makes all of the edits or none, if the catalog still has this stamp. It blocks until they are on disk.
    pub fn apply(&self, stamp: Uuid, edits: Vec<Edit>) -> Result<Arc<Catalog>, StoreError> {
        let db = self.db.lock();
        let mut catalog = Catalog::clone(&self.catalog());
        if catalog.stamp != stamp {
            return Err(StoreError::Overtaken);
        }
        catalog.stamp = Uuid::new_v4();
        let mut batch = sled::Batch::default();
        batch.insert(STAMP_KEY, catalog.stamp.as_bytes());
        for edit in edits {
            match &edit {
                Edit::AddSchema(schema) => {
                    batch.insert(format!("{SCHEMA}{schema}").as_str(), serde_json::to_vec(schema)?)
                }
                Edit::RemoveSchema(schema) => batch.remove(format!("{SCHEMA}{schema}").as_str()),
                Edit::Put(object) => {
                    batch.insert(format!("{OBJECT}{}", object.id).as_str(), serde_json::to_vec(object)?)
                }
                Edit::PutRole(role) => batch.insert(format!("{ROLE}{}", role.name).as_str(), serde_json::to_vec(role)?),
                Edit::RemoveRole(name) => batch.remove(format!("{ROLE}{name}").as_str()),
                Edit::Remove(object) => batch.remove(format!("{OBJECT}{}", object.id).as_str()),
            }
            catalog.apply(edit);
        }
        db.apply_batch(batch)?;
        flush(&db, &self.directory)?;
        *self.catalog.write() = Arc::new(catalog);
        Ok(self.catalog())
    }
}
