//! Makes up a fact table with its dimensions, their projections, and the things that happen to them.

use std::path::PathBuf;

use fastrand::Rng;

use super::queries::StarPlan;

/// Something that happens, with its SQL for each server.
pub(super) struct StarEvent {
    pub(super) kind: &'static str,
    pub(super) ours: String,
    pub(super) postgres: String,
    /// A file of facts to write, or to remove if it has no text.
    pub(super) file: Option<(PathBuf, Option<String>)>,
}

fn on_both(kind: &'static str, sql: String) -> StarEvent {
    StarEvent { kind, ours: sql.clone(), postgres: sql, file: None }
}

fn on_ours(kind: &'static str, ours: String) -> StarEvent {
    StarEvent { kind, ours, postgres: String::new(), file: None }
}

/// A column's name and type, and the literals that it takes its values from.
type StarColumn = (&'static str, &'static str, &'static [&'static str]);

pub(super) struct StarTable {
    pub(super) name: &'static str,
    /// How many of the first columns are its PRIMARY KEY, in the worlds in which it has one.
    key_width: usize,
    pub(super) columns: &'static [StarColumn],
}

const IDS: &[&str] = &["1", "2", "3", "4", "5", "6", "7", "-8", "900000"];
const FEW: &[&str] = &["0", "1", "2"];
const CODES: &[&str] = &["'a'", "'b'", "'c'", "'A'", "''"];
const DAYS: &[&str] = &["'2024-01-30'", "'2024-01-31'", "'2024-02-01'", "'2024-02-02'"];
const NUMBERS: &[&str] = &["-3", "0", "1", "2", "5", "7", "11", "40"];
const TIMES: &[&str] = &[
    "'2024-01-31 22:10:00'",
    "'2024-01-31 22:59:59.999'",
    "'2024-01-31 23:00:00'",
    "'2024-01-31 23:40:00'",
    "'2024-02-01 00:00:00'",
    "'2024-02-01 00:20:00'",
    "'2024-02-01 01:30:00'",
    "'2023-06-01 12:00:00'",
];
/// No projection reads it.
const NOTE: StarColumn = ("note", "INT", NUMBERS);

const FACTS: StarTable = StarTable {
    name: "facts",
    key_width: 1,
    columns: &[
        ("id", "INT", &[]),
        ("cust", "INT", IDS),
        ("payer", "BIGINT", IDS),
        ("item", "TEXT", CODES),
        ("shop", "INT", FEW),
        ("dt", "DATE", DAYS),
        ("n", "BIGINT", NUMBERS),
        ("price", "DECIMAL(10, 2)", &["0.01", "2.50", "-2.50", "19.99"]),
        ("x", "DOUBLE PRECISION", &["0.25", "-7.5", "1000", "3"]),
        ("ts", "TIMESTAMP(3)", TIMES),
    ],
};

const DIMENSIONS: [StarTable; 6] = [
    StarTable {
        name: "customers",
        key_width: 1,
        columns: &[
            ("id", "INT", IDS),
            ("segment", "TEXT", CODES),
            ("nation", "INT", FEW),
            ("active", "BOOLEAN", &["true", "true", "false"]),
            NOTE,
        ],
    },
    StarTable {
        name: "nations",
        key_width: 1,
        columns: &[("id", "INT", FEW), ("region", "TEXT", &["'east'", "'west'"]), NOTE],
    },
    StarTable {
        name: "items",
        key_width: 2,
        columns: &[("code", "TEXT", CODES), ("shop", "INT", FEW), ("kind", "INT", FEW), ("cost", "INT", NUMBERS), NOTE],
    },
    StarTable {
        name: "tags",
        key_width: 0,
        columns: &[("item", "TEXT", CODES), ("tag", "TEXT", &["'new'", "'sale'", "'x'"]), NOTE],
    },
    StarTable {
        name: "dates",
        key_width: 1,
        columns: &[("dt", "DATE", DAYS), ("opens", "TIMESTAMP(3)", TIMES), ("week", "INT", FEW), NOTE],
    },
    StarTable {
        name: "labels",
        key_width: 1,
        columns: &[("segment", "TEXT", CODES), ("label", "TEXT", &["'big'", "'small'"]), NOTE],
    },
];

pub(super) fn table(name: &str) -> &'static StarTable {
    DIMENSIONS.iter().find(|it| it.name == name).unwrap_or(&FACTS)
}

pub(super) struct StarWorld {
    pub(super) random: Rng,
    /// For the values that a query asks for, which change when it is asked again.
    pub(super) values: Rng,
    pub(super) projections: Vec<StarPlan>,
    /// The seeds of the latest queries.
    pub(super) asked: Vec<u64>,
    /// The tables that have a PRIMARY KEY.
    pub(super) keyed: Vec<&'static str>,
    /// Whether its definition marks `facts` as the fact table, which a window over it needs.
    pub(super) has_watermark: bool,
    /// If the facts are files: their directory, and the first id in each.
    files: Option<(PathBuf, Vec<u32>)>,
    ids: u32,
    /// The table that the open transaction writes.
    transaction: Option<&'static StarTable>,
}

impl StarWorld {
    pub(super) fn new(seed: u64, directory: PathBuf) -> Self {
        let mut random = Rng::with_seed(seed);
        let files = (seed % 5 == 4).then(|| std::fs::create_dir(&directory).map(|()| (directory, Vec::new())).unwrap());
        let tables = DIMENSIONS.iter().chain(files.is_none().then_some(&FACTS));
        let keyed = tables.filter(|it| it.key_width > 0 && random.u8(..4) > 0).map(|it| it.name).collect();
        let (values, has_watermark) = (random.fork(), random.bool());
        Self {
            random,
            values,
            projections: Vec::new(),
            asked: Vec::new(),
            keyed,
            has_watermark,
            files,
            ids: 0,
            transaction: None,
        }
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    pub(super) fn one_in(&mut self, chances: u32) -> bool {
        self.random.u32(..chances) == 0
    }

    fn key_width(&self, table: &StarTable) -> usize {
        if self.keyed.contains(&table.name) { table.key_width } else { 0 }
    }

    /// Up to `most` rows, no two with one PRIMARY KEY. A fact may have the id of an earlier one.
    fn rows(&mut self, table: &StarTable, most: u32) -> Vec<Vec<String>> {
        let (mut rows, width) = (Vec::<Vec<String>>::new(), self.key_width(table));
        for _ in 0..self.random.u32(most.div_ceil(2)..=most) {
            let values = table.columns.iter().enumerate().map(|(place, (_, _, values))| match values {
                [] if width > 0 && self.one_in(8) => self.random.u32(..=self.ids).to_string(),
                [] => {
                    self.ids += 1;
                    self.ids.to_string()
                }
                _ if place >= width && self.one_in(9) => "NULL".into(),
                _ => self.pick(values).into(),
            });
            let row: Vec<_> = values.collect();
            rows.extend((width == 0 || rows.iter().all(|it| it[..width] != row[..width])).then_some(row));
        }
        rows
    }

    fn insert(&mut self, table: &StarTable, most: u32) -> StarEvent {
        let (first, width) = (self.ids + 1, self.key_width(table));
        let rows = self.rows(table, most);
        let listed = |width: usize| {
            rows.iter().map(|row| format!("({})", row[..width].join(", "))).collect::<Vec<_>>().join(", ")
        };
        let sql = format!("INSERT INTO {} VALUES {}", table.name, listed(table.columns.len()));
        if let Some((directory, files)) = self.files.as_mut().filter(|_| table.name == FACTS.name) {
            files.push(first);
            let record = |row: &Vec<String>| {
                let members = table.columns.iter().zip(row).map(|(column, value)| format!("\"{}\": {value}", column.0));
                format!("{{{}}}\n", members.collect::<Vec<_>>().join(", ").replace('\'', "\"").replace("NULL", "null"))
            };
            let file = Some((directory.join(format!("{first}.json")), Some(rows.iter().map(record).collect())));
            return StarEvent { kind: "new file", ours: String::new(), postgres: sql, file };
        }
        let key: Vec<_> = table.columns[..width].iter().map(|it| it.0).collect();
        let replaced = if width > 0 {
            format!("DELETE FROM {} WHERE ({}) IN ({});", table.name, key.join(", "), listed(width))
        } else {
            String::new()
        };
        let kind = if table.name == FACTS.name { "insert facts" } else { "upsert dimension" };
        StarEvent { kind, postgres: replaced + &sql, ours: sql, file: None }
    }

    pub(super) fn setup(&mut self) -> Vec<StarEvent> {
        let mut events = Vec::new();
        for table in DIMENSIONS.iter().chain([&FACTS]) {
            let columns: Vec<_> = table.columns.iter().map(|(name, kind, _)| format!("{name} {kind}")).collect();
            let create = |more: &str| format!("CREATE TABLE {} ({}{more})", table.name, columns.join(", "));
            let key: Vec<_> = table.columns[..self.key_width(table)].iter().map(|it| it.0).collect();
            let mut more =
                if key.is_empty() { String::new() } else { format!(", PRIMARY KEY ({}) NOT ENFORCED", key.join(", ")) };
            let mut options = String::new();
            if table.name == FACTS.name {
                more += if self.has_watermark { ", WATERMARK FOR ts AS ts" } else { "" };
                options.extend(self.files.iter().map(|it| {
                    format!(" WITH ('connector' = 'filesystem', 'format' = 'json', 'path' = '{}')", it.0.display())
                }));
            }
            events.push(StarEvent { kind: "create", ours: create(&more) + &options, postgres: create(""), file: None });
            events.push(self.insert(table, if table.name == FACTS.name { 80 } else { 12 }));
        }
        for number in 0..self.random.u32(1..=2) {
            let (plan, sql) = self.new_projection();
            events.push(on_ours(
                "create",
                format!("CREATE PROJECTION p{number} AS {sql}; ALTER PROJECTION p{number} REFRESH"),
            ));
            self.projections.push(plan);
        }
        events
    }

    fn remove_file(&mut self) -> Option<StarEvent> {
        let (directory, files) = self.files.as_mut().filter(|(_, files)| files.len() > 1)?;
        // A removed file's ids are gone, so a file has all that are left from its first to the next file's.
        let place = self.random.usize(1..files.len());
        let (first, end) = (files.remove(place), files.get(place).copied().unwrap_or(u32::MAX >> 1));
        let (postgres, path) =
            (format!("DELETE FROM facts WHERE id >= {first} AND id < {end}"), directory.join(format!("{first}.json")));
        Some(StarEvent { kind: "remove file", ours: String::new(), postgres, file: Some((path, None)) })
    }

    fn write(&mut self, table: &'static StarTable) -> Vec<StarEvent> {
        let (name, is_facts) = (table.name, table.name == FACTS.name);
        let (chosen, _, values) = self.pick(&table.columns[usize::from(is_facts)..]);
        let some = if is_facts {
            format!("id % 17 = {}", self.random.u32(..17))
        } else {
            format!("{chosen} = {}", self.pick(values))
        };
        let changeable = &table.columns[self.key_width(table).max(usize::from(is_facts))..];
        let (column, _, values) = self.pick(changeable);
        vec![match self.random.u32(..20) {
            0..10 => self.insert(table, if is_facts { 8 } else { 2 }),
            _ if is_facts && self.files.is_some() => return self.remove_file().into_iter().collect(),
            10..16 => {
                let value = if self.one_in(8) { "NULL" } else { self.pick(values) };
                on_both(
                    if is_facts { "update facts" } else { "update dimension" },
                    format!("UPDATE {name} SET {column} = {value} WHERE {some}"),
                )
            }
            16..19 => on_both(
                if is_facts { "delete facts" } else { "delete dimension" },
                format!("DELETE FROM {name} WHERE {some}"),
            ),
            _ => {
                let refill = (is_facts || !self.one_in(3)).then(|| self.insert(table, if is_facts { 60 } else { 12 }));
                return [on_both("truncate", format!("TRUNCATE {name}"))].into_iter().chain(refill).collect();
            }
        }]
    }

    /// A table to write to, which is mostly one that a projection reads.
    fn some_table(&mut self) -> &'static StarTable {
        let read: Vec<_> = self.projections.iter().flat_map(StarPlan::tables).chain([FACTS.name, "labels"]).collect();
        table(self.pick(&read))
    }

    pub(super) fn end_transaction(&mut self, how: &str) -> Vec<StarEvent> {
        self.transaction.take().map(|_| on_both("end of transaction", how.into())).into_iter().collect()
    }

    /// What happens before the next query.
    pub(super) fn next_events(&mut self) -> Vec<StarEvent> {
        if let Some(table) = self.transaction {
            let how = self.pick(&["COMMIT", "ROLLBACK"]);
            return if self.one_in(2) { self.write(table) } else { self.end_transaction(how) };
        }
        let (projection, table) = (self.random.usize(..self.projections.len()), self.some_table());
        let alter = |kind, action: &str| vec![on_ours(kind, format!("ALTER PROJECTION p{projection} {action}"))];
        match self.random.u32(..200) {
            0..60 => self.write(table),
            60..75 => [table, self.some_table(), self.some_table()].into_iter().flat_map(|it| self.write(it)).collect(),
            75..81 if table.name != FACTS.name || self.files.is_none() => {
                self.transaction = Some(table);
                [on_both("begin", "BEGIN".into())].into_iter().chain(self.write(table)).collect()
            }
            81..86 => alter("suspend", "SUSPEND"),
            86..90 => alter("resume", "RESUME"),
            90..115 => alter("refresh", "REFRESH"),
            115 => alter("rebuild", "REBUILD"),
            116 => vec![on_ours("restart", String::new())],
            117 | 118 => vec![on_ours("crash", String::new())],
            119 if self.one_in(4) => {
                let burst: Vec<_> = (0..9).map(|_| self.insert(table, 1)).collect();
                burst.into_iter().chain([on_ours("compaction", String::new())]).collect()
            }
            _ => Vec::new(),
        }
    }
}
