//! Tables whose options a hint has changed for one statement or job.
//!
//! Such a table is opened beside the declared one, under an id of its own. So no projection of the declared table
//! answers for it, and a job has a position for each.

use std::sync::Arc;

use hopgate_formats::CONNECTOR;
use hopgate_sql::{ObjectKind, Settings, TableHint};
use hopgate_tables::io::Location;
use hopgate_types::{OptionMap, Result, SqlError};
use uuid::Uuid;

use super::objects::{OpenCatalog, OpenObject, name_of};
use super::open_table::OpenTable;
use crate::auth::RoleAccess;

/// The id of a table with these other options. Jobs store their positions under it, so this is a stored format.
pub(crate) fn hinted_id(table: Uuid, options: &OptionMap) -> Uuid {
    let options = serde_json::Value::from_iter(options.iter().map(|(key, value)| [key.as_str(), value]).map(Vec::from));
    Uuid::from_u128(xxhash_rust::xxh3::xxh3_128(format!("{table} {options}").as_bytes()))
}

impl OpenCatalog {
    /// The catalog with the tables of some hints open as well. It takes the privileges that ALTER TABLE does.
    pub(crate) fn with_hinted(
        self: &Arc<Self>,
        hints: &[TableHint],
        settings: &Settings,
        warehouse: &Location,
    ) -> Result<Arc<Self>> {
        let mut objects = self.clone();
        for TableHint { name, options, .. } in hints {
            let access = RoleAccess::new(self, &settings.role);
            let object = access.find(name, settings, Some(ObjectKind::Table))?;
            access.check_owns(object)?;
            let mut definition = self.named_table(&name_of(object))?.1.definition.clone();
            if !definition.options.contains_key(CONNECTOR) || options.contains_key(CONNECTOR) {
                return Err(SqlError::unsupported(
                    "a hint that changes a table's connector, or the options of a table that has none,",
                ));
            }
            access.check_admin("change the options of a table with a connector")?;
            definition.options.extend(options.clone());
            let (table, _) = OpenTable::check(definition).map_err(|error| error.within("the OPTIONS hint"))?;
            table.keep_memo(warehouse, object.id);
            Arc::make_mut(&mut objects)
                .opened
                .insert(hinted_id(object.id, options), Ok(OpenObject::Table(Arc::new(table))));
        }
        Ok(objects)
    }
}
