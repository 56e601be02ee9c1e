//! Functions of ARRAY, MAP and ROW. The binder handles subscripts, `= ANY` and UNNEST.

mod editing;
mod joining;
mod library;
mod lists;
mod maps;
mod multisets;
mod searching;
mod sets;
mod shape;

use hopgate_exec::function::ScalarDefinition;
pub(crate) use multisets::{MULTISET, REPEATED};

use super::entry::FunctionEntry;

pub(crate) static CATALOGS: &[&[FunctionEntry]] = &[
    editing::CATALOG,
    joining::CATALOG,
    library::CATALOG,
    maps::CATALOG,
    searching::CATALOG,
    sets::CATALOG,
    shape::CATALOG,
];

pub(crate) static INTERNAL: &[&ScalarDefinition] = &[
    &editing::SORT,
    &joining::FLINK_JOIN,
    &joining::PG_JOIN,
    &maps::FROM_ARRAYS,
    &maps::UNION,
    &MULTISET,
    &REPEATED,
    &shape::COUNT_LEAVES,
];
