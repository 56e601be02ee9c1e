//! GROUP BY, aggregates and HAVING.

use super::super::kind::Kind;
use super::super::templates::{Role, Template};
use super::Generator;
use super::queries::Wanted;
use super::scope::{Column, Scope};

impl Generator<'_> {
    /// Gives GROUP BY and HAVING, and a scope of keys and aggregates. If the query chooses its own columns, the keys
    /// may be given by position, so they must be its first.
    pub(super) fn grouping(&mut self, rows: &Scope, wanted: Wanted<'_>) -> (String, Scope) {
        let has_sets = self.one_in(4);
        let subqueries = std::mem::take(&mut self.subqueries_left);
        let mut keys = Vec::<Column>::new();
        for _ in 0..if has_sets { self.random.usize(1..=3) } else { self.pick(&[0, 1, 1, 1, 2]) } {
            let key = if has_sets { self.key_of_set(rows) } else { self.key(rows) };
            // Postgres may take a column of USING and the column that it comes from for one key.
            let is_same = |a: &str, b: &str| a == b || a.ends_with(&format!(".{b}"));
            if !keys.iter().any(|earlier| is_same(&earlier.sql, &key.sql) || is_same(&key.sql, &earlier.sql)) {
                keys.push(key);
            }
        }
        self.subqueries_left = subqueries;

        let mut texts: Vec<_> = keys.iter().map(|key| key.sql.clone()).collect();
        let mut groups = Scope { columns: keys, unique_key: (!has_sets).then(|| texts.clone()), ..rows.clone() };
        if has_sets && self.one_in(2) {
            let arguments = texts[self.random.usize(..texts.len())..].join(", ");
            groups.columns.push(rows.computed(Kind::Small, format!("GROUPING({arguments})")));
        }
        let kinds = match wanted {
            Wanted::Kinds(kinds) => kinds.iter().copied().map(Some).collect(),
            _ => self.several(2, |_| None),
        };
        for kind in kinds {
            groups.columns.extend(self.aggregate(kind, rows, wanted == Wanted::Shown));
        }
        if !groups.columns.iter().any(|column| column.kind.is_exact()) || self.one_in(4) {
            groups.columns.push(rows.computed(Kind::BigInt, "COUNT(*)".into()));
        }

        if !matches!(wanted, Wanted::Kinds(_)) && self.one_in(4) {
            texts = (1..=texts.len()).map(|position| position.to_string()).collect();
        }
        let mut sql = match texts.as_slice() {
            [] => String::new(),
            _ if has_sets => format!(" GROUP BY {}", self.grouping_sets(&texts)),
            _ => format!(" GROUP BY {}", texts.join(", ")),
        };
        if self.one_in(4) {
            let mut tested = groups.clone();
            tested.columns.extend(self.aggregate(None, rows, false));
            sql += &format!(" HAVING {}", self.condition(&tested, 1));
        }
        (sql, groups)
    }

    /// Postgres 15 confuses the keys of grouping sets that it can simplify, so these are of plain forms.
    fn key_of_set(&mut self, rows: &Scope) -> Column {
        let column = self.column(&rows.columns, Kind::is_exact).expect("every scope has an exact column");
        match column.kind {
            _ if !self.one_in(3) => column,
            Kind::Small | Kind::Int => rows.computed(Kind::Small, format!("{} % 2", column.sql)),
            Kind::Timestamp | Kind::Instant => rows.computed(Kind::Date, format!("CAST({} AS DATE)", column.sql)),
            _ => column,
        }
    }

    fn grouping_sets(&mut self, keys: &[String]) -> String {
        let all = keys.join(", ");
        match self.random.u32(..6) {
            0 if keys.len() > 1 => format!("{}, ROLLUP ({})", keys[0], keys[1..].join(", ")),
            0..3 => format!("ROLLUP ({all})"),
            3 => format!("CUBE ({all})"),
            _ => {
                let sets = self.several(2, |this| {
                    let set: Vec<_> = keys.iter().map(String::as_str).filter(|_| this.one_in(2)).collect();
                    format!("({})", set.join(", "))
                });
                format!("GROUPING SETS ({}, ({all}))", sets.join(", "))
            }
        }
    }

    /// An aggregate over `rows`, of this kind if one is given. Unless it `is_shown` it is exact and never fails.
    pub(super) fn aggregate(&mut self, kind: Option<Kind>, rows: &Scope, is_shown: bool) -> Option<Column> {
        let is_everyday = self.one_in(2);
        let template = self.template(|it| {
            it.role == Role::Aggregate
                && (rows.unique_key.is_some() || !it.needs_total_order())
                && (is_shown || !it.can_fail && it.kind.is_none_or(Kind::is_exact))
                && kind.is_none_or(|kind| it.gives(kind))
                && (!is_everyday || it.kind.is_none() || it.sql.starts_with("count(") || it.sql.starts_with("sum("))
        })?;
        let kind = kind.unwrap_or_else(|| self.result_kind(template, rows));
        let sql = self.using_own_column(rows, |this| this.aggregate_call(template, kind, rows))?;
        Some(rows.computed(kind, sql))
    }

    pub(super) fn aggregate_call(&mut self, template: &Template, kind: Kind, rows: &Scope) -> String {
        let depth = usize::from(self.one_in(3));
        let call = self.fill(template.sql, kind, rows, depth);
        let filter = self.filter_at_times(rows);
        if template.sql.contains("(*)") && filter.is_empty() {
            // It counts this query's rows without naming a column.
            self.used_levels.push(rows.level);
        }
        call.replace("{tail}", &filter)
    }

    pub(super) fn filter_at_times(&mut self, rows: &Scope) -> String {
        if self.one_in(6) { format!(" FILTER (WHERE {})", self.condition(rows, 0)) } else { String::new() }
    }
}
