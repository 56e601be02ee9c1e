//! Reads MERGE and ON CONFLICT, each as one join and the clauses that act on its rows.
//!
//!     MERGE INTO t USING s ON c                          SELECT p, v FROM s LEFT JOIN t ON c
//!     WHEN MATCHED AND p THEN UPDATE SET a = v     =>    if matched and item 0, write item 1 to a

use std::ops::Range;

use datafusion::sql::sqlparser::ast::{self, Expr, Ident, SelectItem};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use hopgate_types::{Result, SqlError, SqlState, quote};

use super::build::select;
use super::reader::StatementReader;
use super::statement::{Query, Write, WriteKind};
use super::writes::{WRITE_TARGET, assignments, from_table, is_default, overriding, under};
use super::{Hints, read_whole};
use crate::Privilege;

/// The name under which ON CONFLICT reads the rows of its INSERT.
pub(crate) const PROPOSED_ROWS: &str = "\u{1}proposed";
/// The column of a planned MERGE that is false where a row is only deleted.
pub const WRITES_ROW: &str = "\u{1}writes";

/// The clauses of a MERGE. They refer to expressions by their indexes in the select list of its join.
#[derive(Debug, Clone)]
pub struct Merge {
    /// What the statement calls its table.
    pub alias: String,
    pub clauses: Vec<MergeClause>,
}

#[derive(Debug, Clone)]
pub struct MergeClause {
    pub is_matched: bool,
    pub condition: Option<usize>,
    pub action: MergeAction,
}

#[derive(Debug, Clone)]
pub enum MergeAction {
    /// UPDATE, or INSERT if the row is not matched. With no `columns`, the values are those of the first columns.
    Write {
        columns: Vec<String>,
        values: Range<usize>,
    },
    Delete,
    Nothing,
}

/// Adds expressions to a select list, and gives their indexes.
fn listed(items: &mut Vec<SelectItem>, values: impl IntoIterator<Item = Expr>) -> Range<usize> {
    let start = items.len();
    items.extend(values.into_iter().map(SelectItem::UnnamedExpr));
    start..items.len()
}

impl Merge {
    /// What the clauses need, besides SELECT.
    pub fn privileges(&self) -> impl Iterator<Item = Privilege> {
        self.clauses.iter().filter_map(|it| match it.action {
            MergeAction::Write { .. } => Some(if it.is_matched { Privilege::Update } else { Privilege::Insert }),
            MergeAction::Delete => Some(Privilege::Delete),
            MergeAction::Nothing => None,
        })
    }

    pub(super) fn gives_value(&self, join: &Query, column: &str, place: usize) -> bool {
        let items = join.ast.body.as_select().map_or(&[][..], |it| &it.projection);
        self.clauses.iter().any(|clause| {
            let MergeAction::Write { columns, values } = &clause.action else { return false };
            let place = if columns.is_empty() { Some(place) } else { columns.iter().position(|it| it == column) };
            matches!(place.and_then(|it| items[values.clone()].get(it)), Some(SelectItem::UnnamedExpr(it)) if !is_default(it))
        })
    }
}

/// Reads what follows MERGE INTO.
pub(super) fn read(reader: &mut StatementReader<'_>, with: Option<ast::With>) -> Result<Write> {
    reader.eat("ONLY");
    let table = reader.name()?;
    let alias = reader.alias(&["USING"])?.unwrap_or_else(|| table.name.clone());
    let mut from = reader.expect("USING").and_then(|()| reader.with(Parser::parse_table_and_joins))?;
    let on = ast::JoinConstraint::On(reader.expect("ON").and_then(|()| reader.with(Parser::parse_expr))?);
    let target = from_table(vec![Ident::with_quote('"', WRITE_TARGET)], &alias).remove(0).relation;
    from.joins.push(ast::Join { relation: target, global: false, join_operator: ast::JoinOperator::Left(on) });
    let (mut items, mut clauses, mut overrides_identity) = (Vec::new(), Vec::<MergeClause>::new(), false);
    while clauses.is_empty() || reader.at("WHEN") {
        let is_matched = reader.expect("WHEN").map(|()| !reader.eat("NOT"))?;
        reader.expect("MATCHED")?;
        reader.refuse("WHEN NOT MATCHED ", &["BY SOURCE"])?;
        if clauses.iter().any(|it| it.is_matched == is_matched && it.condition.is_none()) {
            return Err(
                SqlState::SyntaxError.error("a WHEN clause cannot be reached, since one before it has no condition")
            );
        }
        let condition = reader.eat("AND").then(|| reader.with(Parser::parse_expr)).transpose()?;
        let condition = condition.map(|it| listed(&mut items, [it]).start);
        reader.expect("THEN")?;
        let action = if reader.eat("DO NOTHING") {
            MergeAction::Nothing
        } else if is_matched && reader.eat("DELETE") {
            MergeAction::Delete
        } else if is_matched {
            let (columns, values) = reader.expect("UPDATE SET").and_then(|()| assignments(reader))?;
            MergeAction::Write { columns, values: listed(&mut items, values) }
        } else {
            let columns = reader.expect("INSERT").and_then(|()| reader.column_list())?;
            overrides_identity |= overriding(reader)?;
            let values = if reader.eat("DEFAULT VALUES") {
                Vec::new()
            } else {
                reader.expect("VALUES")?;
                reader.in_parentheses(|reader| reader.with(Parser::parse_expr))?
            };
            MergeAction::Write { columns, values: listed(&mut items, values) }
        };
        clauses.push(MergeClause { is_matched, condition, action });
    }
    reader.refuse("MERGE … ", &["RETURNING"])?;
    let rows = under(reader, with, select(items, vec![from], None)?)?;
    Ok(Write {
        merge: Some(Merge { alias, clauses }),
        overrides_identity,
        ..Write::new(WriteKind::Merge, table, Vec::new(), rows)
    })
}

/// ON CONFLICT, which becomes a MERGE once the table's key is known.
#[derive(Debug, Clone)]
pub struct OnConflict {
    /// The columns that the statement names as the key. None if it is empty.
    pub key: Vec<String>,
    pub constraint: Option<String>,
    /// The clause of DO UPDATE, if there is one.
    update: Merge,
    /// A query with no table, whose select list has the expressions of `update`.
    items: Query,
}

/// Reads what follows ON CONFLICT.
pub(super) fn on_conflict(
    reader: &mut StatementReader<'_>,
    alias: &str,
    with: Option<ast::With>,
) -> Result<OnConflict> {
    let key =
        if *reader.peek(0) == Token::LParen { reader.in_parentheses(StatementReader::identifier)? } else { Vec::new() };
    let constraint = reader.eat("ON CONSTRAINT").then(|| reader.identifier()).transpose()?;
    let (mut items, mut clauses) = (Vec::new(), Vec::new());
    // A select list must not be empty.
    listed(&mut items, [Expr::value(ast::Value::Null)]);
    if !reader.eat("DO NOTHING") {
        let (columns, values) = reader.expect("DO UPDATE SET").and_then(|()| assignments(reader))?;
        if key.is_empty() && constraint.is_none() {
            return Err(SqlState::SyntaxError
                .error("ON CONFLICT DO UPDATE needs the key's columns")
                .with_hint("Write ON CONFLICT (id) DO UPDATE."));
        }
        let action = MergeAction::Write { columns, values: listed(&mut items, values) };
        let condition = reader.eat("WHERE").then(|| reader.with(Parser::parse_expr)).transpose()?;
        clauses.push(MergeClause {
            is_matched: true,
            condition: condition.map(|it| listed(&mut items, [it]).start),
            action,
        });
    }
    let items = under(reader, with, select(items, Vec::new(), None)?)?;
    Ok(OnConflict { key, constraint, update: Merge { alias: alias.into(), clauses }, items })
}

impl OnConflict {
    pub fn updates(&self) -> bool {
        !self.update.clauses.is_empty()
    }

    /// Whether DO UPDATE gives the column a value.
    pub fn sets(&self, column: &str) -> bool {
        self.update.gives_value(&self.items, column, 0)
    }

    /// The MERGE that does the same with the rows of `insert`, to a table with this key and these columns.
    pub fn as_merge(&self, insert: &Query, key: &[String], columns: &[String]) -> Result<(Query, Merge)> {
        let (alias, key) = (quote(&self.update.alias), key.iter().map(|it| quote(it)).collect::<Vec<_>>());
        let on: Vec<_> = key.iter().map(|it| format!("excluded.{it} = {alias}.{it}")).collect();
        let (mut source, key) = (format!("\"{PROPOSED_ROWS}\""), key.join(", "));
        if !self.updates() {
            // Of the rows that share a key, the first is inserted. Only a LIMIT keeps a subquery's order.
            let limit = if insert.ast.order_by.is_some() { format!("LIMIT {}", u32::MAX) } else { String::new() };
            let numbered =
                format!("SELECT *, row_number() OVER () AS \"\u{1}place\" FROM (SELECT * FROM {source} {limit}) a");
            source = format!("(SELECT DISTINCT ON ({key}) * FROM ({numbered}) b ORDER BY {key}, \"\u{1}place\")");
        }
        let values: Vec<_> = columns.iter().map(|it| format!("excluded.{}", quote(it))).collect();
        let sql = format!(
            "SELECT {} FROM {source} excluded LEFT JOIN \"{WRITE_TARGET}\" {alias} ON {}",
            values.join(", "),
            on.join(" AND ")
        );
        let mut join = read_whole(&sql, |reader| reader.with(Parser::parse_query))?;
        let (ast::SetExpr::Select(select), Some(own)) = (join.body.as_mut(), self.items.ast.body.as_select()) else {
            return Err(SqlError::internal("ON CONFLICT has no select list"));
        };
        select.projection.splice(..0, own.projection.iter().cloned());
        let action = MergeAction::Write { columns: Vec::new(), values: own.projection.len()..select.projection.len() };
        let mut merge = self.update.clone();
        merge.clauses.push(MergeClause { is_matched: false, condition: None, action });
        join.with.clone_from(&self.items.ast.with);
        Ok((Query::new(join, Hints::default(), self.items.spelling)?, merge))
    }
}
