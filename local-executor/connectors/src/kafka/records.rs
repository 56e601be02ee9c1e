//! Reads some offsets of one partition.

use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::{
    ArrayRef, BinaryBuilder, Int32Array, Int64Array, MapBuilder, StringArray, StringBuilder, TimestampMillisecondArray,
};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use hopgate_sql::{BATCH_ROWS, Result, SqlError, SqlState};
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaError;
use rdkafka::message::{Headers, OwnedMessage};
use rdkafka::types::RDKafkaErrorCode;
use rdkafka::{Message, Offset, Timestamp, TopicPartitionList};

use super::clients::{Client, PATIENCE};
use crate::columns::{Origin, extended};
use crate::formats::Decoder;
use crate::{Chunk, Part, Seal};

const BATCH_BYTES: usize = 8 << 20;
const KEYS: [&str; 6] = ["topic", "partition", "offset", "timestamp", "timestamp-type", "headers"];

/// What a METADATA column can ask for.
pub(super) fn metadata() -> Vec<(&'static str, DataType)> {
    KEYS.into_iter().filter_map(|key| Some((key, column(key, &[]).ok()?.data_type().clone()))).collect()
}

fn column(key: &str, messages: &[OwnedMessage]) -> Result<ArrayRef> {
    let all = messages.iter();
    Ok(match key {
        "topic" => Arc::new(StringArray::from_iter_values(all.map(Message::topic))),
        "partition" => Arc::new(all.map(Message::partition).collect::<Int32Array>()),
        "offset" => Arc::new(all.map(Message::offset).collect::<Int64Array>()),
        "timestamp" => Arc::new(
            all.map(|it| it.timestamp().to_millis()).collect::<TimestampMillisecondArray>().with_timezone("UTC"),
        ),
        "timestamp-type" => Arc::new(StringArray::from_iter_values(all.map(|it| match it.timestamp() {
            Timestamp::NotAvailable => "NoTimestampType",
            Timestamp::CreateTime(_) => "CreateTime",
            Timestamp::LogAppendTime(_) => "LogAppendTime",
        }))),
        _ => {
            let mut maps = MapBuilder::new(None, StringBuilder::new(), BinaryBuilder::new());
            for message in all {
                // Of headers with the same key, the last counts.
                let headers =
                    message.headers().into_iter().flat_map(Headers::iter).map(|header| (header.key, header.value));
                for (key, value) in headers.collect::<std::collections::BTreeMap<_, _>>() {
                    maps.keys().append_value(key);
                    maps.values().append_option(value);
                }
                maps.append(true)?;
            }
            Arc::new(maps.finish())
        }
    })
}

pub(super) struct Records {
    client: Client,
    /// What is left to read.
    part: Part,
    decoder: Arc<Decoder>,
    metadata: Arc<[(FieldRef, Origin)]>,
}

impl Records {
    pub(super) fn open(
        client: Client,
        part: Part,
        decoder: Arc<Decoder>,
        metadata: Arc<[(FieldRef, Origin)]>,
    ) -> Result<Self> {
        let named = part.key.strip_prefix("topic ").and_then(|it| it.split_once(", partition "));
        let named = named.and_then(|(topic, number)| Some((topic, number.parse().ok()?)));
        let ((topic, number), mut list) =
            (named.ok_or_else(|| SqlError::internal("a part is no partition"))?, TopicPartitionList::new());
        let assigned = list
            .add_partition_offset(topic, number, Offset::Offset(part.offsets.start))
            .and_then(|()| client.assign(&list));
        assigned.map_err(|error| client.failure(error))?;
        Ok(Self { client, part, decoder, metadata })
    }

    /// The next messages that have a value. A transaction's markers and aborted records leave gaps among the offsets.
    fn fetch(&mut self) -> Result<Vec<OwnedMessage>> {
        let (mut messages, mut bytes, mut heard, left) = (Vec::new(), 0, Instant::now(), &mut self.part.offsets);
        while !left.is_empty() && messages.len() < BATCH_ROWS && bytes < BATCH_BYTES {
            match self.client.poll(Duration::from_millis(100)) {
                Some(Ok(message)) if message.offset() >= left.end => left.start = left.end,
                Some(Ok(message)) => {
                    (left.start, bytes, heard) =
                        (message.offset() + 1, bytes + message.payload_len() + message.key_len(), Instant::now());
                    messages.extend((message.payload_len() > 0).then(|| message.detach()));
                }
                Some(Err(KafkaError::PartitionEOF(_))) => left.start = left.end,
                Some(Err(error)) if error.rdkafka_error_code() == Some(RDKafkaErrorCode::AutoOffsetReset) => {
                    let gone =
                        format!("{}: the broker dropped offset {} while it was being read", self.part.key, left.start);
                    return Err(SqlState::SerializationFailure.error(gone).with_hint("Try again."));
                }
                // The client tries again by itself after most errors, but passes over a batch that it cannot decode.
                Some(Err(error)) if !is_passing(&error) => {
                    return Err(self.client.failure(format_args!("{}: {error}", self.part.key)));
                }
                _ if heard.elapsed() > 2 * PATIENCE => {
                    return Err(self.client.failure(format_args!("{} gives no records", self.part.key)));
                }
                _ => {}
            }
        }
        Ok(messages)
    }

    pub(super) fn seal(mut self) -> Result<Option<Seal>> {
        Ok(self.fetch()?.last().map(seal))
    }

    fn chunk(&mut self) -> Result<Chunk> {
        let (first, mut messages) = (self.part.offsets.start, self.fetch()?);
        let seal = messages.last().map(seal);
        let values: Vec<_> =
            messages.iter().map(|it| it.payload().unwrap_or_default()).map(without_line_break).collect();
        let place = |index: usize| format!("{}, offset {}", self.part.key, messages[index].offset());
        let (batch, changes, skipped) = if let Some(envelope) = &self.decoder.format.envelope {
            let opened = self.decoder.open(envelope, &values, &place)?;
            let owners = opened.changes.iter().filter(|_| !self.metadata.is_empty());
            messages = owners.map(|(_, index)| messages[*index].clone().set_payload(None)).collect();
            (opened.batch, Some(opened.changes.into_iter().map(|(change, _)| change).collect()), opened.skipped)
        } else {
            let ((batch, skipped), mut indexes) = (self.decoder.decode(&values, &place)?, 0..);
            messages.retain(|_| indexes.next().is_some_and(|index| skipped.binary_search(&index).is_err()));
            (batch, None, skipped.len())
        };
        let metadata = self.metadata.iter().filter_map(|(field, origin)| match origin {
            Origin::Metadata(key) => Some(column(key, &messages).map(|values| (field.name().clone(), values))),
            _ => None,
        });
        let batch = extended(&batch, metadata.collect::<Result<_>>()?)?;
        Ok(Chunk {
            batch,
            key: self.part.key.clone(),
            offsets: first..self.part.offsets.start,
            skipped: skipped as u64,
            seal,
            changes,
        })
    }
}

fn seal(message: &OwnedMessage) -> Seal {
    let mut sum = flate2::Crc::new();
    sum.update(&message.timestamp().to_millis().unwrap_or_default().to_le_bytes());
    sum.update(message.payload().unwrap_or_default());
    Seal { offset: message.offset(), checksum: sum.sum() }
}

fn is_passing(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::{AllBrokersDown, BrokerTransportFailure, OperationTimedOut, Resolve};
    matches!(error.rdkafka_error_code(), Some(AllBrokersDown | BrokerTransportFailure | OperationTimedOut | Resolve))
}

fn without_line_break(value: &[u8]) -> &[u8] {
    value.strip_suffix(b"\n").map_or(value, |line| line.strip_suffix(b"\r").unwrap_or(line))
}

impl Iterator for Records {
    type Item = Result<Chunk>;

    fn next(&mut self) -> Option<Result<Chunk>> {
        (!self.part.offsets.is_empty()).then(|| self.chunk().inspect_err(|_| self.part.offsets = 0..0))
    }
}
