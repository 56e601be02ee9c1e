//! Binds MERGE, and INSERT … ON CONFLICT, which is one.
//!
//! The source is left-joined with the target. Each joined row then finds the first clause that applies to it, and gives
//! the number of the row that it replaces, if any, whether a row is written, and that row's values.

use datafusion::arrow::datatypes::{Field, SchemaRef};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident, lit};
use datafusion::sql::sqlparser::ast;
use hopgate_types::{ROW_NUMBER, Result, SqlError, SqlState, marked};

use super::scope::Scope;
use super::select::check_plain;
use super::{Binder, Relation, columns_of, syntax_error};
use crate::parse::{Merge, MergeAction, MergeClause, PROPOSED_ROWS, WRITES_ROW};
use crate::plan::apply::{lift, project};
use crate::plan::typing::Typed;

impl Binder<'_> {
    /// `query` has the join, and the expressions of all clauses as its select list. `columns` are those to write.
    pub(crate) fn merge(
        mut self,
        (query, merge): (&ast::Query, &Merge),
        proposed: Option<LogicalPlan>,
        columns: &SchemaRef,
    ) -> Result<LogicalPlan> {
        self.named_queries.extend(proposed.map(|rows| (PROPOSED_ROWS.into(), rows)));
        self.name_queries(query)?;
        let select = query.body.as_select().ok_or_else(|| SqlError::internal("a MERGE has no join"))?;
        let items = select
            .projection
            .iter()
            .filter_map(|it| if let ast::SelectItem::UnnamedExpr(it) = it { Some(it) } else { None });
        let (items, Relation { plan, scope }): (Vec<_>, _) = (items.collect(), self.filtered(select)?);
        let target = [merge.alias.clone()];
        let old = |name: &str| {
            let found =
                scope.find(&target, name)?.ok_or_else(|| SqlError::internal("a MERGE's table lacks a column"))?;
            Ok::<_, SqlError>(found.value.clone())
        };
        let source = Scope {
            columns: scope.columns.iter().filter(|it| !it.is_of(&target)).cloned().collect(),
            ..Scope::default()
        };
        let (number, mut tests, mut rows) = (old(ROW_NUMBER)?.expr, Vec::new(), Vec::new());
        for MergeClause { is_matched, condition, action } in &merge.clauses {
            let mut own = if *is_matched { scope.clone() } else { source.clone() };
            let (condition, given) = self.within(&mut own, |binder| {
                let condition =
                    condition.map(|it| binder.expression(items[it]).and_then(|it| binder.typer.condition(it, "WHEN")));
                Ok((condition.transpose()?, binder.given_values(action, &items, columns)?))
            })?;
            let matches = if *is_matched { number.clone().is_not_null() } else { number.clone().is_null() };
            tests.push(condition.into_iter().fold(matches, Expr::and));
            let row = columns.fields().iter().zip(given).map(|(column, given)| match given {
                Some(value) => self.typer.assign(value, column),
                None if *is_matched => old(column.name()),
                None => self.default_for(column),
            });
            rows.push(row.collect::<Result<Vec<_>>>()?);
        }
        let acts =
            |place: usize| (!matches!(merge.clauses[place].action, MergeAction::Nothing)).then_some(place as i32);
        let branches =
            tests.into_iter().enumerate().map(|(place, test)| (Typed::truth(test), Typed::literal(acts(place))));
        let (mut clause, name) = (self.typer.case(branches.collect(), None)?.expr, marked("clause"));
        check_plain(&clause, "MERGE")?;
        let plan = lift(plan, &mut [&mut clause], self.lifting())?;
        let plan = project(plan.clone(), columns_of(&plan).into_iter().map(|it| it.expr).chain([clause.alias(&name)]))?;
        let plan = LogicalPlanBuilder::new(plan).filter(ident(&name).is_not_null())?.build()?;

        let chosen = |values: Vec<Typed>| {
            self.typer.case_of(Some(ident(&name)), (0..).take(values.len()).map(lit::<i32>).collect(), values, None)
        };
        let writes = merge.clauses.iter().map(|it| Typed::literal(!matches!(it.action, MergeAction::Delete)));
        let mut values = vec![number, chosen(writes.collect())?.expr];
        for (place, column) in columns.fields().iter().enumerate() {
            let value = chosen(rows.iter().map(|row| row[place].clone()).collect())?;
            check_plain(&value.expr, "MERGE")?;
            values.push(self.typer.cast(value, column.data_type())?.expr);
        }
        let plan = lift(plan, &mut values.iter_mut().collect::<Vec<_>>(), self.lifting())?;
        let names = [ROW_NUMBER, WRITES_ROW].into_iter().chain(columns.fields().iter().map(|it| it.name().as_str()));
        project(plan, values.into_iter().zip(names).map(|(value, name)| value.alias(name)).collect::<Vec<_>>())
    }

    /// For each column, the value that an action gives it, if it gives one.
    fn given_values(
        &mut self,
        action: &MergeAction,
        items: &[&ast::Expr],
        columns: &SchemaRef,
    ) -> Result<Vec<Option<Typed>>> {
        let mut given = vec![None; columns.fields().len()];
        let MergeAction::Write { columns: names, values } = action else { return Ok(given) };
        if values.len() > given.len() || !names.is_empty() && names.len() != values.len() {
            let wanted = if names.is_empty() { given.len() } else { names.len() };
            return Err(syntax_error(format!("INSERT has {} values in a row for {wanted} columns", values.len())));
        }
        for (index, item) in values.clone().enumerate() {
            let (place, column): (_, &Field) = match names.get(index) {
                Some(name) => columns.column_with_name(name).ok_or_else(|| {
                    SqlState::UndefinedColumn.error(format!("the table has no column \"{name}\" that can be written"))
                })?,
                None => (index, columns.field(index)),
            };
            if given[place].replace(self.value_for(items[item], column)?).is_some() {
                return Err(SqlState::DuplicateColumn.error(format!("column \"{}\" is given twice", column.name())));
            }
        }
        Ok(given)
    }
}
