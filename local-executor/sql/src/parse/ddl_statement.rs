//! What CREATE, ALTER, DROP and their kin ask for.

use std::collections::BTreeMap;

use hopgate_types::{Dialect, OptionMap, PartialName};

use super::access::AccessChange;
use super::materialized::{MaterializedChange, MaterializedTable};
use super::statement::Write;
use super::table_definition::{NewTable, TableChange};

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
    CreateTable(Box<NewTable>),
    CreateMaterializedTable(Box<MaterializedTable>),
    MaterializedTable {
        name: PartialName,
        change: MaterializedChange,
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
        or_replace: bool,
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
        changes: Vec<TableChange>,
        if_exists: bool,
    },
    /// RENAME TO or SET SCHEMA. As in Postgres, ALTER TABLE may name a view or a projection too.
    Rename {
        kind: ObjectKind,
        name: PartialName,
        new_name: Option<String>,
        new_schema: Option<String>,
        if_exists: bool,
    },
    /// COMMENT ON an object, or on a column of any relation. No text removes the comment.
    Comment {
        kind: Option<ObjectKind>,
        name: PartialName,
        column: Option<String>,
        text: Option<String>,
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
            Self::CreateTable(_) => "CREATE TABLE",
            Self::CreateMaterializedTable(_) => "CREATE MATERIALIZED TABLE",
            Self::MaterializedTable { change: MaterializedChange::Drop { .. }, .. } => "DROP MATERIALIZED TABLE",
            Self::MaterializedTable { .. } => "ALTER MATERIALIZED TABLE",
            Self::CreateView { .. } => "CREATE VIEW",
            Self::CreateProjection { .. } => "CREATE PROJECTION",
            Self::CreateFunction { .. } => "CREATE FUNCTION",
            Self::Job { change: JobChange::Stop, .. } => "STOP JOB",
            Self::Job { change: JobChange::Resume, .. } => "RESUME JOB",
            Self::Job { change: JobChange::Drop { .. }, .. } => "DROP JOB",
            Self::Job { .. } => "ALTER JOB",
            Self::AlterTable { .. } => "ALTER TABLE",
            Self::AlterProjection { .. } => "ALTER PROJECTION",
            Self::Rename { kind, .. } => return of_kind("ALTER", kind),
            Self::Comment { .. } => "COMMENT",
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
