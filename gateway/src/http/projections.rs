//! Serves the manager's REST routes from the engine, through the same code as SQL.

use std::collections::BTreeMap;

use async_trait::async_trait;
use hopgate_exec::block_in_place;
use hopgate_manager::{Action, Explanation, NewProjection, Options, Problem, ProjectionStatus, Projections, Sample};
use hopgate_sql::{DdlStatement, ObjectKind, ProjectionChange, parse_name, parse_query};
use hopgate_types::{PartialName, SqlError, SqlState};

use super::guard::Caller;
use super::problem;

impl Caller {
    /// The projection that a URL path names. Any error but a missing privilege becomes a 404.
    fn find(&self, name: &str) -> Result<(PartialName, ProjectionStatus), Problem> {
        let session = self.session()?;
        let found = parse_name(name).and_then(|name| Ok((session.projection(&name)?, name)));
        found.map(|(status, name)| (name, status)).map_err(|error| match error.state {
            SqlState::InsufficientPrivilege => problem(error),
            _ => Problem { hint: error.hint, ..Problem::new(404, format!("projection \"{name}\" does not exist")) },
        })
    }

    async fn define(&self, definition: DdlStatement) -> Result<(), Problem> {
        self.session()?.define(&definition).await.map_err(problem)
    }

    async fn alter(&self, name: &str, change: ProjectionChange) -> Result<ProjectionStatus, Problem> {
        self.define(DdlStatement::AlterProjection { name: self.find(name)?.0, change }).await?;
        self.get(name).await
    }
}

#[async_trait]
impl Projections for Caller {
    async fn list(&self) -> Result<Vec<ProjectionStatus>, Problem> {
        Ok(self.session()?.projections())
    }

    async fn get(&self, name: &str) -> Result<ProjectionStatus, Problem> {
        Ok(self.find(name)?.1)
    }

    async fn create(
        &self,
        NewProjection { name: spelt, sql, options }: NewProjection,
    ) -> Result<ProjectionStatus, Problem> {
        let name = parse_name(&spelt).map_err(|error| {
            problem(SqlError { message: format!("\"{spelt}\" is no valid name: {error}"), ..error })
        })?;
        self.define(DdlStatement::CreateProjection { name, sql, options, if_not_exists: false, or_replace: false })
            .await?;
        self.get(&spelt).await
    }

    async fn change(&self, name: &str, options: Options) -> Result<ProjectionStatus, Problem> {
        self.alter(name, ProjectionChange::Options(options)).await
    }

    async fn act(&self, name: &str, action: Action) -> Result<ProjectionStatus, Problem> {
        let change = match action {
            Action::Suspend => ProjectionChange::Suspend,
            Action::Resume => ProjectionChange::Resume,
            Action::Refresh => ProjectionChange::Refresh,
            Action::Rebuild => ProjectionChange::Rebuild,
        };
        self.alter(name, change).await
    }

    async fn remove(&self, name: &str) -> Result<(), Problem> {
        let names = vec![self.find(name)?.0];
        self.define(DdlStatement::Drop { kind: ObjectKind::Projection, names, if_exists: false, cascade: false }).await
    }

    async fn history(&self, name: &str) -> Result<Vec<Sample>, Problem> {
        self.session()?.history(&self.find(name)?.0).map_err(problem)
    }

    async fn explain(&self, sql: &str, settings: BTreeMap<String, String>) -> Result<Vec<Explanation>, Problem> {
        let mut session = self.session_with(settings.into_iter().collect())?;
        block_in_place(async { session.explain_rewrite(&parse_query(sql)?, &[]).await }).map_err(problem)
    }
}
