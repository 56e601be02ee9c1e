//! Writes rows to a topic. A commit returns once the brokers have acknowledged them all.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use datafusion::arrow::array::{Array, AsArray, MapArray, RecordBatch, StringArray, TimestampMillisecondArray};
use hopgate_formats::{OptionReader, RowKind, conform, invalid};
use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::types::RDKafkaErrorCode;
use rdkafka::{ClientConfig, ClientContext};

use super::Topics;
use super::clients::ConsumerPool;
use super::layout::RecordLayout;
use crate::Sink;
use crate::columns::ExternalColumns;

/// Keeps the first delivery failure.
#[derive(Default)]
struct DeliveryReports(Mutex<Option<KafkaError>>);

impl ClientContext for DeliveryReports {
    fn error(&self, _: KafkaError, _: &str) {}

    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}
}

impl ProducerContext for DeliveryReports {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = result {
            self.0.lock().get_or_insert_with(|| error.clone());
        }
    }
}

/// How a record's partition is chosen.
#[derive(Clone, Copy)]
enum KafkaPartitioner {
    /// By the hash of its key, as the Java client does, and otherwise at random.
    Default,
    /// Flink gives each task of a sink one partition, and a sink has one task here.
    Fixed,
    /// In turn, for records that have no key.
    RoundRobin,
}

/// The number of partitions of each topic that a producer has written.
type PartitionCounts = HashMap<String, usize>;

pub(super) struct TopicWriter {
    config: ClientConfig,
    clients: Arc<ConsumerPool>,
    topics: Topics,
    layout: RecordLayout,
    /// Each METADATA column's key and name.
    metadata: Vec<(String, String)>,
    partitioner: KafkaPartitioner,
    turn: AtomicUsize,
    /// A producer kept for the next sink. One that has failed is not kept.
    idle: Mutex<Option<(BaseProducer<DeliveryReports>, PartitionCounts)>>,
}

impl TopicWriter {
    pub(super) fn new(
        options: &OptionReader<'_>,
        topics: Topics,
        layout: RecordLayout,
        columns: &ExternalColumns,
    ) -> Result<Arc<Self>> {
        for key in ["sink.delivery-guarantee", "sink.semantic"] {
            options.choice(key, &[("at-least-once", ()), ("none", ())])?;
        }
        let partitioners = [
            ("default", KafkaPartitioner::Default),
            ("fixed", KafkaPartitioner::Fixed),
            ("round-robin", KafkaPartitioner::RoundRobin),
        ];
        let partitioner = options.choice("sink.partitioner", &partitioners)?.unwrap_or(KafkaPartitioner::Default);
        let mut config = super::config::config(options)?;
        let clients = ConsumerPool::new(config.clone());
        // Idempotence keeps a key's records in order. The partitioner is the Java client's.
        let defaults = [
            ("enable.idempotence", "true"),
            ("partitioner", "murmur2_random"),
            ("delivery.timeout.ms", "10000"),
            ("queue.buffering.max.kbytes", "16384"),
        ];
        for (key, value) in defaults {
            if config.get(key).is_none() {
                config.set(key, value);
            }
        }
        let (metadata, turn, idle) = (columns.metadata(), AtomicUsize::new(0), Mutex::default());
        Ok(Arc::new(Self { config, clients, topics, layout, metadata, partitioner, turn, idle }))
    }

    /// The number of a topic's partitions. It fails if there is no such topic, for which a producer would report only
    /// that its records timed out.
    fn partitions_of(&self, topic: &str) -> Result<usize> {
        match self.clients.lend()?.partitions(Some(topic), |_| true) {
            Err(_) if self.config.get("allow.auto.create.topics") == Some("true") => Ok(1),
            partitions => Ok(partitions?.len()),
        }
    }

    fn only_topic(&self) -> Option<&str> {
        if let Topics::Named(names) = &self.topics
            && let [only] = &names[..]
        {
            Some(only)
        } else {
            None
        }
    }

    pub(super) fn open(self: Arc<Self>) -> Result<Box<dyn Sink>> {
        let create = || {
            let known = self.only_topic().map(|topic| self.partitions_of(topic).map(|count| (topic.to_owned(), count)));
            let known = known.into_iter().collect::<Result<_>>()?;
            Ok::<_, SqlError>((
                self.config.create_with_context(DeliveryReports::default()).map_err(super::config::refused)?,
                known,
            ))
        };
        let idle = self.idle.lock().take();
        let (producer, partitions) = idle.map_or_else(create, Ok)?;
        Ok(Box::new(TopicSink { producer, partitions, writer: self }))
    }
}

/// The values of the METADATA columns that a statement writes.
struct WrittenMetadata {
    topics: Option<StringArray>,
    times: Option<TimestampMillisecondArray>,
    headers: Option<MapArray>,
}

impl WrittenMetadata {
    fn of(rows: &RecordBatch, columns: &[(String, String)]) -> Result<Self> {
        let types = super::records::metadata();
        let column = |key: &str| {
            let given = columns.iter().filter(|it| it.0 == key).find_map(|(_, name)| rows.column_by_name(name));
            given.zip(types.iter().find(|it| it.0 == key)).map(|(given, (_, to))| conform(given, to)).transpose()
        };
        Ok(Self {
            topics: column("topic")?.map(|it| it.as_string().clone()),
            times: column("timestamp")?.map(|it| it.as_primitive().clone()),
            headers: column("headers")?.map(|it| it.as_map().clone()),
        })
    }

    fn topic(&self, row: usize) -> Option<&str> {
        self.topics.as_ref().filter(|it| it.is_valid(row)).map(|it| it.value(row))
    }

    fn time(&self, row: usize) -> Result<Option<i64>> {
        match self.times.as_ref().filter(|it| it.is_valid(row)).map(|it| it.value(row)) {
            // The client takes 0 for the present time.
            Some(..=0) => {
                Err(SqlState::DatetimeFieldOverflow.error("a record's timestamp must be after the start of 1970"))
            }
            time => Ok(time),
        }
    }

    fn headers(&self, row: usize) -> Option<OwnedHeaders> {
        let entries = self.headers.as_ref().filter(|it| it.is_valid(row))?.value(row);
        let pairs = entries.column(0).as_string::<i32>().iter().flatten().zip(entries.column(1).as_binary::<i32>());
        Some(pairs.fold(OwnedHeaders::new(), |headers, (key, value)| headers.insert(Header { key, value })))
    }
}

struct TopicSink {
    producer: BaseProducer<DeliveryReports>,
    partitions: PartitionCounts,
    writer: Arc<TopicWriter>,
}

impl TopicSink {
    fn failure(&self, error: &KafkaError) -> SqlError {
        if error.rdkafka_error_code() == Some(RDKafkaErrorCode::MessageTimedOut)
            && let Some(cause) = self.partitions.keys().find_map(|topic| self.writer.partitions_of(topic).err())
        {
            return cause;
        }
        let is_lasting = error.rdkafka_error_code() == Some(RDKafkaErrorCode::MessageSizeTooLarge);
        let servers = self.writer.config.get("bootstrap.servers").unwrap_or_default();
        let state = if is_lasting { SqlState::ProgramLimitExceeded } else { SqlState::IoError };
        let topics: Vec<_> = self.partitions.keys().map(|it| format!("\"{it}\"")).collect();
        state.error(format!("Kafka at {servers} did not take a record for topic {}: {error}", topics.join(" or ")))
    }

    fn check(&self, patience: Duration) -> Result<()> {
        self.producer.poll(patience);
        self.producer.context().0.lock().as_ref().map_or(Ok(()), |error| Err(self.failure(error)))
    }

    /// The partition of the next record for a topic, unless the producer is to choose it.
    fn partition(&mut self, topic: &str, has_key: bool) -> Result<Option<i32>> {
        let count = match self.partitions.get(topic) {
            Some(count) => *count,
            None if self.writer.topics.has(topic) => {
                *self.partitions.entry(topic.into()).insert_entry(self.writer.partitions_of(topic)?).get()
            }
            None => return Err(invalid(format!("the topic \"{topic}\" is not among those of the table"))),
        };
        Ok(match self.writer.partitioner {
            KafkaPartitioner::Fixed => Some(0),
            KafkaPartitioner::RoundRobin if !has_key => {
                Some((self.writer.turn.fetch_add(1, Ordering::Relaxed) % count.max(1)) as i32)
            }
            KafkaPartitioner::RoundRobin | KafkaPartitioner::Default => None,
        })
    }
}

impl Sink for TopicSink {
    fn write(&mut self, batch: &RecordBatch, changes: Option<&[RowKind]>) -> Result<()> {
        let (writer, mut keys, mut rows) = (self.writer.clone(), Vec::new(), 0..);
        let (RecordLayout { key, value, is_upsert }, metadata) =
            (&writer.layout, WrittenMetadata::of(batch, &writer.metadata)?);
        if let Some(key) = key {
            key.encode(batch, None, |key| {
                keys.push(key.map(<[u8]>::to_vec));
                Ok(())
            })?;
        }
        value.encode(batch, changes, |value| {
            let row = rows.next().unwrap_or_default();
            let topic = metadata.topic(row).or(writer.only_topic()).ok_or_else(|| {
                SqlError::unsupported("writing to several topics with no topic for each row")
                    .with_hint("Declare a column as topic STRING METADATA, and give it a value.")
            })?;
            let key = keys.get(row).and_then(Option::as_deref);
            let mut record = BaseRecord::<[u8], [u8]> {
                key,
                payload: value.filter(|_| !is_upsert || changes.is_none_or(|it| it[row].adds())),
                partition: self.partition(topic, key.is_some())?,
                timestamp: metadata.time(row)?,
                headers: metadata.headers(row),
                ..BaseRecord::to(topic)
            };
            while let Err((error, unsent)) = self.producer.send(record) {
                if error.rdkafka_error_code() != Some(RDKafkaErrorCode::QueueFull) {
                    return Err(self.failure(&error));
                }
                self.check(Duration::from_millis(10))?;
                record = unsent;
            }
            Ok(())
        })?;
        self.check(Duration::ZERO)
    }

    fn commit(self: Box<Self>) -> Result<()> {
        // Each record is acknowledged or times out.
        while self.producer.in_flight_count() > 0 {
            self.check(Duration::from_millis(2))?;
        }
        self.check(Duration::ZERO)?;
        *self.writer.idle.lock() = Some((self.producer, self.partitions));
        Ok(())
    }
}
