//! Semi-join reduction: conditions on a dimension become a set of its keys, which turns facts away before any lookup.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, ExprSchemable, lit};
use hopgate_exec::can_fail;
use hopgate_types::Result;

use super::keys::{KeyCodes, KeySet};
use super::{JoinSide, PortableExprs, StarJoin};
use crate::definition::{columns_read, dimension_of};

#[derive(Debug)]
pub(crate) struct SemiJoin {
    dimension: usize,
    keys: KeySet,
    /// A condition on the facts that holds for all that pass, by which row groups can be skipped.
    pub(crate) range: Option<Expr>,
}

impl SemiJoin {
    /// The reductions that follow from `conditions` on the joined row, all of which hold. This blocks.
    pub(crate) fn all(join: &StarJoin, side: &JoinSide, conditions: &[Expr]) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for (dimension, step) in join.dimensions.iter().zip(&join.steps) {
            let is_own = |condition: &&Expr| {
                condition.any_column_refs()
                    && columns_read([*condition]).iter().all(|name| step.attributes.index_of(name).is_ok())
                    && !can_fail(condition, &join.schema)
            };
            let (own, marker): (Vec<_>, _) = (conditions.iter().filter(is_own).cloned().collect(), dimension.marker());
            let is_of_facts = |key: &Expr| {
                columns_read([key]).iter().all(|name| dimension_of(name).is_none()) && !can_fail(key, &join.schema)
            };
            let is_inner = !dimension.is_left || own.contains(&marker);
            let condition = conjunction(own.into_iter().filter(|it| *it != marker));
            let Some(condition) = condition.filter(|_| is_inner && dimension.outer_keys.iter().all(is_of_facts)) else {
                continue;
            };
            let rows = side.dimensions[dimension.index].rows(join, dimension.index)?;
            let codes = rows.codes_where(&PortableExprs::new(&[condition], &join.schema)?)?;
            let range = match &dimension.outer_keys[..] {
                [key @ Expr::Column(_)] => range_of(key, &codes, join),
                _ => None,
            };
            all.push(Self { dimension: dimension.index, keys: KeySet::new(codes.into_iter().map(Some)), range });
        }
        Ok(all)
    }

    /// A bit for each fact, which is set if a passing row of the dimension has its key.
    pub(crate) fn passing(&self, join: &StarJoin, facts: &RecordBatch) -> Result<BooleanBuffer> {
        let keys = join.steps[self.dimension].outer_keys.evaluate(facts)?;
        Ok(self.keys.has_each(&KeyCodes::of_join(&keys, join.seed)?))
    }
}

/// The condition that `key` lies between the least and the greatest code, if its values are their own codes.
fn range_of(key: &Expr, codes: &[i128], join: &StarJoin) -> Option<Expr> {
    use datafusion::arrow::datatypes::DataType::{Date32, Int16, Int32, Int64};
    let value = |code: i128| match key.get_type(&join.schema).ok()? {
        Int16 => Some(lit(code as i16)),
        Int32 => Some(lit(code as i32)),
        Int64 => Some(lit(code as i64)),
        Date32 => Some(lit(ScalarValue::Date32(Some(code as i32)))),
        _ => None,
    };
    Some(key.clone().gt_eq(value(*codes.iter().min()?)?).and(key.clone().lt_eq(value(*codes.iter().max()?)?)))
}
