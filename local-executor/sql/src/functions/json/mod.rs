//! Functions of JSON: Flink's, which read text by a path, and Postgres's, for the types `json` and `jsonb`.

mod building;
mod constructors;
mod editing;
mod flink;
mod node;
mod path;
mod reading;
mod select;

use hopgate_exec::function::ScalarDefinition;

pub(crate) use building::{enclosed, pair, spelt};
pub(crate) use constructors::{ARRAY_OF_ITEMS, OBJECT_OF_COUNTS, member, skips_nulls};
pub(crate) use editing::{concatenated, without};
pub(crate) use reading::{JSONB_KEY, operator};

use super::FunctionEntry;

pub(super) static CATALOGS: &[&[FunctionEntry]] =
    &[flink::CATALOG, constructors::CATALOG, reading::CATALOG, building::CATALOG, editing::CATALOG];
pub(super) static INTERNAL: &[&[&ScalarDefinition]] =
    &[flink::INTERNAL, constructors::INTERNAL, reading::INTERNAL, building::INTERNAL, editing::INTERNAL];
