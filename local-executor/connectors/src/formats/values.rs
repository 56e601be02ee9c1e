//! Builds a column from the texts of its values.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use datafusion::arrow::array::{
    ArrayRef, Date32Array, Float64Array, Int64Array, ListArray, MapArray, NullBufferBuilder, StringBuilder, StructArray,
};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, FieldRef};
use hopgate_types::time::{
    DAY, FOUR_DIGIT_YEARS, MILLISECOND, Nanos, Zone, parse_any_timestamp, parse_timestamp, ticks,
};
use hopgate_types::{Result, SqlError, SqlState, convert_array, from_text, type_name};

use super::Format;
use super::csv::{Csv, has_elements, is_enclosed};
use super::encoder::hexadecimal;
use crate::columns::null_violation;

pub(super) struct Builder {
    pub(super) field: FieldRef,
    pub(super) nulls: NullBufferBuilder,
    pub(super) values: Values,
}

pub(super) enum Values {
    /// Also times, in their own unit, and dates.
    Whole(Vec<i64>),
    Double(Vec<f64>),
    /// Every other scalar, which is read once all are there.
    Text(StringBuilder),
    Row(Vec<Builder>),
    /// How many items each has, and the items.
    List(Vec<usize>, Box<Builder>),
    Map(Vec<usize>, Box<[Builder; 2]>),
}

impl Builder {
    pub(super) fn new(field: &FieldRef, rows: usize) -> Self {
        let values = match field.data_type() {
            DataType::Timestamp(..) | DataType::Date32 => Values::Whole(Vec::with_capacity(rows)),
            whole if whole.is_integer() => Values::Whole(Vec::with_capacity(rows)),
            DataType::Float64 => Values::Double(Vec::with_capacity(rows)),
            DataType::Struct(fields) => Values::Row(fields.iter().map(|field| Self::new(field, rows)).collect()),
            DataType::List(item) => Values::List(Vec::new(), Box::new(Self::new(item, rows))),
            DataType::Map(entry, _) if let DataType::Struct(parts) = entry.data_type() => {
                Values::Map(Vec::new(), Box::new([0, 1].map(|part| Self::new(&parts[part], rows))))
            }
            _ => Values::Text(StringBuilder::with_capacity(rows, rows * 8)),
        };
        Self { field: field.clone(), nulls: NullBufferBuilder::new(rows), values }
    }

    pub(super) fn len(&self) -> usize {
        self.nulls.len()
    }

    pub(super) fn is_string(&self) -> bool {
        *self.field.data_type() == DataType::Utf8
    }

    pub(super) fn named(&self, error: SqlError) -> SqlError {
        error.within(format_args!("column \"{}\"", self.field.name()))
    }

    pub(super) fn invalid(&self, text: &str) -> SqlError {
        invalid(&self.field, text)
    }

    pub(super) fn push_null(&mut self) {
        self.nulls.append_null();
        match &mut self.values {
            Values::Whole(values) => values.push(0),
            Values::Double(values) => values.push(0.0),
            Values::Text(texts) => texts.append_null(),
            Values::Row(fields) => fields.iter_mut().for_each(Self::push_null),
            Values::List(lengths, _) | Values::Map(lengths, _) => lengths.push(0),
        }
    }

    pub(super) fn push(&mut self, text: &str, format: &Format) -> Result<()> {
        let (field, trimmed) = (&self.field, text.trim_ascii());
        match &mut self.values {
            // Format 1 wrote `\x` and hexadecimal digits, which no base64 begins with.
            Values::Text(texts) if *field.data_type() == DataType::Binary && !trimmed.starts_with("\\x") => {
                let hint = "BYTES are base64. To read them as text, declare a STRING.";
                texts.append_value(hexadecimal(
                    &STANDARD.decode(trimmed).map_err(|_| invalid(field, text).with_hint(hint))?,
                ))
            }
            Values::Text(texts) => texts.append_value(text),
            Values::Double(values) => values.push(trimmed.parse().map_err(|_| invalid(field, text))?),
            Values::Whole(values) => values.push(match field.data_type() {
                DataType::Timestamp(unit, zone) => {
                    let (wall, offset) = time(field, trimmed, format)?;
                    ticks(wall - offset.filter(|_| zone.is_some()).unwrap_or(0), *unit)?
                }
                DataType::Date32 => time(field, trimmed, format)?.0.div_euclid(DAY) as i64,
                _ => trimmed.parse().ok().or_else(|| whole(trimmed)).ok_or_else(|| invalid(field, text))?,
            }),
            _ if let Some(csv) =
                format.csv.as_ref().filter(|_| has_elements(field.data_type()) && !is_enclosed(trimmed)) =>
            {
                return self.push_elements(text, csv, format);
            }
            _ => return super::json::read_nested(trimmed, self, format),
        }
        self.nulls.append_non_null();
        Ok(())
    }

    /// An ARRAY or a ROW as Flink's CSV has it.
    fn push_elements(&mut self, text: &str, csv: &Csv, format: &Format) -> Result<()> {
        let elements: Vec<_> = text.split(&csv.element_delimiter).filter(|_| !text.is_empty()).collect();
        let declared = format.declared.find(self.field.name()).map(|(_, it)| it.data_type());
        let push = |column: &mut Self, text: &str| match csv.null.as_deref() == Some(text)
            || text.is_empty() && !column.is_string()
        {
            true => {
                column.push_null();
                Ok(())
            }
            false => column.push(text, format),
        };
        match &mut self.values {
            Values::List(lengths, items) => {
                elements.iter().try_for_each(|text| push(items, text))?;
                lengths.push(elements.len());
            }
            // It has only those of the declared fields that are wanted.
            Values::Row(fields)
                if let Some(DataType::Struct(all)) = declared
                    && all.len() == elements.len() =>
            {
                for field in fields {
                    push(field, all.find(field.field.name()).map_or("", |(place, _)| elements[place]))?;
                }
            }
            _ => return Err(self.invalid(text)),
        }
        self.nulls.append_non_null();
        Ok(())
    }

    /// A NULL in a NOT NULL column, or a value out of its type's range, is found only here.
    pub(super) fn finish(mut self) -> Result<ArrayRef> {
        let (nulls, data_type, utc) = (self.nulls.finish(), self.field.data_type(), Zone::default());
        let named = |error: SqlError| error.within(format_args!("column \"{}\"", self.field.name()));
        if !self.field.is_nullable() && nulls.as_ref().is_some_and(|nulls| nulls.null_count() > 0) {
            return Err(named(null_violation()));
        }
        let finish_all =
            |parts: Vec<Self>| parts.into_iter().map(Self::finish).collect::<Result<Vec<_>>>().map_err(named);
        Ok(match (self.values, data_type) {
            (Values::Whole(days), DataType::Date32) => {
                Arc::new(Date32Array::new(days.into_iter().map(|it| it as i32).collect(), nulls))
            }
            (Values::Whole(times), DataType::Timestamp(unit, zone)) => {
                let instants = cast(
                    &Int64Array::new(times.into(), nulls),
                    &DataType::Timestamp(*unit, zone.as_ref().map(|_| "UTC".into())),
                )?;
                convert_array(&instants, data_type, &utc)?
            }
            (Values::Whole(values), _) => {
                convert_array(&(Arc::new(Int64Array::new(values.into(), nulls)) as _), data_type, &utc)
                    .map_err(named)?
            }
            (Values::Double(values), _) => Arc::new(Float64Array::new(values.into(), nulls)),
            (Values::Text(mut texts), _) => {
                let texts = texts.finish();
                from_text(texts.clone(), data_type, &utc).map_err(|error| {
                    match texts.iter().flatten().collect::<Vec<_>>()[..] {
                        [only] => named(invalid(&self.field, only)),
                        _ => named(error),
                    }
                })?
            }
            (Values::Row(parts), DataType::Struct(fields)) => {
                Arc::new(StructArray::try_new(fields.clone(), finish_all(parts)?, nulls)?)
            }
            (Values::List(lengths, items), DataType::List(item)) => Arc::new(ListArray::try_new(
                item.clone(),
                OffsetBuffer::from_lengths(lengths),
                items.finish().map_err(named)?,
                nulls,
            )?),
            (Values::Map(lengths, parts), DataType::Map(entry, _))
                if let DataType::Struct(fields) = entry.data_type() =>
            {
                let entries = StructArray::try_new(fields.clone(), finish_all(Vec::from(*parts))?, None)?;
                Arc::new(MapArray::try_new(entry.clone(), OffsetBuffer::from_lengths(lengths), entries, nulls, false)?)
            }
            _ => return Err(SqlError::internal("a column was built as another type")),
        })
    }
}

fn invalid(field: &FieldRef, text: &str) -> SqlError {
    let state = if field.data_type().is_temporal() {
        SqlState::InvalidDatetimeFormat
    } else {
        SqlState::InvalidTextRepresentation
    };
    state.error(format!(
        "\"{}\" is not a valid {}",
        &text[..text.floor_char_boundary(100)],
        type_name(field.data_type())
    ))
}

/// `7.0`, as programs write whole numbers beside a missing one. `7.000` may be seven thousand.
fn whole(text: &str) -> Option<i64> {
    text.strip_suffix(".0").or(text.strip_suffix(".00"))?.parse().ok()
}

/// A wall time, and the offset that it names.
fn time(field: &FieldRef, text: &str, format: &Format) -> Result<(Nanos, Option<Nanos>)> {
    if let Some(time) = parse_timestamp(text) {
        return Ok(time);
    }
    let Ok(number) = text.parse::<i64>() else {
        let hint = format!("Set '{}day-order' to 'dmy' or 'mdy'.", format.prefix);
        return parse_any_timestamp(text, format.day_order)
            .map_err(|it| it.with_hint(hint))?
            .ok_or_else(|| invalid(field, text));
    };
    if *field.data_type() == DataType::Date32 && matches!(format.envelope, Some(super::envelope::Envelope::Debezium)) {
        let time = Some(Nanos::from(number) * DAY).filter(|time| FOUR_DIGIT_YEARS.contains(time));
        return time.map(|time| (time, None)).ok_or_else(|| invalid(field, text));
    }
    // Debezium has each column in the unit of its precision, so a table may have two.
    if matches!(format.envelope, Some(super::envelope::Envelope::Debezium))
        && format.epoch_unit == Some(1000)
        && (1_000_000_000..30_000_000_000_000).contains(&number.unsigned_abs())
    {
        return Err(SqlState::InvalidDatetimeFormat
            .error(format!("{number} is in 1970 as microseconds, and may be milliseconds"))
            .with_hint("Have Debezium send each record's schema with it, or declare a BIGINT."));
    }
    // As milliseconds these are all before 1974. They are far more likely seconds, or a date such as 20220801.
    let is_doubtful = (10_000_000..100_000_000_000).contains(&number) || *field.data_type() == DataType::Date32;
    let time = format.epoch_unit.or((!is_doubtful).then_some(MILLISECOND)).map(|unit| Nanos::from(number) * unit);
    time.filter(|time| FOUR_DIGIT_YEARS.contains(time)).map(|time| (time, Some(0))).ok_or_else(|| {
        SqlState::InvalidDatetimeFormat
            .error(format!("{number} is not plainly a time in milliseconds since 1970"))
            .with_hint(format!("Set '{}epoch-unit' to 'seconds', 'milliseconds' or 'microseconds'.", format.prefix))
    })
}
