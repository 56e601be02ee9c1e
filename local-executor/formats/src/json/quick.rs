//! The quick path through a flat JSON object that has no escapes. Each function returns the offset after what it read.

use hopgate_types::ValueSyntax;

use crate::text::{QuickColumn, QuickKind, TextOptions, digits, integer};

#[inline(always)]
fn after_spaces(bytes: &[u8], mut at: usize) -> usize {
    while bytes.get(at) == Some(&b' ') {
        at += 1;
    }
    at
}

#[inline(always)]
fn after(bytes: &[u8], at: usize, wanted: u8) -> Option<usize> {
    let at = after_spaces(bytes, at);
    (*bytes.get(at)? == wanted).then(|| after_spaces(bytes, at + 1))
}

#[inline(always)]
fn string(bytes: &[u8], at: usize) -> Option<usize> {
    let length = bytes[at..].strip_prefix(b"\"")?.iter().position(|byte| matches!(byte, b'"' | b'\\' | ..b' '))?;
    (bytes[at + 1 + length] == b'"').then_some(at + length + 2)
}

#[inline(always)]
fn scalar(bytes: &[u8], at: usize) -> Option<usize> {
    match bytes[at..] {
        [b'"', ..] => string(bytes, at),
        [b'n', b'u', b'l', b'l', ..] | [b't', b'r', b'u', b'e', ..] => Some(at + 4),
        [b'f', b'a', b'l', b's', b'e', ..] => Some(at + 5),
        _ => {
            let end = at + integer(&bytes[at..])?.1;
            let places = bytes[end..].strip_prefix(b".").map_or(0, |rest| digits(rest).1);
            Some(if places > 0 { end + 1 + places } else { end })
        }
    }
}

#[inline(always)]
pub(super) fn read_members(
    text: &str,
    at: usize,
    row: usize,
    columns: &mut [QuickColumn],
    options: &TextOptions,
) -> Option<usize> {
    let bytes = text.as_bytes();
    let (mut at, mut next, mut filled) = (after(bytes, at, b'{')?, 0, 0);
    loop {
        let end = string(bytes, at)?;
        let is_named = |index: &usize| columns[*index].name.eq_ignore_ascii_case(&bytes[at..end]);
        let found = (next..columns.len()).find(is_named).or_else(|| (0..next).find(is_named));
        at = after(bytes, end, b':')?;
        at = match found {
            Some(index) if columns[index].builder.rows() == row => {
                (next, filled) = (index + 1, filled + 1);
                value(text, at, &mut columns[index], options)
            }
            Some(_) => None,
            None => scalar(bytes, at),
        }?;
        match after(bytes, at, b',') {
            Some(further) => at = further,
            None => break,
        }
    }
    if filled < columns.len() {
        let missing = columns.iter_mut().filter(|column| column.builder.rows() == row);
        (!options.needs_every_field).then(|| missing.for_each(|column| column.builder.push_null()))?;
    }
    after(bytes, at, b'}')
}

#[inline(always)]
fn value(text: &str, at: usize, column: &mut QuickColumn, options: &TextOptions) -> Option<usize> {
    let bytes = text.as_bytes();
    let is_quoted = *bytes.get(at)? == b'"';
    let start = at + usize::from(is_quoted);
    if is_quoted == matches!(column.kind, QuickKind::Time { .. })
        && let Some((value, length)) = column.leading(&bytes[start..])
        && matches!((is_quoted, bytes.get(start + length)?), (true, b'"') | (false, b',' | b'}'))
    {
        column.push_integer(value);
        return Some(start + length + usize::from(is_quoted));
    }
    let end = scalar(bytes, at)?;
    match &text[start..end - usize::from(is_quoted)] {
        "null" if !is_quoted => column.builder.push_null(),
        _ if column.builder.field.data_type().is_nested() => return None,
        text => options.push(&mut column.builder, text).ok()?,
    }
    Some(end)
}
