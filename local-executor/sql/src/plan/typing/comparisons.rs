//! Comparisons of values, of rows and with lists, and the keys by which values are sorted and grouped.

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, Operator, binary_expr};
use hopgate_types::{Result, SqlState, has_other_key};

use super::common::Purpose;
use super::{Typed, Typer, no_such_operator};
use crate::functions::{ARRAY_KEY, ARRAY_ORDER, CORRECTED, FLOAT_KEY, INTERVAL_KEY};

impl Typer {
    /// A value whose plain equality is SQL's. Intervals are equal if they are equally long.
    pub(crate) fn equality_key(&self, value: Typed) -> Result<Typed> {
        match value.data_type {
            DataType::Interval(_) => self.call(&INTERVAL_KEY, &[value]),
            hopgate_types::JSONB => self.call(&crate::functions::json::JSONB_KEY, &[value]),
            DataType::List(ref item) if self.is_postgres() && has_other_key(item.data_type()) => {
                self.call(&ARRAY_KEY, &[value])
            }
            _ => Ok(value),
        }
    }

    /// Like [`Self::equality_key`], for operators that compare bits, as sorts do. They must see one zero and one NaN.
    pub(crate) fn sort_key(&self, value: Typed) -> Result<Typed> {
        if value.data_type.is_floating() { self.call(&FLOAT_KEY, &[value]) } else { self.equality_key(value) }
    }

    /// The type in which `op` takes the values.
    pub(crate) fn compared_type(&self, values: &[Typed], op: Operator) -> Result<DataType> {
        let common = self.common_type(values, Purpose::Comparing).map_err(|types| {
            let [left, right] = types.map(|data_type| Typed::new(Expr::default(), data_type));
            no_such_operator(&left, op, &right)
        })?;
        Ok(if common.is_null() { DataType::Utf8 } else { common })
    }

    /// The values in the form in which they are compared with each other.
    pub(crate) fn comparable(&self, values: Vec<Typed>, op: Operator) -> Result<Vec<Typed>> {
        let common = self.compared_type(&values, op)?;
        values.into_iter().map(|value| self.equality_key(self.cast(value, &common)?)).collect()
    }

    pub(super) fn compare(&self, left: Typed, op: Operator, right: Typed) -> Result<Typed> {
        let mut both = self.comparable(vec![left, right], op)?;
        let is_ordering = matches!(op, Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq);
        if is_ordering && self.is_postgres() && matches!(both[0].data_type, DataType::List(_)) {
            both = vec![self.call(&ARRAY_ORDER, &both)?, Typed::literal(0_i32)];
        }
        let mut both = both.into_iter().map(|it| it.expr);
        Ok(Typed::truth(binary_expr(both.next().unwrap_or_default(), op, both.next().unwrap_or_default())))
    }

    /// Rows are compared field by field, so that a NULL makes the result unknown only where it could decide.
    pub(crate) fn compare_rows(&self, left: Vec<Typed>, op: Operator, right: Vec<Typed>) -> Result<Typed> {
        if left.len() != right.len() {
            return Err(SqlState::SyntaxError.error("rows that are compared must have the same number of fields"));
        }
        let mut later: Option<Expr> = None;
        for (left, right) in left.into_iter().zip(right).rev() {
            let compared = |op| self.compare(left.clone(), op, right.clone()).map(|it| it.expr);
            later = Some(match (later, op) {
                (None, _) => compared(op)?,
                (Some(later), Operator::Eq | Operator::IsNotDistinctFrom) => compared(op)?.and(later),
                (Some(later), Operator::NotEq | Operator::IsDistinctFrom) => compared(op)?.or(later),
                (Some(later), _) => {
                    let strictly =
                        if matches!(op, Operator::Lt | Operator::LtEq) { Operator::Lt } else { Operator::Gt };
                    compared(strictly)?.or(compared(Operator::Eq)?.and(later))
                }
            });
        }
        self.call(&CORRECTED, &[Typed::truth(later.unwrap_or_default())])
    }

    pub(crate) fn in_list(&self, value: Typed, list: Vec<Typed>, negated: bool) -> Result<Typed> {
        // Postgres gives several constants the type that they would have in a column with the value.
        let is_constant = |item: &Typed| !item.expr.any_column_refs() && !item.expr.contains_outer();
        let are_reals = self.is_postgres()
            && value.data_type == DataType::Float32
            && list.iter().filter(|it| is_constant(it)).count() > 1
            && list.iter().all(|it| !is_constant(it) || it.data_type != DataType::Float64);
        let as_real = |item: Typed| {
            if are_reals && is_constant(&item) && item.data_type.is_numeric() {
                self.cast(item, &DataType::Float32)
            } else {
                Ok(item)
            }
        };
        let list = list.into_iter().map(as_real).collect::<Result<Vec<_>>>()?;
        let mut all = self.comparable([value].into_iter().chain(list).collect(), Operator::Eq)?.into_iter();
        let is_folded = all.as_slice().first().is_some_and(|it| it.data_type.is_floating() && is_constant(it));
        let value = all.next().map(|it| it.expr).unwrap_or_default();
        let is_computed = |item: &Typed| !is_constant(item) && !matches!(item.expr, Expr::Column(_));
        // DataFusion would look a constant up by its bits, and so tell -0 from 0. And it may take an item
        // that is computed with a CASE for a constant.
        if all.len() <= 1000 && (is_folded || all.as_slice().iter().any(is_computed)) && !value.is_volatile() {
            let any = all
                .map(|item| value.clone().eq(item.expr))
                .reduce(Expr::or)
                .unwrap_or(datafusion::logical_expr::lit(false));
            return Ok(Typed::truth(if negated { Expr::Not(Box::new(any)) } else { any }));
        }
        Ok(Typed::truth(value.in_list(all.map(|it| it.expr).collect(), negated)))
    }
}
