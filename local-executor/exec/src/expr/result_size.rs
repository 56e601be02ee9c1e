//! Keeps the results of scalar functions within the memory limit.

use datafusion::arrow::array::Array;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::ColumnarValue;
use hopgate_types::{Result, SqlState};

use crate::{check_memory, make_room};

/// The most bytes that one call may produce for one batch of rows.
const MOST_BYTES: usize = 512 << 20;

/// Fails if a result that has reached `bytes` may not grow. Growing doubles its buffer, so that needs room too.
pub fn check_size(bytes: usize) -> Result<()> {
    check_limit(bytes).and_then(|()| check_memory(3 * bytes))
}

/// Fails if a result of size `bytes` may not be allocated.
pub fn reserve(bytes: usize) -> Result<()> {
    check_limit(bytes).and_then(|()| make_room(bytes))
}

fn check_limit(bytes: usize) -> Result<()> {
    if bytes <= MOST_BYTES {
        Ok(())
    } else {
        Err(SqlState::ProgramLimitExceeded.error("a function would make more than 512 MB at once"))
    }
}

/// The bytes that the constants in `args` take once each is repeated for every row.
pub fn broadcast_bytes(args: &[ColumnarValue]) -> usize {
    let rows = args.iter().find_map(|arg| if let ColumnarValue::Array(it) = arg { Some(it.len()) } else { None });
    let sizes =
        args.iter().map(|arg| if let ColumnarValue::Scalar(it) = arg { it.size() - size_of_val(it) } else { 0 });
    sizes.sum::<usize>() * rows.unwrap_or(1)
}

/// Runs a kernel on a call's arguments as arrays, and keeps a result of constants constant.
pub fn on_arrays(
    args: &[datafusion::logical_expr::ColumnarValue],
    kernel: impl FnOnce(&[datafusion::arrow::array::ArrayRef]) -> Result<datafusion::arrow::array::ArrayRef>,
) -> datafusion::error::Result<datafusion::logical_expr::ColumnarValue> {
    use datafusion::logical_expr::ColumnarValue;
    crate::make_room(broadcast_bytes(args))?;
    let result = kernel(&ColumnarValue::values_to_arrays(args)?)?;
    Ok(if args.iter().all(|arg| matches!(arg, ColumnarValue::Scalar(_))) {
        ColumnarValue::Scalar(ScalarValue::try_from_array(&result, 0)?)
    } else {
        ColumnarValue::Array(result)
    })
}
