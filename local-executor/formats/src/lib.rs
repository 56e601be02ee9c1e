//! The formats in which rows are read and written: CSV, JSON, Avro, raw values, changelog envelopes, Parquet and COPY.
//!
//! Start at [`Format`], which turns records, which are bytes, into rows and back. A connector finds one by name with
//! [`open_format`], and knows nothing else of it. Parquet and COPY have no separate records, so they stand apart, as
//! [`parquet`] and [`CopyDecoder`]. `text` holds what CSV and JSON share.

pub mod avro;
mod conform;
mod copy;
mod csv;
mod envelopes;
mod format;
pub mod json;
mod options;
pub mod parquet;
mod raw;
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
