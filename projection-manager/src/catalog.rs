//! What the catalog records. These types are a stored format: a new field needs a default.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Role;

/// The default dialect of a stored definition, as `table.sql-dialect` spells it. Format 1 stored none, and meant Flink.
fn dialect_of_format_1() -> String {
    "flink".into()
}

/// An entry of the catalog. Tables, views, projections and functions share the names of a schema. A job's `schema` is
/// the empty string.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CatalogObject {
    /// Ids are never reused, so a new table with an old name shares nothing with the old table.
    pub id: Uuid,
    pub schema: String,
    pub name: String,
    #[serde(default = "Role::admin_name")]
    pub owner: String,
    /// The objects that this one depends on: those that its query reads, and the table that a job writes.
    pub reads: BTreeSet<Uuid>,
    pub body: ObjectBody,
    /// The comment on each column, by its name. That on the object itself has the empty name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub comments: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ObjectBody {
    Table(TableRecord),
    View(ViewRecord),
    Projection(ProjectionRecord),
    Function(FunctionRecord),
    Job(JobRecord),
}

impl ObjectBody {
    /// For a materialized table, what follows its name in the statement that created it.
    pub fn declaration(&self) -> Option<&str> {
        match self {
            Self::Table(TableRecord { declaration, .. }) | Self::Projection(ProjectionRecord { declaration, .. }) => {
                declaration.as_deref()
            }
            _ => None,
        }
    }

    /// The SQL text of the queries and expressions in this record.
    pub(crate) fn sql_mut(&mut self) -> Vec<&mut String> {
        match self {
            Self::Table(table) => {
                let computed = table.columns.iter_mut().filter_map(|column| match column {
                    ColumnRecord::Computed { expression, .. } => Some(expression),
                    ColumnRecord::Stored { .. } => None,
                });
                computed.chain(table.watermark.as_mut().map(|it| &mut it.expression)).collect()
            }
            Self::View(ViewRecord { sql, .. }) | Self::Projection(ProjectionRecord { sql, .. }) => vec![sql],
            Self::Job(job) => job.inserts_mut().map(|it| &mut it.sql).collect(),
            Self::Function(function) => vec![&mut function.body],
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableRecord {
    pub columns: Vec<ColumnRecord>,
    pub watermark: Option<WatermarkRecord>,
    #[serde(default)]
    pub primary_key: Vec<String>,
    #[serde(default)]
    pub partitioned_by: Vec<String>,
    pub options: BTreeMap<String, String>,
    /// The table's directory in the warehouse, if it is managed.
    pub location: Option<String>,
    /// Whether the primary key refuses a duplicate, instead of replacing the older row.
    #[serde(default)]
    pub is_key_enforced: bool,
    /// What has been said of some columns besides their declaration, by the names that they are stored under.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub traits: BTreeMap<String, ColumnTraitsRecord>,
    /// The stored names of dropped columns, which files may still have.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dropped_columns: Vec<String>,
    /// The name that the table had before a rename, which the columns of projections over joins still bear.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name_in_slices: Option<String>,
    /// The table's part of the last transaction that spanned more than the table. A crash may have kept it from the
    /// log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prepared_commit: Option<String>,
    /// For a materialized table, what follows its name in the statement that created it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub declaration: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ColumnTraitsRecord {
    /// The name that statements know the column by, if it has been renamed.
    pub shown_name: Option<String>,
    /// The expression of DEFAULT, and its dialect.
    pub default: Option<(String, String)>,
    /// For an identity column: its first value, its step, and whether it is generated always.
    pub identity: Option<(i64, i64, bool)>,
    /// Whether writes refuse NULL, although the files allow it.
    pub is_required: bool,
    /// Whether INSERT gives a METADATA column a value. In format 1 it gave none.
    pub is_persisted: bool,
    /// For a timestamp of an odd precision: the digits that a write keeps, and whether it rounds the rest.
    pub digits: Option<(u8, bool)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "kind")]
pub enum ColumnRecord {
    Stored {
        name: String,
        data_type: String,
        nullable: bool,
        #[serde(default)]
        metadata: Option<String>,
        /// The names of the column and of its nested fields in their original case, for external programs.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        spellings: Vec<String>,
    },
    Computed {
        name: String,
        expression: String,
        #[serde(default = "dialect_of_format_1")]
        dialect: String,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WatermarkRecord {
    pub column: String,
    pub expression: String,
}

/// How many columns each table, and each view that has gained some, had when a query was defined, so that the query's
/// names and `*` keep their meaning.
pub type Widths = BTreeMap<Uuid, usize>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ViewRecord {
    pub sql: String,
    /// The schema of unqualified names in `sql`.
    pub default_schema: String,
    /// The rest of the search path.
    #[serde(default)]
    pub other_schemas: Vec<String>,
    #[serde(default)]
    pub widths: Widths,
    #[serde(default = "dialect_of_format_1")]
    pub dialect: String,
    /// The time zone of the query's literals. `None` means the reader's zone.
    #[serde(default)]
    pub time_zone: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProjectionRecord {
    pub sql: String,
    pub default_schema: String,
    #[serde(default)]
    pub other_schemas: Vec<String>,
    #[serde(default)]
    pub widths: Widths,
    pub time_zone: String,
    #[serde(default = "dialect_of_format_1")]
    pub dialect: String,
    pub options: BTreeMap<String, String>,
    pub suspended: bool,
    /// How many times a rebuild has been asked for.
    pub generation: u64,
    pub location: String,
    /// The projection that has replaced this one, which is dropped once that is ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub successor: Option<Uuid>,
    /// For a materialized table, what follows its name in the statement that created it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub declaration: Option<String>,
    /// Whether `projections.auto` has made it, and may retire it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_automatic: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FunctionRecord {
    /// The name and the type of each parameter.
    pub parameters: Vec<(String, String)>,
    pub returns: String,
    pub body: String,
    pub is_volatile: Option<bool>,
    pub default_schema: String,
    pub other_schemas: Vec<String>,
    pub time_zone: String,
    #[serde(default = "dialect_of_format_1")]
    pub dialect: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct InsertRecord {
    pub sql: String,
    /// The table that it writes. `columns` lists the columns that it gives values for.
    pub table: Uuid,
    pub columns: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobRecord {
    #[serde(flatten)]
    pub first_insert: InsertRecord,
    /// The other statements of a statement set.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_inserts: Vec<InsertRecord>,
    /// Copies of the temporary objects that it uses, which it outlasts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub temporaries: Vec<CatalogObject>,
    #[serde(default)]
    pub widths: Widths,
    pub settings: BTreeMap<String, String>,
    /// The directory of the job's state: absolute, or relative to the data directory.
    pub directory: String,
    /// Whether the state is in the warehouse. `directory` is then relative to the warehouse.
    #[serde(default)]
    pub is_remote: bool,
    /// True until an executor has created the job's state directory.
    #[serde(default)]
    pub is_homeless: bool,
    pub stopped: bool,
    /// How many times the job has been resumed or altered.
    #[serde(default)]
    pub generation: u64,
}

impl JobRecord {
    pub fn inserts(&self) -> impl Iterator<Item = &InsertRecord> + Clone {
        [&self.first_insert].into_iter().chain(&self.other_inserts)
    }

    pub fn inserts_mut(&mut self) -> impl Iterator<Item = &mut InsertRecord> {
        [&mut self.first_insert].into_iter().chain(&mut self.other_inserts)
    }

    pub fn writes(&self, table: Uuid) -> bool {
        self.inserts().any(|it| it.table == table)
    }

    /// The statement that started it.
    pub fn statement(&self) -> String {
        if self.other_inserts.is_empty() {
            return self.first_insert.sql.clone();
        }
        format!(
            "EXECUTE STATEMENT SET BEGIN\n{}END",
            self.inserts().map(|it| format!("{};\n", it.sql)).collect::<String>()
        )
    }
}

/// One step of a change to the catalog.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Edit {
    AddSchema(String),
    RemoveSchema(String),
    /// Adds the object, or replaces the one of its name.
    Put(Arc<CatalogObject>),
    Remove(Arc<CatalogObject>),
    PutRole(Arc<Role>),
    RemoveRole(String),
}

/// The catalog at one moment.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Catalog {
    /// A random id of this version of the catalog. Every change replaces it.
    pub stamp: Uuid,
    schemas: BTreeMap<String, BTreeMap<String, Arc<CatalogObject>>>,
    roles: BTreeMap<String, Arc<Role>>,
}

impl Catalog {
    pub fn schemas(&self) -> impl Iterator<Item = &str> {
        self.schemas.keys().map(String::as_str).filter(|schema| !schema.is_empty())
    }

    pub fn has_schema(&self, schema: &str) -> bool {
        !schema.is_empty() && self.schemas.contains_key(schema)
    }

    pub fn find(&self, schema: &str, name: &str) -> Option<&Arc<CatalogObject>> {
        self.schemas.get(schema)?.get(name)
    }

    /// Every object, by schema and name.
    pub fn objects(&self) -> impl Iterator<Item = &Arc<CatalogObject>> {
        self.schemas.values().flat_map(BTreeMap::values)
    }

    pub fn object(&self, id: Uuid) -> Option<&Arc<CatalogObject>> {
        self.objects().find(|object| object.id == id)
    }

    pub fn role(&self, name: &str) -> Option<&Arc<Role>> {
        self.roles.get(name)
    }

    pub fn roles(&self) -> impl Iterator<Item = &Arc<Role>> {
        self.roles.values()
    }

    /// The objects outside `ids` that read one of them, directly or through others.
    pub fn dependents(&self, ids: impl IntoIterator<Item = Uuid>) -> Vec<Arc<CatalogObject>> {
        let mut reached: BTreeSet<Uuid> = ids.into_iter().collect();
        let mut found = Vec::new();
        while let Some(next) = self.objects().find(|it| !reached.contains(&it.id) && !it.reads.is_disjoint(&reached)) {
            reached.insert(next.id);
            found.push(next.clone());
        }
        found
    }

    /// The edits that would build this catalog from an empty one.
    pub(crate) fn edits(&self) -> Vec<Edit> {
        let (schemas, roles) =
            (self.schemas().map(|it| Edit::AddSchema(it.into())), self.roles().cloned().map(Edit::PutRole));
        schemas.chain(self.objects().cloned().map(Edit::Put)).chain(roles).collect()
    }

    pub fn apply(&mut self, edit: Edit) {
        match edit {
            Edit::AddSchema(schema) => _ = self.schemas.entry(schema).or_default(),
            Edit::RemoveSchema(schema) => drop(self.schemas.remove(&schema)),
            Edit::PutRole(role) => drop(self.roles.insert(role.name.clone(), role)),
            Edit::RemoveRole(name) => drop(self.roles.remove(&name)),
            Edit::Put(object) => {
                drop(self.schemas.entry(object.schema.clone()).or_default().insert(object.name.clone(), object))
            }
            Edit::Remove(object) => {
                drop(self.schemas.get_mut(&object.schema).and_then(|objects| objects.remove(&object.name)))
            }
        }
    }
}
