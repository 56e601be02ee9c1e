//! The Kafka Connect schema in a Debezium record, which says which numbers and bytes stand for times and decimals.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use datafusion::arrow::datatypes::{DataType, Decimal256Type, DecimalType, Fields, TimeUnit, i256};
use hopgate_types::time::{DAY, MILLISECOND, Nanos, write_timestamp};
use serde::Deserialize;
use serde_json::Value;

use crate::find;
use crate::json::{members, object};

#[derive(Deserialize)]
struct ConnectSchema {
    field: Option<String>,
    name: Option<String>,
    #[serde(default)]
    fields: Vec<ConnectSchema>,
    #[serde(default)]
    parameters: Value,
}

#[derive(Clone, Copy)]
enum LogicalType {
    /// A timestamp in this unit. `Time` likewise holds its unit.
    Timestamp(Nanos),
    Time(Nanos),
    Date,
    /// A decimal with this scale. If there is none, each value carries its own.
    Decimal(Option<i8>),
}

/// The declared columns whose values can be decoded only by their logical type in the schema.
#[derive(Default)]
pub(super) struct LogicalColumns(Vec<(String, LogicalType)>);

impl LogicalColumns {
    pub(super) fn new(schema: &str, declared: &Fields) -> Self {
        let envelope = serde_json::from_str::<ConnectSchema>(schema).map(|it| it.fields).unwrap_or_default();
        let row = envelope.into_iter().find(|it| matches!(it.field.as_deref(), Some("before" | "after")));
        let columns = row.into_iter().flat_map(|row| row.fields).filter_map(|column| {
            let name = column.field?;
            let wanted = declared[find(declared.iter().map(|it| it.name()), &name)?].data_type();
            let logical = match column.name?.rsplit('.').next()? {
                "Decimal" if *wanted != DataType::Binary => {
                    LogicalType::Decimal(Some(column.parameters["scale"].as_str()?.parse().ok()?))
                }
                "VariableScaleDecimal" if !wanted.is_nested() => LogicalType::Decimal(None),
                _ if !wanted.is_temporal() => return None,
                "Timestamp" => LogicalType::Timestamp(MILLISECOND),
                "MicroTimestamp" => LogicalType::Timestamp(1000),
                "NanoTimestamp" => LogicalType::Timestamp(1),
                "Time" => LogicalType::Time(MILLISECOND),
                "MicroTime" => LogicalType::Time(1000),
                "NanoTime" => LogicalType::Time(1),
                "Date" => LogicalType::Date,
                _ => return None,
            };
            Some((name, logical))
        });
        Self(columns.collect())
    }

    /// The same JSON row, with the values of those columns rewritten as text.
    pub(super) fn spelt<'a>(&self, row: Cow<'a, str>) -> Cow<'a, str> {
        let Some(members) = Some(&*row).filter(|_| !self.0.is_empty()).and_then(members) else { return row };
        let members = members.iter().map(|(name, value)| {
            let logical = self.0.iter().find(|(own, _)| own == name).map(|(_, logical)| *logical);
            let text = logical.and_then(|it| it.spell(value.get()));
            (name.as_str(), text.map_or(value.get().into(), |text| format!("\"{text}\"")))
        });
        object(members).into()
    }
}

impl LogicalType {
    fn spell(self, json: &str) -> Option<String> {
        let time = |unit: Nanos| {
            let (time, mut text) = (Nanos::from(json.parse::<i64>().ok()?) * unit, String::new());
            let digits = if unit == 1 { TimeUnit::Nanosecond } else { TimeUnit::Microsecond };
            write_timestamp(&mut text, time, digits).ok().map(|()| text)
        };
        match self {
            Self::Timestamp(unit) => time(unit),
            Self::Date => time(DAY),
            Self::Time(unit) => time(unit)?.strip_prefix("1970-01-01 ").map(String::from),
            Self::Decimal(scale) => {
                let value: Value = serde_json::from_str(json).ok()?;
                let (bytes, scale) = match scale {
                    Some(scale) => (&value, scale),
                    None => (&value["value"], value["scale"].as_i64()?.try_into().ok()?),
                };
                let bytes = STANDARD.decode(bytes.as_str()?).ok()?;
                let mut whole = [if *bytes.first()? < 0x80 { 0 } else { 0xff }; 32];
                whole[32_usize.checked_sub(bytes.len())?..].copy_from_slice(&bytes);
                Some(Decimal256Type::format_decimal(i256::from_be_bytes(whole), Decimal256Type::MAX_PRECISION, scale))
            }
        }
    }
}
