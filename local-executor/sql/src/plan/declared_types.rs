//! Turns the types that a statement declares into the Arrow types that hold them.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, IntervalUnit, TimeUnit};
use datafusion::sql::sqlparser::ast::{self, ArrayElemTypeDef, ExactNumberInfo, TimezoneInfo};
use hopgate_types::numeric::NUMERIC;
use hopgate_types::time::Zone;
use hopgate_types::{Dialect, Result, SqlError, SqlState, quote, type_name};

/// Parses a type name as the catalog stores it, which is as [`type_name`] prints it.
pub(crate) fn stored_type(name: &str, zone: &Zone) -> Result<DataType> {
    arrow_type(&crate::parse::parse_type(name)?, zone, Dialect::Flink)
}

/// The Arrow type of a declared type. A TIMESTAMP_LTZ is labelled with the connection's zone.
pub(crate) fn arrow_type(sql: &ast::DataType, zone: &Zone, dialect: Dialect) -> Result<DataType> {
    fn depth(data_type: &DataType) -> usize {
        match data_type {
            DataType::List(inner) | DataType::Map(inner, _) => 1 + depth(inner.data_type()),
            DataType::Struct(fields) => 1 + fields.iter().map(|it| depth(it.data_type())).max().unwrap_or(0),
            _ => 0,
        }
    }
    declared_type(sql, zone, dialect).and_then(|it| if depth(&it) > DEEPEST_TYPE { Err(too_deep()) } else { Ok(it) })
}

/// The limit on nesting. Delta's schema is JSON, whose readers give up at a depth of 128. A ROW takes three JSON
/// levels, and a MAP counts twice.
pub(crate) const DEEPEST_TYPE: usize = 16;

pub(crate) fn too_deep() -> SqlError {
    SqlState::ProgramLimitExceeded.error(format!("a type may be nested {DEEPEST_TYPE} deep"))
}

fn declared_type(sql: &ast::DataType, zone: &Zone, dialect: Dialect) -> Result<DataType> {
    use ast::DataType as Sql;
    let instant = Some(zone.name().clone());
    Ok(match sql {
        Sql::Boolean | Sql::Bool => DataType::Boolean,
        Sql::TinyInt(None) => DataType::Int8,
        Sql::SmallInt(None) | Sql::Int2(None) => DataType::Int16,
        Sql::Int(None) | Sql::Integer(None) | Sql::Int4(None) => DataType::Int32,
        Sql::BigInt(None) | Sql::Int8(None) => DataType::Int64,
        Sql::Float(ExactNumberInfo::None) if dialect == Dialect::Postgres => DataType::Float64,
        Sql::Float(ExactNumberInfo::None | ExactNumberInfo::Precision(1..=24)) | Sql::Real | Sql::Float4 => {
            DataType::Float32
        }
        Sql::Float(ExactNumberInfo::Precision(25..=53)) => DataType::Float64,
        Sql::Decimal(ExactNumberInfo::None) | Sql::Numeric(ExactNumberInfo::None) | Sql::Dec(ExactNumberInfo::None)
            if dialect == Dialect::Postgres =>
        {
            NUMERIC
        }
        Sql::BigNumeric(ExactNumberInfo::None) => NUMERIC,
        Sql::Double(ExactNumberInfo::None) | Sql::DoublePrecision | Sql::Float8 => DataType::Float64,
        Sql::Decimal(size) | Sql::Numeric(size) | Sql::Dec(size) => decimal(size)?,
        // As in Flink by default, a length is not enforced.
        Sql::String(None)
        | Sql::Text
        | Sql::Varchar(_)
        | Sql::CharacterVarying(_)
        | Sql::Char(_)
        | Sql::Character(_) => DataType::Utf8,
        Sql::Bytes(None) | Sql::Bytea | Sql::Varbinary(_) | Sql::Binary(_) => DataType::Binary,
        Sql::JSON => hopgate_types::JSON,
        Sql::JSONB => hopgate_types::JSONB,
        Sql::Uuid => hopgate_types::UUID,
        Sql::Date => DataType::Date32,
        Sql::Time(_, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => DataType::Time64(TimeUnit::Microsecond),
        Sql::Timestamp(digits, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) | Sql::TimestampNtz(digits) => {
            DataType::Timestamp(unit(*digits, dialect)?, None)
        }
        Sql::Timestamp(digits, _) => DataType::Timestamp(unit(*digits, dialect)?, instant),
        Sql::Interval { fields: None, precision: None } => DataType::Interval(IntervalUnit::MonthDayNano),
        Sql::Array(ArrayElemTypeDef::AngleBracket(item) | ArrayElemTypeDef::SquareBracket(item, None)) => {
            DataType::new_list(part_type(item, zone, dialect)?, true)
        }
        Sql::Struct(fields, _) if !fields.is_empty() => row(fields, zone, dialect)?,
        Sql::Map(key, value) => map(part_type(key, zone, dialect)?, part_type(value, zone, dialect)?)?,
        Sql::Custom(name, _) if name.to_string().eq_ignore_ascii_case("variant") => hopgate_types::JSON,
        Sql::Custom(name, _) if name.to_string().eq_ignore_ascii_case("bitmap") => DataType::Binary,
        Sql::Custom(name, _) => {
            let name = name.to_string();
            let known = [
                "BIGINT",
                "BOOLEAN",
                "DECIMAL",
                "DOUBLE",
                "INTEGER",
                "STRING",
                "TIMESTAMP",
                "TIMESTAMP_LTZ",
                "VARCHAR",
            ];
            return Err(SqlState::UndefinedObject
                .error(format!("type \"{name}\" does not exist"))
                .suggesting(&name, known));
        }
        other => return Err(SqlError::unsupported(format!("the type {other}"))),
    })
}

/// The type of an item or a field. Only a column or a cast can keep an odd number of a timestamp's digits.
fn part_type(sql: &ast::DataType, zone: &Zone, dialect: Dialect) -> Result<DataType> {
    match odd_precision(sql) {
        Some(digits) => {
            Err(SqlError::unsupported(format!("timestamp precision {digits} within an ARRAY, a MAP or a ROW"))
                .with_hint("Use 0, 3, 6 or 9."))
        }
        None => arrow_type(sql, zone, dialect),
    }
}

fn row(declared: &[ast::StructField], zone: &Zone, dialect: Dialect) -> Result<DataType> {
    let mut fields: Vec<Field> = Vec::new();
    for field in declared {
        let name = field.field_name.as_ref().map(crate::folded).ok_or_else(|| {
            SqlState::SyntaxError.error("each field of a ROW needs a name").with_hint("Write ROW<x INT, y STRING>.")
        })?;
        if fields.iter().any(|earlier| earlier.name().eq_ignore_ascii_case(&name)) {
            return Err(SqlState::DuplicateColumn.error(format!("field \"{name}\" is declared more than once")));
        }
        fields.push(Field::new(name, part_type(&field.field_type, zone, dialect)?, true));
    }
    Ok(DataType::Struct(fields.into()))
}

/// A MAP type, whose inner fields have the names that Parquet prescribes.
fn map(key: DataType, value: DataType) -> Result<DataType> {
    if key.is_nested() {
        return Err(SqlError::unsupported(format!("a MAP whose key is a {}", type_name(&key))));
    }
    let entry = vec![Field::new("key", key, false), Field::new("value", value, true)];
    Ok(DataType::Map(Arc::new(Field::new_struct("key_value", entry, false)), false))
}

fn decimal(size: &ExactNumberInfo) -> Result<DataType> {
    let (precision, scale) = match *size {
        ExactNumberInfo::None => (10, 0),
        ExactNumberInfo::Precision(precision) => (precision, 0),
        ExactNumberInfo::PrecisionAndScale(precision, scale) => (precision, scale),
    };
    if !(1..=38).contains(&precision) || !(0..=precision as i64).contains(&scale) {
        return Err(SqlState::InvalidParameterValue
            .error(format!("DECIMAL({precision}, {scale}) is not a valid type"))
            .with_hint("The precision is from 1 to 38, and the scale from 0 to the precision."));
    }
    Ok(DataType::Decimal128(precision as u8, scale as i8))
}

/// The unit that holds a precision. In Postgres an odd one is rounded from microseconds, and so only once.
fn unit(digits: Option<u64>, dialect: Dialect) -> Result<TimeUnit> {
    match digits.unwrap_or(6) {
        0 => Ok(TimeUnit::Second),
        1 | 2 if dialect == Dialect::Postgres => Ok(TimeUnit::Microsecond),
        1..=3 => Ok(TimeUnit::Millisecond),
        4..=6 => Ok(TimeUnit::Microsecond),
        7..=9 => Ok(TimeUnit::Nanosecond),
        other => {
            Err(SqlState::InvalidParameterValue
                .error(format!("the precision of a timestamp is from 0 to 9, not {other}")))
        }
    }
}

/// The precision of a timestamp type, if it is not that of a unit.
pub(crate) fn odd_precision(sql: &ast::DataType) -> Option<u8> {
    let (ast::DataType::Timestamp(digits, _) | ast::DataType::TimestampNtz(digits)) = sql else { return None };
    digits.filter(|it| *it < 9 && it % 3 != 0).map(|it| it as u8)
}

/// A declared type in SQL that reads back as the same, in either dialect.
pub(crate) fn spelling(sql: &ast::DataType) -> String {
    match sql {
        ast::DataType::Array(ArrayElemTypeDef::AngleBracket(item) | ArrayElemTypeDef::SquareBracket(item, _)) => {
            format!("{}[]", spelling(item))
        }
        ast::DataType::Struct(fields, _) => {
            let name = |field: &ast::StructField| field.field_name.as_ref().map(crate::folded).unwrap_or_default();
            let named = fields.iter().map(|it| format!("{} {}", quote(&name(it)), spelling(&it.field_type)));
            format!("ROW<{}>", named.collect::<Vec<_>>().join(", "))
        }
        ast::DataType::Map(key, value) => format!("MAP<{}, {}>", spelling(key), spelling(value)),
        plain => plain.to_string(),
    }
}

/// The name under which the catalog keeps a type that was declared in a dialect.
pub(crate) fn resolved_name(declared: &str, dialect: Dialect) -> Result<String> {
    Ok(type_name(&arrow_type(&crate::parse::parse_type(declared)?, &Zone::default(), dialect)?))
}
