//! Binds the items of FROM: tables, subqueries and functions.

use std::ops::ControlFlow;

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{ScalarValue, TableReference};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{self, TableFactor};
use hopgate_exec::constant;
use hopgate_types::time::{MILLISECOND, Nanos, now};
use hopgate_types::{Dialect, PartialName, Result, SqlError, SqlState, marked};

use super::queries::{QueryDestination, renamed};
use super::scope::Scope;
use super::table_functions::TableCall;
use super::{Binder, Relation, refuse_any};
use crate::{TableHint, analyze, folded};

/// The time of FOR SYSTEM_TIME AS OF, if it gives each row of a join its own time and not one for the whole table.
pub(super) fn time_of_each_row(table: &TableFactor) -> Option<&ast::Expr> {
    let TableFactor::Table { version: Some(ast::TableVersion::ForSystemTimeAsOf(time)), .. } = table else {
        return None;
    };
    let column = |part: &ast::Expr| match part {
        ast::Expr::Identifier(_) | ast::Expr::CompoundIdentifier(_) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    };
    let is_now =
        matches!(time, ast::Expr::Function(call) if crate::parse::plain_arguments(call).is_none_or(|it| it.is_empty()));
    (is_now || ast::visit_expressions(time, column).is_break()).then_some(time)
}

const MOST_COPIED_NODES: usize = 100_000;

impl Binder<'_> {
    pub(super) fn from(&mut self, items: &[ast::TableWithJoins]) -> Result<Relation> {
        let Some((first, rest)) = items.split_first() else {
            return Ok(Relation { plan: LogicalPlanBuilder::empty(true).build()?, scope: Scope::default() });
        };
        let first = self.joined(first)?;
        rest.iter().try_fold(first, |before, item| self.after_comma(before, item))
    }

    pub(super) fn joined(&mut self, item: &ast::TableWithJoins) -> Result<Relation> {
        let first = self.table(&item.relation, false)?;
        item.joins.iter().try_fold(first, |left, join| self.join(left, join))
    }

    /// Binds one table of FROM. With `is_joined_as_of`, the join handles the table's FOR SYSTEM_TIME AS OF.
    pub(super) fn table(&mut self, table: &TableFactor, is_joined_as_of: bool) -> Result<Relation> {
        if let Some(call) = TableCall::read(table)? {
            return self.table_function(&call);
        }
        match table {
            TableFactor::Table {
                name,
                alias,
                version,
                with_hints,
                partitions,
                sample,
                with_ordinality,
                json_path,
                ..
            } => {
                refuse_any([
                    (sample.is_some(), "TABLESAMPLE"),
                    (!partitions.is_empty(), "PARTITION after a table"),
                    (!with_hints.is_empty(), "WITH after a table"),
                    (*with_ordinality, "WITH ORDINALITY after a table"),
                    (json_path.is_some(), "a path after a table"),
                ])?;
                let place = name.0.last().and_then(|part| part.as_ident()).map(|it| it.span.start);
                let hint = self.table_hints.iter().find(|it| Some(it.place) == place);
                let name = match &name.0.iter().filter_map(|part| part.as_ident()).map(folded).collect::<Vec<_>>()[..] {
                    [table] => PartialName { schema: None, name: table.clone() },
                    [schema, table] | [_, schema, table] => {
                        PartialName { schema: Some(schema.clone()), name: table.clone() }
                    }
                    _ => {
                        return Err(SqlError::unsupported(format!("a name of more than three parts, such as {name},")));
                    }
                };
                let rows = self.rows_of(&name, hint, version.as_ref().filter(|_| !is_joined_as_of))?;
                self.aliased(rows, alias.as_ref(), Some(name))
            }
            TableFactor::Derived { lateral, subquery, alias, sample } => {
                refuse_any([(sample.is_some(), "TABLESAMPLE")])?;
                let bind = |binder: &mut Self| binder.query(subquery, QueryDestination::default());
                // The empty scope keeps the earlier tables of FROM visible throughout a LATERAL subquery.
                let rows =
                    if *lateral { self.within(&mut Scope::default(), bind) } else { self.without_siblings(bind) }?;
                self.aliased(rows, alias.as_ref(), None)
            }
            TableFactor::NestedJoin { table_with_joins, alias: None } => self.joined(table_with_joins),
            TableFactor::NestedJoin { table_with_joins, alias } => {
                let Relation { plan, scope } = self.joined(table_with_joins)?;
                let mut taken = std::collections::HashSet::new();
                let shown = scope.columns.into_iter().filter(|column| !column.is_merged);
                let rows = crate::plan::apply::project(
                    plan,
                    shown.map(|it| super::select::named_as(it.value.expr, &it.name, &mut taken)),
                )?;
                self.aliased(rows, alias.as_ref(), None)
            }
            TableFactor::MatchRecognize { .. } => Err(SqlError::unsupported("MATCH_RECOGNIZE")),
            _ => Err(SqlError::unsupported("this kind of table in FROM")),
        }
    }

    fn rows_of(
        &mut self,
        name: &PartialName,
        hint: Option<&TableHint>,
        version: Option<&ast::TableVersion>,
    ) -> Result<LogicalPlan> {
        let named = self.named_queries.iter().rev().find(|(own, _)| name.schema.is_none() && *own == name.name);
        let (relations, settings) = (self.planner.relations, self.planner.settings);
        if let Some(hint) = hint {
            refuse_any([(
                named.is_some() || version.is_some(),
                "a table's options on a subquery of WITH, or on a table at a past time,",
            )])?;
            return relations.plan_hinted(hint, settings);
        }
        match (named, version) {
            (Some((_, rows)), None) => {
                // Each reference to a WITH query copies its plan, so a chain of them can double the plan at every link.
                rows.apply(|_| {
                    self.copied_nodes += 1;
                    Ok(TreeNodeRecursion::Continue)
                })?;
                if self.copied_nodes > MOST_COPIED_NODES {
                    return Err(SqlState::ProgramLimitExceeded
                        .error("the statement is too complex")
                        .with_detail(format!(
                            "The subqueries of WITH have more than {MOST_COPIED_NODES} steps, counted for each reading."
                        ))
                        .with_hint("Store the rows of one that is read often in a table."));
                }
                Ok(rows.clone())
            }
            (Some(_), Some(_)) => Err(SqlError::unsupported("FOR SYSTEM_TIME AS OF on a subquery of WITH")),
            (None, None) => relations.plan(name, settings),
            (None, Some(ast::TableVersion::ForSystemTimeAsOf(time))) => {
                relations.plan_at(name, self.past_time(time)?, settings)
            }
            (None, Some(_)) => Err(SqlError::unsupported("this way of naming a table's version")),
        }
    }

    fn past_time(&mut self, time: &ast::Expr) -> Result<Nanos> {
        let wrong = || SqlState::InvalidParameterValue.error("FOR SYSTEM_TIME AS OF needs a constant timestamp here");
        let time = self.within(&mut Scope::default(), |binder| binder.expression(time))?;
        let is_time = matches!(time.data_type, DataType::Timestamp(..) | DataType::Date32 | DataType::Utf8);
        if !is_time || time.expr.contains_outer() || crate::plan::apply::has_subquery(&time.expr)? {
            return Err(wrong());
        }
        let millis = DataType::Timestamp(TimeUnit::Millisecond, Some(self.typer.zone.name().clone()));
        let instant = self.typer.under(Dialect::Flink).cast(time, &millis)?.expr;
        let plan = analyze(LogicalPlanBuilder::empty(true).project([instant])?.build()?, self.planner.settings, now())?;
        match constant(&plan.expressions()[0])? {
            Some(ScalarValue::TimestampMillisecond(Some(millis), _)) => Ok(Nanos::from(millis) * MILLISECOND),
            _ => Err(wrong()),
        }
    }

    /// The rows under a qualifier that no other table of the statement has.
    pub(super) fn qualified(&mut self, rows: LogicalPlan, name: &str) -> Result<LogicalPlan> {
        let qualifier = if self.qualifiers.insert(name.into()) { name.into() } else { marked(name) };
        Ok(LogicalPlanBuilder::new(rows).alias(TableReference::bare(qualifier))?.build()?)
    }

    pub(super) fn aliased(
        &mut self,
        rows: LogicalPlan,
        alias: Option<&ast::TableAlias>,
        own: Option<PartialName>,
    ) -> Result<Relation> {
        let rows = if let Some(alias) = alias { renamed(rows, alias)? } else { rows };
        let table = alias.map(|alias| (None, folded(&alias.name))).or(own.map(|own| (own.schema, own.name)));
        let plan = self.qualified(rows, table.as_ref().map_or("subquery", |(_, name)| name))?;
        Ok(Relation { scope: Scope::of(plan.schema(), table), plan })
    }
}
