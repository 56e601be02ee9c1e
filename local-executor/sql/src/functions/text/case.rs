//! Upper and lower case.
//!
//! Postgres maps each character to one character, so `ß` stays. Flink follows Java, where it becomes `SS`,
//! and DataFusion's functions do the same.

use datafusion::arrow::array::ArrayRef;
use hopgate_exec::function::Arg::Text;
use hopgate_exec::function::{CallBatch, ScalarDefinition};
use hopgate_types::Result;

use super::kernel::{to_text, written};
use crate::functions::entry::Overload::{Library, Own};
use crate::functions::entry::{FunctionEntry, Meaning};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["lower"],
        Meaning::ByDialect { postgres: &[Own(&PG_LOWER)], flink: &[Library("lower")] },
        "`(text)` the text in lower case",
    ),
    FunctionEntry::new(
        &["upper"],
        Meaning::ByDialect { postgres: &[Own(&PG_UPPER)], flink: &[Library("upper")] },
        "`(text)` the text in upper case",
    ),
    FunctionEntry::new(
        &["initcap"],
        Meaning::Shared(&[Own(&INITCAP)]),
        "`(text)` each word's first letter in upper case, and the others in lower case",
    ),
];

pub(super) static PG_LOWER: ScalarDefinition =
    to_text("pg_lower", &[Text], |call| convert(call, str::make_ascii_lowercase, lower_case)).infallible();
static PG_UPPER: ScalarDefinition =
    to_text("pg_upper", &[Text], |call| convert(call, str::make_ascii_uppercase, upper_case)).infallible();
static INITCAP: ScalarDefinition = to_text("capitalize_words", &[Text], initcap).infallible();

pub(super) fn lower_case(character: char) -> char {
    character.to_lowercase().next().unwrap_or(character)
}

fn upper_case(character: char) -> char {
    let shifted = |by| char::from_u32(u32::from(character) + by).unwrap_or(character);
    let mut upper = character.to_uppercase();
    match (character, upper.next(), upper.next()) {
        (_, Some(only), None) => only,
        // Greek letters with an iota below have a capital of one character too.
        ('\u{1F80}'..='\u{1F87}' | '\u{1F90}'..='\u{1F97}' | '\u{1FA0}'..='\u{1FA7}', ..) => shifted(8),
        ('\u{1FB3}' | '\u{1FC3}' | '\u{1FF3}', ..) => shifted(9),
        _ => character,
    }
}

fn convert(call: &CallBatch<'_>, ascii: fn(&mut str), unicode: fn(char) -> char) -> Result<ArrayRef> {
    written(call, |row, output| {
        let text = call.text_or(0, row, "");
        if text.is_ascii() {
            output.push(text).map(|()| ascii(output.written()))
        } else {
            output.extend(text.chars().map(unicode))
        }
    })
}

fn initcap(call: &CallBatch<'_>) -> Result<ArrayRef> {
    written(call, |row, output| {
        let mut is_in_word = false;
        output.extend(call.text_or(0, row, "").chars().map(|character| {
            let converted = if is_in_word { lower_case(character) } else { upper_case(character) };
            // Superscripts and fractions are numeric to Rust, but end a word in Postgres.
            is_in_word = character.is_alphanumeric() && !matches!(character, '²' | '³' | '¹' | '¼'..='¾');
            converted
        }))
    })
}
