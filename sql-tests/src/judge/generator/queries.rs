//! Whole queries: select lists, DISTINCT, set operations, WITH, ORDER BY and LIMIT.

use super::super::kind::Kind;
use super::super::templates::Role;
use super::super::world::Relation;
use super::Generator;
use super::scope::{Column, Scope};

/// What a query's columns must be.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Wanted<'a> {
    /// Anything, since they are only shown.
    Shown,
    /// Of any exact kinds.
    Exact,
    Kinds(&'a [Kind]),
}

pub(super) struct Query {
    pub(super) sql: String,
    pub(super) columns: Vec<(String, Kind)>,
    /// Whether it ends in a total ORDER BY.
    pub(super) is_ordered: bool,
}

impl Query {
    pub(super) fn kinds(&self) -> Vec<Kind> {
        self.columns.iter().map(|(_, kind)| *kind).collect()
    }
}

/// When a query gets a total ORDER BY.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Order {
    Never,
    AtTimes,
    /// With a LIMIT too.
    Limited,
    FirstRow,
}

impl Generator<'_> {
    /// A query that may refer to the columns of `around`.
    pub(super) fn query(&mut self, around: &Scope, wanted: Wanted<'_>) -> Query {
        if self.may_nest(8) { self.set_operation(around, wanted) } else { self.select(around, wanted, Order::AtTimes) }
    }

    pub(super) fn first_row(&mut self, kind: Kind, around: &Scope) -> String {
        self.select(around, Wanted::Kinds(&[kind]), Order::FirstRow).sql
    }

    pub(super) fn lateral_query(&mut self, around: &Scope) -> Query {
        if self.one_in(2) {
            self.select(around, Wanted::Exact, Order::Limited)
        } else {
            self.query(around, Wanted::Exact)
        }
    }

    /// A WITH clause and a space, or nothing.
    pub(super) fn with_at_times(&mut self) -> String {
        while self.named_queries.len() < 2 && self.may_nest(9) {
            let name = format!("w{}", self.named_queries.len() + 1);
            let query = self.query(&Scope::default(), Wanted::Exact);
            let definition = format!("{name} AS ({})", query.sql);
            self.named_queries.push(Relation { name, columns: query.columns, definition, rows: None });
        }
        let definitions: Vec<_> = self.named_queries.iter().map(|query| query.definition.as_str()).collect();
        if definitions.is_empty() { String::new() } else { format!("WITH {} ", definitions.join(", ")) }
    }

    fn set_operation(&mut self, around: &Scope, wanted: Wanted<'_>) -> Query {
        let kinds = match wanted {
            Wanted::Kinds(kinds) => kinds.to_vec(),
            _ => self.several(2, |this| this.pick(&Kind::SCALARS)),
        };
        let mut query = self.operand(around, &kinds);
        for _ in 0..self.pick(&[1, 1, 1, 1, 2]) {
            let others: Vec<_> = kinds.iter().map(|it| if self.one_in(5) { it.narrower() } else { *it }).collect();
            let operator = self.fill_in("{UNION|UNION|INTERSECT|EXCEPT}{| ALL}");
            query.sql += &format!(" {operator} {}", self.operand(around, &others).sql);
        }
        query.is_ordered = self.one_in(4);
        if query.is_ordered {
            query.sql += &format!(" ORDER BY {}{}", self.positions(kinds.len()), self.limit(Order::AtTimes, around));
        }
        query
    }

    fn operand(&mut self, around: &Scope, kinds: &[Kind]) -> Query {
        if !self.one_in(8) {
            return self.select(around, Wanted::Kinds(kinds), Order::Never);
        }
        let query = self.select(around, Wanted::Kinds(kinds), Order::Limited);
        Query { sql: format!("({})", query.sql), ..query }
    }

    fn select(&mut self, around: &Scope, wanted: Wanted<'_>, order: Order) -> Query {
        let is_ordered = match order {
            Order::Never => false,
            Order::AtTimes => self.one_in(if around.level == 0 { 3 } else { 6 }),
            Order::Limited | Order::FirstRow => true,
        };
        let is_distinct = self.one_in(10);
        let wanted = if wanted == Wanted::Shown && (is_ordered || is_distinct) { Wanted::Exact } else { wanted };
        let (from, mut scope) = self.from(around);
        let mut body = format!("FROM {from}{}", self.where_clause(&scope));
        let is_grouped = self.one_in(4);
        if wanted == Wanted::Shown && !is_grouped && self.one_in(if from.contains(" ON ") { 16 } else { 6 }) {
            return Query { sql: format!("SELECT * {body}"), columns: Vec::new(), is_ordered: false };
        }
        if is_grouped {
            let (clauses, groups) = self.grouping(&scope, wanted);
            (body, scope) = (body + &clauses, groups);
        }
        let outputs = self.outputs(&scope, wanted, is_grouped);
        let (list, columns) = select_list(&outputs);

        let mut sql = format!("SELECT {}{list} {body}", if is_distinct { "DISTINCT " } else { "" });
        if is_ordered {
            let mut first = String::new();
            if !is_distinct && self.one_in(2) {
                let key = self.key(&scope).sql;
                if !key.contains("SELECT") && self.one_in(3) {
                    sql = format!("SELECT DISTINCT ON ({key}) {list} {body}");
                }
                first = format!("{key}{}, ", self.direction());
            }
            sql += &format!(" ORDER BY {first}{}{}", self.positions(outputs.len()), self.limit(order, around));
        }
        Query { sql, columns, is_ordered }
    }

    fn outputs(&mut self, scope: &Scope, wanted: Wanted<'_>, is_grouped: bool) -> Vec<Column> {
        let has_window = self.one_in(5);
        if let Wanted::Kinds(kinds) = wanted {
            let output = |kind: &Kind| {
                let window = if has_window { self.windowed(Some(*kind), scope, false) } else { None };
                let depth = usize::from(self.one_in(4));
                window.unwrap_or_else(|| scope.computed(*kind, self.expression(*kind, scope, depth)))
            };
            return kinds.iter().map(output).collect();
        }
        let is_shown = wanted == Wanted::Shown;
        let mut outputs = if is_grouped { scope.columns.clone() } else { self.several(2, |this| this.key(scope)) };
        if has_window {
            outputs.extend(self.several(2, |this| this.windowed(None, scope, is_shown)).into_iter().flatten());
        } else if self.may_nest(3) {
            let kind = self.scalar_kind(scope);
            outputs.push(match self.random.u32(..4) {
                0 => scope.computed(Kind::Bool, self.subquery_condition(scope)),
                1 => scope
                    .computed(Kind::Small, format!("CASE WHEN {} THEN 1 ELSE 0 END", self.subquery_condition(scope))),
                _ => scope.computed(kind, self.scalar_subquery(kind, scope)),
            });
        } else if is_shown
            && self.one_in(2)
            && let Some(template) = self.template(|it| it.role == Role::Scalar)
        {
            let kind = self.result_kind(template, scope);
            outputs.push(scope.computed(kind, self.fill(template.sql, kind, scope, 1)));
        }
        outputs
    }

    /// Every column in some order, which leaves ties only between rows that look the same.
    fn positions(&mut self, count: usize) -> String {
        let mut positions: Vec<_> = (1..=count).map(|position| format!("{position}{}", self.direction())).collect();
        self.random.shuffle(&mut positions);
        positions.join(", ")
    }

    fn limit(&mut self, order: Order, around: &Scope) -> String {
        let limit = match order {
            Order::FirstRow => " LIMIT 1{||| OFFSET 1}",
            Order::AtTimes if around.level == 0 && self.one_in(2) => "",
            _ => " {LIMIT 1|LIMIT 2|LIMIT 3|LIMIT 5|LIMIT 2 OFFSET 1|OFFSET 1|OFFSET 1 ROWS FETCH FIRST 3 ROWS ONLY}",
        };
        self.fill_in(limit)
    }
}

/// The list, and the name and kind of each column. A name tells its column's kind.
fn select_list(outputs: &[Column]) -> (String, Vec<(String, Kind)>) {
    let (mut items, mut columns) = (Vec::new(), Vec::<(String, Kind)>::new());
    for (position, Column { kind, sql, qualified, .. }) in (1..).zip(outputs) {
        let mut name = kind.column_name().to_owned();
        if columns.iter().any(|(earlier, _)| *earlier == name) {
            name += &position.to_string();
        }
        let has_name = qualified.as_ref().is_some_and(|it| it.ends_with(&format!(".{name}")));
        items.push(if has_name { sql.clone() } else { format!("{sql} AS {name}") });
        columns.push((name, *kind));
    }
    (items.join(", "), columns)
}
