//! Subqueries within expressions, and the conditions that correlate them.

use super::super::kind::Kind;
use super::Generator;
use super::expressions::enclosed;
use super::queries::Wanted;
use super::scope::Scope;

impl Generator<'_> {
    /// One that gives at most one row.
    pub(super) fn scalar_subquery(&mut self, kind: Kind, scope: &Scope) -> String {
        match self.random.u32(..6) {
            0..3 => {
                let (from, inner) = self.from(scope);
                let filter = self.where_clause(&inner);
                let aggregate = self.aggregate(Some(kind), &inner, false);
                let having =
                    if self.one_in(8) { self.fill_in(" HAVING COUNT(*) {comparison} {0|1|2}") } else { "".into() };
                match aggregate {
                    Some(aggregate) => format!("(SELECT {} FROM {from}{filter}{having})", aggregate.sql),
                    None => format!("(SELECT {} FROM {from}{filter} LIMIT 1)", self.constant(kind)),
                }
            }
            3 => {
                let table = self.random.choice(&self.world.tables).unwrap().clone();
                let (from, inner) = self.aliased_table(&table, scope);
                let id = self.column(&inner.outer, |kind| kind == Kind::Small).map_or("1".into(), |it| it.sql);
                format!(
                    "(SELECT {} FROM {from} WHERE {} = {id})",
                    self.expression(kind, &inner, 1),
                    inner.columns[0].sql
                )
            }
            _ => format!("({})", self.first_row(kind, scope)),
        }
    }

    pub(super) fn subquery_condition(&mut self, scope: &Scope) -> String {
        let form = self.random.u32(..12);
        if form < 3 {
            return format!("{}EXISTS ({})", self.fill_in("{|NOT }"), self.query(scope, Wanted::Exact).sql);
        }
        let kind = self.scalar_kind(scope);
        let left = enclosed(self.leaf(kind, scope));
        if form >= 10 {
            return format!("{left} {} {}", self.fill_in("{comparison}"), self.scalar_subquery(kind, scope));
        }
        let first = if self.one_in(6) { kind.narrower() } else { kind };
        let (left, kinds, test) = match form {
            3..6 => (left, vec![first], "{IN|NOT IN}"),
            6..9 => (left, vec![first], "{comparison} {ANY|ALL|ALL|SOME}"),
            _ => {
                let second = self.scalar_kind(scope);
                (format!("({left}, {})", self.leaf(second, scope)), vec![first, second], "{IN|NOT IN}")
            }
        };
        let sql = format!("{left} {} ({})", self.fill_in(test), self.query(scope, Wanted::Kinds(&kinds)).sql);
        if self.one_in(8) { format!("({sql}) {}", self.fill_in("IS {NULL|NOT TRUE|NOT FALSE}")) } else { sql }
    }

    /// With its leading space, or nothing. That of a subquery is mostly correlated.
    pub(super) fn where_clause(&mut self, scope: &Scope) -> String {
        let mut conditions = Vec::new();
        if !self.one_in(4) {
            conditions.extend(self.correlation(scope));
        }
        let chances = if self.subqueries_left > 0 { 3 } else { 2 - usize::from(!conditions.is_empty()) };
        if self.random.usize(..4) < chances {
            conditions.push(self.condition(scope, usize::from(conditions.is_empty())));
        }
        if conditions.is_empty() {
            return String::new();
        }
        format!(" WHERE {}", conditions.join(if self.one_in(5) { " OR " } else { " AND " }))
    }

    fn correlation(&mut self, scope: &Scope) -> Option<String> {
        let (own, outer) = self.comparable(&scope.columns, &scope.outer)?;
        let are_small = own.kind == Kind::Small && outer.kind == Kind::Small;
        Some(match self.random.u32(..10) {
            0..5 => format!("{} = {}", own.sql, outer.sql),
            5 if are_small => format!("{} / 2 = {} - 1", own.sql, outer.sql),
            6 if are_small => format!("{} + {} > 3", own.sql, outer.sql),
            7 => format!("{} IS NOT DISTINCT FROM {}", own.sql, outer.sql),
            _ => format!("{} {} {}", own.sql, self.fill_in("{<|<=|>|>=|<>}"), outer.sql),
        })
    }
}
