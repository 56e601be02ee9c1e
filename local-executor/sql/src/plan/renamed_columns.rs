//! Columns that have been renamed.
//!
//! A column keeps its first name in files, projections and jobs, and throughout its table's definition. Only statements
//! know it by the *shown* name.

use std::ops::ControlFlow;

use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast;
use hopgate_types::{Result, SqlState, quote};

use crate::parse::parse_expression;
use crate::{ColumnDefinition, ColumnKind, TableDefinition, folded};

impl ColumnDefinition {
    pub fn shown_name(&self) -> &String {
        self.traits.shown_name.as_ref().unwrap_or(&self.name)
    }
}

/// An expression with other names for the columns that `rename` gives one for. It stays as it is if there are none.
fn renamed(sql: &str, mut rename: impl FnMut(&str) -> Result<Option<String>>) -> Result<String> {
    let (mut expr, mut is_changed) = (parse_expression(sql)?, false);
    let walk = ast::visit_expressions_mut(&mut expr, |part| {
        let name = match part {
            ast::Expr::Identifier(name) => name,
            ast::Expr::CompoundIdentifier(parts) => &mut parts[0],
            _ => return ControlFlow::Continue(()),
        };
        match rename(&folded(name)) {
            Ok(Some(new)) if new != folded(name) => {
                (*name, is_changed) =
                    (if quote(&new) == new { ast::Ident::new(new) } else { ast::Ident::with_quote('"', new) }, true)
            }
            Ok(_) => {}
            Err(error) => return ControlFlow::Break(error),
        }
        ControlFlow::Continue(())
    });
    walk.break_value().map_or(Ok(if is_changed { expr.to_string() } else { sql.into() }), Err)
}

impl TableDefinition {
    /// The column that statements know by this name.
    pub fn column(&self, shown: &str) -> Option<&ColumnDefinition> {
        self.columns.iter().find(|it| it.shown_name() == shown)
    }

    pub fn shown_name<'a>(&'a self, stored: &'a str) -> &'a str {
        self.columns.iter().find(|it| it.name == stored).map_or(stored, |it| it.shown_name())
    }

    pub fn has_renamed_columns(&self) -> bool {
        self.columns.iter().any(|it| it.traits.shown_name.is_some())
    }

    /// The table's rows, with the names that statements know.
    pub fn shown_rows(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        if !self.has_renamed_columns() {
            return Ok(rows);
        }
        let columns =
            rows.schema().columns().into_iter().map(|it| Expr::Column(it.clone()).alias(self.shown_name(&it.name)));
        Ok(LogicalPlanBuilder::new(rows).project(columns)?.build()?)
    }

    /// The definition of a table that has had the shown names from the start.
    pub fn as_shown(&self) -> Result<Self> {
        let (mut shown, name) = (self.clone(), |stored: &str| self.shown_name(stored).to_owned());
        for column in &mut shown.columns {
            column.name = column.traits.shown_name.take().unwrap_or_else(|| column.name.clone());
            if let ColumnKind::Computed { expression, .. } = &mut column.kind {
                *expression = renamed(expression, |it| Ok(Some(name(it))))?;
            }
        }
        if let Some(watermark) = &mut shown.watermark {
            watermark.column = name(&watermark.column);
            watermark.expression = renamed(&watermark.expression, |it| Ok(Some(name(it))))?;
        }
        shown.primary_key.iter_mut().chain(&mut shown.partitioned_by).for_each(|it| *it = name(it));
        shown.dropped_columns.clear();
        Ok(shown)
    }

    /// Adds a column that a statement has declared. It is stored under a name that no column has ever had.
    pub fn add_column(&mut self, mut column: ColumnDefinition) -> Result<()> {
        if let ColumnKind::Computed { expression, .. } = &mut column.kind {
            *expression = renamed(expression, |name| match self.column(name) {
                None if self.columns.iter().any(|it| it.name == name) => {
                    Err(SqlState::UndefinedColumn.error(format!("column \"{name}\" does not exist")))
                }
                found => Ok(found.map(|it| it.name.clone())),
            })?;
        }
        let used = self.columns.iter().map(|it| &it.name).chain(&self.dropped_columns);
        let is_free = |name: &String| used.clone().all(|it| it.to_lowercase() != name.to_lowercase());
        if !is_free(&column.name) {
            let stored = (2..).map(|number| format!("{}_{number}", column.name)).find(is_free).unwrap_or_default();
            column.traits.shown_name = Some(std::mem::replace(&mut column.name, stored));
        }
        self.columns.push(column);
        Ok(())
    }
}

impl TableDefinition {
    /// A computed column that reads the column which is stored under this name.
    pub fn computed_from(&self, stored: &str) -> Option<&ColumnDefinition> {
        let mentions =
            |sql: &str| renamed(sql, |it| Ok((it == stored).then(|| format!("{it}_")))).is_ok_and(|it| it != sql);
        self.columns
            .iter()
            .find(|it| matches!(&it.kind, ColumnKind::Computed { expression, .. } if mentions(expression)))
    }
}
