//! Which columns lie in a record's key and which in its value, and decoding both into rows.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{FieldRef, Fields, Schema};
use hopgate_formats::{
    Decoded, Decoder, Format, OptionReader, RowKind, batch, conform_batch, invalid, missing, open_format,
    unsupported_format,
};
use hopgate_types::{Result, SqlState};
use rdkafka::Message;
use rdkafka::message::OwnedMessage;

use crate::columns::{ColumnOrigin, ExternalColumns};

/// A record's key or its value.
#[derive(Clone)]
pub(super) struct RecordPart {
    format: Arc<dyn Format>,
    /// The table's columns that it holds, with their names in the case that they were declared in.
    declared: Fields,
    /// How many bytes at the start of those names the format does not see.
    prefix: usize,
    columns: Fields,
}

#[derive(Clone)]
pub(super) struct RecordLayout {
    pub(super) key: Option<RecordPart>,
    pub(super) value: RecordPart,
    /// Whether a record replaces the row of its key, and deletes that if it has no value.
    pub(super) is_upsert: bool,
}

fn without_prefix(fields: &Fields, prefix: usize) -> Fields {
    fields.iter().map(|it| it.as_ref().clone().with_name(&it.name()[prefix..])).collect()
}

impl RecordPart {
    /// Gives `emit` each row's bytes. `None` stands for a part that is absent.
    pub(super) fn encode(
        &self,
        rows: &RecordBatch,
        changes: Option<&[RowKind]>,
        mut emit: impl FnMut(Option<&[u8]>) -> Result<()>,
    ) -> Result<()> {
        let rows = conform_batch(rows, &Arc::new(Schema::new(self.declared.clone())))?;
        let rows = RecordBatch::try_new(
            Arc::new(Schema::new(without_prefix(&self.declared, self.prefix))),
            rows.columns().into(),
        )?;
        let nulls = self.format.is_bare_value().then(|| rows.column(0).logical_nulls()).flatten();
        let mut are_there = nulls.iter().flatten();
        self.format.encode(&self.format.envelop(rows, changes)?, &mut |bytes| {
            emit(are_there.next().unwrap_or(true).then_some(bytes))
        })
    }

    /// A decoder of those of the `wanted` columns that the part holds and that `keeps` is true of.
    fn decoder(&self, wanted: &Fields, keeps: impl Fn(&FieldRef) -> bool) -> PartDecoder {
        let own = wanted.iter().filter(|it| keeps(it)).filter_map(|field| {
            Some(field.as_ref().clone().with_nullable(self.columns.find(field.name())?.1.is_nullable()))
        });
        let wanted: Fields = own.collect();
        let decoder = self.format.decoder(&without_prefix(&wanted, self.prefix));
        PartDecoder { decoder, wanted, prefix: self.prefix, is_bare: self.format.is_bare_value() }
    }
}

impl RecordLayout {
    pub(super) fn new(
        options: &OptionReader<'_>,
        columns: &ExternalColumns,
        primary_key: &[String],
        is_upsert: bool,
    ) -> Result<Self> {
        let all = columns.with(&ColumnOrigin::Record);
        let key_format = if is_upsert { Some(options.required("key.format")?) } else { options.get("key.format") };
        let names = match (key_format, is_upsert) {
            (_, true) if primary_key.is_empty() => {
                return Err(invalid("the upsert-kafka connector needs a PRIMARY KEY"));
            }
            (_, true) => primary_key.to_vec(),
            (Some(_), _) => options.required("key.fields")?.split(';').map(|it| it.trim().to_owned()).collect(),
            (None, _) if options.get("key.fields").is_some() => {
                return Err(invalid("\"key.fields\" needs a \"key.format\""));
            }
            (None, _) => Vec::new(),
        };
        let names_of_all = || all.iter().map(|it| it.name());
        let in_key = names.iter().map(|name| {
            let place = hopgate_formats::find(names_of_all(), name)
                .ok_or_else(|| missing(name, names_of_all()).within("the record's key"))?;
            Ok(all[place].clone())
        });
        let in_key = in_key.collect::<Result<Fields>>()?;
        let repeats_key =
            options.choice("value.fields-include", &[("ALL", true), ("EXCEPT_KEY", false)])?.unwrap_or(true);
        let prefix = options.get("key.fields-prefix").unwrap_or_default();
        let has_prefix =
            |it: &FieldRef| it.name().get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix));
        if !prefix.is_empty() && (repeats_key || !in_key.iter().all(has_prefix)) {
            return Err(invalid(
                "\"key.fields-prefix\" must begin the name of each field of the key, and needs 'value.fields-include' = 'EXCEPT_KEY'",
            ));
        }
        let part = |scope: &str, name: &str, fields: Fields, prefix: usize| {
            let key: Vec<_> =
                primary_key.iter().filter(|it| fields.find(it).is_some()).map(|it| it[prefix..].to_owned()).collect();
            let format = open_format(name, scope, options, without_prefix(&fields, prefix), &key)?;
            if format.is_changelog() && (is_upsert || scope == "key.") {
                return Err(unsupported_format(name));
            }
            Ok(RecordPart { format, declared: columns.as_declared(&fields), prefix, columns: fields })
        };
        let (scope, name) = match options.get("value.format") {
            Some(name) => ("value.", name),
            None if is_upsert => ("value.", options.required("value.format")?),
            None => ("", options.required("format")?),
        };
        let in_value = all.iter().filter(|it| repeats_key || in_key.find(it.name()).is_none()).cloned().collect();
        let (value, key) =
            (part(scope, name, in_value, 0)?, key_format.map(|name| part("key.", name, in_key, prefix.len())));
        Ok(Self { key: key.transpose()?, value, is_upsert })
    }

    pub(super) fn is_changelog(&self) -> bool {
        self.is_upsert || self.value.format.is_changelog()
    }

    /// See [`Format::fingerprint`]. A key counts only if some column is read from it.
    pub(super) fn fingerprint(&self) -> String {
        let read =
            self.key.iter().filter(|key| key.columns.iter().any(|it| self.value.columns.find(it.name()).is_none()));
        let key = read.map(|key| {
            let names: Vec<_> = key.columns.iter().map(|it| it.name().as_str()).collect();
            format!("; key {} {} {}", names.join(","), key.prefix, key.format.fingerprint())
        });
        let bare = if self.value.format.is_bare_value() { "; bare" } else { "" };
        format!("{}{bare}{}", self.value.format.fingerprint(), key.collect::<String>())
    }

    /// A column that both parts hold is read from the value, unless a deletion needs it.
    pub(super) fn decoder(&self, wanted: &Fields) -> RecordDecoder {
        let is_in = |part: &RecordPart, field: &FieldRef| part.columns.find(field.name()).is_some();
        let is_from_key = |field: &FieldRef| {
            self.key.as_ref().is_some_and(|key| is_in(key, field)) && (self.is_upsert || !is_in(&self.value, field))
        };
        RecordDecoder {
            key: self.key.as_ref().map(|key| key.decoder(wanted, is_from_key)).filter(|it| !it.wanted.is_empty()),
            value: self.value.decoder(wanted, |field| !is_from_key(field)),
            is_upsert: self.is_upsert,
        }
    }
}

struct PartDecoder {
    decoder: Arc<dyn Decoder>,
    wanted: Fields,
    prefix: usize,
    is_bare: bool,
}

impl PartDecoder {
    fn is_absent(&self, bytes: Option<&[u8]>) -> bool {
        bytes.is_none_or(|it| it.is_empty() && !self.is_bare)
    }

    /// Decodes the parts that are there. The rows' `records` are indexes into `parts`.
    fn decode<'a>(
        &self,
        parts: impl Iterator<Item = Option<&'a [u8]>>,
        place: &dyn Fn(usize) -> String,
    ) -> Result<Decoded> {
        let there = parts.enumerate().filter(|(_, bytes)| !self.is_absent(*bytes));
        let (indexes, records): (Vec<_>, Vec<_>) = there.filter_map(|(index, bytes)| Some((index, bytes?))).unzip();
        let mut decoded = self.decoder.decode(&records, &|index| place(indexes[index]))?;
        decoded.records.iter_mut().for_each(|it| *it = indexes[*it]);
        Ok(decoded)
    }

    /// The wanted columns of some decoded rows, under the table's names.
    fn columns(&self, rows: &RecordBatch, chosen: &UInt32Array) -> Result<Vec<(String, ArrayRef)>> {
        let rows = conform_batch(rows, &Arc::new(Schema::new(without_prefix(&self.wanted, self.prefix))))?;
        self.wanted
            .iter()
            .zip(rows.columns())
            .map(|(field, column)| Ok((field.name().clone(), take(column, chosen, None)?)))
            .collect()
    }
}

pub(super) struct RecordDecoder {
    key: Option<PartDecoder>,
    value: PartDecoder,
    is_upsert: bool,
}

impl RecordDecoder {
    /// Whether a record with no value gives a row.
    fn reads_absent(&self) -> bool {
        self.is_upsert || self.value.is_bare
    }

    pub(super) fn gives_rows(&self, message: &OwnedMessage) -> bool {
        self.reads_absent() || !self.value.is_absent(message.payload())
    }

    pub(super) fn decode(&self, messages: &[OwnedMessage], place: &dyn Fn(usize) -> String) -> Result<Decoded> {
        let values = self.value.decode(messages.iter().map(Message::payload), place)?;
        if self.key.is_none() && !self.reads_absent() {
            return Ok(values);
        }
        // Each row's record, and its index among the decoded values if it has one.
        let mut rows: Vec<_> = values.records.iter().copied().zip((0..).map(Some)).collect();
        let absent =
            (0..messages.len()).filter(|it| self.reads_absent() && self.value.is_absent(messages[*it].payload()));
        rows.extend(absent.map(|index| (index, None)));
        rows.sort_unstable();
        let (mut columns, mut skipped) = (Vec::new(), values.skipped);
        if let Some(key) = &self.key {
            let keys = key.decode(messages.iter().map(Message::key), &|index| format!("{}, key", place(index)))?;
            let key_of = |index: &usize| keys.records.binary_search(index).ok().map(|row| row as u32);
            if self.is_upsert {
                if let Some(index) = messages.iter().position(|it| key.is_absent(it.key())) {
                    return Err(SqlState::NotNullViolation.error("the record has no key").within(place(index)));
                }
                let count = rows.len();
                rows.retain(|(index, _)| key_of(index).is_some());
                skipped += count - rows.len();
            }
            columns = key.columns(&keys.batch, &rows.iter().map(|(index, _)| key_of(index)).collect())?;
        }
        columns.extend(self.value.columns(&values.batch, &rows.iter().map(|it| it.1).collect())?);
        let change = |row: Option<u32>| match (row, &values.changes) {
            (Some(row), Some(changes)) => changes[row as usize],
            (Some(_), None) => RowKind::Insert,
            (None, _) => RowKind::Delete,
        };
        let changes =
            (self.is_upsert || values.changes.is_some()).then(|| rows.iter().map(|it| change(it.1)).collect());
        Ok(Decoded {
            batch: batch(columns, rows.len())?,
            records: rows.iter().map(|it| it.0).collect(),
            changes,
            skipped,
        })
    }
}
