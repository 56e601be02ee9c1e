//! What names mean at one place in a query.

use std::sync::Arc;

use datafusion::arrow::datatypes::Field;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, ExprSchemable};
use datafusion::sql::sqlparser::ast;
use hopgate_types::{Result, SqlState, without_marks};

use super::Binder;
use crate::folded;
use crate::plan::typing::Typed;

#[derive(Debug, Clone)]
pub(super) struct ScopeColumn {
    /// The schema's name, if the table has no alias, and the table's.
    pub(super) table: Option<Arc<(Option<String>, String)>>,
    pub(super) name: String,
    pub(super) value: Typed,
    /// Whether USING merged this column with another, so that only its qualified name finds it.
    pub(super) is_merged: bool,
}

impl ScopeColumn {
    pub(super) fn is_of(&self, qualifier: &[String]) -> bool {
        match (qualifier, self.table.as_deref()) {
            ([], _) => !self.is_merged,
            ([table], Some((_, own))) => table == own,
            // A table that was found on the search path may be named with its schema.
            ([schema, table] | [_, schema, table], Some((own_schema, own))) => {
                table == own && own_schema.as_ref().is_none_or(|it| it == schema)
            }
            _ => false,
        }
    }
}

/// The columns, aliases and windows that names can refer to at one level of a query.
#[derive(Debug, Clone, Default)]
pub(super) struct Scope {
    pub(super) columns: Vec<ScopeColumn>,
    /// The select list's names, for the clauses that may use them.
    pub(super) aliases: Vec<(String, Typed)>,
    pub(super) aliases_come_first: bool,
    pub(super) windows: Vec<(String, ast::WindowSpec)>,
    /// The subqueries that were bound here. One that is written twice is then one expression.
    pub(super) subqueries: Vec<(ast::Expr, Typed)>,
    /// Whether this scope holds the earlier tables of the same FROM.
    pub(super) is_sibling: bool,
}

impl Scope {
    pub(super) fn of(schema: &DFSchema, table: Option<(Option<String>, String)>) -> Self {
        let table = table.map(Arc::new);
        let columns = schema.iter().map(|(qualifier, field)| ScopeColumn {
            table: table.clone(),
            name: without_marks(field.name()),
            value: Typed::new(Expr::from((qualifier, field)), field.data_type().clone()),
            is_merged: false,
        });
        Self { columns: columns.collect(), ..Self::default() }
    }

    pub(super) fn has_table(&self, qualifier: &[String]) -> bool {
        self.columns.iter().any(|column| column.is_of(qualifier))
    }

    pub(super) fn find(&self, qualifier: &[String], name: &str) -> Result<Option<&ScopeColumn>> {
        let mut found = self.columns.iter().filter(|column| column.name == name && column.is_of(qualifier));
        match (found.next(), found.next()) {
            (Some(_), Some(_)) => {
                Err(SqlState::AmbiguousColumn.error(format!("column reference \"{name}\" is ambiguous")))
            }
            (only, _) => Ok(only),
        }
    }

    /// The value that the leading `parts` name, and how many parts its name has. The other parts are its fields.
    fn resolve(&self, parts: &[String], sees_aliases: bool) -> Result<Option<(Typed, usize)>> {
        let alias =
            || self.aliases.iter().find(|(name, _)| sees_aliases && *name == parts[0]).map(|it| (it.1.clone(), 1));
        if self.aliases_come_first && parts.len() == 1 && alias().is_some() {
            return Ok(alias());
        }
        for length in (0..parts.len().min(4)).rev() {
            if let Some(column) = self.find(&parts[..length], &parts[length])? {
                let is_row = matches!(column.value.data_type, datafusion::arrow::datatypes::DataType::Struct(_));
                if length + 1 == parts.len() || is_row {
                    return Ok(Some((column.value.clone(), length + 1)));
                }
            }
        }
        Ok(alias().filter(|_| parts.len() == 1))
    }
}

/// Rewrites a value as an outer reference, for use in a subquery.
fn as_outer(value: Typed, scope: &Scope) -> Result<Typed> {
    let own_type = value.expr.try_as_col().map(|_| value.data_type.clone());
    let outer = value.expr.transform_up(|part| {
        let Expr::Column(column) = &part else { return Ok(Transformed::no(part)) };
        let known = || scope.columns.iter().find(|it| it.value.expr == part).map(|it| it.value.data_type.clone());
        let data_type = own_type.clone().or_else(known).map_or_else(|| part.get_type(&DFSchema::empty()), Ok)?;
        Ok(Transformed::yes(Expr::OuterReferenceColumn(
            Arc::new(Field::new(&column.name, data_type, true)),
            column.clone(),
        )))
    })?;
    Ok(Typed::new(outer.data, value.data_type))
}

impl Binder<'_> {
    /// A column, or a field of one.
    pub(super) fn name(&self, parts: &[ast::Ident]) -> Result<Typed> {
        let parts: Vec<_> = parts.iter().map(folded).collect();
        for (depth, scope) in self.scopes.iter().rev().enumerate() {
            if let Some((value, used)) = scope.resolve(&parts, depth == 0)? {
                let value = if depth == 0 { value } else { as_outer(value, scope)? };
                return parts[used..].iter().try_fold(value, |row, field| self.typer.field(row, field));
            }
            // A table hides any other of its name.
            if parts.len() > 1 && scope.has_table(&parts[..parts.len() - 1]) {
                break;
            }
        }
        let known = self.scopes.iter().flat_map(|scope| &scope.columns).map(|column| column.name.as_str());
        let error = SqlState::UndefinedColumn.error(format!("column \"{}\" does not exist", parts.join(".")));
        Err(error.suggesting(parts.last().map_or("", String::as_str), known))
    }
}
