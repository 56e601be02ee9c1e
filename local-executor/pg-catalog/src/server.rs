//! The view of the server from which the catalogs are built.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use datafusion::arrow::datatypes::Fields;
use hopgate_sql::{ColumnTraits, Privilege, Settings};
use hopgate_types::time::Nanos;
use hopgate_types::{Name, Result};

/// The server, as far as one connection may see it.
pub trait ServerView {
    fn settings(&self) -> Settings;
    /// Changes a setting, to its default if there is no value.
    fn set(&self, key: &str, value: Option<&str>, is_local: bool) -> Result<()>;
    fn schemas(&self) -> Vec<String>;
    fn relations(&self) -> Vec<RelationInfo>;
    /// The relation's columns, which are empty if the relation is broken.
    fn columns(&self, relation: &Name) -> Fields;
    fn roles(&self) -> Vec<RoleInfo>;
    /// Whether a role holds a privilege on a schema, or on the relation of this name in it.
    fn holds(&self, role: &str, privilege: Privilege, schema: &str, relation: Option<&str>) -> bool;
    fn connection_id(&self) -> i32;
    fn connections(&self) -> Vec<Activity>;
    /// Cancels a connection's statement, or ends the connection. False if there is none of this number.
    fn signal(&self, connection: i32, terminates: bool) -> Result<bool>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RelationKind {
    Table,
    View,
    /// A projection is shown as a materialized view.
    Projection,
}

#[derive(Debug, Clone)]
pub struct RelationInfo {
    /// The identity from which the relation's OID is derived.
    pub id: u128,
    pub name: Name,
    pub kind: RelationKind,
    pub owner: String,
    /// The query of a view or projection.
    pub sql: Option<String>,
    pub primary_key: Vec<String>,
    /// Whether this is a managed table, which can be written to.
    pub is_managed: bool,
    pub rows: Option<u64>,
    pub bytes: u64,
    pub grants: Vec<(String, Privilege)>,
    /// The comment on each column, by its name. That on the relation has the empty name.
    pub comments: BTreeMap<String, String>,
    pub traits: BTreeMap<String, ColumnTraits>,
    /// The identities of the relations that a view or projection reads.
    pub reads: Vec<u128>,
}

impl RelationInfo {
    /// Describes a relation that is built into the server.
    pub fn built_in(name: Name, kind: RelationKind) -> Self {
        let (primary_key, grants, comments, traits, reads) = Default::default();
        Self {
            id: 0,
            name,
            kind,
            owner: "admin".into(),
            sql: None,
            primary_key,
            is_managed: false,
            rows: None,
            bytes: 0,
            grants,
            comments,
            traits,
            reads,
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct RoleInfo {
    pub name: String,
    pub is_superuser: bool,
    pub can_login: bool,
    pub connection_limit: Option<u32>,
    pub member_of: Vec<String>,
    /// The role's settings, each as `key=value`.
    pub settings: Vec<String>,
}

/// A connection, and what it is doing.
#[derive(Debug, Clone)]
pub struct Activity {
    pub id: i32,
    pub role: String,
    pub database: String,
    pub application: String,
    pub client: SocketAddr,
    pub is_encrypted: bool,
    pub started_at: Nanos,
    /// In Postgres's words: `active`, `idle`, `idle in transaction`.
    pub state: &'static str,
    pub state_since: Nanos,
    pub transaction_since: Option<Nanos>,
    /// The present or latest statement, and when it began.
    pub statement: Option<(String, Nanos)>,
}
