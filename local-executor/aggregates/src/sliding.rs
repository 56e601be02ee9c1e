//! Runs an aggregate over a frame that rows leave, by computing it again from the rows that remain.
//!
//! Subtracting a float does not undo its addition: a NaN, an infinity or a rounding error would stay behind. And many
//! aggregates cannot retract a value at all.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::{DataType, FieldRef, Schema};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl};
use datafusion::physical_expr::PhysicalExpr;
use hopgate_types::{SqlError, any_arguments};

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Sliding(pub Arc<AggregateUDF>);

impl AggregateUDFImpl for Sliding {
    any_arguments!();

    fn name(&self) -> &str {
        self.0.name()
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.0.return_type(types)
    }

    fn return_field(&self, fields: &[FieldRef]) -> Result<FieldRef> {
        self.0.return_field(fields)
    }

    fn state_fields(&self, args: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        self.0.state_fields(args)
    }

    fn default_value(&self, data_type: &DataType) -> Result<ScalarValue> {
        self.0.default_value(data_type)
    }

    fn accumulator(&self, args: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(SlidingFrame {
            function: self.0.clone(),
            returns: args.return_field.clone(),
            schema: args.schema.clone(),
            exprs: args.exprs.to_vec(),
            fields: args.expr_fields.to_vec(),
            ignores_nulls: args.ignore_nulls,
            is_distinct: args.is_distinct,
            rows: Vec::new(),
        }))
    }
}

#[derive(Debug)]
struct SlidingFrame {
    function: Arc<AggregateUDF>,
    returns: FieldRef,
    schema: Schema,
    exprs: Vec<Arc<dyn PhysicalExpr>>,
    fields: Vec<FieldRef>,
    ignores_nulls: bool,
    is_distinct: bool,
    /// The arguments of the rows that are in the frame. Those that came first leave first.
    rows: Vec<ArrayRef>,
}

impl Accumulator for SlidingFrame {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let longer = self.rows.iter().zip(values).map(|(old, new)| concat(&[old, new]));
        self.rows = if self.rows.is_empty() { values.to_vec() } else { longer.collect::<Result<_, _>>()? };
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for (column, gone) in self.rows.iter_mut().zip(values) {
            let count = gone.len().min(column.len());
            *column = column.slice(count, column.len() - count);
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let mut fresh = self.function.accumulator(AccumulatorArgs {
            return_field: self.returns.clone(),
            schema: &self.schema,
            ignore_nulls: self.ignores_nulls,
            order_bys: &[],
            is_reversed: false,
            name: self.function.name(),
            is_distinct: self.is_distinct,
            exprs: &self.exprs,
            expr_fields: &self.fields,
        })?;
        if self.rows.first().is_some_and(|column| !column.is_empty()) {
            fresh.update_batch(&self.rows)?;
        }
        fresh.evaluate()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Err(SqlError::internal("a frame was asked for a partial result").into())
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> Result<()> {
        Err(SqlError::internal("a frame was given a partial result").into())
    }

    fn size(&self) -> usize {
        size_of_val(self) + self.rows.iter().map(|column| column.get_array_memory_size()).sum::<usize>()
    }
}
