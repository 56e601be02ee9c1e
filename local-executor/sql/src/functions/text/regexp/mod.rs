//! Functions of regular expressions.
//!
//! Each engine's patterns are translated for the regex crate, which matches in linear time and therefore has no
//! look-around and no back-references.

mod flink;
mod java_syntax;
mod matcher;
mod postgres;
mod postgres_syntax;
mod similar;
mod syntax;

pub(crate) use postgres::{INSTR, SUBSTRING};
pub(crate) use similar::{FLINK_SIMILAR_TO, PG_SIMILAR_TO, similar_to};

use crate::functions::entry::Overload::{Composed, Own};
use crate::functions::entry::{FunctionEntry, Meaning};
pub(super) use flink::MAP_PARTS;
pub(super) use postgres::MATCHES;

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["str_to_map"],
        Meaning::Flink(&[Composed(flink::str_to_map)]),
        "`(text[, between pairs, within a pair])` a MAP. The separators are patterns, by default `,` and `=`",
    ),
    FunctionEntry::new(
        &["regexp"],
        Meaning::Flink(&[Own(&flink::MATCHES)]),
        "`(text, pattern)` whether the pattern is found",
    ),
    FunctionEntry::new(
        &["regexp_like"],
        Meaning::Postgres(&[Own(&postgres::LIKE)]),
        "`(text, pattern[, flags])` whether the pattern is found",
    ),
    FunctionEntry::new(
        &["regexp_count"],
        Meaning::ByDialect { postgres: &[Own(&postgres::COUNT)], flink: &[Own(&flink::COUNT)] },
        "`(text, pattern[, start[, flags]])` the number of matches",
    ),
    FunctionEntry::new(
        &["regexp_instr"],
        Meaning::ByDialect { postgres: &[Composed(postgres::instr_call)], flink: &[Own(&flink::INSTR)] },
        "`(text, pattern[, start[, n[, end[, flags[, group]]]]])` the position of a match, or 0",
    ),
    FunctionEntry::new(
        &["regexp_substr"],
        Meaning::ByDialect { postgres: &[Own(&postgres::SUBSTR)], flink: &[Own(&flink::SUBSTR)] },
        "`(text, pattern[, start[, n[, flags[, group]]]])` the text of a match",
    ),
    FunctionEntry::new(
        &["regexp_extract"],
        Meaning::Flink(&[Own(&flink::EXTRACT)]),
        "`(text, pattern[, group])` a group of the first match, or all of that match",
    ),
    FunctionEntry::new(
        &["regexp_extract_all"],
        Meaning::Flink(&[Own(&flink::EXTRACT_ALL)]),
        "`(text, pattern[, group])` an array with a group of each match, by default the first group",
    ),
    FunctionEntry::new(
        &["regexp_matches"],
        Meaning::Postgres(&[crate::functions::Overload::Composed(|typer, args| {
            typer.try_call(&MATCHES, args)?.map(|all| typer.call(&crate::functions::EACH_OF, &[all])).transpose()
        })]),
        "`(text, pattern[, flags])` a row with that array, or with the flag `g` one for each match",
    ),
    FunctionEntry::new(
        &["regexp_match"],
        Meaning::Postgres(&[Own(&postgres::MATCH)]),
        "`(text, pattern[, flags])` an array of the first match's groups",
    ),
    FunctionEntry::new(
        &["regexp_replace"],
        Meaning::ByDialect {
            postgres: &[Own(&postgres::REPLACE), Own(&postgres::REPLACE_FROM)],
            flink: &[Own(&flink::REPLACE)],
        },
        "`(text, pattern, replacement[, start[, n]][, flags])` replaces the first match in Postgres, and all in Flink",
    ),
    FunctionEntry::new(
        &["regexp_replace_all"],
        Meaning::Extension(&[Own(&flink::REPLACE)]),
        "`(text, pattern, replacement)` Flink's REGEXP_REPLACE in either dialect",
    ),
    FunctionEntry::new(
        &["regexp_split_to_array"],
        Meaning::Postgres(&[Own(&postgres::SPLIT)]),
        "`(text, pattern[, flags])` an array of the parts between the matches",
    ),
];
