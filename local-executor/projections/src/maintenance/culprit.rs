//! Finds the row on which a projection's expressions fail, so that the error can name it.

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::common::tree_node::TreeNode;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, when};
use futures::TryStreamExt;
use hopgate_exec::{Runtime, compile, evaluate};
use hopgate_types::{Dialect, Result, SqlError, print, without_marks};

use crate::base::RowSet;
use crate::{ProjectionDefinition, estimate_rows};

/// How much of a row is shown.
const MOST_COLUMNS: usize = 8;
const MOST_CHARACTERS: usize = 60;

/// For an error in a value, that of the first failing one of some joined rows, with the row. Any other error is
/// returned.
pub(super) async fn with_row(
    runtime: &Runtime,
    definition: &ProjectionDefinition,
    rows: RowSet,
    error: SqlError,
) -> SqlError {
    if error.state.code().starts_with("22") {
        search(runtime, definition, rows).await.ok().flatten().unwrap_or(error)
    } else {
        error
    }
}

/// The expressions that slicing evaluates, each under the conditions that guard it.
fn guarded(definition: &ProjectionDefinition) -> Result<Vec<Expr>> {
    let slices = &definition.slices;
    let mut values: Vec<_> = slices.cut.iter().map(|cut| cut.time.clone()).chain(slices.keys.iter().cloned()).collect();
    for partial in &slices.partials {
        partial.of_rows().apply(|part| {
            if let Expr::AggregateFunction(call) = part {
                for arg in call.params.args.iter().cloned() {
                    values
                        .push(call.params.filter.as_deref().map_or(Ok(arg.clone()), |it| when(it.clone(), arg).end())?);
                }
            }
            Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
        })?;
    }
    let Some(filter) = slices.filter.iter().cloned().reduce(Expr::and) else { return Ok(values) };
    Ok(values.into_iter().map(|value| when(filter.clone(), value).end()).collect::<Result<_, _>>()?)
}

async fn search(runtime: &Runtime, definition: &ProjectionDefinition, rows: RowSet) -> Result<Option<SqlError>> {
    let values = guarded(definition)?.iter().map(|it| compile(it, &definition.input)).collect::<Result<Vec<_>, _>>()?;
    let failure = |batch: &RecordBatch| values.iter().find_map(|value| evaluate(value, batch).err());
    let scan =
        LogicalPlanBuilder::scan("rows", provider_as_source(rows.provider(definition.input.inner().clone())), None)?;
    let mut batches = runtime.prepare_optimized(scan.build()?, estimate_rows).await?.run()?;
    while let Some(mut batch) = batches.try_next().await? {
        if failure(&batch).is_none() {
            continue;
        }
        while batch.num_rows() > 1 {
            let half = batch.num_rows() / 2;
            let first = batch.slice(0, half);
            batch = if failure(&first).is_some() { first } else { batch.slice(half, batch.num_rows() - half) };
        }
        let shown =
            batch.schema_ref().fields().iter().zip(batch.columns()).take(MOST_COLUMNS).map(|(field, column)| {
                let texts = print::to_text(column, Dialect::Postgres, &definition.zone)?;
                let text: String = if texts.is_null(0) {
                    "NULL".into()
                } else {
                    texts.value(0).chars().take(MOST_CHARACTERS).collect()
                };
                Ok(format!("{} = {text}", without_marks(field.name())))
            });
        let shown = shown.collect::<Result<Vec<_>>>()?.join(", ");
        return Ok(failure(&batch)
            .map(|error| SqlError { message: format!("{}, in the row with {shown}", error.message), ..error }));
    }
    Ok(None)
}
