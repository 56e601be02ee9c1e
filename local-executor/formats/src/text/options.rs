//! The options that every text format has.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Fields};
use hopgate_types::time::{DayOrder, MILLISECOND, Nanos, SECOND};
use hopgate_types::{Result, type_name};

use crate::{FormatRequest, holds};

#[derive(Debug, Clone)]
pub(crate) struct TextOptions {
    /// The start of its options' keys, such as `json.`.
    pub(crate) prefix: Arc<str>,
    pub(crate) ignores_errors: bool,
    pub(crate) needs_every_field: bool,
    /// Whether timestamps are written with a T between the date and the time.
    pub(crate) is_iso: bool,
    pub(crate) day_order: Option<DayOrder>,
    /// The unit of a time that is given as a number.
    pub(crate) epoch_unit: Option<Nanos>,
    /// Whether numbers follow Debezium: a date counts days, and each timestamp has the unit of its precision.
    pub(crate) has_debezium_times: bool,
    /// The syntax of an ARRAY or a ROW as a delimited list, for CSV. If it is `None`, nested values are JSON.
    pub(crate) elements: Option<ElementSyntax>,
    /// The columns that a record holds.
    pub(crate) declared: Fields,
}

/// How Flink's CSV spells the elements of an ARRAY or a ROW.
#[derive(Debug, Clone)]
pub(crate) struct ElementSyntax {
    pub(crate) delimiter: String,
    pub(crate) null: Option<String>,
}

impl TextOptions {
    pub(crate) fn new(FormatRequest { prefix, options, columns, .. }: &FormatRequest<'_>) -> Result<Self> {
        let key = |option: &str| format!("{prefix}{option}");
        // The option affects only writing: both of Flink's timestamp standards are always read.
        let is_iso = options.choice(&key("timestamp-format.standard"), &[("SQL", false), ("ISO-8601", true)])?;
        let units = [("seconds", SECOND), ("milliseconds", MILLISECOND), ("microseconds", 1000)];
        Ok(Self {
            prefix: prefix.as_str().into(),
            ignores_errors: options.flag(&key("ignore-parse-errors"))?,
            needs_every_field: false,
            is_iso: is_iso == Some(true),
            day_order: options.choice(&key("day-order"), &DayOrder::NAMES)?,
            epoch_unit: options.choice(&key("epoch-unit"), &units)?,
            has_debezium_times: false,
            elements: None,
            declared: columns.clone(),
        })
    }

    /// The columns to decode. With `ignore-parse-errors` all are decoded, since whether a record is skipped must not
    /// depend on the query.
    pub(crate) fn decoded(&self, wanted: &Fields) -> Fields {
        if self.ignores_errors { &self.declared } else { wanted }.clone()
    }

    /// See [`Format::fingerprint`]. `positional` is the syntax of a format that identifies fields by position, as CSV
    /// does.
    pub(crate) fn fingerprint(&self, positional: Option<String>) -> String {
        let types =
            self.declared.iter().map(|it| format!("{} {} {}", it.name(), type_name(it.data_type()), it.is_nullable()));
        let order =
            DayOrder::NAMES.iter().position(|(_, order)| Some(*order) == self.day_order).map_or(0, |index| index + 1);
        let mut parts = vec![format!(
            "{} {} {order} {}",
            self.ignores_errors,
            self.needs_every_field,
            self.epoch_unit.unwrap_or(0)
        )];
        let depends_on_types = self.ignores_errors || self.needs_every_field || positional.is_some();
        parts.extend(positional);
        parts.extend(types.filter(|_| depends_on_types));
        // Releases with stored format 1 decoded BYTES and malformed records differently, hence the revision.
        let has_bytes = self.declared.iter().any(|it| holds(it.data_type(), |it| *it == DataType::Binary));
        parts.extend((self.ignores_errors || has_bytes).then(|| "revision 2".into()));
        parts.join("; ")
    }
}
