//! Processing time in a streaming query, which is read from the clock for each batch.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use hopgate_types::time::{Zone, now};

#[derive(Debug, PartialEq, Eq, Hash)]
struct ProcessingTime(Zone, Signature);

pub(crate) fn processing_time(zone: &Zone) -> Expr {
    ScalarUDF::from(ProcessingTime(zone.clone(), Signature::nullary(Volatility::Volatile))).call(Vec::new())
}

pub fn is_processing_time(expr: &Expr) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if call.func.inner().downcast_ref::<ProcessingTime>().is_some())
}

impl ScalarUDFImpl for ProcessingTime {
    fn name(&self) -> &str {
        "proctime"
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Timestamp(TimeUnit::Millisecond, Some(self.0.name().clone())))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        self.0.instant(now())?.to_array_of_size(call.number_rows).map(ColumnarValue::Array)
    }
}
