//! What a statement asks for, once it has been read.

use std::sync::{Arc, OnceLock};

use datafusion::sql::sqlparser::ast;
use hopgate_types::{CopyFormat, OptionMap, PartialName, Result};

use super::catalog::CatalogQuery;
use super::ddl_statement::{DdlStatement, ObjectKind};
use super::hints::Hints;
use super::merges::{Merge, OnConflict};
use super::normalize::Spelling;
use super::table_definition::TableFromQuery;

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
    ExplainInsert(Box<Write>),
    Inspect(PartialName, Inspection),
    Write(Box<Write>),
    /// The start of a statement set, which END ends. Clients send the INSERTs between them one by one.
    BeginSet {
        first: Option<Box<Write>>,
        /// Whether END is to give the set's plan instead of running it.
        explains: bool,
    },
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
    CreateTableAs(Box<TableFromQuery>),
    /// A statement that tools send and that has nothing to do here, such as VACUUM. Its tables must exist.
    Needless {
        tag: &'static str,
        tables: Vec<PartialName>,
        notice: Option<&'static str>,
    },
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
    /// BEGIN, with the settings that its modes stand for.
    Begin(Vec<(&'static str, String)>),
    /// SET TRANSACTION, or SET SESSION CHARACTERISTICS.
    SetModes(Vec<(&'static str, String)>),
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
    DiscardTemporary,
}

impl Statement {
    /// Whether it may read or write a table's rows.
    pub fn uses_rows(&self) -> bool {
        use Statement::*;
        matches!(
            self,
            Query(_)
                | Catalog(_)
                | Explain(..)
                | Inspect(..)
                | Write(_)
                | CopyIn { .. }
                | CopyOut { .. }
                | CreateTableAs(_)
                | Declare { .. }
        )
    }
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
    /// The table's options that a hint changes.
    pub options: OptionMap,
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
    /// The text of a statement that can be a job, or a part of one.
    pub text: Option<Arc<str>>,
    /// The clauses of a MERGE, whose join is `rows`.
    pub merge: Option<Merge>,
    pub on_conflict: Option<OnConflict>,
    /// RETURNING, as a query of [`super::RETURNED_ROWS`].
    pub returning: Option<Query>,
    /// The columns that UPDATE sets to DEFAULT.
    pub defaulted: Vec<String>,
    /// Whether UPDATE or DELETE joins other tables, so that `rows` may have a row of the table more than once.
    pub is_joined: bool,
    /// OVERRIDING SYSTEM VALUE
    pub overrides_identity: bool,
}

impl Write {
    pub fn new(kind: WriteKind, table: PartialName, columns: Vec<String>, rows: Query) -> Self {
        let (partitions, sequence, text, merge, on_conflict, returning, defaulted, is_joined, overrides_identity) =
            Default::default();
        Self {
            table,
            options: OptionMap::new(),
            columns,
            rows,
            kind,
            partitions,
            sequence,
            text,
            merge,
            on_conflict,
            returning,
            defaulted,
            is_joined,
            overrides_identity,
        }
    }

    /// Whether it can be a job by itself. VALUES is one only within a statement set.
    pub fn can_be_job(&self) -> bool {
        self.text.is_some() && !matches!(*self.rows.ast.body, ast::SetExpr::Values(_))
    }

    /// Whether the statement gives a column a value other than DEFAULT. `place` is its index among all written columns.
    pub fn gives_value(&self, column: &str, place: usize) -> bool {
        let listed =
            if self.columns.is_empty() { Some(place) } else { self.columns.iter().position(|it| it == column) };
        let is_given = match (self.kind, self.rows.ast.body.as_ref()) {
            (WriteKind::Update, _) => listed.is_some() && !self.defaulted.iter().any(|it| it == column),
            (WriteKind::Insert | WriteKind::Overwrite, ast::SetExpr::Values(values)) => {
                values.rows.iter().filter_map(|row| row.get(listed?)).any(|it| !super::is_default(it))
            }
            (WriteKind::Insert | WriteKind::Overwrite, _) => listed.is_some(),
            _ => false,
        };
        is_given
            || self.merge.as_ref().is_some_and(|it| it.gives_value(&self.rows, column, place))
            || self.on_conflict.as_ref().is_some_and(|it| it.sets(column))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WriteKind {
    Insert,
    Overwrite,
    Delete,
    Update,
    Merge,
    Truncate,
    /// APPLY CHANGES
    Apply,
    DropPartitions {
        if_exists: bool,
    },
}

#[derive(Debug, Clone)]
pub enum Show {
    Setting(String),
    Settings,
    Schemas,
    /// Lists the built-in functions.
    Functions,
    Objects(ObjectKind),
    MaterializedTables,
    Columns(PartialName),
    /// With no kind, a materialized table.
    Create(Option<ObjectKind>, PartialName),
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
