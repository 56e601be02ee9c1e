//! An identity function, which hides its argument from optimizer rules that would get it wrong.

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, Operator, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, binary_expr,
};
use hopgate_types::any_arguments;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Opaque {
    /// The wrapper stays in the plan.
    Always,
    /// The wrapper stays, and its result counts as nullable.
    Nullable,
    /// The wrapper is removed after the simplifier has run.
    ToSimplifier,
    /// The wrapper fails unless there is memory for twice its argument, which `||` is about to copy into a longer text.
    Measured,
}

impl Opaque {
    pub fn around(self, expr: Expr) -> Expr {
        ScalarUDF::from(self).call(vec![expr])
    }
}

impl ScalarUDFImpl for Opaque {
    any_arguments!();

    fn name(&self) -> &str {
        "exactly"
    }

    fn schema_name(&self, args: &[Expr]) -> Result<String> {
        Ok(args[0].schema_name().to_string())
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        let own = &args.arg_fields[0];
        Ok(if *self == Self::Nullable { own.as_ref().clone().with_nullable(true).into() } else { own.clone() })
    }

    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if *self == Self::Measured {
            let bytes = match &call.args[0] {
                ColumnarValue::Array(values) => crate::bytes_in(values),
                ColumnarValue::Scalar(value) => (value.size() - size_of_val(value)) * call.number_rows,
            };
            super::result_size::reserve(2 * bytes)?;
        }
        Ok(call.args.swap_remove(0))
    }
}

/// Makes `||` check that its result fits in memory, as functions do.
pub fn measured(expr: Expr) -> Result<Transformed<Expr>> {
    expr.transform_up(|part| match part {
        Expr::BinaryExpr(it) if it.op == Operator::StringConcat => {
            let [left, right] = [it.left, it.right].map(|side| Opaque::Measured.around(*side));
            Ok(Transformed::yes(binary_expr(left, it.op, right)))
        }
        other => Ok(Transformed::no(other)),
    })
}
