//! Assigns an OID to each schema, role and relation.
//!
//! An OID is derived from the object's identity, so it is the same in each query and after a restart.

use std::collections::{BTreeMap, HashSet};

use hopgate_sql::parse_name;
use hopgate_types::{Name, Result, SqlState, quote};

use crate::run::CatalogRun;
use crate::tables::{self, CatalogTable};
use crate::{PgType, RelationInfo, RelationKind, RoleInfo, Scalar, ServerView};

pub(crate) const PG_CATALOG: i64 = 11;
pub(crate) const ADMIN: i64 = 10;
pub(crate) const DATABASE: i64 = 5;
/// Added to a table's OID, this gives the OID of its key's index. [`CONSTRAINT`] gives that of the key's constraint.
pub(crate) const INDEX: i64 = 1;
pub(crate) const CONSTRAINT: i64 = 2;
/// Added to a view's OID, this gives the OID of the rule that holds its query.
pub(crate) const RULE: i64 = 3;
const FIRST_FUNCTION: i64 = 5000;

pub(crate) struct Directory {
    pub(crate) schemas: BTreeMap<String, i64>,
    pub(crate) roles: BTreeMap<i64, RoleInfo>,
    /// All relations by OID, including the catalogs themselves.
    pub(crate) relations: BTreeMap<i64, RelationInfo>,
    by_name: BTreeMap<Name, i64>,
}

fn hashed(text: &str) -> u128 {
    text.bytes().fold(0, |hash: u128, byte| hash.wrapping_mul(1_000_003).wrapping_add(byte.into()))
}

fn own(catalog: &CatalogTable) -> (i64, RelationInfo) {
    let kind = if catalog.view().is_some() { RelationKind::View } else { RelationKind::Table };
    (catalog.oid.into(), RelationInfo::built_in(Name::new(catalog.schema, catalog.name), kind))
}

impl Directory {
    pub(crate) fn new(server: &dyn ServerView) -> Self {
        let mut taken = HashSet::new();
        // Clients keep OIDs in signed 32 bits, and take an OID below 16384 for a system object.
        let mut number = |identity: u128| {
            let mut slot = (identity % 499_999_993) as i64;
            while !taken.insert(slot) {
                slot += 1;
            }
            16_384 + 4 * slot
        };
        let relations = server.relations().into_iter().map(|relation| (number(relation.id), relation));
        let relations: BTreeMap<_, _> = relations.chain(tables::all().iter().map(own)).collect();
        let fixed = [("pg_catalog", PG_CATALOG), ("information_schema", 13_000), (Name::DEFAULT_SCHEMA, 2200)];
        let schemas = server.schemas().into_iter().map(|name| (name.clone(), number(hashed(&name))));
        let schemas = schemas.chain(fixed.map(|(name, oid)| (name.into(), oid))).collect();
        let roles = server.roles().into_iter();
        let roles = roles.map(|role| (if role.name == "admin" { ADMIN } else { number(!hashed(&role.name)) }, role));
        let by_name = relations.iter().map(|(oid, relation)| (relation.name.clone(), *oid)).collect();
        Self { schemas, roles: roles.collect(), relations, by_name }
    }

    pub(crate) fn role(&self, name: &str) -> Option<i64> {
        self.roles.iter().find(|(_, role)| role.name == name).map(|(oid, _)| *oid)
    }

    pub(crate) fn schema_name(&self, oid: i64) -> Option<&String> {
        self.schemas.iter().find(|(_, number)| **number == oid).map(|(name, _)| name)
    }

    /// The table whose primary key's index or constraint has this OID. `offset` is [`INDEX`] or [`CONSTRAINT`].
    pub(crate) fn keyed(&self, oid: i64, offset: i64) -> Option<&RelationInfo> {
        self.relations.get(&oid.checked_sub(offset)?).filter(|table| !table.primary_key.is_empty())
    }
}

pub(crate) fn key_name(table: &RelationInfo) -> String {
    format!("{}_pkey", table.name.name)
}

/// The names of the functions that read and write a type, by which some drivers tell types apart.
pub(crate) fn function_name(kind: PgType, suffix: &str) -> String {
    use Scalar::*;
    match kind.scalar {
        _ if kind.is_array => format!("array_{suffix}"),
        Json | Jsonb | Date | Time | Timestamp | Timestamptz | Interval | Numeric | Record | Uuid => {
            format!("{}_{suffix}", kind.scalar.facts().name)
        }
        scalar => format!("{}{suffix}", scalar.facts().name),
    }
}

fn functions() -> &'static [String] {
    static ALL: std::sync::LazyLock<Vec<String>> = std::sync::LazyLock::new(|| {
        PgType::all().flat_map(|kind| ["in", "out", "recv", "send"].map(|suffix| function_name(kind, suffix))).collect()
    });
    &ALL
}

pub(crate) fn function(name: &str) -> Option<i64> {
    functions().iter().position(|it| it == name).map(|index| FIRST_FUNCTION + index as i64)
}

impl CatalogRun<'_> {
    /// The schemas of the search path that exist.
    pub(crate) fn path(&self) -> Vec<String> {
        self.server.settings().path().iter().filter(|it| self.directory().schemas.contains_key(*it)).cloned().collect()
    }

    fn find(&self, schema: Option<String>, name: &str) -> Option<i64> {
        let path = schema.map_or_else(
            || [vec![Name::TEMPORARY_SCHEMA.into(), "pg_catalog".into()], self.path()].concat(),
            |schema| vec![schema],
        );
        path.into_iter().find_map(|schema| self.directory().by_name.get(&Name::new(schema, name)).copied())
    }

    /// Whether a relation, or an index, is found by its name alone.
    pub(crate) fn is_visible(&self, oid: i64) -> Option<bool> {
        let relation = self.directory().relations.get(&oid).or(self.directory().keyed(oid, INDEX))?;
        Some(self.find(None, &relation.name.name) == self.directory().by_name.get(&relation.name).copied())
    }

    /// The text of a `regclass`, or of another `reg…` type.
    pub(crate) fn name_of(&self, reference: Scalar, oid: i64) -> String {
        let name = match reference {
            _ if oid == 0 => Some("-".into()),
            Scalar::RegType => u32::try_from(oid).ok().and_then(PgType::from_oid).map(|kind| kind.to_string()),
            Scalar::RegProc => functions().get(oid.wrapping_sub(FIRST_FUNCTION) as usize).cloned(),
            Scalar::RegNamespace => self.directory().schema_name(oid).map(|name| quote(name)),
            Scalar::RegRole => self.directory().roles.get(&oid).map(|role| quote(&role.name)),
            _ => {
                let index = self.directory().keyed(oid, INDEX).map(|it| Name::new(&it.name.schema, key_name(it)));
                self.directory().relations.get(&oid).map(|it| it.name.clone()).or(index).map(|name| {
                    let schema = (self.is_visible(oid) != Some(true)).then(|| quote(&name.schema) + ".");
                    schema.unwrap_or_default() + &quote(&name.name)
                })
            }
        };
        name.unwrap_or_else(|| oid.to_string())
    }

    pub(crate) fn number_of(&self, reference: Scalar, text: &str) -> Result<i64> {
        let (what, state, found) = match reference {
            Scalar::RegType => {
                let plain = text.split(['(', ')']).step_by(2).collect::<String>().replace('"', "").to_lowercase();
                ("type", SqlState::UndefinedObject, PgType::named(&plain).map(|kind| kind.oid().into()))
            }
            Scalar::RegProc => ("function", SqlState::UndefinedFunction, function(&parse_name(text)?.name)),
            Scalar::RegNamespace => {
                ("schema", SqlState::InvalidSchemaName, self.directory().schemas.get(&parse_name(text)?.name).copied())
            }
            Scalar::RegRole => ("role", SqlState::UndefinedObject, self.directory().role(&parse_name(text)?.name)),
            _ => {
                let name = parse_name(text)?;
                ("relation", SqlState::UndefinedTable, self.find(name.schema, &name.name))
            }
        };
        found.ok_or_else(|| state.error(format!("{what} \"{text}\" does not exist")))
    }
}
