//! Makes up queries: mostly ones that a projection can answer, and some that it nearly can.

use chrono::Timelike;

use super::world::{AGGREGATES, FILTERS, KEYS, Projection, World};

/// Each with the minutes between its edges.
const BUCKETS: [(i64, &str); 22] = [
    (1, "date_trunc('minute', ts)"),
    (5, "floor(extract(epoch from ts) / 300) * 300"),
    (5, "date_trunc('hour', ts) + interval '5 minutes' * floor(extract(minute from ts) / 5)"),
    (10, "time_bucket('10 minutes', ts)"),
    (15, "date_bin(INTERVAL '15' MINUTES, ts, TIMESTAMP '2001-01-01 00:00:00')"),
    (30, "extract(minute from ts) / 30"),
    (10, "date_bin('30 minutes', ts, '2001-01-01 00:10:00')"),
    (60, "FLOOR(ts TO HOUR)"),
    (60, "HOUR(ts)"),
    (60, "DATE_FORMAT(ts, 'yyyy-MM-dd HH')"),
    (60, "floor(extract(epoch from ts) / 7200)"),
    (60, "CAST(ts + INTERVAL '3' HOUR AS DATE)"),
    (30, "date_trunc('hour', ts AT TIME ZONE 'Asia/Kolkata')"),
    (60, "date_trunc('day', ts AT TIME ZONE 'America/New_York')"),
    (60, "CAST(ts AT TIME ZONE 'UTC' AT TIME ZONE 'Europe/Berlin' AS DATE)"),
    (1440, "CAST(ts AS DATE)"),
    (1440, "date_trunc('day', ts)"),
    (1440, "DAYOFWEEK(ts)"),
    (1440, "date_trunc('month', ts)"),
    (1440, "date_trunc('week', ts + interval '1 day') - interval '1 day'"),
    (10_080, "date_trunc('week', ts)"),
    (7, "CEIL(ts TO HOUR)"),
];

/// What follows from a stored aggregate. `?` stands for a condition on a key or on the time.
const DERIVED: [(&str, &str); 17] = [
    ("COUNT(*)", "SUM(CASE WHEN ? THEN 1 ELSE 0 END)"),
    ("COUNT(*)", "COUNT(CASE WHEN ? THEN 1 END)"),
    ("COUNT(*)", "SUM(CASE WHEN ? THEN 2 ELSE -1 END)"),
    ("COUNT(*)", "SUM(3)"),
    ("SUM(n)", "SUM(CASE WHEN ? THEN n END)"),
    ("SUM(n)", "SUM(n) FILTER (WHERE ?)"),
    ("SUM(n)", "SUM(COALESCE(n, 0))"),
    ("AVG(n)", "SUM(CASE WHEN ? THEN n ELSE 0 END)"),
    ("AVG(n)", "AVG(CASE WHEN ? THEN n END)"),
    ("SUM(price)", "SUM(price * 2)"),
    ("SUM(price)", "SUM(CASE WHEN ? THEN price ELSE 0 END)"),
    ("SUM(kind)", "SUM(CAST(kind AS BIGINT))"),
    ("MIN(n)", "MIN(CASE WHEN ? THEN n END)"),
    ("MAX(price)", "MAX(CASE WHEN ? THEN price ELSE 0 END)"),
    ("COUNT(DISTINCT n)", "COUNT(DISTINCT CASE WHEN ? THEN n END)"),
    ("COUNT(DISTINCT site)", "COUNT(DISTINCT site) FILTER (WHERE ?)"),
    ("MAX_BY(n, ts)", "MAX_BY(n, ts) FILTER (WHERE ?)"),
];

impl World {
    /// A seed and its query, in which `{table}` stands for a subquery that gives the table's rows. Text in `«»` can be
    /// a parameter. Half of the time it is one of `asked` again, with other values.
    pub(super) fn query(&mut self) -> (u64, String) {
        let recent = self.asked[self.asked.len().saturating_sub(3)..].to_vec();
        let seed = if recent.is_empty() || self.one_in(2) { self.random.u64(..) } else { self.pick(&recent) };

        let random = std::mem::replace(&mut self.random, fastrand::Rng::with_seed(seed));
        let query = self.made_up_query();
        self.random = random;
        (seed, query)
    }

    fn made_up_query(&mut self) -> String {
        let aim = self.random.usize(..self.projections.len());
        let aim = self.projections[aim].clone();
        let mut keys: Vec<String> = self.some(&aim.keys, 3).into_iter().map(String::from).collect();
        let mut aggregates: Vec<String> = self.some(&aim.aggregates, 4).into_iter().map(String::from).collect();
        let mut conditions: Vec<String> =
            aim.filter.filter(|_| !self.one_in(12)).map(|it| self.as_strict(it).into()).into_iter().collect();
        match self.random.u32(..40) {
            0 => keys.push(self.pick(&KEYS).into()),
            1 => aggregates.push(self.pick(&AGGREGATES).into()),
            2 => conditions.push(self.pick(&FILTERS).into()),
            _ => {}
        }
        aggregates.extend(self.one_in(3).then(|| self.derived(&aim)).flatten());
        for key in self.some(&aim.keys, 3) {
            match self.random.u32(..5) {
                4 if key == "kind" => aggregates.push(self.pick(&["SUM(kind)", "COUNT(kind)", "AVG(kind)"]).into()),
                4 if key == "site" => conditions
                    .push(self.pick(&["", "NOT "]).to_owned() + "EXISTS (SELECT 1 FROM sites x WHERE x.code = e.site)"),
                0 => aggregates.push(format!("COUNT(*) FILTER (WHERE {})", self.condition_on(key))),
                1 => aggregates.push(format!("COUNT(DISTINCT {key})")),
                2 if key == "site" => conditions.push("site IN (SELECT code FROM sites)".into()),
                _ => conditions.push(self.condition_on(key)),
            }
        }

        let minutes = if self.one_in(10) { self.pick(&[1, 5, 7, 60]) } else { aim.minutes };
        let mut from = "{table} AS e".to_owned();
        match self.random.u32(..5) {
            _ if minutes == 0 => {}
            0 | 1 => {
                from = self.window(minutes);
                keys.extend(
                    self.pick(&[
                        &["window_start", "window_end"][..],
                        &["window_end"],
                        &["window_start"],
                        &["window_time"],
                        &[],
                    ])
                    .iter()
                    .map(|it| it.to_string()),
                );
                conditions.extend(self.one_in(2).then(|| self.window_condition()));
            }
            2 | 3 => {
                let fitting: Vec<_> = BUCKETS.into_iter().filter(|(edges, _)| edges % minutes == 0).collect();
                keys.push(self.pick(&fitting).1.into());
            }
            _ => {}
        }
        conditions.extend((minutes > 0 && self.one_in(2)).then(|| self.time_condition()));
        if aim.keys.contains(&"site") && self.one_in(5) {
            from = match self.pick(&["INNER", "LEFT", "RIGHT"]) {
                "RIGHT" => format!("sites s LEFT JOIN {from} ON s.code = e.site"),
                kind => format!("{from} {kind} JOIN sites s ON s.code = e.site"),
            };
            keys.extend(self.one_in(2).then(|| "s.region".into()));
            conditions.extend(self.one_in(4).then(|| self.pick(&["s.region <> 'west'", "s.region IS NULL"]).into()));
        }
        keys.sort();
        keys.dedup();
        aggregates.extend((aggregates.is_empty() && (keys.is_empty() || self.one_in(2))).then(|| "COUNT(*)".into()));
        self.select(&keys, &aggregates, &from, &conditions)
    }

    fn derived(&mut self, aim: &Projection) -> Option<String> {
        let fitting: Vec<_> = DERIVED.into_iter().filter(|(stored, _)| aim.aggregates.contains(stored)).collect();
        let condition = match self.some(&aim.keys, 2).first() {
            Some(key) => self.condition_on(key),
            None if aim.minutes > 0 => self.time_condition(),
            None => return None,
        };
        Some(self.pick(&fitting).1.replace('?', &condition))
    }

    fn select(&mut self, keys: &[String], aggregates: &[String], from: &str, conditions: &[String]) -> String {
        let groups = match (keys.join(", "), self.random.u32(..10)) {
            _ if keys.is_empty() => String::new(),
            (all, 0) => format!("GROUP BY ROLLUP ({all})"),
            (all, 1) if keys.len() > 1 => format!("GROUP BY GROUPING SETS (({all}), ({}), ())", keys[0]),
            (all, _) => format!("GROUP BY {all}"),
        };
        let filter =
            if conditions.is_empty() { String::new() } else { format!("WHERE ({})", conditions.join(") AND (")) };
        let having = if self.one_in(8) { "HAVING COUNT(*) > 1" } else { "" };
        let query = format!("SELECT {} FROM {from} {filter} {groups} {having}", [keys, aggregates].concat().join(", "));
        match self.random.u32(..12) {
            0 => format!("WITH q AS ({query}) SELECT * FROM q UNION ALL SELECT * FROM q"),
            1 => format!("SELECT q.*, z.code FROM ({query}) q CROSS JOIN sites z WHERE z.region = 'old'"),
            2 => format!("SELECT q.*, COUNT(*) OVER () FROM ({query}) q"),
            3 => format!("SELECT (SELECT COUNT(*) FROM sites WHERE code <> «{}»), q.* FROM ({query}) q", self.site()),
            _ => query,
        }
    }

    /// The same condition, or one that implies it, or now and then one that only looks so.
    fn as_strict(&mut self, filter: &'static str) -> &'static str {
        let others: &[&str] = match filter {
            "site IN ('eu', 'us')" => &["site = 'eu'", "site = 'us' OR site = 'eu'", "site IN ('eu', 'asia')"],
            "kind >= 1" => &["kind > 1", "kind IN (1, 3)", "kind BETWEEN 1 AND 2", "kind >= 0"],
            "site IS NOT NULL" => &["site <> 'eu'", "site > 'b'", "site IS DISTINCT FROM 'eu'"],
            _ => &[filter],
        };
        if self.one_in(2) { filter } else { self.pick(others) }
    }

    fn site(&mut self) -> &'static str {
        ["eu", "eu", "us", "asia", "mars"][self.values.usize(..5)]
    }

    fn condition_on(&mut self, key: &str) -> String {
        let tests: &[&str] = match key {
            "site" => &["= «{site}»", "<> 'us'", "IN ('{site}', 'asia', '')", "LIKE '%s%'"],
            "UPPER(site)" => &["= 'EU'", "> 'B'"],
            "kind" | "kind % 2" => &[
                "= {kind}",
                "= «{kind}»",
                "< {kind}",
                "NOT IN (0, {kind})",
                "IN ({kind}, 1)",
                "IN ({kind}, 2) AND {key} NOT IN (0, 1)",
                "NOT IN ({kind}, 2) OR {key} NOT IN (1, 3)",
            ],
            "flag" => &["IS TRUE", "IS NOT TRUE"],
            _ => &["> DATE '2000-01-01'"],
        };
        let test = if self.one_in(6) { self.pick(&["IS NULL", "IS NOT NULL"]) } else { self.pick(tests) };
        let site = self.site();
        let kind = [0, 1, 1, 2, 3, -1, 1_i64 << 32][self.values.usize(..7)];
        format!("{key} {}", test.replace("{key}", key).replace("{site}", site).replace("{kind}", &kind.to_string()))
    }

    fn window(&mut self, minutes: i64) -> String {
        let mut interval = |most: i64| minutes * self.random.i64(1..=most);
        let (step, size, offset) = (interval(3), interval(6), interval(5) - 3 * minutes);
        let (name, lengths) = match self.random.u32(..5) {
            4 => ("HOP", vec![step, step * self.pick(&[32, 35, 36, 37]), offset]),
            0 => ("TUMBLE", vec![size, offset]),
            1 => ("CUMULATE", vec![step, step * self.random.i64(1..5), offset]),
            2 => ("HOP", vec![step, size, offset]),
            _ => ("HOP", vec![step, size]),
        };
        let lengths: Vec<_> = lengths.iter().map(|length| format!("INTERVAL '{length}' MINUTES")).collect();
        format!("TABLE({name}({{table}}, DESCRIPTOR(ts), {})) AS e", lengths.join(", "))
    }

    fn window_condition(&mut self) -> String {
        let (bound, op) =
            (self.pick(&["window_start", "window_end", "window_time"]), self.pick(&["=", "<", "<=", ">", ">=", "<>"]));
        let time = self.time();
        match self.random.u32(..5) {
            0 => format!("CAST({bound} AS VARCHAR) {op} «{}»", time.format("%Y-%m-%d %H:%M:%S%.3f")),
            1 => format!("CAST({bound} AS VARCHAR) {op} «{}»", time.format("%Y-%m-%d %H:%M")),
            2 => format!(
                "{bound} IN (TIMESTAMP '{time}', TIMESTAMP '{}', TIMESTAMP '{}')",
                self.time(),
                time.with_minute(0).unwrap()
            ),
            _ => format!("{bound} {op} TIMESTAMP '{time}'"),
        }
    }

    fn time_condition(&mut self) -> String {
        let (a, b) = (self.time(), self.time());
        let (from, to, op) = (a.min(b), a.max(b), self.pick(&["<", "<=", ">", ">="]));
        match self.random.u32(..16) {
            13 => format!("extract(epoch from ts) {op} {}", a.and_utc().timestamp()),
            10 => format!("ts {op} TIMESTAMPTZ '{a}Z'"),
            11 => format!(
                "ts AT TIME ZONE '{}' {op} '{a}'",
                self.pick(&["America/New_York", "Europe/Berlin", "Australia/Lord_Howe"])
            ),
            12 => format!("ts {op} «{a}Z» OR kind = 1"),
            0 => format!("ts BETWEEN «{from}Z» AND «{to}Z»"),
            1 => format!("ts NOT BETWEEN «{from}Z» AND «{to}Z»"),
            2 => format!("ts {op} «{a}Z» OR ts IS NULL"),
            3 => format!("ts {op} to_timestamp(«{}», 'YYYY-MM-DD HH24:MI:SS.US')", a.format("%Y-%m-%d %H:%M:%S%.6f")),
            4 => format!("CAST(ts AS DATE) {} DATE '{}'", self.pick(&["=", "<", ">=", "<>"]), a.date()),
            5 => format!("date_trunc('{}', ts) {op} «{a}Z»", self.pick(&["hour", "day", "month"])),
            6 => format!("ts + INTERVAL '90' MINUTES {op} «{a}Z»"),
            7 => format!("HOUR(ts) {op} {}", a.hour()),
            8 if !self.is_instant => format!("ts {op} DATE '{}'", a.date()),
            9 => format!("ts >= «{from}Z» AND ts < «{to}Z»"),
            _ => format!("ts {op} TIMESTAMP '{a}'"),
        }
    }
}
