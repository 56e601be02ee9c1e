//! Joins facts with a projection's dimensions, by lookups in memory. The facts stream past, so they take no memory.
//!
//! Start with [`StarJoin`]. A dimension's rows at one version are [`DimensionRows`]: an index for each of its files,
//! which the cache keeps, so a change costs only the file that it adds. `lookup` joins a batch, `keys` has the hash
//! table, `selector` finds the facts that have certain keys, `semi_join` drops those that a dimension's conditions rule
//! out, and `dangling` remembers the keys that found no row.

mod dangling;
mod dimension_rows;
mod key_numbers;
mod keys;
mod lookup;
mod selector;
mod semi_join;

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::conjunction;
use hopgate_exec::{CompiledExpr, can_fail, compile, evaluate, holds};
use hopgate_tables::conform;
use hopgate_types::Result;
use uuid::Uuid;

pub(crate) use dangling::{DanglingKeys, KeyRanges};
pub(crate) use dimension_rows::{DimensionRows, DimensionVersion};
pub(crate) use key_numbers::KeyNumbering;
pub(crate) use lookup::{JoinSide, Lookups, sign_field};
pub(crate) use selector::KeySelector;
pub(crate) use semi_join::SemiJoin;

use crate::ProjectionDefinition;
use crate::definition::{Dimension, SliceLayout, columns_read, dimension_of, narrowed};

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

    /// A bit for each row, which is set if the first expression is TRUE.
    pub(crate) fn holds(&self, rows: &RecordBatch) -> Result<BooleanBuffer> {
        Ok(holds(&self.exprs[0], &conform(rows, &self.columns)?)?.into_parts().0)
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

static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

impl StarJoin {
    pub(crate) fn of_projection(definition: &ProjectionDefinition, projection: Uuid) -> Result<Arc<Self>> {
        Self::new(&definition.dimensions, &definition.input, definition.evaluated(), projection.as_u64_pair().1)
    }

    /// The joins of a query that has no projection. Queries that read the same of a dimension share its indexes.
    pub(crate) fn of_query(dimensions: &[Dimension], schema: &DFSchemaRef, slices: &SliceLayout) -> Result<Arc<Self>> {
        let evaluated = slices.exprs().chain(dimensions.iter().flat_map(Dimension::reads));
        Self::new(dimensions, schema, evaluated, HASHER.hash_one(()))
    }

    fn new<'a>(
        dimensions: &[Dimension],
        schema: &DFSchemaRef,
        evaluated: impl Iterator<Item = &'a Expr>,
        seed: u64,
    ) -> Result<Arc<Self>> {
        let read = columns_read(evaluated);
        let steps = dimensions.iter().map(|dimension| {
            let condition = conjunction(dimension.conditions.iter().cloned());
            let inner_keys = PortableExprs::new(&dimension.inner_keys, schema)?;
            let attributes = narrowed(schema.as_arrow(), |name| {
                dimension_of(name) == Some(dimension.index)
                    && (read.contains(name) || columns_read([&dimension.marker()]).contains(name))
            });
            Ok(JoinStep {
                purpose: HASHER.hash_one((
                    seed,
                    attributes.fields(),
                    inner_keys.columns.fields(),
                    &dimension.inner_keys,
                )),
                outer_keys: PortableExprs::new(&dimension.outer_keys, schema)?,
                inner_keys,
                condition: condition.map(|it| PortableExprs::new(&[it], schema)).transpose()?,
                attributes,
                has_fallible_key: dimension.inner_keys.iter().any(|key| can_fail(key, schema)),
            })
        });
        let steps = steps.collect::<Result<_>>()?;
        Ok(Arc::new(Self { dimensions: dimensions.to_vec(), steps, schema: schema.clone(), seed }))
    }

    /// About how much memory the indexes of these dimensions take.
    pub(crate) fn estimated_bytes(&self, side: &JoinSide) -> u64 {
        let each = self.steps.iter().zip(&side.dimensions);
        each.map(|(step, version)| version.row_count() * (16 + 24 * step.attributes.fields().len() as u64)).sum()
    }
}
