//! What an expression may refer to.

use super::super::kind::Kind;
use super::super::world::Relation;

/// A column, or something that is used like one: a grouping key, an aggregate, or a function with OVER.
#[derive(Debug, Clone)]
pub(super) struct Column {
    pub(super) kind: Kind,
    pub(super) sql: String,
    /// How a subquery refers to it, if it can.
    pub(super) qualified: Option<String>,
    /// That of the query which it belongs to.
    pub(super) level: usize,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Scope {
    pub(super) columns: Vec<Column>,
    /// The columns of the queries around this one.
    pub(super) outer: Vec<Column>,
    /// How many queries this one lies in, itself included.
    pub(super) level: usize,
    /// Expressions that together tell every row from every other, if there are any.
    pub(super) unique_key: Option<Vec<String>>,
}

impl Scope {
    /// That of an outermost statement over one table that has no alias.
    pub(super) fn of_table(table: &Relation, is_qualified: bool) -> Self {
        let mut scope = Self::default().inner();
        for (name, kind) in &table.columns {
            let qualified = format!("{}.{name}", table.name);
            let sql = if is_qualified { qualified.clone() } else { name.clone() };
            scope.columns.push(Column { kind: *kind, sql, qualified: Some(qualified), level: scope.level });
        }
        Self { unique_key: Some(vec!["id".into()]), ..scope }
    }

    /// That of a subquery, before its FROM.
    pub(super) fn inner(&self) -> Self {
        let visible = self.columns.iter().filter_map(|it| Some(Column { sql: it.qualified.clone()?, ..it.clone() }));
        let outer = self.outer.iter().cloned().chain(visible).collect();
        Self { columns: Vec::new(), outer, level: self.level + 1, unique_key: None }
    }

    /// Something that this query computes, and that a subquery cannot refer to.
    pub(super) fn computed(&self, kind: Kind, sql: String) -> Column {
        Column { kind, sql, qualified: None, level: self.level }
    }
}
