//! Plans the rows that a write removes and adds.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::logical_expr::LogicalPlan;
use hopgate_sql::{OnConflict, Planner, Privilege, Query, Write, WriteKind, settle_types};
use hopgate_types::{Result, SqlError, SqlState};

use super::target::WriteTarget;
use crate::auth::RoleAccess;
use crate::catalog::OpenCatalog;
use crate::query::{RelationScope, StatementContext, columns_of, parameters};
use crate::{ResultColumn, Session};

/// A NULL is refused later, by an error that names its column.
fn nullable(schema: &Schema) -> SchemaRef {
    Arc::new(Schema::new(
        schema.fields().iter().map(|field| field.as_ref().clone().with_nullable(true)).collect::<Vec<_>>(),
    ))
}

impl WriteTarget {
    /// The columns of its key, by the names that statements know.
    pub(super) fn key(&self) -> Vec<String> {
        self.open.definition.primary_key.iter().map(|it| self.open.definition.shown_name(it).into()).collect()
    }

    fn check_key(&self, conflict: &OnConflict) -> Result<()> {
        let (key, own) = (self.key(), format!("{}_pkey", self.name.name));
        if !conflict.key.is_empty()
            && (key.iter().any(|it| !conflict.key.contains(it)) || conflict.key.iter().any(|it| !key.contains(it)))
        {
            return Err(SqlState::InvalidColumnReference
                .error(format!("the columns after ON CONFLICT are not the PRIMARY KEY of table \"{}\"", self.name)));
        }
        match conflict.constraint.as_ref().filter(|it| **it != own || key.is_empty()) {
            Some(name) => Err(SqlState::UndefinedObject
                .error(format!("table \"{}\" has no constraint \"{name}\"", self.name))
                .suggesting(name, [own.as_str()])),
            None => Ok(()),
        }
    }
}

impl Session {
    /// The table that a statement writes, if the role may and the table can take it.
    pub(crate) fn target(&self, objects: &Arc<OpenCatalog>, write: &Write) -> Result<WriteTarget> {
        let objects = &objects.with_hinted(&write.rows.hints.tables, &self.settings, &self.engine.warehouse)?;
        let target = WriteTarget::new(objects, &self.settings, &write.table, &write.columns, write.kind)?
            .with_options(objects, &write.options)?;
        let (access, object) = (RoleAccess::new(objects, &self.settings.role), objects.require(&target.name, None)?);
        let reads = (write.returning.is_some() || write.on_conflict.is_some()).then_some(Privilege::Select);
        let updates = write.on_conflict.as_ref().filter(|it| it.updates()).map(|_| Privilege::Update);
        write
            .merge
            .iter()
            .flat_map(|it| it.privileges())
            .chain(reads)
            .chain(updates)
            .try_for_each(|it| access.check(it, object))?;
        if target.open.external().is_some() && (write.is_joined || write.merge.is_some() || reads.is_some()) {
            return Err(SqlError::unsupported(
                "MERGE, ON CONFLICT, RETURNING or a join in a write to a zipper table or one with a connector",
            ));
        }
        write.on_conflict.iter().try_for_each(|it| target.check_key(it))?;
        target.check_identities(write)?;
        target.in_partition(write.partitions.first(), !write.columns.is_empty())
    }

    fn plan_with_target(
        &self,
        context: &StatementContext,
        target: &WriteTarget,
        plan: impl FnOnce(Planner<'_>) -> Result<LogicalPlan>,
    ) -> Result<LogicalPlan> {
        let scope = RelationScope::new(&self.engine, &context.objects, &self.settings.role).writing(target);
        plan(Planner { relations: &scope, settings: &context.settings })
    }

    /// The rows of the statement's own query.
    fn plan_source(
        &self,
        context: &StatementContext,
        write: &Write,
        target: &WriteTarget,
        types: &[Option<DataType>],
    ) -> Result<LogicalPlan> {
        self.plan_with_target(context, target, |planner| match &write.merge {
            Some(merge) => planner.plan_merge((&write.rows, merge), None, types, &nullable(&target.all)),
            None => planner.plan_for(&write.rows, types, Some(&nullable(&target.given))),
        })
    }

    /// The changes, whose columns have their stored names. `ROW_NUMBER` is the row that goes, and a row comes unless
    /// `WRITES_ROW` is false.
    pub(super) fn plan_changes(
        &self,
        context: &StatementContext,
        write: &Write,
        target: &WriteTarget,
        types: &[Option<DataType>],
    ) -> Result<LogicalPlan> {
        let source = self.plan_source(context, write, target, types)?;
        let rows = if write.merge.is_some() { source } else { target.shaped(source, write, &context.settings)? };
        // With no key, nothing conflicts.
        let Some(conflict) = write.on_conflict.as_ref().filter(|_| !target.key().is_empty()) else {
            return target.as_stored(rows);
        };
        let names: Vec<_> = target.all.fields().iter().map(|it| it.name().clone()).collect();
        let (join, merge) = conflict.as_merge(&write.rows, &target.key(), &names)?;
        target.as_stored(self.plan_with_target(context, target, |it| {
            it.plan_merge((&join, &merge), Some(rows), types, &nullable(&target.all))
        })?)
    }

    pub(super) fn plan_returning(
        &self,
        context: &StatementContext,
        returning: &Query,
        target: &WriteTarget,
        types: &[Option<DataType>],
    ) -> Result<LogicalPlan> {
        self.plan_with_target(context, target, |planner| planner.plan(returning, types))
    }

    /// The types of a write's parameters, and the columns of its RETURNING.
    pub(crate) fn describe_write(
        &self,
        write: &Write,
        declared: &[Option<DataType>],
    ) -> Result<(Vec<DataType>, Option<Vec<ResultColumn>>)> {
        let context = self.context_as(&write.rows, false)?;
        let target = self.target(&context.objects, write)?;
        let numbers = matches!(write.kind, WriteKind::Update | WriteKind::Delete).then_some(None);
        let bound_for: Vec<_> = numbers
            .into_iter()
            .chain(target.given.fields().iter().map(Some))
            .filter(|_| write.merge.is_none())
            .collect();
        let mut types =
            parameters::learn(&self.plan_source(&context, write, &target, declared)?, declared, &bound_for)?;
        if write.on_conflict.is_some() {
            types = parameters::learn(&self.plan_changes(&context, write, &target, &types)?, &types, &[])?;
        }
        let Some(returning) = &write.returning else { return Ok((parameters::or_text(types), None)) };
        let types = parameters::infer(&self.plan_returning(&context, returning, &target, &types)?, &types, &[])?;
        let plan =
            self.plan_returning(&context, returning, &target, &types.iter().cloned().map(Some).collect::<Vec<_>>())?;
        Ok((types, Some(columns_of(settle_types(plan)?.schema().inner()))))
    }
}
