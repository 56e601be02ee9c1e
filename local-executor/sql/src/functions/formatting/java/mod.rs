//! Java's date patterns, which Flink's functions take.

mod field;
mod lenient;
mod pattern;
mod plain;
mod print;
mod strict;
mod zones;

pub(super) use pattern::{Class, Pattern};
pub(super) use plain::{read_date, read_jdbc_literal, read_timestamp};
pub(super) use zones::NamedZone;
