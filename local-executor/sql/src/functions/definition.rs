//! How one of our own scalar functions is declared: what it takes and returns, and how it is computed.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array, StringArray};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use crate::time::{Nanos, Zone, raw_values, tick};
use crate::{Result, SqlError, SqlState};

/// What an argument may be. The binder casts it, so a kernel sees only the Arrow type that is named here.
/// NULL, a text literal and a parameter fit every kind.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Arg {
    /// `Utf8`.
    Text,
    /// Any integer, as `Int64`.
    Integer,
    /// Any number, as `Float64`.
    Double,
    /// Any number, in its own type.
    Number,
    Boolean,
    /// `Binary`. Text is taken as its UTF-8.
    Bytes,
    /// A timestamp of any precision, with or without a zone. Dates and text are cast to one.
    Time,
    /// `Interval(MonthDayNano)`.
    Interval,
    /// A `List`. All of a call's `Array` and `Item` arguments are given one type of item.
    Array,
    Item,
    Map,
    /// Anything, in its own type.
    Any,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Body {
    /// Computed row by row.
    Kernel(fn(&Call<'_>) -> Result<ArrayRef>),
    /// The same, and the result depends on the connection's zone.
    ZonedKernel(fn(&Call<'_>) -> Result<ArrayRef>),
    /// Replaced by simpler functions once the parameters that are constant have their values.
    Lowered(fn(&Lowering<'_>) -> Result<Expr>),
    /// The same, and the result depends on when and by whom the statement is run.
    Ambient(fn(&Lowering<'_>) -> Result<Expr>),
}

#[derive(Debug)]
pub(crate) struct Definition {
    /// No two definitions share one. Plans show it, and the catalog gives it the names that users write.
    pub(crate) name: &'static str,
    pub(crate) takes: &'static [Arg],
    /// How many arguments must be given.
    pub(crate) required: usize,
    /// The last argument may be repeated.
    pub(crate) is_variadic: bool,
    pub(crate) returns: fn(&Typing<'_>) -> DataType,
    pub(crate) body: Body,
    /// Some value of a row makes it fail, so that it must not be computed for rows which are guarded against it.
    pub(crate) can_fail: bool,
    /// Raise it with each change to a result or its type. Projections that stored another are computed again.
    /// 1 is the meaning that format 1 had.
    pub(crate) revision: u32,
}

impl Definition {
    pub(crate) const fn new(
        name: &'static str,
        takes: &'static [Arg],
        returns: fn(&Typing<'_>) -> DataType,
        body: Body,
    ) -> Self {
        Self { name, takes, required: takes.len(), is_variadic: false, returns, body, can_fail: true, revision: 2 }
    }

    /// The last `count` arguments may be left out.
    pub(crate) const fn optional(self, count: usize) -> Self {
        Self { required: self.takes.len() - count, ..self }
    }

    pub(crate) const fn variadic(self) -> Self {
        Self { is_variadic: true, ..self }
    }

    pub(crate) const fn infallible(self) -> Self {
        Self { can_fail: false, ..self }
    }

    pub(crate) const fn revision(self, revision: u32) -> Self {
        Self { revision, ..self }
    }

    /// A call with arguments that already have the types it takes.
    pub(crate) fn call(&'static self, zone: &Zone, args: Vec<Expr>) -> Expr {
        ScalarUDF::from(Function::new(self, zone)).call(args)
    }
}

/// What a result's type may depend on.
pub(crate) struct Typing<'a> {
    pub(crate) types: &'a [DataType],
    pub(crate) literals: &'a [Option<&'a ScalarValue>],
    pub(crate) zone: &'a Zone,
}

impl Typing<'_> {
    pub(crate) fn text(&self, index: usize) -> Option<&str> {
        self.literals.get(index).copied()??.try_as_str()?
    }

    pub(crate) fn integer(&self, index: usize) -> Option<i64> {
        if let ScalarValue::Int64(value) = self.literals.get(index).copied()?? { *value } else { None }
    }

    pub(crate) fn instant(&self, unit: TimeUnit) -> DataType {
        DataType::Timestamp(unit, Some(self.zone.name().clone()))
    }
}

/// A batch of calls. All arguments have the same length.
pub(crate) struct Call<'a> {
    pub(crate) args: &'a [ArrayRef],
    pub(crate) zone: &'a Zone,
    pub(crate) returns: &'a DataType,
}

impl Call<'_> {
    pub(crate) fn rows(&self) -> std::ops::Range<usize> {
        0..self.args[0].len()
    }

    pub(crate) fn text(&self, index: usize) -> Option<&StringArray> {
        self.args.get(index)?.as_string_opt()
    }

    pub(crate) fn text_or<'a>(&'a self, index: usize, row: usize, default: &'a str) -> &'a str {
        self.text(index).map_or(default, |array| array.value(row))
    }

    pub(crate) fn integer_or(&self, index: usize, row: usize, default: i64) -> i64 {
        let array: Option<&Int64Array> = self.args.get(index).and_then(|arg| arg.as_primitive_opt());
        array.map_or(default, |array| array.value(row))
    }

    pub(crate) fn double_or(&self, index: usize, row: usize, default: f64) -> f64 {
        let array: Option<&Float64Array> = self.args.get(index).and_then(|arg| arg.as_primitive_opt());
        array.map_or(default, |array| array.value(row))
    }

    /// Reads a `Time` argument on the connection's wall clock.
    pub(crate) fn wall_times(&self, index: usize) -> Result<impl Fn(usize) -> Result<Nanos>> {
        let (values, unit) = raw_values(&self.args[index])?;
        let is_instant = matches!(self.args[index].data_type(), DataType::Timestamp(_, Some(_)));
        Ok(move |row| {
            let time = Nanos::from(values.value(row)) * tick(unit);
            if is_instant { self.zone.to_local(time) } else { Ok(time) }
        })
    }

    /// Computes each row that has no NULL argument.
    pub(crate) fn each<T, A: FromIterator<Option<T>>>(
        &self,
        mut row: impl FnMut(usize) -> Result<Option<T>>,
    ) -> Result<A> {
        let nulls: Vec<_> = self.args.iter().filter_map(|arg| arg.logical_nulls()).collect();
        self.rows().map(|index| if nulls.iter().any(|it| it.is_null(index)) { Ok(None) } else { row(index) }).collect()
    }
}

/// The last thing that was compiled from text. A pattern is nearly always the same in every row.
pub(crate) struct LastCompiled<'a, T>(Option<(&'a str, T)>);

impl<T> Default for LastCompiled<'_, T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<'a, T> LastCompiled<'a, T> {
    pub(crate) fn get(&mut self, text: &'a str, compile: impl FnOnce(&str) -> Result<T>) -> Result<&mut T> {
        let entry = match self.0.take() {
            Some(entry) if entry.0 == text => entry,
            _ => (text, compile(text)?),
        };
        Ok(&mut self.0.insert(entry).1)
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
    pub(crate) fn constant(&self, index: usize) -> Result<ScalarValue> {
        super::constant(&self.args[index])?.filter(|value| !value.is_null()).ok_or_else(|| {
            let message = format!("argument {} of {} must be a constant that is not NULL", index + 1, self.name);
            SqlState::InvalidParameterValue.error(message)
        })
    }

    pub(crate) fn text(&self, index: usize) -> Result<String> {
        Ok(self.constant(index)?.to_string())
    }
}

/// A [`Definition`] as DataFusion calls it.
#[derive(Debug)]
pub(crate) struct Function {
    pub(crate) definition: &'static Definition,
    pub(crate) zone: Zone,
    signature: Signature,
}

impl Function {
    pub(crate) fn new(definition: &'static Definition, zone: &Zone) -> Self {
        let volatility = match definition.body {
            Body::Ambient(_) => Volatility::Stable,
            _ => Volatility::Immutable,
        };
        let signature = match definition.takes {
            [] => Signature::nullary(volatility),
            _ => Signature::variadic_any(volatility),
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

const LONGEST_NAME: usize = 4096;

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        self.definition.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    /// DataFusion asks for it at each level of an expression, so it is kept short: the time would grow with the cube of
    /// the depth.
    fn schema_name(&self, args: &[Expr]) -> datafusion::error::Result<String> {
        crate::budget::check_wanted()?;
        let args = args.iter().map(|it| it.schema_name().to_string()).collect::<Vec<_>>().join(",");
        Ok(match args.len() > LONGEST_NAME {
            true => format!("{}(#{:x})", self.name(), BuildHasherDefault::<DefaultHasher>::default().hash_one(args)),
            false => format!("{}({args})", self.name()),
        })
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Err(SqlError::internal("a return type was asked for without its arguments").into())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs<'_>) -> datafusion::error::Result<FieldRef> {
        crate::checkpoint()?;
        let types: Vec<_> = args.arg_fields.iter().map(|field| field.data_type().clone()).collect();
        let typing = Typing { types: &types, literals: args.scalar_arguments, zone: &self.zone };
        Ok(Arc::new(Field::new(self.name(), (self.definition.returns)(&typing), true)))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        let (Body::Kernel(kernel) | Body::ZonedKernel(kernel)) = self.definition.body else {
            return Err(SqlError::unsupported(format!("{} in this place", self.name())).into());
        };
        // DataFusion tries conditions out on a column of no type. After a failure it assumes nothing of them.
        if call.arg_fields.iter().any(|field| field.data_type().is_null()) && crate::rules::is_moving_filters() {
            return Err(SqlError::internal("an argument has no type").into());
        }
        super::on_arrays(&call.args, |args| {
            kernel(&Call { args, zone: &self.zone, returns: call.return_field.data_type() })
        })
    }
}
