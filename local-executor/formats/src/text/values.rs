//! Parses values from their text in files and topics.

use std::fmt::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use datafusion::arrow::array::{ArrayRef, StringArray};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use hopgate_types::time::{
    DAY, FOUR_DIGIT_YEARS, MILLISECOND, Nanos, Zone, parse_any_timestamp, parse_timestamp, ticks,
};
use hopgate_types::{
    ColumnBuffer, ColumnBuilder, Result, SqlError, SqlState, ValueSyntax, from_text, invalid_value, read_nested,
};

use super::options::{ElementSyntax, TextOptions};

impl ValueSyntax for TextOptions {
    const NESTS_TEXT: bool = false;

    fn push(&self, column: &mut ColumnBuilder, text: &str) -> Result<()> {
        let (field, trimmed) = (&column.field, text.trim_ascii());
        match &mut column.values {
            // Stored format 1 wrote bytes as `\x` and hexadecimal digits, which no base64 begins with.
            ColumnBuffer::Text(texts) if *field.data_type() == DataType::Binary && !trimmed.starts_with("\\x") => {
                let hint = "BYTES are base64. To read them as text, declare a STRING.";
                texts.append_value(hexadecimal(
                    &STANDARD.decode(trimmed).map_err(|_| invalid_value(field, text).with_hint(hint))?,
                ))
            }
            ColumnBuffer::Text(texts) => texts.append_value(text),
            ColumnBuffer::Double(values) => values.push(trimmed.parse().map_err(|_| invalid_value(field, text))?),
            ColumnBuffer::Integer(values) => values.push(match field.data_type() {
                DataType::Timestamp(unit, zone) => {
                    let (wall, offset) = time(field, trimmed, self)?;
                    ticks(wall - offset.filter(|_| zone.is_some()).unwrap_or(0), *unit)?
                }
                DataType::Date32 => time(field, trimmed, self)?.0.div_euclid(DAY) as i64,
                _ => trimmed
                    .parse()
                    .ok()
                    .or_else(|| integer_with_zeros(trimmed))
                    .ok_or_else(|| invalid_value(field, text))?,
            }),
            _ if let Some(syntax) =
                self.elements.as_ref().filter(|_| has_elements(field.data_type()) && !is_enclosed(trimmed)) =>
            {
                return self.push_elements(column, text, syntax);
            }
            _ => return read_nested(trimmed, column, self),
        }
        column.nulls.append_non_null();
        Ok(())
    }

    fn parse(&self, field: &FieldRef, texts: StringArray) -> Result<ArrayRef> {
        from_text(texts.clone(), field.data_type(), &Zone::default()).map_err(|error| {
            match texts.iter().flatten().collect::<Vec<_>>()[..] {
                [only] => invalid_value(field, only),
                _ => error,
            }
        })
    }

    fn within(&self, field: &FieldRef, error: SqlError) -> SqlError {
        error.within(format_args!("column \"{}\"", field.name()))
    }

    fn check_unknown(&self, _: &str, _: &[ColumnBuilder]) -> Result<()> {
        Ok(())
    }

    fn needs_every_field(&self) -> bool {
        self.needs_every_field
    }
}

impl TextOptions {
    /// Whether a column takes what `push` gives it.
    pub(crate) fn fits(&self, field: &FieldRef, push: impl FnOnce(&mut ColumnBuilder) -> Result<()>) -> bool {
        let mut column = ColumnBuilder::new(field, 1);
        push(&mut column).and_then(|()| column.finish(self)).is_ok()
    }

    /// Parses an ARRAY or a ROW from Flink's delimited form in CSV.
    fn push_elements(&self, column: &mut ColumnBuilder, text: &str, syntax: &ElementSyntax) -> Result<()> {
        let elements: Vec<_> = text.split(&syntax.delimiter).filter(|_| !text.is_empty()).collect();
        let declared = self.declared.find(column.field.name()).map(|(_, it)| it.data_type());
        let push = |column: &mut ColumnBuilder, text: &str| {
            if syntax.null.as_deref() == Some(text) || text.is_empty() && !column.is_string() {
                column.push_null();
                Ok(())
            } else {
                self.push(column, text)
            }
        };
        match &mut column.values {
            ColumnBuffer::List(lengths, items) => {
                elements.iter().try_for_each(|text| push(items, text))?;
                lengths.push(elements.len());
            }
            // The builder has only the wanted fields, so find each one's position among the declared fields.
            ColumnBuffer::Row(fields)
                if let Some(DataType::Struct(all)) = declared
                    && all.len() == elements.len() =>
            {
                for field in fields {
                    push(field, all.find(field.field.name()).map_or("", |(place, _)| elements[place]))?;
                }
            }
            _ => return Err(column.invalid(text)),
        }
        column.nulls.append_non_null();
        Ok(())
    }
}

/// Whether a type is an ARRAY or a ROW of scalars, which Flink's CSV can hold. Other nested types are JSON in CSV.
pub(crate) fn has_elements(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(item) => !item.data_type().is_nested(),
        DataType::Struct(fields) => fields.iter().all(|it| !it.data_type().is_nested()),
        _ => false,
    }
}

/// Whether a field looks like JSON, or like an array of Postgres.
pub(crate) fn is_enclosed(text: &str) -> bool {
    matches!(text.trim_ascii().as_bytes(), [b'[', .., b']'] | [b'{', .., b'}'])
}

pub(super) fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().fold("\\x".to_owned(), |mut text, byte| {
        _ = write!(text, "{byte:02x}");
        text
    })
}

/// Accepts `7.0` and `7.00`, as programs write integers in a column with missing values. `7.000` may be seven thousand.
fn integer_with_zeros(text: &str) -> Option<i64> {
    text.strip_suffix(".0").or(text.strip_suffix(".00"))?.parse().ok()
}

/// Parses a time into its wall-clock value and the UTC offset that it names, if any.
fn time(field: &FieldRef, text: &str, options: &TextOptions) -> Result<(Nanos, Option<Nanos>)> {
    if let Some(time) = parse_timestamp(text) {
        return Ok(time);
    }
    let Ok(number) = text.parse::<i64>() else {
        let hint = format!("Set '{}day-order' to 'dmy' or 'mdy'.", options.prefix);
        return parse_any_timestamp(text, options.day_order)
            .map_err(|it| it.with_hint(hint))?
            .ok_or_else(|| invalid_value(field, text));
    };
    if *field.data_type() == DataType::Date32 && options.has_debezium_times {
        let time = Some(Nanos::from(number) * DAY).filter(|time| FOUR_DIGIT_YEARS.contains(time));
        return time.map(|time| (time, None)).ok_or_else(|| invalid_value(field, text));
    }
    // Debezium writes each column in the unit of its precision, so one table may mix two units.
    if options.has_debezium_times
        && options.epoch_unit == Some(1000)
        && (1_000_000_000..30_000_000_000_000).contains(&number.unsigned_abs())
    {
        return Err(SqlState::InvalidDatetimeFormat
            .error(format!("{number} is in 1970 as microseconds, and may be milliseconds"))
            .with_hint("Have Debezium send each record's schema with it, or declare a BIGINT."));
    }
    // As milliseconds these are all before 1974. They are far more likely seconds, or a date such as 20220801.
    let is_doubtful = (10_000_000..100_000_000_000).contains(&number) || *field.data_type() == DataType::Date32;
    let time = options.epoch_unit.or((!is_doubtful).then_some(MILLISECOND)).map(|unit| Nanos::from(number) * unit);
    time.filter(|time| FOUR_DIGIT_YEARS.contains(time)).map(|time| (time, Some(0))).ok_or_else(|| {
        SqlState::InvalidDatetimeFormat
            .error(format!("{number} is not plainly a time in milliseconds since 1970"))
            .with_hint(format!("Set '{}epoch-unit' to 'seconds', 'milliseconds' or 'microseconds'.", options.prefix))
    })
}
