//! The first row in some order: MAX_BY, MIN_BY, FIRST_VALUE and LAST_VALUE with ORDER BY, and the latest row of a key.
//!
//!     MAX_BY(v, ts)   =>   row_field<1>(first_row(ordered_row<desc, desc>(ts, v)))
//!
//! The keys and the values are encoded so that their bytes sort in the wanted order, and the aggregate keeps the least
//! bytes. So the values break ties, in the direction of the first key and with NULL last, and the result does not
//! depend on the order in which rows or slices come. The bytes are Arrow's row format, which makes that a stored one.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BinaryArray, BooleanArray, UInt32Array};
use datafusion::arrow::compute::{SortOptions, is_null, nullif, take};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::expr::Sort;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDFImpl, ColumnarValue, EmitTo, Expr, GroupsAccumulator, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, lit,
};
use hopgate_exec::{RowKey, on_arrays};
use hopgate_types::any_arguments;

use crate::one_group::{Grouped, OneGroup, each_counted, one_state, state_by_row, too_large};
use crate::{
    AggregateDescriptor, Algebra, BatchFunction, Decomposition, Engines, Extremum, ManualEntry, PartialKind,
    PartialRole, Removal, StateKind,
};

pub(crate) static AGGREGATES: &[AggregateDescriptor] = &[AggregateDescriptor {
    names: &["first_row"],
    manual: &[ManualEntry::new(
        &["max_by", "min_by"],
        Engines::Neither,
        "`(value, key)` the value at the greatest, or least, key that is not NULL; of several, the greatest, or least",
    )],
    batch: BatchFunction::Own(|| FirstRow.into()),
    algebra: Algebra::Idempotent(|call| Ok(Some(Decomposition::single(call.partial(&FIRST))))),
}];

static FIRST: PartialKind = PartialKind {
    label: "first",
    role: PartialRole::Extreme,
    of_rows: || Arc::new(FirstRow.into()),
    merge: || Arc::new(FirstRow.into()),
    merge_last: None,
    keeps_values: false,
    removal: |_| Removal::Extreme,
    streaming: |_, retracts| Some(StateKind::extreme(Extremum::Least, retracts)),
};

/// Some sort keys, followed by the values that are wanted of the first row.
#[derive(Debug, Clone)]
pub struct RowOrder {
    /// Each with its type.
    pub columns: Vec<(Sort, DataType)>,
}

impl RowOrder {
    /// Returns `None` if one of the types cannot be encoded.
    pub fn new(keys: Vec<(Sort, DataType)>, values: impl IntoIterator<Item = (Expr, DataType)>) -> Option<Self> {
        let (mut columns, ascending) = (Vec::<(Sort, DataType)>::new(), keys.first().is_none_or(|(key, _)| key.asc));
        let values = values.into_iter().map(|(value, data_type)| (Sort::new(value, ascending, false), data_type));
        for column in keys.into_iter().chain(values) {
            columns.extend(columns.iter().all(|(known, _)| known.expr != column.0.expr).then_some(column));
        }
        let fields: Vec<_> = columns.iter().map(|(_, data_type)| SortField::new(data_type.clone())).collect();
        (!fields.is_empty() && RowConverter::supports_fields(&fields)).then_some(Self { columns })
    }

    /// The order of a call that [`Self::encoded`] has made. `type_of` gives the types of its arguments.
    pub fn of(encoded: &Expr, type_of: impl Fn(&Expr) -> Option<DataType>) -> Option<Self> {
        let Expr::ScalarFunction(call) = encoded else { return None };
        let function = call.func.inner().downcast_ref::<OrderedRow>().filter(|it| it.field.is_none())?;
        let column = |(value, (asc, nulls_first)): (&Expr, &(bool, bool))| {
            Some((Sort::new(value.clone(), *asc, *nulls_first), type_of(value)?))
        };
        Some(Self { columns: call.args.iter().zip(&function.orders).map(column).collect::<Option<_>>()? })
    }

    fn function(&self, field: Option<usize>, needs_key: bool) -> ScalarUDF {
        let orders: Vec<_> = self.columns.iter().map(|(key, _)| (key.asc, key.nulls_first)).collect();
        let words = orders.iter().map(|order| match order {
            (true, false) => "asc",
            (true, true) => "asc nulls first",
            (false, false) => "desc",
            (false, true) => "desc nulls first",
        });
        let name = match field {
            None => format!("ordered_row<{}>", words.collect::<Vec<_>>().join(", ")),
            Some(field) => format!("row_field<{field}{}>", if needs_key { " of a key" } else { "" }),
        };
        OrderedRow { orders, field, needs_key, name }.into()
    }

    /// The argument of [`FirstRow`].
    pub fn encoded(&self) -> Expr {
        self.encoding(self.columns.iter().map(|(key, _)| key.expr.clone()).collect())
    }

    /// Encodes other expressions, one for each column.
    pub fn encoding(&self, values: Vec<Expr>) -> Expr {
        self.function(None, false).call(values)
    }

    /// What `value`, one of the columns, is in the encoded `row`. With `needs_key` it is NULL if the first key is.
    pub fn decoded(&self, row: Expr, value: &Expr, needs_key: bool) -> Result<Expr> {
        let field = self.columns.iter().position(|(key, _)| key.expr == *value);
        let field = field.ok_or_else(|| hopgate_types::SqlError::internal("an ordered row lacks a column"))?;
        let types = self.columns.iter().map(|(_, data_type)| ScalarValue::try_new_null(data_type).map(lit));
        Ok(self.function(Some(field), needs_key).call([Ok(row)].into_iter().chain(types).collect::<Result<_>>()?))
    }
}

/// Encodes its arguments as a row. With a `field` it takes a row, and a NULL of each column's type, and decodes that.
#[derive(Debug, Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct OrderedRow {
    /// For each column, whether it ascends and whether its NULLs come first.
    orders: Vec<(bool, bool)>,
    field: Option<usize>,
    needs_key: bool,
    name: String,
}

impl OrderedRow {
    fn converter(&self, columns: &[ArrayRef]) -> hopgate_types::Result<RowConverter> {
        let fields = columns.iter().zip(&self.orders).map(|(column, (asc, nulls_first))| {
            let options = SortOptions { descending: !asc, nulls_first: *nulls_first };
            SortField::new_with_options(column.data_type().clone(), options)
        });
        Ok(RowConverter::new(fields.collect())?)
    }

    fn decode(&self, rows: &BinaryArray, types: &[ArrayRef], field: usize) -> hopgate_types::Result<ArrayRef> {
        let converter = self.converter(types)?;
        let parser = converter.parser();
        let columns = converter.convert_rows(rows.iter().flatten().map(|row| parser.parse(row)))?;
        let values =
            if self.needs_key { nullif(&columns[field], &is_null(&columns[0])?)? } else { columns[field].clone() };
        let mut present = 0..;
        let places: UInt32Array = rows.iter().map(|row| row.and_then(|_| present.next())).collect();
        Ok(datafusion::arrow::compute::cast(&take(&values, &places, None)?, types[field].data_type())?)
    }
}

impl ScalarUDFImpl for OrderedRow {
    any_arguments!();

    fn name(&self) -> &str {
        &self.name
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(self.field.map_or(DataType::Binary, |field| types[1 + field].clone()))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        on_arrays(&call.args, |args| match self.field {
            Some(field) => self.decode(args[0].as_binary(), &args[1..], field),
            None => Ok(Arc::new(self.converter(args)?.convert_columns(args)?.try_into_binary()?)),
        })
    }
}

/// Keeps the least of some encoded rows.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct FirstRow;

impl AggregateUDFImpl for FirstRow {
    any_arguments!();

    fn name(&self) -> &str {
        "first_row"
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Binary)
    }

    fn state_fields(&self, args: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        Ok(one_state(&args, DataType::Binary))
    }

    fn accumulator(&self, _: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(OneGroup(FirstRowGroups::default())))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs<'_>) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs<'_>) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(FirstRowGroups::default()))
    }
}

#[derive(Default)]
struct FirstRowGroups {
    rows: Vec<Option<RowKey>>,
    bytes: usize,
}

/// The first 8 bytes, as a number that sorts as they do.
fn prefix_of(row: &[u8]) -> u64 {
    match row.first_chunk() {
        Some(bytes) => u64::from_be_bytes(*bytes),
        None => row.iter().zip((0..8).rev()).map(|(byte, place)| u64::from(*byte) << (8 * place)).sum(),
    }
}

impl Grouped for FirstRowGroups {
    fn ensure_groups(&mut self, groups: usize) {
        self.rows.resize(groups, None);
    }
}

impl GroupsAccumulator for FirstRowGroups {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.ensure_groups(total);
        let rows = values[0].as_binary::<i32>();
        let mut keep = |row: usize| {
            let (own, other) = (&mut self.rows[groups[row]], rows.value(row));
            if own.as_deref().is_none_or(|own| other < own) {
                self.bytes = self.bytes + other.len() - own.replace(other.into()).map_or(0, |old| old.len());
            }
        };
        if total > groups.len() {
            each_counted(&values[0], filter, keep);
            return Ok(());
        }
        // In time order each row beats the one before it, so only the batch's first of each group is copied.
        let mut firsts = vec![None::<(u64, usize)>; total];
        each_counted(&values[0], filter, |row| {
            let (first, prefix) = (&mut firsts[groups[row]], prefix_of(rows.value(row)));
            if first.is_none_or(|(own, at)| prefix < own || prefix == own && rows.value(row) < rows.value(at)) {
                *first = Some((prefix, row));
            }
        });
        firsts.into_iter().flatten().for_each(|(_, row)| keep(row));
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.update_batch(states, groups, None, total)
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        i32::try_from(self.bytes).map_err(|_| too_large())?;
        let taken: BinaryArray = emit.take_needed(&mut self.rows).iter().map(Option::as_deref).collect();
        self.bytes -= taken.values().len();
        Ok(Arc::new(taken))
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.evaluate(emit)?])
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        state_by_row(Self::default(), values, filter)
    }

    /// From 1 GB on it asks for more than any pool has, so that the groups spill while they still fit in one array.
    fn size(&self) -> usize {
        if self.bytes > 1 << 30 { 1 << 50 } else { self.bytes + self.rows.capacity() * size_of::<Option<RowKey>>() }
    }
}
