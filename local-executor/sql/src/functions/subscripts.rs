//! Parts of nested values: `a[1]`, `a[2:3]`, `m['k']` and `r.x`, and comparisons with each item of an array.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, UInt32Array, make_comparator};
use datafusion::arrow::compute::{SortOptions, take};
use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::Operator;
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ResultTyping, ScalarDefinition};
use hopgate_types::{Dialect, Result, SqlError, SqlState, key_of, type_name};

use crate::plan::{Typed, Typer};

/// An array subscript. An index out of range gives NULL, where DataFusion would count a negative one from the end.
static ITEM: ScalarDefinition =
    ScalarDefinition::new("item_at", &[Arg::Array, Arg::Integer], item_type, FunctionBody::Kernel(item)).infallible();
/// `value <op> ANY (array)`. The arguments are the value, the array, and the operator as text.
pub(crate) static ANY_ITEM: ScalarDefinition = ScalarDefinition::new(
    "any_item",
    &[Arg::Item, Arg::Array, Arg::Text],
    |_| DataType::Boolean,
    FunctionBody::Kernel(any_item),
)
.infallible();

static CONTAINS: ScalarDefinition = ScalarDefinition::new(
    "contains_all",
    &[Arg::Array; 2],
    |_| DataType::Boolean,
    FunctionBody::Kernel(|call| shares(call, true)),
)
.infallible();
static OVERLAPS: ScalarDefinition = ScalarDefinition::new(
    "overlaps",
    &[Arg::Array; 2],
    |_| DataType::Boolean,
    FunctionBody::Kernel(|call| shares(call, false)),
)
.infallible();

pub(super) static INTERNAL: &[&ScalarDefinition] = &[&ITEM, &ANY_ITEM, &CONTAINS, &OVERLAPS];

fn item_type(call: &ResultTyping<'_>) -> DataType {
    if let DataType::List(item) = &call.types[0] { item.data_type().clone() } else { DataType::Null }
}

fn item(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let lists = call.args[0].as_list::<i32>();
    let places: UInt32Array = call.each(|row| {
        let index = call.integer_or(1, row, 0);
        let is_there = (1..=i64::from(lists.value_length(row))).contains(&index);
        Ok(is_there.then(|| (i64::from(lists.value_offsets()[row]) + index - 1) as u32))
    })?;
    Ok(take(lists.values(), &places, None)?)
}

/// Whether an order between two values satisfies a comparison.
pub(crate) fn satisfies(op: Operator, order: std::cmp::Ordering) -> bool {
    match op {
        Operator::Eq => order.is_eq(),
        Operator::Lt => order.is_lt(),
        Operator::LtEq => order.is_le(),
        Operator::Gt => order.is_gt(),
        Operator::GtEq => order.is_ge(),
        _ => order.is_ne(),
    }
}

fn any_item(call: &CallBatch<'_>) -> Result<ArrayRef> {
    use Operator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
    let (values, lists) = (&call.args[0], call.args[1].as_list::<i32>());
    let name = call.rows().next().map(|row| call.text_or(2, row, ""));
    let op = [Eq, Lt, LtEq, Gt, GtEq].into_iter().find(|op| Some(op.to_string().as_str()) == name).unwrap_or(NotEq);
    let compare = make_comparator(&key_of(values), &key_of(lists.values()), SortOptions::default())?;
    let truths = call.rows().map(|row| {
        let mut truth = lists.is_valid(row).then_some(false);
        for place in (lists.value_offsets()[row]..lists.value_offsets()[row + 1]).filter(|_| lists.is_valid(row)) {
            if values.is_null(row) || lists.values().is_null(place as usize) {
                truth = None;
            } else if satisfies(op, compare(row, place as usize)) {
                return Some(true);
            }
        }
        truth
    });
    Ok(Arc::new(truths.collect::<BooleanArray>()))
}

/// Whether the first array has all of the second's items, or any. NULL equals no item.
fn shares(call: &CallBatch<'_>, needs_all: bool) -> Result<ArrayRef> {
    let [own, other] = [0, 1].map(|place| call.args[place].as_list::<i32>());
    let compare = make_comparator(&key_of(own.values()), &key_of(other.values()), SortOptions::default())?;
    let truths: BooleanArray = call.each(|row| {
        let [places, mut wanted] =
            [own, other].map(|it| it.value_offsets()[row] as usize..it.value_offsets()[row + 1] as usize);
        let is_there =
            |item: usize| other.values().is_valid(item) && places.clone().any(|place| compare(place, item).is_eq());
        Ok(Some(if needs_all { wanted.all(is_there) } else { wanted.any(is_there) }))
    })?;
    Ok(Arc::new(truths))
}

fn unfit(value: &Typed, what: &str) -> SqlError {
    SqlState::DatatypeMismatch.error(format!("a value of the type {} has no {what}", type_name(&value.data_type)))
}

impl Typer {
    /// Binds the operator `@>`.
    pub(crate) fn contains_all(&self, array: Typed, items: Typed) -> Result<Typed> {
        self.call(&CONTAINS, &[array, items])
    }

    /// Binds the operator `&&`.
    pub(crate) fn overlaps(&self, array: Typed, other: Typed) -> Result<Typed> {
        self.call(&OVERLAPS, &[array, other])
    }

    pub(crate) fn subscript(&self, value: Typed, index: Typed) -> Result<Typed> {
        let found = match &value.data_type {
            DataType::List(_) if index.data_type.is_numeric() => {
                self.try_call(&ITEM, &[value.clone(), self.cast(index, &DataType::Int64)?])?
            }
            DataType::List(_) => self.try_call(&ITEM, &[value.clone(), index])?,
            DataType::Struct(_) if let Some(name) = index.text() => return self.field(value, name),
            DataType::Map(entry, _) if let DataType::Struct(parts) = entry.data_type() => {
                let values =
                    self.try_library("map_extract", &[value.clone(), self.cast(index, parts[0].data_type())?])?;
                values.map(|values| self.call(&ITEM, &[values, Typed::literal(1_i64)])).transpose()?
            }
            _ => None,
        };
        found.ok_or_else(|| unfit(&value, "such subscript"))
    }

    /// Binds `array[from:to]`. Bounds beyond the array are clamped to its ends.
    pub(crate) fn slice(&self, array: Typed, from: Option<Typed>, to: Option<Typed>) -> Result<Typed> {
        let at_least = |bound: Option<Typed>, least: i64, default: i64| match bound {
            Some(bound) => {
                let bound = self.cast(bound, &DataType::Int64)?;
                self.under(Dialect::Flink).function("greatest", &[bound, Typed::literal(least)])
            }
            None => Ok(Typed::literal(default)),
        };
        let args = [array.clone(), at_least(from, 1, 1)?, at_least(to, 0, i32::MAX.into())?];
        self.try_library("array_slice", &args)?.ok_or_else(|| unfit(&array, "slices"))
    }

    pub(crate) fn field(&self, row: Typed, name: &str) -> Result<Typed> {
        let DataType::Struct(fields) = &row.data_type else { return Err(unfit(&row, &format!("field \"{name}\""))) };
        let (_, field) = fields.find(name).ok_or_else(|| {
            let error = SqlState::UndefinedColumn.error(format!("field \"{name}\" does not exist"));
            error.suggesting(name, fields.iter().map(|it| it.name().as_str()))
        })?;
        Ok(Typed::new(
            datafusion::functions::core::expr_fn::get_field(row.expr.clone(), name),
            field.data_type().clone(),
        ))
    }
}
