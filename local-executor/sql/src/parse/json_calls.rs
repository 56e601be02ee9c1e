//! Parses the SQL standard's clauses in calls of JSON functions, and gives them as plain arguments.
//!
//!     JSON_OBJECT(KEY k VALUE v ABSENT ON NULL)      =>  json_object(k, v ABSENT ON NULL)
//!     JSON_EXISTS(j, p TRUE ON ERROR)                =>  json_exists(j, p, 'true')
//!     JSON_VALUE(j, p RETURNING INT ERROR ON EMPTY)  =>  json_value(j, p, NULL::INT, 'error', NULL, 'null', NULL)
//!     JSON_QUERY(j, p WITH WRAPPER)                  =>  json_query(j, p, NULL::TEXT, 'with', 'null', 'null')
//!     j IS JSON ARRAY                                =>  is_json(j, 'array')

use datafusion::sql::sqlparser::ast::{
    DataType, DuplicateTreatment, Expr, FunctionArgumentClause, FunctionArguments, JsonNullClause, UnaryOperator, Value,
};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::build::{call, cast, text};

type ParserResult<T> = Result<T, ParserError>;

/// Whether the token at a distance is this word, with no quotes.
fn is_word(parser: &Parser<'_>, place: usize, word: &str) -> bool {
    let token = &parser.peek_nth_token_ref(place).token;
    matches!(token, Token::Word(it) if it.quote_style.is_none() && it.value.eq_ignore_ascii_case(word))
}

/// Consumes all the words of a phrase, or none.
fn takes(parser: &mut Parser<'_>, phrase: &str) -> bool {
    let is_next = phrase.split(' ').enumerate().all(|(place, word)| is_word(parser, place, word));
    phrase.split(' ').filter(|_| is_next).for_each(|_| parser.advance_token());
    is_next
}

fn one_of(parser: &mut Parser<'_>, phrases: &[&'static str]) -> Option<&'static str> {
    phrases.iter().copied().find(|phrase| takes(parser, phrase))
}

fn null() -> Expr {
    Expr::value(Value::Null)
}

/// Parses a call, if one of these functions is next.
pub(super) fn json_call(parser: &mut Parser<'_>) -> Option<ParserResult<Expr>> {
    let names =
        ["json_object", "json_objectagg", "json_array", "json_arrayagg", "json_value", "json_query", "json_exists"];
    let name = (parser.peek_nth_token_ref(1).token == Token::LParen).then(|| one_of(parser, &names))??;
    parser.advance_token();
    Some(if name.contains("object") || name.contains("array") {
        constructor(parser, name)
    } else {
        reader(parser, name)
    })
}

fn constructor(parser: &mut Parser<'_>, name: &str) -> ParserResult<Expr> {
    let null_clause = |parser: &mut Parser<'_>| match one_of(parser, &["null on null", "absent on null"])? {
        "null on null" => Some(JsonNullClause::NullOnNull),
        _ => Some(JsonNullClause::AbsentOnNull),
    };
    let is_distinct = parser.parse_keyword(Keyword::DISTINCT);
    let (mut args, mut clauses) = (Vec::new(), Vec::new());
    let mut nulls = null_clause(parser);
    while nulls.is_none() && parser.peek_token_ref().token != Token::RParen {
        if !args.is_empty() {
            parser.expect_token(&Token::Comma)?;
        }
        if name.contains("object") {
            args.push(key(parser)?);
        }
        args.push(parser.parse_expr()?);
        if parser.parse_keywords(&[Keyword::ORDER, Keyword::BY]) {
            clauses.push(FunctionArgumentClause::OrderBy(parser.parse_comma_separated(Parser::parse_order_by_expr)?));
        }
        nulls = null_clause(parser);
    }
    parser.expect_token(&Token::RParen)?;
    clauses.extend(nulls.map(FunctionArgumentClause::JsonNullClause));
    let mut function = call(name, args);
    if let Expr::Function(function) = &mut function {
        if let FunctionArguments::List(list) = &mut function.args {
            (list.clauses, list.duplicate_treatment) = (clauses, is_distinct.then_some(DuplicateTreatment::Distinct));
        }
        if parser.peek_nth_token_ref(1).token == Token::LParen && takes(parser, "filter") {
            parser.advance_token();
            parser.expect_keyword_is(Keyword::WHERE)?;
            function.filter = Some(Box::new(parser.parse_expr()?));
            parser.expect_token(&Token::RParen)?;
        }
        if parser.peek_nth_token_ref(1).token == Token::LParen && takes(parser, "over") {
            parser.advance_token();
            function.over = Some(datafusion::sql::sqlparser::ast::WindowType::WindowSpec(parser.parse_window_spec()?));
        }
    }
    Ok(function)
}

/// Parses the key of a member, and what parts it from the value.
fn key(parser: &mut Parser<'_>) -> ParserResult<Expr> {
    // KEY may also be the name of a column, and so may VALUE after it.
    let ends_at = |place| matches!(parser.peek_nth_token_ref(place).token, Token::Comma | Token::RParen);
    let is_column = match parser.peek_nth_token_ref(1).token {
        Token::Word(_) => is_word(parser, 1, "value") && (!is_word(parser, 2, "value") || ends_at(3)),
        Token::SingleQuotedString(_) | Token::LParen | Token::Placeholder(_) => false,
        _ => true,
    };
    if !is_column {
        takes(parser, "key");
    }
    let key = parser.parse_subexpr(KEY_PRECEDENCE)?;
    if takes(parser, "value") || parser.consume_token(&Token::Colon) || parser.consume_token(&Token::Comma) {
        Ok(key)
    } else {
        parser.expected("VALUE", parser.peek_token())
    }
}

/// Above that of `:`, which sqlparser takes for an operator, and below that of `||`.
const KEY_PRECEDENCE: u8 = 65;

fn reader(parser: &mut Parser<'_>, name: &str) -> ParserResult<Expr> {
    let mut args = parser.parse_comma_separated(Parser::parse_expr)?;
    if args.len() == 2 && parser.peek_token_ref().token != Token::RParen {
        if name == "json_exists" {
            let choice = one_of(parser, &["true", "false", "unknown", "error"]).filter(|_| takes(parser, "on error"));
            args.push(text(choice.map_or_else(|| parser.expected("ON ERROR", parser.peek_token()), Ok)?));
        } else {
            let returns = if takes(parser, "returning") { parser.parse_data_type()? } else { DataType::Text };
            args.push(cast(null(), returns));
            args.extend((name == "json_query").then(|| text(wrapper(parser))));
            args.extend(behaviors(parser, name == "json_value")?.into_iter().flatten());
        }
    }
    parser.expect_token(&Token::RParen).map(|_| call(name, args))
}

fn wrapper(parser: &mut Parser<'_>) -> &'static str {
    let starts = [("without", "without"), ("with conditional", "conditional"), ("with unconditional", "with")];
    let mut ends =
        |start: &str| takes(parser, &format!("{start} wrapper")) || takes(parser, &format!("{start} array wrapper"));
    starts.into_iter().chain([("with", "with")]).find(|(start, _)| ends(start)).map_or("without", |(_, name)| name)
}

/// The arguments for ON EMPTY and those for ON ERROR: the choice, and in JSON_VALUE also the default.
fn behaviors(parser: &mut Parser<'_>, has_defaults: bool) -> ParserResult<[Vec<Expr>; 2]> {
    let arguments = |choice, default| [text(choice)].into_iter().chain(has_defaults.then_some(default)).collect();
    let mut both: [Vec<_>; 2] = [arguments("null", null()), arguments("null", null())];
    let own = if has_defaults { &["default"][..] } else { &["empty array", "empty object"] };
    while let Some(choice) = one_of(parser, &[&["null", "error"], own].concat()) {
        let default = if choice == "default" { parser.parse_expr()? } else { null() };
        let Some(case) = one_of(parser, &["on empty", "on error"]) else {
            return parser.expected("ON EMPTY or ON ERROR", parser.peek_token());
        };
        both[usize::from(case == "on error")] = arguments(choice, default);
    }
    Ok(both)
}

/// Parses IS JSON, if that is next.
pub(super) fn is_json(parser: &mut Parser<'_>, value: &Expr) -> Option<ParserResult<Expr>> {
    let is_negated = one_of(parser, &["is json", "is not json"])? == "is not json";
    let kind = one_of(parser, &["value", "scalar", "array", "object"]).unwrap_or("value");
    let test = call("is_json", vec![value.clone(), text(kind)]);
    Some(Ok(if is_negated {
        Expr::Nested(Box::new(Expr::UnaryOp { op: UnaryOperator::Not, expr: Box::new(test) }))
    } else {
        test
    }))
}
