//! The options of a projection.

use std::time::Duration;

use hopgate_types::time::parse_duration;
use hopgate_types::{OptionMap, Result, check_options};

use super::retention::Retention;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ProjectionOptions {
    pub max_lag: Duration,
    pub retention: Option<Retention>,
}

impl ProjectionOptions {
    pub fn parse(options: &OptionMap) -> Result<Self> {
        check_options("a projection", options, &[&["max-lag"], &Retention::OPTIONS[..]].concat())?;
        let max_lag = options.get("max-lag").map(|text| parse_duration("max-lag", text)).transpose()?;
        Ok(Self { max_lag: max_lag.unwrap_or(Duration::from_secs(300)), retention: Retention::parse(options)? })
    }
}
