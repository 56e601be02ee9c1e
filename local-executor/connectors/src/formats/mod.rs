//! The formats that have a record for each row: CSV and JSON.

mod csv;
mod debezium;
mod encoder;
mod envelope;
mod json;
mod mending;
mod plain;
mod values;

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Fields};
use hopgate_types::time::{DayOrder, MILLISECOND, Nanos, SECOND};
use hopgate_types::{Result, SqlError, SqlState, type_name};

pub(crate) use csv::{OTHER_DELIMITERS, likelier_separator};
pub(crate) use encoder::texts;

use crate::columns::{batch, holds};
use crate::options::Given;
use csv::Csv;
use envelope::Envelope;
use values::Builder;

#[derive(Debug, Clone)]
pub(crate) struct Format {
    /// The start of its options' keys, such as `json.`.
    pub(crate) prefix: Arc<str>,
    /// Otherwise it is JSON.
    pub(crate) csv: Option<Csv>,
    /// If a record tells of changes to rows.
    pub(crate) envelope: Option<Envelope>,
    pub(crate) ignores_errors: bool,
    needs_every_field: bool,
    /// It writes a T between the date and the time.
    is_iso: bool,
    day_order: Option<DayOrder>,
    /// The unit of a time that is given as a number.
    epoch_unit: Option<Nanos>,
    /// The columns that a record holds.
    declared: Fields,
}

impl Format {
    /// `scope` stands before the format's name in its options' keys.
    pub(crate) fn new(name: &str, scope: &str, given: &Given<'_>, declared: Fields) -> Result<Self> {
        Self::with(None, name, scope, given, declared)
    }

    /// The same, where it may be a format of changes. Such a record is malformed without its `key`.
    pub(crate) fn of_topic(
        name: &str,
        scope: &str,
        given: &Given<'_>,
        declared: Fields,
        key: &[String],
    ) -> Result<Self> {
        let envelope = Envelope::new(name, &format!("{scope}{name}."), given)?;
        let is_required = |name: &String| envelope.is_some() && key.contains(name);
        let declared = declared
            .iter()
            .map(|it| it.as_ref().clone().with_nullable(it.is_nullable() && !is_required(it.name())))
            .collect();
        Self::with(envelope, name, scope, given, declared)
    }

    fn with(envelope: Option<Envelope>, name: &str, scope: &str, given: &Given<'_>, declared: Fields) -> Result<Self> {
        let prefix = format!("{scope}{name}.");
        let key = |option: &str| format!("{prefix}{option}");
        let csv = match name {
            "csv" => Some(Csv::new(given, &prefix)?),
            "json" => None,
            _ if envelope.is_some() => None,
            other => return Err(SqlError::unsupported(format!("the format \"{other}\" with this connector"))),
        };
        // Both of Flink's standards are always read.
        let is_iso =
            given.choice(&key("timestamp-format.standard"), &[("SQL", false), ("ISO-8601", true)])? == Some(true);
        let units = [("seconds", SECOND), ("milliseconds", MILLISECOND), ("microseconds", 1000)];
        Ok(Self {
            ignores_errors: given.flag(&key("ignore-parse-errors"))?,
            needs_every_field: csv.is_none() && given.flag(&key("fail-on-missing-field"))?,
            day_order: given.choice(&key("day-order"), &DayOrder::NAMES)?,
            epoch_unit: given.choice(&key("epoch-unit"), &units)?,
            is_iso,
            prefix: prefix.into(),
            csv,
            envelope,
            declared,
        })
    }

    /// Whatever decides which rows the same records give.
    pub(crate) fn reading(&self) -> String {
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
        parts.extend(self.csv.as_ref().map(Csv::reading));
        parts.extend(types.filter(|_| self.ignores_errors || self.needs_every_field || self.csv.is_some()));
        // Format 1 read these otherwise.
        let has_bytes = self.declared.iter().any(|it| holds(it.data_type(), |it| *it == DataType::Binary));
        parts.extend((self.ignores_errors || has_bytes).then(|| "revision 2".into()));
        parts.join("; ")
    }

    /// Whether a record is skipped must not depend on the columns that are asked for, so then all are decoded.
    pub(crate) fn decoder(&self, wanted: &Fields) -> Decoder {
        let fields = if self.ignores_errors { &self.declared } else { wanted };
        let targets = self.declared.iter().map(|field| fields.find(field.name()).map(|(index, _)| index)).collect();
        Decoder { format: self.clone(), fields: fields.clone(), targets, skips_empty_rows: false }
    }
}

#[derive(Clone)]
pub(crate) struct Decoder {
    pub(crate) format: Format,
    fields: Fields,
    /// For each field of a CSV record, the column that it fills.
    targets: Vec<Option<usize>>,
    /// A line of nothing but delimiters is as a blank one.
    skips_empty_rows: bool,
}

impl Decoder {
    /// The rows, and the indexes of the records that were skipped. `place` says where a record is.
    pub(crate) fn decode(
        &self,
        records: &[&[u8]],
        place: &dyn Fn(usize) -> String,
    ) -> Result<(RecordBatch, Vec<usize>)> {
        if let Ok(batch) = self.all(records, &|_| false) {
            return Ok((batch, Vec::new()));
        }
        let mut found = Vec::new();
        self.search(records, 0..records.len(), &mut found);
        if let Some((index, error)) = found.first().filter(|_| !self.format.ignores_errors).cloned() {
            let skip = format!(
                "Mend the record, or set '{}ignore-parse-errors' = 'true' to read a bad field as NULL.",
                self.format.prefix
            );
            return Err(SqlError { hint: error.hint.clone().or(Some(skip)), ..error }.within(place(index)));
        }
        let (mended, skipped): (Vec<_>, Vec<_>) = found
            .into_iter()
            .map(|(index, _)| index)
            .partition(|index| self.all(&[records[*index]], &|_| true).is_ok());
        let (places, kept): (Vec<_>, Vec<_>) =
            records.iter().copied().enumerate().filter(|(index, _)| skipped.binary_search(index).is_err()).unzip();
        Ok((self.all(&kept, &|row| mended.binary_search(&places[row]).is_ok())?, skipped))
    }

    /// In a row that `is_mended`, a field that cannot be read is NULL.
    fn all(&self, records: &[&[u8]], is_mended: &dyn Fn(usize) -> bool) -> Result<RecordBatch> {
        let mut columns: Vec<_> = self.fields.iter().map(|field| Builder::new(field, records.len())).collect();
        for (row, record) in records.iter().enumerate() {
            let text = str::from_utf8(record).ok().filter(|_| !record.contains(&0)).ok_or_else(|| {
                SqlState::CharacterNotInRepertoire.error("the text is not UTF-8, or holds a zero byte").with_hint(
                    format!(
                        "For a file, set '{}charset', for instance to 'windows-1252' or 'utf-16le'.",
                        self.format.prefix
                    ),
                )
            })?;
            match &self.format.csv {
                Some(csv) if is_mended(row) => csv.read_mended(text, &self.targets, &mut columns, &self.format),
                Some(csv) => csv.read(text, &self.targets, &mut columns, &self.format),
                None if is_mended(row) => {
                    json::read(&mending::record(text, &self.fields, &self.format), row, &mut columns, &self.format)
                }
                None => json::read(text, row, &mut columns, &self.format),
            }?;
        }
        self.finish(columns.into_iter(), records.len())
    }

    fn finish(&self, columns: impl Iterator<Item = Builder>, rows: usize) -> Result<RecordBatch> {
        let arrays = columns.zip(&self.fields).map(|(column, field)| Ok((field.name().clone(), column.finish()?)));
        batch(arrays.collect::<Result<Vec<_>>>()?, rows)
    }

    /// Finds the malformed records by halving: the first, or all if they are to be skipped.
    fn search(&self, records: &[&[u8]], among: Range<usize>, found: &mut Vec<(usize, SqlError)>) {
        if (found.is_empty() || self.format.ignores_errors)
            && let Err(error) = self.all(&records[among.clone()], &|_| false)
        {
            let middle = among.start.midpoint(among.end);
            match among.len() {
                0 | 1 => found.push((among.start, error)),
                _ => [among.start..middle, middle..among.end]
                    .into_iter()
                    .for_each(|half| self.search(records, half, found)),
            }
        }
    }
}
