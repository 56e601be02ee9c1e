//! Reads CREATE, DROP and COMMENT. `create_table` and `alter` have the longer forms.

use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use hopgate_types::time::Zone;
use hopgate_types::{Dialect, Name, OptionMap, PartialName, Result, SqlError, SqlState, quote};

use super::ddl_statement::{DdlStatement, FunctionDefinition, ObjectKind, ProjectionChange};
use super::reader::StatementReader;
use super::statement::{Query, Statement};
use super::{alter, create_table};
use crate::plan::{arrow_type, spelling};

pub(super) fn read(reader: &mut StatementReader<'_>) -> Result<Option<Statement>> {
    Ok(Some(Statement::Define(if reader.eat("CREATE") {
        return create(reader).map(Some);
    } else if reader.eat("ALTER") {
        alter::read(reader)?
    } else if reader.eat("DROP") {
        drop_objects(reader)?
    } else if reader.eat("COMMENT ON") {
        comment(reader)?
    } else if reader.eat("REFRESH MATERIALIZED VIEW") {
        reader.eat("CONCURRENTLY");
        let name = reader.name()?;
        with_data(reader)?;
        DdlStatement::AlterProjection { name, change: ProjectionChange::Refresh }
    } else {
        return Ok(None);
    })))
}

fn with_data(reader: &mut StatementReader<'_>) -> Result<()> {
    if reader.at("WITH NO DATA") {
        return Err(SqlError::unsupported("a materialized view WITH NO DATA")
            .with_hint("It is a projection, which is filled in the background and is always current."));
    }
    reader.eat("WITH DATA");
    Ok(())
}

pub(super) fn kind(reader: &mut StatementReader<'_>, verb: &str) -> Result<ObjectKind> {
    let kinds = [
        ("TABLE", ObjectKind::Table),
        ("VIEW", ObjectKind::View),
        ("PROJECTION", ObjectKind::Projection),
        ("MATERIALIZED VIEW", ObjectKind::Projection),
        ("FUNCTION", ObjectKind::Function),
    ];
    if let Some((_, kind)) = kinds.into_iter().find(|(word, _)| reader.eat(word)) {
        return Ok(kind);
    }
    reader.refuse(
        verb,
        &[
            "CATALOG",
            "DOMAIN",
            "EXTENSION",
            "INDEX",
            "JOB",
            "MATERIALIZED TABLE",
            "MODEL",
            "SCHEMA",
            "SEQUENCE",
            "TRIGGER",
            "TYPE",
        ],
    )?;
    Err(reader.expected("DATABASE, SCHEMA, TABLE, VIEW, PROJECTION, FUNCTION or ROLE"))
}

fn create(reader: &mut StatementReader<'_>) -> Result<Statement> {
    if reader.eat_any(&["DATABASE", "SCHEMA"]) {
        let if_not_exists = reader.eat("IF NOT EXISTS");
        return Ok(Statement::Define(DdlStatement::CreateSchema { name: reader.identifier()?, if_not_exists }));
    }
    let or_replace = reader.eat("OR REPLACE");
    let is_temporary =
        reader.eat_any(&["TEMPORARY", "TEMP", "LOCAL TEMPORARY", "LOCAL TEMP", "GLOBAL TEMPORARY", "GLOBAL TEMP"]);
    // UNLOGGED allows a table to be lost in a crash, and does not ask for that.
    reader.eat("UNLOGGED");
    let kind = kind(reader, "CREATE ")?;
    let if_not_exists = reader.eat("IF NOT EXISTS");
    let name = placed(reader.name()?, is_temporary)?;
    Ok(Statement::Define(match kind {
        ObjectKind::Table => return create_table::read(reader, name, if_not_exists, or_replace),
        ObjectKind::View => {
            let columns = reader.column_list()?;
            DdlStatement::CreateView { sql: stored_query(reader, &name, &columns)?, name, if_not_exists, or_replace }
        }
        ObjectKind::Projection => {
            let (columns, options) = (reader.column_list()?, with_options(reader)?);
            let sql = stored_query(reader, &name, &columns)?;
            with_data(reader)?;
            DdlStatement::CreateProjection { name, sql, options, if_not_exists, or_replace }
        }
        ObjectKind::Function | ObjectKind::Job => {
            DdlStatement::CreateFunction { name, function: function(reader)?, if_not_exists, or_replace }
        }
    }))
}

/// Puts the name of a temporary object in the connection's own schema.
pub(super) fn placed(name: PartialName, is_temporary: bool) -> Result<PartialName> {
    match name.schema.as_deref() {
        _ if !is_temporary => Ok(name),
        None | Some(Name::TEMPORARY_SCHEMA) => Ok(name.resolve(Name::TEMPORARY_SCHEMA).into()),
        Some(_) => Err(SqlState::InvalidTableDefinition
            .error("a temporary object cannot be created in a schema that others share")),
    }
}

/// Whoever may read a stored query would see the options, and its plan outlasts the privilege to give them.
pub(super) fn check_no_table_hint(query: &Query) -> Result<()> {
    if query.hints.tables.is_empty() {
        Ok(())
    } else {
        Err(SqlError::unsupported("a table's options in a hint of a view, a projection or a materialized table")
            .with_hint("Declare another table, by CREATE TABLE … WITH (…) LIKE."))
    }
}

/// Reads `AS query`, and gives the text of a query whose first columns have these names.
fn stored_query(reader: &mut StatementReader<'_>, name: &PartialName, columns: &[String]) -> Result<String> {
    reader.expect("AS")?;
    let ((query, sql), columns) = (reader.query_with_text()?, columns.iter().map(|it| quote(it)).collect::<Vec<_>>());
    check_no_table_hint(&query)?;
    Ok(if columns.is_empty() {
        sql
    } else {
        format!("SELECT * FROM (\n{sql}\n) AS {}({})", quote(&name.name), columns.join(", "))
    })
}

fn comment(reader: &mut StatementReader<'_>) -> Result<DdlStatement> {
    let (kind, name, column) = if reader.eat("COLUMN") {
        let mut parts = vec![reader.identifier()?];
        while reader.eat_token(&Token::Period) {
            parts.push(reader.identifier()?);
        }
        let (column, name) =
            parts.pop().zip(parts.pop()).ok_or_else(|| reader.expected("a table's name before the column's"))?;
        (None, PartialName { schema: parts.pop(), name }, Some(column))
    } else {
        (Some(kind(reader, "COMMENT ON ")?), reader.name()?, None)
    };
    if kind == Some(ObjectKind::Function) {
        reader.skip_parentheses()?;
    }
    reader.expect("IS")?;
    let text = if reader.eat("NULL") { None } else { Some(reader.string()?) };
    Ok(DdlStatement::Comment { kind, name, column, text })
}

pub(super) fn data_type(reader: &mut StatementReader<'_>) -> Result<String> {
    let declared = reader.with(Parser::parse_data_type)?;
    checked_type(reader, &declared)
}

pub(super) fn checked_type(reader: &mut StatementReader<'_>, declared: &ast::DataType) -> Result<String> {
    let [postgres, flink] = [Dialect::Postgres, Dialect::Flink].map(|it| arrow_type(declared, &Zone::default(), it));
    reader.spelling.is_ambiguous |= postgres? != flink?;
    Ok(spelling(declared))
}

fn parameters<T>(
    reader: &mut StatementReader<'_>,
    one: impl FnMut(&mut StatementReader<'_>) -> Result<T>,
) -> Result<Vec<T>> {
    match (reader.peek(0), reader.peek(1)) {
        (Token::LParen, Token::RParen) => {
            [Token::LParen, Token::RParen].iter().try_for_each(|it| reader.expect_token(it)).map(|()| Vec::new())
        }
        _ => reader.in_parentheses(one),
    }
}

fn function(reader: &mut StatementReader<'_>) -> Result<FunctionDefinition> {
    let in_sql = || {
        SqlError::unsupported("a function that is not one SQL expression")
            .with_hint("Write it as CREATE FUNCTION f(x BIGINT) RETURNS BIGINT RETURN x + 1.")
    };
    if reader.at("AS") {
        return Err(in_sql());
    }
    let parameters = parameters(reader, |reader| Ok((reader.identifier()?, data_type(reader)?)))?;
    let (returns, mut is_volatile) = (reader.expect("RETURNS").and_then(|()| data_type(reader))?, None);
    while !reader.eat("RETURN") {
        if reader.eat_any(&["VOLATILE", "STABLE"]) {
            is_volatile = Some(true);
        } else if reader.eat("IMMUTABLE") {
            is_volatile = Some(false);
        } else if !reader.eat("LANGUAGE SQL") {
            return Err(in_sql());
        }
    }
    let body = reader.rest().to_owned();
    reader.expression_text().map(|_| FunctionDefinition {
        parameters,
        returns,
        body,
        is_volatile,
        dialect: Dialect::Flink,
    })
}

pub(super) fn with_options(reader: &mut StatementReader<'_>) -> Result<OptionMap> {
    if reader.eat("WITH") { reader.options() } else { Ok(OptionMap::new()) }
}

fn drop_objects(reader: &mut StatementReader<'_>) -> Result<DdlStatement> {
    let cascades = |reader: &mut StatementReader<'_>| !reader.eat("RESTRICT") && reader.eat("CASCADE");
    if reader.eat_any(&["DATABASE", "SCHEMA"]) {
        let if_exists = reader.eat("IF EXISTS");
        return Ok(DdlStatement::DropSchema { name: reader.identifier()?, if_exists, cascade: cascades(reader) });
    }
    let is_temporary = reader.eat_flinks("TEMPORARY");
    let kind = kind(reader, "DROP ")?;
    let if_exists = reader.eat("IF EXISTS");
    let names = reader.list(|reader| {
        let name = placed(reader.name()?, is_temporary)?;
        // Functions have no overloads, so the parameter types add nothing to the name.
        if kind == ObjectKind::Function && *reader.peek(0) == Token::LParen {
            parameters(reader, data_type)?;
        }
        Ok(name)
    })?;
    Ok(DdlStatement::Drop { kind, names, if_exists, cascade: cascades(reader) })
}
