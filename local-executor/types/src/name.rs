//! The names of tables, views and projections.

use std::fmt;

/// A name with its schema. Both parts are already folded to their stored case.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    pub schema: String,
    pub name: String,
}

impl Name {
    /// The schema that always exists, and that a new connection starts in.
    pub const DEFAULT_SCHEMA: &str = "public";
    /// The schema of a connection's temporary objects, which only that connection has.
    pub const TEMPORARY_SCHEMA: &str = "pg_temp";

    pub fn new(schema: impl Into<String>, name: impl Into<String>) -> Self {
        Self { schema: schema.into(), name: name.into() }
    }

    /// The name as SQL that reads back as the same name.
    pub fn to_sql(&self) -> String {
        match self.schema.as_str() {
            Self::DEFAULT_SCHEMA => quote(&self.name),
            schema => format!("{}.{}", quote(schema), quote(&self.name)),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.schema.as_str() {
            Self::DEFAULT_SCHEMA | "" => f.write_str(&self.name),
            schema => write!(f, "{schema}.{}", self.name),
        }
    }
}

/// A name as a statement gives it, perhaps without a schema.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PartialName {
    pub schema: Option<String>,
    pub name: String,
}

impl PartialName {
    /// The full name, in `default_schema` unless the statement gave another.
    pub fn resolve(&self, default_schema: &str) -> Name {
        Name::new(self.schema.as_deref().unwrap_or(default_schema), &self.name)
    }
}

impl From<Name> for PartialName {
    fn from(name: Name) -> Self {
        Self { schema: Some(name.schema), name: name.name }
    }
}

/// The reserved words, separated by spaces. They are names only when quoted.
pub const RESERVED: &str = "all and any array as asc both case cast check collate column constraint create default \
    desc distinct do else end except false fetch for foreign from grant group having in intersect into leading \
    limit map not null offset on only or order primary references row select some table then to trailing true \
    union unique user using watermark when where window with";

/// An identifier as SQL that reads back as the same.
pub fn quote(identifier: &str) -> String {
    if identifier.is_empty() || RESERVED.split(' ').any(|word| word == identifier) {
        format!("\"{identifier}\"")
    } else {
        datafusion::common::utils::quote_identifier(identifier).into_owned()
    }
}

/// The index of the parameter `$1`, `$2`, …
pub fn parameter_index(name: &str) -> Option<usize> {
    name.strip_prefix('$')?.parse::<usize>().ok()?.checked_sub(1)
}

/// The extra column that DELETE and UPDATE read from their target: each row's number in the snapshot.
pub const ROW_NUMBER: &str = "\u{1}row";
