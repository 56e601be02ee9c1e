//! Decodes records of text. All are read in one pass, and only after a failure is the malformed one searched for.

use std::ops::Range;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Fields;
use hopgate_types::{ColumnBuilder, Result, SqlError, SqlState};

use super::options::TextOptions;
use crate::{Decoded, batch};

/// A decoder that reads one record of text at a time.
pub(crate) trait TextDecoder: Sized {
    fn options(&self) -> &TextOptions;

    /// The columns that it fills.
    fn fields(&self) -> &Fields;

    /// Adds a record to the columns, which have `row` values so far. With `is_mended`, an unreadable field is NULL.
    fn read(&self, record: &str, row: usize, columns: &mut [ColumnBuilder], is_mended: bool) -> Result<()>;

    /// See [`Decoder::decode`].
    fn decode_text(&self, records: &[&[u8]], place: &dyn Fn(usize) -> String) -> Result<Decoded> {
        if let Ok(batch) = self.all(records, &|_| false) {
            return Ok(Decoded { batch, records: (0..records.len()).collect(), changes: None, skipped: 0 });
        }
        let mut found = Vec::new();
        self.search(records, 0..records.len(), &mut found);
        if let Some((index, error)) = found.first().filter(|_| !self.options().ignores_errors).cloned() {
            let skip = format!(
                "Mend the record, or set '{}ignore-parse-errors' = 'true' to read a bad field as NULL.",
                self.options().prefix
            );
            return Err(SqlError { hint: error.hint.clone().or(Some(skip)), ..error }.within(place(index)));
        }
        let (mended, skipped): (Vec<_>, Vec<_>) = found
            .into_iter()
            .map(|(index, _)| index)
            .partition(|index| self.all(&[records[*index]], &|_| true).is_ok());
        let (places, kept): (Vec<_>, Vec<_>) =
            records.iter().copied().enumerate().filter(|(index, _)| skipped.binary_search(index).is_err()).unzip();
        let batch = self.all(&kept, &|row| mended.binary_search(&places[row]).is_ok())?;
        Ok(Decoded { batch, records: places, changes: None, skipped: skipped.len() })
    }

    /// Decodes all records or fails. In a row for which `is_mended` holds, an unreadable field is NULL.
    fn all(&self, records: &[&[u8]], is_mended: &dyn Fn(usize) -> bool) -> Result<RecordBatch> {
        let mut columns: Vec<_> = self.fields().iter().map(|field| ColumnBuilder::new(field, records.len())).collect();
        for (row, record) in records.iter().enumerate() {
            let text =
                str::from_utf8(without_line_break(record)).ok().filter(|_| !record.contains(&0)).ok_or_else(|| {
                    SqlState::CharacterNotInRepertoire.error("the text is not UTF-8, or holds a zero byte").with_hint(
                        format!(
                            "For a file, set '{}charset', for instance to 'windows-1252' or 'utf-16le'.",
                            self.options().prefix
                        ),
                    )
                })?;
            self.read(text, row, &mut columns, is_mended(row))?;
        }
        self.finish(columns.into_iter(), records.len())
    }

    fn finish(&self, columns: impl Iterator<Item = ColumnBuilder>, rows: usize) -> Result<RecordBatch> {
        let arrays = columns
            .zip(self.fields())
            .map(|(column, field)| Ok((field.name().clone(), column.finish(self.options())?)));
        batch(arrays.collect::<Result<Vec<_>>>()?, rows)
    }

    /// Finds malformed records by bisection: only the first, or all of them with `ignore-parse-errors`.
    fn search(&self, records: &[&[u8]], among: Range<usize>, found: &mut Vec<(usize, SqlError)>) {
        if (found.is_empty() || self.options().ignores_errors)
            && let Err(error) = self.all(&records[among.clone()], &|_| false)
        {
            let middle = among.start.midpoint(among.end);
            match among.len() {
                0 | 1 => found.push((among.start, error)),
                _ => [among.start..middle, middle..among.end]
                    .into_iter()
                    .for_each(|half| self.search(records, half, found)),
            }
        }
    }
}

/// Producers that copy a file into a topic may leave each line's end in its message.
fn without_line_break(value: &[u8]) -> &[u8] {
    value.strip_suffix(b"\n").map_or(value, |line| line.strip_suffix(b"\r").unwrap_or(line))
}
