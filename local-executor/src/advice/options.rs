//! A table's options for automatic projections.

use std::time::Duration;

use hopgate_types::time::parse_duration;
use hopgate_types::{OptionMap, Result, SqlState, parse_bool};

#[derive(Debug, Clone, Copy, PartialEq)]
enum SpaceBudget {
    Share(f64),
    Bytes(f64),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct AutomaticOptions {
    pub(crate) is_on: bool,
    budget: SpaceBudget,
    /// The time over which a projection has to be worth its upkeep.
    pub(super) trial: Duration,
}

impl AutomaticOptions {
    pub(crate) const KEYS: [&str; 3] = ["projections.auto", "projections.auto.budget", "projections.auto.trial"];

    pub(crate) fn parse(options: &OptionMap) -> Result<Self> {
        let [switch, budget, trial] = Self::KEYS;
        let text = options.get(budget).map_or("25%", String::as_str);
        let units = [("%", 0.0), ("KB", 1e3), ("MB", 1e6), ("GB", 1e9), ("TB", 1e12)];
        let parsed = units.into_iter().find_map(|(unit, bytes)| {
            let number: f64 = text.trim().to_uppercase().strip_suffix(unit)?.trim().parse().ok()?;
            (number.is_finite() && number >= 0.0).then_some(if unit == "%" {
                SpaceBudget::Share(number / 100.0)
            } else {
                SpaceBudget::Bytes(number * bytes)
            })
        });
        let invalid = || {
            SqlState::InvalidParameterValue
                .error(format!("invalid value for \"{budget}\": \"{text}\""))
                .with_hint("Give a share of the table, such as '25%', or a size, such as '500 MB'.")
        };
        let trial = options.get(trial).map_or(Ok(Duration::from_secs(86_400)), |text| parse_duration(trial, text))?;
        if trial < Duration::from_secs(1) {
            return Err(SqlState::InvalidParameterValue.error("\"projections.auto.trial\" is at least '1 s'"));
        }
        Ok(Self {
            is_on: options.get(switch).map_or(Ok(false), |text| parse_bool(switch, text))?,
            budget: parsed.ok_or_else(invalid)?,
            trial,
        })
    }

    /// The bytes that projections may take, beside a table of this size.
    pub(super) fn budget(&self, table_bytes: u64) -> f64 {
        match self.budget {
            SpaceBudget::Share(share) => share * table_bytes as f64,
            SpaceBudget::Bytes(bytes) => bytes,
        }
    }
}
