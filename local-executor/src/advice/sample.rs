//! Estimates a candidate's size from a random sample of all of its table's rows.
//!
//! The table is read once. The keys of all candidates are then computed on the sample and kept as hashes, so that the
//! groups of any combination of them can be counted in memory.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use datafusion::arrow::compute::take_record_batch;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use futures::TryStreamExt;
use hopgate_connectors::Storage;
use hopgate_projections::{BaseSnapshot, UnboundTable, estimate_rows};
use hopgate_sql::{analyze, optimize};
use hopgate_types::time::{Nanos, SECOND, now, raw_values, tick};
use hopgate_types::{Result, SqlError};
use parking_lot::Mutex;
use uuid::Uuid;

use super::Advising;
use super::candidate::{CandidatePlanner, CandidateProjection};
use super::workload::hash_of;

/// A sample has up to this many rows and bytes, and at least half of that if the table has.
const MOST_ROWS: usize = 100_000;
pub(super) const MOST_BYTES: usize = 24 << 20;

pub(super) struct TableSample {
    schema: SchemaRef,
    batches: Vec<RecordBatch>,
    /// The rows of the whole table, and about how many bytes they take in memory.
    pub(super) rows: u64,
    pub(super) bytes: u64,
}

impl TableSample {
    fn len(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    pub(super) fn memory(&self) -> usize {
        self.batches.iter().map(RecordBatch::get_array_memory_size).sum()
    }
}

/// Keeps each row with a probability.
fn thinned(batch: &RecordBatch, share: f64, random: &mut fastrand::Rng) -> Result<RecordBatch> {
    // The gaps between the rows that are kept have a geometric distribution.
    let mut gap = || if share < 1.0 { ((1.0 - random.f64()).ln() / (1.0 - share).ln()) as usize } else { 0 };
    let first = gap();
    let places = std::iter::successors(Some(first), |place| Some(place.saturating_add(1 + gap())));
    let places: UInt32Array = places.take_while(|it| *it < batch.num_rows()).map(|it| it as u32).collect();
    Ok(take_record_batch(batch, &places)?)
}

impl Advising<'_> {
    async fn snapshot_of(&self, table: Uuid) -> Result<BaseSnapshot> {
        Ok(match self.objects.storage(table)? {
            Storage::Managed(table) => BaseSnapshot::Managed(table.refresh().await.map(|_| table.view())?),
            Storage::External(table) => BaseSnapshot::External(table.source_snapshot().await?),
        })
    }

    async fn run(&self, plan: LogicalPlan, mut each: impl FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        let mut batches = self.engine.runtime.prepare_optimized(optimize(plan)?, estimate_rows).await?.run()?;
        while let Some(batch) = batches.try_next().await? {
            self.check_wanted().and_then(|()| each(batch))?;
        }
        Ok(())
    }

    /// A table's sample, which is taken anew once the table has grown or shrunk by half.
    async fn sample(&self, source: &UnboundTable) -> Result<Arc<TableSample>> {
        let (samples, base) = (&self.engine.adviser.samples, self.snapshot_of(source.table).await?);
        let known = match &base {
            BaseSnapshot::Managed(view) => Some(view.snapshot.files.iter().map(|it| it.rows).sum::<u64>()),
            BaseSnapshot::External(_) => None,
        };
        let is_current = |it: &Arc<TableSample>| {
            it.schema == source.schema
                && known.map_or(it.rows >= MOST_ROWS as u64, |rows| 2 * rows.abs_diff(it.rows) <= it.rows)
        };
        if let Some(sample) = samples.get(&source.table).filter(is_current) {
            return Ok(sample);
        }
        let scan = LogicalPlanBuilder::scan("sampled", provider_as_source(base.provider(source.schema.clone())), None)?;
        let mut share = known.map_or(1.0, |rows| (0.75 * MOST_ROWS as f64 / rows as f64).min(1.0));
        let (mut random, mut kept) = (fastrand::Rng::with_seed(1), (0, 0));
        let mut sample = TableSample { schema: source.schema.clone(), batches: Vec::new(), rows: 0, bytes: 0 };
        self.run(scan.build()?, |batch| {
            sample.rows += batch.num_rows() as u64;
            let chosen = thinned(&batch, share, &mut random)?;
            kept = (kept.0 + chosen.num_rows(), kept.1 + chosen.get_array_memory_size());
            sample.batches.extend((chosen.num_rows() > 0).then_some(chosen));
            if kept.0 > MOST_ROWS || kept.1 > MOST_BYTES {
                let all = datafusion::arrow::compute::concat_batches(&batch.schema(), &sample.batches)?;
                (sample.batches, share) = (vec![thinned(&all, 0.5, &mut random)?], share / 2.0);
                kept = (sample.len(), sample.memory());
            }
            Ok(())
        })
        .await?;
        sample.bytes = (sample.memory() as f64 / share) as u64;
        let sample = Arc::new(sample);
        samples.insert(source.table, sample.clone());
        Ok(sample)
    }

    /// Computes some expressions on the sample of the planner's table, with its joins.
    pub(super) async fn sampled_keys(
        &self,
        planner: &CandidatePlanner<'_>,
        pieces: BTreeSet<&str>,
    ) -> Result<SampledKeys> {
        let listed: String = pieces.iter().enumerate().map(|(place, it)| format!(", {it} AS \"{place}\"")).collect();
        let plan = analyze(planner.plan_rows(&format!("1{listed}"))?, &planner.settings, now())?;
        let (mut sample, mut bases) = (None, HashMap::new());
        for source in UnboundTable::all_in(&plan)? {
            if source.table == planner.question.table {
                sample = Some(self.sample(&source).await?);
            } else {
                bases.insert(source.table, self.snapshot_of(source.table).await?);
            }
        }
        let sample = sample.ok_or_else(|| SqlError::internal("a candidate does not read its table"))?;
        let plan = UnboundTable::replace_all(plan, |source| {
            Ok(provider_as_source(match bases.get(&source.table) {
                Some(base) => base.provider(source.schema.clone()),
                None => Arc::new(MemTable::try_new(sample.schema.clone(), vec![sample.batches.clone()])?),
            }))
        })?;
        let (mut columns, mut rows): (Vec<_>, _) = (pieces.iter().map(|_| SampledKey::default()).collect(), 0);
        self.run(plan, |batch| {
            rows += batch.num_rows();
            columns.iter_mut().zip(&batch.columns()[1..]).try_for_each(|(column, values)| column.extend(values))
        })
        .await?;
        let columns = pieces.into_iter().map(String::from).zip(columns).collect();
        let share = sample.len() as f64 / sample.rows.max(1) as f64;
        Ok(SampledKeys { columns, rows, share, sample, counted: Mutex::default() })
    }
}

#[derive(Default)]
struct SampledKey {
    /// A timestamp as microseconds, and any other value as its hash.
    values: Vec<i64>,
    /// The bytes of all values, unless they are numbers or times.
    text_bytes: usize,
}

impl SampledKey {
    fn extend(&mut self, values: &ArrayRef) -> Result<()> {
        if let DataType::Timestamp(..) = values.data_type() {
            let (times, unit) = raw_values(values)?;
            self.values.extend(times.iter().map(|it| (Nanos::from(it.unwrap_or(0)) * tick(unit) / 1000) as i64));
            return Ok(());
        }
        let rows = RowConverter::new(vec![SortField::new(values.data_type().clone())])?
            .convert_columns(std::slice::from_ref(values))?;
        self.values.extend(rows.iter().map(|row| xxhash_rust::xxh3::xxh3_64(row.data()).cast_signed()));
        self.text_bytes +=
            if values.data_type().is_primitive() { 0 } else { values.to_data().get_slice_memory_size()? };
        Ok(())
    }
}

/// The values that some expressions have in a sample.
pub(super) struct SampledKeys {
    columns: HashMap<String, SampledKey>,
    rows: usize,
    /// The probability with which a row is in the sample.
    share: f64,
    pub(super) sample: Arc<TableSample>,
    counted: Mutex<HashMap<u64, f64>>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct SizeEstimate {
    pub(super) rows: f64,
    pub(super) bytes: f64,
}

impl SampledKeys {
    /// How many combinations of some keys the whole table has. Each key comes with the width of its buckets.
    fn groups(&self, keys: &[(&str, i64)]) -> Option<f64> {
        if let Some(known) = self.counted.lock().get(&hash_of(keys)) {
            return Some(*known);
        }
        let mut hashes = vec![0_u64; self.rows];
        for (key, width) in keys {
            for (hash, value) in hashes.iter_mut().zip(&self.columns.get(*key)?.values) {
                let bucket = if *width > 1 { value.div_euclid(*width) } else { *value };
                *hash = (*hash ^ bucket.cast_unsigned()).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(29);
            }
        }
        hashes.sort_unstable();
        let (mut seen, mut once, mut twice) = (0.0, 0.0, 0.0);
        for group in hashes.chunk_by(|a, b| a == b) {
            (seen, once, twice) = (seen + 1.0, once + f64::from(group.len() == 1), twice + f64::from(group.len() == 2));
        }
        // This is Chao and Lin's estimate of the groups that a sample without replacement has missed.
        let missed = if once > 0.0 && self.share < 1.0 {
            once * once / (2.0 * twice + once * self.share / (1.0 - self.share))
        } else {
            0.0
        };
        let groups = if keys.is_empty() { 1.0 } else { seen + missed };
        self.counted.lock().insert(hash_of(keys), groups);
        Some(groups)
    }

    /// `None` if the candidate has a key that was not computed.
    pub(super) fn size(&self, candidate: &CandidateProjection) -> Option<SizeEstimate> {
        const FILE_BYTES: f64 = 2000.0;
        const PARTIAL_BYTES: f64 = 4.0;
        let time = candidate.slices().map(|(column, width)| (column, (width * SECOND / 1000) as i64));
        let keys: Vec<_> = time.into_iter().chain(candidate.keys.iter().map(|it| (it.as_str(), 1))).collect();
        let rows = self.groups(&keys)?;
        let mut bytes = FILE_BYTES + rows * PARTIAL_BYTES * candidate.partials.len() as f64;
        let dictionary = |key: &str| {
            Some(self.groups(&[(key, 1)])? * self.columns.get(key)?.text_bytes as f64 / self.rows.max(1) as f64)
        };
        for key in &keys {
            bytes += rows * self.groups(&[*key])?.max(1.0).log2() / 8.0 + dictionary(key.0)?;
        }
        for partial in candidate.partials.iter().filter(|it| !it.kept.is_empty()) {
            let kept: Vec<_> = partial.kept.iter().map(|it| (it.as_str(), 1)).collect();
            let pairs = self.groups(&[&keys[..], &kept].concat())?;
            // A set is a bitmap, which takes two bytes for a value until a bit for each possible one is less.
            bytes += if partial.is_set {
                (2.0 * pairs).min(rows * self.groups(&kept)? / 8.0)
            } else {
                PARTIAL_BYTES * pairs
            };
            bytes += kept.iter().map(|(key, _)| dictionary(key)).sum::<Option<f64>>()?;
        }
        Some(SizeEstimate { rows, bytes })
    }
}
