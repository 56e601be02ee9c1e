//! What sqlparser is to accept: Flink's SQL, with Postgres's literals, casts and parameters.

use super::json_calls::{is_json, json_call};
use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{BinaryOperator, CaseWhen, Expr, Query, UnaryOperator};
use datafusion::sql::sqlparser::dialect::{Dialect, GenericDialect, PostgreSqlDialect, Precedence};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

#[derive(Debug)]
pub(super) struct ParserDialect;

impl Dialect for ParserDialect {
    /// sqlparser allows several forms, such as `::` and `~`, only to dialects that it knows by type.
    fn dialect(&self) -> std::any::TypeId {
        std::any::TypeId::of::<GenericDialect>()
    }

    fn is_identifier_start(&self, c: char) -> bool {
        c.is_alphabetic() || c == '_'
    }

    fn is_identifier_part(&self, c: char) -> bool {
        c.is_alphanumeric() || c == '_' || c == '$'
    }

    fn supports_comment_optimizer_hint(&self) -> bool {
        true
    }

    fn supports_filter_during_aggregation(&self) -> bool {
        true
    }

    fn supports_group_by_expr(&self) -> bool {
        true
    }

    fn supports_nested_comments(&self) -> bool {
        true
    }

    fn supports_string_escape_constant(&self) -> bool {
        true
    }

    fn supports_unicode_string_literal(&self) -> bool {
        true
    }

    fn supports_array_typedef_with_brackets(&self) -> bool {
        true
    }

    fn supports_window_clause_named_window_reference(&self) -> bool {
        true
    }

    fn supports_window_function_null_treatment_arg(&self) -> bool {
        true
    }

    fn supports_struct_literal(&self) -> bool {
        true
    }

    fn supports_map_literal_with_angle_brackets(&self) -> bool {
        true
    }

    fn allow_extract_single_quotes(&self) -> bool {
        true
    }

    /// Operators bind as in Postgres. Flink agrees wherever it has them.
    fn prec_value(&self, precedence: Precedence) -> u8 {
        PostgreSqlDialect {}.prec_value(precedence)
    }

    fn get_next_precedence(&self, parser: &Parser<'_>) -> Option<Result<u8, ParserError>> {
        match parser.peek_token_ref().token {
            Token::CaretAt
            | Token::Tilde
            | Token::TildeAsterisk
            | Token::ExclamationMarkTilde
            | Token::ExclamationMarkTildeAsterisk
            | Token::DoubleTilde
            | Token::DoubleTildeAsterisk
            | Token::ExclamationMarkDoubleTilde
            | Token::ExclamationMarkDoubleTildeAsterisk => Some(Ok(self.prec_value(Precedence::PgOther))),
            _ => PostgreSqlDialect {}.get_next_precedence(parser),
        }
    }

    /// A sign binds more tightly than `^`, so that `-2 ^ 2` is 4.
    fn parse_prefix(&self, parser: &mut Parser<'_>) -> Option<Result<Expr, ParserError>> {
        let (op, precedence) = match parser.peek_token_ref().token {
            Token::Minus => (UnaryOperator::Minus, Precedence::AtTz),
            Token::PGSquareRoot => (UnaryOperator::PGSquareRoot, Precedence::PgOther),
            Token::PGCubeRoot => (UnaryOperator::PGCubeRoot, Precedence::PgOther),
            Token::AtSign => (UnaryOperator::PGAbs, Precedence::PgOther),
            _ => return case(parser).or_else(|| json_call(parser)),
        };
        parser.advance_token();
        Some(parser.parse_subexpr(self.prec_value(precedence)).map(|it| Expr::UnaryOp { op, expr: Box::new(it) }))
    }

    fn parse_infix(&self, parser: &mut Parser<'_>, left: &Expr, precedence: u8) -> Option<Result<Expr, ParserError>> {
        let op = match parser.peek_token_ref().token {
            Token::Sharp => Some(BinaryOperator::PGBitwiseXor),
            Token::ShiftLeft => Some(BinaryOperator::PGBitwiseShiftLeft),
            Token::ShiftRight => Some(BinaryOperator::PGBitwiseShiftRight),
            Token::Question => Some(BinaryOperator::Question),
            Token::QuestionPipe => Some(BinaryOperator::QuestionPipe),
            Token::QuestionAnd => Some(BinaryOperator::QuestionAnd),
            Token::CaretAt => Some(BinaryOperator::PGStartsWith),
            Token::Overlap => Some(BinaryOperator::PGOverlap),
            _ => None,
        };
        if let Some(op) = op {
            parser.advance_token();
            return Some(parser.parse_subexpr(precedence).map(|right| binary(left.clone(), op, right)));
        }
        distinct_from(parser, left, precedence)
            .or_else(|| is_json(parser, left))
            .or_else(|| between_symmetric(parser, left))
            .or_else(|| in_parentheses(parser, left))
            .or_else(|| quantified_set_operation(parser, left))
    }

    fn supports_table_versioning(&self) -> bool {
        true
    }

    fn allow_extract_custom(&self) -> bool {
        true
    }
}

fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) }
}

/// Parses a CASE that has an operand. A list after WHEN, which sqlparser refuses, is given as a tuple.
fn case(parser: &mut Parser<'_>) -> Option<Result<Expr, ParserError>> {
    let has_operand = !matches!(&parser.peek_nth_token_ref(1).token, Token::Word(it) if it.keyword == Keyword::WHEN);
    (has_operand && parser.parse_keyword(Keyword::CASE)).then(|| {
        let case_token = AttachedToken(parser.get_current_token().clone());
        let (operand, mut conditions) = (Some(Box::new(parser.parse_expr()?)), Vec::new());
        while conditions.is_empty() || parser.peek_keyword(Keyword::WHEN) {
            parser.expect_keyword_is(Keyword::WHEN)?;
            let mut values = parser.parse_comma_separated(Parser::parse_expr)?;
            let condition = if values.len() == 1 { values.remove(0) } else { Expr::Tuple(values) };
            parser.expect_keyword_is(Keyword::THEN)?;
            conditions.push(CaseWhen { condition, result: parser.parse_expr()? });
        }
        let else_result = parser.parse_keyword(Keyword::ELSE).then(|| parser.parse_expr().map(Box::new)).transpose()?;
        let end_token = AttachedToken(parser.expect_keyword(Keyword::END)?);
        Ok(Expr::Case { case_token, end_token, operand, conditions, else_result })
    })
}

/// Parses IS DISTINCT FROM. sqlparser would take all that follows for the operand, including any AND and OR.
fn distinct_from(parser: &mut Parser<'_>, left: &Expr, precedence: u8) -> Option<Result<Expr, ParserError>> {
    let is_negated = parser.parse_keywords(&[Keyword::IS, Keyword::NOT, Keyword::DISTINCT, Keyword::FROM]);
    let compare = if is_negated { Expr::IsNotDistinctFrom } else { Expr::IsDistinctFrom };
    (is_negated || parser.parse_keywords(&[Keyword::IS, Keyword::DISTINCT, Keyword::FROM]))
        .then(|| Ok(compare(Box::new(left.clone()), Box::new(parser.parse_subexpr(precedence)?))))
}

/// Parses BETWEEN SYMMETRIC, as BETWEEN with the bounds in either order.
fn between_symmetric(parser: &mut Parser<'_>, value: &Expr) -> Option<Result<Expr, ParserError>> {
    let is_negated = parser.parse_keywords(&[Keyword::NOT, Keyword::BETWEEN, Keyword::SYMMETRIC]);
    (is_negated || parser.parse_keywords(&[Keyword::BETWEEN, Keyword::SYMMETRIC])).then(|| {
        let one_way = parser.parse_between(value.clone(), is_negated)?;
        let mut other_way = one_way.clone();
        if let Expr::Between { low, high, .. } = &mut other_way {
            std::mem::swap(low, high);
        }
        let op = if is_negated { BinaryOperator::And } else { BinaryOperator::Or };
        Ok(Expr::Nested(Box::new(binary(one_way, op, other_way))))
    })
}

/// Whether two opening parentheses follow the next `skipped` tokens.
fn opens_twice(parser: &Parser<'_>, skipped: usize) -> bool {
    (skipped..skipped + 2).all(|place| parser.peek_nth_token_ref(place).token == Token::LParen)
}

fn query_in_parentheses(parser: &mut Parser<'_>) -> Result<Box<Query>, ParserError> {
    parser.expect_token(&Token::LParen)?;
    let query = parser.parse_query()?;
    parser.expect_token(&Token::RParen).map(|_| query)
}

/// Parses `IN ((SELECT …), 2)`, which sqlparser would take for a subquery, stopping at the comma.
fn in_parentheses(parser: &mut Parser<'_>, value: &Expr) -> Option<Result<Expr, ParserError>> {
    let negated = opens_twice(parser, 2) && parser.parse_keywords(&[Keyword::NOT, Keyword::IN]);
    (negated || opens_twice(parser, 1) && parser.parse_keyword(Keyword::IN)).then(|| {
        let expr = Box::new(value.clone());
        if let Some(subquery) = parser.maybe_parse(query_in_parentheses)? {
            return Ok(Expr::InSubquery { expr, subquery, negated });
        }
        parser.expect_token(&Token::LParen)?;
        let list = parser.parse_comma_separated(Parser::parse_expr)?;
        parser.expect_token(&Token::RParen).map(|_| Expr::InList { expr, list, negated })
    })
}

/// Parses `> ALL ((SELECT …) UNION …)`, which sqlparser would take for an array, stopping at UNION.
fn quantified_set_operation(parser: &mut Parser<'_>, value: &Expr) -> Option<Result<Expr, ParserError>> {
    let compare_op = match parser.peek_token_ref().token {
        _ if !opens_twice(parser, 2) => return None,
        Token::Eq => BinaryOperator::Eq,
        Token::Neq => BinaryOperator::NotEq,
        Token::Lt => BinaryOperator::Lt,
        Token::LtEq => BinaryOperator::LtEq,
        Token::Gt => BinaryOperator::Gt,
        Token::GtEq => BinaryOperator::GtEq,
        _ => return None,
    };
    let quantified = parser.maybe_parse(|parser| {
        parser.advance_token();
        let word = parser.expect_one_of_keywords(&[Keyword::ALL, Keyword::ANY, Keyword::SOME])?;
        let (right, left) = (Box::new(Expr::Subquery(query_in_parentheses(parser)?)), Box::new(value.clone()));
        let compare_op = compare_op.clone();
        Ok(match word {
            Keyword::ALL => Expr::AllOp { left, compare_op, right },
            _ => Expr::AnyOp { left, compare_op, right, is_some: word == Keyword::SOME },
        })
    });
    quantified.transpose()
}
