//! Java's date patterns, which Flink's functions take.

mod field;
mod lenient;
mod pattern;
mod plain;
mod print;
mod strict;
mod zones;

pub(crate) use pattern::{JavaClass, Pattern};
pub(crate) use plain::{read_date, read_jdbc_literal, read_timestamp};
pub(crate) use zones::NamedZone;
