//! COMMENT ON.

use std::sync::Arc;

use hopgate_manager::{CatalogObject, Edit};
use hopgate_types::{Result, SqlState, without_marks};

use super::CatalogChange;
use crate::catalog::name_of;
use crate::query::RelationScope;

const LONGEST_COMMENT: usize = 64 << 10;

pub(super) fn check_comment(text: &str) -> Result<()> {
    if text.len() > LONGEST_COMMENT {
        Err(SqlState::ProgramLimitExceeded.error("a comment may have 64 KB"))
    } else {
        Ok(())
    }
}

impl CatalogChange {
    pub(super) fn comment(
        &mut self,
        object: &CatalogObject,
        column: Option<String>,
        text: Option<String>,
    ) -> Result<()> {
        if let Some(column) = &column {
            let rows = RelationScope::unchecked(&self.engine, &self.objects)
                .relation(&name_of(object).into(), &self.settings)?;
            if rows.schema().fields().iter().all(|it| without_marks(it.name()) != *column) {
                return Err(SqlState::UndefinedColumn
                    .error(format!("column \"{column}\" of \"{}\" does not exist", name_of(object))));
            }
        }
        let mut object = object.clone();
        match text.filter(|it| !it.is_empty()) {
            Some(text) => {
                check_comment(&text).map(|()| drop(object.comments.insert(column.unwrap_or_default(), text)))?
            }
            None => drop(object.comments.remove(&column.unwrap_or_default())),
        }
        self.stage(vec![Edit::Put(Arc::new(object))])
    }
}
