//! Scalar functions: the catalog of them, and the few operations on time that they all come down to.
//!
//! `date_trunc`, `FLOOR … TO`, `date_bin` and `time_bucket` become [`Bucket`]; every cast of a
//! timestamp becomes [`Convert`]; `EXTRACT` and its kin become [`Part`]. Matching and pruning then
//! have three functions to understand, however a query was written.

pub(crate) mod arithmetic;
mod bucket;
pub(crate) mod bucketing;
mod calendar;
mod capped;
pub(crate) mod casts;
pub(crate) mod catalog;
pub(crate) mod clock;
mod collections;
mod conditional;
mod convert;
pub(crate) mod definition;
pub(crate) mod entry;
pub(crate) mod fields;
mod formatting;
pub(crate) mod intervals;
mod json;
pub(crate) mod keys;
pub(crate) mod library;
mod math;
mod opaque;
mod part;
mod processing_time;
mod revisions;
pub(crate) mod series;
pub(crate) mod subscripts;
mod system;
pub(crate) mod text;
mod user;

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::Schema;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{Expr, ScalarUDFImpl, Volatility};

pub(crate) use arithmetic::Checked;
pub use bucket::floor_to;
pub(crate) use bucket::{Bucket, Step};
pub(crate) use capped::Capped;
pub use catalog::{BuiltIn, built_in_functions};
pub use convert::{Convert, Shift, convert_array};
pub(crate) use definition::{Function, Lowering};
pub(crate) use formatting::formatted_grid;
pub(crate) use formatting::respell_released_pattern;
pub(crate) use intervals::between_time_and_interval;
pub use keys::key_of;
pub(crate) use opaque::Opaque;
pub(crate) use part::Part;
pub use processing_time::is_processing_time;
pub(crate) use processing_time::processing_time;
pub(crate) use revisions::add_revisions;
pub use revisions::{Revisions, revisions_in};
pub use user::UserFunction;

use crate::Result;

/// The function and its first argument, if `expr` is a call of `F`.
pub(crate) fn call_of<F: ScalarUDFImpl>(expr: &Expr) -> Option<(&F, &Expr)> {
    match expr {
        Expr::ScalarFunction(call) => Some((call.func.inner().downcast_ref()?, call.args.first()?)),
        _ => None,
    }
}

/// Whether this node alone gives another value in another time zone.
pub(crate) fn follows_zone(expr: &Expr) -> bool {
    call_of::<Function>(expr).is_some_and(|(function, _)| function.follows_zone())
        || call_of::<Convert>(expr).is_some_and(|(convert, _)| convert.shift() != Shift::None)
}

/// The value of an expression that reads no column, parameter or subquery.
pub fn constant(expr: &Expr) -> Result<Option<ScalarValue>> {
    use datafusion::common::tree_node::TreeNode;
    if let Expr::Literal(value, _) = expr {
        return Ok(Some(value.clone()));
    }
    // Each run of a cached plan reads its times from text.
    if let Some((convert, Expr::Literal(value, _))) = call_of::<Convert>(expr) {
        return Ok(Some(ScalarValue::try_from_array(&convert.run(&value.to_array()?)?, 0)?));
    }
    let varies = expr.exists(|part| {
        Ok(match part {
            Expr::ScalarFunction(call) => {
                let own = call.func.inner().downcast_ref::<Function>();
                call.func.signature().volatility != Volatility::Immutable
                    || own.is_some_and(|it| it.lowering().is_some())
                    // DataFusion computes it only once it has become a CASE.
                    || call.name() == "coalesce"
            }
            Expr::Literal(..) | Expr::Cast(_) | Expr::BinaryExpr(_) | Expr::Negative(_) | Expr::Alias(_) => false,
            Expr::InList(_) | Expr::Like(_) | Expr::Not(_) | Expr::IsNull(_) | Expr::IsNotNull(_) => false,
            _ => true,
        })
    })?;
    if varies {
        return Ok(None);
    }
    let one_row = RecordBatchOptions::new().with_row_count(Some(1));
    let batch = RecordBatch::try_new_with_options(Arc::new(Schema::empty()), vec![], &one_row)?;
    let value = crate::runtime::compile(expr, &DFSchema::empty())?.evaluate(&batch)?;
    Ok(Some(ScalarValue::try_from_array(&value.into_array(1)?, 0)?))
}

/// The parts of a `ScalarUDFImpl` that are the same for all of our internal functions.
macro_rules! any_arguments {
    () => {
        fn signature(&self) -> &datafusion::logical_expr::Signature {
            use datafusion::logical_expr::{Signature, Volatility};
            static ANY: std::sync::LazyLock<Signature> =
                std::sync::LazyLock::new(|| Signature::variadic_any(Volatility::Immutable));
            &ANY
        }
    };
}
pub(crate) use any_arguments;

/// Runs a kernel on a call's arguments as arrays, and keeps a result of constants constant.
pub(crate) fn on_arrays(
    args: &[datafusion::logical_expr::ColumnarValue],
    kernel: impl FnOnce(&[datafusion::arrow::array::ArrayRef]) -> Result<datafusion::arrow::array::ArrayRef>,
) -> datafusion::error::Result<datafusion::logical_expr::ColumnarValue> {
    use datafusion::logical_expr::ColumnarValue;
    crate::make_room(capped::broadcast_bytes(args))?;
    let result = kernel(&ColumnarValue::values_to_arrays(args)?)?;
    Ok(match args.iter().all(|arg| matches!(arg, ColumnarValue::Scalar(_))) {
        true => ColumnarValue::Scalar(ScalarValue::try_from_array(&result, 0)?),
        false => ColumnarValue::Array(result),
    })
}
