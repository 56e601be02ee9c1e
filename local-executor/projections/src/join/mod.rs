//! Joins facts with a projection's dimensions, by lookups in memory. The facts stream past, so they take no memory.
//!
//! Start with [`StarJoin`]. A dimension's rows at one version are [`DimensionRows`]: an index for each of its files,
//! which the cache keeps, so a change costs only the file that it adds. `lookup` joins a batch, `keys` has the hash
//! table, `selector` finds the facts that have certain keys, and `dangling` remembers the keys that found no row.

mod dangling;
mod dimension_rows;
mod keys;
mod lookup;
mod selector;

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::conjunction;
use hopgate_exec::{CompiledExpr, can_fail, compile, evaluate};
use hopgate_tables::conform;
use hopgate_types::Result;
use uuid::Uuid;

pub(crate) use dangling::{DanglingKeys, KeyRanges};
pub(crate) use dimension_rows::{DimensionRows, DimensionVersion};

pub(crate) use lookup::{JoinSide, Lookups, sign_field};
pub(crate) use selector::KeySelector;

use crate::ProjectionDefinition;
use crate::definition::{Dimension, columns_read, dimension_of, narrowed};

/// Expressions that can be evaluated on any batch that has their columns, by name.
#[derive(Debug)]
pub(crate) struct PortableExprs {
    pub(crate) columns: SchemaRef,
    exprs: Vec<CompiledExpr>,
}

impl PortableExprs {
    pub(crate) fn new(exprs: &[Expr], schema: &DFSchema) -> Result<Self> {
        let read = columns_read(exprs);
        let columns = narrowed(schema.as_arrow(), |name| read.contains(name));
        let own = DFSchema::try_from(columns.clone())?;
        let unqualified = exprs.iter().cloned().map(unnormalize_col);
        Ok(Self { columns, exprs: unqualified.map(|expr| compile(&expr, &own)).collect::<Result<_, _>>()? })
    }

    pub(crate) fn evaluate(&self, rows: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let rows = conform(rows, &self.columns)?;
        self.exprs.iter().map(|expr| evaluate(expr, &rows)).collect()
    }
}

/// A projection's joins, ready to run.
#[derive(Debug)]
pub(crate) struct StarJoin {
    pub(crate) dimensions: Vec<Dimension>,
    steps: Vec<JoinStep>,
    /// The columns of the joined row.
    pub(crate) schema: DFSchemaRef,
    /// The seed of the keys' hashes, which positions store.
    pub(crate) seed: u64,
}

/// The compiled expressions of one dimension's join.
#[derive(Debug)]
struct JoinStep {
    outer_keys: PortableExprs,
    inner_keys: PortableExprs,
    condition: Option<PortableExprs>,
    /// The dimension's columns that the projection reads. A change to any other changes nothing.
    attributes: SchemaRef,
    /// Whether an inner key can fail on a row, which may be one that has been deleted for that reason.
    has_fallible_key: bool,
    /// Tells the indexes of its files from others in the cache.
    purpose: u64,
}

impl StarJoin {
    pub(crate) fn new(definition: &ProjectionDefinition, projection: Uuid) -> Result<Arc<Self>> {
        let (schema, read) = (&definition.input, columns_read(definition.evaluated()));
        let steps = definition.dimensions.iter().map(|dimension| {
            let condition = conjunction(dimension.conditions.iter().cloned());
            Ok(JoinStep {
                outer_keys: PortableExprs::new(&dimension.outer_keys, schema)?,
                inner_keys: PortableExprs::new(&dimension.inner_keys, schema)?,
                condition: condition.map(|it| PortableExprs::new(&[it], schema)).transpose()?,
                attributes: narrowed(schema.as_arrow(), |name| {
                    dimension_of(name) == Some(dimension.index)
                        && (read.contains(name) || columns_read([&dimension.marker()]).contains(name))
                }),
                has_fallible_key: dimension.inner_keys.iter().any(|key| can_fail(key, schema)),
                purpose: Uuid::new_v4().as_u64_pair().1,
            })
        });
        let steps = steps.collect::<Result<_>>()?;
        Ok(Arc::new(Self {
            dimensions: definition.dimensions.clone(),
            steps,
            schema: schema.clone(),
            seed: projection.as_u64_pair().1,
        }))
    }
}
