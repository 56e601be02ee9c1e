//! What the catalog records. These types are a stored format: a new field needs a default.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Role;

/// A definition keeps the dialect in which it was given, as `table.sql-dialect` spells it.
fn dialect_of_format_1() -> String {
    "flink".into()
}

/// Tables, views, projections and functions share the names of a schema. A job has no schema: its is empty.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CatalogObject {
    /// Never used again, so a new table of an old name shares nothing with the old one.
    pub id: Uuid,
    pub schema: String,
    pub name: String,
    #[serde(default = "Role::admin_name")]
    pub owner: String,
    /// The objects that its query names.
    pub reads: BTreeSet<Uuid>,
    pub body: ObjectBody,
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
    /// The queries and expressions that it holds.
    pub(crate) fn sql_mut(&mut self) -> Vec<&mut String> {
        match self {
            Self::Table(table) => {
                let computed = table.columns.iter_mut().filter_map(|column| match column {
                    ColumnRecord::Computed { expression, .. } => Some(expression),
                    ColumnRecord::Stored { .. } => None,
                });
                computed.chain(table.watermark.as_mut().map(|it| &mut it.expression)).collect()
            }
            Self::View(ViewRecord { sql, .. })
            | Self::Projection(ProjectionRecord { sql, .. })
            | Self::Job(JobRecord { sql, .. }) => {
                vec![sql]
            }
            Self::Function(function) => vec![&mut function.body],
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableRecord {
    pub columns: Vec<ColumnRecord>,
    pub watermark: Option<WatermarkRecord>,
    #[serde(default)]
    pub primary_key: Vec<String>,
    #[serde(default)]
    pub partitioned_by: Vec<String>,
    pub options: BTreeMap<String, String>,
    /// Its directory in the warehouse, if it is managed.
    pub location: Option<String>,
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
        /// Its name and those of its fields, as other programs are to see them.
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

/// How many columns each table had when a query was given, so that its names and its `*` keep their meaning.
pub type Widths = BTreeMap<Uuid, usize>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ViewRecord {
    pub sql: String,
    /// The schema of the names in `sql` that have none.
    pub default_schema: String,
    /// The rest of the search path.
    #[serde(default)]
    pub other_schemas: Vec<String>,
    #[serde(default)]
    pub widths: Widths,
    #[serde(default = "dialect_of_format_1")]
    pub dialect: String,
    /// That of its literals. With none, it is the reader's.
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
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FunctionRecord {
    /// Each with its name and its type.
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
pub struct JobRecord {
    /// Its INSERT.
    pub sql: String,
    /// The table that it writes, and the columns that it gives values for.
    pub table: Uuid,
    pub columns: Vec<String>,
    #[serde(default)]
    pub widths: Widths,
    pub settings: BTreeMap<String, String>,
    /// That of its state, from the data directory.
    pub directory: String,
    /// Its state is in the warehouse, and `directory` is from there.
    #[serde(default)]
    pub is_remote: bool,
    /// No executor has made its directory yet.
    #[serde(default)]
    pub is_homeless: bool,
    pub stopped: bool,
    /// How often it has been resumed or altered.
    #[serde(default)]
    pub generation: u64,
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
    /// Every change gives it another.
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

    /// Those that make it from nothing.
    pub(crate) fn edits(&self) -> Vec<Edit> {
        let (schemas, roles) =
            (self.schemas().map(|it| Edit::AddSchema(it.into())), self.roles().cloned().map(Edit::PutRole));
        schemas.chain(self.objects().cloned().map(Edit::Put)).chain(roles).collect()
    }

    pub(crate) fn apply(&mut self, edit: Edit) {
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
