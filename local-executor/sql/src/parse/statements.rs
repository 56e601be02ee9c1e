//! Reads one statement: decides which kind it is, and reads the kinds that govern a connection.

use datafusion::sql::sqlparser::tokenizer::Token;

use super::reader::Reader;
use super::tokens::Piece;
use super::{ExplainMode, ObjectKind, Parsed, Show, Statement, copy, ddl, writes};
use crate::{Result, SqlError};

pub(super) fn read(sql: &str, piece: Piece) -> Result<Parsed> {
    let text = sql[piece.range.clone()].into();
    let mut reader = Reader::new(sql, piece);
    let statement = statement(&mut reader)?;
    reader.finish()?;
    Ok(Parsed { text, statement })
}

fn statement(reader: &mut Reader<'_>) -> Result<Statement> {
    if reader.at("SELECT") || reader.at("WITH") || reader.at("VALUES") || *reader.peek(0) == Token::LParen {
        return reader.query().map(Statement::Query);
    }
    if let Some(write) = writes::read(reader)? {
        return Ok(Statement::Write(write));
    }
    if let Some(definition) = ddl::read(reader)? {
        return Ok(Statement::Define(definition));
    }
    Ok(if reader.eat("EXPLAIN") {
        explain(reader)?
    } else if reader.eat("COPY") {
        copy::read(reader)?
    } else if reader.eat("SET") {
        set(reader)?
    } else if reader.eat("RESET") {
        match reader.eat("ALL") || *reader.peek(0) == Token::EOF {
            true => Statement::ResetAll,
            false => Statement::Set { key: setting(reader)?, value: None },
        }
    } else if reader.eat("USE") {
        Statement::Use(reader.identifier()?)
    } else if reader.eat("SHOW") {
        Statement::Show(show(reader)?)
    } else if reader.eat_any(&["DESCRIBE", "DESC"]) {
        Statement::Show(Show::Columns(reader.name()?))
    } else if reader.eat_any(&["BEGIN", "START TRANSACTION"]) {
        reader.eat_any(&["WORK", "TRANSACTION"]);
        Statement::Begin { read_only: transaction_modes(reader)? }
    } else if reader.eat_any(&["COMMIT", "END"]) {
        reader.eat_any(&["WORK", "TRANSACTION"]);
        Statement::Commit
    } else if reader.eat_any(&["ROLLBACK", "ABORT"]) {
        reader.eat_any(&["WORK", "TRANSACTION"]);
        reader.refuse("ROLLBACK ", &["TO"])?;
        Statement::Rollback
    } else if reader.eat("DEALLOCATE") {
        reader.eat("PREPARE");
        Statement::Deallocate(if reader.eat("ALL") { None } else { Some(reader.identifier()?) })
    } else if reader.eat("DISCARD ALL") {
        Statement::DiscardAll
    } else {
        let others = [
            "ANALYZE",
            "CALL",
            "DECLARE",
            "EXECUTE",
            "FETCH",
            "GRANT",
            "LISTEN",
            "MERGE",
            "PREPARE",
            "REVOKE",
            "SAVEPOINT",
            "VACUUM",
        ];
        reader.refuse("", &others)?;
        return Err(reader.expected("a statement"));
    })
}

fn explain(reader: &mut Reader<'_>) -> Result<Statement> {
    let mode = if reader.eat("REWRITE") {
        ExplainMode::Rewrite
    } else if reader.eat("ANALYZE") {
        ExplainMode::Analyze
    } else {
        reader.eat("PLAN FOR");
        ExplainMode::Plan
    };
    reader.refuse("EXPLAIN of ", &["INSERT", "UPDATE", "DELETE", "CREATE", "ALTER"])?;
    Ok(Statement::Explain(mode, reader.query()?))
}

/// Reads the modes of a transaction, and tells whether it is read only.
fn transaction_modes(reader: &mut Reader<'_>) -> Result<bool> {
    let mut read_only = false;
    loop {
        if reader.eat("ISOLATION LEVEL") {
            if !reader.eat_any(&["READ COMMITTED", "READ UNCOMMITTED"]) {
                return Err(SqlError::unsupported("an isolation level above READ COMMITTED"));
            }
        } else if reader.eat("READ ONLY") {
            read_only = true;
        } else if !reader.eat("READ WRITE") && !reader.eat_token(&Token::Comma) {
            return Ok(read_only);
        }
    }
}

fn set(reader: &mut Reader<'_>) -> Result<Statement> {
    if *reader.peek(0) == Token::EOF {
        return Ok(Statement::Show(Show::Settings));
    }
    if reader.eat_any(&["SESSION CHARACTERISTICS AS TRANSACTION", "TRANSACTION"]) {
        if transaction_modes(reader)? {
            return Err(SqlError::unsupported("SET … READ ONLY").with_hint("Use BEGIN READ ONLY."));
        }
        return Ok(Statement::Set { key: "transaction_isolation".into(), value: None });
    }
    reader.refuse("SET ", &["LOCAL", "ROLE"])?;
    reader.eat("SESSION");
    let key = setting(reader)?;
    if !reader.eat_token(&Token::Eq) && !reader.eat("TO") && key != "timezone" {
        return Err(reader.expected("= or TO"));
    }
    if reader.eat_any(&["DEFAULT", "LOCAL"]) {
        return Ok(Statement::Set { key, value: None });
    }
    let values = reader.list(|reader| {
        let sign = if reader.eat_token(&Token::Minus) { "-" } else { "" };
        match reader.peek(0).clone() {
            Token::Number(number, _) => {
                reader.next();
                Ok(format!("{sign}{number}"))
            }
            Token::Word(_) if sign.is_empty() => reader.identifier(),
            _ => reader.string(),
        }
    })?;
    Ok(Statement::Set { key, value: Some(values.join(", ")) })
}

/// A setting's name: in quotes, or bare with dots and dashes.
fn setting(reader: &mut Reader<'_>) -> Result<String> {
    if matches!(reader.peek(0), Token::SingleQuotedString(_)) {
        return reader.string();
    }
    if reader.eat("TIME ZONE") {
        return Ok("timezone".into());
    }
    if reader.eat("TRANSACTION ISOLATION LEVEL") {
        return Ok("transaction_isolation".into());
    }
    let mut key = reader.identifier()?;
    while matches!((reader.peek(0), reader.peek(1)), (Token::Period | Token::Minus, Token::Word(_))) {
        key += &reader.next().to_string();
        key += &reader.identifier()?;
    }
    Ok(key)
}

fn show(reader: &mut Reader<'_>) -> Result<Show> {
    reader.refuse("SHOW ", &["CREATE", "JOBS", "PARTITIONS"])?;
    Ok(if reader.eat("ALL") {
        Show::Settings
    } else if reader.eat_any(&["DATABASES", "SCHEMAS"]) {
        Show::Schemas
    } else if reader.eat("TABLES") {
        Show::Objects(ObjectKind::Table)
    } else if reader.eat("VIEWS") {
        Show::Objects(ObjectKind::View)
    } else if reader.eat("PROJECTIONS") {
        Show::Objects(ObjectKind::Projection)
    } else if reader.eat_any(&["COLUMNS FROM", "COLUMNS IN"]) {
        Show::Columns(reader.name()?)
    } else {
        Show::Setting(setting(reader)?)
    })
}
