//! Brings the SQL that format 1 stored up to date.

use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use hopgate_types::Dialect;

use super::dialect::ParserDialect;
use super::tokens::OffsetCursor;
use crate::functions::normalize_released_pattern;

/// The same SQL, with each date pattern in the notation that its function takes under Flink's dialect.
pub fn upgrade_format_1(sql: &str) -> String {
    let Ok(mut tokens) = Tokenizer::new(&ParserDialect, sql).tokenize_with_location() else { return sql.into() };
    tokens.retain(|it| !matches!(it.token, Token::Whitespace(_)));
    let (mut upgraded, mut copied, mut cursor) = (String::new(), 0, OffsetCursor::new(sql));
    // For each open bracket, the notation of the function that it belongs to.
    let mut calls = Vec::new();
    for (place, token) in tokens.iter().enumerate() {
        let before = place.checked_sub(1).map(|it| &tokens[it].token);
        match (&token.token, before, calls.last()) {
            (Token::LParen | Token::LBracket, ..) => calls.push(before.and_then(notation_of)),
            (Token::RParen | Token::RBracket, ..) => drop(calls.pop()),
            (Token::SingleQuotedString(pattern), Some(Token::Comma), Some(Some(notation))) => {
                let Some(pattern) = normalize_released_pattern(pattern, *notation) else { continue };
                let start = cursor.offset_of(token.span.start);
                upgraded.extend([&sql[copied..start], "'", &pattern.replace('\'', "''"), "'"]);
                copied = cursor.offset_of(token.span.end);
            }
            _ => {}
        }
    }
    upgraded + &sql[copied..]
}

fn notation_of(function: &Token) -> Option<Dialect> {
    let Token::Word(name) = function else { return None };
    match name.value.to_ascii_lowercase().as_str() {
        "to_char" => Some(Dialect::Postgres),
        "date_format" | "from_unixtime" | "unix_timestamp" | "to_timestamp" | "to_date" => Some(Dialect::Flink),
        _ => None,
    }
}
