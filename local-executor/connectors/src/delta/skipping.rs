//! Puts a scan's conditions in the terms of the Delta kernel, which skips files by their statistics and partitions.

use datafusion::common::ScalarValue;
use delta_kernel::expressions::{Expression, Predicate, Scalar};
use delta_kernel::schema::{DataType, PrimitiveType, StructType};
use hopgate_exec::ColumnRanges;
use hopgate_formats::find;

/// A declared precision may round a time by up to this many microseconds.
const ROUNDING: i64 = 1_000_000;

/// An end of a range as a value of the table's type. `outward` is -1 for the least and 1 for the greatest.
fn scalar(end: &ScalarValue, stored: &DataType, outward: i64) -> Option<Scalar> {
    let integer = || match end {
        ScalarValue::Int8(it) => it.map(i64::from),
        ScalarValue::Int16(it) => it.map(i64::from),
        ScalarValue::Int32(it) => it.map(i64::from),
        ScalarValue::Int64(it) => *it,
        _ => None,
    };
    let micros = || {
        let micros = match end {
            ScalarValue::TimestampSecond(it, _) => (*it)?.checked_mul(1_000_000),
            ScalarValue::TimestampMillisecond(it, _) => (*it)?.checked_mul(1000),
            ScalarValue::TimestampMicrosecond(it, _) => *it,
            ScalarValue::TimestampNanosecond(it, _) => it.map(|it| it / 1000),
            _ => None,
        };
        micros?.checked_add(outward * ROUNDING)
    };
    let DataType::Primitive(stored) = stored else { return None };
    Some(match (stored, end) {
        (PrimitiveType::Byte, _) => Scalar::Byte(integer()?.try_into().ok()?),
        (PrimitiveType::Short, _) => Scalar::Short(integer()?.try_into().ok()?),
        (PrimitiveType::Integer, _) => Scalar::Integer(integer()?.try_into().ok()?),
        (PrimitiveType::Long, _) => Scalar::Long(integer()?),
        (PrimitiveType::String, ScalarValue::Utf8(it)) => Scalar::String(it.clone()?),
        (PrimitiveType::Date, ScalarValue::Date32(it)) => Scalar::Date((*it)?),
        (PrimitiveType::Timestamp, _) => Scalar::Timestamp(micros()?),
        (PrimitiveType::TimestampNtz, _) => Scalar::TimestampNtz(micros()?),
        _ => return None,
    })
}

/// A predicate that holds at least for the rows with the `wanted` values.
pub(super) fn predicate(wanted: &[ColumnRanges], table: &StructType) -> Option<Predicate> {
    let fields: Vec<_> = table.fields().collect();
    let of_column = |wanted: &ColumnRanges| {
        let field = fields[find(fields.iter().map(|it| it.name()), &wanted.column)?];
        let column = || Expression::column([field.name()]);
        let ranges = wanted.ranges.iter().map(|(least, greatest)| {
            let end = |end: &Option<ScalarValue>, outward| {
                scalar(end.as_ref()?, field.data_type(), outward).map(Expression::literal)
            };
            let (least, greatest) =
                (end(least, -1).map(|it| column().ge(it)), end(greatest, 1).map(|it| column().le(it)));
            least.into_iter().chain(greatest).reduce(Predicate::and)
        });
        Some(Predicate::or_from(ranges.collect::<Option<Vec<_>>>()?))
    };
    wanted.iter().filter_map(of_column).reduce(Predicate::and)
}
