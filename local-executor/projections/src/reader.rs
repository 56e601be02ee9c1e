//! Reads a [`RowSet`] morsel by morsel, for a pipeline or, as [`RowSetScan`], for DataFusion.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::DFSchema;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::logical_expr::expr_rewriter::unnormalize_cols;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use hopgate_connectors::{Chunk, FieldPaths, SplitSet};
use hopgate_exec::{blocking_scan, bytes_of, can_fail};
use hopgate_tables::{Batches, FileReader, FileScan, RowGroupRead, RowSelector, conform};
use hopgate_types::{Result, SqlError};
use parking_lot::Mutex;

use crate::base::{JoinedRows, RowSet};
use crate::definition::{columns_read, dimension_of};
use crate::join::{JoinSide, Lookups, PortableExprs, SemiJoin, StarJoin, sign_field};
use crate::maintenance::ProgressTracker;

/// The morsels of a scan. Advancing it blocks.
pub(crate) type BatchMorsels = Box<dyn Iterator<Item = Batches> + Send>;

/// Gives some columns of a row set. Rows that fail the conditions may be left out.
pub(crate) enum RowReader {
    Files(Arc<FileReader>),
    Splits { split_set: SplitSet, schema: SchemaRef, paths: Arc<FieldPaths>, conditions: Vec<Expr> },
    Batches(Vec<RecordBatch>),
    Joined(Arc<JoinReader>),
}

pub(crate) struct JoinReader {
    facts: RowReader,
    selector: Option<Arc<dyn RowSelector>>,
    /// The conditions on the fact alone, which spare lookups.
    filter: Option<PortableExprs>,
    lookups: Arc<Lookups>,
    sides: Vec<JoinSide>,
    join: Arc<StarJoin>,
    /// The conditions on dimensions, and what they rule out once the dimensions have been read.
    on_dimensions: Vec<Expr>,
    semi_joins: OnceLock<Vec<SemiJoin>>,
}

fn failing(error: SqlError) -> Batches {
    Box::new(std::iter::once(Err(error)))
}

impl RowReader {
    pub(crate) fn new(rows: RowSet, schema: SchemaRef, paths: &Arc<FieldPaths>, conditions: Vec<Expr>) -> Result<Self> {
        Ok(match rows {
            RowSet::Files(table, files) => Self::Files(Arc::new(FileScan { table, files, schema }.reading(conditions))),
            RowSet::Splits(split_set) => Self::Splits { split_set, schema, paths: paths.clone(), conditions },
            RowSet::Batches(batches) => {
                Self::Batches(batches.iter().map(|it| conform(it, &schema)).collect::<Result<_>>()?)
            }
            RowSet::Joined(joined) => Self::Joined(Arc::new(JoinReader::new(*joined, schema, paths, conditions)?)),
        })
    }

    /// Estimated cost, in narrow rows of a managed table.
    pub(crate) fn effort(&self) -> u64 {
        match self {
            Self::Files(reading) => reading.effort(),
            // External rows cost more, because they have to be parsed.
            Self::Splits { split_set, .. } => split_set.rows().saturating_mul(4),
            Self::Batches(batches) => batches.iter().map(|it| it.num_rows() as u64).sum(),
            Self::Joined(joined) => joined.facts.effort().saturating_mul(2),
        }
    }

    /// The rows, if all are in memory and fit in `room` bytes. Their size is subtracted from `room`.
    pub(crate) fn in_memory(&self, room: &mut usize) -> Result<Option<Vec<RecordBatch>>> {
        let batches: Batches = match self {
            Self::Files(reading) => return reading.in_memory(room),
            Self::Splits { .. } => return Ok(None),
            Self::Batches(batches) => Box::new(batches.clone().into_iter().map(Ok)),
            Self::Joined(joined) if joined.sides.iter().all(|side| joined.lookups.is_cached(side)) => {
                // A lookup takes several times as long as a row's other work.
                let Some(facts) = joined.facts.in_memory(&mut (*room / 8))? else { return Ok(None) };
                joined.join(Box::new(facts.into_iter().map(Ok)), joined.selector.clone())
            }
            Self::Joined(_) => return Ok(None),
        };
        let mut all = Vec::new();
        for batch in batches {
            let batch = batch?;
            let Some(left) = room.checked_sub(bytes_of(&batch)) else { return Ok(None) };
            *room = left;
            all.push(batch);
        }
        Ok(Some(all))
    }

    /// This blocks. `tracker` is shown every row that is read from an external table, so no condition is pushed down.
    pub(crate) fn morsels(&self, tracker: Option<Arc<ProgressTracker>>) -> Result<BatchMorsels> {
        match self {
            Self::Files(reading) => Ok(Box::new(reading.morsels()?.into_iter().map(RowGroupRead::read))),
            Self::Batches(batches) => {
                Ok(Box::new(batches.clone().into_iter().map(|it| Box::new(std::iter::once(Ok(it))) as Batches)))
            }
            Self::Joined(joined) => joined.clone().morsels(tracker),
            Self::Splits { split_set, schema, paths, conditions } => {
                let morsels =
                    split_set.read(schema.clone(), paths, if tracker.is_some() { &[] } else { conditions })?;
                Ok(Box::new(morsels.map(move |chunks| -> Batches {
                    let tracker = tracker.clone();
                    let tapped = move |chunk: Chunk| {
                        tracker.iter().for_each(|tracker| tracker.note(&chunk));
                        chunk.batch
                    };
                    Box::new(chunks.map(move |chunk| chunk.map(&tapped)))
                })))
            }
        }
    }
}

impl JoinReader {
    fn new(rows: JoinedRows, schema: SchemaRef, paths: &FieldPaths, mut conditions: Vec<Expr>) -> Result<Self> {
        let JoinedRows { facts, join, sides, selector } = rows;
        let (lookups, own) = (Lookups::of_join(&join, schema.clone()), DFSchema::try_from(schema.clone())?);
        // A condition that can fail waits for the joins, unless it may be what shields one of their keys.
        let joins = || join.dimensions.iter().flat_map(|it| it.reads());
        let is_shield = joins().any(|it| can_fail(it, &join.schema));
        let reads_dimension = |it: &mut Expr| columns_read([&*it]).iter().any(|name| dimension_of(name).is_some());
        let on_dimensions = conditions.extract_if(.., reads_dimension).collect();
        conditions.retain(|it| is_shield || !can_fail(it, &own));
        let is_read = |name: &String| {
            lookups.fact_columns.contains(name)
                || selector.as_ref().is_some_and(|it| it.columns().index_of(name).is_ok())
        };
        let fields = schema.fields().iter().filter(|it| **it != sign_field());
        let fields = fields.chain(join.schema.fields().iter().filter(|it| schema.index_of(it.name()).is_err()));
        let fact_schema = Arc::new(Schema::new(fields.filter(|it| is_read(it.name())).cloned().collect::<Vec<_>>()));
        let paths = if selector.is_some() {
            FieldPaths::default()
        } else {
            joins().fold(paths.clone(), |paths, it| paths.with(Some(it)))
        };
        let filter = conjunction(conditions.iter().cloned()).map(|it| PortableExprs::new(&[it], &own)).transpose()?;
        Ok(Self {
            facts: RowReader::new(facts, fact_schema, &Arc::new(paths), conditions)?,
            selector,
            filter,
            lookups,
            sides,
            join,
            on_dimensions,
            semi_joins: OnceLock::new(),
        })
    }

    fn morsels(self: Arc<Self>, tracker: Option<Arc<ProgressTracker>>) -> Result<BatchMorsels> {
        if let (RowReader::Files(reading), Some(selector)) = (&self.facts, &self.selector) {
            return Ok(Box::new(reading.selective_morsels(selector.clone())?.into_iter().map(move |morsel| {
                let facts = std::iter::once(morsel).flat_map(|morsel| match morsel.read() {
                    Ok(selected) => Box::new(selected.into_iter().flat_map(|it| it.batches)),
                    Err(error) => failing(error),
                });
                self.join(Box::new(facts), None)
            })));
        }
        // A fact that is turned away is not looked up, so its key could not be recorded as dangling.
        if let [side @ JoinSide { dangling: None, .. }] = &self.sides[..] {
            let _ = self.semi_joins.set(SemiJoin::all(&self.join, side, &self.on_dimensions)?);
        }
        let ranges: Vec<_> = self.semi_joins.get().into_iter().flatten().filter_map(|it| it.range.clone()).collect();
        let morsels = match &self.facts {
            RowReader::Files(reading) if !ranges.is_empty() => {
                RowReader::Files(Arc::new(reading.narrowed(ranges))).morsels(tracker)?
            }
            facts => facts.morsels(tracker)?,
        };
        Ok(Box::new(morsels.map(move |facts| self.join(facts, self.selector.clone()))))
    }

    fn join(self: &Arc<Self>, facts: Batches, selector: Option<Arc<dyn RowSelector>>) -> Batches {
        let this = self.clone();
        Box::new(facts.flat_map(move |facts| match facts.and_then(|facts| this.wanted(facts, selector.as_deref())) {
            Ok(facts) => Box::new(
                this.sides.iter().map(|side| this.lookups.run(&facts, side)).collect::<Vec<_>>().into_iter().flatten(),
            ),
            Err(error) => failing(error),
        }))
    }

    fn wanted(&self, mut facts: RecordBatch, selector: Option<&dyn RowSelector>) -> Result<RecordBatch> {
        if let Some(selector) = selector {
            facts = filter_record_batch(&facts, &selector.select(&facts)?.into())?;
        }
        let mut passed = self.filter.as_ref().map(|filter| filter.holds(&facts)).transpose()?;
        for semi_join in self.semi_joins.get().into_iter().flatten() {
            let own = semi_join.passing(&self.join, &facts)?;
            passed = Some(passed.map_or_else(|| own.clone(), |passed| &passed & &own));
        }
        match passed {
            Some(passed) => Ok(filter_record_batch(&facts, &passed.into())?),
            None => Ok(facts),
        }
    }
}

/// A row set that no other provider reads, as a table that DataFusion can scan once.
#[derive(Debug)]
pub(crate) struct RowSetScan {
    pub(crate) rows: RowSet,
    pub(crate) schema: SchemaRef,
}

#[async_trait]
impl TableProvider for RowSetScan {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> datafusion::error::Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        conditions: &[Expr],
        _: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let schema =
            projection.map_or(Ok(self.schema.clone()), |columns| self.schema.project(columns).map(Arc::new))?;
        if let RowSet::Batches(batches) = &self.rows {
            let batches = batches.iter().map(|it| conform(it, &schema)).collect::<Result<_>>()?;
            return Ok(MemorySourceConfig::try_new_exec(&[batches], schema, None)?);
        }
        let mut conditions = unnormalize_cols(conditions.iter().cloned());
        conditions.retain(|it| columns_read([it]).iter().all(|name| schema.index_of(name).is_ok()));
        let (reader, morsels) =
            (RowReader::new(self.rows.clone(), schema.clone(), &Arc::default(), conditions)?, Mutex::new(None));
        let threads = (reader.effort() as usize / ROWS_PER_THREAD + 1).min(session.config().target_partitions());
        blocking_scan(schema, threads, move |_, emit| {
            let next = || {
                let mut morsels = morsels.lock();
                let opened: &mut BatchMorsels = match &mut *morsels {
                    Some(opened) => opened,
                    none => none.insert(reader.morsels(None)?),
                };
                Ok::<_, SqlError>(opened.next())
            };
            while let Some(mut batches) = next()? {
                batches.try_for_each(|batch| emit(batch?))?;
            }
            Ok(())
        })
    }
}

const ROWS_PER_THREAD: usize = 100_000;
