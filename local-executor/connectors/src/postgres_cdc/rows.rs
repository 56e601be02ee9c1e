//! Collects rows that Postgres gives as text, and converts them to the declared columns.

use datafusion::arrow::array::{RecordBatch, StringBuilder};
use datafusion::arrow::datatypes::SchemaRef;
use hopgate_exec::BATCH_ROWS;
use hopgate_formats::{RowKind, batch, conform_batch};
use hopgate_types::time::Zone;
use hopgate_types::{Result, SqlState, from_postgres_text};

pub(super) struct TextRows {
    schema: SchemaRef,
    columns: Vec<StringBuilder>,
    changes: Vec<RowKind>,
    bytes: usize,
}

impl TextRows {
    pub(super) fn new(schema: SchemaRef) -> Self {
        Self {
            columns: schema.fields().iter().map(|_| StringBuilder::new()).collect(),
            schema,
            changes: Vec::new(),
            bytes: 0,
        }
    }

    pub(super) fn push(&mut self, change: RowKind, values: Vec<Option<&[u8]>>) -> Result<()> {
        for (column, value) in self.columns.iter_mut().zip(values) {
            let text = value.map(str::from_utf8).transpose();
            column.append_option(text.map_err(|_| SqlState::CharacterNotInRepertoire.error("a value is not UTF-8"))?);
            self.bytes += value.map_or(0, <[u8]>::len);
        }
        self.changes.push(change);
        Ok(())
    }

    pub(super) fn len(&self) -> usize {
        self.changes.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.changes.len() >= BATCH_ROWS || self.bytes >= 4 << 20
    }

    pub(super) fn take(&mut self) -> Result<(RecordBatch, Vec<RowKind>)> {
        let columns = self.columns.iter_mut().zip(self.schema.fields()).map(|(texts, field)| {
            let values = from_postgres_text(texts.finish(), field.data_type(), &Zone::default());
            Ok((
                field.name().clone(),
                values.map_err(|error| error.within(format_args!("column \"{}\"", field.name())))?,
            ))
        });
        let rows = batch(columns.collect::<Result<Vec<_>>>()?, self.changes.len())?;
        self.bytes = 0;
        Ok((conform_batch(&rows, &self.schema)?, std::mem::take(&mut self.changes)))
    }
}
