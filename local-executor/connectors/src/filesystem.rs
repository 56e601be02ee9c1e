//! The `filesystem` connector: CSV or Parquet in a local file or directory, read anew by each query.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::parquet::arrow::ProjectionMask;
use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use datafusion::physical_plan::ExecutionPlan;
use hopgate_sql::time::Zone;
use hopgate_sql::{
    CopyFormat, Emit, Options, Result, SqlError, SqlState, blocking_scan, check_options, convert_array, parse_bool,
    unblocked,
};

use crate::{CONNECTOR, Columns, RowDecoder};

const COMMON: [&str; 3] = [CONNECTOR, "path", "format"];
const CSV: [&str; 5] =
    ["csv.header", "csv.field-delimiter", "csv.quote-character", "csv.escape-character", "csv.null-literal"];

#[derive(Debug, Clone)]
pub(crate) struct FileSystem {
    path: PathBuf,
    /// Parquet has no options.
    csv: Option<CopyFormat>,
    schema: SchemaRef,
    zone: Zone,
}

fn invalid(message: String) -> SqlError {
    SqlState::InvalidParameterValue.error(message)
}

impl FileSystem {
    pub(crate) fn new(options: &Options, schema: SchemaRef, zone: &Zone) -> Result<Self> {
        let is_parquet = options.get("format").is_some_and(|format| format == "parquet");
        check_options(
            "the filesystem connector",
            options,
            &[&COMMON[..], if is_parquet { &[] } else { &CSV }].concat(),
        )?;
        let required = |key: &str| {
            options.get(key).ok_or_else(|| invalid(format!("the filesystem connector needs the option \"{key}\"")))
        };
        let csv = match required("format")?.as_str() {
            "csv" => Some(csv_format(options)?),
            "parquet" => None,
            other => {
                return Err(SqlError::unsupported(format!("the format \"{other}\"")).with_hint("Use csv or parquet."));
            }
        };
        let path = required("path")?;
        let shown = hopgate_sql::shown_option("path", path);
        let path = match url::Url::parse(path) {
            Ok(url) => url.to_file_path().ok().filter(|_| url.scheme() == "file").ok_or_else(|| {
                SqlError::unsupported(format!("the path \"{shown}\""))
                    .with_hint("Give a file or a directory on the server's machine.")
            })?,
            Err(_) => {
                std::path::absolute(path).map_err(|error| invalid(format!("invalid path \"{shown}\": {error}")))?
            }
        };
        Ok(Self { path, csv, schema, zone: zone.clone() })
    }

    fn read_csv(&self, path: &Path, format: &CopyFormat, columns: &[usize], emit: Emit<'_>) -> Result<()> {
        let matching = if format.header {
            Columns::Header
        } else {
            Columns::Positions(self.schema.fields().len(), columns.into())
        };
        let mut decoder =
            RowDecoder::new(format.clone(), Arc::new(self.schema.project(columns)?), matching, self.zone.clone());
        let (mut file, mut chunk) = (open(path)?, vec![0; 1 << 20]);
        loop {
            match file.read(&mut chunk).map_err(|error| SqlError::io("read it", &error))? {
                0 => return decoder.finish()?.into_iter().try_for_each(emit),
                length => decoder.push(&chunk[..length])?.into_iter().try_for_each(&mut *emit)?,
            }
        }
    }

    fn read_parquet(&self, path: &Path, columns: &[usize], emit: Emit<'_>) -> Result<()> {
        let unreadable = |error| SqlState::DataException.error(format!("it is no readable Parquet file: {error}"));
        let schema = Arc::new(self.schema.project(columns)?);
        let reader = ParquetRecordBatchReaderBuilder::try_new(open(path)?).map_err(unreadable)?;
        let names: Vec<_> = reader.schema().fields().iter().map(|field| field.name().clone()).collect();
        let found = schema.fields().iter().map(|field| {
            let loosely = || names.iter().position(|name| name.to_lowercase() == field.name().to_lowercase());
            names.iter().position(|name| name == field.name()).or_else(loosely).ok_or_else(|| {
                let error = SqlState::UndefinedColumn.error(format!("it has no column \"{}\"", field.name()));
                error.suggesting(field.name(), names.iter().map(String::as_str))
            })
        });
        let found = found.collect::<Result<Vec<_>>>()?;
        let mask = ProjectionMask::roots(reader.parquet_schema(), found.iter().copied());
        for batch in reader.with_projection(mask).with_batch_size(8192).build().map_err(unreadable)? {
            let batch = batch?;
            let arrays = found.iter().zip(schema.fields()).map(|(index, field)| {
                let array = batch.column(found.iter().filter(|other| *other < index).count());
                // A file's instants are read into a TIMESTAMP as UTC, whatever the connection's zone.
                let zone = if matches!(array.data_type(), datafusion::arrow::datatypes::DataType::Timestamp(..)) {
                    &Zone::default()
                } else {
                    &self.zone
                };
                convert_array(array, field.data_type(), zone).map_err(|error| SqlError {
                    message: format!("column \"{}\": {}", field.name(), error.message),
                    ..error
                })
            });
            let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            emit(RecordBatch::try_new_with_options(schema.clone(), arrays.collect::<Result<_>>()?, &rows)?)?;
        }
        Ok(())
    }
}

fn csv_format(options: &Options) -> Result<CopyFormat> {
    let character = |key: &str, default: u8| match options.get(key).map(String::as_bytes) {
        None => Ok(default),
        Some(b"\\t") => Ok(b'\t'),
        Some([byte]) if !matches!(byte, b'\n' | b'\r') => Ok(*byte),
        Some(_) => Err(invalid(format!("the option \"{key}\" must be a single one-byte character"))),
    };
    let quote = character("csv.quote-character", b'"')?;
    Ok(CopyFormat {
        binary: false,
        csv: true,
        header: options.get("csv.header").map_or(Ok(false), |value| parse_bool("csv.header", value))?,
        delimiter: character("csv.field-delimiter", b',')?,
        quote,
        escape: character("csv.escape-character", quote)?,
        // A line break is in no unquoted field, so by default no text is NULL.
        null: options.get("csv.null-literal").cloned().unwrap_or_else(|| "\n".into()),
    })
}

fn open(path: &Path) -> Result<File> {
    File::open(path).map_err(|error| SqlError::io("open it", &error))
}

/// The files at or under `path`, in order, without the hidden ones such as `_SUCCESS`.
fn list(path: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    let failed = |error| SqlError::io(format_args!("read {}", path.display()), &error);
    let kind = std::fs::metadata(path).map_err(failed)?;
    if kind.is_file() {
        files.push(path.into());
        return Ok(());
    }
    if !kind.is_dir() || depth > 32 {
        return Err(SqlState::IoError.error(format!("{} is not a regular file, or lies too deep", path.display())));
    }
    let mut entries = std::fs::read_dir(path).and_then(Iterator::collect::<Result<Vec<_>, _>>).map_err(failed)?;
    entries.retain(|entry| !entry.file_name().to_string_lossy().starts_with(['.', '_']));
    entries.sort_by_key(std::fs::DirEntry::file_name);
    entries.iter().try_for_each(|entry| list(&entry.path(), depth + 1, files))
}

#[async_trait]
impl TableProvider for FileSystem {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let (this, path) = (self.clone(), self.path.clone());
        let files = unblocked(move || {
            let mut files = Vec::new();
            list(&path, 0, &mut files).map(|()| files)
        })
        .await?;
        let columns = projection.cloned().unwrap_or_else(|| (0..self.schema.fields().len()).collect());
        let partitions = session.config().target_partitions().min(files.len()).max(1);
        blocking_scan(Arc::new(self.schema.project(&columns)?), partitions, move |partition, emit| {
            files.iter().skip(partition).step_by(partitions).try_for_each(|path| {
                match &this.csv {
                    Some(format) => this.read_csv(path, format, &columns, emit),
                    None => this.read_parquet(path, &columns, emit),
                }
                .map_err(|error| SqlError { message: format!("{}: {}", path.display(), error.message), ..error })
            })
        })
    }
}
