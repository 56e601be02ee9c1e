//! Splits text into statements, and rewrites the tokens that sqlparser cannot read.
//!
//!     HOP(TABLE bili.t, …)            =>  HOP((SELECT * FROM bili.t), …)
//!     TABLE t PARTITION BY k          =>  (SELECT * FROM t DISTRIBUTE BY k)
//!     `Name`                          =>  "name"
//!     TIMESTAMP_LTZ(3)                =>  TIMESTAMPTZ(3)
//!     TIMESTAMP WITH LOCAL TIME ZONE  =>  TIMESTAMP WITH TIME ZONE
//!     ROW<a ARRAY<INT>>               =>  STRUCT<a ARRAY<INT> >
//!     TRIM(BOTH FROM s)               =>  TRIM(BOTH ' ' FROM s)
//!     k ISNULL                        =>  k IS NULL
//!     AS MATERIALIZED (…)             =>  AS (…)
//!     MAP[k, v]                       =>  make_map(k, v)
//!     FROM t SEQUENCE BY c            =>  FROM t; SEQUENCE BY c

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer, Whitespace, Word};
use hopgate_exec::make_room;
use hopgate_types::{Result, SqlError, SqlState, before_secrets, shown_option};

use super::dialect::ParserDialect;
use crate::plan::{DEEPEST_TYPE, too_deep};

/// The limit on SQL text, in bytes. Tokens and syntax trees take about a hundred times the memory of their text.
const LONGEST_TEXT: usize = 16 << 20;

#[derive(Debug, Clone)]
pub(super) struct HintText {
    /// What is between `/*+` and `*/`.
    pub(super) text: String,
    /// Where the token before it begins.
    pub(super) follows: Location,
}

/// The tokens of one statement.
#[derive(Debug, Default)]
pub(super) struct StatementTokens {
    pub(super) tokens: Vec<TokenWithSpan>,
    pub(super) hints: Vec<HintText>,
    pub(super) has_backticks: bool,
    /// The statement's byte range in the text.
    pub(super) range: std::ops::Range<usize>,
    /// The byte range of each secret, and the text that is shown in its place.
    secrets: Vec<(std::ops::Range<usize>, String)>,
}

impl StatementTokens {
    /// The statement's text, with the secrets masked.
    pub(super) fn shown(&self, sql: &str) -> std::sync::Arc<str> {
        let (mut shown, mut from) = (String::new(), self.range.start);
        for (place, stand_in) in &self.secrets {
            shown.extend([&sql[from..place.start], stand_in]);
            from = place.end;
        }
        (shown + &sql[from..self.range.end]).into()
    }
}

/// Turns the tokenizer's lines and columns into offsets, moving only forward.
pub(super) struct OffsetCursor<'a> {
    text: &'a str,
    offset: usize,
    at: (u64, u64),
}

impl<'a> OffsetCursor<'a> {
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

pub(super) fn split(sql: &str) -> Result<Vec<StatementTokens>> {
    if sql.len() > LONGEST_TEXT {
        return Err(SqlState::ProgramLimitExceeded
            .error("the statement is longer than 16 MB")
            .with_hint("Load rows with COPY, or in several statements."));
    }
    make_room(room_to_parse(sql))?;
    let tokens = Tokenizer::new(&ParserDialect, sql).tokenize_with_location().map_err(|error| {
        syntax_error(
            sql,
            OffsetCursor::new(sql).offset_of(error.location),
            format!("syntax error: {}", error.message.to_lowercase()),
        )
    })?;
    let is_split_number = |pair: &&[TokenWithSpan]| matches!((&pair[0].token, &pair[1].token), (Token::Number(..), Token::Word(it)) if it.value.starts_with('_'));
    if let Some(pair) = tokens.windows(2).find(is_split_number) {
        let offset = OffsetCursor::new(sql).offset_of(pair[1].span.start);
        return Err(syntax_error(sql, offset, "syntax error: a number cannot have an underscore"));
    }
    let tokens = super::type_tokens::in_angle_brackets(tokens);
    let mut cursor = OffsetCursor::new(sql);
    let mut pieces = Vec::new();
    for tokens in tokens.split(|token| token.token == Token::SemiColon) {
        let Some(first) = tokens.iter().find(|token| !matches!(token.token, Token::Whitespace(_))) else { continue };
        check_depth(tokens)?;
        // A table's hint may end the statement.
        let is_hint = |it: &TokenWithSpan| matches!(&it.token, Token::Whitespace(Whitespace::MultiLineComment(text)) if hint_in(text).is_some());
        let last = tokens.iter().rfind(|it| is_hint(it) || !matches!(it.token, Token::Whitespace(_))).unwrap_or(first);
        let own = &tokens[tokens.iter().position(|it| std::ptr::eq(it, first)).unwrap_or(0)..];
        let (start, secrets) = (cursor.offset_of(first.span.start), secrets(own, &mut cursor));
        let range = start..cursor.offset_of(last.span.end);
        pieces.push(StatementTokens { secrets, ..rewrite(tokens, range) });
    }
    Ok(pieces)
}

/// Statements with their secrets masked.
pub fn masked(sql: &str) -> String {
    match split(sql) {
        Ok(pieces) if pieces.iter().all(|it| it.secrets.is_empty()) => sql.into(),
        Ok(pieces) => pieces.iter().map(|it| it.shown(sql)).collect::<Vec<_>>().join(";\n"),
        Err(_) => before_secrets(sql).unwrap_or(sql).into(),
    }
}

/// Estimates the memory for the tokens and the syntax tree. Outside quotes, a token ends at each character that is no
/// letter or digit.
pub fn room_to_parse(sql: &str) -> usize {
    const TOKEN_BYTES: usize = 500;
    let outside = sql.split('\'').step_by(2).flat_map(str::bytes);
    4 * sql.len() + TOKEN_BYTES * outside.filter(|it| it.is_ascii() && !it.is_ascii_alphanumeric()).count()
}

/// Finds `PASSWORD 'secret'` and `'key' = 'secret'`.
fn secrets(tokens: &[TokenWithSpan], cursor: &mut OffsetCursor<'_>) -> Vec<(std::ops::Range<usize>, String)> {
    fn text(token: &Token) -> Option<&str> {
        match token {
            Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) => Some(text),
            Token::DollarQuotedString(text) => Some(&text.value),
            _ => None,
        }
    }
    let (mut found, mut before) = (Vec::new(), [&Token::EOF; 2]);
    for TokenWithSpan { token, span } in tokens {
        match token {
            Token::Whitespace(Whitespace::MultiLineComment(text))
                if let Some(hint) = hint_in(text).filter(|it| before_secrets(it).is_some()) =>
            {
                // A comment within the hint is not searched in its turn.
                let hint = hint.split("/*").next().unwrap_or_default().trim();
                found.push((
                    cursor.offset_of(span.start)..cursor.offset_of(span.end),
                    format!("/*+ {} */", masked(hint)),
                ));
                continue;
            }
            Token::Whitespace(_) => continue,
            _ => {}
        }
        let key = match before {
            [_, Token::Word(word)] if word.keyword == Keyword::PASSWORD => Some("password"),
            [key, Token::Eq] => text(key),
            _ => None,
        };
        if let Some((key, value)) = key.zip(text(token))
            && let shown = shown_option(key, value)
            && shown != value
        {
            found.push((
                cursor.offset_of(span.start)..cursor.offset_of(span.end),
                format!("'{}'", shown.replace('\'', "''")),
            ));
        }
        before = [before[1], token];
    }
    found
}

fn keyword(token: Option<&TokenWithSpan>) -> Keyword {
    match token.map(|it| &it.token) {
        Some(Token::Word(word)) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

/// Whether a word is part of `AS [NOT] MATERIALIZED (`, which does not affect the result.
fn is_materialized(tokens: &[TokenWithSpan], index: usize, word: &Word) -> bool {
    let is_word = |it: &&TokenWithSpan| !matches!(it.token, Token::Whitespace(_));
    let is_own = |it: &&TokenWithSpan| matches!(keyword(Some(it)), Keyword::NOT | Keyword::MATERIALIZED);
    let mut later = tokens[index..].iter().filter(is_word).skip(usize::from(word.keyword == Keyword::NOT));
    keyword(later.next()) == Keyword::MATERIALIZED
        && later.next().is_some_and(|it| it.token == Token::LParen)
        && keyword(tokens[..index].iter().rev().filter(is_word).find(|it| !is_own(it))) == Keyword::AS
}

/// The text of a hint. Superset sends `/*+ OPTIONS` as `/* + OPTIONS`.
fn hint_in(comment: &str) -> Option<&str> {
    let is_known = |hint: &&str| {
        let name = hint.split('(').next().unwrap_or_default().trim();
        ["options", "lookup"].iter().any(|it| name.eq_ignore_ascii_case(it))
    };
    comment.strip_prefix('+').or_else(|| comment.trim_start().strip_prefix('+').filter(is_known))
}

fn rewrite(tokens: &[TokenWithSpan], range: std::ops::Range<usize>) -> StatementTokens {
    let mut piece = StatementTokens { range, ..StatementTokens::default() };
    // Within a TABLE argument, how many parentheses are open.
    let mut in_table_argument = None;
    // How many types are open, and for each open bracket whether it is a MAP's.
    let (mut angles, mut brackets) = (0, Vec::new());
    let (mut previous, mut follows) = (Token::EOF, Location::empty());
    let significant = |from: usize| tokens[from..].iter().find(|token| !matches!(token.token, Token::Whitespace(_)));
    for (index, TokenWithSpan { token, span }) in tokens.iter().enumerate() {
        let mut push = |token| piece.tokens.push(TokenWithSpan::new(token, *span));
        let after = |wanted: Keyword| matches!(&previous, Token::Word(word) if word.keyword == wanted);
        let before = |wanted: Token| significant(index + 1).is_some_and(|next| next.token == wanted);
        let is_in_trim = || {
            keyword(tokens[..index].iter().rev().filter(|it| !matches!(it.token, Token::Whitespace(_))).nth(2))
                == Keyword::TRIM
        };
        match token {
            Token::Whitespace(Whitespace::MultiLineComment(text)) if let Some(hint) = hint_in(text) => {
                piece.hints.push(HintText { text: hint.to_owned(), follows });
                if after(Keyword::SELECT) {
                    push(Token::Whitespace(Whitespace::MultiLineComment(format!("+{hint}"))));
                }
                continue;
            }
            Token::Whitespace(_) => {
                push(Token::Whitespace(Whitespace::Space));
                continue;
            }
            Token::Word(word) if word.quote_style == Some('`') => {
                piece.has_backticks = true;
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
                in_table_argument = Some(0);
            }
            Token::Word(word)
                if word.keyword == Keyword::FROM
                    && is_in_trim()
                    && [Keyword::BOTH, Keyword::LEADING, Keyword::TRAILING].into_iter().any(after) =>
            {
                [Token::SingleQuotedString(" ".into()), token.clone()].into_iter().for_each(push)
            }
            Token::Word(word) if word.keyword == Keyword::PARTITION && in_table_argument == Some(0) => {
                push(Token::make_keyword("DISTRIBUTE"))
            }
            Token::Word(word)
                if word.keyword == Keyword::SEQUENCE && keyword(significant(index + 1)) == Keyword::BY =>
            {
                [Token::SemiColon, token.clone()].into_iter().for_each(push)
            }
            Token::Word(word) if is_materialized(tokens, index, word) => {}
            Token::Word(word)
                if word.quote_style.is_none()
                    && !after(Keyword::AS)
                    && !matches!(previous, Token::Period | Token::Comma | Token::LParen)
                    && !after(Keyword::SELECT)
                    && !before(Token::LParen)
                    && let Some(negated) =
                        ["isnull", "notnull"].iter().position(|it| word.value.eq_ignore_ascii_case(it)) =>
            {
                let words = [&["IS", "NULL"][..], &["IS", "NOT", "NULL"]][negated];
                words.iter().copied().map(Token::make_keyword).for_each(push)
            }
            Token::Word(word) if word.keyword == Keyword::ROW && before(Token::Lt) => {
                push(Token::make_keyword("STRUCT"))
            }
            Token::Lt if [Keyword::ARRAY, Keyword::MAP, Keyword::ROW].into_iter().any(after) => {
                angles += 1;
                push(Token::Lt);
            }
            Token::Gt | Token::ShiftRight if angles > 0 => {
                let closed = if *token == Token::Gt { 1 } else { 2 };
                angles -= closed.min(angles);
                (0..closed).for_each(|_| push(Token::Gt));
            }
            Token::Word(word) if word.keyword == Keyword::MAP && before(Token::LBracket) => {
                push(Token::make_word("make_map", None))
            }
            Token::Placeholder(text)
                if text == "?"
                    && significant(index + 1).is_some()
                    && matches!(
                        previous,
                        Token::Word(_) | Token::RParen | Token::RBracket | Token::SingleQuotedString(_)
                    ) =>
            {
                push(match tokens.get(index + 1).map(|it| &it.token) {
                    Some(Token::Pipe) => Token::QuestionPipe,
                    Some(Token::Ampersand) => Token::QuestionAnd,
                    _ => Token::Question,
                })
            }
            Token::Pipe | Token::Ampersand if matches!(&previous, Token::Placeholder(it) if it == "?") => {}
            Token::LBracket => {
                brackets.push(after(Keyword::MAP));
                push(if after(Keyword::MAP) { Token::LParen } else { Token::LBracket });
            }
            Token::RBracket => push(if brackets.pop() == Some(true) { Token::RParen } else { Token::RBracket }),
            Token::Comma | Token::RParen if in_table_argument == Some(0) => {
                [Token::RParen, token.clone()].into_iter().for_each(push);
                in_table_argument = None;
            }
            Token::LParen | Token::RParen if let Some(open) = &mut in_table_argument => {
                *open += if *token == Token::LParen { 1 } else { -1 };
                push(token.clone());
            }
            _ => push(token.clone()),
        }
        (previous, follows) = (token.clone(), span.start);
    }
    piece
}

/// sqlparser limits nesting, but not chains such as `1 + 1 + …`, whose trees are as deep as they are long.
fn check_depth(tokens: &[TokenWithSpan]) -> Result<()> {
    const MOST_CHAINED: usize = 8000;
    const MOST_INPUTS: usize = 1000;
    let (mut outer, mut chained, mut inputs, mut types) = (Vec::new(), 0, 0, 0_usize);
    let mut previous = None;
    for token in tokens.iter().filter(|token| !matches!(token.token, Token::Whitespace(_))) {
        types = match (keyword(previous), &token.token) {
            (Keyword::ARRAY | Keyword::MAP | Keyword::ROW | Keyword::STRUCT, Token::Lt) => types + 1,
            (_, Token::Gt) => types.saturating_sub(1),
            (_, Token::ShiftRight) => types.saturating_sub(2),
            _ => types,
        };
        if types > DEEPEST_TYPE {
            return Err(too_deep());
        }
        previous = Some(token);
        match &token.token {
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
