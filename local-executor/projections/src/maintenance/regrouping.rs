//! Makes a correction: slices the facts that have moved, and merges that into the stored rows of their groups.
//!
//! A count, or a sum of exact numbers, is subtracted. A least or greatest value stays unless it may be the one that
//! left. A group that loses rows is otherwise *stale*, and is computed again from its facts.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::compute::{concat_batches, filter_record_batch};
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::functions_aggregate::expr_fn::min;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, ident, lit, when};
use hopgate_aggregates::{PartialAggregate, Removal};
use hopgate_exec::pipeline::{ExecutionBudget, Pipeline};
use hopgate_exec::{Runtime, Window, check_memory, spawn_blocking};
use hopgate_tables::{DataFile, FileScan, RowSelector, conform};
use hopgate_types::time::{MILLISECOND, Nanos, TimeRanges, raw_values};
use hopgate_types::{Result, SqlError};
use parking_lot::Mutex;

use super::correction::{Correction, JoinChanges};
use super::position::before;
use crate::Projection;
use crate::base::{JoinedRows, RowSet};
use crate::compiled::{BoundScan, MorselQueue, ScanPlan, SlicedBatches};
use crate::definition::{START, SliceLayout};
use crate::dictionary::Dictionary;
use crate::join::{DanglingKeys, JoinSide, KeySelector, sign_field};
use crate::projection::CoveredSlices;

/// The stored rows of some groups, and their files without them.
type StoredGroups = (Vec<RecordBatch>, Vec<Arc<DataFile>>);

async fn slice_all(runtime: &Runtime, scans: Vec<BoundScan>) -> Result<(Vec<RecordBatch>, Vec<ExecutionBudget>)> {
    let (morsels, limit) = (MorselQueue::new(scans), runtime.share());
    let parts = runtime.run_parallel(morsels.effort(), move |budget| morsels.work(&budget.limited(limit))).await?;
    let (batches, budgets): (Vec<_>, _) = parts.into_iter().flatten().unzip();
    Ok((batches.concat(), budgets))
}

impl Projection {
    pub(super) async fn correct(
        self: &Arc<Self>,
        runtime: &Runtime,
        covered: &CoveredSlices,
        changes: &JoinChanges,
    ) -> Result<Correction> {
        if changes.is_empty() {
            return Ok(Correction { dangling: changes.dangling.clone(), ..Correction::default() });
        }
        let dangling = Arc::new(DanglingKeys::new(changes.dangling.clone()));
        let new = JoinSide { dimensions: changes.dimensions[1].clone(), sign: 1, dangling: Some(dangling.clone()) };
        let times = changes.incomplete.union(&before(covered.position.dropped_before)).complement();
        let (moved, _held) = slice_all(runtime, self.scans_of_moved(changes, &new, &times)?).await?;
        let mut correction = Correction { dirty: changes.incomplete.clone(), ..Correction::default() };
        if !moved.is_empty() {
            let (stored, thinned) = self.stored_rows(runtime, covered, &moved).await?;
            let (mut merged, budget) = self.merge(runtime, [stored, moved].concat()).await?;
            (correction.thinned, correction._budgets) = (thinned, vec![budget]);
            let stale = merged.iter().map(|it| filter_record_batch(it, it.column(it.num_columns() - 1).as_boolean()));
            let stale: Vec<_> = stale.collect::<Result<_, _>>()?;
            if stale.iter().any(|it| it.num_rows() > 0) {
                let groups = self.groups_of(&stale)?;
                let (fresh, budgets) =
                    slice_all(runtime, vec![self.scan_of_groups(&changes.facts[1], &new, &groups)?]).await?;
                let selector = self.group_selector(&groups)?;
                let kept =
                    merged.iter().map(|it| Ok(filter_record_batch(it, &BooleanArray::from(!&selector.select(it)?))?));
                let fresh = fresh.iter().map(|it| Ok(filter_record_batch(it, &selector.select(it)?.into())?));
                merged = kept.chain(fresh).collect::<Result<_>>()?;
                correction._budgets.extend(budgets);
            }
            let rows = merged.iter().filter(|it| it.num_rows() > 0).map(|it| conform(it, &self.definition.schema));
            correction.replacement = rows.collect::<Result<_>>()?;
            if covered.has_dictionary() {
                let (dictionary, sets) =
                    (Dictionary::new(&self.store, &covered.slices.files), self.definition.set_names());
                let rows = std::mem::take(&mut correction.replacement);
                correction.replacement =
                    spawn_blocking(move || rows.iter().map(|it| dictionary.number(it, &sets)).collect()).await?;
            }
        }
        Ok(Correction { dangling: (0..changes.dangling.len()).map(|index| dangling.of(index)).collect(), ..correction })
    }

    /// The scans that give the slices to take away and to add, which a last key with the sign tells apart.
    fn scans_of_moved(&self, changes: &JoinChanges, new: &JoinSide, times: &TimeRanges) -> Result<Vec<BoundScan>> {
        let mut signed = self.definition.slices.clone();
        signed.keys.push(ident(sign_field().name()));
        let schema = Schema::new([&self.definition.input.fields()[..], &[sign_field()]].concat());
        let plan = ScanPlan::of_rows(&signed, &schema, &signed.filter, &signed.all_columns())?;
        let [went, came] = changes.replaced.clone();
        let mut rows = vec![
            went.joined(&self.join, &JoinSide { sign: -1, dangling: None, ..new.clone() }),
            came.joined(&self.join, new),
        ];
        if changes.keys.iter().any(|keys| !keys.is_empty()) {
            let old = JoinSide { dimensions: changes.dimensions[0].clone(), sign: -1, dangling: None };
            let selector = Some(Arc::new(KeySelector::of_foreign_keys(&self.join, &old, &changes.keys)?) as _);
            let (facts, join, sides) = (changes.facts[0].clone(), self.join.clone(), vec![old, new.clone()]);
            rows.push(RowSet::Joined(Box::new(JoinedRows { facts, join, sides, selector })));
        }
        rows.retain(|it| !it.is_empty() && !times.is_empty());
        rows.into_iter().map(|rows| plan.open(rows, times, &Arc::default())).collect()
    }

    /// The scan that slices all facts of `groups`, and perhaps some others.
    fn scan_of_groups(&self, facts: &RowSet, side: &JoinSide, groups: &RecordBatch) -> Result<BoundScan> {
        let (slices, input) = (&self.definition.slices, &self.definition.input);
        let start = slices.cut.as_ref().map(|cut| cut.start(input)).transpose()?;
        let exprs: Vec<_> = start.into_iter().chain(slices.keys.iter().cloned()).collect();
        let selector = Some(Arc::new(KeySelector::of_groups(&exprs, groups, input, Some((&self.join, side)))?) as _);
        let rows = JoinedRows { facts: facts.clone(), join: self.join.clone(), sides: vec![side.clone()], selector };
        let plan = ScanPlan::of_rows(slices, input.as_arrow(), &slices.filter, &slices.all_columns())?;
        plan.open(RowSet::Joined(Box::new(rows)), &self.times_of(groups)?, &Arc::default())
    }

    /// The start and the keys of some slices.
    fn groups_of(&self, slices: &[RecordBatch]) -> Result<RecordBatch> {
        let schema = &self.definition.schema;
        let groups = Arc::new(
            schema.project(&Vec::from_iter(0..schema.fields().len() - self.definition.slices.partials.len()))?,
        );
        Ok(concat_batches(&groups, &slices.iter().map(|it| conform(it, &groups)).collect::<Result<Vec<_>>>()?)?)
    }

    /// Times that hold all of `groups`.
    fn times_of(&self, groups: &RecordBatch) -> Result<TimeRanges> {
        let Some(starts) = groups.column_by_name(START) else { return Ok(TimeRanges::all()) };
        let mut millis: Vec<_> = raw_values(starts)?.0.iter().flatten().collect();
        millis.sort_unstable();
        millis.dedup();
        let starts_at: TimeRanges =
            millis.into_iter().map(|it| Nanos::from(it) * MILLISECOND).map(|it| it..it + 1).collect();
        Ok(self.definition.slices.touching(&starts_at).coarsened(16).with_null(starts.null_count() > 0))
    }

    /// Chooses the slices of `groups`.
    fn group_selector(&self, groups: &RecordBatch) -> Result<KeySelector> {
        let columns: Vec<_> = groups.schema().fields().iter().map(|field| ident(field.name())).collect();
        KeySelector::of_groups(&columns, groups, &DFSchema::try_from(self.definition.schema.clone())?, None)
    }

    /// The stored rows of the groups that `moved` has.
    async fn stored_rows(
        self: &Arc<Self>,
        runtime: &Runtime,
        covered: &CoveredSlices,
        moved: &[RecordBatch],
    ) -> Result<StoredGroups> {
        let scan = FileScan {
            table: self.store.clone(),
            files: covered.files.clone(),
            schema: self.definition.schema.clone(),
        };
        let (this, moved) = (self.clone(), moved.to_vec());
        let planning = runtime.run_on_worker(0, move |_| {
            let groups = this.groups_of(&moved)?;
            let range = this.definition.slices.cut.as_ref().map(|_| this.times_of(&groups)).transpose()?;
            let reader = Arc::new(
                scan.reading(Vec::from_iter(range.map(|it| it.condition(&ident(START), &Window::BOUND_TYPE)))),
            );
            Ok((reader.effort(), Mutex::new(reader.selective_morsels(Arc::new(this.group_selector(&groups)?))?)))
        });
        let (effort, morsels) = planning.await?;
        let found = runtime.run_parallel(effort, move |_| {
            let mut found = Vec::new();
            while let Some(morsel) = { morsels.lock().pop() } {
                let Some(rows) = morsel.read()? else { continue };
                let numbers: Vec<_> = rows.numbers().collect();
                found.push((rows.file, numbers, rows.batches.collect::<Result<Vec<_>>>()?));
                check_memory(0)?;
            }
            Ok(found)
        });
        let (mut stored, mut files) = (Vec::new(), BTreeMap::new());
        for (file, numbers, batches) in found.await?.into_iter().flatten() {
            files.entry(file.name.clone()).or_insert((file, Vec::new())).1.extend(numbers);
            stored.extend(batches);
        }
        let thinned = files.into_values().map(|(file, mut numbers): (Arc<DataFile>, _)| {
            numbers.sort_unstable();
            Arc::new(file.without_rows(numbers))
        });
        Ok((stored, thinned.collect()))
    }

    /// One row for each group that is not empty, with a last column that says whether it is stale.
    async fn merge(&self, runtime: &Runtime, parts: Vec<RecordBatch>) -> Result<SlicedBatches> {
        let (slices, limit) = (&self.definition.slices, 2 * runtime.share());
        let sign = sign_field().as_ref().clone().with_name(SliceLayout::key_name(slices.keys.len()));
        let schema = Arc::new(Schema::new([&self.definition.schema.fields()[..], &[Arc::new(sign)]].concat()));
        let pipeline = merging(slices, &schema, &self.definition.input)?;
        let merging = runtime.run_on_worker(parts.iter().map(|it| it.num_rows() as u64).sum(), move |budget| {
            let mut run = pipeline.start(None, &[], budget.limited(limit))?;
            parts.into_iter().try_for_each(|batch| run.push(&conform(&batch, &schema)?))?;
            run.finish()
        });
        merging.await
    }
}

/// The pipeline of [`Projection::merge`]. `schema` has the slices' columns and then the sign, which is NULL in stored
/// rows.
fn merging(slices: &SliceLayout, schema: &SchemaRef, joined: &DFSchema) -> Result<Pipeline> {
    let mut names = slices.names(&slices.all_columns());
    let partial_names = names.split_off(names.len() - slices.partials.len());
    let merged_of = |wanted: &PartialAggregate| {
        let index = slices
            .partials
            .iter()
            .position(|it| it == wanted)
            .ok_or_else(|| SqlError::internal("the slices lack a count"))?;
        Ok::<_, SqlError>(ident(&partial_names[index]))
    };
    let sign = ident(SliceLayout::key_name(slices.keys.len()));
    let (leaves, stays) = (sign.clone().lt(lit(0_i64)), sign.clone().lt(lit(0_i64)).is_not_true());
    let (mut merges, mut outputs, mut stale) =
        (vec![min(sign).alias("least sign")], names.iter().map(ident).collect::<Vec<_>>(), lit(false));
    for (partial, name) in slices.partials.iter().zip(&partial_names) {
        let (column, left) = (ident(name), format!("left {name}"));
        match partial.removal(joined)? {
            Removal::Subtract => {
                let signed =
                    when(leaves.clone(), Expr::Negative(Box::new(column.clone()))).otherwise(column.clone())?;
                merges.push(partial.merge(signed, None).alias(name));
                let count = merged_of(&partial.value_count(joined)?)?;
                outputs.push(if count == column {
                    column
                } else {
                    when(count.gt(lit(0_i64)), column).end()?.alias(name)
                });
                continue;
            }
            Removal::Extreme => {
                merges.push(partial.merge(column.clone(), Some(leaves.clone())).alias(&left));
                stale = stale.or(ident(left).eq(column.clone()));
            }
            Removal::Recompute => stale = stale.or(ident("least sign").lt(lit(0_i64))),
        }
        merges.push(partial.merge(column.clone(), Some(stays.clone())).alias(name));
        outputs.push(column);
    }
    // Without a grouping key, an empty input would still give one slice.
    let groups = names.iter().map(ident).chain(names.is_empty().then(|| lit(true).alias("present")));
    let plan = LogicalPlanBuilder::new(Pipeline::input(DFSchema::try_from(schema.clone())?))
        .aggregate(groups, merges)?
        .filter(merged_of(&PartialAggregate::row_count())?.gt(lit(0_i64)))?
        .project(outputs.into_iter().chain([stale.is_true().alias("stale")]))?;
    Pipeline::compile(&plan.build()?)
}
