//! The parser: from text to [`Statement`]s. Start with [`parse`], and see `statement` for its output.
//!
//! `tokens` rewrites what sqlparser cannot read, `statements` and the modules that it calls read the statements, and
//! `normalize` rewrites equivalent forms to one.

mod access;
mod alter;
mod build;
mod catalog;
mod connection;
mod copy;
mod create_table;
mod ddl;
mod ddl_statement;
mod dialect;
mod group_window;
mod hints;
mod jobs;
mod json_calls;
mod maintenance;
mod materialized;
mod merges;
mod names;
mod normalize;
mod pieces;
mod reader;
mod references;
mod released;
mod statement;
mod statements;
mod sub_query;
mod table_definition;
mod template;
mod tokens;
mod type_tokens;
mod writes;

use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr, FunctionArguments};
use hopgate_types::{PartialName, Result, SqlState};

pub use access::{AccessChange, Grantable, Privilege, RoleOption};
pub(crate) use build::select;
pub use catalog::CatalogQuery;
pub use ddl_statement::{DdlStatement, FunctionDefinition, JobChange, ObjectKind, OptionChanges, ProjectionChange};
pub(crate) use group_window::GROUP_WINDOW;
pub use hints::{Hints, TableHint};
pub use materialized::{MaterializedChange, MaterializedTable};
pub(crate) use merges::PROPOSED_ROWS;
pub use merges::{Merge, MergeAction, MergeClause, OnConflict, WRITES_ROW};
pub(crate) use names::item_name;
pub use normalize::Spelling;
pub use pieces::expression_texts;
pub use references::{ReferenceChange, rewrite_references};
pub use released::upgrade_format_1;
pub use statement::{ExplainMode, Inspection, Parsed, PartitionSpec, Query, Show, Statement, Write, WriteKind};
pub use table_definition::{
    ColumnDefault, ColumnDefinition, ColumnKind, ColumnTraits, LikeMode, NewTable, TableChange, TableDefinition,
    TableFromQuery, TableLike, WatermarkDefinition,
};
pub use template::{QueryFingerprint, QueryTemplate};
pub use tokens::{masked, room_to_parse};
pub(crate) use writes::is_default;
pub use writes::{RETURNED_ROWS, WRITE_TARGET};

use reader::StatementReader;

/// Parses every statement of `sql`, and fails if any of them is invalid.
pub fn parse(sql: &str) -> Result<Vec<Parsed>> {
    tokens::split(sql)?.into_iter().map(|piece| statements::read(sql, piece)).collect()
}

/// Reads text that must be a single query, such as a stored definition.
pub fn parse_query(sql: &str) -> Result<Query> {
    match <[Parsed; 1]>::try_from(parse(sql)?) {
        Ok([Parsed { statement: Statement::Query(query), .. }]) => Ok(query),
        Ok([Parsed { statement: Statement::Catalog(query), .. }]) => query.otherwise,
        _ => Err(SqlState::SyntaxError.error("expected one SELECT statement")),
    }
}

fn read_whole<T>(sql: &str, read: impl FnOnce(&mut StatementReader<'_>) -> Result<T>) -> Result<T> {
    let Ok([piece]) = <[_; 1]>::try_from(tokens::split(sql)?) else {
        return Err(SqlState::SyntaxError.error(format!("cannot read \"{sql}\"")));
    };
    let mut reader = StatementReader::new(sql, piece);
    let value = read(&mut reader)?;
    reader.finish()?;
    Ok(value)
}

/// Reads a name as SQL spells it: `bili.by_site`, `"Mixed Case"`.
pub fn parse_name(text: &str) -> Result<PartialName> {
    read_whole(text, |reader| reader.name())
}

/// Reads the parts of a name, however many.
pub fn parse_identifiers(text: &str) -> Result<Vec<String>> {
    read_whole(text, |reader| {
        let mut parts = vec![reader.identifier()?];
        while reader.eat_token(&datafusion::sql::sqlparser::tokenizer::Token::Period) {
            parts.push(reader.identifier()?);
        }
        Ok(parts)
    })
}

pub(crate) fn parse_type(sql: &str) -> Result<ast::DataType> {
    read_whole(sql, |reader| reader.with(|parser| parser.parse_data_type()))
}

pub(crate) fn parse_expression(sql: &str) -> Result<ast::Expr> {
    let mut expr = read_whole(sql, |reader| reader.with(|parser| parser.parse_expr()))?;
    normalize::normalize(&mut expr)?;
    Ok(expr)
}

/// A call's arguments, if it has nothing else: no names, DISTINCT, FILTER or OVER.
pub(crate) fn plain_arguments(call: &ast::Function) -> Option<Vec<ast::Expr>> {
    let plain = call.filter.is_none() && call.over.is_none() && call.within_group.is_empty();
    match &call.args {
        FunctionArguments::List(list) if plain && list.duplicate_treatment.is_none() => arguments(list),
        _ => None,
    }
}

fn arguments(list: &ast::FunctionArgumentList) -> Option<Vec<ast::Expr>> {
    let unnamed = list.args.iter().map(|arg| match arg {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr.clone()),
        _ => None,
    });
    unnamed.collect::<Option<_>>().filter(|_| list.clauses.is_empty())
}

/// An identifier as it is stored: folded to lower case unless it was quoted.
pub fn folded(identifier: &ast::Ident) -> String {
    match identifier.quote_style {
        Some(_) => identifier.value.clone(),
        None => identifier.value.to_ascii_lowercase(),
    }
}
