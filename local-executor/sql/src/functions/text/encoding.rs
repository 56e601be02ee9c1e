//! Functions between bytes, numbers and their spellings as text.
//!
//! ENCODE and DECODE go in opposite directions in the two engines: Postgres's ENCODE writes bytes in a format
//! such as `hex`, and Flink's gives the bytes of a text in a character set. No name is both a format and a
//! character set, so a literal name chooses the function, and the dialect chooses only for other arguments.

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::Arg::{Bytes, Integer, Text};
use hopgate_exec::function::{CallBatch, LastCompiled, ScalarDefinition};
use hopgate_types::{Result, SqlError, SqlState};

use super::arguments::text_literal;
use super::codecs::{
    Charset, hex_byte, read_base64, read_escaped, read_hex, write_base64, write_base64_lines, write_escaped, write_hex,
};
use super::kernel::{binaries, bytes_of, to_bytes, to_text, written};
use crate::functions::entry::Overload::{Composed, Library, Own};
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["encode"],
        Meaning::ByDialect {
            postgres: &[Composed(encode_by_name), Own(&PG_ENCODE)],
            flink: &[Composed(encode_by_name), Own(&FLINK_ENCODE)],
        },
        "`(bytes, format)` as hex, base64 or escape text, or `(text, charset)` as bytes",
    ),
    FunctionEntry::new(
        &["decode"],
        Meaning::ByDialect {
            postgres: &[Composed(decode_by_name), Own(&PG_DECODE)],
            flink: &[Composed(decode_by_name), Own(&FLINK_DECODE)],
        },
        "`(text, format)` the bytes of hex, base64 or escape text, or `(bytes, charset)` as text",
    ),
    FunctionEntry::new(&["to_base64"], Meaning::Flink(&[Own(&TO_BASE64)]), "`(text)` its bytes in Base64"),
    FunctionEntry::new(
        &["from_base64"],
        Meaning::Flink(&[Own(&FROM_BASE64)]),
        "`(text)` the text that this Base64 spells",
    ),
    FunctionEntry::new(
        &["to_hex"],
        Meaning::Postgres(&[Composed(narrow_to_hex), Library("to_hex")]),
        "`(integer)` in lower-case hexadecimal",
    ),
    FunctionEntry::new(
        &["hex"],
        Meaning::Flink(&[Own(&HEX_OF_TEXT), Own(&HEX_OF_INTEGER)]),
        "`(integer or text)` in upper-case hexadecimal",
    ),
    FunctionEntry::new(
        &["unhex"],
        Meaning::Flink(&[Own(&UNHEX)]),
        "`(text)` the bytes that hexadecimal text spells, or NULL",
    ),
];

static PG_ENCODE: ScalarDefinition = to_text("pg_encode", &[Bytes, Text], pg_encode);
static PG_DECODE: ScalarDefinition = to_bytes("pg_decode", &[Text; 2], pg_decode);
static FLINK_ENCODE: ScalarDefinition = to_bytes("flink_encode", &[Text; 2], flink_encode);
static FLINK_DECODE: ScalarDefinition = to_text("flink_decode", &[Bytes, Text], flink_decode);
static TO_BASE64: ScalarDefinition =
    to_text("to_base64", &[Bytes], |call| written(call, |row, output| write_base64(bytes_of(call, 0, row), output)));
static FROM_BASE64: ScalarDefinition = to_text("from_base64", &[Text], from_base64);
pub(super) static INT_TO_HEX: ScalarDefinition = to_text("int_to_hex", &[Integer], int_to_hex).infallible();
static HEX_OF_TEXT: ScalarDefinition = to_text("hex_of_text", &[Text], hex_of_text);
static HEX_OF_INTEGER: ScalarDefinition = to_text("hex_of_integer", &[Integer], hex_of_integer).infallible();
static UNHEX: ScalarDefinition = to_bytes("unhex", &[Text], unhex).infallible();

#[derive(Clone, Copy, PartialEq, Eq)]
enum ByteEncoding {
    Hex,
    Base64,
    /// DataFusion's `base64pad`.
    Base64OnOneLine,
    Escape,
}

fn format_named(name: &str) -> Result<ByteEncoding> {
    match name.to_ascii_lowercase().as_str() {
        "hex" => Ok(ByteEncoding::Hex),
        "base64" => Ok(ByteEncoding::Base64),
        "base64pad" => Ok(ByteEncoding::Base64OnOneLine),
        "escape" => Ok(ByteEncoding::Escape),
        _ => Err(SqlState::InvalidParameterValue
            .error(format!("there is no encoding \"{name}\""))
            .with_hint("It can be hex, base64 or escape.")),
    }
}

fn charset_named(name: &str) -> Result<Charset> {
    Charset::named(name).ok_or_else(|| {
        SqlError::unsupported(format!("the character set \"{name}\""))
            .with_hint("It can be US-ASCII, ISO-8859-1, UTF-8, UTF-16, UTF-16BE or UTF-16LE.")
    })
}

fn encode_by_name(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    match args.get(1).and_then(text_literal) {
        // A literal may spell its bytes with escapes, which DataFusion would not read.
        Some("hex") if text_literal(&args[0]).is_none() => typer.try_library("encode", args),
        Some(name) if format_named(name).is_ok() => typer.try_call(&PG_ENCODE, args),
        Some(name) if Charset::named(name).is_some() => typer.try_call(&FLINK_ENCODE, args),
        _ => Ok(None),
    }
}

fn decode_by_name(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    match args.get(1).and_then(text_literal) {
        Some(name) if format_named(name).is_ok() => match typer.try_call(&PG_DECODE, args)? {
            // Only DataFusion decodes digits that are given as bytes.
            None => typer.try_library("decode", args),
            call => Ok(call),
        },
        Some(name) if Charset::named(name).is_some() => typer.try_call(&FLINK_DECODE, args),
        _ => Ok(None),
    }
}

fn pg_encode(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut last = LastCompiled::default();
    written(call, |row, output| {
        let write = match last.get(call.text_or(1, row, ""), format_named)? {
            ByteEncoding::Hex => write_hex,
            ByteEncoding::Base64 => write_base64_lines,
            ByteEncoding::Base64OnOneLine => write_base64,
            ByteEncoding::Escape => write_escaped,
        };
        write(bytes_of(call, 0, row), output)
    })
}

fn malformed(state: SqlState, format: &str) -> SqlError {
    state.error(format!("the text is not valid in the encoding \"{format}\""))
}

fn pg_decode(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut last = LastCompiled::default();
    binaries(call, |row| {
        let (text, name) = (call.text_or(0, row, ""), call.text_or(1, row, ""));
        let (bytes, state) = match last.get(name, format_named)? {
            ByteEncoding::Hex => (read_hex(text), SqlState::InvalidParameterValue),
            ByteEncoding::Base64 | ByteEncoding::Base64OnOneLine => {
                (read_base64(text), SqlState::InvalidParameterValue)
            }
            ByteEncoding::Escape => (read_escaped(text), SqlState::InvalidTextRepresentation),
        };
        bytes.map(Some).ok_or_else(|| malformed(state, name))
    })
}

fn flink_encode(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut last = LastCompiled::default();
    binaries(call, |row| Ok(Some(last.get(call.text_or(1, row, ""), charset_named)?.encode(call.text_or(0, row, "")))))
}

fn flink_decode(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut last = LastCompiled::default();
    written(call, |row, output| {
        last.get(call.text_or(1, row, ""), charset_named)?.decode(bytes_of(call, 0, row), output)
    })
}

fn from_base64(call: &CallBatch<'_>) -> Result<ArrayRef> {
    written(call, |row, output| {
        let bytes = read_base64(call.text_or(0, row, ""));
        Charset::Utf8.decode(&bytes.ok_or_else(|| malformed(SqlState::InvalidParameterValue, "base64"))?, output)
    })
}

/// Postgres writes a negative INT in 32 bits.
fn narrow_to_hex(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let is_narrow = |arg: &Typed| matches!(arg.data_type, DataType::Int8 | DataType::Int16 | DataType::Int32);
    if args.iter().all(is_narrow) { typer.try_call(&INT_TO_HEX, args) } else { Ok(None) }
}

fn int_to_hex(call: &CallBatch<'_>) -> Result<ArrayRef> {
    written(call, |row, output| output.push(&format!("{:x}", call.integer_or(0, row, 0) as u32)))
}

fn hex_of_integer(call: &CallBatch<'_>) -> Result<ArrayRef> {
    written(call, |row, output| output.push(&format!("{:X}", call.integer_or(0, row, 0))))
}

fn hex_of_text(call: &CallBatch<'_>) -> Result<ArrayRef> {
    written(call, |row, output| {
        write_hex(call.text_or(0, row, "").as_bytes(), output).map(|()| output.written().make_ascii_uppercase())
    })
}

/// Decodes hex digits. If their number is odd, Flink documents that the first one gives a zero byte.
fn unhex(call: &CallBatch<'_>) -> Result<ArrayRef> {
    binaries(call, |row| {
        let (odd, pairs) = call.text_or(0, row, "").as_bytes().as_rchunks::<2>();
        let zero = odd.iter().map(|digit| digit.is_ascii_hexdigit().then_some(0));
        Ok(zero.chain(pairs.iter().map(|[high, low]| hex_byte(*high, *low))).collect())
    })
}
