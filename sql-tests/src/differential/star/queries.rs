//! Makes up projections over joins, and queries that spell those joins in other ways.

use super::world::{StarWorld, table};

/// A join that a star may have, with the expressions that it makes possible.
pub(super) struct StarLink {
    alias: &'static str,
    table: &'static str,
    /// The alias that it is joined to.
    parent: &'static str,
    on: &'static str,
    using: Option<&'static str>,
    /// A further condition for a left join.
    extra: &'static str,
    keys: &'static [&'static str],
    /// The aggregates that can be subtracted, and the others.
    sums: &'static [&'static str],
    others: &'static [&'static str],
    filter: &'static str,
}

/// Its join stands for none. A variance is marked with `~`, which allows it to differ in rounding.
const FACTS: StarLink = StarLink {
    alias: "f",
    table: "facts",
    parent: "",
    on: "",
    using: None,
    extra: "",
    keys: &["f.shop", "f.item"],
    sums: &["COUNT(f.n)", "SUM(f.n)", "ROUND(AVG(f.n), 4)", "SUM(f.price)", "SUM(f.n) FILTER (WHERE f.shop = 1)"],
    others: &[
        "MIN(f.n)",
        "MAX(f.price)",
        "MAX(f.ts)",
        "MAX(f.x)",
        "SUM(f.x)",
        "COUNT(DISTINCT f.n)",
        "percentile_disc(0.5) WITHIN GROUP (ORDER BY f.n)",
        "'~' || CAST(VAR_POP(f.x) AS VARCHAR)",
    ],
    filter: "f.n > 0",
};

const LINKS: [StarLink; 6] = [
    StarLink {
        alias: "c",
        table: "customers",
        parent: "f",
        on: "f.cust = c.id",
        using: None,
        extra: "c.active",
        keys: &["c.segment", "c.id", "c.nation % 2"],
        sums: &["COUNT(c.segment)", "SUM(f.n) FILTER (WHERE c.active)"],
        others: &["MAX(c.segment)", "BOOL_OR(c.active)"],
        filter: "c.segment <> 'b'",
    },
    StarLink {
        alias: "n",
        table: "nations",
        parent: "c",
        on: "n.id = c.nation",
        using: None,
        extra: "n.region <> 'east'",
        keys: &["n.region", "COALESCE(n.region, 'none')"],
        sums: &["COUNT(n.region)"],
        others: &["COUNT(DISTINCT n.region)"],
        filter: "n.region IS DISTINCT FROM 'west'",
    },
    StarLink {
        alias: "p",
        table: "customers",
        parent: "f",
        on: "p.id = f.payer",
        using: None,
        extra: "f.x > 1",
        keys: &["p.segment", "p.active"],
        sums: &["SUM(p.nation)"],
        others: &["MIN(p.nation)"],
        filter: "p.nation IN (0, 1)",
    },
    StarLink {
        alias: "i",
        table: "items",
        parent: "f",
        on: "f.item = i.code AND i.shop = f.shop",
        using: None,
        extra: "i.cost < f.n",
        keys: &["i.kind", "i.kind + f.shop"],
        sums: &["SUM(f.n * i.cost)", "SUM(f.price * i.cost)"],
        others: &["MAX(i.cost)"],
        filter: "(i.cost > 0 OR f.shop = 0)",
    },
    StarLink {
        alias: "t",
        table: "tags",
        parent: "f",
        on: "t.item = f.item",
        using: Some("item"),
        extra: "t.tag <> 'x'",
        keys: &["t.tag"],
        sums: &["COUNT(t.tag)"],
        others: &["MIN(t.tag)"],
        filter: "t.tag LIKE '%e%'",
    },
    StarLink {
        alias: "d",
        table: "dates",
        parent: "f",
        on: "f.dt = d.dt",
        using: Some("dt"),
        extra: "d.week > 0",
        keys: &["d.week"],
        sums: &["SUM(d.week)"],
        others: &["MAX(d.opens)"],
        filter: "d.week < 2",
    },
];

#[derive(Clone, Copy)]
struct StarJoinSpec {
    link: &'static StarLink,
    is_left: bool,
    has_extra: bool,
}

/// An aggregate over a star. Its joins come after their parents'.
#[derive(Clone, Default)]
pub(super) struct StarPlan {
    joins: Vec<StarJoinSpec>,
    keys: Vec<String>,
    aggregates: Vec<String>,
    conditions: Vec<String>,
    /// The column whose hours a projection keeps.
    time: Option<&'static str>,
}

pub(super) struct StarQuery {
    pub(super) ours: String,
    pub(super) postgres: String,
    /// Whether it was made so that a projection has to answer it.
    pub(super) fits: bool,
}

/// Whether `sql` names a column of `alias`.
fn reads(sql: &str, alias: &str) -> bool {
    let starts = sql.match_indices(&format!("{alias}.")).map(|(start, _)| start).collect::<Vec<_>>();
    starts.into_iter().any(|start| !sql[..start].ends_with(char::is_alphanumeric))
}

impl StarPlan {
    pub(super) fn tables(&self) -> impl Iterator<Item = &'static str> {
        self.joins.iter().map(|it| it.link.table)
    }

    fn has(&self, alias: &str) -> bool {
        alias == FACTS.alias || self.joins.iter().any(|it| it.link.alias == alias)
    }

    fn can_read(&self, sql: &str) -> bool {
        LINKS.iter().all(|link| self.has(link.alias) || !reads(sql, link.alias))
    }
}

impl StarWorld {
    fn some(&mut self, choices: &[impl ToString], chances: u32) -> Vec<String> {
        choices.iter().filter(|_| self.one_in(chances)).map(ToString::to_string).collect()
    }

    pub(super) fn new_projection(&mut self) -> (StarPlan, String) {
        let mut plan = StarPlan::default();
        while plan.joins.is_empty() {
            for link in &LINKS {
                // An inner join would make its parent's one too.
                let is_left = self.one_in(2) || plan.joins.iter().any(|it| it.link.alias == link.parent && it.is_left);
                if plan.has(link.parent) && self.one_in(2) {
                    plan.joins.push(StarJoinSpec { link, is_left, has_extra: is_left && self.one_in(4) });
                }
            }
        }
        let (only_sums, links) = (self.one_in(2), plan.joins.iter().map(|it| it.link).collect::<Vec<_>>());
        for link in links.into_iter().chain([&FACTS]) {
            plan.keys.extend(self.some(link.keys, 2));
            plan.aggregates.extend(self.some(link.sums, 2));
            plan.aggregates.extend(self.some(link.others, 4).into_iter().filter(|_| !only_sums));
            plan.conditions.extend(self.some(&[link.filter], 12));
            // A projection drops a left join that it makes no use of.
            if !plan.keys.iter().chain(&plan.aggregates).any(|it| reads(it, link.alias)) {
                plan.aggregates.push(link.sums[0].into());
            }
        }
        plan.aggregates.extend((plan.aggregates.is_empty() || self.one_in(2)).then(|| "COUNT(*)".into()));
        plan.time = self
            .pick(&[None, Some("f.ts"), Some("f.ts"), Some("d.opens"), Some("d.opens")])
            .filter(|it| plan.can_read(it));
        let mut stored = plan.clone();
        stored.keys.extend(plan.time.map(|time| format!("date_trunc('hour', {time})")));
        (plan, self.select(stored, "facts f", false))
    }

    /// Half of the time it is a recent query again, with other values.
    pub(super) fn query(&mut self) -> StarQuery {
        let recent = self.asked[self.asked.len().saturating_sub(4)..].to_vec();
        let seed = if recent.is_empty() || self.one_in(2) { self.random.u64(..) } else { self.pick(&recent) };
        self.asked.push(seed);
        let random = std::mem::replace(&mut self.random, fastrand::Rng::with_seed(seed));
        let query = self.made_up_query();
        self.random = random;
        query
    }

    /// The joins of a query that `aim` answers.
    fn joins_for(&mut self, aim: &StarPlan) -> Vec<StarJoinSpec> {
        let mut joins: Vec<StarJoinSpec> = Vec::new();
        for join in aim.joins.iter().rev() {
            let is_keyed = self.keyed.contains(&join.link.table);
            let is_filtered = aim.conditions.iter().any(|it| reads(it, join.link.alias));
            let is_needed = !is_keyed || is_filtered || joins.iter().any(|it| it.link.parent == join.link.alias);
            if is_needed || !self.one_in(4) {
                joins.insert(0, StarJoinSpec { is_left: (join.is_left || is_keyed) && self.one_in(2), ..*join });
            }
        }
        joins
    }

    fn made_up_query(&mut self) -> StarQuery {
        let aim = self.random.usize(..self.projections.len());
        let aim = self.projections[aim].clone();
        let mut plan =
            StarPlan { joins: self.joins_for(&aim), conditions: aim.conditions.clone(), ..StarPlan::default() };
        let keys: Vec<_> = aim.keys.iter().filter(|it| plan.can_read(it)).collect();
        plan.keys = self.some(&keys, 2);
        plan.aggregates = self.some(&aim.aggregates, 2).into_iter().filter(|it| plan.can_read(it)).collect();
        for key in self.some(&keys, 4) {
            match self.random.u32(..5) {
                0 => plan.aggregates.push(format!("COUNT(DISTINCT {key})")),
                1 => plan.aggregates.push(format!("COUNT(*) FILTER (WHERE {})", self.condition_on(&key))),
                _ => plan.conditions.push(self.condition_on(&key)),
            }
        }
        let may_have_label = plan.has("c") && aim.keys.iter().any(|it| it == "c.segment");
        let window = aim.time.filter(|it| plan.can_read(it)).and_then(|time| self.ask_for_time(&mut plan, time));
        for link in &LINKS {
            // As a dataset does that joins everything.
            if !plan.has(link.alias) && plan.has(link.parent) && self.keyed.contains(&link.table) && self.one_in(6) {
                plan.joins.push(StarJoinSpec { link, is_left: true, has_extra: self.one_in(4) });
            }
        }
        let fits = !self.one_in(8);
        if !fits {
            self.spoil(&mut plan);
        }
        plan.aggregates.extend(
            (plan.aggregates.is_empty() && (plan.keys.is_empty() || self.one_in(2))).then(|| "COUNT(*)".into()),
        );
        let has_label = may_have_label && plan.has("c") && self.one_in(4);
        let sql = self.select(plan, "{facts} f", has_label);
        let [ours, postgres] = window.unwrap_or(["facts"; 2]).map(|facts| sql.replace("{facts}", facts));
        StarQuery { ours, postgres, fits }
    }

    /// Makes a query that a projection nearly answers.
    fn spoil(&mut self, plan: &mut StarPlan) {
        let (place, link) = (self.random.usize(..plan.joins.len().max(1)), &LINKS[self.random.usize(..LINKS.len())]);
        match (self.random.u32(..6), plan.joins.get(place).copied()) {
            (0, Some(_)) => plan.joins[place].is_left = true,
            (1, Some(join)) => plan.joins[place].has_extra = !join.has_extra,
            (2, _) => plan.conditions.clear(),
            (3, Some(join)) => plan.keys.push(self.pick(join.link.keys).into()),
            (4, _) if let Some(last) = plan.joins.pop() => [&mut plan.keys, &mut plan.aggregates, &mut plan.conditions]
                .into_iter()
                .for_each(|it| it.retain(|it| !reads(it, last.link.alias))),
            _ if !plan.has(link.alias) && plan.has(link.parent) => {
                plan.joins.push(StarJoinSpec { link, is_left: self.one_in(2), has_extra: false })
            }
            _ => {}
        }
    }

    /// Adds buckets or a range of `time`. For windows it returns each server's spelling of the facts.
    fn ask_for_time(&mut self, plan: &mut StarPlan, time: &str) -> Option<[&'static str; 2]> {
        let from = ["2024-01-31 22:00:00", "2024-01-31 22:30:00", "2024-01-31 23:00:00", "2020-01-01 00:00:00"]
            [self.values.usize(..4)];
        let until = ["2024-02-01 01:00:00", "2024-02-01 01:40:00", "2030-01-01 00:00:00"][self.values.usize(..3)];
        plan.conditions.extend(self.one_in(3).then(|| format!("{time} >= '{from}' AND {time} < '{until}'")));
        match self.random.u32(..6) {
            0 if time == "f.ts" && self.has_watermark => {
                plan.keys.push("f.window_start".into());
                return Some([
                    "TABLE(HOP(TABLE facts, DESCRIPTOR(ts), INTERVAL '1' HOUR, INTERVAL '2' HOURS))",
                    "(SELECT facts.*, date_trunc('hour', ts) - back * INTERVAL '1 hour' AS window_start
                      FROM facts, generate_series(0, 1) back WHERE ts IS NOT NULL)",
                ]);
            }
            1 | 2 => plan.keys.push(format!("date_trunc('{}', {time})", self.pick(&["hour", "day", "month"]))),
            3 => plan.keys.push(format!("CAST({time} AS DATE)")),
            _ => {}
        }
        None
    }

    fn condition_on(&mut self, key: &str) -> String {
        let value = match key {
            // The optimizer would see that an inner join's key is never NULL, and drop other joins.
            "c.id" => return format!("{key} <> {}", self.values.usize(..4)),
            "p.active" => return format!("{key} IS NOT TRUE"),
            "COALESCE(n.region, 'none')" => return format!("{key} <> '{}'", ["east", "none"][self.values.usize(..2)]),
            "f.item" | "c.segment" | "p.segment" => ["'a'", "'b'", "'A'"][self.values.usize(..3)],
            "n.region" => ["'east'", "'west'"][self.values.usize(..2)],
            "t.tag" => ["'new'", "'sale'"][self.values.usize(..2)],
            _ => ["0", "1", "2"][self.values.usize(..3)],
        };
        format!(
            "{key} {}",
            self.pick(&["= {}", "<> {}", "<> {}", ">= {}", "IS NULL", "IS NOT NULL"]).replace("{}", value)
        )
    }

    /// The FROM clause in one of many spellings. Conditions that it leaves to WHERE are added to `conditions`.
    fn joined(&mut self, mut joins: Vec<StarJoinSpec>, facts: &str, conditions: &mut Vec<String>) -> String {
        let (mut from, mut placed) = (facts.to_owned(), vec![FACTS.alias]);
        while !joins.is_empty() {
            let ready: Vec<_> = (0..joins.len()).filter(|place| placed.contains(&joins[*place].link.parent)).collect();
            let StarJoinSpec { link, is_left, has_extra } = joins.remove(self.pick(&ready));
            let (mut relation, mut on) = (format!("{} {}", link.table, link.alias), link.on.to_owned());
            if has_extra && !reads(link.extra, FACTS.alias) && self.one_in(2) {
                relation = format!("(SELECT * FROM {relation} WHERE {}) {}", link.extra, link.alias);
            } else if has_extra {
                on = format!("{on} AND {}", link.extra);
            }
            let is_plain = on == link.on;
            placed.push(link.alias);
            let is_nested =
                |it: &StarJoinSpec| it.link.parent == link.alias && !it.has_extra && (it.is_left || !is_left);
            if let Some(child) =
                joins.iter().position(is_nested).filter(|_| self.one_in(2)).map(|place| joins.remove(place))
            {
                let StarLink { table, alias, on, .. } = child.link;
                relation = format!(
                    "({relation} {} JOIN {table} {alias} ON {on})",
                    if child.is_left { "LEFT" } else { "INNER" }
                );
                placed.push(alias);
            }
            let is_first = placed.len() == 2;
            from = match (is_left, self.random.u32(..5)) {
                (true, 0) if is_first => format!("{relation} RIGHT JOIN {from} ON {on}"),
                (false, 0) if is_first => format!("{relation} JOIN {from} ON {on}"),
                (false, 1 | 2) => {
                    conditions.push(on);
                    let has_only_commas = !from.contains(" JOIN ") && joins.is_empty();
                    format!("{from}{} {relation}", if has_only_commas { "," } else { " CROSS JOIN" })
                }
                (_, 3) if let Some(column) = link.using.filter(|_| is_plain) => {
                    format!("{from} {} JOIN {relation} USING ({column})", if is_left { "LEFT" } else { "INNER" })
                }
                _ => format!("{from} {} JOIN {relation} ON {on}", if is_left { "LEFT" } else { "INNER" }),
            };
        }
        from
    }

    fn select(&mut self, plan: StarPlan, facts: &str, has_label: bool) -> String {
        let StarPlan { joins, mut keys, aggregates, mut conditions, .. } = plan;
        let mut tables: Vec<_> =
            joins.iter().map(|it| it.link).chain([&FACTS]).map(|it| (it.alias, it.table)).collect();
        let mut on = Vec::new();
        let mut from = self.joined(joins, facts, &mut on);
        if has_label && on.is_empty() {
            from +=
                self.pick(&[" JOIN labels l ON l.segment = c.segment", " LEFT JOIN labels l ON c.segment = l.segment"]);
            keys.push("l.label".into());
            tables.push(("l", "labels"));
        }
        keys.sort();
        keys.dedup();
        let filter =
            |all: &[String]| if all.is_empty() { String::new() } else { format!(" WHERE {}", all.join(" AND ")) };
        let is_query = facts.starts_with('{');
        let groups = match keys.join(", ") {
            all if all.is_empty() => all,
            all if is_query && self.one_in(12) => format!(" GROUP BY ROLLUP ({all})"),
            all => format!(" GROUP BY {all}"),
        };
        let items = [keys, aggregates].concat().join(", ");
        if !self.one_in(4) {
            conditions.extend(on);
            return format!("SELECT {items} FROM {from}{}{groups}", filter(&conditions));
        }
        // A dataset: a subquery with every column of every table.
        let columns = tables
            .iter()
            .flat_map(|(alias, name)| table(name).columns.iter().map(move |it| format!("{alias}.{}", it.0)));
        let columns: Vec<_> = columns.chain(items.contains("window_start").then(|| "f.window_start".into())).collect();
        let renamed = |sql: &str| columns.iter().fold(sql.to_owned(), |sql, it| sql.replace(it, &it.replace('.', "_")));
        let listed: Vec<_> = columns.iter().map(|it| format!("{it} AS {}", it.replace('.', "_"))).collect();
        let rest = renamed(&format!("{}{groups}", filter(&conditions)));
        format!(
            "SELECT {} FROM (SELECT {} FROM {from}{}) dataset{rest}",
            renamed(&items),
            listed.join(", "),
            filter(&on)
        )
    }
}
