//! The options that only tune the runtime of Flink or of a Java client. They change no row, so they are set aside.

use hopgate_types::OptionMap;

/// Some connectors, and their options. One that ends in a dot stands for all that begin with it.
const TUNING: &[(&[&str], &[&str])] = &[
    (&[], &["scan.parallelism", "sink.parallelism"]),
    (
        &["kafka", "bsql-kafka", "upsert-kafka"],
        &[
            "properties.buffer.memory",
            "properties.client.dns.lookup",
            "properties.client.id.prefix",
            "properties.commit.offsets.on.checkpoint",
            "properties.default.api.timeout.ms",
            "properties.enable.auto.commit",
            "properties.fetch.max.wait.ms",
            "properties.flink.partition-discovery.interval-millis",
            "properties.max.block.ms",
            "properties.max.poll.records",
            "properties.metric.reporters",
            "properties.metrics.",
            "properties.partition.discovery.interval.ms",
            "properties.receive.buffer.bytes",
            "properties.register.consumer.metrics",
            "properties.register.producer.metrics",
            "properties.send.buffer.bytes",
            "properties.transaction.timeout.ms",
            "scan.watermark.alignment.",
            "scan.watermark.emit.strategy",
            "sink.buffer-flush.",
            "sink.transaction-naming-strategy",
            "sink.transactional-id-prefix",
        ],
    ),
    (
        &["filesystem"],
        &[
            "auto-compaction",
            "compaction.file-size",
            "sink.rolling-policy.",
            "sink.shuffle-by-partition.enable",
            "source.report-statistics",
        ],
    ),
    (
        &["jdbc"],
        &[
            "connection.max-retry-timeout",
            "lookup.cache",
            "lookup.cache.",
            "lookup.max-retries",
            "lookup.partial-cache.",
            "scan.auto-commit",
            "scan.fetch-size",
            "sink.buffer-flush.",
            "sink.max-retries",
        ],
    ),
    (
        &["mysql-cdc", "postgres-cdc"],
        &[
            "chunk-key.even-distribution.factor.",
            "chunk-meta.group.size",
            "connect.max-retries",
            "connect.timeout",
            "connection.pool.size",
            "debezium.max.batch.size",
            "debezium.max.queue.size",
            "debezium.poll.interval.ms",
            "heartbeat.interval",
            "heartbeat.interval.ms",
            "scan.incremental.close-idle-reader.enabled",
            "scan.incremental.snapshot.",
            "scan.lsn-commit.checkpoints-num-delay",
            "scan.snapshot.fetch.size",
        ],
    ),
    (
        &["hudi"],
        &[
            "compaction.async.enabled",
            "compaction.tasks",
            "read.tasks",
            "write.batch.size",
            "write.task.max.size",
            "write.tasks",
        ],
    ),
];

/// Divides a table's options into those that count, and the keys of those that only tune.
pub(crate) fn set_aside(connector: &str, options: &OptionMap) -> (OptionMap, Vec<String>) {
    let own = TUNING.iter().filter(|(connectors, _)| connectors.is_empty() || connectors.contains(&connector));
    let is_tuning =
        |key: &str| own.clone().flat_map(|it| it.1).any(|it| key == *it || it.ends_with('.') && key.starts_with(it));
    let (tuning, others): (OptionMap, _) = options.clone().into_iter().partition(|(key, _)| is_tuning(key));
    (others, tuning.into_keys().collect())
}
