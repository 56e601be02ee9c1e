//! CREATE OR REPLACE PROJECTION. The old projection moves to another name, and answers until its successor is ready.

use std::sync::Arc;

use hopgate_manager::{CatalogObject, ObjectBody, ProjectionRecord};
use hopgate_projections::ProjectionState;
use hopgate_sql::Settings;
use hopgate_types::time::now;
use hopgate_types::{Name, Notice, OptionMap, Result, SqlError, SqlState};
use uuid::Uuid;

use super::CatalogChange;
use crate::Engine;
use crate::catalog::{OpenCatalog, Temporaries, name_of};

fn succeeded_by(object: &CatalogObject, successor: Option<Uuid>) -> CatalogObject {
    let mut object = object.clone();
    if let ObjectBody::Projection(record) = &mut object.body {
        record.successor = successor;
    }
    object
}

impl CatalogChange {
    /// Fails if the projection has slices that nothing could compute again.
    pub(super) fn check_loses_no_slices(&self, projection: &CatalogObject) -> Result<()> {
        if self.objects.projection(projection.id).is_none_or(|it| !it.outlasts_rows()) {
            return Ok(());
        }
        Err(SqlState::ObjectNotInPrerequisiteState
            .error(format!(
                "projection \"{}\" has slices whose rows have expired, and a new one would lack them",
                name_of(projection)
            ))
            .with_hint("Keep it beside a projection with another name, or drop it first."))
    }

    pub(super) async fn replace_projection(
        &mut self,
        old: &Arc<CatalogObject>,
        sql: String,
        options: OptionMap,
    ) -> Result<()> {
        self.check_loses_no_slices(old)?;
        let (name, stem) = (name_of(old), old.name.chars().take(60).collect::<String>());
        let mut others = (1..).map(|number| Name::new(&old.schema, format!("{stem}_replaced_{number}")));
        let aside =
            others.find(|it| self.objects.find(it).is_none()).ok_or_else(|| SqlError::internal("no name is free"))?;
        self.move_to(old, succeeded_by(old, Some(self.memo.id_for(&name))), &aside)?;
        self.create_projection(name, sql, options, false).await?;
        self.notices.push(Notice::new(format!("the old projection answers as \"{aside}\" until the new one is ready")));
        Ok(())
    }

    async fn retire(&mut self, id: Uuid) -> Result<()> {
        let Some(old) = self.objects.catalog.object(id).cloned() else { return Ok(()) };
        if self.check_loses_no_slices(&old).is_ok() && self.objects.catalog.dependents([id]).is_empty() {
            return self.remove(vec![old], None);
        }
        tracing::warn!(projection = %name_of(&old), "a replaced projection is kept, because rows of its slices have expired or a view reads it");
        self.move_to(&old, succeeded_by(&old, None), &name_of(&old))
    }
}

impl Engine {
    /// Drops a projection whose successor is ready, or has been dropped itself.
    pub(crate) async fn retire_if_replaced(self: &Arc<Self>, objects: &OpenCatalog, id: Uuid) -> Result<()> {
        let Some(ObjectBody::Projection(ProjectionRecord { successor: Some(successor), .. })) =
            objects.catalog.object(id).map(|it| &it.body)
        else {
            return Ok(());
        };
        if let Some(successor) = objects.projection(*successor) {
            successor.follow().await?;
        }
        let is_ready =
            objects.projection(*successor).is_some_and(|it| it.health(now()).state == ProjectionState::Running);
        if is_ready || objects.catalog.object(*successor).is_none() {
            self.change((&Settings::default(), &Temporaries::default()), None, move |change| {
                Box::pin(change.retire(id))
            })
            .await?;
        }
        Ok(())
    }
}
