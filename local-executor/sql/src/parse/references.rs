//! Rewrites the references to a table in stored SQL, so that it means the same once the table has changed.
//!
//!     RENAME TO u          SELECT t.a FROM t   =>   SELECT t.a FROM public.u AS t
//!     RENAME a TO x        SELECT a FROM t     =>   SELECT a FROM t AS t(a)
//!
//! All other text stays as its author wrote it.

use std::ops::{ControlFlow, Range};

use datafusion::sql::sqlparser::ast::{self, TableFactor, Visit, Visitor};
use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan};
use hopgate_types::{Name, PartialName, Result, SqlError, quote};

use super::statement::{Parsed, Query, Statement};
use super::tokens::{OffsetCursor, split};
use super::{folded, parse};

pub enum ReferenceChange<'a> {
    /// The table gets this name.
    Table(&'a Name),
    /// The last of these first columns gets another name.
    RenamedColumn(&'a [String]),
    /// The column with this index is dropped.
    DroppedColumn(usize),
}

/// Rewrites a query or a job's INSERT. `is_meant` tells the names that stand for the table.
pub fn rewrite_references(
    sql: &str,
    is_meant: impl Fn(&PartialName) -> bool,
    change: &ReferenceChange<'_>,
) -> Result<String> {
    let query: Query = match parse(sql)?.pop() {
        Some(Parsed { statement: Statement::Query(query), .. }) => query,
        Some(Parsed { statement: Statement::Catalog(query), .. }) => query.otherwise?,
        Some(Parsed { statement: Statement::Write(write), .. }) => write.rows,
        _ => return Err(SqlError::internal("stored SQL has no query")),
    };
    let mut finder = ReferenceFinder::default();
    let _ = query.ast.visit(&mut finder);
    let mut tokens: Vec<_> = split(sql)?.into_iter().flat_map(|it| it.tokens).collect();
    tokens.retain(|it| !matches!(it.token, Token::Whitespace(_)));
    finder.found.extend(inserted_table(&tokens).filter(|_| matches!(change, ReferenceChange::Table(_))));
    finder.found.sort_by_key(|it| it.parts.first().map(|it| it.span.start));
    finder.found.dedup_by_key(|it| it.parts.first().map(|it| it.span.start));
    let mut edits = Vec::new();
    for reference in finder.found.iter().filter(|it| is_meant(&it.name())) {
        edits.extend(reference.edits(change, &tokens)?);
    }
    edits.sort_by_key(|(place, _)| (place.start, place.end));
    let (mut rewritten, mut copied, mut cursor) = (String::new(), 0, OffsetCursor::new(sql));
    for (place, text) in edits {
        rewritten.extend([&sql[copied..cursor.offset_of(place.start)], &text]);
        copied = cursor.offset_of(place.end);
    }
    Ok(rewritten + &sql[copied..])
}

/// The table after the INTO of a job's statement.
fn inserted_table(tokens: &[TokenWithSpan]) -> Option<TableReference> {
    let is_into = |it: &TokenWithSpan| matches!(&it.token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("into"));
    let mut parts = Vec::new();
    for pair in tokens[tokens.iter().take(3).position(is_into)? + 1..].chunks(2) {
        let Token::Word(word) = &pair[0].token else { break };
        parts.push(word.to_ident(pair[0].span));
        if pair.get(1).is_none_or(|it| it.token != Token::Period) {
            break;
        }
    }
    Some(TableReference { parts, alias: None, is_versioned: false, is_written: true })
}

struct TableReference {
    parts: Vec<ast::Ident>,
    alias: Option<ast::TableAlias>,
    /// Whether FOR SYSTEM_TIME follows the name.
    is_versioned: bool,
    is_written: bool,
}

impl TableReference {
    fn name(&self) -> PartialName {
        let mut parts = self.parts.iter().rev().map(folded);
        PartialName { name: parts.next().unwrap_or_default(), schema: parts.next() }
    }

    /// The places whose text is to be replaced, each with its new text.
    fn edits(&self, change: &ReferenceChange<'_>, tokens: &[TokenWithSpan]) -> Result<Vec<(Range<Location>, String)>> {
        let (Some(first), Some(last)) = (self.parts.first(), self.parts.last()) else { return Ok(Vec::new()) };
        let own = self.name().name;
        let mut columns: Vec<_> = self.alias.iter().flat_map(|it| &it.columns).map(|it| folded(&it.name)).collect();
        let (listed, mut edits) = (columns.len(), Vec::new());
        let needs_alias = match change {
            ReferenceChange::Table(new) => {
                edits.push((first.span.start..last.span.end, format!("{}.{}", quote(&new.schema), quote(&new.name))));
                let is_mention = |it: &TokenWithSpan| {
                    it.span != last.span
                        && matches!(&it.token, Token::Word(word) if folded(&word.to_ident(it.span)) == own)
                };
                self.alias.is_none() && !self.is_written && new.name != own && tokens.iter().any(is_mention)
            }
            ReferenceChange::RenamedColumn(names) => {
                columns.extend(names.iter().skip(listed).cloned());
                columns.len() > listed
            }
            ReferenceChange::DroppedColumn(place) => (*place < listed).then(|| columns.remove(*place)).is_some(),
        };
        if !needs_alias {
            return Ok(edits);
        }
        let columns: Vec<_> = columns.iter().map(|it| quote(it)).collect();
        let list = if columns.is_empty() { String::new() } else { format!("({})", columns.join(", ")) };
        edits.push(match &self.alias {
            Some(alias) => {
                let is_end = |it: &&TokenWithSpan| {
                    listed > 0 && it.token == Token::RParen && it.span.start >= alias.name.span.end
                };
                (alias.name.span.end..tokens.iter().find(is_end).map_or(alias.name.span.end, |it| it.span.end), list)
            }
            None if self.is_versioned => {
                return Err(SqlError::unsupported("FOR SYSTEM_TIME of a table that has no alias"));
            }
            None => (last.span.end..last.span.end, format!(" AS {}{list}", quote(&own))),
        });
        Ok(edits)
    }
}

#[derive(Default)]
struct ReferenceFinder {
    /// For each enclosing query, the names of its WITH queries, each with the place from which on it is known.
    scopes: Vec<Vec<(String, Location)>>,
    found: Vec<TableReference>,
}

impl Visitor for ReferenceFinder {
    type Break = ();

    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
        let named = query.with.iter().flat_map(|with| {
            with.cte_tables.iter().map(|it| {
                (
                    folded(&it.alias.name),
                    if with.recursive { it.alias.name.span.end } else { it.closing_paren_token.0.span.end },
                )
            })
        });
        self.scopes.push(named.collect());
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &ast::Query) -> ControlFlow<()> {
        self.scopes.pop();
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { name, alias, args: None, version, .. } = table {
            let parts: Vec<_> = name.0.iter().filter_map(|it| it.as_ident().cloned()).collect();
            let hides = |(name, from): &(String, Location)| matches!(&parts[..], [only] if folded(only) == *name && only.span.start >= *from);
            if !self.scopes.iter().flatten().any(hides) {
                self.found.push(TableReference {
                    parts,
                    alias: alias.clone(),
                    is_versioned: version.is_some(),
                    is_written: false,
                });
            }
        }
        ControlFlow::Continue(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(sql: &str, change: &ReferenceChange<'_>) -> String {
        rewrite_references(sql, |name| name.name == "t", change).unwrap()
    }

    #[test]
    fn a_renamed_table_keeps_the_name_that_qualifies_its_columns() {
        let new = Name::new("s", "U");
        for (sql, wanted) in [
            ("SELECT a FROM t -- of t", "SELECT a FROM s.\"U\" -- of t"),
            ("SELECT t.a, 'é t' FROM db.public.t", "SELECT t.a, 'é t' FROM s.\"U\" AS t"),
            ("SELECT x.a FROM t x", "SELECT x.a FROM s.\"U\" x"),
            ("WITH t AS (SELECT a FROM t) SELECT a FROM t", "WITH t AS (SELECT a FROM s.\"U\" AS t) SELECT a FROM t"),
            ("INSERT INTO t SELECT a FROM v", "INSERT INTO s.\"U\" SELECT a FROM v"),
        ] {
            assert_eq!(rewritten(sql, &ReferenceChange::Table(&new)), wanted);
        }
    }

    #[test]
    fn columns_keep_their_names_by_an_alias() {
        let names = ["a".to_owned(), "b".to_owned()];
        let renamed = ReferenceChange::RenamedColumn(&names);
        assert_eq!(rewritten("SELECT b FROM t", &renamed), "SELECT b FROM t AS t(a, b)");
        assert_eq!(rewritten("SELECT b FROM t x (p) WHERE p", &renamed), "SELECT b FROM t x(p, b) WHERE p");
        assert_eq!(rewritten("SELECT b FROM t x(a, b)", &ReferenceChange::DroppedColumn(0)), "SELECT b FROM t x(b)");
    }
}
