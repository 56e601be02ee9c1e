//! Writes rows to a topic. A commit returns once the brokers have acknowledged them all.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Fields, Schema, SchemaRef};
use hopgate_formats::{Format, OptionReader, RowKind, conform_batch};
use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::types::RDKafkaErrorCode;
use rdkafka::{ClientConfig, ClientContext};

use super::clients::ConsumerPool;
use crate::Sink;
use crate::connector::Connector;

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

/// Encodes a record's key or its value.
pub(super) struct RecordEncoder(Arc<dyn Format>, SchemaRef);

impl RecordEncoder {
    pub(super) fn new(format: Arc<dyn Format>, fields: Fields) -> Self {
        Self(format, Arc::new(Schema::new(fields)))
    }

    fn encode(&self, batch: &RecordBatch, mut emit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        self.0.encode(&conform_batch(batch, &self.1)?, &mut emit)
    }
}

pub(super) struct TopicWriter {
    config: ClientConfig,
    clients: Arc<ConsumerPool>,
    topic: String,
    key: Option<RecordEncoder>,
    value: RecordEncoder,
    /// A producer kept for the next sink. One that has failed is not kept.
    idle: Mutex<Option<BaseProducer<DeliveryReports>>>,
}

impl TopicWriter {
    pub(super) fn new(
        options: &OptionReader<'_>,
        topic: &str,
        key: Option<RecordEncoder>,
        value: RecordEncoder,
    ) -> Result<Arc<Self>> {
        options.choice("sink.delivery-guarantee", &[("at-least-once", ()), ("none", ())])?;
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
        Ok(Arc::new(Self { config, clients, topic: topic.into(), key, value, idle: Mutex::default() }))
    }

    /// Checks that the topic exists, since a producer would report only that its records timed out.
    fn check_topic(&self) -> Result<()> {
        match self.config.get("allow.auto.create.topics") {
            Some("true") => Ok(()),
            _ => self.clients.lend()?.partitions(Some(&self.topic), |_| true).map(drop),
        }
    }
}

impl Connector for TopicWriter {
    fn sink(self: Arc<Self>, _: &str) -> Result<Box<dyn Sink>> {
        let create = || {
            self.check_topic()?;
            self.config.create_with_context(DeliveryReports::default()).map_err(super::config::refused)
        };
        let idle = self.idle.lock().take();
        let producer = idle.map_or_else(create, Ok)?;
        Ok(Box::new(TopicSink { producer, writer: self }))
    }
}

struct TopicSink {
    producer: BaseProducer<DeliveryReports>,
    writer: Arc<TopicWriter>,
}

impl TopicSink {
    fn failure(&self, error: &KafkaError) -> SqlError {
        if error.rdkafka_error_code() == Some(RDKafkaErrorCode::MessageTimedOut)
            && let Err(cause) = self.writer.check_topic()
        {
            return cause;
        }
        let is_lasting = error.rdkafka_error_code() == Some(RDKafkaErrorCode::MessageSizeTooLarge);
        let servers = self.writer.config.get("bootstrap.servers").unwrap_or_default();
        let state = if is_lasting { SqlState::ProgramLimitExceeded } else { SqlState::IoError };
        state.error(format!("Kafka at {servers} did not take a record for topic \"{}\": {error}", self.writer.topic))
    }

    fn check(&self, patience: Duration) -> Result<()> {
        self.producer.poll(patience);
        self.producer.context().0.lock().as_ref().map_or(Ok(()), |error| Err(self.failure(error)))
    }
}

impl Sink for TopicSink {
    fn write(&mut self, batch: &RecordBatch, changes: Option<&[RowKind]>) -> Result<()> {
        let (TopicWriter { topic, key, value, .. }, mut keys, mut rows) = (&*self.writer, Vec::new(), 0..);
        if let Some(key) = key {
            key.encode(batch, |key| {
                keys.push(key.to_vec());
                Ok(())
            })?;
        }
        value.encode(batch, |value| {
            let row = rows.next().unwrap_or_default();
            let mut record = BaseRecord::<[u8], [u8]>::to(topic);
            (record.key, record.payload) =
                (keys.get(row).map(Vec::as_slice), changes.is_none_or(|it| it[row].adds()).then_some(value));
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
        *self.writer.idle.lock() = Some(self.producer);
        Ok(())
    }
}
