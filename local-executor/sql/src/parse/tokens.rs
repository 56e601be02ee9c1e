//! Splits text into statements, and rewrites the tokens that sqlparser cannot read.
//!
//!     HOP(TABLE bili.t, …)            =>  HOP((SELECT * FROM bili.t), …)
//!     `Name`                          =>  "name"
//!     TIMESTAMP_LTZ(3)                =>  TIMESTAMPTZ(3)
//!     TIMESTAMP WITH LOCAL TIME ZONE  =>  TIMESTAMP WITH TIME ZONE

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer, Whitespace};

use super::dialect::Hopgate;
use crate::{Result, SqlError, SqlState};

/// One statement's share of the text.
#[derive(Debug, Default)]
pub(super) struct Piece {
    pub(super) tokens: Vec<TokenWithSpan>,
    /// What stands between `/*+` and `*/`, wherever in the statement.
    pub(super) hints: Vec<String>,
    /// Where it lies in the text, in bytes.
    pub(super) range: std::ops::Range<usize>,
}

/// Turns the tokenizer's lines and columns into offsets, moving only forward.
pub(super) struct Cursor<'a> {
    text: &'a str,
    offset: usize,
    at: (u64, u64),
}

impl<'a> Cursor<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { text, offset: 0, at: (1, 1) }
    }

    pub(super) fn offset_of(&mut self, location: Location) -> usize {
        for c in self.text[self.offset..].chars() {
            if self.at >= (location.line, location.column) {
                break;
            }
            self.offset += c.len_utf8();
            self.at = if c == '\n' { (self.at.0 + 1, 1) } else { (self.at.0, self.at.1 + 1) };
        }
        self.offset
    }
}

pub(super) fn syntax_error(sql: &str, offset: usize, message: impl Into<String>) -> SqlError {
    SqlError { position: u32::try_from(sql[..offset].chars().count() + 1).ok(), ..SqlState::SyntaxError.error(message) }
}

pub(super) fn split(sql: &str) -> Result<Vec<Piece>> {
    let tokens = Tokenizer::new(&Hopgate, sql).tokenize_with_location().map_err(|error| {
        syntax_error(
            sql,
            Cursor::new(sql).offset_of(error.location),
            format!("syntax error: {}", error.message.to_lowercase()),
        )
    })?;
    let mut cursor = Cursor::new(sql);
    let mut pieces = Vec::new();
    for tokens in tokens.split(|token| token.token == Token::SemiColon) {
        let mut words = tokens.iter().filter(|token| !matches!(token.token, Token::Whitespace(_)));
        let Some(first) = words.next() else { continue };
        let range = cursor.offset_of(first.span.start)..cursor.offset_of(words.next_back().unwrap_or(first).span.end);
        check_depth(tokens)?;
        pieces.push(rewrite(tokens, range));
    }
    Ok(pieces)
}

fn keyword(token: Option<&TokenWithSpan>) -> Keyword {
    match token.map(|it| &it.token) {
        Some(Token::Word(word)) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

fn rewrite(tokens: &[TokenWithSpan], range: std::ops::Range<usize>) -> Piece {
    let mut piece = Piece { range, ..Piece::default() };
    let mut in_table_argument = false;
    let mut previous = Token::EOF;
    let significant = |from: usize| tokens[from..].iter().find(|token| !matches!(token.token, Token::Whitespace(_)));
    for (index, TokenWithSpan { token, span }) in tokens.iter().enumerate() {
        let mut push = |token| piece.tokens.push(TokenWithSpan::new(token, *span));
        let after = |wanted: Keyword| matches!(&previous, Token::Word(word) if word.keyword == wanted);
        match token {
            Token::Whitespace(Whitespace::MultiLineComment(text)) if text.starts_with('+') => {
                piece.hints.push(text[1..].to_owned());
                if after(Keyword::SELECT) {
                    push(token.clone());
                }
                continue;
            }
            Token::Whitespace(_) => {
                push(Token::Whitespace(Whitespace::Space));
                continue;
            }
            Token::Word(word) if word.quote_style == Some('`') => {
                push(Token::make_word(&word.value.to_ascii_lowercase(), Some('"')))
            }
            Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("timestamp_ltz") => {
                push(Token::make_keyword("TIMESTAMPTZ"));
            }
            Token::Word(word)
                if word.keyword == Keyword::LOCAL
                    && after(Keyword::WITH)
                    && keyword(significant(index + 1)) == Keyword::TIME => {}
            Token::Word(word)
                if word.keyword == Keyword::TABLE
                    && matches!(previous, Token::LParen | Token::RArrow)
                    && matches!(significant(index + 1).map(|it| &it.token), Some(Token::Word(_))) =>
            {
                [Token::LParen, Token::make_keyword("SELECT"), Token::Mul, Token::make_keyword("FROM")]
                    .into_iter()
                    .for_each(push);
                in_table_argument = true;
            }
            Token::Comma | Token::RParen if in_table_argument => {
                [Token::RParen, token.clone()].into_iter().for_each(push);
                in_table_argument = false;
            }
            _ => push(token.clone()),
        }
        previous = token.clone();
    }
    piece
}

/// sqlparser limits nesting, but not chains such as `1 + 1 + …`, whose trees are as deep as they are long.
fn check_depth(tokens: &[TokenWithSpan]) -> Result<()> {
    const MOST_CHAINED: usize = 8000;
    const MOST_INPUTS: usize = 1000;
    let (mut outer, mut chained, mut inputs) = (Vec::new(), 0, 0);
    for token in tokens {
        match &token.token {
            Token::Whitespace(_) => {}
            Token::LParen | Token::LBracket => outer.push(chained),
            Token::RParen | Token::RBracket => chained = outer.pop().unwrap_or(0) + 1,
            Token::Comma => chained = outer.last().copied().unwrap_or(0),
            _ => chained += 1,
        }
        let joins = [Keyword::UNION, Keyword::EXCEPT, Keyword::INTERSECT, Keyword::JOIN];
        inputs += usize::from(joins.contains(&keyword(Some(token))));
        if chained > MOST_CHAINED || inputs > MOST_INPUTS {
            return Err(SqlState::ProgramLimitExceeded
                .error("the statement is too complex")
                .with_detail(format!(
                    "An expression may have {MOST_CHAINED} tokens, and a statement {MOST_INPUTS} joins and unions."
                ))
                .with_hint("Use IN (…) for a long chain of OR, and VALUES for a long chain of UNION."));
        }
    }
    Ok(())
}
