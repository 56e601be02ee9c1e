//! The settings of streaming queries, which a job keeps.

use hopgate_types::time::parse_duration;
use hopgate_types::{Result, SqlState, parse_bool};

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Flag,
    Duration,
    /// From 1 to this.
    Number(u32),
    Choice(&'static [&'static str]),
    Name,
}

pub(crate) const DELAY_JOIN: &str = "table.exec.delay-join.";

/// Each with its default. One that has none may be left empty. The first three are only about the statement.
pub(crate) const ALL: &[(&str, &str, Kind)] = &[
    ("sql-client.execution.result-mode", "changelog", Kind::Choice(&["changelog", "table", "tableau"])),
    ("table.dml-sync", "false", Kind::Flag),
    ("pipeline.name", "", Kind::Name),
    ("parallelism.default", "", Kind::Number(128)),
    ("pipeline.max-parallelism", "4096", Kind::Number(32_768)),
    ("pipeline.object-reuse", "true", Kind::Flag),
    ("execution.checkpointing.interval", "1 s", Kind::Duration),
    ("state.backend", "local", Kind::Choice(&["local", "remote"])),
    ("table.exec.state.ttl", "0", Kind::Duration),
    ("table.exec.source.cdc-events-duplicate", "", Kind::Flag),
    ("table.exec.mini-batch.enabled", "true", Kind::Flag),
    ("table.exec.mini-batch.size", "", Kind::Number(1_000_000)),
    ("table.exec.mini-batch.allow-latency", "0", Kind::Duration),
    ("table.optimizer.agg-phase-strategy", "auto", Kind::Choice(&["auto", "one_phase", "two_phase"])),
    ("table.optimizer.reuse-user-defined-function.enabled", "true", Kind::Flag),
    ("table.exec.delay-join.retry-predicate", "", Kind::Choice(&["lookup_miss"])),
    ("table.exec.delay-join.retry-strategy", "", Kind::Choice(&["fixed_delay", "exponential_delay"])),
    ("table.exec.delay-join.fixed-delay", "", Kind::Duration),
    ("table.exec.delay-join.max-delay", "", Kind::Duration),
    ("table.exec.delay-join.max-attempts", "", Kind::Number(1_000_000)),
    ("table.exec.delay-join.suppress-unmatched", "", Kind::Flag),
];

/// The value as it is kept, if `key` is one of these settings.
pub(crate) fn checked(key: &str, value: &str) -> Result<Option<String>> {
    let Some((_, default, kind)) = ALL.iter().find(|it| it.0 == key) else { return Ok(None) };
    let lower = value.trim().to_lowercase();
    let allowed = match *kind {
        _ if value.is_empty() && default.is_empty() => return Ok(Some(lower)),
        Kind::Flag => return parse_bool(key, value).map(|it| Some(it.to_string())),
        Kind::Duration => return parse_duration(key, value).map(|_| Some(lower)),
        Kind::Number(most) if lower.parse().is_ok_and(|it| (1..=most).contains(&it)) => return Ok(Some(lower)),
        Kind::Choice(choices) if choices.contains(&lower.as_str()) => return Ok(Some(lower)),
        Kind::Name if value.len() <= 255 && !value.contains(char::is_control) => return Ok(Some(value.into())),
        Kind::Number(most) => format!("a number from 1 to {most}"),
        Kind::Choice(choices) => choices.join(", "),
        Kind::Name => "at most 255 bytes, with no control characters".into(),
    };
    let error = SqlState::InvalidParameterValue.error(format!("invalid value for \"{key}\": \"{value}\""));
    Err(error.with_hint(format!("It can be {allowed}.")))
}
