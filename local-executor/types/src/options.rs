//! The options of a table, a projection or a hint.

use std::collections::BTreeMap;

use crate::{Result, SqlState};

/// `'key' = 'value'` pairs.
pub type OptionMap = BTreeMap<String, String>;

/// Reads the value of the boolean option `key`.
pub fn parse_bool(key: &str, value: &str) -> Result<bool> {
    match value.trim().to_lowercase().as_str() {
        "true" | "on" | "yes" | "1" => Ok(true),
        "false" | "off" | "no" | "0" => Ok(false),
        _ => Err(SqlState::InvalidParameterValue
            .error(format!("invalid value for \"{key}\": \"{value}\""))
            .with_hint("It can be true or false.")),
    }
}

/// Fails on the first of the options of `owner` that is not `known`, and suggests the nearest.
pub fn check_options(owner: &str, options: &OptionMap, known: &[&str]) -> Result<()> {
    match options.keys().find(|key| !known.contains(&key.as_str())) {
        Some(key) => Err(SqlState::InvalidParameterValue
            .error(format!("unknown option \"{key}\" for {owner}"))
            .with_detail(format!("The options are: {}.", known.join(", ")))
            .suggesting(key, known.iter().copied())),
        None => Ok(()),
    }
}
