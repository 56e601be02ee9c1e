//! Functions of JSON: Flink's, which read text by a path, and Postgres's, for the types `json` and `jsonb`.

mod building;
mod editing;
mod flink;
mod node;
mod path;
mod reading;
mod select;

use hopgate_exec::function::ScalarDefinition;

pub(crate) use building::{enclosed, pair, spelt};
pub(crate) use editing::{concatenated, without};
pub(crate) use reading::{JSONB_KEY, operator};

use super::FunctionEntry;

pub(super) static CATALOGS: &[&[FunctionEntry]] =
    &[flink::CATALOG, reading::CATALOG, building::CATALOG, editing::CATALOG];
pub(super) static INTERNAL: &[&[&ScalarDefinition]] = &[reading::INTERNAL, building::INTERNAL, editing::INTERNAL];
