//! Projections on the main table, and aggregates that they answer.

use fastrand::Rng;

use super::super::kind::Kind;
use super::super::world::{MAIN_TABLE, Relation};
use super::{Generator, Statement};

/// Each with a condition on it. `?` stands for a value from the list of words.
const KEYS: [(&str, &str, &str); 7] = [
    ("k", "k {=|>=|<>} ?", "small"),
    ("j", "j IN (?, ?, 1)", "small"),
    ("s", "s {<>|>=|IS DISTINCT FROM} ?", "text"),
    ("f", "f = ?", "bool"),
    ("d", "d {<|>=} ?", "date"),
    ("k % 2", "k % 2 <= ?", "small"),
    ("lower(u)", "lower(u) <> ?", "text"),
];

const AGGREGATES: [(&str, Kind); 32] = [
    ("COUNT(i)", Kind::BigInt),
    ("SUM(h)", Kind::BigInt),
    ("SUM(i)", Kind::BigInt),
    ("SUM(k * j)", Kind::BigInt),
    ("SUM(b)", Kind::Decimal),
    ("SUM(m)", Kind::Decimal),
    ("SUM(n)", Kind::Decimal),
    ("SUM(q)", Kind::Double),
    ("SUM(abs(x))", Kind::Rounded),
    ("AVG(i)", Kind::Quotient),
    ("AVG(b)", Kind::Quotient),
    ("AVG(m)", Kind::Quotient),
    ("AVG(q)", Kind::Rounded),
    ("MIN(x)", Kind::Double),
    ("MAX(x)", Kind::Double),
    ("MAX(n)", Kind::Decimal),
    ("MIN(u)", Kind::Text),
    ("MAX(tz)", Kind::Instant),
    ("BOOL_OR(f)", Kind::Bool),
    ("BOOL_AND(j > 0)", Kind::Bool),
    ("COUNT(DISTINCT s)", Kind::BigInt),
    ("COUNT(DISTINCT x)", Kind::BigInt),
    ("COUNT(*) FILTER (WHERE m > 1)", Kind::BigInt),
    ("COUNT(DISTINCT b)", Kind::BigInt),
    ("COUNT(DISTINCT u) FILTER (WHERE f)", Kind::BigInt),
    ("percentile_disc(0.9) WITHIN GROUP (ORDER BY j)", Kind::Int),
    ("covar_pop(q, j)", Kind::Rounded),
    ("covar_samp(j, k)", Kind::Rounded),
    ("VAR_SAMP(q)", Kind::Rounded),
    ("STDDEV_POP(j)", Kind::Widened),
    ("percentile_cont(0.75) WITHIN GROUP (ORDER BY q)", Kind::Rounded),
    ("percentile_disc(0.5) WITHIN GROUP (ORDER BY m)", Kind::Money),
];

/// What follows from a stored aggregate. `?` stands for a condition on a key or on the time.
const DERIVED: [(&str, &str, Kind); 12] = [
    ("COUNT(*)", "SUM(CASE WHEN ? THEN 1 ELSE 0 END)", Kind::BigInt),
    ("COUNT(*)", "COUNT(CASE WHEN ? THEN 'x' END)", Kind::BigInt),
    ("COUNT(*)", "SUM(2)", Kind::BigInt),
    ("SUM(i)", "SUM(CASE WHEN ? THEN i END)", Kind::BigInt),
    ("SUM(i)", "SUM(CAST(i AS BIGINT))", Kind::Decimal),
    ("SUM(h)", "SUM(COALESCE(h, 0))", Kind::BigInt),
    ("SUM(m)", "SUM(m) FILTER (WHERE ?)", Kind::Decimal),
    ("AVG(i)", "SUM(CASE WHEN ? THEN i ELSE 0 END)", Kind::BigInt),
    ("AVG(m)", "AVG(CASE WHEN ? THEN m END)", Kind::Quotient),
    ("MAX(n)", "MAX(CASE WHEN ? THEN n END)", Kind::Decimal),
    ("COUNT(DISTINCT s)", "COUNT(DISTINCT CASE WHEN ? THEN s END)", Kind::BigInt),
    ("COUNT(DISTINCT b)", "COUNT(DISTINCT b) FILTER (WHERE ?)", Kind::BigInt),
];

const FILTERS: [&str; 3] = ["id > 2", "i IS NOT NULL", "q < 50"];
/// `?` stands for the column of time. An hourly projection answers all, and a daily one those after the first two.
const BUCKETS: [&str; 9] = [
    "date_trunc('hour', ?)",
    "EXTRACT(HOUR FROM ?)",
    "date_trunc('day', ?)",
    "CAST(? AS DATE)",
    "date_trunc('week', ?)",
    "date_trunc('month', ?)",
    "EXTRACT(DOW FROM ?)",
    "date_part('year', ?)",
    "to_char(?, 'YYYY-MM')",
];
/// So few forms of query that each comes again, and finds its plan in the cache.
const FORMS_PER_PROJECTION: u64 = 4;

#[derive(Debug, Clone)]
pub(super) struct Projection {
    keys: Vec<(&'static str, &'static str, &'static str)>,
    aggregates: Vec<(&'static str, Kind)>,
    filter: Option<&'static str>,
    /// The column that it is sliced by, and the buckets that it answers, of which the first is its own.
    time: Option<(&'static str, &'static [&'static str])>,
    /// The seed of its first form of query.
    seed: u64,
}

impl Generator<'_> {
    /// The statements that make the world's projections.
    pub(in super::super) fn projections(&mut self) -> Vec<String> {
        let mut statements = Vec::new();
        for number in 0..2 {
            let time =
                (self.pick(&["ts", "ms", "sec", "tz"]), self.pick(&[&BUCKETS[..], &BUCKETS[2..], &BUCKETS[3..]]));
            let projection = Projection {
                keys: self.some(&KEYS, 2),
                aggregates: [self.some(&AGGREGATES, 3), vec![("COUNT(*)", Kind::BigInt)]].concat(),
                filter: self.one_in(5).then(|| self.pick(&FILTERS)),
                time: (!self.one_in(3)).then_some(time),
                seed: self.random.u32(..).into(),
            };
            let bucket = projection.time.map(|(column, buckets)| buckets[0].replace('?', column));
            let keys: Vec<_> = projection.keys.iter().map(|key| key.0.to_owned()).chain(bucket).collect();
            let outputs = keys.iter().map(String::as_str).chain(projection.aggregates.iter().map(|it| it.0));
            let list: Vec<_> = (1..).zip(outputs).map(|(position, sql)| format!("{sql} AS c{position}")).collect();
            statements.push(format!(
                "CREATE PROJECTION p{number} AS SELECT {} FROM {MAIN_TABLE}{}{}",
                list.join(", "),
                clause("WHERE", &Vec::from_iter(projection.filter.map(String::from)), ""),
                clause("GROUP BY", &keys, ", "),
            ));
            statements.push(format!("ALTER PROJECTION p{number} REFRESH"));
            self.projections.push(projection);
        }
        statements
    }

    /// Without it, a changed table's rows are read until upkeep has caught up, which is worth judging too.
    pub(in super::super) fn refresh_at_times(&mut self, table: &Relation) -> Option<String> {
        (table.has_projections() && self.one_in(2)).then(|| self.fill_in("ALTER PROJECTION p{0|1} REFRESH"))
    }

    pub(in super::super) fn projected_aggregate(&mut self) -> Statement {
        let projection = self.random.choice(&self.projections).unwrap().clone();
        let form = Rng::with_seed(projection.seed + self.random.u64(..FORMS_PER_PROJECTION));
        // The form's seed makes every choice but that of the values.
        let mut values = std::mem::replace(&mut self.random, form);
        let statement = self.aggregate_over(&projection, &mut values);
        self.random = values;
        statement
    }

    fn aggregate_over(&mut self, projection: &Projection, values: &mut Rng) -> Statement {
        let mut keys: Vec<_> = self.some(&projection.keys, 3).into_iter().map(|key| key.0.to_owned()).collect();
        let mut conditions = Vec::from_iter(projection.filter.map(String::from));
        for (_, condition, list) in self.some(&projection.keys, 3) {
            let condition = self.fill_in(condition).replacen('?', self.templates.value(list, values), 1);
            conditions.push(condition.replace('?', self.templates.value(list, values)));
        }
        if let Some((column, buckets)) = projection.time {
            if !self.one_in(3) {
                keys.push(self.pick(buckets).replace('?', column));
            }
            if self.one_in(3) {
                conditions.push(format!(
                    "{column} {} {}",
                    self.fill_in("{>=|<}"),
                    self.templates.value("timestamp", values)
                ));
            }
        }
        let mut aggregates = self.several(3, |this| this.pick(&projection.aggregates));
        aggregates.sort_by_key(|aggregate| aggregate.0);
        aggregates.dedup();
        let mut aggregates: Vec<_> = aggregates.into_iter().map(|(sql, kind)| (sql.to_owned(), kind)).collect();
        aggregates.extend(self.one_in(2).then(|| self.derived(projection, values)).flatten());

        let outputs = aggregates.iter().map(|aggregate| aggregate.0.as_str()).chain(keys.iter().map(String::as_str));
        let list: Vec<_> = (1..).zip(outputs).map(|(position, sql)| format!("{sql} AS c{position}")).collect();
        let mut sql = format!("SELECT {} FROM {MAIN_TABLE}{}", list.join(", "), clause("WHERE", &conditions, " AND "));
        let has_sets = !keys.is_empty() && self.one_in(6);
        if has_sets {
            sql += &format!(" GROUP BY {} ({})", self.fill_in("{ROLLUP|CUBE}"), keys.join(", "));
        } else {
            sql += &clause("GROUP BY", &keys, ", ");
        }
        if self.one_in(4) {
            sql += &format!(" HAVING COUNT(*) >= {}", values.u32(..3));
        }
        // Postgres 15 does not sort by a key that WHERE has fixed, though a grouping set makes it NULL.
        let is_sortable = !has_sets || !conditions.iter().any(|it| it.contains(" = ") || it.contains(" IN "));
        let is_ordered = aggregates.iter().all(|aggregate| aggregate.1.is_exact()) && self.one_in(2) && is_sortable;
        if is_ordered {
            let order: Vec<_> = (1..=list.len()).map(|position| format!("c{position}{}", self.direction())).collect();
            sql += &(clause("ORDER BY", &order, ", ") + &self.fill_in("{| LIMIT 3}"));
        } else if self.one_in(8) {
            sql = format!("SELECT a.*, t2.id FROM ({sql}) a LEFT JOIN t2 ON t2.id <= 2 AND a.c1 IS NOT NULL");
        } else if self.one_in(8) {
            sql = format!("SELECT a.*, COUNT(*) OVER () FROM ({sql}) a");
        } else if self.one_in(8) {
            sql = format!("({sql}) UNION ALL ({sql})");
        }
        Statement { kinds: aggregates.iter().map(|aggregate| aggregate.1).collect(), is_ordered, ..Statement::new(sql) }
    }

    fn derived(&mut self, projection: &Projection, values: &mut Rng) -> Option<(String, Kind)> {
        let condition = match (self.some(&projection.keys, 2).first(), projection.time) {
            (Some((_, condition, list)), _) => self.fill_in(condition).replace('?', self.templates.value(list, values)),
            (None, time) => format!("{} >= {}", time?.0, self.templates.value("timestamp", values)),
        };
        let is_stored = |stored| projection.aggregates.iter().any(|it| it.0 == stored);
        let (_, sql, kind) = self.pick(&DERIVED.into_iter().filter(|it| is_stored(it.0)).collect::<Vec<_>>());
        Some((sql.replace('?', &condition), kind))
    }

    /// Each of `choices` with a chance of one in `chances`.
    fn some<T: Copy>(&mut self, choices: &[T], chances: u32) -> Vec<T> {
        choices.iter().copied().filter(|_| self.one_in(chances)).collect()
    }
}

/// With its leading space, or nothing if there are no items.
fn clause(keyword: &str, items: &[String], separator: &str) -> String {
    if items.is_empty() { String::new() } else { format!(" {keyword} {}", items.join(separator)) }
}
