//! The SQL dialect, which decides a statement's meaning where Postgres and Flink read the same syntax differently.

use crate::{Result, SqlState};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Dialect {
    Postgres,
    Flink,
}

impl Dialect {
    /// The setting that chooses the dialect.
    pub const SETTING: &str = "table.sql-dialect";

    /// Reads that setting's value. `None` is `auto`.
    pub fn parse(value: &str) -> Result<Option<Self>> {
        match value.trim().to_lowercase().as_str() {
            "auto" => Ok(None),
            "postgres" => Ok(Some(Self::Postgres)),
            "flink" | "default" => Ok(Some(Self::Flink)),
            _ => Err(SqlState::InvalidParameterValue
                .error(format!("invalid value for \"{}\": \"{value}\"", Self::SETTING))
                .with_hint("It can be auto, postgres or flink.")),
        }
    }

    /// The dialect's name as a value of the setting.
    pub fn name(self) -> &'static str {
        match self {
            Self::Postgres => "postgres",
            Self::Flink => "flink",
        }
    }
}

impl std::fmt::Display for Dialect {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Postgres => "Postgres",
            Self::Flink => "Flink",
        })
    }
}
