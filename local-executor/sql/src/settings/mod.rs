//! A connection's settings. `SET`, `RESET`, `SHOW`, hints and start-up options all come here.

pub(crate) mod jobs;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hopgate_exec::function::ConnectionFacts;
use hopgate_types::time::{Zone, parse_duration};
use hopgate_types::{Dialect, Name, Notice, OptionMap, Result, SqlState, parse_bool};

pub(crate) use jobs::DELAY_JOIN;
pub use jobs::is_tuning_setting;

use crate::Query;

/// How much of the newest and the oldest data a rewritten query sees.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Consistency {
    /// The query gives the same rows as it would without projections.
    #[default]
    Exact,
    /// The tail is left out, so the result is at most max-lag old.
    Bounded,
    /// The result includes the slices whose source rows have expired.
    Archive,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum RuntimeMode {
    /// A SELECT reads a snapshot, and an INSERT from a source that never ends is a job.
    #[default]
    Automatic,
    Batch,
    Streaming,
}

/// The settings that govern the use of projections.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Materialization {
    pub enabled: bool,
    /// Whether only a table's `projections.auto` has enabled them. A query that falls back then gets no notice.
    pub is_implied: bool,
    pub required: bool,
    /// Overrides each projection's own limit.
    pub max_lag: Option<Duration>,
    pub consistency: Consistency,
}

/// Everything that a user can set.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Settings {
    pub zone: Zone,
    /// The dialect that was set. `None` is `auto`.
    pub dialect: Option<Dialect>,
    /// Whether expressions have the types that they have in the state of a job of format 1. An integer literal makes
    /// CASE and its kin a BIGINT, SIGN of an integer is a DOUBLE, and an epoch and `::numeric` are decimals with a
    /// fixed scale.
    pub has_released_types: bool,
    /// Within a view of Postgres's dialect: the zone in which it was made, and in which its literals are read.
    pub zone_of_literals: Option<Zone>,
    /// Where names without a schema are found. Never empty.
    path: Arc<[String]>,
    /// The connected role. Cached plans are keyed by settings, so each role has its own.
    pub role: Arc<str>,
    pub database: Arc<str>,
    pub materialization: Materialization,
    /// Plan windows by slices and ranges of time. Off, every row is copied into each of its windows.
    pub window_slicing: bool,
    /// Run aggregates over one table as pipelines, and cache them for later statements of the same shape.
    pub plan_cache: bool,
    pub mode: RuntimeMode,
    /// The options of the statement's LOOKUP hints.
    pub lookups: Vec<OptionMap>,
    pub statement_timeout: Option<Duration>,
    /// How long the client may be silent outside a transaction.
    pub idle_timeout: Option<Duration>,
    /// How long the client may be silent inside a transaction, leave a result unread, or send nothing to a COPY.
    pub stall_timeout: Option<Duration>,
    /// The text of each setting that differs from its default.
    given: BTreeMap<&'static str, String>,
}

const ENABLED: &str = "table.optimizer.materialization-enabled";
const REQUIRED: &str = "table.optimizer.materialization.required";
const MAX_LAG: &str = "table.optimizer.materialization.max-lag";
const CONSISTENCY: &str = "table.optimizer.materialization.consistency";
const SLICING: &str = "table.optimizer.window-slicing-enabled";
const PLAN_CACHE: &str = "table.optimizer.plan-cache-enabled";
const FLINKS_ZONE: &str = "table.local-time-zone";
pub(crate) const SUB_QUERY: &str = "table.optimizer.materialization.sub-query";

/// Every setting and its default.
const KNOWN: &[(&str, &str)] = &[
    (ENABLED, "false"),
    (REQUIRED, "false"),
    (MAX_LAG, ""),
    (CONSISTENCY, "exact"),
    (SLICING, "true"),
    (PLAN_CACHE, "true"),
    (Dialect::SETTING, "auto"),
    ("execution.runtime-mode", "automatic"),
    ("TimeZone", "UTC"),
    ("search_path", Name::DEFAULT_SCHEMA),
    ("statement_timeout", "0"),
    ("idle_session_timeout", "1 h"),
    ("idle_in_transaction_session_timeout", "10 min"),
    (Settings::READ_ONLY, "off"),
    (Settings::READ_ONLY_BY_DEFAULT, "off"),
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
    (Settings::ISOLATION, "read committed"),
    (Settings::ISOLATION_BY_DEFAULT, "read committed"),
    ("bytea_output", "hex"),
    ("default_table_access_method", "heap"),
    ("default_tablespace", ""),
    ("in_hot_standby", "off"),
    ("jit", "off"),
    ("lc_collate", "C"),
    ("lock_timeout", "0"),
    ("max_identifier_length", "255"),
    ("max_index_keys", "32"),
    ("password_encryption", "scram-sha-256"),
    ("synchronous_commit", "on"),
];

impl Default for Settings {
    fn default() -> Self {
        Self {
            zone: Zone::default(),
            dialect: None,
            has_released_types: false,
            zone_of_literals: None,
            path: [Name::DEFAULT_SCHEMA.into()].into(),
            role: "".into(),
            database: "hopgate".into(),
            materialization: Materialization::default(),
            window_slicing: true,
            plan_cache: true,
            mode: RuntimeMode::Automatic,
            lookups: Vec::new(),
            statement_timeout: None,
            idle_timeout: Some(Duration::from_secs(3600)),
            stall_timeout: Some(Duration::from_secs(600)),
            given: BTreeMap::new(),
        }
    }
}

impl Settings {
    /// This setting lasts for one transaction. Unless it is set, it follows `default_transaction_read_only`.
    pub const READ_ONLY: &str = "transaction_read_only";
    pub(crate) const READ_ONLY_BY_DEFAULT: &str = "default_transaction_read_only";
    /// This setting lasts for one transaction. Unless it is set, it follows `default_transaction_isolation`.
    pub const ISOLATION: &str = "transaction_isolation";
    pub(crate) const ISOLATION_BY_DEFAULT: &str = "default_transaction_isolation";

    /// Enables projections, unless a setting has decided on them or on their consistency. Returns whether it has.
    pub fn imply_materialization(&mut self) -> bool {
        let own = &mut self.materialization;
        own.is_implied = !self.given.contains_key(ENABLED) && !own.enabled && own.consistency == Consistency::Exact;
        own.enabled |= own.is_implied;
        own.is_implied
    }

    /// The settings under which a stored definition is planned for this connection.
    pub fn of_definition(&self, schema: &str, other_schemas: &[String], dialect: Dialect) -> Self {
        let path = [schema.to_owned()].into_iter().chain(other_schemas.iter().cloned()).collect();
        Self { path, dialect: Some(dialect), zone_of_literals: None, ..self.clone() }
    }

    /// The dialect of a statement. `is_flinks` says that it has Flink's syntax, or runs as a stream.
    pub fn dialect_for(&self, is_flinks: bool) -> Dialect {
        self.dialect.unwrap_or(if is_flinks { Dialect::Flink } else { Dialect::Postgres })
    }

    pub fn in_dialect(&self, dialect: Dialect) -> Self {
        Self { dialect: Some(dialect), ..self.clone() }
    }

    /// The dialect of a batch query.
    pub fn dialect_of(&self, query: &Query) -> Dialect {
        self.dialect_for(query.spelling.is_flinks)
    }

    /// Where names without a schema are created.
    pub fn schema(&self) -> &str {
        &self.path[0]
    }

    /// The schemas in which names without a schema are looked for, in order.
    pub fn path(&self) -> &[String] {
        &self.path
    }

    /// The result of `version()`. Clients look for Postgres's version in it.
    pub fn version(&self) -> Result<String> {
        Ok(format!("PostgreSQL {} (Hopgate {})", self.get("server_version")?.1, env!("CARGO_PKG_VERSION")))
    }

    pub fn is_read_only(&self) -> bool {
        matches!(self.get(Self::READ_ONLY), Ok((_, "on")))
    }

    pub fn is_repeatable_read(&self) -> bool {
        matches!(self.get(Self::ISOLATION), Ok((_, "repeatable read")))
    }

    /// The value of one of the flags of streaming queries.
    pub fn is_on(&self, key: &str) -> bool {
        matches!(self.get(key), Ok((_, "true")))
    }

    /// Whether a streaming SELECT gives its final rows, and not their changes.
    pub fn shows_table(&self) -> bool {
        matches!(self.get("sql-client.execution.result-mode"), Ok((_, "table")))
    }

    /// The settings that have been set and that a job keeps.
    pub fn of_job(&self) -> OptionMap {
        let is_kept = |key: &str| {
            ["TimeZone", "search_path", Dialect::SETTING].contains(&key) || jobs::ALL[3..].iter().any(|it| it.0 == key)
        };
        self.given.iter().filter(|(key, _)| is_kept(key)).map(|(key, value)| (key.to_string(), value.clone())).collect()
    }

    /// Converts a value that a user has written to the form that [`Self::set`] takes. `TimeZone` is Postgres's setting,
    /// where an offset such as `+08:00` is west of Greenwich, unless the dialect is Flink's. A plain number of hours is
    /// east.
    pub fn as_written(&self, key: &str, value: &str) -> String {
        let value = value.to_owned();
        match (key.eq_ignore_ascii_case("TimeZone"), self.dialect) {
            (true, Some(Dialect::Flink)) => Zone::parse(&value).map_or(value, |zone| zone.name().to_string()),
            (true, _) if let Ok(hours) = value.trim().parse::<f64>() => {
                let (minutes, [east, west]) =
                    ((hours.abs() * 60.0).round() as u64, if hours < 0.0 { ['-', '+'] } else { ['+', '-'] });
                let offset = format!("{:02}:{:02}", minutes / 60, minutes % 60);
                format!("<{east}{0}>{west}{0}", offset.strip_suffix(":00").unwrap_or(&offset))
            }
            (true, _) if value.trim().starts_with(['+', '-']) => format!("UTC{}", value.trim()),
            _ => value,
        }
    }

    /// Changes a setting. On an error, all settings stay as they were.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let (spelt_key, (key, default)) = (key, find(key)?);
        if value.len() > 4096 || value.contains('\0') {
            let message = format!("the value of \"{key}\" may have 4096 bytes, and no zero byte");
            return Err(SqlState::InvalidParameterValue.error(message));
        }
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
            "execution.runtime-mode" => {
                self.mode = match lower.as_str() {
                    "automatic" => RuntimeMode::Automatic,
                    "batch" => RuntimeMode::Batch,
                    "streaming" => RuntimeMode::Streaming,
                    _ => return Err(invalid("automatic, batch or streaming")),
                }
            }
            _ if let Some(kept) = jobs::checked(key, value)? => text = kept,
            Dialect::SETTING => {
                self.dialect = Dialect::parse(value)?;
                text = self.dialect.map_or(default, Dialect::name).into();
            }
            // Under Postgres's name, the setting reads GMT-8 as POSIX does, and shows it so.
            "TimeZone" if !spelt_key.eq_ignore_ascii_case(FLINKS_ZONE) && is_posix(value) => {
                self.zone = Zone::parse_posix(value)?;
                text = value.trim().to_ascii_uppercase();
            }
            "TimeZone" => {
                self.zone =
                    if value.contains(char::is_numeric) { Zone::parse(value) } else { Zone::parse_posix(value) }?;
                text = self.zone.name().to_string();
            }
            "search_path" => self.path = schemas(value),
            "statement_timeout" => self.statement_timeout = timeout(key, value)?,
            "idle_session_timeout" => self.idle_timeout = timeout(key, value)?,
            "idle_in_transaction_session_timeout" => self.stall_timeout = timeout(key, value)?,
            Self::READ_ONLY | Self::READ_ONLY_BY_DEFAULT => {
                text = if parse_bool(key, value)? { "on" } else { "off" }.into()
            }
            Self::ISOLATION | Self::ISOLATION_BY_DEFAULT => match lower.as_str() {
                "read uncommitted" | "read committed" | "repeatable read" => text = lower,
                _ => return Err(invalid("read committed or repeatable read")),
            },
            "application_name" => text.truncate(text.floor_char_boundary(255)),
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

    /// A setting's proper name and its value.
    pub fn get(&self, key: &str) -> Result<(&'static str, &str)> {
        let (key, default) = find(key)?;
        let inherited = || match key {
            Self::READ_ONLY => self.given.get(Self::READ_ONLY_BY_DEFAULT),
            Self::ISOLATION => self.given.get(Self::ISOLATION_BY_DEFAULT),
            _ => None,
        };
        Ok((key, self.given.get(key).or_else(inherited).map_or(default, String::as_str)))
    }

    /// Every setting and its value.
    pub fn all(&self) -> impl Iterator<Item = (&'static str, &str)> {
        known().filter_map(|(key, _)| self.get(key).ok())
    }

    /// Whether `client_min_messages` lets this notice be sent to the client.
    pub fn wants(&self, notice: &Notice) -> bool {
        match self.get("client_min_messages") {
            Ok((_, "error")) => false,
            Ok((_, "warning")) => notice.is_warning,
            _ => true,
        }
    }
}

/// The options that a hint may carry.
pub(crate) const HINT_KEYS: [&str; 7] = [ENABLED, REQUIRED, MAX_LAG, CONSISTENCY, SLICING, PLAN_CACHE, SUB_QUERY];

fn known() -> impl Iterator<Item = (&'static str, &'static str)> {
    KNOWN.iter().copied().chain(jobs::ALL.iter().map(|it| (it.0, it.1)))
}

fn find(key: &str) -> Result<(&'static str, &'static str)> {
    let key = if key.eq_ignore_ascii_case(FLINKS_ZONE) { "TimeZone" } else { key };
    if key.eq_ignore_ascii_case(SUB_QUERY) {
        return Err(SqlState::InvalidParameterValue
            .error(format!("\"{SUB_QUERY}\" is a hint, not a setting"))
            .with_hint("Put it in /*+ OPTIONS(…) */ after the SELECT of the subquery."));
    }
    known().find(|(name, _)| name.eq_ignore_ascii_case(key)).ok_or_else(|| {
        SqlState::UndefinedObject
            .error(format!("unknown setting \"{key}\""))
            .suggesting(key, known().map(|(name, _)| name))
    })
}

/// Whether a zone is a label and then an offset, such as `GMT-8` or `<+08>-08`.
fn is_posix(zone: &str) -> bool {
    let offset = Zone::without_label(zone);
    offset.len() < zone.trim().len() && offset.starts_with(['+', '-'])
}

fn timeout(key: &str, value: &str) -> Result<Option<Duration>> {
    Ok(Some(parse_duration(key, value)?).filter(|it| !it.is_zero()))
}

/// The schemas of a `search_path`: names with commas between them, each perhaps in double quotes.
fn schemas(path: &str) -> Arc<[String]> {
    let mut is_quoted = false;
    let names = path.split(|character| {
        is_quoted ^= character == '"';
        character == ',' && !is_quoted
    });
    let names = names.map(|name| match name.trim().strip_prefix('"').and_then(|it| it.strip_suffix('"')) {
        Some(quoted) => quoted.replace("\"\"", "\""),
        None => name.trim().to_ascii_lowercase(),
    });
    let names: Arc<[_]> = names.filter(|name| !matches!(name.as_str(), "" | "$user" | "pg_catalog")).collect();
    if names.is_empty() { [Name::DEFAULT_SCHEMA.into()].into() } else { names }
}

impl ConnectionFacts for Settings {
    fn role(&self) -> &str {
        &self.role
    }

    fn database(&self) -> &str {
        &self.database
    }

    fn current_schema(&self) -> &str {
        self.schema()
    }

    fn server_version(&self) -> Result<String> {
        self.version()
    }

    fn setting(&self, key: &str) -> Result<&str> {
        Ok(self.get(key)?.1)
    }
}
