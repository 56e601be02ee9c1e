//! Scalar expressions and conditions, made by filling templates in.

use super::super::kind::Kind;
use super::super::templates::Role;
use super::Generator;
use super::scope::{Column, Scope};

impl Generator<'_> {
    /// An expression that no row makes fail, with at most `depth` templates inside each other.
    pub(super) fn expression(&mut self, kind: Kind, scope: &Scope, depth: usize) -> String {
        if kind == Kind::Bool && depth > 0 && !self.one_in(3) {
            return self.condition(scope, depth - 1);
        }
        if kind.is_scalar() && self.may_nest(9) {
            return self.scalar_subquery(kind, scope);
        }
        if depth > 0 && !self.one_in(4) {
            return self.call(kind, scope, depth - 1);
        }
        self.leaf(kind, scope)
    }

    fn call(&mut self, kind: Kind, scope: &Scope, depth: usize) -> String {
        match self.template(|it| it.role == Role::Scalar && !it.can_fail && it.gives(kind)) {
            Some(template) => self.fill(template.sql, kind, scope, depth),
            None => self.leaf(kind, scope),
        }
    }

    /// A column if there is one, mostly, and else a constant.
    pub(super) fn leaf(&mut self, kind: Kind, scope: &Scope) -> String {
        let columns = if !scope.outer.is_empty() && self.one_in(6) { &scope.outer } else { &scope.columns };
        if !self.one_in(5)
            && let Some(column) = self.column(columns, |it| it.is_a(kind))
        {
            return column.sql;
        }
        // No table stores an interval.
        if Kind::Span.is_a(kind) && self.one_in(2) {
            let difference = self.pick(&["{timestamp} - {timestamp}", "{instant} - {instant}"]);
            return self.fill(difference, kind, scope, 0);
        }
        self.constant(kind)
    }

    pub(super) fn constant(&mut self, kind: Kind) -> String {
        kind.literal(if self.one_in(16) { "NULL" } else { self.templates.value(kind.name(), &mut self.random) })
    }

    pub(super) fn column(&mut self, columns: &[Column], is_fit: impl Fn(Kind) -> bool) -> Option<Column> {
        let fit: Vec<_> = columns.iter().filter(|column| is_fit(column.kind)).collect();
        let column = self.random.choice(fit)?.clone();
        self.used_levels.push(column.level);
        Some(column)
    }

    /// Mostly one that the scope has a column of.
    pub(super) fn scalar_kind(&mut self, scope: &Scope) -> Kind {
        let kinds: Vec<_> = (0..3).map(|_| self.pick(&Kind::SCALARS)).collect();
        let is_at_hand = |kind: &Kind| *kind == Kind::Span || scope.columns.iter().any(|it| it.kind.is_a(*kind));
        kinds.into_iter().find(is_at_hand).unwrap_or(Kind::Small)
    }

    /// What `make` gives, if within a few tries that uses a column of this very query. Otherwise an aggregate would
    /// belong to an outer query, and a key of GROUP BY or ORDER BY could be taken for a position.
    pub(super) fn using_own_column(&mut self, scope: &Scope, make: impl Fn(&mut Self) -> String) -> Option<String> {
        let (start, subqueries) = (self.used_levels.len(), self.subqueries_left);
        for _ in 0..8 {
            let sql = make(self);
            if self.used_levels[start..].contains(&scope.level) {
                return Some(sql);
            }
            self.used_levels.truncate(start);
            self.subqueries_left = subqueries;
        }
        None
    }

    /// Something to group, partition or sort by.
    pub(super) fn key(&mut self, scope: &Scope) -> Column {
        let kind = self.scalar_kind(scope);
        if self.one_in(3)
            && let Some(sql) = self.using_own_column(scope, |this| this.expression(kind, scope, 1))
        {
            return scope.computed(kind, sql);
        }
        let column = if self.one_in(8) { None } else { self.column(&scope.columns, |it| it == kind) };
        column.or_else(|| self.column(&scope.columns, Kind::is_exact)).expect("every scope has an exact column")
    }

    pub(super) fn condition(&mut self, scope: &Scope, depth: usize) -> String {
        if depth > 0 && self.one_in(3) {
            let [a, b] = [(); 2].map(|()| self.condition(scope, depth - 1));
            return match self.random.u32(..8) {
                0..4 => format!("({a} OR {b})"),
                4 | 5 => format!("({a} AND {b})"),
                6 => format!("NOT ({a} AND {b})"),
                _ => format!("(NOT ({a}) OR {b})"),
            };
        }
        if self.may_nest(2) {
            return self.subquery_condition(scope);
        }
        if self.one_in(3) {
            return enclosed(self.call(Kind::Bool, scope, 0));
        }
        let kind = self.scalar_kind(scope);
        let other = if self.one_in(5) { kind.narrower() } else { kind };
        let (left, right) = (self.expression(kind, scope, depth.min(1)), self.leaf(other, scope));
        let right = if left == right { self.constant(other) } else { right };
        format!("{} {} {}", enclosed(left), self.fill_in("{comparison}"), enclosed(right))
    }

    /// Fills in a template that has no hole for an expression.
    pub(super) fn fill_in(&mut self, template: &str) -> String {
        self.fill(template, Kind::Small, &Scope::default(), 0)
    }

    /// Fills in a template of this `kind`. Its holes for `tail` stay.
    pub(super) fn fill(&mut self, template: &str, kind: Kind, scope: &Scope, depth: usize) -> String {
        let any = self.scalar_kind(scope);
        let (mut sql, mut rest, mut first) = (String::new(), template, None::<String>);
        while let Some((before, hole)) = rest.split_once('{') {
            sql += before;
            let (choices, after) = hole.split_once('}').expect(template);
            let choice = self.pick(&choices.split('|').collect::<Vec<_>>());
            let wanted = match choice {
                "same" => Some(kind),
                "any" => Some(any),
                _ => Kind::named(choice),
            };
            let filling = match wanted {
                Some(wanted) => {
                    let depth = if self.one_in(2) { depth } else { 0 };
                    let mut expression = self.expression(wanted, scope, depth);
                    if choice == "same" && expression.starts_with('\'') && template.contains(" OVER ") {
                        // Quotes alone do not tell a polymorphic function its type.
                        expression = format!("CAST({expression} AS TEXT)");
                    }
                    let is_argument = (sql.ends_with('(') || sql.ends_with(", ")) && after.starts_with([')', ',']);
                    if is_argument { expression } else { enclosed(expression) }
                }
                None if choice == "$1" => enclosed(first.clone().expect(template)),
                None => self.clause(choice, scope),
            };
            sql += &filling;
            first.get_or_insert(filling);
            rest = after;
        }
        sql + rest
    }

    fn clause(&mut self, choice: &str, scope: &Scope) -> String {
        match choice {
            "tail" => "{tail}".into(),
            "peers" => self.window_of_peers(scope),
            "sequence" => self.window_in_sequence(scope, false),
            "frame" => self.window_in_sequence(scope, true),
            "total" => self.total_order(scope),
            _ if choice.starts_with(char::is_lowercase) => self.templates.word(choice, &mut self.random).into(),
            _ => choice.into(),
        }
    }
}

/// In parentheses, if an operator beside it could otherwise take it apart.
pub(super) fn enclosed(sql: String) -> String {
    let mut depth = 0;
    let code: String = sql.split('\'').step_by(2).collect();
    let has_bare_space = code.trim_end().chars().any(|character| {
        depth += i32::from("([".contains(character)) - i32::from(")]".contains(character));
        depth == 0 && character == ' '
    });
    if has_bare_space || sql.starts_with(['-', '~']) { format!("({sql})") } else { sql }
}
