//! Chooses the rows whose keys are in some sets, reading only the columns that those keys need.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, BooleanBufferBuilder, RecordBatch, UInt32Array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, UInt32Type};
use datafusion::common::DFSchema;
use datafusion::logical_expr::Expr;
use hopgate_exec::can_fail;
use hopgate_tables::RowSelector;
use hopgate_types::{Result, numbered};

use super::keys::{KeyCodes, KeySet};
use super::lookup::{JoinSide, Lookups, beside, take_rows};
use super::{PortableExprs, StarJoin};
use crate::definition::{DimensionSet, dimension_of, narrowed};

/// A row passes if its values of some expressions are in a set.
#[derive(Debug)]
struct KeyTest {
    exprs: PortableExprs,
    keys: KeySet,
    /// The joins that the expressions need. A fact passes if any of its joined rows does.
    lookups: Option<(Arc<Lookups>, JoinSide)>,
}

#[derive(Debug)]
pub(crate) struct KeySelector {
    tests: Vec<KeyTest>,
    /// Whether a row must pass all tests, or just one.
    needs_all: bool,
    columns: SchemaRef,
    seed: u64,
}

/// The column that says which of the tested rows a joined row comes from.
fn origin_field() -> FieldRef {
    Arc::new(Field::new(numbered("origin", 0), DataType::UInt32, false))
}

impl KeySelector {
    /// Chooses the facts whose join to some dimension looks up one of that dimension's `keys`.
    pub(crate) fn of_foreign_keys(join: &Arc<StarJoin>, side: &JoinSide, keys: &[Vec<i128>]) -> Result<Self> {
        let tests = join.dimensions.iter().zip(keys).filter(|(_, keys)| !keys.is_empty());
        let tests =
            tests.map(|(dimension, keys)| (dimension.outer_keys.clone(), KeySet::new(keys.iter().copied().map(Some))));
        Self::new(tests.collect(), false, &join.schema, Some((join, side)), join.seed)
    }

    /// Chooses the rows in which `exprs` have the values of some row of `groups`. Each is tested alone first, which
    /// rules most rows out cheaply. With `join` the rows are facts, and some others may be chosen too.
    pub(crate) fn of_groups(
        exprs: &[Expr],
        groups: &RecordBatch,
        schema: &DFSchema,
        join: Option<(&Arc<StarJoin>, &JoinSide)>,
    ) -> Result<Self> {
        let seed = uuid::Uuid::new_v4().as_u64_pair().1;
        let safe =
            exprs.iter().cloned().zip(groups.columns().iter().cloned()).filter(|(expr, _)| !can_fail(expr, schema));
        let (exprs, columns): (Vec<_>, Vec<_>) = safe.unzip();
        let alone = (0..exprs.len()).map(|index| index..index + 1);
        let tests = alone.chain((exprs.len() > 1).then_some(0..exprs.len()));
        let tests = tests.map(|range| Ok((exprs[range.clone()].to_vec(), KeySet::of_groups(&columns[range], seed)?)));
        Self::new(tests.collect::<Result<_>>()?, true, schema, join, seed)
    }

    fn new(
        tests: Vec<(Vec<Expr>, KeySet)>,
        needs_all: bool,
        schema: &DFSchema,
        join: Option<(&Arc<StarJoin>, &JoinSide)>,
        seed: u64,
    ) -> Result<Self> {
        let tests = tests.into_iter().map(|(exprs, keys)| {
            let exprs = PortableExprs::new(&exprs, schema)?;
            let is_joined = exprs.columns.fields().iter().any(|it| dimension_of(it.name()).is_some());
            let lookups = join.filter(|_| is_joined).map(|(join, side)| {
                let output = Schema::new([&exprs.columns.fields()[..], &[origin_field()]].concat());
                (
                    Lookups::new(join, Arc::new(output), DimensionSet::default()),
                    JoinSide { dangling: None, ..side.clone() },
                )
            });
            Ok(KeyTest { exprs, keys, lookups })
        });
        let tests: Vec<_> = tests.collect::<Result<_>>()?;
        let is_read = |name: &String| {
            tests.iter().any(|test| match &test.lookups {
                Some((lookups, _)) => lookups.fact_columns.contains(name),
                None => test.exprs.columns.index_of(name).is_ok(),
            })
        };
        Ok(Self { columns: narrowed(schema.as_arrow(), is_read), tests, needs_all, seed })
    }

    fn passing(&self, test: &KeyTest, rows: &RecordBatch) -> Result<BooleanBuffer> {
        let has =
            |rows: &RecordBatch| Ok(test.keys.has_each(&KeyCodes::of_groups(&test.exprs.evaluate(rows)?, self.seed)?));
        let Some((lookups, side)) = &test.lookups else { return has(rows) };
        let origins = Arc::new(UInt32Array::from_iter_values(0..rows.num_rows() as u32));
        let mut passed = BooleanBufferBuilder::new(rows.num_rows());
        passed.append_n(rows.num_rows(), false);
        for joined in lookups.run(&beside(rows, &[origin_field()], vec![origins])?, side) {
            let joined = joined?;
            let origins = joined.column(joined.num_columns() - 1).as_primitive::<UInt32Type>();
            has(&joined)?.set_indices().for_each(|row| passed.set_bit(origins.value(row) as usize, true));
        }
        Ok(passed.finish())
    }

    fn chosen(&self, rows: &RecordBatch) -> Result<BooleanBuffer> {
        if !self.needs_all {
            let mut each = self.tests.iter().map(|test| self.passing(test, rows));
            return each.try_fold(BooleanBuffer::new_unset(rows.num_rows()), |any, passed| Ok(&any | &passed?));
        }
        let (mut left, mut numbers) = (rows.clone(), (0..rows.num_rows() as u32).collect::<Vec<_>>());
        for test in &self.tests {
            let passed: Vec<_> = self.passing(test, &left)?.set_indices_u32().collect();
            if passed.len() < numbers.len() {
                numbers = passed.iter().map(|row| numbers[*row as usize]).collect();
                left = take_rows(&left, passed)?;
            }
        }
        let mut chosen = BooleanBufferBuilder::new(rows.num_rows());
        chosen.append_n(rows.num_rows(), false);
        numbers.into_iter().for_each(|row| chosen.set_bit(row as usize, true));
        Ok(chosen.finish())
    }
}

impl RowSelector for KeySelector {
    fn columns(&self) -> &SchemaRef {
        &self.columns
    }

    /// A join's key may fail on a fact that is deleted or filtered out. All facts are then chosen, which costs only
    /// time.
    fn select(&self, rows: &RecordBatch) -> Result<BooleanBuffer> {
        self.chosen(rows).or_else(|error| {
            if error.state.code().starts_with("22") { Ok(BooleanBuffer::new_set(rows.num_rows())) } else { Err(error) }
        })
    }
}
