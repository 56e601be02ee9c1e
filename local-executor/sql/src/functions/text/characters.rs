//! The lengths of text, and its single characters.

use datafusion::arrow::array::ArrayRef;
use hopgate_exec::function::Arg::{Bytes, Integer};
use hopgate_exec::function::{CallBatch, ScalarDefinition};
use hopgate_types::{Result, SqlState};

use super::arguments::is_bytes;
use super::kernel::{bytes_of, integers, to_integer, to_text, written};
use crate::functions::entry::Overload::{Composed, Library, Own};
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["char_length", "character_length"],
        Meaning::Shared(&[Library("character_length")]),
        "`(text)` the number of characters",
    ),
    FunctionEntry::new(
        &["length"],
        Meaning::Postgres(&[Composed(length_of_bytes), Library("character_length")]),
        "`(text)` the number of characters, or `(bytes)` of bytes",
    ),
    FunctionEntry::new(
        &["octet_length"],
        Meaning::Postgres(&[Library("octet_length"), Own(&BYTE_COUNT)]),
        "`(text or bytes)` the number of bytes",
    ),
    FunctionEntry::new(
        &["bit_length"],
        Meaning::Postgres(&[Library("bit_length"), Own(&BIT_COUNT)]),
        "`(text or bytes)` the number of bits",
    ),
    FunctionEntry::new(
        &["ascii"],
        Meaning::Shared(&[Library("ascii")]),
        "`(text)` the code of the first character, or 0",
    ),
    FunctionEntry::new(
        &["chr"],
        Meaning::ByDialect { postgres: &[Own(&PG_CHR)], flink: &[Own(&FLINK_CHR)] },
        "`(code)` the character with this code, which Flink takes modulo 256",
    ),
    FunctionEntry::new(
        &["reverse"],
        Meaning::Shared(&[Library("reverse")]),
        "`(text)` the characters from last to first",
    ),
];

static BYTE_COUNT: ScalarDefinition = to_integer("bytes_length", &[Bytes], |call| sizes(call, 1)).infallible();
static BIT_COUNT: ScalarDefinition = to_integer("bytes_bit_length", &[Bytes], |call| sizes(call, 8));
static PG_CHR: ScalarDefinition = to_text("pg_chr", &[Integer], pg_chr);
static FLINK_CHR: ScalarDefinition = to_text("flink_chr", &[Integer], flink_chr).infallible();

fn length_of_bytes(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    if args.iter().all(is_bytes) { typer.try_call(&BYTE_COUNT, args) } else { Ok(None) }
}

fn sizes(call: &CallBatch<'_>, per_byte: usize) -> Result<ArrayRef> {
    integers(call, |row| Ok(Some(bytes_of(call, 0, row).len().saturating_mul(per_byte))))
}

fn pg_chr(call: &CallBatch<'_>) -> Result<ArrayRef> {
    written(call, |row, output| {
        let code = call.integer_or(0, row, 0);
        let character = u32::try_from(code).ok().filter(|code| *code > 0).and_then(char::from_u32);
        output.push_char(character.ok_or_else(|| {
            let state = if code < 0 { SqlState::InvalidParameterValue } else { SqlState::ProgramLimitExceeded };
            state.error(format!("text can hold no character with the code {code}"))
        })?)
    })
}

fn flink_chr(call: &CallBatch<'_>) -> Result<ArrayRef> {
    written(call, |row, output| {
        let code = call.integer_or(0, row, 0);
        output.extend((code >= 0).then_some(char::from(code as u8)))
    })
}
