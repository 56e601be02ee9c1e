//! The values of a catalog query, and their conversions.

use std::rc::Rc;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, ListArray, StringArray, new_empty_array};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::{DataType, Field, IntervalMonthDayNano};
use datafusion::common::ScalarValue;
use hopgate_types::time::{Nanos, scalar_interval};
use hopgate_types::{Result, SqlError, SqlState, array_items, convert_array, from_text, quote_item};

use crate::run::CatalogRun;
use crate::{PgType, Scalar};

/// A value in a catalog query. `Null` is the last variant, so that it sorts last as in Postgres.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum CatalogValue {
    Bool(bool),
    /// An integer, an OID, or a time or an interval in microseconds.
    Int(i64),
    Text(Rc<str>),
    /// The items, and the index of the first.
    Array(Rc<[CatalogValue]>, i64),
    Null,
}

/// The types of one class hold the same values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum TypeClass {
    Bool,
    Int,
    Text,
    Time,
    Interval,
    /// No catalog holds a value of such a type, so a query that uses one is left to the main SQL engine.
    Other,
}

impl Scalar {
    pub(crate) fn class(self) -> TypeClass {
        use Scalar::*;
        match self {
            Bool => TypeClass::Bool,
            // The few floats of the catalogs count rows.
            Int2 | Int4 | Int8 | Oid | Float4 | Int2Vector | OidVector | Record => TypeClass::Int,
            RegClass | RegNamespace | RegProc | RegRole | RegType => TypeClass::Int,
            Char | Name | Text | Json | Unknown | Bpchar | Varchar => TypeClass::Text,
            Timestamptz => TypeClass::Time,
            Interval => TypeClass::Interval,
            Bytea | Float8 | Numeric | Date | Time | Timestamp | Uuid | Jsonb => TypeClass::Other,
        }
    }
}

macro_rules! value_from {
    ($($from:ty => $make:expr,)*) => {$(
        impl From<$from> for CatalogValue {
            fn from(value: $from) -> Self {
                $make(value)
            }
        }
    )*};
}

value_from! {
    bool => Self::Bool,
    i64 => Self::Int,
    i32 => |it| Self::Int(i64::from(it)),
    u32 => |it| Self::Int(i64::from(it)),
    u64 => |it| Self::Int(it as i64),
    usize => |it| Self::Int(it as i64),
    &str => |it| Self::Text(Rc::from(it)),
    &String => |it: &String| Self::from(it.as_str()),
    String => |it| Self::Text(Rc::from(it)),
}

impl<T: Into<CatalogValue>> From<Option<T>> for CatalogValue {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl<T: Into<CatalogValue>> FromIterator<T> for CatalogValue {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self::Array(items.into_iter().map(Into::into).collect(), 1)
    }
}

pub(crate) fn unsupported(what: impl std::fmt::Display) -> SqlError {
    SqlError::unsupported(format!("{what}, in a query of the catalogs,"))
}

// The binder has checked the types, so an accessor meets only its own kind of value, or NULL.
impl CatalogValue {
    pub(crate) fn int(&self) -> i64 {
        if let Self::Int(number) = self { *number } else { 0 }
    }

    pub(crate) fn text(&self) -> &str {
        if let Self::Text(text) = self { text } else { "" }
    }

    pub(crate) fn items(&self) -> &[Self] {
        if let Self::Array(items, _) = self { items } else { &[] }
    }

    pub(crate) fn first_index(&self) -> i64 {
        if let Self::Array(_, first) = self { *first } else { 1 }
    }

    pub(crate) fn is_true(&self) -> bool {
        *self == Self::Bool(true)
    }

    pub(crate) fn is_null(&self) -> bool {
        *self == Self::Null
    }

    pub(crate) fn time(time: Nanos) -> Self {
        Self::Int((time / 1000) as i64)
    }

    /// The value's approximate heap size in bytes.
    pub(crate) fn size(&self) -> usize {
        self.text().len() + self.items().iter().map(|item| size_of::<Self>() + item.size()).sum::<usize>()
    }

    pub(crate) fn of(value: &ScalarValue) -> Result<Self> {
        Ok(match value {
            _ if value.is_null() => Self::Null,
            ScalarValue::Boolean(value) => (*value).into(),
            ScalarValue::Int16(value) => value.map(i32::from).into(),
            ScalarValue::Int32(value) => (*value).into(),
            ScalarValue::Int64(value) | ScalarValue::TimestampMicrosecond(value, Some(_)) => (*value).into(),
            ScalarValue::Utf8(value) => value.as_ref().into(),
            ScalarValue::List(list) => {
                let items = list.value(0);
                (0..items.len())
                    .map(|index| Self::of(&ScalarValue::try_from_array(&items, index)?))
                    .collect::<Result<_>>()?
            }
            interval if let Some((0, length)) = scalar_interval(interval) => Self::time(length),
            other => return Err(unsupported(format!("the value {other}"))),
        })
    }
}

impl CatalogRun<'_> {
    /// A value as Postgres prints it.
    pub(crate) fn print(&self, value: &CatalogValue, kind: PgType) -> Result<CatalogValue> {
        let printed = |items: &[CatalogValue], scalar: Scalar| -> Result<Vec<_>> {
            items.iter().map(|item| self.print(item, scalar.into())).collect()
        };
        Ok(match value {
            CatalogValue::Null | CatalogValue::Text(_) => value.clone(),
            CatalogValue::Bool(value) => value.to_string().into(),
            CatalogValue::Array(items, _) => {
                let items = printed(items, kind.item().unwrap_or(Scalar::Int8))?;
                let items = items.iter().map(|it| if it.is_null() { "NULL".into() } else { quote_item(it.text()) });
                match items.collect::<Vec<_>>() {
                    items if kind.is_array => format!("{{{}}}", items.join(",")),
                    items if kind.scalar == Scalar::Record => format!("({})", items.join(",")),
                    items => items.join(" "),
                }
                .into()
            }
            CatalogValue::Int(number) => match kind.scalar.class() {
                TypeClass::Time => {
                    let text = convert_array(&self.array([value].into_iter(), kind)?, &DataType::Utf8, &self.zone())?;
                    text.as_string::<i32>().value(0).into()
                }
                TypeClass::Interval => return Err(unsupported("an interval as text")),
                _ if kind.scalar.is_reference() => self.name_of(kind.scalar, *number).into(),
                _ => number.to_string().into(),
            },
        })
    }

    /// Reads a value from its text.
    pub(crate) fn read(&self, text: &str, kind: PgType) -> Result<CatalogValue> {
        if kind.is_array {
            let item =
                |item: Option<String>| item.map_or(Ok(CatalogValue::Null), |it| self.read(&it, kind.scalar.into()));
            return array_items(text)?.into_iter().map(item).collect();
        }
        if let Some(item) = kind.item() {
            let items = text.split_whitespace().map(|it| self.read(it, item.into()));
            return Ok(CatalogValue::Array(items.collect::<Result<_>>()?, 0));
        }
        match kind.scalar.class() {
            TypeClass::Text => Ok(text.into()),
            TypeClass::Int if let Ok(number) = text.trim().parse::<i64>() => Ok(number.into()),
            TypeClass::Int if kind.scalar.is_reference() => self.number_of(kind.scalar, text).map(CatalogValue::from),
            TypeClass::Int => {
                Err(SqlState::InvalidTextRepresentation.error(format!("invalid input for {kind}: \"{text}\"")))
            }
            _ => {
                let array = from_text(StringArray::from(vec![text]), &kind.data_type(&self.zone()), &self.zone())?;
                CatalogValue::of(&ScalarValue::try_from_array(&array, 0)?)
            }
        }
    }

    /// Builds an array of the values, in the Arrow type that `kind` is sent as.
    pub(crate) fn array<'v>(&self, values: impl Iterator<Item = &'v CatalogValue>, kind: PgType) -> Result<ArrayRef> {
        let (values, zone): (Vec<_>, _) = (values.collect(), self.zone());
        let data_type = kind.sent().data_type(&zone);
        if kind.is_array {
            let items: Vec<_> = values.iter().flat_map(|value| value.items()).collect();
            let items = self.array(items.into_iter(), kind.scalar.into())?;
            let offsets = OffsetBuffer::from_lengths(values.iter().map(|value| value.items().len()));
            let field = Arc::new(Field::new_list_field(items.data_type().clone(), true));
            let nulls = values.iter().map(|value| !value.is_null()).collect();
            return Ok(Arc::new(ListArray::try_new(field, offsets, items, Some(nulls))?));
        }
        let scalar = |value: &&CatalogValue| -> Result<ScalarValue> {
            let number = (!value.is_null()).then(|| value.int());
            Ok(match (&data_type, kind.scalar.class()) {
                (DataType::Utf8, _) => match self.print(value, kind)? {
                    CatalogValue::Text(text) => text.as_ref().into(),
                    _ => ScalarValue::Utf8(None),
                },
                (_, TypeClass::Bool) => number.map(|_| value.is_true()).into(),
                (_, TypeClass::Time) => ScalarValue::TimestampMicrosecond(number, Some(zone.name().clone())),
                (_, TypeClass::Interval) => ScalarValue::IntervalMonthDayNano(
                    number.map(|micros| IntervalMonthDayNano::new(0, 0, micros.saturating_mul(1000))),
                ),
                _ => number.into(),
            })
        };
        match values.iter().map(scalar).collect::<Result<Vec<_>>>()? {
            none if none.is_empty() => Ok(new_empty_array(&data_type)),
            scalars => convert_array(&ScalarValue::iter_to_array(scalars)?, &data_type, &zone),
        }
    }
}
