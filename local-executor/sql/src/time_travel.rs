//! A table as it was. DataFusion asks for a table by its name alone, so the time is put into that.
//!
//!     t FOR SYSTEM_TIME AS OF TIMESTAMP '1970-01-01 00:00:01'   =>   "t␁1000" AS t

use std::ops::ControlFlow;

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{ExprSchemable, LogicalPlanBuilder, cast};
use datafusion::sql::planner::{PlannerContext, SqlToRel};
use datafusion::sql::sqlparser::ast::{self, Ident, ObjectNamePart, TableFactor, VisitMut, VisitorMut};

use crate::time::{MILLISECOND, Nanos, now};
use crate::{Planner, Result, SqlError, SqlState, analyze, constant, folded};

const MARK: char = '\u{1}';

/// The table's own name and the time, if a name has one.
pub(crate) fn split(name: &str) -> Option<(&str, Nanos)> {
    let (name, millis) = name.rsplit_once(MARK)?;
    Some((name, Nanos::from(millis.parse::<i64>().ok()?) * MILLISECOND))
}

pub(crate) fn respell(query: &mut ast::Query, planner: &Planner<'_>) -> Result<()> {
    query.visit(&mut Traveller { planner, subqueries: Vec::new() }).break_value().map_or(Ok(()), Err)
}

struct Traveller<'a> {
    planner: &'a Planner<'a>,
    /// The names that WITH has given.
    subqueries: Vec<String>,
}

impl VisitorMut for Traveller<'_> {
    type Break = SqlError;

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<SqlError> {
        self.subqueries.extend(query.with.iter().flat_map(|with| &with.cte_tables).map(|it| folded(&it.alias.name)));
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<SqlError> {
        self.rename(table).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }
}

impl Traveller<'_> {
    fn rename(&self, table: &mut TableFactor) -> Result<()> {
        let TableFactor::Table { name, alias, version, .. } = table else { return Ok(()) };
        let (is_bare, Some(ObjectNamePart::Identifier(own))) = (name.0.len() == 1, name.0.last_mut()) else {
            return Ok(());
        };
        let Some(ast::TableVersion::ForSystemTimeAsOf(time)) = version.take() else { return Ok(()) };
        if is_bare && self.subqueries.contains(&folded(own)) {
            return Err(SqlError::unsupported("FOR SYSTEM_TIME AS OF on a subquery of WITH"));
        }
        alias.get_or_insert(ast::TableAlias { explicit: true, name: own.clone(), columns: Vec::new(), at: None });
        *own = Ident::with_quote('"', format!("{}{MARK}{}", folded(own), self.millis(time)?));
        Ok(())
    }

    fn millis(&self, time: ast::Expr) -> Result<i64> {
        let wrong = || SqlState::InvalidParameterValue.error("FOR SYSTEM_TIME AS OF needs a constant timestamp here");
        let (settings, none) = (self.planner.settings, DFSchema::empty());
        let time = SqlToRel::new(self.planner).sql_to_expr(time, &none, &mut PlannerContext::new())?;
        if !matches!(time.get_type(&none)?, DataType::Timestamp(..) | DataType::Date32 | DataType::Utf8) {
            return Err(wrong());
        }
        let instant = cast(time, DataType::Timestamp(TimeUnit::Millisecond, Some(settings.zone.name().clone())));
        let plan = analyze(LogicalPlanBuilder::empty(true).project([instant])?.build()?, settings, now())?;
        match constant(&plan.expressions()[0])? {
            Some(ScalarValue::TimestampMillisecond(Some(millis), _)) => Ok(millis),
            _ => Err(wrong()),
        }
    }
}
