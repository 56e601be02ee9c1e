//! Builds a column of any type from the texts of its values. Files, topics, COPY, parameters and casts all use it.

use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, Date32Array, Float64Array, Int64Array, ListArray, MapArray, NullBufferBuilder, StringArray,
    StringBuilder, StructArray,
};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, FieldRef};

use crate::time::Zone;
use crate::{Result, SqlError, SqlState, convert_array, type_name};

/// The text syntax of one source's values.
pub trait ValueSyntax: Sized {
    /// Whether a nested value within JSON may be given as a string, which `push` then reads.
    const NESTS_TEXT: bool;

    /// Adds a value that is not NULL.
    fn push(&self, column: &mut ColumnBuilder, text: &str) -> Result<()>;

    /// Reads the scalars that `push` has left as text.
    fn parse(&self, field: &FieldRef, texts: StringArray) -> Result<ArrayRef>;

    /// Adds to an error the column or field that it is about.
    fn within(&self, field: &FieldRef, error: SqlError) -> SqlError;

    /// Called for a JSON member that matches no field. Fails if the syntax does not allow such members.
    fn check_unknown(&self, name: &str, fields: &[ColumnBuilder]) -> Result<()>;

    /// Whether a JSON object must have a member for each field.
    fn needs_every_field(&self) -> bool;
}

pub struct ColumnBuilder {
    pub field: FieldRef,
    pub nulls: NullBufferBuilder,
    pub values: ColumnBuffer,
}

pub enum ColumnBuffer {
    /// Integers, and also dates and timestamps in their own unit.
    Integer(Vec<i64>),
    Double(Vec<f64>),
    /// Every other scalar, kept as text and parsed in bulk when the column is finished.
    Text(StringBuilder),
    Row(Vec<ColumnBuilder>),
    /// The length of each list, and the items of all lists.
    List(Vec<usize>, Box<ColumnBuilder>),
    Map(Vec<usize>, Box<[ColumnBuilder; 2]>),
}

impl ColumnBuilder {
    /// Integers, times and doubles go straight into their own buffers.
    pub fn new(field: &FieldRef, rows: usize) -> Self {
        Self::with(field, rows, &|scalar| match scalar {
            DataType::Timestamp(..) | DataType::Date32 => ColumnBuffer::Integer(Vec::with_capacity(rows)),
            integer if integer.is_integer() => ColumnBuffer::Integer(Vec::with_capacity(rows)),
            DataType::Float64 => ColumnBuffer::Double(Vec::with_capacity(rows)),
            _ => ColumnBuffer::Text(StringBuilder::with_capacity(rows, rows * 8)),
        })
    }

    /// Every scalar stays text until [`Self::finish`].
    pub(crate) fn of_texts(field: &FieldRef, rows: usize) -> Self {
        Self::with(field, rows, &|_| ColumnBuffer::Text(StringBuilder::with_capacity(rows, rows * 8)))
    }

    fn with(field: &FieldRef, rows: usize, scalars: &dyn Fn(&DataType) -> ColumnBuffer) -> Self {
        let part = |field: &FieldRef| Self::with(field, rows, scalars);
        let values = match field.data_type() {
            DataType::Struct(fields) => ColumnBuffer::Row(fields.iter().map(part).collect()),
            DataType::List(item) => ColumnBuffer::List(Vec::new(), Box::new(part(item))),
            DataType::Map(entry, _) if let DataType::Struct(parts) = entry.data_type() => {
                ColumnBuffer::Map(Vec::new(), Box::new([part(&parts[0]), part(&parts[1])]))
            }
            scalar => scalars(scalar),
        };
        Self { field: field.clone(), nulls: NullBufferBuilder::new(rows), values }
    }

    #[inline]
    pub fn rows(&self) -> usize {
        self.nulls.len()
    }

    #[inline]
    pub fn is_string(&self) -> bool {
        *self.field.data_type() == DataType::Utf8
    }

    #[inline]
    pub fn invalid(&self, text: &str) -> SqlError {
        invalid_value(&self.field, text)
    }

    #[inline]
    pub fn push_null(&mut self) {
        self.nulls.append_null();
        match &mut self.values {
            ColumnBuffer::Integer(values) => values.push(0),
            ColumnBuffer::Double(values) => values.push(0.0),
            ColumnBuffer::Text(texts) => texts.append_null(),
            ColumnBuffer::Row(fields) => fields.iter_mut().for_each(Self::push_null),
            ColumnBuffer::List(lengths, _) | ColumnBuffer::Map(lengths, _) => lengths.push(0),
        }
    }

    /// Builds the array. A NULL in a NOT NULL column, or a value out of its type's range, is detected only here.
    pub fn finish(mut self, syntax: &impl ValueSyntax) -> Result<ArrayRef> {
        let (nulls, data_type, utc) = (self.nulls.finish(), self.field.data_type(), Zone::default());
        let named = |error: SqlError| syntax.within(&self.field, error);
        if !self.field.is_nullable() && nulls.as_ref().is_some_and(|nulls| nulls.null_count() > 0) {
            return Err(named(null_violation()));
        }
        let finish_all = |parts: Vec<Self>| {
            parts.into_iter().map(|part| part.finish(syntax)).collect::<Result<Vec<_>>>().map_err(named)
        };
        Ok(match (self.values, data_type) {
            (ColumnBuffer::Integer(days), DataType::Date32) => {
                Arc::new(Date32Array::new(days.into_iter().map(|it| it as i32).collect(), nulls))
            }
            (ColumnBuffer::Integer(times), DataType::Timestamp(unit, zone)) => {
                let instants = cast(
                    &Int64Array::new(times.into(), nulls),
                    &DataType::Timestamp(*unit, zone.as_ref().map(|_| "UTC".into())),
                )?;
                convert_array(&instants, data_type, &utc)?
            }
            (ColumnBuffer::Integer(values), _) => {
                convert_array(&(Arc::new(Int64Array::new(values.into(), nulls)) as _), data_type, &utc)
                    .map_err(named)?
            }
            (ColumnBuffer::Double(values), _) => Arc::new(Float64Array::new(values.into(), nulls)),
            (ColumnBuffer::Text(mut texts), _) => syntax.parse(&self.field, texts.finish()).map_err(named)?,
            (ColumnBuffer::Row(parts), DataType::Struct(fields)) => {
                Arc::new(StructArray::try_new(fields.clone(), finish_all(parts)?, nulls)?)
            }
            (ColumnBuffer::List(lengths, items), DataType::List(item)) => Arc::new(ListArray::try_new(
                item.clone(),
                OffsetBuffer::from_lengths(lengths),
                items.finish(syntax).map_err(named)?,
                nulls,
            )?),
            (ColumnBuffer::Map(lengths, parts), DataType::Map(entry, is_sorted))
                if let DataType::Struct(fields) = entry.data_type() =>
            {
                let entries = StructArray::try_new(fields.clone(), finish_all(Vec::from(*parts))?, None)?;
                Arc::new(MapArray::try_new(
                    entry.clone(),
                    OffsetBuffer::from_lengths(lengths),
                    entries,
                    nulls,
                    *is_sorted,
                )?)
            }
            _ => return Err(SqlError::internal("a column was built as another type")),
        })
    }
}

pub fn invalid_value(field: &FieldRef, text: &str) -> SqlError {
    let state = if field.data_type().is_temporal() {
        SqlState::InvalidDatetimeFormat
    } else {
        SqlState::InvalidTextRepresentation
    };
    state.error(format!(
        "\"{}\" is not a valid {}",
        &text[..text.floor_char_boundary(100)],
        type_name(field.data_type())
    ))
}

pub fn null_violation() -> SqlError {
    SqlState::NotNullViolation.error("the column is NOT NULL, but the value is NULL")
}
