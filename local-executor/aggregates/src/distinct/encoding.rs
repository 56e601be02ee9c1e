//! A set of values as bytes. This is a stored format.
//!
//! | part | holds |
//! |---|---|
//! | 4 bytes | the length of the next part, with the highest bit set if that is a bitmap |
//! | the numbers | a Roaring bitmap in its portable format, or 4 bytes for each, whichever is smaller |
//! | the spelled values | each as 4 bytes of length, and then its bytes |
//!
//! An integer is spelled in 8 bytes, a text or bytes as they are, and anything else in Arrow's row format. All
//! integers are little-endian.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BinaryArray, BooleanArray};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Int64Type};
use hopgate_exec::RowCodec;
use hopgate_types::{Result, SqlState, key_of};
use roaring::RoaringBitmap;

use crate::one_group::{each_counted, too_large};

/// The integers from 0 up to here are their own numbers. A dictionary assigns the numbers from here on.
pub const FIRST_ASSIGNED_NUMBER: u32 = 1 << 27;
const IS_BITMAP: u32 = 1 << 31;
/// So few numbers are listed even if a bitmap were smaller, since they merge faster that way.
const ALWAYS_LISTED: u64 = 16;

/// A value in the form that decides whether it equals another.
pub(crate) enum SetMember<'a> {
    Integer(i64),
    Bytes(&'a [u8]),
}

/// Calls `visit` with each row that is not NULL and passes the filter, and with its value.
pub(crate) fn each_member(
    values: &ArrayRef,
    filter: Option<&BooleanArray>,
    mut visit: impl FnMut(usize, SetMember<'_>),
) -> Result<()> {
    match values.data_type() {
        integer if integer.is_signed_integer() => {
            let wide = cast(values, &DataType::Int64)?;
            let integers = wide.as_primitive::<Int64Type>().values();
            each_counted(values, filter, |row| visit(row, SetMember::Integer(integers[row])));
        }
        text if text.is_string() || *text == DataType::Binary => {
            let binary = cast(values, &DataType::Binary)?;
            let bytes = binary.as_binary::<i32>();
            each_counted(values, filter, |row| visit(row, SetMember::Bytes(bytes.value(row))));
        }
        _ => {
            let keys = key_of(values);
            let rows = RowCodec::new([keys.data_type().clone()])?.encode(&[keys])?;
            each_counted(values, filter, |row| visit(row, SetMember::Bytes(rows.get(row))));
        }
    }
    Ok(())
}

pub struct EncodedSet<'a> {
    is_bitmap: bool,
    numbers: &'a [u8],
    spelled: &'a [u8],
}

/// Takes the 4 bytes of a length off the front.
fn take_length(bytes: &mut &[u8]) -> Option<u32> {
    let (length, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(u32::from_le_bytes(*length))
}

fn damaged() -> hopgate_types::SqlError {
    SqlState::DataCorrupted.error("a stored set of distinct values cannot be read")
}

impl<'a> EncodedSet<'a> {
    pub fn read(mut bytes: &'a [u8]) -> Result<Self> {
        let header = take_length(&mut bytes).ok_or_else(damaged)?;
        let (numbers, spelled) = bytes.split_at_checked((header & !IS_BITMAP) as usize).ok_or_else(damaged)?;
        Ok(Self { is_bitmap: header & IS_BITMAP != 0, numbers, spelled })
    }

    pub(super) fn listed_numbers(&self) -> Option<impl Iterator<Item = u32> + use<'a>> {
        (!self.is_bitmap).then(|| self.numbers.as_chunks().0.iter().map(|bytes| u32::from_le_bytes(*bytes)))
    }

    pub fn numbers(&self) -> Result<RoaringBitmap> {
        match self.listed_numbers() {
            Some(numbers) => Ok(numbers.collect()),
            // The file's checksum has vouched for the bytes.
            None => RoaringBitmap::deserialize_unchecked_from(self.numbers).map_err(|_| damaged()),
        }
    }

    pub fn spelled(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let mut rest = self.spelled;
        std::iter::from_fn(move || {
            let length = take_length(&mut rest)?;
            rest.split_off(..length as usize)
        })
    }
}

/// Builds an array of sets.
#[derive(Default)]
pub struct SetBuilder {
    bytes: Vec<u8>,
    ends: Vec<i32>,
}

impl SetBuilder {
    pub fn push<'a>(&mut self, numbers: &RoaringBitmap, spelled: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        let (as_list, as_bitmap) = (4 * numbers.len() as usize, numbers.serialized_size());
        if numbers.len() <= ALWAYS_LISTED || as_list <= as_bitmap {
            self.bytes.extend((as_list as u32).to_le_bytes());
            self.bytes.extend(numbers.iter().flat_map(u32::to_le_bytes));
        } else {
            self.bytes.extend((as_bitmap as u32 | IS_BITMAP).to_le_bytes());
            numbers.serialize_into(&mut self.bytes).map_err(hopgate_types::SqlError::internal)?;
        }
        for value in spelled {
            self.bytes.extend((value.len() as u32).to_le_bytes());
            self.bytes.extend_from_slice(value);
        }
        self.ends.push(i32::try_from(self.bytes.len()).map_err(|_| too_large())?);
        Ok(())
    }

    pub fn finish(self) -> ArrayRef {
        let offsets = OffsetBuffer::new([0].into_iter().chain(self.ends).collect());
        Arc::new(BinaryArray::new(offsets, self.bytes.into(), None))
    }
}
