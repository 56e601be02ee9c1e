//! Flink's functions of URLs, which follow Java's `URL`, `URLEncoder` and `URLDecoder`.

use datafusion::arrow::array::ArrayRef;
use hopgate_exec::function::Arg::Text;
use hopgate_exec::function::{CallBatch, ScalarDefinition};
use hopgate_types::Result;

use super::codecs::{Charset, hex_byte};
use super::kernel::{slices, texts, to_text, written};
use crate::functions::entry::Overload::Own;
use crate::functions::entry::{FunctionEntry, Meaning};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(
        &["parse_url"],
        Meaning::Flink(&[Own(&PARSE_URL)]),
        "`(url, part[, key])` the HOST, PATH, QUERY, REF, PROTOCOL, AUTHORITY, FILE or USERINFO, or a QUERY key",
    ),
    FunctionEntry::new(
        &["url_encode"],
        Meaning::Flink(&[Own(&URL_ENCODE)]),
        "`(text)` encoded as the value of a web form",
    ),
    FunctionEntry::new(
        &["url_decode"],
        Meaning::Flink(&[Own(&URL_DECODE)]),
        "`(text)` decoded from the value of a web form",
    ),
];

static PARSE_URL: ScalarDefinition = to_text("parse_url", &[Text; 3], parse_url).optional(1).infallible();
static URL_ENCODE: ScalarDefinition = to_text("url_encode", &[Text], url_encode);
static URL_DECODE: ScalarDefinition = to_text("url_decode", &[Text], url_decode).infallible();

/// Java refuses a URL whose protocol it has no handler for.
const PROTOCOLS: [&str; 5] = ["http", "https", "ftp", "file", "mailto"];

fn parse_url(call: &CallBatch<'_>) -> Result<ArrayRef> {
    slices(call, |row| {
        let name = call.text_or(1, row, "");
        let part = url_part(call.text_or(0, row, ""), name);
        let Some(keys) = call.text(2) else { return Ok(part) };
        let query = part.filter(|_| name == "QUERY");
        Ok(query
            .and_then(|query| query.split('&').find_map(|pair| pair.strip_prefix(keys.value(row))?.strip_prefix('='))))
    })
}

fn split_off(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator).map_or((text, None), |(before, after)| (before, Some(after)))
}

fn url_part<'a>(url: &'a str, name: &str) -> Option<&'a str> {
    let (protocol, rest) = url.trim_matches(|character| character <= ' ').split_once(':')?;
    let protocol = PROTOCOLS.into_iter().find(|known| known.eq_ignore_ascii_case(protocol))?;
    let (rest, fragment) = split_off(rest, '#');
    let (authority, file) = match rest.strip_prefix("//") {
        Some(rest) => {
            let (authority, file) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
            (Some(authority), file)
        }
        None => (None, rest),
    };
    let (user, address) = match split_off(authority.unwrap_or(""), '@') {
        (_, Some(address)) if address.contains('@') => (None, ""),
        (user, Some(address)) => (Some(user), address),
        (address, None) => (None, address),
    };
    let host_length = if address.starts_with('[') { address.find(']')? + 1 } else { split_off(address, ':').0.len() };
    let (host, port) = address.split_at(host_length);
    if !matches!(port, "" | ":") && port.strip_prefix(':')?.parse::<i32>().ok()? < -1 {
        return None;
    }
    match name {
        "PROTOCOL" => Some(protocol),
        "AUTHORITY" => authority,
        "USERINFO" => user,
        "HOST" => Some(host),
        "FILE" => Some(file),
        "PATH" => Some(split_off(file, '?').0),
        "QUERY" => split_off(file, '?').1,
        "REF" => fragment,
        _ => None,
    }
}

fn url_encode(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let digit = |value: u8| char::from(b"0123456789ABCDEF"[usize::from(value & 15)]);
    written(call, |row, output| {
        call.text_or(0, row, "").bytes().try_for_each(|byte| match byte {
            b' ' => output.push_char('+'),
            _ if byte.is_ascii_alphanumeric() || b"*-._".contains(&byte) => output.push_char(byte.into()),
            _ => output.extend(['%', digit(byte >> 4), digit(byte)]),
        })
    })
}

fn url_decode(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let mut decoded = Vec::new();
    texts(call, |row, output| {
        decoded.clear();
        let mut bytes = call.text_or(0, row, "").bytes();
        while let Some(byte) = bytes.next() {
            let byte = match byte {
                b'+' => Some(b' '),
                b'%' => bytes.next().zip(bytes.next()).and_then(|(high, low)| hex_byte(high, low)),
                _ => Some(byte),
            };
            let Some(byte) = byte else { return Ok(false) };
            decoded.push(byte);
        }
        Charset::Utf8.decode(&decoded, output).map(|()| true)
    })
}
