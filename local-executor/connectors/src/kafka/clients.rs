//! The consumers of one table. Each is used by one thread at a time, and kept for the next.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use hopgate_sql::{Result, SqlError, SqlState, apart};
use parking_lot::Mutex;
use rdkafka::admin::{AdminClient, AdminOptions, ConfigResource, OwnedResourceSpecifier, ResourceSpecifier};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::{ClientConfig, ClientContext};

/// How long a broker may take to answer.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);
const MOST_IDLE: usize = 4;

/// Keeps librdkafka's last complaint, which says more than the timeout that follows from it.
#[derive(Default)]
pub(super) struct Complaints(Mutex<String>);

impl ClientContext for Complaints {
    /// It has been logged already.
    fn error(&self, _: rdkafka::error::KafkaError, _: &str) {}

    fn log(&self, _: RDKafkaLogLevel, facility: &str, text: &str) {
        if facility == "FAIL" {
            text.split_once("]: ").map_or(text, |(_thread, text)| text).clone_into(&mut self.0.lock());
        }
    }
}

impl ConsumerContext for Complaints {}

pub(super) struct Clients {
    config: ClientConfig,
    idle: Mutex<Vec<Arc<BaseConsumer<Complaints>>>>,
}

/// A consumer that is on loan.
pub(super) struct Client {
    consumer: Arc<BaseConsumer<Complaints>>,
    clients: Arc<Clients>,
}

/// Closing waits for the brokers, which nobody else should.
fn close(consumers: impl Send + 'static) {
    // If no thread can be had, the closure is dropped here, which closes them too.
    let _ = std::thread::Builder::new().spawn(move || drop(consumers));
}

impl Clients {
    pub(super) fn new(config: ClientConfig) -> Arc<Self> {
        Arc::new(Self { config, idle: Mutex::default() })
    }

    /// One of these topics that the brokers say is compacted.
    pub(super) fn compacted(&self, topics: &[String]) -> Option<String> {
        let admin: AdminClient<_> = self.config.create_with_context(Complaints::default()).ok()?;
        let asked: Vec<_> = topics.iter().map(|topic| ResourceSpecifier::Topic(topic)).collect();
        let answers = apart(admin.describe_configs(&asked, &AdminOptions::new().request_timeout(Some(PATIENCE))));
        close(admin);
        let is_compacted = |it: &ConfigResource| {
            it.get("cleanup.policy").and_then(|it| it.value.as_ref()).is_some_and(|it| it.contains("compact"))
        };
        match answers.ok()?.into_iter().flatten().find(is_compacted)?.specifier {
            OwnedResourceSpecifier::Topic(name) => Some(name),
            _ => None,
        }
    }

    pub(super) fn lend(self: &Arc<Self>) -> Result<Client> {
        let idle = self.idle.lock().pop();
        let create =
            || self.config.create_with_context(Complaints::default()).map(Arc::new).map_err(super::config::refused);
        Ok(Client { consumer: idle.map_or_else(create, Ok)?, clients: self.clone() })
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        Some(std::mem::take(self.idle.get_mut())).filter(|idle| !idle.is_empty()).into_iter().for_each(close);
    }
}

impl Client {
    /// Takes the events that have piled up.
    fn drain(&self, patience: Duration) {
        (0..1000).map_while(|_| self.poll(patience)).for_each(drop);
    }

    pub(super) fn failure(&self, what: impl std::fmt::Display) -> SqlError {
        self.drain(Duration::from_millis(20));
        let servers = self.clients.config.get("bootstrap.servers").unwrap_or_default();
        let complaint = Some(std::mem::take(&mut *self.context().0.lock())).filter(|it| !it.is_empty());
        SqlError { detail: complaint, ..SqlState::IoError.error(format!("Kafka at {servers} failed: {what}")) }
    }
}

impl Deref for Client {
    type Target = BaseConsumer<Complaints>;

    fn deref(&self) -> &Self::Target {
        &self.consumer
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let is_clean = self.assignment().is_ok_and(|assigned| assigned.count() == 0) || self.unassign().is_ok();
        self.drain(Duration::ZERO);
        let mut idle = self.clients.idle.lock();
        if is_clean && idle.len() < MOST_IDLE { idle.push(self.consumer.clone()) } else { close(self.consumer.clone()) }
    }
}
