//! Reads some offsets of one partition.

use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::{
    ArrayRef, BinaryBuilder, Int32Array, Int64Array, MapBuilder, StringArray, StringBuilder, TimestampMillisecondArray,
};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use hopgate_exec::BATCH_ROWS;
use hopgate_formats::{Decoded, extended};
use hopgate_types::{Result, SqlError, SqlState};
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaError;
use rdkafka::message::{Headers, OwnedMessage};
use rdkafka::types::RDKafkaErrorCode;
use rdkafka::{Message, Offset, Timestamp, TopicPartitionList};

use super::TopicPartition;
use super::clients::{PATIENCE, PooledConsumer};
use super::layout::RecordDecoder;
use super::prefetch::{PrefetchGroup, Prefetched};
use crate::columns::ColumnOrigin;
use crate::{Chunk, RecordFingerprint, Split};

const BATCH_BYTES: usize = 8 << 20;
/// A record fingerprint more than this many offsets back is not checked.
const MOST_REREAD: i64 = 10_000;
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

pub(super) fn partition_of(split: &Split) -> Result<TopicPartition> {
    let named = split.key.strip_prefix("topic ").and_then(|it| it.split_once(", partition "));
    let partition = named.and_then(|(topic, number)| Some((topic.into(), number.parse().ok()?)));
    partition.ok_or_else(|| SqlError::internal("a split is no partition"))
}

/// The record that the split continues from, if that is near enough to be checked.
fn checked_record(split: &Split) -> Option<RecordFingerprint> {
    let within_reach = split.first.max(split.offsets.start - MOST_REREAD)..split.offsets.start;
    split.after.filter(|it| within_reach.contains(&it.offset))
}

pub(super) fn first_to_fetch(split: &Split) -> i64 {
    checked_record(split).map_or(split.offsets.start, |it| it.offset)
}

pub(super) struct PartitionReader {
    /// Is read first. The client has its assignment once this is `None`.
    prefetched: Option<Prefetched>,
    client: PooledConsumer,
    partition: TopicPartition,
    /// What is left to read.
    split: Split,
    /// The offset from which the partition was fetched again, after the brokers had confirmed an end at or past the
    /// split's.
    asked_again: Option<i64>,
    decoder: Arc<RecordDecoder>,
    metadata: Arc<[(FieldRef, ColumnOrigin)]>,
}

impl PartitionReader {
    pub(super) fn open(
        client: PooledConsumer,
        mut split: Split,
        decoder: Arc<RecordDecoder>,
        metadata: Arc<[(FieldRef, ColumnOrigin)]>,
    ) -> Result<Self> {
        let (partition, prefetched) = (partition_of(&split)?, Some(Prefetched::default()));
        split.after = checked_record(&split);
        Ok(Self { prefetched, client, partition, split, asked_again: None, decoder, metadata })
    }

    pub(super) fn with_group(self, group: Option<&PrefetchGroup>) -> Self {
        let prefetched = group.map(|it| it.take(&self.client.clients, self.partition.1));
        Self { prefetched: prefetched.or(self.prefetched), ..self }
    }

    fn poll(&mut self) -> Result<Option<Result<OwnedMessage, KafkaError>>> {
        if let Some(prefetched) = &mut self.prefetched {
            if let Some(message) = prefetched.records.pop_front() {
                return Ok(Some(Ok(message)));
            } else if prefetched.is_complete {
                return Ok(Some(Err(KafkaError::PartitionEOF(self.partition.1))));
            }
            self.prefetched = None;
            self.assign()?;
        }
        Ok(self.client.poll(Duration::from_millis(100)).map(|polled| polled.map(|it| it.detach())))
    }

    fn assign(&self) -> Result<()> {
        let ((topic, number), mut list) = (&self.partition, TopicPartitionList::new());
        let from = Offset::Offset(first_to_fetch(&self.split));
        let assigned = list.add_partition_offset(topic, *number, from).and_then(|()| self.client.assign(&list));
        assigned.map_err(|error| self.client.failure(error))
    }

    /// After an end-of-partition event: whether the split's end has really been reached. A new leader may report an
    /// earlier end.
    fn is_at_end(&mut self) -> Result<bool> {
        let (left, list) = (self.split.offsets.clone(), self.client.position().map_err(|it| self.client.failure(it))?);
        let position = list.find_partition(&self.partition.0, self.partition.1).and_then(|it| it.offset().to_raw());
        if position >= Some(left.end) {
            return Ok(true);
        }
        // The client's position skips no offsets whose records are gone. So fetch once more from a leader that knows
        // the split's end, and trust a second end-of-partition event at the same offset.
        let knows = self.client.edges(std::slice::from_ref(&self.partition), Offset::End)?[0] >= left.end;
        if knows && self.asked_again == Some(left.start) {
            return Ok(true);
        }
        self.asked_again = knows.then_some(left.start);
        if knows {
            self.client.unassign().map_err(|error| self.client.failure(error))?;
            self.assign()?;
        }
        Ok(false)
    }

    /// Whether `found` agrees with a stored fingerprint. A missing record is accepted if compaction may have removed
    /// it.
    fn fits(&self, record_fingerprint: RecordFingerprint, found: Option<RecordFingerprint>) -> bool {
        match found.filter(|it| it.offset == record_fingerprint.offset) {
            Some(found) => found == record_fingerprint,
            None => !matches!(self.client.clients.compacted(std::slice::from_ref(&self.partition.0)), Ok(None)),
        }
    }

    /// Checks the first record fetched, or its absence, against the fingerprint that the split continues from.
    fn check_continues(&mut self, first: Option<RecordFingerprint>) -> Result<()> {
        match self.split.after.take() {
            Some(record_fingerprint) if !self.fits(record_fingerprint, first) => Err(self.split.replaced()),
            _ => Ok(()),
        }
    }

    /// The next messages that give rows. A transaction's markers and aborted records leave gaps among the offsets.
    fn fetch(&mut self) -> Result<Vec<OwnedMessage>> {
        let (mut messages, mut bytes, mut heard) = (Vec::new(), 0, Instant::now());
        while !self.split.offsets.is_empty() && messages.len() < BATCH_ROWS && bytes < BATCH_BYTES {
            match self.poll()? {
                Some(Ok(message)) => {
                    if self.split.after.is_some() {
                        self.check_continues(Some(record_fingerprint(&message)))?;
                    }
                    let (left, size) = (&mut self.split.offsets, message.payload().map_or(0, <[u8]>::len));
                    let is_wanted = left.contains(&message.offset()) && self.decoder.gives_rows(&message);
                    (left.start, heard) = ((message.offset() + 1).clamp(left.start, left.end), Instant::now());
                    bytes += size + message.key().map_or(0, <[u8]>::len);
                    messages.extend(is_wanted.then_some(message));
                }
                Some(Err(KafkaError::PartitionEOF(_))) if self.prefetched.is_none() && !self.is_at_end()? => {}
                Some(Err(KafkaError::PartitionEOF(_))) => {
                    self.check_continues(None)?;
                    self.split.offsets.start = self.split.offsets.end;
                }
                Some(Err(error)) if error.rdkafka_error_code() == Some(RDKafkaErrorCode::AutoOffsetReset) => {
                    let Split { key, offsets, .. } = &self.split;
                    let gone = format!("{key}: the broker dropped offset {} while it was being read", offsets.start);
                    return Err(SqlState::SerializationFailure.error(gone).with_hint("Try again."));
                }
                // The client tries again by itself after most errors, but passes over a batch that it cannot decode.
                Some(Err(error)) if !is_passing(&error) => {
                    return Err(self.client.failure(format_args!("{}: {error}", self.split.key)));
                }
                _ if heard.elapsed() > 2 * PATIENCE => {
                    return Err(self.client.failure(format_args!("{} gives no records", self.split.key)));
                }
                _ => {}
            }
        }
        Ok(messages)
    }

    pub(super) fn last_fingerprint(&mut self) -> Result<Option<RecordFingerprint>> {
        Ok(self.fetch()?.last().map(record_fingerprint))
    }

    /// Whether the log still has the `known` record. The reader's split must be just that offset.
    pub(super) fn has(mut self, known: RecordFingerprint) -> Result<bool> {
        let found = self.last_fingerprint()?;
        Ok(self.fits(known, found))
    }

    fn chunk(&mut self) -> Result<Chunk> {
        let (first, mut messages) = (self.split.offsets.start, self.fetch()?);
        let record_fingerprint = messages.last().map(record_fingerprint);

        let place = |index: usize| format!("{}, offset {}", self.split.key, messages[index].offset());
        let Decoded { batch, records, changes, skipped } = self.decoder.decode(&messages, &place)?;
        // Each row takes the metadata of its record.
        if !self.metadata.is_empty() && !records.iter().copied().eq(0..messages.len()) {
            messages.iter_mut().for_each(|message| *message = message.clone().set_payload(None));
            messages = records.iter().map(|index| messages[*index].clone()).collect();
        }
        let metadata = self.metadata.iter().filter_map(|(field, origin)| match origin {
            ColumnOrigin::Metadata(key) => Some(column(key, &messages).map(|values| (field.name().clone(), values))),
            _ => None,
        });
        let batch = extended(&batch, metadata.collect::<Result<_>>()?)?;
        Ok(Chunk {
            batch,
            key: self.split.key.clone(),
            offsets: first..self.split.offsets.start,
            skipped: skipped as u64,
            record_fingerprint,
            changes,
        })
    }
}

fn record_fingerprint(message: &OwnedMessage) -> RecordFingerprint {
    let mut sum = flate2::Crc::new();
    sum.update(&message.timestamp().to_millis().unwrap_or_default().to_le_bytes());
    sum.update(message.payload().unwrap_or_default());
    RecordFingerprint { offset: message.offset(), checksum: sum.sum() }
}

fn is_passing(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::{AllBrokersDown, BrokerTransportFailure, OperationTimedOut, Resolve};
    matches!(error.rdkafka_error_code(), Some(AllBrokersDown | BrokerTransportFailure | OperationTimedOut | Resolve))
}

impl Iterator for PartitionReader {
    type Item = Result<Chunk>;

    fn next(&mut self) -> Option<Result<Chunk>> {
        (!self.split.offsets.is_empty()).then(|| self.chunk().inspect_err(|_| self.split.offsets = 0..0))
    }
}
