//! Refuses calls such as `range(1000000000000)`, whose result is built in one piece and would not fit in memory.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Float64Array};
use datafusion::arrow::compute::cast;
use datafusion::arrow::compute::kernels::length::length;
use datafusion::arrow::datatypes::{DataType, FieldRef, IntervalMonthDayNanoType};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};
use hopgate_exec::{broadcast_bytes, bytes_in, make_room, reserve};
use hopgate_types::time::{DAY, tick};

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Capped(Arc<ScalarUDF>);

impl Capped {
    /// Wraps the function in the size check, if its arguments determine how large its result is.
    pub(crate) fn around(function: Arc<ScalarUDF>) -> Arc<ScalarUDF> {
        match function.name() {
            "range" | "generate_series" | "repeat" | "lpad" | "rpad" | "array_repeat" | "array_resize" | "replace"
            | "make_array" | "array_concat" | "array_to_string" | "array_replace_all" | "array_replace_n" => {
                Arc::new(Self(function).into())
            }
            _ => function,
        }
    }

    fn bytes(&self, args: &[ArrayRef]) -> Result<f64> {
        let sum = |each: &dyn Fn(usize) -> f64| -> f64 {
            let given = (0..args[0].len()).filter(|row| args.iter().take(2).all(|arg| arg.is_valid(*row)));
            given.map(each).filter(|bytes| bytes.is_finite() && *bytes > 0.0).sum()
        };
        let number = |index: usize| args.get(index).map(numbers).transpose();
        Ok(match (self.name(), args) {
            ("range" | "generate_series", [_, ..]) => {
                let (first, second, step) = (numbers(&args[0])?, number(1)?, number(2)?);
                let span = |row| second.as_ref().map_or(first.value(row), |stop| stop.value(row) - first.value(row));
                sum(&|row| 8.0 * span(row) / step.as_ref().map_or(1.0, |step| step.value(row)))
            }
            ("repeat", [text, count]) => {
                let (lengths, counts) = (numbers(&length(text)?)?, numbers(count)?);
                sum(&|row| lengths.value(row) * counts.value(row))
            }
            ("make_array" | "array_concat", _) => args.iter().map(|arg| bytes_in(arg)).sum::<usize>() as f64,
            ("replace", [texts, olds, news]) => {
                let [texts, olds, news] = [texts, olds, news].map(|it| cast(it, &DataType::Utf8));
                let (texts, olds, news) = (texts?, olds?, news?);
                let [texts, olds, news] = [&texts, &olds, &news].map(|it| it.as_string::<i32>());
                sum(&|row| {
                    let (text, old) = (texts.value(row), olds.value(row));
                    let growth = news.value(row).len().saturating_sub(old.len());
                    (text.len() + if growth > 8 { growth * text.matches(old).count() } else { growth * text.len() })
                        as f64
                })
            }
            (name @ ("array_to_string" | "array_replace_all" | "array_replace_n"), [array, more @ ..]) => {
                let items = array.as_list_opt::<i32>().map_or(0, |it| it.values().len());
                let added =
                    more.iter().skip(usize::from(name != "array_to_string")).map(|it| bytes_in(it) / it.len().max(1));
                bytes_in(array) as f64 + items as f64 * added.sum::<usize>() as f64
            }
            (name, [value, count, filler @ ..]) => {
                let item = filler.first().unwrap_or(value);
                let each = item.to_data().get_slice_memory_size()? as f64 / item.len().max(1) as f64;
                let (each, counts) = (if name.ends_with("pad") { 1.0 } else { each.max(8.0) }, numbers(count)?);
                sum(&|row| each * counts.value(row))
            }
            _ => 0.0,
        })
    }
}

/// The values as doubles. Times and intervals count in nanoseconds.
fn numbers(array: &ArrayRef) -> Result<Float64Array> {
    let unit = match array.data_type() {
        DataType::Interval(_) if let Some(intervals) = array.as_primitive_opt::<IntervalMonthDayNanoType>() => {
            let days = |months: i32, days: i32| f64::from(months) * 28.0 + f64::from(days);
            return Ok(intervals.unary(|it| days(it.months, it.days) * DAY as f64 + it.nanoseconds as f64));
        }
        DataType::Timestamp(unit, _) => tick(*unit),
        DataType::Date32 => DAY,
        _ => 1,
    };
    let whole = cast(array, &DataType::Int64)?;
    Ok(whole.as_primitive::<datafusion::arrow::datatypes::Int64Type>().unary(|it| it as f64 * unit as f64))
}

impl ScalarUDFImpl for Capped {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn aliases(&self) -> &[String] {
        self.0.aliases()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        self.0.coerce_types(types)
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.0.return_type(types)
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        self.0.return_field_from_args(args)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        make_room(broadcast_bytes(&call.args))?;
        let (bytes, is_constant) = (
            self.bytes(&ColumnarValue::values_to_arrays(&call.args)?)? as usize,
            call.args.iter().all(|arg| matches!(arg, ColumnarValue::Scalar(_))),
        );
        // A constant is copied several times while it is planned.
        reserve(bytes).and_then(|()| make_room(if is_constant { 4 * bytes } else { 0 }))?;
        self.0.invoke_with_args(call)
    }
}
