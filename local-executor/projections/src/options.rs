//! The options of a projection.

use std::time::Duration;

use hopgate_sql::time::parse_duration;
use hopgate_sql::{Options, Result, SqlState, check_options};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ProjectionOptions {
    pub max_lag: Duration,
    pub retention: Option<Duration>,
}

impl ProjectionOptions {
    pub fn parse(options: &Options) -> Result<Self> {
        check_options("a projection", options, &["max-lag", "retention"])?;
        let max_lag = options.get("max-lag").map(|text| parse_duration("max-lag", text)).transpose()?;
        Ok(Self { max_lag: max_lag.unwrap_or(Duration::from_secs(300)), retention: retention(options)? })
    }
}

/// The option `retention`, of a projection or a managed table.
pub fn retention(options: &Options) -> Result<Option<Duration>> {
    match options.get("retention").map(|text| parse_duration("retention", text)).transpose()? {
        // A bare number is milliseconds, and whoever writes '30' does not mean to lose everything.
        Some(short) if short < Duration::from_secs(1) => Err(SqlState::InvalidParameterValue
            .error("\"retention\" must be at least 1 s")
            .with_hint("Give a unit, as in '30 d'.")),
        retention => Ok(retention.map(|it| it.min(Duration::from_secs(10_000 * 366 * 86_400)))),
    }
}
