//! The LIKE clauses of CREATE TABLE, as Postgres and as Flink have them.

use hopgate_manager::CatalogObject;
use hopgate_sql::{ColumnDefault, ColumnKind, LikeMode, NewTable, Privilege, TableDefinition, TableLike};
use hopgate_types::{Result, SqlError, SqlState};

use super::CatalogChange;
use crate::catalog::name_of;
use crate::write::columns_for;

impl CatalogChange {
    /// Adds what the LIKE clauses copy. The table's own columns are resolved already.
    pub(super) fn copy_likes(&self, table: &mut NewTable) -> Result<()> {
        for like in std::mem::take(&mut table.likes).iter().rev() {
            let source = self.access().find(&like.source, &self.settings, None)?;
            self.access().check(Privilege::Select, source)?;
            if like.is_flinks || like.mode("COMMENTS") == LikeMode::Including {
                let of_columns = source.comments.iter().filter(|(column, _)| !column.is_empty());
                of_columns.for_each(|(column, text)| {
                    _ = table.comments.entry(column.clone()).or_insert_with(|| text.clone())
                });
            }
            if like.is_flinks {
                copy_as_flink(
                    &mut table.definition,
                    self.objects.named_table(&name_of(source))?.1.definition.as_shown()?,
                    like,
                )?;
            } else {
                self.copy_as_postgres(&mut table.definition, source, like)?;
            }
        }
        Ok(())
    }

    fn copy_as_postgres(&self, own: &mut TableDefinition, source: &CatalogObject, like: &TableLike) -> Result<()> {
        let includes = |part| like.mode(part) == LikeMode::Including;
        let mut columns = columns_for(self.scope().relation(&name_of(source).into(), &self.settings)?, &[])?;
        if let Some(table) = self.objects.table(source.id) {
            let shown = table.definition.as_shown()?;
            for (column, mut original) in columns.iter_mut().zip(shown.columns) {
                original.traits.default.take_if(|it| {
                    !includes(if matches!(it, ColumnDefault::Identity { .. }) { "IDENTITY" } else { "DEFAULTS" })
                });
                if let ColumnKind::Stored { metadata, .. } = &mut original.kind {
                    *metadata = None;
                    *column = original;
                } else if includes("GENERATED") {
                    *column = original;
                }
            }
            if includes("INDEXES") && !shown.primary_key.is_empty() {
                copy_key(own, shown.primary_key, shown.is_key_enforced)?;
            }
        }
        own.columns.splice(like.place..like.place, columns);
        Ok(())
    }
}

fn copy_key(own: &mut TableDefinition, key: Vec<String>, is_enforced: bool) -> Result<()> {
    own.is_key_enforced = is_enforced;
    match std::mem::replace(&mut own.primary_key, key).as_slice() {
        [] => Ok(()),
        _ => {
            Err(SqlState::InvalidTableDefinition.error("a table has at most one PRIMARY KEY, and LIKE copies another"))
        }
    }
}

fn twice(what: &str, part: &str) -> SqlError {
    SqlState::InvalidTableDefinition
        .error(format!("both the table and that after LIKE have {what}"))
        .with_hint(format!("Write (OVERWRITING {part}) or (EXCLUDING {part})."))
}

/// The source's columns come first, and the table's own follow or overwrite them.
fn copy_as_flink(own: &mut TableDefinition, source: TableDefinition, like: &TableLike) -> Result<()> {
    let mut columns = Vec::new();
    for column in source.columns {
        let part = match column.kind {
            ColumnKind::Computed { .. } => Some("GENERATED"),
            ColumnKind::Stored { ref metadata, .. } => metadata.as_ref().map(|_| "METADATA"),
        };
        match (part.map(|it| like.mode(it)), own.columns.iter().position(|it| it.name == column.name)) {
            (Some(LikeMode::Excluding), _) => {}
            (Some(LikeMode::Overwriting), Some(place)) => columns.push(own.columns.remove(place)),
            _ => columns.push(column),
        }
    }
    own.columns.splice(..0, columns);
    match (like.mode("WATERMARKS"), own.watermark.is_some(), source.watermark) {
        (LikeMode::Including, true, Some(_)) => return Err(twice("a WATERMARK", "WATERMARKS")),
        (LikeMode::Including | LikeMode::Overwriting, false, watermark) => own.watermark = watermark,
        _ => {}
    }
    if like.mode("CONSTRAINTS") != LikeMode::Excluding && !source.primary_key.is_empty() {
        copy_key(own, source.primary_key, source.is_key_enforced)?;
    }
    if like.mode("PARTITIONS") != LikeMode::Excluding
        && !source.partitioned_by.is_empty()
        && !std::mem::replace(&mut own.partitioned_by, source.partitioned_by).is_empty()
    {
        return Err(SqlState::InvalidTableDefinition
            .error("both the table and that after LIKE have partitions")
            .with_hint("Write (EXCLUDING PARTITIONS)."));
    }
    for (key, value) in source.options.into_iter().filter(|_| like.mode("OPTIONS") != LikeMode::Excluding) {
        if like.mode("OPTIONS") == LikeMode::Including && own.options.contains_key(&key) {
            return Err(twice(&format!("the option \"{key}\""), "OPTIONS"));
        }
        own.options.entry(key).or_insert(value);
    }
    Ok(())
}
