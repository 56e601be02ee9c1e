//! Generates the rows of the catalog tables that are not always empty.

use std::collections::BTreeMap;

use hopgate_sql::{ColumnDefault, Privilege};
use hopgate_types::{Name, Result, quote, without_marks};

use crate::bind::CatalogBinder;
use crate::directory::{ADMIN, CONSTRAINT, DATABASE, INDEX, RULE, function, function_name, key_name};
use crate::run::CatalogRun;
use crate::value::CatalogValue;
use crate::{PgType, RelationInfo, RelationKind, Scalar};

/// Takes a row, as the values that differ from their columns' defaults.
type EmitRow<'a> = &'a mut dyn FnMut(&[(&str, CatalogValue)]) -> Result<()>;

macro_rules! row {
    ($($column:ident: $value:expr),* $(,)?) => {
        &[$((stringify!($column), CatalogValue::from($value))),*]
    };
}

/// Postgres's OID of the access method for tables. [`BTREE`] is the one for indexes.
const HEAP: i64 = 2;
const BTREE: i64 = 403;
const PG_CLASS: i64 = 1259;
const PG_REWRITE: i64 = 2618;

pub(super) fn rows(catalog: &str, run: &CatalogRun<'_>, emit: EmitRow<'_>) -> Result<()> {
    let database = || run.server.settings().database.to_string();
    match catalog {
        "pg_namespace" => {
            run.directory().schemas.iter().try_for_each(|(name, oid)| emit(row!(oid: *oid, nspname: name)))
        }
        "pg_class" => classes(run, emit),
        "pg_attribute" => attributes(run, emit),
        "pg_attrdef" => defaults(run, emit),
        "pg_description" => comments(run, emit),
        "pg_depend" | "pg_rewrite" => rules(catalog, run, emit),
        "pg_type" => types(emit),
        "pg_index" | "pg_constraint" => keys(catalog, run, emit),
        "pg_database" => emit(row!(oid: DATABASE, datname: database())),
        "pg_roles" | "pg_auth_members" | "pg_db_role_setting" => roles(catalog, run, emit),
        "pg_settings" => run.server.settings().all().try_for_each(|(key, value)| emit(row!(name: key, setting: value))),
        "pg_stat_activity" => activity(run, emit),
        "pg_stat_ssl" => {
            run.server.connections().iter().try_for_each(|it| emit(row!(pid: it.id, ssl: it.is_encrypted)))
        }
        "pg_am" => {
            emit(row!(oid: HEAP, amname: "heap", amtype: "t"))?;
            emit(row!(oid: BTREE, amname: "btree", amtype: "i"))
        }
        "pg_tablespace" => emit(row!(oid: 1663, spcname: "pg_default")),
        "table_privileges" => {
            run.directory().relations.values().try_for_each(|RelationInfo { name, owner, grants, .. }| {
                grants.iter().try_for_each(|(role, privilege)| {
                    let role = if role == "public" { "PUBLIC" } else { role };
                    emit(row!(grantor: owner, grantee: role, table_catalog: database(), table_schema: &name.schema,
                    table_name: &name.name, privilege_type: privilege.word()))
                })
            })
        }
        _ => Ok(()),
    }
}

struct Attribute {
    name: String,
    kind: PgType,
    modifier: i32,
    is_nullable: bool,
}

fn columns(run: &CatalogRun<'_>, relation: &RelationInfo) -> Result<Vec<Attribute>> {
    if let Some(catalog) = super::find(Some(&relation.name.schema), &relation.name.name) {
        let columns = CatalogBinder::new(run, Vec::new()).catalog(catalog)?.columns.into_iter();
        return Ok(columns.map(|(name, kind)| Attribute { name, kind, modifier: -1, is_nullable: true }).collect());
    }
    let fields = run.server.columns(&relation.name);
    let columns = fields.iter().map(|field| Attribute {
        name: without_marks(field.name()),
        kind: PgType::of(field.data_type()),
        modifier: PgType::modifier(field.data_type()),
        is_nullable: field.is_nullable() && relation.traits.get(field.name()).is_none_or(|it| !it.is_required)
            || relation.kind != RelationKind::Table,
    });
    Ok(columns.collect())
}

/// A relation's access control list, with items such as `alice=ar/admin`.
fn privileges(relation: &RelationInfo) -> CatalogValue {
    let mut letters = BTreeMap::<_, String>::new();
    for (role, privilege) in &relation.grants {
        letters.entry(if role == "public" { String::new() } else { quote(role) }).or_default().push(match privilege {
            Privilege::Select => 'r',
            Privilege::Insert => 'a',
            Privilege::Update => 'w',
            Privilege::Delete => 'd',
            Privilege::Truncate => 'D',
            Privilege::Usage => 'U',
            Privilege::Create => 'C',
        });
    }
    let items = letters.iter().map(|(role, letters)| format!("{role}={letters}/{}", quote(&relation.owner)));
    if letters.is_empty() { CatalogValue::Null } else { items.collect() }
}

fn classes(run: &CatalogRun<'_>, emit: EmitRow<'_>) -> Result<()> {
    let directory = run.directory();
    for (oid, relation) in &directory.relations {
        let (kind, method) = match relation.kind {
            RelationKind::Table => ("r", HEAP),
            RelationKind::View => ("v", 0),
            RelationKind::Projection => ("m", HEAP),
        };
        let (schema, owner) =
            (directory.schemas.get(&relation.name.schema), directory.role(&relation.owner).unwrap_or(ADMIN));
        emit(
            row!(oid: *oid, relname: &relation.name.name, relnamespace: schema.copied(), relowner: owner, relam: method,
            relkind: kind, relfilenode: if relation.is_managed { *oid } else { 0 },
            relnatts: columns(run, relation)?.len(), relpersistence: if relation.name.schema == Name::TEMPORARY_SCHEMA { "t" } else { "p" },
                relhasindex: !relation.primary_key.is_empty(),
            reltuples: relation.rows.map_or(-1, |rows| rows as i64), relacl: privileges(relation),
            relpages: relation.bytes.div_ceil(8192).min(i32::MAX as u64)),
        )?;
        if !relation.primary_key.is_empty() {
            emit(row!(oid: oid + INDEX, relname: key_name(relation), relnamespace: schema.copied(), relowner: owner,
                relam: BTREE, relkind: "i", relnatts: relation.primary_key.len()))?;
        }
    }
    Ok(())
}

fn attributes(run: &CatalogRun<'_>, emit: EmitRow<'_>) -> Result<()> {
    for (oid, relation) in &run.directory().relations {
        let columns = columns(run, relation)?;
        let key = relation.primary_key.iter().filter_map(|name| columns.iter().find(|column| column.name == *name));
        let numbered = columns.iter().zip(1_i64..).map(|it| (*oid, it)).chain(key.zip(1..).map(|it| (oid + INDEX, it)));
        for (oid, (column, number)) in numbered {
            let (has_default, identity) = match relation.traits.get(&column.name).and_then(|it| it.default.as_ref()) {
                Some(ColumnDefault::Identity { is_always, .. }) => (false, if *is_always { "a" } else { "d" }),
                default => (default.is_some(), ""),
            };
            emit(row!(attrelid: oid, attname: &column.name, atttypid: column.kind.oid(), attnum: number,
                attlen: i32::from(column.kind.size()), attndims: i32::from(column.kind.is_array),
                atttypmod: column.modifier, attnotnull: !column.is_nullable, atthasdef: has_default,
                attidentity: identity))?;
        }
    }
    Ok(())
}

fn defaults(run: &CatalogRun<'_>, emit: EmitRow<'_>) -> Result<()> {
    for (oid, table) in
        run.directory().relations.iter().filter(|(_, it)| it.traits.values().any(|it| it.default.is_some()))
    {
        for (column, number) in columns(run, table)?.iter().zip(1_i64..) {
            if let Some(ColumnDefault::Expression { sql, .. }) =
                table.traits.get(&column.name).and_then(|it| it.default.as_ref())
            {
                emit(row!(adrelid: *oid, adnum: number, adbin: sql))?;
            }
        }
    }
    Ok(())
}

/// The comment on a relation's column with this number, or for 0 on the relation.
pub(crate) fn comment(run: &CatalogRun<'_>, relation: &RelationInfo, number: i64) -> Result<Option<String>> {
    if relation.comments.is_empty() || number == 0 {
        return Ok(relation.comments.get("").cloned());
    }
    Ok(columns(run, relation)?
        .get(number.wrapping_sub(1) as usize)
        .and_then(|it| relation.comments.get(&it.name))
        .cloned())
}

fn comments(run: &CatalogRun<'_>, emit: EmitRow<'_>) -> Result<()> {
    for (oid, relation) in run.directory().relations.iter().filter(|(_, it)| !it.comments.is_empty()) {
        for (name, number) in
            [String::new()].into_iter().chain(columns(run, relation)?.into_iter().map(|it| it.name)).zip(0_i64..)
        {
            if let Some(text) = relation.comments.get(&name) {
                emit(row!(objoid: *oid, classoid: PG_CLASS, objsubid: number, description: text))?;
            }
        }
    }
    Ok(())
}

/// In Postgres a view's query is a rule, which depends on the view and on what it reads. dbt learns from these which
/// views a DROP … CASCADE takes along.
fn rules(catalog: &str, run: &CatalogRun<'_>, emit: EmitRow<'_>) -> Result<()> {
    let oids: BTreeMap<_, _> = run.directory().relations.iter().map(|(oid, it)| (it.id, *oid)).collect();
    for (oid, view) in run.directory().relations.iter().filter(|(_, it)| it.sql.is_some()) {
        if catalog == "pg_rewrite" {
            emit(
                row!(oid: oid + RULE, rulename: "_RETURN", ev_class: *oid, ev_type: "1", ev_enabled: "O", is_instead: true),
            )?;
            continue;
        }
        for (other, kind) in view.reads.iter().filter_map(|id| Some((oids.get(id)?, "n"))).chain([(oid, "i")]) {
            emit(row!(classid: PG_REWRITE, objid: oid + RULE, refclassid: PG_CLASS, refobjid: *other, deptype: kind))?;
        }
    }
    Ok(())
}

fn types(emit: EmitRow<'_>) -> Result<()> {
    for kind in PgType::all() {
        let (facts, io) = (kind.scalar.facts(), |suffix| function(&function_name(kind, suffix)));
        let (name, category, array) = if kind.is_array {
            (format!("_{}", facts.name), "A", 0)
        } else {
            (facts.name.into(), facts.category, facts.array)
        };
        let is_pseudo = matches!(kind.scalar, Scalar::Record | Scalar::Unknown);
        emit(
            row!(oid: kind.oid(), typname: name, typlen: i32::from(kind.size()), typbyval: (1..=8).contains(&kind.size()),
            typtype: if is_pseudo { "p" } else { "b" }, typcategory: category, typarray: array,
            typelem: kind.item().map_or(0, |item| item as u32),
            typinput: io("in"), typoutput: io("out"), typreceive: io("recv"), typsend: io("send")),
        )?;
    }
    Ok(())
}

fn keys(catalog: &str, run: &CatalogRun<'_>, emit: EmitRow<'_>) -> Result<()> {
    for (oid, table) in run.directory().relations.iter().filter(|(_, table)| !table.primary_key.is_empty()) {
        let columns = columns(run, table)?;
        let number = |name: &String| columns.iter().position(|column| column.name == *name).map(|index| index + 1);
        let key: CatalogValue = table.primary_key.iter().map(number).collect();
        let (count, zeros) =
            (key.items().len(), || CatalogValue::Array(key.items().iter().map(|_| 0.into()).collect(), 0));
        if catalog == "pg_index" {
            emit(row!(indexrelid: oid + INDEX, indrelid: *oid, indnatts: count, indnkeyatts: count,
                indkey: CatalogValue::Array(key.items().into(), 0), indcollation: zeros(), indclass: zeros(), indoption: zeros()))?;
        } else {
            emit(row!(oid: oid + CONSTRAINT, conname: key_name(table), conrelid: *oid, conindid: oid + INDEX,
                connamespace: run.directory().schemas.get(&table.name.schema).copied(), conkey: key.clone()))?;
        }
    }
    Ok(())
}

fn roles(catalog: &str, run: &CatalogRun<'_>, emit: EmitRow<'_>) -> Result<()> {
    for (oid, role) in &run.directory().roles {
        let settings = (!role.settings.is_empty()).then(|| role.settings.iter().collect::<CatalogValue>());
        match catalog {
            "pg_roles" => emit(row!(oid: *oid, rolname: &role.name, rolsuper: role.is_superuser, rolconfig: settings,
                rolcanlogin: role.can_login, rolconnlimit: role.connection_limit.map_or(-1, i64::from)))?,
            "pg_auth_members" => role
                .member_of
                .iter()
                .try_for_each(|group| emit(row!(roleid: run.directory().role(group), member: *oid)))?,
            _ => settings.into_iter().try_for_each(|settings| emit(row!(setrole: *oid, setconfig: settings)))?,
        }
    }
    Ok(())
}

fn activity(run: &CatalogRun<'_>, emit: EmitRow<'_>) -> Result<()> {
    for it in run.server.connections() {
        let (query, began) = it.statement.unzip();
        emit(row!(datid: DATABASE, datname: it.database, pid: it.id, usesysid: run.directory().role(&it.role),
            usename: it.role, application_name: it.application, client_addr: it.client.ip().to_string(),
            client_port: i32::from(it.client.port()), backend_start: CatalogValue::time(it.started_at),
            xact_start: it.transaction_since.map(CatalogValue::time), query_start: began.map(CatalogValue::time),
            state_change: CatalogValue::time(it.state_since), state: it.state, query: query.unwrap_or_default(),
            backend_type: "client backend"))?;
    }
    Ok(())
}
