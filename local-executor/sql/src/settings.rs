//! A connection's settings. `SET`, `RESET`, `SHOW`, hints and start-up options all come here.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::time::{Zone, parse_duration};
use crate::{Name, Result, SqlError, SqlState};

/// How much of the newest and the oldest data a rewritten query sees.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Consistency {
    /// The rows of the plain query.
    #[default]
    Exact,
    /// Without the tail, so at most max-lag old.
    Bounded,
    /// With the slices whose source rows have expired.
    Archive,
}

/// The settings that govern the use of projections.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Materialization {
    pub enabled: bool,
    pub required: bool,
    /// Overrides each projection's own limit.
    pub max_lag: Option<Duration>,
    pub consistency: Consistency,
}

/// Everything that a user can set.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Settings {
    pub zone: Zone,
    /// Where names without a schema are found and created.
    pub schema: String,
    pub materialization: Materialization,
    /// Plan windows by slices and ranges of time. Off, every row is copied into each of its windows.
    pub window_slicing: bool,
    /// Run aggregates over one table as pipelines, and keep those for the next statement that is like it.
    pub plan_cache: bool,
    pub statement_timeout: Option<Duration>,
    /// The text of each setting that differs from its default.
    given: BTreeMap<&'static str, String>,
}

const ENABLED: &str = "table.optimizer.materialization-enabled";
const REQUIRED: &str = "table.optimizer.materialization.required";
const MAX_LAG: &str = "table.optimizer.materialization.max-lag";
const CONSISTENCY: &str = "table.optimizer.materialization.consistency";
const SLICING: &str = "table.optimizer.window-slicing-enabled";
const PLAN_CACHE: &str = "table.optimizer.plan-cache-enabled";
pub(crate) const SUB_QUERY: &str = "table.optimizer.materialization.sub-query";

/// Every setting and its default.
const KNOWN: [(&str, &str); 23] = [
    (ENABLED, "false"),
    (REQUIRED, "false"),
    (MAX_LAG, ""),
    (CONSISTENCY, "exact"),
    (SLICING, "true"),
    (PLAN_CACHE, "true"),
    ("execution.runtime-mode", "automatic"),
    ("TimeZone", "UTC"),
    ("search_path", Name::DEFAULT_SCHEMA),
    ("statement_timeout", "0"),
    ("application_name", ""),
    ("extra_float_digits", "1"),
    ("client_min_messages", "notice"),
    ("client_encoding", "UTF8"),
    ("server_encoding", "UTF8"),
    ("server_version", "15.0"),
    ("server_version_num", "150000"),
    ("DateStyle", "ISO, MDY"),
    ("IntervalStyle", "postgres"),
    ("integer_datetimes", "on"),
    ("standard_conforming_strings", "on"),
    ("transaction_isolation", "read committed"),
    ("default_transaction_isolation", "read committed"),
];

impl Default for Settings {
    fn default() -> Self {
        Self {
            zone: Zone::default(),
            schema: Name::DEFAULT_SCHEMA.into(),
            materialization: Materialization::default(),
            window_slicing: true,
            plan_cache: true,
            statement_timeout: None,
            given: BTreeMap::new(),
        }
    }
}

impl Settings {
    /// The settings under which a stored definition is planned.
    pub fn of_definition(schema: &str, zone: Zone) -> Self {
        Self { zone, schema: schema.into(), ..Self::default() }
    }

    /// Changes a setting, or leaves all as it was and says why not.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let (key, default) = find(key)?;
        let lower = value.trim().to_lowercase();
        let invalid = |allowed: &str| {
            SqlState::InvalidParameterValue
                .error(format!("invalid value for \"{key}\": \"{value}\""))
                .with_hint(format!("It can be {allowed}."))
        };
        let mut text = value.to_owned();
        match key {
            ENABLED => self.materialization.enabled = parse_bool(key, value)?,
            REQUIRED => self.materialization.required = parse_bool(key, value)?,
            SLICING => self.window_slicing = parse_bool(key, value)?,
            PLAN_CACHE => self.plan_cache = parse_bool(key, value)?,
            MAX_LAG if lower.is_empty() => self.materialization.max_lag = None,
            MAX_LAG => self.materialization.max_lag = Some(parse_duration(key, value)?),
            CONSISTENCY => {
                self.materialization.consistency = match lower.as_str() {
                    "exact" => Consistency::Exact,
                    "bounded" => Consistency::Bounded,
                    "archive" => Consistency::Archive,
                    _ => return Err(invalid("exact, bounded or archive")),
                }
            }
            "execution.runtime-mode" => match lower.as_str() {
                "automatic" | "batch" => {}
                "streaming" => return Err(SqlError::unsupported("the streaming runtime mode")),
                _ => return Err(invalid("automatic or batch")),
            },
            "TimeZone" => {
                self.zone = Zone::parse(value)?;
                text = self.zone.name().to_string();
            }
            "search_path" => self.schema = first_schema(value),
            "statement_timeout" => {
                self.statement_timeout = Some(parse_duration(key, value)?).filter(|it| !it.is_zero())
            }
            "application_name" => {}
            // Floats are always sent with the digits that read back as the same value.
            "extra_float_digits" if lower.parse::<i8>().is_ok() => {}
            "client_min_messages" if ["debug", "log", "notice", "warning", "error"].contains(&lower.as_str()) => {
                text = lower
            }
            "client_encoding" if ["utf8", "utf-8", "'utf-8'", "unicode", "sql_ascii"].contains(&lower.as_str()) => {
                text = default.into();
            }
            "DateStyle" if lower.starts_with("iso") => text = default.into(),
            _ if lower == default.to_lowercase() => text = default.into(),
            _ => return Err(invalid(&format!("\"{default}\""))),
        }
        self.given.insert(key, text);
        Ok(())
    }

    /// Sets the schema by its exact name, which may hold what `search_path` would split at.
    pub fn use_schema(&mut self, schema: &str) {
        self.schema = schema.into();
        self.given.insert("search_path", schema.into());
    }

    /// A setting's proper name and its value.
    pub fn get(&self, key: &str) -> Result<(&'static str, &str)> {
        let (key, default) = find(key)?;
        Ok((key, self.given.get(key).map_or(default, String::as_str)))
    }

    /// Every setting and its value.
    pub fn all(&self) -> impl Iterator<Item = (&'static str, &str)> {
        KNOWN.iter().filter_map(|(key, _)| self.get(key).ok())
    }

    /// Whether the client has asked not to be sent notices.
    pub fn is_quiet(&self) -> bool {
        matches!(self.get("client_min_messages"), Ok((_, "warning" | "error")))
    }
}

/// The options that a hint may carry.
pub(crate) const HINT_KEYS: [&str; 7] = [ENABLED, REQUIRED, MAX_LAG, CONSISTENCY, SLICING, PLAN_CACHE, SUB_QUERY];

fn find(key: &str) -> Result<(&'static str, &'static str)> {
    let key = if key.eq_ignore_ascii_case("table.local-time-zone") { "TimeZone" } else { key };
    if key.eq_ignore_ascii_case(SUB_QUERY) {
        return Err(SqlState::InvalidParameterValue
            .error(format!("\"{SUB_QUERY}\" is a hint, not a setting"))
            .with_hint("Put it in /*+ OPTIONS(…) */ after the SELECT of the subquery."));
    }
    KNOWN.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(key)).ok_or_else(|| {
        SqlState::UndefinedObject
            .error(format!("unknown setting \"{key}\""))
            .suggesting(key, KNOWN.iter().map(|(name, _)| *name))
    })
}

fn first_schema(path: &str) -> String {
    let mut schemas = path.split(',').map(|schema| schema.trim().trim_matches('"'));
    let first = schemas.find(|schema| !matches!(*schema, "" | "$user" | "pg_catalog"));
    first.unwrap_or(Name::DEFAULT_SCHEMA).to_owned()
}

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
pub fn check_options(owner: &str, options: &crate::Options, known: &[&str]) -> Result<()> {
    match options.keys().find(|key| !known.contains(&key.as_str())) {
        Some(key) => Err(SqlState::InvalidParameterValue
            .error(format!("unknown option \"{key}\" for {owner}"))
            .with_detail(format!("The options are: {}.", known.join(", ")))
            .suggesting(key, known.iter().copied())),
        None => Ok(()),
    }
}
