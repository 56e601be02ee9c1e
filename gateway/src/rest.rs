//! Serves the manager's REST routes from the engine, through the same code as SQL.

use std::sync::Arc;

use async_trait::async_trait;
use hopgate_executor::Engine;
use hopgate_executor::sql::{
    Definition, Name, ObjectKind, PartialName, ProjectionChange, Settings, SqlError, SqlState, parse_name, parse_query,
};
use hopgate_manager::{Action, Explanation, NewProjection, Options, Problem, ProjectionStatus, Projections, Sample};

pub(crate) struct Api(pub(crate) Arc<Engine>);

fn problem(error: SqlError) -> Problem {
    let status = match error.state {
        SqlState::DuplicateTable | SqlState::DependentObjectsStillExist | SqlState::ObjectNotInPrerequisiteState => 409,
        SqlState::InternalError | SqlState::IoError | SqlState::DataCorrupted | SqlState::DiskFull => 500,
        SqlState::AdminShutdown | SqlState::OutOfMemory => 503,
        _ => 400,
    };
    let detail = error.detail.map_or_else(|| error.message.clone(), |detail| format!("{}. {detail}", error.message));
    Problem { sqlstate: Some(error.state.code().into()), hint: error.hint, ..Problem::new(status, detail) }
}

impl Api {
    /// The projection that a path names. Whatever is wrong with the name, there is no such resource.
    fn find(&self, name: &str) -> Result<(PartialName, ProjectionStatus), Problem> {
        let found =
            parse_name(name).and_then(|name| Ok((self.0.projection(&name.resolve(Name::DEFAULT_SCHEMA))?, name)));
        found.map(|(status, name)| (name, status)).map_err(|error| Problem {
            hint: error.hint,
            ..Problem::new(404, format!("projection \"{name}\" does not exist"))
        })
    }

    async fn define(&self, definition: Definition) -> Result<(), Problem> {
        self.0.define(definition, &Settings::default()).await.map(drop).map_err(problem)
    }

    async fn alter(&self, name: &str, change: ProjectionChange) -> Result<ProjectionStatus, Problem> {
        self.define(Definition::AlterProjection { name: self.find(name)?.0, change }).await?;
        self.get(name).await
    }
}

#[async_trait]
impl Projections for Api {
    async fn list(&self) -> Result<Vec<ProjectionStatus>, Problem> {
        Ok(self.0.projections())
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
        self.define(Definition::CreateProjection { name, sql, options, if_not_exists: false }).await?;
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
        self.define(Definition::Drop { kind: ObjectKind::Projection, names, if_exists: false, cascade: false }).await
    }

    async fn history(&self, name: &str) -> Result<Vec<Sample>, Problem> {
        self.0.history(&self.find(name)?.0.resolve(Name::DEFAULT_SCHEMA)).map_err(problem)
    }

    async fn explain(&self, sql: &str) -> Result<Vec<Explanation>, Problem> {
        self.0.explain(&parse_query(sql).map_err(problem)?).await.map_err(problem)
    }
}
