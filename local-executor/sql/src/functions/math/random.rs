//! Random numbers. Those with a seed are Java's. The others come from DataFusion's `random`.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, PoisonError};

use datafusion::arrow::array::{ArrayRef, Float64Array, Int32Array};
use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};
use hopgate_exec::function::{Arg, CallBatch, FunctionBody, ScalarDefinition};
use hopgate_types::time::Zone;
use hopgate_types::{Result, SqlState};

use crate::functions::entry::Overload::{Composed, Library};
use crate::functions::entry::{FunctionEntry, Meaning};
use crate::plan::{Typed, Typer};

pub(super) static CATALOG: &[FunctionEntry] = &[
    FunctionEntry::new(&["random"], Meaning::Postgres(&[Library("random")]), "`()` a random DOUBLE from 0 to below 1"),
    FunctionEntry::new(
        &["rand"],
        Meaning::Flink(&[
            Library("random"),
            Composed(|typer, args| if args.len() == 1 { seeded(typer, args) } else { Ok(None) }),
        ]),
        "`([seed])` a random DOUBLE from 0 to below 1",
    ),
    FunctionEntry::new(
        &["rand_integer"],
        Meaning::Flink(&[Composed(rand_integer)]),
        "`([seed, ]bound)` a random INT from 0 to below the bound",
    ),
];

pub(super) static SCALE_RANDOM: ScalarDefinition = ScalarDefinition::new(
    "scale_random",
    &[Arg::Double, Arg::Integer],
    |_| DataType::Int32,
    FunctionBody::Kernel(scale_random),
);

/// Takes a random number, which only marks the call as volatile, then a seed and perhaps a bound. It is lowered for
/// each run of a statement, so that each begins the sequence anew.
pub(super) static SEEDED: ScalarDefinition = ScalarDefinition::new(
    "seeded_random",
    &[Arg::Double, Arg::Integer, Arg::Integer],
    |it| if it.types.len() == 3 { DataType::Int32 } else { DataType::Float64 },
    FunctionBody::Lowered(|call| {
        let state = hopgate_exec::constant(&call.args[1])?.map(|_| Mutex::default());
        Ok(ScalarUDF::from(JavaRandom { state, signature: Signature::variadic_any(Volatility::Volatile) })
            .call(call.args[1..].to_vec()))
    }),
)
.optional(1);

/// Java's linear congruential generator.
#[derive(Debug)]
struct JavaRandom {
    /// The state after the last row. A seed that is no constant has none, and starts the generator anew in each row.
    state: Option<Mutex<Option<u64>>>,
    signature: Signature,
}

impl PartialEq for JavaRandom {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for JavaRandom {}

impl Hash for JavaRandom {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self, state)
    }
}

impl JavaRandom {
    /// Gives `draw` the function that returns so many random bits.
    fn with<T>(&self, seed: i64, draw: impl FnOnce(&mut dyn FnMut(u32) -> u64) -> T) -> T {
        const MULTIPLIER: u64 = 0x5_DEEC_E66D;
        let (mut shared, mut own) =
            (self.state.as_ref().map(|it| it.lock().unwrap_or_else(PoisonError::into_inner)), None);
        let state = shared.as_deref_mut().unwrap_or(&mut own).get_or_insert(seed.cast_unsigned() ^ MULTIPLIER);
        draw(&mut |bits| {
            *state = state.wrapping_mul(MULTIPLIER).wrapping_add(11) & ((1 << 48) - 1);
            *state >> (48 - bits)
        })
    }
}

impl ScalarUDFImpl for JavaRandom {
    fn name(&self) -> &str {
        "java_random"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(if types.len() == 2 { DataType::Int32 } else { DataType::Float64 })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        let args = call.args.iter().map(|it| it.to_array(call.number_rows)).collect::<Result<Vec<_>, _>>()?;
        let call = CallBatch { args: &args, zone: &Zone::default(), returns: call.return_type() };
        if args.len() == 1 {
            let fraction =
                |next: &mut dyn FnMut(u32) -> u64| ((next(26) << 27) + next(27)) as f64 / (1_u64 << 53) as f64;
            return Ok(ColumnarValue::Array(Arc::new(
                call.each::<_, Float64Array>(|row| Ok(Some(self.with(call.integer_or(0, row, 0), fraction))))?,
            )));
        }
        let integers: Int32Array = call.each(|row| {
            let bound = bound_of(&call, row)? as u64;
            Ok(Some(self.with(call.integer_or(0, row, 0), |next| {
                loop {
                    let bits = next(31);
                    // The last, incomplete run of remainders would favour the small ones.
                    if bound.is_power_of_two() {
                        break (bound * bits) >> 31;
                    } else if bits - bits % bound + bound <= 1 << 31 {
                        break bits % bound;
                    }
                }
            }) as i32))
        })?;
        Ok(ColumnarValue::Array(Arc::new(integers)))
    }
}

fn seeded(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    let marked: Vec<_> = typer.try_library("random", &[])?.into_iter().chain(args.iter().cloned()).collect();
    typer.try_call(&SEEDED, &marked)
}

fn bound_of(call: &CallBatch<'_>, row: usize) -> Result<i32> {
    let bound = i32::try_from(call.integer_or(1, row, 0)).ok().filter(|it| *it > 0);
    bound.ok_or_else(|| SqlState::InvalidParameterValue.error("the bound of RAND_INTEGER must be an INT above zero"))
}

fn rand_integer(typer: &Typer, args: &[Typed]) -> Result<Option<Typed>> {
    if args.len() == 2 {
        return seeded(typer, args);
    }
    let ([bound], Some(fraction)) = (args, typer.try_library("random", &[])?) else { return Ok(None) };
    typer.try_call(&SCALE_RANDOM, &[fraction, bound.clone()])
}

fn scale_random(call: &CallBatch<'_>) -> Result<ArrayRef> {
    let integers: Int32Array =
        call.each(|row| Ok(Some((call.double_or(0, row, 0.0) * f64::from(bound_of(call, row)?)) as i32)))?;
    Ok(Arc::new(integers))
}
