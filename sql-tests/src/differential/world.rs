//! Makes up a table, its projections, and the things that happen to them.

use chrono::{DateTime, NaiveDateTime, TimeDelta};
use fastrand::Rng;

/// What kind of thing happens, and its SQL.
pub(super) type Event = (&'static str, String);

/// Each with an instant, in seconds, at which its clocks go back or forward, if they ever do.
const ZONES: [(&str, i64); 6] = [
    ("UTC", 1_659_312_000),
    ("America/New_York", 1_667_714_400),
    ("Europe/Berlin", 1_648_342_800),
    ("Asia/Kolkata", 1_659_292_200),
    ("Australia/Lord_Howe", 1_648_911_600),
    ("UTC", 0),
];

pub(super) const KEYS: [&str; 6] = ["site", "kind", "flag", "kind % 2", "UPPER(site)", "CAST(other AS DATE)"];
/// A variance is marked with `~`, which allows it to differ in rounding.
pub(super) const AGGREGATES: [&str; 33] = [
    "COUNT(*)",
    "COUNT(n)",
    "SUM(n)",
    "AVG(n)",
    "MIN(n)",
    "MAX(price)",
    "SUM(price)",
    "AVG(price)",
    "SUM(x)",
    "MAX(x)",
    "COUNT(DISTINCT n)",
    "COUNT(DISTINCT site)",
    "COUNT(DISTINCT ts)",
    "SUM(n * kind)",
    "COUNT(*) FILTER (WHERE n > 0)",
    "COUNT(DISTINCT n * 1000000007) FILTER (WHERE flag)",
    "COUNT(DISTINCT CAST(id % 50 AS VARCHAR))",
    "MAX_BY(n, ts)",
    "MIN_BY(site, kind)",
    "FIRST_VALUE(price ORDER BY ts DESC, id)",
    "LAST_VALUE(site ORDER BY n)",
    "approx_count_distinct(price)",
    "approx_percentile_cont(x, 0.9)",
    "percentile_disc(0.9) WITHIN GROUP (ORDER BY kind)",
    "'~' || CAST(covar_pop(x, n) AS VARCHAR)",
    "SUM(kind)",
    "MAX(ts)",
    "MIN(site)",
    "BOOL_OR(flag)",
    "percentile_cont(0.75) WITHIN GROUP (ORDER BY n)",
    "percentile_disc(0.5) WITHIN GROUP (ORDER BY price)",
    "'~' || CAST(VAR_SAMP(x) AS VARCHAR)",
    "'~' || CAST(STDDEV_POP(n) AS VARCHAR)",
];
pub(super) const FILTERS: [&str; 6] =
    ["n > -5", "site IN ('eu', 'us')", "kind >= 1", "site IS NOT NULL", "flag", "price < 80"];

#[derive(Debug, Clone)]
pub(super) struct Projection {
    pub(super) keys: Vec<&'static str>,
    pub(super) aggregates: Vec<&'static str>,
    pub(super) filter: Option<&'static str>,
    /// The width of its slices. With 0 it has no time.
    pub(super) minutes: i64,
}

pub(super) struct World {
    pub(super) random: Rng,
    /// For the times and keys that a query asks for, which change when it is asked again.
    pub(super) values: Rng,
    /// The seeds of the queries whose plans are in the cache.
    pub(super) asked: Vec<u64>,
    pub(super) projections: Vec<Projection>,
    pub(super) is_instant: bool,
    time_type: &'static str,
    zone: &'static str,
    /// Most rows lie within a few hours of this.
    centre: NaiveDateTime,
    rows: u32,
    added_columns: u32,
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let types = [
            "TIMESTAMP(3)",
            "TIMESTAMP(3)",
            "TIMESTAMP(0)",
            "TIMESTAMP(6)",
            "TIMESTAMP_LTZ(3)",
            "TIMESTAMP_LTZ(6)",
            "computed",
        ];
        let (time_type, (zone, centre)) = (types[seed as usize % types.len()], ZONES[random.usize(..ZONES.len())]);
        let centre = DateTime::from_timestamp(centre, 0).unwrap().naive_utc();
        Self {
            values: random.fork(),
            asked: Vec::new(),
            random,
            projections: Vec::new(),
            is_instant: time_type.contains("LTZ"),
            time_type,
            zone,
            centre,
            rows: 0,
            added_columns: 0,
        }
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    pub(super) fn one_in(&mut self, chances: u32) -> bool {
        self.random.u32(..chances) == 0
    }

    /// Each of `choices` with a chance of one in `chances`.
    pub(super) fn some(&mut self, choices: &[&'static str], chances: u32) -> Vec<&'static str> {
        choices.iter().copied().filter(|_| self.one_in(chances)).collect()
    }

    pub(super) fn query_zone(&mut self) -> &'static str {
        if self.one_in(8) { self.pick(&ZONES).0 } else { self.zone }
    }

    /// A time near the centre: often on a five-minute edge, or a hair off one.
    pub(super) fn time(&mut self) -> NaiveDateTime {
        let edge = self.centre + TimeDelta::minutes(5 * self.values.i64(-48..48));
        edge + TimeDelta::microseconds(match self.values.u32(..6) {
            0..=2 => 0,
            3 => [-1, 1, -1000, 1000, -1_000_000][self.values.usize(..5)],
            _ => self.values.i64(..).rem_euclid(300_000_000),
        })
    }

    fn or_null(&mut self, value: impl ToString) -> String {
        if self.one_in(8) { "NULL".into() } else { value.to_string() }
    }

    fn time_text(&mut self) -> String {
        let time = match self.random.u32(..40) {
            0 | 1 => return "NULL".into(),
            2 => self
                .pick(&[
                    "9999-12-30 23:59:59.999",
                    "2300-01-01 00:00:00",
                    "1883-11-18 16:58:30",
                    "1969-12-31 23:59:59.5",
                ])
                .into(),
            3..=6 => (self.time() + TimeDelta::days(self.random.i64(-40..40))).to_string(),
            _ => self.time().to_string(),
        };
        format!("'{time}Z'")
    }

    fn values(&mut self, most: u32) -> String {
        let rows: Vec<_> = (0..self.random.u32(1..=most))
            .map(|_| {
                self.rows += 1;
                let id = self.rows;
                let site = self.pick(&["'eu'", "'us'", "'EU'", "'asia'", "''"]);
                let (kind, flag, n) = (self.random.i32(0..4), self.random.bool(), self.random.i64(-10..30));
                let (price, x) =
                    (f64::from(self.random.u32(..10_000)) / 100.0, f64::from(self.random.i32(-400..400)) / 4.0);
                let values =
                    [site.into(), kind.to_string(), flag.to_string(), n.to_string(), price.to_string(), x.to_string()];
                format!(
                    "({id}, {}, {}, {})",
                    values.map(|value| self.or_null(value)).join(", "),
                    self.time_text(),
                    self.time_text()
                )
            })
            .collect();
        format!("t (id, site, kind, flag, n, price, x, other, {}) VALUES {}", self.stored_time(), rows.join(", "))
    }

    fn stored_time(&self) -> &'static str {
        if self.time_type == "computed" { "raw" } else { "ts" }
    }

    pub(super) fn setup(&mut self) -> Vec<Event> {
        let time = if self.time_type == "computed" {
            "raw STRING, ts AS TO_TIMESTAMP(raw)".into()
        } else {
            format!("ts {}", self.time_type)
        };
        let watermark = if self.one_in(2) { ", WATERMARK FOR ts AS ts - INTERVAL '5' SECOND" } else { "" };
        let columns =
            "id INT, site STRING, kind INT, flag BOOLEAN, n BIGINT, price DECIMAL(10, 2), x DOUBLE, other TIMESTAMP(3)";
        let mut events = vec![
            ("create", format!("CREATE TABLE t ({columns}, {time}{watermark})")),
            ("create", "CREATE TABLE sites (code STRING, region STRING)".into()),
            (
                "insert",
                "INSERT INTO sites VALUES ('eu', 'old'), ('us', 'new'), ('us', 'west'), (NULL, 'none'), ('mars', NULL)"
                    .into(),
            ),
            ("insert", format!("INSERT INTO {}", self.values(80))),
        ];
        events.extend(self.one_in(6).then(|| ("bulk", self.bulk())));
        for _ in 0..self.random.u32(1..=3) {
            events.extend(self.new_projection(None));
        }
        // The same question by other slices makes a coarse and a fine projection, which answer together.
        if self.one_in(2) {
            events.extend(self.new_projection(self.projections.first().cloned()));
        }
        events
    }

    /// Copies each row to a hundred later times, which makes enough slices for indexes and folding.
    fn bulk(&self) -> String {
        let digits = "(VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9))";
        let later = "ts + INTERVAL '7' MINUTES * (10 * a.d + b.d)";
        format!(
            "INSERT INTO t (id, site, kind, flag, n, price, x, other, {}) \
             SELECT id + a.d, site, COALESCE(kind, b.d), flag, n, price, x, other, {} FROM t, {digits} a (d), {digits} b (d)",
            self.stored_time(),
            if self.time_type == "computed" { format!("CAST({later} AS VARCHAR)") } else { later.into() },
        )
    }

    fn new_projection(&mut self, like: Option<Projection>) -> [Event; 2] {
        let (minutes, time) = self.pick(&[
            (5, "HOP({}, INTERVAL '5' MINUTES, INTERVAL '20' MINUTES)"),
            (5, "HOP({}, INTERVAL '10' MINUTES, INTERVAL '25' MINUTES)"),
            (5, "CUMULATE({}, INTERVAL '5' MINUTES, INTERVAL '1' HOUR)"),
            (1, "date_trunc('minute', ts)"),
            (15, "TUMBLE({}, INTERVAL '15' MINUTES)"),
            (30, "TUMBLE({}, INTERVAL '30' MINUTES, INTERVAL '10' MINUTES)"),
            (60, "FLOOR(ts TO HOUR)"),
            (1440, "CAST(ts AS DATE)"),
            (10_080, "date_trunc('week', ts)"),
            (0, ""),
        ]);
        let filter = self.one_in(4).then(|| self.pick(&FILTERS));
        let mut aggregates = self.some(&AGGREGATES[1..], 2);
        aggregates.push(AGGREGATES[0]);
        let own = Projection { keys: self.some(&KEYS, 2), aggregates, filter, minutes };
        let projection = Projection { minutes, ..like.unwrap_or(own) };
        let (from, time) = if time.contains("{}") {
            (time.replace("{}", "TABLE t, DESCRIPTOR(ts)"), "window_end")
        } else {
            ("t".into(), time)
        };
        let keys: Vec<_> = projection.keys.iter().copied().chain([time]).filter(|key| !key.is_empty()).collect();
        let name = format!("p{}", self.projections.len());
        let sql = format!(
            "SET TimeZone = '{}'; CREATE PROJECTION {name} AS SELECT {} FROM {from} {} {}",
            self.zone,
            [keys.clone(), projection.aggregates.clone()].concat().join(", "),
            projection.filter.map(|filter| format!("WHERE {filter}")).unwrap_or_default(),
            if keys.is_empty() { String::new() } else { format!("GROUP BY {}", keys.join(", ")) },
        );
        self.projections.push(projection);
        [("create", sql), ("refresh", format!("ALTER PROJECTION {name} REFRESH"))]
    }

    /// What happens before the next query, which is mostly nothing.
    pub(super) fn next_events(&mut self) -> Vec<Event> {
        let projection = self.random.usize(..self.projections.len());
        let alter = |action: &str| format!("ALTER PROJECTION p{projection} {action}");
        let row = format!("id % {} = {}", self.random.u32(5..60), self.random.u32(..5));
        vec![match self.random.u32(..120) {
            0..=13 => ("insert", format!("INSERT INTO {}", self.values(12))),
            14 => {
                let burst: Vec<_> = (0..9).map(|_| ("insert", format!("INSERT INTO {}", self.values(2)))).collect();
                return burst.into_iter().chain(self.one_in(3).then(|| ("compaction", String::new()))).collect();
            }
            15..=17 => ("delete", format!("DELETE FROM t WHERE {row}")),
            18 => (
                "delete",
                format!(
                    "DELETE FROM t WHERE ts BETWEEN '{0}Z' AND TIMESTAMP '{0}' + INTERVAL '20' MINUTES",
                    self.time()
                ),
            ),
            19 | 20 => ("update", format!("UPDATE t SET n = n + 1, site = 'us' WHERE {row}")),
            21 | 22 => ("update", format!("UPDATE t SET {} = {} WHERE {row}", self.stored_time(), self.time_text())),
            23 if self.one_in(2) => ("overwrite", format!("INSERT OVERWRITE {}", self.values(60))),
            23 => ("truncate", format!("TRUNCATE t; INSERT INTO {}", self.values(60))),
            24..=27 => ("suspend", alter("SUSPEND")),
            28 | 29 => ("resume", alter("RESUME")),
            30..=35 => ("refresh", alter("REFRESH")),
            36 => ("rebuild", alter("REBUILD")),
            37 => ("restart", String::new()),
            38 => ("crash", String::new()),
            39 => {
                self.added_columns += 1;
                ("add column", format!("ALTER TABLE t ADD COLUMN extra{} TIMESTAMP(3)", self.added_columns))
            }
            40 => (
                "transaction",
                format!(
                    "BEGIN; INSERT INTO {}; DELETE FROM t WHERE {row}; {}",
                    self.values(9),
                    self.pick(&["COMMIT", "ROLLBACK"])
                ),
            ),
            41 => ("view", format!("CREATE OR REPLACE VIEW v AS SELECT {}", self.rows)),
            _ => return Vec::new(),
        }]
    }
}
