//! The server's status as a session's role may see it, for the REST API and the metrics.

use hopgate_manager::{
    Advice, AutomaticDecision, CatalogObject, ConnectionStatus, JobStatus, ObjectBody, ProjectionStatus, QueryStatus,
    RoleIdentity, Sample, TableStatus,
};
use hopgate_sql::{ObjectKind, Privilege};
use hopgate_types::time::now;
use hopgate_types::{PartialName, Result};

use super::status::{instant, tables};
use crate::Session;
use crate::auth::RoleAccess;
use crate::catalog::{OpenCatalog, name_of};

impl Session {
    fn look<T>(&self, at: impl FnOnce(&OpenCatalog, &RoleAccess<'_>) -> T) -> T {
        let objects = self.engine.objects();
        at(&objects, &RoleAccess::new(&objects, &self.settings.role))
    }

    pub fn projections(&self) -> Vec<ProjectionStatus> {
        self.look(|objects, access| self.engine.projections(objects, access))
    }

    pub fn tables(&self) -> Vec<TableStatus> {
        self.look(tables)
    }

    pub fn jobs(&self) -> Vec<JobStatus> {
        self.look(|objects, access| self.engine.jobs(objects, access))
    }

    pub fn connections(&self) -> Vec<ConnectionStatus> {
        self.look(|_, access| self.engine.connections(access))
    }

    pub fn queries(&self) -> Vec<QueryStatus> {
        self.look(|_, access| self.engine.queries.seen_by(access))
    }

    fn look_at_projection<T>(
        &self,
        name: &PartialName,
        at: impl FnOnce(&OpenCatalog, &CatalogObject) -> Result<T>,
    ) -> Result<T> {
        self.look(|objects, access| {
            let object = access.find(name, &self.settings, Some(ObjectKind::Projection))?;
            access.check(Privilege::Select, object).and_then(|()| at(objects, object))
        })
    }

    pub fn projection(&self, name: &PartialName) -> Result<ProjectionStatus> {
        self.look_at_projection(name, |objects, object| Ok(self.engine.status_of(objects, object).unwrap_or_default()))
    }

    pub fn history(&self, name: &PartialName) -> Result<Vec<Sample>> {
        let history =
            self.look_at_projection(name, |objects, it| Ok(objects.named_projection(&name_of(it))?.1.history(now())))?;
        let samples = history.into_iter().map(|health| Sample {
            at: instant(health.at).to_rfc3339_opts(chrono::SecondsFormat::Millis, true),
            lag_seconds: health.lag.map(|lag| lag.as_secs_f64()),
            hits: health.hits as i64,
        });
        Ok(samples.collect())
    }

    /// The rows of `sys.projection_decisions`. It blocks.
    pub fn decisions(&self) -> Result<Vec<AutomaticDecision>> {
        self.look(|objects, access| self.engine.decisions(objects, access))
    }

    /// The session's role, and what it may do with projections.
    pub fn identity(&self) -> RoleIdentity {
        self.look(|objects, access| {
            let managed = access
                .visible()
                .filter(|it| matches!(it.body, ObjectBody::Projection(_)) && access.check_owns(it).is_ok());
            RoleIdentity {
                role: self.settings.role.to_string(),
                is_superuser: access.is_admin,
                time_zone: self.settings.zone.name().to_string(),
                creates_in: objects
                    .catalog
                    .schemas()
                    .filter(|it| access.holds_on_schema(Privilege::Create, it))
                    .map(String::from)
                    .collect(),
                manages: managed.map(|it| (it.schema.clone(), it.name.clone())).collect(),
            }
        })
    }

    /// The rows of `sys.projection_advice`. It blocks.
    pub fn advice(&self) -> Result<Vec<Advice>> {
        self.watch();
        self.engine.advice(&self.engine.objects(), &self.settings.role, Some(&self.session_info))
    }
}
