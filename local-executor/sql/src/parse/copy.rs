//! Reads COPY, with Postgres's options in both their present and their older spelling.

use datafusion::sql::sqlparser::ast::{Expr, Ident, SelectItem};
use datafusion::sql::sqlparser::tokenizer::Token;
use hopgate_types::time::DayOrder;
use hopgate_types::{CopyFormat, Result, SqlError, SqlState, parse_bool};

use super::build::select;
use super::reader::StatementReader;
use super::statement::Statement;
use super::writes::from_table;

pub(super) fn read(reader: &mut StatementReader<'_>) -> Result<Statement> {
    if reader.eat_token(&Token::LParen) {
        let query = Box::new(reader.rows()?);
        reader.expect_token(&Token::RParen)?;
        reader.expect("TO")?;
        return Ok(Statement::CopyOut { query, format: format(reader, "STDOUT")? });
    }
    let table = reader.name()?;
    let columns =
        if *reader.peek(0) == Token::LParen { reader.in_parentheses(StatementReader::identifier)? } else { Vec::new() };
    if !reader.eat("TO") {
        reader.expect("FROM")?;
        return Ok(Statement::CopyIn { table, columns, format: format(reader, "STDIN")? });
    }
    let quoted = |name: &String| Ident::with_quote('"', name);
    let items = columns.iter().map(|column| SelectItem::UnnamedExpr(Expr::Identifier(quoted(column))));
    let from = from_table(table.schema.iter().chain([&table.name]).map(quoted).collect(), &table.name);
    let query = Box::new(Statement::Query(reader.adopt(select(items.collect(), from, None)?)?));
    Ok(Statement::CopyOut { query, format: format(reader, "STDOUT")? })
}

fn format(reader: &mut StatementReader<'_>, stream: &str) -> Result<CopyFormat> {
    if !reader.eat(stream) {
        return Err(SqlError::unsupported("COPY with a file or a program on the server")
            .with_hint(format!("Use {stream}, as psql's \\copy does.")));
    }
    reader.eat("WITH");
    let mut given = Vec::new();
    if *reader.peek(0) == Token::LParen {
        given = reader.in_parentheses(|reader| {
            let key = reader.identifier()?;
            let value = match reader.peek(0) {
                Token::Comma | Token::RParen => "true".into(),
                Token::Word(_) | Token::Number(..) => reader.next().to_string().to_lowercase(),
                _ => reader.string()?,
            };
            Ok((key, value))
        })?;
    }
    while matches!(reader.peek(0), Token::Word(_)) {
        let key = reader.identifier()?;
        reader.eat("AS");
        given.push(match key.as_str() {
            "csv" | "binary" => ("format".into(), key),
            "delimiter" | "null" | "quote" | "escape" => (key, reader.string()?),
            _ => (key, "true".into()),
        });
    }
    match interpret(&given)? {
        format
            if stream == "STDOUT"
                && (format.encoding.is_some() || format.skipped_lines > 0 || format.day_order.is_some()) =>
        {
            Err(SqlError::unsupported("COPY TO with SKIP_LINES, DAY_ORDER or an encoding other than UTF-8"))
        }
        format => Ok(format),
    }
}

fn interpret(given: &[(String, String)]) -> Result<CopyFormat> {
    let csv = given.iter().any(|(key, value)| key == "format" && value.eq_ignore_ascii_case("csv"));
    let binary = given.iter().any(|(key, value)| key == "format" && value.eq_ignore_ascii_case("binary"));
    let (delimiter, null) = if csv { (b',', "") } else { (b'\t', "\\N") };
    let mut format = CopyFormat {
        binary,
        csv,
        header: false,
        delimiter,
        is_delimiter_given: given.iter().any(|(key, _)| key == "delimiter"),
        quote: b'"',
        escape: b'"',
        null: null.into(),
        encoding: None,
        skipped_lines: 0,
        day_order: None,
    };
    let mut escape = None;
    for (key, value) in given {
        let character = || match value.as_bytes() {
            [byte] if !matches!(byte, b'\n' | b'\r') => Ok(*byte),
            _ => {
                Err(SqlState::InvalidParameterValue.error(format!("COPY's {key} must be a single one-byte character")))
            }
        };
        match key.as_str() {
            _ if binary && given.len() > 1 => {
                return Err(SqlState::SyntaxError.error("COPY in the binary format has no options"));
            }
            "format" if csv || binary || value.eq_ignore_ascii_case("text") => {}
            "format" => {
                return Err(
                    SqlError::unsupported(format!("the COPY format \"{value}\"")).with_hint("Use csv, text or binary.")
                );
            }
            "header" => format.header = parse_bool(key, value)?,
            "delimiter" => format.delimiter = character()?,
            "quote" if csv => format.quote = character()?,
            "escape" if csv => escape = Some(character()?),
            "null" => format.null.clone_from(value),
            "encoding" if value.replace('-', "").eq_ignore_ascii_case("utf8") => {}
            "encoding" => format.encoding = Some(value.clone()),
            "skip_lines" if let Ok(lines) = value.parse() => format.skipped_lines = lines,
            "day_order"
                if let Some((_, order)) = DayOrder::NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(value)) =>
            {
                format.day_order = Some(*order)
            }
            "skip_lines" | "day_order" => {
                return Err(
                    SqlState::InvalidParameterValue.error(format!("invalid value for COPY's {key}: \"{value}\""))
                );
            }
            _ => {
                let known = ["format", "header", "delimiter", "null", "encoding", "skip_lines", "day_order"];
                return Err(SqlState::SyntaxError
                    .error(format!("COPY in this format has no option \"{key}\""))
                    .suggesting(key, known));
            }
        }
    }
    format.escape = escape.unwrap_or(format.quote);
    if format.delimiter == if csv { format.quote } else { b'\\' } {
        return Err(SqlState::InvalidParameterValue.error("COPY's delimiter cannot be its quote or escape character"));
    }
    Ok(format)
}
