//! Reads INSERT, APPLY CHANGES, DELETE, UPDATE, TRUNCATE and DROP PARTITION, each as a table and a query.
//!
//!     UPDATE t SET a = a + 1 WHERE b   =>   SELECT row number, a + 1, * FROM t WHERE b
//!
//! DataFusion's own DELETE and UPDATE hand a table no filter at all when WHERE has a subquery.
//! As a query, the condition means just what it means in a SELECT.

use datafusion::sql::sqlparser::ast::{self, Ident, SelectItem};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use hopgate_types::{PartialName, ROW_NUMBER, Result, SqlState};

use super::build::select;
use super::reader::StatementReader;
use super::statement::{PartitionSpec, Write, WriteKind};

/// The name under which a DELETE or UPDATE reads its own table. No user can give a table this name.
pub const WRITE_TARGET: &str = "\u{1}target";
pub(super) fn read(reader: &mut StatementReader<'_>) -> Result<Option<Write>> {
    let write = if reader.at("INSERT INTO") {
        let text = reader.rest();
        let write = reader.expect("INSERT INTO").and_then(|()| insert(reader, WriteKind::Insert))?;
        Write { text: (!matches!(*write.rows.ast.body, ast::SetExpr::Values(_))).then(|| text.into()), ..write }
    } else if reader.at("APPLY CHANGES") {
        let text = reader.rest();
        reader.spelling.is_flinks = true;
        let write = reader.expect("APPLY CHANGES INTO").and_then(|()| insert(reader, WriteKind::Apply))?;
        // `tokens` has put a semicolon before SEQUENCE BY, to end the query.
        let sequence = reader
            .eat_token(&Token::SemiColon)
            .then(|| reader.expect("SEQUENCE BY").and_then(|()| reader.identifier()));
        let can_be_job = write.partitions.is_empty() && !matches!(*write.rows.ast.body, ast::SetExpr::Values(_));
        Write { text: can_be_job.then(|| text.into()), sequence: sequence.transpose()?, ..write }
    } else if reader.at("ALTER TABLE") && drops_partitions(reader) {
        let table = reader.expect("ALTER TABLE").and_then(|()| reader.name())?;
        let if_exists = reader.eat("DROP") && reader.eat("IF EXISTS");
        let partitions = reader.list(|reader| partition(reader)?.ok_or_else(|| reader.expected("PARTITION")))?;
        Write { partitions, ..without_rows(reader, table, WriteKind::DropPartitions { if_exists })? }
    } else if reader.eat_flinks("INSERT OVERWRITE") {
        reader.eat("TABLE");
        insert(reader, WriteKind::Overwrite)?
    } else if reader.eat("DELETE FROM") {
        change(reader, WriteKind::Delete)?
    } else if reader.eat("UPDATE") {
        change(reader, WriteKind::Update)?
    } else if reader.eat("TRUNCATE") {
        reader.eat("TABLE");
        let table = reader.name()?;
        without_rows(reader, table, WriteKind::Truncate)?
    } else {
        return Ok(None);
    };
    reader.refuse("", &["RETURNING", "ON CONFLICT"])?;
    Ok(Some(write))
}

fn drops_partitions(reader: &StatementReader<'_>) -> bool {
    let after_name = if *reader.peek(3) == Token::Period { 5 } else { 3 };
    ["DROP PARTITION", "DROP IF EXISTS PARTITION"].iter().any(|words| reader.has_at(after_name, words))
}

fn without_rows(reader: &mut StatementReader<'_>, table: PartialName, kind: WriteKind) -> Result<Write> {
    let rows =
        reader.adopt(select(vec![SelectItem::UnnamedExpr(ast::Expr::value(ast::Value::Null))], Vec::new(), None)?)?;
    Ok(Write { table, columns: Vec::new(), rows, kind, partitions: Vec::new(), sequence: None, text: None })
}

fn insert(reader: &mut StatementReader<'_>, kind: WriteKind) -> Result<Write> {
    let table = reader.name()?;
    reader.refuse("INSERT … ", &["DEFAULT VALUES"])?;
    let before = partition(reader)?;
    let lists_columns = *reader.peek(0) == Token::LParen && matches!(reader.peek(2), Token::Comma | Token::RParen);
    let columns = if lists_columns { reader.in_parentheses(StatementReader::identifier)? } else { Vec::new() };
    let partitions = Vec::from_iter(if before.is_some() { before } else { partition(reader)? });
    Ok(Write { table, columns, rows: reader.query()?, kind, partitions, sequence: None, text: None })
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

fn change(reader: &mut StatementReader<'_>, kind: WriteKind) -> Result<Write> {
    let table: PartialName = reader.name()?;
    let has_alias = reader.eat("AS")
        || matches!(reader.peek(0), Token::Word(_))
            && !["SET", "WHERE", "USING", "RETURNING"].iter().any(|word| reader.at(word));
    let alias = if has_alias { reader.identifier()? } else { table.name.clone() };
    let mut columns = Vec::new();
    let mut items = vec![SelectItem::UnnamedExpr(ast::Expr::Identifier(Ident::with_quote('"', ROW_NUMBER)))];
    if kind == WriteKind::Update {
        reader.expect("SET")?;
        reader.list(|reader| {
            columns.push(reader.identifier()?);
            reader.expect_token(&Token::Eq)?;
            items.push(SelectItem::UnnamedExpr(reader.with(Parser::parse_expr)?));
            Ok(())
        })?;
        items.push(SelectItem::Wildcard(ast::WildcardAdditionalOptions::default()));
    }
    reader.refuse("a join by ", &["USING", "FROM"])?;
    let condition = if reader.eat("WHERE") { Some(reader.with(Parser::parse_expr)?) } else { None };
    let from = from_table(vec![Ident::with_quote('"', WRITE_TARGET)], &alias);
    Ok(Write { columns, rows: reader.adopt(select(items, from, condition)?)?, ..without_rows(reader, table, kind)? })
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
