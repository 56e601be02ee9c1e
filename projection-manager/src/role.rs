//! A role and what it may do. This is a stored format: a new field needs a default.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// Privileges, by their SQL keywords.
pub type Privileges = BTreeSet<String>;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Role {
    pub name: String,
    /// In microseconds since 1970. It keeps a role from seeing the work of a dropped role with the same name.
    pub created_at: i64,
    pub can_login: bool,
    pub is_superuser: bool,
    /// The SCRAM-SHA-256 verifier of the password, in Postgres's format.
    pub verifier: Option<String>,
    pub connection_limit: Option<u32>,
    pub query_limit: Option<u32>,
    pub queue_limit: Option<u32>,
    /// The settings that the role's connections start with.
    pub settings: BTreeMap<String, String>,
    /// The roles whose privileges this role inherits.
    pub member_of: BTreeSet<String>,
    pub on_schemas: BTreeMap<String, Privileges>,
    pub on_objects: BTreeMap<Uuid, Privileges>,
}

impl Role {
    /// The superuser that always exists. Once it has a password, everyone needs one.
    pub const ADMIN: &str = "admin";
    /// Holds what is granted to everyone.
    pub const PUBLIC: &str = "public";

    pub(crate) fn admin_name() -> String {
        Self::ADMIN.into()
    }
}
