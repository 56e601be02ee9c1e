//! Reads INSERT, DELETE, UPDATE and TRUNCATE, each as a table and a query.
//!
//!     UPDATE t SET a = a + 1 WHERE b   =>   SELECT row number, a + 1, * FROM t WHERE b
//!
//! DataFusion's own DELETE and UPDATE hand a table no filter at all when WHERE has a subquery.
//! As a query, the condition means just what it means in a SELECT.

use datafusion::sql::sqlparser::ast::{self, Ident, SelectItem};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::reader::Reader;
use super::{Write, WriteKind, select};
use crate::{PartialName, Result};

/// The name under which a DELETE or UPDATE reads its own table. No user can give a table this name.
pub const WRITE_TARGET: &str = "\u{1}target";
/// The extra column of that table: each row's number in the snapshot.
pub const ROW_NUMBER: &str = "\u{1}row";

pub(super) fn read(reader: &mut Reader<'_>) -> Result<Option<Write>> {
    let write = if reader.at("INSERT INTO") {
        let text = reader.rest();
        let write = reader.expect("INSERT INTO").and_then(|()| insert(reader, WriteKind::Insert))?;
        Write { text: (!matches!(*write.rows.ast.body, ast::SetExpr::Values(_))).then(|| text.into()), ..write }
    } else if reader.eat("INSERT OVERWRITE") {
        reader.eat("TABLE");
        insert(reader, WriteKind::Overwrite)?
    } else if reader.eat("DELETE FROM") {
        change(reader, WriteKind::Delete)?
    } else if reader.eat("UPDATE") {
        change(reader, WriteKind::Update)?
    } else if reader.eat("TRUNCATE") {
        reader.eat("TABLE");
        let table = reader.name()?;
        let rows = select(vec![SelectItem::UnnamedExpr(ast::Expr::value(ast::Value::Null))], Vec::new(), None)?;
        Write { table, columns: Vec::new(), rows: reader.adopt(rows)?, kind: WriteKind::Truncate, text: None }
    } else {
        return Ok(None);
    };
    reader.refuse("", &["RETURNING", "ON CONFLICT"])?;
    Ok(Some(write))
}

fn insert(reader: &mut Reader<'_>, kind: WriteKind) -> Result<Write> {
    let table = reader.name()?;
    reader.refuse("INSERT … ", &["PARTITION", "DEFAULT VALUES"])?;
    let lists_columns = *reader.peek(0) == Token::LParen && matches!(reader.peek(2), Token::Comma | Token::RParen);
    let columns = if lists_columns { reader.in_parentheses(Reader::identifier)? } else { Vec::new() };
    Ok(Write { table, columns, rows: reader.query()?, kind, text: None })
}

fn change(reader: &mut Reader<'_>, kind: WriteKind) -> Result<Write> {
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
    Ok(Write { table, columns, rows: reader.adopt(select(items, from, condition)?)?, kind, text: None })
}

/// `FROM name AS alias`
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
