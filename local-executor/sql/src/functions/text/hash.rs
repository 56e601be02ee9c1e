//! Hashes of text and bytes, and random identifiers.

use datafusion::arrow::array::ArrayRef;
use hopgate_exec::function::Arg::Bytes;
use hopgate_exec::function::{CallBatch, ScalarDefinition};
use hopgate_types::{Result, SqlState};

use super::arguments::integer_literal;
use super::codecs::write_hex;
use super::kernel::{bytes_of, to_text, written};
use crate::functions::entry::Overload::{Composed, Library, Own};
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

macro_rules! sha {
    ($name:literal) => {
        FunctionEntry::new(
            &[$name],
            Meaning::ByDialect {
                postgres: &[Library($name)],
                flink: &[Composed(|typer, args| in_hex($name, typer, args))],
            },
            "`(text or bytes)` the hash, as bytes in Postgres and as hexadecimal text in Flink",
        )
    };
}

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(&["md5"], Meaning::Shared(&[Library("md5")]), "`(text or bytes)` the hash, as hexadecimal text"),
    FunctionEntry::new(&["sha1"], Meaning::Flink(&[Own(&SHA1)]), "`(text or bytes)` the hash, as hexadecimal text"),
    sha!("sha224"),
    sha!("sha256"),
    sha!("sha384"),
    sha!("sha512"),
    FunctionEntry::new(
        &["sha2"],
        Meaning::Flink(&[Composed(sha2)]),
        "`(text, bits)` the hash of 224, 256, 384 or 512 bits, as hexadecimal text",
    ),
    FunctionEntry::new(
        &["digest"],
        Meaning::Extension(&[Library("digest")]),
        "`(text or bytes, algorithm)` the hash as bytes, by md5, sha224 to sha512, blake2s, blake2b or blake3",
    ),
    FunctionEntry::new(&["uuid"], Meaning::Flink(&[Library("uuid")]), "`()` a random UUID, as text"),
];

static SHA1: ScalarDefinition = to_text("sha1", &[Bytes], sha1).infallible();

fn in_hex(name: &str, typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let Some(hash) = typer.try_library(name, args)? else { return Ok(None) };
    typer.try_library("encode", &[hash, Typed::literal("hex")])
}

fn sha2(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let [value, bits] = args else { return Ok(None) };
    let Some(bits @ (224 | 256 | 384 | 512)) = integer_literal(bits) else {
        return Err(SqlState::InvalidParameterValue.error("the bits of SHA2 must be the constant 224, 256, 384 or 512"));
    };
    in_hex(&format!("sha{bits}"), typer, std::slice::from_ref(value))
}

fn sha1(call: &CallBatch<'_>) -> Result<ArrayRef> {
    written(call, |row, output| write_hex(sha1_of(bytes_of(call, 0, row)).as_flattened(), output))
}

/// SHA-1 as FIPS 180-4 defines it. DataFusion does not have it.
fn sha1_of(message: &[u8]) -> [[u8; 4]; 5] {
    let (blocks, rest) = message.as_chunks::<64>();
    let (mut padded, padded_length) = ([0; 128], if rest.len() < 56 { 64 } else { 128 });
    padded[..rest.len()].copy_from_slice(rest);
    padded[rest.len()] = 0x80;
    padded[padded_length - 8..padded_length].copy_from_slice(&(message.len() as u64 * 8).to_be_bytes());

    let mut state: [u32; 5] = [0x6745_2301, 0xEFCD_AB89, 0x98BA_DCFE, 0x1032_5476, 0xC3D2_E1F0];
    for block in blocks.iter().chain(padded[..padded_length].as_chunks::<64>().0) {
        let mut words = [0; 80];
        for (word, bytes) in words.iter_mut().zip(block.as_chunks::<4>().0) {
            *word = u32::from_be_bytes(*bytes);
        }
        for t in 16..80 {
            words[t] = (words[t - 3] ^ words[t - 8] ^ words[t - 14] ^ words[t - 16]).rotate_left(1);
        }
        let mixed = words.iter().enumerate().fold(state, |[a, b, c, d, e], (t, word)| {
            let (function, constant) = match t / 20 {
                0 => ((b & c) | (!b & d), 0x5A82_7999),
                1 => (b ^ c ^ d, 0x6ED9_EBA1),
                2 => ((b & c) | (b & d) | (c & d), 0x8F1B_BCDC),
                _ => (b ^ c ^ d, 0xCA62_C1D6),
            };
            let sum = [function, e, constant, *word].into_iter().fold(a.rotate_left(5), u32::wrapping_add);
            [sum, a, b.rotate_left(30), c, d]
        });
        state = std::array::from_fn(|index| state[index].wrapping_add(mixed[index]));
    }
    state.map(u32::to_be_bytes)
}
