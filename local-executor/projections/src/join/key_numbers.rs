//! Lets a scan of many facts group by one integer in the place of all keys that dimensions give.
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

use super::{DimensionRows, JoinSide, PortableExprs, StarJoin};
use crate::definition::{Dimension, SliceColumns, SliceLayout, columns_read, dimension_of};

/// What a scan runs with instead of its own layout, columns and dimensions.
pub(crate) struct KeyNumbering {
    pub(crate) slices: SliceLayout,
    pub(crate) columns: SliceColumns,
    pub(crate) input: Schema,
    pub(crate) side: JoinSide,
    /// The places in the original layout of the keys that are not numbered. The number is the key after those.
    kept: Vec<usize>,
    digits: Vec<KeyDigit>,
    /// The columns of the slices, with their own keys.
    names: Vec<String>,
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
    pub(crate) fn new(
        join: &StarJoin,
        (original, columns): (&SliceLayout, &SliceColumns),
        side: &JoinSide,
        facts: u64,
    ) -> Result<Self> {
        let (mut slices, mut side) = (original.clone(), side.clone());
        let (mut fields, mut digits, mut terms) = (join.schema.fields().to_vec(), Vec::<KeyDigit>::new(), Vec::new());
        for dimension in &join.dimensions {
            let is_own = |key: &Expr| {
                key.any_column_refs() && columns_read([key]).iter().all(|it| dimension_of(it) == Some(dimension.index))
            };
            let places: Vec<_> = columns.keys.iter().copied().filter(|place| is_own(&slices.keys[*place])).collect();
            let (version, unit) = (&side.dimensions[dimension.index], digits.last().map_or(1, |it| it.unit * it.count));
            if places.is_empty() || version.row_count() > facts || unit > i64::from(i32::MAX) {
                continue;
            }
            let (field, rows) = (number_field(dimension), version.rows(join, dimension.index)?);
            // A key may fail on a row that no fact has. It is then left to be evaluated on the joined rows.
            if let Ok((rows, digit)) = KeyDigit::new((join, original), &rows, &field, &places, unit) {
                side.dimensions[dimension.index] = version.holding(rows);
                terms.push(when(ident(field.name()).is_null(), lit(0_i64)).otherwise(ident(field.name()))?);
                fields.push(field);
                digits.push(digit);
            }
        }
        let is_numbered = |place: &usize| digits.iter().flat_map(|it| &it.keys).any(|(own, _)| own == place);
        let kept: Vec<_> = columns.keys.iter().copied().filter(|place| !is_numbered(place)).collect();
        slices.keys = kept
            .iter()
            .map(|place| slices.keys[*place].clone())
            .chain(terms.into_iter().reduce(|a, b| a + b))
            .collect();
        let (names, columns) =
            (original.names(columns), SliceColumns { keys: (0..slices.keys.len()).collect(), ..columns.clone() });
        Ok(Self { slices, columns, input: Schema::new(fields), side, kept, digits, names })
    }

    /// One of the original keys in slices of [`Self::slices`]: its values, and for each row the place among those,
    /// unless the values are the rows'.
    pub(crate) fn key(&self, slices: &RecordBatch, place: usize) -> (ArrayRef, Option<Int64Array>) {
        let first_key = usize::from(self.columns.start);
        let numbered = self.digits.iter().find_map(|digit| Some((digit, digit.keys.iter().find(|it| it.0 == place)?)));
        match numbered {
            Some((KeyDigit { unit, count, .. }, (_, values))) => {
                let numbers = slices.column(first_key + self.kept.len()).as_primitive::<Int64Type>();
                (values.clone(), Some(numbers.unary(|number| number / unit % count)))
            }
            None => (slices.column(first_key + self.kept.partition_point(|it| *it < place)).clone(), None),
        }
    }

    /// Slices of [`Self::slices`], with the original keys.
    pub(crate) fn restore(&self, slices: RecordBatch) -> Result<RecordBatch> {
        let mut places: Vec<_> = self.digits.iter().flat_map(|it| &it.keys).map(|it| it.0).collect();
        places.extend(&self.kept);
        places.sort_unstable();
        let first_key = usize::from(self.columns.start);
        let mut columns = slices.columns()[..first_key].to_vec();
        for place in places {
            columns.push(match self.key(&slices, place) {
                (values, Some(own)) => take(&values, &own, None)?,
                (values, None) => values,
            });
        }
        columns.extend_from_slice(&slices.columns()[first_key + self.columns.keys.len()..]);
        let fields = self.names.iter().zip(&columns).map(|(name, it)| Field::new(name, it.data_type().clone(), true));
        let rows = RecordBatchOptions::new().with_row_count(Some(slices.num_rows()));
        Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields.collect::<Vec<_>>())), columns, &rows)?)
    }
}

fn number_field(dimension: &Dimension) -> Arc<Field> {
    Arc::new(Field::new(dimension.column_name(&numbered("number", 0)), DataType::Int64, true))
}

impl KeyDigit {
    /// Also gives the rows with their numbers, times `unit`, as the attribute `field`. Number 0 is that of no match.
    fn new(
        (join, slices): (&StarJoin, &SliceLayout),
        rows: &DimensionRows,
        field: &Arc<Field>,
        places: &[usize],
        unit: i64,
    ) -> Result<(DimensionRows, Self)> {
        let keys: Vec<_> = places.iter().map(|place| slices.keys[*place].clone()).collect();
        let (keys, one_row) =
            (PortableExprs::new(&keys, &join.schema)?, RecordBatchOptions::new().with_row_count(Some(1)));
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
