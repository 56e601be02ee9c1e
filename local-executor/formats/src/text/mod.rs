//! What the text formats share: options, parsing and printing values, the quick path, and finding a malformed record.

mod columns;
mod decoder;
mod options;
mod quick;
mod values;

pub use columns::texts;
pub(crate) use columns::{TextColumn, TextValues};
pub(crate) use decoder::TextDecoder;
pub(crate) use options::{ElementSyntax, TextOptions};
pub(crate) use quick::{QuickColumn, QuickKind, decode_lines, digits, integer};
pub(crate) use values::{has_elements, is_enclosed};
