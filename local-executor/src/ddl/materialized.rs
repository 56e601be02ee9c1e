//! Materialized tables. One is a projection if its query can be one, and otherwise a managed table with a job.

use hopgate_connectors::Storage;
use hopgate_exec::block_in_place;
use hopgate_formats::CONNECTOR;
use hopgate_manager::{CatalogObject, ObjectBody};
use hopgate_sql::{
    JobChange, MaterializedChange, MaterializedTable, ProjectionChange, TableDefinition, Write, WriteKind, parse_query,
};
use hopgate_streaming::{StreamPlan, StreamQuery};
use hopgate_types::{Name, OptionMap, PartialName, Result, SqlError, SqlState, quote};

use super::CatalogChange;
use super::steps::ChangeMode;
use crate::catalog::{is_temporary, kind_of, name_of};
use crate::write::{columns_for, with_columns};

impl CatalogChange {
    pub(super) async fn create_materialized(&mut self, name: Name, new: MaterializedTable) -> Result<()> {
        if !self.is_free(&name, new.table.if_not_exists)? {
            Ok(())
        } else if name.schema == Name::TEMPORARY_SCHEMA || new.table.definition.options.contains_key(CONNECTOR) {
            Err(SqlError::unsupported("a materialized table that is temporary, or has a connector,"))
        } else if self.can_be_projection(&new) {
            self.create_as_projection(name, new).await
        } else if new.is_full {
            Err(SqlError::unsupported("REFRESH_MODE = FULL for a query that cannot be a projection")
                .with_hint("Leave it out, and a job follows the query."))
        } else if self.mode != ChangeMode::Immediate {
            Err(SqlState::ActiveSqlTransaction
                .error("this materialized table needs a job, which cannot be started in a transaction")
                .with_hint("Run it with autocommit."))
        } else {
            self.create_with_job(name, new).await
        }
    }

    /// A projection has no key, partitions or options of a table.
    fn can_be_projection(&self, new: &MaterializedTable) -> bool {
        let is_shared = |id: &_| self.objects.catalog.object(*id).is_some_and(|it| !is_temporary(it));
        let is_projectable = |table| !matches!(self.objects.storage(table), Ok(Storage::External(it)) if it.check_projectable().is_err());
        new.table.definition == TableDefinition::default()
            && self
                .definition(&new.sql)
                .is_ok_and(|(definition, reads)| reads.iter().all(is_shared) && is_projectable(definition.table()))
    }

    async fn create_as_projection(&mut self, name: Name, new: MaterializedTable) -> Result<()> {
        let options = OptionMap::from_iter(new.freshness.map(|seconds| ("max-lag".into(), format!("{seconds} s"))));
        self.create_projection(name.clone(), new.sql, options, false).await?;
        let mut object =
            CatalogObject { comments: new.table.comments, ..CatalogObject::clone(self.objects.require(&name, None)?) };
        if let ObjectBody::Projection(record) = &mut object.body {
            record.declaration = Some(new.declaration);
        }
        self.restate(object)
    }

    async fn create_with_job(&mut self, name: Name, new: MaterializedTable) -> Result<()> {
        let query = parse_query(&new.sql)?;
        let rows = {
            let mut scope = self.scope();
            scope.is_stream = true;
            scope.plan(&query, &self.settings)?
        };
        let columns = columns_for(rows.clone(), &[])?;
        let mut settings = query.hints.over(&self.settings)?;
        settings.set("sql-client.execution.result-mode", "changelog")?;
        let queries = [StreamQuery { rows, settings, destination: None }];
        let plan = block_in_place(async {
            StreamPlan::new(&queries, &self.engine.streaming, self.engine.permission(Vec::new()))
        })?;
        if let Some(source) = plan.bounded_source() {
            return Err(SqlError::unsupported(format!(
                "a materialized table over \"{source}\", which a job reads only once,"
            ))
            .with_hint("Give files a 'source.monitor-interval', and follow a database through its log."));
        }
        let names: Vec<_> = columns.iter().map(|it| it.name.clone()).collect();
        let mut table = with_columns(&new.table, columns);
        if table.definition.primary_key.is_empty() && plan.is_updating() {
            let keyless = || {
                SqlError::unsupported("a materialized table whose rows change and have no known key")
                    .with_hint("Declare one after its name: (PRIMARY KEY (…) NOT ENFORCED).")
            };
            // A result of one row has the empty key, and so any other.
            let key = plan.unique_key().ok_or_else(keyless)?;
            let is_in_key = |(place, name): &(usize, &String)| {
                key.is_empty() || key.contains(place) || table.definition.partitioned_by.contains(name)
            };
            table.definition.primary_key =
                names.iter().enumerate().filter(is_in_key).map(|(_, name)| name.clone()).collect();
        }
        self.create_table(name.clone(), table, Some(new.declaration)).await?;
        let listed: Vec<_> = names.iter().map(|it| quote(it)).collect();
        let text = Some(format!("INSERT INTO {} ({}) {}", name.to_sql(), listed.join(", "), new.sql).into());
        // The shortest freshness is a second.
        let defaults = [("pipeline.name", ""), ("execution.checkpointing.interval", "500 ms")];
        defaults.into_iter().try_for_each(|(key, value)| self.settings.set(key, value))?;
        self.create_job(
            self.memo.id_for(&Name::new("", &name.name)),
            &[Write { text, ..Write::new(WriteKind::Insert, name.into(), names, query) }],
        )
    }

    pub(super) async fn change_materialized(&mut self, name: &PartialName, change: MaterializedChange) -> Result<()> {
        let Some(object) =
            self.subject(name, None, matches!(change, MaterializedChange::Drop { if_exists: true, .. }))?
        else {
            return Ok(());
        };
        check_materialized(&object)?;
        let job = self.objects.job_filling(&object).map(|(job, ..)| job.id.to_string());
        match (change, job) {
            (MaterializedChange::Drop { cascade, .. }, _) => {
                self.drop_objects(kind_of(&object), &[name_of(&object).into()], false, cascade)
            }
            (MaterializedChange::Suspend, Some(job)) => self.change_job(&job, JobChange::Stop),
            (MaterializedChange::Suspend, None) => {
                self.alter_projection(&name_of(&object), ProjectionChange::Suspend).await
            }
            (_, Some(job)) => self.change_job(&job, JobChange::Resume),
            (_, None) => self.alter_projection(&name_of(&object), ProjectionChange::Resume).await,
        }
    }
}

pub(crate) fn check_materialized(object: &CatalogObject) -> Result<&str> {
    object
        .body
        .declaration()
        .ok_or_else(|| SqlState::WrongObjectType.error(format!("\"{}\" is no materialized table", name_of(object))))
}
