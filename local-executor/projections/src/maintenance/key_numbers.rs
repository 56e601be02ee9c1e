//! Lets a backfill group by one integer in the place of all keys that dimensions give.
//!
//! Each dimension's combinations of keys are numbered once, from its own rows. A fact then looks up a number instead of
//! some texts, and the numbers of its dimensions add up to one. The keys come back only in the finished slices.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{DataType, Field, Int64Type, Schema};
use datafusion::logical_expr::{Expr, ident, lit, when};
use hopgate_exec::Interner;
use hopgate_types::{Result, numbered};

use crate::Projection;
use crate::definition::{Dimension, SliceLayout, columns_read, dimension_of};
use crate::join::{DimensionRows, JoinSide, PortableExprs};

/// What a backfill runs with instead of the projection's own layout, columns and dimensions.
pub(super) struct KeyNumbering {
    pub(super) slices: SliceLayout,
    pub(super) input: Schema,
    pub(super) side: JoinSide,
    /// The places in the projection's layout of the keys that are not numbered. The number is the key after those.
    kept: Vec<usize>,
    digits: Vec<KeyDigit>,
}

/// One dimension's part of the number.
struct KeyDigit {
    /// What its own number is multiplied by, and how many it has.
    unit: i64,
    count: i64,
    /// The place of each of its keys in the layout, with that key's value for each number.
    keys: Vec<(usize, ArrayRef)>,
}

impl KeyNumbering {
    /// Numbers the keys of those dimensions that have fewer rows than `facts`. This blocks.
    pub(super) fn new(projection: &Projection, side: &JoinSide, facts: u64) -> Result<Self> {
        let (mut slices, mut side) = (projection.definition.slices.clone(), side.clone());
        let (mut fields, mut digits, mut terms) =
            (projection.definition.input.fields().to_vec(), Vec::<KeyDigit>::new(), Vec::new());
        for dimension in &projection.definition.dimensions {
            let is_own = |key: &Expr| {
                key.any_column_refs() && columns_read([key]).iter().all(|it| dimension_of(it) == Some(dimension.index))
            };
            let places: Vec<_> = (0..slices.keys.len()).filter(|place| is_own(&slices.keys[*place])).collect();
            let (version, unit) = (&side.dimensions[dimension.index], digits.last().map_or(1, |it| it.unit * it.count));
            if places.is_empty() || version.row_count() > facts || unit > i64::from(i32::MAX) {
                continue;
            }
            let (field, rows) = (number_field(dimension), version.rows(&projection.join, dimension.index)?);
            // A key may fail on a row that no fact has. It is then left to be evaluated on the joined rows.
            if let Ok((rows, digit)) = KeyDigit::new(projection, &rows, &field, &places, unit) {
                side.dimensions[dimension.index] = version.holding(rows);
                terms.push(when(ident(field.name()).is_null(), lit(0_i64)).otherwise(ident(field.name()))?);
                fields.push(field);
                digits.push(digit);
            }
        }
        let is_numbered = |place: &usize| digits.iter().flat_map(|it| &it.keys).any(|(own, _)| own == place);
        let kept: Vec<_> = (0..slices.keys.len()).filter(|place| !is_numbered(place)).collect();
        slices.keys = kept
            .iter()
            .map(|place| slices.keys[*place].clone())
            .chain(terms.into_iter().reduce(|a, b| a + b))
            .collect();
        Ok(Self { slices, input: Schema::new(fields), side, kept, digits })
    }

    /// Slices of [`Self::slices`], with the projection's own keys.
    pub(super) fn restore(&self, slices: RecordBatch) -> Result<RecordBatch> {
        if self.digits.is_empty() {
            return Ok(slices);
        }
        let first_key = usize::from(self.slices.cut.is_some());
        let (schema, mut columns, _) = slices.into_parts();
        let mut names: Vec<_> = schema.fields().iter().map(|field| field.name().clone()).collect();
        self.kept
            .iter()
            .enumerate()
            .for_each(|(index, place)| names[first_key + index] = SliceLayout::key_name(*place));
        names.remove(first_key + self.kept.len());
        let numbers = columns.remove(first_key + self.kept.len());
        for KeyDigit { unit, count, keys } in &self.digits {
            let own: Int64Array = numbers.as_primitive::<Int64Type>().unary(|number| number / unit % count);
            for (place, values) in keys {
                names.push(SliceLayout::key_name(*place));
                columns.push(take(values, &own, None)?);
            }
        }
        Ok(RecordBatch::try_from_iter(names.into_iter().zip(columns))?)
    }
}

fn number_field(dimension: &Dimension) -> Arc<Field> {
    Arc::new(Field::new(dimension.column_name(&numbered("number", 0)), DataType::Int64, true))
}

impl KeyDigit {
    /// Also gives the rows with their numbers, times `unit`, as the attribute `field`. Number 0 is that of no match.
    fn new(
        projection: &Projection,
        rows: &DimensionRows,
        field: &Arc<Field>,
        places: &[usize],
        unit: i64,
    ) -> Result<(DimensionRows, Self)> {
        let keys: Vec<_> = places.iter().map(|place| projection.definition.slices.keys[*place].clone()).collect();
        let (keys, one_row) = (
            PortableExprs::new(&keys, &projection.definition.input)?,
            RecordBatchOptions::new().with_row_count(Some(1)),
        );
        let unmatched =
            keys.evaluate(&RecordBatch::try_new_with_options(Arc::new(Schema::empty()), Vec::new(), &one_row)?)?;
        let fields = unmatched.iter().map(|it| Field::new("", it.data_type().clone(), true));
        let (mut interner, mut numbers) =
            (Interner::new(Arc::new(Schema::new(fields.collect::<Vec<_>>())))?, Vec::new());
        interner.intern(&unmatched, &mut numbers)?;
        let rows = rows.with_attribute(field, |attributes| {
            interner.intern(&keys.evaluate(attributes)?, &mut numbers)?;
            Ok(Arc::new(Int64Array::from_iter_values(numbers.iter().map(|number| *number as i64 * unit))))
        })?;
        Ok((
            rows,
            Self { unit, count: interner.len() as i64, keys: places.iter().copied().zip(interner.take()?).collect() },
        ))
    }
}
