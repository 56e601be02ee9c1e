//! Creates and retires automatic projections. They give way to any change of what they read.

use std::sync::Arc;

use hopgate_exec::block_in_place;
use hopgate_manager::{CatalogObject, ObjectBody};
use hopgate_sql::Settings;
use hopgate_types::{Name, OptionMap, Result, SqlState};
use uuid::Uuid;

use super::CatalogChange;
use crate::Engine;
use crate::advice::is_automatic;
use crate::catalog::Temporaries;

impl Engine {
    pub(crate) async fn create_automatic(self: &Arc<Self>, name: Name, sql: String, settings: &Settings) -> Result<()> {
        let temporaries = Temporaries::default();
        self.change((settings, &temporaries), None, move |change| {
            Box::pin(change.create_automatic(name.clone(), sql.clone()))
        })
        .await
        .map(drop)
    }

    /// Returns false if the projection has become one that must be kept.
    pub(crate) async fn retire_automatic(self: &Arc<Self>, id: Uuid, settings: &Settings) -> Result<bool> {
        self.change((settings, &Temporaries::default()), None, move |change| {
            let outcome = change.without_automatic(change.objects.catalog.object(id).cloned().into_iter().collect());
            Box::pin(std::future::ready(outcome.map(drop)))
        })
        .await?;
        Ok(self.objects().catalog.object(id).is_none())
    }
}

impl CatalogChange {
    async fn create_automatic(&mut self, name: Name, sql: String) -> Result<()> {
        if !self.objects.table(self.definition(&sql)?.0.table()).is_some_and(|it| it.automatic.is_on) {
            return Err(SqlState::ObjectNotInPrerequisiteState.error("'projections.auto' is off"));
        }
        self.create_projection(name.clone(), sql, OptionMap::new(), false).await?;
        let mut object = CatalogObject::clone(self.objects.require(&name, None)?);
        if let ObjectBody::Projection(record) = &mut object.body {
            record.is_automatic = true;
        }
        self.restate(object)
    }

    /// Whether an object is an automatic projection that can go with no loss.
    pub(super) fn gives_way(&self, object: &CatalogObject) -> bool {
        is_automatic(object)
            && self.objects.projection(object.id).is_some_and(|it| {
                (self.engine.member().is_none() || block_in_place(it.follow()).is_ok()) && !it.outlasts_rows()
            })
            && self.objects.catalog.dependents([object.id]).is_empty()
    }

    /// Drops those of some dependents that give way, and returns the others.
    pub(super) fn without_automatic(&mut self, dependents: Vec<Arc<CatalogObject>>) -> Result<Vec<Arc<CatalogObject>>> {
        let (automatic, others): (Vec<_>, _) = dependents.into_iter().partition(|it| self.gives_way(it));
        if automatic.is_empty() { Ok(others) } else { self.remove(automatic, None).map(|()| others) }
    }
}
