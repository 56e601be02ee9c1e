//! The `hudi` connector. A split is the latest file slice of a file group: its base file with the log files on top.

mod sink;

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::logical_expr::Expr;
use futures::StreamExt;
use hopgate_exec::block_in_place;
use hopgate_formats::{OptionReader, find, invalid, missing};
use hopgate_tables::io::Location;
use hopgate_types::{ResolvedTable, Result, SqlError, SqlState};
use hudi::config::table::TableTypeValue;
use hudi::config::util::empty_options;
use hudi::error::CoreError;
use hudi::file_group::file_slice::FileSlice;
use hudi::file_group::reader::FileGroupReader;
use hudi::table::{ReadOptions, Table};

use crate::columns::ExternalColumns;
use crate::connector::{Capabilities, Connector};
use crate::splits::{SplitReader, lazily};
use crate::{Chunk, Morsels, Sink, SinkMode, Split};

struct Hudi {
    place: Location,
    /// The Hudi library's options for the store and for compaction.
    options: Vec<(&'static str, String)>,
    columns: SchemaRef,
    key: Vec<String>,
    /// This field and those below are used only to create the table.
    partitions: Vec<String>,
    ordering: Option<String>,
    merges_on_read: bool,
}

/// The table at one instant.
struct HudiInstant {
    reader: FileGroupReader,
    schema: Schema,
    slices: HashMap<Arc<str>, FileSlice>,
}

pub(crate) fn connect(
    given: &OptionReader<'_>,
    columns: &ExternalColumns,
    definition: &ResolvedTable,
) -> Result<(Arc<dyn Connector>, Capabilities)> {
    columns.check(true, &[])?;
    let (place, columns) = (
        given.location()?,
        Arc::new(Schema::new(definition.columns.iter().map(|column| column.field()).collect::<Vec<_>>())),
    );
    let deltas = given.number::<std::num::NonZeroU32>("compaction.delta_commits")?.map_or(20, u32::from);
    let mut options =
        vec![("hoodie.compact.inline", "true".into()), ("hoodie.compact.inline.max.delta.commits", deltas.to_string())];
    if matches!(place, Location::S3(_)) {
        let keys = [
            ("s3.endpoint", "aws_endpoint"),
            ("s3.region", "aws_region"),
            ("s3.access-key", "aws_access_key_id"),
            ("s3.secret-key", "aws_secret_access_key"),
            ("s3.session-token", "aws_session_token"),
        ];
        options.extend(keys.into_iter().filter_map(|(ours, theirs)| Some((theirs, given.get(ours)?.into()))));
        let is_by_host = given.get("s3.path.style.access").is_some() && !given.flag("s3.path.style.access")?;
        options
            .extend([("aws_allow_http", "true".into()), ("aws_virtual_hosted_style_request", is_by_host.to_string())]);
    }
    let ordering = given.get("precombine.field").map(String::from);
    if let Some(name) = ordering.as_ref().filter(|name| columns.index_of(name).is_err()) {
        return Err(invalid(format!("the \"precombine.field\" \"{name}\" is no stored column")));
    }
    given.choice("write.operation", &[("upsert", ())])?;
    let capabilities = Capabilities {
        is_endless: given.get("source.monitor-interval").is_some(),
        interval: crate::files::interval(given)?,
        removes_rows: true,
        is_unordered: true,
        takes: (!definition.primary_key.is_empty()).then_some(SinkMode::Upserts),
        ..Capabilities::default()
    };
    let merges_on_read =
        given.choice("table.type", &[("COPY_ON_WRITE", false), ("MERGE_ON_READ", true)])?.unwrap_or(false);
    let (key, partitions) = (definition.primary_key.clone(), definition.partitioned_by.clone());
    Ok((Arc::new(Hudi { place, options, columns, key, partitions, ordering, merges_on_read }), capabilities))
}

/// Converts a Hudi error. A storage fault becomes an I/O error, which a job retries.
fn failed(error: CoreError) -> SqlError {
    let state = if matches!(error, CoreError::Storage(_)) { SqlState::IoError } else { SqlState::DataException };
    state.error(format!("the Hudi table has failed: {error}"))
}

/// The table's schema, or `None` if it has had no commit.
async fn schema_of(table: &Table) -> Result<Option<Schema>> {
    match table.get_timeline().get_latest_commit_timestamp() {
        Err(CoreError::TimelineNoCommit) => Ok(None),
        _ => table.get_schema().await.map(Some).map_err(failed),
    }
}

impl Hudi {
    /// Opens the table, and with `creates` first creates it if it is missing. It blocks.
    fn open(&self, creates: bool) -> Result<Table> {
        let is_there = self.place.join(".hoodie").join("hoodie.properties").read()?.is_some();
        if !is_there && !creates {
            return Err(SqlState::IoError.error(format!("there is no Hudi table in {}", self.place)));
        }
        self.place.create_directory()?;
        let url = self.place.as_store()?.1;
        if !is_there {
            let name = url.path_segments().and_then(|mut all| all.rfind(|it| !it.is_empty())).unwrap_or("table");
            let mut table = Table::create(url.as_str())
                .with_table_name(name.replace(|c: char| !c.is_ascii_alphanumeric(), "_"))
                .with_table_type(if self.merges_on_read {
                    TableTypeValue::MergeOnRead
                } else {
                    TableTypeValue::CopyOnWrite
                })
                .with_record_key_fields(self.key.clone())
                .with_partition_fields(self.partitions.clone())
                .with_ordering_fields(self.ordering.clone())
                .with_option(sink::ESCAPES, "true");
            for (key, value) in self.options.iter().filter(|(key, _)| key.starts_with("aws_")) {
                table = table.with_storage_option(key, value);
            }
            block_in_place(table.create()).map_err(failed)?;
        }
        block_in_place(Table::new_with_options(url.as_str(), self.options.clone())).map_err(failed)
    }
}

impl Connector for Hudi {
    fn probe(self: Arc<Self>) -> Result<(Vec<Split>, Arc<dyn SplitReader>)> {
        let (table, options) = (self.open(false)?, ReadOptions::new());
        let Some(schema) = block_in_place(schema_of(&table))? else {
            return Ok((Vec::new(), Arc::new(EmptyHudiTable)));
        };
        let latest = table.get_timeline().get_latest_commit_timestamp().unwrap_or_default();
        let types: Vec<_> =
            schema.fields().iter().map(|field| format!("{} {}", field.name(), field.data_type())).collect();
        let (mut splits, mut slices) = (Vec::new(), HashMap::new());
        for slice in block_in_place(table.get_file_slices(&options)).map_err(failed)? {
            // In the older formats, only the timeline tells which of a log file's blocks count.
            let logs = slice
                .log_files
                .iter()
                .map(|log| format!("{} {}", log.file_name(), log.completion_timestamp.as_ref().unwrap_or(&latest)));
            let files: Vec<_> = slice.base_file.iter().map(|base| base.file_name()).chain(logs).collect();
            let stamp = format!(
                "{:x}",
                xxhash_rust::xxh3::xxh3_128(format!("{} {}", files.join(" "), types.join(" ")).as_bytes())
            );
            let key = Arc::<str>::from(format!("file group {}/{}", slice.partition_path, slice.file_id()));
            splits.push(Split::whole(key.clone(), stamp.into(), slice.total_size_bytes() / 50 + 1));
            slices.insert(key, slice);
        }
        let reader = block_in_place(table.create_file_group_reader_with_options(Some(&options), empty_options()))
            .map_err(failed)?;
        Ok((splits, Arc::new(HudiInstant { reader, schema, slices })))
    }

    fn sink(self: Arc<Self>, _: &str) -> Result<Box<dyn Sink>> {
        if self.key.is_empty() {
            Err(SqlError::unsupported("writing to a Hudi table with no PRIMARY KEY"))
        } else {
            Ok(Box::new(sink::HudiSink::new(self)))
        }
    }
}

/// A table that has had no commit.
struct EmptyHudiTable;

impl SplitReader for EmptyHudiTable {
    fn read(self: Arc<Self>, _: Vec<Split>, _: SchemaRef, _: &[Expr]) -> Result<Morsels> {
        Ok(Box::new(std::iter::empty()))
    }
}

impl SplitReader for HudiInstant {
    fn read(self: Arc<Self>, splits: Vec<Split>, schema: SchemaRef, _: &[Expr]) -> Result<Morsels> {
        let names = || self.schema.fields().iter().map(|field| field.name());
        let wanted = schema.fields().iter().map(|field| {
            let place =
                find(names(), field.name()).ok_or_else(|| missing(field.name(), names()).within("the Hudi table"))?;
            Ok(self.schema.field(place).name())
        });
        // Read at least one column, so that rows can be counted.
        let wanted = wanted.chain(names().take(usize::from(schema.fields().is_empty())).map(Ok));
        let options = ReadOptions::new().with_projection(wanted.collect::<Result<Vec<_>>>()?);
        Ok(Box::new(splits.into_iter().map(move |Split { key, .. }| {
            let (instant, options) = (self.clone(), options.clone());
            lazily(move || {
                let slice = instant.slices.get(&key).ok_or_else(|| SqlError::internal("a split is no file group"))?;
                let mut batches = block_in_place(instant.reader.read_file_slice_stream(slice, &options))
                    .map_err(|it| failed(it).within(&key))?;
                let batches = std::iter::from_fn(move || block_in_place(batches.next()));
                Ok(batches
                    .map(move |batch| Ok(Chunk::of(batch.map_err(|it| failed(it).within(&key))?, key.clone(), 0..1))))
            })
        })))
    }
}
