//! Writes rows as CSV records.

use datafusion::arrow::array::RecordBatch;
use hopgate_types::{Result, SqlError, SqlState, write_json};

use super::syntax::CsvSyntax;
use crate::text::{TextColumn, TextOptions, TextValues, has_elements, is_enclosed};

pub(super) fn encode(
    csv: &CsvSyntax,
    options: &TextOptions,
    rows: &RecordBatch,
    emit: &mut dyn FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let columns =
        rows.columns().iter().map(|array| TextColumn::new(array, options.is_iso)).collect::<Result<Vec<_>>>()?;
    let (mut record, mut nested) = (Vec::new(), Vec::new());
    for row in 0..rows.num_rows() {
        record.clear();
        for (index, (column, field)) in columns.iter().zip(rows.schema_ref().fields()).enumerate() {
            let text = match &column.values {
                _ if column.is_null(row) => None,
                TextValues::Scalars(texts, _) => Some(texts.value(row).as_bytes()),
                _ if has_elements(field.data_type()) => {
                    let named = |error: SqlError| error.within(format_args!("column \"{}\"", field.name()));
                    nested = elements(column, row, csv, &options.prefix).map_err(named)?.into();
                    Some(&nested[..])
                }
                _ => {
                    nested.clear();
                    write_json(column, row, &mut nested)?;
                    Some(&nested[..])
                }
            };
            csv.write(index, text, column.is_string, &mut record)?;
        }
        csv.end(&mut record);
        emit(&record)?;
    }
    Ok(())
}

/// An ARRAY or a ROW as Flink's CSV has it, if that reads back as the same.
fn elements(column: &TextColumn, row: usize, csv: &CsvSyntax, prefix: &str) -> Result<String> {
    let cells: Vec<_> = match &column.values {
        TextValues::List(offsets, items) => {
            (offsets[row]..offsets[row + 1]).map(|at| (&**items, at as usize)).collect()
        }
        TextValues::Row(_, parts) => parts.iter().map(|part| (part, row)).collect(),
        _ => Vec::new(),
    };
    let lossy = |what: &str, option: &str| {
        SqlState::DataException
            .error(format!("CSV cannot hold an ARRAY or a ROW with {what}"))
            .with_hint(format!("Set '{prefix}{option}' to something that no value has, or write JSON."))
    };
    let texts = cells.iter().map(|(column, at)| match &column.values {
        TextValues::Scalars(texts, _) if !column.is_null(*at) => match texts.value(*at) {
            text if text.contains(&csv.element_delimiter) => {
                Err(lossy("the delimiter in a value", "array-element-delimiter"))
            }
            text if csv.null.as_deref() == Some(text) => Err(lossy("the text for NULL as a value", "null-literal")),
            text => Ok(text),
        },
        _ => csv
            .null
            .as_deref()
            .or((!column.is_string).then_some(""))
            .ok_or_else(|| lossy("a STRING that is NULL", "null-literal")),
    });
    match texts.collect::<Result<Vec<_>>>()?.join(&csv.element_delimiter) {
        text if is_enclosed(&text) || text.is_empty() && !cells.is_empty() => Err(SqlState::DataException
            .error(format!("in CSV, \"{text}\" would read back as another value"))
            .with_hint("Write JSON or Parquet.")),
        text => Ok(text),
    }
}
