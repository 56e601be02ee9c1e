//! Evaluates a CASE between two plain values without branching. DataFusion's own CASE filters the batch for each
//! branch and merges the parts, which costs several times as much.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, AsArray, PrimitiveArray, downcast_primitive_array,
};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue, internal_err};
use datafusion::error::Result;
use datafusion::logical_expr::{ColumnarValue, Expr, ExprSchemable, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, lit};
use hopgate_types::any_arguments;

/// Replaces each CASE that has one WHEN, and a column or a literal of a fixed width in each branch.
pub(super) fn branchless(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let type_of = |value: &Expr| {
        let is_plain = matches!(value, Expr::Column(_) | Expr::Literal(..));
        is_plain.then(|| value.get_type(schema).ok()).flatten().filter(DataType::is_primitive)
    };
    let replaced = expr.transform_up(|part| {
        if let Expr::Case(case) = &part
            && let (None, [(when, then)]) = (&case.expr, &case.when_then_expr[..])
            && let Some(data_type) = type_of(then)
            && case.else_expr.iter().all(|it| type_of(it).as_ref() == Some(&data_type))
            && when.get_type(schema).is_ok_and(|it| it == DataType::Boolean)
        {
            let otherwise = case.else_expr.as_deref().cloned().unwrap_or(lit(ScalarValue::try_new_null(&data_type)?));
            return Ok(Transformed::yes(ScalarUDF::from(SelectValue).call(vec![
                *when.clone(),
                *then.clone(),
                otherwise,
            ])));
        }
        Ok(Transformed::no(part))
    });
    Ok(replaced?.data)
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct SelectValue;

impl ScalarUDFImpl for SelectValue {
    any_arguments!();

    fn name(&self) -> &str {
        "select_value"
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[1].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let array = |place: usize| call.args[place].to_array(call.number_rows);
        let (condition, then, otherwise) = (array(0)?, array(1)?, array(2)?);
        let (then, holds) = (then.as_ref(), condition.as_boolean().values() & &valid(&condition));
        Ok(ColumnarValue::Array(downcast_primitive_array!(
            then => select(&holds, then, otherwise.as_primitive()),
            other => return internal_err!("cannot select values of type {other}")
        )))
    }
}

fn valid(values: &dyn Array) -> BooleanBuffer {
    values.nulls().map_or_else(|| BooleanBuffer::new_set(values.len()), |nulls| nulls.inner().clone())
}

fn select<T: ArrowPrimitiveType>(
    holds: &BooleanBuffer,
    then: &PrimitiveArray<T>,
    otherwise: &PrimitiveArray<T>,
) -> ArrayRef {
    let mut values = otherwise.values().to_vec();
    let chunks = values.chunks_mut(64).zip(then.values().chunks(64));
    for ((values, then), bits) in chunks.zip(holds.bit_chunks().iter_padded()) {
        for (place, (value, then)) in values.iter_mut().zip(then).enumerate() {
            *value = std::hint::select_unpredictable(bits >> place & 1 == 1, *then, *value);
        }
    }
    let nulls = NullBuffer::new(&(holds & &valid(then)) | &(&!holds & &valid(otherwise)));
    let nulls = Some(nulls).filter(|it| it.null_count() > 0);
    Arc::new(PrimitiveArray::<T>::new(values.into(), nulls).with_data_type(then.data_type().clone()))
}
