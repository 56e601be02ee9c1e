//! What Postgres's catalog says of the table, and whether its log can be trusted to give the columns that are read.

use datafusion::arrow::datatypes::Fields;
use hopgate_formats::{find, missing};
use hopgate_types::{Result, SqlError, SqlState};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;

use super::client::{PostgresClient, literal};
use crate::change_stream::{ANEW, stop};

/// The table as it was when the job began. This is a stored format: a new field needs a default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PostgresTable {
    pub(super) id: u32,
    columns: Vec<PostgresColumn>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PostgresColumn {
    pub(super) name: String,
    /// A column that is dropped and added again has another number.
    number: i16,
    type_id: u32,
    modifier: i32,
    is_generated: bool,
}

impl PostgresColumn {
    /// Whether the column's values have the same text under another type. The log does not show a table's rewriting.
    pub(super) fn keeps_text_as(&self, type_id: u32, modifier: i32) -> bool {
        let is_wider = modifier == -1 || self.modifier != -1 && modifier >= self.modifier;
        match Type::from_oid(self.type_id).zip(Type::from_oid(type_id)) {
            Some((Type::INT2, Type::INT4 | Type::INT8) | (Type::INT4, Type::INT8) | (Type::VARCHAR, Type::TEXT)) => {
                true
            }
            Some((Type::VARCHAR | Type::TEXT, Type::VARCHAR)) => is_wider,
            // The low half of the modifier is the scale.
            Some((Type::NUMERIC, Type::NUMERIC)) => {
                is_wider && (modifier == -1 || modifier as u16 == self.modifier as u16)
            }
            _ => self.type_id == type_id && modifier == self.modifier,
        }
    }
}

pub(super) fn altered(column: &str) -> SqlError {
    stop(format!("the source's column \"{column}\" was dropped, renamed or changed"), ANEW)
}

pub(super) fn lacks_old_rows(table: &str) -> SqlError {
    stop(
        format!("the log does not have the old rows of table {table}"),
        format!("Run ALTER TABLE {table} REPLICA IDENTITY FULL there."),
    )
}

fn number<T: std::str::FromStr>(text: &str) -> Result<T> {
    text.parse().map_err(|_| SqlState::ProtocolViolation.error(format!("Postgres has given \"{text}\" as a number")))
}

impl PostgresTable {
    /// With `is_followed`, it fails for a table whose changes the log does not give whole.
    pub(super) async fn describe(client: &mut PostgresClient, name: &str, is_followed: bool) -> Result<Self> {
        let sql = format!(
            "SELECT c.oid, relkind = 'r' AND relpersistence = 'p' AND NOT EXISTS (SELECT FROM pg_catalog.pg_inherits WHERE inhparent = c.oid), \
             relreplident, attname, attnum, atttypid, atttypmod, attgenerated \
             FROM pg_catalog.pg_class c JOIN pg_catalog.pg_attribute ON attrelid = c.oid \
             WHERE c.oid = pg_catalog.to_regclass({}) AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
            literal(name)
        );
        let rows = client.ask::<8>(&sql).await?;
        let Some([id, is_plain, identity, ..]) = rows.first() else {
            let cure = "Give 'schema-name' and 'table-name' in the case that Postgres has them. They are names, and not patterns.";
            return Err(stop(format!("the source has no table {name}"), cure));
        };
        if is_followed && is_plain != "t" {
            return Err(SqlError::unsupported(format!(
                "following {name}, which is a view, or is unlogged, partitioned or inherited from,"
            ))
            .with_detail("The log does not show all that happens to its rows.")
            .with_hint("Follow each partition as a table of its own."));
        } else if is_followed && identity != "f" {
            return Err(lacks_old_rows(name));
        }
        let columns = rows.iter().map(|[.., name, place, type_id, modifier, generated]| {
            let (type_id, modifier, is_generated) =
                (number(type_id)?, number(modifier)?, is_followed && !generated.is_empty());
            Ok(PostgresColumn { name: name.clone(), number: number(place)?, type_id, modifier, is_generated })
        });
        Ok(Self { id: number(id)?, columns: columns.collect::<Result<_>>()? })
    }

    /// The source's column for each field.
    pub(super) fn columns_for(&self, fields: &Fields) -> Result<Vec<PostgresColumn>> {
        let names = || self.columns.iter().map(|it| &it.name);
        let columns = fields.iter().map(|field| {
            let column = &self.columns[find(names(), field.name()).ok_or_else(|| missing(field.name(), names()))?];
            if column.is_generated {
                return Err(SqlError::unsupported(format!(
                    "following the generated column \"{}\", which the log lacks,",
                    column.name
                )));
            }
            Ok(column.clone())
        });
        columns.collect()
    }

    /// Fails unless the table still has the columns that are `read` of `old`. Columns that are new in it are added.
    pub(super) fn check_continues(&self, old: &mut Self, read: &[PostgresColumn]) -> Result<()> {
        if self.id != old.id {
            return Err(stop("the source table was dropped or renamed", ANEW));
        }
        let is_kept = |old: &&PostgresColumn| {
            let own = self.columns.iter().find(|it| it.name == old.name);
            own.is_some_and(|it| {
                it.number == old.number && !it.is_generated && old.keeps_text_as(it.type_id, it.modifier)
            })
        };
        if let Some(lost) = read.iter().find(|it| !is_kept(it)) {
            return Err(altered(&lost.name));
        }
        let new: Vec<_> =
            self.columns.iter().filter(|own| old.columns.iter().all(|it| it.name != own.name)).cloned().collect();
        old.columns.extend(new);
        Ok(())
    }
}
