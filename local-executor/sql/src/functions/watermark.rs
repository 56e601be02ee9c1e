//! CURRENT_WATERMARK, which the streaming planner replaces by a column.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use hopgate_types::{Result, SqlError, call_of};

use super::{FunctionEntry, Meaning, Overload};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[FunctionEntry::new(
    &["current_watermark"],
    Meaning::Flink(&[Overload::Composed(current_watermark)]),
    "`(event time)` in a stream, the watermark just before the row, or NULL if there is none yet",
)];

#[derive(Debug, PartialEq, Eq, Hash)]
struct CurrentWatermark(Signature);

fn current_watermark(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    if !matches!(args, [Typed { data_type: DataType::Timestamp(..), .. }]) {
        return Ok(None);
    }
    typer.try_udf(&ScalarUDF::from(CurrentWatermark(Signature::any(1, Volatility::Volatile))), args)
}

/// The argument of a call of CURRENT_WATERMARK.
pub fn watermark_of(expr: &Expr) -> Option<&Expr> {
    call_of::<CurrentWatermark>(expr).map(|(_, time)| time)
}

impl ScalarUDFImpl for CurrentWatermark {
    fn name(&self) -> &str {
        "current_watermark"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> datafusion::error::Result<DataType> {
        let zone = if let [DataType::Timestamp(_, zone)] = types { zone.clone() } else { None };
        Ok(DataType::Timestamp(TimeUnit::Millisecond, zone))
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        Err(SqlError::unsupported("CURRENT_WATERMARK outside a streaming query").into())
    }
}
