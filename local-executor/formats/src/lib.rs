//! The formats that rows come in and go out in.
//!
//! A [`Format`] turns records, which are bytes, into rows and back. A connector finds one by its name in the
//! `registry`, and knows nothing else of it. Parquet and COPY have no separate records, so they stand apart.

mod conform;
mod copy;
mod csv;
mod envelopes;
mod format;
pub mod json;
mod options;
pub mod parquet;
mod registry;
mod row_kind;
mod text;

pub use conform::{batch, conform, conform_batch, extended, find, holds, missing};
pub use copy::CopyDecoder;
pub use format::{Decoded, Decoder, Format, FormatRequest, LineDecoder};
pub use options::{CONNECTOR, OptionReader, invalid};
pub use registry::{open_format, unsupported_format};
pub use row_kind::RowKind;
pub use text::texts;
