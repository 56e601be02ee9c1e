//! FROM clauses: tables, subqueries, functions that give rows, and joins of them.

use super::super::kind::Kind;
use super::super::world::Relation;
use super::Generator;
use super::queries::Wanted;
use super::scope::{Column, Scope};

/// A part of a FROM clause.
struct Source {
    sql: String,
    /// With their qualifiers.
    columns: Vec<Column>,
    /// What `*` gives. A name that is here twice is ambiguous.
    names: Vec<(String, Kind)>,
    /// Those of `names` that USING or NATURAL made of two columns.
    merged: Vec<String>,
    unique_key: Option<Vec<String>>,
}

impl Source {
    fn new(sql: String, alias: &str, names: Vec<(String, Kind)>, level: usize) -> Self {
        let column = |(name, kind): &(String, Kind)| {
            let sql = format!("{alias}.{name}");
            Column { kind: *kind, qualified: Some(sql.clone()), sql, level }
        };
        let unique_key = names.iter().any(|(name, _)| name == "id").then(|| vec![format!("{alias}.id")]);
        Self { sql, columns: names.iter().map(column).collect(), names, merged: Vec::new(), unique_key }
    }

    fn count(&self, name: &str) -> usize {
        self.names.iter().filter(|it| it.0 == name).count()
    }

    /// The clause, and the scope of its query, in which each merged column is thrice as likely as another.
    fn finish(self, around: &Scope) -> (String, Scope) {
        let mut scope = Scope { columns: self.columns.clone(), unique_key: self.unique_key.clone(), ..around.inner() };
        for (name, kind) in self.names.iter().filter(|it| self.merged.contains(&it.0) && self.count(&it.0) == 1) {
            scope.columns.extend(vec![scope.computed(*kind, name.clone()); 3]);
        }
        (self.sql, scope)
    }
}

impl Generator<'_> {
    /// What follows FROM in a query within `around`, and that query's scope.
    pub(super) fn from(&mut self, around: &Scope) -> (String, Scope) {
        let joins = self.pick(if around.level == 0 { &[0, 0, 0, 1, 1, 1, 2] } else { &[0, 0, 0, 0, 0, 1, 1] });
        let joins = if self.aliases < 3 { joins } else { 0 };
        let is_around = |table: &&Relation| {
            let prefix = format!("{}.", table.name);
            around.columns.iter().any(|column| column.qualified.as_ref().is_some_and(|it| it.starts_with(&prefix)))
        };
        if let Some(table) = self.world.tables.iter().find(is_around).cloned()
            && self.one_in(3)
        {
            return bare_table(table, around);
        }
        if joins == 0 && self.one_in(3) {
            return bare_table(self.relation(), around);
        }
        let mut source = self.source(around);
        for remaining in (0..joins).rev() {
            source = self.join(source, around, remaining == 0);
        }
        source.finish(around)
    }

    pub(super) fn aliased_table(&mut self, table: &Relation, around: &Scope) -> (String, Scope) {
        self.aliased(&table.name, table.columns.clone(), around).finish(around)
    }

    fn aliased(&mut self, sql: &str, names: Vec<(String, Kind)>, around: &Scope) -> Source {
        let alias = self.alias();
        Source::new(format!("{sql} {alias}"), &alias, names, around.level + 1)
    }

    fn relation(&mut self) -> Relation {
        if !self.named_queries.is_empty() && !self.one_in(3) {
            self.random.choice(&self.named_queries).unwrap().clone()
        } else if !self.world.views.is_empty() && self.one_in(10) {
            self.random.choice(&self.world.views).unwrap().clone()
        } else {
            let index = self.pick(&[0, 0, 0, 0, 1, 1, 1, 2]);
            self.world.tables[index].clone()
        }
    }

    fn source(&mut self, around: &Scope) -> Source {
        if self.may_nest(if around.level == 0 { 5 } else { 3 }) {
            return self.derived_table(around);
        }
        if self.one_in(20) {
            return self.made_rows(around);
        }
        let relation = self.relation();
        self.aliased(&relation.name, relation.columns, around)
    }

    /// A subquery that sees the columns of `around`, but not those of the FROM that it stands in.
    fn derived_table(&mut self, around: &Scope) -> Source {
        let query = self.query(&around.inner(), Wanted::Exact);
        self.aliased(&format!("({})", query.sql), query.columns, around)
    }

    fn made_rows(&mut self, around: &Scope) -> Source {
        let (template, kinds): (_, &[_]) = self.pick(&[
            ("generate_series({0|1|3}, {2|4|6}{|, 2})", &[Kind::Small][..]),
            ("generate_series(4, {0|5}, -{1|3})", &[Kind::Small]),
            ("unnest(ARRAY[{small}, {small}, {small}])", &[Kind::Small]),
            ("(VALUES ({small}, {text}), ({small}, {text}), (NULL, {text}))", &[Kind::Small, Kind::Text]),
            ("(VALUES ({small}, {decimal}), ({small}, {int}))", &[Kind::Small, Kind::Decimal]),
        ]);
        let subqueries = std::mem::take(&mut self.subqueries_left);
        let sql = self.fill_in(template);
        self.subqueries_left = subqueries;
        self.with_column_names(&sql, kinds, around)
    }

    fn with_column_names(&mut self, sql: &str, kinds: &[Kind], around: &Scope) -> Source {
        let names: Vec<_> = kinds.iter().map(|kind| kind.column_name()).collect();
        let source = self.aliased(sql, kinds.iter().map(|kind| (kind.column_name().into(), *kind)).collect(), around);
        Source { sql: format!("{} ({})", source.sql, names.join(", ")), ..source }
    }

    /// A source that refers to the columns on its left.
    fn lateral(&mut self, left: &Scope, around: &Scope) -> Option<Source> {
        if self.may_nest(4) {
            let query = self.lateral_query(left);
            return Some(self.aliased(&format!("LATERAL ({})", query.sql), query.columns, around));
        }
        self.one_in(10).then_some(())?;
        let (argument, call, kinds): (_, _, &[_]) = self.pick(&[
            (Kind::Small, "generate_series(1, ?)", &[Kind::Small][..]),
            (Kind::Ints, "unnest(?)", &[Kind::Int]),
            (Kind::Texts, "unnest(?)", &[Kind::Text]),
            (Kind::Texts, "unnest(?) WITH ORDINALITY", &[Kind::Text, Kind::BigInt]),
        ]);
        let argument = self.column(&left.columns, |kind| kind == argument)?;
        let sql = self.fill_in("{|LATERAL }") + &call.replace('?', &argument.sql);
        Some(self.with_column_names(&sql, kinds, around))
    }

    /// A comma binds loosest, so it would hide its left side from a later ON. Only the last join may be one.
    fn join(&mut self, left: Source, around: &Scope, is_last: bool) -> Source {
        let lateral = self.lateral(&Scope { columns: left.columns.clone(), ..around.inner() }, around);
        let is_lateral = lateral.is_some();
        let right = lateral.unwrap_or_else(|| {
            let source = self.source(around);
            if around.level > 0 || !self.one_in(12) {
                return source;
            }
            let nested = self.join(source, around, false);
            Source { sql: format!("({})", nested.sql), ..nested }
        });
        let columns = [left.columns.clone(), right.columns.clone()].concat();
        let scope = Scope { columns, ..around.inner() };
        let how = self.fill_in(if is_lateral { "{|LEFT }JOIN" } else { "{|INNER |LEFT |LEFT |RIGHT |FULL }JOIN" });

        let mut shared: Vec<_> = right.names.iter().map(|it| it.0.clone()).filter(|it| left.count(it) > 0).collect();
        let can_merge =
            !is_lateral && !shared.is_empty() && shared.iter().all(|it| left.count(it) + right.count(it) == 2);
        let form = self.random.u32(..12);
        let (joint, merged) = match form {
            0 if can_merge => (format!(" NATURAL {how} {}", right.sql), shared),
            1..=3 if can_merge => {
                self.random.shuffle(&mut shared);
                shared.sort_by_key(|name| form > 1 && name != "k");
                shared.truncate(self.pick(&[1, 1, 2]));
                (format!(" {how} {} USING ({})", right.sql, shared.join(", ")), shared)
            }
            5..=8 if is_lateral => (format!(" {how} {} ON TRUE", right.sql), Vec::new()),
            _ if (form > 4 || form < 4 && !is_lateral)
                && let Some(on) = self.on(&left, &right, &scope, how == "FULL JOIN") =>
            {
                (format!(" {how} {} ON {on}", right.sql), Vec::new())
            }
            _ if is_last && self.one_in(2) => (format!(", {}", right.sql), Vec::new()),
            _ => (format!(" CROSS JOIN {}", right.sql), Vec::new()),
        };
        let right_names = right.names.into_iter().filter(|(name, _)| !merged.contains(name));
        Source {
            sql: left.sql + &joint,
            columns: scope.columns,
            names: left.names.into_iter().chain(right_names).collect(),
            merged: [left.merged, right.merged, merged].concat(),
            unique_key: left.unique_key.zip(right.unique_key).map(|(left, right)| [left, right].concat()),
        }
    }

    /// Postgres runs a FULL JOIN only on an equality, and not on one between times of two types.
    fn on(&mut self, left: &Source, right: &Source, scope: &Scope, needs_equality: bool) -> Option<String> {
        let (a, b) = self.comparable(&left.columns, &right.columns)?;
        if needs_equality && a.kind != b.kind && matches!(a.kind, Kind::Timestamp | Kind::Instant) {
            return None;
        }
        let test = if needs_equality { "=" } else { "{=|=|=|=|=|<|>=|<>|IS NOT DISTINCT FROM}" };
        let on = format!("{} {} {}", a.sql, self.fill_in(test), b.sql);
        if !self.one_in(3) {
            return Some(on);
        }
        let connective = if needs_equality || !self.one_in(3) { "AND" } else { "OR" };
        Some(format!("{on} {connective} {}", self.condition(scope, 0)))
    }

    /// A column of each list that can be compared, and will often be equal.
    pub(super) fn comparable(&mut self, left: &[Column], right: &[Column]) -> Option<(Column, Column)> {
        let is_fit = |a: Kind, b: Kind| a.is_scalar() && (a.is_a(b) || b.is_a(a) || a.narrower() == b);
        let mut kinds: Vec<_> = left.iter().map(|it| it.kind).collect();
        kinds.retain(|kind| right.iter().any(|it| is_fit(*kind, it.kind)));
        let kind =
            if kinds.contains(&Kind::Small) && self.one_in(2) { Kind::Small } else { self.random.choice(kinds)? };
        let is_strict = right.iter().any(|it| it.kind == kind) && !self.one_in(4);
        let b = self.column(right, |it| if is_strict { it == kind } else { is_fit(kind, it) })?;
        Some((self.column(left, |it| it == kind)?, b))
    }
}

/// A table without an alias, whose columns go unqualified. It hides the same table in an outer query.
fn bare_table(table: Relation, around: &Scope) -> (String, Scope) {
    let source = Source::new(table.name.clone(), &table.name, table.columns.clone(), around.level + 1);
    let (sql, mut scope) = source.finish(around);
    scope.outer.retain(|column| !column.sql.starts_with(&format!("{}.", table.name)));
    scope.columns.iter_mut().zip(table.columns).for_each(|(column, (name, _))| column.sql = name);
    (sql, scope)
}
