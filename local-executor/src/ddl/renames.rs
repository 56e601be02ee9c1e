//! RENAME TO and SET SCHEMA. An object keeps its id and its files, and those that read it follow.

use std::sync::Arc;

use hopgate_manager::{CatalogObject, Edit, ObjectBody};
use hopgate_sql::ReferenceChange;
use hopgate_types::{Name, Result, SqlError};

use super::CatalogChange;
use crate::catalog::{is_temporary, kind_of, name_of};

impl CatalogChange {
    pub(super) fn rename(&mut self, old: &Arc<CatalogObject>, name: Name) -> Result<()> {
        if matches!(old.body, ObjectBody::Function(_)) {
            return Err(SqlError::unsupported("renaming a function"));
        } else if is_temporary(old) != (name.schema == Name::TEMPORARY_SCHEMA) {
            return Err(SqlError::unsupported("a move into or out of the temporary schema"));
        }
        self.is_free(&name, false)?;
        let (before, mut new) = (self.objects.clone(), CatalogObject::clone(old));
        let dependents = before.catalog.dependents([old.id]);
        if let ObjectBody::Table(record) = &mut new.body {
            let is_joined = dependents.iter().any(|it| matches!(it.body, ObjectBody::Projection(_)));
            record.name_in_slices = is_joined.then(|| record.name_in_slices.clone().unwrap_or(old.name.clone()));
        }
        before.table(old.id).and_then(|it| it.managed()).into_iter().for_each(|files| self.memo.note_displaced(files));
        self.move_to(old, new, &name)?;
        self.rewrite_dependents(&before, old, &ReferenceChange::Table(&name))?;
        self.check_unaffected(&before, old.id, &format!("rename {} \"{}\"", kind_of(old), name_of(old)))
    }

    /// Replaces an object's record by one under `name`.
    pub(super) fn move_to(&mut self, old: &Arc<CatalogObject>, new: CatalogObject, name: &Name) -> Result<()> {
        if let Some(projection) = self.objects.projection(old.id).cloned() {
            let name = name.clone();
            self.once_stored(move |_| projection.rename(name));
        }
        let new = CatalogObject { schema: name.schema.clone(), name: name.name.clone(), ..new };
        self.stage(vec![Edit::Remove(old.clone()), Edit::Put(Arc::new(new))])
    }
}
