//! Encodings of bytes as text, and of text as bytes. A reader returns `None` for malformed input.

use hopgate_types::Result;

use super::kernel::TextOutput;

const BASE64_DIGITS: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

pub(super) fn write_hex(bytes: &[u8], output: &mut TextOutput) -> Result<()> {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    output.extend(digits.filter_map(|digit| char::from_digit(digit.into(), 16)))
}

pub(super) fn hex_byte(high: u8, low: u8) -> Option<u8> {
    u8::try_from(char::from(high).to_digit(16)? * 16 + char::from(low).to_digit(16)?).ok()
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n' | b'\r')
}

/// Decodes hex digits. White space may stand between the bytes.
pub(super) fn read_hex(text: &str) -> Option<Vec<u8>> {
    let (mut digits, mut bytes) = (text.bytes(), Vec::with_capacity(text.len() / 2));
    while let Some(high) = digits.find(|digit| !is_space(*digit)) {
        bytes.push(hex_byte(high, digits.next()?)?);
    }
    Some(bytes)
}

pub(crate) fn write_base64(bytes: &[u8], output: &mut TextOutput) -> Result<()> {
    output.extend(bytes.chunks(3).flat_map(|chunk| {
        let bits = (0..3).fold(0, |bits, index| bits << 8 | chunk.get(index).map_or(0, |byte| usize::from(*byte)));
        let digit = move |index: usize| char::from(BASE64_DIGITS[bits >> (18 - 6 * index) & 63]);
        (0..4).map(move |index| if index <= chunk.len() { digit(index) } else { '=' })
    }))
}

/// Writes Base64 as Postgres does, with a line break after each full line of 76 characters.
pub(super) fn write_base64_lines(bytes: &[u8], output: &mut TextOutput) -> Result<()> {
    const LINE_BYTES: usize = 57;
    bytes.chunks(LINE_BYTES).try_for_each(|line| {
        write_base64(line, output)?;
        output.push(if line.len() == LINE_BYTES { "\n" } else { "" })
    })
}

/// Decodes Base64. White space is skipped, and the padding may be left out.
pub(super) fn read_base64(text: &str) -> Option<Vec<u8>> {
    let (mut bytes, mut bits, mut bit_count) = (Vec::with_capacity(text.len() / 4 * 3), 0_u32, 0);
    let mut digits = text.bytes().filter(|digit| !is_space(*digit)).peekable();
    while let Some(digit) = digits.next_if(|digit| *digit != b'=') {
        let value = match digit {
            b'A'..=b'Z' => digit - b'A',
            b'a'..=b'z' => digit - b'a' + 26,
            b'0'..=b'9' => digit - b'0' + 52,
            b'+' => 62,
            b'/' => 63,
            _ => return None,
        };
        (bits, bit_count) = (bits << 6 | u32::from(value), bit_count + 6);
        if bit_count >= 8 {
            bit_count -= 8;
            bytes.push((bits >> bit_count) as u8);
        }
    }
    let is_padded = digits.peek().is_none() || digits.eq(std::iter::repeat_n(b'=', bit_count / 2));
    (bit_count < 6 && is_padded).then_some(bytes)
}

/// Postgres's format `escape`.
pub(super) fn write_escaped(bytes: &[u8], output: &mut TextOutput) -> Result<()> {
    bytes.iter().try_for_each(|&byte| match byte {
        b'\\' => output.push(r"\\"),
        0 | 128.. => {
            output.extend([b'\\', b'0' + (byte >> 6), b'0' + (byte >> 3 & 7), b'0' + (byte & 7)].map(char::from))
        }
        _ => output.push_char(byte.into()),
    })
}

pub(super) fn read_escaped(text: &str) -> Option<Vec<u8>> {
    let (mut rest, mut bytes) = (text.as_bytes(), Vec::with_capacity(text.len()));
    loop {
        let (byte, after) = match rest {
            [] => return Some(bytes),
            [b'\\', b'\\', after @ ..] => (b'\\', after),
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', after @ ..] => {
                ((high - b'0') << 6 | (middle - b'0') << 3 | (low - b'0'), after)
            }
            [b'\\', ..] => return None,
            [byte, after @ ..] => (*byte, after),
        };
        bytes.push(byte);
        rest = after;
    }
}

/// The character sets that Flink's ENCODE and DECODE document.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Charset {
    Ascii,
    Latin1,
    Utf8,
    /// With a byte order mark.
    Utf16,
    Utf16BigEndian,
    Utf16LittleEndian,
}

impl Charset {
    pub(super) fn named(name: &str) -> Option<Self> {
        Some(match name.to_ascii_uppercase().as_str() {
            "US-ASCII" | "ASCII" => Self::Ascii,
            "ISO-8859-1" | "LATIN1" => Self::Latin1,
            "UTF-8" | "UTF8" => Self::Utf8,
            "UTF-16" | "UTF16" => Self::Utf16,
            "UTF-16BE" => Self::Utf16BigEndian,
            "UTF-16LE" => Self::Utf16LittleEndian,
            _ => return None,
        })
    }

    /// A character that the set lacks becomes `?`.
    pub(super) fn encode(self, text: &str) -> Vec<u8> {
        let byte = |character| u8::try_from(character).ok().filter(|byte| self == Self::Latin1 || byte.is_ascii());
        let mark = (self == Self::Utf16 && !text.is_empty()).then_some(0xFEFF);
        let units = mark.into_iter().chain(text.encode_utf16());
        match self {
            Self::Ascii | Self::Latin1 => text.chars().map(|character| byte(character).unwrap_or(b'?')).collect(),
            Self::Utf8 => text.into(),
            Self::Utf16 | Self::Utf16BigEndian => units.flat_map(u16::to_be_bytes).collect(),
            Self::Utf16LittleEndian => units.flat_map(u16::to_le_bytes).collect(),
        }
    }

    /// Bytes that are no character become U+FFFD.
    pub(super) fn decode(self, bytes: &[u8], output: &mut TextOutput) -> Result<()> {
        const UNKNOWN: char = char::REPLACEMENT_CHARACTER;
        match (self, bytes) {
            (Self::Ascii, _) => output.extend(bytes.iter().map(|&byte| if byte < 128 { byte.into() } else { UNKNOWN })),
            (Self::Latin1, _) => output.extend(bytes.iter().map(|&byte| byte.into())),
            (Self::Utf8, _) => output.push(&String::from_utf8_lossy(bytes)),
            (Self::Utf16, [0xFF, 0xFE, rest @ ..]) => Self::Utf16LittleEndian.decode(rest, output),
            (Self::Utf16, [0xFE, 0xFF, rest @ ..] | rest) => Self::Utf16BigEndian.decode(rest, output),
            (Self::Utf16BigEndian | Self::Utf16LittleEndian, _) => {
                let unit = if self == Self::Utf16BigEndian { u16::from_be_bytes } else { u16::from_le_bytes };
                let (pairs, odd) = bytes.as_chunks::<2>();
                let characters = char::decode_utf16(pairs.iter().copied().map(unit));
                output
                    .extend(characters.map(|character| character.unwrap_or(UNKNOWN)).chain(odd.iter().map(|_| UNKNOWN)))
            }
        }
    }
}
