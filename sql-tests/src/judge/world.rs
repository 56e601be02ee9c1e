//! Makes up a time zone and a few small tables.

use fastrand::Rng;

use super::kind::Kind;
use super::templates::Templates;

const ZONES: [&str; 6] = ["UTC", "UTC", "America/New_York", "Europe/Berlin", "Asia/Kolkata", "Australia/Lord_Howe"];

/// The table that has every column, some rows, and the projections.
pub(super) const MAIN_TABLE: &str = "t1";

/// The columns that are not simply of their kind's type: name, kind, type, and the list of words for their values.
const SIZED_COLUMNS: [(&str, Kind, &str, &str); 5] = [
    ("j", Kind::Small, "INT", "small"),
    ("w", Kind::Decimal, "DECIMAL(24, 6)", "micros"),
    ("u", Kind::Text, "VARCHAR(200)", "text"),
    ("sec", Kind::Timestamp, "TIMESTAMP(0)", "whole_timestamp"),
    ("ms", Kind::Timestamp, "TIMESTAMP(3)", "milli_timestamp"),
];

/// A table, a view or a query of WITH.
#[derive(Debug, Clone)]
pub(super) struct Relation {
    pub(super) name: String,
    /// A column `id` is unique and never NULL.
    pub(super) columns: Vec<(String, Kind)>,
    pub(super) definition: String,
    /// The INSERT that fills a table, unless it is empty.
    pub(super) rows: Option<String>,
}

impl Relation {
    pub(super) fn has_projections(&self) -> bool {
        self.name == MAIN_TABLE
    }
}

pub(super) struct World {
    pub(super) zone: &'static str,
    /// The first is [`MAIN_TABLE`].
    pub(super) tables: Vec<Relation>,
    pub(super) views: Vec<Relation>,
}

impl World {
    pub(super) fn new(random: &mut Rng, templates: &Templates) -> Self {
        let sizes =
            [random.usize(8..=14), random.usize(3..=8), if random.u8(..4) == 0 { 0 } else { random.usize(1..=6) }];
        let tables =
            (1..).zip(sizes).map(|(number, size)| table(format!("t{number}"), size, random, templates)).collect();
        Self { zone: random.choice(ZONES).unwrap(), tables, views: Vec::new() }
    }
}

fn table(name: String, size: usize, random: &mut Rng, templates: &Templates) -> Relation {
    use Kind::*;
    let kinds = [
        Small, SmallInt, Int, BigInt, Money, Decimal, Quarter, Double, Real, Text, Bool, Date, Time, Timestamp, Instant,
    ];
    let plain = kinds.into_iter().chain([Ints, Texts]).map(|it| (it.column_name(), it, it.sql_type(), it.name()));
    let columns: Vec<_> = plain
        .chain(SIZED_COLUMNS)
        .filter(|column| name == MAIN_TABLE || column.0 == "k" || random.u8(..5) < 2)
        .collect();

    let mut rows: Vec<Vec<&str>> = Vec::new();
    for _ in 0..size {
        let is_duplicate = !rows.is_empty() && random.u8(..7) == 0;
        let row = if is_duplicate {
            rows[random.usize(..rows.len())].clone()
        } else {
            columns.iter().map(|it| if random.u8(..7) == 0 { "NULL" } else { templates.value(it.3, random) }).collect()
        };
        rows.push(row);
    }
    let rows: Vec<_> = (1..).zip(rows).map(|(id, row)| format!("\n  ({id}, {})", row.join(", "))).collect();
    let declared: Vec<_> = columns.iter().map(|(name, _, sql_type, _)| format!("{name} {sql_type}")).collect();
    Relation {
        columns: [("id".into(), Small)].into_iter().chain(columns.iter().map(|it| (it.0.into(), it.1))).collect(),
        definition: format!("CREATE TABLE {name} (id INT NOT NULL, {})", declared.join(", ")),
        rows: (size > 0).then(|| format!("INSERT INTO {name} VALUES{}", rows.join(","))),
        name,
    }
}
