//! The list of formats. A new one takes a line here.

use std::sync::Arc;

use datafusion::arrow::datatypes::Fields;
use hopgate_types::{Result, SqlError};

use crate::{Format, FormatRequest, OptionReader};

type OpenFormat = fn(FormatRequest<'_>) -> Result<Arc<dyn Format>>;

const REGISTRY: &[(&str, OpenFormat)] = &[
    ("avro", crate::avro::open),
    ("avro-confluent", crate::avro::open_confluent),
    ("canal-json", crate::envelopes::open_canal),
    ("csv", crate::csv::open),
    ("debezium-avro-confluent", crate::avro::open_debezium),
    ("debezium-json", crate::envelopes::open_debezium),
    ("json", crate::json::open),
    ("raw", crate::raw::open),
];

pub fn unsupported_format(name: &str) -> SqlError {
    SqlError::unsupported(format!("the format \"{name}\" with this connector"))
}

/// Opens the format called `name`. `scope`, such as `value.`, precedes that name in the keys of its options.
pub fn open_format(
    name: &str,
    scope: &str,
    options: &OptionReader<'_>,
    columns: Fields,
    primary_key: &[String],
) -> Result<Arc<dyn Format>> {
    let (_, open) = REGISTRY.iter().find(|(own, _)| *own == name).ok_or_else(|| unsupported_format(name))?;
    open(FormatRequest { prefix: format!("{scope}{name}."), options, columns, primary_key })
}
