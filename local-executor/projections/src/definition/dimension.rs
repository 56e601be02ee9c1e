//! A projection's dimensions: the tables that are joined to its fact table, and the joined row that they make.
//!
//! The joined row has the fact's columns under their own names, and each dimension's under a name with its number.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::logical_expr::{Expr, ident};
use hopgate_types::{number_of, numbered, without_marks};

use super::graph::marker_name;
use crate::UnboundTable;

/// The dimensions of one projection must fit in a [`DimensionSet`].
pub(crate) const MOST_DIMENSIONS: usize = 32;

#[derive(Debug, Clone)]
pub(crate) struct Dimension {
    /// Its place among the projection's dimensions, which are joined in that order.
    pub(crate) index: usize,
    pub(crate) source: UnboundTable,
    /// The join's keys. The outer ones read the fact and earlier dimensions, and the inner ones read this dimension.
    pub(crate) outer_keys: Vec<Expr>,
    pub(crate) inner_keys: Vec<Expr>,
    /// What else a left join's ON asks for.
    pub(crate) conditions: Vec<Expr>,
    /// Whether a row that finds no partner stays.
    pub(crate) is_left: bool,
    /// Whether the inner keys are the table's PRIMARY KEY.
    pub(crate) is_unique: bool,
}

/// The index of the dimension that a column of the joined row comes from, or `None` if it is the fact's.
pub(crate) fn dimension_of(column: &str) -> Option<usize> {
    (number_of(column)? as usize).checked_sub(1)
}

pub(crate) fn is_marker(expr: &Expr) -> bool {
    expr.try_as_col().is_some_and(|it| it.name.contains(&marker_name()))
}

impl Dimension {
    pub(crate) fn name(&self) -> &str {
        &self.source.traits.name
    }

    /// The name that one of the table's columns has in the joined row.
    pub(crate) fn column_name(&self, own: &str) -> String {
        numbered(&format!("{}.{own}", self.name()), self.index as u64 + 1)
    }

    /// The name that a column of the joined row has in the table.
    pub(crate) fn own_name(&self, column: &str) -> String {
        without_marks(&column[self.name().len() + 1..])
    }

    /// The column that is TRUE where the join has found a row, and NULL elsewhere.
    pub(crate) fn marker(&self) -> Expr {
        ident(self.column_name(&marker_name()))
    }

    /// The columns of `schema`, which is its table's, as the joined row has them. The marker comes last.
    pub(crate) fn fields(&self, schema: &Schema) -> Vec<FieldRef> {
        let marker = Arc::new(Field::new(marker_name(), DataType::Boolean, true));
        let renamed = |field: &FieldRef| {
            Arc::new(field.as_ref().clone().with_name(self.column_name(field.name())).with_nullable(true))
        };
        schema.fields().iter().chain([&marker]).map(renamed).collect()
    }

    /// The expressions that the join evaluates on the joined row.
    pub(crate) fn reads(&self) -> impl Iterator<Item = &Expr> {
        self.outer_keys.iter().chain(&self.conditions)
    }

    /// Whether the join changes nothing but its own columns, so that it can be left out where nothing reads those.
    pub(crate) fn is_optional(&self) -> bool {
        self.is_left && self.is_unique
    }
}

/// Some of a projection's dimensions, by index.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct DimensionSet(u32);

impl DimensionSet {
    pub(crate) const ALL: Self = Self(u32::MAX);

    pub(crate) fn has(self, index: usize) -> bool {
        self.0 >> index & 1 == 1
    }

    pub(crate) fn with(self, index: usize) -> Self {
        Self(self.0 | 1 << index)
    }

    /// These dimensions, those that have one of `columns`, and all that those are joined through.
    pub(crate) fn with_columns<'a>(self, columns: impl IntoIterator<Item = &'a String>, all: &[Dimension]) -> Self {
        let own = columns.into_iter().filter_map(|it| dimension_of(it)).fold(self, Self::with);
        all.iter().rev().fold(own, |needed, dimension| {
            let read = dimension.reads().filter(|_| needed.has(dimension.index)).flat_map(Expr::column_refs);
            read.filter_map(|it| dimension_of(&it.name)).fold(needed, Self::with)
        })
    }
}

/// The names of the columns that some expressions read.
pub(crate) fn columns_read<'a>(exprs: impl IntoIterator<Item = &'a Expr>) -> BTreeSet<&'a String> {
    exprs.into_iter().flat_map(Expr::column_refs).map(|column| &column.name).collect()
}

/// The columns of `schema` whose names are `wanted`.
pub(crate) fn narrowed(schema: &Schema, wanted: impl Fn(&String) -> bool) -> SchemaRef {
    Arc::new(Schema::new(schema.fields().iter().filter(|it| wanted(it.name())).cloned().collect::<Vec<_>>()))
}
