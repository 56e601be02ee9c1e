//! Reads the statements that govern a connection: settings, transactions and cursors.

use datafusion::sql::sqlparser::tokenizer::Token;
use hopgate_types::{Result, SqlError, quote};

use super::reader::StatementReader;
use super::statement::{Show, Statement};
use crate::Settings;

pub(super) fn read(reader: &mut StatementReader<'_>) -> Result<Option<Statement>> {
    let all_or_one = |reader: &mut StatementReader<'_>| (!reader.eat("ALL")).then(|| reader.identifier()).transpose();
    Ok(Some(if reader.eat("SET") {
        set(reader)?
    } else if reader.eat("RESET") {
        if reader.eat("ALL") || *reader.peek(0) == Token::EOF {
            Statement::ResetAll
        } else {
            Statement::Set { key: setting(reader)?, value: None, is_local: false }
        }
    } else if reader.eat("USE") {
        Statement::Use(reader.identifier()?)
    } else if reader.eat_any(&["BEGIN", "START TRANSACTION"]) {
        reader.eat_any(&["WORK", "TRANSACTION"]);
        Statement::Begin(transaction_modes(reader, [Settings::ISOLATION, Settings::READ_ONLY])?)
    } else if reader.eat_any(&["COMMIT", "END"]) {
        reader.eat_any(&["WORK", "TRANSACTION"]);
        Statement::Commit
    } else if reader.eat_any(&["ROLLBACK", "ABORT"]) {
        reader.eat_any(&["WORK", "TRANSACTION"]);
        if reader.eat_any(&["TO SAVEPOINT", "TO"]) {
            Statement::RollbackTo(reader.identifier()?)
        } else {
            Statement::Rollback
        }
    } else if reader.eat("SAVEPOINT") {
        Statement::Savepoint(reader.identifier()?)
    } else if reader.eat_any(&["RELEASE SAVEPOINT", "RELEASE"]) {
        Statement::Release(reader.identifier()?)
    } else if reader.eat("DECLARE") {
        declare(reader)?
    } else if reader.eat("FETCH") {
        step(reader).map(|(name, count)| Statement::Fetch { name, count })?
    } else if reader.eat("MOVE") {
        step(reader).map(|(name, count)| Statement::Move { name, count })?
    } else if reader.eat("CLOSE") {
        Statement::Close(all_or_one(reader)?)
    } else if reader.eat_any(&["DEALLOCATE PREPARE", "DEALLOCATE"]) {
        Statement::Deallocate(all_or_one(reader)?)
    } else if reader.eat("DISCARD ALL") {
        Statement::DiscardAll
    } else if reader.eat_any(&["DISCARD TEMP", "DISCARD TEMPORARY"]) {
        Statement::DiscardTemporary
    } else if reader.eat("UNLISTEN") {
        reader.next();
        Statement::Unlisten
    } else {
        return Ok(None);
    }))
}

/// Reads the modes of a transaction, as values of the settings with these names.
fn transaction_modes(
    reader: &mut StatementReader<'_>,
    [isolation, read_only]: [&'static str; 2],
) -> Result<Vec<(&'static str, String)>> {
    let mut modes = Vec::new();
    loop {
        if reader.eat("ISOLATION LEVEL") {
            let level = ["read committed", "read uncommitted", "repeatable read"].into_iter().find(|it| reader.eat(it));
            modes.push((
                isolation,
                level.ok_or_else(|| SqlError::unsupported("an isolation level above REPEATABLE READ"))?.into(),
            ));
        } else if reader.eat("READ ONLY") {
            modes.push((read_only, "on".into()));
        } else if reader.eat("READ WRITE") {
            modes.push((read_only, "off".into()));
        } else if !reader.eat_any(&["DEFERRABLE", "NOT DEFERRABLE"]) && !reader.eat_token(&Token::Comma) {
            return Ok(modes);
        }
    }
}

fn set(reader: &mut StatementReader<'_>) -> Result<Statement> {
    if *reader.peek(0) == Token::EOF {
        return Ok(Statement::Show(Show::Settings));
    }
    if reader.eat("TRANSACTION") {
        return transaction_modes(reader, [Settings::ISOLATION, Settings::READ_ONLY]).map(Statement::SetModes);
    } else if reader.eat("SESSION CHARACTERISTICS AS TRANSACTION") {
        return transaction_modes(reader, [Settings::ISOLATION_BY_DEFAULT, Settings::READ_ONLY_BY_DEFAULT])
            .map(Statement::SetModes);
    }
    reader.refuse("SET ", &["ROLE", "SESSION AUTHORIZATION"])?;
    let is_local = !reader.eat("SESSION") && reader.eat("LOCAL");
    let (key, value) = assignment(reader)?;
    Ok(Statement::Set { key, value, is_local })
}

/// `key = value`, where no value means the default.
pub(super) fn assignment(reader: &mut StatementReader<'_>) -> Result<(String, Option<String>)> {
    if reader.eat("SCHEMA") {
        return Ok(("search_path".into(), Some(quote(&reader.string()?))));
    }
    let key = setting(reader)?;
    if !reader.eat_token(&Token::Eq) && !reader.eat("TO") && key != "timezone" {
        return Err(reader.expected("= or TO"));
    }
    if reader.eat_any(&["DEFAULT", "LOCAL"]) {
        return Ok((key, None));
    }
    let values = reader.list(|reader| {
        let sign = if reader.eat_token(&Token::Minus) { "-" } else { "" };
        match reader.peek(0).clone() {
            Token::Number(number, _) => {
                reader.next();
                Ok(format!("{sign}{number}"))
            }
            Token::Word(_) if key == "search_path" => reader.identifier().map(|schema| quote(&schema)),
            Token::Word(_) if sign.is_empty() => reader.identifier(),
            _ => reader.string(),
        }
    })?;
    Ok((key, Some(values.join(", "))))
}

/// A setting's name: in quotes, or bare with dots and dashes.
pub(super) fn setting(reader: &mut StatementReader<'_>) -> Result<String> {
    if matches!(reader.peek(0), Token::SingleQuotedString(_)) {
        return reader.string();
    }
    if reader.eat("TIME ZONE") {
        return Ok("timezone".into());
    }
    if reader.eat("TRANSACTION ISOLATION LEVEL") {
        return Ok(Settings::ISOLATION.into());
    }
    let mut key = reader.identifier()?;
    while matches!((reader.peek(0), reader.peek(1)), (Token::Period | Token::Minus, Token::Word(_))) {
        key += &reader.next().to_string();
        key += &reader.identifier()?;
    }
    Ok(key)
}

fn declare(reader: &mut StatementReader<'_>) -> Result<Statement> {
    let (name, is_binary) = (reader.identifier()?, reader.eat("BINARY"));
    reader.eat_any(&["INSENSITIVE", "ASENSITIVE"]);
    reader.refuse("a cursor with ", &["SCROLL"])?;
    reader.eat("NO SCROLL");
    reader.expect("CURSOR")?;
    let is_held = !reader.eat("WITHOUT HOLD") && reader.eat("WITH HOLD");
    reader.expect("FOR")?;
    Ok(Statement::Declare { name, query: Box::new(reader.rows()?), is_binary, is_held })
}

/// Reads a cursor's name and the number of rows to advance, where `None` means all.
fn step(reader: &mut StatementReader<'_>) -> Result<(String, Option<u64>)> {
    reader.refuse("a cursor's step ", &["ABSOLUTE", "BACKWARD", "FIRST", "LAST", "PRIOR", "RELATIVE"])?;
    reader.eat_any(&["FORWARD", "NEXT"]);
    let count = if reader.eat("ALL") {
        None
    } else if matches!(reader.peek(0), Token::Word(_)) {
        Some(1)
    } else {
        let count = u64::try_from(reader.integer()?).ok().filter(|count| *count > 0);
        Some(count.ok_or_else(|| SqlError::unsupported("a cursor's step that is not forward"))?)
    };
    reader.eat_any(&["FROM", "IN"]);
    Ok((reader.identifier()?, count))
}
