//! Recognizes the queries that tools send to Postgres's catalogs, and parses them in Postgres's dialect.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use hopgate_types::Result;

use super::statement::Query;

/// A query that was parsed two ways. Which parse is used depends on what its names resolve to.
#[derive(Debug, Clone)]
pub struct CatalogQuery {
    pub ast: Arc<ast::Query>,
    /// The same text, parsed as an ordinary query.
    pub otherwise: Result<Query>,
}

impl CatalogQuery {
    /// Whether the query has rows of its own and names no catalog table, though it may call a catalog function.
    pub fn is_ordinary(&self) -> bool {
        let has_rows = self.ast.with.is_some() || self.ast.body.as_select().is_none_or(|it| !it.from.is_empty());
        let search = ast::visit_relations(&*self.ast, |name| match name.to_string().to_lowercase() {
            name if name.contains("pg_") || name.contains("information_schema") => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        });
        has_rows && search.is_continue()
    }
}

pub(super) fn is_mentioned(tokens: &[TokenWithSpan]) -> bool {
    const STARTS: [&str; 3] = ["pg_", "to_reg", "current_s"];
    const ENDS: [&str; 3] = ["_privilege", "_description", "_ident"];
    const WORDS: [&str; 9] = [
        "information_schema",
        "current_role",
        "format_type",
        "quote_literal",
        "regclass",
        "regnamespace",
        "regtype",
        "set_config",
        "oid",
    ];
    tokens.array_windows().any(|[before, token]| {
        let Token::Word(word) = &token.token else { return false };
        let word = word.value.as_bytes();
        let is = |part: Option<&[u8]>, wanted: &str| part.is_some_and(|it| it.eq_ignore_ascii_case(wanted.as_bytes()));
        STARTS.iter().any(|start| is(word.get(..start.len()), start))
            || ENDS.iter().any(|end| is(word.get(word.len().saturating_sub(end.len())..), end))
            || before.token == Token::DoubleColon && is(Some(word), "name")
            || WORDS.iter().any(|whole| is(Some(word), whole))
    })
}

/// The query that the tokens begin with, and how many of them it takes.
pub(super) fn read(tokens: &[TokenWithSpan]) -> Option<(Arc<ast::Query>, usize)> {
    let mut parser = Parser::new(&PostgreSqlDialect {}).with_tokens_with_locations(tokens.into());
    let query = parser.parse_query().ok()?;
    matches!(parser.peek_token_ref().token, Token::EOF | Token::RParen).then(|| (query.into(), parser.index()))
}
