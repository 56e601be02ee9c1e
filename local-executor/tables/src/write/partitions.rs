//! PARTITIONED BY. All rows of a file are of one partition, so partitions are pruned, replaced and dropped by the file.
//!
//! The files store the partition columns, and the Delta log declares none, so other readers see an unpartitioned table.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray, UInt32Array};
use datafusion::arrow::compute::{cast, partition, take, take_record_batch};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use hopgate_exec::compile;
use hopgate_types::Result;

use crate::layout::converted;
use crate::{DataFile, TableLayout, conform};

/// The values of the partition columns, as text. It is empty if there are none.
pub type Partition = Arc<[Option<String>]>;

/// Groups the rows by their values in `columns`. Each group keeps its rows in order.
pub(crate) fn split(batch: &RecordBatch, columns: &[ArrayRef]) -> Result<Vec<(Partition, RecordBatch)>> {
    if columns.is_empty() {
        return Ok(vec![(Partition::default(), batch.clone())]);
    }
    let runs = partition(columns)?.ranges();
    let firsts: UInt32Array = runs.iter().map(|run| run.start as u32).collect();
    let texts = columns.iter().map(|column| cast(&take(column, &firsts, None)?, &DataType::Utf8));
    let texts = texts.collect::<Result<Vec<_>, _>>()?;
    let mut lots: BTreeMap<Vec<Option<&str>>, Vec<_>> = BTreeMap::new();
    for (index, run) in runs.into_iter().enumerate() {
        let values = texts.iter().map(|it| it.is_valid(index).then(|| it.as_string::<i32>().value(index)));
        lots.entry(values.collect()).or_default().push(run);
    }
    let lots = lots.into_iter().map(|(values, runs)| {
        let rows = match &runs[..] {
            [run] => batch.slice(run.start, run.len()),
            _ => take_record_batch(batch, &runs.into_iter().flatten().map(|row| row as u32).collect::<UInt32Array>())?,
        };
        Ok((values.into_iter().map(|it| it.map(String::from)).collect(), rows))
    });
    lots.collect()
}

/// A batch of the partition columns, with one row for each partition.
pub(crate) fn tabulate(columns: &SchemaRef, partitions: &[&Partition]) -> Result<RecordBatch> {
    let arrays = columns.fields().iter().enumerate().map(|(place, field)| {
        let texts: StringArray = partitions.iter().map(|it| it.get(place)?.as_deref()).collect();
        converted(&(Arc::new(texts) as ArrayRef), field.data_type())
    });
    Ok(RecordBatch::try_new(columns.clone(), arrays.collect::<Result<_>>()?)?)
}

/// Whether each partition may have a row for which all conditions hold.
pub(crate) fn passing(columns: &SchemaRef, partitions: &[&Partition], conditions: &[Expr]) -> Vec<bool> {
    let is_decided =
        |it: &&Expr| !it.is_volatile() && it.column_refs().iter().all(|it| columns.index_of(&it.name).is_ok());
    let mut passes = vec![true; partitions.len()];
    for condition in conditions.iter().filter(is_decided) {
        let decide = || -> Result<ArrayRef> {
            let compiled = compile(&unnormalize_col(condition.clone()), &DFSchema::try_from(columns.clone())?)?;
            Ok(compiled.evaluate(&tabulate(columns, partitions)?)?.into_array(partitions.len())?)
        };
        // A condition may fail only on partitions that another rules out, so one that fails is left to the query.
        if let Some(truth) = decide().ok().as_ref().and_then(|it| it.as_boolean_opt()) {
            passes.iter_mut().zip(truth).for_each(|(passes, truth)| *passes &= truth == Some(true));
        }
    }
    passes
}

impl TableLayout {
    /// The columns of PARTITIONED BY.
    pub fn partitions(&self) -> &SchemaRef {
        &self.partitions
    }

    /// The partitions that these rows belong to.
    pub fn partitions_in(&self, batch: &RecordBatch) -> Result<impl Iterator<Item = Partition> + use<>> {
        let columns = conform(batch, &self.partitions)?;
        Ok(split(&columns, columns.columns())?.into_iter().map(|(partition, _)| partition))
    }

    /// Groups the rows that may share a file: by partition, or in a zipper table by whether the version is open.
    pub(crate) fn split(&self, batch: &RecordBatch) -> Result<Vec<(Partition, RecordBatch)>> {
        match &self.zipper {
            Some(_) => split(batch, &[crate::zipper::are_open(batch)?]),
            None => split(batch, conform(batch, &self.partitions)?.columns()),
        }
    }

    /// Whether each file's partition may have a row for which all conditions hold.
    pub(crate) fn passing(&self, files: &[Arc<DataFile>], conditions: &[Expr]) -> Vec<bool> {
        if self.partitions.fields().is_empty() {
            vec![true; files.len()]
        } else {
            passing(&self.partitions, &files.iter().map(|it| &it.partition).collect::<Vec<_>>(), conditions)
        }
    }
}
