//! Slices a table's rows for a projection to store, on all cores and in bounded memory.
//!
//! The work goes in passes. Threads aggregate until their memory is full. Their slices are then merged, sorted by time
//! and written, while the threads go on with the next rows. Rows that come in time order need little memory, since no
//! later pass has the same slices. When passes do share slices, the next ones get more memory.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::max;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlanBuilder;
use futures::TryStreamExt;
use hopgate_exec::pipeline::Pipeline;
use hopgate_exec::{RemoteRunner, Runtime, spawn_blocking};
use hopgate_types::Result;
use hopgate_types::time::{TimeRanges, raw_values};

use super::change_source::RowsToSlice;
use super::clustering::{ClusteredSlices, clustered_order};
use super::progress_tracker::ProgressTracker;
use super::slice_writer::SliceWriter;
use crate::Projection;
use crate::base::RowSet;
use crate::compiled::{MorselQueue, ScanPlan, SlicedBatches, input};
use crate::definition::{SLICES, START, column};
use crate::join::{JoinSide, KeyNumbering};
use crate::rewrite::scan;

/// The memory that each thread may use in the first pass.
const FIRST_PART_BYTES: usize = 4 << 20;

/// Appends to `writer` the slices of some rows, which are first joined with `side` if the projection has dimensions.
pub(crate) async fn add_slices(
    runtime: &Runtime,
    projection: &Arc<Projection>,
    writer: &mut SliceWriter,
    RowsToSlice { mut rows, times, progress: source_progress }: RowsToSlice,
    side: &JoinSide,
) -> Result<()> {
    let times = &times;
    if rows.is_empty() || times.is_empty() && source_progress.is_none() {
        return Ok(());
    }
    if let Some(mut batches) = on_cluster(runtime, projection, &rows, times).await? {
        while let Some(batch) = batches.try_next().await? {
            writer.append(batch).await?;
        }
        return writer.txn.end_file().await;
    }
    let definition = &projection.definition;
    let (own, side, facts) = (projection.clone(), side.clone(), rows.clone().narrow(&definition.slices, times));
    let numbering = spawn_blocking(move || {
        let slices = &own.definition.slices;
        KeyNumbering::new(&own.join, (slices, &slices.all_columns()), &side, facts).map(Arc::new)
    });
    let numbering = numbering.await?;
    let (slices, all) = (&numbering.slices, numbering.slices.all_columns());
    // Facts that have no time of their own come in no order that would keep a pass's slices few.
    let has_order = slices.fact_time().is_some();
    let first_bytes = if has_order || definition.dimensions.is_empty() { FIRST_PART_BYTES } else { runtime.share() };
    rows = rows.joined(&projection.join, &numbering.side);
    let scan_plan = ScanPlan::of_rows(slices, &numbering.input, &slices.filter, &all)?;
    let given: Vec<_> = slices.names(&all).into_iter().map(column).collect();
    let mut merged = slices.folded(input(Some(SLICES), scan_plan.schema(), &given)?, &all)?;
    if slices.cut.is_some() {
        merged = LogicalPlanBuilder::new(merged).sort([column(START).sort(true, true)])?.build()?;
    }
    let merge = Arc::new(Pipeline::compile(&merged)?);
    let mut bound_scan = scan_plan.open(rows, times, &Arc::default())?;
    bound_scan.tracker = source_progress
        .map(|source_progress| ProgressTracker::new(source_progress, slices, &definition.input).map(Arc::new))
        .transpose()?;
    bound_scan.count = Some(projection.usage.read.clone());
    let morsels = MorselQueue::new(vec![bound_scan]);

    let (mut round_bytes, mut made, mut latest) = (first_bytes, Vec::new(), None);
    while !morsels.is_done() || !made.is_empty() {
        let (shared, limit) = (morsels.clone(), round_bytes.min(runtime.share()));
        let slicing = runtime.run_parallel(morsels.effort(), move |budget| shared.work(&budget.lenient(limit)));
        let writing = async {
            let (batches, _accounted) = merge_parts(runtime, &merge, made).await?;
            let repeats = repeats_slices(&batches, &mut latest)?;
            write_part(writer, &numbering, definition.slices.keys.len(), batches).await.map(|()| repeats)
        };
        let (partials, repeats) = futures::try_join!(slicing, writing)?;
        made = partials.into_iter().flatten().collect();
        round_bytes = if repeats { limit * 4 } else { limit };
    }
    writer.txn.end_file().await
}

/// Writes the slices of one pass, which have `keys` keys, as row groups of their own.
async fn write_part(
    writer: &mut SliceWriter,
    numbering: &Arc<KeyNumbering>,
    keys: usize,
    batches: Vec<RecordBatch>,
) -> Result<()> {
    let (own, shared) = (numbering.clone(), batches.clone());
    let Some(order) = spawn_blocking(move || clustered_order(&own, keys, &shared)).await? else {
        for batch in batches {
            writer.append(numbering.restore(batch)?).await?;
        }
        return writer.txn.end_row_group().await;
    };
    let clustered = ClusteredSlices::new(&batches, &order);
    for row_group in clustered.row_groups() {
        writer.append(numbering.restore(row_group?)?).await?;
        writer.txn.end_row_group().await?;
    }
    Ok(())
}

/// Computes the slices on the cluster, sorted by start. Returns `None` if they are to be computed locally.
async fn on_cluster(
    runtime: &Runtime,
    projection: &Projection,
    rows: &RowSet,
    times: &TimeRanges,
) -> Result<Option<SendableRecordBatchStream>> {
    let (definition, slices) = (&projection.definition, &projection.definition.slices);
    let is_large = |it: &&Arc<dyn RemoteRunner>| {
        matches!(rows, RowSet::Files(..))
            && definition.dimensions.is_empty()
            && rows.clone().narrow(slices, times) >= it.min_rows()
    };
    let Some(cluster) = projection.cluster.as_ref().filter(is_large) else { return Ok(None) };
    let mut plan = slices.of_rows(
        scan("base", rows.clone(), definition.source.schema.clone())?,
        &slices.filter,
        times,
        &slices.all_columns(),
    )?;
    if slices.cut.is_some() {
        plan = LogicalPlanBuilder::new(plan).sort([column(START).sort(true, true)])?.build()?;
    }
    Ok(cluster
        .run_plan(runtime, plan)
        .await
        .inspect_err(|cause| tracing::warn!(projection = %projection.name(), cause, "slices are computed locally"))
        .ok())
}

async fn merge_parts(runtime: &Runtime, merge: &Arc<Pipeline>, partials: Vec<SlicedBatches>) -> Result<SlicedBatches> {
    let merge = merge.clone();
    let merging = runtime.run_on_worker(0, move |budget| {
        let mut run = merge.start(None, &[], budget.lenient(usize::MAX))?;
        partials.into_iter().flat_map(|(batches, _)| batches).try_for_each(|batch| run.push(&batch))?;
        run.finish()
    });
    merging.await
}

/// Whether most of these slices start no later than `latest`. Also advances `latest` to their latest start.
fn repeats_slices(batches: &[RecordBatch], latest: &mut Option<i64>) -> Result<bool> {
    let (before, mut rows, mut new) = (*latest, 0, 0);
    for batch in batches {
        rows += batch.num_rows();
        if let Some((starts, _)) = batch.column_by_name(START).map(|starts| raw_values(starts)).transpose()? {
            new += starts.iter().filter(|start| *start > before).count();
            *latest = max(&starts).max(*latest);
        }
    }
    Ok(new < rows / 2)
}
