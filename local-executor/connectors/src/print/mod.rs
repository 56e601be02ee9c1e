//! The `print` and `blackhole` connectors.

use std::fmt::Write as _;
use std::io::Write;
use std::sync::Arc;

use datafusion::arrow::array::{Array, RecordBatch};
use hopgate_formats::{OptionReader, RowKind, texts};
use hopgate_types::{Result, SqlError};

use crate::connector::{Capabilities, Connector};
use crate::{Sink, SinkMode};

#[derive(Clone)]
enum PrintSink {
    Nowhere,
    Lines { prefix: String, is_error: bool },
}

pub(crate) fn connect(options: &OptionReader<'_>, prints: bool) -> Result<(Arc<dyn Connector>, Capabilities)> {
    let mut output = PrintSink::Nowhere;
    if prints {
        // The option is accepted and ignored, since an endless stream is taken either way.
        options.flag("infinite")?;
        let prefix = options.get("print-identifier").map(|it| format!("{it}> ")).unwrap_or_default();
        output = PrintSink::Lines { prefix, is_error: options.flag("standard-error")? };
    }
    Ok((Arc::new(output), Capabilities::only_written(SinkMode::Unchecked)))
}

impl Connector for PrintSink {
    fn sink(self: Arc<Self>, _: &str) -> Result<Box<dyn Sink>> {
        Ok(Box::new(Self::clone(&self)))
    }
}

impl Sink for PrintSink {
    fn write(&mut self, batch: &RecordBatch, changes: Option<&[RowKind]>) -> Result<()> {
        let Self::Lines { prefix, is_error } = self else { return Ok(()) };
        let (columns, mut lines) =
            (batch.columns().iter().map(|it| texts(it, false)).collect::<Result<Vec<_>>>()?, String::new());
        for row in 0..batch.num_rows() {
            let values: Vec<_> =
                columns.iter().map(|it| if it.is_null(row) { "null" } else { it.value(row) }).collect();
            let line =
                format!("{prefix}{}[{}]", changes.map_or(RowKind::Insert, |it| it[row]).symbol(), values.join(", "));
            // Escape control characters, so that a value cannot begin a line of its own or steer a terminal.
            for c in line.chars() {
                if c.is_control() {
                    write!(lines, "{}", c.escape_default()).map_err(SqlError::internal)?
                } else {
                    lines.push(c)
                }
            }
            lines.push('\n');
        }
        let out: &mut dyn Write = if *is_error { &mut std::io::stderr() } else { &mut std::io::stdout() };
        out.write_all(lines.as_bytes()).map_err(|error| SqlError::io("print rows", &error))
    }
}
