//! Reads values of any type from text, and reads and writes JSON. Start with [`ColumnBuilder`].

mod builder;
mod nested;
mod read_json;
mod scalars;
mod write_json;

pub use builder::{ColumnBuffer, ColumnBuilder, ValueSyntax, invalid_value, null_violation};
pub use nested::{array_items, quote_item};
pub use read_json::{read_json_record, read_json_value, read_nested};
pub use scalars::{from_postgres_text, from_text};
pub use write_json::{JsonColumn, JsonShape, write_json, write_json_array};
