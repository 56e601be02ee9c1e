//! How one of our own scalar functions is declared: what it takes and returns, and how it is computed.

use std::cell::Cell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array, StringArray};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use hopgate_types::time::{Nanos, Zone, raw_values, tick};
use hopgate_types::{Result, SqlError, SqlState};

/// What an argument may be. The binder casts it, so a kernel sees only the Arrow type that is named here.
/// NULL, a text literal and a parameter fit every kind.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arg {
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
pub enum FunctionBody {
    /// Computed row by row.
    Kernel(fn(&CallBatch<'_>) -> Result<ArrayRef>),
    /// Like `Kernel`, and the result depends on the connection's time zone.
    ZonedKernel(fn(&CallBatch<'_>) -> Result<ArrayRef>),
    /// Replaced by simpler functions once the parameters that are constant have their values.
    Lowered(fn(&Lowering<'_>) -> Result<Expr>),
    /// Like `Lowered`, and the result depends on when and by whom the statement is run.
    Ambient(fn(&Lowering<'_>) -> Result<Expr>),
}

/// The declaration of one scalar function.
#[derive(Debug)]
pub struct ScalarDefinition {
    /// The unique internal name. Plans show it, and the catalog maps the names that users write to it.
    pub name: &'static str,
    pub takes: &'static [Arg],
    /// How many arguments must be given.
    pub required: usize,
    /// The last argument may be repeated.
    pub is_variadic: bool,
    pub returns: fn(&ResultTyping<'_>) -> DataType,
    pub body: FunctionBody,
    /// Whether some value can make a call fail. If so, it is not evaluated on rows that a condition rules out.
    pub can_fail: bool,
    /// Raise this with each change to the function's result or its type. Projections stored under another revision are
    /// rebuilt. Revision 1 is the function's meaning in stored format 1.
    pub revision: u32,
}

impl ScalarDefinition {
    pub const fn new(
        name: &'static str,
        takes: &'static [Arg],
        returns: fn(&ResultTyping<'_>) -> DataType,
        body: FunctionBody,
    ) -> Self {
        Self { name, takes, required: takes.len(), is_variadic: false, returns, body, can_fail: true, revision: 2 }
    }

    /// The last `count` arguments may be left out.
    pub const fn optional(self, count: usize) -> Self {
        Self { required: self.takes.len() - count, ..self }
    }

    pub const fn variadic(self) -> Self {
        Self { is_variadic: true, ..self }
    }

    pub const fn infallible(self) -> Self {
        Self { can_fail: false, ..self }
    }

    pub const fn revision(self, revision: u32) -> Self {
        Self { revision, ..self }
    }

    /// A call with arguments that already have the types it takes.
    pub fn call(&'static self, zone: &Zone, args: Vec<Expr>) -> Expr {
        ScalarUDF::from(ScalarFunctionImpl::new(self, zone)).call(args)
    }
}

/// What a result's type may depend on.
pub struct ResultTyping<'a> {
    pub types: &'a [DataType],
    pub literals: &'a [Option<&'a ScalarValue>],
    pub zone: &'a Zone,
}

impl ResultTyping<'_> {
    pub fn text(&self, index: usize) -> Option<&str> {
        self.literals.get(index).copied()??.try_as_str()?
    }

    pub fn integer(&self, index: usize) -> Option<i64> {
        if let ScalarValue::Int64(value) = self.literals.get(index).copied()?? { *value } else { None }
    }

    pub fn instant(&self, unit: TimeUnit) -> DataType {
        DataType::Timestamp(unit, Some(self.zone.name().clone()))
    }
}

/// A batch of calls. All arguments have the same length.
pub struct CallBatch<'a> {
    pub args: &'a [ArrayRef],
    pub zone: &'a Zone,
    pub returns: &'a DataType,
}

impl CallBatch<'_> {
    pub fn rows(&self) -> std::ops::Range<usize> {
        0..self.args[0].len()
    }

    pub fn text(&self, index: usize) -> Option<&StringArray> {
        self.args.get(index)?.as_string_opt()
    }

    pub fn text_or<'a>(&'a self, index: usize, row: usize, default: &'a str) -> &'a str {
        self.text(index).map_or(default, |array| array.value(row))
    }

    pub fn integer_or(&self, index: usize, row: usize, default: i64) -> i64 {
        let array: Option<&Int64Array> = self.args.get(index).and_then(|arg| arg.as_primitive_opt());
        array.map_or(default, |array| array.value(row))
    }

    pub fn double_or(&self, index: usize, row: usize, default: f64) -> f64 {
        let array: Option<&Float64Array> = self.args.get(index).and_then(|arg| arg.as_primitive_opt());
        array.map_or(default, |array| array.value(row))
    }

    /// Reads a `Time` argument on the connection's wall clock.
    pub fn wall_times(&self, index: usize) -> Result<impl Fn(usize) -> Result<Nanos>> {
        let (values, unit) = raw_values(&self.args[index])?;
        let is_instant = matches!(self.args[index].data_type(), DataType::Timestamp(_, Some(_)));
        Ok(move |row| {
            let time = Nanos::from(values.value(row)) * tick(unit);
            if is_instant { self.zone.to_local(time) } else { Ok(time) }
        })
    }

    /// Computes each row that has no NULL argument.
    pub fn each<T, A: FromIterator<Option<T>>>(&self, mut row: impl FnMut(usize) -> Result<Option<T>>) -> Result<A> {
        let nulls: Vec<_> = self.args.iter().filter_map(|arg| arg.logical_nulls()).collect();
        self.rows().map(|index| if nulls.iter().any(|it| it.is_null(index)) { Ok(None) } else { row(index) }).collect()
    }
}

/// The last thing that was compiled from text. A pattern is nearly always the same in every row.
pub struct LastCompiled<'a, T>(Option<(&'a str, T)>);

impl<T> Default for LastCompiled<'_, T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<'a, T> LastCompiled<'a, T> {
    pub fn get(&mut self, text: &'a str, compile: impl FnOnce(&str) -> Result<T>) -> Result<&mut T> {
        let entry = match self.0.take() {
            Some(entry) if entry.0 == text => entry,
            _ => (text, compile(text)?),
        };
        Ok(&mut self.0.insert(entry).1)
    }
}

/// What functions such as `current_user` tell of the connection that runs a statement.
pub trait ConnectionFacts {
    fn role(&self) -> &str;
    fn database(&self) -> &str;
    fn current_schema(&self) -> &str;
    fn server_version(&self) -> Result<String>;
    fn setting(&self, key: &str) -> Result<&str>;
}

/// A call that is being lowered (replaced by simpler functions), with the statement's context.
pub struct Lowering<'a> {
    pub name: &'a str,
    pub args: &'a [Expr],
    pub types: &'a [DataType],
    pub returns: &'a DataType,
    pub zone: &'a Zone,
    pub connection: &'a dyn ConnectionFacts,
    /// The time of the statement, as a TIMESTAMP_LTZ(3).
    pub now: &'a Expr,
}

impl Lowering<'_> {
    pub fn constant(&self, index: usize) -> Result<ScalarValue> {
        crate::constant(&self.args[index])?.filter(|value| !value.is_null()).ok_or_else(|| {
            let message = format!("argument {} of {} must be a constant that is not NULL", index + 1, self.name);
            SqlState::InvalidParameterValue.error(message)
        })
    }

    pub fn text(&self, index: usize) -> Result<String> {
        Ok(self.constant(index)?.to_string())
    }
}

/// A [`ScalarDefinition`] as DataFusion calls it.
#[derive(Debug)]
pub struct ScalarFunctionImpl {
    pub definition: &'static ScalarDefinition,
    pub zone: Zone,
    signature: Signature,
}

impl ScalarFunctionImpl {
    pub fn new(definition: &'static ScalarDefinition, zone: &Zone) -> Self {
        let volatility = match definition.body {
            FunctionBody::Ambient(_) => Volatility::Stable,
            _ => Volatility::Immutable,
        };
        let signature = match definition.takes {
            [] => Signature::nullary(volatility),
            _ => Signature::variadic_any(volatility),
        };
        Self { definition, zone: zone.clone(), signature }
    }

    pub fn follows_zone(&self) -> bool {
        matches!(self.definition.body, FunctionBody::ZonedKernel(_))
    }

    pub fn lowering(&self) -> Option<fn(&Lowering<'_>) -> Result<Expr>> {
        match self.definition.body {
            FunctionBody::Lowered(lower) | FunctionBody::Ambient(lower) => Some(lower),
            FunctionBody::Kernel(_) | FunctionBody::ZonedKernel(_) => None,
        }
    }

    fn identity(&self) -> (&str, Option<&Zone>) {
        (self.name(), self.follows_zone().then_some(&self.zone))
    }
}

impl PartialEq for ScalarFunctionImpl {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for ScalarFunctionImpl {}

impl Hash for ScalarFunctionImpl {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

const LONGEST_NAME: usize = 4096;

impl ScalarUDFImpl for ScalarFunctionImpl {
    fn name(&self) -> &str {
        self.definition.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn schema_name(&self, args: &[Expr]) -> datafusion::error::Result<String> {
        bounded_call_name(self.name(), args)
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Err(SqlError::internal("a return type was asked for without its arguments").into())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs<'_>) -> datafusion::error::Result<FieldRef> {
        crate::checkpoint()?;
        let types: Vec<_> = args.arg_fields.iter().map(|field| field.data_type().clone()).collect();
        let typing = ResultTyping { types: &types, literals: args.scalar_arguments, zone: &self.zone };
        Ok(Arc::new(Field::new(self.name(), (self.definition.returns)(&typing), true)))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        let (FunctionBody::Kernel(kernel) | FunctionBody::ZonedKernel(kernel)) = self.definition.body else {
            return Err(SqlError::unsupported(format!("{} in this place", self.name())).into());
        };
        if call.arg_fields.iter().any(|field| field.data_type().is_null()) && REFUSES_UNTYPED.get() {
            return Err(SqlError::internal("an argument has no type").into());
        }
        crate::on_arrays(&call.args, |args| {
            kernel(&CallBatch { args, zone: &self.zone, returns: call.return_field.data_type() })
        })
    }
}

thread_local! {
    static REFUSES_UNTYPED: Cell<bool> = const { Cell::new(false) };
}

/// Runs DataFusion's rule that moves filters. That rule tries a condition out on a column of NULLs with no type,
/// which no kernel expects. While `rule` runs such a call fails, and the rule then assumes nothing of the condition.
pub fn refusing_untyped_arguments<T>(rule: impl FnOnce() -> T) -> T {
    struct ResetRefusal;
    impl Drop for ResetRefusal {
        fn drop(&mut self) {
            REFUSES_UNTYPED.set(false);
        }
    }
    REFUSES_UNTYPED.set(true);
    let _reset = ResetRefusal;
    rule()
}

/// The name of a call, for `schema_name`.
///
/// DataFusion asks for this name at each level of an expression, so a long one is hashed. Otherwise the time would
/// grow with the cube of the depth.
pub fn bounded_call_name(name: &str, args: &[Expr]) -> datafusion::error::Result<String> {
    crate::memory::check_wanted()?;
    let args = args.iter().map(|it| it.schema_name().to_string()).collect::<Vec<_>>().join(",");
    Ok(if args.len() > LONGEST_NAME {
        format!("{name}(#{:x})", BuildHasherDefault::<DefaultHasher>::default().hash_one(args))
    } else {
        format!("{name}({args})")
    })
}
