//! The quick path through a line of CSV that has no quotes.

use hopgate_types::ValueSyntax;

use super::syntax::CsvSyntax;
use crate::text::{QuickColumn, TextOptions};

/// Reads the record that begins at `at`, and returns the offset after it.
#[inline(always)]
pub(super) fn read_fields(
    text: &str,
    mut at: usize,
    csv: &CsvSyntax,
    targets: &[Option<usize>],
    columns: &mut [QuickColumn],
    options: &TextOptions,
) -> Option<usize> {
    let bytes = text.as_bytes();
    let ends = |byte: &u8| *byte == csv.delimiter || *byte == b'\n' || *byte == b'\r';
    for (place, target) in targets.iter().enumerate() {
        if place > 0 {
            at = (bytes.get(at) == Some(&csv.delimiter)).then_some(at + 1)?;
        }
        let (rest, mut column) = (&bytes[at..], target.map(|index| &mut columns[index]));
        if let Some(column) = &mut column
            && let Some((value, length)) = column.leading(rest)
            && rest.get(length).is_none_or(ends)
            && csv.null.as_ref().is_none_or(|null| *null.as_bytes() != rest[..length])
        {
            column.push_integer(value);
            at += length;
            continue;
        }
        let end = at + memchr::memchr3(csv.delimiter, b'\n', b'\r', rest).unwrap_or(rest.len());
        if let Some(QuickColumn { builder, .. }) = column {
            match &text[at..end] {
                field if csv.null.as_deref() == Some(field) || field.is_empty() && !builder.is_string() => {
                    builder.push_null()
                }
                field => options.push(builder, field).ok()?,
            }
        }
        at = end;
    }
    Some(at)
}
