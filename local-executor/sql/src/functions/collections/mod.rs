//! Functions of ARRAY, MAP and ROW. The binder handles subscripts, `= ANY` and UNNEST.

mod editing;
mod joining;
mod library;
mod lists;
mod maps;
mod searching;
mod sets;
mod shape;

use hopgate_exec::function::ScalarDefinition;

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

pub(crate) static INTERNAL: &[&ScalarDefinition] =
    &[&editing::SORT, &joining::FLINK_JOIN, &joining::PG_JOIN, &maps::FROM_ARRAYS, &maps::UNION, &shape::COUNT_LEAVES];
