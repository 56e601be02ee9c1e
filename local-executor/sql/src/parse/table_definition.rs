//! A table as statements declare and change it.

use std::collections::BTreeMap;

use hopgate_types::{Dialect, OptionMap, PartialName};

use super::ddl_statement::OptionChanges;
use super::statement::Query;

/// A table as CREATE TABLE declares it. Types and expressions are kept as SQL, to be resolved in a dialect.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct TableDefinition {
    pub columns: Vec<ColumnDefinition>,
    pub watermark: Option<WatermarkDefinition>,
    /// The columns that identify a row.
    pub primary_key: Vec<String>,
    /// Whether a row fails if another has its key. Otherwise it replaces that row.
    pub is_key_enforced: bool,
    /// The stored names of dropped columns, which files may still have.
    pub dropped_columns: Vec<String>,
    pub partitioned_by: Vec<String>,
    pub options: OptionMap,
    /// Whether a job of its own fills the table. The key is then that of a query, and so may be NULL.
    pub is_materialized: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ColumnDefinition {
    pub name: String,
    /// The column's name and then its fields' names, depth first, in the case that they were declared in. A quoted name
    /// is empty here. The list is empty if no name was folded to lower case.
    pub spellings: Vec<String>,
    pub kind: ColumnKind,
    pub traits: ColumnTraits,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ColumnKind {
    /// A stored column. With `metadata`, a connector fills it from the record's metadata under that key.
    Stored {
        data_type: String,
        nullable: bool,
        metadata: Option<String>,
    },
    Computed {
        expression: String,
        dialect: Dialect,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WatermarkDefinition {
    pub column: String,
    pub expression: String,
}

/// What can be said of a column without changing how it is stored.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ColumnTraits {
    /// The name that statements know the column by, if that is not the one that it is stored under.
    pub shown_name: Option<String>,
    pub default: Option<ColumnDefault>,
    /// Whether writes refuse NULL, although the files allow it.
    pub is_required: bool,
    /// Whether INSERT gives a METADATA column a value, which goes into the record's metadata.
    pub is_persisted: bool,
    /// For a timestamp of an odd precision: the digits that a write keeps, and whether it rounds the rest.
    pub digits: Option<(u8, bool)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ColumnDefault {
    Expression {
        sql: String,
        dialect: Dialect,
    },
    /// A serial or identity column. With `is_always`, a write may give it no value of its own.
    Identity {
        start: i64,
        step: i64,
        is_always: bool,
    },
}

/// CREATE TABLE.
#[derive(Debug, Clone)]
pub struct NewTable {
    pub name: PartialName,
    pub definition: TableDefinition,
    pub likes: Vec<TableLike>,
    /// The comment on each column, by its name. That on the table has the empty name.
    pub comments: BTreeMap<String, String>,
    pub if_not_exists: bool,
    pub drops_on_commit: bool,
}

/// A LIKE clause: Postgres's among the columns, or Flink's after the options.
#[derive(Debug, Clone)]
pub struct TableLike {
    pub source: PartialName,
    /// How many declared columns come before those of the source.
    pub place: usize,
    pub is_flinks: bool,
    /// What is to become of each part of the source, such as DEFAULTS or ALL, in the order written.
    pub clauses: Vec<(LikeMode, &'static str)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LikeMode {
    Including,
    Excluding,
    Overwriting,
}

impl TableLike {
    pub fn mode(&self, part: &str) -> LikeMode {
        let last = |name: &str| self.clauses.iter().rev().find(|it| it.1 == name || !self.is_flinks && it.1 == "ALL");
        last(part).or(last("ALL")).map(|it| it.0).unwrap_or(match part {
            _ if !self.is_flinks => LikeMode::Excluding,
            "OPTIONS" => LikeMode::Overwriting,
            _ => LikeMode::Including,
        })
    }
}

/// CREATE TABLE … AS, and SELECT INTO.
#[derive(Debug, Clone)]
pub struct TableFromQuery {
    pub table: NewTable,
    /// Other names for the query's first columns.
    pub names: Vec<String>,
    pub rows: Query,
    /// The query's text, if it can be that of a job.
    pub text: Option<String>,
    pub has_data: bool,
    pub or_replace: bool,
}

/// One action of ALTER TABLE.
#[derive(Debug, Clone)]
pub enum TableChange {
    AddColumn { column: ColumnDefinition, comment: Option<String>, if_not_exists: bool },
    DropColumn { column: String, if_exists: bool, cascade: bool },
    RenameColumn { column: String, to: String },
    SetType { column: String, data_type: String },
    SetDefault { column: String, default: Option<ColumnDefault> },
    SetRequired { column: String, is_required: bool },
    Options(OptionChanges),
}
