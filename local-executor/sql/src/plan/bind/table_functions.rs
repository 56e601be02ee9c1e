//! Binds the functions in FROM that give a row for each item, as UNNEST and `generate_series` do, or just one row.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::TableReference;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr, FunctionArguments, TableFactor};
use hopgate_types::{Dialect, Result, SqlError, SqlState, marked, type_name};

use super::functions::{is_each_of, list_under};
use super::scope::{Scope, ScopeColumn};
use super::select::{check_plain, replace, unnest};
use super::{Binder, Relation, columns_of, refuse_any, syntax_error};
use crate::folded;
use crate::functions::REPEATED;
use crate::plan::apply::{lift, project};
use crate::plan::typing::Typed;

/// A function in FROM, however it is written.
pub(super) struct TableCall<'a> {
    pub(super) name: String,
    pub(super) args: Vec<FunctionArg>,
    pub(super) alias: Option<&'a ast::TableAlias>,
    has_ordinality: bool,
    /// Whether a row that has no items is kept, as in a LEFT JOIN.
    pub(super) keeps_rows: bool,
}

impl<'a> TableCall<'a> {
    pub(super) fn read(table: &'a TableFactor) -> Result<Option<Self>> {
        let named =
            |name: &ast::ObjectName| name.to_string().to_lowercase().trim_start_matches("pg_catalog.").to_owned();
        let (name, args, alias, has_ordinality) = match table {
            TableFactor::Table { args: Some(_), version: Some(_), .. } => {
                return Err(SqlError::unsupported("this way of naming a table's version"));
            }
            TableFactor::Table { name, args: Some(args), alias, with_ordinality, .. } => {
                (named(name), args.args.clone(), alias, *with_ordinality)
            }
            TableFactor::Function { name, args, alias, with_ordinality, .. } => {
                (named(name), args.clone(), alias, *with_ordinality)
            }
            TableFactor::TableFunction {
                expr: ast::Expr::Function(ast::Function { name, args: FunctionArguments::List(list), .. }),
                alias,
            } => (named(name), list.args.clone(), alias, false),
            TableFactor::UNNEST { alias, array_exprs, with_offset, with_ordinality, .. } => {
                refuse_any([(*with_offset, "WITH OFFSET")])?;
                let args = array_exprs.iter().map(|it| FunctionArg::Unnamed(FunctionArgExpr::Expr(it.clone())));
                ("unnest".into(), args.collect(), alias, *with_ordinality)
            }
            _ => return Ok(None),
        };
        Ok(Some(Self { name, args, alias: alias.as_ref(), has_ordinality, keeps_rows: false }))
    }

    pub(super) fn gives_items(&self) -> bool {
        crate::functions::catalog::find(&self.name).is_some()
    }
}

impl Binder<'_> {
    pub(super) fn table_function(&mut self, call: &TableCall<'_>) -> Result<Relation> {
        if !call.gives_items() {
            return self.without_siblings(|binder| binder.window_function(call));
        }
        let (plan, scope) = self.items_beside(LogicalPlanBuilder::empty(true).build()?, call)?;
        Ok(Relation { plan, scope })
    }

    /// Each row of `input` once for each of its items, and the scope of the added columns.
    pub(super) fn items_beside(&mut self, input: LogicalPlan, call: &TableCall<'_>) -> Result<(LogicalPlan, Scope)> {
        let args = call.args.iter().map(|arg| match arg {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => Ok(value),
            other => Err(SqlError::unsupported(format!("{other} as an argument of {}", call.name))),
        });
        let args = args.collect::<Result<Vec<_>>>()?;
        let args = self.within(&mut Scope::default(), |binder| binder.expressions(args))?;
        let given = call.alias.map_or(&[][..], |alias| &alias.columns);
        let each_of = |list: &Typed| match &list.data_type {
            _ if is_each_of(list) => Ok(list.clone()),
            DataType::List(_) => self.typer.function("unnest", std::slice::from_ref(list)),
            DataType::Map(..) => self
                .typer
                .function("unnest", &[self.items_of_map(list, given.len().checked_sub(call.has_ordinality.into()))?]),
            other => Err(SqlError::unsupported(format!("UNNEST of a {}", type_name(other)))),
        };
        let mut items = match call.name.as_str() {
            "unnest" => args.iter().map(each_of).collect::<Result<Vec<_>>>()?,
            name => vec![self.typer.function(name, &args)?],
        };
        if call.has_ordinality {
            items.push(self.ordinality(&items)?);
        }
        // Lists run side by side to the end of the longest, so one more of a single item keeps every row.
        let mut single = call.keeps_rows.then(|| self.typer.sql("unnest(ARRAY[1])", &[])).transpose()?;
        let mut values: Vec<_> = items.iter_mut().chain(&mut single).map(|item| &mut item.expr).collect();
        for value in &mut values {
            check_plain(value, "FROM")?;
            replace(value, |part| match part {
                Expr::OuterReferenceColumn(_, column) if input.schema().has_column(column) => {
                    Ok(Some(Expr::Column(column.clone())))
                }
                _ => Ok(None),
            })?;
        }
        let own = columns_of(&input);
        let rows = unnest(lift(input, &mut values, self.lifting())?, &mut values)?;

        let table = call.alias.map_or(call.name.clone(), |alias| folded(&alias.name));
        let mut added = Vec::new();
        for (place, item) in items.iter().enumerate() {
            match &item.data_type {
                DataType::Struct(fields) => {
                    for field in fields {
                        added.push((field.name().clone(), self.typer.field(item.clone(), field.name())?));
                    }
                }
                _ if call.has_ordinality && place + 1 == items.len() => added.push(("ordinality".into(), item.clone())),
                // Postgres names this column after the function's parameter, and an alias does not rename it.
                _ if call.name.contains("_array_elements") => added.push(("value".into(), item.clone())),
                _ => added.push((table.clone(), item.clone())),
            }
        }
        if given.len() > added.len() {
            return Err(syntax_error(format!(
                "{} gives {} columns, not {}",
                call.name.to_uppercase(),
                added.len(),
                given.len()
            )));
        }
        added.iter_mut().zip(given).for_each(|((name, _), given)| *name = folded(&given.name));
        let qualifier =
            TableReference::bare(if self.qualifiers.insert(table.clone()) { table.clone() } else { marked(&table) });
        let aliased = added.iter().enumerate().map(|(place, (name, value))| {
            let is_repeated = added[..place].iter().any(|(earlier, _)| earlier == name);
            value
                .expr
                .clone()
                .alias_qualified(Some(qualifier.clone()), if is_repeated { marked(name) } else { name.clone() })
        });
        let (width, table) = (own.len(), Some(Arc::new((None, table))));
        let plan = project(rows, own.into_iter().map(|column| column.expr).chain(aliased))?;
        let columns = columns_of(&plan).into_iter().skip(width).zip(&added);
        let columns = columns.map(|(value, (name, _))| ScopeColumn {
            table: table.clone(),
            name: name.clone(),
            value,
            is_merged: false,
        });
        let scope = Scope { columns: columns.collect(), ..Scope::default() };
        Ok((plan, scope))
    }

    /// The list that UNNEST goes through for a MAP. A MULTISET is a MAP of counts, and gives one column, not two.
    fn items_of_map(&self, map: &Typed, named: Option<usize>) -> Result<Typed> {
        let map = std::slice::from_ref(map);
        let counts = self.typer.function("map_values", map)?;
        match named {
            _ if !matches!(&counts.data_type, DataType::List(it) if *it.data_type() == DataType::Int32) => {
                self.typer.function("map_entries", map)
            }
            Some(1) => self.typer.call(&REPEATED, map),
            Some(2..) => self.typer.function("map_entries", map),
            _ => Err(syntax_error("UNNEST of a MULTISET or of a MAP to INT needs the names of its columns")
                .with_hint("Write AS u (item) for a MULTISET, and AS u (key, value) for a MAP.")),
        }
    }

    /// The numbers from 1 to the length of the longest list, as one more list to run beside them.
    fn ordinality(&self, items: &[Typed]) -> Result<Typed> {
        let mut lengths = Vec::new();
        for item in items {
            let list = list_under(&item.expr).ok_or_else(|| SqlState::InternalError.error("a series has no list"))?;
            let list = Typed::new(list.clone(), DataType::new_list(item.data_type.clone(), true));
            lengths.extend(self.typer.try_library("array_length", &[list])?);
        }
        let longest = self.typer.under(Dialect::Postgres).function("greatest", &lengths)?;
        let to = if self.typer.is_postgres() { DataType::Int64 } else { DataType::Int32 };
        self.typer.function("generate_series", &[Typed::literal(1), self.typer.cast(longest, &to)?])
    }
}
