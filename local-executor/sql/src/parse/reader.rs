//! A cursor over one statement's tokens, with errors that point at their position.

use std::collections::BTreeMap;

use datafusion::sql::sqlparser::ast::{DollarQuotedString, visit_relations};
use datafusion::sql::sqlparser::dialect::{Dialect, Precedence};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan};
use hopgate_types::{OptionMap, PartialName, Result, SqlError, SqlState};

use super::catalog::{self, CatalogQuery};
use super::dialect::ParserDialect;
use super::folded;
use super::hints::Hints;
use super::normalize::Spelling;
use super::statement::{Query, Statement};
use super::tokens::{HintText, OffsetCursor, StatementTokens, syntax_error};

pub(super) struct StatementReader<'a> {
    sql: &'a str,
    end: usize,
    parser: Parser<'static>,
    hints: Vec<HintText>,
    /// The tables that have been named and that a hint follows, each with the place of its name's last part.
    hinted_tables: Vec<(PartialName, Location)>,
    /// What the syntax read so far says about the dialect.
    pub(super) spelling: Spelling,
    /// A copy of the tokens, if some of them mention Postgres's catalogs.
    catalog_tokens: Option<Vec<TokenWithSpan>>,
}

impl<'a> StatementReader<'a> {
    pub(super) fn new(sql: &'a str, piece: StatementTokens) -> Self {
        Self {
            sql,
            end: piece.range.end,
            catalog_tokens: catalog::is_mentioned(&piece.tokens).then(|| piece.tokens.clone()),
            parser: Parser::new(&ParserDialect).with_tokens_with_locations(piece.tokens),
            hints: piece.hints,
            hinted_tables: Vec::new(),
            spelling: Spelling { is_flinks: piece.has_backticks, ..Spelling::default() },
        }
    }

    /// Runs one of sqlparser's parse functions, and translates its error.
    pub(super) fn with<T>(&mut self, read: impl FnOnce(&mut Parser<'static>) -> Result<T, ParserError>) -> Result<T> {
        read(&mut self.parser).map_err(|error| match error {
            ParserError::RecursionLimitExceeded => {
                SqlState::ProgramLimitExceeded.error("the statement is nested too deeply")
            }
            ParserError::ParserError(text) | ParserError::TokenizerError(text) => {
                // sqlparser gives the place only as the end of its message.
                let (message, place) = text.rsplit_once(" at Line: ").unwrap_or((&text, ""));
                let location = place
                    .split_once(", Column: ")
                    .and_then(|(line, column)| Some(Location::new(line.parse().ok()?, column.parse().ok()?)));
                let message = message
                    .replace("Expected:", "expected")
                    .replace(", found: EOF", " at the end")
                    .replace("found:", "found");
                syntax_error(
                    self.sql,
                    location.map_or(self.end, |it| self.offset_of(it)),
                    format!("syntax error: {message}"),
                )
            }
        })
    }

    fn offset_of(&self, location: Location) -> usize {
        if location.line == 0 { self.end } else { OffsetCursor::new(self.sql).offset_of(location) }
    }

    pub(super) fn expected(&self, what: &str) -> SqlError {
        let next = self.parser.peek_token_ref();
        let found = if next.token == Token::EOF { " at the end".into() } else { format!(", found {}", next.token) };
        syntax_error(self.sql, self.offset_of(next.span.start), format!("syntax error: expected {what}{found}"))
    }

    pub(super) fn peek(&self, ahead: usize) -> &Token {
        &self.parser.peek_nth_token_ref(ahead).token
    }

    pub(super) fn next(&mut self) -> Token {
        self.parser.next_token().token
    }

    /// Whether these unquoted words, given with spaces between them, come next.
    pub(super) fn at(&self, words: &str) -> bool {
        self.has_at(0, words)
    }

    pub(super) fn has_at(&self, ahead: usize, words: &str) -> bool {
        (ahead..).zip(words.split(' ')).all(|(ahead, wanted)| {
            matches!(self.peek(ahead), Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(wanted))
        })
    }

    pub(super) fn eat(&mut self, words: &str) -> bool {
        let there = self.at(words);
        if there {
            words.split(' ').for_each(|_| self.parser.advance_token());
        }
        there
    }

    pub(super) fn eat_any(&mut self, choices: &[&str]) -> bool {
        choices.iter().any(|words| self.eat(words))
    }

    pub(super) fn expect(&mut self, words: &str) -> Result<()> {
        if self.eat(words) { Ok(()) } else { Err(self.expected(words)) }
    }

    pub(super) fn eat_token(&mut self, token: &Token) -> bool {
        self.parser.consume_token(token)
    }

    pub(super) fn expect_token(&mut self, token: &Token) -> Result<()> {
        if self.eat_token(token) { Ok(()) } else { Err(self.expected(&token.to_string())) }
    }

    pub(super) fn finish(&self) -> Result<()> {
        if *self.peek(0) == Token::EOF { Ok(()) } else { Err(self.expected("the end of the statement")) }
    }

    /// Fails, naming the clause, if one of these known but unsupported clauses comes next.
    pub(super) fn refuse(&self, prefix: &str, choices: &[&str]) -> Result<()> {
        match choices.iter().find(|words| self.at(words)) {
            Some(words) => Err(SqlError::unsupported(format!("{prefix}{words}"))),
            None => Ok(()),
        }
    }

    pub(super) fn identifier(&mut self) -> Result<String> {
        if !matches!(self.peek(0), Token::Word(word) if !word.value.is_empty()) {
            return Err(self.expected("a name"));
        }
        let name = folded(&self.with(Parser::parse_identifier)?);
        if name.len() > 255 || name.contains(char::is_control) {
            return Err(SqlState::SyntaxError.error("a name has at most 255 bytes, and no control characters"));
        }
        Ok(name)
    }

    /// Reads a name. Of three parts, the first is the database, which is only a label.
    pub(super) fn name(&mut self) -> Result<PartialName> {
        let mut name = PartialName { schema: None, name: self.identifier()? };
        for _ in 0..2 {
            if self.eat_token(&Token::Period) {
                name = PartialName { schema: Some(name.name), name: self.identifier()? };
            }
        }
        Ok(name)
    }

    /// Reads the name of a table that is written, and gives the options of a hint that follows it.
    pub(super) fn hinted_name(&mut self) -> Result<(PartialName, OptionMap)> {
        let table = (self.name()?, self.parser.get_current_token().span.start);
        let own: Vec<_> = self.hints.iter().filter(|it| it.follows == table.1).cloned().collect();
        let options = Hints::read(&own, std::slice::from_ref(&table))?.tables.pop().map(|it| it.options);
        self.hinted_tables.push(table.clone());
        Ok((table.0, options.unwrap_or_default()))
    }

    /// Reads `(a, b)`, if that comes next and is no query.
    pub(super) fn column_list(&mut self) -> Result<Vec<String>> {
        let is_list = *self.peek(0) == Token::LParen
            && matches!(self.peek(1), Token::Word(_))
            && matches!(self.peek(2), Token::Comma | Token::RParen);
        if is_list { self.in_parentheses(Self::identifier) } else { Ok(Vec::new()) }
    }

    /// Reads `[AS] alias`, unless one of the clauses that begin with `others` comes next.
    pub(super) fn alias(&mut self, others: &[&str]) -> Result<Option<String>> {
        let has_alias =
            self.eat("AS") || matches!(self.peek(0), Token::Word(_)) && !others.iter().any(|it| self.at(it));
        has_alias.then(|| self.identifier()).transpose()
    }

    /// Skips what is in parentheses, if they come next.
    pub(super) fn skip_parentheses(&mut self) -> Result<()> {
        let mut depth = usize::from(self.eat_token(&Token::LParen));
        while depth > 0 {
            match self.next() {
                Token::LParen => depth += 1,
                Token::RParen => depth -= 1,
                Token::EOF => return Err(self.expected(")")),
                _ => {}
            }
        }
        Ok(())
    }

    /// The index of the first of these words that stands outside all parentheses, among the tokens to come.
    pub(super) fn first_outside(&self, words: &[&str]) -> Option<usize> {
        let mut depth = 0;
        for token in (self.parser.index()..).map(|place| &self.parser.token_at(place).token) {
            match token {
                Token::LParen => depth += 1,
                Token::RParen => depth -= 1,
                Token::EOF => break,
                Token::Word(word)
                    if depth == 0
                        && word.quote_style.is_none()
                        && let Some(found) = words.iter().position(|it| word.value.eq_ignore_ascii_case(it)) =>
                {
                    return Some(found);
                }
                _ => {}
            }
        }
        None
    }

    pub(super) fn string(&mut self) -> Result<String> {
        match self.peek(0).clone() {
            Token::SingleQuotedString(text)
            | Token::EscapedStringLiteral(text)
            | Token::DollarQuotedString(DollarQuotedString { value: text, .. }) => {
                self.next();
                Ok(text)
            }
            _ => Err(self.expected("text in single quotes")),
        }
    }

    pub(super) fn integer(&mut self) -> Result<i64> {
        let sign = if self.eat_token(&Token::Minus) { -1 } else { 1 };
        match self.peek(0) {
            Token::Number(digits, _) if let Ok(number) = digits.parse::<i64>() => {
                self.next();
                Ok(sign * number)
            }
            _ => Err(self.expected("a whole number")),
        }
    }

    pub(super) fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat_token(&Token::Comma) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub(super) fn in_parentheses<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.expect_token(&Token::LParen)?;
        let items = self.list(item)?;
        self.expect_token(&Token::RParen)?;
        Ok(items)
    }

    /// Reads `('key' = 'value', …)`.
    pub(super) fn options(&mut self) -> Result<BTreeMap<String, String>> {
        let mut options = BTreeMap::new();
        self.in_parentheses(|reader| {
            let key = reader.string()?;
            reader.expect_token(&Token::Eq)?;
            match options.insert(key.clone(), reader.string()?) {
                Some(_) => Err(SqlState::InvalidParameterValue.error(format!("option \"{key}\" is given twice"))),
                None => Ok(()),
            }
        })?;
        Ok(options)
    }

    pub(super) fn query(&mut self) -> Result<Query> {
        let query = self.with(Parser::parse_query)?;
        self.adopt(query)
    }

    /// Reads a query. One that may be about the catalogs is parsed in Postgres's dialect as well.
    pub(super) fn rows(&mut self) -> Result<Statement> {
        let start = self.parser.index();
        let postgres = self.catalog_tokens.take().and_then(|tokens| catalog::read(tokens.get(start..)?));
        let own = self.query();
        let Some((ast, end)) = postgres.map(|(ast, length)| (ast, start + length)) else {
            return own.map(Statement::Query);
        };
        let own = own.and_then(|query| {
            if self.parser.index() < end && *self.peek(0) != Token::EOF {
                Err(self.expected("the end of the query"))
            } else {
                Ok(query)
            }
        });
        while self.parser.index() < end {
            self.parser.next_token_no_skip();
        }
        Ok(Statement::Catalog(CatalogQuery { ast, otherwise: own }))
    }

    pub(super) fn adopt(&mut self, query: Box<datafusion::sql::sqlparser::ast::Query>) -> Result<Query> {
        if !self.hints.is_empty() {
            let _ = visit_relations(&query, |name| {
                let mut parts = name.0.iter().rev().filter_map(|it| it.as_ident());
                if let Some(last) =
                    parts.next().filter(|last| self.hints.iter().any(|it| it.follows == last.span.start))
                {
                    self.hinted_tables
                        .push((PartialName { name: folded(last), schema: parts.next().map(folded) }, last.span.start));
                }
                std::ops::ControlFlow::<()>::Continue(())
            });
        }
        Query::new(query, Hints::read(&self.hints, &self.hinted_tables)?, self.spelling)
            .inspect(|query| self.spelling = query.spelling)
    }

    /// Like [`Self::eat`], for words that only Flink's grammar has.
    pub(super) fn eat_flinks(&mut self, words: &str) -> bool {
        let there = self.eat(words);
        self.spelling.is_flinks |= there;
        there
    }

    /// Reads an expression, and returns the text that the catalog stores for it.
    pub(super) fn expression_text(&mut self) -> Result<String> {
        self.expression_above(0)
    }

    /// Like [`Self::expression_text`], but stops at an operator that binds no more tightly than `precedence`.
    pub(super) fn expression_before(&mut self, precedence: Precedence) -> Result<String> {
        self.expression_above(ParserDialect.prec_value(precedence))
    }

    fn expression_above(&mut self, precedence: u8) -> Result<String> {
        let mut expr = self.with(|parser| parser.parse_subexpr(precedence))?;
        let text = expr.to_string();
        self.spelling = self.spelling | super::normalize::normalize(&mut expr)?;
        Ok(text)
    }

    /// Reads a query, and gives it with its text as it was written.
    pub(super) fn query_with_text(&mut self) -> Result<(Query, String)> {
        let text = self.rest();
        self.query().map(|query| (query, text[..text.len() - self.rest().len()].trim_end().into()))
    }

    pub(super) fn rest(&self) -> &'a str {
        &self.sql[self.offset_of(self.parser.peek_token_ref().span.start)..self.end]
    }
}
