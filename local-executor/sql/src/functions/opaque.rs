//! A function that gives its argument, and so hides that from rules which would get it wrong.

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::error::Result;
use datafusion::logical_expr::{ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) enum Opaque {
    /// It stays in the plan.
    Always,
    /// It is taken off again after the simplifier has run.
    ToSimplifier,
    /// It fails unless there is room for twice its argument, of which `||` is to make a longer copy.
    Measured,
}

impl Opaque {
    pub(crate) fn around(self, expr: Expr) -> Expr {
        ScalarUDF::from(self).call(vec![expr])
    }
}

impl ScalarUDFImpl for Opaque {
    super::any_arguments!();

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
        Ok(args.arg_fields[0].clone())
    }

    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if *self == Self::Measured {
            let bytes = match &call.args[0] {
                ColumnarValue::Array(values) => crate::batch::bytes_in(values),
                ColumnarValue::Scalar(value) => (value.size() - size_of_val(value)) * call.number_rows,
            };
            super::capped::reserve(2 * bytes)?;
        }
        Ok(call.args.swap_remove(0))
    }
}
