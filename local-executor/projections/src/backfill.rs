//! Slices a table's rows for a projection to store, on all cores and in bounded memory.
//!
//! The threads aggregate until their memory is full. What they hold is then merged, sorted by time and
//! written, while they go on with the next rows. Rows that come in time order need little memory,
//! since no later part has the same slices. When parts do share slices, the next are made larger.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::max;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlanBuilder;
use futures::TryStreamExt;
use hopgate_exec::pipeline::Pipeline;
use hopgate_exec::{RemoteRunner, Runtime};
use hopgate_tables::Draft;
use hopgate_types::Result;
use hopgate_types::time::{TimeRanges, raw_values};
use parking_lot::Mutex;

use crate::Projection;
use crate::base::Portion;
use crate::feed::{Feed, Sliced, Workload, input};
use crate::ledger::Ledger;
use crate::slices::{SLICES, START, column};
use crate::source::scan;
use crate::tap::Tap;

/// What each thread may hold at first.
const FIRST_PART_BYTES: usize = 4 << 20;

/// Appends to `draft` the slices of those `rows` whose time is among `times`. All of them are entered in `ledger`.
pub(crate) async fn add_slices(
    runtime: &Runtime,
    projection: &Projection,
    draft: &mut Draft,
    rows: Portion,
    times: &TimeRanges,
    ledger: Option<Arc<Mutex<Ledger>>>,
) -> Result<()> {
    if rows.is_empty() || times.is_empty() && ledger.is_none() {
        return Ok(());
    }
    if let Some(mut batches) = on_cluster(runtime, projection, &rows, times).await? {
        while let Some(batch) = batches.try_next().await? {
            draft.append(batch).await?;
        }
        return draft.end_file().await;
    }
    let definition = &projection.definition;
    let (slices, all) = (&definition.slices, definition.slices.all_columns());
    let feed = Feed::of_rows(slices, &definition.source.schema, &slices.filter, &all)?;
    let given: Vec<_> = slices.names(&all).into_iter().map(column).collect();
    let mut merged = slices.folded(input(Some(SLICES), feed.schema(), &given)?, &all)?;
    if slices.cut.is_some() {
        merged = LogicalPlanBuilder::new(merged).sort([column(START).sort(true, true)])?.build()?;
    }
    let merge = Arc::new(Pipeline::compile(&merged)?);
    let mut supply = feed.open(rows, times, &Arc::default())?;
    supply.tap = ledger.map(|ledger| Tap::new(ledger, slices, feed.input()).map(Arc::new)).transpose()?;
    supply.count = Some(projection.usage.read.clone());
    let workload = Workload::new(vec![supply]);

    let (mut budget, mut made, mut latest) = (FIRST_PART_BYTES, Vec::new(), None);
    while !workload.is_done() || !made.is_empty() {
        let (shared, limit) = (workload.clone(), budget.min(runtime.share()));
        let slicing = runtime.spread(workload.effort(), move |meter| shared.work(&meter.lenient(limit)));
        let writing = async {
            let (batches, _accounted) = merge_parts(runtime, &merge, made).await?;
            let repeats = repeats_slices(&batches, &mut latest)?;
            for batch in batches {
                draft.append(batch).await?;
            }
            draft.end_block().await.map(|()| repeats)
        };
        let (parts, repeats) = futures::try_join!(slicing, writing)?;
        made = parts.into_iter().flatten().collect();
        budget = if repeats { limit * 4 } else { limit };
    }
    draft.end_file().await
}

/// The slices in the order of their starts, if there is a cluster that has computed them.
async fn on_cluster(
    runtime: &Runtime,
    projection: &Projection,
    rows: &Portion,
    times: &TimeRanges,
) -> Result<Option<SendableRecordBatchStream>> {
    let (definition, slices) = (&projection.definition, &projection.definition.slices);
    let is_large = |it: &&Arc<dyn RemoteRunner>| {
        matches!(rows, Portion::Files(..)) && rows.clone().narrow(slices, times) >= it.min_rows()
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
        .inspect_err(|cause| tracing::warn!(projection = %projection.name, cause, "slices are computed locally"))
        .ok())
}

async fn merge_parts(runtime: &Runtime, merge: &Arc<Pipeline>, parts: Vec<Sliced>) -> Result<Sliced> {
    let merge = merge.clone();
    let merging = runtime.aside(0, move |meter| {
        let mut run = merge.start(None, &[], meter.lenient(usize::MAX))?;
        parts.into_iter().flat_map(|(batches, _)| batches).try_for_each(|batch| run.push(&batch))?;
        run.finish()
    });
    merging.await
}

/// Whether most of these rows start no later than `latest`, which then becomes their own latest start.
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
