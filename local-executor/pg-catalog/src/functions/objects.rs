//! Functions about tables, types and roles.

use hopgate_sql::Privilege;
use hopgate_types::{Name, Result, SqlState, quote};

use super::{BIGINT, BOOL, CLASS, CatalogFunction, INT, NAME, OID, TEXT, function, one};
use crate::directory::{CONSTRAINT, INDEX, key_name};
use crate::run::CatalogRun;
use crate::value::CatalogValue;
use crate::{PgType, RelationInfo, SCHEMAS, Scalar};

const NOTHING: super::Compute = |_, _| Ok(CatalogValue::Null);

pub(super) const ALL: &[CatalogFunction] = &[
    function("format_type", &[OID, INT], TEXT, |_, it| {
        let kind = u32::try_from(it[0].int()).ok().and_then(PgType::from_oid);
        let name = kind.map_or("???".into(), |kind| kind.spelt(if it[1].is_null() { -1 } else { it[1].int() }));
        Ok((!it[0].is_null()).then_some(name).into())
    })
    .with_nulls(),
    function("to_regclass", &[TEXT], CLASS, |run, it| Ok(run.number_of(Scalar::RegClass, it[0].text()).ok().into())),
    function("to_regtype", &[TEXT], one(Scalar::RegType), |run, it| {
        Ok(run.number_of(Scalar::RegType, it[0].text()).ok().into())
    }),
    function("to_regnamespace", &[TEXT], one(Scalar::RegNamespace), |run, it| {
        Ok(run.number_of(Scalar::RegNamespace, it[0].text()).ok().into())
    }),
    function("pg_table_is_visible", &[OID], BOOL, |run, it| Ok(run.is_visible(it[0].int()).into())),
    // All types, functions and collations are in pg_catalog, and so are visible.
    function("pg_type_is_visible pg_function_is_visible pg_collation_is_visible", &[OID], BOOL, |_, _| Ok(true.into())),
    function("pg_get_userbyid", &[OID], NAME, |run, it| {
        let role = run.directory().roles.get(&it[0].int());
        Ok(role.map_or_else(|| format!("unknown (OID={})", it[0].int()), |role| role.name.clone()).into())
    }),
    function("pg_get_viewdef", &[CLASS, BOOL], TEXT, |run, it| {
        Ok(relation(run, &it[0]).and_then(|it| it.sql.as_ref()).into())
    })
    .optional(1),
    function("pg_get_constraintdef", &[OID, BOOL], TEXT, |run, it| {
        Ok(run
            .directory()
            .keyed(it[0].int(), CONSTRAINT)
            .map(|table| format!("PRIMARY KEY ({})", key(table).join(", ")))
            .into())
    })
    .optional(1),
    function("pg_get_indexdef", &[OID, INT, BOOL], TEXT, index_definition).optional(2),
    function("pg_relation_size pg_table_size pg_total_relation_size", &[CLASS], BIGINT, |run, it| {
        Ok(relation(run, &it[0]).map(|it| it.bytes).or(run.directory().keyed(it[0].int(), INDEX).map(|_| 0)).into())
    }),
    function("pg_indexes_size", &[CLASS], BIGINT, |_, _| Ok(0.into())),
    function("pg_database_size", &[super::ANY], BIGINT, |run, _| {
        Ok(run.directory().relations.values().map(|it| it.bytes).sum::<u64>().into())
    }),
    function("pg_relation_is_publishable", &[CLASS], BOOL, |_, _| Ok(false.into())),
    function("pg_tablespace_location", &[OID], TEXT, |_, _| Ok("".into())),
    function("obj_description", &[OID, NAME], TEXT, |run, it| description(run, &it[0], 0)).optional(1),
    function("col_description", &[OID, INT], TEXT, |run, it| description(run, &it[0], it[1].int())),
    // The catalogs hold expressions as their text.
    function("pg_get_expr", &[TEXT, OID, BOOL], TEXT, |_, it| Ok(it[0].clone())).optional(1),
    function("pg_my_temp_schema", &[], OID, |run, _| {
        Ok(run.directory().schemas.get(Name::TEMPORARY_SCHEMA).copied().unwrap_or(0).into())
    }),
    function("pg_is_other_temp_schema", &[OID], BOOL, |_, _| Ok(false.into())),
    // Hopgate has none of the things that these describe.
    function("shobj_description", &[OID, NAME], TEXT, NOTHING).optional(1),
    function("pg_get_serial_sequence", &[TEXT, TEXT], TEXT, NOTHING),
    function("pg_stat_get_numscans", &[OID], BIGINT, NOTHING),
    function(
        "pg_get_function_arguments pg_get_function_identity_arguments pg_get_function_result pg_get_functiondef
        pg_get_partkeydef pg_get_ruledef pg_get_statisticsobjdef_columns pg_get_triggerdef",
        &[OID, BOOL],
        TEXT,
        NOTHING,
    )
    .optional(1),
    function("has_table_privilege has_any_column_privilege", &[CLASS, TEXT], BOOL, on_table),
    function("has_table_privilege has_any_column_privilege", &[NAME, CLASS, TEXT], BOOL, on_table),
    function("has_table_privilege has_any_column_privilege", &[OID, CLASS, TEXT], BOOL, on_table),
    function("has_column_privilege", &[CLASS, super::ANY, TEXT], BOOL, |run, it| {
        on_table(run, &[it[0].clone(), it[2].clone()])
    }),
    function("has_schema_privilege", &[NAME, TEXT], BOOL, on_schema),
    function("has_schema_privilege", &[OID, TEXT], BOOL, on_schema),
    function("has_schema_privilege", &[NAME, NAME, TEXT], BOOL, on_schema),
    function("has_schema_privilege", &[NAME, OID, TEXT], BOOL, on_schema),
    function("has_database_privilege", &[super::ANY, TEXT], BOOL, on_database),
    function("has_database_privilege", &[NAME, super::ANY, TEXT], BOOL, on_database),
];

fn relation<'r>(run: &'r CatalogRun<'_>, oid: &CatalogValue) -> Option<&'r RelationInfo> {
    run.directory().relations.get(&oid.int())
}

fn description(run: &CatalogRun<'_>, oid: &CatalogValue, number: i64) -> Result<CatalogValue> {
    Ok(relation(run, oid).map(|it| crate::tables::comment(run, it, number)).transpose()?.flatten().into())
}

fn key(table: &RelationInfo) -> Vec<String> {
    table.primary_key.iter().map(|column| quote(column)).collect()
}

fn index_definition(run: &CatalogRun<'_>, args: &[CatalogValue]) -> Result<CatalogValue> {
    let definition =
        run.directory().keyed(args[0].int(), INDEX).map(|table| match args.get(1).map_or(0, CatalogValue::int) {
            0 => {
                let (index, schema, name) =
                    (quote(&key_name(table)), quote(&table.name.schema), quote(&table.name.name));
                format!("CREATE UNIQUE INDEX {index} ON {schema}.{name} USING btree ({})", key(table).join(", "))
            }
            column => key(table).get(column.wrapping_sub(1) as usize).cloned().unwrap_or_default(),
        });
    Ok(definition.into())
}

/// The role that a `has_…_privilege` asks about, the object, and the words for the privileges.
fn question<'v>(run: &CatalogRun<'_>, args: &'v [CatalogValue]) -> (String, &'v CatalogValue, Vec<String>) {
    let (role, rest) = args.split_at(args.len() - 2);
    let role = match role.first() {
        Some(CatalogValue::Int(oid)) => {
            run.directory().roles.get(oid).map(|role| role.name.clone()).unwrap_or_default()
        }
        Some(name) => name.text().into(),
        None => run.server.settings().role.to_string(),
    };
    (role, &rest[0], rest[1].text().split(',').map(|word| word.trim().to_uppercase()).collect())
}

fn holds_any(run: &CatalogRun<'_>, role: &str, words: &[String], schema: &str, relation: Option<&str>) -> CatalogValue {
    let holds = |privilege| {
        if SCHEMAS.contains(&schema) {
            matches!(privilege, Privilege::Select | Privilege::Usage)
        } else {
            run.server.holds(role, privilege, schema, relation)
        }
    };
    Privilege::all().any(|privilege| words.iter().any(|word| word == privilege.word()) && holds(privilege)).into()
}

fn on_table(run: &CatalogRun<'_>, args: &[CatalogValue]) -> Result<CatalogValue> {
    let (role, table, words) = question(run, args);
    Ok(relation(run, table).map(|it| holds_any(run, &role, &words, &it.name.schema, Some(&it.name.name))).into())
}

fn on_schema(run: &CatalogRun<'_>, args: &[CatalogValue]) -> Result<CatalogValue> {
    let (role, schema, words) = question(run, args);
    let schema = match schema {
        CatalogValue::Int(oid) => run.directory().schema_name(*oid).map(String::as_str),
        name if run.directory().schemas.contains_key(name.text()) => Some(name.text()),
        name => return Err(SqlState::InvalidSchemaName.error(format!("schema \"{}\" does not exist", name.text()))),
    };
    Ok(schema.map(|schema| holds_any(run, &role, &words, schema, None)).into())
}

fn on_database(run: &CatalogRun<'_>, args: &[CatalogValue]) -> Result<CatalogValue> {
    let (role, _, words) = question(run, args);
    let is_superuser = run.directory().roles.values().any(|it| it.name == role && it.is_superuser);
    Ok(words.iter().any(|word| word == "CONNECT" || word == "CREATE" && is_superuser).into())
}
