//! Casts to ARRAY, ROW and MAP. Each item or field is cast as it would be on its own.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, StructArray};
use datafusion::arrow::datatypes::{DataType, Fields};

use super::Caster;
use super::timestamps::convert_array;
use crate::{Result, from_text};

pub(crate) fn cast(array: &ArrayRef, to: &DataType, caster: Caster<'_>) -> Result<ArrayRef> {
    let zone = caster.zone;
    Ok(match (array.data_type(), to) {
        (text, _) if text.is_string() => {
            from_text(convert_array(array, &DataType::Utf8, zone)?.as_string().clone(), to, zone)?
        }
        (DataType::List(_), DataType::List(item)) => {
            let (_, offsets, items, nulls) = array.as_list::<i32>().clone().into_parts();
            Arc::new(ListArray::try_new(item.clone(), offsets, caster.cast(&items, item.data_type())?, nulls)?)
        }
        (DataType::Struct(from), DataType::Struct(fields)) if from.len() == fields.len() => {
            let parts = sources(from, fields).zip(fields);
            let parts = parts.map(|(source, field)| caster.cast(array.as_struct().column(source), field.data_type()));
            Arc::new(StructArray::try_new(fields.clone(), parts.collect::<Result<_>>()?, array.nulls().cloned())?)
        }
        (DataType::Map(..), DataType::Map(entry, sorted)) => {
            let (_, offsets, entries, nulls, _) = array.as_map().clone().into_parts();
            let entries = caster.cast(&(Arc::new(entries) as ArrayRef), entry.data_type())?;
            Arc::new(MapArray::try_new(entry.clone(), offsets, entries.as_struct().clone(), nulls, *sorted)?)
        }
        (from, _) => return Err(super::cannot_cast(from, to)),
    })
}

/// The index of each target field's source: matched by name if all names match, and otherwise by position.
fn sources(from: &Fields, to: &Fields) -> impl Iterator<Item = usize> {
    let by_name: Option<Vec<_>> = to.iter().map(|field| Some(from.find(field.name())?.0)).collect();
    by_name.unwrap_or_else(|| (0..to.len()).collect()).into_iter()
}

/// Whether a cast puts a number with a fraction into an integer, at any depth.
pub fn loses_fraction(from: &DataType, to: &DataType) -> bool {
    match (from, to) {
        (DataType::List(from), DataType::List(to)) | (DataType::Map(from, _), DataType::Map(to, _)) => {
            loses_fraction(from.data_type(), to.data_type())
        }
        (DataType::Struct(from), DataType::Struct(to)) => sources(from, to)
            .zip(to)
            .any(|(source, to)| from.get(source).is_some_and(|from| loses_fraction(from.data_type(), to.data_type()))),
        _ => {
            to.is_integer()
                && (from.is_floating() || matches!(from, DataType::Decimal128(_, 1..) | DataType::Decimal256(..)))
        }
    }
}
