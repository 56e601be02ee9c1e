//! The pool of one table's Kafka consumers. Each is used by one thread at a time, and then kept for reuse.

use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hopgate_exec::block_in_place;
use hopgate_types::{Result, SqlError, SqlState};
use parking_lot::Mutex;
use rdkafka::admin::{AdminClient, AdminOptions, ResourceSpecifier};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::types::RDKafkaErrorCode;
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};

use super::TopicPartition;

/// How long a broker may take to answer.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);
const MOST_IDLE: usize = 4;

/// Keeps librdkafka's last failure message, which says more than the timeout that follows from it.
#[derive(Default)]
pub(super) struct LastClientError(Mutex<String>);

impl ClientContext for LastClientError {
    /// Does nothing, since `log` has already seen the error.
    fn error(&self, _: KafkaError, _: &str) {}

    fn log(&self, _: RDKafkaLogLevel, facility: &str, text: &str) {
        if facility == "FAIL" {
            text.split_once("]: ").map_or(text, |(_thread, text)| text).clone_into(&mut self.0.lock());
        }
    }
}

impl ConsumerContext for LastClientError {}

pub(super) struct ConsumerPool {
    config: ClientConfig,
    idle: Mutex<Vec<Arc<BaseConsumer<LastClientError>>>>,
    admin: Mutex<Option<Arc<AdminClient<LastClientError>>>>,
}

/// A consumer borrowed from the pool. Dropping it returns it.
pub(super) struct PooledConsumer {
    consumer: Arc<BaseConsumer<LastClientError>>,
    pub(super) clients: Arc<ConsumerPool>,
}

/// Closes clients on a thread of their own, since closing waits for the brokers.
fn close(consumers: impl Send + 'static) {
    // If no thread can be had, the closure is dropped here, which closes them too.
    let _ = std::thread::Builder::new().spawn(move || drop(consumers));
}

impl ConsumerPool {
    pub(super) fn new(config: ClientConfig) -> Arc<Self> {
        Arc::new(Self { config, idle: Mutex::default(), admin: Mutex::default() })
    }

    /// The first of these topics that is compacted, if any. Fails if the brokers do not describe a topic.
    pub(super) fn compacted(&self, topics: &[String]) -> Result<Option<String>> {
        if topics.is_empty() {
            return Ok(None);
        }
        let create = || {
            self.config.create_with_context(LastClientError::default()).map(Arc::new).map_err(super::config::refused)
        };
        let admin = self.admin.lock().clone().map_or_else(create, Ok)?;
        *self.admin.lock() = Some(admin.clone());
        let asked: Vec<_> = topics.iter().map(|topic| ResourceSpecifier::Topic(topic)).collect();
        let unknown = |topic: &str, why: &dyn std::fmt::Display| {
            SqlState::IoError.error(format!("Kafka does not say whether topic \"{topic}\" is compacted: {why}"))
        };
        // Any broker can answer, also while none is the controller.
        let brokers =
            admin.inner().fetch_metadata(Some(&topics[0]), PATIENCE).map_err(|error| unknown(&topics[0], &error))?;
        let options =
            AdminOptions::new().request_timeout(Some(PATIENCE)).broker_id(brokers.brokers().first().map(|it| it.id()));
        let answers = match block_in_place(admin.describe_configs(&asked, &options)) {
            // Every broker with transactions supports this request. Only mock brokers lack it, and they compact
            // nothing.
            Err(KafkaError::AdminOp(RDKafkaErrorCode::UnsupportedFeature)) => return Ok(None),
            answers => answers.map_err(|error| unknown(&topics[0], &error))?,
        };
        for (topic, answer) in topics.iter().zip(answers) {
            let described = answer.map_err(|error| unknown(topic, &error))?;
            match described.get("cleanup.policy").and_then(|it| it.value.as_ref()) {
                Some(policy) if policy.contains("compact") => return Ok(Some(topic.clone())),
                Some(_) => {}
                None => return Err(unknown(topic, &"it has refused to describe it")),
            }
        }
        Ok(None)
    }

    pub(super) fn lend(self: &Arc<Self>) -> Result<PooledConsumer> {
        let idle = self.idle.lock().pop();
        let create = || {
            self.config.create_with_context(LastClientError::default()).map(Arc::new).map_err(super::config::refused)
        };
        Ok(PooledConsumer { consumer: idle.map_or_else(create, Ok)?, clients: self.clone() })
    }
}

impl Drop for ConsumerPool {
    fn drop(&mut self) {
        Some(std::mem::take(self.idle.get_mut())).filter(|idle| !idle.is_empty()).into_iter().for_each(close);
        self.admin.get_mut().take().into_iter().for_each(close);
    }
}

impl PooledConsumer {
    /// Polls and discards pending events.
    fn drain(&self, patience: Duration) {
        (0..1000).map_while(|_| self.poll(patience)).for_each(drop);
    }

    pub(super) fn failure(&self, what: impl std::fmt::Display) -> SqlError {
        self.drain(Duration::from_millis(20));
        let servers = self.clients.config.get("bootstrap.servers").unwrap_or_default();
        let complaint = Some(std::mem::take(&mut *self.context().0.lock())).filter(|it| !it.is_empty());
        let cause = complaint.map(|it| format!("; {it}")).unwrap_or_default();
        SqlState::IoError.error(format!("Kafka at {servers} failed: {what}{cause}"))
    }

    /// The partitions of the topic `name`, or without a name those of all topics that are `wanted`.
    pub(super) fn partitions(&self, name: Option<&str>, wanted: impl Fn(&str) -> bool) -> Result<Vec<TopicPartition>> {
        let (metadata, mut partitions) =
            (self.fetch_metadata(name, PATIENCE).map_err(|error| self.failure(error))?, Vec::new());
        for topic in metadata.topics().iter().filter(|topic| wanted(topic.name())) {
            if let Some(error) = topic.error() {
                return Err(self.failure(format_args!(
                    "topic \"{}\": {}",
                    topic.name(),
                    RDKafkaErrorCode::from(error)
                )));
            }
            partitions.extend(topic.partitions().iter().map(|partition| (topic.name().to_owned(), partition.id())));
        }
        Ok(partitions)
    }

    /// Asks the brokers for one offset of each partition.
    pub(super) fn ask(
        &self,
        partitions: &[TopicPartition],
        question: Offset,
        request: impl FnOnce(TopicPartitionList) -> KafkaResult<TopicPartitionList>,
    ) -> Result<Vec<Option<i64>>> {
        let ask = || {
            let mut list = TopicPartitionList::new();
            partitions
                .iter()
                .try_for_each(|(topic, number)| list.add_partition(topic, *number).set_offset(question))?;
            let list = request(list)?;
            list.elements().iter().try_for_each(|answer| answer.error()).map(|()| list.to_topic_map())
        };
        let answers = ask().map_err(|error| self.failure(error))?;
        Ok(partitions.iter().map(|partition| answers.get(partition)?.to_raw().filter(|offset| *offset >= 0)).collect())
    }

    /// The partitions' first or end offsets. Under read_committed, the end is the first offset of any open transaction.
    pub(super) fn edges(&self, partitions: &[TopicPartition], edge: Offset) -> Result<Vec<i64>> {
        let began = Instant::now();
        loop {
            match self.ask(partitions, edge, |list| self.offsets_for_times(list, PATIENCE)) {
                // A new leader does not answer until it knows the end.
                Err(_) if began.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(100)),
                offsets => {
                    let all = offsets?.into_iter().collect::<Option<_>>();
                    return all.ok_or_else(|| self.failure("a partition's offsets are not known"));
                }
            }
        }
    }
}

impl Deref for PooledConsumer {
    type Target = BaseConsumer<LastClientError>;

    fn deref(&self) -> &Self::Target {
        &self.consumer
    }
}

impl Drop for PooledConsumer {
    fn drop(&mut self) {
        let is_clean = self.assignment().is_ok_and(|assigned| assigned.count() == 0) || self.unassign().is_ok();
        self.drain(Duration::ZERO);
        let mut idle = self.clients.idle.lock();
        if is_clean && idle.len() < MOST_IDLE { idle.push(self.consumer.clone()) } else { close(self.consumer.clone()) }
    }
}
