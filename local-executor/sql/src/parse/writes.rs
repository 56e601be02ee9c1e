//! Reads INSERT, APPLY CHANGES, DELETE, UPDATE, TRUNCATE and DROP PARTITION, each as a table and a query.
//!
//!     UPDATE t SET a = a + 1 WHERE b   =>   SELECT row number, a + 1, * FROM t WHERE b
//!
//! DataFusion's own DELETE and UPDATE hand a table no filter at all when WHERE has a subquery.
//! As a query, the condition means just what it means in a SELECT.

use datafusion::sql::sqlparser::ast::{self, Expr, Ident, SelectItem};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use hopgate_types::{PartialName, ROW_NUMBER, Result, SqlError, SqlState};

use super::build::select;
use super::merges;
use super::reader::StatementReader;
use super::statement::{PartitionSpec, Query, Write, WriteKind};

/// The name under which a DELETE, UPDATE or MERGE reads its own table. No user can give a table this name.
pub const WRITE_TARGET: &str = "\u{1}target";
/// The name under which RETURNING reads the rows that were written or deleted.
pub const RETURNED_ROWS: &str = "\u{1}returned";

/// Whether a value is the word DEFAULT.
pub(crate) fn is_default(value: &Expr) -> bool {
    matches!(value, Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default"))
}

pub(super) fn read(reader: &mut StatementReader<'_>) -> Result<Option<Write>> {
    let (text, with) = (reader.rest(), leading_with(reader)?);
    let can_be_job = |it: &Write| it.on_conflict.is_none() && it.returning.is_none();
    Ok(Some(if reader.eat("INSERT INTO") {
        let write = insert(reader, WriteKind::Insert, with)?;
        Write { text: can_be_job(&write).then(|| text.into()), ..write }
    } else if reader.eat_flinks("APPLY CHANGES") {
        let write = reader.expect("INTO").and_then(|()| insert(reader, WriteKind::Apply, None))?;
        // `tokens` has put a semicolon before SEQUENCE BY, to end the query.
        let sequence = reader
            .eat_token(&Token::SemiColon)
            .then(|| reader.expect("SEQUENCE BY").and_then(|()| reader.identifier()));
        Write {
            text: (write.partitions.is_empty() && can_be_job(&write)).then(|| text.into()),
            sequence: sequence.transpose()?,
            ..write
        }
    } else if reader.at("ALTER TABLE") && drops_partitions(reader) {
        let table = reader.expect("ALTER TABLE").and_then(|()| reader.name())?;
        let if_exists = reader.eat("DROP") && reader.eat("IF EXISTS");
        let partitions = reader.list(|reader| partition(reader)?.ok_or_else(|| reader.expected("PARTITION")))?;
        Write { partitions, ..without_rows(reader, table, WriteKind::DropPartitions { if_exists })? }
    } else if reader.eat_flinks("INSERT OVERWRITE") {
        reader.eat("TABLE");
        insert(reader, WriteKind::Overwrite, with)?
    } else if reader.eat("DELETE FROM") {
        change(reader, WriteKind::Delete, with)?
    } else if reader.eat("UPDATE") {
        change(reader, WriteKind::Update, with)?
    } else if reader.eat("MERGE INTO") {
        merges::read(reader, with)?
    } else if reader.eat("TRUNCATE") {
        reader.eat("TABLE");
        reader.eat("ONLY");
        let table = reader.name()?;
        reader.refuse("TRUNCATE … ", &["RESTART IDENTITY"])?;
        // No table refers to another, so there is nothing to cascade to.
        while reader.eat_any(&["CONTINUE IDENTITY", "CASCADE", "RESTRICT"]) {}
        without_rows(reader, table, WriteKind::Truncate)?
    } else if with.is_some() {
        return Err(reader.expected("a query or a write"));
    } else {
        return Ok(None);
    }))
}

/// Reads a WITH clause, if a write follows it.
fn leading_with(reader: &mut StatementReader<'_>) -> Result<Option<ast::With>> {
    let is_write = |reader: &StatementReader<'_>| {
        reader.first_outside(&["SELECT", "VALUES", "INSERT", "UPDATE", "DELETE", "MERGE"]) > Some(1)
    };
    if !reader.at("WITH") || !is_write(reader) {
        return Ok(None);
    }
    reader.expect("WITH")?;
    let recursive = reader.eat("RECURSIVE");
    let cte_tables = reader.list(|reader| reader.with(Parser::parse_cte))?;
    Ok(Some(ast::With { with_token: ast::helpers::attached_token::AttachedToken::empty(), recursive, cte_tables }))
}

/// A query under the WITH clause of its statement.
pub(super) fn under(
    reader: &mut StatementReader<'_>,
    with: Option<ast::With>,
    mut query: Box<ast::Query>,
) -> Result<Query> {
    if with.is_some() && query.with.is_some() {
        let inner = std::mem::replace(&mut query, select(Vec::new(), Vec::new(), None)?);
        *query.body = ast::SetExpr::Query(inner);
    }
    query.with = with.or(query.with);
    reader.adopt(query)
}

fn drops_partitions(reader: &StatementReader<'_>) -> bool {
    let after_name = [3, 5].into_iter().find(|it| *reader.peek(*it) != Token::Period).unwrap_or(7);
    ["DROP PARTITION", "DROP IF EXISTS PARTITION"].iter().any(|words| reader.has_at(after_name, words))
}

fn without_rows(reader: &mut StatementReader<'_>, table: PartialName, kind: WriteKind) -> Result<Write> {
    let rows =
        reader.adopt(select(vec![SelectItem::UnnamedExpr(ast::Expr::value(ast::Value::Null))], Vec::new(), None)?)?;
    Ok(Write::new(kind, table, Vec::new(), rows))
}

fn insert(reader: &mut StatementReader<'_>, kind: WriteKind, with: Option<ast::With>) -> Result<Write> {
    let (table, options) = reader.hinted_name()?;
    let alias = if reader.eat("AS") { reader.identifier()? } else { table.name.clone() };
    let (before, columns) = (partition(reader)?, reader.column_list()?);
    let partitions = Vec::from_iter(if before.is_some() { before } else { partition(reader)? });
    let overrides_identity = overriding(reader)?;
    let rows = if reader.eat("DEFAULT VALUES") {
        super::read_whole("VALUES (DEFAULT)", |reader| reader.with(Parser::parse_query))?
    } else {
        reader.with(Parser::parse_query)?
    };
    let write = Write {
        partitions,
        overrides_identity,
        options,
        ..Write::new(kind, table, columns, under(reader, with.clone(), rows)?)
    };
    if kind != WriteKind::Insert {
        return Ok(write);
    }
    let on_conflict =
        reader.eat("ON CONFLICT").then(|| merges::on_conflict(reader, &alias, with.clone())).transpose()?;
    Ok(Write { on_conflict, returning: returning(reader, &alias, with, false)?, ..write })
}

pub(super) fn overriding(reader: &mut StatementReader<'_>) -> Result<bool> {
    reader.refuse("", &["OVERRIDING USER VALUE"]).map(|()| reader.eat("OVERRIDING SYSTEM VALUE"))
}

fn returning(
    reader: &mut StatementReader<'_>,
    alias: &str,
    with: Option<ast::With>,
    is_joined: bool,
) -> Result<Option<Query>> {
    if !reader.eat("RETURNING") {
        return Ok(None);
    }
    let items = reader.list(|reader| reader.with(Parser::parse_select_item))?;
    if is_joined && items.iter().any(|it| matches!(it, SelectItem::Wildcard(_))) {
        return Err(SqlError::unsupported("RETURNING the columns of a joined table")
            .with_hint(format!("Write RETURNING {alias}.*")));
    }
    under(reader, with, select(items, from_table(vec![Ident::with_quote('"', RETURNED_ROWS)], alias), None)?).map(Some)
}

/// Reads what follows SET: each column with its value.
pub(super) fn assignments(reader: &mut StatementReader<'_>) -> Result<(Vec<String>, Vec<Expr>)> {
    let groups = reader.list(|reader| {
        if *reader.peek(0) != Token::LParen {
            let column = reader.identifier()?;
            return reader.expect_token(&Token::Eq).and_then(|()| Ok(vec![(column, reader.with(Parser::parse_expr)?)]));
        }
        let columns = reader.in_parentheses(StatementReader::identifier)?;
        reader.expect_token(&Token::Eq)?;
        reader.eat("ROW");
        if reader.has_at(1, "SELECT") {
            return Err(
                SqlError::unsupported("SET of several columns from one subquery").with_hint("Use UPDATE … FROM.")
            );
        }
        let values = reader.in_parentheses(|reader| reader.with(Parser::parse_expr))?;
        if values.len() != columns.len() {
            return Err(SqlState::SyntaxError.error(format!(
                "SET has {} values for {} columns",
                values.len(),
                columns.len()
            )));
        }
        Ok(columns.into_iter().zip(values).collect())
    })?;
    Ok(groups.into_iter().flatten().unzip())
}

pub(super) fn partition(reader: &mut StatementReader<'_>) -> Result<Option<PartitionSpec>> {
    if !reader.eat("PARTITION") {
        return Ok(None);
    }
    let mut spec = PartitionSpec::default();
    reader.in_parentheses(|reader| {
        let name = reader.identifier()?;
        if spec.fixed.iter().map(|(name, _)| name).chain(&spec.free).any(|earlier| *earlier == name) {
            return Err(SqlState::DuplicateColumn.error(format!("column \"{name}\" is given twice")));
        }
        if reader.eat_token(&Token::Eq) {
            spec.fixed.push((name, literal(reader)?));
        } else {
            spec.free.push(name);
        }
        Ok(())
    })?;
    Ok(Some(spec))
}

fn literal(reader: &mut StatementReader<'_>) -> Result<Option<String>> {
    if let Some(word) = ["null", "true", "false"].into_iter().find(|word| reader.eat(word)) {
        return Ok((word != "null").then(|| word.into()));
    }
    if matches!(reader.peek(0), Token::Number(..) | Token::Minus) {
        return reader.integer().map(|number| Some(number.to_string()));
    }
    reader.eat("DATE");
    reader.string().map(Some).map_err(|_| reader.expected("a literal as the partition's value"))
}

fn change(reader: &mut StatementReader<'_>, kind: WriteKind, with: Option<ast::With>) -> Result<Write> {
    reader.eat("ONLY");
    let table = reader.name()?;
    let alias = reader.alias(&["SET", "WHERE", "USING", "RETURNING"])?.unwrap_or_else(|| table.name.clone());
    let is_update = kind == WriteKind::Update;
    let (columns, mut values) =
        if is_update { reader.expect("SET").and_then(|()| assignments(reader))? } else { Default::default() };
    let mut defaulted = Vec::new();
    for (column, value) in columns.iter().zip(&mut values).filter(|(_, value)| is_default(value)) {
        defaulted.push(column.clone());
        *value = Expr::value(ast::Value::Null);
    }
    let mut from = from_table(vec![Ident::with_quote('"', WRITE_TARGET)], &alias);
    let is_joined = reader.eat(if is_update { "FROM" } else { "USING" });
    if is_joined {
        from.extend(reader.list(|reader| reader.with(Parser::parse_table_and_joins))?);
    }
    let condition = reader.eat("WHERE").then(|| reader.with(Parser::parse_expr)).transpose()?;
    let number = Expr::Identifier(Ident::with_quote('"', ROW_NUMBER));
    let mut items: Vec<_> = [number].into_iter().chain(values).map(SelectItem::UnnamedExpr).collect();
    let returning = returning(reader, &alias, with.clone(), is_joined)?;
    if is_update || returning.is_some() {
        let own = ast::SelectItemQualifiedWildcardKind::ObjectName(Ident::with_quote('"', alias).into());
        items.push(SelectItem::QualifiedWildcard(own, ast::WildcardAdditionalOptions::default()));
    }
    Ok(Write {
        defaulted,
        is_joined,
        returning,
        ..Write::new(kind, table, columns, under(reader, with, select(items, from, condition)?)?)
    })
}

/// Builds `FROM name AS alias`.
pub(super) fn from_table(name: Vec<Ident>, alias: &str) -> Vec<ast::TableWithJoins> {
    let relation = ast::TableFactor::Table {
        name: name.into(),
        alias: Some(ast::TableAlias {
            explicit: true,
            name: Ident::with_quote('"', alias),
            columns: Vec::new(),
            at: None,
        }),
        args: None,
        with_hints: Vec::new(),
        version: None,
        with_ordinality: false,
        partitions: Vec::new(),
        json_path: None,
        sample: None,
        index_hints: Vec::new(),
    };
    vec![ast::TableWithJoins { relation, joins: Vec::new() }]
}
