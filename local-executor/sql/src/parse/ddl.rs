//! Reads CREATE, ALTER and DROP.

use datafusion::sql::sqlparser::ast::{self, ArrayElemTypeDef};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use hopgate_types::time::Zone;
use hopgate_types::{Dialect, OptionMap, Result, SqlError, SqlState};

use super::access::AccessChange;
use super::reader::StatementReader;
use super::statement::{
    ColumnDefinition, ColumnKind, DdlStatement, FunctionDefinition, ObjectKind, OptionChanges, ProjectionChange,
    TableChange, TableDefinition, WatermarkDefinition,
};
use crate::plan::{arrow_type, spelling};

pub(super) fn read(reader: &mut StatementReader<'_>) -> Result<Option<DdlStatement>> {
    Ok(Some(if reader.eat("CREATE") {
        create(reader)?
    } else if reader.eat("ALTER") {
        alter(reader)?
    } else if reader.eat("DROP") {
        drop_objects(reader)?
    } else {
        return Ok(None);
    }))
}

pub(super) fn kind(reader: &mut StatementReader<'_>, verb: &str) -> Result<ObjectKind> {
    let kinds = [
        ("TABLE", ObjectKind::Table),
        ("VIEW", ObjectKind::View),
        ("PROJECTION", ObjectKind::Projection),
        ("FUNCTION", ObjectKind::Function),
    ];
    if let Some((_, kind)) = kinds.into_iter().find(|(word, _)| reader.eat(word)) {
        return Ok(kind);
    }
    if reader.at("MATERIALIZED") {
        return Err(SqlError::unsupported("a materialized view").with_hint("Use CREATE PROJECTION name AS SELECT …."));
    }
    reader.refuse(verb, &["CATALOG", "INDEX", "JOB", "SEQUENCE", "TEMP", "TEMPORARY"])?;
    Err(reader.expected("DATABASE, SCHEMA, TABLE, VIEW, PROJECTION, FUNCTION or ROLE"))
}

fn create(reader: &mut StatementReader<'_>) -> Result<DdlStatement> {
    if reader.eat_any(&["DATABASE", "SCHEMA"]) {
        let if_not_exists = reader.eat("IF NOT EXISTS");
        return Ok(DdlStatement::CreateSchema { name: reader.identifier()?, if_not_exists });
    }
    let or_replace = reader.eat("OR REPLACE");
    let kind = kind(reader, "CREATE ")?;
    if or_replace && !matches!(kind, ObjectKind::View | ObjectKind::Function) {
        return Err(SqlError::unsupported(format!("OR REPLACE for a {kind}")));
    }
    let if_not_exists = reader.eat("IF NOT EXISTS");
    let name = reader.name()?;
    Ok(match kind {
        ObjectKind::Table => DdlStatement::CreateTable { name, table: table(reader)?, if_not_exists },
        ObjectKind::View => {
            reader.expect("AS")?;
            DdlStatement::CreateView { name, sql: reader.query_text()?, if_not_exists, or_replace }
        }
        ObjectKind::Projection => {
            let options = with_options(reader)?;
            reader.expect("AS")?;
            DdlStatement::CreateProjection { name, sql: reader.query_text()?, options, if_not_exists }
        }
        ObjectKind::Function | ObjectKind::Job => {
            DdlStatement::CreateFunction { name, function: function(reader)?, if_not_exists, or_replace }
        }
    })
}

fn data_type(reader: &mut StatementReader<'_>) -> Result<String> {
    let declared = reader.with(Parser::parse_data_type)?;
    checked_type(reader, &declared)
}

fn checked_type(reader: &mut StatementReader<'_>, declared: &ast::DataType) -> Result<String> {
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

fn with_options(reader: &mut StatementReader<'_>) -> Result<OptionMap> {
    if reader.eat("WITH") { reader.options() } else { Ok(OptionMap::new()) }
}

/// Skips a COMMENT clause, which only documents the statement. The catalog does not keep it.
fn skip_comment(reader: &mut StatementReader<'_>) -> Result<()> {
    if reader.eat_flinks("COMMENT") { reader.string().map(drop) } else { Ok(()) }
}

fn table(reader: &mut StatementReader<'_>) -> Result<TableDefinition> {
    reader.refuse("CREATE TABLE … ", &["AS", "LIKE"])?;
    let mut table = TableDefinition::default();
    reader.in_parentheses(|reader| {
        reader.refuse("", &["CONSTRAINT", "FOREIGN KEY", "UNIQUE"])?;
        if reader.eat("PRIMARY KEY") {
            let key = reader.in_parentheses(StatementReader::identifier)?;
            return primary_key(reader, &mut table, key);
        }
        if !reader.eat_flinks("WATERMARK FOR") {
            let column = column(reader)?;
            if reader.eat("PRIMARY KEY") {
                primary_key(reader, &mut table, vec![column.name.clone()])?;
            }
            table.columns.push(column);
            return skip_comment(reader);
        }
        let column = reader.identifier()?;
        reader.expect("AS")?;
        let expression = reader.with(Parser::parse_expr)?.to_string();
        match table.watermark.replace(WatermarkDefinition { column, expression }) {
            Some(_) => Err(SqlState::InvalidObjectDefinition.error("a table has at most one WATERMARK")),
            None => Ok(()),
        }
    })?;
    skip_comment(reader)?;
    reader.refuse("", &["DISTRIBUTED"])?;
    if reader.eat_flinks("PARTITIONED BY") {
        table.partitioned_by = reader.in_parentheses(StatementReader::identifier)?;
    }
    reader.spelling.is_flinks |= reader.at("WITH");
    table.options = with_options(reader)?;
    reader.refuse("CREATE TABLE … ", &["AS", "LIKE"])?;
    Ok(table)
}

fn primary_key(reader: &mut StatementReader<'_>, table: &mut TableDefinition, key: Vec<String>) -> Result<()> {
    if !reader.eat_flinks("NOT ENFORCED") {
        return Err(SqlError::unsupported("a PRIMARY KEY that is enforced").with_hint("Add NOT ENFORCED."));
    }
    match std::mem::replace(&mut table.primary_key, key).as_slice() {
        [] => Ok(()),
        _ => Err(SqlState::InvalidObjectDefinition.error("a table has at most one PRIMARY KEY")),
    }
}

fn column(reader: &mut StatementReader<'_>) -> Result<ColumnDefinition> {
    let unquoted =
        if let Token::Word(it) = reader.peek(0) { it.quote_style.is_none().then(|| it.value.clone()) } else { None };
    let (name, mut spellings) = (reader.identifier()?, vec![unquoted.unwrap_or_default()]);
    let kind = if reader.eat_flinks("AS") {
        ColumnKind::Computed { expression: reader.expression_text()?, dialect: Dialect::Flink }
    } else {
        let declared = reader.with(Parser::parse_data_type)?;
        let data_type = checked_type(reader, &declared)?;
        field_spellings(&declared, &mut spellings);
        let nullable = reader.eat("NULL") || !reader.eat("NOT NULL");
        let metadata = reader
            .eat_flinks("METADATA")
            .then(|| if reader.eat("FROM") { reader.string() } else { Ok(name.clone()) })
            .transpose()?;
        // No connector writes metadata, so every metadata column is virtual.
        let _is_virtual = metadata.is_some() && reader.eat("VIRTUAL");
        ColumnKind::Stored { data_type, nullable, metadata }
    };
    reader.refuse("a column's ", &["DEFAULT", "UNIQUE", "CHECK", "REFERENCES"])?;
    skip_comment(reader)?;
    if !spellings.iter().any(|it| it.contains(|it: char| it.is_ascii_uppercase())) {
        spellings.clear();
    }
    Ok(ColumnDefinition { name, spellings, kind })
}

fn field_spellings(declared: &ast::DataType, found: &mut Vec<String>) {
    match declared {
        ast::DataType::Array(ArrayElemTypeDef::AngleBracket(item) | ArrayElemTypeDef::SquareBracket(item, _))
        | ast::DataType::Map(_, item) => field_spellings(item, found),
        ast::DataType::Struct(fields, _) => fields.iter().for_each(|field| {
            let unquoted = field.field_name.as_ref().filter(|it| it.quote_style.is_none());
            found.push(unquoted.map(|it| it.value.clone()).unwrap_or_default());
            field_spellings(&field.field_type, found);
        }),
        _ => {}
    }
}

pub(super) fn option_changes(reader: &mut StatementReader<'_>) -> Result<Option<OptionChanges>> {
    Ok(if reader.eat("SET") {
        Some(reader.options()?.into_iter().map(|(key, value)| (key, Some(value))).collect())
    } else if reader.eat("RESET") {
        Some(reader.in_parentheses(StatementReader::string)?.into_iter().map(|key| (key, None)).collect())
    } else {
        None
    })
}

fn alter(reader: &mut StatementReader<'_>) -> Result<DdlStatement> {
    let kind = kind(reader, "ALTER ")?;
    let name = reader.name()?;
    if reader.eat("OWNER TO") {
        return Ok(DdlStatement::Access(AccessChange::Owner { kind, name, owner: reader.identifier()? }));
    }
    let options = option_changes(reader)?;
    match (kind, options) {
        (ObjectKind::View | ObjectKind::Function | ObjectKind::Job, _) => {
            let kind = kind.to_string().to_uppercase();
            Err(SqlError::unsupported(format!("ALTER {kind}")).with_hint(format!("Use CREATE OR REPLACE {kind}.")))
        }
        (ObjectKind::Table, Some(options)) => {
            Ok(DdlStatement::AlterTable { name, change: TableChange::Options(options) })
        }
        (ObjectKind::Table, None) => {
            reader.refuse("ALTER TABLE … ", &["ADD PARTITION", "ALTER", "DROP", "MODIFY", "RENAME"])?;
            reader.expect("ADD")?;
            reader.eat("COLUMN");
            let columns =
                if *reader.peek(0) == Token::LParen { reader.in_parentheses(column)? } else { vec![column(reader)?] };
            Ok(DdlStatement::AlterTable { name, change: TableChange::AddColumns(columns) })
        }
        (ObjectKind::Projection, Some(options)) => {
            Ok(DdlStatement::AlterProjection { name, change: ProjectionChange::Options(options) })
        }
        (ObjectKind::Projection, None) => {
            let changes = [
                ("SUSPEND", ProjectionChange::Suspend),
                ("RESUME", ProjectionChange::Resume),
                ("REFRESH", ProjectionChange::Refresh),
                ("REBUILD", ProjectionChange::Rebuild),
            ];
            match changes.into_iter().find(|(word, _)| reader.eat(word)) {
                Some((_, change)) => Ok(DdlStatement::AlterProjection { name, change }),
                None => Err(reader.expected("SUSPEND, RESUME, REFRESH, REBUILD, SET or RESET")),
            }
        }
    }
}

fn drop_objects(reader: &mut StatementReader<'_>) -> Result<DdlStatement> {
    let cascades = |reader: &mut StatementReader<'_>| !reader.eat("RESTRICT") && reader.eat("CASCADE");
    if reader.eat_any(&["DATABASE", "SCHEMA"]) {
        let if_exists = reader.eat("IF EXISTS");
        return Ok(DdlStatement::DropSchema { name: reader.identifier()?, if_exists, cascade: cascades(reader) });
    }
    let kind = kind(reader, "DROP ")?;
    let if_exists = reader.eat("IF EXISTS");
    let names = reader.list(|reader| {
        let name = reader.name()?;
        // Functions have no overloads, so the parameter types add nothing to the name.
        if kind == ObjectKind::Function && *reader.peek(0) == Token::LParen {
            parameters(reader, data_type)?;
        }
        Ok(name)
    })?;
    Ok(DdlStatement::Drop { kind, names, if_exists, cascade: cascades(reader) })
}
