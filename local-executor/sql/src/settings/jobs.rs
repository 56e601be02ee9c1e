//! The settings of streaming queries, which a job keeps.

use hopgate_types::time::parse_duration;
use hopgate_types::{Result, SqlState, parse_bool};

#[derive(Clone, Copy)]
pub(crate) enum SettingKind {
    Flag,
    Duration,
    /// An integer from 1 to this maximum.
    Number(u32),
    Choice(&'static [&'static str]),
    Name,
}

pub(crate) const DELAY_JOIN: &str = "table.exec.delay-join.";

/// Each setting's key, default and kind. A setting with no default may be left empty. The result mode, `table.dml-sync`
/// and `pipeline.name` concern only the statement, and must stay first: `Settings::of_job` skips them.
pub(crate) const ALL: &[(&str, &str, SettingKind)] = &[
    ("sql-client.execution.result-mode", "changelog", SettingKind::Choice(&["changelog", "table", "tableau"])),
    ("table.dml-sync", "false", SettingKind::Flag),
    ("pipeline.name", "", SettingKind::Name),
    ("parallelism.default", "", SettingKind::Number(128)),
    ("pipeline.max-parallelism", "4096", SettingKind::Number(32_768)),
    ("pipeline.object-reuse", "true", SettingKind::Flag),
    ("execution.checkpointing.interval", "1 s", SettingKind::Duration),
    ("state.backend", "local", SettingKind::Choice(&["local", "remote"])),
    ("table.exec.state.ttl", "0", SettingKind::Duration),
    ("table.exec.source.cdc-events-duplicate", "", SettingKind::Flag),
    ("table.exec.source.idle-timeout", "0", SettingKind::Duration),
    ("table.exec.mini-batch.enabled", "true", SettingKind::Flag),
    ("table.exec.mini-batch.size", "", SettingKind::Number(1_000_000)),
    ("table.exec.mini-batch.allow-latency", "0", SettingKind::Duration),
    ("table.optimizer.agg-phase-strategy", "auto", SettingKind::Choice(&["auto", "one_phase", "two_phase"])),
    ("table.optimizer.reuse-user-defined-function.enabled", "true", SettingKind::Flag),
    ("table.exec.delay-join.retry-predicate", "", SettingKind::Choice(&["lookup_miss"])),
    ("table.exec.delay-join.retry-strategy", "", SettingKind::Choice(&["fixed_delay", "exponential_delay"])),
    ("table.exec.delay-join.fixed-delay", "", SettingKind::Duration),
    ("table.exec.delay-join.max-delay", "", SettingKind::Duration),
    ("table.exec.delay-join.max-attempts", "", SettingKind::Number(1_000_000)),
    ("table.exec.delay-join.suppress-unmatched", "", SettingKind::Flag),
];

/// Validates a value and returns its stored form, or `None` if `key` is not one of these settings.
pub(crate) fn checked(key: &str, value: &str) -> Result<Option<String>> {
    let Some((_, default, kind)) = ALL.iter().find(|it| it.0 == key) else { return Ok(None) };
    let lower = value.trim().to_lowercase();
    let allowed = match *kind {
        _ if value.is_empty() && default.is_empty() => return Ok(Some(lower)),
        SettingKind::Flag => return parse_bool(key, value).map(|it| Some(it.to_string())),
        SettingKind::Duration => return parse_duration(key, value).map(|_| Some(lower)),
        SettingKind::Number(most) if lower.parse().is_ok_and(|it| (1..=most).contains(&it)) => return Ok(Some(lower)),
        SettingKind::Choice(choices) if choices.contains(&lower.as_str()) => return Ok(Some(lower)),
        SettingKind::Name if value.len() <= 255 && !value.contains(char::is_control) => return Ok(Some(value.into())),
        SettingKind::Number(most) => format!("a number from 1 to {most}"),
        SettingKind::Choice(choices) => choices.join(", "),
        SettingKind::Name => "at most 255 bytes, with no control characters".into(),
    };
    let error = SqlState::InvalidParameterValue.error(format!("invalid value for \"{key}\": \"{value}\""));
    Err(error.with_hint(format!("It can be {allowed}.")))
}

/// Flink's settings that change no row and have nothing to tune here. One that ends in a dot stands for all that begin
/// so.
const TUNING: &[&str] = &[
    "execution.buffer-timeout",
    "execution.buffer-timeout.",
    "execution.checkpointing.",
    "jobmanager.",
    "metrics.",
    "pipeline.auto-watermark-interval",
    "pipeline.operator-chaining",
    "pipeline.operator-chaining.",
    "restart-strategy",
    "restart-strategy.",
    "sql-client.display.",
    "sql-client.verbose",
    "state.backend.",
    "state.checkpoint-storage",
    "state.checkpoints.",
    "state.savepoints.",
    "table.dynamic-table-options.enabled",
    "table.exec.async-lookup.",
    "table.exec.resource.",
    "table.exec.sink.keyed-shuffle",
    "table.exec.sink.upsert-materialize",
    "table.exec.spill-compression.",
    "table.exec.uid.",
    "table.generated-code.",
    "table.optimizer.distinct-agg.",
    "table.optimizer.incremental-agg-enabled",
    "table.optimizer.join-reorder-enabled",
    "table.optimizer.join.",
    "table.optimizer.multi-join.",
    "table.optimizer.multiple-input-enabled",
    "table.optimizer.reuse-sink-enabled",
    "table.optimizer.reuse-source-enabled",
    "table.optimizer.reuse-sub-plan-enabled",
    "table.optimizer.source.",
    "taskmanager.",
];

/// Whether a setting, with this value, only tunes Flink's own runtime.
pub fn is_tuning_setting(key: &str, value: Option<&str>) -> bool {
    let is_flinks_backend = key == "state.backend"
        && value.is_some_and(|it| ["forst", "hashmap", "rocksdb"].contains(&it.to_lowercase().as_str()));
    is_flinks_backend
        || ALL.iter().all(|it| it.0 != key)
            && TUNING.iter().any(|it| key == *it || it.ends_with('.') && key.starts_with(it))
}
