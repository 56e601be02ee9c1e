//! The casts that Arrow's own would get wrong, as functions. The second argument is a NULL of the wanted type.

use super::text::{binaries, bytes_of};
use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::DataType;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::time::with_digits;
use hopgate_types::{Caster, Dialect, Result};

fn run(call: &CallBatch<'_>, dialect: Dialect, is_lenient: bool) -> Result<ArrayRef> {
    Caster { dialect, zone: call.zone, is_lenient }.cast(&call.args[0], call.returns)
}

const fn cast(name: &'static str, body: FunctionBody) -> ScalarDefinition {
    ScalarDefinition::new(name, &[Arg::Any, Arg::Any], |it| it.types[1].clone(), body)
}

/// A cast that has the same result in both dialects.
pub(crate) static SHARED: ScalarDefinition =
    cast("cast", FunctionBody::Kernel(|call| run(call, Dialect::Postgres, false)));
/// Like [`SHARED`], but to a type that holds every value, so that it cannot fail.
pub(crate) static WIDEN: ScalarDefinition = ScalarDefinition { name: "widen", ..cast("", SHARED.body) }.infallible();
pub(crate) static POSTGRES: ScalarDefinition =
    cast("pg_cast", FunctionBody::Kernel(|call| run(call, Dialect::Postgres, false)));
pub(crate) static FLINK: ScalarDefinition =
    cast("flink_cast", FunctionBody::Kernel(|call| run(call, Dialect::Flink, false)));
pub(crate) static TRY: ScalarDefinition =
    cast("try_cast", FunctionBody::Kernel(|call| run(call, Dialect::Flink, true))).infallible();
/// This cast and [`ZONED_FLINK`] are for types that contain an instant.
pub(crate) static ZONED_POSTGRES: ScalarDefinition =
    cast("pg_zoned_cast", FunctionBody::ZonedKernel(|call| run(call, Dialect::Postgres, false)));
pub(crate) static ZONED_FLINK: ScalarDefinition =
    cast("flink_zoned_cast", FunctionBody::ZonedKernel(|call| run(call, Dialect::Flink, false)));

/// A no-op that wraps an expression whose meaning has been corrected, so that the expression has a revision even though
/// none of its own functions changed.
pub(crate) static CORRECTED: ScalarDefinition = ScalarDefinition::new(
    "corrected",
    &[Arg::Any],
    |it| it.types[0].clone(),
    FunctionBody::Lowered(|call| Ok(call.args[0].clone())),
);

/// Keeps some digits of a timestamp's fraction. The third argument says whether the rest is rounded, or cut off.
pub(crate) static TO_DIGITS: ScalarDefinition = ScalarDefinition::new(
    "to_digits",
    &[Arg::Time, Arg::Integer, Arg::Boolean],
    |it| it.types[0].clone(),
    FunctionBody::Kernel(|call| {
        let rounds = call.args[2].as_boolean().true_count() > 0;
        call.rows().next().map_or(Ok(call.args[0].clone()), |row| {
            with_digits(&call.args[0], call.integer_or(1, row, 9) as u8, rounds)
        })
    }),
);

/// Cuts bytes off at a length. The third argument says whether shorter ones are padded with zeros.
pub(crate) static TO_BYTE_LENGTH: ScalarDefinition = ScalarDefinition::new(
    "to_byte_length",
    &[Arg::Bytes, Arg::Integer, Arg::Boolean],
    |_| DataType::Binary,
    FunctionBody::Kernel(|call| {
        binaries(call, |row| {
            let (mut bytes, length) = (bytes_of(call, 0, row).to_vec(), call.integer_or(1, row, 0) as usize);
            let length = if call.args[2].as_boolean().value(row) { length } else { length.min(bytes.len()) };
            hopgate_exec::check_size(length)?;
            bytes.resize(length, 0);
            Ok(Some(bytes))
        })
    }),
);

pub(super) static INTERNAL: &[&ScalarDefinition] =
    &[&SHARED, &WIDEN, &POSTGRES, &FLINK, &TRY, &ZONED_POSTGRES, &ZONED_FLINK, &CORRECTED, &TO_DIGITS, &TO_BYTE_LENGTH];

pub(crate) fn has_instant(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(inner) | DataType::Map(inner, _) => has_instant(inner.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| has_instant(field.data_type())),
        other => matches!(other, DataType::Timestamp(_, Some(_))),
    }
}
