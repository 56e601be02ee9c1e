//! The catalog of functions. A name is a built-in function only if it is listed here, and each is tested against its
//! reference engine.

use super::{derived, gaps};
use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use hopgate_exec::function::ScalarDefinition;
use hopgate_types::Dialect;

use super::entry::{FunctionEntry, Meaning, Overload};
use super::{
    arithmetic, bucketing, calendar, casts, clock, collections, conditional, fields, formatting, intervals, json, keys,
    math, series, subscripts, system, text,
};

/// Each family's name in the manual, and its entries.
fn families() -> Vec<(&'static str, Vec<&'static [FunctionEntry]>)> {
    vec![
        ("conditional", vec![conditional::CATALOG, derived::CONDITIONAL]),
        ("numbers", [math::CATALOGS, &[derived::NUMBERS]].concat()),
        ("text", [text::CATALOGS, &[derived::TEXT]].concat()),
        ("JSON", json::CATALOGS.to_vec()),
        (
            "time",
            vec![
                clock::CATALOG,
                bucketing::CATALOG,
                fields::CATALOG,
                calendar::CATALOG,
                intervals::CATALOG,
                derived::TIME,
                gaps::CATALOG,
                super::watermark::CATALOG,
            ],
        ),
        ("patterns", vec![formatting::CATALOG]),
        ("collections", [collections::CATALOGS, &[series::CATALOG, derived::COLLECTIONS]].concat()),
        ("bitmaps", vec![super::bitmaps::CATALOG]),
        ("aggregate", vec![super::aggregates::CATALOG.as_slice(), super::aggregates::COMPOSED]),
        ("OVER", vec![super::aggregates::OVER_CATALOG]),
        ("system", vec![system::CATALOG, super::type_of::CATALOG]),
    ]
}

static BY_NAME: LazyLock<BTreeMap<&'static str, (&'static str, &'static FunctionEntry)>> = LazyLock::new(|| {
    let entries =
        families().into_iter().flat_map(|(family, lists)| lists.into_iter().flatten().map(move |it| (family, it)));
    entries.flat_map(|(family, entry)| entry.names.iter().map(move |name| (*name, (family, entry)))).collect()
});

pub(crate) fn find(name: &str) -> Option<&'static FunctionEntry> {
    BY_NAME.get(name).map(|(_, entry)| *entry)
}

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    BY_NAME.keys().copied()
}

/// Finds one of Hopgate's own functions by the name that it has in plans.
pub(crate) fn definition(name: &str) -> Option<&'static ScalarDefinition> {
    static ALL: LazyLock<HashMap<&'static str, &'static ScalarDefinition>> = LazyLock::new(|| {
        let overloads = BY_NAME.values().flat_map(|(_, entry)| entry.overloads(Dialect::Postgres));
        let named = overloads.filter_map(|(it, _)| if let Overload::Own(own) = it { Some(*own) } else { None });
        let internal = [
            arithmetic::INTERNAL,
            super::bitmaps::INTERNAL,
            bucketing::INTERNAL,
            calendar::INTERNAL,
            casts::INTERNAL,
            collections::INTERNAL,
            conditional::INTERNAL,
            fields::INTERNAL,
            formatting::INTERNAL,
            intervals::INTERNAL,
            keys::INTERNAL,
            math::INTERNAL,
            series::INTERNAL,
            subscripts::INTERNAL,
            text::INTERNAL,
        ];
        let internal = internal.into_iter().chain(json::INTERNAL.iter().copied()).flatten().copied();
        named.chain(internal).chain([&super::MODE, &super::WEIGHTED]).map(|it| (it.name, it)).collect()
    });
    ALL.get(name).copied()
}

/// A row of SHOW FUNCTIONS.
#[derive(Debug, Clone, Copy)]
pub struct BuiltIn {
    pub name: &'static str,
    pub family: &'static str,
    pub meaning: &'static str,
    pub summary: &'static str,
}

/// All built-in functions, sorted by name.
pub fn built_in_functions() -> Vec<BuiltIn> {
    let described = BY_NAME.iter().map(|(name, (family, entry))| {
        let meaning = match entry.meaning {
            Meaning::Shared(_) => "both",
            Meaning::Postgres(_) => "postgres",
            Meaning::Flink(_) => "flink",
            Meaning::ByDialect { .. } => "by dialect",
            Meaning::Extension(_) => "extension",
        };
        BuiltIn { name, family, meaning, summary: entry.summary }
    });
    described.collect()
}
