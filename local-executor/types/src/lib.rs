//! The vocabulary that every other crate shares: errors, names, data types, time, casts, and values as text.
//!
//! Start with [`SqlError`], [`Name`] and the [`time`] module. Nothing here parses SQL or runs a plan.

mod casts;
mod copy_format;
mod data_type;
mod dialect;
mod error;
mod json;
mod name;
pub mod numeric;
mod options;
pub mod print;
mod secrets;
pub mod serde_arrow;
mod sort_key;
mod table;
mod text;
pub mod time;
mod udf;
mod unique_names;
mod uuid;

pub use casts::{Caster, Convert, Shift, can_cast, cannot_cast, convert_array, loses_fraction, rounds};
pub use copy_format::CopyFormat;
pub use data_type::{ambiguous_field, in_zone, map_leaves, portable_name, type_name};
pub use dialect::Dialect;
pub use error::{Notice, Result, SqlError, SqlState, nearest, out_of_memory};
pub use json::{JSON, JSONB, JsonValue, is_json, json_as_text, json_deeper, json_string, jsonb_key};
pub use name::{Name, PartialName, RESERVED, ROW_NUMBER, parameter_index, quote};
pub use options::{OptionMap, check_options, parse_bool};
pub use secrets::{before_secrets, shown_option};
pub use sort_key::{LENGTH, has_other_key, key_of};
pub use table::{ResolvedTable, StoredColumn, TimeColumn};
pub use text::{
    ColumnBuffer, ColumnBuilder, JsonColumn, JsonShape, ValueSyntax, array_items, from_postgres_text, from_text,
    invalid_value, null_violation, quote_item, read_json_record, read_json_value, read_nested, write_json,
    write_json_array,
};
pub use udf::call_of;
pub use unique_names::{marked, number_of, numbered, without_marks};
pub use uuid::{UUID, parse_uuid};
