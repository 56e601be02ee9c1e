//! Reads the statements with which tools look after a Postgres database, and for which there is no need here.

use datafusion::sql::sqlparser::tokenizer::Token;
use hopgate_types::{Result, SqlError};

use super::reader::StatementReader;
use super::statement::Statement;

pub(super) fn read(reader: &mut StatementReader<'_>) -> Result<Option<Statement>> {
    if reader.at("CREATE UNIQUE INDEX") {
        return Err(SqlError::unsupported("a UNIQUE index").with_hint("A PRIMARY KEY refuses duplicates."));
    }
    Ok(Some(if reader.eat("CREATE INDEX") {
        create_index(reader)?
    } else if reader.eat("DROP INDEX") {
        reader.eat("CONCURRENTLY");
        reader.eat("IF EXISTS");
        reader.list(StatementReader::name)?;
        reader.eat_any(&["CASCADE", "RESTRICT"]);
        Statement::Needless { tag: "DROP INDEX", tables: Vec::new(), notice: Some("there are no indexes to drop") }
    } else if let Some(tag) = ["ANALYZE", "VACUUM"].into_iter().find(|it| reader.eat(it)) {
        reader.skip_parentheses()?;
        while reader.eat_any(&["FULL", "FREEZE", "VERBOSE", "ANALYZE", "TABLE"]) {}
        let table = |reader: &mut StatementReader<'_>| Ok((reader.name()?, reader.column_list()?).0);
        let tables = if *reader.peek(0) == Token::EOF { Vec::new() } else { reader.list(table)? };
        Statement::Needless { tag, tables, notice: None }
    } else {
        return Ok(None);
    }))
}

fn create_index(reader: &mut StatementReader<'_>) -> Result<Statement> {
    reader.eat("CONCURRENTLY");
    reader.eat("IF NOT EXISTS");
    if !reader.eat("ON") {
        reader.identifier()?;
        reader.expect("ON")?;
    }
    reader.eat("ONLY");
    let table = reader.name()?;
    if reader.eat("USING") {
        reader.identifier()?;
    }
    if *reader.peek(0) != Token::LParen {
        return Err(reader.expected("("));
    }
    // The rest describes only the index.
    while reader.next() != Token::EOF {}
    Ok(Statement::Needless {
        tag: "CREATE INDEX",
        tables: vec![table],
        notice: Some("no index is needed, so none was made"),
    })
}
