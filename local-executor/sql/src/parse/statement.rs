//! What a statement asks for, once it has been read.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use datafusion::sql::sqlparser::ast;
use hopgate_types::{CopyFormat, Dialect, OptionMap, PartialName, Result};

use super::access::AccessChange;
use super::catalog::CatalogQuery;
use super::hints::Hints;
use super::normalize::Spelling;

/// A statement and its text.
#[derive(Debug, Clone)]
pub struct Parsed {
    /// The statement's text, with passwords and other secrets masked.
    pub text: Arc<str>,
    pub statement: Statement,
    pub spelling: Spelling,
}

#[derive(Debug, Clone)]
pub enum Statement {
    Query(Query),
    /// A query that may be about Postgres's catalogs.
    Catalog(CatalogQuery),
    Explain(ExplainMode, Query),
    ExplainInsert(Write),
    Inspect(PartialName, Inspection),
    Write(Write),
    CopyIn {
        table: PartialName,
        columns: Vec<String>,
        format: CopyFormat,
    },
    CopyOut {
        query: Box<Statement>,
        format: CopyFormat,
    },
    Define(DdlStatement),
    /// SET or RESET. A `value` of `None` means the default.
    Set {
        key: String,
        value: Option<String>,
        /// Whether the value lasts only until the transaction ends.
        is_local: bool,
    },
    ResetAll,
    Use(String),
    Show(Show),
    Begin {
        read_only: Option<bool>,
    },
    Commit,
    Rollback,
    Savepoint(String),
    Release(String),
    RollbackTo(String),
    Declare {
        name: String,
        query: Box<Statement>,
        is_binary: bool,
        /// Whether the cursor outlasts its transaction, as with WITH HOLD.
        is_held: bool,
    },
    /// FETCH. A `count` of `None` means all rows.
    Fetch {
        name: String,
        count: Option<u64>,
    },
    Move {
        name: String,
        count: Option<u64>,
    },
    /// CLOSE. `None` means all cursors.
    Close(Option<String>),
    /// Nobody can LISTEN, so there is nothing to undo. Connection pools send it.
    Unlisten,
    /// DEALLOCATE. `None` means all prepared statements.
    Deallocate(Option<String>),
    DiscardAll,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExplainMode {
    Plan,
    Analyze,
    Rewrite,
}

/// A question about a managed table that is answered by inspecting its files.
#[derive(Debug, Clone)]
pub enum Inspection {
    /// SHOW PARTITIONS
    Partitions(PartitionSpec),
    /// CHECK TABLE
    Problems,
    /// EXPLAIN ALTER TABLE … SET
    Conversion(OptionMap),
}

/// `PARTITION (dt = '2022-08-01', site)`
#[derive(Debug, Clone, Default)]
pub struct PartitionSpec {
    /// Each column with its value's text, or NULL.
    pub fixed: Vec<(String, Option<String>)>,
    pub free: Vec<String>,
}

/// A change to a table's rows.
#[derive(Debug, Clone)]
pub struct Write {
    pub table: PartialName,
    /// The columns that `rows` gives values for. For INSERT, an empty list means all.
    pub columns: Vec<String>,
    /// For DELETE and UPDATE, each row begins with the number of the row that it changes. For
    /// UPDATE, it ends with that row as it was.
    pub rows: Query,
    pub kind: WriteKind,
    /// The PARTITION clauses. Only DROP PARTITION has more than one.
    pub partitions: Vec<PartitionSpec>,
    /// The column of SEQUENCE BY.
    pub sequence: Option<String>,
    /// The text of a statement that can be a job.
    pub text: Option<Arc<str>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WriteKind {
    Insert,
    Overwrite,
    Delete,
    Update,
    Truncate,
    /// APPLY CHANGES
    Apply,
    DropPartitions {
        if_exists: bool,
    },
}

/// A change to the catalog.
#[derive(Debug, Clone)]
pub enum DdlStatement {
    CreateSchema {
        name: String,
        if_not_exists: bool,
    },
    DropSchema {
        name: String,
        if_exists: bool,
        cascade: bool,
    },
    CreateTable {
        name: PartialName,
        table: TableDefinition,
        if_not_exists: bool,
    },
    CreateView {
        name: PartialName,
        sql: String,
        if_not_exists: bool,
        or_replace: bool,
    },
    CreateProjection {
        name: PartialName,
        sql: String,
        options: OptionMap,
        if_not_exists: bool,
    },
    CreateFunction {
        name: PartialName,
        function: FunctionDefinition,
        if_not_exists: bool,
        or_replace: bool,
    },
    /// A change to a job, where `name` is the job's id or its name.
    Job {
        name: String,
        change: JobChange,
    },
    AlterTable {
        name: PartialName,
        change: TableChange,
    },
    AlterProjection {
        name: PartialName,
        change: ProjectionChange,
    },
    Drop {
        kind: ObjectKind,
        names: Vec<PartialName>,
        if_exists: bool,
        cascade: bool,
    },
    Access(AccessChange),
}

impl DdlStatement {
    /// Postgres's tag for the command.
    pub fn tag(&self) -> String {
        let of_kind = |verb, kind: &ObjectKind| format!("{verb} {}", kind.to_string().to_uppercase());
        match self {
            Self::CreateSchema { .. } => "CREATE SCHEMA",
            Self::DropSchema { .. } => "DROP SCHEMA",
            Self::CreateTable { .. } => "CREATE TABLE",
            Self::CreateView { .. } => "CREATE VIEW",
            Self::CreateProjection { .. } => "CREATE PROJECTION",
            Self::CreateFunction { .. } => "CREATE FUNCTION",
            Self::Job { change: JobChange::Stop, .. } => "STOP JOB",
            Self::Job { change: JobChange::Resume, .. } => "RESUME JOB",
            Self::Job { change: JobChange::Drop { .. }, .. } => "DROP JOB",
            Self::Job { .. } => "ALTER JOB",
            Self::AlterTable { .. } => "ALTER TABLE",
            Self::AlterProjection { .. } => "ALTER PROJECTION",
            Self::Drop { kind, .. } => return of_kind("DROP", kind),
            Self::Access(change) => match change {
                AccessChange::Owner { kind, .. } => return of_kind("ALTER", kind),
                AccessChange::CreateRole { .. } => "CREATE ROLE",
                AccessChange::AlterRole { .. } => "ALTER ROLE",
                AccessChange::DropRoles { .. } => "DROP ROLE",
                AccessChange::Privileges { is_granted, .. } | AccessChange::Membership { is_granted, .. } => {
                    if *is_granted {
                        "GRANT"
                    } else {
                        "REVOKE"
                    }
                }
            },
        }
        .into()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ObjectKind {
    Table,
    View,
    Projection,
    Function,
    Job,
}

impl std::fmt::Display for ObjectKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Table => "table",
            Self::View => "view",
            Self::Projection => "projection",
            Self::Function => "function",
            Self::Job => "job",
        })
    }
}

#[derive(Debug, Clone)]
pub enum TableChange {
    AddColumns(Vec<ColumnDefinition>),
    Options(OptionChanges),
}

#[derive(Debug, Clone)]
pub enum ProjectionChange {
    Suspend,
    Resume,
    Refresh,
    Rebuild,
    Options(OptionChanges),
}

#[derive(Debug, Clone)]
pub enum JobChange {
    Stop,
    Resume,
    Drop { if_exists: bool },
    Settings(OptionChanges),
    Query(Box<Write>),
}

/// A function as CREATE FUNCTION declares it. Types and the body are kept as SQL.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FunctionDefinition {
    /// Each parameter's name and type.
    pub parameters: Vec<(String, String)>,
    pub returns: String,
    pub body: String,
    /// The declared volatility. With `None`, it is inferred from the body.
    pub is_volatile: Option<bool>,
    pub dialect: Dialect,
}

/// Options to set, and those without a value to reset.
pub type OptionChanges = BTreeMap<String, Option<String>>;

/// A table as CREATE TABLE declares it. Types and expressions are kept as SQL, to be resolved in a dialect.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct TableDefinition {
    pub columns: Vec<ColumnDefinition>,
    pub watermark: Option<WatermarkDefinition>,
    /// The columns that are declared to identify a row. Nothing checks that they do.
    pub primary_key: Vec<String>,
    pub partitioned_by: Vec<String>,
    pub options: OptionMap,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ColumnDefinition {
    pub name: String,
    /// The column's name and then its fields' names, depth first, in the case that they were declared in. A quoted name
    /// is empty here. The list is empty if no name was folded to lower case.
    pub spellings: Vec<String>,
    pub kind: ColumnKind,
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

#[derive(Debug, Clone)]
pub enum Show {
    Setting(String),
    Settings,
    Schemas,
    /// Lists the built-in functions.
    Functions,
    Objects(ObjectKind),
    Columns(PartialName),
    Create(ObjectKind, PartialName),
}

/// A query that is ready to be planned.
#[derive(Debug, Clone)]
pub struct Query {
    pub(crate) ast: Arc<ast::Query>,
    pub hints: Hints,
    /// The subqueries marked to become projections, as SQL that stands alone.
    pub marked: Vec<String>,
    pub spelling: Spelling,
    pub(super) template: Arc<OnceLock<Option<super::template::QueryTemplate>>>,
}

impl Query {
    pub(super) fn new(mut ast: Box<ast::Query>, mut hints: Hints, so_far: Spelling) -> Result<Self> {
        let marked = super::sub_query::marked(&ast, &mut hints);
        let spelling = so_far | super::normalize::normalize(ast.as_mut())?;
        Ok(Self { ast: ast.into(), hints, marked, spelling, template: Arc::default() })
    }
}
