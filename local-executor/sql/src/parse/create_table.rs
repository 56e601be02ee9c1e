//! Reads CREATE TABLE in all its forms, and SELECT INTO.

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{self, ArrayElemTypeDef};
use datafusion::sql::sqlparser::dialect::Precedence;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use hopgate_types::{Dialect, PartialName, Result, SqlError, SqlState};

use super::ddl::{checked_type, placed, with_options};
use super::ddl_statement::DdlStatement;
use super::parse_name;
use super::reader::StatementReader;
use super::statement::{Query, Statement};
use super::table_definition::{
    ColumnDefault, ColumnDefinition, ColumnKind, ColumnTraits, LikeMode, NewTable, TableDefinition, TableFromQuery,
    TableLike, WatermarkDefinition,
};

impl NewTable {
    pub(super) fn named(name: PartialName, if_not_exists: bool) -> Self {
        let (definition, likes, comments) = Default::default();
        Self { name, definition, likes, comments, if_not_exists, drops_on_commit: false }
    }
}

/// Reads what follows the table's name.
pub(super) fn read(
    reader: &mut StatementReader<'_>,
    name: PartialName,
    if_not_exists: bool,
    or_replace: bool,
) -> Result<Statement> {
    let mut table = NewTable::named(name, if_not_exists);
    let names = if reader.has_at(1, "LIKE") { Vec::new() } else { reader.column_list()? };
    let has_elements = names.is_empty() && *reader.peek(0) == Token::LParen;
    if has_elements {
        read_elements(reader, &mut table)?;
    }
    read_clauses(reader, &mut table)?;
    if reader.eat("ON COMMIT") {
        reader.refuse("ON COMMIT ", &["DELETE ROWS"])?;
        table.drops_on_commit = reader.eat("DROP") || reader.expect("PRESERVE ROWS").map(|()| false)?;
    }
    if reader.eat("AS") {
        let (rows, text) = reader.query_with_text()?;
        let has_data = reader.eat("WITH DATA") || !reader.eat("WITH NO DATA");
        return Ok(Statement::CreateTableAs(Box::new(TableFromQuery {
            table,
            names,
            rows,
            text: Some(text),
            has_data,
            or_replace,
        })));
    } else if reader.eat_flinks("LIKE") {
        table.likes.push(like(reader, 0, true)?);
    } else if !has_elements {
        return Err(reader.expected(if names.is_empty() { "(" } else { "AS, or a type for each column" }));
    }
    if or_replace {
        return Err(SqlError::unsupported("OR REPLACE for a table that no query fills"));
    }
    Ok(Statement::Define(DdlStatement::CreateTable(Box::new(table))))
}

pub(super) fn read_elements(reader: &mut StatementReader<'_>, table: &mut NewTable) -> Result<()> {
    reader.in_parentheses(|reader| element(reader, table)).map(drop)
}

/// Reads COMMENT, PARTITIONED BY and WITH.
pub(super) fn read_clauses(reader: &mut StatementReader<'_>, table: &mut NewTable) -> Result<()> {
    table.comments.extend(comment(reader)?.map(|text| (String::new(), text)));
    reader.refuse(
        "CREATE TABLE … ",
        &["DISTRIBUTED", "INHERITS", "PARTITION BY", "PARTITION OF", "TABLESPACE", "USING"],
    )?;
    if reader.eat_flinks("PARTITIONED BY") {
        table.definition.partitioned_by = reader.in_parentheses(StatementReader::identifier)?;
    }
    reader.spelling.is_flinks |= reader.at("WITH");
    table.definition.options = with_options(reader)?;
    Ok(())
}

/// Turns a SELECT with INTO into CREATE TABLE AS, and leaves any other query as it is.
pub(super) fn select_into(statement: Statement) -> Result<Statement> {
    fn take(body: &mut ast::SetExpr) -> Option<ast::SelectInto> {
        match body {
            ast::SetExpr::Select(select) => select.into.take(),
            ast::SetExpr::SetOperation { left, .. } => take(left),
            _ => None,
        }
    }
    let Statement::Query(mut rows) = statement else { return Ok(statement) };
    let Some(into) = Arc::get_mut(&mut rows.ast).and_then(|it| take(&mut it.body)) else {
        return Ok(Statement::Query(rows));
    };
    Ok(from_query(placed(parse_name(&into.name.to_string())?, into.temporary)?, rows))
}

fn from_query(name: PartialName, rows: Query) -> Statement {
    let table = NewTable::named(name, false);
    Statement::CreateTableAs(Box::new(TableFromQuery {
        table,
        names: Vec::new(),
        rows,
        text: None,
        has_data: true,
        or_replace: false,
    }))
}

fn comment(reader: &mut StatementReader<'_>) -> Result<Option<String>> {
    reader.eat_flinks("COMMENT").then(|| reader.string()).transpose()
}

/// Reads one of the things in a table's parentheses.
fn element(reader: &mut StatementReader<'_>, table: &mut NewTable) -> Result<()> {
    if reader.eat("CONSTRAINT") {
        reader.identifier()?;
    }
    refuse_constraints(reader)?;
    if reader.eat("PRIMARY KEY") {
        let key = reader.in_parentheses(StatementReader::identifier)?;
        return set_key(&mut table.definition, key, !reader.eat_flinks("NOT ENFORCED"));
    } else if reader.eat("LIKE") {
        return like(reader, table.definition.columns.len(), false).map(|it| table.likes.push(it));
    } else if reader.eat_flinks("WATERMARK FOR") {
        let column = reader.identifier()?;
        reader.expect("AS")?;
        let expression = reader.with(Parser::parse_expr)?.to_string();
        return match table.definition.watermark.replace(WatermarkDefinition { column, expression }) {
            Some(_) => Err(SqlState::InvalidObjectDefinition.error("a table has at most one WATERMARK")),
            None => Ok(()),
        };
    }
    let DeclaredColumn { column, comment, key } = column(reader)?;
    key.into_iter()
        .try_for_each(|is_enforced| set_key(&mut table.definition, vec![column.name.clone()], is_enforced))?;
    table.comments.extend(comment.map(|text| (column.name.clone(), text)));
    table.definition.columns.push(column);
    Ok(())
}

fn refuse_constraints(reader: &StatementReader<'_>) -> Result<()> {
    let others = reader.refuse("a constraint by ", &["FOREIGN KEY", "REFERENCES", "UNIQUE", "CHECK"]);
    others.map_err(|error| error.with_hint("Only PRIMARY KEY and NOT NULL are checked."))
}

fn set_key(table: &mut TableDefinition, key: Vec<String>, is_enforced: bool) -> Result<()> {
    table.is_key_enforced = is_enforced;
    match std::mem::replace(&mut table.primary_key, key).as_slice() {
        [] => Ok(()),
        _ => Err(SqlState::InvalidTableDefinition.error("a table has at most one PRIMARY KEY")),
    }
}

fn like(reader: &mut StatementReader<'_>, place: usize, is_flinks: bool) -> Result<TableLike> {
    let parts: &[&'static str] = if is_flinks {
        &["ALL", "CONSTRAINTS", "DISTRIBUTION", "GENERATED", "METADATA", "OPTIONS", "PARTITIONS", "WATERMARKS"]
    } else {
        &[
            "ALL",
            "COMMENTS",
            "COMPRESSION",
            "CONSTRAINTS",
            "DEFAULTS",
            "GENERATED",
            "IDENTITY",
            "INDEXES",
            "STATISTICS",
            "STORAGE",
        ]
    };
    let modes = [
        ("INCLUDING", LikeMode::Including),
        ("EXCLUDING", LikeMode::Excluding),
        ("OVERWRITING", LikeMode::Overwriting),
    ];
    let (source, mut clauses) = (reader.name()?, Vec::new());
    let is_enclosed = is_flinks && reader.eat_token(&Token::LParen);
    while let Some((_, mode)) = modes[..2 + usize::from(is_flinks)].iter().find(|(word, _)| reader.eat(word)) {
        let part = parts.iter().find(|it| reader.eat(it)).ok_or_else(|| reader.expected(&parts.join(", ")))?;
        clauses.push((*mode, *part));
    }
    if is_enclosed {
        reader.expect_token(&Token::RParen)?;
    }
    Ok(TableLike { source, place, is_flinks, clauses })
}

/// A column, with what its declaration says of the table.
pub(super) struct DeclaredColumn {
    pub(super) column: ColumnDefinition,
    pub(super) comment: Option<String>,
    /// If it is the primary key, whether that is enforced.
    pub(super) key: Option<bool>,
}

pub(super) fn column(reader: &mut StatementReader<'_>) -> Result<DeclaredColumn> {
    const SERIALS: [(&str, &str); 6] = [
        ("SERIAL", "INT"),
        ("SERIAL4", "INT"),
        ("BIGSERIAL", "BIGINT"),
        ("SERIAL8", "BIGINT"),
        ("SMALLSERIAL", "SMALLINT"),
        ("SERIAL2", "SMALLINT"),
    ];
    let unquoted =
        if let Token::Word(it) = reader.peek(0) { it.quote_style.is_none().then(|| it.value.clone()) } else { None };
    let (name, mut spellings, mut traits) =
        (reader.identifier()?, vec![unquoted.unwrap_or_default()], ColumnTraits::default());
    let kind = if reader.eat_flinks("AS") {
        ColumnKind::Computed { expression: reader.expression_text()?, dialect: Dialect::Flink }
    } else if let Some((_, data_type)) = SERIALS.into_iter().find(|(word, _)| reader.eat(word)) {
        traits.default = Some(ColumnDefault::Identity { start: 1, step: 1, is_always: false });
        ColumnKind::Stored { data_type: data_type.into(), nullable: false, metadata: None }
    } else {
        let declared = reader.with(Parser::parse_data_type)?;
        field_spellings(&declared, &mut spellings);
        ColumnKind::Stored { data_type: checked_type(reader, &declared)?, nullable: true, metadata: None }
    };
    if !spellings.iter().any(|it| it.contains(|it: char| it.is_ascii_uppercase())) {
        spellings.clear();
    }
    let mut declared =
        DeclaredColumn { column: ColumnDefinition { name, spellings, kind, traits }, comment: None, key: None };
    while column_clause(reader, &mut declared)? {}
    Ok(declared)
}

/// Reads one of the clauses after a column's type, and returns whether there was one.
fn column_clause(reader: &mut StatementReader<'_>, declared: &mut DeclaredColumn) -> Result<bool> {
    if reader.eat("CONSTRAINT") {
        reader.identifier()?;
    }
    refuse_constraints(reader)?;
    if reader.eat("COLLATE") {
        // Text always sorts by its bytes, which is what these collations ask for.
        return match reader.name()?.name.as_str() {
            "default" | "C" | "POSIX" => Ok(true),
            other => Err(SqlError::unsupported(format!("the collation \"{other}\""))),
        };
    }
    if let Some(text) = comment(reader)? {
        declared.comment = Some(text);
        return Ok(true);
    }
    let ColumnDefinition { name, kind, traits, .. } = &mut declared.column;
    let ColumnKind::Stored { data_type, nullable, metadata } = kind else { return Ok(false) };
    let mut default = None;
    if reader.eat("PRIMARY KEY") {
        declared.key = Some(!reader.eat_flinks("NOT ENFORCED"));
    } else if reader.eat("NOT NULL") {
        *nullable = false;
    } else if reader.eat_flinks("METADATA") {
        *metadata = Some(if reader.eat("FROM") { reader.string()? } else { name.clone() });
        // Of all metadata, only these of a Kafka record can be written.
        traits.is_persisted =
            !reader.eat("VIRTUAL") && matches!(metadata.as_deref(), Some("headers" | "timestamp" | "topic"));
    } else if reader.eat("DEFAULT") {
        default = Some(default_expression(reader)?);
    } else if let Some(is_always) =
        ["GENERATED BY DEFAULT AS IDENTITY", "GENERATED ALWAYS AS IDENTITY"].iter().position(|it| reader.eat(it))
    {
        (default, *nullable) = (Some(identity(reader, is_always == 1)?), false);
    } else if reader.eat("GENERATED ALWAYS AS") {
        let expression = format!("CAST({} AS {data_type})", reader.expression_text()?);
        reader.expect("STORED")?;
        reader.refuse("a generated column with ", &["NOT NULL"])?;
        if !*nullable || traits.default.is_some() {
            return Err(SqlError::unsupported("a generated column with NOT NULL or a default"));
        }
        *kind = ColumnKind::Computed { expression, dialect: Dialect::Postgres };
    } else {
        return Ok(reader.eat("NULL"));
    }
    if default.is_some() && std::mem::replace(&mut traits.default, default).is_some() {
        return Err(SqlState::SyntaxError.error(format!("column \"{name}\" has more than one default")));
    }
    Ok(true)
}

pub(super) fn default_expression(reader: &mut StatementReader<'_>) -> Result<ColumnDefault> {
    // NOT NULL may follow, which sqlparser would take for an operator.
    let sql = reader.expression_before(Precedence::Is)?;
    Ok(ColumnDefault::Expression { sql, dialect: Dialect::Postgres })
}

fn identity(reader: &mut StatementReader<'_>, is_always: bool) -> Result<ColumnDefault> {
    let (mut start, mut step) = (None, 1);
    let has_options = reader.eat_token(&Token::LParen);
    while has_options && !reader.eat_token(&Token::RParen) {
        reader.refuse("an identity column's ", &["CYCLE", "MAXVALUE", "MINVALUE", "SEQUENCE NAME"])?;
        if reader.eat_any(&["START WITH", "START"]) {
            start = Some(reader.integer()?);
        } else if reader.eat_any(&["INCREMENT BY", "INCREMENT"]) {
            step = reader.integer()?;
        } else if reader.eat("CACHE") {
            reader.integer()?;
        } else if !reader.eat_any(&["NO CYCLE", "NO MAXVALUE", "NO MINVALUE"]) {
            return Err(reader.expected("START WITH or INCREMENT BY"));
        }
    }
    if step == 0 {
        return Err(SqlState::InvalidParameterValue.error("INCREMENT must not be zero"));
    }
    Ok(ColumnDefault::Identity { start: start.unwrap_or(step.signum()), step, is_always })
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
