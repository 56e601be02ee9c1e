//! Scalar functions of text and bytes, and the operators LIKE and SIMILAR TO.
//!
//! Lengths and positions count Unicode's code points in both dialects.

mod arguments;
mod case;
mod characters;
mod codecs;
mod concat;
mod encoding;
mod format;
mod hash;
mod kernel;
mod like;
mod numerals;
mod printf;
mod regexp;
mod search;
mod split;
mod substring;
mod url;

use hopgate_exec::function::ScalarDefinition;

pub(crate) use codecs::write_base64;
pub(crate) use kernel::{
    TextOutput, binaries, booleans, bytes_of, text_arrays, texts, to_boolean, to_bytes, to_text, to_text_array, written,
};
pub(crate) use like::like;
pub(crate) use regexp::similar_to;

use super::entry::FunctionEntry;

pub(crate) static CATALOGS: &[&[FunctionEntry]] = &[
    characters::CATALOG,
    case::CATALOG,
    concat::CATALOG,
    substring::CATALOG,
    search::CATALOG,
    split::CATALOG,
    regexp::CATALOG,
    encoding::CATALOG,
    format::CATALOG,
    hash::CATALOG,
    numerals::CATALOG,
    printf::CATALOG,
    url::CATALOG,
];

/// The definitions that the catalog reaches only through other expressions.
pub(crate) static INTERNAL: &[&ScalarDefinition] = &[
    &encoding::INT_TO_HEX,
    &like::FLINK_LIKE_PATTERN,
    &like::PG_LIKE_PATTERN,
    &regexp::FLINK_SIMILAR_TO,
    &format::FORMAT,
    &regexp::MATCHES,
    &regexp::MAP_PARTS,
    &regexp::INSTR,
    &regexp::SUBSTRING,
    &regexp::PG_SIMILAR_TO,
];
