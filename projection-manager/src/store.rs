//! Keeps the catalog in sled: one JSON record for each schema, object and role.

use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use crate::{Catalog, Edit};

/// The version of everything in a data directory.
const FORMAT: &str = "1";
const FORMAT_KEY: &str = "format";
const SCHEMA: &str = "schema/";
const OBJECT: &str = "object/";
const ROLE: &str = "role/";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the catalog could not be read or written: {0}")]
    Sled(#[from] sled::Error),
    #[error("a record of the catalog is damaged: {0}")]
    Record(#[from] serde_json::Error),
    #[error("the data directory has format {0}, and this version of Hopgate reads format {FORMAT}; use a newer one")]
    Format(String),
}

/// The catalog, on disk and in memory.
#[derive(Debug)]
pub struct Manager {
    db: Mutex<sled::Db>,
    catalog: RwLock<Arc<Catalog>>,
}

impl Manager {
    /// Opens the catalog in `directory`, or starts an empty one there.
    pub fn open(directory: &Path) -> Result<Self, StoreError> {
        let db = sled::Config::new().path(directory).cache_capacity(4 << 20).flush_every_ms(None).open()?;
        match db.get(FORMAT_KEY)? {
            Some(format) if format == FORMAT => {}
            Some(format) => return Err(StoreError::Format(String::from_utf8_lossy(&format).into_owned())),
            None => {
                db.insert(FORMAT_KEY, FORMAT)?;
                db.flush()?;
                // sled syncs its file, but not the directories that name it.
                for directory in directory.ancestors().take(2) {
                    std::fs::File::open(directory).and_then(|it| it.sync_all()).map_err(sled::Error::Io)?;
                }
            }
        }
        let mut catalog = Catalog::default();
        for record in db.scan_prefix(SCHEMA).values() {
            catalog.apply(Edit::AddSchema(serde_json::from_slice(&record?)?));
        }
        for record in db.scan_prefix(OBJECT).values() {
            catalog.apply(Edit::Put(serde_json::from_slice(&record?)?));
        }
        for record in db.scan_prefix(ROLE).values() {
            catalog.apply(Edit::PutRole(serde_json::from_slice(&record?)?));
        }
        Ok(Self { db: Mutex::new(db), catalog: RwLock::new(Arc::new(catalog)) })
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.read().clone()
    }

    /// Makes all of the edits or none, and blocks until they are on disk.
    pub fn apply(&self, edits: Vec<Edit>) -> Result<Arc<Catalog>, StoreError> {
        let db = self.db.lock();
        let mut catalog = Catalog::clone(&self.catalog());
        let mut batch = sled::Batch::default();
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
        db.flush()?;
        *self.catalog.write() = Arc::new(catalog);
        Ok(self.catalog())
    }
}
