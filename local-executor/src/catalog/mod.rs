//! The catalog's objects, opened: loading them, describing them, and their housekeeping.

mod housekeeping;
mod inspect;
mod loading;
mod objects;
mod open_table;
mod show;

pub(crate) use housekeeping::{resume_clock, run, sweep};
pub(crate) use inspect::no_rows;
pub(crate) use objects::{
    OpenCatalog, OpenObject, desired_state_of, dialect_of, function_of, kind_of, name_of, record_of,
};
pub(crate) use open_table::OpenTable;
