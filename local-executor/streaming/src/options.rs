//! The session settings that configure a streaming run.

use std::time::Duration;

use hopgate_exec::BATCH_ROWS;
use hopgate_sql::Settings;
use hopgate_types::time::parse_duration;
use hopgate_types::{Result, SqlState, parse_bool};

const REPEATS: &str = "table.exec.source.cdc-events-duplicate";

#[derive(Debug, Clone)]
pub(crate) struct StreamOptions {
    pub(crate) tasks: usize,
    pub(crate) key_groups: usize,
    pub(crate) checkpoint_interval: Duration,
    /// The time to live of state, in milliseconds. `None` means that state never expires.
    pub(crate) ttl: Option<i64>,
    pub(crate) idle_timeout: Duration,
    /// Whether a topic may deliver a change twice. `None` lets the planner decide.
    pub(crate) has_repeats: Option<bool>,
    pub(crate) mini_batch: bool,
    /// The most rows that a source emits in one step.
    pub(crate) step_rows: usize,
    /// Whether to aggregate in two phases. `None` lets the planner decide.
    pub(crate) two_phase: Option<bool>,
    pub(crate) shares_buffers: bool,
}

impl StreamOptions {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        let text = |key| settings.get(key).map(|(_, value)| value);
        let number = |key| text(key).map(|value| value.parse::<usize>().ok());
        let duration = |key| parse_duration(key, text(key)?);
        let flag = |key| parse_bool(key, text(key)?);
        let cores = std::thread::available_parallelism().map_or(1, usize::from).min(128);
        let (tasks, key_groups) =
            (number("parallelism.default")?.unwrap_or(cores), number("pipeline.max-parallelism")?.unwrap_or(1));
        if key_groups < tasks {
            return Err(SqlState::InvalidParameterValue
                .error(format!("pipeline.max-parallelism is below the parallelism of {tasks}")));
        }
        Ok(Self {
            tasks,
            key_groups,
            checkpoint_interval: duration("execution.checkpointing.interval")?,
            ttl: Some(duration("table.exec.state.ttl")?.as_millis().min(1 << 50) as i64).filter(|ttl| *ttl > 0),
            idle_timeout: duration("table.exec.source.idle-timeout")?,
            has_repeats: (!text(REPEATS)?.is_empty()).then(|| flag(REPEATS)).transpose()?,
            mini_batch: flag("table.exec.mini-batch.enabled")?,
            step_rows: number("table.exec.mini-batch.size")?.unwrap_or(8 * BATCH_ROWS * tasks.min(cores)),
            two_phase: Some(text("table.optimizer.agg-phase-strategy")?)
                .filter(|it| *it != "auto")
                .map(|it| it == "two_phase"),
            shares_buffers: flag("pipeline.object-reuse")?,
        })
    }
}
