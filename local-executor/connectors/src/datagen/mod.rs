//! The `datagen` connector. Apart from times, a row depends only on its number, so a restart generates it again.

use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, StringArray, TimestampMillisecondArray,
};
use datafusion::arrow::compute::nullif;
use datafusion::arrow::datatypes::{DataType, Field, SchemaRef};
use datafusion::logical_expr::Expr;
use hopgate_exec::BATCH_ROWS;
use hopgate_formats::{OptionReader, batch, invalid};
use hopgate_types::time::{MILLISECOND, Zone, now};
use hopgate_types::{Result, SqlError, convert_array, type_name};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::columns::{ColumnOrigin, ExternalColumns};
use crate::connector::{Capabilities, Connector};
use crate::splits::{SplitReader, lazily};
use crate::{Chunk, Morsels, Split};

struct Datagen {
    columns: Vec<GeneratedColumn>,
    rows: i64,
}

struct GeneratedColumn {
    field: Field,
    pub values: Generator,
    null_rate: f64,
}

enum Generator {
    /// The first and last value. `Integer` and `Fraction` likewise hold their bounds.
    Sequence(i64, i64),
    Integer(i64, i64),
    Fraction(f64, f64),
    Text(usize),
    /// A time up to this many milliseconds ago.
    Recent(u64),
}

pub(crate) fn connect(
    options: &OptionReader<'_>,
    columns: &ExternalColumns,
) -> Result<(Arc<dyn Connector>, Capabilities)> {
    columns.check(false, &[])?;
    let columns = columns
        .with(&ColumnOrigin::Record)
        .iter()
        .map(|field| GeneratedColumn::new(field, options))
        .collect::<Result<Vec<_>>>()?;
    let lengths = columns.iter().filter_map(|column| match column.values {
        Generator::Sequence(first, last) => Some(last.saturating_sub(first).saturating_add(1)),
        _ => None,
    });
    let rows = lengths.chain(options.number::<i64>("number-of-rows")?).min();
    let capabilities = Capabilities {
        is_log: true,
        is_endless: rows.is_none(),
        lacks_end: rows.is_none(),
        rate: Some(options.number::<std::num::NonZeroU64>("rows-per-second")?.map_or(10_000, u64::from)),
        unprojectable: Some(SqlError::unsupported("a projection on a datagen table")),
        ..Capabilities::default()
    };
    Ok((Arc::new(Datagen { columns, rows: rows.unwrap_or(i64::MAX).max(0) }), capabilities))
}

impl GeneratedColumn {
    fn new(field: &Field, options: &OptionReader<'_>) -> Result<Self> {
        let key = |option: &str| format!("fields.{}.{option}", field.name());
        let integer = |option, default| options.number(&key(option)).map(|it| it.unwrap_or(default));
        let fraction = |option, default: f64| {
            let parse = |text: &str| text.trim().parse().ok().filter(|it: &f64| it.is_finite());
            options
                .get(&key(option))
                .map_or(Some(default), parse)
                .ok_or_else(|| invalid(format!("the option \"{}\" must be a number", key(option))))
        };
        let values = match field.data_type() {
            _ if options.choice(&key("kind"), &[("random", false), ("sequence", true)])? == Some(true) => {
                options.required(&key("start")).and(options.required(&key("end")))?;
                Generator::Sequence(integer("start", 0)?, integer("end", 0)?)
            }
            DataType::Boolean => Generator::Integer(0, 1),
            DataType::Utf8 => match integer("length", 100)? {
                length @ 0..=8192 => Generator::Text(length as usize),
                _ => return Err(invalid(format!("the option \"{}\" must be from 0 to 8192", key("length")))),
            },
            DataType::Timestamp(..) | DataType::Date32 | DataType::Time64(_) => Generator::Recent(
                options.duration(&key("max-past"))?.map_or(0, |it| it.as_millis().min(1 << 40) as u64),
            ),
            DataType::Decimal128(digits, scale) => {
                let most = 10_f64.powi((i32::from(*digits) - i32::from(*scale)).min(15)) - 1.0;
                Generator::Fraction(fraction("min", 0.0)?, fraction("max", most)?)
            }
            DataType::Float32 | DataType::Float64 => {
                Generator::Fraction(fraction("min", 0.0)?, fraction("max", f32::MAX.into())?)
            }
            number if number.is_integer() => {
                let most = i64::MAX >> (64 - 8 * number.primitive_width().unwrap_or(8));
                Generator::Integer(integer("min", -most - 1)?, integer("max", most)?)
            }
            other => return Err(SqlError::unsupported(format!("generating a {}", type_name(other)))),
        };
        if matches!(values, Generator::Sequence(a, b) | Generator::Integer(a, b) if a > b)
            || matches!(values, Generator::Fraction(a, b) if a > b)
        {
            return Err(invalid(format!("the range of \"{}\" ends before it begins", field.name())));
        }
        Ok(Self { field: field.clone(), values, null_rate: fraction("null-rate", 0.0)? })
    }

    fn generate(&self, rows: std::ops::Range<i64>) -> Result<(String, ArrayRef)> {
        let (seed, now) = (xxh3_64(self.field.name().as_bytes()), (now() / MILLISECOND) as i64);
        let random = |row: i64, draw: usize| xxh3_64_with_seed(&row.to_le_bytes(), seed.wrapping_add(draw as u64));
        let below = |row, count: u128| ((u128::from(random(row, 1)) * count) >> 64) as u64;
        let share = |row, draw| random(row, draw) as f64 / (u64::MAX as f64 * (1.0 + f64::EPSILON));
        let nulls: BooleanArray = rows.clone().map(|row| Some(share(row, 0) < self.null_rate)).collect();
        let values: ArrayRef = match self.values {
            Generator::Sequence(first, _) => Arc::new(Int64Array::from_iter_values(rows.map(|row| first + row))),
            Generator::Integer(least, most) => {
                let count = u128::from(most.abs_diff(least)) + 1;
                Arc::new(Int64Array::from_iter_values(rows.map(|row| least.wrapping_add_unsigned(below(row, count)))))
            }
            Generator::Fraction(least, most) => {
                Arc::new(Float64Array::from_iter_values(rows.map(|row| least + share(row, 1) * (most - least))))
            }
            Generator::Text(length) => Arc::new(StringArray::from_iter_values(rows.map(|row| {
                (1..=length.div_ceil(16)).map(|draw| format!("{:016x}", random(row, draw))).collect::<String>()
                    [..length]
                    .to_owned()
            }))),
            Generator::Recent(past) => {
                let times = rows.map(|row| now - below(row, u128::from(past) + 1) as i64);
                Arc::new(TimestampMillisecondArray::from_iter_values(times))
            }
        };
        Ok((
            self.field.name().clone(),
            convert_array(&nullif(&values, &nulls)?, self.field.data_type(), &Zone::default())?,
        ))
    }
}

impl Connector for Datagen {
    fn probe(self: Arc<Self>) -> Result<(Vec<Split>, Arc<dyn SplitReader>)> {
        Ok((vec![Split { offsets: 0..self.rows, ..Split::whole("datagen".into(), "".into(), 1) }], self))
    }
}

impl SplitReader for Datagen {
    fn read(self: Arc<Self>, splits: Vec<Split>, schema: SchemaRef, _: &[Expr]) -> Result<Morsels> {
        let ranges = splits.into_iter().flat_map(|Split { key, offsets, .. }| {
            let end = offsets.end;
            offsets
                .step_by(BATCH_ROWS)
                .map(move |start| (key.clone(), start..end.min(start.saturating_add(BATCH_ROWS as i64))))
        });
        Ok(Box::new(ranges.map(move |(key, offsets)| {
            let (table, schema) = (self.clone(), schema.clone());
            lazily(move || {
                let wanted = table.columns.iter().filter(|column| schema.index_of(column.field.name()).is_ok());
                let columns = wanted.map(|column| column.generate(offsets.clone())).collect::<Result<Vec<_>>>()?;
                let batch = batch(columns, (offsets.end - offsets.start) as usize)?;
                Ok(std::iter::once(Ok(Chunk::of(batch, key, offsets))))
            })
        })))
    }
}
