//! The catalog's objects in their opened, usable form. `hopgate_manager` stores the records, and `ddl` changes them.
//!
//! Start at `OpenCatalog` in `objects`, which `loading` builds. `show` and `inspect` describe objects to users, and
//! `housekeeping` compacts and vacuums tables.

mod hinted;
mod housekeeping;
mod inspect;
mod loading;
mod objects;
mod open_table;
mod show;
mod table_records;
mod temporaries;

pub(crate) use hinted::hinted_id;
pub(crate) use housekeeping::{resume_clock, run, sweep};
pub(crate) use inspect::no_rows;
pub(crate) use objects::{OpenCatalog, OpenObject, desired_state_of, dialect_of, function_of, kind_of, name_of};
pub(crate) use open_table::OpenTable;
pub(crate) use table_records::{record_of, table_record};
pub(crate) use temporaries::{Temporaries, is_temporary};
