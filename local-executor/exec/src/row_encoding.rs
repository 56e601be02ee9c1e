//! Rows as bytes, which is how keys are compared and how state keeps rows.
//!
//! The bytes are Arrow's row format. This is a stored format: the test of stored formats fails if an upgrade of Arrow
//! changes it.

use std::borrow::Borrow;
use std::ops::Deref;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::row::{RowConverter, Rows, SortField};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, ExprSchemable};
use hopgate_types::{Result, key_of};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

use crate::{CompiledExpr, compile, evaluate};

/// An encoded row or key. Up to 24 bytes are held inline, with no allocation.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowKey(SmallVec<[u8; 24]>);

impl RowKey {
    #[inline]
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut bytes = SmallVec::with_capacity(parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| bytes.extend_from_slice(part));
        Self(bytes)
    }

    /// The bytes that the key takes in a collection, inline and on the heap.
    #[inline]
    pub fn size(&self) -> usize {
        size_of::<Self>() + if self.0.spilled() { self.len() } else { 0 }
    }
}

impl From<&[u8]> for RowKey {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        Self(SmallVec::from_slice(bytes))
    }
}

impl Deref for RowKey {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Borrow<[u8]> for RowKey {
    #[inline]
    fn borrow(&self) -> &[u8] {
        self
    }
}

impl Serialize for RowKey {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(self)
    }
}

impl<'a> Deserialize<'a> for RowKey {
    fn deserialize<D: Deserializer<'a>>(bytes: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(bytes).map(Self::from)
    }
}

/// The encoded rows of a batch. With no columns, each row is empty.
pub struct EncodedRows(Option<Rows>);

impl EncodedRows {
    #[inline]
    pub fn get(&self, row: usize) -> &[u8] {
        self.0.as_ref().map_or(&[], |rows| rows.row(row).data())
    }
}

/// Converts columns to encoded rows and back.
pub struct RowCodec {
    converter: RowConverter,
    pub types: Vec<DataType>,
}

impl RowCodec {
    pub fn new(types: impl IntoIterator<Item = DataType>) -> Result<Self> {
        Self::ordered(types.into_iter().map(|data_type| (data_type, SortOptions::default())).collect())
    }

    pub fn of(schema: &DFSchema) -> Result<Self> {
        Self::new(schema.fields().iter().map(|field| field.data_type().clone()))
    }

    fn ordered(columns: Vec<(DataType, SortOptions)>) -> Result<Self> {
        let fields = columns.iter().map(|(data_type, order)| SortField::new_with_options(data_type.clone(), *order));
        Ok(Self {
            converter: RowConverter::new(fields.collect())?,
            types: columns.into_iter().map(|it| it.0).collect(),
        })
    }

    pub fn encode(&self, columns: &[ArrayRef]) -> Result<EncodedRows> {
        // A plan and its expressions may differ in the names and nullability within a nested type.
        let typed = columns.iter().zip(&self.types).map(|(column, own)| datafusion::arrow::compute::cast(column, own));
        let typed = typed.collect::<Result<Vec<_>, _>>()?;
        Ok(EncodedRows((!typed.is_empty()).then(|| self.converter.convert_columns(&typed)).transpose()?))
    }

    pub fn decode<'a>(&self, rows: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<ArrayRef>> {
        let parser = self.converter.parser();
        Ok(self.converter.convert_rows(rows.into_iter().map(|row| parser.parse(row)))?)
    }

    /// A row of NULLs.
    pub fn nulls(&self) -> Result<RowKey> {
        let columns: Vec<_> = self.types.iter().map(|it| datafusion::arrow::array::new_null_array(it, 1)).collect();
        Ok(self.encode(&columns)?.get(0).into())
    }
}

/// Evaluates and encodes key expressions, so that values which are equal in SQL have the same bytes.
pub struct KeyEncoder {
    exprs: Vec<CompiledExpr>,
    pub codec: RowCodec,
}

impl KeyEncoder {
    pub fn new<'a>(exprs: impl IntoIterator<Item = &'a Expr>, schema: &DFSchema) -> Result<Self> {
        Self::ordered(exprs.into_iter().map(|expr| (expr, SortOptions::default())), schema)
    }

    pub fn ordered<'a>(exprs: impl IntoIterator<Item = (&'a Expr, SortOptions)>, schema: &DFSchema) -> Result<Self> {
        let each = exprs.into_iter().map(|(expr, order)| Ok((compile(expr, schema)?, (expr.get_type(schema)?, order))));
        let (exprs, columns) = each.collect::<Result<_>>()?;
        Ok(Self { exprs, codec: RowCodec::ordered(columns)? })
    }

    pub fn columns(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        self.exprs.iter().map(|expr| evaluate(expr, batch).map(|column| canonical(&column))).collect()
    }

    pub fn encode(&self, batch: &RecordBatch) -> Result<EncodedRows> {
        self.codec.encode(&self.columns(batch)?)
    }
}

/// Normalizes a float column to a single zero and a single NaN.
fn canonical(column: &ArrayRef) -> ArrayRef {
    if column.data_type().is_floating() { key_of(column) } else { column.clone() }
}
