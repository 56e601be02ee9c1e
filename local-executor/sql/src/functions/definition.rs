//! How a function is declared: its names, what it takes and returns, and how it is computed.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array, StringArray};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, IntervalUnit, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility,
};

use crate::time::{Nanos, Zone, raw_values, tick};
use crate::types::type_name;
use crate::{Result, SqlError, SqlState};

/// What an argument may be, and what it is turned into.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Arg {
    Text,
    Integer,
    /// A timestamp. Dates and text are turned into one.
    Time,
    Interval,
    Any,
}

#[derive(Debug)]
pub(super) enum Body {
    /// Computed row by row.
    Kernel(fn(&Call<'_>) -> Result<ArrayRef>),
    /// The same, and the result depends on the connection's zone.
    ZonedKernel(fn(&Call<'_>) -> Result<ArrayRef>),
    /// Replaced by simpler functions when the query is planned.
    Lowered(fn(&Lowering<'_>) -> Result<Expr>),
    /// The same, and the result depends on when and by whom the statement is run.
    Ambient(fn(&Lowering<'_>) -> Result<Expr>),
}

#[derive(Debug)]
pub(super) struct Definition {
    pub(super) names: &'static [&'static str],
    pub(super) takes: &'static [Arg],
    /// How many arguments must be given.
    pub(super) required: usize,
    pub(super) returns: fn(&Typing<'_>) -> DataType,
    pub(super) body: Body,
}

/// What a result's type may depend on.
pub(super) struct Typing<'a> {
    pub(super) types: &'a [DataType],
    pub(super) literals: &'a [Option<&'a ScalarValue>],
    pub(super) zone: &'a Zone,
}

impl Typing<'_> {
    pub(super) fn text(&self, index: usize) -> Option<&str> {
        self.literals.get(index).copied()??.try_as_str()?
    }

    pub(super) fn instant(&self, unit: TimeUnit) -> DataType {
        DataType::Timestamp(unit, Some(self.zone.name().clone()))
    }
}

/// A batch of calls.
pub(super) struct Call<'a> {
    pub(super) args: &'a [ArrayRef],
    pub(super) zone: &'a Zone,
    pub(super) returns: &'a DataType,
}

impl Call<'_> {
    pub(super) fn rows(&self) -> std::ops::Range<usize> {
        0..self.args[0].len()
    }

    pub(super) fn text(&self, index: usize) -> Option<&StringArray> {
        self.args.get(index)?.as_string_opt()
    }

    pub(super) fn text_or<'a>(&'a self, index: usize, row: usize, default: &'a str) -> &'a str {
        self.text(index).map_or(default, |array| array.value(row))
    }

    pub(super) fn integer_or(&self, index: usize, row: usize, default: i64) -> i64 {
        let array: Option<&Int64Array> = self.args.get(index).and_then(|arg| arg.as_primitive_opt());
        array.map_or(default, |array| array.value(row))
    }

    /// Reads a `Time` argument on the connection's wall clock.
    pub(super) fn wall_times(&self, index: usize) -> Result<impl Fn(usize) -> Result<Nanos>> {
        let (values, unit) = raw_values(&self.args[index])?;
        let is_instant = matches!(self.args[index].data_type(), DataType::Timestamp(_, Some(_)));
        Ok(move |row| {
            let time = Nanos::from(values.value(row)) * tick(unit);
            if is_instant { self.zone.to_local(time) } else { Ok(time) }
        })
    }

    /// Computes each row that has no NULL argument.
    pub(super) fn each<T, A: FromIterator<Option<T>>>(
        &self,
        mut row: impl FnMut(usize) -> Result<Option<T>>,
    ) -> Result<A> {
        let nulls: Vec<_> = self.args.iter().filter_map(|arg| arg.nulls()).collect();
        self.rows().map(|index| if nulls.iter().any(|it| it.is_null(index)) { Ok(None) } else { row(index) }).collect()
    }
}

/// One call, about to be replaced.
pub(crate) struct Lowering<'a> {
    pub(crate) name: &'a str,
    pub(crate) args: &'a [Expr],
    pub(crate) types: &'a [DataType],
    pub(crate) returns: &'a DataType,
    pub(crate) settings: &'a crate::Settings,
    /// The time of the statement, as a TIMESTAMP_LTZ(3).
    pub(crate) now: &'a Expr,
}

impl Lowering<'_> {
    pub(super) fn constant(&self, index: usize) -> Result<ScalarValue> {
        super::constant(&self.args[index])?.filter(|value| !value.is_null()).ok_or_else(|| {
            let message = format!("argument {} of {} must be a constant that is not NULL", index + 1, self.name);
            SqlState::InvalidParameterValue.error(message)
        })
    }

    pub(super) fn text(&self, index: usize) -> Result<String> {
        Ok(self.constant(index)?.to_string())
    }
}

/// A [`Definition`] as DataFusion calls it.
#[derive(Debug)]
pub(crate) struct Function {
    definition: &'static Definition,
    pub(crate) zone: Zone,
    signature: Signature,
}

impl Function {
    pub(super) fn new(definition: &'static Definition, zone: &Zone) -> Self {
        let volatility = match definition.body {
            Body::Ambient(_) => Volatility::Stable,
            _ => Volatility::Immutable,
        };
        let signature = match definition.takes {
            [] => Signature::nullary(volatility),
            _ => Signature::user_defined(volatility),
        };
        Self { definition, zone: zone.clone(), signature }
    }

    pub(super) fn follows_zone(&self) -> bool {
        matches!(self.definition.body, Body::ZonedKernel(_))
    }

    pub(crate) fn lowering(&self) -> Option<fn(&Lowering<'_>) -> Result<Expr>> {
        match self.definition.body {
            Body::Lowered(lower) | Body::Ambient(lower) => Some(lower),
            Body::Kernel(_) | Body::ZonedKernel(_) => None,
        }
    }

    fn identity(&self) -> (&str, Option<&Zone>) {
        (self.name(), self.follows_zone().then_some(&self.zone))
    }

    fn coerce(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        let Definition { takes, required, .. } = self.definition;
        let coerced = types.iter().zip(*takes).map(|(given, arg)| coerce(given, *arg));
        let fits = (*required..=takes.len()).contains(&types.len());
        coerced.collect::<Option<_>>().filter(|_| fits).ok_or_else(|| {
            let given: Vec<_> = types.iter().map(type_name).collect();
            let optional = |index| if index < *required { "" } else { "optional " };
            let takes =
                takes.iter().enumerate().map(|(index, arg)| format!("{}{arg:?}", optional(index)).to_lowercase());
            SqlState::UndefinedFunction
                .error(format!("function {}({}) does not exist", self.name(), given.join(", ")))
                .with_hint(format!("It takes ({}).", takes.collect::<Vec<_>>().join(", ")))
        })
    }
}

fn coerce(given: &DataType, arg: Arg) -> Option<DataType> {
    let open = given.is_null() || given.is_string();
    match (arg, given) {
        (Arg::Text | Arg::Any, _) if open => Some(DataType::Utf8),
        (Arg::Any, _) | (Arg::Time, DataType::Timestamp(..)) => Some(given.clone()),
        (Arg::Integer, _) if open || given.is_integer() => Some(DataType::Int64),
        (Arg::Time, DataType::Date32) => Some(DataType::Timestamp(TimeUnit::Second, None)),
        (Arg::Time, _) if open => Some(DataType::Timestamp(TimeUnit::Microsecond, None)),
        (Arg::Interval, _) if open || matches!(given, DataType::Interval(_)) => {
            Some(DataType::Interval(IntervalUnit::MonthDayNano))
        }
        _ => None,
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        self.definition.names[0]
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> datafusion::error::Result<Vec<DataType>> {
        // DataFusion would flatten an error here into text. `return_field_from_args` raises it.
        Ok(self.coerce(types).unwrap_or_else(|_| types.to_vec()))
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Err(SqlError::internal("a return type was asked for without its arguments").into())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs<'_>) -> datafusion::error::Result<FieldRef> {
        let given: Vec<_> = args.arg_fields.iter().map(|field| field.data_type().clone()).collect();
        let typing = Typing { types: &self.coerce(&given)?, literals: args.scalar_arguments, zone: &self.zone };
        Ok(Arc::new(Field::new(self.name(), (self.definition.returns)(&typing), true)))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        let (Body::Kernel(kernel) | Body::ZonedKernel(kernel)) = self.definition.body else {
            return Err(SqlError::unsupported(format!("{} in this place", self.name())).into());
        };
        super::on_arrays(&call.args, |args| {
            kernel(&Call { args, zone: &self.zone, returns: call.return_field.data_type() })
        })
    }
}
